//! Flags that many commands share: where the cluster is, and how to print.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use geminga_client::{Admin, Client};
use serde::Serialize;

use super::contexts;
use super::credentials::Credentials;
use crate::cli::output::{self, say};

pub const DEFAULT_ADMIN_URL: &str = "http://127.0.0.1:8080";
pub const DEFAULT_URL: &str = "pulsar://127.0.0.1:6650";

/// A family of admin commands.
#[derive(Args)]
pub struct Group<C: Subcommand> {
    #[command(flatten)]
    pub options: AdminOptions,
    #[command(subcommand)]
    pub command: C,
}

#[derive(Args)]
pub struct AdminOptions {
    /// The admin address of any broker, or of several: http://a:8080,b:8080 [default: the context's, or http://127.0.0.1:8080]
    #[arg(long, global = true, display_order = 900, value_name = "URL")]
    #[arg(env = "GEMINGA_ADMIN_URL")]
    admin_url: Option<String>,
    /// The cluster, as `geminga context add` has named it [default: the one in use]
    #[arg(long, global = true, display_order = 900, value_name = "NAME", env = "GEMINGA_CONTEXT")]
    context: Option<String>,
    /// Print JSON
    #[arg(long, global = true, display_order = 901)]
    pub json: bool,
    #[command(flatten)]
    credentials: Credentials,
}

impl AdminOptions {
    /// The address, the credentials, and the name of the context that they come from.
    pub(super) fn target(&self) -> Result<(String, Credentials, Option<String>)> {
        Ok(match contexts::chosen(self.context.as_deref(), self.admin_url.as_deref())? {
            Some((name, context)) => (context.admin_url, self.credentials.or(context.credentials), Some(name)),
            None => (self.admin_url.as_deref().unwrap_or(DEFAULT_ADMIN_URL).into(), self.credentials.clone(), None),
        })
    }

    /// Where the context says that clients connect.
    pub(super) fn context_url(&self) -> Result<Option<String>> {
        Ok(contexts::chosen(self.context.as_deref(), self.admin_url.as_deref())?.and_then(|(_, context)| context.url))
    }

    pub fn names_a_cluster(&self) -> bool {
        self.admin_url.is_some() || self.context.is_some()
    }

    pub fn admin(&self) -> Result<Admin> {
        let (url, credentials, _) = self.target()?;
        credentials.admin(&url)
    }

    /// Which cluster this is, for whoever is about to confirm something.
    pub async fn describe_cluster(&self) -> Result<String> {
        let ((url, _, context), name) = (self.target()?, self.admin()?.whoami().await?.cluster);
        let context = context.map(|context| format!(" (context {context})")).unwrap_or_default();
        Ok(format!("{} at {url}{context}", format!("cluster {name}").trim_end()))
    }

    /// Prints a value as JSON or, by default, for people.
    pub fn show<T: Serialize>(&self, value: &T, in_words: impl FnOnce(&T) -> Result<()>) -> Result<()> {
        if self.json { output::json(value) } else { in_words(value) }
    }

    pub fn show_names(&self, names: Vec<String>) -> Result<()> {
        self.show(&names, |names| names.iter().try_for_each(|name| say!("{name}")))
    }

    /// Confirms a change that has nothing more to report.
    pub fn show_done(&self, message: String) -> Result<()> {
        self.show(&serde_json::json!({ "message": message }), |_| say!("{message}"))
    }
}

#[derive(Args)]
pub struct ServiceOptions {
    /// The address of any broker, or of several: pulsar://a:6650,b:6650 [default: the context's, or pulsar://127.0.0.1:6650]
    #[arg(long, env = "GEMINGA_URL")]
    url: Option<String>,
    /// The cluster, as `geminga context add` has named it [default: the one in use]
    #[arg(long, value_name = "NAME", env = "GEMINGA_CONTEXT")]
    context: Option<String>,
    /// Use the brokers' addresses with this name in their --advertised-listeners
    #[arg(long, value_name = "NAME", env = "GEMINGA_LISTENER_NAME")]
    listener_name: Option<String>,
    #[command(flatten)]
    credentials: Credentials,
}

impl ServiceOptions {
    pub async fn connect(&self) -> Result<Client> {
        let client = match contexts::chosen(self.context.as_deref(), self.url.as_deref())? {
            Some((name, context)) => {
                let url =
                    context.url.with_context(|| format!("the context {name} has no --url; add it again with one"))?;
                self.credentials.or(context.credentials).client(&url, Some(&context.admin_url))?
            }
            None => self.credentials.client(self.url.as_deref().unwrap_or(DEFAULT_URL), None)?,
        };
        Ok(self.listener_name.iter().fold(client, |client, name| client.listener_name(name)).connect().await?)
    }

    /// With the same credentials.
    pub fn admin_at(&self, admin_url: &str) -> Result<Admin> {
        match contexts::chosen(self.context.as_deref(), self.url.as_deref())? {
            Some((_, it)) if admin_url == DEFAULT_ADMIN_URL => self.credentials.or(it.credentials).admin(&it.admin_url),
            _ => self.credentials.admin(admin_url),
        }
    }
}
