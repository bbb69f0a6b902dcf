use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::Stream;

use crate::discovery::Topics;
use crate::receiver::{Order, Receiver, Settings};
use crate::{Client, Error, Event, Message, MessageId, Result, Start};

/// The settings of a [`Reader`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ReaderBuilder(Settings);

impl Client {
    /// Begins a reader, whose place the broker does not store.
    pub fn reader(&self, topic: &str) -> ReaderBuilder {
        ReaderBuilder::new(self.clone(), topic)
    }
}

impl ReaderBuilder {
    fn new(client: Client, topic: &str) -> Self {
        Self(Settings::new(client, Topics::named(topic), None, Start::Earliest))
    }

    /// Earliest by default. To start from a message of a partitioned topic, read its partition: [`Message::topic`].
    pub fn start(self, start: Start) -> Self {
        Self(Settings { start, ..self.0 })
    }

    /// The name that stats show.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self(Settings { name: Some(name.into()), ..self.0 })
    }

    /// How many messages are fetched ahead from each partition: 1,000 by default. The last batch may go beyond it.
    pub fn prefetch(self, messages: u32) -> Self {
        Self(Settings { prefetch: messages.clamp(1, 1 << 30), ..self.0 })
    }

    /// As [`ConsumerBuilder::prefetch_bytes`](crate::ConsumerBuilder::prefetch_bytes), but no message comes twice.
    pub fn prefetch_bytes(self, prefetch_bytes: usize) -> Self {
        Self(Settings { prefetch_bytes, ..self.0 })
    }

    /// Where the topic has been compacted, gets only each key's last message.
    pub fn read_compacted(self, read_compacted: bool) -> Self {
        Self(Settings { read_compacted, ..self.0 })
    }

    /// Connects the reader, to every partition.
    pub async fn create(self) -> Result<Reader> {
        Receiver::connect(self.0).await.map(|receiver| Reader { receiver, has_expired: false })
    }
}

/// A stream of a topic's messages, each once and in order within its partition. It keeps no data from being deleted for long.
///
/// If its next messages have been deleted, the stream yields [`ErrorKind::CursorExpired`](crate::ErrorKind) and ends,
/// until a seek. A reader that would rather go on calls [`Reader::next_event`]. Both are cancel-safe, and end where a
/// terminated topic does.
///
/// ```no_run
/// # async fn example(client: geminga_client::Client) -> geminga_client::Result<()> {
/// use futures_util::StreamExt;
///
/// let mut reader = client.reader("prices").read_compacted(true).create().await?;
/// while let Some(message) = reader.next().await.transpose()? {
///     println!("{:?} costs {}", message.key(), message.json::<f64>()?);
/// }
/// # Ok(()) }
/// ```
pub struct Reader {
    receiver: Receiver,
    has_expired: bool,
}

impl Reader {
    pub(crate) fn receiver(&self) -> &Receiver {
        &self.receiver
    }

    /// The next message, or word of the messages that were deleted before it.
    pub async fn next_event(&mut self) -> Option<Result<Event>> {
        std::future::poll_fn(|context| self.receiver.poll_event(context)).await
    }

    /// Goes on from `start`. A message's id moves only its own partition.
    pub async fn seek(&mut self, start: Start) -> Result<()> {
        self.receiver.order(Order::Seek(start)).await.map(|_| self.has_expired = false)
    }

    /// Goes on from the first message that the broker appended at or after `time`, in milliseconds since the Unix epoch.
    pub async fn seek_to_time(&mut self, time: u64) -> Result<()> {
        self.receiver.order(Order::SeekTime(time)).await.map(|_| self.has_expired = false)
    }

    /// The id of the topic's last readable message. It fails if there are several partitions.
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
        self.receiver.poll_event(context).map(|event| match event? {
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
