//! The prefetch queue, which the drivers of all a consumer's topics fill and the application empties.

use std::collections::{BTreeMap, VecDeque};
use std::task::{Context, Poll, Waker};

use geminga_wire::Position;
use geminga_wire::pulsar::commands::{GapSeen, ServerError};
use tokio::time::Instant;

use super::Settings;
use super::partition::PartitionState;
use crate::id::Origin;
use crate::{Error, Event, Gap, Message, MessageId, Result};

pub(super) enum Item {
    Message { message: Message, bytes: usize, expires_at: Option<Instant>, ends_entry: bool },
    Gap(Origin, Gap, u64),
    Failure(Origin, Error),
}

impl Item {
    fn weight(&self) -> (Origin, usize) {
        match self {
            Self::Message { message, bytes, .. } => (message.id.origin, *bytes),
            Self::Gap(origin, ..) | Self::Failure(origin, _) => (*origin, 0),
        }
    }
}

#[derive(Default)]
pub(super) struct State {
    queue: VecDeque<Item>,
    waker: Option<Waker>,
    pub(super) partitions: BTreeMap<Origin, PartitionState>,
    /// It waits for the application to be through with the rest of its batch, which would come twice otherwise.
    held_nack: Option<MessageId>,
    pub(super) is_closed: bool,
    /// An embedded client had no memory for what it had fetched, and drops all that still comes.
    pub(super) is_stopped: bool,
    /// Of an embedded client, whose user hears of it ahead of the queue.
    failure: Option<Error>,
}

