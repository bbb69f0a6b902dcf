//! A bookie's directory. Everything here blocks on the disk.
//!
//! A large append goes straight to its segment's file, so bulk data is written once. Small ones share one journal
//! commit, and stay in memory until a checkpoint, or a later large append, takes them to their files.

mod checkpoint;
mod commit;
mod deletions;
mod erase;
mod identity;
mod journal;
mod manifest;
mod read;
mod rewrite;
mod run;
mod scan;
mod segment;
mod segment_table;
mod slots;
mod table;
mod volume;

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use geminga_wire::clock::Millis;
use geminga_wire::units::{GIB, MIB};
pub use identity::Identity;
use parking_lot::{Condvar, Mutex};

use self::deletions::Deletions;
use self::identity::IdentityFile;
use self::journal::{Journal, Verdict};
use self::manifest::Manifest;
pub(crate) use self::rewrite::Rewrite;
pub(crate) use self::segment::NewSegment;
use self::segment::Segment;
use self::segment_table::SegmentTable;
use self::volume::Volume;
use crate::disk::{BLOCK, Disk, is_lack_of_descriptors};
use crate::records::ANY_LOG;
use crate::{BookieError, Copies, Entry, Fence, FileCopy, Found, Missing, Origin, ReadRange, SegmentKey, Usage};

const FORMAT_VERSION: u32 = 1;
/// A checkpoint is due at this size, or at this much for each segment that it has to write, if memory allows.
const JOURNAL_BYTES: u64 = 32 * MIB;
const JOURNAL_BYTES_EACH: u64 = 16 << 10;
const FILES_PER_DESCRIPTION: usize = 1024;

fn check_version(version: u32) -> io::Result<()> {
    if version == FORMAT_VERSION {
        return Ok(());
    }
    Err(io::Error::new(
        io::ErrorKind::Unsupported,
        format!("a file has format version {version}; this release reads {FORMAT_VERSION}"),
    ))
}

fn is_lack_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// When appended data is synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fsync {
    Always,
    EverySecond,
    Never,
}

#[derive(Clone, Debug)]
pub struct Append {
    pub key: SegmentKey,
    pub entries: Vec<Entry>,
    /// How many of the segment's entries the writer knows to be committed.
    pub committed: u64,
    pub origin: Origin,
}

type Segments = BTreeMap<SegmentKey, Arc<Segment>>;

pub struct Store {
    volume: Arc<Volume>,
    segment_table: SegmentTable,
    manifest: Arc<Manifest>,
    deletions: Deletions,
    offloads: Deletions,
    /// As in the identity file.
    may_lack_below: u64,
    reserve: Option<u64>,
    /// Commits wait while the journaled entries come to twice this much.
    journal_bytes_max: u64,
    identity: Mutex<IdentityFile>,
    /// Held for a whole checkpoint.
    checkpointing: Mutex<()>,
    /// Held for a whole commit, so that a seal-off falls between two.
    intake: Mutex<Intake>,
    /// A checkpoint has got on, or has ended.
    checkpointed: Condvar,
    /// [`Intake::owed_bytes`] when it was last asked, for those who must not wait for a commit.
    owed_bytes: AtomicU64,
    /// The size of the last commit.
    commit_bytes: AtomicU64,
    /// Held for each step of an erasure.
    erasing: Mutex<()>,
    failure: OnceLock<Failure>,
}

/// Why it takes no more writes.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("it is stopping")]
    Stopping,
    #[error("its disk failed: {0}")]
    Disk(String),
}

struct Intake {
    journal: Journal,
    /// Those with entries in the active generation.
    journaled: Segments,
    /// Those with runs that a weaker `--fsync` has not synced.
    unsynced: Segments,
    /// A checkpoint that has begun, with the generation that it ends.
    checkpoint: Option<(u64, Segments)>,
    /// What that checkpoint has yet to write.
    checkpoint_bytes: u64,
    is_checkpointing: bool,
    /// Both of the journal's files may hold replayed entries that no checkpoint has written yet.
    is_replaying: bool,
}

