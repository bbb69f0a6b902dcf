//! Metadata that has gone back. The oracle's copy of the records goes back with it, and its knowledge of what really
//! happened does not.

use std::collections::BTreeMap;

use geminga_bookie::records::{BookieRecord, Part, SegmentRecord};
use geminga_metadata::Item;
use geminga_wire::checksum::crc32c;

use super::epochs::EpochRecord;
use super::records::{FenceRecord, decode};
use super::{Log, Oracle, Segment};
use crate::machine::Role;
use crate::world::world;

impl Oracle {
    /// Each bookie's mark, unless one is being replaced. A restore can only ask those that its records know.
    pub fn marks_of_settled_bookies(&self) -> Option<Vec<(String, u64)>> {
        let serving: Vec<(&String, &BookieRecord)> =
            self.bookies.iter().filter(|(_, it)| !it.lifecycle().is_over()).collect();
        let drives: Vec<_> = world().all(Role::Bookie).into_iter().map(|bookie| world().drive_of(bookie)).collect();
        let is_settled = serving.len() == drives.len()
            && drives
                .iter()
                .all(|drive| !drive.is_stand_in && serving.iter().any(|(_, it)| it.instance == drive.serial));
        is_settled
            .then(|| serving.iter().map(|(id, _)| ((*id).clone(), self.marks.get(*id).copied().unwrap_or(0))).collect())
    }

    /// Whether a bookie's copy of the catalog has the key. One that was down, full or failing could not take it.
    pub(super) fn is_in_a_catalog(&self, key: &str) -> bool {
        let has_key = |content: &[u8]| {
            let is_sound = content.split_first_chunk().is_some_and(|(sum, rest)| *sum == crc32c(rest).to_le_bytes());
            is_sound && content.windows(key.len()).any(|bytes| bytes == key.as_bytes())
        };
        let mut serving =
            self.drives().filter(|(id, _)| self.bookies.get(*id).is_some_and(|it| !it.lifecycle().is_over()));
        serving
            .any(|(_, drive)| drive.files().iter().any(|it| it.starts_with("catalog-") && has_key(&drive.content(it))))
    }

    /// `items` is all that metadata holds now.
    pub fn went_back(&mut self, items: &[Item]) {
        let stored: BTreeMap<_, _> = items.iter().map(|item| (item.key.as_str(), &item.value[..])).collect();
        let has_offloaded = Vec::from_iter(self.segments.values().filter(|it| it.highest_upload > 0).map(|it| it.log));
        for (id, log) in &mut self.logs {
            let value = |name: &str| stored.get(&*format!("/logs/{id:016x}/{name}")).copied();
            let epoch = value("epoch").map(decode::<EpochRecord>);
            // The bookies' copy of the catalog may still name it.
            if epoch.is_none() && log.is_gone && self.rebuild.is_none() {
                log.is_forgotten = true;
                continue;
            }
            let is_deleted = epoch.as_ref().is_some_and(|epoch| epoch.is_deleted);
            let permits = &mut self.permits[log.topic];
            permits.deletions += u32::from(log.unnamed_at.is_some());
            let fence = value("fence").map(decode::<FenceRecord>).unwrap_or_default();
            permits.has_gone_back = true;
            log.subscriptions
                .iter_mut()
                .for_each(|(name, it)| it.is_forgotten = value(&format!("cursors/{name}")).is_none());
            *log = Log {
                is_forgotten: epoch.is_none(),
                is_catching_up: true,
                epoch: epoch.as_ref().map_or(0, |epoch| epoch.epoch),
                has_tombstone: epoch.as_ref().is_some_and(|epoch| epoch.has_tombstone),
                is_draft: epoch.as_ref().is_some_and(|epoch| epoch.is_draft),
                epoch_in_copy: epoch.map_or(0, |epoch| epoch.epoch),
                has_forgotten_replicas: log.highest_fence > 0 || has_offloaded.contains(id),
                is_deleted,
                is_gone: false,
                end: value("end").map(decode).unwrap_or_default(),
                fence: fence.last,
                floor: fence.floor.unwrap_or(fence.last),
                skipped_in_other_pasts: log.skipped_in_other_pasts + log.replicator_skipped,
                replicator_skipped: 0,
                ..std::mem::take(log)
            };
        }
        for (id, segment) in &mut self.segments {
            let record = stored.get(&*format!("/segments/{:016x}/{id:016x}", segment.log));
            segment.is_forgotten = record.is_none();
            segment.is_gone &= record.is_none();
            let earlier = record.map_or(segment.record.clone(), |value| decode::<SegmentRecord>(value));
            let latest = std::mem::replace(&mut segment.record, earlier);
            let dismissed = segment.record.members().into_iter().filter(|member| !latest.members().contains(member));
            segment.dismissed = dismissed.map(String::from).collect();
            let is_replaced = |part: &Part| !latest.parts().is_empty() && !latest.parts().contains(part);
            let replaced = segment.parts().filter(|(_, part, _)| is_replaced(part));
            segment.replaced_parts = replaced.map(|(name, ..)| name).collect();
        }
        self.disks.forget_deletions();
        self.transactions.go_back();
        self.forget_erasures(|key| stored.contains_key(key));
        (self.marks, self.follows_restore, self.holds, self.accounts, self.bookies, self.undecided) =
            Default::default();
        items.iter().for_each(|item| self.follow_cluster(&item.key, Some(&item.value)));
    }

