//! Moves a log's sealed segments to the offload store, and deletes them there. A segment's record says what the store
//! may hold before anything is written there, and what it must hold only after that has been read back.

mod change;
mod plan;

use std::collections::BTreeMap;
use std::task::Context;
use std::time::Duration;

use geminga_metadata::Error;
use geminga_wire::clock::Millis;
use geminga_wire::deletion::OFFLOAD_STORE;
use geminga_wire::units::SECOND;
use geminga_wire::{Position, Task};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use self::change::Change;
use self::plan::OffloadStep;
pub(crate) use self::plan::{OffloadInput, OffloadPlan};
use super::core::{Event, LogCore, Pending, SegmentWritten, Ticket, Wakeup, Watcher};
use super::read::Headers;
use super::retention::{OffloadActivity, Reclaimer};
use super::write::Writer;
use crate::Stamp;
use crate::gate::{Erase, Permit};
use crate::offload::OffloadError;
use crate::upload::SegmentObjects;

const RETRY_DELAY: Duration = Duration::from_secs(1);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(32);
/// The most between two looks, so that a change of the wall clock is noticed.
const LOOK_INTERVAL: Millis = 30 * SECOND;

/// Which segments an operator wants offloaded.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub enum OffloadOrder {
    /// Those before the one that holds this position.
    Before(Position),
    /// Those that have at least this many bytes behind them.
    Keeping(u64),
}

/// Uploads have a queue of their own, so that no erasure waits behind one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Queue {
    Uploads,
    Upkeep,
}

const QUEUES: [Queue; 2] = [Queue::Uploads, Queue::Upkeep];

#[derive(Default)]
pub(crate) struct Offloader {
    /// One for each queue.
    jobs: [Option<OffloadJob>; 2],
    look_at: Option<Instant>,
    /// It looks again once the log has more bytes than this.
    look_beyond: Option<u64>,
    next_due: Option<Millis>,
    /// By segment.
    failures: BTreeMap<u64, Failure>,
    /// What fails for one segment mostly fails for all, so the whole log rests after a failure.
    rests_until: Option<Instant>,
    failures_in_a_row: u32,
    operations: Pending<(Queue, Outcome)>,
}

struct Failure {
    error: OffloadError,
    step: OffloadStep,
    count: u32,
    retry_at: Instant,
}

struct OffloadJob {
    segment: u64,
    step: OffloadStep,
    /// It waits for the segment's record to be free.
    change: Option<Change>,
    _task: Option<Task>,
    _place: Option<OwnedSemaphorePermit>,
}

enum Outcome {
    Worked(Result<Change, OffloadError>),
    /// If the record announces an upload, that follows. A rewrite leaves out all through the stamp.
    Recorded {
        outcome: Box<Result<SegmentWritten, Error>>,
        then_write_after: Option<Stamp>,
    },
}

fn work_on(core: &LogCore, segment: u64) -> Option<SegmentObjects> {
    let record = core.segments().record_of(segment)?.clone();
    Some(SegmentObjects::new(core.context().clone(), core.id(), record, core.shared_floor()))
}

/// A deleted log's objects are erased although it is closing.
fn is_leaving(core: &LogCore) -> bool {
    core.is_closing() && !core.is_deleted()
}

impl Offloader {
    pub(crate) fn is_active(&self, core: &LogCore) -> bool {
        core.has_wakeup(Wakeup::Offloader) || self.jobs.iter().any(Option::is_some)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.operations.is_empty()
    }

    pub(crate) fn next_due(&self) -> Option<Millis> {
        self.next_due
    }

    pub(crate) fn error_of(&self, segment: u64) -> Option<&OffloadError> {
        self.failures.get(&segment).map(|failure| &failure.error)
    }

    pub(crate) fn activity(&self, core: &LogCore) -> OffloadActivity {
        let upkeep = self.jobs[Queue::Upkeep as usize].as_ref();
        OffloadActivity {
            segments: self.jobs.each_ref().map(|job| job.as_ref().map(|job| job.segment)),
            remains: upkeep.and_then(|job| job.change.as_ref()?.remains(core.segments().record_of(job.segment)?)),
        }
    }

    /// Returns a ticket for the order's record.
    pub(crate) fn take_order(core: &mut LogCore, order: OffloadOrder) -> Ticket {
        let end = core.end();
        let ends = core.segments().records().map(|record| (record, record.last.unwrap_or(end)));
        let covered = ends.take_while(|(record, last)| match order {
            OffloadOrder::Before(position) => record.id < position.segment,
            OffloadOrder::Keeping(bytes) => end.bytes - last.bytes >= bytes,
        });
        let through = covered.last().map_or(0, |(_, last)| last.sequence);
        core.notify(Event::OffloadOrdered);
        core.change_state(|state| {
            state.offload_through = state.offload_through.max(through);
            state.was_offload_ordered = true;
        })
    }

