//! Serves the Java API of Pulsar 5, which asks for a topic's layout and then uses each part as an ordinary topic.

use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::transaction::COORDINATORS;
use geminga_wire::memory::Debit;
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{
    CoordinatorPlace, Coordinators, CoordinatorsUpdate, JoinGroup, JoinGroupResponse, Layout, LayoutPart, LayoutUpdate,
    NamespaceUpdate, ServerError, WatchCoordinators, WatchLayout, WatchNamespace,
};
use geminga_wire::{Backoff, Outbox, Task, TopicName};

use super::{ClientServices, Connection};
use crate::base::BrokerError;

const DOMAIN: &str = "topic://";
const HASHES: u32 = 1 << 16;
/// These clients never ask again by themselves.
const GROWTH_INTERVAL: Duration = Duration::from_secs(5);
/// They take any error as final, so a passing one is waited out.
const TRIES_MAX: u32 = 20;

/// `topic://` is the same as `persistent://`. The client uses it for dead letters, and tells it to applications.
pub(super) fn rename_topic(command: &mut Command) {
    let name = match command {
        Command::Lookup(request) => &mut request.topic,
        Command::WatchLayout(request) => &mut request.topic,
        _ => return,
    };
    if let Some(rest) = name.strip_prefix(DOMAIN) {
        *name = format!("persistent://{rest}");
    }
}

pub(super) fn refusal(watcher_id: u64, error: &BrokerError) -> LayoutUpdate {
    let (error, message) = (Some(error.code().into()), Some(error.to_string()));
    LayoutUpdate { watcher_id, error, message, ..LayoutUpdate::default() }
}

/// Clients route a key by its hash modulo the count, and only check that the ranges are in bounds.
fn update(watcher_id: u64, topic: &TopicName, partitions: u32) -> LayoutUpdate {
    let count = partitions.max(1);
    let first_hash = |index: u32| (index * (HASHES / count).max(1)).min(HASHES - 1);
    let part = |index: u32| LayoutPart {
        id: index.into(),
        first_hash: first_hash(index),
        last_hash: if index + 1 == count { HASHES - 1 } else { (first_hash(index + 1) - 1).max(first_hash(index)) },
        legacy_topic_name: Some(if partitions == 0 { topic.to_string() } else { topic.partition(index).to_string() }),
        ..LayoutPart::default()
    };
    LayoutUpdate {
        watcher_id,
        layout: Some(Layout { epoch: partitions.into(), parts: (0..count).map(part).collect() }),
        resolved_topic_name: Some(format!("{DOMAIN}{}/{}", topic.namespace(), topic.local())),
        ..LayoutUpdate::default()
    }
}

async fn count_partitions(services: &ClientServices, request: &WatchLayout) -> Result<(TopicName, u32), BrokerError> {
    let topic: TopicName = request.topic.parse()?;
    if !topic.is_persistent() || topic.as_partition().is_some() {
        return Err(BrokerError::NotAllowed(format!("this API takes a whole persistent topic, which {topic} is not")));
    }
    let (mut backoff, mut tries) = (Backoff::from_millis(100, 2000), 1..TRIES_MAX);
    loop {
        match services.catalog.partitions_for_client(&topic, request.create_if_missing()).await {
            Err(error) if error.code() == ServerError::ServiceNotReady && tries.next().is_some() => {
                backoff.wait().await
            }
            count => return Ok((topic, count?)),
        }
    }
}

async fn tell_of_growth(services: Arc<ClientServices>, outbox: Outbox, id: u64, known: (TopicName, u32), _paid: Debit) {
    let (topic, mut told) = known;
    loop {
        tokio::time::sleep(GROWTH_INTERVAL).await;
        if let Some(count) = services.catalog.partition_count(&topic).await.ok().filter(|count| *count > told) {
            outbox.send(update(id, &topic, count));
            told = count;
        }
    }
}

pub(super) fn watch(connection: &mut Connection, request: WatchLayout) {
    let (services, id) = (connection.services.clone(), request.watcher_id);
    connection.layouts.insert(id, None);
    connection.start(async move { count_partitions(&services, &request).await }, move |connection, counted| {
        let (outbox, is_open) = (connection.peer.outbox().clone(), connection.layouts.remove(&id).is_some());
        match counted.and_then(|known| Ok((connection.accounts.attach(known.0.as_str(), &[])?, known))) {
            Err(error) => outbox.send(refusal(id, &error)),
            Ok((paid, known)) => {
                outbox.send(update(id, &known.0, known.1));
                if is_open && known.1 > 0 {
                    let growth = tell_of_growth(connection.services.clone(), outbox, id, known, paid);
                    connection.layouts.insert(id, Some(Task::spawn(growth)));
                }
            }
        }
    });
}

fn unsupported(what: &str, instead: &str) -> (Option<i32>, Option<String>) {
    let message = format!("{what} are not supported, since Geminga's topics do not split; use {instead}");
    (Some(ServerError::NotAllowed.into()), Some(message))
}

pub(super) fn refuse_group(&JoinGroup { request_id }: &JoinGroup) -> JoinGroupResponse {
    let instead = "a queue consumer, a checkpoint consumer without a group, or the v4 API's Failover or Key_Shared";
    let (error, message) = unsupported("stream consumers and consumer groups", instead);
    JoinGroupResponse { request_id, error, message }
}

pub(super) fn refuse_namespace(&WatchNamespace { watcher_id }: &WatchNamespace) -> NamespaceUpdate {
    let (error, message) = unsupported("consumers of a namespace", "the v4 API's topic pattern");
    NamespaceUpdate { watcher_id, error, message }
}

/// Every broker coordinates. If this one goes, so does the watch, and the client asks another.
pub(super) fn name_coordinators(services: &ClientServices, request: &WatchCoordinators) -> CoordinatorsUpdate {
    let own = &services.config.addresses;
    let place = |coordinator| CoordinatorPlace {
        coordinator,
        broker_service_url: Some(own.tcp_url()),
        broker_service_url_tls: own.tls_url(),
    };
    let coordinators = Coordinators { count: COORDINATORS as u32, places: (0..COORDINATORS).map(place).collect() };
    CoordinatorsUpdate { watcher_id: request.watcher_id, coordinators: Some(coordinators) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_has_a_range_within_bounds() {
        let ranges = |count| {
            let parts = update(0, &"t".parse().unwrap(), count).layout.unwrap().parts;
            Vec::from_iter(parts.iter().map(|part| (part.first_hash, part.last_hash)))
        };
        assert_eq!(ranges(0), [(0, 65535)]);
        assert_eq!(ranges(3), [(0, 21844), (21845, 43689), (43690, 65535)]);
        assert!(ranges(70_000).iter().all(|(first, last)| first <= last && *last < HASHES));
    }
}
