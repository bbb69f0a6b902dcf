//! Lists tombstones, and ends them: at the end of their windows, or on an operator's order.

use geminga_wire::units::MINUTE;
use std::collections::BTreeMap;
use std::sync::Arc;

use geminga_ledger::Context;
use geminga_ledger::keys::{TOMBSTONES, tombstones_prefix};
use geminga_ledger::policy::{Rank, Rules, Subject};
use geminga_ledger::tombstone::{Tombstone, TombstoneKind};
use geminga_metadata::{Error, Revision, Txn};
use geminga_wire::NamespaceName;
use geminga_wire::admin::{AuditRecord, Deleted, TopicPreview};
use geminga_wire::clock::Millis;

use crate::base::keys::tenant_key;
use crate::base::{BrokerError, SchedulerSignals, TenantRecord};
use crate::catalog::Catalog;

#[derive(Clone)]
pub(super) struct Found {
    pub(super) tombstone: Tombstone,
    pub(super) revision: Revision,
    pub(super) subject: Subject,
}

impl Found {
    /// An admin of today's tenant must not get at what an earlier tenant of that name had.
    pub(super) fn is_open_to(&self, rank: Rank, tenant: &TenantRecord) -> bool {
        rank == Rank::Superuser || tenant.created_at <= self.tombstone.order.at
    }

    /// Only a restore marks a log as coming back. An undelete that is under way marks the whole.
    fn is_undecided_log(&self) -> bool {
        self.tombstone.kind() == TombstoneKind::Log && self.tombstone.undeleting_as.is_some()
    }

    /// Whether `other` was deleted as a part of this.
    pub(super) fn contains(&self, other: &Found) -> bool {
        let (whole, part) = (&self.tombstone, &other.tombstone);
        whole.order.id == part.order.id
            && match whole.kind() {
                TombstoneKind::Log => false,
                TombstoneKind::Partitioned => {
                    part.partition_of_whole().is_some_and(|(topic, _)| topic.as_str() == whole.name)
                }
                TombstoneKind::Namespace => part.kind() != TombstoneKind::Namespace,
            }
    }
}

pub(crate) struct Tombstones {
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    signals: Arc<SchedulerSignals>,
}

/// By the order that deleted them.
fn by_order(all: &[Found]) -> BTreeMap<u64, Vec<&Found>> {
    let mut groups = BTreeMap::<u64, Vec<&Found>>::new();
    all.iter().for_each(|one| groups.entry(one.tombstone.order.id).or_default().push(one));
    groups
}

impl Tombstones {
    pub(crate) fn new(context: Arc<Context>, catalog: Arc<Catalog>, signals: Arc<SchedulerSignals>) -> Self {
        Self { context, catalog, signals }
    }

    /// One that cannot be read is left out, and so is kept.
    async fn under(&self, prefix: &str) -> Result<Vec<Found>, Error> {
        let items = self.context.metadata().list_all(prefix).await?.items;
        let found = items.iter().filter_map(|item| {
            let tombstone: Tombstone = item.decode().ok()?;
            Some(Found { subject: tombstone.subject().ok()?, tombstone, revision: item.revision })
        });
        Ok(found.collect())
    }

    pub(super) async fn in_namespace(&self, namespace: &NamespaceName) -> Result<Vec<Found>, Error> {
        self.catalog.fresh_rules(&Subject::Namespace(namespace.clone())).await?;
        self.under(&tombstones_prefix(namespace)).await
    }

    /// Of a tenant, a namespace or a topic's path, or with an empty scope, all.
    async fn in_scope(&self, scope: &str) -> Result<Vec<Found>, Error> {
        let namespace = Vec::from_iter(scope.split('/').take(2)).join("/");
        let mut all =
            self.under(&if scope.is_empty() { TOMBSTONES.into() } else { format!("{TOMBSTONES}{namespace}/") }).await?;
        all.retain(|one| {
            namespace == scope || matches!(&one.subject, Subject::Topic(it) if it.whole().path() == scope)
        });
        Ok(all)
    }

    async fn in_scope_for(&self, scope: &str, rank: Rank) -> Result<Vec<Found>, Error> {
        let (mut all, key) = (self.in_scope(scope).await?, tenant_key(scope.split('/').next().unwrap_or_default()));
        let (tenant, _) = self.context.metadata().read::<TenantRecord>(&key).await?.unwrap_or_default();
        all.retain(|one| one.is_open_to(rank, &tenant));
        Ok(all)
    }

    /// The end of its window, and its own rules, were `change` made to them.
    fn end_of(&self, one: &Found, change: &dyn Fn(&Subject, Rules) -> Rules) -> Result<(Millis, Rules), Error> {
        let namespace = one.subject.namespace().cloned().map_or(Subject::Cluster, Subject::Namespace);
        let window = one.tombstone.window(&change(&namespace, self.catalog.rules(&namespace)?));
        let end =
            if window == 0 { 0 } else { self.context.counted_from(one.tombstone.deleted_at).saturating_add(window) };
        Ok((end, change(&one.subject, self.catalog.rules(&one.subject)?)))
    }

