//! Serves topics that nobody has open. Its work is listed in metadata by deadline, so an idle topic costs nothing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use geminga_ledger::policy::{PolicyRecord, Subject, TOPIC_POLICIES};
use geminga_ledger::records::annotations_prefix;
use geminga_ledger::records::{ACTIVE, DOOMED, DUE, SCHEMAS, Summons, TOPICS, TopicRecord, due_key, topics_prefix};
use geminga_ledger::{ManagedLog, history};
use geminga_metadata::{Item, Txn};
use geminga_wire::clock::Millis;
use geminga_wire::{NamespaceName, TopicName};
use prost::Message;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::broker::Access;
use crate::ownership::bundles_prefix;
use crate::partitions::{partitioned_prefix, partitions_prefix};
use crate::{Broker, BrokerError};

/// Then a namespace, a partitioned topic, or nothing for the whole cluster: a [`Walk`].
const WALKS: &str = "/walks/";
const ROUND_INTERVAL: Duration = Duration::from_millis(400);
/// A topic is opened this early, so that its own timer meets the deadline.
const LEAD_TIME: Millis = 1000;
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
const CHORE_INTERVAL: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const WALK_STEP_TOPICS: u32 = 120;
const DELETIONS_AT_ONCE: usize = 1024;

/// Makes every topic under a changed policy due now, a page at a time.
#[derive(Clone, PartialEq, Message)]
struct Walk {
    /// The last topic key that is done.
    #[prost(string, tag = 1)]
    after: String,
}

/// Starts, or starts over, the walk of the cluster, a namespace or a partitioned topic.
pub(crate) fn start_walk(txn: Txn, subject: &Subject) -> Txn {
    let path = match subject {
        Subject::Cluster => "",
        Subject::Namespace(namespace) => namespace.as_str(),
        Subject::Topic(topic) => topic.path(),
    };
    txn.put(format!("{WALKS}{path}"), &Walk::default())
}

struct Scheduler {
    broker: Arc<Broker>,
    deletions: JoinSet<u64>,
    deleting: BTreeSet<u64>,
}

pub(crate) async fn run(broker: Arc<Broker>) {
    let mut owner_changes = broker.ownership.brokers.changes();
    let mut scheduler = Scheduler { broker: broker.clone(), deletions: JoinSet::new(), deleting: BTreeSet::new() };
    let (mut next_chores, mut next_sweep, mut was_rung) = (Instant::now(), Instant::now(), false);
    loop {
        let now = Instant::now();
        let round = async {
            if now >= next_chores || was_rung {
                scheduler.take_up_deletions().await?;
            }
            if now >= next_chores {
                next_chores = now + CHORE_INTERVAL;
                // A broker that left may have had topics open.
                if !owner_changes.is_empty() || now >= next_sweep {
                    (owner_changes, next_sweep) = (owner_changes.resubscribe(), now + SWEEP_INTERVAL);
                    broker.has_strays.store(true, Ordering::Relaxed);
                    history::forget_expired(broker.metadata(), broker.context.now()).await?;
                }
                if broker.has_strays.swap(false, Ordering::Relaxed) {
                    scheduler.open_strays().await.inspect_err(|_| broker.has_strays.store(true, Ordering::Relaxed))?;
                }
            }
            Ok::<_, BrokerError>(scheduler.walk().await? | scheduler.open_due().await?)
        };
        let has_more = round
            .await
            .inspect_err(|error| tracing::debug!(%error, "a round of the scheduler failed"))
            .unwrap_or(false);
        was_rung = !has_more && tokio::time::timeout(ROUND_INTERVAL, broker.scheduler_bell.notified()).await.is_ok();
    }
}

impl Scheduler {
    /// Opens the summoned topic if it is this broker's, and has it look at its policies and copies. Whether that is settled.
    async fn summon(&self, item: &Item) -> bool {
        let Ok(Summons { topic, .. }) = item.decode() else { return false };
        let Ok(name) = topic.parse::<TopicName>() else { return false };
        let woken = self.broker.with_topic(&name, Access::Look, |topic| {
            topic.reread_policies();
            topic.log.review_copies();
            Ok(())
        });
        // One topic that is slow to recover goes on opening by itself, and holds up no other.
        let outcome = tokio::time::timeout(OPEN_TIMEOUT, woken).await;
        matches!(outcome, Ok(Ok(_) | Err(BrokerError::NoTopic(_) | BrokerError::NoNamespace(_))))
    }

