//! A subscription's consumers, and what each of them holds.

mod commands;
mod compacted;
mod deferred;
mod delays;
mod dispatch;
mod dispatcher;
mod failover;
mod keepers;
mod keyed;
mod leases;
mod stats;
mod throttle;
mod transactional;
mod transfers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use geminga_ledger::policy::Migration;
use geminga_ledger::transaction::Outcome;
use geminga_ledger::{CursorId, EndedAck, ManagedLog, Single};
use geminga_wire::clock::Millis;
use geminga_wire::memory::{Charge, Memory};
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::pulsar::commands::{CloseConsumer, GapNotice, IntRange, KeySharedMode, ResourceType, SubType};
use geminga_wire::{Position, TopicName};
use tokio::time::Instant;

pub(crate) use self::commands::Subscribe;
use self::compacted::ViewPass;
use self::deferred::Deferred;
use self::delays::Delays;
pub(super) use self::dispatcher::Dispatcher;
use self::failover::Handover;
use self::keepers::Keepers;
use self::keyed::KeyRouter;
use self::leases::{Lease, Leases};
pub(crate) use self::transactional::TransactionalAck;
use self::transfers::Transfer;
use crate::base::BrokerError;
use crate::topic::client::NO_REQUEST;
use crate::topic::limits::Limits;
use crate::topic::meters::Count;
use crate::topic::rates::Bucket;
use crate::topic::{ClientHandle, migration};

/// Counts a subscription's consumers as they come.
type ConsumerId = u64;

struct Consumer {
    id: ConsumerId,
    client: Arc<ClientHandle>,
    name: String,
    metadata: BTreeMap<String, String>,
    /// 0 is the highest.
    priority: i32,
    reads_compacted: bool,
    /// It takes each chunk where that is stored.
    reads_entries: bool,
    /// A reader that names any gets only the keys in those slots.
    key_ranges: Vec<IntRange>,
    /// May go below zero, since an entry is never split.
    permits: i64,
    epoch: Option<u64>,
    unacked_messages: u64,
    /// Why an acknowledgement since its last receipt was not taken.
    ack_failure: Option<geminga_ledger::LedgerError>,
    knows_of_end: bool,
    out: Count,
    last_active: LastActive,
}

/// Each is 0 until that has happened.
#[derive(Clone, Copy, Default)]
struct LastActive {
    consumed_at: Millis,
    acked_at: Millis,
    flow_at: Millis,
}

/// By name. Boxed, since a tree makes room for eleven at a time, and most topics have one.
pub(super) type Subscriptions = BTreeMap<String, Box<Subscription>>;

pub(super) struct Subscription {
    cursor: CursorId,
    is_durable: bool,
    kind: Option<SubType>,
    /// The topic's index among its partitions, or -1.
    partition: i32,
    /// In the order of their ids.
    consumers: Vec<Consumer>,
    consumers_so_far: ConsumerId,
    best_priority: i32,
    /// The one that an Exclusive or Failover subscription serves.
    active: Option<ConsumerId>,
    handover: Option<Handover>,
    /// Where dispatch goes on, unless the cursor has passed it. 0 when it starts over.
    next: u64,
    turn: usize,
    leases: Leases,
    /// Entries that were given back or have fallen due. They go out before any new one.
    returned: BTreeSet<u64>,
    /// Entries that were passed over because open transactions have acknowledged them, each with its slot.
    withheld: BTreeMap<u64, u16>,
    router: Option<KeyRouter>,
    delays: Delays,
    deferred: Deferred,
    keepers: Keepers,
    view_pass: Option<ViewPass>,
    transfers: BTreeMap<ConsumerId, Transfer>,
    /// How many entries its cursor counts redeliveries of, as of the last dispatch.
    redelivery_notes: usize,
    /// The consumer that has been told of gaps and has not confirmed them all, with how many are left.
    told: Option<(Arc<ClientHandle>, usize)>,
    notices_sent: u64,
    /// A reader outlives its consumer only while that comes back from a seek.
    kept_until: Option<Instant>,
    /// The entry that a reader has named as its start. A stock client may drop that one, and then never acknowledges it.
    named_start: Option<u64>,
    /// If a seek or a reset has moved it since the topic was opened: nothing from here on has been sent since then.
    unsent_since_move: Option<Position>,
    limits: Limits,
    /// Of all its consumers.
    unacked_messages: u64,
    bucket: Option<Bucket>,
    /// Where the rates stop `out` for now.
    out_max: Count,
    /// For its notes on single entries, and how many of those it may have for now.
    charge: Charge,
    notes_max: usize,
    /// The same, with delayed entries that may be due before all that it has. They may take most of the share.
    urgent_notes_max: usize,
    out: Count,
    /// As it was at the topic's last two ticks.
    out_samples: [Count; 2],
    last_active: LastActive,
    /// When the latest dispatch began.
    dispatched_at: Millis,
}

