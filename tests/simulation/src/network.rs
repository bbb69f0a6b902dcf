//! TCP between simulated machines: ordered streams that can be delayed, held by a partition, cut short and reset.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use geminga_wire::transport::{Listener, Stream};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep};

use crate::machine::{Machine, Process};
use crate::trace;
use crate::world::world;

const NOWHERE: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::UNSPECIFIED), 0);
/// After a partition, each stream waits for its own retransmission, so one overtakes another.
pub const RETRANSMISSION_MAX: u64 = 2000;

type Acceptor = (Arc<Process>, Box<dyn Fn(Stream) + Send>);

#[derive(Default)]
pub struct Network {
    links: Mutex<BTreeMap<(&'static str, &'static str), Link>>,
    listeners: Mutex<BTreeMap<String, Acceptor>>,
    connections: Mutex<Vec<Weak<Connection>>>,
}

/// One direction between two machines.
#[derive(Default)]
struct Link {
    cuts: u32,
    /// A firewall answers each new connection with a reset.
    refusals: u32,
    delay: u64,
    held_readers: Vec<Waker>,
}

struct Connection {
    /// The dialler, then the listener. Each writes to the pipe of its own index.
    ends: [Arc<Process>; 2],
    pipes: [Mutex<Pipe>; 2],
}

#[derive(Default)]
struct Pipe {
    packets: VecDeque<(u64, Packet)>,
    reader: Option<Waker>,
    is_shut: bool,
}

enum Packet {
    Data(Bytes),
    End,
    Reset,
}

impl Network {
    fn with_link<T>(&self, from: &Machine, to: &Machine, work: impl FnOnce(&mut Link) -> T) -> T {
        work(self.links.lock().entry((from.name, to.name)).or_default())
    }

    fn latency(&self, from: &Machine, to: &Machine) -> u64 {
        let delay = self.with_link(from, to, |link| link.delay);
        fastrand::u64(1..=world().plan.latency_max) + fastrand::u64(delay / 2..=delay)
    }

    pub fn cut(&self, from: &Machine, to: &Machine) {
        self.with_link(from, to, |link| link.cuts += 1);
    }

    pub fn mend(&self, from: &Machine, to: &Machine) {
        self.with_link(from, to, |link| {
            link.cuts -= 1;
            link.held_readers.drain(..).for_each(Waker::wake);
        });
    }

    pub fn set_refusing(&self, from: &Machine, to: &Machine, refuses: bool) {
        self.with_link(from, to, |link| if refuses { link.refusals += 1 } else { link.refusals -= 1 });
    }

    pub fn add_delay(&self, from: &Machine, to: &Machine, millis: i64) {
        self.with_link(from, to, |link| link.delay = link.delay.saturating_add_signed(millis));
    }

    /// Each connection of `machine`, with the index of its end.
    fn connections_of(&self, machine: &Machine) -> Vec<(Arc<Connection>, usize)> {
        let mut all = self.connections.lock();
        all.retain(|connection| connection.strong_count() > 0);
        let with_side = |connection: Arc<Connection>| {
            let side = connection.ends.iter().position(|end| end.machine.name == machine.name)?;
            Some((connection, side))
        };
        all.iter().filter_map(Weak::upgrade).filter_map(with_side).collect()
    }

    /// `near` learns of it at once. What it had sent arrives `lateness` later, or else only in part.
    pub fn reset(&self, near: &Machine, far: &Machine, lateness: Option<u64>) {
        for (connection, side) in self.connections_of(near) {
            if connection.ends[1 - side].machine.name != far.name {
                continue;
            }
            connection.lose_tail(1 - side);
            match lateness {
                Some(by) => connection.pipes[side].lock().packets.iter_mut().for_each(|(due, _)| *due += by),
                None => connection.lose_tail(side),
            }
            (0..2).for_each(|side| connection.send(side, Packet::Reset));
        }
    }

    pub fn drop_connections_of(&self, process: &Process, is_silent: bool) {
        for (connection, side) in self.connections_of(process.machine) {
            if !std::ptr::eq(&*connection.ends[side], process) {
                continue;
            } else if is_silent {
                connection.lose_tail(side);
            } else {
                connection.send(side, if fastrand::bool() { Packet::End } else { Packet::Reset });
            }
        }
    }

    /// A machine that is back resets the peers that retransmit to it. A quiet peer learns nothing.
    pub fn boot(&self, machine: &Machine) {
        for (connection, side) in self.connections_of(machine) {
            if connection.ends[side].is_dead() && !connection.pipes[1 - side].lock().packets.is_empty() {
                connection.send(side, Packet::Reset);
            }
        }
    }

    pub fn listen(
        &self,
        process: &Arc<Process>,
        port: u16,
        wrap: impl Fn(Stream) -> Stream + Send + 'static,
    ) -> Listener {
        Listener::new(NOWHERE, |accepted| {
            let accept = Box::new(move |stream| drop(accepted.try_send(wrap(stream))));
            self.listeners.lock().insert(format!("{}:{port}", process.machine.name), (process.clone(), accept));
            std::future::ready(())
        })
    }

