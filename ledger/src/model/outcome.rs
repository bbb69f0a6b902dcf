//! How transactions have ended, as far as one log is concerned.

use std::collections::BTreeMap;

use geminga_wire::clock::Millis;
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::Stamp;

/// Beyond this many, the two whose merging postpones a TTL least become one.
const RELEASES_MAX: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, prost::Enumeration)]
pub enum Outcome {
    Aborted = 0,
    Committed = 1,
}

/// Consecutive entries. Its totals make any backlog a subtraction.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub(crate) struct Span {
    #[prost(message, required, tag = 1)]
    pub(crate) before: Stamp,
    #[prost(message, required, tag = 2)]
    pub(crate) through: Stamp,
}

/// The entries of aborted transactions, by each span's last sequence number.
#[derive(Clone, Default)]
pub(crate) struct Aborted(BTreeMap<u64, Span>);

impl Aborted {
    pub(crate) fn extend(&mut self, spans: impl IntoIterator<Item = Span>) {
        self.0.extend(spans.into_iter().map(|span| (span.through.sequence, span)));
    }

    /// Those that end after `sequence`.
    pub(crate) fn after(&self, sequence: u64) -> impl Iterator<Item = &Span> {
        self.0.range(sequence.saturating_add(1)..).map(|(_, span)| span)
    }

    pub(crate) fn span_at(&self, sequence: u64) -> Option<&Span> {
        self.0.range(sequence..).next().map(|(_, span)| span).filter(|span| span.before.sequence < sequence)
    }

    pub(crate) fn forget_through(&mut self, sequence: u64) {
        self.0 = self.0.split_off(&(sequence + 1));
    }
}

/// Entries that had to wait for a transaction's end. Their TTL runs from then (R5).
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Release {
    #[prost(message, required, tag = 1)]
    pub(crate) before: Stamp,
    #[prost(uint64, tag = 2)]
    pub(crate) through: u64,
    /// When the last of them became readable.
    #[prost(uint64, tag = 3)]
    pub(crate) time: Millis,
    /// None of them has waited longer.
    #[prost(uint64, tag = 4)]
    pub(crate) wait: Millis,
}

impl Release {
    /// Keeps `releases` in the log's order, and few.
    pub(crate) fn add_to(self, releases: &mut Vec<Self>) {
        releases.retain(|earlier| earlier.before.sequence < self.before.sequence);
        releases.push(self);
        if releases.len() > RELEASES_MAX {
            let error = |pair: &[Self]| pair[1].time.saturating_sub(pair[0].time).min(pair[0].wait.max(pair[1].wait));
            // Entries between the two have not waited at all.
            let error = |pair: &[Self]| error(pair) * (1 + u64::from(pair[0].through < pair[1].before.sequence));
            let (index, _) = releases.windows(2).enumerate().min_by_key(|(_, pair)| error(pair)).unwrap_or_default();
            let (later, earlier) = (releases.remove(index + 1), &mut releases[index]);
            *earlier = Self { before: earlier.before, wait: earlier.wait.max(later.wait), ..later };
        }
    }
}
