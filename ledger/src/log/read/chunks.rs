//! Finds the chunks of one message for a consumer, which gets it whole or not at all (R11).

use geminga_wire::Position;
use geminga_wire::deletion::Cause;

use super::{LogReader, ReadLane};
use crate::log::core::CursorId;
use crate::{Entry, EntryHeader, Gap};

/// Goes through the chunks that come before a message's last.
pub struct ChunkWalk {
    last: EntryHeader,
    next: u64,
    next_index: u32,
}

#[expect(clippy::large_enum_variant, reason = "it is only returned, and a box would cost an allocation an entry")]
pub enum Walked {
    Chunk(Position, Entry),
    /// Only the last is left.
    Done,
    /// One is gone. The cursor has been moved past the message, with a gap unless that is erased.
    Broken,
    /// Ask again once the log has made progress.
    Pending,
}

impl ChunkWalk {
    /// `None` unless `header` is of a message's last chunk.
    pub fn before(header: &EntryHeader) -> Option<Self> {
        (header.first_chunk > 0 && !header.is_early_chunk()).then_some(Self {
            last: *header,
            next: header.first_chunk,
            next_index: 0,
        })
    }

    pub fn next_sequence(&self) -> u64 {
        self.next
    }

    pub fn last_sequence(&self) -> u64 {
        self.last.stamp.sequence
    }

    fn wants(&self, header: &EntryHeader) -> bool {
        header.first_chunk == self.last.first_chunk && header.chunk_index == self.next_index
    }
}

impl LogReader<'_> {
    /// The cursor need not be before the chunks, and the TTL has no say: only the last counts for that.
    pub fn next_chunk(&mut self, id: CursorId, walk: &mut ChunkWalk) -> Walked {
        while walk.next_index < walk.last.chunk_index {
            let is_missing =
                walk.next >= walk.last_sequence() || (walk.next_index == 0 && walk.next > walk.last.first_chunk);
            if is_missing || walk.next <= self.core.fence().sequence {
                self.pass_broken(id, &walk.last, is_missing);
                return Walked::Broken;
            } else if self.core.visibility().aborted_at(walk.next).is_some()
                || self.reader.headers.index().header(walk.next).is_ok_and(|header| !walk.wants(header))
            {
                walk.next += 1;
                continue;
            }
            let entry = self.entry_for(id, ReadLane::Chunks, walk.next);
            let Some((entry, position)) = entry.zip(self.core.position_of(walk.next)) else { return Walked::Pending };
            walk.next += 1;
            if walk.wants(&entry.header) && entry.is_erased() {
                self.reader.read_ahead.leave(self.core, (id, ReadLane::Chunks));
                self.cursors.change(self.core, id, |cursor| cursor.ack(&walk.last, &[]));
                return Walked::Broken;
            } else if walk.wants(&entry.header) {
                walk.next_index += 1;
                return Walked::Chunk(entry.header.origin.map_or(position, Into::into), entry);
            }
        }
        self.reader.read_ahead.leave(self.core, (id, ReadLane::Chunks));
        self.cursors.note_delivered(self.core, id, walk.last.stamp);
        Walked::Done
    }

    fn pass_broken(&mut self, id: CursorId, header: &EntryHeader, is_lost: bool) {
        self.reader.read_ahead.leave(self.core, (id, ReadLane::Chunks));
        let sequence = header.stamp.sequence;
        let Some(last) =
            self.core.position_of(sequence).filter(|_| self.cursors.get(id).is_some_and(|it| !it.is_acked(sequence)))
        else {
            return;
        };
        let deletion =
            self.core.history().deletions.iter().find(|deletion| deletion.last.stamp.sequence >= header.first_chunk);
        let cause = deletion.filter(|_| !is_lost).map_or(Cause::Lost, |deletion| Cause::from_name(&deletion.cause));
        self.cursors.record_gap(self.core, id, Gap { cause, first: Some(last), last, messages: Some(1) });
        self.cursors.change(self.core, id, |cursor| cursor.ack(header, &[]));
    }
}
