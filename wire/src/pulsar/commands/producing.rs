//! Between a producer and its topic.

use bytes::Bytes;
use prost::{Enumeration, Message};

use super::{Importer, LastImported, Schema, ServerError};
use crate::pulsar::{KeyValue, MessageIdData};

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
    #[prost(message, repeated, tag = 6)]
    pub metadata: Vec<KeyValue>,
    #[prost(message, optional, tag = 7)]
    pub schema: Option<Schema>,
    #[prost(uint64, optional, tag = 8)]
    pub epoch: Option<u64>,
    #[prost(bool, optional, tag = 9)]
    pub user_provided_producer_name: Option<bool>,
    #[prost(enumeration = "AccessMode", optional, tag = 10)]
    pub producer_access_mode: Option<i32>,
    #[prost(uint64, optional, tag = 11)]
    pub topic_epoch: Option<u64>,
    #[prost(string, optional, tag = 13)]
    pub initial_subscription_name: Option<String>,
    #[prost(message, optional, boxed, tag = 1000)]
    pub importer: Option<Box<Importer>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Send {
    #[prost(uint64, required, tag = 1)]
    pub producer_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub sequence_id: u64,
    #[prost(int32, optional, tag = 3)]
    pub num_messages: Option<i32>,
    #[prost(uint64, optional, tag = 4)]
    pub txnid_least_bits: Option<u64>,
    #[prost(uint64, optional, tag = 5)]
    pub txnid_most_bits: Option<u64>,
    #[prost(uint64, optional, tag = 6)]
    pub highest_sequence_id: Option<u64>,
    #[prost(bool, optional, tag = 7)]
    pub is_chunk: Option<bool>,
    #[prost(bool, optional, tag = 8)]
    pub marker: Option<bool>,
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
pub struct ProducerSuccess {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(string, required, tag = 2)]
    pub producer_name: String,
    #[prost(int64, optional, tag = 3)]
    pub last_sequence_id: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = 4)]
    pub schema_version: Option<Bytes>,
    #[prost(uint64, optional, tag = 5)]
    pub topic_epoch: Option<u64>,
    #[prost(bool, optional, tag = 6)]
    pub producer_ready: Option<bool>,
    /// The highest in open transactions, which our SDK is told apart from the last that is committed.
    #[prost(int64, optional, tag = 1000)]
    pub waiting_sequence_id: Option<i64>,
    #[prost(message, optional, boxed, tag = 1001)]
    pub last_imported: Option<Box<LastImported>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum AccessMode {
    Shared = 0,
    Exclusive = 1,
    WaitForExclusive = 2,
    ExclusiveWithFencing = 3,
}
