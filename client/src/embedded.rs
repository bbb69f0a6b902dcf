//! For a broker that is its own client, on behalf of a WebSocket. It is no part of the SDK's API.
//!
//! What such a client has fetched has not left the broker. So it is charged to the broker's memory, and is not handed
//! on once it has been deleted or its grant is gone. Its credentials never change, so a refusal of them is final.

use std::task::{Context, Poll};

use geminga_wire::transport::Dialer;

pub use crate::client::Budget;
use crate::receiver::Receiver;
use crate::{Client, ClientBuilder, Consumer, Event, Reader, Result};

/// The builder's URL is only a name.
pub async fn connect(builder: ClientBuilder, dialer: Box<dyn Dialer>, budget: Budget) -> Result<Client> {
    builder.connect_with(dialer, Some(budget)).await
}

/// What comes to a consumer or a reader.
pub struct Inbox<'a>(&'a Receiver);

impl<'a> From<&'a Consumer> for Inbox<'a> {
    fn from(consumer: &'a Consumer) -> Self {
        Self(consumer.receiver())
    }
}

impl<'a> From<&'a Reader> for Inbox<'a> {
    fn from(reader: &'a Reader) -> Self {
        Self(reader.receiver())
    }
}

impl Inbox<'_> {
    /// Unless it `takes_events`, it yields only a failure. It never ends, since a seek may bring more.
    pub fn poll(&self, context: &mut Context<'_>, takes_events: bool) -> Poll<Result<Event>> {
        match self.0.take_failure(context) {
            Some(error) => Poll::Ready(Err(error)),
            None if takes_events => match self.0.poll_event(context) {
                Poll::Ready(Some(event)) => Poll::Ready(event),
                _ => Poll::Pending,
            },
            None => Poll::Pending,
        }
    }

    /// Whether every topic is terminated, and consumed to its end.
    pub fn has_ended(&self) -> bool {
        self.0.has_ended()
    }
}
