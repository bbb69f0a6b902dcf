use std::ops::RangeInclusive;
use std::time::Duration;

use geminga_wire::pulsar::commands::SubType;
use geminga_wire::{TopicName, check_subscription_name};

use super::Consumer;
use crate::client::WAIT_MAX;
use crate::discovery::Topics;
use crate::receiver::{Receiver, Settings};
use crate::{Client, DeadLetter, Error, ErrorKind, Result, Start};

/// How a subscription's messages are divided among its consumers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SubscriptionType {
    /// One consumer gets all, in order.
    #[default]
    Exclusive,
    /// One consumer gets all of a topic or partition, in order, and the others stand by.
    Failover,
    /// Any number take turns, an entry at a time.
    Shared,
    /// Any number divide the keys, and each key's messages come in order. Producers must
    /// [batch by key](crate::ProducerBuilder::batch_by_key), or not at all.
    KeyShared,
}

/// Where a new subscription begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum InitialPosition {
    /// At the next message to be published.
    #[default]
    Latest,
    /// At the oldest readable message.
    Earliest,
}

/// The settings of a [`Consumer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsumerBuilder(Settings);

impl Client {
    /// Begins a consumer of a durable subscription, which is made on first use.
    pub fn consumer(&self, topic: &str, subscription: &str) -> ConsumerBuilder {
        ConsumerBuilder::new(self.clone(), Topics::named(topic), subscription)
    }

    /// Begins a consumer of every topic, now and later, whose name matches a regular expression.
    ///
    /// The pattern is written as a topic is, and only its last part is the expression, which must match a name whole:
    /// `orders-.*` or `persistent://shop/eu/orders-.*`. A topic that appears later is read from its earliest message.
    pub fn pattern_consumer(&self, pattern: &str, subscription: &str) -> ConsumerBuilder {
        ConsumerBuilder::new(self.clone(), Topics::matching(pattern), subscription)
    }
}

impl ConsumerBuilder {
    fn new(client: Client, topics: Topics, subscription: &str) -> Self {
        Self(Settings::new(client, topics, Some(subscription), Start::Latest))
    }

    /// Consumes one more topic, on a subscription of the same name. There is no order between topics.
    pub fn topic(mut self, topic: &str) -> Self {
        self.0.topics.names.push(topic.into());
        self
    }

    /// Exclusive by default.
    pub fn subscription_type(self, kind: SubscriptionType) -> Self {
        let kind = match kind {
            SubscriptionType::Exclusive => SubType::Exclusive,
            SubscriptionType::Failover => SubType::Failover,
            SubscriptionType::Shared => SubType::Shared,
            SubscriptionType::KeyShared => SubType::KeyShared,
        };
        Self(Settings { kind, ..self.0 })
    }

    /// Takes fixed slots of a Key_Shared subscription, which no other consumer may have. By default the broker divides
    /// them. A key's slot is the low 16 bits of its Murmur3 hash.
    pub fn key_ranges(self, ranges: impl IntoIterator<Item = RangeInclusive<u16>>) -> Self {
        Self(Settings { key_ranges: Some(ranges.into_iter().collect()), ..self.0 })
    }

    /// 0, the default, is the highest. A Shared subscription turns to a lower one only while all higher ones are full.
    /// A Failover subscription gives its partitions to the highest.
    pub fn priority(self, priority: u16) -> Self {
        Self(Settings { priority, ..self.0 })
    }

    /// Where the topic has been compacted, gets only each key's last message. For Exclusive and Failover.
    pub fn read_compacted(self, read_compacted: bool) -> Self {
        Self(Settings { read_compacted, ..self.0 })
    }

    /// Has the subscription's acknowledgements cross to the topic's other clusters, so that a consumer can go on there.
    ///
    /// The subscription stays replicated until an operator ends that.
    pub fn replicated(self, is_replicated: bool) -> Self {
        Self(Settings { is_replicated, ..self.0 })
    }

    /// Makes a [nack](Consumer::nack) wait for `first`, doubled with each redelivery so far, up to `longest`. By
    /// default it does not wait. Only Shared and Key_Shared subscriptions count redeliveries.
    pub fn nack_backoff(self, first: Duration, longest: Duration) -> Self {
        Self(Settings { nack_backoff: (first, longest.max(first).min(WAIT_MAX)), ..self.0 })
    }

    /// Moves a message that keeps being nacked to another topic, and acknowledges it once it is stored there. For
    /// Shared and Key_Shared.
    ///
    /// As with Pulsar's clients, it gains the properties `REAL_TOPIC`, `REAL_SUBSCRIPTION` and `ORIGIN_MESSAGE_ID`.
    pub fn dead_letter(self, policy: DeadLetter) -> Self {
        Self(Settings { dead_letter: Some(policy), ..self.0 })
    }

    /// Latest by default. A subscription that exists stays where it is.
    pub fn initial_position(self, position: InitialPosition) -> Self {
        Self(Settings {
            start: if position == InitialPosition::Earliest { Start::Earliest } else { Start::Latest },
            ..self.0
        })
    }

    /// The name that stats show.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self(Settings { name: Some(name.into()), ..self.0 })
    }

    /// How many messages are fetched ahead from each topic or partition: 1,000 by default. The last batch may go beyond
    /// it.
    pub fn prefetch(self, messages: u32) -> Self {
        Self(Settings { prefetch: messages.clamp(1, 1 << 30), ..self.0 })
    }

    /// How many bytes are fetched ahead from all topics together: 64 MiB by default.
    ///
    /// Brokers count in messages, so this goes by recent sizes. If a jump in size takes it to twice the limit, and 16 MiB
    /// over it, the consumer subscribes anew, and what it has not acknowledged comes again.
    pub fn prefetch_bytes(self, prefetch_bytes: usize) -> Self {
        Self(Settings { prefetch_bytes, ..self.0 })
    }

    /// Connects the consumer, to every topic and partition. Once this returns, the subscription is durable.
    pub async fn subscribe(mut self) -> Result<Consumer> {
        self.check()?;
        // These types rank consumers by name, which must come out alike on every partition.
        if matches!(self.0.kind, SubType::Failover | SubType::KeyShared) {
            self.0.name.get_or_insert_with(|| format!("{:08x}", fastrand::u32(..)));
        }
        Receiver::connect(self.0).await.map(Consumer)
    }

    fn check(&self) -> Result<()> {
        let (settings, policy) = (&self.0, self.0.dead_letter.as_ref());
        let initial = policy.and_then(|policy| policy.initial_subscription.as_ref());
        settings.subscription.iter().chain(initial).try_for_each(|name| check_subscription_name(name))?;
        policy.and_then(|policy| policy.topic.as_deref()).map(str::parse::<TopicName>).transpose()?;
        let mistake = match &settings.key_ranges {
            Some(_) if settings.kind != SubType::KeyShared => "key ranges need a Key_Shared subscription",
            Some(ranges) if ranges.is_empty() || ranges.iter().any(RangeInclusive::is_empty) => "a key range is empty",
            _ if policy.is_some() && !settings.is_shared() => "dead letters need a Shared or Key_Shared subscription",
            _ if settings.read_compacted && settings.is_shared() => {
                "reading a compacted topic needs an Exclusive or Failover subscription"
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Invalid, mistake))
    }
}
