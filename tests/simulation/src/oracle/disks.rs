//! What bookies keep on their drives, and what they erase.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use geminga_bookie::SegmentKey;
use geminga_bookie::records::SegmentState;
use geminga_ledger::EntryHeader;
use geminga_wire::pulsar::blanks::Blanks;
use prost::Message;

use super::contents::Content;
use super::{MARKER, Oracle, Segment};
use crate::drive::Drive;
use crate::segment_file::{self, Header, RUNS_START, StoredEntry};
use crate::trace;
use crate::world::world;

#[derive(Default)]
pub(super) struct Disks {
    /// By the id of the bookie that runs on each, less those that are destroyed.
    drives: BTreeMap<String, Arc<Drive>>,
    /// These two are by the drive's serial number and the segment's id.
    headers: BTreeMap<(u64, u64), Header>,
    deleted: BTreeSet<(u64, u64)>,
    /// The ids of the bookies whose drives were destroyed.
    pub(super) wiped: BTreeSet<String>,
}

impl Disks {
    /// Repair may rightly copy a segment again whose deletion no bookie had heard of, or remembers.
    pub(super) fn forget_deletions(&mut self) {
        self.deleted.clear();
    }
}

impl Oracle {
    pub fn harming_file(&mut self, drive: &Drive, key: SegmentKey) {
        self.disks.headers.remove(&(drive.serial, key.segment));
        if world().plan.loses_only_copies() {
            self.segments.entry(key.segment).and_modify(|segment| segment.may_lose = true);
            self.permits[self.logs[&key.log].topic].has_lost = true;
        }
    }

    /// A deleted topic whose messages are not hidden yet.
    pub fn unfenced(&self) -> Option<String> {
        let is_waiting =
            |log: &super::Log| log.is_deleted && !log.is_gone && log.fence.stamp.sequence < log.end.stamp.sequence;
        self.logs.iter().find(|(_, log)| is_waiting(log)).map(|(id, _)| format!("log {id} is not"))
    }

    pub fn bookie_started(&mut self, id: &str, drive: &Arc<Drive>) {
        self.disks.drives.insert(id.into(), drive.clone());
    }

    pub fn drive_destroyed(&mut self, drive: &Drive) {
        self.disks.wiped.insert(drive.name.clone());
        self.disks.drives.retain(|_, known| known.serial != drive.serial);
    }

    pub(super) fn drives(&self) -> impl Iterator<Item = (&str, &Arc<Drive>)> {
        self.disks.drives.iter().map(|(id, drive)| (id.as_str(), drive))
    }

    pub fn is_registered(&self, drive: &Drive) -> bool {
        self.bookies.values().any(|record| record.instance == drive.serial)
    }

    pub fn bookie_on(&self, drive: &Drive) -> Option<String> {
        self.disks.drives.iter().find(|(_, known)| known.serial == drive.serial).map(|(id, _)| id.clone())
    }

    /// Whether the segment is sealed, which makes this a repair.
    pub fn appending(&mut self, key: SegmentKey, heads_and_bodies: &[Bytes]) -> bool {
        self.segment(key);
        for entry in heads_and_bodies.chunks(2) {
            let stamp = EntryHeader::decode(&entry[0][1..]).expect("a head is sound").stamp;
            let log = self.log(key.log);
            log.bytes_appended = log.bytes_appended.max(stamp.bytes);
            let mut content =
                if log.is_audit_log() || entry[1].is_empty() { Content::default() } else { Content::of(&entry[1]) };
            log.without_messages.extend((content.is_early_chunk() || entry[1].is_empty()).then_some(stamp.sequence));
            log.in_transactions.extend(content.transaction.map(|number| (stamp.sequence, number)));
            let topic = log.topic;
            // A repair copies what an erasure has left.
            if !(Blanks::are_in(&entry[1]) && self.segment(key).contents.contains_key(&stamp.sequence)) {
                self.fill_blanks(topic, &mut content);
                self.segments.entry(key.segment).and_modify(|it| drop(it.contents.insert(stamp.sequence, content)));
            }
        }
        self.check_budget();
        self.segment(key).record.last.is_some()
    }

    pub fn is_open_and_all_fenced(&self, key: SegmentKey) -> bool {
        let segment = self.segment(key);
        segment.record.last.is_none() && segment.sequence_of(segment.committed) <= self.floor_of(key.log) + 1
    }

    fn segment(&self, key: SegmentKey) -> &Segment {
        let segment = self.segments.get(&key.segment);
        segment.unwrap_or_else(|| violated!("a segment is recorded before its first write", "{key} is not"))
    }

