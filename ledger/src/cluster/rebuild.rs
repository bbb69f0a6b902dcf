//! The logs' side of a rebuild: what the holders have, and the records that let a restore's catch-up take it up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use geminga_bookie::records::{
    BookieLifecycle, BookieRecord, Ensemble, KNOWN_BOOKIES, Offload, SegmentRecord, SegmentState, segment_key,
};
use geminga_bookie::{Fence, ReadRange, SegmentKey};
use geminga_metadata::{ABSENT, Error, Txn};
use geminga_wire::deletion::Cause;
use geminga_wire::{Backoff, TopicName};

use crate::bookies::bookie_view::BookieInfo;
use crate::history::DeletionRecord;
use crate::keys::{self, epoch_key};
use crate::policy::Rules;
use crate::records::{EpochRecord, LogRef, Mark, Place, TopicRecord};
use crate::restore::Evidence;
use crate::{Amount, Context, EntryHeader, LedgerError, ManagedLog, Stamp};

const LOOKS_MAX: usize = 30;

/// The bookies that metadata counts on, and whether each answers.
pub fn bookies(context: &Context) -> BTreeMap<String, bool> {
    let view = context.bookies().bookie_view();
    view.0.keys().filter(|id| !view.is_gone(id)).map(|id| (id.clone(), view.is(id, BookieInfo::answers))).collect()
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Topic(TopicName),
    Tombstone(TopicName),
    Deleted(TopicName),
}

/// What the holders have of one log.
#[derive(Clone, Debug, Default)]
pub struct Remains {
    pub segments: u64,
    pub is_deleted: bool,
    /// Those that its segments name, and that metadata has never heard of.
    pub unknown_bookies: BTreeSet<String>,
}

pub async fn remains_of(context: &Context, log: u64) -> Result<Remains, LedgerError> {
    let evidence = Evidence::gather(context, log, context.store().exists(), false).await?;
    let (view, labels) = (context.bookies().bookie_view(), evidence.labels());
    let named = labels.values().flat_map(|label| label.record.holders());
    let unknown_bookies = named.filter(|id| !view.0.contains_key(*id)).map(String::from).collect();
    Ok(Remains { segments: evidence.segments().len() as u64, is_deleted: evidence.is_log_deleted(), unknown_bookies })
}

/// Records a bookie that is gone as retired. Else repair and deletion would wait for it for ever.
pub async fn retire_unknown(context: &Context, id: &str) -> Result<(), Error> {
    let mut record = BookieRecord { was_given_up: true, ..BookieRecord::default() };
    record.set_lifecycle(BookieLifecycle::Retired);
    match context.metadata().settle(Txn::default().replace(format!("{KNOWN_BOOKIES}{id}"), ABSENT, &record)).await {
        Ok(_) | Err(Error::Conflict) => {}
        Err(error) => return Err(error),
    }
    let mut backoff = Backoff::from_millis(5, 500);
    for _ in 0..LOOKS_MAX {
        if context.bookies().bookie_view().0.contains_key(id) {
            return Ok(());
        }
        backoff.wait().await;
    }
    Err(Error::Unavailable("its changes do not arrive".into()))
}

/// What a log is, by its own record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recorded {
    View,
    Topic,
    Other,
}

pub async fn recorded_as(context: &Context, log: u64) -> Result<Recorded, Error> {
    Ok(match context.metadata().read::<EpochRecord>(&epoch_key(log)).await? {
        Some((epoch, _)) if epoch.is_view => Recorded::View,
        Some((epoch, _)) if epoch.is_named() => Recorded::Topic,
        _ => Recorded::Other,
    })
}

/// Takes a log's name from it, and keeps it listed until its fate is recorded.
pub fn unname(log: u64, name: &TopicName) -> Txn {
    let listing = LogRef { log, topic: name.to_string() };
    Txn::default().delete(keys::topic_key(name)).put(keys::pending_deletion_key(log), &listing)
}

/// Records what becomes of a log. Its next owner asks the holders for the rest.
pub async fn record_fate(context: &Context, log: u64, fate: &Fate) -> Result<(), Error> {
    let (Fate::Topic(name) | Fate::Tombstone(name) | Fate::Deleted(name)) = fate;
    let (earlier, revision) = context.metadata().read::<EpochRecord>(&epoch_key(log)).await?.unwrap_or_default();
    let epoch = EpochRecord {
        topic: name.to_string(),
        is_restored: earlier.is_restored || revision == ABSENT,
        is_deleted: matches!(fate, Fate::Deleted(_)),
        has_tombstone: matches!(fate, Fate::Tombstone(_)),
        is_draft: false,
        ..earlier
    };
    let txn = Txn::default().replace(epoch_key(log), revision, &epoch);
    let txn = match fate {
        Fate::Topic(_) => txn.put(keys::topic_key(name), &TopicRecord { log }).delete(keys::pending_deletion_key(log)),
        _ => txn
            .put(keys::pending_deletion_key(log), &LogRef { log, topic: name.to_string() })
            .delete(keys::active_key(log)),
    };
    context.metadata().settle(txn).await.map(drop)
}

