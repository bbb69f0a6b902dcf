//! The storage node, and the client for one such node.
//!
//! This crate is internal and may change in any release. Programs should use `geminga-client`.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod catalog_files;
mod client;
pub mod disk;
pub mod erasure;
mod fences;
pub mod holds;
mod keys;
mod marks;
mod protocol;
pub mod records;
mod service;
pub mod store;

pub use catalog_files::{CATALOG_FILES, CatalogFile};
pub use client::BookieClient;
pub use keys::SegmentKey;
pub use protocol::{
    BookieError, BookieProtocol, Copies, Deletion, Entry, Fence, FileCopy, Found, Holding, Inventory, Missing,
    Operation, Origin, Orphans, ReadRange, Status, Unerased, Usage, Witness,
};
pub use service::{Bookie, BookieConfig, HealthProblem, StartError, next_id, retire};
