//! Collects what this cluster's holders say, and writes it into a receipt.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::stream::{self, StreamExt};
use geminga_ledger::Context;
use geminga_ledger::erasure::{
    BookieAnswer, Copies, ORPHANS, Placed, Tally, abandoned_bookies, ask_bookies, copies_of, has_forgotten_objects,
};
use geminga_ledger::policy::Subject;
use geminga_wire::admin::{ErasedIn, ErasureHolder, ErasureReceipt, HolderKind, OFFLOAD_STORE, counted};

const LOGS_AT_ONCE: usize = 32;
const TOPICS_MAX: usize = 1000;
const NOTES_MAX: usize = 100;

/// The confirmations so far. They hold for one set of orders, and until a legal hold may have let a copy be made.
#[derive(Default)]
pub(super) struct Account {
    /// The logs with their highest orders, and the version of the policies.
    basis: (Vec<(u64, u64)>, u64),
    bookies: BTreeSet<String>,
    /// Of the logs of which the offload store has nothing left to erase.
    copies: BTreeMap<u64, Copies>,
    /// The store has nothing of a log that metadata has forgotten.
    lacks_forgotten: bool,
}

/// Sets one holder's word. A confirmation keeps the time at which it was first given.
pub(super) fn note(receipt: &mut ErasureReceipt, kind: HolderKind, name: &str, word: Result<u64, Option<String>>) {
    let holders = &mut receipt.holders;
    let index = holders.binary_search_by(|it| (it.kind, it.name.as_str()).cmp(&(kind, name))).unwrap_or_else(|index| {
        holders.insert(index, ErasureHolder { kind, name: name.into(), confirmed_at: None, problem: None });
        index
    });
    let holder = &mut holders[index];
    holder.confirmed_at = word.as_ref().ok().map(|now| holder.confirmed_at.unwrap_or(*now));
    holder.problem = word.err().flatten();
}

pub(super) fn erased_in(topic: String, tally: Tally) -> ErasedIn {
    ErasedIn { topic, messages: tally.messages, opaque_batches: tally.opaque_batches }
}

/// Writes the counts so far.
pub(super) fn count(receipt: &mut ErasureReceipt, orders: &[Placed]) {
    let mut topics =
        ErasedIn::totals(orders.iter().filter_map(|it| Some(erased_in(it.order.topic.clone(), it.order.tally?))));
    receipt.messages = topics.iter().map(|sum| sum.messages).sum();
    let opaque =
        topics.iter().filter(|sum| sum.opaque_batches > 0).map(|ErasedIn { topic, opaque_batches, .. }| {
            let batches = if *opaque_batches == 1 { "1 batch".into() } else { format!("{opaque_batches} batches") };
            format!("{batches} of {topic}, which Geminga cannot look into: encrypted, malformed or too large")
        });
    receipt.out_of_reach.extend(opaque);
    topics.truncate(TOPICS_MAX);
    receipt.topics = topics;
}

pub(super) fn shorten(notes: &mut Vec<String>) {
    if let Some(more) = notes.len().checked_sub(NOTES_MAX).filter(|more| *more > 0) {
        notes.truncate(NOTES_MAX);
        notes.push(format!("and {more} more"));
    }
}

impl Account {
    /// Returns whether every holder that can still answer has confirmed. No more orders may be to come.
    pub(super) async fn gather(
        &mut self,
        context: &Context,
        scope: &Subject,
        receipt: &mut ErasureReceipt,
        orders: &[Placed],
        version: u64,
    ) -> bool {
        let logs = Vec::from_iter(BTreeMap::from_iter(orders.iter().map(|it| (it.log, it.number))));
        if (&logs, version) != (&self.basis.0, self.basis.1) {
            *self = Self { basis: (logs, version), ..Self::default() };
        }
        let is_store_done = self.ask_store(context, scope, receipt, orders).await;
        self.ask_bookies(context, scope, receipt, orders).await && is_store_done
    }

