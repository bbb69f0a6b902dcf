//! The segment that takes appends, and each of its bookies' share in them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use bytes::BytesMut;
use geminga_bookie::records::SegmentRecord;
use geminga_bookie::store::Append;
use geminga_bookie::{BookieClient, BookieError, Origin, SegmentKey};
use geminga_wire::clock::Millis;
use geminga_wire::policy::Persistence;
use tokio::time::Instant;

use crate::Entry;
use crate::log::core::{Event, LogCore, Pending};
use crate::segment::{Quorum, Stripe};

const APPEND_BYTES_MAX: usize = 4 << 20;
const APPEND_ENTRIES_MAX: usize = 8192;
/// A bookie that is slower to make its file than the others are to take this much is left behind.
const HELD_BACK_BYTES_MAX: usize = 32 << 20;
/// So is one that has this much more unanswered than any other, and has gone silent.
const LAG_BYTES_MAX: usize = 16 << 20;
const LAG_SILENCE: Duration = Duration::from_millis(250);
const MEND_INTERVAL: Duration = Duration::from_secs(1);

/// A bookie's answer.
pub(super) struct Answer {
    pub(super) key: SegmentKey,
    pub(super) slot: usize,
    /// The entries that it was sent, or `None` if it was asked to make its file.
    pub(super) ids: Option<Range<u64>>,
    pub(super) outcome: Result<(), BookieError>,
}

pub(super) struct OpenSegment {
    key: SegmentKey,
    persistence: Persistence,
    quorum: Quorum,
    slots: Vec<Slot>,
    bytes: u64,
    earliest_due: Option<Millis>,
    opened_at: Instant,
    last_append: Instant,
    /// When to look next for a bookie to take a failed one's place.
    mend_at: Option<Instant>,
    /// Why it takes no more entries.
    closing: Option<&'static str>,
}

struct Slot {
    bookie: String,
    state: SlotState,
    unanswered_appends: usize,
}

enum SlotState {
    Creating { client: BookieClient, held_back: Vec<(Append, Range<u64>)>, bytes: usize },
    Ready(BookieClient),
    Failed,
}

impl Slot {
    fn client(&self) -> Option<&BookieClient> {
        if let SlotState::Ready(client) = &self.state { Some(client) } else { None }
    }
}

fn rollover_limits(core: &LogCore) -> (u64, Duration) {
    let config = core.context().config();
    let set = core.rules().and_then(|rules| rules.applied().values.rollover).unwrap_or_default();
    let age = set.age_ms.unwrap_or(config.segment_age).min(u32::MAX.into());
    (set.size_bytes.unwrap_or(config.segment_bytes), Duration::from_millis(age))
}

impl OpenSegment {
    /// Asks the bookies to make their files.
    pub(super) fn begin(
        core: &LogCore,
        record: &SegmentRecord,
        persistence: Persistence,
        calls: &mut Pending<Answer>,
    ) -> Self {
        let (key, now, mut slots) = (SegmentKey { log: core.id(), segment: record.id }, Instant::now(), Vec::new());
        for (slot, bookie) in record.ensembles[0].bookies.iter().enumerate() {
            let state = core.context().bookies().client(bookie).map_or(SlotState::Failed, |client| {
                let created = client.create(key, Origin::Writer);
                calls.start(async move { Answer { key, slot, ids: None, outcome: created.await } });
                SlotState::Creating { client, held_back: Vec::new(), bytes: 0 }
            });
            slots.push(Slot { bookie: bookie.clone(), state, unanswered_appends: 0 });
        }
        let quorum = Quorum::starting_at(0, Stripe::of(record, slots.len()));
        Self {
            key,
            persistence,
            quorum,
            slots,
            bytes: 0,
            earliest_due: None,
            opened_at: now,
            last_append: now,
            mend_at: None,
            closing: None,
        }
    }

    pub(super) fn key(&self) -> SegmentKey {
        self.key
    }

    pub(super) fn earliest_due(&self) -> Option<Millis> {
        self.earliest_due
    }

    pub(super) fn last_append(&self) -> Instant {
        self.last_append
    }

    pub(super) fn can_write_with(&self, persistence: Persistence) -> bool {
        self.persistence == persistence && self.has_quorum()
    }

