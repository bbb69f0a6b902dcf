//! Sends the clients of a migrated topic to the cluster that has taken it over.

use std::time::Duration;

use geminga_ledger::policy::Migration;
use geminga_ledger::{ManagedLog, time_of_id};
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::commands::{ResourceType, TopicMigrated};
use geminga_wire::units::SECOND;
use tokio::task::JoinSet;

use super::{ClientHandle, Topic};
use crate::replication::{ReplicationError, create_subscriptions};

/// After so long, a new topic in another cluster gets higher ids than this one's. A reader drops lower ones.
const ID_MARGIN: Millis = 2 * SECOND;
/// Nothing says when a client has heard that it is connected, before which it would ignore the notice.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// For how long a consumer waits until its acknowledgements have reached the other clusters.
pub(super) const ACKS_PATIENCE: Millis = 10 * SECOND;

/// Until the other cluster has the subscriptions, a consumer that arrived there after a producer would miss messages.
#[derive(Default)]
pub(super) struct Handover {
    creating: JoinSet<Result<(), ReplicationError>>,
    /// The cluster that has them.
    done_for: Option<Migration>,
}

pub(super) fn notice(client: &ClientHandle, kind: ResourceType, to: &Migration) -> TopicMigrated {
    TopicMigrated {
        resource_id: client.id,
        resource_type: kind.into(),
        broker_service_url: to.broker_service_url.clone(),
        broker_service_url_tls: to.broker_service_url_tls.clone(),
    }
}

/// Whether all that producers have sent is stored and replicated, so that their next messages overtake none of it.
pub(super) fn is_settled(log: &ManagedLog) -> bool {
    let has_backlog = |id| log.cursor(id).is_some_and(|it| it.mark().sequence < log.readable_end().sequence);
    let settled_at = time_of_id(log.position_of(log.committed().sequence).unwrap_or_default().segment) + ID_MARGIN;
    log.tip().sequence == log.committed().sequence
        && !log.replications().any(|(_, of)| has_backlog(of.cursor))
        && !(1..=ID_MARGIN).contains(&settled_at.saturating_sub(log.now()))
}

/// Returns whether the other cluster has the subscriptions.
fn hand_over(topic: &mut Topic, to: &Migration) -> bool {
    let Topic { handover, subscriptions, services, log, .. } = topic;
    match handover.creating.try_join_next() {
        Some(Ok(Ok(()))) => handover.done_for = Some(to.clone()),
        Some(Ok(Err(error))) if services.context.may_log() => {
            tracing::warn!(topic = %log.topic(), %error, "clients wait until the next cluster has their subscriptions");
        }
        _ => {}
    }
    let is_done = handover.done_for.as_ref() == Some(to)
        || log.rules().is_ok_and(|rules| rules.has_moved_subscriptions())
        || !subscriptions.values().any(|it| it.is_durable());
    if !is_done && handover.creating.is_empty() {
        let names = subscriptions.iter().filter(|(_, it)| it.is_durable()).map(|(name, _)| name.clone()).collect();
        let creating = create_subscriptions(services.remotes.clone(), to.clone(), log.topic().clone(), names);
        geminga_wire::spawn_in(&mut handover.creating, async {
            let outcome = creating.await;
            tokio::time::sleep(if outcome.is_ok() { Duration::ZERO } else { RETRY_DELAY }).await;
            outcome
        });
    }
    is_done
}

pub(super) fn serve(topic: &mut Topic) {
    let Some(to) = topic.log.rules().ok().and_then(|rules| rules.migration()).cloned() else {
        topic.producers.may_leave = false;
        return;
    };
    topic.producers.may_leave = hand_over(topic, &to);
    let Topic { producers, subscriptions, log, handover, .. } = topic;
    if producers.may_leave && is_settled(log) {
        producers.send_on(&to);
        producers.send_receipts(log);
        subscriptions.values_mut().for_each(|subscription| subscription.send_on_if_drained(&to, log));
    }
    if !producers.is_empty() || subscriptions.values().any(|it| it.has_consumers()) || !handover.creating.is_empty() {
        log.wake_within(LOOK_INTERVAL);
    }
}
