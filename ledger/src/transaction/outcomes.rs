//! Outcomes that are kept after their records have gone, for a client that asks again. Many share a key.

use std::collections::BTreeMap;

use geminga_metadata::{Error, Metadata, Txn};
use geminga_wire::clock::Millis;
use geminga_wire::units::{DAY, MINUTE};
use prost::Message;

use super::{Outcome, TransactionRecord};
use crate::keys::TRANSACTION_OUTCOMES;

/// A commit is remembered until its transaction's deadline, and at least for this long.
const COMMIT_MEMORY_MIN: Millis = MINUTE;
/// For one that its client did not end, and may go on sending in.
const FORCED_MEMORY: Millis = DAY;
const PAGES_AT_ONCE: u32 = 64;

#[derive(Message)]
struct Page {
    /// By number, and without their participants.
    #[prost(btree_map = "uint64, message", tag = 1)]
    records: BTreeMap<u64, TransactionRecord>,
}

/// Adds to `txn` what keeps the outcomes of `ended`. An abort by its own client reads the same as no record.
pub fn keep<'a>(txn: Txn, ended: impl Iterator<Item = (u64, &'a TransactionRecord)>, now: Millis) -> Txn {
    // By the order of magnitude of their time, so that a long one keeps no short ones.
    let mut pages = BTreeMap::<u32, (Millis, Page)>::new();
    for (number, record) in ended {
        let span = match (&record.reason, record.ending()) {
            (Some(_), _) => FORCED_MEMORY,
            (None, Some(Outcome::Committed)) => record
                .deadline()
                .unwrap_or(0)
                .saturating_sub(now)
                .clamp(COMMIT_MEMORY_MIN, record.timeout.max(COMMIT_MEMORY_MIN)),
            (None, _) => continue,
        };
        let (longest, page) = pages.entry(span.ilog2()).or_default();
        *longest = span.max(*longest);
        page.records.insert(number, TransactionRecord { participants: BTreeMap::new(), ..record.clone() });
    }
    pages.into_values().fold(txn, |txn, (span, page)| {
        let first = page.records.keys().next().copied().unwrap_or(0);
        txn.put(format!("{TRANSACTION_OUTCOMES}{:020}/{first:016x}", now + span), &page)
    })
}

pub(super) async fn find(metadata: &Metadata, number: u64) -> Result<Option<TransactionRecord>, Error> {
    let mut after = String::new();
    loop {
        let listed = metadata.list(TRANSACTION_OUTCOMES, &after, PAGES_AT_ONCE).await?;
        for item in &listed.items {
            if let Some(record) = item.decode::<Page>()?.records.remove(&number) {
                return Ok(Some(record));
            }
        }
        let Some(last) = listed.items.last().filter(|_| listed.has_more) else { return Ok(None) };
        after.clone_from(&last.key);
    }
}

pub async fn forget_expired(metadata: &Metadata, now: Millis) -> Result<(), Error> {
    let (horizon, mut limit) = (format!("{TRANSACTION_OUTCOMES}{now:020}"), 1);
    loop {
        let items = metadata.list(TRANSACTION_OUTCOMES, "", limit).await?.items;
        let due = items.into_iter().take_while(|item| item.key < horizon);
        let txn = due.fold(Txn::default(), |txn, item| txn.delete(item.key));
        if txn.operations.is_empty() {
            return Ok(());
        }
        metadata.commit(txn).await?;
        limit = PAGES_AT_ONCE;
    }
}
