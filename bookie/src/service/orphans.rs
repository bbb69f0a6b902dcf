//! Files of segments that metadata does not place on this bookie. Mere absence from metadata proves nothing: the
//! store may be an older copy of itself.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::BookieCore;
use crate::fences::fence_of;
use crate::keys::{CLUSTER_POLICIES, NEXT_ID_KEY, RESTORED_KEY, epoch_key, known_bookie_key, orphan_order_key};
use crate::records::{BookieRecord, ClusterPause, LogSummary, OrphanOrder, RestoreRecord, SegmentRecord};
use crate::store::Store;
use crate::{BookieError, Fence, Orphans, ReadRange, SegmentKey};

const INTERVAL_MAX: Duration = Duration::from_secs(3600);
/// While it keeps orphans it looks at those alone this often, since a fence or an order may come to cover them.
const REVIEW_INTERVAL: Duration = Duration::from_secs(5);
/// Bounds what a sweep asks of metadata.
const FILES_PER_SECOND: usize = 500;
const NAMED_IN_LOG_MAX: usize = 1000;

/// With the bytes that each takes.
type Files = Vec<(SegmentKey, u64)>;

impl BookieCore {
    pub(super) async fn keep_sweeping(self: Arc<Self>, scrub_interval: Duration) {
        let (mut kept, mut next_sweep, mut swept_after) = (Files::new(), Instant::now(), None);
        loop {
            // A restore makes orphans of the files that it has forgotten.
            let restores = self.marks.restore_revision();
            let is_whole = Instant::now() >= next_sweep || swept_after != Some(restores);
            if is_whole || !kept.is_empty() {
                match self.sweep((!is_whole).then(|| kept.clone())).await {
                    Ok(left) => kept = left,
                    Err(_) => {
                        tokio::time::sleep(REVIEW_INTERVAL).await;
                        continue;
                    }
                }
            }
            if is_whole {
                (next_sweep, swept_after) = (Instant::now() + scrub_interval.min(INTERVAL_MAX), Some(restores));
                for (key, bytes) in kept.iter().take(NAMED_IN_LOG_MAX) {
                    tracing::warn!(file = format!("{key}.segment"), bytes, "an orphan is kept, for lack of proof");
                }
            }
            let orphans = Orphans { files: kept.len() as u64, bytes: kept.iter().map(|(_, bytes)| bytes).sum() };
            metrics::gauge!("geminga_bookie_orphan_bytes").set(orphans.bytes as f64);
            *self.orphans.lock() = orphans;
            self.blanker.note_orphans(restores, kept.iter().map(|(key, _)| *key));
            tokio::time::sleep(REVIEW_INTERVAL.min(scrub_interval)).await;
        }
    }

    /// Looks at `only` these files, or at all. Returns the orphans that stay.
    async fn sweep(&self, only: Option<Files>) -> Result<Files, BookieError> {
        let own = self.metadata.read::<BookieRecord>(&known_bookie_key(&self.bookie_id)).await?;
        let (was_given_up, mut kept) = (own.is_some_and(|(own, _)| own.was_given_up), Files::new());
        let files = match only {
            Some(files) => files,
            None => self.on_disk(Store::listed_files).await?,
        };
        for (index, (key, bytes)) in files.into_iter().enumerate() {
            if (index + 1).is_multiple_of(FILES_PER_SECOND) {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            if self.is_holder(self.record(key).await?.as_ref()) {
                if was_given_up {
                    self.make_up_for_trims(key).await?;
                }
                continue;
            }
            // Now that no repair can make it a holder meanwhile, it looks again.
            let unheld = self.check_unheld(key).await;
            let _gate = self.gate(key).lock().await;
            let record = self.record(key).await?;
            if self.is_holder(record.as_ref()) || !self.store.lists(key) {
                continue;
            }
            if let Some(proof) = self.proof_against(key, record, was_given_up).await?.filter(|_| unheld.is_ok()) {
                self.marks.before_change(self).await?;
                self.on_disk(move |store| store.discard(key)).await?;
                metrics::counter!("geminga_bookie_orphans_removed_total").increment(1);
                tracing::info!(segment = %key, bytes, proof, "removed an orphan");
            } else {
                kept.push((key, bytes));
            }
        }
        Ok(kept)
    }

    fn is_holder(&self, record: Option<&SegmentRecord>) -> bool {
        record.is_some_and(|record| record.holders().contains(&self.bookie_id.as_str()))
    }

    pub(super) async fn stored<R: geminga_metadata::record::Record>(&self, key: &str) -> Result<R, BookieError> {
        Ok(self.metadata.read(key).await?.unwrap_or_default().0)
    }

    async fn proof_against(
        &self,
        key: SegmentKey,
        record: Option<SegmentRecord>,
        was_given_up: bool,
    ) -> Result<Option<&'static str>, BookieError> {
        let restore: RestoreRecord = self.stored(RESTORED_KEY).await?;
        let log = self.metadata.read::<LogSummary>(&epoch_key(key.log)).await?;
        // The file may yet be taken up, or be counted as a gap.
        let is_undecided = restore.is_pending
            || log.is_some_and(|(log, _)| restore.has_outdated(key.log, &log))
            || key.segment >= self.stored(NEXT_ID_KEY).await?;
        if is_undecided || self.stored::<ClusterPause>(CLUSTER_POLICIES).await?.follows_restore {
            return Ok(None);
        }
        let fence = fence_of(&self.metadata, key.log).await?.place;
        let rest = ReadRange { first: fence.entry.saturating_add(1), last: u64::MAX, bytes_max: 1, heads_only: true };
        let ends_at_fence = async || {
            let found = self.on_disk(move |store| store.read(key, &rest)).await?;
            Ok::<_, BookieError>(found.entries.is_empty() && found.through == rest.last)
        };
        if fence.segment > key.segment || (fence.segment == key.segment && record.is_none() && ends_at_fence().await?) {
            return Ok(Some("its log's fence has passed it"));
        }
        for (log, proof) in [(Some(key.log), "its topic was deleted"), (None, "an operator ordered it")] {
            if self.stored::<OrphanOrder>(&orphan_order_key(log)).await?.covers(key.segment, self.clock.now()) {
                return Ok(Some(proof));
            }
        }
        // What was written off has no other copy, and a write-off is no order to erase.
        let is_replaced = record.map_or(key.segment >= restore.first_id, |record| record.losses.is_empty());
        Ok((was_given_up && is_replaced).then_some("it was deleted or moved while this bookie counted as gone"))
    }

    /// While it counted as gone, owners took its trims as done.
    async fn make_up_for_trims(&self, key: SegmentKey) -> Result<(), BookieError> {
        let stamp = fence_of(&self.metadata, key.log).await?.stamp;
        let Some(record) = self.record(key).await? else { return Ok(()) };
        // A restore takes a header's fence for an entry of its segment.
        let stamp = record.last.map_or(stamp, |last| stamp.earlier(last));
        let fence = Fence { first_live: record.first_live(stamp.sequence), stamp };
        let adopted = self.on_disk(move |store| store.adopted(key)).await?;
        if adopted.is_some_and(|adopted| adopted.first_live < fence.first_live)
            && let Ok(_unheld) = self.check_unheld(key).await
        {
            self.marks.before_change(self).await?;
            self.on_disk(move |store| store.trim(key, fence)).await?;
        }
        Ok(())
    }
}
