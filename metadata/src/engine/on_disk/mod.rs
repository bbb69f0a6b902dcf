//! The storage in a directory: sled, checked before it is opened, and rewritten to erase what was deleted.

mod check;
mod database;
mod reached;
mod rewrite;

use std::cmp::Ordering;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use geminga_wire::clock::{Clock, SystemClock};
use geminga_wire::cluster::DirectoryLock;
use itertools::{EitherOrBoth, Itertools};
use tokio::time::Instant;

pub(super) use self::check::Refusal;
use self::database::{Database, Totals, Writes};
use self::reached::{REACHED_FILE, Reached};
use self::rewrite::Rewrite;
use super::state::REVISION_KEY;
use super::storage::{Rows, Storage, Write, range};
use crate::LeaseId;

const CURRENT: &str = "sled";
const DRAFT: &str = "sled.new";
const RETIRED: &str = "sled.old";
const CHECKED: &str = "sled.check";
const CACHE_BYTES: u64 = 16 << 20;
/// For a database that is only read or written once through.
const SIDE_CACHE_BYTES: u64 = 1 << 20;
const PENDING_BYTES_MAX: usize = 1 << 20;
/// How long a deleted value waits for the rewrite to begin: this, or so many times what the last one took.
const REWRITE_DELAY: Duration = Duration::from_secs(15);
const REST_FACTOR: u32 = 5;

pub(super) fn exists_in(directory: &Path) -> bool {
    [CURRENT, RETIRED, REACHED_FILE].iter().any(|name| directory.join(name).exists())
}

pub(super) struct SledStorage {
    directory: PathBuf,
    /// `None` once a new one has failed to take its place.
    database: Option<Database>,
    /// sled goes to the disk for each batch, so a group's writes are given to it as one.
    pending: Writes,
    pending_bytes: usize,
    totals: Totals,
    reached: Reached,
    /// The files hold a deleted or replaced value that no rewrite has been begun for.
    has_remains: bool,
    rewrite_at: Option<Instant>,
    rewrite_delay: Duration,
    rewrite: Option<Rewrite>,
    _lock: DirectoryLock,
}

fn closed() -> io::Error {
    io::Error::other("its database is closed")
}

impl SledStorage {
    pub(super) fn open(directory: &Path, lock: DirectoryLock) -> Result<Self, Refusal> {
        let (current, retired) = (directory.join(CURRENT), directory.join(RETIRED));
        // A crash between the two renames of `replace_database`.
        let is_half_replaced = !current.try_exists()? && retired.try_exists()?;
        let totals = check::check(directory, if is_half_replaced { &retired } else { &current })?;
        if is_half_replaced {
            fs::rename(&retired, &current)?;
            File::open(directory)?.sync_all()?;
        }
        [RETIRED, DRAFT].iter().try_for_each(|name| database::remove(&directory.join(name)))?;
        let has_remains = current.try_exists()?;
        let mut database = Database::open(&current, CACHE_BYTES)?;
        database.sync()?;
        database::sync_names(&current)?;
        File::open(directory)?.sync_all()?;
        let reached = Reached::create(directory, database.revision()?.0)?;
        [directory, &directory.join("..")].into_iter().try_for_each(|made| File::open(made)?.sync_all())?;
        Ok(Self {
            directory: directory.into(),
            database: Some(database),
            pending: Writes::new(),
            pending_bytes: 0,
            totals,
            reached,
            has_remains,
            rewrite_at: None,
            rewrite_delay: REWRITE_DELAY,
            rewrite: None,
            _lock: lock,
        })
    }

    fn database(&self) -> io::Result<&Database> {
        self.database.as_ref().ok_or_else(closed)
    }

    fn write_pending(&mut self) -> io::Result<()> {
        let (database, mut batch) = (self.database.as_ref().ok_or_else(closed)?, std::mem::take(&mut self.pending));
        self.pending_bytes = 0;
        self.has_remains |= self.totals.follow(database, &batch)?;
        if let Some(Some(revision)) = batch.get_mut(REVISION_KEY) {
            revision.extend(self.totals.checksum.to_be_bytes());
        }
        if let Some(rewrite) = &mut self.rewrite {
            rewrite.written.extend(batch.keys().cloned());
        }
        if batch.is_empty() { Ok(()) } else { database.write(batch) }
    }

    fn begin_rewrite(&mut self) -> io::Result<()> {
        self.has_remains = false;
        self.rewrite_at = None;
        match Rewrite::begin(self.database()?, self.totals, &self.directory.join(DRAFT)) {
            Ok(rewrite) => self.rewrite = Some(rewrite),
            Err(error) => self.put_rewrite_off(&error),
        }
        Ok(())
    }

