//! Starts compactions, and puts their results in place.
//!
//! Each run makes a new view. A cursor holds what the current one does not cover, and the old view is deleted as a
//! topic is. Views are listed under their topic's log from before their first write, so a crash leaves none behind.

mod build;
mod discard;
mod view;
mod view_access;
mod view_counts;

use std::task::Context;
use std::time::Duration;

use geminga_metadata::Error;
use geminga_wire::Task;
use tokio::sync::oneshot;
use tokio::time::Instant;

use self::build::Build;
use self::discard::discard_unused_views;
pub(crate) use self::discard::discard_views;
pub(crate) use self::view::View;
pub use self::view::ViewReader;
pub use self::view_access::ViewAccess;
pub(crate) use self::view_counts::ViewOutcome;
use super::core::{LogCore, Pending, Ticket};
use super::cursors::{COMPACTION, Cursors};
use crate::LedgerError;

/// A threshold starts the next run no sooner than this many times as long as the last one took.
const REST_FACTOR: u32 = 4;
const REST_MIN: Duration = Duration::from_secs(1);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(30);

/// How the last compaction since the log was opened went.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum CompactionStatus {
    #[default]
    NotRun,
    Running,
    Done,
    Failed(String),
}

#[derive(Default)]
pub(crate) struct Compactor {
    /// The one in use. The log's state may already name its successor.
    view: Option<Box<View>>,
    status: CompactionStatus,
    /// The sequence number that the runs in progress are to reach.
    goal: u64,
    phase: Phase,
    rests_until: Option<Instant>,
    /// An operator has deleted something that the run in progress may have copied already.
    is_spoiled: bool,
    operations: Pending<Outcome>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    Building(#[expect(dead_code, reason = "it ends with the log")] Task),
    /// The view that takes over, if any, once the state that names it is stored.
    Switching(Option<Box<View>>),
    /// Other views are being handed over for deletion. None may be begun meanwhile.
    Tidying,
}

enum Outcome {
    Built { began: Instant, view: Result<Option<Box<View>>, String> },
    Tidied(Result<(), Error>),
}

pub(crate) fn threshold(core: &LogCore) -> Option<u64> {
    let rules = core.rules().filter(|_| core.is_live_topic())?;
    rules.applied().values.compaction_threshold_bytes.filter(|bytes| *bytes > 0)
}

fn is_over_threshold(core: &LogCore, cursors: &Cursors) -> bool {
    let waiting = cursors.compacted_through().map(|through| core.readable_end().bytes.saturating_sub(through.bytes));
    threshold(core).zip(waiting).is_some_and(|(threshold, waiting)| waiting >= threshold)
        && core.rules().is_some_and(|rules| !rules.is_paused())
}

impl Compactor {
    /// Opens the view, and tidies up after a run that did not end.
    pub(crate) async fn resume(
        core: &mut LogCore,
        cursors: &mut Cursors,
        lists_views: bool,
        accepts_loss: bool,
    ) -> Result<Self, LedgerError> {
        let (mut compactor, mut view) = (Self::default(), None);
        if let Some(record) = core.state().view {
            view = Some(View::open(core, record, accepts_loss).await?);
        }
        if lists_views || view.is_some() {
            compactor.switch_to(core, cursors, view);
        }
        Ok(compactor)
    }

    pub(crate) fn view(&self) -> Option<&View> {
        self.view.as_deref()
    }

    pub(crate) fn view_mut(&mut self) -> Option<&mut View> {
        self.view.as_deref_mut()
    }

    pub(crate) fn status(&self) -> &CompactionStatus {
        &self.status
    }

    pub(crate) fn is_building(&self) -> bool {
        matches!(self.phase, Phase::Building(_))
    }

    /// A finished view is about to take over.
    pub(crate) fn is_switching(&self) -> bool {
        matches!(self.phase, Phase::Switching(_))
    }

    /// Has the run in progress thrown away once it ends, and made again.
    pub(crate) fn spoil_run(&mut self) {
        self.is_spoiled = self.is_building();
    }

    /// Returns false if a compaction is running already.
    pub(crate) fn request(&mut self, core: &LogCore) -> bool {
        let was_idle = std::mem::replace(&mut self.status, CompactionStatus::Running) != CompactionStatus::Running;
        if was_idle {
            self.goal = core.readable_end().sequence;
        }
        was_idle
    }

    /// `None` while a compaction is running.
    pub(crate) fn end(&mut self, core: &mut LogCore, cursors: &mut Cursors) -> Option<Ticket> {
        matches!(self.phase, Phase::Idle).then(|| {
            cursors.compaction().into_iter().for_each(|id| cursors.delete(core, id));
            *self = Self { view: self.view.take(), phase: Phase::Switching(None), ..Self::default() };
            core.change_state(|state| state.view = None)
        })
    }

