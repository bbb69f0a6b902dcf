//! What consumers and readers ask of a topic.

use super::TransactionalAck;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::{Blocked, CursorId, EntryHeader, Ticket};
use geminga_wire::Position;
use geminga_wire::admin::Target;
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::pulsar::commands::{KeySharedMeta, SubType};
use geminga_wire::units::format_size;
use tokio::time::Instant;

use super::{Subscription, partition_of};
use crate::base::BrokerError;
use crate::base::annotations::Properties;
use crate::topic::{ClientHandle, JobError, Peer, Topic, positions};

/// How long a reader's cursor waits for its client to come back from a seek.
const SEEK_RETURN_TIME: Duration = Duration::from_secs(30);
/// A subscription's properties are written with every save of its cursor.
const PROPERTIES_BYTES_MAX: usize = 16 << 10;

#[derive(Clone)]
pub(crate) struct Subscribe {
    pub(crate) client: Arc<ClientHandle>,
    pub(crate) subscription: Arc<str>,
    pub(crate) consumer_name: String,
    pub(crate) metadata: BTreeMap<String, String>,
    /// For a subscription that has none yet.
    pub(crate) properties: Properties,
    pub(crate) kind: SubType,
    pub(crate) key_sharing: KeySharedMeta,
    pub(crate) priority: i32,
    pub(crate) reads_compacted: bool,
    pub(crate) is_durable: bool,
    /// Where a new subscription begins.
    pub(crate) start: Target,
    pub(crate) start_is_read: bool,
    /// What a reader of the view that comes back has values as of.
    pub(crate) served_through: Option<Position>,
    pub(crate) acks_what_it_takes: bool,
    pub(crate) reads_entries: bool,
    /// Without it, a replicated subscription stays so.
    pub(crate) replicates: bool,
    pub(crate) epoch: Option<u64>,
}

fn check_properties(properties: &Properties) -> Result<(), BrokerError> {
    let bytes: usize = properties.iter().map(|(key, value)| 8 + key.len() + value.len()).sum();
    let refusal = || format!("a subscription's properties take up to {}", format_size(PROPERTIES_BYTES_MAX as u64));
    if bytes > PROPERTIES_BYTES_MAX { Err(BrokerError::NotAllowed(refusal())) } else { Ok(()) }
}

impl Topic {
    pub(crate) fn create_subscription(
        &mut self,
        name: &str,
        start: Target,
        properties: &Properties,
    ) -> Result<Ticket, JobError> {
        check_properties(properties)?;
        if self.subscriptions.contains_key(name) {
            return Err(BrokerError::Conflict(format!("subscription {name:?} already exists")).into());
        }
        let cursor = self.add_subscription(name, true, start, false, true)?;
        self.log.cursor_control().set_properties(cursor, properties.clone());
        Ok(self.log.cursor_control().ticket_for(cursor))
    }

    pub(crate) fn set_subscription_properties(
        &mut self,
        name: &str,
        properties: &Properties,
    ) -> Result<Ticket, JobError> {
        check_properties(properties)?;
        let id = self.subscription(name)?.cursor;
        self.log.cursor_control().set_properties(id, properties.clone());
        Ok(self.log.cursor_control().ticket_for(id))
    }

    /// With `may_read_view`, a start behind the fence is no gap if the compacted view reaches there.
    fn add_subscription(
        &mut self,
        name: &str,
        is_durable: bool,
        start: Target,
        start_is_read: bool,
        may_read_view: bool,
    ) -> Result<CursorId, JobError> {
        geminga_wire::check_subscription_name(name).map_err(|error| BrokerError::Precondition(error.to_string()))?;
        if geminga_ledger::is_reserved(name) {
            return Err(BrokerError::NotAllowed(format!("the name {name:?} is the broker's own")).into());
        }
        self.limits.check_room_for_subscription(self.subscriptions.len())?;
        let is_durable = is_durable && !self.log.is_volatile();
        let in_view = if may_read_view { self.log.view().start(start)? } else { None };
        let names_a_message = matches!(start, Target::At(_));
        let start = if self.log.is_volatile() { Target::Latest } else { self.start_in_log(start, in_view) };
        let cursor = self.log.cursor_control().create(name, is_durable, start, start_is_read)?;
        self.log.view().set_place(cursor, in_view);
        if names_a_message && !is_durable {
            self.log.view().note_returning(cursor);
        }
        let mut subscription = Subscription::new(self.log.topic(), cursor, is_durable, self.services.context.memory());
        subscription.follow_limits(self.limits);
        self.subscriptions.insert(name.into(), subscription.into());
        Ok(cursor)
    }

