//! Knows a transaction's send when it comes again for lack of a receipt, whatever the policy on deduplication.

use std::collections::{BTreeSet, VecDeque};

use crate::EntryHeader;
use crate::log::core::LogCore;

/// How far before the log's end an entry can lie whose receipt has not arrived.
pub(crate) const RESENT_ENTRIES_MAX: u64 = 1 << 16;

#[derive(Default)]
pub(crate) struct Resends {
    /// Each entry's sequence number, transaction and fingerprint, oldest first.
    entries: VecDeque<(u64, u64, u64)>,
    fingerprints: BTreeSet<u64>,
}

impl Resends {
    pub(super) fn has(&self, fingerprint: u64) -> bool {
        self.fingerprints.contains(&fingerprint)
    }

    pub(crate) fn note(&mut self, header: &EntryHeader) {
        if header.transaction != 0 && !header.is_marker() {
            self.entries.push_back((header.stamp.sequence, header.transaction, header.fingerprint));
            self.fingerprints.insert(header.fingerprint);
        }
    }

    pub(super) fn has_any_after(&self, sequence: u64, transaction: u64) -> bool {
        self.entries.iter().rev().take_while(|(at, ..)| *at > sequence).any(|(_, of, _)| *of == transaction)
    }

    /// Forgets those that are decided, or old.
    pub(super) fn shrink(&mut self, core: &LogCore) {
        while let Some((sequence, _, fingerprint)) = self.entries.front()
            && *sequence <= core.readable_end().sequence.max(core.end().sequence.saturating_sub(RESENT_ENTRIES_MAX))
        {
            self.fingerprints.remove(fingerprint);
            self.entries.pop_front();
        }
    }

    pub(super) fn forget_after(&mut self, end: u64) {
        for (.., fingerprint) in self.entries.drain(self.entries.partition_point(|(sequence, ..)| *sequence <= end)..) {
            self.fingerprints.remove(&fingerprint);
        }
    }
}
