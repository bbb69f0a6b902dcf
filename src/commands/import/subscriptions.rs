//! Creates a topic's subscriptions at its start, and lists the messages and positions that an import of settings leaves.

use std::collections::{BTreeMap, BTreeSet};

use geminga_wire::admin::counted;
use geminga_wire::http::{Method, escape};
use geminga_wire::units::format_size;
use geminga_wire::{TopicName, check_subscription_name};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::calls::{Source, Subject, Target, Trouble};
use super::report::{Kind, Outcome, Report, Verdict};
use super::system;
use super::topics::Topic;

/// Stats, unlike the list of subscriptions, tell readers apart, and which partitions have a subscription.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Stats {
    storage_size: i64,
    subscriptions: BTreeMap<String, SubscriptionStats>,
    partitions: BTreeMap<String, Stats>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SubscriptionStats {
    #[serde(rename = "durable")]
    is_durable: Option<bool>,
    #[serde(rename = "replicated")]
    is_replicated: bool,
    subscription_properties: Option<Map<String, Value>>,
}

/// A subscription on the topic, or on some or all of its partitions.
#[derive(Default)]
struct Subscription {
    places: BTreeSet<TopicName>,
    is_replicated: bool,
    properties: Map<String, Value>,
}

impl Stats {
    fn durable_subscriptions(&self, topic: &TopicName) -> BTreeMap<&str, Subscription> {
        let partitions = self.partitions.iter().filter_map(|(name, stats)| {
            Some((name.parse::<TopicName>().ok().filter(|partition| partition.whole() == *topic)?, stats))
        });
        let mut all = BTreeMap::<_, Subscription>::new();
        for (place, stats) in partitions.chain(self.partitions.is_empty().then(|| (topic.clone(), self))) {
            for (name, one) in stats.subscriptions.iter().filter(|(_, one)| one.is_durable != Some(false)) {
                let subscription = all.entry(name.as_str()).or_default();
                subscription.places.insert(place.clone());
                subscription.is_replicated |= one.is_replicated;
                subscription.properties.extend(one.subscription_properties.clone().unwrap_or_default());
            }
        }
        all
    }
}

pub(super) fn replicated_status(subscription: &str) -> String {
    format!("subscription/{}/replicatedSubscriptionStatus", escape(subscription))
}

pub(super) struct SubscriptionCopier<'a> {
    pub(super) source: &'a Source,
    pub(super) target: &'a Target,
    pub(super) report: &'a Report,
    pub(super) with_messages: bool,
}

impl SubscriptionCopier<'_> {
    pub(super) async fn copy_subscriptions(&self, topic: &Topic) {
        let route = if topic.is_partitioned { "partitioned-stats?perPartition=true&" } else { "stats?" };
        let path = Subject::topic(&topic.name).route(&format!("{route}subscriptionBacklogSize=false"));
        let both = async { Ok((self.source.find::<Stats>(&path).await?, self.target.find::<Stats>(&path).await?)) };
        let subject = topic.name.as_str();
        let Some((source, target)) = self.report.unless_failed(Kind::Subscription, subject, "all", both.await) else {
            return;
        };
        let (source, target) = (source.unwrap_or_default(), target.unwrap_or_default());
        let leave = |kind, name: &str, reason| self.report.add(kind, subject, name, Verdict::not_carried(reason));
        let leaves_messages = source.storage_size > 0 && !self.with_messages;
        if leaves_messages {
            leave(Kind::Messages, &format_size(source.storage_size as u64), "they are copied only --with-messages");
        }
        let found = target.durable_subscriptions(&topic.name);
        for (name, wanted) in source.durable_subscriptions(&topic.name) {
            let is_everywhere = wanted.places.len() >= source.partitions.len();
            let verdict = match check_subscription_name(name) {
                Ok(()) if system::is_subscription(name) => Verdict::left_out(),
                Ok(()) => self.subscribe(&topic.name, name, &wanted, found.get(name), is_everywhere).await.into(),
                Err(error) => Verdict::not_carried(error),
            };
            if !self.report.add(Kind::Subscription, subject, name, verdict) {
                continue;
            }
            if leaves_messages {
                leave(
                    Kind::Position,
                    name,
                    "it is copied only --with-messages, and else begins at the target's earliest",
                );
            }
            if wanted.is_replicated && !found.get(name).is_some_and(|found| found.is_replicated) {
                let path = Subject::topic(&topic.name).route(&replicated_status(name));
                let verdict =
                    self.target.write(Method::POST, &path, &true.into()).await.map(|_| Outcome::Updated.into());
                self.report.add(Kind::Subscription, subject, &format!("{name} (replicated)"), verdict);
            }
            let mut properties = found.get(name).map(|found| found.properties.clone()).unwrap_or_default();
            if wanted.properties.iter().any(|(key, value)| properties.get(key) != Some(value)) {
                let outcome = if properties.is_empty() { Outcome::Created } else { Outcome::Updated };
                properties.extend(wanted.properties);
                let path = Subject::topic(&topic.name).route(&format!("subscription/{}/properties", escape(name)));
                let written = self.target.write(Method::PUT, &path, &properties.into()).await;
                let verdict = written.map(|_| Verdict::from(outcome));
                self.report.add(Kind::Property, subject, &format!("of subscription {name}"), verdict);
            }
        }
    }

    async fn subscribe(
        &self,
        topic: &TopicName,
        name: &str,
        wanted: &Subscription,
        found: Option<&Subscription>,
        is_everywhere: bool,
    ) -> Result<Verdict, Trouble> {
        // On a partition that it never reads, a subscription would hold every message.
        let (outcome, places): (_, Vec<_>) = match found {
            None if is_everywhere => (Outcome::Created, vec![topic]),
            None => (Outcome::Created, wanted.places.iter().collect()),
            Some(found) if wanted.places.is_subset(&found.places) => return Ok(Outcome::Unchanged.into()),
            Some(found) => (Outcome::Updated, wanted.places.difference(&found.places).collect()),
        };
        let earliest = json!({"ledgerId": -1, "entryId": -1});
        for place in &places {
            self.target
                .create(&Subject::topic(place).route(&format!("subscription/{}", escape(name))), &earliest)
                .await?;
        }
        let is_whole = places == [topic];
        Ok(Verdict(
            outcome,
            if is_whole { String::new() } else { format!("on {}", counted(places.len() as u64, "partition")) },
        ))
    }
}
