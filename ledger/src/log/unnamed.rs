//! Serves a log that no topic names. A deleted one is erased, and one under a tombstone is kept in repair.

use std::sync::Arc;
use std::time::Duration;

use geminga_bookie::records::REPAIRS;
use geminga_metadata::record::unreadable;
use geminga_metadata::{ABSENT, Error, PAGE_ITEMS, Txn};
use geminga_wire::TopicName;
use geminga_wire::clock::Millis;
use tokio::time::Instant;

use super::ManagedLog;
use super::compaction::discard_views;
use super::core::LogKind;
use crate::keys::{self, epoch_key};
use crate::policy::{Rules, Subject};
use crate::records::EpochRecord;
use crate::restore::forgotten::order_orphans_erased;
use crate::tombstone::Tombstone;
use crate::{Context, LedgerError};

const TIMEOUT: Duration = Duration::from_secs(600);
/// How often the rules are read again while it waits.
const RULES_INTERVAL: Duration = Duration::from_secs(1);

type RulesOf<'a> = &'a (dyn Fn(&Subject) -> Result<Rules, Error> + Sync);

pub struct UnnamedLog<'a> {
    log: ManagedLog,
    tombstone: Option<Tombstone>,
    rules_of: RulesOf<'a>,
}

fn rules_for(topic: &TopicName, tombstone: Option<&Tombstone>, rules_of: RulesOf<'_>) -> Result<Rules, Error> {
    let rules = rules_of(&Subject::Topic(topic.clone()))?;
    let Some(tombstone) = tombstone else { return Ok(rules) };
    Ok(rules.for_tombstone(tombstone.window(&rules_of(&Subject::Namespace(topic.namespace().clone()))?)))
}

impl<'a> UnnamedLog<'a> {
    /// `None` for a draft that is still being filled. One that has been abandoned is deleted.
    pub async fn open(context: &Arc<Context>, id: u64, rules_of: RulesOf<'a>) -> Result<Option<Self>, LedgerError> {
        let (metadata, key) = (context.metadata(), epoch_key(id));
        let (epoch, mut revision) = metadata.read::<EpochRecord>(&key).await?.ok_or(LedgerError::Superseded)?;
        let topic: TopicName = epoch.topic.parse().map_err(|error| unreadable(&key, error))?;
        let mut tombstone = None;
        // The order to delete is in the log's own record, so a damaged item in the queue neither gives nor loses one.
        if epoch.is_named() {
            return Err(unreadable(&keys::pending_deletion_key(id), "its topic is not deleted").into());
        } else if epoch.has_tombstone {
            let found = metadata.read(&keys::tombstone_key(topic.namespace(), id)).await?;
            tombstone = Some(found.ok_or(LedgerError::Superseded)?.0);
        } else if !epoch.is_deleted {
            // Metadata that has gone back may have forgotten that it got its name.
            if context.gate(Some(&rules_of(&Subject::Topic(topic.clone()))?)).order().is_err() {
                return Ok(None);
            }
            let deleted = EpochRecord { is_deleted: true, ..epoch };
            match metadata
                .commit(Txn::default().guard(keys::draft_key(id), ABSENT).replace(&key, revision, &deleted))
                .await
            {
                Err(Error::Conflict) => return Ok(None),
                outcome => revision = outcome?,
            }
        }
        // The guard keeps it from taking a topic over that has come back meanwhile.
        let (guard, rules) = (Txn::default().guard(key, revision), rules_for(&topic, tombstone.as_ref(), rules_of));
        let log = ManagedLog::open(context.clone(), id, guard, rules).await?;
        Ok(Some(Self { log, tombstone, rules_of }))
    }

