//! No gap goes unrecorded: whoever was moved past messages can learn the range, the cause and the count (R6).

use geminga_wire::deletion::Cause;

use super::{CursorKind, Cursors};
use crate::log::core::{Awaited, CursorId, LogCore, LogKind};
use crate::model::outcome::Span;
use crate::{Gap, Stamp};

impl Cursors {
    /// The gaps of one cause merge until a consumer is told, which bounds them.
    pub(crate) fn record_gap(&mut self, core: &mut LogCore, id: CursorId, gap: Gap) {
        let Some(entry) = self.entries.get(&id) else { return };
        // It is counted once it has been passed on to the topic's cursor.
        if core.kind() == LogKind::View {
            return self.change(core, id, |cursor| cursor.extend_gap(gap));
        }
        let (messages, kind) = (gap.messages.unwrap_or(0), entry.kind);
        if kind == CursorKind::Reader {
            self.reader_skipped_messages += messages;
        }
        let who = match kind {
            CursorKind::Replicator => "replicator",
            CursorKind::Reader => "reader",
            _ => "subscription",
        };
        metrics::counter!("geminga_gaps_total", "cause" => gap.cause.as_str(), "cursor" => who).increment(1);
        metrics::counter!("geminga_skipped_messages_total", "cause" => gap.cause.as_str(), "cursor" => who)
            .increment(messages);
        if core.context().may_log() {
            tracing::info!(topic = %core.topic(), name = entry.name, through = %gap.last, gap.messages, cause = %gap.cause, "a {who} was moved past messages");
        }
        self.change_entry(core, id, |entry| {
            entry.cursor.count_gap(&gap);
            entry.cursor.add_gap(gap, entry.offered_gaps);
        });
        if kind == CursorKind::Replicator {
            let ticket = self.ticket_for(id);
            self.entries.entry(id).and_modify(|entry| entry.gap_ticket = Some(ticket));
        }
    }

    /// Whether it is a replicator whose last gap is not stored yet.
    pub(crate) fn awaits_gap_write(&self, id: CursorId) -> bool {
        let awaited = self.entry(id).and_then(|entry| entry.gap_ticket).map(|ticket| ticket.awaited());
        matches!(awaited, Some(Awaited::Cursor(id, version)) if !self.has_saved(id, version))
    }

    /// Acknowledges through `through` on a cursor's behalf, and records what it had not seen.
    pub(crate) fn move_past(&mut self, core: &mut LogCore, id: CursorId, through: Stamp, cause: Cause) {
        let Some(entry) = self.entry(id) else { return };
        // A reader acknowledges nothing that matters: what it was handed, it has.
        let seen = match entry.kind {
            CursorKind::Reader => entry.cursor.mark_after(entry.delivered),
            _ => entry.cursor.mark(),
        };
        let missed = entry.cursor.unacked_between(&seen, &through);
        // Entries without a message are early chunks, or lost and uncounted.
        let has_losses = || core.segments().records().any(|record| !record.losses.is_empty());
        let is_gap = (missed.messages > 0 || (missed.entries > 0 && has_losses()))
            && !matches!(entry.kind, CursorKind::Compaction | CursorKind::Deduplication);
        if let Some(last) = core.position_of(through.sequence).filter(|_| is_gap) {
            let first = core.segments().position_of(seen.sequence + 1);
            self.record_gap(core, id, Gap { cause, first, last, messages: Some(missed.messages) });
        }
        self.change(core, id, |cursor| cursor.ack_through(through));
    }

    /// Moves every cursor that the fence has passed.
    pub(crate) fn follow_fence(&mut self, core: &mut LogCore, cause: Cause) {
        let fence = core.fence();
        let behind = self.iter().filter(|(_, entry)| entry.cursor.mark().sequence < fence.sequence);
        for id in Vec::from_iter(behind.map(|(id, _)| id)) {
            self.move_past(core, id, fence, cause);
        }
    }

    /// Takes a cursor past the written-off entries around `sequence`. Earlier ones stay unacknowledged.
    pub(crate) fn pass_loss(&mut self, core: &mut LogCore, id: CursorId, sequence: u64) {
        let loss = core.segments().holding(sequence).and_then(|record| record.loss_at(sequence)).copied();
        let Some((loss, entry)) = loss.zip(self.entry(id)) else { return };
        let seen = if entry.kind == CursorKind::Reader { entry.delivered } else { entry.cursor.mark() };
        let before = loss.before.later(seen);
        let missed = entry.cursor.unacked_between(&before, &loss.last);
        if let Some(last) = core.position_of(loss.last.sequence) {
            let first = core.segments().position_of(before.sequence + 1);
            let messages = (!loss.is_uncounted).then_some(missed.messages);
            self.record_gap(core, id, Gap { cause: Cause::Lost, first, last, messages });
        }
        self.change(core, id, |cursor| cursor.ack_between(loss.before, loss.last));
    }

    /// For entries that are about to be hidden, although they may have been committed. Returns the cursors that had
    /// not passed them. A reader is left out, since it would go on after the gap and miss the entries before it.
    pub(crate) fn record_loss_of(&mut self, core: &mut LogCore, spans: &[Span]) -> Vec<CursorId> {
        let owed = self.iter().filter(|(_, entry)| entry.is_subscription() || entry.kind == CursorKind::Replicator);
        let gaps = Vec::from_iter(owed.filter_map(|(id, entry)| {
            let count = |span: &Span| entry.cursor.unacked_between(&span.before, &span.through).messages;
            let missed = Vec::from_iter(spans.iter().filter(|span| count(span) > 0));
            let first = core.segments().position_of(missed.first()?.before.sequence + 1);
            let last = core.position_of(missed.last()?.through.sequence)?;
            Some((id, Gap { cause: Cause::Lost, first, last, messages: Some(missed.into_iter().map(count).sum()) }))
        }));
        let ids = gaps.iter().map(|(id, _)| *id).collect();
        gaps.into_iter().for_each(|(id, gap)| self.record_gap(core, id, gap));
        ids
    }

    /// What a reader missed where it was says nothing about where it goes.
    pub(crate) fn forget_gaps_of_reader(&mut self, id: CursorId) {
        if let Some(reader) = self.entries.get_mut(&id).filter(|entry| entry.kind == CursorKind::Reader) {
            reader.cursor.take_gaps();
        }
    }

    pub(crate) fn offer_gaps(&mut self, id: CursorId) -> Vec<Gap> {
        match self.entries.get_mut(&id) {
            Some(reader) if reader.kind == CursorKind::Reader => reader.cursor.take_gaps(),
            Some(entry) if entry.offered_gaps == 0 => {
                entry.offered_gaps = entry.cursor.gaps().len();
                entry.cursor.gaps().into()
            }
            _ => Vec::new(),
        }
    }

    pub(crate) fn confirm_gap(&mut self, core: &mut LogCore, id: CursorId) {
        if self.entry(id).is_some_and(|entry| entry.offered_gaps > 0) {
            self.change_entry(core, id, |entry| {
                entry.offered_gaps -= 1;
                entry.cursor.remove_oldest_gap();
            });
            self.ticket_for(id);
        }
    }

    pub(crate) fn withdraw_gaps(&mut self, id: CursorId) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        entry.offered_gaps = 0;
        entry.cursor.take_gaps().into_iter().for_each(|gap| entry.cursor.add_gap(gap, 0));
    }

    pub(crate) fn reader_skipped_messages(&self) -> u64 {
        self.reader_skipped_messages
    }
}
