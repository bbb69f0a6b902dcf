use std::sync::Arc;

use geminga_wire::transport::tls::{ClientTls, Identity};

use crate::{Error, ErrorKind, Result};

/// `identity` is a certificate chain and its key. Without an `authority`, the system's are read from disk.
pub(crate) async fn load(authority: Option<Arc<[u8]>>, identity: Option<Arc<[Vec<u8>; 2]>>) -> Result<ClientTls> {
    let tls = tokio::task::spawn_blocking(move || {
        ClientTls::new(
            authority.as_deref(),
            identity.as_deref().map(|[certificate, key]| Identity { certificate, key }),
        )
    });
    tls.await.map_err(|_| Error::closed())?.map_err(|error| Error::new(ErrorKind::Invalid, error))
}
