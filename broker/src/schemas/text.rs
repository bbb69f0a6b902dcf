//! Turns the text of a REST request into the bytes that a schema stands for.

use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::BufMut;
use serde::de::IgnoredAny;

use super::avro_json;
use super::definition::without_spaces;
use super::shape::{Shape, Structure};

pub(crate) struct Encoded {
    pub(crate) key: Option<String>,
    pub(crate) is_key_base64: bool,
    pub(crate) payload: Vec<u8>,
}

pub(super) fn encode_message(
    shape: &Shape,
    has_separate_key: bool,
    key: Option<String>,
    value: String,
) -> Result<Encoded, String> {
    let Structure::KeyValue(halves) = &shape.structure else {
        return Ok(Encoded { key, is_key_base64: false, payload: encode(shape, value)? });
    };
    let (key, value) = (encode(&halves[0], key.ok_or("it has no key")?)?, encode(&halves[1], value)?);
    if has_separate_key {
        return Ok(Encoded { key: Some(BASE64_STANDARD.encode(key)), is_key_base64: true, payload: value });
    }
    let mut payload = Vec::new();
    for half in [key, value] {
        payload.put_u32(half.len() as u32);
        payload.extend(half);
    }
    Ok(Encoded { key: None, is_key_base64: false, payload })
}

fn encode(shape: &Shape, text: String) -> Result<Vec<u8>, String> {
    fn parsed<T: FromStr>(text: &str, kind: &str) -> Result<T, String> {
        text.trim().parse().map_err(|_| format!("{text:.40} is no {kind}"))
    }
    let (kind, not_json) = (shape.kind, |error| format!("it is not JSON: {error}"));
    let is_too_large = |number: f64| number.is_infinite() && text.contains(|it: char| it.is_ascii_digit());
    let too_large = || format!("{text:.40} is too large for a {kind}");
    Ok(match (kind, &shape.structure) {
        ("STRING" | "NONE", _) => text.into_bytes(),
        ("BOOLEAN", _) => vec![parsed::<bool>(&text, kind)?.into()],
        ("INT8", _) => parsed::<i8>(&text, kind)?.to_be_bytes().into(),
        ("INT16", _) => parsed::<i16>(&text, kind)?.to_be_bytes().into(),
        ("INT32", _) => parsed::<i32>(&text, kind)?.to_be_bytes().into(),
        ("INT64", _) => parsed::<i64>(&text, kind)?.to_be_bytes().into(),
        ("DATE" | "TIME" | "TIMESTAMP", _) => parsed::<i64>(&text, "number of milliseconds")?.to_be_bytes().into(),
        ("FLOAT", _) if is_too_large(parsed::<f32>(&text, kind)?.into()) => return Err(too_large()),
        ("DOUBLE", _) if is_too_large(parsed(&text, kind)?) => return Err(too_large()),
        ("FLOAT", _) => parsed::<f32>(&text, kind)?.to_be_bytes().into(),
        ("DOUBLE", _) => parsed::<f64>(&text, kind)?.to_be_bytes().into(),
        ("JSON", _) => serde_json::from_str(&text).map(|IgnoredAny| without_spaces(&text).into()).map_err(not_json)?,
        ("AVRO", Structure::Avro(root)) => avro_json::to_binary(root, &serde_json::from_str(&text).map_err(not_json)?)?,
        _ => return Err(format!("the type {kind} cannot be sent as text")),
    })
}
