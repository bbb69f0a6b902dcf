//! Copies what a topic has hidden into a new log. The fence never moves back (R1).
//!
//! The new log is a draft until it is whole. One whose broker dies or gives up is deleted.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::TryFutureExt;
use futures_util::future::try_join_all;
use geminga_metadata::{ABSENT, Error, LeaseId, Metadata, Txn, WriteMode};
use geminga_wire::clock::Millis;
use geminga_wire::policy::Retention;
use geminga_wire::{Backoff, Position, TopicName};

use crate::history::DeletionRecord;
use crate::keys::{self, epoch_key};
use crate::policy::Rules;
use crate::records::{EpochRecord, LogRef, LogState, Mark, TopicRecord};
use crate::transaction::TransactionRecord;
use crate::transaction::checkpoint::undecided_in;
use crate::{Amount, Chunk, Context, Entry, LedgerError, ManagedLog, NewEntry, QuotaBreach, Scan, erasure};

const UNCOMMITTED_BYTES_MAX: u64 = 4 << 20;
const READ_ATTEMPTS_MAX: usize = 8;
const WRITE_ATTEMPTS_MAX: usize = 8;

/// The logs that no topic names, with the names that they have had.
pub async fn unnamed_logs(metadata: &Metadata) -> Result<Vec<LogRef>, Error> {
    Ok(metadata.list_all(keys::PENDING_DELETIONS).await?.items.iter().filter_map(|item| item.decode().ok()).collect())
}

/// What such a log still stores, with its view if it has a tombstone.
pub async fn stored_in(metadata: &Metadata, log: u64) -> Result<Amount, Error> {
    let has_tombstone = has_tombstone(metadata, log).await?;
    let view = metadata.read::<LogState>(&keys::state_key(log)).await?.and_then(|(state, _)| state.view);
    let (mut stored, view) = (Amount::default(), view.map(|view| view.log).filter(|_| has_tombstone));
    for id in [log].into_iter().chain(view) {
        let (latest, _) = metadata.read::<DeletionRecord>(&keys::fence_key(id)).await?.unwrap_or_default();
        let (end, _) = metadata.read::<Mark>(&keys::end_key(id)).await?.unwrap_or_default();
        // A deleted log's fence is at its end, however much its holders still have.
        let first = metadata.list(&keys::segments_prefix(id), "", 1).await?.items.pop();
        let before =
            first.map(|item| crate::records::decode_segment(&item)).transpose()?.map_or(end.stamp, |it| it.before);
        let is_whole = latest.cause == geminga_wire::deletion::Cause::TopicDeleted.as_str() && latest.floor.is_none();
        let amount = Amount::between(
            &before.later(if is_whole { latest.before } else { latest.floor_or_fence().stamp }),
            &end.stamp,
        );
        stored.bytes += amount.bytes;
        stored.messages += if id == log { amount.messages } else { 0 };
    }
    Ok(stored)
}

pub async fn has_tombstone(metadata: &Metadata, log: u64) -> Result<bool, Error> {
    Ok(metadata.read::<EpochRecord>(&epoch_key(log)).await?.is_some_and(|(epoch, _)| epoch.has_tombstone))
}

/// The transactions that a deleted topic of one of these names would ask about, were it brought back.
pub async fn undecided_under_tombstones(
    metadata: &Metadata,
    is_named: impl Fn(&str) -> bool,
) -> Result<BTreeSet<u64>, Error> {
    let mut undecided = BTreeSet::new();
    for LogRef { log, .. } in unnamed_logs(metadata).await?.into_iter().filter(|it| is_named(&it.topic)) {
        if has_tombstone(metadata, log).await? {
            undecided.extend(undecided_in(metadata, log).await?);
        }
    }
    Ok(undecided)
}