    pub(crate) fn drive(
        &mut self,
        permit: Permit<Erase>,
        core: &mut LogCore,
        writer: &mut Writer,
        input: OffloadInput<'_>,
        now: Instant,
    ) {
        QUEUES.into_iter().for_each(|queue| self.record_change(permit, core, input, queue));
        if is_leaving(core) {
            return;
        }
        let has_grown = self.look_beyond.is_some_and(|bytes| core.end().bytes > bytes);
        if core.take_wakeup(Wakeup::Offloader) || has_grown || self.look_at.is_some_and(|at| at <= now) {
            self.start_steps(permit, core, input, now);
            if core.segments().open().is_some_and(|open| open.record().before.sequence < core.state().offload_through) {
                writer.close_segment("offload");
            }
        }
        if let Some(at) = self.look_at {
            core.wake_by(at);
        }
    }

    fn start_steps(&mut self, permit: Permit<Erase>, core: &mut LogCore, input: OffloadInput<'_>, now: Instant) {
        let (time, mut chosen, mut next_due) = (core.now(), [None, None], None::<Millis>);
        let (plan, mut failures) = (OffloadPlan::new(core, input), std::mem::take(&mut self.failures));
        let (watched, fence) =
            (core.segments().watched_by(Watcher::Offloader, core.fence().sequence), core.fence().sequence);
        debug_assert!(core.segments().are_watched(Watcher::Offloader, fence, |it| plan.steps_of(it).next().is_some()));
        for segment in watched.clone() {
            let (id, mut steps) = (segment.record().id, plan.steps_of(segment).peekable());
            let failure = failures.remove(&id).filter(|_| steps.peek().is_some());
            let retry_at = failure.as_ref().map(|failure| failure.retry_at).max(self.rests_until);
            let rest = retry_at.map_or(Duration::ZERO, |at| at.saturating_duration_since(now));
            self.failures.extend(failure.map(|failure| (id, failure)));
            for (step, due) in steps.filter(|_| self.jobs.iter().flatten().all(|job| job.segment != id)) {
                let due = due.max(time + rest.as_nanos().div_ceil(1_000_000) as Millis);
                if due <= time {
                    let queue = if step == OffloadStep::Upload { Queue::Uploads } else { Queue::Upkeep };
                    chosen[queue as usize].get_or_insert((id, step));
                    break;
                }
                next_due = Some(next_due.map_or(due, |next| next.min(due)));
            }
        }
        self.look_beyond = plan.next_offload_size(watched.clone());
        let unsettled = watched.filter(|segment| !plan.is_settled(segment)).map(|segment| segment.record().id);
        core.set_watched(Watcher::Offloader, unsettled.collect());
        for queue in QUEUES {
            let Some((segment, step)) = chosen[queue as usize] else { continue };
            if self.jobs[queue as usize].is_none() && !self.start_job(permit, core, queue, segment, step) {
                next_due = next_due.into_iter().chain([time + LOOK_INTERVAL]).min();
            }
        }
        self.next_due = next_due;
        self.look_at = next_due.map(|due| now + Duration::from_millis((due - time).min(LOOK_INTERVAL)));
    }

    /// Returns false if too many logs wait to upload.
    fn start_job(
        &mut self,
        permit: Permit<Erase>,
        core: &LogCore,
        queue: Queue,
        segment: u64,
        step: OffloadStep,
    ) -> bool {
        let Some(work) = work_on(core, segment) else { return true };
        let place = (queue == Queue::Uploads).then(|| core.context().store().queue_up());
        if matches!(place, Some(None)) {
            return false;
        }
        self.jobs[queue as usize] =
            Some(OffloadJob { segment, step, change: None, _task: None, _place: place.flatten() });
        match step {
            OffloadStep::Prune => self.run(queue, async { Ok(Change::Pruned) }),
            OffloadStep::Tidy => self.run(queue, async move { work.tidy(permit).await.map(Change::Tidied) }),
            OffloadStep::Drop => {
                self.run(queue, async { Ok(if work.has_parts().await? { Change::Dropped } else { Change::Forgotten }) })
            }
            OffloadStep::Blank if !work.may_have_erased(core.latest_erasure()) => {
                self.run(queue, std::future::ready(Ok(Change::Blanked(core.latest_erasure(), Vec::new()))))
            }
            OffloadStep::Upload | OffloadStep::Rewrite | OffloadStep::Blank => {
                self.run(queue, async move { Ok(Change::Begin { upload: work.reserve_upload().await? }) })
            }
        }
        true
    }

    /// On a task of its own, since it copies and checks all that it reads.
    fn run(&mut self, queue: Queue, work: impl Future<Output = Result<Change, OffloadError>> + Send + 'static) {
        let Some(job) = &mut self.jobs[queue as usize] else { return };
        let (sender, outcome) = oneshot::channel();
        job._task = Some(Task::spawn(async move { drop(sender.send(work.await)) }));
        self.operations.start(async move {
            (queue, Outcome::Worked(outcome.await.unwrap_or_else(|error| Err(OffloadError::Failed(error.to_string())))))
        });
    }

