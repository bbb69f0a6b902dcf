//! A round of the deleter: move cursors, make them durable, then raise the fence. Reclaiming comes after, on its own.

use std::task::Context;
use std::time::Duration;

use geminga_metadata::{Error, Revision, Txn};
use geminga_wire::admin::AuditRecord;
use geminga_wire::clock::Millis;
use geminga_wire::deletion::Cause;
use tokio::time::Instant;

use super::{Planner, Reclaimer};
use crate::audit::{self, HourlyTotal};
use crate::gate::{MoveFence, Permit};
use crate::lifecycle::Decision;
use crate::log::core::{CursorId, Event, HistoryChange, LogCore, LogKind, Pending, Wakeup};
use crate::log::cursors::Cursors;
use crate::log::read::{Headers, Reader};
use crate::log::write::Writer;
use crate::records::Mark;
use crate::{Amount, Blocked, Stamp};

/// The least time between a busy topic's rounds, which bounds its metadata writes.
const ROUND_INTERVAL: Duration = Duration::from_millis(400);
/// After a round that had nothing to write, what comes due waits no longer than this.
const IDLE_ROUND_INTERVAL: Duration = Duration::from_millis(50);
/// The most, so that a change of the wall clock is noticed.
const LOOK_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct Deleter {
    /// The last round stopped for a header, or for cursors to become durable, and goes on as soon as it can.
    awaits_headers: bool,
    awaits_writes: bool,
    earliest_round: Instant,
    /// When time alone calls for a round.
    look_at: Option<Instant>,
    next_due: Option<Millis>,
    is_inactive: bool,
    order: Option<(Stamp, Cause)>,
    ordered_by: Option<String>,
    /// The fence is to pass undecided entries, up to here.
    overtakes: Option<(u64, Cause)>,
    /// It gives no revision if a policy has changed meanwhile.
    fence_write: Pending<(FenceWrite, Result<Option<Revision>, Error>)>,
    hourly: Vec<HourlyTotal>,
}

struct FenceWrite {
    change: HistoryChange,
    cause: Cause,
    total: Option<HourlyTotal>,
}

/// A round that is due, and that the gate allows.
#[derive(Clone, Copy)]
pub(crate) struct Round {
    permit: Permit<MoveFence>,
    /// Else it only finishes the last round: a busy topic must not write as fast as metadata answers.
    is_full: bool,
    now: Instant,
}

fn is_outdated(core: &LogCore) -> bool {
    core.has_wakeup(Wakeup::Round) || core.has_wakeup(Wakeup::RoundNow)
}

impl Deleter {
    pub(crate) fn new() -> Self {
        Self {
            awaits_headers: false,
            awaits_writes: false,
            earliest_round: Instant::now(),
            look_at: None,
            next_due: None,
            is_inactive: false,
            order: None,
            ordered_by: None,
            overtakes: None,
            fence_write: Pending::default(),
            hourly: Vec::new(),
        }
    }

