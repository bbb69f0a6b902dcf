//! Hands entries to cursors and operators, unless the clamp hides them (R3) or they have expired (R5).

use geminga_wire::clock::Millis;
use geminga_wire::deletion::Cause;

use super::{Headers, ReadLane, Reader};
use crate::log::core::{CursorId, Hidden, LogCore};
use crate::log::cursors::Cursors;
use crate::{Blocked, Entry, EntryHeader, Gap, LedgerError, Stamp};

/// How many unacknowledged entries are looked at for one that is due.
const LAG_ENTRIES_MAX: usize = 256;

#[expect(clippy::large_enum_variant, reason = "it is only returned, and a box would cost an allocation an entry")]
pub enum Fetched {
    /// With the time that the cursor's TTL leaves it.
    Entry(Entry, Option<Millis>),
    /// The cursor has been moved past it.
    Passed,
    /// Ask again once the log has made progress.
    Pending,
}

/// Finds places in a log, and gets its entries.
pub struct LogReader<'a> {
    pub(super) core: &'a mut LogCore,
    pub(super) cursors: &'a mut Cursors,
    pub(super) reader: &'a mut Reader,
}

impl<'a> LogReader<'a> {
    pub(crate) fn new(core: &'a mut LogCore, cursors: &'a mut Cursors, reader: &'a mut Reader) -> Self {
        Self { core, cursors, reader }
    }

    /// The entry numbered `sequence`, for a cursor that has not acknowledged it.
    pub fn fetch(&mut self, id: CursorId, lane: ReadLane, sequence: u64) -> Fetched {
        if let Some(span) = self.core.visibility().aborted_at(sequence) {
            self.cursors.change(self.core, id, |cursor| cursor.ack_between(span.before, span.through));
            return Fetched::Passed;
        }
        let Some(entry) = self.entry_for(id, lane, sequence) else { return Fetched::Pending };
        if entry.header.is_lost() {
            self.cursors.pass_loss(self.core, id, sequence);
            return Fetched::Passed;
        }
        let takes_chunks = |cursors: &Cursors| cursors.entry(id).is_some_and(|it| it.takes_chunks_singly());
        if entry.header.is_marker() {
            self.cursors.acknowledge(self.core, id, &entry.header, &[]);
            return Fetched::Passed;
        } else if entry.header.is_early_chunk() && !takes_chunks(self.cursors) {
            self.cursors.change(self.core, id, |cursor| cursor.ack(&entry.header, &[]));
            return Fetched::Passed;
        }
        if entry.remaining().is_some_and(|remaining| self.pass_erased(id, &entry.header, &remaining)) {
            return Fetched::Passed;
        }
        let time_left = self.time_left(id, &entry.header);
        if time_left == Some(0) && !self.core.gate().may_expire() {
            // The TTL may be one that was taken back.
            return Fetched::Pending;
        } else if time_left == Some(0) {
            self.expire(id, &entry.header);
            self.core.run_round_now();
            return Fetched::Passed;
        }
        // A message in chunks may yet be deleted while its earlier ones go out.
        if entry.header.first_chunk == 0 || takes_chunks(self.cursors) {
            self.cursors.note_delivered(self.core, id, entry.header.stamp);
        }
        Fetched::Entry(entry, time_left)
    }

    /// The cursor will fetch entries from `first` on again, in any order. Those that are not cached stay in memory for it.
    pub fn keep_from(&mut self, id: CursorId, first: Option<u64>) {
        match first.filter(|first| !self.reader.is_cached(*first)).zip(self.cursors.get(id)) {
            Some((first, cursor)) => {
                self.reader.read_ahead.keep_from(self.core, &self.reader.headers, id, cursor.mark(), first)
            }
            None => self.reader.read_ahead.leave(self.core, (id, ReadLane::Waiting)),
        }
    }

    /// Erased messages count as acknowledged. Returns whether that leaves nothing of the entry.
    fn pass_erased(&mut self, id: CursorId, header: &EntryHeader, remaining: &[i64]) -> bool {
        let sequence = header.stamp.sequence;
        let is_noted = |set: &[i64]| !set.is_empty() && set.iter().zip(remaining).all(|(word, left)| word & !left == 0);
        if self.cursors.get(id).is_some_and(|cursor| !is_noted(cursor.ack_set(sequence))) {
            self.cursors.change(self.core, id, |cursor| cursor.ack(header, remaining));
        }
        self.cursors.get(id).is_none_or(|cursor| cursor.is_acked(sequence))
    }

    /// Moves a cursor that has no consumer past the erased messages at which it stands.
    pub fn pass_erased_front(&mut self, id: CursorId) -> Result<(), Blocked> {
        while let Some(cursor) = self.cursors.get(id).filter(|_| self.core.erasures().is_some())
            && let Ok(readable) = self.core.clamp().check(cursor.next_unacked(self.core.fence().sequence + 1))
        {
            let entry = match self.reader.peek(self.core, readable) {
                Err(Blocked::Failed(_)) => break,
                entry => entry?,
            };
            if !entry.remaining().is_some_and(|remaining| self.pass_erased(id, &entry.header, &remaining)) {
                break;
            }
        }
        Ok(())
    }

