//! Reads what a topic has, for an operator's search: first what only its compacted view has, and then its log.
//!
//! It runs beside the owner, and leaves the cache and the cursors alone. A [`Browse`] covers one stretch as it was
//! planned, and ends early if the fence overtakes it. The next is then planned from [`Browse::passed`].

use std::ops::RangeInclusive;

use bytes::Bytes;
use geminga_wire::Position;
use geminga_wire::clock::Millis;
use geminga_wire::deletion::Target;
use geminga_wire::pulsar::Payload;

use super::core::CursorId;
use super::{ManagedLog, Scan};
use crate::clock::Now;
use crate::{Blocked, Context, Cursor, Entry, LedgerError, Stamp};

/// Which entries a search is to read.
#[derive(Clone, Copy)]
pub struct Extent {
    /// Where the search began, and where it goes on.
    pub start: Position,
    pub first: Position,
    /// The default is the last that is readable now.
    pub last: Option<Position>,
    /// Times of storing. Entries a little outside them may be read too.
    pub from_time: Option<Millis>,
    pub to_time: Option<Millis>,
    /// What it has acknowledged is left out.
    pub cursor: Option<CursorId>,
}

pub struct Browsed {
    pub position: Position,
    pub entry: Entry,
    pub stored_time: Millis,
    /// Of a batch that the cursor has acknowledged in part.
    pub ack_set: Vec<i64>,
}

/// What one read has brought.
#[derive(Default)]
pub struct BrowsedBatch {
    pub entries: Vec<Browsed>,
    /// Where those lie that have been written off. In a view, that is only known to be after these positions.
    pub lost_entries: Vec<Position>,
}

pub struct Browse {
    /// All of the log or the view, since a message's first chunks may lie before the stretch.
    whole: Scan,
    /// Sequence numbers there.
    rest: RangeInclusive<u64>,
    /// Else `whole` is the topic's log.
    is_of_view: bool,
    cursor: Option<Cursor>,
    first: Position,
    /// Of the stretch, and of the search.
    stretch_end: Position,
    last: Position,
    passed: Option<Position>,
    /// All of the log that the search covers.
    span: RangeInclusive<u64>,
    clock: Now,
}

impl Browse {
    /// `None` if nothing is left to read.
    pub fn plan(log: &mut ManagedLog, extent: Extent) -> Result<Option<Self>, Blocked> {
        log.await_view()?;
        let (fence, end) = (log.reader().stamp_before(Target::Earliest)?.sequence, log.readable_end().sequence);
        let Some(newest) = log.position_of(end) else { return Ok(None) };
        let last = extent.last.map_or(newest, |last| last.min(newest));
        let sequence = |position| log.core.segments().count_before(position, end).min(end);
        let start = sequence(extent.start).max(fence) + 1;
        let mut browse = Self {
            whole: log.scan(),
            rest: sequence(extent.first).max(fence) + 1..=sequence(last.next()),
            is_of_view: false,
            cursor: extent.cursor.and_then(|id| log.cursor(id)).cloned(),
            first: extent.first,
            stretch_end: last,
            last,
            passed: None,
            span: 0..=0,
            clock: log.core.clock(),
        };
        // A cursor that is not in the view has passed all that is behind the fence.
        let first_in_view = match &browse.cursor {
            Some(cursor) => cursor.view().place().map(|place| place.max(extent.first)),
            None => Some(extent.first),
        };
        let in_view = first_in_view.zip(log.position_of(fence).map(|fence| fence.min(last)));
        if let Some(((first, stretch_end), view)) =
            in_view.filter(|(first, last)| first <= last).zip(log.compactor.view_mut())
        {
            let rest = view.first_from(first)?..=view.log().committed().sequence;
            let rest = within_times(view.log_mut(), &extent, rest)?;
            if !rest.is_empty() {
                return Ok(Some(Self {
                    whole: view.log().scan(),
                    rest,
                    is_of_view: true,
                    first,
                    stretch_end,
                    ..browse
                }));
            }
        }
        browse.rest = within_times(log, &extent, browse.rest)?;
        let from_start = within_times(log, &extent, start..=end)?;
        browse.span = *from_start.start()..=*browse.rest.end();
        Ok(Some(browse).filter(|browse| !browse.rest.is_empty()))
    }

    /// Where the search ends.
    pub fn last(&self) -> Position {
        self.last
    }

    /// Nothing up to here is left to give. `None` until it has got anywhere.
    pub fn passed(&self) -> Option<Position> {
        self.passed
    }

    /// From 0 to 1. It goes by the log alone.
    pub fn progress(&self) -> f64 {
        let share = |sequence: &u64| sequence.saturating_sub(*self.span.start()) as f64;
        if self.is_of_view { 0.0 } else { (share(self.rest.start()) / (share(self.span.end()) + 1.0)).min(1.0) }
    }

