//! Keeps connections open between HTTP requests that come often, and that do no harm if they arrive twice.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, Response, header};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::http::{self, Connection, HttpError, JSON, Method};
use crate::transport::Dialer;

const IDLE_MAX: usize = 64;
/// A server waits 30 seconds for the next request.
const IDLE_TIME_MAX: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct HttpPool {
    /// Each with its address and its last use, the oldest first.
    idle: Mutex<VecDeque<(String, Instant, Connection)>>,
}

impl HttpPool {
    /// Like [`http::request`]. A redirect or a broken connection has it made again in that way.
    pub async fn post(
        &self,
        dialer: &dyn Dialer,
        address: &str,
        path: &str,
        body: Bytes,
        timeout: Duration,
    ) -> Result<Bytes, HttpError> {
        match tokio::time::timeout(timeout, self.try_post(dialer, address, path, body.clone())).await {
            Ok(Some(answer)) if !answer.status().is_redirection() => http::successful(answer).map(Response::into_body),
            Ok(_) => {
                let url = format!("{}://{address}{path}", http::scheme_of(dialer));
                http::request(dialer, Method::POST, &url, body, timeout).await
            }
            Err(elapsed) => Err(HttpError::NoAnswer { address: address.into(), reason: elapsed.to_string() }),
        }
    }

    async fn try_post(&self, dialer: &dyn Dialer, address: &str, path: &str, body: Bytes) -> Option<Response<Bytes>> {
        let mut connection = match self.take(address) {
            Some(connection) => connection,
            None => Connection::over(dialer.dial(address).await.ok()?).await.ok()?,
        };
        let request = Request::post(path).header(header::HOST, address).header(header::CONTENT_TYPE, JSON);
        let answer = connection.exchange(request.body(Full::new(body)).ok()?, http::RESPONSE_BYTES_MAX).await.ok()?;
        let mut idle = self.idle.lock();
        idle.push_back((address.into(), Instant::now(), connection));
        if idle.len() > IDLE_MAX {
            idle.pop_front();
        }
        Some(answer)
    }

    fn take(&self, address: &str) -> Option<Connection> {
        let mut idle = self.idle.lock();
        idle.retain(|(_, since, _)| since.elapsed() < IDLE_TIME_MAX);
        let index = idle.iter().rposition(|(to, ..)| to == address)?;
        idle.remove(index).map(|(.., connection)| connection)
    }
}
