//! A topic's task: it opens the log, serves mail until the topic ends, and then releases or deletes the log.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::Duration;

use geminga_ledger::policy::{PolicyRecord, Subject};
use geminga_ledger::{LedgerError, ManagedLog};
use geminga_wire::TopicName;
use geminga_wire::clock::Millis;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::handle::{Mail, Signals};
use super::limits::Limits;
use super::meters::Meters;
use super::publish::Producers;
use super::replicator::Replicator;
use super::subscription::{Dispatcher, Subscription};
use super::{CLIENT_LINGER, Ending, Publish, Topic, TopicContext, migration, positions};
use crate::base::BrokerError;
use crate::base::keys::volatile_key;
use crate::ownership::BundleGuard;

pub(super) const MAILBOX: usize = 256;
/// With this many jobs waiting, the mailbox is not read.
const WAITING_JOBS_MAX: usize = 10_000;
/// Policies may change while a topic is deleted.
const DELETION_ATTEMPTS_MAX: usize = 5;
/// How soon a topic looks again whether its tenant's other topics have recorded their sizes.
const BUDGET_PAUSE: Duration = Duration::from_millis(2);
const TICK: Duration = Duration::from_secs(5);
/// A topic that is due sooner than this stays open for it.
const DUE_SOON: Millis = 15_000;

pub(super) async fn run(
    services: &Arc<TopicContext>,
    name: &TopicName,
    log: Option<u64>,
    accepts_loss: bool,
    bundle_guard: &BundleGuard,
    mailbox: &mut mpsc::Receiver<Mail>,
    signals: &Arc<Signals>,
) -> Result<(), BrokerError> {
    // Boxed, or each open topic would keep the memory of these futures.
    let Some(mut topic) = Box::pin(open(services, name, log, accepts_loss, bundle_guard, signals)).await? else {
        return Ok(());
    };
    let served = tokio::select! {
        biased;
        reason = services.ownership.evicted(bundle_guard) => Err(reason),
        served = topic.serve(mailbox, signals, bundle_guard) => served.map_err(BrokerError::from),
    };
    Box::pin(close(topic, served, bundle_guard)).await
}

/// `None` if the log is no longer that topic's.
async fn open(
    services: &Arc<TopicContext>,
    name: &TopicName,
    log: Option<u64>,
    accepts_loss: bool,
    bundle_guard: &BundleGuard,
    signals: &Arc<Signals>,
) -> Result<Option<Box<Topic>>, BrokerError> {
    let rules = services.catalog.rules(&Subject::Topic(name.clone()));
    let opening = async {
        let Some(log) = log else {
            let lease = services.ownership.current_lease().ok_or(geminga_metadata::Error::LeaseEnded)?;
            services.context.metadata().commit(bundle_guard.guard().put_leased(volatile_key(name), &(), lease)).await?;
            return Ok(ManagedLog::volatile(services.context.clone(), name.clone(), rules));
        };
        match accepts_loss {
            true => ManagedLog::open_accepting_loss(services.context.clone(), log, bundle_guard.guard(), rules).await,
            false => ManagedLog::open(services.context.clone(), log, bundle_guard.guard(), rules).await,
        }
    };
    let log = tokio::select! {
        biased;
        reason = services.ownership.evicted(bundle_guard) => return Err(reason),
        opened = opening => opened?,
        // A slow recovery must not keep the rest of its bundle waiting. The next owner takes it up.
        () = bundle_guard.leaving() => return Err(BrokerError::NotOwner),
    };
    if !log.is_of(name) {
        return Ok(None);
    }
    let mut topic = Box::new(Topic {
        services: services.clone(),
        producers: Producers::default(),
        subscriptions: log
            .cursors()
            .map(|(id, cursor, _)| (cursor.into(), Subscription::new(name, id, true, services.context.memory()).into()))
            .collect(),
        replicators: BTreeMap::new(),
        snapshots: Default::default(),
        updates: Default::default(),
        handover: Default::default(),
        in_order: VecDeque::new(),
        free: Vec::new(),
        limits: Limits::of(&Default::default()),
        signals: signals.clone(),
        dispatcher: Dispatcher::default(),
        meters: Meters::starting_at(log.committed()),
        stays_until: Instant::now(),
        unloads_by: None,
        ending: None,
        deletion_permit: None,
        decided_under: None,
        deleted_by: None,
        log,
    });
    topic.reread_policies();
    *signals.metrics.lock() = Some(topic.inspector().metrics());
    Ok(Some(topic))
}

