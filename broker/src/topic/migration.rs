//! Sends the clients of a migrated topic to the cluster that has taken it over.

use std::collections::BTreeMap;
use std::time::Duration;

use geminga_ledger::policy::Migration;
use geminga_ledger::{ManagedLog, time_of_id};
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::commands::{ResourceType, TopicMigrated};
use geminga_wire::units::SECOND;

use super::ClientHandle;
use super::publish::Producers;
use super::subscription::Subscription;

/// After so long, a new topic in another cluster gets higher ids than this one's. A reader drops lower ones.
const ID_MARGIN: Millis = 2 * SECOND;
/// Nothing says when a client has heard that it is connected, before which it would ignore the notice.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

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

pub(super) fn serve(
    producers: &mut Producers,
    subscriptions: &mut BTreeMap<String, Subscription>,
    log: &mut ManagedLog,
) {
    let Some(to) = log.rules().ok().and_then(|rules| rules.migration()).cloned() else { return };
    if is_settled(log) {
        producers.send_on(&to);
        producers.send_receipts(log);
        subscriptions.values_mut().for_each(|subscription| subscription.send_on_if_drained(&to, log));
    }
    if !producers.is_empty() || subscriptions.values().any(Subscription::has_consumers) {
        log.wake_within(LOOK_INTERVAL);
    }
}