    pub(crate) fn has_work(&self, core: &LogCore, cursors: &Cursors) -> bool {
        !matches!(self.phase, Phase::Idle)
            || self.status == CompactionStatus::Running
            || is_over_threshold(core, cursors)
    }

    /// `is_trimming` says that an operator's order to delete from the log is being carried out.
    pub(crate) fn drive(&mut self, core: &mut LogCore, cursors: &mut Cursors, is_trimming: bool, now: Instant) {
        let (is_asked, stored) = (self.status == CompactionStatus::Running, core.state().view);
        if cursors.compaction().is_none()
            && (is_asked || threshold(core).is_some() || stored.is_some())
            && !core.is_deleted()
        {
            let horizon = stored.map(|record| record.horizon.stamp).filter(|it| it.sequence > core.fence().sequence);
            cursors.create_internal(core, COMPACTION, horizon.unwrap_or(core.fence()));
        }
        // A run would copy what is about to be hidden.
        let is_trimming = is_trimming || self.view().is_some_and(View::is_trimming);
        match self.phase {
            Phase::Switching(ref mut view) if core.is_state_saved() => {
                let view = view.take();
                self.switch_to(core, cursors, view);
            }
            Phase::Idle if core.is_closing() || is_trimming => {}
            Phase::Idle if is_asked => self.start_run(core, cursors),
            Phase::Idle if is_over_threshold(core, cursors) => {
                let is_rested = self.rests_until.is_none_or(|until| core.has_come(until, now));
                if is_rested && self.request(core) {
                    self.start_run(core, cursors);
                }
            }
            _ => {}
        }
    }

    fn start_run(&mut self, core: &LogCore, cursors: &Cursors) {
        let Some((through, rules)) = cursors.compacted_through().zip(core.rules()) else { return };
        if through.sequence >= self.goal {
            self.status = CompactionStatus::Done;
            return;
        }
        let build = Build::plan(core, rules, self.view(), through.sequence);
        // On a task of its own, since it decompresses all that it reads.
        let ((sender, built), began) = (oneshot::channel(), Instant::now());
        self.phase = Phase::Building(Task::spawn(async move { drop(sender.send(build.run().await)) }));
        self.operations.start(async move {
            let built = built.await.map_err(|error| error.to_string());
            Outcome::Built { began, view: built.and_then(|built| built.map_err(|error| error.to_string())) }
        });
    }

    /// Takes in one operation that has finished.
    pub(crate) fn poll(&mut self, core: &mut LogCore, cx: &mut Context<'_>) -> bool {
        match self.operations.next_done(cx) {
            None => return false,
            Some(Outcome::Built { began, view }) => self.end_run(core, began, view),
            Some(Outcome::Tidied(outcome)) => {
                core.unless_failed(outcome).into_iter().for_each(|()| self.phase = Phase::Idle)
            }
        }
        true
    }

    fn end_run(&mut self, core: &mut LogCore, began: Instant, view: Result<Option<Box<View>>, String>) {
        self.rests_until = Some(Instant::now() + (began.elapsed() * REST_FACTOR).max(REST_MIN));
        let is_spoiled = std::mem::take(&mut self.is_spoiled);
        match view {
            _ if is_spoiled => self.tidy(core),
            Ok(Some(view)) => {
                core.name_view(view.record(), view.log().core());
                self.phase = Phase::Switching(Some(view));
            }
            Ok(None) => self.tidy(core),
            Err(reason) => {
                tracing::warn!(topic = %core.topic(), reason, "a compaction failed");
                self.status = CompactionStatus::Failed(reason);
                self.rests_until = Some(Instant::now() + REST_AFTER_FAILURE);
                self.tidy(core);
            }
        }
    }

    fn switch_to(&mut self, core: &mut LogCore, cursors: &mut Cursors, view: Option<Box<View>>) {
        self.view = view;
        self.follow_rules(core);
        self.view.iter_mut().for_each(|view| view.log_mut().follow_erasures());
        let is_ahead =
            |horizon: &crate::Stamp| cursors.compacted_through().is_some_and(|it| it.sequence < horizon.sequence);
        let horizon = self.view().map(|view| view.record().horizon.stamp).filter(is_ahead);
        if let Some((id, horizon)) = cursors.compaction().zip(horizon) {
            cursors.change(core, id, |cursor| cursor.ack_through(horizon));
            metrics::counter!("geminga_compactions_total").increment(1);
        }
        self.tidy(core);
    }

    fn tidy(&mut self, core: &LogCore) {
        let (permit, metadata) = (core.gate().discard(), core.context().metadata().clone());
        let (guard, log) = (core.guarded(), core.id());
        self.phase = Phase::Tidying;
        self.operations
            .start(async move { Outcome::Tidied(discard_unused_views(permit, &metadata, guard, log).await) });
    }

    pub(crate) fn follow_rules(&mut self, core: &LogCore) {
        self.view.iter_mut().for_each(|view| view.log_mut().set_rules(core.rules_for_view()));
    }
}
