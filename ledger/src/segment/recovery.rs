//! Seals a segment that an earlier owner left open, at or beyond the last entry that it can have receipted.

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use geminga_bookie::records::{Ensemble, SegmentRecord, SegmentState, segment_key};
use geminga_bookie::store::Append;
use geminga_bookie::{BookieClient, BookieError, Entry, ReadRange, SegmentKey};
use geminga_metadata::{Revision, Txn};
use geminga_wire::admin::Persistence;

use super::tally::{Answer, Verdict, judge};
use super::{Quorum, Stripe};
use crate::{Context, Head, LedgerError, Stamp};

const BATCH_BYTES: usize = 8 << 20;

/// Returns the sealed record, and the revision of the one in metadata, which the caller is to replace with it.
///
/// `guard` holds the new owner's epoch.
pub(crate) async fn recover(
    context: &Context,
    guard: Txn,
    log: u64,
    (record, revision): (SegmentRecord, Revision),
    fence: Stamp,
) -> Result<(SegmentRecord, Revision), LedgerError> {
    let mut recovery = Recovery { context, guard, key: SegmentKey { log, segment: record.id }, record, revision };
    // From here on no bookie makes the segment's file for its old writer.
    recovery.record.set_state(SegmentState::Recovering);
    recovery.store().await?;

    let before = recovery.record.before;
    let original = recovery.record.ensembles[recovery.record.ensembles.len() - 1].clone();
    let committed = recovery.seal_off(&original.bookies).await?;
    let start = committed.max(original.first_entry).max(fence.sequence.saturating_sub(before.sequence));
    let tail = recovery.read_tail(&original.bookies, start).await?;
    let last = match (tail.last(), before.sequence + start) {
        (Some(entry), _) => {
            let head = Head::load(&entry.head, before.sequence + entry.id + 1);
            head.ok_or_else(|| recovery.stuck("its last entry has an unknown format".into()))?.stamp
        }
        (None, _) if start == 0 => before,
        (None, sequence) if sequence == fence.sequence => fence,
        (None, _) => {
            let range = ReadRange { first: start - 1, last: start - 1, bytes_max: 1, heads_only: true };
            super::read(&context.bookies, log, &recovery.record, range).await?[0].head.stamp
        }
    };
    if recovery.rewrite(&original.bookies, start, &tail).await.is_err() {
        recovery.rewrite_elsewhere(start, &tail).await?;
    }
    recovery.record.set_state(SegmentState::Sealed);
    recovery.record.last = Some(last);
    Ok((recovery.record, recovery.revision))
}

/// One slot's share of `tail`, in appends of a bounded size.
fn batches_for(slot: usize, stripe: Stripe, tail: &[Entry]) -> Vec<Vec<Entry>> {
    let (mut batches, mut bytes) = (Vec::<Vec<Entry>>::new(), 0);
    for entry in tail.iter().filter(|entry| stripe.includes(entry.id, slot)) {
        match batches.last_mut().filter(|_| bytes < BATCH_BYTES) {
            Some(batch) => batch.push(entry.clone()),
            None => {
                batches.push(vec![entry.clone()]);
                bytes = 0;
            }
        }
        bytes += entry.size();
    }
    batches
}

struct Recovery<'a> {
    context: &'a Context,
    guard: Txn,
    key: SegmentKey,
    record: SegmentRecord,
    revision: Revision,
}

