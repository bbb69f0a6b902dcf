//! What is done in the store for one segment. None of it touches the segment's record.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use geminga_bookie::erasure::Filter;
use geminga_bookie::records::{Label, LogSummary, Part, SegmentRecord, epoch_key};
use geminga_bookie::{ReadRange, SegmentKey};

use crate::gate::{Erase, Permit};
use crate::offload::format::Builder;
use crate::offload::{OffloadError, Remains, name};
use crate::restore::check_store;
use crate::{Context, SharedFence, Stamp, segment};

const PART_BYTES_MAX: usize = 16 << 20;
/// Bounds a segment's record.
const PARTS_MAX: u64 = 1024;
const READ_BYTES: usize = 1 << 20;
/// With one, a distant store's round trips would take most of an upload's time.
const READS_BACK_AT_ONCE: usize = 4;

pub(crate) struct SegmentObjects {
    context: Arc<Context>,
    log: u64,
    /// It is sealed, and names the upload that may be written.
    record: SegmentRecord,
    fence: SharedFence,
}

impl SegmentObjects {
    pub(crate) fn new(context: Arc<Context>, log: u64, record: SegmentRecord, fence: SharedFence) -> Self {
        Self { context, log, record, fence }
    }

    fn key(&self) -> SegmentKey {
        SegmentKey { log: self.log, segment: self.record.id }
    }

    fn upload_id(&self) -> u64 {
        self.record.offload.as_ref().map_or(0, |offload| offload.upload)
    }

    /// An id for the next upload. Nothing is begun on a store that does not answer.
    pub(crate) async fn reserve_upload(self) -> Result<u64, OffloadError> {
        check_store(&self.context).await?;
        Ok(self.context.ids().next_above(self.upload_id()).await?)
    }

