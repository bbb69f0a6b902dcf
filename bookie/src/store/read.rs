//! Reads a range of entries out of a segment's runs, which may overlap after a recovery.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::{Range, RangeInclusive};

use bytes::Bytes;

use super::run::Run;
use super::segment::Segment;
use crate::disk::{Blocks, DiskFile};
use crate::{Entry, Found, Missing, ReadRange};

const BYTES_MAX: usize = 16 << 20;
const ENTRIES_MAX: usize = 16_384;
/// Runs within this much are read whole, however little of them is wanted.
const WHOLE_BYTES_MIN: usize = 32 << 10;

pub(super) struct View {
    pub(super) wanted: RangeInclusive<u64>,
    /// Each with whether it is a torn tail, in which a bad checksum is no news.
    pub(super) runs: Vec<(Run, bool)>,
    pub(super) journaled: Vec<Entry>,
    pub(super) missing: Missing,
    pub(super) replacements: u64,
}

/// Entries that a run lists, and does not have.
struct Spoilt {
    ids: RangeInclusive<u64>,
    /// As an erasure leaves a body that it has replaced.
    is_zeroed: bool,
}

struct Harvest {
    entries: BTreeMap<u64, Entry>,
    first: u64,
    /// Falls to the entry that uses up the budget.
    last: u64,
    bytes: usize,
    bytes_max: usize,
}

impl Harvest {
    fn bytes_left(&self) -> usize {
        self.bytes_max.saturating_sub(self.bytes)
    }

    fn wants(&self, id: u64) -> bool {
        (self.first..=self.last).contains(&id) && !self.entries.contains_key(&id)
    }

    /// Runs may interleave after a repair, so an entry can push out later ones that were taken before it.
    fn take(&mut self, entry: Entry) {
        self.bytes += entry.size();
        self.entries.insert(entry.id, entry);
        while self.bytes >= self.bytes_max || self.entries.len() >= ENTRIES_MAX {
            let count = self.entries.len();
            let Some(highest) = self.entries.last_entry() else { break };
            self.last = *highest.key();
            if self.bytes - highest.get().size() < self.bytes_max && count <= ENTRIES_MAX {
                break;
            }
            self.bytes -= highest.remove().size();
        }
    }
}

/// The last bytes read, so that neighbouring runs cost one read together.
pub(super) struct Window<'a> {
    file: &'a dyn DiskFile,
    start: u64,
    bytes: Bytes,
}

impl<'a> Window<'a> {
    pub(super) fn new(file: &'a dyn DiskFile) -> Self {
        Self { file, start: 0, bytes: Bytes::new() }
    }

    /// If it has to read, it reads on to the offset that `until` gives.
    pub(super) fn get(&mut self, range: &Range<u64>, until: impl FnOnce() -> u64) -> io::Result<Bytes> {
        if range.start < self.start || range.end > self.start + self.bytes.len() as u64 {
            (self.start, self.bytes) = (range.start, Blocks::read(self.file, range.start..until().max(range.end))?);
        }
        Ok(self.bytes.slice((range.start - self.start) as usize..(range.end - self.start) as usize))
    }
}