    /// Whether nothing keeps it any more. From this broker's copy of the rules.
    pub(super) fn has_expired(&self, one: &Found) -> bool {
        let Ok((end, rules)) = self.end_of(one, &|_, rules| rules) else { return false };
        let is_held = one.tombstone.kind() == TombstoneKind::Namespace
            && self.catalog.first_hold(&format!("{}/", one.tombstone.name)).is_some();
        let has_come = end == 0 || (end <= self.context.now() && self.context.clock_doubt().is_none());
        has_come && !is_held && one.tombstone.undeleting_as.is_none() && self.context.gate(Some(&rules)).order().is_ok()
    }

    /// What can come back in a tenant or a namespace, or with an empty scope, anywhere. The latest comes first.
    pub(crate) async fn list(&self, scope: &str, rank: Rank) -> Result<Vec<Deleted>, BrokerError> {
        let (all, mut listed) = (self.in_scope_for(scope, rank).await?, Vec::new());
        self.catalog.fresh_rules(&scope.parse().map_or(Subject::Cluster, Subject::Namespace)).await?;
        for group in by_order(&all).into_values() {
            let wholes = Vec::from_iter(group.iter().filter(|one| one.tombstone.kind() == TombstoneKind::Partitioned));
            for one in
                group.iter().filter(|one| !self.has_expired(one) && !wholes.iter().any(|whole| whole.contains(one)))
            {
                let (Tombstone { id, partitions, order, .. }, (until, rules)) =
                    (one.tombstone.clone(), self.end_of(one, &|_, rules| rules)?);
                let parts =
                    group.iter().filter(|part| one.tombstone.kind() != TombstoneKind::Log && one.contains(part));
                let sum =
                    |(messages, bytes), it: &&Found| (messages + it.tombstone.messages, bytes + it.tombstone.bytes);
                let (messages, bytes) = match one.tombstone.kind() {
                    TombstoneKind::Log => sum((0, 0), one),
                    _ => parts.fold((0, 0), sum),
                };
                listed.push(Deleted {
                    id,
                    name: one.tombstone.name.clone(),
                    is_namespace: one.tombstone.kind() == TombstoneKind::Namespace,
                    partitions,
                    messages,
                    bytes,
                    // All that one command deleted has the same.
                    deleted_at: order.at,
                    role: one.tombstone.role.clone(),
                    until,
                    legal_holds: rules.applied().legal_holds.clone(),
                    undeleting_as: one.tombstone.undeleting_as.clone(),
                });
            }
        }
        listed.sort_by(|a, b| (b.deleted_at, &a.name).cmp(&(a.deleted_at, &b.name)));
        Ok(listed)
    }

    /// The deleted topics and namespaces in `scope` that would lose something once `change` is made to their rules.
    pub(crate) async fn preview(
        &self,
        scope: &str,
        change: impl Fn(&Subject, Rules) -> Rules,
    ) -> Result<Vec<TopicPreview>, BrokerError> {
        let (mut previews, now) = (Vec::new(), self.context.now());
        for one in self.in_scope(scope).await?.iter().filter(|one| !self.has_expired(one)) {
            let ((end, rules), earlier) = (self.end_of(one, &change)?, self.catalog.rules(&one.subject)?);
            // It takes opening the log to tell how much a cap would take, so all of it is shown.
            let is_capped = rules.tenant_cap().is_some_and(|cap| one.tombstone.is_reached_by(cap, now))
                && (rules.tenant_cap() != earlier.tenant_cap() || earlier.is_held());
            let has_ended = end <= now && one.tombstone.undeleting_as.is_none();
            if has_ended || is_capped {
                let (preview, legal_holds) =
                    (TopicPreview { erases_topic: has_ended, ..erased_with(one) }, rules.applied().legal_holds.clone());
                let (topic, on_release) = (preview.topic.clone(), Some(preview.clone().into()));
                let held = TopicPreview { topic, legal_holds, on_release, ..TopicPreview::default() };
                previews.push(if rules.is_held() { held } else { preview });
            }
        }
        Ok(previews)
    }

