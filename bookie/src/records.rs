//! The metadata records that bookies read or write.

use std::ops::Range;

use bincode::de::Decoder;
use bincode::enc::Encoder;
use bincode::error::{DecodeError, EncodeError};
use bincode::{Decode, Encode};
use geminga_wire::{Position, admin};
use prost::{Enumeration, Message};

use crate::SegmentKey;
use crate::keys::repair_key;
pub use crate::keys::{
    BOOKIES, CATALOG_PREFIXES, CLUSTER_POLICIES, HIDDEN, HOLDS, KNOWN_BOOKIES, LIVE_BOOKIES, LOGS, MARKS, NEXT_ID_KEY,
    REBUILDING_KEY, REPAIRS, RESTORED_KEY, SEGMENTS, epoch_key, fence_key, hidden_key, holds_prefix, log_prefix,
    orphan_order_key, segment_key, segments_prefix,
};

/// No log has this id. Its description has the last segment of any log that the bookie left to the offload store.
pub const ANY_LOG: u64 = 0;

/// The latest time that metadata went back, by a restore or by accident.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct RestoreRecord {
    /// The first id that was handed out afterwards. Metadata may have forgotten any earlier one.
    #[prost(uint64, tag = 1)]
    pub first_id: u64,
    /// A bookie has noticed it, and no broker has seen to it yet.
    #[prost(bool, tag = 2)]
    pub is_pending: bool,
    /// Brokers may have been running. The cluster's policies were written together with this record.
    #[prost(bool, tag = 3)]
    pub was_noticed: bool,
}

impl RestoreRecord {
    /// Whether the log's owner has yet to ask the bookies what metadata has forgotten of it.
    pub fn has_outdated(&self, log: u64, summary: &LogSummary) -> bool {
        summary.is_restored || log.max(summary.claim) < self.first_id
    }
}

/// Orphans are to be erased.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct OrphanOrder {
    /// It covers the segments with a lower id.
    #[prost(uint64, tag = 1)]
    pub below: u64,
    /// An operator's order ends, so that it does not take a file that becomes an orphan later.
    #[prost(uint64, optional, tag = 2)]
    pub until: Option<u64>,
}

impl OrphanOrder {
    pub fn covers(&self, segment: u64, now: u64) -> bool {
        segment < self.below && self.until.is_none_or(|until| now < until)
    }
}

/// As much of the record at [`CLUSTER_POLICIES`] as a bookie needs.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct ClusterPause {
    #[prost(bool, tag = 60)]
    pub(crate) follows_restore: bool,
}

/// As much of the record at [`epoch_key`] as a bookie needs.
#[derive(Clone, PartialEq, Message)]
pub struct LogSummary {
    #[prost(string, tag = 2)]
    pub topic: String,
    /// An id that was new at its latest takeover.
    #[prost(uint64, tag = 3)]
    pub claim: u64,
    #[prost(bool, tag = 6)]
    pub is_deleted: bool,
    #[prost(bool, tag = 7)]
    pub is_restored: bool,
    #[prost(bool, tag = 8)]
    pub is_view: bool,
    #[prost(message, optional, tag = 10)]
    pub view_of: Option<ViewOrigin>,
    /// Of a view: the ids of the legal holds that were in force when it was built. They keep what it was made from.
    #[prost(uint64, repeated, tag = 11)]
    pub built_under: Vec<u64>,
}

/// What a compacted view is made from.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct ViewOrigin {
    /// The topic's log.
    #[prost(uint64, tag = 1)]
    pub log: u64,
    /// The view that it replaces, or 0.
    #[prost(uint64, tag = 2)]
    pub base: u64,
    /// The sequence number of the topic's last entry that was compacted, or deleted, before it.
    #[prost(uint64, tag = 3)]
    pub after: u64,
}

/// Says whose a segment's file or object is, for metadata that has forgotten it.
#[derive(Clone, PartialEq, Message)]
pub struct Label {
    /// As it was when the copy was made.
    #[prost(message, required, tag = 1)]
    pub record: SegmentRecord,
    #[prost(string, tag = 2)]
    pub topic: String,
    #[prost(message, optional, tag = 3)]
    pub view_of: Option<ViewOrigin>,
}

