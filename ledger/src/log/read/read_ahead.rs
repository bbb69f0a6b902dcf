//! Entries that were read back from bookies or the offload store. Cursors that go the same way share them.

use std::collections::BTreeMap;
use std::task::Context;
use std::time::Duration;

use geminga_wire::memory::{Charge, Share};
use tokio::time::Instant;

use super::{Headers, RETRY_DELAY, read_range};
use crate::context::cache::Tail;
use crate::log::core::{CursorId, LogCore, Pending};
use crate::model::stamps::HeaderSource;
use crate::{Entry, EntryHeader, LedgerError, Stamp};

const READ_BYTES_MIN: usize = 256 << 10;
const READ_BYTES_MAX: usize = 2 << 20;
/// However many cursors read at once, each may ask for this much.
const SCARCE_READ_BYTES: usize = 16 << 10;
/// How far ahead of a cursor its own reads go.
const AHEAD_BYTES_MAX: u64 = 2 * READ_BYTES_MAX as u64;
/// A cursor that waits for the offload store this long gets more reads in flight, up to that many.
const SLOW_READ: Duration = Duration::from_millis(10);
const READS_AT_ONCE_MAX: usize = 24;
/// What one cursor has read is kept for another that is up to this far behind.
const FOLLOW_BYTES_MAX: usize = 64 << 20;
/// The first of such cursors pauses for one that is about to lose touch, unless that has stood still for this long.
const STANDSTILL: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_millis(5);
/// Each pause uses up this much patience, which comes back with time. So pauses take a third of the time at most.
const PAUSE_COST: Duration = Duration::from_millis(15);
const PATIENCE: Duration = Duration::from_secs(1);
/// How long a read waits before it looks again for memory.
const MEMORY_POLL: Duration = Duration::from_millis(50);
/// While memory is scarce, what is not used within one or two of these is dropped.
const PURGE_INTERVAL: Duration = Duration::from_millis(500);

/// A cursor reads in several places at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReadLane {
    New,
    Redelivered,
    /// The chunks before a message's last.
    Chunks,
    /// Delayed entries that were passed over unread.
    Delayed,
    /// The oldest entry that was read and waits for its consumer. It reads nothing, and keeps what is read after it.
    Waiting,
}

impl ReadLane {
    const ALL: [Self; 5] = [Self::New, Self::Redelivered, Self::Chunks, Self::Delayed, Self::Waiting];

    /// Whether its cursor will want the entries after it too.
    fn goes_on(self) -> bool {
        matches!(self, Self::New | Self::Waiting)
    }
}

type LaneKey = (CursorId, ReadLane);

/// How one lane of a cursor reads.
#[derive(Default)]
struct LaneState {
    /// Where it came into the stretch that it is in, or the entry that it waits for.
    at: Option<u64>,
    /// The last entry of that stretch, once it is in it.
    through: Option<u64>,
    /// Doubles while reads follow on from each other.
    read_bytes: usize,
    reads: usize,
    /// How many reads it may have in flight beside the first.
    more_reads: usize,
}

struct Follower {
    /// The log's total before its next entry. While it waits for that, this may be too low.
    bytes: u64,
    moved_at: Instant,
}

/// What one read gave: consecutive entries, at least one. They share a buffer, and so are paid for together.
struct Stretch {
    entries: Vec<Entry>,
    _charge: Charge,
    /// Nobody has come into it since the last purge.
    is_stale: bool,
}

impl Stretch {
    fn last(&self) -> &Entry {
        &self.entries[self.entries.len() - 1]
    }
}

pub(super) struct ReadAhead {
    /// By their first entries. No two overlap.
    stretches: BTreeMap<u64, Stretch>,
    /// The reads in flight, by their first entries. One that has others beside it has a last entry, with a guess at the
    /// log's bytes through that.
    reading: BTreeMap<u64, Option<(u64, u64)>>,
    reads: Pending<Read>,
    lanes: BTreeMap<LaneKey, LaneState>,
    followers: BTreeMap<(u64, CursorId, ReadLane), Follower>,
    paused_until: Instant,
    patient_again_at: Instant,
    next_purge: Option<Instant>,
}

struct Read {
    who: LaneKey,
    first: u64,
    is_needed_now: bool,
    was_slow: bool,
    charge: Charge,
    outcome: Result<Vec<Entry>, LedgerError>,
}

fn follow_bytes(share: &Share) -> u64 {
    if share.is_scarce() { 0 } else { FOLLOW_BYTES_MAX.min(share.limit() / 2) as u64 }
}

/// The log's total before an entry after `mark`, or less if its header is not at hand.
fn bytes_before(headers: &Headers, sequence: u64, mark: Stamp) -> u64 {
    headers.index().header(sequence).map_or(mark.bytes, |header| header.before().bytes)
}

