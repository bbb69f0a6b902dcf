//! The commands that work on the metadata store itself, and need no broker.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use geminga_bookie::records::LIVE_BOOKIES;
use geminga_metadata::inspect::{describe, kind_of};
use geminga_metadata::{Backup, Item, Metadata, PAGE_ITEMS};
use geminga_wire::admin::counted;
use geminga_wire::clock::{Clock, SystemClock};
use geminga_wire::cluster::certificates::Certificates;
use geminga_wire::cluster::{ClusterTransport, DirectoryLock};
use geminga_wire::http::{self, Method};
use geminga_wire::units::{format_duration, format_size};
use serde::Serialize;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::rebuild::Rebuild;
use super::standalone::RUNNING_FILE;
use super::store_options::{Intent, StoreOptions};
use crate::cli::output::{self, say};
use crate::commands::AdminOptions;

const BACKUP_TIMEOUT: Duration = Duration::from_secs(600);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub enum MetadataCommand {
    /// Write a consistent copy of the store, which may be in use, to one file
    Backup {
        /// The file to write; it replaces an earlier backup of that name
        file: PathBuf,
        #[command(flatten)]
        store: StoreOptions,
        #[command(flatten)]
        options: Box<AdminOptions>,
    },
    /// List the backups that brokers have written to their --backup-url
    Backups(AdminOptions),
    /// Fill an empty store from what the bookies and the offload store have, with deletion paused
    Rebuild(Rebuild),
    /// Fill an empty store from a backup, with deletion paused; stop every broker and bookie first
    Restore {
        /// A file that `geminga metadata backup` wrote
        file: PathBuf,
        #[command(flatten)]
        options: Options,
    },
    /// Give up on the bookie of a stopped standalone whose directory is lost, so that it starts without it
    RetireBookie {
        /// Its id, as the refused start names it
        bookie: String,
        /// Every message that only it had is lost
        #[arg(long, required = true)]
        accept_loss: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Count the store's keys by kind, or show those under a prefix
    Inspect {
        /// The start of the keys to show, such as /topics/; / shows all
        prefix: Option<String>,
        #[command(flatten)]
        options: Options,
    },
}

#[derive(Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    store: StoreOptions,
}

impl MetadataCommand {
    pub async fn run(self) -> Result<()> {
        let outcome = match self {
            Self::Backup { file, store, options } => backup(file, &store, &options).await,
            Self::Backups(options) => list_backups(&options).await,
            Self::Rebuild(command) => command.run().await,
            Self::Restore { file, options } => restore(file, &options).await,
            Self::RetireBookie { bookie, options, .. } => retire_bookie(&bookie, &options).await,
            Self::Inspect { prefix: None, options } => summarize(&options).await,
            Self::Inspect { prefix: Some(prefix), options } => show(&prefix, &options).await,
        };
        output::unless_closed(outcome)
    }
}

/// Says now and then how far a long run has come.
pub(super) fn progress(words: impl Fn(usize) -> String) -> impl FnMut(usize) {
    let mut last = Instant::now();
    move |count| {
        if last.elapsed() >= PROGRESS_INTERVAL {
            last = Instant::now();
            output::remark(words(count));
        }
    }
}

fn report(backup: &Backup) -> serde_json::Value {
    let Backup { cluster_id, taken_at, revision, items, .. } = backup;
    json!({"clusterId": cluster_id, "takenAt": taken_at, "revision": revision, "keys": items.len(), "bytes": backup.bytes()})
}

fn amount(backup: &Backup) -> String {
    let (keys, bytes) = (counted(backup.items.len() as u64, "key"), format_size(backup.bytes()));
    format!("{keys} ({bytes}) of cluster {}", backup.cluster_id)
}

/// A running standalone has its store to itself. Its own certificates let it be asked for a backup.
async fn from_running_standalone(directory: &Path) -> Option<Result<Backup>> {
    let address: String = serde_json::from_slice(&tokio::fs::read(directory.join(RUNNING_FILE)).await.ok()?).ok()?;
    DirectoryLock::acquire(directory).err()?;
    Some(
        async {
            let dialer = ClusterTransport::Tls.dialer(&Certificates::load(&directory.join("certs"))?);
            let url = format!("https://{address}/admin/geminga/internal/backup");
            Ok(Backup::read(
                &http::request(&*dialer, Method::GET, &url, Default::default(), BACKUP_TIMEOUT).await?[..],
            )?)
        }
        .await,
    )
}

/// With the name of where it comes from.
async fn take_backup(store: &StoreOptions, options: &AdminOptions) -> Result<(Backup, String)> {
    if store.is_default(!options.names_a_cluster()) {
        let hint = "cannot back up through a broker's --admin-url; else give --certs DIR, --metadata etcd://…, or a --data-dir";
        let file = options.admin()?.backup_metadata().await.context(hint)?;
        return Ok((Backup::read(&file[..])?, options.describe_cluster().await?));
    }
    if let Some(directory) = store.data_dir()
        && let Some(taken) = from_running_standalone(directory).await
    {
        let name = format!("the standalone in {}", directory.display());
        return Ok((taken.with_context(|| format!("cannot back up {name}"))?, name));
    }
    let store = store.open(Intent::Read).await?;
    let taken = Backup::take(&store.metadata, SystemClock.now(), progress(|count| format!("Read {count} keys"))).await;
    Ok((taken.with_context(|| format!("cannot back up {store}"))?, store.to_string()))
}

