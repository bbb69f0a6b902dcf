//! The epoch's record, whose revision guards every other write of the log (Q3).

use std::sync::Arc;

use futures_util::TryFutureExt;
use futures_util::future::try_join;
use geminga_bookie::records::RESTORED_KEY;
use geminga_metadata::record::unreadable;
use geminga_metadata::{ABSENT, Error, Item, Txn};
use geminga_wire::TopicName;
use geminga_wire::clock::Millis;

use super::{FenceStore, LogCore, LogKind, Segment, StateStore};
use crate::gate::{Order, Permit};
use crate::history::{DeletionRecord, History};
use crate::keys::epoch_key;
use crate::keys::history_key;
use crate::model::undo::{UndoStep, Undoable};
use crate::policy::{Rules, Subject};
use crate::records::{EpochRecord, LogRef, TopicRecord};
use crate::restore::recall_erasures;
use crate::rollback::Restored;
use crate::{Context, LedgerError, keys};

impl LogCore {
    /// Raises the epoch under the guards in `txn`, and reads the log's records. Also returns those under its prefix.
    pub(crate) async fn take_over(
        context: Arc<Context>,
        id: u64,
        txn: Txn,
        rules: Result<Rules, Error>,
    ) -> Result<(Self, Vec<Item>), LedgerError> {
        // To recover a segment by metadata that has gone back could seal it in the wrong place.
        context.rollbacks().settled().await;
        let (metadata, key) = (context.metadata().clone(), epoch_key(id));
        let (earlier, revision) = metadata.read::<EpochRecord>(&key).await?.ok_or(LedgerError::Superseded)?;
        let topic: TopicName = earlier.topic.parse().map_err(|error| unreadable(&key, error))?;
        let kind = if earlier.is_view { LogKind::View } else { LogKind::Topic };
        let mut core = Self::new(context, id, topic, kind, rules);
        let Restored { record: restore, revision: restore_revision } = core.restored;
        if restore.was_noticed && core.rules().is_some_and(|rules| rules.cluster_revision() < restore_revision) {
            return Err(Error::Unavailable("its policies are being read again".into()).into());
        }
        core.context.ids().follow_restore(restore_revision).await;
        let is_restored = restore.has_outdated(id, &earlier.summary());
        core.epoch = EpochRecord {
            // Each takeover uses an id, so no epoch that a restore has forgotten has come this far.
            epoch: earlier.epoch.max(if is_restored { restore.first_id } else { 0 }) + 1,
            claim: core.context.ids().next_above(restore.first_id).await?,
            due_at: None,
            idle_since: None,
            is_restored,
            ..earlier.clone()
        };
        core.rules = core.binding(core.rules.clone());
        core.idle_since = earlier.idle_since.or(core.idle_since);

        let mut txn = txn.replace(&key, revision, &core.epoch).guard(RESTORED_KEY, restore_revision);
        if core.is_live_topic() {
            txn = txn.put(keys::active_key(id), &core.log_ref());
        }
        if let Some(due_at) = earlier.due_at {
            txn = txn.delete(keys::due_key(due_at, id));
        }
        core.epoch_revision = metadata.settle(txn).await?;
        let (records, segments) = (keys::log_prefix(id), keys::segments_prefix(id));
        let (items, segments) = try_join(metadata.list_all(&records), metadata.list_all(&segments)).await?;
        core.load_marks(&items.items).await?;
        core.load_erasures(&items.items).await?;
        for item in &segments.items {
            core.segments.push_back(Segment::new(crate::records::decode_segment(item)?, item.revision));
        }
        Ok((core, items.items))
    }

    /// This broker's copy of the orders may lag, and restored metadata may have forgotten some.
    async fn load_erasures(&mut self, items: &[Item]) -> Result<(), LedgerError> {
        if self.epoch.is_restored && self.rules().is_none_or(Rules::has_format_2) {
            recall_erasures(&self.context).await?;
        }
        if let Some(item) = items.iter().find(|item| item.key == keys::latest_order_key(self.id)) {
            self.context.erasures().mirror().catch_up(&item.decode::<String>()?).await?;
        }
        self.follow_erasures();
        Ok(())
    }

