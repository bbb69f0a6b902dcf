//! Decides when each durable cursor is written to metadata, and knows how far a crash could set it back.

use std::task::Context;

use geminga_metadata::{ABSENT, Error, Revision};
use geminga_wire::deletion::Cause;
use tokio::time::Instant;

use super::stored::{CursorWrite, Pages};
use super::{Cursors, StoredCursor, StoredCursors};
use crate::Stamp;
use crate::context::save_schedule::SaveSchedule;
use crate::keys::{cursor_list_key, cursors_prefix};
use crate::log::core::{Awaited, CursorId, Event, LogCore, Ticket};

pub(super) struct FlushState {
    /// For the audit log, with the cursor's deletion.
    pub(super) deletion_record: Option<Box<geminga_wire::admin::AuditRecord>>,
    revision: Revision,
    /// As of the latest write that has begun.
    pages: Option<Box<Pages>>,
    /// Count the changes made, and those of them that are durable.
    version: u64,
    saved_version: u64,
    /// When the unsaved changes are written.
    due_at: Option<Instant>,
    writing: Option<Change>,
    /// The lowest mark that a crash could bring back.
    floor: Stamp,
    is_deleted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Change {
    Creation,
    Update,
    Deletion,
}

pub(super) enum Flushed {
    Stored { id: CursorId, revision: Revision, version: u64, mark: Stamp },
    Deleted { id: CursorId, list_revision: Revision },
    Failed(Error),
}

impl FlushState {
    pub(super) fn unsaved(mark: Stamp) -> Self {
        Self::saved(mark, ABSENT, None)
    }

    pub(super) fn saved(floor: Stamp, revision: Revision, pages: Option<Box<Pages>>) -> Self {
        Self {
            deletion_record: None,
            revision,
            pages,
            version: 0,
            saved_version: 0,
            due_at: None,
            writing: None,
            floor,
            is_deleted: false,
        }
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.is_deleted
    }

    pub(super) fn mark_deleted(&mut self) {
        self.is_deleted = true;
    }

    pub(super) fn mark_changed(&mut self, schedule: &SaveSchedule) {
        self.version += 1;
        self.due_at.get_or_insert_with(|| schedule.next(Instant::now()));
    }

    fn hurry(&mut self) {
        self.due_at = self.due_at.map(|due_at| due_at.min(Instant::now()));
    }

    fn next_change(&self) -> Change {
        match self.revision {
            _ if self.is_deleted => Change::Deletion,
            ABSENT => Change::Creation,
            _ => Change::Update,
        }
    }
}

impl Cursors {
    /// Takes in the stored cursors, once the log has been recovered.
    pub(crate) fn adopt(core: &mut LogCore, stored: StoredCursors) -> Self {
        let mut cursors = Self { list_revision: stored.list_revision, ..Self::new() };
        stored.all.into_iter().for_each(|stored| cursors.adopt_one(core, stored));
        cursors
    }

    fn adopt_one(&mut self, core: &mut LogCore, StoredCursor { name, mut cursor, flush }: StoredCursor) {
        // After a restore it may have been moved, and its stored mark would hold the fence.
        let needs_saving = cursor.idle_since().is_none() || flush.floor != cursor.floor();
        let is_behind = cursor.mark().sequence < core.fence().sequence;
        cursor.set_idle_since(cursor.idle_since().or(Some(core.now())).max(Some(core.epoch().undeleted_at)));
        if cursor.proved_from().is_none() {
            let furthest = cursor.furthest().sequence.clamp(core.fence().sequence, core.end().sequence);
            cursor.set_unproved_through(core.position_of(furthest));
        }
        let id = self.insert(name, cursor, Some(flush));
        self.pass_aborted(core, id);
        if let Some(latest) = core.history().deletions.last().filter(|_| is_behind) {
            let cause = match Cause::from_name(&latest.cause) {
                // These wait for every cursor, so metadata has forgotten how far this one had come.
                Cause::RetentionTime | Cause::RetentionSize | Cause::NoRetention | Cause::GraceOver
                    if core.first_id_after_restore() > 0 =>
                {
                    Cause::Restore
                }
                cause => cause,
            };
            self.move_past(core, id, core.fence(), cause);
        } else if needs_saving {
            self.change(core, id, |_| ());
        }
    }

    fn flush_of(&self, id: CursorId) -> Option<&FlushState> {
        self.entry(id)?.flush.as_ref()
    }

    /// Saves the cursor now, and returns a ticket for all its changes so far.
    pub(crate) fn ticket_for(&mut self, id: CursorId) -> Ticket {
        let flush = self.entries.get_mut(&id).and_then(|entry| entry.flush.as_mut());
        let version = flush.map_or(0, |flush| {
            flush.hurry();
            flush.version
        });
        Ticket::new(Awaited::Cursor(id, version))
    }

