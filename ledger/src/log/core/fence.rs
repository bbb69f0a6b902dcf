//! The fence, which is the end of the latest deletion in the log's history. One write of it is in flight at most.
//!
//! Within an undo window, the bytes behind the fence stay down to the floor. Holders, repair and offloading go by that.

use std::collections::BTreeMap;

use geminga_metadata::{Error, Revision, Txn};
use geminga_wire::deletion::{Cause, OFFLOAD_STORE};

use super::{Event, LogCore, LogKind};
use crate::bookies::bookie_view::BookieInfo;
use crate::gate::{MoveFence, Permit, Release};
use crate::history::{DeletionRecord, History, HolderRecord};
use crate::keys::{epoch_key, fence_key, hidden_key, history_key, undo_key};
use crate::model::undo::{EarlierSteps, UndoStep, Undoable};
use crate::policy::Rules;
use crate::records::{Mark, Place};
use crate::{SharedFence, Stamp};

#[derive(Default)]
pub(super) struct FenceStore {
    /// Only durable fences get here.
    history: History,
    undoable: Undoable,
    revision: Revision,
    is_writing: bool,
    /// The sequence number of a higher fence whose write has not been answered.
    proposed: Option<u64>,
    /// The latest fence that this owner has had every bookie note.
    told: u64,
    shared: SharedFence,
    shared_floor: SharedFence,
}

/// A history on its way to metadata. Only one that the gate has permitted has another fence.
pub(crate) struct HistoryChange {
    history: History,
    undoable: Undoable,
    /// No trim or deletion is about to tell every holder of the new fence.
    is_news_to_holders: bool,
}

impl FenceStore {
    pub(super) fn load(history: History, undoable: Undoable, revision: Revision) -> Self {
        let store = Self { history, undoable, revision, ..Self::default() };
        store.publish();
        store
    }

    fn publish(&self) {
        let fence = self.history.fence();
        self.shared.set(fence.stamp);
        self.shared_floor.set(self.undoable.floor().unwrap_or(fence).stamp);
    }
}

impl LogCore {
    /// The last entry that nobody may read any more.
    pub(crate) fn fence(&self) -> Stamp {
        self.fence_mark().stamp
    }

    pub(crate) fn fence_mark(&self) -> Mark {
        self.fence.history.fence()
    }

    /// The last entry that cannot be brought back. It is the fence unless there is something to undo.
    pub(crate) fn floor(&self) -> Stamp {
        self.floor_mark().stamp
    }

    pub(crate) fn floor_mark(&self) -> Mark {
        self.fence.undoable.floor().unwrap_or(self.fence_mark())
    }

    pub(crate) fn undo_steps(&self) -> &[UndoStep] {
        self.fence.undoable.steps()
    }

    pub(crate) fn shared_floor(&self) -> SharedFence {
        self.fence.shared_floor.clone()
    }

    pub(crate) fn history(&self) -> &History {
        &self.fence.history
    }

    pub(crate) fn proposed_fence(&self) -> Option<u64> {
        self.fence.proposed
    }

    pub(crate) fn is_writing_history(&self) -> bool {
        self.fence.is_writing
    }

    /// For work that runs beside the log.
    pub(crate) fn shared_fence(&self) -> SharedFence {
        self.fence.shared.clone()
    }

    /// The history with the fence at `to`. `None` if that breaks an invariant.
    pub(crate) fn raise_fence(
        &mut self,
        _: Permit<MoveFence>,
        to: Mark,
        cause: Cause,
        role: Option<String>,
    ) -> Option<HistoryChange> {
        // A deleted topic's own window has passed under its tombstone.
        let window = self.rules().filter(|_| cause != Cause::TopicDeleted).map_or(0, Rules::undo_window);
        let keeps_bytes = cause != Cause::Restore && (window > 0 || !self.undo_steps().is_empty());
        self.history_through(to, cause, role, keeps_bytes.then_some(window))
    }

