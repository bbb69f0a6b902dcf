use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::TopicMigrated;
use geminga_wire::transport::url::{Scheme, parse_url};
use geminga_wire::transport::{Dialer, QuicDialer, TcpDialer};
use geminga_wire::{Backoff, Task, TopicName};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::cluster::{Cluster, Dialing};
use crate::connection::Connection;
use crate::credentials::{Credentials, credential_setters};
use crate::failover::{Current, Failover, FailoverSettings};
use crate::{Error, ErrorKind, Result};

/// A client's own clusters are numbered below this, and those that it is sent to from here.
const CLUSTERS_MAX: u16 = 64;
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
    failover: FailoverSettings,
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

    /// Adds a cluster to move to if the one in use stops answering. Several are tried in the order given.
    ///
    /// Its URL has the same scheme, and it takes the same credentials. Consumers go on where they were only if their
    /// subscriptions are [replicated](crate::ConsumerBuilder::replicated).
    pub fn failover_to(mut self, url: impl Into<String>) -> Self {
        self.failover.standbys.push(url.into());
        self
    }

    /// For how long no broker of a cluster has to answer before the client moves on. 10 s by default.
    pub fn failover_delay(mut self, delay: Duration) -> Self {
        self.failover.delay = delay.min(WAIT_MAX);
        self
    }

    /// Returns to the first cluster once that has answered for so long. By default the client stays where it is.
    pub fn switch_back_delay(mut self, delay: Duration) -> Self {
        self.failover.switch_back_delay = Some(delay);
        self
    }

    /// Fails at once if every broker in the URL refuses the connection, unless there is a cluster to fail over to.
    pub async fn connect(self) -> Result<Client> {
        let (scheme, _) = parse_url(&self.url)?;
        for (number, standby) in (2..).zip(&self.failover.standbys) {
            if parse_url(standby)?.0 != scheme || number >= CLUSTERS_MAX {
                let reason =
                    format!("cannot fail over to {standby}: up to {} clusters share one scheme", CLUSTERS_MAX - 1);
                return Err(Error::new(ErrorKind::Invalid, reason));
            }
        }
        self.credentials.check_scheme(scheme != Scheme::Tcp)?;
        let dialer: Box<dyn Dialer> = match scheme {
            Scheme::Tcp => self.credentials.plain_dialer(),
            Scheme::Tls => Box::new(TcpDialer::with_tls(self.credentials.tls().await?)),
            Scheme::Quic => Box::new(QuicDialer::new(self.credentials.tls().await?)),
        };
        self.connect_with(dialer, None).await
    }

    pub(crate) async fn connect_with(self, dialer: Box<dyn Dialer>, embedding: Option<Budget>) -> Result<Client> {
        let Self { credentials, listener_name, operation_timeout: timeout, .. } = self;
        let dialing = Arc::new(Dialing { dialer, credentials, listener_name, timeout });
        let first = Cluster::new(&dialing, &self.url, 1)?;
        let current = Arc::new(Mutex::new(first.clone()));
        let failover = match self.failover.standbys.is_empty() {
            true => first.greet().await.map(|()| None)?,
            false => {
                let mut failover = Failover::new(dialing.clone(), &self.url, self.failover, current.clone());
                failover.connect().await.map(|()| Some(Task::spawn(failover.run())))?
            }
        };
        Ok(Client(Arc::new(ClientCore {
            dialing,
            current,
            successors: Mutex::default(),
            embedding,
            memory: Arc::new(Semaphore::new(self.memory_limit)),
            memory_limit: self.memory_limit,
            max_message_bytes: self.max_message_bytes,
            discovery_interval: self.discovery_interval,
            _failover: failover,
        })))
    }
}

/// The way to a cluster. Clones are cheap, and share connections and the memory limit.
#[derive(Clone)]
pub struct Client(Arc<ClientCore>);

struct ClientCore {
    dialing: Arc<Dialing>,
    current: Current,
    /// By URL: the clusters that topics have been migrated to, each with its number.
    successors: Mutex<BTreeMap<String, (u16, Weak<Cluster>)>>,
    embedding: Option<Budget>,
    memory: Arc<Semaphore>,
    memory_limit: usize,
    max_message_bytes: usize,
    discovery_interval: Duration,
    _failover: Option<Task>,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("brokers", &self.cluster().directory().given()).finish_non_exhaustive()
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
            failover: FailoverSettings {
                standbys: Vec::new(),
                delay: Duration::from_secs(10),
                switch_back_delay: None,
            },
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

    /// The one in use.
    pub(crate) fn cluster(&self) -> Arc<Cluster> {
        self.0.current.lock().clone()
    }

    /// The cluster that a broker has named. A client within a broker reaches no other.
    pub(crate) fn successor(&self, notice: &TopicMigrated) -> Result<Arc<Cluster>> {
        let scheme = self.cluster().directory().scheme();
        let url = if scheme == Scheme::Tls { notice.broker_service_url_tls() } else { notice.broker_service_url() };
        let mut known = self.0.successors.lock();
        let url = parse_url(url).map(|(_, addresses)| format!("{}://{}", scheme.as_str(), addresses.join(",")));
        let has_room = |url: &String| known.len() < CLUSTERS_MAX.into() || known.contains_key(url);
        let Some(url) = url.ok().filter(|url| self.0.embedding.is_none() && has_room(url)) else {
            let reason = "the topic has been migrated to a cluster that this client cannot reach; connect to that";
            return Err(Error::new(ErrorKind::Invalid, reason));
        };
        let next = CLUSTERS_MAX + known.len() as u16;
        let (number, kept) = known.entry(url.clone()).or_insert((next, Weak::new()));
        let cluster = kept.upgrade().map_or_else(|| Cluster::new(&self.0.dialing, &url, *number), Ok)?;
        *kept = Arc::downgrade(&cluster);
        Ok(cluster)
    }

    /// A connection to the topic's owner, in the cluster that is in use.
    pub(crate) async fn connection_for(&self, topic: &TopicName) -> Result<Arc<Connection>> {
        self.cluster().connection_for(topic).await
    }

    /// The connection that lookups go to, if it is open.
    pub(crate) fn current_connection(&self) -> Option<Arc<Connection>> {
        self.cluster().current_connection()
    }

    /// Asks what any broker can answer about `subject`, again while `read` finds a passing refusal in the answer.
    pub(crate) async fn ask<T>(
        &self,
        subject: &str,
        make: impl Fn(u64) -> Command,
        read: fn(Command) -> Result<T>,
    ) -> Result<T> {
        let (began, mut backoff) = (Instant::now(), reconnect_backoff());
        loop {
            match self.cluster().ask(subject, &make, read).await {
                Err(error) if self.may_retry(&error, began, &mut backoff).await => {}
                outcome => return outcome,
            }
        }
    }

    /// Whether a first attempt that began at `began` is worth another. If so, it has waited its turn.
    pub(crate) async fn may_retry(&self, error: &Error, began: Instant, backoff: &mut Backoff) -> bool {
        let delay = backoff.next_delay();
        let may_retry = error.is_passing() && began.elapsed() + delay < self.0.dialing.timeout;
        if may_retry {
            tokio::time::sleep(delay).await;
        }
        may_retry
    }
}

pub(crate) fn reconnect_backoff() -> Backoff {
    Backoff::from_millis(20, 500)
}
