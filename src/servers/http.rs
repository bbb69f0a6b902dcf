//! A server's HTTP port.

use std::net::SocketAddr;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use geminga_wire::admin::Failure;
use geminga_wire::memory::{Charge, Share};
use geminga_wire::transport::{BindError, Listener, Stream};
use geminga_wire::units::format_size;
use geminga_wire::{Limit, Task};
use hyper::Request;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

const CONNECTIONS_MAX: usize = 1024;
/// Beyond this many more, a connection is closed without a word.
const REFUSALS_MAX: usize = 128;
const HEAD_BYTES_MAX: usize = 32 << 10;
const BODY_BYTES_MAX: usize = 2 << 20;
/// Bodies that are not small take turns at this much memory.
const BODIES_BYTES_MAX: usize = 16 << 20;
const SMALL_BODY_BYTES: usize = 16 << 10;
/// For a request's head, and for its body. It also ends a connection that is idle.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn bind_http(address: SocketAddr) -> Result<TcpListener, BindError> {
    TcpListener::bind(address).await.map_err(|error| BindError::new("TCP", address, error))
}

pub fn serve_http(mut listener: Listener, routes: Router) -> Task {
    let (served, refused, bodies) =
        (Share::new(CONNECTIONS_MAX), Share::new(REFUSALS_MAX), Share::new(BODIES_BYTES_MAX));
    let refuse = Router::new().fallback(async || {
        let reason = format!("the server has reached its limit of {CONNECTIONS_MAX} HTTP connections");
        refusal(Limit::HttpConnections, StatusCode::SERVICE_UNAVAILABLE, reason)
    });
    let routes = routes.layer(middleware::from_fn(move |request, next| with_whole_body(bodies.clone(), request, next)));
    Task::spawn(async move {
        while let Some(stream) = listener.accept().await {
            let place = served.try_take(1).map(|place| (place, &routes));
            if let Some((place, routes)) = place.or_else(|| Some((refused.try_take(1)?, &refuse))) {
                geminga_wire::spawn(serve_connection(stream, routes.clone(), place));
            } else {
                Limit::HttpConnections.count_refusal();
            }
        }
    })
}

fn refusal(limit: Limit, status: StatusCode, reason: String) -> Response {
    limit.count_refusal();
    (status, [(header::CONNECTION, "close")], Json(Failure { reason })).into_response()
}

/// Reads the body first, so that no handler waits for a slow client, or holds more than the limit.
async fn with_whole_body(bodies: Share, request: Request<Body>, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let too_large = || {
        let reason = format!("the body is over the limit of {}, or is cut short", format_size(BODY_BYTES_MAX as u64));
        refusal(Limit::RequestSize, StatusCode::PAYLOAD_TOO_LARGE, reason)
    };
    let size = body.size_hint().exact().map_or(BODY_BYTES_MAX, |size| size as usize);
    if size > BODY_BYTES_MAX {
        return too_large();
    }
    let read = async {
        let memory = if size > SMALL_BODY_BYTES { Some(bodies.take(size).await) } else { None };
        (memory, axum::body::to_bytes(body, BODY_BYTES_MAX).await)
    };
    match tokio::time::timeout(READ_TIMEOUT, read).await {
        Ok((_memory, Ok(body))) => next.run(Request::from_parts(head, body.into())).await,
        Ok((_, Err(_))) => too_large(),
        Err(_) => refusal(
            Limit::RequestTime,
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive within {READ_TIMEOUT:?}"),
        ),
    }
}

async fn serve_connection(Stream { read, write, peer, security }: Stream, routes: Router, _place: Charge) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: Request<_>| {
        request.extensions_mut().insert(security.clone());
        routes.call(request)
    });
    let io = TokioIo::new(tokio::io::join(read, write));
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT).max_buf_size(HEAD_BYTES_MAX);
    if let Err(error) = server.serve_connection(io, service).await {
        if error.is_parse_too_large() {
            Limit::RequestSize.count_refusal();
        }
        tracing::debug!(%peer, %error, "an HTTP connection failed");
    }
}
