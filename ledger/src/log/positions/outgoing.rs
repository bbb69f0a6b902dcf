//! Works out what other clusters are to be told of a subscription, where that takes entries' headers.

use std::collections::BTreeMap;

use geminga_wire::Position;
use geminga_wire::pulsar::acks::{AckSet, Origin};

use super::Parts;
use crate::cursor::Introduction;
use crate::log::core::CursorId;
use crate::log::cursors::add_entry;
use crate::{Blocked, Cursor};

/// Turns cumulative acknowledgements, and those from before the subscription was replicated, into owed ones.
pub(super) fn translate(parts: &mut Parts<'_>, id: CursorId) -> Result<(), Blocked> {
    loop {
        let Some(sharing) = parts.cursors.get(id).and_then(Cursor::sharing) else { return Ok(()) };
        let after_held = sharing.held.map_or(u64::MAX - 1, |held| held.sequence + 1)..u64::MAX;
        // Those that hold the fence go first.
        let urgent = sharing.untranslated.overlapping(&after_held).next();
        let urgent = urgent.map(|range| range.start.max(after_held.start)..range.end);
        if urgent.is_none() && sharing.held.is_some() {
            parts.cursors.change(parts.core, id, |cursor| cursor.sharing_mut().held = None);
            continue;
        }
        let is_urgent = urgent.is_some();
        let Some(range) = urgent.or_else(|| sharing.untranslated.first().cloned()) else { return Ok(()) };
        let (mut acks, mut next) = (AckSet::default(), range.start.max(parts.core.fence().sequence + 1).min(range.end));
        let outcome = translate_range(parts, &mut next, range.end, &mut acks);
        // Nothing waits for a bookie or the store that is away, least of all a deletion.
        let end = if is_urgent && matches!(outcome, Err(Blocked::Failed(_))) { range.end } else { next };
        if end > range.start {
            let now = parts.core.now();
            parts.cursors.change(parts.core, id, |cursor| {
                cursor.sharing_mut().untranslated.remove(range.start..end);
                cursor.sharing_mut().owe(now, |owed| owed.add(&acks));
            });
        }
        if end < range.end {
            return outcome;
        }
    }
}

/// Moves `next` on as it goes.
fn translate_range(parts: &mut Parts<'_>, next: &mut u64, end: u64, acks: &mut AckSet) -> Result<(), Blocked> {
    let has_replicas = parts.sources().is_some();
    while *next < end {
        let (Some(first), Some(record)) = (parts.core.position_of(*next), parts.core.segments().holding(*next)) else {
            // A restore has taken the log's end.
            *next = end;
            break;
        };
        if has_replicas {
            let header = parts.header(*next)?;
            add_entry(acks, parts.core, &header, &[]);
            *next += 1;
        } else {
            let count = end.min(record.last.unwrap_or(parts.core.end()).sequence + 1) - *next;
            acks.add_range(Origin::HERE, first..Position { entry: first.entry + count, ..first });
            *next += count;
        }
    }
    Ok(())
}

/// A look at the whole cursor, for clusters that do not know the subscription yet.
#[derive(Default)]
pub(super) struct Survey {
    /// By origin: its first unacknowledged entry.
    firsts: BTreeMap<Origin, Position>,
    /// Where the searches for those and for partly acknowledged batches go on.
    next: u64,
    next_partial: u64,
    partials: AckSet,
}

impl Survey {
    /// All that lies before each origin's first unacknowledged entry.
    fn start(&mut self, parts: &mut Parts<'_>, id: CursorId) -> Result<AckSet, Blocked> {
        // One that has passed nothing is owed what only the other cluster has, too.
        let has_passed_any = parts.cursors.get(id).is_some_and(|cursor| cursor.mark().sequence > 0);
        let sources = parts.sources().filter(|_| has_passed_any);
        let origins = Vec::from_iter(sources.into_iter().flat_map(|sources| sources.by_origin()));
        while let Some(sequence) = parts.cursors.get(id).map(|cursor| cursor.next_unacked(self.next)) {
            let may_come = |last: u64| sequence <= if last == 0 { parts.core.end().sequence } else { last };
            if !origins.iter().any(|(origin, seen)| !self.firsts.contains_key(origin) && may_come(seen.sequence)) {
                break;
            }
            if let Some(key) = parts.header(sequence)?.source.map(|source| source.key()) {
                self.firsts.entry(key.origin).or_insert(key.position);
            }
            self.next = sequence + 1;
        }
        let mut start = AckSet::default();
        for (origin, seen) in origins {
            let end = self.firsts.get(&origin).copied().unwrap_or(seen.last.position().next());
            start.add_range(origin, Position::default()..end);
        }
        let Some(cursor) = parts.cursors.get(id) else { return Ok(start) };
        if let Some(mark) = parts.core.position_of(cursor.mark().sequence) {
            start.add_range(Origin::HERE, Position::default()..mark.next());
        }
        // The subscription's own start may name entries that are still on their way here.
        cursor.sharing().into_iter().for_each(|sharing| start.add(&sharing.unproved));
        Ok(start)
    }

    fn find_partials(&mut self, parts: &mut Parts<'_>, id: CursorId) -> Result<(), Blocked> {
        while let Some(sequence) = parts.cursors.get(id).and_then(|cursor| cursor.next_partial(self.next_partial)) {
            let header = parts.header(sequence)?;
            let is_proved = |cursor: &&Cursor| parts.core.position_of(sequence) >= cursor.proved_from();
            if let Some(cursor) = parts.cursors.get(id).filter(is_proved) {
                add_entry(&mut self.partials, parts.core, &header, cursor.ack_set(sequence));
            }
            self.next_partial = sequence + 1;
        }
        Ok(())
    }
}

/// Says where the subscription begins in the clusters that need to know, and owes them what consumers have acknowledged.
pub(super) fn introduce(parts: &mut Parts<'_>, id: CursorId, survey: &mut Option<Survey>) -> Result<(), Blocked> {
    let sharing = parts.cursors.get(id).and_then(Cursor::sharing);
    if !sharing.is_some_and(|sharing| sharing.peers.values().any(|peer| peer.introduction == Introduction::Due)) {
        *survey = None;
        return Ok(());
    }
    let running = survey.get_or_insert_default();
    running.find_partials(parts, id)?;
    let start = running.start(parts, id)?;
    let mut acks = survey.take().unwrap_or_default().partials;

    let Some(proved_from) = parts.cursors.get(id).and_then(Cursor::proved_from) else { return Ok(()) };
    if let Some(fence) = parts.core.fence_mark().position().filter(|_| proved_from != Position::default()) {
        acks.add_range(Origin::HERE, proved_from..fence.next());
    }
    let (now, unproved) =
        (parts.core.now(), parts.core.segments().count_before(proved_from, parts.core.end().sequence));
    let first = unproved.max(parts.core.fence().sequence) + 1;
    parts.cursors.change(parts.core, id, |cursor| {
        let passed = std::iter::once(0..cursor.mark().sequence + 1).chain(cursor.acked_ranges());
        let proved = Vec::from_iter(passed.map(|range| range.start.max(first)..range.end).filter(|it| !it.is_empty()));
        let sharing = cursor.sharing_mut();
        sharing.untranslated.extend(proved);
        for peer in sharing.peers.values_mut().filter(|peer| peer.introduction == Introduction::Due) {
            peer.introduction = Introduction::Ready(start.clone());
        }
        sharing.owe(now, |owed| owed.add(&acks));
    });
    translate(parts, id)
}
