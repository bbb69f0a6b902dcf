//! Follows metadata, one transaction at a time.

use geminga_bookie::records::{SegmentRecord, SegmentState, Stamp};
use geminga_metadata::Change;
use geminga_wire::Position;
use prost::Message;

use super::{Log, Oracle, Segment, Subscription};
use crate::features::{Feature, met};
use crate::trace;

#[derive(Clone, Copy, Message)]
pub(super) struct Mark {
    #[prost(message, required, tag = 1)]
    pub(super) stamp: Stamp,
    #[prost(message, required, tag = 2)]
    place: StoredPosition,
}

#[derive(Clone, Copy, Message)]
struct StoredPosition {
    #[prost(uint64, tag = 1)]
    segment: u64,
    #[prost(uint64, tag = 2)]
    entry: u64,
}

impl Mark {
    pub(super) fn position(&self) -> Position {
        Position { segment: self.place.segment, entry: self.place.entry }
    }
}

#[derive(Message)]
struct ClusterPolicies {
    #[prost(bool, tag = 60)]
    follows_restore: bool,
}

#[derive(Message)]
pub(super) struct FenceRecord {
    #[prost(message, required, tag = 3)]
    pub(super) last: Mark,
    #[prost(string, tag = 4)]
    cause: String,
    #[prost(uint64, tag = 7)]
    hidden_at: u64,
    #[prost(message, optional, tag = 10)]
    pub(super) floor: Option<Mark>,
}

#[derive(Message)]
struct CursorRecord {
    #[prost(message, required, tag = 1)]
    mark: Stamp,
    #[prost(uint64, tag = 8)]
    expired: u64,
    #[prost(uint64, tag = 9)]
    evicted: u64,
    #[prost(uint64, tag = 10)]
    skipped: u64,
}

pub(super) fn decode<R: Message + Default>(value: &[u8]) -> R {
    R::decode(&value[1..]).expect("the oracle knows the record's format")
}

fn rises(from: &Stamp, to: &Stamp) -> bool {
    from.sequence <= to.sequence && from.time <= to.time && from.messages <= to.messages && from.bytes <= to.bytes
}

impl Oracle {
    pub fn committed(&mut self, txn: &[Change]) {
        let id = |hex: &str| u64::from_str_radix(hex, 16).unwrap();
        let mut removed_segments = Vec::new();
        for Change { key, value, .. } in txn {
            note!(trace, "{} {key:?}", if value.is_some() { "put" } else { "delete" });
            let parts: Vec<_> = key.splitn(5, '/').skip(1).collect();
            if let (["logs" | "segments", log, ..], Some(_)) = (&parts[..], value) {
                let log = self.log(id(log));
                ensure!(!log.is_gone, "a deleted log stays gone", "{key} is written");
            }
            self.follow_cluster(key, value.as_deref());
            match (&parts[..], value.as_deref()) {
                (["logs", log, "epoch"], Some(value)) => self.epoch_written(id(log), decode(value)),
                (["logs", log, "end"], Some(value)) => self.end_written(id(log), decode(value)),
                (["logs", log, "fence"], Some(value)) => self.fence_written(id(log), decode(value)),
                (["logs", _, "cursors", "__deduplication" | "__compaction"], _) => {}
                (["logs", log, "cursors", "pulsar.repl.abroad"], Some(value)) => {
                    let CursorRecord { evicted, skipped, .. } = decode(value);
                    self.log(id(log)).replicator_skipped = evicted + skipped;
                }
                (["logs", log, "cursors", name], Some(value)) => {
                    let CursorRecord { mark, expired, evicted, .. } = decode(value);
                    let (log, start) = (self.log(id(log)), mark.sequence);
                    let moved = [(Feature::Ttl, expired), (Feature::Quota, evicted)].into_iter().filter(|it| it.1 > 0);
                    moved.for_each(|(feature, _)| met(log.topic, feature));
                    let subscription = log.subscriptions.entry((*name).into()).or_insert_with(Subscription::forgotten);
                    if std::mem::take(&mut subscription.is_forgotten) {
                        subscription.start = start;
                    }
                }
                (["logs", log, "epoch" | "end" | "fence" | "cursors", ..], None) => {
                    ensure!(self.log(id(log)).is_deleted, "marks never go back", "{key} of a live topic is removed");
                }
                (["segments", log, _], Some(value)) => self.segment_written(id(log), decode(value)),
                (["segments", _, segment], None) => removed_segments.push(id(segment)),
                (["owners", "!revoked", ..], Some(_)) => trace::count("leases revoked"),
                (["logs", _, "pages", _], Some(_)) => trace::count("pages of acknowledgements"),
                (["rebuilding"], None) => self.end_rebuild(),
                _ => {}
            }
            if let (["logs", log, "epoch"], None) = (&parts[..], value) {
                self.log(id(log)).is_gone = true;
            }
        }
        removed_segments.into_iter().for_each(|segment| self.segment_removed(segment));
        let begins_restore = txn.iter().any(|change| change.key == "/forgotten-logs" && change.value.is_some());
        ensure!(self.follows_restore || !begins_restore, "a restore pauses all deletion", "a rollback pauses none");
    }

