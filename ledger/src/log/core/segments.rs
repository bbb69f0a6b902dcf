use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Deref, DerefMut};

use geminga_bookie::records::SegmentRecord;
use geminga_metadata::Revision;
use geminga_wire::Position;

use super::watchlist::{Watcher, Watchlist};
use crate::Stamp;

/// A segment's record, and what its owner knows of its copies beyond that.
pub(crate) struct Segment {
    pub(super) record: SegmentRecord,
    pub(super) revision: Revision,
    /// What each holder has confirmed. One that is not here has confirmed nothing.
    reclaimed: BTreeMap<String, Reclaimed>,
    /// How many appends each lagging bookie had yet to answer at the seal, and has not answered since.
    stragglers: BTreeMap<String, usize>,
    /// The stragglers that have answered them all, which the record does not say yet.
    caught_up: Vec<String>,
    /// Repair or offloading is about to change its record.
    pub(super) is_locked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reclaimed {
    Through(Stamp),
    Whole,
}

impl Segment {
    pub(super) fn new(record: SegmentRecord, revision: Revision) -> Self {
        Self {
            record,
            revision,
            reclaimed: BTreeMap::new(),
            stragglers: BTreeMap::new(),
            caught_up: Vec::new(),
            is_locked: false,
        }
    }

    pub(crate) fn record(&self) -> &SegmentRecord {
        &self.record
    }

    pub(crate) fn revision(&self) -> Revision {
        self.revision
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.is_locked
    }

    pub(crate) fn reclaimed_by(&self, holder: &str) -> Option<Reclaimed> {
        self.reclaimed.get(holder).copied()
    }

    pub(crate) fn note_reclaimed(&mut self, holder: String, reclaimed: Reclaimed) {
        self.reclaimed.insert(holder, reclaimed);
    }

    pub(crate) fn has_stragglers(&self) -> bool {
        !self.stragglers.is_empty()
    }

    pub(crate) fn caught_up(&self) -> &[String] {
        &self.caught_up
    }

    pub(crate) fn await_stragglers(&mut self, unanswered: BTreeMap<String, usize>) {
        self.stragglers = unanswered;
    }

    /// An answer that comes after the seal may spare the bookie's copy a check. Returns whether its last has come.
    pub(crate) fn hear_straggler(&mut self, slot: usize, is_stored: bool) -> bool {
        let Some(bookie) = self.record.ensembles.first().and_then(|first| first.bookies.get(slot)) else {
            return false;
        };
        let Some(unanswered) = self.stragglers.get_mut(bookie) else { return false };
        *unanswered -= 1;
        let is_over = *unanswered == 0 || !is_stored;
        if is_over {
            self.stragglers.remove(bookie);
            self.caught_up.extend(is_stored.then(|| bookie.clone()));
        }
        is_over
    }

    /// Returns the earlier record.
    pub(super) fn adopt(&mut self, record: SegmentRecord, revision: Revision) -> SegmentRecord {
        self.revision = revision;
        self.caught_up.retain(|bookie| record.lagging.contains(bookie));
        // A holder that comes, or comes back, has confirmed nothing.
        self.reclaimed.retain(|bookie, _| record.holders().contains(&bookie.as_str()));
        std::mem::replace(&mut self.record, record)
    }
}

/// Oldest first. Each starts where the one before it ends, some may be empty, and only the last may be open.
#[derive(Default)]
pub(crate) struct Segments {
    all: VecDeque<Segment>,
    watchlist: Watchlist,
}

impl Deref for Segments {
    type Target = VecDeque<Segment>;

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

impl DerefMut for Segments {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.watch_all();
        &mut self.all
    }
}

impl Segments {
    pub(crate) fn records(&self) -> impl DoubleEndedIterator<Item = &SegmentRecord> {
        self.iter().map(Segment::record)
    }

    pub(crate) fn open(&self) -> Option<&Segment> {
        self.back().filter(|segment| segment.record.last.is_none())
    }

