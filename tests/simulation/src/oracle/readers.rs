//! What readers must get: everything in order, or the compacted view, from wherever they have sought.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use geminga_client::{Gap, Message, MessageId};

use super::contents::Content;
use super::tables::Table;
use super::{Oracle, Place};
use crate::trace;

#[derive(Clone, Copy, Debug)]
pub enum Sought {
    Id(MessageId),
    Time(u64),
}

/// What one reader has been told, by log.
#[derive(Debug, Default)]
pub struct Reading {
    places: BTreeMap<u64, Place>,
    /// Only for a reader of the compacted view.
    tables: Option<BTreeMap<u64, Table>>,
    /// Where it has sought to last.
    time: Option<u64>,
    /// The gaps that it has been told of since, each with its log, while it had no place.
    gaps: Vec<(u64, RangeInclusive<u64>)>,
}

impl Reading {
    pub fn new(is_compacted: bool) -> Self {
        Self { tables: is_compacted.then(BTreeMap::new), ..Self::default() }
    }
}

impl Oracle {
    pub fn sought(&self, reading: &mut Reading, sought: Sought) {
        note!(debug, "a reader has sought to {sought:?}");
        match sought {
            Sought::Time(time) => *reading = Reading { time: Some(time), ..Reading::default() },
            Sought::Id(id) => {
                let (log, sequence) = self.locate(id.position());
                // In other partitions it may go on from anywhere.
                *reading = Reading { time: Some(u64::MAX), ..Reading::default() };
                let before = id.batch_index().and_then(|index| index.checked_sub(1));
                reading.places.insert(log, before.map_or((sequence - 1, u32::MAX), |index| (sequence, index)));
            }
        }
    }

    pub fn read(&mut self, reading: &mut Reading, message: &Message) {
        note!(trace, "a reader gets {}", message.id());
        let (log, place) = self.received(message);
        self.check_next(reading, log, place);
    }

    pub fn read_encrypted(&mut self, reading: &mut Reading, id: MessageId) {
        for (log, place) in self.received_encrypted(id) {
            self.check_next(reading, log, place);
        }
    }

    /// Whether no message lies between the two, but those that were aborted or erased.
    fn are_neighbours(&self, log: u64, earlier: u64, later: u64) -> bool {
        let (id, log) = (log, &self.logs[&log]);
        let is_erased = |at| self.may_all_be_erased(id, at, 0..u32::MAX);
        let is_aborted = |at| log.in_transactions.range((at, 0)..(at + 1, 0)).any(|(_, it)| self.may_be_aborted(*it));
        (earlier + 1..later)
            .all(|sequence| log.without_messages.contains(&sequence) || is_aborted(sequence) || is_erased(sequence))
    }

    fn check_next(&self, reading: &mut Reading, log: u64, place: Place) {
        trace::count("messages read");
        let (earlier, committed) = (reading.places.insert(log, place), &self.logs[&log].committed);
        ensure!(earlier < Some(place), "no message is reordered", "a reader gets {place:?} after {earlier:?}");
        let follows_on = match (&mut reading.tables, earlier, reading.time) {
            (Some(tables), ..) => return tables.entry(log).or_default().note(self.sent_at(log, place).draft, place),
            _ if self.may_have_lent_its_name(log) => true,
            (_, Some(earlier), _) => {
                let first = if place.0 == earlier.0 { earlier.1 + 1 } else { 0 };
                committed.range(earlier..place).all(|(known, number)| *known == earlier || self.may_be_erased(*number))
                    && self.may_all_be_erased(log, place.0, first..place.1)
                    && self.are_neighbours(log, earlier.0, place.0)
            }
            // Its position in a deleted topic means nothing in the next.
            _ if self.was_made_again(log) => true,
            (_, None, Some(time)) => committed.range(..place).all(|(passed, number)| {
                passed.0 <= self.highest_fence_of(log)
                    || reading.gaps.iter().any(|(of, gap)| *of == log && gap.contains(&passed.0))
                    || self.messages[*number as usize].publish_time < Some(time)
                    || self.may_be_erased(*number)
            }),
            (_, None, None) => {
                self.may_all_be_erased(log, place.0, 0..place.1)
                    && self.are_neighbours(log, self.highest_fence_of(log).min(place.0), place.0)
            }
        };
        ensure!(
            follows_on,
            "every skip has its gap notice",
            "a reader skips from {earlier:?} to {place:?} of log {log}"
        );
    }