/// As Pulsar writes it.
fn name_of(kind: SubType) -> &'static str {
    match kind {
        SubType::Exclusive => "Exclusive",
        SubType::Shared => "Shared",
        SubType::Failover => "Failover",
        SubType::KeyShared => "Key_Shared",
    }
}

pub(super) fn partition_of(topic: &TopicName) -> i32 {
    topic.as_partition().map_or(-1, |(_, index)| index as i32)
}

impl Subscription {
    pub(super) fn new(topic: &TopicName, cursor: CursorId, is_durable: bool, memory: &Memory) -> Self {
        Self {
            cursor,
            is_durable,
            kind: None,
            partition: partition_of(topic),
            consumers: Vec::new(),
            consumers_so_far: 0,
            best_priority: 0,
            active: None,
            next: 0,
            turn: 0,
            leases: Leases::default(),
            returned: BTreeSet::new(),
            withheld: BTreeMap::new(),
            router: None,
            delays: Delays::default(),
            deferred: Deferred::default(),
            keepers: Keepers::default(),
            view_pass: None,
            transfers: BTreeMap::new(),
            redelivery_notes: 0,
            handover: None,
            dispatched_at: 0,
            last_active: LastActive::default(),
            told: None,
            notices_sent: 0,
            kept_until: None,
            named_start: None,
            unsent_since_move: None,
            limits: Limits::of(&Default::default()),
            unacked_messages: 0,
            bucket: None,
            out_max: Count::default(),
            charge: memory.tracking.charge(0),
            notes_max: 0,
            urgent_notes_max: 0,
            out: Count::default(),
            out_samples: Default::default(),
        }
    }

    pub(super) fn cursor(&self) -> CursorId {
        self.cursor
    }

    pub(super) fn is_durable(&self) -> bool {
        self.is_durable
    }

    pub(super) fn consumer_count(&self) -> usize {
        self.consumers.len()
    }

    /// At each of the topic's ticks.
    pub(super) fn sample(&mut self) {
        self.out_samples = [self.out_samples[1], self.out];
        self.leases.shrink();
        self.router.iter_mut().for_each(KeyRouter::shrink);
    }

    pub(super) fn has_consumers(&self) -> bool {
        !self.consumers.is_empty()
    }

    /// Whether its entries are spread over its consumers.
    fn is_shared(&self) -> bool {
        matches!(self.kind, Some(SubType::Shared | SubType::KeyShared))
    }

    /// Whether a delayed message waits for its time. Until it has had a consumer, its type is not known.
    fn keeps_delays(&self) -> bool {
        self.limits.delays.enabled && (self.is_shared() || self.kind.is_none())
    }

    /// The consumer that has been sent an unacknowledged entry, which has no `sequence` if only the view has it.
    fn holder_of(&self, position: Position, sequence: Option<u64>) -> Option<&Consumer> {
        let is_sent = |sequence: u64| sequence < self.next && !self.returned.contains(&sequence);
        let holder = match self.view_pass.as_ref().and_then(|pass| pass.is_outstanding(position)) {
            _ if self.is_shared() => self.leases.get(sequence?).map(|lease| lease.consumer),
            Some(is_outstanding) => self.active.filter(|_| is_outstanding),
            None => self.active.filter(|_| sequence.is_some_and(is_sent)),
        };
        Some(&self.consumers[self.index_of(holder?)?])
    }

