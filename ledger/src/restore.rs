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
    let by_clock = now.saturating_mul(IDS_PER_MILLISECOND);
    let first_id = if by_clock > next_id { by_clock } else { next_id.saturating_add(IDS_SKIPPED_MIN) };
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
        assert_eq!(next_id(&adapt(migrated.clone(), 5).unwrap()), next_id(&migrated) + (1 << 32));
    }
}
