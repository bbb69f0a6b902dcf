//! A consumer with `readCompacted` is served from the view up to its horizon, and from the log after that.

use std::collections::BTreeMap;
use std::time::Duration;

use geminga_ledger::{Blocked, Cursor, Entry, ManagedLog, Single, ViewReader};
use geminga_wire::Position;
use geminga_wire::admin::Target;

use super::Subscription;
use super::dispatch::{PendingDelivery, WritableWaiters};
use crate::topic::meters::Count;

const RETRY_DELAY: Duration = Duration::from_millis(500);
/// Beyond this many unacknowledged entries, the oldest counts as acknowledged.
const OUTSTANDING_MAX: usize = 1 << 20;

pub(super) struct ViewPass {
    /// The first position that has not been sent.
    from: Position,
    reader: Option<ViewReader>,
    /// What is sent and unacknowledged, with a 1 for each such message of a subscription's batch.
    outstanding: BTreeMap<Position, Vec<i64>>,
    /// All of the view has been sent, up to this horizon.
    finished_at: Option<(geminga_ledger::Stamp, Position)>,
}

impl ViewPass {
    pub(super) fn outstanding_count(&self) -> usize {
        self.outstanding.len()
    }

    /// `None` for an entry that this pass has not come to.
    pub(super) fn is_outstanding(&self, position: Position) -> Option<bool> {
        (position < self.from).then(|| self.outstanding.contains_key(&position))
    }
}

fn after(position: Position) -> Position {
    Position { entry: position.entry.saturating_add(1), ..position }
}

pub(super) fn keep_common(set: &mut [i64], other: &[i64]) {
    set.iter_mut().enumerate().for_each(|(index, word)| *word &= other.get(index).unwrap_or(&0));
}

impl Subscription {
    /// A subscription holds what it has not read, so it turns to the view only when it starts over. A reader does not.
    fn begin_view_pass(&mut self, log: &mut ManagedLog) -> Option<ViewPass> {
        let cursor = log.cursor(self.cursor)?;
        let is_in_view = |next: &Position| log.horizon_for(self.cursor, *next).is_some_and(|(_, it)| *next <= it);
        let from = match cursor.view().place().filter(|_| self.next == 0) {
            _ if self.is_durable && self.next > 0 => return None,
            Some(place) => place,
            None => log.position_of(cursor.next_unacked(self.next)).filter(is_in_view)?,
        };
        self.end_view_pass(log);
        log.view().set_place(self.cursor, Some(from));
        Some(ViewPass { from, reader: None, outstanding: BTreeMap::new(), finished_at: None })
    }

    pub(super) fn end_view_pass(&mut self, log: &mut ManagedLog) {
        if let Some(reader) = self.view_pass.take().and_then(|pass| pass.reader) {
            log.view().stop_reading(reader);
        }
    }

    /// Returns whether the log's own entries are next.
    pub(super) fn dispatch_compacted(
        &mut self,
        index: usize,
        log: &mut ManagedLog,
        waiters: &mut WritableWaiters,
        out: &mut Count,
    ) -> bool {
        if log.horizon().is_none() {
            return self.leave_deleted_view(log);
        } else if !self.transfers.is_empty() {
            return false;
        }
        let running = self.view_pass.take_if(|pass| pass.finished_at.is_none());
        let Some(mut pass) = running.or_else(|| self.begin_view_pass(log)) else { return true };
        let Some((horizon, position)) = log.horizon_for(self.cursor, pass.from) else { return true };
        // The fence may now pass a reader's place in the log, which must not count as a gap.
        if !self.is_durable && log.cursor(self.cursor).is_some_and(|cursor| cursor.mark().sequence < horizon.sequence) {
            log.view().pass_compacted(self.cursor, horizon);
            log.view().note_served(self.cursor, Some((horizon, position)));
        }
        while self.is_within_rates() && self.has_room(index, waiters) && !self.owes_notice(log) {
            match log.view().fetch(self.cursor, &mut pass.reader, pass.from) {
                Ok(Some((at, entry))) => {
                    log.view().note_served(self.cursor, Some((horizon, position)));
                    out.add(self.send_from_view(index, &mut pass, at, entry, log));
                }
                Ok(None) => {
                    pass.from = after(position);
                    pass.finished_at = Some((horizon, position));
                    self.next = horizon.sequence + 1;
                    pass.reader.take().into_iter().for_each(|reader| log.view().stop_reading(reader));
                    break;
                }
                Err(Blocked::Wait) => break,
                Err(Blocked::Failed(_)) => {
                    log.wake_within(RETRY_DELAY);
                    break;
                }
            }
        }
        let is_finished = pass.finished_at.is_some();
        self.view_pass = Some(pass);
        self.note_view_progress(log);
        is_finished
    }

