//! Tells which entries are erased, for those who go by headers: only its body says so.

use std::collections::BTreeMap;
use std::task::Context;

use rangemap::RangeSet;

use super::read_range;
use crate::log::core::{LogCore, Pending};
use crate::{Blocked, Entry, EntryHeader, LedgerError, kept_in_batch};

/// Whoever has asked about an entry's neighbour is likely to go on, so that many are read at once.
const WINDOW_ENTRIES: u64 = 256;
const WINDOW_BYTES: usize = 1 << 20;
const KNOWN_MAX: usize = 1 << 16;

#[derive(Default)]
pub(super) struct ErasedEntries {
    read: RangeSet<u64>,
    whole: RangeSet<u64>,
    /// Of the batches that have lost their last messages.
    last_indexes: BTreeMap<u64, u32>,
    load: Pending<Result<Vec<Entry>, LedgerError>>,
    failure: Option<LedgerError>,
}

fn last_index_in(entry: &Entry) -> Option<u32> {
    let left = if entry.header.origin.is_some() { Some(kept_in_batch(entry)) } else { entry.remaining() }?;
    let (at, word) = left.iter().enumerate().rfind(|(_, word)| **word != 0)?;
    Some(at as u32 * 64 + 63 - word.leading_zeros())
}

impl ErasedEntries {
    /// The first of the erased entries that are known to run up to `sequence`.
    pub(super) fn start_of_run(&self, sequence: u64) -> u64 {
        self.whole.get(&sequence).map_or(sequence, |run| run.start)
    }

    /// The index of the entry's last message that is left, or `None` if none is.
    pub(super) fn last_index(&mut self, core: &LogCore, header: &EntryHeader) -> Result<Option<u32>, Blocked> {
        let (sequence, last) = (header.stamp.sequence, header.messages.saturating_sub(1));
        let head = || Some(header.head_at(core.position_of(sequence)?));
        let may_match = core.erasures().is_some_and(|it| head().is_some_and(|head| it.all.may_match(&head)));
        // In a view, compaction may have taken a batch's last messages too.
        if !(header.has_blanks || may_match || (header.origin.is_some() && header.is_batch())) {
            return Ok(Some(last));
        } else if self.read.contains(&sequence) {
            return Ok(
                (!self.whole.contains(&sequence)).then(|| self.last_indexes.get(&sequence).copied().unwrap_or(last))
            );
        } else if let Some(error) = self.failure.take() {
            return Err(Blocked::Failed(error));
        } else if self.load.is_empty() {
            self.start_load(core, header)?;
        }
        Err(Blocked::Wait)
    }

    fn start_load(&mut self, core: &LogCore, header: &EntryHeader) -> Result<(), Blocked> {
        let (sequence, count) = (header.stamp.sequence, (WINDOW_BYTES / header.bytes.max(1) as usize) as u64);
        let reach = |neighbour| if self.read.contains(&neighbour) { count.min(WINDOW_ENTRIES) } else { 0 };
        let window = sequence.saturating_sub(reach(sequence + 1)).max(core.fence().sequence + 1)..sequence + 1;
        let first = self.read.gaps(&window).last().map_or(sequence, |gap| gap.start);
        let read = read_range(core, first, sequence + reach(sequence - 1), WINDOW_BYTES, false);
        self.load.start(read.ok_or(Blocked::Failed(LedgerError::NoEntry { sequence, reason: "no segment holds it" }))?);
        Ok(())
    }

    pub(super) fn poll(&mut self, core: &LogCore, cx: &mut Context<'_>) -> bool {
        let Some(outcome) = self.load.next_done(cx) else { return false };
        if self.read.len() + self.whole.len() + self.last_indexes.len() > KNOWN_MAX {
            *self = Self::default();
        }
        self.failure = outcome.as_ref().err().cloned();
        for entry in outcome.iter().flatten().filter(|entry| entry.sequence() > core.fence().sequence) {
            let sequence = entry.sequence();
            self.read.insert(sequence..sequence + 1);
            if entry.is_erased() {
                self.whole.insert(sequence..sequence + 1);
            } else if let Some(index) = last_index_in(entry).filter(|index| index + 1 < entry.header.messages) {
                self.last_indexes.insert(sequence, index);
            }
        }
        true
    }
}
