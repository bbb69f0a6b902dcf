use geminga_metadata::LeaseId;

use prost::Message;

use crate::base::Addresses;

#[derive(Clone, PartialEq, Message)]
pub(super) struct BrokerRecord {
    #[prost(message, required, tag = 1)]
    pub(super) addresses: Addresses,
    #[prost(string, tag = 2)]
    pub(super) version: String,
    /// The first release leaves it out. That would not send the chunks before a cursor's mark.
    #[prost(bool, tag = 3)]
    pub(super) sends_whole_messages: bool,
}

/// What changes about a broker while it runs.
#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct Report {
    /// Another broker hands it a bundle by writing the owner's key under this.
    #[prost(uint64, tag = 1)]
    pub(super) lease: LeaseId,
    #[prost(bool, tag = 2)]
    pub(super) is_draining: bool,
    #[prost(bool, tag = 3)]
    pub(super) is_stopping: bool,
    /// How often it has handed bundles over, so that the others can wait for the loads to settle.
    #[prost(uint64, tag = 4)]
    pub(super) rounds: u64,
    #[prost(message, required, tag = 5)]
    pub(super) load: Load,
    /// It reaches no bookie that takes writes. It then looks idle, but must not attract bundles.
    #[prost(bool, tag = 6)]
    pub(super) lacks_bookies: bool,
    #[prost(bool, tag = 7)]
    pub(super) doubts_clock: bool,
}

/// Of one bundle, or of all that a broker owns.
#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct Load {
    #[prost(uint64, tag = 1)]
    pub(super) bundles: u64,
    #[prost(uint64, tag = 2)]
    pub(super) topics: u64,
    #[prost(uint64, tag = 3)]
    pub(super) topics_with_clients: u64,
    #[prost(uint64, tag = 4)]
    pub(super) bytes_per_second: u64,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct OwnerRecord {
    #[prost(string, tag = 1)]
    pub(super) broker: String,
    #[prost(uint64, tag = 2)]
    pub(super) lease: LeaseId,
    /// Nobody owns it, since its halves have keys of their own. Such a record has no lease.
    #[prost(bool, tag = 3)]
    pub(super) is_split: bool,
}

impl OwnerRecord {
    pub(super) fn of(broker: &str, lease: LeaseId) -> Self {
        Self { broker: broker.into(), lease, is_split: false }
    }
}
