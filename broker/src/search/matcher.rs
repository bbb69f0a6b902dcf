//! Unpacks entries, and picks out the messages that a filter means. All of this may take long.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use geminga_ledger::{Browsed, Entry, has_index};
use geminga_wire::admin::{FoundMessage, MessageFilter, Unsearched};
use geminga_wire::pulsar::keys::spellings_of;
use geminga_wire::pulsar::{self, KeyValue, MessageMetadata, Payload, SingleMessageMetadata};
use geminga_wire::{StoredId, TopicName};
use memchr::memmem::Finder;

use crate::schemas::Decoder;

/// A page ends with the message that passes this.
const PAGE_BYTES: usize = 4 << 20;
/// About what a message takes on a page beside its key, properties and payload.
const MESSAGE_OVERHEAD_BYTES: usize = 256;

/// Why a matcher has stopped.
pub(super) enum Stop {
    Done,
    /// The page is full. The next begins with this message.
    Full(StoredId),
    /// It is run again once it has been given the decoder for that version, or for the latest.
    NeedsDecoder(Option<u64>),
    /// The same for the earlier chunks of this entry's message, which has so many bytes.
    NeedsChunks(Box<Entry>, usize),
}

#[derive(Clone, Copy)]
enum Unreadable {
    Encrypted,
    Malformed,
    LooseChunk,
    Unassembled,
}

impl Unreadable {
    fn words(self) -> &'static str {
        match self {
            Self::Encrypted => "it is encrypted",
            Self::Malformed => "it is malformed, or too large to decompress",
            Self::LooseChunk => "it is one chunk of a message, which the first release has stored",
            Self::Unassembled => "one of its chunks is gone, or they are too large to put together",
        }
    }
}

pub(super) struct Matcher {
    topic: TopicName,
    filter: MessageFilter,
    needle: Option<Finder<'static>>,
    /// No message before this one is looked at.
    next: StoredId,
    limit: usize,
    payload_bytes: usize,
    pub(super) queue: VecDeque<Browsed>,
    pub(super) decoders: BTreeMap<Option<u64>, Option<Decoder>>,
    /// For the first entry in the queue. They are `None` if one is missing.
    pub(super) chunks: Option<Option<Vec<Entry>>>,
    pub(super) found: Vec<FoundMessage>,
    found_bytes: usize,
    pub(super) unsearched: Unsearched,
}

/// What a message that is in no batch would have before it there.
fn as_single(metadata: &MessageMetadata) -> SingleMessageMetadata {
    SingleMessageMetadata {
        properties: metadata.properties.clone(),
        partition_key: metadata.partition_key.clone(),
        event_time: metadata.event_time,
        partition_key_b64_encoded: metadata.partition_key_b64_encoded,
        ordering_key: metadata.ordering_key.clone(),
        null_value: metadata.null_value,
        ..SingleMessageMetadata::default()
    }
}

fn joined(chunks: &[Entry], last: &Payload) -> Option<Bytes> {
    let earlier = chunks.iter().map(|chunk| Some(Payload::stored(chunk.body.clone()).ok()?.content()));
    Some(earlier.chain([Some(last.content())]).collect::<Option<Vec<_>>>()?.concat().into())
}

impl Matcher {
    pub(super) fn new(
        topic: TopicName,
        filter: MessageFilter,
        next: StoredId,
        limit: usize,
        payload_bytes: usize,
    ) -> Self {
        Self {
            needle: filter.contains.as_ref().map(|text| Finder::new(text).into_owned()),
            topic,
            filter,
            next,
            limit,
            payload_bytes,
            queue: VecDeque::new(),
            decoders: BTreeMap::new(),
            chunks: None,
            found: Vec::new(),
            found_bytes: 0,
            unsearched: Unsearched::default(),
        }
    }

    /// Goes through the queue.
    pub(super) fn run(&mut self) -> Stop {
        while let Some(browsed) = self.queue.pop_front() {
            if let Err(stop) = self.examine(&browsed) {
                self.queue.push_front(browsed);
                return stop;
            }
            self.chunks = None;
        }
        Stop::Done
    }

