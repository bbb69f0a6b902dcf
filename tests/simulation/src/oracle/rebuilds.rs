//! A rebuild gives back every kept message and no deleted one. [`super::restores`] sees to it that none is left out.

use super::Oracle;
use super::holds::Hold;
use crate::faults::Fault;
use crate::features::{Feature, met};
use crate::trace;
use crate::world::world;

/// Where nothing else fails, the bookies' copies of the catalog have any change by then.
const COPY_LAG_MAX: u64 = 6000;
/// Under these, a bookie confirms a hold that its copy of the catalog may lack.
const DISK_FAULTS: [Fault; 5] = [Fault::FullDisk, Fault::DiskErrors, Fault::Damage, Fault::Wipe, Fault::MissingMount];

pub(super) struct Rebuild {
    /// When metadata was lost.
    began_at: u64,
    /// Those that the operator had been told stand, and those logs that had been deleted for good.
    holds: Vec<String>,
    deleted: Vec<u64>,
}

impl Oracle {
    pub fn begin_rebuild(&mut self) {
        let are_disks_sound = !world().plan.faults.iter().any(|fault| DISK_FAULTS.contains(fault));
        let is_copied =
            |hold: &Hold| hold.confirmed_at.is_some() && (are_disks_sound || self.is_in_a_catalog(&hold.key));
        let holds = self.holds.iter().filter(|(_, hold)| is_copied(hold)).map(|(name, _)| name.clone());
        let is_long_deleted = |log: &super::Log| {
            !log.is_named()
                && !log.is_view
                && !log.was_undeleted
                && log.last_unnamed_at.is_some_and(|at| at + COPY_LAG_MAX < trace::now())
        };
        let deleted = self.logs.iter().filter(|(_, log)| is_long_deleted(log)).map(|(id, _)| *id);
        self.rebuild = Some(Rebuild { began_at: trace::now(), holds: holds.collect(), deleted: deleted.collect() });
    }

    pub fn is_rebuilding(&self) -> bool {
        self.rebuild.is_some()
    }

    /// It may take a name only from a log that had lost it, or that has nothing left.
    pub(super) fn check_fate(&self, id: u64, is_deleted: bool, has_tombstone: bool) {
        let log = &self.logs[&id];
        let is_spent = log.committed.last_key_value().is_none_or(|(last, _)| last.0 <= log.highest_floor);
        let is_right = match is_deleted {
            true => log.was_deleted || log.is_copy || is_spent,
            false => !has_tombstone || log.unnamed_at.is_some(),
        };
        ensure!(is_right || log.unnamed_at.is_some(), "no committed entry is lost", "a rebuild deletes log {id}");
    }

    pub(super) fn end_rebuild(&mut self) {
        let Some(Rebuild { began_at, holds, deleted }) = self.rebuild.take() else { return };
        let lost = holds.iter().find(|name| !self.holds.contains_key(*name));
        ensure!(lost.is_none(), "nothing held is hidden or destroyed", "a rebuild forgets {lost:?}");
        for (id, log) in self.logs.iter().filter(|(_, log)| log.is_named() && !log.is_forgotten && !log.is_view) {
            met(log.topic, Feature::Rebuilds);
            if world().plan.faults != [Fault::Rebuild] || log.is_catching_up {
                continue;
            }
            let hidden = log.hidden.iter().filter(|(_, at, _)| at + COPY_LAG_MAX < began_at).map(|it| it.0).max();
            // A log of which nothing is left may begin anew.
            let has_segments = self.segments.values().any(|it| it.log == *id && !it.is_gone && !it.is_forgotten);
            let is_hidden = hidden <= Some(log.fence.stamp.sequence) || !has_segments;
            ensure!(
                is_hidden && !deleted.contains(id),
                "no fenced message is seen again",
                "a rebuild revives log {id}"
            );
        }
        // What was hidden in the last moments is readable again.
        self.logs.values_mut().for_each(|log| log.hidden.retain(|(fence, ..)| *fence <= log.fence.stamp.sequence));
    }
}
