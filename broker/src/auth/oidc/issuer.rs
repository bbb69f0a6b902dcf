//! One provider's keys, which are kept for as long as no newer ones can be fetched.

use std::time::Duration;

use geminga_wire::oauth::{Endpoints, Provider, ProviderError, Tokens};
use geminga_wire::{Backoff, Renewable};
use jsonwebtoken::Algorithm::{ES256, ES384, EdDSA, PS256, PS384, PS512, RS256, RS384, RS512};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey};
use serde_json::Value;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use crate::auth::tokens::Checker;
use crate::base::BrokerError;

/// Tokens with unknown keys cause one fetch in this time.
const FETCHES_APART: Duration = Duration::from_secs(30);
/// A key that was withdrawn is noticed this soon at the latest.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
const KEYS_MAX: usize = 64;
const FETCHES: &str = "geminga_oidc_key_fetches_total";

pub(in crate::auth) enum TokenError {
    Invalid(String),
    /// No known key has signed it.
    OtherKey,
    /// Nor can the issuer be asked for more.
    Unreachable,
}

pub(super) struct Issuer {
    provider: Provider,
    audience: String,
    known: Renewable<Known>,
    /// Held during a fetch.
    fetches: Mutex<Fetches>,
    changes: watch::Sender<()>,
}

#[derive(Default)]
struct Known {
    endpoints: Option<Endpoints>,
    published: Vec<Value>,
    /// Each with its id.
    keys: Vec<(Option<String>, Checker)>,
}

#[derive(Default)]
struct Fetches {
    /// When a token last caused one.
    last_asked: Option<Instant>,
    has_failed: bool,
}

/// `None` for a key that is not for signatures, or is secret, or is of an unknown kind.
fn checker_of(key: &Value, audience: &str) -> Option<(Option<String>, Checker)> {
    let field = |name| key.get(name).and_then(Value::as_str);
    let fitting: &[Algorithm] = match (field("use").unwrap_or("sig"), field("kty")?, field("crv")) {
        ("sig", "RSA", _) => &[RS256, RS384, RS512, PS256, PS384, PS512],
        ("sig", "EC", Some("P-256")) => &[ES256],
        ("sig", "EC", Some("P-384")) => &[ES384],
        ("sig", "OKP", Some("Ed25519")) => &[EdDSA],
        _ => return None,
    };
    let named = field("alg").map(|name| name.parse().ok().filter(|algorithm| fitting.contains(algorithm)));
    let algorithms = named.map_or(Some(fitting.to_vec()), |algorithm| Some(vec![algorithm?]))?;
    let decoding = DecodingKey::from_jwk(&serde_json::from_value(key.clone()).ok()?).ok()?;
    Some((field("kid").map(String::from), Checker::new(decoding, &algorithms, Some(audience))))
}

impl Issuer {
    pub(super) fn new(provider: Provider, audience: String, changes: watch::Sender<()>) -> Self {
        Self { provider, audience, known: Renewable::default(), fetches: Mutex::default(), changes }
    }

    pub(super) fn provider(&self) -> &Provider {
        &self.provider
    }

    pub(super) fn endpoints(&self) -> Option<Endpoints> {
        self.known.current().endpoints.clone()
    }

    /// Never ends.
    pub(super) async fn follow(&self) {
        metrics::describe_counter!(FETCHES, "Fetches of an identity provider's keys");
        ["ok", "failed"].into_iter().for_each(|outcome| self.count(outcome, 0));
        let mut backoff = Backoff::from_millis(1000, 20_000);
        loop {
            let has_failed = {
                let mut fetches = self.fetches.lock().await;
                self.fetch(&mut fetches, None).await;
                fetches.has_failed
            };
            if has_failed {
                backoff.wait().await;
            } else {
                backoff.reset();
                tokio::time::sleep(REFRESH_INTERVAL).await;
            }
        }
    }

    fn count(&self, outcome: &'static str, count: u64) {
        metrics::counter!(FETCHES, "issuer" => self.provider.issuer().to_owned(), "outcome" => outcome)
            .increment(count);
    }

