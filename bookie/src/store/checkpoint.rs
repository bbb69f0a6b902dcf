//! Empties the journal into the segments' files.

use std::io;

use super::{Fsync, JOURNAL_BYTES, Store, volume};
use crate::BookieError;

impl Store {
    pub fn is_checkpoint_due(&self) -> bool {
        self.intake.lock().journal.size() >= JOURNAL_BYTES
    }

    /// Moves the journal's entries to their files, or wipes the journal if it has been idle.
    ///
    /// A payload has left the journal three checkpoints after it entered: by then its file was reused or wiped.
    pub fn checkpoint(&self) -> Result<(), BookieError> {
        self.check_health()?;
        self.shelf.shrink();
        self.change(|| {
            let mut intake = self.intake.lock();
            if intake.journal.size() > 0 || intake.checkpoint.is_some() {
                drop(intake);
                return self.write_checkpoint();
            }
            self.volume.release_buffers();
            intake.journal.wipe_if_idle()
        })
    }

    pub(super) fn write_checkpoint(&self) -> io::Result<()> {
        let mut identity = self.identity.lock();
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
        for segment in segments.values() {
            match segment.write(Vec::new(), 0).and_then(|()| segment.sync()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                written => written?,
            }
        }
        identity.change(|record| record.checkpointed = generation)?;
        let mut intake = self.intake.lock();
        (intake.checkpoint, intake.checkpoint_bytes, intake.is_replaying) = (None, 0, false);
        Ok(())
    }

    /// Syncs what `--fsync everysec` has acknowledged.
    pub fn sync(&self) -> Result<(), BookieError> {
        let (journal, segments) = {
            let mut intake = self.intake.lock();
            (intake.journal.active_file(), std::mem::take(&mut intake.unsynced))
        };
        self.change(|| volume::sync(&*journal).and_then(|()| segments.values().try_for_each(|segment| segment.sync())))
    }

    /// Leaves nothing for the next start to replay or doubt, and refuses appends from now on.
    pub fn close(&self) -> Result<(), BookieError> {
        self.check_health()?;
        let _ = self.failure.set("it is stopping".into());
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
