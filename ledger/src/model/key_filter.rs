//! Decides which messages a compacted view keeps: each key's latest, unless that is empty. Keyless ones go.

use std::collections::HashMap;

use bytes::Bytes;
use geminga_wire::Position;
use geminga_wire::pulsar::{Compression, MessageMetadata, Payload, SingleMessageMetadata, push_to_batch};
use prost::Message;

use crate::{Chunk, Entry};

/// Beyond this, a run ends early and another follows.
const INDEX_BYTES_MAX: usize = 64 << 20;

/// Only the keys of the entries since the previous view. One that is not here keeps what that view has.
#[derive(Default)]
pub(crate) struct KeyFilter {
    latest: HashMap<String, Latest>,
    bytes: usize,
    last_tombstone: Option<Position>,
    /// Chunks from here on may belong to a message that ends after the horizon.
    unfinished_from: Option<Position>,
    /// An entry has stayed whose keys cannot be seen. A later tombstone must then stay too.
    has_kept_opaque: bool,
}

struct Latest {
    position: Position,
    index: usize,
    /// Of a message in chunks, whose last is at `position`.
    uuid: Option<String>,
}

/// What stays of an entry.
pub(crate) struct Kept {
    pub(crate) body: Bytes,
    /// The batch index of its last message that stays, or -1.
    pub(crate) last_index: i32,
    /// How many of a batch's messages are compacted out.
    pub(crate) blanked: u64,
}

enum Shape {
    /// Encrypted, or malformed. It stays, since nobody can tell whether it is the latest.
    Opaque,
    Single {
        metadata: Box<MessageMetadata>,
        is_empty: bool,
    },
    Batch {
        payload: Payload,
        compression: Compression,
        messages: Vec<(SingleMessageMetadata, Bytes)>,
    },
}

/// Overrides that field of a message's metadata.
#[derive(Message)]
struct NewSize {
    #[prost(uint32, required, tag = 9)]
    uncompressed_size: u32,
}

fn shape_of(entry: &Entry) -> Option<Shape> {
    let payload = Payload::stored(entry.body.clone()).ok()?;
    let metadata: MessageMetadata = payload.metadata().ok()?;
    let size = metadata.uncompressed_size.map_or(payload.content().len(), |size| size as usize);
    if !entry.header.is_batch() {
        let is_empty =
            metadata.null_value() || payload.content().is_empty() || (size == 0 && metadata.compression() != 0);
        return Some(Shape::Single { metadata: Box::new(metadata), is_empty });
    } else if !metadata.encryption_keys.is_empty() {
        return Some(Shape::Opaque);
    }
    let compression = Compression::try_from(metadata.compression()).ok()?;
    let messages = payload.batched(&metadata).ok()?;
    Some(Shape::Batch { payload, compression, messages })
}

/// A 1 for each message that compaction and erasure have left in a batch, low bit first. Empty for any other entry.
pub fn kept_in_batch(entry: &Entry) -> Vec<i64> {
    let Some(Shape::Batch { messages, .. }) = entry.header.is_batch().then(|| shape_of(entry)).flatten() else {
        return entry.remaining().unwrap_or_default();
    };
    let word = |messages: &[(SingleMessageMetadata, Bytes)]| {
        messages.iter().rfold(0, |word, (metadata, _)| word << 1 | i64::from(!metadata.compacted_out()))
    };
    messages.chunks(64).map(word).collect()
}

impl KeyFilter {
    pub(crate) fn last_tombstone(&self) -> Option<Position> {
        self.last_tombstone
    }

    pub(crate) fn keep_chunks_from(&mut self, position: Option<Position>) {
        self.unfinished_from = position;
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes >= INDEX_BYTES_MAX
    }

