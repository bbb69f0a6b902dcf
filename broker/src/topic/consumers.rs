//! What consumers and readers ask of a topic.

use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::{CursorId, Ticket};
use geminga_wire::admin::Target;
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::pulsar::commands::{Ping, SubType};
use tokio::time::Instant;

use super::subscription::{Consumer, Subscription};
use super::{Halt, Link, Topic};
use crate::BrokerError;

/// How long a reader's cursor waits for its client to come back from a seek.
const SEEK_RETURN_TIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Subscribe {
    pub(crate) link: Arc<Link>,
    pub(crate) subscription: Arc<str>,
    pub(crate) consumer_name: String,
    pub(crate) kind: SubType,
    pub(crate) is_durable: bool,
    /// Where a new subscription begins.
    pub(crate) start: Target,
    pub(crate) start_is_read: bool,
    pub(crate) epoch: Option<u64>,
}

impl Topic {
    pub(crate) fn create_subscription(&mut self, name: &str, start: Target) -> Result<Ticket, Halt> {
        if self.subscriptions.contains_key(name) {
            return Err(BrokerError::Conflict(format!("subscription {name:?} already exists")).into());
        }
        let cursor = self.add_subscription(name, true, start, false)?;
        Ok(self.log.ticket_for(cursor))
    }

    fn add_subscription(
        &mut self,
        name: &str,
        is_durable: bool,
        start: Target,
        start_is_read: bool,
    ) -> Result<CursorId, Halt> {
        geminga_wire::check_subscription_name(name).map_err(|error| BrokerError::Precondition(error.to_string()))?;
        let cursor = self.log.create_cursor(name, is_durable, start, start_is_read)?;
        self.subscriptions.insert(name.into(), Subscription::new(cursor, is_durable));
        Ok(cursor)
    }

    pub(super) fn subscription(&mut self, name: &str) -> Result<&mut Subscription, BrokerError> {
        self.subscriptions.get_mut(name).ok_or_else(|| BrokerError::NoSubscription(name.into()))
    }

    /// The subscription, if `link` is still one of its consumers.
    fn subscription_of(&mut self, name: &str, link: &Arc<Link>) -> Result<&mut Subscription, BrokerError> {
        let found = self
            .subscriptions
            .get_mut(name)
            .and_then(|subscription| subscription.consumer(link).is_some().then_some(subscription));
        found.ok_or(BrokerError::NoConsumer(link.id))
    }

    pub(crate) fn subscribe(&mut self, request: &Subscribe) -> Result<Ticket, Halt> {
        let Subscribe { link, subscription: name, kind, is_durable, .. } = request;
        let others: Vec<_> = self
            .subscriptions
            .get(&**name)
            .iter()
            .flat_map(|found| &found.consumers)
            .map(|consumer| consumer.link.clone())
            .collect();
        for dead in others.iter().filter(|other| other.peer.outbox.is_closed()) {
            self.remove_consumer(name, dead);
        }
        match self.subscriptions.get(&**name) {
            None => drop(self.add_subscription(name, *is_durable, request.start, request.start_is_read)?),
            Some(found) if found.is_durable != *is_durable => {
                let holder = if found.is_durable { "a durable subscription" } else { "a reader" };
                return Err(BrokerError::NotAllowed(format!("{holder} already has the name {name:?}")).into());
            }
            Some(found) if found.has_consumers() && !(found.is_shared() && *kind == SubType::Shared) => {
                // If its connection is dead, this ends it, and the next attempt succeeds.
                found.consumers[0].link.peer.outbox.send(Ping {});
                let kind = if found.is_shared() { "Shared consumers" } else { "an Exclusive consumer" };
                return Err(BrokerError::ConsumerBusy(format!("subscription {name:?} already has {kind}")).into());
            }
            Some(_) => {}
        }
        let subscription = self.subscription(name)?;
        (subscription.kind, subscription.kept_until) = (Some(*kind), None);
        let (name, epoch) = (request.consumer_name.clone(), request.epoch);
        subscription.consumers.push(Consumer {
            link: link.clone(),
            name,
            permits: 0,
            epoch,
            unacked_messages: 0,
            out: Default::default(),
        });
        let cursor = subscription.cursor;
        self.log.set_has_consumers(cursor, true);
        Ok(self.log.ticket_for(cursor))
    }

    pub(crate) fn remove_consumer(&mut self, name: &str, link: &Arc<Link>) -> Option<Ticket> {
        link.close();
        let cursor = self.subscription_of(name, link).ok()?.cursor;
        self.subscriptions.get_mut(name)?.remove_consumer(link, &mut self.log);
        self.drop_abandoned_readers();
        Some(self.log.ticket_for(cursor))
    }

    pub(super) fn drop_abandoned_readers(&mut self) {
        self.subscriptions.retain(|_, subscription| {
            let stays = subscription.is_durable
                || subscription.has_consumers()
                || subscription.kept_until.is_some_and(|until| Instant::now() < until);
            if !stays {
                self.log.delete_cursor(subscription.cursor);
            }
            stays
        });
    }

