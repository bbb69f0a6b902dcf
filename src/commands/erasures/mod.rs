//! `geminga erasures`

mod erase;
mod keys;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use geminga_client::{Admin, ErrorKind};
use geminga_wire::Backoff;
use geminga_wire::admin::{ErasedIn, ErasureId, ErasureReceipt, ErasureState, counted};
use tokio::time::Instant;

pub use self::erase::{EraseInNamespace, EraseInTopic};
use self::keys::Keys;
use super::options::AdminOptions;
use crate::cli::output::{self, remark, say};

/// It outlasts a broker's restart.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(60);
/// A wait says what it is for once it has lasted this long.
const QUIET_WAIT: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub enum ErasuresCommand {
    /// List erasures, the newest first
    List {
        /// How many
        #[arg(short = 'n', long, default_value = "100", value_parser = clap::value_parser!(u64).range(1..))]
        count: u64,
    },
    /// Show an erasure's receipt; with --json, as a file that `verify` takes
    Show {
        /// The erasure
        id: ErasureId,
        /// Wait until every holder has confirmed, and fail if any was out of reach
        #[arg(short, long, alias = "wait")]
        wait_complete: bool,
    },
    /// Check that a receipt is signed by the cluster and complete, and that it is for the keys that you give
    Verify {
        /// An erasure's id, or a file from `erasures show --json`
        #[arg(value_name = "ID|FILE")]
        receipt: String,
        /// The cluster's key, from `erasures public-key`; a file can then be checked without the cluster
        #[arg(long, value_name = "HEX")]
        public_key: Option<String>,
        #[command(flatten)]
        keys: Keys,
    },
    /// Print the key that this cluster's receipts are checked with
    PublicKey,
}

fn print_topic(ErasedIn { topic, messages, opaque_batches }: &ErasedIn) -> Result<()> {
    let opaque = (*opaque_batches > 0).then(|| format!("; batches that cannot be looked into: {opaque_batches}"));
    say!("  {topic}: {}{}", counted(*messages, "message"), opaque.unwrap_or_default())
}

fn named_in(receipt: &ErasureReceipt) -> String {
    if receipt.keys > 0 { counted(receipt.keys, "key") } else { counted(receipt.message_ids.len() as u64, "id") }
}

fn print(receipt: &ErasureReceipt) -> Result<()> {
    let state = match receipt.state {
        ErasureState::Hiding => "has not hidden everything yet",
        ErasureState::Erasing => "has hidden the messages, and waits for their holders",
        ErasureState::Suspended => "is suspended",
        ErasureState::Complete => "is complete",
        ErasureState::Incomplete => "has ended, but some copies were out of reach",
    };
    say!("Erasure {}, of {} in {}, {state}.", receipt.id, named_in(receipt), receipt.scope)?;
    receipt.problem.iter().try_for_each(|problem| say!("It is held up: {problem}"))?;
    let by = receipt.role.as_ref().map(|role| format!(", by {role}")).unwrap_or_default();
    let from = receipt.ordered_in.as_ref().map(|cluster| format!(", for cluster {cluster}")).unwrap_or_default();
    say!("Ordered: {}{by}{from}", output::time(receipt.ordered_at))?;
    receipt.hidden_at.iter().try_for_each(|time| say!("Hidden:  {}", output::time(*time)))?;
    receipt.ended_at.iter().try_for_each(|time| say!("Ended:   {}", output::time(*time)))?;
    say!(
        "Found:   {}{}",
        counted(receipt.messages, "message"),
        if receipt.state.has_ended() { "" } else { " so far" }
    )?;
    receipt.topics.iter().try_for_each(print_topic)?;
    let rows = receipt.holders.iter().map(|holder| {
        let waiting = || format!("no{}", holder.problem.as_ref().map_or("t yet".into(), |why| format!(": {why}")));
        [holder.to_string(), holder.confirmed_at.map_or_else(waiting, output::time)]
    });
    output::table(["HOLDER", "CONFIRMED"], rows)?;
    receipt.out_of_reach.iter().try_for_each(|what| say!("Out of reach: {what}"))
}

