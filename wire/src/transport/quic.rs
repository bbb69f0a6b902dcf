//! QUIC, where each bidirectional stream stands for one connection.

use std::collections::BTreeMap;
use std::io::{self, IoSliceMut};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::{BoxFuture, select_ok};
use parking_lot::Mutex;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::udp::{RecvMeta, Transmit};
use quinn::{
    AsyncUdpSocket, Connection, Endpoint, EndpointConfig, MtuDiscoveryConfig, RecvStream, Runtime, TokioRuntime,
    TransportConfig, UdpPoller, VarInt,
};
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::sync::mpsc;

use super::tls::{ClientTls, ServerTls};
use super::{
    BindError, Dialer, HANDSHAKE_TIMEOUT, HANDSHAKES_MAX, Listener, Security, Stream, note_failed_handshake,
    within_handshake_time,
};
use crate::memory::Share;

const ALPN: &[u8] = b"geminga";
/// quinn sends ten datagrams in one call, and the kernel drops a call of more than 64 KiB without a word.
const DATAGRAM_BYTES_MAX: u16 = 6500;
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
const STREAMS_MAX: u32 = 10_000;
const CONNECTIONS_MAX: usize = 16_384;

fn transport() -> Arc<TransportConfig> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(DATAGRAM_BYTES_MAX);
    let mut config = TransportConfig::default();
    config
        .mtu_discovery_config(Some(discovery))
        .max_concurrent_bidi_streams(STREAMS_MAX.into())
        .max_concurrent_uni_streams(0u32.into())
        .stream_receive_window((4u32 << 20).into())
        .receive_window((32u32 << 20).into())
        .send_window(32 << 20)
        // A dead peer sends no reset, so silence has to tell.
        .keep_alive_interval(Some(Duration::from_secs(1)))
        .max_idle_timeout(Some(VarInt::from_u32(5000).into()));
    Arc::new(config)
}

fn endpoint(address: SocketAddr, server: Option<quinn::ServerConfig>) -> io::Result<Endpoint> {
    let socket = UdpSocket::bind(address)?;
    // Best effort: small buffers only cost speed.
    let options = socket2::SockRef::from(&socket);
    let _ = (options.set_recv_buffer_size(SOCKET_BUFFER_BYTES), options.set_send_buffer_size(SOCKET_BUFFER_BYTES));
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(DATAGRAM_BYTES_MAX).map_err(io::Error::other)?;
    let socket = Arc::new(Socket(TokioRuntime.wrap_udp_socket(socket)?));
    Endpoint::new_with_abstract_socket(config, server, socket, Arc::new(TokioRuntime))
}

/// The kernel joins datagrams up to 64 KiB. quinn would make room for 64 of our largest, which takes 13 MiB in all.
#[derive(Debug)]
struct Socket(Arc<dyn AsyncUdpSocket>);

impl AsyncUdpSocket for Socket {
    fn max_receive_segments(&self) -> usize {
        self.0.max_receive_segments().min(u16::MAX.div_ceil(DATAGRAM_BYTES_MAX).into())
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.0.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.0.try_send(transmit)
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_recv(cx, buffers, meta)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.0.max_transmit_segments()
    }

    fn may_fragment(&self) -> bool {
        self.0.may_fragment()
    }
}

/// Opens streams, sharing one QUIC connection for each address.
pub struct QuicDialer {
    tls: ClientTls,
    connections: Mutex<BTreeMap<String, Connection>>,
}

impl QuicDialer {
    pub fn new(tls: ClientTls) -> Self {
        Self { tls, connections: Mutex::default() }
    }

    async fn connection(&self, address: &str) -> io::Result<Connection> {
        {
            let mut connections = self.connections.lock();
            connections.retain(|_, connection| connection.close_reason().is_none());
            if let Some(connection) = connections.get(address) {
                return Ok(connection.clone());
            }
        }
        // Nothing refuses a datagram, so all of a host's addresses are tried at once.
        let attempts: Vec<_> =
            tokio::net::lookup_host(address).await?.map(|peer| Box::pin(self.connect(address, peer))).collect();
        if attempts.is_empty() {
            return Err(io::ErrorKind::HostUnreachable.into());
        }
        let (connection, _) = select_ok(attempts).await?;
        self.connections.lock().insert(address.into(), connection.clone());
        Ok(connection)
    }

    async fn connect(&self, address: &str, peer: SocketAddr) -> io::Result<Connection> {
        let mut crypto = (*self.tls.config.current()).clone();
        crypto.alpn_protocols = vec![ALPN.into()];
        let mut config =
            quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(crypto).map_err(io::Error::other)?));
        config.transport_config(transport());
        let any = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let connecting =
            endpoint(SocketAddr::new(any, 0), None)?.connect_with(config, peer, &self.tls.name_for(address)?.to_str());
        Ok(connecting.map_err(io::Error::other)?.await?)
    }
}

