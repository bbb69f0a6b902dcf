//! Takes erased messages out of a segment's file, in place.
//!
//! An entry that loses messages is appended anew, and its old body is zeroed. Reads take whichever copy is sound, as after
//! a repair. So little else is written, and a crash leaves each of them whole in one form or the other.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use prost::Message;

use super::read::Window;
use super::run::Run;
use super::segment::Segment;
use super::{Store, failed};
use crate::disk::{BLOCK, Blocks};
use crate::erasure::{Filter, Head};
use crate::records::Label;
use crate::{BookieError, Entry, SegmentKey};

const STEP_BYTES: u64 = 1 << 20;
/// A run is moved whole if it would otherwise keep more than this fraction of its size as zeros.
const WASTE_RATIO: u64 = 32;

/// One pass through what a file had when the pass began.
pub(crate) struct Rewrite {
    store: Arc<Store>,
    segment: Arc<Segment>,
    filter: Filter,
    /// How many entries the segment has, if it is sealed.
    pub(crate) length: Option<u64>,
    runs: VecDeque<Run>,
    /// What has been found, and is yet to be written and zeroed.
    replacements: Vec<Entry>,
    spans: Vec<Range<u64>>,
    changed: usize,
}

/// What zeroing a span leaves allocated.
fn unfreed_bytes(span: &Range<u64>) -> u64 {
    let block = BLOCK as u64;
    span.end - span.start - (span.end / block).saturating_sub(span.start.div_ceil(block)) * block
}

impl Store {
    /// The log's files that have not been held against its orders up to `number`.
    pub(crate) fn files_before_order(&self, log: u64, number: u64) -> Result<Vec<SegmentKey>, BookieError> {
        let mut files = Vec::new();
        for key in self.manifest.files_of(log) {
            let header = Segment::header_on_disk(key, &self.volume).map_err(failed)?;
            files.extend(header.is_some_and(|header| header.erased_under < number).then_some(key));
        }
        Ok(files)
    }

    pub(crate) fn topic_of(&self, key: SegmentKey) -> Result<Option<String>, BookieError> {
        let header = Segment::header_on_disk(key, &self.volume).map_err(failed)?;
        Ok(header
            .and_then(|header| Label::decode(header.label).ok())
            .map(|label| label.topic)
            .filter(|it| !it.is_empty()))
    }

    /// The file has nothing that the log's orders up to this number erase.
    pub(crate) fn erased_under(&self, key: SegmentKey) -> u64 {
        self.segment_table.get(key).ok().flatten().map_or(0, |segment| segment.erased_under())
    }
}

impl Rewrite {
    /// For those of `orders` that the file has not been held against. `None` if there is no file.
    pub(crate) fn begin(store: Arc<Store>, key: SegmentKey, orders: &Filter) -> Result<Option<Self>, BookieError> {
        store.check_health()?;
        let Some(segment) = store.segment_table.get(key).map_err(failed)? else { return Ok(None) };
        // Nobody can tell what a torn or damaged span has, and no read can use it.
        let ((runs, spans), filter) = (segment.layout(), orders.between(segment.erased_under(), u64::MAX));
        Ok(Some(Self {
            store,
            segment,
            filter,
            length: None,
            runs: runs.into(),
            replacements: Vec::new(),
            spans,
            changed: 0,
        }))
    }

    pub(crate) fn is_done(&self) -> bool {
        self.runs.is_empty() && !self.has_changes()
    }

    pub(crate) fn has_changes(&self) -> bool {
        !self.spans.is_empty()
    }

    /// Looks through the next runs, and changes nothing. Returns how much it has read.
    pub(crate) fn search(&mut self) -> Result<u64, BookieError> {
        let mut bytes = 0;
        while bytes < STEP_BYTES
            && let Some(run) = self.runs.pop_front()
        {
            match self.search_run(&run) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => self.runs.clear(),
                read => bytes += read.map_err(failed)?,
            }
        }
        Ok(bytes)
    }

    fn search_run(&mut self, run: &Run) -> io::Result<u64> {
        let (file, bodies) = (self.segment.file()?, run.directory().end..run.end());
        let Some(listings) = run.listings(Blocks::read(&*file, run.directory())?) else {
            self.spans.push(bodies);
            return Ok(run.directory().end - run.offset);
        };
        let listings = Vec::from_iter(listings);
        let heads = listings.iter().filter_map(|it| {
            let is_left_over = self.length.is_some_and(|length| it.id >= length);
            Some((Head { is_left_over, ..Head::parse(self.segment.key, it.id, &it.head)? }, it))
        });
        let wanted = Vec::from_iter(heads.filter(|(head, _)| self.filter.may_match(head)));
        let (mut changed, mut spans) = (BTreeMap::new(), Vec::new());
        let (mut window, mut read) = (Window::new(&*file), bodies.start - run.offset);
        for (index, (head, listing)) in wanted.iter().enumerate() {
            let ends = wanted[index..].iter().map(|(_, it)| it.body.end);
            let reach = || ends.take_while(|end| *end <= listing.body.start + STEP_BYTES).last().unwrap_or(0);
            let body = window.get(&listing.body, reach)?;
            read += body.len() as u64;
            if !listing.matches(&body) {
                spans.extend(body.iter().any(|byte| *byte != 0).then(|| listing.body.clone()));
            } else if let Some(body) = self.filter.apply(head, &body) {
                changed.insert(listing.id, Entry::new(listing.id, listing.head.clone(), body));
                spans.push(listing.body.clone());
            }
        }
        self.changed += changed.len();
        spans.dedup_by(|next, span| (span.end == next.start).then(|| span.end = next.end).is_some());
        if !changed.is_empty()
            && spans.iter().map(unfreed_bytes).sum::<u64>() > (bodies.end - bodies.start) / WASTE_RATIO
        {
            let all = Blocks::read(&*file, bodies.clone())?;
            for listing in listings {
                let body =
                    all.slice((listing.body.start - bodies.start) as usize..(listing.body.end - bodies.start) as usize);
                if !body.is_empty() && listing.matches(&body) {
                    changed.entry(listing.id).or_insert_with(|| Entry::new(listing.id, listing.head, body));
                }
            }
            spans = vec![bodies.clone()];
        }
        self.replacements.extend(changed.into_values());
        self.spans.extend(spans);
        Ok(read)
    }

    /// Carries out what has been found. Returns how many entries have lost messages.
    pub(crate) fn apply(&mut self) -> Result<usize, BookieError> {
        // It may borrow from the reserve, since it gives about as much back.
        if self.replacements.iter().map(|entry| entry.body.len() as u64).sum::<u64>() > self.store.space()?.0 / 2 {
            return Err(BookieError::Full);
        }
        let (entries, spans) = (std::mem::take(&mut self.replacements), std::mem::take(&mut self.spans));
        let count = std::mem::take(&mut self.changed);
        match self.store.change(|| self.segment.replace(entries, &spans)) {
            Ok(()) | Err(BookieError::NoSegment) => Ok(count),
            Err(error) => Err(error),
        }
    }

    /// Records that the file has nothing that the orders up to `number` erase.
    pub(crate) fn finish(self, number: u64) -> Result<(), BookieError> {
        self.store.change(|| self.segment.set_erased_under(number))
    }
}