    /// Passes over it if it is acknowledged, or not wanted.
    fn send_from_view(
        &mut self,
        index: usize,
        pass: &mut ViewPass,
        position: Position,
        entry: Entry,
        log: &ManagedLog,
    ) -> Count {
        let (is_early, last) = (entry.header.is_early_chunk(), pass.reader.as_ref().and_then(ViewReader::message_end));
        let ack_set = log.ack_set_in_view(self.cursor, last.unwrap_or(position));
        if !is_early {
            pass.from = after(position);
        }
        let Some(mut ack_set) = ack_set.filter(|_| self.consumers[index].wants(&entry)) else {
            return Count::default();
        };
        entry.leave_out_erased(&mut ack_set);
        if !ack_set.is_empty() && ack_set.iter().all(|word| *word == 0) {
            return Count::default();
        }
        // Clients never acknowledge the messages that were compacted out of a batch.
        let mut unacked = if self.is_durable { geminga_ledger::kept_in_batch(&entry) } else { Vec::new() };
        if !ack_set.is_empty() && !unacked.is_empty() {
            keep_common(&mut unacked, &ack_set);
            if unacked.iter().all(|word| *word == 0) {
                return Count::default();
            }
            ack_set.clone_from(&unacked);
        }
        if !is_early {
            pass.outstanding.insert(position, unacked);
        }
        if pass.outstanding.len() > OUTSTANDING_MAX {
            pass.outstanding.pop_first();
        }
        let horizon = log.horizon_for(self.cursor, position).map(|(_, horizon)| horizon);
        let pending = PendingDelivery {
            entry,
            position,
            ack_set,
            time_left: None,
            slot: 0,
            horizon,
            walk: None,
            is_continued: false,
        };
        self.send(index, pending, log)
    }

    /// Goes on in the log from where it was in the view, which records a gap if that is behind the fence.
    fn leave_deleted_view(&mut self, log: &mut ManagedLog) -> bool {
        let Some(place) = log.cursor(self.cursor).and_then(|cursor| cursor.view().place()) else { return true };
        let unsent = self.view_pass.as_ref().map_or(place, |pass| pass.from);
        let has_moved = log.cursor_control().seek(self.cursor, Target::At(unsent)).is_ok();
        if has_moved {
            self.view_pass = None;
            self.next = 0;
        }
        has_moved
    }

    fn note_view_progress(&mut self, log: &mut ManagedLog) {
        let Some(pass) = &self.view_pass else { return };
        match (pass.outstanding.keys().next(), pass.finished_at) {
            (None, Some((horizon, position))) => {
                self.view_pass = None;
                log.view().advance(self.cursor, after(position));
                log.view().pass_compacted(self.cursor, horizon);
                log.view().set_place(self.cursor, None);
            }
            (oldest, _) => log.view().advance(self.cursor, oldest.copied().unwrap_or(pass.from)),
        }
    }

