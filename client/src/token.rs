use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::{Error, ErrorKind, Result};

/// The application's source of tokens.
#[derive(Clone)]
pub(crate) struct Tokens(Arc<dyn Fn() -> BoxFuture<'static, Result<String, String>> + Send + Sync>);

impl Tokens {
    pub(crate) fn new<F, E>(supplier: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: fmt::Display,
    {
        Self(Arc::new(move || supplier().map(|token| token.map_err(|error| error.to_string())).boxed()))
    }

    pub(crate) async fn fetch(&self, timeout: Duration) -> Result<Bytes> {
        match tokio::time::timeout(timeout, self.0()).await.unwrap_or_else(|_| Err("it took too long".into())) {
            // One that was read from a file often ends in a line break.
            Ok(token) => Ok(Bytes::copy_from_slice(token.trim().as_bytes())),
            Err(reason) => Err(Error::new(ErrorKind::Unauthorized, format!("the token supplier failed: {reason}"))),
        }
    }
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokens").finish_non_exhaustive()
    }
}
