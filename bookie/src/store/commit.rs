//! The write path: which appends share the journal, and which go straight to their files.

use super::manifest::Reach;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::segment::Segment;
use super::{Append, Fsync, Store, failed, read};
use crate::{BookieError, Entry, Origin, SegmentKey};

/// A run earns a sync of its own at this size for each segment in the commit, up to [`RIVALS_MAX`] of them.
const DIRECT_BYTES: usize = 32 << 10;
const RIVALS_MAX: usize = 8;

/// The appends of one commit to one segment.
struct Group {
    segment: Arc<Segment>,
    merged: Append,
    indexes: Vec<usize>,
}

fn bytes_of(append: &Append) -> usize {
    append.entries.iter().map(Entry::size).sum()
}

impl Group {
    fn reach(&self, stored: fn(u64) -> Reach) -> (SegmentKey, Reach) {
        (self.merged.key, stored(self.merged.entries.iter().map(|entry| entry.id.saturating_add(1)).max().unwrap_or(0)))
    }
}

impl Store {
    /// Stores `appends`, and tells `done` the outcome of each, by its index, as soon as that is known.
    pub fn commit(&self, appends: Vec<Append>, mut done: impl FnMut(usize, Result<(), BookieError>)) {
        self.wait_for_journal_room();
        let mut intake = self.intake.lock();
        self.owed_bytes.store(intake.owed_bytes(), Ordering::Relaxed);
        self.commit_bytes.store(appends.iter().map(bytes_of).sum::<usize>() as u64, Ordering::Relaxed);
        let mut room = self.check_health().and_then(|()| self.space_less(intake.owed_bytes())).map(|(_, room)| room);
        let admit = |segment: &Segment, append: &Append| match &mut room {
            Err(error) => Err(error.clone()),
            Ok(_) if append.origin == Origin::Recovery => Ok(()),
            Ok(_) if append.origin == Origin::Writer && segment.is_sealed_off() => Err(BookieError::SealedOff),
            // The append that crosses the reserve is taken, so that "full" means the same for every size.
            Ok(0) => Err(BookieError::Full),
            Ok(room) => {
                *room = room.saturating_sub(bytes_of(append) as u64);
                Ok(())
            }
        };
        let groups = self.group(appends, admit, &mut done);
        let direct_bytes = if intake.is_replaying { 0 } else { DIRECT_BYTES * groups.len().min(RIVALS_MAX) };
        let (large, small): (Vec<_>, Vec<_>) =
            groups.into_iter().partition(|group| bytes_of(&group.merged) >= direct_bytes);

        if !small.is_empty() {
            let outcome = self.change(|| intake.journal.commit(small.iter().map(|group| &group.merged), &self.volume));
            let is_stored = outcome.is_ok();
            let reaches = small.iter().map(|group| group.reach(Reach::in_journal));
            let outcome = outcome.and_then(|()| self.change(|| self.manifest.extend(reaches)));
            for Group { segment, merged, indexes } in small {
                if is_stored {
                    segment.add_journaled(merged.entries, merged.committed);
                    intake.journaled.insert(merged.key, segment);
                }
                indexes.into_iter().for_each(|index| done(index, outcome.clone()));
            }
        }
        for group in large {
            let (reach, Group { segment, merged, indexes }) = (group.reach(Reach::in_file), group);
            let write = || segment.write(merged.entries, merged.committed).and_then(|()| self.manifest.extend([reach]));
            let outcome = self.check_health().and_then(|()| self.change(write));
            if self.volume.fsync == Fsync::EverySecond {
                intake.unsynced.insert(merged.key, segment);
            }
            indexes.into_iter().for_each(|index| done(index, outcome.clone()));
        }
    }

    /// For work beside the commits: twice the last one. That outruns any writer, and delays it only in proportion.
    pub(super) fn step_bytes(&self) -> u64 {
        2 * self.commit_bytes.load(Ordering::Relaxed)
    }

    fn group(
        &self,
        appends: Vec<Append>,
        mut admit: impl FnMut(&Segment, &Append) -> Result<(), BookieError>,
        refused: &mut impl FnMut(usize, Result<(), BookieError>),
    ) -> Vec<Group> {
        let mut groups = BTreeMap::<SegmentKey, Group>::new();
        for (index, append) in appends.into_iter().enumerate() {
            let segment = self
                .segment_table
                .get(append.key)
                .map_err(failed)
                .and_then(|segment| segment.ok_or(BookieError::NoSegment));
            match (segment.and_then(|segment| admit(&segment, &append).map(|()| segment)), groups.get_mut(&append.key))
            {
                (Err(refusal), _) => refused(index, Err(refusal)),
                (Ok(_), Some(group)) => {
                    group.merged.entries.extend(append.entries);
                    group.merged.committed = group.merged.committed.max(append.committed);
                    group.indexes.push(index);
                }
                (Ok(segment), None) => {
                    drop(groups.insert(append.key, Group { segment, merged: append, indexes: vec![index] }))
                }
            }
        }
        groups.into_values().collect()
    }

    /// A deleted segment has no file and a trimmed entry is behind `first_live`, so neither comes back.
    pub(super) fn replay(&self, appends: Vec<Append>) -> io::Result<()> {
        // A loss of power may have left the manifest behind, and then only the journal says how far a lost file reached.
        for Append { key, entries, .. } in &appends {
            if self.segment_table.get(*key)?.is_none() {
                self.manifest
                    .extend(entries.iter().map(|entry| (*key, Reach::in_journal(entry.id.saturating_add(1)))))?;
            }
        }
        let mut unreadable = None;
        let groups = self.group(appends, |_, _| Ok(()), &mut |_, refusal| {
            if let Err(BookieError::Failed(reason)) = refusal {
                unreadable = Some(io::Error::other(reason));
            }
        });
        for Group { segment, mut merged, .. } in unreadable.map_or(Ok(groups), Err)? {
            let ids = || merged.entries.iter().map(|entry| entry.id);
            let (Some(first), Some(last)) = (ids().min(), ids().max()) else { continue };
            let in_file = read::held_ids(&segment, first..=last)?;
            merged.entries.retain(|entry| !in_file.contains(&entry.id));
            segment.add_journaled(merged.entries, merged.committed);
            self.intake.lock().journaled.insert(merged.key, segment);
        }
        self.segment_table.finish_replay()
    }
}
