//! The segments that a subscription has passed unread, since all that it has left of them is delayed.

use geminga_ledger::{Cursor, CursorId, Entry, Fetched, ManagedLog, ReadLane, Stamp};
use geminga_wire::clock::Millis;

/// Reading begins this long before the first entry is due, and earlier by the time that a slow store needs for all.
const LEAD: Millis = 2000;
const ENTRY_MICROS: u64 = 20;
const BYTES_PER_MICROSECOND: u64 = 10;

struct Unread {
    /// None of its entries is due earlier.
    due: Millis,
    /// It goes on after the first, and ends with the second.
    ends: (Stamp, Stamp),
}

#[derive(Default)]
pub(super) struct Deferred {
    /// The earliest last.
    segments: Vec<Unread>,
    /// For reading all that is left of those segments, acknowledged or not.
    micros: u64,
    /// No sealed segment up to this entry need be looked at again.
    checked_through: u64,
}

/// For reading the log up to there.
fn micros_through(stamp: &Stamp) -> u64 {
    stamp.sequence * ENTRY_MICROS + stamp.bytes / BYTES_PER_MICROSECOND
}

fn micros_between(from: &Stamp, to: &Stamp) -> u64 {
    micros_through(to).saturating_sub(micros_through(from))
}

impl Deferred {
    /// The first entry from `next` on that has to be read now, unless it is acknowledged.
    pub(super) fn pass(&mut self, log: &ManagedLog, id: CursorId, mut next: u64) -> u64 {
        while let Some(first) = log.cursor(id).map(|cursor| cursor.next_unacked(next))
            && first > self.checked_through
            && let Some((before, last, due)) = log.sealed_delays(id, first)
        {
            self.checked_through = last.sequence;
            // Of a segment that it has begun to read, some entries are known already.
            let Some(due) = due.filter(|due| *due > log.now() && next <= before.sequence + 1) else { break };
            self.segments
                .insert(self.segments.partition_point(|it| it.due > due), Unread { due, ends: (before, last) });
            (self.micros, next) = (self.micros + micros_between(&before, &last), last.sequence + 1);
        }
        next
    }

    pub(super) fn earliest_due(&self) -> Option<Millis> {
        self.segments.last().map(|it| it.due)
    }

    pub(super) fn reading_begins_at(&self) -> Option<Millis> {
        self.earliest_due().map(|due| due.saturating_sub(LEAD + self.micros / 1000))
    }

    pub(super) fn count(&self, cursor: &Cursor) -> u64 {
        self.segments.iter().map(|Unread { ends: (read, last), .. }| cursor.unacked_between(read, last).entries).sum()
    }

    /// The next unacknowledged entry of the segment that is due first. `None` while it has to wait.
    pub(super) fn read(&mut self, log: &mut ManagedLog, id: CursorId, now: Millis) -> Option<Entry> {
        while self.reading_begins_at()? <= now {
            let Unread { ends: (read, last), .. } = self.segments.last_mut()?;
            let sequence = log.cursor(id)?.next_unacked(read.sequence + 1);
            if sequence > last.sequence {
                self.micros = self.micros.saturating_sub(micros_between(read, last));
                self.segments.pop();
                continue;
            }
            match log.reader().fetch(id, ReadLane::Delayed, sequence) {
                Fetched::Pending => break,
                Fetched::Passed => {}
                Fetched::Entry(entry, _) => {
                    self.micros = self.micros.saturating_sub(micros_between(read, &entry.header.stamp));
                    *read = entry.header.stamp;
                    return Some(entry);
                }
            }
        }
        None
    }
}
