use std::sync::Arc;

use geminga_ledger::Ticket;
use geminga_wire::admin::Target;
use geminga_wire::memory::Debit;
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::pulsar::commands::{
    self, Ack, AckResponse, AckType, CloseConsumer, ConsumerStats, ConsumerStatsResponse, Flow, GapSeen,
    GetLastMessageId, GetLastMessageIdResponse, InitialPosition, Redeliver, Seek, SubType, Success, Unsubscribe,
};
use geminga_wire::units::SECOND;

use super::{Attachment, Connection, attach, conclude, is_ready, properties};
use crate::auth::Permission;
use crate::base::BrokerError;
use crate::topic::transactions::Claim;
use crate::topic::{Access, ClientHandle, JobError, Subscribe, Topic, TopicHandle, TransactionalAck};

const FREE_ID_BYTES: usize = 512;

/// In order, so that the consumer's last acknowledgements count.
pub(super) async fn leave(Attachment { client, name, topic }: Attachment) {
    if let Some(topic) = topic {
        let left = topic.call(move |topic| {
            topic.remove_consumer(&name, &client);
            Ok(())
        });
        // A topic that has closed has no consumers.
        let _ = left.await;
    }
}

fn target_of(id: &MessageIdData) -> Target {
    match id.start() {
        None => Target::Earliest,
        Some(_) if id.ledger_id == MessageIdData::latest().ledger_id => Target::Latest,
        Some(position) => Target::At(position),
    }
}

/// Where a new subscription begins. Only a reader may name a message.
fn start_of(request: &commands::Subscribe, is_durable: bool) -> Target {
    match (request.start_message_id.as_ref().filter(|_| !is_durable), request.start_message_rollback_duration_sec()) {
        (_, seconds @ 1..) => Target::Age(seconds.saturating_mul(SECOND)),
        (Some(id), _) => target_of(id),
        (None, _) if request.initial_position() == InitialPosition::Earliest => Target::Earliest,
        (None, _) => Target::Latest,
    }
}

impl Connection {
    pub(super) fn subscribe(&mut self, request: commands::Subscribe) {
        let (id, request_id) = (request.consumer_id, request.request_id);
        let kind = match (is_ready(&self.consumers, id), SubType::try_from(request.sub_type)) {
            (Some(Ok(_)), _) => return self.peer.outbox().send(Success { request_id }),
            (Some(Err(error)), _) => return self.refuse(request_id, &error),
            (None, Ok(SubType::Shared | SubType::KeyShared)) if request.read_compacted() => {
                let refusal = "only an Exclusive or Failover consumer can read the compacted view";
                return self.refuse(request_id, &BrokerError::NotAllowed(refusal.into()));
            }
            (None, Ok(kind)) => kind,
            (None, Err(_)) => {
                let refusal = format!("the subscription type {} is not known", request.sub_type);
                return self.refuse(request_id, &BrokerError::NotAllowed(refusal));
            }
        };
        let memory = match self.accounts.attach(request.consumer_name(), &request.metadata) {
            Ok(memory) => memory,
            Err(error) => return self.refuse(request_id, &error),
        };
        let made = Attachment {
            client: ClientHandle::new(
                self.peer.clone(),
                id,
                self.auth.required_grant(Permission::Consume, &request.topic),
                memory,
            ),
            name: request.subscription.as_str().into(),
            topic: None,
        };
        self.consumers.insert(id, made.clone());
        let is_durable = request.durable != Some(false);
        let subscribe = Subscribe {
            client: made.client.clone(),
            subscription: made.name.clone(),
            consumer_name: request.consumer_name().into(),
            metadata: properties(request.metadata.clone()),
            properties: properties(request.subscription_properties.clone()),
            kind,
            key_sharing: request.key_shared_meta.clone().unwrap_or_default(),
            priority: request.priority_level(),
            reads_compacted: request.read_compacted(),
            is_durable,
            start: start_of(&request, is_durable),
            start_is_read: request.start_is_read(),
            served_through: request.served_through.as_ref().and_then(MessageIdData::position),
            acks_what_it_takes: request.acks_what_it_takes(),
            reads_entries: request.reads_entries() && !is_durable,
            replicates: request.replicate_subscription_state() && is_durable,
            epoch: request.consumer_epoch,
        };
        let (services, access) = (
            self.services.clone(),
            if request.force_topic_creation == Some(false) { Access::Change } else { Access::Create },
        );
        let subscribed = async move {
            let topic = request.topic.parse()?;
            let is_in_use = || services.topics.is_in_use(&topic, access);
            services.schemas.admit_consumer_schema(&topic, request.schema, is_in_use).await?;
            let (name, own) = (subscribe.subscription.clone(), subscribe.client.peer().clone());
            let rival = move |topic: &Topic| topic.rival_consumer(&name).filter(|peer| !Arc::ptr_eq(peer, &own));
            let join = move |topic: &mut Topic| topic.subscribe(&subscribe).map(|ticket| topic.when_durable([ticket]));
            let (durable, topic) = attach(&services.topics, (&topic, access), join, rival).await?;
            durable.await.map(|()| topic)
        };
        self.start(subscribed, move |connection, outcome| {
            match conclude(&mut connection.consumers, made.clone(), outcome) {
                Ok(()) => {
                    made.client.announce(Success { request_id });
                    if let Some((topic, name, client)) =
                        connection.consumer(id).ok().filter(|_| kind == SubType::Failover)
                    {
                        geminga_wire::spawn(
                            async move { topic.tell(move |topic| topic.tell_role(&name, &client)).await },
                        );
                    }
                }
                Err((error, made)) => {
                    connection.refuse(request_id, &error);
                    geminga_wire::spawn(leave(made));
                }
            }
        });
    }

