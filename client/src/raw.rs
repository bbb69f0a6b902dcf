//! Pulsar's commands as they are, for `geminga import`, which copies whole entries. It is no part of the SDK's API.

use bytes::Bytes;
use geminga_wire::TopicName;
use geminga_wire::pulsar::Command;

use crate::connection::Attached;
pub use crate::connection::Role;
use crate::{Client, Result};

/// Sends the topic's owner the command that `make` builds around a request id, and returns the answer.
pub async fn ask<C: Into<Command>>(client: &Client, topic: &TopicName, make: impl FnOnce(u64) -> C) -> Result<Command> {
    client.connection_for(topic).await?.request(make).await
}

/// The place of one producer or consumer on a connection. It never connects again, and dropping it closes it.
pub struct Channel(Attached);

impl Channel {
    /// The caller makes the producer or consumer, under [`Channel::id`].
    pub async fn open(client: &Client, topic: &TopicName, role: Role) -> Result<Self> {
        Ok(Self(Attached::new(client.connection_for(topic).await?, role)))
    }

    /// Of the producer or consumer.
    pub fn id(&self) -> u64 {
        self.0.id()
    }

    /// Whether the broker knows Geminga's additions to the protocol.
    pub fn is_geminga(&self) -> bool {
        self.0.connection().is_geminga()
    }

    /// The broker's limit.
    pub fn message_bytes_max(&self) -> usize {
        self.0.connection().message_bytes_max()
    }

    /// As [`ask`].
    pub async fn request<C: Into<Command>>(&self, make: impl FnOnce(u64) -> C) -> Result<Command> {
        self.0.connection().request(make).await
    }

    /// Only a send has a payload.
    pub fn send(&self, command: impl Into<Command>, payload: &Bytes) {
        self.0.connection().outbox().push(|sink| sink.frame(&command.into(), payload));
    }

    /// `None` once the connection is lost. Cancel-safe.
    pub async fn receive(&mut self) -> Option<(Command, Bytes)> {
        self.0.inbox().recv().await
    }

    /// Returns once the broker has closed it.
    pub async fn close(self) -> Result<()> {
        self.0.close().await
    }
}
