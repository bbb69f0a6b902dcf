//! The segments that each part has to look at, so that a roll costs the same however many there are.

use std::collections::BTreeSet;

#[derive(Clone, Copy)]
pub(crate) enum Watcher {
    Reclaimer,
    Repairer,
    Offloader,
}

/// For each part: the segments that have changed since it last looked, and those that it was not done with. `None` stands
/// for all.
#[derive(Default)]
pub(super) struct Watchlist([Option<BTreeSet<u64>>; 3]);

impl Watchlist {
    pub(super) fn add(&mut self, segment: u64) {
        self.0.iter_mut().flatten().for_each(|watched| _ = watched.insert(segment));
    }

    pub(super) fn remove(&mut self, segment: u64) {
        self.0.iter_mut().flatten().for_each(|watched| _ = watched.remove(&segment));
    }

    pub(super) fn of(&self, watcher: Watcher) -> Option<&BTreeSet<u64>> {
        self.0[watcher as usize].as_ref()
    }

    pub(super) fn set(&mut self, watcher: Watcher, segments: BTreeSet<u64>) {
        self.0[watcher as usize] = Some(segments);
    }
}
