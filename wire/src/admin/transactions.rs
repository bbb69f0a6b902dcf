//! Transactions, as operators see them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Names a transaction. It is written as its coordinator's number, a colon, and its own number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct TransactionId {
    /// Pulsar's most significant bits.
    pub coordinator: u64,
    /// Pulsar's least significant bits. In Geminga no two transactions have the same.
    pub number: u64,
}

/// Text that is no [`TransactionId`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0:?} is no transaction's id; write it as 3:1841")]
pub struct TransactionIdError(String);

impl fmt::Display for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.coordinator, self.number)
    }
}

/// Also takes `(3,1841)`, which is how Pulsar's clients log it.
impl FromStr for TransactionId {
    type Err = TransactionIdError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let halves = text.trim_start_matches('(').trim_end_matches(')').split_once([':', ',']);
        let id = halves
            .and_then(|(most, least)| Some(Self { coordinator: most.parse().ok()?, number: least.parse().ok()? }));
        id.ok_or_else(|| TransactionIdError(text.into()))
    }
}

impl From<TransactionId> for String {
    fn from(id: TransactionId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for TransactionId {
    type Error = TransactionIdError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// How far a transaction has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub enum TransactionState {
    /// It holds back the topics that it has written to.
    Open,
    /// Restored metadata has forgotten how it ended. It is open until an operator decides.
    InDoubt,
    /// All of it has happened.
    Committed,
    /// None of it has.
    Aborted,
}

impl fmt::Display for TransactionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Open => "open",
            Self::InDoubt => "in doubt",
            Self::Committed => "committed",
            Self::Aborted => "aborted",
        })
    }
}

/// One transaction. Times are milliseconds since the Unix epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct TransactionInfo {
    /// Its id.
    pub id: TransactionId,
    /// How far it has come.
    pub state: TransactionState,
    /// The role that opened it, if authentication is on.
    pub role: Option<String>,
    /// When it was opened.
    pub opened_at: u64,
    /// When it is aborted, if it is still open then.
    pub deadline: Option<u64>,
    /// The topics and partitions that it sends to.
    pub topics: Vec<String>,
    /// The subscriptions in which it acknowledges, by topic or partition.
    pub subscriptions: BTreeMap<String, Vec<String>>,
    /// The names by which its client has added topics, where those are not the full ones.
    #[serde(skip)]
    #[doc(hidden)]
    pub given_names: BTreeMap<String, String>,
    /// Why it was ended, unless its client did that.
    pub reason: Option<String>,
}
