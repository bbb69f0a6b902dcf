//! Keeps a log's checkpoint and its pages of aborted spans in metadata, and removes them once the entries are gone.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Context;
use std::time::Duration;

use futures_util::future::BoxFuture;
use geminga_metadata::{ABSENT, Error, Item, Revision, Txn};
use tokio::time::Instant;

use super::PendingAcks;
use crate::Stamp;
use crate::keys::{aborted_prefix, checkpoint_key};
use crate::log::core::{Awaited, CursorId, Event, LogCore, Pending, Ticket};
use crate::log::cursors::Cursors;
use crate::model::outcome::Span;
use crate::transaction::checkpoint::{AbortedPage, Checkpoint};

/// How long changes wait if nobody waits for them.
const SAVE_DELAY: Duration = Duration::from_secs(1);
const INLINE_SPANS_MAX: usize = 256;
const PAGE_SPANS_MAX: usize = 4096;
const DELETIONS_PER_WRITE: usize = 100;

type Write = BoxFuture<'static, Result<Saved, Error>>;

#[derive(Default)]
pub(super) struct CheckpointStore {
    revision: Revision,
    /// Of the latest checkpoint, stored or on its way.
    last_concerned: u64,
    closed_by: u64,
    /// The spans that are in no page.
    inline: Vec<Span>,
    /// Each page's key, and its last sequence number.
    pages: BTreeMap<String, u64>,
    /// Those that outcomes have changed since the last checkpoint began.
    changed: BTreeSet<CursorId>,
    /// Count the changes made, those that have a write under way, and those that are durable.
    version: u64,
    begun_version: u64,
    saved_version: u64,
    due_at: Option<Instant>,
    floor_seen: u64,
    /// A write that waits for cursors to be stored.
    waiting: Option<(Vec<Ticket>, Write)>,
    write: Pending<Result<Saved, Error>>,
}

struct Saved {
    revision: Revision,
    version: u64,
    stable: Option<Stamp>,
}

impl CheckpointStore {
    pub(super) fn load(checkpoint: &Checkpoint, item: Option<&Item>, pages: BTreeMap<String, u64>) -> Self {
        Self {
            revision: item.map_or(ABSENT, |item| item.revision),
            last_concerned: checkpoint.last_concerned,
            inline: checkpoint.aborted.clone(),
            pages,
            ..Self::default()
        }
    }

    #[inline]
    pub(super) fn is_unused(&self) -> bool {
        self.revision == ABSENT && self.version == self.saved_version && self.pages.is_empty()
    }

    pub(super) fn note_outcome(&mut self, aborted: Vec<Span>, changed: BTreeSet<CursorId>) {
        self.inline.extend(aborted);
        self.changed.extend(changed);
        self.version += 1;
    }

    /// It is written even if nothing has changed, which proves that the log has no other owner.
    pub(super) fn save_now(&mut self) -> Ticket {
        self.version += 1;
        self.due_at = Some(Instant::now());
        Ticket::new(Awaited::Checkpoint(self.version))
    }

    pub(super) fn has_saved(&self, version: u64) -> bool {
        self.saved_version >= version
    }

    fn closer(core: &LogCore, acks: &PendingAcks) -> u64 {
        if core.is_closing() && !acks.is_empty() && acks.are_stored() { core.epoch().epoch } else { 0 }
    }

    fn is_outdated(&self, core: &LogCore, acks: &PendingAcks) -> bool {
        self.last_concerned != core.visibility().last_concerned() || self.closed_by != Self::closer(core, acks)
    }

    pub(super) fn is_saved(&self, core: &LogCore, acks: &PendingAcks) -> bool {
        self.has_saved(self.version) && !self.is_outdated(core, acks)
    }

