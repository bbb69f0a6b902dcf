//! Gets entries and their headers from the cache, the bookies or the offload store.
//!
//! A body is handed out only against the clamp's [`Readable`].

mod chunks;
mod erased;
mod fetch;
mod headers;
mod holes;
mod read_ahead;
mod search;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use geminga_bookie::ReadRange;
use tokio::time::Instant;

pub use self::chunks::{ChunkWalk, Walked};
use self::erased::ErasedEntries;
pub use self::fetch::{Fetched, LogReader};
pub(crate) use self::headers::Headers;
pub(crate) use self::holes::after_hole;
use self::read_ahead::ReadAhead;
pub use self::read_ahead::ReadLane;
pub(crate) use self::search::reaches_fence;
use super::core::{CursorId, LogCore, LogKind, Pending, Readable};
use super::cursors::Cursors;
use crate::context::cache::Tail;
use crate::model::stamps::HeaderSource;
use crate::{Blocked, Entry, EntryHeader, LedgerError, Stamp, segment};

pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(20);

pub(crate) struct Reader {
    tail: Arc<Tail>,
    headers: Headers,
    read_ahead: ReadAhead,
    erased: ErasedEntries,
    /// Single entries that were asked for, each until it is collected or the next sweep.
    peeked: BTreeMap<u64, Option<Result<Entry, LedgerError>>>,
    peeks: Pending<(u64, Result<Entry, LedgerError>)>,
    next_sweep: Instant,
}

/// Reads `first..=last`, or as much as lies in one segment and fits `bytes_max`.
fn read_range(
    core: &LogCore,
    first: u64,
    last: u64,
    bytes_max: usize,
    heads_only: bool,
) -> Option<impl Future<Output = Result<Vec<Entry>, LedgerError>> + use<>> {
    let record = core.segments().holding(first)?.clone();
    let (last, base) = (last.min(record.last.unwrap_or(core.end()).sequence), record.before.sequence + 1);
    let (context, log) = (core.context().clone(), core.id());
    (first <= last).then_some(async move {
        let range = ReadRange { first: first - base, last: last - base, bytes_max: bytes_max as u32, heads_only };
        segment::read(&context, log, &record, range).await
    })
}

/// Reads from `first` on without any cache, for a takeover. It gives at least one entry.
pub(crate) fn read_from(
    core: &LogCore,
    first: Readable,
    bytes_max: usize,
) -> Option<impl Future<Output = Result<Vec<Entry>, LedgerError>> + use<>> {
    read_range(core, first.sequence(), core.end().sequence, bytes_max, false)
}

pub(crate) fn read_one(
    core: &LogCore,
    at: Readable,
) -> Option<impl Future<Output = Result<Vec<Entry>, LedgerError>> + use<>> {
    read_range(core, at.sequence(), at.sequence(), 1, false)
}

impl Reader {
    pub(crate) fn new(core: &LogCore) -> Self {
        Self {
            tail: core.context().cache().new_tail(),
            headers: Headers::new(core),
            read_ahead: ReadAhead::new(),
            erased: ErasedEntries::default(),
            peeked: BTreeMap::new(),
            peeks: Pending::default(),
            next_sweep: Instant::now() + SWEEP_INTERVAL,
        }
    }

    pub(crate) fn headers_mut(&mut self) -> &mut Headers {
        &mut self.headers
    }

    /// They must follow on from the last.
    pub(crate) fn add_committed(&mut self, core: &LogCore, entries: impl Iterator<Item = Entry>) {
        if core.kind() == LogKind::Volatile {
            self.tail.extend(entries.inspect(|entry| self.headers.insert(entry.header, HeaderSource::Search)));
            return;
        }
        // An order covers replicas and chunks that were on their way.
        let blanked = entries.map(|mut entry| {
            self.headers.insert(entry.header, HeaderSource::Commit);
            if let Some(orders) = core.erasures().filter(|_| entry.header.is_replica || entry.header.is_chunk()) {
                core.position_of(entry.sequence()).into_iter().for_each(|at| _ = entry.blank(at, &orders.recent));
            }
            entry
        });
        core.context().cache().add(&self.tail, blanked);
    }

