//! Carries out a repair plan on the bookies.

use std::sync::Arc;

use bytes::BytesMut;
use geminga_bookie::records::{BookieLifecycle, SegmentRecord};
use geminga_bookie::store::Append;
use geminga_bookie::{BookieClient, BookieError, Entry, Origin, ReadRange, SegmentKey};

use super::{RepairPlan, RepairTask};
use crate::bookies::bookie_view::BookieInfo;
use crate::segment::{Survey, gather, read_offloaded};
use crate::{Context, LedgerError, SharedFence, Stamp};

const STEP_BYTES: u32 = 1 << 20;
const STEP_ENTRIES: u64 = 16_384;
/// After this many entries that nobody supplies, it leaves the rest for the next try.
const MISSES_MAX: u32 = 64;

#[derive(Debug, thiserror::Error)]
pub(crate) enum RepairError {
    #[error("{bookie}: {error}")]
    Target { bookie: String, error: BookieError },
    #[error(transparent)]
    Source(#[from] LedgerError),
    #[error("the segment was deleted meanwhile")]
    Overtaken,
}

pub(crate) struct RepairJob {
    context: Arc<Context>,
    log: u64,
    record: SegmentRecord,
    /// Follows the log's, so that nothing behind it is copied.
    fence: SharedFence,
    /// The offload store's copy cannot take the bookies' place then, and so is a source for them.
    is_deletion_paused: bool,
}

impl RepairJob {
    pub(crate) fn new(
        context: Arc<Context>,
        log: u64,
        record: SegmentRecord,
        fence: SharedFence,
        is_deletion_paused: bool,
    ) -> Self {
        Self { context, log, record, fence, is_deletion_paused }
    }

    /// Returns the record to store.
    pub(crate) async fn run(self, RepairPlan { task, outcome }: RepairPlan) -> Result<SegmentRecord, RepairError> {
        match task {
            RepairTask::None => {}
            RepairTask::Discard(bookie) => {
                let discarded = async { self.context.bookies().client(&bookie)?.discard(self.key()).await };
                discarded.await.map_err(|error| RepairError::Target { bookie, error })?;
            }
            RepairTask::Fill(bookies) => {
                let _turn = self.context.throttle().turn().await;
                for bookie in &bookies {
                    match self.fill(bookie, &outcome).await {
                        Err(RepairError::Source(error)) => return self.give_up_only_copy(error).await,
                        filled => filled?,
                    }
                }
            }
        }
        Ok(outcome)
    }

    fn key(&self) -> SegmentKey {
        SegmentKey { log: self.log, segment: self.record.id }
    }

    fn fence(&self) -> Stamp {
        self.fence.get()
    }

    async fn fill(&self, bookie: &str, outcome: &SegmentRecord) -> Result<(), RepairError> {
        let refused = |error| RepairError::Target { bookie: bookie.into(), error };
        let client = self.context.bookies().client(bookie).map_err(refused)?;
        // A member that only lagged has checked what it took.
        let heads_only = self.record.members().contains(&bookie) && !self.record.damaged.iter().any(|id| id == bookie);
        let (mut next, mut has_file, mut misses, mut last_miss) = (0, false, 0, None);
        loop {
            let live = self.record.live_entries(self.fence().sequence);
            next = next.max(live.start);
            if live.is_empty() {
                return Err(RepairError::Overtaken);
            } else if next >= live.end || misses >= MISSES_MAX {
                return last_miss
                    .filter(|(entry, _)| *entry >= live.start || next < live.end)
                    .map_or(Ok(()), |(_, error)| Err(RepairError::Source(error)));
            }
            if !std::mem::replace(&mut has_file, true) {
                client.create(self.key(), Origin::Repair).await.map_err(refused)?;
            }
            let last = live.end.min(next + STEP_ENTRIES) - 1;
            let held = client
                .verify(self.key(), ReadRange { first: next, last, bytes_max: STEP_BYTES, heads_only })
                .await
                .map_err(refused)?;
            self.context.throttle().pay(held.bytes).await;
            let through = held.through.clamp(next, last);
            let lacked: Vec<u64> =
                (next..=through).filter(|entry| !held.has(*entry) && outcome.expects(bookie, *entry)).collect();
            let mut rest = &lacked[..];
            while misses < MISSES_MAX
                && let Some(&first) = rest.first()
            {
                let done = match self.copy(&client, bookie, rest).await {
                    Ok(through) => through,
                    Err(RepairError::Source(error)) => {
                        // An entry whose replicas are all known to be away cost nothing to try.
                        misses += u32::from(self.has_source(bookie, first));
                        last_miss = Some((first, error));
                        first
                    }
                    Err(other) => return Err(other),
                };
                let resume = (done + 1).max(self.record.first_live(self.fence().sequence));
                rest = &rest[rest.partition_point(|entry| *entry < resume)..];
            }
            next = if rest.is_empty() { through + 1 } else { next };
        }
    }

