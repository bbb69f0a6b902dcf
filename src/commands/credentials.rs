//! The flags by which a command proves who runs it. None takes a secret itself, as others can read a process's
//! arguments.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use clap::builder::BoolishValueParser;
use geminga_client::{Admin, AdminBuilder, Client, OAuth2};
use serde::{Deserialize, Serialize};

use super::login;

const TOKEN_VARIABLE: &str = "GEMINGA_TOKEN";
const PASSWORD_VARIABLE: &str = "GEMINGA_PASSWORD";
const SECRET_VARIABLE: &str = "GEMINGA_OAUTH2_CLIENT_SECRET";

#[derive(Args, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
pub struct Credentials {
    /// A file that holds a token [default: the variable GEMINGA_TOKEN]
    #[arg(long, env = "GEMINGA_TOKEN_FILE", value_name = "FILE", global = true, help_heading = "Credentials")]
    token_file: Option<PathBuf>,
    /// A user of the brokers' password file, instead of a token
    #[arg(long, env = "GEMINGA_USER", value_name = "NAME", global = true, help_heading = "Credentials")]
    user: Option<String>,
    /// A file that holds the user's password [default: the variable GEMINGA_PASSWORD]
    #[arg(long, env = "GEMINGA_PASSWORD_FILE", value_name = "FILE", global = true, help_heading = "Credentials")]
    password_file: Option<PathBuf>,
    /// An OpenID Connect provider to get tokens from, as the client --oauth2-client-id
    #[arg(long, env = "GEMINGA_OAUTH2_ISSUER", value_name = "URL", global = true, help_heading = "Credentials")]
    oauth2_issuer: Option<String>,
    /// The application's name there
    #[arg(long, env = "GEMINGA_OAUTH2_CLIENT_ID", value_name = "ID", global = true, help_heading = "Credentials")]
    oauth2_client_id: Option<String>,
    /// A file that holds its secret [default: the variable GEMINGA_OAUTH2_CLIENT_SECRET]
    #[arg(
        long,
        env = "GEMINGA_OAUTH2_CLIENT_SECRET_FILE",
        value_name = "FILE",
        global = true,
        help_heading = "Credentials"
    )]
    oauth2_client_secret_file: Option<PathBuf>,
    /// The audience to ask for: the brokers' --oidc-audience
    #[arg(long, env = "GEMINGA_OAUTH2_AUDIENCE", value_name = "NAME", global = true, help_heading = "Credentials")]
    oauth2_audience: Option<String>,
    /// The scopes to ask for, parted by blanks
    #[arg(long, env = "GEMINGA_OAUTH2_SCOPE", value_name = "SCOPES", global = true, help_heading = "Credentials")]
    oauth2_scope: Option<String>,
    /// A PEM file with the authority that signed the provider's certificate [default: the system's]
    #[arg(long, env = "GEMINGA_OAUTH2_CA", value_name = "FILE", global = true, help_heading = "Credentials")]
    pub(super) oauth2_ca: Option<PathBuf>,
    /// A PEM client certificate, whose common name is the role
    #[arg(long, env = "GEMINGA_CLIENT_CERT", value_name = "FILE", global = true, help_heading = "Credentials")]
    client_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, env = "GEMINGA_CLIENT_KEY", value_name = "FILE", global = true, help_heading = "Credentials")]
    client_key: Option<PathBuf>,
    /// A PEM file with the authority that signed the brokers' certificates [default: the system's]
    #[arg(long, env = "GEMINGA_TLS_CA", value_name = "FILE", global = true, help_heading = "Credentials")]
    tls_ca: Option<PathBuf>,
    /// Send the token or password over pulsar:// and http:// to other machines too, where others may read it
    #[arg(long, env = "GEMINGA_ALLOW_PLAINTEXT_CREDENTIALS", global = true, help_heading = "Credentials")]
    #[arg(value_parser = BoolishValueParser::new())]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) allow_plaintext_credentials: bool,
}

