//! A topic's cursors in its compacted view: where they are, what they get, and what they acknowledge.

use std::ops::Range;

use geminga_wire::Position;
use geminga_wire::clock::Millis;
use geminga_wire::deletion::{Cause, Target};

use super::view::EARLIEST;
use super::{View, ViewReader};
use crate::log::core::{CursorId, LogCore};
use crate::log::cursors::Cursors;
use crate::log::read::reaches_fence;
use crate::records::Mark;
use crate::{Blocked, Entry, Gap, Stamp};

const LAG_RANGES_MAX: usize = 256;

pub struct ViewAccess<'a> {
    core: &'a mut LogCore,
    cursors: &'a mut Cursors,
    view: Option<&'a mut View>,
}

impl<'a> ViewAccess<'a> {
    pub(crate) fn new(core: &'a mut LogCore, cursors: &'a mut Cursors, view: Option<&'a mut View>) -> Self {
        Self { core, cursors, view }
    }

    /// The age of the oldest entry that only the view has, and that the cursor has not acknowledged.
    pub fn lag(&mut self, id: CursorId) -> Result<Option<Millis>, Blocked> {
        let progress = self.cursors.get(id).map(|cursor| cursor.view());
        let stretch = progress.and_then(|it| Some(it.place()?..self.core.fence_mark().position()?.next()));
        let (Some(progress), Some(stretch), Some(view)) = (progress, stretch, &mut self.view) else { return Ok(None) };
        let unacked = if stretch.is_empty() { Vec::new() } else { progress.unacked_within(&stretch) };
        for range in unacked.into_iter().rev().take(LAG_RANGES_MAX) {
            let sequence = view.first_from(range.start)?;
            if sequence > view.log().committed().sequence {
                break;
            }
            let (header, now) = (view.log_mut().reader().header(sequence)?, self.core.clock());
            if header.origin.is_some_and(|origin| range.contains(&origin.into())) {
                return Ok(Some(now.time.saturating_sub(now.appended_at(&header.stamp))));
            }
        }
        Ok(None)
    }

    /// The position and batch index of the view's last message.
    pub fn last_message(&mut self) -> Result<Option<(Position, i32)>, Blocked> {
        self.view.as_mut().map_or(Ok(None), |view| view.last_message())
    }

    /// A reader that names a message to start from may have earlier values, and so has to hear of deleted keys.
    pub fn note_returning(&mut self, id: CursorId) {
        self.cursors.change(self.core, id, |cursor| cursor.view_mut().set_served_through(Some(Mark::default())));
    }

    /// A reader is back that has values as of `served`. It is a gap if neither log nor view can tell it what was deleted.
    pub fn resume(&mut self, id: CursorId, served: Position) {
        let tombstone = self.view.as_ref().and_then(|view| view.record().last_tombstone).map(Position::from);
        let last = self.core.fence_mark().position().min(tombstone).filter(|last| *last > served);
        if let Some((last, deletion)) = last.zip(self.core.history().deletions.last()) {
            let first = Some(Position { entry: served.entry.saturating_add(1), ..served });
            let gap = Gap { cause: Cause::from_name(&deletion.cause), first, last, messages: None };
            self.cursors.record_gap(self.core, id, gap);
        }
    }

    /// A consumer of the view has been sent an entry: of a view with this horizon, or of the log.
    pub fn note_served(&mut self, id: CursorId, horizon: Option<(Stamp, Position)>) {
        self.cursors.note_served(self.core, id, horizon.map(|(stamp, at)| Mark { stamp, place: at.into() }));
    }

    /// A consumer has acknowledged all that the view has in `range`.
    pub fn acknowledge(&mut self, id: CursorId, range: Range<Position>) {
        self.owe(id, &range);
        self.leave_out(id, range);
    }

    /// No later pass sends these.
    pub fn leave_out(&mut self, id: CursorId, range: Range<Position>) {
        self.cursors.change(self.core, id, |cursor| cursor.view_mut().ack(range));
    }

    /// A consumer has acknowledged all that the view has from the cursor's place up to `place`.
    pub fn advance(&mut self, id: CursorId, place: Position) {
        if let Some(earlier) = self.cursors.get(id).and_then(|cursor| cursor.view().place()) {
            self.owe(id, &(earlier..place));
        }
        self.set_place(id, Some(place));
    }

