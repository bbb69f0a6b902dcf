//! The entries' headers, which policies and searches look at. Those that are not in memory are loaded a page at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Context;
use std::time::Duration;

use geminga_bookie::records::SegmentRecord;
use geminga_wire::clock::Millis;
use tokio::time::Instant;

use super::{RETRY_DELAY, read_range};
use crate::log::core::{Event, LogCore, Pending};
use crate::model::stamps::{HeaderSource, MissingHeader, PAGE_HEADERS, StampIndex};
use crate::{Blocked, Entry, EntryHeader, LedgerError, Stamp};

const BYTES_MAX: usize = 4 << 20;
const COLD_RETRY_DELAY: Duration = Duration::from_secs(2);

pub(crate) struct Headers {
    index: StampIndex,
    /// The first entries of the pages that are being loaded.
    loading: BTreeSet<u64>,
    loads: Pending<Loaded>,
    /// By segment: until when a load fails at once, and why. It stays until a load succeeds, or nobody tries.
    failures: BTreeMap<u64, Failure>,
}

struct Failure {
    until: Instant,
    error: LedgerError,
    /// Only the offload store has the segment.
    is_cold: bool,
}

struct Loaded {
    first: u64,
    segment: u64,
    is_cold: bool,
    outcome: Result<Vec<Entry>, LedgerError>,
}

impl Headers {
    pub(super) fn new(core: &LogCore) -> Self {
        Self {
            index: StampIndex::within(&core.context().memory().tracking),
            loading: BTreeSet::new(),
            loads: Pending::default(),
            failures: BTreeMap::new(),
        }
    }

    pub(crate) fn index(&self) -> &StampIndex {
        &self.index
    }

    pub(super) fn insert(&mut self, header: EntryHeader, source: HeaderSource) {
        self.index.insert(header, source);
    }

    pub(super) fn forget_through(&mut self, sequence: u64) {
        self.index.forget_through(sequence);
    }

    /// Some entries have been written off, or have turned up again.
    pub(crate) fn forget_all(&mut self, core: &LogCore) {
        self.index = StampIndex::within(&core.context().memory().tracking);
    }

    /// Of a committed entry after the fence.
    pub(crate) fn get(&mut self, core: &LogCore, sequence: u64) -> Result<EntryHeader, Blocked> {
        self.index.header(sequence).copied().map_err(|missing| self.load(core, missing))
    }

    /// The stamp with `sequence`, or the nearest of a committed entry or the fence.
    pub(crate) fn stamp(&mut self, core: &LogCore, sequence: u64) -> Result<Stamp, Blocked> {
        match sequence {
            _ if sequence <= core.fence().sequence => Ok(core.fence()),
            _ if sequence >= core.end().sequence => Ok(core.end()),
            _ => self.index.landmark(sequence).map_or_else(|| self.get(core, sequence).map(|header| header.stamp), Ok),
        }
    }

    /// The last stamp from `low` to `high` that passes `test`, which must pass a prefix of them.
    pub(crate) fn last_where(
        &mut self,
        core: &LogCore,
        (low, high): (Stamp, Stamp),
        test: impl Fn(&Stamp) -> bool,
    ) -> Result<Stamp, Blocked> {
        self.index.last_where(low, high, test).map_err(|missing| self.load(core, missing))
    }

    /// The age of the entry after `mark`, if there is one.
    pub(crate) fn age_after(&mut self, core: &LogCore, mark: Stamp) -> Result<Option<Millis>, Blocked> {
        if mark.sequence >= core.end().sequence {
            return Ok(None);
        }
        // No publish waits for the offload store.
        let stamp = self.get(core, mark.sequence + 1).map(|header| header.stamp);
        let oldest = stamp.or_else(|blocked| Self::cold_estimate(core, mark.sequence + 1).ok_or(blocked))?;
        let now = core.clock();
        Ok(Some(now.time.saturating_sub(now.appended_at(&oldest))))
    }

    /// For an entry that only the store has: a stamp that is not before its own, and needs no read.
    pub(crate) fn cold_estimate(core: &LogCore, sequence: u64) -> Option<Stamp> {
        let record = core.segments().holding(sequence).filter(|record| record.is_cold())?;
        let index = record.parts().partition_point(|part| part.before.sequence < sequence);
        Some(record.end_of_part(index.saturating_sub(1)))
    }

    /// Those that only the store has, and whose last read has failed.
    pub(crate) fn unreadable_segments<'a>(
        &'a self,
        core: &'a LogCore,
    ) -> impl Iterator<Item = (&'a SegmentRecord, &'a LedgerError)> {
        let cold = self.failures.iter().filter(|(_, failure)| failure.is_cold);
        cold.filter_map(|(id, failure)| Some((core.segments().record_of(*id)?, &failure.error)))
    }

    pub(crate) fn load(&mut self, core: &LogCore, MissingHeader(first): MissingHeader) -> Blocked {
        let (segment, is_cold) = core.segments().holding(first).map_or((0, false), |it| (it.id, it.is_cold()));
        if let Some(failure) =
            self.failures.get(&segment).filter(|it| it.is_cold == is_cold && Instant::now() < it.until)
        {
            return Blocked::Failed(failure.error.clone());
        }
        let Some(read) = read_range(core, first, first + PAGE_HEADERS as u64 - 1, BYTES_MAX, true) else {
            return Blocked::Failed(LedgerError::NoEntry { sequence: first, reason: "no segment holds it" });
        };
        if self.loading.insert(first) {
            self.loads.start(async move { Loaded { first, segment, is_cold, outcome: read.await } });
        }
        Blocked::Wait
    }

    pub(super) fn is_idle(&self) -> bool {
        self.loads.is_empty()
    }

    pub(super) fn poll(&mut self, core: &mut LogCore, cx: &mut Context<'_>) -> bool {
        let Some(Loaded { first, segment, is_cold, outcome }) = self.loads.next_done(cx) else { return false };
        self.loading.remove(&first);
        if self.failures.remove(&segment).is_some_and(|failure| failure.is_cold) {
            core.notify(Event::RetentionInputChanged);
        }
        match outcome {
            Ok(entries) => entries.iter().for_each(|entry| self.index.insert(entry.header, HeaderSource::Search)),
            Err(_) if first <= core.fence().sequence => {}
            Err(error) => {
                let until = Instant::now() + if is_cold { COLD_RETRY_DELAY } else { RETRY_DELAY };
                self.failures.insert(segment, Failure { until, error, is_cold });
                if is_cold {
                    self.index.set_landmarks(core.segments().records().flat_map(SegmentRecord::recorded_stamps));
                }
            }
        }
        core.notify(Event::HeadersLoaded);
        true
    }

    pub(super) fn sweep(&mut self, now: Instant, interval: Duration) {
        self.index.sweep();
        self.failures.retain(|_, failure| now < failure.until + 2 * interval);
    }
}
