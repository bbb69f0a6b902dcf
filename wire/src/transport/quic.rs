//! QUIC, where each bidirectional stream stands for one connection.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, select_ok};
use parking_lot::Mutex;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Connection, Endpoint, EndpointConfig, MtuDiscoveryConfig, TransportConfig, VarInt};
use rustls::pki_types::CertificateDer;

use super::tls::{ClientTls, ServerTls};
use super::{BindError, Dialer, Listener, Security, Stream, within_handshake_time};

const ALPN: &[u8] = b"geminga";
/// quinn sends ten datagrams in one call, and the kernel drops a call of more than 64 KiB without a word.
const DATAGRAM_BYTES_MAX: u16 = 6500;
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
const STREAMS_MAX: u32 = 10_000;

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
    Endpoint::new(config, server, socket, Arc::new(quinn::TokioRuntime))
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
            while let Some(incoming) = endpoint.accept().await {
                let (accepted, tls) = (accepted.clone(), tls.current());
                crate::spawn(async move {
                    let peer = incoming.remote_address();
                    let handshake = async { io::Result::Ok(incoming.accept_with(server_config(&tls)?.into())?.await?) };
                    let connection = match handshake.await {
                        Ok(connection) => connection,
                        Err(error) => return tracing::debug!(%peer, %error, "handshake failed"),
                    };
                    let security = security_of(&connection);
                    while let Ok((write, read)) = connection.accept_bi().await {
                        let stream =
                            Stream { read: Box::new(read), write: Box::new(write), peer, security: security.clone() };
                        if accepted.send(stream).await.is_err() {
                            // The listener is gone; this sends the client to its successor.
                            return connection.close(0u32.into(), b"stopping");
                        }
                    }
                });
            }
        }))
    }
}
