//! The way on which a topic's acknowledgements reach another cluster. It needs no producer, which a quota could refuse.

use std::sync::Arc;

use geminga_wire::TopicName;
use geminga_wire::pulsar::acks::{AckSet, Origin};
use geminga_wire::pulsar::commands::{ServerError, ShareAcks};
use geminga_wire::pulsar::{Command, REQUEST_BYTES_MAX};

use super::connection::RemoteConnection;
use super::remote::Remote;
use super::{Remotes, ReplicationError};

/// For the names, and for a subscription's start.
const ROOM_BYTES: usize = 8 << 10;

#[derive(Clone)]
pub(crate) struct AckLink {
    remotes: Arc<Remotes>,
    remote: Arc<Remote>,
    connection: Arc<RemoteConnection>,
    topic: TopicName,
}

impl AckLink {
    pub(crate) async fn open(
        remotes: Arc<Remotes>,
        cluster: String,
        topic: TopicName,
    ) -> Result<Self, ReplicationError> {
        let remote = remotes.remote(&cluster).await?;
        let connection = remotes.reach(&remote, &topic).await?.0;
        if connection.is_geminga && !connection.takes_acks {
            let reason = "its release replicates no subscriptions; they cross once it is upgraded";
            return Err(ReplicationError::Mismatch(reason.into()));
        }
        Ok(Self { remotes, remote, connection, topic })
    }

    /// A Pulsar takes no acknowledgements, but markers.
    pub(crate) fn is_to_pulsar(&self) -> bool {
        !self.connection.is_geminga
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.connection.is_open() && self.remotes.is_current(&self.remote)
    }

    /// For the acknowledgements of one call.
    pub(crate) fn bytes_max(&self) -> usize {
        self.connection.frame_bytes_max.min(REQUEST_BYTES_MAX / 4).saturating_sub(ROOM_BYTES)
    }

    /// Returns false if the cluster lacks the subscription, which it makes only if it is given a `start`.
    pub(crate) async fn share(
        &self,
        name: &str,
        acks: &AckSet,
        start: Option<&AckSet>,
    ) -> Result<bool, ReplicationError> {
        let list = |set: &AckSet| set.to_list().renamed(Origin::HERE, Origin::of(&self.remotes.config.cluster_name));
        let share = |request_id| ShareAcks {
            request_id,
            topic: self.topic.to_string(),
            subscription: name.into(),
            acks: list(acks),
            start: start.map(|start| list(&start.page(ROOM_BYTES))),
            ..ShareAcks::default()
        };
        let Command::Error(refusal) = self.connection.exchange(share).await? else { return Ok(true) };
        match refusal.error() {
            ServerError::SubscriptionNotFound => Ok(false),
            ServerError::ServiceNotReady => Err(ReplicationError::Unreachable(refusal.message)),
            _ => Err(ReplicationError::Refused(refusal.message)),
        }
    }
}
