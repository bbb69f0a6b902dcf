//! The commands that talk to a running cluster. They parse flags and print; the SDK does the rest.

mod annotations;
mod audit;
mod bookies;
mod brokers;
mod capacity;
mod certs;
mod change;
mod cluster;
mod config;
mod consume;
mod contexts;
mod credentials;
mod decoding;
mod erasures;
mod examples;
mod explain;
mod health;
mod holds;
mod import;
mod kafka;
mod login;
mod maintenance;
mod namespaces;
mod options;
mod partitions;
mod peek;
mod perf;
mod policies;
mod produce;
mod replication;
mod schemas;
mod search;
mod stats;
mod tenant_limits;
mod tenants;
mod tokens;
mod topics;
mod transactions;
mod undo;

use anyhow::Result;
use clap::Subcommand;

pub use self::examples::with_examples;
pub use self::health::{activate_format, confirm_clock, show_status};
pub use self::options::AdminOptions;
use self::options::Group;
use crate::cli::output;

#[derive(Subcommand)]
pub enum ClientCommand {
    /// Publish messages to a topic
    Produce(produce::Produce),
    /// Print a topic's messages
    Consume(consume::Consume),
    /// Measure throughput and latency, and check that every message arrives in order
    #[command(subcommand)]
    Perf(perf::PerfCommand),
    /// Manage tenants
    Tenants(Group<tenants::TenantsCommand>),
    /// Manage namespaces and their policies
    Namespaces(Group<namespaces::NamespacesCommand>),
    /// Manage topics, their subscriptions and their own policies
    Topics(Group<topics::TopicsCommand>),
    /// Show, upload, test and delete topics' schemas
    Schemas(Group<schemas::SchemasCommand>),
    /// Record other clusters, and manage this one's default policies
    Clusters(Group<cluster::ClustersCommand>),
    /// List and drain brokers, and check their health
    Brokers(Group<brokers::BrokersCommand>),
    /// List, decommission and rebalance bookies, and see what fills their disks
    Bookies(Group<bookies::BookiesCommand>),
    /// Pause or resume all deletion by policy
    Deletion(Group<cluster::DeletionCommand>),
    /// Keep all data of a tenant, a namespace or a topic, whatever policies and orders say
    LegalHolds(Group<holds::HoldsCommand>),
    /// List, show and verify the receipts of erasures
    Erasures(Group<erasures::ErasuresCommand>),
    /// List open transactions, and abort one that holds a topic back
    Transactions(Group<transactions::TransactionsCommand>),
    /// Read and verify the record of every deletion, policy change, grant, hold and undo
    Audit(Group<audit::AuditCommand>),
    /// Print the tenants, namespaces, topics, policies and grants as YAML
    Export(AdminOptions),
    /// Make the cluster match a file that `export` has written, or that you have
    Apply(config::Apply),
    /// Keep the addresses and credentials of several clusters, and choose one
    #[command(subcommand)]
    Context(contexts::ContextCommand),
    /// Copy settings, subscriptions and messages from a running Pulsar or Geminga
    Import(import::Import),
    /// End the import of a namespace: say what is ready, take the last positions, and open it to its clients
    CutOver(import::CutOver),
    /// Make keys and tokens for authentication
    #[command(subcommand)]
    Tokens(tokens::TokensCommand),
    /// Renew the certificates that `cluster init` or a standalone has made
    #[command(subcommand)]
    Certs(certs::CertsCommand),
    /// Sign in at the cluster's identity provider, in a browser on any machine
    Login(login::Login),
    /// Forget the tokens that `login` has stored
    Logout(AdminOptions),
    /// Show your role, and what it may do
    Whoami(AdminOptions),
    /// Work out the disk needed, from flags or from a namespace's rates and policies
    Capacity(capacity::Capacity),
    /// Print a script that makes a shell complete these commands, for its start-up file to load
    Completion {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl ClientCommand {
    /// `program` gives the whole command line.
    pub async fn run(self, program: fn() -> clap::Command) -> Result<()> {
        let outcome = match self {
            Self::Produce(command) => command.run().await,
            Self::Consume(command) => command.run().await,
            Self::Perf(command) => command.run().await,
            Self::Tenants(group) => group.command.run(&group.options).await,
            Self::Namespaces(group) => group.command.run(&group.options).await,
            Self::Topics(group) => group.command.run(&group.options).await,
            Self::Schemas(group) => group.command.run(&group.options).await,
            Self::Clusters(group) => group.command.run(&group.options).await,
            Self::Brokers(group) => group.command.run(&group.options).await,
            Self::Bookies(group) => group.command.run(&group.options).await,
            Self::Deletion(group) => group.command.run(&group.options).await,
            Self::LegalHolds(group) => group.command.run(&group.options).await,
            Self::Erasures(group) => group.command.run(&group.options).await,
            Self::Transactions(group) => group.command.run(&group.options).await,
            Self::Audit(group) => group.command.run(&group.options).await,
            Self::Export(options) => config::export(&options).await,
            Self::Apply(command) => command.run().await,
            Self::Context(command) => command.run(),
            Self::Import(command) => command.run().await,
            Self::CutOver(command) => command.run().await,
            Self::Tokens(command) => command.run(),
            Self::Certs(command) => command.run(),
            Self::Login(command) => command.run().await,
            Self::Logout(options) => login::log_out(&options).await,
            Self::Whoami(options) => tokens::whoami(&options).await,
            Self::Capacity(command) => command.run().await,
            Self::Completion { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut program(), "geminga", &mut script);
                output::line(&script)
            }
        };
        output::unless_closed(outcome)
    }
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::cli::arguments::normalize_argument;

    #[derive(Parser)]
    struct Program {
        #[command(subcommand)]
        _command: ClientCommand,
    }

    fn parse(line: &str) -> Result<Program, clap::Error> {
        let words = std::iter::once("geminga").chain(line.split(' '));
        Program::try_parse_from(words.map(|word| normalize_argument(word.into())))
    }

    #[test]
    fn every_command_and_flag_has_help() {
        fn check(command: &clap::Command) {
            for argument in command.get_arguments() {
                assert!(argument.get_help().is_some(), "{command} {}", argument.get_id());
            }
            for subcommand in command.get_subcommands() {
                assert!(subcommand.get_about().is_some(), "{subcommand}");
                check(subcommand);
            }
        }
        Program::command().debug_assert();
        check(&Program::command());
    }

    #[test]
    fn pulsar_admin_lines_parse() {
        for line in [
            "namespaces set-retention a/b --time -1 --size 5M --dry-run --json",
            "namespaces --json --admin-url http://localhost:1 set-retention -t 7d -s -1 a/b",
            "clusters set-retention -t 0 -s 0",
            "topics set-message-ttl t -ttl 10m",
            "topics set-backlog-quota t -t message_age -lt=1h -p producer_exception",
            "namespaces set-persistence a/b -e 3 -w 3 -a 2 -r 0",
            "topics reset-cursor t -s s -t 2026-01-01T00:00:00Z",
            "topics expire-messages t -s s -m 3:4",
            "capacity --window 7d --rate 10M/s --write-quorum 3",
        ] {
            assert_eq!(parse(line).err().map(|error| error.to_string()), None, "{line}");
        }
    }

    #[test]
    fn the_examples_parse_and_are_shown() {
        for line in examples::EXAMPLES.lines() {
            assert_eq!(parse(line).err().map(|error| error.to_string()), None, "{line}");
        }
        let help = with_examples(Program::command()).try_get_matches_from(["geminga", "topics", "compact", "--help"]);
        assert!(help.unwrap_err().to_string().contains("geminga topics compact prices"));
    }

    #[test]
    fn incomplete_or_ambiguous_lines_are_refused() {
        for line in [
            "namespaces set-retention a/b --time 7 --size 5M",
            "namespaces set-retention a/b --time 7d --size 500",
            "namespaces set-retention a/b --time 7d",
            "namespaces set-retention a/b --time 7d --from-kafka server.properties",
            "topics reset-cursor t -s s",
            "topics expire-messages t -s s -t 1h -m 3:4",
            "capacity --window 7d",
        ] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}
