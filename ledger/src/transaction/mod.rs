//! Transactions in metadata. One guarded write of its record decides a transaction, for every topic at once.
//!
//! The record stays until all its topics have stored the outcome. The outcome alone is then kept for a while longer.

pub(crate) mod checkpoint;
pub mod outcomes;

use std::collections::BTreeMap;

use geminga_metadata::{ABSENT, Error, Metadata, Revision};
use geminga_wire::admin::{TransactionId, TransactionInfo, TransactionState};
use geminga_wire::clock::Millis;
use prost::Message;

use crate::keys::{epoch_key, transaction_key};
pub use crate::model::outcome::Outcome;
use crate::records::EpochRecord;

/// Clients store ids, so this never falls.
pub const COORDINATORS: u64 = 16;

/// A transaction's number ends with its coordinator's, so the number alone gives the whole id.
pub fn id_of(number: u64) -> TransactionId {
    TransactionId { coordinator: number % COORDINATORS, number: number / COORDINATORS }
}

pub fn number_of(id: TransactionId) -> Option<u64> {
    id.number
        .checked_mul(COORDINATORS)
        .filter(|it| *it > 0 && id.coordinator < COORDINATORS)
        .map(|it| it + id.coordinator)
}

#[derive(Clone, PartialEq, Message)]
pub struct TransactionRecord {
    #[prost(string, optional, tag = 1)]
    pub role: Option<String>,
    #[prost(uint64, tag = 2)]
    pub opened_at: Millis,
    #[prost(uint64, tag = 3)]
    pub timeout: Millis,
    /// By the full name of a topic or partition.
    #[prost(btree_map = "string, message", tag = 4)]
    pub participants: BTreeMap<String, Participant>,
    #[prost(enumeration = "Outcome", optional, tag = 5)]
    outcome: Option<i32>,
    /// Why it was ended, unless its client did that.
    #[prost(string, optional, tag = 6)]
    pub reason: Option<String>,
    /// Metadata has gone back, and may have forgotten its outcome. Only an operator or a forced deletion ends it,
    /// and only the operator ends the doubt.
    #[prost(bool, tag = 7)]
    pub is_in_doubt: bool,
}

/// One topic's part in a transaction.
#[derive(Clone, PartialEq, Message)]
pub struct Participant {
    #[prost(bool, tag = 1)]
    pub sends: bool,
    #[prost(string, repeated, tag = 2)]
    pub subscriptions: Vec<String>,
    /// As of the first subscription. An owner must have every acknowledgement since then, or the transaction aborts.
    #[prost(message, optional, tag = 3)]
    pub acks_since: Option<Tenure>,
    /// As its client wrote it, if that is not the full name.
    #[prost(string, optional, tag = 4)]
    pub given_name: Option<String>,
}

/// How a transaction has ended, according to its record.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Ending {
    pub(crate) number: u64,
    pub outcome: Outcome,
    /// Unless its client has ended it.
    pub reason: Option<String>,
    pub role: Option<String>,
    /// A deletion has aborted it, although it may once have been committed.
    pub(crate) is_in_doubt: bool,
}

impl Ending {
    /// `None` while it is open.
    pub fn of(number: u64, record: &TransactionRecord) -> Option<Self> {
        let (reason, role) = (record.reason.clone(), record.role.clone());
        Some(Self { number, outcome: record.ending()?, reason, role, is_in_doubt: record.is_in_doubt })
    }
}

/// One owner's time with one log.
#[derive(Clone, Copy, PartialEq, Message, serde::Serialize, serde::Deserialize)]
pub struct Tenure {
    #[prost(uint64, tag = 1)]
    pub(crate) log: u64,
    #[prost(uint64, tag = 2)]
    pub(crate) epoch: u64,
}

impl Tenure {
    pub async fn of(metadata: &Metadata, log: u64) -> Result<Self, Error> {
        let (record, _) = metadata.read::<EpochRecord>(&epoch_key(log)).await?.unwrap_or_default();
        Ok(Self { log, epoch: record.epoch })
    }
}

impl TransactionRecord {
    pub fn new(role: Option<String>, opened_at: Millis, timeout: Millis) -> Self {
        Self { role, opened_at, timeout, ..Self::default() }
    }

    /// `None` while it is open.
    pub fn ending(&self) -> Option<Outcome> {
        self.outcome.map(|_| self.outcome())
    }

    pub fn ended(self, outcome: Outcome, reason: Option<String>) -> Self {
        Self { outcome: Some(outcome.into()), reason, ..self }
    }

    pub fn deadline(&self) -> Option<Millis> {
        (!self.is_in_doubt).then(|| self.opened_at.saturating_add(self.timeout))
    }

    pub fn info(&self, number: u64) -> TransactionInfo {
        let participants = || self.participants.iter();
        let acking = participants().filter(|(_, it)| !it.subscriptions.is_empty());
        TransactionInfo {
            id: id_of(number),
            state: match self.ending() {
                None if self.is_in_doubt => TransactionState::InDoubt,
                None => TransactionState::Open,
                Some(Outcome::Committed) => TransactionState::Committed,
                Some(Outcome::Aborted) => TransactionState::Aborted,
            },
            role: self.role.clone(),
            opened_at: self.opened_at,
            deadline: self.deadline(),
            topics: participants().filter(|(_, it)| it.sends).map(|(name, _)| name.clone()).collect(),
            subscriptions: acking.map(|(name, it)| (name.clone(), it.subscriptions.clone())).collect(),
            given_names: participants().filter_map(|(name, it)| Some((name.clone(), it.given_name.clone()?))).collect(),
            reason: self.reason.clone(),
        }
    }
}

/// The transaction's record, or what is kept of it, which has no revision.
pub async fn find(metadata: &Metadata, number: u64) -> Result<Option<(TransactionRecord, Revision)>, Error> {
    match metadata.read(&transaction_key(number)).await? {
        None => Ok(outcomes::find(metadata, number).await?.map(|record| (record, ABSENT))),
        found => Ok(found),
    }
}