    pub(super) fn drive(&mut self, core: &mut LogCore, cursors: &mut Cursors, acks: &mut PendingAcks, now: Instant) {
        let floor = core.floor().sequence;
        if std::mem::replace(&mut self.floor_seen, floor) != floor {
            core.visibility_mut().forget_through(floor);
            self.inline.retain(|span| span.through.sequence > floor);
            let is_spent = self.revision != ABSENT && self.last_concerned <= floor;
            self.version += u64::from(is_spent || self.pages.values().any(|last| *last <= floor));
        }
        if self.version == self.begun_version && self.is_outdated(core, acks) {
            self.version += 1;
        }
        if self.version > self.begun_version && self.has_saved(self.begun_version) {
            let due_at = *self.due_at.get_or_insert(now + SAVE_DELAY);
            if core.is_closing() || core.has_come(due_at, now) {
                self.begin(core, cursors, acks);
            }
        }
        let is_stored = |ticket: &Ticket| match ticket.awaited() {
            Awaited::Cursor(id, version) => cursors.has_saved(id, version),
            _ => true,
        };
        if let Some((_, write)) = self.waiting.take_if(|(tickets, _)| tickets.iter().all(is_stored)) {
            self.write.start(write);
        }
    }

    fn begin(&mut self, core: &mut LogCore, cursors: &mut Cursors, acks: &mut PendingAcks) {
        let (end, floor, stable) = (core.end(), core.floor().sequence, core.visibility().stable());
        let mut checkpoint = core.visibility_mut().begin_checkpoint(end);
        checkpoint.closed_by = Self::closer(core, acks);
        checkpoint.has_acks_since = acks.complete_since();
        (self.last_concerned, self.closed_by) = (checkpoint.last_concerned, checkpoint.closed_by);
        (self.begun_version, self.due_at) = (self.version, None);

        let mut writes = self.fill_pages(core);
        checkpoint.aborted = self.inline.clone();
        let mut spent = acks.take_spent_keys(core);
        spent.extend(self.pages.iter().filter(|(_, last)| **last <= floor).map(|(key, _)| key.clone()));
        self.pages.retain(|_, last| *last > floor);
        let deleting = |txn: Txn, keys: &[String]| keys.iter().fold(txn, Txn::delete);
        let (mut spent, key) = (spent.chunks(DELETIONS_PER_WRITE), checkpoint_key(core.id()));
        let is_needed =
            checkpoint.last_concerned > floor || checkpoint.closed_by > 0 || !checkpoint.undecided.is_empty();
        let last = match is_needed {
            true => core.guarded().replace(key, self.revision, &checkpoint),
            false => core.guarded().guard(&key, self.revision).delete(key),
        };
        let last = deleting(last, spent.next().unwrap_or_default());
        writes.extend(spent.map(|keys| deleting(core.guarded(), keys)));

        let (metadata, version) = (core.context().metadata().clone(), self.version);
        let write = async move {
            let revision = metadata.settle_in_turn(writes.into_iter().chain([last])).await?;
            Ok(Saved { revision: if is_needed { revision } else { ABSENT }, version, stable })
        };
        let tickets = std::mem::take(&mut self.changed).into_iter().map(|id| cursors.ticket_for(id));
        self.waiting = Some((tickets.collect(), Box::pin(write)));
    }

    /// Returns the writes of the new pages.
    fn fill_pages(&mut self, core: &LogCore) -> Vec<Txn> {
        if self.inline.len() <= INLINE_SPANS_MAX {
            return Vec::new();
        }
        let mut spans = std::mem::take(&mut self.inline);
        spans.sort_by_key(|span| span.through.sequence);
        let page = |spans: &[Span]| {
            let (first, last) = (spans[0].before.sequence + 1, spans[spans.len() - 1].through.sequence);
            let key = format!("{}{last:016x}-{first:016x}", aborted_prefix(core.id()));
            self.pages.insert(key.clone(), last);
            core.guarded().put(key, &AbortedPage { spans: spans.into() })
        };
        spans.chunks(PAGE_SPANS_MAX).map(page).collect()
    }

    pub(super) fn poll(&mut self, core: &mut LogCore, cx: &mut Context<'_>) -> bool {
        let Some(outcome) = self.write.next_done(cx) else { return false };
        if let Some(Saved { revision, version, stable }) = core.unless_failed(outcome) {
            (self.revision, self.saved_version) = (revision, version);
            core.visibility_mut().end_checkpoint(stable);
            core.notify(Event::CursorSaved);
        }
        true
    }
}
