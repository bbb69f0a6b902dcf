//! A bookie's entry in metadata.
//!
//! A bookie's identity is stored in its directory. One that lost its disk starts under a new id, so it can never say
//! "absent" of an entry that it once acknowledged, nor take a write to an old segment: requests name their bookie's id.

use std::io;

use futures_util::TryFutureExt;
use geminga_metadata::{ABSENT, Error, Metadata, Revision, Txn, WriteMode};

use super::{BookieCore, StartError};
use crate::keys::{KNOWN_BOOKIES, NEXT_ID_KEY, RESTORED_KEY, known_bookie_key, live_bookie_key};
use crate::records::{BookieLifecycle, BookieRecord};
use crate::store::{Identity, Store};

const ATTEMPTS_MAX: usize = 10;

struct Known {
    id: String,
    record: BookieRecord,
    revision: Revision,
}

/// Every bookie whose id starts with `name`.
async fn named_like(metadata: &Metadata, name: &str) -> Result<Vec<Known>, Error> {
    let items = metadata.list_all(&known_bookie_key(name)).await?.items;
    items
        .iter()
        .map(|item| {
            Ok(Known { id: item.key[KNOWN_BOOKIES.len()..].into(), record: item.decode()?, revision: item.revision })
        })
        .collect()
}

/// The id for a blank directory that is started as `name`.
pub(super) async fn free_id(metadata: &Metadata, name: &str, address: &str) -> Result<String, StartError> {
    let known = named_like(metadata, name).await?;
    // At the same address, only its lease can be left of it.
    for Known { id, record, .. } in
        known.iter().filter(|known| known.record.name == name && known.record.address != address)
    {
        if metadata.get(&live_bookie_key(id)).await?.is_some() {
            return Err(StartError::NameInUse { name: name.into(), address: record.address.clone() });
        }
    }
    let (mut id, mut number) = (name.to_owned(), 1);
    while known.iter().any(|known| known.id == id) {
        number += 1;
        id = format!("{name}-{number}");
    }
    Ok(id)
}

/// A standalone has no other copies, so it must not go on as if a directory that is only unmounted were lost.
pub(super) async fn check_is_only_bookie(metadata: &Metadata, found: Option<&Identity>) -> Result<(), StartError> {
    let is_found = |known: &Known| found.is_some_and(|found| found.instance == known.record.instance);
    let missing =
        named_like(metadata, "").await?.into_iter().find(|it| !it.record.lifecycle().is_over() && !is_found(it));
    missing.map_or(Ok(()), |known| Err(StartError::DirectoryMissing(known.id)))
}

/// Every segment so far has a lower id.
pub async fn next_id(metadata: &Metadata) -> Result<u64, Error> {
    Ok(metadata.read(NEXT_ID_KEY).await?.unwrap_or_default().0)
}

/// Gives up on a bookie of a stopped cluster. Returns whether there is one with this id.
pub async fn retire(metadata: &Metadata, id: &str) -> Result<bool, Error> {
    let key = known_bookie_key(id);
    let Some((mut record, revision)) = metadata.read::<BookieRecord>(&key).await? else { return Ok(false) };
    record.set_lifecycle(BookieLifecycle::Retired);
    record.was_given_up = true;
    record.abandoned_below = next_id(metadata).await?;
    metadata.settle(Txn::default().replace(key, revision, &record)).await.map(|_| true)
}

impl BookieCore {
    /// Metadata that has gone back may have no record of it, or an older one.
    pub(super) async fn register_again(&self, record: &BookieRecord, is_alone: bool) -> Result<(), StartError> {
        let known = self.metadata.read::<BookieRecord>(&known_bookie_key(&self.bookie_id)).await?;
        let is_current = |(known, _): &(BookieRecord, _)| {
            known.address == record.address && known.lifecycle() != BookieLifecycle::Replaced
        };
        if known.as_ref().is_some_and(is_current) {
            return Ok(());
        } else if known.is_none() && self.metadata.get(RESTORED_KEY).await?.is_none() {
            return Err(StartError::Unknown(self.bookie_id.clone()));
        }
        self.register(record.clone(), is_alone).await
    }

    pub(super) async fn register(&self, record: BookieRecord, is_alone: bool) -> Result<(), StartError> {
        let plan = || self.registration(record.clone(), is_alone).map_ok(|txn| (txn, ()));
        self.metadata.update(WriteMode::Settle, ATTEMPTS_MAX, plan).await.map(drop)
    }

    async fn registration(&self, mut record: BookieRecord, is_alone: bool) -> Result<Txn, StartError> {
        let (id, key) = (&self.bookie_id, known_bookie_key(&self.bookie_id));
        let Some((known, revision)) = self.metadata.read::<BookieRecord>(&key).await? else {
            return self.first_registration(key, record).await;
        };
        // A rebuild records a bookie that has not come without an address, and cannot know its directory.
        if known.instance != record.instance && !known.address.is_empty() {
            return Err(StartError::OtherDirectory(id.clone()));
        }
        record.set_lifecycle(match known.lifecycle() {
            BookieLifecycle::Retired if is_alone => BookieLifecycle::Serving,
            BookieLifecycle::Serving | BookieLifecycle::Replaced => BookieLifecycle::Serving,
            BookieLifecycle::Leaving => BookieLifecycle::Leaving,
            // It may hold the only copy of something.
            BookieLifecycle::Retired => {
                tracing::warn!("this bookie was retired; it serves what it holds, and takes nothing new");
                BookieLifecycle::Leaving
            }
        });
        record.was_given_up |= known.was_given_up;
        if !known.address.is_empty() {
            record.name.clone_from(&known.name);
        }
        let txn = Txn::default().replace(key, revision, &record);
        // Whatever ran in its place meanwhile did so on an empty mount point.
        let is_stand_in = |other: &BookieRecord| known.lifecycle().is_over() && other.address == record.address;
        self.replace_namesakes(txn, &record, is_stand_in).await
    }

    async fn first_registration(&self, key: String, record: BookieRecord) -> Result<Txn, StartError> {
        let holds_segments = !self.on_disk(Store::usage).await.map_err(io::Error::other)?.segments.is_empty();
        // A store that has forgotten this bookie may be the wrong one, unless it is known to have gone back.
        if holds_segments && self.metadata.get(RESTORED_KEY).await?.is_none() {
            return Err(StartError::Unknown(self.bookie_id.clone()));
        }
        self.replace_namesakes(Txn::default().replace(key, ABSENT, &record), &record, |_| true).await
    }

    async fn replace_namesakes(
        &self,
        mut txn: Txn,
        record: &BookieRecord,
        is_replaced: impl Fn(&BookieRecord) -> bool,
    ) -> Result<Txn, StartError> {
        for Known { id, record: mut earlier, revision } in named_like(&self.metadata, &record.name).await? {
            if earlier.name == record.name
                && id != self.bookie_id
                && !earlier.lifecycle().is_over()
                && is_replaced(&earlier)
            {
                tracing::warn!(
                    "the directory of bookie {id} is gone; this one is {}, and repair takes over",
                    self.bookie_id
                );
                earlier.set_lifecycle(BookieLifecycle::Replaced);
                earlier.was_given_up = true;
                earlier.abandoned_below = next_id(&self.metadata).await?;
                txn = txn.replace(known_bookie_key(&id), revision, &earlier);
            }
        }
        Ok(txn)
    }
}
