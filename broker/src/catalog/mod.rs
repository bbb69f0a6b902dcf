//! Clusters, tenants, namespaces, topics and their policies, as metadata has them.
//!
//! [`Catalog`] is what serving clients takes: the policies in force, and which topics exist. The other services here
//! carry out operators' changes.

mod annotations;
mod clusters;
mod dialing;
pub(crate) mod format;
mod headroom;
mod holds;
mod namespaces;
mod partitions;
mod policies;
mod recall;
mod replication;
mod tenant_limits;
mod tenants;
mod topics;
mod windows;

use std::sync::Arc;

use geminga_ledger::gate::{Order, Permit};
use geminga_ledger::keys::{HOLDS, NAMESPACE_POLICIES, POLICIES, TOPIC_POLICIES, tenant_limits_key};
use geminga_ledger::offload::OffloadError;
use geminga_ledger::policy::{CLUSTER_POLICIES, PolicyRecord, Rules, Subject, TenantLimitsRecord};
use geminga_ledger::{Context, DeletionBar, audit, scope_and_name};
use geminga_metadata::{Error, Item, Metadata, Mirror, Txn, WriteMode};
use geminga_wire::NamespaceName;
use geminga_wire::admin::{AuditRecord, Persistence};

pub(crate) use self::annotations::AnnotationStore;
pub(crate) use self::clusters::{ClusterRecord, Clusters, Token};
pub(crate) use self::dialing::{HOW_TO_SECURE, admin_url, broker_url, checks_certificates, exposes_credentials};
use self::headroom::TopicLimiter;
pub(crate) use self::holds::LegalHolds;
pub(crate) use self::namespaces::{Namespaces, finish_deleting, not_empty};
pub(crate) use self::partitions::{Partitioning, name_a_partition, not_partitioned};
pub(crate) use self::policies::{PolicyEditor, PolicyListener, no_partition_policies};
pub(crate) use self::recall::recall;
pub(crate) use self::replication::ReplicationEditor;
pub(crate) use self::tenant_limits::TenantLimitEditor;
pub(crate) use self::tenants::{Tenants, reserved_tenant};
pub(crate) use self::topics::{covers, exists_already};
pub(crate) use self::windows::change_tombstones;
use crate::base::keys::tenant_key;
use crate::base::{BrokerError, TenantRecord};

/// How often a change is tried again after a conflict.
pub(crate) const ATTEMPTS_MAX: usize = 20;

/// Gives a new cluster its defaults, the tenant `public` and the namespace `public/default`.
pub(crate) async fn found_cluster(metadata: &Metadata, name: &str, default_copies: u32) -> Result<(), Error> {
    let (stored, revision) = match metadata.read::<PolicyRecord>(CLUSTER_POLICIES).await {
        // Its topics say so, and keep everything.
        Err(Error::Unreadable { .. }) => return Ok(()),
        read => read?.unwrap_or_default(),
    };
    let Some(policies) = stored.for_new_cluster(default_copies) else { return Ok(()) };
    let (mut txn, default) = (
        Txn::default().replace(CLUSTER_POLICIES, revision, &policies),
        Subject::Namespace(NamespaceName::public_default()),
    );
    // A rebuild may have made them.
    if metadata.get(&tenant_key("public")).await?.is_none() {
        let tenant = TenantRecord { admin_roles: Vec::new(), allowed_clusters: vec![name.into()], created_at: 0 };
        txn = txn.put(tenant_key("public"), &tenant);
    }
    if metadata.get(&default.key()).await?.is_none() {
        txn = txn.put(default.key(), &PolicyRecord::default());
    }
    match metadata.settle(txn).await {
        Ok(_) | Err(Error::Conflict) => Ok(()),
        Err(error) => Err(error),
    }
}

pub(crate) struct Catalog {
    context: Arc<Context>,
    policies: Mirror,
    limiter: TopicLimiter,
}