    /// Of the records that belong to no log.
    pub(super) fn follow_cluster(&mut self, key: &str, value: Option<&[u8]>) {
        self.follow_holds(key, value);
        self.follow_accounts(key, value);
        self.follow_tombstones(key, value);
        self.follow_transactions(key, value);
        self.follow_erasures(key, value);
        let Some(value) = value else { return };
        if let Some(id) = key.strip_prefix("/bookies/known/") {
            self.bookies.insert(id.into(), decode(value));
        } else if let Some(id) = key.strip_prefix("/marks/") {
            self.marks.insert(id.into(), decode(value));
        } else if key == "/policies/cluster" {
            self.follows_restore = decode::<ClusterPolicies>(value).follows_restore;
        }
    }

    fn end_written(&mut self, id: u64, end: Mark) {
        let earlier = std::mem::replace(&mut self.log(id).end, end);
        let holds = rises(&earlier.stamp, &end.stamp) && earlier.position() <= end.position();
        ensure!(holds, "marks never go back", "the end of log {id} goes from {earlier:?} to {end:?}");
    }

    fn fence_written(&mut self, id: u64, FenceRecord { last: fence, cause, hidden_at, floor }: FenceRecord) {
        let limits = [("retention", Feature::Retention), ("hard_retention", Feature::HardRetention)];
        limits.iter().filter(|(name, _)| cause.starts_with(name)).for_each(|(_, it)| met(self.logs[&id].topic, *it));
        let earlier = self.log(id).fence;
        let holds = rises(&earlier.stamp, &fence.stamp) && earlier.position() <= fence.position();
        ensure!(holds, "marks never go back", "the fence of log {id} goes from {earlier:?} to {fence:?}");
        if fence.stamp.sequence > earlier.stamp.sequence {
            note!(debug, "the fence of log {id} is at {} (#{})", fence.position(), fence.stamp.sequence);
            trace::count("fence moves");
            let place = self.locate(fence.position());
            ensure!(place == (id, fence.stamp.sequence), "the fence is an entry of its log", "{fence:?} is {place:?}");
            self.check_fence_move(id, &fence);
            if cause != "restore" && !self.logs[&id].is_deleted {
                self.check_unheld(id, "has messages hidden");
            }
            self.log(id).hidden.push((fence.stamp.sequence, trace::now(), hidden_at));
            if let Log { is_view: true, is_deleted: false, topic, .. } = self.logs[&id] {
                self.permits[topic].view_cut_at = Some(trace::now());
            }
            let (follows_restore, log) = (self.follows_restore, self.log(id));
            let is_new = fence.stamp.sequence > log.highest_fence;
            // A write that the earlier owner had begun goes by the policies that were truly in force. A log
            // that metadata has as deleted is hidden under any pause.
            let has_new_owner = log.is_catching_up && log.epoch > log.epoch_in_copy;
            ensure!(
                !is_new || !(follows_restore || has_new_owner) || log.is_deleted,
                "a restore pauses all deletion",
                "log {id} gets {fence:?}"
            );
            (log.fence, log.highest_fence) = (fence, log.highest_fence.max(fence.stamp.sequence));
            if is_new && !self.segments[&fence.place.segment].has_written_off(fence.place.entry) {
                self.was_committed(fence.position());
            }
        }
        self.floor_written(id, floor.unwrap_or(fence));
    }

    fn segment_written(&mut self, log: u64, record: SegmentRecord) {
        let id = record.id;
        note!(debug, "log {log}: {record:?}");
        let Some(segment) = self.segments.get_mut(&id) else { return self.segment_opened(log, record) };
        if segment.is_forgotten {
            self.segment_taken_up(log, record);
            return self.check_segment(id);
        }
        ensure!(segment.log == log && !segment.is_gone, "ids are never reused", "segment {id} is recorded again");
        let earlier = std::mem::replace(&mut segment.record, record);
        let is_gone = |member: &&str| self.bookies.get(*member).is_some_and(|it| it.lifecycle().is_over());
        let lacks_member = earlier.members().iter().any(is_gone) || !segment.dismissed.is_empty();
        segment.has_unknown_end |= self.logs[&log].is_catching_up && earlier.last.is_none() && lacks_member;
        // With the seal forgotten and a member's disk gone, nobody can tell that these were never committed.
        let committed_through = earlier.before.sequence + segment.committed;
        segment.may_lose |= self.logs[&log].is_catching_up
            && earlier.last.is_none()
            && earlier.members().iter().any(|member| self.disks.wiped.contains(*member))
            && segment
                .record
                .losses
                .first()
                .is_some_and(|it| !it.is_uncounted && it.before.sequence >= committed_through);
        let record = &segment.record;
        let holds = earlier.before == record.before
            && earlier.state <= record.state
            && earlier.last.is_none_or(|last| Some(last) == record.last);
        ensure!(holds, "a seal is final", "{earlier:?} becomes {record:?}");
        match (earlier.state(), record.state()) {
            (SegmentState::Open, SegmentState::Sealed) => trace::count("rolls"),
            (SegmentState::Recovering, SegmentState::Sealed) => trace::count("recoveries"),
            (SegmentState::Sealed, _) if earlier.ensembles != record.ensembles && !record.is_cold() => {
                trace::count("copies moved")
            }
            (SegmentState::Sealed, _) if earlier.damaged.len() > record.damaged.len() => trace::count("copies mended"),
            _ => {}
        }
        if !self.logs[&log].is_catching_up {
            self.check_parts(&earlier);
        }
        self.check_segment(id);
    }

