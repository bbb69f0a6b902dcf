//! Which broker serves a topic. Topics hash into a namespace's bundles, and a bundle is held under a broker's lease.

mod balance;
mod brokers;
mod bundles;
mod handover;
mod load_manager;
mod records;
mod revocation;
mod roster;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::Context;
use geminga_metadata::{ABSENT, Error, LeaseId, Membership, Metadata, Mirror, Revision, Txn};
use geminga_wire::{NamespaceName, TopicName};
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast, watch};

pub(crate) use self::bundles::HashRange;
use self::bundles::{Bundle, hash_of};
pub(crate) use self::handover::BundleGuard;
use self::handover::{Next, OwnedBundle};
pub(crate) use self::load_manager::{LoadManager, LoadSource, TopicLoad};
use self::records::{BrokerRecord, OwnerRecord, Report};
pub(crate) use self::revocation::Revoker;
pub(crate) use self::roster::Roster;
use crate::base::keys::{BROKERS, LOADS, OWNERS, REVOKED};
use crate::base::{Addresses, BrokerError};

const LEASE: Duration = Duration::from_secs(3);

pub(crate) enum Location {
    Here(BundleLease),
    /// That broker owns the topic, or should take it.
    Elsewhere(Addresses),
}

/// This broker's right to a bundle.
#[derive(Clone)]
pub(crate) struct BundleLease {
    bundle: String,
    revision: Revision,
    lease: LeaseId,
}

impl BundleLease {
    fn guard(&self) -> Txn {
        Txn::default().guard(&self.bundle, self.revision)
    }
}

pub(crate) struct Ownership {
    id: String,
    context: Arc<Context>,
    metadata: Metadata,
    membership: Membership,
    brokers: Mirror,
    loads: Mirror,
    owners: Mirror,
    /// By bundle.
    owned_bundles: Mutex<BTreeMap<String, OwnedBundle>>,
    /// Signals each bundle that stops being this broker's.
    released: watch::Sender<()>,
    /// This broker's own. Metadata follows it.
    report: Mutex<Report>,
    /// Held while the report is written, so that an older one does not overtake a newer.
    reporting: tokio::sync::Mutex<()>,
    load_manager_wakeup: Notify,
}

impl Ownership {
    pub(crate) async fn join(context: Arc<Context>, id: String, addresses: &Addresses) -> Result<Self, Error> {
        let metadata = context.metadata().clone();
        let record = BrokerRecord {
            addresses: addresses.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            sends_whole_messages: true,
        };
        let ownership = Self {
            membership: Membership::join(metadata.clone(), format!("{BROKERS}{id}"), &record, LEASE).await?,
            brokers: Mirror::start(metadata.clone(), BROKERS).await?,
            loads: Mirror::start(metadata.clone(), LOADS).await?,
            owners: Mirror::start(metadata.clone(), OWNERS).await?,
            owned_bundles: Mutex::default(),
            released: watch::Sender::default(),
            report: Mutex::default(),
            reporting: tokio::sync::Mutex::default(),
            load_manager_wakeup: Notify::new(),
            id,
            context,
            metadata,
        };
        ownership.publish_report().await;
        Ok(ownership)
    }

    fn lease(&self) -> Result<LeaseId, BrokerError> {
        self.membership.lease().ok_or_else(|| BrokerError::NotReady("this broker has lost touch with metadata".into()))
    }

    /// `None` while this broker has lost touch with metadata.
    pub(crate) fn current_lease(&self) -> Option<LeaseId> {
        self.membership.lease()
    }

    /// Metadata was emptied or restored, so this broker cannot join again.
    pub(crate) fn has_given_up(&self) -> bool {
        self.membership.has_given_up()
    }

    pub(crate) async fn leave(&self) {
        self.membership.leave().await;
    }

    /// The key of each broker that joins or leaves.
    pub(crate) fn broker_changes(&self) -> broadcast::Receiver<String> {
        self.brokers.changes()
    }

    /// The bundles that this broker owns.
    fn held_bundles(&self) -> Vec<BundleLease> {
        let Some(lease) = self.membership.lease() else { return Vec::new() };
        self.owners.with(|copy| {
            let own =
                copy.under(OWNERS).filter(|item| item.decode().is_ok_and(|owner: OwnerRecord| owner.lease == lease));
            own.map(|item| BundleLease { bundle: item.key.clone(), revision: item.revision, lease }).collect()
        })
    }

