//! Chooses which consumer gets which entry.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use geminga_ledger::{ChunkWalk, Entry, Fetched, ManagedLog, PendingAck, ReadLane};
use geminga_wire::Position;
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::commands::{Delivery, ReachedEndOfTopic};
use geminga_wire::pulsar::{MessageIdData, MessageMetadata, Payload, keys};

use super::keepers::is_last;
use super::transactional::left_to_send;
use super::transfers::Transfer;
use super::{Consumer, Lease, Subscription};
use crate::topic::meters::Count;

/// A connection with this much unwritten gets no more entries, so a stalled consumer costs little.
const OUTBOX_BYTES_MAX: usize = 4 << 20;
/// A subscription reads no further while this many entries wait for their consumers.
const PARKED_MAX: usize = 100_000;
/// So many entries that are due join the queue at a time. The others take less memory where they are.
const RELEASED_MAX: usize = 4096;
/// The longest wait for a due time, so that a change of the clock is noticed.
const LOOK_INTERVAL: Millis = 30_000;

/// Each resolves when a consumer's connection has room again.
pub(super) type WritableWaiters = FuturesUnordered<BoxFuture<'static, ()>>;

pub(super) struct PendingDelivery {
    pub(super) entry: Entry,
    pub(super) position: Position,
    pub(super) ack_set: Vec<i64>,
    pub(super) time_left: Option<Millis>,
    pub(super) slot: u16,
    /// Of the compacted view that it comes from.
    pub(super) horizon: Option<Position>,
    /// For the chunks that go out before it.
    pub(super) walk: Option<ChunkWalk>,
    /// A loose chunk that more follow. It cannot be acknowledged yet, so it does not count as unacknowledged.
    pub(super) is_continued: bool,
}

fn metadata_of(entry: &Entry) -> MessageMetadata {
    Payload::stored(entry.body.clone()).and_then(|payload| payload.metadata()).unwrap_or_default()
}

impl Consumer {
    pub(super) fn wants(&self, entry: &Entry) -> bool {
        self.key_ranges.is_empty() || {
            let slot = keys::slot_of(&entry.body).into();
            self.key_ranges.iter().any(|range| (range.start..=range.end).contains(&slot))
        }
    }

    pub(super) fn is_reading(&self, waiters: &mut WritableWaiters) -> bool {
        let client = &self.client;
        let has_room = client.peer.outbox.has_room(OUTBOX_BYTES_MAX, 1);
        let is_closed = client.peer.outbox.is_closed();
        if !has_room && !is_closed && !client.awaits_room.swap(true, Ordering::Relaxed) {
            let client = client.clone();
            waiters.push(Box::pin(async move {
                client.peer.outbox.room_in_turn(OUTBOX_BYTES_MAX / 2).await;
                client.awaits_room.store(false, Ordering::Relaxed);
            }));
        }
        has_room && !is_closed
    }
}

impl Subscription {
    pub(super) fn has_room(&self, index: usize, waiters: &mut WritableWaiters) -> bool {
        let consumer = &self.consumers[index];
        consumer.permits > 0
            && !self.transfers.contains_key(&consumer.id)
            && consumer.unacked_messages < self.limits.unacked_per_consumer
            && consumer.is_reading(waiters)
    }

