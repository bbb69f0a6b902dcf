//! Gives the cluster to which a topic's clients are sent its subscriptions, before any producer arrives there.

use std::sync::Arc;

use geminga_ledger::policy::Migration;
use geminga_wire::TopicName;
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{CloseConsumer, InitialPosition, ServerError, Subscribe};

use super::{Remotes, ReplicationError};

/// Each that it makes begins at the earliest message.
pub(crate) async fn create_subscriptions(
    remotes: Arc<Remotes>,
    to: Migration,
    topic: TopicName,
    names: Vec<String>,
) -> Result<(), ReplicationError> {
    let remote = remotes.remote_at(&to).await?;
    let (connection, _turn) = remotes.reach(&remote, &topic).await?;
    for subscription in names {
        let consumer_id = connection.new_id();
        let subscribe = |request_id| Subscribe {
            topic: topic.to_string(),
            subscription,
            consumer_id,
            request_id,
            initial_position: Some(InitialPosition::Earliest.into()),
            ..Subscribe::default()
        };
        match connection.exchange(subscribe).await? {
            Command::Error(refusal) if refusal.error() == ServerError::ConsumerBusy => {}
            Command::Error(refusal) => return Err(ReplicationError::Refused(refusal.message)),
            _ => drop(connection.request(|request_id| CloseConsumer { consumer_id, request_id }).await?),
        }
    }
    Ok(())
}
