//! The values that everything else in this crate speaks of, and the pure logic on them.

pub(crate) mod amount;
pub(crate) mod chunks;
pub(crate) mod entry;
pub(crate) mod error;
pub(crate) mod forgotten;
pub mod history;
pub(crate) mod key_filter;
pub(crate) mod lead;
pub(crate) mod outcome;
pub mod records;
pub(crate) mod shared_fence;
pub(crate) mod stamps;
pub(crate) mod undo;
