//! Policies as Pulsar's API writes them: in minutes, seconds and MiB, with -1 for no limit.
//!
//! Finer values are shown rounded up, so that none looks like 0. One that comes back as it was shown stays as it is.

use std::time::Duration;

use geminga_ledger::policy::PolicyError;
use geminga_wire::policy::{
    AppliedPolicies, AutoTopicCreation, BacklogQuota, DECLARATIONS, DelayedDelivery, InactiveMode, InactiveTopics,
    Level, Persistence, Policies, Policy, PolicyChange, PolicyKind, QuotaAction, Retention, SchemaCompatibility, Unit,
};
use geminga_wire::units::{MIB, MINUTE, SECOND};
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::malformed;
use super::limit_bodies::{read_dispatch_rate, read_publish_rate, show_dispatch_rate, show_publish_rate};
use super::{ApiError, Outcome};
use crate::base::BrokerError;

pub(super) const QUOTA_TYPES: [(&str, PolicyKind); 2] =
    [("destination_storage", PolicyKind::SizeQuota), ("message_age", PolicyKind::AgeQuota)];
/// The schema compatibility of a namespace that sets none.
pub(super) const UNDEFINED: &str = "UNDEFINED";
/// The fields of a namespace's body that are maps from a cluster's name.
const CLUSTER_FIELDS: [(&str, PolicyKind); 4] = [
    ("publishMaxMessageRate", PolicyKind::PublishRate),
    ("topicDispatchRate", PolicyKind::DispatchRate),
    ("subscriptionDispatchRate", PolicyKind::SubscriptionDispatchRate),
    ("replicatorDispatchRate", PolicyKind::ReplicatorDispatchRate),
];

/// The fields of a namespace's body that hold one policy each.
fn namespace_fields() -> impl Iterator<Item = (&'static str, PolicyKind)> {
    DECLARATIONS.iter().filter_map(|declared| Some((declared.namespace_field?, declared.kind)))
}

pub(super) fn shown(value: Option<u64>, unit: u64) -> i64 {
    value.map_or(-1, |value| value.div_ceil(unit).min(i64::MAX as u64) as i64)
}

/// The inverse of [`shown`]. `current` is the value that the sender may have read.
pub(super) fn exact(given: i64, unit: u64, current: Option<u64>) -> Option<u64> {
    if given == shown(current, unit) {
        current
    } else {
        u64::try_from(given).ok().map(|given| given.saturating_mul(unit).min(i64::MAX as u64))
    }
}

pub(super) fn show(policy: Policy) -> Value {
    match policy {
        Policy::Retention(retention) => {
            json!({"retentionTimeInMinutes": shown(retention.time_ms, MINUTE), "retentionSizeInMB": shown(retention.size_bytes, MIB)})
        }
        Policy::SizeQuota(quota) | Policy::AgeQuota(quota) => {
            let size = shown(quota.size_bytes, 1);
            json!({"limitSize": size, "limit": size, "limitTime": shown(quota.age_ms, SECOND), "policy": quota.action})
        }
        Policy::Persistence(quorum) => json!({
            "bookkeeperEnsemble": quorum.ensemble,
            "bookkeeperWriteQuorum": quorum.write_quorum,
            "bookkeeperAckQuorum": quorum.ack_quorum,
            "managedLedgerMaxMarkDeleteRate": quorum.mark_delete_rate,
        }),
        Policy::InactiveTopics(rule) => json!({
            "inactiveTopicDeleteMode": rule.mode,
            "maxInactiveDurationSeconds": shown(Some(rule.idle_ms), SECOND),
            "deleteWhileInactive": rule.enabled,
        }),
        Policy::SchemaCompatibility(strategy) => json!(strategy),
        Policy::SchemaAutoUpdateStrategy(strategy) => json!(strategy.older_name()),
        Policy::AutoSubscriptionCreation(is_on) => json!({"allowAutoSubscriptionCreation": is_on}),
        Policy::DelayedDelivery(rule) => json!({
            "active": rule.enabled,
            "tickTime": shown(Some(rule.tick_ms), 1),
            "maxDeliveryDelayInMillis": shown(rule.max_delay_ms, 1).max(0),
        }),
        Policy::AutoTopicCreation(AutoTopicCreation { enabled, partitions: 0, .. }) => {
            json!({"allowAutoTopicCreation": enabled, "topicType": "non-partitioned"})
        }
        Policy::AutoTopicCreation(AutoTopicCreation { enabled, partitions, .. }) => {
            json!({"allowAutoTopicCreation": enabled, "topicType": "partitioned", "defaultNumPartitions": partitions})
        }
        Policy::PublishRate(rate) => show_publish_rate(rate),
        Policy::DispatchRate(rate) | Policy::SubscriptionDispatchRate(rate) | Policy::ReplicatorDispatchRate(rate) => {
            show_dispatch_rate(rate)
        }
        plain => show_plain(plain).unwrap_or_default(),
    }
}