    /// A ticket for the cursor's first save.
    pub(crate) fn ticket_for_creation(&self, id: CursorId) -> Ticket {
        Ticket::new(Awaited::Cursor(id, self.flush_of(id).is_some_and(|flush| flush.revision == ABSENT).into()))
    }

    pub(crate) fn has_saved(&self, id: CursorId, version: u64) -> bool {
        self.flush_of(id).is_none_or(|flush| flush.saved_version >= version)
    }

    pub(crate) fn are_all_saved(&self) -> bool {
        self.entries.values().flat_map(|entry| &entry.flush).all(|flush| flush.saved_version == flush.version)
    }

    /// Saves those now whose stored mark is before `sequence`.
    pub(crate) fn save_behind(&mut self, sequence: u64) {
        let flushes = self.entries.values_mut().flat_map(|entry| &mut entry.flush);
        flushes.filter(|flush| flush.floor.sequence < sequence).for_each(FlushState::hurry);
    }

    /// The lowest mark that a crash could bring back, of the cursor with this name.
    pub(crate) fn stored_mark_of(&self, name: &str) -> Option<Stamp> {
        self.flush_of(self.named(name)?).map(|flush| flush.floor)
    }

    /// The lowest mark that any durable cursor has, or could have after a crash.
    pub(crate) fn durable_floor(&self) -> Option<Stamp> {
        let floors = self.entries.values().filter_map(|entry| {
            let (floor, mark) = (entry.flush.as_ref()?.floor, entry.cursor.floor());
            Some(if mark.sequence < floor.sequence { mark } else { floor })
        });
        floors.min_by_key(|floor| floor.sequence)
    }

    pub(crate) fn drive(&mut self, core: &mut LogCore, now: Instant) {
        let (mut due, mut is_creating, mut is_deleting) = (Vec::new(), false, false);
        for (id, flush) in self.iter().filter_map(|(id, entry)| Some((id, entry.flush.as_ref()?))) {
            match (flush.writing, flush.due_at) {
                (Some(Change::Creation), _) => is_creating = true,
                (Some(Change::Deletion), _) => is_deleting = true,
                (None, Some(due_at)) if core.has_come(due_at, now) => due.push((id, flush.next_change())),
                _ => {}
            }
        }
        // A deletion changes the list of cursors, so it runs beside no other write that the list guards. It goes first.
        let deletion = due.iter().find(|(_, change)| *change == Change::Deletion).map(|(id, _)| *id);
        for (id, change) in due {
            let may_start = match change {
                Change::Creation => !is_deleting && deletion.is_none(),
                Change::Update => true,
                Change::Deletion => !is_deleting && !is_creating && deletion == Some(id),
            };
            if may_start {
                self.save(core, id, change);
            }
        }
    }

    fn save(&mut self, core: &LogCore, id: CursorId, change: Change) {
        let mut guard = core.guarded();
        // A deleted cursor's key is absent again, so that guard alone would let a late creation bring it back.
        if change != Change::Update {
            guard = guard.guard(cursor_list_key(core.id()), self.list_revision);
        }
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let Some(flush) = &mut entry.flush else { return };
        let guard = guard.guard(cursors_prefix(core.id()) + &entry.name, flush.revision);
        let record = flush.deletion_record.as_ref().zip(core.rules()).filter(|_| change == Change::Deletion);
        let guard = record.into_iter().fold(guard, |txn, (record, rules)| crate::audit::queue(txn, rules, record));
        let write = CursorWrite::new(core, guard, &entry.name);
        let (version, mark) = (flush.version, entry.cursor.floor());
        flush.writing = Some(change);
        flush.due_at = None;
        if mark.sequence < flush.floor.sequence {
            flush.floor = mark;
        }
        if change == Change::Deletion {
            let deleted = write.delete(core.epoch().claim);
            let flushed = move |list_revision| Flushed::Deleted { id, list_revision };
            return self.writes.start(async move { deleted.await.map_or_else(Flushed::Failed, flushed) });
        }
        let stored = write.store(core, &mut entry.cursor, &mut flush.pages);
        let flushed = move |revision| Flushed::Stored { id, revision, version, mark };
        self.writes.start(async move { stored.await.map_or_else(Flushed::Failed, flushed) });
    }

    /// Takes in one write that has finished.
    pub(crate) fn poll(&mut self, core: &mut LogCore, cx: &mut Context<'_>) -> bool {
        let Some(flushed) = self.writes.next_done(cx) else { return false };
        match flushed {
            Flushed::Stored { id, revision, version, mark } => {
                if let Some(flush) = self.entries.get_mut(&id).and_then(|entry| entry.flush.as_mut()) {
                    (flush.revision, flush.saved_version, flush.floor, flush.writing) = (revision, version, mark, None);
                }
            }
            Flushed::Deleted { id, list_revision } => {
                self.list_revision = list_revision;
                self.entries.remove(&id);
            }
            Flushed::Failed(error) => _ = core.unless_failed(Err::<(), _>(error)),
        }
        core.notify(Event::CursorSaved);
        true
    }
}
