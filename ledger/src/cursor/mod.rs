//! What a subscription has acknowledged, and what it was moved past.

mod producers;
mod record;
mod sharing;
mod sources;
mod view;

use crate::model::amount::markers_between;
use crate::model::outcome::Span;
use std::collections::BTreeMap;
use std::collections::btree_map::OccupiedEntry;
use std::ops::Range;

use geminga_wire::Position;
use geminga_wire::clock::Millis;
use geminga_wire::deletion::Cause;
pub(crate) use record::{CursorRecord, Encoded};

pub(crate) use self::producers::Producers;
pub(crate) use self::sharing::Introduction;
pub use self::sharing::{Peer, Sharing};
pub(crate) use self::sources::{IMPORT, Seen, Sources};
use self::view::ViewProgress;
use crate::{Amount, EntryHeader, Stamp};

const LONG_SPAN_BYTES: u64 = 64 << 10;
const LONG_SPAN_SEARCH: usize = 4096;

/// Messages that a cursor was moved past without having acknowledged them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    pub cause: Cause,
    /// Unknown for a start by time.
    pub first: Option<Position>,
    pub last: Position,
    /// Unknown where the entries' records are gone.
    pub messages: Option<u64>,
}

impl Gap {
    pub(crate) fn merge(&mut self, other: &Self) {
        self.first = self.first.min(other.first);
        self.last = self.last.max(other.last);
        self.messages = self.messages.zip(other.messages).map(|(a, b)| a + b);
    }
}

/// A batch of which only some messages are acknowledged.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Partial {
    /// Pulsar's `ack_set`: a 1 for each unacknowledged message.
    unacked: Vec<i64>,
    acked_messages: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// Everything up to here is acknowledged, and the next entry is not.
    mark: Stamp,
    /// By first sequence number. No two touch.
    spans: BTreeMap<u64, Span>,
    partials: BTreeMap<u64, Partial>,
    /// A replay gets a whole TTL from here. A replicator sends what was appended from here on.
    last_seek: Millis,
    /// `None` while it has a consumer.
    idle_since: Option<Millis>,
    /// Not yet told to a consumer.
    gaps: Vec<Gap>,
    view: ViewProgress,
    /// How often consumers have asked to have each entry again.
    redeliveries: BTreeMap<u64, u32>,
    /// What its application says about it.
    properties: BTreeMap<String, String>,
    /// Only the cursor for deduplication has any of these two.
    producers: Producers,
    sources: Sources,
    /// It stands for what another cluster has. That follows from its name, and is not stored.
    is_replicator: bool,
    expired_messages: u64,
    evicted_messages: u64,
    skipped_messages: u64,
    /// What it has passed from here on, a consumer has acknowledged. `None` if format 1 stored it.
    proved_from: Option<Position>,
    has_had_consumer: bool,
    sharing: Option<Box<Sharing>>,
    /// The entries whose spans, partials or redeliveries have changed since it was last encoded, while that is followed.
    touched: Option<Vec<u64>>,
}

impl Cursor {
    pub(crate) fn last_seek(&self) -> Millis {
        self.last_seek
    }

    pub(crate) fn idle_since(&self) -> Option<Millis> {
        self.idle_since
    }

    pub(crate) fn gaps(&self) -> &[Gap] {
        &self.gaps
    }

    pub fn view(&self) -> &ViewProgress {
        &self.view
    }

    pub fn properties(&self) -> &BTreeMap<String, String> {
        &self.properties
    }

    /// `None` unless it is replicated, or has been sent another cluster's acknowledgements.
    pub fn sharing(&self) -> Option<&Sharing> {
        self.sharing.as_deref()
    }

    pub fn is_replicated(&self) -> bool {
        self.sharing().is_some_and(Sharing::is_replicated)
    }

    /// Whether there is another cluster that is to hear of its acknowledgements.
    pub(crate) fn has_peers(&self) -> bool {
        self.sharing().is_some_and(|sharing| !sharing.peers.is_empty())
    }

    pub(crate) fn sharing_mut(&mut self) -> &mut Sharing {
        self.sharing.get_or_insert_default()
    }

    pub fn proved_from(&self) -> Option<Position> {
        self.proved_from
    }

    /// It has been placed after `last`, or before everything.
    pub(crate) fn set_unproved_through(&mut self, last: Option<Position>) {
        self.set_proved_from(last.map(Position::next).unwrap_or_default());
    }

    pub(crate) fn set_proved_from(&mut self, first: Position) {
        self.proved_from = Some(first);
    }

