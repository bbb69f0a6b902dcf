//! What a log can say at once, from memory.

use geminga_wire::admin::{Offloading, Recovery};
use geminga_wire::clock::Millis;
use geminga_wire::deletion::Cause;
use geminga_wire::pulsar::{MessageMetadata, Payload};
use geminga_wire::{Position, TopicName};

use super::compaction::View;
use super::core::{Awaited, CursorId, LogCore, LogKind, Ticket};
use super::cursors::CursorKind;
use super::report::{assess_losses, progress_of_order, readable_in};
use super::tiering::OffloadInput;
use super::{CompactionStatus, Imported, ManagedLog, PendingAck, Replication, Scan, replicators};
use crate::gate::Gate;
use crate::policy::Rules;
use crate::{Amount, Cursor, LedgerError, NewEntry, QuotaBreach, Stamp};

impl ManagedLog {
    pub(super) fn core(&self) -> &LogCore {
        &self.core
    }

    pub fn id(&self) -> u64 {
        self.core.id()
    }

    pub fn topic(&self) -> &TopicName {
        self.core.topic()
    }

    pub fn now(&self) -> Millis {
        self.core.now()
    }

    pub fn rules(&self) -> Result<&Rules, LedgerError> {
        self.core.rules_or_error()
    }

    pub fn gate(&self) -> Gate<'_> {
        self.core.gate()
    }

    pub fn is_volatile(&self) -> bool {
        self.core.kind() == LogKind::Volatile
    }

    /// Whether it is still the log of the topic `name`.
    pub fn is_of(&self, name: &TopicName) -> bool {
        self.core.is_named() && self.core.topic() == name
    }

    /// Whether sends have to wait until other brokers have heard how much its tenant stores.
    pub fn must_pause_sends(&self) -> bool {
        self.meter.must_pause(&self.core, self.writer.tip())
    }

    /// Why its tenant's budget has no room for the whole message that `entry` begins, if it is a first chunk.
    pub fn lacks_room_for(&self, entry: &NewEntry) -> Option<QuotaBreach> {
        entry.chunk.filter(|chunk| chunk.index == 0)?;
        let metadata: MessageMetadata = Payload::stored(entry.body.clone()).ok()?.metadata().ok()?;
        // The last chunk may be empty.
        let bytes = entry.body.len() as u64 * (metadata.num_chunks_from_msg().max(1) as u64 - 1);
        self.meter.breach_by(&self.core, self.writer.tip(), bytes)
    }

    /// The bytes that count against its tenant's budget, and the part of them that is hidden.
    pub fn stored_bytes(&self) -> (u64, u64) {
        let (released, view) = (self.reclaimer.released(), self.compactor.view().map(|view| view.log().stored_bytes()));
        let ((stored, hidden), after) =
            (view.unwrap_or_default(), |last: Stamp| Amount::between(&released, &last).bytes);
        (stored + after(self.committed()), hidden + after(self.fence()))
    }

    /// Whether a write of its fence, or its view's, is in flight.
    pub fn is_moving_fence(&self) -> bool {
        self.core.proposed_fence().is_some() || self.compactor.view().is_some_and(|view| view.log().is_moving_fence())
    }

    /// What a reader can get, from the log or else from its view.
    pub fn readable(&mut self) -> Amount {
        let own = Amount::between(&self.fence(), &self.committed());
        let sole =
            self.compactor.view_mut().map(|view| view.contents(&self.core).map_or(view.amount(), |(_, sole)| sole));
        let Amount { entries, messages, bytes } = sole.unwrap_or_default();
        Amount { entries: own.entries + entries, messages: own.messages + messages, bytes: own.bytes + bytes }
    }

    /// Of those after the fence, at least so many have been written off.
    pub(crate) fn lost_messages(&self) -> u64 {
        let losses = self.core.segments().records().flat_map(|record| &record.losses);
        let readable = losses.filter(|loss| loss.last.sequence > self.fence().sequence);
        readable.map(|loss| Amount::between(&loss.before, &loss.last).messages.max(1)).sum()
    }

    /// All that is readable now, for a log that has no cursors.
    pub fn scan(&self) -> Scan {
        Scan::of(&self.core, self.fence().sequence)
    }

    /// The last entry that has been appended, which may not be stored yet.
    pub fn tip(&self) -> Stamp {
        self.writer.tip()
    }

    /// The log can do no more, and must be opened again. That raises the epoch, which settles every unknown outcome.
    pub fn failure(&self) -> Option<&LedgerError> {
        self.core.failure().or_else(|| self.compactor.view()?.log().failure())
    }

    /// The last entry that is stored. Receipts and sizes go by it.
    pub fn committed(&self) -> Stamp {
        self.core.end()
    }

    /// The last entry that anyone may read. Dispatch and backlogs go by it.
    pub fn readable_end(&self) -> Stamp {
        self.core.readable_end()
    }

    /// The last entry that nobody may read any more.
    pub fn fence(&self) -> Stamp {
        self.core.fence()
    }

    /// Known for the fence and every committed entry after it.
    pub fn position_of(&self, sequence: u64) -> Option<Position> {
        self.core.position_of(sequence)
    }

    /// Only for a committed entry after the fence.
    pub fn sequence_of(&self, position: Position) -> Option<u64> {
        self.core.sequence_of(position)
    }

    /// The stamps around the sealed segment that has `sequence`. If all that the cursor has left of it is delayed, also a time
    /// before which none of that is due.
    pub fn sealed_delays(&self, id: CursorId, sequence: u64) -> Option<(Stamp, Stamp, Option<Millis>)> {
        let record = self.core.segments().holding(sequence)?;
        let (last, cursor) = (record.last?, self.cursor(id)?);
        let is_whole = record.losses.is_empty() && last.sequence <= self.readable_end().sequence;
        Some((
            record.before,
            last,
            record.earliest_due.filter(|_| is_whole && cursor.has_only_delayed(&record.before, &last)),
        ))
    }

    pub fn is_cached(&self, sequence: u64) -> bool {
        self.reader.is_cached(sequence)
    }

    /// Each segment's id, entries and bytes, fenced ones included until they are reclaimed.
    pub fn segments(&self) -> impl Iterator<Item = (u64, u64, u64)> {
        self.core.segments().records().map(|record| {
            let (before, last) = (record.before, record.last.unwrap_or(self.core.end()));
            (record.id, last.sequence - before.sequence, last.bytes - before.bytes)
        })
    }

    pub fn is_durable(&self, ticket: Ticket) -> bool {
        match ticket.awaited() {
            Awaited::Cursor(id, version) => self.cursors.has_saved(id, version),
            Awaited::State(version) => self.core.has_saved_state(version),
            Awaited::Checkpoint(version) => self.transactions.has_saved(version),
            Awaited::Fence(sequence) => self.fence().sequence >= sequence,
            Awaited::ViewFence(id, sequence) => self
                .compactor
                .view()
                .map(View::log)
                .is_none_or(|view| view.id() != id || view.fence().sequence >= sequence),
        }
    }

    /// Counts the producers that have had the topic to themselves, from 0.
    pub fn producer_epoch(&self) -> Option<u64> {
        self.core.state().producer_epoch
    }

    pub fn is_terminated(&self) -> bool {
        self.core.state().is_terminated
    }

    /// Whether it is terminated, durably, and its end is where it will stay.
    pub fn has_ended(&self) -> bool {
        self.has_stopped_writing() && self.core.end().sequence == self.readable_end().sequence
    }

    /// The same, except that transactions may still be open.
    pub fn has_stopped_writing(&self) -> bool {
        self.is_terminated() && self.core.is_state_saved() && self.writer.tip().sequence == self.core.end().sequence
    }

    /// Whether the policy for inactive topics wants this one deleted.
    pub fn is_inactive(&self) -> bool {
        self.deleter.is_inactive(&self.core) && self.view_amount().entries == 0
    }

    pub(super) fn deletion_order(&self) -> Option<(Stamp, Cause)> {
        self.deleter.order()
    }

    /// Each subscription's and reader's id and name, and whether it is durable.
    pub fn cursors(&self) -> impl Iterator<Item = (CursorId, &str, bool)> {
        let live = self.cursors.iter().filter(|(_, entry)| !entry.is_deleted() && !entry.kind().is_internal());
        live.map(|(id, entry)| (id, entry.name(), entry.kind() != CursorKind::Reader))
    }

    pub fn cursor(&self, id: CursorId) -> Option<&Cursor> {
        self.cursors.get(id)
    }

    /// Whether the id was given out before the latest restore.
    pub fn predates_restore(&self, id: u64) -> bool {
        id < self.core.first_id_after_restore()
    }

    /// What is to be sent of an entry that a cursor has not acknowledged, given what open transactions have.
    pub fn pending_ack(&self, id: CursorId, sequence: u64) -> Option<PendingAck> {
        self.transactions.pending_ack(id, sequence)
    }

    /// From the oldest unacknowledged entry to the end.
    pub fn backlog_bytes(&self) -> u64 {
        self.cursors.slowest(true).map_or(0, |(_, mark)| self.core.end().bytes - mark.bytes)
    }

    /// Since the log was opened.
    pub fn reader_skipped_messages(&self) -> u64 {
        self.cursors.reader_skipped_messages()
    }

    /// By the other cluster's name.
    pub fn replications(&self) -> impl Iterator<Item = (&str, Replication)> {
        replicators::ready(&self.core, &self.cursors)
    }

    /// Once these are durable, no clock decides any more where replication starts.
    pub fn replication_tickets(&self) -> impl Iterator<Item = Ticket> {
        self.replications().map(|(_, of)| self.cursors.ticket_for_creation(of.cursor))
    }

    pub fn replication_error(&self, id: CursorId) -> Option<&str> {
        self.replicators.error_of(id)
    }

    /// Whether another cluster has acknowledged entries that the cursor does not show yet. Nothing is sent meanwhile.
    pub fn is_applying_acks(&self, id: CursorId) -> bool {
        self.positions.is_applying(id)
    }

    /// How far an import has come, as far as that is committed.
    pub fn imported(&self) -> Option<Imported> {
        self.writer.imported(&self.cursors)
    }

    /// Each producer's last sequence id, as far as deduplication remembers it.
    pub fn sequence_ids(&self) -> impl Iterator<Item = (&str, i64)> {
        let cursor = self.cursors.named(super::cursors::DEDUPLICATION).and_then(|id| self.cursors.get(id));
        cursor.into_iter().flat_map(|cursor| cursor.producers().last_ids())
    }

    pub fn compaction_status(&self) -> &CompactionStatus {
        self.compactor.status()
    }

    pub fn is_compacted(&self) -> bool {
        self.cursors.is_compacted(&self.core)
    }

    /// The last entry that the view covers.
    pub fn horizon(&self) -> Option<(Stamp, Position)> {
        let horizon = self.compactor.view()?.record().horizon;
        Some((horizon.stamp, horizon.place.into()))
    }

    /// How far the view may stand in for the log, for a cursor that goes on at `from`. A view does not say which keys
    /// were deleted, so a consumer that may have such a key reads those entries in the log, as long as that has them.
    pub fn horizon_for(&self, id: CursorId, from: Position) -> Option<(Stamp, Position)> {
        Some(self.compactor.view()?.horizon_for(&self.core, self.cursor(id)?, from))
    }

    /// `None` if the cursor has acknowledged that entry of the view, there or in the log. Empty if it has none of it.
    pub fn ack_set_in_view(&self, id: CursorId, position: Position) -> Option<Vec<i64>> {
        self.cursor(id)?.ack_set_in_view(position, self.sequence_of(position))
    }

    /// The `ack_set` of an entry of the log or the view, which is empty if none of it is acknowledged, or `None` if all is.
    pub fn unacked_of(&self, id: CursorId, position: Position) -> Option<Vec<i64>> {
        let (cursor, sequence) = (self.cursor(id)?, self.sequence_of(position));
        let is_open = match (cursor.view().place(), sequence) {
            (Some(place), _) if position < place => false,
            (_, Some(sequence)) => !cursor.is_acked(sequence),
            (place, None) => place.is_some(),
        };
        is_open.then(|| cursor.ack_set_in_view(position, sequence))?
    }

    pub fn view_amount(&self) -> Amount {
        self.compactor.view().map(View::amount).unwrap_or_default()
    }

    /// How the last order to offload stands.
    pub fn offloading(&self) -> Offloading {
        let (released, is_compacting) = (self.reclaimer.released(), self.compactor.is_building());
        progress_of_order(&self.offloader, &self.core, OffloadInput { cursors: &self.cursors, released, is_compacting })
    }

    /// The readable bytes that the store holds, whether or not bookies do too.
    pub fn offloaded_bytes(&self) -> u64 {
        readable_in(&self.core, |segment| !segment.record().parts().is_empty()).bytes
    }

    /// The readable bytes that only the store holds.
    pub fn cold_bytes(&self) -> u64 {
        readable_in(&self.core, |segment| segment.record().is_cold()).bytes
    }

    pub fn is_offloaded(&self, segment: u64) -> bool {
        self.core.segments().record_of(segment).is_some_and(|record| !record.parts().is_empty())
    }

    /// Checks the segments of the log and of its compacted view, on their bookies and in the offload store. It changes
    /// nothing.
    pub fn assess_losses(&self) -> impl Future<Output = Result<Recovery, LedgerError>> + use<> {
        assess_losses(&self.core, self.compactor.view().map(|view| view.log().core()))
    }
}
