//! Policies: one record for every level, one validator, one resolver.

mod clusters;
mod outer;
mod record;
mod stored;
mod validate;

use crate::keys::{NAMESPACE_POLICIES, TOPIC_POLICIES};

pub use geminga_bookie::records::CLUSTER_POLICIES;
use geminga_metadata::{ABSENT, Error, Revision, Snapshot, Txn};
use geminga_wire::clock::Millis;
use geminga_wire::deletion::Cause;
use geminga_wire::policy::{
    AppliedPolicies, Author, BacklogQuota, Level, Persistence, Policies, PolicyChange, PolicyKind, QuotaAction,
    Retention,
};
use geminga_wire::{NamespaceName, TopicName};
use outer::Outer;
pub use outer::TenantLimitsRecord;
pub use record::{Migration, PolicyRecord};
pub use validate::{PARTITIONS_MAX, PolicyError};

/// Whose policies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Cluster,
    Namespace(NamespaceName),
    Topic(TopicName),
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cluster => f.write_str("cluster"),
            Self::Namespace(namespace) => namespace.fmt(f),
            Self::Topic(topic) => topic.fmt(f),
        }
    }
}

impl Subject {
    pub fn key(&self) -> String {
        match self {
            Self::Cluster => CLUSTER_POLICIES.into(),
            Self::Namespace(namespace) => format!("{NAMESPACE_POLICIES}{namespace}"),
            Self::Topic(topic) => format!("{TOPIC_POLICIES}{}", topic.whole().key()),
        }
    }

    pub fn namespace(&self) -> Option<&NamespaceName> {
        match self {
            Self::Cluster => None,
            Self::Namespace(namespace) => Some(namespace),
            Self::Topic(topic) => Some(topic.namespace()),
        }
    }

    /// As the audit log names it.
    pub fn scope(&self) -> &str {
        match self {
            Self::Cluster => "",
            Self::Namespace(namespace) => namespace.as_str(),
            Self::Topic(topic) => topic.path(),
        }
    }

    pub fn level(&self) -> Level {
        match self {
            Self::Cluster => Level::Cluster,
            Self::Namespace(_) => Level::Namespace,
            Self::Topic(_) => Level::Topic,
        }
    }

    /// From the cluster down to this one.
    pub fn lineage(&self) -> Vec<Self> {
        match self {
            Self::Cluster => vec![Self::Cluster],
            Self::Namespace(_) => vec![Self::Cluster, self.clone()],
            Self::Topic(topic) => vec![Self::Cluster, Self::Namespace(topic.namespace().clone()), self.clone()],
        }
    }
}

/// How strong the role is that changes a policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    TenantAdmin,
    /// So is everyone while authentication is off.
    Superuser,
}

/// The policies of a subject and of the levels above it, and what they come to.
#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    layers: Vec<Layer>,
    outer: Outer,
    applied: AppliedPolicies,
}

#[derive(Clone, Debug, PartialEq)]
struct Layer {
    subject: Subject,
    record: PolicyRecord,
    policies: Policies,
    revision: Revision,
}

impl Layer {
    fn read(copy: &Snapshot, subject: Subject) -> Result<Self, Error> {
        let key = subject.key();
        let (record, revision) = copy.read::<PolicyRecord>(&key)?.unwrap_or_default();
        let policies = record
            .policies()
            .ok_or_else(|| geminga_metadata::record::unreadable(&key, "it holds an unknown or invalid policy"))?;
        Ok(Self { subject, record, policies, revision })
    }

    /// Who paused deletion at this level.
    fn pause(&self) -> Option<Rank> {
        let rank = if self.record.state.is_pause_by_tenant { Rank::TenantAdmin } else { Rank::Superuser };
        (self.policies.deletion_paused == Some(true)).then_some(rank)
    }

    /// The same, where an import counts as a tenant admin's pause.
    fn pause_in_effect(&self) -> Option<Rank> {
        self.pause().or((self.policies.importing == Some(true)).then_some(Rank::TenantAdmin))
    }
}