/// For an entry that only the offload store has: about where a read of `read_bytes` from it ends, and the bytes of an
/// average entry there.
fn cold_extent(core: &LogCore, first: u64, read_bytes: usize) -> Option<(u64, u64)> {
    let record = core.segments().holding(first).filter(|record| record.is_cold())?;
    let index = record.parts().partition_point(|part| part.before.sequence < first).checked_sub(1)?;
    let (part, end) = (&record.parts()[index], record.end_of_part(index).sequence);
    let entry_bytes = (part.bytes / end.saturating_sub(part.before.sequence).max(1)).max(1);
    // The blocks at both ends are read whole.
    let last = end.min(first + (read_bytes as u64 * 7 / 8 / entry_bytes).saturating_sub(1));
    (first <= last).then_some((last, entry_bytes))
}

impl ReadAhead {
    pub(super) fn new() -> Self {
        Self {
            stretches: BTreeMap::new(),
            reading: BTreeMap::new(),
            reads: Pending::default(),
            lanes: BTreeMap::new(),
            followers: BTreeMap::new(),
            paused_until: Instant::now(),
            patient_again_at: Instant::now(),
            next_purge: None,
        }
    }

    fn holding(&self, sequence: u64) -> Option<(u64, &Stretch)> {
        let (first, stretch) = self.stretches.range(..=sequence).next_back()?;
        (sequence <= stretch.last().sequence()).then_some((*first, stretch))
    }

    pub(super) fn header(&self, sequence: u64) -> Option<EntryHeader> {
        self.holding(sequence).map(|(first, stretch)| stretch.entries[(sequence - first) as usize].header)
    }

    /// Those at or before `sequence`, the nearest first.
    fn behind(&self, sequence: u64) -> impl Iterator<Item = (u64, ReadLane, &Follower)> {
        let followers = self.followers.range(..(sequence + 1, CursorId::FIRST, ReadLane::New)).rev();
        followers.map(|((at, _, lane), follower)| (*at, *lane, follower))
    }

    fn is_wanted(&self, first: u64, stretch: &Stretch, share: &Share) -> bool {
        let start = stretch.entries[0].header.before().bytes;
        let nearest = self.behind(stretch.last().sequence()).find(|(at, lane, _)| *at >= first || lane.goes_on());
        nearest.is_some_and(|(at, _, follower)| {
            at >= first || start.saturating_sub(follower.bytes) <= follow_bytes(share).max(AHEAD_BYTES_MAX)
        })
    }

    /// After a follower has left `sequence`.
    fn release_from(&mut self, sequence: u64, share: &Share) {
        let start = self.holding(sequence).map_or(sequence, |(first, _)| first);
        while let Some((&first, stretch)) = self.stretches.range(start..).next()
            && !self.is_wanted(first, stretch, share)
        {
            self.stretches.remove(&first);
        }
    }

    fn insert(&mut self, mut entries: Vec<Entry>, mut charge: Charge) {
        charge.set(entries.iter().map(|entry| size_of::<Entry>() + entry.body.len()).sum());
        // Another read may have brought some of them meanwhile.
        entries.drain(..entries.iter().take_while(|entry| self.holding(entry.sequence()).is_some()).count());
        let Some(first) = entries.first().map(Entry::sequence) else { return };
        if let Some((next, _)) = self.stretches.range(first..).next() {
            entries.truncate((next - first) as usize);
        }
        self.stretches.insert(first, Stretch { entries, _charge: charge, is_stale: false });
        self.next_purge.get_or_insert_with(|| Instant::now() + PURGE_INTERVAL);
    }

    /// Whether a read of `first`, which has `bytes` before it, should wait, so that a follower need not repeat it.
    fn pauses_before(&mut self, first: u64, bytes: u64, share: &Share) -> bool {
        let (now, reach) = (Instant::now(), follow_bytes(share));
        let lags = self.behind(first).filter(|(_, lane, _)| *lane == ReadLane::New);
        let is_losing_touch = lags
            .map(|(_, _, follower)| (bytes.saturating_sub(follower.bytes), follower.moved_at))
            .take_while(|(lag, _)| *lag <= reach)
            .any(|(lag, moved_at)| {
                lag + AHEAD_BYTES_MAX > reach.max(2 * AHEAD_BYTES_MAX) && now < moved_at + STANDSTILL
            });
        if is_losing_touch && now >= self.paused_until && self.patient_again_at < now + PATIENCE {
            self.paused_until = now + PAUSE;
            self.patient_again_at = self.patient_again_at.max(now) + PAUSE_COST;
        }
        is_losing_touch && now < self.paused_until
    }

