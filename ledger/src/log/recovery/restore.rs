//! A restored log's first owner learns from the bookies, and the offload store, what happened after the backup.
//!
//! Every step can be taken again, and the log counts as restored until the last is done.

use geminga_bookie::records::{Offload, SegmentRecord, SegmentState};
use geminga_wire::deletion::Cause;

use super::Takeover;
use crate::log::core::{HistoryChange, LogKind};
use crate::log::cursors::StoredCursors;
use crate::log::write::Deduplicator;
use crate::records::Mark;
use crate::restore::Evidence;
use crate::restore::objects::Found;
use crate::segment::{Survey, unchecked};
use crate::{LedgerError, Stamp};

impl Takeover<'_> {
    /// Takes the place of recovery.
    pub(super) async fn catch_up_with_holders(&mut self, cursors: &mut StoredCursors) -> Result<(), LedgerError> {
        let mut evidence = Evidence::of_bookies(self.core.context(), self.core.id(), self.accepts_loss).await?;
        // A broker that was started without its store must not conclude that nothing is there.
        let needs_store = self.core.context().store().exists()
            || self.core.segments().iter().any(|it| it.record().is_in_store())
            || evidence.has_offloaded_after(self.core.floor().sequence);
        if needs_store && self.core.kind() != LogKind::View {
            evidence.ask_store(self.core.context(), self.core.id(), self.accepts_loss).await?;
        }
        // The fence comes first: the other changes hide the evidence for it.
        self.restore_floor(&evidence).await?;
        self.restore_fence(self.fence_by(&evidence)).await?;
        self.take_up_sequel(&evidence).await?;
        self.restore_fence(self.fence_by(&evidence)).await?;
        while let Some(last) = self.end_of_remains(&evidence).await? {
            self.restore_fence(last).await?;
            self.restore_fence(self.fence_by(&evidence)).await?;
        }
        for index in 0..self.core.segments().len() {
            self.adopt_objects(index, &evidence).await?;
            let earlier = self.core.segments()[index].record();
            let record = evidence.with_copies_found(earlier);
            if record != *earlier && !earlier.is_spent(self.core.floor().sequence) && !earlier.is_cold() {
                self.core.replace_segment(index, record).await?;
            }
        }
        if self.core.segments().open().is_some() {
            self.seal_if_deleted_or_moved(&evidence).await?;
            self.recover_open_segment().await?;
            self.adopt_objects(self.core.segments().len() - 1, &evidence).await?;
        }
        // Of a log with nothing left, only the catalog may remember how far it had come.
        if self.core.segments().is_empty() && evidence.segments().is_empty() {
            self.restore_fence(evidence.hidden()).await?;
        }
        self.record_what_is_left_out(&evidence).await?;
        self.recall_fence(evidence.hidden()).await?;
        if self.core.kind() == LogKind::Topic && !self.core.is_deleted() {
            self.take_up_view().await?;
            Deduplicator::prepare_after_restore(self.core, cursors).await?;
        }
        Ok(self.core.end_restore().await?)
    }

    fn fence_by(&self, evidence: &Evidence) -> Mark {
        let known: Vec<_> = self.core.segments().records().collect();
        evidence.fence(&known, self.core.fence_mark(), self.core.newest_segment(), self.acked)
    }

    /// The end of the segment after the fence, if that went to the offload store and was deleted there. The store does
    /// not remember that, and a bookie that missed both steps may still have its share of the entries.
    async fn end_of_remains(&mut self, evidence: &Evidence) -> Result<Option<Mark>, LedgerError> {
        let (context, fence) = (self.core.context().clone(), self.core.fence());
        let first = self.core.segments().records().find(|record| !record.is_spent(fence.sequence));
        let first = first.filter(|record| evidence.has_left_bookies_and_store(record));
        let Some((record, last)) = first.and_then(|record| Some((evidence.with_copies_found(record), record.last?)))
        else {
            return Ok(None);
        };
        let survey = Survey::take(context.bookies(), self.core.id(), &record, fence).await?;
        let is_certain = survey.silent().iter().all(|bookie| context.bookies().bookie_view().is_gone(bookie));
        Ok((is_certain && !survey.holes(record.live_entries(0).end).is_empty()).then(|| record.mark_at(last)))
    }

    /// It may lie in a segment that has no record.
    pub(super) async fn restore_fence(&mut self, fence: Mark) -> Result<(), LedgerError> {
        if fence.stamp.sequence <= self.core.fence().sequence {
            return Ok(());
        }
        let (permit, role) =
            (self.core.gate().restore_fence(), self.core.rules().and_then(|rules| rules.author_of(Cause::Restore)));
        let change = self.core.raise_fence(permit, fence, Cause::Restore, role);
        self.store(change).await
    }

    /// What could be undone at the backup may have been erased since.
    async fn restore_floor(&mut self, evidence: &Evidence) -> Result<(), LedgerError> {
        let known: Vec<_> = self.core.segments().records().collect();
        let erased = evidence.fence(&known, self.core.floor_mark(), self.core.newest_segment(), self.acked);
        let is_news = !self.core.undo_steps().is_empty() && erased.stamp.sequence > self.core.floor().sequence;
        self.store(is_news.then(|| self.core.raise_floor(self.core.gate().restore_floor(), erased))).await
    }

    /// Hides again what was hidden after the backup, and is still on the disks (R8).
    async fn recall_fence(&mut self, hidden: Mark) -> Result<(), LedgerError> {
        // A fence from a past that the log has turned from names no entry of it.
        if self.core.sequence_of(hidden.place.into()) != Some(hidden.stamp.sequence) {
            return Ok(());
        }
        let change = self.core.recall_fence(self.core.gate().restore_fence(), hidden);
        self.store(change).await
    }

    async fn store(&mut self, change: Option<HistoryChange>) -> Result<(), LedgerError> {
        if let Some(change) = change {
            let txn = self.core.begin_history_write(Some(&change));
            let revision = self.core.settle(txn).await?;
            self.core.end_history_write(Some((change, revision)));
        }
        Ok(())
    }

    /// Records what the store holds of a segment, in place of what it held at the backup.
    async fn adopt_objects(&mut self, index: usize, evidence: &Evidence) -> Result<(), LedgerError> {
        let (earlier, now) = (self.core.segments()[index].record().clone(), self.core.now());
        let Some(found) = evidence.stored().as_ref().map(|stored| stored.get(&earlier.id)) else { return Ok(()) };
        if found.is_none() && earlier.offload.is_none() {
            return Ok(());
        }
        let Found { mut parts, last, highest_upload, .. } = found.cloned().unwrap_or_default();
        let readable_after = self.core.floor().sequence.max(earlier.before.sequence);
        let is_cold = !parts.is_empty() && evidence.has_gone_cold(&earlier);
        if earlier.last.is_none() && parts.is_empty() {
            // Its seal is yet to be recovered.
            return Ok(());
        } else if parts.first().is_some_and(|first| first.before.sequence > readable_after) {
            parts.clear();
        }
        // What is missing without having been deleted stays on the record, so that a read names it.
        if parts.is_empty() && earlier.is_cold() && !earlier.is_spent(self.core.floor().sequence) {
            parts = earlier.parts().into();
        }
        let upload = highest_upload.max(earlier.offload.as_ref().map_or(0, |offload| offload.upload));
        let offload =
            Offload { parts, upload, erased: earlier.before, done_at: now, written_at: now, ..Offload::default() };
        let mut record = SegmentRecord { offload: Some(offload), ..earlier.clone() };
        if is_cold {
            record.other_holders.extend(evidence.holders_of(earlier.id).cloned());
            record = record.without_bookies();
        }
        if earlier.last.is_none() {
            return Ok(self
                .core
                .store_seal(unchecked(sealed_at(&record, last)), self.core.segments()[index].revision())
                .await?);
        }
        self.core.replace_segment(index, record).await?;
        Ok(())
    }

    /// Either shows that it was sealed after the backup. A recovery would ask only its first ensemble, and could bring
    /// entries back from a bookie that missed the deletion.
    async fn seal_if_deleted_or_moved(&mut self, evidence: &Evidence) -> Result<(), LedgerError> {
        let Some((record, revision)) = self.core.segments().open().map(|open| (open.record(), open.revision())) else {
            return Ok(());
        };
        let fence = self.core.fence_mark();
        let is_deleted = fence.place.segment > record.id
            || evidence.remembers_deleting(record.id)
            || evidence.was_deleted(record, fence);
        let sealed = if is_deleted {
            sealed_at(record, record.before.later(fence.stamp))
        } else if evidence.has_moved(record) {
            let survey = Survey::take(self.core.context().bookies(), self.core.id(), record, fence.stamp).await?;
            unchecked(survey.of_all_holders(self.accepts_loss)?.without_uncommitted(self.acked).seal(self.acked).await?)
        } else {
            return Ok(());
        };
        Ok(self.core.store_seal(sealed, revision).await?)
    }
}

pub(super) fn sealed_at(record: &SegmentRecord, last: Stamp) -> SegmentRecord {
    SegmentRecord { state: SegmentState::Sealed.into(), last: Some(last), ..record.clone() }
}