    pub(super) fn dispatch(&mut self, log: &mut ManagedLog, waiters: &mut WritableWaiters, out: &mut Count) {
        self.forget_through(log.cursor(self.cursor).map_or(0, |cursor| cursor.mark().sequence));
        self.dispatched_at = log.now();
        self.router.iter_mut().for_each(|router| router.sort_some());
        self.release_due(log);
        let mut may_go_on = self.continue_transfers(log, waiters, out)
            && !self.awaits_handover(log)
            && !log.is_applying_acks(self.cursor);
        if may_go_on {
            self.tell_gaps(log);
            let of_view = self.active_index().filter(|index| self.consumers[*index].reads_compacted);
            may_go_on = of_view.is_none_or(|index| self.dispatch_compacted(index, log, waiters, out));
        }
        while may_go_on && self.is_within_rates() && self.dispatch_next(log, waiters, out).is_some() {
            may_go_on = self.transfers.is_empty() || self.continue_transfers(log, waiters, out);
            self.tell_gaps(log);
        }
        if let Some(router) = &self.router {
            log.reader().keep_from(self.cursor, router.first_waiting());
            if !router.is_sorted() {
                log.wake_within(Duration::ZERO);
            }
        }
        // What is due already waits for a consumer or for a read, and either wakes the topic.
        let times = [self.delays.next_due(), self.deferred.reading_begins_at()];
        if let Some(due) = times.into_iter().flatten().filter(|due| *due > self.dispatched_at).min() {
            log.wake_within(Duration::from_millis(due.saturating_sub(log.now()).min(LOOK_INTERVAL)));
        }
        if log.has_ended()
            && self.view_pass.is_none()
            && log.cursor(self.cursor).is_some_and(|cursor| cursor.mark().sequence >= log.readable_end().sequence)
        {
            for consumer in self.consumers.iter_mut().filter(|consumer| !consumer.knows_of_end) {
                consumer.knows_of_end = true;
                consumer.client.peer.outbox.send(ReachedEndOfTopic { consumer_id: consumer.client.id });
            }
        }
    }

    /// Queues the delayed entries that are due, and reads those that soon will be.
    fn release_due(&mut self, log: &mut ManagedLog) {
        if self.delays.next_due().or(self.deferred.earliest_due()).is_none() {
            return;
        }
        let now = if self.limits.delays.enabled { self.dispatched_at } else { Millis::MAX };
        // Later entries must not keep the next ones that are due out of memory.
        let is_urgent =
            |this: &Self| this.delays.next_due().is_none_or(|due| this.deferred.earliest_due() <= Some(due));
        while (self.has_room_for_notes() || (self.has_room_for_urgent_notes() && is_urgent(self)))
            && let Some(entry) = self.deferred.read(log, self.cursor, now)
        {
            let slot = self.router.as_ref().map_or(0, |_| keys::slot_of(&entry.body));
            self.delays.insert(entry.sequence(), entry.header.due, slot, self.dispatched_at);
        }
        // None overtakes an earlier one that is still to be read, unless it has to make room for that.
        let unread = self.deferred.earliest_due().filter(|_| self.has_room_for_urgent_notes());
        let now = unread.map_or(now, |due| now.min(due - 1));
        let room = match &self.router {
            Some(router) => PARKED_MAX.saturating_sub(router.waiting_count()),
            None => RELEASED_MAX.saturating_sub(self.returned.len()),
        };
        for (sequence, slot) in
            Vec::from_iter(std::iter::from_fn(|| self.delays.take_due(now)).take(room.min(RELEASED_MAX)))
        {
            self.queue_again(sequence, slot);
        }
        if room > RELEASED_MAX && self.delays.next_due().is_some_and(|due| due <= now) {
            log.wake_within(Duration::ZERO);
        }
    }

    /// An entry that goes out before any new one, if there is one, and the consumer that can take it.
    fn choose(&self, waiters: &mut WritableWaiters) -> Option<(Option<u64>, usize)> {
        if !self.is_shared() {
            return self
                .active_index()
                .filter(|index| self.has_room(*index, waiters))
                .map(|index| (self.returned.first().copied(), index));
        }
        for (keeper, chunk) in self.keepers.awaited() {
            if let Some(index) = self.index_of(keeper).filter(|index| self.consumers[*index].is_reading(waiters)) {
                return Some((Some(chunk), index));
            }
        }
        let count = self.consumers.len();
        let mut able =
            (0..count).map(|offset| (self.turn + offset) % count).filter(|index| self.has_room(*index, waiters));
        let Some(router) = &self.router else {
            let first = able.next()?;
            let priority = |index: &usize| self.consumers[*index].priority;
            let best = if priority(&first) == self.best_priority {
                first
            } else {
                std::iter::once(first).chain(able).min_by_key(priority)?
            };
            return Some((self.returned.first().copied(), best));
        };
        let for_new = able.next()?;
        let offers = router.first_ready_of_each().filter_map(|(id, first)| Some((Some(first), self.index_of(id)?)));
        let oldest = offers.filter(|(_, index)| self.has_room(*index, waiters)).min();
        oldest.or((router.waiting_count() < PARKED_MAX).then_some((None, for_new)))
    }

