//! `geminga topics`

use anyhow::{Context, Result};
use clap::{ArgGroup, Args, Subcommand};
use geminga_client::Start;
use geminga_wire::admin::{Policy, PolicyChange, PolicyKind, Scope, StoredId, Target, TopicAction};

use super::annotations::AnnotationCommand;
use super::change::Safety;
use super::erasures::EraseInTopic;
use super::maintenance::MaintenanceCommand;
use super::options::AdminOptions;
use super::partitions::PartitionsCommand;
use super::peek::PeekCommand;
use super::policies::{OneTopic, PolicyCommand};
use super::replication::ReplicationCommand;
use super::search::{SearchCommand, remark_on_batch};
use super::undo::{TopicUndoCommand, show_deleted};
use super::{explain, health, policies, stats};
use crate::cli::{output, values};

#[derive(Subcommand)]
pub enum TopicsCommand {
    /// List a namespace's topics
    List {
        /// The namespace, as tenant/namespace [with --deleted, default: all]
        #[arg(required_unless_present = "deleted")]
        namespace: Option<String>,
        /// List the deleted topics that can come back instead, and until when
        #[arg(long)]
        deleted: bool,
    },
    /// Create a topic, which its first producer or consumer would do too
    Create(OneTopic),
    /// Close a topic on its broker; its clients connect again by themselves
    Unload(OneTopic),
    /// Show a topic's rates, sizes, producers and subscriptions
    #[command(visible_alias = "partitioned-stats")]
    Stats {
        #[command(flatten)]
        of: OneTopic,
        /// Also for each partition
        #[arg(long)]
        per_partition: bool,
    },
    /// Show a topic's segments and cursors, in JSON
    StatsInternal(OneTopic),
    /// Say what holds a topic's data, until when, and what would free it
    Explain(OneTopic),
    /// List what has gone from a topic, when and why
    Deletions(OneTopic),
    /// Stop policies from deleting or skipping a topic's messages; only a superuser stops its namespace's cap
    PauseDeletion(OneTopic),
    /// Lift a topic's own pause of deletion
    ResumeDeletion {
        #[command(flatten)]
        of: OneTopic,
        #[command(flatten)]
        safety: Safety,
    },
    /// Say what keeps a topic from being opened or read, and what it has lost
    Recover {
        #[command(flatten)]
        of: OneTopic,
        /// Write off, for good, whatever the bookies that answer now cannot supply; consumers are told of the gap
        #[arg(long)]
        accept_loss: bool,
    },
    /// Erase keys or single messages from every copy, for good, and get a receipt
    Erase(EraseInTopic),
    /// List a topic's subscriptions
    Subscriptions(OneTopic),
    /// Create a subscription
    CreateSubscription {
        #[command(flatten)]
        on: OneSubscription,
        /// Where it starts: earliest, latest or SEGMENT:ENTRY
        #[arg(short = 'm', long = "messageId", value_name = "ID", default_value = "latest")]
        #[arg(value_parser = values::start)]
        start: Start,
    },
    #[command(flatten)]
    Partitions(PartitionsCommand),
    #[command(flatten)]
    Maintenance(MaintenanceCommand),
    #[command(flatten)]
    Undo(TopicUndoCommand),
    #[command(flatten)]
    Peek(PeekCommand),
    #[command(flatten)]
    Search(SearchCommand),
    #[command(flatten)]
    Replication(ReplicationCommand),
    #[command(flatten)]
    Annotation(AnnotationCommand<OneTopic>),
    #[command(flatten)]
    Action(ActionCommand),
    #[command(flatten)]
    Policy(PolicyCommand<OneTopic>),
}

