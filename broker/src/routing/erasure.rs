//! What an erasure asks of a topic's owner.

use geminga_ledger::erasure::{self, KnownLog};
use geminga_wire::TopicName;
use geminga_wire::clock::Millis;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{TopicRequest, TopicRouter};
use crate::base::BrokerError;
use crate::topic::{Access, Topic};

/// Answered by the log's id, and an encoded order for what it has stored so far or else by a time.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ErasureBounds(pub(crate) Option<Millis>);

impl TopicRequest for ErasureBounds {
    type Response = (u64, Vec<u8>);
    const IS_ROUTINE: bool = true;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let (log, order) =
            owner.topics.inspect(name, move |topic| Ok(topic.inspector().erasure_bounds(self.0)?)).await?;
        Ok((log, order.encode_to_vec()))
    }
}

/// Once it is answered, the topic serves nothing that the orders of this log and of its views take.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FollowErasures(pub(crate) u64);

impl TopicRequest for FollowErasures {
    type Response = ();
    const IS_ROUTINE: bool = true;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let metadata = owner.context.metadata();
        let known = KnownLog::read(metadata, self.0).await?.ok_or_else(|| BrokerError::NoTopic(name.clone()))?;
        for log in known.views(metadata).await?.into_iter().chain([self.0]) {
            erasure::catch_up(&owner.context, log).await?;
        }
        let follow = |topic: &mut Topic| {
            topic.follow_erasures();
            Ok(())
        };
        owner.topics.with_topic(name, Access::Look, follow).await?;
        Ok(owner.context.await_revoked().await?)
    }
}
