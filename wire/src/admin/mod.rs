//! The bodies of the admin API, which the SDK offers as its own types.
//!
//! They are `non_exhaustive` for programs, and exhaustive for the servers that have to fill them in.

mod actions;
mod audit;
mod backups;
mod brokers;
mod budgets;
mod cluster;
mod config;
#[cfg(feature = "cluster")]
pub mod console;
mod erasures;
mod explain;
mod holds;
mod messages;
mod preview;
mod schemas;
mod stats;
mod transactions;
mod undo;

pub use actions::{NamespaceAction, TopicAction};
pub use audit::{AuditFilter, AuditPage, AuditRecord, AuditVerdict};
pub use backups::{BackupStatus, StoredBackup};
pub use brokers::{BrokerLoad, BrokerStatus};
pub use budgets::{TenantLimit, TenantLimits, TenantUsage};
pub use cluster::{
    BookieAction, BookieState, BookieStatus, ClusterStatus, ConfirmedClock, LostRange, Rebalance, Recovery,
    StopVerdict, TopicTrouble, Trouble,
};
pub use config::{Config, ConfigPlan, Difference, DifferenceKind, NamespaceConfig, Problem, TenantConfig, TopicConfig};
pub use erasures::{
    Erase, ErasePreview, ErasedIn, ErasureHolder, ErasureId, ErasurePage, ErasureReceipt, ErasureState, HolderKind,
    hash_key, hash_keys,
};
pub use explain::{
    BookieUsage, Confirmation, Deletion, Explanation, Hold, HolderMarks, Mark, Marks, NamespaceExplanation,
    TopicSummary, TopicUsage,
};
pub use holds::{HoldScope, LegalHold, NewHold};
pub use messages::{
    Delivery, DeliveryState, FoundMessage, LeftLetter, MessageFilter, Replay, ReplayPage, Search, SearchPage,
    Unsearched,
};
pub use preview::{Loss, Preview, TopicPreview, ViewPreview};
pub use schemas::{Schema, SchemaVersion};
use serde::{Deserialize, Serialize};
pub use stats::{
    Compaction, CompactionState, ConsumerStats, ImportStats, Offloading, OffloadingState, PartitionedStats,
    PublisherStats, ReplicationStats, SubscriptionStats, TopicStats,
};
pub use transactions::{TransactionId, TransactionIdError, TransactionInfo, TransactionState};
pub use undo::{Deleted, Recovered, Restore, Undelete};

pub use crate::StoredId;
pub use crate::deletion::{Cause, HoldReason, OFFLOAD_STORE, Target};
pub use crate::policy::{
    AppliedPolicies, Author, AutoTopicCreation, BacklogQuota, DelayedDelivery, InactiveMode, InactiveTopics, Level,
    OFFLOAD_DELETION_LAG, OffloadThreshold, Persistence, Policies, Policy, PolicyChange, PolicyKind, QuotaAction, Rate,
    Retention, Rollover, SchemaCompatibility, Scope,
};
pub use crate::units::counted;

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
    #[serde(deserialize_with = "null_as_empty")]
    pub admin_roles: Vec<String>,
    /// The clusters that its namespaces may use.
    #[serde(deserialize_with = "null_as_empty")]
    pub allowed_clusters: Vec<String>,
}

fn null_as_empty<'a, D: serde::Deserializer<'a>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Where a cluster is reached, and how brokers prove themselves to it. Files are read on the brokers' machines.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct Cluster {
    /// `http://HOST:PORT`, for the admin API.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_url: Option<String>,
    /// `https://HOST:PORT`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_url_tls: Option<String>,
    /// `pulsar://HOST:PORT` or `pulsar+quic://HOST:PORT`, for clients.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_service_url: Option<String>,
    /// `pulsar+ssl://HOST:PORT`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_service_url_tls: Option<String>,
    /// Whether replication takes the TLS URLs where there are both.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub broker_client_tls_enabled: bool,
    /// The PEM file of the authority that signed its certificates, unless the system trusts that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_client_trust_certs_file_path: Option<String>,
    /// The PEM file of a certificate chain to show it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_client_certificate_file_path: Option<String>,
    /// The PEM file of that certificate's key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_client_key_file_path: Option<String>,
    /// `token`, or the name of Pulsar's class for tokens. It may be left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authentication_plugin: Option<String>,
    /// A token to show it: `token:TOKEN` or `file:///PATH`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authentication_parameters: Option<String>,
}

/// Leaves the token out.
impl std::fmt::Debug for Cluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cluster")
            .field("service_url", &self.service_url)
            .field("service_url_tls", &self.service_url_tls)
            .field("broker_service_url", &self.broker_service_url)
            .field("broker_service_url_tls", &self.broker_service_url_tls)
            .finish_non_exhaustive()
    }
}

/// Something that a role is granted on a namespace or a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Permission {
    /// Publishing.
    Produce,
    /// Subscribing and reading.
    Consume,
    /// Pulsar Functions.
    Functions,
    /// Pulsar IO's sources.
    Sources,
    /// Pulsar IO's sinks.
    Sinks,
    /// Pulsar's packages.
    Packages,
}

impl Permission {
    /// All of them. New ones are added at the end.
    pub const ALL: &[Self] =
        &[Self::Produce, Self::Consume, Self::Functions, Self::Sources, Self::Sinks, Self::Packages];
}

/// Who a broker takes its caller for, and what they may do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct Caller {
    /// Whether the broker asks. If not, everyone is a superuser without a role.
    pub authentication: bool,
    /// The role.
    pub role: Option<String>,
    /// Whether it may do everything.
    pub superuser: bool,
    /// The groups that its identity provider names, whose rights it has too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<String>,
    /// The name of the cluster that has answered.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cluster: String,
    /// Whether it is a `--read-only-role`, which sees all state but no payload.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// Whether it is a `--legal-hold-role`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub legal_holds: bool,
    /// The tenants that name it as an admin.
    pub admin_of: Vec<String>,
    /// What it is granted, by namespace or topic.
    pub grants: std::collections::BTreeMap<String, Vec<Permission>>,
}

/// How people sign in to a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct SignOn {
    /// The OpenID Connect provider.
    pub issuer: String,
    /// Its public client for the console and the command line.
    pub client_id: String,
    /// What a token must be meant for.
    pub audience: String,
    /// The scopes to ask for, parted by blanks.
    pub scope: String,
    /// Where a browser signs in, once the broker has heard from the provider.
    pub authorization_endpoint: Option<String>,
}

/// The broker that serves a topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct Owner {
    /// For clients.
    pub broker_url: String,
    /// For clients, over TLS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_url_tls: Option<String>,
    /// For the admin API.
    pub http_url: String,
}
