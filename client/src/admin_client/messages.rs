//! Looking at stored messages without consuming them.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use geminga_wire::http::{HttpError, Method, Response, escape};
use geminga_wire::pulsar::next_in_batch;
use geminga_wire::{Position, check_subscription_name};
use serde_json::Value;

use super::Admin;
use super::topics::{position_in, under};
use crate::{Error, ErrorKind, Result};

/// A message as the admin API shows it. A chunk, or an encrypted batch, is one message here.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredMessage {
    /// Its entry.
    pub position: Position,
    /// Its place in a batch.
    pub batch_index: Option<u32>,
    /// Its producer.
    pub producer_name: String,
    /// By the producer's clock, in RFC 3339.
    pub publish_time: String,
    /// Its key.
    pub key: Option<String>,
    /// Its properties.
    pub properties: BTreeMap<String, String>,
    /// Its content.
    pub payload: Bytes,
    /// False for a chunk and for an encrypted payload, which no schema can read.
    pub is_whole: bool,
    /// The version of the topic's schema that it was written with, if its producer had a schema.
    pub schema_version: Option<u64>,
}

fn messages_in(answer: Response<Bytes>) -> Option<Vec<StoredMessage>> {
    let (head, mut payload) = answer.into_parts();
    let header = |name: &str| {
        Some(String::from_utf8_lossy(head.headers.get(format!("x-pulsar-{name}"))?.as_bytes()).into_owned())
    };
    let is_encrypted = header("is-encrypted").as_deref() == Some("true");
    let entry = StoredMessage {
        position: header("message-id")?.parse().ok()?,
        batch_index: None,
        producer_name: header("producer-name").unwrap_or_default(),
        publish_time: header("publish-time").unwrap_or_default(),
        key: header("partition-key"),
        properties: header("property").and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default(),
        payload: payload.clone(),
        is_whole: !is_encrypted && header("property-total-chunks").is_none_or(|count| count == "1"),
        schema_version: header("base64-schema-version-b64encoded")
            .and_then(|text| BASE64_STANDARD.decode(text).ok()?.try_into().ok().map(u64::from_be_bytes)),
    };
    let Some(count) = header("num-batch-message").filter(|_| !is_encrypted) else {
        return Some(vec![entry]);
    };
    let unpack = |index| {
        let (metadata, payload) = next_in_batch(&mut payload).ok()?;
        let properties = metadata.properties.into_iter().map(|pair| (pair.key, pair.value)).collect();
        let is_erased = metadata.compacted_out == Some(true);
        Some((!is_erased).then(|| StoredMessage {
            batch_index: Some(index),
            key: metadata.partition_key,
            properties,
            payload,
            ..entry.clone()
        }))
    };
    Some((0..count.parse().ok()?).map(unpack).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

impl Admin {
    async fn entry(&self, topic: &str, rest: &str) -> Result<Result<Vec<StoredMessage>, HttpError>> {
        let malformed = || Error::new(ErrorKind::Malformed, "the broker's answer is not a message");
        match geminga_wire::http::successful(self.exchange(Method::GET, &under(topic, rest)?, Value::Null).await?) {
            Ok(answer) => messages_in(answer).map(Ok).ok_or_else(malformed),
            Err(error) => Ok(Err(error)),
        }
    }

    /// The messages of a subscription's next unacknowledged entries, up to `count` messages. It acknowledges nothing.
    pub async fn peek(&self, topic: &str, subscription: &str, count: usize) -> Result<Vec<StoredMessage>> {
        check_subscription_name(subscription)?;
        let (mut messages, mut place) = (Vec::new(), 0);
        while messages.len() < count && place < count {
            place += 1;
            match self.entry(topic, &format!("subscription/{}/position/{place}", escape(subscription))).await? {
                // The backlog ends here, unless it is the topic that is missing.
                Err(HttpError::Status { status: 404, .. }) => return self.partitions(topic).await.map(|_| messages),
                entry => messages.extend(entry?),
            }
        }
        messages.truncate(count);
        Ok(messages)
    }

    /// The messages of one entry.
    pub async fn messages_at(&self, topic: &str, position: Position) -> Result<Vec<StoredMessage>> {
        Ok(self.entry(topic, &format!("ledger/{}/entry/{}", position.segment, position.entry)).await??)
    }

    /// The messages of a topic's `place`th oldest entry, counted from 1.
    pub async fn oldest_messages(&self, topic: &str, place: u64) -> Result<Vec<StoredMessage>> {
        Ok(self.entry(topic, &format!("examinemessage?initialPosition=earliest&messagePosition={place}")).await??)
    }

    /// The messages of a topic's `place`th newest entry, counted from 1.
    pub async fn newest_messages(&self, topic: &str, place: u64) -> Result<Vec<StoredMessage>> {
        Ok(self.entry(topic, &format!("examinemessage?initialPosition=latest&messagePosition={place}")).await??)
    }

    /// Where a topic's messages from `time` on begin, in Unix milliseconds. `None` is at its oldest.
    pub async fn position_at(&self, topic: &str, time: u64) -> Result<Option<Position>> {
        Ok(position_in(&self.get(&under(topic, &format!("messageid/{time}"))?).await?))
    }

    /// A topic's last entry, if it has one.
    pub async fn last_position(&self, topic: &str) -> Result<Option<Position>> {
        Ok(position_in(&self.get(&under(topic, "lastMessageId")?).await?))
    }
}