    /// The message has just been acknowledged on its behalf.
    pub(super) fn follow_single(&mut self, single: &Single, log: &mut ManagedLog) {
        self.follow_single_in_view(single, log);
        match log.sequence_of(single.position()) {
            Some(sequence) if single.others_left() == 0 => {
                self.delays.forget(sequence);
                self.forget(sequence);
            }
            Some(sequence) => self.reduce_lease(sequence, single.others_left()),
            None => {}
        }
    }

    fn consumer(&mut self, client: &Arc<ClientHandle>) -> Option<&mut Consumer> {
        self.consumers.iter_mut().find(|consumer| Arc::ptr_eq(&consumer.client, client))
    }

    fn index_of(&self, id: ConsumerId) -> Option<usize> {
        self.consumers.binary_search_by_key(&id, |consumer| consumer.id).ok()
    }

    fn active_index(&self) -> Option<usize> {
        self.index_of(self.active?)
    }

    /// No entry up to here is still to be read for the first time.
    pub(super) fn sent_through(&self, log: &ManagedLog) -> u64 {
        log.cursor(self.cursor).map_or(0, |cursor| cursor.next_unacked(self.next) - 1)
    }

    /// Whether a consumer can have had the message only before a seek, which a cumulative ack of it would undo.
    fn is_from_before_move(&self, position: Position) -> bool {
        self.unsent_since_move.is_some_and(|unsent| position >= unsent)
    }

    fn add_consumer(&mut self, request: &Subscribe, log: &mut ManagedLog) -> Result<(), BrokerError> {
        let Subscribe { client, subscription: name, kind, .. } = request;
        if let Some(theirs) =
            self.kind.filter(|theirs| self.has_consumers() && (theirs != kind || *kind == SubType::Exclusive))
        {
            return Err(BrokerError::ConsumerBusy(format!(
                "subscription {name:?} already has a consumer of the type {}",
                name_of(theirs)
            )));
        }
        let id = self.consumers_so_far;
        if *kind == SubType::KeyShared {
            let mut first = KeyRouter::new(&request.key_sharing);
            self.router.as_mut().unwrap_or(&mut first).add(id, &request.key_sharing)?;
            self.router.get_or_insert(first);
        }
        self.kind = Some(*kind);
        self.kept_until = None;
        self.consumers_so_far = id + 1;
        let is_filtered = !self.is_durable && !self.is_shared() && request.key_sharing.mode() == KeySharedMode::Sticky;
        self.consumers.reserve_exact(self.consumers.is_empty().into());
        self.consumers.push(Consumer {
            key_ranges: if is_filtered { request.key_sharing.hash_ranges.clone() } else { Vec::new() },
            last_active: LastActive::default(),
            id,
            client: client.clone(),
            name: request.consumer_name.clone(),
            metadata: request.metadata.clone(),
            priority: request.priority,
            reads_compacted: request.reads_compacted,
            reads_entries: request.reads_entries,
            permits: 0,
            epoch: request.epoch,
            unacked_messages: 0,
            ack_failure: None,
            knows_of_end: false,
            out: Count::default(),
        });
        log.cursor_control().set_has_consumers(self.cursor, true);
        self.elect(log);
        Ok(())
    }

    /// Goes on from the cursor's mark.
    fn rewind(&mut self, log: &mut ManagedLog) {
        self.next = 0;
        self.returned = BTreeSet::new();
        self.withheld = BTreeMap::new();
        self.transfers = BTreeMap::new();
        self.end_view_pass(log);
    }

    fn start_over(&mut self, log: &mut ManagedLog) {
        self.handover = None;
        self.rewind(log);
        if self.told.take().is_some() {
            log.cursor_control().withdraw_gaps(self.cursor);
        }
    }

    /// What it held goes to the others.
    fn remove_consumer(&mut self, client: &Arc<ClientHandle>, log: &mut ManagedLog) {
        let Some(id) = self.consumer(client).map(|consumer| consumer.id) else { return };
        self.return_leases(id, None);
        self.transfers.remove(&id);
        self.consumers.retain(|consumer| consumer.id != id);
        self.router.iter_mut().for_each(|router| router.remove(id));
        if self.told.take_if(|(told, _)| Arc::ptr_eq(told, client)).is_some() {
            log.cursor_control().withdraw_gaps(self.cursor);
        }
        self.elect(log);
        if self.consumers.is_empty() {
            self.router = None;
            self.delays = Delays::default();
            self.deferred = Deferred::default();
            self.keepers = Keepers::default();
            self.start_over(log);
            self.pay_for_notes();
            log.cursor_control().set_has_consumers(self.cursor, false);
        }
    }

