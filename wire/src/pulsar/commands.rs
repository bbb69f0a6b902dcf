//! The bodies of Pulsar's commands, with the fields that Geminga uses.
//!
//! Fields and commands numbered from 1000 are Geminga's own. They go only to a peer that announced them in its
//! [`FeatureFlags`].

use bytes::Bytes;
use prost::{Enumeration, Message};

use super::MessageIdData;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum ServerError {
    Unknown = 0,
    Metadata = 1,
    Persistence = 2,
    Authentication = 3,
    Authorization = 4,
    ConsumerBusy = 5,
    ServiceNotReady = 6,
    QuotaHold = 7,
    QuotaException = 8,
    Checksum = 9,
    UnsupportedVersion = 10,
    TopicNotFound = 11,
    SubscriptionNotFound = 12,
    ConsumerNotFound = 13,
    TooManyRequests = 14,
    TopicTerminated = 15,
    ProducerBusy = 16,
    InvalidTopicName = 17,
    IncompatibleSchema = 18,
    ConsumerAssign = 19,
    NotAllowed = 22,
    ProducerFenced = 25,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum SubType {
    Exclusive = 0,
    Shared = 1,
    Failover = 2,
    KeyShared = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum InitialPosition {
    Latest = 0,
    Earliest = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum AckType {
    Individual = 0,
    Cumulative = 1,
}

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
pub struct FeatureFlags {
    #[prost(bool, optional, tag = 5)]
    pub supports_get_partitioned_metadata_without_auto_creation: Option<bool>,
    #[prost(bool, optional, tag = 1000)]
    pub supports_geminga: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Connect {
    #[prost(string, required, tag = 1)]
    pub client_version: String,
    #[prost(int32, optional, tag = 4)]
    pub protocol_version: Option<i32>,
    #[prost(message, optional, tag = 10)]
    pub feature_flags: Option<FeatureFlags>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Connected {
    #[prost(string, required, tag = 1)]
    pub server_version: String,
    #[prost(int32, optional, tag = 2)]
    pub protocol_version: Option<i32>,
    #[prost(int32, optional, tag = 3)]
    pub max_message_size: Option<i32>,
    #[prost(message, optional, tag = 4)]
    pub feature_flags: Option<FeatureFlags>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Subscribe {
    #[prost(string, required, tag = 1)]
    pub topic: String,
    #[prost(string, required, tag = 2)]
    pub subscription: String,
    #[prost(enumeration = "SubType", required, tag = 3)]
    pub sub_type: i32,
    #[prost(uint64, required, tag = 4)]
    pub consumer_id: u64,
    #[prost(uint64, required, tag = 5)]
    pub request_id: u64,
    #[prost(string, optional, tag = 6)]
    pub consumer_name: Option<String>,
    #[prost(bool, optional, tag = 8)]
    pub durable: Option<bool>,
    #[prost(message, optional, tag = 9)]
    pub start_message_id: Option<MessageIdData>,
    #[prost(enumeration = "InitialPosition", optional, tag = 13)]
    pub initial_position: Option<i32>,
    #[prost(bool, optional, tag = 15)]
    pub force_topic_creation: Option<bool>,
    #[prost(uint64, optional, tag = 16)]
    pub start_message_rollback_duration_sec: Option<u64>,
    #[prost(uint64, optional, tag = 19)]
    pub consumer_epoch: Option<u64>,
    /// The reader already has the whole entry at `start_message_id`, so its removal is no gap.
    #[prost(bool, optional, tag = 1000)]
    pub start_is_read: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Producer {
    #[prost(string, required, tag = 1)]
    pub topic: String,
    #[prost(uint64, required, tag = 2)]
    pub producer_id: u64,
    #[prost(uint64, required, tag = 3)]
    pub request_id: u64,
    #[prost(string, optional, tag = 4)]
    pub producer_name: Option<String>,
    #[prost(uint64, optional, tag = 8)]
    pub epoch: Option<u64>,
    #[prost(bool, optional, tag = 9)]
    pub user_provided_producer_name: Option<bool>,
    #[prost(int32, optional, tag = 10)]
    pub producer_access_mode: Option<i32>,
    #[prost(string, optional, tag = 13)]
    pub initial_subscription_name: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Send {
    #[prost(uint64, required, tag = 1)]
    pub producer_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub sequence_id: u64,
    #[prost(int32, optional, tag = 3)]
    pub num_messages: Option<i32>,
    #[prost(uint64, optional, tag = 6)]
    pub highest_sequence_id: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SendReceipt {
    #[prost(uint64, required, tag = 1)]
    pub producer_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub sequence_id: u64,
    #[prost(message, optional, tag = 3)]
    pub message_id: Option<MessageIdData>,
    #[prost(uint64, optional, tag = 4)]
    pub highest_sequence_id: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SendError {
    #[prost(uint64, required, tag = 1)]
    pub producer_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub sequence_id: u64,
    #[prost(enumeration = "ServerError", required, tag = 3)]
    pub error: i32,
    #[prost(string, required, tag = 4)]
    pub message: String,
}

/// Pulsar's `MESSAGE`.
#[derive(Clone, PartialEq, Message)]
pub struct Delivery {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(message, required, tag = 2)]
    pub message_id: MessageIdData,
    #[prost(uint32, optional, tag = 3)]
    pub redelivery_count: Option<u32>,
    #[prost(int64, repeated, packed = "false", tag = 4)]
    pub ack_set: Vec<i64>,
    #[prost(uint64, optional, tag = 5)]
    pub consumer_epoch: Option<u64>,
    /// A span, so that the client's clock decides nothing.
    #[prost(uint64, optional, tag = 1000)]
    pub expires_in_ms: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Ack {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(enumeration = "AckType", required, tag = 2)]
    pub ack_type: i32,
    #[prost(message, repeated, tag = 3)]
    pub message_id: Vec<MessageIdData>,
    #[prost(uint64, optional, tag = 8)]
    pub request_id: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Flow {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(uint32, required, tag = 2)]
    pub message_permits: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Unsubscribe {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub request_id: u64,
    #[prost(bool, optional, tag = 3)]
    pub force: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Success {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Error {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(enumeration = "ServerError", required, tag = 2)]
    pub error: i32,
    #[prost(string, required, tag = 3)]
    pub message: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct CloseProducer {
    #[prost(uint64, required, tag = 1)]
    pub producer_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub request_id: u64,
    /// Every send that was stored has had its receipt.
    #[prost(bool, optional, tag = 1000)]
    pub is_drained: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct CloseConsumer {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub request_id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct ProducerSuccess {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(string, required, tag = 2)]
    pub producer_name: String,
    #[prost(int64, optional, tag = 3)]
    pub last_sequence_id: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = 4)]
    pub schema_version: Option<Bytes>,
    #[prost(bool, optional, tag = 6)]
    pub producer_ready: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Ping {}

#[derive(Clone, PartialEq, Message)]
pub struct Pong {}

#[derive(Clone, PartialEq, Message)]
pub struct Redeliver {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(message, repeated, tag = 2)]
    pub message_ids: Vec<MessageIdData>,
    #[prost(uint64, optional, tag = 3)]
    pub consumer_epoch: Option<u64>,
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
}

#[derive(Clone, PartialEq, Message)]
pub struct Seek {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub request_id: u64,
    #[prost(message, optional, tag = 3)]
    pub message_id: Option<MessageIdData>,
    #[prost(uint64, optional, tag = 4)]
    pub message_publish_time: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetLastMessageId {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub request_id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetLastMessageIdResponse {
    #[prost(message, required, tag = 1)]
    pub last_message_id: MessageIdData,
    #[prost(uint64, required, tag = 2)]
    pub request_id: u64,
    #[prost(message, optional, tag = 3)]
    pub consumer_mark_delete_position: Option<MessageIdData>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetSchema {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetSchemaResponse {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(enumeration = "ServerError", optional, tag = 2)]
    pub error_code: Option<i32>,
    #[prost(string, optional, tag = 3)]
    pub error_message: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct AckResponse {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(enumeration = "ServerError", optional, tag = 4)]
    pub error: Option<i32>,
    #[prost(string, optional, tag = 5)]
    pub message: Option<String>,
    #[prost(uint64, optional, tag = 6)]
    pub request_id: Option<u64>,
}

/// Tells a consumer or reader that it was moved past messages.
#[derive(Clone, PartialEq, Message)]
pub struct GapNotice {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    /// Echoed in [`GapSeen`].
    #[prost(uint64, required, tag = 2)]
    pub number: u64,
    #[prost(string, required, tag = 3)]
    pub cause: String,
    #[prost(message, optional, tag = 4)]
    pub first: Option<MessageIdData>,
    #[prost(message, required, tag = 5)]
    pub last: MessageIdData,
    /// Absent where it cannot be proved.
    #[prost(uint64, optional, tag = 6)]
    pub messages: Option<u64>,
    #[prost(message, optional, tag = 7)]
    pub resumes_at: Option<MessageIdData>,
}

/// The application has been told of a gap, so the subscription may forget it.
#[derive(Clone, PartialEq, Message)]
pub struct GapSeen {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub number: u64,
}

/// From a broker in a cluster, which promises some bytes in every interval from now on.
#[derive(Clone, PartialEq, Message)]
pub struct Heartbeat {
    #[prost(uint32, required, tag = 1)]
    pub interval_ms: u32,
    /// Every live broker, under each of its schemes. Empty if there is no change.
    #[prost(string, repeated, tag = 2)]
    pub broker_urls: Vec<String>,
}
