//! Tenants, namespaces, topics and their policies, as metadata has them.

use std::time::Duration;

use geminga_ledger::policy::{CLUSTER_POLICIES, NAMESPACE_POLICIES, PolicyRecord, Rules, Subject};
use geminga_ledger::records::{Summons, TOPICS, TopicRecord, due_key, topic_key, topics_prefix};
use geminga_metadata::{ABSENT, Error, Metadata, Revision, Txn};
use geminga_wire::admin::{PolicyChange, PolicyKind, Tenant};
use geminga_wire::{Backoff, NamespaceName, TopicName};
use prost::Message;

use crate::scheduler::start_walk;
use crate::{Broker, BrokerError};

const TENANTS: &str = "/tenants/";
const ATTEMPTS_MAX: usize = 20;
const DELETION_TIMEOUT: Duration = Duration::from_secs(50);

#[derive(Clone, PartialEq, Message)]
struct TenantRecord {
    #[prost(string, repeated, tag = 1)]
    admin_roles: Vec<String>,
    #[prost(string, repeated, tag = 2)]
    allowed_clusters: Vec<String>,
}

fn tenant_key(name: &str) -> String {
    format!("{TENANTS}{name}")
}

fn contended() -> BrokerError {
    BrokerError::Conflict("others keep changing it; try again".into())
}

/// Gives a new cluster its defaults, the tenant `public` and the namespace `public/default`.
pub(crate) async fn found_cluster(metadata: &Metadata, name: &str, default_copies: u32) -> Result<(), Error> {
    let txn = Txn::default()
        .replace(CLUSTER_POLICIES, ABSENT, &PolicyRecord::for_new_cluster(default_copies))
        .put(tenant_key("public"), &TenantRecord { admin_roles: Vec::new(), allowed_clusters: vec![name.into()] })
        .put(Subject::Namespace(NamespaceName::public_default()).key(), &PolicyRecord::default());
    match metadata.settle(txn).await {
        Ok(_) | Err(Error::Conflict) => Ok(()),
        Err(error) => Err(error),
    }
}

impl Broker {
    pub(crate) async fn tenants(&self) -> Result<Vec<String>, BrokerError> {
        Ok(self.metadata().names(TENANTS).await?)
    }

    pub(crate) async fn tenant(&self, name: &str) -> Result<(Tenant, Revision), BrokerError> {
        let found = self.metadata().read::<TenantRecord>(&tenant_key(name)).await?;
        let (TenantRecord { admin_roles, allowed_clusters }, revision) =
            found.ok_or_else(|| BrokerError::NoTenant(name.into()))?;
        Ok((Tenant { admin_roles, allowed_clusters }, revision))
    }

    /// `revision` is [`ABSENT`] for a new tenant.
    pub(crate) async fn store_tenant(&self, name: &str, tenant: Tenant, revision: Revision) -> Result<(), BrokerError> {
        geminga_wire::check_tenant_name(name)?;
        let cluster = &self.config.cluster_name;
        if tenant.allowed_clusters.is_empty() || tenant.allowed_clusters.iter().any(|allowed| allowed != cluster) {
            let given = &tenant.allowed_clusters;
            return Err(BrokerError::Precondition(format!(
                "the allowed clusters {given:?} are invalid; the only cluster is {cluster:?}"
            )));
        }
        let record = TenantRecord { admin_roles: tenant.admin_roles, allowed_clusters: tenant.allowed_clusters };
        match self.metadata().commit(Txn::default().replace(tenant_key(name), revision, &record)).await {
            Err(Error::Conflict) if revision == ABSENT => {
                Err(BrokerError::Conflict(format!("tenant {name} already exists")))
            }
            outcome => Ok(outcome.map(drop)?),
        }
    }

