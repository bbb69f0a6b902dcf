//! Pulsar's policies: where each is read, and how Geminga takes it.

use geminga_wire::policy::{DECLARATIONS, Level, PolicyKind, SetBy};

/// How a policy gets to the target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Post,
    Put,
    /// A POST, with the value as the parameter of the route's name.
    Query,
    /// A map from a type to its quota, each of which is posted by itself.
    Quotas,
    /// A POST of the thresholds alone.
    Offload,
    /// It names clusters, so it is the operator's to set.
    Replication,
    /// Geminga has no such policy.
    Absent,
}

/// One place in the order in which policies are copied.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Declared(PolicyKind),
    Other(&'static str, Way),
}

use Step::*;
use Way::*;

/// The routes of a namespace or a topic. A declared policy that has no step comes last.
pub fn routes_at(level: Level) -> Vec<(&'static str, Way)> {
    let steps = if level == Level::Topic { OF_TOPIC } else { OF_NAMESPACE };
    let others = DECLARATIONS.iter().map(|declared| Declared(declared.kind)).filter(|step| !steps.contains(step));
    let is_declared = |path| DECLARATIONS.iter().filter_map(|it| it.route(level)).any(|route| route.path == path);
    let route_of = |step| match step {
        Declared(kind) => kind.declaration().route(level).map(|route| match route.set_by {
            SetBy::Post => (route.path, Post),
            SetBy::Put => (route.path, Put),
            SetBy::Query => (route.path, Query),
        }),
        Other(path, way) => (!is_declared(path)).then_some((path, way)),
    };
    steps.iter().copied().chain(others).filter_map(route_of).collect()
}

pub const RETENTION: &str = "retention";
pub const PERSISTENCE: &str = "persistence";
pub const INACTIVE_TOPICS: &str = "inactiveTopicPolicies";
pub const SUBSCRIPTION_EXPIRY: &str = "subscriptionExpirationTime";
pub const SCHEMA_VALIDATION: &str = "schemaValidationEnforced";
pub const SCHEMA_UPDATE: &str = "isAllowAutoUpdateSchema";
pub const TOPIC_CLUSTERS: &str = "replication";
pub const MAX_TOPICS: &str = "maxTopicsPerNamespace";

/// What Geminga lacks of a namespace's is found in its body instead, but for the last two, which that leaves out.
const OF_NAMESPACE: &[Step] = &[
    Declared(PolicyKind::Retention),
    Other("backlogQuotaMap", Quotas),
    Declared(PolicyKind::MessageTtl),
    Declared(PolicyKind::Persistence),
    Declared(PolicyKind::Deduplication),
    Declared(PolicyKind::CompactionThreshold),
    Declared(PolicyKind::SchemaCompatibility),
    Declared(PolicyKind::SchemaAutoUpdateStrategy),
    Declared(PolicyKind::SchemaAutoUpdate),
    Declared(PolicyKind::SchemaValidationEnforced),
    Declared(PolicyKind::AutoTopicCreation),
    Declared(PolicyKind::AutoSubscriptionCreation),
    Declared(PolicyKind::DelayedDelivery),
    Declared(PolicyKind::MaxTopics),
    Declared(PolicyKind::PublishRate),
    Declared(PolicyKind::DispatchRate),
    Declared(PolicyKind::SubscriptionDispatchRate),
    Declared(PolicyKind::ReplicatorDispatchRate),
    Declared(PolicyKind::MaxProducers),
    Declared(PolicyKind::MaxConsumers),
    Declared(PolicyKind::MaxConsumersPerSubscription),
    Declared(PolicyKind::MaxSubscriptions),
    Declared(PolicyKind::MaxUnackedPerConsumer),
    Declared(PolicyKind::MaxUnackedPerSubscription),
    Other("offloadThreshold", Put),
    Other("offloadThresholdInSeconds", Put),
    Other("offloadDeletionLagMs", Put),
    Declared(PolicyKind::SubscriptionExpiry),
    Declared(PolicyKind::InactiveTopics),
    Other("antiAffinity", Absent),
    Other("persistence/bookieAffinity", Absent),
];

/// Whether a field of a namespace's body is copied by some route, or is no setting.
pub fn is_handled(field: &str) -> bool {
    OTHER_FIELDS.contains(&field) || DECLARATIONS.iter().any(|declared| declared.namespace_field == Some(field))
}

/// Such fields that no policy declares.
const OTHER_FIELDS: &[&str] = &[
    "auth_policies",
    "properties",
    "bundles",
    "deleted",
    "backlog_quota_map",
    "publishMaxMessageRate",
    "topicDispatchRate",
    "clusterDispatchRate",
    "subscriptionDispatchRate",
    "replicatorDispatchRate",
    "offload_threshold",
    "offload_threshold_in_seconds",
    "offload_deletion_lag_ms",
];

/// No route gives all of a topic's, so each is asked for.
const OF_TOPIC: &[Step] = &[
    Declared(PolicyKind::Retention),
    Other("backlogQuotaMap", Quotas),
    Declared(PolicyKind::MessageTtl),
    Declared(PolicyKind::Persistence),
    Declared(PolicyKind::Deduplication),
    Declared(PolicyKind::CompactionThreshold),
    Declared(PolicyKind::SchemaCompatibility),
    Declared(PolicyKind::SchemaValidationEnforced),
    Declared(PolicyKind::MaxMessageSize),
    Declared(PolicyKind::DelayedDelivery),
    Declared(PolicyKind::AutoSubscriptionCreation),
    Declared(PolicyKind::PublishRate),
    Declared(PolicyKind::DispatchRate),
    Declared(PolicyKind::SubscriptionDispatchRate),
    Declared(PolicyKind::ReplicatorDispatchRate),
    Declared(PolicyKind::MaxProducers),
    Declared(PolicyKind::MaxConsumers),
    Declared(PolicyKind::MaxConsumersPerSubscription),
    Declared(PolicyKind::MaxSubscriptions),
    Declared(PolicyKind::MaxUnackedPerConsumer),
    Declared(PolicyKind::MaxUnackedPerSubscription),
    Other("offloadPolicies", Offload),
    Declared(PolicyKind::SubscriptionExpiry),
    Declared(PolicyKind::InactiveTopics),
    Other(TOPIC_CLUSTERS, Replication),
    Other("subscribeRate", Absent),
    Other("deduplicationSnapshotInterval", Absent),
    Other("subscriptionTypesEnabled", Absent),
    Other("dispatcherPauseOnAckStatePersistent", Absent),
    Other("entryFilters", Absent),
    Other("shadowTopics", Absent),
];

/// The fields of `offloadPolicies` that say when. The rest say where, and may hold the store's credentials.
pub const OFFLOAD_THRESHOLDS: [&str; 3] = [
    "managedLedgerOffloadThresholdInBytes",
    "managedLedgerOffloadThresholdInSeconds",
    "managedLedgerOffloadDeletionLagInMillis",
];
