//! The one way to an entry's body, and so the one place that clamps reads to the fence and the TTL.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use geminga_bookie::ReadRange;
use geminga_wire::admin::Cause;
use geminga_wire::clock::Millis;
use geminga_wire::memory::Charge;
use tokio::time::Instant;

use super::{CursorId, ManagedLog};
use crate::stamps::{Need, PAGE_HEADS};
use crate::{Blocked, Entry, Gap, Head, LedgerError, segment};

const READ_BYTES_MIN: usize = 256 << 10;
const READ_BYTES_MAX: usize = 4 << 20;
/// However many cursors read at once, each may ask for this much.
const SCARCE_READ_BYTES: usize = 16 << 10;
/// How long a read waits before it looks again for memory.
const MEMORY_POLL: Duration = Duration::from_millis(50);
/// While memory is scarce, what was read ahead and is not used up within one or two of these is dropped.
const PURGE_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(20);

/// A cursor reads in two places at once, and each has its own read-ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    New,
    Redelivered,
}

pub enum Fetched {
    /// With the time that the cursor's TTL leaves it.
    Entry(Entry, Option<Millis>),
    /// The cursor has been moved past it.
    Passed,
    /// Ask again once the log has made progress.
    Pending,
}

#[derive(Default)]
pub(super) struct ReadAhead {
    /// Consecutive.
    entries: VecDeque<Entry>,
    bytes: usize,
    /// Doubles while reads follow on from each other.
    read_bytes: usize,
    next: u64,
    is_reading: bool,
    /// Entries share the buffer of their read, so they are paid for together.
    charge: Option<Charge>,
    /// Nothing has been read since the last purge.
    is_stale: bool,
}

impl ReadAhead {
    pub(super) fn clear(&mut self) {
        *self = Self { is_reading: self.is_reading, ..Self::default() };
    }

    fn take(&mut self, sequence: u64) -> Option<Entry> {
        while self.entries.front()?.sequence() <= sequence {
            let entry = self.entries.pop_front()?;
            self.bytes -= entry.body.len();
            if self.entries.is_empty() {
                (self.entries, self.charge) = Default::default();
            }
            if entry.sequence() == sequence {
                return Some(entry);
            }
        }
        self.clear();
        None
    }
}

pub(super) struct HeadLoads {
    in_flight: BTreeSet<u64>,
    /// Until when a load fails at once, and why.
    failure: Option<(Instant, LedgerError)>,
    /// Single entries that were asked for, each until it is collected or the next sweep.
    looks: BTreeMap<u64, Option<Result<Entry, LedgerError>>>,
    next_sweep: Instant,
    /// Set while any cursor may have entries read ahead.
    next_purge: Option<Instant>,
}

impl HeadLoads {
    pub(super) fn new() -> Self {
        Self {
            in_flight: BTreeSet::new(),
            failure: None,
            looks: BTreeMap::new(),
            next_sweep: Instant::now() + SWEEP_INTERVAL,
            next_purge: None,
        }
    }
}

impl ManagedLog {
    /// The entry numbered `sequence`, for a cursor that has not acknowledged it.
    pub fn fetch(&mut self, id: CursorId, lane: Lane, sequence: u64) -> Fetched {
        // A fence that is being written may already hold.
        let hidden = self.deleter.proposed_fence.unwrap_or(self.fence().sequence);
        let Some(tracked) =
            self.cursors.get_mut(&id).filter(|_| (hidden + 1..=self.end.stamp.sequence).contains(&sequence))
        else {
            return Fetched::Pending;
        };
        let ahead = &mut tracked.lanes[lane as usize];
        let entry = match ahead.take(sequence) {
            Some(entry) => {
                if lane == Lane::New && ahead.bytes < ahead.read_bytes {
                    let next = ahead.next;
                    self.read_ahead(id, lane, next);
                }
                entry
            }
            None => match self.tail.get(sequence) {
                Some(entry) => entry,
                None => {
                    self.read_ahead(id, lane, sequence);
                    return Fetched::Pending;
                }
            },
        };
        if entry.head.is_lost() {
            self.pass_loss(id, sequence);
            return Fetched::Passed;
        }
        let time_left = self.time_left(id, &entry.head);
        if time_left == Some(0) {
            self.expire(id, &entry.head);
            self.urge_round();
            return Fetched::Passed;
        }
        if let Some(tracked) = self.cursors.get_mut(&id).filter(|tracked| tracked.delivered.sequence < sequence) {
            tracked.delivered = entry.head.stamp;
        }
        Fetched::Entry(entry, time_left)
    }

