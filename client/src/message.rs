use std::fmt;

use bytes::Bytes;
use geminga_wire::Position;
use geminga_wire::admin::{Cause, counted};
use geminga_wire::pulsar::{KeyValue, MessageIdData};

/// Names one message of a topic. Ids rise in the order of publishing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageId {
    pub(crate) position: Position,
    /// Its index in its batch, and the batch's size.
    pub(crate) batch: Option<(u32, u32)>,
}

impl MessageId {
    /// The entry that holds the message.
    pub fn position(&self) -> Position {
        self.position
    }

    /// Its index within that entry, if the entry is a batch.
    pub fn batch_index(&self) -> Option<u32> {
        self.batch.map(|(index, _)| index)
    }

    pub(crate) fn ends_entry(&self) -> bool {
        self.batch.is_none_or(|(index, size)| index + 1 >= size)
    }
}

/// The id of a whole entry.
impl From<Position> for MessageId {
    fn from(position: Position) -> Self {
        Self { position, batch: None }
    }
}

/// `segment:entry`, and `:index` in a batch.
impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.position)?;
        self.batch_index().map_or(Ok(()), |index| write!(f, ":{index}"))
    }
}

/// Where reading begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest readable message.
    Earliest,
    /// At the next message to be published.
    Latest,
    /// At this message.
    At(MessageId),
    /// At the message after this one.
    After(MessageId),
}

impl Start {
    /// An entry, and whether all of it lies before the start.
    pub(crate) fn to_wire(self) -> (MessageIdData, bool) {
        match self {
            Self::Earliest => (MessageIdData::earliest(), false),
            Self::Latest => (MessageIdData::latest(), false),
            Self::At(id) => (id.position.into(), false),
            Self::After(id) => (id.position.into(), id.ends_entry()),
        }
    }

    /// Brokers begin at a whole entry, and leave the rest to the client.
    pub(crate) fn admits(self, id: MessageId) -> bool {
        let place = |id: MessageId, whole: u32| (id.position, id.batch_index().unwrap_or(whole));
        match self {
            Self::Earliest | Self::Latest => true,
            Self::At(start) => place(id, u32::MAX) >= place(start, 0),
            Self::After(start) => place(id, 0) > place(start, u32::MAX),
        }
    }
}

/// A message to publish. Text and bytes convert into one.
#[derive(Clone, Debug, Default)]
pub struct OutgoingMessage {
    pub(crate) payload: Bytes,
    pub(crate) key: Option<String>,
    pub(crate) properties: Vec<KeyValue>,
    pub(crate) event_time: Option<u64>,
}

impl OutgoingMessage {
    /// One with only a payload.
    pub fn new(payload: impl Into<Bytes>) -> Self {
        Self { payload: payload.into(), ..Self::default() }
    }

    /// Sets its key.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Adds a property.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.properties.push(KeyValue { key: name.into(), value: value.into() });
        self
    }

    /// Sets when its event happened, in milliseconds since the Unix epoch. No policy looks at it.
    pub fn event_time(self, time: u64) -> Self {
        Self { event_time: Some(time), ..self }
    }
}

macro_rules! from_payload {
    ($($payload:ty),*) => {$(
        impl From<$payload> for OutgoingMessage {
            fn from(payload: $payload) -> Self {
                Self::new(payload)
            }
        }
    )*};
}

from_payload!(Bytes, Vec<u8>, String);

impl From<&[u8]> for OutgoingMessage {
    fn from(payload: &[u8]) -> Self {
        Self::new(Bytes::copy_from_slice(payload))
    }
}

impl From<&str> for OutgoingMessage {
    fn from(payload: &str) -> Self {
        payload.as_bytes().into()
    }
}

/// A received message.
#[derive(Clone, Debug)]
pub struct Message {
    pub(crate) id: MessageId,
    pub(crate) content: OutgoingMessage,
    pub(crate) publish_time: u64,
    pub(crate) redelivery_count: u32,
}

impl Message {
    /// What acknowledges it, and seeks to it.
    pub fn id(&self) -> MessageId {
        self.id
    }

    /// Its content, which shares memory with the rest of its batch.
    pub fn payload(&self) -> &Bytes {
        &self.content.payload
    }

    /// Its key.
    pub fn key(&self) -> Option<&str> {
        self.content.key.as_deref()
    }

    /// Its properties, as names and values.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.content.properties.iter().map(|property| (property.key.as_str(), property.value.as_str()))
    }

    /// By its producer's clock, in milliseconds since the Unix epoch.
    pub fn publish_time(&self) -> u64 {
        self.publish_time
    }

    /// What its producer gave as [`OutgoingMessage::event_time`].
    pub fn event_time(&self) -> Option<u64> {
        self.content.event_time
    }

    /// How often consumers of a Shared subscription have asked for its entry again.
    pub fn redelivery_count(&self) -> u32 {
        self.redelivery_count
    }
}

/// Messages that a consumer or reader was moved past.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// What took them.
    pub cause: Cause,
    /// The first entry. It is unknown after a seek by time.
    pub first: Option<Position>,
    /// The last entry.
    pub last: Position,
    /// How many, where the broker can prove it.
    pub messages: Option<u64>,
    /// The first entry that was still there, unless none was.
    pub first_available: Option<Position>,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.messages.map_or("messages".into(), |count| counted(count, "message"));
        let from = self.first.map_or(String::new(), |first| format!(" from {first}"));
        write!(f, "{count}{from} through {} went unread ({})", self.last, self.cause)?;
        self.first_available.map_or(Ok(()), |next| write!(f, "; the first available is {next}"))
    }
}

/// What comes next from a consumer or reader.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A message.
    Message(Message),
    /// Messages that will not come.
    Gap(Gap),
}
