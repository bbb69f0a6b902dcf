//! Reads a request's body first, so that no handler waits for a slow client, or holds more than the limit.

use std::time::Duration;

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use geminga_wire::Limit;
use geminga_wire::admin::Failure;
use geminga_wire::memory::{Charge, Share};
use geminga_wire::units::format_size;

use super::is_web;
use super::native::BASE;

const BODY_BYTES_MAX: usize = 2 << 20;
const MESSAGES_BYTES_MAX: usize = 8 << 20;
/// Bodies that are not small take turns at this much memory.
const BODIES_BYTES_MAX: usize = 16 << 20;
const SMALL_BODY_BYTES: usize = 16 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) enum BodyError {
    /// With the limit.
    TooLarge(usize),
    TooSlow,
}

impl IntoResponse for BodyError {
    fn into_response(self) -> Response {
        let (limit, status, reason) = match self {
            Self::TooLarge(limit) => (
                Limit::RequestSize,
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over the limit of {}, or is cut short", format_size(limit as u64)),
            ),
            Self::TooSlow => (
                Limit::RequestTime,
                StatusCode::REQUEST_TIMEOUT,
                format!("the body did not arrive within {READ_TIMEOUT:?}"),
            ),
        };
        limit.count_refusal();
        (status, [(header::CONNECTION, "close")], Json(Failure { reason })).into_response()
    }
}

/// The memory that all requests share for their bodies.
pub(crate) fn body_memory() -> Share {
    Share::new(BODIES_BYTES_MAX)
}

/// Only for a caller who has been admitted, or strangers could keep `bodies` taken.
pub(super) async fn read_whole(path: &str, body: Body, bodies: &Share) -> Result<(Bytes, Option<Charge>), BodyError> {
    let limit = match path.strip_prefix(BASE) {
        // That document declares a whole cluster.
        Some("/config") => BODIES_BYTES_MAX,
        _ if is_web(path) => MESSAGES_BYTES_MAX,
        _ => BODY_BYTES_MAX,
    };
    let size = body.size_hint().exact().map_or(limit, |size| size as usize);
    if size > limit {
        return Err(BodyError::TooLarge(limit));
    }
    let read = async {
        let mut memory = if size > SMALL_BODY_BYTES { Some(bodies.take(size).await) } else { None };
        let whole = axum::body::to_bytes(body, limit).await.map_err(|_| BodyError::TooLarge(limit))?;
        memory.iter_mut().for_each(|memory| memory.set(whole.len()));
        Ok((whole, memory))
    };
    tokio::time::timeout(READ_TIMEOUT, read).await.unwrap_or(Err(BodyError::TooSlow))
}
