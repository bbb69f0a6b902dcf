//! What is left of an entry once messages are erased from it.
//!
//! A message in a batch is replaced by an empty one, so that its neighbours keep their indexes. An entry with no message
//! left keeps only the metadata that deduplication and replication go by.

use bytes::Bytes;
use prost::Message;

use super::keys::spellings_of;
use super::payload::METADATA_FROM;
use super::replica::is_position_property;
use super::{Compression, KeyValue, MessageMetadata, Payload, SingleMessageMetadata, next_in_batch, push_to_batch};

/// How field 1001 begins. It comes first in the metadata, so that dispatch can tell it without parsing.
const FIELD_KEY: [u8; 2] = [0xca, 0x3e];
const FIELD: u32 = 1001;
/// The fields that say where an entry stands among others, and nothing of its messages.
const NEUTRAL_FIELDS: [u32; 14] = [1, 2, 3, 5, 7, 11, 20, 22, 23, 24, 26, 27, 29, 1000];

#[derive(Clone, PartialEq, Message)]
pub struct Blanks {
    /// No message is left.
    #[prost(bool, tag = 1)]
    pub is_whole: bool,
    #[prost(message, repeated, tag = 2)]
    marks: Vec<Mark>,
}

/// What one erasure has taken.
#[derive(Clone, PartialEq, Message)]
struct Mark {
    #[prost(fixed64, tag = 1)]
    erasure: u64,
    #[prost(uint32, repeated, tag = 2)]
    indexes: Vec<u32>,
}

#[derive(Message)]
struct Front {
    #[prost(message, required, tag = 1001)]
    blanks: Blanks,
}

/// The fields of a batch's own metadata that change with its content.
#[derive(Message)]
struct Amendment {
    #[prost(string, optional, tag = 6)]
    partition_key: Option<String>,
    #[prost(uint32, optional, tag = 9)]
    uncompressed_size: Option<u32>,
    #[prost(bool, optional, tag = 17)]
    partition_key_b64_encoded: Option<bool>,
    #[prost(bytes = "bytes", optional, tag = 18)]
    ordering_key: Option<Bytes>,
}

/// Names the erasure that takes a message, if one does.
pub trait Selection {
    fn by_index(&self, index: u32) -> Option<u64>;
    fn by_key(&self, key: &str) -> Option<u64>;
    fn has_keys(&self) -> bool;
}

#[derive(Default)]
pub struct Blanked {
    /// `None` if the entry stays as it is.
    pub body: Option<Bytes>,
    /// Its content is encrypted or malformed, and may still have a message that is to go.
    pub is_opaque: bool,
}

/// One message of a batch, with its bytes as they are stored.
struct Batched {
    metadata: SingleMessageMetadata,
    stored: Bytes,
}

impl Blanks {
    #[inline]
    pub fn are_in(body: &[u8]) -> bool {
        body.get(METADATA_FROM..METADATA_FROM + FIELD_KEY.len()) == Some(&FIELD_KEY)
    }

    #[inline]
    pub fn of(body: &[u8]) -> Option<Self> {
        Self::are_in(body).then(|| Self::decode_length_delimited(&body[METADATA_FROM + FIELD_KEY.len()..]).ok())?
    }

    fn indexes(&self) -> impl Iterator<Item = u32> {
        self.marks.iter().flat_map(|mark| mark.indexes.iter().copied())
    }

    pub fn count_by(&self, erasure: u64) -> usize {
        self.marks.iter().filter(|mark| mark.erasure == erasure).map(|mark| mark.indexes.len()).sum()
    }

    /// An `ack_set` with a 1 for each message that is left of `count`.
    pub fn remaining(&self, count: u32) -> Vec<i64> {
        let word = |index: u32| (u64::MAX >> 64u32.saturating_sub(count - index * 64)) as i64;
        let mut words =
            Vec::from_iter((0..count.div_ceil(64)).map(|index| if self.is_whole { 0 } else { word(index) }));
        self.indexes()
            .filter(|index| *index < count)
            .for_each(|index| words[index as usize / 64] &= !(1 << (index % 64)));
        words
    }