fn require_complete(receipt: &ErasureReceipt) -> Result<()> {
    ensure!(
        receipt.state == ErasureState::Complete,
        "erasure {} is not complete: its state is {}",
        receipt.id,
        receipt.state
    );
    Ok(())
}

async fn await_end(admin: &Admin, mut receipt: ErasureReceipt) -> Result<ErasureReceipt> {
    let (began, mut backoff, mut told) = (Instant::now(), Backoff::from_millis(20, 500), None);
    let mut answered_at = began;
    while !receipt.state.has_ended() {
        let unconfirmed = receipt.holders.iter().find(|holder| holder.confirmed_at.is_none());
        let reason = unconfirmed
            .map(|it| format!("{it}{}", it.problem.as_ref().map(|why| format!(": {why}")).unwrap_or_default()));
        let reason = receipt.problem.clone().or(reason).filter(|_| began.elapsed() >= QUIET_WAIT);
        if let Some(reason) = reason.filter(|reason| told.as_ref() != Some(reason)) {
            remark(format_args!("Waiting: {}", told.insert(reason)));
        }
        backoff.wait().await;
        match admin.erasures().get(receipt.id).await {
            Ok(latest) => (receipt, answered_at) = (latest, Instant::now()),
            Err(error)
                if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutcomeUnknown)
                    && answered_at.elapsed() < OUTAGE_PATIENCE => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(receipt)
}

async fn read_receipt(path: PathBuf) -> Result<ErasureReceipt> {
    let read = async {
        let fields: serde_json::Value =
            serde_json::from_str(&encoding_rs::UTF_8.decode(&tokio::fs::read(&path).await?).0)?;
        let receipt: ErasureReceipt = serde_json::from_value(fields.clone())?;
        // The signature says nothing of a field that this program would pass over.
        ensure!(serde_json::json!(receipt) == fields, "it has a field that no receipt of this release has");
        Ok(receipt)
    };
    read.await.with_context(|| format!("{} is neither an erasure's id nor a receipt's file", path.display()))
}

impl ErasuresCommand {
    pub async fn run(self, options: &AdminOptions) -> Result<()> {
        let admin = options.admin()?;
        match self {
            Self::List { count } => {
                let mut page = admin.erasures().list(None).await?;
                let mut receipts = page.receipts;
                while page.next.is_some() && (receipts.len() as u64) < count {
                    page = admin.erasures().list(page.next).await?;
                    receipts.extend(page.receipts);
                }
                receipts.truncate(count as usize);
                let row = |it: &ErasureReceipt| {
                    [
                        it.id.to_string(),
                        output::time(it.ordered_at),
                        it.state.to_string(),
                        it.scope.clone(),
                        named_in(it),
                        it.messages.to_string(),
                    ]
                };
                options.show(&receipts, |all| {
                    output::table(["ID", "ORDERED", "STATE", "IN", "OF", "MESSAGES"], all.iter().map(row))
                })
            }
            Self::Show { id, wait_complete: false } => options.show(&admin.erasures().get(id).await?, print),
            Self::Show { id, .. } => {
                let receipt = await_end(&admin, admin.erasures().get(id).await?).await?;
                options.show(&receipt, print).and_then(|()| require_complete(&receipt))
            }
            Self::Verify { receipt, public_key, keys } => {
                let receipt = match receipt.parse() {
                    Ok(id) => admin.erasures().get(id).await?,
                    Err(_) => read_receipt(receipt.into()).await?,
                };
                let public_key = match public_key {
                    Some(given) => given,
                    None => admin.erasures().public_key().await?,
                };
                ensure!(
                    receipt.is_signed_by(public_key.trim()),
                    "the signature does not fit: the receipt was changed, or is another cluster's"
                );
                let keys = keys.read().await?;
                ensure!(
                    keys.is_empty() || receipt.is_for_keys(&keys),
                    "the receipt is sound, but it is not for exactly these keys"
                );
                options.show(&receipt, |receipt| {
                    let keys = if keys.is_empty() { "" } else { ", and it is for these keys" };
                    say!("Cluster {} has signed this receipt{keys}.", receipt.cluster).and_then(|()| print(receipt))
                })?;
                require_complete(&receipt)
            }
            Self::PublicKey => options.show(&admin.erasures().public_key().await?, |key| say!("{key}")),
        }
    }
}
