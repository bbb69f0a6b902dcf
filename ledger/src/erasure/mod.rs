//! The logs' side of erasing keys and single messages: placing orders, counting what they take, and asking the holders.
//!
//! None of it needs a log's owner, so it also serves logs that no topic names.

mod holders;
mod stored;
mod survey;
mod targets;

use geminga_bookie::erasure::order_key;
pub use geminga_bookie::erasure::{
    ClusterPlace, ERASURES, HASHED_KEYS, HashedKeys, ORDERS, Order, Placed, RECEIPTS, Tally, Target, hashed_keys_key,
    parse_order_key,
};
use geminga_metadata::{Error, Metadata, Revision, Txn};
use geminga_wire::TopicName;
use geminga_wire::clock::Millis;

pub use self::holders::{
    BookieAnswer, Copies, ORPHANS, abandoned_bookies, ask_bookies, copies_of, has_forgotten_objects, serving_bookies,
};
pub use self::survey::Survey;
pub use self::targets::find_targets;
use crate::Context;
use crate::gate::{self, Permit};
use crate::history::DeletionRecord;
use crate::keys::{self, epoch_key};
pub use crate::keys::{JOBS, job_key};
use crate::policy::Subject;
use crate::records::{EpochRecord, LogRef, LogState, Mark, Place, decode_segment};

/// Whether an erasure in `scope` concerns the topic.
pub fn takes_in(scope: &Subject, topic: &TopicName) -> bool {
    match scope {
        Subject::Topic(name) => name == topic || *name == topic.whole(),
        _ => scope.namespace() == Some(topic.namespace()),
    }
}

/// A log that an erasure may concern, as its record was read.
#[derive(Clone)]
pub struct KnownLog {
    pub log: u64,
    pub topic: TopicName,
    epoch: EpochRecord,
    revision: Revision,
}

impl KnownLog {
    /// `None` if the log is gone.
    pub async fn read(metadata: &Metadata, log: u64) -> Result<Option<Self>, Error> {
        let Some((epoch, revision)) = metadata.read::<EpochRecord>(&epoch_key(log)).await? else { return Ok(None) };
        let topic =
            epoch.topic.parse().map_err(|error| geminga_metadata::record::unreadable(&epoch_key(log), error))?;
        Ok(Some(Self { log, topic, epoch, revision }))
    }

    /// Whether a topic's owner may be writing it.
    pub fn is_live_topic(&self) -> bool {
        self.epoch.is_named() && !self.epoch.is_view
    }

    pub fn is_view(&self) -> bool {
        self.epoch.is_view
    }

    /// A view of format 1 does not say whose it is.
    pub fn is_view_of(&self, topic: &Self) -> bool {
        self.epoch.is_view
            && !topic.epoch.is_view
            && self.epoch.view_of.map_or(self.topic == topic.topic, |it| it.log == topic.log)
    }

    /// The views that it uses or is building.
    pub async fn views(&self, metadata: &Metadata) -> Result<Vec<u64>, Error> {
        metadata.list_all(&keys::views_prefix(self.log)).await?.items.iter().map(|item| item.decode()).collect()
    }

    /// Every cluster that it has ever been replicated to.
    pub async fn receivers(&self, metadata: &Metadata) -> Result<Vec<String>, Error> {
        Ok(metadata.read::<LogState>(&keys::state_key(self.log)).await?.unwrap_or_default().0.replicated_to)
    }

    pub async fn view_in_use(&self, metadata: &Metadata) -> Result<Option<u64>, Error> {
        view_in_use(metadata, self.log).await
    }

    /// Like [`ManagedLog::erasure_bounds`](crate::ManagedLog::erasure_bounds), for a log that no topic names.
    pub async fn bounds(&self, metadata: &Metadata, time: Option<Millis>) -> Result<Order, Error> {
        let last = metadata.list_all(&keys::segments_prefix(self.log)).await?.items.pop();
        let (end, _) = metadata.read::<Mark>(&keys::end_key(self.log)).await?.unwrap_or_default();
        let newest = last.as_ref().map(decode_segment).transpose()?.map_or(0, |it| it.id).max(end.place.segment);
        let end = Place { segment: if self.epoch.is_view { u64::MAX } else { newest + 1 }, entry: 0 };
        Ok(Order { topic: self.topic.to_string(), before: end, end, stored_by: time, ..Order::default() })
    }
}

async fn view_in_use(metadata: &Metadata, log: u64) -> Result<Option<u64>, Error> {
    Ok(metadata.read::<LogState>(&keys::state_key(log)).await?.and_then(|(state, _)| Some(state.view?.log)))
}

async fn floor_of(metadata: &Metadata, log: u64) -> Result<Mark, Error> {
    Ok(metadata.read::<DeletionRecord>(&keys::fence_key(log)).await?.unwrap_or_default().0.floor_or_fence())
}

/// Has this broker's copy take in all orders that the log has now. A new order is guarded by what it returns.
pub async fn catch_up(context: &Context, log: u64) -> Result<Latest, Error> {
    let (key, revision) = context.metadata().read::<String>(&keys::latest_order_key(log)).await?.unwrap_or_default();
    if !key.is_empty() {
        context.erasures().mirror().catch_up(&key).await?;
    }
    let number = parse_order_key(&key).map_or(0, |[_, number, _]| number);
    Ok(Latest { number, revision })
}

/// A log's latest order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Latest {
    number: u64,
    revision: Revision,
}

/// Stores an order under the guards in `txn`. `Conflict` if the log has got another since `latest`, or has changed.
pub async fn place(
    _: Permit<gate::Order>,
    context: &Context,
    txn: Txn,
    (known, latest): (&KnownLog, Latest),
    erasure: u64,
    order: &Order,
) -> Result<(), Error> {
    let floor =
        latest.number.max(context.erasures().latest(known.log)).max(context.rollbacks().restored().record.first_id);
    let (log, key) = (known.log, order_key(known.log, context.ids().next_above(floor).await?, erasure));
    let mut txn = txn.replace_first(keys::latest_order_key(log), latest.revision, &key).put(&key, order);
    // A takeover changes the revision too, so it is read as late as can be.
    let current =
        KnownLog::read(context.metadata(), log).await?.filter(|it| it.epoch.is_named() == known.epoch.is_named());
    txn = txn.guard(epoch_key(log), current.ok_or(Error::Conflict)?.revision);
    // Metadata that has gone back meanwhile may lack the keys.
    let keys = context.erasures().mirror().with(|copy| copy.get(&hashed_keys_key(erasure)).map(|item| item.revision));
    txn = txn.guard(hashed_keys_key(erasure), keys.ok_or(Error::Conflict)?);
    if !known.epoch.is_named() {
        // A new revision has it opened, for its objects in the offload store.
        txn = txn.put(keys::pending_deletion_key(log), &LogRef { log, topic: known.topic.to_string() });
    }
    context.metadata().settle(txn).await?;
    context.erasures().mirror().catch_up(&key).await
}

/// Whether no copy that turns up can have anything that an ended order takes, and that the fence does not.
pub async fn is_spent(metadata: &Metadata, placed: &Placed) -> Result<bool, Error> {
    let floor = floor_of(metadata, placed.log).await?.position().filter(|_| placed.order.view_of.is_none());
    let is_passed = floor.is_some_and(|floor| floor.next() >= placed.order.end.into());
    Ok(is_passed || metadata.get(&epoch_key(placed.log)).await?.is_none())
}
