//! The writer: pipelines entries to the open segment's bookies, and rolls over to the next segment.
//!
//! A failed bookie is replaced by a roll, too (Q6). The segment is sealed at its last committed entry, and the
//! uncommitted ones, which nobody was told of, are written again to a new ensemble. So a writer never changes an ensemble.

mod admission;
mod chunks;
mod deduplication;
mod open_segment;
mod quota;
mod resends;

use std::collections::VecDeque;
use std::task::Context;

use geminga_bookie::SegmentKey;
use geminga_bookie::records::{Ensemble, SegmentRecord, SegmentState, segment_key};
use geminga_metadata::{ABSENT, Error, Revision};
use geminga_wire::policy::Persistence;
use tokio::time::Instant;

pub use self::admission::{Appended, Imported, LogWriter, ProducerSequence};
use self::chunks::ChunkTracker;
pub(crate) use self::deduplication::Deduplicator;
use self::open_segment::{Answer, OpenSegment};
pub use self::quota::QuotaBreach;
pub(crate) use self::quota::breach_of;
pub(crate) use self::resends::{RESENT_ENTRIES_MAX, Resends};
use super::core::{CursorId, Event, LogCore, LogKind, Pending};
use super::cursors::Cursors;
use super::read::Reader;
use crate::records::{Mark, Place};
use crate::transaction::Outcome;
use crate::{Entry, EntryHeader, LedgerError, NewEntry, Stamp};

#[derive(Default)]
pub(crate) struct Writer {
    /// Oldest first, each with its body's checksum.
    uncommitted: VecDeque<(Entry, u32)>,
    /// The stamp of the last entry that was accepted.
    tip: Stamp,
    open: Option<OpenSegment>,
    calls: Pending<Answer>,
    roll: Pending<Result<Rolled, Error>>,
    /// It stays set if the roll fails.
    is_rolling: bool,
    refusal: Option<LedgerError>,
    deduplicator: Deduplicator,
    chunks: ChunkTracker,
    resends: Resends,
}

struct Rolled {
    sealed: Option<SegmentRecord>,
    opened: Option<(SegmentRecord, Persistence)>,
    revision: Revision,
}

impl Writer {
    /// Goes on after the log's end.
    pub(crate) fn resume(core: &LogCore, cursors: &Cursors, deduplicator: Deduplicator, resends: Resends) -> Self {
        let mut writer = Self { deduplicator, resends, ..Self::default() };
        writer.drop_uncommitted(core, cursors);
        writer
    }

    fn drop_uncommitted(&mut self, core: &LogCore, cursors: &Cursors) {
        self.uncommitted = VecDeque::new();
        self.tip = core.end();
        self.chunks.start_over(core, self.deduplicator.has_taken_replicas(cursors));
        self.deduplicator.drop_uncommitted();
        self.resends.forget_after(core.end().sequence);
    }

    pub(crate) fn tip(&self) -> Stamp {
        self.tip
    }

    pub(crate) fn imported(&self, cursors: &Cursors) -> Option<Imported> {
        self.deduplicator.committed_import(cursors).map(Imported::from)
    }

    /// The end, with the chunked messages that are still waited for.
    pub(crate) fn end_as_awaited(&self, core: &LogCore) -> Stamp {
        match core.end() {
            end if end.unfinished_from == 0 || end.sequence < self.tip.sequence => end,
            end => Stamp { unfinished_from: self.chunks.unfinished_from(), ..end },
        }
    }

    /// Nothing is in flight, and no segment is open.
    pub(crate) fn is_closed(&self) -> bool {
        self.uncommitted.is_empty() && self.open.is_none() && !self.is_rolling
    }

    pub(crate) fn is_rolling(&self) -> bool {
        self.is_rolling
    }

    /// Whether entries of the transaction are on their way to being committed.
    pub(crate) fn has_in_flight(&self, core: &LogCore, transaction: u64) -> bool {
        self.resends.has_any_after(core.end().sequence, transaction)
    }

