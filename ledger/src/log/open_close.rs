//! How an owner takes a log over, and how it lets go of it: until it is next due, or for good.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use geminga_metadata::{Error, Txn};
use geminga_wire::TopicName;
use geminga_wire::admin::AuditRecord;
use geminga_wire::clock::Millis;
use geminga_wire::deletion::Cause;
use geminga_wire::units::SECOND;

use super::compaction::Compactor;
use super::core::{Event, LogCore};
use super::cursors::{Cursors, StoredCursors};
use super::read::Reader;
use super::retention::{Deleter, Reclaimer};
use super::transactions::Transactions;
use super::write::{Deduplicator, Writer};
use super::{ManagedLog, recovery};
use crate::gate::{Order, Permit};
use crate::policy::{Rules, Subject};
use crate::records::DeletionOrder;
use crate::tombstone::{Tombstone, TombstoneKind};
use crate::{Amount, Context, LedgerError, audit, keys};

/// How soon a closed log is opened again while a holder has not confirmed.
const RECLAIM_RETRY: Millis = 10 * SECOND;

impl ManagedLog {
    fn assemble(core: LogCore, cursors: Cursors, writer: Writer, reclaimer: Reclaimer, compactor: Compactor) -> Self {
        Self {
            reader: Reader::new(&core),
            core,
            cursors,
            writer,
            replicators: Default::default(),
            positions: Default::default(),
            transactions: Default::default(),
            reclaimer,
            deleter: Deleter::new(),
            undo_window: Default::default(),
            meter: Default::default(),
            repairer: Default::default(),
            offloader: Default::default(),
            compactor,
            timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
        }
    }

    /// For a non-persistent topic. Its cursors must not be durable.
    pub fn volatile(context: Arc<Context>, topic: TopicName, rules: Result<Rules, Error>) -> Self {
        let core = LogCore::volatile(context, topic, rules);
        Self::assemble(core, Cursors::new(), Writer::default(), Reclaimer::default(), Compactor::default())
    }

    /// Takes the log over, under the guards in `txn`. The previous owner can commit nothing once this returns.
    pub async fn open(
        context: Arc<Context>,
        id: u64,
        txn: Txn,
        rules: Result<Rules, Error>,
    ) -> Result<Self, LedgerError> {
        Self::take_over(context, id, txn, rules, false).await
    }

    /// Like [`ManagedLog::open`], but writes off whatever the bookies that answer now cannot supply.
    pub async fn open_accepting_loss(
        context: Arc<Context>,
        id: u64,
        txn: Txn,
        rules: Result<Rules, Error>,
    ) -> Result<Self, LedgerError> {
        Self::take_over(context, id, txn, rules, true).await
    }

