//! What producers have sent, and where it is stored.

use std::time::Duration;

use geminga_client::{Gap, Message, MessageId, OutgoingMessage};
use geminga_wire::Position;

use super::{Oracle, Place};
use crate::features::{Feature, met};
use crate::trace;
use crate::world::world;

/// Begins every payload, and is followed by the message's number.
pub const MARKER: &[u8] = b"message:";
/// The property that has the number too, since a tombstone has no payload.
pub const NUMBER: &str = "n";
/// A broker waits a minute for a message's next chunk.
const CHUNK_PATIENCE: u64 = 55_000;

#[derive(Clone, Copy, Default)]
pub struct Draft {
    pub topic: usize,
    /// `None` for a tombstone.
    pub size: Option<usize>,
    pub key: Option<u8>,
    pub delay: Option<u64>,
    pub is_encrypted: bool,
    /// The number in its id.
    pub transaction: Option<u64>,
    /// It was sent for another message, and leads to no further one.
    pub is_derived: bool,
}

pub(super) struct Sent {
    pub(super) at: u64,
    pub(super) draft: Draft,
    /// Deduplication covers it.
    pub(super) is_unique: bool,
    receipted_at: Option<u64>,
    /// By its producer's clock, once a client has seen it.
    pub(super) publish_time: Option<u64>,
    /// The latest message of each of the topic's logs, when this one was sent.
    follows: Vec<(u64, Place)>,
}

impl Sent {
    /// Its chunks, if it has any, came soon enough to be waited for.
    pub(super) fn is_receipted_whole(&self) -> bool {
        self.receipted_at.is_some_and(|at| at < self.at + CHUNK_PATIENCE)
    }
}

pub fn key_name(key: u8) -> String {
    format!("key-{key}")
}

impl Oracle {
    pub fn new_message(&mut self, draft: Draft) -> (u32, OutgoingMessage) {
        let logs = self.logs.iter().filter(|(_, log)| log.topic == draft.topic);
        let follows = logs.filter_map(|(id, log)| Some((*id, *log.committed.last_key_value()?.0))).collect();
        let is_unique = world().plan.topics[draft.topic].has(Feature::Deduplication);
        self.messages.push(Sent {
            at: trace::now(),
            draft,
            is_unique,
            receipted_at: None,
            publish_time: None,
            follows,
        });
        let number = self.messages.len() as u32 - 1;
        let message = OutgoingMessage::new(self.payload_of(number)).property(NUMBER, number.to_string());
        let message = draft.key.into_iter().fold(message, |message, key| message.key(key_name(key)));
        (number, draft.delay.into_iter().fold(message, |it, delay| it.deliver_after(Duration::from_millis(delay))))
    }

    pub fn latest_number(&self, topic: usize) -> u32 {
        self.messages.iter().rposition(|sent| sent.draft.topic == topic).unwrap_or(0) as u32
    }

    /// Half of it is noise, so that it stays large when it is compressed.
    pub fn payload_of(&self, number: u32) -> Vec<u8> {
        let Some(size) = self.messages[number as usize].draft.size else { return Vec::new() };
        let mut payload = [MARKER, &number.to_be_bytes(), &vec![number as u8 | 1; size]].concat();
        fastrand::Rng::with_seed(number.into()).fill(&mut payload[MARKER.len() + 4..][..size / 2]);
        payload
    }

    /// Each place holds one message for ever, and that came after all that was stored before it was sent.
    pub(super) fn stored(&mut self, position: Position, index: u32, number: u32) -> (u64, Place) {
        self.was_committed(position);
        let (log, sequence) = self.locate(position);
        let (place, Draft { topic, key, size, .. }) = ((sequence, index), self.messages[number as usize].draft);
        let found_in = self.logs[&log].topic;
        ensure!(
            topic == found_in,
            "no topic serves another's bytes",
            "{position} of topic {found_in} was sent to {topic}"
        );
        let known = *self.log(log).committed.entry(place).or_insert(number);
        ensure!(
            known == number,
            "no message is changed",
            "{position}:{index} was message {known}, and is now {number}"
        );
        let follows = self.messages[number as usize].follows.iter().find(|(other, _)| *other == log);
        ensure!(follows.is_none_or(|(_, earlier)| *earlier < place), "ids rise", "{position} is not after {follows:?}");
        let is_chunked = self.segments[&position.segment].contents.get(&sequence).is_some_and(|it| it.chunk.is_some());
        let shown = [
            (Feature::Batches, index > 0),
            (Feature::Chunks, is_chunked),
            (Feature::Transactions, self.messages[number as usize].draft.transaction.is_some()),
            (Feature::Keys, key.is_some()),
            (Feature::Tombstones, size.is_none()),
            (Feature::Deduplication, self.messages[number as usize].is_unique),
        ];
        shown.into_iter().filter(|(_, is_shown)| *is_shown).for_each(|(feature, _)| met(topic, feature));
        (log, place)
    }

    /// For an entry whose messages no client can tell apart.
    pub fn stored_whole(&mut self, position: Position, numbers: &[u32]) -> Vec<(u64, Place)> {
        (0..).zip(numbers).map(|(index, number)| self.stored(position, index, *number)).collect()
    }

    pub(super) fn received_encrypted(&mut self, id: MessageId) -> Vec<(u64, Place)> {
        let (position, (_, sequence)) = (id.position(), self.locate(id.position()));
        let numbers = self.segments[&position.segment].contents[&sequence].numbers.clone();
        let is_encrypted = self.messages[numbers[0] as usize].draft.is_encrypted;
        ensure!(is_encrypted, "no message is changed", "{id} cannot be read");
        self.stored_whole(position, &numbers)
    }

