//! Serves topics that nobody has open. Its work is listed in metadata by deadline, so an idle topic costs nothing.
//!
//! Each queue is gone through to its end, and an item that fails or has to wait is passed over until the next time.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use geminga_ledger::keys::{ACTIVE, DUE, TOMBSTONES, TOPICS, WALKS, due_key, topics_prefix};
use geminga_ledger::records::{LogRef, TopicRecord, topic_of};
use geminga_ledger::{Context, history};
use geminga_metadata::{Item, Txn};
use geminga_wire::clock::Millis;
use geminga_wire::{NamespaceName, TopicName};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::deletions::Deletions;
use super::failures::FailureLog;
use super::settings;
use crate::base::keys::{DEADLINE_SETTINGS, partitions_prefix};
use crate::base::{BrokerError, SchedulerSignals, Walk};
use crate::catalog::{Catalog, finish_deleting};
use crate::config::BrokerConfig;
use crate::ownership::Ownership;
use crate::topic::{Access, TopicRegistry};
use crate::undo::Tombstones;

const ROUND_INTERVAL: Duration = Duration::from_millis(400);
/// A topic is opened this early, so that its own timer meets the deadline.
const LEAD_TIME: Millis = 1000;
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(2);
/// It is longer where there are so many tombstones that listing them takes time.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const WALK_STEP_TOPICS: u32 = 120;

/// The id that ends a key under `/due/`, `/active/` or `/doomed/`.
pub(super) fn log_in(key: &str) -> Option<u64> {
    u64::from_str_radix(key.rsplit('/').next()?, 16).ok()
}

/// How far the topics that are due have been gone through.
#[derive(Default)]
struct Pass {
    after: String,
    /// The keys before this were due when it began. Later ones wait, so that it ends.
    horizon: String,
}

pub(crate) struct Scheduler {
    config: Arc<BrokerConfig>,
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    ownership: Arc<Ownership>,
    topics: Arc<TopicRegistry>,
    signals: Arc<SchedulerSignals>,
    failures: FailureLog,
}

impl Scheduler {
    pub(crate) fn new(
        config: Arc<BrokerConfig>,
        context: Arc<Context>,
        catalog: Arc<Catalog>,
        ownership: Arc<Ownership>,
        topics: Arc<TopicRegistry>,
        signals: Arc<SchedulerSignals>,
    ) -> Self {
        Self { config, context, catalog, ownership, topics, signals, failures: FailureLog::default() }
    }

    pub(crate) async fn run(self) {
        let deletions_wakeup = Notify::new();
        let deletions = Deletions::new(&self.context, &self.catalog, &self.ownership, self.config.queue_page);
        tokio::join!(
            self.keep_deadlines(&deletions_wakeup),
            self.keep_housekeeping(),
            self.keep_expiring(),
            deletions.run(&deletions_wakeup)
        );
    }

    async fn keep_deadlines(&self, deletions_wakeup: &Notify) {
        let mut pass = Pass::default();
        loop {
            let has_walked = self.failures.check(WALKS, self.walk().await);
            let has_more = has_walked | self.failures.check(DUE, self.open_due(&mut pass).await);
            let rest = if has_more { Duration::ZERO } else { ROUND_INTERVAL };
            if tokio::time::timeout(rest, self.signals.woken()).await.is_ok() {
                deletions_wakeup.notify_one();
            }
        }
    }

    async fn keep_expiring(&self) {
        let tombstones = Tombstones::new(self.context.clone(), self.catalog.clone(), self.signals.clone());
        loop {
            let began = Instant::now();
            if self.ownership.is_chosen_for(TOMBSTONES) {
                let expired = tombstones.expire_due(|name, error| self.failures.report(name, error)).await;
                self.failures.check(TOMBSTONES, expired);
            }
            tokio::time::sleep((began.elapsed() * 4).clamp(EXPIRY_INTERVAL, 10 * EXPIRY_INTERVAL)).await;
        }
    }

    async fn keep_housekeeping(&self) {
        let (mut owner_changes, mut next_sweep) = (self.ownership.broker_changes(), Instant::now());
        let mut has_announced = false;
        loop {
            if !has_announced {
                let announced = settings::announce(&self.config, &self.context, &self.ownership).await;
                has_announced = self.failures.check(DEADLINE_SETTINGS, announced.map(|()| true));
            }
            let now = Instant::now();
            // A broker that left may have had topics open.
            let sweeps = !owner_changes.is_empty() || now >= next_sweep;
            if sweeps {
                owner_changes = owner_changes.resubscribe();
                next_sweep = now + SWEEP_INTERVAL;
            }
            if self.signals.take_unrecovered() || sweeps {
                let opened = self.open_unrecovered().await;
                if opened.is_err() {
                    self.signals.note_unrecovered();
                }
                self.failures.check(ACTIVE, opened);
            }
            if sweeps {
                let forgotten = history::forget_expired(self.context.metadata(), self.context.now()).await;
                self.failures.check("expired histories", forgotten);
            }
            tokio::time::sleep_until(now + HOUSEKEEPING_INTERVAL).await;
        }
    }

