//! What a sealed segment needs next of the offload store, and when. It changes nothing.

use geminga_bookie::records::SegmentRecord;
use geminga_wire::clock::Millis;
use geminga_wire::deletion::Cause;
use geminga_wire::policy::{OFFLOAD_DELETION_LAG, OffloadThreshold};
use geminga_wire::units::SECOND;

use crate::Stamp;
use crate::log::core::{LogCore, Segment};
use crate::log::cursors::{Cursors, DEDUPLICATION};

/// For what waits on something that ends by itself, and soon.
const LOOK_AGAIN: Millis = SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OffloadStep {
    /// Takes the parts that are wholly deleted off the record.
    Prune,
    /// Deletes the objects that the record does not name.
    Tidy,
    /// Writes the first part again, without its deleted front.
    Rewrite,
    /// Writes the parts again that have erased messages.
    Blank,
    /// Gives up the bookies' copies.
    Drop,
    Upload,
}

pub(crate) struct OffloadPlan<'a> {
    core: &'a LogCore,
    cursors: &'a Cursors,
    released: Stamp,
    is_compacting: bool,
}

/// What the plan has to know of the other parts.
#[derive(Clone, Copy)]
pub(crate) struct OffloadInput<'a> {
    pub(crate) cursors: &'a Cursors,
    /// The last entry whose bytes may go.
    pub(crate) released: Stamp,
    /// A compaction reads by the records that it began with.
    pub(crate) is_compacting: bool,
}

impl<'a> OffloadPlan<'a> {
    pub(crate) fn new(core: &'a LogCore, OffloadInput { cursors, released, is_compacting }: OffloadInput<'a>) -> Self {
        Self { core, cursors, released, is_compacting }
    }

    pub(crate) fn offload_threshold(&self) -> OffloadThreshold {
        self.core.rules().and_then(|rules| rules.applied().values.offload_threshold).unwrap_or_default()
    }

    pub(crate) fn deletion_lag(&self) -> Millis {
        let set = self.core.rules().and_then(|rules| rules.applied().values.offload_deletion_lag_ms);
        set.unwrap_or(OFFLOAD_DELETION_LAG)
    }

    /// Whether it has readable entries that only bookies hold.
    pub(crate) fn lacks_parts(&self, record: &SegmentRecord) -> bool {
        self.core.is_live_topic() && record.parts().is_empty() && !record.is_spent(self.core.floor().sequence)
    }

    /// `None` unless time alone makes it due.
    pub(crate) fn upload_due(&self, segment: &Segment) -> Option<Millis> {
        let (before, last) =
            (segment.record().before, segment.record().last.filter(|_| self.lacks_parts(segment.record()))?);
        let OffloadThreshold { size_bytes, age_ms, .. } = self.offload_threshold();
        let is_ordered = before.sequence < self.core.state().offload_through;
        if is_ordered || size_bytes.is_some_and(|size| self.core.end().bytes - before.bytes > size) {
            return Some(0);
        }
        age_ms.map(|age| self.core.clock().appended_at(&last).saturating_add(age))
    }

    /// Each step with its time, the most pressing first.
    pub(crate) fn steps_of(&self, segment: &Segment) -> impl Iterator<Item = (OffloadStep, Millis)> + use<> {
        let (record, released) = (segment.record(), self.released);
        let is_spent = !record.parts().is_empty() && record.end_of_part(0).sequence <= released.sequence;
        let is_untidy = record.offload.as_ref().is_some_and(|offload| !offload.is_tidy);
        let has_erased_remains = record.offload.as_ref().is_some_and(|offload| offload.has_erased_remains);
        let may_erase = self.core.gate().release().is_some();
        let steps = [
            (OffloadStep::Prune, is_spent.then_some(0)),
            (OffloadStep::Tidy, (is_untidy && (may_erase || !has_erased_remains)).then_some(0)),
            (OffloadStep::Blank, (may_erase && !is_untidy && self.lags_behind_erasures(record)).then_some(0)),
            (OffloadStep::Rewrite, self.rewrite_due(record)),
            (OffloadStep::Drop, self.drop_due(segment)),
            (OffloadStep::Upload, self.upload_due(segment).filter(|_| !is_untidy)),
        ];
        // Each of the others could take the last copy of what is hidden.
        let only_uploads = self.core.gate().is_held() && record.before.sequence < self.core.floor().sequence;
        let steps = steps.into_iter().filter(move |(step, _)| !only_uploads || *step == OffloadStep::Upload);
        steps.filter_map(|(step, due)| Some((step, due?)))
    }

