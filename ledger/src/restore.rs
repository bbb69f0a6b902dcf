//! Makes the records of a backup fit to run on. The cluster may have gone on for any time after it was taken.

use geminga_bookie::records::{LOGS, NEXT_ID_KEY, RESTORED_KEY};
use geminga_metadata::{ABSENT, Error, Item, record};
use geminga_wire::clock::Millis;

use crate::policy::{CLUSTER_POLICIES, PolicyRecord};
use crate::records::{EpochRecord, epoch_key};

/// More than a cluster uses in a millisecond. Going by the clock, a second restore of one backup skips further.
const IDS_PER_MILLISECOND: u64 = 1024;
/// For a clock that is behind.
const IDS_SKIPPED_MIN: u64 = 1 << 32;

/// Raises ids and epochs past any that can have been used, pauses deletion, and has each log's next owner take over
/// the fences that bookies have adopted.
pub fn adapt(mut items: Vec<Item>, now: Millis) -> Result<Vec<Item>, Error> {
    let next_id = items.iter().find(|item| item.key == NEXT_ID_KEY).map_or(Ok(0), Item::decode::<u64>)?;
    let first_id = next_id.saturating_add(IDS_SKIPPED_MIN).max(now.saturating_mul(IDS_PER_MILLISECOND));
    items.retain(|item| item.key != NEXT_ID_KEY && item.key != RESTORED_KEY);
    for item in &mut items {
        let log = item.key.strip_prefix(LOGS).and_then(|rest| u64::from_str_radix(rest.get(..16)?, 16).ok());
        if log.is_some_and(|log| item.key == epoch_key(log)) {
            let earlier = item.decode::<EpochRecord>()?;
            // Each takeover uses an id, so no epoch has come this far.
            item.value = record::encode(&EpochRecord { epoch: first_id, is_restored: true, ..earlier });
        } else if item.key == CLUSTER_POLICIES {
            item.value = record::encode(&item.decode::<PolicyRecord>()?.with_deletion_paused());
        }
    }
    // Last, so that a bookie that was left running finds no proof against a file meanwhile.
    items.extend([RESTORED_KEY, NEXT_ID_KEY].map(|key| Item {
        key: key.into(),
        value: record::encode(&first_id),
        revision: ABSENT,
    }));
    Ok(items)
}
