use geminga_wire::policy::{Declaration, DelayedDelivery, Level, Policies, Policy, Unit};
use geminga_wire::units::{DAY, GIB, KIB, SECOND, format_duration, format_size};

const ENSEMBLE_MAX: u32 = 5;
pub const PARTITIONS_MAX: u32 = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    #[error("{0}")]
    Invalid(String),
    /// It is valid alone, but not beside another policy.
    #[error("{0}")]
    Clash(String),
    #[error("a superuser has paused deletion for {0}, and only a superuser may resume it")]
    PausedBySuperuser(String),
}

pub(super) fn check(policy: &Policy) -> Result<(), PolicyError> {
    let refusal = match *policy {
        Policy::Retention(retention) if (retention.time_ms == Some(0)) != (retention.size_bytes == Some(0)) => format!(
            "retention time {} with size {} would keep nothing; set both to 0 for that, or use -1 for no limit",
            retention.time_ms.map_or("-1".into(), format_duration),
            retention.size_bytes.map_or("-1".into(), format_size)
        ),
        Policy::Retention(retention) if retention.hard && retention.time_ms == Some(0) => {
            "hard retention of 0/0 would delete every message before it is read; give it a time or a size".into()
        }
        Policy::Persistence(quorum)
            if ![1, quorum.ack_quorum, quorum.write_quorum, quorum.ensemble, ENSEMBLE_MAX].is_sorted() =>
        {
            format!(
                "the quorum {}/{}/{} is invalid; it needs {ENSEMBLE_MAX} >= ensemble >= write quorum >= ack quorum >= 1",
                quorum.ensemble, quorum.write_quorum, quorum.ack_quorum
            )
        }
        Policy::Persistence(quorum) if !(-1.0..=f64::MAX).contains(&quorum.mark_delete_rate) => {
            format!("the mark-delete rate {} is invalid; it must be -1 or more", quorum.mark_delete_rate)
        }
        Policy::AutoTopicCreation(rule) if rule.partitions > PARTITIONS_MAX => {
            format!("{} partitions are too many; a topic has up to {PARTITIONS_MAX}", rule.partitions)
        }
        Policy::DelayedDelivery(DelayedDelivery { max_delay_ms: Some(0), .. }) => {
            "a longest delay of 0 could mean no delay or any; disable delays, or give no limit".into()
        }
        Policy::PublishRate(rate) if rate.period_ms != SECOND => "a publish rate's period is 1s".into(),
        Policy::DispatchRate(rate) | Policy::SubscriptionDispatchRate(rate) | Policy::ReplicatorDispatchRate(rate)
            if !(SECOND..=DAY).contains(&rate.period_ms) =>
        {
            format!("the period {} is invalid; it must be from 1s to 1d", format_duration(rate.period_ms))
        }
        Policy::Rollover(rollover) => match (rollover.size_bytes, rollover.age_ms) {
            (Some(size), _) if !(KIB..=16 * GIB).contains(&size) => {
                format!("the segment size {} is invalid; it must be from 1 KiB to 16 GiB", format_size(size))
            }
            (_, Some(age)) if age < SECOND => {
                format!("the segment age {} is invalid; it must be 1s or more", format_duration(age))
            }
            _ => return Ok(()),
        },
        _ => return check_range(policy),
    };
    Err(PolicyError::Invalid(refusal))
}

fn check_range(policy: &Policy) -> Result<(), PolicyError> {
    let Declaration { kind, unit, allowed, .. } = policy.kind().declaration();
    let Some(number) = policy.to_number().filter(|number| !allowed.contains(number)) else { return Ok(()) };
    let [given, least, most] = [number, *allowed.start(), *allowed.end()].map(|number| match unit {
        Some(Unit::Bytes) => format_size(number),
        Some(Unit::Millis { .. }) => format_duration(number),
        _ => number.to_string(),
    });
    Err(PolicyError::Invalid(format!("the {kind} {given} is invalid; it must be from {least} to {most}")))
}

pub(super) fn check_level(policy: &Policy, level: Level) -> Result<(), PolicyError> {
    let Declaration { kind, levels, .. } = policy.kind().declaration();
    if levels.contains(&level) {
        return Ok(());
    }
    let place = |level: &Level| if *level == Level::Cluster { "the cluster".into() } else { format!("a {level}") };
    let places: Vec<String> = levels.iter().rev().map(place).collect();
    Err(PolicyError::Invalid(format!("{kind} is set on {}", places.join(" or "))))
}

/// Pulsar's rule that retention must exceed the backlog quota. Only a topic compares the age quota.
pub(super) fn check_against_others(policy: &Policy, level: Level, applied: &Policies) -> Result<(), PolicyError> {
    let age_quota = applied.age_quota.filter(|_| level == Level::Topic);
    let quotas = match policy {
        Policy::Retention(_) => [applied.size_quota, age_quota],
        Policy::SizeQuota(_) => [applied.size_quota, None],
        Policy::AgeQuota(_) => [None, age_quota],
        _ => return Ok(()),
    };
    let Some(retention) = applied.retention else { return Ok(()) };
    for quota in quotas.into_iter().flatten() {
        let limits = [
            ("size", retention.size_bytes, quota.size_bytes, format_size as fn(u64) -> String),
            ("time", retention.time_ms, quota.age_ms, format_duration),
        ];
        for (what, kept, backlog, format) in limits {
            if let Some((kept, backlog)) = kept.zip(backlog).filter(|(kept, backlog)| (1..=*backlog).contains(kept)) {
                let (kept, backlog) = (format(kept), format(backlog));
                return Err(PolicyError::Clash(format!(
                    "the retention {what} ({kept}) must be greater than the backlog quota ({backlog}); raise the one or lower the other"
                )));
            }
        }
    }
    Ok(())
}
