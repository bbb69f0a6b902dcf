use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::Shared;
use geminga_wire::Position;
use geminga_wire::clock::{Clock, SystemClock};
use geminga_wire::pulsar::commands::Send;
use geminga_wire::pulsar::{MessageMetadata, Payload, SingleMessageMetadata, push_to_batch};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use super::Receipt;
use crate::{OutgoingMessage, Result};

const MESSAGES_MAX: u32 = 4096;

/// Where the entry is stored, and its size if it is a batch.
type Stored = Result<(Position, Option<u32>)>;
pub(super) type Outcome = Shared<oneshot::Receiver<Stored>>;

/// No less than the message takes in an entry, apart from a few bytes of framing.
pub(super) fn size_of(message: &OutgoingMessage) -> usize {
    let properties = message.properties.iter().map(|property| property.key.len() + property.value.len() + 16);
    message.payload.len() + message.key.as_ref().map_or(0, String::len) + properties.sum::<usize>()
}

/// The messages of one entry, from the first being queued until the broker's answer.
pub(super) struct Batch {
    content: Content,
    count: u32,
    is_batch: bool,
    pub(super) queued_at: Instant,
    memory: OwnedSemaphorePermit,
    outcome: Outcome,
    teller: oneshot::Sender<Stored>,
}

enum Content {
    Single(OutgoingMessage),
    Growing(Vec<u8>),
    Sealed(Send, Bytes),
}

impl Batch {
    pub(super) fn starting_with(
        message: OutgoingMessage,
        memory: OwnedSemaphorePermit,
        is_batch: bool,
    ) -> (Self, Receipt) {
        let (teller, outcome) = oneshot::channel();
        let content = if is_batch {
            let mut content = Vec::new();
            push(&mut content, &message);
            Content::Growing(content)
        } else {
            Content::Single(message)
        };
        let batch =
            Self { content, count: 1, is_batch, queued_at: Instant::now(), memory, outcome: outcome.shared(), teller };
        let receipt = Receipt { outcome: batch.outcome.clone(), index: 0 };
        (batch, receipt)
    }

    pub(super) fn can_grow(&self) -> bool {
        matches!(self.content, Content::Growing(_)) && self.count < MESSAGES_MAX
    }

    pub(super) fn has_room_for(&self, size: usize, limit: usize) -> bool {
        self.can_grow() && matches!(&self.content, Content::Growing(content) if content.len() + size <= limit)
    }

    pub(super) fn add(&mut self, message: &OutgoingMessage, memory: OwnedSemaphorePermit) -> Receipt {
        if let Content::Growing(content) = &mut self.content {
            push(content, message);
        }
        self.memory.merge(memory);
        self.count += 1;
        Receipt { outcome: self.outcome.clone(), index: self.count - 1 }
    }

    /// The frame's parts. The first call takes sequence ids from `next_sequence`; a resend repeats them.
    pub(super) fn seal(&mut self, producer_name: &str, next_sequence: &mut u64) -> (Send, Bytes) {
        let mut metadata = MessageMetadata {
            producer_name: producer_name.into(),
            sequence_id: *next_sequence,
            ..MessageMetadata::default()
        };
        let highest = self.is_batch.then_some(*next_sequence + u64::from(self.count) - 1);
        let content = match &mut self.content {
            Content::Sealed(send, payload) => return (send.clone(), payload.clone()),
            Content::Single(message) => {
                let OutgoingMessage { payload, key, properties, event_time } = std::mem::take(message);
                (metadata.partition_key, metadata.properties, metadata.event_time) = (key, properties, event_time);
                payload
            }
            Content::Growing(content) => {
                (metadata.num_messages_in_batch, metadata.highest_sequence_id) = (Some(self.count as i32), highest);
                std::mem::take(content).into()
            }
        };
        (metadata.publish_time, metadata.uncompressed_size) = (SystemClock.now(), Some(content.len() as u32));
        let send = Send {
            producer_id: 0,
            sequence_id: *next_sequence,
            num_messages: Some(self.count as i32),
            highest_sequence_id: highest,
            ..Send::default()
        };
        let payload = Payload::encode(&metadata, &content);
        *next_sequence += u64::from(self.count);
        self.content = Content::Sealed(send.clone(), payload.clone());
        (send, payload)
    }

    pub(super) fn sequence_id(&self) -> Option<u64> {
        if let Content::Sealed(send, _) = &self.content { Some(send.sequence_id) } else { None }
    }

    pub(super) fn finish(self, outcome: Result<Position>) {
        let _ = self.teller.send(outcome.map(|position| (position, self.is_batch.then_some(self.count))));
    }
}

fn push(content: &mut Vec<u8>, message: &OutgoingMessage) {
    let metadata = SingleMessageMetadata {
        properties: message.properties.clone(),
        partition_key: message.key.clone(),
        payload_size: message.payload.len() as i32,
        event_time: message.event_time,
        ..SingleMessageMetadata::default()
    };
    push_to_batch(content, &metadata, &message.payload);
}
