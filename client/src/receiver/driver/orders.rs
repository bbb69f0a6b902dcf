//! What the application asks of one topic, and waits for.

use geminga_wire::pulsar::commands::{Ack, AckType, Seek, Unsubscribe};
use geminga_wire::pulsar::{Command, MessageIdData};

use super::{Driver, Order, PartitionState, last_ids};
use crate::connection::Connection;
use crate::{Error, ErrorKind, MessageId, Result, Start};

impl Driver {
    pub(super) async fn carry_out(&mut self, order: Order) -> Result<Option<MessageId>> {
        if self.attached.is_none() {
            let owes_acks = !self.core.settings.is_reader() && self.partition(|partition| partition.has_unsent_acks());
            if matches!(order, Order::Close) && !owes_acks {
                return Ok(None);
            }
            self.attach_in_time(false).await?;
        }
        let (connection, consumer_id) =
            self.partition(|partition| partition.attachment.clone()).ok_or_else(Error::closed)?;
        match order {
            Order::Seek(start) => {
                let (id, is_read) = start.to_wire();
                let id = MessageIdData { entry_id: id.entry_id.wrapping_add(is_read.into()), ..id };
                self.seek(&connection, Seek { consumer_id, message_id: Some(id), ..Seek::default() }, start).await?;
            }
            // Should the broker lose a reader's cursor before it is back, it then repeats messages instead of skipping.
            Order::SeekTime(time) => {
                let seek = Seek { consumer_id, message_publish_time: Some(time), ..Seek::default() };
                self.seek(&connection, seek, Start::Earliest).await?;
            }
            Order::Flush => {
                self.confirm_acks().await?;
                if self.partition(|partition| std::mem::take(&mut partition.may_have_lost_acks)) {
                    let reason = "a connection was lost, so some acknowledged messages may come again";
                    return Err(Error::new(ErrorKind::OutcomeUnknown, reason));
                }
            }
            Order::LastMessageId => {
                let last = last_ids(&connection, consumer_id).await?.last_message_id;
                let batch =
                    last.batch_index.and_then(|index| u32::try_from(index).ok()).map(|index| (index, index + 1));
                return Ok(last.position().map(|position| MessageId { batch, ..self.origin.id(position) }));
            }
            Order::Unsubscribe => {
                drop(connection.request(|request_id| Unsubscribe { consumer_id, request_id, force: None }).await?)
            }
            Order::Close => self.close().await?,
        }
        Ok(None)
    }

    /// The answer to an empty acknowledgement comes once all earlier ones are durable.
    async fn confirm_acks(&self) -> Result<()> {
        let Some(attached) = self.attached.as_ref().filter(|_| self.topic.is_persistent()) else { return Ok(()) };
        let were_unconfirmed = self.partition(|partition| {
            partition.send_acks();
            std::mem::take(&mut partition.has_unconfirmed_acks)
        });
        let (consumer_id, ack_type) = (attached.id(), AckType::Individual.into());
        let ack = |id| Ack { consumer_id, ack_type, message_id: Vec::new(), request_id: Some(id), ..Ack::default() };
        let outcome = attached.connection().request(ack).await.and_then(|answer| match answer {
            Command::AckResponse(answer) if answer.error.is_some() => {
                Err(Error::refused(answer.error(), answer.message()))
            }
            _ => Ok(()),
        });
        outcome.inspect_err(|_| self.partition(|partition| partition.has_unconfirmed_acks |= were_unconfirmed))
    }

    pub(super) async fn close(&self) -> Result<()> {
        if !self.core.settings.is_reader()
            && self.partition(|partition| partition.has_unconfirmed_acks || partition.has_unsent_acks())
        {
            self.confirm_acks().await?;
        }
        self.attached.as_ref().ok_or_else(Error::closed)?.close().await
    }

    async fn seek(&mut self, connection: &Connection, seek: Seek, resume: Start) -> Result<()> {
        let time = seek.message_publish_time;
        connection.request(|request_id| Seek { request_id, ..seek }).await?;
        self.detach();
        self.partition(PartitionState::forget_acks);
        self.start_over(resume);
        self.intake.read_until = time.or(self.intake.read_until);
        self.attach_in_time(true).await
    }
}