    fn finish_rewrite(&mut self) -> io::Result<()> {
        let Some(rewrite) = self.rewrite.take() else { return Ok(()) };
        match rewrite.finish(self.database()?, self.totals) {
            Ok(took) => {
                let began = std::time::Instant::now();
                self.rewrite_delay = REWRITE_DELAY.max(took * REST_FACTOR);
                self.replace_database()?;
                tracing::debug!(bytes = self.totals.bytes, ?took, pause = ?began.elapsed(), "rewrote the metadata");
            }
            Err(error) => self.put_rewrite_off(&error),
        }
        Ok(())
    }

    /// The store itself is unharmed, and goes on.
    fn put_rewrite_off(&mut self, error: &io::Error) {
        tracing::error!("deleted metadata stays on disk for now, since the store cannot be rewritten: {error}");
        self.has_remains = true;
        // The next try removes it too.
        let _ = database::remove(&self.directory.join(DRAFT));
    }

    /// Both are closed for it, since sled finds its large pages by their paths.
    fn replace_database(&mut self) -> io::Result<()> {
        let [current, draft, retired] = [CURRENT, DRAFT, RETIRED].map(|name| self.directory.join(name));
        self.database.take().ok_or_else(closed)?.close()?;
        fs::rename(&current, &retired)?;
        fs::rename(draft, &current)?;
        File::open(&self.directory)?.sync_all()?;
        self.database = Some(Database::open(&current, CACHE_BYTES)?);
        database::remove(&retired)
    }
}

impl Drop for SledStorage {
    /// Nothing may write to the directory once its lock is released.
    fn drop(&mut self) {
        self.rewrite.take().into_iter().for_each(Rewrite::abandon);
        drop(self.database.take().map(Database::close));
    }
}

impl Storage for SledStorage {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        match self.pending.get(key) {
            Some(value) => Ok(value.clone()),
            None => Ok(self.database()?.rows.get(key)?.map(|value| value.to_vec())),
        }
    }

    fn scan<'a>(&'a self, prefix: &'a [u8], after: &[u8]) -> Rows<'a> {
        let Some(database) = &self.database else { return Box::new(std::iter::once(Err(closed()))) };
        let stored = database.rows.range(range(prefix, after));
        let stored = stored.take_while(move |row| row.as_ref().map_or(true, |(key, _)| key.starts_with(prefix)));
        let pending = self.pending.range(range(prefix, after)).take_while(move |(key, _)| key.starts_with(prefix));
        let rows = stored.merge_join_by(pending, |row, (later, _)| {
            row.as_ref().map_or(Ordering::Less, |(key, _)| key[..].cmp(later))
        });
        Box::new(rows.filter_map(|row| match row {
            EitherOrBoth::Left(row) => Some(row.map(|(key, value)| (key.to_vec(), value.to_vec())).map_err(Into::into)),
            EitherOrBoth::Right((key, value)) | EitherOrBoth::Both(_, (key, value)) => {
                Some(Ok((key.clone(), value.clone()?)))
            }
        }))
    }

    fn apply(&mut self, writes: Vec<Write>) -> io::Result<()> {
        self.pending_bytes +=
            writes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len)).sum::<usize>();
        self.pending.extend(writes);
        if self.pending_bytes > PENDING_BYTES_MAX { self.write_pending() } else { Ok(()) }
    }

    fn sync(&mut self) -> io::Result<()> {
        self.write_pending()?;
        let database = self.database.as_mut().ok_or_else(closed)?;
        database.sync()?;
        self.reached.raise(database.revision()?.0)
    }

    fn tend(&mut self, now: Instant) -> io::Result<()> {
        match &self.rewrite {
            Some(rewrite) if rewrite.is_copied() => self.finish_rewrite(),
            None if self.has_remains && now >= *self.rewrite_at.get_or_insert(now + self.rewrite_delay) => {
                self.begin_rewrite()
            }
            _ => Ok(()),
        }
    }

    fn erase_remains(&mut self) -> io::Result<()> {
        self.finish_rewrite()?;
        if self.has_remains {
            self.begin_rewrite()?;
        }
        self.finish_rewrite()
    }

    /// The time in microseconds. No store makes revisions that fast, so a restored one repeats no id of its forebears.
    fn lease_base(&self) -> LeaseId {
        SystemClock.now() * 1000
    }
}
