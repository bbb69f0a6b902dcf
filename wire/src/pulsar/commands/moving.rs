//! Between clusters: positions, imports, and clients that are sent on.

use std::collections::BTreeMap;

use prost::{Enumeration, Message};

use crate::pulsar::MessageIdData;
use crate::pulsar::acks::AckList;

/// What a subscription has acknowledged in another cluster. Success says that this is stored.
#[derive(Clone, PartialEq, Message)]
pub struct ShareAcks {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(string, required, tag = 2)]
    pub topic: String,
    #[prost(string, required, tag = 3)]
    pub subscription: String,
    #[prost(message, required, tag = 4)]
    pub acks: AckList,
    /// Makes the subscription a replicated one. If it does not exist, it is made, and begins after these.
    #[prost(message, optional, tag = 5)]
    pub start: Option<AckList>,
    /// They come from an import, and the subscription is made if it does not exist.
    #[prost(bool, optional, tag = 6)]
    pub is_imported: Option<bool>,
    /// In an import: first moves the subscription to the entry that came from here or later, unless it has been used.
    #[prost(message, optional, tag = 7)]
    pub reset_to: Option<MessageIdData>,
    /// That also moves one that has been used.
    #[prost(bool, optional, tag = 8)]
    pub is_final: Option<bool>,
}

/// A producer that copies another cluster's stored messages.
#[derive(Clone, PartialEq, Message)]
pub struct Importer {
    /// That cluster's name.
    #[prost(string, required, tag = 1)]
    pub cluster: String,
    /// What its deduplication knows: each producer's last sequence id.
    #[prost(btree_map = "string, int64", tag = 2)]
    pub sequence_ids: BTreeMap<String, i64>,
}

/// The last entry that an import has stored, as the source has it.
#[derive(Clone, PartialEq, Message)]
pub struct LastImported {
    #[prost(message, required, tag = 1)]
    pub id: MessageIdData,
    #[prost(uint64, required, tag = 2)]
    pub publish_time: u64,
}

/// Comes before the close of a producer or consumer, whose client then looks the topic up at this URL.
#[derive(Clone, PartialEq, Message)]
pub struct TopicMigrated {
    #[prost(uint64, required, tag = 1)]
    pub resource_id: u64,
    #[prost(enumeration = "ResourceType", required, tag = 2)]
    pub resource_type: i32,
    #[prost(string, optional, tag = 3)]
    pub broker_service_url: Option<String>,
    #[prost(string, optional, tag = 4)]
    pub broker_service_url_tls: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum ResourceType {
    Producer = 0,
    Consumer = 1,
}
