use std::sync::Arc;

use bytes::Bytes;
use geminga_ledger::{Chunk, NewEntry};
use geminga_wire::FrameError;
use geminga_wire::pulsar::commands::{self, CloseProducer, LastImported, ProducerSuccess, ServerError, Success};
use geminga_wire::pulsar::replica::replicated_cluster;
use geminga_wire::pulsar::{Command, MessageMetadata, Payload, PayloadError, RoutingMetadata};

use super::{Attachment, Connection, Pacer, attach, conclude, is_ready, properties};
use crate::auth::Permission;
use crate::base::BrokerError;
use crate::topic::{Access, Admitted, ClientHandle, NewProducer, PendingSend, Publish, Topic, TopicHandle};

const BATCH_MESSAGES_MAX: u32 = 1 << 20;
/// Only a padded command is longer.
const SEND_BYTES_MAX: usize = 256;

/// Consecutive sends, which go to their topic together.
pub(super) struct Gathered {
    topic: TopicHandle,
    /// They are one producer's then, and wait for a publish rate.
    is_paced: bool,
    /// Never empty.
    sends: Vec<PendingSend>,
}

/// `reply` goes out after the producer's last receipt.
pub(super) async fn leave(Attachment { client, topic, .. }: Attachment, reply: Option<Command>) {
    let (leaver, mut last_word) = (client.clone(), reply.clone());
    let left = match topic {
        Some(topic) => {
            topic
                .look(move |topic| {
                    topic.remove_producer(&leaver, last_word.take());
                    Ok(())
                })
                .await
        }
        None => Err(BrokerError::Unloaded),
    };
    if let Some(reply) = reply.filter(|_| left.is_err()) {
        client.peer().outbox().send(reply);
    }
}

fn success(request_id: u64, name: &str, admitted: Option<&Admitted>) -> ProducerSuccess {
    ProducerSuccess {
        request_id,
        producer_name: name.into(),
        last_sequence_id: Some(admitted.map_or(-1, |admitted| admitted.last_sequence_id)),
        waiting_sequence_id: admitted.and_then(|admitted| admitted.waiting_sequence_id),
        schema_version: Some(Bytes::new()),
        topic_epoch: admitted.and_then(|admitted| admitted.topic_epoch),
        producer_ready: Some(admitted.is_some()),
        last_imported: (admitted.and_then(|admitted| admitted.last_imported))
            .map(|last| Box::new(LastImported { id: last.position.into(), publish_time: last.publish_time })),
    }
}

fn pending_send(client: Arc<ClientHandle>, command: commands::Send, payload: Bytes) -> PendingSend {
    let entry = entry_of(payload);
    let is_labelled = entry.as_ref().is_ok_and(|(_, is_labelled)| *is_labelled);
    PendingSend { client, command, entry: entry.map(|(entry, _)| entry), is_labelled }
}

/// A chunk that claims the size of its whole message contradicts itself, so the broker leaves it to the consumer.
fn chunk_of(payload: &Payload) -> Option<Chunk> {
    let metadata: MessageMetadata = payload.metadata().ok()?;
    let claims_whole = usize::try_from(metadata.total_chunk_msg_size()) == Ok(payload.content().len());
    // Encryption makes a chunk longer than its share.
    Chunk::of(&metadata).filter(|_| !claims_whole || !metadata.encryption_keys.is_empty())
}