    fn record_change(&mut self, permit: Permit<Erase>, core: &mut LogCore, input: OffloadInput<'_>, queue: Queue) {
        let Some(OffloadJob { segment: id, change: Some(change), .. }) = &self.jobs[queue as usize] else { return };
        let Some(segment) = core.segments().by_id(*id) else { return self.end_job(core, queue, None) };
        // The history hears of remains first, so that no crash leaves a confirmation without them.
        let remains = change.remains(segment.record());
        if remains.is_some_and(|(range, remains)| core.history().clone().note_remains(range, remains)) {
            if !core.is_writing_history() {
                core.notify(Event::ReclaimProgressed);
                core.wake_by(Instant::now());
            }
            return;
        }
        // A deletion that is being written does not count the store among its holders.
        let is_beginning = matches!(change, Change::Begin { .. });
        // A compaction that has begun reads the old parts.
        let is_early = input.is_compacting && matches!(change, Change::Blanked(_, parts) if !parts.is_empty());
        if is_early || segment.is_locked() || is_leaving(core) || (is_beginning && core.proposed_fence().is_some()) {
            return;
        }
        let change = self.jobs[queue as usize].as_mut().and_then(|job| job.change.take());
        let Some(record) = change.and_then(|change| change.apply(permit, core, input, segment)) else {
            return self.end_job(core, queue, None);
        };
        core.lock_segment(record.id);
        if is_beginning {
            core.anticipate_offload(record.id, record.offload.clone());
        }
        let (write, then_write_after) =
            (core.write_segment(record, core.guarded()), is_beginning.then_some(input.released));
        self.operations
            .start(async move { (queue, Outcome::Recorded { outcome: Box::new(write.await), then_write_after }) });
    }

    /// Takes in one operation that has finished.
    pub(crate) fn poll(
        &mut self,
        core: &mut LogCore,
        headers: &mut Headers,
        reclaimer: &mut Reclaimer,
        cx: &mut Context<'_>,
    ) -> bool {
        let Some((queue, outcome)) = self.operations.next_done(cx) else { return false };
        let Some(job) = &mut self.jobs[queue as usize] else { return true };
        match outcome {
            Outcome::Worked(Ok(change)) => job.change = Some(change),
            Outcome::Worked(Err(error)) => self.end_job(core, queue, Some(error)),
            Outcome::Recorded { outcome, then_write_after } => {
                let Some(written) = core.unless_failed(*outcome) else { return true };
                reclaimer.end_segment_write(core, headers, written);
                match then_write_after.and_then(|after| Some((after, work_on(core, job.segment)?))) {
                    Some((_, work)) if job.step == OffloadStep::Upload => {
                        self.run(queue, async { work.upload().await.map(Change::Uploaded) })
                    }
                    Some((_, work)) if job.step == OffloadStep::Blank => {
                        let number = core.latest_erasure();
                        self.run(queue, async move { Ok(Change::Blanked(number, work.blank(number).await?)) })
                    }
                    Some((after, work)) => {
                        self.run(queue, async move { work.rewrite(after).await.map(Change::Rewritten) })
                    }
                    None => {
                        reclaimer.note_confirmation(core, OFFLOAD_STORE);
                        self.end_job(core, queue, None);
                    }
                }
            }
        }
        true
    }

    fn end_job(&mut self, core: &mut LogCore, queue: Queue, error: Option<OffloadError>) {
        let Some(OffloadJob { segment, step, .. }) = self.jobs[queue as usize].take() else { return };
        core.notify(Event::OffloadStepEnded);
        let earlier = self.failures.remove(&segment);
        let Some(error) = error else {
            // Tidying up after a failed upload does not mean that the next will go better.
            match earlier.filter(|failure| step == OffloadStep::Tidy && failure.step != OffloadStep::Tidy) {
                Some(failure) => drop(self.failures.insert(segment, failure)),
                None => self.failures_in_a_row = 0,
            }
            return;
        };
        error.count();
        if core.context().may_log() {
            tracing::warn!(topic = %core.topic(), segment, %error, "offloading failed, and is tried again");
        }
        let count = earlier.map_or(0, |failure| failure.count);
        let retry_at = Instant::now() + RETRY_DELAY.saturating_mul(1 << count.min(16)).min(RETRY_DELAY_MAX);
        self.rests_until = Some(Instant::now() + RETRY_DELAY * (1 << self.failures_in_a_row));
        self.failures_in_a_row = (self.failures_in_a_row + 1).min(3);
        self.failures.insert(segment, Failure { error, step, count: count + 1, retry_at });
    }
}
