//! One segment, replicated over bookies.

mod quorum;
mod read;
mod recovery;
mod tally;

use geminga_bookie::records::{Ensemble, SegmentRecord, SegmentState};
pub(crate) use quorum::{Quorum, Stripe};
pub(crate) use read::read;
pub(crate) use recovery::recover;

/// The ensemble that holds `entry`.
fn ensemble_of(record: &SegmentRecord, entry: u64) -> &Ensemble {
    record.ensembles.iter().rfind(|ensemble| ensemble.first_entry <= entry).unwrap_or(&record.ensembles[0])
}

/// Whether a record has all that the rest of this crate takes for granted.
pub(crate) fn is_sound(record: &SegmentRecord) -> bool {
    let has_quorums = (1..=record.write_quorum).contains(&record.ack_quorum)
        && !record.ensembles.is_empty()
        && record.ensembles.iter().all(|ensemble| ensemble.bookies.len() >= record.write_quorum as usize);
    has_quorums
        && match (record.state(), record.last) {
            (SegmentState::Open | SegmentState::Recovering, None) => true,
            (SegmentState::Sealed, Some(last)) => last.sequence >= record.before.sequence,
            _ => false,
        }
}
