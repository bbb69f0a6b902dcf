//! Reads a log by its records in metadata, beside its owner and around the clamp. It hands no message on.

use geminga_bookie::ReadRange;
use geminga_bookie::records::SegmentRecord;
use geminga_metadata::{Error, Metadata};
use geminga_wire::Position;

use crate::keys::segments_prefix;
use crate::records::{Mark, Place, decode_segment};
use crate::{Context, Entry, LedgerError, segment};

/// A journal's sync waits for the read that is under way.
const READ_BYTES: u32 = 256 << 10;

pub(super) struct StoredLog {
    id: u64,
    segments: Vec<SegmentRecord>,
    pub(super) floor: Mark,
    /// The sequence number of the last entry that is known to be committed.
    pub(super) last: u64,
}

impl StoredLog {
    /// Up to `end`, which an owner has given. Without that, only sealed segments count.
    pub(super) async fn load(metadata: &Metadata, id: u64, end: Option<Place>) -> Result<Self, Error> {
        let items = metadata.list_all(&segments_prefix(id)).await?.items;
        let segments = items.iter().map(decode_segment).collect::<Result<Vec<_>, _>>()?;
        let last_of = |record: &SegmentRecord| match end {
            Some(end) if record.id > end.segment => None,
            Some(end) if record.id == end.segment => {
                Some((record.before.sequence + end.entry).min(record.last.map_or(u64::MAX, |last| last.sequence)))
            }
            _ => Some(record.last.unwrap_or(record.before).sequence),
        };
        let last = segments.iter().filter_map(last_of).max().unwrap_or(0);
        Ok(Self { id, segments, floor: super::floor_of(metadata, id).await?, last })
    }

    pub(super) fn holding(&self, sequence: u64) -> Option<&SegmentRecord> {
        self.segments[..self.segments.partition_point(|record| record.before.sequence < sequence)].last()
    }

    /// How many entries lie before `position`.
    pub(super) fn count_before(&self, position: Position) -> u64 {
        let count = match self.segments.iter().find(|record| record.id >= position.segment) {
            Some(record) if record.id > position.segment => record.before.sequence,
            Some(record) => record
                .before
                .sequence
                .saturating_add(position.entry)
                .min(record.last.map_or(u64::MAX, |it| it.sequence)),
            None => self.last,
        };
        count.min(self.last)
    }

    /// Also for an entry behind the floor, while its segment has a record.
    pub(super) fn sequence_of(&self, position: Position) -> Option<u64> {
        let sequence = self.count_before(position) + 1;
        let is_there =
            |record: &SegmentRecord| (record.id, record.first_live(sequence - 1)) == (position.segment, position.entry);
        Some(sequence).filter(|sequence| *sequence <= self.last && self.holding(*sequence).is_some_and(is_there))
    }

    /// From `first` on, at least one, with the position of that in this log.
    pub(super) async fn read(
        &self,
        context: &Context,
        first: u64,
        last: u64,
    ) -> Result<(Position, Vec<Entry>), LedgerError> {
        let record =
            self.holding(first).ok_or(LedgerError::NoEntry { sequence: first, reason: "no segment has it" })?;
        let last = last.min(record.last.map_or(self.last, |last| last.sequence));
        let (first, last) = (record.first_live(first - 1), record.first_live(last - 1));
        let range = ReadRange { first, last, bytes_max: READ_BYTES, heads_only: false };
        Ok((
            Position { segment: record.id, entry: first },
            segment::read_stored(context, self.id, record, range).await?,
        ))
    }

    pub(super) async fn entry(&self, context: &Context, sequence: u64) -> Result<Entry, LedgerError> {
        let entry = self.read(context, sequence, sequence).await?.1.into_iter().next();
        entry.ok_or(LedgerError::NoEntry { sequence, reason: "no holder gives it" })
    }
}
