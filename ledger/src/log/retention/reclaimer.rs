//! Frees what lies behind the fence. The segments' records are the queue, so a crash loses none of the work.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Context;
use std::time::Duration;

use futures_util::future::join_all;
use geminga_bookie::{BookieError, Fence, SegmentKey};
use geminga_metadata::{Error, Revision};
use geminga_wire::clock::Millis;
use geminga_wire::deletion::OFFLOAD_STORE;
use geminga_wire::units::MIB;
use tokio::time::Instant;

use crate::Stamp;
use crate::gate::{Erase, Permit, Reclaim, Release};
use crate::history::Remains;
use crate::log::core::{Event, HistoryChange, LogCore, Pending, Reclaimed, Segment, SegmentWritten, Wakeup, Watcher};
use crate::log::read::Headers;
use crate::log::write::Writer;

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// A segment that the fence has entered is trimmed at most this often, unless that frees [`TRIM_BYTES`].
const TRIM_INTERVAL: Duration = Duration::from_secs(3);
const TRIM_BYTES: u64 = 16 * MIB;
/// An open segment that is wholly behind the fence is sealed, so that it can go, once it has been idle this long.
const IDLE_BEFORE_SEAL: Duration = Duration::from_secs(2);
/// The delete delay is rounded up by at most this share of it, which bounds the queue.
const DELAY_STEPS: u64 = 64;
const RECORDS_PER_WRITE: usize = 100;

#[derive(Default)]
pub(crate) struct Reclaimer {
    /// The fence as it stood one delete delay ago.
    released: Stamp,
    /// Later fences, each with the time of its release.
    delayed: VecDeque<(Millis, Stamp)>,
    holders: BTreeMap<String, Holder>,
    /// Confirmations that the history does not have yet.
    unrecorded: BTreeMap<String, (u64, Millis)>,
    look_at: Option<Instant>,
    operations: Pending<Outcome>,
}

#[derive(Default)]
struct Holder {
    is_busy: bool,
    retry_at: Option<Instant>,
    next_trim: Option<Instant>,
    error: Option<BookieError>,
}

enum Outcome {
    Answered { bookie: String, answers: Vec<Result<(u64, Reclaimed), BookieError>> },
    Recorded { change: Option<Box<HistoryChange>>, gone: Vec<u64>, outcome: Result<Revision, Error> },
}

/// What the reclaimer has to know of the offloader's work.
#[derive(Clone, Copy)]
pub(crate) struct OffloadActivity {
    /// Their records must stay.
    pub(crate) segments: [Option<u64>; 2],
    /// What the store has left of a range of entries, which the history has to hear of.
    pub(crate) remains: Option<((u64, u64), Remains)>,
}

/// Each holder's reclaimed mark.
pub(crate) fn reclaimed_marks(core: &LogCore) -> BTreeMap<&str, Stamp> {
    marks_in(core.segments().iter(), core.fence())
}

/// Of no other segment can a holder owe anything: those that the fence has entered, and the empty ones.
fn concerned(core: &LogCore) -> impl DoubleEndedIterator<Item = &Segment> {
    core.segments().watched_by(Watcher::Reclaimer, core.fence().sequence)
}

fn mark_of(core: &LogCore, holder: &str) -> Stamp {
    marks_in(concerned(core), core.fence()).get(holder).copied().unwrap_or(core.fence())
}

fn marks_in<'a>(segments: impl DoubleEndedIterator<Item = &'a Segment>, fence: Stamp) -> BTreeMap<&'a str, Stamp> {
    let mut marks = BTreeMap::new();
    for segment in segments.rev() {
        let (record, before) = (segment.record(), segment.record().before);
        for bookie in record.holders() {
            let mark = marks.entry(bookie).or_insert(fence);
            match segment.reclaimed_by(bookie) {
                Some(Reclaimed::Through(stamp)) => *mark = stamp,
                None if before.sequence < fence.sequence && record.last != Some(before) => *mark = before,
                Some(Reclaimed::Whole) | None => {}
            }
        }
        if let Some(offload) = record.offload.as_ref().filter(|_| record.is_in_store()) {
            let mark = marks.entry(OFFLOAD_STORE).or_insert(fence);
            *mark = mark.earlier(offload.erased);
        }
    }
    marks
}

/// A legal hold has stopped the erasure that would have told a holder of the fence.
fn must_tell_fence(core: &LogCore) -> bool {
    core.gate().is_held()
        && core.is_fence_untold()
        && marks_in(concerned(core), core.fence()).values().any(|mark| mark.sequence < core.fence().sequence)
}

