//! Key_Shared: which consumer a key's slot belongs to, and the entries that wait for theirs.
//!
//! A slot that has changed hands waits until its former consumer holds none of it. No other slot waits with it.

use std::collections::{BTreeMap, BTreeSet};

use geminga_wire::pulsar::commands::{IntRange, KeySharedMeta, KeySharedMode};
use rustc_hash::FxHashMap;

use super::ConsumerId;
use crate::base::BrokerError;

const SLOTS: u32 = 1 << 16;
/// After slots have changed hands, so many waiting entries are sorted at a time, since the topic's task waits meanwhile.
const SORTED_AT_ONCE: usize = if cfg!(test) { 3 } else { 2048 };

/// The unacknowledged entries of one slot.
struct Held {
    /// The last that was sent one. Where order is kept, it has them all.
    by: ConsumerId,
    entries: u32,
    /// Messages of which it has only the first chunks. It cannot acknowledge those, so it keeps the slot meanwhile.
    unfinished: u32,
}

#[derive(Default)]
pub(super) struct KeyRouter {
    is_sticky: bool,
    keeps_order: bool,
    /// By last slot: the first slot, and whose they are.
    ranges: BTreeMap<u32, (u32, ConsumerId)>,
    held: FxHashMap<u16, Held>,
    /// Each waiting entry's slot.
    waiting: BTreeMap<u64, u16>,
    /// Each before this one is also in one of the next two.
    unsorted_from: Option<u64>,
    ready: BTreeMap<ConsumerId, BTreeSet<u64>>,
    blocked: BTreeMap<u16, BTreeSet<u64>>,
    /// What those two held before slots changed hands. Freeing it takes time too, and so goes in the same steps.
    outdated: Vec<Box<dyn Iterator<Item = u64> + Send + Sync>>,
}

impl KeyRouter {
    /// The first consumer chooses for all.
    pub(super) fn new(meta: &KeySharedMeta) -> Self {
        Self {
            is_sticky: meta.mode() == KeySharedMode::Sticky,
            keeps_order: !meta.allow_out_of_order_delivery(),
            ..Self::default()
        }
    }

    pub(super) fn add(&mut self, consumer: ConsumerId, meta: &KeySharedMeta) -> Result<(), BrokerError> {
        if (meta.mode() == KeySharedMode::Sticky) != self.is_sticky {
            return Err(BrokerError::ConsumerBusy("the subscription's consumers have another Key_Shared mode".into()));
        }
        if self.is_sticky {
            self.claim(consumer, &meta.hash_ranges)?
        } else {
            self.split(consumer)?
        }
        self.sort_waiting();
        Ok(())
    }

    /// Takes the lower half of the first of the widest ranges, as Pulsar's selector by hash range does.
    fn split(&mut self, consumer: ConsumerId) -> Result<(), BrokerError> {
        let widest = self.ranges.iter_mut().rev().max_by_key(|(last, (first, _))| **last - *first);
        let (first, last) = match widest {
            None => (0, SLOTS),
            Some((last, (first, _))) if *last <= *first + 1 => {
                return Err(BrokerError::Assignment("no hash range is left to split".into()));
            }
            Some((last, (first, _))) => {
                let middle = last - (last - first.saturating_sub(1)) / 2;
                (std::mem::replace(first, middle + 1), middle)
            }
        };
        self.ranges.insert(last, (first, consumer));
        Ok(())
    }

    fn claim(&mut self, consumer: ConsumerId, wanted: &[IntRange]) -> Result<(), BrokerError> {
        let mut ranges = self.ranges.clone();
        for &IntRange { start, end } in wanted {
            let refuse = |why| Err(BrokerError::Assignment(format!("the hash range {start} to {end} {why}")));
            if !(0..=end).contains(&start) || end as u32 >= SLOTS {
                return refuse("is not within 0 to 65535");
            } else if ranges.range(start as u32..).next().is_some_and(|(_, (first, _))| *first <= end as u32) {
                return refuse("overlaps another");
            }
            ranges.insert(end as u32, (start as u32, consumer));
        }
        if wanted.is_empty() {
            return Err(BrokerError::Assignment("a sticky consumer needs a hash range".into()));
        }
        self.ranges = ranges;
        Ok(())
    }

