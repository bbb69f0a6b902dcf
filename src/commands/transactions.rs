//! `geminga transactions`

use anyhow::{Result, ensure};
use clap::Subcommand;
use geminga_wire::admin::{TransactionId, TransactionInfo, TransactionState};

use super::change::{Safety, ask};
use super::options::AdminOptions;
use crate::cli::output::{self, say};

#[derive(Subcommand)]
pub enum TransactionsCommand {
    /// List the open transactions, the oldest first
    List {
        /// Only those that send to this topic, or acknowledge in it
        #[arg(long)]
        topic: Option<String>,
    },
    /// Show a transaction's role, deadline, topics and subscriptions
    Show {
        /// Its id, as `explain` or a client's log gives it
        id: TransactionId,
    },
    /// Discard all that a transaction has sent, and deliver again what it has acknowledged
    Abort {
        /// Its id
        id: TransactionId,
        #[command(flatten)]
        safety: Safety,
    },
    /// Commit a transaction that is in doubt after a restore
    Commit {
        /// Its id
        id: TransactionId,
        #[command(flatten)]
        safety: Safety,
    },
}

fn print(one: &TransactionInfo) -> Result<()> {
    say!(
        "Transaction {} is {}{}.",
        one.id,
        one.state,
        one.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default()
    )?;
    say!(
        "Opened: {}{}",
        output::time(one.opened_at),
        one.role.as_ref().map(|role| format!(", by {role}")).unwrap_or_default()
    )?;
    match (one.state, one.deadline) {
        (TransactionState::Open, Some(deadline)) => say!("Times out: {}", output::time(deadline))?,
        (TransactionState::InDoubt, _) => say!(
            "Restored metadata has forgotten its outcome. Run `geminga transactions commit {0}` if its client was told \
             of a commit, and otherwise `geminga transactions abort {0}`.",
            one.id
        )?,
        _ => {}
    }
    one.topics.iter().try_for_each(|topic| say!("  sends to {topic}"))?;
    one.subscriptions.iter().try_for_each(|(topic, names)| say!("  acknowledges in {topic} for {}", names.join(", ")))
}

async fn end(options: &AdminOptions, id: TransactionId, safety: &Safety, commits: bool) -> Result<()> {
    let admin = options.admin()?;
    if safety.is_dry_run() || safety.asks() {
        let found = admin.transactions().get(id).await?;
        let may_end = found.state == TransactionState::InDoubt || (found.state == TransactionState::Open && !commits);
        ensure!(may_end, "transaction {id} is {}, so nothing would change", found.state);
        let effect = match commits {
            true => "All that it has sent would become readable.",
            false => "All that it has sent would be discarded, and what it has acknowledged would be delivered again.",
        };
        if safety.is_dry_run() {
            return options
                .show(&found, |found| print(found).and_then(|()| say!("Dry run: nothing was changed. {effect}")));
        }
        print(&found).and_then(|()| say!("{effect}"))?;
        ask(options).await?;
    }
    let ended = if commits { admin.transactions().commit(id).await? } else { admin.transactions().abort(id).await? };
    options.show(&ended, print)
}

impl TransactionsCommand {
    pub async fn run(self, options: &AdminOptions) -> Result<()> {
        match self {
            Self::List { topic } => {
                options.show(&options.admin()?.transactions().list(topic.as_deref()).await?, |all| {
                    let row = |one: &TransactionInfo| {
                        [
                            one.id.to_string(),
                            one.state.to_string(),
                            one.role.clone().unwrap_or_default(),
                            output::time(one.opened_at),
                            one.deadline.map(output::time).unwrap_or_default(),
                            one.topics.len().to_string(),
                            one.subscriptions.values().map(Vec::len).sum::<usize>().to_string(),
                        ]
                    };
                    output::table(
                        ["ID", "STATE", "ROLE", "OPENED", "TIMES OUT", "TOPICS", "SUBSCRIPTIONS"],
                        all.iter().map(row),
                    )
                })
            }
            Self::Show { id } => options.show(&options.admin()?.transactions().get(id).await?, print),
            Self::Abort { id, safety } => end(options, id, &safety, false).await,
            Self::Commit { id, safety } => end(options, id, &safety, true).await,
        }
    }
}