fn show_plain(policy: Policy) -> Option<Value> {
    let number = policy.to_number()?;
    Some(match policy.kind().declaration().unit? {
        Unit::Switch => json!(number != 0),
        Unit::Count => json!(number.min(i32::MAX as u64)),
        Unit::Bytes => json!(shown(Some(number), 1)),
        Unit::Millis { pulsar_unit } => json!(shown(Some(number), pulsar_unit)),
    })
}

/// What is in force where no level sets it.
pub(super) fn unset(kind: PolicyKind) -> Option<Policy> {
    let no_quota = BacklogQuota { size_bytes: None, age_ms: None, action: QuotaAction::ProducerRequestHold };
    Some(match kind {
        PolicyKind::Retention => Policy::Retention(Retention::NONE),
        PolicyKind::SizeQuota => Policy::SizeQuota(no_quota),
        PolicyKind::AgeQuota => Policy::AgeQuota(no_quota),
        PolicyKind::InactiveTopics => Policy::InactiveTopics(InactiveTopics {
            enabled: false,
            mode: InactiveMode::DeleteWhenNoSubscriptions,
            idle_ms: MINUTE,
        }),
        // Pulsar shows none.
        PolicyKind::MaxMessageSize => return None,
        _ => return kind.declaration().unset,
    })
}

pub(super) fn show_quotas(quota_of: impl Fn(PolicyKind) -> Option<Policy>) -> Value {
    QUOTA_TYPES.into_iter().filter_map(|(name, kind)| Some((name, show(quota_of(kind)?)))).collect()
}

pub(super) fn show_namespace(own: &Policies, cluster: &str) -> Value {
    let fields = namespace_fields().filter_map(|(name, kind)| Some((name, show(own.get(kind)?))));
    let unset = [("schema_compatibility_strategy", json!(UNDEFINED)), ("schema_validation_enforced", json!(false))];
    let rates =
        CLUSTER_FIELDS.map(|(name, kind)| (name, own.get(kind).iter().map(|rate| (cluster, show(*rate))).collect()));
    unset
        .into_iter()
        .chain(fields)
        .chain(rates)
        .chain([("backlog_quota_map", show_quotas(|kind| own.get(kind)))])
        .collect()
}

pub(super) fn read_namespace(body: &Value, cluster: &str) -> Outcome<Vec<PolicyChange>> {
    let quotas = QUOTA_TYPES.map(|(name, kind)| (&body["backlog_quota_map"][name], kind));
    let given = namespace_fields().map(|(name, kind)| (&body[name], kind)).chain(quotas);
    let given = given.chain(CLUSTER_FIELDS.map(|(name, kind)| (&body[name][cluster], kind)));
    // Go's client sends the empty string for a strategy that it does not set.
    let given = given.filter(|(value, _)| !value.is_null() && **value != "");
    let changes = given.map(|(value, kind)| read_at(Level::Namespace, kind, value, &Policies::default()));
    changes.filter(|change| !matches!(change, Ok(PolicyChange::Remove(_)))).collect()
}

/// Pulsar also takes a number in quotes. A missing one is 0.
pub(super) fn number(value: &Value) -> Outcome<i64> {
    let number = if value.is_null() { Some(0) } else { value.as_i64().or_else(|| value.as_str()?.parse().ok()) };
    number.ok_or_else(|| ApiError::Malformed(format!("the body is invalid: {value} is not a whole number")))
}

/// Like [`number`].
pub(super) fn boolean(value: &Value) -> Outcome<bool> {
    let given = if value.is_null() { Some(false) } else { value.as_bool().or_else(|| value.as_str()?.parse().ok()) };
    given.ok_or_else(|| ApiError::Malformed(format!("the body is invalid: {value} is neither true nor false")))
}

