//! `geminga namespaces`

use anyhow::Result;
use clap::Subcommand;
use geminga_wire::admin::NamespaceAction;

use super::annotations::{AnnotationCommand, SubscriptionGrantCommand};
use super::change::Safety;
use super::erasures::EraseInNamespace;
use super::explain;
use super::options::AdminOptions;
use super::policies::{OneNamespace, PolicyCommand, WideCommand};
use super::undo::{NamespaceUndoCommand, show_deleted};

#[derive(Subcommand)]
pub enum NamespacesCommand {
    /// List a tenant's namespaces
    List {
        /// The tenant's name
        tenant: String,
        /// List the deleted namespaces that can come back instead, and until when
        #[arg(long)]
        deleted: bool,
    },
    /// Create a namespace
    Create(OneNamespace),
    /// Delete a namespace
    Delete {
        /// tenant/namespace
        namespace: String,
        /// Delete its topics too
        #[arg(short, long)]
        force: bool,
        #[command(flatten)]
        safety: Safety,
    },
    /// List a namespace's topics
    Topics(OneNamespace),
    /// Close all of a namespace's topics; their clients connect again by themselves
    Unload(OneNamespace),
    /// List the hash ranges of a namespace's bundles
    Bundles(OneNamespace),
    /// Halve a bundle, so that its topics can go to two brokers
    SplitBundle {
        /// tenant/namespace
        namespace: String,
        /// As `namespaces bundles` shows it
        #[arg(short, long)]
        bundle: String,
        /// Taken for Pulsar's sake; a split always unloads the bundle's topics
        #[arg(short, long)]
        unload: bool,
    },
    /// Acknowledge everything on all of a namespace's topics
    ClearBacklog {
        /// tenant/namespace
        namespace: String,
        /// Only for subscriptions of this name [default: all]
        #[arg(short, long, visible_alias = "sub")]
        subscription: Option<String>,
        #[command(flatten)]
        safety: Safety,
    },
    /// Erase keys from every copy of all of a namespace's topics, for good, and get a receipt
    Erase(EraseInNamespace),
    /// Say which clusters a namespace spans; its messages go to the others from now on
    SetClusters {
        /// tenant/namespace
        namespace: String,
        /// Their names, with this cluster's
        #[arg(short, long, required = true, value_name = "A,B", value_delimiter = ',')]
        clusters: Vec<String>,
        #[command(flatten)]
        safety: Safety,
    },
    /// List the clusters that a namespace spans
    GetClusters(OneNamespace),
    /// Send a namespace's clients to the cluster that `clusters update-cluster-migration` has named, or end that
    UpdateMigrationState {
        /// tenant/namespace
        namespace: String,
        /// Send them there; without this, no more are sent
        #[arg(long)]
        migrated: bool,
    },
    /// Rank a namespace's topics by the disk they take, and say what holds each
    Explain(OneNamespace),
    #[command(flatten)]
    Undo(NamespaceUndoCommand),
    #[command(flatten)]
    Annotation(AnnotationCommand<OneNamespace>),
    #[command(flatten)]
    SubscriptionGrant(SubscriptionGrantCommand),
    #[command(flatten)]
    Policy(PolicyCommand<OneNamespace>),
    #[command(flatten)]
    Wide(WideCommand<OneNamespace>),
}

impl NamespacesCommand {
    pub async fn run(self, options: &AdminOptions) -> Result<()> {
        let admin = options.admin()?;
        match self {
            Self::List { tenant, deleted: true } => {
                show_deleted(options, admin.undo().deleted_in_tenant(&tenant).await?, true)
            }
            Self::Undo(command) => command.run(options).await,
            Self::List { tenant, .. } => options.show_names(admin.namespaces(&tenant).await?),
            Self::Create(OneNamespace { namespace }) => {
                admin.create_namespace(&namespace).await?;
                options.show_done(format!("Created the namespace {namespace}."))
            }
            Self::Delete { namespace, force, safety } => {
                safety.act_on_namespace(options, &namespace, NamespaceAction::Delete { force }).await
            }
            Self::Topics(OneNamespace { namespace }) => options.show_names(admin.topics(&namespace).await?),
            Self::ClearBacklog { namespace, subscription, safety } => {
                safety.act_on_namespace(options, &namespace, NamespaceAction::ClearBacklog { subscription }).await
            }
            Self::SetClusters { namespace, clusters, safety } => {
                safety.act_on_namespace(options, &namespace, NamespaceAction::SetClusters { clusters }).await
            }
            Self::GetClusters(OneNamespace { namespace }) => {
                options.show_names(admin.namespace_clusters(&namespace).await?)
            }
            Self::UpdateMigrationState { namespace, migrated } => {
                admin.set_namespace_migrated(&namespace, migrated).await?;
                let state = if migrated { "are sent to the other cluster" } else { "are served here" };
                options.show_done(format!("The clients of {namespace} {state}."))
            }
            Self::Explain(OneNamespace { namespace }) => {
                options.show(&admin.explain_namespace(&namespace).await?, explain::print_namespace)
            }
            Self::Unload(OneNamespace { namespace }) => {
                admin.unload_namespace(&namespace).await?;
                options.show_done(format!("Unloaded the namespace {namespace}."))
            }
            Self::Bundles(OneNamespace { namespace }) => options.show_names(admin.bundles(&namespace).await?),
            Self::SplitBundle { namespace, bundle, unload: _ } => {
                admin.split_bundle(&namespace, &bundle).await?;
                options.show_done(format!("Split the bundle {bundle} of {namespace} in two."))
            }
            Self::Erase(command) => command.run(options).await,
            Self::Annotation(command) => command.run(options).await,
            Self::SubscriptionGrant(command) => command.run(options).await,
            Self::Policy(command) => command.run(options).await,
            Self::Wide(command) => command.run(options).await,
        }
    }
}