    /// From the cache or from what has been read. If it is in neither, that is seen to.
    pub(super) fn entry(
        &mut self,
        core: &mut LogCore,
        tail: &Tail,
        headers: &Headers,
        who: LaneKey,
        mark: Stamp,
        sequence: u64,
    ) -> Option<Entry> {
        let Some((first, stretch)) = self.holding(sequence) else {
            if let Some(cached) = tail.get(sequence) {
                self.leave(core, who);
                return Some(cached);
            }
            let lane = self.lanes.entry(who).or_default();
            if lane.at != Some(sequence) {
                (lane.read_bytes, lane.more_reads) = (0, 0);
                self.move_lane(core, who, Some((sequence, bytes_before(headers, sequence, mark))));
            }
            self.read_for(core, tail, headers, who);
            return None;
        };
        let (entry, last) = (stretch.entries[(sequence - first) as usize].clone(), stretch.last().sequence());
        let lane = self.lanes.entry(who).or_default();
        let place = if sequence == last {
            lane.read_bytes = (2 * lane.read_bytes.max(READ_BYTES_MIN)).min(READ_BYTES_MAX);
            (last + 1, entry.header.stamp.bytes)
        } else if lane.through != Some(last) {
            (sequence, entry.header.before().bytes)
        } else {
            return Some(entry);
        };
        self.stretches.entry(first).and_modify(|stretch| stretch.is_stale = false);
        self.move_lane(core, who, Some(place));
        if who.1 == ReadLane::New {
            self.read_for(core, tail, headers, who);
        }
        Some(entry)
    }

    /// For a cursor with `mark`. Each of its consumers goes through the waiting entries at its own time.
    pub(super) fn keep_from(&mut self, core: &LogCore, headers: &Headers, id: CursorId, mark: Stamp, first: u64) {
        let who = (id, ReadLane::Waiting);
        if self.lanes.entry(who).or_default().at != Some(first) {
            self.move_lane(core, who, Some((first, bytes_before(headers, first, mark))));
        }
    }

    /// The lane needs nothing that has been read.
    pub(super) fn leave(&mut self, core: &LogCore, who: LaneKey) {
        self.move_lane(core, who, None);
    }

    pub(super) fn stop(&mut self, core: &LogCore, id: CursorId) {
        ReadLane::ALL.into_iter().for_each(|lane| self.leave(core, (id, lane)));
    }

    pub(super) fn forget(&mut self, core: &LogCore, id: CursorId) {
        self.stop(core, id);
        ReadLane::ALL.into_iter().for_each(|lane| _ = self.lanes.remove(&(id, lane)));
    }

    /// `place` is its next entry, and the log's bytes before that.
    fn move_lane(&mut self, core: &LogCore, (id, lane): LaneKey, place: Option<(u64, u64)>) {
        let through = place.and_then(|(at, _)| self.holding(at)).map(|(_, stretch)| stretch.last().sequence());
        let Some(state) = self.lanes.get_mut(&(id, lane)) else { return };
        let left = std::mem::replace(&mut state.at, place.map(|(at, _)| at));
        state.through = through;
        if let Some(left) = left {
            self.followers.remove(&(left, id, lane));
        }
        if let Some((at, bytes)) = place {
            self.followers.insert((at, id, lane), Follower { bytes, moved_at: Instant::now() });
        }
        if let Some(left) = left {
            self.release_from(left, &core.context().memory().reads);
        }
    }

    /// The first entry that a lane will soon need and that nobody has read, with the log's bytes before it.
    fn next_unread(&self, core: &LogCore, (id, lane): LaneKey, state: &LaneState) -> Option<(u64, u64)> {
        let (mut first, start) = (state.at?, self.followers.get(&(state.at?, id, lane))?.bytes);
        let own_reach = if lane == ReadLane::New { 2 * state.read_bytes.max(READ_BYTES_MIN) as u64 } else { 0 };
        let kept = follow_bytes(&core.context().memory().reads) * 3 / 4;
        let (mut bytes, reach) = (start, own_reach.max(kept.min((state.more_reads * state.read_bytes) as u64)));
        loop {
            let held = self.holding(first).map(|(_, it)| (it.last().sequence(), it.last().header.stamp.bytes));
            let awaited =
                || self.reading.range(..=first).next_back().and_then(|(_, it)| it.filter(|(last, _)| first <= *last));
            let Some((last, through)) = held.or_else(awaited) else { break };
            (first, bytes) = (last + 1, through);
            if bytes.saturating_sub(start) >= reach {
                return None;
            }
        }
        (first > core.fence().sequence && !self.reading.contains_key(&first)).then_some((first, bytes))
    }

    fn read_for(&mut self, core: &mut LogCore, tail: &Tail, headers: &Headers, who: LaneKey) {
        while self.start_read(core, tail, headers, who).is_some() {}
    }

