//! Which transactions may share one of etcd's.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use super::messages::{Action, Compare, Transaction};
use crate::{OPERATIONS_MAX, Operation, Txn};

/// Far below etcd's limit, so that no commit waits behind a large one.
const BYTES_MAX: usize = 256 << 10;
/// Fewer gain too little to risk that a failed guard has the whole batch sent again.
const SHARERS_MIN: usize = 4;

#[derive(Clone, Copy)]
enum Span<'a> {
    Key(&'a str),
    Prefix(&'a str),
}

fn guarded(txn: &Txn) -> impl Iterator<Item = Span<'_>> {
    let keys = txn.guards.iter().map(|(key, _)| Span::Key(key));
    keys.chain(txn.empty_prefixes.iter().map(|prefix| Span::Prefix(prefix)))
}

fn written(txn: &Txn) -> impl Iterator<Item = Span<'_>> {
    txn.operations.iter().map(|operation| match operation {
        Operation::Put { key, .. } | Operation::Delete { key } => Span::Key(key),
        Operation::DeletePrefix { prefix } => Span::Prefix(prefix),
    })
}

#[derive(Default)]
struct Spans {
    keys: BTreeSet<String>,
    prefixes: Vec<String>,
}

impl Spans {
    fn add(&mut self, span: Span<'_>) {
        match span {
            Span::Key(key) => drop(self.keys.insert(key.into())),
            Span::Prefix(prefix) => self.prefixes.push(prefix.into()),
        }
    }

    fn meets(&self, span: Span<'_>) -> bool {
        match span {
            Span::Key(key) => self.keys.contains(key) || self.prefixes.iter().any(|prefix| key.starts_with(prefix)),
            Span::Prefix(prefix) => {
                let mut from = self.keys.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
                from.next().is_some_and(|key| key.starts_with(prefix))
                    || self.prefixes.iter().any(|other| other.starts_with(prefix) || prefix.starts_with(other))
            }
        }
    }
}

/// etcd judges every nested guard before it writes anything, and refuses a key that is written twice. So no member of
/// a batch may write what another guards or writes.
#[derive(Default)]
pub(super) struct Batch {
    guarded: Spans,
    written: Spans,
    count: usize,
    widest: usize,
    bytes: usize,
}

impl Batch {
    /// The first transaction always fits, since alone it is sent without nesting.
    pub(super) fn try_add(&mut self, txn: &Txn) -> bool {
        let (count, widest, bytes) = (self.count + 1, self.widest.max(txn.width()).max(1), self.bytes + txn.bytes());
        // A nested transaction has as many operations as the outer one leaves over.
        let is_too_large = count + widest > OPERATIONS_MAX || bytes > BYTES_MAX;
        let clashes = guarded(txn).any(|span| self.written.meets(span))
            || written(txn).any(|span| self.written.meets(span) || self.guarded.meets(span));
        if self.count > 0 && (is_too_large || clashes) {
            return false;
        }
        guarded(txn).for_each(|span| self.guarded.add(span));
        written(txn).for_each(|span| self.written.add(span));
        self.count = count;
        self.widest = widest;
        self.bytes = bytes;
        true
    }
}

/// Makes one transaction of a batch. A guard that several of them have, such as a policy's, is judged once for all.
pub(super) fn nest(mut all: Vec<Transaction>) -> Transaction {
    let mut counts = BTreeMap::<&Compare, usize>::new();
    all.iter().flat_map(|it| &it.guards).for_each(|guard| *counts.entry(guard).or_default() += 1);
    let shared = counts.into_iter().filter(|(_, count)| *count >= SHARERS_MIN).map(|(guard, _)| guard.clone());
    // More guards than steps would leave the nested ones fewer operations.
    let guards = Vec::from_iter(shared.take(all.len()));
    all.iter_mut().for_each(|it| it.guards.retain(|guard| guards.binary_search(guard).is_err()));
    Transaction { guards, steps: all.into_iter().map(|it| Action::Nested(it).into()).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn txn() -> Txn {
        Txn::default()
    }

    #[test]
    fn transactions_share_only_guards() {
        let first = txn().guard("/policy", 1).guard_empty("/empty/").put("/a/1", &0u64).delete_prefix("/gone/");
        let joins = |second: Txn| {
            let mut batch = Batch::default();
            batch.try_add(&first) && batch.try_add(&second)
        };
        assert!(joins(txn().guard("/policy", 1).guard_empty("/empty/").put("/a/10", &0u64).delete_prefix("/b/")));
        for second in [
            txn().delete("/policy"),
            txn().put("/empty/1", &0u64),
            txn().guard("/a/1", 0),
            txn().guard_empty("/a/"),
            txn().put("/a/1", &0u64),
            txn().delete_prefix("/a"),
            txn().guard("/gone/1", 1),
            txn().guard_empty("/go"),
            txn().delete_prefix("/gone/1/"),
        ] {
            assert!(!joins(second.clone()), "{second:?}");
        }
    }

    #[test]
    fn a_batch_stays_within_the_limits() {
        let taken = |make: fn(usize) -> Txn| {
            let mut batch = Batch::default();
            (0..1000).take_while(|n| batch.try_add(&make(*n))).count()
        };
        assert_eq!(taken(|n| (0..100).fold(txn(), |txn, key| txn.delete(format!("/{n}/{key}")))), 28);
        assert_eq!(taken(|n| txn().put(format!("/{n}"), &vec![0u8; 100 << 10])), 2);
        assert_eq!(taken(|n| txn().put(format!("/{n}"), &vec![0u8; 1 << 20])), 1);
    }
}
