//! Calls to an OpenID Connect provider, for brokers that check its tokens and clients that fetch them.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::http::{self, Call, HttpError, Method};
use crate::transport::tls::ClientTls;
use crate::transport::{Dialer, LoopbackOnly, TcpDialer, is_loopback};

const TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_BYTES_MAX: usize = 1 << 20;
/// Of a token that does not say. Too short a guess only has it renewed early.
const USUAL_LIFETIME_SECONDS: u64 = 60;

#[derive(Debug, thiserror::Error)]
pub enum ProviderError {
    #[error("{0:?} is no https:// URL, and only a provider on loopback may use http://")]
    Url(String),
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error("{url} does not answer as an identity provider does: {reason}")]
    Malformed { url: String, reason: String },
    #[error("the provider calls itself {found:?}, not {wanted:?}; give the issuer as it does")]
    OtherIssuer { wanted: String, found: String },
    #[error("the provider has no {0}")]
    Lacks(&'static str),
    #[error("the provider refused: {}{}", .0.error, .0.error_description.as_ref().map_or(String::new(), |it| format!(" ({it})")))]
    Refused(Refusal),
}

#[derive(Debug, Deserialize)]
pub struct Refusal {
    pub error: String,
    error_description: Option<String>,
}

/// What a provider says of itself.
#[derive(Clone, Deserialize)]
pub struct Endpoints {
    issuer: String,
    jwks_uri: Option<String>,
    token_endpoint: Option<String>,
    authorization_endpoint: Option<String>,
    device_authorization_endpoint: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Tokens {
    pub access_token: String,
    /// In seconds: a number, or from some providers a string.
    expires_in: Option<Value>,
    pub refresh_token: Option<String>,
}

impl Tokens {
    /// Of the access token. It is safe to add to an instant.
    pub fn lifetime(&self) -> Duration {
        let seconds = self.expires_in.as_ref().and_then(|it| it.as_u64().or_else(|| it.as_str()?.parse().ok()));
        Duration::from_secs(seconds.unwrap_or(USUAL_LIFETIME_SECONDS).min(u32::MAX.into()))
    }
}

/// A sign-in that a person is to confirm in a browser.
#[derive(Deserialize)]
pub struct DeviceCode {
    pub device_code: String,
    pub user_code: String,
    #[serde(alias = "verification_url")]
    pub verification_uri: String,
    pub verification_uri_complete: Option<String>,
    /// In seconds, as is the interval between polls.
    pub expires_in: u64,
    pub interval: Option<u64>,
}

pub struct Provider {
    issuer: String,
    encrypted: TcpDialer,
    plain: LoopbackOnly,
}

/// Providers differ in whether their name ends in a slash, and people in whether they copy it.
pub fn is_same_issuer(one: &str, other: &str) -> bool {
    one.trim_end_matches('/') == other.trim_end_matches('/')
}

/// The parameters that ask for a token for `audience`. Providers know one or the other, and the second must be a URI.
pub fn audience_parameters(audience: &str) -> Vec<(&'static str, &str)> {
    let resource = audience.contains(':').then_some(("resource", audience));
    [("audience", audience)].into_iter().chain(resource).collect()
}

fn is_on_loopback(url: &str) -> bool {
    http::address_of(url).is_ok_and(|address| is_loopback(&address))
}

impl Provider {
    pub fn new(issuer: &str, tls: ClientTls) -> Result<Self, ProviderError> {
        let plain = LoopbackOnly(Arc::new(TcpDialer::default()));
        let provider = Self { issuer: issuer.into(), encrypted: TcpDialer::with_tls(tls), plain };
        provider.dialer_for(issuer)?;
        Ok(provider)
    }

    pub fn issuer(&self) -> &str {
        &self.issuer
    }

    /// A provider on another machine cannot have a port of this one called in plain text.
    fn dialer_for(&self, url: &str) -> Result<&dyn Dialer, ProviderError> {
        match url.starts_with("https://") {
            true if http::address_of(url).is_ok() => Ok(&self.encrypted),
            false if is_on_loopback(url) && is_on_loopback(&self.issuer) => Ok(&self.plain),
            _ => Err(ProviderError::Url(url.into())),
        }
    }