    pub(crate) async fn delete_tenant(&self, name: &str) -> Result<(), BrokerError> {
        let txn = Txn::default()
            .guard(tenant_key(name), self.tenant(name).await?.1)
            .guard_empty(format!("{NAMESPACE_POLICIES}{name}/"));
        match self.metadata().commit(txn.delete(tenant_key(name))).await {
            Err(Error::Conflict) => {
                Err(BrokerError::Conflict(format!("tenant {name} still has namespaces; delete them first")))
            }
            outcome => Ok(outcome.map(drop)?),
        }
    }

    pub(crate) async fn namespaces(&self, tenant: &str) -> Result<Vec<String>, BrokerError> {
        self.tenant(tenant).await?;
        let names = self.metadata().names(&format!("{NAMESPACE_POLICIES}{tenant}/")).await?;
        Ok(names.into_iter().map(|name| format!("{tenant}/{name}")).collect())
    }

    /// Makes it with `policies`, or not at all.
    pub(crate) async fn create_namespace(
        &self,
        name: &NamespaceName,
        policies: &[PolicyChange],
    ) -> Result<(), BrokerError> {
        let (tenant_revision, subject) = (self.tenant(name.tenant()).await?.1, Subject::Namespace(name.clone()));
        let exists = || BrokerError::Conflict(format!("namespace {name} already exists"));
        let rules = self.fresh_rules(&subject).await?;
        if rules.namespace().is_some() {
            return Err(exists());
        }
        match self.metadata().commit(rules.change(policies)?.guard(tenant_key(name.tenant()), tenant_revision)).await {
            Err(Error::Conflict) => Err(exists()),
            outcome => Ok(outcome.map(drop)?),
        }
    }

    /// Once it is marked, its topics delete themselves and the scheduler removes it, whoever crashes meanwhile.
    pub(crate) async fn delete_namespace(&self, name: &NamespaceName, force: bool) -> Result<(), BrokerError> {
        let subject = Subject::Namespace(name.clone());
        let rules = self.current_rules(&subject).await?;
        let marked = rules.namespace().map(PolicyRecord::marked_as_deleting).unwrap_or_default();
        let txn = start_walk(rules.guard(Txn::default()).put(subject.key(), &marked), &subject);
        match self.metadata().commit(if force { txn } else { txn.guard_empty(topics_prefix(name)) }).await {
            Err(Error::Conflict) if !force => return Err(not_empty(name)),
            outcome => outcome?,
        };
        self.scheduler_bell.notify_one();
        let (deadline, mut backoff) = (tokio::time::Instant::now() + DELETION_TIMEOUT, Backoff::from_millis(5, 200));
        while self.fresh_rules(&subject).await?.namespace().is_some_and(PolicyRecord::is_deleting) {
            if tokio::time::Instant::now() >= deadline {
                return Err(BrokerError::NotReady(format!(
                    "namespace {name} is still being deleted, which goes on by itself"
                )));
            }
            backoff.wait().await;
        }
        Ok(())
    }

    /// The topics of a namespace, or of the whole cluster.
    pub(crate) async fn topics_of(&self, subject: &Subject) -> Result<Vec<TopicName>, BrokerError> {
        self.current_rules(subject).await?;
        let prefix = match subject {
            Subject::Cluster => TOPICS.into(),
            Subject::Namespace(namespace) => topics_prefix(namespace),
            Subject::Topic(topic) => return Ok(vec![topic.clone()]),
        };
        Ok(self
            .metadata()
            .list_all(&prefix)
            .await?
            .items
            .iter()
            .filter_map(|item| item.key[TOPICS.len()..].parse().ok())
            .collect())
    }

    pub(crate) async fn log_of(&self, topic: &TopicName) -> Result<(u64, Revision), BrokerError> {
        let found = self.metadata().read::<TopicRecord>(&topic_key(topic)).await?;
        found.map(|(record, revision)| (record.log, revision)).ok_or_else(|| BrokerError::NoTopic(topic.clone()))
    }

