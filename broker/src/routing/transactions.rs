//! What a transaction's coordinator asks of its topics' owners.

use geminga_ledger::transaction::{Ending, Tenure};
use geminga_wire::TopicName;
use serde::{Deserialize, Serialize};

use super::{TopicRequest, TopicRouter};
use crate::base::BrokerError;
use crate::topic::Access;
use crate::topic::transactions::{prepare, settle};

/// Answered by the reason, if it cannot be committed.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PrepareTransaction {
    pub(crate) number: u64,
    pub(crate) since: Tenure,
}

impl TopicRequest for PrepareTransaction {
    type Response = Option<String>;
    const IS_ROUTINE: bool = true;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        Ok(owner.topics.with_topic(name, Access::Look, prepare(self.number, self.since)).await?.0)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SettleTransactions {
    pub(crate) endings: Vec<Ending>,
    /// The answer waits until the topic no longer needs their records.
    pub(crate) saves: bool,
}

impl TopicRequest for SettleTransactions {
    type Response = ();
    const IS_ROUTINE: bool = true;

    async fn run(self, owner: &TopicRouter, name: &TopicName) -> Result<Self::Response, BrokerError> {
        owner.topics.with_topic(name, Access::Look, settle(self.endings, self.saves)).await.map(drop)
    }
}
