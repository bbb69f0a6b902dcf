//! A versioned key-value store with guarded transactions, watches and leases.
//!
//! This crate is internal and may change in any release. Programs should use `geminga-client`.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod client;
mod engine;
mod etcd;
mod membership;
mod mirror;
mod protocol;
pub mod record;
mod store;

pub use engine::{Engine, OpenError};
pub use etcd::{AddressError, Credentials, EtcdAddress, EtcdConfig};
pub use membership::{Membership, join_cluster};
pub use mirror::{Mirror, Snapshot};
pub use protocol::MetadataProtocol;
pub use store::{
    ABSENT, Backend, Change, Error, Item, LeaseId, Metadata, OPERATIONS_MAX, Operation, Page, REQUEST_BYTES_MAX,
    Revision, Txn, Watch,
};
