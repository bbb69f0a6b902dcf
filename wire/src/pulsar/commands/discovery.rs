//! Finding topics, their owners and their schemas.

use bytes::Bytes;
use prost::{Enumeration, Message};

use super::ServerError;
use crate::pulsar::KeyValue;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Outcome {
    Success = 0,
    Failed = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum LookupType {
    Redirect = 0,
    Connect = 1,
    Failed = 2,
}

#[derive(Clone, PartialEq, Message)]
pub struct PartitionedMetadata {
    #[prost(string, required, tag = 1)]
    pub topic: String,
    #[prost(uint64, required, tag = 2)]
    pub request_id: u64,
    #[prost(bool, optional, tag = 6)]
    pub metadata_auto_creation_enabled: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PartitionedMetadataResponse {
    #[prost(uint32, optional, tag = 1)]
    pub partitions: Option<u32>,
    #[prost(uint64, required, tag = 2)]
    pub request_id: u64,
    #[prost(enumeration = "Outcome", optional, tag = 3)]
    pub response: Option<i32>,
    #[prost(enumeration = "ServerError", optional, tag = 4)]
    pub error: Option<i32>,
    #[prost(string, optional, tag = 5)]
    pub message: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Lookup {
    #[prost(string, required, tag = 1)]
    pub topic: String,
    #[prost(uint64, required, tag = 2)]
    pub request_id: u64,
    #[prost(bool, optional, tag = 3)]
    pub authoritative: Option<bool>,
    #[prost(string, optional, tag = 7)]
    pub advertised_listener_name: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct LookupResponse {
    #[prost(string, optional, tag = 1)]
    pub broker_service_url: Option<String>,
    #[prost(string, optional, tag = 2)]
    pub broker_service_url_tls: Option<String>,
    #[prost(enumeration = "LookupType", optional, tag = 3)]
    pub response: Option<i32>,
    #[prost(uint64, required, tag = 4)]
    pub request_id: u64,
    #[prost(bool, optional, tag = 5)]
    pub authoritative: Option<bool>,
    #[prost(enumeration = "ServerError", optional, tag = 6)]
    pub error: Option<i32>,
    #[prost(string, optional, tag = 7)]
    pub message: Option<String>,
    #[prost(bool, optional, tag = 8)]
    pub proxy_through_service_url: Option<bool>,
    #[prost(string, optional, tag = 1000)]
    pub broker_service_url_quic: Option<String>,
    /// The broker that is named is the one that answers, so this connection will do.
    #[prost(bool, optional, tag = 1001)]
    pub is_here: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetSchema {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(string, required, tag = 2)]
    pub topic: String,
    #[prost(bytes = "bytes", optional, tag = 3)]
    pub schema_version: Option<Bytes>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetSchemaResponse {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(enumeration = "ServerError", optional, tag = 2)]
    pub error_code: Option<i32>,
    #[prost(string, optional, tag = 3)]
    pub error_message: Option<String>,
    #[prost(message, optional, tag = 4)]
    pub schema: Option<Schema>,
    #[prost(bytes = "bytes", optional, tag = 5)]
    pub schema_version: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum TopicsMode {
    Persistent = 0,
    NonPersistent = 1,
    All = 2,
}

#[derive(Clone, PartialEq, Message)]
pub struct Schema {
    #[prost(string, required, tag = 1)]
    pub name: String,
    #[prost(bytes = "bytes", required, tag = 3)]
    pub schema_data: Bytes,
    /// Pulsar's `Schema.Type`, which has more values than its protocol file lists.
    #[prost(int32, required, tag = 4)]
    pub kind: i32,
    #[prost(message, repeated, tag = 5)]
    pub properties: Vec<KeyValue>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetOrCreateSchema {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(string, required, tag = 2)]
    pub topic: String,
    #[prost(message, required, tag = 3)]
    pub schema: Schema,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetOrCreateSchemaResponse {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(enumeration = "ServerError", optional, tag = 2)]
    pub error_code: Option<i32>,
    #[prost(string, optional, tag = 3)]
    pub error_message: Option<String>,
    #[prost(bytes = "bytes", optional, tag = 4)]
    pub schema_version: Option<Bytes>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetTopicsOfNamespace {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(string, required, tag = 2)]
    pub namespace: String,
    #[prost(enumeration = "TopicsMode", optional, tag = 3)]
    pub mode: Option<i32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetTopicsOfNamespaceResponse {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(string, repeated, tag = 2)]
    pub topics: Vec<String>,
    #[prost(bool, optional, tag = 3)]
    pub filtered: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchTopicList {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub watcher_id: u64,
    #[prost(string, required, tag = 3)]
    pub namespace: String,
    #[prost(string, required, tag = 4)]
    pub topics_pattern: String,
    /// Of the list that the client has.
    #[prost(string, optional, tag = 5)]
    pub topics_hash: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchTopicListSuccess {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub watcher_id: u64,
    /// Empty if the client has them.
    #[prost(string, repeated, tag = 3)]
    pub topics: Vec<String>,
    #[prost(string, required, tag = 4)]
    pub topics_hash: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct TopicListUpdate {
    #[prost(uint64, required, tag = 1)]
    pub watcher_id: u64,
    #[prost(string, repeated, tag = 2)]
    pub new_topics: Vec<String>,
    #[prost(string, repeated, tag = 3)]
    pub deleted_topics: Vec<String>,
    #[prost(string, required, tag = 4)]
    pub topics_hash: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct CloseWatcher {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub watcher_id: u64,
}