async fn close(
    mut topic: Box<Topic>,
    served: Result<Ending, BrokerError>,
    bundle_guard: &BundleGuard,
) -> Result<(), BrokerError> {
    let (services, name) = (topic.services.clone(), topic.log.topic().clone());
    topic.close_producers();
    topic.replicators.clear();
    topic.sample();
    topic.subscriptions.values_mut().for_each(|subscription| subscription.close_consumers(&mut topic.log));
    let ending = served?;
    if topic.log.is_volatile() {
        let unlist = bundle_guard.guard().delete(volatile_key(&name));
        return Ok(services.context.metadata().commit(unlist).await.map(drop)?);
    }
    match topic.mark_deleted().await {
        Ok(true) => {
            tracing::info!(topic = %name, was_inactive = ending == Ending::Expire, "deleted the topic");
            services.signals.wake();
            Ok(())
        }
        Ok(false) => Ok(topic.log.release().await?),
        // The gate has refused it.
        Err(error @ BrokerError::Precondition(_)) => topic.log.release().await.map_err(Into::into).and(Err(error)),
        Err(error) => Err(error),
    }
}

async fn news_for(replicators: &mut BTreeMap<String, Replicator>) {
    let mut poll =
        |cx: &mut std::task::Context<'_>| replicators.values_mut().fold(false, |any, one| one.poll(cx) | any);
    std::future::poll_fn(|cx| if poll(cx) { Poll::Ready(()) } else { Poll::Pending }).await
}

impl Topic {
    /// Asks the gate once more, since closing takes time. Returns false if the topic is not to be deleted.
    async fn mark_deleted(&mut self) -> Result<bool, BrokerError> {
        let (catalog, name) = (&self.services.catalog, self.log.topic().clone());
        for _ in self.deletion_permit.iter().flat_map(|_| 0..DELETION_ATTEMPTS_MAX) {
            let _turn = self.services.deletions.acquire().await;
            let (permit, rules) = catalog.check_may_delete(&Subject::Topic(name.clone())).await?;
            let namespace = rules.namespace().filter(|record| record.is_deleting());
            if namespace.is_none() && self.decided_under.is_some_and(|version| version != rules.applied().version) {
                return Ok(false);
            }
            let whole = if name.as_partition().is_some() { catalog.partitioning(&name.whole()).await? } else { None };
            let order = whole.and_then(|(whole, _)| whole.order).or(namespace.and_then(PolicyRecord::deletion_order));
            match self.log.mark_deleted(permit, &rules, self.deleted_by.clone(), order).await {
                Err(LedgerError::Superseded) => {}
                outcome => return Ok(outcome.map(|()| true)?),
            }
        }
        self.deletion_permit.map_or(Ok(false), |_| Err(LedgerError::Superseded.into()))
    }

    async fn serve(
        &mut self,
        mailbox: &mut mpsc::Receiver<Mail>,
        signals: &Signals,
        bundle_guard: &BundleGuard,
    ) -> Result<Ending, LedgerError> {
        let mut ticks = tokio::time::interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut policies_changed = std::pin::pin!(signals.policies_changed.notified());
        let (mut leaving, mut counted_bytes) = (std::pin::pin!(bundle_guard.leaving()), self.log.committed().bytes);
        loop {
            let is_paused = self.log.must_pause_sends();
            if is_paused {
                self.log.wake_within(BUDGET_PAUSE);
            }
            let takes_mail =
                self.takes_mail() && self.in_order.len() + self.free.len() < WAITING_JOBS_MAX && !is_paused;
            tokio::select! {
                biased;
                () = &mut policies_changed => {
                    policies_changed.set(signals.policies_changed.notified());
                    self.reread_policies();
                }
                () = &mut leaving, if self.takes_mail() => self.leave(mailbox),
                () = self.log.progress() => {}
                () = news_for(&mut self.replicators) => {}
                Some(()) = self.dispatcher.writable() => {}
                _ = ticks.tick() => self.tick(signals),
                Some(mail) = mailbox.recv(), if takes_mail => self.take(mail),
                () = std::future::ready(()), if self.ending.is_some() && self.log.is_closable() => {}
            }
            for _ in 0..if takes_mail { MAILBOX } else { 0 } {
                match (self.takes_mail() && !self.log.must_pause_sends()).then(|| mailbox.try_recv()) {
                    Some(Ok(mail)) => self.take(mail),
                    _ => break,
                }
            }
            self.settle();
            let bytes = self.log.committed().bytes + self.meters.out.bytes;
            signals.activity.bytes.fetch_add(bytes - std::mem::replace(&mut counted_bytes, bytes), Ordering::Relaxed);
            signals.activity.has_clients.store(self.has_clients(), Ordering::Relaxed);
            if let Some(failure) = self.log.failure() {
                return Err(failure.clone());
            }
            if let Some(ending) = self.ending.filter(|_| self.log.is_closable()) {
                return Ok(ending);
            }
        }
    }

    /// Takes the jobs that have come, so that no acknowledgement among them is lost. Producers send again.
    fn leave(&mut self, mailbox: &mut mpsc::Receiver<Mail>) {
        for mail in std::iter::from_fn(|| mailbox.try_recv().ok()).take(MAILBOX) {
            if self.takes_mail() && !matches!(mail, Mail::Publish(_)) {
                self.take(mail);
            }
        }
        self.unload();
    }