impl Intake {
    /// The space that journaled entries will take in their files.
    fn owed_bytes(&self) -> u64 {
        self.checkpoint_bytes + self.journal.size() + (self.journaled.len() * BLOCK) as u64
    }
}

impl Store {
    /// Replays the journal. An empty directory takes the identity `new`. The `reserve` defaults to a share of the disk.
    pub fn open(disk: Arc<dyn Disk>, new: Identity, fsync: Fsync, reserve: Option<u64>) -> io::Result<Self> {
        let mut identity = IdentityFile::open(&*disk, new)?;
        let (journal, replay) = Journal::open(&*disk, identity.record().checkpointed)?;
        if replay.verdict != Verdict::Clean {
            tracing::warn!(verdict = ?replay.verdict, "the journal is incomplete, so the open segments are sealed off");
        }
        identity.change(|record| {
            record.incidents.cuts += u64::from(replay.verdict == Verdict::Cut);
            record.incidents.damages += u64::from(replay.verdict == Verdict::Damaged || record.may_lack_syncs);
            if replay.verdict != Verdict::Clean || record.may_lack_syncs {
                record.scrubbed_at = 0;
            }
            record.may_lack_syncs = fsync != Fsync::Always;
        })?;
        let (manifest, lost) = Manifest::open(disk.clone(), || identity.change(|record| record.incidents.cuts += 1))?;
        if !identity.record().has_manifest && manifest.sync().and_then(|()| Manifest::is_on(&*disk))? {
            identity.change(|record| record.has_manifest = true)?;
        }
        let (deletions, offloads) =
            (Deletions::open(disk.clone(), "deletions")?, Deletions::open(disk.clone(), "offloads")?);
        let (manifest, volume) = (Arc::new(manifest), Arc::new(Volume::new(disk, fsync)));
        lost.into_iter().for_each(|key| volume.report_damage(key));
        let identity::Record { identity: Identity { instance, .. }, incidents, may_lack_below, .. } =
            *identity.record();
        let segment_table = SegmentTable::new(volume.clone(), manifest.clone(), instance, incidents);
        let intake = Intake {
            journal,
            journaled: Segments::new(),
            unsynced: Segments::new(),
            checkpoint: None,
            checkpoint_bytes: 0,
            is_checkpointing: false,
            is_replaying: true,
        };
        let store = Self {
            volume,
            segment_table,
            manifest,
            deletions,
            offloads,
            may_lack_below,
            reserve,
            checkpointing: Mutex::new(()),
            journal_bytes_max: JOURNAL_BYTES,
            checkpointed: Condvar::new(),
            identity: Mutex::new(identity),
            intake: Mutex::new(intake),
            owed_bytes: AtomicU64::new(0),
            commit_bytes: AtomicU64::new(0),
            erasing: Mutex::new(()),
            failure: OnceLock::new(),
        };
        store.replay(replay.appends)?;
        match store.write_checkpoint() {
            // It must start all the same, or no deletion could ever make room.
            Err(error) if is_lack_of_space(&error) => tracing::warn!("the disk is too full to empty the journal"),
            written => written.and_then(|()| store.intake.lock().journal.wipe_if_idle())?,
        }
        Ok(store)
    }

    /// Lets journaled entries take up to a quarter of `memory_bytes`.
    pub fn within_memory(self, memory_bytes: u64) -> Self {
        Self { journal_bytes_max: (memory_bytes / 8).min(GIB / 2), ..self }
    }

    pub fn identity(&self) -> Identity {
        self.identity.lock().record().identity.clone()
    }

    /// Whose directory it is, and its mark. `None` if it has never been a bookie's.
    pub fn owner_of(disk: &dyn Disk) -> io::Result<Option<(Identity, u64)>> {
        let identity = disk.open(identity::FILE_NAME)?.map(|_| IdentityFile::open(disk, Identity::default()));
        Ok(identity.transpose()?.map(|file| (file.record().identity.clone(), file.record().mark)))
    }