    fn has_source(&self, target: &str, entry: u64) -> bool {
        let bookie_view = self.context.bookies().bookie_view();
        let outsiders = self.record.other_holders.iter().chain(&self.record.former_holders).map(String::as_str);
        // One that counts as lost for a failed disk may still read.
        let may_answer =
            |info: &BookieInfo| info.answers() || (self.record.write_quorum == 1 && !info.lifecycle.is_over());
        // Restored metadata may have forgotten that the stripe was narrowed, which gave the entry to another member.
        let is_last_resort = self.record.write_set(entry).all(|it| it == target || bookie_view.is_gone(it));
        self.record
            .write_set(entry)
            .chain(outsiders)
            .chain(self.record.members().into_iter().filter(|_| is_last_resort && self.record.doubts(target)))
            .any(|bookie| bookie != target && bookie_view.is(bookie, may_answer))
    }

    /// From other bookies than `target`, or else from the offload store.
    async fn read(&self, target: &str, range: ReadRange) -> Result<Vec<Entry>, LedgerError> {
        let failure = if self.has_source(target, range.first) {
            match gather(self.context.bookies(), self.log, &self.record, range).await {
                Ok(found) => return Ok(found.into_iter().map(|(_, stored)| stored).collect()),
                Err(error) => error,
            }
        } else {
            let reason = "no other bookie that should have it answers".into();
            LedgerError::Unreadable { segment: self.record.id, entry: range.first, reason }
        };
        if self.record.parts().is_empty() || !self.is_deletion_paused {
            return Err(failure);
        }
        let found = read_offloaded(&self.context, self.log, &self.record, range).await.map_err(|_| failure)?;
        let mut arena = BytesMut::new();
        Ok((range.first..).zip(found).map(|(id, it)| Entry::new(id, it.header.store(&mut arena), it.body)).collect())
    }

    /// Copies the first of the entries `lacked`, and as many more as one read gives. Returns the last id that it read.
    async fn copy(&self, client: &BookieClient, bookie: &str, lacked: &[u64]) -> Result<u64, RepairError> {
        let (first, last) = (lacked[0], lacked[lacked.len() - 1]);
        let read = self.read(bookie, ReadRange { first, last, bytes_max: STEP_BYTES, heads_only: false }).await?;
        let (through, first_live) = (first + read.len() as u64 - 1, self.record.first_live(self.fence().sequence));
        let is_wanted = |id: u64| id >= first_live && lacked.binary_search(&id).is_ok();
        let entries: Vec<_> = read.into_iter().filter(|entry| is_wanted(entry.id)).collect();
        let bytes: u64 = entries.iter().map(|entry| entry.size() as u64).sum();
        if !entries.is_empty() {
            let appended = client.append(Append { key: self.key(), entries, committed: 0, origin: Origin::Repair });
            appended.await.map_err(|error| RepairError::Target { bookie: bookie.into(), error })?;
        }
        metrics::counter!("geminga_repair_copied_bytes_total").increment(bytes);
        self.context.throttle().pay(bytes).await;
        Ok(through)
    }

    /// With a single copy there is nobody to wait for, unless its directory may only have been left unmounted.
    async fn give_up_only_copy(&self, error: LedgerError) -> Result<SegmentRecord, RepairError> {
        let bookie_view = self.context.bookies().bookie_view();
        let is_retired = |bookie: &str| bookie_view.is(bookie, |info| info.lifecycle == BookieLifecycle::Retired);
        let has_verdict = |bookie: &&str| is_retired(bookie) || bookie_view.is(bookie, BookieInfo::answers);
        let is_only_copy = self.record.write_quorum == 1 && self.record.parts().is_empty();
        let Some(last) = self.record.last.filter(|_| is_only_copy && self.record.members().iter().all(has_verdict))
        else {
            return Err(error.into());
        };
        let fence = self.fence();
        let survey = Survey::take(self.context.bookies(), self.log, &self.record, fence).await?;
        // What a trim took meanwhile looks like a hole.
        if self.fence() != fence || !survey.silent().iter().all(|bookie| is_retired(bookie)) {
            return Err(error.into());
        }
        let record = survey.write_off(last).await?;
        if record == self.record { Err(error.into()) } else { Ok(record) }
    }
}
