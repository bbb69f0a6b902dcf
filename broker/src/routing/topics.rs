//! Operators' questions and orders for a topic that may be partitioned.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use geminga_ledger::Context;
use geminga_ledger::policy::Subject;
use geminga_wire::TopicName;
use geminga_wire::admin::{Explanation, Marks, Preview, Target, TopicAction};

use super::search::has_subscription;
use super::sums::sum_holds;
use super::{CallError, TOPICS_AT_ONCE, TopicRouter, requests};
use crate::base::BrokerError;
use crate::catalog::{Catalog, name_a_partition, not_partitioned};

pub(crate) struct TopicAdmin {
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    router: Arc<TopicRouter>,
}

impl TopicAdmin {
    pub(crate) fn new(context: Arc<Context>, catalog: Arc<Catalog>, router: Arc<TopicRouter>) -> Self {
        Self { context, catalog, router }
    }

    pub(crate) async fn subscriptions_of(
        &self,
        topic: &TopicName,
        count: u32,
        durable_only: bool,
    ) -> Result<BTreeSet<String>, BrokerError> {
        let names = self.router.ask_partitions(topic, count, requests::Subscriptions { durable_only }).await?;
        Ok(names.into_values().flatten().collect())
    }

    /// It is refused as existing only if every partition has it.
    pub(crate) async fn subscribe_partitions(
        &self,
        topic: &TopicName,
        count: u32,
        request: requests::Subscribe,
    ) -> Result<(), BrokerError> {
        let outcomes = self.router.try_partitions(topic, count, request).await.into_values();
        let (mut existing, others): (Vec<_>, Vec<_>) =
            outcomes.partition(|outcome| matches!(outcome, Err(CallError::Conflict(_))));
        let outcomes = existing.pop().filter(|_| others.is_empty()).into_iter().chain(others);
        Ok(outcomes.collect::<Result<(), CallError>>()?)
    }

    /// Makes a subscription wherever a topic that exists lacks it.
    pub(crate) async fn ensure_subscription(&self, topic: &TopicName, name: &str) -> Result<(), BrokerError> {
        let request =
            requests::Subscribe { name: name.into(), start: Target::Earliest, properties: Default::default() };
        let outcomes = match self.catalog.partition_count(topic).await? {
            0 => vec![self.catalog.log_of(topic).await.map(|_| self.router.ask(topic, request))?.await],
            count => self.router.try_partitions(topic, count, request).await.into_values().collect(),
        };
        let mut failures = outcomes.into_iter().filter(|outcome| !matches!(outcome, Err(CallError::Conflict(_))));
        Ok(failures.try_for_each(|outcome| outcome)?)
    }

    pub(crate) async fn act(
        &self,
        topic: &TopicName,
        action: TopicAction,
        is_dry_run: bool,
        role: Option<&str>,
    ) -> Result<Preview, BrokerError> {
        let (count, request) = (self.catalog.partition_count(topic).await?, |is_dry_run| {
            requests::Act::new(action.clone(), is_dry_run, role)
        });
        if count == 0 {
            return Ok([self.router.ask(topic, request(is_dry_run)).await?].into_iter().collect());
        }
        let subscription = match &action {
            TopicAction::Delete { force } => return self.delete_partitioned(topic, *force, is_dry_run, role).await,
            TopicAction::Skip { .. }
            | TopicAction::Trim { before: Target::At(_) }
            | TopicAction::TrimCompacted { before: Target::At(_) }
            | TopicAction::Expire { before: Target::At(_), .. }
            | TopicAction::ResetCursor { to: Target::At(_), .. } => return Err(name_a_partition(topic, 405)),
            TopicAction::Acknowledge { subscription, id, .. } => {
                let previews = self.router.ask_partitions(topic, count, request(is_dry_run)).await?;
                return match previews.is_empty() {
                    false => Ok(previews.into_values().collect()),
                    true if has_subscription(&self.router, topic, subscription, false).await? => {
                        Err(BrokerError::not_found(format!(
                            "no partition that has the subscription {subscription:?} has the message {id}"
                        )))
                    }
                    true => Err(BrokerError::NoSubscription(subscription.clone())),
                };
            }
            TopicAction::Trim { .. } | TopicAction::TrimCompacted { .. } => None,
            TopicAction::Expire { subscription, .. } | TopicAction::ClearBacklog { subscription } => {
                subscription.as_ref()
            }
            TopicAction::ResetCursor { subscription, .. } | TopicAction::Unsubscribe { subscription, .. } => {
                Some(subscription)
            }
        };
        // A consumer on one partition keeps the subscription on all.
        if matches!(action, TopicAction::Unsubscribe { force: false, .. }) && !is_dry_run {
            self.router.ask_partitions(topic, count, request(true)).await?;
        }
        let previews = self.router.ask_partitions(topic, count, request(is_dry_run)).await?;
        match subscription {
            Some(name) if previews.is_empty() => Err(BrokerError::NoSubscription(name.clone())),
            _ => Ok(previews.into_values().collect()),
        }
    }

