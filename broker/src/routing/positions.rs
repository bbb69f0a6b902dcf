//! The requests that concern positions in other clusters.

use geminga_wire::{Position, TopicName};
use serde::{Deserialize, Serialize};

use super::{TopicRequest, TopicRouter};
use crate::base::BrokerError;
use crate::topic::{Access, Topic, positions};

/// Says whether a subscription is replicated, after making it so or not.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReplicatedStatus {
    pub(crate) subscription: String,
    pub(crate) set_to: Option<bool>,
}

impl TopicRequest for ReplicatedStatus {
    type Response = bool;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let Self { subscription, set_to } = self;
        let Some(is_on) = set_to else {
            return owner.topics.inspect(name, move |topic| topic.inspector().is_replicated(&subscription)).await;
        };
        let set = move |topic: &mut Topic| positions::set_replicated(topic, &subscription, is_on);
        owner.topics.change_durably(name, Access::Change, set).await.map(|()| is_on)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TranslateId {
    pub(crate) position: Position,
    pub(crate) cluster: Option<String>,
}

impl TopicRequest for TranslateId {
    type Response = Position;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        let mut search = None;
        let translate = move |topic: &mut Topic| {
            topic.stay_for_admin();
            positions::translate_id(topic, self.cluster.as_deref(), self.position, &mut search)
        };
        Ok(owner.topics.with_topic(name, Access::Look, translate).await?.0)
    }
}