impl TopicsCommand {
    pub async fn run(self, options: &AdminOptions) -> Result<()> {
        let admin = options.admin()?;
        match self {
            Self::List { namespace: Some(namespace), deleted: false } => {
                options.show_names(admin.topics(&namespace).await?)
            }
            Self::List { namespace, .. } => {
                let scope = namespace.as_deref().map_or(Scope::Cluster, Scope::Namespace);
                show_deleted(options, admin.undo().deleted(scope).await?, false)
            }
            Self::Undo(command) => command.run(options).await,
            Self::Create(OneTopic { topic }) => {
                admin.create_topic(&topic).await?;
                options.show_done(format!("Created the topic {topic}."))
            }
            Self::Unload(OneTopic { topic }) => {
                admin.unload_topic(&topic).await?;
                options.show_done(format!("Unloaded the topic {topic}."))
            }
            Self::Stats { of: OneTopic { topic }, per_partition } if admin.partitions(&topic).await? > 0 => {
                let mut stats = admin.partitioned_stats(&topic).await?;
                stats.partitions.retain(|_, _| per_partition);
                options.show(&stats, stats::print_partitioned)
            }
            Self::Stats { of, .. } => options.show(&admin.stats(&of.topic).await?, stats::print),
            Self::StatsInternal(OneTopic { topic }) => output::json(&admin.internal_stats(&topic).await?),
            Self::Partitions(command) => command.run(options).await,
            Self::Maintenance(command) => command.run(options).await,
            Self::Erase(command) => command.run(options).await,
            Self::Peek(command) => command.run(options).await,
            Self::Search(command) => command.run(options).await,
            Self::Replication(command) => command.run(options).await,
            Self::Annotation(command) => command.run(options).await,
            Self::Explain(OneTopic { topic }) => {
                options.show(&admin.explain_topic(&topic).await?, explain::print_topic)
            }
            Self::Deletions(OneTopic { topic }) => {
                options.show(&admin.deletions(&topic).await?, |deletions| explain::print_deletions(deletions))
            }
            Self::PauseDeletion(OneTopic { topic }) => {
                let pause = PolicyChange::Set(Policy::DeletionPaused(true));
                policies::apply(options, Scope::Topic(&topic), pause, &Safety::UNNEEDED).await?;
                if let Some(cap) = admin.policies(Scope::Topic(&topic)).await?.cap_despite_pause {
                    output::remark(format!("The namespace's cap still applies, unless a superuser pauses: {cap}."));
                }
                Ok(())
            }
            Self::ResumeDeletion { of: OneTopic { topic }, safety } => {
                let resume = PolicyChange::Remove(PolicyKind::DeletionPaused);
                policies::apply(options, Scope::Topic(&topic), resume, &safety).await
            }
            Self::Recover { of: OneTopic { topic }, accept_loss } => {
                health::recover(options, &topic, accept_loss).await
            }
            Self::Subscriptions(OneTopic { topic }) => options.show_names(admin.subscriptions(&topic).await?),
            Self::CreateSubscription { on: OneSubscription { of: OneTopic { topic }, subscription }, start } => {
                admin.create_subscription(&topic, &subscription, start).await?;
                options.show_done(format!("Created the subscription {subscription} on the topic {topic}."))
            }
            Self::Action(command) => {
                let (OneTopic { topic }, action, safety) = command.into_parts()?;
                safety.act_on_topic(options, &topic, action.clone()).await?;
                if let TopicAction::Acknowledge { subscription, id, whole_batch: false } = action {
                    remark_on_batch(options, &topic, subscription, id).await;
                }
                Ok(())
            }
            Self::Policy(command) => command.run(options).await,
        }
    }
}

#[derive(Args)]
pub struct OneSubscription {
    #[command(flatten)]
    of: OneTopic,
    /// The subscription's name
    #[arg(short, long)]
    subscription: String,
}

