//! Puts chunked messages together, in bounded memory. Chunks may be repeated, out of order, and mixed with others'.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use geminga_wire::Position;

use super::decode::{Entry, over_limit};
use crate::{Error, MessageId};

const INCOMPLETE_MAX: usize = 1000;
/// What a chunk costs beyond its content, so that the limit also bounds empty ones.
const CHUNK_OVERHEAD_BYTES: usize = 64;

struct Incomplete {
    /// A producer that restarts may use a uuid again.
    uuid_and_time: (String, u64),
    /// The entry of its highest chunk so far.
    id: MessageId,
    parts: BTreeMap<i32, Bytes>,
    positions: BTreeSet<Position>,
    bytes: usize,
    idle_checks: u32,
}

impl Incomplete {
    /// Its id, and its other entries.
    fn entries(mut self) -> (MessageId, Vec<Position>) {
        let first_chunk = self.positions.first().copied().unwrap_or(self.id.position);
        self.positions.remove(&self.id.position);
        (MessageId { first_chunk, ..self.id }, self.positions.into_iter().collect())
    }
}

/// A message that is whole or cannot be read, and the entries that it has beside its id's.
pub(super) type Assembled = (Result<Entry, Error>, Vec<Position>);

#[derive(Default)]
pub(super) struct Assembler {
    /// Oldest first.
    incomplete: Vec<Incomplete>,
}

impl Assembler {
    pub(super) fn is_empty(&self) -> bool {
        self.incomplete.is_empty()
    }

    pub(super) fn bytes(&self) -> usize {
        self.incomplete.iter().map(|one| one.bytes).sum()
    }

    /// Returns the chunk's message if it is now whole, or a message that had to make room.
    pub(super) fn add(&mut self, Entry { id, mut metadata, content }: Entry, bytes_max: usize) -> Option<Assembled> {
        let (index, count) = (metadata.chunk_id(), metadata.num_chunks_from_msg());
        if !(0..count).contains(&index) {
            return Some((Err(Error::unreadable(id, format!("it is chunk {index} of {count}"))), Vec::new()));
        }
        let uuid_and_time = (metadata.uuid.take().unwrap_or_default(), metadata.publish_time);
        let place = self.incomplete.iter().position(|one| one.uuid_and_time == uuid_and_time).unwrap_or_else(|| {
            let (parts, positions) = Default::default();
            self.incomplete.push(Incomplete { uuid_and_time, id, parts, positions, bytes: 0, idle_checks: 0 });
            self.incomplete.len() - 1
        });
        let (one, size) = (&mut self.incomplete[place], metadata.total_chunk_msg_size().max(0) as usize);
        // Of one that is too large only the entries are kept, so that it fails once and can be acknowledged whole.
        let content = if size > bytes_max { Bytes::new() } else { content };
        one.bytes += content.len() + if one.positions.insert(id.position) { CHUNK_OVERHEAD_BYTES } else { 0 };
        one.bytes -= one.parts.insert(index, content).map_or(0, |repeated| repeated.len());
        one.idle_checks = 0;
        if one.parts.last_key_value().is_some_and(|(highest, _)| *highest == index) {
            one.id = id;
        }
        if one.parts.len() < count as usize {
            return self.make_room(bytes_max);
        }
        let mut whole = self.incomplete.remove(place);
        let parts: Vec<_> = std::mem::take(&mut whole.parts).into_values().collect();
        let (id, others) = whole.entries();
        let entry = if size > bytes_max {
            Err(Error::unreadable(id, over_limit(size, bytes_max)))
        } else if parts.iter().map(Bytes::len).sum::<usize>() != size {
            Err(Error::unreadable(id, "its chunks do not add up to its size"))
        } else {
            Ok(Entry { id, metadata, content: parts.concat().into() })
        };
        Some((entry, others))
    }

    /// The largest goes, since that always makes room for a chunk. It stays unacknowledged.
    fn make_room(&mut self, bytes_max: usize) -> Option<Assembled> {
        let place = if self.bytes() > bytes_max {
            (0..self.incomplete.len()).max_by_key(|place| self.incomplete[*place].bytes)
        } else {
            (self.incomplete.len() > INCOMPLETE_MAX).then_some(0)
        };
        let (id, others) = self.incomplete.remove(place?).entries();
        Some((Err(Error::unreadable(id, "too many chunked messages are incomplete at once")), others))
    }

    /// Gives up the messages that have had no chunk through `checks_max` calls, and returns their entries.
    pub(super) fn take_abandoned(&mut self, checks_max: u32) -> Vec<Position> {
        self.incomplete.iter_mut().for_each(|one| one.idle_checks += 1);
        self.incomplete.extract_if(.., |one| one.idle_checks > checks_max).flat_map(|one| one.positions).collect()
    }
}

#[cfg(test)]
mod tests {
    use geminga_wire::pulsar::MessageMetadata;

    use super::*;

    fn at(entry: u64) -> Position {
        Position { segment: 1, entry }
    }

    /// One of three, each of 100 times its index.
    fn chunk(entry: u64, uuid: &str, index: i32) -> Entry {
        let metadata = MessageMetadata {
            uuid: Some(uuid.into()),
            chunk_id: Some(index),
            num_chunks_from_msg: Some(3),
            total_chunk_msg_size: Some(300),
            ..MessageMetadata::default()
        };
        Entry { id: at(entry).into(), metadata, content: vec![index as u8; 100].into() }
    }

    #[test]
    fn mixed_and_repeated_chunks_make_one_message_and_the_rest_is_given_up() {
        let mut assembler = Assembler::default();
        for (entry, uuid, index) in [(0, "a", 0), (1, "b", 0), (2, "a", 0), (4, "a", 2)] {
            assert!(assembler.add(chunk(entry, uuid, index), 1000).is_none());
        }
        let (entry, others) = assembler.add(chunk(3, "a", 1), 1000).unwrap();
        let Entry { id, content, .. } = entry.unwrap();
        assert_eq!((id.first_chunk, id.position, others), (at(0), at(4), vec![at(0), at(2), at(3)]));
        assert_eq!(content, [[0; 100], [1; 100], [2; 100]].concat());
        assert_eq!((assembler.take_abandoned(1), assembler.take_abandoned(1)), (vec![], vec![at(1)]));
    }

    #[test]
    fn the_limit_bounds_one_message_and_all_together() {
        let failed = |assembled: Option<Assembled>| assembled.and_then(|(entry, _)| entry.err()?.message_id());
        let mut assembler = Assembler::default();
        let outcomes = [0, 1, 2].map(|index| failed(assembler.add(chunk(index as u64, "a", index), 299)));
        assert_eq!(outcomes, [None, None, Some(at(2).into())]);
        for entry in 0..100 {
            assert_eq!(failed(assembler.add(chunk(entry, &entry.to_string(), 0), 500)).is_some(), entry >= 3);
        }
        assert_eq!(assembler.incomplete.len(), 3);
    }
}
