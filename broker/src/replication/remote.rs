//! Another cluster as this broker reaches it: its addresses, the credentials for it, and the open connections.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use geminga_ledger::Context;
use geminga_ledger::policy::Migration;
use geminga_metadata::{Mirror, Revision};
use geminga_wire::admin::Cluster;
use geminga_wire::http::{self, Method, Response};
use geminga_wire::memory::Share;
use geminga_wire::pulsar::commands::Connect;
use geminga_wire::transport::tls::{ClientTls, Identity};
use geminga_wire::transport::url::Scheme;
use geminga_wire::transport::{Dialer, LoopbackOnly, QuicDialer, TcpDialer};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::ReplicationError;
use super::connection::RemoteConnection;
use crate::base::BrokerError;
use crate::base::keys::{CLUSTERS, cluster_key};
use crate::catalog::{Catalog, ClusterRecord, Token, admin_url, checks_certificates, exposes_credentials};
use crate::config::BrokerConfig;
use crate::schemas::SchemaRegistry;

pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
/// How soon files are read again for a new connection.
const FILES_LIFETIME: Duration = Duration::from_secs(10);
const FILE_BYTES_MAX: u64 = 1 << 20;
const TOKEN_BYTES_MAX: usize = 16 << 10;
/// For so long, one topic's failure to reach an address stands for all.
const FAILURE_LIFETIME: Duration = Duration::from_millis(500);
const OPENINGS_MAX: usize = 32;

pub(crate) struct Remotes {
    pub(super) config: Arc<BrokerConfig>,
    context: Arc<Context>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) schemas: Arc<SchemaRegistry>,
    records: Mirror,
    known: Mutex<BTreeMap<String, Arc<Remote>>>,
}

impl Remotes {
    /// `records` mirrors the clusters' records.
    pub(crate) fn new(
        config: Arc<BrokerConfig>,
        context: Arc<Context>,
        catalog: Arc<Catalog>,
        schemas: Arc<SchemaRegistry>,
        records: Mirror,
    ) -> Self {
        Self { config, context, catalog, schemas, records, known: Mutex::default() }
    }

    pub(super) async fn remote(&self, name: &str) -> Result<Arc<Remote>, ReplicationError> {
        let Self { records, known, .. } = self;
        let read = || records.with(|copy| copy.read::<ClusterRecord>(&cluster_key(name))).map_err(BrokerError::from);
        if read()?.is_none() {
            records.catch_up(&cluster_key(name)).await.map_err(BrokerError::from)?;
        }
        let (record, revision) = read()?.ok_or_else(|| ReplicationError::Record("there is none".into()))?;
        let mut known = known.lock();
        known.retain(|_, remote| self.is_current(remote));
        Ok(known.entry(name.into()).or_insert_with(|| self.make(name, record.into(), revision)).clone())
    }

    /// With the credentials of the record that has one of its URLs, if there is one.
    pub(super) async fn remote_at(&self, to: &Migration) -> Result<Arc<Remote>, ReplicationError> {
        let (broker_service_url, broker_service_url_tls) =
            (to.broker_service_url.clone(), to.broker_service_url_tls.clone());
        let is_it = |record: Cluster| {
            [(record.broker_service_url, &broker_service_url), (record.broker_service_url_tls, &broker_service_url_tls)]
                .iter()
                .any(|(known, given)| known.is_some() && known == *given)
        };
        let name = self.records.with(|copy| {
            let found =
                copy.under(CLUSTERS).find(|item| item.decode::<ClusterRecord>().is_ok_and(|it| is_it(it.into())));
            found.map(|item| item.key[CLUSTERS.len()..].to_owned())
        });
        match name {
            Some(name) => self.remote(&name).await,
            None => Ok(self.make("", Cluster { broker_service_url, broker_service_url_tls, ..Cluster::default() }, 0)),
        }
    }

    fn make(&self, name: &str, record: Cluster, revision: Revision) -> Arc<Remote> {
        Arc::new(Remote {
            name: name.into(),
            record,
            revision,
            plain: self.config.plain_dialer.clone(),
            outboxes: self.context.memory().outboxes.clone(),
            secrets: None.into(),
            connections: Mutex::default(),
            openings: Semaphore::new(OPENINGS_MAX),
        })
    }

    /// Whether its record is still the one that it was made from.
    pub(super) fn is_current(&self, remote: &Remote) -> bool {
        self.records
            .with(|copy| copy.get(&cluster_key(&remote.name)).is_some_and(|item| item.revision == remote.revision))
    }
}

/// To an address, and perhaps to a broker behind it.
type Route = (Scheme, String, Option<String>);
/// The last attempt to connect to one address.
type Attempt = Option<Result<Weak<RemoteConnection>, (Instant, ReplicationError)>>;
type Slot = tokio::sync::Mutex<Attempt>;

pub(super) struct Remote {
    pub(super) name: String,
    pub(super) record: Cluster,
    revision: Revision,
    plain: Arc<dyn Dialer>,
    outboxes: Share,
    secrets: tokio::sync::Mutex<Option<(Instant, Arc<Secrets>)>>,
    connections: Mutex<BTreeMap<Route, Arc<Slot>>>,
    /// Bounds the producers that are being made.
    pub(super) openings: Semaphore,
}

#[derive(Default)]
struct Secrets {
    token: Option<String>,
    /// `None` if nothing is encrypted.
    tls: Option<ClientTls>,
}

fn read_file(path: &str) -> Result<Vec<u8>, ReplicationError> {
    let mut content = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(FILE_BYTES_MAX).read_to_end(&mut content));
    read.map(|_| content).map_err(|error| ReplicationError::Record(format!("cannot read {path}: {error}")))
}