/// With whether its metadata names a transaction.
fn entry_of(payload: Bytes) -> Result<(NewEntry, bool), (ServerError, String)> {
    let parsed = Payload::parse(payload).and_then(|payload| Ok((payload.metadata::<RoutingMetadata>()?, payload)));
    let (metadata, payload) = parsed.map_err(|error| match error {
        PayloadError::Checksum => (ServerError::Checksum, error.to_string()),
        PayloadError::Malformed | PayloadError::Compression => (ServerError::NotAllowed, error.to_string()),
    })?;
    let count = metadata.num_messages_in_batch.unwrap_or(1);
    let messages = u32::try_from(count).ok().filter(|count| (1..=BATCH_MESSAGES_MAX).contains(count));
    let is_chunk = metadata.num_chunks_from_msg() > 1 && metadata.num_messages_in_batch.is_none();
    let entry = NewEntry {
        chunk: is_chunk.then(|| chunk_of(&payload)).flatten(),
        publish_time: metadata.publish_time,
        sum: Some(payload.sum()),
        body: payload.into_bytes(),
        messages: messages.ok_or_else(|| {
            (ServerError::NotAllowed, format!("a batch holds 1 to {BATCH_MESSAGES_MAX} messages, not {count}"))
        })?,
        is_batch: metadata.num_messages_in_batch.is_some(),
        due: metadata.deliver_at_time.and_then(|time| time.try_into().ok()),
        appended_at: None,
        is_replica: false,
        source: None,
        is_restricted: !metadata.replicate_to.is_empty(),
        transaction: None,
    };
    Ok((entry, metadata.txnid_least_bits.is_some()))
}

impl Connection {
    pub(super) fn add_producer(&mut self, request: commands::Producer) {
        let (id, request_id) = (request.producer_id, request.request_id);
        match is_ready(&self.producers, id).map(|ready| ready.map(|ready| ready.client.announcement())) {
            Some(Ok(Some(Command::ProducerSuccess(earlier)))) => {
                return self.peer.outbox().send(ProducerSuccess { request_id, ..earlier.clone() });
            }
            Some(Ok(_)) => return self.refuse(request_id, &BrokerError::NotReady(format!("{id} waits for its turn"))),
            Some(Err(error)) => return self.refuse(request_id, &error),
            None => {}
        }
        let mode = request.producer_access_mode();
        let name = request.producer_name.filter(|name| !name.is_empty()).unwrap_or_else(|| self.names.generate());
        let memory = match self.accounts.attach(&name, &request.metadata) {
            Ok(memory) => memory,
            Err(error) => return self.refuse(request_id, &error),
        };
        let is_forwarder = replicated_cluster(&name).is_some() || request.importer.is_some();
        let permission = if is_forwarder { Permission::TenantAdmin } else { Permission::Produce };
        self.pacers.remove(&id);
        let made = Attachment {
            client: ClientHandle::new(
                self.peer.clone(),
                id,
                self.auth.required_grant(permission, &request.topic),
                memory,
            ),
            name: name.into(),
            topic: None,
        };
        self.producers.insert(id, made.clone());
        let new = Arc::new(NewProducer {
            client: made.client.clone(),
            name: made.name.clone(),
            metadata: properties(request.metadata),
            mode,
            topic_epoch: request.topic_epoch,
            importer: request.importer,
            initial_subscription: request.initial_subscription_name.filter(|name| !name.is_empty()),
        });
        let (services, newcomer, name) = (self.services.clone(), new.clone(), made.name.clone());
        let added = async move {
            let topic = request.topic.parse()?;
            let is_in_use = || services.topics.is_in_use(&topic, Access::Join);
            let schema_version = match newcomer.importer {
                // Each of its messages names its own.
                Some(_) => Some(Bytes::new()),
                None => Some(services.schemas.admit_producer_schema(&topic, request.schema, is_in_use).await?),
            };
            let (wanted, own) = (name.clone(), newcomer.client.peer().clone());
            let rival = move |topic: &Topic| topic.rival_producer(&wanted).filter(|peer| !Arc::ptr_eq(peer, &own));
            let add = move |topic: &mut Topic| topic.add_producer(&newcomer);
            let (admitted, topic) = attach(&services.topics, (&topic, Access::Join), add, rival).await?;
            let answer = ProducerSuccess { schema_version, ..success(request_id, &name, admitted.as_ref()) };
            if let Some(admitted) = admitted {
                admitted.durable.await?;
            }
            Ok((answer, topic))
        };
        self.start(added, move |connection, outcome| connection.welcome_producer(request_id, made, new, outcome));
    }

