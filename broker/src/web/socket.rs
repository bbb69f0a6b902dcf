//! One WebSocket: its memory, its keep-alive and how it ends.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use geminga_client::embedded::Budget;
use geminga_wire::Limit;
use geminga_wire::clock::{Clock, Millis, SystemClock};
use geminga_wire::memory::Charge;
use geminga_wire::transport::{ReadHalf, WriteHalf};
use geminga_wire::units::format_size;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWriteExt, Join, ReadBuf};
use tokio::time::{Instant, Sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message, Utf8Bytes};

use super::QUEUE_BYTES;
use crate::base::BrokerError;
use crate::connection::ClientServices;

const OPEN: &str = "geminga_websocket_connections";
const BUFFER_BYTES: usize = 8 << 10;
/// Its buffers, its queue and its tasks, while its messages are small.
const SOCKET_BYTES: usize = QUEUE_BYTES + (32 << 10);
/// A message is in memory as a frame, as JSON and as bytes, and the frame's buffer never shrinks.
const COPIES: usize = 3;
/// For a message's key and properties.
const FRAME_PADDING_BYTES: usize = 64 << 10;
/// Many clients answer a ping only when their application reads. With the default keep-alive, this is Pulsar's 5 min.
const UNANSWERED_PINGS_MAX: u32 = 10;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const CONTROL_HEAD_BYTES: usize = 6;
const REASON_BYTES_MAX: usize = 123;

/// Why a socket ends. The default is that its peer has closed it, or is gone.
#[derive(Default)]
pub(super) struct Ending(Option<(CloseCode, String)>);

impl Ending {
    pub(super) fn done(reason: &str) -> Self {
        Self(Some((CloseCode::Normal, reason.into())))
    }

    pub(super) fn malformed(reason: impl ToString) -> Self {
        Self(Some((CloseCode::Invalid, reason.to_string())))
    }

    pub(super) fn refused(reason: impl ToString) -> Self {
        Self(Some((CloseCode::Policy, reason.to_string())))
    }

    pub(super) fn failed(reason: impl ToString) -> Self {
        Self(Some((CloseCode::Error, reason.to_string())))
    }

    pub(super) fn is_by_peer(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn out_of_memory() -> Self {
        Self(Some((CloseCode::Again, BrokerError::out_of_memory("the messages of this socket").to_string())))
    }
}

/// What a socket is given before its handshake is answered.
pub(crate) struct SocketPlace {
    memory: Charge,
    frame_bytes_max: usize,
    keep_alive: Duration,
    expires_at: Option<Millis>,
}

impl SocketPlace {
    pub(crate) fn register() {
        metrics::describe_gauge!(OPEN, "WebSockets that are open");
        metrics::gauge!(OPEN).increment(0);
    }

    /// `expires_at` is when the caller's credentials do.
    pub(crate) fn take(services: &ClientServices, expires_at: Option<Millis>) -> Result<Self, BrokerError> {
        let mut memory = services.context().memory().connections.charge(0);
        if !grow(&mut memory, SOCKET_BYTES) {
            return Err(BrokerError::out_of_memory("another WebSocket"));
        }
        let config = services.config();
        let frame_bytes_max = config.message_bytes_max.div_ceil(3) * 4 + FRAME_PADDING_BYTES;
        Ok(Self { memory, frame_bytes_max, keep_alive: config.keep_alive, expires_at })
    }

    /// Pays for what is fetched ahead beyond the usual, as when each of many partitions has a large entry.
    pub(super) fn budget(&self) -> Budget {
        let excess = Mutex::new(self.memory.share().charge(0));
        Box::new(move |fetched| {
            let (mut excess, bytes) = (excess.lock(), fetched.saturating_sub(QUEUE_BYTES));
            let has_room = grow(&mut excess, bytes);
            excess.set(if has_room { bytes } else { 0 });
            has_room
        })
    }
}

/// WebSockets leave the last of the share to other clients.
fn grow(memory: &mut Charge, bytes: usize) -> bool {
    let (share, more) = (memory.share(), bytes.saturating_sub(memory.bytes()));
    let has_room = more == 0 || share.free() >= more + share.limit() / 8;
    if has_room {
        memory.set(memory.bytes() + more);
    }
    has_room
}

/// Pays for the largest message so far, as its bytes come.
struct Metered {
    inner: ReadHalf,
    memory: Charge,
    /// Since the last whole message.
    received: usize,
}

impl Metered {
    fn cover(&mut self, message_bytes: usize) -> bool {
        grow(&mut self.memory, SOCKET_BYTES + COPIES * message_bytes.saturating_sub(2 * BUFFER_BYTES))
    }
}

impl AsyncRead for Metered {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (received, before) = (self.received, into.filled().len());
        if !self.cover(received) {
            return Poll::Ready(Err(io::ErrorKind::OutOfMemory.into()));
        }
        ready!(Pin::new(&mut self.inner).poll_read(context, into))?;
        self.received += into.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}

pub(crate) struct Socket {
    stream: WebSocketStream<Join<Metered, WriteHalf>>,
    frame_bytes_max: usize,
    keep_alive: Duration,
    expires_at: Option<Millis>,
    next_check: Pin<Box<Sleep>>,
    unanswered_pings: u32,
    has_unflushed: bool,
    is_closed_by_peer: bool,
}

impl Socket {
    pub(crate) async fn open((read, write): (ReadHalf, WriteHalf), place: SocketPlace) -> Self {
        let SocketPlace { memory, frame_bytes_max, keep_alive, expires_at } = place;
        let config = WebSocketConfig::default()
            .read_buffer_size(BUFFER_BYTES)
            .write_buffer_size(BUFFER_BYTES)
            .max_frame_size(Some(frame_bytes_max))
            .max_message_size(Some(frame_bytes_max));
        let io = tokio::io::join(Metered { inner: read, memory, received: 0 }, write);
        let stream = WebSocketStream::from_raw_socket(io, Role::Server, Some(config)).await;
        let next_check = Box::pin(tokio::time::sleep(keep_alive.min(time_left(expires_at))));
        metrics::gauge!(OPEN).increment(1);
        Self {
            stream,
            frame_bytes_max,
            keep_alive,
            expires_at,
            next_check,
            unanswered_pings: 0,
            has_unflushed: false,
            is_closed_by_peer: false,
        }
    }

