//! The task behind each partition of a producer: sends batches, matches receipts, and connects again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use geminga_wire::TopicName;
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{self, ProducerSuccess, SendReceipt, ServerError};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::ProducerCore;
use super::batch::{Batch, Sealer};
use super::queue::Queue;
use crate::client::reconnect_backoff;
use crate::cluster::Cluster;
use crate::connection::{Attached, Role, misfit};
use crate::id::Origin;
use crate::{Error, ErrorKind, MessageId, Result};

const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Driver {
    core: Arc<ProducerCore>,
    topic: TopicName,
    origin: Origin,
    /// Of its queue.
    index: usize,
    bell: Arc<Notify>,
    sealer: Sealer,
    attached: Option<Attached>,
    /// The cluster that the topic has been migrated to.
    successor: Option<Arc<Cluster>>,
    /// The number of the cluster that it was last connected to.
    cluster: u16,
    attempts: u64,
    /// The sequence id after the last that the broker had committed when it connected.
    after_stored: u64,
    /// An exclusive producer's claim, by which the broker knows whether another has come between.
    topic_epoch: Option<u64>,
    in_flight: VecDeque<Batch>,
    /// How many of those went out on a connection that was lost, and so may be stored.
    in_doubt: usize,
}

fn timed_out() -> Error {
    Error::new(ErrorKind::Unavailable, "the broker gave no receipt within the send timeout")
}

fn unknown(error: &Error) -> Error {
    Error::new(ErrorKind::OutcomeUnknown, format!("the message may or may not be stored: {error}"))
}

impl Driver {
    pub(super) async fn connect(core: Arc<ProducerCore>, topic: TopicName, index: usize) -> Result<Self> {
        let sealer = Sealer {
            producer_name: core.settings.name.clone().unwrap_or_default(),
            next_sequence: 0,
            compression: core.settings.compression.to_wire(),
            chunk_above: None,
        };
        let mut driver = Self {
            core,
            origin: Origin::of(&topic),
            topic,
            index,
            bell: Arc::default(),
            sealer,
            attached: None,
            successor: None,
            cluster: 0,
            attempts: 0,
            after_stored: 0,
            topic_epoch: None,
            in_flight: VecDeque::new(),
            in_doubt: 0,
        };
        let (began, mut backoff) = (Instant::now(), reconnect_backoff());
        loop {
            match driver.attach().await {
                Ok(attached) => break driver.adopt(attached),
                Err(error) if driver.core.settings.client.may_retry(&error, began, &mut backoff).await => {}
                Err(error) => return Err(error),
            }
        }
        Ok(driver)
    }

    pub(super) fn next_sequence(&self) -> u64 {
        self.after_stored
    }

    pub(super) fn new_queue(&self) -> Queue {
        Queue::new(self.topic.clone(), self.bell.clone(), self.sealer.next_sequence)
    }

    fn attach(&mut self) -> impl Future<Output = Result<(Attached, ProducerSuccess)>> + use<> {
        let (settings, topic) = (&self.core.settings, self.topic.clone());
        let create = commands::Producer {
            topic: topic.to_string(),
            producer_name: Some(self.sealer.producer_name.clone()).filter(|name| !name.is_empty()),
            user_provided_producer_name: Some(settings.name.is_some()),
            epoch: Some(self.attempts),
            producer_access_mode: Some(settings.access_mode.to_wire().into()),
            topic_epoch: self.topic_epoch,
            initial_subscription_name: settings.initial_subscription.clone(),
            ..Default::default()
        };
        let (client, successor, earlier) = (settings.client.clone(), self.successor.clone(), self.cluster);
        self.attempts += 1;
        async move {
            let cluster = successor.unwrap_or_else(|| client.cluster());
            let attached = Attached::new(cluster.connection_for(&topic).await?, Role::Producer);
            // Each cluster counts its own epochs.
            let topic_epoch = create.topic_epoch.filter(|_| attached.connection().cluster() == earlier);
            let create =
                |request_id| commands::Producer { producer_id: attached.id(), request_id, topic_epoch, ..create };
            match attached.connection().request(create).await? {
                Command::ProducerSuccess(success) => Ok((attached, success)),
                _ => Err(misfit()),
            }
        }
    }

