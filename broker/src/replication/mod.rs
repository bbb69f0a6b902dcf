//! Geo-replication: how other clusters are reached. `topic/replicator.rs` sends.

mod acks;
mod connection;
mod counterpart;
mod numbering;
mod producer;
mod remote;
mod successor;

use geminga_wire::http::HttpError;
use geminga_wire::transport::Unverified;

pub(crate) use self::acks::AckLink;
pub(crate) use self::producer::RemoteProducer;
pub(crate) use self::remote::Remotes;
pub(crate) use self::successor::create_subscriptions;
use crate::base::BrokerError;
use crate::catalog::HOW_TO_SECURE;

/// Why nothing crosses to another cluster for now.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ReplicationError {
    #[error("the cluster's record is unusable: {0}")]
    Record(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}; {HOW_TO_SECURE}")]
    Unverified(Unverified),
    #[error("the connection to the cluster was lost")]
    Lost,
    #[error("the cluster did not answer in time")]
    Silent,
    #[error("the cluster refused: {0}")]
    Refused(String),
    #[error("the cluster has closed the producer")]
    Closed,
    #[error("{0}")]
    Mismatch(String),
    #[error(transparent)]
    Here(#[from] BrokerError),
}

impl From<HttpError> for ReplicationError {
    fn from(error: HttpError) -> Self {
        match error {
            HttpError::Status { reason, .. } => Self::Refused(reason),
            HttpError::Unverified(refusal) => Self::Unverified(refusal),
            other => Self::Unreachable(other.to_string()),
        }
    }
}
