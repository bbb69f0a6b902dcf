//! What can be asked of a topic's owner, and how the owner does it. Fields' names cross between brokers as JSON.

use std::collections::BTreeSet;

use geminga_ledger::policy::{Rules, Subject, TenantLimitsRecord};
use geminga_ledger::{OffloadOrder, keys};
use geminga_wire::admin::console::Layout;
use geminga_wire::admin::{
    AuditFilter, AuditPage, AuditRecord, AuditVerdict, Compaction, Explanation, Level, Loss, PolicyChange, Target,
    TenantLimit, TopicAction, TopicPreview, TopicStats,
};
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::{Position, TopicName};
use serde::{Deserialize, Serialize};

pub(crate) use super::erasure::{ErasureBounds, FollowErasures};
pub(crate) use super::positions::{ReplicatedStatus, TranslateId};
pub(crate) use super::search::{Consume, Find};
pub(crate) use super::transactions::{PrepareTransaction, SettleTransactions};
use super::{TopicRequest, TopicRouter};
use crate::base::BrokerError;
use crate::base::annotations::Properties;
use crate::topic::{Access, BacklogAnalysis, InternalStats, Topic};

/// A message's id, as Pulsar's admin API writes it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ShownId {
    batch_index: i32,
    batch_size: i32,
    entry_id: i64,
    ledger_id: i64,
    partition_index: i32,
}

impl ShownId {
    pub(crate) fn new(topic: &TopicName, id: &MessageIdData) -> Self {
        Self {
            batch_index: id.batch_index.unwrap_or(-1),
            batch_size: 0,
            entry_id: id.entry_id as i64,
            ledger_id: id.ledger_id as i64,
            partition_index: topic.as_partition().map_or(-1, |(_, index)| index as i32),
        }
    }
}

/// Answered by the explanation and the bytes published a second.
#[derive(Clone)]
pub(crate) struct Explain;

impl TopicRequest for Explain {
    type Response = (Explanation, u64);

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let explain = |topic: &mut Topic| {
            let mut inspector = topic.inspector();
            Ok((inspector.explain()?, inspector.stats()?.msg_throughput_in as u64))
        };
        Ok(owner.topics.with_topic(name, Access::Look, explain).await?.0)
    }
}

/// What replicating to only these clusters would do.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PreviewRemotes(pub(crate) BTreeSet<String>);

impl TopicRequest for PreviewRemotes {
    type Response = TopicPreview;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        Ok(owner.topics.with_topic(name, Access::Look, move |topic| topic.preview_remotes(self.0.clone())).await?.0)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PreviewPolicy {
    pub(crate) level: Level,
    pub(crate) change: PolicyChange,
}

impl TopicRequest for PreviewPolicy {
    type Response = TopicPreview;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let Self { level, change } = self;
        Ok(owner.topics.with_topic(name, Access::Look, move |topic| topic.preview_policy(level, change)).await?.0)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Act {
    action: TopicAction,
    is_dry_run: bool,
    /// Who asked, for the record.
    role: Option<String>,
    /// A trim takes the compacted view too. As a field, it lets an owner of an earlier release trim its log.
    #[serde(default)]
    takes_view: bool,
}

impl Act {
    pub(crate) fn new(action: TopicAction, is_dry_run: bool, role: Option<&str>) -> Self {
        let (action, takes_view) = match action {
            TopicAction::TrimCompacted { before } => (TopicAction::Trim { before }, true),
            action => (action, false),
        };
        Self { action, is_dry_run, role: role.map(String::from), takes_view }
    }

