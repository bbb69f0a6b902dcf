//! The query of a WebSocket consumer or reader.

use geminga_client::{DeadLetter, MessageId, Start};
use geminga_wire::pulsar::MessageIdData;
use serde::Deserialize;

use super::json::id_in;
use crate::base::BrokerError;

const QUEUE_MAX: u32 = 1000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Options {
    pub(super) receiver_queue_size: Option<u32>,
    /// Geminga's own.
    #[serde(default)]
    pub(super) gaps: bool,
    /// For a reader.
    pub(super) message_id: Option<String>,
    pub(super) subscription_type: Option<Sharing>,
    pub(super) subscription_initial_position: Option<Beginning>,
    pub(super) subscription_mode: Option<Mode>,
    #[serde(alias = "readerName")]
    pub(super) consumer_name: Option<String>,
    #[serde(default)]
    pub(super) priority_level: u16,
    #[serde(default)]
    pub(super) ack_timeout_millis: u32,
    pub(super) negative_ack_redelivery_delay: Option<u32>,
    pub(super) pull_mode: Option<String>,
    pub(super) max_redeliver_count: Option<u32>,
    pub(super) dead_letter_topic: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
pub(super) enum Sharing {
    Exclusive,
    Failover,
    Shared,
    #[serde(rename = "Key_Shared")]
    ByKey,
}

#[derive(Deserialize, PartialEq)]
pub(super) enum Beginning {
    Latest,
    Earliest,
}

#[derive(Deserialize, PartialEq)]
pub(super) enum Mode {
    Durable,
    NonDurable,
}

impl Options {
    pub(super) fn queue(&self) -> u32 {
        self.receiver_queue_size.unwrap_or(QUEUE_MAX).clamp(1, QUEUE_MAX)
    }

    pub(super) fn start(&self) -> Result<Start, BrokerError> {
        Ok(match self.message_id.as_deref() {
            None | Some("latest") => Start::Latest,
            Some("earliest") => Start::Earliest,
            Some(text) => match id_in(text).map_err(BrokerError::invalid)? {
                id if id.ledger_id == MessageIdData::latest().ledger_id => Start::Latest,
                id => match (MessageId::from_wire(&id), id.start()) {
                    (Some(id), _) => Start::After(id),
                    (None, Some(first)) => Start::At(first.into()),
                    (None, None) => Start::Earliest,
                },
            },
        })
    }

    pub(super) fn dead_letter(&self) -> Result<Option<DeadLetter>, BrokerError> {
        match (self.max_redeliver_count, &self.dead_letter_topic) {
            (None, None) => Ok(None),
            (None | Some(0), _) => Err(BrokerError::invalid("dead letters need a maxRedeliverCount of 1 or more")),
            (Some(count), topic) => Ok(Some(topic.iter().fold(DeadLetter::after(count), DeadLetter::topic))),
        }
    }
}