    /// Other clusters are told at once, since a pass may last long. What it leaves out, a policy may have skipped.
    fn owe(&mut self, id: CursorId, range: &Range<Position>) {
        let Some(cursor) = self.cursors.get(id).filter(|cursor| cursor.has_peers()) else { return };
        for range in cursor.view().unacked_within(range) {
            let sequence = |at| self.core.segments().count_before(at, self.core.readable_end().sequence) + 1;
            let sequences = sequence(range.start).max(self.core.fence().sequence + 1)..sequence(range.end);
            if !sequences.is_empty() {
                self.cursors.change(self.core, id, |cursor| cursor.sharing_mut().untranslated.insert(sequences));
            }
        }
    }

    pub fn acknowledge_part(&mut self, id: CursorId, position: Position, unacked: Vec<i64>) {
        self.cursors.change(self.core, id, |cursor| cursor.view_mut().ack_in_part(position, unacked));
    }

    /// Where in the view a start at `target` lies, if that is behind the fence.
    pub fn start(&mut self, target: Target) -> Result<Option<Position>, Blocked> {
        let fence = self.core.fence_mark().position();
        let Some(view) = self.view.as_mut().map(|view| view.log_mut()) else { return Ok(None) };
        Ok(match target {
            Target::At(position) => fence.filter(|fence| position <= *fence).map(|_| position),
            Target::Earliest => Some(EARLIEST),
            _ if !reaches_fence(self.core, target) => None,
            _ => match view.reader().start_before(target)?.sequence {
                before if before <= view.fence().sequence => Some(EARLIEST),
                before => {
                    let passed = view.reader().header(before)?.origin.map(Position::from).min(fence);
                    Some(passed.map_or(EARLIEST, |passed| Position { entry: passed.entry + 1, ..passed }))
                }
            },
        })
    }

    /// Notes how far a cursor has come in the view. With `None`, it goes on from its mark.
    pub fn set_place(&mut self, id: CursorId, place: Option<Position>) {
        if self.cursors.get(id).is_some_and(|cursor| cursor.view().place() != place) {
            self.cursors.change(self.core, id, |cursor| cursor.view_mut().move_to(place));
        }
    }

    /// Takes a cursor past entries that the view stands in for. That is no gap.
    pub fn pass_compacted(&mut self, id: CursorId, through: Stamp) {
        self.cursors.acknowledge_through(self.core, id, through);
    }

    /// The view's first entry at or after `from`, with its position in the topic. `None` at its end.
    ///
    /// A message's chunks come together, where its last is.
    pub fn fetch(
        &mut self,
        id: CursorId,
        reader: &mut Option<ViewReader>,
        from: Position,
    ) -> Result<Option<(Position, Entry)>, Blocked> {
        let Some((view, cursor)) = self.view.as_mut().zip(self.cursors.get(id)) else { return Ok(None) };
        let (_, through) = view.horizon_for(self.core, cursor, from);
        let found = view.next(reader, from, through)?;
        let before =
            |(next, _): &(Position, Entry)| Position { entry: next.entry.saturating_sub(1), ..*next }.max(from);
        let last = found.as_ref().map(before).unwrap_or(through);
        // A gap in the view is a gap of the cursor that it is read for.
        for gap in reader.as_ref().map(|reader| view.take_gaps(reader)).unwrap_or_default() {
            let cause =
                Some(gap.cause).filter(|it| *it != Cause::Lost).unwrap_or_else(|| cause_of_remains(self.core, view));
            self.cursors.record_gap(self.core, id, Gap { cause, first: Some(from), last, ..gap });
        }
        Ok(found)
    }

    pub fn stop_reading(&mut self, reader: ViewReader) {
        if let Some(view) = &mut self.view {
            view.stop_reading(reader);
        }
    }
}

/// Why the view has only part of a message. Unless entries were lost, force had cut it before the view was built.
fn cause_of_remains(core: &LogCore, view: &View) -> Cause {
    let has_losses = |core: &LogCore| core.segments().records().any(|record| !record.losses.is_empty());
    let mut causes = core.history().deletions.iter().rev().map(|deletion| Cause::from_name(&deletion.cause));
    let forced = causes.find(|it| matches!(it, Cause::Trim | Cause::HardRetentionTime | Cause::HardRetentionSize));
    forced.filter(|_| !has_losses(core) && !has_losses(&view.log().core)).unwrap_or(Cause::Lost)
}