impl Rules {
    /// Reads them from a mirror of [`POLICIES`].
    pub fn read(copy: &Snapshot, subject: &Subject) -> Result<Self, Error> {
        let layers = subject.lineage().into_iter().map(|subject| Layer::read(copy, subject));
        Ok(Self::resolve(layers.collect::<Result<_, Error>>()?, Outer::read(copy, subject)?))
    }

    /// For an order to delete, which is also the way to be rid of an unreadable record. That counts as empty here.
    pub fn read_for_order(copy: &Snapshot, subject: &Subject) -> Result<Self, Error> {
        let layers = subject.lineage().into_iter().map(|subject| match Layer::read(copy, subject.clone()) {
            Err(_) if subject != Subject::Cluster => {
                let revision = copy.get(&subject.key()).map_or(ABSENT, |item| item.revision);
                Ok(Layer { subject, record: PolicyRecord::default(), policies: Policies::default(), revision })
            }
            layer => layer,
        });
        let outer = Outer { holds: Outer::holds_on(copy, subject), ..Outer::default() };
        Ok(Self::resolve(layers.collect::<Result<_, Error>>()?, outer))
    }

    fn resolve(layers: Vec<Layer>, outer: Outer) -> Self {
        let limits = outer.tenant.limits();
        let mut applied = AppliedPolicies {
            tenant_cap: limits.max_retention,
            storage_budget_bytes: limits.storage_budget_bytes,
            legal_holds: outer.holds.iter().map(|(name, _)| name.clone()).collect(),
            ..AppliedPolicies::default()
        };
        for Layer { subject, policies, revision, record } in &layers {
            if subject.level() == Level::Topic
                && policies.retention.is_some()
                && applied.sources.get(&PolicyKind::Retention) == Some(&Level::Namespace)
            {
                applied.retention_cap = applied.values.retention.filter(|retention| retention.hard);
            }
            // The level's own schema compatibility, if it has one, replaces this below.
            if let Some(strategy) = policies.schema_auto_update_strategy {
                applied.values.schema_compatibility = Some(strategy);
                applied.sources.insert(PolicyKind::SchemaCompatibility, subject.level());
                applied.authors.remove(&PolicyKind::SchemaCompatibility);
            }
            // No lower level releases a brake.
            let is_paused = applied.values.deletion_paused == Some(true);
            for policy in policies.iter().filter(|policy| !(is_paused && policy.kind() == PolicyKind::DeletionPaused)) {
                applied.values.apply(PolicyChange::Set(policy));
                applied.sources.insert(policy.kind(), subject.level());
                applied.authors.remove(&policy.kind());
            }
            for (kind, author) in
                record.authors().filter(|(kind, _)| !(is_paused && *kind == PolicyKind::DeletionPaused))
            {
                // A removal here matters only if the inherited value has not changed since.
                if applied.authors.get(&kind).is_none_or(|above| above.at <= author.at) {
                    applied.authors.insert(kind, author);
                }
            }
            applied.version = applied.version.max(*revision);
        }
        if let [cluster, namespace, topic] = &layers[..]
            && [cluster, namespace, topic].map(Layer::pause_in_effect) == [None, None, Some(Rank::TenantAdmin)]
        {
            applied.cap_despite_pause = namespace.policies.retention.filter(|retention| retention.hard);
        }
        if applied.values.importing == Some(true) && applied.values.deletion_paused != Some(true) {
            applied.values.deletion_paused = Some(true);
            applied.sources.insert(PolicyKind::DeletionPaused, Level::Topic);
        }
        let copies = layers[0].record.state.default_copies.max(1);
        applied.values.persistence.get_or_insert(Persistence::new(copies, copies, copies / 2 + 1));
        Self { layers, outer, applied }
    }

    pub fn applied(&self) -> &AppliedPolicies {
        &self.applied
    }

    /// What the subject itself sets.
    pub fn own(&self) -> &Policies {
        &self.layers[self.layers.len() - 1].policies
    }

    /// The record of the subject's namespace, if that exists.
    pub fn namespace(&self) -> Option<&PolicyRecord> {
        self.layers.get(1).filter(|layer| layer.revision != ABSENT).map(|layer| &layer.record)
    }