    /// Does what it can. Returns when to go on, or `None` once the log is gone. With `waits`, it waits for holders.
    pub async fn serve(mut self, waits: bool) -> Result<Option<Millis>, LedgerError> {
        let (deadline, metadata) = (Instant::now() + TIMEOUT, self.log.core.context().metadata().clone());
        if self.tombstone.is_some() {
            let requests = metadata.list(REPAIRS, "", PAGE_ITEMS).await?.items;
            requests.iter().filter_map(|item| item.decode().ok()).for_each(|it| self.log.take_repair_request(&it));
        } else if self.log.core.gate().release().is_some() {
            let (permit, guard) = (self.log.core.gate().discard(), self.log.core.guarded());
            discard_views(permit, &metadata, guard, self.log.id(), None).await?;
        } else {
            return self.leave(Millis::MAX).await;
        }
        loop {
            self.log.set_rules(rules_for(self.log.topic(), self.tombstone.as_ref(), self.rules_of));
            self.log.follow_erasures();
            self.log.drive();
            let due = self.log.next_due().unwrap_or(Millis::MAX);
            if let Some(failure) = self.log.failure() {
                return Err(failure.clone());
            } else if self.is_gone() {
                return Ok(metadata.settle(self.removal()).await.map(|_| None)?);
            } else if self.must_leave(waits, due) || Instant::now() >= deadline {
                let is_stuck = self.tombstone.is_none() && due == Millis::MAX && !self.log.core.gate().is_held();
                return self.leave(if is_stuck { 0 } else { due }).await;
            }
            let is_idle = tokio::time::timeout(RULES_INTERVAL, self.log.progress()).await.is_err();
            // It learns of its tombstone's end only by a write, and may have none to make.
            if let Some(tombstone) = self.tombstone.as_ref().filter(|_| is_idle)
                && metadata.get(&tombstone.key()?).await?.is_none()
            {
                return Ok(Some(0));
            }
        }
    }

    fn is_gone(&self) -> bool {
        let core = &self.log.core;
        core.is_deleted() && core.segments().is_empty() && !core.is_writing_history() && !self.log.has_reclaim_work()
    }

    fn must_leave(&self, waits: bool, due: Millis) -> bool {
        let ManagedLog { core, reader, reclaimer, offloader, undo_window, .. } = &self.log;
        if self.tombstone.is_some() || !core.undo_steps().is_empty() {
            return due > core.now();
        }
        (!waits || core.gate().is_held())
            && !core.is_writing_history()
            && reader.is_idle()
            && reclaimer.is_idle()
            && offloader.is_idle()
            && undo_window.is_idle()
            && core.wake_at().is_none_or(|at| at > Instant::now())
    }

    async fn leave(mut self, due: Millis) -> Result<Option<Millis>, LedgerError> {
        self.log.seal().await?;
        let Some(key) = self.tombstone.as_ref().map(Tombstone::key).transpose()? else { return Ok(Some(due)) };
        // Its tenant's cap, or the end of an earlier window, may have taken something.
        if let Some((stored, revision)) = self.log.core.context().metadata().read::<Tombstone>(&key).await? {
            let current = self.log.with_amounts(stored.clone());
            if current != stored {
                self.log.core.settle(self.log.core.guarded().replace(key, revision, &current)).await?;
            }
        }
        Ok(Some(due))
    }

    fn removal(&self) -> Txn {
        let (core, id) = (&self.log.core, self.log.id());
        // Metadata that has gone back may have segments of it again, which would then belong to no log.
        let guard = core.guarded().guard_empty(keys::segments_prefix(id));
        let mut txn = (guard.delete(keys::pending_deletion_key(id)).delete_prefix(keys::log_prefix(id)))
            .delete_prefix(keys::kept_prefix(id))
            .delete(keys::hidden_key(id))
            .delete(keys::usage_key(core.topic().namespace().tenant(), id));
        // A restore may have left files of it that no record names.
        if id < core.first_id_after_restore() {
            txn = order_orphans_erased(core.gate().discard(), txn, id, core.first_id_after_restore(), core.now());
        }
        if core.kind() != LogKind::View && !core.epoch().is_draft {
            txn = core.history().retain(txn, core.topic(), id, core.now());
        }
        txn
    }
}
