//! Listens in on the nodes, for the oracle and for faults that are aimed at a moment. It changes no message.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use futures_util::StreamExt;
use geminga_bookie::{BookieProtocol, Operation};
use geminga_metadata::{Metadata, MetadataProtocol, Operation as Write};
use geminga_wire::cluster::{Protocol, Reply, RpcClient, RpcMessage, Service};
use geminga_wire::pulsar::{self, Command};
use geminga_wire::transport::{ReadHalf, Stream, TcpDialer, WriteHalf, host_of};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::machine::{Machine, Process};
use crate::nodes::HTTP_PORT;
use crate::trace;
use crate::world::world;

type MetadataRequest = <MetadataProtocol as Protocol>::Request;
type BookieRequest = <BookieProtocol as Protocol>::Request;

/// A node is sending a request of this kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    EpochWrite,
    SegmentWrite,
    FenceWrite,
    CursorWrite,
    Create,
    Append,
    SealOff,
    Erasure,
    /// The fence has caught up with the writer, so the next recovery starts among erased entries.
    TrimAtEnd,
    Repair,
    ObjectWrite,
    ObjectErasure,
}

impl Moment {
    pub const ALL: &[Self] = &[
        Self::EpochWrite,
        Self::SegmentWrite,
        Self::FenceWrite,
        Self::CursorWrite,
        Self::Create,
        Self::Append,
        Self::SealOff,
        Self::Erasure,
        Self::TrimAtEnd,
        Self::Repair,
        Self::ObjectWrite,
        Self::ObjectErasure,
    ];
}

pub struct Tap<P: Protocol> {
    near: &'static Machine,
    far: &'static Machine,
    inner: RpcClient<P>,
}

impl<P: Protocol> Tap<P> {
    pub fn new(near: &'static Machine, address: &str) -> Arc<Self> {
        let inner = RpcClient::new(Arc::new(TcpDialer::default()), address);
        // A bookie that a rebuild has given up has no address.
        let far = if address.is_empty() { Some(near) } else { world().machine_at(address) };
        Arc::new(Self { near, far: far.expect("nodes advertise their machines"), inner })
    }

    fn announce(&self, moment: Moment) {
        let _ = world().moments.send((moment, self.near, self.far));
    }
}

impl Service<MetadataProtocol> for Tap<MetadataProtocol> {
    fn call(&self, request: RpcMessage<MetadataRequest>) -> Reply<MetadataProtocol> {
        const KEYS: [(&str, Moment); 4] = [
            ("/epoch", Moment::EpochWrite),
            ("/segments/", Moment::SegmentWrite),
            ("/fence", Moment::FenceWrite),
            ("/cursors/", Moment::CursorWrite),
        ];
        if let MetadataRequest::Commit(txn) = &request.header {
            for write in &txn.operations {
                let Write::Put { key, .. } = write else { continue };
                KEYS.iter().filter(|(part, _)| key.contains(part)).for_each(|(_, moment)| self.announce(*moment));
            }
        }
        self.inner.call(request)
    }
}

impl Service<BookieProtocol> for Tap<BookieProtocol> {
    fn call(&self, request: RpcMessage<BookieRequest>) -> Reply<BookieProtocol> {
        let operation = &request.header.operation;
        if !matches!(operation, Operation::Status) {
            tracing::trace!(to = self.far.name, "{operation:?}");
        }
        match operation {
            Operation::Append { key, .. } => {
                let is_repair = world().oracle().appending(*key, &request.blobs);
                self.announce(if is_repair { Moment::Repair } else { Moment::Append });
            }
            Operation::Create { .. } => self.announce(Moment::Create),
            Operation::SealOff { .. } => self.announce(Moment::SealOff),
            Operation::Trim { key, .. } if world().oracle().is_open_and_all_fenced(*key) => {
                self.announce(Moment::TrimAtEnd)
            }
            Operation::Trim { .. } | Operation::Delete { .. } => self.announce(Moment::Erasure),
            _ => {}
        }
        self.inner.call(request)
    }
}