    /// It has passed the entry at `position`, which no consumer need have had.
    pub(crate) fn note_unproved(&mut self, position: Position) {
        self.proved_from = self.proved_from.max(Some(position.next()));
    }

    pub fn has_had_consumer(&self) -> bool {
        self.has_had_consumer
    }

    /// The fence may not pass this.
    pub(crate) fn floor(&self) -> Stamp {
        self.sharing().and_then(|sharing| sharing.held).map_or(self.mark, |held| held.earlier(self.mark))
    }

    pub(crate) fn producers(&self) -> &Producers {
        &self.producers
    }

    pub(crate) fn sources(&self) -> &Sources {
        &self.sources
    }

    pub(crate) fn is_replicator(&self) -> bool {
        self.is_replicator
    }

    pub fn expired_messages(&self) -> u64 {
        self.expired_messages
    }

    pub fn evicted_messages(&self) -> u64 {
        self.evicted_messages
    }

    pub fn skipped_messages(&self) -> u64 {
        self.skipped_messages
    }

    pub(crate) fn set_last_seek(&mut self, time: Millis) {
        self.last_seek = time;
    }

    pub(crate) fn set_idle_since(&mut self, time: Option<Millis>) {
        self.idle_since = time;
        self.has_had_consumer |= time.is_none();
    }

    pub(crate) fn set_properties(&mut self, properties: BTreeMap<String, String>) {
        self.properties = properties;
    }

    pub(crate) fn start_replicating(&mut self) {
        self.is_replicator = true;
    }

    pub(crate) fn view_mut(&mut self) -> &mut ViewProgress {
        &mut self.view
    }

    pub(crate) fn producers_mut(&mut self) -> &mut Producers {
        &mut self.producers
    }

    pub(crate) fn sources_mut(&mut self) -> &mut Sources {
        &mut self.sources
    }

    /// Merges it with one of the same cause, unless that is among the first `offered`, which a consumer has been sent.
    pub(crate) fn add_gap(&mut self, gap: Gap, offered: usize) {
        match self.gaps[offered..].iter_mut().find(|untold| untold.cause == gap.cause) {
            Some(untold) => untold.merge(&gap),
            None => self.gaps.push(gap),
        }
    }

    /// Merges it with the last, whatever its cause.
    pub(crate) fn extend_gap(&mut self, gap: Gap) {
        match self.gaps.last_mut() {
            Some(untold) => untold.merge(&gap),
            None => self.gaps.push(gap),
        }
    }

    pub(crate) fn take_gaps(&mut self) -> Vec<Gap> {
        std::mem::take(&mut self.gaps)
    }

    pub(crate) fn remove_oldest_gap(&mut self) {
        self.gaps.remove(0);
    }

    pub(crate) fn at(mark: Stamp) -> Self {
        Self { mark, ..Self::default() }
    }

    pub fn mark(&self) -> Stamp {
        self.mark
    }

    /// For a replicator, which seeks to the time at which its cluster was added.
    pub(crate) fn replicates_since(&self) -> Millis {
        self.last_seek
    }

    /// For an entry of the compacted view, with its `sequence` if the log has it too. `None` if it is acknowledged in
    /// either.
    pub(crate) fn ack_set_in_view(&self, position: Position, sequence: Option<u64>) -> Option<Vec<i64>> {
        // A policy may have moved the mark, which leaves the view alone.
        match (self.view.ack_set(position)?, sequence.filter(|it| *it > self.mark.sequence)) {
            (_, Some(sequence)) if self.is_acked(sequence) => None,
            ([], Some(sequence)) => Some(self.ack_set(sequence).into()),
            (in_view, _) => Some(in_view.into()),
        }
    }

    pub fn gap_count(&self) -> usize {
        self.gaps.len()
    }

    pub fn redeliveries(&self) -> &BTreeMap<u64, u32> {
        &self.redeliveries
    }

    pub(crate) fn count_redelivery(&mut self, sequence: u64) {
        if !self.is_acked(sequence) {
            self.redeliveries.entry(sequence).and_modify(|count| *count = count.saturating_add(1)).or_insert(1);
            self.touch(sequence);
        }
    }

    /// How many spans, partials and counts of redeliveries it has.
    pub(crate) fn items(&self) -> usize {
        self.spans.len() + self.partials.len() + self.redeliveries.len()
    }

    fn touch(&mut self, sequence: u64) {
        let items = self.items();
        self.touched.take_if(|touched| {
            touched.push(sequence);
            touched.len() > 2 * items
        });
    }

