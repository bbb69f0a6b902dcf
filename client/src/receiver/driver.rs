//! The task behind a consumer or reader: takes deliveries, sends acknowledgements, and subscribes again.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use geminga_wire::TopicName;
use geminga_wire::pulsar::commands::{
    Ack, AckType, CloseConsumer, Delivery, Flow, GetLastMessageId, GetLastMessageIdResponse, InitialPosition, Seek,
    Subscribe, Unsubscribe,
};
use geminga_wire::pulsar::{Command, MessageIdData};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{Item, Order, Orders, Settings, Shared, decode};
use crate::client::reconnect_backoff;
use crate::connection::{Connection, Inbox, misfit};
use crate::{Error, ErrorKind, MessageId, Result, Start};

pub(super) struct Driver {
    settings: Settings,
    topic: TopicName,
    shared: Arc<Shared>,
    /// A reader's changes with each connection, so that a dead one's cursor is not in its way.
    subscription: String,
    /// Where a reader goes on. For a consumer, the start of its last seek, until that is reached.
    resume: Start,
    attached: Option<Attached>,
}

struct Attached {
    connection: Arc<Connection>,
    id: u64,
    inbox: Inbox,
}

/// However it ends, the broker frees the consumer's place.
impl Drop for Attached {
    fn drop(&mut self) {
        self.connection.outbox.send(CloseConsumer { consumer_id: self.id, request_id: self.connection.new_id() });
    }
}

async fn last_ids(connection: &Connection, consumer_id: u64) -> Result<GetLastMessageIdResponse> {
    match connection.request(|request_id| GetLastMessageId { consumer_id, request_id }).await? {
        Command::GetLastMessageIdResponse(response) => Ok(response),
        _ => Err(misfit()),
    }
}

impl Driver {
    pub(super) async fn connect(settings: Settings, topic: TopicName, shared: Arc<Shared>) -> Result<Self> {
        settings.subscription.as_deref().map(geminga_wire::check_subscription_name).transpose()?;
        let mut driver =
            Self { resume: settings.start, subscription: String::new(), settings, topic, shared, attached: None };
        driver.attach_in_time(false).await.map(|()| driver)
    }

    fn is_reader(&self) -> bool {
        self.settings.subscription.is_none()
    }

    async fn attach_in_time(&mut self, follows_seek: bool) -> Result<()> {
        let (began, mut backoff) = (Instant::now(), reconnect_backoff());
        loop {
            match self.attach(follows_seek).await {
                Err(error) if self.settings.client.may_retry(&error, began, &mut backoff).await => {}
                outcome => return outcome,
            }
        }
    }

    /// After a seek, the broker has kept the reader's cursor under its name.
    async fn attach(&mut self, follows_seek: bool) -> Result<()> {
        if !follows_seek {
            self.subscription =
                self.settings.subscription.clone().unwrap_or_else(|| format!("reader-{:016x}", fastrand::u64(..)));
        }
        let connection = self.settings.client.connection_for(&self.topic).await?;
        let ((id, inbox), (start, start_is_read)) = (connection.register(), self.resume.to_wire());
        let (attached, epoch) = (Attached { connection, id, inbox }, self.shared.state.lock().epoch);
        let initial =
            if self.settings.start == Start::Earliest { InitialPosition::Earliest } else { InitialPosition::Latest };
        let subscribe = |request_id| Subscribe {
            topic: self.topic.to_string(),
            subscription: self.subscription.clone(),
            sub_type: self.settings.kind.into(),
            consumer_id: id,
            request_id,
            consumer_name: self.settings.name.clone(),
            durable: Some(!self.is_reader()),
            start_message_id: self.is_reader().then_some(start),
            initial_position: Some(initial.into()),
            consumer_epoch: Some(epoch),
            start_is_read: (start_is_read && attached.connection.is_geminga).then_some(true),
            ..Subscribe::default()
        };
        attached.connection.request(subscribe).await?;
        // Either would mean something else on the next connection, and hide a gap.
        if self.is_reader() && matches!(self.resume, Start::Earliest | Start::Latest) {
            let mark = last_ids(&attached.connection, id)
                .await?
                .consumer_mark_delete_position
                .unwrap_or_else(MessageIdData::earliest);
            let before_first = Start::At(mark.start().unwrap_or_default().into());
            self.resume = mark.position().map_or(before_first, |last| Start::After(last.into()));
        }
        let mut state = self.shared.state.lock();
        (state.link, state.freed) = (Some((attached.connection.clone(), id)), 0);
        state.send_acks();
        let message_permits = state.prefetch.saturating_sub(state.queue.len() as u32).max(1);
        attached.connection.outbox.send(Flow { consumer_id: id, message_permits });
        self.attached = Some(attached);
        Ok(())
    }

    fn detach(&mut self) {
        self.attached = None;
        let mut state = self.shared.state.lock();
        state.link = None;
        state.may_have_lost_acks |= std::mem::take(&mut state.has_unconfirmed_acks);
        // The broker sends a subscription's again, from wherever that now is.
        if !self.is_reader() {
            state.queue.clear();
            self.resume = Start::Earliest;
        }
    }