    pub(crate) async fn explain(&self, topic: &TopicName) -> Result<Explanation, BrokerError> {
        let count = self.catalog.partition_count(topic).await?;
        if count == 0 {
            return Ok(self.router.ask(topic, requests::Explain).await?.0);
        }
        let explained = self.router.ask_partitions(topic, count, requests::Explain).await?;
        let partitions: Vec<_> = explained.into_values().map(|(partition, _)| partition).collect();
        Ok(Explanation {
            topic: topic.to_string(),
            now: self.context.now(),
            messages: partitions.iter().map(|partition| partition.messages).sum(),
            bytes: partitions.iter().map(|partition| partition.bytes).sum(),
            policies: self.catalog.current_rules(&Subject::Topic(topic.clone())).await?.applied().clone(),
            marks: Marks { end: None, fence: None, holders: Vec::new() },
            held_by: sum_holds(topic, &partitions),
            partitions,
        })
    }

    /// The new partitions get the topic's subscriptions before any producer learns of them.
    pub(crate) async fn grow(&self, topic: &TopicName, count: i64) -> Result<(), BrokerError> {
        let growth = self.catalog.plan_growth(topic, count).await?;
        if topic.is_persistent() {
            let old_count = growth.new_partitions().start;
            let mut subscriptions = Vec::new();
            for name in self.subscriptions_of(topic, old_count, true).await? {
                let asked =
                    self.router.ask_partitions(topic, old_count, requests::SubscriptionProperties(name.clone()));
                let properties = asked.await?.into_values().next().unwrap_or_default();
                subscriptions.push(requests::Subscribe { name, start: Target::Earliest, properties });
            }
            let (growth, subscriptions) = (&growth, &subscriptions);
            let made = stream::iter(growth.new_partitions()).map(|index| async move {
                let partition = topic.partition(index);
                self.catalog.add_partition(growth, &partition).await?;
                for subscribe in subscriptions {
                    match self.router.ask(&partition, subscribe.clone()).await {
                        Err(CallError::Conflict(_)) => {}
                        outcome => outcome?,
                    }
                }
                Ok::<_, BrokerError>(())
            });
            made.buffer_unordered(TOPICS_AT_ONCE).try_collect::<()>().await?;
        }
        self.catalog.finish_growth(growth).await
    }

    /// If it is cut short, the topic stays marked and makes no partitions. Deleting it again finishes the work.
    pub(crate) async fn delete_partitioned(
        &self,
        topic: &TopicName,
        force: bool,
        is_dry_run: bool,
        role: Option<&str>,
    ) -> Result<Preview, BrokerError> {
        let (record, revision) = self.catalog.partitioning(topic).await?.ok_or_else(|| not_partitioned(topic, 404))?;
        let delete = |force, is_dry_run| requests::Act::new(TopicAction::Delete { force }, is_dry_run, role);
        if is_dry_run || !force {
            let preview = self.router.ask_partitions(topic, record.count, delete(force, true)).await?;
            if is_dry_run {
                return Ok(preview.into_values().collect());
            }
        }
        let count = self.catalog.mark_partitioned_deleting(topic, record, revision).await?;
        let dropped = self.router.ask_partitions(topic, count, delete(true, false)).await?;
        self.catalog.remove_partitioned(topic, role).await?;
        tracing::info!(%topic, role, "deleted the partitioned topic");
        Ok(dropped.into_values().collect())
    }
}