    /// For an action on subscriptions. What hides messages is recorded with the fence.
    fn record_of(action: &TopicAction, role: &Option<String>) -> Option<AuditRecord> {
        let message =
            if let TopicAction::Acknowledge { id, .. } = action { format!(", message {id}") } else { String::new() };
        let (action, subscription) = match action {
            TopicAction::Trim { .. } | TopicAction::TrimCompacted { .. } | TopicAction::Delete { .. } => return None,
            TopicAction::Unsubscribe { subscription, .. } => ("subscription_deleted", Some(subscription)),
            TopicAction::Skip { subscription, .. }
            | TopicAction::Acknowledge { subscription, .. }
            | TopicAction::ResetCursor { subscription, .. } => ("backlog_skipped", Some(subscription)),
            TopicAction::Expire { subscription, .. } | TopicAction::ClearBacklog { subscription } => {
                ("backlog_skipped", subscription.as_ref())
            }
        };
        let detail = subscription.map_or("every subscription".into(), |name| format!("subscription {name:?}{message}"));
        Some(AuditRecord { action: action.into(), role: role.clone(), detail, ..AuditRecord::default() })
    }
}

impl TopicRequest for Act {
    type Response = TopicPreview;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let Self { action, is_dry_run, role, takes_view } = self;
        let action = match action {
            TopicAction::Trim { before } if takes_view => TopicAction::TrimCompacted { before },
            action => action,
        };
        let ends_topic = matches!(action, TopicAction::Delete { .. }) && !is_dry_run;
        let destroys = match &action {
            TopicAction::Unsubscribe { subscription, .. } => subscription == geminga_ledger::COMPACTION,
            TopicAction::Trim { .. } | TopicAction::TrimCompacted { .. } | TopicAction::Delete { .. } => true,
            TopicAction::Skip { .. }
            | TopicAction::Acknowledge { .. }
            | TopicAction::Expire { .. }
            | TopicAction::ClearBacklog { .. }
            | TopicAction::ResetCursor { .. } => false,
        };
        let subject = Subject::Topic(name.clone());
        let permit = match destroys && name.is_persistent() {
            true if is_dry_run => owner.catalog.check_unheld(&subject).await.map(|_| None)?,
            true => Some(owner.catalog.check_may_delete(&subject).await?.0),
            false => None,
        };
        let record = Self::record_of(&action, &role).filter(|_| !is_dry_run && name.is_persistent());
        let log = if permit.is_some() { Some(owner.catalog.log_of(name).await?.0) } else { None };
        let act = move |topic: &mut Topic| {
            let (preview, tickets) = topic.act(&action, is_dry_run, &role, permit)?;
            Ok((preview, if destroys { topic.when_durable_unless_held(tickets) } else { topic.when_durable(tickets) }))
        };
        let ((preview, durable), handle) = owner.topics.with_topic(name, Access::Change, act).await?;
        if ends_topic {
            handle.ended().await?;
        } else {
            durable.await?;
        }
        if let Some(log) = log {
            let (hidden, pending) = (keys::hidden_key(log), keys::pending_deletion_key(log));
            owner
                .context
                .tell_bookies(vec![hidden, pending, keys::tombstone_key(name.namespace(), log), keys::topic_key(name)])
                .await;
        }
        let lost = |part: fn(&Loss) -> u64| preview.subscriptions.iter().map(part).sum();
        let (time, messages, bytes) = (owner.context.now(), lost(|loss| loss.messages), lost(|loss| loss.bytes));
        if let Some(record) = record.filter(|record| messages > 0 || record.action == "subscription_deleted") {
            let record = AuditRecord { time, scope: name.path().into(), messages, bytes, ..record };
            owner.catalog.store_record(&record).await?;
        }
        Ok(preview)
    }
}

/// With what a change at a level would do.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GetLayout(pub(crate) Option<(Level, PolicyChange)>);

impl TopicRequest for GetLayout {
    type Response = Layout;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.topics.inspect(name, move |topic| topic.layout(self.0)).await
    }
}

#[derive(Clone)]
pub(crate) struct Unload;

impl TopicRequest for Unload {
    type Response = ();

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        if !owner.catalog.has_topic(name).await? {
            return Err(BrokerError::NoTopic(name.clone()));
        }
        if let Some(handle) = owner.topics.handle_of(name) {
            handle.unload().await?;
        }
        Ok(())
    }
}

/// Applies the policies now.
#[derive(Clone)]
pub(crate) struct RunPolicies;

impl TopicRequest for RunPolicies {
    type Response = ();

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let run = |topic: &mut Topic| {
            topic.run_policies_now();
            Ok(())
        };
        owner.topics.inspect(name, run).await
    }
}

#[derive(Clone)]
pub(crate) struct Compact;

impl TopicRequest for Compact {
    type Response = ();

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.topics.inspect(name, Topic::compact).await
    }
}

#[derive(Clone)]
pub(crate) struct CompactionStatus;

impl TopicRequest for CompactionStatus {
    type Response = Compaction;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.topics.inspect(name, |topic| Ok(topic.inspector().compaction_status())).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Offload(pub(crate) OffloadOrder);

impl TopicRequest for Offload {
    type Response = ();

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.catalog.check_offload_store()?;
        owner.topics.change_durably(name, Access::Change, move |topic| topic.offload(self.0)).await
    }
}

/// Answered by the last message's id.
#[derive(Clone)]
pub(crate) struct Terminate;

impl TopicRequest for Terminate {
    type Response = ShownId;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        // Pulsar gives no partition index here.
        Ok(ShownId::new(&name.whole(), &owner.topics.inspect(name, Topic::terminate).await?))
    }
}

#[derive(Clone)]
pub(crate) struct Stats;

impl TopicRequest for Stats {
    type Response = TopicStats;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.topics.inspect(name, |topic| topic.inspector().stats()).await
    }
}

