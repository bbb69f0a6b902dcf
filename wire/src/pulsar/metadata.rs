//! What travels with a message: its id and its metadata.

use bytes::Bytes;
use prost::Message;

use crate::Position;

/// The ledger and entry ids hold signed values.
#[derive(Clone, PartialEq, Message)]
pub struct MessageIdData {
    #[prost(uint64, required, tag = 1)]
    pub ledger_id: u64,
    #[prost(uint64, required, tag = 2)]
    pub entry_id: u64,
    #[prost(int32, optional, tag = 3)]
    pub partition: Option<i32>,
    #[prost(int32, optional, tag = 4)]
    pub batch_index: Option<i32>,
    /// Low bit first. A 1 means not acknowledged.
    #[prost(int64, repeated, packed = "false", tag = 5)]
    pub ack_set: Vec<i64>,
    #[prost(int32, optional, tag = 6)]
    pub batch_size: Option<i32>,
}

impl MessageIdData {
    pub fn earliest() -> Self {
        Position { segment: u64::MAX, entry: u64::MAX }.into()
    }

    pub fn latest() -> Self {
        Position { segment: i64::MAX as u64, entry: i64::MAX as u64 }.into()
    }

    /// The entry that this id names, unless it is one of the negative ids that lie between entries.
    pub fn position(&self) -> Option<Position> {
        (self.ledger_id as i64 >= 0 && self.entry_id as i64 >= 0)
            .then_some(Position { segment: self.ledger_id, entry: self.entry_id })
    }

    /// Where reading starts for this id. `None` is the earliest entry there is.
    pub fn start(&self) -> Option<Position> {
        (self.ledger_id as i64 >= 0)
            .then_some(Position { segment: self.ledger_id, entry: (self.entry_id as i64).max(0) as u64 })
    }
}

impl From<Position> for MessageIdData {
    fn from(position: Position) -> Self {
        Self { ledger_id: position.segment, entry_id: position.entry, ..Self::default() }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct KeyValue {
    #[prost(string, required, tag = 1)]
    pub key: String,
    #[prost(string, required, tag = 2)]
    pub value: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct MessageMetadata {
    #[prost(string, required, tag = 1)]
    pub producer_name: String,
    #[prost(uint64, required, tag = 2)]
    pub sequence_id: u64,
    #[prost(uint64, required, tag = 3)]
    pub publish_time: u64,
    #[prost(message, repeated, tag = 4)]
    pub properties: Vec<KeyValue>,
    #[prost(string, optional, tag = 6)]
    pub partition_key: Option<String>,
    /// If there are any, it goes to these clusters alone.
    #[prost(string, repeated, tag = 7)]
    pub replicate_to: Vec<String>,
    #[prost(int32, optional, tag = 8)]
    pub compression: Option<i32>,
    #[prost(uint32, optional, tag = 9)]
    pub uncompressed_size: Option<u32>,
    /// Its presence marks a batch, even of one message.
    #[prost(int32, optional, tag = 11)]
    pub num_messages_in_batch: Option<i32>,
    #[prost(uint64, optional, tag = 12)]
    pub event_time: Option<u64>,
    #[prost(bytes = "bytes", repeated, tag = 13)]
    pub encryption_keys: Vec<Bytes>,
    #[prost(bytes = "bytes", optional, tag = 16)]
    pub schema_version: Option<Bytes>,
    #[prost(bool, optional, tag = 17)]
    pub partition_key_b64_encoded: Option<bool>,
    #[prost(bytes = "bytes", optional, tag = 18)]
    pub ordering_key: Option<Bytes>,
    #[prost(int64, optional, tag = 19)]
    pub deliver_at_time: Option<i64>,
    #[prost(uint64, optional, tag = 22)]
    pub txnid_least_bits: Option<u64>,
    #[prost(uint64, optional, tag = 23)]
    pub txnid_most_bits: Option<u64>,
    #[prost(uint64, optional, tag = 24)]
    pub highest_sequence_id: Option<u64>,
    #[prost(bool, optional, tag = 25)]
    pub null_value: Option<bool>,
    /// Shared by the chunks of one message.
    #[prost(string, optional, tag = 26)]
    pub uuid: Option<String>,
    #[prost(int32, optional, tag = 27)]
    pub num_chunks_from_msg: Option<i32>,
    #[prost(int32, optional, tag = 28)]
    pub total_chunk_msg_size: Option<i32>,
    #[prost(int32, optional, tag = 29)]
    pub chunk_id: Option<i32>,
    #[prost(bool, optional, tag = 30)]
    pub null_partition_key: Option<bool>,
}

impl MessageMetadata {
    /// What stays the same when a producer sends the entry again, and never 0.
    pub fn send_hash(&self) -> u64 {
        let numbers = [self.sequence_id, self.publish_time].map(u64::to_le_bytes);
        crate::stable_hash(&[self.producer_name.as_bytes(), numbers.as_flattened()]).max(1)
    }

    /// What all chunks of its message share, and never 0. A producer that restarts may use a uuid again.
    pub fn chunked_message(&self) -> u64 {
        crate::stable_hash(&[self.uuid().as_bytes(), &self.publish_time.to_le_bytes()]).max(1)
    }

    /// The number of its schema's version.
    pub fn schema_number(&self) -> Option<u64> {
        self.schema_version().try_into().ok().map(u64::from_be_bytes)
    }

    /// A `uuid` for its chunks.
    pub fn chunked_id(&self) -> String {
        format!("{}-{}-{}", self.producer_name, self.sequence_id, self.publish_time)
    }
}

/// The part of [`MessageMetadata`] that a broker acts on. It usually decodes without allocating.
#[derive(Clone, PartialEq, Message)]
pub struct RoutingMetadata {
    #[prost(uint64, tag = 3)]
    pub publish_time: u64,
    #[prost(bytes = "vec", repeated, tag = 7)]
    pub replicate_to: Vec<Vec<u8>>,
    #[prost(int32, optional, tag = 11)]
    pub num_messages_in_batch: Option<i32>,
    #[prost(int64, optional, tag = 19)]
    pub deliver_at_time: Option<i64>,
    #[prost(uint64, optional, tag = 22)]
    pub txnid_least_bits: Option<u64>,
    #[prost(int32, optional, tag = 27)]
    pub num_chunks_from_msg: Option<i32>,
    #[prost(int32, optional, tag = 29)]
    pub chunk_id: Option<i32>,
}

/// Precedes each message of a batch.
#[derive(Clone, PartialEq, Message)]
pub struct SingleMessageMetadata {
    #[prost(message, repeated, tag = 1)]
    pub properties: Vec<KeyValue>,
    #[prost(string, optional, tag = 2)]
    pub partition_key: Option<String>,
    #[prost(int32, required, tag = 3)]
    pub payload_size: i32,
    #[prost(bool, optional, tag = 4)]
    pub compacted_out: Option<bool>,
    #[prost(uint64, optional, tag = 5)]
    pub event_time: Option<u64>,
    #[prost(bool, optional, tag = 6)]
    pub partition_key_b64_encoded: Option<bool>,
    #[prost(bytes = "bytes", optional, tag = 7)]
    pub ordering_key: Option<Bytes>,
    #[prost(uint64, optional, tag = 8)]
    pub sequence_id: Option<u64>,
    #[prost(bool, optional, tag = 9)]
    pub null_value: Option<bool>,
    #[prost(bool, optional, tag = 10)]
    pub null_partition_key: Option<bool>,
}
