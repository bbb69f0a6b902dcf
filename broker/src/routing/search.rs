//! A search of a topic, which goes through its partitions one after another.

use geminga_wire::admin::{Search, SearchPage};
use geminga_wire::{StoredId, TopicName};
use serde::{Deserialize, Serialize};

use super::{CallError, TopicRequest, TopicRouter, requests};
use crate::base::BrokerError;
use crate::catalog::name_a_partition;
pub(crate) use crate::search::Find;
use crate::search::{Bookmark, Found};
use crate::topic::{Access, Topic};

const MESSAGES_DEFAULT: usize = 100;
pub(crate) const MESSAGES_MAX: usize = 1000;
const PAYLOAD_BYTES_MAX: usize = 16 << 20;

impl TopicRequest for Find {
    type Response = Found;

    const IS_ROUTINE: bool = true;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.searcher.page(name, self).await
    }
}

/// Acknowledges dead letters that were sent back. It can be repeated.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Consume {
    pub(crate) subscription: String,
    pub(crate) ids: Vec<StoredId>,
}

impl TopicRequest for Consume {
    type Response = ();

    async fn run(mut self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        self.ids.reverse();
        let consume = move |topic: &mut Topic| topic.consume(&self.subscription, &mut self.ids);
        owner.topics.change_durably(name, Access::Change, consume).await
    }
}

/// What a page's `next` stands for: `PARTITION`, or `PARTITION_NEXT_LAST_COUNT` with the messages found there so far.
fn parse_place(text: &str) -> Option<(u32, Option<Bookmark>, usize)> {
    match Vec::from_iter(text.split('_'))[..] {
        [index] => Some((index.parse().ok()?, None, 0)),
        [index, next, last, count] => {
            let bookmark = Bookmark { next: next.parse().ok()?, last: last.parse().ok()? };
            Some((index.parse().ok()?, Some(bookmark), count.parse().ok()?))
        }
        _ => None,
    }
}

fn check(search: &Search) -> Result<(), BrokerError> {
    let filter = &search.filter;
    let to_id = filter.to_id.map(|id| StoredId { batch_index: id.batch_index.or(Some(u32::MAX)), ..id });
    let refusal = match () {
        () if search.limit.is_some_and(|limit| !(1..=MESSAGES_MAX).contains(&limit)) => {
            format!("a page has from 1 to {MESSAGES_MAX} messages")
        }
        () if filter.to_time.is_some_and(|to| Some(to) < filter.from_time)
            || (to_id.is_some() && to_id < filter.from_id) =>
        {
            "the range ends before it begins".into()
        }
        () => return Ok(()),
    };
    Err(BrokerError::invalid(refusal))
}

/// Whether the topic has the subscription, on any partition.
pub(crate) async fn has_subscription(
    router: &TopicRouter,
    topic: &TopicName,
    name: &str,
    durable_only: bool,
) -> Result<bool, BrokerError> {
    let request = requests::Subscriptions { durable_only };
    let names = match router.catalog.partition_count(topic).await? {
        0 => router.ask(topic, request).await?,
        count => router.ask_partitions(topic, count, request).await?.into_values().flatten().collect(),
    };
    Ok(names.iter().any(|known| known == name))
}

pub(crate) async fn find(router: &TopicRouter, topic: &TopicName, search: Search) -> Result<SearchPage, BrokerError> {
    check(&search)?;
    let Search { filter, after, limit, per_partition, payload_bytes } = search;
    let count = router.catalog.partition_count(topic).await?;
    if count == 0 && after.is_some() && !router.catalog.has_topic(topic).await? {
        return Err(BrokerError::NoTopic(topic.clone()));
    }
    let malformed = || BrokerError::invalid("`after` is not the `next` of a page of this topic");
    let place = after.as_deref().map_or(Some((0, None, 0)), parse_place);
    let (index, bookmark, earlier) = place.filter(|(index, ..)| *index < count.max(1)).ok_or_else(malformed)?;
    if count > 0 && after.is_none() {
        // One id lies in one partition, but a range of them means nothing in the others.
        if filter.from_id.map(|id| id.position) != filter.to_id.map(|id| id.position) {
            return Err(name_a_partition(topic, 405));
        } else if let Some(name) = &filter.subscription
            && !has_subscription(router, topic, name, false).await?
        {
            return Err(BrokerError::NoSubscription(name.clone()));
        }
    }
    let (limit, payload_bytes) = (limit.unwrap_or(MESSAGES_DEFAULT), payload_bytes.unwrap_or(usize::MAX));
    let limit = if per_partition { limit.saturating_sub(earlier).max(1) } else { limit };
    let subscription = filter.subscription.clone();
    let request = Find { filter, bookmark, limit, payload_bytes: payload_bytes.min(PAYLOAD_BYTES_MAX) };
    let part = if count > 0 { topic.partition(index) } else { topic.clone() };
    let Found { messages, bookmark, progress, scanned_bytes, unsearched } = match router.ask(&part, request).await {
        // The partition has not been made, or lacks the subscription. One that goes in mid-search must not pass for empty.
        Err(CallError::NotFound(error)) if count > 0 => {
            let is_there = router.catalog.partitioning(topic).await?.is_some_and(|(whole, _)| !whole.is_deleting);
            match subscription {
                _ if bookmark.is_some() || !is_there => return Err(error),
                Some(name) if !has_subscription(router, topic, &name, false).await? => return Err(error),
                _ => Found::default(),
            }
        }
        found => found?,
    };
    let found = earlier.saturating_add(messages.len());
    let (next, within) = match bookmark.filter(|_| !per_partition || messages.len() < limit) {
        Some(Bookmark { next, last }) => (Some(format!("{index}_{next}_{last}_{found}")), progress),
        None => ((index + 1 < count).then(|| (index + 1).to_string()), 1.0),
    };
    let progress = (f64::from(index) + within) / f64::from(count.max(1));
    Ok(SearchPage { messages, next, progress, scanned_bytes, unsearched })
}