impl Secrets {
    /// It blocks.
    fn read(record: &Cluster) -> Result<Self, ReplicationError> {
        let token = match Token::of(record) {
            Some(Token::Given(token)) => Some(token.into()),
            Some(Token::File(path)) => Some(String::from_utf8_lossy(&read_file(path)?).trim().to_owned()),
            None => None,
        };
        if token
            .as_ref()
            .is_some_and(|it: &String| it.len() > TOKEN_BYTES_MAX || !it.bytes().all(|b| b.is_ascii_graphic()))
        {
            return Err(ReplicationError::Record("its token is not one".into()));
        }
        let read = |path: &Option<String>| path.as_deref().map(read_file).transpose();
        let authority = read(&record.broker_client_trust_certs_file_path)?;
        let own = read(&record.broker_client_certificate_file_path)?.zip(read(&record.broker_client_key_file_path)?);
        let identity = own.as_ref().map(|(certificate, key)| Identity { certificate, key });
        let tls = ClientTls::new(authority.as_deref(), identity);
        let tls = tls.map_err(|error| ReplicationError::Record(error.to_string()))?;
        Ok(Self { token, tls: Some(if checks_certificates(record) { tls } else { tls.unverified() }) })
    }
}

impl Remote {
    async fn secrets(&self, is_encrypted: bool) -> Result<Arc<Secrets>, ReplicationError> {
        if !is_encrypted && self.record.authentication_parameters.is_none() {
            return Ok(Arc::default());
        }
        let mut kept = self.secrets.lock().await;
        if let Some((_, secrets)) = kept.as_ref().filter(|(read_at, _)| read_at.elapsed() < FILES_LIFETIME) {
            return Ok(secrets.clone());
        }
        let record = self.record.clone();
        let read = tokio::task::spawn_blocking(move || Secrets::read(&record)).await;
        let secrets = Arc::new(read.map_err(|error| ReplicationError::Record(error.to_string()))??);
        Ok(kept.insert((Instant::now(), secrets)).1.clone())
    }

    fn dialer(&self, scheme: Scheme, secrets: &Secrets) -> Arc<dyn Dialer> {
        let dialer: Arc<dyn Dialer> = match (scheme, secrets.tls.clone()) {
            (Scheme::Tls, Some(tls)) => Arc::new(TcpDialer::with_tls(tls)),
            (Scheme::Quic, Some(tls)) => Arc::new(QuicDialer::new(tls)),
            _ => self.plain.clone(),
        };
        if exposes_credentials(&self.record, scheme) { Arc::new(LoopbackOnly(dialer)) } else { dialer }
    }

    /// An answer of any status. The record must have an admin URL, which may list several hosts.
    pub(super) async fn call(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<Response<Bytes>, ReplicationError> {
        let url = admin_url(&self.record).and_then(|url| url.trim_end_matches('/').split_once("://"));
        let (name, hosts) = url.ok_or_else(|| ReplicationError::Record("it has no URL".into()))?;
        let scheme = if name == "https" { Scheme::Tls } else { Scheme::Tcp };
        let secrets = self.secrets(scheme != Scheme::Tcp).await?;
        let bearer = secrets.token.as_ref().map(|token| format!("Bearer {token}"));
        let mut headers = vec![("content-type", http::JSON)];
        headers.extend(bearer.as_deref().map(|bearer| ("authorization", bearer)));
        let urls = hosts.split(',').map(|host| format!("{name}://{host}{path}")).collect();
        Ok(http::exchange_with(&*self.dialer(scheme, &secrets), method, urls, &headers, body.into(), TIMEOUT).await?)
    }

    /// All topics share one connection to an address, which closes with its last user.
    pub(super) async fn connect(
        &self,
        scheme: Scheme,
        address: &str,
    ) -> Result<Arc<RemoteConnection>, ReplicationError> {
        self.connect_through(scheme, address, None).await
    }

    /// `behind` is the broker that a proxy at `address` is to pass it on to.
    pub(super) async fn connect_through(
        &self,
        scheme: Scheme,
        address: &str,
        behind: Option<String>,
    ) -> Result<Arc<RemoteConnection>, ReplicationError> {
        let slot = {
            let mut slots = self.connections.lock();
            let is_live = |slot: &Arc<Slot>| {
                Arc::strong_count(slot) > 1 || slot.try_lock().is_ok_and(|last| recall(&last).is_some())
            };
            slots.retain(|_, slot| is_live(slot));
            slots.entry((scheme, address.into(), behind.clone())).or_default().clone()
        };
        let mut last = slot.lock().await;
        if let Some(outcome) = recall(&last) {
            return outcome;
        }
        let secrets = self.secrets(scheme != Scheme::Tcp).await?;
        let shows_certificate = scheme != Scheme::Tcp && self.record.broker_client_certificate_file_path.is_some();
        let login =
            secrets.token.clone().map(|token| ("token", token)).or(shows_certificate.then(|| ("tls", String::new())));
        let (auth_method_name, auth_data) = login.map(|(method, data)| (method.into(), Bytes::from(data))).unzip();
        let connect = Connect { auth_method_name, auth_data, proxy_to_broker_url: behind, ..Connect::default() };
        let opened =
            RemoteConnection::open(&*self.dialer(scheme, &secrets), scheme, address, connect, &self.outboxes).await;
        *last = Some(opened.as_ref().map(Arc::downgrade).map_err(|error| (Instant::now(), error.clone())));
        opened
    }
}

/// The outcome of the last attempt, while it stands.
fn recall(last: &Attempt) -> Option<Result<Arc<RemoteConnection>, ReplicationError>> {
    match last.as_ref()? {
        Ok(connection) => connection.upgrade().filter(|connection| connection.is_open()).map(Ok),
        Err((at, error)) => (at.elapsed() < FAILURE_LIFETIME).then(|| Err(error.clone())),
    }
}
