//! A log's cursors: what each has acknowledged, what it was moved past, and how far that is stored.

mod acknowledging;
mod flush;
mod gaps;
mod stored;

use std::collections::BTreeMap;

use geminga_metadata::Revision;
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::replica::REPLICATOR_PREFIX;

pub(crate) use self::acknowledging::add_entry;
use self::flush::{FlushState, Flushed};
pub(crate) use self::stored::{StoredCursor, StoredCursors};
use super::core::{CursorId, Event, LogCore, Pending, Ticket};
use crate::model::outcome::Span;
use crate::records::Mark;
use crate::{Amount, Cursor, Stamp};

/// The names of the log's own cursors.
pub const COMPACTION: &str = "__compaction";
pub(crate) const DEDUPLICATION: &str = "__deduplication";

pub fn is_reserved(name: &str) -> bool {
    CursorKind::of(name, true).is_internal()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CursorKind {
    Subscription,
    /// It is not stored.
    Reader,
    Replicator,
    Compaction,
    Deduplication,
}

impl CursorKind {
    /// The kind is not stored, since it follows from the name.
    fn of(name: &str, is_durable: bool) -> Self {
        match name {
            COMPACTION => Self::Compaction,
            DEDUPLICATION => Self::Deduplication,
            _ if name.starts_with(REPLICATOR_PREFIX) => Self::Replicator,
            _ if is_durable => Self::Subscription,
            _ => Self::Reader,
        }
    }

    /// It is the log's own. No TTL or expiry applies to it, and a quota only to a replicator.
    pub(crate) fn is_internal(self) -> bool {
        !matches!(self, Self::Subscription | Self::Reader)
    }
}

pub(crate) struct CursorEntry {
    name: String,
    kind: CursorKind,
    cursor: Cursor,
    /// `None` for a reader.
    flush: Option<FlushState>,
    /// The last entry that it was handed.
    delivered: Stamp,
    /// A reader whose `delivered` stays behind, so that only its acknowledgements count.
    goes_by_acks: bool,
    /// A reader that takes each chunk where it is stored.
    reads_entries: bool,
    /// How often it has been moved by a seek since the log was opened.
    seeks: u64,
    /// It has been sent something as a consumer of the compacted view.
    reads_view: bool,
    /// How many of its gaps a consumer has been sent, and has yet to confirm.
    offered_gaps: usize,
    /// A replicator sends nothing until its last gap is stored. The other cluster drops what comes out of order, so a
    /// gap that a crash undid would be neither filled nor on record.
    gap_ticket: Option<Ticket>,
}

impl CursorEntry {
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn kind(&self) -> CursorKind {
        self.kind
    }

    pub(crate) fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    pub(crate) fn seeks(&self) -> u64 {
        self.seeks
    }

    /// Else it gets a message's chunks together, where the last is.
    pub(crate) fn takes_chunks_singly(&self) -> bool {
        self.reads_entries || self.kind.is_internal()
    }

    /// Its record is still being removed.
    pub(crate) fn is_deleted(&self) -> bool {
        self.flush.as_ref().is_some_and(FlushState::is_deleted)
    }

    pub(crate) fn is_subscription(&self) -> bool {
        self.kind == CursorKind::Subscription && !self.is_deleted()
    }

    /// A subscription, or a replicator that has found its start.
    pub(crate) fn has_backlog(&self) -> bool {
        self.is_subscription() || (self.cursor.is_replicator() && !self.is_deleted())
    }
}

pub(crate) struct Cursors {
    /// Boxed, since a tree makes room for eleven at a time, and most logs have one.
    entries: BTreeMap<CursorId, Box<CursorEntry>>,
    next_id: CursorId,
    /// The compactor's, which every round asks for.
    compaction: Option<CursorId>,
    /// Those that have been deleted since the reader last asked.
    deleted: Vec<CursorId>,
    list_revision: Revision,
    reader_skipped_messages: u64,
    writes: Pending<Flushed>,
}

impl Cursors {
    pub(crate) fn new() -> Self {
        Self {
            entries: BTreeMap::new(),
            next_id: CursorId::FIRST,
            compaction: None,
            deleted: Vec::new(),
            list_revision: geminga_metadata::ABSENT,
            reader_skipped_messages: 0,
            writes: Pending::default(),
        }
    }

    /// With those that are being deleted.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (CursorId, &CursorEntry)> {
        self.entries.iter().map(|(id, entry)| (*id, &**entry))
    }

    pub(crate) fn entry(&self, id: CursorId) -> Option<&CursorEntry> {
        self.entries.get(&id).map(Box::as_ref)
    }

    pub(crate) fn get(&self, id: CursorId) -> Option<&Cursor> {
        self.entry(id).filter(|entry| !entry.is_deleted()).map(CursorEntry::cursor)
    }

    pub(crate) fn name_of(&self, id: CursorId) -> &str {
        self.entry(id).map_or("", CursorEntry::name)
    }

    pub(crate) fn named(&self, name: &str) -> Option<CursorId> {
        self.iter().find(|(_, entry)| entry.name == name).map(|(id, _)| id)
    }

    pub(crate) fn next_id(&self) -> CursorId {
        self.next_id
    }

    /// With the replicators.
    pub(crate) fn subscriptions(&self) -> impl Iterator<Item = (CursorId, &Cursor)> {
        self.iter().filter(|(_, entry)| entry.has_backlog()).map(|(id, entry)| (id, &entry.cursor))
    }

    /// The one that is furthest behind, and its mark.
    pub(crate) fn slowest(&self, counts_replicators: bool) -> Option<(CursorId, Stamp)> {
        let counts =
            |entry: &CursorEntry| if counts_replicators { entry.has_backlog() } else { entry.is_subscription() };
        let marks = self.iter().filter(|(_, entry)| counts(entry)).map(|(id, entry)| (id, entry.cursor.mark()));
        marks.min_by_key(|(_, mark)| mark.sequence)
    }

    /// The connected readers, in the order that a decision's holds count them. One of a compacted topic's view holds
    /// entries of any age, since the next view would not tell it of deleted keys.
    pub(crate) fn readers(&self, core: &LogCore) -> impl Iterator<Item = (&str, Stamp, bool)> + use<'_> {
        let is_compacted = self.is_compacted(core);
        let is_connected =
            |entry: &&CursorEntry| entry.kind == CursorKind::Reader && entry.cursor.idle_since().is_none();
        self.entries.values().map(Box::as_ref).filter(is_connected).map(move |entry| {
            match entry.reads_view && is_compacted {
                true => (entry.name(), entry.cursor.mark_after(entry.delivered), true),
                false => (entry.name(), entry.cursor.mark(), false),
            }
        })
    }

    pub(crate) fn compaction(&self) -> Option<CursorId> {
        self.compaction
    }

    pub(crate) fn is_compacted(&self, core: &LogCore) -> bool {
        self.compaction.is_some() || core.state().view.is_some()
    }

    /// The last entry that the view covers, or that hard retention has taken.
    pub(crate) fn compacted_through(&self) -> Option<Stamp> {
        self.get(self.compaction?).map(Cursor::mark)
    }

    fn insert(&mut self, name: String, cursor: Cursor, flush: Option<FlushState>) -> CursorId {
        let (id, kind, delivered) = (self.next_id, CursorKind::of(&name, flush.is_some()), cursor.mark());
        self.next_id = id.next();
        self.compaction = self.compaction.or((kind == CursorKind::Compaction).then_some(id));
        let entry = CursorEntry {
            name,
            kind,
            cursor,
            flush,
            delivered,
            goes_by_acks: false,
            reads_entries: false,
            seeks: 0,
            reads_view: false,
            offered_gaps: 0,
            gap_ticket: None,
        };
        self.entries.insert(id, entry.into());
        id
    }

    /// Its name must be free.
    pub(crate) fn create(&mut self, core: &mut LogCore, name: &str, mark: Stamp, is_durable: bool) -> CursorId {
        core.ensure(mark.sequence >= core.fence().sequence, "R3: no cursor begins behind the fence");
        let mut cursor = Cursor::at(mark);
        cursor.set_idle_since(Some(core.now()));
        cursor.set_unproved_through(core.position_of(mark.sequence));
        let id = self.insert(name.into(), cursor, is_durable.then(|| FlushState::unsaved(mark)));
        self.change(core, id, |_| ());
        self.pass_aborted(core, id);
        id
    }

    /// The compactor's cursor says what the view covers, and the one for deduplication stays at the end.
    fn follows_aborts(&self, id: CursorId) -> bool {
        self.entry(id).is_some_and(|entry| !matches!(entry.kind, CursorKind::Compaction | CursorKind::Deduplication))
    }

    /// Takes a cursor that has just been placed past all that is aborted, so that no backlog counts that.
    pub(crate) fn pass_aborted(&mut self, core: &mut LogCore, id: CursorId) {
        let Some(cursor) = self.get(id).filter(|_| self.follows_aborts(id)) else { return };
        let is_new = |span: &&Span| cursor.next_unacked(span.before.sequence + 1) <= span.through.sequence;
        let spans = Vec::from_iter(core.visibility().aborted_after(cursor.mark().sequence).filter(is_new).copied());
        if !spans.is_empty() {
            self.change(core, id, |cursor| cursor.pass_aborted(spans.iter()));
        }
    }

    /// For the entries of a transaction that has just been aborted.
    pub(crate) fn follow_abort(&mut self, core: &mut LogCore, spans: &[Span]) {
        for id in Vec::from_iter(self.entries.keys().copied().filter(|id| self.follows_aborts(*id))) {
            self.change(core, id, |cursor| cursor.pass_aborted(spans.iter()));
        }
    }

    /// A subscription that has only markers left must not hold them, although nobody reads it.
    pub(crate) fn pass_last_markers(&mut self, core: &mut LogCore) {
        let end = core.readable_end();
        let is_through = |cursor: &Cursor| {
            (cursor.mark().sequence < end.sequence && cursor.mark().markers != end.markers)
                && cursor.backlog_between(&cursor.mark(), &end) == Amount::default()
        };
        let done = self.iter().filter(|(_, entry)| entry.is_subscription() && is_through(&entry.cursor));
        for id in Vec::from_iter(done.map(|(id, _)| id)) {
            self.change(core, id, |cursor| cursor.ack_through(end));
        }
    }

    /// `None` while an earlier one of that name is being deleted, or the fence may be moving past `mark`.
    pub(crate) fn create_internal(&mut self, core: &mut LogCore, name: &str, mark: Stamp) -> Option<CursorId> {
        if self.named(name).is_some() || core.proposed_fence().is_some_and(|fence| fence > mark.sequence) {
            return None;
        }
        let id = self.create(core, name, mark, true);
        self.ticket_for(id);
        Some(id)
    }

    /// Changes a cursor, and sees to it that the change is saved and acted on.
    pub(crate) fn change(&mut self, core: &mut LogCore, id: CursorId, change: impl FnOnce(&mut Cursor)) {
        self.change_entry(core, id, |entry| change(&mut entry.cursor));
    }

    fn change_entry(&mut self, core: &mut LogCore, id: CursorId, change: impl FnOnce(&mut CursorEntry)) {
        if let Some(entry) = self.entries.get_mut(&id).filter(|entry| !entry.is_deleted()) {
            change(entry);
            if let Some(flush) = &mut entry.flush {
                flush.mark_changed(core.context().saves());
            }
            core.notify(Event::RetentionInputChanged);
        }
    }

    pub(crate) fn delete(&mut self, core: &mut LogCore, id: CursorId) {
        // A volatile log is never driven, and has no reads to stop.
        self.deleted.extend((core.kind() != super::core::LogKind::Volatile).then_some(id));
        self.compaction.take_if(|compaction| *compaction == id);
        self.change_entry(core, id, |entry| entry.flush.iter_mut().for_each(FlushState::mark_deleted));
        if self.entry(id).is_some_and(|entry| entry.flush.is_none()) {
            self.entries.remove(&id);
        }
        self.ticket_for(id);
    }

    /// For a deletion that no operator has ordered. The audit log gets `why`, and the backlog that is lost.
    pub(crate) fn unsubscribe(&mut self, core: &mut LogCore, id: CursorId, why: &str) {
        if let Some(CursorEntry { name, cursor, flush: Some(flush), .. }) = self.entries.get_mut(&id).map(Box::as_mut) {
            let lost = cursor.unacked_between(&cursor.mark(), &core.end());
            flush.deletion_record = Some(Box::new(geminga_wire::admin::AuditRecord {
                time: core.now(),
                action: "subscription_deleted".into(),
                scope: core.topic().path().into(),
                detail: format!("subscription {name:?}, {why}"),
                messages: lost.messages,
                bytes: lost.bytes,
                ..Default::default()
            }));
        }
        self.delete(core, id);
    }

    pub(crate) fn take_deleted(&mut self) -> Vec<CursorId> {
        std::mem::take(&mut self.deleted)
    }

    /// Their records go with the deleted log's.
    pub(crate) fn clear(&mut self) {
        self.deleted.extend(self.entries.keys());
        self.entries.clear();
        self.compaction = None;
    }

    pub(crate) fn reset(&mut self, core: &mut LogCore, id: CursorId, mark: Stamp) {
        self.place(core, id, mark, core.now());
    }

    /// Its TTL runs from `since` at the earliest.
    pub(crate) fn place(&mut self, core: &mut LogCore, id: CursorId, mark: Stamp, since: Millis) {
        let position = core.position_of(mark.sequence);
        self.change_entry(core, id, |entry| {
            entry.cursor.seek(mark, since);
            entry.cursor.set_unproved_through(position);
            entry.delivered = mark;
            entry.seeks += 1;
        });
        self.pass_aborted(core, id);
    }

    pub(crate) fn go_by_acks(&mut self, id: CursorId) {
        self.entries.entry(id).and_modify(|entry| entry.goes_by_acks = true);
    }

    pub(crate) fn read_entries(&mut self, id: CursorId) {
        self.entries.entry(id).and_modify(|entry| entry.reads_entries = true);
    }

    pub(crate) fn note_delivered(&mut self, core: &mut LogCore, id: CursorId, stamp: Stamp) {
        let entry = self.entries.get_mut(&id).filter(|entry| !entry.goes_by_acks);
        if let Some(entry) = entry.filter(|entry| entry.delivered.sequence < stamp.sequence) {
            entry.delivered = stamp;
            if entry.reads_view {
                core.notify(Event::RetentionInputChanged);
            }
        }
    }

    /// A consumer of the view has been sent an entry: of a view with this horizon, or of the log.
    pub(crate) fn note_served(&mut self, core: &mut LogCore, id: CursorId, horizon: Option<Mark>) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let earlier = entry.cursor.view().served_through();
        let served_through = Some(horizon.or(earlier).unwrap_or_default());
        if !std::mem::replace(&mut entry.reads_view, true) || served_through != earlier {
            self.change(core, id, |cursor| cursor.view_mut().set_served_through(served_through));
        }
    }

    /// From now on it has a backlog. That is not stored.
    pub(crate) fn start_replicating(&mut self, id: CursorId) {
        self.entries.entry(id).and_modify(|entry| entry.cursor.start_replicating());
    }

    /// For a volatile log, where a message that nobody was ready for is no gap.
    pub(crate) fn pass_all_through(&mut self, end: Stamp) {
        self.entries.values_mut().for_each(|entry| entry.cursor.ack_through(end));
    }
}