    fn add(&mut self, erasure: u64, index: u32) {
        match self.marks.iter_mut().find(|mark| mark.erasure == erasure) {
            Some(mark) => mark.indexes.push(index),
            None => self.marks.push(Mark { erasure, indexes: vec![index] }),
        }
    }
}

fn unpack(payload: &Payload, metadata: &MessageMetadata, count: u32) -> Option<Vec<Batched>> {
    let mut rest =
        super::uncompressed(metadata, payload.content()).ok().filter(|_| metadata.encryption_keys.is_empty())?;
    let next = |_| {
        let whole = rest.clone();
        let (metadata, _) = next_in_batch(&mut rest).ok()?;
        Some(Batched { metadata, stored: whole.slice(..whole.len() - rest.len()) })
    };
    (0..count).map(next).collect()
}

fn stub(payload: &Payload, blanks: Blanks) -> Bytes {
    let is_kept = |tag, value: &[u8]| NEUTRAL_FIELDS.contains(&tag) || is_position_property(tag, value);
    let front = Front { blanks: Blanks { is_whole: true, ..blanks } };
    Payload::assemble(&[&front.encode_to_vec(), &payload.fields(is_kept).unwrap_or_default()], &[])
}

/// Erases what `selection` names from an entry of `count` messages. Doing it twice changes nothing more.
pub fn blank(body: &Bytes, count: u32, selection: &impl Selection) -> Blanked {
    let mut blanks = Blanks::of(body).unwrap_or_default();
    let Some(payload) = Payload::stored(body.clone()).ok().filter(|_| !blanks.is_whole) else {
        return Blanked::default();
    };
    let (metadata, count) = (payload.metadata::<MessageMetadata>().ok(), count.max(1));
    let by_any = |key: Option<&str>, is_base64| spellings_of(key, is_base64).find_map(|key| selection.by_key(&key));
    let by_outer_key =
        || metadata.as_ref().and_then(|it| by_any(it.partition_key.as_deref(), it.partition_key_b64_encoded()));
    let batch = metadata.as_ref().filter(|metadata| metadata.num_messages_in_batch.is_some());
    let messages = batch.and_then(|metadata| unpack(&payload, metadata, count));
    let (before, mut left) = (blanks.remaining(count), Vec::new());
    let mut is_changed = false;
    for index in (0..count).filter(|index| before[*index as usize / 64] >> (index % 64) & 1 == 1) {
        let message = messages.as_ref().map(|messages| &messages[index as usize].metadata);
        let by_key = || match message {
            Some(message) => by_any(message.partition_key.as_deref(), message.partition_key_b64_encoded()),
            // A batch's own key is that of its first message.
            None => by_outer_key().filter(|_| count == 1),
        };
        match selection.by_index(index).or_else(by_key) {
            Some(erasure) => {
                blanks.add(erasure, index);
                is_changed = true;
            }
            // If it is named, it counts as erased, since the batch may still have its keys.
            None if message.is_some_and(SingleMessageMetadata::compacted_out) => {}
            None => left.push(index as usize),
        }
    }
    if is_changed && left.is_empty() {
        return Blanked { body: Some(stub(&payload, blanks)), is_opaque: false };
    }
    let shows_key = batch.is_some() && by_outer_key().is_some();
    let repacked = batch.zip(messages.as_ref()).filter(|_| is_changed || shows_key);
    if let Some(body) = repacked.and_then(|(batch, messages)| repack(&payload, batch, messages, &left, &blanks)) {
        return Blanked { body: Some(body), is_opaque: false };
    }
    let is_unseen = metadata.is_none() || (messages.is_none() && count > 1);
    let is_named = || (0..count).any(|index| selection.by_index(index).is_some());
    let is_kept = |tag, _: &[u8]| tag != FIELD && !(shows_key && matches!(tag, 6 | 17));
    let fields = (is_changed || shows_key).then(|| payload.fields(is_kept).ok()).flatten();
    Blanked {
        body: fields.map(|fields| Payload::assemble(&[&Front { blanks }.encode_to_vec(), &fields], &payload.content())),
        is_opaque: is_changed || (is_unseen && (selection.has_keys() || is_named())),
    }
}

