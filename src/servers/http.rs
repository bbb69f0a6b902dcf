//! A server's HTTP port.

use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use geminga_wire::admin::Failure;
use geminga_wire::memory::{Charge, Share};
use geminga_wire::transport::{BindError, Listener, Security, Stream};
use geminga_wire::{Limit, Task};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

const CONNECTIONS_MAX: usize = 1024;
/// This many more are served only their probes, or as nodes. Beyond that, a connection is closed without a word.
const EXTRA_CONNECTIONS_MAX: usize = 128;
const HEAD_BYTES_MAX: usize = 32 << 10;
/// It also ends a connection that is idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const EXTRA_HEAD_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn bind_http(address: SocketAddr) -> Result<TcpListener, BindError> {
    TcpListener::bind(address).await.map_err(|error| BindError::new("TCP", address, error))
}

pub fn serve_http(mut listener: Listener, routes: Router) -> Task {
    let essential = routes.clone().layer(middleware::from_fn(only_essentials));
    let pools = [
        (Share::new(CONNECTIONS_MAX), routes, HEAD_TIMEOUT),
        (Share::new(EXTRA_CONNECTIONS_MAX), essential, EXTRA_HEAD_TIMEOUT),
    ];
    Task::spawn(async move {
        while let Some(stream) = listener.accept().await {
            match pools.iter().find_map(|(places, routes, timeout)| Some((places.try_take(1)?, routes, *timeout))) {
                Some((place, routes, timeout)) => {
                    drop(geminga_wire::spawn(serve_connection(stream, routes.clone(), timeout, place)))
                }
                None => Limit::HttpConnections.count_refusal(),
            }
        }
    })
}

/// A crowded port must not get a sound server restarted, or keep brokers from each other.
async fn only_essentials(request: Request, next: Next) -> Response {
    let is_probe = ["/health", "/ready"].iter().any(|probe| request.uri().path().ends_with(probe));
    let response = if (is_probe && request.method().is_safe()) || request.extensions().get() == Some(&Security::Node) {
        next.run(request).await
    } else {
        Limit::HttpConnections.count_refusal();
        let reason = format!("the server has reached its limit of {CONNECTIONS_MAX} HTTP connections");
        (StatusCode::SERVICE_UNAVAILABLE, Json(Failure { reason })).into_response()
    };
    // A relayed client leaves this pool at once.
    let is_last = response.status() != StatusCode::SWITCHING_PROTOCOLS;
    (is_last.then_some([(header::CONNECTION, "close")]), response).into_response()
}

async fn serve_connection(stream: Stream, routes: Router, head_timeout: Duration, _place: Charge) {
    let Stream { read, write, peer, security } = stream;
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: Request<_>| {
        request.extensions_mut().insert(security.clone());
        request.extensions_mut().insert(peer);
        routes.call(request)
    });
    let io = TokioIo::new(tokio::io::join(read, write));
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(head_timeout).max_buf_size(HEAD_BYTES_MAX);
    if let Err(error) = server.serve_connection(io, service).with_upgrades().await {
        if error.is_parse_too_large() {
            Limit::RequestSize.count_refusal();
        }
        tracing::debug!(%peer, %error, "an HTTP connection failed");
    }
}
