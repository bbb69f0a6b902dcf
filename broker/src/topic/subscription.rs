//! Chooses which consumer gets which entry.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use geminga_ledger::{CursorId, Entry, Fetched, Lane, ManagedLog};
use geminga_wire::Position;
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::pulsar::commands::{CloseConsumer, Delivery, GapNotice, SubType};
use tokio::time::Instant;

use super::Link;
use super::link::NO_REQUEST;
use super::stats::Count;

/// A connection with this much unwritten gets no more entries, so a stalled consumer costs little.
const OUTBOX_BYTES_MAX: usize = 4 << 20;
/// What one consumer of a Shared subscription may hold unacknowledged, as in Pulsar.
const UNACKED_MESSAGES_MAX: u64 = 50_000;

pub(super) struct Consumer {
    pub(super) link: Arc<Link>,
    pub(super) name: String,
    /// May go below zero, since an entry is never split.
    pub(super) permits: i64,
    pub(super) epoch: Option<u64>,
    pub(super) unacked_messages: u64,
    pub(super) out: Count,
}

/// An entry that a consumer of a Shared subscription holds.
struct Lease {
    link: Arc<Link>,
    messages: u64,
}

pub(super) struct Subscription {
    pub(super) cursor: CursorId,
    pub(super) is_durable: bool,
    pub(super) kind: Option<SubType>,
    pub(super) consumers: Vec<Consumer>,
    /// Where dispatch goes on, unless the cursor has passed it.
    next: u64,
    turn: usize,
    leases: BTreeMap<u64, Lease>,
    /// Entries that were given back, and go out before any new one.
    returned: BTreeSet<u64>,
    redeliveries: BTreeMap<u64, u32>,
    /// The consumer that has been told of gaps and has not confirmed them all, with how many are left.
    told: Option<(Arc<Link>, usize)>,
    notices_sent: u64,
    /// A reader outlives its consumer only while that comes back from a seek.
    pub(super) kept_until: Option<Instant>,
    /// It has been moved by a seek or a reset since the topic was opened.
    pub(super) was_moved: bool,
    pub(super) out: Count,
}

impl Subscription {
    pub(super) fn new(cursor: CursorId, is_durable: bool) -> Self {
        Self {
            cursor,
            is_durable,
            kind: None,
            consumers: Vec::new(),
            next: 0,
            turn: 0,
            leases: BTreeMap::new(),
            returned: BTreeSet::new(),
            redeliveries: BTreeMap::new(),
            told: None,
            notices_sent: 0,
            kept_until: None,
            was_moved: false,
            out: Count::default(),
        }
    }

    pub(super) fn has_consumers(&self) -> bool {
        !self.consumers.is_empty()
    }

    pub(super) fn is_shared(&self) -> bool {
        self.kind == Some(SubType::Shared)
    }

    pub(super) fn consumer(&mut self, link: &Arc<Link>) -> Option<&mut Consumer> {
        self.consumers.iter_mut().find(|consumer| Arc::ptr_eq(&consumer.link, link))
    }

    /// No entry up to here is still to be sent for the first time.
    pub(super) fn sent_through(&self, log: &ManagedLog) -> u64 {
        log.cursor(self.cursor).map_or(0, |cursor| cursor.next_unacked(self.next) - 1)
    }

    /// What it held goes to the others.
    pub(super) fn remove_consumer(&mut self, link: &Arc<Link>, log: &mut ManagedLog) {
        self.give_back(link, None, false);
        self.consumers.retain(|consumer| !Arc::ptr_eq(&consumer.link, link));
        if self.told.take_if(|(told, _)| Arc::ptr_eq(told, link)).is_some() {
            log.withdraw_gaps(self.cursor);
        }
        if self.consumers.is_empty() {
            (self.next, self.returned, self.redeliveries) = (0, BTreeSet::new(), BTreeMap::new());
            log.set_has_consumers(self.cursor, false);
        }
    }

    /// Their clients subscribe again.
    pub(super) fn close_consumers(&mut self, log: &mut ManagedLog) {
        while let Some(link) = self.consumers.last().map(|consumer| consumer.link.clone()) {
            if link.close() {
                link.peer.outbox.send(CloseConsumer { consumer_id: link.id, request_id: NO_REQUEST });
            }
            self.remove_consumer(&link, log);
        }
    }

    /// Sends again what `link` holds. Only a Shared subscription can pick entries; any other starts over.
    pub(super) fn give_back(&mut self, link: &Arc<Link>, sequences: Option<Vec<u64>>, counts_as_redelivery: bool) {
        if !self.is_shared() {
            self.next = 0;
            return;
        }
        for sequence in sequences.unwrap_or_else(|| self.leases.keys().copied().collect()) {
            if self.leases.get(&sequence).is_some_and(|lease| Arc::ptr_eq(&lease.link, link)) {
                self.end_lease(sequence);
                self.returned.insert(sequence);
                if counts_as_redelivery {
                    *self.redeliveries.entry(sequence).or_default() += 1;
                }
            }
        }
    }

    fn end_lease(&mut self, sequence: u64) {
        if let Some(Lease { link, messages }) = self.leases.remove(&sequence)
            && let Some(consumer) = self.consumer(&link)
        {
            consumer.unacked_messages -= messages;
        }
    }

    pub(super) fn forget(&mut self, acknowledged: u64) {
        self.end_lease(acknowledged);
        self.redeliveries.remove(&acknowledged);
    }

