//! Decides what becomes of a send: whether a quota refuses it, and whether it is stored already.

use std::collections::BTreeMap;
use std::sync::Arc;

use geminga_wire::Position;
use geminga_wire::clock::Millis;
use geminga_wire::policy::QuotaAction;
use geminga_wire::pulsar::acks::Origin;
use geminga_wire::pulsar::replica::ReplicaMetadata;

use super::deduplication::seen_in;
use super::{QuotaBreach, Writer, breach_of};
use crate::cursor::{IMPORT, Producers, Seen};
use crate::log::core::{LogCore, LogKind, Ticket};
use crate::log::cursors::Cursors;
use crate::log::meter::Meter;
use crate::log::read::Reader;
use crate::model::chunks::Verdict;
use crate::model::entry::sender_of;
use crate::transaction::Outcome;
use crate::{Blocked, EntryHeader, EntrySource, LedgerError, NewEntry, Stamp, TransactionalSend};

/// What a producer says of one send.
pub struct ProducerSequence<'a> {
    pub producer: &'a Arc<str>,
    pub first_id: i64,
    /// `None` for a chunk that is not its message's last.
    pub last_id: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Appended {
    /// With its sequence number.
    Stored(u64),
    /// Its original is committed once all earlier entries are.
    Duplicate,
    /// It is a chunk whose earlier ones have to be looked for first. Its producer is to connect anew.
    SendAgain,
    /// It is a chunk of a message that can never be whole.
    Broken,
}

/// The last entry that an import has stored.
#[derive(Clone, Copy)]
pub struct Imported {
    pub origin: Origin,
    /// In the source.
    pub position: Position,
    pub publish_time: Millis,
    pub sequence: u64,
}

impl From<Seen> for Imported {
    fn from(Seen { last, publish_time, sequence }: Seen) -> Self {
        Self { origin: Origin(last.run), position: last.position(), publish_time, sequence }
    }
}

fn duplicate() -> Appended {
    metrics::counter!("geminga_duplicate_sends_total").increment(1);
    Appended::Duplicate
}

/// Takes entries into a log.
pub struct LogWriter<'a> {
    core: &'a mut LogCore,
    cursors: &'a mut Cursors,
    reader: &'a mut Reader,
    writer: &'a mut Writer,
    meter: &'a Meter,
}

impl<'a> LogWriter<'a> {
    pub(crate) fn new(
        core: &'a mut LogCore,
        cursors: &'a mut Cursors,
        reader: &'a mut Reader,
        writer: &'a mut Writer,
        meter: &'a Meter,
    ) -> Self {
        Self { core, cursors, reader, writer, meter }
    }

    /// Accepts an entry, and returns its sequence number. It is committed once the log's end has reached that.
    ///
    /// The caller bounds how much it has uncommitted.
    pub fn append(&mut self, new: NewEntry) -> u64 {
        let header = EntryHeader::after(&self.tip(), &new, new.appended_at.unwrap_or_else(|| self.time()));
        self.writer.push(self.core, self.reader, header, new)
    }

    /// What an entry is stamped with now.
    pub fn time(&self) -> Millis {
        self.core.clock().stamp()
    }

    pub(crate) fn append_marker(&mut self, transaction: u64, outcome: Outcome) -> u64 {
        let header = EntryHeader::marker_after(&self.tip(), transaction, outcome, self.time());
        self.writer.push(self.core, self.reader, header, NewEntry::default())
    }

    fn tip(&self) -> Stamp {
        let mut tip = self.writer.tip;
        // The entry that was ahead is deleted, and must not widen every later seek.
        if tip.published_ahead == self.core.fence().published_ahead {
            tip.published_ahead = 0;
        }
        tip
    }

    /// For a compacted view, where an entry keeps its time and position.
    pub(crate) fn append_kept(&mut self, new: NewEntry, time: Millis, origin: Position, blanked_before: u64) {
        let mut header = EntryHeader::after(&self.writer.tip, &new, time);
        header.origin = Some(origin.into());
        header.blanked_before = blanked_before;
        self.writer.push(self.core, self.reader, header, new);
    }

    /// For a copy of an entry, which keeps its time.
    pub(crate) fn append_copy(&mut self, new: NewEntry, time: Millis) {
        let header = EntryHeader::after(&self.writer.tip, &new, time);
        self.writer.push(self.core, self.reader, header, new);
    }