    fn insert(&mut self, key: Option<String>, latest: Latest, is_tombstone: bool) {
        let Some(key) = key else { return };
        if is_tombstone {
            self.last_tombstone = Some(latest.position);
        }
        let bytes = key.len() + latest.uuid.as_ref().map_or(0, String::len) + 2 * size_of::<(String, Latest)>();
        if self.latest.insert(key, latest).is_none() {
            self.bytes += bytes;
        }
    }

    pub(crate) fn note(&mut self, position: Position, entry: &Entry) {
        match shape_of(entry).unwrap_or(Shape::Opaque) {
            Shape::Opaque => {}
            Shape::Single { metadata, .. }
                if metadata.chunk_id() < metadata.num_chunks_from_msg().saturating_sub(1) => {}
            Shape::Single { metadata, is_empty } => {
                self.insert(metadata.partition_key, Latest { position, index: 0, uuid: metadata.uuid }, is_empty)
            }
            Shape::Batch { messages, .. } => {
                for (index, (metadata, content)) in
                    messages.into_iter().enumerate().filter(|(_, (metadata, _))| !metadata.compacted_out())
                {
                    self.insert(metadata.partition_key, Latest { position, index, uuid: None }, content.is_empty());
                }
            }
        }
    }

    fn keeps(&self, key: Option<&String>, position: Position, index: usize, uuid: Option<&String>) -> bool {
        let is_current = |latest: &Latest| {
            (position, index) == (latest.position, latest.index) || (uuid.is_some() && uuid == latest.uuid.as_ref())
        };
        key.is_some_and(|key| self.latest.get(key).is_none_or(is_current))
    }

    /// A batch keeps its length, so that its messages keep their ids.
    pub(crate) fn apply(&mut self, position: Position, entry: &Entry) -> Option<Kept> {
        let last_index = if entry.header.is_batch() { entry.header.messages as i32 - 1 } else { -1 };
        let whole = Kept { body: entry.body.clone(), last_index, blanked: 0 };
        let (payload, compression, messages) = match shape_of(entry).unwrap_or(Shape::Opaque) {
            Shape::Opaque => {
                let is_message = !entry.header.is_lost() && !entry.header.is_marker();
                self.has_kept_opaque |= is_message;
                return is_message.then_some(whole);
            }
            Shape::Single { metadata, is_empty } => {
                let (key, is_last) =
                    (metadata.partition_key.as_ref(), Chunk::of(&metadata).is_none_or(|it| it.is_last));
                // A loose chunk's stamp does not say whether its message is finished.
                let from = self.unfinished_from.filter(|_| entry.header.is_early_chunk());
                let from =
                    from.or_else(|| Some(self.latest.get(key?)?.position).filter(|_| !entry.header.is_early_chunk()));
                let may_be_unfinished = !is_last && key.is_some() && from.is_some_and(|from| position >= from);
                let is_latest = self.keeps(key, position, 0, metadata.uuid.as_ref());
                return (may_be_unfinished || (is_latest && (!is_empty || self.has_kept_opaque))).then_some(whole);
            }
            Shape::Batch { payload, compression, messages } => (payload, compression, messages),
        };
        let (mut batch, mut last_kept, mut blanked, mut is_changed) = (Vec::new(), None, 0, false);
        for (index, (metadata, content)) in messages.iter().enumerate() {
            if (!content.is_empty() || self.has_kept_opaque)
                && self.keeps(metadata.partition_key.as_ref(), position, index, None)
            {
                push_to_batch(&mut batch, metadata, content);
                last_kept = Some(index as i32);
            } else {
                push_to_batch(
                    &mut batch,
                    &SingleMessageMetadata { compacted_out: Some(true), ..Default::default() },
                    &[],
                );
                blanked += 1;
                is_changed |= !metadata.compacted_out();
            }
        }
        let (last_kept, size) = (last_kept?, NewSize { uncompressed_size: batch.len() as u32 });
        let content = is_changed.then(|| compression.compress(batch.into()).ok()).flatten();
        let body = content.map_or(whole.body, |content| payload.with_content(&size, &content));
        Some(Kept { body, last_index: last_kept, blanked })
    }
}

