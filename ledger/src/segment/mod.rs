//! One segment, replicated over bookies.

mod quorum;
mod read;
mod read_offloaded;
mod recovery;
mod salvage;
mod tally;

pub(crate) use quorum::{Quorum, Stripe};
pub(crate) use read::{blank_all, gather, read, read_stored};
pub(crate) use read_offloaded::read as read_offloaded;
pub(crate) use recovery::{Known, recover};
pub(crate) use salvage::{Survey, announce_losses, unchecked};
