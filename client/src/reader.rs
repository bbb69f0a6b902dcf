use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use geminga_wire::pulsar::commands::SubType;

use crate::receiver::{Order, PREFETCH_DEFAULT, Receiver, Settings};
use crate::{Client, Error, Event, Message, MessageId, Result, Start};

/// The settings of a [`Reader`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ReaderBuilder(Settings);

impl ReaderBuilder {
    pub(crate) fn new(client: Client, topic: &str) -> Self {
        let (topic, kind) = (topic.into(), SubType::Exclusive);
        Self(Settings {
            client,
            topic,
            subscription: None,
            name: None,
            kind,
            start: Start::Earliest,
            prefetch: PREFETCH_DEFAULT,
        })
    }

    /// Earliest by default.
    pub fn start(self, start: Start) -> Self {
        Self(Settings { start, ..self.0 })
    }

    /// How many messages are fetched ahead: 1,000 by default. The last batch may go beyond it.
    pub fn prefetch(self, messages: u32) -> Self {
        Self(Settings { prefetch: messages.clamp(1, 1 << 30), ..self.0 })
    }

    /// Connects the reader.
    pub async fn create(self) -> Result<Reader> {
        Receiver::connect(self.0).await.map(|receiver| Reader { receiver, has_expired: false })
    }
}

/// A stream of a topic's messages, each once and in order. It keeps no data from being deleted for long.
///
/// If its next messages have been deleted, the stream yields [`ErrorKind::CursorExpired`](crate::ErrorKind) and ends,
/// until a seek. A reader that would rather go on calls [`Reader::next_event`]. Both are cancel-safe.
pub struct Reader {
    receiver: Receiver,
    has_expired: bool,
}

impl Reader {
    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        let event = ready!(self.receiver.poll_event(context));
        // This tells the broker that it need not hold the entry any longer.
        if let Some(Ok(Event::Message(message))) = &event
            && message.id.ends_entry()
        {
            self.receiver.ack_cumulative(message.id);
        }
        Poll::Ready(event)
    }

    /// The next message, or word of the messages that were deleted before it.
    pub async fn next_event(&mut self) -> Option<Result<Event>> {
        std::future::poll_fn(|context| self.poll_event(context)).await
    }

    /// Goes on from `start`.
    pub async fn seek(&mut self, start: Start) -> Result<()> {
        self.receiver.order(Order::Seek(start)).await.map(|_| self.has_expired = false)
    }

    /// Goes on from the first message that the broker appended at or after `time`, in milliseconds since the Unix epoch.
    pub async fn seek_to_time(&mut self, time: u64) -> Result<()> {
        self.receiver.order(Order::SeekTime(time)).await.map(|_| self.has_expired = false)
    }

    /// The id of the topic's last readable message.
    pub async fn last_message_id(&self) -> Result<Option<MessageId>> {
        self.receiver.order(Order::LastMessageId).await
    }

    /// Disconnects. Dropping it does the same without waiting.
    pub async fn close(self) -> Result<()> {
        self.receiver.order(Order::Close).await.map(drop)
    }
}

impl Stream for Reader {
    type Item = Result<Message>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_expired {
            return Poll::Ready(None);
        }
        self.poll_event(context).map(|event| match event? {
            Ok(Event::Message(message)) => Some(Ok(message)),
            Ok(Event::Gap(gap)) => {
                self.has_expired = true;
                Some(Err(Error::expired(gap)))
            }
            Err(error) => Some(Err(error)),
        })
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}
