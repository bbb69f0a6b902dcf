//! Pulsar 5's commands for topics that split. Geminga describes its ordinary topics in them, and refuses the rest.

use prost::Message;

use super::ServerError;

#[derive(Clone, PartialEq, Message)]
pub struct WatchLayout {
    #[prost(uint64, required, tag = 1)]
    pub watcher_id: u64,
    #[prost(string, required, tag = 2)]
    pub topic: String,
    #[prost(bool, optional, tag = 3, default = "true")]
    pub create_if_missing: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct LayoutUpdate {
    #[prost(uint64, required, tag = 1)]
    pub watcher_id: u64,
    #[prost(message, optional, tag = 2)]
    pub layout: Option<Layout>,
    #[prost(enumeration = "ServerError", optional, tag = 3)]
    pub error: Option<i32>,
    #[prost(string, optional, tag = 4)]
    pub message: Option<String>,
    /// It must begin with `topic://`.
    #[prost(string, optional, tag = 5)]
    pub resolved_topic_name: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Layout {
    #[prost(uint64, required, tag = 1)]
    pub epoch: u64,
    #[prost(message, repeated, tag = 2)]
    pub parts: Vec<LayoutPart>,
}

/// Pulsar calls it a segment. Here it is a partition, or a whole topic.
#[derive(Clone, PartialEq, Message)]
pub struct LayoutPart {
    #[prost(uint64, required, tag = 1)]
    pub id: u64,
    #[prost(uint32, required, tag = 2)]
    pub first_hash: u32,
    #[prost(uint32, required, tag = 3)]
    pub last_hash: u32,
    #[prost(bool, required, tag = 4)]
    pub is_sealed: bool,
    #[prost(uint64, required, tag = 7)]
    pub created_at_epoch: u64,
    #[prost(uint64, required, tag = 9)]
    pub created_at_ms: u64,
    #[prost(string, optional, tag = 11)]
    pub legacy_topic_name: Option<String>,
}

macro_rules! with_only_an_id {
    ($($(#[$doc:meta])* $name:ident { $id:ident })*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, Message)]
        pub struct $name {
            #[prost(uint64, required, tag = 1)]
            pub $id: u64,
        }
    )*};
}

with_only_an_id! {
    CloseLayout { watcher_id }
    /// From a stream consumer, or a checkpoint consumer in a group.
    JoinGroup { request_id }
    LeaveGroup { request_id }
    WatchNamespace { watcher_id }
    CloseNamespace { watcher_id }
    WatchCoordinators { watcher_id }
    CloseCoordinators { watcher_id }
}

#[derive(Clone, PartialEq, Message)]
pub struct JoinGroupResponse {
    #[prost(uint64, required, tag = 1)]
    pub request_id: u64,
    #[prost(enumeration = "ServerError", optional, tag = 2)]
    pub error: Option<i32>,
    #[prost(string, optional, tag = 3)]
    pub message: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct NamespaceUpdate {
    #[prost(uint64, required, tag = 1)]
    pub watcher_id: u64,
    #[prost(enumeration = "ServerError", optional, tag = 4)]
    pub error: Option<i32>,
    #[prost(string, optional, tag = 5)]
    pub message: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct CoordinatorsUpdate {
    #[prost(uint64, required, tag = 1)]
    pub watcher_id: u64,
    #[prost(message, optional, tag = 2)]
    pub coordinators: Option<Coordinators>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Coordinators {
    #[prost(uint32, required, tag = 1)]
    pub count: u32,
    #[prost(message, repeated, tag = 2)]
    pub places: Vec<CoordinatorPlace>,
}

#[derive(Clone, PartialEq, Message)]
pub struct CoordinatorPlace {
    #[prost(uint64, required, tag = 1)]
    pub coordinator: u64,
    #[prost(string, optional, tag = 2)]
    pub broker_service_url: Option<String>,
    #[prost(string, optional, tag = 3)]
    pub broker_service_url_tls: Option<String>,
}
