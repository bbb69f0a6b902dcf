//! What a consumer or reader owes the broker for one topic or partition: permits, acknowledgements and nacks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use geminga_wire::pulsar::commands::{Ack, AckType, Flow, Redeliver};
use geminga_wire::pulsar::{Command, MessageIdData};
use geminga_wire::{Position, TopicName};
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use super::Orders;
use super::window::Window;
use crate::MessageId;
use crate::connection::Connection;

/// Beyond this many entries, acknowledgements are dropped and their messages come again, and nacks wait no longer.
const REMEMBERED_MAX: usize = 100_000;
/// Few enough for any frame limit.
pub(super) const IDS_A_FRAME: usize = 100;

pub(super) struct PartitionState {
    /// Tells the driver that acknowledgements or nacks wait.
    pub(super) notify: Arc<Notify>,
    /// There while the driver runs. Dropping it closes the driver.
    pub(super) orders: Option<mpsc::Sender<Orders>>,
    /// The connection, and the consumer's id on it.
    pub(super) attachment: Option<(Arc<Connection>, u64)>,
    pub(super) topic: TopicName,
    pub(super) is_persistent: bool,
    /// The topic is terminated and read to its end, or the driver has failed.
    pub(super) has_ended: bool,
    pub(super) window: Window,
    /// In chunks whose messages are not whole yet.
    pub(super) incomplete_bytes: usize,
    /// The number of the cluster that it was last attached in, or 0.
    pub(super) cluster: u16,
    /// Deliveries of an earlier epoch were sent before a rewind.
    pub(super) epoch: u64,
    /// Each with its `ack_set`.
    acks: BTreeMap<Position, Vec<i64>>,
    cumulative_ack: Option<MessageId>,
    /// Some were sent, and the broker has not confirmed that they are durable.
    pub(super) has_unconfirmed_acks: bool,
    /// Some of those went with a connection, or were dropped.
    pub(super) may_have_lost_acks: bool,
    /// The other entries of each unacknowledged message that came in chunks, by its last.
    chunks: BTreeMap<Position, Vec<Position>>,
    /// The entries that wait out their back-off.
    nacked: BTreeSet<Position>,
    nacks_by_time: BTreeSet<(Instant, Position)>,
}

/// A 1 for each message of the batch that is not in `acked`. Empty means the whole entry.
pub(super) fn ack_set(id: &MessageId, acked: std::ops::RangeInclusive<u32>) -> Vec<i64> {
    let Some((_, size)) = id.batch else { return Vec::new() };
    let below = |count: u32, word: u32| u64::MAX.checked_shr(64 - count.saturating_sub(word * 64).min(64)).unwrap_or(0);
    (0..size.div_ceil(64))
        .map(|word| (below(size, word) & !(below(acked.end() + 1, word) & !below(*acked.start(), word))) as i64)
        .collect()
}

fn ack_id(position: Position, ack_set: Vec<i64>) -> MessageIdData {
    MessageIdData {
        ack_set: if ack_set.iter().all(|word| *word == 0) { Vec::new() } else { ack_set },
        ..position.into()
    }
}

impl PartitionState {
    pub(super) fn new(prefetch: u32, topic: TopicName) -> Self {
        Self {
            notify: Arc::default(),
            orders: None,
            attachment: None,
            is_persistent: topic.is_persistent(),
            topic,
            has_ended: false,
            window: Window::new(prefetch),
            incomplete_bytes: 0,
            cluster: 0,
            epoch: 0,
            acks: BTreeMap::new(),
            cumulative_ack: None,
            has_unconfirmed_acks: false,
            may_have_lost_acks: false,
            chunks: BTreeMap::new(),
            nacked: BTreeSet::new(),
            nacks_by_time: BTreeSet::new(),
        }
    }

    /// Sends the command that `make` builds around the consumer's id, if it is connected.
    pub(super) fn send<C: Into<Command>>(&self, make: impl FnOnce(u64) -> C) {
        if let Some((connection, consumer_id)) = &self.attachment {
            connection.outbox().send(make(*consumer_id));
        }
    }

    pub(super) fn send_permits(&mut self) {
        if let Some(message_permits) = self.window.grant() {
            self.send(|consumer_id| Flow { consumer_id, message_permits });
        }
    }

    pub(super) fn remember_chunks(&mut self, last: Position, others: Vec<Position>) {
        if self.chunks.len() >= REMEMBERED_MAX {
            self.chunks.pop_first();
        }
        self.chunks.extend(self.is_persistent.then_some((last, others)));
    }

    /// Whether another cluster has delivered it. Here its position means nothing, or another message.
    pub(super) fn is_foreign(&self, id: &MessageId) -> bool {
        id.cluster != 0 && id.cluster != self.cluster
    }