    /// The target itself, and so a gap, unless the view has all that lies between it and the fence.
    fn start_in_log(&self, target: Target, in_view: Option<Position>) -> Target {
        let is_covered = self.log.horizon().is_some_and(|(horizon, _)| horizon.sequence >= self.log.fence().sequence);
        if in_view.is_some() && is_covered { Target::Earliest } else { target }
    }

    pub(in crate::topic) fn subscription(&mut self, name: &str) -> Result<&mut Subscription, BrokerError> {
        self.subscriptions.get_mut(name).map(Box::as_mut).ok_or_else(|| BrokerError::NoSubscription(name.into()))
    }

    /// The subscription, if `client` is still one of its consumers.
    fn subscription_of(&mut self, name: &str, client: &Arc<ClientHandle>) -> Result<&mut Subscription, BrokerError> {
        let found = self
            .subscriptions
            .get_mut(name)
            .and_then(|subscription| subscription.consumer(client).is_some().then_some(&mut **subscription));
        found.ok_or(BrokerError::NoConsumer(client.id))
    }

    pub(crate) fn subscribe(&mut self, request: &Subscribe) -> Result<Ticket, JobError> {
        let Subscribe { subscription: name, is_durable, start, start_is_read, reads_compacted, .. } = request;
        check_properties(&request.properties)?;
        if *is_durable {
            self.check_import(false)?;
        }
        let others: Vec<_> = self
            .subscriptions
            .get(&**name)
            .iter()
            .flat_map(|found| &found.consumers)
            .map(|consumer| consumer.client.clone())
            .collect();
        for dead in others.iter().filter(|other| other.peer.outbox.is_closed()) {
            self.remove_consumer(name, dead);
        }
        let all = self.subscriptions.values().map(|subscription| subscription.consumers.len()).sum();
        let own = self.subscriptions.get(&**name).map_or(0, |subscription| subscription.consumers.len());
        self.limits.check_room_for_consumer(all, own)?;
        match self.subscriptions.get(&**name) {
            None if *is_durable && !self.limits.makes_subscriptions && !self.log.is_volatile() => {
                return Err(BrokerError::NoSubscription(name.to_string()).into());
            }
            None => {
                let start = positions::localized(self, *start)?;
                let cursor = self.add_subscription(name, *is_durable, start, *start_is_read, *reads_compacted)?;
                if let Target::At(position) = start {
                    self.subscription(name)?.named_start =
                        self.log.sequence_of(position).filter(|_| !request.client.peer.is_geminga);
                }
                request.served_through.into_iter().for_each(|served| self.log.view().resume(cursor, served));
            }
            Some(found) if found.is_durable != *is_durable && !self.log.is_volatile() => {
                let holder = if found.is_durable { "a durable subscription" } else { "a reader" };
                return Err(BrokerError::NotAllowed(format!("{holder} already has the name {name:?}")).into());
            }
            Some(_) => {}
        }
        let subscription =
            self.subscriptions.get_mut(&**name).ok_or_else(|| BrokerError::NoSubscription(name.to_string()))?;
        subscription.add_consumer(request, &mut self.log)?;
        let cursor = subscription.cursor;
        // A shared subscription also reads entries that it does not send yet.
        if request.acks_what_it_takes || subscription.is_shared() {
            self.log.cursor_control().go_by_acks(cursor);
        }
        if request.reads_entries {
            self.log.cursor_control().read_entries(cursor);
        }
        // An earlier release would forget it, and took the consumer without replicating anything.
        if request.replicates && !self.log.is_volatile() && self.log.rules().is_ok_and(|rules| rules.has_format_2()) {
            self.log.positions().set_replicated(cursor, true);
        }
        if !request.properties.is_empty() && self.log.cursor(cursor).is_some_and(|it| it.properties().is_empty()) {
            self.log.cursor_control().set_properties(cursor, request.properties.clone());
        }
        Ok(self.log.cursor_control().ticket_for(cursor))
    }

    /// The connection of the subscription's first consumer.
    pub(crate) fn rival_consumer(&self, name: &str) -> Option<Arc<Peer>> {
        Some(self.subscriptions.get(name)?.consumers.first()?.client.peer.clone())
    }

    /// Its client knows by now that it is subscribed.
    pub(crate) fn tell_role(&mut self, name: &str, client: &Arc<ClientHandle>) {
        if let Ok(subscription) = self.subscription_of(name, client) {
            let own = subscription.consumers.iter().filter(|consumer| Arc::ptr_eq(&consumer.client, client));
            own.for_each(|consumer| subscription.tell_role(consumer));
        }
    }

    pub(crate) fn remove_consumer(&mut self, name: &str, client: &Arc<ClientHandle>) -> Option<Ticket> {
        client.close();
        let cursor = self.subscription_of(name, client).ok()?.cursor;
        self.subscriptions.get_mut(name)?.remove_consumer(client, &mut self.log);
        self.drop_abandoned_readers();
        Some(self.log.cursor_control().ticket_for(cursor))
    }

