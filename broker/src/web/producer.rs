//! A producer on a WebSocket. Each frame gets one reply, in order.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use geminga_client::{Client, Compression, ErrorKind, KeyHash, OutgoingMessage, Producer, Receipt};
use geminga_wire::TopicName;
use serde::{Deserialize, Serialize};

use super::json::{BASE64, Text, id_text, object};
use super::socket::{Ending, Socket};
use super::{QUEUE_BYTES, refusal};
use crate::base::BrokerError;

/// What a reply that waits its turn costs, beyond its text.
const REPLY_BYTES: usize = 128;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Options {
    producer_name: Option<String>,
    initial_sequence_id: Option<i64>,
    hashing_scheme: Option<Hashing>,
    message_routing_mode: Option<Routing>,
    send_timeout_millis: Option<u32>,
    batching_enabled: Option<String>,
    compression_type: Option<Codec>,
    encryption_keys: Option<String>,
}

#[derive(Deserialize, PartialEq)]
enum Hashing {
    JavaStringHash,
    #[serde(rename = "Murmur3_32Hash")]
    Murmur3,
}

#[derive(Deserialize, PartialEq)]
enum Routing {
    #[serde(rename = "SinglePartition", alias = "CustomPartition")]
    Single,
    #[serde(rename = "RoundRobinPartition")]
    InTurn,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Codec {
    None,
    Lz4,
    Zlib,
    Zstd,
    Snappy,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Frame {
    payload: Option<String>,
    properties: Option<BTreeMap<String, Text>>,
    key: Option<Text>,
    context: Option<Text>,
    replication_clusters: Option<Vec<String>>,
    event_time: Option<Text>,
    deliver_at: Option<u64>,
    deliver_after_ms: Option<u64>,
}

/// Pulsar's numbers.
#[derive(Clone, Copy)]
enum Fault {
    NotJson = 3,
    Content = 7,
    Send = 8,
}

#[derive(Serialize, Default)]
#[serde(rename_all = "camelCase")]
struct Reply {
    result: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_msg: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<String>,
    /// Pulsar writes these two, always as 0.
    error_code: u8,
    schema_version: u8,
    #[serde(skip)]
    is_unauthorized: bool,
}

impl Reply {
    fn failure(fault: Fault, reason: impl ToString, context: Option<String>) -> Self {
        Self {
            result: format!("send-error:{}", fault as u8),
            error_msg: Some(reason.to_string()),
            context,
            ..Self::default()
        }
    }

    async fn to(queued: geminga_client::Result<Receipt>, context: Option<String>) -> Self {
        match async { queued?.await }.await {
            Ok(id) => Self { result: "ok".into(), message_id: Some(id_text(&id)), context, ..Self::default() },
            Err(error) => Self {
                is_unauthorized: error.kind() == ErrorKind::Unauthorized,
                ..Self::failure(Fault::Send, error, context)
            },
        }
    }
}

impl Frame {
    fn into_message(self) -> Result<OutgoingMessage, String> {
        let payload = BASE64.decode(self.payload.ok_or("the frame has no payload")?);
        let mut message = OutgoingMessage::new(payload.map_err(|error| format!("the payload is not base64: {error}"))?);
        for (name, Text(value)) in self.properties.unwrap_or_default() {
            message = message.property(name, value);
        }
        if let Some(Text(key)) = self.key {
            message = message.key(key);
        }
        if let Some(Text(text)) = self.event_time {
            let time = text.parse::<jiff::Timestamp>().ok().and_then(|time| time.as_millisecond().try_into().ok());
            message = message.event_time(time.ok_or("write eventTime as 2030-01-02T03:04:05Z, or with an offset")?);
        }
        if let Some(clusters) = self.replication_clusters.filter(|clusters| !clusters.is_empty()) {
            message = message.replicate_to(clusters);
        }
        Ok(match (self.deliver_after_ms, self.deliver_at) {
            (Some(delay @ 1..), _) => message.deliver_after(Duration::from_millis(delay)),
            (_, Some(time @ 1..)) => message.deliver_at(time),
            _ => message,
        })
    }
}

pub(crate) struct WebProducer {
    producer: Arc<Producer>,
    /// Only if the caller has said where the numbers begin.
    next_sequence_id: Option<u64>,
}

impl WebProducer {
    pub(crate) async fn create(client: Client, topic: &TopicName, options: Options) -> Result<Self, BrokerError> {
        if options.encryption_keys.is_some_and(|keys| !keys.is_empty()) {
            return Err(BrokerError::invalid("encryptionKeys is not supported; encrypt the payload yourself"));
        }
        let is_batched = options.batching_enabled.is_some_and(|text| text.eq_ignore_ascii_case("true"));
        let timeout = Duration::from_millis(options.send_timeout_millis.unwrap_or(30_000).into());
        let builder = (client.producer(topic.as_str()))
            .batch_bytes(if is_batched { QUEUE_BYTES / 2 } else { 0 })
            .key_hash(if options.hashing_scheme == Some(Hashing::Murmur3) {
                KeyHash::Murmur3
            } else {
                KeyHash::JavaString
            })
            .single_partition(options.message_routing_mode != Some(Routing::InTurn))
            .send_timeout(Some(timeout).filter(|timeout| !timeout.is_zero()))
            .compression(match options.compression_type {
                None | Some(Codec::None) => Compression::None,
                Some(Codec::Lz4) => Compression::Lz4,
                Some(Codec::Zlib) => Compression::Zlib,
                Some(Codec::Zstd) => Compression::Zstd,
                Some(Codec::Snappy) => Compression::Snappy,
            });
        let builder = options.producer_name.into_iter().fold(builder, |builder, name| builder.name(name));
        let next_sequence_id = options.initial_sequence_id.map(|last| last.saturating_add(1).max(0) as u64);
        Ok(Self { producer: builder.create().await.map_err(refusal)?.into(), next_sequence_id })
    }

    pub(crate) async fn serve(mut self, mut socket: Socket) {
        let Err(ending) = self.converse(&mut socket).await;
        // First, so that whoever sees the socket closed can have the producer's name.
        if let Some(producer) = Arc::into_inner(self.producer) {
            let _ = producer.close_within(CLOSE_TIMEOUT).await;
        }
        socket.close(ending).await;
    }

    async fn converse(&mut self, socket: &mut Socket) -> Result<Infallible, Ending> {
        let (mut replies, mut reply_bytes) = (FuturesOrdered::<BoxFuture<'static, (Reply, usize)>>::new(), 0);
        // The message that waits for room in the producer's queue.
        let mut waiting: Option<BoxFuture<'static, BoxFuture<'static, (Reply, usize)>>> = None;
        loop {
            let takes_more = waiting.is_none() && reply_bytes < QUEUE_BYTES;
            tokio::select! {
                biased;
                Some((reply, bytes)) = replies.next() => {
                    reply_bytes -= bytes;
                    socket.send(&reply).await?;
                    if let Some(reason) = reply.error_msg.filter(|_| reply.is_unauthorized) {
                        return Err(Ending::refused(reason));
                    }
                }
                Some(reply) = OptionFuture::from(waiting.as_mut()) => {
                    waiting = None;
                    replies.push_back(reply);
                }
                text = socket.receive(takes_more) => match self.read(&text?) {
                    Ok((message, context)) => {
                        let (producer, bytes) = (self.producer.clone(), REPLY_BYTES + context.as_ref().map_or(0, String::len));
                        let reply = move |queued| Reply::to(queued, context).map(move |reply| (reply, bytes)).boxed();
                        waiting = Some(async move { producer.send(message).await }.map(reply).boxed());
                        reply_bytes += bytes;
                    }
                    Err(reply) => {
                        let bytes = REPLY_BYTES + reply.context.iter().chain(&reply.error_msg).map(String::len).sum::<usize>();
                        replies.push_back(std::future::ready((*reply, bytes)).boxed());
                        reply_bytes += bytes;
                    }
                },
            }
        }
    }

    /// The message and its context.
    fn read(&mut self, text: &str) -> Result<(OutgoingMessage, Option<String>), Box<Reply>> {
        let mut frame: Frame =
            object(text).map_err(|why| Reply::failure(Fault::NotJson, format!("{why:.200}"), None))?;
        let context = frame.context.take().map(|Text(context)| context);
        match (frame.into_message(), &mut self.next_sequence_id) {
            (Err(why), _) => Err(Reply::failure(Fault::Content, why, context).into()),
            (Ok(message), Some(next)) => Ok((message.sequence_id(std::mem::replace(next, *next + 1)), context)),
            (Ok(message), None) => Ok((message, context)),
        }
    }
}