    /// What has not reached the earlier cluster never will.
    pub(super) fn move_to(&mut self, cluster: u16) {
        if std::mem::replace(&mut self.cluster, cluster) != cluster {
            let may_have_lost_acks = self.may_have_lost_acks || self.has_unsent_acks();
            self.forget_acks();
            self.may_have_lost_acks = may_have_lost_acks;
        }
    }

    pub(super) fn ack(&mut self, id: &MessageId) {
        self.may_have_lost_acks |= self.is_foreign(id);
        if !self.is_persistent || self.is_foreign(id) {
            return;
        }
        for chunk in self.chunks.remove(&id.position).unwrap_or_default() {
            self.ack(&chunk.into());
        }
        let index = id.batch_index().unwrap_or(0);
        if let Some(earlier) = self.acks.get_mut(&id.position) {
            match earlier.get_mut(index as usize / 64).filter(|_| id.batch.is_some()) {
                Some(word) => *word &= !(1 << (index % 64)),
                None => earlier.clear(),
            }
        } else if self.acks.len() < REMEMBERED_MAX {
            self.acks.insert(id.position, ack_set(id, index..=index));
            self.notify.notify_one();
        } else {
            self.may_have_lost_acks = true;
        }
    }

    pub(super) fn ack_cumulative(&mut self, id: MessageId) {
        let earlier = self.cumulative_ack;
        if self.is_foreign(&id) {
            self.may_have_lost_acks = true;
        } else if self.is_persistent && self.cumulative_ack.replace(earlier.map_or(id, |other| other.max(id))).is_none()
        {
            self.notify.notify_one();
        }
    }

    pub(super) fn has_unsent_acks(&self) -> bool {
        !self.acks.is_empty() || self.cumulative_ack.is_some()
    }

    pub(super) fn send_acks(&mut self) {
        if self.attachment.is_none() {
            return;
        }
        self.has_unconfirmed_acks |= self.has_unsent_acks();
        let ack = |kind: AckType, message_id| {
            move |consumer_id| Ack { consumer_id, ack_type: kind.into(), message_id, ..Ack::default() }
        };
        while !self.acks.is_empty() {
            let ids = std::iter::from_fn(|| self.acks.pop_first()).take(IDS_A_FRAME);
            let ids = ids.map(|(position, set)| ack_id(position, set)).collect();
            self.send(ack(AckType::Individual, ids));
        }
        if let Some(id) = self.cumulative_ack.take() {
            let set = ack_set(&id, 0..=id.batch_index().unwrap_or(0));
            self.send(ack(AckType::Cumulative, vec![ack_id(id.position, set)]));
            while let Some(done) = self.chunks.first_entry().filter(|last| *last.key() <= id.position) {
                done.remove();
            }
        }
    }

    /// After a seek, they would undo it.
    pub(super) fn forget_acks(&mut self) {
        self.acks.clear();
        self.chunks.clear();
        self.cumulative_ack = None;
        self.may_have_lost_acks = false;
    }

    /// Returns false if too many wait already.
    pub(super) fn nack_at(&mut self, position: Position, due: Instant) -> bool {
        let has_room = self.nacked.len() < REMEMBERED_MAX;
        if has_room && self.nacked.insert(position) {
            self.nacks_by_time.insert((due, position));
            self.notify.notify_one();
        }
        has_room
    }

    pub(super) fn next_nack(&self) -> Option<Instant> {
        self.nacks_by_time.first().map(|(due, _)| *due)
    }

    pub(super) fn take_due_nack(&mut self, now: Instant) -> Option<Position> {
        self.next_nack().filter(|due| *due <= now)?;
        self.nacks_by_time.pop_first().and_then(|(_, position)| self.nacked.take(&position))
    }

    /// For when everything comes again anyway.
    pub(super) fn forget_nacks(&mut self) {
        self.nacked.clear();
        self.nacks_by_time.clear();
    }

    /// Asks a Shared or Key_Shared subscription for one entry, or one message's chunks.
    pub(super) fn redeliver(&mut self, position: Position) {
        self.send_acks();
        let others = self.chunks.get(&position).into_iter().flatten().copied();
        let message_ids = others.chain([position]).map(Into::into).collect();
        self.send(|consumer_id| Redeliver { consumer_id, message_ids, consumer_epoch: None });
    }

    /// Asks an Exclusive or Failover subscription for all that is unacknowledged.
    pub(super) fn rewind(&mut self) {
        self.send_acks();
        self.forget_nacks();
        self.epoch += 1;
        self.send(|consumer_id| Redeliver { consumer_id, message_ids: Vec::new(), consumer_epoch: Some(self.epoch) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ack_set_clears_exactly_the_acknowledged_bits() {
        let id = MessageId { batch: Some((65, 67)), ..Position::default().into() };
        assert_eq!(ack_set(&id, 65..=65), [-1, 0b101]);
        assert_eq!(ack_set(&id, 0..=65), [0, 0b100]);
    }
}