    /// As they would be after `change` at `level`. It is not validated.
    pub fn with_change(&self, level: Level, change: PolicyChange) -> Self {
        let mut layers = self.layers.clone();
        for layer in layers.iter_mut().filter(|layer| layer.subject.level() == level) {
            layer.policies.apply(change);
            layer.record.state.undo_change += u64::from(change.kind() == PolicyKind::UndoWindow);
        }
        Self::resolve(layers, self.outer.clone())
    }

    /// As they would be if no level paused deletion.
    pub(crate) fn resumed(&self) -> Self {
        let mut layers = self.layers.clone();
        layers.iter_mut().for_each(|layer| (layer.policies.deletion_paused, layer.policies.importing) = (None, None));
        Self::resolve(layers, self.outer.clone())
    }

    /// Adds guards that fail once any of the levels has changed, or has been made.
    pub fn guard(&self, txn: Txn) -> Txn {
        self.layers.iter().fold(txn, |txn, layer| txn.guard(layer.subject.key(), layer.revision))
    }

    /// The transaction that makes `changes` to the subject's own policies, if they are valid.
    pub fn change(&self, changes: &[PolicyChange]) -> Result<Txn, PolicyError> {
        self.change_by(None, Rank::Superuser, changes)
    }

    /// Like [`Rules::change`], and records who made them.
    pub fn change_by(&self, author: Option<&Author>, rank: Rank, changes: &[PolicyChange]) -> Result<Txn, PolicyError> {
        let own = &self.layers[self.layers.len() - 1];
        let changed =
            changes.iter().fold(self.clone(), |rules, change| rules.with_change(own.subject.level(), *change));
        for change in changes {
            if let PolicyChange::Set(policy) = change {
                validate::check(policy)?;
                validate::check_level(policy, own.subject.level())?;
                validate::check_against_others(policy, own.subject.level(), &changed.applied.values)?;
            }
        }
        let mut record = own.record.with_policies(changed.own());
        changes.iter().for_each(|change| record.set_author(change.kind(), author));
        if changes.iter().any(|change| change.kind() == PolicyKind::DeletionPaused) {
            let is_paused = changed.own().deletion_paused == Some(true);
            if !is_paused && own.pause() > Some(rank) {
                return Err(PolicyError::PausedBySuperuser(own.subject.to_string()));
            }
            record.state.is_pause_by_tenant = is_paused && own.pause().max(Some(rank)) == Some(Rank::TenantAdmin);
        }
        if changes.iter().any(|change| change.kind() == PolicyKind::UndoWindow) && own.revision != ABSENT {
            record.state.undo_change = own.record.state.undo_change.max(own.revision) + 1;
        }
        Ok(self.guard(Txn::default()).put(own.subject.key(), &record))
    }

    /// Whether a role of that rank would leave everything as it is by `change`. A superuser takes over a weaker pause.
    pub fn is_unchanged_by(&self, rank: Rank, change: PolicyChange) -> bool {
        let own = &self.layers[self.layers.len() - 1];
        let takes_over = change.kind() == PolicyKind::DeletionPaused && own.pause().is_some_and(|pause| pause < rank);
        !takes_over && self.with_change(own.subject.level(), change).own() == self.own()
    }