    pub(crate) fn end_transaction(
        &mut self,
        core: &mut LogCore,
        cursors: &mut Cursors,
        number: u64,
        outcome: Outcome,
    ) -> Option<CursorId> {
        self.resends.shrink(core);
        self.deduplicator.end_transaction(core, cursors, number, outcome)
    }

    /// Those that the open segment goes on without.
    pub(crate) fn failed_bookies(&self) -> Vec<String> {
        self.open.iter().flat_map(OpenSegment::failed_bookies).collect()
    }

    /// Since when the open segment has had nothing to write.
    pub(crate) fn idle_since(&self) -> Option<Instant> {
        self.open.as_ref().filter(|_| self.uncommitted.is_empty()).map(OpenSegment::last_append)
    }

    pub(crate) fn close_segment(&mut self, why: &'static str) {
        self.open.iter_mut().for_each(|open| open.close(why));
    }

    pub(crate) fn follow_policy(&mut self, core: &mut LogCore, cursors: &mut Cursors) {
        self.deduplicator.follow_policy(core, cursors);
    }

    /// The log's cursors are gone.
    pub(crate) fn stop_deduplicating(&mut self) {
        self.deduplicator = Deduplicator::default();
    }

    fn push(&mut self, core: &mut LogCore, reader: &mut Reader, mut header: EntryHeader, new: NewEntry) -> u64 {
        let NewEntry { body, sum, chunk, .. } = new;
        self.chunks.note(&mut header, chunk);
        self.resends.note(&header);
        self.tip = header.stamp;
        if core.kind() == LogKind::Volatile {
            core.commit_through(Mark {
                stamp: header.stamp,
                place: Place { segment: 0, entry: header.stamp.sequence - 1 },
            });
            reader.add_committed(core, std::iter::once(Entry { header, body }));
        } else {
            let sum = sum.unwrap_or_else(|| geminga_bookie::Entry::sum_of(&body));
            self.uncommitted.push_back((Entry { header, body }, sum));
        }
        header.stamp.sequence
    }

    pub(crate) fn drive(&mut self, core: &mut LogCore, cursors: &Cursors, now: Instant) {
        if self.is_rolling {
            return;
        }
        let Some(open) = &mut self.open else {
            if !self.uncommitted.is_empty() {
                self.roll(core, cursors, None);
            }
            return;
        };
        open.close_if_due(core, !self.uncommitted.is_empty(), now);
        while open.send_next(core, &self.uncommitted, &mut self.calls, now) {}
        if let Some(cause) = open.reason_to_seal() {
            let sealed = self.seal(core, cause);
            self.roll(core, cursors, sealed);
        }
    }

    /// Gives up the open segment. Returns its record as it is to be stored, and the revision of the one that is.
    fn seal(&mut self, core: &mut LogCore, cause: &str) -> Option<(SegmentRecord, Revision)> {
        let (open, end) = (self.open.take()?, core.end());
        let segment = core.segment_mut(open.key().segment)?;
        segment.await_stragglers(open.stragglers());
        let (state, revision) = (SegmentState::Sealed.into(), segment.revision());
        let record = SegmentRecord {
            state,
            last: Some(end),
            lagging: open.lagging_bookies(),
            earliest_due: open.earliest_due(),
            ..segment.record().clone()
        };
        if core.context().may_log() {
            tracing::info!(topic = %core.topic(), segment = record.id, bytes = end.bytes - record.before.bytes, cause, "sealed a segment");
        }
        Some((record, revision))
    }

