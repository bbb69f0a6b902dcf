//! The counters of the broker and its logs. Each starts at 0, since Prometheus sees no increase in a new series.

use std::time::Duration;

use geminga_wire::admin::Cause;
use metrics::{Counter, Histogram, counter, describe_counter};

const PLAIN: [(&str, &str); 24] = [
    ("geminga_reclaimed_segments_total", "Segments that every holder has deleted"),
    ("geminga_duplicate_sends_total", "Sends that deduplication dropped"),
    ("geminga_compactions_total", "Compactions that ended"),
    ("geminga_quota_closed_producers_total", "Producers closed by a backlog quota"),
    ("geminga_broken_invariants_total", "Times that a topic was closed because Geminga found a fault in itself"),
    ("geminga_segments_with_loss_total", "Times that entries were written off"),
    ("geminga_repaired_copies_total", "Copies mended or moved"),
    ("geminga_repair_copied_bytes_total", "Bytes copied for repairs"),
    ("geminga_speculative_reads_total", "Reads that were also sent to a second replica"),
    ("geminga_bundle_handovers_total", "Bundles that this broker has handed over"),
    ("geminga_bundle_splits_total", "Bundles that this broker has split"),
    ("geminga_revoked_leases_total", "Leases of dead brokers that this broker has ended early"),
    ("geminga_offloaded_segments_total", "Segments offloaded"),
    ("geminga_offload_written_bytes_total", "Bytes written to the offload store"),
    ("geminga_offload_read_bytes_total", "Bytes of entries read from the offload store"),
    ("geminga_offload_errors_total", "Uploads, erasures and reads that the offload store has failed"),
    ("geminga_offload_orphans_removed_total", "Objects of abandoned uploads that a search has removed"),
    ("geminga_replicated_messages_total", "Messages that other clusters have confirmed"),
    ("geminga_replicated_bytes_total", "Bytes that other clusters have confirmed"),
    ("geminga_replication_errors_total", "Attempts to send to another cluster that failed"),
    ("geminga_dropped_shared_acks_total", "Acknowledged ranges that did not cross, since too many were waiting"),
    ("geminga_searched_bytes_total", "Bytes that searches for messages have read"),
    ("geminga_replayed_messages_total", "Dead letters that were sent back"),
    ("geminga_erased_messages_total", "Messages of the erasures that this broker has seen to their end"),
];
const BY_CAUSE: [(&str, &str); 2] = [
    ("geminga_deleted_messages_total", "Messages that fences have passed"),
    ("geminga_deleted_bytes_total", "Bytes that fences have passed"),
];
const BY_CAUSE_AND_CURSOR: [(&str, &str); 2] = [
    ("geminga_gaps_total", "Times that a subscription, reader or replicator was moved past messages"),
    ("geminga_skipped_messages_total", "Messages that a subscription, reader or replicator was moved past"),
];

/// What topics add to at each tick.
pub(crate) struct Traffic {
    published_messages: Counter,
    published_bytes: Counter,
    delivered_messages: Counter,
    delivered_bytes: Counter,
    publish_seconds: Histogram,
}

impl Traffic {
    /// Also registers all the other series.
    pub(crate) fn register(cluster: &str) -> Self {
        let plain = |(name, help): (&'static str, &'static str)| {
            describe_counter!(name, help);
            counter!(name)
        };
        PLAIN.into_iter().for_each(|metric| plain(metric).increment(0));
        BY_CAUSE.into_iter().chain(BY_CAUSE_AND_CURSOR).for_each(|(name, help)| describe_counter!(name, help));
        for cause in Cause::ALL.iter().map(|cause| cause.as_str()) {
            BY_CAUSE.into_iter().for_each(|(name, _)| counter!(name, "cause" => cause).increment(0));
            for (name, _) in BY_CAUSE_AND_CURSOR {
                for cursor in ["subscription", "reader", "replicator"] {
                    counter!(name, "cause" => cause, "cursor" => cursor).increment(0);
                }
            }
        }
        describe_counter!("geminga_transactions_total", "Transactions that have ended, by how");
        for outcome in ["committed", "aborted", "timed_out", "overtaken"] {
            counter!("geminga_transactions_total", "outcome" => outcome).increment(0);
        }
        metrics::describe_gauge!("pulsar_active_connections", "Client connections");
        metrics::gauge!("pulsar_active_connections", "cluster" => cluster.to_owned()).set(0);
        metrics::describe_histogram!("geminga_publish_seconds", "From a send's arrival at its topic to its receipt");
        Self {
            published_messages: plain(("geminga_published_messages_total", "Messages stored")),
            published_bytes: plain(("geminga_published_bytes_total", "Bytes stored, counting one copy")),
            delivered_messages: plain(("geminga_delivered_messages_total", "Messages sent to consumers")),
            delivered_bytes: plain(("geminga_delivered_bytes_total", "Bytes sent to consumers")),
            publish_seconds: metrics::histogram!("geminga_publish_seconds"),
        }
    }

    pub(crate) fn count_published(&self, messages: u64, bytes: u64) {
        self.published_messages.increment(messages);
        self.published_bytes.increment(bytes);
    }

    pub(crate) fn count_delivered(&self, messages: u64, bytes: u64) {
        self.delivered_messages.increment(messages);
        self.delivered_bytes.increment(bytes);
    }

    pub(crate) fn record_publish_time(&self, time: Duration) {
        self.publish_seconds.record(time);
    }
}