impl Reclaimer {
    /// Takes up where the history says that the last owner stopped.
    pub(crate) fn resume(core: &mut LogCore) -> Self {
        let (mut reclaimer, deletions, fence) = (Self::default(), core.history().deletions.clone(), core.floor());
        deletions
            .iter()
            .for_each(|deletion| reclaimer.queue(core, deletion.last.stamp.earlier(fence), deletion.hidden_at));
        let latest = deletions.last().into_iter().flat_map(|latest| &latest.holders);
        let entered = core.segments().records().rfind(|record| record.before.sequence < fence.sequence).map(|it| it.id);
        if let Some(segment) = entered.and_then(|id| core.segment_mut(id)) {
            for holder in latest.filter(|holder| holder.reclaimed == fence.sequence) {
                segment.note_reclaimed(holder.bookie.clone(), Reclaimed::Through(fence));
            }
        }
        // One that left a segment's record just before a crash is never asked again.
        let holders = deletions.iter().flat_map(|deletion| &deletion.holders);
        let unconfirmed = holders.filter(|holder| holder.reclaimed < holder.owes).map(|holder| &holder.bookie);
        BTreeSet::from_iter(unconfirmed).into_iter().for_each(|holder| reclaimer.note_confirmation(core, holder));
        reclaimer
    }

    /// The last entry whose bytes may go.
    pub(crate) fn released(&self) -> Stamp {
        self.released
    }

    pub(crate) fn next_release(&self) -> Option<Millis> {
        self.delayed.front().map(|(due, _)| *due)
    }

    pub(crate) fn error_of(&self, bookie: &str) -> Option<&BookieError> {
        self.holders.get(bookie)?.error.as_ref()
    }

    pub(crate) fn is_stuck(&self) -> bool {
        self.holders.values().any(|holder| holder.error.is_some())
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.operations.is_empty()
    }

    /// `fence` is durable, and nothing behind it can be undone.
    pub(super) fn queue(&mut self, core: &mut LogCore, fence: Stamp, hidden_at: Millis) {
        if fence.sequence <= self.delayed.back().map_or(self.released, |(_, last)| *last).sequence {
            return;
        }
        // An owner whose clock ran ahead must not put the erasure off until that time comes.
        let (delay, hidden_at) = (core.context().config().delete_delay, hidden_at.min(core.now()));
        let due =
            if delay == 0 { 0 } else { hidden_at.saturating_add(delay).next_multiple_of((delay / DELAY_STEPS).max(1)) };
        match self.delayed.back_mut() {
            Some(last) if last.0 >= due => last.1 = fence,
            _ => self.delayed.push_back((due, fence)),
        }
        core.notify(Event::ReclaimProgressed);
    }

    /// What `bookie` has yet to do to `segment`.
    fn owed_by(&self, bookie: &str, segment: &Segment) -> Option<Reclaimed> {
        let (before, done) = (segment.record().before, segment.reclaimed_by(bookie));
        let wanted = match segment.record().last {
            // An empty segment holds nothing that was committed.
            Some(last) if last.sequence <= self.released.sequence.max(before.sequence) => Reclaimed::Whole,
            _ if before.sequence < self.released.sequence => Reclaimed::Through(self.released),
            _ => return None,
        };
        (done != Some(wanted) && done != Some(Reclaimed::Whole)).then_some(wanted)
    }

    /// Whether nobody holds anything of it any more.
    fn is_gone(&self, segment: &Segment, offload: OffloadActivity) -> bool {
        let record = segment.record();
        record.is_spent(self.released.sequence)
            && !segment.is_locked()
            && !record.is_in_store()
            && !offload.segments.contains(&Some(record.id))
            && record.holders().iter().all(|bookie| segment.reclaimed_by(bookie) == Some(Reclaimed::Whole))
    }

    /// Whether any holder has something to erase, or any confirmation is yet to be recorded.
    pub(crate) fn has_work(&self, core: &LogCore, offload: OffloadActivity) -> bool {
        let is_owed = |segment: &Segment| {
            !core.gate().is_held()
                && segment.record().holders().iter().any(|bookie| self.owed_by(bookie, segment).is_some())
        };
        !self.unrecorded.is_empty()
            || must_tell_fence(core)
            || concerned(core).any(|it| self.is_gone(it, offload) || is_owed(it))
    }

