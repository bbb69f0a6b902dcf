//! Knows what was sent, ordered and stored, and ends the run when an invariant breaks. It asks no node anything.

mod budgets;
mod contents;
mod disks;
mod epochs;
mod erasures;
mod failovers;
mod holds;
mod messages;
mod objects;
mod permits;
mod readers;
mod rebuilds;
mod records;
mod replicas;
mod restores;
mod singles;
mod subscriptions;
mod tables;
mod transactions;
mod undo;

use std::collections::{BTreeMap, BTreeSet};

use geminga_bookie::records::{BookieRecord, SegmentRecord};
use geminga_metadata::Metadata;
use geminga_wire::Position;
pub use messages::{Draft, MARKER, NUMBER, key_name};
pub use permits::Permits;
pub use readers::{Reading, Sought};

use self::records::Mark;
use self::subscriptions::Subscription;
use crate::plan::Plan;

#[derive(Default)]
pub struct Oracle {
    /// Reaches the running store past the network.
    pub metadata: Option<Metadata>,
    /// By the topic's place in the plan. The audit log's come last.
    pub permits: Vec<Permits>,
    logs: BTreeMap<u64, Log>,
    /// Every segment there ever was.
    segments: BTreeMap<u64, Segment>,
    /// By the number in their payloads.
    messages: Vec<messages::Sent>,
    disks: disks::Disks,
    /// By topic.
    abroad: BTreeMap<usize, replicas::Abroad>,
    /// By topic and subscription.
    failovers: BTreeMap<(usize, String), failovers::Failover>,
    /// These two are by the bookie's id.
    bookies: BTreeMap<String, BookieRecord>,
    marks: BTreeMap<String, u64>,
    /// The store that starts next is an older one.
    pub is_about_to_go_back: bool,
    /// All deletion is paused for that.
    pub follows_restore: bool,
    /// By name.
    holds: BTreeMap<String, holds::Hold>,
    accounts: budgets::Accounts,
    /// By the name of the topic that a restore is to fill: each log's fence when that was ordered.
    restores: BTreeMap<String, BTreeMap<u64, u64>>,
    /// By key: the names of the tombstones that a restore has left for an operator to decide on.
    undecided: BTreeMap<String, String>,
    rebuild: Option<rebuilds::Rebuild>,
    transactions: transactions::Transactions,
    erasures: erasures::Erasures,
}

#[derive(Default)]
struct Log {
    topic: usize,
    /// Of its topic or partition.
    name: String,
    /// The one that it was made under.
    first_name: String,
    /// It is a compacted view.
    is_view: bool,
    /// The entries that were ever sent to a bookie as a chunk that more follow, or as a transaction's marker.
    without_messages: BTreeSet<u64>,
    /// The same for a transaction's messages, each with its number.
    in_transactions: BTreeSet<(u64, u64)>,
    epoch: u64,
    is_deleted: bool,
    has_tombstone: bool,
    /// When its tombstone was made, by its owner's clock.
    deleted_at: u64,
    is_draft: bool,
    /// A restore has filled it.
    is_copy: bool,
    /// Its records have been removed.
    is_gone: bool,
    end: Mark,
    fence: Mark,
    /// The last entry whose bytes may go.
    floor: Mark,
    /// Each fence that it has had, with the time of its write and the time that its owner gave it.
    hidden: Vec<(u64, u64, u64)>,
    newest_segment: u64,
    /// The highest byte total of any entry that was sent to a bookie.
    bytes_appended: u64,
    /// The messages that a receipt or a delivery has shown to be stored.
    committed: BTreeMap<Place, u32>,
    subscriptions: BTreeMap<String, Subscription>,
    /// How many messages its replicator's stored cursor says that it was moved past.
    replicator_skipped: u64,
    /// The same, in what metadata has forgotten.
    skipped_in_other_pasts: u64,
    /// It is a view, or has another name than the planned topic and its partitions, so no client of the run looks at it.
    is_aside: bool,
    /// These never go back.
    highest_fence: u64,
    highest_floor: u64,
    was_deleted: bool,
    /// When it first lost its name, for good or under a tombstone.
    unnamed_at: Option<u64>,
    /// The latest time, since a rebuild may give it its name back.
    last_unnamed_at: Option<u64>,
    was_undeleted: bool,
    /// Metadata has gone back to before it was made.
    is_forgotten: bool,
    /// Metadata has gone back, and no owner has asked the bookies since.
    is_catching_up: bool,
    epoch_in_copy: u64,
    /// Metadata went back after messages had left the bookies, and with it the only proof that those had arrived.
    has_forgotten_replicas: bool,
    is_marked_as_restored: bool,
}

