//! What consumers and readers share: a prefetch queue, and the task that keeps it filled.

mod decode;
mod driver;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use geminga_wire::pulsar::MessageIdData;
use geminga_wire::pulsar::commands::{Ack, AckType, Flow, GapSeen, Redeliver, SubType};
use geminga_wire::{Position, TopicName};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::Instant;

use self::driver::Driver;
use crate::connection::Connection;
use crate::{Client, Error, Event, Gap, Message, MessageId, Result, Start};

pub(crate) const PREFETCH_DEFAULT: u32 = 1000;
/// Beyond this many while disconnected, acknowledgements are dropped, and their messages come again.
const UNSENT_ACKS_MAX: usize = 100_000;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) client: Client,
    pub(crate) topic: String,
    /// `None` for a reader.
    pub(crate) subscription: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) kind: SubType,
    pub(crate) start: Start,
    pub(crate) prefetch: u32,
}

pub(crate) enum Order {
    Seek(Start),
    SeekTime(u64),
    /// Answered once the acknowledgements so far are durable.
    Flush,
    LastMessageId,
    Unsubscribe,
    Close,
}

type Orders = (Order, oneshot::Sender<Result<Option<MessageId>>>);

enum Item {
    /// With when its TTL runs out.
    Message(Message, Option<Instant>),
    Gap(Gap, u64),
    Failure(Error),
}

struct Shared {
    state: Mutex<State>,
    /// Tells the driver that acknowledgements wait.
    bell: Notify,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Item>,
    waker: Option<Waker>,
    is_over: bool,
    /// The connection, and the consumer's id on it.
    link: Option<(Arc<Connection>, u64)>,
    prefetch: u32,
    /// Messages that have left the queue since permits were last sent.
    freed: u32,
    /// Deliveries of an earlier epoch were sent before a rewind.
    epoch: u64,
    /// Each with its `ack_set`.
    acks: BTreeMap<Position, Vec<i64>>,
    cumulative_ack: Option<MessageId>,
    /// Some were sent, and the broker has not confirmed that they are durable.
    has_unconfirmed_acks: bool,
    /// Some of those went with a connection, or were dropped.
    may_have_lost_acks: bool,
}

