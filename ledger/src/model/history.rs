//! The bounded record of what was deleted, and of which holders have confirmed it. It outlives its topic for a while.
//!
//! The latest deletion is part of the fence's record, so it is written with the fence. Earlier ones have a key apart.

use geminga_metadata::{Error, Metadata, Txn};
use geminga_wire::TopicName;
use geminga_wire::clock::Millis;
use geminga_wire::deletion::OFFLOAD_STORE;
use geminga_wire::units::{DAY, HOUR};
use prost::Message;

use crate::Stamp;
use crate::keys::{EXPIRING, history_key};
use crate::records::{Mark, Place};

const DELETIONS_MAX: usize = 64;
/// Fence moves merge for this long.
const MERGE_TIME: Millis = HOUR;
pub(crate) const KEPT_AFTER_DELETION: Millis = 30 * DAY;
/// What a store has of the objects that were deleted from it. A later one outweighs an earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, prost::Enumeration)]
pub enum Remains {
    Nothing = 0,
    /// It may keep versions or soft-deleted objects, and does not say.
    Unknown = 1,
    /// It lists versions that it does not let go.
    Kept = 2,
}

/// The fence is the end of the latest deletion.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct DeletionRecord {
    /// The fence before it.
    #[prost(message, required, tag = 1)]
    pub(crate) before: Stamp,
    #[prost(message, required, tag = 2)]
    pub(crate) first: Place,
    /// Bookies read this field too.
    #[prost(message, required, tag = 3)]
    pub(crate) last: Mark,
    #[prost(string, tag = 4)]
    pub(crate) cause: String,
    #[prost(uint64, tag = 5)]
    pub(crate) policy_version: u64,
    #[prost(uint64, tag = 6)]
    pub(crate) first_hidden_at: Millis,
    #[prost(uint64, tag = 7)]
    pub(crate) hidden_at: Millis,
    #[prost(message, repeated, tag = 8)]
    pub(crate) holders: Vec<HolderRecord>,
    #[prost(string, optional, tag = 9)]
    pub(crate) role: Option<String>,
    /// In the fence's record alone, while anything can be undone: the last entry whose bytes may go. Bookies read it.
    #[prost(message, optional, tag = 10)]
    pub(crate) floor: Option<Mark>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct HolderRecord {
    #[prost(string, tag = 1)]
    pub(crate) bookie: String,
    /// The last sequence number of the deletion that it may hold.
    #[prost(uint64, tag = 2)]
    pub(crate) owes: u64,
    /// The reclaimed mark: how far it has confirmed, and when.
    #[prost(uint64, tag = 3)]
    pub(crate) reclaimed: u64,
    #[prost(uint64, tag = 4)]
    pub(crate) reclaimed_at: Millis,
    /// It was gone by then, and was not asked.
    #[prost(bool, tag = 5)]
    pub(crate) is_assumed: bool,
    /// What the offload store has left of what it deleted.
    #[prost(enumeration = "Remains", tag = 6)]
    pub(crate) remains: i32,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct History {
    /// Oldest first.
    #[prost(message, repeated, tag = 1)]
    pub(crate) deletions: Vec<DeletionRecord>,
}

impl DeletionRecord {
    /// Of the fence's record: the last entry whose bytes may go.
    pub(crate) fn floor_or_fence(&self) -> Mark {
        self.floor.unwrap_or(self.last)
    }

    /// A fence counts only with its proof: a range, a time and a cause.
    pub(crate) fn has_proof(&self) -> bool {
        self.last.stamp.sequence > self.before.sequence && self.hidden_at > 0 && !self.cause.is_empty()
    }
}

impl History {
    pub(crate) fn fence(&self) -> Mark {
        self.deletions.last().map_or(Mark::default(), |latest| latest.last)
    }

    /// All but the latest.
    pub(crate) fn earlier(&self) -> &[DeletionRecord] {
        self.deletions.split_last().map_or(&[], |(_, earlier)| earlier)
    }

    pub(crate) fn add(&mut self, new: DeletionRecord) {
        let continues = |latest: &&mut DeletionRecord| {
            (&latest.cause, latest.policy_version, &latest.role) == (&new.cause, new.policy_version, &new.role)
                && new.hidden_at < latest.first_hidden_at + MERGE_TIME
        };
        let Some(latest) = self.deletions.last_mut().filter(continues) else {
            self.deletions.drain(..self.deletions.len().saturating_sub(DELETIONS_MAX - 1));
            return self.deletions.push(new);
        };
        latest.last = new.last;
        latest.hidden_at = new.hidden_at.max(latest.hidden_at);
        for holder in new.holders {
            match latest.holders.iter_mut().find(|known| known.bookie == holder.bookie) {
                Some(known) => known.owes = holder.owes,
                None => latest.holders.push(holder),
            }
        }
    }

    pub(crate) fn confirm(&mut self, bookie: &str, through: u64, at: Millis, is_assumed: bool) {
        for deletion in self.deletions.iter_mut().filter(|deletion| deletion.before.sequence < through) {
            for holder in deletion.holders.iter_mut().filter(|holder| holder.bookie == bookie) {
                if holder.reclaimed < through.min(holder.owes) {
                    holder.reclaimed = through.min(holder.owes);
                    holder.reclaimed_at = at;
                    holder.is_assumed = is_assumed;
                }
            }
        }
    }

    /// Notes what the offload store has left of the entries after `before`, up to `through`. Whether that is news.
    pub(crate) fn note_remains(&mut self, (before, through): (u64, u64), remains: Remains) -> bool {
        let overlaps = |deletion: &&mut DeletionRecord| {
            deletion.before.sequence.max(before) < deletion.last.stamp.sequence.min(through)
        };
        let holders = self.deletions.iter_mut().filter(overlaps).flat_map(|deletion| &mut deletion.holders);
        let outdated = holders.filter(|holder| holder.bookie == OFFLOAD_STORE && holder.remains() < remains);
        outdated.map(|holder| holder.set_remains(remains)).count() > 0
    }

    /// Adds to `txn` what keeps the whole history for a while after its log is gone.
    pub(crate) fn retain(&self, txn: Txn, topic: &TopicName, log: u64, now: Millis) -> Txn {
        if self.deletions.is_empty() {
            return txn;
        }
        let key = history_key(topic, log);
        txn.put(format!("{EXPIRING}{:020}/{log:016x}", now + KEPT_AFTER_DELETION), &key).put(key, self)
    }
}

/// Removes the histories whose time is up.
pub async fn forget_expired(metadata: &Metadata, now: Millis) -> Result<(), Error> {
    let (horizon, mut after) = (format!("{EXPIRING}{now:020}"), String::new());
    loop {
        let mut txn = Txn::default();
        for item in metadata.list_before(EXPIRING, &after, &horizon, 64).await?.items {
            match item.decode::<String>() {
                Ok(history) => txn = txn.delete(history),
                Err(error) => tracing::warn!(%error, "a deleted topic's history cannot be found, and stays"),
            }
            (txn, after) = (txn.delete(&item.key), item.key);
        }
        if txn.operations.is_empty() {
            return Ok(());
        }
        metadata.commit(txn).await?;
    }
}

/// The logs whose history outlives them.
pub(crate) async fn deleted_logs(metadata: &Metadata) -> Result<std::collections::BTreeSet<u64>, Error> {
    let items = metadata.list_all(EXPIRING).await?.items;
    Ok(items.iter().filter_map(|item| u64::from_str_radix(item.key.rsplit('/').next()?, 16).ok()).collect())
}