    fn endpoint<'a>(&self, url: &'a Option<String>, name: &'static str) -> Result<&'a str, ProviderError> {
        let url = url.as_deref().ok_or(ProviderError::Lacks(name))?;
        self.dialer_for(url).map(|_| url)
    }

    /// Posts `form`, or gets if it is empty. No redirect is followed, since it could lead anywhere.
    async fn call<T: DeserializeOwned>(&self, url: &str, form: &[(&str, &str)]) -> Result<T, ProviderError> {
        let call = Call {
            method: if form.is_empty() { Method::GET } else { Method::POST },
            headers: &[
                ("accept", http::JSON),
                ("content-type", "application/x-www-form-urlencoded"),
                ("user-agent", concat!("geminga/", env!("CARGO_PKG_VERSION"))),
            ],
            body: form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish().into(),
            timeout: TIMEOUT,
            bytes_max: ANSWER_BYTES_MAX,
        };
        let answer = call.make(self.dialer_for(url)?, &[url.into()]).await?;
        let malformed = |reason: String| ProviderError::Malformed { url: url.into(), reason };
        match serde_json::from_slice(answer.body()) {
            Ok(refusal) if !answer.status().is_server_error() => Err(ProviderError::Refused(refusal)),
            _ if answer.status().is_server_error() => {
                let reason = format!("{url} answers {}", answer.status());
                Err(HttpError::Status { status: answer.status().as_u16(), reason }.into())
            }
            _ if !answer.status().is_success() => Err(malformed(format!("the status is {}", answer.status()))),
            _ => serde_json::from_slice(answer.body()).map_err(|error| malformed(error.to_string())),
        }
    }

    pub async fn discover(&self) -> Result<Endpoints, ProviderError> {
        let url = format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/'));
        match self.call::<Endpoints>(&url, &[]).await? {
            endpoints if is_same_issuer(&endpoints.issuer, &self.issuer) => Ok(endpoints),
            other => Err(ProviderError::OtherIssuer { wanted: self.issuer.clone(), found: other.issuer }),
        }
    }

    /// Each as a JSON Web Key.
    pub async fn keys(&self, endpoints: &Endpoints) -> Result<Vec<Value>, ProviderError> {
        #[derive(Deserialize)]
        struct Set {
            keys: Vec<Value>,
        }
        Ok(self.call::<Set>(self.endpoint(&endpoints.jwks_uri, "jwks_uri")?, &[]).await?.keys)
    }

    /// Where a browser is sent to sign in.
    pub fn authorization_url<'a>(&self, endpoints: &'a Endpoints) -> Result<&'a str, ProviderError> {
        self.endpoint(&endpoints.authorization_endpoint, "authorization_endpoint")
    }

    pub async fn tokens(&self, endpoints: &Endpoints, form: &[(&str, &str)]) -> Result<Tokens, ProviderError> {
        self.call(self.endpoint(&endpoints.token_endpoint, "token_endpoint")?, form).await
    }

    pub async fn device_code(&self, endpoints: &Endpoints, form: &[(&str, &str)]) -> Result<DeviceCode, ProviderError> {
        self.call(self.endpoint(&endpoints.device_authorization_endpoint, "device flow")?, form).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lifetime_is_a_number_or_a_string() {
        let of =
            |rest| serde_json::from_str::<Tokens>(&format!(r#"{{"access_token": "a"{rest}}}"#)).unwrap().lifetime();
        assert_eq!([r#", "expires_in": 4"#, r#", "expires_in": "5""#, ""].map(|rest| of(rest).as_secs()), [4, 5, 60]);
    }

    #[test]
    fn plain_text_is_only_for_a_provider_on_loopback() {
        let provider = |issuer| Provider::new(issuer, ClientTls::new(None, None).unwrap());
        for issuer in ["http://id.example", "id.example", "ftp://localhost", "http://127.0.0.1.example", "https://"] {
            assert!(provider(issuer).is_err(), "{issuer}");
        }
        let (near, far) = (provider("http://localhost:1/realm").unwrap(), provider("https://id.example").unwrap());
        let urls = ["https://keys.example/a", "http://127.0.0.1:2/a", "http://keys.example/a"];
        assert_eq!(urls.map(|url| near.dialer_for(url).is_ok()), [true, true, false]);
        assert_eq!(urls.map(|url| far.dialer_for(url).is_ok()), [true, false, false]);
    }
}
