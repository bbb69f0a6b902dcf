//! Which clusters a namespace or a topic spans, and which one its clients are sent to.

use std::collections::BTreeSet;
use std::sync::Arc;

use geminga_ledger::Context;
use geminga_ledger::policy::{Migration, Rules, Subject};
use geminga_metadata::{Error, Txn, WriteMode};
use geminga_wire::NamespaceName;
use geminga_wire::admin::Level;
use geminga_wire::transport::url::{Scheme, parse_url};

use super::{ATTEMPTS_MAX, Catalog, Clusters, PolicyEditor, Tenants, format};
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
            return Err(BrokerError::Precondition(format!(
                "a namespace or topic replicates to {REMOTES_MAX} clusters at most"
            )));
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

    /// Has a topic span these clusters, or with `None` its namespace's.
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
            let guards = match (subject, clusters) {
                (Subject::Topic(topic), Some(clusters)) => {
                    self.check_replication(topic.namespace().tenant(), clusters, Txn::default()).await?
                }
                _ => Txn::default(),
            };
            let spanned =
                BTreeSet::from_iter(rules.namespace().into_iter().flat_map(|it| it.remotes(Level::Namespace)));
            if self.remotes_among(names).iter().any(|name| !spanned.contains(name)) {
                format::require(&rules, "replication to a cluster that the topic's namespace does not span")?;
            }
            let changed = rules.with_own_clusters(names, &self.config.cluster_name, self.context.now());
            if rules.own_clusters().unwrap_or_default().iter().eq(names) && rules.remotes().eq(changed.remotes()) {
                return Ok(());
            }
            let txn = changed.change(&[])?.and(guards);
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

    /// Sends the clients of the cluster or a namespace to another cluster, or ends that. The cluster's record says where.
    pub(crate) async fn set_migration(
        &self,
        subject: &Subject,
        (is_migrated, has_moved_subscriptions): (bool, bool),
        to: Option<Migration>,
        actor: &Actor,
    ) -> Result<(), BrokerError> {
        let to = to.filter(|to| to.broker_service_url.is_some() || to.broker_service_url_tls.is_some());
        let urls =
            to.iter().flat_map(|to| [(&to.broker_service_url, Scheme::Tcp), (&to.broker_service_url_tls, Scheme::Tls)]);
        for (url, scheme) in urls.filter_map(|(url, scheme)| Some((url.as_ref()?, scheme))) {
            if !parse_url(url).is_ok_and(|(given, _)| given == scheme) {
                return Err(BrokerError::invalid(format!("{url:?} is invalid; write {}://HOST:PORT", scheme.as_str())));
            }
        }
        let plan = || async {
            let rules = self.catalog.current_rules(subject).await?;
            format::require(&rules, "a migration")?;
            let known = if *subject == Subject::Cluster { to.as_ref() } else { rules.cluster_migration().1 };
            let url = known.and_then(|to| to.broker_service_url.as_ref().or(to.broker_service_url_tls.as_ref()));
            let detail = match url {
                Some(url) if is_migrated => format!("sent the clients to {url}"),
                None if is_migrated => {
                    let reason =
                        "no broker URL says where to; give one with `geminga clusters update-cluster-migration`";
                    return Err(BrokerError::Precondition(reason.into()));
                }
                _ => "sent no more clients to another cluster".into(),
            };
            let txn = rules.with_migration(is_migrated, has_moved_subscriptions, to.clone()).change(&[])?;
            Ok((self.catalog.audited(txn, "policy_changed", subject.scope(), actor.role(), detail), ()))
        };
        self.context.metadata().update(WriteMode::Commit, ATTEMPTS_MAX, plan).await?;
        self.policies.spread_policy(subject).await
    }
}
