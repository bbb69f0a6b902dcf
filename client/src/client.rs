use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{Lookup, LookupType};
use geminga_wire::transport::url::{Scheme, parse_url};
use geminga_wire::transport::{Dialer, QuicDialer, TcpDialer};
use geminga_wire::{Backoff, TopicName};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::connection::{Connection, Route, misfit};
use crate::credentials::{Credentials, credential_setters};
use crate::directory::{Directory, hedge};
use crate::{Error, ErrorKind, Result};

const REDIRECTS_MAX: usize = 20;
/// As good as for ever, and safe to add to an instant.
pub(crate) const WAIT_MAX: Duration = Duration::from_secs(u32::MAX as u64);

/// Is told how many bytes are fetched ahead whenever that changes, and says whether there is room for them.
pub type Budget = Box<dyn Fn(usize) -> bool + Send + Sync>;

/// The settings of a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    url: String,
    listener_name: Option<String>,
    credentials: Credentials,
    memory_limit: usize,
    max_message_bytes: usize,
    operation_timeout: Duration,
    discovery_interval: Duration,
}

impl ClientBuilder {
    credential_setters!();

    /// The largest message that is sent in chunks, put together from them, or decompressed. 128 MiB by default.
    ///
    /// It also bounds the chunks of incomplete messages that a consumer keeps for each topic.
    pub fn max_message_bytes(self, bytes: usize) -> Self {
        Self { max_message_bytes: bytes.min(i32::MAX as usize), ..self }
    }

    /// How often to look for new partitions, and for new topics that match a pattern. 30 s by default.
    pub fn discovery_interval(self, interval: Duration) -> Self {
        Self { discovery_interval: interval.clamp(Duration::from_millis(10), WAIT_MAX), ..self }
    }

    /// How many bytes all producers together may have without a receipt before sending waits. 64 MiB by default.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes.clamp(1, i32::MAX as usize), ..self }
    }

    /// How long a request, or making a producer or consumer, may take. 30 s by default.
    pub fn operation_timeout(self, operation_timeout: Duration) -> Self {
        Self { operation_timeout: operation_timeout.min(WAIT_MAX), ..self }
    }

    /// Has brokers name their addresses from `--advertised-listeners` with this name, and not their usual ones.
    pub fn listener_name(self, name: impl Into<String>) -> Self {
        Self { listener_name: Some(name.into()), ..self }
    }

    /// Fails at once if every broker in the URL refuses the connection.
    pub async fn connect(self) -> Result<Client> {
        let (scheme, _) = parse_url(&self.url)?;
        self.credentials.check_scheme(scheme != Scheme::Tcp)?;
        let dialer: Box<dyn Dialer> = match scheme {
            Scheme::Tcp => self.credentials.plain_dialer(),
            Scheme::Tls => Box::new(TcpDialer::with_tls(self.credentials.tls().await?)),
            Scheme::Quic => Box::new(QuicDialer::new(self.credentials.tls().await?)),
        };
        self.connect_with(dialer, None).await
    }

    pub(crate) async fn connect_with(self, dialer: Box<dyn Dialer>, embedding: Option<Budget>) -> Result<Client> {
        let client = Client(Arc::new(ClientCore {
            directory: Arc::new(Directory::new(&self.url, self.listener_name.is_some())?),
            listener_name: self.listener_name,
            dialer,
            embedding,
            connections: Mutex::default(),
            lookups: Mutex::default(),
            memory: Arc::new(Semaphore::new(self.memory_limit)),
            memory_limit: self.memory_limit,
            max_message_bytes: self.max_message_bytes,
            credentials: self.credentials.clone(),
            timeout: self.operation_timeout,
            discovery_interval: self.discovery_interval,
        }));
        let given = client.0.directory.given();
        let greet =
            async |address: &String| Ok((address.clone(), client.shared_connection(&Route::to(address)).await?));
        let first = hedge(given.iter().map(greet), given.len()).await?;
        *client.0.lookups.lock() = Some(first);
        Ok(client)
    }
}

/// The way to a cluster. Clones are cheap, and share connections and the memory limit.
#[derive(Clone)]
pub struct Client(Arc<ClientCore>);

/// Locked while its address is being dialled, so that many users make one connection.
type Slot = Arc<tokio::sync::Mutex<Weak<Connection>>>;

struct ClientCore {
    directory: Arc<Directory>,
    listener_name: Option<String>,
    dialer: Box<dyn Dialer>,
    embedding: Option<Budget>,
    connections: Mutex<BTreeMap<Route, Slot>>,
    /// The broker that lookups go to first, and its connection, which is kept open between uses.
    lookups: Mutex<Option<(String, Arc<Connection>)>>,
    memory: Arc<Semaphore>,
    memory_limit: usize,
    max_message_bytes: usize,
    credentials: Credentials,
    timeout: Duration,
    discovery_interval: Duration,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("brokers", &self.0.directory.given()).finish_non_exhaustive()
    }
}

