//! What one transaction acknowledges of one consumer's topic or partition.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use geminga_wire::Position;
use geminga_wire::pulsar::commands::{Ack, AckType, TopicSubscription};
use geminga_wire::pulsar::{Command, MessageIdData};

use super::partition::{IDS_A_FRAME, ack_set};
use super::{Receiver, ReceiverCore, foreign};
use crate::connection::misfit;
use crate::id::Origin;
use crate::{Error, ErrorKind, MessageId, Result, TransactionId};

pub(crate) struct TransactionalAcks {
    core: Arc<ReceiverCore>,
    origin: Origin,
    subscription: TopicSubscription,
    /// One id of each entry, and the entry's `ack_set`.
    entries: BTreeMap<Position, (MessageId, Vec<i64>)>,
}

fn from_elsewhere() -> Error {
    Error::new(
        ErrorKind::TransactionAborted,
        "the consumer has moved to another cluster, which sends the message again",
    )
}

impl TransactionalAcks {
    /// Adds `id` to the one of `all` that it belongs to.
    pub(crate) fn add(all: &mut Vec<Self>, receiver: &Receiver, mut id: MessageId) -> Result<()> {
        let core = &receiver.core;
        let mut state = core.state.lock();
        let partition = state.partition_of(&mut id).ok_or_else(foreign)?;
        if partition.is_foreign(&id) {
            return Err(from_elsewhere());
        }
        let topic = &partition.topic;
        let index =
            all.iter().position(|it| Arc::ptr_eq(&it.core, core) && it.origin == id.origin).unwrap_or_else(|| {
                let subscription = TopicSubscription {
                    topic: topic.to_string(),
                    subscription: core.settings.subscription.clone().unwrap_or_default(),
                };
                all.push(Self { core: core.clone(), origin: id.origin, subscription, entries: BTreeMap::new() });
                all.len() - 1
            });
        let place = id.batch_index().unwrap_or(0);
        let Some((_, unacked)) = all[index].entries.get_mut(&id.position) else {
            all[index].entries.insert(id.position, (id, ack_set(&id, place..=place)));
            return Ok(());
        };
        match unacked
            .get_mut(place as usize / 64)
            .filter(|word| id.batch.is_some() && **word & (1 << (place % 64)) != 0)
        {
            Some(word) => *word &= !(1 << (place % 64)),
            // It has been delivered again, so the transaction has done its work twice.
            None => {
                return Err(Error::new(
                    ErrorKind::TransactionAborted,
                    format!("message {id} has come twice in one transaction"),
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn subscription(&self) -> TopicSubscription {
        self.subscription.clone()
    }

    /// Returns once the broker holds all of them for the transaction.
    pub(crate) async fn send(&self, transaction: TransactionId) -> Result<()> {
        let attachment = self.core.state.lock().partitions.get(&self.origin).and_then(|it| it.attachment.clone());
        let (connection, consumer_id) =
            attachment.ok_or_else(|| Error::new(ErrorKind::Unavailable, "the consumer is not connected"))?;
        if self.entries.values().any(|(id, _)| id.cluster != 0 && id.cluster != connection.cluster()) {
            return Err(from_elsewhere());
        }
        // Even a set without a 1 is sent, so that the broker refuses it if any of the batch is acknowledged already.
        let to_wire = |(id, unacked): &(MessageId, Vec<i64>)| MessageIdData {
            ack_set: unacked.clone(),
            batch_size: id.batch.map(|(_, size)| size as i32),
            ..id.position.into()
        };
        let ids = Vec::from_iter(self.entries.values().map(to_wire));
        let requests = ids.chunks(IDS_A_FRAME).map(|ids| {
            connection.request(move |request_id| Ack {
                consumer_id,
                ack_type: AckType::Individual.into(),
                message_id: ids.to_vec(),
                request_id: Some(request_id),
                txnid_most_bits: Some(transaction.coordinator),
                txnid_least_bits: Some(transaction.number),
            })
        });
        try_join_all(Vec::from_iter(requests)).await?.into_iter().try_for_each(|answer| match answer {
            Command::AckResponse(answer) if answer.error.is_some() => {
                Err(Error::refused(answer.error(), answer.message()))
            }
            Command::AckResponse(_) => Ok(()),
            _ => Err(misfit()),
        })
    }

    /// Asks for the messages again.
    pub(crate) fn give_back(self) {
        let ids = self.entries.into_iter().map(|(position, (id, _))| (position, id)).collect();
        self.core.state.lock().give_back(self.origin, ids, &self.core.settings);
    }
}
