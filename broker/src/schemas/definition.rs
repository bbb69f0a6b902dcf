//! A schema as clients give it: its type, its data and its properties.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes};
use geminga_wire::pulsar::{KeyValue, commands};
use prost::Message;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

const PAIR_ENCODING: &str = "kv.encoding.type";
const SEPARATED: &str = "SEPARATED";

/// Pulsar's types, each at its number on the wire.
const KINDS: [&str; 23] = [
    "NONE",
    "STRING",
    "JSON",
    "PROTOBUF",
    "AVRO",
    "BOOLEAN",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "FLOAT",
    "DOUBLE",
    "DATE",
    "TIME",
    "TIMESTAMP",
    "KEY_VALUE",
    "INSTANT",
    "LOCAL_DATE",
    "LOCAL_TIME",
    "LOCAL_DATE_TIME",
    "PROTOBUF_NATIVE",
    "AUTO_CONSUME",
    "EXTERNAL",
];

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Definition {
    #[prost(int32, tag = 1)]
    kind: i32,
    #[prost(bytes = "bytes", tag = 2)]
    pub(super) data: Bytes,
    #[prost(btree_map = "string, string", tag = 3)]
    pub(crate) properties: BTreeMap<String, String>,
}

/// How the admin API writes the data of a KEY_VALUE schema.
#[derive(Deserialize)]
struct Pair {
    key: Box<RawValue>,
    value: Box<RawValue>,
}

fn number_of(kind: &str) -> Result<i32, String> {
    let kind = if kind == "BYTES" { "NONE" } else { kind };
    let number = KINDS.iter().position(|known| *known == kind).map(|number| number as i32);
    number.ok_or_else(|| format!("{kind:.40} is not a type of schema; the types are {}", KINDS.join(", ")))
}

impl Definition {
    /// `None` for a consumer that takes whatever schema the topic has. NONE is a type like any other: Go's for bytes.
    pub(super) fn from_wire(schema: commands::Schema) -> Option<Self> {
        let properties = schema.properties.into_iter().map(|pair| (pair.key, pair.value)).collect();
        Some(Self { kind: schema.kind, data: schema.schema_data, properties })
            .filter(|definition| definition.kind >= 0 && definition.kind() != "AUTO_CONSUME")
    }

    pub(crate) fn into_wire(self, name: String) -> commands::Schema {
        let properties = self.properties.into_iter().map(|(key, value)| KeyValue { key, value }).collect();
        commands::Schema { name, schema_data: self.data, kind: self.kind, properties }
    }

    pub(crate) fn from_text(kind: &str, text: String, properties: BTreeMap<String, String>) -> Result<Self, String> {
        let mut data = text.into_bytes();
        if kind == "KEY_VALUE" {
            let Pair { key, value } = serde_json::from_slice(&std::mem::take(&mut data))
                .map_err(|error| format!("write a KEY_VALUE schema as {{\"key\": …, \"value\": …}}: {error}"))?;
            for half in [key, value] {
                let half = if half.get() == "\"\"" { String::new() } else { without_spaces(half.get()) };
                data.put_u32(half.len() as u32);
                data.put_slice(half.as_bytes());
            }
        }
        Self::new(kind, data.into(), properties)
    }

    pub(crate) fn new(kind: &str, data: Bytes, properties: BTreeMap<String, String>) -> Result<Self, String> {
        Ok(Self { kind: number_of(kind)?, data, properties })
    }

    /// A KEY_VALUE schema whose keys are the messages' own. Each half comes with its name.
    pub(crate) fn pair(halves: [(String, Self); 2]) -> Result<Self, String> {
        let (mut data, mut properties) = (Vec::new(), BTreeMap::from([(PAIR_ENCODING.into(), SEPARATED.into())]));
        for (side, (name, half)) in ["key", "value"].into_iter().zip(halves) {
            data.put_u32(half.data.len() as u32);
            data.put_slice(&half.data);
            let kind = if half.kind() == "NONE" { "BYTES" } else { half.kind() };
            let own = [("name", name), ("type", kind.into()), ("properties", json!(half.properties).to_string())];
            properties.extend(own.map(|(field, value)| (format!("{side}.schema.{field}"), value)));
        }
        Self::new("KEY_VALUE", data.into(), properties)
    }

    pub(super) fn has_separate_key(&self) -> bool {
        self.properties.get(PAIR_ENCODING).is_some_and(|encoding| encoding == SEPARATED)
    }

    pub(crate) fn text(&self) -> String {
        let text = |definition: &Self| String::from_utf8_lossy(&definition.data).into_owned();
        let Some(Ok(halves)) = (self.kind() == "KEY_VALUE").then(|| self.halves()) else { return text(self) };
        let [key, value] = halves.map(|half| match text(&half) {
            json if json.trim_start().starts_with('{') => without_spaces(&json),
            _ => "\"\"".into(),
        });
        format!("{{\"key\":{key},\"value\":{value}}}")
    }

    pub(crate) fn kind(&self) -> &'static str {
        usize::try_from(self.kind).ok().and_then(|number| KINDS.get(number).copied()).unwrap_or("UNKNOWN")
    }

    /// The key's and the value's schemas: each is a length and its data, with its type among the properties.
    pub(super) fn halves(&self) -> Result<[Self; 2], String> {
        let mut rest = self.data.clone();
        let mut next = |side: &str| {
            let length = rest.try_get_i32().ok().map(|length| length.max(0) as usize);
            let length = length.filter(|length| *length <= rest.len()).ok_or("the data is cut short")?;
            let property = |name: &str| self.properties.get(&format!("{side}.schema.{name}"));
            Ok::<_, String>(Self {
                kind: number_of(property("type").map_or("BYTES", String::as_str))?,
                data: rest.split_to(length),
                properties: property("properties").and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default(),
            })
        };
        Ok([next("key")?, next("value")?])
    }
}

/// Keeps the order of attributes, since the bytes of a KEY_VALUE schema are what it is known by.
pub(super) fn without_spaces(json: &str) -> String {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let is_kept = |letter: &char| {
        is_quoted ^= *letter == '"' && !is_escaped;
        is_escaped = *letter == '\\' && !is_escaped;
        is_quoted || !letter.is_ascii_whitespace()
    };
    json.chars().filter(is_kept).collect()
}