    /// It must hold nothing any more. A split range goes to its upper neighbour, or else its lower.
    pub(super) fn remove(&mut self, consumer: ConsumerId) {
        let own =
            self.ranges.iter().find(|(_, (_, owner))| *owner == consumer).map(|(last, (first, _))| (*first, *last));
        self.ranges.retain(|_, (_, owner)| *owner != consumer);
        self.held.values_mut().filter(|held| held.by == consumer).for_each(|held| held.unfinished = 0);
        if let Some((first, last)) = own.filter(|_| !self.is_sticky) {
            if let Some((_, upper)) = self.ranges.range_mut(last..).next() {
                upper.0 = first;
            } else if let Some((_, lower)) = self.ranges.pop_last() {
                self.ranges.insert(last, lower);
            }
        }
        self.sort_waiting();
    }

    fn sort_waiting(&mut self) {
        let (ready, blocked) = (std::mem::take(&mut self.ready), std::mem::take(&mut self.blocked));
        self.outdated.push(Box::new(ready.into_values().chain(blocked.into_values()).flatten()));
        self.unsorted_from = Some(0);
        self.sort_some();
    }

    /// Goes on sorting, the oldest first.
    pub(super) fn sort_some(&mut self) {
        self.outdated.retain_mut(|rest| rest.nth(SORTED_AT_ONCE).is_some());
        let Some(first) = self.unsorted_from else { return };
        let mut unsorted = self.waiting.range(first..).map(|(sequence, slot)| (*sequence, *slot));
        let some = Vec::from_iter(unsorted.by_ref().take(SORTED_AT_ONCE));
        self.unsorted_from = unsorted.next().map(|(sequence, _)| sequence);
        some.into_iter().for_each(|(sequence, slot)| self.sort(sequence, slot));
    }

    /// Until then, a consumer may have entries waiting although none is ready.
    pub(super) fn is_sorted(&self) -> bool {
        self.unsorted_from.is_none()
    }

    /// The consumer that may be sent entries of `slot` now.
    pub(super) fn taker(&self, slot: u16) -> Option<ConsumerId> {
        let owner = self.ranges.range(u32::from(slot)..).next().filter(|(_, (first, _))| *first <= slot.into());
        let owner = owner.map(|(_, (_, owner))| *owner);
        match self.held.get(&slot) {
            Some(held) if held.unfinished > 0 => Some(held.by),
            Some(held) if self.keeps_order => owner.filter(|owner| *owner == held.by),
            _ => owner,
        }
    }

    pub(super) fn park(&mut self, sequence: u64, slot: u16) {
        self.waiting.insert(sequence, slot);
        if self.unsorted_from.is_none_or(|first| sequence < first) {
            self.sort(sequence, slot);
        }
    }

    fn sort(&mut self, sequence: u64, slot: u16) {
        match self.taker(slot) {
            Some(taker) => self.ready.entry(taker).or_default().insert(sequence),
            None => self.blocked.entry(slot).or_default().insert(sequence),
        };
    }

    pub(super) fn unpark(&mut self, sequence: u64) {
        let Some(slot) = self.waiting.remove(&sequence) else { return };
        if let Some(ready) = self.taker(slot).and_then(|taker| self.ready.get_mut(&taker)) {
            ready.remove(&sequence);
        } else if self.blocked.get_mut(&slot).is_some_and(|blocked| blocked.remove(&sequence) && blocked.is_empty()) {
            self.blocked.remove(&slot);
        }
    }

    /// Gives back the memory of a burst that is over.
    pub(super) fn shrink(&mut self) {
        self.held.shrink_to(2 * self.held.len());
    }

    pub(super) fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn first_waiting(&self) -> Option<u64> {
        self.waiting.keys().next().copied()
    }

    /// The oldest entry that waits for nothing but `consumer`.
    pub(super) fn first_ready(&self, consumer: ConsumerId) -> Option<u64> {
        self.ready.get(&consumer)?.first().copied()
    }

    /// The same for all consumers that have one.
    pub(super) fn first_ready_of_each(&self) -> impl Iterator<Item = (ConsumerId, u64)> {
        self.ready.iter().filter_map(|(consumer, ready)| Some((*consumer, *ready.first()?)))
    }

    pub(super) fn hold(&mut self, slot: u16, consumer: ConsumerId) {
        let held = self.held.entry(slot).or_insert(Held { by: consumer, entries: 0, unfinished: 0 });
        held.by = consumer;
        held.entries += 1;
    }

    /// The slot's holder has been sent a message's first chunk, or its last.
    pub(super) fn note_chunk(&mut self, slot: u16, is_first: bool) {
        self.change_slot(slot, |held| {
            held.unfinished = held.unfinished.saturating_add_signed(if is_first { 1 } else { -1 })
        });
    }

    pub(super) fn release(&mut self, slot: u16) {
        match self.held.get_mut(&slot) {
            Some(held) if held.entries > 1 => held.entries -= 1,
            _ if self.waiting.is_empty() => drop(self.held.remove(&slot)),
            _ => self.change_slot(slot, |held| held.entries -= 1),
        }
    }

