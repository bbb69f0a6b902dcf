//! The brokers that the cluster counts on. One that dies or hangs loses its lease, and nothing else would show it.

use std::sync::Arc;
use std::time::Duration;

use geminga_metadata::{Error, Item, Metadata, Txn};
use geminga_wire::Backoff;

use super::{LEASE, Ownership};
use crate::base::BrokerError;
use crate::base::keys::{BROKERS, ROSTER};

const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Roster(Metadata);

fn key_of(id: &str) -> String {
    format!("{ROSTER}{id}")
}

fn has_stopped(item: &Item) -> bool {
    item.decode().unwrap_or(false)
}

impl Roster {
    pub(crate) fn new(metadata: Metadata) -> Self {
        Self(metadata)
    }

    /// It never ends. A new id takes the place of one that has gone, as when a pod comes back under another address.
    pub(crate) async fn enrol(self, id: String, ownership: Arc<Ownership>) {
        let (mut backoff, mut is_new) = (Backoff::from_millis(100, 5000), true);
        loop {
            let Some(lease) = ownership.current_lease() else {
                backoff.wait().await;
                continue;
            };
            if let Err(error) = self.add(&id, is_new).await {
                tracing::debug!(%error, "this broker is not on the roster yet");
                backoff.wait().await;
                continue;
            }
            // While it has no lease, it may be forgotten or replaced.
            ownership.membership.lost(lease).await;
            is_new = false;
            backoff.reset();
        }
    }

    async fn add(&self, id: &str, is_new: bool) -> Result<(), Error> {
        let (items, key) = (self.0.list_all(ROSTER).await?.items, key_of(id));
        let is_known = items.iter().any(|item| item.key == key);
        // One that has stopped in good order comes first, or a rolling restart would hide a dead one.
        let stopped = items.iter().find(|item| has_stopped(item)).filter(|_| is_new && !is_known);
        let txn = stopped.into_iter().fold(Txn::default(), |txn, it| txn.guard(&it.key, it.revision).delete(&it.key));
        self.0.commit(txn.put(key, &false)).await?;
        if !is_new || is_known || stopped.is_some() {
            return Ok(());
        }
        let earlier = Vec::from_iter(items.iter().map(|item| &item.key[ROSTER.len()..]));
        // Its predecessor's lease may not have ended yet.
        for patience in [Duration::ZERO, LEASE + Duration::from_secs(1)] {
            tokio::time::sleep(patience).await;
            for absent in self.absent().await?.into_iter().filter(|absent| earlier.contains(&absent.as_str())) {
                match self.remove_if_absent(&absent).await {
                    Err(Error::Conflict) => {}
                    outcome => return outcome,
                }
            }
        }
        Ok(())
    }

    async fn remove_if_absent(&self, id: &str) -> Result<(), Error> {
        let key = key_of(id);
        let revision = self.0.get(&key).await?.filter(|item| !has_stopped(item)).ok_or(Error::Conflict)?.revision;
        let txn = Txn::default().guard(&key, revision).guard(format!("{BROKERS}{id}"), geminga_metadata::ABSENT);
        self.0.commit(txn.delete(key)).await.map(drop)
    }

    /// For a broker that stops in good order, before it gives up its lease.
    pub(crate) async fn leave(&self, id: &str) {
        let _ = tokio::time::timeout(LEAVE_TIMEOUT, self.0.commit(Txn::default().put(key_of(id), &true))).await;
    }

    async fn expected(&self) -> Result<Vec<String>, Error> {
        let items = self.0.list_all(ROSTER).await?.items;
        Ok(items.iter().filter(|item| !has_stopped(item)).map(|item| item.key[ROSTER.len()..].into()).collect())
    }

    pub(crate) async fn absent(&self) -> Result<Vec<String>, Error> {
        let mut absent = self.expected().await?;
        let live = self.0.names(BROKERS).await?;
        absent.retain(|id| !live.contains(id));
        if !absent.is_empty() {
            // One may have left between the two readings.
            let listed = self.expected().await?;
            absent.retain(|id| listed.contains(id));
        }
        Ok(absent)
    }

    pub(crate) async fn forget(&self, id: &str) -> Result<(), BrokerError> {
        match self.remove_if_absent(id).await {
            Err(Error::Conflict) => {
                Err(BrokerError::not_found(format!("{id:?} is no absent broker; see `geminga cluster status`")))
            }
            outcome => Ok(outcome?),
        }
    }
}
