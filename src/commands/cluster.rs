//! Commands about the cluster as a whole: `clusters` and `deletion`.

use anyhow::Result;
use clap::Subcommand;
use geminga_wire::admin::{Policy, PolicyChange, PolicyKind, Scope};

use super::change::Safety;
use super::options::AdminOptions;
use super::policies::{self, CreationCommand, PolicyCommand, WholeCluster};

#[derive(Subcommand)]
pub enum ClustersCommand {
    /// List the clusters
    List,
    #[command(flatten)]
    Policy(PolicyCommand<WholeCluster>),
    #[command(flatten)]
    Creation(CreationCommand<WholeCluster>),
}

impl ClustersCommand {
    pub async fn run(self, options: &AdminOptions) -> Result<()> {
        match self {
            Self::List => options.show_names(options.admin()?.clusters().await?),
            Self::Policy(command) => command.run(options).await,
            Self::Creation(command) => command.run(options).await,
        }
    }
}

#[derive(Subcommand)]
pub enum DeletionCommand {
    /// Stop every policy from deleting or skipping messages
    Pause {
        /// tenant/namespace [default: the whole cluster]
        namespace: Option<String>,
    },
    /// Enforce the policies again
    Resume {
        /// tenant/namespace [default: the whole cluster]
        namespace: Option<String>,
        #[command(flatten)]
        safety: Safety,
    },
}

impl DeletionCommand {
    pub async fn run(self, options: &AdminOptions) -> Result<()> {
        let (namespace, change, safety) = match self {
            Self::Pause { namespace } => (namespace, PolicyChange::Set(Policy::DeletionPaused(true)), Safety::UNNEEDED),
            Self::Resume { namespace, safety } => (namespace, PolicyChange::Remove(PolicyKind::DeletionPaused), safety),
        };
        let scope = namespace.as_deref().map_or(Scope::Cluster, Scope::Namespace);
        policies::apply(options, scope, change, &safety).await
    }
}
