//! A cluster of real processes under load, while its nodes die, freeze and restart.

mod brokers;
mod control;
#[path = "../../metadata/tests/support/etcd.rs"]
mod etcd;
#[expect(dead_code, reason = "the product's tests use the rest")]
#[path = "../product/harness.rs"]
mod harness;
mod nodes;
mod takeover;
mod traffic;
