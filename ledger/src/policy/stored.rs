//! How a policy's value is stored. A number or a switch is a varint, and needs nothing here.

use std::time::Duration;

use geminga_wire::policy::{
    AutoTopicCreation, BacklogQuota, DelayedDelivery, InactiveMode, InactiveTopics, OffloadThreshold, Persistence,
    Policy, PolicyKind, QuotaAction, Rate, Retention, Rollover, SchemaCompatibility,
};
use prost::bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType, bytes, uint64};
use prost::{DecodeError, Message};

/// One field of the record.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Stored {
    Number(u64),
    Message(Vec<u8>),
}

impl Stored {
    pub(super) fn of(policy: Policy) -> Self {
        let limits =
            |time_ms, size_bytes, choice, is_strict| Self::message(Limits { time_ms, size_bytes, choice, is_strict });
        match policy {
            Policy::Retention(retention) => limits(retention.time_ms, retention.size_bytes, 0, retention.hard),
            Policy::SizeQuota(quota) | Policy::AgeQuota(quota) => {
                limits(quota.age_ms, quota.size_bytes, number_of(&ACTIONS, &quota.action), false)
            }
            Policy::Persistence(Persistence { ensemble, write_quorum, ack_quorum, mark_delete_rate, .. }) => {
                Self::message(Quorums { ensemble, write_quorum, ack_quorum, mark_delete_rate })
            }
            Policy::Rollover(Rollover { size_bytes, age_ms })
            | Policy::OffloadThreshold(OffloadThreshold { size_bytes, age_ms }) => limits(age_ms, size_bytes, 0, false),
            Policy::InactiveTopics(rule) => {
                limits(Some(rule.idle_ms), None, number_of(&MODES, &rule.mode), rule.enabled)
            }
            Policy::SchemaCompatibility(strategy) | Policy::SchemaAutoUpdateStrategy(strategy) => {
                Self::Number(number_of(&STRATEGIES, &strategy).into())
            }
            Policy::PublishRate(rate)
            | Policy::DispatchRate(rate)
            | Policy::SubscriptionDispatchRate(rate)
            | Policy::ReplicatorDispatchRate(rate) => Self::message(StoredRate::from(rate)),
            Policy::DelayedDelivery(DelayedDelivery { enabled, max_delay_ms, tick_ms }) => {
                Self::message(Delays { enabled, max_delay_ms, tick_ms })
            }
            Policy::AutoTopicCreation(AutoTopicCreation { enabled, partitions, .. }) => {
                Self::message(Creation { enabled, partitions })
            }
            plain => Self::Number(plain.to_number().expect("a structured policy has an arm above")),
        }
    }

    /// `None` if it is no value of that policy.
    pub(super) fn to_policy(&self, kind: PolicyKind) -> Option<Policy> {
        let quota = || {
            let Limits { time_ms, size_bytes, choice, .. } = self.as_message()?;
            Some(BacklogQuota { size_bytes, age_ms: time_ms, action: numbered(&ACTIONS, choice)? })
        };
        let strategy = || numbered(&STRATEGIES, self.as_number()?.try_into().ok()?);
        let rate = || self.as_message::<StoredRate>().map(Rate::from);
        Some(match kind {
            PolicyKind::Retention => {
                let Limits { time_ms, size_bytes, is_strict, .. } = self.as_message()?;
                Policy::Retention(Retention::new(time_ms.map(Duration::from_millis), size_bytes).with_hard(is_strict))
            }
            PolicyKind::SizeQuota => Policy::SizeQuota(quota()?),
            PolicyKind::AgeQuota => Policy::AgeQuota(quota()?),
            PolicyKind::Persistence => {
                let Quorums { ensemble, write_quorum, ack_quorum, mark_delete_rate } = self.as_message()?;
                let mut persistence = Persistence::new(ensemble, write_quorum, ack_quorum);
                persistence.mark_delete_rate = mark_delete_rate;
                Policy::Persistence(persistence)
            }
            PolicyKind::Rollover => {
                let Limits { time_ms, size_bytes, .. } = self.as_message()?;
                Policy::Rollover(Rollover { size_bytes, age_ms: time_ms })
            }
            PolicyKind::OffloadThreshold => {
                let Limits { time_ms, size_bytes, .. } = self.as_message()?;
                Policy::OffloadThreshold(OffloadThreshold { size_bytes, age_ms: time_ms })
            }
            PolicyKind::InactiveTopics => {
                let Limits { time_ms, choice, is_strict, .. } = self.as_message()?;
                let mode = numbered(&MODES, choice)?;
                Policy::InactiveTopics(InactiveTopics { enabled: is_strict, mode, idle_ms: time_ms? })
            }
            PolicyKind::SchemaCompatibility => Policy::SchemaCompatibility(strategy()?),
            PolicyKind::SchemaAutoUpdateStrategy => Policy::SchemaAutoUpdateStrategy(strategy()?),
            PolicyKind::PublishRate => Policy::PublishRate(rate()?),
            PolicyKind::DispatchRate => Policy::DispatchRate(rate()?),
            PolicyKind::SubscriptionDispatchRate => Policy::SubscriptionDispatchRate(rate()?),
            PolicyKind::ReplicatorDispatchRate => Policy::ReplicatorDispatchRate(rate()?),
            PolicyKind::DelayedDelivery => {
                let Delays { enabled, max_delay_ms, tick_ms } = self.as_message()?;
                Policy::DelayedDelivery(DelayedDelivery { enabled, max_delay_ms, tick_ms })
            }
            PolicyKind::AutoTopicCreation => {
                let Creation { enabled, partitions } = self.as_message()?;
                let mut rule = AutoTopicCreation::partitioned(partitions);
                rule.enabled = enabled;
                Policy::AutoTopicCreation(rule)
            }
            plain => Policy::from_number(plain, self.as_number()?)?,
        })
    }

