//! An operator who uses the admin API while the faults go on.

use std::time::Duration;

use geminga_bookie::records::{BookieLifecycle, BookieRecord, KNOWN_BOOKIES};
use geminga_client::{Admin, ErrorKind, Result};
use geminga_wire::admin::{BookieAction, Policy, Scope, Target, TenantLimit, TopicAction};

use crate::chance::{pick, spread};
use crate::features::{Feature, met};
use crate::machine::Role;
use crate::nodes::HTTP_PORT;
use crate::plan::{self, TopicPlan};
use crate::trace::sleep;
use crate::world::world;
use crate::{abroad, faults, harm, safeguards, singles, trace};

const PATIENCE: Duration = Duration::from_secs(8);
pub const PARTITIONS_MAX: u32 = 4;
const RECOVERY_PATIENCE: u64 = 40_000;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Unload,
    Inspect,
    Trim,
    Skip,
    DeleteTopic,
    SetRetention,
    SetQuorum,
    PauseDeletion,
    DrainBroker,
    SplitBundle,
    Decommission,
    /// Of a bookie that is only down for now.
    Retire,
    Rebalance,
    Offload,
    Compact,
    AddPartition,
    Hold,
    SetUndoWindow,
    Undelete,
    /// Before any client has made it anew, with luck.
    DeleteAndUndelete,
    Restore,
    SetTenantLimit,
    AbortTransaction,
    Search,
    Acknowledge,
    Erase,
}

impl Action {
    pub const ALL: &[Self] = &[
        Self::Unload,
        Self::Inspect,
        Self::Trim,
        Self::Skip,
        Self::DeleteTopic,
        Self::SetRetention,
        Self::SetQuorum,
        Self::PauseDeletion,
        Self::DrainBroker,
        Self::SplitBundle,
        Self::Decommission,
        Self::Retire,
        Self::Rebalance,
        Self::Offload,
        Self::Compact,
        Self::AddPartition,
        Self::Hold,
        Self::SetUndoWindow,
        Self::Undelete,
        Self::DeleteAndUndelete,
        Self::Restore,
        Self::SetTenantLimit,
        Self::AbortTransaction,
        Self::Search,
        Self::Acknowledge,
        Self::Erase,
    ];

