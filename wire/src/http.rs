//! A small HTTP client for the admin API.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
pub use hyper::Method;
use hyper::{Request, StatusCode, Uri, header};
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::transport::Dialer;
use crate::{Task, TopicName};

const REDIRECTS_MAX: usize = 10;
const RESPONSE_BYTES_MAX: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error("{0:?} is not an admin URL; write it as http://HOST:PORT")]
    Url(String),
    #[error("cannot reach {address}: {reason}")]
    Unreachable { address: String, reason: String },
    #[error("no answer from {address}: {reason}")]
    NoAnswer { address: String, reason: String },
    #[error("{reason}")]
    Status { status: u16, reason: String },
}

/// Makes `text` one segment of a URL's path.
pub fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, RESERVED).to_string()
}

/// A topic as it stands in a URL: `persistent/tenant/namespace/topic`.
pub fn topic_path(topic: &TopicName) -> String {
    format!("{}/{}/{}", topic.domain(), topic.namespace(), escape(topic.local()))
}

/// The `host:port` of an `http://` URL.
pub fn address_of(url: &str) -> Result<String, HttpError> {
    parse(url).map(|(address, _)| address)
}

fn parse(url: &str) -> Result<(String, Uri), HttpError> {
    let uri = url.parse::<Uri>().ok().filter(|uri| uri.scheme_str() == Some("http"));
    let address = |uri: &Uri| {
        let (authority, host) = (uri.authority()?.as_str(), uri.host()?);
        let port = if authority == host { 80 } else { uri.port_u16()? };
        Some(format!("{host}:{port}"))
    };
    uri.and_then(|uri| Some((address(&uri)?, uri))).ok_or_else(|| HttpError::Url(url.into()))
}

/// Sends a JSON body, which may be empty, follows redirects, and returns the body of a successful answer.
pub async fn request(
    dialer: &dyn Dialer,
    method: Method,
    url: &str,
    body: Bytes,
    timeout: Duration,
) -> Result<Bytes, HttpError> {
    let mut url = url.to_owned();
    for _ in 0..REDIRECTS_MAX {
        let (address, uri) = parse(&url)?;
        let request = Request::builder()
            .method(method.clone())
            .uri(uri.path_and_query().map_or("/", |path| path.as_str()))
            .header(header::HOST, &address)
            .header(header::CONTENT_TYPE, "application/json")
            .body(Full::new(body.clone()))
            .map_err(|_| HttpError::Url(url.clone()))?;
        let stream = dialer.dial(&address).await;
        let stream =
            stream.map_err(|error| HttpError::Unreachable { address: address.clone(), reason: error.to_string() })?;
        let exchange = async {
            let io = TokioIo::new(tokio::io::join(stream.read, stream.write));
            let (mut sender, connection) = hyper::client::conn::http1::handshake(io).await?;
            let _driver = Task::spawn(async move { drop(connection.await) });
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, RESPONSE_BYTES_MAX).collect().await?.to_bytes();
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>((head, body))
        };
        let answer = tokio::time::timeout(timeout, exchange).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let (head, body) = answer.map_err(|error| HttpError::NoAnswer { address, reason: error.to_string() })?;
        match head.headers.get(header::LOCATION).and_then(|location| location.to_str().ok()) {
            Some(location) if head.status.is_redirection() => url = location.to_owned(),
            _ if head.status.is_success() => return Ok(body),
            _ => return Err(HttpError::Status { status: head.status.as_u16(), reason: reason_in(head.status, &body) }),
        }
    }
    Err(HttpError::Status { status: 307, reason: format!("redirected more than {REDIRECTS_MAX} times") })
}

fn reason_in(status: StatusCode, body: &[u8]) -> String {
    match serde_json::from_slice::<crate::admin::Failure>(body) {
        Ok(failure) => failure.reason,
        Err(_) => {
            let text = String::from_utf8_lossy(body);
            format!("{status} {}", text.lines().next().unwrap_or_default()).trim_end().to_owned()
        }
    }
}