/// A 1 for each message of the batch that is not in `acked`. Empty means the whole entry.
fn ack_set(id: MessageId, acked: std::ops::RangeInclusive<u32>) -> Vec<i64> {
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

impl State {
    fn push(&mut self, items: impl IntoIterator<Item = Item>) {
        self.queue.extend(items);
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    fn free(&mut self, messages: u32) {
        self.freed += messages;
        if let Some((connection, consumer_id)) = self.link.as_ref().filter(|_| self.freed >= self.prefetch.div_ceil(2))
        {
            connection
                .outbox
                .send(Flow { consumer_id: *consumer_id, message_permits: std::mem::take(&mut self.freed) });
        }
    }

    fn nack(&mut self, id: MessageId, is_shared: bool) {
        self.send_acks();
        // A new connection brings everything again anyway.
        let Some((connection, consumer_id)) = self.link.clone() else { return };
        if is_shared {
            return connection.outbox.send(Redeliver {
                consumer_id,
                message_ids: vec![id.position.into()],
                consumer_epoch: None,
            });
        }
        let queued = self.queue.len();
        self.queue.retain(|item| !matches!(item, Item::Message(..)));
        self.epoch += 1;
        connection.outbox.send(Redeliver { consumer_id, message_ids: Vec::new(), consumer_epoch: Some(self.epoch) });
        let dropped = queued - self.queue.len();
        self.free(dropped as u32);
    }

    fn has_unsent_acks(&self) -> bool {
        !self.acks.is_empty() || self.cumulative_ack.is_some()
    }

    fn send_acks(&mut self) {
        self.has_unconfirmed_acks |= self.link.is_some() && self.has_unsent_acks();
        let Some((connection, consumer_id)) = &self.link else { return };
        let send = |kind: AckType, message_id| {
            connection.outbox.send(Ack {
                consumer_id: *consumer_id,
                ack_type: kind.into(),
                message_id,
                request_id: None,
            })
        };
        while !self.acks.is_empty() {
            // Few enough for any frame limit.
            let ids =
                std::iter::from_fn(|| self.acks.pop_first()).take(100).map(|(position, set)| ack_id(position, set));
            send(AckType::Individual, ids.collect());
        }
        if let Some(id) = self.cumulative_ack.take() {
            send(AckType::Cumulative, vec![ack_id(id.position, ack_set(id, 0..=id.batch_index().unwrap_or(0)))]);
        }
    }
}

pub(crate) struct Receiver {
    shared: Arc<Shared>,
    /// Dropping it closes the driver.
    orders: mpsc::Sender<Orders>,
    kind: SubType,
}

impl Receiver {
    pub(crate) async fn connect(settings: Settings) -> Result<Self> {
        let (topic, kind) = (settings.topic.parse::<TopicName>()?, settings.kind);
        let state = State { prefetch: settings.prefetch, ..State::default() };
        let (shared, (orders, queue)) =
            (Arc::new(Shared { state: Mutex::new(state), bell: Notify::new() }), mpsc::channel(16));
        geminga_wire::spawn(Driver::connect(settings, topic, shared.clone()).await?.run(queue));
        Ok(Self { shared, orders, kind })
    }

    pub(crate) fn poll_event(&self, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        let mut state = self.shared.state.lock();
        loop {
            return Poll::Ready(Some(match state.queue.pop_front() {
                Some(Item::Message(message, expires_at)) => {
                    state.free(1);
                    // It goes back to the broker, which either records it as expired or, if the TTL has changed, sends it again.
                    if expires_at.is_some_and(|at| at <= Instant::now()) {
                        let is_of_entry = |item: &Item| matches!(item, Item::Message(next, _) if next.id.position == message.id.position);
                        if !state.queue.front().is_some_and(is_of_entry) {
                            state.nack(message.id, self.is_shared());
                        }
                        continue;
                    }
                    Ok(Event::Message(message))
                }
                Some(Item::Gap(gap, number)) => {
                    if let Some((connection, consumer_id)) = &state.link {
                        connection.outbox.send(GapSeen { consumer_id: *consumer_id, number });
                    }
                    Ok(Event::Gap(gap))
                }
                Some(Item::Failure(error)) => Err(error),
                None if state.is_over => return Poll::Ready(None),
                None => {
                    state.waker = Some(context.waker().clone());
                    return Poll::Pending;
                }
            }));
        }
    }

    pub(crate) fn ack(&self, id: MessageId) {
        let (index, mut state) = (id.batch_index().unwrap_or(0), self.shared.state.lock());
        if let Some(earlier) = state.acks.get_mut(&id.position) {
            match earlier.get_mut(index as usize / 64).filter(|_| id.batch.is_some()) {
                Some(word) => *word &= !(1 << (index % 64)),
                None => earlier.clear(),
            }
        } else if state.acks.len() < UNSENT_ACKS_MAX {
            state.acks.insert(id.position, ack_set(id, index..=index));
            self.shared.bell.notify_one();
        } else {
            state.may_have_lost_acks = true;
        }
    }

    pub(crate) fn ack_cumulative(&self, id: MessageId) {
        let earlier = &mut self.shared.state.lock().cumulative_ack;
        if earlier.replace(earlier.map_or(id, |earlier| earlier.max(id))).is_none() {
            self.shared.bell.notify_one();
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.kind == SubType::Shared
    }

    pub(crate) fn nack(&self, id: MessageId) {
        self.shared.state.lock().nack(id, self.is_shared());
    }

    pub(crate) async fn order(&self, order: Order) -> Result<Option<MessageId>> {
        let (sender, outcome) = oneshot::channel();
        self.orders.send((order, sender)).await.map_err(|_| Error::closed())?;
        outcome.await.map_err(|_| Error::closed())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ack_set_clears_exactly_the_acknowledged_bits() {
        let id = MessageId { position: Position::default(), batch: Some((65, 67)) };
        assert_eq!(ack_set(id, 65..=65), [-1, 0b101]);
        assert_eq!(ack_set(id, 0..=65), [0, 0b100]);
    }
}
