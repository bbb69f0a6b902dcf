//! The task behind a producer: sends batches, matches receipts, and connects again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use geminga_wire::TopicName;
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{self, CloseProducer, ServerError};
use tokio::time::Instant;

use super::batch::Batch;
use super::{ProducerBuilder, Shared};
use crate::client::reconnect_backoff;
use crate::connection::{Connection, Inbox, misfit};
use crate::{Client, Error, ErrorKind, Result};

/// With this many in flight, a batch that can still grow is left to do so.
const EAGER_BATCHES: usize = 4;
const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Driver {
    client: Client,
    topic: TopicName,
    name: Option<String>,
    shared: Arc<Shared>,
    attached: Option<Attached>,
    attempts: u64,
    next_sequence: u64,
    pending: Pending,
}

struct Attached {
    connection: Arc<Connection>,
    id: u64,
    inbox: Inbox,
}

/// However it ends, the broker frees the producer's name.
impl Drop for Attached {
    fn drop(&mut self) {
        self.connection.outbox.send(CloseProducer {
            producer_id: self.id,
            request_id: self.connection.new_id(),
            is_drained: None,
        });
    }
}

struct Pending {
    shared: Arc<Shared>,
    in_flight: VecDeque<Batch>,
    /// How many of those went out on a connection that was lost, and so may be stored.
    in_doubt: usize,
    send_timeout: Option<Duration>,
}

impl Pending {
    fn is_done(&self) -> bool {
        let queue = self.shared.queue.lock();
        queue.is_closing && queue.batches.is_empty() && self.in_flight.is_empty()
    }

    fn finish_first(&mut self, outcome: Result<geminga_wire::Position>) {
        self.in_doubt = self.in_doubt.saturating_sub(1);
        self.in_flight.pop_front().into_iter().for_each(|batch| batch.finish(outcome.clone()));
    }

    fn fail_all(&mut self, error: &Error) {
        let queued = std::mem::take(&mut self.shared.queue.lock().batches);
        let unknown = Error::new(ErrorKind::OutcomeUnknown, format!("the message may or may not be stored: {error}"));
        for (index, batch) in self.in_flight.drain(..).chain(queued).enumerate() {
            batch.finish(Err(if index < self.in_doubt { unknown.clone() } else { error.clone() }));
        }
        self.in_doubt = 0;
    }

    fn has_timed_out(&self) -> bool {
        let oldest = self
            .in_flight
            .front()
            .map(|batch| batch.queued_at)
            .or_else(|| self.shared.queue.lock().batches.front().map(|batch| batch.queued_at));
        oldest.zip(self.send_timeout).is_some_and(|(queued_at, timeout)| queued_at.elapsed() >= timeout)
    }
}

fn timed_out() -> Error {
    Error::new(ErrorKind::Unavailable, "the broker gave no receipt within the send timeout")
}

impl Driver {
    pub(super) async fn connect(settings: ProducerBuilder, shared: Arc<Shared>) -> Result<Self> {
        let ProducerBuilder { client, topic, name, send_timeout, .. } = settings;
        let pending = Pending { shared: shared.clone(), in_flight: VecDeque::new(), in_doubt: 0, send_timeout };
        let mut driver = Self {
            client,
            topic: topic.parse()?,
            name,
            shared,
            attached: None,
            attempts: 0,
            next_sequence: 0,
            pending,
        };
        let (began, mut backoff) = (Instant::now(), reconnect_backoff());
        loop {
            match driver.attach().await {
                Ok(attached) => break driver.adopt(attached),
                Err(error) if driver.client.may_retry(&error, began, &mut backoff).await => {}
                Err(error) => return Err(error),
            }
        }
        Ok(driver)
    }