    /// While some of the view is unacknowledged, a new pass would begin there. It must leave out what is done since.
    pub(super) fn note_acks_beyond_view(&self, log: &mut ManagedLog) {
        let Some((_, horizon)) = self.view_pass.as_ref().and_then(|pass| pass.finished_at) else { return };
        let mark = log.cursor(self.cursor).and_then(|cursor| log.position_of(cursor.mark().sequence));
        if let Some(mark) = mark.filter(|mark| *mark > horizon) {
            log.view().leave_out(self.cursor, after(horizon)..after(mark));
        }
    }

    pub(super) fn follow_single_in_view(&mut self, single: &Single, log: &mut ManagedLog) {
        let (position, Some(pass)) = (single.position(), &mut self.view_pass) else { return };
        let Some(kept) = pass.outstanding.get_mut(&position) else { return };
        keep_common(kept, single.ack_set());
        if kept.iter().all(|word| *word == 0) && (single.others_left() == 0 || !kept.is_empty()) {
            pass.outstanding.remove(&position);
            log.view().leave_out(self.cursor, position..after(position));
            self.note_view_progress(log);
        }
    }

    /// For an entry of an earlier pass, which has not been sent again yet.
    fn acknowledge_unsent(&self, position: Position, ack_set: &[i64], is_cumulative: bool, log: &mut ManagedLog) {
        let place = log.cursor(self.cursor).and_then(|cursor| cursor.view().place());
        let Some(place) = place.filter(|place| self.is_durable && *place <= position) else { return };
        if position > log.position_of(log.readable_end().sequence).unwrap_or_default() {
            return;
        } else if is_cumulative && place < position {
            log.view().acknowledge(self.cursor, place..position);
        }
        let Some(earlier) = log.ack_set_in_view(self.cursor, position) else { return };
        let mut unacked = ack_set.to_vec();
        if !earlier.is_empty() {
            keep_common(&mut unacked, &earlier);
        }
        match unacked.iter().any(|word| *word != 0) {
            true => log.view().acknowledge_part(self.cursor, position, unacked),
            false => log.view().acknowledge(self.cursor, position..after(position)),
        }
    }

    /// Returns whether that was all: `position` is of the view, and not of the log.
    pub(super) fn acknowledge_in_view(
        &mut self,
        position: Position,
        ack_set: &[i64],
        is_cumulative: bool,
        log: &mut ManagedLog,
    ) -> bool {
        if self.view_pass.as_ref().is_none_or(|pass| pass.finished_at.is_none() && position >= pass.from) {
            self.acknowledge_unsent(position, ack_set, is_cumulative, log);
        }
        let Some(pass) = &mut self.view_pass else {
            // A consumer that does not read the view has gone beyond any place in it.
            if log.sequence_of(position).is_some() && !self.consumers.iter().any(|consumer| consumer.reads_compacted) {
                log.view().set_place(self.cursor, None);
            }
            return false;
        };
        if is_cumulative {
            pass.outstanding = pass.outstanding.split_off(&position);
        }
        let mut is_owed = false;
        if let Some(kept) = pass.outstanding.get_mut(&position) {
            keep_common(kept, ack_set);
            let unacked = if kept.is_empty() { ack_set } else { kept };
            if unacked.iter().any(|word| *word != 0) {
                log.view().acknowledge_part(self.cursor, position, unacked.into());
                // Other clusters hear of a part of a batch only through the log.
                is_owed = log.cursor(self.cursor).is_some_and(Cursor::is_replicated);
            } else {
                pass.outstanding.remove(&position);
                let start = pass.outstanding.range(..position).next_back().map(|(earlier, _)| after(*earlier));
                let end = pass.outstanding.range(position..).next().map_or(pass.from, |(later, _)| *later);
                start.into_iter().for_each(|start| log.view().acknowledge(self.cursor, start..end));
            }
        }
        // What this pass has yet to reach may lie beyond its horizon, and then comes from the log.
        let is_ahead = position >= pass.from && self.is_durable;
        let is_of_view = pass.finished_at.map_or(!is_ahead, |(_, horizon)| position <= horizon);
        self.note_view_progress(log);
        is_of_view && !is_owed
    }
}
