//! Which bundle a topic is in. A namespace begins with 16, and each can be halved again and again.
//!
//! A split is recorded at the key that named the bundle's owner, so no broker can take both a bundle and its half.

use std::fmt;
use std::str::FromStr;

use geminga_metadata::{LeaseId, Revision, Snapshot, Txn};
use geminga_wire::{NamespaceName, TopicName, stable_hash};

use super::records::OwnerRecord;
use crate::base::BrokerError;
use crate::base::keys::bundles_prefix;

const FIRST_BITS: u32 = 4;
/// So a namespace has 4,096 bundles at most.
const SPLITS_MAX: u32 = 8;

/// The low bits of the name's hash chose among the first 16 bundles before any could split, so they come first.
pub(super) fn hash_of(topic: &TopicName) -> u32 {
    (stable_hash(&[topic.as_str().as_bytes()]) as u32).rotate_right(FIRST_BITS)
}

/// The hashes that begin with the same bits. It is written as in Pulsar: `0x10000000_0x20000000`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HashRange {
    start: u32,
    bits: u32,
}

impl HashRange {
    fn around(hash: u32, bits: u32) -> Self {
        Self { start: hash & !(u32::MAX >> bits), bits }
    }

    pub(crate) fn start(self) -> u32 {
        self.start
    }

    /// The next range's start, or the highest hash.
    pub(crate) fn end(self) -> u32 {
        self.start.saturating_add(1 << (32 - self.bits))
    }
}

impl fmt::Display for HashRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}_{:#010x}", self.start, self.end())
    }
}

impl FromStr for HashRange {
    type Err = BrokerError;

    fn from_str(text: &str) -> Result<Self, BrokerError> {
        let parse = |number: &str| u32::from_str_radix(number.strip_prefix("0x")?, 16).ok();
        let range =
            text.split_once('_').and_then(|(start, end)| parse(start).zip(parse(end))).and_then(|(start, end)| {
                let mut around = (FIRST_BITS..=FIRST_BITS + SPLITS_MAX).map(|bits| Self::around(start, bits));
                around.find(|range| (range.start, range.end()) == (start, end))
            });
        range.ok_or_else(|| BrokerError::invalid(format!("{text:?} is no bundle; write one as 0x10000000_0x20000000")))
    }
}

/// The number of one of the first 16, and then `-0` or `-1` for each split.
pub(super) fn key_of(namespace: &NamespaceName, range: HashRange) -> String {
    let halves = (FIRST_BITS..range.bits).map(|bit| if range.start << bit >> 31 == 0 { "-0" } else { "-1" });
    format!("{}{:02}{}", bundles_prefix(namespace), range.start >> (32 - FIRST_BITS), String::from_iter(halves))
}

pub(super) fn splits_left(key: &str) -> u32 {
    SPLITS_MAX.saturating_sub(key.rsplit('/').next().map_or(0, |name| name.matches('-').count() as u32))
}

/// Adds what halves the bundle `times` over, and gives all its parts to `broker`.
pub(super) fn split(txn: Txn, key: &str, times: u32, (broker, lease): (&str, LeaseId)) -> Txn {
    if times == 0 {
        return txn.put_leased(key, &OwnerRecord::of(broker, lease), lease);
    }
    let txn = txn.put(key, &OwnerRecord { is_split: true, ..OwnerRecord::default() });
    (0..2).fold(txn, |txn, half| split(txn, &format!("{key}-{half}"), times - 1, (broker, lease)))
}

pub(super) struct Bundle {
    pub(super) key: String,
    /// The record of the split that made it.
    pub(super) parent: Option<(String, Revision)>,
    range: HashRange,
}

impl Bundle {
    pub(super) fn holding(owners: &Snapshot, namespace: &NamespaceName, hash: u32) -> Self {
        let (mut range, mut parent) = (HashRange::around(hash, FIRST_BITS), None);
        loop {
            let key = key_of(namespace, range);
            match owners.read::<OwnerRecord>(&key) {
                Ok(Some((record, revision))) if record.is_split && splits_left(&key) > 0 => {
                    (range, parent) = (HashRange::around(hash, range.bits + 1), Some((key, revision)));
                }
                _ => return Self { key, parent, range },
            }
        }
    }
}

pub(super) fn all_of(owners: &Snapshot, namespace: &NamespaceName) -> Vec<HashRange> {
    let holding = |hash| Bundle::holding(owners, namespace, hash).range;
    std::iter::successors(Some(holding(0)), |last| (last.end() < u32::MAX).then(|| holding(last.end()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unsplit_bundle_has_the_topics_and_the_key_that_the_first_release_gave_it() {
        for number in 0..100 {
            let topic: TopicName = format!("a-b/c-d/t{number}").parse().unwrap();
            let key = Bundle::holding(&Snapshot::default(), topic.namespace(), hash_of(&topic)).key;
            assert_eq!(key, format!("/owners/a-b/c-d/{:02}", stable_hash(&[topic.as_str().as_bytes()]) % 16));
            assert_eq!(splits_left(&key), SPLITS_MAX);
        }
    }

    #[test]
    fn a_range_is_read_as_it_is_written() {
        let range: HashRange = "0xf4000000_0xf8000000".parse().unwrap();
        assert_eq!(key_of(&"a/b".parse().unwrap(), range), "/owners/a/b/15-0-1");
        assert_eq!("0xf0000000_0xffffffff".parse::<HashRange>().unwrap().to_string(), "0xf0000000_0xffffffff");
        for text in ["", "07", "0x00000000_0x30000000", "0x08000000_0x18000000", "0x0_0x1", "0x0_0xffffffff"] {
            assert!(text.parse::<HashRange>().is_err(), "{text}");
        }
    }
}