    pub fn creating_file(&mut self, drive: &Drive, key: SegmentKey) {
        note!(trace, "{:?} creates {key}", self.bookie_on(drive));
        self.segment(key);
        let was_deleted = self.disks.deleted.contains(&(drive.serial, key.segment));
        ensure!(!was_deleted, "a deleted segment never comes back", "{:?} makes {key} again", self.bookie_on(drive));
    }

    pub fn removing_file(&mut self, drive: &Drive, key: SegmentKey) {
        note!(trace, "{:?} removes {key}", self.bookie_on(drive));
        self.disks.headers.remove(&(drive.serial, key.segment));
        if !drive.sound_entries(key).is_empty() {
            self.check_unheld_copy(self.bookie_on(drive), key);
        }
        let segment = self.segment(key);
        if segment.is_spent(self.floor_of(key.log)) {
            self.disks.deleted.insert((drive.serial, key.segment));
        } else if segment.is_forgotten {
            self.check_may_lose(drive, key, 0..segment.committed);
        } else {
            // Entries that only the journal holds go with the file, so its content is no guide.
            self.check_may_lose(drive, key, 0..segment.sealed_length().unwrap_or(segment.committed + 5));
        }
    }

    pub fn destroying_bytes(&mut self, drive: &Drive, key: SegmentKey, range: Range<u64>) {
        let has_erasures = self.has_erasures(self.logs[&key.log].topic);
        // An erasure's span may run over a marker, which has no body.
        let is_hit = |StoredEntry { body, .. }: &StoredEntry| {
            body.start < range.end && range.start < body.end && !(has_erasures && body.is_empty())
        };
        let (hit, left): (Vec<_>, Vec<_>) = drive.sound_entries(key).into_iter().partition(is_hit);
        if !hit.is_empty() {
            let is_replaced =
                |id: &u64| has_erasures && left.iter().any(|it| it.id == *id && it.body.start >= range.end);
            let (replaced, gone): (Vec<_>, Vec<_>) = hit.iter().map(|entry| entry.id).partition(is_replaced);
            trace::count(if replaced.is_empty() { "trims" } else { "entries replaced" });
            self.check_unheld_copy(self.bookie_on(drive), key);
            self.check_may_lose(drive, key, gone.into_iter());
        }
    }

    fn check_may_lose(&self, drive: &Drive, key: SegmentKey, mut entries: impl Iterator<Item = u64>) {
        let (segment, fence, bookie) = (self.segment(key), self.highest_floor_of(key.log), self.bookie_on(drive));
        let is_needed = |entry: &u64| {
            segment.sequence_of(*entry) > fence
                && !(self.logs[&key.log].is_catching_up && bookie.iter().any(|it| segment.dismissed.contains(it)))
                && segment.sealed_length().is_none_or(|length| *entry < length)
                && segment.write_set(*entry).any(|holder| Some(holder) == bookie.as_ref())
        };
        if let Some(entry) = entries.find(is_needed) {
            let sequence = segment.sequence_of(entry);
            violated!(
                "nothing goes before its fence",
                "{bookie:?} erases #{sequence} in {key}, with the fence at #{fence}"
            );
        }
    }

    pub fn synced_header(&mut self, drive: &Drive, key: SegmentKey, slots: &[u8]) {
        if drive.is_damaged(&segment_file::name_of(key), 0..RUNS_START) {
            return;
        }
        let header = segment_file::header(slots).expect("the oracle knows the header's format");
        let earlier = self.disks.headers.insert((drive.serial, key.segment), header).unwrap_or_default();
        let holds =
            header.fence.first_live >= earlier.fence.first_live && header.is_sealed_off >= earlier.is_sealed_off;
        ensure!(holds, "marks never go back", "the header of {key} goes from {earlier:?} to {header:?}");
        let (before, fence) = (self.segment(key).record.before.sequence, self.highest_floor_of(key.log));
        let is_covered = header.fence.first_live <= fence.saturating_sub(before);
        ensure!(is_covered, "nothing goes before its fence", "{key} adopts {header:?}, with the fence at #{fence}");
    }

    /// Those that are not sealed.
    pub fn open_segments(&self) -> Vec<u64> {
        self.recorded_segments().filter(|(_, segment)| segment.record.last.is_none()).map(|(id, _)| *id).collect()
    }

    /// The topics that have a segment in recovery.
    pub fn recovering_topics(&self) -> BTreeSet<(usize, String)> {
        let recovering = self
            .recorded_segments()
            .map(|(_, it)| it)
            .filter(|segment| segment.record.state() == SegmentState::Recovering);
        recovering.map(|segment| &self.logs[&segment.log]).map(|log| (log.topic, log.name.clone())).collect()
    }

