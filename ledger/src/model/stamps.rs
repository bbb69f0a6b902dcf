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
    charge: Option<Charge>,
    /// Stamps from the segments' records, in order. They take a search past entries that cannot be read.
    landmarks: Vec<Stamp>,
    /// Counts new pages and sweeps, which is fine enough to tell old pages from recent ones.
    now: u64,
    swept_at: u64,
}

struct Page {
    headers: Vec<EntryHeader>,
    used_at: AtomicU64,
}

impl Page {
    fn touch(&self, now: u64) -> &[EntryHeader] {
        self.used_at.store(now, Ordering::Relaxed);
        &self.headers
    }
}

impl StampIndex {
    pub(crate) fn within(share: &Share) -> Self {
        Self { charge: Some(share.charge(0)), ..Self::default() }
    }

    fn pay(&mut self) {
        let headers: usize = self.pages.values().map(|page| page.headers.capacity()).sum();
        self.charge.iter_mut().for_each(|charge| charge.cover(headers * size_of::<EntryHeader>()));
    }

    pub(crate) fn insert(&mut self, header: EntryHeader, source: HeaderSource) {
        // They can be read again, so they leave the second half of the share to what cannot.
        let is_cramped = |charge: &Charge| charge.share().free() < charge.share().limit() / 2;
        let (sequence, mut capacity) = (header.stamp.sequence, 1);
        if let Some((first, page)) = self.pages.range_mut(..=sequence).next_back() {
            let (next, headers) = (first + page.touch(self.now).len() as u64, &mut page.headers);
            if sequence < next {
                return;
            } else if sequence == next && headers.len() < headers.capacity() {
                return headers.push(header);
            }
            let is_slow = source == HeaderSource::Commit
                && header.stamp.time.saturating_sub(headers[0].stamp.time) >= SHORT_PAGE_SPAN;
            let headers_max = match source != HeaderSource::Search && self.charge.as_ref().is_some_and(is_cramped) {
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
        let is_cramped = self.charge.as_ref().is_some_and(is_cramped);
        if self.pages.len() >= PAGES_MAX {
            let oldest = self.pages.iter().min_by_key(|(_, page)| page.used_at.load(Ordering::Relaxed));
            oldest.map(|(first, _)| *first).into_iter().for_each(|first| _ = self.pages.remove(&first));
        }
        let pages_min = if source == HeaderSource::Search { PAGES_MIN } else { PASSING_PAGES_MIN };
        let pages_max = if is_cramped { self.pages.len().saturating_sub(1).max(pages_min) } else { PAGES_MAX };
        while self.pages.len() >= pages_max
            && let Some(middle) = self.pages.keys().nth(self.pages.len() / 2).copied()
        {
            self.pages.remove(&middle);
        }
        let mut headers = Vec::with_capacity(capacity);
        headers.push(header);
        self.now += 1;
        self.pages.insert(sequence, Page { headers, used_at: self.now.into() });
        self.pay();
    }

    pub(crate) fn header(&self, sequence: u64) -> Result<&EntryHeader, MissingHeader> {
        let page = self.pages.range(..=sequence).next_back();
        page.and_then(|(first, page)| page.touch(self.now).get((sequence - first) as usize))
            .ok_or(MissingHeader(sequence))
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
                low = page.headers[passing - 1].stamp;
            }
            if passing < page.headers.len() {
                high = page.touch(self.now)[passing].stamp;
                break;
            }
        }
        match high.sequence - low.sequence {
            1 => Ok(low),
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
        self.pay();
    }

    /// Drops the pages that were not used since the last sweep.
    pub(crate) fn sweep(&mut self) {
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
                    Err(MissingHeader(sequence)) => all[sequence as usize - 1..]
                        .iter()
                        .take(PAGE_HEADERS)
                        .for_each(|header| index.insert(*header, HeaderSource::Search)),
                }
                loads += 1;
                assert!(loads < 30);
            };
            assert_eq!(found.sequence, (limit * 3).clamp(low.sequence, 400_000));
            assert!(index.pages.len() <= PAGES_MAX);
        }
    }
}
