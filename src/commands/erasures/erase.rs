//! `geminga topics erase` and `geminga namespaces erase`

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use geminga_wire::admin::{Erase, ErasedIn, Scope, StoredId, Unsearched, counted};
use serde::Serialize;

use super::keys::Keys;
use super::{await_end, print, require_complete};
use crate::cli::output::{remark, say};
use crate::commands::change::{Safety, ask};
use crate::commands::options::AdminOptions;
use crate::commands::policies::{OneNamespace, OneTopic};
use crate::commands::search::Progress;

#[derive(Args)]
#[command(group = ArgGroup::new("what").args(["key", "keys_from", "message_id"]).required(true).multiple(true))]
pub struct EraseInTopic {
    #[command(flatten)]
    of: OneTopic,
    /// SEGMENT:ENTRY, or SEGMENT:ENTRY:INDEX in a batch, as `topics find` shows it; repeat it for more
    #[arg(short, long, alias = "messageId", value_name = "ID", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["key", "keys_from"])]
    message_id: Vec<StoredId>,
    #[command(flatten)]
    flags: EraseFlags,
}

#[derive(Args)]
#[command(group = ArgGroup::new("what").args(["key", "keys_from"]).required(true).multiple(true))]
pub struct EraseInNamespace {
    #[command(flatten)]
    of: OneNamespace,
    #[command(flatten)]
    flags: EraseFlags,
}

#[derive(Args)]
struct EraseFlags {
    #[command(flatten)]
    keys: Keys,
    /// Wait until every holder has confirmed, and fail if any was out of reach
    #[arg(short, long, alias = "wait", conflicts_with = "dry_run")]
    wait_complete: bool,
    #[command(flatten)]
    safety: Safety,
}

#[derive(Default, Serialize)]
struct DryRun {
    messages: u64,
    topics: Vec<ErasedIn>,
    other_clusters: BTreeSet<String>,
}

impl DryRun {
    async fn gather(options: &AdminOptions, scope: Scope<'_>, mut erase: Erase) -> Result<Self> {
        let (admin, mut progress, mut run) = (options.admin()?, Progress::new(), Self::default());

        loop {
            let page =
                progress.unless_interrupted(async { Ok(admin.erasures().preview(scope, &erase).await?) }).await?;
            progress.note(page.progress, page.scanned_bytes, Unsearched::default());
            run.other_clusters.extend(page.other_clusters);
            run.topics.extend(page.topics);
            erase.after = page.next;
            if erase.after.is_none() {
                let topics = ErasedIn::totals(run.topics);
                return Ok(Self { messages: topics.iter().map(|it| it.messages).sum(), topics, ..run });
            }
        }
    }

    fn print(&self) -> Result<()> {
        say!("This would erase {} for good.", counted(self.messages, "message"))?;
        self.topics.iter().try_for_each(super::print_topic)?;
        self.other_clusters.iter().try_for_each(|cluster| say!("Cluster {cluster} would be told to erase too."))
    }
}

impl EraseFlags {
    async fn run(self, options: &AdminOptions, scope: Scope<'_>, message_ids: Vec<StoredId>) -> Result<()> {
        let erase = Erase { keys: self.keys.read().await?, message_ids, after: None };
        if self.safety.is_dry_run() || self.safety.asks() {
            let run = DryRun::gather(options, scope, erase.clone()).await?;
            if self.safety.is_dry_run() {
                return options.show(&run, |run| say!("Dry run: nothing was changed.").and_then(|()| run.print()));
            }
            run.print()?;
            ask(options).await?;
        }
        let admin = options.admin()?;
        let mut receipt = admin.erasures().erase(scope, &erase).await?;
        let id = receipt.id;
        if self.wait_complete {
            remark(format_args!("Erasure {id} is ordered, and goes on if you stop waiting."));
            receipt = await_end(&admin, receipt).await?;
            return options.show(&receipt, print).and_then(|()| require_complete(&receipt));
        }
        options.show(&receipt, |receipt| match receipt.hidden_at {
            Some(_) => {
                say!("Erasure {id} has hidden the messages, and goes on. For its receipt: geminga erasures show {id}")
            }
            None => print(receipt),
        })?;
        ensure!(
            receipt.hidden_at.is_some(),
            "some messages are not hidden yet; the erasure goes on: geminga erasures show {id}"
        );
        Ok(())
    }
}

impl EraseInTopic {
    pub async fn run(self, options: &AdminOptions) -> Result<()> {
        self.flags.run(options, Scope::Topic(&self.of.topic), self.message_id).await
    }
}

impl EraseInNamespace {
    pub async fn run(self, options: &AdminOptions) -> Result<()> {
        self.flags.run(options, Scope::Namespace(&self.of.namespace), Vec::new()).await
    }
}
