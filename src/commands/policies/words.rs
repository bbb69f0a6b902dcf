//! The policies in force, for people.

use anyhow::Result;
use geminga_wire::policy::{AppliedPolicies, DECLARATIONS, PolicyKind};

use crate::cli::output::{say, time};

/// Related policies are printed together. Any that is not named here comes after these.
const ORDER: [PolicyKind; 32] = [
    PolicyKind::Retention,
    PolicyKind::MessageTtl,
    PolicyKind::SizeQuota,
    PolicyKind::AgeQuota,
    PolicyKind::Persistence,
    PolicyKind::Rollover,
    PolicyKind::SubscriptionExpiry,
    PolicyKind::InactiveTopics,
    PolicyKind::DeletionPaused,
    PolicyKind::Deduplication,
    PolicyKind::CompactionThreshold,
    PolicyKind::SchemaCompatibility,
    PolicyKind::SchemaAutoUpdateStrategy,
    PolicyKind::SchemaAutoUpdate,
    PolicyKind::SchemaValidationEnforced,
    PolicyKind::MaxMessageSize,
    PolicyKind::DelayedDelivery,
    PolicyKind::AutoTopicCreation,
    PolicyKind::AutoSubscriptionCreation,
    PolicyKind::OffloadThreshold,
    PolicyKind::OffloadDeletionLag,
    PolicyKind::PublishRate,
    PolicyKind::DispatchRate,
    PolicyKind::SubscriptionDispatchRate,
    PolicyKind::ReplicatorDispatchRate,
    PolicyKind::MaxTopics,
    PolicyKind::MaxProducers,
    PolicyKind::MaxConsumers,
    PolicyKind::MaxConsumersPerSubscription,
    PolicyKind::MaxSubscriptions,
    PolicyKind::MaxUnackedPerConsumer,
    PolicyKind::MaxUnackedPerSubscription,
];

pub fn print_all(policies: &AppliedPolicies) -> Result<()> {
    say!("Policies in force, version {}:", policies.version)?;
    policies.legal_holds.iter().try_for_each(|name| say!("  legal hold: {name}"))?;
    let budget = policies.storage_budget_bytes.map(geminga_wire::units::format_size);
    budget.iter().try_for_each(|budget| say!("  storage budget: {budget} (set on the tenant)"))?;
    let others = DECLARATIONS.iter().map(|declared| declared.kind).filter(|kind| !ORDER.contains(kind));
    ORDER.into_iter().chain(others).try_for_each(|kind| print_one("  ", policies, kind))
}

pub fn print_one(indent: &str, policies: &AppliedPolicies, kind: PolicyKind) -> Result<()> {
    let author = policies.authors.get(&kind).map(|by| format!(", last changed by role {} at {}", by.role, time(by.at)));
    say!("{indent}{kind}: {}{}", in_force(policies, kind), author.unwrap_or_default())
}

/// What one policy does, and which level sets it.
pub fn in_force(policies: &AppliedPolicies, kind: PolicyKind) -> String {
    let words = match policies.values.get(kind).zip(policies.sources.get(&kind)) {
        Some((policy, level)) => format!("{policy} (set on the {level})"),
        None => format!("{} (not set)", when_unset(policies, kind)),
    };
    let words = match policies.tenant_cap.filter(|_| kind == PolicyKind::Retention) {
        Some(cap) => format!("{words}, capped by the tenant: {cap}"),
        None => words,
    };
    match (kind, policies.retention_cap, policies.cap_despite_pause) {
        (PolicyKind::Retention, Some(cap), _) => format!("{words}, capped by the namespace: {cap}"),
        (PolicyKind::DeletionPaused, _, Some(cap)) => format!("{words}, except by the namespace's cap: {cap}"),
        _ => words,
    }
}

fn when_unset(policies: &AppliedPolicies, kind: PolicyKind) -> String {
    let like = match kind {
        PolicyKind::Retention => return "acknowledged messages are kept only for the broker's grace period".into(),
        PolicyKind::SizeQuota | PolicyKind::AgeQuota => return "there is no limit".into(),
        PolicyKind::Rollover => return "the broker's settings apply".into(),
        PolicyKind::InactiveTopics => return "inactive topics stay".into(),
        PolicyKind::SchemaAutoUpdateStrategy => return "only the schema compatibility counts".into(),
        PolicyKind::Persistence => policies.values.get(kind),
        _ => kind.declaration().unset,
    };
    like.map(|policy| policy.to_string()).unwrap_or_default()
}
