//! `geminga context`: the addresses and credentials of several clusters, in a file of the user's.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use clap::{Args, Subcommand};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::credentials::{Credentials, variable};
use crate::cli::output::{self, say};

#[derive(Subcommand)]
pub enum ContextCommand {
    /// Record a cluster's addresses, and the files that hold your credentials for it
    Add {
        /// What to call it; a context of that name is replaced
        name: String,
        /// The admin address of any broker, or of several: http://a:8080,b:8080
        #[arg(long, value_name = "URL")]
        admin_url: String,
        /// The address for `produce`, `consume` and `perf`: pulsar://a:6650,b:6650
        #[arg(long)]
        url: Option<String>,
        #[command(flatten)]
        credentials: Box<Credentials>,
        #[command(flatten)]
        output: Output,
    },
    /// Have every command go to this cluster, unless it is given an address
    Use {
        /// Its name
        name: String,
        #[command(flatten)]
        output: Output,
    },
    /// List the contexts, and mark the one in use
    List(Output),
    /// Forget a context
    Remove {
        /// Its name
        name: String,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(Args)]
pub struct Output {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Context {
    pub(super) admin_url: String,
    pub(super) url: Option<String>,
    #[serde(default)]
    pub(super) credentials: Credentials,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Contexts {
    current: Option<String>,
    contexts: BTreeMap<String, Context>,
}

pub(super) fn path() -> Option<PathBuf> {
    let home = variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".config")));
    variable("GEMINGA_CONTEXTS").map(PathBuf::from).or_else(|| Some(home?.join("geminga/contexts.toml")))
}

/// A missing file reads as an empty one.
pub(super) fn read_file<T: Default + DeserializeOwned>(path: Option<PathBuf>) -> Result<T> {
    let Some(path) = path else { return Ok(T::default()) };
    let read = match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(T::default()),
        read => read
            .map_err(anyhow::Error::from)
            .and_then(|bytes| Ok(toml::from_str(&encoding_rs::UTF_8.decode(&bytes).0)?)),
    };
    read.with_context(|| format!("cannot read {}", path.display()))
}

pub(super) fn to_write(path: Option<PathBuf>) -> Result<PathBuf> {
    let path = std::path::absolute(path.context("there is no home directory; set GEMINGA_CONTEXTS to a file")?)?;
    std::fs::create_dir_all(path.parent().unwrap_or(&path))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

/// Whole or not at all, and for its owner only.
pub(super) fn write_file(path: Option<PathBuf>, content: &impl Serialize) -> Result<()> {
    let path = to_write(path)?;
    let write = || -> Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        draft.write_all(toml::to_string(content)?.as_bytes())?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(&path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

impl Contexts {
    fn read() -> Result<Self> {
        read_file(path())
    }

    fn get(&self, name: &str) -> Result<&Context> {
        self.contexts.get(name).with_context(|| format!("there is no context {name:?}; see `geminga context list`"))
    }
}

/// The context that a command goes by. An address that is given takes none, so no credentials follow it there.
pub(super) fn chosen(name: Option<&str>, address: Option<&str>) -> Result<Option<(String, Context)>> {
    match (name, address) {
        (Some(name), Some(address)) => {
            bail!("both the context {name} and the address {address} are given, by a flag or a variable; give one")
        }
        (None, Some(_)) => Ok(None),
        _ => {
            let all = Contexts::read()?;
            name.or(all.current.as_deref()).map(|name| Ok((name.into(), all.get(name)?.clone()))).transpose()
        }
    }
}

impl ContextCommand {
    pub fn run(self) -> Result<()> {
        let mut all = Contexts::read()?;
        let (message, output) = match self {
            Self::List(output) => return list(&all, &output),
            Self::Add { name, admin_url, url, credentials, output } => {
                geminga_client::Admin::builder(&admin_url).build()?;
                all.contexts
                    .insert(name.clone(), Context { admin_url, url, credentials: credentials.with_whole_paths()? });
                (format!("Added the context {name}."), output)
            }
            Self::Use { name, output } => {
                let message = format!("Commands now go to {name}, at {}.", all.get(&name)?.admin_url);
                all.current = Some(name);
                if variable("GEMINGA_ADMIN_URL").or(variable("GEMINGA_URL")).is_some() {
                    output::remark("GEMINGA_ADMIN_URL or GEMINGA_URL is set, and counts instead until you unset it.");
                }
                (message, output)
            }
            Self::Remove { name, output } => {
                all.get(&name)?;
                all.contexts.remove(&name);
                all.current.take_if(|current| *current == name);
                (format!("Removed the context {name}."), output)
            }
        };
        write_file(path(), &all)?;
        if output.json { output::json(&json!({ "message": message })) } else { say!("{message}") }
    }
}

fn list(Contexts { current, contexts }: &Contexts, output: &Output) -> Result<()> {
    let rows = contexts.iter().map(|(name, context)| (name, current.as_ref() == Some(name), context));
    if output.json {
        let row = |(name, is_current, it): (_, _, &Context)| json!({"name": name, "is_current": is_current, "admin_url": it.admin_url, "url": it.url});
        return output::json(&Vec::from_iter(rows.map(row)));
    }
    let rows = rows.map(|(name, is_current, it)| {
        [
            if is_current { "*" } else { "" }.into(),
            name.clone(),
            it.admin_url.clone(),
            it.url.clone().unwrap_or_default(),
        ]
    });
    output::table(["USED", "NAME", "ADMIN URL", "URL"], rows)
}