/// Has the records of a deleted log's undecided transactions wait for it, under the name that it is about to get.
pub async fn join_transactions_as(metadata: &Metadata, log: u64, name: &TopicName) -> Result<(), Error> {
    for key in undecided_in(metadata, log).await?.into_iter().map(keys::transaction_key) {
        let plan = || async {
            let found = metadata.read::<TransactionRecord>(&key).await?;
            // Even if it has the name: a new revision has its topics asked again.
            let txn = found.map_or_else(Txn::default, |(mut record, revision)| {
                record.participants.entry(name.to_string()).or_default();
                Txn::default().replace(&key, revision, &record)
            });
            Ok::<_, Error>((txn, ()))
        };
        metadata.update(WriteMode::Commit, WRITE_ATTEMPTS_MAX, plan).await?;
    }
    Ok(())
}

/// What names the log, if it is a draft.
pub async fn name_if_draft(metadata: &Metadata, log: u64, name: &TopicName) -> Result<Option<Txn>, Error> {
    let found = metadata.read::<EpochRecord>(&epoch_key(log)).await?.filter(|(it, _)| it.is_draft && !it.is_deleted);
    Ok(found.map(|(epoch, revision)| {
        let topic = name.to_string();
        Txn::default()
            .replace(epoch_key(log), revision, &EpochRecord { topic: topic.clone(), is_draft: false, ..epoch })
            .replace(keys::topic_key(name), ABSENT, &TopicRecord { log })
            .put(keys::due_key(0, log), &LogRef { log, topic })
            .delete(keys::pending_deletion_key(log))
    }))
}

/// The names of the legal holds in `rules` that keep a log which no topic names.
pub async fn holds_on(metadata: &Metadata, log: u64, rules: &Rules) -> Result<Vec<String>, Error> {
    let (epoch, _) = metadata.read::<EpochRecord>(&epoch_key(log)).await?.unwrap_or_default();
    Ok(rules.without_holds(|_, id| epoch.built_under.contains(&id)).applied().legal_holds.clone())
}

/// The hidden entries of a log and of its views, oldest first.
pub struct Hidden {
    /// The log's own comes last.
    scans: Vec<Scan>,
    /// The log has what follows, so a view's entries count only up to here.
    floor: Option<Position>,
}

impl Hidden {
    /// `unnamed` is from [`unnamed_logs`], since a view that has been replaced may still have some.
    pub async fn of(metadata: &Metadata, log: u64, topic: &TopicName, unnamed: &[LogRef]) -> Result<Self, LedgerError> {
        let ((own, floor), mut views) = (Scan::of_hidden_in(metadata, log).await?, Vec::new());
        for LogRef { log: other, .. } in unnamed.iter().filter(|other| other.topic == topic.as_str()) {
            let (epoch, _) = metadata.read::<EpochRecord>(&epoch_key(*other)).await?.unwrap_or_default();
            views.extend(epoch.view_of.filter(|origin| origin.log == log).map(|_| *other));
        }
        views.extend(
            metadata.read::<LogState>(&keys::state_key(log)).await?.and_then(|(state, _)| Some(state.view?.log)),
        );
        let mut scans = Vec::new();
        for view in views.into_iter().filter(|_| floor.position().is_some()) {
            scans.push(Scan::of_hidden_in(metadata, view).await?.0);
        }
        scans.push(own);
        scans.retain(|scan| !scan.rest().is_empty());
        Ok(Self { scans, floor: floor.position() })
    }

    pub fn is_empty(&self) -> bool {
        self.scans.is_empty()
    }