    async fn take(self, admin: &Admin, topic: usize) -> Result<()> {
        let plan @ TopicPlan { name, namespace, subscriptions, .. } = &world().plan.topics[topic];
        let (part, is_partitioned) = (&plan.first_part(), plan.has(Feature::Partitions));
        let set = |policy| admin.set_policy(Scope::Namespace(namespace), policy);
        let act = async |name: &str, action| admin.act_on_topic(name, &action).await.map(drop);
        match self {
            Self::Unload => admin.unload_topic(name).await,
            Self::Inspect => match fastrand::u8(..6) {
                0 => admin.stats(part).await.map(drop),
                1 => admin.explain_topic(name).await.map(drop),
                2 => admin.bookie_usage().await.map(drop),
                3 => admin.cluster_status().await.map(drop),
                4 => admin.recover_topic(part).await.map(drop),
                _ => admin.preview_on_topic(name, &TopicAction::Trim { before: Target::Latest }).await.map(drop),
            },
            Self::Trim => {
                let Some((name, position)) = world().oracle().any_position(topic) else { return Ok(()) };
                world().oracle().permits[topic].allow_trim(position);
                let before = Target::At(position);
                let trim = pick(&[TopicAction::Trim { before }, TopicAction::TrimCompacted { before }]);
                act(&name, trim).await.inspect(|()| met(topic, Feature::Trims))
            }
            Self::Skip => {
                let Some(subscription) = fastrand::choice(subscriptions) else { return Ok(()) };
                world().oracle().permits[topic].has_skipped = true;
                act(part, TopicAction::Skip { subscription: subscription.name.clone(), entries: spread(1, 30) }).await
            }
            // It would be made again without partitions, which the other cluster's has.
            Self::DeleteTopic if is_partitioned && plan.is_replicated => Ok(()),
            Self::Compact if plan.has(Feature::Compaction) => admin.compact(name).await,
            Self::AddPartition if is_partitioned => {
                admin.grow_partitioned_topic(name, PARTITIONS_MAX.min(admin.partitions(name).await? + 1)).await
            }
            Self::Compact | Self::AddPartition => Ok(()),
            Self::DeleteTopic => {
                world().oracle().permits[topic].deletions += if is_partitioned { PARTITIONS_MAX } else { 1 };
                act(name, TopicAction::Delete { force: true }).await
            }
            Self::SetRetention => {
                let retention = plan::retention();
                world().oracle().permits[topic].retentions.push(retention);
                set(Policy::Retention(retention)).await
            }
            Self::SetQuorum => set(Policy::Persistence(pick(&world().plan.quorums))).await,
            Self::DrainBroker if fastrand::bool() => admin.drain_broker(world().any(Role::Broker).name).await.map(drop),
            Self::DrainBroker => admin.resume_broker(world().any(Role::Broker).name).await.map(drop),
            Self::Decommission | Self::Retire => {
                let bookie = world().any(Role::Bookie);
                let Some(id) = world().oracle().bookie_on(&world().drive_of(bookie)) else { return Ok(()) };
                let action = match self {
                    Self::Retire if bookie.process().is_none() && harm::may_harm(bookie) => BookieAction::Retire,
                    Self::Decommission if fastrand::bool() => BookieAction::Decommission,
                    _ => BookieAction::Recommission,
                };
                note!(info, "{action:?} {id}");
                admin.act_on_bookie(&id, action).await
            }
            Self::SplitBundle => {
                let hash = format!("{:#010x}", (geminga_wire::stable_hash(&[part.as_bytes()]) as u32).rotate_right(4));
                let bundles = admin.bundles(namespace).await?;
                let bundle = bundles.iter().rfind(|bundle| bundle[..hash.len()] <= *hash).unwrap();
                admin.split_bundle(namespace, bundle).await.inspect(|()| trace::count("bundles split"))
            }
            Self::Rebalance => admin.rebalance_bookies().await.map(drop),
            Self::Offload => admin.offload(part, pick(&[0, 0, 2000])).await,
            Self::PauseDeletion => set(Policy::DeletionPaused(fastrand::bool())).await,
            Self::Hold => safeguards::change_hold(admin, topic).await,
            Self::SetUndoWindow => safeguards::set_undo_window(admin, topic).await,
            Self::Undelete => safeguards::undelete(admin, topic).await,
            Self::DeleteAndUndelete if !plan.has_undo_window() => {
                let Some(other) = world().plan.topics.iter().position(TopicPlan::has_undo_window) else {
                    return Ok(());
                };
                Box::pin(self.take(admin, other)).await
            }
            Self::DeleteAndUndelete => {
                // Else a topic that has grown is hardly ever brought back.
                if is_partitioned && Box::pin(Self::AddPartition.take(admin, topic)).await.is_ok() {
                    let _ = admin.stats(&format!("{name}-partition-2")).await;
                }
                Box::pin(Self::DeleteTopic.take(admin, topic)).await?;
                safeguards::undelete(admin, topic).await
            }
            Self::Restore => {
                // Else there is seldom anything to copy.
                let topic = world().plan.topics.iter().position(TopicPlan::has_undo_window).unwrap_or(topic);
                Box::pin(Self::Trim.take(admin, topic)).await?;
                safeguards::restore(admin, topic).await
            }
            Self::AbortTransaction => {
                let open = admin.transactions().list(Some(name)).await?;
                let Some(oldest) = open.iter().find(|it| it.deadline.is_some()) else { return Ok(()) };
                admin.transactions().abort(oldest.id).await.map(drop)
            }
            Self::SetTenantLimit => safeguards::set_tenant_limit(admin).await,
            Self::Search => singles::search(admin, topic).await,
            Self::Acknowledge => singles::acknowledge(admin, topic).await,
            Self::Erase => singles::erase(admin, topic).await,
        }
    }
}

pub fn admin() -> Admin {
    Admin::new(&format!("http://{}:{HTTP_PORT}", world().any(Role::Broker).name)).unwrap()
}

/// Calls until it succeeds.
pub async fn insist<F: Future<Output = Result<()>>>(call: impl Fn(Admin) -> F) {
    while let Err(error) = call(admin()).await {
        tracing::debug!(%error, "the operator tries again");
        sleep(200).await;
    }
}

pub async fn set_policy(topic: &TopicPlan, policy: Policy) {
    insist(|admin| async move { admin.set_policy(Scope::Namespace(&topic.namespace), policy).await }).await;
}

pub async fn create_partitions(topic: &TopicPlan, admin: fn() -> Admin) {
    if topic.has(Feature::Partitions) {
        insist(|_| async move { unless_there(admin().create_partitioned_topic(&topic.name, 2).await) }).await;
    }
}

/// After a rebuild, some of it is there already.
fn unless_there(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::Conflict { Ok(()) } else { Err(error) })
}

pub async fn set_up() {
    // For the audit log.
    insist(|admin| async move { admin.set_policy(Scope::Cluster, Policy::Persistence(world().plan.quorums[0])).await })
        .await;
    if let budget @ Some(_) = world().plan.budget {
        let limit = TenantLimit::StorageBudget(budget);
        insist(|admin| async move { admin.change_tenant_limit(safeguards::TENANT, limit).await }).await;
    }
    for topic in &world().plan.topics {
        insist(|admin| async move { unless_there(admin.create_namespace(&topic.namespace).await) }).await;
        for policy in &topic.policies {
            set_policy(topic, *policy).await;
        }
        create_partitions(topic, admin).await;
    }
    if world().plan.has_replication() {
        abroad::set_up().await;
    }
}