    fn span_at(&self, sequence: u64) -> Option<&Span> {
        // Dispatch asks about new entries, which need no search.
        self.spans.last_key_value().filter(|(_, last)| last.through.sequence >= sequence)?;
        self.spans.range(..=sequence).next_back().map(|(_, span)| span).filter(|span| span.through.sequence >= sequence)
    }

    /// The first unacknowledged sequence number that is `from` or later.
    pub fn next_unacked(&self, from: u64) -> u64 {
        let from = from.max(self.mark.sequence + 1);
        self.span_at(from).map_or(from, |span| span.through.sequence + 1)
    }

    /// The last unacknowledged sequence number that is `through` or earlier, if there is one.
    pub fn last_unacked(&self, through: u64) -> u64 {
        self.span_at(through).map_or(through, |span| span.before.sequence)
    }

    pub fn is_acked(&self, sequence: u64) -> bool {
        self.next_unacked(sequence) != sequence
    }

    /// The sequence numbers of what is acknowledged beyond the mark.
    pub fn acked_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.spans.iter().map(|(first, span)| *first..span.through.sequence + 1)
    }

    /// The last entry before the next acknowledged range that is cheaper to jump over than to read.
    pub(crate) fn next_long_span(&self, sequence: u64) -> Option<u64> {
        let is_long = |span: &Span| span.through.bytes.saturating_sub(span.before.bytes) >= LONG_SPAN_BYTES;
        self.spans.range(sequence..).take(LONG_SPAN_SEARCH).find(|(_, span)| is_long(span)).map(|(first, _)| first - 1)
    }

    /// The first batch from `sequence` on that is acknowledged in part.
    pub(crate) fn next_partial(&self, sequence: u64) -> Option<u64> {
        self.partials.range(sequence..).next().map(|(sequence, _)| *sequence)
    }

    /// The sequence number of the `count`th unacknowledged entry, were the log endless.
    pub fn nth_unacked(&self, count: u64) -> u64 {
        let mut sequence = self.mark.sequence.saturating_add(count);
        for (first, span) in &self.spans {
            if *first <= sequence {
                sequence = sequence.saturating_add(span.through.sequence - span.before.sequence);
            }
        }
        sequence
    }

    /// Empty unless the entry is a partly acknowledged batch.
    pub fn ack_set(&self, sequence: u64) -> &[i64] {
        self.partials.get(&sequence).map_or(&[], |partial| &partial.unacked)
    }

    /// What is unacknowledged after `from`, up to and including `to`.
    pub fn unacked_between(&self, from: &Stamp, to: &Stamp) -> Amount {
        let from = if from.sequence < self.mark.sequence { &self.mark } else { from };
        let (from, to) = (self.mark_after(*from), self.mark_after(*to));
        let mut amount = Amount::between(&from, &to);
        if amount.entries > 0 {
            let within = from.sequence + 1..=to.sequence;
            for acked in self.spans.range(within.clone()).map(|(_, span)| Amount::between(&span.before, &span.through))
            {
                amount = Amount {
                    entries: amount.entries - acked.entries,
                    messages: amount.messages.saturating_sub(acked.messages),
                    bytes: amount.bytes.saturating_sub(acked.bytes),
                };
            }
            // The totals of lost entries are only a lower bound.
            let in_batches = self.partials.range(within).map(|(_, partial)| u64::from(partial.acked_messages));
            amount.messages = amount.messages.saturating_sub(in_batches.sum());
        }
        amount
    }

    /// The same, without the markers of transactions, which are entries but nobody's backlog.
    pub fn backlog_between(&self, from: &Stamp, to: &Stamp) -> Amount {
        let mut amount = self.unacked_between(from, to);
        if to.markers != 0 && amount.entries > 0 {
            let (from, to) = (self.mark_after(*from), self.mark_after(*to));
            let spans = self.spans.range(from.sequence + 1..=to.sequence);
            let acked = spans.map(|(_, span)| markers_between(&span.before, &span.through)).sum();
            amount.entries = amount.entries.saturating_sub(markers_between(&from, &to).saturating_sub(acked));
        }
        amount
    }

    /// Whether every unacknowledged entry after `from`, up to and including `to`, is delayed.
    pub(crate) fn has_only_delayed(&self, from: &Stamp, to: &Stamp) -> bool {
        let prompt = |from: &Stamp, to: &Stamp| {
            (to.sequence - from.sequence).saturating_sub(to.delayed.saturating_sub(from.delayed))
        };
        let (from, to) = (self.mark_after(*from), self.mark_after(*to));
        from.sequence >= to.sequence || {
            let spans = self.spans.range(from.sequence + 1..=to.sequence);
            prompt(&from, &to) == spans.map(|(_, span)| prompt(&span.before, &span.through)).sum::<u64>()
        }
    }

    /// Where the mark would be once everything through `stamp` is acknowledged.
    pub(crate) fn mark_after(&self, stamp: Stamp) -> Stamp {
        if stamp.sequence <= self.mark.sequence {
            self.mark
        } else {
            self.span_at(stamp.sequence + 1).map_or(stamp, |span| span.through)
        }
    }

    pub(crate) fn ack_through(&mut self, stamp: Stamp) {
        self.mark = self.mark_after(stamp).raised_to(&self.mark);
        self.forget_through_mark();
    }

    fn forget_through_mark(&mut self) {
        let next = self.mark.sequence + 1;
        // Mostly it has passed one, and a split costs far more than that.
        self.spans.first_entry().filter(|first| *first.key() < next).map(OccupiedEntry::remove);
        if self.spans.first_key_value().is_some_and(|(first, _)| *first < next) {
            self.spans = self.spans.split_off(&next);
        }
        if self.partials.first_key_value().is_some_and(|(first, _)| *first < next) {
            self.partials = self.partials.split_off(&next);
        }
        if self.redeliveries.first_key_value().is_some_and(|(first, _)| *first < next) {
            self.redeliveries = self.redeliveries.split_off(&next);
        }
    }

    /// Acknowledges all after `before`, up to and including `through`.
    pub(crate) fn ack_between(&mut self, mut before: Stamp, mut through: Stamp) {
        if before.sequence <= self.mark.sequence {
            return self.ack_through(through);
        }
        before = self.span_at(before.sequence).map_or(Stamp { time: 0, ..before }, |span| span.before);
        through = self.mark_after(through);
        self.replace_with_span(Span { before, through });
        self.touch(through.sequence);
    }

    fn replace_with_span(&mut self, Span { before, through }: Span) {
        let within = before.sequence + 1..=through.sequence;
        while let Some((&first, _)) = self.spans.range(within.clone()).next() {
            self.spans.remove(&first);
        }
        while let Some((&first, _)) = self.partials.range(within.clone()).next() {
            self.partials.remove(&first);
        }
        self.spans.insert(before.sequence + 1, Span { before, through });
    }

    /// The last entry of which it has acknowledged anything. Of a partly acknowledged one, the totals are too low.
    pub(crate) fn furthest(&self) -> Stamp {
        let whole = self.spans.last_key_value().map_or(self.mark, |(_, span)| span.through);
        Stamp {
            sequence: self.partials.last_key_value().map_or(0, |(sequence, _)| *sequence).max(whole.sequence),
            ..whole
        }
    }

    /// Acknowledges the entry, or with a non-empty `ack_set` the messages that have a 0 in it.
    pub(crate) fn ack(&mut self, header: &EntryHeader, ack_set: &[i64]) {
        let sequence = header.stamp.sequence;
        if self.is_acked(sequence) {
            return;
        }
        self.touch(sequence);
        if !self.ack_messages(header, ack_set) {
            return;
        }
        self.partials.remove(&sequence);
        self.redeliveries.remove(&sequence);
        if sequence == self.mark.sequence + 1 {
            return self.ack_through(header.stamp);
        }
        let mut around = self.spans.range_mut(..=sequence + 1).rev().peekable();
        let next = around.next_if(|(first, _)| **first == sequence + 1).map(|(_, next)| next.through);
        let through = next.unwrap_or(header.stamp);
        match around.next().filter(|(_, span)| span.through.sequence + 1 == sequence) {
            Some((_, previous)) => previous.through = through,
            None => drop(self.spans.insert(sequence, Span { before: header.before(), through })),
        }
        if next.is_some() {
            self.spans.remove(&(sequence + 1));
        }
    }

    /// Whether that leaves the whole entry acknowledged.
    fn ack_messages(&mut self, header: &EntryHeader, ack_set: &[i64]) -> bool {
        if ack_set.is_empty() {
            return true;
        }
        let earlier = self.partials.get(&header.stamp.sequence).map(|partial| &partial.unacked);
        let words = (0..header.messages.div_ceil(64) as usize).zip(ack_set).map(|(index, word)| {
            let in_batch = (u64::MAX >> 64u32.saturating_sub(header.messages - index as u32 * 64)) as i64;
            word & in_batch & earlier.map_or(-1, |words| words.get(index).copied().unwrap_or(0))
        });
        let unacked: Vec<i64> = words.collect();
        let left: u32 = unacked.iter().map(|word| word.count_ones()).sum();
        self.partials.insert(header.stamp.sequence, Partial { unacked, acked_messages: header.messages - left });
        left == 0
    }

    /// Aborted entries count as acknowledged.
    pub(crate) fn pass_aborted<'a>(&mut self, spans: impl Iterator<Item = &'a Span>) {
        spans.for_each(|span| self.ack_between(span.before, span.through));
    }

    /// Makes the entry after `mark` the next to deliver, and forgets every acknowledgement beyond it.
    pub(crate) fn seek(&mut self, mark: Stamp, now: Millis) {
        self.mark = mark;
        self.spans = BTreeMap::new();
        self.partials = BTreeMap::new();
        self.last_seek = now;
        self.touched = None;
        self.view = Default::default();
        self.redeliveries = Default::default();
        if let Some(sharing) = &mut self.sharing {
            (sharing.received, sharing.unproved) = Default::default();
        }
    }

    pub(crate) fn count_gap(&mut self, gap: &Gap) {
        self.note_unproved(gap.last);
        *match gap.cause {
            Cause::Ttl => &mut self.expired_messages,
            Cause::SizeQuota | Cause::AgeQuota => &mut self.evicted_messages,
            _ => &mut self.skipped_messages,
        } += gap.messages.unwrap_or(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NewEntry;

    #[test]
    fn a_cursor_agrees_with_a_flag_for_every_message() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut headers: Vec<EntryHeader> = Vec::new();
            for time in 0..40 {
                let new = NewEntry {
                    body: vec![0; random.usize(1..50)].into(),
                    messages: random.u32(1..130),
                    is_batch: true,
                    ..NewEntry::default()
                };
                headers.push(EntryHeader::after(
                    &headers.last().map_or(Stamp::default(), |header| header.stamp),
                    &new,
                    time,
                ));
            }
            let mut acked: Vec<_> = headers.iter().map(|header| vec![false; header.messages as usize]).collect();
            let (mut cursor, mut stored, mut base) = (Cursor::default(), Vec::new(), Stamp::default());
            for _ in 0..80 {
                let at = random.usize(..40);
                match random.u8(..20) {
                    0 => {
                        cursor.ack_through(headers[at / 2].stamp);
                        acked[..=at / 2].iter_mut().for_each(|flags| flags.fill(true));
                    }
                    1 if at > 2 => {
                        cursor.ack_between(headers[at - 3].stamp, headers[at].stamp);
                        acked[at - 2..=at].iter_mut().for_each(|flags| flags.fill(true));
                    }
                    1..10 => {
                        cursor.ack(&headers[at], &[]);
                        acked[at].fill(true);
                    }
                    _ => {
                        let set = [random.i64(..) & random.i64(..), random.i64(..), -1];
                        cursor.ack(&headers[at], &set);
                        acked[at]
                            .iter_mut()
                            .enumerate()
                            .for_each(|(n, flag)| *flag |= set[n / 64] >> (n % 64) & 1 == 0);
                    }
                }
                let open: Vec<_> = (0..40).filter(|at| acked[*at].contains(&false)).collect();
                assert_eq!(cursor.mark.sequence, open.first().map_or(40, |at| *at as u64));
                assert!((0..40).all(|at| cursor.is_acked(at as u64 + 1) != open.contains(&at)));
                assert!(open.iter().zip(1..).all(|(at, count)| cursor.nth_unacked(count) == *at as u64 + 1));
                let within = || open.iter().filter(|open| (at / 3 + 1..=at).contains(*open));
                let expected = Amount {
                    entries: within().count() as u64,
                    messages: within().flat_map(|at| &acked[*at]).filter(|flag| !**flag).count() as u64,
                    bytes: within().map(|at| u64::from(headers[*at].bytes)).sum(),
                };
                assert_eq!(cursor.unacked_between(&headers[at / 3].stamp, &headers[at].stamp), expected, "seed {seed}");
                if random.u8(..4) == 0 {
                    cursor.count_redelivery(random.u64(1..=40));
                }
                let Encoded { mut record, rest } = cursor.encode();
                match cursor.take_changes().filter(|_| random.u8(..20) > 0) {
                    Some((changes, _)) => stored.extend(changes),
                    None => (stored, base) = (cursor.encode_items(), cursor.mark),
                }
                cursor.follow_changes();
                record.base = Some(base);
                let (read, _) = Cursor::from_record(record, &[&stored[..], &rest].concat()).unwrap();
                let mut expected = Cursor { touched: None, ..cursor.clone() };
                expected.redeliveries.retain(|sequence, _| !cursor.is_acked(*sequence));
                assert_eq!(read, expected, "seed {seed}");
            }
        }
    }
}
