//! Takes sends in, and answers them in the order in which they came.

mod admission;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use geminga_ledger::policy::Migration;
use geminga_ledger::{Appended, Blocked, ManagedLog, NewEntry, ProducerSequence};
use geminga_wire::Limit;
use geminga_wire::clock::Millis;
use geminga_wire::memory::Debit;
use geminga_wire::pulsar::commands::{self, CloseProducer, ResourceType, SendError, SendReceipt, ServerError};
use geminga_wire::pulsar::markers::Marker;
use geminga_wire::pulsar::replica::{ReplicaMetadata, replicated_cluster};
use geminga_wire::pulsar::{Command, MessageIdData, Payload};
use geminga_wire::units::format_duration;

pub(crate) use self::admission::{Admitted, NewProducer};
use crate::base::BrokerError;
use crate::ownership::Ownership;
use crate::topic::client::{Admission, NO_REQUEST};
use crate::topic::limits::Limits;
use crate::topic::transactions::{Claim, Refusal};
use crate::topic::{ClientHandle, JobError, migration};

/// What a send costs beyond its bytes, so that the budget also bounds a flood of empty ones.
const SEND_OVERHEAD_BYTES: usize = 256;
/// Beyond it they are dropped, and a later snapshot makes up for that.
const MARKERS_MAX: usize = 4096;

/// One send.
pub(crate) struct PendingSend {
    pub(crate) client: Arc<ClientHandle>,
    pub(crate) command: commands::Send,
    /// Or why the connection has refused it.
    pub(crate) entry: Result<NewEntry, (ServerError, String)>,
    /// Its metadata names a transaction, as well as its command.
    pub(crate) is_labelled: bool,
}

impl PendingSend {
    pub(crate) fn accepted_entry(&self) -> Option<&NewEntry> {
        self.entry.as_ref().ok()
    }

    /// In memory.
    pub(crate) fn cost(&self) -> usize {
        SEND_OVERHEAD_BYTES + self.entry.as_ref().map_or(0, |entry| entry.body.len())
    }
}

/// Consecutive sends on one connection.
pub(crate) struct Publish {
    pub(crate) sends: Vec<PendingSend>,
    /// Given back once they are answered.
    pub(crate) budget: Debit,
}

/// A send that waits to hear how its transaction stands, and its producer's later ones.
struct Held {
    claim: Claim,
    /// Never empty.
    sends: VecDeque<(PendingSend, Debit)>,
}

#[derive(Default)]
pub(super) struct Producers {
    by_name: BTreeMap<Arc<str>, Arc<NewProducer>>,
    /// Those that wait to have the topic to themselves, in turn.
    waiting: VecDeque<Arc<ClientHandle>>,
    /// Each goes out once the log's end has reached its sequence number.
    answers: VecDeque<(u64, Answer)>,
    /// The sequence number of the last accepted entry, while any is unanswered.
    last_accepted: u64,
    /// At most one for each producer.
    held: Vec<Held>,
    /// Each with the cluster that it comes from.
    markers: Vec<(String, Marker)>,
    /// The topic is migrated, and the other cluster is ready for them.
    pub(super) may_leave: bool,
}

enum Answer {
    Receipt(Arc<ClientHandle>, commands::Send),
    /// Its original is stored once all before it is.
    Duplicate(Arc<ClientHandle>, commands::Send),
    Other(Arc<ClientHandle>, Box<Command>),
    Budget(#[expect(dead_code, reason = "held until it is dropped")] Debit),
}

fn confirm(client: &ClientHandle, send: &commands::Send, message_id: Option<MessageIdData>) {
    let (sequence_id, highest_sequence_id) = (send.sequence_id, Some(send.highest_sequence_id()));
    client.peer.outbox.send(SendReceipt { producer_id: client.id, sequence_id, message_id, highest_sequence_id });
}

impl Producers {
    pub(super) fn is_empty(&self) -> bool {
        self.by_name.is_empty() && self.answers.is_empty() && self.held.is_empty()
    }

    fn answer_in_turn(&mut self, client: &Arc<ClientHandle>, command: impl Into<Command>) {
        self.answers.push_back((self.last_accepted, Answer::Other(client.clone(), Box::new(command.into()))));
    }

