//! A consumer or a reader on a WebSocket.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::time::Duration;

use base64::Engine;
use futures_util::future::OptionFuture;
use geminga_client::embedded::Inbox;
use geminga_client::{
    Client, Consumer, ErrorKind, Event, Gap, InitialPosition, Message, MessageId, Reader, SubscriptionType,
};
use geminga_wire::TopicName;
use geminga_wire::pulsar::commands::ServerError;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::consumer_options::{Beginning, Mode, Options, Sharing};
use super::json::{BASE64, id_in, id_text, object, time_text};
use super::socket::{Ending, Socket};
use super::window::Window;
use super::{QUEUE_BYTES, refusal};
use crate::base::BrokerError;

/// An acknowledgement takes a bit for each message of its batch, and waits in memory while the topic moves.
const BATCH_MESSAGES_MAX: i32 = 1 << 16;
/// Under a steady flow of messages, the peer's frames are read after this many.
const SENT_IN_A_ROW_MAX: u32 = 256;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Frame {
    #[serde(rename = "type")]
    kind: Option<String>,
    message_id: Option<String>,
    permit_messages: Option<u32>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Delivery<'a> {
    message_id: String,
    payload: String,
    properties: BTreeMap<&'a str, &'a str>,
    publish_time: Option<String>,
    redelivery_count: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    event_time: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
}

fn delivery_of(message: &Message) -> Delivery<'_> {
    Delivery {
        message_id: id_text(&message.id()),
        payload: BASE64.encode(message.payload()),
        properties: message.properties().collect(),
        publish_time: time_text(message.publish_time()),
        redelivery_count: message.redelivery_count(),
        event_time: message.event_time().filter(|time| *time > 0).and_then(time_text),
        key: message.key(),
    }
}

fn notice_of(Gap { topic, cause, first, last, messages, .. }: Gap) -> Value {
    let (first, last) = (first.map(|first| first.to_string()), last.to_string());
    json!({"type": "gap", "topic": topic, "cause": cause, "first": first, "last": last, "messages": messages})
}

enum Source {
    Subscription { consumer: Consumer, is_shared: bool },
    Reader(Reader),
}

impl Source {
    fn inbox(&self) -> Inbox<'_> {
        match self {
            Self::Subscription { consumer, .. } => consumer.into(),
            Self::Reader(reader) => reader.into(),
        }
    }
}

pub(crate) struct WebConsumer {
    source: Source,
    window: Window,
    nack_delay: Duration,
    tells_gaps: bool,
}

impl WebConsumer {
    pub(crate) async fn read(client: Client, topic: &TopicName, options: Options) -> Result<Self, BrokerError> {
        let reader = client.reader(topic.as_str()).prefetch(options.queue()).prefetch_bytes(QUEUE_BYTES);
        let reader = options.consumer_name.iter().fold(reader, |reader, name| reader.name(name));
        let reader = reader.start(options.start()?).create().await.map_err(refusal)?;
        Ok(Self::of(Source::Reader(reader), &Options { ack_timeout_millis: 0, ..options }))
    }

    pub(crate) async fn subscribe(
        client: Client,
        topic: &TopicName,
        subscription: &str,
        options: Options,
    ) -> Result<Self, BrokerError> {
        let is_earliest = options.subscription_initial_position == Some(Beginning::Earliest);
        let kind = match options.subscription_type.unwrap_or(Sharing::Exclusive) {
            Sharing::Exclusive => SubscriptionType::Exclusive,
            Sharing::Failover => SubscriptionType::Failover,
            Sharing::Shared => SubscriptionType::Shared,
            Sharing::ByKey => SubscriptionType::KeyShared,
        };
        if (1..1000).contains(&options.ack_timeout_millis) {
            return Err(BrokerError::invalid("ackTimeoutMillis is 0 for none, or 1000 or more"));
        } else if options.subscription_mode == Some(Mode::NonDurable) {
            if kind != SubscriptionType::Exclusive || options.ack_timeout_millis > 0 {
                return Err(BrokerError::invalid(
                    "a NonDurable subscription is Exclusive, and has no ackTimeoutMillis",
                ));
            }
            let message_id = is_earliest.then(|| "earliest".into());
            return Self::read(client, topic, Options { message_id, ..options }).await;
        }
        let mut builder = (client.consumer(topic.as_str(), subscription))
            .subscription_type(kind)
            .initial_position(if is_earliest { InitialPosition::Earliest } else { InitialPosition::Latest })
            .priority(options.priority_level)
            .prefetch(options.queue())
            .prefetch_bytes(QUEUE_BYTES);
        if let Some(name) = &options.consumer_name {
            builder = builder.name(name);
        }
        if let Some(policy) = options.dead_letter()? {
            builder = builder.dead_letter(policy);
        }
        let is_shared = matches!(kind, SubscriptionType::Shared | SubscriptionType::KeyShared);
        Ok(Self::of(
            Source::Subscription { consumer: builder.subscribe().await.map_err(refusal)?, is_shared },
            &options,
        ))
    }

