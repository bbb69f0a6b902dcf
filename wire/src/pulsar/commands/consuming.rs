//! Between a consumer or reader and its topic.

use prost::{Enumeration, Message};

use super::{Schema, ServerError};
use crate::pulsar::{KeyValue, MessageIdData};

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
    /// 0 is the highest.
    #[prost(int32, optional, tag = 7)]
    pub priority_level: Option<i32>,
    #[prost(bool, optional, tag = 8)]
    pub durable: Option<bool>,
    #[prost(message, optional, tag = 9)]
    pub start_message_id: Option<MessageIdData>,
    #[prost(message, repeated, tag = 10)]
    pub metadata: Vec<KeyValue>,
    #[prost(bool, optional, tag = 11)]
    pub read_compacted: Option<bool>,
    #[prost(message, optional, tag = 12)]
    pub schema: Option<Schema>,
    #[prost(enumeration = "InitialPosition", optional, tag = 13)]
    pub initial_position: Option<i32>,
    #[prost(bool, optional, tag = 14)]
    pub replicate_subscription_state: Option<bool>,
    #[prost(bool, optional, tag = 15)]
    pub force_topic_creation: Option<bool>,
    #[prost(uint64, optional, tag = 16)]
    pub start_message_rollback_duration_sec: Option<u64>,
    #[prost(message, optional, tag = 17)]
    pub key_shared_meta: Option<KeySharedMeta>,
    #[prost(message, repeated, tag = 18)]
    pub subscription_properties: Vec<KeyValue>,
    #[prost(uint64, optional, tag = 19)]
    pub consumer_epoch: Option<u64>,
    /// The reader already has the whole entry at `start_message_id`, so its removal is no gap.
    #[prost(bool, optional, tag = 1000)]
    pub start_is_read: Option<bool>,
    /// A reader of the compacted view has values that are as of this entry.
    #[prost(message, optional, tag = 1001)]
    pub served_through: Option<MessageIdData>,
    /// The reader has only what it has acknowledged, so the removal of any later entry is a gap, even of one it was sent.
    #[prost(bool, optional, tag = 1002)]
    pub acks_what_it_takes: Option<bool>,
    /// The reader gets each chunk where it is stored, also one whose message is not whole.
    #[prost(bool, optional, tag = 1003)]
    pub reads_entries: Option<bool>,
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
    /// It comes from a compacted view, which is as of this entry.
    #[prost(message, optional, boxed, tag = 1001)]
    pub horizon: Option<Box<MessageIdData>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Ack {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(enumeration = "AckType", required, tag = 2)]
    pub ack_type: i32,
    #[prost(message, repeated, tag = 3)]
    pub message_id: Vec<MessageIdData>,
    #[prost(uint64, optional, tag = 6)]
    pub txnid_least_bits: Option<u64>,
    #[prost(uint64, optional, tag = 7)]
    pub txnid_most_bits: Option<u64>,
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
pub struct CloseConsumer {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub request_id: u64,
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum KeySharedMode {
    AutoSplit = 0,
    Sticky = 1,
}

/// Both ends are included.
#[derive(Clone, PartialEq, Message)]
pub struct IntRange {
    #[prost(int32, required, tag = 1)]
    pub start: i32,
    #[prost(int32, required, tag = 2)]
    pub end: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct KeySharedMeta {
    #[prost(enumeration = "KeySharedMode", required, tag = 1)]
    pub mode: i32,
    #[prost(message, repeated, tag = 3)]
    pub hash_ranges: Vec<IntRange>,
    #[prost(bool, optional, tag = 4)]
    pub allow_out_of_order_delivery: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReachedEndOfTopic {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct ActiveConsumerChange {
    #[prost(uint64, required, tag = 1)]
    pub consumer_id: u64,
    #[prost(bool, optional, tag = 2)]
    pub is_active: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ConsumerStats {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(uint64, required, tag = 4)]
    pub consumer_id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct ConsumerStatsResponse {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(enumeration = "ServerError", optional, tag = 2)]
    pub error_code: Option<i32>,
    #[prost(string, optional, tag = 3)]
    pub error_message: Option<String>,
    #[prost(double, optional, tag = 4)]
    pub msg_rate_out: Option<f64>,
    #[prost(double, optional, tag = 5)]
    pub msg_throughput_out: Option<f64>,
    #[prost(string, optional, tag = 7)]
    pub consumer_name: Option<String>,
    #[prost(uint64, optional, tag = 8)]
    pub available_permits: Option<u64>,
    #[prost(uint64, optional, tag = 9)]
    pub unacked_messages: Option<u64>,
    #[prost(bool, optional, tag = 10)]
    pub is_blocked_on_unacked: Option<bool>,
    #[prost(string, optional, tag = 11)]
    pub address: Option<String>,
    #[prost(string, optional, tag = 12)]
    pub connected_since: Option<String>,
    #[prost(string, optional, tag = 13)]
    pub kind: Option<String>,
    #[prost(uint64, optional, tag = 15)]
    pub msg_backlog: Option<u64>,
}