    fn meter(&mut self) -> &mut Metered {
        self.stream.get_mut().reader_mut()
    }

    /// It goes out at the latest when [`Socket::receive`] is next polled.
    pub(super) async fn send(&mut self, frame: &impl Serialize) -> Result<(), Ending> {
        let text = serde_json::to_string(frame).map_err(Ending::failed)?;
        if !self.meter().cover(text.len()) {
            return Err(Ending::out_of_memory());
        }
        self.has_unflushed = true;
        let patience = self.keep_alive * UNANSWERED_PINGS_MAX;
        within(patience, self.stream.feed(Message::text(text))).await
    }

    /// The next text frame. Unless it `takes_more`, it reads nothing, which holds the peer back. Cancel-safe.
    pub(super) async fn receive(&mut self, takes_more: bool) -> Result<Utf8Bytes, Ending> {
        let patience = self.keep_alive * UNANSWERED_PINGS_MAX;
        loop {
            if self.has_unflushed {
                within(patience, self.stream.flush()).await?;
                self.has_unflushed = false;
            }
            let frame = tokio::select! {
                biased;
                () = &mut self.next_check => None,
                frame = self.stream.next(), if takes_more => Some(frame.ok_or_else(Ending::default)?),
            };
            let Some(frame) = frame else {
                self.check(takes_more)?;
                self.has_unflushed = true;
                within(patience, self.stream.feed(Message::Ping(Default::default()))).await?;
                continue;
            };
            self.unanswered_pings = 0;
            match frame.map_err(|error| self.ending_for(error))? {
                Message::Text(text) => {
                    self.meter().received = 0;
                    return Ok(text);
                }
                Message::Binary(_) => return Err(Ending(Some((CloseCode::Unsupported, "send JSON as text".into())))),
                Message::Close(_) => {
                    self.is_closed_by_peer = true;
                    return Err(Ending::default());
                }
                // A ping may come between the parts of a message. Its pong must be out before the next is read.
                control => {
                    self.meter().received = self.meter().received.saturating_sub(CONTROL_HEAD_BYTES + control.len());
                    self.has_unflushed = true;
                }
            }
        }
    }

    fn check(&mut self, is_read: bool) -> Result<(), Ending> {
        let left = time_left(self.expires_at);
        self.next_check.as_mut().reset(Instant::now() + self.keep_alive.min(left));
        self.unanswered_pings += u32::from(is_read);
        match left.is_zero() {
            true => Err(Ending::refused("the credentials have expired; connect again with new ones")),
            false if self.unanswered_pings > UNANSWERED_PINGS_MAX => Err(Ending::refused("no ping was answered")),
            false => Ok(()),
        }
    }

    fn ending_for(&self, error: Error) -> Ending {
        match error {
            Error::Capacity(_) => {
                Limit::FrameSize.count_refusal();
                let reason = format!("a frame is over the limit of {}", format_size(self.frame_bytes_max as u64));
                Ending(Some((CloseCode::Size, reason)))
            }
            Error::Io(error) if error.kind() == io::ErrorKind::OutOfMemory => Ending::out_of_memory(),
            Error::Protocol(error) => Ending(Some((CloseCode::Protocol, error.to_string()))),
            Error::Utf8(_) => Ending::malformed("a frame is not UTF-8"),
            _ => Ending::default(),
        }
    }

    pub(super) async fn close(mut self, Ending(why): Ending) {
        let frame = why.map(|(code, mut reason)| {
            reason.truncate((0..=REASON_BYTES_MAX).rfind(|at| reason.is_char_boundary(*at)).unwrap_or(0));
            CloseFrame { code, reason: reason.into() }
        });
        let part = async {
            match frame {
                // The library would answer with the peer's own code.
                Some(frame) if self.is_closed_by_peer => {
                    let mut bytes = Vec::new();
                    Frame::close(Some(frame)).format(&mut bytes).ok()?;
                    self.stream.get_mut().write_all(&bytes).await.ok()?
                }
                Some(frame) => self.stream.send(Message::Close(Some(frame))).await.ok()?,
                None => self.stream.flush().await.ok()?,
            }
            // A close with anything unread would be a reset, which loses the reason.
            self.stream.get_mut().shutdown().await.ok()?;
            tokio::io::copy(&mut self.meter().inner, &mut tokio::io::sink()).await.ok()
        };
        let _ = timeout(CLOSE_TIMEOUT, part).await;
        metrics::gauge!(OPEN).decrement(1);
    }
}

fn time_left(expires_at: Option<Millis>) -> Duration {
    expires_at.map_or(Duration::MAX, |at| Duration::from_millis(at.saturating_sub(SystemClock.now())))
}

async fn within(patience: Duration, write: impl Future<Output = Result<(), Error>>) -> Result<(), Ending> {
    let written = timeout(patience, write).await.inspect_err(|_| Limit::SlowReader.count_refusal());
    written.ok().and_then(Result::ok).ok_or_else(Ending::default)
}