    /// Stores the seal, if any, and opens the next segment if entries wait, in one transaction.
    fn roll(&mut self, core: &LogCore, cursors: &Cursors, sealed: Option<(SegmentRecord, Revision)>) {
        let mut next = None;
        if !self.uncommitted.is_empty() {
            let persistence = core.rules_or_error().map(|rules| rules.persistence());
            match persistence.and_then(|persistence| Ok((persistence, core.context().bookies().place(&persistence)?))) {
                Ok(placed) => next = Some(placed),
                // Until the seal is durable, a recovery could still find the entries.
                Err(_) if sealed.is_some() => {}
                Err(refusal) => {
                    self.refusal = Some(refusal);
                    return self.drop_uncommitted(core, cursors);
                }
            }
        }
        let (context, log, end, newest_id) =
            (core.context().clone(), core.id(), core.end_mark(), core.newest_segment());
        let (mut txn, with_end) = (core.guarded(), core.end_recorder());
        // Pulsar takes a replica for a duplicate if an earlier topic of this name had higher ids.
        let needs_highest_id = newest_id == 0 && cursors.subscriptions().any(|(_, cursor)| cursor.is_replicator());
        self.is_rolling = true;
        self.roll.start(async move {
            if let Some((record, revision)) = &sealed {
                txn = txn.replace(segment_key(SegmentKey { log, segment: record.id }), *revision, record);
            }
            let mut opened = None;
            if let Some((persistence, bookies)) = next {
                if needs_highest_id {
                    context.ids().forget_reserved().await;
                }
                // A reader that comes from another cluster drops messages whose ids are lower than those it had there.
                let floor = if newest_id == 0 { context.ids().recent_floor() } else { newest_id };
                let record = SegmentRecord {
                    id: context.ids().next_above(floor).await?,
                    state: SegmentState::Open.into(),
                    write_quorum: persistence.write_quorum,
                    ack_quorum: persistence.ack_quorum,
                    ensembles: vec![Ensemble { first_entry: 0, bookies }],
                    before: end.stamp,
                    follows: Some(end.place),
                    doubted_since: context.clock().apart_since(),
                    ..SegmentRecord::default()
                };
                txn = txn.replace(segment_key(SegmentKey { log, segment: record.id }), ABSENT, &record);
                opened = Some((record, persistence));
            }
            let revision = context.metadata().settle(with_end(txn)).await?;
            Ok(Rolled { sealed: sealed.map(|(record, _)| record), opened, revision })
        });
    }

    /// Takes in one answer.
    pub(crate) fn poll(
        &mut self,
        core: &mut LogCore,
        cursors: &mut Cursors,
        reader: &mut Reader,
        cx: &mut Context<'_>,
    ) -> bool {
        if let Some(answer) = self.calls.next_done(cx) {
            self.hear(core, cursors, reader, answer);
        } else if let Some(outcome) = self.roll.next_done(cx) {
            core.unless_failed(outcome).into_iter().for_each(|rolled| self.end_roll(core, rolled));
        } else {
            return self.chunks.poll(core, cx);
        }
        true
    }

    fn end_roll(&mut self, core: &mut LogCore, Rolled { sealed, opened, revision }: Rolled) {
        self.is_rolling = false;
        self.open = opened.as_ref().map(|(record, quorum)| OpenSegment::begin(core, record, *quorum, &mut self.calls));
        core.adopt_roll(sealed, opened.map(|(record, _)| record), revision);
    }

    fn hear(&mut self, core: &mut LogCore, cursors: &mut Cursors, reader: &mut Reader, answer: Answer) {
        let segment = answer.key.segment;
        // Answers commit entries only while their segment is open.
        let Some(open) = self.open.as_mut().filter(|open| open.key() == answer.key) else {
            let sealed = core.segment_mut(segment).filter(|_| answer.ids.is_some());
            if sealed.is_some_and(|sealed| sealed.hear_straggler(answer.slot, answer.outcome.is_ok())) {
                core.notify(Event::CopiesChanged);
            }
            return;
        };
        let Some((count, entry)) = open.hear(core, &mut self.calls, answer) else { return };
        let (mut before, stamp) = (core.end(), self.uncommitted[count - 1].0.header.stamp);
        core.commit_through(Mark { stamp, place: Place { segment, entry } });
        if stamp.transactional != before.transactional {
            for (Entry { header, .. }, _) in self.uncommitted.range(..count) {
                if header.transaction != 0 {
                    core.visibility_mut().note(before, header);
                }
                before = header.stamp;
            }
            self.resends.shrink(core);
        }
        reader.add_committed(core, self.uncommitted.drain(..count).map(|(entry, _)| entry));
        core.notify(Event::RetentionInputChanged);
        self.deduplicator.remember_committed(core, cursors);
    }
}