    pub(crate) fn planner<'a>(
        &self,
        core: &'a LogCore,
        cursors: &'a Cursors,
        headers: &'a mut Headers,
        writer: &Writer,
    ) -> Planner<'a> {
        Planner::new(core, cursors, headers, writer, self.order)
    }

    /// An order to delete through a stamp, whatever holds it, that has not been carried out yet.
    pub(crate) fn order(&self) -> Option<(Stamp, Cause)> {
        self.order
    }

    pub(crate) fn take_order(&mut self, core: &mut LogCore, through: Stamp, cause: Cause, role: Option<String>) {
        core.run_round_now();
        if self.order.map_or(core.fence(), |(ordered, _)| ordered).sequence < through.sequence {
            self.order = Some((through, cause));
            self.ordered_by = role;
        }
    }

    pub(crate) fn take_overtaken(&mut self) -> Option<(u64, Cause)> {
        self.overtakes.take()
    }

    /// When time alone next changes the last decision.
    pub(crate) fn next_due(&self) -> Option<Millis> {
        self.next_due
    }

    /// Whether the policy for inactive topics wants this one deleted.
    pub(crate) fn is_inactive(&self, core: &LogCore) -> bool {
        self.is_inactive && !is_outdated(core)
    }

    /// Its last decision still stands, and has been carried out.
    pub(crate) fn is_settled(&self, core: &LogCore) -> bool {
        !(is_outdated(core) || self.awaits_headers || self.awaits_writes || core.is_writing_history())
    }

    pub(crate) fn due_round(&mut self, permit: Permit<MoveFence>, core: &mut LogCore, now: Instant) -> Option<Round> {
        self.is_inactive = self.is_inactive(core);
        let is_resumed = core.take_wakeup(Wakeup::RoundAfterHeaders) && self.awaits_headers;
        let is_follow_up = core.take_wakeup(Wakeup::RoundAfterWrite) && self.awaits_writes;
        let is_wanted = self.look_at.is_some_and(|at| core.has_come(at, now))
            || (core.has_wakeup(Wakeup::Round) && core.has_come(self.earliest_round, now));
        let is_full = core.take_wakeup(Wakeup::RoundNow) || is_resumed || is_wanted;
        (is_full || is_follow_up).then_some(Round { permit, is_full, now })
    }

    pub(crate) fn run(
        &mut self,
        round: Round,
        core: &mut LogCore,
        cursors: &mut Cursors,
        headers: &mut Headers,
        writer: &Writer,
    ) {
        self.is_inactive = self.is_inactive(core);
        if core.gate().is_held() && !core.is_deleted() {
            self.order = None;
        }
        let decided = self.planner(core, cursors, headers, writer).decide();
        self.awaits_writes = false;
        self.awaits_headers = matches!(decided, Err(Blocked::Wait));
        if round.is_full {
            self.earliest_round = round.now + ROUND_INTERVAL;
        }
        match decided {
            Ok((subscriptions, decision)) => {
                if round.is_full {
                    move_cursors(core, cursors, &subscriptions, &decision);
                    let through = Some(decision.candidate.sequence).filter(|it| *it > core.readable_end().sequence);
                    self.overtakes = through.zip(decision.cause);
                    // The decision has taken those moves into account.
                    core.take_wakeup(Wakeup::Round);
                    self.is_inactive = decision.is_inactive;
                    self.schedule(core, &decision, round.now);
                }
                self.raise_fence(round.permit, core, cursors, &decision);
            }
            Err(Blocked::Wait) => {
                core.take_wakeup(Wakeup::Round);
                self.look_at = None;
            }
            Err(Blocked::Failed(error)) => {
                if core.context().may_log() {
                    tracing::warn!(topic = %core.topic(), %error, "the deleter cannot decide, so it keeps everything");
                }
                core.notify(Event::RetentionInputChanged);
                self.earliest_round = round.now + 4 * ROUND_INTERVAL;
                self.look_at = None;
            }
        }
        if core.has_wakeup(Wakeup::Round) {
            core.wake_by(self.earliest_round);
        }
    }

    fn schedule(&mut self, core: &mut LogCore, decision: &Decision, now: Instant) {
        let is_idle = decision.moves.is_empty() && decision.candidate.sequence <= core.fence().sequence;
        let soonest = if is_idle { IDLE_ROUND_INTERVAL } else { ROUND_INTERVAL };
        let wait = |due: Millis| Duration::from_millis(due.saturating_sub(core.now())).clamp(soonest, LOOK_INTERVAL);
        (self.next_due, self.look_at) = (decision.next_due, decision.next_due.map(|due| now + wait(due)));
        if let Some(at) = self.look_at {
            core.wake_by(at);
        }
    }

    fn raise_fence(&mut self, permit: Permit<MoveFence>, core: &mut LogCore, cursors: &Cursors, decision: &Decision) {
        let (safe, is_busy) = (decision.safe, core.is_writing_history());
        let is_rise = safe.sequence > core.fence().sequence;
        self.awaits_writes = safe.sequence < decision.candidate.sequence || (is_busy && is_rise);
        let place = core.segments().position_of(safe.sequence).filter(|_| is_rise && !is_busy);
        let Some((cause, place)) = decision.cause.zip(place) else { return };
        let role = match cause {
            Cause::Trim | Cause::TopicDeleted => self.ordered_by.clone(),
            _ => core.rules().and_then(|rules| rules.author_of(cause)),
        };
        let spares_cursors = cursors.durable_floor().is_none_or(|floor| safe.sequence <= floor.sequence);
        let change = core
            .ensure(spares_cursors, "R6: the fence passes no stored cursor")
            .and_then(|()| core.ensure(safe.sequence <= core.end().sequence, "R1: the fence is a committed entry"))
            .and_then(|()| core.raise_fence(permit, Mark { stamp: safe, place: place.into() }, cause, role.clone()));
        let Some(change) = change else { return };
        let txn = core.begin_history_write(Some(&change));
        let (txn, total) = self.audit(txn, core, safe, cause, role);
        let write = core.settle_under_rules(txn);
        self.fence_write.start(async move { (FenceWrite { change, cause, total }, write.await) });
    }

    /// Adds the move of the fence to `txn`. An operator's is a record by itself, and a policy's are merged.
    fn audit(
        &self,
        txn: Txn,
        core: &LogCore,
        to: Stamp,
        cause: Cause,
        role: Option<String>,
    ) -> (Txn, Option<HourlyTotal>) {
        // A view that has been replaced takes nothing from its topic, nor a draft from any.
        let is_needless = core.epoch().is_draft || (core.kind() == LogKind::View && core.is_deleted());
        let Some(rules) = core.rules().filter(|rules| rules.has_format_2() && !is_needless) else { return (txn, None) };
        let Amount { messages, bytes, .. } = Amount::between(&core.fence(), &to);
        let record = AuditRecord {
            time: core.now(),
            action: "messages_deleted".into(),
            scope: core.topic().path().into(),
            role,
            detail: format!("{cause}{}", if core.kind() == LogKind::View { ", from the compacted view" } else { "" }),
            messages,
            bytes,
            ..AuditRecord::default()
        };
        if matches!(cause, Cause::Trim | Cause::TopicDeleted) {
            return (audit::queue(txn, rules, &record), None);
        }
        let total = HourlyTotal::with(&self.hourly, core.id(), core.fence().sequence, record);
        (total.store(txn), Some(total))
    }

    /// Takes in the fence's write, if that has finished.
    pub(crate) fn poll(
        &mut self,
        core: &mut LogCore,
        cursors: &mut Cursors,
        reader: &mut Reader,
        reclaimer: &mut Reclaimer,
        cx: &mut Context<'_>,
    ) -> bool {
        let Some((FenceWrite { change, cause, total }, outcome)) = self.fence_write.next_done(cx) else { return false };
        let (Some(revision), before) = (core.unless_failed(outcome), core.fence()) else { return true };
        core.end_history_write(revision.map(|revision| (change, revision)));
        if let Some((total, revision)) = total.zip(revision) {
            total.note_stored(revision, &mut self.hourly);
        } else if revision.is_none() {
            self.hourly.clear();
            // The next try waits for its turn, by when the new policy may have arrived.
            core.take_wakeup(Wakeup::RoundAfterWrite);
            core.notify(Event::RetentionInputChanged);
            return true;
        }
        let fence = core.fence();
        cursors.follow_fence(core, cause);
        reader.follow_fence(fence);
        reclaimer.queue(core, core.floor(), core.now());
        self.order.take_if(|(through, _)| through.sequence <= fence.sequence);
        // An empty topic may now count as inactive.
        if fence.sequence == core.end().sequence {
            core.notify(Event::RetentionInputChanged);
        }
        if !(core.kind() == LogKind::View && core.is_deleted()) {
            announce(core, Amount::between(&before, &fence), cause);
        }
        true
    }
}

