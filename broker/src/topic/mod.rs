//! One task owns each open topic, and orders its publishes, subscribes, seeks, policy changes and fence moves.

mod ack_sender;
mod actions;
mod audit;
mod client;
mod context;
mod handle;
mod inspector;
mod limits;
mod meters;
mod migration;
mod peek;
pub(crate) mod positions;
mod publish;
mod rates;
mod registry;
mod remedies;
mod replicator;
mod salvage;
mod snapshots;
mod stats;
mod subscription;
mod task;
pub(crate) mod transactions;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::gate::{Order, Permit};
use geminga_ledger::policy::{PolicyRecord, Subject};
use geminga_ledger::{ManagedLog, RepairRequest, Ticket};
use geminga_wire::admin::Rate;
use tokio::time::Instant;

pub(crate) use self::client::{ClientHandle, NO_REQUEST, Peer};
pub(crate) use self::context::TopicContext;
pub(crate) use self::handle::{Answer, JobError, TopicHandle};
use self::handle::{Signals, TopicJob};
use self::inspector::Inspector;
use self::limits::Limits;
use self::meters::Meters;
pub(crate) use self::meters::TopicMetrics;
pub(crate) use self::peek::Wanted;
use self::positions::Updates;
use self::publish::Producers;
pub(crate) use self::publish::{Admitted, NewProducer, PendingSend, Publish};
pub(crate) use self::registry::{Access, TopicRegistry};
use self::replicator::Replicator;
use self::snapshots::Snapshots;
pub(crate) use self::stats::{BacklogAnalysis, InternalStats};
use self::subscription::{Dispatcher, Subscriptions};
pub(crate) use self::subscription::{Subscribe, TransactionalAck};
use crate::base::BrokerError;

/// How long a topic stays open after its last client, and after an admin call.
const CLIENT_LINGER: Duration = Duration::from_secs(60);
const ADMIN_LINGER: Duration = Duration::from_secs(4);
/// How long an unload waits for the changes that the topic has taken, such as acknowledgements that need headers read.
const UNLOAD_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    Unload,
    /// By the policy for inactive topics, and so only while that stands.
    Expire,
    Delete,
}

pub(crate) struct Topic {
    services: Arc<TopicContext>,
    log: ManagedLog,
    producers: Producers,
    subscriptions: Subscriptions,
    /// By cluster.
    replicators: BTreeMap<String, Replicator>,
    snapshots: Snapshots,
    updates: Updates,
    handover: migration::Handover,
    in_order: VecDeque<TopicJob>,
    free: Vec<TopicJob>,
    limits: Limits,
    signals: Arc<Signals>,
    dispatcher: Dispatcher,
    meters: Meters,
    stays_until: Instant,
    /// Set while an unload waits for `in_order`.
    unloads_by: Option<Instant>,
    ending: Option<Ending>,
    /// A persistent topic has one once it is to be deleted.
    deletion_permit: Option<Permit<Order>>,
    /// For a deletion that rests on policies: their version when it was decided.
    decided_under: Option<u64>,
    deleted_by: Option<String>,
}