async fn list_backups(options: &AdminOptions) -> Result<()> {
    options.show(&options.admin()?.backups().await?, |status| {
        let Some(interval) = status.interval_ms else {
            return say!("No backups are made. Start the brokers with --backup-url.");
        };
        say!("A backup is made every {}.", format_duration(interval))?;
        status.error.iter().try_for_each(|error| say!("The last try failed: {error}"))?;
        let rows = status.backups.iter().map(|it| [it.name.clone(), output::time(it.taken_at), format_size(it.bytes)]);
        output::table(["NAME", "TAKEN", "SIZE"], rows)
    })
}

async fn backup(file: PathBuf, store: &StoreOptions, options: &AdminOptions) -> Result<()> {
    let ((backup, store), name) = (take_backup(store, options).await?, file.display().to_string());
    let written = spawn_blocking(move || backup.write_to(&file).map(|()| backup)).await?;
    let backup = written.with_context(|| format!("cannot write {name}"))?;
    if options.json {
        return output::json(&report(&backup));
    }
    say!("Wrote {}, as of revision {} of {store}, to {name}.", amount(&backup), backup.revision)
}

async fn restore(file: PathBuf, options: &Options) -> Result<()> {
    let name = file.display().to_string();
    let read = spawn_blocking(move || Backup::read_from(&file)).await?;
    let mut backup = read.with_context(|| format!("cannot restore from {name}"))?;
    let (report, amount) = (report(&backup), amount(&backup));
    backup.items = geminga_ledger::restore::adapt(backup.items, SystemClock.now())?;

    let (store, total) = (options.store.open(Intent::Fill).await?, backup.items.len());
    let restored = backup.restore(&store.metadata, progress(|count| format!("Wrote {count} of {total} keys"))).await;
    restored.with_context(|| format!("cannot restore into {store}"))?;
    if options.json {
        return output::json(&report);
    }
    say!("Restored {amount}, as of {}, into {store}.", output::time(backup.taken_at))?;
    say!("All deletion is paused. Start the nodes, check the policies, and then run: geminga deletion resume")
}

async fn retire_bookie(id: &str, options: &Options) -> Result<()> {
    let store = options.store.open(Intent::Read).await?;
    let is_running = store.metadata.get(&format!("{LIVE_BOOKIES}{id}")).await?.is_some();
    ensure!(options.store.is_stopped() || !is_running, "bookie {id} is running; see `geminga bookies decommission`");
    ensure!(geminga_bookie::retire(&store.metadata, id).await?, "{store} knows no bookie {id:?}");
    if options.json {
        return output::json(&json!({"retired": id}));
    }
    say!("Retired bookie {id}. Its topics open without its messages, and tell their subscriptions of the gap.")
}

/// Holds one page at a time, and tells `visit` whether each key is leased.
async fn scan(metadata: &Metadata, prefix: &str, mut visit: impl FnMut(&Item, bool) -> Result<()>) -> Result<()> {
    let mut after = String::new();
    loop {
        let mut page = metadata.list(prefix, &after, PAGE_ITEMS).await?;
        page.items.iter().try_for_each(|item| visit(item, page.leased.contains(&item.key)))?;
        let Some(last) = page.items.pop().filter(|_| page.has_more) else { return Ok(()) };
        after = last.key;
    }
}

#[derive(Clone, Copy, Default, Serialize)]
struct Tally {
    keys: u64,
    bytes: u64,
}

async fn summarize(options: &Options) -> Result<()> {
    let store = options.store.open(Intent::Read).await?;
    let (mut kinds, mut total) = (BTreeMap::<String, Tally>::new(), Tally::default());
    let mut progress = progress(|count| format!("Read {count} keys"));
    let count = |item: &Item, _| {
        for tally in [kinds.entry(kind_of(&item.key)).or_default(), &mut total] {
            tally.keys += 1;
            tally.bytes += (item.key.len() + item.value.len()) as u64;
        }
        progress(total.keys as usize);
        Ok(())
    };
    scan(&store.metadata, "/", count).await?;
    if options.json {
        return output::json(&json!({"keys": total.keys, "bytes": total.bytes, "kinds": kinds}));
    }
    say!("{store} holds {} ({}).", counted(total.keys, "key"), format_size(total.bytes))?;
    let rows = kinds.into_iter().map(|(kind, tally)| [kind, tally.keys.to_string(), format_size(tally.bytes)]);
    output::table(["KIND", "KEYS", "SIZE"], rows)
}

async fn show(prefix: &str, options: &Options) -> Result<()> {
    let store = options.store.open(Intent::Read).await?;
    let prefix = format!("/{}", prefix.strip_prefix('/').unwrap_or(prefix));
    let (mut rows, mut is_empty) = (Vec::new(), true);
    let print = |Item { key, value, revision }: &Item, is_leased| {
        let (bytes, value) = (value.len() as u64, describe(key, value));
        is_empty = false;
        if options.json {
            rows.push(json!({"key": key, "revision": revision, "bytes": bytes, "leased": is_leased, "value": value}));
            return Ok(());
        }
        say!("{key}  revision {revision}, {}{}  {value}", format_size(bytes), if is_leased { ", leased" } else { "" })
    };
    scan(&store.metadata, &prefix, print).await?;
    if options.json {
        return output::json(&rows);
    }
    if is_empty {
        output::remark(format!("No key starts with {prefix}."));
    }
    Ok(())
}