    /// Like [`LogWriter::append`], unless it is stored already.
    pub fn append_once(
        &mut self,
        new: NewEntry,
        ProducerSequence { producer, first_id, last_id }: ProducerSequence<'_>,
    ) -> Appended {
        let mut known = self.writer.deduplicator.latest_id(self.cursors, producer);
        let mut is_repeat = known.flatten().is_some_and(|known| first_id <= known);
        let within = new.transaction.map(|send| Producers::name_within(send.number, producer));
        if let Some((send, name)) = new.transaction.zip(within.as_ref()) {
            if self.writer.resends.has(send.fingerprint) {
                return duplicate();
            }
            known = self.writer.deduplicator.latest_id(self.cursors, name);
            is_repeat |= known.flatten().is_some_and(|known| first_id <= known);
        }
        match self.turn_chunk_away(&new, producer) {
            None | Some(Appended::Broken) if is_repeat && !self.continues_message(&new) => {
                new.chunk.iter().for_each(|chunk| self.writer.chunks.note_unstored(chunk));
                return duplicate();
            }
            Some(outcome) => return outcome,
            None => {}
        }
        let sequence = self.append(new);
        if let Some((known, last_id)) = known.zip(last_id) {
            self.writer.deduplicator.note_id(
                sequence,
                within.as_ref().unwrap_or(producer),
                known.map_or(last_id, |known| known.max(last_id)),
            );
        }
        Appended::Stored(sequence)
    }

    /// Like [`LogWriter::append_once`], for an entry from another cluster. `claim` serves if it has no position.
    pub fn append_replica(
        &mut self,
        new: NewEntry,
        metadata: &ReplicaMetadata,
        claim: ProducerSequence<'_>,
    ) -> Appended {
        let (new, cluster) = (NewEntry { is_replica: true, ..new }, &metadata.replicated_from);
        let Some((latest, seen)) = self
            .writer
            .deduplicator
            .latest_replica(self.cursors, cluster)
            .zip(seen_in(metadata, self.writer.tip.sequence + 1))
        else {
            return self
                .append_once(new, ProducerSequence { producer: &metadata.producer_name.as_str().into(), ..claim });
        };
        let origin = Origin::of(cluster);
        // What was published during a cut-over may come both ways.
        let is_imported = |seen: &Seen| {
            let imported = self.writer.imported(self.cursors).filter(|it| it.origin == origin && latest.is_none());
            imported.is_some_and(|last| seen.last.position() <= last.position)
        };
        let Some(seen) = Seen::after(latest, seen).filter(|seen| !is_imported(seen)) else { return duplicate() };
        let source = Some(EntrySource::new(origin, seen.last, false));
        let new = NewEntry { source, is_restricted: seen.last.is_restricted, ..new };
        if let Some(outcome) = self.turn_chunk_away(&new, claim.producer) {
            return outcome;
        }
        let sequence = self.append(new);
        self.writer.deduplicator.note_replica(sequence, cluster, seen);
        Appended::Stored(sequence)
    }

    /// Whether the log has nothing but what has been imported from `origin`.
    pub fn may_import(&self, origin: Origin) -> bool {
        match self.writer.deduplicator.latest_replica(self.cursors, IMPORT).flatten().map(Imported::from) {
            Some(last) => last.origin == origin && last.sequence == self.writer.tip.sequence,
            None => self.writer.tip.sequence == 0,
        }
    }

    /// For a copy of another cluster's stored entry, whose age goes on. `None` unless the log may import it.
    pub fn append_imported(
        &mut self,
        new: NewEntry,
        metadata: &ReplicaMetadata,
        importer: &Arc<str>,
    ) -> Option<Appended> {
        let seen = seen_in(metadata, self.writer.tip.sequence + 1)?;
        let origin =
            Some(Origin(seen.last.run)).filter(|origin| *origin != Origin::HERE && self.may_import(*origin))?;
        let latest = self.writer.deduplicator.latest_replica(self.cursors, IMPORT)?;
        if latest.is_some_and(|latest| seen.last.position() <= latest.last.position()) {
            return Some(duplicate());
        }
        let new = NewEntry { is_replica: true, source: Some(EntrySource::new(origin, seen.last, true)), ..new };
        if let Some(outcome) = self.turn_chunk_away(&new, importer) {
            return Some(outcome);
        }
        let header = EntryHeader::after(&self.tip(), &new, new.publish_time.min(self.core.clock().stamp()));
        let is_deduplicated = metadata.replicated_from.is_empty() && new.chunk.is_none_or(|chunk| chunk.is_last);
        let sequence = self.writer.push(self.core, self.reader, header, new);
        let deduplicator = &mut self.writer.deduplicator;
        deduplicator.note_replica(sequence, IMPORT, seen);
        let producer = &metadata.producer_name;
        if let Some(known) = deduplicator.latest_id(self.cursors, producer).filter(|_| is_deduplicated) {
            let last_id = (metadata.sequence_id as i64).max(metadata.highest_sequence_id() as i64);
            deduplicator.note_id(sequence, &producer.as_str().into(), known.map_or(last_id, |it| it.max(last_id)));
        }
        Some(Appended::Stored(sequence))
    }

    /// Takes over the last sequence id of each producer of another cluster, if the policy deduplicates.
    pub fn adopt_sequence_ids(&mut self, ids: &BTreeMap<String, i64>) -> Option<Ticket> {
        self.writer.deduplicator.adopt_ids(self.core, self.cursors, ids)
    }

