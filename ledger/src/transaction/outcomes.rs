//! Outcomes that are kept after their records have gone, for a client that asks again. Many share a page.

use std::collections::BTreeMap;

use geminga_metadata::{Error, Metadata, OPERATIONS_MAX, Txn};
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::commands::COMMIT_MEMORY_MIN;
use geminga_wire::units::DAY;
use prost::Message;

use super::{Outcome, TransactionRecord};
use crate::keys::{OUTCOME_EXPIRIES, TRANSACTION_OUTCOMES};

/// For one that its client did not end, and may go on sending in.
const FORCED_MEMORY: Millis = DAY;
/// Numbers that differ only in these bits were given out within about four seconds.
const GROUP_BITS: u32 = 26;
const PAGES_PER_WRITE: usize = OPERATIONS_MAX / 2;

#[derive(Message)]
struct Page {
    /// By number, and without their participants.
    #[prost(btree_map = "uint64, message", tag = 1)]
    records: BTreeMap<u64, TransactionRecord>,
}

fn group_of(number: u64) -> String {
    format!("{:010x}/", number >> GROUP_BITS)
}

/// An abort by its own client is not kept, since it reads the same as no record.
pub async fn keep(metadata: &Metadata, ended: Vec<(u64, &TransactionRecord)>, now: Millis) -> Result<(), Error> {
    // Also by the order of magnitude of their time, so that a long one keeps no short ones.
    let mut pages = BTreeMap::<(String, u32), (Millis, Page)>::new();
    for (number, record) in ended {
        let left = record.deadline().unwrap_or(0).saturating_sub(now).min(record.timeout);
        let span = match (&record.reason, record.ending()) {
            (Some(_), _) => FORCED_MEMORY,
            (None, Some(Outcome::Committed)) => left.max(COMMIT_MEMORY_MIN),
            (None, _) => continue,
        };
        let (longest, page) = pages.entry((group_of(number), span.ilog2())).or_default();
        *longest = span.max(*longest);
        page.records.insert(number, TransactionRecord { participants: BTreeMap::new(), ..record.clone() });
    }
    for some in Vec::from_iter(pages).chunks(PAGES_PER_WRITE) {
        let mut txn = Txn::default();
        for ((group, _), (span, page)) in some {
            let (until, first) = (now + span, page.records.keys().next().unwrap_or(&0));
            let key = format!("{TRANSACTION_OUTCOMES}{group}{first:016x}-{until}");
            txn = txn.put(format!("{OUTCOME_EXPIRIES}{until:020}/{first:016x}"), &key).put(key, page);
        }
        metadata.commit(txn).await?;
    }
    Ok(())
}

pub(super) async fn find(metadata: &Metadata, number: u64) -> Result<Option<TransactionRecord>, Error> {
    for item in metadata.list_all(&format!("{TRANSACTION_OUTCOMES}{}", group_of(number))).await?.items {
        if let Some(record) = item.decode::<Page>()?.records.remove(&number) {
            return Ok(Some(record));
        }
    }
    Ok(None)
}

pub async fn forget_expired(metadata: &Metadata, now: Millis) -> Result<(), Error> {
    let horizon = format!("{OUTCOME_EXPIRIES}{now:020}");
    loop {
        let mut txn = Txn::default();
        for item in metadata.list_before(OUTCOME_EXPIRIES, "", &horizon, PAGES_PER_WRITE as u32).await?.items {
            let page = item.decode::<String>().ok().filter(|key| key.starts_with(TRANSACTION_OUTCOMES));
            txn = page.into_iter().fold(txn.delete(item.key), Txn::delete);
        }
        if txn.operations.is_empty() {
            return Ok(());
        }
        metadata.commit(txn).await?;
    }
}
