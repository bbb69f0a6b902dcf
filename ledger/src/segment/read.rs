use std::collections::VecDeque;

use futures_util::stream::{FuturesUnordered, StreamExt};
use geminga_bookie::erasure::Filter;
use geminga_bookie::records::SegmentRecord;
use geminga_bookie::{Entry as Stored, ReadRange, SegmentKey};
use geminga_wire::Position;
use tokio::time::Instant;

use crate::model::stamps::PAGE_HEADERS;
use crate::{BookiePool, Context, Entry, EntryHeader, LedgerError};

/// Reads committed entries from `range.first` on, at least one, without the messages that are erased (R3).
pub(crate) async fn read(
    context: &Context,
    log: u64,
    record: &SegmentRecord,
    range: ReadRange,
) -> Result<Vec<Entry>, LedgerError> {
    // An order that ends during the read may not have been carried out when that began.
    let settled = context.erasures().of(log).map_or(0, |orders| orders.settled);
    let mut entries = read_stored(context, log, record, range).await?;
    if let Some(orders) = context.erasures().of(log).filter(|_| !range.heads_only) {
        let in_store = record.offload.as_ref().filter(|offload| !offload.parts.is_empty());
        let filter = orders.all.between(in_store.map_or(settled, |it| it.erased_under.min(settled)), u64::MAX);
        blank_all(&mut entries, record.id, range.first, &filter);
    }
    Ok(entries)
}

/// For consecutive entries of a segment. Returns whether the filter has taken anything.
pub(crate) fn blank_all(entries: &mut [Entry], segment: u64, first: u64, filter: &Filter) -> bool {
    (first..).zip(entries).fold(false, |any, (entry, it)| it.blank(Position { segment, entry }, filter) | any)
}

/// The same as the holders give them. An entry that was written off reads as a stand-in.
pub(crate) async fn read_stored(
    context: &Context,
    log: u64,
    record: &SegmentRecord,
    range: ReadRange,
) -> Result<Vec<Entry>, LedgerError> {
    let first = record.sequence_of(range.first);
    if let Some(loss) = record.loss_at(first) {
        let sequences = (first..=loss.last.sequence.min(record.sequence_of(range.last))).take(PAGE_HEADERS);
        return Ok(sequences
            .map(|sequence| Entry { header: EntryHeader::of_lost(loss, sequence), body: Default::default() })
            .collect());
    }
    if !record.is_cold() {
        match gather(context.bookies(), log, record, range).await {
            Ok(found) => {
                return Ok(found.into_iter().map(|(header, stored)| Entry { header, body: stored.body }).collect());
            }
            Err(error) if record.parts().is_empty() => return Err(error),
            Err(_) => {}
        }
    }
    let read = super::read_offloaded::read(context, log, record, range).await;
    read.map_err(|error| LedgerError::Unreadable { segment: record.id, entry: range.first, reason: error.to_string() })
}

/// The entries as bookies hold them, from `range.first` on, at least one. Another replica is asked for each that one lacks.
pub(crate) async fn gather(
    pool: &BookiePool,
    log: u64,
    record: &SegmentRecord,
    mut range: ReadRange,
) -> Result<Vec<(EntryHeader, Stored)>, LedgerError> {
    // A bookie that has come back may still have what was written off.
    if let Some(loss) = record.losses.iter().find(|loss| loss.before.sequence >= record.sequence_of(range.first)) {
        range.last = range.last.min(record.first_live(loss.before.sequence) - 1);
    }
    let mut reading = Reading { pool, key: SegmentKey { log, segment: record.id }, record, ahead: VecDeque::new() };
    let mut entries = Vec::new();
    while range.first <= range.last {
        if reading.has_next(range.first) {
            entries.extend(reading.ahead.pop_front());
            range.first += 1;
            continue;
        }
        match reading.ask(range).await {
            // The first answer that helps sets the horizon, which bounds the whole read.
            Ok(through) if entries.is_empty() => {
                range.last = range.last.min(through);
                entries.reserve(reading.ahead.len());
            }
            Ok(_) => {}
            Err(reason) if entries.is_empty() => {
                return Err(LedgerError::Unreadable { segment: record.id, entry: range.first, reason });
            }
            Err(_) => break,
        }
    }
    Ok(entries)
}

struct Reading<'a> {
    pool: &'a BookiePool,
    key: SegmentKey,
    record: &'a SegmentRecord,
    /// In the order of their ids. Replicas may have given the same one.
    ahead: VecDeque<(EntryHeader, Stored)>,
}

impl Reading<'_> {
    /// Drops what comes before `id`, and says whether that is then the first.
    fn has_next(&mut self, id: u64) -> bool {
        while self.ahead.front().is_some_and(|(_, stored)| stored.id < id) {
            self.ahead.pop_front();
        }
        self.ahead.front().is_some_and(|(_, stored)| stored.id == id)
    }

    /// Asks replicas in turn, and beside a slow one, until one has `range.first`. Returns how far that one looked.
    async fn ask(&mut self, range: ReadRange) -> Result<u64, String> {
        let (pool, key, record) = (self.pool, self.key, self.record);
        let mut replicas: Vec<_> = record.write_set(range.first).collect();
        replicas.sort_by_cached_key(|bookie| (pool.reluctance(bookie), record.doubts(bookie)));
        replicas.extend(record.other_holders.iter().chain(&record.former_holders).map(String::as_str));
        // Restored metadata may have forgotten that the stripe was narrowed.
        if record.write_set(range.first).all(|bookie| record.doubts(bookie)) {
            let others = Vec::from_iter(record.members().into_iter().filter(|member| !replicas.contains(member)));
            replicas.extend(others);
        }
        let mut unasked = replicas.into_iter().peekable();
        let (mut answers, mut awaited, mut excuses) = (FuturesUnordered::new(), Vec::new(), Vec::new());
        loop {
            if let Some(bookie) = unasked.next() {
                let asked_at = Instant::now();
                awaited.push(bookie);
                answers.push(async move {
                    (bookie, asked_at, async { pool.client(bookie)?.read(key, range, false).await }.await)
                });
            }
            let answer = match unasked.peek() {
                Some(_) => tokio::time::timeout(pool.read_patience(), answers.next()).await,
                None => Ok(answers.next().await),
            };
            let Ok(answer) = answer else {
                metrics::counter!("geminga_speculative_reads_total").increment(1);
                continue;
            };
            let (bookie, asked_at, answer) = answer.ok_or_else(|| excuses.join("; "))?;
            match answer {
                Ok(found) => {
                    pool.report_read_time(asked_at.elapsed());
                    self.ahead.reserve(found.entries.len());
                    self.ahead.extend(found.entries.into_iter().filter_map(|stored| {
                        Some((EntryHeader::load(&stored.head, record.sequence_of(stored.id))?, stored))
                    }));
                    self.ahead.make_contiguous().sort_unstable_by_key(|(_, stored)| stored.id);
                    if self.has_next(range.first) {
                        awaited
                            .iter()
                            .take_while(|earlier| **earlier != bookie)
                            .for_each(|slow| pool.report_overtaken(slow));
                        return Ok(found.through);
                    }
                    excuses.push(format!("{bookie} has no sound copy"));
                }
                Err(error) => excuses.push(format!("{bookie}: {error}")),
            }
            awaited.retain(|other| *other != bookie);
        }
    }
}