    fn message(message: impl Message) -> Self {
        Self::Message(message.encode_to_vec())
    }

    fn as_message<M: Message + Default>(&self) -> Option<M> {
        match self {
            Self::Message(encoded) => M::decode(&encoded[..]).ok(),
            Self::Number(_) => None,
        }
    }

    fn as_number(&self) -> Option<u64> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Message(_) => None,
        }
    }

    pub(super) fn encode(&self, tag: u32, buffer: &mut impl BufMut) {
        match self {
            Self::Number(number) => uint64::encode(tag, number, buffer),
            Self::Message(encoded) => bytes::encode(tag, encoded, buffer),
        }
    }

    pub(super) fn encoded_len(&self, tag: u32) -> usize {
        match self {
            Self::Number(number) => uint64::encoded_len(tag, number),
            Self::Message(encoded) => bytes::encoded_len(tag, encoded),
        }
    }

    pub(super) fn decode(
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<Self, DecodeError> {
        if wire_type == WireType::Varint {
            return prost::encoding::decode_varint(buffer).map(Self::Number);
        }
        let mut encoded = Vec::new();
        bytes::merge(wire_type, &mut encoded, buffer, context)?;
        Ok(Self::Message(encoded))
    }
}

/// Stored as their index plus one, so that a missing value is none of them. Append only.
const ACTIONS: [QuotaAction; 3] =
    [QuotaAction::ProducerRequestHold, QuotaAction::ProducerException, QuotaAction::ConsumerBacklogEviction];
const MODES: [InactiveMode; 2] =
    [InactiveMode::DeleteWhenNoSubscriptions, InactiveMode::DeleteWhenSubscriptionsCaughtUp];
const STRATEGIES: [SchemaCompatibility; 8] = [
    SchemaCompatibility::AlwaysIncompatible,
    SchemaCompatibility::AlwaysCompatible,
    SchemaCompatibility::Backward,
    SchemaCompatibility::Forward,
    SchemaCompatibility::Full,
    SchemaCompatibility::BackwardTransitive,
    SchemaCompatibility::ForwardTransitive,
    SchemaCompatibility::FullTransitive,
];

fn number_of<T: PartialEq>(all: &[T], value: &T) -> u32 {
    all.iter().position(|other| other == value).map_or(0, |index| index as u32 + 1)
}

fn numbered<T: Copy>(all: &[T], number: u32) -> Option<T> {
    all.get(number.checked_sub(1)? as usize).copied()
}

#[derive(Clone, Copy, PartialEq, Message)]
struct StoredRate {
    #[prost(uint64, optional, tag = 1)]
    messages: Option<u64>,
    #[prost(uint64, optional, tag = 2)]
    bytes: Option<u64>,
    #[prost(uint64, tag = 3)]
    period_ms: u64,
}

impl From<Rate> for StoredRate {
    fn from(Rate { messages, bytes, period_ms, given_as_zero, .. }: Rate) -> Self {
        let [no_messages, no_bytes] = given_as_zero.map(|is_zero| is_zero.then_some(0));
        Self { messages: messages.or(no_messages), bytes: bytes.or(no_bytes), period_ms }
    }
}

impl From<StoredRate> for Rate {
    fn from(StoredRate { messages, bytes, period_ms }: StoredRate) -> Self {
        Self::as_given(messages, bytes).with_period(Duration::from_millis(period_ms))
    }
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Creation {
    #[prost(bool, tag = 1)]
    enabled: bool,
    #[prost(uint32, tag = 2)]
    partitions: u32,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Delays {
    #[prost(bool, tag = 1)]
    enabled: bool,
    #[prost(uint64, optional, tag = 2)]
    max_delay_ms: Option<u64>,
    #[prost(uint64, tag = 3)]
    tick_ms: u64,
}

/// A missing limit is unlimited, so a record that lost a field keeps more, not less.
#[derive(Clone, Copy, PartialEq, Message)]
struct Limits {
    #[prost(uint64, optional, tag = 1)]
    time_ms: Option<u64>,
    #[prost(uint64, optional, tag = 2)]
    size_bytes: Option<u64>,
    /// A quota's action, or the mode for inactive topics.
    #[prost(uint32, tag = 3)]
    choice: u32,
    /// Retention is hard, or inactive topics are deleted.
    #[prost(bool, tag = 4)]
    is_strict: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Quorums {
    #[prost(uint32, tag = 1)]
    ensemble: u32,
    #[prost(uint32, tag = 2)]
    write_quorum: u32,
    #[prost(uint32, tag = 3)]
    ack_quorum: u32,
    #[prost(double, tag = 4)]
    mark_delete_rate: f64,
}
