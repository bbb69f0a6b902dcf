//! Repairs a log's sealed segments, one at a time, and takes in requests for that.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Context;
use std::time::Duration;

use geminga_bookie::records::{Move, RepairRequest, SegmentRecord};
use geminga_metadata::{Error, Txn};
use tokio::time::Instant;

use super::core::{LogCore, Pending, Segment, SegmentWritten, Wakeup, Watcher};
use super::read::Headers;
use super::retention::Reclaimer;
use super::write::Writer;
use crate::repair::{RepairError, RepairJob, RepairPlan, RepairTask, next_repair};

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// An idle topic does not stay open for this long a wait. The audit calls it again.
const RETRY_DELAY_MAX: Duration = Duration::from_secs(32);
const FAILURES_BEFORE_REPLACING: u32 = 3;

#[derive(Default)]
pub(crate) struct Repairer {
    has_job: bool,
    /// By segment: how often in a row it has failed, and when to try again.
    failures: BTreeMap<u64, (u32, Instant)>,
    look_at: Option<Instant>,
    operations: Pending<Outcome>,
}

enum Outcome {
    Repaired { segment: u64, had_task: bool, outcome: Result<SegmentRecord, RepairError> },
    Recorded { ends_job: bool, outcome: Result<SegmentWritten, Error> },
    RequestDropped,
}

/// Only sealed segments are repaired.
fn close_if_short_of_copies(core: &LogCore, writer: &mut Writer) {
    let Some(open) = core.segments().open() else { return };
    let record = SegmentRecord { lagging: writer.failed_bookies(), ..open.record().clone() };
    if next_repair(&record, &core.context().bookies().bookie_view(), false).is_some() {
        writer.close_segment("repair");
    }
}

impl Repairer {
    pub(crate) fn has_work(&self, core: &LogCore) -> bool {
        let is_retry_near = self.look_at.is_some_and(|at| at < Instant::now() + RETRY_DELAY_MAX / 2);
        self.has_job
            || core.has_wakeup(Wakeup::Repairer)
            || is_retry_near
            || core.segments().watched_by(Watcher::Repairer, 0).any(Segment::has_stragglers)
    }

    /// What has failed may succeed with the bookies that there are now.
    pub(crate) fn retry_soon(&mut self, now: Instant) {
        self.failures.values_mut().for_each(|(_, retry_at)| *retry_at = (*retry_at).min(now + RETRY_DELAY));
    }

    pub(crate) fn drive(&mut self, core: &mut LogCore, writer: &mut Writer, now: Instant) {
        if self.has_job || core.is_deleted() {
            return;
        }
        if core.take_wakeup(Wakeup::Repairer) || self.look_at.is_some_and(|at| at <= now) {
            self.look_at = None;
            close_if_short_of_copies(core, writer);
            self.choose(core, now).into_iter().for_each(|(record, plan)| self.start(core, record, plan, now));
        }
        if let Some(at) = self.look_at {
            core.wake_by(at);
        }
    }

    fn choose(&mut self, core: &mut LogCore, now: Instant) -> Option<(SegmentRecord, RepairPlan)> {
        let (bookie_view, fence) = (core.context().bookies().bookie_view(), core.floor().sequence);
        let (mut failures, mut chosen) = (std::mem::take(&mut self.failures), None);
        let (watched, mut unsettled) = (core.segments().watched_by(Watcher::Repairer, 0), BTreeSet::new());
        for segment in watched.filter(|it| it.record().last.is_some()) {
            unsettled.extend(segment.has_stragglers().then_some(segment.record().id));
            if segment.record().is_spent(fence) {
                continue;
            }
            let (record, failure) = (segment.record(), failures.remove(&segment.record().id));
            let mending_fails = failure.is_some_and(|(count, _)| count >= FAILURES_BEFORE_REPLACING);
            let plan = if segment.is_locked() || segment.has_stragglers() {
                None
            } else if !segment.caught_up().is_empty() {
                let mut outcome = record.clone();
                outcome.lagging.retain(|bookie| !segment.caught_up().contains(bookie));
                Some(RepairPlan { task: RepairTask::None, outcome })
            } else {
                next_repair(record, &bookie_view, mending_fails)
            };
            let Some(plan) = plan else { continue };
            unsettled.insert(record.id);
            self.failures.extend(failure.map(|failure| (record.id, failure)));
            match failure.map(|(_, retry_at)| retry_at).filter(|retry_at| *retry_at > now) {
                Some(at) => self.look_at = Some(self.look_at.map_or(at, |earlier| earlier.min(at))),
                // The newest first: the oldest may be deleted before its turn comes.
                None => chosen = Some((record.clone(), plan)),
            }
        }
        core.set_watched(Watcher::Repairer, unsettled);
        chosen
    }