impl Label {
    /// Leaves out all of the record that can grow.
    pub fn new(record: &SegmentRecord, log: LogSummary) -> Self {
        let SegmentRecord { id, state, write_quorum, ack_quorum, ref ensembles, before, last, follows, .. } = *record;
        let ensembles = ensembles.clone();
        let record = SegmentRecord {
            id,
            state,
            write_quorum,
            ack_quorum,
            ensembles,
            before,
            last,
            follows,
            doubted_since: record.doubted_since,
            ..Default::default()
        };
        Self { record, topic: log.topic, view_of: log.view_of }
    }
}

/// Asks a segment's owner to see to one bookie's copy.
#[derive(Clone, PartialEq, Message)]
pub struct RepairRequest {
    #[prost(uint64, tag = 1)]
    pub log: u64,
    #[prost(uint64, tag = 2)]
    pub segment: u64,
    #[prost(string, tag = 3)]
    pub bookie: String,
    /// Where the copy is to go. With none, it is damaged.
    #[prost(string, optional, tag = 4)]
    pub move_to: Option<String>,
}

impl RepairRequest {
    pub fn for_damage(key: SegmentKey, bookie: &str) -> Self {
        Self { log: key.log, segment: key.segment, bookie: bookie.into(), move_to: None }
    }

    pub fn key(&self) -> String {
        repair_key(SegmentKey { log: self.log, segment: self.segment }, &self.bookie)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum BookieLifecycle {
    Serving = 0,
    /// Being decommissioned: it takes no segments, and its copies move off.
    Leaving = 1,
    /// An operator has said that it will never return.
    Retired = 2,
    /// An empty directory has started under its name.
    Replaced = 3,
}

impl BookieLifecycle {
    /// Nobody waits for it, or counts its copies.
    pub fn is_over(self) -> bool {
        matches!(self, Self::Retired | Self::Replaced)
    }
}

/// A bookie's identity is stored in its directory. On an empty one it starts as another bookie, with another id.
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
    #[prost(string, tag = 4)]
    pub rack: String,
    /// The release that it runs.
    #[prost(string, tag = 5)]
    pub version: String,
    #[prost(enumeration = "BookieLifecycle", tag = 6)]
    pub lifecycle: i32,
    /// It was retired or replaced once, so segments have been deleted without it.
    #[prost(bool, tag = 7)]
    pub was_given_up: bool,
    /// What it was started as. The id differs if an earlier directory had that name.
    #[prost(string, tag = 8)]
    pub name: String,
    /// The latest version of the stored formats that it knows. The first release leaves it at 0.
    #[prost(uint32, tag = 9)]
    pub format: u32,
    /// It was given up with its files. They may be of any segment with an id below this.
    #[prost(uint64, tag = 10)]
    pub abandoned_below: u64,
}

/// A topic's running totals up to and including one entry. None of them ever falls.
///
/// The last two fields are no totals. Comparisons and the protocol between nodes leave them out.
#[derive(Clone, Copy, Eq, Message)]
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
    /// Entries that are due later than they were appended.
    #[prost(uint64, tag = 5)]
    pub delayed: u64,
    /// The first chunk of the oldest message whose last comes later, or 0.
    #[prost(uint64, tag = 6)]
    pub unfinished_from: u64,
    /// The latest publish time so far, if a producer's clock has put that after `time`, and else 0.
    #[prost(uint64, tag = 7)]
    pub published_ahead: u64,
    /// Entries that belong to transactions, and the markers among those. Both counts wrap around.
    #[prost(uint32, tag = 8)]
    pub transactional: u32,
    #[prost(uint32, tag = 9)]
    pub markers: u32,
}

impl PartialEq for Stamp {
    fn eq(&self, other: &Self) -> bool {
        self.totals() == other.totals()
    }
}