    async fn fetch(&self, fetches: &mut Fetches, endpoints: Option<Endpoints>) {
        let outcome = self.fetch_keys(endpoints).await;
        self.count(if outcome.is_ok() { "ok" } else { "failed" }, 1);
        match (&outcome, std::mem::replace(&mut fetches.has_failed, outcome.is_err())) {
            (Err(error), false) => {
                tracing::warn!(issuer = self.provider.issuer(), %error, "cannot fetch the keys; those known stay valid")
            }
            (Ok(()), true) => tracing::info!(issuer = self.provider.issuer(), "fetched the keys again"),
            _ => {}
        }
    }

    async fn fetch_keys(&self, endpoints: Option<Endpoints>) -> Result<(), ProviderError> {
        let endpoints = if let Some(known) = endpoints { known } else { self.provider.discover().await? };
        let published = self.provider.keys(&endpoints).await?;
        let keys = Vec::from_iter(published.iter().filter_map(|key| checker_of(key, &self.audience)).take(KEYS_MAX));
        // A provider that is starting may list none, and that must lock nobody out.
        if keys.is_empty() {
            return Err(ProviderError::Lacks("RSA, P-256, P-384 or Ed25519 key for signatures"));
        }
        let has_changed = published != self.known.current().published;
        self.known.renew(Known { endpoints: Some(endpoints), published, keys });
        if has_changed {
            self.changes.send_replace(());
        }
        Ok(())
    }

    /// The token's claims. Expiry is left to the caller.
    pub(super) async fn check(&self, token: &[u8]) -> Result<Value, TokenError> {
        let is_other_key = |verdict: &Result<_, _>| matches!(verdict, Err(TokenError::OtherKey));
        let verdict = self.check_with_known_keys(token);
        if !is_other_key(&verdict) {
            return verdict;
        }
        let mut fetches = self.fetches.lock().await;
        // Another caller may have fetched meanwhile.
        if is_other_key(&self.check_with_known_keys(token))
            && fetches.last_asked.is_none_or(|at| at.elapsed() >= FETCHES_APART)
        {
            fetches.last_asked = Some(Instant::now());
            self.fetch(&mut fetches, self.endpoints()).await;
        }
        match self.check_with_known_keys(token) {
            Err(TokenError::OtherKey) if fetches.has_failed => Err(TokenError::Unreachable),
            verdict => verdict,
        }
    }

    pub(super) fn check_with_known_keys(&self, token: &[u8]) -> Result<Value, TokenError> {
        let invalid = |why: &str| TokenError::Invalid(why.into());
        let header = jsonwebtoken::decode_header(token).map_err(|_| invalid("the token's algorithm is not known"))?;
        let (known, mut refusal) = (self.known.current(), TokenError::OtherKey);
        for (_, checker) in known.keys.iter().filter(|(id, _)| header.kid.is_none() || *id == header.kid) {
            match checker.claims(token).map_err(|error| error.into_kind()) {
                Ok(claims) => return Ok(claims),
                Err(ErrorKind::InvalidSignature) => {}
                Err(ErrorKind::InvalidAlgorithm) if header.kid.is_none() => {}
                Err(ErrorKind::InvalidAlgorithm) => refusal = invalid("the token's algorithm does not go with its key"),
                Err(ErrorKind::ImmatureSignature) => return Err(invalid("the token is not valid yet")),
                Err(ErrorKind::InvalidAudience | ErrorKind::MissingRequiredClaim(_)) => {
                    return Err(invalid(&format!("the token is not for the audience {:?}", self.audience)));
                }
                Err(_) => return Err(invalid("the token is no signed JWT")),
            }
        }
        Err(refusal)
    }

    pub(super) async fn tokens(&self, form: &[(&str, &str)]) -> Result<Tokens, BrokerError> {
        let endpoints =
            self.endpoints().ok_or_else(|| BrokerError::NotReady("the provider has not answered".into()))?;
        self.provider.tokens(&endpoints, form).await.map_err(|error| match error {
            ProviderError::Refused(_) => BrokerError::Unauthenticated(error.to_string()),
            _ => BrokerError::NotReady(error.to_string()),
        })
    }
}