impl Client {
    /// Connects with the default settings to `pulsar://`, `pulsar+ssl://` or `pulsar+quic://HOST:PORT`.
    ///
    /// Several brokers are written `pulsar://a:6650,b:6650`. One has to answer, and tells the client of the rest.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::builder(url).connect().await
    }

    /// Like [`Client::connect`], with settings.
    pub fn builder(url: &str) -> ClientBuilder {
        ClientBuilder {
            url: url.into(),
            listener_name: None,
            credentials: Credentials::default(),
            memory_limit: 64 << 20,
            max_message_bytes: 128 << 20,
            operation_timeout: Duration::from_secs(30),
            discovery_interval: Duration::from_secs(30),
        }
    }

    /// Only for a client [within a broker](crate::embedded).
    pub(crate) fn embedding(&self) -> Option<&Budget> {
        self.0.embedding.as_ref()
    }

    pub(crate) fn max_message_bytes(&self) -> usize {
        self.0.max_message_bytes
    }

    pub(crate) fn discovery_interval(&self) -> Duration {
        self.0.discovery_interval
    }

    /// Waits for room under the memory limit. A message above the limit takes all of it.
    pub(crate) async fn reserve_memory(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let cost = bytes.min(self.0.memory_limit) as u32;
        self.0.memory.clone().acquire_many_owned(cost).await.map_err(|_| Error::closed())
    }

    async fn own_connection(&self, route: &Route) -> Result<Arc<Connection>> {
        Connection::open(&*self.0.dialer, route, self.0.directory.clone(), self.0.credentials.clone(), self.0.timeout)
            .await
    }

    async fn shared_connection(&self, route: &Route) -> Result<Arc<Connection>> {
        let slot = {
            let mut slots = self.0.connections.lock();
            if !slots.contains_key(route) {
                let is_connected = |slot: &Slot| slot.try_lock().is_ok_and(|known| known.strong_count() > 0);
                slots.retain(|_, slot| Arc::strong_count(slot) > 1 || is_connected(slot));
            }
            slots.entry(route.clone()).or_default().clone()
        };
        let mut known = slot.lock().await;
        if let Some(connection) = known.upgrade().filter(|connection| connection.is_open()) {
            return Ok(connection);
        }
        let connection = self.own_connection(route).await?;
        *known = Arc::downgrade(&connection);
        Ok(connection)
    }

    /// A connection to the topic's owner. Over QUIC it is a stream of its own, so that it blocks no other.
    pub(crate) async fn connection_for(&self, topic: &TopicName) -> Result<Arc<Connection>> {
        self.ask_around(topic.as_str(), |broker| self.look_up(topic, broker)).await
    }

    /// The connection that lookups go to, if it is open.
    pub(crate) fn current_connection(&self) -> Option<Arc<Connection>> {
        self.0.lookups.lock().as_ref().map(|(_, connection)| connection.clone()).filter(|it| it.is_open())
    }

    /// Asks what any broker can answer about `subject`, again while `read` finds a passing refusal in the answer.
    pub(crate) async fn ask<T>(
        &self,
        subject: &str,
        make: impl Fn(u64) -> Command,
        read: fn(Command) -> Result<T>,
    ) -> Result<T> {
        let (began, mut backoff, make) = (Instant::now(), reconnect_backoff(), &make);
        let ask = |broker: String| async move {
            let connection = self.shared_connection(&Route::to(&broker)).await?;
            let answer = read(connection.request(make).await?)?;
            *self.0.lookups.lock() = Some((broker, connection));
            Ok(answer)
        };
        loop {
            match self.ask_around(subject, ask).await {
                Err(error) if self.may_retry(&error, began, &mut backoff).await => {}
                outcome => return outcome,
            }
        }
    }

    /// It keeps asking while an answer is outstanding, since that may have been redirected to a frozen broker.
    async fn ask_around<T, F: Future<Output = Result<T>>>(
        &self,
        subject: &str,
        ask: impl Fn(String) -> F,
    ) -> Result<T> {
        let first = self.0.lookups.lock().as_ref().map(|(address, _)| address.clone());
        let brokers = self.0.directory.starting_at(first.as_deref());
        let attempts = (0..).map(|turn: usize| ask(brokers[turn % brokers.len()].clone()));
        tokio::time::timeout(self.0.timeout, hedge(attempts, brokers.len())).await.unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::Unavailable, format!("no broker answered the lookup of {subject} in time")))
        })
    }

    async fn look_up(&self, topic: &TopicName, first: String) -> Result<Arc<Connection>> {
        let (mut connection, mut authoritative) = (self.shared_connection(&Route::to(&first)).await?, None);
        let scheme = self.0.directory.scheme();
        for hop in 0..REDIRECTS_MAX {
            let lookup = |request_id| Lookup {
                topic: topic.to_string(),
                request_id,
                authoritative,
                advertised_listener_name: self.0.listener_name.clone(),
            };
            let Command::LookupResponse(found) = connection.request(lookup).await? else { return Err(misfit()) };
            let address_in = |url| parse_url(url)?.1.pop().ok_or_else(misfit);
            let address = match (found.response(), scheme) {
                (LookupType::Failed, _) => return Err(Error::refused(found.error(), found.message())),
                (_, Scheme::Tcp) => address_in(found.broker_service_url())?,
                (_, Scheme::Tls) => address_in(found.broker_service_url_tls())?,
                (_, Scheme::Quic) => address_in(found.broker_service_url_quic())?,
            };
            let route = match found.proxy_through_service_url() {
                true => Route { address: first.clone(), behind: Some(address) },
                false => Route { address, behind: None },
            };
            if hop == 0 {
                *self.0.lookups.lock() = Some((first.clone(), connection.clone()));
            }
            match (found.response(), scheme) {
                (LookupType::Connect, Scheme::Quic) => return self.own_connection(&route).await,
                (LookupType::Connect, _) if found.is_here() => return Ok(connection),
                (LookupType::Connect, _) => return self.shared_connection(&route).await,
                _ => (connection, authoritative) = (self.shared_connection(&route).await?, found.authoritative),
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
