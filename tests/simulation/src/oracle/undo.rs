//! What an undo window keeps stays for the whole of it, and what comes back equals what was there.

use std::collections::BTreeSet;

use geminga_ledger::tombstone::{Tombstone, TombstoneKind};

use super::Oracle;
use super::records::{Mark, decode};
use crate::features::{Feature, met};
use crate::machine::true_time;
use crate::trace;
use crate::world::world;

fn is_within(part: &[u32], whole: &[u32]) -> bool {
    let mut rest = whole.iter();
    part.iter().all(|number| rest.any(|other| other == number))
}

impl Oracle {
    pub(super) fn follow_tombstones(&mut self, key: &str, value: Option<&[u8]>) {
        let tombstone = value.filter(|_| key.starts_with("/deleted/")).map(decode::<Tombstone>);
        self.undecided.remove(key);
        let waiting = tombstone.as_ref().filter(|it| it.undeleting_as.is_some() && it.partition_of_whole().is_none());
        self.undecided.extend(waiting.map(|tombstone| (key.into(), tombstone.name.clone())));
        if let Some(tombstone) = tombstone.filter(|tombstone| tombstone.kind() == TombstoneKind::Log) {
            self.log(tombstone.id).deleted_at = tombstone.deleted_at;
        }
    }

    pub fn any_undecided(&self) -> Option<String> {
        self.undecided.values().next().filter(|_| self.permits.iter().any(|it| it.has_gone_back)).cloned()
    }

    /// `since` is by a broker's clock.
    fn check_window_has_passed(&self, id: u64, since: u64) {
        let permits = &self.permits[self.logs[&id].topic];
        let is_unknown = permits.window == 0 || permits.has_gone_back || world().plan.has_wrong_clocks();
        let early_by = (since + permits.window).saturating_sub(true_time() + permits.clock_slack);
        ensure!(early_by == 0 || is_unknown, "an undo window keeps its promise", "log {id} is {early_by} ms early");
    }

    pub(super) fn floor_written(&mut self, id: u64, floor: Mark) {
        let (log, sequence) = (&self.logs[&id], floor.stamp.sequence);
        let is_in_order = (log.floor.stamp.sequence..=log.fence.stamp.sequence).contains(&sequence);
        ensure!(is_in_order, "marks never go back", "the floor of log {id} goes from {:?} to {floor:?}", log.floor);
        if sequence > log.highest_floor && !log.is_deleted && !log.is_catching_up {
            self.check_unheld(id, "gives hidden messages up");
            let hiding = log.hidden.iter().find(|(fence, ..)| *fence >= sequence);
            if let Some((_, _, hidden_at)) = hiding.filter(|_| !self.permits[log.topic].is_capped) {
                self.check_window_has_passed(id, *hidden_at);
            }
        }
        if sequence > log.floor.stamp.sequence && log.hidden.last().is_some_and(|(_, at, _)| *at < trace::now()) {
            trace::count("floor moves");
            met(log.topic, Feature::UndoWindows);
        }
        let log = self.log(id);
        (log.floor, log.highest_floor) = (floor, log.highest_floor.max(sequence));
    }

    pub(super) fn tombstone_ended(&mut self, id: u64) {
        trace::count("tombstones ended");
        ensure!(!self.follows_restore, "a restore pauses all deletion", "the tombstone of log {id} ends");
        self.check_unheld(id, "loses its tombstone");
        self.check_window_has_passed(id, self.logs[&id].deleted_at);
    }

    /// It is the same log, so all that is known of its messages and subscriptions still binds.
    pub(super) fn undeleted(&mut self, id: u64) {
        trace::count("undeletes");
        met(self.logs[&id].topic, Feature::Undeletes);
        self.log(id).was_undeleted = true;
    }

    /// Each log that has come back under another name, with its topic and that name.
    pub fn undeleted_aside(&self) -> Vec<(u64, usize, String)> {
        let logs = self.logs.iter().filter(|(_, log)| log.was_undeleted && log.is_aside && log.is_named());
        logs.filter(|(_, log)| !log.is_forgotten).map(|(id, log)| (*id, log.topic, log.name.clone())).collect()
    }

    pub fn restoring(&mut self, name: &str) {
        self.restores.insert(name.into(), self.logs.iter().map(|(id, log)| (*id, log.fence.stamp.sequence)).collect());
    }

    /// The whole topics that may have a pause of their own: copies, and what was undeleted after a rebuild.
    pub fn paused_topics(&self, topic: usize) -> BTreeSet<String> {
        let logs = self.logs.values().filter(|log| log.topic == topic && (log.is_copy || log.was_undeleted));
        logs.filter_map(|log| log.name.split("-partition-").next()).map(String::from).collect()
    }

    /// A copy has, in order, all that was hidden at the order and is still kept, and nothing that is readable.
    pub(super) fn copy_named(&self, id: u64) {
        let copy = &self.logs[&id];
        let numbers_in = |log, after: u64, through: u64| {
            let entries = self.entries_of(log).filter(|(sequence, _)| (after + 1..=through).contains(sequence));
            let numbers = entries.flat_map(|(_, content)| content.numbers.iter().copied());
            Vec::from_iter(numbers.filter(|number| !self.may_be_erased(*number)))
        };
        let (whole, partition) = copy.name.split_at(copy.name.find("-partition-").unwrap_or(copy.name.len()));
        let (copied, source_name) =
            (numbers_in(id, 0, u64::MAX), world().plan.topics[copy.topic].name.clone() + partition);
        let is_source = |(source, log): (&u64, &super::Log)| {
            let ordered_at = self.restores[whole].get(source).copied().unwrap_or(0);
            let owed = numbers_in(*source, log.highest_floor, ordered_at);
            let has_same_name = log.first_name == source_name && !log.is_view;
            // A view may have hidden what the log has not.
            let through = if self.permits[log.topic].view_cut_at.is_some() { u64::MAX } else { log.highest_fence };
            has_same_name && is_within(&owed, &copied) && is_within(&copied, &numbers_in(*source, 0, through))
        };
        if self.permits[copy.topic].keeps_all_it_took() {
            ensure!(
                self.logs.iter().any(is_source),
                "what comes back equals what was there",
                "log {id} has {copied:?}"
            );
            trace::count("restored copies compared");
        }
    }

    /// How many messages all topics' fences have passed, unless an accident has blurred that.
    pub fn deleted_messages(&self) -> Option<u64> {
        let logs = self.logs.values().filter(|log| !log.is_view && !log.is_draft);
        let is_known = self.permits.iter().all(|permits| permits.keeps_all_it_took());
        is_known.then(|| logs.map(|log| log.fence.stamp.messages).sum())
    }
}