    /// `None` once nothing more can be done for now.
    fn dispatch_next(&mut self, log: &mut ManagedLog, waiters: &mut WritableWaiters, out: &mut Count) -> Option<()> {
        if self.is_shared() && log.committed().delayed > 0 {
            if self.limits.delays.enabled {
                self.next = self.deferred.pass(log, self.cursor, self.next);
            }
            self.release_due(log);
        }
        let cursor = log.cursor(self.cursor)?;
        let new = Some(cursor.next_unacked(self.next))
            .filter(|new| *new <= log.readable_end().sequence && self.may_take(cursor, *new));
        new.or(self.first_queued())?;
        let (queued, mut index) = self.choose(waiters)?;
        let sequence = queued.or(new)?;
        if cursor.is_acked(sequence) {
            self.dequeue(sequence);
            return Some(());
        }
        let (position, mut ack_set) = (log.position_of(sequence)?, cursor.ack_set(sequence).to_vec());
        match log.pending_ack(self.cursor, sequence) {
            // Nothing may overtake it, in case its transaction is aborted.
            Some(PendingAck::Cumulative) => return None,
            Some(PendingAck::Individual(_)) => ack_set = left_to_send(log, self, sequence)?,
            None => {}
        }
        let (mut entry, time_left) = match log.reader().fetch(
            self.cursor,
            if queued.is_some() { ReadLane::Redelivered } else { ReadLane::New },
            sequence,
        ) {
            Fetched::Pending => return None,
            Fetched::Passed => return Some(()),
            Fetched::Entry(..) if self.owes_notice(log) => return None,
            Fetched::Entry(entry, time_left) => (entry, time_left),
        };

        entry.leave_out_erased(&mut ack_set);
        if !self.consumers[index].wants(&entry) {
            self.next = sequence + 1;
            log.cursor_control().pass_unwanted(self.cursor, &entry.header);
            return Some(());
        } else if self.consumers[index].reads_compacted {
            log.view().note_served(self.cursor, None);
        }
        let slot = self.router.as_ref().map_or(0, |_| keys::slot_of(&entry.body));
        // One that fell due a moment ago takes its turn behind those that did so before it.
        let is_delayed = queued.is_none() && self.is_shared() && entry.header.due > 0 && !log.is_volatile();
        let is_early = is_delayed
            && self.limits.delays.enabled
            && (entry.header.due > log.now()
                || self
                    .delays
                    .next_due()
                    .into_iter()
                    .chain(self.deferred.earliest_due())
                    .any(|due| due <= entry.header.due));
        let chunk = (entry.header.is_loose_chunk() && self.is_shared()).then(|| Box::new(metadata_of(&entry)));
        match queued {
            Some(_) => self.dequeue(sequence),
            None => self.next = sequence + 1,
        }
        if !ack_set.is_empty() && ack_set.iter().all(|word| *word == 0) {
            self.withheld.insert(sequence, slot);
            return Some(());
        } else if is_early {
            self.delays.insert(sequence, entry.header.due, slot, self.dispatched_at);
            return Some(());
        }
        if let Some(chunk) = chunk.as_ref().filter(|_| self.router.is_none()) {
            let Some(keeper) = self.keeper_of_chunk(chunk, sequence, index, waiters) else { return Some(()) };
            index = keeper;
        }
        if let Some(router) = self.router.as_ref().filter(|_| queued.is_none()) {
            // A consumer with room has no older entry waiting, or that would have been chosen.
            let taker = router.taker(slot).and_then(|taker| self.index_of(taker));
            match taker.filter(|taker| {
                self.has_room(*taker, waiters)
                    && router.is_sorted()
                    && router.first_ready(self.consumers[*taker].id).is_none()
            }) {
                Some(taker) => index = taker,
                None => {
                    self.queue_again(sequence, slot);
                    return Some(());
                }
            }
        }
        // In the outbox of one that stalls, its few entries of each read would keep all those reads in memory.
        if self.is_shared() && self.consumers.len() > 1 && !log.is_cached(sequence) {
            entry.body = Bytes::copy_from_slice(&entry.body);
        }
        let is_continued = chunk.as_ref().is_some_and(|chunk| !is_last(chunk));
        let walk = ChunkWalk::before(&entry.header).filter(|_| !self.consumers[index].reads_entries);
        out.add(self.send(
            index,
            PendingDelivery { entry, position, ack_set, time_left, slot, horizon: None, walk, is_continued },
            log,
        ));
        if let Some((router, chunk)) =
            self.router.as_mut().zip(chunk).filter(|(_, chunk)| chunk.chunk_id() == 0 || is_last(chunk))
        {
            router.note_chunk(slot, chunk.chunk_id() == 0);
        }
        Some(())
    }

