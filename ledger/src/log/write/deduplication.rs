//! Remembers each producer's last sequence id and each cluster's last replica, in a cursor that stays at the log's end.
//!
//! The fence never passes a stored cursor, so a new owner can always read what the stored one lacks.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use geminga_wire::pulsar::replica::ReplicaMetadata;
use geminga_wire::pulsar::{MessageMetadata, Payload};

use crate::cursor::{IMPORT, Producers, Seen, Sources};
use crate::log::core::{CursorId, LogCore, Ticket};
use crate::log::cursors::{Cursors, DEDUPLICATION, StoredCursors};
use crate::log::read::{after_hole, read_from};
use crate::transaction::Outcome;
use crate::{Cursor, Entry, LedgerError, Stamp};

const REPLAY_BYTES: usize = 4 << 20;
/// Twice what a broker takes of unanswered sends, which are all that is sent again.
const REPLAYED_AFTER_RESTORE: u64 = 128 << 20;

#[derive(Default)]
pub(crate) struct Deduplicator {
    cursor: Option<CursorId>,
    /// By policy. Replicas are deduplicated in any case.
    covers_producers: bool,
    expects_replicas: bool,
    producers: UncommittedIds,
    replicas: UncommittedReplicas,
}

/// They count only once they are committed.
#[derive(Default)]
struct UncommittedIds {
    /// Each entry's sequence number, producer and last id.
    entries: VecDeque<(u64, Arc<str>, i64)>,
    latest: BTreeMap<Arc<str>, i64>,
}

#[derive(Default)]
struct UncommittedReplicas {
    entries: VecDeque<(u64, String, Seen)>,
    latest: Sources,
}

/// For the entry numbered `sequence`.
pub(super) fn seen_in(metadata: &ReplicaMetadata, sequence: u64) -> Option<Seen> {
    Some(Seen { last: metadata.source()?, publish_time: metadata.publish_time, sequence })
}

/// Learns from a stored entry what its append would have taught.
fn replay(cursor: &mut Cursor, Entry { header, body }: Entry, is_undecided: bool) -> Option<()> {
    let payload = Payload::stored(body).ok()?;
    let replica = header.is_replica.then(|| payload.metadata::<ReplicaMetadata>().ok()).flatten();
    match replica.and_then(|it| Some((seen_in(&it, header.stamp.sequence)?, it.replicated_from))) {
        Some((seen, replicated_from)) if header.source.is_some_and(|source| source.is_imported) => {
            cursor.sources_mut().note(IMPORT.into(), seen);
            if !replicated_from.is_empty() {
                return Some(());
            }
        }
        Some((seen, replicated_from)) => {
            let seen = Seen::after(cursor.sources().get(&replicated_from), seen)?;
            cursor.sources_mut().note(replicated_from, seen);
            return Some(());
        }
        None => {}
    }
    let sent = payload.metadata::<MessageMetadata>().ok();
    let sent = sent.filter(|sent| sent.chunk_id() >= sent.num_chunks_from_msg().saturating_sub(1))?;
    let last_id = (sent.sequence_id as i64).max(sent.highest_sequence_id() as i64);
    let name = match is_undecided {
        true => Producers::name_within(header.transaction, &sent.producer_name),
        false => sent.producer_name.into(),
    };
    cursor.producers_mut().note(&name, last_id, header.stamp.time);
    Some(())
}

impl Deduplicator {
    /// A backup may lack the cursor, or have it weeks behind. It is put a little before the end, and deleted if it is
    /// not wanted.
    pub(crate) async fn prepare_after_restore(
        core: &mut LogCore,
        stored: &mut StoredCursors,
    ) -> Result<(), LedgerError> {
        let starts = core.segments().records().map(|record| record.before);
        let early = starts.filter(|start| core.end().bytes.saturating_sub(start.bytes) >= REPLAYED_AFTER_RESTORE);
        // Publishing never needs the offload store.
        let cold = core.segments().records().filter(|record| record.is_cold()).filter_map(|record| record.last);
        let mark = early.chain(cold).fold(core.fence(), Stamp::later);
        Ok(stored.advance(core, DEDUPLICATION, mark).await?)
    }

