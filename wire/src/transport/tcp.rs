use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::BoxFuture;
use rustls::server::Acceptor;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{LazyConfigAcceptor, TlsConnector, TlsStream};

use super::bursts::Bursts;
use super::tls::{ClientTls, ServerTls};
use super::{
    BindError, CROWDED_HANDSHAKE_TIMEOUT, Dialer, HANDSHAKES_MAX, Listener, Security, Stream, note_failed_handshake,
    within_handshake_time,
};
use crate::memory::Share;

/// What rustls may have encrypted and not yet written.
const TLS_BUFFER_BYTES: usize = 256 << 10;
/// The first byte of a TLS handshake, and of no HTTP request.
const TLS_HANDSHAKE: u8 = 0x16;

/// Dials TCP, with or without TLS.
#[derive(Default)]
pub struct TcpDialer {
    tls: Option<ClientTls>,
}

impl TcpDialer {
    pub fn with_tls(tls: ClientTls) -> Self {
        Self { tls: Some(tls) }
    }
}

impl Dialer for TcpDialer {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(within_handshake_time(async move {
            #[cfg(feature = "simulation")]
            if let Some(host) = crate::simulation::current_host() {
                return host.dial(address).await;
            }
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            let peer = socket.peer_addr()?;
            let Some(tls) = &self.tls else { return Ok(plain(socket, peer)) };
            let socket = Bursts::with_own_buffer(socket);
            let stream = TlsConnector::from(tls.config.current()).connect(tls.name_for(address)?, socket).await?;
            Ok(encrypted(stream.into(), peer))
        }))
    }

    fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }
}

/// For a port that serves plain text, clients over TLS, and the nodes that ask for `node_name`.
#[derive(Clone)]
pub struct AdminTls {
    pub clients: ServerTls,
    pub nodes: ServerTls,
    pub node_name: &'static str,
}

#[derive(Clone)]
enum Encryption {
    Never,
    Always(ServerTls),
    AsAsked(AdminTls),
}

impl Listener {
    pub async fn tcp(address: SocketAddr, tls: Option<ServerTls>) -> Result<Self, BindError> {
        let refused = |error| BindError::new("TCP", address, error);
        let listener = TcpListener::bind(address).await.map_err(refused)?;
        Self::accepting(listener, tls.map_or(Encryption::Never, Encryption::Always)).map_err(refused)
    }

    /// For HTTP, and with `tls` for HTTPS as well.
    pub fn http(listener: TcpListener, tls: Option<AdminTls>) -> io::Result<Self> {
        Self::accepting(listener, tls.map_or(Encryption::Never, Encryption::AsAsked))
    }

    fn accepting(listener: TcpListener, tls: Encryption) -> io::Result<Self> {
        let address = listener.local_addr()?;
        Ok(Self::new(address, |accepted| async move {
            let handshakes = Share::new(HANDSHAKES_MAX);
            loop {
                let place = handshakes.take(1).await;
                let (socket, peer) = match listener.accept().await {
                    Ok(connection) => connection,
                    Err(error) => {
                        tracing::warn!(%address, %error, "cannot accept a connection");
                        tokio::time::sleep(Duration::from_millis(500)).await;
                        continue;
                    }
                };
                let (tls, accepted) = (tls.clone(), accepted.clone());
                crate::spawn(async move {
                    let outcome = tokio::select! {
                        biased;
                        outcome = within_handshake_time(handshake(socket, peer, tls)) => outcome,
                        () = crowded_out(place.share()) => Err(io::ErrorKind::TimedOut.into()),
                    };
                    match outcome {
                        Ok(stream) => drop(accepted.send(stream).await),
                        Err(error) => note_failed_handshake(peer, &error),
                    }
                });
            }
        }))
    }
}

/// So that silent sockets cannot keep a port shut.
async fn crowded_out(handshakes: &Share) {
    tokio::time::sleep(CROWDED_HANDSHAKE_TIMEOUT).await;
    while handshakes.awaited() == 0 {
        tokio::time::sleep(CROWDED_HANDSHAKE_TIMEOUT / 4).await;
    }
}

async fn handshake(socket: TcpStream, peer: SocketAddr, tls: Encryption) -> io::Result<Stream> {
    socket.set_nodelay(true)?;
    let mut first = [0];
    let (clients, nodes) = match tls {
        Encryption::Always(clients) => (clients, None),
        Encryption::AsAsked(tls) if socket.peek(&mut first).await? == 1 && first == [TLS_HANDSHAKE] => {
            (tls.clients, Some((tls.node_name, tls.nodes)))
        }
        _ => return Ok(plain(socket, peer)),
    };
    let start = LazyConfigAcceptor::new(Acceptor::default(), Bursts::borrowing(socket)).await?;
    let nodes = nodes.filter(|(name, _)| start.client_hello().server_name() == Some(name)).map(|(_, nodes)| nodes);
    let stream = encrypted(start.into_stream(nodes.as_ref().unwrap_or(&clients).current()).await?.into(), peer);
    Ok(if nodes.is_some() { Stream { security: Security::Node, ..stream } } else { stream })
}

fn plain(socket: TcpStream, peer: SocketAddr) -> Stream {
    let (read, write) = socket.into_split();
    Stream { read: Box::new(read), write: Box::new(write), peer, security: Security::Plain }
}

fn encrypted(mut stream: TlsStream<Bursts>, peer: SocketAddr) -> Stream {
    match &mut stream {
        TlsStream::Client(stream) => stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES)),
        TlsStream::Server(stream) => stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES)),
    }
    let security = Security::given(stream.get_ref().1.peer_certificates());
    let (read, write) = tokio::io::split(stream);
    Stream { read: Box::new(read), write: Box::new(write), peer, security }
}
