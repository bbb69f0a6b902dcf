//! The task behind each topic of a consumer or reader: takes deliveries, sends acknowledgements, and subscribes again.

mod orders;

use std::sync::Arc;

use bytes::Bytes;
use geminga_wire::TopicName;
use geminga_wire::clock::{Clock, SystemClock};
use geminga_wire::pulsar::commands::{
    GetLastMessageId, GetLastMessageIdResponse, InitialPosition, IntRange, KeySharedMeta, KeySharedMode, SubType,
    Subscribe,
};
use geminga_wire::pulsar::{Command, MessageIdData};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep_until};

use super::chunks::Assembler;
use super::intake::{CHUNK_CHECK_INTERVAL, Flooded, Intake};
use super::partition::PartitionState;
use super::{Order, Orders, ReceiverCore, Settings};
use crate::client::reconnect_backoff;
use crate::cluster::Cluster;
use crate::connection::{Attached, Connection, Role, misfit};
use crate::discovery::Found;
use crate::id::Origin;
use crate::{Error, ErrorKind, Result, Start};

/// After a failover, a reader goes back so much further, for messages that had not reached the earlier cluster.
const FAILOVER_OVERLAP_SECONDS: u64 = 30;

pub(super) struct Driver {
    core: Arc<ReceiverCore>,
    topic: TopicName,
    origin: Origin,
    /// Only a pattern asks for the topic.
    is_match: bool,
    has_started: bool,
    initial_position: InitialPosition,
    /// A reader's changes with each connection, so that a dead one's cursor is not in its way.
    subscription: String,
    intake: Intake,
    attached: Option<Attached>,
    /// The cluster that the topic has been migrated to.
    successor: Option<Arc<Cluster>>,
}

/// A partition that is taken away can be discovered again.
impl Drop for Driver {
    fn drop(&mut self) {
        let mut state = self.core.state.lock();
        if self.is_match || !self.has_started {
            state.discard(self.origin, |_| true);
            state.partitions.remove(&self.origin);
        } else if let Some(partition) = state.partitions.get_mut(&self.origin) {
            partition.has_ended = true;
            partition.attachment = None;
        }
        state.push(self.origin, []);
    }
}

async fn last_ids(connection: &Connection, consumer_id: u64) -> Result<GetLastMessageIdResponse> {
    match connection.request(|request_id| GetLastMessageId { consumer_id, request_id }).await? {
        Command::GetLastMessageIdResponse(response) => Ok(response),
        _ => Err(misfit()),
    }
}

fn key_sharing(settings: &Settings) -> KeySharedMeta {
    let mode = if settings.key_ranges.is_some() { KeySharedMode::Sticky } else { KeySharedMode::AutoSplit };
    let ranges = settings.key_ranges.iter().flatten();
    let hash_ranges = ranges.map(|range| IntRange { start: (*range.start()).into(), end: (*range.end()).into() });
    KeySharedMeta { mode: mode.into(), hash_ranges: hash_ranges.collect(), allow_out_of_order_delivery: None }
}

impl Driver {
    /// Adds a partition, subscribes, and leaves a task to serve it.
    pub(super) async fn start(core: Arc<ReceiverCore>, Found { topic, is_match }: Found, start: Start) -> Result<()> {
        let (origin, partition) = (Origin::of(&topic), PartitionState::new(core.settings.prefetch, topic.clone()));
        let notify = partition.notify.clone();
        core.state.lock().partitions.insert(origin, partition);
        let mut driver = Self {
            intake: Intake::new(core.clone(), &topic, start),
            core: core.clone(),
            topic,
            origin,
            is_match,
            has_started: false,
            initial_position: if start == Start::Earliest {
                InitialPosition::Earliest
            } else {
                InitialPosition::Latest
            },
            subscription: String::new(),
            attached: None,
            successor: None,
        };
        match driver.attach_in_time(false).await {
            Err(error) if is_match && error.kind() == ErrorKind::NotFound => return Ok(()),
            outcome => outcome?,
        }
        let (orders, queue) = mpsc::channel(16);
        {
            let mut state = core.state.lock();
            let orders = (!state.is_closed).then_some(orders);
            state.partitions.entry(origin).and_modify(|partition| partition.orders = orders);
        }
        driver.has_started = true;
        geminga_wire::spawn(driver.run(queue, notify));
        Ok(())
    }

    fn partition<T: Default>(&self, step: impl FnOnce(&mut PartitionState) -> T) -> T {
        self.core.state.lock().partitions.get_mut(&self.origin).map(step).unwrap_or_default()
    }

