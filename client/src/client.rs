use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{Lookup, LookupType};
use geminga_wire::transport::tls::ClientTls;
use geminga_wire::transport::{Dialer, QuicDialer, TcpDialer};
use geminga_wire::{Backoff, TopicName};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::connection::{Connection, misfit};
use crate::{ConsumerBuilder, Error, ErrorKind, ProducerBuilder, ReaderBuilder, Result};

const REDIRECTS_MAX: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scheme {
    Tcp,
    Tls,
    Quic,
}

fn parse_url(url: &str) -> Result<(Scheme, String)> {
    let parts = url.trim_end_matches('/').split_once("://").and_then(|(scheme, address)| {
        let (scheme, default_port) = match scheme {
            "pulsar" => (Scheme::Tcp, 6650),
            "pulsar+ssl" => (Scheme::Tls, 6651),
            "pulsar+quic" => (Scheme::Quic, 6650),
            _ => return None,
        };
        match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
            _ if address.is_empty() || address.contains(['/', ',', ' ']) => None,
            Some((_, port)) => port.parse::<u16>().ok().map(|_| (scheme, address.into())),
            None => Some((scheme, format!("{address}:{default_port}"))),
        }
    });
    let accepted = "write pulsar://HOST:PORT, pulsar+ssl://HOST:PORT or pulsar+quic://HOST:PORT";
    parts.ok_or_else(|| Error::new(ErrorKind::Invalid, format!("{url:?} is not a broker URL; {accepted}")))
}

/// The settings of a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    url: String,
    tls_ca: Option<Vec<u8>>,
    memory_limit: usize,
    operation_timeout: Duration,
}

impl ClientBuilder {
    /// Trusts this PEM certificate authority for TLS and QUIC, instead of the system's.
    pub fn tls_ca(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { tls_ca: Some(pem.into()), ..self }
    }

    /// How many bytes all producers together may have without a receipt before sending waits. 64 MiB by default.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes.clamp(1, i32::MAX as usize), ..self }
    }

    /// How long a request, or making a producer or consumer, may take. 30 s by default.
    pub fn operation_timeout(self, operation_timeout: Duration) -> Self {
        Self { operation_timeout: operation_timeout.min(Duration::from_secs(u32::MAX.into())), ..self }
    }

    /// Fails at once if the broker cannot be reached.
    pub async fn connect(self) -> Result<Client> {
        let (scheme, address) = parse_url(&self.url)?;
        let tls = async {
            // The system's roots are read from disk.
            let tls = tokio::task::spawn_blocking(move || ClientTls::new(self.tls_ca.as_deref(), None)).await;
            tls.map_err(|_| Error::closed())?.map_err(|error| Error::new(ErrorKind::Invalid, error))
        };
        let dialer: Box<dyn Dialer> = match scheme {
            Scheme::Tcp => Box::new(TcpDialer::default()),
            Scheme::Tls => Box::new(TcpDialer::with_tls(tls.await?)),
            Scheme::Quic => Box::new(QuicDialer::new(tls.await?)),
        };
        let client = Client(Arc::new(Shared {
            scheme,
            address,
            dialer,
            connections: Mutex::default(),
            lookups: Mutex::default(),
            memory: Arc::new(Semaphore::new(self.memory_limit)),
            memory_limit: self.memory_limit,
            timeout: self.operation_timeout,
        }));
        client.for_lookups().await?;
        Ok(client)
    }
}

/// The way to a cluster. Clones are cheap, and share connections and the memory limit.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    scheme: Scheme,
    address: String,
    dialer: Box<dyn Dialer>,
    connections: Mutex<HashMap<String, Weak<Connection>>>,
    /// Keeps the first connection open between uses.
    lookups: Mutex<Option<Arc<Connection>>>,
    pub(crate) memory: Arc<Semaphore>,
    pub(crate) memory_limit: usize,
    pub(crate) timeout: Duration,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("address", &self.0.address).finish_non_exhaustive()
    }
}