    fn adopt(&mut self, (attached, success): (Attached, ProducerSuccess)) {
        let (sealer, size_max) = (&mut self.sealer, attached.connection().message_bytes_max());
        self.core.message_bytes_max.store(size_max, Ordering::Relaxed);
        let stored = success.last_sequence_id.and_then(|last| u64::try_from(last).ok());
        self.after_stored = stored.map_or(0, |last| last + 1);
        let waiting = success.waiting_sequence_id.and_then(|last| u64::try_from(last).ok());
        sealer.next_sequence = sealer.next_sequence.max(self.after_stored).max(waiting.map_or(0, |last| last + 1));
        sealer.producer_name = success.producer_name;
        sealer.chunk_above = self.core.settings.chunking.then_some(size_max);
        if std::mem::replace(&mut self.cluster, attached.connection().cluster()) != self.cluster {
            self.in_flight.iter_mut().for_each(|batch| batch.start_anew(sealer));
        }
        self.attached = Some(attached);
        self.topic_epoch = success.topic_epoch.or(self.topic_epoch);
        self.send_from(0);
    }

    fn send_from(&mut self, first: usize) {
        let Some(attached) = &self.attached else { return };
        for batch in self.in_flight.range_mut(first..) {
            batch.seal(&mut self.sealer);
            let Some((send, head, payloads)) = batch.frames() else { continue };
            let send = commands::Send { producer_id: attached.id(), ..send.clone() }.into();
            attached
                .connection()
                .outbox()
                .push(|sink| payloads.iter().for_each(|payload| sink.frame_in_two(&send, head, payload)));
        }
    }

    pub(super) async fn run(mut self) -> Result<()> {
        loop {
            if self.serve().await
                && let Some(attached) = &self.attached
            {
                return attached.close().await;
            }
            self.attached = None;
            if !self.reconnect().await {
                return Ok(());
            }
        }
    }

