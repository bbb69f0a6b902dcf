//! Admits sends, and answers them in the order in which they came.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use geminga_ledger::{Blocked, LedgerError, NewEntry, Ticket};
use geminga_wire::admin::Target;
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{self, CloseProducer, SendError, SendReceipt, ServerError};
use tokio::sync::OwnedSemaphorePermit;

use super::link::NO_REQUEST;
use super::{Halt, Link, Topic};
use crate::BrokerError;

#[derive(Clone)]
pub(crate) struct NewProducer {
    pub(crate) link: Arc<Link>,
    pub(crate) name: String,
    pub(crate) initial_subscription: Option<String>,
}

/// One send.
pub(crate) struct Offer {
    pub(crate) command: commands::Send,
    /// Or why the connection has refused it.
    pub(crate) entry: Result<NewEntry, (ServerError, String)>,
}

/// Consecutive sends of one producer.
pub(crate) struct Publish {
    pub(crate) link: Arc<Link>,
    pub(crate) sends: Vec<Offer>,
    /// Given back once they are answered.
    pub(crate) budget: [OwnedSemaphorePermit; 2],
}

#[derive(Default)]
pub(super) struct Producers {
    pub(super) by_name: BTreeMap<String, Arc<Link>>,
    /// Each goes out once the log's end has reached its sequence number.
    answers: VecDeque<(u64, Answer)>,
    /// The sequence number of the last accepted entry, while any is unanswered.
    last_accepted: u64,
}

enum Answer {
    Receipt(Arc<Link>, commands::Send),
    Other(Arc<Link>, Box<Command>),
    Budget(#[expect(dead_code, reason = "held until it is dropped")] [OwnedSemaphorePermit; 2]),
}

impl Producers {
    pub(super) fn is_empty(&self) -> bool {
        self.by_name.is_empty() && self.answers.is_empty()
    }

    fn answer_in_turn(&mut self, link: &Arc<Link>, command: impl Into<Command>) {
        self.answers.push_back((self.last_accepted, Answer::Other(link.clone(), Box::new(command.into()))));
    }

    fn remove(&mut self, link: &Arc<Link>) {
        self.by_name.retain(|_, other| !Arc::ptr_eq(other, link));
    }

    /// The client hears of it after the receipts that it is owed, so it sends none of those entries again.
    fn close(&mut self, link: &Arc<Link>, is_drained: bool) {
        self.remove(link);
        if link.close() {
            let is_drained = (is_drained && link.peer.is_geminga).then_some(true);
            self.answer_in_turn(link, CloseProducer { producer_id: link.id, request_id: NO_REQUEST, is_drained });
        }
    }
}

impl Topic {
    pub(crate) fn add_producer(&mut self, new: &NewProducer) -> Result<Option<Ticket>, Halt> {
        if let Some(holder) = self
            .producers
            .by_name
            .get(&new.name)
            .filter(|holder| !holder.is_closed() && !holder.peer.outbox.is_closed())
        {
            // If its connection is dead, this ends it, and the next attempt succeeds.
            holder.peer.outbox.send(commands::Ping {});
            return Err(BrokerError::ProducerBusy(new.name.clone()).into());
        }
        if let Some(breach) = self.log.check_quota()? {
            return Err(BrokerError::Quota(breach).into());
        }
        self.log.check_writable()?;
        let missing = new.initial_subscription.as_ref().filter(|name| !self.subscriptions.contains_key(*name));
        let ticket = missing.map(|name| self.create_subscription(name, Target::Earliest)).transpose()?;
        // Sends that its dead connection still has buffered must not land among the new one's.
        if let Some(replaced) = self.producers.by_name.insert(new.name.clone(), new.link.clone()) {
            replaced.close();
        }
        Ok(ticket)
    }

    /// `reply` goes out after the producer's last receipt.
    pub(crate) fn remove_producer(&mut self, link: &Arc<Link>, reply: Option<Command>) {
        self.producers.remove(link);
        link.close();
        if let Some(reply) = reply {
            self.producers.answer_in_turn(link, reply);
        }
    }

    pub(super) fn publish(&mut self, Publish { link, sends, budget }: Publish) {
        for Offer { command, entry } in sends {
            if link.is_closed() {
                break;
            }
            match (entry, self.log.check_quota()) {
                (Err((error, message)), _) => {
                    let refusal = SendError {
                        producer_id: link.id,
                        sequence_id: command.sequence_id,
                        error: error.into(),
                        message,
                    };
                    self.producers.answer_in_turn(&link, refusal);
                }
                // As Pulsar does: the client learns why when it connects again.
                (_, Ok(Some(breach))) => {
                    metrics::counter!("geminga_quota_closed_producers_total").increment(1);
                    tracing::info!(topic = %self.log.topic(), "closing a producer: {breach}");
                    self.producers.close(&link, true);
                }
                // While the backlog's age is being looked up, the producer has the benefit of the doubt.
                (Ok(entry), Ok(None) | Err(Blocked::Wait | Blocked::Failed(_))) => {
                    self.producers.last_accepted = self.log.append(entry);
                    self.producers
                        .answers
                        .push_back((self.producers.last_accepted, Answer::Receipt(link.clone(), command)));
                }
            }
        }
        self.producers.answers.push_back((self.producers.last_accepted, Answer::Budget(budget)));
    }

    pub(super) fn send_receipts(&mut self) {
        let end = self.log.end().sequence;
        let ready = self.producers.answers.partition_point(|(sequence, _)| *sequence <= end);
        for (sequence, answer) in self.producers.answers.drain(..ready) {
            match answer {
                Answer::Receipt(link, send) => link.peer.outbox.send(SendReceipt {
                    producer_id: link.id,
                    sequence_id: send.sequence_id,
                    message_id: self.log.position_of(sequence).map(Into::into),
                    highest_sequence_id: Some(send.highest_sequence_id.unwrap_or(0)),
                }),
                Answer::Other(link, command) => link.peer.outbox.send(*command),
                Answer::Budget(_) => {}
            }
        }
    }

    pub(super) fn refuse_uncommitted(&mut self, refusal: &LedgerError) {
        tracing::warn!(topic = %self.log.topic(), "closing the producers: {refusal}");
        self.close_producers();
    }

    /// Their clients connect again, and resend what has no receipt.
    pub(super) fn close_producers(&mut self) {
        self.send_receipts();
        for link in self.producers.by_name.values().cloned().collect::<Vec<_>>() {
            self.producers.close(&link, false);
        }
        for (_, answer) in std::mem::take(&mut self.producers).answers {
            let Answer::Other(link, command) = answer else { continue };
            match *command {
                // No error may overtake the unanswered sends before it.
                Command::SendError(_) => {}
                Command::CloseProducer(close) => link.peer.outbox.send(CloseProducer { is_drained: None, ..close }),
                other => link.peer.outbox.send(other),
            }
        }
    }
}