    /// The role that made the policy behind `cause`.
    pub(crate) fn author_of(&self, cause: Cause) -> Option<String> {
        let is_capped = |limit: fn(Retention) -> Option<u64>| {
            let own = self.applied.values.retention.filter(|own| own.hard).and_then(limit);
            let own = own.filter(|_| !self.is_paused());
            self.applied.retention_cap.and_then(limit).is_some_and(|cap| own.is_none_or(|own| cap < own))
        };
        let of_namespace = || self.layers.get(1)?.record.authors().find(|(kind, _)| *kind == PolicyKind::Retention);
        let is_tenants = |limit: fn(Retention) -> Option<u64>| {
            let least = self.hard_retentions().filter_map(limit).min();
            least.is_some() && self.tenant_cap().and_then(limit) == least
        };
        let kind = match cause {
            Cause::HardRetentionTime if is_tenants(|limits| limits.time_ms) => {
                return self.outer.tenant.capped_by.clone();
            }
            Cause::HardRetentionSize if is_tenants(|limits| limits.size_bytes) => {
                return self.outer.tenant.capped_by.clone();
            }
            Cause::HardRetentionTime if is_capped(|limits| limits.time_ms) => return Some(of_namespace()?.1.role),
            Cause::HardRetentionSize if is_capped(|limits| limits.size_bytes) => return Some(of_namespace()?.1.role),
            Cause::HardRetentionTime
            | Cause::HardRetentionSize
            | Cause::RetentionTime
            | Cause::RetentionSize
            | Cause::NoRetention
            | Cause::GraceOver => PolicyKind::Retention,
            Cause::Ttl => PolicyKind::MessageTtl,
            Cause::SizeQuota => PolicyKind::SizeQuota,
            Cause::AgeQuota => PolicyKind::AgeQuota,
            _ => return None,
        };
        self.applied.authors.get(&kind).map(|author| author.role.clone())
    }

    /// For a compacted view, from which only hard retention deletes.
    pub(crate) fn for_view(&self) -> Self {
        let mut rules = self.clone();
        let retention = &mut rules.applied.values.retention;
        *retention = retention.filter(|retention| retention.hard).or(Some(Retention::UNLIMITED));
        rules
    }

    pub(crate) fn persistence(&self) -> Persistence {
        self.applied.values.persistence.unwrap_or(Persistence::new(1, 1, 1))
    }

    pub fn is_paused(&self) -> bool {
        self.applied.values.deletion_paused == Some(true)
    }

    pub fn is_importing(&self) -> bool {
        self.applied.values.importing == Some(true)
    }

    /// Whether the cluster's pause comes from a restore. Operators' orders then wait too.
    pub fn follows_restore(&self) -> bool {
        self.layers[0].record.state.follows_restore && self.layers[0].policies.deletion_paused == Some(true)
    }

    pub(crate) fn cluster_revision(&self) -> Revision {
        self.layers[0].revision
    }

    pub(crate) fn ttl(&self) -> Option<Millis> {
        self.applied.values.message_ttl_ms.filter(|ttl| *ttl > 0)
    }

    pub fn size_quota(&self) -> Option<(u64, QuotaAction)> {
        self.applied.values.size_quota.and_then(|BacklogQuota { size_bytes, action, .. }| Some((size_bytes?, action)))
    }

    pub fn age_quota(&self) -> Option<(Millis, QuotaAction)> {
        self.applied
            .values
            .age_quota
            .and_then(|BacklogQuota { age_ms, action, .. }| Some((age_ms.filter(|age| *age > 0)?, action)))
    }

    /// The hard limits that act: the topic's, and the caps of its namespace and its tenant.
    pub(crate) fn hard_retentions(&self) -> impl Iterator<Item = Retention> + use<> {
        let limits = match self.is_paused() {
            true => [None, self.applied.cap_despite_pause],
            false => [self.applied.values.retention, self.applied.retention_cap],
        };
        let is_held = self.is_held();
        limits.into_iter().chain([self.tenant_cap()]).flatten().filter(move |retention| retention.hard && !is_held)
    }

    /// Unless a superuser has paused deletion.
    pub fn tenant_cap(&self) -> Option<Retention> {
        self.applied.tenant_cap.filter(|_| self.layers.iter().all(|layer| layer.pause() != Some(Rank::Superuser)))
    }

    /// As they would be if the tenant had these limits.
    pub fn with_tenant_limits(&self, tenant: TenantLimitsRecord) -> Self {
        Self::resolve(self.layers.clone(), Outer { tenant, ..self.outer.clone() })
    }

    pub fn is_held(&self) -> bool {
        !self.outer.holds.is_empty()
    }

    pub(crate) fn hold_ids(&self) -> Vec<u64> {
        self.outer.holds.iter().map(|(_, id)| *id).filter(|id| *id > 0).collect()
    }