    /// Stores all that is readable. It gives no parts if the fence passes the segment meanwhile.
    pub(crate) async fn upload(self) -> Result<Vec<Part>, OffloadError> {
        let _turn = self.context.store().turn_to_upload().await;
        check_store(&self.context).await?;
        let (mut at, last) = (self.record.before, self.record.last.unwrap_or_default());
        let (mut parts, share) = (Vec::new(), &self.context.memory().reads);
        let part_bytes = (share.limit() / 8).min(PART_BYTES_MAX).max(((last.bytes - at.bytes) / PARTS_MAX) as usize);
        loop {
            let fence = self.fence.get();
            if fence.sequence > at.sequence {
                (at, parts) = (fence, Vec::new());
            }
            if at.sequence >= last.sequence {
                return Ok(parts);
            }
            match self.write_part(at, last.sequence, part_bytes.max(1), self.erased_under() > 0).await {
                Ok((part, through)) => {
                    parts.push(part);
                    at = through;
                }
                Err(_) if self.fence.get().sequence > at.sequence => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Writes the first part again, with only what follows `from`.
    pub(crate) async fn rewrite(self, from: Stamp) -> Result<Part, OffloadError> {
        let _turn = self.context.store().turn_to_rewrite().await;
        Ok(self.write_part(from, self.record.end_of_part(0).sequence, usize::MAX, true).await?.0)
    }

    fn erased_under(&self) -> u64 {
        self.record.offload.as_ref().map_or(0, |offload| offload.erased_under)
    }

    /// The orders up to `number` that its parts have not been held against.
    fn orders_through(&self, number: u64) -> Filter {
        self.context.erasures().of(self.log).map(|it| it.all.between(self.erased_under(), number)).unwrap_or_default()
    }

    pub(crate) fn may_have_erased(&self, number: u64) -> bool {
        self.orders_through(number).may_touch(self.record.id)
    }

    /// Writes those parts again that have messages which the orders up to `number` erase.
    pub(crate) async fn blank(self, number: u64) -> Result<Vec<Part>, OffloadError> {
        let (filter, mut parts) = (self.orders_through(number), Vec::new());
        for (index, part) in self.record.parts().iter().enumerate() {
            let (_turn, through) =
                (self.context.store().turn_to_rewrite().await, self.record.end_of_part(index).sequence);
            let must_go = match self.has_erased(part.before.sequence, through, &filter).await {
                // The bookies can supply it.
                Err(OffloadError::Damaged(_) | OffloadError::Missing(_)) if !self.record.is_cold() => true,
                found => found?,
            };
            if must_go {
                parts.push(self.write_part(part.before, through, usize::MAX, true).await?.0);
            }
        }
        Ok(parts)
    }

    async fn has_erased(&self, mut after: u64, through: u64, filter: &Filter) -> Result<bool, OffloadError> {
        while after < through {
            let (first, last) = (self.record.first_live(after), self.record.first_live(through - 1));
            let range = ReadRange { first, last, bytes_max: READ_BYTES as u32, heads_only: false };
            let mut entries = segment::read_offloaded(&self.context, self.log, &self.record, range).await?;
            if segment::blank_all(&mut entries, self.record.id, first, filter) {
                return Ok(true);
            }
            after += entries.len().max(1) as u64;
        }
        Ok(false)
    }

    /// Returns the part, once it has been read back, and the stamp of its last entry.
    async fn write_part(
        &self,
        before: Stamp,
        through: u64,
        bytes_max: usize,
        blanks: bool,
    ) -> Result<(Part, Stamp), OffloadError> {
        let (record, share) = (&self.record, &self.context.memory().reads);
        let left = record.last.unwrap_or(before).bytes.saturating_sub(before.bytes) as usize;
        let mut charge = share.take(left.min(bytes_max).min(share.limit() / 8)).await;
        let log = self.context.metadata().read::<LogSummary>(&epoch_key(self.log)).await?.unwrap_or_default().0;
        let mut builder = Builder::after(self.key(), before).labelled(Label::new(record, log));
        while builder.last().sequence < through && builder.bytes() < bytes_max {
            let (first, last) = (record.first_live(builder.last().sequence), record.first_live(through - 1));
            let bytes_max = (bytes_max - builder.bytes()).min(READ_BYTES) as u32;
            let range = ReadRange { first, last, bytes_max, heads_only: false };
            let entries = match blanks {
                true => segment::read(&self.context, self.log, record, range).await?,
                false => segment::read_stored(&self.context, self.log, record, range).await?,
            };
            entries.iter().for_each(|entry| builder.push(entry));
            charge.cover(builder.bytes());
        }
        let last = builder.last();
        let content = builder.finish(record.last.is_some_and(|end| end.sequence == last.sequence));
        let (bytes, directory_bytes) = (content.iter().map(|it| it.len() as u64).sum(), content[0].len() as u64);
        let part = Part { upload: self.upload_id(), before, bytes, directory_bytes };
        let name = name::path_of(self.key(), &name::leaf_of(&part));
        self.context.store().put(name.clone(), content.clone()).await?;
        self.read_back(&name, &content).await?;
        metrics::counter!("geminga_offload_written_bytes_total").increment(bytes);
        Ok((part, last))
    }

    async fn read_back(&self, name: &str, mut content: &[Bytes]) -> Result<(), OffloadError> {
        let (mut offset, mut checks) = (0, Vec::new());
        while !content.is_empty() {
            let (mut count, mut bytes) = (0, 0);
            while count < content.len() && bytes < READ_BYTES {
                (count, bytes) = (count + 1, bytes + content[count].len());
            }
            checks.push(async move {
                let mut found = self.context.store().get(name, offset..offset + bytes as u64).await?;
                let is_same = content[..count].iter().all(|sent| found.split_to(sent.len()) == sent);
                if is_same { Ok(()) } else { Err(OffloadError::Damaged(name.into())) }
            });
            (content, offset) = (&content[count..], offset + bytes as u64);
        }
        stream::iter(checks).buffered(READS_BACK_AT_ONCE).try_collect().await
    }

    /// Whether the store still has every part, in its full size.
    pub(crate) async fn has_parts(self) -> Result<bool, OffloadError> {
        check_store(&self.context).await?;
        let found = self.context.store().list(name::segment_folder(self.key())).await?.objects;
        Ok(self.record.parts().iter().all(|part| found.contains(&(name::leaf_of(part), part.bytes))))
    }

    /// Deletes the objects that are not parts. A later upload is a later owner's, and is left alone.
    pub(crate) async fn tidy(self, permit: Permit<Erase>) -> Result<Remains, OffloadError> {
        check_store(&self.context).await?;
        let (store, key) = (self.context.store(), self.key());
        let parts: Vec<_> = self.record.parts().iter().map(name::leaf_of).collect();
        let mut found = store.list(name::segment_folder(key)).await?.objects;
        let latest = self.upload_id();
        let is_unwanted = move |leaf: &str| {
            name::upload_of(leaf).is_some_and(|id| id <= latest) && parts.iter().all(|part| part != leaf)
        };
        found.retain(|(leaf, _)| is_unwanted(leaf));
        // Until the fence or an erasure has entered the segment, only the remains of failed uploads can be unwanted.
        let has_erased = self.record.offload.as_ref().is_some_and(|offload| offload.has_erased_remains);
        let _unheld = match has_erased || self.record.before.sequence < self.fence.get().sequence {
            true => Some(self.context.check_unheld(self.log).await?),
            false => None,
        };
        // From the end, so that a restore never takes what is left for a whole upload.
        found.sort_by(|a, b| b.cmp(a));
        for (leaf, _) in found {
            store.delete(permit, name::path_of(key, &leaf)).await?;
        }
        // Also of those that an earlier try has deleted.
        store.erase_versions(permit, name::segment_folder(key), Box::new(is_unwanted)).await
    }
}
