//! Decides whether a producer may join a topic, beside which others, and when.

use std::collections::BTreeMap;
use std::sync::Arc;

use geminga_ledger::Imported;
use geminga_wire::admin::Target;
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::acks::Origin;
use geminga_wire::pulsar::commands::{AccessMode, Importer};
use geminga_wire::pulsar::replica::replicated_cluster;

use crate::base::BrokerError;
use crate::topic::client::Admission;
use crate::topic::{Answer, ClientHandle, JobError, Peer, Topic, migration};

pub(crate) struct NewProducer {
    pub(crate) client: Arc<ClientHandle>,
    pub(crate) name: Arc<str>,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) mode: AccessMode,
    /// What it was given when it last had the topic to itself.
    pub(crate) topic_epoch: Option<u64>,
    pub(crate) initial_subscription: Option<String>,
    pub(crate) importer: Option<Box<Importer>>,
}

impl NewProducer {
    pub(super) fn is_replicator(&self) -> bool {
        replicated_cluster(&self.name).is_some()
    }

    /// It passes on what another cluster has taken, and so no limit for clients applies to it.
    pub(super) fn is_forwarder(&self) -> bool {
        self.is_replicator() || self.importer.is_some()
    }
}

pub(crate) struct Admitted {
    pub(crate) last_sequence_id: i64,
    pub(crate) waiting_sequence_id: Option<i64>,
    pub(crate) topic_epoch: Option<u64>,
    pub(crate) last_imported: Option<Imported>,
    /// Its client is told after this.
    pub(crate) durable: Answer,
}

impl Topic {
    /// `None` if it has to wait for its turn.
    pub(crate) fn add_producer(&mut self, new: &Arc<NewProducer>) -> Result<Option<Admitted>, JobError> {
        self.check_admissible(new)?;
        // The other cluster has given up on the earlier one. What that still sends is dropped or a duplicate.
        if let Some(earlier) = self.producers.by_name.get(&new.name).filter(|_| new.is_replicator()).cloned() {
            self.producers.close(&earlier.client, false);
        }
        let holder = self.producers.by_name.values().next().cloned();
        let is_taken = holder.as_ref().is_some_and(|holder| holder.mode != AccessMode::Shared)
            || !self.producers.waiting.is_empty();
        if new.mode != AccessMode::ExclusiveWithFencing
            && !self.producers.by_name.contains_key(&new.name)
            && !new.is_forwarder()
        {
            let connected = self.producers.by_name.values().filter(|it| !it.is_replicator()).count();
            self.limits.check_room_for_producer(connected + self.producers.waiting.len())?;
        }
        let refusal = match new.mode {
            AccessMode::ExclusiveWithFencing => None,
            AccessMode::WaitForExclusive if holder.is_some() || is_taken => {
                self.producers.waiting.push_back(new.client.clone());
                return Ok(None);
            }
            AccessMode::Exclusive if holder.is_some() || is_taken => {
                Some(BrokerError::ProducerFenced("the topic has another producer".into()))
            }
            _ if is_taken => Some(BrokerError::ProducerBusy("another producer has the topic to itself".into())),
            _ if self.producers.by_name.contains_key(&new.name) => {
                Some(BrokerError::ProducerBusy(format!("a producer named {:?} is already connected", new.name)))
            }
            _ => None,
        };
        refusal.map_or_else(|| self.admit(new).map(Some), |refusal| Err(refusal.into()))
    }

    /// `reply` goes out after the producer's last receipt.
    pub(crate) fn remove_producer(&mut self, client: &Arc<ClientHandle>, reply: Option<Command>) {
        self.producers.leave(client, reply);
    }

    /// The connection of the producer that stands in the way of one named `name`.
    pub(crate) fn rival_producer(&self, name: &str) -> Option<Arc<Peer>> {
        let rival = self.producers.by_name.get(name).or(self.producers.by_name.values().next());
        rival.map(|rival| rival.client.peer.clone())
    }

    /// Waits until `new` is first in line, and the topic has no producer.
    pub(crate) fn await_turn(&mut self, new: &Arc<NewProducer>) -> Result<Admitted, JobError> {
        match self.producers.waiting.iter().position(|client| Arc::ptr_eq(client, &new.client)) {
            None if self.log.is_terminated() => Err(BrokerError::Terminated.into()),
            None if self.producers.by_name.is_empty() => Err(BrokerError::Unloaded.into()),
            None => Err(BrokerError::ProducerFenced("another producer has taken the topic".into()).into()),
            Some(0) if self.producers.by_name.is_empty() => {
                let outcome = self.check_admissible(new).and_then(|()| self.admit(new));
                if !matches!(outcome, Err(JobError::Wait)) {
                    self.producers.waiting.pop_front();
                }
                outcome
            }
            Some(_) => Err(JobError::Wait),
        }
    }