    fn follow_revocations(&self) {
        // Within the copy's lock, so that an older answer does not overwrite a newer.
        self.owners.with(|copy| self.context.set_awaits_revoked(copy.under(REVOKED).next().is_some()));
    }

    /// In the order of their hashes.
    pub(crate) fn bundles_of(&self, namespace: &NamespaceName) -> Vec<HashRange> {
        self.owners.with(|copy| bundles::all_of(copy, namespace))
    }

    /// The key of the topic's bundle.
    fn bundle_of(&self, topic: &TopicName) -> String {
        self.owners.with(|copy| Bundle::holding(copy, topic.namespace(), hash_of(topic)).key)
    }

    /// Halves the bundle if it is this broker's. Otherwise it returns its owner.
    pub(crate) async fn split(
        &self,
        namespace: &NamespaceName,
        range: HashRange,
    ) -> Result<Option<Addresses>, BrokerError> {
        let key = bundles::key_of(namespace, range);
        self.owners.catch_up(&key).await?;
        let missing = || {
            BrokerError::Precondition(format!(
                "{namespace} has no bundle {range}; see `geminga namespaces bundles {namespace}`"
            ))
        };
        let exists = || self.owners.with(|copy| Bundle::holding(copy, namespace, range.start()).key == key);
        if !exists() {
            return Err(missing());
        } else if bundles::splits_left(&key) == 0 {
            return Err(BrokerError::Precondition(format!("bundle {range} is as small as a bundle can be")));
        }
        match self.locate_hash(namespace, range.start(), false).await? {
            Location::Elsewhere(owner) => return Ok(Some(owner)),
            Location::Here(held) if held.bundle == key => self.hand_over(&held, Next::Parts(1)).await?,
            Location::Here(_) => return Err(missing()),
        }
        if exists() { Err(BrokerError::Contended) } else { Ok(None) }
    }

    /// Takes an ownerless bundle if this broker is the chosen one, or if another has sent the client here to do so.
    ///
    /// While the bundle is being handed over, it waits for the new owner.
    pub(crate) async fn locate(&self, topic: &TopicName, is_authoritative: bool) -> Result<Location, BrokerError> {
        self.locate_hash(topic.namespace(), hash_of(topic), is_authoritative).await
    }

    async fn locate_hash(
        &self,
        namespace: &NamespaceName,
        hash: u32,
        is_authoritative: bool,
    ) -> Result<Location, BrokerError> {
        // Whoever sent the client here may know of a handover that the mirror has yet to show.
        let mut may_lag = is_authoritative;
        for _ in 0..5 {
            let lease = self.lease()?;
            let (Bundle { key: bundle, parent, .. }, owner) = self.owners.with(|copy| {
                let bundle = Bundle::holding(copy, namespace, hash);
                copy.read::<OwnerRecord>(&bundle.key).map(|owner| (bundle, owner))
            })?;
            let broker = match &owner {
                Some((owner, revision)) if owner.lease == lease => {
                    let held = BundleLease { bundle: bundle.clone(), revision: *revision, lease };
                    if self.wait_out_handover(&held).await? {
                        continue;
                    }
                    self.follow_revocations();
                    return Ok(Location::Here(held));
                }
                Some((owner, _)) => owner.broker.clone(),
                None => self.taker_of(&bundle, is_authoritative)?,
            };
            if broker != self.id && !std::mem::take(&mut may_lag) {
                let broker_key = format!("{BROKERS}{broker}");
                match self.brokers.with(|copy| copy.read::<BrokerRecord>(&broker_key))? {
                    Some((record, _)) => return Ok(Location::Elsewhere(record.addresses)),
                    None => self.brokers.catch_up(&broker_key).await?,
                }
            } else if broker == self.id && owner.is_none() {
                // The splits go with their namespace.
                let txn = parent.into_iter().fold(Txn::default(), |txn, (key, revision)| txn.guard(key, revision));
                match self
                    .metadata
                    .commit(txn.guard(&bundle, ABSENT).put_leased(&bundle, &OwnerRecord::of(&broker, lease), lease))
                    .await
                {
                    Ok(_) | Err(Error::Conflict) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            self.owners.catch_up(&bundle).await?;
        }
        Err(BrokerError::NotReady("the topic's owner is changing".into()))
    }
}
