//! The forms in which Pulsar's web APIs write values.

use base64::Engine;
use base64::engine::DecodePaddingMode;
use base64::engine::general_purpose::{GeneralPurpose, PAD};
use geminga_client::MessageId;
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::MessageIdData;
use prost::Message;
use serde::de::{self, Deserialize, Deserializer};
use serde_json::value::RawValue;

pub(super) const BASE64: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, PAD.with_decode_padding_mode(DecodePaddingMode::Indifferent));

/// A string. As in Pulsar, a number or a boolean will do, and is taken as it is written.
pub(super) struct Text(pub(super) String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        match raw.get().as_bytes().first() {
            Some(b'"') => serde_json::from_str(raw.get()).map(Self).map_err(de::Error::custom),
            Some(b'{' | b'[' | b'n') => Err(de::Error::custom(format_args!("{:.40} is not a string", raw.get()))),
            _ => Ok(Self(raw.get().into())),
        }
    }
}

/// A struct would also be read from an array.
pub(super) fn object<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, String> {
    match text.trim_start().starts_with('{') {
        true => serde_json::from_str(text).map_err(|error| error.to_string()),
        false => Err("it is not a JSON object".into()),
    }
}

pub(super) fn id_text(id: &MessageId) -> String {
    BASE64.encode(id.to_wire().encode_to_vec())
}

/// Its two required fields, which decoding would otherwise take for 0.
#[derive(Message)]
struct Required {
    #[prost(uint64, optional, tag = 1)]
    segment: Option<u64>,
    #[prost(uint64, optional, tag = 2)]
    entry: Option<u64>,
}

pub(super) fn id_in(text: &str) -> Result<MessageIdData, String> {
    let is_whole = |bytes: &Vec<u8>| Required::decode(&**bytes).is_ok_and(|id| id.segment.and(id.entry).is_some());
    // A query turns an unescaped plus into a blank.
    let bytes = BASE64.decode(text.replace(' ', "+")).ok().filter(is_whole);
    bytes.and_then(|bytes| MessageIdData::decode(&*bytes).ok()).ok_or_else(|| format!("{text:.40} is not a message id"))
}

/// `None` beyond the year 9999.
pub(super) fn time_text(time: Millis) -> Option<String> {
    Some(jiff::Timestamp::from_millisecond(time.try_into().ok()?).ok()?.to_string())
}