impl Encode for Stamp {
    fn encode<E: Encoder>(&self, encoder: &mut E) -> Result<(), EncodeError> {
        Encode::encode(&self.totals(), encoder)
    }
}

impl<Context> Decode<Context> for Stamp {
    fn decode<D: Decoder<Context = Context>>(decoder: &mut D) -> Result<Self, DecodeError> {
        Decode::decode(decoder).map(Self::of_totals)
    }
}

bincode::impl_borrow_decode!(Stamp);

impl Stamp {
    pub fn totals(&self) -> [u64; 5] {
        [self.sequence, self.time, self.messages, self.bytes, self.delayed]
    }

    pub fn of_totals([sequence, time, messages, bytes, delayed]: [u64; 5]) -> Self {
        Self { sequence, time, messages, bytes, delayed, ..Self::default() }
    }

    pub fn later(self, other: Self) -> Self {
        if other.sequence > self.sequence { other } else { self }
    }

    pub fn earlier(self, other: Self) -> Self {
        if other.sequence < self.sequence { other } else { self }
    }

    /// Whether no total is below `other`'s. Times are left out, since those around a loss are estimates.
    pub fn is_at_or_after(&self, other: &Self) -> bool {
        self.sequence >= other.sequence && self.messages >= other.messages && self.bytes >= other.bytes
    }

    /// With no total below `earlier`'s. Those of an entry that was written off are only a lower bound.
    pub fn raised_to(&self, earlier: &Self) -> Self {
        let (time, messages, bytes) =
            (self.time.max(earlier.time), self.messages.max(earlier.messages), self.bytes.max(earlier.bytes));
        Self { time, messages, bytes, delayed: self.delayed.max(earlier.delayed), ..*self }
    }
}

/// As much of the record at [`fence_key`] as a bookie needs.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct FenceRecord {
    #[prost(message, required, tag = 3)]
    pub(crate) last: Mark,
    #[prost(message, optional, tag = 10)]
    pub(crate) floor: Option<Mark>,
}

/// A [`Position`] as it is stored.
#[derive(Clone, Copy, PartialEq, Eq, Message, Encode, Decode)]
pub struct Place {
    #[prost(uint64, tag = 1)]
    pub segment: u64,
    #[prost(uint64, tag = 2)]
    pub entry: u64,
}

impl From<Position> for Place {
    fn from(Position { segment, entry }: Position) -> Self {
        Self { segment, entry }
    }
}

impl From<Place> for Position {
    fn from(Place { segment, entry }: Place) -> Self {
        Self { segment, entry }
    }
}

/// An entry's stamp and place. The default lies before the first entry.
#[derive(Clone, Copy, PartialEq, Eq, Message, Encode, Decode)]
pub struct Mark {
    #[prost(message, required, tag = 1)]
    pub stamp: Stamp,
    #[prost(message, required, tag = 2)]
    pub place: Place,
}

impl Mark {
    /// By position, which rises even where a restore has let sequence numbers be given again.
    pub fn later(self, other: Self) -> Self {
        if other.position() > self.position() { other } else { self }
    }

    pub fn position(&self) -> Option<Position> {
        (self.stamp.sequence > 0).then_some(self.place.into())
    }

