//! What only servers need: RPC between nodes, their certificates, and the edge to blocking work.

pub mod certificates;
mod codec;
pub mod key_files;
mod lock;
mod peers;
mod rpc_client;
mod rpc_server;
mod runner;

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
pub use lock::{DirectoryLock, LockError};
pub use peers::{AUTH_FAILURES, Holder};
pub use rpc_client::{RpcClient, RpcError};
pub use rpc_server::{serve, serve_within};
pub use runner::Runner;

use self::certificates::Certificates;
use crate::transport::{BindError, Dialer, Listener, QuicDialer, TcpDialer};

/// The largest frame that a node accepts.
pub const FRAME_BYTES_MAX: usize = 160 << 20;

/// A request or response. Its blobs travel beside the header, and are neither copied nor parsed.
#[derive(Clone, Debug)]
pub struct RpcMessage<T> {
    pub header: T,
    pub blobs: Vec<Bytes>,
}

impl<T> From<T> for RpcMessage<T> {
    fn from(header: T) -> Self {
        Self { header, blobs: Vec::new() }
    }
}

/// The messages of one kind of service.
pub trait Protocol: 'static {
    /// Sent in every frame, and raised when a message changes its layout. Variants may be appended without that.
    const VERSION: u8;
    /// Tells the kinds of service apart.
    const KIND: u8;
    type Request: bincode::Encode + bincode::Decode<()> + Send + 'static;
    type Response: bincode::Encode + bincode::Decode<()> + Send + 'static;
}

pub type Reply<P> = BoxFuture<'static, Result<RpcMessage<<P as Protocol>::Response>, RpcError>>;

/// A service, in this process or another.
pub trait Service<P: Protocol>: Send + Sync + 'static {
    /// Requests reach the service in the order of these calls, not of the polls of their replies.
    fn call(&self, request: RpcMessage<P::Request>) -> Reply<P>;
}

/// What carries RPC between nodes. Both use mutual TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterTransport {
    Tls,
    Quic,
}

impl ClusterTransport {
    pub fn dialer(self, certificates: &Certificates) -> Arc<dyn Dialer> {
        let tls = certificates.node_client.clone();
        match self {
            Self::Tls => Arc::new(TcpDialer::with_tls(tls)),
            Self::Quic => Arc::new(QuicDialer::new(tls)),
        }
    }

    pub async fn listen(self, address: SocketAddr, certificates: &Certificates) -> Result<Listener, BindError> {
        match self {
            Self::Tls => Listener::tcp(address, Some(certificates.node_server.clone())).await,
            Self::Quic => Listener::quic(address, certificates.node_server.clone()),
        }
    }
}
