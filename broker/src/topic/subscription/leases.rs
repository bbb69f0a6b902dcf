//! The entries that the consumers of a Shared or Key_Shared subscription hold.

use rustc_hash::FxHashMap;

use super::ConsumerId;

pub(super) struct Lease {
    pub(super) consumer: ConsumerId,
    pub(super) messages: u32,
    pub(super) slot: u16,
}

/// Each delivery and each acknowledgement looks one up, which in a tree would take a tenth of their time.
#[derive(Default)]
pub(super) struct Leases {
    by_sequence: FxHashMap<u64, Lease>,
    /// There is none before this entry.
    first: u64,
}

impl Leases {
    pub(super) fn len(&self) -> usize {
        self.by_sequence.len()
    }

    pub(super) fn get(&self, sequence: u64) -> Option<&Lease> {
        self.by_sequence.get(&sequence)
    }

    pub(super) fn get_mut(&mut self, sequence: u64) -> Option<&mut Lease> {
        self.by_sequence.get_mut(&sequence)
    }

    pub(super) fn insert(&mut self, sequence: u64, lease: Lease) {
        self.first = if self.by_sequence.is_empty() { sequence } else { self.first.min(sequence) };
        self.by_sequence.insert(sequence, lease);
    }

    pub(super) fn remove(&mut self, sequence: u64) -> Option<Lease> {
        self.by_sequence.remove(&sequence)
    }

    /// The oldest first.
    pub(super) fn held_by(&self, consumer: ConsumerId) -> Vec<u64> {
        self.sorted_where(|_, lease| lease.consumer == consumer)
    }

    /// Takes out those up to and including `mark`, the oldest first.
    pub(super) fn take_through(&mut self, mark: u64) -> Vec<(u64, Lease)> {
        let passed = self.first..mark + 1;
        self.first = self.first.max(passed.end);
        let found = match passed.end.saturating_sub(passed.start) <= self.by_sequence.capacity() as u64 {
            true => Vec::from_iter(passed.filter(|sequence| self.by_sequence.contains_key(sequence))),
            false => self.sorted_where(|sequence, _| sequence <= mark),
        };
        found.into_iter().filter_map(|sequence| Some((sequence, self.remove(sequence)?))).collect()
    }

    fn sorted_where(&self, test: impl Fn(u64, &Lease) -> bool) -> Vec<u64> {
        let found = self.by_sequence.iter().filter(|(sequence, lease)| test(**sequence, lease));
        let mut found = Vec::from_iter(found.map(|(sequence, _)| *sequence));
        found.sort_unstable();
        found
    }

    /// Gives back the memory of a burst that is over.
    pub(super) fn shrink(&mut self) {
        self.by_sequence.shrink_to(2 * self.by_sequence.len());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_mark_takes_every_lease_that_it_has_passed_wherever_it_moves() {
        for seed in 0..200 {
            let (mut random, mut leases, mut held) =
                (fastrand::Rng::with_seed(seed), Leases::default(), BTreeSet::new());
            let span = random.u64(2..2000);
            for _ in 0..300 {
                let sequence = random.u64(1..span);
                match random.u8(..12) {
                    0 => {
                        let later = held.split_off(&(sequence + 1));
                        let taken = leases.take_through(sequence).into_iter().map(|(sequence, _)| sequence);
                        assert!(taken.eq(std::mem::replace(&mut held, later)), "seed {seed}");
                    }
                    1 => leases.shrink(),
                    2..5 => assert_eq!(leases.remove(sequence).is_some(), held.remove(&sequence), "seed {seed}"),
                    _ => {
                        leases.insert(sequence, Lease { consumer: sequence % 2, messages: 1, slot: 0 });
                        held.insert(sequence);
                    }
                }
                assert!(leases.held_by(1).iter().eq(held.iter().filter(|it| *it % 2 == 1)), "seed {seed}");
            }
        }
    }
}