    /// Returns the topic's log, and whether this call made it.
    pub(crate) async fn ensure_topic(&self, topic: &TopicName) -> Result<(u64, bool), BrokerError> {
        for _ in 0..ATTEMPTS_MAX {
            match self.log_of(topic).await {
                Err(BrokerError::NoTopic(_)) => {}
                found => return found.map(|(log, _)| (log, false)),
            }
            let rules = self.current_rules(&Subject::Namespace(topic.namespace().clone())).await?;
            if rules.namespace().is_some_and(PolicyRecord::is_deleting) {
                return Err(BrokerError::NoNamespace(topic.namespace().clone()));
            }
            match self.context.create_log(topic, rules.guard(Txn::default())).await {
                Err(Error::Conflict) => {}
                created => return Ok((created?, true)),
            }
        }
        Err(contended())
    }

    /// From this broker's copy, which may lag.
    pub(crate) fn rules(&self, subject: &Subject) -> Result<Rules, Error> {
        self.policies.with(|copy| Rules::read(copy, subject))
    }

    async fn fresh_rules(&self, subject: &Subject) -> Result<Rules, Error> {
        for level in subject.lineage() {
            self.policies.catch_up(&level.key()).await?;
        }
        self.rules(subject)
    }

    /// As new as metadata's, for a subject that exists.
    pub(crate) async fn current_rules(&self, subject: &Subject) -> Result<Rules, BrokerError> {
        let rules = self.fresh_rules(subject).await?;
        match subject {
            Subject::Namespace(name) if rules.namespace().is_none() => Err(BrokerError::NoNamespace(name.clone())),
            Subject::Topic(topic) if rules.namespace().is_none() => {
                Err(BrokerError::NoNamespace(topic.namespace().clone()))
            }
            Subject::Topic(topic) => self.log_of(topic).await.map(|_| rules),
            _ => Ok(rules),
        }
    }

    pub(crate) async fn check_namespace(&self, name: &NamespaceName) -> Result<(), BrokerError> {
        let subject = Subject::Namespace(name.clone());
        if self.policies.with(|copy| copy.get(&subject.key()).is_some()) {
            Ok(())
        } else {
            self.current_rules(&subject).await.map(drop)
        }
    }

    /// Stores the change that `choose` makes of the current rules. Topics that nobody has open hear of it too.
    pub(crate) async fn change_policy<E: From<BrokerError>>(
        &self,
        subject: &Subject,
        choose: impl Fn(&Rules) -> Result<PolicyChange, E>,
    ) -> Result<(), E> {
        for _ in 0..ATTEMPTS_MAX {
            let rules = self.current_rules(subject).await?;
            let change = choose(&rules)?;
            match self.store_policy(subject, &rules, change).await {
                Err(BrokerError::Metadata(Error::Conflict)) => {}
                outcome => return Ok(outcome?),
            }
        }
        Err(contended().into())
    }

    async fn store_policy(&self, subject: &Subject, rules: &Rules, change: PolicyChange) -> Result<(), BrokerError> {
        let mut txn = rules.change(&[change])?;
        if rules.with_change(subject.level(), change).own() == rules.own() {
            return Ok(());
        }
        if let Subject::Topic(topic) = subject {
            let (log, revision) = self.log_of(topic).await?;
            txn =
                txn.guard(topic_key(topic), revision).put(due_key(0, log), &Summons { log, topic: topic.to_string() });
        } else if !matches!(change.kind(), PolicyKind::Persistence | PolicyKind::Rollover) {
            txn = start_walk(txn, subject);
        }
        self.metadata().commit(txn).await?;
        match change {
            PolicyChange::Set(policy) => tracing::info!(%subject, "set the {}: {policy}", change.kind()),
            PolicyChange::Remove(kind) => tracing::info!(%subject, "removed the {kind}"),
        }
        self.policies.catch_up(&subject.key()).await?;
        self.announce_policy(Some(&subject.key()));
        self.scheduler_bell.notify_one();
        Ok(())
    }
}

pub(crate) fn not_empty(name: &NamespaceName) -> BrokerError {
    BrokerError::Conflict(format!("namespace {name} still has topics; delete them first, or force it"))
}
