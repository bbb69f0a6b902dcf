//! Whether a policy or an order allows a message to be deleted or skipped.
//!
//! A late request may land at any time, so whatever was once asked for counts from then on.

use geminga_ledger::LedgerConfig;
use geminga_wire::Position;
use geminga_wire::admin::{Cause, Policy, QuotaAction, Retention};

use super::contents::Content;
use super::records::Mark;
use super::{Oracle, Place, Subscription};
use crate::faults::SKEW_MAX;
use crate::plan::TopicPlan;
use crate::trace;
use crate::world::world;

#[derive(Default)]
pub struct Permits {
    pub retentions: Vec<Retention>,
    trim_before: Option<Position>,
    pub has_skipped: bool,
    pub accepts_loss: bool,
    /// A copy that had no other was harmed.
    pub has_lost: bool,
    pub has_gone_back: bool,
    /// How many deletions of the topic were ordered and have not happened.
    pub deletions: u32,
    /// By how much clocks that peers accept can have shortened an age.
    pub clock_slack: u64,
    /// When the fence of a view in use last moved.
    pub(super) view_cut_at: Option<u64>,
    /// The shortest undo window that may be in force.
    pub(super) window: u64,
    /// The tenant may have a cap, which reaches into undo windows.
    pub(super) is_capped: bool,
    ttl: Option<u64>,
    evicts_by_size: bool,
    evicts_by_age: bool,
}

impl Permits {
    pub(super) fn new(topic: &TopicPlan, ledger: &LedgerConfig) -> Self {
        let (mut permits, mut retention) = (Self::default(), Retention::UNLIMITED);
        (retention.time_ms, retention.size_bytes) =
            (Some(ledger.allowances.grace_time), Some(ledger.allowances.grace_bytes));
        let evict = QuotaAction::ConsumerBacklogEviction;
        for policy in &topic.policies {
            match *policy {
                Policy::Retention(set) => retention = set,
                Policy::UndoWindow(window) => permits.window = window,
                Policy::MessageTtl(ttl) => permits.ttl = Some(ttl),
                Policy::SizeQuota(quota) => permits.evicts_by_size = quota.action == evict,
                Policy::AgeQuota(quota) => permits.evicts_by_age = quota.action == evict,
                _ => {}
            }
        }
        Self { retentions: vec![retention], ..permits }
    }

    pub fn allow_trim(&mut self, before: Position) {
        self.trim_before = self.trim_before.max(Some(before));
    }

    pub fn allow_window(&mut self, window: u64) {
        self.window = self.window.min(window);
    }

    pub fn allow_cap(&mut self, cap: Retention) {
        self.retentions.push(cap);
        self.is_capped = true;
    }

    /// Whether messages may be deleted whatever holds them.
    pub(super) fn may_force(&self) -> bool {
        self.trim_before.is_some() || self.retentions.iter().any(|retention| retention.hard)
    }

    /// No accident can have taken an entry, or the memory of one.
    pub(super) fn keeps_all_it_took(&self) -> bool {
        !(self.accepts_loss || self.has_lost || self.has_gone_back)
    }

    pub fn allow_for_skew(&mut self) {
        self.clock_slack = 2 * SKEW_MAX as u64;
    }

    fn is_older(&self, sent_at: u64, limit: Option<u64>) -> bool {
        limit.is_some_and(|limit| trace::now() - sent_at + self.clock_slack >= limit)
    }

    /// A view's fence can be a round ahead of its log's, and a pause then leaves it so.
    pub(super) fn may_have_left_view(&self, sent_at: u64) -> bool {
        let mut limits = self.retentions.iter().filter(|retention| retention.hard).filter_map(|it| it.time_ms);
        self.view_cut_at.is_some_and(|at| limits.any(|limit| at + self.clock_slack >= sent_at + limit))
    }

    /// Whether a subscription may have been moved past the message.
    pub(super) fn may_skip(&self, sent_at: u64) -> bool {
        self.has_skipped || self.evicts_by_size || self.evicts_by_age || self.is_older(sent_at, self.ttl)
    }