    fn expire(&mut self, id: CursorId, head: &Head) {
        // An earlier entry that is delayed may have time left.
        match self.position_of(head.stamp.sequence).zip(self.cursor(id)) {
            Some((last, cursor)) if cursor.mark().delayed < head.stamp.delayed => {
                let messages = Some(cursor.unacked_between(&head.before(), &head.stamp).messages);
                self.record_gap(id, Gap { cause: Cause::Ttl, first: Some(last), last, messages });
                self.change_cursor(id, |tracked| tracked.cursor.ack(head, &[]));
            }
            _ => self.move_cursor(id, head.stamp, Cause::Ttl),
        }
    }

    /// One entry, for an operator to look at. Ask again once the log has made progress, if told to wait.
    pub fn read_entry(&mut self, sequence: u64) -> Result<Entry, Blocked> {
        let unreadable = |reason: &str| LedgerError::Unreadable { segment: 0, entry: sequence, reason: reason.into() };
        if self.deleter.proposed_fence.is_some_and(|fence| sequence <= fence) {
            return Err(Blocked::Wait);
        } else if !(self.fence().sequence + 1..=self.end.stamp.sequence).contains(&sequence) {
            return Err(Blocked::Failed(unreadable("it is not in the topic")));
        }
        let outcome = match (self.tail.get(sequence), self.head_loads.looks.remove(&sequence)) {
            (Some(entry), _) => Ok(entry),
            (None, Some(Some(outcome))) => outcome,
            (None, earlier) => {
                self.head_loads.looks.insert(sequence, None);
                if earlier.is_none() {
                    let read = self
                        .read(sequence, sequence, 1, false)
                        .ok_or_else(|| Blocked::Failed(unreadable("no segment holds it")))?;
                    self.start(read, move |log, outcome| {
                        log.head_loads.looks.insert(sequence, Some(outcome.map(|mut entries| entries.swap_remove(0))));
                    });
                }
                return Err(Blocked::Wait);
            }
        };
        outcome
            .and_then(|entry| if entry.head.is_lost() { Err(unreadable("it is lost")) } else { Ok(entry) })
            .map_err(Blocked::Failed)
    }

    fn time_left(&self, id: CursorId, head: &Head) -> Option<Millis> {
        let ttl = self.rules.as_ref().ok().filter(|rules| !rules.is_paused())?.ttl()?;
        let cursor = &self.cursors.get(&id).filter(|tracked| tracked.is_subscription())?.cursor;
        let now = Some(self.context.clock.now()).filter(|now| !now.is_doubtful)?;
        Some(head.stamp.time.max(head.due).max(cursor.last_seek).saturating_add(ttl).saturating_sub(now.time))
    }

    /// Lets go of cached entries that every connected consumer has been sent.
    pub fn release_cached_through(&self, sequence: u64) {
        self.tail.release_through(sequence);
    }

    /// Reads `first..=last`, or as much as lies in one segment and fits `bytes_max`.
    pub(super) fn read(
        &self,
        first: u64,
        last: u64,
        bytes_max: usize,
        heads_only: bool,
    ) -> Option<impl Future<Output = Result<Vec<Entry>, LedgerError>> + use<>> {
        let record = self.segments.holding(first)?.clone();
        let (last, base) = (last.min(record.last.unwrap_or(self.end.stamp).sequence), record.before.sequence + 1);
        let (context, log) = (self.context.clone(), self.id);
        (first <= last).then_some(async move {
            let range = ReadRange { first: first - base, last: last - base, bytes_max: bytes_max as u32, heads_only };
            segment::read(&context.bookies, log, &record, range).await
        })
    }

