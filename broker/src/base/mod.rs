//! What several services share: errors, metadata keys and records, counters, and signals to the scheduler.

mod addresses;
pub(crate) mod annotations;
mod counters;
mod error;
pub(crate) mod keys;
mod scheduling;
mod tenant;

pub use self::addresses::{Addresses, NamedListener};
pub(crate) use self::counters::Traffic;
pub use self::error::BrokerError;
pub(crate) use self::scheduling::{SchedulerSignals, Walk, start_tenant_walk, start_walk};
pub(crate) use self::tenant::TenantRecord;

/// Whether it is the topic whose partitions stand for the transactions' coordinators, or one of those.
pub(crate) fn names_coordinators(topic: &geminga_wire::TopicName) -> bool {
    let name = geminga_wire::pulsar::commands::COORDINATOR_TOPIC;
    topic.as_str().starts_with(name) && topic.whole().as_str() == name
}
