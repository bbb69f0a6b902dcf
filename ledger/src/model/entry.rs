use super::outcome::Outcome;
use bytes::{BufMut, Bytes, BytesMut};
use geminga_bookie::erasure::{Filter, Head};
use geminga_bookie::records::Loss;
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::acks::{EntryKey, Origin};
use geminga_wire::pulsar::blanks::Blanks;
use geminga_wire::pulsar::replica::Source;
use geminga_wire::{Position, stable_hash};
use prost::Message;

use crate::records::Place;
use crate::{Chunk, Stamp};

const HEADER_VERSION: u8 = 1;

/// What a producer sent.
#[derive(Clone, Debug, Default)]
pub struct NewEntry {
    pub body: Bytes,
    /// The CRC32C of the body, if it is known already.
    pub sum: Option<u32>,
    pub messages: u32,
    pub is_batch: bool,
    pub chunk: Option<Chunk>,
    /// By its producer's clock.
    pub publish_time: Millis,
    pub due: Option<Millis>,
    /// For its stamp, if [`LogWriter::time`](crate::LogWriter::time) has just been asked for several.
    pub appended_at: Option<Millis>,
    /// It comes from another cluster.
    pub is_replica: bool,
    pub source: Option<EntrySource>,
    /// Its producer has named the clusters that it goes to.
    pub is_restricted: bool,
    pub transaction: Option<TransactionalSend>,
}

/// Where a replica or an imported entry was first stored. Together, these map positions between clusters.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct EntrySource {
    #[prost(fixed64, tag = 1)]
    origin: u64,
    #[prost(uint64, tag = 2)]
    segment: u64,
    #[prost(uint64, tag = 3)]
    entry: u64,
    /// As in [`Source`].
    #[prost(uint32, tag = 4)]
    covers: u32,
    #[prost(bool, tag = 5)]
    pub(crate) is_imported: bool,
}

impl EntrySource {
    pub(crate) fn new(origin: Origin, Source { segment, entry, covers, .. }: Source, is_imported: bool) -> Self {
        Self { origin: origin.0, segment, entry, covers, is_imported }
    }

    pub fn key(&self) -> EntryKey {
        Origin(self.origin).at(Position { segment: self.segment, entry: self.entry })
    }

    /// The positions at its origin among which it is the only message.
    pub(crate) fn range(&self) -> std::ops::Range<Position> {
        let position = self.key().position;
        Position { entry: self.entry.saturating_sub(self.covers.into()), ..position }..position.next()
    }
}

/// What an entry has if it is sent in a transaction.
#[derive(Clone, Copy, Debug)]
pub struct TransactionalSend {
    pub(crate) number: u64,
    pub(crate) sender: u32,
    /// The same if the send is repeated, and for no other.
    pub(crate) fingerprint: u64,
}

pub(crate) fn sender_of(producer: &str) -> u32 {
    stable_hash(&[producer.as_bytes()]) as u32
}

impl NewEntry {
    pub fn join(&mut self, number: u64, producer: &str, sequence_id: u64) {
        let sum = *self.sum.get_or_insert_with(|| geminga_bookie::Entry::sum_of(&self.body));
        let numbers = [number, sequence_id, sum.into(), self.chunk.map_or(0, |chunk| chunk.index.into())];
        let fingerprint = stable_hash(&[producer.as_bytes(), numbers.map(u64::to_le_bytes).as_flattened()]);
        self.transaction = Some(TransactionalSend { number, sender: sender_of(producer), fingerprint });
    }
}