    async fn ask_bookies(
        &mut self,
        context: &Context,
        scope: &Subject,
        receipt: &mut ErasureReceipt,
        orders: &[Placed],
    ) -> bool {
        let (answers, mut is_done) = (ask_bookies(context, scope, &self.basis.0, &self.bookies).await, true);
        for (bookie, answer) in &answers {
            let word = match answer {
                BookieAnswer::Working => Err(None),
                BookieAnswer::Failing(why) => Err(Some(why.clone())),
                BookieAnswer::Confirmed => Ok(context.now()),
            };
            is_done &= word.is_ok();
            self.bookies.extend(word.is_ok().then(|| bookie.clone()));
            note(receipt, HolderKind::Bookie, bookie, word);
        }
        let first_segment = orders.iter().filter_map(|it| it.order.tally?.first_segment).min();
        let mut gone =
            BTreeSet::from_iter(first_segment.into_iter().flat_map(|first| abandoned_bookies(context, first)));
        gone.extend(self.copies.values().flat_map(|copies| copies.gone_bookies.clone()));
        let bookies = || receipt.holders.iter().filter(|it| it.kind == HolderKind::Bookie);
        gone.extend(bookies().map(|it| it.name.clone()));
        gone.retain(|id| !answers.contains_key(id) && bookies().all(|it| it.name != *id || it.confirmed_at.is_none()));
        for bookie in gone {
            note(receipt, HolderKind::Bookie, &bookie, Err(Some("it was retired or replaced".into())));
            receipt.out_of_reach.push(format!("the disk of bookie {bookie}, which was retired or replaced"));
        }
        is_done
    }

    async fn ask_store(
        &mut self,
        context: &Context,
        scope: &Subject,
        receipt: &mut ErasureReceipt,
        orders: &[Placed],
    ) -> bool {
        let left = self.basis.0.iter().filter(|(log, _)| !self.copies.contains_key(log));
        let asked =
            Vec::from_iter(left.map(|&(log, number)| async move { (log, copies_of(context, log, number).await) }));
        let (mut segments, mut failure) = (0, None);
        for (log, answer) in stream::iter(asked).buffer_unordered(LOGS_AT_ONCE).collect::<Vec<_>>().await {
            match answer {
                Ok(copies) if copies.unerased_in_store == 0 => drop(self.copies.insert(log, copies)),
                Ok(copies) => segments += copies.unerased_in_store,
                Err(error) => failure = Some(error.to_string()),
            }
        }
        if !self.lacks_forgotten {
            // Such a log may yet be taken up, and it has no order. The orphans of a known log are never served.
            match has_forgotten_objects(context, scope).await {
                Ok(true) => failure = failure.or(Some(ORPHANS.into())),
                Ok(false) => self.lacks_forgotten = true,
                Err(error) => failure = Some(error.to_string()),
            }
        }
        let problem =
            failure.or((segments > 0).then(|| format!("{} left to go through", counted(segments, "segment"))));
        let is_listed = receipt.holders.iter().any(|it| it.kind == HolderKind::OffloadStore);
        if is_listed || problem.is_some() || self.copies.values().any(|copies| copies.is_in_store) {
            note(
                receipt,
                HolderKind::OffloadStore,
                OFFLOAD_STORE,
                problem.clone().map_or(Ok(context.now()), |it| Err(Some(it))),
            );
        }
        let mut notes = BTreeSet::new();
        for (placed, copies) in orders.iter().filter_map(|it| Some((it, self.copies.get(&it.log)?))) {
            let topic = &placed.order.topic;
            if copies.may_keep_versions && placed.order.has_matched() {
                notes.insert(format!(
                    "earlier versions of the objects of {topic}, which the offload store keeps or may keep"
                ));
            }
            if copies.has_orphans {
                notes.insert(format!(
                    "objects of {topic} that no record names; `geminga bookies erase-orphans` erases them"
                ));
            }
        }
        receipt.out_of_reach.extend(notes);
        problem.is_none()
    }
}
