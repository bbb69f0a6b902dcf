//! Every metadata key that this crate declares. They are stored, so none may change.

use geminga_ledger::keys::topic_key;
use geminga_wire::{NamespaceName, TopicName};

/// Then a broker's id: its addresses and version.
pub(crate) const BROKERS: &str = "/brokers/";
/// Then a broker's id: its load report.
pub(crate) const LOADS: &str = "/loads/";
/// Then the id of a broker that has started, and has not stopped in good order. Its value is empty.
pub(crate) const ROSTER: &str = "/roster/";
/// Then a namespace and a bundle's number: the bundle's owner.
pub(crate) const OWNERS: &str = "/owners/";
/// Then the id of a broker whose lease is being revoked. It lies among the owners, so that whoever sees a bundle of that
/// broker become free has seen this.
pub(crate) const REVOKED: &str = "/owners/!revoked/";
/// Then a cluster's name: how it is reached. This cluster has one only if its addresses were set.
pub(crate) const CLUSTERS: &str = "/clusters/";
/// Then a tenant's name: its admins and clusters.
pub(crate) const TENANTS: &str = "/tenants/";
/// Then `tenant/namespace/domain/topic`: the number of its partitions.
pub(crate) const PARTITIONED: &str = "/partitioned/";
/// Then `tenant/namespace/topic`, while that non-persistent topic is open.
const VOLATILE: &str = "/volatile/";
/// Then a namespace. Its value is empty.
const HEADCOUNTS: &str = "/headcounts/";
/// Then a namespace, `erasure` or `replay`, and a lease. Its value is empty.
const CLAIMS: &str = "/claims/";
/// The settings that closed topics' deadlines were worked out from.
pub(crate) const DEADLINE_SETTINGS: &str = "/deadline-settings";

/// When the latest scheduled backup was taken.
pub(crate) const LAST_BACKUP: &str = "/last-backup";

pub(crate) fn bundles_prefix(namespace: &NamespaceName) -> String {
    format!("{OWNERS}{namespace}/")
}

pub(crate) fn erasure_claims_prefix(namespace: &NamespaceName) -> String {
    format!("{CLAIMS}{namespace}/erasure/")
}

pub(crate) fn replay_claims_prefix(namespace: &NamespaceName) -> String {
    format!("{CLAIMS}{namespace}/replay/")
}

pub(crate) fn cluster_key(name: &str) -> String {
    format!("{CLUSTERS}{name}")
}

pub(crate) fn tenant_key(name: &str) -> String {
    format!("{TENANTS}{name}")
}

pub(crate) fn partitioned_prefix(namespace: &NamespaceName) -> String {
    format!("{PARTITIONED}{namespace}/")
}

pub(crate) fn partitioned_key(topic: &TopicName) -> String {
    format!("{}{}/{}", partitioned_prefix(topic.namespace()), topic.domain(), topic.local())
}

/// Where the logs of a topic's partitions are listed, among those of topics with longer names.
pub(crate) fn partitions_prefix(topic: &TopicName) -> String {
    format!("{}-partition-", topic_key(topic))
}

pub(crate) fn volatile_prefix(namespace: &NamespaceName) -> String {
    format!("{VOLATILE}{namespace}/")
}

/// Lists a non-persistent topic for as long as it is open.
pub(crate) fn volatile_key(name: &TopicName) -> String {
    format!("{VOLATILE}{}", name.path())
}

/// The key that is there as long as a plain topic or a partition is.
pub(crate) fn presence_key(topic: &TopicName) -> String {
    if topic.is_persistent() { topic_key(topic) } else { volatile_key(topic) }
}

/// Written with each new topic of a namespace that has a limit, so that two brokers cannot both take the last place.
pub(crate) fn headcount_key(namespace: &NamespaceName) -> String {
    format!("{HEADCOUNTS}{namespace}")
}
