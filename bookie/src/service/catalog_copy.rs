//! Keeps a copy of the catalog on the bookie's disk, for a rebuild of metadata that is lost.
//!
//! A watch only says which keys to read again. Nothing is removed unless the bookie's mark shows that the store is
//! still the same, since emptying it is the very accident that the copy is for.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use geminga_metadata::{Item, PAGE_ITEMS, Revision, record};
use geminga_wire::checksum::crc32c;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::BookieCore;
use crate::disk::Disk;
use crate::keys::{CATALOG_PREFIXES, CLUSTER_POLICIES, HIDDEN, REBUILDING_KEY};
use crate::records::{ClusterPause, Mark};
use crate::{BookieError, CATALOG_FILES, CatalogFile};

/// Changes wait this long for one another, and at least this many times as long as the last write took.
const GATHERING: Duration = Duration::from_millis(250);
const REST_FACTOR: u32 = 20;
const REST_MAX: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_secs(2);
const READS_AT_ONCE: usize = 32;

pub(super) struct CatalogCopy {
    disk: Arc<dyn Disk>,
    /// The keys whose copies may be out of date.
    stale: Mutex<BTreeSet<String>>,
    has_news: Notify,
    writing: tokio::sync::Mutex<()>,
    /// Those of each file that has been asked about since it was written.
    fences: tokio::sync::Mutex<BTreeMap<u8, BTreeMap<String, Mark>>>,
}

fn failed(error: std::io::Error) -> BookieError {
    BookieError::Failed(format!("its copy of the catalog: {error}"))
}

impl CatalogCopy {
    pub(super) fn new(disk: Arc<dyn Disk>) -> Self {
        Self {
            disk,
            stale: Mutex::default(),
            has_news: Notify::new(),
            writing: Default::default(),
            fences: Default::default(),
        }
    }

    pub(super) fn mark_stale(&self, keys: impl IntoIterator<Item = String>) {
        let is_copied = |key: &String| CATALOG_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
        self.stale.lock().extend(keys.into_iter().filter(is_copied));
        self.has_news.notify_one();
    }

    pub(super) async fn content(
        &self,
        core: &BookieCore,
        number: u8,
        offset: u64,
    ) -> Result<bytes::Bytes, BookieError> {
        let disk = self.disk.clone();
        core.runner.run(move || CatalogFile::content(&*disk, number, offset, 1 << 20)).await.map_err(failed)
    }

    async fn read(&self, core: &BookieCore, number: u8) -> Result<CatalogFile, BookieError> {
        let disk = self.disk.clone();
        Ok(core.runner.run(move || CatalogFile::read(&*disk, number)).await.map_err(failed)?.unwrap_or_default())
    }

    /// The log's fence, if the copy has it.
    pub(super) async fn hidden(&self, core: &BookieCore, key: &str) -> Result<Option<Mark>, BookieError> {
        let number = CatalogFile::number_for(key);
        let mut fences = self.fences.lock().await;
        if let Entry::Vacant(place) = fences.entry(number) {
            let file = self.read(core, number).await?;
            let stored = file.records.into_iter().filter(|(key, _)| key.starts_with(HIDDEN));
            let marks = stored.filter_map(|(key, value)| record::decode(&key, &value).ok().map(|mark| (key, mark)));
            place.insert(marks.collect());
        }
        Ok(fences.get(&number).and_then(|fences| fences.get(key)).copied())
    }

