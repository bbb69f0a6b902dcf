use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use rustls::ServerConfig;
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::tls::ClientTls;
use super::{BindError, Dialer, Listener, Stream, within_handshake_time};

/// rustls asks the socket for a few KiB at a time, so a buffer beneath it saves most system calls.
const TLS_BUFFER_BYTES: usize = 256 << 10;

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
            let socket = BufReader::with_capacity(TLS_BUFFER_BYTES, socket);
            let stream = TlsConnector::from(tls.config.clone()).connect(tls.name_for(address)?, socket).await?;
            Ok(encrypted(stream.into(), peer))
        }))
    }
}

impl Listener {
    pub async fn tcp(address: SocketAddr, tls: Option<Arc<ServerConfig>>) -> Result<Self, BindError> {
        let refused = |error| BindError::new("TCP", address, error);
        let listener = TcpListener::bind(address).await.map_err(refused)?;
        Ok(Self::new(listener.local_addr().map_err(refused)?, |accepted| async move {
            loop {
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
                    match within_handshake_time(handshake(socket, peer, tls)).await {
                        Ok(stream) => drop(accepted.send(stream).await),
                        Err(error) => tracing::debug!(%peer, %error, "handshake failed"),
                    }
                });
            }
        }))
    }
}

async fn handshake(socket: TcpStream, peer: SocketAddr, tls: Option<Arc<ServerConfig>>) -> io::Result<Stream> {
    socket.set_nodelay(true)?;
    let Some(config) = tls else { return Ok(plain(socket, peer)) };
    let stream = TlsAcceptor::from(config).accept(BufReader::with_capacity(TLS_BUFFER_BYTES, socket)).await?;
    Ok(encrypted(stream.into(), peer))
}

fn plain(socket: TcpStream, peer: SocketAddr) -> Stream {
    let (read, write) = socket.into_split();
    Stream { read: Box::new(read), write: Box::new(write), peer }
}

fn encrypted(mut stream: TlsStream<BufReader<TcpStream>>, peer: SocketAddr) -> Stream {
    match &mut stream {
        TlsStream::Client(stream) => stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES)),
        TlsStream::Server(stream) => stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES)),
    }
    let (read, write) = tokio::io::split(stream);
    Stream { read: Box::new(read), write: Box::new(write), peer }
}