    pub(super) fn open_view(
        topic: &LogCore,
        id: u64,
        accepts_loss: bool,
    ) -> BoxFuture<'static, Result<Self, LedgerError>> {
        Self::take_over(topic.context().clone(), id, topic.guarded(), topic.rules_for_view(), accepts_loss)
    }

    /// Boxed, since it opens the log's compacted view in the same way.
    fn take_over(
        context: Arc<Context>,
        id: u64,
        txn: Txn,
        rules: Result<Rules, Error>,
        accepts_loss: bool,
    ) -> BoxFuture<'static, Result<Self, LedgerError>> {
        Box::pin(async move {
            let (mut core, items) = LogCore::take_over(context, id, txn, rules).await?;
            let mut stored = StoredCursors::load(&core, &items)?;
            let checkpoint = Transactions::checkpoint_in(&core, &items)?;
            recovery::recover(&mut core, &mut stored, checkpoint.through, accepts_loss).await?;
            let (mut transactions, resends) = Transactions::resume(&mut core, checkpoint, &items).await?;
            let (reclaimer, mut cursors) = (Reclaimer::resume(&mut core), Cursors::adopt(&mut core, stored));
            transactions.resume_acks(&mut core, &mut cursors, &items).await?;
            let deduplicator = Deduplicator::resume(&mut core, &mut cursors).await?;
            let (writer, mut compactor) =
                (Writer::resume(&core, &cursors, deduplicator, resends), Compactor::default());
            if !core.is_deleted() {
                let views = keys::views_prefix(id);
                let lists_views = items.iter().any(|item| item.key.starts_with(&views));
                compactor = Compactor::resume(&mut core, &mut cursors, lists_views, accepts_loss).await?;
            }
            let mut log = Self { transactions, ..Self::assemble(core, cursors, writer, reclaimer, compactor) };
            if log.core.is_deleted() {
                log.order_deletion();
            }
            log.notice_future_times();
            log.core.notify(Event::Opened);
            log.drive();
            Ok(log)
        })
    }

    /// Seals the open segment once its entries are committed, and saves the cursors. No append may follow.
    pub fn begin_closing(&mut self) {
        self.core.set_closing(true);
        self.cursors.save_behind(u64::MAX);
    }

    /// Stores all that has been appended, and seals it. The log stays open for reading.
    pub(crate) async fn seal(&mut self) -> Result<(), LedgerError> {
        self.begin_closing();
        self.run_until(Self::is_closable).await?;
        self.core.set_closing(false);
        Ok(())
    }

    /// Whether all that [`ManagedLog::begin_closing`] began is done.
    pub fn is_closable(&self) -> bool {
        self.is_volatile()
            || self.core.is_state_saved()
                && self.meter.is_settled()
                && self.transactions.is_saved(&self.core)
                && self.writer.is_closed()
                && !self.core.is_writing_history()
                && !self.core.is_writing_segments()
                && self.cursors.are_all_saved()
    }

    pub(super) fn has_reclaim_work(&self) -> bool {
        self.reclaimer.has_work(&self.core, self.offloader.activity(&self.core))
    }

    /// When the log next has work to do, if no client comes.
    pub fn next_due(&self) -> Option<Millis> {
        let (core, now) = (&self.core, Some(self.core.now()).filter(|_| !self.is_volatile())?);
        let has_upkeep = (!core.is_deleted() && self.repairer.has_work(core))
            || self.compactor.has_work(core, &self.cursors)
            || self.offloader.is_active(core);
        let times = [
            if self.deleter.is_settled(core) { self.deleter.next_due() } else { Some(now) },
            self.has_reclaim_work().then(|| if self.reclaimer.is_stuck() { now + RECLAIM_RETRY } else { now }),
            core.gate().release().and(self.reclaimer.next_release()),
            self.undo_window.next_due(),
            self.transactions.next_due(core, now),
            has_upkeep.then_some(now),
            self.offloader.next_due(),
            self.replicators.next_due(core, &self.cursors, now).filter(|_| core.is_named()),
            self.positions.next_due(core, &self.cursors, now).filter(|_| core.is_named()),
            self.compactor.view().and_then(|view| view.log().next_due()),
        ];
        times.into_iter().flatten().min()
    }

    /// Records when the log is next due, so that it is served then although nobody has it open.
    pub async fn release(self) -> Result<(), LedgerError> {
        // The time rests on the policies. If they have just changed, the log is due now.
        let closing = |log: &Self, due_at| {
            let txn = log.transactions.sweep(&log.core, log.core.closing(due_at));
            if log.has_reclaim_work() { log.core.tell_holders(txn, log.core.fence_mark()) } else { txn }
        };
        let as_decided = self.core.rules().map(|rules| self.core.settle(rules.guard(closing(&self, self.next_due()))));
        let at_once = self.core.settle(closing(&self, Some(0)));
        let outcome = match as_decided {
            Some(write) => write.await,
            None => Err(Error::Conflict),
        };
        match outcome {
            Err(Error::Conflict) => at_once.await,
            outcome => outcome,
        }?;
        Ok(())
    }

    /// Deletes the topic of a closable log, unless `rules` have changed. Its name is free at once.
    ///
    /// `whole` is the order for its partitioned topic or namespace. An [`UnnamedLog`](super::UnnamedLog) does the rest.
    pub async fn mark_deleted(
        &mut self,
        permit: Permit<Order>,
        rules: &Rules,
        role: Option<String>,
        whole: Option<DeletionOrder>,
    ) -> Result<(), LedgerError> {
        let (topic, id, held) = (self.topic().clone(), self.id(), self.readable());
        let (subject, order) = (Subject::Topic(topic.clone()), whole.unwrap_or(DeletionOrder { id, at: self.now() }));
        let tombstone = Tombstone::new(id, TombstoneKind::Log, &subject, rules, order, role.as_deref(), self.now());
        let record = AuditRecord {
            time: self.now(),
            action: "topic_deleted".into(),
            scope: topic.path().into(),
            role: role.clone(),
            detail: Tombstone::describe(tombstone.as_ref()),
            messages: held.messages,
            bytes: held.bytes,
            ..AuditRecord::default()
        };
        let mut txn = audit::queue(rules.guard(Txn::default()), rules, &record);
        if let Some(tombstone) = &tombstone {
            let has_transactions = self.transactions.has_unfinished(&self.core);
            let tombstone = self.with_amounts(Tombstone { has_transactions, ..tombstone.clone() });
            txn = txn.and(tombstone.keep(self.core.context().metadata(), self.core.guarded()).await?);
        }
        Ok(self.core.mark_deleted(permit, txn, role, tombstone.is_some()).await?)
    }

    /// The log's tombstone, saying what it holds now.
    pub(super) fn with_amounts(&mut self, tombstone: Tombstone) -> Tombstone {
        let (Amount { messages, bytes, .. }, floor) = (self.readable(), self.core.floor());
        let Amount { messages: hidden_messages, bytes: hidden_bytes, .. } = Amount::between(&floor, &self.fence());
        let oldest_at = self.core.epoch().created_at.max(if self.compactor.view().is_some() { 0 } else { floor.time });
        Tombstone { messages, bytes, hidden_messages, hidden_bytes, oldest_at, ..tombstone }
    }

    pub(super) fn order_deletion(&mut self) {
        self.cursors.clear();
        self.transactions = Transactions::default();
        *self.core.visibility_mut() = Default::default();
        self.writer.stop_deduplicating();
        self.compactor = Compactor::default();
        self.core.notify(Event::MarkedDeleted);
        let (end, role) = (self.core.end(), self.core.epoch().deleted_by.clone());
        self.deleter.take_order(&mut self.core, end, Cause::TopicDeleted, role);
    }

    /// Makes a draft that is sealed its topic's log, under the guards in `txn`.
    pub(crate) fn name_draft(&self, txn: Txn) -> impl Future<Output = Result<(), Error>> + use<> {
        self.core.name_draft(txn)
    }
}
