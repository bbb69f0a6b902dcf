//! Stored values: one byte of format version, then protobuf, so that a later field reads as its default.

use crate::Error;

pub(crate) const FORMAT_VERSION: u8 = 1;

pub trait Record: prost::Message + Default {}

impl<R: prost::Message + Default> Record for R {}

pub fn encode(record: &impl Record) -> Vec<u8> {
    let mut value = Vec::with_capacity(1 + record.encoded_len());
    value.push(FORMAT_VERSION);
    record.encode_raw(&mut value);
    value
}

pub fn decode<R: Record>(key: &str, value: &[u8]) -> Result<R, Error> {
    match value.split_first() {
        Some((&FORMAT_VERSION, body)) => R::decode(body).map_err(|error| unreadable(key, error)),
        Some((version, _)) => {
            Err(unreadable(key, format!("its format version is {version}; this release reads {FORMAT_VERSION}")))
        }
        None => Err(unreadable(key, "it is empty")),
    }
}

pub fn unreadable(key: &str, reason: impl ToString) -> Error {
    Error::Unreadable { key: key.into(), reason: reason.to_string() }
}
