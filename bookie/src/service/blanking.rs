//! Carries out the orders to erase keys and single messages. Nobody has to ask: the bookie follows metadata.
//!
//! Each file says up to which of its log's orders it is clean. One that lags, as after an absence, is served blanked
//! until it has been rewritten (R8). One that is clean, or is being made so, takes only blanked entries.

use std::collections::BTreeMap;
use std::time::Duration;

use geminga_metadata::Revision;
use geminga_wire::Backoff;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::BookieCore;
use crate::erasure::Orders;
use crate::holds::hold_on;
use crate::keys::CLUSTER_POLICIES;
use crate::records::ClusterPause;
use crate::store::{Append, Rewrite, Store};
use crate::{BookieError, Found, ReadRange, SegmentKey, Unerased};

/// Orders that come together share a pass.
const GATHERING: Duration = Duration::from_millis(100);
const LOOK_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Blanker {
    orders: Orders,
    /// By log, since the bookie started.
    passes: Mutex<BTreeMap<u64, Pass>>,
    problems: Mutex<BTreeMap<u64, BookieError>>,
    /// With a segment of each log, which no order may have reached.
    orphans: Mutex<Option<(Revision, BTreeMap<u64, u64>)>>,
    /// Held from the blanking of appends until they are stored, so that a pass can wait for those that knew no better.
    intake: Mutex<()>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Pass {
    number: u64,
    is_done: bool,
}

impl Blanker {
    pub(super) fn new(orders: Orders) -> Self {
        Self {
            orders,
            passes: Mutex::default(),
            problems: Mutex::default(),
            orphans: Mutex::default(),
            intake: Mutex::new(()),
        }
    }

    /// [`Store::commit`].
    pub(super) fn commit(
        &self,
        store: &Store,
        mut appends: Vec<Append>,
        done: impl FnMut(usize, Result<(), BookieError>),
    ) {
        let _intake = self.intake.lock();
        for Append { key, entries, .. } in &mut appends {
            if let Some(orders) = self.orders.of(key.log) {
                let passing = self.passes.lock().get(&key.log).map_or(0, |pass| pass.number);
                orders.recent.between(0, store.erased_under(*key).max(passing)).apply_to(*key, entries);
            }
        }
        store.commit(appends, done);
    }

    /// [`Store::read`]. Until an order has ended, it is the brokers who apply it.
    pub(super) fn read(&self, store: &Store, key: SegmentKey, range: &ReadRange) -> Result<Found, BookieError> {
        let orders = self.orders.of(key.log).filter(|_| !range.heads_only);
        let filter = orders.map(|orders| orders.all.between(store.erased_under(key), orders.settled));
        let mut found = store.read(key, range)?;
        filter.into_iter().for_each(|filter| filter.apply_to(key, &mut found.entries));
        Ok(found)
    }

    fn is_clean(&self, log: u64, number: u64) -> bool {
        self.passes.lock().get(&log).is_some_and(|pass| pass.is_done && pass.number >= number)
    }

    /// What the sweep after the restore with this revision has kept.
    pub(super) fn note_orphans(&self, restore: Revision, files: impl Iterator<Item = SegmentKey>) {
        *self.orphans.lock() = Some((restore, files.map(|key| (key.log, key.segment)).collect()));
    }

    pub(super) fn unerased(
        &self,
        store: &Store,
        restore: Revision,
        mut orders: Vec<(u64, u64)>,
    ) -> Result<Unerased, BookieError> {
        orders.retain(|(log, number)| !self.is_clean(*log, *number));
        let problem = orders.iter().find_map(|(log, _)| self.problems.lock().get(log).map(ToString::to_string));
        let swept = self.orphans.lock().clone().filter(|(after, _)| *after == restore && orders.is_empty());
        let Some((_, logs)) = swept else { return Ok(Unerased { orphans: None, problem }) };
        let name = |(log, segment)| Ok((log, store.topic_of(SegmentKey { log, segment })?));
        Ok(Unerased { orphans: Some(logs.into_iter().map(name).collect::<Result<_, BookieError>>()?), problem })
    }
}

/// Goes through the files.
pub(super) struct Passes<'a> {
    pub(super) core: &'a BookieCore,
}

