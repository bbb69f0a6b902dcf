use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::DerefMut;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Fsync;
use crate::SegmentKey;
use crate::disk::{Blocks, Disk, DiskFile, failed_sync};

const OPEN_FILES_MAX: usize = 512;
const SPARE_BUFFERS_MAX: usize = 2;
/// Beyond this, damage waits for the next whole scrub.
const SUSPECTS_MAX: usize = 4096;
const SUFFIX: &str = ".segment";

pub(super) fn file_name(key: SegmentKey) -> String {
    format!("{key}{SUFFIX}")
}

pub(super) fn key_of(file_name: &str) -> Option<SegmentKey> {
    let (log, segment) = file_name.strip_suffix(SUFFIX)?.split_once('-')?;
    Some(SegmentKey { log: log.parse().ok()?, segment: segment.parse().ok()? })
}

/// The disk as segments share it: open files, write buffers, and the rule for syncing.
pub(super) struct Volume {
    pub(super) disk: Arc<dyn Disk>,
    pub(super) fsync: Fsync,
    open: Mutex<OpenFiles>,
    spare_buffers: Mutex<Vec<Blocks>>,
    /// Segments in which damage was met, for the scrub to look at.
    pub(super) suspects: Mutex<BTreeSet<SegmentKey>>,
}

#[derive(Default)]
struct OpenFiles {
    files: BTreeMap<SegmentKey, OpenFile>,
    uses: u64,
}

struct OpenFile {
    file: Arc<dyn DiskFile>,
    last_use: u64,
}

impl Volume {
    pub(super) fn new(disk: Arc<dyn Disk>, fsync: Fsync) -> Self {
        Self { disk, fsync, open: Mutex::default(), spare_buffers: Mutex::default(), suspects: Mutex::default() }
    }

    pub(super) fn report_damage(&self, key: SegmentKey) {
        let mut suspects = self.suspects.lock();
        if suspects.len() < SUSPECTS_MAX && suspects.insert(key) {
            metrics::counter!("geminga_bookie_damage_found_total").increment(1);
            tracing::error!(segment = %key, "the segment's file is damaged or gone");
        }
    }

    pub(super) fn file(&self, key: SegmentKey) -> io::Result<Option<Arc<dyn DiskFile>>> {
        let mut open = self.open.lock();
        open.uses += 1;
        let last_use = open.uses;
        if let Some(cached) = open.files.get_mut(&key) {
            cached.last_use = last_use;
            return Ok(Some(cached.file.clone()));
        }
        let Some(file) = self.disk.open(&file_name(key))? else { return Ok(None) };
        open.files.insert(key, OpenFile { file: file.clone(), last_use });
        if open.files.len() > OPEN_FILES_MAX {
            open.files.retain(|_, cached| cached.last_use + OPEN_FILES_MAX as u64 / 2 > last_use);
        }
        Ok(Some(file))
    }

    pub(super) fn remove(&self, key: SegmentKey) -> io::Result<()> {
        self.disk.remove(&file_name(key))?;
        // Closing frees the blocks, which takes a while, so it happens after the lock is released.
        let file = self.open.lock().files.remove(&key);
        drop(file);
        Ok(())
    }

    /// Syncs appended data, if receipts wait for that.
    pub(super) fn sync_for_receipt(&self, file: &dyn DiskFile) -> io::Result<()> {
        if self.fsync == Fsync::Always { sync(file) } else { Ok(()) }
    }

    /// It is kept for a later write once it is dropped.
    pub(super) fn buffer(&self) -> impl DerefMut<Target = Blocks> {
        scopeguard::guard(self.spare_buffers.lock().pop().unwrap_or_default(), |blocks| {
            let mut spare = self.spare_buffers.lock();
            if spare.len() < SPARE_BUFFERS_MAX {
                spare.push(blocks);
            }
        })
    }

    pub(super) fn release_buffers(&self) {
        self.spare_buffers.lock().clear();
        Blocks::release_spares();
    }
}

pub(super) fn sync(file: &dyn DiskFile) -> io::Result<()> {
    file.sync().map_err(failed_sync)
}
