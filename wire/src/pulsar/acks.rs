//! Acknowledgements in terms that every cluster understands: by where each entry was first stored.

use std::collections::BTreeMap;
use std::ops::Range;

use prost::Message;
use rangemap::RangeSet;

use crate::{Position, stable_hash};

/// Stands for the cluster in which an entry was first stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin(pub u64);

impl Origin {
    /// What a log calls its own cluster, whose name it does not know.
    pub const HERE: Self = Self(0);

    pub fn of(cluster: &str) -> Self {
        Self(stable_hash(&[cluster.as_bytes()]).max(1))
    }

    pub fn at(self, position: Position) -> EntryKey {
        EntryKey { origin: self, position }
    }

    pub fn first(self) -> EntryKey {
        self.at(Position::default())
    }
}

/// Names an entry in all clusters. Every log has the entries of one origin in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntryKey {
    pub origin: Origin,
    pub position: Position,
}

impl EntryKey {
    pub fn next(self) -> Self {
        self.origin.at(self.position.next())
    }
}

/// A range may take in positions at which its origin has no message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AckSet {
    /// None spans two origins.
    whole: RangeSet<EntryKey>,
    /// Pulsar's `ack_set` of each batch that is acknowledged in part.
    partial: BTreeMap<EntryKey, Vec<i64>>,
}

/// An [`AckSet`] as it is sent and stored.
#[derive(Clone, PartialEq, Message)]
pub struct AckList {
    #[prost(message, repeated, tag = 1)]
    items: Vec<AckItem>,
}

#[derive(Clone, PartialEq, Message)]
struct AckItem {
    #[prost(fixed64, tag = 1)]
    origin: u64,
    #[prost(uint64, tag = 2)]
    segment: u64,
    #[prost(uint64, tag = 3)]
    entry: u64,
    /// How much higher the segment of the range's end is.
    #[prost(uint64, tag = 4)]
    segments: u64,
    #[prost(uint64, tag = 5)]
    end_entry: u64,
    /// With any, this is one batch and no range.
    #[prost(sfixed64, repeated, tag = 6)]
    unacked: Vec<i64>,
}

/// At least what an item takes in a list, without its `ack_set`.
const ITEM_BYTES: usize = 64;

impl AckSet {
    pub fn is_empty(&self) -> bool {
        self.whole.is_empty() && self.partial.is_empty()
    }

    /// Ranges and batches.
    pub fn len(&self) -> usize {
        self.whole.len() + self.partial.len()
    }

    pub fn add_range(&mut self, origin: Origin, positions: Range<Position>) {
        if positions.is_empty() {
            return;
        }
        let range = origin.at(positions.start)..origin.at(positions.end);
        while let Some(key) = self.partial.range(range.clone()).next().map(|(key, _)| *key) {
            self.partial.remove(&key);
        }
        self.whole.insert(range);
    }

    /// Adds the messages of a batch that have a 0 in `ack_set`.
    pub fn add_part(&mut self, key: EntryKey, ack_set: &[i64]) {
        if !self.whole.contains(&key) && !ack_set.is_empty() {
            let unacked = self.partial.entry(key).or_insert_with(|| ack_set.into());
            unacked.truncate(ack_set.len());
            unacked.iter_mut().zip(ack_set).for_each(|(word, other)| *word &= other);
        }
    }

    pub fn add(&mut self, other: &Self) {
        other.whole.iter().for_each(|it| self.add_range(it.start.origin, it.start.position..it.end.position));
        other.partial.iter().for_each(|(key, ack_set)| self.add_part(*key, ack_set));
    }

    /// A batch stays if more of it is acknowledged here.
    pub fn remove(&mut self, other: &Self) {
        other.whole.iter().for_each(|range| self.whole.remove(range.clone()));
        for (key, ack_set) in &other.partial {
            if self.partial.get(key) == Some(ack_set) {
                self.partial.remove(key);
            }
        }
    }

    /// Removes all that comes before `end` in its origin.
    pub fn remove_before(&mut self, end: EntryKey) {
        let range = end.origin.first()..end;
        while let Some(key) = self.partial.range(range.clone()).next().map(|(key, _)| *key) {
            self.partial.remove(&key);
        }
        if !range.is_empty() {
            self.whole.remove(range);
        }
    }

    /// Drops the lowest items beyond `len`, and returns how many.
    pub fn truncate(&mut self, len: usize) -> usize {
        let excess = self.len().saturating_sub(len);
        for _ in 0..excess {
            match self.whole.first().cloned().filter(|_| self.whole.len() > self.partial.len()) {
                Some(range) => self.whole.remove(range),
                None => drop(self.partial.pop_first()),
            }
        }
        excess
    }

