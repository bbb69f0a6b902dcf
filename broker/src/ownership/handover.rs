//! How a bundle leaves this broker: its topics close, its key passes to the next owner, and lookups go on.

use std::sync::Arc;
use std::time::Duration;

use geminga_metadata::{Error, LeaseId, Revision, Txn};
use tokio::sync::watch;

use super::records::OwnerRecord;
use super::{BundleLease, Ownership, bundles};
use crate::base::{BrokerError, SchedulerSignals};

/// A topic that takes longer to close is cut off, and its next owner recovers it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const LOOKUP_WAIT: Duration = Duration::from_secs(10);

/// What becomes of a bundle once its topics have closed.
#[derive(Clone, Copy)]
pub(super) enum Next<'a> {
    /// With its lease.
    Broker(&'a str, LeaseId),
    Nobody,
    /// It is halved so many times over, and this broker keeps the parts.
    Parts(u32),
}

/// One unbroken spell of owning a bundle. Dropping it cuts off the bundle's topics.
pub(super) struct OwnedBundle {
    revision: Revision,
    /// Each open topic has a receiver.
    is_leaving: watch::Sender<bool>,
}

/// An open topic's place in its bundle. A handover waits until all are dropped.
pub(crate) struct BundleGuard {
    held: BundleLease,
    is_leaving: watch::Receiver<bool>,
}

impl BundleGuard {
    /// Holds for as long as the bundle is this broker's.
    pub(crate) fn guard(&self) -> Txn {
        self.held.guard()
    }

    /// Resolves when the topic should close in good order.
    pub(crate) async fn leaving(&self) {
        drop(self.is_leaving.clone().wait_for(|is_leaving| *is_leaving).await);
    }
}

/// Releases the bundle however the handover ends, so that no lookup waits on one that is over.
struct ReleaseOnDrop<'a>(&'a Ownership, &'a BundleLease);

impl Drop for ReleaseOnDrop<'_> {
    fn drop(&mut self) {
        let Self(ownership, held) = self;
        let mut owned_bundles = ownership.owned_bundles.lock();
        if owned_bundles.get(&held.bundle).is_some_and(|owned| owned.revision == held.revision) {
            owned_bundles.remove(&held.bundle);
        }
        ownership.released.send_replace(());
    }
}

impl Ownership {
    fn is_current(&self, bundle: &str, revision: Revision) -> bool {
        self.owners.with(|copy| copy.get(bundle).is_some_and(|item| item.revision == revision))
    }

    /// `None` if `held` is out of date.
    fn with_owned_bundle<T>(&self, held: &BundleLease, work: impl FnOnce(&watch::Sender<bool>) -> T) -> Option<T> {
        // Checked under the lock, so that `drop_lost_bundles` sees every bundle that a change has outdated.
        let mut owned_bundles = self.owned_bundles.lock();
        if !self.is_current(&held.bundle, held.revision) {
            return None;
        }
        let fresh = || OwnedBundle { revision: held.revision, is_leaving: watch::Sender::new(false) };
        let owned = owned_bundles.entry(held.bundle.clone()).or_insert_with(fresh);
        if owned.revision != held.revision {
            *owned = fresh();
        }
        Some(work(&owned.is_leaving))
    }

    /// `None` if the bundle has gone or is going.
    pub(crate) fn register(&self, held: &BundleLease) -> Option<BundleGuard> {
        let admit = |is_leaving: &watch::Sender<bool>| {
            (!*is_leaving.borrow() && !self.report.lock().is_stopping).then(|| is_leaving.subscribe())
        };
        Some(BundleGuard { held: held.clone(), is_leaving: self.with_owned_bundle(held, admit)?? })
    }

    /// Resolves when the topic has to stop at once, with the reason.
    pub(crate) async fn evicted(&self, bundle_guard: &BundleGuard) -> BrokerError {
        let mut owned = bundle_guard.is_leaving.clone();
        let lease = bundle_guard.held.lease;
        tokio::select! {
            biased;
            () = self.membership.lost(lease) => BrokerError::NotReady("this broker's lease has ended".into()),
            () = async { while owned.changed().await.is_ok() {} } => BrokerError::NotOwner,
        }
    }

