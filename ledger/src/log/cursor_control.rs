//! What clients do to their subscriptions and readers: where they start, what they acknowledge, and what they are told.

use std::collections::BTreeMap;

use geminga_wire::Position;
use geminga_wire::deletion::{Cause, Target};

use super::core::{CursorId, LogCore, Ticket};
use super::cursors::Cursors;
use super::read::{LogReader, Reader, reaches_fence};
use crate::history::DeletionRecord;
use crate::{Blocked, Cursor, EntryHeader, Gap};

pub struct CursorControl<'a> {
    core: &'a mut LogCore,
    cursors: &'a mut Cursors,
    reader: &'a mut Reader,
}

impl<'a> CursorControl<'a> {
    pub(super) fn new(core: &'a mut LogCore, cursors: &'a mut Cursors, reader: &'a mut Reader) -> Self {
        Self { core, cursors, reader }
    }

    fn reader(&mut self) -> LogReader<'_> {
        LogReader::new(self.core, self.cursors, self.reader)
    }

    fn change(&mut self, id: CursorId, change: impl FnOnce(&mut Cursor)) {
        self.cursors.change(self.core, id, change);
    }

    /// Makes a cursor whose first entry is `start`. `start_is_read` says that its client already has that one.
    pub fn create(
        &mut self,
        name: &str,
        is_durable: bool,
        start: Target,
        start_is_read: bool,
    ) -> Result<CursorId, Blocked> {
        // A subscription of this name is still being deleted.
        if self.cursors.named(name).is_some() {
            return Err(Blocked::Wait);
        }
        let mark = self.reader().start_before(start)?;
        let id = self.cursors.create(self.core, name, mark, is_durable);
        if is_durable {
            self.core.context().rollbacks().raise_marks_soon();
        }
        self.record_gap_before(id, start, start_is_read);
        Ok(id)
    }

    pub(crate) fn create_unnamed_reader(&mut self, start: Target) -> Result<CursorId, Blocked> {
        self.create(&format!("view-reader-{}", self.cursors.next_id().number()), false, start, false)
    }

    /// The reader has not seen an entry until it acknowledges it, like a subscription.
    pub fn go_by_acks(&mut self, id: CursorId) {
        self.cursors.go_by_acks(id);
    }

    /// The reader takes each chunk where it is stored.
    pub fn read_entries(&mut self, id: CursorId) {
        self.cursors.read_entries(id);
    }

    pub fn delete(&mut self, id: CursorId) {
        self.cursors.unsubscribe(self.core, id, "by its consumer");
    }

    /// Saves the cursor now, and returns a ticket for all its changes so far.
    pub fn ticket_for(&mut self, id: CursorId) -> Ticket {
        self.cursors.ticket_for(id)
    }

    pub fn set_has_consumers(&mut self, id: CursorId, has_consumers: bool) {
        let now = self.core.now();
        if self.cursors.get(id).is_some_and(|cursor| cursor.idle_since().is_none() != has_consumers) {
            self.change(id, |cursor| cursor.set_idle_since((!has_consumers).then_some(now)));
            self.reader.stop_reading(self.core, id);
        }
    }

    /// Acknowledges the entry at `position`, or with a non-empty `ack_set` the messages that have a 0 in it.
    ///
    /// An entry that does not exist, or no longer does, is passed over. Returns the sequence number of one that it
    /// has acknowledged without an `ack_set`.
    pub fn acknowledge_entry(
        &mut self,
        id: CursorId,
        position: Position,
        ack_set: &[i64],
        is_cumulative: bool,
    ) -> Result<Option<u64>, Blocked> {
        let is_open = |cursor: &Cursor, sequence: u64| {
            if is_cumulative { cursor.mark().sequence < sequence } else { !cursor.is_acked(sequence) }
        };
        let sequence = self.core.sequence_of(position).filter(|at| *at <= self.core.readable_end().sequence);
        let Some(sequence) = sequence.filter(|at| self.cursors.get(id).is_some_and(|cursor| is_open(cursor, *at)))
        else {
            return Ok(None);
        };
        let headers = self.reader.headers_mut();
        let earlier = is_cumulative.then(|| headers.stamp(self.core, sequence - 1)).transpose()?;
        // It is large, and mostly has left the CPU's cache, so it is not copied.
        let header = match headers.index().header(sequence) {
            Ok(header) => header,
            Err(_) => &self.reader.header_for_ack(self.core, sequence)?,
        };
        earlier.into_iter().for_each(|earlier| self.cursors.acknowledge_through(self.core, id, earlier));
        self.cursors.acknowledge(self.core, id, header, ack_set);
        Ok(ack_set.is_empty().then_some(sequence))
    }

    /// For an entry that a reader has been handed, and does not want.
    pub fn pass_unwanted(&mut self, id: CursorId, header: &EntryHeader) {
        self.cursors.acknowledge(self.core, id, header, &[]);
    }

    /// For a seek into a batch: passes over the messages that have a 0 in `ack_set`.
    pub fn skip_part(&mut self, id: CursorId, header: &EntryHeader, ack_set: &[i64]) {
        let position = self.core.position_of(header.stamp.sequence);
        self.change(id, |cursor| {
            cursor.ack(header, ack_set);
            position.into_iter().for_each(|position| cursor.note_unproved(position));
        });
    }

    /// Counts one more redelivery of each of these entries.
    pub fn count_redeliveries(&mut self, id: CursorId, sequences: &[u64]) {
        if !sequences.is_empty() {
            self.change(id, |cursor| sequences.iter().for_each(|one| cursor.count_redelivery(*one)));
        }
    }

    pub fn set_properties(&mut self, id: CursorId, properties: BTreeMap<String, String>) {
        self.change(id, |cursor| cursor.set_properties(properties));
    }

    /// A consumer's own seek: `target` is its next entry.
    pub fn seek(&mut self, id: CursorId, target: Target) -> Result<(), Blocked> {
        let mark = self.reader().start_before(target)?;
        self.cursors.reset(self.core, id, mark);
        self.cursors.forget_gaps_of_reader(id);
        self.record_gap_before(id, target, false);
        Ok(())
    }

    /// Records a gap if `target` lies behind the fence.
    fn record_gap_before(&mut self, id: CursorId, target: Target, target_is_read: bool) {
        let deletions = &self.core.history().deletions;
        let Some(latest) = deletions.last() else { return };
        let (fence, last) = (latest.last.stamp, Position::from(latest.last.place));
        let first = match target {
            Target::At(start) if target_is_read && start < last => {
                Some(Position { entry: start.entry.saturating_add(1), ..start })
            }
            Target::At(start) if !target_is_read && start <= last => Some(start),
            _ if reaches_fence(self.core, target) => None,
            _ => return,
        };
        let took_first = |deletion: &&DeletionRecord| first.is_some_and(|first| first <= deletion.last.place.into());
        let cause = Cause::from_name(&deletions.iter().find(took_first).unwrap_or(latest).cause);
        // The count is proved only from a boundary that the history still has.
        let before = deletions.iter().find_map(|deletion| match target {
            Target::At(start) if target_is_read => (start == deletion.last.place.into()).then_some(deletion.last.stamp),
            Target::At(start) => (start == deletion.first.into()).then_some(deletion.before),
            _ => None,
        });
        // Some may have been aborted.
        let before = before.filter(|before| before.transactional == fence.transactional);
        let messages = before.map(|before| fence.messages - before.messages);
        self.cursors.record_gap(self.core, id, Gap { cause, first, last, messages });
    }

    /// The gaps to tell a consumer of now. A subscription offers no more until these are confirmed or withdrawn.
    pub fn offer_gaps(&mut self, id: CursorId) -> Vec<Gap> {
        self.cursors.offer_gaps(id)
    }

    /// The oldest offered gap has reached the application.
    pub fn confirm_gap(&mut self, id: CursorId) {
        self.cursors.confirm_gap(self.core, id);
    }

    /// The consumer that was offered gaps has left.
    pub fn withdraw_gaps(&mut self, id: CursorId) {
        self.cursors.withdraw_gaps(id);
    }
}