/// A message's place in its log: its entry's sequence number, and its index in the entry.
type Place = (u64, u32);

#[derive(Default)]
struct Segment {
    log: u64,
    /// The latest, even if it has been removed.
    record: SegmentRecord,
    is_gone: bool,
    /// How many entries it is known to have committed.
    committed: u64,
    /// The messages of each entry that was sent to a bookie, by its sequence number.
    contents: BTreeMap<u64, contents::Content>,
    /// The last of those that the log has had. A restore may seal a deleted segment anywhere behind the fence.
    true_end: Option<u64>,
    highest_upload: u64,
    /// Metadata has gone back, and has no record of it.
    is_forgotten: bool,
    /// The bookies that it had left when metadata went back. Their orders to delete it may still be under way.
    dismissed: Vec<String>,
    /// The same for the objects that later ones had replaced.
    replaced_parts: Vec<String>,
    /// Its only copy was harmed.
    may_lose: bool,
    /// It was open in restored metadata, and a member or its copy is gone, so nothing may prove where it ended.
    has_unknown_end: bool,
}

impl Log {
    /// Clients of the run can reach it.
    fn is_served(&self) -> bool {
        self.is_named() && !self.is_aside && !self.is_forgotten
    }

    fn is_named(&self) -> bool {
        !(self.is_deleted || self.has_tombstone || self.is_draft)
    }

    fn is_audit_log(&self) -> bool {
        self.topic == crate::world::world().plan.topics.len()
    }
}

impl Segment {
    fn sequence_of(&self, entry: u64) -> u64 {
        self.record.before.sequence + entry + 1
    }

    fn sealed_length(&self) -> Option<u64> {
        self.record.last.map(|last| last.sequence - self.record.before.sequence)
    }

    fn is_spent(&self, fence: u64) -> bool {
        self.record.last.is_some_and(|last| last.sequence <= fence.max(self.record.before.sequence))
    }

    fn has_written_off(&self, entry: u64) -> bool {
        let sequence = self.sequence_of(entry);
        self.record.losses.iter().any(|loss| (loss.before.sequence + 1..=loss.last.sequence).contains(&sequence))
    }

    fn write_set(&self, entry: u64) -> impl Iterator<Item = &String> {
        let ensemble = self.record.ensembles.iter().rfind(|ensemble| ensemble.first_entry <= entry);
        ensemble.into_iter().flat_map(move |ensemble| {
            let first = entry as usize % ensemble.bookies.len();
            ensemble.bookies.iter().cycle().skip(first).take(self.record.write_quorum as usize)
        })
    }
}

impl Oracle {
    pub fn new(plan: &Plan) -> Self {
        let permits = plan.topics.iter().map(|topic| Permits::new(topic, &plan.ledger));
        Self { permits: permits.chain([Permits::default()]).collect(), ..Self::default() }
    }

    /// The log and the sequence number of an entry that a broker has named.
    fn locate(&self, position: Position) -> (u64, u64) {
        let Some(segment) = self.segments.get(&position.segment) else {
            violated!("a segment is recorded before its first write", "a broker names {position}")
        };
        (segment.log, segment.sequence_of(position.entry))
    }

    fn log(&mut self, id: u64) -> &mut Log {
        self.logs.entry(id).or_default()
    }

    fn fence_of(&self, log: u64) -> u64 {
        self.logs.get(&log).map_or(0, |log| log.fence.stamp.sequence)
    }

    fn floor_of(&self, log: u64) -> u64 {
        self.logs.get(&log).map_or(0, |log| log.floor.stamp.sequence)
    }

    /// What was once given up may go, although metadata has forgotten that.
    fn highest_floor_of(&self, log: u64) -> u64 {
        match self.logs.get(&log) {
            // Only one that its topic needs is taken up.
            Some(view) if view.is_forgotten && view.is_view => self.highest_fence_of(log),
            Some(log) if log.is_forgotten && log.was_deleted => u64::MAX,
            log => log.map_or(0, |log| log.highest_floor),
        }
    }

    /// What was once hidden may be reported as gone, although metadata has forgotten that.
    fn highest_fence_of(&self, log: u64) -> u64 {
        self.logs
            .get(&log)
            .map_or(0, |log| if log.is_forgotten && log.was_deleted { u64::MAX } else { log.highest_fence })
    }
}