/// What the broker adds to an entry. It is stored as a format version and protobuf, whose later fields extend it.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct EntryHeader {
    #[prost(message, required, tag = 1)]
    pub stamp: Stamp,
    /// In this entry alone.
    #[prost(uint32, tag = 2)]
    pub messages: u32,
    #[prost(uint32, tag = 3)]
    pub bytes: u32,
    #[prost(uint32, tag = 4)]
    kind: u32,
    /// When its producer wants it delivered, if that is later than it was appended, and else 0.
    #[prost(uint64, tag = 5)]
    pub due: Millis,
    /// In a compacted view: its position in the topic.
    #[prost(message, optional, tag = 6)]
    pub(crate) origin: Option<Place>,
    /// It came from another cluster, and so goes to no other.
    #[prost(bool, tag = 7)]
    pub is_replica: bool,
    /// Of a chunk: what stands for its message, and its place in that.
    #[prost(fixed64, tag = 8)]
    pub(crate) chunked_message: u64,
    #[prost(uint32, tag = 9)]
    pub(crate) chunk_index: u32,
    /// The sequence number of that message's first chunk, or 0 if its chunks are loose.
    #[prost(uint64, tag = 10)]
    pub(crate) first_chunk: u64,
    /// The number of its transaction, or 0. The next two are as in [`TransactionalSend`].
    #[prost(uint64, tag = 11)]
    pub(crate) transaction: u64,
    #[prost(fixed32, tag = 12)]
    pub(crate) sender: u32,
    #[prost(fixed64, tag = 13)]
    pub(crate) fingerprint: u64,
    /// In a compacted view: how many messages were compacted out of the batches before it. Stamps still count them.
    #[prost(uint64, tag = 16)]
    pub(crate) blanked_before: u64,
    /// A replica lacks it if its cluster gave no position, or if format 1 stored it.
    #[prost(message, optional, tag = 17)]
    pub source: Option<EntrySource>,
    #[prost(bool, tag = 18)]
    pub(crate) is_restricted: bool,
    /// It came with erased messages, as a copy may.
    #[prost(bool, tag = 19)]
    pub(crate) has_blanks: bool,
    /// In an offloaded object: its body's size, if an erasure has changed that. `bytes` and the stamp stay.
    #[prost(uint32, tag = 20)]
    pub(crate) stored_bytes: u32,
}

const SINGLE: u32 = 0;
const BATCH: u32 = 1;
const CHUNK: u32 = 2;
/// Markers, which say how a transaction has ended. They have no body, and are no messages.
const COMMIT: u32 = 3;
const ABORT: u32 = 4;
/// Never on a bookie. An offloaded object keeps it.
const LOST: u32 = u32::MAX;

impl EntryHeader {
    pub(crate) fn after(previous: &Stamp, new: &NewEntry, now: Millis) -> Self {
        let time = now.max(previous.time);
        let due = new.due.filter(|due| *due > time).unwrap_or(0);
        let stamp = Stamp {
            sequence: previous.sequence + 1,
            time,
            delayed: previous.delayed + u64::from(due > 0),
            messages: previous.messages + u64::from(new.messages),
            bytes: previous.bytes + new.body.len() as u64,
            unfinished_from: 0,
            published_ahead: Some(previous.published_ahead.max(new.publish_time)).filter(|it| *it > time).unwrap_or(0),
            transactional: previous.transactional.wrapping_add(new.transaction.is_some().into()),
            markers: previous.markers,
        };
        let kind = if new.is_batch {
            BATCH
        } else if new.chunk.is_some() {
            CHUNK
        } else {
            SINGLE
        };
        Self {
            stamp,
            messages: new.messages,
            bytes: new.body.len() as u32,
            kind,
            due,
            is_replica: new.is_replica,
            source: new.source,
            is_restricted: new.is_restricted,
            has_blanks: Blanks::are_in(&new.body),
            transaction: new.transaction.map_or(0, |send| send.number),
            sender: new.transaction.map_or(0, |send| send.sender),
            fingerprint: new.transaction.map_or(0, |send| send.fingerprint),
            ..Self::default()
        }
    }

    pub(crate) fn marker_after(previous: &Stamp, transaction: u64, outcome: Outcome, now: Millis) -> Self {
        let mut stamp = Self::after(previous, &NewEntry::default(), now).stamp;
        stamp.transactional = stamp.transactional.wrapping_add(1);
        stamp.markers = stamp.markers.wrapping_add(1);
        Self { stamp, transaction, kind: if outcome == Outcome::Committed { COMMIT } else { ABORT }, ..Self::default() }
    }

    /// What a marker says.
    pub(crate) fn outcome(&self) -> Option<Outcome> {
        match self.kind {
            COMMIT => Some(Outcome::Committed),
            ABORT => Some(Outcome::Aborted),
            _ => None,
        }
    }

    pub fn is_marker(&self) -> bool {
        self.outcome().is_some()
    }

    /// `first` is 0 for a loose chunk.
    pub(crate) fn set_chunk(&mut self, chunk: &Chunk, first: u64) {
        self.chunked_message = chunk.message;
        self.chunk_index = chunk.index;
        self.first_chunk = first;
        if first > 0 && !chunk.is_last {
            self.stamp.messages -= u64::from(std::mem::take(&mut self.messages));
            self.stamp.delayed -= u64::from(std::mem::take(&mut self.due) > 0);
        }
    }

    /// Of an entry of which nothing else is known.
    pub(crate) fn at(stamp: Stamp) -> Self {
        Self { stamp, ..Self::default() }
    }

