//! The back end that keeps the store in etcd, 3.4 or later.

mod address;
mod batch;
mod committer;
mod compactor;
mod connection;
mod failure;
mod grpc;
mod keyspace;
mod lookups;
mod messages;
mod reader;
mod router;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use geminga_wire::Task;
use geminga_wire::transport::tls::ClientTls;

pub use self::address::{AddressError, EtcdAddress};
use self::committer::Committer;
pub use self::compactor::EtcdHistory;
use self::failure::Failure;
use self::keyspace::Keyspace;
use self::messages::{Grant, KeepAlive, Range, Revoke};
use self::reader::Reader;
use self::router::Router;
use crate::{Backend, Error, Item, LeaseId, Metadata, Page, Revision, Txn, Watch};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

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
            reader: Arc::new(Reader::start(router.clone(), keyspace.clone())),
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
        Box::pin(self.reader.clone().item(self.keyspace.key(key)))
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
