//! The compacted view in use, and reading it. It reaches back behind the topic's fence.

use geminga_wire::Position;
use geminga_wire::deletion::Target;

use crate::log::ManagedLog;
use crate::log::core::{CursorId, LogCore};
use crate::log::read::{ChunkWalk, Fetched, ReadLane, Walked};
use crate::records::{Mark, ViewRecord};
use crate::{Amount, Blocked, Cursor, Entry, Gap, LedgerError, Stamp};

pub(super) const EARLIEST: Position = Position { segment: 0, entry: 0 };

pub(crate) struct View {
    log: ManagedLog,
    record: ViewRecord,
}

/// A place in one view. It is found anew in the next.
pub struct ViewReader {
    view: u64,
    cursor: CursorId,
    next: u64,
    /// A message's last chunk, while the others go out before it.
    transfer: Option<(ChunkWalk, Entry)>,
}

impl ViewReader {
    /// The position of the last chunk, while it gives the others.
    pub fn message_end(&self) -> Option<Position> {
        self.transfer.as_ref()?.1.header.origin.map(Into::into)
    }
}

impl View {
    pub(super) fn new(log: ManagedLog, record: ViewRecord) -> Box<Self> {
        Box::new(Self { log, record })
    }

    pub(super) async fn open(
        core: &mut LogCore,
        record: ViewRecord,
        accepts_loss: bool,
    ) -> Result<Box<Self>, LedgerError> {
        Ok(Self::new(ManagedLog::open_view(core, record.log, accepts_loss).await?, record))
    }

    pub(crate) fn log(&self) -> &ManagedLog {
        &self.log
    }

    pub(crate) fn log_mut(&mut self) -> &mut ManagedLog {
        &mut self.log
    }

    pub(crate) fn record(&self) -> ViewRecord {
        self.record
    }

    pub(super) fn is_trimming(&self) -> bool {
        self.log.deletion_order().is_some()
    }

    pub(crate) fn amount(&self) -> Amount {
        Amount::between(&self.log.fence(), &self.log.committed())
    }

    /// `core` and `cursor` are the topic's.
    pub(crate) fn horizon_for(&self, core: &LogCore, cursor: &Cursor, from: Position) -> (Stamp, Position) {
        let start_of_log = cursor.view().place().map_or(Mark::default(), |_| core.fence_mark());
        let tombstone = self.record.last_tombstone.map(Position::from).filter(|tombstone| *tombstone >= from);
        let served = cursor.view().served_through().map(|served| served.later(start_of_log));
        let horizon = served.filter(|served| tombstone > Some(served.place.into())).unwrap_or(self.record.horizon);
        (horizon.stamp, horizon.place.into())
    }

    /// Its first entry from `from` to `through`, with its position in the topic.
    pub(super) fn next(
        &mut self,
        reader: &mut Option<ViewReader>,
        from: Position,
        through: Position,
    ) -> Result<Option<(Position, Entry)>, Blocked> {
        let placed = |entry: Entry| (entry.header.origin.map_or(from, Into::into), entry);
        let reader = match reader.take().filter(|reader| reader.view == self.log.id()) {
            Some(current) => reader.insert(current),
            None => reader.insert(self.reader_at(from)?),
        };
        loop {
            if let Some((walk, _)) = &mut reader.transfer {
                match self.log.reader().next_chunk(reader.cursor, walk) {
                    Walked::Pending => return Err(Blocked::Wait),
                    Walked::Chunk(position, entry) => return Ok(Some((position, entry))),
                    Walked::Done => return Ok(reader.transfer.take().map(|(_, last)| placed(last))),
                    Walked::Broken => reader.transfer = None,
                }
            }
            let after_fence = reader.next.max(self.log.fence().sequence + 1);
            reader.next = self.log.cursor(reader.cursor).map_or(u64::MAX, |cursor| cursor.next_unacked(after_fence));
            if reader.next > self.log.readable_end().sequence {
                return Ok(None);
            }
            match self.log.reader().fetch(reader.cursor, ReadLane::New, reader.next) {
                Fetched::Pending => return Err(Blocked::Wait),
                Fetched::Passed => {}
                Fetched::Entry(entry, _) => {
                    reader.next += 1;
                    match ChunkWalk::before(&entry.header) {
                        _ if placed(entry.clone()).0 > through => return Ok(None),
                        Some(walk) => reader.transfer = Some((walk, entry)),
                        None => return Ok(Some(placed(entry))),
                    }
                }
            }
        }
    }

    /// What hard retention or a loss has taken from under the reader.
    pub(super) fn take_gaps(&mut self, reader: &ViewReader) -> Vec<Gap> {
        self.log.cursor_control().offer_gaps(reader.cursor)
    }

    pub(super) fn stop_reading(&mut self, reader: ViewReader) {
        if self.log.id() == reader.view {
            self.log.cursor_control().delete(reader.cursor);
        }
    }

    /// The sequence number of the first entry that came from `from` or later.
    pub(crate) fn first_from(&mut self, from: Position) -> Result<u64, Blocked> {
        let (mut low, mut high) = (self.log.fence().sequence + 1, self.log.committed().sequence + 1);
        while low < high && from != EARLIEST {
            let middle = low.midpoint(high);
            // A lost entry has no origin. To start too early only repeats, or keeps more.
            if self.log.reader().header(middle)?.origin.is_some_and(|origin| Position::from(origin) < from) {
                low = middle + 1
            } else {
                high = middle
            }
        }
        Ok(low)
    }

    /// Its entry that came from `position`, if it has one.
    pub(crate) fn entry_from(&mut self, position: Position) -> Result<Option<Entry>, Blocked> {
        let sequence = self.first_from(position)?;
        if sequence > self.log.committed().sequence
            || self.log.reader().header(sequence)?.origin != Some(position.into())
            || !self.log.reader().is_visible(sequence)?
        {
            return Ok(None);
        }
        self.log.reader().read_entry(sequence).map(Some)
    }

    /// The position and batch index of its last message.
    pub(crate) fn last_message(&mut self) -> Result<Option<(Position, i32)>, Blocked> {
        if self.log.core().erasures().is_none() {
            return Ok(self
                .record
                .last
                .filter(|_| self.amount().entries > 0)
                .map(|last| (last.into(), self.record.last_index)));
        }
        let Some(last) = Some(self.log.reader().last_message()?).filter(|last| *last > self.log.fence().sequence)
        else {
            return Ok(None);
        };
        let (header, index) = (self.log.reader().header(last)?, self.log.reader().last_index(last)?);
        let index = index.filter(|_| header.is_batch()).map_or(-1, |index| index as i32);
        Ok(header.origin.map(|origin| (origin.into(), index)))
    }

    fn reader_at(&mut self, from: Position) -> Result<ViewReader, Blocked> {
        let next = self.first_from(from)?;
        let start = self.log.position_of(next).map_or(Target::Latest, Target::At);
        let cursor = self.log.cursor_control().create_unnamed_reader(start)?;
        self.log.cursor_control().set_has_consumers(cursor, true);
        Ok(ViewReader { view: self.log.id(), cursor, next, transfer: None })
    }
}
