//! Policies as `pulsar-admin` prints them. Its coarse units are rounded up, and the exact values stand beside them.

use geminga_wire::policy::{BacklogQuota, Policy, Unit};
use geminga_wire::units::{MIB, MINUTE, SECOND};
use serde_json::{Value, json};

/// One policy, or both quotas in one map; null for none.
pub fn merged(policies: impl IntoIterator<Item = Policy>) -> Value {
    policies.into_iter().map(shape).fold(Value::Null, |all, next| match (all, next) {
        (Value::Object(mut all), Value::Object(next)) => {
            all.extend(next);
            all.into()
        }
        (_, next) => next,
    })
}

fn in_units(limit: Option<u64>, unit: u64) -> Value {
    limit.map_or(json!(-1), |limit| json!(limit.div_ceil(unit)))
}

fn quota(quota: BacklogQuota) -> Value {
    json!({
        "limit": in_units(quota.size_bytes, 1),
        "limitSize": in_units(quota.size_bytes, 1),
        "limitTime": in_units(quota.age_ms, SECOND),
        "policy": quota.action,
        "size_bytes": quota.size_bytes,
        "age_ms": quota.age_ms,
    })
}

fn shape(policy: Policy) -> Value {
    match policy {
        Policy::Retention(retention) => json!({
            "retentionTimeInMinutes": in_units(retention.time_ms, MINUTE),
            "retentionSizeInMB": in_units(retention.size_bytes, MIB),
            "time_ms": retention.time_ms,
            "size_bytes": retention.size_bytes,
            "hard": retention.hard,
        }),
        Policy::SizeQuota(limit) => json!({ "destination_storage": quota(limit) }),
        Policy::AgeQuota(limit) => json!({ "message_age": quota(limit) }),
        Policy::Persistence(persistence) => json!({
            "bookkeeperEnsemble": persistence.ensemble,
            "bookkeeperWriteQuorum": persistence.write_quorum,
            "bookkeeperAckQuorum": persistence.ack_quorum,
            "managedLedgerMaxMarkDeleteRate": persistence.mark_delete_rate,
        }),
        Policy::Rollover(rollover) => json!(rollover),
        Policy::InactiveTopics(inactive) => json!({
            "inactiveTopicDeleteMode": inactive.mode,
            "maxInactiveDurationSeconds": inactive.idle_ms.div_ceil(SECOND),
            "deleteWhileInactive": inactive.enabled,
            "idle_ms": inactive.idle_ms,
        }),
        Policy::SchemaCompatibility(strategy) => json!(strategy),
        Policy::SchemaAutoUpdateStrategy(strategy) => json!(strategy.older_name()),
        Policy::AutoSubscriptionCreation(is_on) => json!({ "allowAutoSubscriptionCreation": is_on }),
        Policy::DelayedDelivery(rule) => json!({
            "active": rule.enabled,
            "tickTime": rule.tick_ms,
            "maxDeliveryDelayInMillis": rule.max_delay_ms.unwrap_or(0),
        }),
        Policy::AutoTopicCreation(rule) => json!({
            "allowAutoTopicCreation": rule.enabled,
            "topicType": if rule.partitions > 0 { "partitioned" } else { "non-partitioned" },
            "defaultNumPartitions": (rule.partitions > 0).then_some(rule.partitions),
        }),
        Policy::OffloadThreshold(threshold) => json!({
            "offloadThresholdInBytes": in_units(threshold.size_bytes, 1),
            "offloadThresholdInSeconds": in_units(threshold.age_ms, SECOND),
            "size_bytes": threshold.size_bytes,
            "age_ms": threshold.age_ms,
        }),
        Policy::PublishRate(rate) => json!({
            "publishThrottlingRateInMsg": in_units(rate.messages, 1),
            "publishThrottlingRateInByte": in_units(rate.bytes, 1),
        }),
        Policy::DispatchRate(rate) | Policy::SubscriptionDispatchRate(rate) | Policy::ReplicatorDispatchRate(rate) => {
            json!({
                "dispatchThrottlingRateInMsg": in_units(rate.messages, 1),
                "dispatchThrottlingRateInByte": in_units(rate.bytes, 1),
                "ratePeriodInSecond": rate.period_ms.div_ceil(SECOND),
                "relativeToPublishRate": false,
            })
        }
        plain => plain_shape(plain).unwrap_or_default(),
    }
}

fn plain_shape(policy: Policy) -> Option<Value> {
    let number = policy.to_number()?;
    Some(match policy.kind().declaration().unit? {
        Unit::Switch => json!(number != 0),
        Unit::Count | Unit::Bytes => json!(number),
        Unit::Millis { pulsar_unit } => json!(number.div_ceil(pulsar_unit)),
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use geminga_wire::admin::{QuotaAction, Retention};

    use super::*;

    #[test]
    fn small_limits_round_up_and_stay_exact() {
        assert_eq!(
            merged([Policy::Retention(Retention::new(Some(Duration::from_secs(5)), None))]),
            json!({
                "retentionTimeInMinutes": 1, "retentionSizeInMB": -1, "time_ms": 5000, "size_bytes": null, "hard": false
            })
        );
        assert_eq!(merged([Policy::MessageTtl(1500)]), json!(2));
        assert_eq!(merged([]), Value::Null);
    }

    #[test]
    fn quotas_share_one_map() {
        let action = QuotaAction::ProducerException;
        let quotas = merged([Policy::size_quota(Some(7), action), Policy::age_quota(None, action)]);
        assert_eq!(quotas["destination_storage"]["limitSize"], 7);
        assert_eq!(quotas["message_age"]["policy"], "producer_exception");
    }
}
