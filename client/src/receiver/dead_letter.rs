//! Moves messages that have come too often to their dead-letter topic, and only then acknowledges them.

use std::sync::Arc;
use std::time::Duration;

use geminga_wire::{Task, TopicName};
use tokio::sync::mpsc;

use super::{ReceiverCore, Settings};
use crate::{Error, Message, MessageId, OutgoingMessage, Producer, ProducerBuilder, Receipt, Result};

const RETRY_DELAY: Duration = Duration::from_secs(1);
const IN_FLIGHT_MAX: usize = 1000;

/// Where messages go that have been asked for again too often. See
/// [`ConsumerBuilder::dead_letter`](crate::ConsumerBuilder::dead_letter).
#[derive(Clone, Debug)]
#[must_use]
pub struct DeadLetter {
    pub(crate) max_redeliveries: u32,
    pub(crate) topic: Option<String>,
    pub(crate) initial_subscription: Option<String>,
}

impl DeadLetter {
    /// The application gets a message once, and then up to `max_redeliveries` times more.
    pub fn after(max_redeliveries: u32) -> Self {
        Self { max_redeliveries, topic: None, initial_subscription: None }
    }

    /// `TOPIC-SUBSCRIPTION-DLQ` by default, which all partitions of a topic share.
    pub fn topic(self, topic: impl Into<String>) -> Self {
        Self { topic: Some(topic.into()), ..self }
    }

    /// Makes this subscription on the dead-letter topic before the first letter. Without any, letters stay only as long
    /// as retention keeps them.
    pub fn initial_subscription(self, name: impl Into<String>) -> Self {
        Self { initial_subscription: Some(name.into()), ..self }
    }
}

fn suffix(settings: &Settings) -> String {
    format!("-{}-DLQ", settings.subscription.as_deref().unwrap_or_default())
}

/// A pattern must not match these, or dead letters would go round for ever.
pub(super) fn is_destination(settings: &Settings, topic: &TopicName) -> bool {
    settings.dead_letter.as_ref().is_some_and(|policy| match &policy.topic {
        Some(name) => name.parse() == Ok(topic.whole()),
        None => topic.whole().as_str().ends_with(&suffix(settings)),
    })
}

/// Takes messages with their weight in the partition's window, which bounds the queue.
pub(super) struct DeadLetters {
    queue: mpsc::UnboundedSender<(Message, usize)>,
    pub(super) redeliveries_max: u32,
    _task: Task,
}

impl DeadLetters {
    pub(super) fn start(core: &Arc<ReceiverCore>, topic: &TopicName) -> Option<Self> {
        let (settings, source) = (&core.settings, topic.whole());
        let policy = settings.dead_letter.as_ref()?;
        let destination = policy.topic.clone().unwrap_or_else(|| format!("{source}{}", suffix(settings)));
        let mut builder = settings.client.producer(&destination).batch_bytes(0).chunking(true);
        builder.initial_subscription = policy.initial_subscription.clone();
        let (queue, letters) = mpsc::unbounded_channel();
        let task = Task::spawn(Forwarder { core: core.clone(), source, builder, producer: None }.run(letters));
        Some(Self { queue, redeliveries_max: policy.max_redeliveries, _task: task })
    }

    pub(super) fn push(&self, message: Message, bytes: usize) {
        let _ = self.queue.send((message, bytes));
    }
}

struct Forwarder {
    core: Arc<ReceiverCore>,
    source: TopicName,
    builder: ProducerBuilder,
    /// Made for the first letter, so that there is no topic until then.
    producer: Option<Producer>,
}

impl Forwarder {
    async fn run(mut self, mut queue: mpsc::UnboundedReceiver<(Message, usize)>) {
        let mut letters = Vec::new();
        while queue.recv_many(&mut letters, IN_FLIGHT_MAX).await > 0 {
            let mut receipts: Vec<Result<Receipt>> = Vec::new();
            for (message, _) in &letters {
                receipts.push(match receipts.last() {
                    Some(Err(error)) if self.producer.is_none() => Err(error.clone()),
                    _ => self.send(message).await,
                });
            }
            let mut failed = Vec::new();
            for ((message, bytes), receipt) in letters.drain(..).zip(receipts) {
                match async { receipt?.await }.await {
                    Ok(_) => self.settle(&message.id, bytes, true),
                    Err(error) => failed.push((message.id, bytes, error)),
                }
            }
            if let Some((id, _, error)) = failed.first() {
                // It has no log that its user could read.
                if self.core.settings.is_embedded() {
                    let told = Error::new(error.kind(), format!("dead letters cannot be stored: {error}"));
                    self.core.state.lock().fail(id.origin, told, &self.core.settings);
                }
                tracing::warn!(topic = %self.source, %error, "dead letters cannot be stored, and will be tried again");
                self.producer = None;
                tokio::time::sleep(RETRY_DELAY).await;
                failed.into_iter().for_each(|(id, bytes, _)| self.settle(&id, bytes, false));
            }
        }
    }

    async fn send(&mut self, message: &Message) -> Result<Receipt> {
        let letter = self.letter_of(message);
        match &self.producer {
            Some(producer) => producer.send(letter).await,
            None => self.producer.insert(self.builder.clone().create().await?).send(letter).await,
        }
    }

    /// With the properties that Pulsar's Java client adds, and its form of an id.
    fn letter_of(&self, message: &Message) -> OutgoingMessage {
        let id = message.id;
        let index = id.batch_index().map_or(String::new(), |index| format!(":{index}"));
        let added = [
            ("REAL_TOPIC", self.source.to_string()),
            ("REAL_SUBSCRIPTION", self.core.settings.subscription.clone().unwrap_or_default()),
            ("ORIGIN_MESSAGE_ID", format!("{}:{}{index}", id.position, id.partition().map_or(-1, i64::from))),
        ];
        let missing = added.into_iter().filter(|(name, _)| message.property(name).is_none());
        missing.fold(message.content.clone(), |letter, (name, value)| letter.property(name, value))
    }

    fn settle(&self, id: &MessageId, bytes: usize, is_stored: bool) {
        if let Some(partition) = self.core.state.lock().partitions.get_mut(&id.origin) {
            if is_stored {
                partition.ack(id)
            } else {
                partition.redeliver(id.position)
            }
            partition.window.release(bytes);
            partition.send_permits();
        }
    }
}