/// Shows the oracle each change in the instant in which it becomes durable, and so before any node can hear of it.
pub async fn watch_metadata(metadata: Metadata) -> anyhow::Result<()> {
    let stored = metadata.list_all("/").await?;
    let mut changes = metadata.watch("/", stored.revision);
    let has_gone_back = std::mem::take(&mut world().oracle().is_about_to_go_back);
    if has_gone_back {
        world().oracle().went_back(&stored.items);
    }
    world().oracle().metadata = Some(metadata);
    // On no machine, so that it sees the last change before a crash.
    tokio::spawn(async move {
        while let Some(batch) = changes.next().await {
            let batch = batch.expect("the oracle keeps up with metadata");
            batch.chunk_by(|a, b| a.revision == b.revision).for_each(|txn| world().oracle().committed(txn));
        }
    });
    Ok(())
}

/// Shows the oracle each entry as it leaves its topic's owner, before queues, relays and delays blur when that was.
pub fn watch_deliveries(broker: &Arc<Process>, port: u16, stream: Stream) -> Stream {
    let greeting = Arc::<Mutex<Vec<u8>>>::default();
    let (read, broker) = (Box::new(Greeting { inner: stream.read, heard: greeting.clone() }), broker.clone());
    let state = if port == HTTP_PORT { Carries::Http } else { Carries::Unknown(greeting) };
    Stream {
        read,
        write: Box::new(Deliveries { broker, inner: stream.write, written: BytesMut::new(), state }),
        ..stream
    }
}

/// Keeps the first bytes that come in.
struct Greeting {
    inner: ReadHalf,
    heard: Arc<Mutex<Vec<u8>>>,
}

impl AsyncRead for Greeting {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(Pin::new(&mut self.inner).poll_read(context, into))?;
        let mut heard = self.heard.lock();
        if heard.len() < 1024 {
            heard.extend_from_slice(&into.filled()[before..]);
        }
        Poll::Ready(Ok(()))
    }
}

enum Carries {
    /// Its CONNECT will tell.
    Unknown(Arc<Mutex<Vec<u8>>>),
    /// Until it turns out to be a relay.
    Http,
    OwnFrames,
    Other,
}

struct Deliveries {
    broker: Arc<Process>,
    inner: WriteHalf,
    written: BytesMut,
    state: Carries,
}

impl Deliveries {
    fn has_own_frames(&mut self) -> bool {
        const UPGRADED: &[u8] = b"HTTP/1.1 101";
        match &self.state {
            Carries::Unknown(greeting) => {
                let first = pulsar::decode(greeting.lock().iter().skip(4).copied().collect());
                let target = if let Ok((Command::Connect(it), _)) = first { it.proxy_to_broker_url } else { None };
                let is_own = target.is_none_or(|target| host_of(&target) == self.broker.machine.name);
                self.state = if is_own { Carries::OwnFrames } else { Carries::Other };
            }
            Carries::Http if !self.written.iter().zip(UPGRADED).all(|(one, other)| one == other) => {
                self.state = Carries::Other
            }
            Carries::Http => {
                if let Some(end) = self.written.windows(4).position(|bytes| bytes == b"\r\n\r\n") {
                    self.written.advance(end + 4);
                    self.state = Carries::OwnFrames;
                    trace::count("relayed connections");
                }
            }
            Carries::OwnFrames => {}
            Carries::Other => self.written.clear(),
        }
        matches!(self.state, Carries::OwnFrames)
    }
}

impl AsyncWrite for Deliveries {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let count = ready!(Pin::new(&mut self.inner).poll_write(context, bytes))?;
        self.written.extend_from_slice(&bytes[..count]);
        if !self.has_own_frames() {
            return Poll::Ready(Ok(count));
        }
        let is_informed =
            !self.broker.has_just_resumed() && self.broker.machine.state.lock().deluded_until < trace::now();
        while self
            .written
            .first_chunk()
            .is_some_and(|size| 4 + u32::from_be_bytes(*size) as usize <= self.written.len())
        {
            let size = self.written.get_u32() as usize;
            let (command, body) =
                pulsar::decode(self.written.split_to(size).freeze()).expect("a broker's frames are sound");
            if let (Command::Delivery(delivery), true) = (command, is_informed) {
                let position = delivery.message_id.position().expect("an entry has a position");
                world().oracle().dispatching(position);
                world().oracle().check_delivery(position, &body);
            }
        }
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}
