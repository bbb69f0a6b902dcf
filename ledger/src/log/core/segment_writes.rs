//! Every change to a log's list of segments, and to its recorded end.

use geminga_bookie::SegmentKey;
use geminga_bookie::records::{Offload, SegmentRecord, segment_key};
use geminga_metadata::{ABSENT, Error, Revision, Txn};

use super::{Event, LogCore, Segment, Watcher};
use crate::keys::end_key;
use crate::records::{Mark, Place};
use crate::segment::announce_losses;

/// A sealed segment's record that metadata now has.
pub(crate) struct SegmentWritten(SegmentRecord, Revision);

/// What a new record has changed for other parts.
#[derive(Default)]
pub(crate) struct SegmentChange {
    pub(crate) former_holders: Vec<String>,
    pub(crate) has_other_losses: bool,
}

impl LogCore {
    pub(crate) fn segment_key(&self, segment: u64) -> String {
        segment_key(SegmentKey { log: self.id, segment })
    }

    pub(crate) fn segment_mut(&mut self, id: u64) -> Option<&mut Segment> {
        self.segments.by_id_mut(id)
    }

    /// The highest id of a segment that the log is known to have had.
    pub(crate) fn newest_segment(&self) -> u64 {
        self.segments.back().map_or(0, |segment| segment.record.id).max(self.end.place.segment)
    }

    /// For a roll: what adds the present end to its transaction.
    pub(crate) fn end_recorder(&self) -> impl FnOnce(Txn) -> Txn + use<> {
        let (log, revision, end) = (self.id, self.end_revision, self.end);
        move |txn| txn.replace(end_key(log), revision, &end)
    }

    /// Takes in what a roll has stored.
    pub(crate) fn adopt_roll(&mut self, sealed: Option<SegmentRecord>, opened: Option<SegmentRecord>, at: Revision) {
        self.end_revision = at;
        if let Some(record) = sealed
            && let Some(segment) = self.segments.by_id_mut(record.id)
        {
            segment.record = record;
            segment.revision = at;
            self.notify(Event::SegmentSealed);
        }
        if let Some(record) = opened {
            self.ensure(record.id > self.newest_segment(), "Q2: segment ids rise");
            self.ensure(record.before == self.end.stamp, "R1: a segment begins where the log ends");
            self.segments.add(Segment::new(record, at));
        }
    }

    /// Their records have been removed.
    pub(crate) fn forget_segments(&mut self, ids: &[u64]) {
        ids.iter().for_each(|id| self.segments.forget(*id));
    }

    /// After it has looked. It need look at no others until they change, or the fence enters them.
    pub(crate) fn set_watched(&mut self, watcher: Watcher, ids: std::collections::BTreeSet<u64>) {
        self.segments.set_watched(watcher, ids);
    }

    /// Keeps all others from changing the segment's record.
    pub(crate) fn lock_segment(&mut self, id: u64) {
        self.segment_mut(id).into_iter().for_each(|segment| segment.is_locked = true);
    }

    pub(crate) fn unlock_segment(&mut self, id: u64) {
        self.segment_mut(id).into_iter().for_each(|segment| segment.is_locked = false);
        self.notify(Event::SegmentUnlocked);
    }

    /// From now on a deletion counts the store among the segment's holders, although the record is not stored yet.
    pub(crate) fn anticipate_offload(&mut self, id: u64, offload: Option<Offload>) {
        if let Some(segment) = self.segment_mut(id) {
            segment.record.offload = offload;
        }
    }

    /// Replaces the record of a sealed segment that is locked. [`LogCore::end_segment_write`] takes the outcome.
    pub(crate) fn write_segment(
        &mut self,
        record: SegmentRecord,
        txn: Txn,
    ) -> impl Future<Output = Result<SegmentWritten, Error>> + use<> {
        let revision = self.segments.by_id(record.id).map_or(ABSENT, Segment::revision);
        let write = self.settle(txn.replace_first(self.segment_key(record.id), revision, &record));
        self.segment_writes += 1;
        async move { Ok(SegmentWritten(record, write.await?)) }
    }