    /// For [`chunks_before`].
    pub fn source(&self) -> Scan {
        self.whole.clone()
    }

    fn skip_to(&mut self, sequence: u64) {
        self.rest = sequence..=*self.rest.end();
        if self.rest.is_empty() {
            self.passed = Some(self.stretch_end);
        }
    }

    /// `None` if the cursor has acknowledged the entry.
    fn ack_set(&self, position: Position, sequence: u64) -> Option<Vec<i64>> {
        let Some(cursor) = &self.cursor else { return Some(Vec::new()) };
        let in_log = (!self.is_of_view).then_some(sequence);
        cursor.view().place().is_none_or(|place| place <= position).then(|| cursor.ack_set_in_view(position, in_log))?
    }

    /// `None` at the end of the stretch. A batch may be empty.
    pub async fn next_batch(&mut self, context: &Context) -> Result<Option<BrowsedBatch>, LedgerError> {
        let mut scan = self.whole.clone();
        if let Some(cursor) = self.cursor.as_ref().filter(|_| !self.is_of_view) {
            let first = cursor.next_unacked(*self.rest.start());
            scan.end_at(cursor.next_long_span(first).unwrap_or(u64::MAX));
            self.skip_to(first);
        }
        if self.rest.is_empty() {
            return Ok(None);
        }
        let first = *self.rest.start();
        scan.skip_through(first - 1);
        scan.end_at(*self.rest.end());
        // The fence may have moved meanwhile (R3), and another view may have what it has taken.
        let read = scan.next_batch(context).await?.filter(|_| self.whole.fence() < first);
        let Some(read) = read else { return Ok(None) };
        let (mut batch, count) = (BrowsedBatch::default(), read.len() as u64);
        for (position, entry) in read {
            // One that is lost has no position in a view.
            if !self.is_of_view || !entry.header.is_lost() {
                if position > self.stretch_end {
                    self.skip_to(self.rest.end() + 1);
                    return Ok(Some(batch));
                }
                self.passed = self.passed.max(Some(position).filter(|position| *position >= self.first));
            }
            if entry.header.is_lost() {
                let is_owed = self.is_of_view || self.ack_set(position, entry.sequence()).is_some();
                batch.lost_entries.extend(is_owed.then_some(self.passed.unwrap_or(self.first)));
            } else if position >= self.first
                && !entry.header.is_marker()
                && let Some(mut ack_set) = self.ack_set(position, entry.sequence())
            {
                entry.leave_out_erased(&mut ack_set);
                let stored_time = self.clock.appended_at(&entry.header.stamp);
                batch.entries.push(Browsed { position, entry, stored_time, ack_set });
            }
        }
        self.skip_to(first + count);
        Ok(Some(batch))
    }
}

fn within_times(
    log: &mut ManagedLog,
    extent: &Extent,
    rest: RangeInclusive<u64>,
) -> Result<RangeInclusive<u64>, Blocked> {
    let mut before = |time: Option<Millis>| time.map(|time| log.reader().stamp_before(Target::Time(time))).transpose();
    let (start, end) = (before(extent.from_time)?, before(extent.to_time.map(|time| time.saturating_add(1)))?);
    let sequence = |stamp: Stamp| stamp.sequence;
    Ok((start.map_or(0, sequence) + 1).max(*rest.start())..=end.map_or(u64::MAX, sequence).min(*rest.end()))
}

/// The earlier chunks of the message that ends with `last`, in order. `None` if one is gone, or if they have more
/// content than `bytes_max`.
pub async fn chunks_before(
    context: &Context,
    mut source: Scan,
    last: &Entry,
    mut bytes_max: usize,
) -> Result<Option<Vec<Entry>>, LedgerError> {
    let (header, mut chunks) = (last.header, Vec::new());
    source.skip_through(header.first_chunk.saturating_sub(1));
    source.end_at(last.sequence() - 1);
    while let Some(entries) = source.next_batch(context).await? {
        for (_, entry) in entries {
            if entry.header.first_chunk == header.first_chunk && entry.header.chunk_index as usize == chunks.len() {
                let content = Payload::stored(entry.body.clone()).map_or(usize::MAX, |it| it.content().len());
                let Some(left) = bytes_max.checked_sub(content) else { return Ok(None) };
                bytes_max = left;
                // The rest of its read must not stay in memory with it.
                chunks.push(Entry { body: Bytes::copy_from_slice(&entry.body), ..entry });
            }
        }
    }
    Ok(Some(chunks).filter(|chunks| chunks.len() == header.chunk_index as usize))
}
