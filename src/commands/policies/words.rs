//! The policies in force, for people.

use anyhow::Result;
use geminga_wire::admin::{AppliedPolicies, PolicyKind};

use crate::commands::output::say;

const KINDS: [PolicyKind; 9] = [
    PolicyKind::Retention,
    PolicyKind::MessageTtl,
    PolicyKind::SizeQuota,
    PolicyKind::AgeQuota,
    PolicyKind::Persistence,
    PolicyKind::Rollover,
    PolicyKind::SubscriptionExpiry,
    PolicyKind::InactiveTopics,
    PolicyKind::DeletionPaused,
];

pub fn print_all(policies: &AppliedPolicies) -> Result<()> {
    say!("Policies in force, version {}:", policies.version)?;
    KINDS.into_iter().try_for_each(|kind| print_one("  ", policies, kind))
}

pub fn print_one(indent: &str, policies: &AppliedPolicies, kind: PolicyKind) -> Result<()> {
    say!("{indent}{kind}: {}", in_force(policies, kind))
}

/// What one policy does, and which level sets it.
pub fn in_force(policies: &AppliedPolicies, kind: PolicyKind) -> String {
    let words = match policies.values.get(kind).zip(policies.sources.get(&kind)) {
        Some((policy, level)) => format!("{policy} (set on the {level})"),
        None => format!("{} (not set)", when_unset(kind)),
    };
    match policies.retention_cap {
        Some(cap) if kind == PolicyKind::Retention => format!("{words}, capped by the namespace: {cap}"),
        _ => words,
    }
}

fn when_unset(kind: PolicyKind) -> &'static str {
    match kind {
        PolicyKind::Retention => "acknowledged messages are kept only for the broker's grace period",
        PolicyKind::MessageTtl => "messages do not expire",
        PolicyKind::SizeQuota | PolicyKind::AgeQuota => "there is no limit",
        PolicyKind::Persistence => "the cluster's default number of copies applies",
        PolicyKind::Rollover => "the broker's settings apply",
        PolicyKind::SubscriptionExpiry => "subscriptions do not expire",
        PolicyKind::InactiveTopics => "inactive topics stay",
        PolicyKind::DeletionPaused => "policies are enforced",
    }
}
