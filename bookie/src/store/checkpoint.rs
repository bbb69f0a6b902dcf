//! Empties the journal into the segments' files.

use std::io;

use super::segment::SyncedBy;
use super::{Failure, Fsync, JOURNAL_BYTES, JOURNAL_BYTES_EACH, Segments, Store, volume};
use crate::BookieError;
use crate::disk::{BLOCK, failed_sync};

/// From this many files on, one sync of the whole disk is cheaper than one of each.
const FILES_SYNCED_TOGETHER_MIN: usize = 64;
/// A commit waits behind a run at the device, so while commits are small, so are the runs of a checkpoint.
const RUN_BYTES_MIN: u64 = 256 << 10;
/// A checkpoint tells of its progress after this many files.
const FILES_PER_STEP: usize = 64;

impl Store {
    pub fn is_checkpoint_due(&self) -> bool {
        let intake = self.intake.lock();
        let worthwhile = JOURNAL_BYTES.max(intake.journaled.len() as u64 * JOURNAL_BYTES_EACH);
        intake.journal.size() >= worthwhile.min(self.journal_bytes_max)
    }

    /// Commits keep the pace of a checkpoint that has fallen behind, so that none has to wait for the whole of it.
    pub(super) fn wait_for_journal_room(&self) {
        let mut intake = self.intake.lock();
        while intake.journal.size() + intake.checkpoint_bytes >= 2 * self.journal_bytes_max {
            if !intake.is_checkpointing {
                drop(intake);
                return drop(self.checkpoint());
            }
            self.checkpointed.wait(&mut intake);
        }
    }

    /// Moves the journal's entries to their files, or wipes the journal if it has been idle.
    ///
    /// A payload has left the journal three checkpoints after it entered: by then its file was reused or wiped.
    pub fn checkpoint(&self) -> Result<(), BookieError> {
        self.check_health()?;
        self.segment_table.shrink();
        self.change(|| {
            let mut intake = self.intake.lock();
            if intake.journal.size() > 0 || intake.checkpoint.is_some() {
                drop(intake);
                return self.write_checkpoint();
            }
            self.volume.release_buffers();
            intake.journal.wipe_if_idle()?;
            drop(intake);
            self.manifest.sync()
        })
    }

    /// Leaves nothing in the journal that entered it before the call.
    pub fn empty_journal(&self) -> Result<(), BookieError> {
        // The first may only finish an earlier one.
        self.checkpoint().and_then(|()| self.checkpoint())?;
        let _no_checkpoint = self.checkpointing.lock();
        match &mut *self.intake.lock() {
            intake if intake.checkpoint.is_some() => Err(BookieError::Full),
            intake => self.change(|| intake.journal.wipe_checkpointed()),
        }
    }

    pub(super) fn write_checkpoint(&self) -> io::Result<()> {
        let _one_at_a_time = self.checkpointing.lock();
        let (generation, segments) = {
            let mut intake = self.intake.lock();
            // One that ran out of space is taken up again: the journal cannot turn until it is done.
            match intake.checkpoint.clone() {
                Some(unfinished) => unfinished,
                None => {
                    intake.checkpoint_bytes = intake.owed_bytes();
                    let begun = (intake.journal.rotate()?, std::mem::take(&mut intake.journaled));
                    intake.checkpoint.insert(begun).clone()
                }
            }
        };
        self.intake.lock().is_checkpointing = true;
        let reaches = segments.iter().map(|(key, segment)| (*key, segment.sound_reach()));
        let outcome = self.write_segments(&segments).and_then(|()| self.manifest.extend(reaches.collect::<Vec<_>>()));
        let outcome = outcome.and_then(|()| self.manifest.sync());
        let outcome = outcome.and_then(|()| self.identity.lock().change(|record| record.checkpointed = generation));
        let mut intake = self.intake.lock();
        if outcome.is_ok() {
            intake.checkpoint = None;
            intake.checkpoint_bytes = 0;
            intake.is_replaying = false;
        }
        intake.is_checkpointing = false;
        self.checkpointed.notify_all();
        outcome
    }

    fn write_segments(&self, segments: &Segments) -> io::Result<()> {
        let unless_deleted = |outcome: io::Result<()>| match outcome {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        };
        let synced_by = match (self.volume.fsync, segments.len()) {
            (Fsync::Always, FILES_SYNCED_TOGETHER_MIN..) => SyncedBy::Disk,
            _ => SyncedBy::File,
        };
        let (segments, mut written) = (Vec::from_iter(segments.values()), 0);
        for (index, segment) in segments.iter().enumerate() {
            written += segment.journaled_bytes() + BLOCK as u64;
            unless_deleted(segment.write_journaled(self.step_bytes().max(RUN_BYTES_MIN) as usize, synced_by))?;
            if synced_by == SyncedBy::File {
                unless_deleted(segment.sync())?;
            }
            // A commit holds the lock for as long as it syncs, and is not worth waiting for.
            if let Some(mut intake) = (index % FILES_PER_STEP == 0).then(|| self.intake.try_lock()).flatten() {
                intake.checkpoint_bytes = intake.checkpoint_bytes.saturating_sub(std::mem::take(&mut written));
                self.checkpointed.notify_all();
            }
        }
        if synced_by == SyncedBy::Disk
            && let Some(synced) = self.volume.disk.sync_all()
        {
            synced.map_err(failed_sync)?;
            segments.iter().for_each(|segment| segment.count_as_synced());
        }
        segments.iter().try_for_each(|segment| unless_deleted(segment.sync()))
    }

    /// Syncs what `--fsync everysec` has acknowledged.
    pub fn sync(&self) -> Result<(), BookieError> {
        let (journal, segments) = {
            let mut intake = self.intake.lock();
            (intake.journal.active_file(), std::mem::take(&mut intake.unsynced))
        };
        let sync_all =
            || volume::sync(&*journal).and_then(|()| segments.values().try_for_each(|segment| segment.sync()));
        // A passing failure, such as a lack of file descriptors, leaves them for the next time.
        self.change(sync_all).inspect_err(|_| self.intake.lock().unsynced.extend(segments))
    }

    /// Leaves nothing for the next start to replay or doubt, and refuses appends from now on.
    pub fn close(&self) -> Result<(), BookieError> {
        self.check_health()?;
        let _ = self.failure.set(Failure::Stopping);
        self.sync()?;
        self.change(|| {
            // The first may only finish an earlier one.
            self.write_checkpoint()?;
            self.write_checkpoint()?;
            self.intake.lock().journal.wipe_if_idle()?;
            self.identity.lock().change(|record| record.may_lack_syncs = self.volume.fsync == Fsync::Never)
        })
    }
}