impl Recovery<'_> {
    fn stuck(&self, reason: String) -> LedgerError {
        LedgerError::Unrecovered { segment: self.key.segment, reason }
    }

    async fn store(&mut self) -> Result<(), LedgerError> {
        let txn = self.guard.clone().replace(segment_key(self.key), self.revision, &self.record);
        self.revision = self.context.metadata.settle(txn).await?;
        Ok(())
    }

    /// Asks all of `bookies` at once. Each answer comes with its slot, and each failure names its bookie.
    fn ask<'a, T: 'a, F: Future<Output = Result<T, BookieError>> + Send + 'a>(
        &'a self,
        bookies: &'a [String],
        question: impl Fn(usize, BookieClient) -> F,
    ) -> FuturesUnordered<BoxFuture<'a, (usize, Result<T, String>)>> {
        let asked = bookies.iter().enumerate().map(|(slot, bookie)| {
            let answer = self.context.bookies.client(bookie).map(|client| question(slot, client));
            Box::pin(async move {
                let answer = async { answer?.await }.await;
                let answer = answer.inspect_err(|error| self.context.bookies.report(bookie, error));
                (slot, answer.map_err(|error| format!("{bookie}: {error}")))
            }) as BoxFuture<'a, _>
        });
        asked.collect()
    }

    /// Returns once the old writer can commit nothing more, with a count of entries that it did commit.
    async fn seal_off(&self, bookies: &[String]) -> Result<u64, LedgerError> {
        let stripe = Stripe::of(&self.record, bookies.len());
        let mut answers = self.ask(bookies, |_, client| client.seal_off(self.key));
        let (mut counts, mut excuses) = (vec![None; bookies.len()], Vec::new());
        while let Some((slot, answer)) = answers.next().await {
            counts[slot] = answer.map_err(|excuse| excuses.push(excuse)).ok();
            if stripe.every_write_set_has(stripe.veto(), |slot| counts[slot].is_some()) {
                return Ok(counts.into_iter().flatten().max().unwrap_or(0));
            }
        }
        Err(self.stuck(excuses.join("; ")))
    }

    async fn read_tail(&self, bookies: &[String], start: u64) -> Result<Vec<Entry>, LedgerError> {
        let stripe = Stripe::of(&self.record, bookies.len());
        let mut tail = Vec::new();
        'ask: loop {
            let range = ReadRange {
                first: start + tail.len() as u64,
                last: u64::MAX,
                bytes_max: BATCH_BYTES as u32,
                heads_only: false,
            };
            // These reads seal off too: a bookie that says "absent" must not take the entry afterwards.
            let mut asked = self.ask(bookies, |_, client| client.read(self.key, range, true));
            let mut answers: Vec<_> = bookies.iter().map(|_| Answer::Awaited).collect();
            let mut excuses = Vec::new();
            loop {
                let id = start + tail.len() as u64;
                match judge(stripe, &answers, id) {
                    Verdict::Present(entry) => tail.push(entry.clone()),
                    Verdict::End => return Ok(tail),
                    Verdict::Lost => {
                        tracing::error!(
                            segment = self.key.segment,
                            entry = id,
                            "the only copy is damaged; anything from this entry on is lost"
                        );
                        metrics::counter!("geminga_segments_sealed_with_loss_total").increment(1);
                        return Ok(tail);
                    }
                    Verdict::AskAgain if id > range.first => continue 'ask,
                    Verdict::Wait if !asked.is_empty() => {
                        let Some((slot, answer)) = asked.next().await else { continue };
                        answers[slot] =
                            answer.map_err(|excuse| excuses.push(excuse)).map_or(Answer::Failed, Answer::Given);
                    }
                    _ => {
                        excuses.push(format!("too few bookies can say whether entry {id} exists"));
                        return Err(self.stuck(excuses.join("; ")));
                    }
                }
            }
        }
    }

    /// Brings every entry of `tail` to an ack quorum: one that was found once may have been receipted.
    async fn rewrite(&self, bookies: &[String], start: u64, tail: &[Entry]) -> Result<(), LedgerError> {
        let mut quorum = Quorum::starting_at(start, Stripe::of(&self.record, bookies.len()));
        let (ids, stripe, key) = (quorum.send(tail.len()), quorum.stripe, self.key);
        let mut answers = self.ask(bookies, |slot, client| async move {
            client.create(key, true).await?;
            for entries in batches_for(slot, stripe, tail) {
                client.append(Append { key, entries, committed: 0, for_recovery: true }).await?;
            }
            Ok(())
        });
        let mut excuses = Vec::new();
        while quorum.in_flight() > 0 {
            match answers.next().await {
                Some((slot, Ok(()))) => drop(quorum.acknowledge(slot, ids.clone())),
                Some((_, Err(excuse))) => excuses.push(excuse),
                None => return Err(self.stuck(excuses.join("; "))),
            }
        }
        Ok(())
    }

    /// The replacements are recorded as holders first, and as an ensemble only with the seal: a second recovery must
    /// still read the original one.
    async fn rewrite_elsewhere(&mut self, start: u64, tail: &[Entry]) -> Result<(), LedgerError> {
        let (write_quorum, ack_quorum) = (self.record.write_quorum, self.record.ack_quorum);
        let bookies = self.context.bookies.place(&Persistence::new(write_quorum, write_quorum, ack_quorum))?;
        let newcomers: Vec<_> =
            bookies.iter().filter(|bookie| !self.record.holders().contains(&bookie.as_str())).cloned().collect();
        self.record.other_holders.extend(newcomers);
        self.store().await?;
        self.rewrite(&bookies, start, tail).await?;
        self.record.ensembles.push(Ensemble { first_entry: start, bookies });
        Ok(())
    }
}