    /// Their clients subscribe again.
    pub(super) fn close_consumers(&mut self, log: &mut ManagedLog) {
        for client in self.consumers.iter().map(|consumer| consumer.client.clone()).rev().collect::<Vec<_>>() {
            if client.close() {
                client.peer.outbox.send(CloseConsumer { consumer_id: client.id, request_id: NO_REQUEST });
            }
            self.remove_consumer(&client, log);
        }
    }

    /// Sends the consumers to another cluster, once they have acknowledged all that this one has.
    pub(super) fn send_on_if_drained(&mut self, to: &Migration, log: &mut ManagedLog) {
        let (Some(cursor), end) = (log.cursor(self.cursor), log.committed()) else { return };
        let last = cursor.last_unacked(end.sequence);
        let has_only_start = self.named_start == Some(last) && self.sent_through(log) >= last;
        let is_drained = cursor.unacked_between(&cursor.mark(), &end).messages == 0 || has_only_start;
        let mut owed = cursor.sharing().into_iter().flat_map(|it| it.peers().values()).filter_map(|it| it.owed_since());
        let is_drained = is_drained && owed.all(|since| since + migration::ACKS_PATIENCE < log.now());
        if is_drained && cursor.view().place().is_none() && self.consumers.iter().all(|it| it.client.is_announced()) {
            for client in self.consumers.iter().map(|consumer| &consumer.client).filter(|client| !client.is_closed()) {
                client.peer.outbox.send(migration::notice(client, ResourceType::Consumer, to));
            }
            self.close_consumers(log);
        }
    }

    /// Sends again what `client` holds. Only a shared subscription can pick entries; any other starts over.
    fn redeliver(&mut self, client: &Arc<ClientHandle>, sequences: Option<Vec<u64>>, log: &mut ManagedLog) {
        let Some(id) = self.consumer(client).map(|consumer| consumer.id) else { return };
        if self.active == Some(id) && self.handover.is_none() {
            self.rewind(log);
        }
        let returned = self.return_leases(id, sequences);
        if self.transfers.get(&id).is_some_and(|transfer| returned.contains(&transfer.walk.last_sequence())) {
            self.transfers.remove(&id);
        }
        log.cursor_control().count_redeliveries(self.cursor, &returned);
    }

    fn return_leases(&mut self, id: ConsumerId, sequences: Option<Vec<u64>>) -> Vec<u64> {
        let mut returned = Vec::new();
        if sequences.is_none() {
            self.returned.extend(self.keepers.take_waiting(id));
        }
        for sequence in sequences.unwrap_or_else(|| self.leases.held_by(id)) {
            if let Some(slot) = self.leases.get(sequence).filter(|lease| lease.consumer == id).map(|lease| lease.slot) {
                self.end_lease(sequence);
                self.queue_again(sequence, slot);
                returned.push(sequence);
            }
        }
        returned
    }

    fn follow_transaction(&mut self, &EndedAck { sequence, outcome, .. }: &EndedAck, log: &mut ManagedLog) {
        if log.cursor(self.cursor).is_none_or(|cursor| cursor.is_acked(sequence)) {
            return self.forget(sequence);
        } else if outcome == Outcome::Committed {
            return;
        }
        let slot = self.withheld.remove(&sequence).or(self.leases.get(sequence).map(|lease| lease.slot));
        // Otherwise it has yet to be read, or waits already.
        if let Some(slot) = slot.or((!self.is_shared() && sequence < self.next).then_some(0)) {
            self.end_lease(sequence);
            self.queue_again(sequence, slot);
        }
        if self.is_shared() {
            log.cursor_control().count_redeliveries(self.cursor, &[sequence]);
        }
    }

    fn queue_again(&mut self, sequence: u64, slot: u16) {
        match &mut self.router {
            Some(router) => router.park(sequence, slot),
            None => drop(self.returned.insert(sequence)),
        }
    }