    fn check_admissible(&mut self, new: &NewProducer) -> Result<(), JobError> {
        // Sends that a dead connection still has buffered must not land among a successor's.
        let is_rival = |other: &&Arc<NewProducer>| {
            other.name == new.name || other.mode != AccessMode::Shared || new.mode != AccessMode::Shared
        };
        let rivals = self.producers.by_name.values().filter(is_rival).map(|other| &other.client);
        for dead in
            rivals.filter(|client| client.is_closed() || client.peer.outbox.is_closed()).cloned().collect::<Vec<_>>()
        {
            self.remove_producer(&dead, None);
        }
        if self.log.is_terminated() {
            return Err(BrokerError::Terminated.into());
        } else if new.name.starts_with('\0') {
            // Deduplication keeps the ids of open transactions under such names.
            return Err(BrokerError::NotAllowed("a producer's name cannot begin with a NUL".into()).into());
        } else if let Some(name) =
            replicated_cluster(&new.name).filter(|name| *name == self.services.config.cluster_name)
        {
            return Err(BrokerError::NotAllowed(format!(
                "both clusters are named {name}; give each its own --cluster-name"
            ))
            .into());
        } else if new.mode != AccessMode::Shared
            && new.topic_epoch.is_some()
            && new.topic_epoch < self.log.producer_epoch()
        {
            return Err(BrokerError::ProducerFenced("another producer has had the topic since".into()).into());
        }
        self.check_import(new.importer.is_some())?;
        if self.log.rules().is_ok_and(|rules| rules.migration().is_some()) && !new.is_forwarder() {
            // It is let in only to be sent on.
            let reason = "the topic is migrated, and its subscriptions or its last messages are on their way";
            let may_leave = self.producers.may_leave && migration::is_settled(&self.log);
            return may_leave.then_some(()).ok_or_else(|| BrokerError::NotReady(reason.into()).into());
        }
        let mut writer = self.log.writer();
        if let Some(source) = new.importer.as_ref().map(|importer| &importer.cluster) {
            if *source == self.services.config.cluster_name {
                return Err(BrokerError::NotAllowed(format!("the source has this cluster's name, {source}")).into());
            } else if !writer.may_import(Origin::of(source)) {
                return Err(BrokerError::NotAllowed(format!("it has messages that are not from {source}")).into());
            }
        }
        let is_midway = writer.has_open_transaction(&new.name);
        match if is_midway || new.importer.is_some() {
            writer.check_budget()
        } else {
            writer.check_quota(new.is_replicator())?
        } {
            Some(breach) => Err(BrokerError::Quota(breach).into()),
            None => Ok(writer.check_writable()?),
        }
    }

    fn admit(&mut self, new: &Arc<NewProducer>) -> Result<Admitted, JobError> {
        if new.mode == AccessMode::ExclusiveWithFencing {
            self.producers.dismiss_all();
        }
        // Its last sequence id is known only once its earlier sends are committed or dropped.
        if self.log.writer().awaits_sends_of(&new.name) {
            return Err(JobError::Wait);
        }
        let prepared = if new.is_forwarder() { self.log.writer().expect_replicas()? } else { None };
        let adopted = new.importer.as_ref().and_then(|it| self.log.writer().adopt_sequence_ids(&it.sequence_ids));
        let missing = new.initial_subscription.as_ref().filter(|name| !self.subscriptions.contains_key(*name));
        if let Some(name) = missing.filter(|_| !self.limits.makes_subscriptions) {
            let refusal = format!("subscription {name:?} does not exist, and the policy lets no client make one");
            return Err(BrokerError::NotAllowed(refusal).into());
        }
        let subscribed =
            missing.map(|name| self.create_subscription(name, Target::Earliest, &BTreeMap::new())).transpose()?;
        let next_epoch = || self.log.producer_epoch().map_or(0, |epoch| epoch.saturating_add(1));
        let topic_epoch = (new.mode != AccessMode::Shared).then(|| new.topic_epoch.unwrap_or_else(next_epoch));
        let fenced = topic_epoch.map(|epoch| self.log.set_producer_epoch(epoch));
        let (last_sequence_id, remembering) = self.log.writer().last_sequence_id(&new.name);
        self.producers.by_name.insert(new.name.clone(), new.clone());
        let (is_forwarder, is_importer) = (new.is_forwarder(), new.importer.is_some());
        new.client.admission.get_or_init(|| Admission { name: new.name.clone(), is_forwarder, is_importer });
        // A client that numbers its messages from here must not reuse an id that may yet be committed.
        let (waiting, is_geminga) = (self.log.writer().waiting_sequence_id(&new.name), new.client.peer.is_geminga);
        let tickets = [subscribed, fenced, remembering, prepared, adopted].into_iter().flatten();
        let tickets = Vec::from_iter(tickets.chain(self.log.replication_tickets()));
        Ok(Admitted {
            last_sequence_id: waiting.filter(|_| !is_geminga).map_or(last_sequence_id, |it| it.max(last_sequence_id)),
            waiting_sequence_id: waiting.filter(|_| is_geminga),
            topic_epoch,
            last_imported: self.log.imported().filter(|_| new.importer.is_some()),
            durable: self.when_durable(tickets),
        })
    }
}