    pub fn report(&self) -> Option<admin::Mark> {
        let Stamp { sequence, time, messages, bytes, .. } = self.stamp;
        self.position().map(|position| admin::Mark { position, sequence, time, messages, bytes })
    }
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
    /// Bookies outside the ensembles that a copy is being made on.
    #[prost(string, repeated, tag = 6)]
    pub other_holders: Vec<String>,
    /// The stamp of the entry before its first.
    #[prost(message, required, tag = 7)]
    pub before: Stamp,
    /// The stamp of its last entry, once it is sealed.
    #[prost(message, optional, tag = 8)]
    pub last: Option<Stamp>,
    /// Members of the ensembles that are not known to have been sent their whole share.
    #[prost(string, repeated, tag = 9)]
    pub lagging: Vec<String>,
    /// Members whose copy was reported damaged or missing.
    #[prost(string, repeated, tag = 10)]
    pub damaged: Vec<String>,
    /// Bookies whose copy is no longer needed, and that have yet to confirm its deletion.
    #[prost(string, repeated, tag = 11)]
    pub former_holders: Vec<String>,
    #[prost(message, optional, tag = 12)]
    pub moving: Option<Move>,
    /// In order.
    #[prost(message, repeated, tag = 13)]
    pub losses: Vec<Loss>,
    /// Once an upload has begun.
    #[prost(message, optional, tag = 14)]
    pub offload: Option<Offload>,
    /// Where the entry before its first lies. Records of format 1 do not say.
    #[prost(message, optional, tag = 15)]
    pub follows: Option<Place>,
    /// Segments that a restore found and could not take up. This one's loss stands for their messages.
    #[prost(uint64, repeated, tag = 16)]
    pub stands_for: Vec<u64>,
    /// Its writer doubted its clock, so stamps from this time on may be too early.
    #[prost(uint64, optional, tag = 17)]
    pub doubted_since: Option<u64>,
    /// None of its delayed entries is due earlier. Only a writer that seals it can tell.
    #[prost(uint64, optional, tag = 18)]
    pub earliest_due: Option<u64>,
}

/// What the offload store holds of a sealed segment.
#[derive(Clone, PartialEq, Message)]
pub struct Offload {
    /// They have been read back. They are consecutive, and reach from the fence, or before it, to the segment's end.
    #[prost(message, repeated, tag = 1)]
    pub parts: Vec<Part>,
    /// The latest that was begun.
    #[prost(uint64, tag = 2)]
    pub upload: u64,
    /// The store has no other object of the segment.
    #[prost(bool, tag = 3)]
    pub is_tidy: bool,
    /// The store has no entry of the segment up to this one.
    #[prost(message, required, tag = 4)]
    pub erased: Stamp,
    /// When the segment was offloaded.
    #[prost(uint64, tag = 5)]
    pub done_at: u64,
    /// When a part was last written.
    #[prost(uint64, tag = 6)]
    pub written_at: u64,
    /// The parts have nothing that the log's orders up to this number erase.
    #[prost(uint64, tag = 7)]
    pub erased_under: u64,
    /// Objects that are no parts any more have erased messages.
    #[prost(bool, tag = 8)]
    pub has_erased_remains: bool,
    /// The store keeps versions of such objects, or may.
    #[prost(bool, tag = 9)]
    pub may_keep_erased: bool,
}

/// One object.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Part {
    #[prost(uint64, tag = 1)]
    pub upload: u64,
    /// The stamp of the entry before its first.
    #[prost(message, required, tag = 2)]
    pub before: Stamp,
    #[prost(uint64, tag = 3)]
    pub bytes: u64,
    /// With the header.
    #[prost(uint64, tag = 4)]
    pub directory_bytes: u64,
}

/// A copy that rebalancing wants elsewhere.
#[derive(Clone, PartialEq, Message)]
pub struct Move {
    #[prost(string, tag = 1)]
    pub from: String,
    #[prost(string, tag = 2)]
    pub to: String,
}

/// Consecutive entries that no bookie has any more, and that were written off.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Loss {
    #[prost(message, required, tag = 1)]
    pub before: Stamp,
    #[prost(message, required, tag = 2)]
    pub last: Stamp,
    /// It stands for whatever followed the last readable entry, so its totals are too low.
    #[prost(bool, tag = 3)]
    pub is_uncounted: bool,
}

impl Ensemble {
    /// Entry `n` goes to the Qw slots from `n mod E` on.
    fn write_set(&self, entry: u64, write_quorum: u32) -> impl Iterator<Item = &str> {
        let start = entry.checked_rem(self.bookies.len() as u64).unwrap_or(0) as usize;
        self.bookies.iter().cycle().skip(start).take(write_quorum as usize).map(String::as_str)
    }
}

fn distinct<'a>(bookies: impl Iterator<Item = &'a String>) -> Vec<&'a str> {
    let mut bookies: Vec<_> = bookies.map(String::as_str).collect();
    bookies.sort_unstable();
    bookies.dedup();
    bookies
}

