//! Finds the place in a log that an id, a time or a count stands for.

use geminga_wire::clock::Millis;
use geminga_wire::deletion::Target;

use super::LogReader;
use crate::lifecycle::forced_cut;
use crate::log::core::{CursorId, LogCore};
use crate::{Amount, Blocked, Cursor, Stamp};

const WALKED_PLACES_MAX: u64 = 10_000;

fn time_of(core: &LogCore, target: Target) -> Option<Millis> {
    match target {
        Target::Time(time) => Some(time),
        Target::Age(age) => Some((core.now() + 1).saturating_sub(age)),
        Target::Earliest | Target::Latest | Target::At(_) => None,
    }
}

/// Whether a start at `target`, if that is a time, would take in the last deleted entry.
pub(crate) fn reaches_fence(core: &LogCore, target: Target) -> bool {
    let fence = core.fence();
    time_of(core, target).is_some_and(|time| time <= core.clock().appended_at(&fence).max(fence.published_ahead))
}

impl LogReader<'_> {
    /// The stamp of the entry before `target`, kept within the log. The latest is the first that is not readable yet. Times are those of appending.
    pub fn stamp_before(&mut self, target: Target) -> Result<Stamp, Blocked> {
        // Until it is known whether the fence has moved, no place can be promised.
        if self.core.proposed_fence().is_some() {
            return Err(Blocked::Wait);
        }
        let (fence, end, now) = (self.core.fence(), self.core.end(), self.core.clock());
        match (target, time_of(self.core, target)) {
            (_, Some(time)) => {
                self.reader.headers.last_where(self.core, (fence, end), |stamp| now.appended_at(stamp) < time)
            }
            (Target::At(position), _) => self.stamp(self.core.segments().count_before(position, end.sequence)),
            (Target::Latest, _) => Ok(self.core.readable_end()),
            _ => Ok(fence),
        }
    }

    /// The last entry that may have been appended by `time`.
    pub(crate) fn last_possibly_by(&mut self, time: Millis) -> Result<Stamp, Blocked> {
        let (span, now) = ((self.stamp_before(Target::Earliest)?, self.core.end()), self.core.clock());
        self.reader.headers.last_where(self.core, span, |stamp| now.appended_no_sooner_than(stamp) <= time)
    }

    /// Like [`LogReader::stamp_before`] for a place to read from, which also comes before all that was published since a time.
    pub fn start_before(&mut self, target: Target) -> Result<Stamp, Blocked> {
        let start = self.published_before(target)?;
        // Nobody knows the times of lost entries, so a start by time takes in all of a loss, and the gap names it whole.
        let record = self.core.segments().holding(start.sequence + 1).filter(|_| time_of(self.core, target).is_some());
        let loss = record.and_then(|record| record.loss_at(start.sequence + 1));
        Ok(loss.map_or(start, |loss| loss.before.later(self.core.fence())))
    }

    fn published_before(&mut self, target: Target) -> Result<Stamp, Blocked> {
        let (appended, fence) = (self.stamp_before(target)?, self.core.fence());
        let Some(time) = time_of(self.core, target).filter(|_| appended.sequence > fence.sequence) else {
            return Ok(appended);
        };
        // Publish times start over once the latest is deleted, so they rise only if they begin below `time`.
        if fence.published_ahead >= time && self.header(fence.sequence + 1)?.stamp.published_ahead >= time {
            return Ok(fence);
        } else if appended.published_ahead < time {
            return Ok(appended);
        }
        // The search may look at stamps beyond either end, where publish times do not rise.
        let is_before = |stamp: &Stamp| {
            stamp.sequence <= fence.sequence || (stamp.sequence <= appended.sequence && stamp.published_ahead < time)
        };
        self.reader.headers.last_where(self.core, (fence, appended), is_before)
    }

    /// `end` says which chunked messages are still waited for.
    pub(crate) fn cut_before(&mut self, target: Target, end: Stamp) -> Result<Stamp, Blocked> {
        let (stamp, fence) = (self.stamp_before(target)?, self.core.fence());
        // An order to delete everything takes what is undecided too.
        let mut stamp = if target == Target::Latest { self.core.end() } else { stamp };
        if stamp.unfinished_from > 0 && stamp.sequence < end.sequence {
            let first_chunk = self.header(stamp.sequence + 1)?.first_chunk;
            if (fence.sequence + 1..=stamp.sequence).contains(&first_chunk) {
                stamp = self.stamp(first_chunk - 1)?;
            }
        }
        let headers = &mut self.reader.headers;
        forced_cut(headers.index(), fence, end, stamp).map_err(|missing| headers.load(self.core, missing))
    }

    /// The stamp of the cursor's `count`th unacknowledged entry, or the end. A message's chunks count as one.
    pub fn stamp_of_nth_unacked(&mut self, id: CursorId, count: u64) -> Result<Stamp, Blocked> {
        let mut entries = count;
        loop {
            let stamp = self.stamp(self.cursors.get(id).map_or(0, |cursor| cursor.nth_unacked(entries)))?;
            let messages =
                self.cursors.get(id).map_or(count, |cursor| cursor.unacked_between(&cursor.mark(), &stamp).messages);
            if messages >= count || stamp.sequence >= self.core.end().sequence {
                return Ok(stamp);
            }
            entries = entries.saturating_add(count - messages);
        }
    }

    /// The sequence number of the `place`th entry of a backlog. Without a cursor, that is all that is readable.
    pub fn nth_in_backlog(&mut self, id: Option<CursorId>, place: u64) -> Result<u64, Blocked> {
        let cursor = id.and_then(|id| self.cursors.get(id)).cloned().unwrap_or_else(|| cursor_at_fence(self.core));
        if self.must_walk_to(place) {
            let end = self.core.readable_end().sequence;
            let first = cursor.next_unacked(self.core.fence().sequence + 1);
            let unacked = std::iter::successors(Some(first), |sequence| Some(cursor.next_unacked(sequence + 1)));
            return Ok(self.nth_visible(unacked.take_while(|sequence| *sequence <= end), place)?.unwrap_or(end + 1));
        }
        let mut entries = place;
        loop {
            let sequence = cursor.nth_unacked(entries);
            if self.core.end().markers == 0 || sequence > self.core.readable_end().sequence {
                return Ok(sequence);
            }
            match place.saturating_sub(cursor.backlog_between(&cursor.mark(), &self.stamp(sequence)?).entries) {
                0 => return Ok(sequence),
                missing => entries += missing,
            }
        }
    }

    /// The same among all that is readable, from the oldest or the newest. It stops at the other end.
    pub fn nth_readable(&mut self, place: u64, is_from_newest: bool) -> Result<u64, Blocked> {
        let (all, count) =
            (self.core.fence().sequence + 1..=self.core.readable_end().sequence, self.readable_amount().entries);
        let place = place.clamp(1, count.max(1));
        if !self.must_walk_to(place) {
            return self.nth_in_backlog(None, if is_from_newest { count + 1 - place } else { place });
        }
        let found = match is_from_newest {
            true => {
                self.nth_visible(all.clone().rev(), place)?.map_or_else(|| self.nth_visible(all, 1), |it| Ok(Some(it)))
            }
            false => {
                self.nth_visible(all.clone(), place)?.map_or_else(|| self.nth_visible(all.rev(), 1), |it| Ok(Some(it)))
            }
        };
        Ok(found?.unwrap_or(0))
    }

    /// No stamp counts erased entries. Further on, they count as places.
    fn must_walk_to(&self, place: u64) -> bool {
        self.core.erasures().is_some() && place <= WALKED_PLACES_MAX
    }

    fn nth_visible(&mut self, sequences: impl Iterator<Item = u64>, mut place: u64) -> Result<Option<u64>, Blocked> {
        for sequence in sequences {
            place -= u64::from(self.is_visible(sequence)?);
            if place == 0 {
                return Ok(Some(sequence));
            }
        }
        Ok(None)
    }

    /// The index of the last message that a readable entry has left, or `None` if all are erased.
    pub fn last_index(&mut self, sequence: u64) -> Result<Option<u32>, Blocked> {
        let header = self.header(sequence)?;
        self.reader.erased.last_index(self.core, &header)
    }

    /// Whether the entry is readable, and neither aborted, erased nor a marker.
    pub fn is_visible(&mut self, sequence: u64) -> Result<bool, Blocked> {
        let is_hidden =
            sequence > self.core.readable_end().sequence || self.core.visibility().aborted_at(sequence).is_some();
        Ok(!is_hidden
            && (self.core.end().markers == 0 || !self.header(sequence)?.is_marker())
            && (self.core.erasures().is_none() || self.last_index(sequence)?.is_some()))
    }

    /// What a new reader would get from the log.
    pub fn readable_amount(&self) -> Amount {
        cursor_at_fence(self.core).backlog_between(&self.core.fence(), &self.core.readable_end())
    }

    /// The sequence number of the last entry that a consumer can get, or the fence's.
    pub fn last_message(&mut self) -> Result<u64, Blocked> {
        let (fence, mut last) = (self.core.fence(), self.core.readable_end().sequence);
        while last > fence.sequence {
            if let Some(span) = self.core.visibility().aborted_at(last) {
                last = span.before.sequence;
                continue;
            }
            let header = self.header(last)?;
            let end = header.stamp;
            if !header.is_early_chunk() && !header.is_marker() {
                if self.reader.erased.last_index(self.core, &header)?.is_some() {
                    return Ok(last);
                }
                last = self.reader.erased.start_of_run(last) - 1;
                continue;
            } else if fence.messages == end.messages {
                break;
            }
            let before = self.reader.headers.last_where(self.core, (fence, end), |it| it.messages < end.messages)?;
            last = (before.sequence + 1).min(last - 1);
        }
        Ok(fence.sequence)
    }
}

fn cursor_at_fence(core: &LogCore) -> Cursor {
    let mut cursor = Cursor::at(core.fence());
    cursor.pass_aborted(core.visibility().aborted_after(core.fence().sequence));
    cursor
}