    fn remove(&mut self, client: &Arc<ClientHandle>) {
        self.by_name.retain(|_, other| !Arc::ptr_eq(&other.client, client));
        self.waiting.retain(|other| !Arc::ptr_eq(other, client));
    }

    /// The client hears of it after the receipts that it is owed, so it sends none of those entries again.
    fn close(&mut self, client: &Arc<ClientHandle>, is_drained: bool) {
        self.remove(client);
        if client.close() {
            let is_drained = (is_drained && client.peer.is_geminga).then_some(true);
            self.answer_in_turn(client, CloseProducer { producer_id: client.id, request_id: NO_REQUEST, is_drained });
        }
    }

    /// `reply` goes out after the producer's last receipt.
    fn leave(&mut self, client: &Arc<ClientHandle>, reply: Option<Command>) {
        self.remove(client);
        client.close();
        if let Some(reply) = reply {
            self.answer_in_turn(client, reply);
        }
    }

    /// In the order of their names.
    pub(super) fn connected(&self) -> impl ExactSizeIterator<Item = &Arc<NewProducer>> {
        self.by_name.values()
    }

    pub(super) fn take_markers(&mut self) -> Vec<(String, Marker)> {
        std::mem::take(&mut self.markers)
    }

    pub(super) fn last_accepted(&self) -> u64 {
        self.last_accepted
    }

    pub(super) fn publish(&mut self, publish: Publish, log: &mut ManagedLog, limits: &Limits, ownership: &Ownership) {
        let (Publish { sends, mut budget }, now) = (publish, log.writer().time());
        for send in sends {
            let cost = send.cost();
            if let Some(held) = self.held.iter_mut().find(|held| Arc::ptr_eq(&held.sends[0].0.client, &send.client)) {
                held.sends.push_back((send, budget.split_off(cost)));
            } else if let Some((send, claim)) = self.take(send, None, now, log, limits, ownership) {
                self.held.push(Held { claim, sends: [(send, budget.split_off(cost))].into() });
            }
        }
        self.answers.push_back((self.last_accepted, Answer::Budget(budget)));
    }

    #[inline]
    pub(super) fn retry_held(&mut self, log: &mut ManagedLog, limits: &Limits, ownership: &Ownership) {
        for Held { claim, mut sends } in std::mem::take(&mut self.held) {
            let (mut claim, now) = (Some(claim), log.writer().time());
            while let Some((send, budget)) = sends.pop_front() {
                if let Some((send, claim)) = self.take(send, claim.take(), now, log, limits, ownership) {
                    sends.push_front((send, budget));
                    self.held.push(Held { claim, sends });
                    break;
                }
                self.answers.push_back((self.last_accepted, Answer::Budget(budget)));
            }
        }
    }

    /// Gives the send back if it has to wait, with the `claim` for its next try.
    fn take(
        &mut self,
        mut send: PendingSend,
        claim: Option<Claim>,
        now: Millis,
        log: &mut ManagedLog,
        limits: &Limits,
        ownership: &Ownership,
    ) -> Option<(PendingSend, Claim)> {
        let is_forwarder = send.client.admission.get().filter(|_| !send.client.is_closed())?.is_forwarder;
        // What another cluster has taken is taken here too.
        if !is_forwarder {
            if let Some(to) = log.rules().ok().and_then(|rules| rules.migration()) {
                self.close_for(&send.client, Some(to).filter(|_| self.may_leave && migration::is_settled(log)));
                return None;
            }
            let named = || Claim::of(send.command.txnid_most_bits(), send.command.txnid_least_bits());
            if let Some(mut claim) = claim.or_else(named) {
                match join(&mut send, &mut claim, log) {
                    Ok(()) => {}
                    Err(JobError::Wait) => return Some((send, claim)),
                    Err(JobError::Failed(_)) => {
                        self.close(&send.client, true);
                        return None;
                    }
                }
            }
            if let Some(reason) = send.accepted_entry().and_then(|entry| reason_to_refuse(entry, log, limits)) {
                send.entry = Err((ServerError::NotAllowed, reason));
            }
        }
        send.entry.iter_mut().for_each(|entry| entry.appended_at = Some(now));
        self.append(send, log, ownership);
        None
    }

