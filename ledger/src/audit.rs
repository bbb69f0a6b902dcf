//! How a record gets to the audit log: it is queued in the very transaction that makes its change.

use std::hash::{BuildHasher, RandomState};

use geminga_metadata::record::unreadable;
use geminga_metadata::{ABSENT, Error, Item, Revision, Txn};
use geminga_wire::admin::AuditRecord;
use geminga_wire::clock::Millis;
use geminga_wire::units::HOUR;

use crate::keys::{AUDIT_HOURLY, AUDIT_QUEUE};
use crate::policy::Rules;

/// Adds `record` to `txn`. An earlier release would leave it in the queue, so it takes format 2.
pub fn queue(txn: Txn, rules: &Rules, record: &AuditRecord) -> Txn {
    if !rules.has_format_2() {
        return txn;
    }
    // From the hash keys, which differ on each call and which a simulation controls.
    txn.put(format!("{AUDIT_QUEUE}{:020}/{:016x}", record.time, RandomState::new().hash_one(())), &encode(record))
}

fn encode(record: &AuditRecord) -> String {
    serde_json::json!(record).to_string()
}

pub fn decode(item: &Item) -> Result<AuditRecord, Error> {
    serde_json::from_str(&item.decode::<String>()?).map_err(|error| unreadable(&item.key, error))
}

/// Hourly keys that sort before this are of hours that are over.
pub fn hours_before(now: Millis) -> String {
    format!("{AUDIT_HOURLY}{:020}", now / HOUR)
}

/// What the keys of one topic, policy and hour have in common. Each of the topic's owners has a key of its own.
pub fn hourly_group(key: &str) -> &str {
    key.rsplit_once('/').map_or(key, |(group, _)| group)
}

pub fn merge(earlier: &AuditRecord, later: AuditRecord) -> AuditRecord {
    let (messages, bytes) = (earlier.messages + later.messages, earlier.bytes + later.bytes);
    AuditRecord { time: later.time.max(earlier.time), messages, bytes, ..later }
}

/// What one owner has stored of a topic's deletions by one policy in the current hour.
#[derive(Clone)]
pub(crate) struct HourlyTotal {
    key: String,
    revision: Revision,
    record: AuditRecord,
}

impl HourlyTotal {
    /// Adds a deletion that begins after `sequence` to the fitting one of `totals`, or begins a new one.
    pub(crate) fn with(totals: &[Self], log: u64, sequence: u64, record: AuditRecord) -> Self {
        let policy = geminga_wire::stable_hash(&[format!("{:?}", (&record.detail, &record.role)).as_bytes()]);
        let group = format!("{}/{log:016x}/{policy:016x}", hours_before(record.time));
        match totals.iter().find(|total| hourly_group(&total.key) == group) {
            Some(total) => Self { record: merge(&total.record, record), ..total.clone() },
            None => Self { key: format!("{group}/{sequence:020}"), revision: ABSENT, record },
        }
    }

    /// The guard fails if a broker with a faster clock has taken the hour to be over.
    pub(crate) fn store(&self, txn: Txn) -> Txn {
        txn.replace(&self.key, self.revision, &encode(&self.record))
    }

    pub(crate) fn note_stored(self, revision: Revision, totals: &mut Vec<Self>) {
        totals.retain(|total| total.key != self.key && total.record.time / HOUR == self.record.time / HOUR);
        totals.push(Self { revision, ..self });
    }
}
