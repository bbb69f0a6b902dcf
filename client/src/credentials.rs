//! Whom a client trusts, and how it proves who it is.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use geminga_wire::http;
use geminga_wire::pulsar::commands::AuthData;
use geminga_wire::transport::tls::ClientTls;
use geminga_wire::transport::{Dialer, LoopbackOnly, TcpDialer};

use crate::oauth2::TokenCache;
use crate::{Error, ErrorKind, Result};

type Supplier = dyn Fn() -> BoxFuture<'static, Result<String, String>> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Login {
    Token(Arc<Supplier>),
    OAuth2(Arc<TokenCache>),
    /// `USER:PASSWORD`.
    Basic(Arc<str>),
}

impl Login {
    pub(crate) fn tokens<F, E>(supplier: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: fmt::Display,
    {
        Self::Token(Arc::new(move || supplier().map(|token| token.map_err(|error| error.to_string())).boxed()))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Credentials {
    pub(crate) authority: Option<Arc<[u8]>>,
    /// A certificate chain and its key.
    pub(crate) identity: Option<Arc<[Vec<u8>; 2]>>,
    pub(crate) login: Option<Login>,
    pub(crate) allows_plaintext: bool,
}

async fn fetch(supplier: &Supplier, timeout: Duration) -> Result<String> {
    let failed = |reason| Error::new(ErrorKind::Unauthorized, format!("the token supplier failed: {reason}"));
    let token = tokio::time::timeout(timeout, supplier()).await.unwrap_or_else(|_| Err("it took too long".into()));
    // One that was read from a file often ends in a line break.
    match token.map_err(failed)?.trim() {
        token if token.contains(char::is_control) => Err(failed("its token has a control character".into())),
        token => Ok(token.into()),
    }
}

impl Credentials {
    /// A certificate that cannot be shown must not leave its holder anonymous without a word.
    pub(crate) fn check_scheme(&self, is_encrypted: bool) -> Result<()> {
        match self.identity {
            Some(_) if !is_encrypted => Err(Error::new(
                ErrorKind::Invalid,
                "a client certificate needs a pulsar+ssl://, pulsar+quic:// or https:// URL",
            )),
            _ => Ok(()),
        }
    }

    /// For `pulsar://` and `http://`.
    pub(crate) fn plain_dialer(&self) -> Box<dyn Dialer> {
        match self.login {
            Some(_) if !self.allows_plaintext => Box::new(LoopbackOnly(Arc::new(TcpDialer::default()))),
            _ => Box::new(TcpDialer::default()),
        }
    }

    pub(crate) async fn tls(&self) -> Result<ClientTls> {
        crate::tls::load(self.authority.clone(), self.identity.clone()).await
    }

    /// A broker has refused them, or has asked for newer ones.
    pub(crate) async fn doubt(&self) {
        if let Some(Login::OAuth2(cache)) = &self.login {
            cache.doubt().await;
        }
    }

    /// As the binary protocol carries them.
    pub(crate) async fn auth_data(&self, timeout: Duration) -> Result<AuthData> {
        let given = match &self.login {
            Some(Login::Token(supplier)) => Some(("token", fetch(&**supplier, timeout).await?)),
            Some(Login::OAuth2(cache)) => Some(("token", cache.token().await?)),
            Some(Login::Basic(pair)) => Some(("basic", pair.to_string())),
            None => self.identity.as_ref().map(|_| ("tls", String::new())),
        };
        let (auth_method_name, auth_data) = given.map(|(method, data)| (method.into(), Bytes::from(data))).unzip();
        Ok(AuthData { auth_method_name, auth_data })
    }

    /// The value of HTTP's `Authorization`.
    pub(crate) async fn header(&self, timeout: Duration) -> Result<Option<String>> {
        Ok(match &self.login {
            Some(Login::Token(supplier)) => Some(format!("Bearer {}", fetch(&**supplier, timeout).await?)),
            Some(Login::OAuth2(cache)) => Some(format!("Bearer {}", cache.token().await?)),
            Some(Login::Basic(pair)) => Some(http::basic_authorization(pair)),
            None => None,
        })
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

/// The methods of a builder that has a field `credentials`.
macro_rules! credential_setters {
    () => {
        /// Trusts this PEM certificate authority, instead of the system's.
        pub fn tls_ca(mut self, pem: impl Into<Vec<u8>>) -> Self {
            self.credentials.authority = Some(pem.into().into());
            self
        }

        /// Shows this PEM certificate chain, whose common name is the role unless a token or password is given too.
        pub fn client_certificate(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
            self.credentials.identity = Some([chain.into(), key.into()].into());
            self
        }

        /// Authenticates with a user and password, instead of a token.
        pub fn basic_auth(mut self, user: &str, password: &str) -> Self {
            self.credentials.login = Some($crate::credentials::Login::Basic(format!("{user}:{password}").into()));
            self
        }

        /// Sends a token or password over `pulsar://` and `http://` to other machines too, where whoever can read the
        /// network can take it. By default that fails with [`ErrorKind::Invalid`](crate::ErrorKind::Invalid).
        pub fn allow_plaintext_credentials(mut self, is_allowed: bool) -> Self {
            self.credentials.allows_plaintext = is_allowed;
            self
        }

        /// Authenticates with tokens from an OpenID Connect provider, and renews them.
        pub fn oauth2(mut self, account: $crate::OAuth2) -> Self {
            let cache = $crate::oauth2::TokenCache::new(account);
            self.credentials.login = Some($crate::credentials::Login::OAuth2(cache.into()));
            self
        }

        /// Authenticates with a token that never changes.
        pub fn token(self, token: impl Into<String>) -> Self {
            let token = token.into();
            self.token_supplier(move || std::future::ready(Ok::<_, $crate::Error>(token.clone())))
        }

        /// Authenticates with tokens that expire. `supplier` is called for each new connection or admin call, and
        /// whenever a broker asks for a fresh token.
        ///
        /// ```no_run
        /// # async fn log_in() -> std::io::Result<String> { Ok(String::new()) }
        /// # async fn example() -> geminga_client::Result<()> {
        /// let builder = geminga_client::Client::builder("pulsar+ssl://broker.example:6651");
        /// let client = builder.token_supplier(|| async { log_in().await }).connect().await?;
        /// # Ok(()) }
        /// ```
        pub fn token_supplier<F, E>(mut self, supplier: impl Fn() -> F + Send + Sync + 'static) -> Self
        where
            F: Future<Output = $crate::Result<String, E>> + Send + 'static,
            E: std::fmt::Display,
        {
            self.credentials.login = Some($crate::credentials::Login::tokens(supplier));
            self
        }
    };
}
pub(crate) use credential_setters;