    pub(super) fn close(&mut self, why: &'static str) {
        self.closing.get_or_insert(why);
    }

    /// Why it is to be sealed now, if it is.
    pub(super) fn reason_to_seal(&self) -> Option<&'static str> {
        if self.has_quorum() { self.closing.filter(|_| self.quorum.in_flight() == 0) } else { Some("bookie failure") }
    }

    /// Those that it goes on without.
    pub(super) fn failed_bookies(&self) -> impl Iterator<Item = String> {
        self.slots.iter().filter(|slot| matches!(slot.state, SlotState::Failed)).map(|slot| slot.bookie.clone())
    }

    pub(super) fn lagging_bookies(&self) -> Vec<String> {
        self.lagging().map(|slot| slot.bookie.clone()).collect()
    }

    /// The lagging bookies that may yet answer, and how many answers each owes.
    pub(super) fn stragglers(&self) -> BTreeMap<String, usize> {
        let awaited = self.lagging().filter(|slot| slot.client().is_some());
        awaited.map(|slot| (slot.bookie.clone(), slot.unanswered_appends)).collect()
    }

    /// Whether `slot` only costs memory, since it is frozen or cut off, and the others can do without it.
    fn is_left_behind(&self, slot: usize) -> bool {
        let Some(client) = self.slots[slot].client().filter(|client| client.unanswered_bytes() > LAG_BYTES_MAX) else {
            return false;
        };
        let is_ahead = |other: usize| {
            self.slots[other]
                .client()
                .is_some_and(|other| other.unanswered_bytes() + LAG_BYTES_MAX < client.unanswered_bytes())
        };
        client.silence() >= LAG_SILENCE
            && self.quorum.stripe().every_write_set_has(self.quorum.stripe().ack_quorum, is_ahead)
    }

    /// The bookies that may lack a committed entry.
    fn lagging(&self) -> impl Iterator<Item = &Slot> {
        let needs_all = self.quorum.stripe().ack_quorum == self.quorum.stripe().write_quorum;
        self.slots.iter().filter(move |slot| !needs_all && (slot.client().is_none() || slot.unanswered_appends > 0))
    }

    fn has_quorum(&self) -> bool {
        let stripe = self.quorum.stripe();
        stripe.every_write_set_has(stripe.ack_quorum, |slot| !matches!(self.slots[slot].state, SlotState::Failed))
    }

    pub(super) fn close_if_due(&mut self, core: &mut LogCore, has_uncommitted: bool, now: Instant) {
        if self.closing.is_some() {
            return;
        }
        if core.has_come(self.opened_at + rollover_limits(core).1, now) {
            self.close("age");
        } else if core.is_closing() && !has_uncommitted {
            self.close("unload");
        } else if core.rules().is_some_and(|rules| rules.persistence() != self.persistence) {
            self.close("persistence policy");
        } else if has_uncommitted && self.mend_at.is_some_and(|at| at <= now) {
            let well = self.slots.iter().filter(|slot| !matches!(slot.state, SlotState::Failed)).count();
            if core.context().bookies().writable_count() > well
                || (well < self.slots.len() && well >= self.persistence.write_quorum as usize)
            {
                self.close("bookie failure");
            } else {
                self.mend_at = Some(now + MEND_INTERVAL);
            }
        }
    }

    /// Whether it sent anything. Each entry comes with its body's checksum.
    pub(super) fn send_next(
        &mut self,
        core: &mut LogCore,
        uncommitted: &VecDeque<(Entry, u32)>,
        calls: &mut Pending<Answer>,
        now: Instant,
    ) -> bool {
        if self.closing.is_some() || !self.has_quorum() {
            return false;
        }
        let (first, segment_bytes) =
            (self.quorum.committed() + self.quorum.in_flight() as u64, rollover_limits(core).0);
        let unsent = uncommitted.range(self.quorum.in_flight()..).take(APPEND_ENTRIES_MAX);
        let (mut arena, mut entries, mut bytes) = (BytesMut::with_capacity(unsent.len() * 64), Vec::new(), 0);
        for (id, &(ref entry, sum)) in (first..).zip(unsent) {
            if bytes >= APPEND_BYTES_MAX || self.bytes >= segment_bytes {
                break;
            }
            bytes += entry.body.len();
            self.bytes += entry.body.len() as u64;
            if entry.header.due > 0 {
                self.earliest_due = Some(self.earliest_due.unwrap_or(Millis::MAX).min(entry.header.due));
            }
            entries.push(geminga_bookie::Entry {
                id,
                head: entry.header.store(&mut arena),
                body: entry.body.clone(),
                sum,
            });
        }
        if self.bytes >= segment_bytes {
            self.closing = Some("size");
        }
        if entries.is_empty() {
            return false;
        }
        self.last_append = now;
        let (ids, stripe, key, committed) =
            (self.quorum.send(entries.len()), self.quorum.stripe(), self.key, self.quorum.committed());
        for slot in 0..stripe.width {
            let entries: Vec<_> = entries.iter().filter(|entry| stripe.includes(entry.id, slot)).cloned().collect();
            if !entries.is_empty() {
                self.send_to_slot(
                    core,
                    calls,
                    slot,
                    Append { key, entries, committed, origin: Origin::Writer },
                    ids.clone(),
                );
            }
        }
        true
    }

    fn send_to_slot(
        &mut self,
        core: &mut LogCore,
        calls: &mut Pending<Answer>,
        slot: usize,
        append: Append,
        ids: Range<u64>,
    ) {
        if self.is_left_behind(slot)
            || matches!(self.slots[slot].state, SlotState::Creating { bytes: HELD_BACK_BYTES_MAX.., .. })
        {
            return self.fail_slot(core, slot, &BookieError::Unreachable("it lags too far behind".into()));
        }
        let (key, Slot { state, unanswered_appends, .. }) = (self.key, &mut self.slots[slot]);
        match state {
            SlotState::Failed => {}
            SlotState::Creating { held_back, bytes, .. } => {
                *bytes += append.entries.iter().map(geminga_bookie::Entry::size).sum::<usize>();
                held_back.push((append, ids));
            }
            SlotState::Ready(client) => {
                let sent = client.append(append);
                *unanswered_appends += 1;
                calls.start(async move { Answer { key, slot, ids: Some(ids), outcome: sent.await } });
            }
        }
    }

    /// Returns how many entries the answer commits, and the id of the last, if it commits any.
    pub(super) fn hear(
        &mut self,
        core: &mut LogCore,
        calls: &mut Pending<Answer>,
        answer: Answer,
    ) -> Option<(usize, u64)> {
        match (answer.outcome, answer.ids) {
            (Err(error), _) => self.fail_slot(core, answer.slot, &error),
            (Ok(()), None) => self.release_slot(core, calls, answer.slot),
            (Ok(()), Some(ids)) => {
                self.slots[answer.slot].unanswered_appends -= 1;
                let count = self.quorum.acknowledge(answer.slot, ids);
                return (count > 0).then(|| (count, self.quorum.committed() - 1));
            }
        }
        None
    }

    fn release_slot(&mut self, core: &mut LogCore, calls: &mut Pending<Answer>, slot: usize) {
        let state = &mut self.slots[slot].state;
        if let SlotState::Creating { client, held_back, .. } = state {
            let held_back = std::mem::take(held_back);
            *state = SlotState::Ready(client.clone());
            held_back.into_iter().for_each(|(append, ids)| self.send_to_slot(core, calls, slot, append, ids));
        }
    }

    fn fail_slot(&mut self, core: &mut LogCore, slot: usize, error: &BookieError) {
        self.mend_at.get_or_insert_with(Instant::now);
        let Slot { bookie, state, .. } = &mut self.slots[slot];
        match std::mem::replace(state, SlotState::Failed) {
            SlotState::Failed => return,
            // The bookie is well: it has restarted, or the topic has a new owner, which the roll will find out.
            SlotState::Ready(_) if *error == BookieError::SealedOff => {}
            _ => core.context().bookies().report(bookie, error),
        }
        core.notify(Event::CopiesChanged);
        if core.context().may_log() {
            tracing::warn!(topic = %core.topic(), segment = self.key.segment, bookie, %error, "a bookie failed an append");
        }
    }
}