    /// `None` if none of the entry is acknowledged, and empty if all of it is.
    pub fn ack_set(&self, key: EntryKey) -> Option<&[i64]> {
        self.whole.contains(&key).then_some(&[][..]).or_else(|| self.partial.get(&key).map(Vec::as_slice))
    }

    /// The lowest key that it names and that is not below `from`, in any origin.
    pub fn first_from(&self, from: EntryKey) -> Option<EntryKey> {
        let rest = from..Origin(u64::MAX).at(Position { segment: u64::MAX, entry: u64::MAX });
        let whole = self.whole.overlapping(rest).next().map(|range| range.start.max(from));
        whole.into_iter().chain(self.partial.range(from..).next().map(|(key, _)| *key)).min()
    }

    /// Whether it holds all that `other` does, batches in part aside.
    pub fn covers(&self, other: &Self) -> bool {
        other.whole.iter().all(|range| self.whole.gaps(range).next().is_none())
    }

    /// Its first items, as far as a list of them fits `bytes_max`, and at least one.
    pub fn page(&self, bytes_max: usize) -> Self {
        let whole = RangeSet::from_iter(self.whole.iter().take((bytes_max / ITEM_BYTES).max(1)).cloned());
        let (mut bytes, mut partial) = (whole.len() * ITEM_BYTES, BTreeMap::new());
        for (key, ack_set) in &self.partial {
            bytes += ITEM_BYTES + size_of_val(&ack_set[..]);
            if bytes > bytes_max && !(whole.is_empty() && partial.is_empty()) {
                break;
            }
            partial.insert(*key, ack_set.clone());
        }
        Self { whole, partial }
    }

    /// The list that is stored.
    pub fn to_list(&self) -> AckList {
        let item = |EntryKey { origin, position: Position { segment, entry } }| AckItem {
            origin: origin.0,
            segment,
            entry,
            ..AckItem::default()
        };
        let whole = self.whole.iter().map(|Range { start, end }| AckItem {
            segments: end.position.segment - start.position.segment,
            end_entry: end.position.entry,
            ..item(*start)
        });
        let partial = self.partial.iter().map(|(key, unacked)| AckItem { unacked: unacked.clone(), ..item(*key) });
        AckList { items: whole.chain(partial).collect() }
    }
}

impl AckList {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// With the origin `to` in the place of `from`.
    pub fn renamed(mut self, from: Origin, to: Origin) -> Self {
        self.items.iter_mut().filter(|item| item.origin == from.0).for_each(|item| item.origin = to.0);
        self
    }

    pub fn to_set(&self) -> AckSet {
        let mut set = AckSet::default();
        for &AckItem { origin, segment, entry, segments, end_entry, ref unacked } in &self.items {
            let start = Position { segment, entry };
            match segment.checked_add(segments).filter(|_| unacked.is_empty()) {
                Some(segment) => set.add_range(Origin(origin), start..Position { segment, entry: end_entry }),
                None => set.add_part(Origin(origin).at(start), unacked),
            }
        }
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_carry_exactly_what_was_added() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let at = |number: u64| Position { segment: number / 20, entry: number % 20 };
            let (mut owed, mut arrived) = (AckSet::default(), AckSet::default());
            let mut unacked = [[0xff_i64; 100]; 2];
            for round in 0.. {
                let (origin, first) = (random.usize(..2), random.usize(..95));
                if round < 60 && random.bool() {
                    let end = first + random.usize(..5);
                    owed.add_range(Origin(origin as u64), at(first as u64)..at(end as u64));
                    unacked[origin][first..end].fill(0);
                } else if round < 60 {
                    let word = random.i64(0..0xff);
                    owed.add_part(Origin(origin as u64).at(at(first as u64)), &[word]);
                    unacked[origin][first] &= word;
                } else if owed.is_empty() {
                    break;
                }
                if random.u8(..4) == 0 {
                    let page = owed.page(random.usize(..400));
                    arrived.add(&AckList::decode(&page.to_list().encode_to_vec()[..]).unwrap().to_set());
                    owed.remove(&page);
                }
            }
            for (origin, number) in (0..2).flat_map(|origin| (0..100).map(move |number| (origin, number))) {
                let found = arrived.ack_set(Origin(origin as u64).at(at(number as u64)));
                let word = found.map_or(0xff, |words| words.first().copied().unwrap_or(0));
                assert_eq!(word, unacked[origin][number], "seed {seed}");
            }
        }
    }
}
