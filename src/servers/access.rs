//! The settings that say who may use a server.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use geminga_broker::{Authentication, Authenticator, KeySource, OidcSettings};
use geminga_wire::cluster::key_files::create_private;

use super::settings::Process;
use crate::cli::values::role;

const WAYS: &str = "--token-secret-key, --token-public-key, --oidc-issuer, --basic-auth-file or --tls-client-ca";

#[derive(Args)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// Accept tokens signed with this key: a file, file://PATH or data:;base64,KEY
    #[arg(
        long,
        env = "GEMINGA_TOKEN_SECRET_KEY",
        value_name = "FILE",
        hide_env_values = true,
        hide_default_value = true
    )]
    token_secret_key: Option<KeySource>,
    /// Accept tokens signed with the private half of this key, which is in DER or PEM
    #[arg(long, env = "GEMINGA_TOKEN_PUBLIC_KEY", value_name = "FILE")]
    token_public_key: Option<KeySource>,
    /// The name that a token's `aud` claim must have [default: tokens with one are refused]
    #[arg(long, env = "GEMINGA_TOKEN_AUDIENCE", value_name = "NAME")]
    token_audience: Option<String>,
    #[command(flatten)]
    oidc: Oidc,
    /// Accept the users of this htpasswd file
    #[arg(long, env = "GEMINGA_BASIC_AUTH_FILE", value_name = "FILE")]
    basic_auth_file: Option<PathBuf>,
    /// Accept client certificates from this PEM authority; the common name is the role
    #[arg(long, env = "GEMINGA_TLS_CLIENT_CA", value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
    /// A role that may do everything; repeat the flag or use commas for several
    #[arg(long, env = "GEMINGA_SUPERUSER", value_name = "ROLE", value_delimiter = ',', value_parser = role)]
    superuser: Vec<String>,
    /// A role that may read /metrics; repeat the flag or use commas for several
    #[arg(long, env = "GEMINGA_METRICS_ROLE", value_name = "ROLE", value_delimiter = ',', value_parser = role)]
    metrics_role: Vec<String>,
    /// A role that may place and release legal holds; repeat the flag or use commas for several
    #[arg(long, env = "GEMINGA_LEGAL_HOLD_ROLE", value_name = "ROLE", value_delimiter = ',', value_parser = role)]
    legal_hold_role: Vec<String>,
    /// A role that sees all state but no payload; repeat the flag or use commas for several
    #[arg(long, env = "GEMINGA_READ_ONLY_ROLE", value_name = "ROLE", value_delimiter = ',', value_parser = role)]
    read_only_role: Vec<String>,
    /// The role of a Pulsar proxy, which may act for its clients; repeat the flag or use commas for several
    #[arg(long, env = "GEMINGA_PROXY_ROLE", value_name = "ROLE", value_delimiter = ',', value_parser = role)]
    proxy_role: Vec<String>,
    /// The role of callers without credentials [default: they are refused]
    #[arg(long, env = "GEMINGA_ANONYMOUS_ROLE", value_name = "ROLE", value_parser = role)]
    anonymous_role: Option<String>,
    /// Listen beyond loopback although whoever connects may do everything
    #[arg(long, env = "GEMINGA_ALLOW_UNAUTHENTICATED", value_parser = BoolishValueParser::new())]
    allow_unauthenticated: bool,
}

#[derive(Args)]
struct Oidc {
    /// Accept tokens from this OpenID Connect provider; repeat the flag or use commas for several
    #[arg(long, env = "GEMINGA_OIDC_ISSUER", value_name = "URL", value_delimiter = ',')]
    oidc_issuer: Vec<String>,
    /// The name that their `aud` claim must have
    #[arg(long, env = "GEMINGA_OIDC_AUDIENCE", value_name = "NAME")]
    oidc_audience: Option<String>,
    /// The claim that holds the role
    #[arg(long, env = "GEMINGA_OIDC_ROLE_CLAIM", value_name = "CLAIM", default_value = "sub")]
    oidc_role_claim: String,
    /// The claim that lists groups; a caller also has the rights of the roles with their names
    #[arg(long, env = "GEMINGA_OIDC_GROUPS_CLAIM", value_name = "CLAIM")]
    oidc_groups_claim: Option<String>,
    /// The PEM authority that has signed the providers' certificates [default: the system's]
    #[arg(long, env = "GEMINGA_OIDC_CA", value_name = "FILE")]
    oidc_ca: Option<PathBuf>,
    /// The first provider's public client, with which people sign in to the console and by `geminga login`
    #[arg(long, env = "GEMINGA_OIDC_CLIENT_ID", value_name = "ID")]
    oidc_client_id: Option<String>,
    /// The scopes that those ask for, parted by blanks
    #[arg(long, env = "GEMINGA_OIDC_SCOPE", value_name = "SCOPES", default_value = "openid")]
    oidc_scope: String,
}

