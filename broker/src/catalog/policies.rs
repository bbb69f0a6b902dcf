//! Checks and stores changes of policy, and gets them to the topics that they concern.

use std::sync::Arc;

use geminga_ledger::Context;
use geminga_ledger::keys::due_key;
use geminga_ledger::policy::{Rules, Subject};
use geminga_ledger::records::LogRef;
use geminga_metadata::{Error, Txn, WriteMode};
use geminga_wire::TopicName;
use geminga_wire::admin::{Author, OffloadThreshold, Policy, PolicyChange};

use super::{ATTEMPTS_MAX, Catalog, format, recall};
use crate::auth::Actor;
use crate::base::{BrokerError, SchedulerSignals, start_walk};
use crate::config::BrokerConfig;

/// Whoever has topics open.
pub(crate) trait PolicyListener: Send + Sync {
    /// The policies under `key`, or any, have changed.
    fn announce_policy(&self, key: Option<&str>);
}

pub(crate) fn no_partition_policies(partition: &TopicName) -> BrokerError {
    BrokerError::Precondition(format!("a partition has no policies of its own; name the topic {}", partition.whole()))
}

pub(super) fn describe(change: PolicyChange) -> String {
    match change {
        PolicyChange::Set(policy) => format!("set the {}: {policy}", change.kind()),
        PolicyChange::Remove(kind) => format!("removed the {kind}"),
    }
}

pub(crate) struct PolicyEditor {
    config: Arc<BrokerConfig>,
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    signals: Arc<SchedulerSignals>,
    listener: Arc<dyn PolicyListener>,
}

impl PolicyEditor {
    pub(crate) fn new(
        config: Arc<BrokerConfig>,
        context: Arc<Context>,
        catalog: Arc<Catalog>,
        signals: Arc<SchedulerSignals>,
        listener: Arc<dyn PolicyListener>,
    ) -> Self {
        Self { config, context, catalog, signals, listener }
    }

    /// Stores the change that `choose` makes of the current rules. Topics that nobody has open hear of it too.
    pub(crate) async fn change<E: From<BrokerError>>(
        &self,
        subject: &Subject,
        actor: &Actor,
        choose: impl Fn(&Rules) -> Result<PolicyChange, E>,
    ) -> Result<(), E> {
        for _ in 0..ATTEMPTS_MAX {
            let rules = self.catalog.current_rules(subject).await?;
            // Afterwards, so that a rollback which is noticed in between makes the change fail.
            self.await_recall(subject).await?;
            let change = choose(&rules)?;
            match self.store_policy(subject, &rules, change, actor).await {
                Err(BrokerError::Metadata(Error::Conflict)) => {}
                outcome => return Ok(outcome?),
            }
        }
        Err(BrokerError::Contended.into())
    }

    /// The pause after a restore must not end before the legal holds are back.
    pub(crate) async fn await_recall(&self, subject: &Subject) -> Result<(), BrokerError> {
        if *subject == Subject::Cluster && self.catalog.fresh_rules(subject).await?.follows_restore() {
            recall(&self.catalog).await.map_err(|error| match error {
                // Another broker is doing it.
                BrokerError::Metadata(Error::Conflict) => {
                    BrokerError::NotReady("legal holds are being recalled".into())
                }
                error => error,
            })?;
        }
        Ok(())
    }

    /// Stores several changes at once, so that they need to be valid only together.
    pub(crate) async fn change_together(
        &self,
        subject: &Subject,
        changes: &[PolicyChange],
        actor: &Actor,
    ) -> Result<(), BrokerError> {
        let plan = || async {
            let txn = self.catalog.current_rules(subject).await?.change_by(
                self.author(actor).as_ref(),
                actor.rank(),
                changes,
            )?;
            let txn =
                self.schedule_topics(txn, subject, changes.iter().any(|change| change.kind().wakes_topics())).await?;
            let detail = Vec::from_iter(changes.iter().copied().map(describe)).join("; ");
            Ok::<_, BrokerError>((
                self.catalog.audited(txn, "policy_changed", subject.scope(), actor.role(), detail),
                (),
            ))
        };
        self.context.metadata().update(WriteMode::Commit, ATTEMPTS_MAX, plan).await?;
        self.spread_policy(subject).await
    }