/// Takes the log's segments up, and closes it again. Returns what is readable, and how many messages are lost.
pub async fn catch_up(
    context: &Arc<Context>,
    log: u64,
    rules: Result<Rules, Error>,
) -> Result<(Amount, u64), LedgerError> {
    record_unlabelled(context, log).await?;
    let mut log = ManagedLog::open(context.clone(), log, Txn::default(), rules).await?;
    log.seal().await?;
    let found = (log.readable(), log.lost_messages());
    if log.is_of(log.topic()) {
        log.release().await?;
    }
    Ok(found)
}

/// Files of format 1 have no label, so their records are made from their entries. They precede all that have one.
async fn record_unlabelled(context: &Context, log: u64) -> Result<(), LedgerError> {
    let (metadata, evidence) =
        (context.metadata(), Evidence::gather(context, log, context.store().exists(), false).await?);
    let (end, _) = metadata.read::<Mark>(&keys::end_key(log)).await?.unwrap_or_default();
    let listed = metadata.list_all(&keys::segments_prefix(log)).await?.items;
    let known = listed
        .iter()
        .filter_map(|item| item.decode::<SegmentRecord>().ok())
        .rfind(|it| it.state() != SegmentState::Unknown);
    let newest = known.as_ref().map_or(0, |known| known.id).max(end.place.segment);
    let mut records = Vec::from_iter(known.filter(|known| known.last.is_none()));
    let (known_count, mut fence) = (records.len(), None);
    for (segment, adopted) in evidence.unlabelled().into_iter().filter(|(segment, _)| *segment > newest) {
        let Some(record) = describe(context, SegmentKey { log, segment }, adopted, &evidence).await? else { continue };
        // Only a deletion leaves a segment that begins in the middle, or is the first without being the log's first.
        let first_live = adopted.stamp.later(record.before);
        if first_live.sequence > record.before.sequence {
            fence = Some(record.mark_at(first_live));
        } else if records.is_empty() && first_live.sequence > end.stamp.sequence {
            fence = Some(Mark { stamp: first_live, place: Place { segment: segment - 1, entry: 0 } });
        }
        records.push(record);
    }
    if records.len() == known_count {
        return Ok(());
    }
    if let Some(last) = fence {
        let (cause, hidden_at) = (Cause::Restore.to_string(), context.now());
        let record = DeletionRecord { last, cause, hidden_at, first_hidden_at: hidden_at, ..Default::default() };
        metadata.settle(Txn::default().put(keys::fence_key(log), &record)).await?;
    }
    let labelled = evidence.labels().into_values().map(|label| label.record).find(|record| record.id > newest);
    let ends = Vec::from_iter(records.iter().skip(1).chain(&labelled).map(|next| next.before));
    for (index, mut record) in records.into_iter().enumerate() {
        record.last = record.last.or(ends.get(index).copied());
        record.set_state(if record.last.is_some() { SegmentState::Sealed } else { SegmentState::Open });
        if record.last.is_some() {
            record.lagging = record.members().into_iter().map(String::from).collect();
        }
        let mut txn = Txn::default().put(segment_key(SegmentKey { log, segment: record.id }), &record);
        if let Some(last) = record.last.filter(|last| last.sequence > record.before.sequence) {
            txn = txn.put(keys::end_key(log), &record.mark_at(last));
        } else if record.last.is_none() && record.before.sequence > end.stamp.sequence && index == 0 {
            txn = txn.put(keys::end_key(log), &fence.unwrap_or(end));
        }
        metadata.settle(txn).await?;
    }
    Ok(())
}

/// `None` if it has no entry. Nothing says how the entries were striped, so any holder may have any of them.
async fn describe(
    context: &Context,
    key: SegmentKey,
    adopted: Fence,
    evidence: &Evidence,
) -> Result<Option<SegmentRecord>, LedgerError> {
    let bookies = Vec::from_iter(evidence.holders_of(key.segment).cloned());
    let mut record = SegmentRecord { id: key.segment, write_quorum: 1, ack_quorum: 1, ..SegmentRecord::default() };
    if let Some(found) = evidence.objects_of(key.segment) {
        // An object does not say how much of its segment's front has been deleted.
        record.before = found.parts[0].before;
        record.last = Some(found.last);
        record.offload =
            Some(Offload { parts: found.parts.clone(), upload: found.highest_upload, ..Offload::default() });
        record.former_holders = bookies;
        return Ok(Some(record));
    }
    record.write_quorum = bookies.len() as u32;
    record.ensembles = vec![Ensemble { first_entry: 0, bookies: bookies.clone() }];
    // A bookie serves only a segment that has a record. One in no state counts for nothing else.
    context.metadata().settle(Txn::default().put(segment_key(key), &record)).await?;
    let range = ReadRange { first: adopted.first_live, last: u64::MAX, bytes_max: 1, heads_only: true };
    let mut firsts = Vec::new();
    for bookie in &bookies {
        let found = async { context.bookies().client(bookie)?.read(key, range, false).await }.await;
        let found = found.map_err(|error| LedgerError::Unsurveyed(format!("bookie {bookie}: {error}")))?;
        firsts.extend(found.entries.first().and_then(|entry| Some((entry.id, EntryHeader::parse(&entry.head)?))));
    }
    let Some((id, header)) = firsts.into_iter().min_by_key(|(id, _)| *id) else {
        return Ok(context.metadata().settle(Txn::default().delete(segment_key(key))).await.map(|_| None)?);
    };
    let before = header.before();
    record.before = Stamp { sequence: before.sequence.saturating_sub(id), time: header.stamp.time, ..before };
    Ok(Some(record))
}
