use std::time::Duration;

use geminga_wire::pulsar::{self, commands, keys};

use crate::{Client, Producer, Result};

/// How a producer compresses each entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Not at all.
    #[default]
    None,
    /// Fast.
    Lz4,
    /// Small.
    Zstd,
    /// For consumers that read nothing newer.
    Zlib,
    /// About as fast as LZ4.
    Snappy,
}

impl Compression {
    pub(super) fn to_wire(self) -> pulsar::Compression {
        match self {
            Self::None => pulsar::Compression::None,
            Self::Lz4 => pulsar::Compression::Lz4,
            Self::Zstd => pulsar::Compression::Zstd,
            Self::Zlib => pulsar::Compression::Zlib,
            Self::Snappy => pulsar::Compression::Snappy,
        }
    }
}

/// Whether a producer tolerates others on its topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AccessMode {
    /// It does, and is refused while one is exclusive.
    #[default]
    Shared,
    /// It is the only one, and is refused if there is another.
    Exclusive,
    /// It is the only one, and [`ProducerBuilder::create`] waits, without a timeout, until the others have gone.
    WaitForExclusive,
    /// It is the only one, and throws the others out. An exclusive one among them fails for good.
    ExclusiveWithFencing,
}

impl AccessMode {
    pub(super) fn to_wire(self) -> commands::AccessMode {
        match self {
            Self::Shared => commands::AccessMode::Shared,
            Self::Exclusive => commands::AccessMode::Exclusive,
            Self::WaitForExclusive => commands::AccessMode::WaitForExclusive,
            Self::ExclusiveWithFencing => commands::AccessMode::ExclusiveWithFencing,
        }
    }
}

/// The hash by which a key chooses its partition. All producers of a topic should use the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyHash {
    /// Java's `String.hashCode`, which is the default of Pulsar's Java client.
    #[default]
    JavaString,
    /// Pulsar's `Murmur3_32Hash`.
    Murmur3,
}

impl KeyHash {
    pub(super) fn of(self, key: &str) -> u32 {
        match self {
            Self::JavaString => keys::java_hash(key),
            Self::Murmur3 => keys::murmur3(key.as_bytes()),
        }
    }
}

/// The settings of a [`Producer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ProducerBuilder {
    pub(super) client: Client,
    pub(super) topic: String,
    pub(super) name: Option<String>,
    pub(super) batch_bytes: usize,
    pub(super) batch_by_key: bool,
    pub(super) chunking: bool,
    pub(super) compression: Compression,
    pub(super) access_mode: AccessMode,
    pub(super) key_hash: KeyHash,
    pub(super) single_partition: bool,
    pub(super) send_timeout: Option<Duration>,
    pub(crate) initial_subscription: Option<String>,
}

impl Client {
    /// Begins a producer. A topic is made on first use, and a bare name lies in `public/default`.
    pub fn producer(&self, topic: &str) -> ProducerBuilder {
        ProducerBuilder::new(self.clone(), topic)
    }
}

impl ProducerBuilder {
    fn new(client: Client, topic: &str) -> Self {
        Self {
            client,
            topic: topic.into(),
            name: None,
            batch_bytes: 512 << 10,
            batch_by_key: false,
            chunking: false,
            compression: Compression::None,
            access_mode: AccessMode::Shared,
            key_hash: KeyHash::JavaString,
            single_partition: false,
            send_timeout: Some(Duration::from_secs(30)),
            initial_subscription: None,
        }
    }

    /// A name that no other connected producer of the topic may have. By default the broker makes one up.
    ///
    /// Deduplication goes by this name, and sequence ids go on from the last that the broker has for it.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How large a batch may grow: 512 KiB by default, and 0 for an entry a message.
    ///
    /// A batch holds what piled up while earlier ones were in flight. No message waits on a timer.
    pub fn batch_bytes(self, batch_bytes: usize) -> Self {
        Self { batch_bytes, ..self }
    }

    /// Keeps each batch to one key. Off by default. Key_Shared subscriptions need this, or no batches at all, since a
    /// batch goes to one consumer whole.
    ///
    /// Messages of different keys may then overtake each other.
    pub fn batch_by_key(self, batch_by_key: bool) -> Self {
        Self { batch_by_key, ..self }
    }

    /// Sends a message that is over the broker's limit as several entries, which consumers put together. Off by
    /// default. [`ClientBuilder::max_message_bytes`](crate::ClientBuilder::max_message_bytes) is then the limit.
    pub fn chunking(self, chunking: bool) -> Self {
        Self { chunking, ..self }
    }

    /// None by default. An entry that would not shrink is sent as it is.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Shared by default.
    pub fn access_mode(self, access_mode: AccessMode) -> Self {
        Self { access_mode, ..self }
    }

    /// Java's by default.
    pub fn key_hash(self, key_hash: KeyHash) -> Self {
        Self { key_hash, ..self }
    }

    /// Sends all messages without a key to one partition, so that they keep their order. Off by default. The
    /// producer's name chooses it, or else chance.
    pub fn single_partition(self, single_partition: bool) -> Self {
        Self { single_partition, ..self }
    }

    /// How long a message may go without a receipt, across reconnections: 30 s by default, and `None` for ever.
    pub fn send_timeout(self, send_timeout: Option<Duration>) -> Self {
        Self { send_timeout, ..self }
    }

    /// Connects the producer, to every partition.
    pub async fn create(self) -> Result<Producer> {
        Producer::connect(self).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_hash_is_javas_less_its_sign() {
        let hashes = ["", "hello", "Hello World", "polygenelubricants", "😀"].map(|key| KeyHash::default().of(key));
        assert_eq!(hashes, [0, 99_162_322, -862_545_276_i32 as u32 & 0x7fff_ffff, 0, 1_772_899]);
    }
}