pub(super) fn read(flag: &str, path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read --{flag} {}", path.display()))
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn secret(flag: &str, file: Option<&Path>, variable_name: &str) -> Result<Option<String>> {
    let Some(path) = file else { return Ok(variable(variable_name)) };
    Ok(Some(encoding_rs::UTF_8.decode(&read(flag, path)?).0.trim_end_matches(['\r', '\n']).into()))
}

/// The SDK's two builders have the same methods, and no trait.
macro_rules! give {
    ($credentials:expr, $builder:expr, $addresses:expr) => {{
        let (Credentials { token_file, user, client_cert, client_key, tls_ca, .. }, mut builder) =
            ($credentials, $builder.allow_plaintext_credentials($credentials.allow_plaintext_credentials));
        if let Some(path) = tls_ca {
            builder = builder.tls_ca(read("tls-ca", path)?);
        }
        match (client_cert, client_key) {
            (Some(chain), Some(key)) => {
                builder = builder.client_certificate(read("client-cert", chain)?, read("client-key", key)?)
            }
            (None, None) => {}
            _ => bail!("--client-cert and --client-key go together"),
        }
        match (user, token_file.clone(), variable(TOKEN_VARIABLE)) {
            (Some(user), ..) => builder.basic_auth(user, &$credentials.password()?),
            _ if $credentials.oauth2_issuer.is_some() || $credentials.oauth2_client_id.is_some() => {
                builder.oauth2($credentials.account()?)
            }
            (None, Some(path), _) => builder.token_supplier(move || read_token("token-file", path.clone())),
            (None, None, Some(token)) => builder.token(token),
            (None, None, None) => match login::stored_for($addresses)?.filter(|_| client_cert.is_none()) {
                Some(cluster) => builder.token_supplier(move || login::access_token(cluster.clone())),
                None => builder,
            },
        }
    }};
}

/// Anew each time, so that a long run outlasts its first token.
pub(super) async fn read_token(flag: &str, path: PathBuf) -> Result<String, String> {
    let token = tokio::fs::read(&path).await.map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into_owned());
    token.map_err(|error| format!("cannot read --{flag} {}: {error}", path.display()))
}

impl Credentials {
    /// With those of a context for whatever is not given.
    pub(super) fn or(&self, stored: Self) -> Self {
        let names_someone = self.token_file.is_some()
            || self.user.is_some()
            || self.client_cert.is_some()
            || self.oauth2_issuer.is_some();
        Self {
            tls_ca: self.tls_ca.clone().or(stored.tls_ca.clone()),
            oauth2_ca: self.oauth2_ca.clone().or(stored.oauth2_ca.clone()),
            allow_plaintext_credentials: self.allow_plaintext_credentials || stored.allow_plaintext_credentials,
            ..if names_someone { self.clone() } else { stored }
        }
    }

    /// So that they hold in any directory. Each file must exist.
    pub(super) fn with_whole_paths(mut self) -> Result<Self> {
        let Self {
            token_file,
            password_file,
            client_cert,
            client_key,
            tls_ca,
            oauth2_client_secret_file,
            oauth2_ca,
            ..
        } = &mut self;
        for path in [token_file, password_file, client_cert, client_key, tls_ca, oauth2_client_secret_file, oauth2_ca]
            .into_iter()
            .flatten()
        {
            std::fs::metadata(&path).with_context(|| format!("cannot read {}", path.display()))?;
            *path = std::path::absolute(&path)?;
        }
        Ok(self)
    }

    fn password(&self) -> Result<String> {
        secret("password-file", self.password_file.as_deref(), PASSWORD_VARIABLE)?
            .with_context(|| format!("--user needs --password-file, or the variable {PASSWORD_VARIABLE}"))
    }

    fn account(&self) -> Result<OAuth2> {
        let (issuer, id) = (self.oauth2_issuer.as_ref().zip(self.oauth2_client_id.as_ref()))
            .context("--oauth2-issuer and --oauth2-client-id go together")?;
        let secret = secret("oauth2-client-secret-file", self.oauth2_client_secret_file.as_deref(), SECRET_VARIABLE)?;
        let secret = secret.with_context(|| {
            format!("--oauth2-issuer needs --oauth2-client-secret-file, or the variable {SECRET_VARIABLE}")
        })?;
        let account = self.oauth2_audience.iter().fold(OAuth2::new(issuer, id, secret), OAuth2::audience);
        let authority = self.oauth2_ca.as_deref().map(|path| read("oauth2-ca", path)).transpose()?;
        Ok(authority.into_iter().fold(self.oauth2_scope.iter().fold(account, OAuth2::scope), OAuth2::tls_ca))
    }

    pub fn admin(&self, url: &str) -> Result<Admin> {
        Ok(give!(self, Admin::builder(url), &[url]).build()?)
    }

    /// With the trust that is given, and none of the credentials.
    pub(super) fn anonymous_admin(&self, url: &str) -> Result<AdminBuilder> {
        let authority = self.tls_ca.as_deref().map(|path| read("tls-ca", path)).transpose()?;
        let builder = Admin::builder(url).allow_plaintext_credentials(self.allow_plaintext_credentials);
        Ok(authority.into_iter().fold(builder, AdminBuilder::tls_ca))
    }

    /// `admin_url` is the same cluster's, if that is known.
    pub fn client(&self, url: &str, admin_url: Option<&str>) -> Result<geminga_client::ClientBuilder> {
        Ok(give!(self, Client::builder(url), &[admin_url.unwrap_or(url), url]))
    }
}
