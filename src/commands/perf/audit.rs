//! Checks what one subscription receives for order and completeness.

use std::collections::BTreeMap;

use serde::Serialize;

use super::label::Label;

const PAGE_WORDS: usize = 64;
const PAGE_NUMBERS: u64 = 64 * PAGE_WORDS as u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Checks {
    /// `None` if the run ended while messages may still have been on their way.
    pub missing: Option<u64>,
    /// `None` for Shared subscriptions, which promise no order.
    pub out_of_order: Option<u64>,
    /// No fault: a lost connection causes them.
    pub duplicates: u64,
    /// Messages that were not part of the run, and so not checked.
    pub foreign: u64,
}

impl Checks {
    pub fn are_passed(&self) -> bool {
        self.missing.unwrap_or(0) == 0 && self.out_of_order.unwrap_or(0) == 0
    }
}

type Page = Box<[u64; PAGE_WORDS]>;

/// A set of numbers that costs next to nothing where it has no holes.
#[derive(Default)]
struct Seen {
    /// A page that is full has no bits.
    pages: BTreeMap<u64, (u64, Option<Page>)>,
    count: u64,
    span: Option<(u64, u64)>,
}

impl Seen {
    /// Whether it is new.
    fn insert(&mut self, number: u64) -> bool {
        let new_page = || (0, Some(Box::new([0; PAGE_WORDS])));
        let (count, page) = self.pages.entry(number / PAGE_NUMBERS).or_insert_with(new_page);
        let (index, bit) = ((number / 64) as usize % PAGE_WORDS, 1 << (number % 64));
        let Some(word) = page.as_mut().map(|words| &mut words[index]).filter(|word| **word & bit == 0) else {
            return false;
        };
        *word |= bit;
        *count += 1;
        page.take_if(|_| *count == PAGE_NUMBERS);
        self.count += 1;
        self.span = Some(self.span.map_or((number, number), |(low, high)| (low.min(number), high.max(number))));
        true
    }
}

#[derive(Default)]
pub struct Audit {
    /// By run.
    seen: BTreeMap<u32, Seen>,
    /// The highest number of each run, partition and key, within which order is promised.
    highest: BTreeMap<(u32, u32, u16), u64>,
    pub out_of_order: u64,
    pub duplicates: u64,
    pub foreign: u64,
}

impl Audit {
    /// Whether the message is new.
    pub fn note(&mut self, label: &Label, partition: u32) -> bool {
        if !self.seen.entry(label.run).or_default().insert(label.number) {
            self.duplicates += 1;
            return false;
        }
        let highest = self.highest.entry((label.run, partition, label.key)).or_default();
        self.out_of_order += u64::from(label.number < *highest);
        *highest = label.number.max(*highest);
        true
    }

    /// The numbers that are absent between each run's lowest and highest.
    pub fn holes(&self) -> u64 {
        let holes = |seen: &Seen| seen.span.map_or(0, |(low, high)| (high - low) - (seen.count - 1));
        self.seen.values().map(holes).fold(0, u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn audit(arrivals: impl IntoIterator<Item = (u64, u32)>) -> (u64, u64, u64) {
        let mut audit = Audit::default();
        for (number, partition) in arrivals {
            audit.note(&Label { run: 1, key: 0, number, due: 0 }, partition);
        }
        (audit.holes(), audit.out_of_order, audit.duplicates)
    }

    #[test]
    fn holes_reorderings_and_repeats_are_told_apart() {
        assert_eq!(audit([5, 6, 9].map(|number| (number, 0))), (2, 0, 0));
        assert_eq!(audit([0, 2, 1].map(|number| (number, 0))), (0, 1, 0));
        assert_eq!(audit([(0, 0), (2, 0), (1, 1)]), (0, 0, 0), "partitions have no order between them");
        assert_eq!(audit((0..10_000).chain(100..200).map(|number| (number, 0))), (0, 0, 100));
        assert_eq!(audit([(0, 0), (u64::MAX, 0)]), (u64::MAX - 1, 0, 0));
    }
}