impl Passes<'_> {
    /// For a file that has just been made. Under a legal hold it takes copies as they are, and has its turn afterwards.
    pub(super) async fn stamp_new_file(&self, key: SegmentKey) -> Result<(), BookieError> {
        let Some(orders) = self.core.blanker.orders.of(key.log) else { return Ok(()) };
        let is_suspended = orders.settled < orders.latest && hold_on(&self.core.metadata, key.log).await?.is_some();
        if is_suspended {
            self.core.blanker.passes.lock().remove(&key.log);
        }
        let (store, number) = (self.core.store.clone(), if is_suspended { orders.settled } else { orders.latest });
        let stamp = move || Rewrite::begin(store, key, &orders.all)?.map_or(Ok(()), |rewrite| rewrite.finish(number));
        self.core.runner.run(stamp).await
    }

    pub(super) async fn run(self) {
        let (mut changes, mut backoff) = (self.core.blanker.orders.mirror().changes(), Backoff::from_millis(200, 5000));
        loop {
            changes = changes.resubscribe();
            let problems = self.blank_all().await;
            let has_failed = !problems.is_empty();
            *self.core.blanker.problems.lock() = problems;
            let rest = if has_failed { backoff.next_delay() } else { LOOK_INTERVAL };
            if tokio::time::timeout(rest, changes.recv()).await.is_ok() {
                backoff.reset();
                tokio::time::sleep(GATHERING).await;
            }
        }
    }

    /// Returns why each log that is left has failed.
    async fn blank_all(&self) -> BTreeMap<u64, BookieError> {
        let (mut logs, mut problems) = (self.core.blanker.orders.logs(), BTreeMap::new());
        self.core.blanker.passes.lock().retain(|log, _| logs.contains_key(log));
        logs.retain(|log, number| !self.core.blanker.is_clean(*log, *number));
        let mut work = Vec::new();
        for (log, number) in logs {
            match self.begin_pass(log, number).await {
                Ok(files) => work.push((files, log, number)),
                Err(error) => drop(problems.insert(log, error)),
            }
        }
        if work.is_empty() {
            return problems;
        }
        // The journal may also have what is left of files that are gone.
        let (blanker, store) = (self.core.blanker.clone(), self.core.store.clone());
        let emptied = self.core.runner.run(move || {
            drop(blanker.intake.lock());
            store.empty_journal()
        });
        let emptied = emptied.await;
        work.sort();
        for (_, log, number) in work {
            let outcome = async { emptied.clone().map(|()| self.blank_log(log, number))?.await }.await;
            let mut passes = self.core.blanker.passes.lock();
            match outcome {
                Ok(()) => drop(passes.entry(log).and_modify(|pass| pass.is_done = true)),
                Err(error) => drop((passes.remove(&log), problems.insert(log, error))),
            }
        }
        problems
    }

    /// Returns how many files it has to go through.
    async fn begin_pass(&self, log: u64, number: u64) -> Result<usize, BookieError> {
        let files = self.core.on_disk(move |store| store.files_before_order(log, number)).await?;
        if let Some(first) = files.first() {
            drop(self.permit_blanking(*first).await?);
        }
        self.core.blanker.passes.lock().insert(log, Pass { number, is_done: false });
        Ok(files.len())
    }

    /// Metadata that has gone back may have forgotten a legal hold.
    async fn permit_blanking(&self, key: SegmentKey) -> Result<impl Send + '_, BookieError> {
        if self.core.stored::<ClusterPause>(CLUSTER_POLICIES).await?.follows_restore {
            return Err(BookieError::NoMetadata("all deletion is paused after a restore".into()));
        }
        self.core.check_unheld(key).await
    }

    async fn blank_log(&self, log: u64, number: u64) -> Result<(), BookieError> {
        let Some(orders) = self.core.blanker.orders.of(log).filter(|orders| orders.latest >= number) else {
            return Err(BookieError::NoMetadata("its orders have changed".into()));
        };
        orders.damage.clone().map_or(Ok(()), Err)?;
        for key in self.core.on_disk(move |store| store.files_before_order(log, number)).await? {
            let (store, filter) = (self.core.store.clone(), orders.all.between(0, number));
            if let Some(rewrite) = self.core.runner.run(move || Rewrite::begin(store, key, &filter)).await? {
                self.blank_file(key, rewrite, number).await?;
            }
        }
        Ok(())
    }

    async fn blank_file(&self, key: SegmentKey, mut rewrite: Rewrite, number: u64) -> Result<(), BookieError> {
        let (mut replaced, mut is_marked) = (0, false);
        let record = self.core.record(key).await?;
        rewrite.length = record.map_or(Some(0), |record| Some(record.last?.sequence - record.before.sequence));
        while !rewrite.is_done() {
            let began = Instant::now();
            let read;
            (read, rewrite) = self.core.on_disk(move |_| (rewrite.search(), rewrite)).await;
            metrics::counter!("geminga_bookie_erasure_read_bytes_total").increment(read?);
            if rewrite.has_changes() {
                if !std::mem::replace(&mut is_marked, true) {
                    self.core.marks.before_change(self.core).await?;
                }
                let _unheld = self.permit_blanking(key).await?;
                let count;
                (count, rewrite) = self.core.on_disk(move |_| (rewrite.apply(), rewrite)).await;
                replaced += count?;
            }
            // Producers and consumers keep half of the disk.
            tokio::time::sleep(began.elapsed()).await;
        }
        metrics::counter!("geminga_bookie_rewritten_entries_total").increment(replaced as u64);
        metrics::counter!("geminga_bookie_rewritten_files_total").increment((replaced > 0).into());
        self.core.on_disk(move |_| rewrite.finish(number)).await
    }
}
