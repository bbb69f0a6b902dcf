//! A cursor for each cluster that the namespace replicates to. The log's owner does the sending.
//!
//! One is made at the fence before the deleter can act under rules that name it, and then moved to its start.

use std::collections::BTreeMap;

use geminga_wire::clock::Millis;
use geminga_wire::pulsar::replica::REPLICATOR_PREFIX;
use geminga_wire::units::SECOND;

use super::core::{CursorId, LogCore, Wakeup};
use super::cursors::Cursors;
use super::read::{Headers, RETRY_DELAY};
use crate::policy::Rules;
use crate::{Blocked, Cursor, Stamp};

/// How long a topic that cannot send stays closed, while memory is scarce.
const STALLED_REST: Millis = 30 * SECOND;

#[derive(Default)]
pub(crate) struct Replicators {
    /// While the cursors are not as the rules want them. Nothing after this is passed over for its time, which another
    /// clock gave.
    end_at_change: Option<Stamp>,
    errors: BTreeMap<CursorId, String>,
}

/// A cursor that is ready to be sent from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replication {
    pub cursor: CursorId,
    /// Tells this log's positions from those of an earlier topic of the same name. It is never 0.
    pub run: u64,
}

/// Each with the other cluster's name.
fn replicator_cursors(cursors: &Cursors) -> impl Iterator<Item = (&str, CursorId, &Cursor)> {
    let live = cursors.iter().filter(|(_, entry)| !entry.is_deleted());
    live.filter_map(|(id, entry)| Some((entry.name().strip_prefix(REPLICATOR_PREFIX)?, id, entry.cursor())))
}

pub(crate) fn ended_by(rules: &Rules, cursors: &Cursors) -> Vec<CursorId> {
    let ended = replicator_cursors(cursors).filter(|(remote, ..)| rules.remotes().all(|(name, _)| name != *remote));
    ended.map(|(_, id, _)| id).collect()
}

pub(crate) fn ready<'a>(core: &'a LogCore, cursors: &'a Cursors) -> impl Iterator<Item = (&'a str, Replication)> {
    let ready = cursors.iter().filter(|(_, entry)| entry.cursor().is_replicator() && !entry.is_deleted());
    ready.map(|(cursor, entry)| {
        let run = (core.id().rotate_left(42) ^ entry.cursor().replicates_since()).max(1);
        (entry.name().strip_prefix(REPLICATOR_PREFIX).unwrap_or_default(), Replication { cursor, run })
    })
}

/// Returns whether the cursor is ready.
fn place(
    core: &mut LogCore,
    cursors: &mut Cursors,
    headers: &mut Headers,
    name: &str,
    since: Millis,
    end: Stamp,
) -> bool {
    let id = cursors.named(name).or_else(|| cursors.create_internal(core, name, core.fence()));
    let Some((id, cursor)) = id.and_then(|id| Some((id, cursors.get(id)?))) else { return false };
    if cursor.replicates_since() != since {
        // A stamp that was given while the clock was in doubt may be too early.
        let (mark, clock) = (cursor.mark(), core.clock());
        let mut search = || headers.last_where(core, (mark, end), |stamp| clock.appended_at(stamp) < since);
        let start = match if mark.sequence < end.sequence { search() } else { Ok(mark) } {
            Ok(start) => start,
            Err(Blocked::Wait) => return false,
            Err(Blocked::Failed(_)) => {
                core.wake_within(RETRY_DELAY);
                return false;
            }
        };
        cursors.place(core, id, start, since);
        cursors.ticket_for(id);
    }
    cursors.start_replicating(id);
    true
}

impl Replicators {
    pub(crate) fn follow_policy(&mut self, core: &mut LogCore, cursors: &mut Cursors, headers: &mut Headers) {
        // Rules that become readable are new rules, so their wake-up is not lost.
        let is_unsettled = core.take_wakeup(Wakeup::Replicators) || self.end_at_change.is_some();
        let Some(rules) = core.rules().filter(|_| is_unsettled && core.is_live_topic()) else { return };
        let wanted = Vec::from_iter(rules.remotes().map(|(name, since)| (format!("{REPLICATOR_PREFIX}{name}"), since)));
        let is_new = |name: &&str| core.state().replicated_to.iter().all(|known| known != name);
        let new = Vec::from_iter(rules.remotes().map(|(name, _)| name).filter(is_new).map(String::from));
        for id in ended_by(rules, cursors) {
            let unsent = cursors.get(id).map_or(0, |it| it.unacked_between(&it.mark(), &core.end()).messages);
            if unsent > 0 && core.context().may_log() {
                tracing::info!(topic = %core.topic(), name = cursors.name_of(id), unsent, "replication ended with a backlog");
            }
            self.errors.remove(&id);
            cursors.delete(core, id);
        }
        core.change_state(|state| state.replicated_to.extend(new));

        let end = *self.end_at_change.get_or_insert(core.end());
        if wanted.iter().filter(|(name, since)| !place(core, cursors, headers, name, *since, end)).count() == 0 {
            self.end_at_change = None;
        }
    }

    pub(crate) fn set_error(&mut self, id: CursorId, error: Option<String>) {
        match error {
            Some(error) => self.errors.insert(id, error),
            None => self.errors.remove(&id),
        };
    }

    pub(crate) fn error_of(&self, id: CursorId) -> Option<&str> {
        self.errors.get(&id).map(String::as_str)
    }

    /// A topic stays open while another cluster lacks some of it.
    pub(crate) fn next_due(&self, core: &LogCore, cursors: &Cursors, now: Millis) -> Option<Millis> {
        let may_rest = |id| self.errors.contains_key(&id) && core.context().memory().whole.is_scarce();
        let behind =
            replicator_cursors(cursors).filter(|(.., cursor)| cursor.mark().sequence < core.readable_end().sequence);
        let unplaced = self.end_at_change.map(|_| now);
        behind.map(|(_, id, _)| if may_rest(id) { now + STALLED_REST } else { now }).chain(unplaced).min()
    }
}
