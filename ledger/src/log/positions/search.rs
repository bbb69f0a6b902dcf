//! Finds the entry that came from a position in another cluster.

use geminga_wire::pulsar::acks::EntryKey;

use super::Parts;
use crate::Blocked;

/// A binary search, in which each probe goes forward to the next entry of the origin.
#[derive(Clone)]
pub struct SourceSearch {
    key: EntryKey,
    /// What is left lies after `low`, up to and including `high`.
    low: u64,
    high: u64,
    /// Where the probe began, and where it is.
    probe: Option<(u64, u64)>,
    found: Option<(u64, EntryKey)>,
}

impl SourceSearch {
    pub fn new(key: EntryKey) -> Self {
        Self { key, low: 0, high: u64::MAX, probe: None, found: None }
    }

    /// The first entry of the origin that is not before the key, with its own key.
    pub(super) fn run(&mut self, parts: &mut Parts<'_>) -> Result<Option<(u64, EntryKey)>, Blocked> {
        let Some(seen) = parts.sources().and_then(|sources| sources.last_of(self.key.origin)) else { return Ok(None) };
        self.high = self.high.min(if seen.sequence == 0 { parts.core.end().sequence } else { seen.sequence });
        loop {
            let fence = parts.core.fence().sequence;
            if self.low < fence {
                (self.low, self.probe) = (fence, None);
            }
            if self.low >= self.high {
                return Ok(self.found.filter(|(sequence, _)| *sequence > fence));
            }
            let middle = self.low.midpoint(self.high) + 1;
            let (began, at) = *self.probe.get_or_insert((middle, middle));
            let key = parts.header(at)?.source.map(|source| source.key()).filter(|it| it.origin == self.key.origin);
            self.probe = None;
            match key {
                Some(key) if key < self.key => self.low = at,
                Some(key) => (self.high, self.found) = (began - 1, Some((at, key))),
                None if at < self.high => self.probe = Some((began, at + 1)),
                None => self.high = began - 1,
            }
        }
    }
}
