//! Gives deleted topics and namespaces their names again.
//!
//! One transaction brings a log back. A partitioned topic or a namespace keeps its tombstone until all its parts are
//! back, so the same command finishes what a crash has cut short.

use std::sync::Arc;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use geminga_ledger::keys::kept_prefix;
use geminga_ledger::policy::{PolicyRecord, Subject};
use geminga_ledger::tombstone::{Tombstone, TombstoneKind};
use geminga_ledger::{Context, DeletionBar};
use geminga_metadata::{ABSENT, Error, Txn, WriteMode};
use geminga_wire::admin::{AuditRecord, Recovered, Undelete};
use geminga_wire::{NamespaceName, TopicName};

use super::tombstones::{Found, not_deleted};
use super::{TOPICS_AT_ONCE, Tombstones, check_new_name};
use crate::auth::Actor;
use crate::base::keys::{partitioned_key, presence_key, tenant_key};
use crate::base::{BrokerError, TenantRecord};
use crate::catalog::{ATTEMPTS_MAX, Catalog, Partitioning, PolicyEditor};

pub(crate) struct Undeleter {
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    policies: Arc<PolicyEditor>,
    tombstones: Arc<Tombstones>,
}

fn taken(name: &TopicName) -> BrokerError {
    BrokerError::Conflict(format!("the name {name} is taken; undelete it under another with --as"))
}

/// One that is on its way back, or else the latest.
fn choose<'a>(candidates: impl Iterator<Item = &'a Found>) -> Option<&'a Found> {
    candidates
        .max_by_key(|Found { tombstone, .. }| (tombstone.undeleting_as.is_some(), tombstone.order.at, tombstone.id))
}

fn sum(parts: Vec<Recovered>) -> Recovered {
    let (messages, bytes) = (parts.iter().map(|part| part.messages).sum(), parts.iter().map(|part| part.bytes).sum());
    Recovered { topics: parts.into_iter().flat_map(|part| part.topics).collect(), messages, bytes }
}

impl Undeleter {
    pub(crate) fn new(
        context: Arc<Context>,
        catalog: Arc<Catalog>,
        policies: Arc<PolicyEditor>,
        tombstones: Arc<Tombstones>,
    ) -> Self {
        Self { context, catalog, policies, tombstones }
    }

    /// Returns a guard on the tenant.
    async fn check_owner(&self, one: &Found, tenant: &str, actor: &Actor) -> Result<Txn, BrokerError> {
        let found = self.context.metadata().read::<TenantRecord>(&tenant_key(tenant)).await?;
        let (record, revision) = found.ok_or_else(|| BrokerError::NoTenant(tenant.into()))?;
        if !one.is_open_to(actor.rank(), &record) {
            return Err(BrokerError::Forbidden(format!("it belonged to an earlier tenant {tenant}; ask a superuser")));
        }
        Ok(Txn::default().guard(tenant_key(tenant), revision))
    }

    pub(crate) async fn topic(
        &self,
        name: &TopicName,
        request: &Undelete,
        actor: &Actor,
    ) -> Result<Recovered, BrokerError> {
        let (subject, new) =
            (Subject::Topic(name.clone()), check_new_name(name, request.new_name.as_deref().unwrap_or(name.as_str()))?);
        let all = self.tombstones.in_namespace(name.namespace()).await?;
        // A deletion that was cut short, or that a legal hold has stopped.
        let marked = self.catalog.partitioning(name).await?.filter(|(record, _)| record.order.is_some());
        if marked.is_some() && request.id.is_none() && new == *name {
            return self.stop_deletion(name, &all, actor).await;
        }
        let is_meant = |one: &&Found| one.subject == subject && request.id.is_none_or(|id| id == one.tombstone.id);
        let one = choose(all.iter().filter(is_meant).filter(|one| !self.tombstones.has_expired(one)))
            .ok_or_else(|| not_deleted(&subject))?;
        if let Some((whole, _)) = one.tombstone.partition_of_whole() {
            return Err(BrokerError::Precondition(format!(
                "it was deleted with the other partitions; undelete {whole}"
            )));
        }
        drop(self.check_owner(one, name.namespace().tenant(), actor).await?);
        let (old_rules, new_rules) =
            (self.catalog.fresh_rules(&subject).await?, self.catalog.fresh_rules(&Subject::Topic(new.clone())).await?);
        if let Some(hold) =
            old_rules.applied().legal_holds.iter().find(|hold| !new_rules.applied().legal_holds.contains(hold))
        {
            return Err(BrokerError::Precondition(format!(
                "another name would end its hold: {}",
                DeletionBar::Held(hold.clone())
            )));
        }
        self.bring_back(one, &new, &all, actor).await
    }

