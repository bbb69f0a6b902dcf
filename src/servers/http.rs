//! A server's HTTP port.

use std::net::SocketAddr;

use axum::Router;
use geminga_wire::Task;
use geminga_wire::transport::{BindError, Listener, Stream};
use hyper::Request;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

pub async fn bind_http(address: SocketAddr) -> Result<TcpListener, BindError> {
    TcpListener::bind(address).await.map_err(|error| BindError::new("TCP", address, error))
}

pub fn serve_http(mut listener: Listener, routes: Router) -> Task {
    Task::spawn(async move {
        while let Some(stream) = listener.accept().await {
            geminga_wire::spawn(serve_connection(stream, routes.clone()));
        }
    })
}

async fn serve_connection(Stream { read, write, peer, security }: Stream, routes: Router) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: Request<_>| {
        request.extensions_mut().insert(security.clone());
        routes.call(request)
    });
    let io = TokioIo::new(tokio::io::join(read, write));
    if let Err(error) = http1::Builder::new().serve_connection(io, service).await {
        tracing::debug!(%peer, %error, "an HTTP connection failed");
    }
}
