//! One connection to a broker. It is never repaired: its users get another from the client.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use geminga_wire::pulsar::commands::{Connect, FeatureFlags, Pong};
use geminga_wire::pulsar::{self, Command, FRAME_PADDING_BYTES, MESSAGE_BYTES_DEFAULT, PROTOCOL_VERSION};
use geminga_wire::transport::Dialer;
use geminga_wire::{FrameError, FrameReader, Outbox, Task};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::directory::Directory;
use crate::pulse::Pulse;
use crate::{Error, ErrorKind, Result};

/// A stored message may be larger than the broker's present limit.
const FRAME_BYTES_MAX: usize = (32 << 20) + FRAME_PADDING_BYTES;

/// What the broker says to one producer or consumer. Its sends in flight, or its permits, bound the queue.
pub(crate) type Inbox = mpsc::UnboundedReceiver<(Command, Bytes)>;

pub(crate) struct Connection {
    pub(crate) outbox: Outbox,
    pub(crate) message_bytes_max: usize,
    /// The broker knows Geminga's additions to the protocol.
    pub(crate) is_geminga: bool,
    timeout: Duration,
    next_id: AtomicU64,
    routes: Arc<Mutex<Option<Routes>>>,
    _driver: Task,
}

/// Dropped when the connection ends, which tells everyone in it.
#[derive(Default)]
struct Routes {
    requests: HashMap<u64, oneshot::Sender<Command>>,
    inboxes: HashMap<u64, mpsc::UnboundedSender<(Command, Bytes)>>,
}

impl Connection {
    pub(crate) async fn open(
        dialer: &dyn Dialer,
        address: &str,
        directory: Arc<Directory>,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        let unreachable =
            |reason: String| Error::new(ErrorKind::Unavailable, format!("cannot connect to {address}: {reason}"));
        let stream = dialer.dial(address).await.map_err(|error| unreachable(error.to_string()))?;
        let (outbox, routes) = (Outbox::default(), Arc::new(Mutex::new(Some(Routes::default()))));
        outbox.send(Connect {
            client_version: concat!("Geminga-Rust-v", env!("CARGO_PKG_VERSION")).into(),
            protocol_version: Some(PROTOCOL_VERSION),
            feature_flags: Some(FeatureFlags { supports_geminga: Some(true), ..FeatureFlags::default() }),
            ..Connect::default()
        });
        let (greet, greeting) = oneshot::channel();
        let driver = Task::spawn({
            let (outbox, routes, pulse) = (outbox.clone(), routes.clone(), Arc::<Pulse>::default());
            let mut frames = FrameReader::new(pulse.listen_to(stream.read), FRAME_BYTES_MAX);
            async move {
                let receive = async {
                    let _ = greet.send(frames.next().await.and_then(pulsar::decode));
                    route(frames, &outbox, &routes, &pulse, &directory).await
                };
                tokio::select! {
                    Err(error) = receive => tracing::debug!(%error, "the connection ended"),
                    _ = outbox.write_to(stream.write) => {}
                    () = pulse.stopped(&outbox) => tracing::debug!("the broker has gone silent"),
                }
                routes.lock().take();
            }
        });
        let connected = match tokio::time::timeout(timeout, greeting).await {
            Ok(Ok(Ok((Command::Connected(connected), _)))) => connected,
            Ok(Ok(Ok((Command::Error(refusal), _)))) => return Err(Error::refused(refusal.error(), &refusal.message)),
            Ok(Ok(Err(error @ (FrameError::Closed | FrameError::Io(_))))) => {
                return Err(unreachable(error.to_string()));
            }
            _ => return Err(unreachable("it does not answer as a broker does; check the port and the scheme".into())),
        };
        let message_bytes_max = connected.max_message_size.map_or(MESSAGE_BYTES_DEFAULT, |size| size.max(0) as usize);
        let is_geminga = connected.feature_flags.is_some_and(|flags| flags.supports_geminga());
        Ok(Arc::new(Self {
            outbox,
            message_bytes_max,
            is_geminga,
            timeout,
            next_id: 0.into(),
            routes,
            _driver: driver,
        }))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.routes.lock().is_some()
    }

    pub(crate) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// An id for a producer or consumer, and its inbox.
    pub(crate) fn register(&self) -> (u64, Inbox) {
        let (id, (sender, inbox)) = (self.new_id(), mpsc::unbounded_channel());
        if let Some(routes) = &mut *self.routes.lock() {
            routes.inboxes.retain(|_, inbox| !inbox.is_closed());
            routes.inboxes.insert(id, sender);
        }
        (id, inbox)
    }

    /// Sends the command that `make` builds around a request id, and returns its answer, refusals too.
    async fn exchange<C: Into<Command>>(&self, make: impl FnOnce(u64) -> C) -> Result<Command> {
        let (id, (sender, answer)) = (self.new_id(), oneshot::channel());
        self.routes.lock().as_mut().map(|routes| routes.requests.insert(id, sender));
        self.outbox.send(make(id));
        let answer = tokio::time::timeout(self.timeout, answer).await;
        self.routes.lock().as_mut().map(|routes| routes.requests.remove(&id));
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

pub(crate) fn misfit() -> Error {
    Error::new(ErrorKind::Malformed, "the broker's answer does not fit the request")
}

async fn route(
    mut frames: FrameReader,
    outbox: &Outbox,
    routes: &Mutex<Option<Routes>>,
    pulse: &Pulse,
    directory: &Directory,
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
            Command::Heartbeat(heartbeat) => {
                pulse.expect_heartbeats(heartbeat.interval_ms);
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
                if let Some(caller) = command.answered_request().and_then(|id| routes.requests.remove(&id)) {
                    let _ = caller.send(command);
                }
                continue;
            }
        };
        if let Some(inbox) = routes.inboxes.get(&addressee) {
            let _ = inbox.send((command, payload));
        }
    }
}