    /// Reads the entries after the stored cursor.
    pub(crate) async fn resume(core: &mut LogCore, cursors: &mut Cursors) -> Result<Self, LedgerError> {
        let Some(id) = cursors.named(DEDUPLICATION) else { return Ok(Self::default()) };
        let mut next = cursors.get(id).map_or(u64::MAX, |cursor| cursor.mark().sequence + 1);
        while let Some(read) =
            core.clamp_for_takeover().check(next).ok().and_then(|first| read_from(core, first, REPLAY_BYTES))
        {
            let entries = match read.await {
                Ok(entries) => entries,
                Err(error) => {
                    next = after_hole(core, next).await?.ok_or(error)?;
                    continue;
                }
            };
            next += entries.len() as u64;
            let visibility = core.visibility();
            let entries = Vec::from_iter(entries.into_iter().map(|entry| {
                let is_undecided = visibility.undecided().contains_key(&entry.header.transaction);
                (
                    if visibility.aborted_at(entry.sequence()).is_some() { entry.into_marker() } else { entry },
                    is_undecided,
                )
            }));
            cursors.change(core, id, |cursor| {
                for (entry, is_undecided) in entries {
                    cursor.ack_through(entry.header.stamp);
                    replay(cursor, entry, is_undecided);
                }
            });
        }
        // An aborted one is undecided until the cursor has heard of that, so these have a marker of their commit.
        let (deduplicator, waiting) = (Self { cursor: Some(id), ..Self::default() }, cursors.get(id).into_iter());
        let waiting = waiting.flat_map(|cursor| cursor.producers().transactions());
        for number in Vec::from_iter(waiting.filter(|number| !core.visibility().undecided().contains_key(number))) {
            deduplicator.end_transaction(core, cursors, number, Outcome::Committed);
        }
        Ok(deduplicator)
    }

    /// Returns its cursor, if it has one.
    pub(super) fn end_transaction(
        &self,
        core: &mut LogCore,
        cursors: &mut Cursors,
        number: u64,
        outcome: Outcome,
    ) -> Option<CursorId> {
        let is_committed = outcome == Outcome::Committed;
        cursors.change(core, self.cursor?, |cursor| cursor.producers_mut().end_transaction(number, is_committed));
        self.cursor
    }