    async fn bring_back(
        &self,
        one: &Found,
        name: &TopicName,
        all: &[Found],
        actor: &Actor,
    ) -> Result<Recovered, BrokerError> {
        if one.tombstone.kind() == TombstoneKind::Log {
            return self.name_log(one, name, actor).await;
        }
        let (metadata, tombstone) = (self.context.metadata(), &one.tombstone);
        let filling = Partitioning::filling(tombstone.partitions, tombstone.id);
        let begin = || async {
            let (stored, revision) =
                metadata.read::<Tombstone>(&tombstone.key()?).await?.ok_or_else(|| not_deleted(&one.subject))?;
            match stored.undeleting_as.as_deref() {
                Some(other)
                    if self.catalog.partitioning(&other.parse()?).await?.is_some_and(|(it, _)| it == filling) =>
                {
                    let refusal =
                        || BrokerError::Conflict(format!("it is coming back as {other}; finish that with --as"));
                    return (other == name.as_str()).then(|| (Txn::default(), ())).ok_or_else(refusal);
                }
                _ => {}
            }
            let txn = tombstone.put_back(metadata, &Subject::Topic(name.clone()), self.free_name(name).await?).await?;
            let marked = Tombstone { undeleting_as: Some(name.to_string()), ..stored };
            Ok((txn.put(partitioned_key(name), &filling).replace(tombstone.key()?, revision, &marked), ()))
        };
        metadata.update(WriteMode::Commit, ATTEMPTS_MAX, begin).await?;
        let recovered = self.name_partitions(name, all.iter().filter(|part| one.contains(part)), actor).await?;
        let finish = || async {
            let Some((_, revision)) = metadata.read::<Tombstone>(&tombstone.key()?).await? else {
                return Ok((Txn::default(), ()));
            };
            let found = self.catalog.partitioning(name).await?.filter(|(record, _)| *record == filling);
            let (_, marked_at) = found.ok_or(BrokerError::Contended)?;
            let txn = tombstone.remove(revision)?.replace(
                partitioned_key(name),
                marked_at,
                &Partitioning::of(tombstone.partitions),
            );
            let detail = format!("with its partitions, from {}", tombstone.name);
            Ok::<_, BrokerError>((self.catalog.audited(txn, "topic_undeleted", name.path(), actor.role(), detail), ()))
        };
        metadata.update(WriteMode::Commit, ATTEMPTS_MAX, finish).await?;
        Ok(recovered)
    }