impl Oidc {
    fn settings(&self) -> anyhow::Result<Option<OidcSettings>> {
        if self.oidc_issuer.is_empty() {
            let others = [&self.oidc_audience, &self.oidc_groups_claim, &self.oidc_client_id];
            ensure!(others.iter().all(|it| it.is_none()), "the --oidc-… settings mean nothing without --oidc-issuer");
            return Ok(None);
        }
        let audience = (self.oidc_audience.clone().filter(|audience| !audience.is_empty()))
            .context("--oidc-issuer needs --oidc-audience, or its tokens for any other service would do here too")?;
        Ok(Some(OidcSettings {
            issuers: self.oidc_issuer.iter().map(|issuer| issuer.trim().into()).collect(),
            audience,
            role_claim: self.oidc_role_claim.clone(),
            groups_claim: self.oidc_groups_claim.clone(),
            authority: self.oidc_ca.clone(),
            client_id: self.oidc_client_id.clone(),
            scope: self.oidc_scope.clone(),
        }))
    }
}

impl Access {
    /// Refuses settings that leave a server more open than they seem to.
    pub fn authenticator(&self, process: &Process) -> anyhow::Result<Arc<Authenticator>> {
        let settings = Authentication {
            secret_key: self.token_secret_key.clone(),
            public_key: self.token_public_key.clone(),
            audience: self.token_audience.clone(),
            oidc: self.oidc.settings()?,
            password_file: self.basic_auth_file.clone(),
            client_authority: self.tls_client_ca.clone(),
            superusers: self.superuser.iter().cloned().collect(),
            metrics_roles: self.metrics_role.iter().cloned().collect(),
            legal_hold_roles: self.legal_hold_role.iter().cloned().collect(),
            read_only_roles: self.read_only_role.iter().cloned().collect(),
            proxy_roles: self.proxy_role.iter().cloned().collect(),
            anonymous_role: self.anonymous_role.clone(),
        };
        let lists =
            [&self.superuser, &self.metrics_role, &self.legal_hold_role, &self.read_only_role, &self.proxy_role];
        if let Some(role) =
            self.read_only_role.iter().find(|role| self.superuser.contains(role) || self.legal_hold_role.contains(role))
        {
            bail!("{role} is a --read-only-role, and so can be neither a --superuser nor a --legal-hold-role");
        }
        if self.anonymous_role.as_ref().is_some_and(|role| self.proxy_role.contains(role)) {
            bail!("the --anonymous-role cannot be a --proxy-role, or anyone could act as any role");
        }
        let names_roles = lists.iter().any(|roles| !roles.is_empty()) || self.anonymous_role.is_some();
        if names_roles && !settings.is_on() {
            bail!("roles mean nothing without authentication; add {WAYS}");
        }
        if !process.bind.to_canonical().is_loopback() && !self.allow_unauthenticated {
            let exposed = format!("--bind {} opens this server to anyone who can reach it", process.bind);
            if !settings.is_on() {
                bail!("{exposed}; add {WAYS}, or --allow-unauthenticated if that is meant");
            }
            if self.anonymous_role.as_ref().is_some_and(|role| self.superuser.contains(role)) {
                bail!("{exposed}, as the anonymous role is a superuser; add --allow-unauthenticated if that is meant");
            }
        }
        Ok(Authenticator::load(settings)?)
    }

    /// Puts a secret key that was given as `data:` in a private file, so that no other process's arguments show it.
    pub fn file_secret_in(&self, directory: &Path) -> anyhow::Result<Option<PathBuf>> {
        let Some(source @ KeySource::Inline(_)) = &self.token_secret_key else { return Ok(None) };
        let path = directory.join("inline-secret.key");
        let _ = std::fs::remove_file(&path);
        create_private(&path, &source.read()?).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Some(path))
    }
}
