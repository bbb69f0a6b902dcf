//! What a subscription owes to other clusters, and what it has from them.

use std::collections::BTreeMap;
use std::ops::Range;

use geminga_wire::clock::Millis;
use geminga_wire::pulsar::acks::{AckList, AckSet};
use prost::Message;
use rangemap::RangeSet;

use crate::Stamp;

/// Of ranges and batches in one set. Beyond it the oldest are dropped, and their messages come again after a failover.
const ITEMS_MAX: usize = 500_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sharing {
    pub(crate) is_replicated: bool,
    /// By name. Only a replicated subscription has any.
    pub(crate) peers: BTreeMap<String, Peer>,
    /// The sequence numbers of acknowledged entries whose headers have yet to say what other clusters call them.
    pub(crate) untranslated: RangeSet<u64>,
    /// The fence stays here until all of those after it are translated.
    pub(crate) held: Option<Stamp>,
    /// From other clusters, until their entries have been found here.
    pub(crate) received: AckSet,
    /// Those of them that no consumer need have had.
    pub(crate) unproved: AckSet,
}

/// What another cluster lacks of a subscription.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub(crate) introduction: Introduction,
    pub(crate) owed: AckSet,
    /// No acknowledgement that it lacks is older.
    pub(crate) owed_since: Option<Millis>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Introduction {
    #[default]
    Due,
    /// With all that lies before the subscription's start there.
    Ready(AckSet),
    Done,
}

impl Peer {
    pub fn is_served(&self) -> bool {
        self.introduction == Introduction::Done && self.owed.is_empty()
    }

    pub fn owed(&self) -> &AckSet {
        &self.owed
    }

    pub fn owed_since(&self) -> Option<Millis> {
        self.owed_since
    }

    /// Where the subscription begins there, until that has been confirmed.
    pub fn start(&self) -> Option<&AckSet> {
        if let Introduction::Ready(start) = &self.introduction { Some(start) } else { None }
    }

    /// Whether there is something that can be sent now.
    pub fn has_news(&self) -> bool {
        self.introduction != Introduction::Due && !self.is_served()
    }
}

fn bound(set: &mut AckSet) {
    let dropped = set.truncate(ITEMS_MAX);
    if dropped > 0 {
        metrics::counter!("geminga_dropped_shared_acks_total").increment(dropped as u64);
    }
}

impl Sharing {
    pub fn is_replicated(&self) -> bool {
        self.is_replicated
    }

    pub fn peers(&self) -> &BTreeMap<String, Peer> {
        &self.peers
    }

    pub(crate) fn owe(&mut self, now: Millis, add: impl Fn(&mut AckSet)) {
        for peer in self.peers.values_mut() {
            add(&mut peer.owed);
            bound(&mut peer.owed);
            peer.owed_since = peer.owed_since.or(Some(now).filter(|_| !peer.is_served()));
        }
    }

    pub(crate) fn receive(&mut self, acks: &AckSet, are_proved: bool) {
        self.received.add(acks);
        if !are_proved {
            self.unproved.add(acks);
        }
        bound(&mut self.received);
        if self.unproved.len() > ITEMS_MAX {
            // That passes fewer on to other clusters, and never more.
            self.unproved = self.received.clone();
        }
    }

    pub(super) fn to_record(&self) -> Option<SharingRecord> {
        let peer = |peer: &Peer| PeerRecord {
            is_introduced: peer.introduction == Introduction::Done,
            start: peer.start().map(AckSet::to_list),
            owed: peer.owed.to_list(),
            owed_since: peer.owed_since,
        };
        (self.is_replicated || !self.received.is_empty()).then(|| SharingRecord {
            is_replicated: self.is_replicated,
            peers: self.peers.iter().map(|(name, one)| (name.clone(), peer(one))).collect(),
            untranslated: self.untranslated.iter().flat_map(|Range { start, end }| [*start, *end]).collect(),
            held: self.held,
            received: self.received.to_list(),
            unproved: self.unproved.to_list(),
        })
    }

    pub(super) fn from_record(record: SharingRecord) -> Self {
        let peer = |PeerRecord { is_introduced, start, owed, owed_since }| Peer {
            introduction: match start {
                _ if is_introduced => Introduction::Done,
                Some(start) => Introduction::Ready(start.to_set()),
                None => Introduction::Due,
            },
            owed: owed.to_set(),
            owed_since,
        };
        let ranges = record.untranslated.chunks_exact(2).map(|ends| ends[0]..ends[1]);
        Self {
            is_replicated: record.is_replicated,
            untranslated: ranges.filter(|range| !range.is_empty()).collect(),
            peers: record.peers.into_iter().map(|(name, one)| (name, peer(one))).collect(),
            held: record.held,
            received: record.received.to_set(),
            unproved: record.unproved.to_set(),
        }
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct SharingRecord {
    #[prost(bool, tag = 1)]
    is_replicated: bool,
    #[prost(btree_map = "string, message", tag = 2)]
    peers: BTreeMap<String, PeerRecord>,
    /// The start and the end of each range.
    #[prost(uint64, repeated, tag = 3)]
    untranslated: Vec<u64>,
    #[prost(message, optional, tag = 4)]
    held: Option<Stamp>,
    #[prost(message, required, tag = 5)]
    received: AckList,
    #[prost(message, required, tag = 6)]
    unproved: AckList,
}

#[derive(Clone, PartialEq, Message)]
struct PeerRecord {
    #[prost(bool, tag = 1)]
    is_introduced: bool,
    #[prost(message, optional, tag = 2)]
    start: Option<AckList>,
    #[prost(message, required, tag = 3)]
    owed: AckList,
    #[prost(uint64, optional, tag = 4)]
    owed_since: Option<Millis>,
}
