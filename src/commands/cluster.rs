//! Commands about the cluster as a whole: `clusters` and `deletion`.

use anyhow::Result;
use clap::{Args, Subcommand};
use geminga_wire::admin::{Cluster, Policy, PolicyChange, PolicyKind, Scope};

use super::change::Safety;
use super::options::AdminOptions;
use super::policies::{self, PolicyCommand, WholeCluster, WideCommand};
use crate::cli::output::{say, table};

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
    /// Where its clients connect: pulsar://HOST:PORT or pulsar+quic://HOST:PORT [default: as its admin API says]
    #[arg(long, value_name = "URL")]
    broker_url: Option<String>,
    /// Where they connect over TLS: pulsar+ssl://HOST:PORT
    #[arg(long, value_name = "URL")]
    broker_url_secure: Option<String>,
    /// Replicate by the TLS URLs, where there are both
    #[arg(long)]
    tls_enable: bool,
    /// On every broker: the PEM authority that signed its certificates [default: the system's]
    #[arg(long, value_name = "FILE")]
    tls_trust_certs_filepath: Option<String>,
    /// On every broker: the PEM certificate chain to show it
    #[arg(long, value_name = "FILE", requires = "tls_key_filepath")]
    tls_certificate_filepath: Option<String>,
    /// On every broker: that certificate's PEM key
    #[arg(long, value_name = "FILE", requires = "tls_certificate_filepath")]
    tls_key_filepath: Option<String>,
    /// The token to show it: token:TOKEN, or file:///PATH on every broker; beyond loopback it needs the TLS URLs
    #[arg(long, value_name = "TOKEN")]
    auth_parameters: Option<String>,
    /// Pulsar's class for tokens, which may be left out
    #[arg(long, value_name = "CLASS", requires = "auth_parameters")]
    auth_plugin: Option<String>,
}

impl ClusterFlags {
    fn record(&self) -> Cluster {
        Cluster {
            service_url: self.url.clone(),
            service_url_tls: self.url_secure.clone(),
            broker_service_url: self.broker_url.clone(),
            broker_service_url_tls: self.broker_url_secure.clone(),
            broker_client_tls_enabled: self.tls_enable,
            broker_client_trust_certs_file_path: self.tls_trust_certs_filepath.clone(),
            broker_client_certificate_file_path: self.tls_certificate_filepath.clone(),
            broker_client_key_file_path: self.tls_key_filepath.clone(),
            authentication_plugin: self.auth_plugin.clone(),
            authentication_parameters: self.auth_parameters.clone(),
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
    /// Record another cluster, so that namespaces can replicate to it
    Create(ClusterFlags),
    /// Replace a cluster's record, whole
    Update(ClusterFlags),
    /// Name the cluster that the clients of migrated namespaces are sent to
    UpdateClusterMigration {
        /// This cluster's name
        cluster: String,
        /// Send the clients of all namespaces there
        #[arg(long)]
        migrated: bool,
        /// Where its clients connect: pulsar://HOST:PORT
        #[arg(long, value_name = "URL")]
        broker_url: Option<String>,
        /// Where they connect over TLS: pulsar+ssl://HOST:PORT
        #[arg(long, value_name = "URL")]
        broker_url_secure: Option<String>,
    },
    /// Show where the clients of migrated namespaces are sent
    GetClusterMigration {
        /// This cluster's name
        cluster: String,
    },
    /// Forget another cluster
    Delete {
        /// The cluster's name
        cluster: String,
    },
    #[command(flatten)]
    Policy(PolicyCommand<WholeCluster>),
    #[command(flatten)]
    Wide(WideCommand<WholeCluster>),
}

fn describe_migration(is_whole: bool, to: Option<&Cluster>) -> String {
    let urls = to.into_iter().flat_map(|to| [&to.broker_service_url, &to.broker_service_url_tls]).flatten();
    match Vec::from_iter(urls.map(String::as_str)).join(" or ") {
        urls if urls.is_empty() => "No client is sent to another cluster.".into(),
        urls => format!("The clients of {} namespaces are sent to {urls}.", if is_whole { "all" } else { "migrated" }),
    }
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
                table(["FOR", "URL"], urls.into_iter().filter_map(|(whom, url)| Some([whom.into(), url.clone()?])))?;
                match (&at.authentication_parameters, &at.broker_client_certificate_file_path) {
                    (Some(_), _) => say!("Brokers show it a token."),
                    (None, Some(path)) => say!("Brokers show it the certificate {path}."),
                    (None, None) => Ok(()),
                }
            }),
            Self::UpdateClusterMigration { cluster, migrated, broker_url, broker_url_secure } => {
                let to = Cluster {
                    broker_service_url: broker_url,
                    broker_service_url_tls: broker_url_secure,
                    ..Cluster::default()
                };
                admin.set_migration(&cluster, migrated, &to).await?;
                options.show_done(describe_migration(migrated, Some(&to)))
            }
            Self::GetClusterMigration { cluster } => {
                let (migrated, to) = admin.migration(&cluster).await?;
                let state = serde_json::json!({"migrated": migrated, "migratedClusterUrl": to});
                options.show(&state, |_| say!("{}", describe_migration(migrated, to.as_ref())))
            }
            Self::Create(flags) => {
                admin.create_cluster(&flags.cluster, &flags.record()).await?;
                options.show_done(format!("Recorded the cluster {}.", flags.cluster))
            }
            Self::Update(flags) => {
                admin.update_cluster(&flags.cluster, &flags.record()).await?;
                options.show_done(format!("Updated the cluster {}.", flags.cluster))
            }
            Self::Delete { cluster } => {
                admin.delete_cluster(&cluster).await?;
                options.show_done(format!("Forgot the cluster {cluster}."))
            }
            Self::Policy(command) => command.run(options).await,
            Self::Wide(command) => command.run(options).await,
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