    /// Acts on every change of a bundle's owner, whatever caused it.
    pub(crate) fn follow_owners(self: Arc<Self>, signals: Arc<SchedulerSignals>) -> impl Future<Output = ()> {
        let mut changes = self.owners.changes();
        async move {
            loop {
                self.follow_revocations();
                let bundle = changes.recv().await.ok();
                self.drop_lost_bundles(bundle.as_deref());
                // Its last owner may have died with topics open.
                let owner = bundle.and_then(|bundle| self.owners.with(|copy| copy.read(&bundle)).ok().flatten());
                if owner.is_none_or(|(owner, _): (OwnerRecord, _)| owner.broker == self.id) {
                    signals.note_unrecovered();
                }
            }
        }
    }

    /// Cuts off the topics of `bundle`, or of any, if it is no longer this broker's.
    fn drop_lost_bundles(&self, bundle: Option<&str>) {
        let mut owned_bundles = self.owned_bundles.lock();
        match bundle {
            Some(bundle) if owned_bundles.get(bundle).is_none_or(|owned| self.is_current(bundle, owned.revision)) => {}
            Some(bundle) => drop(owned_bundles.remove(bundle)),
            None => owned_bundles.retain(|bundle, owned| self.is_current(bundle, owned.revision)),
        }
        self.released.send_replace(());
    }

    /// Whether there was a handover to wait for, in which case the owner has to be looked up again.
    pub(super) async fn wait_out_handover(&self, held: &BundleLease) -> Result<bool, BrokerError> {
        let mut released = self.released.subscribe();
        if self.register(held).is_some() {
            return Ok(false);
        }
        let is_settled = || !self.is_current(&held.bundle, held.revision) || self.register(held).is_some();
        let settled = async { while !is_settled() && released.changed().await.is_ok() {} };
        match tokio::time::timeout(LOOKUP_WAIT, settled).await {
            Ok(()) => Ok(true),
            Err(_) => Err(BrokerError::NotReady("the topic is being handed to another broker".into())),
        }
    }

    /// Closes the bundle's topics and passes it on.
    pub(super) async fn hand_over(&self, held: &BundleLease, next: Next<'_>) -> Result<(), Error> {
        let give_notice = |is_leaving: &watch::Sender<bool>| {
            is_leaving.send_replace(true);
            is_leaving.clone()
        };
        let Some(guards) = self.with_owned_bundle(held, give_notice) else { return Ok(()) };
        let (_release, bundle) = (ReleaseOnDrop(self, held), &held.bundle);
        if tokio::time::timeout(CLOSE_TIMEOUT, guards.closed()).await.is_err() {
            tracing::warn!(bundle, "some topics did not close in time; their next owner recovers them");
        }
        drop(guards);
        let txn = match next {
            Next::Broker(broker, lease) => held.guard().put_leased(bundle, &OwnerRecord::of(broker, lease), lease),
            Next::Nobody => held.guard().delete(bundle),
            Next::Parts(times) => bundles::split(held.guard(), bundle, times, (&self.id, held.lease)),
        };
        let outcome = match self.metadata.commit(txn).await {
            // The successor has died meanwhile.
            Err(Error::LeaseEnded) => self.metadata.commit(held.guard().delete(bundle)).await,
            outcome => outcome,
        };
        match outcome {
            Ok(_) if matches!(next, Next::Parts(_)) => {
                metrics::counter!("geminga_bundle_splits_total").increment(1);
                tracing::info!(bundle, "split a bundle");
            }
            Ok(_) => metrics::counter!("geminga_bundle_handovers_total").increment(1),
            Err(Error::Conflict) => {}
            Err(error) => return Err(error),
        }
        self.owners.catch_up(bundle).await
    }
}