    fn take(&mut self, mail: Mail) {
        match mail {
            Mail::Publish(publish) => self.publish(publish),
            Mail::InOrder(mut job) => {
                if !self.in_order.is_empty() || !job(self) {
                    self.in_order.push_back(job);
                }
            }
            Mail::Free(mut job) => {
                if !job(self) {
                    self.free.push(job);
                }
            }
        }
    }

    /// Does everything that the last event has made possible.
    fn settle(&mut self) {
        self.producers.retry_held(&mut self.log, &self.limits, &self.services.ownership);
        self.send_receipts();
        while self.ending.is_none()
            && let Some(mut job) = self.in_order.pop_front()
        {
            if !job(self) {
                self.in_order.push_front(job);
                break;
            }
        }
        match self.unloads_by.filter(|_| self.ending.is_none()).map(|at| at - Instant::now()) {
            Some(left) if left.is_zero() || self.in_order.is_empty() => self.end(Ending::Unload),
            Some(left) => self.log.wake_within(left),
            None => {}
        }
        let mut free = std::mem::take(&mut self.free);
        free.retain_mut(|job| !job(self));
        free.append(&mut self.free);
        self.free = free;
        if self.ending.is_none() {
            positions::take_markers(self);
        }

        let has_clients = self.has_clients();
        self.log.set_has_clients(has_clients);
        if has_clients {
            self.stay_for(CLIENT_LINGER);
        }
        self.log.drive();
        if let Some(refusal) = self.log.writer().take_refusal() {
            self.refuse_uncommitted(&refusal);
        }
        self.replicate();
        if self.unloads_by.is_none() {
            self.dispatch();
        }
        migration::serve(self);
        self.log.shed();
        if self.ending.is_none() && !has_clients && self.in_order.is_empty() && self.free.is_empty() {
            self.consider_ending();
        }
        if self.ending.is_some() {
            self.log.begin_closing();
            self.log.drive();
        }
    }

    fn consider_ending(&mut self) {
        if self.log.is_inactive() {
            self.end_by_policy(Ending::Expire);
        } else if Instant::now() >= self.stays_until
            && self.log.next_due().is_none_or(|due| due > self.services.context.now() + DUE_SOON)
        {
            self.end(Ending::Unload);
        }
    }

    fn tick(&mut self, signals: &Signals) {
        self.sample();
        *signals.metrics.lock() = Some(self.inspector().metrics());
        self.drop_abandoned_readers();
        self.replicators.values_mut().for_each(Replicator::tick);
    }

    fn replicate(&mut self) {
        let (log, is_ending) = (&mut self.log, self.ending.is_some());
        if self.replicators.is_empty() && log.rules().is_ok_and(|rules| rules.remotes().next().is_none()) {
            return;
        }
        self.replicators.retain(|_, one| !is_ending && log.replications().any(|(_, of)| of == one.of));
        for (cluster, of) in log.replications().filter(|_| !is_ending) {
            if !self.replicators.contains_key(cluster) {
                self.replicators.insert(cluster.into(), Replicator::new(of));
            }
        }
        self.replicators.iter_mut().for_each(|(cluster, one)| one.acks.serve(cluster, &self.services, log));
        self.snapshots.serve(&self.services.config.cluster_name, &mut self.replicators, log);
        self.replicators.iter_mut().for_each(|(cluster, one)| one.serve(cluster, &self.services, log));
    }

    fn dispatch(&mut self) {
        let sent_to_all = self.dispatcher.dispatch(&mut self.subscriptions, &mut self.log, &mut self.meters.out);
        if let Some(sequence) = sent_to_all {
            let sending = self.replicators.values().filter(|one| self.log.replication_error(one.of.cursor).is_none());
            self.log.release_cached_through(sending.map(|one| one.sent_through).fold(sequence, u64::min));
        }
    }

    fn publish(&mut self, publish: Publish) {
        self.producers.publish(publish, &mut self.log, &self.limits, &self.services.ownership);
        self.meters.time_send(self.producers.last_accepted(), &self.log);
    }

    fn send_receipts(&mut self) {
        self.meters.time_receipt(&self.log, &self.services.traffic);
        self.producers.send_receipts(&self.log);
    }

    fn refuse_uncommitted(&mut self, refusal: &LedgerError) {
        tracing::warn!(topic = %self.log.topic(), "closing the producers: {refusal}");
        self.close_producers();
    }

    /// Their clients connect again, and resend what has no receipt.
    fn close_producers(&mut self) {
        self.send_receipts();
        self.meters.forget_send();
        self.producers.close_all();
    }

    /// Takes a sample, and adds what has passed since the last to the broker's counters.
    fn sample(&mut self) {
        self.meters.sample(&self.log, &self.services.traffic);
        self.subscriptions.values_mut().for_each(|subscription| subscription.sample());
        self.replicators.values_mut().for_each(|one| one.out_samples = [one.out_samples[1], one.out]);
    }
}