    /// Stands in for an entry that was written off. The last of them carries the totals of all.
    pub(crate) fn of_lost(loss: &Loss, sequence: u64) -> Self {
        let totals = if sequence == loss.last.sequence { loss.last } else { loss.before };
        Self { stamp: Stamp { sequence, time: loss.last.time, ..totals }, kind: LOST, ..Self::default() }
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.kind == LOST
    }

    pub fn is_batch(&self) -> bool {
        self.kind == BATCH
    }

    pub fn is_chunk(&self) -> bool {
        self.kind == CHUNK
    }

    /// It counts, and is delivered, by itself.
    pub fn is_loose_chunk(&self) -> bool {
        self.is_chunk() && self.first_chunk == 0
    }

    /// It is delivered with its message's last chunk, and is no message by itself.
    pub fn is_early_chunk(&self) -> bool {
        self.is_chunk() && self.messages == 0
    }

    /// What erasures go by. `position` is in the entry's own log.
    pub(crate) fn head_at(&self, position: Position) -> Head {
        Head {
            position: self.origin.map_or(position, Into::into),
            is_in_view: self.origin.is_some(),
            sequence: self.stamp.sequence,
            time: self.stamp.time,
            messages: self.messages,
            is_replica: self.is_replica,
            chunked_message: self.is_chunk().then_some(self.chunked_message),
            first_chunk: self.first_chunk,
            is_left_over: false,
        }
    }

    /// The totals before this entry. The time is not known, and is 0.
    pub(crate) fn before(&self) -> Stamp {
        let Stamp { sequence, messages, bytes, delayed, .. } = self.stamp;
        Stamp {
            sequence: sequence - 1,
            time: 0,
            messages: messages - u64::from(self.messages),
            bytes: bytes - u64::from(self.bytes),
            delayed: delayed.saturating_sub((self.due > 0).into()),
            transactional: self.stamp.transactional.wrapping_sub((self.transaction != 0).into()),
            markers: self.stamp.markers.wrapping_sub(self.is_marker().into()),
            ..Stamp::default()
        }
    }

    /// Takes its bytes from `arena`, so that many headers share one allocation.
    pub(crate) fn store(&self, arena: &mut BytesMut) -> Bytes {
        arena.put_u8(HEADER_VERSION);
        self.encode_raw(arena);
        arena.split().freeze()
    }

    /// `None` unless `stored` is the header of the entry numbered `sequence`.
    pub(crate) fn load(stored: &[u8], sequence: u64) -> Option<Self> {
        Self::parse(stored).filter(|header| header.stamp.sequence == sequence)
    }

    pub(crate) fn parse(stored: &[u8]) -> Option<Self> {
        let header = Self::decode(stored.strip_prefix(&[HEADER_VERSION])?).ok()?;
        (header.stamp.sequence > 0
            && header.stamp.messages >= header.messages.into()
            && header.stamp.bytes >= header.bytes.into())
        .then_some(header)
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub header: EntryHeader,
    pub body: Bytes,
}

impl Entry {
    /// What a scan gives in place of an aborted or erased entry: only its stamp is left.
    pub(crate) fn into_marker(self) -> Self {
        Self { header: EntryHeader { kind: ABORT, ..EntryHeader::at(self.header.stamp) }, body: Bytes::new() }
    }

    /// Whether every message of it is erased.
    #[inline]
    pub fn is_erased(&self) -> bool {
        Blanks::of(&self.body).is_some_and(|blanks| blanks.is_whole)
    }

    /// If any of its messages is erased: an `ack_set` with a 1 for each of the others.
    #[inline]
    pub fn remaining(&self) -> Option<Vec<i64>> {
        Blanks::of(&self.body).map(|blanks| blanks.remaining(self.header.messages.max(1)))
    }

    /// Clears its erased messages in `ack_set`, which is empty if it has all.
    #[inline]
    pub fn leave_out_erased(&self, ack_set: &mut Vec<i64>) {
        if let Some(mut remaining) = self.remaining() {
            let is_left = |index: usize| if ack_set.is_empty() { -1 } else { ack_set.get(index).copied().unwrap_or(0) };
            remaining.iter_mut().enumerate().for_each(|(index, word)| *word &= is_left(index));
            *ack_set = remaining;
        }
    }

    /// Returns whether the filter has taken anything. `position` is in the entry's own log.
    pub(crate) fn blank(&mut self, position: Position, filter: &Filter) -> bool {
        filter.apply(&self.header.head_at(position), &self.body).map(|body| self.body = body).is_some()
    }

    pub fn sequence(&self) -> u64 {
        self.header.stamp.sequence
    }
}
