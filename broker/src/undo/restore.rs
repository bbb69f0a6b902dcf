//! Copies what a topic has hidden into a new topic, whose deletion is paused.

use std::sync::Arc;

use geminga_ledger::keys::schemas_prefix;
use geminga_ledger::policy::{Rank, Subject};
use geminga_ledger::tombstone::copy_schemas;
use geminga_ledger::undo::{Hidden, unnamed_logs};
use geminga_ledger::{Amount, Context};
use geminga_metadata::{ABSENT, Error, Txn, WriteMode};
use geminga_wire::TopicName;
use geminga_wire::admin::{AuditRecord, Policy, PolicyChange, Recovered};
use geminga_wire::stable_hash;

use super::check_new_name;
use crate::auth::Actor;
use crate::base::BrokerError;
use crate::base::keys::{partitioned_key, presence_key};
use crate::catalog::{ATTEMPTS_MAX, Catalog, Partitioning, PolicyEditor, exists_already};
use crate::ownership::Ownership;

pub(crate) struct Restorer {
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    policies: Arc<PolicyEditor>,
    ownership: Arc<Ownership>,
}

impl Restorer {
    pub(crate) fn new(
        context: Arc<Context>,
        catalog: Arc<Catalog>,
        policies: Arc<PolicyEditor>,
        ownership: Arc<Ownership>,
    ) -> Self {
        Self { context, catalog, policies, ownership }
    }

    /// A plain topic appears whole or not at all. Of a partitioned one, the same call copies the partitions that are left.
    pub(crate) async fn restore(&self, source: &TopicName, to: &str, actor: &Actor) -> Result<Recovered, BrokerError> {
        let (metadata, new) = (self.context.metadata(), check_new_name(source, to)?);
        self.catalog.current_rules(&Subject::Topic(source.clone())).await?;
        let (count, unnamed) = (self.catalog.partition_count(source).await?, unnamed_logs(metadata).await?);
        let filling = Partitioning::filling(count, stable_hash(&[source.as_str().as_bytes()]));
        let is_resumed =
            self.catalog.partitioning(&new).await?.is_some_and(|(it, _)| it.filled_from == filling.filled_from);
        let mut parts = Vec::new();
        for index in 0..count.max(1) {
            let (from, to) = if count == 0 {
                (source.clone(), new.clone())
            } else {
                (source.partition(index), new.partition(index))
            };
            match self.catalog.log_of(&from).await {
                Err(BrokerError::NoTopic(_)) if count > 0 => {}
                found => parts.push((Hidden::of(metadata, found?.0, &from, &unnamed).await?, from, to)),
            }
        }
        if !is_resumed {
            drop(self.free_name(&new).await?);
            if parts.iter().all(|(hidden, ..)| hidden.is_empty()) {
                return Err(BrokerError::Precondition(format!(
                    "nothing that {source} has hidden is kept: it had no undo window then, or that has ended"
                )));
            } else if count > 0 {
                let begin = || async {
                    Ok::<_, BrokerError>((
                        self.found(source, &new, count, actor).await?.put(partitioned_key(&new), &filling),
                        (),
                    ))
                };
                metadata.update(WriteMode::Commit, ATTEMPTS_MAX, begin).await?;
            }
        }
        let mut recovered = Recovered { topics: vec![new.to_string()], ..Recovered::default() };
        for (hidden, from, to) in parts {
            if count == 0 || !self.catalog.has_topic(&to).await? {
                let Amount { messages, bytes, .. } = self.copy(hidden, &from, &to, actor).await?;
                recovered.messages += messages;
                recovered.bytes += bytes;
            }
        }
        if let Some((record, revision)) =
            self.catalog.partitioning(&new).await?.filter(|(it, _)| it.filled_from == filling.filled_from)
        {
            metadata
                .commit(Txn::default().replace(
                    partitioned_key(&new),
                    revision,
                    &Partitioning::of(count.max(record.count)),
                ))
                .await?;
        }
        self.policies.spread_policy(&Subject::Topic(new)).await?;
        Ok(recovered)
    }

    async fn free_name(&self, name: &TopicName) -> Result<Txn, BrokerError> {
        let (rules, schemas) = (self.catalog.rules_for_new(name).await?, schemas_prefix(name));
        let is_taken = self.catalog.has_topic(name).await? || self.catalog.partitioning(name).await?.is_some();
        if is_taken || self.context.metadata().get(&schemas).await?.is_some() {
            return Err(exists_already(name));
        }
        Ok([presence_key(name), partitioned_key(name), schemas]
            .into_iter()
            .fold(rules.guard(Txn::default()), |txn, key| txn.guard(key, ABSENT)))
    }

    /// What gives the new topic its pause, and the source's schemas.
    async fn found(
        &self,
        source: &TopicName,
        new: &TopicName,
        partitions: u32,
        actor: &Actor,
    ) -> Result<Txn, BrokerError> {
        let (guards, rules) =
            (self.free_name(new).await?, self.catalog.fresh_rules(&Subject::Topic(new.clone())).await?);
        let room = self.catalog.headroom(new, partitions.max(1)).await?.txn.clone();
        let pause = [PolicyChange::Set(Policy::DeletionPaused(true))];
        let txn = rules.change_by(self.policies.author(actor).as_ref(), actor.rank(), &pause)?;
        let schemas =
            copy_schemas(self.context.metadata(), &schemas_prefix(&source.whole()), &schemas_prefix(new), &guards)
                .await?;
        Ok(txn.and(schemas).and(guards).and(room))
    }

    async fn copy(
        &self,
        hidden: Hidden,
        from: &TopicName,
        to: &TopicName,
        actor: &Actor,
    ) -> Result<Amount, BrokerError> {
        let lease = self.ownership.current_lease().ok_or(Error::LeaseEnded)?;
        let rules = self.catalog.fresh_rules(&Subject::Topic(from.clone())).await?;
        let draft = hidden.copy(&self.context, to, &rules, lease).await?;
        let of_namespace = self.catalog.rules(&Subject::Namespace(to.namespace().clone()))?;
        // Only a superuser's pause outranks these.
        let mut caps = of_namespace.own().retention.into_iter().chain(rules.applied().tenant_cap).filter(|it| it.hard);
        if let Some(cap) = caps.find(|cap| draft.exceeds(*cap) && actor.rank() < Rank::Superuser) {
            return Err(BrokerError::Precondition(format!(
                "the hard retention of its namespace or tenant, {cap}, would take from the copy at once; raise that \
                 first, or ask a superuser"
            )));
        }
        let amount = draft.amount();
        let record = AuditRecord {
            time: self.context.now(),
            action: "topic_restored".into(),
            scope: from.path().into(),
            role: actor.role().map(String::from),
            detail: format!("to {to}"),
            messages: amount.messages,
            bytes: amount.bytes,
            ..AuditRecord::default()
        };
        for _ in 0..ATTEMPTS_MAX {
            let txn = match self.catalog.partitioning(&to.whole()).await?.filter(|_| to.as_partition().is_some()) {
                Some((whole, revision)) if whole.filled_from.is_some() => {
                    Txn::default().guard(partitioned_key(&to.whole()), revision)
                }
                None if to.as_partition().is_none() => self.found(from, to, 0, actor).await?,
                _ => break,
            };
            match draft.name(self.catalog.with_record(txn, &record)).await {
                Err(Error::Conflict) => {}
                outcome => return Ok(outcome.map(|()| amount)?),
            }
        }
        Err(BrokerError::Contended)
    }
}
