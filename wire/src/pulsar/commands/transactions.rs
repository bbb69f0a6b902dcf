//! Between a client and a transaction's coordinator.

use prost::{Enumeration, Message};

use super::ServerError;
use crate::clock::Millis;
use crate::units::MINUTE;

/// Its partitions stand for the coordinators.
pub const COORDINATOR_TOPIC: &str = "persistent://pulsar/system/transaction_coordinator_assign";
/// Geminga remembers a commit until its transaction's deadline, and at least for this long.
pub const COMMIT_MEMORY_MIN: Millis = MINUTE;

#[derive(Clone, PartialEq, Message)]
pub struct ConnectCoordinator {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub coordinator: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct ConnectCoordinatorResponse {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(enumeration = "ServerError", optional, tag = 2)]
    pub error: Option<i32>,
    #[prost(string, optional, tag = 3)]
    pub message: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct NewTxn {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    /// Pulsar's name for it says seconds.
    #[prost(uint64, optional, tag = 2)]
    pub timeout_ms: Option<u64>,
    #[prost(uint64, optional, tag = 3)]
    pub coordinator: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct AddPartition {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(uint64, optional, tag = 2)]
    pub least_bits: Option<u64>,
    #[prost(uint64, optional, tag = 3)]
    pub most_bits: Option<u64>,
    #[prost(string, repeated, tag = 4)]
    pub topics: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TopicSubscription {
    #[prost(string, required, tag = 1)]
    pub topic: String,
    #[prost(string, required, tag = 2)]
    pub subscription: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct AddSubscription {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(uint64, optional, tag = 2)]
    pub least_bits: Option<u64>,
    #[prost(uint64, optional, tag = 3)]
    pub most_bits: Option<u64>,
    #[prost(message, repeated, tag = 4)]
    pub subscriptions: Vec<TopicSubscription>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum TxnAction {
    Commit = 0,
    Abort = 1,
}

#[derive(Clone, PartialEq, Message)]
pub struct EndTxn {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(uint64, optional, tag = 2)]
    pub least_bits: Option<u64>,
    #[prost(uint64, optional, tag = 3)]
    pub most_bits: Option<u64>,
    #[prost(enumeration = "TxnAction", optional, tag = 4)]
    pub action: Option<i32>,
}

/// The body of all four answers. Clients need both halves of the id, also in a refusal.
#[derive(Clone, PartialEq, Message)]
pub struct TxnResponse {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub least_bits: u64,
    #[prost(uint64, required, tag = 3)]
    pub most_bits: u64,
    #[prost(enumeration = "ServerError", optional, tag = 4)]
    pub error: Option<i32>,
    #[prost(string, optional, tag = 5)]
    pub message: Option<String>,
    /// Of an end: the broker knows no outcome. Pulsar's code for that also stands for an abort.
    #[prost(bool, optional, tag = 1000)]
    pub is_unknown: Option<bool>,
}