    fn attach(&mut self) -> impl Future<Output = Result<(Attached, String)>> + use<> {
        let (client, topic, producer_name, epoch) =
            (self.client.clone(), self.topic.clone(), self.name.clone(), self.attempts);
        self.attempts += 1;
        async move {
            let connection = client.connection_for(&topic).await?;
            let (id, inbox) = connection.register();
            let attached = Attached { connection, id, inbox };
            let create = |request_id| commands::Producer {
                topic: topic.to_string(),
                producer_id: id,
                request_id,
                producer_name,
                epoch: Some(epoch),
                ..Default::default()
            };
            let Command::ProducerSuccess(success) = attached.connection.request(create).await? else {
                return Err(misfit());
            };
            Ok((attached, success.producer_name))
        }
    }

    fn adopt(&mut self, (attached, name): (Attached, String)) {
        self.shared.message_bytes_max.store(attached.connection.message_bytes_max, Ordering::Relaxed);
        (self.attached, self.name) = (Some(attached), Some(name));
        self.send_from(0);
    }

    fn send_from(&mut self, first: usize) {
        let Some(Attached { connection, id, .. }) = &self.attached else { return };
        for batch in self.pending.in_flight.range_mut(first..) {
            let (send, payload) = batch.seal(self.name.as_deref().unwrap_or_default(), &mut self.next_sequence);
            connection.outbox.push(|sink| sink.frame(&commands::Send { producer_id: *id, ..send }.into(), &payload));
        }
    }

    pub(super) async fn run(mut self) -> Result<()> {
        loop {
            if self.serve().await
                && let Some(Attached { connection, id, .. }) = &self.attached
            {
                return connection
                    .request(|request_id| CloseProducer { producer_id: *id, request_id, is_drained: None })
                    .await
                    .map(drop);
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
            let sent = self.pending.in_flight.len();
            {
                let (queue, in_flight) = (&mut self.shared.queue.lock().batches, &mut self.pending.in_flight);
                in_flight.extend(queue.drain(..queue.len().saturating_sub(1)));
                if queue.front().is_some_and(|last| !last.can_grow() || in_flight.len() < EAGER_BATCHES) {
                    in_flight.extend(queue.pop_front());
                }
            }
            self.send_from(sent);
            if self.pending.is_done() {
                return true;
            }
            let Some(attached) = &mut self.attached else { return false };
            let first = self.pending.in_flight.front().and_then(Batch::sequence_id);
            tokio::select! {
                biased;
                word = attached.inbox.recv() => match word.map(|(command, _)| command) {
                    Some(Command::SendReceipt(receipt)) if Some(receipt.sequence_id) == first => {
                        self.pending.finish_first(receipt.message_id.and_then(|id| id.position()).ok_or_else(misfit));
                    }
                    Some(Command::SendError(error)) if Some(error.sequence_id) == first && error.error() == ServerError::NotAllowed => {
                        self.pending.finish_first(Err(Error::refused(error.error(), &error.message)));
                    }
                    Some(Command::CloseProducer(close)) if close.is_drained() => return false,
                    _ => break,
                },
                () = self.shared.bell.notified() => {}
                _ = checks.tick(), if first.is_some() => if self.pending.has_timed_out() {
                    self.pending.in_doubt = self.pending.in_flight.len();
                    self.pending.fail_all(&timed_out());
                    return false;
                }
            }
        }
        self.pending.in_doubt = self.pending.in_flight.len();
        false
    }

    /// Returns false if the producer was closed meanwhile, and has nothing left to send.
    async fn reconnect(&mut self) -> bool {
        let (mut backoff, mut delay, mut reason) = (reconnect_backoff(), Duration::ZERO, timed_out());
        loop {
            let attach = self.attach();
            let mut attempt = std::pin::pin!(async move {
                tokio::time::sleep(delay).await;
                attach.await
            });
            let outcome = loop {
                if self.pending.has_timed_out() {
                    self.pending.fail_all(&reason);
                }
                if self.pending.is_done() {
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
                Err(error) => reason = error,
            }
            tracing::debug!(topic = %self.topic, error = %reason, "the producer cannot connect");

            if reason.code == Some(ServerError::QuotaException)
                || matches!(reason.kind(), ErrorKind::Invalid | ErrorKind::NotFound)
            {
                self.pending.fail_all(&reason);
            }
            delay = backoff.next_delay();
        }
    }
}