    /// Whether it stopped at its limit.
    async fn open_due(&self) -> Result<bool, BrokerError> {
        let (metadata, limit) = (self.broker.metadata(), self.broker.config.topics_per_round.max(1));
        let (horizon, mut after, mut page_size) =
            (due_key(self.broker.context.now() + LEAD_TIME, u64::MAX), String::new(), 1);
        loop {
            let page = metadata.list(DUE, &after, page_size as u32).await?;
            let due: Vec<_> = page.items.iter().take_while(|item| item.key <= horizon).collect();
            // The first look is at one key, since mostly nothing is due.
            if page_size < limit && !due.is_empty() {
                page_size = limit;
                continue;
            }
            let served = join_all(due.iter().map(|item| async {
                // The guard spares a key that the topic has written anew meanwhile.
                let done = Txn::default().guard(&item.key, item.revision).delete(&item.key);
                self.summon(item).await
                    && !matches!(metadata.commit(done).await, Err(geminga_metadata::Error::Unavailable(_)))
            }));
            let has_served = served.await.contains(&true);
            match due.last().filter(|_| page.has_more && due.len() == page.items.len()) {
                Some(last) if !has_served => after = last.key.clone(),
                more => return Ok(more.is_some()),
            }
        }
    }

    /// Opens the topics whose owner died, or whose log failed.
    async fn open_strays(&self) -> Result<(), BrokerError> {
        let mut items = self.broker.metadata().list_all(ACTIVE).await?.items;
        let is_open = |summons: Summons| {
            summons.topic.parse::<TopicName>().is_ok_and(|name| self.broker.topics.contains_key(&name))
        };
        items.retain(|item| !item.decode().is_ok_and(is_open));
        for chunk in items.chunks(self.broker.config.topics_per_round.max(1)) {
            join_all(chunk.iter().map(|item| self.summon(item))).await;
        }
        if self.broker.ownership.membership.lease().is_none() {
            return Err(BrokerError::NotReady("this broker has no lease".into()));
        }
        Ok(())
    }

    /// Takes one step of every walk that is this broker's. Whether any has further to go.
    async fn walk(&self) -> Result<bool, BrokerError> {
        let (metadata, mut has_more) = (self.broker.metadata(), false);
        for item in
            metadata.list_all(WALKS).await?.items.iter().filter(|item| self.broker.ownership.is_chosen_for(&item.key))
        {
            let namespace = item.key[WALKS.len()..].parse::<NamespaceName>().ok();
            let partitions = item.key[WALKS.len()..].parse().ok().map(|topic| partitions_prefix(&topic));
            let prefix = namespace.as_ref().map(topics_prefix).or(partitions).unwrap_or(TOPICS.into());
            let page = metadata.list(&prefix, &item.decode::<Walk>()?.after, WALK_STEP_TOPICS).await?;
            let mut txn = Txn::default().guard(&item.key, item.revision);
            for topic in &page.items {
                let log = topic.decode::<TopicRecord>()?.log;
                txn = txn.put(due_key(0, log), &Summons { log, topic: topic.key[TOPICS.len()..].into() });
            }
            txn = match (page.items.last(), namespace) {
                (Some(last), _) => txn.put(&item.key, &Walk { after: last.key.clone() }),
                (None, Some(namespace)) => self.finish_walk(txn, &namespace).await?.delete(&item.key),
                (None, None) => txn.delete(&item.key),
            };
            match metadata.commit(txn).await {
                Err(geminga_metadata::Error::Conflict) => {}
                outcome => has_more |= outcome.map(|_| !page.items.is_empty())?,
            }
        }
        Ok(has_more)
    }

    /// The walk of a namespace that is being deleted ends only with the namespace, once its topics are gone.
    async fn finish_walk(&self, txn: Txn, namespace: &NamespaceName) -> Result<Txn, BrokerError> {
        let key = Subject::Namespace(namespace.clone()).key();
        Ok(match self.broker.metadata().read::<PolicyRecord>(&key).await? {
            Some((record, revision)) if record.is_deleting() => txn
                .guard(&key, revision)
                .guard_empty(topics_prefix(namespace))
                .delete_prefix(partitioned_prefix(namespace))
                .delete_prefix(annotations_prefix(namespace))
                .delete_prefix(format!("{TOPIC_POLICIES}{namespace}/"))
                .delete_prefix(format!("{TOPIC_POLICIES}non-persistent://{namespace}/"))
                .delete_prefix(format!("{SCHEMAS}{namespace}/"))
                .delete(key)
                .delete_prefix(bundles_prefix(namespace)),
            _ => txn,
        })
    }

    /// Reclaims the logs of deleted topics.
    async fn take_up_deletions(&mut self) -> Result<(), BrokerError> {
        while let Some(Ok(log)) = self.deletions.try_join_next() {
            self.deleting.remove(&log);
        }
        for item in self.broker.metadata().list(DOOMED, "", DELETIONS_AT_ONCE as u32).await?.items {
            let Summons { log, topic } = item.decode()?;
            if self.broker.ownership.is_chosen_for(&item.key)
                && self.deleting.len() < DELETIONS_AT_ONCE
                && self.deleting.insert(log)
            {
                let (context, rules) = (self.broker.context.clone(), self.broker.rules(&Subject::Cluster));
                geminga_wire::spawn_in(&mut self.deletions, async move {
                    let deleted =
                        async { ManagedLog::open(context, log, Txn::default(), rules).await?.finish_deleting().await };
                    if let Err(error) = deleted.await {
                        tracing::debug!(topic, %error, "a deleted topic is not reclaimed yet");
                    }
                    log
                });
            }
        }
        Ok(())
    }
}
