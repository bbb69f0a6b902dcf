//! Which entries transactions hide: all from the first undecided one on, and the aborted ones for good (R3).

use std::collections::BTreeMap;
use std::sync::Arc;

use geminga_wire::clock::Millis;

use crate::model::outcome::{Aborted, Outcome, Release, Span};
use crate::transaction::checkpoint::{Checkpoint, Undecided};
use crate::{EntryHeader, Stamp};

/// Only a quota asks for them.
const SENDERS_MAX: usize = 16;

#[derive(Default)]
pub(crate) struct Visibility {
    /// By their transactions' numbers. An aborted one stays until its entries have been found.
    undecided: BTreeMap<u64, Undecided>,
    /// The same numbers, by where they begin.
    by_start: BTreeMap<u64, (Stamp, u64)>,
    /// Shared with scans.
    aborted: Option<Arc<Aborted>>,
    releases: Vec<Release>,
    unmarked: BTreeMap<u64, Outcome>,
    last_concerned: u64,
    /// Where the entries begin that are undecided in the stored checkpoint, and those that it has never heard of.
    stored_start: Option<Stamp>,
    unstored_start: Option<Stamp>,
}

impl Visibility {
    pub(crate) fn load(checkpoint: Checkpoint, mut aborted: Aborted, floor: u64) -> Self {
        let Checkpoint { mut undecided, releases, last_concerned, .. } = checkpoint;
        undecided.retain(|_, entries| entries.last > floor);
        aborted.extend(checkpoint.aborted);
        let by_start =
            BTreeMap::from_iter(undecided.iter().map(|(number, it)| (it.before.sequence, (it.before, *number))));
        let unmarked = checkpoint.unmarked.into_iter().filter_map(|(number, it)| Some((number, it.try_into().ok()?)));
        Self {
            stored_start: by_start.values().next().map(|(before, _)| *before),
            unstored_start: None,
            unmarked: unmarked.collect(),
            aborted: Some(aborted.into()),
            undecided,
            by_start,
            releases,
            last_concerned,
        }
    }

    /// The last entry before the first undecided one.
    #[inline]
    pub(crate) fn stable(&self) -> Option<Stamp> {
        self.by_start.first_key_value().map(|(_, (before, _))| *before)
    }

    /// The fence may not pass this, since a crash could leave what follows undecided.
    pub(crate) fn durable_floor(&self) -> Option<Stamp> {
        self.stored_start.into_iter().chain(self.unstored_start).reduce(Stamp::earlier)
    }

    pub(crate) fn undecided(&self) -> &BTreeMap<u64, Undecided> {
        &self.undecided
    }

    /// The numbers of those that begin at or before `sequence`, the first first.
    pub(crate) fn undecided_through(&self, sequence: u64) -> impl Iterator<Item = u64> {
        self.by_start.range(..sequence).map(|(_, (_, number))| *number)
    }

    pub(crate) fn aborted(&self) -> Option<&Arc<Aborted>> {
        self.aborted.as_ref()
    }

    #[inline]
    pub(crate) fn aborted_at(&self, sequence: u64) -> Option<Span> {
        self.aborted.as_ref()?.span_at(sequence).copied()
    }

    pub(crate) fn aborted_after(&self, sequence: u64) -> impl Iterator<Item = &Span> {
        self.aborted.iter().flat_map(move |aborted| aborted.after(sequence))
    }

    pub(crate) fn releases(&self) -> &[Release] {
        &self.releases
    }

    pub(crate) fn unmarked(&self) -> &BTreeMap<u64, Outcome> {
        &self.unmarked
    }

    /// It is 0 if no transaction has ever touched the log.
    #[inline]
    pub(crate) fn last_concerned(&self) -> u64 {
        self.last_concerned
    }

    /// For a committed entry of a transaction, which follows `before`.
    pub(crate) fn note(&mut self, before: Stamp, header: &EntryHeader) {
        let (number, sequence) = (header.transaction, header.stamp.sequence);
        self.last_concerned = self.last_concerned.max(sequence);
        if header.is_marker() {
            self.unmarked.remove(&number);
            return;
        }
        self.unstored_start.get_or_insert(before);
        let entries = self.undecided.entry(number).or_insert_with(|| {
            self.by_start.insert(before.sequence, (before, number));
            Undecided { before, since: header.stamp.time, ..Undecided::default() }
        });
        entries.last = sequence;
        if entries.senders.len() < SENDERS_MAX && !entries.senders.contains(&header.sender) {
            entries.senders.push(header.sender);
        }
    }

    pub(crate) fn forget_sender(&mut self, sender: u32) {
        self.undecided.values_mut().for_each(|entries| entries.senders.retain(|other| *other != sender));
    }

    /// `aborted` are its entries, if it was aborted. `end` is the log's at the time `now`, and `tip` the last entry in
    /// flight.
    pub(crate) fn decide(
        &mut self,
        number: u64,
        outcome: Outcome,
        aborted: &[Span],
        (end, tip): (u64, u64),
        now: Millis,
    ) {
        let Some(Undecided { before, since, .. }) = self.undecided.remove(&number) else { return };
        if !aborted.is_empty() {
            Arc::make_mut(self.aborted.get_or_insert_default()).extend(aborted.iter().copied());
        }
        self.by_start.remove(&before.sequence);
        self.unmarked.insert(number, outcome);
        // Entries in flight have their stamps already, and must not expire before those that they follow.
        let through = self.stable().map_or(tip.max(end), |stable| stable.sequence);
        if through > before.sequence {
            Release { before, through, time: now, wait: now.saturating_sub(since) }.add_to(&mut self.releases);
            self.last_concerned = self.last_concerned.max(through.min(end));
        }
    }

    /// The entries through `floor` can never be read again.
    pub(crate) fn forget_through(&mut self, floor: u64) {
        if self.aborted_after(0).next().is_some_and(|first| first.through.sequence <= floor) {
            Arc::make_mut(self.aborted.get_or_insert_default()).forget_through(floor);
        }
        self.releases.retain(|release| release.through > floor);
    }

    /// [`Visibility::end_checkpoint`] follows once that is stored.
    pub(crate) fn begin_checkpoint(&mut self, through: Stamp) -> Checkpoint {
        self.stored_start = self.durable_floor();
        self.unstored_start = None;
        Checkpoint {
            through,
            undecided: self.undecided.clone(),
            unmarked: self.unmarked.iter().map(|(number, outcome)| (*number, (*outcome).into())).collect(),
            releases: self.releases.clone(),
            last_concerned: self.last_concerned,
            ..Checkpoint::default()
        }
    }

    /// `stable` is as it was when that began.
    pub(crate) fn end_checkpoint(&mut self, stable: Option<Stamp>) {
        self.stored_start = stable;
    }
}
