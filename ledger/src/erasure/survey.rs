//! Counts what an order takes from a log. A blank names its erasure, so the count is the same before and after.

use std::sync::Arc;

use geminga_bookie::erasure::{Filter, HashedKeys, Order, Tally};
use geminga_wire::Position;
use geminga_wire::cluster::Runner;
use geminga_wire::pulsar::blanks::Blanks;

use super::stored::StoredLog;
use super::{floor_of, view_in_use};
use crate::{Context, Entry, LedgerError};

pub struct Survey {
    log: u64,
    order: Order,
    counter: Counter,
    stored: Option<StoredLog>,
    /// The sequence number of the last entry that has been looked at.
    pub after: u64,
    pub tally: Tally,
}

#[derive(Clone)]
struct Counter {
    erasure: u64,
    filter: Filter,
    /// In a view, only what its topic's log has no more counts.
    counted_through: Option<Position>,
}

impl Counter {
    fn add(&self, tally: &mut Tally, first: Position, entries: Vec<Entry>) {
        for (entry, Entry { header, body }) in (first.entry..).zip(entries) {
            let head = header.head_at(Position { entry, ..first });
            let found = self.filter.examine(&head, &body).filter(|_| !header.is_marker());
            let blanks = found.as_ref().and_then(|found| Blanks::of(found.body.as_ref().unwrap_or(&body)));
            let count = blanks.map_or(0, |blanks| blanks.count_by(self.erasure)) as u64;
            let is_opaque = found.is_some_and(|found| found.is_opaque);
            if count > 0 || is_opaque || header.is_lost() {
                tally.first_segment.get_or_insert(first.segment);
            }
            if Some(head.position) <= self.counted_through {
                tally.messages += count.min(header.messages.into());
                tally.opaque_batches += u64::from(is_opaque);
            }
        }
    }
}

impl Survey {
    pub fn new(log: u64, erasure: u64, order: Order, keys: Arc<HashedKeys>) -> Self {
        let counter = Counter { erasure, filter: Filter::of(erasure, order.clone(), keys), counted_through: None };
        Self { log, order, counter, stored: None, after: 0, tally: Tally::default() }
    }

    async fn load(&mut self, context: &Context) -> Result<StoredLog, LedgerError> {
        let (metadata, Order { view_of, end, from, .. }) = (context.metadata(), &self.order);
        let stored = StoredLog::load(metadata, self.log, view_of.is_none().then_some(*end)).await?;
        self.counter.counted_through = match *view_of {
            Some(topic) if view_in_use(metadata, topic).await? == Some(self.log) => {
                floor_of(metadata, topic).await?.position()
            }
            Some(_) => None,
            None => Some(Position { segment: u64::MAX, entry: 0 }),
        };
        let start = if view_of.is_none() { stored.count_before((*from).into()) } else { 0 };
        self.after = self.after.max(start).max(stored.floor.stamp.sequence);
        Ok(stored)
    }

    /// Where the order names only entries of this log, the others need not be read.
    fn next_wanted(&self, stored: &StoredLog) -> Option<(u64, u64)> {
        let Order { targets, view_of, .. } = &self.order;
        if targets.is_empty() || view_of.is_some() || targets.iter().any(|target| target.place.is_none()) {
            return (self.after < stored.last).then_some((self.after + 1, stored.last));
        }
        let named = targets.iter().filter_map(|target| stored.sequence_of(target.place?.into()));
        named.filter(|sequence| *sequence > self.after).min().map(|sequence| (sequence, sequence))
    }

    /// From 0 to 1.
    pub fn progress(&self) -> f64 {
        let share = |it: &StoredLog| {
            let done = |sequence: u64| sequence.saturating_sub(it.floor.stamp.sequence) as f64;
            done(self.after) / (done(it.last) + 1.0)
        };
        self.stored.as_ref().map_or(0.0, share)
    }

    /// Reads on. Returns how many bytes that took, or `None` at the end. It can be called again after a failure.
    pub async fn step(&mut self, context: &Context, runner: Runner) -> Result<Option<u64>, LedgerError> {
        let (stored, first, entries) = loop {
            let is_fresh = self.stored.is_none();
            let stored = match self.stored.take() {
                Some(stored) => stored,
                None => self.load(context).await?,
            };
            let Some((first, last)) = self.next_wanted(&stored) else { return Ok(None) };
            match stored.read(context, first, last).await {
                Ok((first, entries)) => break (stored, first, entries),
                Err(error) if is_fresh => return Err(error),
                // The owner may have moved the segment, or raised the floor.
                Err(_) => {}
            }
        };
        let (last, bytes) = (entries.last().map(Entry::sequence), entries.iter().map(|it| it.body.len() as u64).sum());
        let (counter, mut tally) = (self.counter.clone(), self.tally);
        self.tally = runner.run(move || (counter.add(&mut tally, first, entries), tally).1).await;
        self.after = last.unwrap_or(self.after + 1);
        self.stored = Some(stored);
        Ok(Some(bytes))
    }
}