impl Client {
    /// Connects with the default settings to `pulsar://`, `pulsar+ssl://` or `pulsar+quic://HOST:PORT`.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::builder(url).connect().await
    }

    /// Like [`Client::connect`], with settings.
    pub fn builder(url: &str) -> ClientBuilder {
        ClientBuilder {
            url: url.into(),
            tls_ca: None,
            memory_limit: 64 << 20,
            operation_timeout: Duration::from_secs(30),
        }
    }

    /// Begins a producer. A topic is made on first use, and a bare name lies in `public/default`.
    pub fn producer(&self, topic: &str) -> ProducerBuilder {
        ProducerBuilder::new(self.clone(), topic)
    }

    /// Begins a consumer of a durable subscription, which is made on first use.
    pub fn consumer(&self, topic: &str, subscription: &str) -> ConsumerBuilder {
        ConsumerBuilder::new(self.clone(), topic, subscription)
    }

    /// Begins a reader, whose place the broker does not store.
    pub fn reader(&self, topic: &str) -> ReaderBuilder {
        ReaderBuilder::new(self.clone(), topic)
    }

    async fn shared_connection(&self, address: &str) -> Result<Arc<Connection>> {
        let known = self.0.connections.lock().get(address).and_then(Weak::upgrade);
        if let Some(connection) = known.filter(|connection| connection.is_open()) {
            return Ok(connection);
        }
        let connection = Connection::open(&*self.0.dialer, address, self.0.timeout).await?;
        let mut connections = self.0.connections.lock();
        connections.retain(|_, known| known.strong_count() > 0);
        connections.insert(address.into(), Arc::downgrade(&connection));
        Ok(connection)
    }

    async fn for_lookups(&self) -> Result<Arc<Connection>> {
        let connection = self.shared_connection(&self.0.address).await?;
        *self.0.lookups.lock() = Some(connection.clone());
        Ok(connection)
    }

    /// A connection to the topic's owner. Over QUIC it is a stream of its own, so that it blocks no other.
    pub(crate) async fn connection_for(&self, topic: &TopicName) -> Result<Arc<Connection>> {
        let (mut connection, mut authoritative) = (self.for_lookups().await?, None);
        for _ in 0..REDIRECTS_MAX {
            let lookup = |request_id| Lookup {
                topic: topic.to_string(),
                request_id,
                authoritative,
                advertised_listener_name: None,
            };
            let Command::LookupResponse(found) = connection.request(lookup).await? else { return Err(misfit()) };
            let address = match (found.response(), self.0.scheme) {
                (LookupType::Failed, _) => return Err(Error::refused(found.error(), found.message())),
                _ if found.proxy_through_service_url() => self.0.address.clone(),
                (_, Scheme::Tcp) => parse_url(found.broker_service_url())?.1,
                (_, Scheme::Tls) => parse_url(found.broker_service_url_tls())?.1,
                (_, Scheme::Quic) => parse_url(found.broker_service_url_quic())?.1,
            };
            match (found.response(), self.0.scheme) {
                (LookupType::Connect, Scheme::Quic) => {
                    return Connection::open(&*self.0.dialer, &address, self.0.timeout).await;
                }
                (LookupType::Connect, _) => return self.shared_connection(&address).await,
                _ => (connection, authoritative) = (self.shared_connection(&address).await?, found.authoritative),
            }
        }
        Err(Error::new(ErrorKind::Unavailable, format!("the lookup of {topic} was redirected too often")))
    }

    /// Whether a first attempt that began at `began` is worth another. If so, it has waited its turn.
    pub(crate) async fn may_retry(&self, error: &Error, began: Instant, backoff: &mut Backoff) -> bool {
        let delay = backoff.next_delay();
        let may_retry = error.is_passing() && began.elapsed() + delay < self.0.timeout;
        if may_retry {
            tokio::time::sleep(delay).await;
        }
        may_retry
    }
}

pub(crate) fn reconnect_backoff() -> Backoff {
    Backoff::from_millis(20, 500)
}