    pub(super) fn may_skip_for(&self, cause: Cause, sent_at: u64) -> bool {
        let mut hard = self.retentions.iter().filter(|retention| retention.hard);
        match cause {
            Cause::Ttl => self.is_older(sent_at, self.ttl),
            Cause::SizeQuota => self.evicts_by_size,
            Cause::AgeQuota => self.evicts_by_age,
            Cause::HardRetentionTime => hard.any(|retention| self.is_older(sent_at, retention.time_ms)),
            Cause::HardRetentionSize => hard.any(|retention| retention.size_bytes.is_some()),
            Cause::Trim => self.trim_before.is_some(),
            Cause::Operator => self.has_skipped,
            _ => false,
        }
    }

    pub(super) fn moves_replicators(&self) -> bool {
        self.evicts_by_size || self.evicts_by_age || self.may_force() || self.has_gone_back
    }

    pub(super) fn moves_cursors(&self) -> bool {
        self.has_gone_back || self.may_skip(0) || self.may_force()
    }
}

impl Oracle {
    pub(super) fn check_fence_move(&self, id: u64, fence: &Mark) {
        let log = &self.logs[&id];
        let permits = &self.permits[log.topic];
        if log.is_deleted
            || fence.stamp.sequence <= log.highest_fence
            || permits.trim_before.is_some_and(|before| fence.position() < before)
        {
            return;
        }
        ensure!(
            !log.is_view || permits.may_force() || permits.has_gone_back,
            "no unexpired message is deleted",
            "view {id} gets {fence:?}"
        );
        let bytes_left = log.bytes_appended - fence.stamp.bytes;
        for (place, message) in log.committed.range((log.highest_fence + 1, 0)..(fence.stamp.sequence + 1, 0)) {
            let sent_at = self.messages[*message as usize].at;
            let is_passed = |(name, subscription): (&String, &Subscription)| {
                subscription.is_forgotten
                    || world().plan.topics[log.topic].reads_compacted(name)
                    || self.has_lost_part(id, *place)
                    || place.0 <= subscription.start
                    || subscription.acknowledged.contains(place)
                    || subscription.skipped.contains_key(place)
                    || self.is_settled_abroad(id, name, *message)
                    || self.may_be_erased(*message)
                    || permits.may_skip(sent_at)
            };
            let lets_go = |retention: &Retention| {
                (permits.is_older(sent_at, retention.time_ms)
                    || retention.size_bytes.is_some_and(|size| bytes_left >= size))
                    && (retention.hard || log.subscriptions.iter().all(is_passed) || self.may_be_forced(id, *place))
            };
            ensure!(
                permits.retentions.iter().any(lets_go) || self.is_lost(id, place.0),
                "no unexpired message is deleted",
                "the fence of log {id} passes {place:?}, sent at {sent_at} ms, and leaves {bytes_left} bytes"
            );
        }
    }

    /// The message, or one of its chunks.
    fn has_lost_part(&self, log: u64, place: Place) -> bool {
        let is_of_message = |content: &Content| content.numbers.contains(&self.logs[&log].committed[&place]);
        let parts = self
            .entries_of(log)
            .filter(|(at, content)| *at < place.0 && content.chunk.is_some() && is_of_message(content));
        self.permits[self.logs[&log].topic].has_lost
            && parts.map(|(at, _)| at).chain([place.0]).any(|at| self.is_lost(log, at))
    }

    fn is_lost(&self, log: u64, sequence: u64) -> bool {
        let segments = self.segments.values().filter(|segment| segment.log == log && segment.may_lose);
        segments
            .flat_map(|it| &it.record.losses)
            .any(|loss| (loss.before.sequence + 1..=loss.last.sequence).contains(&sequence))
    }

    /// A trim or hard retention moves subscriptions first, and its fence may then come by a softer rule.
    fn may_be_forced(&self, id: u64, place: Place) -> bool {
        let log = &self.logs[&id];
        let (permits, sent_at) = (&self.permits[log.topic], self.messages[log.committed[&place] as usize].at);
        [Cause::Trim, Cause::HardRetentionTime, Cause::HardRetentionSize]
            .iter()
            .any(|cause| permits.may_skip_for(*cause, sent_at))
    }
}