    /// Or the row of a file that is gone too.
    pub fn has_lost_manifest(disk: Arc<dyn Disk>) -> io::Result<bool> {
        Ok(IdentityFile::open(&*disk, Identity::default())?.record().has_manifest
            && (!Manifest::is_on(&*disk)? || Manifest::hides_a_loss(disk)?))
    }

    /// Records that a directory may lack anything that it took before `next_id`.
    pub fn count_as_outdated(disk: &dyn Disk, next_id: u64) -> io::Result<()> {
        IdentityFile::open(disk, Identity::default())?.change(|record| {
            record.incidents.damages += 1;
            record.scrubbed_at = 0;
            record.may_lack_below = next_id;
            record.has_manifest = false;
        })
    }

    pub fn mark(&self) -> u64 {
        self.identity.lock().record().mark
    }

    pub fn set_mark(&self, mark: u64) -> Result<(), BookieError> {
        self.change(|| self.identity.lock().change(|record| record.mark = mark))
    }

    /// When the last whole scrub began, or 0 if one is due.
    pub fn scrubbed_at(&self) -> Millis {
        self.identity.lock().record().scrubbed_at
    }

    pub fn set_scrubbed_at(&self, time: Millis) -> Result<(), BookieError> {
        self.change(|| self.identity.lock().change(|record| record.scrubbed_at = time))
    }

    /// A segment in which damage was met.
    pub fn suspect(&self) -> Option<SegmentKey> {
        self.volume.suspects.lock().first().copied()
    }

    pub fn clear_suspect(&self, key: SegmentKey) {
        self.volume.suspects.lock().remove(&key);
    }

    /// Runs a change to the disk. Any failure but a lack of space stops all later appends.
    fn change<T>(&self, work: impl FnOnce() -> io::Result<T>) -> Result<T, BookieError> {
        work().map_err(|error| match error.kind() {
            _ if is_lack_of_space(&error) => BookieError::Full,
            // A lack of descriptors passes too, and has touched no file.
            _ if is_lack_of_descriptors(&error) => failed(error),
            io::ErrorKind::NotFound => BookieError::NoSegment,
            _ => {
                if self.failure.set(Failure::Disk(error.to_string())).is_ok() {
                    tracing::error!(%error, "the disk failed; this bookie takes no more writes until it is restarted");
                }
                failed(error)
            }
        })
    }

