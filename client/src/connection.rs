//! One connection to a broker. It is never repaired: its users get another from the client.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use geminga_wire::pulsar::commands::{
    AuthData, AuthResponse, CloseConsumer, CloseProducer, Connect, FeatureFlags, Pong, ServerError,
};
use geminga_wire::pulsar::{self, Command, FRAME_PADDING_BYTES, Greeting, HandshakeError, PROTOCOL_VERSION};
use geminga_wire::transport::{Dialer, Unverified};
use geminga_wire::{FrameError, FrameReader, Outbox, Task};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use crate::credentials::Credentials;
use crate::directory::Directory;
use crate::liveness::Liveness;
use crate::{Error, ErrorKind, Result};

/// A stored message may be larger than the broker's present limit.
const FRAME_BYTES_MAX: usize = (32 << 20) + FRAME_PADDING_BYTES;

const REFRESH_RETRY_DELAY: Duration = Duration::from_secs(1);
const CLIENT_VERSION: &str = concat!("Geminga-Rust-v", env!("CARGO_PKG_VERSION"));

/// The way to a broker.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    pub(crate) address: String,
    /// The broker that is meant, where `address` is a proxy's or a balancer's.
    pub(crate) behind: Option<String>,
}

impl Route {
    pub(crate) fn to(address: &str) -> Self {
        Self { address: address.into(), behind: None }
    }
}

/// What is attached to a topic.
#[derive(Clone, Copy)]
pub enum Role {
    /// It sends.
    Producer,
    /// It is a consumer or a reader.
    Consumer,
}

/// A producer's or consumer's place on a connection. However it ends, the broker frees it.
pub(crate) struct Attached {
    connection: Arc<Connection>,
    id: u64,
    /// What the broker says to it. Its sends in flight, or its permits, bound the queue.
    inbox: mpsc::UnboundedReceiver<(Command, Bytes)>,
    role: Role,
}

impl Attached {
    pub(crate) fn new(connection: Arc<Connection>, role: Role) -> Self {
        let (id, (sender, inbox)) = (connection.new_id(), mpsc::unbounded_channel());
        if let Some(routes) = &mut *connection.routes.lock() {
            routes.inboxes.insert(id, sender);
        }
        Self { connection, id, inbox, role }
    }

    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn inbox(&mut self) -> &mut mpsc::UnboundedReceiver<(Command, Bytes)> {
        &mut self.inbox
    }

    fn farewell(&self, request_id: u64) -> Command {
        match self.role {
            Role::Producer => CloseProducer { producer_id: self.id, request_id, is_drained: None }.into(),
            Role::Consumer => CloseConsumer { consumer_id: self.id, request_id }.into(),
        }
    }

    pub(crate) async fn close(&self) -> Result<()> {
        self.connection.request(|request_id| self.farewell(request_id)).await.map(drop)
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.connection.routes.lock().as_mut().map(|routes| routes.inboxes.remove(&self.id));
        self.connection.outbox.send(self.farewell(self.connection.new_id()));
    }
}

pub(crate) struct Connection {
    outbox: Outbox,
    message_bytes_max: usize,
    /// The broker knows Geminga's additions to the protocol.
    is_geminga: bool,
    /// Its number among the client's clusters.
    cluster: u16,
    timeout: Duration,
    next_id: AtomicU64,
    routes: Arc<Mutex<Option<Routes>>>,
    _driver: Task,
}

/// Dropped when the connection ends, which tells everyone in it.
#[derive(Default)]
struct Routes {
    requests: BTreeMap<u64, Request>,
    inboxes: BTreeMap<u64, mpsc::UnboundedSender<(Command, Bytes)>>,
}

struct Request {
    caller: oneshot::Sender<Command>,
    /// The broker has said that the answer comes when it is this producer's turn, which may take any time.
    is_queued: bool,
}

impl Connection {
    pub(crate) fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub(crate) fn message_bytes_max(&self) -> usize {
        self.message_bytes_max
    }

    pub(crate) fn is_geminga(&self) -> bool {
        self.is_geminga
    }

    pub(crate) fn cluster(&self) -> u16 {
        self.cluster
    }

    pub(crate) async fn open(
        dialer: &dyn Dialer,
        Route { address, behind }: &Route,
        directory: Arc<Directory>,
        credentials: Credentials,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        let unreachable =
            |reason: String| Error::new(ErrorKind::Unavailable, format!("cannot connect to {address}: {reason}"));
        let AuthData { auth_method_name, auth_data } = credentials.auth_data(timeout).await?;
        let mut stream = dialer
            .dial(address)
            .await
            .map_err(|error| Unverified::behind(&error).map_or_else(|| unreachable(error.to_string()), Error::from))?;
        let connect = Connect {
            client_version: CLIENT_VERSION.into(),
            feature_flags: Some(FeatureFlags {
                supports_auth_refresh: Some(credentials.login.is_some()),
                ..FeatureFlags::default()
            }),
            auth_method_name,
            auth_data,
            proxy_to_broker_url: behind.clone(),
            ..Connect::default()
        };
        let liveness = Arc::<Liveness>::default();
        let mut frames = FrameReader::new(liveness.listen_to(stream.read), FRAME_BYTES_MAX);
        let Greeting { message_bytes_max, features } =
            match pulsar::handshake(&mut frames, &mut stream.write, connect, timeout).await {
                Ok(greeting) => greeting,
                Err(HandshakeError::Refused(refusal)) => {
                    if refusal.error() == ServerError::Authentication {
                        credentials.doubt().await;
                    }
                    return Err(Error::refused(refusal.error(), &refusal.message));
                }
                Err(other) => return Err(unreachable(other.to_string())),
            };
        let (outbox, routes) = (Outbox::default(), Arc::new(Mutex::new(Some(Routes::default()))));
        let cluster = directory.number();
        let driver = Task::spawn({
            let (outbox, routes) = (outbox.clone(), routes.clone());
            async move {
                let challenged = Notify::new();
                let receive = route(frames, &outbox, &routes, &liveness, &directory, &challenged);
                tokio::select! {
                    Err(error) = receive => tracing::debug!(%error, "the connection ended"),
                    _ = outbox.write_to(stream.write) => {}
                    () = directory.left() => {}
                    () = liveness.stopped(&outbox) => tracing::debug!("the broker has gone silent"),
                    error = answer_challenges(&challenged, credentials, &outbox, timeout) => {
                        tracing::warn!(%error, "the connection's token cannot be refreshed");
                    }
                }
                routes.lock().take();
            }
        });
        Ok(Arc::new(Self {
            outbox,
            message_bytes_max,
            is_geminga: features.supports_geminga(),
            cluster,
            timeout,
            next_id: 0.into(),
            routes,
            _driver: driver,
        }))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.routes.lock().is_some()
    }

    fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Sends the command that `make` builds around a request id, and returns its answer, refusals too.
    async fn exchange<C: Into<Command>>(&self, make: impl FnOnce(u64) -> C) -> Result<Command> {
        let (id, (caller, mut coming)) = (self.new_id(), oneshot::channel());
        self.routes.lock().as_mut().map(|routes| routes.requests.insert(id, Request { caller, is_queued: false }));
        let _forget = Forget(self, id);
        self.outbox.send(make(id));
        let mut answer = tokio::time::timeout(self.timeout, &mut coming).await;
        // One that is no longer listed has just been answered, or has lost its connection.
        let is_overdue = |routes: &Routes| routes.requests.get(&id).is_some_and(|request| !request.is_queued);
        if answer.is_err() && !self.routes.lock().as_ref().is_some_and(is_overdue) {
            answer = Ok(coming.await);
        }
        match answer {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(_)) => {
                Err(Error::new(ErrorKind::OutcomeUnknown, "the connection was lost before the broker answered"))
            }
            Err(_) => Err(Error::new(ErrorKind::OutcomeUnknown, "the broker did not answer in time")),
        }
    }

    pub(crate) async fn request<C: Into<Command>>(&self, make: impl FnOnce(u64) -> C) -> Result<Command> {
        match self.exchange(make).await? {
            Command::Error(refusal) => Err(Error::refused(refusal.error(), &refusal.message)),
            answer => Ok(answer),
        }
    }
}

/// Takes a request off the list, also when its caller gives up.
struct Forget<'a>(&'a Connection, u64);

impl Drop for Forget<'_> {
    fn drop(&mut self) {
        self.0.routes.lock().as_mut().map(|routes| routes.requests.remove(&self.1));
    }
}

async fn answer_challenges(challenged: &Notify, credentials: Credentials, outbox: &Outbox, timeout: Duration) -> Error {
    loop {
        challenged.notified().await;
        credentials.doubt().await;
        match credentials.auth_data(timeout).await {
            Ok(response) => outbox.send(AuthResponse {
                client_version: Some(CLIENT_VERSION.into()),
                response: Some(response),
                protocol_version: Some(PROTOCOL_VERSION),
            }),
            // The broker waits a while, and closes the connection itself.
            Err(error) if error.is_passing() => {
                tokio::time::sleep(REFRESH_RETRY_DELAY).await;
                challenged.notify_one();
            }
            Err(error) => return error,
        }
    }
}

pub(crate) fn misfit() -> Error {
    Error::new(ErrorKind::Malformed, "the broker's answer does not fit the request")
}

async fn route(
    mut frames: FrameReader,
    outbox: &Outbox,
    routes: &Mutex<Option<Routes>>,
    liveness: &Liveness,
    directory: &Directory,
    challenged: &Notify,
) -> Result<Infallible, FrameError> {
    loop {
        let (command, payload) = pulsar::decode(frames.next().await?)?;
        let mut routes = routes.lock();
        let routes = routes.as_mut().ok_or(FrameError::Closed)?;
        let addressee = match &command {
            Command::SendReceipt(receipt) => receipt.producer_id,
            Command::SendError(error) => error.producer_id,
            Command::CloseProducer(close) => close.producer_id,
            Command::Delivery(delivery) => delivery.consumer_id,
            Command::GapNotice(notice) => notice.consumer_id,
            Command::CloseConsumer(close) => close.consumer_id,
            Command::ReachedEndOfTopic(end) => end.consumer_id,
            Command::TopicMigrated(notice) => notice.resource_id,
            Command::ProducerSuccess(success) if success.producer_ready == Some(false) => {
                routes.requests.entry(success.request_id).and_modify(|request| request.is_queued = true);
                continue;
            }
            Command::AuthChallenge(_) => {
                challenged.notify_one();
                continue;
            }
            Command::Heartbeat(heartbeat) => {
                liveness.expect_heartbeats(heartbeat.interval_ms);
                if !heartbeat.broker_urls.is_empty() {
                    directory.learn(&heartbeat.broker_urls);
                }
                continue;
            }
            Command::Ping(_) => {
                outbox.send(Pong {});
                continue;
            }
            _ => {
                if let Some(request) = command.answered_request().and_then(|id| routes.requests.remove(&id)) {
                    let _ = request.caller.send(command);
                }
                continue;
            }
        };
        if let Some(inbox) = routes.inboxes.get(&addressee) {
            let _ = inbox.send((command, payload));
        }
    }
}