impl State {
    pub(super) fn push(&mut self, origin: Origin, items: impl IntoIterator<Item = Item>) {
        if let Some(partition) = self.partitions.get_mut(&origin).filter(|_| !self.is_stopped) {
            self.queue.extend(items.into_iter().inspect(|item| partition.window.hold(item.weight().1)));
            partition.send_permits();
        }
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    pub(super) fn fail(&mut self, origin: Origin, error: Error, settings: &Settings) {
        if !settings.is_embedded() {
            return self.push(origin, [Item::Failure(origin, error)]);
        }
        self.failure.get_or_insert(error);
        self.push(origin, []);
    }

    pub(super) fn take_failure(&mut self, context: &mut Context<'_>) -> Option<Error> {
        self.waker = Some(context.waker().clone());
        self.failure.take()
    }

    /// An embedded client for which there is no memory drops all that it has, and takes nothing more.
    pub(super) fn charge(&mut self, settings: &Settings) {
        let Some(has_room_for) = settings.client.embedding() else { return };
        if has_room_for(self.partitions.values().map(|it| it.window.held_bytes + it.incomplete_bytes).sum()) {
            return;
        }
        self.queue = VecDeque::new();
        self.partitions.values_mut().for_each(|partition| partition.orders = None);
        self.is_stopped = true;
        let reason = "the broker has no memory left for the messages that wait for this socket";
        self.fail(Origin::default(), Error::refused(ServerError::TooManyRequests, reason), settings);
    }

    /// Those that are still to be delivered come again, as with a TTL.
    pub(super) fn expire(&mut self, origin: Origin, gap: &Gap) {
        let range = gap.first.unwrap_or_default()..=gap.last;
        for item in &mut self.queue {
            if let Item::Message { message: Message { id, .. }, expires_at, .. } = item
                && id.origin == origin
                && range.contains(&id.position)
            {
                *expires_at = Some(Instant::now());
            }
        }
    }

    fn first_message(&self, origin: Origin) -> Option<(usize, MessageId)> {
        self.queue.iter().enumerate().find_map(|(place, item)| match item {
            Item::Message { message, .. } if message.id.origin == origin => Some((place, message.id)),
            _ => None,
        })
    }

    /// Drops a reader's messages up to the gap's end, and tells of it before the later ones.
    pub(super) fn replace_by_gap(&mut self, origin: Origin, gap: Gap, number: u64) {
        self.discard(origin, |item| matches!(item, Item::Message { message, .. } if message.id.position <= gap.last));
        let (place, end) = (self.first_message(origin), self.queue.len());
        self.push(origin, [Item::Gap(origin, gap, number)]);
        if let Some((place, _)) = place.filter(|_| self.queue.len() > end) {
            self.queue.make_contiguous()[place..].rotate_right(1);
        }
    }

    /// Returns that message's id. Gaps before it stay.
    pub(super) fn discard_from_first_message(&mut self, origin: Origin) -> Option<MessageId> {
        let (_, first) = self.first_message(origin)?;
        self.discard(origin, |item| !matches!(item, Item::Gap(_, gap, _) if gap.last < first.position));
        Some(first)
    }

    /// Drops those of a partition's items that `is_dropped` picks.
    pub(super) fn discard(&mut self, origin: Origin, is_dropped: impl Fn(&Item) -> bool) {
        let Some(partition) = self.partitions.get_mut(&origin) else { return };
        self.held_nack.take_if(|id| id.origin == origin);
        self.queue.retain(|item| {
            let (from, bytes) = item.weight();
            let is_dropped = from == origin && is_dropped(item);
            if is_dropped {
                partition.window.release(bytes);
            }
            !is_dropped
        });
        partition.send_permits();
    }

    /// The partition that an id from the application belongs to.
    pub(super) fn partition_of(&mut self, id: &mut MessageId) -> Option<&mut PartitionState> {
        if !self.partitions.contains_key(&id.origin) {
            let mut meant = self.partitions.keys().filter(|known| id.origin.may_mean(known));
            id.origin = *meant.next().filter(|_| meant.next().is_none())?;
        }
        self.partitions.get_mut(&id.origin).filter(|_| !id.is_duplicate())
    }

    fn is_next_of_entry(&self, id: &MessageId) -> bool {
        matches!(self.queue.front(), Some(Item::Message { message: next, .. })
            if (next.id.origin, next.id.position) == (id.origin, id.position))
    }

    pub(super) fn nack(&mut self, id: MessageId, settings: &Settings) {
        self.held_nack.take_if(|held| (held.origin, held.position) == (id.origin, id.position));
        if settings.is_shared() && self.held_nack.is_none() && self.is_next_of_entry(&id) {
            self.held_nack = Some(id);
            return;
        }
        let Some(partition) =
            self.partitions.get_mut(&id.origin).filter(|it| it.attachment.is_some() && !it.is_foreign(&id))
        else {
            return;
        };
        let (first, longest) = settings.nack_backoff;
        let delay = first.saturating_mul(1 << id.redelivery_count.min(31)).min(longest);
        if delay.is_zero() || !partition.nack_at(id.position, Instant::now() + delay) {
            self.ask_again(id.origin, id.position, settings);
        }
    }

    /// Has the entries of `ids` come again, and not twice: what is left of them in the queue is dropped.
    pub(super) fn give_back(&mut self, origin: Origin, mut ids: BTreeMap<Position, MessageId>, settings: &Settings) {
        if !settings.is_shared() {
            return self.ask_again(origin, Position::default(), settings);
        }
        ids.extend(self.held_nack.take_if(|held| held.origin == origin).map(|held| (held.position, held)));
        self.discard(
            origin,
            |item| matches!(item, Item::Message { message, .. } if ids.contains_key(&message.id.position)),
        );
        ids.into_values().for_each(|id| self.nack(id, settings));
    }

    pub(super) fn ask_again(&mut self, origin: Origin, position: Position, settings: &Settings) {
        // A new connection brings everything again anyway.
        match self
            .partitions
            .get_mut(&origin)
            .filter(|partition| partition.attachment.is_some() && partition.is_persistent)
        {
            Some(partition) if settings.is_shared() => partition.redeliver(position),
            Some(partition) => {
                partition.rewind();
                // An unreadable message too, or a cumulative ack of it would cover those that are dropped here.
                self.discard(origin, |item| match item {
                    Item::Message { .. } => true,
                    Item::Failure(_, error) => error.message_id().is_some(),
                    Item::Gap(..) => false,
                });
            }
            None => {}
        }
    }

    pub(super) fn has_ended(&self, settings: &Settings) -> bool {
        self.queue.is_empty()
            && self.failure.is_none()
            && settings.topics.pattern.is_none()
            && !self.is_stopped
            && self.partitions.values().all(|it| it.has_ended)
    }

    pub(super) fn poll_event(&mut self, context: &mut Context<'_>, settings: &Settings) -> Poll<Option<Result<Event>>> {
        loop {
            if let Some(id) = self.held_nack.filter(|id| !self.is_next_of_entry(id)) {
                self.nack(id, settings);
            }
            let Some(item) = self.queue.pop_front() else {
                if self.has_ended(settings) {
                    return Poll::Ready(None);
                }
                self.waker = Some(context.waker().clone());
                return Poll::Pending;
            };
            let (origin, bytes) = item.weight();
            let Some(partition) = self.partitions.get_mut(&origin) else { continue };
            partition.window.release(bytes);
            partition.send_permits();
            return Poll::Ready(Some(match item {
                // It goes back to the broker, which records it as expired or, if the TTL has changed, sends it again.
                Item::Message { message, expires_at: Some(at), ends_entry, .. } if at <= Instant::now() => {
                    if ends_entry {
                        self.ask_again(origin, message.id.position, settings);
                    }
                    continue;
                }
                Item::Message { message, ends_entry, .. } => {
                    // This tells the broker that it need not hold the entry any longer.
                    if ends_entry && settings.is_reader() {
                        partition.ack_cumulative(MessageId { batch: None, ..message.id });
                    }
                    Ok(Event::Message(message))
                }
                Item::Gap(_, gap, number) => {
                    partition.send(|consumer_id| GapSeen { consumer_id, number });
                    Ok(Event::Gap(gap))
                }
                Item::Failure(_, error) => Err(error),
            }));
        }
    }
}
