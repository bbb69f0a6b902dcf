use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::Shared;
use geminga_wire::Position;
use geminga_wire::clock::{Clock, SystemClock};
use geminga_wire::pulsar::commands::Send;
use geminga_wire::pulsar::{Compression, MessageMetadata, Payload, SingleMessageMetadata, push_to_batch};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use super::Receipt;
use crate::message::Extras;
use crate::{MessageId, OutgoingMessage, Result, TransactionId};

const MESSAGES_MAX: u32 = 4096;

/// The id of the entry's first message.
pub(super) type Outcome = Shared<oneshot::Receiver<Result<MessageId>>>;

/// No less than the message takes in an entry, apart from a few bytes of framing.
pub(super) fn size_of(message: &OutgoingMessage) -> usize {
    let properties = message.properties.iter().map(|property| property.key.len() + property.value.len() + 16);
    let clusters = message.extras.iter().flat_map(|extras| &extras.clusters).map(|name| name.len() + 8);
    message.payload.len() + message.key.as_ref().map_or(0, String::len) + properties.chain(clusters).sum::<usize>()
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packing {
    Alone,
    AnyKeys,
    OneKey,
}

/// What a partition's entries are sealed with.
pub(super) struct Sealer {
    pub(super) producer_name: String,
    pub(super) next_sequence: u64,
    pub(super) compression: Compression,
    /// A larger message is cut into chunks.
    pub(super) chunk_above: Option<usize>,
}

/// The messages of one entry, or one message's chunks, from being queued until the broker's last answer.
pub(super) struct Batch {
    content: Content,
    /// That of all its messages, if it takes no other.
    pub(super) key: Option<String>,
    /// The lowest and the highest, if the application numbers its messages.
    sequence_ids: Option<(u64, u64)>,
    transaction: Option<TransactionId>,
    count: u32,
    packing: Packing,
    pub(super) queued_at: Instant,
    memory: OwnedSemaphorePermit,
    outcome: Outcome,
    teller: oneshot::Sender<Result<MessageId>>,
}

enum Content {
    /// It goes out plain, unless another joins it.
    Single(OutgoingMessage),
    Growing(Vec<u8>),
    /// Its payload's head, and the rest.
    Sealed(Send, Vec<u8>, Bytes),
    /// With where those are stored that have a receipt.
    Chunks(Send, Vec<Bytes>, Vec<Position>),
}

impl Batch {
    pub(super) fn starting_with(
        message: OutgoingMessage,
        memory: OwnedSemaphorePermit,
        packing: Packing,
    ) -> (Self, Receipt) {
        let (teller, outcome) = oneshot::channel();
        let batch = Self {
            key: (packing == Packing::OneKey).then(|| message.key.clone()).flatten(),
            sequence_ids: message.sequence_id.map(|id| (id, id)),
            transaction: message.transaction,
            content: Content::Single(message),
            count: 1,
            packing,
            queued_at: Instant::now(),
            memory,
            outcome: outcome.shared(),
            teller,
        };
        let receipt = Receipt { outcome: batch.outcome.clone(), index: 0 };
        (batch, receipt)
    }

    fn is_batch(&self) -> bool {
        self.count > 1
    }

    pub(super) fn can_grow(&self) -> bool {
        matches!(self.content, Content::Single(_) | Content::Growing(_))
            && self.packing != Packing::Alone
            && self.count < MESSAGES_MAX
    }

    pub(super) fn takes(&self, message: &OutgoingMessage, size_max: usize) -> bool {
        let size = match &self.content {
            Content::Growing(content) => content.len(),
            // In a batch, its length goes before it.
            Content::Single(first) => size_of(first) + std::mem::size_of::<u32>(),
            _ => return false,
        };
        self.can_grow()
            && self.sequence_ids.is_some() == message.sequence_id.is_some()
            && self.transaction == message.transaction
            && size <= size_max
    }

    /// What its messages take, while it can grow and has several.
    pub(super) fn grown_bytes(&self) -> usize {
        if let Content::Growing(content) = &self.content { content.len() } else { 0 }
    }

    /// It makes room for `expected_bytes` at once, since each later growth copies all that it has.
    pub(super) fn add(
        &mut self,
        message: &OutgoingMessage,
        memory: OwnedSemaphorePermit,
        expected_bytes: usize,
    ) -> Receipt {
        if let Content::Single(first) = &self.content {
            let mut content = Vec::with_capacity(expected_bytes);
            push(&mut content, first);
            self.content = Content::Growing(content);
        }
        if let Content::Growing(content) = &mut self.content {
            push(content, message);
        }
        self.sequence_ids = self.sequence_ids.map(|(lowest, _)| lowest).zip(message.sequence_id);
        self.memory.merge(memory);
        self.count += 1;
        Receipt { outcome: self.outcome.clone(), index: self.count - 1 }
    }

    /// Fixes its frames and its sequence ids, unless that is done, so that a resend repeats them.
    pub(super) fn seal(&mut self, sealer: &mut Sealer) {
        let next = sealer.next_sequence;
        let (sequence_id, highest) = self.sequence_ids.unwrap_or((next, next + u64::from(self.count) - 1));
        let (mut metadata, highest_sequence_id) = (MessageMetadata::default(), self.is_batch().then_some(highest));
        let mut content = match &mut self.content {
            Content::Sealed(..) | Content::Chunks(..) => return,
            Content::Single(message) => {
                let message = std::mem::take(message);
                let Extras { ordering_key, is_base64, clusters } = message.extras.map(|it| *it).unwrap_or_default();
                metadata.replicate_to = clusters;
                metadata.ordering_key = ordering_key;
                metadata.partition_key_b64_encoded = is_base64;
                metadata.properties = message.properties;
                metadata.event_time = message.event_time;
                self.key = message.key;
                metadata.deliver_at_time = message.deliver_at.map(|time| time as i64);
                message.payload
            }
            Content::Growing(content) => {
                metadata.num_messages_in_batch = Some(self.count as i32);
                // The client's limit counts only the messages.
                content.shrink_to(2 * content.len());
                std::mem::take(content).into()
            }
        };
        sealer.next_sequence = next.max(highest + 1);
        metadata.producer_name = sealer.producer_name.clone();
        metadata.partition_key = self.key.take();
        metadata.sequence_id = sequence_id;
        metadata.highest_sequence_id = highest_sequence_id;
        metadata.publish_time = SystemClock.now();
        let (txnid_most_bits, txnid_least_bits) = self.transaction.map(|id| (id.coordinator, id.number)).unzip();
        (metadata.txnid_most_bits, metadata.txnid_least_bits) = (txnid_most_bits, txnid_least_bits);
        metadata.uncompressed_size = Some(content.len() as u32);
        if sealer.compression != Compression::None
            && let Ok(compressed) = sealer.compression.compress(content.clone())
            && compressed.len() < content.len()
        {
            content = compressed;
            metadata.compression = Some(sealer.compression.into());
        }
        let send = Send {
            sequence_id,
            num_messages: Some(self.count as i32),
            highest_sequence_id,
            txnid_most_bits,
            txnid_least_bits,
            ..Send::default()
        };
        let chunk_above = sealer.chunk_above.filter(|_| !self.is_batch());
        self.content = match chunk_above.and_then(|max| Payload::encode_in_chunks(&metadata, &content, max)) {
            Some(chunks) => Content::Chunks(Send { is_chunk: Some(true), ..send }, chunks, Vec::new()),
            None => Content::Sealed(send, Payload::head_for(&metadata, &content), content),
        };
    }

    /// For another cluster, which has none of its chunks, and may have had its sequence ids for other messages.
    pub(super) fn start_anew(&mut self, sealer: &mut Sealer) {
        let (send, payloads) = match &mut self.content {
            Content::Sealed(send, head, rest) => {
                *rest = [&std::mem::take(head), &rest[..]].concat().into();
                (send, std::slice::from_mut(rest))
            }
            Content::Chunks(send, chunks, stored) => {
                stored.clear();
                (send, &mut chunks[..])
            }
            _ => return,
        };
        if self.sequence_ids.is_some() {
            return;
        }
        send.sequence_id = sealer.next_sequence;
        sealer.next_sequence += u64::from(self.count);
        send.highest_sequence_id = send.highest_sequence_id.map(|_| sealer.next_sequence - 1);
        for payload in payloads {
            let Ok(parsed) = Payload::parse(payload.clone()) else { continue };
            let Ok(mut metadata) = parsed.metadata::<MessageMetadata>() else { continue };
            (metadata.sequence_id, metadata.highest_sequence_id) = (send.sequence_id, send.highest_sequence_id);
            // The earlier cluster may yet replicate some of its chunks.
            metadata.uuid = metadata.uuid.is_some().then(|| metadata.chunked_id());
            *payload = Payload::encode(&metadata, &parsed.content());
        }
    }

    /// Once it is sealed: the command, a head that goes before each payload, and the payloads that have no receipt.
    pub(super) fn frames(&self) -> Option<(&Send, &[u8], &[Bytes])> {
        match &self.content {
            Content::Sealed(send, head, rest) => Some((send, head, std::slice::from_ref(rest))),
            Content::Chunks(send, chunks, stored) => Some((send, &[], &chunks[stored.len()..])),
            _ => None,
        }
    }

    /// Takes the receipt of its next frame. Returns the batch's id, if that was the last.
    pub(super) fn confirm(&mut self, id: MessageId) -> Option<MessageId> {
        match &mut self.content {
            Content::Chunks(_, chunks, stored) => {
                stored.push(id.position);
                (stored.len() == chunks.len()).then_some(MessageId { first_chunk: stored[0], ..id })
            }
            _ => Some(MessageId { batch: (self.is_batch() && !id.is_duplicate()).then_some((0, self.count)), ..id }),
        }
    }

    pub(super) fn finish(self, outcome: Result<MessageId>) {
        let _ = self.teller.send(outcome);
    }
}

fn push(content: &mut Vec<u8>, message: &OutgoingMessage) {
    let metadata = SingleMessageMetadata {
        properties: message.properties.clone(),
        partition_key: message.key.clone(),
        payload_size: message.payload.len() as i32,
        event_time: message.event_time,
        sequence_id: message.sequence_id,
        ..SingleMessageMetadata::default()
    };
    push_to_batch(content, &metadata, &message.payload);
}