    fn check_health(&self) -> Result<(), BookieError> {
        self.failure.get().map_or(Ok(()), |failure| Err(failed(failure)))
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.failure.get(), Some(Failure::Disk(_)))
    }

    pub fn takes_writes(&self) -> bool {
        self.failure.get().is_none()
    }

    /// The free space, and how much of it appends may take.
    pub fn space(&self) -> Result<(u64, u64), BookieError> {
        if let Some(intake) = self.intake.try_lock() {
            self.owed_bytes.store(intake.owed_bytes(), Ordering::Relaxed);
        }
        self.space_less(self.owed_bytes.load(Ordering::Relaxed))
    }

    pub fn capacity(&self) -> Result<u64, BookieError> {
        Ok(self.volume.disk.space().map_err(failed)?.total_bytes)
    }

    fn space_less(&self, owed: u64) -> Result<(u64, u64), BookieError> {
        let space = self.volume.disk.space().map_err(failed)?;
        let reserve = self.reserve.unwrap_or((space.total_bytes / 20).clamp(8 * MIB, GIB));
        Ok((space.free_bytes, space.free_bytes.saturating_sub(reserve + owed)))
    }

    /// Whether it has a file of the segment, or has lost one.
    pub fn lists(&self, key: SegmentKey) -> bool {
        self.manifest.reach(key).is_some()
    }

    /// One more than the highest id that it has acknowledged, whether or not it still has that entry.
    pub fn reach(&self, key: SegmentKey) -> u64 {
        self.manifest.reach(key).unwrap_or_default().acknowledged
    }

    /// Only its writer's segment starts open.
    pub fn create(&self, key: SegmentKey, origin: Origin, fence: Fence, label: Bytes) -> Result<(), BookieError> {
        self.create_all(vec![NewSegment { key, origin, fence, label }])
    }

    /// They share their syncs, and their outcome.
    pub(crate) fn create_all(&self, all: Vec<NewSegment>) -> Result<(), BookieError> {
        self.check_health()?;
        // Like an append, the last may cross the reserve.
        let bytes = all.len().saturating_sub(1) as u64 * slots::SLOTS_END;
        if all.iter().any(|new| new.origin != Origin::Recovery) && self.space()?.1 <= bytes {
            return Err(BookieError::Full);
        }
        self.change(|| self.segment_table.create(all, self.may_lack_below))
    }

    /// `None` if it does not hold the segment.
    pub fn adopted(&self, key: SegmentKey) -> Result<Option<Fence>, BookieError> {
        Ok(Segment::header_on_disk(key, &self.volume).map_err(failed)?.map(|header| header.fence))
    }

    /// Some of a log's files, from segment `first` on.
    pub fn describe(&self, log: u64, first: u64) -> Result<Copies, BookieError> {
        let mut keys = self.manifest.files_from(SegmentKey { log, segment: first }, FILES_PER_DESCRIPTION);
        keys.retain(|key| key.log == log);
        let describe = |key: SegmentKey| {
            let header = Segment::header_on_disk(key, &self.volume).map_err(failed)?;
            let (fence, label) = header.map(|header| (header.fence, header.label)).unzip();
            Ok(FileCopy { segment: key.segment, fence, label: label.unwrap_or_default().into() })
        };
        Ok(Copies {
            has_more: keys.len() == FILES_PER_DESCRIPTION,
            files: keys.into_iter().map(describe).collect::<Result<_, BookieError>>()?,
            // After the files: one that goes meanwhile is then accounted for.
            deletion: self.deletions.of(log),
            offloaded: if log == ANY_LOG { self.offloads.newest() } else { self.offloads.of(log) }
                .map(|left| left.fence),
            hidden: None,
            highest_moved: self.highest_moved(),
        })
    }

    /// Of the segments that it has or has had.
    pub fn highest_id(&self) -> u64 {
        let listed = self.manifest.files().into_iter().map(|key| key.segment);
        listed.chain([self.deletions.highest_id(), self.highest_moved()]).max().unwrap_or(0)
    }

    /// The files that it has or has lost, with the bytes that each takes.
    pub fn listed_files(&self) -> Result<Vec<(SegmentKey, u64)>, BookieError> {
        let listed = self.manifest.files();
        let sizes = BTreeMap::from_iter(self.usage()?.segments);
        Ok(listed.into_iter().map(|key| (key, sizes.get(&key).copied().unwrap_or(0))).collect())
    }

    /// Durably refuses the segment's old writer. Returns the highest committed count that it was sent.
    pub fn seal_off(&self, key: SegmentKey) -> Result<u64, BookieError> {
        let Some(segment) = self.segment_table.get(key).map_err(failed)? else { return Ok(0) };
        let committed = self.change(|| segment.seal_off())?;
        // A commit that was admitted before must be readable before anyone hears of the seal-off.
        drop(self.intake.lock());
        Ok(committed)
    }

    pub fn read(&self, key: SegmentKey, range: &ReadRange) -> Result<Found, BookieError> {
        match self.segment_table.get(key).map_err(failed)? {
            Some(segment) => read::read(&segment, range).map_err(failed),
            None => {
                let is_lost = self.lists(key) || key.segment < self.may_lack_below;
                let missing = if is_lost { Missing::Unknown } else { Missing::Absent };
                Ok(Found { entries: Vec::new(), through: range.last, missing })
            }
        }
    }

    pub fn usage(&self) -> Result<Usage, BookieError> {
        let mut usage = Usage::default();
        for (name, bytes) in self.volume.disk.list().map_err(failed)? {
            match volume::key_of(&name) {
                Some(key) => usage.segments.push((key, bytes)),
                None if journal::FILE_NAMES.contains(&name.as_str()) => usage.journal_bytes += bytes,
                None => usage.other_bytes += bytes,
            }
        }
        Ok(usage)
    }
}

fn failed(reason: impl ToString) -> BookieError {
    BookieError::Failed(reason.to_string())
}
