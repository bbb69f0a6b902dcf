//! Tokens from OpenID Connect providers.

mod issuer;

use std::collections::BTreeSet;
use std::path::PathBuf;

use geminga_wire::admin::SignOn;
use geminga_wire::clock::Millis;
use geminga_wire::oauth::{Provider, Tokens, audience_parameters, is_same_issuer};
use geminga_wire::transport::tls::ClientTls;
use serde_json::Value;
use tokio::sync::{Semaphore, watch};

use self::issuer::Issuer;
pub(super) use self::issuer::TokenError;
use super::caller::Principal;
use super::{KeyError, KeySource, check_role};
use crate::base::BrokerError;

/// Anyone may try to sign in, and each try is a call to the provider.
const EXCHANGES_MAX: usize = 4;

#[derive(Clone)]
pub struct OidcSettings {
    /// People sign in at the first.
    pub issuers: Vec<String>,
    pub audience: String,
    pub role_claim: String,
    pub groups_claim: Option<String>,
    /// Signs the providers' certificates, in place of the system's authorities.
    pub authority: Option<PathBuf>,
    /// The public client with which people sign in.
    pub client_id: Option<String>,
    pub scope: String,
}

pub(crate) struct Oidc {
    settings: OidcSettings,
    issuers: Vec<Issuer>,
    exchanges: Semaphore,
}

/// The claim of that name, or else the one at that path of names and dots.
fn claim<'a>(claims: &'a Value, name: &str) -> Option<&'a Value> {
    claims.get(name).or_else(|| name.split('.').try_fold(claims, |value, step| value.get(step)))
}

/// One string, or those of a list.
fn names_in<'a>(claims: &'a Value, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = claim(claims, name).map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    values.unwrap_or_default().iter().filter_map(Value::as_str)
}

impl Oidc {
    /// `changes` is told whenever a provider's keys have changed.
    pub(super) fn new(settings: OidcSettings, changes: &watch::Sender<()>) -> Result<Self, KeyError> {
        let authority = settings.authority.clone().map(|path| KeySource::File(path).read()).transpose()?;
        let tls = ClientTls::new(authority.as_deref(), None).map_err(|error| KeyError::new("--oidc-ca", error))?;
        let issuer = |url: &String| {
            let provider = Provider::new(url, tls.clone()).map_err(|error| KeyError::new("--oidc-issuer", error))?;
            Ok(Issuer::new(provider, settings.audience.clone(), changes.clone()))
        };
        let issuers = settings.issuers.iter().map(issuer).collect::<Result<_, KeyError>>()?;
        Ok(Self { settings, issuers, exchanges: Semaphore::new(EXCHANGES_MAX) })
    }

    /// Never ends.
    pub(super) async fn follow(&self) {
        futures_util::future::join_all(self.issuers.iter().map(Issuer::follow)).await;
    }

    /// The listed issuer that the token says it is from.
    fn issuer_of(&self, token: &[u8]) -> Option<&Issuer> {
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
        let named = claims.get("iss")?.as_str()?;
        self.issuers.iter().find(|issuer| is_same_issuer(issuer.provider().issuer(), named))
    }

    /// Whose the token is, and when it expires. `None` if it names no listed issuer.
    pub(super) async fn read(&self, token: &[u8]) -> Option<Result<(Principal, Millis), TokenError>> {
        Some(self.issuer_of(token)?.check(token).await.and_then(|claims| self.holder_of(&claims)))
    }

    /// Whether its key is still listed. `None` if it names no listed issuer.
    pub(super) fn upholds(&self, token: &[u8]) -> Option<bool> {
        self.issuer_of(token).map(|issuer| issuer.check_with_known_keys(token).is_ok())
    }

    fn holder_of(&self, claims: &Value) -> Result<(Principal, Millis), TokenError> {
        let OidcSettings { role_claim, groups_claim, .. } = &self.settings;
        let lacks = |name: &str| TokenError::Invalid(format!("the token has no claim {name:?}"));
        let role = names_in(claims, role_claim).next().ok_or_else(|| lacks(role_claim))?;
        let expiry = claims.get("exp").and_then(Value::as_f64).ok_or_else(|| lacks("exp"))?;
        let named = groups_claim.iter().flat_map(|name| names_in(claims, name));
        let groups = BTreeSet::from_iter(named.filter(|group| check_role(group).is_ok()).map(String::from));
        Ok((Principal { groups, ..Principal::named(role) }, (expiry * 1000.0) as Millis))
    }

    pub(crate) fn sign_on(&self) -> Option<SignOn> {
        let (issuer, OidcSettings { client_id, audience, scope, .. }) = (self.issuers.first()?, &self.settings);
        let endpoints = issuer.endpoints();
        let url = endpoints.as_ref().and_then(|endpoints| issuer.provider().authorization_url(endpoints).ok());
        Some(SignOn {
            issuer: issuer.provider().issuer().into(),
            client_id: client_id.clone()?,
            audience: audience.clone(),
            scope: scope.clone(),
            authorization_endpoint: url.map(String::from),
        })
    }

    /// Redeems a browser's grant, so that the console's page need reach nothing but its broker.
    pub(crate) async fn exchange(&self, grant: &[(&str, &str)]) -> Result<Tokens, BrokerError> {
        let (issuer, client_id) = (self.issuers.first().zip(self.settings.client_id.as_deref()))
            .ok_or_else(|| BrokerError::not_found("this broker has no --oidc-client-id".into()))?;
        let busy = |_| BrokerError::NotReady("too many people are signing in; try again".into());
        let _turn = self.exchanges.try_acquire().map_err(busy)?;
        let form = [grant, &[("client_id", client_id)], &audience_parameters(&self.settings.audience)].concat();
        issuer.tokens(&form).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_claim_is_found_by_its_name_or_its_path() {
        let claims = json!({"a.example/roles": ["x", 1, "y"], "realm": {"roles": ["z"]}, "sub": "s", "count": 3});
        let found = ["a.example/roles", "realm.roles", "sub", "count", "realm", "none"]
            .map(|name| Vec::from_iter(names_in(&claims, name)).join(" "));
        assert_eq!(found, ["x y", "z", "s", "", "", ""]);
    }
}
