//! Commands about the cluster as a whole: `clusters` and `deletion`.

use anyhow::Result;
use clap::{Args, Subcommand};
use geminga_wire::admin::{Cluster, Policy, PolicyChange, PolicyKind, Scope};

use super::change::Safety;
use super::options::AdminOptions;
use super::output::table;
use super::policies::{self, CreationCommand, PolicyCommand, WholeCluster};

#[derive(Args)]
pub struct ClusterFlags {
    /// The cluster's name
    cluster: String,
    /// Its admin API: http://HOST:PORT
    #[arg(long)]
    url: Option<String>,
    /// Its admin API over TLS: https://HOST:PORT
    #[arg(long, value_name = "URL")]
    url_secure: Option<String>,
    /// Where its clients connect: pulsar://HOST:PORT
    #[arg(long, value_name = "URL")]
    broker_url: Option<String>,
    /// Where they connect over TLS: pulsar+ssl://HOST:PORT
    #[arg(long, value_name = "URL")]
    broker_url_secure: Option<String>,
}

impl ClusterFlags {
    fn addresses(&self) -> Cluster {
        Cluster {
            service_url: self.url.clone(),
            service_url_tls: self.url_secure.clone(),
            broker_service_url: self.broker_url.clone(),
            broker_service_url_tls: self.broker_url_secure.clone(),
        }
    }
}

#[derive(Subcommand)]
pub enum ClustersCommand {
    /// List the clusters
    List,
    /// Show a cluster's addresses
    Get {
        /// The cluster's name
        cluster: String,
    },
    /// Record another cluster's addresses; nothing is replicated to it
    Create(ClusterFlags),
    /// Replace a cluster's addresses
    Update(ClusterFlags),
    /// Forget another cluster
    Delete {
        /// The cluster's name
        cluster: String,
    },
    #[command(flatten)]
    Policy(PolicyCommand<WholeCluster>),
    #[command(flatten)]
    Creation(CreationCommand<WholeCluster>),
}

impl ClustersCommand {
    pub async fn run(self, options: &AdminOptions) -> Result<()> {
        let admin = options.admin()?;
        match self {
            Self::List => options.show_names(admin.clusters().await?),
            Self::Get { cluster } => options.show(&admin.cluster(&cluster).await?, |at| {
                let urls = [
                    ("admin", &at.service_url),
                    ("admin", &at.service_url_tls),
                    ("clients", &at.broker_service_url),
                    ("clients", &at.broker_service_url_tls),
                ];
                table(["FOR", "URL"], urls.into_iter().filter_map(|(whom, url)| Some([whom.into(), url.clone()?])))
            }),
            Self::Create(flags) => {
                admin.create_cluster(&flags.cluster, &flags.addresses()).await?;
                options.show_done(format!("Recorded the cluster {}.", flags.cluster))
            }
            Self::Update(flags) => {
                admin.update_cluster(&flags.cluster, &flags.addresses()).await?;
                options.show_done(format!("Updated the cluster {}.", flags.cluster))
            }
            Self::Delete { cluster } => {
                admin.delete_cluster(&cluster).await?;
                options.show_done(format!("Forgot the cluster {cluster}."))
            }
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
