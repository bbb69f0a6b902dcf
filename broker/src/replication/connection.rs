//! One connection to a broker of another cluster. It is never repaired: its users get another.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use geminga_wire::memory::Share;
use geminga_wire::pulsar::commands::{Connect, FeatureFlags, Ping, Pong};
use geminga_wire::pulsar::{self, Command, FRAME_PADDING_BYTES, Greeting, HandshakeError};
use geminga_wire::transport::url::Scheme;
use geminga_wire::transport::{Dialer, Unverified};
use geminga_wire::{FrameError, FrameReader, Outbox, Task};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::ReplicationError;
use super::numbering::Numbering;
use super::remote::TIMEOUT;

/// A broker sends a producer nothing large.
const FRAME_BYTES_MAX: usize = 1 << 20;
const PING_INTERVAL: Duration = Duration::from_secs(5);
const UNANSWERED_PINGS_MAX: u32 = 3;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct RemoteConnection {
    pub(super) outbox: Outbox,
    pub(super) url: String,
    pub(super) is_geminga: bool,
    pub(super) takes_acks: bool,
    pub(super) numbering: Numbering,
    /// With the command before it.
    pub(super) frame_bytes_max: usize,
    next_id: AtomicU64,
    routes: Arc<Mutex<Option<Routes>>>,
    _driver: Task,
}

/// Dropped when the connection ends, which tells everyone in it.
#[derive(Default)]
struct Routes {
    requests: BTreeMap<u64, oneshot::Sender<Command>>,
    producers: BTreeMap<u64, mpsc::Sender<Command>>,
}

impl RemoteConnection {
    pub(super) async fn open(
        dialer: &dyn Dialer,
        scheme: Scheme,
        address: &str,
        login: Connect,
        share: &Share,
    ) -> Result<Arc<Self>, ReplicationError> {
        let url = format!("{}://{address}", scheme.as_str());
        let unreachable = |reason: &dyn ToString| {
            ReplicationError::Unreachable(format!("cannot connect to {url}: {}", reason.to_string()))
        };
        let mut stream = dialer.dial(address).await.map_err(|error| {
            Unverified::behind(&error).map_or_else(|| unreachable(&error), ReplicationError::Unverified)
        })?;
        let connect = Connect {
            client_version: concat!("Geminga-Replicator-v", env!("CARGO_PKG_VERSION")).into(),
            feature_flags: Some(FeatureFlags {
                supports_repl_dedup_by_lid_and_eid: Some(true),
                ..FeatureFlags::default()
            }),
            ..login
        };
        let mut frames = FrameReader::new(stream.read, FRAME_BYTES_MAX);
        let greeting = pulsar::handshake(&mut frames, &mut stream.write, connect, GREETING_TIMEOUT).await;
        let Greeting { message_bytes_max, features } = greeting.map_err(|error| match error {
            HandshakeError::Refused(refusal) => ReplicationError::Refused(refusal.message),
            other => unreachable(&other),
        })?;
        let (outbox, routes) = (Outbox::within(share), Arc::new(Mutex::new(Some(Routes::default()))));
        let driver = Task::spawn({
            let (outbox, routes) = (outbox.clone(), routes.clone());
            async move {
                let receive = route(frames, &outbox, &routes);
                tokio::select! {
                    biased;
                    Err(error) = receive => tracing::debug!(%error, "a connection to another cluster ended"),
                    _ = outbox.write_to(stream.write) => {}
                    () = outbox.evicted() => {}
                }
                routes.lock().take();
            }
        });
        Ok(Arc::new(Self {
            outbox,
            url,
            is_geminga: features.supports_geminga(),
            takes_acks: features.supports_shared_acks(),
            numbering: Numbering::of(&features),
            frame_bytes_max: message_bytes_max + FRAME_PADDING_BYTES,
            next_id: 0.into(),
            routes,
            _driver: driver,
        }))
    }

    pub(super) fn is_open(&self) -> bool {
        self.routes.lock().is_some()
    }

    pub(super) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// An id for a producer, and what the broker says to it. The inbox closes if it holds more than `capacity`.
    pub(super) fn attach(&self, capacity: usize) -> (u64, mpsc::Receiver<Command>) {
        let (id, (sender, inbox)) = (self.new_id(), mpsc::channel(capacity));
        self.routes.lock().as_mut().map(|routes| routes.producers.insert(id, sender));
        (id, inbox)
    }

    pub(super) fn detach(&self, id: u64) {
        self.routes.lock().as_mut().map(|routes| routes.producers.remove(&id));
    }

    /// Sends the command that `make` builds around a request id, and returns its answer.
    pub(super) async fn request<C: Into<Command>>(
        &self,
        make: impl FnOnce(u64) -> C,
    ) -> Result<Command, ReplicationError> {
        match self.exchange(make).await? {
            Command::Error(refusal) => Err(ReplicationError::Refused(refusal.message)),
            answer => Ok(answer),
        }
    }

    /// The same, where a refusal is an answer too.
    pub(super) async fn exchange<C: Into<Command>>(
        &self,
        make: impl FnOnce(u64) -> C,
    ) -> Result<Command, ReplicationError> {
        let (id, (caller, answer)) = (self.new_id(), oneshot::channel());
        if let Some(routes) = &mut *self.routes.lock() {
            routes.requests.retain(|_, caller| !caller.is_closed());
            routes.requests.insert(id, caller);
        } else {
            return Err(ReplicationError::Lost);
        }
        self.outbox.send(make(id));
        match timeout(TIMEOUT, answer).await {
            Ok(answer) => answer.map_err(|_| ReplicationError::Lost),
            Err(_) => Err(ReplicationError::Silent),
        }
    }
}

async fn next_command(frames: &mut FrameReader, outbox: &Outbox) -> Result<Command, FrameError> {
    for _ in 0..=UNANSWERED_PINGS_MAX {
        match timeout(PING_INTERVAL, frames.next()).await {
            Ok(frame) => return pulsar::decode(frame?).map(|(command, _)| command),
            Err(_) => outbox.send(Ping {}),
        }
    }
    Err(FrameError::Closed)
}

async fn route(
    mut frames: FrameReader,
    outbox: &Outbox,
    routes: &Mutex<Option<Routes>>,
) -> Result<Infallible, FrameError> {
    loop {
        let command = next_command(&mut frames, outbox).await?;
        let mut routes = routes.lock();
        let routes = routes.as_mut().ok_or(FrameError::Closed)?;
        let producer = match &command {
            Command::SendReceipt(receipt) => receipt.producer_id,
            Command::SendError(error) => error.producer_id,
            Command::CloseProducer(close) => close.producer_id,
            // Whatever is queued already answers it as well.
            Command::Ping(_) if outbox.queued_bytes() == 0 => {
                outbox.send(Pong {});
                continue;
            }
            _ => {
                if let Some(caller) = command.answered_request().and_then(|id| routes.requests.remove(&id)) {
                    let _ = caller.send(command);
                }
                continue;
            }
        };
        if routes.producers.get(&producer).is_some_and(|inbox| inbox.try_send(command).is_err()) {
            routes.producers.remove(&producer);
        }
    }
}