    fn change_slot(&mut self, slot: u16, change: impl FnOnce(&mut Held)) {
        let earlier = self.taker(slot);
        if self.held.get_mut(&slot).map(|held| (change(held), held.entries)) == Some(((), 0)) {
            self.held.remove(&slot);
        }
        match earlier {
            _ if self.taker(slot) == earlier => {}
            Some(_) => self.sort_waiting(),
            None => self.blocked.remove(&slot).into_iter().flatten().for_each(|sequence| self.sort(sequence, slot)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_halve_as_pulsars_do() {
        let (meta, mut router) = (KeySharedMeta::default(), KeyRouter::default());
        (0..4).for_each(|consumer| router.add(consumer, &meta).unwrap());
        let owners = |router: &KeyRouter| {
            [16_384, 16_385, 32_768, 32_769, 49_152, 49_153, 65_535].map(|slot| router.taker(slot).unwrap())
        };
        assert_eq!(owners(&router), [2, 1, 1, 3, 3, 0, 0]);
        [0, 2].into_iter().for_each(|consumer| router.remove(consumer));
        assert_eq!(owners(&router), [1, 1, 1, 3, 3, 3, 3]);
    }

    #[test]
    fn a_slot_changes_hands_only_between_messages() {
        let meta = KeySharedMeta::default();
        let mut router = KeyRouter::new(&meta);
        router.add(0, &meta).unwrap();
        router.hold(7, 0);
        router.note_chunk(7, true);
        router.add(1, &meta).unwrap();
        [2, 3].into_iter().for_each(|sequence| router.park(sequence, 7));
        assert_eq!((router.first_ready(0), router.first_ready(1)), (Some(2), None));
        router.unpark(2);
        router.hold(7, 0);
        router.note_chunk(7, false);
        assert_eq!((router.first_ready(0), router.first_ready(1)), (None, None));
        (0..2).for_each(|_| router.release(7));
        assert_eq!((router.first_ready(0), router.first_ready(1)), (None, Some(3)));
    }

    #[test]
    fn a_key_stays_in_order_and_at_one_consumer_while_consumers_come_and_go() {
        for seed in 0..300 {
            let (mut random, meta) = (fastrand::Rng::with_seed(seed), KeySharedMeta::default());
            let (mut router, slots) = (KeyRouter::new(&meta), [(); 8].map(|()| random.u16(..)));
            let (mut consumers, mut unacked) = (Vec::new(), BTreeMap::<u64, (u16, ConsumerId)>::new());
            let mut undelivered = BTreeMap::<u64, u16>::new();
            for step in 0..400 {
                match random.u8(..20) {
                    _ if step >= 300 && !consumers.is_empty() => {
                        std::mem::take(&mut unacked).into_values().for_each(|(slot, _)| router.release(slot))
                    }
                    0 if !consumers.is_empty() => {
                        let leaver = consumers.swap_remove(random.usize(..consumers.len()));
                        for (sequence, (slot, _)) in
                            unacked.clone().into_iter().filter(|(_, (_, holder))| *holder == leaver)
                        {
                            unacked.remove(&sequence);
                            undelivered.insert(sequence, slot);
                            router.release(slot);
                            router.park(sequence, slot);
                        }
                        router.remove(leaver);
                    }
                    0..2 => consumers.extend(router.add(step, &meta).map(|()| step)),
                    2..8 => random
                        .choice(unacked.clone().into_keys())
                        .and_then(|sequence| unacked.remove(&sequence))
                        .into_iter()
                        .for_each(|(slot, _)| router.release(slot)),
                    _ => router.park(step, *undelivered.entry(step).or_insert(slots[random.usize(..8)])),
                }
                if step >= 300 || random.bool() {
                    router.sort_some();
                }
                for consumer in consumers.iter().filter(|_| step >= 300 || random.bool()) {
                    while let Some(sequence) = router.first_ready(*consumer) {
                        let slot = undelivered.remove(&sequence).unwrap();
                        assert!(!undelivered.range(..sequence).any(|(_, other)| *other == slot), "seed {seed}");
                        assert!(
                            unacked.values().all(|(other, holder)| *other != slot || holder == consumer),
                            "seed {seed}"
                        );
                        router.unpark(sequence);
                        router.hold(slot, *consumer);
                        unacked.insert(sequence, (slot, *consumer));
                    }
                }
            }
            assert_eq!((undelivered.len(), router.waiting_count()), (0, 0), "seed {seed}");
        }
    }
}
