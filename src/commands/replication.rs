//! The commands of `geminga topics` that concern other clusters.

use anyhow::Result;
use clap::{ArgGroup, Subcommand};
use geminga_wire::Position;
use serde_json::json;

use super::options::AdminOptions;
use super::policies::OneTopic;
use crate::cli::output::{say, table};

#[derive(Subcommand)]
pub enum ReplicationCommand {
    /// Say which clusters a topic spans, whatever its namespace does; its messages go to the others from now on
    SetReplicationClusters {
        #[command(flatten)]
        of: OneTopic,
        /// Their names, with this cluster's
        #[arg(short, long, required = true, value_name = "A,B", value_delimiter = ',')]
        clusters: Vec<String>,
    },
    /// List the clusters that a topic spans
    GetReplicationClusters(OneTopic),
    /// Have a topic span its namespace's clusters again
    RemoveReplicationClusters(OneTopic),
    /// Have a subscription's acknowledgements cross to the topic's other clusters, or end that
    #[command(group = ArgGroup::new("switch").required(true))]
    SetReplicatedSubscriptionStatus {
        #[command(flatten)]
        of: OneTopic,
        /// The subscription's name
        #[arg(short, long)]
        subscription: String,
        /// Replicate it
        #[arg(short, long, group = "switch")]
        enable: bool,
        /// Replicate it no longer
        #[arg(short, long, group = "switch")]
        disable: bool,
    },
    /// Say whether a subscription is replicated
    GetReplicatedSubscriptionStatus {
        #[command(flatten)]
        of: OneTopic,
        /// The subscription's name
        #[arg(short, long)]
        subscription: String,
    },
    /// Give the id here of a message that was imported or replicated, from its id in the other cluster
    TranslateId {
        #[command(flatten)]
        of: OneTopic,
        /// The id there: LEDGER:ENTRY; what follows, such as a batch index, is the same here
        #[arg(short = 'm', long = "message-id", alias = "messageId", value_name = "ID", value_parser = foreign_id)]
        id: (Position, String),
        /// The cluster that has given it [default: the one that the topic was imported from]
        #[arg(long, value_name = "CLUSTER")]
        from_cluster: Option<String>,
    },
}

/// Clients print the partition and the batch index after the entry, each in its own order.
fn foreign_id(text: &str) -> Result<(Position, String), String> {
    let (position, rest) = text.split_at(text.match_indices(':').nth(1).map_or(text.len(), |(at, _)| at));
    Ok((position.parse()?, rest.into()))
}

impl ReplicationCommand {
    pub async fn run(self, options: &AdminOptions) -> Result<()> {
        let admin = options.admin()?;
        match self {
            Self::SetReplicationClusters { of: OneTopic { topic }, clusters } => {
                admin.set_topic_clusters(&topic, Some(&clusters)).await?;
                options.show_done(format!("The topic {topic} spans {}.", clusters.join(", ")))
            }
            Self::GetReplicationClusters(OneTopic { topic }) => options.show_names(admin.topic_clusters(&topic).await?),
            Self::RemoveReplicationClusters(OneTopic { topic }) => {
                admin.set_topic_clusters(&topic, None).await?;
                options.show_done(format!("The topic {topic} spans its namespace's clusters."))
            }
            Self::SetReplicatedSubscriptionStatus { of: OneTopic { topic }, subscription, enable, .. } => {
                admin.set_replicated_subscription(&topic, &subscription, enable).await?;
                let state = if enable { "replicated" } else { "not replicated" };
                options.show_done(format!("The subscription {subscription} of the topic {topic} is {state}."))
            }
            Self::GetReplicatedSubscriptionStatus { of: OneTopic { topic }, subscription } => {
                options.show(&admin.replicated_subscription_status(&topic, &subscription).await?, |status| {
                    table(["TOPIC", "REPLICATED"], status.iter().map(|(name, is_on)| [name.clone(), is_on.to_string()]))
                })
            }
            Self::TranslateId { of: OneTopic { topic }, id: (position, rest), from_cluster } => {
                let id = format!("{}{rest}", admin.translate_id(&topic, position, from_cluster.as_deref()).await?);
                options.show(&json!({ "id": id }), |_| say!("{id}"))
            }
        }
    }
}