    pub(in crate::topic) fn drop_abandoned_readers(&mut self) {
        self.subscriptions.retain(|_, subscription| {
            let stays = subscription.is_durable
                || subscription.has_consumers()
                || subscription.kept_until.is_some_and(|until| Instant::now() < until);
            if !stays {
                self.log.cursor_control().delete(subscription.cursor);
            }
            stays
        });
    }

    pub(crate) fn add_permits(&mut self, name: &str, client: &Arc<ClientHandle>, permits: u32) {
        let (now, Ok(subscription)) = (self.log.now(), self.subscription_of(name, client)) else { return };
        subscription.note_activity(client, |last| last.flow_at = now);
        if let Some(consumer) = subscription.consumer(client) {
            consumer.permits = consumer.permits.saturating_add(permits.into());
        }
    }

    /// Takes each id off `ids` as it is done, so that a wait repeats nothing.
    pub(crate) fn acknowledge(
        &mut self,
        name: &str,
        client: &Arc<ClientHandle>,
        ids: &mut Vec<MessageIdData>,
        is_cumulative: bool,
    ) -> Result<CursorId, JobError> {
        let (now, subscription) = (self.log.now(), self.subscription_of(name, client)?);
        let cursor = subscription.cursor;
        subscription.note_activity(client, |last| last.acked_at = now);
        subscription.handover.iter_mut().for_each(|handover| handover.extend());
        if is_cumulative && subscription.is_shared() {
            return Ok(cursor);
        }
        if is_cumulative {
            ids.retain(|id| id.position().is_some_and(|position| !subscription.is_from_before_move(position)));
        }
        while let Some(id) = ids.last() {
            if let Some((position, subscription)) = id.position().zip(self.subscriptions.get_mut(name))
                && !subscription.acknowledge_in_view(position, &id.ack_set, is_cumulative, &mut self.log)
            {
                let whole =
                    match self.log.cursor_control().acknowledge_entry(cursor, position, &id.ack_set, is_cumulative) {
                        Err(Blocked::Failed(error)) => {
                            subscription
                                .consumer(client)
                                .into_iter()
                                .for_each(|it| it.ack_failure = Some(error.clone()));
                            None
                        }
                        outcome => outcome?,
                    };
                subscription.note_acks_beyond_view(&mut self.log);
                match whole.or_else(|| self.log.sequence_of(position)).zip(self.log.cursor(cursor)) {
                    Some((sequence, cursor)) if whole.is_some() || cursor.is_acked(sequence) => {
                        subscription.forget(sequence)
                    }
                    Some((sequence, cursor)) => subscription
                        .reduce_lease(sequence, cursor.ack_set(sequence).iter().map(|it| it.count_ones()).sum()),
                    None => {}
                }
            }
            ids.pop();
        }
        Ok(cursor)
    }

    pub(crate) fn acknowledge_in_transaction(
        &mut self,
        name: &str,
        client: &Arc<ClientHandle>,
        ack: &mut TransactionalAck,
    ) -> Result<(), JobError> {
        let now = self.log.now();
        self.subscription_of(name, client)?.note_activity(client, |last| last.acked_at = now);
        let subscription = self.subscriptions.get_mut(name).ok_or(BrokerError::NoConsumer(client.id))?;
        ack.hold(subscription, name, client, &mut self.log)
    }