impl Topic {
    pub(crate) fn inspector(&mut self) -> Inspector<'_> {
        let Self { log, producers, subscriptions, replicators, snapshots, meters, limits, .. } = self;
        Inspector { log, producers, subscriptions, replicators, snapshots, meters, limits }
    }

    fn has_clients(&self) -> bool {
        !self.producers.is_empty() || self.subscriptions.values().any(|it| it.has_consumers())
    }

    /// Keeps a topic that an operator is watching open between calls.
    pub(crate) fn stay_for_admin(&mut self) {
        self.stay_for(ADMIN_LINGER);
    }

    /// Gives the first client of a non-persistent topic that an operator has made time to come.
    pub(crate) fn stay_for_clients(&mut self) {
        self.stay_for(CLIENT_LINGER);
    }

    fn stay_for(&mut self, span: Duration) {
        self.stays_until = self.stays_until.max(Instant::now() + span);
    }

    /// Answered once all of `tickets` are durable. A job asks for this itself, since a closing topic takes no more mail.
    pub(crate) fn when_durable(&mut self, tickets: impl IntoIterator<Item = Ticket>) -> Answer {
        self.when_durable_unless(tickets.into_iter().collect(), |_| Ok(()))
    }

    /// Fails as soon as `check` does.
    fn when_durable_unless(&mut self, tickets: Vec<Ticket>, check: fn(&Self) -> Result<(), BrokerError>) -> Answer {
        let wait = move |topic: &mut Self| match tickets.iter().all(|ticket| topic.log.is_durable(*ticket)) {
            true => Ok(()),
            false => Err(check(topic).map_or_else(JobError::Failed, |()| JobError::Wait)),
        };
        let (mut job, answer) = handle::answering(wait, true, &self.signals);
        if !job(self) {
            self.free.push(job);
        }
        answer
    }

    /// For an order to delete, which a legal hold may yet overtake.
    pub(crate) fn when_durable_unless_held(&mut self, tickets: Vec<Ticket>) -> Answer {
        self.when_durable_unless(
            tickets,
            |topic| if topic.log.is_moving_fence() { Ok(()) } else { topic.check_unheld() },
        )
    }

    fn takes_mail(&self) -> bool {
        self.ending.is_none() && self.unloads_by.is_none()
    }

    /// Takes no more mail, and ends once the changes that it has taken are made.
    fn unload(&mut self) {
        self.unloads_by.get_or_insert(Instant::now() + UNLOAD_PATIENCE);
    }

    /// Takes no more mail, and closes once what is in flight is stored.
    fn end(&mut self, ending: Ending) {
        self.ending = self.ending.max(Some(ending));
        self.subscriptions.values_mut().for_each(|subscription| subscription.close_consumers(&mut self.log));
    }

    /// Looks at its policies and its copies again, as the scheduler asks of a topic that is due.
    pub(crate) fn review(&mut self) {
        self.reread_policies();
        self.log.review_copies();
    }

    pub(crate) fn follow_erasures(&mut self) {
        self.log.follow_erasures();
    }

    pub(crate) fn take_repair_requests(&mut self, requests: &[RepairRequest]) {
        requests.iter().for_each(|request| self.log.take_repair_request(request));
    }

    fn reread_policies(&mut self) {
        let rules = self.services.catalog.rules(&Subject::Topic(self.log.topic().clone()));
        self.log.set_rules(rules);
        self.follow_limits();
        self.follow_import();
        if self.log.rules().is_ok_and(|rules| rules.namespace().is_some_and(PolicyRecord::is_deleting)) {
            self.end_by_policy(Ending::Delete);
        }
    }

    /// A lower count turns away newcomers, and nobody who is there.
    fn follow_limits(&mut self) {
        let Ok(rules) = self.log.rules() else { return };
        let mut policies = rules.applied().values.clone();
        if self.log.is_volatile() {
            // What is not delivered at once is dropped there, so a dispatch rate would lose messages.
            policies.dispatch_rate = None;
            policies.subscription_dispatch_rate = None;
        }
        if rules.is_importing() {
            // The import has a rate of its own.
            policies.publish_rate = None;
        }
        self.limits = Limits::of(&policies);
        self.signals.publish_gate.set_rate(policies.publish_rate.unwrap_or(Rate::UNLIMITED));
        self.dispatcher.set_rate(policies.dispatch_rate.unwrap_or(Rate::UNLIMITED));
        self.subscriptions.values_mut().for_each(|subscription| subscription.follow_limits(self.limits));
    }

    /// An import has the topic to itself, but for readers. Only while it does is it let in.
    fn check_import(&mut self, is_for_import: bool) -> Result<(), JobError> {
        if self.log.rules().is_ok_and(|rules| rules.is_importing()) != is_for_import {
            // The policy may have reached the broker, and not yet the topic.
            self.reread_policies();
        }
        Ok(match (self.log.rules().map(|rules| rules.is_importing()), is_for_import) {
            (Ok(true), false) => {
                Err(BrokerError::NotReady("an import is filling the topic, until its cut-over".into()))
            }
            (Ok(false), true) => Err(BrokerError::Terminated),
            (Err(error), true) => Err(error.into()),
            _ => Ok(()),
        }?)
    }

    fn follow_import(&mut self) {
        let Ok(is_importing) = self.log.rules().map(|rules| rules.is_importing()) else { return };
        self.producers.dismiss(|producer| producer.importer.is_some() != is_importing);
        let barred = self.subscriptions.values_mut().filter(|subscription| is_importing && subscription.is_durable());
        barred.for_each(|subscription| subscription.close_consumers(&mut self.log));
    }

    fn end_by_policy(&mut self, ending: Ending) {
        if let (Ok(rules), Ok(permit)) = (self.log.rules(), self.log.gate().order()) {
            self.deletion_permit = Some(permit);
            self.decided_under = Some(rules.applied().version);
            self.deleted_by = self.deleted_by.take().or_else(|| rules.namespace()?.deleted_by().map(String::from));
            self.end(ending);
        }
    }
}
