//! Lists, makes and deletes namespaces.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::Context;
use geminga_ledger::keys::{NAMESPACE_POLICIES, SCHEMAS, TOPIC_POLICIES, annotations_prefix, topics_prefix};
use geminga_ledger::policy::{PolicyRecord, Subject};
use geminga_ledger::records::DeletionOrder;
use geminga_ledger::tombstone::{Tombstone, TombstoneKind};
use geminga_metadata::{Error, Txn};
use geminga_wire::admin::PolicyChange;
use geminga_wire::{Backoff, NamespaceName, TopicName};

use super::policies::describe;
use super::{Catalog, PolicyEditor, ReplicationEditor, Tenants, change_tombstones};
use crate::auth::Actor;
use crate::base::annotations::Annotations;
use crate::base::keys::{bundles_prefix, headcount_key, partitioned_prefix, tenant_key, volatile_prefix};
use crate::base::{BrokerError, SchedulerSignals, start_walk};
use crate::config::BrokerConfig;

const DELETION_TIMEOUT: Duration = Duration::from_secs(50);

pub(crate) fn not_empty(name: &NamespaceName) -> BrokerError {
    BrokerError::Conflict(format!("namespace {name} still has topics; delete them first, or force it"))
}

pub(crate) struct Namespaces {
    config: Arc<BrokerConfig>,
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    tenants: Arc<Tenants>,
    policies: Arc<PolicyEditor>,
    replication: Arc<ReplicationEditor>,
    signals: Arc<SchedulerSignals>,
}

impl Namespaces {
    pub(crate) fn new(
        config: Arc<BrokerConfig>,
        context: Arc<Context>,
        catalog: Arc<Catalog>,
        tenants: Arc<Tenants>,
        policies: Arc<PolicyEditor>,
        replication: Arc<ReplicationEditor>,
        signals: Arc<SchedulerSignals>,
    ) -> Self {
        Self { config, context, catalog, tenants, policies, replication, signals }
    }

    pub(crate) async fn names(&self, tenant: &str) -> Result<Vec<String>, BrokerError> {
        self.tenants.get(tenant).await?;
        let names = self.context.metadata().names(&format!("{NAMESPACE_POLICIES}{tenant}/")).await?;
        Ok(names.into_iter().map(|name| format!("{tenant}/{name}")).collect())
    }

    /// Makes it with `policies`, or not at all.
    pub(crate) async fn create(
        &self,
        name: &NamespaceName,
        policies: &[PolicyChange],
        clusters: &BTreeSet<String>,
        annotations: &Annotations,
        actor: &Actor,
    ) -> Result<(), BrokerError> {
        let ((tenant, tenant_revision), subject) =
            (self.tenants.get(name.tenant()).await?, Subject::Namespace(name.clone()));
        if !tenant.allowed_clusters.contains(&self.config.cluster_name) {
            let reason = format!(
                "tenant {} is not allowed in the cluster {}; add it with `geminga tenants update`",
                name.tenant(),
                self.config.cluster_name
            );
            return Err(BrokerError::WithStatus { status: 403, reason });
        }
        annotations.check_size()?;
        let exists = || BrokerError::Conflict(format!("namespace {name} already exists"));
        let rules = self.catalog.fresh_rules(&subject).await?;
        if rules.namespace().is_some() {
            return Err(exists());
        }
        policies.iter().try_for_each(|change| self.policies.check_enforceable(*change))?;
        let (mut txn, mut rules) = (Txn::default(), rules);
        if !clusters.is_empty() {
            txn = self.replication.check_replication(name.tenant(), clusters, txn).await?;
            rules = rules.with_remotes(self.replication.remotes_among(clusters), self.context.now());
        }
        let txn = rules.change_by(self.policies.author(actor).as_ref(), actor.rank(), policies)?.and(txn);
        let mut txn = txn.put(annotations_prefix(name), annotations);
        let (policies, grants) =
            (policies.iter().copied().map(describe), Annotations::default().grant_changes(annotations));
        for (action, changes) in [("policy_changed", policies.collect()), ("grant_changed", grants)] {
            if !changes.is_empty() {
                txn = self.catalog.audited(txn, action, name.as_str(), actor.role(), changes.join("; "));
            }
        }
        match self.context.metadata().commit(txn.guard(tenant_key(name.tenant()), tenant_revision)).await {
            Err(Error::Conflict) if self.catalog.fresh_rules(&subject).await?.namespace().is_some() => Err(exists()),
            Err(Error::Conflict) => Err(BrokerError::Contended),
            outcome => Ok(outcome.map(drop)?),
        }
    }

