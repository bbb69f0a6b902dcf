//! Every policy, declared once. Add a new one at the end, since the order shows in JSON and between brokers.
//!
//! An entry gives the field of [`Policies`], the variant of [`Policy`] and [`PolicyKind`], and the value's type. Then
//! come its name for people, what a value does in words, its tag, and the fields of [`Declaration`] that differ from
//! [`Declaration::USUAL`].

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::declaration::{ABOVE_TOPICS, policies, post, put, query};
use super::values::millis;
use super::{
    AutoTopicCreation, BacklogQuota, Declaration, DelayedDelivery, InactiveMode, InactiveTopics, Level,
    OFFLOAD_DELETION_LAG, OffloadThreshold, Persistence, PolicyChange, QuotaAction, Rate, Retention, Rollover,
    SchemaCompatibility, Unit,
};
use crate::units::{MINUTE, SECOND, counted, format_duration, format_size};

policies! {
    /// What stays after it is acknowledged.
    retention: Retention(Retention) {
        name: "retention",
        words: |retention| retention.to_string(),
        tag: 1,
        namespace_route: post("retention"),
        topic_route: post("retention"),
        namespace_field: Some("retention_policies"),
    }

    /// After how many milliseconds an unacknowledged message is skipped. 0 is never.
    message_ttl_ms: MessageTtl(u64) {
        name: "message TTL",
        words: |ttl| match ttl {
            0 => "messages do not expire".into(),
            _ => format!("subscriptions skip what is unacknowledged after {}", format_duration(ttl)),
        },
        tag: 2,
        unit: Some(Unit::Millis { pulsar_unit: SECOND }),
        unset: Some(Policy::MessageTtl(0)),
        namespace_route: post("messageTTL"),
        topic_route: query("messageTTL"),
        namespace_field: Some("message_ttl_in_seconds"),
    }

    /// The limit on a backlog's bytes.
    size_quota: SizeQuota(BacklogQuota) {
        name: "backlog size quota",
        words: |quota| quota.in_words(quota.size_bytes.map(format_size)),
        tag: 3,
    }

    /// The limit on a backlog's age.
    age_quota: AgeQuota(BacklogQuota) {
        name: "backlog age quota",
        words: |quota| {
            quota.in_words(quota.age_ms.filter(|age| *age > 0).map(|age| format!("{} old", format_duration(age))))
        },
        tag: 4,
    }

    /// The quorums of new segments.
    persistence: Persistence(Persistence) {
        name: "persistence",
        words: |quorum| format!(
            "each entry goes to {} of {}, and {} must sync it before its receipt",
            quorum.write_quorum,
            counted(quorum.ensemble.into(), "bookie"),
            quorum.ack_quorum
        ),
        tag: 5,
        wakes_topics: false,
        namespace_route: post("persistence"),
        topic_route: post("persistence"),
        namespace_field: Some("persistence"),
    }

    /// The size and age of segments.
    rollover: Rollover(Rollover) {
        name: "rollover",
        words: |rollover| format!(
            "a segment is sealed at {} or after {}",
            rollover.size_bytes.map_or("the broker's size".into(), format_size),
            rollover.age_ms.map_or("the broker's age".into(), format_duration)
        ),
        tag: 6,
        wakes_topics: false,
    }

    /// After how many milliseconds without a consumer a subscription is deleted. 0 is never.
    subscription_expiry_ms: SubscriptionExpiry(u64) {
        name: "subscription expiry",
        words: |idle| match idle {
            0 => "subscriptions do not expire".into(),
            _ => format!("a subscription is deleted after {} without a consumer", format_duration(idle)),
        },
        tag: 7,
        unit: Some(Unit::Millis { pulsar_unit: MINUTE }),
        unset: Some(Policy::SubscriptionExpiry(0)),
        namespace_route: post("subscriptionExpirationTime"),
        topic_route: query("subscriptionExpirationTime"),
        namespace_field: Some("subscription_expiration_time_minutes"),
    }

    /// Whether unused topics are deleted.
    inactive_topics: InactiveTopics(InactiveTopics) {
        name: "inactive topics",
        words: |rule| match rule.enabled {
            false => "inactive topics stay".into(),
            true => format!(
                "a topic with no {} and nothing retained is deleted after {} without a client",
                if rule.mode == InactiveMode::DeleteWhenNoSubscriptions { "subscription" } else { "backlog" },
                format_duration(rule.idle_ms)
            ),
        },
        tag: 8,
        namespace_route: post("inactiveTopicPolicies"),
        topic_route: post("inactiveTopicPolicies"),
        namespace_field: Some("inactive_topic_policies"),
    }

    /// The emergency brake: no policy moves a cursor or a fence.
    deletion_paused: DeletionPaused(bool) {
        name: "deletion pause",
        words: |is_on| match is_on {
            true => "no policy moves a cursor or a fence".into(),
            false => "policies are enforced".into(),
        },
        tag: 9,
        unit: Some(Unit::Switch),
        unset: Some(Policy::DeletionPaused(false)),
    }

    /// Whether a message that its producer sends again is stored only once.
    deduplication: Deduplication(bool) {
        name: "deduplication",
        words: |is_on| match is_on {
            true => "a message that is sent again is stored once".into(),
            false => "a message that is sent again is stored again".into(),
        },
        tag: 12,
        unit: Some(Unit::Switch),
        unset: Some(Policy::Deduplication(false)),
        namespace_route: post("deduplication"),
        topic_route: post("deduplicationEnabled"),
        namespace_field: Some("deduplicationEnabled"),
    }

    /// After how many new bytes a topic is compacted. 0 is never.
    compaction_threshold_bytes: CompactionThreshold(u64) {
        name: "compaction threshold",
        words: |bytes| match bytes {
            0 => "topics are compacted only by command".into(),
            _ => format!("a topic is compacted after {} more", format_size(bytes)),
        },
        tag: 13,
        unit: Some(Unit::Bytes),
        unset: Some(Policy::CompactionThreshold(0)),
        namespace_route: put("compactionThreshold"),
        topic_route: post("compactionThreshold"),
        namespace_field: Some("compaction_threshold"),
    }

    /// Which new schemas are taken.
    schema_compatibility: SchemaCompatibility(SchemaCompatibility) {
        name: "schema compatibility",
        words: |strategy| format!("a new schema {}", strategy.in_words()),
        tag: 14,
        wakes_topics: false,
        unset: Some(Policy::SchemaCompatibility(SchemaCompatibility::Full)),
        namespace_route: put("schemaCompatibilityStrategy"),
        topic_route: put("schemaCompatibilityStrategy"),
        namespace_field: Some("schema_compatibility_strategy"),
    }

    /// The largest entry that a producer may send, within the broker's own limit. 0 leaves only that.
    max_message_bytes: MaxMessageSize(u64) {
        name: "maximum message size",
        words: |bytes| match bytes {
            0 => "only the broker's limit applies".into(),
            _ => format!("a message or batch over {} is refused", format_size(bytes)),
        },
        tag: 15,
        wakes_topics: false,
        unit: Some(Unit::Bytes),
        unset: Some(Policy::MaxMessageSize(0)),
        topic_route: post("maxMessageSize"),
    }

    /// Whether clients make the topics that they name. It is not set on a topic.
    auto_topic_creation: AutoTopicCreation(AutoTopicCreation) {
        name: "automatic topic creation",
        words: |rule| match (rule.enabled, rule.partitions) {
            (false, _) => "clients make no topics".into(),
            (true, 0) => "a topic is made on first use".into(),
            (true, count) => format!("a topic is made on first use, with {}", counted(count.into(), "partition")),
        },
        tag: 16,
        wakes_topics: false,
        unset: Some(Policy::AutoTopicCreation(AutoTopicCreation::PLAIN)),
        levels: ABOVE_TOPICS,
        namespace_route: post("autoTopicCreation"),
        namespace_field: Some("autoTopicCreationOverride"),
    }

    /// When sealed segments go to the offload store.
    offload_threshold: OffloadThreshold(OffloadThreshold) {
        name: "offload threshold",
        words: |threshold| threshold.to_string(),
        tag: 17,
        unset: Some(Policy::OffloadThreshold(OffloadThreshold { size_bytes: None, age_ms: None })),
    }

    /// For how many milliseconds bookies keep their copies of an offloaded segment. It is 4 hours where no level says.
    offload_deletion_lag_ms: OffloadDeletionLag(u64) {
        name: "offload deletion lag",
        words: |lag| match lag {
            0 => "bookies drop a segment once it is offloaded".into(),
            _ => format!("bookies keep an offloaded segment for {}", format_duration(lag)),
        },
        tag: 18,
        unit: Some(Unit::Millis { pulsar_unit: 1 }),
        unset: Some(Policy::OffloadDeletionLag(OFFLOAD_DELETION_LAG)),
    }

    /// How fast a topic or partition takes messages.
    publish_rate: PublishRate(Rate) {
        name: "publish rate",
        words: |rate| match rate.is_limited() {
            true => format!("a topic takes {rate}, and producers wait"),
            false => "a topic takes messages at any rate".into(),
        },
        tag: 30,
        unset: Some(Policy::PublishRate(Rate::UNLIMITED)),
        is_limit: true,
        namespace_route: post("publishRate"),
        topic_route: post("publishRate"),
    }

    /// How fast it delivers them, to all its subscriptions together.
    dispatch_rate: DispatchRate(Rate) {
        name: "dispatch rate",
        words: |rate| format!("a topic delivers {rate}"),
        tag: 31,
        unset: Some(Policy::DispatchRate(Rate::UNLIMITED)),
        is_limit: true,
        namespace_route: post("dispatchRate"),
        topic_route: post("dispatchRate"),
    }

    /// How fast it delivers them to each subscription.
    subscription_dispatch_rate: SubscriptionDispatchRate(Rate) {
        name: "subscription dispatch rate",
        words: |rate| format!("a subscription is served {rate}"),
        tag: 32,
        unset: Some(Policy::SubscriptionDispatchRate(Rate::UNLIMITED)),
        is_limit: true,
        namespace_route: post("subscriptionDispatchRate"),
        topic_route: post("subscriptionDispatchRate"),
    }

    /// How many producers a topic or partition may have. 0 is no limit.
    max_producers: MaxProducers(u32) {
        name: "maximum producers",
        words: |count| format!("a topic has {}", up_to(count, "producer")),
        tag: 33,
        unit: Some(Unit::Count),
        unset: Some(Policy::MaxProducers(10_000)),
        is_limit: true,
        namespace_route: post("maxProducersPerTopic"),
        topic_route: post("maxProducers"),
        namespace_field: Some("max_producers_per_topic"),
    }

    /// How many consumers and readers it may have. 0 is no limit.
    max_consumers: MaxConsumers(u32) {
        name: "maximum consumers",
        words: |count| format!("a topic has {}", up_to(count, "consumer")),
        tag: 34,
        unit: Some(Unit::Count),
        unset: Some(Policy::MaxConsumers(10_000)),
        is_limit: true,
        namespace_route: post("maxConsumersPerTopic"),
        topic_route: post("maxConsumers"),
        namespace_field: Some("max_consumers_per_topic"),
    }

    /// How many consumers one subscription may have. 0 is no limit.
    max_consumers_per_subscription: MaxConsumersPerSubscription(u32) {
        name: "maximum consumers per subscription",
        words: |count| format!("a subscription has {}", up_to(count, "consumer")),
        tag: 35,
        unit: Some(Unit::Count),
        unset: Some(Policy::MaxConsumersPerSubscription(0)),
        is_limit: true,
        namespace_route: post("maxConsumersPerSubscription"),
        topic_route: post("maxConsumersPerSubscription"),
        namespace_field: Some("max_consumers_per_subscription"),
    }

    /// How many subscriptions a topic or partition may have, readers included. 0 is no limit.
    max_subscriptions: MaxSubscriptions(u32) {
        name: "maximum subscriptions",
        words: |count| format!("a topic has {}", up_to(count, "subscription")),
        tag: 36,
        unit: Some(Unit::Count),
        unset: Some(Policy::MaxSubscriptions(10_000)),
        is_limit: true,
        namespace_route: post("maxSubscriptionsPerTopic"),
        topic_route: post("maxSubscriptionsPerTopic"),
        namespace_field: Some("max_subscriptions_per_topic"),
    }

    /// How many messages a Shared or Key_Shared consumer may hold unacknowledged. 0 is no limit.
    max_unacked_per_consumer: MaxUnackedPerConsumer(u32) {
        name: "maximum unacknowledged messages per consumer",
        words: |count| format!("a consumer holds {}", up_to(count, "unacknowledged message")),
        tag: 37,
        unit: Some(Unit::Count),
        unset: Some(Policy::MaxUnackedPerConsumer(50_000)),
        is_limit: true,
        namespace_route: post("maxUnackedMessagesPerConsumer"),
        topic_route: post("maxUnackedMessagesOnConsumer"),
        namespace_field: Some("max_unacked_messages_per_consumer"),
    }

    /// The same for all consumers of such a subscription together. 0 is no limit.
    max_unacked_per_subscription: MaxUnackedPerSubscription(u32) {
        name: "maximum unacknowledged messages per subscription",
        words: |count| format!("a subscription's consumers hold {}", up_to(count, "unacknowledged message")),
        tag: 38,
        unit: Some(Unit::Count),
        unset: Some(Policy::MaxUnackedPerSubscription(200_000)),
        is_limit: true,
        namespace_route: post("maxUnackedMessagesPerSubscription"),
        topic_route: post("maxUnackedMessagesOnSubscription"),
        namespace_field: Some("max_unacked_messages_per_subscription"),
    }

    /// How many persistent topics a namespace may have, each partition counted. 0 is no limit. It is not set on a topic.
    max_topics: MaxTopics(u32) {
        name: "maximum topics",
        words: |count| format!("a namespace has {}", up_to(count, "topic")),
        tag: 39,
        unit: Some(Unit::Count),
        unset: Some(Policy::MaxTopics(0)),
        levels: ABOVE_TOPICS,
        is_limit: true,
        namespace_route: post("maxTopicsPerNamespace"),
        namespace_field: Some("max_topics_per_namespace"),
    }

    /// Whether messages may be delayed, and for how long. Where no level says, they may be for any time.
    delayed_delivery: DelayedDelivery(DelayedDelivery) {
        name: "delayed delivery",
        words: |rule| match (rule.enabled, rule.max_delay_ms) {
            (false, _) => "delays are ignored".into(),
            (true, None) => "a message may have any delay".into(),
            (true, Some(delay)) => format!("a message with a delay over {} is refused", format_duration(delay)),
        },
        tag: 19,
        unset: Some(Policy::DelayedDelivery(DelayedDelivery::ON)),
        namespace_route: post("delayedDelivery"),
        topic_route: post("delayedDelivery"),
        namespace_field: Some("delayed_delivery_policies"),
    }

    /// Whether clients make the durable subscriptions that they name. They do where no level says.
    auto_subscription_creation: AutoSubscriptionCreation(bool) {
        name: "automatic subscription creation",
        words: |is_on| match is_on {
            true => "a subscription is made on first use".into(),
            false => "clients make no subscriptions".into(),
        },
        tag: 20,
        wakes_topics: false,
        // It has no unit, since Pulsar's API wraps it in an object.
        unset: Some(Policy::AutoSubscriptionCreation(true)),
        namespace_route: post("autoSubscriptionCreation"),
        topic_route: post("autoSubscriptionCreation"),
        namespace_field: Some("autoSubscriptionCreationOverride"),
    }

    /// Whether a client's schema may become a new version. It may where no level says. It is not set on a topic.
    schema_auto_update: SchemaAutoUpdate(bool) {
        name: "automatic schema update",
        words: |is_on| match is_on {
            true => "a client's schema may become a new version".into(),
            false => "only an upload makes a new version".into(),
        },
        tag: 21,
        wakes_topics: false,
        unit: Some(Unit::Switch),
        unset: Some(Policy::SchemaAutoUpdate(true)),
        levels: ABOVE_TOPICS,
        namespace_route: post("isAllowAutoUpdateSchema"),
        namespace_field: Some("is_allow_auto_update_schema"),
    }

    /// Whether a topic that has a schema refuses producers without one.
    schema_validation_enforced: SchemaValidationEnforced(bool) {
        name: "schema validation",
        words: |is_on| match is_on {
            true => "a topic with a schema refuses producers without one".into(),
            false => "producers need no schema".into(),
        },
        tag: 22,
        wakes_topics: false,
        unit: Some(Unit::Switch),
        unset: Some(Policy::SchemaValidationEnforced(false)),
        namespace_route: post("schemaValidationEnforced"),
        topic_route: post("schemaValidationEnforced"),
        namespace_field: Some("schema_validation_enforced"),
    }

    /// Pulsar's older setting, which counts where its level has no schema compatibility. It is not set on a topic.
    schema_auto_update_strategy: SchemaAutoUpdateStrategy(SchemaCompatibility) {
        name: "schema auto-update strategy",
        words: |strategy| {
            format!("unless the same level sets the schema compatibility, a new schema {}", strategy.in_words())
        },
        tag: 23,
        wakes_topics: false,
        levels: ABOVE_TOPICS,
        namespace_route: put("schemaAutoUpdateCompatibilityStrategy"),
        namespace_field: Some("schema_auto_update_compatibility_strategy"),
    }

    /// For how many milliseconds deleted messages, topics and namespaces can be brought back. 0 is off.
    undo_window_ms: UndoWindow(u64) {
        name: "undo window",
        words: |window| match window {
            0 => "deletions cannot be undone".into(),
            _ => format!("deletions can be undone for {}", format_duration(window)),
        },
        tag: 61,
        unit: Some(Unit::Millis { pulsar_unit: 1 }),
        unset: Some(Policy::UndoWindow(0)),
        allowed: 0..=366 * crate::units::DAY,
    }

    /// How fast a topic or partition sends messages to each other cluster.
    replicator_dispatch_rate: ReplicatorDispatchRate(Rate) {
        name: "replicator dispatch rate",
        words: |rate| format!("each other cluster is sent {rate}"),
        tag: 62,
        unset: Some(Policy::ReplicatorDispatchRate(Rate::UNLIMITED)),
        is_limit: true,
        namespace_route: post("replicatorDispatchRate"),
        topic_route: post("replicatorDispatchRate"),
    }

    /// An import is filling the topic. It pauses deletion, and keeps producers and consumers waiting.
    importing: Importing(bool) {
        name: "import",
        words: |is_on| match is_on {
            true => "an import is filling the topic, so producers and consumers wait".into(),
            false => "no import is filling the topic".into(),
        },
        tag: 63,
        unit: Some(Unit::Switch),
        unset: Some(Policy::Importing(false)),
        levels: &[Level::Topic],
    }
}

fn up_to(count: u32, noun: &str) -> String {
    match count {
        0 => format!("any number of {noun}s"),
        _ => format!("up to {}", counted(count.into(), noun)),
    }
}

impl Policies {
    /// One of them, if it is set.
    pub fn get(&self, kind: PolicyKind) -> Option<Policy> {
        self.iter().find(|policy| policy.kind() == kind)
    }
}

impl Policy {
    /// A time to live. Zero turns it off.
    pub fn message_ttl(ttl: Duration) -> Self {
        Self::MessageTtl(millis(ttl))
    }

    /// A backlog quota in bytes. `None` is unlimited.
    pub fn size_quota(size_bytes: Option<u64>, action: QuotaAction) -> Self {
        Self::SizeQuota(BacklogQuota { size_bytes, age_ms: None, action })
    }

    /// A backlog quota on the age of the oldest unacknowledged message. `None` is unlimited.
    pub fn age_quota(age: Option<Duration>, action: QuotaAction) -> Self {
        Self::AgeQuota(BacklogQuota { size_bytes: None, age_ms: age.map(millis), action })
    }
}
