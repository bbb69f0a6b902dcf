//! A cursor as metadata holds it.

use std::collections::BTreeMap;

use geminga_wire::clock::Millis;
use geminga_wire::deletion::Cause;
use prost::Message;

use super::sharing::SharingRecord;
use super::{Cursor, Gap, Partial, Seen, Sharing, Span};
use crate::Stamp;
use crate::records::{Mark, Place};

#[derive(Clone, PartialEq, Message)]
pub(crate) struct CursorRecord {
    #[prost(message, required, tag = 1)]
    pub(crate) mark: Stamp,
    /// The encoded [`Acks`], or their end.
    #[prost(bytes = "vec", tag = 2)]
    pub(crate) acks: Vec<u8>,
    /// What comes before that fills this many pages, which are written first.
    #[prost(uint32, tag = 3)]
    pub(crate) pages: u32,
    /// Which of two sets of page keys holds them, so that a crash leaves the previous set whole.
    #[prost(bool, tag = 4)]
    pub(crate) page_set: bool,
    #[prost(uint64, tag = 5)]
    last_seek: Millis,
    #[prost(uint64, optional, tag = 6)]
    idle_since: Option<Millis>,
    #[prost(message, repeated, tag = 7)]
    gaps: Vec<GapRecord>,
    #[prost(uint64, tag = 8)]
    expired_messages: u64,
    #[prost(uint64, tag = 9)]
    evicted_messages: u64,
    #[prost(uint64, tag = 10)]
    skipped_messages: u64,
    #[prost(message, optional, tag = 11)]
    place_in_view: Option<Place>,
    #[prost(message, optional, tag = 12)]
    served_through: Option<Mark>,
    #[prost(btree_map = "string, string", tag = 13)]
    properties: BTreeMap<String, String>,
    #[prost(message, optional, tag = 14)]
    proved_from: Option<Place>,
    #[prost(bool, tag = 15)]
    has_had_consumer: bool,
    /// The mark as it was when the first page was written, if changes may be added to the pages.
    #[prost(message, optional, tag = 16)]
    pub(crate) base: Option<Stamp>,
    /// How many of the first bytes of `acks` are changes that do not fill a page yet.
    #[prost(uint32, tag = 17)]
    pub(crate) change_bytes: u32,
}

