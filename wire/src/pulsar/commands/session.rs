//! Opening a connection, keeping it, and plain answers.

use bytes::Bytes;
use prost::{Enumeration, Message};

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
    CoordinatorNotFound = 20,
    InvalidTxnStatus = 21,
    NotAllowed = 22,
    TransactionConflict = 23,
    TransactionNotFound = 24,
    ProducerFenced = 25,
}

impl ServerError {
    /// After any other error, the send may yet be stored.
    pub fn is_final_for_send(self) -> bool {
        use ServerError::*;
        matches!(self, NotAllowed | TopicTerminated | ProducerFenced | TransactionNotFound | InvalidTxnStatus)
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct FeatureFlags {
    #[prost(bool, optional, tag = 1)]
    pub supports_auth_refresh: Option<bool>,
    #[prost(bool, optional, tag = 4)]
    pub supports_topic_watchers: Option<bool>,
    #[prost(bool, optional, tag = 5)]
    pub supports_get_partitioned_metadata_without_auto_creation: Option<bool>,
    /// A replicator's messages say where they stand in their own cluster.
    #[prost(bool, optional, tag = 6)]
    pub supports_repl_dedup_by_lid_and_eid: Option<bool>,
    #[prost(bool, optional, tag = 8)]
    pub supports_scalable_topics: Option<bool>,
    #[prost(bool, optional, tag = 9)]
    pub supports_tc_metadata_discovery: Option<bool>,
    #[prost(bool, optional, tag = 1000)]
    pub supports_geminga: Option<bool>,
    /// The broker takes `ShareAcks`, and imports.
    #[prost(bool, optional, tag = 1001)]
    pub supports_shared_acks: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Connect {
    #[prost(string, required, tag = 1)]
    pub client_version: String,
    #[prost(bytes = "bytes", optional, tag = 3)]
    pub auth_data: Option<Bytes>,
    #[prost(int32, optional, tag = 4)]
    pub protocol_version: Option<i32>,
    #[prost(string, optional, tag = 5)]
    pub auth_method_name: Option<String>,
    /// For a proxy: the broker that is meant, as `host:port`.
    #[prost(string, optional, tag = 6)]
    pub proxy_to_broker_url: Option<String>,
    /// The role on whose behalf a proxy connects.
    #[prost(string, optional, tag = 7)]
    pub original_principal: Option<String>,
    /// That role's own credentials, if the proxy passes them on.
    #[prost(string, optional, tag = 8)]
    pub original_auth_data: Option<String>,
    #[prost(string, optional, tag = 9)]
    pub original_auth_method: Option<String>,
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
pub struct Ping {}

#[derive(Clone, PartialEq, Message)]
pub struct Pong {}

/// From a broker in a cluster, which promises some bytes in every interval from now on.
#[derive(Clone, PartialEq, Message)]
pub struct Heartbeat {
    #[prost(uint32, required, tag = 1)]
    pub interval_ms: u32,
    /// Every live broker, under each of its schemes. Empty if there is no change.
    #[prost(string, repeated, tag = 2)]
    pub broker_urls: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct AuthData {
    #[prost(string, optional, tag = 1)]
    pub auth_method_name: Option<String>,
    #[prost(bytes = "bytes", optional, tag = 2)]
    pub auth_data: Option<Bytes>,
}

#[derive(Clone, PartialEq, Message)]
pub struct AuthChallenge {
    #[prost(message, optional, tag = 2)]
    pub challenge: Option<AuthData>,
}

#[derive(Clone, PartialEq, Message)]
pub struct AuthResponse {
    #[prost(string, optional, tag = 1)]
    pub client_version: Option<String>,
    #[prost(message, optional, tag = 2)]
    pub response: Option<AuthData>,
    #[prost(int32, optional, tag = 3)]
    pub protocol_version: Option<i32>,
}