    pub(crate) fn drive(
        &mut self,
        permit: Permit<Erase>,
        core: &mut LogCore,
        writer: &mut Writer,
        offload: OffloadActivity,
        now: Instant,
    ) {
        if core.take_wakeup(Wakeup::Reclaimer) || self.look_at.is_some_and(|at| at <= now) {
            self.look_at = None;
            if let Some(permit) = core.gate().release() {
                self.release_delayed(permit, core, now);
            }
            let is_fenced = self.released.sequence <= core.floor().sequence;
            if core.ensure(is_fenced, "R2: no byte goes before its fence is durable").is_none() {
                return;
            }
            if self.released.sequence == core.end().sequence
                && let Some(since) = writer.idle_since()
                && self.has_come(Some(since + IDLE_BEFORE_SEAL), now)
            {
                writer.close_segment("all of it is deleted");
            }
            let empty = concerned(core).map(Segment::record).filter(|record| record.is_spent(0));
            core.set_watched(Watcher::Reclaimer, empty.map(|record| record.id).collect());
            debug_assert!(
                core.segments().are_watched(Watcher::Reclaimer, core.fence().sequence, |it| it.record().is_spent(0))
            );
            let mut owed = BTreeMap::<&str, Vec<_>>::new();
            for segment in concerned(core) {
                for bookie in segment.record().holders() {
                    if let Some(wanted) = self.owed_by(bookie, segment) {
                        owed.entry(bookie).or_default().push((segment.record().id, segment.record().before, wanted));
                    }
                }
            }
            if let Some(permit) = core.gate().reclaim(permit) {
                owed.into_iter().for_each(|(bookie, work)| self.ask_holder(permit, core, bookie, work, now));
            }
            self.record_reclaimed(core, offload);
        }
        if let Some(at) = self.look_at {
            core.wake_by(at);
        }
    }