    /// Fills a draft of the topic `name`, which lasts as long as `lease` unless it is named or dropped.
    pub async fn copy(
        self,
        context: &Arc<Context>,
        name: &TopicName,
        rules: &Rules,
        lease: LeaseId,
    ) -> Result<Draft, CopyError> {
        let id = context.new_id().await.map_err(LedgerError::from)?;
        let epoch = EpochRecord { topic: name.to_string(), is_draft: true, ..EpochRecord::default() };
        let txn = Txn::default()
            .replace(epoch_key(id), ABSENT, &epoch)
            .put(keys::pending_deletion_key(id), &LogRef { log: id, topic: name.to_string() })
            .put_leased(keys::draft_key(id), &(), lease);
        let claim = Claim { metadata: context.metadata().clone(), log: id };
        context.metadata().settle(txn).await.map_err(LedgerError::from)?;
        let mut log = ManagedLog::open(context.clone(), id, Txn::default(), Ok(rules.for_draft())).await?;
        let (mut latest, mut oldest_at) = (None, None);
        let sources = Vec::from_iter(self.scans.iter().map(Scan::log));
        let orders =
            || try_join_all(sources.iter().map(|log| erasure::catch_up(context, *log))).map_err(LedgerError::from);
        let earlier_orders = orders().await?;
        for mut scan in self.scans {
            while let Some(entries) = next_batch(context, &mut scan).await? {
                for (position, entry) in entries {
                    let is_in_log = entry.header.origin.is_some() && Some(position) > self.floor;
                    if !entry.header.is_lost() && !entry.header.is_marker() && !is_in_log && Some(position) > latest {
                        latest = Some(position);
                        oldest_at.get_or_insert(entry.header.stamp.time);
                        append(&mut log, entry);
                    }
                }
                log.run_until(|log| log.tip().bytes - log.committed().bytes <= UNCOMMITTED_BYTES_MAX).await?;
                if let Ok(Some(breach)) = log.writer().check_quota(false) {
                    return Err(CopyError::OverBudget(breach));
                }
            }
        }
        log.seal().await?;
        if orders().await? != earlier_orders {
            return Err(CopyError::Overtaken);
        }
        Ok(Draft { log, oldest_at, _claim: claim })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    #[error("{0}")]
    OverBudget(QuotaBreach),
    #[error("messages were erased from the topic while it was being copied; restore it again")]
    Overtaken,
}

fn append(log: &mut ManagedLog, entry: Entry) {
    let (chunk, Entry { header, body }) = (Chunk::in_entry(&entry), entry);
    let new = NewEntry {
        body,
        messages: header.messages.max(1),
        chunk,
        publish_time: header.stamp.published_ahead,
        is_batch: header.is_batch(),
        due: Some(header.due),
        ..NewEntry::default()
    };
    log.writer().append_copy(new, header.stamp.time);
}

/// The records are read again after a failure, since the owner may have moved a segment, or raised the floor.
async fn next_batch(context: &Context, scan: &mut Scan) -> Result<Option<Vec<(Position, Entry)>>, LedgerError> {
    let (mut backoff, mut attempts) = (Backoff::from_millis(50, 1000), 0);
    loop {
        let rest = scan.rest();
        match scan.next_batch(context).await {
            Err(_) if attempts < READ_ATTEMPTS_MAX => attempts += 1,
            outcome => return outcome,
        }
        backoff.wait().await;
        *scan = Scan::of_hidden_in(context.metadata(), scan.log()).await?.0;
        scan.skip_through(rest.start() - 1);
        scan.end_at(*rest.end());
        if scan.rest().is_empty() {
            return Err(LedgerError::Erased);
        }
    }
}

/// Gives a draft up when it is dropped.
struct Claim {
    metadata: Metadata,
    log: u64,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (metadata, txn) = (self.metadata.clone(), Txn::default().delete(keys::draft_key(self.log)));
        drop(geminga_wire::spawn(async move { metadata.settle(txn).await }));
    }
}

pub struct Draft {
    log: ManagedLog,
    oldest_at: Option<Millis>,
    _claim: Claim,
}

impl Draft {
    pub fn amount(&self) -> Amount {
        Amount::between(&self.log.fence(), &self.log.committed())
    }

    /// Whether a hard retention would take some of it at once.
    pub fn exceeds(&self, limit: Retention) -> bool {
        limit.time_ms.zip(self.oldest_at).is_some_and(|(time, oldest)| oldest.saturating_add(time) <= self.log.now())
            || limit.size_bytes.is_some_and(|size| self.amount().bytes > size)
    }

    /// Makes it its topic's log, under the guards in `txn`.
    pub fn name(&self, txn: Txn) -> impl Future<Output = Result<(), Error>> + use<> {
        self.log.name_draft(txn)
    }
}
