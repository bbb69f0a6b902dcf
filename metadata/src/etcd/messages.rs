//! The parts of etcd's v3 API that we use. They are the same from 3.4 on.

use prost::Message;

/// A request that has one answer.
pub(super) trait Call: Message + Clone + 'static {
    const PATH: &'static str;
    type Response: Message + Default + 'static;
}

macro_rules! calls {
    ($($request:ident => $response:ty, $path:literal;)*) => {
        $(impl Call for $request {
            const PATH: &'static str = concat!("/etcdserverpb.", $path);
            type Response = $response;
        })*
    };
}

calls! {
    Range => RangeResponse, "KV/Range";
    Transaction => TransactionResponse, "KV/Txn";
    Compact => (), "KV/Compact";
    Grant => Lease, "Lease/LeaseGrant";
    KeepAlive => Lease, "Lease/LeaseKeepAlive";
    Revoke => (), "Lease/LeaseRevoke";
    Authenticate => Token, "Auth/Authenticate";
}

pub(super) const WATCH_PATH: &str = "/etcdserverpb.Watch/Watch";

#[derive(Clone, Copy, Message)]
pub(super) struct Header {
    #[prost(uint64, tag = 3)]
    pub revision: u64,
    #[prost(uint64, tag = 4)]
    pub raft_term: u64,
}

#[derive(Clone, Message)]
pub(super) struct KeyValue {
    #[prost(bytes = "vec", tag = 1)]
    pub key: Vec<u8>,
    #[prost(uint64, tag = 3)]
    pub revision: u64,
    #[prost(bytes = "vec", tag = 5)]
    pub value: Vec<u8>,
    #[prost(uint64, tag = 6)]
    pub lease: u64,
}

/// One key, or with an `end` the keys up to it.
#[derive(Clone, Message)]
pub(super) struct Range {
    #[prost(bytes = "vec", tag = 1)]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    pub end: Vec<u8>,
    #[prost(uint64, tag = 3)]
    pub limit: u64,
    /// 0 for the latest.
    #[prost(uint64, tag = 4)]
    pub at_revision: u64,
    #[prost(bool, tag = 9)]
    pub count_only: bool,
}

#[derive(Clone, Message)]
pub(super) struct RangeResponse {
    #[prost(message, required, tag = 1)]
    pub header: Header,
    #[prost(message, repeated, tag = 2)]
    pub found: Vec<KeyValue>,
    #[prost(bool, tag = 3)]
    pub has_more: bool,
    #[prost(uint64, tag = 4)]
    pub count: u64,
}

#[derive(Clone, Message)]
pub(super) struct Put {
    #[prost(bytes = "vec", tag = 1)]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    pub value: Vec<u8>,
    #[prost(uint64, tag = 3)]
    pub lease: u64,
}

#[derive(Clone, Message)]
pub(super) struct Delete {
    #[prost(bytes = "vec", tag = 1)]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    pub end: Vec<u8>,
}

/// Holds if every key in the range has the revision. An empty range counts as one key of revision 0.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message)]
pub(super) struct Compare {
    #[prost(int32, tag = 2)]
    pub target: i32,
    #[prost(bytes = "vec", tag = 3)]
    pub key: Vec<u8>,
    #[prost(uint64, required, tag = 6)]
    pub revision: u64,
    #[prost(bytes = "vec", tag = 64)]
    pub end: Vec<u8>,
}

impl Compare {
    pub(super) const LAST_WRITTEN: i32 = 2;
}

#[derive(Clone, prost::Oneof)]
pub(super) enum Action {
    #[prost(message, tag = 1)]
    Read(Range),
    #[prost(message, tag = 2)]
    Put(Put),
    #[prost(message, tag = 3)]
    Delete(Delete),
    #[prost(message, tag = 4)]
    Nested(Transaction),
}

#[derive(Clone, Message)]
pub(super) struct Step {
    #[prost(oneof = "Action", tags = "1, 2, 3, 4")]
    pub action: Option<Action>,
}

impl From<Action> for Step {
    fn from(action: Action) -> Self {
        Self { action: Some(action) }
    }
}

#[derive(Clone, Message)]
pub(super) struct Transaction {
    #[prost(message, repeated, tag = 1)]
    pub guards: Vec<Compare>,
    #[prost(message, repeated, tag = 2)]
    pub steps: Vec<Step>,
}

#[derive(Clone, Message)]
pub(super) struct TransactionResponse {
    #[prost(message, required, tag = 1)]
    pub header: Header,
    #[prost(bool, tag = 2)]
    pub guards_held: bool,
    #[prost(message, repeated, tag = 3)]
    pub steps: Vec<StepResponse>,
}

#[derive(Clone, Message)]
pub(super) struct StepResponse {
    #[prost(message, optional, tag = 1)]
    pub read: Option<RangeResponse>,
    #[prost(message, optional, tag = 4)]
    pub nested: Option<TransactionResponse>,
}

#[derive(Clone, Message)]
pub(super) struct Compact {
    #[prost(uint64, tag = 1)]
    pub revision: u64,
}

#[derive(Clone, Message)]
pub(super) struct Grant {
    #[prost(uint64, tag = 1)]
    pub seconds: u64,
}

#[derive(Clone, Message)]
pub(super) struct KeepAlive {
    #[prost(uint64, tag = 1)]
    pub lease: u64,
}

#[derive(Clone, Message)]
pub(super) struct Revoke {
    #[prost(uint64, tag = 1)]
    pub lease: u64,
}

#[derive(Clone, Message)]
pub(super) struct Lease {
    #[prost(uint64, tag = 2)]
    pub id: u64,
    /// Not above 0 for a lease that has ended.
    #[prost(int64, tag = 3)]
    pub seconds: i64,
}

#[derive(Clone, Message)]
pub(super) struct Authenticate {
    #[prost(string, tag = 1)]
    pub user: String,
    #[prost(string, tag = 2)]
    pub password: String,
}

#[derive(Clone, Message)]
pub(super) struct Token {
    #[prost(string, tag = 2)]
    pub token: String,
}

#[derive(Clone, Message)]
pub(super) struct WatchRequest {
    #[prost(message, required, tag = 1)]
    pub create: CreateWatch,
}

#[derive(Clone, Message)]
pub(super) struct CreateWatch {
    #[prost(bytes = "vec", tag = 1)]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    pub end: Vec<u8>,
    #[prost(uint64, tag = 3)]
    pub first_revision: u64,
    #[prost(bool, tag = 8)]
    pub may_fragment: bool,
}

#[derive(Clone, Message)]
pub(super) struct WatchResponse {
    #[prost(bool, tag = 4)]
    pub is_cancelled: bool,
    #[prost(uint64, tag = 5)]
    pub compacted_at: u64,
    #[prost(string, tag = 6)]
    pub reason: String,
    /// The next response goes on where this one ends, perhaps within a revision.
    #[prost(bool, tag = 7)]
    pub is_fragment: bool,
    #[prost(message, repeated, tag = 11)]
    pub events: Vec<Event>,
}

#[derive(Clone, Message)]
pub(super) struct Event {
    #[prost(bool, tag = 1)]
    pub is_deletion: bool,
    #[prost(message, required, tag = 2)]
    pub entry: KeyValue,
}