    fn read_ahead(&mut self, id: CursorId, lane: Lane, first: u64) {
        let Some(ahead) =
            self.cursors.get(&id).map(|tracked| &tracked.lanes[lane as usize]).filter(|ahead| !ahead.is_reading)
        else {
            return;
        };
        let read_bytes =
            if ahead.next == first { ahead.read_bytes * 2 } else { 0 }.clamp(READ_BYTES_MIN, READ_BYTES_MAX);
        let share = self.context.memory().reads.clone();
        let (read_bytes, is_needed_now) =
            (read_bytes.min((share.free() / 8).max(SCARCE_READ_BYTES)), ahead.entries.is_empty());
        // A read gives at least one entry, whatever its size.
        let usual_bytes = self.end.stamp.bytes / self.end.stamp.sequence.max(1);
        let first_bytes = self.stamps.head(first).map_or(usual_bytes as usize, |head| head.bytes as usize);
        let Some(mut charge) = share.try_take(read_bytes.max(first_bytes)) else {
            if is_needed_now {
                self.wake_within(MEMORY_POLL);
            }
            return;
        };
        let last = self.tail.first().map_or(u64::MAX, |cached| cached - 1);
        let Some((read, tracked)) = self.read(first, last, read_bytes, false).zip(self.cursors.get_mut(&id)) else {
            return;
        };
        tracked.lanes[lane as usize].is_reading = true;
        let read = async {
            let outcome = read.await;
            if outcome.is_err() {
                tokio::time::sleep(RETRY_DELAY).await;
            }
            outcome
        };
        self.start(read, move |log, outcome| {
            let entries = outcome.unwrap_or_else(|error| {
                if first > log.fence().sequence && log.context.may_log() {
                    tracing::warn!(topic = %log.topic, %error, "a read failed, and is tried again");
                }
                Vec::new()
            });
            entries.iter().for_each(|entry| log.stamps.insert(entry.head));
            let Some(tracked) = log.cursors.get_mut(&id) else { return };
            let ahead = &mut tracked.lanes[lane as usize];
            ahead.is_reading = false;
            if ahead.next != first {
                ahead.clear();
            }
            if tracked.cursor.idle_since.is_none() {
                (ahead.read_bytes, ahead.next) = (read_bytes, first + entries.len() as u64);
                ahead.bytes += entries.iter().map(|entry| entry.body.len()).sum::<usize>();
                ahead.entries.extend(entries);
                charge.set(ahead.bytes + ahead.entries.len() * size_of::<Entry>());
                (ahead.charge, ahead.is_stale) = (Some(charge), false);
                log.head_loads.next_purge.get_or_insert_with(|| Instant::now() + PURGE_INTERVAL);
            }
        });
    }

    /// The head of a readable entry.
    pub fn head(&mut self, sequence: u64) -> Result<Head, Blocked> {
        self.stamps.head(sequence).copied().map_err(|need| self.load_heads(need))
    }

    pub(super) fn load_heads(&mut self, Need(first): Need) -> Blocked {
        if let Some((_, error)) = self.head_loads.failure.as_ref().filter(|(until, _)| Instant::now() < *until) {
            return Blocked::Failed(error.clone());
        }
        let Some(read) = self.read(first, first + PAGE_HEADS as u64 - 1, READ_BYTES_MAX, true) else {
            return Blocked::Failed(LedgerError::Unreadable {
                segment: 0,
                entry: first,
                reason: "no segment holds it".into(),
            });
        };
        if self.head_loads.in_flight.insert(first) {
            self.start(read, move |log, outcome| {
                log.head_loads.in_flight.remove(&first);
                match outcome {
                    Ok(entries) => entries.iter().for_each(|entry| log.stamps.insert(entry.head)),
                    Err(_) if first <= log.fence().sequence => {}
                    Err(error) => log.head_loads.failure = Some((Instant::now() + RETRY_DELAY, error)),
                }
                log.deleter.resume();
            });
        }
        Blocked::Wait
    }

    /// A consumer that has stalled must not sit on memory that others need.
    fn purge_read_ahead(&mut self, now: Instant) {
        let share = &self.context.memory().reads;
        let (is_scarce, mut holds_any) = (share.free() < share.limit() / 2, false);
        for ahead in self.cursors.values_mut().flat_map(|tracked| &mut tracked.lanes) {
            if std::mem::replace(&mut ahead.is_stale, true) && is_scarce {
                ahead.clear();
            }
            holds_any |= !ahead.entries.is_empty();
        }
        self.head_loads.next_purge = holds_any.then(|| now + PURGE_INTERVAL);
        if holds_any {
            self.wake_by(now + PURGE_INTERVAL);
        }
    }

    pub(super) fn drive_reads(&mut self, now: Instant) {
        if self.head_loads.next_purge.is_some_and(|at| self.has_come(at, now)) {
            self.purge_read_ahead(now);
        }
        if now >= self.head_loads.next_sweep {
            self.stamps.sweep();
            self.head_loads.looks.retain(|_, outcome| outcome.is_none());
            self.head_loads.next_sweep = now + SWEEP_INTERVAL;
        }
    }
}