/// Clients copy the first message's keys and properties to the batch, which keeps only those that a message has.
fn repack(
    payload: &Payload,
    batch: &MessageMetadata,
    messages: &[Batched],
    left: &[usize],
    blanks: &Blanks,
) -> Option<Bytes> {
    let mut content = Vec::new();
    for (index, Batched { metadata, stored }) in messages.iter().enumerate() {
        if left.binary_search(&index).is_ok() {
            content.extend_from_slice(stored);
        } else {
            let (compacted_out, sequence_id) = (Some(true), metadata.sequence_id);
            push_to_batch(
                &mut content,
                &SingleMessageMetadata { compacted_out, sequence_id, ..Default::default() },
                &[],
            );
        }
    }
    let kept = || left.iter().map(|index| &messages[*index].metadata);
    let keyed = kept().find(|it| it.partition_key == batch.partition_key).or(kept().next());
    let keyed = keyed.filter(|_| batch.partition_key.is_some());
    let ordered = kept().find(|it| it.ordering_key == batch.ordering_key).or(kept().next());
    let amendment = Amendment {
        partition_key: keyed.and_then(|it| it.partition_key.clone()),
        partition_key_b64_encoded: keyed.and_then(|it| it.partition_key_b64_encoded),
        ordering_key: batch.ordering_key.as_ref().and(ordered.and_then(|it| it.ordering_key.clone())),
        uncompressed_size: Some(content.len() as u32),
    };
    let has_property = |value: &[u8]| {
        KeyValue::decode_length_delimited(value).is_ok_and(|pair| kept().any(|it| it.properties.contains(&pair)))
    };
    let fields = payload.fields(|tag, value| match tag {
        4 => is_position_property(tag, value) || has_property(value),
        12 => kept().any(|it| it.event_time == batch.event_time),
        _ => !matches!(tag, 6 | 9 | 17 | 18 | FIELD),
    });
    let content = Compression::try_from(batch.compression()).ok()?.compress(content.into()).ok()?;
    let front = Front { blanks: blanks.clone() }.encode_to_vec();
    Some(Payload::assemble(&[&front, &fields.ok()?, &amendment.encode_to_vec()], &content))
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Taking(&'static str, Vec<u32>);

    impl Selection for Taking {
        fn by_index(&self, index: u32) -> Option<u64> {
            self.1.contains(&index).then_some(1)
        }

        fn by_key(&self, key: &str) -> Option<u64> {
            (key == self.0).then_some(2)
        }

        fn has_keys(&self) -> bool {
            !self.0.is_empty()
        }
    }

    fn single(key: &str, text: &str) -> SingleMessageMetadata {
        SingleMessageMetadata {
            partition_key: Some(key.into()),
            ordering_key: Some(Bytes::copy_from_slice(key.as_bytes())),
            properties: vec![KeyValue { key: "of".into(), value: key.into() }],
            payload_size: text.len() as i32,
            ..Default::default()
        }
    }

    fn batch(keys: &[&str], compression: Compression, is_encrypted: bool) -> Bytes {
        let mut content = Vec::new();
        for (index, key) in keys.iter().enumerate() {
            let text = format!("{key} says {index}");
            push_to_batch(&mut content, &single(key, &text), text.as_bytes());
        }
        let first = single(keys[0], "");
        let metadata = MessageMetadata {
            producer_name: "till".into(),
            sequence_id: 7,
            partition_key: first.partition_key,
            ordering_key: first.ordering_key.filter(|_| !is_encrypted),
            properties: if is_encrypted { Vec::new() } else { first.properties },
            compression: Some(compression.into()),
            uncompressed_size: Some(content.len() as u32),
            num_messages_in_batch: Some(keys.len() as i32),
            encryption_keys: is_encrypted.then(Bytes::new).into_iter().collect(),
            ..Default::default()
        };
        let content = if is_encrypted { vec![9; 40].into() } else { compression.compress(content.into()).unwrap() };
        Payload::encode(&metadata, &content)
    }

    fn has(bytes: &[u8], text: &str) -> bool {
        bytes.windows(text.len()).any(|window| window == text.as_bytes())
    }

    #[test]
    fn a_batch_loses_just_the_chosen_messages() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let keys = Vec::from_iter((0..random.u32(1..140)).map(|_| ["alice", "bob", "carol"][random.usize(..3)]));
            let (count, compression) = (keys.len() as u32, Compression::try_from(random.i32(0..5)).unwrap());
            let taking = Taking("alice", (0..count).filter(|_| random.u8(..5) == 0).collect());
            let goes = |index: usize| keys[index] == "alice" || taking.1.contains(&(index as u32));
            let whole = batch(&keys, compression, false);
            // In two steps, as two erasures would.
            let first = blank(&whole, count, &Taking("", taking.1.clone())).body.unwrap_or(whole);
            let body = blank(&first, count, &taking).body.unwrap_or(first);
            assert!(blank(&body, count, &taking).body.is_none(), "seed {seed}");

            let (payload, blanks) = (Payload::parse(body.clone()).unwrap(), Blanks::of(&body).unwrap_or_default());
            let metadata: MessageMetadata = payload.metadata().unwrap();
            let gone = (0..keys.len()).filter(|index| goes(*index)).count();
            assert_eq!((metadata.producer_name.as_str(), metadata.sequence_id), ("till", 7));
            assert_eq!((blanks.count_by(1) + blanks.count_by(2), blanks.is_whole), (gone, gone == keys.len()));
            assert!(!has(&body, "alice"), "seed {seed}");
            let messages = if blanks.is_whole { Vec::new() } else { payload.batched(&metadata).unwrap() };
            for (index, (metadata, text)) in messages.iter().enumerate() {
                assert_eq!(blanks.remaining(count)[index / 64] >> (index % 64) & 1 == 0, goes(index));
                if goes(index) {
                    assert!(text.is_empty() && metadata.compacted_out() && metadata.partition_key.is_none());
                } else {
                    let sent = format!("{} says {index}", keys[index]);
                    assert_eq!((metadata, &text[..]), (&single(keys[index], &sent), sent.as_bytes()));
                }
            }
        }
    }

    #[test]
    fn a_batch_of_one_key_keeps_that_key_when_one_message_goes() {
        let body = blank(&batch(&["bob", "bob"], Compression::Lz4, false), 2, &Taking("", vec![0])).body.unwrap();
        let metadata: MessageMetadata = Payload::parse(body).unwrap().metadata().unwrap();
        assert_eq!((metadata.partition_key(), metadata.ordering_key()), ("bob", &b"bob"[..]));
    }

    #[test]
    fn an_encrypted_batch_is_opaque_until_all_of_it_is_named() {
        let body = batch(&["alice", "bob"], Compression::None, true);
        let by_key = blank(&body, 2, &Taking("alice", Vec::new()));
        let stripped = by_key.body.unwrap();
        assert!(by_key.is_opaque && !has(&stripped, "alice"));
        assert_eq!(Blanks::of(&stripped).unwrap().remaining(2), [0b11]);

        let first = blank(&body, 2, &Taking("", vec![0]));
        let hidden = first.body.unwrap();
        assert!(first.is_opaque && blank(&hidden, 2, &Taking("", vec![0])).is_opaque);
        assert_eq!(Blanks::of(&hidden).unwrap().remaining(2), [0b10]);
        let both = blank(&hidden, 2, &Taking("", vec![1]));
        assert!(!both.is_opaque && Payload::parse(both.body.unwrap()).unwrap().content().is_empty());
    }
}