pub(super) fn read(segment: &Segment, range: &ReadRange) -> io::Result<Found> {
    let View { wanted, mut runs, mut journaled, mut missing, replacements } = segment.view(range);
    let (bytes_max, (first, last)) = ((range.bytes_max as usize).clamp(1, BYTES_MAX), wanted.into_inner());
    let mut harvest = Harvest { entries: BTreeMap::new(), first, last, bytes: 0, bytes_max };
    let file = segment.file()?;
    let mut window = Window::new(&*file);

    runs.sort_by_key(|(run, _)| run.first);
    let mut spoilt = Vec::new();
    for (index, (run, is_torn)) in runs.iter().enumerate() {
        if run.first <= harvest.last {
            let failed = read_run(&runs[index..], segment.salt, range.heads_only, &mut window, &mut harvest)?;
            spoilt.extend(failed.into_iter().filter(|_| !is_torn));
        }
    }
    journaled.sort_by_key(|entry| entry.id);
    for entry in journaled {
        if harvest.wants(entry.id) {
            harvest.take(if range.heads_only { Entry { body: Bytes::new(), ..entry } } else { entry });
        }
    }
    // Repair and erasure leave a spoilt run where it is, and add a sound one.
    let is_mended = |Spoilt { ids, .. }: &Spoilt| {
        *ids.start() > harvest.last || harvest.entries.range(ids.clone()).next().is_some()
    };
    spoilt.retain(|spoilt| !(spoilt.is_zeroed && is_mended(spoilt)));
    if !spoilt.is_empty() && segment.replacements() != replacements {
        return read(segment, range);
    } else if !spoilt.is_empty() {
        missing = Missing::Unknown;
        // A trim may have erased it meanwhile.
        if !spoilt.iter().all(is_mended) && segment.first_live() <= harvest.first {
            segment.volume.report_damage(segment.key);
        }
    }
    let through = harvest.last;
    Ok(Found { entries: harvest.entries.into_values().filter(|entry| entry.id <= through).collect(), through, missing })
}

/// Those of `ids` that a read would return.
pub(super) fn held_ids(segment: &Segment, ids: RangeInclusive<u64>) -> io::Result<BTreeSet<u64>> {
    let ((mut first, last), mut held) = (ids.into_inner(), BTreeSet::new());
    while first <= last {
        let found = read(segment, &ReadRange { first, last, bytes_max: u32::MAX, heads_only: false })?;
        held.extend(found.entries.iter().map(|entry| entry.id));
        let Some(next) = found.through.checked_add(1) else { break };
        first = next;
    }
    Ok(held)
}

/// Reads from the first of `runs`, and returns the ids that were wanted from it and not sound.
///
/// Bytes beyond the budget are left unread, since the next request would read them again.
fn read_run(
    runs: &[(Run, bool)],
    salt: u32,
    heads_only: bool,
    window: &mut Window<'_>,
    harvest: &mut Harvest,
) -> io::Result<Vec<Spoilt>> {
    let (run, is_torn) = runs[0];
    let whole_runs = || {
        let budget =
            if heads_only || run.first < harvest.first { 0 } else { harvest.bytes_left().max(WHOLE_BYTES_MIN) };
        let ends = runs.iter().map(|(later, _)| later.end());
        ends.take_while(|end| (run.offset..=run.offset + budget as u64).contains(end)).max().unwrap_or(0)
    };
    let Some(listings) = run.listings_after_header(window.get(&(run.offset..run.directory().end), whole_runs)?, salt)
    else {
        return Ok(vec![Spoilt { ids: run.first..=run.last.max(run.first), is_zeroed: false }]);
    };
    let (mut listings, mut spoilt) = (listings.collect::<Vec<_>>().into_iter(), Vec::new());
    while let Some(listing) = listings.next() {
        if !harvest.wants(listing.id) {
            continue;
        }
        let mut body = Bytes::new();
        // In a torn run, a head is no proof that its entry is there.
        if !heads_only || is_torn {
            let limit = listing.body.start + harvest.bytes_left() as u64;
            let wanted =
                listings.as_slice().iter().take_while(|next| next.body.start < limit && next.id <= harvest.last);
            body = window.get(&listing.body, || wanted.last().map_or(0, |last| last.body.end))?;
            if !listing.matches(&body) {
                spoilt.push(Spoilt { ids: listing.id..=listing.id, is_zeroed: body.iter().all(|byte| *byte == 0) });
                continue;
            }
        }
        let body = if heads_only { Bytes::new() } else { body };
        harvest.take(Entry { id: listing.id, head: listing.head, body, sum: listing.body_sum });
    }
    Ok(spoilt)
}