    pub(super) fn confirm_gap(&mut self, link: &Arc<Link>, number: u64, log: &mut ManagedLog) {
        let Some((_, left)) = self.told.as_mut().filter(|(told, _)| Arc::ptr_eq(told, link)) else { return };
        if number == self.notices_sent - *left as u64 {
            log.confirm_gap(self.cursor);
            *left -= 1;
            self.told.take_if(|(_, left)| *left == 0);
        }
    }

    /// Only our SDK can be told. For stock clients, gaps show in stats, metrics and the log.
    fn tell_gaps(&mut self, log: &mut ManagedLog) {
        let Some(cursor) = log.cursor(self.cursor).filter(|cursor| cursor.has_gaps() && self.told.is_none()) else {
            return;
        };
        let Some(listener) =
            self.consumers.iter().find(|consumer| consumer.link.peer.is_geminga && consumer.permits > 0)
        else {
            return;
        };
        let resumes_at = log.position_of(cursor.next_unacked(0)).map(MessageIdData::from);
        let gaps = log.offer_gaps(self.cursor);
        self.told = (self.is_durable && !gaps.is_empty()).then(|| (listener.link.clone(), gaps.len()));
        for gap in gaps {
            listener.link.peer.outbox.send(GapNotice {
                consumer_id: listener.link.id,
                number: self.notices_sent,
                cause: gap.cause.to_string(),
                first: gap.first.map(Into::into),
                last: gap.last.into(),
                messages: gap.messages,
                resumes_at: resumes_at.clone(),
            });
            self.notices_sent += 1;
        }
    }

    /// The next consumer in turn that can take an entry.
    fn choose(&self, drains: &mut FuturesUnordered<BoxFuture<'static, ()>>) -> Option<usize> {
        let count = self.consumers.len();
        (0..count).map(|offset| (self.turn + offset) % count).find(|index| {
            let Consumer { link, permits, unacked_messages, .. } = &self.consumers[*index];
            if *permits <= 0 || *unacked_messages >= UNACKED_MESSAGES_MAX || link.peer.outbox.is_closed() {
                return false;
            }
            let has_room = link.peer.outbox.queued_bytes() < OUTBOX_BYTES_MAX;
            if !has_room && !link.awaits_room.swap(true, Ordering::Relaxed) {
                let link = link.clone();
                drains.push(Box::pin(async move {
                    link.peer.outbox.below(OUTBOX_BYTES_MAX / 2).await;
                    link.awaits_room.store(false, Ordering::Relaxed);
                }));
            }
            has_room
        })
    }

    pub(super) fn dispatch(
        &mut self,
        log: &mut ManagedLog,
        drains: &mut FuturesUnordered<BoxFuture<'static, ()>>,
        topic_out: &mut Count,
    ) {
        let mark = log.cursor(self.cursor).map_or(0, |cursor| cursor.mark().sequence);
        while let Some(passed) = self
            .leases
            .keys()
            .next()
            .into_iter()
            .chain(self.redeliveries.keys().next())
            .copied()
            .find(|first| *first <= mark)
        {
            self.forget(passed);
        }
        loop {
            self.tell_gaps(log);
            let Some(cursor) = log.cursor(self.cursor) else { return };
            while self.returned.first().is_some_and(|sequence| cursor.is_acked(*sequence)) {
                self.returned.pop_first();
            }
            let (lane, sequence) = self
                .returned
                .first()
                .map_or((Lane::New, cursor.next_unacked(self.next)), |first| (Lane::Redelivered, *first));
            let Some((position, index)) =
                log.position_of(sequence).and_then(|position| Some((position, self.choose(drains)?)))
            else {
                return;
            };
            let ack_set = cursor.ack_set(sequence).to_vec();
            match log.fetch(self.cursor, lane, sequence) {
                Fetched::Pending => return,
                Fetched::Passed => {}
                Fetched::Entry(entry, time_left) => {
                    if self.returned.pop_first().is_none() {
                        self.next = sequence + 1;
                    }
                    topic_out.add(self.send(index, &entry, position, ack_set, time_left));
                }
            }
        }
    }

    fn send(
        &mut self,
        index: usize,
        entry: &Entry,
        position: Position,
        ack_set: Vec<i64>,
        time_left: Option<Millis>,
    ) -> Count {
        let (is_shared, consumer) = (self.is_shared(), &mut self.consumers[index]);
        let messages =
            if ack_set.is_empty() { entry.head.messages } else { ack_set.iter().map(|word| word.count_ones()).sum() };
        let sent = Count { messages: messages.into(), bytes: entry.body.len() as u64 };
        let delivery = Delivery {
            consumer_id: consumer.link.id,
            message_id: MessageIdData { partition: Some(-1), ..position.into() },
            redelivery_count: self.redeliveries.get(&entry.sequence()).copied(),
            ack_set,
            consumer_epoch: consumer.epoch.filter(|_| !is_shared),
            expires_in_ms: time_left.filter(|_| consumer.link.peer.is_geminga),
        };
        consumer.link.peer.outbox.push(|sink| sink.frame(&delivery.into(), &entry.body));
        consumer.permits -= i64::from(messages);
        if is_shared {
            consumer.unacked_messages += sent.messages;
            self.leases.insert(entry.sequence(), Lease { link: consumer.link.clone(), messages: sent.messages });
        }
        consumer.out.add(sent);
        self.out.add(sent);
        self.turn = index + 1;
        sent
    }
}