/// Takes one of `actions` after another. Ends with the storm.
pub async fn meddle(actions: &[Action]) {
    loop {
        sleep(spread(500, 8000)).await;
        let Some(action) = fastrand::choice(actions).filter(|_| !world().is_calm()) else { return };
        let topic = fastrand::usize(..world().plan.topics.len());
        note!(info, "the operator begins {action:?} on topic {topic}");
        let outcome = tokio::time::timeout(PATIENCE, action.take(&admin(), topic)).await;
        note!(info, "{action:?} ends with {outcome:?}");
    }
}

#[derive(prost::Message)]
struct Partitioning {
    #[prost(bool, tag = 2)]
    is_deleting: bool,
    #[prost(fixed64, optional, tag = 5)]
    filled_from: Option<u64>,
}

const RETIREMENTS_REFUSED_MAX: usize = 60;

#[derive(prost::Message)]
struct Epoch {
    #[prost(bool, tag = 7)]
    is_restored: bool,
}

async fn has_restored_log(metadata: &geminga_metadata::Metadata) -> bool {
    let items = metadata.list_all("/logs/").await.unwrap().items;
    items.iter().any(|item| item.key.ends_with("/epoch") && item.decode::<Epoch>().unwrap().is_restored)
}

/// Takes back into service the bookies that have their disks, retires those whose names are abandoned, and finishes the
/// commands that were cut short.
pub async fn tidy_up() {
    for round in 0.. {
        let metadata = world().oracle().metadata.clone().unwrap();
        let mut is_tidy = true;
        for item in metadata.list_all(KNOWN_BOOKIES).await.unwrap().items {
            let (id, record) = (&item.key[KNOWN_BOOKIES.len()..], item.decode::<BookieRecord>().unwrap());
            let home =
                world().all(Role::Bookie).into_iter().find(|bookie| world().drive_of(bookie).serial == record.instance);
            let is_abandoned = world().harm.lock().abandoned_names.contains(&record.name);
            let outcome = match (home, record.lifecycle()) {
                (Some(_), BookieLifecycle::Leaving) => admin().act_on_bookie(id, BookieAction::Recommission).await,
                (Some(machine), BookieLifecycle::Retired) => {
                    tokio::spawn(faults::restart(machine)).await.unwrap();
                    Ok(())
                }
                (None, BookieLifecycle::Serving | BookieLifecycle::Leaving) if is_abandoned => {
                    // A log that waits for this bookie's word cannot have its other copies checked. The oracle still
                    // allows no loss.
                    let insists = round >= RETIREMENTS_REFUSED_MAX && has_restored_log(&metadata).await;
                    let action = if insists { BookieAction::RetireAcceptingLoss } else { BookieAction::Retire };
                    admin().act_on_bookie(id, action).await
                }
                _ => continue,
            };
            note!(info, "the operator sees to {id}, which is {:?}: {outcome:?}", record.lifecycle());
            is_tidy = false;
        }
        for (topic, plan) in world().plan.topics.iter().enumerate() {
            let prefix = format!("/partitioned/{}/persistent/", plan.namespace);
            for item in metadata.list_all(&prefix).await.unwrap().items {
                let name = format!("persistent://{}/{}", plan.namespace, &item.key[prefix.len()..]);
                let outcome = match item.decode().unwrap() {
                    Partitioning { is_deleting: false, .. } => continue,
                    Partitioning { filled_from: Some(_), .. } => safeguards::finish_filling(topic, &name).await,
                    _ => {
                        world().oracle().permits[topic].deletions += PARTITIONS_MAX;
                        admin().act_on_topic(&name, &TopicAction::Delete { force: true }).await.map(drop)
                    }
                };
                note!(info, "the operator gives the command for {name} once more: {outcome:?}");
                is_tidy = false;
            }
        }
        if is_tidy {
            return;
        }
        sleep(1000).await;
    }
}

/// With one copy destroyed and another's tail torn, recovery rightly cannot decide. No receipted message may go even so.
pub async fn unblock_recoveries() {
    while world().harm.lock().has_happened {
        let earlier = world().oracle().recovering_topics();
        sleep(RECOVERY_PATIENCE).await;
        let stuck = &earlier & &world().oracle().recovering_topics();
        for (topic, name) in stuck {
            trace::count("recoveries that needed an operator");
            world().oracle().permits[topic].accepts_loss = true;
            let outcome = admin().accept_loss(&name).await;
            note!(info, "the operator accepts loss on topic {topic}: {outcome:?}");
        }
    }
}