impl SegmentRecord {
    fn slots(&self) -> impl Iterator<Item = &String> {
        self.ensembles.iter().flat_map(|ensemble| &ensemble.bookies)
    }

    /// The bookies of its ensembles, once each.
    pub fn members(&self) -> Vec<&str> {
        distinct(self.slots())
    }

    /// Every bookie that may have a file of it, once each.
    pub fn holders(&self) -> Vec<&str> {
        distinct(self.slots().chain(&self.other_holders).chain(&self.former_holders))
    }

    pub fn wants_copy_on(&self, bookie: &str) -> bool {
        self.slots().chain(&self.other_holders).any(|holder| holder == bookie)
    }

    /// Whether `bookie` may lack part of its share.
    pub fn doubts(&self, bookie: &str) -> bool {
        self.lagging.iter().chain(&self.damaged).any(|doubted| doubted == bookie)
    }

    /// The bookies that should have `entry`.
    pub fn write_set(&self, entry: u64) -> impl Iterator<Item = &str> {
        let ensemble = self.ensembles.iter().rfind(|ensemble| ensemble.first_entry <= entry);
        ensemble.into_iter().flat_map(move |ensemble| ensemble.write_set(entry, self.write_quorum))
    }

    /// Of an entry of this segment.
    pub fn mark_at(&self, stamp: Stamp) -> Mark {
        Mark { stamp, place: Place { segment: self.id, entry: self.first_live(stamp.sequence).saturating_sub(1) } }
    }

    pub fn sequence_of(&self, entry: u64) -> u64 {
        self.before.sequence + entry + 1
    }

    /// The first entry that is not behind `fence`, a sequence number.
    pub fn first_live(&self, fence: u64) -> u64 {
        fence.saturating_sub(self.before.sequence)
    }

    /// The entries after `fence`. It has none that are certain until it is sealed.
    pub fn live_entries(&self, fence: u64) -> Range<u64> {
        self.first_live(fence)..self.last.map_or(0, |last| self.first_live(last.sequence))
    }

    /// Whether it is sealed, and nothing of it is readable.
    pub fn is_spent(&self, fence: u64) -> bool {
        self.last.is_some() && self.live_entries(fence).is_empty()
    }

    pub fn loss_at(&self, sequence: u64) -> Option<&Loss> {
        let loss = self.losses.get(self.losses.partition_point(|loss| loss.last.sequence < sequence));
        loss.filter(|loss| loss.before.sequence < sequence)
    }

    pub fn parts(&self) -> &[Part] {
        self.offload.as_ref().map_or(&[], |offload| &offload.parts)
    }

    /// The stamp of a part's last entry.
    pub fn end_of_part(&self, index: usize) -> Stamp {
        self.parts().get(index + 1).map(|next| next.before).or(self.last).unwrap_or(self.before)
    }

    /// The stamps of the last entries of its parts and of itself, which take no read.
    pub fn recorded_stamps(&self) -> impl Iterator<Item = Stamp> {
        self.parts().iter().skip(1).map(|part| part.before).chain(self.last)
    }

    /// Whether the offload store may have an object of it.
    pub fn is_in_store(&self) -> bool {
        self.offload.as_ref().is_some_and(|offload| !offload.parts.is_empty() || !offload.is_tidy)
    }

    /// Whether it is read from the offload store alone.
    pub fn is_cold(&self) -> bool {
        self.ensembles.is_empty()
    }

    /// As it is once it is cold.
    pub fn without_bookies(&self) -> Self {
        Self {
            former_holders: self.holders().into_iter().map(String::from).collect(),
            ensembles: Vec::new(),
            other_holders: Vec::new(),
            lagging: Vec::new(),
            damaged: Vec::new(),
            moving: None,
            ..self.clone()
        }
    }

    /// Whether `entry` is part of `bookie`'s share.
    pub fn expects(&self, bookie: &str, entry: u64) -> bool {
        self.write_set(entry).any(|holder| holder == bookie) && self.loss_at(self.sequence_of(entry)).is_none()
    }
}
