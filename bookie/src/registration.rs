//! A bookie's entry in metadata.
//!
//! A bookie is its directory. One that lost its disk starts under a new id, so it can never say "absent" of an entry
//! that it once acknowledged, nor take a write to an old segment: requests name the id that they are for.

use std::io;

use geminga_metadata::{ABSENT, Error, Metadata, Revision, Txn};

use crate::StartError;
use crate::records::{BookieRecord, KNOWN_BOOKIES, LIVE_BOOKIES, RESTORED_KEY, Tenure};
use crate::service::Shared;
use crate::store::Store;

const ATTEMPTS_MAX: usize = 10;

struct Known {
    id: String,
    record: BookieRecord,
    revision: Revision,
}

/// Every bookie whose id starts with `name`.
async fn named_like(metadata: &Metadata, name: &str) -> Result<Vec<Known>, Error> {
    let items = metadata.list_all(&format!("{KNOWN_BOOKIES}{name}")).await?.items;
    items
        .iter()
        .map(|item| {
            Ok(Known { id: item.key[KNOWN_BOOKIES.len()..].into(), record: item.decode()?, revision: item.revision })
        })
        .collect()
}

/// The id for a blank directory that is started as `name`.
pub(crate) async fn free_id(metadata: &Metadata, name: &str, address: &str) -> Result<String, StartError> {
    let known = named_like(metadata, name).await?;
    // At the same address, only its lease can be left of it.
    for Known { id, record, .. } in
        known.iter().filter(|known| known.record.name == name && known.record.address != address)
    {
        if metadata.get(&format!("{LIVE_BOOKIES}{id}")).await?.is_some() {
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

impl Shared {
    pub(crate) async fn register(&self, record: BookieRecord) -> Result<(), StartError> {
        for _ in 0..ATTEMPTS_MAX {
            match self.metadata.settle(self.registration(record.clone()).await?).await {
                Err(Error::Conflict) => {}
                outcome => return Ok(outcome.map(drop)?),
            }
        }
        Err(Error::Conflict.into())
    }

    async fn registration(&self, mut record: BookieRecord) -> Result<Txn, StartError> {
        let (id, key) = (&self.bookie_id, format!("{KNOWN_BOOKIES}{}", self.bookie_id));
        let Some((known, revision)) = self.metadata.read::<BookieRecord>(&key).await? else {
            return self.first_registration(key, record).await;
        };
        if known.instance != record.instance {
            return Err(StartError::OtherDirectory(id.clone()));
        }
        record.set_tenure(match known.tenure() {
            Tenure::Serving | Tenure::Replaced => Tenure::Serving,
            Tenure::Leaving => Tenure::Leaving,
            // It may hold the only copy of something.
            Tenure::Retired => {
                tracing::warn!("this bookie was retired; it serves what it holds, and takes nothing new");
                Tenure::Leaving
            }
        });
        (record.was_given_up, record.name) = (known.was_given_up, known.name);
        Ok(Txn::default().replace(key, revision, &record))
    }

    async fn first_registration(&self, key: String, record: BookieRecord) -> Result<Txn, StartError> {
        let holds_segments = !self.on_disk(Store::usage).await.map_err(io::Error::other)?.segments.is_empty();
        // A store that has forgotten this bookie would hand out its segments' ids again, which a restored one does not.
        if holds_segments && self.metadata.get(RESTORED_KEY).await?.is_none() {
            return Err(StartError::Unknown(self.bookie_id.clone()));
        }
        let mut txn = Txn::default().replace(key, ABSENT, &record);
        for Known { id, record: mut earlier, revision } in named_like(&self.metadata, &record.name).await? {
            if earlier.name == record.name && !earlier.tenure().is_over() {
                tracing::warn!(
                    "bookie {id} has lost its directory; this one is {}, and repair takes over",
                    self.bookie_id
                );
                earlier.set_tenure(Tenure::Replaced);
                earlier.was_given_up = true;
                txn = txn.replace(format!("{KNOWN_BOOKIES}{id}"), revision, &earlier);
            }
        }
        Ok(txn)
    }
}
