//! The back end that keeps the store in etcd, 3.4 or later.

mod address;
mod batch;
mod committer;
mod compactor;
mod connection;
mod failure;
mod grpc;
mod keyspace;
mod messages;
mod router;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use geminga_wire::Task;
use geminga_wire::transport::tls::ClientTls;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use self::address::{AddressError, EtcdAddress};
use self::committer::Committer;
pub use self::compactor::EtcdHistory;
use self::failure::Failure;
use self::grpc::RESPONSE_BYTES_MAX;
use self::keyspace::Keyspace;
use self::messages::{Grant, KeepAlive, Range, RangeResponse, Revoke};
use self::router::Router;
use crate::{Backend, Error, Item, LeaseId, Metadata, Page, Revision, Txn, Watch};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Keeps a burst of reads from delaying the probes and renewals on the same connection.
const READS_IN_FLIGHT_MAX: usize = 64;

#[derive(Clone)]
pub struct Credentials {
    pub user: String,
    pub password: String,
}

#[derive(Clone)]
pub struct EtcdConfig {
    pub address: EtcdAddress,
    pub tls: Option<ClientTls>,
    pub credentials: Option<Credentials>,
    pub history: EtcdHistory,
}

impl From<EtcdAddress> for EtcdConfig {
    fn from(address: EtcdAddress) -> Self {
        Self { address, tls: None, credentials: None, history: EtcdHistory::Untouched }
    }
}

impl Metadata {
    /// Connects in the background.
    pub fn in_etcd(config: EtcdConfig) -> Self {
        let keyspace = Keyspace(config.address.prefix.as_str().into());
        let router = Arc::new(Router::start(&config, keyspace.probe()));
        Self::new(Arc::new(Etcd {
            _compactor: Task::spawn(compactor::compact_history(router.clone(), keyspace.clone(), config.history)),
            committer: Committer::start(router.clone(), keyspace.clone()),
            reader: Arc::new(Reader {
                router: router.clone(),
                keyspace: keyspace.clone(),
                room: Semaphore::new(READS_IN_FLIGHT_MAX),
                shortened: Mutex::default(),
            }),
            router,
            keyspace,
        }))
    }
}

struct Etcd {
    router: Arc<Router>,
    keyspace: Keyspace,
    reader: Arc<Reader>,
    committer: Committer,
    _compactor: Task,
}

impl Etcd {
    fn range(&self, prefix: &str, after: &str, limit: u32) -> Range {
        let key = self.keyspace.first(prefix).max(self.keyspace.key(&format!("{after}\0")));
        Range { key, end: self.keyspace.end(prefix), limit: limit.max(1).into(), ..Range::default() }
    }
}

impl Backend for Etcd {
    fn get(&self, key: &str) -> BoxFuture<'static, Result<Option<Item>, Error>> {
        let (reader, range) = (self.reader.clone(), Range { key: self.keyspace.key(key), ..Range::default() });
        Box::pin(
            async move { reader.read(&range).await?.found.pop().map(|found| reader.keyspace.item(found)).transpose() },
        )
    }

    fn list(&self, prefix: &str, after: &str, limit: u32) -> BoxFuture<'static, Result<Page, Error>> {
        Box::pin(self.reader.clone().page(self.range(prefix, after, limit)))
    }

    fn list_before(&self, prefix: &str, after: &str, end: &str, limit: u32) -> BoxFuture<'static, Result<Page, Error>> {
        let mut range = self.range(prefix, after, limit);
        range.end = range.end.min(self.keyspace.key(end));
        Box::pin(self.reader.clone().page(range))
    }

    fn commit(&self, txn: Txn) -> BoxFuture<'static, Result<Revision, Error>> {
        self.committer.commit(txn)
    }

    fn watch(&self, prefix: &str, after: Revision) -> Watch {
        watcher::watch(self.router.clone(), self.keyspace.clone(), prefix, after)
    }

    /// etcd counts whole seconds, and at least one and a half election timeouts. A longer lease is safe.
    fn grant(&self, ttl: Duration) -> BoxFuture<'static, Result<LeaseId, Error>> {
        let (router, seconds) = (self.router.clone(), (ttl.as_secs_f64().ceil() as u64).max(1));
        // A lease that is granted twice leaves a spare one, which ends by itself.
        Box::pin(async move {
            let lease = router.ask(&Grant { seconds }).await?;
            if lease.seconds > seconds as i64 {
                tracing::warn!(
                    "etcd's election timeout stretches a lease of {seconds} s to {} s, which slows failover",
                    lease.seconds
                );
            }
            Ok(lease.id)
        })
    }

    fn renew(&self, lease: LeaseId) -> BoxFuture<'static, Result<(), Error>> {
        let router = self.router.clone();
        Box::pin(async move {
            if router.ask(&KeepAlive { lease }).await?.seconds > 0 { Ok(()) } else { Err(Error::LeaseEnded) }
        })
    }

    fn revoke(&self, lease: LeaseId) -> BoxFuture<'static, Result<(), Error>> {
        let router = self.router.clone();
        Box::pin(async move {
            match router.ask(&Revoke { lease }).await {
                Ok(()) | Err(Failure::NoSuchLease) => Ok(()),
                Err(failure) => Err(failure.into()),
            }
        })
    }
}

struct Reader {
    router: Arc<Router>,
    keyspace: Keyspace,
    room: Semaphore,
    /// Where the last page that had to be shortened ended, and the limit to try for the next.
    shortened: Mutex<Option<(Vec<u8>, u64)>>,
}

impl Reader {
    async fn read(&self, range: &Range) -> Result<RangeResponse, Failure> {
        let _place = tokio::time::timeout(CALL_TIMEOUT, self.room.acquire()).await.map_err(|_| Failure::silent())?;
        self.router.ask(range).await
    }

    /// etcd limits a page by its keys alone, so one of too many bytes is cut off and asked for again with fewer.
    async fn page(self: Arc<Self>, mut range: Range) -> Result<Page, Error> {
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
