//! Metadata that has gone back in time, by a restore or by accident. The cluster may have gone on for any time since.
//!
//! Ids jump past any that can have been used, and all deletion is paused. Each log's next owner then asks the bookies
//! what happened to it, and the logs that metadata has never heard of are [`forgotten`].

mod catalog;
mod evidence;
pub mod forgotten;
mod marker;
pub(crate) mod objects;

use geminga_bookie::records::{NEXT_ID_KEY, RESTORED_KEY, RestoreRecord};
use geminga_metadata::{ABSENT, Error, Item, record};
use geminga_wire::clock::Millis;

pub use geminga_bookie::CatalogFile;

pub use self::catalog::{CatalogCopy, recall_erasures};
pub(crate) use self::evidence::Evidence;
pub(crate) use self::marker::check_store;
use crate::ids::first_id_after;
use crate::keys::SEARCH_KEY;
use crate::policy::{CLUSTER_POLICIES, PolicyRecord};

/// Makes the records of a backup fit to run on.
pub fn adapt(mut items: Vec<Item>, now: Millis) -> Result<Vec<Item>, Error> {
    let next_id = items.iter().find(|item| item.key == NEXT_ID_KEY).map_or(Ok(0), Item::decode::<u64>)?;
    let first_id = first_id_after(next_id, now);
    items.retain(|item| ![NEXT_ID_KEY, RESTORED_KEY, SEARCH_KEY].contains(&item.key.as_str()));
    for item in items.iter_mut().filter(|item| item.key == CLUSTER_POLICIES) {
        item.value = record::encode(&item.decode::<PolicyRecord>()?.paused_after_restore());
    }
    // Last, so that a bookie that was left running finds no proof against a file meanwhile.
    let added = [
        (SEARCH_KEY, record::encode(&())),
        (RESTORED_KEY, record::encode(&RestoreRecord { first_id, ..RestoreRecord::default() })),
        (NEXT_ID_KEY, record::encode(&first_id)),
    ];
    items.extend(added.map(|(key, value)| Item { key: key.into(), value, revision: ABSENT }));
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_restore_of_one_backup_starts_beyond_the_first() {
        let next_id = |items: &[Item]| items.last().unwrap().decode::<u64>().unwrap();
        let migrated = adapt(Vec::new(), 1_800_000_000_000).unwrap();
        let [first, second] =
            [1_800_000_600_000, 1_800_000_660_000].map(|now| next_id(&adapt(migrated.clone(), now).unwrap()));
        assert_eq!((first - next_id(&migrated), second - first), (600_000 * 1024, 60_000 * 1024));
        for wrong in [5, 9_000_000_000_000, u64::MAX] {
            assert_eq!(next_id(&adapt(migrated.clone(), wrong).unwrap()), next_id(&migrated) + (1 << 32));
        }
    }
}