    fn state<'a>(&self, cursors: &'a Cursors) -> Option<&'a Cursor> {
        cursors.get(self.cursor?)
    }

    pub(super) fn has_taken_replicas(&self, cursors: &Cursors) -> bool {
        self.state(cursors).is_some_and(|cursor| !cursor.sources().is_empty())
    }

    /// Makes or deletes the cursor, as the policy says.
    pub(super) fn follow_policy(&mut self, core: &mut LogCore, cursors: &mut Cursors) {
        let Some(is_on) = core.rules().map(|rules| rules.applied().values.deduplication == Some(true)) else { return };
        let is_wanted = (is_on || self.expects_replicas || self.has_taken_replicas(cursors)) && core.is_live_topic();
        let has_stale_ids = !is_on && self.state(cursors).is_some_and(|cursor| !cursor.producers().is_empty());
        if let Some(id) = self.cursor.filter(|_| has_stale_ids) {
            cursors.change(core, id, |cursor| *cursor.producers_mut() = Default::default());
        }
        if !is_on && self.covers_producers {
            self.producers = UncommittedIds::default();
        }
        self.covers_producers = is_on;
        match self.cursor {
            None if is_wanted => self.cursor = cursors.create_internal(core, DEDUPLICATION, core.end()),
            Some(id) if !is_wanted => {
                *self = Self::default();
                cursors.delete(core, id);
            }
            _ => {}
        }
    }

    pub(super) fn expect_replicas(&mut self) {
        self.expects_replicas = true;
    }

    /// For the cursor's first save, if there is a cursor.
    pub(super) fn ticket(&self, cursors: &Cursors) -> Option<Ticket> {
        self.cursor.map(|id| cursors.ticket_for_creation(id))
    }

    pub(super) fn committed_id(&self, cursors: &Cursors, producer: &str) -> Option<i64> {
        self.state(cursors)?.producers().last_id(producer)
    }

    pub(super) fn has_uncommitted(&self, producer: &str) -> bool {
        self.producers.latest.keys().any(|name| **name == *producer || Producers::is_within_for(name, producer))
    }

    pub(super) fn waiting_id(&self, cursors: &Cursors, producer: &str) -> Option<i64> {
        self.state(cursors).filter(|_| self.covers_producers)?.producers().waiting_id(producer)
    }

    /// The producer's latest id, committed or not. The outer `None` says that producers are not deduplicated.
    pub(super) fn latest_id(&self, cursors: &Cursors, producer: &str) -> Option<Option<i64>> {
        let cursor = self.state(cursors).filter(|_| self.covers_producers)?;
        Some(self.producers.latest.get(producer).copied().or_else(|| cursor.producers().last_id(producer)))
    }

    /// The same for a cluster's latest replica.
    pub(super) fn latest_replica(&self, cursors: &Cursors, cluster: &str) -> Option<Option<Seen>> {
        Some(self.replicas.latest.get(cluster).or(self.state(cursors)?.sources().get(cluster)))
    }

    pub(super) fn committed_import(&self, cursors: &Cursors) -> Option<Seen> {
        self.state(cursors)?.sources().get(IMPORT)
    }

    /// Takes over what another cluster knows of its producers.
    pub(super) fn adopt_ids(
        &self,
        core: &mut LogCore,
        cursors: &mut Cursors,
        ids: &BTreeMap<String, i64>,
    ) -> Option<Ticket> {
        let (id, now) = (self.cursor.filter(|_| self.covers_producers && !ids.is_empty())?, core.now());
        let plain = ids.iter().filter(|(name, _)| !name.starts_with('\0'));
        cursors.change(core, id, |cursor| {
            plain.for_each(|(name, last_id)| cursor.producers_mut().note(&name.as_str().into(), *last_id, now));
        });
        Some(cursors.ticket_for(id))
    }

    pub(super) fn note_id(&mut self, sequence: u64, producer: &Arc<str>, last_id: i64) {
        self.producers.entries.push_back((sequence, producer.clone(), last_id));
        self.producers.latest.insert(producer.clone(), last_id);
    }

    pub(super) fn note_replica(&mut self, sequence: u64, cluster: &str, seen: Seen) {
        self.replicas.entries.push_back((sequence, cluster.into(), seen));
        self.replicas.latest.note(cluster.into(), seen);
    }

    pub(super) fn drop_uncommitted(&mut self) {
        self.producers = UncommittedIds::default();
        self.replicas = UncommittedReplicas::default();
    }

    /// The end has moved.
    pub(super) fn remember_committed(&mut self, core: &mut LogCore, cursors: &mut Cursors) {
        let (Some(id), end) = (self.cursor, core.end()) else { return };
        let UncommittedIds { entries, latest } = &mut self.producers;
        let ids = Vec::from_iter(entries.drain(..entries.partition_point(|(sequence, ..)| *sequence <= end.sequence)));
        for (_, producer, last_id) in &ids {
            if latest.get(producer) == Some(last_id) {
                latest.remove(producer);
            }
        }
        let count = self.replicas.entries.partition_point(|(sequence, ..)| *sequence <= end.sequence);
        let replicas = self.replicas.entries.drain(..count);
        cursors.change(core, id, |cursor| {
            replicas.for_each(|(_, cluster, seen)| cursor.sources_mut().note(cluster, seen));
            ids.iter().for_each(|(_, producer, last_id)| cursor.producers_mut().note(producer, *last_id, end.time));
            cursor.ack_through(end);
        });
    }
}
