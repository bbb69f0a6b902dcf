//! What a log stores of transactions. Its entries' headers and markers say the same, so this only saves reading them all.

use std::collections::{BTreeMap, BTreeSet};

use geminga_metadata::{Error, Metadata};
use geminga_wire::clock::Millis;
use prost::Message;

use super::Outcome;
use crate::Stamp;
use crate::keys::{aborted_prefix, checkpoint_key};
use crate::model::outcome::{Aborted, Release, Span};

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Checkpoint {
    /// A new owner reads the headers after this.
    #[prost(message, required, tag = 1)]
    pub(crate) through: Stamp,
    /// By their transactions' numbers.
    #[prost(btree_map = "uint64, message", tag = 2)]
    pub(crate) undecided: BTreeMap<u64, Undecided>,
    /// The outcomes that have no marker yet.
    #[prost(btree_map = "uint64, enumeration(Outcome)", tag = 3)]
    pub(crate) unmarked: BTreeMap<u64, i32>,
    /// The spans that are too few for a page.
    #[prost(message, repeated, tag = 4)]
    pub(crate) aborted: Vec<Span>,
    #[prost(message, repeated, tag = 5)]
    pub(crate) releases: Vec<Release>,
    /// The last entry that any transaction has written or held back.
    #[prost(uint64, tag = 6)]
    pub(crate) last_concerned: u64,
    /// The owner that closed in good order with acknowledgements pending, and the epoch since which it had them all.
    #[prost(uint64, tag = 7)]
    pub(crate) closed_by: u64,
    #[prost(uint64, tag = 8)]
    pub(crate) has_acks_since: u64,
}

/// Where the entries of one open transaction lie, among those of others.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Undecided {
    #[prost(message, required, tag = 1)]
    pub(crate) before: Stamp,
    #[prost(uint64, tag = 2)]
    pub(crate) last: u64,
    /// The time of the first.
    #[prost(uint64, tag = 3)]
    pub(crate) since: Millis,
    #[prost(fixed32, repeated, tag = 4)]
    pub(crate) senders: Vec<u32>,
}

#[derive(Message)]
pub(crate) struct AbortedPage {
    #[prost(message, repeated, tag = 1)]
    pub(crate) spans: Vec<Span>,
}

async fn read(metadata: &Metadata, log: u64) -> Result<Checkpoint, Error> {
    Ok(metadata.read(&checkpoint_key(log)).await?.map(|(checkpoint, _)| checkpoint).unwrap_or_default())
}

/// The transactions whose outcome the log has not stored.
pub(crate) async fn undecided_in(metadata: &Metadata, log: u64) -> Result<BTreeSet<u64>, Error> {
    let prefix = crate::keys::pending_acks_prefix(log);
    let acking = metadata.names(&prefix).await?.into_iter().filter_map(|name| u64::from_str_radix(&name, 16).ok());
    Ok(read(metadata, log).await?.undecided.into_keys().chain(acking).collect())
}

/// The aborted entries, and the sequence number up to which those are all.
pub(crate) async fn aborted_in(metadata: &Metadata, log: u64) -> Result<(Aborted, u64), Error> {
    // Spans move from the checkpoint to a page, and never back.
    let (checkpoint, mut aborted) = (read(metadata, log).await?, Aborted::default());
    for item in metadata.list_all(&aborted_prefix(log)).await?.items {
        aborted.extend(item.decode::<AbortedPage>()?.spans);
    }
    aborted.extend(checkpoint.aborted);
    let starts = checkpoint.undecided.values().map(|it| it.before.sequence);
    Ok((aborted, starts.fold(checkpoint.through.sequence, u64::min)))
}
