//! The `set-`, `get-` and `remove-` commands of the policies that drop no data, in the order of `--help`.
//!
//! `pulsar-admin` names some differently for a topic; either name works anywhere.

use anyhow::Result;
use clap::{Args, Subcommand};
use geminga_wire::policy::{Policy, PolicyKind};
use geminga_wire::units::{parse_duration, parse_size};

use super::clients::{CreationFlags, DelayFlags, OlderStrategyFlags};
use super::flags::{PolicyFlags, StrategyFlags, Switch};
use super::limits::{DispatchRateFlags, FOR_REPLICATOR, FOR_SUBSCRIPTION, FOR_TOPIC, PublishRateFlags};
use super::macros::{commands, plain_flags};
use super::offload::ThresholdFlags;
use super::{Get, SetSafely, Subject, remove_safely};
use crate::commands::options::AdminOptions;

// For every level. An entry gives three variants, the policy and its flags; the commands' name and any alias;
// the noun in the help of `get-` and `remove-`; and the help of `set-`.
commands! {
    ListedCommand:
    SetDeduplication GetDeduplication RemoveDeduplication, Deduplication, DeduplicationFlags,
        "deduplication",
        "deduplication",
        "Set whether a message that is sent again is stored only once";
    SetCompactionThreshold GetCompactionThreshold RemoveCompactionThreshold, CompactionThreshold, CompactionFlags,
        "compaction-threshold",
        "compaction threshold",
        "Set after how many new bytes a topic is compacted";
    SetCompatibility GetCompatibility RemoveCompatibility, SchemaCompatibility, StrategyFlags,
        "schema-compatibility-strategy",
        "schema compatibility",
        "Set which new schemas are taken";
    SetMaxMessageSize GetMaxMessageSize RemoveMaxMessageSize, MaxMessageSize, MessageSizeFlags,
        "max-message-size",
        "maximum message size",
        "Set the largest message or batch that is taken";
    SetDelays GetDelays RemoveDelays, DelayedDelivery, DelayFlags,
        "delayed-delivery",
        "delayed delivery",
        "Set whether messages may be delayed, and for how long";
    SetSubscribing GetSubscribing RemoveSubscribing, AutoSubscriptionCreation, SubscribingFlags,
        "auto-subscription-creation",
        "automatic subscription creation",
        "Set whether clients make the subscriptions that they name";
    SetValidation GetValidation RemoveValidation, SchemaValidationEnforced, ValidationFlags,
        "schema-validation-enforce" | "schema-validation-enforced",
        "schema validation",
        "Set whether a topic with a schema refuses producers without one";
    SetPublishRate GetPublishRate RemovePublishRate, PublishRate, PublishRateFlags,
        "publish-rate",
        "limit on how fast a topic takes messages",
        "Limit how fast a topic takes messages";
    SetDispatchRate GetDispatchRate RemoveDispatchRate, DispatchRate, DispatchRateFlags<FOR_TOPIC>,
        "dispatch-rate",
        "limit on how fast a topic delivers, to all its subscriptions together",
        "Limit how fast a topic delivers, to all its subscriptions together";
    SetOwnRate GetOwnRate RemoveOwnRate, SubscriptionDispatchRate, DispatchRateFlags<FOR_SUBSCRIPTION>,
        "subscription-dispatch-rate",
        "limit on how fast a topic delivers to each subscription",
        "Limit how fast a topic delivers to each subscription";
    SetReplicatorRate GetReplicatorRate RemoveReplicatorRate, ReplicatorDispatchRate, DispatchRateFlags<FOR_REPLICATOR>,
        "replicator-dispatch-rate",
        "limit on how fast a topic sends messages to each other cluster",
        "Limit how fast a topic sends messages to each other cluster";
    SetProducers GetProducers RemoveProducers, MaxProducers, ProducersFlags,
        "max-producers-per-topic" | "max-producers",
        "limit on a topic's producers",
        "Limit a topic's producers";
    SetConsumers GetConsumers RemoveConsumers, MaxConsumers, ConsumersFlags,
        "max-consumers-per-topic" | "max-consumers",
        "limit on a topic's consumers",
        "Limit a topic's consumers";
    SetSharers GetSharers RemoveSharers, MaxConsumersPerSubscription, SharersFlags,
        "max-consumers-per-subscription",
        "limit on a subscription's consumers",
        "Limit a subscription's consumers";
    SetSubscriptions GetSubscriptions RemoveSubscriptions, MaxSubscriptions, SubscriptionsFlags,
        "max-subscriptions-per-topic" | "max-subscriptions",
        "limit on a topic's subscriptions",
        "Limit a topic's subscriptions";
    SetUnacked GetUnacked RemoveUnacked, MaxUnackedPerConsumer, ConsumerUnackedFlags,
        "max-unacked-messages-per-consumer" | "max-unacked-messages-on-consumer",
        "limit on what a consumer holds unacknowledged",
        "Limit what a consumer holds unacknowledged";
    SetAllUnacked GetAllUnacked RemoveAllUnacked, MaxUnackedPerSubscription, SubscriptionUnackedFlags,
        "max-unacked-messages-per-subscription" | "max-unacked-messages-on-subscription",
        "limit on what a subscription's consumers hold unacknowledged",
        "Limit what a subscription's consumers hold unacknowledged";
    SetOffloadThreshold GetOffloadThreshold RemoveOffloadThreshold, OffloadThreshold, ThresholdFlags,
        "offload-threshold",
        "offload threshold",
        "Set when sealed segments go to the offload store";
    SetOffloadDeletionLag GetOffloadDeletionLag RemoveOffloadDeletionLag, OffloadDeletionLag, LagFlags,
        "offload-deletion-lag" (remove as "clear-offload-deletion-lag"),
        "offload deletion lag",
        "Set how long bookies keep a segment that is offloaded";
}