    /// For a fence that metadata has forgotten, and behind which the holders have erased nothing yet.
    pub(crate) fn recall_fence(&mut self, _: Permit<MoveFence>, to: Mark) -> Option<HistoryChange> {
        self.history_through(to, Cause::Restore, None, Some(0))
    }

    fn history_through(
        &mut self,
        to: Mark,
        cause: Cause,
        role: Option<String>,
        window: Option<u64>,
    ) -> Option<HistoryChange> {
        let (before, now) = (self.fence(), self.now());
        self.ensure(before.sequence < to.stamp.sequence, "R1: the fence only rises")?;
        let first = self.segments.position_of(before.sequence + 1).map_or(Place { entry: 0, ..to.place }, Into::into);
        let is_free = !self.gate().is_held() || self.is_deleted() || cause == Cause::Restore;
        self.ensure(is_free, "R10: nothing that a legal hold covers is hidden")?;
        let (mut history, mut undoable) = (self.history().clone(), self.fence.undoable.clone());
        let last = Mark { stamp: to.stamp.raised_to(&before), place: to.place };
        match window {
            Some(window) => undoable.add(self.fence_mark(), UndoStep { through: last, hidden_at: now }, window),
            None => undoable = Undoable::default(),
        }
        let (holders, bookies) =
            (self.holders_between(before.sequence, to.stamp.sequence), self.context.bookies().bookie_view());
        let is_news_to_holders = window.is_some()
            || cause == Cause::Trim
            || self.context.config().delete_delay > 0
            || holders.iter().any(|holder| !bookies.is(&holder.bookie, BookieInfo::answers));
        history.add(DeletionRecord {
            before,
            first,
            last,
            floor: None,
            cause: cause.to_string(),
            policy_version: self.rules().map_or(0, |rules| rules.applied().version),
            role,
            first_hidden_at: now,
            hidden_at: now,
            holders,
        });
        Some(HistoryChange { history, undoable, is_news_to_holders })
    }

    /// The entries through `mark` can no longer be brought back.
    pub(crate) fn raise_floor(&self, _: Permit<Release>, mark: Mark) -> HistoryChange {
        let mut undoable = self.fence.undoable.clone();
        undoable.give_up_through(mark);
        HistoryChange { history: self.history().clone(), undoable, is_news_to_holders: false }
    }

    /// What was hidden by a clock that was ahead counts as hidden now.
    pub(crate) fn date_back_deletions(&self) -> HistoryChange {
        let (mut history, mut undoable, now) = (self.history().clone(), self.fence.undoable.clone(), self.now());
        undoable.date_back_to(now);
        history.deletions.iter_mut().for_each(|deletion| deletion.hidden_at = deletion.hidden_at.min(now));
        HistoryChange { history, undoable, is_news_to_holders: false }
    }

    /// For what holders have confirmed. `None` if `amend` changes nothing.
    pub(crate) fn amend_history(&mut self, amend: impl FnOnce(&Self, &mut History)) -> Option<HistoryChange> {
        let mut history = self.history().clone();
        amend(self, &mut history);
        self.ensure(history.fence() == self.fence_mark(), "R10: the fence moves only with the gate's permit")?;
        (history != *self.history()).then(|| HistoryChange {
            history,
            undoable: self.fence.undoable.clone(),
            is_news_to_holders: false,
        })
    }

    /// Everyone who may hold an entry after `before`, up to `through`.
    fn holders_between(&self, before: u64, through: u64) -> Vec<HolderRecord> {
        let mut holders = BTreeMap::new();
        for record in self.segments.records().take_while(|record| record.before.sequence < through) {
            let last = record.last.map_or(through, |last| last.sequence.min(through));
            if last > before.max(record.before.sequence) {
                holders.extend(record.holders().into_iter().map(|bookie| (bookie, last)));
                holders.extend(record.is_in_store().then_some((OFFLOAD_STORE, last)));
            }
        }
        let holder = |(bookie, owes): (&str, u64)| HolderRecord { bookie: bookie.into(), owes, ..Default::default() };
        holders.into_iter().map(holder).collect()
    }

