use crate::model::outcome::Aborted;
use crate::transaction::checkpoint::aborted_in;
use std::sync::Arc;

use geminga_bookie::ReadRange;
use geminga_bookie::records::SegmentRecord;
use geminga_metadata::Metadata;
use geminga_wire::Position;
use geminga_wire::clock::Millis;
use geminga_wire::deletion::Cause;

use super::core::LogCore;
use crate::history::DeletionRecord;
use crate::keys::{fence_key, segments_prefix};
use crate::records::{Mark, decode_segment};
use crate::{Context, Entry, LedgerError, SharedFence, Stamp, segment};

const READ_BYTES: u32 = 1 << 20;

/// A stretch of a log, as it was at one time, to be read beside its owner.
#[derive(Clone)]
pub struct Scan {
    log: u64,
    segments: Arc<[SegmentRecord]>,
    /// Sequence numbers.
    after: u64,
    through: u64,
    /// Follows the log's, which may move meanwhile. For what is hidden, this is the floor.
    fence: SharedFence,
    /// It gives markers in their place, and in that of erased entries.
    aborted: Option<Arc<Aborted>>,
    /// The outcomes of transactions' entries are known up to here.
    decided_through: u64,
}

impl Scan {
    pub(crate) fn of(core: &LogCore, after: u64) -> Self {
        let segments = core.segments().records().cloned().collect();
        let (through, aborted) = (core.readable_end().sequence, core.visibility().aborted().cloned());
        Self { log: core.id(), segments, after, through, fence: core.shared_fence(), aborted, decided_through: through }
    }

    pub(crate) fn position_of(&self, sequence: u64) -> Option<Position> {
        let record = self.segments.iter().rfind(|record| record.before.sequence < sequence)?;
        Some(Position { segment: record.id, entry: record.first_live(sequence - 1) })
    }

    /// Each entry with its position in the topic.
    pub async fn next_batch(&mut self, context: &Context) -> Result<Option<Vec<(Position, Entry)>>, LedgerError> {
        loop {
            self.after = self.after.max(self.fence.get().sequence);
            let index = self.segments.partition_point(|record| record.before.sequence <= self.after).checked_sub(1);
            let Some(record) = index.map(|index| &self.segments[index]).filter(|_| self.after < self.through) else {
                return Ok(None);
            };
            let last = record.last.map_or(self.through, |last| last.sequence.min(self.through));
            let (first, last) = (record.first_live(self.after), record.first_live(last - 1));
            let range = ReadRange { first, last, bytes_max: READ_BYTES, heads_only: false };
            let entries = match segment::read(context, self.log, record, range).await {
                Err(_) if self.fence.get().sequence > self.after => continue,
                read => read?,
            };
            let is_undecided = |it: &Entry| {
                it.header.transaction != 0 && !it.header.is_marker() && it.sequence() > self.decided_through
            };
            if let Some(sequence) = entries.iter().find(|entry| is_undecided(entry)).map(Entry::sequence) {
                return Err(LedgerError::NoEntry {
                    sequence,
                    reason: "its transaction has not ended; see `geminga transactions list`",
                });
            }
            self.after += entries.len() as u64;
            let placed = (first..).zip(entries).map(|(entry_id, entry)| {
                let is_aborted = self.aborted.as_ref().is_some_and(|it| it.span_at(entry.sequence()).is_some());
                let position = entry.header.origin.map_or(Position { segment: record.id, entry: entry_id }, Into::into);
                (position, if is_aborted || entry.is_erased() { entry.into_marker() } else { entry })
            });
            return Ok(Some(placed.collect()));
        }
    }

    /// The entries between the floor and the fence. Only an undo may read around the clamp like this (R3).
    pub(crate) fn of_hidden(core: &LogCore) -> Self {
        Self { through: core.fence().sequence, fence: core.shared_floor(), ..Self::of(core, core.floor().sequence) }
    }

    /// The same from metadata, with the floor. It has no entries if nothing can be undone.
    pub(crate) async fn of_hidden_in(metadata: &Metadata, log: u64) -> Result<(Self, Mark), LedgerError> {
        let (latest, _) = metadata.read::<DeletionRecord>(&fence_key(log)).await?.unwrap_or_default();
        let items = metadata.list_all(&segments_prefix(log)).await?.items;
        let (segments, floor) = (items.iter().map(decode_segment).collect::<Result<_, _>>()?, latest.floor_or_fence());
        // The rest of a view that has been replaced was never hidden.
        let through = if latest.cause == Cause::TopicDeleted.as_str() { latest.before } else { latest.last.stamp };
        let (after, fence) = (floor.stamp.sequence, SharedFence::at(floor.stamp));
        let (aborted, decided_through) = aborted_in(metadata, log).await?;
        let aborted = Some(aborted.into());
        Ok((Self { log, segments, after, through: through.sequence, fence, aborted, decided_through }, floor))
    }

    /// As it is now.
    pub(crate) fn fence(&self) -> u64 {
        self.fence.get().sequence
    }

    pub(crate) fn log(&self) -> u64 {
        self.log
    }

    /// The sequence numbers that are left.
    pub fn rest(&self) -> std::ops::RangeInclusive<u64> {
        self.after.max(self.fence.get().sequence) + 1..=self.through
    }

    pub(crate) fn end_at(&mut self, sequence: u64) {
        self.through = self.through.min(sequence);
    }

    pub fn skip_through(&mut self, sequence: u64) {
        self.after = self.after.max(sequence);
    }

    /// Passes over the segments that were written before `time`.
    pub fn skip_segments_before(&mut self, time: Millis) {
        let last = self.segments.iter().map_while(|record| record.last.filter(|last| last.time < time)).last();
        self.skip_through(last.map_or(0, |last| last.sequence));
    }

    /// The last entry from `low` on that passes `test`, and the stamp after it. The scan's last entry must fail.
    pub(crate) async fn last_where(
        self,
        context: &Context,
        mut low: Mark,
        test: impl Fn(&Stamp) -> bool,
    ) -> Result<(Mark, Stamp), LedgerError> {
        let mut high = self.mark_of(context, self.through).await?.stamp;
        while high.sequence > low.stamp.sequence + 1 {
            match self.mark_of(context, low.stamp.sequence.midpoint(high.sequence)).await? {
                middle if test(&middle.stamp) => low = middle,
                middle => high = middle.stamp,
            }
        }
        Ok((low, high))
    }

    async fn mark_of(&self, context: &Context, sequence: u64) -> Result<Mark, LedgerError> {
        let missing = || LedgerError::NoEntry { sequence, reason: "no segment has it" };
        let record = self.segments.iter().rfind(|record| record.before.sequence < sequence).ok_or_else(missing)?;
        let entry = record.first_live(sequence - 1);
        let range = ReadRange { first: entry, last: entry, bytes_max: 1, heads_only: true };
        let found = segment::read(context, self.log, record, range).await?.into_iter().next().ok_or_else(missing)?;
        Ok(record.mark_at(found.header.stamp))
    }
}
