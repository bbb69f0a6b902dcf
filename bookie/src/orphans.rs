//! Files of segments that metadata does not place on this bookie. Mere absence from metadata proves nothing: the
//! store may be an older copy of itself.

use std::sync::Arc;
use std::time::Duration;

use crate::fences::fence_of;
use crate::records::{BookieRecord, KNOWN_BOOKIES, NEXT_ID_KEY, RESTORED_KEY};
use crate::service::Shared;
use crate::store::Store;
use crate::{BookieError, Fence, Orphans, SegmentKey};

const INTERVAL_MAX: Duration = Duration::from_secs(3600);
const RETRY_DELAY: Duration = Duration::from_secs(5);
/// Bounds what a sweep asks of metadata.
const FILES_PER_SECOND: usize = 500;
const NAMED_IN_LOG_MAX: u64 = 1000;

impl Shared {
    pub(crate) async fn keep_sweeping(self: Arc<Self>, scrub_interval: Duration) {
        loop {
            let swept = self.sweep().await;
            tokio::time::sleep(if swept.is_ok() { scrub_interval.min(INTERVAL_MAX) } else { RETRY_DELAY }).await;
        }
    }

    async fn sweep(&self) -> Result<(), BookieError> {
        let own = self.metadata.read::<BookieRecord>(&format!("{KNOWN_BOOKIES}{}", self.bookie_id)).await?;
        let (was_given_up, mut kept) = (own.is_some_and(|(own, _)| own.was_given_up), Orphans::default());
        for (index, (key, bytes)) in self.on_disk(Store::usage).await?.segments.into_iter().enumerate() {
            if (index + 1).is_multiple_of(FILES_PER_SECOND) {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            if !self.is_orphan(key).await? {
                if was_given_up {
                    self.make_up_for_trims(key).await?;
                }
                continue;
            }
            // Now that no repair can make it a holder meanwhile, it looks again.
            let _gate = self.gate(key).lock().await;
            if !self.is_orphan(key).await? || self.on_disk(move |store| store.adopted(key)).await == Ok(None) {
                continue;
            }
            if let Some(proof) = self.proof_against(key, was_given_up).await? {
                self.on_disk(move |store| store.discard(key)).await?;
                metrics::counter!("geminga_bookie_orphans_removed_total").increment(1);
                tracing::info!(segment = %key, bytes, proof, "removed an orphan");
            } else {
                kept = Orphans { files: kept.files + 1, bytes: kept.bytes + bytes };
                if kept.files <= NAMED_IN_LOG_MAX {
                    tracing::warn!(file = format!("{key}.segment"), bytes, "an orphan is kept, for lack of proof");
                }
            }
        }
        metrics::gauge!("geminga_bookie_orphan_bytes").set(kept.bytes as f64);
        *self.orphans.lock() = kept;
        Ok(())
    }

    async fn is_orphan(&self, key: SegmentKey) -> Result<bool, BookieError> {
        Ok(self.record(key).await?.is_none_or(|record| !record.holders().contains(&self.bookie_id.as_str())))
    }

    async fn proof_against(&self, key: SegmentKey, was_given_up: bool) -> Result<Option<&'static str>, BookieError> {
        let id_at = async |key| Ok::<u64, BookieError>(self.metadata.read(key).await?.unwrap_or_default().0);
        if !(id_at(RESTORED_KEY).await?..id_at(NEXT_ID_KEY).await?).contains(&key.segment) {
            return Ok(None);
        }
        if fence_of(&self.metadata, key.log).await?.place.segment > key.segment {
            return Ok(Some("its log's fence has passed it"));
        }
        Ok(was_given_up.then_some("it was deleted or moved while this bookie counted as gone"))
    }

    /// While it counted as gone, owners took its trims as done.
    async fn make_up_for_trims(&self, key: SegmentKey) -> Result<(), BookieError> {
        let stamp = fence_of(&self.metadata, key.log).await?.stamp;
        let Some(record) = self.record(key).await? else { return Ok(()) };
        let fence = Fence { first_live: record.first_live(stamp.sequence), stamp };
        let is_behind = move |adopted: Fence| adopted.first_live < fence.first_live;
        self.on_disk(
            move |store| if store.adopted(key)?.is_some_and(is_behind) { store.trim(key, fence) } else { Ok(()) },
        )
        .await
    }
}
