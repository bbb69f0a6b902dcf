use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use geminga_wire::clock::{Clock, SystemClock};
use geminga_wire::cluster::DirectoryLock;
use parking_lot::Mutex;

use crate::LeaseId;

pub(super) const SLED_DIRECTORY: &str = "sled";
const CACHE_BYTES: u64 = 16 << 20;

/// A key, and its new value or `None`.
pub(super) type Write = (Vec<u8>, Option<Vec<u8>>);
type Rows<'a> = Box<dyn Iterator<Item = io::Result<(Vec<u8>, Vec<u8>)>> + 'a>;

pub(super) trait Storage: Send {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>>;
    /// The keys that start with `prefix` and sort after `after`, in order.
    fn scan<'a>(&'a self, prefix: &'a [u8], after: &[u8]) -> Rows<'a>;
    /// Atomic, and durable after the next [`Storage::sync`]. Of two writes to a key, the later wins.
    fn apply(&mut self, writes: Vec<Write>) -> io::Result<()>;
    fn sync(&mut self) -> io::Result<()>;
    /// Where a new store's lease ids start.
    fn lease_base(&self) -> LeaseId {
        0
    }
}

fn range(prefix: &[u8], after: &[u8]) -> (Bound<Vec<u8>>, Bound<Vec<u8>>) {
    (if after >= prefix { Bound::Excluded(after.into()) } else { Bound::Included(prefix.into()) }, Bound::Unbounded)
}

/// Clones share their content, so it can outlive an engine as a disk would.
#[derive(Clone, Default)]
pub struct MemoryStorage(Arc<Mutex<BTreeMap<Vec<u8>, Vec<u8>>>>);

impl Storage for MemoryStorage {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().get(key).cloned())
    }

    fn scan<'a>(&'a self, prefix: &'a [u8], after: &[u8]) -> Rows<'a> {
        let next = move |after: &[u8]| {
            let stored = self.0.lock();
            let (key, value) = stored.range(range(prefix, after)).next()?;
            key.starts_with(prefix).then(|| (key.clone(), value.clone()))
        };
        Box::new(std::iter::successors(next(after), move |(key, _)| next(key)).map(Ok))
    }

    fn apply(&mut self, writes: Vec<Write>) -> io::Result<()> {
        let mut stored = self.0.lock();
        for (key, value) in writes {
            match value {
                Some(value) => stored.insert(key, value),
                None => stored.remove(&key),
            };
        }
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct SledStorage {
    db: sled::Db,
    log: File,
    blob_directory: PathBuf,
    synced_blobs: BTreeSet<PathBuf>,
    _lock: DirectoryLock,
}

impl SledStorage {
    pub(super) fn open(directory: &Path, lock: DirectoryLock) -> io::Result<Self> {
        let path = directory.join(SLED_DIRECTORY);
        let db = sled::Config::new().path(&path).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?;
        for made in [&path.join("conf"), &path, directory, &directory.join("..")] {
            File::open(made)?.sync_all()?;
        }
        let log = File::open(path.join("db"))?;
        Ok(Self { db, log, blob_directory: path.join("blobs"), synced_blobs: BTreeSet::new(), _lock: lock })
    }

    /// sled keeps large pages in files of their own, and never syncs them.
    fn sync_blobs(&mut self) -> io::Result<()> {
        let blobs: BTreeSet<_> =
            fs::read_dir(&self.blob_directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        if blobs != self.synced_blobs {
            for blob in blobs.difference(&self.synced_blobs) {
                match File::open(blob) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    file => file?.sync_data()?,
                }
            }
            File::open(&self.blob_directory)?.sync_all()?;
            self.synced_blobs = blobs;
        }
        Ok(())
    }
}

impl Storage for SledStorage {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.db.get(key)?.map(|value| value.to_vec()))
    }

    fn scan<'a>(&'a self, prefix: &'a [u8], after: &[u8]) -> Rows<'a> {
        let rows =
            self.db.range(range(prefix, after)).map(|row| Ok(row.map(|(key, value)| (key.to_vec(), value.to_vec()))?));
        Box::new(rows.take_while(move |row: &io::Result<(Vec<u8>, _)>| {
            row.as_ref().map_or(true, |(key, _)| key.starts_with(prefix))
        }))
    }

    fn apply(&mut self, writes: Vec<Write>) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        for (key, value) in writes {
            match value {
                Some(value) => batch.insert(key, value),
                None => batch.remove(key),
            }
        }
        Ok(self.db.apply_batch(batch)?)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.db.flush()?;
        self.sync_blobs()?;
        // On Linux `flush` ends in sync_file_range, which leaves the data in the device's cache.
        self.log.sync_data()
    }

    /// The time in microseconds. No store makes revisions that fast, so a restored one repeats no id of its forebears.
    fn lease_base(&self) -> LeaseId {
        SystemClock.now() * 1000
    }
}
