//! Opens and ends transactions. All that counts is in metadata, so any broker coordinates any of them.

mod cleaner;
mod coordinator;
mod records;

pub(crate) use self::cleaner::Cleaner;
pub(crate) use self::coordinator::{Addition, Coordinator};
pub(crate) use self::records::Records;

/// How many topics are asked at a time.
const TOPICS_AT_ONCE: usize = 64;
