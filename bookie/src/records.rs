//! The metadata records that bookies read or write.

use prost::{Enumeration, Message};

use crate::SegmentKey;

pub const BOOKIES: &str = "/bookies/";
/// Then a bookie's id: a [`BookieRecord`].
pub const KNOWN_BOOKIES: &str = "/bookies/known/";
/// Then a bookie's id: nothing, under the bookie's lease.
pub const LIVE_BOOKIES: &str = "/bookies/live/";

/// Where everything that belongs to one log lies.
pub fn log_prefix(log: u64) -> String {
    format!("/logs/{log:016x}/")
}

pub fn fence_key(log: u64) -> String {
    log_prefix(log) + "fence"
}

pub fn segment_key(key: SegmentKey) -> String {
    format!("{}segments/{:016x}", log_prefix(key.log), key.segment)
}

#[derive(Clone, PartialEq, Message)]
pub struct BookieRecord {
    /// Also on its disk. A new disk has another.
    #[prost(fixed64, tag = 1)]
    pub instance: u64,
    #[prost(string, tag = 2)]
    pub address: String,
    /// It runs with `--unsafe-dev`.
    #[prost(bool, tag = 3)]
    pub is_unsafe: bool,
}

/// A topic's running totals up to and including one entry. None of the four ever falls.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Stamp {
    /// The entry's number in the topic, from 1. The default stamp lies before the first entry.
    #[prost(uint64, tag = 1)]
    pub sequence: u64,
    /// When the broker appended it.
    #[prost(uint64, tag = 2)]
    pub time: u64,
    #[prost(uint64, tag = 3)]
    pub messages: u64,
    #[prost(uint64, tag = 4)]
    pub bytes: u64,
}

/// As much of the record at [`fence_key`] as a bookie needs.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct FenceRecord {
    #[prost(message, required, tag = 3)]
    pub(crate) last: FenceMark,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct FenceMark {
    #[prost(message, required, tag = 1)]
    pub(crate) stamp: Stamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum SegmentState {
    /// A state that this release does not know.
    Unknown = 0,
    Open = 1,
    Recovering = 2,
    Sealed = 3,
}

/// The bookies that hold a segment's entries from `first_entry` up to the next ensemble's.
#[derive(Clone, PartialEq, Message)]
pub struct Ensemble {
    #[prost(uint64, tag = 1)]
    pub first_entry: u64,
    #[prost(string, repeated, tag = 2)]
    pub bookies: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SegmentRecord {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(enumeration = "SegmentState", tag = 2)]
    pub state: i32,
    #[prost(uint32, tag = 3)]
    pub write_quorum: u32,
    #[prost(uint32, tag = 4)]
    pub ack_quorum: u32,
    #[prost(message, repeated, tag = 5)]
    pub ensembles: Vec<Ensemble>,
    /// Bookies outside the ensembles that may hold a copy.
    #[prost(string, repeated, tag = 6)]
    pub other_holders: Vec<String>,
    /// The stamp of the entry before its first.
    #[prost(message, required, tag = 7)]
    pub before: Stamp,
    /// The stamp of its last entry, once it is sealed.
    #[prost(message, optional, tag = 8)]
    pub last: Option<Stamp>,
}

impl SegmentRecord {
    /// Every bookie that may have a file of it, once each.
    pub fn holders(&self) -> Vec<&str> {
        let listed = self.ensembles.iter().flat_map(|ensemble| &ensemble.bookies).chain(&self.other_holders);
        let mut holders: Vec<_> = listed.map(String::as_str).collect();
        holders.sort_unstable();
        holders.dedup();
        holders
    }
}