    fn check_segment(&mut self, id: u64) {
        let segment = self.segments.get_mut(&id).unwrap();
        let (record, log) = (&segment.record, &self.logs[&segment.log]);
        let is_deleted = |last: Stamp| last.sequence <= log.highest_floor;
        let is_accepted = segment.may_lose || self.permits[log.topic].accepts_loss || log.is_deleted;
        ensure!(
            is_accepted
                || record.losses.iter().all(|it| is_deleted(it.last) || (it.is_uncounted && segment.has_unknown_end)),
            "nothing goes unasked",
            "{record:?} has losses"
        );
        if let Some(last) = record.last.filter(|last| segment.true_end.is_none() || !is_deleted(*last)) {
            segment.true_end = Some(last.sequence);
        }
        segment.highest_upload = segment.highest_upload.max(record.offload.as_ref().map_or(0, |it| it.upload));
        self.check_seal(id);
    }

    fn segment_opened(&mut self, log: u64, record: SegmentRecord) {
        let newest = std::mem::replace(&mut self.log(log).newest_segment, record.id);
        // An empty segment that has been removed has left no id to stay above.
        let counts = |segment: &&Segment| match segment.is_forgotten {
            true => segment.log == log && segment.committed > 0,
            false => {
                segment.log == log && !(segment.is_gone && segment.sealed_length().is_none_or(|length| length == 0))
            }
        };
        let higher = self.segments.range(record.id..).map(|(_, segment)| segment).find(counts);
        ensure!(higher.is_none(), "ids rise", "segment {} follows {:?}", record.id, higher.map(|it| it.record.id));
        let Log { is_catching_up, committed, topic, .. } = &self.logs[&log];
        let end = self.segments.get(&newest).map_or(Some(Stamp::default()), |segment| segment.record.last);
        let follows_on = match self.permits[*topic].has_gone_back {
            true => {
                *is_catching_up || committed.last_key_value().is_none_or(|(last, _)| last.0 <= record.before.sequence)
            }
            false => end == Some(record.before),
        };
        ensure!(follows_on, "a log has no hole or overlap", "{record:?} follows the end {end:?}");
        let id = record.id;
        self.segments.insert(id, Segment { log, record, ..Segment::default() });
        self.check_segment(id);
    }

    fn segment_removed(&mut self, id: u64) {
        let fence = self.floor_of(self.segments[&id].log);
        let segment = self.segments.get_mut(&id).unwrap();
        ensure!(
            segment.is_spent(fence) || (self.logs[&segment.log].is_catching_up && segment.committed == 0),
            "nothing goes before its fence",
            "{:?} is removed at #{fence}",
            segment.record
        );
        segment.is_gone = true;
        trace::count("segments reclaimed");
    }

    /// A receipt, a delivery or a fence has named the entry.
    pub(super) fn was_committed(&mut self, position: Position) {
        self.locate(position);
        self.segments
            .entry(position.segment)
            .and_modify(|known| known.committed = known.committed.max(position.entry + 1));
        self.check_seal(position.segment);
    }

    fn check_seal(&self, id: u64) {
        let segment = &self.segments[&id];
        // A restore need not find what was deleted.
        let deleted = if self.permits[self.logs[&segment.log].topic].has_gone_back {
            self.highest_floor_of(segment.log)
        } else {
            0
        };
        if segment.is_forgotten || segment.record.before.sequence + segment.committed <= deleted {
            return;
        }
        let losses = segment.record.losses.iter().filter(|loss| !segment.may_lose && loss.last.sequence > deleted);
        let written_off = losses.map(|loss| loss.before.sequence - segment.record.before.sequence);
        if let Some(entry) = written_off.min().filter(|entry| *entry < segment.committed) {
            violated!("no committed entry is lost", "entry {entry} of {:?} is written off", segment.record);
        }
        if let Some(length) = segment.sealed_length().filter(|length| *length < segment.committed) {
            violated!(
                "no committed entry is lost",
                "segment {id} is sealed at {length} entries, but had {}",
                segment.committed
            );
        }
    }
}
