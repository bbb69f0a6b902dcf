//! The back end that calls an [`Engine`](crate::Engine), in this process or another.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream;
use geminga_wire::cluster::Service;

use crate::protocol::{Request, Response};
use crate::{Backend, Error, Item, LeaseId, Metadata, MetadataProtocol, Page, Revision, Txn, Watch};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

impl Metadata {
    pub fn served_by(service: Arc<dyn Service<MetadataProtocol>>) -> Self {
        Self::new(Arc::new(Client(service)))
    }
}

#[derive(Clone)]
struct Client(Arc<dyn Service<MetadataProtocol>>);

/// Sends a request, and takes a value out of the response that it expects.
macro_rules! call {
    ($client:expr, $request:expr, $expected:pat => $value:expr) => {{
        let response = $client.call($request);
        Box::pin(async move {
            match response.await? {
                $expected => Ok($value),
                _ => Err(Error::Unavailable("the answer does not fit the request".into())),
            }
        })
    }};
}

impl Client {
    fn call(&self, request: Request) -> impl Future<Output = Result<Response, Error>> + use<> {
        let reply = self.0.call(request.into());
        async move {
            match tokio::time::timeout(CALL_TIMEOUT, reply).await {
                Ok(Ok(response)) => response.header,
                Ok(Err(error)) => Err(Error::Unavailable(error.0)),
                Err(_) => Err(Error::Unavailable("no answer in time".into())),
            }
        }
    }

    fn changes(
        &self,
        prefix: &str,
        after: Revision,
    ) -> BoxFuture<'static, Result<(Vec<crate::Change>, Revision), Error>> {
        call!(self, Request::Changes { prefix: prefix.into(), after }, Response::Changes { changes, through } => (changes, through))
    }
}

impl Backend for Client {
    fn get(&self, key: &str) -> BoxFuture<'static, Result<Option<Item>, Error>> {
        call!(self, Request::Get { key: key.into() }, Response::Item(item) => item)
    }

    fn list(&self, prefix: &str, after: &str, limit: u32) -> BoxFuture<'static, Result<Page, Error>> {
        call!(self, Request::List { prefix: prefix.into(), after: after.into(), limit }, Response::Page(page) => page)
    }

    fn commit(&self, txn: Txn) -> BoxFuture<'static, Result<Revision, Error>> {
        call!(self, Request::Commit(txn), Response::Committed(revision) => revision)
    }

    fn watch(&self, prefix: &str, after: Revision) -> Watch {
        Box::pin(stream::try_unfold(
            (self.clone(), prefix.to_owned(), after),
            |(client, prefix, mut after)| async move {
                loop {
                    let (changes, through) = client.changes(&prefix, after).await?;
                    after = through;
                    if !changes.is_empty() {
                        return Ok(Some((changes, (client, prefix, after))));
                    }
                }
            },
        ))
    }

    fn grant(&self, ttl: Duration) -> BoxFuture<'static, Result<LeaseId, Error>> {
        call!(self, Request::Grant { ttl_ms: ttl.as_millis() as u64 }, Response::Granted(lease) => lease)
    }

    fn renew(&self, lease: LeaseId) -> BoxFuture<'static, Result<(), Error>> {
        call!(self, Request::Renew(lease), Response::Done => ())
    }

    fn revoke(&self, lease: LeaseId) -> BoxFuture<'static, Result<(), Error>> {
        call!(self, Request::Revoke(lease), Response::Done => ())
    }
}
