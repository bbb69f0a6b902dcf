//! What a topic's clients and the coordinators ask of its log's part in transactions.

use geminga_wire::Position;
use tokio::time::Instant;

use super::acks::Ack;
use super::{AckKind, AckRefusal, EndedAck, Parts, Standing, Terms, Transactions};
use crate::Blocked;
use crate::log::core::{CursorId, Ticket};
use crate::log::read::LogReader;
use crate::transaction::{Ending, Tenure};

pub struct TransactionAccess<'a> {
    parts: Parts<'a>,
    transactions: &'a mut Transactions,
}

impl<'a> TransactionAccess<'a> {
    pub(in crate::log) fn new(parts: Parts<'a>, transactions: &'a mut Transactions) -> Self {
        Self { parts, transactions }
    }

    #[inline]
    pub(in crate::log) fn drive(&mut self, now: Instant) {
        self.transactions.drive(&mut self.parts, now);
    }

    /// How the transaction stands. A send or an acknowledgement may join it right after it is found open.
    ///
    /// Terms that do not `suffice` may be out of date, and are read once more. `has_asked` begins as false.
    pub fn standing(
        self,
        number: u64,
        suffice: impl Fn(&Terms) -> bool,
        has_asked: &mut bool,
    ) -> Result<&'a Standing, Blocked> {
        let known = self.transactions.entry(number);
        let is_final = match &known.standing {
            Some(Standing::Open(terms)) => suffice(terms),
            Some(Standing::Ended(_)) => true,
            // It may have been opened since.
            Some(Standing::Unknown) | None => false,
        };
        if !is_final {
            if known.is_asking {
                return Err(Blocked::Wait);
            } else if let Some(error) = known.failure.take().filter(|_| *has_asked) {
                return Err(Blocked::Failed(crate::LedgerError::Metadata(error)));
            } else if !std::mem::replace(has_asked, true) || known.standing.is_none() {
                self.transactions.ask(self.parts.core, number);
                return Err(Blocked::Wait);
            }
        }
        self.transactions.entry(number).standing.as_ref().ok_or(Blocked::Wait)
    }

    /// Holds an acknowledgement for a transaction that has just been found open. The arguments are as for a plain one.
    pub fn acknowledge(
        &mut self,
        number: u64,
        id: CursorId,
        position: Position,
        ack_set: &[i64],
        kind: AckKind,
    ) -> Result<Result<(), AckRefusal>, Blocked> {
        let is_cumulative = kind == AckKind::Cumulative;
        let Parts { core, cursors, reader, .. } = &mut self.parts;
        let since = self.transactions.terms_of(number).and_then(|terms| terms.part.acks_since);
        // The commit asks the latest owner, which would not know of what an earlier one has taken unawares.
        let since = since.filter(|since| since.log == core.id() && since.epoch <= core.epoch().epoch);
        let Some(since) = since else { return Ok(Err(AckRefusal::Lost)) };
        let Some(sequence) = core.sequence_of(position).filter(|at| *at <= core.readable_end().sequence) else {
            return Ok(Err(AckRefusal::Acknowledged));
        };
        let mut reader = LogReader::new(core, cursors, reader);
        let (header, earlier) =
            (reader.header(sequence)?, is_cumulative.then(|| reader.stamp(sequence - 1)).transpose()?);
        // Clients acknowledge every chunk, and only the last counts.
        if header.is_early_chunk() {
            return Ok(Ok(()));
        }
        let ack =
            cursors.get(id).ok_or(AckRefusal::Acknowledged).and_then(|it| Ack::new(it, header, ack_set, earlier, kind));
        Ok(ack.and_then(|ack| self.transactions.acks.add(number, since.epoch, id, ack, kind)))
    }

    /// The step before a commit. Returns whether the transaction's acknowledgements are stored yet.
    pub fn prepare(&mut self, number: u64, since: Tenure) -> Result<bool, AckRefusal> {
        let has_ended = self.transactions.entry(number).standing.as_ref().and_then(Standing::outcome).is_some();
        // Those of a deleted topic count as done.
        if has_ended || since.log != self.parts.core.id() {
            return Ok(true);
        }
        self.transactions.acks.prepare(number, since.epoch)
    }

    /// For an outcome that metadata has. Returns whether it has taken effect yet.
    pub fn end(&mut self, ending: &Ending) -> bool {
        let number = ending.number;
        let Some(is_asking) = self.transactions.known.get(&number).map(|known| known.is_asking) else {
            // It would learn the outcome by asking.
            if !self.transactions.has_part_in(&self.parts, number) {
                return true;
            }
            self.transactions.entry(number);
            return self.end(ending);
        };
        self.transactions.learn(number, Standing::Ended(ending.clone()));
        if let Some((outcome, mut search)) = self.transactions.ending.remove(&number)
            && !self.transactions.carry_out(&mut self.parts, number, outcome, &mut search)
        {
            self.transactions.ending.insert(number, (outcome, search));
            return false;
        }
        // A question that outlived the record would put it back.
        !is_asking
    }

    /// Durable once every outcome that has taken effect is stored.
    pub fn save(&mut self) -> Ticket {
        self.transactions.store.save_now()
    }

    /// The acknowledgements whose transactions have ended since the last call.
    #[inline]
    pub fn take_ended_acks(&mut self) -> Vec<EndedAck> {
        self.transactions.acks.take_ended()
    }
}
