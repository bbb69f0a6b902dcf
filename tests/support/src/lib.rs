//! What tests and benchmarks share: real servers, a real etcd, a simulated disk, and clients that put them under load.

pub mod balancer;
mod bookie;
mod control;
pub mod cost;
pub mod etcd;
pub mod harness;
mod memory_disk;
mod paths;
pub mod raw;
pub mod traffic;

pub use bookie::bookie_config;
pub use memory_disk::MemoryDisk;
