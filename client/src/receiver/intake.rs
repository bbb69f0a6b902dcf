//! From a delivery to the prefetch queue.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use geminga_wire::admin::Cause;
use geminga_wire::clock::{Clock, Millis, SystemClock};
use geminga_wire::pulsar::commands::{Delivery, GapNotice};
use geminga_wire::{Position, TopicName};
use tokio::time::Instant;

use super::ReceiverCore;
use super::chunks::Assembler;
use super::dead_letter::DeadLetters;
use super::decode::{self, Entry, Unpacked};
use super::state::Item;
use crate::Start;
use crate::id::Origin;

pub(super) const CHUNK_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const IDLE_CHUNK_CHECKS_MAX: u32 = 6;
/// A broker sends whole batches, and Pulsar several at a time, whatever the permits.
const OVERSHOOT_BYTES_MIN: usize = 16 << 20;

pub(super) struct Intake {
    core: Arc<ReceiverCore>,
    topic: Arc<str>,
    origin: Origin,
    /// Where a reader goes on. For a consumer, the start of its last seek, until that is reached.
    pub(super) resume: Start,
    /// The entry that the values which a reader of the compacted view has been sent are as of.
    pub(super) served_through: Option<Position>,
    pub(super) chunks: Assembler,
    /// The number of the cluster that the deliveries come from.
    pub(super) cluster: u16,
    /// A reader has had all that was published before, as far as its cluster had it. `None` at the very beginning.
    pub(super) read_until: Option<Millis>,
    dead_letters: Option<DeadLetters>,
}

/// Messages have become so much larger that the permits already given would take too much memory.
pub(super) struct Flooded;

impl Intake {
    pub(super) fn new(core: Arc<ReceiverCore>, topic: &TopicName, resume: Start) -> Self {
        let (dead_letters, origin) = (DeadLetters::start(&core, topic), Origin::of(topic));
        Self {
            core,
            topic: topic.as_str().into(),
            origin,
            resume,
            served_through: None,
            chunks: Assembler::default(),
            cluster: 0,
            read_until: (resume == Start::Latest).then(|| SystemClock.now()),
            dead_letters,
        }
    }

    pub(super) fn take_gap(&mut self, notice: &GapNotice) {
        let gap = decode::gap_of(&self.topic, notice);
        if self.core.settings.read_compacted {
            // The view may have more before it.
            self.served_through = self.served_through.map(|served| served.max(gap.last));
        } else if self.core.settings.is_reader() && self.resume.id().is_none_or(|id| id.position <= gap.last) {
            // Gaps of different causes may come in any order.
            self.resume = Start::After(gap.last.into());
        }
        let mut state = self.core.state.lock();
        match (self.core.settings.is_embedded(), self.core.settings.is_reader()) {
            (true, true) if gap.cause != Cause::Lost => return state.replace_by_gap(self.origin, gap, notice.number),
            (true, false) => state.expire(self.origin, &gap),
            _ => {}
        }
        state.push(self.origin, [Item::Gap(self.origin, gap, notice.number)]);
    }

