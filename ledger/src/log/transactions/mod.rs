//! A log's part in transactions. It asks metadata how each stands, and carries out their outcomes.
//!
//! An outcome takes effect in memory at once. The cursors that it has changed are stored next, then the checkpoint, and
//! only then may the transaction's record go. A marker in the log says the same, for metadata that is lost or goes back.

mod access;
mod acks;
mod enquiry;
mod replay;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::task::Context;
use std::time::Duration;

use geminga_metadata::{Error, Txn};
use geminga_wire::clock::Millis;
use geminga_wire::deletion::Cause;
use geminga_wire::units::SECOND;
use tokio::time::Instant;

pub use self::access::TransactionAccess;
use self::acks::PendingAcks;
pub use self::acks::{AckKind, AckRefusal, EndedAck, PendingAck};
use self::enquiry::Enquiry;
pub use self::enquiry::{Standing, Terms};
use self::store::CheckpointStore;
use super::core::{CursorId, LogCore, Pending};
use super::cursors::Cursors;
use super::meter::Meter;
use super::read::{RETRY_DELAY, Reader};
use super::write::{LogWriter, Writer};
use crate::Blocked;
use crate::model::outcome::Span;
use crate::transaction::Outcome;

/// Coordinators tell a log of outcomes. It asks only for those that cannot reach it, as under a tombstone.
const ASK_INTERVAL: Duration = Duration::from_secs(2);
const ASK_INTERVAL_WHEN_CLOSED: Millis = 30 * SECOND;
/// Markers wait this long for one another.
const MARKER_DELAY: Duration = Duration::from_millis(50);
const MARKER_RETRY_DELAY: Duration = Duration::from_secs(2);
const HEADERS_PER_TURN: u64 = 8192;

/// The parts of a log that outcomes change.
pub(super) struct Parts<'a> {
    pub(super) core: &'a mut LogCore,
    pub(super) cursors: &'a mut Cursors,
    pub(super) reader: &'a mut Reader,
    pub(super) writer: &'a mut Writer,
    pub(super) meter: &'a Meter,
}

/// What the log knows of one transaction.
struct Known {
    /// `None` until metadata has answered.
    standing: Option<Standing>,
    failure: Option<Error>,
    is_asking: bool,
    /// Each question aborts it for this reason, if it is still open.
    abort_reason: Option<String>,
    heard_at: Instant,
}

/// The search for an aborted transaction's entries.
#[derive(Default)]
struct Search {
    through: u64,
    spans: Vec<Span>,
}

#[derive(Default)]
pub(crate) struct Transactions {
    known: BTreeMap<u64, Known>,
    /// The outcomes that are yet to take effect.
    ending: BTreeMap<u64, (Outcome, Search)>,
    acks: PendingAcks,
    store: CheckpointStore,
    enquiries: Pending<(u64, Result<Standing, Error>)>,
    next_review: Option<Instant>,
    /// The markers in flight, and the last one's sequence number.
    marking: (BTreeSet<u64>, u64),
    mark_at: Option<Instant>,
}

impl Transactions {
    fn entry(&mut self, number: u64) -> &mut Known {
        let new =
            || Known { standing: None, failure: None, is_asking: false, abort_reason: None, heard_at: Instant::now() };
        self.known.entry(number).or_insert_with(new)
    }

    pub(crate) fn terms_of(&self, number: u64) -> Option<&Terms> {
        if let Standing::Open(terms) = self.known.get(&number)?.standing.as_ref()? { Some(terms) } else { None }
    }

    fn is_ended_in_doubt(&self, number: u64) -> bool {
        let standing = self.known.get(&number).and_then(|known| known.standing.as_ref());
        matches!(standing, Some(Standing::Ended(ending)) if ending.is_in_doubt)
    }

    pub(crate) fn pending_ack(&self, cursor: CursorId, sequence: u64) -> Option<PendingAck> {
        self.acks.on(cursor, sequence)
    }

    pub(crate) fn taker_of(&self, cursor: CursorId, sequence: u64) -> Option<u64> {
        self.acks.taker_of(cursor, sequence)
    }

    fn has_part_in(&self, Parts { core, writer, .. }: &Parts<'_>, number: u64) -> bool {
        core.visibility().undecided().contains_key(&number)
            || writer.has_in_flight(core, number)
            || self.acks.has(number)
    }

