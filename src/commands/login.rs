//! `geminga login`: a person signs in by OAuth 2's device flow, and later commands use the tokens.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use geminga_wire::clock::{Clock, Millis, SystemClock};
use geminga_wire::oauth::{Provider, ProviderError, Tokens, audience_parameters};
use geminga_wire::transport::is_loopback;
use geminga_wire::transport::tls::ClientTls;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::contexts::{self, read_file, to_write, write_file};
use super::credentials::read;
use super::options::{AdminOptions, DEFAULT_ADMIN_URL, DEFAULT_URL};
use crate::cli::output;

const DEVICE_GRANT: &str = "urn:ietf:params:oauth:grant-type:device_code";
/// Between polls, unless the provider says otherwise. Each `slow_down` adds as much.
const POLL_SECONDS: u64 = 5;
const WAIT_SECONDS_MAX: u64 = 3600;

#[derive(Args)]
pub struct Login {
    /// The cluster's address for `produce`, `consume` and `perf`, which are then signed in too [default: the context's]
    #[arg(long, env = "GEMINGA_URL")]
    url: Option<String>,
    #[command(flatten)]
    options: AdminOptions,
}

/// By admin address. A token goes only to the addresses that it was fetched for.
type Logins = BTreeMap<String, SignedIn>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct SignedIn {
    url: Option<String>,
    issuer: String,
    client_id: String,
    audience: String,
    authority: Option<PathBuf>,
    access_token: String,
    refresh_token: Option<String>,
    renew_at: Millis,
    expires_at: Millis,
}

fn path() -> Option<PathBuf> {
    contexts::path().map(|path| path.with_file_name("logins.toml"))
}

/// A provider may take each refresh token only once, so commands take turns.
async fn lock() -> Result<File> {
    let path = to_write(path())?.with_extension("lock");
    let take = move || File::create(&path).and_then(|file| file.lock().map(|()| file));
    tokio::task::spawn_blocking(take).await?.context("cannot lock the file of logins")
}

fn provider(issuer: &str, authority: Option<&Path>) -> Result<Provider> {
    let authority = authority.map(|path| read("oauth2-ca", path)).transpose()?;
    Ok(Provider::new(issuer, ClientTls::new(authority.as_deref(), None)?)?)
}

impl SignedIn {
    fn take(&mut self, tokens: Tokens) {
        let (now, lifetime) = (SystemClock.now(), tokens.lifetime().as_millis() as Millis);
        (self.renew_at, self.expires_at) = (now + lifetime / 4 * 3, now + lifetime);
        self.access_token = tokens.access_token;
        self.refresh_token = tokens.refresh_token.or(self.refresh_token.take());
    }

    async fn refresh(&mut self) -> Result<()> {
        let token = self.refresh_token.as_deref().context("the provider gave no refresh token")?;
        let provider = provider(&self.issuer, self.authority.as_deref())?;
        let grant = [("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", &self.client_id)];
        let form = [&grant[..], &audience_parameters(&self.audience)].concat();
        let tokens = provider.tokens(&provider.discover().await?, &form).await?;
        self.take(tokens);
        Ok(())
    }
}

fn key_of(address: &str) -> &str {
    address.trim_end_matches('/')
}

/// The cluster with one of these addresses, if someone has signed in to it.
pub(super) fn stored_for(addresses: &[&str]) -> Result<Option<String>> {
    let is_meant = |known: &String| addresses.iter().any(|address| key_of(address) == key_of(known));
    let mut all = read_file::<Logins>(path())?.into_iter();
    Ok(all.find(|(admin_url, it)| is_meant(admin_url) || it.url.iter().any(is_meant)).map(|(admin_url, _)| admin_url))
}