impl Catalog {
    pub(crate) async fn start(context: Arc<Context>) -> Result<Self, Error> {
        let policies = Mirror::start(context.metadata().clone(), POLICIES).await?;
        Ok(Self { policies, limiter: TopicLimiter::new(context.metadata().clone()), context })
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Tells `listener` of each change of policy from now on, whichever broker stores it.
    pub(crate) fn announce_changes(&self, listener: Arc<dyn PolicyListener>) -> impl Future<Output = ()> + use<> {
        let mut changes = self.policies.changes();
        async move {
            loop {
                listener.announce_policy(changes.recv().await.ok().as_deref());
            }
        }
    }

    /// From this broker's copy, which may lag.
    pub(crate) fn rules(&self, subject: &Subject) -> Result<Rules, Error> {
        self.policies.with(|copy| Rules::read(copy, subject))
    }

    pub(crate) async fn fresh_rules(&self, subject: &Subject) -> Result<Rules, Error> {
        self.catch_up(subject).await?;
        self.rules(subject)
    }

    async fn catch_up(&self, subject: &Subject) -> Result<(), Error> {
        for level in subject.lineage() {
            self.policies.catch_up(&level.key()).await?;
        }
        Ok(())
    }

    /// As new as metadata's, for a subject that exists.
    pub(crate) async fn current_rules(&self, subject: &Subject) -> Result<Rules, BrokerError> {
        let rules = self.fresh_rules(subject).await?;
        match subject {
            Subject::Namespace(name) if rules.namespace().is_none() => Err(BrokerError::NoNamespace(name.clone())),
            Subject::Topic(topic) if rules.namespace().is_none() => {
                Err(BrokerError::NoNamespace(topic.namespace().clone()))
            }
            Subject::Topic(topic) if !self.has_topic(topic).await? && self.partitioning(topic).await?.is_none() => {
                Err(BrokerError::NoTopic(topic.clone()))
            }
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

    /// Refuses an order to delete the subject, or in it, that the gate does. The deletion is to be guarded by the rules.
    pub(crate) async fn check_may_delete(&self, subject: &Subject) -> Result<(Permit<Order>, Rules), BrokerError> {
        self.context.await_revoked().await?;
        self.context.await_confirmation().await;
        let rules = self.check_unheld(subject).await?;
        Ok((self.context.gate(Some(&rules)).order()?, rules))
    }

    /// Refuses by the name of a legal hold that covers the subject, or a topic of it.
    pub(crate) async fn check_unheld(&self, subject: &Subject) -> Result<Rules, BrokerError> {
        self.catch_up(subject).await?;
        let (rules, within) = self.policies.with(|copy| {
            let within = copy.under(&format!("{HOLDS}{}/", subject.scope())).next().map(|item| item.key.clone());
            (Rules::read_for_order(copy, subject), within.filter(|_| matches!(subject, Subject::Namespace(_))))
        });
        let rules = rules?;
        match rules
            .applied()
            .legal_holds
            .first()
            .map(String::as_str)
            .or(within.as_ref().map(|key| scope_and_name(key).1))
        {
            Some(name) => Err(DeletionBar::Held(name.into()).into()),
            None => Ok(rules),
        }
    }

    /// Adds to `txn` the audit log's record of what it does.
    pub(crate) fn audited(&self, txn: Txn, action: &str, scope: &str, role: Option<&str>, detail: String) -> Txn {
        let (time, role) = (self.context.now(), role.map(String::from));
        let record =
            AuditRecord { time, action: action.into(), scope: scope.into(), role, detail, ..Default::default() };
        self.with_record(txn, &record)
    }

    pub(crate) fn with_record(&self, txn: Txn, record: &AuditRecord) -> Txn {
        self.rules(&Subject::Cluster).iter().fold(txn, |txn, rules| audit::queue(txn, rules, record))
    }

    /// For a change that was not made in one transaction.
    pub(crate) async fn store_record(&self, record: &AuditRecord) -> Result<(), BrokerError> {
        let plan = || async { Ok::<_, BrokerError>((self.with_record(Txn::default(), record), ())) };
        self.context().metadata().update(WriteMode::Settle, 1, plan).await.map(drop)
    }

    /// The name of the hold, if any, whose key starts with `scope`. From this broker's copy.
    pub(crate) fn first_hold(&self, scope: &str) -> Option<String> {
        let prefix = format!("{HOLDS}{scope}");
        self.policies.with(|copy| copy.under(&prefix).next().map(|item| scope_and_name(&item.key).1.into()))
    }

    pub(crate) fn count_holds(&self) -> usize {
        self.policies.with(|copy| copy.under(HOLDS).count())
    }

    /// Each tenant that has one, from this broker's copy.
    pub(crate) fn budgets(&self) -> Vec<(String, u64)> {
        let prefix = tenant_limits_key("");
        let budget = |item: &Item| {
            Some((
                item.key[prefix.len()..].into(),
                item.decode::<TenantLimitsRecord>().ok()?.limits().storage_budget_bytes?,
            ))
        };
        self.policies.with(|copy| copy.under(&prefix).filter_map(budget).collect())
    }

    pub(crate) fn check_offload_store(&self) -> Result<(), BrokerError> {
        let missing = || BrokerError::Precondition(OffloadError::NoStore.to_string());
        self.context.offload().objects.as_ref().map(drop).ok_or_else(missing)
    }

    /// From this broker's copy, which may lag.
    pub(crate) fn namespace_names(&self) -> Vec<String> {
        self.policies.with(|copy| {
            let names = copy.under(NAMESPACE_POLICIES).map(|item| &item.key[NAMESPACE_POLICIES.len()..]);
            names
                .filter(|name| !name.parse().is_ok_and(|name: NamespaceName| name.is_system()))
                .map(String::from)
                .collect()
        })
    }

    /// Of each namespace, and of each topic that has policies of its own.
    pub(crate) fn persistence_in_force(&self) -> Vec<(Subject, Persistence)> {
        self.policies.with(|copy| {
            let namespaces = copy
                .under(NAMESPACE_POLICIES)
                .filter_map(|item| item.key[NAMESPACE_POLICIES.len()..].parse().ok())
                .map(Subject::Namespace);
            let topics = copy
                .under(TOPIC_POLICIES)
                .filter_map(|item| item.key[TOPIC_POLICIES.len()..].parse().ok().map(Subject::Topic));
            let persistence = |subject: Subject| {
                Rules::read(copy, &subject).ok()?.applied().values.persistence.map(|quorum| (subject, quorum))
            };
            namespaces.chain(topics).filter_map(persistence).collect()
        })
    }
}