/// `null` removes the policy. `current` are the policies in force.
pub(super) fn read_at(level: Level, kind: PolicyKind, body: &Value, current: &Policies) -> Outcome<PolicyChange> {
    Ok(match read(kind, body, current)? {
        // On a namespace, Pulsar cannot tell this from unset, and tools write it whatever they are told.
        PolicyChange::Set(Policy::SchemaValidationEnforced(false)) if level == Level::Namespace => {
            PolicyChange::Remove(kind)
        }
        change => change,
    })
}

fn read(kind: PolicyKind, body: &Value, current: &Policies) -> Outcome<PolicyChange> {
    if body.is_null() || (kind == PolicyKind::SchemaCompatibility && body == UNDEFINED) {
        return Ok(PolicyChange::Remove(kind));
    }
    let unit = kind.declaration().unit;
    let is_bare =
        unit.is_some() || matches!(kind, PolicyKind::SchemaCompatibility | PolicyKind::SchemaAutoUpdateStrategy);
    if !body.is_object() && !is_bare {
        return Err(ApiError::Malformed(format!("the body is invalid: {body} is not an object")));
    }
    let span = |value: &Value, unit, current| {
        let negative = || BrokerError::Precondition(format!("the {kind} {value} is invalid; it must be 0 or more"));
        Ok::<_, ApiError>(exact(number(value)?, unit, current).ok_or_else(negative)?)
    };
    let quota = |current: Option<BacklogQuota>| {
        let size = number(if body["limitSize"].is_null() { &body["limit"] } else { &body["limitSize"] })?;
        let age_ms = exact(number(&body["limitTime"])?, SECOND, current.and_then(|quota| quota.age_ms));
        Ok::<_, ApiError>(BacklogQuota {
            size_bytes: exact(size, 1, None),
            age_ms,
            action: QuotaAction::deserialize(&body["policy"]).map_err(malformed)?,
        })
    };
    Ok(PolicyChange::Set(match kind {
        PolicyKind::Retention => {
            Policy::Retention(read_retention(body, current.retention.unwrap_or(Retention::UNLIMITED))?)
        }
        PolicyKind::SizeQuota => Policy::SizeQuota(quota(current.size_quota)?),
        PolicyKind::AgeQuota => Policy::AgeQuota(quota(current.age_quota)?),
        PolicyKind::Persistence => {
            let count = |name| number(&body[name]).map(|count| count.clamp(0, u32::MAX.into()) as u32);
            let mut quorum = Persistence::new(
                count("bookkeeperEnsemble")?,
                count("bookkeeperWriteQuorum")?,
                count("bookkeeperAckQuorum")?,
            );
            quorum.mark_delete_rate = body["managedLedgerMaxMarkDeleteRate"].as_f64().unwrap_or(-1.0);
            Policy::Persistence(quorum)
        }
        PolicyKind::InactiveTopics => Policy::InactiveTopics(InactiveTopics {
            enabled: body["deleteWhileInactive"] == true,
            mode: Option::deserialize(&body["inactiveTopicDeleteMode"])
                .map_err(malformed)?
                .unwrap_or(InactiveMode::DeleteWhenNoSubscriptions),
            idle_ms: span(
                &body["maxInactiveDurationSeconds"],
                SECOND,
                current.inactive_topics.map(|rule| rule.idle_ms),
            )?,
        }),
        PolicyKind::SchemaCompatibility => {
            Policy::SchemaCompatibility(Deserialize::deserialize(body).map_err(malformed)?)
        }
        PolicyKind::AutoTopicCreation => Policy::AutoTopicCreation(read_creation(body)?),
        PolicyKind::AutoSubscriptionCreation => {
            Policy::AutoSubscriptionCreation(boolean(&body["allowAutoSubscriptionCreation"])?)
        }
        PolicyKind::DelayedDelivery => Policy::DelayedDelivery(read_delays(body)?),
        PolicyKind::SchemaAutoUpdateStrategy => {
            let unknown = || ApiError::Malformed(format!("the body is invalid: {body} is not a strategy"));
            let strategy = body.as_str().and_then(SchemaCompatibility::from_older_name);
            Policy::SchemaAutoUpdateStrategy(strategy.ok_or_else(unknown)?)
        }
        PolicyKind::PublishRate => Policy::PublishRate(read_publish_rate(body)?),
        PolicyKind::DispatchRate => Policy::DispatchRate(read_dispatch_rate(body)?),
        PolicyKind::SubscriptionDispatchRate => Policy::SubscriptionDispatchRate(read_dispatch_rate(body)?),
        PolicyKind::ReplicatorDispatchRate => Policy::ReplicatorDispatchRate(read_dispatch_rate(body)?),
        _ => {
            let not_here = || ApiError::Malformed(format!("this route does not set the {kind}"));
            let number = match unit.ok_or_else(not_here)? {
                Unit::Switch => boolean(body)?.into(),
                Unit::Count => span(body, 1, Some(0))?.min(i32::MAX as u64),
                Unit::Bytes => span(body, 1, Some(0))?,
                Unit::Millis { pulsar_unit } => span(body, pulsar_unit, current.get(kind).and_then(Policy::to_number))?,
            };
            Policy::from_number(kind, number).ok_or_else(not_here)?
        }
    }))
}

