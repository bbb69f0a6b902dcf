//! Takeover: raise the epoch, read the log's records, and recover the segment that was left open.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use geminga_bookie::SegmentKey;
use geminga_bookie::records::{SegmentRecord, SegmentState, segment_key};
use geminga_metadata::record::unreadable;
use geminga_metadata::{ABSENT, Error, Item, Txn};
use geminga_wire::TopicName;

use super::segments::{Segment, Segments};
use super::{ManagedLog, append, deleter, fetch, reclaim, save};
use crate::history::{DeletionRecord, History, history_key};
use crate::policy::Rules;
use crate::records::{self, EpochRecord, Mark};
use crate::stamps::StampIndex;
use crate::{Context, LedgerError, segment};

impl ManagedLog {
    /// Takes the log over, under the guards in `txn`. The previous owner can commit nothing once this returns.
    pub async fn open(
        context: Arc<Context>,
        id: u64,
        txn: Txn,
        rules: Result<Rules, Error>,
    ) -> Result<Self, LedgerError> {
        let metadata = context.metadata.clone();
        let epoch_key = records::epoch_key(id);
        let (earlier, revision) = metadata.read::<EpochRecord>(&epoch_key).await?.ok_or(LedgerError::Superseded)?;
        let topic: TopicName = earlier.topic.parse().map_err(|error| unreadable(&epoch_key, error))?;
        let claim = context.ids.next_above(0).await?;
        let epoch = EpochRecord { epoch: earlier.epoch + 1, claim, due_at: None, idle_since: None, ..earlier.clone() };
        let mut log = Self {
            id,
            topic,
            epoch,
            epoch_revision: ABSENT,
            rules,
            idle_since: Some(earlier.idle_since.unwrap_or_else(|| context.now())),
            segments: Segments::default(),
            end: Mark::default(),
            history: History::default(),
            stamps: StampIndex::default(),
            tail: context.cache.new_tail(),
            cursors: BTreeMap::new(),
            next_cursor: 0,
            roster_revision: ABSENT,
            reader_skipped_messages: 0,
            writer: append::Writer::default(),
            head_loads: fetch::HeadLoads::new(),
            deleter: deleter::Deleter::new(),
            reclaimer: reclaim::Reclaimer::default(),
            operations: Default::default(),
            wake_at: None,
            timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
            failure: None,
            context,
        };

        let mut txn = txn.replace(&epoch_key, revision, &log.epoch);
        if !earlier.is_deleted {
            txn = txn.put(records::active_key(id), &log.summons());
        }
        if let Some(due_at) = earlier.due_at {
            txn = txn.delete(records::due_key(due_at, id));
        }
        log.epoch_revision = metadata.settle(txn).await?;
        let items = metadata.list_all(&records::log_prefix(id)).await?.items;
        log.load_marks(&items).await?;
        log.load_segments(&items).await?;
        log.writer.resume_after(log.end.stamp);
        log.resume_reclaiming();
        match earlier.is_deleted {
            true => log.order_deletion(),
            false => save::load_cursors(id, &items)?.into_iter().for_each(|stored| log.adopt_cursor(stored)),
        }
        log.drive();
        Ok(log)
    }

    async fn load_marks(&mut self, items: &[Item]) -> Result<(), Error> {
        let find = |key: String| items.iter().find(|item| item.key == key);
        self.roster_revision = find(records::roster_key(self.id)).map_or(ABSENT, |item| item.revision);
        if let Some(item) = find(records::end_key(self.id)) {
            (self.end, self.writer.end_revision) = (item.decode()?, item.revision);
        }
        if let Some(item) = find(records::fence_key(self.id)) {
            let latest = Some(item.decode::<DeletionRecord>()?).filter(DeletionRecord::has_proof);
            let latest = latest.ok_or_else(|| unreadable(&item.key, "the fence lacks its range, time or cause"))?;
            self.history = self.context.metadata.read(&history_key(&self.topic, self.id)).await?.unwrap_or_default().0;
            self.history.deletions.push(latest);
            self.deleter.fence_revision = item.revision;
        }
        Ok(())
    }

    async fn load_segments(&mut self, items: &[Item]) -> Result<(), LedgerError> {
        let prefix = records::segments_prefix(self.id);
        for item in items.iter().filter(|item| item.key.starts_with(&prefix)) {
            let record = Some(item.decode::<SegmentRecord>()?).filter(segment::is_sound);
            let record =
                record.ok_or_else(|| unreadable(&item.key, "its state is unknown, or it lacks what that needs"))?;
            self.segments.push_back(Segment::new(record, item.revision));
        }
        let Some(open) = self.segments.back().filter(|segment| segment.record.state() != SegmentState::Sealed) else {
            return Ok(());
        };
        let (context, stored) = (self.context.clone(), (open.record.clone(), open.revision));
        let (record, revision) = segment::recover(&context, self.guarded(), self.id, stored, self.fence()).await?;
        let last = record.last.unwrap_or(record.before);
        if last.sequence > record.before.sequence {
            let entry = last.sequence - record.before.sequence - 1;
            self.end = Mark { stamp: last, place: records::Place { segment: record.id, entry } };
        }
        let txn =
            self.guarded().replace(segment_key(SegmentKey { log: self.id, segment: record.id }), revision, &record);
        self.writer.end_revision = context.metadata.settle(txn.put(records::end_key(self.id), &self.end)).await?;
        tracing::info!(topic = %self.topic, segment = record.id, entries = last.sequence - record.before.sequence, "recovered a segment");
        self.segments.pop_back();
        self.segments.push_back(Segment::new(record, self.writer.end_revision));
        Ok(())
    }
}