    /// As they would be without the legal holds that `is_released` picks by name and id.
    pub fn without_holds(&self, is_released: impl Fn(&str, u64) -> bool) -> Self {
        let mut rules = self.clone();
        rules.outer.holds.retain(|(name, id)| !is_released(name, *id));
        rules.applied.legal_holds = rules.outer.holds.iter().map(|(name, _)| name.clone()).collect();
        rules
    }

    pub fn undo_window(&self) -> Millis {
        self.applied.values.undo_window_ms.unwrap_or(0)
    }

    /// For the cluster and the namespace: a number that differs after each change of its undo window, or 0.
    pub(crate) fn undo_changes(&self) -> [u64; 2] {
        [0, 1].map(|level| self.layers.get(level).map_or(0, |layer| layer.record.state.undo_change))
    }

    pub(crate) fn cluster_undo_window(&self) -> Millis {
        self.layers[0].policies.undo_window_ms.unwrap_or(0)
    }

    /// For a deleted topic that can come back, from which only its tenant's cap deletes.
    pub fn for_tombstone(&self, window: Millis) -> Self {
        let mut rules = self.clone();
        let (persistence, undo_window_ms) = (self.applied.values.persistence, Some(window));
        rules.applied.values =
            Policies { persistence, undo_window_ms, deletion_paused: Some(true), ..Policies::default() };
        rules.applied.cap_despite_pause = None;
        rules
    }

    /// For a log that is being filled, from which nothing deletes.
    pub(crate) fn for_draft(&self) -> Self {
        let mut rules = self.for_tombstone(0);
        rules.applied.tenant_cap = None;
        rules
    }

    /// For a log that a rebuild opens only to take its segments up. It starts no compaction and no upload.
    pub fn for_rebuild(&self) -> Self {
        let mut rules = self.clone();
        rules.applied.values.compaction_threshold_bytes = None;
        rules.applied.values.offload_threshold = None;
        rules
    }

    pub fn has_format_2(&self) -> bool {
        self.layers[0].record.state.has_format_2
    }

    /// Whether the cluster is new, so that no command is needed to activate it.
    pub fn wants_format_2(&self) -> bool {
        self.layers[0].record.state.wants_format_2
    }

    /// As they are once that is active. [`Rules::rewrite_cluster`] stores that.
    pub fn with_format_2(&self) -> Self {
        let mut rules = self.clone();
        rules.layers[0].record.state.has_format_2 = true;
        rules
    }

    /// Goes with each change of a legal hold or a tenant's limits. Whatever was decided before it is turned down.
    pub fn rewrite_cluster(&self) -> Txn {
        self.guard(Txn::default()).put(CLUSTER_POLICIES, &self.layers[0].record)
    }

    #[cfg(test)]
    pub(crate) fn of(levels: [&[geminga_wire::policy::Policy]; 3]) -> Self {
        let layers = Subject::Topic("t".parse().unwrap()).lineage().into_iter().zip(levels).map(|(subject, set)| {
            let mut policies = Policies::default();
            set.iter().for_each(|policy| policies.apply(PolicyChange::Set(*policy)));
            Layer { subject, record: PolicyRecord::default(), policies, revision: 1 }
        });
        Self::resolve(layers.collect(), Outer::default())
    }
}

#[cfg(test)]
mod tests {
    use geminga_wire::policy::Policy;

    use super::*;

    #[test]
    fn a_pause_without_a_recorded_rank_is_a_superusers() {
        let cap = Policy::Retention(Retention::new(None, Some(100)).with_hard(true));
        let rules = Rules::of([&[], &[cap], &[Policy::DeletionPaused(true)]]);
        let lift = [PolicyChange::Remove(PolicyKind::DeletionPaused)];
        assert_eq!(rules.hard_retentions().count(), 0);
        assert!(matches!(rules.change_by(None, Rank::TenantAdmin, &lift), Err(PolicyError::PausedBySuperuser(_))));
        assert!(rules.change_by(None, Rank::Superuser, &lift).is_ok());
    }
}