    /// Once it is marked, its topics delete themselves and the scheduler removes it, whoever crashes meanwhile.
    pub(crate) async fn delete(
        &self,
        name: &NamespaceName,
        force: bool,
        role: Option<&str>,
    ) -> Result<(), BrokerError> {
        let subject = Subject::Namespace(name.clone());
        self.catalog.current_rules(&subject).await?;
        let (_, rules) = self.catalog.check_may_delete(&subject).await?;
        let record = rules.namespace().ok_or_else(|| BrokerError::NoNamespace(name.clone()))?;
        if record.is_undeleting() {
            return Err(BrokerError::Conflict(format!("namespace {name} is coming back; finish undeleting it first")));
        }
        let marked =
            record.marked_as_deleting(role, DeletionOrder { id: self.context.new_id().await?, at: self.context.now() });
        let txn = start_walk(rules.guard(Txn::default()).put(subject.key(), &marked), &subject);
        let contents = [topics_prefix(name), partitioned_prefix(name), volatile_prefix(name)];
        match self.context.metadata().commit(contents.into_iter().filter(|_| !force).fold(txn, Txn::guard_empty)).await
        {
            Err(Error::Conflict) if !force => return Err(not_empty(name)),
            outcome => outcome?,
        };
        self.signals.wake();
        let (deadline, mut backoff) = (tokio::time::Instant::now() + DELETION_TIMEOUT, Backoff::from_millis(5, 200));
        while self.catalog.fresh_rules(&subject).await?.namespace().is_some_and(PolicyRecord::is_deleting) {
            // A legal hold stops it where it stands. It goes on once that is released.
            self.catalog.check_unheld(&subject).await?;
            if tokio::time::Instant::now() >= deadline {
                return Err(BrokerError::NotReady(format!(
                    "namespace {name} is still being deleted, which goes on by itself"
                )));
            }
            backoff.wait().await;
        }
        Ok(())
    }
}

/// What removes a namespace that is being deleted. `None` while it has topics or is held, and empty for any other.
pub(crate) async fn finish_deleting(catalog: &Catalog, name: &NamespaceName) -> Result<Option<Txn>, BrokerError> {
    let (subject, metadata) = (Subject::Namespace(name.clone()), catalog.context.metadata());
    let Some((record, revision)) =
        metadata.read::<PolicyRecord>(&subject.key()).await?.filter(|(it, _)| it.is_deleting())
    else {
        return Ok(Some(Txn::default()));
    };
    let has_topics = !metadata.list(&topics_prefix(name), "", 1).await?.items.is_empty();
    let Some((_, rules)) = catalog.check_may_delete(&subject).await.ok().filter(|_| !has_topics) else {
        return Ok(None);
    };
    let (role, prefix) = (record.deleted_by(), partitioned_prefix(name));
    for item in metadata.list_all(&prefix).await?.items {
        let (domain, local) = item.key[prefix.len()..].split_once('/').unwrap_or_default();
        let Ok(topic) = format!("{domain}://{name}/{local}").parse::<TopicName>() else { continue };
        if catalog.rules(&Subject::Topic(topic.clone())).is_ok_and(|rules| rules.undo_window() > 0) {
            catalog.mark_partitioned_deleting(&topic, item.decode()?, item.revision).await?;
            catalog.remove_partitioned(&topic, role).await?;
        }
    }
    change_tombstones(catalog, &format!("{name}/"), |it, rules| {
        Some(it.settled_under(rules)).filter(|new| new.window_ms != it.window_ms)
    })
    .await?;
    let mut txn = rules.guard(Txn::default()).guard(subject.key(), revision).guard_empty(topics_prefix(name));
    let tombstone = record.deletion_order().and_then(|order| {
        Tombstone::new(order.id, TombstoneKind::Namespace, &subject, &rules, order, role, catalog.context.now())
    });
    if let Some(tombstone) = &tombstone {
        txn = tombstone.keep(metadata, txn.clone()).await?.and(txn);
    }
    let txn = txn
        .delete_prefix(prefix)
        .delete_prefix(annotations_prefix(name))
        .delete_prefix(format!("{TOPIC_POLICIES}{name}/"))
        .delete_prefix(format!("{TOPIC_POLICIES}non-persistent://{name}/"))
        .delete_prefix(format!("{SCHEMAS}{name}/"))
        .delete(headcount_key(name))
        .delete(subject.key())
        .delete_prefix(bundles_prefix(name));
    Ok(Some(catalog.audited(txn, "namespace_deleted", name.as_str(), role, Tombstone::describe(tombstone.as_ref()))))
}
