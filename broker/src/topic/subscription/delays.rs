//! The entries that a subscription has read and that are not due yet, at eight bytes each.

use std::collections::{BTreeMap, BTreeSet};

use geminga_wire::clock::Millis;

const OFFSET_BITS: u32 = 8;
const SLOT_BITS: u32 = 16;
const DUE_SHIFT: u32 = OFFSET_BITS + SLOT_BITS;
/// About 35 years, of which a quarter lie in the past.
const TIME_SPAN: Millis = u64::MAX >> DUE_SHIFT;
/// About what a block takes in the two trees.
const BLOCK_BYTES: usize = 112;

/// A due time after the origin, the entry's offset in its block, and its slot. So they sort by time, and then by sequence.
type Packed = u64;

/// It is rebuilt by reading the entries again.
#[derive(Default)]
pub(super) struct Delays {
    origin: Millis,
    /// Each has consecutive sequence numbers' entries, the earliest last. None is empty.
    blocks: BTreeMap<u64, Vec<Packed>>,
    /// The earliest time in each block, with its number.
    by_time: BTreeSet<(Millis, u64)>,
    len: usize,
    capacity: usize,
}

fn sequence_of(block: u64, packed: Packed) -> u64 {
    block << OFFSET_BITS | u64::from((packed >> SLOT_BITS) as u8)
}

impl Delays {
    pub(super) fn bytes(&self) -> usize {
        self.blocks.len() * BLOCK_BYTES + self.capacity * size_of::<Packed>()
    }

    /// How many are due later than `now`.
    pub(super) fn count_after(&self, now: Millis) -> usize {
        let is_due = |time: Millis| self.origin + time <= now;
        let blocks = self.by_time.iter().take_while(|(time, _)| is_due(*time)).map(|(_, block)| &self.blocks[block]);
        self.len - blocks.map(|all| all.len() - all.partition_point(|it| !is_due(it >> DUE_SHIFT))).sum::<usize>()
    }

    fn change<T>(&mut self, block: u64, change: impl FnOnce(&mut Vec<Packed>) -> T) -> T {
        let (all, earliest) =
            (self.blocks.entry(block).or_default(), |all: &[Packed]| all.last().map(|it| (it >> DUE_SHIFT, block)));
        let (earlier, len, capacity) = (earliest(all), all.len(), all.capacity());
        let outcome = change(all);
        if all.len() <= all.capacity() / 4 {
            all.shrink_to(2 * all.len());
        }
        (self.len, self.capacity) = (self.len + all.len() - len, self.capacity + all.capacity() - capacity);
        if earliest(all) != earlier {
            earlier.iter().for_each(|it| _ = self.by_time.remove(it));
            self.by_time.extend(earliest(all));
        }
        if all.is_empty() {
            self.blocks.remove(&block);
        }
        outcome
    }

    /// It must not have `sequence` yet.
    pub(super) fn insert(&mut self, sequence: u64, due: Millis, slot: u16, now: Millis) {
        if self.len == 0 {
            self.origin = now.saturating_sub(TIME_SPAN / 4);
        }
        let time = due.saturating_sub(self.origin).min(TIME_SPAN);
        let packed = time << DUE_SHIFT | u64::from(sequence as u8) << SLOT_BITS | u64::from(slot);
        self.change(sequence >> OFFSET_BITS, |all| all.insert(all.partition_point(|it| *it > packed), packed));
    }

    pub(super) fn next_due(&self) -> Option<Millis> {
        self.by_time.first().map(|(time, _)| self.origin + time)
    }

    /// An entry that is due, with its slot.
    pub(super) fn take_due(&mut self, now: Millis) -> Option<(u64, u16)> {
        let (_, block) = *self.by_time.first().filter(|(time, _)| self.origin + time <= now)?;
        self.change(block, Vec::pop).map(|packed| (sequence_of(block, packed), packed as u16))
    }

    pub(super) fn forget(&mut self, sequence: u64) {
        let block = sequence >> OFFSET_BITS;
        self.change(block, |all| all.retain(|it| sequence_of(block, *it) != sequence));
    }

    pub(super) fn forget_through(&mut self, mark: u64) {
        while let Some(block) = self.blocks.keys().next().copied().filter(|block| *block <= mark >> OFFSET_BITS) {
            self.change(block, |all| all.retain(|it| sequence_of(block, *it) > mark));
            if block == mark >> OFFSET_BITS {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Millis = 1_800_000_000_000;

    #[test]
    fn entries_come_out_by_time_and_then_by_sequence() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut delays, mut model, mut now) = (Delays::default(), BTreeSet::new(), START);
            let mut sequences = Vec::from_iter(1..1500);
            random.shuffle(&mut sequences);
            for sequence in sequences {
                let (due, slot, other) = (now + random.u64(..300) - 20, random.u16(..), random.u64(..1500));
                delays.insert(sequence, due, slot, now);
                model.insert((due, sequence, slot));
                match random.u8(..100) {
                    0 => (delays.forget_through(other), model.retain(|it| it.1 > other)),
                    1..20 => (delays.forget(other), model.retain(|it| it.1 != other)),
                    _ => (now += random.u64(..2), ()),
                };
                assert_eq!(delays.count_after(now), model.iter().filter(|it| it.0 > now).count(), "seed {seed}");
                assert_eq!(delays.next_due(), model.first().map(|it| it.0));
                let due = model.first().copied().filter(|it| it.0 <= now && model.remove(it));
                assert_eq!(delays.take_due(now), due.map(|(_, sequence, slot)| (sequence, slot)), "seed {seed}");
            }
            delays.forget_through(u64::MAX);
            assert_eq!((delays.bytes(), delays.next_due()), (0, None));
        }
    }

    #[test]
    fn a_time_beyond_the_span_is_never_due() {
        let mut delays = Delays::default();
        delays.insert(1, Millis::MAX, 0, START);
        assert_eq!(delays.take_due(START + 25 * 365 * geminga_wire::units::DAY), None);
        assert_eq!(delays.take_due(Millis::MAX), Some((1, 0)));
    }
}