    async fn attach_in_time(&mut self, follows_seek: bool) -> Result<()> {
        let (began, mut backoff) = (Instant::now(), reconnect_backoff());
        loop {
            match self.attach(follows_seek).await {
                Err(error) if self.core.settings.client.may_retry(&error, began, &mut backoff).await => {}
                outcome => return outcome,
            }
        }
    }

    /// After a seek, the broker has kept the reader's cursor under its name.
    async fn attach(&mut self, follows_seek: bool) -> Result<()> {
        let settings = &self.core.settings;
        if !follows_seek {
            self.subscription =
                settings.subscription.clone().unwrap_or_else(|| format!("reader-{:016x}", fastrand::u64(..)));
        }
        let cluster = self.successor.clone().unwrap_or_else(|| settings.client.cluster());
        let attached = Attached::new(cluster.connection_for(&self.topic).await?, Role::Consumer);
        let cluster = attached.connection().cluster();
        // Each cluster has ids of its own, so a reader finds its place in another by the time.
        let has_moved = settings.is_reader() && ![0, cluster].contains(&self.intake.cluster);
        let overlap = if self.successor.is_some() { 1 } else { FAILOVER_OVERLAP_SECONDS };
        let rollback = self.intake.read_until.filter(|_| has_moved && !settings.read_compacted);
        let rollback = rollback.map(|time| SystemClock.now().saturating_sub(time).div_ceil(1000) + overlap);
        let mut resume = match rollback {
            Some(_) => Start::Latest,
            None if has_moved => Start::Earliest,
            None => self.intake.resume,
        };
        let served_through = self.intake.served_through.filter(|_| !has_moved);
        let ((start, start_is_read), epoch) = (resume.to_wire(), self.partition(|partition| partition.epoch));
        let subscribe = |request_id| Subscribe {
            topic: self.topic.to_string(),
            subscription: self.subscription.clone(),
            sub_type: settings.kind.into(),
            consumer_id: attached.id(),
            request_id,
            consumer_name: settings.name.clone(),
            priority_level: Some(settings.priority.into()),
            durable: Some(!settings.is_reader()),
            start_message_id: settings.is_reader().then_some(start),
            read_compacted: settings.read_compacted.then_some(true),
            initial_position: Some(self.initial_position.into()),
            force_topic_creation: self.is_match.then_some(false),
            key_shared_meta: (settings.kind == SubType::KeyShared).then(|| key_sharing(settings)),
            consumer_epoch: Some(epoch),
            start_is_read: (start_is_read && attached.connection().is_geminga()).then_some(true),
            start_message_rollback_duration_sec: rollback,
            replicate_subscription_state: settings.is_replicated.then_some(true),
            served_through: served_through.filter(|_| attached.connection().is_geminga()).map(Into::into),
            acks_what_it_takes: (settings.is_embedded() && settings.is_reader()).then_some(true),
            ..Subscribe::default()
        };
        attached.connection().request(subscribe).await?;
        // Either would mean something else on the next connection, and hide a gap. But a compacted view begins before
        // the earliest entry.
        let is_vague = match resume {
            Start::Earliest => !settings.read_compacted,
            resume => resume == Start::Latest,
        };
        if settings.is_reader() && self.topic.is_persistent() && is_vague {
            let mark = last_ids(attached.connection(), attached.id()).await?.consumer_mark_delete_position;
            let mark = mark.unwrap_or_else(MessageIdData::earliest);
            let before_first = Start::At(mark.start().unwrap_or_default().into());
            resume = mark.position().map_or(before_first, |last| Start::After(last.into()));
        }
        if std::mem::replace(&mut self.intake.cluster, cluster) != cluster {
            self.intake.chunks = Assembler::default();
        }
        (self.intake.resume, self.intake.served_through) = (resume, served_through);
        let mut state = self.core.state.lock();
        let share = settings.prefetch_bytes / state.partitions.len().max(1);
        if let Some(partition) = state.partitions.get_mut(&self.origin) {
            partition.attachment = Some((attached.connection().clone(), attached.id()));
            partition.move_to(cluster);
            partition.has_ended = false;
            partition.window.reopen(share);
            partition.send_acks();
            partition.send_permits();
        }
        self.attached = Some(attached);
        Ok(())
    }