    /// Whether a segment has two members that are, or were, on this machine.
    pub fn has_two_copies_on(&self, machine: &str) -> bool {
        let count = |segment: &Segment| segment.record.members().iter().filter(|id| id.starts_with(machine)).count();
        self.recorded_segments().any(|(_, segment)| count(segment) > 1)
    }

    /// A readable entry that some member of its write set has no sound copy of.
    pub fn under_replicated(&self) -> Option<String> {
        self.recorded_segments().filter(|(_, segment)| !segment.record.is_cold()).find_map(|(id, segment)| {
            let (key, mut held) = (SegmentKey { log: segment.log, segment: *id }, BTreeMap::new());
            let first = self.floor_of(segment.log).saturating_sub(segment.record.before.sequence);
            (first..segment.sealed_length().unwrap_or(segment.committed))
                .filter(|entry| !segment.has_written_off(*entry))
                .find_map(|entry| {
                    let copies: BTreeSet<_> = segment
                        .write_set(entry)
                        .filter(|bookie| {
                            let on_drive =
                                || self.disks.drives.get(*bookie).map_or(Vec::new(), |drive| drive.sound_entries(key));
                            held.entry(*bookie).or_insert_with(on_drive).iter().any(|stored| stored.id == entry)
                        })
                        .collect();
                    (copies.len() < segment.record.write_quorum as usize)
                        .then(|| format!("entry {entry} is only on {copies:?}, of {:?}", segment.record))
                })
        })
    }

    /// Something behind a fence, or of a deleted topic, that is still on a drive, in the store or in metadata.
    pub fn unreclaimed(&self) -> Option<String> {
        let in_files = || {
            self.disks.drives.iter().find_map(|(bookie, drive)| {
                drive
                    .files()
                    .iter()
                    .find_map(|name| Some(format!("{bookie} keeps {name}: {}", self.leftover_in(bookie, drive, name)?)))
            })
        };
        let log = self.logs.iter().find(|(_, log)| !log.is_named() && !log.is_gone && !log.is_forgotten);
        let hiding =
            self.logs.iter().find(|(_, log)| log.floor.stamp.sequence < log.fence.stamp.sequence && !log.is_gone);
        let segment =
            self.recorded_segments().map(|(_, it)| it).find(|segment| segment.is_spent(self.floor_of(segment.log)));
        (log.map(|(id, _)| format!("metadata keeps the deleted log {id}")))
            .or_else(|| hiding.map(|(id, _)| format!("log {id} keeps what it has hidden")))
            .or_else(|| segment.map(|segment| format!("metadata keeps {:?}", segment.record)))
            .or_else(in_files)
            .or_else(|| self.leftover_object())
    }

    fn leftover_in(&self, bookie: &str, drive: &Drive, name: &str) -> Option<&'static str> {
        let Some(key) = segment_file::key_of(name) else {
            let has_payload = drive.content(name).windows(MARKER.len()).any(|bytes| bytes == MARKER);
            return has_payload.then_some("it has payloads, though it is idle");
        };
        let (segment, fence) = (self.segment(key), self.floor_of(key.log));
        if segment.is_gone || segment.is_forgotten {
            // A restore forgets that an empty segment was dropped, and only the fence can then prove it.
            let log = &self.logs[&key.log];
            let awaits_fence =
                self.permits[log.topic].has_gone_back && !log.is_deleted && log.floor.position().segment < key.segment;
            let is_empty = segment.sealed_length() == Some(0);
            return (!(is_empty && awaits_fence)).then_some("the segment has no record");
        } else if segment.record.is_cold() && segment.record.losses.is_empty() {
            return Some("the segment is left to the offload store");
        } else if !segment.record.holders().contains(&bookie) {
            // A write-off is no order to erase, so such a copy waits for the fence (Q8).
            let has_passed = self.logs[&key.log].floor.position().segment > key.segment;
            return (segment.record.losses.is_empty() || has_passed).then_some("metadata lists no copy there");
        }
        // A trim leaves a marker as it is, since that has no body.
        let is_fenced = drive
            .sound_entries(key)
            .iter()
            .any(|entry| !entry.body.is_empty() && segment.sequence_of(entry.id) <= fence);
        is_fenced.then_some("it has an entry from behind the fence")
    }

    /// A topic's segment that has a record.
    pub fn any_segment(&self) -> Option<String> {
        let (_, segment) = self.recorded_segments().find(|(_, segment)| !self.logs[&segment.log].is_audit_log())?;
        Some(format!("metadata keeps {:?}", segment.record))
    }

    fn recorded_segments(&self) -> impl Iterator<Item = (&u64, &Segment)> {
        self.segments.iter().filter(|(_, segment)| !segment.is_gone && !segment.is_forgotten)
    }
}
