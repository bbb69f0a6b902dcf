//! Ends the lease of a broker whose process has gone, so that its topics need not wait for that.
//!
//! The proof is a connection that broke, and an address that then refuses a new one. A time-out is none. A firewall can
//! fake it, so nothing is hidden until the lease would have ended anyway.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use geminga_metadata::{Error, LeaseId, Txn};
use geminga_wire::Task;
use geminga_wire::transport::Dialer;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{LEASE, Ownership};
use crate::base::keys::REVOKED;

/// Each broker watches so many of those whose ids follow its own.
const WATCHED: usize = 2;
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A process that is being torn down may still accept one connection.
const REDIAL_INTERVAL: Duration = Duration::from_millis(100);
/// For a broker that fails while it revokes. It outlasts a request that arrives late.
const NOTICE_TIME: Duration = Duration::from_secs(25);

pub(crate) struct Revoker {
    ownership: Arc<Ownership>,
    dialer: Arc<dyn Dialer>,
}

impl Revoker {
    pub(crate) fn new(ownership: Arc<Ownership>, dialer: Arc<dyn Dialer>) -> Arc<Self> {
        Arc::new(Self { ownership, dialer })
    }

    pub(crate) async fn run(self: Arc<Self>) {
        let mut watches = BTreeMap::<(String, LeaseId), Task>::new();
        loop {
            let (own, reports, records) = (&self.ownership.id, self.ownership.reports(), self.ownership.records());
            let (earlier, later) =
                (reports.iter().filter(|(id, _)| *id < own), reports.iter().filter(|(id, _)| *id > own));
            let watched = Vec::from_iter(later.chain(earlier).take(WATCHED).map(|(id, it)| (id.clone(), it.lease)));
            watches.retain(|key, _| watched.contains(key));
            for (id, lease) in watched {
                let Some(address) = records.get(&id).map(|record| record.addresses.http.clone()) else { continue };
                watches
                    .entry((id.clone(), lease))
                    .or_insert_with(|| Task::spawn(self.clone().watch(id, lease, address)));
            }
            sleep(LOOK_INTERVAL).await;
        }
    }

    async fn watch(self: Arc<Self>, id: String, lease: LeaseId, address: String) {
        let mut was_connected = false;
        loop {
            let began = Instant::now();
            match timeout(DIAL_TIMEOUT, self.dialer.dial(&address)).await {
                // The broker sends nothing, and closes an idle connection after a while.
                Ok(Ok(mut stream)) => {
                    let _ = timeout(6 * DIAL_TIMEOUT, tokio::io::copy(&mut stream.read, &mut tokio::io::sink())).await;
                    was_connected = true;
                }
                Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused && was_connected => break,
                Ok(Err(_)) if began.elapsed() < REDIAL_INTERVAL && was_connected => {}
                _ => was_connected = false,
            }
            sleep_until(began + if was_connected { REDIAL_INTERVAL } else { LOOK_INTERVAL }).await;
        }
        // The watch is dropped once the lease has gone, and the notice has yet to be shortened then.
        geminga_wire::spawn(async move {
            if let Err(error) = self.revoke(&id, lease).await {
                tracing::debug!(broker = id, %error, "its lease is left to end by itself");
            }
        });
    }

    async fn revoke(&self, id: &str, lease: LeaseId) -> Result<(), Error> {
        let Ownership { metadata, .. } = &*self.ownership;
        // One that stops in good order may close its port first. The first release would not heed the notice.
        let is_expected = self.ownership.reports().get(id).is_some_and(|it| it.lease == lease && !it.is_stopping);
        if !is_expected || self.ownership.has_first_release() {
            return Ok(());
        }
        let notice = metadata.grant(NOTICE_TIME).await?;
        let key = format!("{REVOKED}{id}/{}", self.ownership.id);
        metadata.commit(Txn::default().put_leased(&key, &(), notice)).await?;
        metadata.revoke(lease).await?;
        metrics::counter!("geminga_revoked_leases_total").increment(1);
        tracing::warn!(broker = id, "a broker refuses connections, so its lease is revoked");
        // So that the notice ends on time even if this broker stops.
        let remainder = metadata.grant(LEASE).await?;
        metadata.commit(Txn::default().put_leased(key, &(), remainder)).await?;
        metadata.revoke(notice).await
    }
}
