//! Gets an operator's questions and orders to the topics that they concern, whichever brokers own them.

mod erasure;
mod error;
mod fan_out;
mod namespaces;
mod nodes;
mod positions;
mod query;
mod ranking;
pub(crate) mod requests;
mod router;
pub(crate) mod search;
mod sums;
mod tenants;
mod topics;
mod transactions;
mod usage;

pub(crate) use self::error::CallError;
pub(crate) use self::namespaces::NamespaceAdmin;
pub(crate) use self::nodes::{PING, probe_brokers};
pub(crate) use self::query::{Query, TopicRequest};
pub(crate) use self::ranking::{RankQuery, Rankings};
pub(crate) use self::router::{RELAY_PATH, TopicRouter};
pub(crate) use self::sums::sum_stats;
pub(crate) use self::tenants::{AWAIT_ERASURES, TenantAdmin};
pub(crate) use self::topics::TopicAdmin;
pub(crate) use self::usage::UsageReporter;

const TOPICS_AT_ONCE: usize = 32;
