//! The headers of a log's entries, as far as they are in memory. The rest are read when a search needs them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use geminga_wire::clock::Millis;
use geminga_wire::memory::{Charge, Share};

use crate::{EntryHeader, Stamp};

pub(crate) const PAGE_HEADERS: usize = 512;
const PAGES_MAX: usize = 256;
/// What a log may keep however scarce memory is: enough for a few searches at once.
const PAGES_MIN: usize = 32;
/// The same, for headers that nobody has asked for yet.
const PASSING_PAGES_MIN: usize = 3;
/// Of the single headers that outlast their pages.
const KEPT_MAX: usize = 32_768;
const KEPT_PER_PAGE: usize = 8;
/// While memory is scarce, a page of new entries ends at this length once it spans this time. So slow logs keep little.
const SHORT_PAGE_HEADERS: usize = 16;
const SHORT_PAGE_SPAN: Millis = 1000;

/// The header with this sequence number is not in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MissingHeader(pub(crate) u64);

/// Why a header is at hand. Only a search is known to need it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HeaderSource {
    Search,
    /// Its entry was read.
    Read,
    /// Its entry has just been committed.
    Commit,
}

#[derive(Default)]
pub(crate) struct StampIndex {
    /// By first sequence number. No two overlap.
    pages: BTreeMap<u64, Page>,
    /// What searches needed of the pages that had to go. Work that starts over after each load, and looks at more
    /// pages than fit, would otherwise never end.
    kept: BTreeMap<u64, EntryHeader>,
    kept_at: u64,
    charge: Option<Charge>,
    /// Stamps from the segments' records, in order. They take a search past entries that cannot be read.
    landmarks: Vec<Stamp>,
    /// Counts new pages and sweeps, which is fine enough to tell old pages from recent ones.
    now: u64,
    swept_at: u64,
}

struct Page {
    headers: Vec<EntryHeader>,
    /// A search has loaded some of it.
    is_searched: bool,
    used_at: AtomicU64,
    /// A bit for each header that was asked for.
    used: [AtomicU64; PAGE_HEADERS / 64],
}

impl Page {
    fn get(&self, index: usize, now: u64) -> Option<&EntryHeader> {
        let (header, word) = (self.headers.get(index)?, self.used.get(index / 64)?);
        self.used_at.store(now, Ordering::Relaxed);
        word.store(word.load(Ordering::Relaxed) | 1 << (index % 64), Ordering::Relaxed);
        Some(header)
    }

    /// The first counts, since a load begins with the header that was missing.
    fn used(&self) -> impl Iterator<Item = &EntryHeader> {
        let is_used =
            |index: usize| index == 0 || self.used[index / 64].load(Ordering::Relaxed) >> (index % 64) & 1 == 1;
        self.headers.iter().enumerate().filter(move |(index, _)| is_used(*index)).map(|(_, header)| header)
    }
}

/// Headers can be read again, so they leave the second half of the share to what cannot.
fn is_cramped(charge: &Option<Charge>) -> bool {
    charge.as_ref().is_some_and(|charge| charge.share().free() < charge.share().limit() / 2)
}

impl StampIndex {
    pub(crate) fn within(share: &Share) -> Self {
        Self { charge: Some(share.charge(0)), ..Self::default() }
    }

    fn pay(&mut self) {
        let headers: usize = self.pages.values().map(|page| page.headers.capacity()).sum();
        self.charge.iter_mut().for_each(|charge| charge.cover((headers + self.kept.len()) * size_of::<EntryHeader>()));
    }

    pub(crate) fn insert(&mut self, header: EntryHeader, source: HeaderSource) {
        let (sequence, is_searched, mut capacity) = (header.stamp.sequence, source == HeaderSource::Search, 1);
        if let Some((first, page)) = self.pages.range_mut(..=sequence).next_back() {
            let (next, headers) = (first + page.headers.len() as u64, &mut page.headers);
            if sequence <= next {
                *page.used_at.get_mut() = self.now;
                page.is_searched |= is_searched;
            }
            if sequence < next {
                return;
            } else if sequence == next && headers.len() < headers.capacity() {
                return headers.push(header);
            }
            let is_slow = source == HeaderSource::Commit
                && header.stamp.time.saturating_sub(headers[0].stamp.time) >= SHORT_PAGE_SPAN;
            let headers_max = match !is_searched && is_cramped(&self.charge) {
                true if is_slow => SHORT_PAGE_HEADERS,
                true => PAGE_HEADERS / 2,
                false => PAGE_HEADERS,
            };
            if sequence == next && headers.len() < headers_max {
                headers.reserve_exact(headers.len());
                headers.push(header);
                return self.pay();
            } else if sequence == next && !is_slow {
                capacity = headers_max;
            }
        }
        self.make_room(is_searched, is_cramped(&self.charge));
        let mut headers = Vec::with_capacity(capacity);
        headers.push(header);
        self.now += 1;
        self.pages.insert(sequence, Page { headers, is_searched, used_at: self.now.into(), used: Default::default() });
        self.pay();
    }

