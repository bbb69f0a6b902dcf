use bytes::Bytes;
use futures_util::FutureExt;
use geminga_ledger::NewEntry;
use geminga_wire::FrameError;
use geminga_wire::pulsar::commands::{self, CloseProducer, ProducerSuccess, ServerError, Success};
use geminga_wire::pulsar::{Command, Payload, PayloadError, RoutingMetadata};

use super::{Attachment, Connection, PUBLISH_BYTES_MAX, conclude, is_ready};
use crate::BrokerError;
use crate::broker::Access;
use crate::topic::{Link, NewProducer, Offer, Publish};

/// What a send costs beyond its bytes, so that the budget also bounds a flood of empty ones.
const SEND_OVERHEAD_BYTES: usize = 256;
const BATCH_MESSAGES_MAX: u32 = 1 << 20;

/// `reply` goes out after the producer's last receipt.
pub(super) async fn leave(Attachment { link, topic, .. }: Attachment, reply: Option<Command>) {
    let (leaver, mut last_word) = (link.clone(), reply.clone());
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
        link.peer.outbox.send(reply);
    }
}

fn success(request_id: u64, name: &str) -> ProducerSuccess {
    ProducerSuccess {
        request_id,
        producer_name: name.into(),
        last_sequence_id: Some(-1),
        schema_version: Some(Bytes::new()),
        topic_epoch: None,
        producer_ready: Some(true),
    }
}

fn entry_of(payload: Bytes) -> Result<NewEntry, (ServerError, String)> {
    let parsed = Payload::parse(payload).and_then(|payload| Ok((payload.metadata::<RoutingMetadata>()?, payload)));
    let (metadata, payload) = parsed.map_err(|error| match error {
        PayloadError::Checksum => (ServerError::Checksum, error.to_string()),
        PayloadError::Malformed | PayloadError::Compression => (ServerError::NotAllowed, error.to_string()),
    })?;
    let count = metadata.num_messages_in_batch.unwrap_or(1);
    let messages = u32::try_from(count).ok().filter(|count| (1..=BATCH_MESSAGES_MAX).contains(count));
    Ok(NewEntry {
        body: payload.into_bytes(),
        messages: messages.ok_or_else(|| {
            (ServerError::NotAllowed, format!("a batch holds 1 to {BATCH_MESSAGES_MAX} messages, not {count}"))
        })?,
        is_batch: metadata.num_messages_in_batch.is_some(),
        due: metadata.deliver_at_time.and_then(|time| time.try_into().ok()),
    })
}

impl Connection {
    pub(super) fn add_producer(&mut self, request: commands::Producer) {
        let (id, request_id) = (request.producer_id, request.request_id);
        match is_ready(&self.producers, id) {
            Some(Ok(ready)) => return self.peer.outbox.send(success(request_id, &ready.name)),
            Some(Err(error)) => return self.refuse(request_id, &error),
            None if request.producer_access_mode() != commands::AccessMode::Shared => {
                return self.refuse(
                    request_id,
                    &BrokerError::NotAllowed("only the Shared producer access mode is supported".into()),
                );
            }
            None => {}
        }
        let name =
            request.producer_name.filter(|name| !name.is_empty()).unwrap_or_else(|| self.broker.new_producer_name());
        let made = Attachment { link: Link::new(self.peer.clone(), id), name: name.as_str().into(), topic: None };
        self.producers.insert(id, Attachment { link: made.link.clone(), name: made.name.clone(), topic: None });
        let initial_subscription = request.initial_subscription_name.filter(|name| !name.is_empty());
        let (broker, new) = (self.broker.clone(), NewProducer { link: made.link.clone(), name, initial_subscription });
        let added = async move {
            let (ticket, topic) = broker
                .with_topic(&request.topic.parse()?, Access::Create, move |topic| topic.add_producer(&new))
                .await?;
            topic.durable(ticket.into_iter().collect()).await?;
            Ok(topic)
        };
        self.start(added, move |connection, outcome| {
            let name = made.name.clone();
            match conclude(&mut connection.producers, made, outcome) {
                Ok(()) => connection.peer.outbox.send(success(request_id, &name)),
                Err((error, made)) => {
                    connection.refuse(request_id, &error);
                    geminga_wire::spawn(leave(made, None));
                }
            }
        });
    }

    pub(super) fn close_producer(&mut self, CloseProducer { producer_id, request_id, .. }: CloseProducer) {
        match self.producers.remove(&producer_id) {
            Some(attachment) => self.start(leave(attachment, Some(Success { request_id }.into())).map(Ok), |_, _| ()),
            None => self.peer.outbox.send(Success { request_id }),
        }
    }

    pub(super) async fn gather_send(&mut self, command: commands::Send, payload: Bytes) -> Result<(), FrameError> {
        if self.gathered.first().is_some_and(|first| first.command.producer_id != command.producer_id) {
            self.pass_on_sends().await;
        }
        if !self.producers.contains_key(&command.producer_id) {
            return Err(FrameError::malformed(format!(
                "a send names producer {}, which does not exist",
                command.producer_id
            )));
        }
        self.gathered_bytes += payload.len() + SEND_OVERHEAD_BYTES;
        self.gathered.push(Offer { command, entry: entry_of(payload) });
        Ok(())
    }

    /// Waits while too much is in flight, which holds the client back through its socket.
    pub(super) async fn pass_on_sends(&mut self) {
        let Some(producer) = self.gathered.first().and_then(|first| self.producers.get(&first.command.producer_id))
        else {
            return;
        };
        let (sends, bytes) = (
            std::mem::take(&mut self.gathered),
            std::mem::take(&mut self.gathered_bytes).min(PUBLISH_BYTES_MAX) as u32,
        );
        // The client has not yet heard that its producer is closed, and will send these again.
        let Some(topic) = producer.topic.clone().filter(|_| !producer.link.is_closed()) else { return };
        let (link, budgets) =
            (producer.link.clone(), (self.publish_budget.clone(), self.broker.publish_budget.clone()));
        if let (Ok(own), Ok(shared)) =
            (budgets.0.acquire_many_owned(bytes).await, budgets.1.acquire_many_owned(bytes).await)
        {
            topic.publish(Publish { link, sends, budget: [own, shared] }).await;
        }
    }
}
