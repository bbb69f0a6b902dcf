use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use geminga_wire::pulsar::commands::SubType;

use crate::receiver::{Order, PREFETCH_DEFAULT, Receiver, Settings};
use crate::{Client, Error, ErrorKind, Event, Message, MessageId, Result, Start};

/// How a subscription's messages are divided among its consumers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SubscriptionType {
    /// One consumer gets all, in order.
    #[default]
    Exclusive,
    /// Any number take turns, an entry at a time.
    Shared,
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

impl ConsumerBuilder {
    pub(crate) fn new(client: Client, topic: &str, subscription: &str) -> Self {
        let (topic, subscription) = (topic.into(), Some(subscription.into()));
        Self(Settings {
            client,
            topic,
            subscription,
            name: None,
            kind: SubType::Exclusive,
            start: Start::Latest,
            prefetch: PREFETCH_DEFAULT,
        })
    }

    /// Exclusive by default.
    pub fn subscription_type(self, kind: SubscriptionType) -> Self {
        Self(Settings {
            kind: if kind == SubscriptionType::Shared { SubType::Shared } else { SubType::Exclusive },
            ..self.0
        })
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

    /// How many messages are fetched ahead: 1,000 by default. The last batch may go beyond it.
    pub fn prefetch(self, messages: u32) -> Self {
        Self(Settings { prefetch: messages.clamp(1, 1 << 30), ..self.0 })
    }

    /// Connects the consumer. Once this returns, the subscription is durable.
    pub async fn subscribe(self) -> Result<Consumer> {
        Receiver::connect(self.0).await.map(Consumer)
    }
}

/// A stream of a subscription's messages. Whatever it does not acknowledge comes again.
///
/// The stream logs gaps as warnings. [`Consumer::next_event`] returns them instead. Both are cancel-safe.
pub struct Consumer(Receiver);

impl Consumer {
    /// The next message, or word of what a TTL, a quota, hard retention or an operator took from the subscription.
    pub async fn next_event(&mut self) -> Option<Result<Event>> {
        std::future::poll_fn(|context| self.0.poll_event(context)).await
    }

    /// Acknowledges one message, in the background. [`Consumer::flush`] waits until that is stored.
    pub fn ack(&self, id: MessageId) {
        self.0.ack(id);
    }

    /// Acknowledges a message and all before it. A Shared subscription cannot.
    pub fn ack_cumulative(&self, id: MessageId) -> Result<()> {
        if self.0.is_shared() {
            return Err(Error::new(ErrorKind::Invalid, "a Shared subscription takes no cumulative acknowledgement"));
        }
        self.0.ack_cumulative(id);
        Ok(())
    }

    /// Asks for a message again, with the unacknowledged rest of its entry. An Exclusive subscription starts over
    /// from its oldest unacknowledged message.
    pub fn nack(&self, id: MessageId) {
        self.0.nack(id);
    }

    /// Waits until the acknowledgements so far are durable. If some went with a lost connection since the last call, it
    /// fails with [`ErrorKind::OutcomeUnknown`].
    pub async fn flush(&self) -> Result<()> {
        self.0.order(Order::Flush).await.map(drop)
    }

    /// Moves the whole subscription, forward or back.
    pub async fn seek(&mut self, start: Start) -> Result<()> {
        self.0.order(Order::Seek(start)).await.map(drop)
    }

    /// Moves it to the first message that the broker appended at or after `time`, in milliseconds since the Unix epoch.
    pub async fn seek_to_time(&mut self, time: u64) -> Result<()> {
        self.0.order(Order::SeekTime(time)).await.map(drop)
    }

    /// The id of the topic's last readable message.
    pub async fn last_message_id(&self) -> Result<Option<MessageId>> {
        self.0.order(Order::LastMessageId).await
    }

    /// Deletes the subscription, which must have no other consumer.
    pub async fn unsubscribe(self) -> Result<()> {
        self.0.order(Order::Unsubscribe).await.map(drop)
    }

    /// Sends the last acknowledgements, and disconnects. Dropping it does the same without waiting.
    pub async fn close(self) -> Result<()> {
        self.0.order(Order::Close).await.map(drop)
    }
}

impl Stream for Consumer {
    type Item = Result<Message>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            match ready!(self.0.poll_event(context)) {
                Some(Ok(Event::Gap(gap))) => tracing::warn!("the subscription has a gap: {gap}"),
                Some(Ok(Event::Message(message))) => return Poll::Ready(Some(Ok(message))),
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => return Poll::Ready(None),
            }
        }
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").finish_non_exhaustive()
    }
}