    fn consumer(&self, id: u64) -> Result<(TopicHandle, Arc<str>, Arc<ClientHandle>), BrokerError> {
        let found = self
            .consumers
            .get(&id)
            .and_then(|found| Some((found.topic.clone()?, found.name.clone(), found.client.clone())));
        found.ok_or(BrokerError::NoConsumer(id))
    }

    /// Queues `job` on the consumer's topic. The future that it returns gives the outcome.
    async fn submit<
        T: Send + 'static,
        J: FnMut(&mut Topic, &str, &Arc<ClientHandle>) -> Result<T, JobError> + Send + 'static,
    >(
        &mut self,
        id: u64,
        mut job: J,
    ) -> impl Future<Output = Result<T, BrokerError>> + use<T, J> {
        let submitted = match self.consumer(id) {
            Ok((handle, name, client)) => Ok(handle.submit(move |topic| job(topic, &name, &client)).await),
            Err(error) => Err(error),
        };
        async move { submitted?.await }
    }

    /// A few are not worth counting: a topic's mailbox bounds those.
    fn pay_for(&self, ids: &[MessageIdData]) -> Option<Debit> {
        let bytes: usize = ids.iter().map(|id| size_of_val(id) + size_of_val(&id.ack_set[..])).sum();
        (bytes > FREE_ID_BYTES).then(|| self.accounts.requests.charge(bytes))
    }

    /// Answers with success once what `job` has changed is durable.
    async fn change(
        &mut self,
        id: u64,
        request_id: u64,
        mut job: impl FnMut(&mut Topic, &str, &Arc<ClientHandle>) -> Result<Ticket, JobError> + Send + 'static,
    ) {
        let outcome = self
            .submit(id, move |topic, name, client| job(topic, name, client).map(|ticket| topic.when_durable([ticket])))
            .await;
        self.answer(request_id, async move { outcome.await?.await.map(|()| Success { request_id }) });
    }

    pub(super) async fn flow(&mut self, Flow { consumer_id, message_permits }: Flow) {
        if let Ok((topic, name, client)) = self.consumer(consumer_id) {
            topic.tell(move |topic| topic.add_permits(&name, &client, message_permits)).await;
        }
    }

    pub(super) async fn confirm_gap(&mut self, GapSeen { consumer_id, number }: GapSeen) {
        if let Ok((topic, name, client)) = self.consumer(consumer_id) {
            topic.tell(move |topic| topic.confirm_gap(&name, &client, number)).await;
        }
    }

