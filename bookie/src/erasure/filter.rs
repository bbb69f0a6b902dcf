//! Decides which messages of an entry some orders take.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use geminga_wire::Position;
use geminga_wire::pulsar::acks::{EntryKey, Origin};
use geminga_wire::pulsar::blanks::{Blanked, Selection, blank};
use geminga_wire::pulsar::replica::ReplicaMetadata;
use geminga_wire::pulsar::{MessageMetadata, Payload};
use prost::Message;

use super::{HashedKeys, Order};
use crate::records::{Place, Stamp};
use crate::{Entry, SegmentKey};

/// What orders go by in an entry's head.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    /// In the topic's log, also for an entry of a view.
    pub position: Position,
    pub is_in_view: bool,
    pub sequence: u64,
    pub time: u64,
    pub messages: u32,
    pub is_replica: bool,
    /// Of a chunk. It is 0 in a head of format 1, and only the body then says.
    pub chunked_message: Option<u64>,
    pub first_chunk: u64,
    /// It lies after the end of its sealed segment, so it was never committed there.
    pub is_left_over: bool,
}

/// As much of a stored head as that takes.
#[derive(Message)]
struct StoredHead {
    #[prost(message, required, tag = 1)]
    stamp: Stamp,
    #[prost(uint32, tag = 2)]
    messages: u32,
    #[prost(uint32, tag = 4)]
    kind: u32,
    #[prost(message, optional, tag = 6)]
    origin: Option<Place>,
    #[prost(bool, tag = 7)]
    is_replica: bool,
    #[prost(fixed64, tag = 8)]
    chunked_message: u64,
    #[prost(uint64, tag = 10)]
    first_chunk: u64,
}

const CHUNK: u32 = 2;

impl Head {
    pub(crate) fn parse(key: SegmentKey, id: u64, stored: &[u8]) -> Option<Self> {
        let StoredHead { stamp, messages, kind, origin, is_replica, chunked_message, first_chunk } =
            StoredHead::decode(stored.get(1..)?).ok()?;
        Some(Self {
            position: origin.map_or(Position { segment: key.segment, entry: id }, Into::into),
            is_in_view: origin.is_some(),
            sequence: stamp.sequence,
            time: stamp.time,
            messages,
            is_replica,
            chunked_message: (kind == CHUNK).then_some(chunked_message),
            first_chunk,
            is_left_over: false,
        })
    }