    /// `None` if there is no such topic any more.
    async fn topic_named_by(&self, item: &Item) -> Result<Option<TopicName>, BrokerError> {
        if let Some(name) = item.decode().ok().and_then(|named: LogRef| named.topic.parse().ok()) {
            return Ok(Some(name));
        }
        // The log's own record names its topic too.
        let Some(log) = log_in(&item.key) else { return Ok(None) };
        Ok(topic_of(self.context.metadata(), log).await?.map(|topic| topic.parse()).transpose()?)
    }

    /// Opens the topic that `item` names, if it is this broker's, and has it look at its policies and copies.
    /// Whether that is settled.
    async fn wake_topic(&self, item: &Item) -> bool {
        let name = match self.topic_named_by(item).await {
            Ok(Some(name)) => name,
            other => return self.failures.check(&item.key, other.map(|_| true)),
        };
        let woken = self.topics.with_topic(&name, Access::Look, |topic| {
            topic.review();
            Ok(())
        });
        // One topic that is slow to recover goes on opening by itself, and holds up no other.
        let outcome = tokio::time::timeout(OPEN_TIMEOUT, woken).await;
        matches!(outcome, Ok(Ok(_) | Err(BrokerError::NoTopic(_) | BrokerError::NoNamespace(_))))
    }

    /// Serves the next page of `pass`. Whether more is due.
    async fn open_due(&self, pass: &mut Pass) -> Result<bool, BrokerError> {
        let (metadata, config) = (self.context.metadata(), &self.config);
        if pass.after.is_empty() {
            pass.horizon = due_key(self.context.now() + LEAD_TIME, u64::MAX);
        }
        let limit = config.queue_page.min(config.topics_per_round as u32);
        let page = metadata.list_before(DUE, &pass.after, &pass.horizon, limit).await?;
        join_all(page.items.iter().map(|item| async {
            if self.wake_topic(item).await {
                // The guard spares a key that the topic has written anew meanwhile. One that stays is served again.
                let _ = metadata.commit(Txn::default().guard(&item.key, item.revision).delete(&item.key)).await;
            }
        }))
        .await;
        let last = page.items.last().filter(|_| page.has_more);
        pass.after = last.map(|last| last.key.clone()).unwrap_or_default();
        Ok(last.is_some())
    }

    /// Opens the topics whose owner died, or whose log failed.
    async fn open_unrecovered(&self) -> Result<(), BrokerError> {
        let mut items = self.context.metadata().list_all(ACTIVE).await?.items;
        let is_open = |named: LogRef| named.topic.parse::<TopicName>().is_ok_and(|name| self.topics.is_open(&name));
        items.retain(|item| !item.decode().is_ok_and(is_open));
        for chunk in items.chunks(self.config.topics_per_round.max(1)) {
            join_all(chunk.iter().map(|item| self.wake_topic(item))).await;
        }
        if self.ownership.current_lease().is_none() {
            return Err(BrokerError::NotReady("this broker has no lease".into()));
        }
        Ok(())
    }

    /// Takes one step of every walk that is this broker's. Whether any has further to go.
    async fn walk(&self) -> Result<bool, BrokerError> {
        let (mut walks, mut has_more) = (self.context.metadata().list_all(WALKS).await?.items, false);
        walks.retain(|item| self.ownership.is_chosen_for(&item.key));
        for item in &walks {
            has_more |= self.failures.check(&item.key, self.take_step(item).await);
        }
        Ok(has_more)
    }

    async fn take_step(&self, item: &Item) -> Result<bool, BrokerError> {
        let metadata = self.context.metadata();
        let namespace = item.key[WALKS.len()..].parse::<NamespaceName>().ok();
        let partitions = item.key[WALKS.len()..].parse().ok().map(|topic| partitions_prefix(&topic));
        let tenant =
            Some(&item.key[WALKS.len()..]).filter(|rest| rest.split_once('/').is_some_and(|(_, rest)| rest.is_empty()));
        let prefix = tenant.map(|tenant| format!("{TOPICS}{tenant}")).or(namespace.as_ref().map(topics_prefix));
        let prefix = prefix.or(partitions).unwrap_or(TOPICS.into());
        // One that cannot be read starts over.
        let Walk { after } = self.failures.check(&item.key, item.decode());
        let page = metadata.list(&prefix, &after, WALK_STEP_TOPICS.min(self.config.queue_page)).await?;
        let mut txn = Txn::default().guard(&item.key, item.revision);
        for topic in &page.items {
            if let Some(TopicRecord { log }) = self.failures.check(&topic.key, topic.decode().map(Some)) {
                txn = txn.put(due_key(0, log), &LogRef { log, topic: topic.key[TOPICS.len()..].into() });
            }
        }
        txn = match (page.items.last(), namespace) {
            (Some(last), _) => txn.put(&item.key, &Walk { after: last.key.clone() }),
            // The walk of a namespace that is being deleted ends only with the namespace.
            (None, Some(namespace)) => match finish_deleting(&self.catalog, &namespace).await? {
                Some(removal) => txn.and(removal).delete(&item.key),
                None => return Ok(false),
            },
            (None, None) => txn.delete(&item.key),
        };
        match metadata.commit(txn).await {
            Err(geminga_metadata::Error::Conflict) => Ok(false),
            outcome => Ok(outcome.map(|_| !page.items.is_empty())?),
        }
    }
}
