//! Asks the lifecycle decision about the log as it is, or as it would be.

use geminga_wire::deletion::Cause;

use crate::lifecycle::{Decision, RetentionInput, decide};
use crate::log::core::{CursorId, LogCore};
use crate::log::cursors::Cursors;
use crate::log::read::Headers;
use crate::log::write::Writer;
use crate::policy::Rules;
use crate::{Blocked, Cursor, Stamp};

pub(crate) struct Planner<'a> {
    core: &'a LogCore,
    cursors: &'a Cursors,
    headers: &'a mut Headers,
    end: Stamp,
    order: Option<(Stamp, Cause)>,
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        core: &'a LogCore,
        cursors: &'a Cursors,
        headers: &'a mut Headers,
        writer: &Writer,
        order: Option<(Stamp, Cause)>,
    ) -> Self {
        Self { core, cursors, headers, end: writer.end_as_awaited(core), order }
    }

    pub(crate) fn input<'b>(&'b self, subscriptions: Vec<&'b Cursor>) -> RetentionInput<'b> {
        let (core, cursors) = (self.core, self.cursors);
        let unreadable = self.headers.unreadable_segments(core);
        RetentionInput {
            rules: core.rules().filter(|_| !core.is_deleted()),
            allowances: core.context().config().allowances,
            stamps: self.headers.index(),
            unreadable: unreadable
                .map(|(it, _)| it.before.sequence + 1..=it.last.unwrap_or_default().sequence)
                .collect(),
            fence: core.fence(),
            end: self.end,
            stable: core.visibility().stable().map(|_| core.readable_end()),
            releases: core.visibility().releases(),
            subscriptions,
            readers: cursors.readers(core).map(|(_, mark, holds_all)| (mark, holds_all)).collect(),
            compacted_through: cursors.compacted_through(),
            durable_floor: cursors
                .durable_floor()
                .into_iter()
                .chain(core.visibility().durable_floor())
                .reduce(Stamp::earlier),
            order: self.order,
            idle_since: core.idle_since(),
            now: core.clock(),
        }
    }

    /// The decision, with the subscriptions that its indexes stand for.
    pub(crate) fn decide(&mut self) -> Result<(Vec<CursorId>, Decision), Blocked> {
        let (ids, cursors) = self.cursors.subscriptions().unzip();
        let decision = decide(&self.input(cursors)).map_err(|missing| self.headers.load(self.core, missing))?;
        decision.awaited.iter().for_each(|missing| drop(self.headers.load(self.core, *missing)));
        Ok((ids, decision))
    }

    /// The same, were `rules` in force.
    pub(crate) fn decide_under(&mut self, rules: &Rules) -> Result<(Vec<CursorId>, Decision), Blocked> {
        let (ids, cursors) = self.cursors.subscriptions().unzip();
        let input = RetentionInput { rules: Some(rules), unreadable: Vec::new(), ..self.input(cursors) };
        decide(&input).map(|decision| (ids, decision)).map_err(|missing| self.headers.load(self.core, missing))
    }
}