    /// Returns the transaction that stores `change`. No other may begin before [`LogCore::end_history_write`].
    pub(crate) fn begin_history_write(&mut self, change: Option<&HistoryChange>) -> Txn {
        let was_writing = std::mem::replace(&mut self.fence.is_writing, true);
        self.ensure(!was_writing, "R1: one write of the fence is in flight at most");
        let Some((HistoryChange { history, undoable, is_news_to_holders }, latest)) =
            change.and_then(|change| Some((change, change.history.deletions.last()?)))
        else {
            return self.guarded();
        };
        self.fence.proposed = Some(latest.last.stamp.sequence).filter(|fence| *fence > self.fence().sequence);
        let record = DeletionRecord { floor: undoable.floor(), ..latest.clone() };
        let mut txn = self.guarded().replace(fence_key(self.id), self.fence.revision, &record);
        match undoable.earlier() {
            steps if steps == self.fence.undoable.earlier() => {}
            [] => txn = txn.delete(undo_key(self.id)),
            steps => txn = txn.put(undo_key(self.id), &EarlierSteps { steps: steps.into() }),
        }
        if *is_news_to_holders {
            txn = self.tell_holders(txn, latest.last);
        }
        if history.earlier() == self.history().earlier() || self.kind == LogKind::View {
            return txn;
        }
        txn.put(history_key(&self.topic, self.id), &History { deletions: history.earlier().into() })
    }

    /// Adds to `txn` what has every bookie note the fence, so that neither a restore nor a rebuild takes it back (R8).
    pub(crate) fn tell_holders(&self, txn: Txn, fence: Mark) -> Txn {
        if self.rules().is_some_and(Rules::has_format_2) { txn.put(hidden_key(self.id), &fence) } else { txn }
    }

    /// Whether only a trim or a deletion would tell the holders of the fence.
    pub(crate) fn is_fence_untold(&self) -> bool {
        self.fence.told < self.fence().sequence
            && self.undo_steps().is_empty()
            && self.context.config().delete_delay == 0
            && self.rules().is_some_and(Rules::has_format_2)
    }

    /// [`LogCore::tell_holders`] for a write whose failure closes the log.
    pub(crate) fn tell_fence(&mut self, txn: Txn) -> Txn {
        self.fence.told = self.fence().sequence;
        self.tell_holders(txn, self.fence_mark())
    }

    /// Commits `txn` unless the rules have changed meanwhile, in which case it gives no revision.
    pub(crate) fn settle_under_rules(&self, txn: Txn) -> impl Future<Output = Result<Option<Revision>, Error>> + use<> {
        let txn = self.rules().into_iter().fold(txn, |txn, rules| rules.guard(txn));
        let (metadata, key, revision) = (self.context.metadata().clone(), epoch_key(self.id), self.epoch_revision);
        async move {
            match metadata.settle(txn).await {
                // The epoch stands, so it was a policy that changed.
                Err(Error::Conflict) if metadata.get(&key).await?.is_some_and(|item| item.revision == revision) => {
                    Ok(None)
                }
                outcome => outcome.map(Some),
            }
        }
    }

    /// With the change, if one was stored.
    pub(crate) fn end_history_write(&mut self, stored: Option<(HistoryChange, Revision)>) {
        self.fence.is_writing = false;
        self.fence.proposed = None;
        if let Some((HistoryChange { history, undoable, is_news_to_holders }, revision)) = stored {
            if is_news_to_holders {
                self.fence.told = history.fence().stamp.sequence;
            }
            self.fence.undoable = undoable;
            self.fence.history = history;
            self.fence.revision = revision;
            self.fence.publish();
        }
        self.notify(Event::HistoryWritten);
    }

    /// A volatile log stores nothing, so its fence needs neither a permit nor a write.
    pub(crate) fn fence_volatile_entries(&mut self) {
        if self.kind == LogKind::Volatile {
            self.fence.history.deletions = vec![DeletionRecord { last: self.end, ..DeletionRecord::default() }];
        }
    }
}