    /// While memory is scarce, two pages of the same kind go for each that comes. So new entries starve no search.
    fn make_room(&mut self, is_searched: bool, is_cramped: bool) {
        let used_at = |(_, page): &(&u64, &Page)| page.used_at.load(Ordering::Relaxed);
        if self.pages.len() >= PAGES_MAX {
            self.evict(self.pages.iter().min_by_key(used_at).map(|(first, _)| *first));
        }
        for _ in 0..if is_cramped { 2 } else { 0 } {
            let mut alike = self.pages.iter().filter(|(_, page)| page.is_searched == is_searched);
            let needless = match alike.clone().count() {
                count if is_searched => alike.min_by_key(used_at).filter(|_| count >= PAGES_MIN),
                // Policies are about to need the oldest entries, and acknowledgements the newest.
                count => alike.nth(count / 2).filter(|_| count >= PASSING_PAGES_MIN),
            };
            self.evict(needless.map(|(first, _)| *first));
        }
    }

    fn evict(&mut self, first: Option<u64>) {
        let Some(page) = first.and_then(|first| self.pages.remove(&first)).filter(|page| page.is_searched) else {
            return;
        };
        if self.kept.len() >= KEPT_MAX {
            self.kept.clear();
        }
        self.kept.extend(page.used().take(KEPT_PER_PAGE).map(|header| (header.stamp.sequence, *header)));
        self.kept_at = self.now;
    }

    /// How many pages it keeps for searches.
    pub(crate) fn search_pages(&self) -> usize {
        if is_cramped(&self.charge) { PAGES_MIN } else { PAGES_MAX }
    }

    pub(crate) fn header(&self, sequence: u64) -> Result<&EntryHeader, MissingHeader> {
        let page = self.pages.range(..=sequence).next_back();
        let header = page.and_then(|(first, page)| page.get((sequence - first) as usize, self.now));
        header.or_else(|| self.kept.get(&sequence)).ok_or(MissingHeader(sequence))
    }

    pub(crate) fn set_landmarks(&mut self, stamps: impl Iterator<Item = Stamp>) {
        self.landmarks = stamps.collect();
    }

    pub(crate) fn landmark(&self, sequence: u64) -> Option<Stamp> {
        self.landmarks.binary_search_by_key(&sequence, |stamp| stamp.sequence).ok().map(|at| self.landmarks[at])
    }

    /// As [`StampIndex::last_where`], among the landmarks alone.
    pub(crate) fn last_landmark_where(&self, low: Stamp, high: Stamp, test: impl Fn(&Stamp) -> bool) -> Stamp {
        let is_passed = |it: &Stamp| it.sequence <= low.sequence || (it.sequence <= high.sequence && test(it));
        self.landmarks[..self.landmarks.partition_point(is_passed)].last().map_or(low, |passed| low.later(*passed))
    }

    pub(crate) fn known(&self) -> impl Iterator<Item = Stamp> {
        self.pages.values().flat_map(|page| &page.headers).map(|header| header.stamp)
    }

    /// The last stamp in `low..=high` that passes `test`, or `low`. Once a stamp fails it, all later ones must.
    pub(crate) fn last_where(
        &self,
        mut low: Stamp,
        mut high: Stamp,
        test: impl Fn(&Stamp) -> bool,
    ) -> Result<Stamp, MissingHeader> {
        low = self.last_landmark_where(low, high, &test);
        high = self.landmarks.iter().find(|next| next.sequence > low.sequence).map_or(high, |next| high.earlier(*next));
        if high.sequence <= low.sequence {
            return Ok(low);
        } else if test(&high) {
            return Ok(high);
        } else if !test(&self.header(low.sequence + 1)?.stamp) {
            return Ok(low);
        }
        let start = self.pages.range(..=low.sequence + 1).next_back().map_or(0, |(first, _)| *first);
        for page in self.pages.range(start..high.sequence).map(|(_, page)| page) {
            let passing = page.headers.partition_point(|header| test(&header.stamp));
            if passing > 0 {
                low = low.later(page.headers[passing - 1].stamp);
            }
            if let Some(header) = page.headers.get(passing) {
                high = header.stamp;
                break;
            }
        }
        for header in self.kept.range(low.sequence + 1..high.sequence).map(|(_, header)| header) {
            if !test(&header.stamp) {
                high = header.stamp;
                break;
            }
            low = header.stamp;
        }
        match high.sequence - low.sequence {
            1 => {
                // Both count as used.
                let _ = [low, high].map(|stamp| self.header(stamp.sequence));
                Ok(low)
            }
            unknown if unknown <= PAGE_HEADERS as u64 => Err(MissingHeader(low.sequence + 1)),
            unknown => Err(MissingHeader(low.sequence + unknown / 2)),
        }
    }

