//! Acknowledgements that wait for their transactions' ends.
//!
//! They are only in memory until the commit is prepared, or the log closes. An owner that may lack some fails that step.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Context;

use geminga_metadata::record::unreadable;
use geminga_metadata::{Error, Item, Txn};
use prost::Message;

use crate::keys::pending_acks_prefix;
use crate::log::core::{CursorId, LogCore, Pending};
use crate::log::cursors::Cursors;
use crate::transaction::Outcome;
use crate::{Cursor, EntryHeader, Stamp};

/// For one transaction and topic, so that they fit one record.
const ENTRIES_MAX: usize = 10_000;
const BYTES_MAX: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AckRefusal {
    #[error("the message is acknowledged already, or is no longer in the topic")]
    Acknowledged,
    #[error("an open transaction has acknowledged the message")]
    Pending,
    #[error("the transaction is being committed")]
    Prepared,
    #[error("the topic has moved to another broker, which lacks the transaction's earlier acknowledgements")]
    Lost,
    #[error("a transaction acknowledges up to {ENTRIES_MAX} entries of one topic or partition")]
    TooMany,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AckKind {
    Individual,
    /// It also names every message of its batch that its client has acknowledged before, as the Go client's do.
    Repeating,
    Cumulative,
}

/// What open transactions have acknowledged of an entry.
pub enum PendingAck {
    /// An `ack_set`, with a 0 for each such message.
    Individual(Vec<i64>),
    Cumulative,
}

/// An entry whose transaction has ended.
pub struct EndedAck {
    pub cursor: CursorId,
    pub sequence: u64,
    pub outcome: Outcome,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Ack {
    #[prost(message, required, tag = 1)]
    header: EntryHeader,
    /// A 1 for each message of the entry that it acknowledges.
    #[prost(sfixed64, repeated, tag = 2)]
    taken: Vec<i64>,
    /// Of a cumulative one: the entry before.
    #[prost(message, optional, tag = 3)]
    earlier: Option<Stamp>,
}

#[derive(Message)]
struct AcksRecord {
    #[prost(btree_map = "string, message", tag = 1)]
    by_subscription: BTreeMap<String, AckList>,
    #[prost(bool, tag = 2)]
    is_prepared: bool,
}

#[derive(Clone, PartialEq, Message)]
struct AckList {
    #[prost(message, repeated, tag = 1)]
    acks: Vec<Ack>,
}

/// One transaction's.
#[derive(Default)]
struct Held {
    /// By cursor and sequence number. A cumulative one has the number 0.
    acks: BTreeMap<(CursorId, u64), Ack>,
    bytes: usize,
    is_prepared: bool,
    is_unsaved: bool,
    is_storing: bool,
    has_key: bool,
}

#[derive(Default)]
pub(super) struct PendingAcks {
    by_transaction: BTreeMap<u64, Held>,
    /// Cursor, sequence number as in [`Held`], and transaction.
    index: BTreeSet<(CursorId, u64, u64)>,
    /// It has all that were taken in this epoch and later ones.
    complete_since: u64,
    /// Those that have just been prepared.
    due: BTreeSet<u64>,
    /// Those that have ended, and still have a key.
    spent: Vec<u64>,
    has_written: bool,
    ended: Vec<EndedAck>,
    writes: Pending<Result<u64, Error>>,
}

fn overlap(one: &[i64], other: &[i64]) -> bool {
    one.iter().zip(other).any(|(one, other)| one & other != 0)
}

/// The entry's messages that have a 0 in `ack_set`.
fn named_by(header: &EntryHeader, ack_set: &[i64]) -> Vec<i64> {
    let word = |index: u32| {
        let in_entry = (u64::MAX >> 64u32.saturating_sub(header.messages.max(1) - index * 64)) as i64;
        in_entry & !ack_set.get(index as usize).unwrap_or(&0)
    };
    (0..header.messages.max(1).div_ceil(64)).map(word).collect()
}

impl Ack {
    /// An empty `ack_set` names all that `cursor` has left of the entry, and so does a cumulative one up to its index.
    pub(super) fn new(
        cursor: &Cursor,
        header: EntryHeader,
        ack_set: &[i64],
        earlier: Option<Stamp>,
        kind: AckKind,
    ) -> Result<Self, AckRefusal> {
        let (sequence, mut taken) = (header.stamp.sequence, named_by(&header, ack_set));
        let acked = Some(cursor.ack_set(sequence)).filter(|set| !set.is_empty()).map(|set| named_by(&header, set));
        let acked = acked.unwrap_or_default();
        if ack_set.is_empty() || kind != AckKind::Individual {
            taken.iter_mut().zip(&acked).for_each(|(word, acked)| *word &= !acked);
        }
        let is_stale = cursor.is_acked(sequence) || overlap(&taken, &acked) || !overlap(&taken, &taken);
        if is_stale { Err(AckRefusal::Acknowledged) } else { Ok(Self { header, taken, earlier }) }
    }

    fn sequence(&self) -> u64 {
        self.header.stamp.sequence
    }

    fn slot(&self) -> u64 {
        if self.earlier.is_some() { 0 } else { self.sequence() }
    }

    fn clashes_with(&self, other: &Self) -> bool {
        let covers = |one: &Self, other: &Self| {
            one.earlier.is_some() && (other.earlier.is_some() || other.sequence() < one.sequence())
        };
        covers(self, other)
            || covers(other, self)
            || (self.sequence() == other.sequence() && overlap(&self.taken, &other.taken))
    }
}

impl PendingAcks {
    pub(super) fn is_empty(&self) -> bool {
        self.by_transaction.is_empty()
    }

    pub(super) fn has(&self, number: u64) -> bool {
        self.by_transaction.contains_key(&number)
    }

    pub(super) fn transactions(&self) -> impl Iterator<Item = u64> {
        self.by_transaction.keys().copied()
    }

    pub(super) fn complete_since(&self) -> u64 {
        self.complete_since
    }

    pub(super) fn set_complete_since(&mut self, epoch: u64) {
        self.complete_since = epoch;
    }

    pub(super) fn is_storing(&self, number: u64) -> bool {
        self.by_transaction.get(&number).is_some_and(|held| held.is_storing)
    }

    pub(super) fn are_stored(&self) -> bool {
        self.by_transaction.values().all(|held| !held.is_unsaved && !held.is_storing)
    }

    /// Each with its transaction.
    fn in_slots(&self, cursor: CursorId, first: u64, last: u64) -> impl Iterator<Item = (u64, &Ack)> {
        let listed = self.index.range((cursor, first, 0)..=(cursor, last, u64::MAX));
        listed.filter_map(|(cursor, slot, number)| {
            Some((*number, self.by_transaction.get(number)?.acks.get(&(*cursor, *slot))?))
        })
    }

    /// A transaction that has acknowledged the entry, or some of it.
    pub(super) fn taker_of(&self, cursor: CursorId, sequence: u64) -> Option<u64> {
        let cumulative = self.in_slots(cursor, 0, 0).filter(|(_, ack)| sequence <= ack.sequence());
        cumulative.chain(self.in_slots(cursor, sequence, sequence)).map(|(number, _)| number).next()
    }

    #[inline]
    pub(super) fn on(&self, cursor: CursorId, sequence: u64) -> Option<PendingAck> {
        if self.index.is_empty() {
            return None;
        } else if self.in_slots(cursor, 0, 0).any(|(_, ack)| sequence <= ack.sequence()) {
            return Some(PendingAck::Cumulative);
        }
        let mut acks = self.in_slots(cursor, sequence, sequence).map(|(_, ack)| ack).peekable();
        let mut ack_set = named_by(&acks.peek()?.header, &[]);
        acks.for_each(|ack| ack_set.iter_mut().zip(&ack.taken).for_each(|(word, taken)| *word &= !taken));
        Some(PendingAck::Individual(ack_set))
    }

    pub(super) fn add(
        &mut self,
        number: u64,
        since: u64,
        cursor: CursorId,
        mut ack: Ack,
        kind: AckKind,
    ) -> Result<(), AckRefusal> {
        let others = self.in_slots(cursor, 0, 0).chain(self.in_slots(cursor, ack.slot(), ack.sequence()));
        if others.filter(|(other, _)| *other != number).any(|(_, other)| ack.clashes_with(other)) {
            return Err(AckRefusal::Pending);
        } else if since < self.complete_since {
            return Err(AckRefusal::Lost);
        }
        let (held, key) = (self.by_transaction.entry(number).or_default(), (cursor, ack.slot()));
        match held.acks.get(&key) {
            _ if held.is_prepared => return Err(AckRefusal::Prepared),
            Some(earlier) if earlier.sequence() > ack.sequence() => return Err(AckRefusal::Pending),
            Some(earlier) if earlier.sequence() == ack.sequence() => {
                // A message that has come twice must not be processed twice, even in one transaction.
                let is_new = ack.taken.iter().zip(&earlier.taken).any(|(word, earlier)| word & !earlier != 0);
                if !is_new || (kind == AckKind::Individual && overlap(&ack.taken, &earlier.taken)) {
                    return Err(AckRefusal::Pending);
                }
                ack.taken.iter_mut().zip(&earlier.taken).for_each(|(word, earlier)| *word |= earlier);
            }
            Some(_) => {}
            None if held.acks.len() >= ENTRIES_MAX || held.bytes >= BYTES_MAX => return Err(AckRefusal::TooMany),
            None => held.bytes += ack.encoded_len(),
        }
        held.is_unsaved = true;
        self.index.insert((cursor, ack.slot(), number));
        held.acks.insert(key, ack);
        Ok(())
    }

    /// Takes no more of the transaction's. Returns whether they are stored yet.
    pub(super) fn prepare(&mut self, number: u64, since: u64) -> Result<bool, AckRefusal> {
        if since < self.complete_since && !self.by_transaction.get(&number).is_some_and(|held| held.is_prepared) {
            return Err(AckRefusal::Lost);
        }
        let held = self.by_transaction.entry(number).or_default();
        held.is_unsaved |= !std::mem::replace(&mut held.is_prepared, true);
        self.due.extend(held.is_unsaved.then_some(number));
        Ok(!held.is_unsaved && !held.is_storing)
    }

    /// Returns the cursors that it has changed.
    pub(super) fn end(
        &mut self,
        core: &mut LogCore,
        cursors: &mut Cursors,
        number: u64,
        outcome: Outcome,
    ) -> BTreeSet<CursorId> {
        let (held, mut changed) = (self.by_transaction.remove(&number).unwrap_or_default(), BTreeSet::new());
        self.spent.extend(held.has_key.then_some(number));
        for ((id, slot), Ack { header, taken, earlier }) in held.acks {
            self.index.remove(&(id, slot, number));
            if outcome == Outcome::Committed {
                changed.insert(id);
                earlier.into_iter().for_each(|earlier| cursors.acknowledge_through(core, id, earlier));
                cursors.acknowledge(core, id, &header, &Vec::from_iter(taken.iter().map(|word| !word)));
            }
            // As in Pulsar, a consumer asks for its cumulative ones again by itself.
            if core.is_named() && (outcome == Outcome::Committed || earlier.is_none()) {
                self.ended.push(EndedAck { cursor: id, sequence: header.stamp.sequence, outcome });
            }
        }
        changed
    }

    #[inline]
    pub(super) fn take_ended(&mut self) -> Vec<EndedAck> {
        std::mem::take(&mut self.ended)
    }

    pub(super) fn take_spent_keys(&mut self, core: &LogCore) -> Vec<String> {
        self.spent.drain(..).map(|number| key_of(core, number)).collect()
    }

    /// For the write that closes the log. One that was sent twice may have landed again after its key was removed.
    pub(super) fn sweep(&self, core: &LogCore, txn: Txn) -> Txn {
        if self.has_written && self.is_empty() && self.spent.is_empty() {
            return txn.delete_prefix(pending_acks_prefix(core.id()));
        }
        txn
    }

    pub(super) fn drive(&mut self, core: &LogCore, cursors: &Cursors) {
        if core.is_closing() {
            self.due.extend(self.by_transaction.keys());
        }
        for number in std::mem::take(&mut self.due) {
            let Some(held) = self.by_transaction.get_mut(&number).filter(|held| held.is_unsaved && !held.is_storing)
            else {
                continue;
            };
            let mut record = AcksRecord { is_prepared: held.is_prepared, ..AcksRecord::default() };
            for ((id, _), ack) in held.acks.iter().filter(|((id, _), _)| cursors.get(*id).is_some()) {
                record.by_subscription.entry(cursors.name_of(*id).into()).or_default().acks.push(ack.clone());
            }
            (held.is_unsaved, held.is_storing, held.has_key) = (false, true, true);
            self.has_written = true;
            let write = core.settle(core.guarded().put(key_of(core, number), &record));
            self.writes.start(async move { write.await.map(|_| number) });
        }
    }

    pub(super) fn poll(&mut self, core: &mut LogCore, cx: &mut Context<'_>) -> bool {
        let Some(outcome) = self.writes.next_done(cx) else { return false };
        if let Some(held) = core.unless_failed(outcome).and_then(|number| self.by_transaction.get_mut(&number)) {
            held.is_storing = false;
        }
        true
    }

    pub(super) fn load(&mut self, core: &LogCore, cursors: &Cursors, items: &[Item]) -> Result<(), Error> {
        let prefix = pending_acks_prefix(core.id());
        for (name, item) in items.iter().filter_map(|item| Some((item.key.strip_prefix(&prefix)?, item))) {
            let number = u64::from_str_radix(name, 16).map_err(|error| unreadable(&item.key, error))?;
            let AcksRecord { by_subscription, is_prepared } = item.decode()?;
            let mut held = Held { is_prepared, has_key: true, bytes: item.value.len(), ..Held::default() };
            for (id, list) in by_subscription.into_iter().filter_map(|(name, list)| Some((cursors.named(&name)?, list)))
            {
                for ack in list.acks {
                    self.index.insert((id, ack.slot(), number));
                    held.acks.insert((id, ack.slot()), ack);
                }
            }
            self.by_transaction.insert(number, held);
        }
        Ok(())
    }
}

fn key_of(core: &LogCore, number: u64) -> String {
    format!("{}{number:016x}", pending_acks_prefix(core.id()))
}
