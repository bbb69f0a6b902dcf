//! What can be asked of a topic without changing it.

use std::collections::BTreeMap;

use geminga_ledger::erasure::Order;
use geminga_ledger::{Blocked, CompactionStatus, CursorId, ManagedLog};
use geminga_wire::admin::{Compaction, CompactionState, Explanation, Offloading};
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::MessageIdData;

use super::JobError;
use super::limits::Limits;
use super::meters::Meters;
use super::publish::Producers;
use super::replicator::Replicator;
use super::snapshots::Snapshots;
use super::subscription::{Subscription, Subscriptions};
use crate::base::BrokerError;
use crate::base::annotations::Properties;

/// Reads all parts of a topic. The log is mutable only because an answer may have to start a read.
pub(crate) struct Inspector<'a> {
    pub(super) log: &'a mut ManagedLog,
    pub(super) producers: &'a Producers,
    pub(super) subscriptions: &'a Subscriptions,
    pub(super) replicators: &'a BTreeMap<String, Replicator>,
    pub(super) snapshots: &'a Snapshots,
    pub(super) meters: &'a Meters,
    pub(super) limits: &'a Limits,
}

impl Inspector<'_> {
    pub(super) fn subscription(&self, name: &str) -> Result<&Subscription, BrokerError> {
        self.subscriptions.get(name).map(Box::as_ref).ok_or_else(|| BrokerError::NoSubscription(name.into()))
    }

    pub(crate) fn explain(&mut self) -> Result<Explanation, Blocked> {
        let topic = self.log.topic().clone();
        self.log.report().explain(&|remedy| super::remedies::command_for(&topic, remedy))
    }

    /// For how long the cluster has lacked some of the subscription's acknowledgements, if that is replicated.
    pub(super) fn lag_of(&self, id: CursorId, cluster: &str) -> Option<Millis> {
        let owed_since = self.log.cursor(id)?.sharing()?.peers().get(cluster)?.owed_since();
        let is_pulsar = self.replicators.get(cluster).is_some_and(|one| one.acks.is_to_pulsar());
        let since = owed_since.into_iter().chain(self.snapshots.behind_since(id).filter(|_| is_pulsar)).min();
        Some(since.map_or(0, |since| self.log.now().saturating_sub(since).max(1)))
    }

    pub(crate) fn is_replicated(&self, name: &str) -> Result<bool, JobError> {
        Ok(self.log.cursor(self.subscription(name)?.cursor()).is_some_and(|cursor| cursor.is_replicated()))
    }

    /// With the id of its log.
    pub(crate) fn erasure_bounds(&mut self, time: Option<Millis>) -> Result<(u64, Order), Blocked> {
        Ok((self.log.id(), self.log.erasure_bounds(time)?))
    }

    pub(crate) fn offloading(&self) -> Offloading {
        self.log.offloading()
    }

    pub(crate) fn compaction_status(&self) -> Compaction {
        let (status, error) = match self.log.compaction_status() {
            CompactionStatus::NotRun => (CompactionState::NotRun, ""),
            CompactionStatus::Running => (CompactionState::Running, ""),
            CompactionStatus::Done => (CompactionState::Success, ""),
            CompactionStatus::Failed(reason) => (CompactionState::Error, reason.as_str()),
        };
        Compaction { status, last_error: error.into() }
    }

    pub(crate) fn subscription_properties(&self, name: &str) -> Result<Properties, JobError> {
        let id = self.subscription(name)?.cursor();
        Ok(self.log.cursor(id).map(|cursor| cursor.properties().clone()).unwrap_or_default())
    }

    /// Pulsar's mark-delete position. Before the first readable entry, that is entry -1 of its segment.
    pub(crate) fn mark_of(&self, name: &str) -> Result<MessageIdData, BrokerError> {
        let cursor = self.subscription(name)?.cursor();
        if let Some(next) = self.log.cursor(cursor).and_then(|cursor| cursor.view().place()) {
            return Ok(MessageIdData { entry_id: next.entry.wrapping_sub(1), ..next.into() });
        }
        let mark = self.log.cursor(cursor).map_or(0, |cursor| cursor.mark().sequence);
        Ok(match (self.log.position_of(mark), self.log.position_of(mark + 1)) {
            (Some(position), _) => position.into(),
            (None, Some(first)) => MessageIdData { entry_id: u64::MAX, ..first.into() },
            (None, None) => MessageIdData::earliest(),
        })
    }
}