    async fn load_marks(&mut self, items: &[Item]) -> Result<(), Error> {
        let find = |key: String| items.iter().find(|item| item.key == key);
        if let Some(item) = find(keys::state_key(self.id)) {
            self.state = StateStore::load(item.decode()?, item.revision);
        }
        if let Some(item) = find(keys::end_key(self.id)) {
            self.end = item.decode()?;
            self.end_revision = item.revision;
        }
        if let Some(item) = find(keys::fence_key(self.id)) {
            let latest = Some(item.decode::<DeletionRecord>()?).filter(DeletionRecord::has_proof);
            let mut latest = latest.ok_or_else(|| unreadable(&item.key, "the fence lacks its range, time or cause"))?;
            let key = history_key(&self.topic, self.id);
            let (mut history, _) = self.context.metadata().read::<History>(&key).await?.unwrap_or_default();
            let earlier = find(keys::undo_key(self.id)).map(Item::decode).transpose()?.unwrap_or_default();
            let last = UndoStep { through: latest.last, hidden_at: latest.hidden_at };
            let undoable = Undoable::load(latest.floor.take(), earlier, last);
            history.deletions.push(latest);
            self.fence = FenceStore::load(history, undoable, item.revision);
        }
        Ok(())
    }

    pub(crate) fn epoch(&self) -> &EpochRecord {
        &self.epoch
    }

    /// A transaction that fails if the log has a new owner, or metadata has gone back.
    pub(crate) fn guarded(&self) -> Txn {
        Txn::default().guard(epoch_key(self.id), self.epoch_revision).guard(RESTORED_KEY, self.restored.revision)
    }

    fn log_ref(&self) -> LogRef {
        LogRef { log: self.id, topic: self.topic.to_string() }
    }

    /// The log has caught up with its holders.
    pub(crate) async fn end_restore(&mut self) -> Result<(), Error> {
        let epoch = EpochRecord { is_restored: false, ..self.epoch.clone() };
        self.epoch_revision = self.settle(self.guarded().put(epoch_key(self.id), &epoch)).await?;
        self.epoch = epoch;
        Ok(())
    }

    /// The transaction that closes the log until `due_at`.
    pub(crate) fn closing(&self, due_at: Option<Millis>) -> Txn {
        let epoch = EpochRecord { due_at, idle_since: self.idle_since, ..self.epoch.clone() };
        let txn = self.guarded().put(epoch_key(self.id), &epoch).delete(keys::active_key(self.id));
        due_at.into_iter().fold(txn, |txn, due_at| txn.put(keys::due_key(due_at, self.id), &self.log_ref()))
    }

    /// Makes a draft its topic's log, under the guards in `txn`.
    pub(crate) fn name_draft(&self, txn: Txn) -> impl Future<Output = Result<(), Error>> + use<> {
        let txn = txn
            .replace_first(
                epoch_key(self.id),
                self.epoch_revision,
                &EpochRecord { is_draft: false, ..self.epoch.clone() },
            )
            .replace(keys::topic_key(&self.topic), ABSENT, &TopicRecord { log: self.id })
            .put(keys::due_key(0, self.id), &self.log_ref())
            .delete(keys::pending_deletion_key(self.id))
            .delete(keys::draft_key(self.id));
        self.settle(txn).map_ok(drop)
    }

    /// Frees the topic's name, and queues the log for deletion. With a tombstone in `txn`, that waits for its end.
    pub(crate) async fn mark_deleted(
        &mut self,
        _: Permit<Order>,
        txn: Txn,
        role: Option<String>,
        has_tombstone: bool,
    ) -> Result<(), Error> {
        let epoch = EpochRecord { is_deleted: !has_tombstone, has_tombstone, deleted_by: role, ..self.epoch.clone() };
        let mut txn = txn
            .replace_first(epoch_key(self.id), self.epoch_revision, &epoch)
            .put(keys::pending_deletion_key(self.id), &self.log_ref())
            .delete(keys::topic_key(&self.topic))
            .delete(keys::active_key(self.id))
            .delete(keys::annotations_key(&self.topic));
        if self.topic.as_partition().is_none() {
            txn = txn.delete(Subject::Topic(self.topic.clone()).key()).delete_prefix(keys::schemas_prefix(&self.topic));
        }
        self.epoch_revision = self.settle(txn).await?;
        self.epoch = epoch;
        Ok(())
    }
}
