//! The entries by which Pulsar's brokers replicate subscriptions. They are no messages, and Geminga stores none.

use bytes::Bytes;
use prost::Message;

use super::replica::ReplicaMetadata;
use super::{MessageIdData, MessageMetadata, Payload};
use crate::clock::Millis;

#[derive(Clone, Debug, PartialEq)]
pub enum Marker {
    Request(SnapshotRequest),
    Response(SnapshotResponse),
    Update(SubscriptionUpdate),
}

#[derive(Clone, PartialEq, Message)]
pub struct SnapshotRequest {
    #[prost(string, required, tag = 1)]
    pub snapshot_id: String,
    #[prost(string, optional, tag = 2)]
    pub source_cluster: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SnapshotResponse {
    #[prost(string, required, tag = 1)]
    pub snapshot_id: String,
    /// The responder's last entry.
    #[prost(message, required, tag = 2)]
    pub last: ClusterPosition,
}

#[derive(Clone, PartialEq, Message)]
pub struct SubscriptionUpdate {
    #[prost(string, required, tag = 1)]
    pub subscription: String,
    /// Each cluster acknowledges up to and including its own.
    #[prost(message, repeated, tag = 2)]
    pub positions: Vec<ClusterPosition>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ClusterPosition {
    #[prost(string, required, tag = 1)]
    pub cluster: String,
    #[prost(message, required, tag = 2)]
    pub id: MessageIdData,
}

const REQUEST: i32 = 10;
const RESPONSE: i32 = 11;
const UPDATE: i32 = 13;

impl Marker {
    /// `None` for one that is malformed, or that no other cluster is meant to get.
    pub fn parse(kind: i32, content: Bytes) -> Option<Self> {
        match kind {
            REQUEST => Message::decode(content).map(Self::Request).ok(),
            RESPONSE => Message::decode(content).map(Self::Response).ok(),
            UPDATE => Message::decode(content).map(Self::Update).ok(),
            _ => None,
        }
    }

    /// As a replicator of `cluster` sends it.
    pub fn to_payload(&self, cluster: &str, now: Millis) -> Bytes {
        let (kind, content) = match self {
            Self::Request(body) => (REQUEST, body.encode_to_vec()),
            Self::Response(body) => (RESPONSE, body.encode_to_vec()),
            Self::Update(body) => (UPDATE, body.encode_to_vec()),
        };
        let metadata =
            MessageMetadata { producer_name: "pulsar.marker".into(), publish_time: now, ..Default::default() };
        Payload::encode_with(&metadata, &ReplicaMetadata::of_marker(kind, cluster), &content)
    }
}