    fn append(
        &mut self,
        PendingSend { client, command, entry, .. }: PendingSend,
        log: &mut ManagedLog,
        ownership: &Ownership,
    ) {
        let Some(&Admission { ref name, is_forwarder, is_importer }) = client.admission.get() else { return };
        let breach = match &entry {
            // A quota takes or refuses a message whole.
            Ok(entry) if log.writer().continues_message(entry) => Ok(None),
            Ok(entry) if log.writer().continues_transaction(entry) => Ok(log.writer().check_budget()),
            _ if is_importer => Ok(log.writer().check_budget()),
            _ => log.writer().check_quota(is_forwarder),
        };
        let mut entry = match (entry, breach) {
            (Err((error, message)), _) => {
                self.answer_in_turn(&client, refusal(&client, &command, error, message));
                // Its client sends it again, which would count as a duplicate once a later send is stored.
                let deduplicates = || log.rules().is_ok_and(|rules| rules.applied().values.deduplication == Some(true));
                if is_forwarder || (error == ServerError::Checksum && (deduplicates() || command.is_chunk())) {
                    self.close(&client, true);
                }
                return;
            }
            // As Pulsar does: the client learns why when it connects again.
            (_, Ok(Some(breach))) => {
                metrics::counter!("geminga_quota_closed_producers_total").increment(1);
                tracing::info!(topic = %log.topic(), "closing a producer: {breach}");
                log.writer().note_refused(name);
                return self.close(&client, true);
            }
            // While the backlog's age is being looked up, the producer has the benefit of the doubt.
            (Ok(entry), Ok(None) | Err(Blocked::Wait | Blocked::Failed(_))) => entry,
        };
        if let Some(chunk) = &mut entry.chunk {
            chunk.is_loose = log.is_volatile() || ownership.has_first_release();
        }
        let (first_id, ends_message) = (command.sequence_id as i64, entry.chunk.is_none_or(|it| it.is_last));
        let last_id = ends_message.then(|| first_id.max(command.highest_sequence_id() as i64));
        let claim = ProducerSequence { producer: name, first_id, last_id };
        let appended = match is_forwarder {
            true => self.take_forwarded(log, entry, claim, is_importer),
            false => log.writer().append_once(entry, claim),
        };
        match appended {
            Appended::Stored(sequence) => {
                self.last_accepted = sequence;
                self.answers.push_back((sequence, Answer::Receipt(client, command)));
            }
            Appended::Duplicate => self.answers.push_back((self.last_accepted, Answer::Duplicate(client, command))),
            Appended::Broken => {
                let why = "an earlier chunk of the message is missing, or has been deleted".into();
                self.answer_in_turn(&client, refusal(&client, &command, ServerError::NotAllowed, why));
            }
            Appended::SendAgain => self.close(&client, true),
        }
    }

    /// The markers that brokers send each other are answered as duplicates are.
    fn take_forwarded(
        &mut self,
        log: &mut ManagedLog,
        entry: NewEntry,
        claim: ProducerSequence<'_>,
        is_imported: bool,
    ) -> Appended {
        let payload = Payload::stored(entry.body.clone()).ok();
        let metadata: ReplicaMetadata =
            payload.as_ref().and_then(|payload| payload.metadata().ok()).unwrap_or_default();
        match metadata.marker_type {
            None if is_imported => {
                log.writer().append_imported(entry, &metadata, claim.producer).unwrap_or(Appended::SendAgain)
            }
            None => log.writer().append_replica(entry, &metadata, claim),
            Some(kind) => {
                let marker = payload.and_then(|it| Marker::parse(kind, Bytes::copy_from_slice(&it.content())));
                let from = replicated_cluster(claim.producer).filter(|_| self.markers.len() < MARKERS_MAX);
                self.markers.extend(from.map(String::from).zip(marker));
                Appended::Duplicate
            }
        }
    }

    pub(super) fn send_receipts(&mut self, log: &ManagedLog) {
        let end = log.committed().sequence;
        let ready = self.answers.partition_point(|(sequence, _)| *sequence <= end);
        for (sequence, answer) in self.answers.drain(..ready) {
            match answer {
                Answer::Receipt(client, send) => confirm(&client, &send, log.position_of(sequence).map(Into::into)),
                Answer::Duplicate(client, send) => confirm(&client, &send, Some(MessageIdData::earliest())),
                Answer::Other(client, command) => client.peer.outbox.send(*command),
                Answer::Budget(_) => {}
            }
        }
    }

