//! Removes objects that arrived after their upload had been given up and tidied away, as a paused broker's may.
//!
//! Mere absence from metadata proves nothing against an object: metadata may be an older copy of itself.

use std::collections::BTreeSet;

use geminga_bookie::SegmentKey;
use geminga_bookie::records::{OrphanOrder, RESTORED_KEY, SegmentRecord, orphan_order_key, segment_key};
use geminga_metadata::Revision;

use crate::Context;
use crate::gate::{Erase, Permit};
use crate::history::{DeletionRecord, deleted_logs};
use crate::keys::fence_key;
use crate::offload::{OffloadError, Remains, name};
use crate::restore::check_store;
use crate::restore::forgotten;

/// Returns how many it removed.
pub async fn sweep(context: &Context) -> Result<u64, OffloadError> {
    let ids = |folders: Vec<String>| folders.iter().filter_map(|it| name::parse_id(it)).collect::<BTreeSet<_>>();
    let logs = ids(context.store().list(String::new()).await?.folders);
    let Some(permit) = context.gate(None).erase().filter(|_| !logs.is_empty()) else { return Ok(0) };
    let restore = context.latest_restore();
    check_store(context).await?;
    let (deleted, mut removed) = (deleted_logs(context.metadata()).await?, 0);
    // One that fails stops no other.
    let warn = |log: u64, error: OffloadError| {
        if context.may_log() {
            tracing::warn!(log, %error, "some of a log's objects are not searched for orphans");
        }
    };
    for log in logs {
        let listing = context.store().list(name::log_folder(log)).await.map_err(|error| warn(log, error));
        let mut has_failed = listing.is_err();
        for segment in ids(listing.unwrap_or_default().folders) {
            let swept =
                sweep_segment(permit, context, restore, SegmentKey { log, segment }, deleted.contains(&log)).await;
            has_failed |= swept.is_err();
            removed += swept.map_err(|error| warn(log, error)).unwrap_or(0);
        }
        // A store that is down as a whole ends the search.
        if has_failed {
            check_store(context).await?;
        }
    }
    metrics::counter!("geminga_offload_orphans_removed_total").increment(removed);
    Ok(removed)
}

/// `permit` was given while `restore` was the latest.
async fn sweep_segment(
    permit: Permit<Erase>,
    context: &Context,
    restore: Revision,
    key: SegmentKey,
    is_log_deleted: bool,
) -> Result<u64, OffloadError> {
    let (metadata, mut found) = (context.metadata(), context.store().list(name::segment_folder(key)).await?.objects);
    let stored = metadata.read::<SegmentRecord>(&segment_key(key)).await?;
    let revision = stored.as_ref().map(|(_, revision)| *revision);
    match stored {
        Some((record, _)) => {
            let parts: Vec<_> = record.parts().iter().map(name::leaf_of).collect();
            found.retain(|(leaf, _)| !parts.contains(leaf));
            if found.is_empty() || forgotten::has_caught_up(context, key.log).await? != Some(true) {
                return Ok(0);
            }
            // An upload from before a restore may be all there is of a segment whose record names none.
            let first_id = metadata.read::<u64>(RESTORED_KEY).await?.unwrap_or_default().0;
            let has_other_copy = !parts.is_empty() || (!record.is_cold() && record.losses.is_empty());
            let end = record.offload.map_or(0, |offload| offload.upload + u64::from(offload.is_tidy));
            let given_up = if has_other_copy { 0..end.max(first_id) } else { first_id..end };
            found.retain(|(leaf, _)| name::upload_of(leaf).is_some_and(|upload| given_up.contains(&upload)));
        }
        None => {
            let fence = metadata.read::<DeletionRecord>(&fence_key(key.log)).await?;
            let is_passed = fence.is_some_and(|(latest, _)| latest.floor_or_fence().place.segment >= key.segment);
            let mut is_ordered = is_log_deleted;
            for order in [Some(key.log), None].map(orphan_order_key) {
                let order = metadata.read::<OrphanOrder>(&order).await?.unwrap_or_default().0;
                is_ordered |= order.covers(key.segment, context.clock().wall());
            }
            // Its owner may yet take it up.
            let is_decided = forgotten::has_caught_up(context, key.log).await? != Some(false);
            found.retain(|(leaf, _)| is_decided && name::upload_of(leaf).is_some());
            if !is_passed && !is_ordered && !found.is_empty() {
                if context.may_log() {
                    let folder = name::segment_folder(key);
                    tracing::warn!(
                        folder,
                        "no topic has these offloaded objects; `geminga bookies erase-orphans` erases them"
                    );
                }
                return Ok(0);
            }
        }
    }
    // The proof took several reads. Between them metadata may have gone back, or the owner may have taken the objects up.
    if !found.is_empty() {
        let is_unchanged = metadata.get(&segment_key(key)).await?.map(|item| item.revision) == revision;
        if !(is_unchanged && context.read_latest_restore().await? == restore && context.is_confirmed()) {
            return Ok(0);
        }
    }
    let _unheld = match context.check_unheld(key.log).await {
        Err(OffloadError::Held(_)) => return Ok(0),
        guard => guard?,
    };
    for (leaf, bytes) in &found {
        let object = name::path_of(key, leaf);
        context.store().delete(permit, object.clone()).await?;
        tracing::info!(object, bytes, "removed an orphan from the offload store");
    }
    let count = found.len() as u64;
    if count > 0 {
        let was_found = move |leaf: &str| found.iter().any(|(orphan, _)| orphan == leaf);
        let remains = context.store().erase_versions(permit, name::segment_folder(key), Box::new(was_found)).await?;
        if remains != Remains::Nothing {
            tracing::warn!(log = key.log, segment = key.segment, "the offload store may keep copies of those orphans");
        }
    }
    Ok(count)
}
