//! Which segment files the bookie has, and how far each reached. It tells a lost entry from one that never came.
//!
//! A row says only what is durable already, so a crash cannot make it claim too much.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::table::{Synced, Table};
use super::volume::key_of;
use crate::SegmentKey;
use crate::disk::Disk;

const FILE_NAME: &str = "manifest";

pub(super) struct Manifest {
    state: Mutex<State>,
    synced: Synced,
}

struct State {
    table: Table<7>,
    files: BTreeMap<SegmentKey, Listed>,
    /// The disk may still list a file that `files` does not.
    has_failed_removal: bool,
}

#[derive(Clone, Copy)]
struct Listed {
    row: usize,
    reach: Reach,
}

/// Each is one more than an entry's id.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Reach {
    /// The highest that was acknowledged.
    pub(super) acknowledged: u64,
    /// The highest in the file. Without it, later entries in the journal would hide that the file was cut.
    pub(super) in_file: u64,
}

impl Reach {
    pub(super) fn in_journal(acknowledged: u64) -> Self {
        Self { acknowledged, in_file: 0 }
    }

    pub(super) fn in_file(in_file: u64) -> Self {
        Self { acknowledged: in_file, in_file }
    }

    fn row(self, key: SegmentKey) -> [u64; 7] {
        [key.log, key.segment, self.acknowledged, self.in_file, 0, 0, 0]
    }
}

impl State {
    fn add(&mut self, key: SegmentKey) {
        if !self.files.contains_key(&key) {
            let row = self.table.take_row();
            self.table.set(row, Reach::default().row(key));
            self.files.insert(key, Listed { row, reach: Reach::default() });
        }
    }
}

impl Manifest {
    pub(super) fn is_on(disk: &dyn Disk) -> io::Result<bool> {
        disk.open_cached(FILE_NAME)?.map_or(Ok(false), |file| Ok(file.size()? > 0))
    }

    /// Whether a damaged row listed a file that is gone too, so that nothing says which that was.
    pub(super) fn hides_a_loss(disk: Arc<dyn Disk>) -> io::Result<bool> {
        let (table, rows) = Table::<7>::open(disk.clone(), FILE_NAME)?;
        // A free row is all zeros, and one flipped bit does not give it both ids.
        let damaged = table.damaged_rows().iter().filter(|[log, segment, ..]| *log != 0 && *segment != 0).count();
        if damaged == 0 {
            return Ok(false);
        }
        let listed = BTreeSet::from_iter(rows.into_iter().map(|(_, [log, segment, ..])| SegmentKey { log, segment }));
        Ok(disk.list()?.iter().filter_map(|(name, _)| key_of(name)).filter(|key| !listed.contains(key)).count()
            < damaged)
    }

    /// Lists the files that it did not know. Returns those that it knows, and that are gone.
    ///
    /// `note_damage` is called before a damaged row is cleared, which may have been the only sign of lost entries.
    pub(super) fn open(
        disk: Arc<dyn Disk>,
        note_damage: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<(Self, Vec<SegmentKey>)> {
        let present: BTreeSet<_> = disk.list()?.iter().filter_map(|(name, _)| key_of(name)).collect();
        let (mut table, rows) = Table::open(disk, FILE_NAME)?;
        if !table.damaged_rows().is_empty() {
            note_damage()?;
            table.clear_free_rows();
        }
        let mut state = State { table, files: BTreeMap::new(), has_failed_removal: false };
        for (row, [log, segment, acknowledged, in_file, ..]) in rows {
            let reach = Reach { acknowledged, in_file };
            // A loss of power may have kept a file's old row beside its new one.
            if let Some(twin) = state.files.insert(SegmentKey { log, segment }, Listed { row, reach }) {
                state.table.free(twin.row);
            }
        }
        let lost = state.files.keys().filter(|key| !present.contains(key)).copied().collect();
        present.into_iter().for_each(|key| state.add(key));
        // So that it has a file before it lists any.
        let spare = state.table.take_row();
        state.table.free(spare);
        state.table.write()?;
        Ok((Self { state: Mutex::new(state), synced: Synced::default() }, lost))
    }

    /// `None` for a file that it never had, or has deleted.
    pub(super) fn reach(&self, key: SegmentKey) -> Option<Reach> {
        self.state.lock().files.get(&key).map(|listed| listed.reach)
    }

    pub(super) fn files(&self) -> Vec<SegmentKey> {
        self.state.lock().files.keys().copied().collect()
    }

    pub(super) fn files_of(&self, log: u64) -> Vec<SegmentKey> {
        let keys = SegmentKey { log, segment: 0 }..=SegmentKey { log, segment: u64::MAX };
        self.state.lock().files.range(keys).map(|(key, _)| *key).collect()
    }

    /// Up to `limit` of the files from `first` on.
    pub(super) fn files_from(&self, first: SegmentKey, limit: usize) -> Vec<SegmentKey> {
        self.state.lock().files.range(first..).take(limit).map(|(key, _)| *key).collect()
    }

    /// Once the files are durable.
    pub(super) fn add(&self, keys: impl IntoIterator<Item = SegmentKey>) -> io::Result<()> {
        let mut state = self.state.lock();
        keys.into_iter().for_each(|key| state.add(key));
        state.table.write()
    }

    /// Once the entries are durable, and before they are acknowledged.
    pub(super) fn extend(&self, reaches: impl IntoIterator<Item = (SegmentKey, Reach)>) -> io::Result<()> {
        let State { table, files, .. } = &mut *self.state.lock();
        for (key, reach) in reaches {
            let Some(listed) = files.get_mut(&key) else { continue };
            let acknowledged = reach.acknowledged.max(listed.reach.acknowledged);
            let reach = Reach { acknowledged, in_file: reach.in_file.max(listed.reach.in_file) };
            if std::mem::replace(&mut listed.reach, reach) != reach {
                table.set(listed.row, reach.row(key));
            }
        }
        table.write()
    }

    /// Durably, and before the file goes.
    pub(super) fn remove(&self, key: SegmentKey) -> io::Result<()> {
        {
            let mut state = self.state.lock();
            match state.files.remove(&key) {
                Some(listed) => state.table.free(listed.row),
                None if state.has_failed_removal => {}
                None => return Ok(()),
            }
        }
        self.sync().inspect_err(|_| self.state.lock().has_failed_removal = true)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.state.lock().table.write()?;
        self.synced.catch_up(|| self.state.lock().table.written())
    }
}
