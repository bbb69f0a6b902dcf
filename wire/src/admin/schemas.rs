use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One version of a topic's schema.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct SchemaVersion {
    /// Its number, from 0.
    pub version: u64,
    /// Pulsar's name for its type, such as `AVRO`, `JSON` or `STRING`.
    #[serde(rename = "type")]
    pub kind: String,
    /// When it was stored, in milliseconds since the Unix epoch.
    pub timestamp: u64,
    /// The definition, which is empty for a primitive type.
    pub data: String,
    /// What its first user attached to it.
    pub properties: BTreeMap<String, String>,
}

/// A schema to upload or to test. As JSON, it is the file that `pulsar-admin schemas upload` takes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct Schema {
    /// Pulsar's name for its type, such as `AVRO`, `JSON` or `STRING`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The definition, which is empty for a primitive type.
    #[serde(default, rename = "schema")]
    pub definition: String,
    /// Anything to keep with it.
    #[serde(default)]
    pub properties: BTreeMap<String, String>,
}

impl Schema {
    /// A schema without properties.
    pub fn new(kind: impl Into<String>, definition: impl Into<String>) -> Self {
        Self { kind: kind.into(), definition: definition.into(), properties: BTreeMap::new() }
    }
}
