//! A consumer with `readCompacted` is served from the view up to its horizon, and from the log after that.

use std::collections::BTreeMap;
use std::time::Duration;

use geminga_ledger::{Blocked, ManagedLog, ViewReader};
use geminga_wire::Position;
use geminga_wire::admin::Target;

use super::dispatch::{Drains, Parcel};
use super::stats::Count;
use super::subscription::Subscription;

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
}

fn after(position: Position) -> Position {
    Position { entry: position.entry.saturating_add(1), ..position }
}

impl Subscription {
    /// A subscription holds what it has not read, so it turns to the view only when it starts over. A reader does not.
    fn begin_view_pass(&mut self, log: &mut ManagedLog) -> Option<ViewPass> {
        let ((_, horizon), cursor) = (log.horizon()?, log.cursor(self.cursor)?);
        let from = match cursor.place_in_view.filter(|_| self.next == 0) {
            _ if self.is_durable && self.next > 0 => return None,
            Some(place) => place,
            None => log.position_of(cursor.next_unacked(self.next)).filter(|next| *next <= horizon)?,
        };
        self.end_view_pass(log);
        log.set_place_in_view(self.cursor, Some(from));
        Some(ViewPass { from, reader: None, outstanding: BTreeMap::new(), finished_at: None })
    }

    pub(super) fn end_view_pass(&mut self, log: &mut ManagedLog) {
        if let Some(reader) = self.view_pass.take().and_then(|pass| pass.reader) {
            log.stop_reading_view(reader);
        }
    }

    /// Returns whether the log's own entries are next.
    pub(super) fn dispatch_compacted(
        &mut self,
        index: usize,
        log: &mut ManagedLog,
        drains: &mut Drains,
        out: &mut Count,
    ) -> bool {
        let Some((horizon, position)) = log.horizon() else { return self.leave_deleted_view(log) };
        let running = self.view_pass.take_if(|pass| pass.finished_at.is_none());
        let Some(mut pass) = running.or_else(|| self.begin_view_pass(log)) else { return true };
        // The fence may now pass a reader's place in the log, which must not count as a gap.
        if !self.is_durable && log.cursor(self.cursor).is_some_and(|cursor| cursor.mark().sequence < horizon.sequence) {
            log.pass_compacted(self.cursor, horizon);
        }
        while self.is_within_rates() && self.has_room(index, drains) && !self.owes_notice(log) {
            match log.fetch_compacted(self.cursor, &mut pass.reader, pass.from) {
                Ok(Some((position, entry))) => {
                    // Clients never acknowledge the messages that were compacted out of a batch.
                    let kept = if self.is_durable { geminga_ledger::kept_in_batch(&entry) } else { Vec::new() };
                    out.add(self.send(
                        index,
                        Parcel { entry, position, ack_set: Vec::new(), time_left: None, slot: 0, is_continued: false },
                    ));
                    pass.from = after(position);
                    pass.outstanding.insert(position, kept);
                    if pass.outstanding.len() > OUTSTANDING_MAX {
                        pass.outstanding.pop_first();
                    }
                }
                Ok(None) => {
                    (pass.from, pass.finished_at, self.next) =
                        (after(position), Some((horizon, position)), horizon.sequence + 1);
                    pass.reader.take().into_iter().for_each(|reader| log.stop_reading_view(reader));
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

    /// Goes on in the log from where it was in the view, which records a gap if that is behind the fence.
    fn leave_deleted_view(&mut self, log: &mut ManagedLog) -> bool {
        let Some(place) = log.cursor(self.cursor).and_then(|cursor| cursor.place_in_view) else { return true };
        let unsent = self.view_pass.as_ref().map_or(place, |pass| pass.from);
        let has_moved = log.seek(self.cursor, Target::At(unsent)).is_ok();
        if has_moved {
            (self.view_pass, self.next) = (None, 0);
        }
        has_moved
    }

    fn note_view_progress(&mut self, log: &mut ManagedLog) {
        let Some(pass) = &self.view_pass else { return };
        match (pass.outstanding.keys().next(), pass.finished_at) {
            (None, Some((horizon, _))) => {
                self.view_pass = None;
                log.pass_compacted(self.cursor, horizon);
                log.set_place_in_view(self.cursor, None);
            }
            (oldest, _) => log.set_place_in_view(self.cursor, Some(oldest.copied().unwrap_or(pass.from))),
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
        let Some(pass) = &mut self.view_pass else {
            // A consumer that does not read the view has gone beyond any place in it.
            if log.sequence_of(position).is_some() && !self.consumers.iter().any(|consumer| consumer.reads_compacted) {
                log.set_place_in_view(self.cursor, None);
            }
            return false;
        };
        if is_cumulative {
            pass.outstanding = pass.outstanding.split_off(&position);
        }
        let is_whole = pass.outstanding.get_mut(&position).is_some_and(|kept| {
            kept.iter_mut().enumerate().for_each(|(index, word)| *word &= ack_set.get(index).unwrap_or(&0));
            let unacked = if kept.is_empty() { ack_set } else { kept };
            unacked.iter().all(|word| *word == 0)
        });
        if is_whole {
            pass.outstanding.remove(&position);
        }
        let is_of_view = pass.finished_at.is_none_or(|(_, horizon)| position <= horizon);
        self.note_view_progress(log);
        is_of_view
    }
}