    /// Drops every body that it has, since a new order may erase any.
    pub(crate) fn forget_bodies(&mut self) {
        self.tail.release_through(u64::MAX);
        self.read_ahead = ReadAhead::new();
        self.erased = ErasedEntries::default();
        self.peeked.clear();
        self.peeks = Pending::default();
    }

    pub(crate) fn follow_fence(&mut self, fence: Stamp) {
        self.headers.forget_through(fence.sequence);
        self.tail.release_through(fence.sequence);
    }

    /// Consumers that lag by different amounts would each have the same headers loaded, which entries in memory have too.
    pub(crate) fn header_for_ack(&mut self, core: &LogCore, sequence: u64) -> Result<EntryHeader, Blocked> {
        let at_hand = self.read_ahead.header(sequence).or_else(|| self.tail.get(sequence).map(|entry| entry.header));
        at_hand.map_or_else(|| self.headers.get(core, sequence), Ok)
    }

    pub(crate) fn is_cached(&self, sequence: u64) -> bool {
        self.tail.first().is_some_and(|first| first <= sequence)
    }

    pub(crate) fn release_cached_through(&self, sequence: u64) {
        self.tail.release_through(sequence);
    }

    /// For a cursor with `mark`. If the entry is not at hand, it is read.
    fn entry_for(&mut self, core: &mut LogCore, who: (CursorId, ReadLane), mark: Stamp, at: Readable) -> Option<Entry> {
        let entry = self.read_ahead.entry(core, &self.tail, &self.headers, who, mark, at.sequence())?;
        core.ensure(entry.sequence() == at.sequence(), "R3: a read gives the entry that the clamp has passed")?;
        Some(entry)
    }

    fn peek(&mut self, core: &LogCore, at: Readable) -> Result<Entry, Blocked> {
        let sequence = at.sequence();
        match (self.tail.get(sequence), self.peeked.remove(&sequence)) {
            (Some(entry), _) => Ok(entry),
            (None, Some(Some(outcome))) => outcome.map_err(Blocked::Failed),
            (None, earlier) => {
                self.peeked.insert(sequence, None);
                if earlier.is_none() {
                    let missing = LedgerError::NoEntry { sequence, reason: "no segment holds it" };
                    let read = read_one(core, at).ok_or(Blocked::Failed(missing))?;
                    self.peeks.start(async move { (sequence, read.await.map(|mut entries| entries.swap_remove(0))) });
                }
                Err(Blocked::Wait)
            }
        }
    }

    pub(crate) fn stop_reading(&mut self, core: &LogCore, id: CursorId) {
        self.read_ahead.stop(core, id);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.peeks.is_empty() && self.headers.is_idle() && self.read_ahead.is_idle()
    }

    pub(crate) fn drive(&mut self, core: &mut LogCore, cursors: &mut Cursors, now: Instant) {
        cursors.take_deleted().into_iter().for_each(|id| self.read_ahead.forget(core, id));
        self.read_ahead.purge(core, now);
        if now >= self.next_sweep {
            self.headers.sweep(now, SWEEP_INTERVAL);
            self.peeked.retain(|_, outcome| outcome.is_none());
            self.next_sweep = now + SWEEP_INTERVAL;
        }
    }

    /// Takes in one read that has finished.
    pub(crate) fn poll(&mut self, core: &mut LogCore, cx: &mut Context<'_>) -> bool {
        if let Some((sequence, outcome)) = self.peeks.next_done(cx) {
            self.peeked.insert(sequence, Some(outcome));
            return true;
        }
        self.headers.poll(core, cx)
            || self.read_ahead.poll(core, &self.tail, &mut self.headers, cx)
            || self.erased.poll(core, cx)
    }
}