    fn detach(&mut self) {
        self.attached = None;
        self.partition(|partition| {
            partition.attachment = None;
            partition.may_have_lost_acks |= std::mem::take(&mut partition.has_unconfirmed_acks);
            partition.forget_nacks();
        });
        // The broker sends a subscription's again, from wherever that now is.
        if !self.core.settings.is_reader() && self.topic.is_persistent() {
            self.start_over(Start::Earliest);
        } else if self.core.settings.is_embedded() {
            // Nobody would say if these were deleted meanwhile.
            let first = self.core.state.lock().discard_from_first_message(self.origin);
            self.intake.resume = first.map_or(self.intake.resume, Start::At);
            self.intake.chunks = Assembler::default();
        }
    }

    fn start_over(&mut self, resume: Start) {
        self.core.state.lock().discard(self.origin, |_| true);
        self.intake.resume = resume;
        self.intake.served_through = None;
        self.intake.read_until = (resume == Start::Latest).then(|| SystemClock.now());
        self.intake.chunks = Assembler::default();
    }

    async fn run(mut self, mut orders: mpsc::Receiver<Orders>, notify: Arc<Notify>) {
        let (mut backoff, mut was_unauthorized) = (reconnect_backoff(), false);
        let (mut next_nack, mut next_chunk_check) = (None, Instant::now());
        loop {
            let order = match &mut self.attached {
                Some(attached) => tokio::select! {
                    order = orders.recv() => order,
                    () = notify.notified() => {
                        next_nack = self.send_what_is_due();
                        continue;
                    }
                    () = until(next_nack) => {
                        next_nack = self.send_what_is_due();
                        continue;
                    }
                    () = until((!self.intake.chunks.is_empty()).then_some(next_chunk_check)) => {
                        self.intake.drop_abandoned_chunks();
                        next_chunk_check = Instant::now() + CHUNK_CHECK_INTERVAL;
                        continue;
                    }
                    word = attached.inbox().recv() => {
                        backoff.reset();
                        was_unauthorized = false;
                        self.take(word).await;
                        continue;
                    }
                },
                None => tokio::select! {
                    order = orders.recv() => order,
                    attached = async { backoff.wait().await; self.attach(false).await } => match attached {
                        Err(error) if error.kind() == ErrorKind::NotFound && self.is_match => return,
                        Err(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::NotFound) => {
                            return self.report(error);
                        }
                        // A fresh token may mend it, but the application should know why nothing comes.
                        Err(error) if error.kind() == ErrorKind::Unauthorized && !was_unauthorized => {
                            was_unauthorized = true;
                            self.report(error);
                            continue;
                        }
                        _ => continue,
                    },
                },
            };
            self.partition(PartitionState::send_acks);
            let Some((order, caller)) = order else {
                // It was dropped. Waiting for the answer keeps the connection open for its last acknowledgements.
                if let Some(attached) = &self.attached {
                    let _ = attached.close().await;
                }
                return;
            };
            let _ = caller.send(self.carry_out(order).await);
            if matches!(order, Order::Close | Order::Unsubscribe) {
                return;
            }
        }
    }

    fn report(&self, error: Error) {
        self.core.state.lock().fail(self.origin, error, &self.core.settings);
    }

    /// Returns when the next nack is due.
    fn send_what_is_due(&self) -> Option<Instant> {
        let mut state = self.core.state.lock();
        loop {
            let partition = state.partitions.get_mut(&self.origin)?;
            partition.send_acks();
            match partition.next_nack().and_then(|_| partition.take_due_nack(Instant::now())) {
                Some(position) => state.ask_again(self.origin, position, &self.core.settings),
                None => return partition.next_nack(),
            }
        }
    }

    async fn take(&mut self, word: Option<(Command, Bytes)>) {
        match word {
            Some((Command::Delivery(delivery), payload)) => {
                // Permits cannot be taken back, but a new subscription begins without any.
                if let Err(Flooded) = self.intake.take_delivery(&delivery, payload)
                    && let Some(attached) = &mut self.attached
                {
                    attached.inbox().close();
                    let _ = self.close().await;
                    self.detach();
                }
            }
            Some((Command::TopicMigrated(notice), _)) => match self.core.settings.client.successor(&notice) {
                Ok(cluster) => self.successor = Some(cluster),
                Err(error) => self.report(error),
            },
            Some((Command::GapNotice(notice), _)) => self.intake.take_gap(&notice),
            Some((Command::ReachedEndOfTopic(_), _)) => {
                self.partition(|partition| partition.has_ended = true);
                self.core.state.lock().push(self.origin, []);
            }
            _ => self.detach(),
        }
    }
}

async fn until(due: Option<Instant>) {
    match due {
        Some(due) => sleep_until(due).await,
        None => std::future::pending().await,
    }
}