    async fn name_partitions<'a>(
        &self,
        name: &TopicName,
        parts: impl Iterator<Item = &'a Found>,
        actor: &Actor,
    ) -> Result<Recovered, BrokerError> {
        let named = parts.filter_map(|part| Some((part, name.partition(part.tombstone.partition_of_whole()?.1))));
        let work = Vec::from_iter(named.map(|(part, name)| async move { self.name_log(part, &name, actor).await }));
        let parts = stream::iter(work).buffer_unordered(TOPICS_AT_ONCE).try_collect().await?;
        Ok(Recovered { topics: vec![name.to_string()], ..sum(parts) })
    }

    async fn stop_deletion(&self, name: &TopicName, all: &[Found], actor: &Actor) -> Result<Recovered, BrokerError> {
        let Some((record, revision)) = self.catalog.partitioning(name).await? else {
            return Err(BrokerError::Contended);
        };
        let is_part = |part: &&Found| {
            Some(part.tombstone.order) == record.order
                && part.tombstone.partition_of_whole().is_some_and(|(of, _)| of == *name)
        };
        let recovered = self.name_partitions(name, all.iter().filter(is_part), actor).await?;
        let txn = Txn::default().replace(partitioned_key(name), revision, &Partitioning::of(record.count));
        let txn = txn.delete_prefix(kept_prefix(record.tombstone));
        self.context
            .metadata()
            .commit(self.catalog.audited(
                txn,
                "topic_undeleted",
                name.path(),
                actor.role(),
                "its deletion is stopped".into(),
            ))
            .await?;
        Ok(recovered)
    }

    /// The guards under which a topic may have the name.
    async fn free_name(&self, name: &TopicName) -> Result<Txn, BrokerError> {
        let rules = self.catalog.current_rules(&Subject::Namespace(name.namespace().clone())).await?;
        let (whole, schemas) =
            (self.catalog.partitioning(&name.whole()).await?, geminga_ledger::keys::schemas_prefix(name));
        if rules.namespace().is_some_and(PolicyRecord::is_deleting) {
            return Err(BrokerError::Precondition(format!(
                "namespace {} is being deleted; undelete that",
                name.namespace()
            )));
        } else if self.catalog.has_topic(name).await? {
            return Err(taken(name));
        }
        match (name.as_partition(), whole) {
            (Some((whole, _)), None) => {
                Err(BrokerError::Precondition(format!("{whole} has no partitions; give it another name with --as")))
            }
            (None, Some(_)) => Err(taken(name)),
            (None, None) if self.context.metadata().get(&schemas).await?.is_some() => Err(taken(name)),
            (_, whole) => Ok(rules
                .guard(Txn::default())
                .guard(presence_key(name), ABSENT)
                .guard(partitioned_key(&name.whole()), whole.map_or(ABSENT, |(_, revision)| revision))),
        }
    }

    async fn name_log(&self, one: &Found, name: &TopicName, actor: &Actor) -> Result<Recovered, BrokerError> {
        let (metadata, tombstone) = (self.context.metadata(), &one.tombstone);
        let Tombstone { messages, bytes, .. } = *tombstone;
        if tombstone.has_transactions {
            drop(self.free_name(name).await?);
            geminga_ledger::undo::join_transactions_as(metadata, tombstone.id, name).await?;
        }
        let plan = || async {
            let revision = metadata.get(&tombstone.key()?).await?.ok_or_else(|| not_deleted(&one.subject))?.revision;
            let txn = tombstone.put_back(metadata, &Subject::Topic(name.clone()), self.free_name(name).await?).await?;
            let txn =
                txn.and(tombstone.name_log(metadata, name, self.context.now()).await?).and(tombstone.remove(revision)?);
            let record = AuditRecord {
                time: self.context.now(),
                action: "topic_undeleted".into(),
                scope: name.path().into(),
                role: actor.role().map(String::from),
                detail: format!("from {}", tombstone.name),
                messages,
                bytes,
                ..AuditRecord::default()
            };
            Ok::<_, BrokerError>((self.catalog.with_record(txn, &record), ()))
        };
        metadata.update(WriteMode::Commit, ATTEMPTS_MAX, plan).await?;
        tracing::info!(topic = %name, role = actor.role(), "undeleted the topic");
        self.policies.spread_policy(&Subject::Topic(name.clone())).await?;
        Ok(Recovered { topics: vec![name.to_string()], messages, bytes })
    }

    /// It also stops a deletion that is under way, and brings back what that has taken.
    pub(crate) async fn namespace(
        &self,
        name: &NamespaceName,
        id: Option<u64>,
        actor: &Actor,
    ) -> Result<Recovered, BrokerError> {
        let (metadata, subject) = (self.context.metadata(), Subject::Namespace(name.clone()));
        let (_, order) =
            metadata.update(WriteMode::Commit, ATTEMPTS_MAX, || self.begin_namespace(name, id, actor)).await?;
        self.policies.spread_policy(&subject).await?;
        let all = self.tombstones.in_namespace(name).await?;
        let is_part = |one: &&Found| one.tombstone.order.id == order && one.subject != subject;
        let mut work = Vec::new();
        for one in all.iter().filter(is_part).filter(|one| one.tombstone.partition_of_whole().is_none()) {
            let (Subject::Topic(topic), all) = (&one.subject, &all) else { continue };
            work.push(async move { self.bring_back(one, topic, all, actor).await });
        }
        let mut parts: Vec<_> = stream::iter(work).buffer_unordered(TOPICS_AT_ONCE).try_collect().await?;
        // The deletion had not come to these topics' own records.
        let all = self.tombstones.in_namespace(name).await?;
        for topic in self.catalog.partitioned_topics(name, "persistent").await? {
            let topic: TopicName = topic.parse()?;
            let is_own =
                |part: &&Found| is_part(part) && part.tombstone.partition_of_whole().is_some_and(|(of, _)| of == topic);
            match self.catalog.partitioning(&topic).await?.and_then(|(record, _)| record.order) {
                Some(marked) if marked.id == order => parts.push(self.stop_deletion(&topic, &all, actor).await?),
                _ if all.iter().any(|part| is_own(&part)) => {
                    parts.push(self.name_partitions(&topic, all.iter().filter(is_own), actor).await?)
                }
                _ => {}
            }
        }
        let finish = || async {
            let (record, revision) = metadata.read::<PolicyRecord>(&subject.key()).await?.ok_or(Error::Conflict)?;
            let mut txn = Txn::default().replace(subject.key(), revision, &record.unmarked());
            txn = txn.delete(geminga_ledger::keys::tombstone_key(name, order)).delete_prefix(kept_prefix(order));
            Ok::<_, BrokerError>((
                self.catalog.audited(txn, "namespace_undeleted", name.as_str(), actor.role(), String::new()),
                (),
            ))
        };
        metadata.update(WriteMode::Commit, ATTEMPTS_MAX, finish).await?;
        self.policies.spread_policy(&subject).await?;
        let mut recovered = sum(parts);
        recovered.topics.sort();
        Ok(recovered)
    }

    /// What marks the namespace as coming back, and the id of the order that deleted it.
    async fn begin_namespace(
        &self,
        name: &NamespaceName,
        id: Option<u64>,
        actor: &Actor,
    ) -> Result<(Txn, u64), BrokerError> {
        let (metadata, subject) = (self.context.metadata(), Subject::Namespace(name.clone()));
        if let Some((record, revision)) = metadata.read::<PolicyRecord>(&subject.key()).await? {
            let exists = || BrokerError::Conflict(format!("namespace {name} exists; undelete its topics one by one"));
            let order = record.deletion_order().ok_or_else(exists)?;
            return Ok((Txn::default().replace(subject.key(), revision, &record.marked_as_undeleting()), order.id));
        }
        let all = self.tombstones.in_namespace(name).await?;
        let is_meant = |one: &&Found| one.subject == subject && id.is_none_or(|id| id == one.tombstone.id);
        let one = choose(all.iter().filter(is_meant).filter(|one| !self.tombstones.has_expired(one)))
            .ok_or_else(|| not_deleted(&subject))?;
        let guards = self.check_owner(one, name.tenant(), actor).await?.guard(subject.key(), ABSENT);
        let record: PolicyRecord = one.tombstone.kept_policies(metadata).await?.ok_or(Error::Conflict)?.decode()?;
        let marked = Tombstone { undeleting_as: Some(name.to_string()), ..one.tombstone.clone() };
        let txn = one
            .tombstone
            .put_back(metadata, &subject, guards)
            .await?
            .put(subject.key(), &record.marked_as_undeleting());
        Ok((txn.replace(one.tombstone.key()?, one.revision, &marked), one.tombstone.order.id))
    }
}