    pub(super) fn take_delivery(&mut self, delivery: &Delivery, payload: Bytes) -> Result<(), Flooded> {
        let (settings, origin, frame_bytes) = (&self.core.settings, self.origin, payload.len());
        let mut entry_id = origin.id(delivery.message_id.position().unwrap_or_default());
        entry_id.redelivery_count = delivery.redelivery_count();
        entry_id.cluster = self.cluster;
        if settings.read_compacted && settings.is_reader() {
            let as_of = delivery.horizon.as_deref().unwrap_or(&delivery.message_id);
            self.served_through = self.served_through.max(as_of.position());
        }
        let (entry, bytes_max) = (Entry::parse(entry_id, payload), settings.client.max_message_bytes());
        let permits = entry.as_ref().map_or(1, |entry| entry.permits(&delivery.ack_set));
        if let Some(entry) = entry.as_ref().ok().filter(|_| settings.is_reader()) {
            self.read_until = Some(entry.metadata.publish_time.min(SystemClock.now()));
        }
        let assembled = match entry {
            Ok(entry) if entry.metadata.num_chunks_from_msg() > 1 => self.chunks.add(entry, bytes_max),
            entry => Some((entry, Vec::new())),
        };
        let (unpacked, other_chunks) = assembled.map_or((Ok(Unpacked::default()), Vec::new()), |(entry, others)| {
            (entry.and_then(|entry| entry.unpack(&delivery.ack_set, &self.topic, bytes_max)), others)
        });
        let (Unpacked { mut messages, compacted_out, bytes }, failure) =
            unpacked.map_or_else(|error| (Unpacked::default(), Some(error)), |unpacked| (unpacked, None));
        let bytes = bytes.max(frame_bytes) / messages.len().max(1) + size_of::<Item>();
        let expires_at =
            delivery.expires_in_ms.and_then(|left| Instant::now().checked_add(Duration::from_millis(left)));

        let mut state = self.core.state.lock();
        let (share, limit) = (settings.prefetch_bytes / state.partitions.len().max(1), settings.prefetch_bytes);
        let is_stopped = state.is_stopped;
        let Some(partition) = state.partitions.get_mut(&origin) else { return Ok(()) };
        partition.window.arrived(permits, bytes, share);
        partition.incomplete_bytes = self.chunks.bytes();
        if is_stopped {
            self.chunks = Assembler::default();
            return Ok(());
        } else if delivery.consumer_epoch.is_some_and(|epoch| epoch < partition.epoch) {
            partition.send_permits();
            return Ok(());
        }
        let is_overdrawn = partition.window.is_overdrawn();
        let whole_id = messages.first().map(|message| message.id).or_else(|| failure.as_ref()?.message_id());
        if let Some(id) = whole_id.filter(|_| !other_chunks.is_empty() && !settings.is_reader()) {
            partition.remember_chunks(id.position, other_chunks);
        }
        // A consumer acknowledges what it passes over within an entry, or the entry would never be done.
        let passed =
            messages.iter().take_while(|message| partition.is_persistent && !self.resume.admits(&message.id)).count();
        let passed = messages.drain(..passed).map(|message| message.id).chain(compacted_out);
        passed.filter(|_| !settings.is_reader()).for_each(|id| partition.ack(&id));
        let is_passed = |id| settings.is_reader() && partition.is_persistent && !self.resume.admits(&id);
        let failure = failure.filter(|error| !error.message_id().is_some_and(is_passed));
        if settings.is_reader() && messages.is_empty() && partition.window.is_empty() {
            partition.ack_cumulative(entry_id);
        }
        if let Some(last) = messages.last().map(|last| last.id).or_else(|| failure.as_ref()?.message_id()) {
            self.resume = if settings.is_reader() { Start::After(last) } else { Start::Earliest };
        }
        if let Some(letters) = self.dead_letters.as_ref().filter(|to| entry_id.redelivery_count > to.redeliveries_max)
            && let Some(partition) = state.partitions.get_mut(&origin)
        {
            for message in messages.drain(..) {
                partition.window.hold(bytes);
                letters.push(message, bytes);
            }
        }
        let count = messages.len();
        let item = |(number, message)| Item::Message { message, bytes, expires_at, ends_entry: number == count };
        state.push(origin, (1..).zip(messages).map(item).chain(failure.map(|error| Item::Failure(origin, error))));
        state.charge(settings);
        let held = || state.partitions.values().map(|partition| partition.window.held_bytes).sum::<usize>();
        if is_overdrawn && held().saturating_sub(limit) > limit.max(OVERSHOOT_BYTES_MIN) {
            Err(Flooded)
        } else {
            Ok(())
        }
    }

    /// Acknowledges chunks whose message will never be whole, or they would hold the backlog for ever. Time counts
    /// only while the broker has permits and sends none of them.
    pub(super) fn drop_abandoned_chunks(&mut self) {
        let mut state = self.core.state.lock();
        let Some(partition) = state.partitions.get_mut(&self.origin).filter(|partition| partition.window.is_empty())
        else {
            return;
        };
        let abandoned = self.chunks.take_abandoned(IDLE_CHUNK_CHECKS_MAX);
        if let Some(first) = abandoned.first().filter(|_| !self.core.settings.is_reader()) {
            tracing::warn!(topic = %self.topic, %first, "chunks are dropped, since the rest of their message has not come");
            abandoned.into_iter().for_each(|position| partition.ack(&position.into()));
        }
    }
}