    fn ask(&mut self, core: &LogCore, number: u64) {
        let known = self.entry(number);
        if !std::mem::replace(&mut known.is_asking, true) {
            let answer = Enquiry::new(core, number, known.abort_reason.clone()).run();
            self.enquiries.start(async move { (number, answer.await) });
        }
    }

    /// An outcome is final, so an answer that was on its way does not undo it.
    fn learn(&mut self, number: u64, standing: Standing) {
        let known = self.entry(number);
        known.failure = None;
        known.heard_at = Instant::now();
        if !matches!(known.standing, Some(Standing::Ended(_))) {
            let outcome = standing.outcome();
            known.standing = Some(standing);
            self.ending.extend(outcome.map(|outcome| (number, (outcome, Search::default()))));
        }
    }

    /// For a deletion that nothing may hold up. A commit may get in first.
    pub(crate) fn abort_through(&mut self, core: &LogCore, sequence: u64, cause: Cause) {
        for number in core.visibility().undecided_through(sequence) {
            if !self.ending.contains_key(&number) {
                self.entry(number).abort_reason =
                    Some(format!("its messages in {} were deleted ({cause})", core.topic()));
                self.ask(core, number);
            }
        }
    }

    pub(crate) fn poll(&mut self, core: &mut LogCore, cx: &mut Context<'_>) -> bool {
        let Some((number, answer)) = self.enquiries.next_done(cx) else {
            return self.store.poll(core, cx) || self.acks.poll(core, cx);
        };
        self.entry(number).is_asking = false;
        match answer {
            // Entries have been committed since the question. The next one puts the record back.
            Ok(Standing::Unknown) if core.visibility().undecided().contains_key(&number) => {}
            Ok(standing) => self.learn(number, standing),
            Err(error) => self.entry(number).failure = Some(error),
        }
        true
    }

    #[inline]
    fn drive(&mut self, parts: &mut Parts<'_>, now: Instant) {
        if self.known.is_empty() && parts.core.visibility().last_concerned() == 0 && self.store.is_unused() {
            return;
        }
        for (number, (outcome, mut search)) in std::mem::take(&mut self.ending) {
            if !self.carry_out(parts, number, outcome, &mut search) {
                self.ending.insert(number, (outcome, search));
            }
        }
        self.review(parts, now);
        self.append_markers(parts, now);
        self.acks.drive(parts.core, parts.cursors);
        self.store.drive(parts.core, parts.cursors, &mut self.acks, now);
    }

    /// Returns false if it has to wait.
    fn carry_out(&mut self, parts: &mut Parts<'_>, number: u64, outcome: Outcome, search: &mut Search) -> bool {
        if parts.writer.has_in_flight(parts.core, number) || self.acks.is_storing(number) {
            return false;
        } else if !self.has_part_in(parts, number) {
            return true;
        } else if outcome == Outcome::Aborted && !find_entries(parts, number, search) {
            return false;
        }
        let Parts { core, cursors, writer, .. } = parts;
        let (ends, now) = ((core.end().sequence, writer.tip().sequence), core.clock().stamp());
        core.visibility_mut().decide(number, outcome, &search.spans, ends, now);
        let mut changed = BTreeSet::new();
        if !search.spans.is_empty() {
            if self.is_ended_in_doubt(number) {
                changed.extend(cursors.record_loss_of(core, &search.spans));
            }
            cursors.follow_abort(core, &search.spans);
        }
        changed.extend(self.acks.end(core, cursors, number, outcome));
        changed.extend(writer.end_transaction(core, cursors, number, outcome));
        self.store.note_outcome(std::mem::take(&mut search.spans), changed);
        core.notify(super::core::Event::RetentionInputChanged);
        // For whoever waits for this.
        core.wake_within(Duration::ZERO);
        true
    }