fn move_cursors(core: &mut LogCore, cursors: &mut Cursors, subscriptions: &[CursorId], decision: &Decision) {
    // The rest waits for transactions to be aborted, so that no gap counts their messages.
    let readable = core.readable_end();
    for one in &decision.moves {
        cursors.move_past(core, subscriptions[one.subscription], one.through.earlier(readable), one.cause);
    }
    for id in decision.expired.iter().map(|index| subscriptions[*index]) {
        tracing::info!(topic = %core.topic(), subscription = cursors.name_of(id), "an idle subscription expired");
        cursors.unsubscribe(core, id, "which has expired");
    }
    // Only what outranks every hold gets the candidate past the compactor.
    let is_overtaken =
        cursors.compacted_through().is_some_and(|through| through.sequence < decision.candidate.sequence);
    if let Some((id, cause)) = cursors.compaction().zip(decision.cause).filter(|_| is_overtaken) {
        cursors.move_past(core, id, decision.candidate.earlier(readable), cause);
    }
    cursors.save_behind(decision.candidate.sequence);
}

fn announce(core: &LogCore, gone: Amount, cause: Cause) {
    metrics::counter!("geminga_deleted_messages_total", "cause" => cause.as_str()).increment(gone.messages);
    metrics::counter!("geminga_deleted_bytes_total", "cause" => cause.as_str()).increment(gone.bytes);
    if core.context().may_log() {
        let through = geminga_wire::Position::from(core.fence_mark().place);
        tracing::info!(topic = %core.topic(), %through, messages = gone.messages, bytes = gone.bytes, %cause, "moved the fence");
    }
}
