//! Every metadata key that bookies read or write. `records` has the values.

use std::fmt;

use bincode::{Decode, Encode};

pub const BOOKIES: &str = "/bookies/";
/// Then a bookie's id: a `BookieRecord`.
pub const KNOWN_BOOKIES: &str = "/bookies/known/";
/// Then a bookie's id: nothing, under the bookie's lease.
pub const LIVE_BOOKIES: &str = "/bookies/live/";

/// Then a log's id and a segment's: a `SegmentRecord`.
pub const SEGMENTS: &str = "/segments/";
/// Then a log's id, a segment's and a bookie's: a `RepairRequest`.
pub const REPAIRS: &str = "/repairs/";
/// Then a bookie's id: its mark, a counter that it also keeps on its disk.
pub const MARKS: &str = "/marks/";
/// A `RestoreRecord`.
pub const RESTORED_KEY: &str = "/restored";
/// The next id for a log, a segment or an upload.
pub const NEXT_ID_KEY: &str = "/next-id";

/// Then a log's id: all of one log but its segments.
pub const LOGS: &str = "/logs/";

/// The cluster's policies, of which a bookie reads `ClusterPause`.
pub const CLUSTER_POLICIES: &str = "/policies/cluster";

/// Then a tenant, a namespace or a topic's path, a line break and a name: a `HoldRecord`.
pub const HOLDS: &str = "/policies/holds/";
/// Then a log's id: the `Mark` of its fence, where that does not reach the holders at once by a trim or a deletion.
pub const HIDDEN: &str = "/hidden/";
/// All that every node mirrors of erasures.
pub const ERASURES: &str = "/erasures/";
pub const HASHED_KEYS: &str = "/erasures/keys/";
/// Then a log's id, a number that rises in that log, and an erasure's id: an `Order`.
pub const ORDERS: &str = "/erasures/orders/";
/// The receipts of erasures, and the key that signs them.
pub const RECEIPTS: &str = "/receipts/";
/// It is there while metadata is being rebuilt from the bookies, with the time of the backup that this began with.
pub const REBUILDING_KEY: &str = "/rebuilding";
/// What every bookie keeps a copy of: all that a rebuild needs, and that segments do not say.
pub const CATALOG_PREFIXES: [&str; 10] =
    ["/topics/", "/partitioned/", "/schemas/", "/doomed/", "/deleted/", "/kept/", HIDDEN, HOLDS, ERASURES, RECEIPTS];

/// The erasure's `HashedKeys`.
pub fn hashed_keys_key(erasure: u64) -> String {
    format!("{HASHED_KEYS}{erasure:016x}")
}

pub fn orders_prefix(log: u64) -> String {
    format!("{ORDERS}{log:016x}/")
}

pub fn order_key(log: u64, number: u64, erasure: u64) -> String {
    format!("{}{number:016x}-{erasure:016x}", orders_prefix(log))
}

/// The log, the number and the erasure.
pub fn parse_order_key(key: &str) -> Option<[u64; 3]> {
    let mut ids = key.strip_prefix(ORDERS)?.split(['/', '-']).map(|id| u64::from_str_radix(id, 16).ok());
    Some([ids.next()??, ids.next()??, ids.next()??])
}

pub fn hidden_key(log: u64) -> String {
    format!("{HIDDEN}{log:016x}")
}

pub fn holds_prefix(scope: &str) -> String {
    format!("{HOLDS}{scope}\n")
}

pub(crate) fn known_bookie_key(bookie_id: &str) -> String {
    format!("{KNOWN_BOOKIES}{bookie_id}")
}

pub(crate) fn live_bookie_key(bookie_id: &str) -> String {
    format!("{LIVE_BOOKIES}{bookie_id}")
}

pub(crate) fn mark_key(bookie_id: &str) -> String {
    format!("{MARKS}{bookie_id}")
}

/// An `OrphanOrder` for one log, or for all.
pub fn orphan_order_key(log: Option<u64>) -> String {
    log.map_or("/orphans/all".into(), |log| format!("/orphans/{log:016x}"))
}

pub fn log_prefix(log: u64) -> String {
    format!("{LOGS}{log:016x}/")
}

pub fn epoch_key(log: u64) -> String {
    log_prefix(log) + "epoch"
}

pub fn fence_key(log: u64) -> String {
    log_prefix(log) + "fence"
}

pub fn segments_prefix(log: u64) -> String {
    format!("{SEGMENTS}{log:016x}/")
}

pub fn segment_key(key: SegmentKey) -> String {
    format!("{}{:016x}", segments_prefix(key.log), key.segment)
}

pub(crate) fn repair_key(key: SegmentKey, bookie: &str) -> String {
    format!("{REPAIRS}{:016x}/{:016x}/{bookie}", key.log, key.segment)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct SegmentKey {
    pub log: u64,
    pub segment: u64,
}

impl fmt::Display for SegmentKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.log, self.segment)
    }
}