    fn of(source: Source, options: &Options) -> Self {
        let millis = |count: u32| Duration::from_millis(count.into());
        let is_pulled = options.pull_mode.as_ref().is_some_and(|text| text.eq_ignore_ascii_case("true"));
        let ack_timeout = Some(millis(options.ack_timeout_millis)).filter(|timeout| !timeout.is_zero());
        Self {
            source,
            window: Window::new(options.queue() as usize, is_pulled, ack_timeout),
            nack_delay: millis(options.negative_ack_redelivery_delay.unwrap_or(60_000)),
            tells_gaps: options.gaps,
        }
    }

    pub(crate) async fn serve(mut self, mut socket: Socket) {
        let outcome = self.converse(&mut socket).await;
        // First, so that whoever sees the socket closed finds its acknowledgements stored, and the subscription free.
        let ending = match (outcome, self.source) {
            (Ok(Unsubscribe), Source::Subscription { consumer, .. }) => {
                consumer.unsubscribe().await.map_or_else(Ending::refused, |()| Ending::done("unsubscribed"))
            }
            (Err(ending), Source::Subscription { consumer, .. }) => {
                let flushed = if ending.is_by_peer() { consumer.flush().await } else { Ok(()) };
                let _ = consumer.close().await;
                flushed.map_or_else(Ending::failed, |()| ending)
            }
            (outcome, Source::Reader(_)) => outcome.err().unwrap_or_else(|| Ending::done("unsubscribed")),
        };
        socket.close(ending).await;
    }

    async fn converse(&mut self, socket: &mut Socket) -> Result<Unsubscribe, Ending> {
        let mut in_a_row = 0;
        loop {
            self.ask_again();
            let takes_events = self.window.has_room() && in_a_row < SENT_IN_A_ROW_MAX;
            tokio::select! {
                biased;
                event = poll_fn(|context| self.source.inbox().poll(context, takes_events)) => {
                    in_a_row += 1;
                    self.deliver(event, socket).await?;
                }
                text = socket.receive(true) => {
                    if let Some(unsubscribe) = self.obey(&text?, socket).await? {
                        return Ok(unsubscribe);
                    }
                }
                () = std::future::ready(()), if in_a_row >= SENT_IN_A_ROW_MAX => in_a_row = 0,
                Some(()) = OptionFuture::from(self.window.next_due().map(sleep_until)) => {}
            }
        }
    }

    fn ask_again(&mut self) {
        while let Source::Subscription { consumer, is_shared } = &self.source
            && let Some(id) = self.window.take_due(Instant::now())
        {
            consumer.nack(id);
            if !is_shared {
                self.window.rewind(id.partition());
            }
        }
    }

    async fn deliver(&mut self, event: geminga_client::Result<Event>, socket: &mut Socket) -> Result<(), Ending> {
        match event {
            Ok(Event::Message(message)) => {
                self.window.sent(message.id(), Instant::now());
                socket.send(&delivery_of(&message)).await
            }
            Ok(Event::Gap(gap)) if self.tells_gaps => socket.send(&notice_of(gap)).await,
            Ok(_) => Ok(()),
            Err(error) if error.kind() == ErrorKind::Unauthorized => Err(Ending::refused(error)),
            Err(error) if error.code() == Some(ServerError::TooManyRequests) => Err(Ending::out_of_memory()),
            Err(error) => Err(Ending::failed(error)),
        }
    }

    async fn obey(&mut self, text: &str, socket: &mut Socket) -> Result<Option<Unsubscribe>, Ending> {
        let frame: Frame = object(text).map_err(|why| Ending::malformed(format!("the frame is invalid: {why}")))?;
        let named = || {
            let id = id_in(frame.message_id.as_deref().ok_or("the frame has no messageId")?)?;
            if id.batch_index.is_some_and(|index| index >= 0) && !(1..=BATCH_MESSAGES_MAX).contains(&id.batch_size()) {
                return Err("give the messageId as it came with the message".into());
            }
            Ok::<_, String>(MessageId::from_wire(&id))
        };
        match (frame.kind.as_deref(), &self.source) {
            (Some("isEndOfTopic"), source) => socket.send(&json!({"endOfTopic": source.inbox().has_ended()})).await?,
            (Some("unsubscribe"), _) => return Ok(Some(Unsubscribe)),
            (Some("permit"), _) => {
                let count =
                    frame.permit_messages.ok_or_else(|| Ending::malformed("the frame has no permitMessages"))?;
                self.window.permit(count.into());
            }
            (Some("negativeAcknowledge"), Source::Reader(_)) => {
                return Err(Ending::refused("only a durable subscription takes negativeAcknowledge"));
            }
            (_, Source::Reader(_)) => self.window.settle_any(),
            (Some("negativeAcknowledge"), _) => {
                let id = named().map_err(Ending::malformed)?;
                id.into_iter().for_each(|id| self.window.nack(id, Instant::now(), self.nack_delay));
            }
            (None | Some("acknowledge"), Source::Subscription { consumer, .. }) => {
                if let Some(id) = named().map_err(Ending::malformed)? {
                    self.window.settle(&id);
                    consumer.ack(id);
                }
            }
            // Pulsar would take a mistyped nack for an acknowledgement.
            (Some(other), _) => return Err(Ending::malformed(format!("{other:.40} is not a type of frame"))),
        }
        Ok(None)
    }
}

struct Unsubscribe;
