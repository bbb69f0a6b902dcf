//! Partitions, owners, compaction, offloading, termination, and what concerns other clusters.

use std::collections::BTreeMap;

use geminga_wire::admin::{Compaction, Offloading, Owner, PartitionedStats};
use geminga_wire::http::{Method, escape};
use geminga_wire::{NamespaceName, Position};
use serde_json::{Value, json};

use super::{Admin, GEMINGA, PULSAR, topic_path};
use crate::Result;

pub(super) fn under(topic: &str, rest: &str) -> Result<String> {
    Ok(format!("{PULSAR}/{}/{rest}", topic_path(topic)?))
}

fn replicated_status(topic: &str, subscription: &str) -> Result<String> {
    under(topic, &format!("subscription/{}/replicatedSubscriptionStatus", escape(subscription)))
}

/// Negative numbers stand for no entry.
pub(super) fn position_in(id: &Value) -> Option<Position> {
    Some(Position { segment: id["ledgerId"].as_u64()?, entry: id["entryId"].as_u64()? })
}

impl Admin {
    /// The full names of a namespace's partitioned topics, persistent or not.
    pub async fn partitioned_topics(&self, namespace: &str) -> Result<Vec<String>> {
        let (namespace, mut all) = (namespace.parse::<NamespaceName>()?, Vec::new());
        for domain in ["persistent", "non-persistent"] {
            all.extend(self.get::<Vec<String>>(&format!("{PULSAR}/{domain}/{namespace}/partitioned")).await?);
        }
        Ok(all)
    }

    /// Makes a topic with so many partitions.
    pub async fn create_partitioned_topic(&self, topic: &str, partitions: u32) -> Result<()> {
        self.call(Method::PUT, &under(topic, "partitions")?, json!(partitions)).await
    }

    /// Raises a topic's number of partitions. The new ones get its subscriptions.
    pub async fn grow_partitioned_topic(&self, topic: &str, partitions: u32) -> Result<()> {
        self.call(Method::POST, &under(topic, "partitions")?, json!(partitions)).await
    }

    /// Makes the partitions that were deleted, which their next clients would do too.
    pub async fn create_missing_partitions(&self, topic: &str) -> Result<()> {
        self.call(Method::POST, &under(topic, "createMissedPartitions")?, Value::Null).await
    }

    /// How many partitions a topic has. A plain one has 0.
    pub async fn partitions(&self, topic: &str) -> Result<u32> {
        let metadata: Value = self.get(&under(topic, "partitions")?).await?;
        Ok(metadata["partitions"].as_u64().and_then(|count| count.try_into().ok()).unwrap_or(0))
    }

    /// A partitioned topic's figures, in all and for each partition.
    pub async fn partitioned_stats(&self, topic: &str) -> Result<PartitionedStats> {
        self.get(&under(topic, "partitioned-stats?perPartition=true")?).await
    }

    /// The segments and cursors of a topic or partition, in Pulsar's JSON.
    pub async fn internal_stats(&self, topic: &str) -> Result<Value> {
        self.get(&under(topic, "internalStats")?).await
    }

    /// The broker that serves a topic or partition, or would.
    pub async fn owner(&self, topic: &str) -> Result<Owner> {
        self.get(&format!("/lookup/v2/topic/{}", topic_path(topic)?)).await
    }

    /// Begins to compact a topic, or each of its partitions.
    pub async fn compact(&self, topic: &str) -> Result<()> {
        self.call(Method::PUT, &under(topic, "compaction")?, Value::Null).await
    }

    /// How the last compaction of a topic or partition has gone.
    pub async fn compaction(&self, topic: &str) -> Result<Compaction> {
        self.get(&under(topic, "compaction")?).await
    }

    /// Begins to offload a topic, or each of its partitions: every segment that has `keep_bytes` or more behind it.
    ///
    /// With 0, the open segment is sealed and goes too.
    pub async fn offload(&self, topic: &str, keep_bytes: u64) -> Result<()> {
        let path = format!("{GEMINGA}/{}/offload", topic_path(topic)?);
        self.call(Method::PUT, &path, json!({"keep_bytes": keep_bytes})).await
    }

    /// How the last order to offload a topic or partition stands.
    pub async fn offloading(&self, topic: &str) -> Result<Offloading> {
        self.get(&under(topic, "offload")?).await
    }

    /// Closes a topic or partition to new messages, for good. Returns its last entry, if it has one.
    pub async fn terminate(&self, topic: &str) -> Result<Option<Position>> {
        Ok(position_in(&self.call(Method::POST, &under(topic, "terminate")?, Value::Null).await?))
    }

    /// Like [`Admin::terminate`], for every partition of a topic. The entries are in the partitions' order.
    pub async fn terminate_partitions(&self, topic: &str) -> Result<Vec<Option<Position>>> {
        let ids: BTreeMap<u32, Value> =
            self.call(Method::POST, &under(topic, "terminate/partitions")?, Value::Null).await?;
        Ok(ids.values().map(position_in).collect())
    }

    /// The clusters that a topic spans, by its own list or its namespace's.
    pub async fn topic_clusters(&self, topic: &str) -> Result<Vec<String>> {
        self.get(&under(topic, "replication?applied=true")?).await
    }

    /// Has a topic span these clusters, its own among them. With `None`, it spans its namespace's.
    pub async fn set_topic_clusters(&self, topic: &str, clusters: Option<&[String]>) -> Result<()> {
        let method = if clusters.is_some() { Method::POST } else { Method::DELETE };
        self.call(method, &under(topic, "replication")?, json!(clusters)).await
    }

    /// Whether a subscription is replicated, by topic or partition.
    pub async fn replicated_subscription_status(
        &self,
        topic: &str,
        subscription: &str,
    ) -> Result<BTreeMap<String, bool>> {
        self.get(&replicated_status(topic, subscription)?).await
    }

    /// Has a subscription's acknowledgements cross to the topic's other clusters, or ends that.
    pub async fn set_replicated_subscription(
        &self,
        topic: &str,
        subscription: &str,
        is_replicated: bool,
    ) -> Result<()> {
        self.call(Method::POST, &replicated_status(topic, subscription)?, json!(is_replicated)).await
    }

    /// Where a topic or partition has the entry that `cluster` has at `position`. By default, that is the cluster
    /// from which it was imported.
    pub async fn translate_id(&self, topic: &str, position: Position, cluster: Option<&str>) -> Result<Position> {
        let cluster = cluster.map(|name| format!("&cluster={}", escape(name))).unwrap_or_default();
        self.get(&format!("{GEMINGA}/{}/translated-id?id={position}{cluster}", topic_path(topic)?)).await
    }
}