fn read_retention(body: &Value, current: Retention) -> Outcome<Retention> {
    let (minutes, mebibytes) = (number(&body["retentionTimeInMinutes"])?, number(&body["retentionSizeInMB"])?);
    if minutes < -1 || mebibytes < -1 {
        return Err(PolicyError::Invalid(format!(
            "the retention {minutes}/{mebibytes} is invalid; each limit must be -1 or more"
        ))
        .into());
    }
    let given = Retention::new(
        exact(minutes, MINUTE, current.time_ms).map(Duration::from_millis),
        exact(mebibytes, MIB, current.size_bytes),
    );
    Ok(if given == current.with_hard(false) { current } else { given })
}

/// A stock tool cannot say whether its limits are hard, so they are if those that they replace were.
pub(super) fn keeping_hardness(change: PolicyChange, applied: &AppliedPolicies, level: Level) -> Outcome<PolicyChange> {
    match (change, applied.hard_retention_replaced_at(level)) {
        (PolicyChange::Set(Policy::Retention(Retention::NONE)), Some(_)) => Err(PolicyError::Invalid(
            "the retention in force is hard, and hard retention of 0/0 would delete every message before it is read; \
             to end it, use the command `set-retention` with --time 0 --size 0 --soft"
                .into(),
        )
        .into()),
        (PolicyChange::Set(Policy::Retention(given)), Some(_)) => {
            Ok(PolicyChange::Set(Policy::Retention(given.with_hard(true))))
        }
        _ => Ok(change),
    }
}

fn read_creation(body: &Value) -> Outcome<AutoTopicCreation> {
    if !boolean(&body["allowAutoTopicCreation"])? {
        // Tools take any field that they do not read back for a drift.
        let mut rule = AutoTopicCreation::OFF;
        rule.partitions = number(&body["defaultNumPartitions"])?.try_into().unwrap_or(0);
        return Ok(rule);
    }
    let partitions = &body["defaultNumPartitions"];
    match (body["topicType"].as_str().map(str::to_ascii_lowercase).as_deref(), u32::try_from(number(partitions)?)) {
        (Some("non-partitioned"), _) if partitions.is_null() => Ok(AutoTopicCreation::PLAIN),
        (Some("partitioned"), Ok(count @ 1..)) => Ok(AutoTopicCreation::partitioned(count)),
        _ => Err(BrokerError::Precondition(
            "give the topicType non-partitioned alone, or partitioned with a defaultNumPartitions from 1".into(),
        )
        .into()),
    }
}

fn read_delays(body: &Value) -> Outcome<DelayedDelivery> {
    // Go's client has the tick as a float, and Pulsar cuts its fraction off.
    let tick = &body["tickTime"];
    let tick_ms = tick.as_f64().filter(|_| tick.is_f64()).map_or_else(|| number(tick), |tick| Ok(tick as i64))?;
    Ok(DelayedDelivery {
        enabled: boolean(&body["active"])?,
        max_delay_ms: u64::try_from(number(&body["maxDeliveryDelayInMillis"])?).ok().filter(|delay| *delay > 0),
        tick_ms: tick_ms.max(0) as u64,
    })
}