    /// A view's heads do not say.
    fn may_be_replica(&self) -> bool {
        self.is_replica || self.is_in_view
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Name {
    Position(Position),
    Stamp { sequence: u64, time: u64 },
    Chunks(u64),
    Send(u64),
    Source(EntryKey),
}

/// An order, ready to be applied.
pub(super) struct Rule {
    pub(super) number: u64,
    pub(super) erasure: u64,
    pub(super) order: Order,
    keys: Arc<HashedKeys>,
    sources: Vec<EntryKey>,
    /// With the indexes of the messages that go.
    names: BTreeMap<Name, Vec<u32>>,
    has_named_replicas: bool,
    has_named_chunks: bool,
}

fn source_of(body: &Bytes) -> Option<EntryKey> {
    let metadata: ReplicaMetadata = Payload::stored(body.clone()).ok()?.metadata().ok()?;
    let source = metadata.source().filter(|_| !metadata.replicated_from.is_empty())?;
    Some(Origin::of(&metadata.replicated_from).at(source.position()))
}

impl Rule {
    pub(super) fn new(number: u64, erasure: u64, order: Order, keys: Arc<HashedKeys>) -> Self {
        let key_of = |it: &super::ClusterPlace| Origin::of(&it.cluster).at(it.place.into());
        let mut names = BTreeMap::<_, Vec<_>>::new();
        for target in &order.targets {
            let all = [
                target.place.map(|place| Name::Position(place.into())),
                (target.sequence > 0).then_some(Name::Stamp { sequence: target.sequence, time: target.time }),
                (target.chunked_message != 0).then_some(Name::Chunks(target.chunked_message)),
                (target.send != 0).then_some(Name::Send(target.send)),
                target.source.as_ref().filter(|_| target.place.is_none()).map(|it| Name::Source(key_of(it))),
            ];
            all.into_iter().flatten().for_each(|name| names.entry(name).or_default().push(target.index));
        }
        let has_named_chunks = names.keys().any(|name| matches!(name, Name::Chunks(_)));
        let has_named_replicas = names.keys().any(|name| matches!(name, Name::Source(_)));
        Self {
            number,
            erasure,
            sources: order.sources.iter().map(key_of).collect(),
            order,
            keys,
            names,
            has_named_replicas,
            has_named_chunks,
        }
    }

    fn has_keys(&self) -> bool {
        self.keys.count() > 0
    }

    fn covers_locally(&self, head: &Head) -> bool {
        let Order { from, before, through, stored_by, .. } = self.order;
        let is_before =
            (from.into()..before.into()).contains(&head.position) && stored_by.is_none_or(|by| head.time <= by);
        is_before || (!head.is_in_view && (1..=through).contains(&head.first_chunk))
    }

    fn may_cover_replica(&self, head: &Head) -> bool {
        !self.sources.is_empty() && head.may_be_replica() && head.position >= self.order.from.into()
    }

    /// Whether its keys are erased from the entry.
    fn covers(&self, head: &Head, source: impl FnOnce() -> Option<EntryKey>) -> bool {
        let is_before = |key: EntryKey| self.sources.iter().any(|bound| bound.origin == key.origin && key < *bound);
        self.has_keys()
            && (self.covers_locally(head) || (self.may_cover_replica(head) && source().is_some_and(is_before)))
    }

    fn named(
        &self,
        head: &Head,
        send: Option<u64>,
        source: impl FnOnce() -> Option<EntryKey>,
    ) -> impl Iterator<Item = u32> {
        let names = [
            Some(Name::Position(head.position)),
            (!head.is_in_view).then_some(Name::Stamp { sequence: head.sequence, time: head.time }),
            head.chunked_message.map(Name::Chunks),
            send.map(Name::Send),
            (self.has_named_replicas && head.may_be_replica()).then(source).flatten().map(Name::Source),
        ];
        names.into_iter().flatten().filter_map(|name| self.names.get(&name)).flatten().copied()
    }

    fn may_match(&self, head: &Head) -> bool {
        match self.has_keys() {
            true => self.covers_locally(head) || self.may_cover_replica(head),
            false => {
                (self.has_named_replicas && head.may_be_replica())
                    || (self.has_named_chunks && head.chunked_message == Some(0))
                    || head.is_left_over
                    || self.named(head, None, || None).next().is_some()
            }
        }
    }
}

/// What the rules take from one entry.
struct Choice<'a> {
    by_keys: Vec<&'a Rule>,
    by_index: BTreeMap<u32, u64>,
}

impl Selection for Choice<'_> {
    fn by_index(&self, index: u32) -> Option<u64> {
        self.by_index.get(&index).copied()
    }

    fn by_key(&self, key: &str) -> Option<u64> {
        self.by_keys.iter().find(|rule| rule.keys.has(key)).map(|rule| rule.erasure)
    }

    fn has_keys(&self) -> bool {
        !self.by_keys.is_empty()
    }
}

/// Some orders of one log, the oldest first.
#[derive(Clone, Default)]
pub struct Filter {
    rules: Vec<Arc<Rule>>,
    /// Only a replica or a chunk can match from here on, so new messages cost one comparison.
    horizon: Position,
}

impl Filter {
    pub(super) fn new(rules: impl Iterator<Item = Arc<Rule>>) -> Self {
        let rules = Vec::from_iter(rules);
        let named = rules.iter().flat_map(|rule| &rule.order.targets).filter_map(|target| target.place);
        let bounds = rules.iter().map(|rule| rule.order.before.into());
        Self { horizon: named.map(|place| Position::from(place).next()).chain(bounds).max().unwrap_or_default(), rules }
    }

    /// Of one order alone, which need not be stored.
    pub fn of(erasure: u64, order: Order, keys: Arc<HashedKeys>) -> Self {
        Self::new([Arc::new(Rule::new(0, erasure, order, keys))].into_iter())
    }