    /// The indexes of the entry's messages that are still to be looked at.
    fn indexes<'a>(&self, browsed: &'a Browsed) -> impl Iterator<Item = u32> + use<'a> {
        let index_in = |id: &StoredId| id.batch_index.filter(|_| id.position == browsed.position);
        let last = self.filter.to_id.as_ref().and_then(index_in).unwrap_or(u32::MAX);
        let end = browsed.entry.header.messages.min(last.saturating_add(1));
        (index_in(&self.next).unwrap_or(0)..end).filter(|index| has_index(&browsed.ack_set, *index))
    }

    fn examine(&mut self, browsed: &Browsed) -> Result<(), Stop> {
        let (header, filter) = (&browsed.entry.header, &self.filter);
        let times = filter.from_time.unwrap_or(0)..=filter.to_time.unwrap_or(u64::MAX);
        if header.is_early_chunk() || !times.contains(&browsed.stored_time) {
            return Ok(());
        }
        let payload = Payload::stored(browsed.entry.body.clone());
        let parsed = payload.and_then(|payload| Ok((payload.metadata::<MessageMetadata>()?, payload)));
        let Ok((metadata, payload)) = parsed else {
            return self.offer_unseen(browsed, &MessageMetadata::default(), Unreadable::Malformed);
        };
        if filter.producer.as_ref().is_some_and(|name| *name != metadata.producer_name) {
            return Ok(());
        } else if header.is_batch() {
            return self.examine_batch(browsed, &metadata, &payload);
        }
        let single = as_single(&metadata);
        if !self.admits(&single) || self.indexes(browsed).next().is_none() {
            return Ok(());
        }
        let stored = match &self.chunks {
            _ if !metadata.encryption_keys.is_empty() => Err(Unreadable::Encrypted),
            _ if header.is_loose_chunk() => Err(Unreadable::LooseChunk),
            _ if !header.is_chunk() => Ok(payload.content()),
            Some(chunks) => chunks.as_ref().and_then(|chunks| joined(chunks, &payload)).ok_or(Unreadable::Unassembled),
            None => {
                let bytes = metadata.total_chunk_msg_size().max(0) as usize;
                return Err(Stop::NeedsChunks(browsed.entry.clone().into(), bytes));
            }
        };
        let content = stored.and_then(|it| pulsar::uncompressed(&metadata, it).map_err(|_| Unreadable::Malformed));
        self.offer(browsed, None, &metadata, &single, content.as_deref().map_err(|why| *why))
    }

    fn examine_batch(&mut self, browsed: &Browsed, metadata: &MessageMetadata, payload: &Payload) -> Result<(), Stop> {
        if !metadata.encryption_keys.is_empty() {
            return self.offer_unseen(browsed, metadata, Unreadable::Encrypted);
        }
        let Ok(messages) = payload.batched(metadata) else {
            return self.offer_unseen(browsed, metadata, Unreadable::Malformed);
        };
        for (index, (single, content)) in self.indexes(browsed).filter_map(|it| Some((it, messages.get(it as usize)?)))
        {
            if !single.compacted_out() && self.admits(single) {
                self.offer(browsed, Some(index), metadata, single, Ok(content))?;
            }
        }
        Ok(())
    }

    /// For an entry that shows no key and no property of its messages.
    fn offer_unseen(&mut self, browsed: &Browsed, metadata: &MessageMetadata, why: Unreadable) -> Result<(), Stop> {
        let lacks_producer = self.filter.producer.as_ref().is_some_and(|name| *name != metadata.producer_name);
        let is_in_doubt = self.filter.key.is_some() || !self.filter.properties.is_empty() || lacks_producer;
        for index in self.indexes(browsed) {
            let index = browsed.entry.header.is_batch().then_some(index);
            match is_in_doubt {
                true => self.count_unsearched(why),
                false => self.offer(browsed, index, metadata, &SingleMessageMetadata::default(), Err(why))?,
            }
        }
        Ok(())
    }

    fn count_unsearched(&mut self, why: Unreadable) {
        match why {
            Unreadable::Encrypted => self.unsearched.encrypted += 1,
            _ => self.unsearched.unreadable += 1,
        }
    }

    fn admits(&self, single: &SingleMessageMetadata) -> bool {
        let has = |(name, value): (&String, &String)| {
            single.properties.iter().any(|it| it.key == *name && it.value == *value)
        };
        let mut keys = spellings_of(single.partition_key.as_deref(), single.partition_key_b64_encoded());
        self.filter.key.as_ref().is_none_or(|wanted| keys.any(|key| key == **wanted))
            && self.filter.properties.iter().all(has)
    }

    /// For a message that meets every condition but that on its payload.
    fn offer(
        &mut self,
        browsed: &Browsed,
        batch_index: Option<u32>,
        metadata: &MessageMetadata,
        single: &SingleMessageMetadata,
        content: Result<&[u8], Unreadable>,
    ) -> Result<(), Stop> {
        // A producer without a schema may still write what the latest reads, as Pulsar's consumers assume.
        let version = metadata.schema_number();
        let decoder = self.decoders.get(&version).ok_or(Stop::NeedsDecoder(version))?;
        let decode = || decoder.as_ref().filter(|_| !single.null_value())?.decode(content.ok()?);
        match (&self.needle, content) {
            (None, _) => {}
            (Some(_), Err(why)) => {
                self.count_unsearched(why);
                return Ok(());
            }
            (Some(needle), Ok(content)) => {
                let may_differ = || decoder.as_ref().is_some_and(|it| it.may_reveal(needle.needle(), content));
                let is_in_decoded =
                    || may_differ() && decode().is_some_and(|json| needle.find(json.as_bytes()).is_some());
                if needle.find(content).is_none() && !is_in_decoded() {
                    return Ok(());
                }
            }
        }
        let id = StoredId { position: browsed.position, batch_index };
        if self.found.len() >= self.limit || self.found_bytes >= PAGE_BYTES {
            return Err(Stop::Full(id));
        }
        let pairs = single.properties.iter().map(|KeyValue { key, value }| (key.clone(), value.clone()));
        let mut message = FoundMessage {
            topic: self.topic.to_string(),
            id,
            producer: metadata.producer_name.clone(),
            publish_time: metadata.publish_time,
            stored_time: browsed.stored_time,
            event_time: single.event_time.filter(|time| *time > 0),
            deliver_at: Some(browsed.entry.header.due).filter(|due| *due > 0),
            key: single.partition_key.clone(),
            is_key_base64: single.partition_key_b64_encoded(),
            properties: pairs.collect(),
            replicate_to: metadata.replicate_to.clone(),
            schema_version: version,
            decoded: decode().filter(|_| content.is_ok_and(|content| content.len() <= self.payload_bytes)),
            is_null: single.null_value(),
            unreadable: content.err().map(|why| why.words().into()),
            ..FoundMessage::default()
        };
        message.set_ordering_key(single.ordering_key.as_deref());
        content.into_iter().for_each(|content| message.set_payload(content, self.payload_bytes));
        let texts = [&message.key, &message.payload, &message.payload_hex, &message.decoded].into_iter().flatten();
        let properties = message.properties.iter().flat_map(|(name, value)| [name, value]);
        self.found_bytes += MESSAGE_OVERHEAD_BYTES + texts.chain(properties).map(String::len).sum::<usize>();
        self.found.push(message);
        Ok(())
    }
}