impl Dialer for QuicDialer {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(within_handshake_time(async move {
            let connection = self.connection(address).await?;
            let (write, read) = connection.open_bi().await?;
            let (peer, security) = (connection.remote_address(), security_of(&connection));
            Ok(Stream { read: Box::new(read), write: Box::new(write), peer, security })
        }))
    }

    fn is_encrypted(&self) -> bool {
        true
    }
}

fn security_of(connection: &Connection) -> Security {
    let chain = connection.peer_identity().and_then(|chain| chain.downcast::<Vec<CertificateDer<'static>>>().ok());
    Security::given(chain.as_ref().map(|chain| chain.as_slice()))
}

fn server_config(tls: &rustls::ServerConfig) -> io::Result<quinn::ServerConfig> {
    let mut crypto = tls.clone();
    crypto.alpn_protocols = vec![ALPN.into()];
    let crypto = QuicServerConfig::try_from(crypto).map_err(io::Error::other)?;
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(crypto));
    config.transport_config(transport());
    Ok(config)
}

impl Listener {
    pub fn quic(address: SocketAddr, tls: ServerTls) -> Result<Self, BindError> {
        let refused = |error| BindError::new("UDP", address, error);
        let endpoint = endpoint(address, Some(server_config(&tls.current()).map_err(refused)?)).map_err(refused)?;
        Ok(Self::new(endpoint.local_addr().map_err(refused)?, |accepted| async move {
            let handshakes = Share::new(HANDSHAKES_MAX);
            while let Some(incoming) = endpoint.accept().await {
                let Some(place) = handshakes.try_take(1).filter(|_| endpoint.open_connections() < CONNECTIONS_MAX)
                else {
                    incoming.refuse();
                    continue;
                };
                let (accepted, tls, peer) = (accepted.clone(), tls.current(), incoming.remote_address());
                crate::spawn(async move {
                    let handshake = async { Ok(incoming.accept_with(server_config(&tls)?.into())?.await?) };
                    let outcome = within_handshake_time(handshake).await;
                    drop(place);
                    match outcome {
                        Ok(connection) => accept_streams(connection, accepted).await,
                        Err(error) => note_failed_handshake(peer, &error),
                    }
                });
            }
        }))
    }
}

/// Servers count and limit streams, so a connection that has had none for a while is closed.
async fn accept_streams(connection: Connection, accepted: mpsc::Sender<Stream>) {
    let (peer, security, in_use) = (connection.remote_address(), security_of(&connection), Arc::new(()));
    loop {
        let was_unused = Arc::strong_count(&in_use) == 1;
        let (write, stream) = match tokio::time::timeout(HANDSHAKE_TIMEOUT, connection.accept_bi()).await {
            Ok(Ok(halves)) => halves,
            Ok(Err(_)) => return,
            Err(_) if was_unused => return connection.close(0u32.into(), b"unused"),
            Err(_) => continue,
        };
        let read = Box::new(Counted { stream, _in_use: in_use.clone() });
        if accepted.send(Stream { read, write: Box::new(write), peer, security: security.clone() }).await.is_err() {
            // The listener is gone; this sends the client to its successor.
            return connection.close(0u32.into(), b"stopping");
        }
    }
}

struct Counted {
    stream: RecvStream,
    _in_use: Arc<()>,
}

impl AsyncRead for Counted {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.stream.poll_read_buf(cx, into).map_err(Into::into)
    }
}

#[cfg(all(test, feature = "cluster"))]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::cluster::certificates::Certificates;

    #[tokio::test]
    async fn a_connection_stays_only_while_it_has_a_stream() {
        let directory = tempfile::tempdir().unwrap();
        let certificates = Certificates::create(directory.path(), &[]).unwrap();
        let mut listener = Listener::quic((Ipv4Addr::LOCALHOST, 0).into(), certificates.node_server.clone()).unwrap();
        let address = listener.address().to_string();
        let [busy, idle] = [(); 2].map(|()| QuicDialer::new(certificates.node_client.clone()));
        let mut near = busy.dial(&address).await.unwrap();
        near.write.write_all(b"x").await.unwrap();
        let _far = listener.accept().await.unwrap();
        let (busy, idle) = (busy.connection(&address).await.unwrap(), idle.connection(&address).await.unwrap());
        assert!(idle.closed().await.to_string().contains("unused"));
        assert_eq!(busy.close_reason(), None);
    }
}