    pub(crate) fn forget_through(&mut self, sequence: u64) {
        while let Some(page) =
            self.pages.first_entry().filter(|page| page.key() + page.get().headers.len() as u64 <= sequence + 1)
        {
            page.remove();
        }
        self.kept = self.kept.split_off(&(sequence + 1));
        self.pay();
    }

    /// Drops the pages that were not used since the last sweep, and the kept headers unless more have joined them.
    pub(crate) fn sweep(&mut self) {
        if self.kept_at < self.swept_at {
            self.kept.clear();
        }
        self.pages.retain(|_, page| *page.used_at.get_mut() >= self.swept_at);
        self.now += 1;
        self.swept_at = self.now;
        self.pay();
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::NewEntry;

    /// One single message for each time and size.
    pub(crate) fn headers(entries: &[(u64, usize)]) -> Vec<EntryHeader> {
        let mut previous = Stamp::default();
        let headers = entries.iter().map(|(time, size)| {
            let header = EntryHeader::after(
                &previous,
                &NewEntry { body: vec![0; *size].into(), messages: 1, is_batch: false, ..NewEntry::default() },
                *time,
            );
            previous = header.stamp;
            header
        });
        headers.collect()
    }

    pub(crate) fn load(index: &mut StampIndex, all: &[EntryHeader], MissingHeader(first): MissingHeader) {
        all[first as usize - 1..].iter().take(PAGE_HEADERS).for_each(|it| index.insert(*it, HeaderSource::Search));
    }

    #[test]
    fn busy_logs_leave_much_of_the_share_to_others() {
        let (share, all) = (Share::new(16 << 20), headers(&[(0, 0); 20_000]));
        let mut indexes: Vec<_> = (0..40).map(|_| StampIndex::within(&share)).collect();
        all.iter().for_each(|header| indexes.iter_mut().for_each(|index| index.insert(*header, HeaderSource::Read)));
        assert!(share.free() > 7 << 20, "{}", share.free());
    }

    #[test]
    fn a_full_index_keeps_the_headers_that_acknowledgements_are_about_to_need() {
        const UNACKED: u64 = 50_000;
        let mut index = StampIndex::default();
        for header in headers(&vec![(0, 0); 3 * PAGES_MAX * PAGE_HEADERS]) {
            index.insert(header, HeaderSource::Commit);
            assert!(
                index.header(header.stamp.sequence.saturating_sub(UNACKED).max(1)).is_ok()
                    && index.pages.len() <= PAGES_MAX
            );
        }
    }

    #[test]
    fn many_slow_logs_stay_within_the_share() {
        let (share, all) = (Share::new(16 << 20), headers(&Vec::from_iter((0..1500).map(|n| (n * 100, 0)))));
        let mut indexes: Vec<_> = (0..500).map(|_| StampIndex::within(&share)).collect();
        for header in all {
            indexes.iter_mut().for_each(|index| index.insert(header, HeaderSource::Commit));
            assert!(share.free() > 4 << 20, "{}", share.free());
        }
        let held: usize = indexes.iter().flat_map(|index| index.pages.values()).map(|it| it.headers.capacity()).sum();
        assert!(held * size_of::<EntryHeader>() < share.limit());
    }

    #[test]
    fn a_search_finds_the_exact_boundary_in_few_loads() {
        let all = headers(&(0..400_000).map(|n| (n / 3, 1)).collect::<Vec<_>>());
        let (mut index, mut random) = (StampIndex::default(), fastrand::Rng::with_seed(3));
        for _ in 0..400 {
            let (limit, low, mut loads) = (random.u64(..140_000), all[random.usize(..1000)].stamp, 0);
            let found = loop {
                match index.last_where(low, all[all.len() - 1].stamp, |stamp| stamp.time < limit) {
                    Ok(found) => break found,
                    Err(missing) => load(&mut index, &all, missing),
                }
                loads += 1;
                assert!(loads < 30);
            };
            assert_eq!(found.sequence, (limit * 3).clamp(low.sequence, 400_000));
            assert!(index.pages.len() <= PAGES_MAX);
        }
    }

    #[test]
    fn work_that_starts_over_after_each_load_ends_although_its_pages_do_not_fit() {
        let all = headers(&Vec::from_iter((0..300_000).map(|time| (time, 1))));
        let (first, last) = (all[0].stamp, all[all.len() - 1].stamp);
        for share in [Share::new(1 << 30), Share::new(2)] {
            let (mut index, mut loads) = (StampIndex::within(&share), 0);
            let work = |index: &StampIndex| {
                (1..300).try_for_each(|number| {
                    assert_eq!(index.header(number * 997)?.stamp.time, number * 997 - 1);
                    let limit = number * 991;
                    index.last_where(first, last, |it| it.time < limit).map(|found| assert_eq!(found.sequence, limit))
                })
            };
            while let Err(missing) = work(&index) {
                load(&mut index, &all, missing);
                loads += 1;
                assert!(loads < 3000 && index.pages.len() <= index.search_pages());
            }
        }
    }
}