    /// Asks about those that it has not heard of for a while, and forgets those in which it has no part.
    fn review(&mut self, parts: &mut Parts<'_>, now: Instant) {
        if self.known.is_empty() || !parts.core.has_come(*self.next_review.get_or_insert(now + ASK_INTERVAL), now) {
            return;
        }
        self.next_review = Some(now + ASK_INTERVAL);
        parts.core.wake_by(now + ASK_INTERVAL);
        let core = &*parts.core;
        let silent = self.known.iter().filter(|(_, it)| !it.is_asking && it.heard_at + ASK_INTERVAL <= now);
        for number in Vec::from_iter(silent.map(|(number, _)| *number).filter(|it| !self.ending.contains_key(it))) {
            if self.has_part_in(parts, number) {
                // A hold or a pause may have come since. The deleter then asks again, if it still may.
                let is_barred = core.gate().move_fence().is_none()
                    || core.gate().is_held()
                    || core.rules().is_none_or(|it| it.is_paused());
                self.entry(number).abort_reason.take_if(|_| is_barred);
                self.ask(core, number);
            } else {
                self.known.remove(&number);
            }
        }
    }

    fn append_markers(&mut self, Parts { core, cursors, reader, writer, meter }: &mut Parts<'_>, now: Instant) {
        // They are stored, or the writer has dropped them.
        if self.marking.1 <= core.end().sequence || writer.tip().sequence < self.marking.1 {
            self.marking = Default::default();
        }
        if core.visibility().unmarked().len() <= self.marking.0.len() || !core.is_named() {
            return;
        }
        let due_at = *self.mark_at.get_or_insert(now + MARKER_DELAY);
        let is_hurried = core.is_closing() && due_at <= now + MARKER_DELAY && !writer.is_closed();
        if !is_hurried && (core.is_closing() || !core.has_come(due_at, now)) {
            return;
        }
        let owed = core.visibility().unmarked().clone();
        let mut writer = LogWriter::new(core, cursors, reader, writer, meter);
        if writer.check_writable().is_err() {
            self.mark_at = Some(now + MARKER_RETRY_DELAY);
            return core.wake_within(MARKER_RETRY_DELAY);
        }
        self.mark_at = None;
        for (number, outcome) in owed {
            if self.marking.0.insert(number) {
                self.marking.1 = writer.append_marker(number, outcome);
            }
        }
    }

    /// Whether the next owner would lack nothing.
    pub(crate) fn is_saved(&self, core: &LogCore) -> bool {
        self.acks.are_stored() && self.store.is_saved(core, &self.acks)
    }

    pub(crate) fn sweep(&self, core: &LogCore, txn: Txn) -> Txn {
        self.acks.sweep(core, txn)
    }

    pub(crate) fn has_saved(&self, version: u64) -> bool {
        self.store.has_saved(version)
    }

    pub(crate) fn next_due(&self, core: &LogCore, now: Millis) -> Option<Millis> {
        let owes_markers = core.is_named() && !core.visibility().unmarked().is_empty();
        let is_waiting = !core.visibility().undecided().is_empty() || !self.acks.is_empty() || owes_markers;
        let is_marking_soon = owes_markers && self.mark_at.is_none_or(|at| at <= Instant::now() + MARKER_DELAY);
        match !self.ending.is_empty() || is_marking_soon {
            true => Some(now),
            false => is_waiting.then_some(now + ASK_INTERVAL_WHEN_CLOSED),
        }
    }

    /// Whether it would still need a coordinator's record of some transaction, if it were opened again.
    pub(crate) fn has_unfinished(&self, core: &LogCore) -> bool {
        self.next_due(core, core.now()).is_some() || !self.is_saved(core)
    }
}

/// Returns whether `search` has them all.
fn find_entries(Parts { core, reader, .. }: &mut Parts<'_>, number: u64, search: &mut Search) -> bool {
    let Some(entries) = core.visibility().undecided().get(&number) else { return true };
    let (first, last) = (search.through.max(entries.before.sequence).max(core.floor().sequence) + 1, entries.last);
    for sequence in first..=last.min(first + HEADERS_PER_TURN) {
        let header = match reader.headers_mut().get(core, sequence) {
            Ok(header) => header,
            Err(Blocked::Wait) => return false,
            Err(Blocked::Failed(_)) => {
                core.wake_within(RETRY_DELAY);
                return false;
            }
        };
        search.through = sequence;
        match search.spans.last_mut() {
            _ if header.transaction != number => {}
            Some(span) if span.through.sequence + 1 == sequence => span.through = header.stamp,
            _ => search.spans.push(Span { before: header.before(), through: header.stamp }),
        }
    }
    let is_done = last <= first + HEADERS_PER_TURN;
    if !is_done {
        core.wake_within(Duration::ZERO);
    }
    is_done
}
