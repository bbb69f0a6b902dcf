//! On a Shared subscription, a message's loose chunks all go to the consumer that got its first: its keeper.

use std::collections::{BTreeMap, BTreeSet};

use geminga_wire::pulsar::MessageMetadata;
use geminga_wire::stable_hash;

use super::ConsumerId;

const MESSAGES_MAX: usize = 1024;

#[derive(Default)]
pub(super) struct Keepers {
    /// By a hash of the message's uuid, each with a count that tells which was seen longest ago.
    by_message: BTreeMap<u64, (ConsumerId, u64)>,
    chunks_seen: u64,
    /// Chunks that wait for room on their keeper's connection, while other entries pass them. No set is empty.
    waiting: BTreeMap<ConsumerId, BTreeSet<u64>>,
}

pub(super) fn is_last(chunk: &MessageMetadata) -> bool {
    chunk.chunk_id() >= chunk.num_chunks_from_msg().saturating_sub(1)
}

fn key_of(chunk: &MessageMetadata) -> u64 {
    stable_hash(&[chunk.uuid().as_bytes()])
}

impl Keepers {
    pub(super) fn of(&self, chunk: &MessageMetadata) -> Option<ConsumerId> {
        self.by_message.get(&key_of(chunk)).map(|(keeper, _)| *keeper)
    }

    /// Notes that `chunk` is `keeper`'s. With `is_sent`, a last chunk ends its message.
    pub(super) fn assign(&mut self, chunk: &MessageMetadata, keeper: ConsumerId, is_sent: bool) {
        if is_sent && is_last(chunk) {
            self.by_message.remove(&key_of(chunk));
            return;
        }
        self.chunks_seen += 1;
        self.by_message.insert(key_of(chunk), (keeper, self.chunks_seen));
        // A producer that died leaves a message that never ends.
        if self.by_message.len() > MESSAGES_MAX {
            let oldest = self.by_message.values().map(|(_, seen_at)| *seen_at).min();
            self.by_message.retain(|_, (_, seen_at)| Some(*seen_at) != oldest);
        }
    }

    pub(super) fn hold_back(&mut self, sequence: u64, keeper: ConsumerId) {
        self.waiting.entry(keeper).or_default().insert(sequence);
    }

    /// Each keeper that has chunks waiting, with the first of them.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (ConsumerId, u64)> {
        self.waiting.iter().filter_map(|(keeper, chunks)| Some((*keeper, *chunks.first()?)))
    }

    pub(super) fn has_earlier(&self, sequence: u64, keeper: ConsumerId) -> bool {
        self.waiting.get(&keeper).and_then(BTreeSet::first).is_some_and(|first| *first < sequence)
    }

    pub(super) fn forget(&mut self, sequence: u64) {
        if !self.waiting.is_empty() {
            self.waiting.retain(|_, chunks| !(chunks.remove(&sequence) && chunks.is_empty()));
        }
    }

    pub(super) fn take_waiting(&mut self, keeper: ConsumerId) -> BTreeSet<u64> {
        self.waiting.remove(&keeper).unwrap_or_default()
    }
}
