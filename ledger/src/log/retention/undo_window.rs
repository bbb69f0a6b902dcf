//! Gives hidden entries up once their undo window has ended, or their tenant's cap has come, by raising the floor.

use crate::model::lead::Lead;
use std::task::Context;
use std::time::Duration;

use geminga_metadata::{Error, Revision};
use geminga_wire::clock::Millis;
use geminga_wire::deletion::Cause;
use tokio::time::Instant;

use super::Reclaimer;
use crate::log::Scan;
use crate::log::core::{HistoryChange, LogCore, LogKind, Pending};
use crate::model::undo::UndoStep;
use crate::policy::Rules;
use crate::records::Mark;
use crate::{LedgerError, Stamp};

/// The least time between two searches, and before a write that was turned down is tried again.
const REST: Duration = Duration::from_secs(1);
/// The most between two looks, so that a change of the wall clock is noticed.
const LOOK_INTERVAL: Millis = 30_000;

#[derive(Default)]
pub(crate) struct UndoWindow {
    /// What the last search found: the last entry that was over the cap, and the stamp after it.
    found: Option<(Mark, Stamp)>,
    next_due: Option<Millis>,
    rests_until: Option<Instant>,
    operation: Pending<Outcome>,
}

enum Outcome {
    Searched(Result<(Mark, Stamp), LedgerError>),
    Written(Box<HistoryChange>, Millis, Result<Option<Revision>, Error>),
}

fn end_of_window(core: &LogCore, rules: &Rules, step: &UndoStep) -> Millis {
    // Only what was hidden in a view before it was replaced can be restored.
    let is_whole_log = core.history().deletions.last().is_some_and(|latest| {
        latest.cause == Cause::TopicDeleted.as_str() && step.through.stamp.sequence > latest.before.sequence
    });
    match rules.undo_window() {
        _ if core.is_deleted() && (core.kind() == LogKind::Topic || is_whole_log) => 0,
        0 => 0,
        window => core.clock().counted_from(step.hidden_at.min(core.now())).saturating_add(window),
    }
}

/// Whether the tenant's cap takes an entry.
pub(crate) fn over_cap(core: &LogCore, rules: &Rules) -> impl Fn(&Stamp) -> bool + use<> {
    let (cap, now, end) = (rules.tenant_cap(), core.clock(), core.end());
    let (time, size) =
        (cap.and_then(|cap| cap.time_ms).filter(|_| !now.is_doubtful), cap.and_then(|cap| cap.size_bytes));
    move |stamp| {
        time.is_some_and(|time| now.appended_at(stamp).saturating_add(time) <= now.time)
            || size.is_some_and(|size| end.bytes.saturating_sub(stamp.bytes) >= size)
    }
}

fn last_due(core: &LogCore, rules: &Rules) -> Option<UndoStep> {
    let (now, is_over) = (core.clock(), over_cap(core, rules));
    let has_ended = |end: Millis| end == 0 || (end <= now.time && !now.is_doubtful);
    let is_due = |step: &&UndoStep| has_ended(end_of_window(core, rules, step)) || is_over(&step.through.stamp);
    core.undo_steps().iter().take_while(is_due).last().copied()
}

/// How far the floor would rise under `rules`. A step that a cap may have entered counts whole.
pub(crate) fn overdue_under(core: &LogCore, rules: &Rules) -> Stamp {
    let due = last_due(core, rules).map_or(core.floor(), |step| step.through.stamp);
    let is_new_cap = rules.tenant_cap() != core.rules().and_then(Rules::tenant_cap) || core.gate().is_held();
    let next = core.undo_steps().iter().map(|step| step.through.stamp).find(|next| next.sequence > due.sequence);
    next.filter(|_| is_new_cap && over_cap(core, rules)(&Stamp { time: due.time.max(core.epoch().created_at), ..due }))
        .unwrap_or(due)
}

impl UndoWindow {
    pub(crate) fn next_due(&self) -> Option<Millis> {
        self.next_due
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.operation.is_empty()
    }

    /// When the oldest hidden entry is given up, by its window alone.
    pub(crate) fn first_end(core: &LogCore) -> Option<Millis> {
        Some(end_of_window(core, core.rules()?, core.undo_steps().first()?))
    }

    pub(crate) fn drive(&mut self, core: &mut LogCore, now: Instant) {
        self.next_due = None;
        let Some(first) = core.undo_steps().first().copied() else { return };
        let Some((rules, permit)) = core.rules().zip(core.gate().release()) else { return };
        let (floor, time) = (core.floor().sequence, core.now());
        self.found.take_if(|(_, next)| next.sequence <= floor);
        let by_cap = self.found.map(|(through, _)| through).filter(|through| through.stamp.sequence > floor);
        let by_cap = by_cap.filter(|through| over_cap(core, rules)(&through.stamp));
        let due = last_due(core, rules).or(by_cap.map(|through| UndoStep { through, ..first }));
        let is_unsearched =
            rules.tenant_cap().is_some() && self.found.is_none_or(|(_, next)| over_cap(core, rules)(&next));
        let is_ahead = Lead::is_future(first.hidden_at, time) && !core.clock().is_doubtful;
        if due.is_none() && !is_unsearched && !is_ahead {
            let cap = rules.tenant_cap().and_then(|cap| cap.time_ms).zip(self.found);
            let capped_at = cap.map(|(cap, (_, next))| core.clock().appended_at(&next).saturating_add(cap));
            let at = end_of_window(core, rules, &first).min(capped_at.unwrap_or(Millis::MAX));
            // A time that has passed waits for the clock to be trusted.
            let at = if at > time { at } else { time + LOOK_INTERVAL };
            self.next_due = Some(at);
            return core.wake_by(now + Duration::from_millis((at - time).min(LOOK_INTERVAL)));
        }
        self.next_due = Some(time);
        let is_over = over_cap(core, rules);
        let is_rested = self.rests_until.is_none_or(|until| core.has_come(until, now));
        if !self.is_idle() || !is_rested || core.is_writing_history() {
            return;
        }
        let change = due.map(|step| (core.raise_floor(permit, step.through), step.hidden_at));
        if let Some((change, hidden_at)) = change.or_else(|| is_ahead.then(|| (core.date_back_deletions(), time))) {
            let txn = core.begin_history_write(Some(&change));
            let write = core.settle_under_rules(txn);
            self.operation.start(async move { Outcome::Written(Box::new(change), hidden_at, write.await) });
        } else {
            let (scan, context, floor) = (Scan::of_hidden(core), core.context().clone(), core.floor_mark());
            self.operation.start(async move { Outcome::Searched(scan.last_where(&context, floor, is_over).await) });
        }
    }

    pub(crate) fn poll(&mut self, core: &mut LogCore, reclaimer: &mut Reclaimer, cx: &mut Context<'_>) -> bool {
        match self.operation.next_done(cx) {
            None => return false,
            Some(Outcome::Searched(found)) => {
                self.found = found.ok();
                self.rests_until = Some(Instant::now() + REST);
            }
            Some(Outcome::Written(change, hidden_at, outcome)) => {
                let Some(revision) = core.unless_failed(outcome) else { return true };
                core.end_history_write(revision.map(|revision| (*change, revision)));
                self.rests_until = revision.is_none().then(|| Instant::now() + REST);
                reclaimer.queue(core, core.floor(), hidden_at);
            }
        }
        true
    }
}
