//! The bodies of the admin API, which the SDK offers as its own types.
//!
//! They are `non_exhaustive` for programs, and exhaustive for the servers that have to fill them in.

mod actions;
mod brokers;
mod cluster;
mod explain;
mod policies;
mod stats;

pub use actions::{Cause, Loss, NamespaceAction, Preview, Target, TopicAction, TopicPreview};
pub use brokers::{BrokerLoad, BrokerStatus};
pub use cluster::{
    BookieAction, BookieState, BookieStatus, ClusterStatus, LostRange, Rebalance, Recovery, StopVerdict, TopicTrouble,
    Trouble,
};
pub use explain::{
    BookieUsage, Confirmation, Deletion, Explanation, Hold, HoldReason, HolderMarks, Mark, Marks, NamespaceExplanation,
    TopicSummary, TopicUsage,
};
pub use policies::{
    AppliedPolicies, AutoTopicCreation, BacklogQuota, InactiveMode, InactiveTopics, Level, Persistence, Policies,
    Policy, PolicyChange, PolicyKind, QuotaAction, Retention, Rollover, SchemaCompatibility, Scope,
};
use serde::{Deserialize, Serialize};
pub use stats::{ConsumerStats, PublisherStats, SubscriptionStats, TopicStats};

/// The body of every error.
#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
}

/// A tenant's settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct Tenant {
    /// The roles that administer it.
    pub admin_roles: Vec<String>,
    /// The clusters that its namespaces may use.
    pub allowed_clusters: Vec<String>,
}

/// A number and its noun: `1 message`, `2 messages`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
