//! Lets sends and acknowledgements join a transaction, and carries out what its coordinator asks of the topic.

use geminga_ledger::transaction::{Ending, Participant, Tenure, id_of, number_of};
use geminga_ledger::{AckRefusal, ManagedLog, Standing, Ticket};
use geminga_wire::admin::TransactionId;

use super::{JobError, Topic};
use crate::auth::Actor;
use crate::base::BrokerError;

/// A send's or an acknowledgement's claim to be part of a transaction.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    id: TransactionId,
    has_asked: bool,
}

/// Why a claim is refused.
pub(super) enum Refusal {
    /// Its client has ended it, or it is not known.
    Over(BrokerError),
    Other(BrokerError),
}

impl From<Refusal> for BrokerError {
    fn from(refusal: Refusal) -> Self {
        let (Refusal::Over(error) | Refusal::Other(error)) = refusal;
        error
    }
}

impl Claim {
    /// `None` outside a transaction, where some clients send zeros.
    pub(crate) fn of(most_bits: u64, least_bits: u64) -> Option<Self> {
        let id = TransactionId { coordinator: most_bits, number: least_bits };
        (most_bits | least_bits != 0).then_some(Self { id, has_asked: false })
    }

    pub(super) fn id(&self) -> TransactionId {
        self.id
    }

    /// The transaction's number, if it is open and its client `has_added` this topic. It must be joined at once.
    pub(super) fn check(
        &mut self,
        log: &mut ManagedLog,
        actor: &Actor,
        has_added: impl Fn(&Participant) -> bool,
    ) -> Result<Result<u64, Refusal>, JobError> {
        let (id, other) = (self.id, |error| Ok(Err(Refusal::Other(error))));
        let Some(number) = number_of(id) else { return other(BrokerError::unknown_transaction(id)) };
        if log.is_volatile() {
            return other(BrokerError::NotAllowed("a non-persistent topic has no transactions".into()));
        }
        let is_forgotten = log.predates_restore(id.number);
        match log.transactions().standing(number, |terms| has_added(&terms.part), &mut self.has_asked)? {
            Standing::Open(terms) if !actor.may_touch(&terms.role) => other(BrokerError::unknown_transaction(id)),
            Standing::Open(terms) if terms.deadline.is_none() => other(BrokerError::transaction_in_doubt(id)),
            Standing::Open(terms) if has_added(&terms.part) => Ok(Ok(number)),
            Standing::Open(_) => other(BrokerError::NotAllowed(format!("this has not been added to transaction {id}"))),
            Standing::Ended(ending) if !actor.may_touch(&ending.role) => other(BrokerError::unknown_transaction(id)),
            Standing::Ended(Ending { outcome, reason, .. }) => {
                let error = BrokerError::ended_transaction(id, *outcome, reason.as_ref());
                Ok(Err(if reason.is_some() { Refusal::Other(error) } else { Refusal::Over(error) }))
            }
            Standing::Unknown if is_forgotten => other(BrokerError::transaction_in_doubt(id)),
            Standing::Unknown => Ok(Err(Refusal::Over(BrokerError::unknown_transaction(id)))),
        }
    }
}

/// A job that stores a transaction's acknowledgements. It gives the reason if the transaction cannot be committed.
pub(crate) fn prepare(
    number: u64,
    since: Tenure,
) -> impl FnMut(&mut Topic) -> Result<Option<String>, JobError> + Clone {
    move |topic| match topic.log.transactions().prepare(number, since) {
        Ok(true) => Ok(None),
        Ok(false) => Err(JobError::Wait),
        Err(refusal) => {
            tracing::info!(topic = %topic.log.topic(), transaction = %id_of(number), "cannot commit: {refusal}");
            Ok(Some(format!("{} has changed brokers, and has lost its acknowledgements", topic.log.topic())))
        }
    }
}

/// A job that has `endings` take effect, and with `saves`, waits until the log has stored that.
pub(crate) fn settle(endings: Vec<Ending>, saves: bool) -> impl FnMut(&mut Topic) -> Result<(), JobError> + Clone {
    let (mut left, mut ticket) = (endings, None::<Ticket>);
    move |topic| {
        left.retain(|it| !topic.log.transactions().end(it));
        let mut is_saved = || {
            let ticket = *ticket.get_or_insert_with(|| topic.log.transactions().save());
            topic.log.is_durable(ticket)
        };
        if left.is_empty() && (!saves || is_saved()) { Ok(()) } else { Err(JobError::Wait) }
    }
}

pub(super) fn ack_error(refusal: AckRefusal) -> BrokerError {
    match refusal {
        AckRefusal::TooMany => {
            geminga_wire::Limit::Transactions.count_refusal();
            BrokerError::NotAllowed(refusal.to_string())
        }
        _ => BrokerError::TransactionConflict(refusal.to_string()),
    }
}