    pub(super) async fn acknowledge(&mut self, ack: Ack) {
        let is_cumulative = ack.ack_type() == AckType::Cumulative;
        let claim = Claim::of(ack.txnid_most_bits(), ack.txnid_least_bits());
        let Ack { consumer_id, message_id: mut ids, request_id, .. } = ack;
        // They are taken from the back, and in rising order they move the mark instead of making ranges.
        ids.reverse();
        let debit = self.pay_for(&ids);
        let mut held = claim.map(|claim| TransactionalAck { claim, ids: std::mem::take(&mut ids), is_cumulative });
        let job = move |topic: &mut Topic, name: &str, client: &Arc<ClientHandle>| {
            let _kept_with_the_job = &debit;
            if let Some(held) = &mut held {
                return topic.acknowledge_in_transaction(name, client, held).map(|()| None);
            }
            let cursor = topic.acknowledge(name, client, &mut ids, is_cumulative)?;
            if request_id.is_none() {
                return Ok(None);
            }
            topic.check_acknowledgements(name, client)?;
            let ticket = topic.ticket_for(cursor);
            Ok(Some(topic.when_durable([ticket])))
        };
        let outcome = self.submit(consumer_id, job).await;
        if request_id.is_some() {
            let stored = async move {
                match outcome.await? {
                    Some(durable) => durable.await,
                    None => Ok(()),
                }
            };
            self.start(stored, move |connection, stored| {
                let (error, message) = stored.err().map(|error| (error.code().into(), error.to_string())).unzip();
                connection.peer.outbox().send(AckResponse { consumer_id, error, message, request_id });
            });
        }
    }

    pub(super) async fn redeliver(&mut self, Redeliver { consumer_id, message_ids, consumer_epoch }: Redeliver) {
        let debit = self.pay_for(&message_ids);
        drop(
            self.submit(consumer_id, move |topic, name, client| {
                let _kept_with_the_job = &debit;
                topic.redeliver(name, client, &message_ids, consumer_epoch)
            })
            .await,
        );
    }

    pub(super) async fn seek(&mut self, Seek { consumer_id, request_id, message_id, message_publish_time }: Seek) {
        match message_id.as_ref().map(target_of).or(message_publish_time.map(Target::Time)) {
            Some(target) => {
                let ack_set = message_id.map(|id| id.ack_set).unwrap_or_default();
                self.change(consumer_id, request_id, move |topic, name, client| {
                    topic.seek(name, client, target, &ack_set)
                })
                .await
            }
            None => self.refuse(request_id, &BrokerError::NotAllowed("a seek needs a message id or a time".into())),
        }
    }

    pub(super) async fn unsubscribe(&mut self, Unsubscribe { consumer_id, request_id, force }: Unsubscribe) {
        self.change(consumer_id, request_id, move |topic, name, client| {
            topic.unsubscribe(name, client, force == Some(true))
        })
        .await;
        self.consumers.retain(|_, attachment| !attachment.client.is_closed());
    }

    pub(super) async fn last_message_id(&mut self, GetLastMessageId { consumer_id, request_id }: GetLastMessageId) {
        let outcome = self
            .submit(consumer_id, |topic, name, client| {
                Ok((topic.last_message_id_for(name, client)?, topic.inspector().mark_of(name)?))
            })
            .await;
        let is_geminga = self.peer.is_geminga();
        self.answer(request_id, async move {
            let (last_message_id, mut mark) = outcome.await?;
            // A stock reader that is to begin with the last message finds none if the mark is on a marker after it.
            if let Some(last) = last_message_id.position().filter(|last| !is_geminga && mark.position() > Some(*last)) {
                mark = last.into();
            }
            Ok(GetLastMessageIdResponse { last_message_id, request_id, consumer_mark_delete_position: Some(mark) })
        });
    }

    pub(super) async fn consumer_stats(&mut self, ConsumerStats { consumer_id, request_id }: ConsumerStats) {
        let outcome =
            self.submit(consumer_id, |topic, name, client| Ok(topic.inspector().consumer_stats(name, client)?)).await;
        self.answer(request_id, async move {
            let refusal = |error: BrokerError| ConsumerStatsResponse {
                error_code: Some(error.code().into()),
                error_message: Some(error.to_string()),
                ..Default::default()
            };
            Ok(ConsumerStatsResponse { request_id, ..outcome.await.unwrap_or_else(refusal) })
        });
    }

    /// Answers once the consumer's acknowledgements are durable, so that a clean close repeats no message.
    pub(super) async fn close_consumer(&mut self, CloseConsumer { consumer_id, request_id }: CloseConsumer) {
        let outcome = self
            .submit(consumer_id, |topic, name, client| {
                let ticket = topic.remove_consumer(name, client);
                Ok(topic.when_durable(ticket))
            })
            .await;
        self.consumers.remove(&consumer_id);
        self.answer(request_id, async move {
            if let Ok(durable) = outcome.await {
                // The consumer is closed either way.
                let _ = durable.await;
            }
            Ok(Success { request_id })
        });
    }
}