    /// A receipt stands for the consumer's earlier acknowledgements too, so it has to tell of one that failed.
    pub(crate) fn check_acknowledgements(&mut self, name: &str, client: &Arc<ClientHandle>) -> Result<(), JobError> {
        let failure = self.subscription_of(name, client)?.consumer(client).and_then(|it| it.ack_failure.take());
        failure.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Durable once all that has changed about `cursor` so far is stored.
    pub(crate) fn ticket_for(&mut self, cursor: CursorId) -> Ticket {
        self.log.cursor_control().ticket_for(cursor)
    }

    /// No ids means everything that the consumer holds.
    pub(crate) fn redeliver(
        &mut self,
        name: &str,
        client: &Arc<ClientHandle>,
        ids: &[MessageIdData],
        epoch: Option<u64>,
    ) -> Result<(), JobError> {
        let sequences =
            (!ids.is_empty()).then(|| ids.iter().filter_map(|id| self.log.sequence_of(id.position()?)).collect());
        let subscription = self.subscriptions.get_mut(name).ok_or(BrokerError::NoConsumer(client.id))?;
        subscription.redeliver(client, sequences, &mut self.log);
        if let Some(consumer) = subscription.consumer(client) {
            consumer.epoch = consumer.epoch.max(epoch);
        }
        Ok(())
    }

    pub(crate) fn confirm_gap(&mut self, name: &str, client: &Arc<ClientHandle>, number: u64) {
        if let Some(subscription) = self.subscriptions.get_mut(name) {
            subscription.confirm_gap(client, number, &mut self.log);
        }
    }

    /// Closes the subscription's consumers, whose clients drop what they have prefetched and subscribe again.
    ///
    /// With an `ack_set`, it goes on within the batch at `target`.
    pub(crate) fn seek(
        &mut self,
        name: &str,
        client: &Arc<ClientHandle>,
        target: Target,
        ack_set: &[i64],
    ) -> Result<Ticket, JobError> {
        let target = positions::localized(self, target)?;
        let subscription = self.subscription_of(name, client)?;
        let (cursor, reads_compacted) =
            (subscription.cursor, subscription.consumers.iter().any(|consumer| consumer.reads_compacted));
        let in_view = if reads_compacted { self.log.view().start(target)? } else { None };
        let batch = match target {
            Target::At(position) if !ack_set.is_empty() => self.header_at(position)?.filter(EntryHeader::is_batch),
            _ => None,
        };
        let start = self.start_in_log(target, in_view);
        self.log.cursor_control().seek(cursor, start)?;
        batch.iter().for_each(|header| self.log.cursor_control().skip_part(cursor, header, ack_set));
        self.log.view().set_place(cursor, in_view);
        self.restart_consumers(name);
        Ok(self.log.cursor_control().ticket_for(cursor))
    }

    pub(in crate::topic) fn header_at(&mut self, position: Position) -> Result<Option<EntryHeader>, JobError> {
        Ok(self.log.sequence_of(position).map(|sequence| self.log.reader().header(sequence)).transpose()?)
    }

    pub(in crate::topic) fn restart_consumers(&mut self, name: &str) {
        if let Some(subscription) = self.subscriptions.get_mut(name) {
            subscription.close_consumers(&mut self.log);
            subscription.kept_until = Some(Instant::now() + SEEK_RETURN_TIME);
            subscription.unsent_since_move = Some(Position::default());
            subscription.named_start = None;
        }
    }

    pub(crate) fn unsubscribe(
        &mut self,
        name: &str,
        client: &Arc<ClientHandle>,
        force: bool,
    ) -> Result<Ticket, JobError> {
        let subscription = self.subscription_of(name, client)?;
        if subscription.consumers.len() > 1 && !force {
            return Err(BrokerError::ConsumerBusy(format!("subscription {name:?} has other consumers")).into());
        }
        let cursor = subscription.cursor;
        client.close();
        self.delete_subscription(name);
        Ok(self.log.cursor_control().ticket_for(cursor))
    }

    pub(in crate::topic) fn delete_subscription(&mut self, name: &str) {
        if let Some(mut subscription) = self.subscriptions.remove(name) {
            subscription.close_consumers(&mut self.log);
            self.log.cursor_control().delete(subscription.cursor);
        }
    }

    /// The id of the last readable message, or -1:-1.
    pub(crate) fn last_message_id(&mut self) -> Result<MessageIdData, JobError> {
        let (end, partition) = (self.log.reader().last_message()?, Some(partition_of(self.log.topic())));
        let Some(position) = self.log.position_of(end).filter(|_| end > self.log.fence().sequence) else {
            return Ok(MessageIdData { partition, ..MessageIdData::earliest() });
        };
        let header = self.log.reader().header(end)?;
        let last_index = self.log.reader().last_index(end)?.filter(|_| header.is_batch());
        let batch_index = Some(last_index.map_or(-1, |index| index as i32));
        Ok(MessageIdData { partition, batch_index, ..position.into() })
    }

    /// The id of the last message that this consumer can get.
    pub(crate) fn last_message_id_for(
        &mut self,
        name: &str,
        client: &Arc<ClientHandle>,
    ) -> Result<MessageIdData, JobError> {
        let subscription = self.subscription_of(name, client).ok();
        let of_view = subscription.and_then(|found| found.consumer(client)?.reads_compacted.then_some(found.cursor));
        let Some(id) = of_view else { return self.last_message_id() };
        let (end, partition) = (self.log.reader().last_message()?, Some(partition_of(self.log.topic())));
        let next = self.log.cursor(id).and_then(|it| it.view().place().or(self.log.position_of(it.next_unacked(0))));
        let horizon = next.map_or(self.log.horizon(), |next| self.log.horizon_for(id, next));
        let ends_in_view = horizon.is_some_and(|(horizon, _)| horizon.sequence.max(self.log.fence().sequence) >= end);
        if !ends_in_view {
            return self.last_message_id();
        }
        match self.log.view().last_message()? {
            Some((position, index)) => Ok(MessageIdData { partition, batch_index: Some(index), ..position.into() }),
            None => Ok(MessageIdData { partition, ..MessageIdData::earliest() }),
        }
    }
}