    /// Whether it gets no step before its record or the rules change, an order comes, or the fence enters it.
    pub(crate) fn is_settled(&self, segment: &Segment) -> bool {
        let (record, OffloadThreshold { size_bytes, age_ms, .. }) = (segment.record(), self.offload_threshold());
        match &record.offload {
            Some(offload) if record.is_in_store() => {
                offload.is_tidy && record.is_cold() && offload.erased_under >= self.core.latest_erasure()
            }
            _ => size_bytes.or(age_ms).is_none() && record.before.sequence >= self.core.state().offload_through,
        }
    }

    fn lags_behind_erasures(&self, record: &SegmentRecord) -> bool {
        let offload = record.offload.as_ref().filter(|offload| !offload.parts.is_empty());
        let is_readable = self.core.erasures().is_some_and(|orders| orders.damage.is_none());
        is_readable && offload.is_some_and(|offload| offload.erased_under < self.core.latest_erasure())
    }

    /// When an object that the fence has entered loses its deleted front.
    pub(crate) fn rewrite_due(&self, record: &SegmentRecord) -> Option<Millis> {
        let (offload, released) = (record.offload.as_ref()?, self.released.sequence);
        let start = offload.parts.first()?.before.sequence;
        if !(start + 1..record.end_of_part(0).sequence).contains(&released) {
            return None;
        }
        // A topic that is deleted whole has no use for what is left.
        let entered = self.core.history().deletions.iter().find(|deletion| deletion.last.stamp.sequence > start);
        let entered = entered.filter(|deletion| deletion.cause != Cause::TopicDeleted.as_str())?;
        let (config, now) = (self.core.context().config(), self.core.now());
        let since = entered.first_hidden_at.saturating_add(config.delete_delay).max(offload.written_at);
        let due =
            if since > now + config.delete_delay { now } else { since.saturating_add(config.offload.rewrite_delay) };
        Some(if self.is_compacting { due.max(now + LOOK_AGAIN) } else { due })
    }

    pub(crate) fn drop_due(&self, segment: &Segment) -> Option<Millis> {
        let (record, now) = (segment.record(), self.core.context().clock().now());
        // No bookie can mend an only copy, so the store's takes its place at once.
        let lag = if record.write_quorum == 1 && !record.damaged.is_empty() { 0 } else { self.deletion_lag() };
        let offload = record.offload.as_ref().filter(|offload| !offload.parts.is_empty() && !record.is_cold())?;
        let last = record.last.filter(|_| !record.is_spent(self.core.floor().sequence) && !self.core.is_deleted())?;
        self.core.rules().filter(|rules| !rules.is_paused())?;
        let must_wait = (now.is_doubtful && lag > 0)
            || segment.has_stragglers()
            || self.is_compacting
            // Else opening the topic, and so publishing, would need the store.
            || self.cursors.stored_mark_of(DEDUPLICATION).is_some_and(|floor| floor.sequence < last.sequence);
        let due = if lag == 0 { 0 } else { now.counted_from(offload.done_at).saturating_add(lag) };
        Some(if must_wait { due.max(now.time + LOOK_AGAIN) } else { due })
    }

    /// The log's size at which the next segment passes the threshold.
    pub(crate) fn next_offload_size<'s>(&self, segments: impl Iterator<Item = &'s Segment>) -> Option<u64> {
        let (size, end): (u64, Stamp) = (self.offload_threshold().size_bytes?, self.core.end());
        let waiting = segments.filter(|segment| segment.record().last.is_some() && self.lacks_parts(segment.record()));
        waiting.map(|segment| segment.record().before.bytes.saturating_add(size)).find(|limit| *limit >= end.bytes)
    }
}
