use bytes::Bytes;
use geminga_wire::admin::{hash_key, hash_keys};
use prost::Message;

use crate::records::Place;

/// The keys of one erasure, which all its orders share.
#[derive(Clone, PartialEq, Message)]
pub struct HashedKeys {
    #[prost(bytes = "bytes", tag = 1)]
    pub salt: Bytes,
    /// 16 bytes each, sorted. There are none for an erasure of ids.
    #[prost(bytes = "bytes", tag = 2)]
    pub hashes: Bytes,
}

impl HashedKeys {
    pub fn new(salt: Bytes, keys: &[String]) -> Self {
        Self { hashes: hash_keys(&salt, keys).into(), salt }
    }

    fn sorted(&self) -> &[[u8; 16]] {
        self.hashes.as_chunks().0
    }

    pub fn count(&self) -> usize {
        self.sorted().len()
    }

    pub fn is_sound(&self) -> bool {
        self.hashes.len().is_multiple_of(16) && self.sorted().is_sorted()
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.sorted().binary_search(&hash_key(&self.salt, key)).is_ok()
    }
}

/// What one erasure takes from one log. A view's order is its topic's, and so goes by the topic's positions.
#[derive(Clone, PartialEq, Message)]
pub struct Order {
    #[prost(string, tag = 1)]
    pub topic: String,
    /// Keys are erased from here on, up to `before`.
    #[prost(message, required, tag = 2)]
    pub from: Place,
    #[prost(message, required, tag = 3)]
    pub before: Place,
    /// The sequence number of the last entry before that. A message whose first chunk is not later goes whole.
    #[prost(uint64, tag = 4)]
    pub through: u64,
    /// Where no position could be found for the bound: entries that were stored later stay.
    #[prost(uint64, optional, tag = 5)]
    pub stored_by: Option<u64>,
    /// Keys are also erased from the replicas that lay before these places, whenever they arrive.
    #[prost(message, repeated, tag = 6)]
    pub sources: Vec<ClusterPlace>,
    #[prost(message, repeated, tag = 7)]
    pub targets: Vec<Target>,
    /// What followed the log's last entry when the order was made.
    #[prost(message, required, tag = 8)]
    pub end: Place,
    /// Of a view: its topic's log.
    #[prost(uint64, optional, tag = 9)]
    pub view_of: Option<u64>,
    /// The other clusters whose replicas the log had, and what followed the last of each there, if the order covers it.
    #[prost(message, repeated, tag = 10)]
    pub senders: Vec<ClusterPlace>,
    /// Once the log has been read through.
    #[prost(message, optional, tag = 11)]
    pub tally: Option<Tally>,
    /// When its erasure ended. From then on it only guards against old copies that turn up.
    #[prost(uint64, optional, tag = 12)]
    pub ended_at: Option<u64>,
    /// Every cluster that the log has ever been replicated to.
    #[prost(string, repeated, tag = 13)]
    pub receivers: Vec<String>,
}

impl Order {
    /// Whether its count has met a message that it takes.
    pub fn has_matched(&self) -> bool {
        self.tally.is_some_and(|tally| tally.first_segment.is_some())
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct ClusterPlace {
    #[prost(string, tag = 1)]
    pub cluster: String,
    #[prost(message, required, tag = 2)]
    pub place: Place,
}

/// One message, under every name that a copy of it may have.
#[derive(Clone, PartialEq, Message)]
pub struct Target {
    /// Unless it is a replica, which may not have arrived.
    #[prost(message, optional, tag = 1)]
    pub place: Option<Place>,
    /// Its place in a batch.
    #[prost(uint32, tag = 2)]
    pub index: u32,
    /// Its stamp, which a copy shares that was left uncommitted at the end of an earlier segment.
    #[prost(uint64, tag = 3)]
    pub sequence: u64,
    #[prost(uint64, tag = 4)]
    pub time: u64,
    /// What all its chunks have in their heads, or 0.
    #[prost(fixed64, tag = 5)]
    pub chunked_message: u64,
    /// Where it was first stored.
    #[prost(message, optional, tag = 6)]
    pub source: Option<ClusterPlace>,
    /// The hash of its send, which such a copy shares even if the producer had to try again. 0 if it is not known.
    #[prost(fixed64, tag = 7)]
    pub send: u64,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Tally {
    #[prost(uint64, tag = 1)]
    pub messages: u64,
    #[prost(uint64, tag = 2)]
    pub opaque_batches: u64,
    /// The first segment that had a match, or entries that nobody could read.
    #[prost(uint64, optional, tag = 3)]
    pub first_segment: Option<u64>,
}
