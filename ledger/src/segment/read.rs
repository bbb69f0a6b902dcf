use std::collections::BTreeMap;

use geminga_bookie::records::SegmentRecord;
use geminga_bookie::{ReadRange, SegmentKey};

use super::{Stripe, ensemble_of};
use crate::{BookiePool, Entry, Head, LedgerError};

/// Reads committed entries from `range.first` on, at least one, turning to another replica for each that one lacks.
pub(crate) async fn read(
    pool: &BookiePool,
    log: u64,
    record: &SegmentRecord,
    mut range: ReadRange,
) -> Result<Vec<Entry>, LedgerError> {
    let key = SegmentKey { log, segment: record.id };
    let (mut entries, mut ahead) = (Vec::new(), BTreeMap::new());
    while range.first <= range.last {
        if let Some(entry) = ahead.remove(&range.first) {
            entries.push(entry);
            range.first += 1;
            continue;
        }
        let ensemble = &ensemble_of(record, range.first).bookies;
        let mut replicas: Vec<_> =
            Stripe::of(record, ensemble.len()).write_set(range.first).map(|slot| &ensemble[slot]).collect();
        replicas.sort_by_cached_key(|bookie| pool.is_failing(bookie));
        let mut excuses = Vec::new();
        for bookie in replicas {
            let answer = async { pool.client(bookie)?.read(key, range, false).await };
            match answer.await {
                Ok(found) => {
                    ahead.extend(found.entries.into_iter().filter_map(|stored| {
                        let head = Head::load(&stored.head, record.before.sequence + stored.id + 1)?;
                        Some((stored.id, Entry { head, body: stored.body }))
                    }));
                    if ahead.contains_key(&range.first) {
                        // The first answer that helps sets the horizon, which bounds the whole read.
                        range.last = if entries.is_empty() { range.last.min(found.through) } else { range.last };
                        break;
                    }
                    excuses.push(format!("{bookie} has no sound copy"));
                }
                Err(error) => excuses.push(format!("{bookie}: {error}")),
            }
        }
        if !ahead.contains_key(&range.first) {
            let unreadable =
                LedgerError::Unreadable { segment: record.id, entry: range.first, reason: excuses.join("; ") };
            return if entries.is_empty() { Err(unreadable) } else { Ok(entries) };
        }
    }
    Ok(entries)
}