pub(super) async fn access_token(cluster: String) -> Result<String, String> {
    let fetch = async {
        let _turn = lock().await?;
        let mut all: Logins = read_file(path())?;
        let login = all.get_mut(&cluster).context("you have logged out")?;
        if SystemClock.now() < login.renew_at {
            return Ok(login.access_token.clone());
        }
        match login.refresh().await {
            Ok(()) => write_file(path(), &all)?,
            Err(_) if SystemClock.now() < login.expires_at => {}
            Err(error) if matches!(error.downcast_ref(), Some(ProviderError::Http(_))) => {
                return Err(error.context("your login cannot be renewed until the provider answers"));
            }
            Err(error) => return Err(error.context("your login has expired; run `geminga login` again")),
        }
        Ok(all[&cluster].access_token.clone())
    };
    fetch.await.map_err(|error| format!("{error:#}"))
}

impl Login {
    pub async fn run(self) -> Result<()> {
        let (admin_url, credentials, _) = self.options.target()?;
        // Whoever answers there says where the person is to type a password.
        let is_proved = admin_url.starts_with("https://")
            || admin_url.split(',').all(|one| is_loopback(key_of(one).trim_start_matches("http://")));
        ensure!(
            is_proved || credentials.allow_plaintext_credentials,
            "{admin_url} is beyond loopback and not encrypted; use https://, or --allow-plaintext-credentials"
        );
        let admin = credentials.anonymous_admin(&admin_url)?;
        let sign_on = admin.clone().build()?.sign_on().await?;
        let sign_on = sign_on.context("the cluster has no single sign-on; its brokers need --oidc-client-id")?;
        let authority = credentials.oauth2_ca.as_deref().map(std::path::absolute).transpose()?;
        let provider = provider(&sign_on.issuer, authority.as_deref())?;
        let mut client = vec![("client_id", &*sign_on.client_id)];
        client.extend(audience_parameters(&sign_on.audience));
        let tokens = await_person(&provider, &client, &sign_on.scope).await?;

        let mut login = SignedIn {
            url: self.url.or((admin_url == DEFAULT_ADMIN_URL).then(|| DEFAULT_URL.into())),
            issuer: sign_on.issuer,
            client_id: sign_on.client_id,
            audience: sign_on.audience,
            authority,
            access_token: String::new(),
            refresh_token: None,
            renew_at: 0,
            expires_at: 0,
        };
        login.take(tokens);
        let who = admin.token(&login.access_token).build()?.whoami().await;
        let role = who.context("the cluster does not take the provider's token")?.role.unwrap_or_default();
        let _turn = lock().await?;
        let mut all: Logins = read_file(path())?;
        all.insert(key_of(&admin_url).into(), login);
        write_file(path(), &all)?;
        self.options.show_done(format!("Signed in to {admin_url} as {role}."))
    }
}

async fn await_person(provider: &Provider, client: &[(&str, &str)], scope: &str) -> Result<Tokens> {
    let (endpoints, scope) = (provider.discover().await?, format!("{scope} offline_access"));
    let code = provider.device_code(&endpoints, &[client, &[("scope", &scope)]].concat()).await?;
    let page = code.verification_uri_complete.as_ref().unwrap_or(&code.verification_uri);
    output::remark(format_args!("Open {page} in a browser, and confirm the code {}", code.user_code));
    let deadline = Instant::now() + Duration::from_secs(code.expires_in.min(WAIT_SECONDS_MAX));
    let form = [client, &[("grant_type", DEVICE_GRANT), ("device_code", &code.device_code)]].concat();
    let mut seconds = code.interval.unwrap_or(POLL_SECONDS).clamp(1, 60);
    while Instant::now() < deadline {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        match provider.tokens(&endpoints, &form).await {
            Err(ProviderError::Refused(refusal)) if refusal.error == "authorization_pending" => {}
            Err(ProviderError::Refused(refusal)) if refusal.error == "slow_down" => seconds += POLL_SECONDS,
            Err(ProviderError::Http(_)) => {}
            outcome => return Ok(outcome?),
        }
    }
    bail!("the code has expired; run `geminga login` again")
}

pub async fn log_out(options: &AdminOptions) -> Result<()> {
    let ((admin_url, ..), _turn) = (options.target()?, lock().await?);
    let mut all: Logins = read_file(path())?;
    if all.remove(key_of(&admin_url)).is_none() {
        return options.show_done(format!("You were not signed in to {admin_url}."));
    }
    write_file(path(), &all)?;
    options.show_done(format!("Signed out of {admin_url}."))
}