    pub(crate) fn add_permits(&mut self, name: &str, link: &Arc<Link>, permits: u32) {
        if let Some(consumer) = self.subscriptions.get_mut(name).and_then(|subscription| subscription.consumer(link)) {
            consumer.permits = consumer.permits.saturating_add(permits.into());
        }
    }

    /// Takes each id off `ids` as it is done, so that a wait repeats nothing.
    pub(crate) fn acknowledge(
        &mut self,
        name: &str,
        link: &Arc<Link>,
        ids: &mut Vec<MessageIdData>,
        is_cumulative: bool,
    ) -> Result<CursorId, Halt> {
        let subscription = self.subscription_of(name, link)?;
        let cursor = subscription.cursor;
        if is_cumulative && subscription.is_shared() {
            return Ok(cursor);
        }
        // A cumulative ack of a message from before a rewind would undo it.
        if is_cumulative && subscription.was_moved {
            let sent = self.subscriptions[name].sent_through(&self.log);
            ids.retain(|id| {
                id.position()
                    .and_then(|position| self.log.sequence_of(position))
                    .is_some_and(|sequence| sequence <= sent)
            });
        }
        while let Some(id) = ids.last() {
            if let Some(position) = id.position() {
                self.log.acknowledge_entry(cursor, position, &id.ack_set, is_cumulative)?;
                let is_acked =
                    |sequence: &u64| self.log.cursor(cursor).is_some_and(|cursor| cursor.is_acked(*sequence));
                if let Some(sequence) = self.log.sequence_of(position).filter(is_acked) {
                    self.subscription(name)?.forget(sequence);
                }
            }
            ids.pop();
        }
        Ok(cursor)
    }

    /// No ids means everything that the consumer holds.
    pub(crate) fn redeliver(
        &mut self,
        name: &str,
        link: &Arc<Link>,
        ids: &[MessageIdData],
        epoch: Option<u64>,
    ) -> Result<(), Halt> {
        let sequences =
            (!ids.is_empty()).then(|| ids.iter().filter_map(|id| self.log.sequence_of(id.position()?)).collect());
        let subscription = self.subscription_of(name, link)?;
        subscription.give_back(link, sequences, true);
        if let Some(consumer) = subscription.consumer(link) {
            consumer.epoch = consumer.epoch.max(epoch);
        }
        Ok(())
    }

    pub(crate) fn confirm_gap(&mut self, name: &str, link: &Arc<Link>, number: u64) {
        if let Some(subscription) = self.subscriptions.get_mut(name) {
            subscription.confirm_gap(link, number, &mut self.log);
        }
    }

    /// Closes the subscription's consumers, whose clients drop what they have prefetched and subscribe again.
    pub(crate) fn seek(&mut self, name: &str, link: &Arc<Link>, target: Target) -> Result<Ticket, Halt> {
        let cursor = self.subscription_of(name, link)?.cursor;
        self.log.seek(cursor, target)?;
        self.restart_consumers(name);
        Ok(self.log.ticket_for(cursor))
    }

    pub(super) fn restart_consumers(&mut self, name: &str) {
        if let Some(subscription) = self.subscriptions.get_mut(name) {
            subscription.close_consumers(&mut self.log);
            (subscription.kept_until, subscription.was_moved) = (Some(Instant::now() + SEEK_RETURN_TIME), true);
        }
    }

    pub(crate) fn unsubscribe(&mut self, name: &str, link: &Arc<Link>, force: bool) -> Result<Ticket, Halt> {
        let subscription = self.subscription_of(name, link)?;
        if subscription.consumers.len() > 1 && !force {
            return Err(BrokerError::ConsumerBusy(format!("subscription {name:?} has other consumers")).into());
        }
        let cursor = subscription.cursor;
        link.close();
        self.delete_subscription(name);
        Ok(self.log.ticket_for(cursor))
    }

    pub(super) fn delete_subscription(&mut self, name: &str) {
        if let Some(mut subscription) = self.subscriptions.remove(name) {
            subscription.close_consumers(&mut self.log);
            self.log.delete_cursor(subscription.cursor);
        }
    }

    /// The id of the last readable message, or -1:-1.
    pub(crate) fn last_message_id(&mut self) -> Result<MessageIdData, Halt> {
        let end = self.log.end().sequence;
        let Some(position) = self.log.position_of(end).filter(|_| end > self.log.fence().sequence) else {
            return Ok(MessageIdData { partition: Some(-1), ..MessageIdData::earliest() });
        };
        let head = self.log.head(end)?;
        let batch_index = Some(if head.is_batch() { head.messages as i32 - 1 } else { -1 });
        Ok(MessageIdData { partition: Some(-1), batch_index, ..position.into() })
    }

    /// Pulsar's mark-delete position. Before the first readable entry, that is entry -1 of its segment.
    pub(crate) fn mark_of(&mut self, name: &str) -> Result<MessageIdData, BrokerError> {
        let cursor = self.subscription(name)?.cursor;
        let mark = self.log.cursor(cursor).map_or(0, |cursor| cursor.mark().sequence);
        Ok(match (self.log.position_of(mark), self.log.position_of(mark + 1)) {
            (Some(position), _) => position.into(),
            (None, Some(first)) => MessageIdData { entry_id: u64::MAX, ..first.into() },
            (None, None) => MessageIdData::earliest(),
        })
    }
}