    pub(crate) fn is_writing_segments(&self) -> bool {
        self.segment_writes > 0
    }

    /// Unlocks the segment.
    pub(crate) fn end_segment_write(&mut self, SegmentWritten(record, revision): SegmentWritten) -> SegmentChange {
        self.segment_writes -= 1;
        self.unlock_segment(record.id);
        let Some(earlier) = self.segment_mut(record.id).map(|segment| segment.adopt(record.clone(), revision)) else {
            return SegmentChange::default();
        };
        let has_other_losses = earlier.losses != record.losses;
        if has_other_losses {
            announce_losses(self.topic.as_str(), &earlier, &record);
        }
        if !record.is_cold() && (earlier.ensembles != record.ensembles || earlier.damaged.len() > record.damaged.len())
        {
            metrics::counter!("geminga_repaired_copies_total").increment(1);
            if self.context.may_log() {
                tracing::info!(topic = %self.topic, segment = record.id, bookies = record.members().join(","), "repaired a segment");
            }
        }
        let former = earlier.holders().into_iter().filter(|bookie| !record.holders().contains(bookie));
        SegmentChange { former_holders: former.map(String::from).collect(), has_other_losses }
    }
}

/// These wait for their writes, which only a takeover may.
impl LogCore {
    /// Replaces the last segment's record, which is at `revision`, and moves the end up to it.
    pub(crate) async fn store_seal(&mut self, record: SegmentRecord, revision: Revision) -> Result<(), Error> {
        if let Some((stamp, entry)) = record.last.zip(record.live_entries(0).last()) {
            // After a restore the fence may lie in a later segment, of which nothing is left.
            self.end = Mark { stamp, place: Place { segment: record.id, entry } }.later(self.fence_mark());
        }
        let (index, txn) = (self.segments.len() - 1, self.guarded().put(end_key(self.id), &self.end));
        self.segments[index].revision = revision;
        self.end_revision = self.replace_with(index, record, txn).await?;
        Ok(())
    }

    pub(crate) async fn replace_segment(&mut self, index: usize, record: SegmentRecord) -> Result<(), Error> {
        self.replace_with(index, record, self.guarded()).await.map(drop)
    }

    async fn replace_with(&mut self, index: usize, record: SegmentRecord, txn: Txn) -> Result<Revision, Error> {
        let txn = txn.replace_first(self.segment_key(record.id), self.segments[index].revision, &record);
        let revision = self.settle(txn).await?;
        announce_losses(self.topic.as_str(), &self.segments[index].record, &record);
        self.segments[index] = Segment::new(record, revision);
        Ok(revision)
    }

    pub(crate) async fn add_segment(&mut self, record: SegmentRecord) -> Result<(), Error> {
        let last = record.last.filter(|last| last.sequence > record.before.sequence).map(|last| record.mark_at(last));
        let first = record.follows.map(|place| Mark { stamp: record.before, place });
        let end = last.or(first).map_or(self.end, |mark| self.end.later(mark));
        let revision =
            self.store_end(end, self.guarded().replace(self.segment_key(record.id), ABSENT, &record)).await?;
        announce_losses(self.topic.as_str(), &SegmentRecord::default(), &record);
        self.segments.push_back(Segment::new(record, revision));
        Ok(())
    }

    pub(crate) async fn store_end(&mut self, end: Mark, txn: Txn) -> Result<Revision, Error> {
        self.end_revision = self.settle(txn.put(end_key(self.id), &end)).await?;
        self.end = end;
        Ok(self.end_revision)
    }

    /// For one that no bookie ever had.
    pub(crate) async fn drop_last_segment(&mut self) -> Result<(), Error> {
        let Some(last) = self.segments.back() else { return Ok(()) };
        let key = self.segment_key(last.record.id);
        self.settle(self.guarded().guard(&key, last.revision).delete(key)).await?;
        self.segments.pop_back();
        Ok(())
    }
}
