//! Which clusters a namespace or a topic spans.

use std::collections::BTreeSet;
use std::sync::Arc;

use geminga_ledger::Context;
use geminga_ledger::policy::{Rules, Subject};
use geminga_metadata::{Error, Txn};
use geminga_wire::NamespaceName;

use super::{ATTEMPTS_MAX, Catalog, Clusters, PolicyEditor, Tenants};
use crate::auth::Actor;
use crate::base::keys::{cluster_key, tenant_key};
use crate::base::{BrokerError, start_walk};
use crate::config::BrokerConfig;

const REMOTES_MAX: usize = 32;

pub(crate) struct ReplicationEditor {
    config: Arc<BrokerConfig>,
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    clusters: Arc<Clusters>,
    tenants: Arc<Tenants>,
    policies: Arc<PolicyEditor>,
}

impl ReplicationEditor {
    pub(crate) fn new(
        config: Arc<BrokerConfig>,
        context: Arc<Context>,
        catalog: Arc<Catalog>,
        clusters: Arc<Clusters>,
        tenants: Arc<Tenants>,
        policies: Arc<PolicyEditor>,
    ) -> Self {
        Self { config, context, catalog, clusters, tenants, policies }
    }

    /// With this one.
    pub(crate) fn replication_clusters(&self, rules: &Rules) -> BTreeSet<String> {
        rules.remotes().map(|(name, _)| name.into()).chain([self.config.cluster_name.clone()]).collect()
    }

    pub(crate) fn remotes_among(&self, clusters: &BTreeSet<String>) -> BTreeSet<String> {
        clusters.iter().filter(|name| **name != self.config.cluster_name).cloned().collect()
    }

    /// Adds guards to `txn` that hold while the tenant's namespaces may span `clusters`.
    pub(crate) async fn check_replication(
        &self,
        tenant: &str,
        clusters: &BTreeSet<String>,
        mut txn: Txn,
    ) -> Result<Txn, BrokerError> {
        let forbidden = |reason| BrokerError::WithStatus { status: 403, reason };
        if clusters.len() > REMOTES_MAX + 1 {
            return Err(BrokerError::Precondition(format!("a namespace replicates to {REMOTES_MAX} clusters at most")));
        }
        let (settings, revision) = self.tenants.get(tenant).await?;
        for name in self.remotes_among(clusters) {
            let revision = match self.clusters.get(&name).await {
                Err(error @ BrokerError::NoCluster(_)) => return Err(forbidden(error.to_string())),
                found => found?.1,
            };
            if !settings.allowed_clusters.contains(&name) {
                return Err(forbidden(format!(
                    "tenant {tenant} is not allowed in the cluster {name}; add it with `geminga tenants update`"
                )));
            }
            txn = txn.guard(cluster_key(&name), revision);
        }
        // In Pulsar, leaving this one out deletes the namespace's topics here.
        if !clusters.contains(&self.config.cluster_name) {
            return Err(BrokerError::Precondition(format!("name this cluster too: {}", self.config.cluster_name)));
        }
        Ok(txn.guard(tenant_key(tenant), revision))
    }

    /// Messages go to a new cluster from now on, and one that is left out gets no more.
    pub(crate) async fn set_replication(
        &self,
        namespace: &NamespaceName,
        clusters: &BTreeSet<String>,
        actor: &Actor,
    ) -> Result<(), BrokerError> {
        let subject = Subject::Namespace(namespace.clone());
        for _ in 0..ATTEMPTS_MAX {
            let rules = self.catalog.current_rules(&subject).await?;
            let guards = self.check_replication(namespace.tenant(), clusters, Txn::default()).await?;
            if self.replication_clusters(&rules) == *clusters {
                return Ok(());
            }
            let txn = rules.with_remotes(self.remotes_among(clusters), self.context.now()).change(&[])?;
            let txn = self.catalog.audited(
                txn,
                "policy_changed",
                subject.scope(),
                actor.role(),
                format!("set the clusters: {clusters:?}"),
            );
            match self.context.metadata().commit(start_walk(txn.and(guards), &subject)).await {
                Err(Error::Conflict) => continue,
                outcome => outcome?,
            };
            tracing::info!(%namespace, role = actor.role(), ?clusters, "set the clusters");
            return self.policies.spread_policy(&subject).await;
        }
        Err(BrokerError::Contended)
    }

    /// Keeps a topic to some of its namespace's clusters, or with `None` lets it span them all.
    pub(crate) async fn set_topic_replication(
        &self,
        subject: &Subject,
        clusters: Option<&BTreeSet<String>>,
        actor: &Actor,
    ) -> Result<(), BrokerError> {
        let none = BTreeSet::new();
        let names = clusters.unwrap_or(&none);
        for _ in 0..ATTEMPTS_MAX {
            let rules = self.catalog.current_rules(subject).await?;
            if let (Subject::Topic(topic), Some(clusters)) = (subject, clusters) {
                drop(self.check_replication(topic.namespace().tenant(), clusters, Txn::default()).await?);
            }
            let is_spanned =
                |name: &String| rules.namespace().is_some_and(|record| record.remotes().contains_key(name));
            if let Some(name) = self.remotes_among(names).into_iter().find(|name| !is_spanned(name)) {
                return Err(BrokerError::NotAllowed(format!(
                    "a topic spans only clusters of its namespace; add {name} with `geminga namespaces set-clusters`"
                )));
            }
            if rules.own_clusters().unwrap_or_default().iter().eq(names) {
                return Ok(());
            }
            let txn = rules.with_own_clusters(names, self.context.now()).change(&[])?;
            let txn = self.catalog.audited(
                txn,
                "policy_changed",
                subject.scope(),
                actor.role(),
                format!("set the clusters: {names:?}"),
            );
            match self.context.metadata().commit(self.policies.schedule_topics(txn, subject, true).await?).await {
                Err(Error::Conflict) => continue,
                outcome => outcome?,
            };
            tracing::info!(%subject, role = actor.role(), ?clusters, "set the clusters");
            return self.policies.spread_policy(subject).await;
        }
        Err(BrokerError::Contended)
    }
}