    /// Returns true once the producer is closed and drained, and false if it has to connect again.
    async fn serve(&mut self) -> bool {
        let mut checks = tokio::time::interval(TIMEOUT_CHECK_INTERVAL);
        checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let sent = self.in_flight.len();
            {
                let queue = &mut self.core.queues.lock().partitions[self.index];
                queue.next_sequence = queue.next_sequence.max(self.sealer.next_sequence);
                queue.release(&mut self.in_flight, self.core.settings.batch_by_key);
            }
            self.send_from(sent);
            if self.is_done() {
                return true;
            }
            let Some(attached) = &mut self.attached else { return false };
            let first = self.in_flight.front().and_then(Batch::frames).map(|(send, ..)| send.sequence_id);
            tokio::select! {
                biased;
                word = attached.inbox().recv() => match word.map(|(command, _)| command) {
                    Some(Command::SendReceipt(receipt)) if Some(receipt.sequence_id) == first => self.confirm(receipt),
                    Some(Command::SendError(error)) if Some(error.sequence_id) == first && error.error().is_final_for_send() => {
                        let has_more_answers = self.in_flight[0].frames().is_some_and(|(.., rest)| rest.len() > 1);
                        let error = Error::refused(error.error(), &error.message);
                        self.finish_first(Err(if self.in_doubt > 0 { unknown(&error) } else { error }));
                        if has_more_answers {
                            break;
                        }
                    }
                    Some(Command::CloseProducer(close)) if close.is_drained() => return false,
                    Some(Command::TopicMigrated(notice)) => match self.core.settings.client.successor(&notice) {
                        Ok(cluster) => self.successor = Some(cluster),
                        Err(error) => {
                            self.core.queues.lock().partitions[self.index].failure = Some(error.clone());
                            self.fail_all(&error);
                        }
                    },
                    _ => break,
                },
                () = self.bell.notified() => {}
                _ = checks.tick(), if first.is_some() => if self.has_timed_out() {
                    self.in_doubt = self.in_flight.len();
                    self.fail_all(&timed_out());
                    return false;
                }
            }
        }
        self.in_doubt = self.in_flight.len();
        false
    }

    fn confirm(&mut self, receipt: SendReceipt) {
        let id = match receipt.message_id.map(|id| id.position()) {
            Some(Some(position)) => self.origin.id(position),
            Some(None) if self.topic.is_persistent() => self.origin.duplicate(),
            // There is no deduplication there, and no promise of delivery.
            Some(None) => self.origin.id(Default::default()),
            None => return self.finish_first(Err(unknown(&misfit()))),
        };
        if let Some(id) = self.in_flight.front_mut().and_then(|batch| batch.confirm(id)) {
            self.finish_first(Ok(id));
        }
    }

    /// Returns false if there will be nothing more to send.
    async fn reconnect(&mut self) -> bool {
        let (mut backoff, mut delay, mut reason) = (reconnect_backoff(), Duration::ZERO, timed_out());
        loop {
            let attach = self.attach();
            let mut attempt = std::pin::pin!(async move {
                tokio::time::sleep(delay).await;
                attach.await
            });
            let outcome = loop {
                if self.has_timed_out() {
                    self.fail_all(&reason);
                }
                if self.is_done() {
                    return false;
                }
                if let Ok(outcome) = tokio::time::timeout(TIMEOUT_CHECK_INTERVAL, &mut attempt).await {
                    break outcome;
                }
            };
            match outcome {
                Ok(attached) => {
                    self.adopt(attached);
                    return true;
                }
                // Only what was sent is in doubt, and an attempt to connect sends nothing.
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                    reason = Error::new(ErrorKind::Unavailable, error);
                }
                Err(error) => reason = error,
            }
            tracing::debug!(topic = %self.topic, error = %reason, "the producer cannot connect");

            if matches!(reason.code(), Some(ServerError::ProducerFenced | ServerError::TopicTerminated))
                || (reason.kind() == ErrorKind::Unauthorized && self.core.settings.client.embedding().is_some())
            {
                self.core.queues.lock().partitions[self.index].failure = Some(reason.clone());
                self.fail_all(&reason);
                return false;
            } else if reason.code() == Some(ServerError::QuotaException)
                || matches!(reason.kind(), ErrorKind::Invalid | ErrorKind::NotFound)
            {
                self.fail_all(&reason);
            }
            delay = backoff.next_delay();
        }
    }

    fn is_done(&self) -> bool {
        self.in_flight.is_empty() && {
            let queues = self.core.queues.lock();
            queues.is_closing && queues.partitions[self.index].batches.is_empty()
        }
    }

    fn finish_first(&mut self, outcome: Result<MessageId>) {
        self.in_doubt = self.in_doubt.saturating_sub(1);
        if let Some(batch) = self.in_flight.pop_front() {
            batch.finish(outcome);
        }
    }

    fn fail_all(&mut self, error: &Error) {
        let queued = std::mem::take(&mut self.core.queues.lock().partitions[self.index].batches);
        for (index, batch) in self.in_flight.drain(..).chain(queued).enumerate() {
            batch.finish(Err(if index < self.in_doubt { unknown(error) } else { error.clone() }));
        }
        self.in_doubt = 0;
    }

    fn has_timed_out(&self) -> bool {
        let queued_at = |batches: &VecDeque<Batch>| batches.front().map(|batch| batch.queued_at);
        let oldest =
            queued_at(&self.in_flight).or_else(|| queued_at(&self.core.queues.lock().partitions[self.index].batches));
        oldest.zip(self.core.settings.send_timeout).is_some_and(|(queued_at, timeout)| queued_at.elapsed() >= timeout)
    }
}