    pub(super) fn rules(&self) -> &[Arc<Rule>] {
        &self.rules
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// Those with a number above `after`, up to `through`.
    pub fn between(&self, after: u64, through: u64) -> Self {
        let index = |number| self.rules.partition_point(|rule| rule.number <= number);
        Self::new(self.rules[index(after.min(through))..index(through)].iter().cloned())
    }

    /// If not, the body need not be read.
    pub fn may_match(&self, head: &Head) -> bool {
        (head.position < self.horizon || head.may_be_replica() || head.chunked_message.is_some())
            && self.rules.iter().any(|rule| rule.may_match(head))
    }

    /// The same for a whole segment of a topic's own log.
    pub fn may_touch(&self, segment: u64) -> bool {
        let may_lie_there = |name: &Name| match name {
            Name::Position(position) => position.segment == segment,
            Name::Stamp { .. } | Name::Send(_) => false,
            Name::Chunks(_) | Name::Source(_) => true,
        };
        self.rules.iter().any(|rule| match rule.has_keys() {
            true => rule.order.from.segment <= segment,
            false => rule.names.keys().any(may_lie_there),
        })
    }

    /// `None` if no order covers the entry.
    pub fn examine(&self, head: &Head, body: &Bytes) -> Option<Blanked> {
        if !self.may_match(head) {
            return None;
        }
        let metadata = || Payload::stored(body.clone()).ok()?.metadata::<MessageMetadata>().ok();
        let chunked_message = match head.chunked_message {
            Some(0) => metadata().map(|it| it.chunked_message()),
            known => known,
        };
        let send = head.is_left_over.then(metadata).flatten().map(|it| it.send_hash());
        let head = &Head { chunked_message, ..*head };
        let source = LazyCell::new(|| source_of(body));
        let by_keys = Vec::from_iter(self.rules.iter().map(Arc::as_ref).filter(|rule| rule.covers(head, || *source)));
        // The oldest order has the message, as it would have had were it alone.
        let named = self
            .rules
            .iter()
            .rev()
            .flat_map(|rule| rule.named(head, send, || *source).map(|index| (index, rule.erasure)));
        let choice = Choice { by_index: named.collect(), by_keys };
        (choice.has_keys() || !choice.by_index.is_empty()).then(|| blank(body, head.messages, &choice))
    }

    /// The body without what the orders take, if that is anything.
    pub fn apply(&self, head: &Head, body: &Bytes) -> Option<Bytes> {
        self.examine(head, body)?.body
    }

    /// For entries as a bookie has them.
    pub(crate) fn apply_to(&self, key: SegmentKey, entries: &mut [Entry]) {
        for entry in entries.iter_mut().filter(|_| !self.is_empty()) {
            let head = Head::parse(key, entry.id, &entry.head);
            if let Some(body) = head.and_then(|head| self.apply(&head, &entry.body)) {
                *entry = Entry::new(entry.id, entry.head.clone(), body);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use geminga_wire::pulsar::blanks::Blanks;

    use super::*;
    use crate::erasure::Target;

    #[test]
    fn the_id_of_a_chunked_message_takes_the_chunks_whose_heads_do_not_name_it() {
        let metadata = |uuid: &str| MessageMetadata { uuid: Some(uuid.into()), ..MessageMetadata::default() };
        let place = Some(Position { segment: 1, entry: 9 }.into());
        let target = Target { place, chunked_message: metadata("named").chunked_message(), ..Target::default() };
        let filter = Filter::of(1, Order { targets: vec![target], ..Order::default() }, Arc::default());
        let stored = StoredHead { kind: CHUNK, ..StoredHead::default() }.encode_to_vec();
        let head = Head::parse(SegmentKey { log: 1, segment: 1 }, 7, &[&[1], &stored[..]].concat()).unwrap();
        let apply = |uuid| filter.apply(&head, &Payload::encode(&metadata(uuid), b"part"));
        assert!(Blanks::of(&apply("named").unwrap()).unwrap().is_whole);
        assert_eq!(apply("other"), None);
    }

    #[test]
    fn an_id_takes_the_uncommitted_copy_of_its_send_and_no_committed_one() {
        let metadata = |sequence_id| MessageMetadata { sequence_id, ..MessageMetadata::default() };
        let place = Some(Position { segment: 2, entry: 0 }.into());
        let target = Target { place, send: metadata(5).send_hash(), ..Target::default() };
        let filter = Filter::of(1, Order { targets: vec![target], ..Order::default() }, Arc::default());
        let head = Head::parse(SegmentKey { log: 1, segment: 1 }, 7, &[1]).unwrap();
        let takes = |is_left_over, sequence_id| {
            filter.apply(&Head { is_left_over, ..head }, &Payload::encode(&metadata(sequence_id), b"text")).is_some()
        };
        assert_eq!([takes(true, 5), takes(true, 6), takes(false, 5)], [true, false, false]);
    }
}
