//! Reads keys and pages.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::CALL_TIMEOUT;
use super::failure::Failure;
use super::grpc::RESPONSE_BYTES_MAX;
use super::keyspace::Keyspace;
use super::lookups::Lookups;
use super::messages::{Range, RangeResponse};
use super::router::Router;
use crate::{Error, Item, Page};

/// Keeps a burst of reads from delaying the probes and renewals on the same connection.
const PAGES_IN_FLIGHT_MAX: usize = 64;

pub(super) struct Reader {
    router: Arc<Router>,
    keyspace: Keyspace,
    room: Semaphore,
    lookups: Lookups,
    /// Where the last page that had to be shortened ended, and the limit to try for the next.
    shortened: Mutex<Option<(Vec<u8>, u64)>>,
}

impl Reader {
    pub(super) fn start(router: Arc<Router>, keyspace: Keyspace) -> Self {
        let (room, lookups) = (Semaphore::new(PAGES_IN_FLIGHT_MAX), Lookups::start(router.clone()));
        Self { router, keyspace, room, lookups, shortened: Mutex::default() }
    }

    pub(super) async fn item(self: Arc<Self>, key: Vec<u8>) -> Result<Option<Item>, Error> {
        let mut response = self.lookups.ask(Range { key, ..Range::default() }).await?;
        response.found.pop().map(|found| self.keyspace.item(found)).transpose()
    }

    async fn read(&self, range: &Range) -> Result<RangeResponse, Failure> {
        if range.limit == 1 {
            return self.lookups.ask(range.clone()).await;
        }
        let _place = tokio::time::timeout(CALL_TIMEOUT, self.room.acquire()).await.map_err(|_| Failure::silent())?;
        self.router.ask(range).await
    }

    /// etcd limits a page by its keys alone, so one of too many bytes is cut off and asked for again with fewer.
    pub(super) async fn page(self: Arc<Self>, mut range: Range) -> Result<Page, Error> {
        let asked = range.limit;
        if let Some((_, limit)) = self.shortened.lock().take_if(|(next, _)| *next == range.key) {
            range.limit = limit.min(asked);
        }
        let RangeResponse { header, found, has_more, .. } = loop {
            match self.read(&range).await {
                Err(Failure::Oversized) if range.limit > 1 => range.limit = range.limit.div_ceil(4),
                response => break response?,
            }
        };
        if let Some(last) = found.last().filter(|_| has_more && range.limit < asked) {
            let bytes: usize = found.iter().map(|found| found.value.len()).sum();
            let limit = if bytes < RESPONSE_BYTES_MAX / 4 { range.limit * 2 } else { range.limit };
            *self.shortened.lock() = Some(([&last.key[..], &[0]].concat(), limit));
        }
        let mut page = Page { items: Vec::new(), leased: Vec::new(), revision: header.revision, has_more };
        for found in found {
            let is_leased = found.lease != 0;
            let item = self.keyspace.item(found)?;
            page.leased.extend(is_leased.then(|| item.key.clone()));
            page.items.push(item);
        }
        Ok(page)
    }
}