    /// Each hears of it after its last receipt.
    pub(super) fn dismiss_all(&mut self) {
        for producer in std::mem::take(&mut self.by_name).into_values() {
            self.close(&producer.client, true);
        }
        self.waiting.clear();
    }

    pub(super) fn dismiss(&mut self, is_barred: impl Fn(&NewProducer) -> bool) {
        for producer in Vec::from_iter(self.by_name.values().filter(|it| is_barred(it)).cloned()) {
            self.close(&producer.client, true);
        }
    }

    /// Its client connects again: to the cluster `to`, if there is one.
    fn close_for(&mut self, client: &Arc<ClientHandle>, to: Option<&Migration>) {
        if let Some(to) = to.filter(|_| !client.is_closed()) {
            self.answer_in_turn(client, migration::notice(client, ResourceType::Producer, to));
        }
        self.close(client, true);
    }

    pub(super) fn send_on(&mut self, to: &Migration) {
        let clients = self.by_name.values().filter(|it| !it.is_forwarder() && it.client.is_announced());
        Vec::from_iter(clients.map(|it| it.client.clone())).iter().for_each(|client| self.close_for(client, Some(to)));
    }

    /// Gives up on the sends that have no receipt yet.
    pub(super) fn close_all(&mut self) {
        self.dismiss_all();
        for (_, answer) in std::mem::take(self).answers {
            let Answer::Other(client, command) = answer else { continue };
            match *command {
                // No error may overtake the unanswered sends before it.
                Command::SendError(_) => {}
                Command::CloseProducer(close) => client.peer.outbox.send(CloseProducer { is_drained: None, ..close }),
                other => client.peer.outbox.send(other),
            }
        }
    }
}

/// Why the topic's limits turn a client's entry away, if they do.
fn reason_to_refuse(entry: &NewEntry, log: &mut ManagedLog, limits: &Limits) -> Option<String> {
    let size_max = log.rules().ok().and_then(|rules| rules.applied().values.max_message_bytes);
    if let Some(limit) =
        size_max.filter(|limit| *limit > 0 && entry.body.len() as u64 > *limit && entry.chunk.is_none())
    {
        Limit::MessageSize.count_refusal();
        Some(format!("the message is larger than the topic's limit of {limit} bytes"))
    } else if let Some(longest) = limits.delay_exceeded_by(entry) {
        Some(format!("the delay is over the topic's limit of {}", format_duration(longest)))
    } else if log.writer().continues_message(entry) {
        None
    } else {
        log.lacks_room_for(entry).map(|breach| format!("there is no room for the whole message: {breach}"))
    }
}

/// Makes the send a part of its transaction, or a refusal.
fn join(send: &mut PendingSend, claim: &mut Claim, log: &mut ManagedLog) -> Result<(), JobError> {
    let client = &*send.client;
    let producer = client.admission.get().map_or("", |admission| &admission.name);
    // The Go client never clears the id, so a producer's later plain sends carry that of its last transaction.
    let is_stale = !send.is_labelled && client.stale_transaction.load(Ordering::Relaxed) == claim.id().number;
    let Some(entry) = send.entry.as_mut().ok().filter(|_| !is_stale) else { return Ok(()) };
    match claim.check(log, &client.peer.actor, |part| part.sends)? {
        Ok(number) => entry.join(number, producer, send.command.sequence_id),
        Err(Refusal::Over(_)) if !send.is_labelled => {
            client.stale_transaction.store(claim.id().number, Ordering::Relaxed)
        }
        Err(refusal) => {
            let error = BrokerError::from(refusal);
            // After any other code, a stock client connects and sends again.
            let code = if client.peer.is_geminga { error.code() } else { ServerError::NotAllowed };
            send.entry = Err((code, error.to_string()));
        }
    }
    Ok(())
}

fn refusal(client: &ClientHandle, send: &commands::Send, error: ServerError, message: String) -> SendError {
    SendError { producer_id: client.id, sequence_id: send.sequence_id, error: error.into(), message }
}