    /// `None` while it is hidden or being read.
    pub(super) fn entry_for(&mut self, id: CursorId, lane: ReadLane, sequence: u64) -> Option<Entry> {
        let readable = self.core.clamp().check(sequence).ok().filter(|_| !self.cursors.awaits_gap_write(id))?;
        self.reader.entry_for(self.core, (id, lane), self.cursors.get(id)?.mark(), readable)
    }

    fn expire(&mut self, id: CursorId, header: &EntryHeader) {
        // An earlier entry that is delayed may have time left.
        match self.core.position_of(header.stamp.sequence).zip(self.cursors.get(id)) {
            Some((last, cursor)) if cursor.mark().delayed < header.stamp.delayed => {
                let messages = Some(cursor.unacked_between(&header.before(), &header.stamp).messages);
                self.cursors.record_gap(self.core, id, Gap { cause: Cause::Ttl, first: Some(last), last, messages });
                self.cursors.change(self.core, id, |cursor| cursor.ack(header, &[]));
            }
            _ => self.cursors.move_past(self.core, id, header.stamp, Cause::Ttl),
        }
    }

    fn time_left(&self, id: CursorId, header: &EntryHeader) -> Option<Millis> {
        let ttl = self.core.rules().filter(|rules| !rules.is_paused())?.ttl()?;
        let cursor = self.cursors.entry(id).filter(|entry| entry.is_subscription())?.cursor();
        let now = Some(self.core.clock()).filter(|now| !now.is_doubtful)?;
        let (appended, sequence) = (now.appended_at(&header.stamp), header.stamp.sequence);
        let release = self.core.visibility().releases().iter().rfind(|it| it.before.sequence < sequence);
        let released =
            release.filter(|it| sequence <= it.through).map(|it| now.counted_from(it.time).min(appended + it.wait));
        let start = appended.max(released.unwrap_or(0)).max(now.counted_from(header.due.max(cursor.last_seek())));
        Some(start.saturating_add(ttl).saturating_sub(now.time))
    }

    /// One entry, for an operator to look at. Ask again once the log has made progress, if told to wait.
    pub fn read_entry(&mut self, sequence: u64) -> Result<Entry, Blocked> {
        let unreadable = |reason| Blocked::Failed(LedgerError::NoEntry { sequence, reason });
        let readable = self.core.clamp().check(sequence).map_err(|hidden| match hidden {
            Hidden::Undecided => Blocked::Wait,
            Hidden::Deleted | Hidden::NotYet | Hidden::Aborted => unreadable("it is not in the topic"),
        })?;
        let entry = self.reader.peek(self.core, readable)?;
        match entry.header {
            header if header.is_lost() => Err(unreadable("it is lost")),
            header if header.is_marker() => Err(unreadable("it is no message")),
            _ if entry.is_erased() => Err(unreadable("it is erased")),
            _ => Ok(entry),
        }
    }

    /// The header of a readable entry.
    pub fn header(&mut self, sequence: u64) -> Result<EntryHeader, Blocked> {
        self.reader.headers.get(self.core, sequence)
    }

    pub(crate) fn stamp(&mut self, sequence: u64) -> Result<Stamp, Blocked> {
        self.reader.headers.stamp(self.core, sequence)
    }

    /// The age of the entry after `mark`, if there is one.
    pub fn age_after(&mut self, mark: Stamp) -> Result<Option<Millis>, Blocked> {
        self.reader.headers.age_after(self.core, mark)
    }

    /// For how long the cursor's oldest unacknowledged message has been due. With `delays`, that runs from its due time.
    pub fn lag(&mut self, id: CursorId, delays: bool) -> Result<Millis, Blocked> {
        let (end, now, mut sequence, mut lag) = (self.core.readable_end().sequence, self.core.clock(), 0, 0);
        for _ in 0..LAG_ENTRIES_MAX {
            let Some(cursor) = self.cursors.get(id) else { break };
            sequence = cursor.next_unacked(sequence.max(self.core.fence().sequence) + 1);
            if sequence > end {
                break;
            }
            // Nothing waits for the offload store.
            let estimate = Headers::cold_estimate(self.core, sequence);
            let header = match self.header(sequence) {
                Ok(header) if header.messages == 0 || self.core.visibility().aborted_at(sequence).is_some() => continue,
                Ok(header) => header,
                Err(blocked) => EntryHeader::at(estimate.ok_or(blocked)?),
            };
            let due = if delays { header.due } else { 0 };
            lag = lag.max(now.time.saturating_sub(now.appended_at(&header.stamp).max(due)));
            // All later ones have been due for less long.
            if due == 0 {
                break;
            }
        }
        Ok(lag)
    }

    /// The age of the oldest unacknowledged entry.
    pub fn backlog_age(&mut self) -> Result<Option<Millis>, Blocked> {
        self.age_after(self.cursors.slowest(true).map_or(self.core.end(), |(_, mark)| mark))
    }
}
