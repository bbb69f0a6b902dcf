//! How Pulsar maps a message's key to a consumer or a partition.

use std::borrow::Cow;

use base64::Engine;
use prost::encoding::decode_varint;

use super::payload::for_each_field;

/// Murmur3's 32-bit hash with seed 0, less its sign bit.
pub fn murmur3(key: &[u8]) -> u32 {
    let scramble = |word: u32| word.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
    let (words, tail) = key.as_chunks::<4>();
    let mix = |hash: u32, word: &[u8; 4]| {
        (hash ^ scramble(u32::from_le_bytes(*word))).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
    };
    let tail = tail.iter().rfold(0, |word, byte| word << 8 | u32::from(*byte));
    let hash = words.iter().fold(0, mix) ^ scramble(tail) ^ key.len() as u32;
    let hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
    let hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    (hash ^ hash >> 16) & i32::MAX as u32
}

/// Java's `String.hashCode`, less its sign bit.
pub fn java_hash(key: &str) -> u32 {
    key.encode_utf16().fold(0u32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into())) & i32::MAX as u32
}

/// The slot by which a Key_Shared subscription routes a stored payload. Those without a key spread over all slots.
///
/// Each delivery asks, so this decodes no more of the metadata than it needs.
pub fn slot_of(payload: &[u8]) -> u16 {
    let (mut producer, mut sequence_id, mut key, mut is_base64, mut ordering_key) = (&[][..], 0, None, false, None);
    let _ = for_each_field(payload, |tag, _, mut value| {
        // A number, or the length of what follows.
        let number = decode_varint(&mut value).unwrap_or_default();
        match tag {
            1 => producer = value,
            2 => sequence_id = number,
            6 => key = Some(value),
            17 => is_base64 = number != 0,
            18 => ordering_key = Some(value),
            _ => {}
        }
    });
    let hash = match (ordering_key, key) {
        (None, Some(key)) if is_base64 => {
            base64::engine::general_purpose::STANDARD.decode(key).map_or_else(|_| murmur3(key), |key| murmur3(&key))
        }
        (Some(key), _) | (None, Some(key)) => murmur3(key),
        (None, None) => murmur3(&[producer, format!("-{sequence_id}").as_bytes()].concat()),
    };
    (hash as u16).max(1)
}

/// A key as it is stored, and the text that it stands for if it is marked as Base64.
pub fn spellings_of(key: Option<&str>, is_base64: bool) -> impl Iterator<Item = Cow<'_, str>> {
    let decode = |key| String::from_utf8(base64::engine::general_purpose::STANDARD.decode(key).ok()?).ok();
    key.map(Cow::from).into_iter().chain(key.filter(|_| is_base64).and_then(decode).map(Cow::from))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pulsar::{MessageMetadata, Payload};

    #[test]
    fn a_slot_follows_the_ordering_key_then_the_key_then_the_send() {
        let plain = MessageMetadata { producer_name: "p".into(), sequence_id: 300, ..MessageMetadata::default() };
        let keyed = MessageMetadata { partition_key: Some("dGVzdA==".into()), ..plain.clone() };
        let encoded = MessageMetadata { partition_key_b64_encoded: Some(true), ..keyed.clone() };
        let ordered = MessageMetadata { ordering_key: Some(vec![0xff; 200].into()), ..encoded.clone() };
        let hashed: [&[u8]; 4] = [b"p-300", b"dGVzdA==", b"test", &[0xff; 200]];
        for (metadata, hashed) in [plain, keyed, encoded, ordered].iter().zip(hashed) {
            assert_eq!(slot_of(&Payload::encode(metadata, b"content")), murmur3(hashed) as u16);
        }
    }

    #[test]
    fn the_hash_is_murmur3s() {
        let known = [
            ("", 0u32),
            ("test", 0xba6b_d213),
            ("Hello, world!", 0xc036_3e43),
            ("The quick brown fox jumps over the lazy dog", 0x2e4f_f723),
        ];
        for (key, hash) in known {
            assert_eq!(murmur3(key.as_bytes()), hash & 0x7fff_ffff, "{key}");
        }
    }
}