#[derive(Clone)]
pub(crate) struct GetInternalStats;

impl TopicRequest for GetInternalStats {
    type Response = InternalStats;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.topics.inspect(name, |topic| topic.inspector().internal_stats()).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Subscriptions {
    pub(crate) durable_only: bool,
}

impl TopicRequest for Subscriptions {
    type Response = Vec<String>;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.topics.inspect(name, move |topic| Ok(topic.inspector().subscription_names(self.durable_only))).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Subscribe {
    pub(crate) name: String,
    pub(crate) start: Target,
    #[serde(default)]
    pub(crate) properties: Properties,
}

impl TopicRequest for Subscribe {
    type Response = ();

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let create = move |topic: &mut Topic| topic.create_subscription(&self.name, self.start, &self.properties);
        owner.topics.change_durably(name, Access::Create, create).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SubscriptionProperties(pub(crate) String);

impl TopicRequest for SubscriptionProperties {
    type Response = Properties;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.topics.inspect(name, move |topic| topic.inspector().subscription_properties(&self.0)).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SetSubscriptionProperties(pub(crate) String, pub(crate) Properties);

impl TopicRequest for SetSubscriptionProperties {
    type Response = ();

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let Self(subscription, properties) = self;
        let set = move |topic: &mut Topic| topic.set_subscription_properties(&subscription, &properties);
        owner.topics.change_durably(name, Access::Change, set).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AnalyzeBacklog(pub(crate) String, pub(crate) Target);

impl TopicRequest for AnalyzeBacklog {
    type Response = BacklogAnalysis;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let Self(subscription, start) = self;
        owner.topics.inspect(name, move |topic| topic.inspector().analyze_backlog(&subscription, start)).await
    }
}

/// Moves a subscription to the message at `index` of the batch at `position`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ResetIntoBatch {
    pub(crate) subscription: String,
    pub(crate) position: Position,
    pub(crate) index: u32,
    pub(crate) role: Option<String>,
}

impl TopicRequest for ResetIntoBatch {
    type Response = ();

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let Self { subscription, position, index, role } = self;
        let reset = move |topic: &mut Topic| topic.reset_into_batch(&subscription, position, index, &role);
        owner.topics.change_durably(name, Access::Change, reset).await
    }
}

/// What several changes of its rules would do together.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PreviewRules {
    pub(crate) policies: Vec<(Level, PolicyChange)>,
    pub(crate) remotes: Option<BTreeSet<String>>,
    pub(crate) own_clusters: Option<BTreeSet<String>>,
    pub(crate) max_retention: Option<TenantLimit>,
    pub(crate) released_hold: Option<String>,
}

impl PreviewRules {
    pub(crate) fn apply(&self, rules: &Rules, now: u64) -> Result<Rules, BrokerError> {
        let mut rules =
            self.policies.iter().fold(rules.clone(), |rules, (level, change)| rules.with_change(*level, *change));
        if let Some(remotes) = &self.remotes {
            rules = rules.with_remotes(remotes.clone(), now);
        }
        if let Some(names) = &self.own_clusters {
            rules = rules.with_own_clusters(names, "", now);
        }
        if let Some(cap) = self.max_retention {
            rules = rules.with_tenant_limits(TenantLimitsRecord::default().with(cap, None)?);
        }
        Ok(rules.without_holds(|name, _| self.released_hold.as_deref() == Some(name)))
    }
}

impl TopicRequest for PreviewRules {
    type Response = TopicPreview;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.catalog.fresh_rules(&Subject::Topic(name.clone())).await?;
        let now = owner.context.now();
        Ok(owner
            .topics
            .with_topic(name, Access::Look, move |topic| topic.preview_rules(|rules| self.apply(rules, now)))
            .await?
            .0)
    }
}

/// Answered by the bytes that count against a budget, and the part of them that is hidden.
#[derive(Clone)]
pub(crate) struct StoredBytes;

impl TopicRequest for StoredBytes {
    type Response = (u64, u64);

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        Ok(owner.topics.with_topic(name, Access::Look, Topic::stored_bytes).await?.0)
    }
}

/// For the audit log's topic: the page after an entry.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReadAudit(pub(crate) AuditFilter, pub(crate) u64);

impl TopicRequest for ReadAudit {
    type Response = AuditPage;

    async fn run(self, owner: &TopicRouter, _: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.audit.list(&self.0, self.1).await
    }
}

#[derive(Clone)]
pub(crate) struct VerifyAudit;

impl TopicRequest for VerifyAudit {
    type Response = AuditVerdict;

    async fn run(self, owner: &TopicRouter, _: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.audit.verify().await
    }
}
