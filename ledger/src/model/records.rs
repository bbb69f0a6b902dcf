//! What logs keep in metadata. [`crate::keys`] says where.

use geminga_bookie::records::{LogSummary, SegmentRecord, SegmentState, ViewOrigin};
pub(crate) use geminga_bookie::records::{Mark, Place};
use geminga_metadata::record::unreadable;
use geminga_metadata::{Error, Item, Metadata};
use geminga_wire::clock::Millis;
use prost::Message;

use super::lead::Lead;
use crate::keys::epoch_key;

#[derive(Clone, Copy, PartialEq, Message)]
pub struct TopicRecord {
    #[prost(uint64, tag = 1)]
    pub log: u64,
}

/// One order to delete, which may take a partitioned topic or a namespace. All that it takes comes back together.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct DeletionOrder {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(uint64, tag = 2)]
    pub at: Millis,
}

/// Calls for a log to be opened.
#[derive(Clone, PartialEq, Message)]
pub struct LogRef {
    #[prost(uint64, tag = 1)]
    pub log: u64,
    #[prost(string, tag = 2)]
    pub topic: String,
}

/// Written by each takeover. Its revision guards every other write of the log.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct EpochRecord {
    #[prost(uint64, tag = 1)]
    pub(crate) epoch: u64,
    #[prost(string, tag = 2)]
    pub(crate) topic: String,
    /// Tells two takeovers to the same epoch apart, when one has to find out whether its write landed.
    #[prost(uint64, tag = 3)]
    pub(crate) claim: u64,
    /// The time in its key under [`crate::keys::DUE`].
    #[prost(uint64, optional, tag = 4)]
    pub(crate) due_at: Option<Millis>,
    /// When its last client left, if it was closed in good order.
    #[prost(uint64, optional, tag = 5)]
    pub(crate) idle_since: Option<Millis>,
    #[prost(bool, tag = 6)]
    pub(crate) is_deleted: bool,
    /// It comes from a backup, and bookies may have adopted a later fence.
    #[prost(bool, tag = 7)]
    pub(crate) is_restored: bool,
    /// It is the topic's compacted view, and is opened with the topic's own log.
    #[prost(bool, tag = 8)]
    pub(crate) is_view: bool,
    /// The role that deleted the topic.
    #[prost(string, optional, tag = 9)]
    pub(crate) deleted_by: Option<String>,
    #[prost(message, optional, tag = 10)]
    pub(crate) view_of: Option<ViewOrigin>,
    /// As in [`LogSummary`].
    #[prost(uint64, repeated, tag = 11)]
    pub(crate) built_under: Vec<u64>,
    /// Its topic is deleted, and can come back.
    #[prost(bool, tag = 12)]
    pub(crate) has_tombstone: bool,
    /// It is being filled, and gets its name once that is done.
    #[prost(bool, tag = 13)]
    pub(crate) is_draft: bool,
    /// No entry is older. 0 where that is not known.
    #[prost(uint64, tag = 14)]
    pub(crate) created_at: Millis,
    /// No subscription has been idle for longer, since none could be used before.
    #[prost(uint64, tag = 15)]
    pub(crate) undeleted_at: Millis,
}

impl EpochRecord {
    pub(crate) fn summary(&self) -> LogSummary {
        let Self { ref topic, claim, is_deleted, is_restored, is_view, view_of, .. } = *self;
        let built_under = self.built_under.clone();
        LogSummary { topic: topic.clone(), claim, is_deleted, is_restored, is_view, view_of, built_under }
    }

    /// Whether the topic that it names is its own.
    pub(crate) fn is_named(&self) -> bool {
        !(self.is_deleted || self.has_tombstone || self.is_draft)
    }
}

/// What a topic has besides entries and cursors.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct LogState {
    #[prost(uint64, optional, tag = 1)]
    pub(crate) producer_epoch: Option<u64>,
    #[prost(bool, tag = 2)]
    pub(crate) is_terminated: bool,
    #[prost(message, optional, tag = 3)]
    pub(crate) view: Option<ViewRecord>,
    /// An operator wants the segments offloaded that begin before this sequence number.
    #[prost(uint64, tag = 4)]
    pub(crate) offload_through: u64,
    #[prost(bool, tag = 5)]
    pub(crate) was_offload_ordered: bool,
    #[prost(message, optional, tag = 6)]
    pub(crate) lead: Option<Lead>,
    /// Every cluster that may have replicas.
    #[prost(string, repeated, tag = 7)]
    pub(crate) replicated_to: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct ViewRecord {
    #[prost(uint64, tag = 1)]
    pub(crate) log: u64,
    /// The topic's last entry that it covers.
    #[prost(message, required, tag = 2)]
    pub(crate) horizon: Mark,
    /// The position and batch index of its last message.
    #[prost(message, optional, tag = 3)]
    pub(crate) last: Option<Place>,
    #[prost(sint32, tag = 4)]
    pub(crate) last_index: i32,
    /// How many messages were compacted out of its batches.
    #[prost(uint64, tag = 5)]
    pub(crate) blanked: u64,
    /// The last entry through the horizon that deleted a key.
    #[prost(message, optional, tag = 6)]
    pub(crate) last_tombstone: Option<Place>,
}

/// The name of a log's topic, unless that is deleted.
pub async fn topic_of(metadata: &Metadata, log: u64) -> Result<Option<String>, Error> {
    let epoch = metadata.read::<EpochRecord>(&epoch_key(log)).await?;
    Ok(epoch.filter(|(epoch, _)| epoch.is_named()).map(|(epoch, _)| epoch.topic))
}

pub(crate) fn decode_segment(item: &Item) -> Result<SegmentRecord, Error> {
    Some(item.decode()?)
        .filter(is_sound)
        .ok_or_else(|| unreadable(&item.key, "its state is unknown, or it lacks what that needs"))
}

/// Whether a record has all that the rest of this crate takes for granted.
pub(crate) fn is_sound(record: &SegmentRecord) -> bool {
    let is_offloaded = record.offload.is_some() && record.last.is_some();
    let has_quorums = (1..=record.write_quorum).contains(&record.ack_quorum)
        && record.ensembles.first().map_or(is_offloaded, |first| first.first_entry == 0)
        && record.ensembles.iter().all(|ensemble| ensemble.bookies.len() >= record.write_quorum as usize);
    has_quorums
        && match (record.state(), record.last) {
            (SegmentState::Open | SegmentState::Recovering, None) => true,
            (SegmentState::Sealed, Some(last)) => last.sequence >= record.before.sequence,
            _ => false,
        }
}