/// A cursor without its [items](Cursor::items).
pub(crate) struct Encoded {
    pub(crate) record: CursorRecord,
    /// The other fields of its [`Acks`].
    pub(crate) rest: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct GapRecord {
    #[prost(string, tag = 1)]
    cause: String,
    #[prost(message, optional, tag = 2)]
    first: Option<Place>,
    #[prost(message, required, tag = 3)]
    last: Place,
    #[prost(uint64, optional, tag = 4)]
    messages: Option<u64>,
}

/// Several of these, one after another, decode as one in which the later items count.
#[derive(Clone, PartialEq, Message)]
struct Acks {
    /// Nine numbers a span: the entries, messages, bytes and delayed entries of the hole before it, the same of itself,
    /// and how much later than the previous span it ends.
    #[prost(uint64, repeated, tag = 1)]
    spans: Vec<u64>,
    #[prost(message, repeated, tag = 2)]
    partials: Vec<PartialRecord>,
    #[prost(message, repeated, tag = 3)]
    producers: Vec<ProducerRecord>,
    #[prost(btree_map = "string, message", tag = 4)]
    sources: BTreeMap<String, Seen>,
    /// The stamps of those spans' last entries that have more than totals.
    #[prost(message, repeated, tag = 5)]
    span_ends: Vec<Stamp>,
    #[prost(btree_map = "uint64, uint32", tag = 6)]
    redeliveries: BTreeMap<u64, u32>,
    #[prost(message, repeated, tag = 7)]
    in_view: Vec<ViewAckRecord>,
    /// Two numbers a span, if any is not 0: the counts of transactions' markers before it and through it.
    #[prost(uint32, repeated, tag = 8)]
    span_markers: Vec<u32>,
    #[prost(message, optional, tag = 9)]
    sharing: Option<SharingRecord>,
    /// The two stamps of each span that has come or grown since `spans` was written.
    #[prost(message, repeated, tag = 10)]
    later_spans: Vec<Stamp>,
}

#[derive(Clone, PartialEq, Message)]
struct ViewAckRecord {
    #[prost(message, required, tag = 1)]
    start: Place,
    /// Of a range. Without it, this is one batch.
    #[prost(message, optional, tag = 2)]
    end: Option<Place>,
    #[prost(sfixed64, repeated, tag = 3)]
    unacked: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
struct ProducerRecord {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(sint64, tag = 2)]
    last_id: i64,
    #[prost(uint64, tag = 3)]
    stored_at: Millis,
}

#[derive(Clone, PartialEq, Message)]
struct PartialRecord {
    #[prost(uint64, tag = 1)]
    sequence: u64,
    #[prost(sfixed64, repeated, tag = 2)]
    unacked: Vec<i64>,
    #[prost(uint32, tag = 3)]
    acked_messages: u32,
}

const SPAN_NUMBERS: usize = 9;

impl Acks {
    fn items(&self) -> usize {
        self.spans.len() / SPAN_NUMBERS + self.later_spans.len() / 2 + self.partials.len() + self.redeliveries.len()
    }
}

impl PartialRecord {
    fn of((sequence, Partial { unacked, acked_messages }): (&u64, &Partial)) -> Self {
        Self { sequence: *sequence, unacked: unacked.clone(), acked_messages: *acked_messages }
    }
}

fn steps(from: &Stamp, to: &Stamp) -> [u64; 4] {
    [to.sequence - from.sequence, to.messages - from.messages, to.bytes - from.bytes, to.delayed - from.delayed]
}

fn stepped(from: &Stamp, steps: &[u64], time: Millis) -> Option<Stamp> {
    let totals = [(from.sequence, 0), (from.messages, 1), (from.bytes, 2), (from.delayed, 3)];
    let [sequence, messages, bytes, delayed] = totals.map(|(total, at)| total.checked_add(steps[at]));
    Some(Stamp::of_totals([sequence?, time, messages?, bytes?, delayed?]))
}

impl Cursor {
    /// All of its [items](Self::items).
    pub(crate) fn encode_items(&self) -> Vec<u8> {
        let (mut acks, mut previous) = (Acks::default(), self.mark);
        for Span { before, through } in self.spans.values() {
            let before = before.raised_to(&Stamp { time: 0, ..previous });
            let through = through.raised_to(&Stamp { time: previous.time, ..before });
            acks.spans.extend(
                steps(&previous, &before)
                    .into_iter()
                    .chain(steps(&before, &through))
                    .chain([through.time - previous.time]),
            );
            acks.span_ends.extend(Some(through).filter(|it| it.unfinished_from > 0 || it.published_ahead > 0));
            previous = through;
        }
        if self.spans.values().any(|span| span.through.markers != 0) {
            acks.span_markers =
                self.spans.values().flat_map(|span| [span.before.markers, span.through.markers]).collect();
        }
        acks.redeliveries = self.redeliveries.clone();
        acks.partials = self.partials.iter().map(PartialRecord::of).collect();
        acks.encode_to_vec()
    }

    pub(crate) fn follow_changes(&mut self) {
        self.touched = Some(Vec::new());
    }

    /// The items that have changed since [`Self::follow_changes`], and their number. `None` if they are not known.
    pub(crate) fn take_changes(&mut self) -> Option<(Vec<u8>, usize)> {
        let (mut touched, mut acks) = (self.touched.take()?, Acks::default());
        touched.sort_unstable();
        touched.dedup();
        for sequence in touched {
            match self.span_at(sequence) {
                Some(span) if acks.later_spans.last() == Some(&span.through) => {}
                Some(span) => acks.later_spans.extend([span.before, span.through]),
                None => {
                    acks.partials.extend(self.partials.get_key_value(&sequence).map(PartialRecord::of));
                    acks.redeliveries.extend(self.redeliveries.get_key_value(&sequence));
                }
            }
        }
        Some((acks.encode_to_vec(), acks.items()))
    }