    fn start(&mut self, core: &mut LogCore, record: SegmentRecord, plan: RepairPlan, now: Instant) {
        let (place, segment, had_task) =
            (core.context().throttle().queue_up(), record.id, plan.task != RepairTask::None);
        if place.is_none() && had_task {
            self.look_at = Some(now + RETRY_DELAY_MAX);
            return;
        }
        core.lock_segment(segment);
        self.has_job = true;
        let is_paused = core.rules().is_some_and(|rules| rules.is_paused());
        let job = RepairJob::new(core.context().clone(), core.id(), record, core.shared_floor(), is_paused);
        self.operations.start(async move {
            let _place = place;
            Outcome::Repaired { segment, had_task, outcome: job.run(plan).await }
        });
    }

    fn record(&mut self, core: &mut LogCore, record: SegmentRecord, txn: Txn, ends_job: bool) {
        let write = core.write_segment(record, txn);
        self.operations.start(async move { Outcome::Recorded { ends_job, outcome: write.await } });
    }

    /// Takes in one operation that has finished.
    pub(crate) fn poll(
        &mut self,
        core: &mut LogCore,
        headers: &mut Headers,
        reclaimer: &mut Reclaimer,
        cx: &mut Context<'_>,
    ) -> bool {
        match self.operations.next_done(cx) {
            None => return false,
            Some(Outcome::Repaired { segment, had_task, outcome: Ok(record) }) => {
                if had_task {
                    self.failures.remove(&segment);
                }
                self.record(core, record, core.guarded(), true);
            }
            Some(Outcome::Repaired { segment, outcome: Err(error), .. }) => self.put_off(core, segment, &error),
            Some(Outcome::Recorded { ends_job, outcome }) => {
                if let Some(written) = core.unless_failed(outcome) {
                    reclaimer.end_segment_write(core, headers, written);
                    self.has_job &= !ends_job;
                }
            }
            Some(Outcome::RequestDropped) => {}
        }
        true
    }

    fn put_off(&mut self, core: &mut LogCore, segment: u64, error: &RepairError) {
        core.unlock_segment(segment);
        self.has_job = false;
        let count = self.failures.get(&segment).map_or(0, |(count, _)| *count) + 1;
        let delay = RETRY_DELAY.saturating_mul(1 << (count - 1).min(16)).min(RETRY_DELAY_MAX);
        self.failures.insert(segment, (count, Instant::now() + delay));
        if !matches!(error, RepairError::Overtaken) && core.context().may_log() {
            tracing::warn!(topic = %core.topic(), segment, %error, "a repair failed, and is tried again");
        }
    }

    /// Moves a request from its queue into the segment's record. One that has to wait stays there, to be offered again.
    pub(crate) fn take_request(&mut self, core: &mut LogCore, writer: &mut Writer, request: &RepairRequest) {
        let (done, fence) = (core.guarded().delete(request.key()), core.floor().sequence);
        let concerns =
            |record: &SegmentRecord| !record.is_spent(fence) && record.members().contains(&request.bookie.as_str());
        let Some(segment) = core.segments().by_id(request.segment).filter(|segment| concerns(segment.record())) else {
            // It may be of a segment whose record is being written.
            if !writer.is_rolling() {
                let metadata = core.context().metadata().clone();
                self.operations.start(async move {
                    let _ = metadata.commit(done).await;
                    Outcome::RequestDropped
                });
            }
            return;
        };
        let mut record = segment.record().clone();
        match &request.move_to {
            _ if record.last.is_none() => return writer.close_segment("repair"),
            _ if segment.is_locked() => return,
            Some(_) if record.moving.is_some() => return,
            Some(to) => record.moving = Some(Move { from: request.bookie.clone(), to: to.clone() }),
            None if record.damaged.contains(&request.bookie) => {}
            None => record.damaged.push(request.bookie.clone()),
        }
        core.lock_segment(record.id);
        self.record(core, record, done, false);
    }
}