    fn look_by(&mut self, at: Instant) {
        self.look_at = Some(self.look_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// Whether `at` has come. If not, it looks again then.
    fn has_come(&mut self, at: Option<Instant>, now: Instant) -> bool {
        at.filter(|at| *at > now).map(|at| self.look_by(at)).is_none()
    }

    fn release_delayed(&mut self, _: Permit<Release>, core: &mut LogCore, now: Instant) {
        let (wall, delay) = (core.context().clock().now(), core.context().config().delete_delay);
        // A clock that is put back must not put the erasure off either.
        let latest = wall.time.saturating_add(delay).saturating_add(delay / DELAY_STEPS);
        self.delayed.iter_mut().for_each(|(due, _)| *due = latest.min(*due));
        while let Some((due, fence)) = self.delayed.front().copied() {
            let due = if due == 0 { 0 } else { wall.counted_from(due.saturating_sub(delay)).saturating_add(delay) };
            if due > wall.time {
                return self.look_by(now + Duration::from_millis((due - wall.time).min(60_000)));
            } else if due > 0 && wall.is_doubtful {
                return self.look_by(now + RETRY_DELAY);
            }
            self.released = fence;
            self.delayed.pop_front();
            core.notify(Event::FenceReleased);
        }
    }

    fn ask_holder(
        &mut self,
        _: Permit<Reclaim>,
        core: &LogCore,
        bookie: &str,
        mut work: Vec<(u64, Stamp, Reclaimed)>,
        now: Instant,
    ) {
        let &mut Holder { is_busy, retry_at, next_trim, .. } = self.holders.entry(bookie.into()).or_default();
        if is_busy || !self.has_come(retry_at, now) {
            return;
        }
        let pending_bytes = self.released.bytes.saturating_sub(mark_of(core, bookie).bytes);
        work.retain(|(_, _, wanted)| {
            *wanted == Reclaimed::Whole || pending_bytes >= TRIM_BYTES || self.has_come(next_trim, now)
        });
        work.truncate(core.context().config().segments_per_round.max(1));
        if work.is_empty() {
            return;
        }
        let holder = self.holders.entry(bookie.into()).or_default();
        holder.is_busy = true;
        if work.iter().any(|(_, _, wanted)| *wanted != Reclaimed::Whole) {
            holder.next_trim = Some(now + TRIM_INTERVAL);
        }
        let (client, log) = (core.context().bookies().client(bookie), core.id());
        let is_gone = core.context().bookies().bookie_view().is_gone(bookie);
        let asked = join_all(work.into_iter().map(|(segment, before, wanted)| {
            let (client, key) = (client.clone(), SegmentKey { log, segment });
            async move {
                match wanted {
                    _ if is_gone => {}
                    Reclaimed::Whole => client?.delete(key).await?,
                    Reclaimed::Through(stamp) => {
                        client?.trim(key, Fence { first_live: stamp.sequence - before.sequence, stamp }).await?
                    }
                }
                Ok((segment, wanted))
            }
        }));
        let bookie = bookie.into();
        self.operations.start(async move { Outcome::Answered { bookie, answers: asked.await } });
    }

    fn take_answers(
        &mut self,
        core: &mut LogCore,
        bookie: String,
        answers: Vec<Result<(u64, Reclaimed), BookieError>>,
    ) {
        let holder = self.holders.entry(bookie.clone()).or_default();
        holder.is_busy = false;
        holder.error = answers.iter().find_map(|answer| answer.clone().err());
        holder.retry_at = holder.error.as_ref().map(|_| Instant::now() + RETRY_DELAY);
        let mut has_confirmed = false;
        for (segment, done) in answers.into_iter().flatten() {
            let held =
                core.segment_mut(segment).filter(|segment| segment.record().holders().contains(&bookie.as_str()));
            has_confirmed |= held.map(|segment| segment.note_reclaimed(bookie.clone(), done)).is_some();
        }
        if has_confirmed {
            self.note_confirmation(core, &bookie);
        }
        core.notify(Event::ReclaimProgressed);
    }

    /// Has the history say how far `holder` has come, which is all the way if it holds nothing any more.
    pub(crate) fn note_confirmation(&mut self, core: &LogCore, holder: &str) {
        let mark = mark_of(core, holder);
        self.unrecorded.insert(holder.into(), (mark.sequence, core.now()));
    }

    /// Takes in a record that repair or offloading has stored. Whoever has left it holds nothing of it.
    pub(crate) fn end_segment_write(&mut self, core: &mut LogCore, headers: &mut Headers, written: SegmentWritten) {
        let change = core.end_segment_write(written);
        change.former_holders.iter().for_each(|holder| self.note_confirmation(core, holder));
        if change.has_other_losses {
            headers.forget_all(core);
        }
    }

    /// Writes confirmations to the history. A segment's record goes only once all its holders have confirmed.
    fn record_reclaimed(&mut self, core: &mut LogCore, offload: OffloadActivity) {
        if core.is_writing_history() {
            return;
        }
        let gone = concerned(core).filter(|segment| self.is_gone(segment, offload));
        let gone: Vec<u64> = gone.map(|segment| segment.record().id).take(RECORDS_PER_WRITE).collect();
        let change = core.amend_history(|core, history| {
            for (bookie, (through, at)) in std::mem::take(&mut self.unrecorded) {
                history.confirm(&bookie, through, at, core.context().bookies().bookie_view().is_gone(&bookie));
            }
            offload.remains.into_iter().for_each(|(range, remains)| _ = history.note_remains(range, remains));
        });
        let tells_fence = must_tell_fence(core);
        if gone.is_empty() && change.is_none() && !tells_fence {
            return;
        }
        let txn = core.begin_history_write(change.as_ref());
        let txn = if tells_fence { core.tell_fence(txn) } else { txn };
        let write = core.settle(gone.iter().fold(txn, |txn, segment| txn.delete(core.segment_key(*segment))));
        self.operations
            .start(async move { Outcome::Recorded { change: change.map(Box::new), gone, outcome: write.await } });
    }

    /// Takes in one operation that has finished.
    pub(crate) fn poll(&mut self, core: &mut LogCore, cx: &mut Context<'_>) -> bool {
        match self.operations.next_done(cx) {
            None => return false,
            Some(Outcome::Answered { bookie, answers }) => self.take_answers(core, bookie, answers),
            Some(Outcome::Recorded { change, gone, outcome }) => {
                let Some(revision) = core.unless_failed(outcome) else { return true };
                core.end_history_write(change.map(|change| (*change, revision)));
                core.forget_segments(&gone);
                metrics::counter!("geminga_reclaimed_segments_total").increment(gone.len() as u64);
                if let Some(through) = gone.last().filter(|_| core.context().may_log()) {
                    let cause = core.history().deletions.last().map_or("empty", |latest| &latest.cause);
                    tracing::info!(topic = %core.topic(), segments = gone.len(), through, cause, "deleted segments");
                }
            }
        }
        true
    }
}