// The commands that can drop data.
#[derive(Subcommand)]
pub enum ActionCommand {
    /// Delete a subscription
    Unsubscribe {
        #[command(flatten)]
        on: OneSubscription,
        /// Even if it has consumers
        #[arg(short, long)]
        force: bool,
        #[command(flatten)]
        safety: Safety,
    },
    /// Acknowledge a subscription's next entries
    Skip {
        #[command(flatten)]
        on: OneSubscription,
        /// How many entries; a batch is one entry
        #[arg(short = 'n', long, allow_negative_numbers = true)]
        count: u64,
        #[command(flatten)]
        safety: Safety,
    },
    /// Move a subscription past one message, which also cancels a delayed one
    Acknowledge {
        #[command(flatten)]
        on: OneSubscription,
        /// SEGMENT:ENTRY, or SEGMENT:ENTRY:INDEX in a batch, as `topics find` shows it
        #[arg(short, long, alias = "messageId", value_name = "ID")]
        message_id: StoredId,
        /// Move it past all that is left of the message's batch
        #[arg(long)]
        whole_batch: bool,
        #[command(flatten)]
        safety: Safety,
    },
    /// Acknowledge everything for a subscription
    ClearBacklog {
        #[command(flatten)]
        on: OneSubscription,
        #[command(flatten)]
        safety: Safety,
    },
    /// Acknowledge a subscription's older messages
    #[command(group = ArgGroup::new("before").required(true))]
    ExpireMessages {
        #[command(flatten)]
        on: OneSubscription,
        /// Those older than this: an age such as 1h, or an RFC 3339 time
        #[arg(short, long = "expireTime", group = "before", value_parser = values::moment)]
        time: Option<Target>,
        /// Those before this message: SEGMENT:ENTRY or latest
        #[arg(short = 'm', long = "messageId", alias = "position", group = "before")]
        #[arg(value_parser = values::message_id)]
        id: Option<Target>,
        #[command(flatten)]
        safety: Safety,
    },
    /// Acknowledge every subscription's older messages
    ExpireMessagesAllSubscriptions {
        #[command(flatten)]
        of: OneTopic,
        /// Those older than this: an age such as 1h, or an RFC 3339 time
        #[arg(short, long = "expireTime", value_parser = values::moment)]
        time: Target,
        #[command(flatten)]
        safety: Safety,
    },
    /// Move a subscription forward or back
    #[command(group = ArgGroup::new("to").required(true))]
    ResetCursor {
        #[command(flatten)]
        on: OneSubscription,
        /// To this long ago, such as 1h, or to an RFC 3339 time
        #[arg(short, long, group = "to", value_parser = values::moment)]
        time: Option<Target>,
        /// To this message: earliest, latest or SEGMENT:ENTRY
        #[arg(short = 'm', long = "messageId", group = "to", value_parser = values::message_id)]
        id: Option<Target>,
        #[command(flatten)]
        safety: Safety,
    },
    /// Delete a topic's older messages, whatever holds them
    Trim {
        #[command(flatten)]
        of: OneTopic,
        /// The first message that stays: SEGMENT:ENTRY, an age such as 1h, or an RFC 3339 time
        #[arg(long, value_name = "TIME|ID", value_parser = values::moment_or_message_id)]
        before: Target,
        /// Delete them from the compacted view too
        #[arg(long)]
        compacted: bool,
        #[command(flatten)]
        safety: Safety,
    },
    /// Delete all of a topic's messages, whatever holds them, and those of its compacted view
    Truncate {
        #[command(flatten)]
        of: OneTopic,
        #[command(flatten)]
        safety: Safety,
    },
    /// Delete a topic with its partitions, messages and subscriptions
    Delete {
        #[command(flatten)]
        of: OneTopic,
        /// Even if it has producers or consumers
        #[arg(short, long)]
        force: bool,
        #[command(flatten)]
        safety: Safety,
    },
}

impl ActionCommand {
    fn into_parts(self) -> Result<(OneTopic, TopicAction, Safety)> {
        Ok(match self {
            Self::Unsubscribe { on, force, safety } => {
                (on.of, TopicAction::Unsubscribe { subscription: on.subscription, force }, safety)
            }
            Self::Skip { on, count, safety } => {
                (on.of, TopicAction::Skip { subscription: on.subscription, entries: count }, safety)
            }
            Self::Acknowledge { on, message_id: id, whole_batch, safety } => {
                (on.of, TopicAction::Acknowledge { subscription: on.subscription, id, whole_batch }, safety)
            }
            Self::ClearBacklog { on, safety } => {
                (on.of, TopicAction::ClearBacklog { subscription: Some(on.subscription) }, safety)
            }
            Self::ExpireMessages { on, time, id, safety } => {
                let before = time.or(id).context("give --expireTime or --messageId")?;
                (on.of, TopicAction::Expire { subscription: Some(on.subscription), before }, safety)
            }
            Self::ExpireMessagesAllSubscriptions { of, time, safety } => {
                (of, TopicAction::Expire { subscription: None, before: time }, safety)
            }
            Self::ResetCursor { on, time, id, safety } => {
                let to = time.or(id).context("give --time or --messageId")?;
                (on.of, TopicAction::ResetCursor { subscription: on.subscription, to }, safety)
            }
            Self::Trim { of, before, compacted: false, safety } => (of, TopicAction::Trim { before }, safety),
            Self::Trim { of, before, compacted: true, safety } => (of, TopicAction::TrimCompacted { before }, safety),
            Self::Truncate { of, safety } => (of, TopicAction::TrimCompacted { before: Target::Latest }, safety),
            Self::Delete { of, force, safety } => (of, TopicAction::Delete { force }, safety),
        })
    }
}
