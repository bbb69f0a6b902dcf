//! The product, through real processes, sockets and disks.

mod bookies;
mod cluster;
mod gaps;
mod harness;
mod input;
mod messaging;
mod policies;
mod reclaim;
