//! What the bookies' copies of the catalog know, and metadata has forgotten.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::stream::{FuturesUnordered, StreamExt};
use geminga_bookie::erasure::{ERASURES, HASHED_KEYS, ORDERS, Order, RECEIPTS, parse_order_key};
use geminga_bookie::{CATALOG_FILES, CatalogFile};
use geminga_metadata::{ABSENT, Error, Metadata, Operation, Txn};
use geminga_wire::admin::ErasureReceipt;

use crate::keys::job_key;
use crate::{Context, LedgerError};

const RECEIPTS_PER_PAGE: u32 = 100;

/// Each file of the catalog, from the bookie that wrote it last. Erasures come from every bookie: one that was away
/// lacks them, and yet writes its files when it follows restored metadata.
pub struct CatalogCopy(BTreeMap<u8, CatalogFile>);

fn take_in(known: &mut CatalogFile, mut other: CatalogFile) {
    if known.written_at < other.written_at {
        std::mem::swap(known, &mut other);
    }
    let is_of_erasure = |key: &str| key.starts_with(ERASURES) || key.starts_with(RECEIPTS);
    for (key, value) in other.records.into_iter().filter(|(key, _)| is_of_erasure(key)) {
        known.records.entry(key).or_insert(value);
    }
}

impl CatalogCopy {
    /// With `makes_do`, one bookie's answer is enough.
    pub async fn gather(context: &Context, makes_do: bool) -> Result<Self, LedgerError> {
        let (view, mut files) = (context.bookies().bookie_view(), BTreeMap::<u8, CatalogFile>::new());
        let files_of = async |bookie: &String| {
            let mut found = Vec::new();
            for number in 0..CATALOG_FILES {
                let file = async { context.bookies().client(bookie)?.catalog_file(number).await }.await;
                let file = file.map_err(|error| LedgerError::Unsurveyed(format!("bookie {bookie}: {error}")))?;
                found.extend(file.map(|file| (number, file)));
            }
            Ok(found)
        };
        let (mut failure, mut has_answer) = (None, false);
        let mut answers = FuturesUnordered::from_iter(view.0.keys().filter(|id| !view.is_gone(id)).map(&files_of));
        while let Some(answer) = answers.next().await {
            has_answer |= answer.is_ok();
            for (number, file) in answer.map_err(|error| failure = Some(error)).unwrap_or_default() {
                take_in(files.entry(number).or_default(), file);
            }
        }
        if let Some(error) = failure.filter(|_| !(makes_do && has_answer)) {
            return Err(error);
        }
        Ok(Self(files))
    }

    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a String, &'a Vec<u8>)> {
        self.0.values().flat_map(|file| &file.records).filter(move |(key, _)| key.starts_with(prefix))
    }

    /// Whether it shows that metadata did not have the key. Of a file that no bookie has, nothing is known.
    pub fn lacks(&self, key: &str) -> bool {
        self.0.get(&CatalogFile::number_for(key)).is_some_and(|file| !file.records.contains_key(key))
    }
}

/// Stores again the erasures that were ordered after the backup, and their receipts (R8). A broker does so once for each
/// restore.
pub async fn recall_erasures(context: &Context) -> Result<(), LedgerError> {
    let (mut recalled, restore) = (context.recalled().lock().await, context.latest_restore());
    if *recalled == Some(restore) {
        return Ok(());
    }
    let (copy, metadata) = (CatalogCopy::gather(context, true).await?, context.metadata());
    // An order is of no use without its keys, and a log's orders must come in the order of their numbers.
    for prefix in [HASHED_KEYS, ORDERS, RECEIPTS, ERASURES] {
        let mut missing = BTreeMap::from_iter(copy.under(prefix));
        if missing.is_empty() {
            continue;
        }
        metadata.list_all(prefix).await?.items.iter().for_each(|item| _ = missing.remove(&item.key));
        // The last prefix takes in the orders again.
        if missing.keys().any(|key| key.starts_with(ORDERS)) {
            let with_keys = BTreeSet::from_iter(metadata.names(HASHED_KEYS).await?);
            missing.retain(|key, _| {
                !key.starts_with(ORDERS) || key.rsplit('-').next().is_some_and(|id| with_keys.contains(id))
            });
        }
        for (key, value) in missing {
            let put = Operation::Put { key: key.clone(), value: value.clone(), lease: None };
            match metadata.settle(Txn::default().guard(key, ABSENT).with(put)).await {
                Ok(_) | Err(Error::Conflict) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
    mark_broken_erasures(metadata).await?;
    let mirror = context.erasures().mirror();
    for (key, _) in copy.under(ORDERS).filter(|(key, _)| mirror.with(|copy| copy.get(key).is_none())) {
        mirror.catch_up(key).await?;
    }
    *recalled = Some(restore);
    Ok(())
}

/// A copy that was cut short has only some of an erasure's records. An empty job then has a broker give it up.
async fn mark_broken_erasures(metadata: &Metadata) -> Result<(), Error> {
    let (mut unended, mut after) = (BTreeSet::new(), String::new());
    for item in metadata.list_all(ORDERS).await?.items {
        let is_open = item.decode::<Order>().is_ok_and(|order| order.ended_at.is_none());
        unended.extend(parse_order_key(&item.key).filter(|_| is_open).map(|[.., erasure]| erasure));
    }
    while let Some(page) =
        Some(metadata.list(RECEIPTS, &after, RECEIPTS_PER_PAGE).await?).filter(|it| !it.items.is_empty())
    {
        for item in page.items {
            let receipt = item.decode::<String>().ok().and_then(|it| serde_json::from_str::<ErasureReceipt>(&it).ok());
            unended.extend(receipt.filter(|receipt| !receipt.state.has_ended()).map(|receipt| receipt.id.0));
            after = item.key;
        }
    }
    for erasure in unended {
        match metadata.settle(Txn::default().replace(job_key(erasure), ABSENT, &())).await {
            Ok(_) | Err(Error::Conflict) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_file_decides_on_all_but_the_erasures_that_it_lacks() {
        let file = |written_at: u8, keys: &[&str]| CatalogFile {
            written_at: written_at.into(),
            records: keys.iter().map(|key| (key.to_string(), vec![written_at])).collect(),
        };
        let earlier = file(1, &["/topics/deleted", "/erasures/jobs/1", "/receipts/of/1"]);
        let later = file(2, &["/topics/new", "/receipts/of/1"]);
        for files in [[earlier.clone(), later.clone()], [later, earlier]] {
            let mut known = CatalogFile::default();
            files.into_iter().for_each(|file| take_in(&mut known, file));
            let found = Vec::from_iter(known.records.iter().map(|(key, value)| (key.as_str(), value[0])));
            assert_eq!(found, [("/erasures/jobs/1", 1), ("/receipts/of/1", 2), ("/topics/new", 2)]);
        }
    }
}