// For namespaces and the cluster.
commands! {
    WideCommand:
    SetCreation GetCreation RemoveCreation, AutoTopicCreation, CreationFlags,
        "auto-topic-creation",
        "automatic topic creation",
        "Set whether clients make the topics that they name";
    SetTopics GetTopics RemoveTopics, MaxTopics, TopicsFlags,
        "max-topics-per-namespace",
        "limit on a namespace's topics",
        "Set how many topics a namespace may have";
    SetUpdate GetUpdate RemoveUpdate, SchemaAutoUpdate, UpdateFlags,
        "is-allow-auto-update-schema",
        "automatic schema update",
        "Set whether a client's schema may become a new version";
    SetStrategy GetStrategy RemoveStrategy, SchemaAutoUpdateStrategy, OlderStrategyFlags,
        "schema-autoupdate-strategy",
        "schema auto-update strategy",
        "Set Pulsar's older strategy, which counts where this level has no schema compatibility";
}

plain_flags! {
    DeduplicationFlags => Deduplication {
        #[command(flatten)]
        switch: Switch,
    }
    SubscribingFlags => AutoSubscriptionCreation {
        #[command(flatten)]
        switch: Switch,
    }
    UpdateFlags => SchemaAutoUpdate {
        #[command(flatten)]
        switch: Switch,
    }
    ValidationFlags => SchemaValidationEnforced {
        #[command(flatten)]
        switch: Switch,
    }
    CompactionFlags => CompactionThreshold {
        /// How much is published between two compactions, as in 100M; 0 is never
        #[arg(short, long, value_name = "SIZE", allow_hyphen_values = true, value_parser = parse_size)]
        threshold: u64,
    }
    MessageSizeFlags => MaxMessageSize {
        /// The largest message or batch, as in 100K; 0 leaves only the broker's limit
        #[arg(short, long, value_name = "SIZE", allow_hyphen_values = true, value_parser = parse_size)]
        max_message_size: u64,
    }
    LagFlags => OffloadDeletionLag {
        /// How long, as in 10m or 4h; with 0 they drop it at once
        #[arg(short, long, value_name = "TIME", allow_hyphen_values = true, value_parser = parse_duration)]
        lag: u64,
    }
    ProducersFlags => MaxProducers {
        /// The limit; 0 is none
        #[arg(short = 'p', long = "max-producers-per-topic")]
        #[arg(alias = "max-producers")]
        #[arg(value_name = "COUNT", allow_negative_numbers = true)]
        count: u32,
    }
    ConsumersFlags => MaxConsumers {
        /// The limit; 0 is none
        #[arg(short = 'c', long = "max-consumers-per-topic")]
        #[arg(alias = "max-consumers")]
        #[arg(value_name = "COUNT", allow_negative_numbers = true)]
        count: u32,
    }
    SharersFlags => MaxConsumersPerSubscription {
        /// The limit; 0 is none
        #[arg(short = 'c', long = "max-consumers-per-subscription")]
        #[arg(value_name = "COUNT", allow_negative_numbers = true)]
        count: u32,
    }
    SubscriptionsFlags => MaxSubscriptions {
        /// The limit; 0 is none
        #[arg(short = 'm', long = "max-subscriptions-per-topic")]
        #[arg(value_name = "COUNT", allow_negative_numbers = true)]
        count: u32,
    }
    ConsumerUnackedFlags => MaxUnackedPerConsumer {
        /// The limit; 0 is none
        #[arg(short = 'c', long = "max-unacked-messages-per-consumer")]
        #[arg(short_alias = 'm', alias = "max-unacked-messages-per-topic", alias = "maxNum")]
        #[arg(value_name = "COUNT", allow_negative_numbers = true)]
        count: u32,
    }
    SubscriptionUnackedFlags => MaxUnackedPerSubscription {
        /// The limit; 0 is none
        #[arg(short = 'c', long = "max-unacked-messages-per-subscription")]
        #[arg(short_alias = 'm', alias = "maxNum")]
        #[arg(value_name = "COUNT", allow_negative_numbers = true)]
        count: u32,
    }
    TopicsFlags => MaxTopics {
        /// The limit; 0 is none
        #[arg(short = 't', long = "max-topics-per-namespace")]
        #[arg(value_name = "COUNT", allow_negative_numbers = true)]
        count: u32,
    }
}
