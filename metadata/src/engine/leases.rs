use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, LeaseId};

/// When each live lease ends. After a restart each has its whole time again, as in etcd.
#[derive(Default)]
pub(super) struct Leases(Mutex<BTreeMap<LeaseId, (Duration, Instant)>>);

impl Leases {
    pub(super) fn start(&self, lease: LeaseId, ttl: Duration, now: Instant) {
        self.0.lock().insert(lease, (ttl, now + ttl));
    }

    pub(super) fn is_live(&self, lease: LeaseId) -> bool {
        self.0.lock().contains_key(&lease)
    }

    pub(super) fn renew(&self, lease: LeaseId, now: Instant) -> Result<(), Error> {
        self.0.lock().get_mut(&lease).map(|(ttl, end)| *end = now + *ttl).ok_or(Error::LeaseEnded)
    }

    pub(super) fn end(&self, lease: LeaseId) {
        self.0.lock().remove(&lease);
    }

    pub(super) fn take_expired(&self, now: Instant) -> Vec<LeaseId> {
        let mut expired = Vec::new();
        self.0.lock().retain(|lease, (_, end)| {
            expired.extend((*end <= now).then_some(*lease));
            *end > now
        });
        expired
    }
}