    /// A reader may then come back with a position in the topic that had the name for a while.
    fn may_have_lent_its_name(&self, log: u64) -> bool {
        self.was_made_again(log) && (self.logs[&log].was_undeleted || self.permits[self.logs[&log].topic].has_gone_back)
    }

    fn was_made_again(&self, id: u64) -> bool {
        let name = &self.logs[&id].first_name;
        self.logs.iter().any(|(other, log)| *other != id && log.first_name == *name && !log.is_view)
    }

    pub fn reader_told(&mut self, reading: &mut Reading, gap: &Gap) {
        note!(debug, "a reader is told: {gap}");
        trace::count("gaps told to readers");
        let (log, first, last) = self.range_of(gap);
        let fence = self.highest_fence_of(log);
        if let Some(tables) = &mut reading.tables {
            // Only force and loss take anything from a view, or from a connected reader of it.
            let is_undisturbed =
                crate::world::world().plan.is_peaceful() && !self.permits[self.logs[&log].topic].may_force();
            let is_allowed = !is_undisturbed || self.is_broken_message(gap, fence);
            ensure!(is_allowed, "no unexpired message is skipped", "a reader of the view is told: {gap}");
            return tables.entry(log).or_default().has_gaps = true;
        }
        let is_allowed = last <= fence || self.is_written_off(gap) || self.is_broken_message(gap, fence);
        ensure!(is_allowed, "no unexpired message is skipped", "a reader is told: {gap}");
        let earlier = reading.places.get(&log).copied();
        let follows_on = earlier.is_none_or(|earlier| self.are_neighbours(log, earlier.0, first));
        let follows_on = follows_on || self.may_have_lent_its_name(log);
        ensure!(follows_on, "every skip has its gap notice", "a reader at {earlier:?} is told: {gap}");
        // A start by time that reaches the fence may lie anywhere after it.
        if earlier.is_some() || reading.time.is_none() {
            reading.places.insert(log, (last, u32::MAX).max(earlier.unwrap_or_default()));
        } else {
            reading.gaps.push((log, first..=last));
        }
    }

    /// What a reader that began at the earliest message still lacks.
    pub fn unread(&self, topic: usize, reading: &Reading) -> Option<String> {
        let mut served = self.logs.iter().filter(|(_, log)| log.topic == topic && log.is_served());
        served.find_map(|(id, _)| self.unread_in(*id, reading))
    }

    pub fn unread_in(&self, id: u64, reading: &Reading) -> Option<String> {
        if let Some(tables) = &reading.tables {
            return self.wrong_key(id, tables.get(&id).unwrap_or(&Table::default()));
        }
        let last = self.logs[&id].committed.iter().rfind(|(_, number)| !self.may_be_erased(**number));
        let (last, place) = (*last?.0, reading.places.get(&id));
        (last.0 > self.fence_of(id) && place < Some(&last)).then(|| format!("is stuck at {place:?} of log {id}"))
    }

    /// How many messages the log of that name has after its fence. The remains of one count too.
    pub fn messages_in(&self, name: &str) -> Option<u64> {
        self.count_in(name, |content| content.transaction.is_none_or(|it| self.is_committed(it)))
    }

    /// How many of those may be erased.
    pub fn erased_in(&self, name: &str) -> u64 {
        let Some((id, log)) = self.logs.iter().find(|(_, log)| log.name == name && log.is_served()) else { return 0 };
        let entries = self.entries_of(*id).filter(|(at, it)| *at > log.fence.stamp.sequence && !it.is_early_chunk());
        entries.flat_map(|(_, it)| &it.numbers).filter(|number| self.may_be_erased(**number)).count() as u64
    }

    /// As [`Oracle::messages_in`], with those that were aborted.
    pub fn stored_in(&self, name: &str) -> Option<u64> {
        self.count_in(name, |_| true)
    }

    fn count_in(&self, name: &str, counts: impl Fn(&Content) -> bool) -> Option<u64> {
        let (id, log) = self.logs.iter().find(|(_, log)| log.name == name && log.is_served())?;
        let entries = self
            .stored_entries_of(*id)
            .filter(|(at, it)| *at > log.fence.stamp.sequence && !it.is_early_chunk() && counts(it));
        self.permits[log.topic].keeps_all_it_took().then(|| entries.map(|(_, it)| it.numbers.len() as u64).sum())
    }
}
