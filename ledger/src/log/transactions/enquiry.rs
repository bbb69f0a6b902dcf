//! Asks metadata how a transaction stands, for one log.

use geminga_metadata::{ABSENT, Error, Metadata, Txn};
use geminga_wire::clock::Millis;

use crate::keys::transaction_key;
use crate::log::core::LogCore;
use crate::transaction::{self, Ending, Outcome, Participant, TransactionRecord, id_of};

const ATTEMPTS_MAX: usize = 8;

#[derive(Clone, Debug)]
pub enum Standing {
    Open(Box<Terms>),
    Ended(Ending),
    /// It never was, or has been forgotten.
    Unknown,
}

impl Standing {
    /// What is to become of the log's part in it.
    pub(super) fn outcome(&self) -> Option<Outcome> {
        match self {
            Self::Open(_) => None,
            Self::Ended(ending) => Some(ending.outcome),
            Self::Unknown => Some(Outcome::Aborted),
        }
    }
}

/// What an open transaction's record says to one log.
#[derive(Clone, Debug)]
pub struct Terms {
    pub role: Option<String>,
    /// `None` if it is in doubt.
    pub deadline: Option<Millis>,
    /// Empty for a topic that its client has not added.
    pub part: Participant,
}

pub(super) struct Enquiry {
    metadata: Metadata,
    guard: Txn,
    number: u64,
    topic: String,
    /// The time of its first entry in the log, if it has any that are undecided.
    since: Option<Millis>,
    predates_restore: bool,
    abort_reason: Option<String>,
}

impl Enquiry {
    pub(super) fn new(core: &LogCore, number: u64, abort_reason: Option<String>) -> Self {
        Self {
            metadata: core.context().metadata().clone(),
            guard: core.guarded(),
            number,
            topic: core.topic().to_string(),
            since: core.visibility().undecided().get(&number).map(|entries| entries.since),
            predates_restore: id_of(number).number < core.first_id_after_restore(),
            abort_reason,
        }
    }

    pub(super) async fn run(self) -> Result<Standing, Error> {
        for _ in 0..ATTEMPTS_MAX {
            let found = transaction::find(&self.metadata, self.number).await?;
            let (stored, revision) = found.map_or((None, ABSENT), |(record, revision)| (Some(record), revision));
            let Some(record) = self.amended(stored.clone()) else { return Ok(Standing::Unknown) };
            if Some(&record) != stored.as_ref() {
                match self
                    .metadata
                    .commit(self.guard.clone().replace(transaction_key(self.number), revision, &record))
                    .await
                {
                    Err(Error::Conflict) => continue,
                    outcome => outcome?,
                };
                if record.ending().is_some() {
                    tracing::warn!(transaction = %id_of(self.number), reason = record.reason, "aborted a transaction");
                    metrics::counter!("geminga_transactions_total", "outcome" => "overtaken").increment(1);
                }
            }
            return Ok(self.standing_by(record));
        }
        Err(Error::Conflict)
    }

    /// Entries must not wait for a record that does not know of them, nor go by one that metadata has gone back to (R4).
    fn amended(&self, stored: Option<TransactionRecord>) -> Option<TransactionRecord> {
        let is_open = stored.as_ref().is_none_or(|record| record.ending().is_none());
        let Some(since) = self.since.filter(|_| is_open) else {
            return stored.filter(|record| !is_open || record.is_in_doubt || !self.predates_restore);
        };
        let is_in_doubt = stored.as_ref().is_none_or(|record| record.is_in_doubt) || self.predates_restore;
        let mut record = stored.unwrap_or_else(|| TransactionRecord::new(None, since, 0));
        record.is_in_doubt = is_in_doubt;
        record.participants.entry(self.topic.clone()).or_default().sends = true;
        Some(if self.abort_reason.is_some() {
            record.ended(Outcome::Aborted, self.abort_reason.clone())
        } else {
            record
        })
    }

    fn standing_by(&self, mut record: TransactionRecord) -> Standing {
        match Ending::of(self.number, &record) {
            Some(ending) => Standing::Ended(ending),
            None => Standing::Open(Box::new(Terms {
                deadline: record.deadline(),
                part: record.participants.remove(&self.topic).unwrap_or_default(),
                role: record.role,
            })),
        }
    }
}