    pub async fn dial(&self, dialler: Arc<Process>, address: &str) -> io::Result<Stream> {
        let (near, far) = (dialler.machine, world().machine_at(address).ok_or(io::ErrorKind::NotFound)?);
        trace::sleep(self.latency(near, far) + self.latency(far, near)).await;
        let is_cut = |from, to| self.with_link(from, to, |link| link.cuts > 0);
        while is_cut(near, far) || is_cut(far, near) || far.state.lock().is_off {
            trace::sleep(1000).await;
        }
        let listeners = self.listeners.lock();
        let is_refused = self.with_link(near, far, |link| link.refusals > 0);
        let listening = listeners.get(address).filter(|(process, _)| !process.is_dead() && !is_refused);
        let (process, accept) = listening.ok_or(io::ErrorKind::ConnectionRefused)?;
        let connection = Arc::new(Connection { ends: [dialler, process.clone()], pipes: Default::default() });
        self.connections.lock().push(Arc::downgrade(&connection));
        accept(connection.stream(1));
        Ok(connection.stream(0))
    }
}

impl Connection {
    fn stream(self: &Arc<Self>, side: usize) -> Stream {
        let timer = Box::pin(tokio::time::sleep(Duration::ZERO));
        let read = Box::new(Reader { connection: self.clone(), from: 1 - side, timer, held_since: None });
        Stream {
            read,
            write: Box::new(Writer { connection: self.clone(), side }),
            peer: NOWHERE,
            security: Default::default(),
        }
    }

    fn send(&self, side: usize, packet: Packet) {
        let mut pipe = self.pipes[side].lock();
        if !pipe.is_shut {
            let latency = world().network.latency(self.ends[side].machine, self.ends[1 - side].machine);
            pipe.is_shut = !matches!(packet, Packet::Data(_));
            pipe.packets.push_back((trace::now() + latency, packet));
            pipe.reader.take().into_iter().for_each(Waker::wake);
        }
    }

    /// Loses what is in flight from some byte on.
    fn lose_tail(&self, side: usize) {
        let mut pipe = self.pipes[side].lock();
        if !pipe.is_shut {
            let kept = fastrand::usize(..=pipe.packets.len());
            pipe.packets.truncate(kept);
            if let Some((_, Packet::Data(bytes))) = pipe.packets.back_mut().filter(|_| fastrand::bool()) {
                bytes.truncate(fastrand::usize(1..=bytes.len()));
            }
        }
    }
}

struct Reader {
    connection: Arc<Connection>,
    from: usize,
    timer: Pin<Box<Sleep>>,
    held_since: Option<u64>,
}

impl AsyncRead for Reader {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { connection, from, timer, held_since } = self.get_mut();
        let (mut pipe, now) = (connection.pipes[*from].lock(), trace::now());
        let Some((due, packet)) = pipe.packets.front_mut() else {
            pipe.reader = Some(context.waker().clone());
            return Poll::Pending;
        };
        let is_held =
            world().network.with_link(connection.ends[*from].machine, connection.ends[1 - *from].machine, |link| {
                link.held_readers.extend((link.cuts > 0).then(|| context.waker().clone()));
                link.cuts > 0
            });
        if is_held {
            held_since.get_or_insert(now);
            return Poll::Pending;
        } else if let Some(since) = held_since.take() {
            *due = (*due).max(now + fastrand::u64(..=RETRANSMISSION_MAX.min(now - since)));
        }
        if *due > now {
            timer.as_mut().reset(Instant::now() + Duration::from_millis(*due - now));
            ready!(timer.as_mut().poll(context));
        }
        match packet {
            Packet::Reset => return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
            Packet::End => {}
            Packet::Data(bytes) => {
                let count = bytes.len().min(buffer.remaining());
                buffer.put_slice(&bytes[..count]);
                bytes.advance(count);
                if bytes.is_empty() {
                    pipe.packets.pop_front();
                }
            }
        }
        Poll::Ready(Ok(()))
    }
}

struct Writer {
    connection: Arc<Connection>,
    side: usize,
}

impl Writer {
    fn send(&self, packet: Packet) {
        let (own, peer) = (&self.connection.ends[self.side], &self.connection.ends[1 - self.side]);
        // A process that lost power in the middle of a poll runs on to the end of it.
        if own.is_dead() {
            return;
        }
        self.connection.send(self.side, packet);
        if peer.is_dead() && !peer.machine.state.lock().is_off {
            self.connection.send(1 - self.side, Packet::Reset);
        }
    }
}

impl AsyncWrite for Writer {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if !bytes.is_empty() {
            trace::absorb(bytes);
            self.send(Packet::Data(Bytes::copy_from_slice(bytes)));
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send(Packet::End);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.send(Packet::End);
    }
}