/// What an entry of a view has kept.
pub(crate) fn kept_in(entry: &Entry) -> Option<Kept> {
    KeyFilter { has_kept_opaque: true, ..KeyFilter::default() }.apply(Position { segment: 0, entry: 0 }, entry)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::{EntryHeader, NewEntry, Stamp};

    type Keyed = (Option<String>, String);

    fn entry_of(messages: &[Keyed], compression: Compression) -> Entry {
        let (mut metadata, mut content) = (MessageMetadata::default(), Vec::new());
        if let [(key, value)] = messages {
            metadata.partition_key = key.clone();
            content = value.clone().into();
        } else {
            metadata.num_messages_in_batch = Some(messages.len() as i32);
            for (key, value) in messages {
                let single = SingleMessageMetadata {
                    partition_key: key.clone(),
                    payload_size: value.len() as i32,
                    ..Default::default()
                };
                push_to_batch(&mut content, &single, value.as_bytes());
            }
        }
        metadata.compression = Some(compression.into());
        metadata.uncompressed_size = Some(content.len() as u32);
        let body = Payload::encode(&metadata, &compression.compress(content.into()).unwrap());
        let new =
            NewEntry { body, messages: messages.len() as u32, is_batch: messages.len() > 1, ..NewEntry::default() };
        Entry { header: EntryHeader::after(&Stamp::default(), &new, 0), body: new.body }
    }

    fn keys_and_values(entry: &Entry) -> Vec<(String, Bytes)> {
        let payload = Payload::parse(entry.body.clone()).unwrap();
        match shape_of(entry).unwrap() {
            Shape::Single { metadata, .. } => {
                let compression = Compression::try_from(metadata.compression()).unwrap();
                let value = compression.decompress(payload.content(), metadata.uncompressed_size() as usize).unwrap();
                vec![(metadata.partition_key.unwrap(), value)]
            }
            Shape::Batch { messages, .. } => {
                let kept = messages.into_iter().filter(|(metadata, _)| !metadata.compacted_out());
                let kept: Vec<_> = kept.map(|(metadata, value)| (metadata.partition_key.unwrap(), value)).collect();
                assert_eq!(kept_in_batch(entry)[0].count_ones() as usize, kept.len());
                kept
            }
            Shape::Opaque => unreachable!(),
        }
    }

    #[test]
    fn view_after_view_holds_exactly_each_keys_latest_value() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut table, mut view) = (BTreeMap::<String, Bytes>::new(), Vec::<(Position, Entry)>::new());
            for segment in 0..4 {
                let mut filter = KeyFilter::default();
                for entry in 0..10 {
                    let message = |index| {
                        let key = (random.u8(..10) > 0).then(|| format!("k{}", random.u8(..25)));
                        (key, if random.u8(..5) == 0 { String::new() } else { format!("{segment}:{entry}:{index}") })
                    };
                    let messages: Vec<Keyed> = (0..1 + entry % 4).map(message).collect();
                    table.extend(messages.iter().filter_map(|(key, value)| Some((key.clone()?, value.clone().into()))));
                    view.push((
                        Position { segment, entry },
                        entry_of(&messages, Compression::try_from(random.i32(0..5)).unwrap()),
                    ));
                    view.last().into_iter().for_each(|(position, entry)| filter.note(*position, entry));
                }
                view.retain_mut(|(position, entry)| {
                    filter.apply(*position, entry).map(|kept| entry.body = kept.body).is_some()
                });
                table.retain(|_, value| !value.is_empty());
                let mut held: Vec<_> = view.iter().flat_map(|(_, entry)| keys_and_values(entry)).collect();
                held.sort();
                assert_eq!(held, table.clone().into_iter().collect::<Vec<_>>(), "seed {seed}");
            }
        }
    }
}