    /// `previous` is the same producer's last receipt.
    pub fn receipted(&mut self, id: MessageId, number: u32, previous: Option<MessageId>) {
        note!(trace, "message {number} has the receipt {id}");
        trace::count("receipts");
        self.messages[number as usize].receipted_at = Some(trace::now());
        let (position, index) = (id.position(), id.batch_index().unwrap_or(0));
        if self.awaits_commit(position, index, number) {
            return;
        }
        let (log, _) = self.stored(position, index, number);
        if let Some(previous) = previous.filter(|previous| self.locate(previous.position()).0 == log) {
            ensure!(previous < id, "no message is reordered", "a producer's receipt {id} follows {previous}");
        }
    }

    pub fn receipted_as_duplicate(&mut self, number: u32) {
        note!(debug, "message {number} is a duplicate");
        trace::count("duplicates dropped");
        self.messages[number as usize].receipted_at = Some(trace::now());
    }

    /// Any entry that is known to be stored in the topic, with the name of the topic or partition.
    pub fn any_position(&self, topic: usize) -> Option<(String, Position)> {
        let is_wanted = |segment: &&super::Segment| {
            let log = &self.logs[&segment.log];
            segment.committed > 0 && !segment.is_gone && !segment.is_forgotten && log.topic == topic && !log.is_aside
        };
        let segment = fastrand::choice(self.segments.values().filter(is_wanted).collect::<Vec<_>>())?;
        let position = Position { segment: segment.record.id, entry: fastrand::u64(..segment.committed) };
        Some((self.logs[&segment.log].name.clone(), position))
    }

    /// A compacted view, which has no keyless message, reaches back behind the fence.
    pub fn dispatching(&mut self, position: Position) {
        self.was_committed(position);
        let (log, sequence) = self.locate(position);
        let (fence, content) = (self.fence_of(log), self.segments[&position.segment].contents.get(&sequence));
        let uncommitted = content.and_then(|it| it.transaction).filter(|it| !self.is_committed(*it));
        ensure!(uncommitted.is_none(), "only what is committed is read", "{position} of {uncommitted:?} is sent");
        let drafts = content.iter().flat_map(|it| &it.numbers).map(|number| self.messages[*number as usize].draft);
        let may_be_in_view = drafts.clone().any(|draft| draft.key.is_some() || draft.is_encrypted)
            && world().plan.topics[self.logs[&log].topic].has(Feature::Compaction);
        ensure!(
            sequence > fence || may_be_in_view,
            "no fenced message is seen again",
            "{position} is #{sequence}, and the fence #{fence}"
        );
    }

    pub(super) fn number_of(&self, message: &Message) -> u32 {
        let number = message.property(NUMBER).and_then(|number| number.parse().ok());
        let is_intact = |number: &u32| {
            self.messages.get(*number as usize).is_some_and(|sent| {
                self.payload_of(*number) == message.payload()[..]
                    && sent.draft.key.map(key_name).as_deref() == message.key()
            })
        };
        number.filter(is_intact).unwrap_or_else(|| violated!("no message is changed", "{number:?} was never sent so"))
    }

    pub(super) fn received(&mut self, message: &Message) -> (u64, Place) {
        let (id, number) = (message.id(), self.number_of(message));
        self.messages[number as usize].publish_time = Some(message.publish_time());
        self.stored(id.position(), id.batch_index().unwrap_or(0), number)
    }

    pub(super) fn sent_at(&self, log: u64, place: Place) -> &Sent {
        &self.messages[self.logs[&log].committed[&place] as usize]
    }

    /// The log, and the sequence numbers of the gap's first and last entry. A range may begin just past a segment.
    pub(super) fn range_of(&self, gap: &Gap) -> (u64, u64, u64) {
        let (log, last) = self.locate(gap.last);
        let first =
            gap.first.filter(|first| self.segments.get(&first.segment).is_some_and(|segment| segment.log == log));
        (log, first.map_or(0, |first| self.locate(first).1), last)
    }

    pub(super) fn is_written_off(&self, gap: &Gap) -> bool {
        self.segments[&gap.last.segment].has_written_off(gap.last.entry)
    }

    /// Whether the gap ends with the last chunk of a message that lacks another, or that began at or before `deleted`.
    pub(super) fn is_broken_message(&self, gap: &Gap, deleted: u64) -> bool {
        let (log, sequence) = self.locate(gap.last);
        let content = self.segments[&gap.last.segment].contents.get(&sequence);
        content.is_some_and(|content| matches!(content.chunk, Some((_, true))))
            && self.history_of(log).iter().find(|held| held.place.0 == sequence).is_none_or(|held| {
                held.begins_at <= deleted || !self.permits[self.logs[&log].topic].keeps_all_it_took()
            })
    }

    pub fn was_ever_deleted(&self, topic: usize) -> bool {
        self.logs.values().any(|log| log.topic == topic && log.unnamed_at.is_some() && !log.is_view && !log.is_copy)
    }

    /// Or its namespace, in a rebuild that has found no topic of it. Its clients then have to start over.
    pub fn may_have_lost_partitions(&self, topic: usize) -> bool {
        let permits = &self.permits[topic];
        world().plan.topics[topic].has(Feature::Partitions)
            && (permits.deletions > 0 || permits.has_gone_back || self.was_ever_deleted(topic))
            || (permits.has_gone_back && world().plan.faults.contains(&crate::faults::Fault::Rebuild))
    }
}
