//! A transaction has happened everywhere or nowhere, as the first write of its outcome says.

use std::collections::{BTreeMap, BTreeSet};

use geminga_client::{Gap, Message, MessageId, TransactionId};
use geminga_wire::Position;
use geminga_wire::admin::Cause;

use super::records::decode;
use super::{Oracle, Place};
use crate::features::{Feature, met};
use crate::trace;
use crate::world::world;

const COORDINATORS: u64 = 16;

#[derive(prost::Message)]
struct Record {
    #[prost(bool, optional, tag = 5)]
    is_committed: Option<bool>,
    #[prost(string, optional, tag = 6)]
    reason: Option<String>,
    #[prost(bool, tag = 7)]
    is_in_doubt: bool,
}

#[derive(Default)]
struct Transaction {
    is_committed: Option<bool>,
    ended_at: u64,
    /// Its client was told that it is not committed.
    is_given_up: bool,
    /// Metadata had forgotten its commit, and a forced deletion or an operator has aborted it since.
    is_torn: bool,
    /// A deletion has aborted it while nobody knew its outcome.
    is_lost: bool,
    /// Each message's entry, index and number.
    receipts: Vec<(Position, u32, u32)>,
    /// Each with its log and subscription.
    inputs: Vec<(u64, String, Place)>,
}

#[derive(Default)]
pub(super) struct Transactions {
    /// By the number in their ids.
    all: BTreeMap<u64, Transaction>,
    /// The records that metadata has, and whether each is in doubt, if it is open.
    recorded: BTreeMap<TransactionId, Option<bool>>,
    /// The keys that logs have for transactions.
    keys: BTreeSet<String>,
    /// Those up to this number were opened in the storm, or before metadata last went back.
    last_of_storm: u64,
    has_gone_back: bool,
}

impl Transactions {
    pub(super) fn go_back(&mut self) {
        (self.recorded, self.keys, self.has_gone_back) = (BTreeMap::new(), BTreeSet::new(), true);
    }
}

impl Oracle {
    fn transaction(&mut self, number: u64) -> &mut Transaction {
        self.transactions.all.entry(number).or_default()
    }

    pub(super) fn is_committed(&self, number: u64) -> bool {
        self.transactions.all.get(&number).is_some_and(|it| it.is_committed == Some(true))
    }

    pub(super) fn may_be_aborted(&self, number: u64) -> bool {
        !self.is_committed(number) || self.transactions.all[&number].is_torn
    }

    /// Whether the gap ends with a message of a transaction that a deletion has aborted while it was in doubt.
    pub(super) fn is_lost_in_doubt(&self, gap: &Gap) -> bool {
        let content = self.segments[&gap.last.segment].contents.get(&self.locate(gap.last).1);
        gap.cause == Cause::Lost
            && content.and_then(|it| self.transactions.all.get(&it.transaction?)).is_some_and(|it| it.is_lost)
    }

    pub(super) fn committed_at(&self, number: u64) -> u64 {
        self.transactions.all[&number].ended_at
    }

    pub(super) fn follow_transactions(&mut self, key: &str, value: Option<&[u8]>) {
        let Transactions { recorded, keys, last_of_storm, has_gone_back, .. } = &mut self.transactions;
        if key.starts_with("/logs/") && key.contains("/transactions/") {
            _ = if value.is_some() { keys.insert(key.into()) } else { keys.remove(key) };
            return;
        }
        let Some(whole) = key.strip_prefix("/transactions/").map(|it| u64::from_str_radix(it, 16).unwrap()) else {
            return;
        };
        let id = TransactionId { coordinator: whole % COORDINATORS, number: whole / COORDINATORS };
        let Some(Record { is_committed, reason, is_in_doubt }) = value.map(decode) else {
            recorded.remove(&id);
            return;
        };
        note!(debug, "transaction {id} is committed: {is_committed:?}, in doubt: {is_in_doubt}, for {reason:?}");
        ensure!(!is_in_doubt || *has_gone_back, "no outcome is forgotten", "{id} is in doubt");
        recorded.insert(id, is_committed.is_none().then_some(is_in_doubt));
        if !world().is_calm() {
            *last_of_storm = id.number.max(*last_of_storm);
        }
        let has_gone_back = *has_gone_back;
        self.transaction(id.number).is_lost |= is_in_doubt && is_committed == Some(false);
        match (self.transaction(id.number).is_committed, is_committed) {
            (None, Some(is_committed)) => self.decided(id, is_committed, reason.is_some()),
            (Some(true), Some(false)) if has_gone_back && reason.is_some() => self.tear(id.number),
            (Some(first), now) => {
                let holds = now == Some(first) || (now.is_none() && has_gone_back);
                ensure!(holds, "an outcome is final", "{id} was committed: {first}, and is now {now:?}");
            }
            (None, None) => {}
        }
    }