    /// What becomes of a chunk that is not to be stored now, whatever the policy.
    fn turn_chunk_away(&mut self, new: &NewEntry, producer: &Arc<str>) -> Option<Appended> {
        let chunk = new.chunk.filter(|_| self.core.kind() != LogKind::Volatile)?;
        match self.writer.chunks.judge(self.core, &chunk) {
            Verdict::Begins | Verdict::Continues => None,
            // A replicator would only send it again. Its message becomes a gap.
            Verdict::Broken => (!new.is_replica).then_some(Appended::Broken),
            Verdict::Duplicate => Some(duplicate()),
            Verdict::Unknown => {
                self.writer.chunks.look_for(self.core, chunk.message, producer);
                Some(Appended::SendAgain)
            }
        }
    }

    /// Whether it belongs to a message that has been let in already.
    pub fn continues_message(&self, new: &NewEntry) -> bool {
        let verdict = new.chunk.map(|chunk| self.writer.chunks.judge(self.core, &chunk));
        matches!(verdict, Some(Verdict::Continues | Verdict::Duplicate))
    }

    /// Whether it belongs to a transaction that has begun here. No backlog quota keeps that from its commit.
    pub fn continues_transaction(&self, new: &NewEntry) -> bool {
        new.transaction.is_some_and(|TransactionalSend { number, .. }| {
            self.core.visibility().undecided().contains_key(&number) || self.writer.has_in_flight(self.core, number)
        })
    }

    /// The same for a producer that connects again.
    pub fn has_open_transaction(&self, producer: &str) -> bool {
        self.core.visibility().undecided().values().any(|entries| entries.senders.contains(&sender_of(producer)))
    }

    /// A quota has refused its next send, so it would be let in only to be closed again.
    pub fn note_refused(&mut self, producer: &str) {
        self.core.visibility_mut().forget_sender(sender_of(producer));
    }

    pub fn check_budget(&self) -> Option<QuotaBreach> {
        self.meter.breach(self.core, self.writer.tip)
    }

    /// If there is one, every entry after the log's end was dropped, and none of them is stored.
    ///
    /// Ask after each drive: the next append reuses their sequence numbers.
    pub fn take_refusal(&mut self) -> Option<LedgerError> {
        self.writer.refusal.take()
    }

    /// Whether an append could be stored now.
    pub fn check_writable(&self) -> Result<(), LedgerError> {
        let persistence = self.core.rules_or_error()?.persistence();
        match &self.writer.open {
            _ if self.core.kind() == LogKind::Volatile => Ok(()),
            Some(open) if open.can_write_with(persistence) => Ok(()),
            _ => self.core.context().bookies().place(&persistence).map(drop),
        }
    }

    /// Asked before every append. It counts entries that are still in flight, so only the one that crosses is taken.
    ///
    /// Replicators' backlogs refuse no replica. Else two clusters that are both behind would wait for each other.
    pub fn check_quota(&mut self, is_for_replica: bool) -> Result<Option<QuotaBreach>, Blocked> {
        if let Some(breach) = self.check_budget() {
            return Ok(Some(breach));
        }
        let Some(rules) = self.core.rules().filter(|rules| rules.size_quota().or(rules.age_quota()).is_some()) else {
            return Ok(None);
        };
        let slowest = self.cursors.slowest(!is_for_replica).map(|(id, mark)| (self.cursors.name_of(id), mark));
        let (tip, size_quota) = (self.writer.tip, rules.size_quota());
        let breach = breach_of(self.core, self.reader.headers_mut(), rules, slowest, tip);
        if let Some((limit, QuotaAction::ConsumerBacklogEviction)) = size_quota
            && slowest.map_or(0, |(_, mark)| tip.bytes - mark.bytes) >= limit
        {
            self.core.run_round_now();
        }
        breach
    }

    /// The producer's last id that is committed, or -1, with a ticket for the cursor that will remember its next.
    pub fn last_sequence_id(&mut self, producer: &str) -> (i64, Option<Ticket>) {
        let deduplicator = &mut self.writer.deduplicator;
        deduplicator.follow_policy(self.core, self.cursors);
        (deduplicator.committed_id(self.cursors, producer).unwrap_or(-1), deduplicator.ticket(self.cursors))
    }

    /// Its highest id in open transactions. Lower ones become duplicates once those are committed.
    pub fn waiting_sequence_id(&self, producer: &str) -> Option<i64> {
        self.writer.deduplicator.waiting_id(self.cursors, producer)
    }

    /// Whether sends of the producer are still on their way to being committed.
    pub fn awaits_sends_of(&self, producer: &str) -> bool {
        self.writer.deduplicator.has_uncommitted(producer) || self.writer.chunks.searches_for(producer)
    }

    /// Returns a ticket for the cursor that will remember them.
    pub fn expect_replicas(&mut self) -> Result<Option<Ticket>, Blocked> {
        self.writer.deduplicator.expect_replicas();
        self.writer.deduplicator.follow_policy(self.core, self.cursors);
        match self.writer.deduplicator.ticket(self.cursors) {
            None if self.core.kind() != LogKind::Volatile => {
                self.core.rules_or_error().map_err(Blocked::Failed).and(Err(Blocked::Wait))
            }
            ticket => Ok(ticket),
        }
    }
}
