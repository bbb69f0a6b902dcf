//! The messages that wait to be sent: which partition each goes to, and which batch it joins.

use geminga_wire::TopicName;
use geminga_wire::stable_hash;
use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::{Notify, OwnedSemaphorePermit};

use super::batch::{Batch, Packing};
use super::{ProducerBuilder, Receipt};
use crate::{Error, OutgoingMessage, Result};

/// With this many in flight, a batch that can still grow is left to do so.
const EAGER_BATCHES: usize = 4;
/// How many keys' batches may grow side by side.
const KEYED_BATCHES_MAX: usize = 256;

#[derive(Default)]
pub(super) struct Queues {
    pub(super) partitions: Vec<Queue>,
    /// The partition whose turn it is for messages without a key.
    turn: usize,
    /// How many partitions there were at first. A single partition is chosen among those, so that it stays the same.
    first_count: usize,
    pub(super) is_closing: bool,
}

impl Queues {
    pub(super) fn extend(&mut self, queues: impl Iterator<Item = Queue>) {
        let known = self.partitions.len();
        self.partitions.extend(queues);
        if known == 0 {
            self.first_count = self.partitions.len();
        }
        // Or producers that each send one message would all choose the same partition.
        if known == 0 && self.partitions.len() > 1 {
            self.turn = fastrand::usize(..self.partitions.len());
        }
    }

    pub(super) fn close(&mut self) {
        self.is_closing = true;
        self.partitions.iter().for_each(|queue| queue.bell.notify_one());
    }

    /// `room` is how full a batch may be for the message to fit, if it fits any.
    pub(super) fn push(
        &mut self,
        index: Option<usize>,
        message: OutgoingMessage,
        memory: OwnedSemaphorePermit,
        room: Option<usize>,
        settings: &ProducerBuilder,
    ) -> Result<Receipt> {
        let index = index.or_else(|| self.index_for(&message, settings)).unwrap_or_else(|| {
            if self.partitions[self.turn].batch_for(&message, room, settings.batch_by_key).is_none() {
                self.turn = (self.turn + 1) % self.partitions.len();
            }
            self.turn
        });
        self.partitions[index].push(message, memory, room, settings.batch_by_key)
    }

    /// `None` if any partition will do.
    pub(super) fn index_for(&self, message: &OutgoingMessage, settings: &ProducerBuilder) -> Option<usize> {
        let count = self.partitions.len();
        match (&message.key, message.sequence_id) {
            _ if count == 1 => Some(0),
            (Some(key), _) => Some(settings.key_hash.of(key) as usize % count),
            // A repeat has to meet its original.
            (None, _) if settings.single_partition => {
                let by_name = |name: &String| stable_hash(&[name.as_bytes()]) as usize % self.first_count;
                Some(settings.name.as_ref().map_or(self.turn, by_name))
            }
            (None, Some(id)) => Some((id % count as u64) as usize),
            // A transaction costs less with fewer partitions.
            (None, None) => {
                message.transaction.map(|id| (stable_hash(&[&id.number.to_le_bytes()]) % count as u64) as usize)
            }
        }
    }
}

pub(super) struct Queue {
    pub(super) topic: TopicName,
    pub(super) batches: VecDeque<Batch>,
    /// Of the latest batch with several messages, and so probably of the next.
    usual_bytes: usize,
    /// Wakes the driver.
    bell: Arc<Notify>,
    /// Lower ids may have been stored.
    pub(super) next_sequence: u64,
    /// Why it will never take another message.
    pub(super) failure: Option<Error>,
}

impl Queue {
    pub(super) fn new(topic: TopicName, bell: Arc<Notify>, next_sequence: u64) -> Self {
        Self { topic, batches: VecDeque::new(), usual_bytes: 0, bell, next_sequence, failure: None }
    }

    /// Brokers delay, route and deduplicate whole entries. So a possible repeat would take the rest of a batch with it.
    fn may_batch(&self, message: &OutgoingMessage) -> bool {
        message.deliver_at.is_none()
            && message.extras.is_none()
            && message.sequence_id.is_none_or(|id| id >= self.next_sequence)
    }

    fn batch_for(&mut self, message: &OutgoingMessage, room: Option<usize>, by_key: bool) -> Option<&mut Batch> {
        let room = room.filter(|_| self.may_batch(message))?;
        let batch = if by_key {
            // One that is numbered must not overtake another.
            let reach = if message.sequence_id.is_some() { 1 } else { KEYED_BATCHES_MAX };
            self.batches.iter_mut().rev().take(reach).find(|batch| batch.key == message.key)
        } else {
            self.batches.back_mut()
        };
        batch.filter(|batch| batch.takes(message, room))
    }

    fn push(
        &mut self,
        message: OutgoingMessage,
        memory: OwnedSemaphorePermit,
        room: Option<usize>,
        by_key: bool,
    ) -> Result<Receipt> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let next_sequence = message.sequence_id.map_or(0, |id| id + 1).max(self.next_sequence);
        // The spare room is not charged, so only a few may have it. One key's batch says nothing about another's.
        let is_guessed = !by_key && self.batches.len() <= EAGER_BATCHES;
        let expected_bytes = if is_guessed { self.usual_bytes + self.usual_bytes / 8 } else { 0 };
        let receipt = if let Some(batch) = self.batch_for(&message, room, by_key) {
            batch.add(&message, memory, expected_bytes)
        } else {
            let packing = match room.filter(|room| *room > 0 && self.may_batch(&message)) {
                None => Packing::Alone,
                Some(_) if by_key => Packing::OneKey,
                Some(_) => Packing::AnyKeys,
            };
            let (batch, receipt) = Batch::starting_with(message, memory, packing);
            self.batches.push_back(batch);
            self.bell.notify_one();
            receipt
        };
        self.next_sequence = next_sequence;
        Ok(receipt)
    }

    /// Moves the batches that should grow no further.
    pub(super) fn release(&mut self, in_flight: &mut VecDeque<Batch>, by_key: bool) {
        let (growing_max, was_idle) = (if by_key { KEYED_BATCHES_MAX } else { 1 }, in_flight.len() < EAGER_BATCHES);
        while let Some(first) = self.batches.front() {
            let is_idle = if by_key { was_idle } else { in_flight.len() < EAGER_BATCHES };
            if first.can_grow() && !is_idle && self.batches.len() <= growing_max {
                break;
            }
            self.usual_bytes = Some(first.grown_bytes()).filter(|bytes| *bytes > 0).unwrap_or(self.usual_bytes);
            in_flight.extend(self.batches.pop_front());
        }
    }
}