    fn start_read(&mut self, core: &mut LogCore, tail: &Tail, headers: &Headers, who: LaneKey) -> Option<()> {
        let lane = self.lanes.get(&who).filter(|lane| lane.reads <= lane.more_reads)?;
        let (first, bytes) = self.next_unread(core, who, lane)?;
        let share = core.context().memory().reads.clone();
        let read_bytes = lane.read_bytes.max(READ_BYTES_MIN).min((share.free() / 8).max(SCARCE_READ_BYTES));
        let (is_needed_now, cold) = (lane.at == Some(first), cold_extent(core, first, read_bytes));
        let extent = cold.filter(|_| lane.more_reads > 0);
        let next_held = self.stretches.range(first..).next().map(|(next, _)| *next);
        let next_read = extent
            .and_then(|(last, _)| self.reading.range(first..=last).next().map(|(next, _)| *next).or(Some(last + 1)));
        let last = [tail.first(), next_held, next_read].into_iter().flatten().min().map_or(u64::MAX, |held| held - 1);
        let guessed = extent.map(|(_, entry_bytes)| (last + 1).saturating_sub(first) * entry_bytes);
        // What an earlier read has left out is mostly short.
        let read_bytes = guessed.map_or(read_bytes, |guessed| read_bytes.min(2 * guessed as usize + READ_BYTES_MIN));
        let read = read_range(core, first, last, read_bytes, false)?;
        if who.1 == ReadLane::New && self.pauses_before(first, bytes, &share) {
            core.wake_within(PAUSE);
            return None;
        }
        // A read gives at least one entry, whatever its size.
        let usual_bytes = core.end().bytes / core.end().sequence.max(1);
        let first_bytes = headers.index().header(first).map_or(usual_bytes as usize, |header| header.bytes as usize);
        let Some(charge) = share.try_take(read_bytes.max(first_bytes)) else {
            if is_needed_now {
                core.wake_within(MEMORY_POLL);
            }
            return None;
        };
        self.lanes.entry(who).and_modify(|lane| lane.reads += 1);
        self.reading.insert(first, guessed.map(|guessed| (last, bytes + guessed)));
        self.reads.start(async move {
            let began = Instant::now();
            let outcome = read.await;
            let was_slow = cold.is_some() && began.elapsed() >= SLOW_READ;
            if outcome.is_err() {
                tokio::time::sleep(RETRY_DELAY).await;
            }
            Read { who, first, is_needed_now, was_slow, charge, outcome }
        });
        Some(())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.reads.is_empty()
    }

    pub(super) fn poll(
        &mut self,
        core: &mut LogCore,
        tail: &Tail,
        headers: &mut Headers,
        cx: &mut Context<'_>,
    ) -> bool {
        let Some(Read { who, first, is_needed_now, was_slow, charge, outcome }) = self.reads.next_done(cx) else {
            return false;
        };
        if let Some(lane) = self.lanes.get_mut(&who) {
            lane.reads = lane.reads.saturating_sub(1);
            if outcome.is_err() {
                lane.more_reads = 0;
            } else if was_slow && who.1 == ReadLane::New && lane.at == Some(first) && lane.read_bytes == READ_BYTES_MAX
            {
                lane.more_reads = (2 * lane.more_reads + 1).min(READS_AT_ONCE_MAX - 1);
            }
        }
        self.reading.remove(&first);
        match outcome {
            Ok(entries) => {
                entries.iter().for_each(|entry| headers.insert(entry.header, HeaderSource::Read));
                self.insert(entries, charge);
                if !is_needed_now {
                    self.read_for(core, tail, headers, who);
                }
            }
            Err(error) if first > core.fence().sequence && core.context().may_log() => {
                tracing::warn!(topic = %core.topic(), %error, "a read failed, and is tried again");
            }
            Err(_) => {}
        }
        true
    }

    /// A consumer that has stalled must not sit on memory that others need.
    pub(super) fn purge(&mut self, core: &mut LogCore, now: Instant) {
        if !self.next_purge.is_some_and(|at| core.has_come(at, now)) {
            return;
        }
        let (share, fence) = (&core.context().memory().reads, core.fence().sequence);
        let is_scarce = share.free() < share.limit() / 2;
        let mut stretches = std::mem::take(&mut self.stretches);
        stretches.retain(|first, stretch| {
            !(std::mem::replace(&mut stretch.is_stale, true) && is_scarce)
                && stretch.last().sequence() > fence
                && self.is_wanted(*first, stretch, share)
        });
        self.next_purge = (!stretches.is_empty()).then(|| now + PURGE_INTERVAL);
        self.stretches = stretches;
        if let Some(at) = self.next_purge {
            core.wake_by(at);
        }
    }
}