    fn decided(&mut self, id: TransactionId, is_committed: bool, is_forced: bool) {
        let transaction = self.transaction(id.number);
        ensure!(!(is_committed && transaction.is_given_up), "an outcome is final", "{id} is committed after all");
        (transaction.is_committed, transaction.ended_at) = (Some(is_committed), trace::now());
        if !is_committed {
            return trace::count(if is_forced { "transactions ended by a broker" } else { "transactions aborted" });
        }
        trace::count("transactions committed");
        let (receipts, inputs) = (transaction.receipts.clone(), std::mem::take(&mut transaction.inputs));
        receipts.into_iter().for_each(|(position, index, number)| _ = self.stored(position, index, number));
        for (log, name, place) in inputs {
            let (topic, was_unnamed) = (self.logs[&log].topic, self.logs[&log].unnamed_at.is_some());
            // A deleted topic counts as having done its part, whatever it had lost by then.
            let is_exact = !self.permits[topic].has_gone_back && !was_unnamed;
            let subscription = self.subscription(log, &name);
            let is_new = subscription.transformed.insert(place);
            ensure!(is_new || !is_exact, "each input is transformed once", "{id} takes {place:?} of {name} again");
            subscription.acknowledged.insert(place);
            if is_exact {
                subscription.flushed.entry(place).or_insert(trace::now());
            }
            // Only the storm's transactions are waited for until the cursors show them.
            if is_exact && !world().is_calm() {
                self.acknowledgement_stored(log, &name, place);
            }
            trace::count("inputs transformed");
            met(topic, Feature::TransactionalAcks);
        }
    }

    fn tear(&mut self, number: u64) {
        self.transaction(number).is_torn = true;
        let messages = &self.messages;
        let is_kept = |message: &u32| messages[*message as usize].draft.transaction != Some(number);
        self.logs.values_mut().for_each(|log| log.committed.retain(|_, message| is_kept(message)));
    }

    /// Whether a receipt is for a message that nobody is owed yet. It is stored all the same.
    pub(super) fn awaits_commit(&mut self, position: Position, index: u32, number: u32) -> bool {
        let Some(transaction) = self.messages[number as usize].draft.transaction else { return false };
        self.was_committed(position);
        self.transaction(transaction).receipts.push((position, index, number));
        self.may_be_aborted(transaction)
    }

    /// A topic that has not been told of the end yet may take it, and it then shares the outcome.
    pub fn receipted_late(&mut self, id: MessageId, number: u32) {
        ensure!(
            !world().plan.is_peaceful(),
            "nothing joins a transaction that has ended",
            "{number} is stored as {id}"
        );
        if !id.is_duplicate() {
            self.receipted(id, number, None);
        }
    }

    pub fn told_of_commit(&mut self, id: TransactionId, has_succeeded: bool) {
        let has_gone_back = self.transactions.has_gone_back;
        let transaction = self.transaction(id.number);
        // Metadata may have gone back without a broker having noticed yet.
        let is_true = (transaction.is_committed == Some(true)) == has_succeeded || (has_gone_back && !has_succeeded);
        ensure!(is_true, "a commit's answer is true", "the commit of {id} has succeeded: {has_succeeded}");
        transaction.is_given_up |= !has_succeeded;
    }

    pub fn transforming(&mut self, transaction: TransactionId, name: &str, id: MessageId) {
        let (log, first, last) = self.places_of(id);
        let places = Vec::from_iter(self.subscription(log, name).delivered.range(first..=last).copied());
        self.transaction(transaction.number).inputs.extend(places.into_iter().map(|place| (log, name.into(), place)));
    }

    pub fn has_inputs(&self, id: TransactionId) -> bool {
        self.transactions.all.get(&id.number).is_some_and(|it| !it.inputs.is_empty())
    }

    pub fn is_derived(&self, message: &Message) -> bool {
        self.messages[self.number_of(message) as usize].draft.is_derived
    }

    /// Each with whether it was committed.
    pub fn transactions_in_doubt(&self) -> Vec<(TransactionId, bool)> {
        let in_doubt = self.transactions.recorded.iter().filter(|(_, is_in_doubt)| **is_in_doubt == Some(true));
        in_doubt.map(|(id, _)| (*id, !self.may_be_aborted(id.number))).collect()
    }

    /// One that is still open.
    pub fn transaction_of_the_storm(&self) -> Option<String> {
        let Transactions { recorded, last_of_storm, .. } = &self.transactions;
        let (id, _) = recorded.iter().find(|(id, open)| open.is_some() && id.number <= *last_of_storm)?;
        Some(format!("{id} is open"))
    }

    pub fn remains_of_transactions(&self) -> Option<String> {
        let Transactions { recorded, keys, .. } = &self.transactions;
        let remains = recorded.keys().map(ToString::to_string).chain(keys.iter().cloned()).next()?;
        Some(format!("metadata keeps {remains}"))
    }
}