    /// An open segment counts as holding all that may yet come.
    pub(crate) fn holding(&self, sequence: u64) -> Option<&SegmentRecord> {
        self.last_begun_by(sequence).filter(|record| record.last.is_none_or(|last| sequence <= last.sequence))
    }

    fn last_begun_by(&self, sequence: u64) -> Option<&SegmentRecord> {
        let index = self.count_while(|record| record.before.sequence < sequence).checked_sub(1)?;
        Some(&self[index].record)
    }

    /// Every send, delivery and acknowledgement asks, and mostly about the newest.
    fn count_while(&self, test: impl Fn(&SegmentRecord) -> bool) -> usize {
        match self.back() {
            Some(newest) if test(&newest.record) => self.len(),
            _ => self.partition_point(|segment| test(&segment.record)),
        }
    }

    fn index_of(&self, id: u64) -> Option<usize> {
        self.binary_search_by_key(&id, |segment| segment.record.id).ok()
    }

    pub(crate) fn by_id(&self, id: u64) -> Option<&Segment> {
        self.index_of(id).map(|index| &self.all[index])
    }

    pub(super) fn by_id_mut(&mut self, id: u64) -> Option<&mut Segment> {
        let index = self.index_of(id)?;
        self.watchlist.add(id);
        Some(&mut self.all[index])
    }

    pub(super) fn add(&mut self, segment: Segment) {
        self.watchlist.add(segment.record.id);
        // Many logs have just one, and it is large.
        self.all.reserve_exact(self.all.is_empty().into());
        self.all.push_back(segment);
    }

    pub(super) fn forget(&mut self, id: u64) {
        self.index_of(id).and_then(|index| self.all.remove(index));
        self.watchlist.remove(id);
    }

    pub(super) fn watch_all(&mut self) {
        self.watchlist = Watchlist::default();
    }

    pub(super) fn set_watched(&mut self, watcher: Watcher, ids: BTreeSet<u64>) {
        self.watchlist.set(watcher, ids);
    }

    /// In order: those that begin before the entry `fence`, and the others that `watcher` has to look at.
    pub(crate) fn watched_by(&self, watcher: Watcher, fence: u64) -> impl DoubleEndedIterator<Item = &Segment> + Clone {
        let watched = self.watchlist.of(watcher);
        let front = watched.map_or(self.len(), |_| self.partition_point(|it| it.record.before.sequence < fence));
        let later =
            watched.into_iter().flatten().filter_map(|id| self.index_of(*id)).filter(move |index| *index >= front);
        (0..front).chain(later).map(|index| &self.all[index])
    }

    /// Whether `watcher` looks at every segment that passes `test`. It takes a scan, and so is for assertions.
    pub(crate) fn are_watched(&self, watcher: Watcher, fence: u64, test: impl Fn(&&Segment) -> bool) -> bool {
        self.iter().filter(&test).count() == self.watched_by(watcher, fence).filter(&test).count()
    }

    pub(crate) fn record_of(&self, id: u64) -> Option<&SegmentRecord> {
        self.by_id(id).map(Segment::record)
    }

    /// Past the log's end, it counts on in the last segment.
    pub(crate) fn position_of(&self, sequence: u64) -> Option<Position> {
        self.last_begun_by(sequence)
            .map(|record| Position { segment: record.id, entry: sequence - record.before.sequence - 1 })
    }

    /// How many entries lie before `position`, in a log of `end` entries. All reclaimed ones count.
    pub(crate) fn count_before(&self, position: Position, end: u64) -> u64 {
        let later = self.count_while(|record| record.id <= position.segment);
        match later.checked_sub(1).map(|index| &self[index].record).filter(|record| record.id == position.segment) {
            Some(record) => {
                record.before.sequence.saturating_add(position.entry).min(record.last.map_or(end, |last| last.sequence))
            }
            None => self.get(later).map_or(end, |later| later.record.before.sequence),
        }
    }
}