    pub(crate) fn encode(&self) -> Encoded {
        let mut acks = Acks { sources: self.sources.0.clone(), ..Acks::default() };
        acks.sharing = self.sharing().and_then(Sharing::to_record);
        for (start, end) in &self.view.acked {
            acks.in_view.push(ViewAckRecord { start: (*start).into(), end: Some((*end).into()), unacked: Vec::new() });
        }
        for (start, unacked) in &self.view.partials {
            acks.in_view.push(ViewAckRecord { start: (*start).into(), end: None, unacked: unacked.clone() });
        }

        for (name, &(last_id, stored_at)) in &self.producers.0 {
            acks.producers.push(ProducerRecord { name: name.to_string(), last_id, stored_at });
        }
        let gaps = self.gaps.iter().map(|gap| GapRecord {
            cause: gap.cause.to_string(),
            first: gap.first.map(Place::from),
            last: gap.last.into(),
            messages: gap.messages,
        });
        let record = CursorRecord {
            mark: self.mark,
            last_seek: self.last_seek,
            idle_since: self.idle_since,
            gaps: gaps.collect(),
            expired_messages: self.expired_messages,
            evicted_messages: self.evicted_messages,
            skipped_messages: self.skipped_messages,
            place_in_view: self.view.place.map(Place::from),
            served_through: self.view.served_through,
            properties: self.properties.clone(),
            proved_from: self.proved_from.map(Place::from),
            has_had_consumer: self.has_had_consumer,
            ..CursorRecord::default()
        };
        Encoded { record, rest: acks.encode_to_vec() }
    }

    /// Also returns how many items were stored, with those that later ones replace.
    pub(crate) fn from_record(record: CursorRecord, acks: &[u8]) -> Option<(Self, usize)> {
        let acks = Acks::decode(acks).ok().filter(|acks| acks.spans.len() % SPAN_NUMBERS == 0)?;
        let items = acks.items();
        let gaps = record.gaps.iter().map(|gap| Gap {
            cause: Cause::from_name(&gap.cause),
            first: gap.first.map(Into::into),
            last: gap.last.into(),
            messages: gap.messages,
        });
        let CursorRecord { mark, last_seek, idle_since, expired_messages, evicted_messages, skipped_messages, .. } =
            record;
        let mut cursor = Self {
            last_seek,
            idle_since,
            gaps: gaps.collect(),
            expired_messages,
            evicted_messages,
            skipped_messages,
            properties: record.properties,
            redeliveries: acks.redeliveries,
            proved_from: record.proved_from.map(Into::into),
            has_had_consumer: record.has_had_consumer,
            sharing: acks.sharing.map(|record| Sharing::from_record(record).into()),
            ..Self::at(mark)
        };
        cursor.view.place = record.place_in_view.map(Into::into);
        cursor.view.served_through = record.served_through;
        for ViewAckRecord { start, end, unacked } in acks.in_view {
            match end {
                Some(end) => drop(cursor.view.acked.insert(start.into(), end.into())),
                None => cursor.view.ack_in_part(start.into(), unacked),
            }
        }
        let (mut previous, mut ends) = (record.base.unwrap_or(mark), acks.span_ends.into_iter().peekable());
        let mut markers = acks.span_markers.into_iter();
        for numbers in acks.spans.chunks(SPAN_NUMBERS) {
            let before = Stamp { markers: markers.next().unwrap_or(0), ..stepped(&previous, numbers, 0)? };
            previous = stepped(&before, &numbers[4..], previous.time.checked_add(numbers[8])?)?;
            previous = ends.next_if_eq(&previous).unwrap_or(previous);
            previous.markers = markers.next().unwrap_or(0);
            cursor.spans.insert(before.sequence + 1, Span { before, through: previous });
        }
        for PartialRecord { sequence, unacked, acked_messages } in acks.partials {
            cursor.partials.insert(sequence, Partial { unacked, acked_messages });
        }
        cursor.producers.0 =
            acks.producers.into_iter().map(|it| (it.name.into(), (it.last_id, it.stored_at))).collect();
        cursor.sources.0 = acks.sources;
        if record.base.is_some() {
            for ends in acks.later_spans.chunks(2) {
                let [before, through] = *ends else { return None };
                cursor.replace_with_span((before.sequence < through.sequence).then_some(Span { before, through })?);
            }
            cursor.forget_through_mark();
            let mut redeliveries = std::mem::take(&mut cursor.redeliveries);
            redeliveries.retain(|sequence, _| !cursor.is_acked(*sequence));
            cursor.redeliveries = redeliveries;
        }
        Some((cursor, items))
    }
}