    /// Ends those whose time is up. A whole goes before its partitions, so that none comes back without some.
    pub(crate) async fn expire_due(&self, mut report: impl FnMut(&str, BrokerError)) -> Result<(), Error> {
        let all = self.under(TOMBSTONES).await?;
        for mut group in by_order(&all).into_values() {
            group.sort_by_key(|one| std::cmp::Reverse(one.tombstone.kind));
            let mut standing = Vec::<&Found>::new();
            for &one in &group {
                let wholes = Vec::from_iter(standing.iter().copied().filter(|whole| whole.contains(one)));
                let waits = wholes.iter().any(|it| {
                    it.tombstone.undeleting_as.is_some() || it.tombstone.kind() == TombstoneKind::Partitioned
                });
                let outcome = match !waits && self.has_expired(one) {
                    true => match group.iter().find(|it| one.contains(it) && it.is_undecided_log()) {
                        // The whole has been deleted again since its part was to come back.
                        Some(part) => {
                            self.amend(part, one, Tombstone { undeleting_as: None, ..part.tombstone.clone() }).await
                        }
                        None => self.expire(one, &wholes, None).await,
                    },
                    false if self.is_dated_ahead(one) => {
                        self.amend(one, one, Tombstone { deleted_at: self.context.now(), ..one.tombstone.clone() })
                            .await
                    }
                    false => Ok(false),
                };
                let is_gone = outcome.map_err(|error| report(&one.tombstone.name, error)).unwrap_or(false);
                standing.extend((!is_gone && one.tombstone.kind() != TombstoneKind::Log).then_some(one));
            }
        }
        Ok(())
    }

    /// By a clock that was trusted while it was ahead. Its window would not even begin until that time.
    fn is_dated_ahead(&self, one: &Found) -> bool {
        one.tombstone.deleted_at > self.context.now() + MINUTE && self.context.clock_doubt().is_none()
    }

    /// Replaces `one`, unless it or `basis` has changed. Returns false, since nothing is gone.
    async fn amend(&self, one: &Found, basis: &Found, tombstone: Tombstone) -> Result<bool, BrokerError> {
        let txn = Txn::default().guard(basis.tombstone.key()?, basis.revision);
        match self.context.metadata().commit(txn.replace(tombstone.key()?, one.revision, &tombstone)).await {
            Ok(_) | Err(Error::Conflict) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// `ordered_by` is set for an operator's order, which ends it early. Returns false if something has changed.
    async fn expire(
        &self,
        one: &Found,
        wholes: &[&Found],
        ordered_by: Option<Option<&str>>,
    ) -> Result<bool, BrokerError> {
        let ((permit, rules), tombstone) = (self.catalog.check_may_delete(&one.subject).await?, &one.tombstone);
        if ordered_by.is_none() && !self.has_expired(one) {
            return Ok(false);
        }
        let mut txn = rules.guard(tombstone.expire(permit, self.context.metadata(), one.revision).await?);
        for whole in wholes {
            txn = txn.and(Txn::default().guard(whole.tombstone.key()?, whole.revision));
        }
        let record = AuditRecord {
            time: self.context.now(),
            action: "undo_ended".into(),
            scope: one.subject.scope().into(),
            role: ordered_by.flatten().map(String::from),
            detail: if ordered_by.is_some() { "it was purged" } else { "its undo window is over" }.into(),
            messages: tombstone.messages,
            bytes: tombstone.bytes,
            ..AuditRecord::default()
        };
        match self.context.metadata().commit(self.catalog.with_record(txn, &record)).await {
            Err(Error::Conflict) => return Ok(false),
            outcome => outcome?,
        };
        self.signals.wake();
        Ok(true)
    }

    /// Ends every tombstone of the subject now, or the one with `id`, with all that was deleted as a part of it.
    pub(crate) async fn purge(
        &self,
        subject: &Subject,
        id: Option<u64>,
        is_dry_run: bool,
        role: Option<&str>,
        rank: Rank,
    ) -> Result<Vec<TopicPreview>, BrokerError> {
        self.catalog.check_unheld(subject).await?;
        let all = self.in_scope_for(subject.scope(), rank).await?;
        let is_meant = |one: &&Found| one.subject == *subject && id.is_none_or(|id| id == one.tombstone.id);
        let mut going =
            Vec::from_iter(all.iter().filter(|one| is_meant(one) && one.tombstone.partition_of_whole().is_none()));
        if going.is_empty() {
            return Err(not_deleted(subject));
        }
        going.extend(Vec::from_iter(all.iter().filter(|part| going.iter().any(|whole| whole.contains(part)))));
        going.sort_by_key(|one| std::cmp::Reverse(one.tombstone.kind));
        for one in going.iter().filter(|_| !is_dry_run) {
            if !self.expire(one, &[], Some(role)).await? && !self.expire(one, &[], Some(role)).await? {
                return Err(BrokerError::Contended);
            }
        }
        Ok(going.into_iter().map(erased_with).collect())
    }
}

fn erased_with(Found { tombstone, .. }: &Found) -> TopicPreview {
    let (topic, erased_messages, erased_bytes) = (
        tombstone.name.clone(),
        tombstone.messages + tombstone.hidden_messages,
        tombstone.bytes + tombstone.hidden_bytes,
    );
    TopicPreview { topic, erased_messages, erased_bytes, erases_topic: true, ..TopicPreview::default() }
}

pub(super) fn not_deleted(subject: &Subject) -> BrokerError {
    BrokerError::not_found(format!(
        "no deleted {} {subject} is kept: it had no undo window, or that has ended",
        subject.level()
    ))
}
