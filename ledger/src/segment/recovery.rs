//! Seals a segment that an earlier owner left open, at or beyond the last entry that it can have receipted.

use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use geminga_bookie::records::{Ensemble, SegmentRecord, SegmentState, segment_key};
use geminga_bookie::store::Append;
use geminga_bookie::{BookieClient, BookieError, Entry, Missing, Origin, ReadRange, SegmentKey};
use geminga_metadata::{Revision, Txn};
use geminga_wire::policy::Persistence;
use tokio::time::{Instant, timeout_at};

use super::salvage::{Survey, extend_to, unchecked};
use super::tally::{Answer, Verdict, judge};
use super::{Quorum, Stripe};
use crate::{Context, EntryHeader, LedgerError, Stamp};

const BATCH_BYTES: usize = 8 << 20;
/// How long a bookie may be silent before an entry that the others lack counts as absent.
const SILENCE_MAX: Duration = Duration::from_secs(3);

/// What the log's other records say.
#[derive(Clone, Copy)]
pub(crate) struct Known {
    pub(crate) fence: Stamp,
    /// The furthest that any cursor has come.
    pub(crate) acked: Stamp,
}

/// Returns the sealed record, and the revision of the one in metadata, which the caller is to replace with it.
///
/// `guard` holds the new owner's epoch. With `accepts_loss`, it waits for no bookie.
pub(crate) async fn recover(
    context: &Context,
    guard: Txn,
    log: u64,
    (record, revision): (SegmentRecord, Revision),
    Known { fence, acked }: Known,
    accepts_loss: bool,
) -> Result<(SegmentRecord, Revision), LedgerError> {
    let mut recovery = Recovery { context, guard, key: SegmentKey { log, segment: record.id }, record, revision };
    // From here on no bookie makes the segment's file for its old writer.
    recovery.record.set_state(SegmentState::Recovering);
    recovery.store().await?;

    let mut sealed = match recovery.seal(fence).await {
        Err(error @ (LedgerError::Superseded | LedgerError::Metadata(_))) => return Err(error),
        Err(error) if !accepts_loss && recovery.record.write_quorum > 1 => return Err(error),
        Err(error) => {
            let survey = Survey::take(context.bookies(), log, &recovery.record, fence).await?;
            if !(accepts_loss || survey.is_final() && survey.shows_loss()) {
                return Err(error);
            }
            let sealed = survey.seal(acked).await?;
            SegmentRecord { damaged: sealed.members().into_iter().map(String::from).collect(), ..sealed }
        }
        // Nobody knows any more which bookies the old writer left behind.
        Ok(sealed) if sealed.ack_quorum < sealed.write_quorum => unchecked(sealed),
        Ok(sealed) => sealed,
    };
    extend_to(&mut sealed, acked);
    Ok((sealed, recovery.revision))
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
        self.revision = self.context.metadata().settle(txn).await?;
        Ok(())
    }

    /// Loses nothing, or fails.
    async fn seal(&mut self, fence: Stamp) -> Result<SegmentRecord, LedgerError> {
        let before = self.record.before;
        let original = self.record.ensembles[self.record.ensembles.len() - 1].clone();
        let committed = self.seal_off(&original.bookies).await?;
        let start = committed.max(original.first_entry).max(self.record.first_live(fence.sequence));
        let (tail, damaged) = self.read_tail(&original.bookies, start).await?;
        let last = match (tail.last(), before.sequence + start) {
            (Some(entry), _) => {
                let header = EntryHeader::load(&entry.head, self.record.sequence_of(entry.id));
                header.ok_or_else(|| self.stuck("its last entry has an unknown format".into()))?.stamp
            }
            (None, _) if start == 0 => before,
            (None, sequence) if sequence == fence.sequence => fence,
            (None, _) => {
                let range = ReadRange { first: start - 1, last: start - 1, bytes_max: 1, heads_only: true };
                super::read(self.context, self.key.log, &self.record, range).await?[0].header.stamp
            }
        };
        if self.rewrite(&original.bookies, start, &tail).await.is_err() {
            self.rewrite_elsewhere(start, &tail).await?;
        }
        Ok(SegmentRecord { state: SegmentState::Sealed.into(), last: Some(last), damaged, ..self.record.clone() })
    }

    /// Asks all of `bookies` at once. Each answer comes with its slot, and each failure names its bookie.
    fn ask<'a, T: 'a, F: Future<Output = Result<T, BookieError>> + Send + 'a>(
        &'a self,
        bookies: &'a [String],
        question: impl Fn(usize, BookieClient) -> F,
    ) -> FuturesUnordered<BoxFuture<'a, (usize, Result<T, String>)>> {
        let asked = bookies.iter().enumerate().map(|(slot, bookie)| {
            let answer = self.context.bookies().client(bookie).map(|client| question(slot, client));
            Box::pin(async move {
                let answer = async { answer?.await }.await;
                let answer = answer.inspect_err(|error| self.context.bookies().report(bookie, error));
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

    /// Returns the entries from `start` on, and the bookies that have lost some of the segment.
    async fn read_tail(&self, bookies: &[String], start: u64) -> Result<(Vec<Entry>, Vec<String>), LedgerError> {
        let stripe = Stripe::of(&self.record, bookies.len());
        let (mut tail, mut damaged) = (Vec::new(), Vec::new());
        'ask: loop {
            let patience_ends = Instant::now() + SILENCE_MAX;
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
                let answer = match judge(stripe, &answers, id) {
                    Verdict::Present(entry) => {
                        tail.push(entry.clone());
                        continue;
                    }
                    Verdict::End => return Ok((tail, damaged)),
                    Verdict::AskAgain if id > range.first => continue 'ask,
                    Verdict::Wait => asked.next().await,
                    Verdict::EndUnlessFound => match timeout_at(patience_ends, asked.next()).await {
                        Ok(answer) => answer,
                        Err(_) => return Ok((tail, damaged)),
                    },
                    _ => None,
                };
                let Some((slot, answer)) = answer else {
                    excuses.push(format!("too few bookies can say whether entry {id} exists"));
                    return Err(self.stuck(excuses.join("; ")));
                };
                if answer.as_ref().is_ok_and(|found| found.missing == Missing::Unknown)
                    && !damaged.contains(&bookies[slot])
                {
                    damaged.push(bookies[slot].clone());
                }
                answers[slot] = answer.map_err(|excuse| excuses.push(excuse)).map_or(Answer::Failed, Answer::Given);
            }
        }
    }

    /// Brings every entry of `tail` to an ack quorum: one that was found once may have been receipted.
    async fn rewrite(&self, bookies: &[String], start: u64, tail: &[Entry]) -> Result<(), LedgerError> {
        let mut quorum = Quorum::starting_at(start, Stripe::of(&self.record, bookies.len()));
        let (ids, stripe, key) = (quorum.send(tail.len()), quorum.stripe(), self.key);
        let mut answers = self.ask(bookies, |slot, client| async move {
            client.create(key, Origin::Recovery).await?;
            for entries in batches_for(slot, stripe, tail) {
                client.append(Append { key, entries, committed: 0, origin: Origin::Recovery }).await?;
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
        let bookies = self.context.bookies().place(&Persistence::new(write_quorum, write_quorum, ack_quorum))?;
        let newcomers: Vec<_> =
            bookies.iter().filter(|bookie| !self.record.holders().contains(&bookie.as_str())).cloned().collect();
        self.record.other_holders.extend(newcomers);
        self.store().await?;
        self.rewrite(&bookies, start, tail).await?;
        self.record.ensembles.push(Ensemble { first_entry: start, bookies });
        Ok(())
    }
}