    /// One that has to wait is answered twice.
    fn welcome_producer(
        &mut self,
        request_id: u64,
        made: Attachment,
        new: Arc<NewProducer>,
        outcome: Result<(ProducerSuccess, TopicHandle), BrokerError>,
    ) {
        let topic = outcome.clone().map(|(_, topic)| topic);
        match (conclude(&mut self.producers, made.clone(), topic), outcome) {
            (Ok(()), Ok((answer, _))) if answer.producer_ready() => made.client.announce(answer),
            (Ok(()), Ok((answer, topic))) => {
                self.peer.outbox().send(answer.clone());
                let (newcomer, made) = (new.clone(), Attachment { topic: Some(topic.clone()), ..made });
                let admitted = async move {
                    let admitted = topic.look(move |topic| topic.await_turn(&newcomer)).await?;
                    let ready = success(request_id, &answer.producer_name, Some(&admitted));
                    admitted.durable.await?;
                    Ok((ProducerSuccess { schema_version: answer.schema_version, ..ready }, topic))
                };
                self.start(admitted, move |connection, outcome| {
                    connection.welcome_producer(request_id, made, new, outcome)
                });
            }
            (Ok(()), Err(_)) => {}
            (Err((error, made)), _) => {
                self.refuse(request_id, &error);
                geminga_wire::spawn(leave(made, None));
            }
        }
    }

    pub(super) fn close_producer(&mut self, CloseProducer { producer_id, request_id, .. }: CloseProducer) {
        let pacer = self.pacers.remove(&producer_id);
        let Some(attachment) = self.producers.remove(&producer_id) else {
            return self.peer.outbox().send(Success { request_id });
        };
        let left = async move {
            if let Some(pacer) = pacer {
                pacer.finish().await;
            }
            leave(attachment, Some(Success { request_id }.into())).await;
            Ok(())
        };
        self.start(left, |_, _| ());
    }

    pub(super) async fn gather_send(&mut self, command: commands::Send, payload: Bytes) -> Result<(), FrameError> {
        let id = command.producer_id;
        let Some(producer) = self.producers.get(&id) else {
            return Err(FrameError::malformed(format!("a send names producer {id}, which does not exist")));
        };
        // The client has not yet heard that its producer is closed, and will send this again.
        let Some(topic) = producer.topic.as_ref().filter(|_| !producer.client.is_closed()) else { return Ok(()) };
        // The payload would keep its whole frame in memory, and pay only for itself.
        let payload = if self.command_bytes > SEND_BYTES_MAX { Bytes::copy_from_slice(&payload) } else { payload };
        let send = pending_send(producer.client.clone(), command, payload);
        let is_paced = topic.publish_gate().is_limited() || self.pacers.contains_key(&id);
        let takes_it = |gathered: &&mut Gathered| match gathered.is_paced {
            true => Arc::ptr_eq(&gathered.sends[0].client, &send.client),
            false => !is_paced && gathered.topic.is_same(topic),
        };
        if let Some(gathered) = self.gathered.as_mut().filter(takes_it) {
            gathered.sends.push(send);
            return Ok(());
        }
        let topic = topic.clone();
        self.pass_on_sends().await?;
        let mut sends = Vec::with_capacity(self.last_gathered.max(1));
        sends.push(send);
        self.gathered = Some(Gathered { topic, is_paced, sends });
        Ok(())
    }

    /// Waits while too much is in flight, which holds the client back through its socket.
    pub(super) async fn pass_on_sends(&mut self) -> Result<(), FrameError> {
        let Some(Gathered { topic, is_paced, mut sends }) = self.gathered.take() else { return Ok(()) };
        self.last_gathered = sends.len();
        sends.shrink_to(2 * sends.len());
        let bytes = sends.iter().map(PendingSend::cost).sum();
        if !is_paced {
            let budget = self.accounts.sends.take(bytes).await;
            topic.publish(Publish { sends, budget }).await;
            return Ok(());
        }
        let client = sends[0].client.clone();
        if self.services.context.memory().throttled.free() == 0 {
            // No later send may be stored before these.
            client.close();
            return Err(FrameError::OverRate);
        }
        let pacer = self.pacers.entry(client.id());
        let pacer = pacer.or_insert_with(|| Pacer::start(topic, client, self.accounts.sends.clone()));
        pacer.push(sends, self.accounts.throttled.charge(bytes));
        Ok(())
    }
}