    pub(crate) fn author(&self, actor: &Actor) -> Option<Author> {
        actor.role().map(|role| Author { role: role.into(), at: self.context.now() })
    }

    /// The transaction that makes a valid change.
    pub(crate) fn check_change(
        &self,
        subject: &Subject,
        rules: &Rules,
        change: PolicyChange,
        actor: &Actor,
    ) -> Result<Txn, BrokerError> {
        if let Subject::Topic(topic) = subject
            && topic.as_partition().is_some()
        {
            return Err(no_partition_policies(topic));
        }
        self.check_enforceable(change)?;
        Ok(rules.change_by(self.author(actor).as_ref(), actor.rank(), &[change])?)
    }

    /// Refuses what this broker's settings would keep from working.
    pub(crate) fn check_enforceable(&self, change: PolicyChange) -> Result<(), BrokerError> {
        let limit = self.config.message_bytes_max as u64;
        let require_format = |what| format::require(&self.catalog.rules(&Subject::Cluster)?, what);
        match change {
            PolicyChange::Set(Policy::MaxMessageSize(bytes)) if bytes > limit => {
                Err(BrokerError::Precondition(format!(
                    "the maximum message size {bytes} is above the broker's, {limit}; raise --max-message-size first"
                )))
            }
            PolicyChange::Set(Policy::OffloadThreshold(threshold)) if threshold != OffloadThreshold::default() => {
                self.catalog.check_offload_store()
            }
            PolicyChange::Set(Policy::UndoWindow(_)) => require_format("an undo window"),
            PolicyChange::Set(Policy::Importing(_)) => require_format("an import of messages"),
            PolicyChange::Set(Policy::ReplicatorDispatchRate(_)) => require_format("a rate for replication"),
            _ => Ok(()),
        }
    }

    async fn store_policy(
        &self,
        subject: &Subject,
        rules: &Rules,
        change: PolicyChange,
        actor: &Actor,
    ) -> Result<(), BrokerError> {
        let txn = self.check_change(subject, rules, change, actor)?;
        if rules.is_unchanged_by(actor.rank(), change) {
            return Ok(());
        }
        let txn = self.schedule_topics(txn, subject, change.kind().wakes_topics()).await?;
        let txn = self.catalog.audited(txn, "policy_changed", subject.scope(), actor.role(), describe(change));
        self.context.metadata().commit(txn).await?;
        tracing::info!(%subject, role = actor.role(), "{}", describe(change));
        self.spread_policy(subject).await
    }

    /// Adds to a change of policy what has the subject's topic opened, or with `walks` all its topics.
    pub(super) async fn schedule_topics(
        &self,
        mut txn: Txn,
        subject: &Subject,
        walks: bool,
    ) -> Result<Txn, BrokerError> {
        if let Subject::Topic(topic) = subject {
            txn = self.catalog.guard_topic(txn, topic).await?;
            match self.catalog.log_of(topic).await {
                Err(BrokerError::NoTopic(_)) => {}
                found => {
                    let (log, _) = found?;
                    return Ok(txn.put(due_key(0, log), &LogRef { log, topic: subject.to_string() }));
                }
            }
        }
        Ok(if walks { start_walk(txn, subject) } else { txn })
    }

    /// Has this broker act on a change that it has just stored.
    pub(crate) async fn spread_policy(&self, subject: &Subject) -> Result<(), BrokerError> {
        self.catalog.policies.catch_up(&subject.key()).await?;
        self.listener.announce_policy(Some(&subject.key()));
        self.signals.wake();
        Ok(())
    }
}
