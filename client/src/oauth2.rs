//! OAuth 2's client-credentials flow.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use geminga_wire::oauth::{Endpoints, Provider, ProviderError, audience_parameters};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::Instant;

use crate::{Error, ErrorKind, Result};

/// However often brokers refuse a token, or the provider fails, it is asked no more often than this.
const FETCHES_APART: Duration = Duration::from_secs(1);

/// An application's account at an OpenID Connect provider, from which it gets its tokens.
///
/// A token is renewed once three quarters of its time have passed, or when a broker no longer takes it. While the
/// provider is down, the last one is used for as long as it lasts.
///
/// ```no_run
/// # async fn example(secret: &str) -> geminga_client::Result<()> {
/// use geminga_client::{Client, OAuth2};
///
/// let account = OAuth2::new("https://id.example/realms/shop", "checkout", secret).audience("geminga");
/// let client = Client::builder("pulsar+ssl://broker.example:6651").oauth2(account).connect().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct OAuth2 {
    issuer: String,
    client_id: String,
    client_secret: String,
    audience: Option<String>,
    scope: Option<String>,
    authority: Option<Arc<[u8]>>,
}

impl OAuth2 {
    /// The issuer's URL must be `https://`, except on loopback.
    pub fn new(issuer: impl Into<String>, client_id: impl Into<String>, client_secret: impl Into<String>) -> Self {
        let (issuer, client_id, client_secret) = (issuer.into(), client_id.into(), client_secret.into());
        Self { issuer, client_id, client_secret, audience: None, scope: None, authority: None }
    }

    /// Asks for tokens that are meant for this audience: the brokers' `--oidc-audience`.
    pub fn audience(self, audience: impl Into<String>) -> Self {
        Self { audience: Some(audience.into()), ..self }
    }

    /// Asks for these scopes, parted by blanks.
    pub fn scope(self, scope: impl Into<String>) -> Self {
        Self { scope: Some(scope.into()), ..self }
    }

    /// Trusts this PEM certificate authority for the provider, instead of the system's.
    pub fn tls_ca(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { authority: Some(pem.into().into()), ..self }
    }
}

impl fmt::Debug for OAuth2 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OAuth2")
            .field("issuer", &self.issuer)
            .field("client_id", &self.client_id)
            .finish_non_exhaustive()
    }
}

pub(crate) struct TokenCache {
    account: OAuth2,
    provider: OnceCell<(Provider, Endpoints)>,
    /// Held during a fetch, so that many connections cause one.
    latest: Mutex<Latest>,
}

#[derive(Default)]
struct Latest {
    token: Option<Token>,
    /// When the provider was last asked, and how that failed.
    attempt: Option<(Instant, Option<Error>)>,
}

struct Token {
    text: String,
    renew_at: Instant,
    expires_at: Instant,
}

fn failure(error: ProviderError) -> Error {
    let kind = match error {
        ProviderError::Refused(_) => ErrorKind::Unauthorized,
        ProviderError::Url(_) | ProviderError::OtherIssuer { .. } | ProviderError::Lacks(_) => ErrorKind::Invalid,
        ProviderError::Http(_) | ProviderError::Malformed { .. } => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("cannot get a token: {error}"))
}

impl TokenCache {
    pub(crate) fn new(account: OAuth2) -> Self {
        Self { account, provider: OnceCell::new(), latest: Mutex::default() }
    }

    pub(crate) async fn token(&self) -> Result<String> {
        let mut latest = self.latest.lock().await;
        let is_due = latest.token.as_ref().is_none_or(|token| token.renew_at <= Instant::now());
        if is_due && latest.attempt.as_ref().is_none_or(|(at, _)| at.elapsed() >= FETCHES_APART) {
            let failure = self.fetch().await.map(|token| latest.token = Some(token)).err();
            latest.attempt = Some((Instant::now(), failure));
        }
        match (&latest.token, latest.attempt.as_ref().and_then(|(_, failure)| failure.clone())) {
            (Some(token), failure) if failure.is_none() || Instant::now() < token.expires_at => Ok(token.text.clone()),
            (_, failure) => Err(failure.unwrap_or_else(Error::closed)),
        }
    }

    /// A broker no longer takes the token, as when its key has been withdrawn.
    pub(crate) async fn doubt(&self) {
        self.latest.lock().await.token.iter_mut().for_each(|token| token.renew_at = Instant::now());
    }

    async fn fetch(&self) -> Result<Token> {
        let OAuth2 { issuer, client_id, client_secret, audience, scope, authority } = &self.account;
        let discover = async || {
            let tls = crate::tls::load(authority.clone(), None).await?;
            let provider = Provider::new(issuer, tls).map_err(failure)?;
            provider.discover().await.map(|endpoints| (provider, endpoints)).map_err(failure)
        };
        let (provider, endpoints) = self.provider.get_or_try_init(discover).await?;
        let mut form =
            vec![("grant_type", "client_credentials"), ("client_id", client_id), ("client_secret", client_secret)];
        form.extend(audience.iter().flat_map(|audience| audience_parameters(audience)));
        form.extend(scope.as_deref().map(|scope| ("scope", scope)));
        let asked_at = Instant::now();
        let tokens = provider.tokens(endpoints, &form).await.map_err(failure)?;
        let lifetime = tokens.lifetime();
        Ok(Token { text: tokens.access_token, renew_at: asked_at + lifetime * 3 / 4, expires_at: asked_at + lifetime })
    }
}