    /// The keeper gets a chunk, permits or not: only the last costs it one. `None` if the chunk has to wait for it.
    fn keeper_of_chunk(
        &mut self,
        chunk: &MessageMetadata,
        sequence: u64,
        otherwise: usize,
        waiters: &mut WritableWaiters,
    ) -> Option<usize> {
        let index = self.keepers.of(chunk).and_then(|keeper| self.index_of(keeper)).unwrap_or(otherwise);
        let keeper = &self.consumers[index];
        let goes_now = keeper.is_reading(waiters) && !self.keepers.has_earlier(sequence, keeper.id);
        self.keepers.assign(chunk, keeper.id, goes_now);
        if !goes_now {
            self.keepers.hold_back(sequence, keeper.id);
        }
        goes_now.then_some(index)
    }

    pub(super) fn send(&mut self, index: usize, pending: PendingDelivery, log: &ManagedLog) -> Count {
        let PendingDelivery { entry, position, ack_set, time_left, slot, horizon, walk, is_continued } = pending;
        self.unsent_since_move = self.unsent_since_move.map(|unsent| unsent.max(position.next()));
        let (is_shared, consumer) = (self.is_shared(), &mut self.consumers[index]);
        let messages =
            if ack_set.is_empty() { entry.header.messages } else { ack_set.iter().map(|word| word.count_ones()).sum() };
        let redeliveries = is_shared.then(|| log.cursor(self.cursor)?.redeliveries().get(&entry.sequence()).copied());
        let delivery = Delivery {
            consumer_id: consumer.client.id,
            message_id: MessageIdData { partition: Some(self.partition), ..position.into() },
            redelivery_count: redeliveries.flatten(),
            ack_set,
            consumer_epoch: consumer.epoch.filter(|_| !is_shared),
            horizon: horizon.filter(|_| consumer.client.peer.is_geminga).map(|horizon| Box::new(horizon.into())),
            expires_in_ms: time_left.filter(|_| consumer.client.peer.is_geminga),
        };
        if is_shared {
            let messages = if is_continued { 0 } else { messages };
            consumer.unacked_messages += u64::from(messages);
            self.unacked_messages += u64::from(messages);
            self.leases.insert(entry.sequence(), Lease { consumer: consumer.id, messages, slot });
            self.router.iter_mut().for_each(|router| router.hold(slot, consumer.id));
        }
        self.turn = index + 1;
        let Some(walk) = walk else { return self.write(index, delivery, &entry.body, messages) };
        self.transfers.insert(consumer.id, Transfer { walk, delivery, body: entry.body });
        Count::default()
    }

    /// A chunk that is no message by itself still takes a permit, which its client gives back.
    pub(super) fn write(&mut self, index: usize, delivery: Delivery, body: &Bytes, messages: u32) -> Count {
        let (consumer, sent) =
            (&mut self.consumers[index], Count { messages: messages.into(), bytes: body.len() as u64 });
        consumer.client.peer.outbox.push(|sink| sink.frame(&delivery.into(), body));
        consumer.permits -= i64::from(messages.max(1));
        consumer.last_active.consumed_at = self.dispatched_at;
        self.last_active.consumed_at = self.dispatched_at;
        consumer.out.add(sent);
        self.out.add(sent);
        sent
    }
}
