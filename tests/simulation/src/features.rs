//! What a topic's clients may use, and which of those things have met on one topic.
//!
//! To add a feature: name it here, have the clients or the operator use it where the plan `has` it, call [`met`] when that
//! has really happened, and teach the oracle what must come of it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

macro_rules! features {
    ($($feature:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Feature { $($feature),* }

        impl Feature {
            pub const ALL: &[Self] = &[$(Self::$feature),*];
        }
    };
}

features! {
    Batches, Chunks, Compression, Encryption, Keys, Tombstones, Delays, Deduplication, Schemas, Partitions,
    Exclusive, Failover, Shared, KeyShared, IndividualAcks, CumulativeAcks, BatchIndexAcks, Nacks,
    Readers, CompactedReaders, CompactedConsumers, SeeksById, SeeksByTime, Transactions, TransactionalAcks,
    // These follow from the policies and the operator's actions.
    Compaction, Retention, HardRetention, Ttl, Quota, Trims, Offloading, Replication, ReplicatedSubscriptions,
    Holds, UndoWindows, Undeletes, Budgets, Rebuilds, Searches, SingleAcks,
    Erasures,
}

thread_local! {
    static MET: RefCell<BTreeMap<usize, BTreeSet<Feature>>> = const { RefCell::new(BTreeMap::new()) };
}

pub fn met(topic: usize, feature: Feature) {
    MET.with_borrow_mut(|met| met.entry(topic).or_default().insert(feature));
}

pub fn name_of_pair(one: Feature, other: Feature) -> String {
    format!("{:?}+{:?}", one.min(other), one.max(other))
}

/// Of this run. A feature also pairs with itself.
pub fn pairs_met() -> BTreeSet<String> {
    let pairs = |all: &BTreeSet<Feature>| {
        Vec::from_iter(all.iter().flat_map(|one| all.range(one..).map(move |other| name_of_pair(*one, *other))))
    };
    MET.with_borrow(|met| met.values().flat_map(pairs).collect())
}

/// In how many runs each two features met.
pub fn table(pairs: &BTreeMap<String, u64>) -> String {
    let row = |(number, one): (usize, &Feature)| {
        let count = |other: &Feature| format!("{:>5}", pairs.get(&name_of_pair(*one, *other)).unwrap_or(&0));
        format!(
            "{number:>2} {:<18}{}\n",
            format!("{one:?}"),
            String::from_iter(Feature::ALL[..=number].iter().map(count))
        )
    };
    let head = String::from_iter((0..Feature::ALL.len()).map(|number| format!("{number:>5}")));
    format!("{:21}{head}\n{}", "", String::from_iter(Feature::ALL.iter().enumerate().map(row)))
}