    pub(super) async fn run(mut self, mut orders: mpsc::Receiver<Orders>) {
        let (shared, mut backoff) = (self.shared.clone(), reconnect_backoff());
        loop {
            let order = match &mut self.attached {
                Some(attached) => tokio::select! {
                    order = orders.recv() => order,
                    () = shared.bell.notified() => {
                        shared.state.lock().send_acks();
                        continue;
                    }
                    word = attached.inbox.recv() => {
                        backoff.reset();
                        self.take(word);
                        continue;
                    }
                },
                None => tokio::select! {
                    order = orders.recv() => order,
                    attached = async { backoff.wait().await; self.attach(false).await } => match attached {
                        Err(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::NotFound) => {
                            break shared.state.lock().push([Item::Failure(error)]);
                        }
                        _ => continue,
                    },
                },
            };
            shared.state.lock().send_acks();
            let Some((order, caller)) = order else {
                // It was dropped. Waiting for the answer keeps the connection open for its last acknowledgements.
                if self.attached.is_some() {
                    let _ = self.carry_out(Order::Close).await;
                }
                break;
            };
            let is_last = matches!(order, Order::Close | Order::Unsubscribe);
            let _ = caller.send(self.carry_out(order).await);
            if is_last {
                break;
            }
        }
        let mut state = shared.state.lock();
        (state.is_over, state.link) = (true, None);
        state.push([]);
    }

    fn take(&mut self, word: Option<(Command, Bytes)>) {
        match word {
            Some((Command::Delivery(delivery), payload)) => self.enqueue(&delivery, payload),
            Some((Command::GapNotice(notice), _)) => {
                let gap = decode::gap_of(&notice);
                if self.is_reader() {
                    self.resume = Start::After(gap.last.into());
                }
                self.shared.state.lock().push([Item::Gap(gap, notice.number)]);
            }
            _ => self.detach(),
        }
    }

    fn enqueue(&mut self, delivery: &Delivery, payload: Bytes) {
        let (messages, permits) = decode::messages_of(delivery, payload);
        let expires_at =
            delivery.expires_in_ms.and_then(|left| Instant::now().checked_add(Duration::from_millis(left)));
        let mut state = self.shared.state.lock();
        let is_stale = delivery.consumer_epoch.is_some_and(|epoch| epoch < state.epoch);
        let mut messages = messages.unwrap_or_else(|error| {
            state.push([Item::Failure(error)]);
            Vec::new()
        });
        // A consumer acknowledges what its seek passed over within the entry, or the entry would never be done.
        let passed = messages.iter().take_while(|message| !self.resume.admits(message.id)).last();
        if let Some(id) = passed.map(|message| message.id).filter(|_| !is_stale && !self.is_reader()) {
            state.acks.insert(id.position, super::ack_set(id, 0..=id.batch_index().unwrap_or(0)));
            state.send_acks();
        }
        messages.retain(|message| !is_stale && self.resume.admits(message.id));
        state.free(permits.saturating_sub(messages.len() as u32));
        if let Some(last) = messages.last() {
            self.resume = if self.settings.subscription.is_none() { Start::After(last.id) } else { Start::Earliest };
        }
        state.push(messages.into_iter().map(|message| Item::Message(message, expires_at)));
    }

    async fn carry_out(&mut self, order: Order) -> Result<Option<MessageId>> {
        if self.attached.is_none() {
            if matches!(order, Order::Close) && (self.is_reader() || !self.shared.state.lock().has_unsent_acks()) {
                return Ok(None);
            }
            self.attach_in_time(false).await?;
        }
        let (connection, consumer_id) = self
            .attached
            .as_ref()
            .map(|attached| (attached.connection.clone(), attached.id))
            .ok_or_else(Error::closed)?;
        match order {
            Order::Seek(start) => {
                let (id, is_read) = start.to_wire();
                let id = MessageIdData { entry_id: id.entry_id.wrapping_add(is_read.into()), ..id };
                self.seek(&connection, Seek { consumer_id, message_id: Some(id), ..Seek::default() }, start).await?;
            }
            // Should the broker lose a reader's cursor before it is back, it then repeats messages instead of skipping.
            Order::SeekTime(time) => {
                self.seek(
                    &connection,
                    Seek { consumer_id, message_publish_time: Some(time), ..Seek::default() },
                    Start::Earliest,
                )
                .await?;
            }
            Order::Flush => {
                let ack = |id| Ack {
                    consumer_id,
                    ack_type: AckType::Individual.into(),
                    message_id: Vec::new(),
                    request_id: Some(id),
                };
                if let Command::AckResponse(response) = connection.request(ack).await?
                    && response.error.is_some()
                {
                    return Err(Error::refused(response.error(), response.message()));
                }
                let mut state = self.shared.state.lock();
                state.has_unconfirmed_acks = false;
                if std::mem::take(&mut state.may_have_lost_acks) {
                    return Err(Error::new(
                        ErrorKind::OutcomeUnknown,
                        "a connection was lost, so some acknowledged messages may come again",
                    ));
                }
            }
            Order::LastMessageId => {
                let last = last_ids(&connection, consumer_id).await?.last_message_id;
                let batch =
                    last.batch_index.and_then(|index| u32::try_from(index).ok()).map(|index| (index, index + 1));
                return Ok(last.position().map(|position| MessageId { position, batch }));
            }
            Order::Unsubscribe => {
                drop(connection.request(|request_id| Unsubscribe { consumer_id, request_id, force: None }).await?)
            }
            Order::Close => drop(connection.request(|request_id| CloseConsumer { consumer_id, request_id }).await?),
        }
        Ok(None)
    }

    async fn seek(&mut self, connection: &Connection, seek: Seek, resume: Start) -> Result<()> {
        connection.request(|request_id| Seek { request_id, ..seek }).await?;
        self.detach();
        {
            let mut state = self.shared.state.lock();
            state.queue.clear();
            state.acks.clear();
            (state.cumulative_ack, state.may_have_lost_acks) = (None, false);
        }
        self.resume = resume;
        self.attach_in_time(true).await
    }
}