    fn dequeue(&mut self, sequence: u64) {
        self.keepers.forget(sequence);
        match &mut self.router {
            Some(router) => router.unpark(sequence),
            None => drop(self.returned.remove(&sequence)),
        }
    }

    /// The oldest entry that has been read, and waits to be sent.
    fn first_queued(&self) -> Option<u64> {
        let first = self.router.as_ref().map_or(self.returned.first().copied(), KeyRouter::first_waiting);
        self.keepers.awaited().map(|(_, chunk)| chunk).chain(first).min()
    }

    fn end_lease(&mut self, sequence: u64) {
        self.leases.remove(sequence).into_iter().for_each(|lease| self.release(lease));
    }

    fn release(&mut self, Lease { consumer, messages, slot }: Lease) {
        self.count_acked(consumer, messages);
        self.router.iter_mut().for_each(|router| router.release(slot));
    }

    /// Only `left` of the entry's messages are unacknowledged.
    fn reduce_lease(&mut self, sequence: u64, left: u32) {
        let Some(lease) = self.leases.get_mut(sequence) else { return };
        let (consumer, acked) = (lease.consumer, lease.messages.saturating_sub(left));
        lease.messages -= acked;
        self.count_acked(consumer, acked);
    }

    fn count_acked(&mut self, consumer: ConsumerId, acked: u32) {
        self.unacked_messages -= u64::from(acked);
        if let Some(index) = self.index_of(consumer) {
            self.consumers[index].unacked_messages -= u64::from(acked);
        }
    }

    /// Notes what a consumer has just done.
    fn note_activity(&mut self, client: &Arc<ClientHandle>, note: impl Fn(&mut LastActive)) {
        note(&mut self.last_active);
        self.consumer(client).into_iter().for_each(|consumer| note(&mut consumer.last_active));
    }

    fn forget(&mut self, acknowledged: u64) {
        self.end_lease(acknowledged);
        self.withheld.remove(&acknowledged);
        self.dequeue(acknowledged);
    }

    fn forget_through(&mut self, mark: u64) {
        self.delays.forget_through(mark);
        for (passed, lease) in self.leases.take_through(mark) {
            self.release(lease);
            self.forget(passed);
        }
        while let Some(passed) = self.first_queued().filter(|first| *first <= mark) {
            self.forget(passed);
        }
    }

    fn confirm_gap(&mut self, client: &Arc<ClientHandle>, number: u64, log: &mut ManagedLog) {
        let Some((_, left)) = self.told.as_mut().filter(|(told, _)| Arc::ptr_eq(told, client)) else { return };
        if number == self.notices_sent - *left as u64 {
            log.cursor_control().confirm_gap(self.cursor);
            *left -= 1;
            self.told.take_if(|(_, left)| *left == 0);
        }
    }

    /// Whether a gap waits for the active consumer to confirm earlier ones. No entry may overtake it: were the broker
    /// to fail before it stored the gap, a cumulative acknowledgement of that entry would hide it.
    fn owes_notice(&self, log: &ManagedLog) -> bool {
        self.told.as_ref().is_some_and(|(_, left)| {
            !self.is_shared() && log.cursor(self.cursor).is_some_and(|cursor| cursor.gap_count() > *left)
        })
    }

    /// Only our SDK can be told. For stock clients, gaps show in stats, metrics and the log.
    fn tell_gaps(&mut self, log: &mut ManagedLog) {
        let Some(cursor) = log.cursor(self.cursor).filter(|cursor| cursor.gap_count() > 0 && self.told.is_none())
        else {
            return;
        };
        let is_served = |consumer: &&Consumer| self.is_shared() || self.active == Some(consumer.id);
        let Some(listener) = self
            .consumers
            .iter()
            .filter(is_served)
            .find(|consumer| consumer.client.peer.is_geminga && consumer.permits > 0)
        else {
            return;
        };
        let resumes_at = log.position_of(cursor.next_unacked(0)).map(MessageIdData::from);
        let gaps = log.cursor_control().offer_gaps(self.cursor);
        self.told = (self.is_durable && !gaps.is_empty()).then(|| (listener.client.clone(), gaps.len()));
        for gap in gaps {
            listener.client.peer.outbox.send(GapNotice {
                consumer_id: listener.client.id,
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
}