    pub(super) async fn keep_current(&self, core: &BookieCore) {
        let follow = async {
            loop {
                if let Ok(revision) = self.compare(core).await {
                    // Any watch's end calls for a new comparison.
                    let watches = CATALOG_PREFIXES.map(|prefix| {
                        core.metadata.watch(prefix, revision).map(Result::ok).chain(stream::iter([None]))
                    });
                    let mut changes = stream::select_all(watches);
                    while let Some(Some(changes)) = changes.next().await {
                        self.mark_stale(changes.into_iter().map(|change| change.key));
                    }
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
        };
        let write = async {
            loop {
                self.has_news.notified().await;
                tokio::time::sleep(GATHERING).await;
                let began = Instant::now();
                let outcome = self.flush(core).await;
                tokio::time::sleep((began.elapsed() * REST_FACTOR).min(REST_MAX)).await;
                if outcome != Ok(true) {
                    tokio::time::sleep(RETRY_DELAY).await;
                    self.has_news.notify_one();
                }
            }
        };
        tokio::join!(follow, write);
    }

    /// Finds the keys that differ. Returns a revision from which a watch misses nothing.
    async fn compare(&self, core: &BookieCore) -> Result<Revision, BookieError> {
        let (mut sums, mut revision) = (BTreeMap::new(), None);
        for number in 0..CATALOG_FILES {
            sums.extend(self.read(core, number).await?.records.into_iter().map(|(key, value)| (key, crc32c(&value))));
        }
        for prefix in CATALOG_PREFIXES {
            let mut next = Some(String::new());
            while let Some(after) = next {
                let page = core.metadata.list(prefix, &after, PAGE_ITEMS).await?;
                next = page.items.last().filter(|_| page.has_more).map(|last| last.key.clone());
                revision.get_or_insert(page.revision);
                let differs = |item: &Item| sums.remove(&item.key) != Some(crc32c(&item.value));
                self.mark_stale(page.items.into_iter().filter(differs).map(|item| item.key));
            }
        }
        self.mark_stale(sums.into_keys());
        Ok(revision.unwrap_or_default())
    }

    /// Writes what is stale. Returns false if some of it has to wait.
    pub(super) async fn flush(&self, core: &BookieCore) -> Result<bool, BookieError> {
        let _turn = self.writing.lock().await;
        // They stay marked until they are written, so that neither a failure nor a cancellation forgets any.
        let mut pending = Requeue { copy: self, keys: std::mem::take(&mut self.stale.lock()) };
        if pending.keys.is_empty() || core.metadata.get(REBUILDING_KEY).await?.is_some() {
            return Ok(pending.keys.is_empty());
        }
        for number in 0..CATALOG_FILES {
            let keys =
                Vec::from_iter(pending.keys.iter().filter(|key| CatalogFile::number_for(key) == number).cloned());
            if !keys.is_empty() {
                self.update(core, number, keys).await?.iter().for_each(|key| _ = pending.keys.remove(key));
            }
        }
        Ok(pending.keys.is_empty())
    }

    /// Returns the keys that are done.
    async fn update(&self, core: &BookieCore, number: u8, keys: Vec<String>) -> Result<Vec<String>, BookieError> {
        let reads = stream::iter(keys).map(|key| async { core.metadata.get(&key).await.map(|item| (key, item)) });
        let current: Vec<_> = reads.buffered(READS_AT_ONCE).try_collect().await?;
        let (mut file, mut done, mut has_changed) = (self.read(core, number).await?, Vec::new(), false);
        let mut may_remove = true;
        if current.iter().any(|(key, item)| item.is_none() && file.records.contains_key(key)) {
            core.marks.before_change(core).await?;
            // After a restore, the copy knows more than metadata does, until an operator has seen to that.
            may_remove = !core.stored::<ClusterPause>(CLUSTER_POLICIES).await?.follows_restore;
        }
        for (key, item) in current {
            match (item, file.records.get(&key)) {
                (Some(item), Some(old)) if *old == item.value || CatalogFile::lowers_fence(&key, old, &item.value) => {}
                (None, None) => {}
                (None, Some(_)) if !may_remove => continue,
                (None, Some(_)) => has_changed |= file.records.remove(&key).is_some(),
                (Some(item), _) => {
                    file.records.insert(item.key, item.value);
                    has_changed = true;
                }
            }
            done.push(key);
        }
        if has_changed {
            file.written_at = core.clock.now().max(file.written_at + 1);
            let disk = self.disk.clone();
            core.runner.run(move || file.write(&*disk, number)).await.map_err(failed)?;
            self.fences.lock().await.remove(&number);
        }
        Ok(done)
    }
}

struct Requeue<'a> {
    copy: &'a CatalogCopy,
    keys: BTreeSet<String>,
}

impl Drop for Requeue<'_> {
    fn drop(&mut self) {
        self.copy.stale.lock().append(&mut self.keys);
    }
}
