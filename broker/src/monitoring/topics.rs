//! The figures of the open topics, under Pulsar's names where the meaning is the same.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use geminga_ledger::Blocked;
use geminga_wire::TopicName;
use geminga_wire::admin::{Hold, TopicStats};
use metrics::Label;
use metrics_exporter_prometheus::PrometheusBuilder;

use crate::Broker;
use crate::topic::Halt;

/// A topic that is still opening is left out.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// Uses a recorder of its own, so that a topic's series end with the topic.
pub(super) async fn render(broker: &Broker) -> String {
    let asked = broker.loaded_topics().into_iter().map(|(name, handle)| async move {
        let report = handle.look(|topic| match topic.log.explain() {
            Err(Blocked::Wait) => Err(Halt::Wait),
            explained => Ok((topic.stats()?, explained.map(|explanation| explanation.held_by).unwrap_or_default())),
        });
        Some((name, tokio::time::timeout(ANSWER_TIMEOUT, report).await.ok()?.ok()?))
    });
    let reports: Vec<_> = join_all(asked).await.into_iter().flatten().collect();
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        let cluster = [Label::new("cluster", broker.config.cluster_name.clone())];
        set(
            &cluster,
            [
                ("pulsar_broker_topics_count", reports.len() as f64),
                ("geminga_cache_bytes", broker.context.cached_bytes() as f64),
                ("geminga_writable_bookies", broker.context.bookies.writable_count() as f64),
                ("geminga_clock_doubtful", f64::from(u8::from(broker.context.is_clock_doubtful()))),
            ],
        );
        reports.iter().for_each(|(name, (stats, holds))| record_topic(&cluster, name, stats, holds));
    });
    recorder.handle().render()
}

fn set<const N: usize>(labels: &[Label], values: [(&'static str, f64); N]) {
    values.into_iter().for_each(|(name, value)| metrics::gauge!(name, labels.to_vec()).increment(value));
}

fn with(labels: &[Label], name: &'static str, value: impl ToString) -> Vec<Label> {
    labels.iter().cloned().chain([Label::new(name, value.to_string())]).collect()
}

fn record_topic(cluster: &[Label], name: &TopicName, stats: &TopicStats, holds: &[Hold]) {
    let topic = with(&with(cluster, "namespace", name.namespace()), "topic", name);
    let subscriptions = || stats.subscriptions.values();
    let (producers, consumers) =
        (stats.publishers.len() as f64, subscriptions().map(|one| one.consumers.len()).sum::<usize>() as f64);
    let backlog = subscriptions().filter(|one| one.is_durable).map(|one| one.msg_backlog).sum::<u64>() as f64;
    set(
        cluster,
        [
            ("pulsar_broker_producers_count", producers),
            ("pulsar_broker_consumers_count", consumers),
            ("pulsar_broker_msg_backlog", backlog),
            ("pulsar_broker_rate_in", stats.msg_rate_in),
            ("pulsar_broker_rate_out", stats.msg_rate_out),
        ],
    );
    set(
        &topic,
        [
            ("pulsar_in_messages_total", stats.msg_in_counter as f64),
            ("pulsar_in_bytes_total", stats.bytes_in_counter as f64),
            ("pulsar_out_messages_total", stats.msg_out_counter as f64),
            ("pulsar_out_bytes_total", stats.bytes_out_counter as f64),
            ("pulsar_rate_in", stats.msg_rate_in),
            ("pulsar_rate_out", stats.msg_rate_out),
            ("pulsar_throughput_in", stats.msg_throughput_in),
            ("pulsar_throughput_out", stats.msg_throughput_out),
            ("pulsar_producers_count", producers),
            ("pulsar_consumers_count", consumers),
            ("pulsar_subscriptions_count", stats.subscriptions.len() as f64),
            ("pulsar_msg_backlog", backlog),
            ("pulsar_storage_logical_size", stats.storage_size as f64),
            ("pulsar_storage_size", stats.storage_size as f64),
            ("pulsar_storage_backlog_size", stats.backlog_size as f64),
            ("pulsar_storage_backlog_age_seconds", stats.oldest_backlog_message_age_seconds as f64),
            ("pulsar_storage_backlog_quota_limit", stats.backlog_quota_limit_size as f64),
            ("pulsar_storage_backlog_quota_limit_time", stats.backlog_quota_limit_time as f64),
        ],
    );
    for (name, subscription) in stats.subscriptions.iter().filter(|(_, one)| one.is_durable) {
        set(
            &with(&topic, "subscription", name),
            [
                ("pulsar_subscription_back_log", subscription.msg_backlog as f64),
                ("pulsar_subscription_unacked_messages", subscription.unacked_messages as f64),
                ("pulsar_subscription_total_msg_expired", subscription.total_msg_expired as f64),
                ("geminga_subscription_backlog_messages", subscription.backlog_messages as f64),
                ("geminga_subscription_evicted_messages", subscription.total_msg_evicted as f64),
            ],
        );
    }
    // Holds come largest first, and those of one reason overlap.
    let largest: BTreeMap<_, _> = holds.iter().rev().map(|hold| (hold.reason, hold)).collect();
    for (reason, hold) in largest {
        set(
            &with(&topic, "reason", reason),
            [("geminga_held_bytes", hold.bytes as f64), ("geminga_held_messages", hold.messages as f64)],
        );
    }
}