    /// A segment that metadata had forgotten is on record again.
    pub(super) fn segment_taken_up(&mut self, log: u64, record: SegmentRecord) {
        let (id, segment) = (record.id, &self.segments[&record.id]);
        // One loss stands for a run of segments that left no trace when they were deleted, under the id of the last.
        let stands_in = record.losses.iter().any(|loss| loss.before == record.before && Some(loss.last) == record.last)
            && record.last == segment.record.last
            && record.last.is_some_and(|last| last.sequence <= self.logs[&log].highest_fence);
        let is_the_same = segment.log == log && (segment.record.before.sequence == record.before.sequence || stands_in);
        ensure!(
            is_the_same && self.logs[&log].is_catching_up,
            "ids are never reused",
            "segment {id} is recorded again"
        );
        crate::trace::count("segments taken up");
        self.segments.entry(id).and_modify(|it| (it.record, it.is_forgotten, it.is_gone) = (record, false, false));
    }

    /// The log's records are now as they should be, and what went unchecked meanwhile is checked.
    pub(super) fn caught_up(&mut self, id: u64) {
        self.log(id).is_catching_up = false;
        for segment in self.segments.values().filter(|it| it.log == id && !it.is_gone && !it.is_forgotten) {
            self.check_parts(&segment.record);
        }
        if let Some(segment) = self.segments.values().find(|segment| segment.log == id && self.is_missed(segment)) {
            violated!("no committed entry is lost", "a restore leaves out {:?}", segment.record);
        }
    }

    /// Whether it has committed entries that were never deleted, and no record.
    fn is_missed(&self, segment: &Segment) -> bool {
        let log = &self.logs[&segment.log];
        let is_needed =
            segment.committed > 0 && segment.sequence_of(segment.committed - 1) > self.highest_floor_of(segment.log);
        segment.is_forgotten && is_needed && !(log.is_forgotten && log.was_deleted)
    }

    /// Something that a restore has yet to take up.
    pub fn forgotten(&self) -> Option<String> {
        let log = self.logs.iter().find(|(_, log)| log.is_catching_up && !log.is_forgotten && !log.is_gone);
        let segment = self.segments.values().find(|segment| self.is_missed(segment));
        (self.is_about_to_go_back.then(|| "metadata has not started".into()))
            .or(log.map(|(id, _)| format!("log {id} has not caught up")))
            .or(segment.map(|segment| format!("{:?} has no record", segment.record)))
    }
}
