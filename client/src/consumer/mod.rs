mod settings;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::Stream;

pub use self::settings::{ConsumerBuilder, InitialPosition, SubscriptionType};
use crate::receiver::{Order, Receiver};
use crate::{Error, ErrorKind, Event, Message, MessageId, Result, Start};

/// A stream of a subscription's messages. Whatever it does not acknowledge comes again.
///
/// The stream logs gaps as warnings. [`Consumer::next_event`] returns them instead. Both are cancel-safe. They go on
/// after an error, and end once every topic has failed for good, or is terminated and acknowledged to its end.
///
/// ```no_run
/// # fn serve(_: Vec<String>) -> bool { true }
/// # async fn example(client: geminga_client::Client) -> geminga_client::Result<()> {
/// use std::time::Duration;
/// use futures_util::StreamExt;
/// use geminga_client::{DeadLetter, SubscriptionType};
///
/// let mut consumer = client
///     .consumer("orders", "kitchen")
///     .subscription_type(SubscriptionType::Shared)
///     .nack_backoff(Duration::from_secs(1), Duration::from_secs(60))
///     .dead_letter(DeadLetter::after(5).initial_subscription("manager"))
///     .subscribe()
///     .await?;
/// while let Some(message) = consumer.next().await.transpose()? {
///     if message.json().is_ok_and(serve) { consumer.ack(message.id()) } else { consumer.nack(message.id()) }
/// }
/// consumer.close().await
/// # }
/// ```
pub struct Consumer(Receiver);

impl Consumer {
    pub(crate) fn receiver(&self) -> &Receiver {
        &self.0
    }

    /// The next message, or word of what a TTL, a quota, hard retention or an operator took from the subscription.
    pub async fn next_event(&mut self) -> Option<Result<Event>> {
        std::future::poll_fn(|context| self.0.poll_event(context)).await
    }

    /// Acknowledges one message, in the background. [`Consumer::flush`] waits until that is stored.
    pub fn ack(&self, id: MessageId) {
        self.0.ack(id);
    }

    /// Acknowledges a message and all before it in its topic or partition. Shared and Key_Shared subscriptions cannot.
    pub fn ack_cumulative(&self, id: MessageId) -> Result<()> {
        if self.0.settings().is_shared() {
            return Err(Error::new(
                ErrorKind::Invalid,
                "a Shared or Key_Shared subscription takes no cumulative acknowledgement",
            ));
        }
        self.0.ack_cumulative(id)
    }

    /// Asks for a message again, with the unacknowledged rest of its entry. An Exclusive or Failover subscription starts
    /// over from its oldest unacknowledged message. [`ConsumerBuilder::nack_backoff`] says how soon.
    pub fn nack(&self, id: MessageId) {
        self.0.nack(id);
    }

    /// Waits until the acknowledgements so far are durable. If some went with a lost connection since the last call, it
    /// fails with [`ErrorKind::OutcomeUnknown`].
    ///
    /// ```no_run
    /// # async fn example(consumer: geminga_client::Consumer, id: geminga_client::MessageId) -> geminga_client::Result<()> {
    /// consumer.ack(id);
    /// consumer.flush().await?; // It will not come again, even if the broker crashes now.
    /// # Ok(()) }
    /// ```
    pub async fn flush(&self) -> Result<()> {
        self.0.order(Order::Flush).await.map(drop)
    }

    /// Moves the whole subscription, forward or back. A message's id moves only its own topic or partition.
    pub async fn seek(&mut self, start: Start) -> Result<()> {
        self.0.order(Order::Seek(start)).await.map(drop)
    }

    /// Moves it to the first message that the broker appended at or after `time`, in milliseconds since the Unix epoch.
    pub async fn seek_to_time(&mut self, time: u64) -> Result<()> {
        self.0.order(Order::SeekTime(time)).await.map(drop)
    }

    /// The id of the topic's last readable message. It fails if there are several topics or partitions.
    pub async fn last_message_id(&self) -> Result<Option<MessageId>> {
        self.0.order(Order::LastMessageId).await
    }

    /// Deletes the subscription, which must have no other consumer.
    pub async fn unsubscribe(self) -> Result<()> {
        self.0.order(Order::Unsubscribe).await.map(drop)
    }

    /// Sends the last acknowledgements, waits until they are durable, and disconnects. What was fetched ahead goes back
    /// to the subscription. Dropping it sends them too, in the background.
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
        f.debug_struct("Consumer").field("subscription", &self.0.settings().subscription).finish_non_exhaustive()
    }
}
