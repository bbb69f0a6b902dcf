//! A topic's statistics, in the forms of Pulsar's admin API.

use std::collections::BTreeMap;

use geminga_ledger::{Amount, Blocked, CursorId};
use geminga_wire::Position;
use geminga_wire::admin::{ImportStats, PublisherStats, ReplicationStats, SubscriptionStats, Target, TopicStats};
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::units::SECOND;
use serde::{Deserialize, Serialize};

use super::JobError;
use super::inspector::Inspector;
use crate::base::BrokerError;

/// Pulsar's answer to `analyzeBacklog`.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BacklogAnalysis {
    entries: u64,
    messages: u64,
    marker_messages: u64,
    filter_accepted_entries: u64,
    filter_accepted_messages: u64,
    filter_rejected_entries: u64,
    filter_rejected_messages: u64,
    filter_rescheduled_entries: u64,
    filter_rescheduled_messages: u64,
    aborted: bool,
    first_message_id: Option<String>,
    last_message_id: Option<String>,
}

/// Pulsar's answer to `internalStats`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct InternalStats {
    number_of_entries: u64,
    total_size: u64,
    last_confirmed_entry: String,
    ledgers: Vec<SegmentStats>,
    cursors: BTreeMap<String, CursorStats>,
    /// By producer, under deduplication.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    last_sequence_ids: BTreeMap<String, i64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SegmentStats {
    ledger_id: u64,
    entries: u64,
    size: u64,
    offloaded: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct CursorStats {
    mark_delete_position: String,
    read_position: String,
    /// As in `[(7:2..7:5],(7:8..8:0]]`.
    individually_deleted_messages: String,
}

impl Inspector<'_> {
    pub(crate) fn stats(&mut self) -> Result<TopicStats, JobError> {
        // All of their reads start before any is waited for.
        let lags = Vec::from_iter(self.subscriptions.values().map(|one| self.lag(one)));
        let backlog_age = match self.log.reader().backlog_age() {
            Err(Blocked::Wait) => return Err(JobError::Wait),
            // Stats are wanted most when bookies are down.
            age => age.ok().flatten(),
        };
        if lags.iter().any(|lag| matches!(lag, Err(Blocked::Wait))) {
            return Err(JobError::Wait);
        }
        let (end, fence, out) = (self.log.committed(), self.log.fence(), self.meters.out);
        let cursors: Vec<_> = self.log.replications().map(|(cluster, of)| (cluster.to_owned(), of.cursor)).collect();
        let replication =
            cursors.into_iter().map(|(cluster, id)| Ok((cluster.clone(), self.replication_stats(&cluster, id)?)));
        let replication = replication.collect::<Result<_, JobError>>()?;
        let metrics = self.metrics();
        let (size_quota, age_quota) =
            self.log.rules().map_or((None, None), |rules| (rules.size_quota(), rules.age_quota()));
        let publishers = self.producers.connected().map(|producer| PublisherStats {
            producer_name: producer.name.to_string(),
            access_mode: format!("{:?}", producer.mode),
            metadata: producer.metadata.clone(),
            address: producer.client.peer.address.to_string(),
            client_version: producer.client.peer.client_version.clone(),
        });
        Ok(TopicStats {
            msg_rate_in: metrics.rate_in,
            msg_throughput_in: metrics.throughput_in,
            msg_rate_out: metrics.rate_out,
            msg_throughput_out: metrics.throughput_out,
            msg_in_counter: end.messages,
            bytes_in_counter: end.bytes,
            msg_out_counter: out.messages,
            bytes_out_counter: out.bytes,
            storage_size: metrics.stored_bytes,
            offloaded_storage_size: metrics.offloaded_bytes,
            compacted_size: self.log.view_amount().bytes,
            storage_messages: end.messages.saturating_sub(fence.messages),
            backlog_size: metrics.backlog_bytes,
            backlog_quota_limit_size: size_quota.map_or(-1, |(limit, _)| limit as i64),
            backlog_quota_limit_time: age_quota.map_or(-1, |(limit, _)| limit.div_ceil(SECOND) as i64),
            oldest_backlog_message_age_seconds: backlog_age.map_or(-1, |age| (age / SECOND) as i64),
            reader_skipped_messages: self.log.reader_skipped_messages(),
            publishers: publishers.collect(),
            replication,
            import: self.log.imported().map(|last| ImportStats {
                last_source_id: last.position,
                has_later_messages: last.sequence < end.sequence,
            }),
            subscriptions: self
                .subscriptions
                .iter()
                .zip(lags.into_iter().map(|lag| lag.ok().map(|lag| lag / SECOND)))
                .filter_map(|((name, one), lag_seconds)| {
                    Some((name.clone(), SubscriptionStats { lag_seconds, ..self.subscription_stats(one)? }))
                })
                .collect(),
        })
    }

    fn replication_stats(&mut self, cluster: &str, id: CursorId) -> Result<ReplicationStats, JobError> {
        let Some(mark) = self.log.cursor(id).map(|cursor| cursor.mark()) else {
            return Ok(ReplicationStats::default());
        };
        let delay = match self.log.reader().age_after(mark) {
            Err(Blocked::Wait) => return Err(JobError::Wait),
            age => age.ok().flatten().unwrap_or(0),
        };
        let (cursor, replicator) = (self.log.cursor(id), self.replicators.get(cluster));
        let backlog = cursor.map(|cursor| cursor.backlog_between(&mark, &self.log.readable_end())).unwrap_or_default();
        let (out, then) = replicator.map(|one| (one.out, one.out_samples[0])).unwrap_or_default();
        let url = replicator.and_then(|one| one.producer.as_ref()).map(|producer| producer.url().into());
        let lag = self.log.cursors().filter_map(|(id, ..)| self.lag_of(id, cluster)).max();
        Ok(ReplicationStats {
            subscriptions_delay_in_seconds: lag.unwrap_or(0) / SECOND,
            subscriptions_error: replicator.and_then(|one| one.acks.error()).map(ToString::to_string),
            connected: url.is_some(),
            outbound_connection: url,
            last_error: self.log.replication_error(id).map(String::from),
            replication_backlog: backlog.entries,
            backlog_messages: backlog.messages,
            backlog_size: backlog.bytes,
            replication_delay_in_seconds: delay / SECOND,
            msg_rate_out: self.meters.rate(out.messages, then.messages),
            msg_throughput_out: self.meters.rate(out.bytes, then.bytes),
            msg_out_counter: out.messages,
            total_msg_evicted: cursor.map_or(0, |cursor| cursor.evicted_messages()),
            total_msg_skipped: cursor.map_or(0, |cursor| cursor.skipped_messages()),
        })
    }

    /// What a subscription has not acknowledged from `start` on. No entry is filtered here.
    pub(crate) fn analyze_backlog(&mut self, name: &str, start: Target) -> Result<BacklogAnalysis, JobError> {
        let (id, from, end) =
            (self.subscription(name)?.cursor(), self.log.reader().stamp_before(start)?, self.log.readable_end());
        let cursor = self.log.cursor(id).ok_or_else(|| BrokerError::NoSubscription(name.into()))?;
        let Amount { entries, messages, .. } = cursor.backlog_between(&from, &end);
        let text = |sequence| self.log.position_of(sequence).filter(|_| entries > 0).map(|it| it.to_string());
        Ok(BacklogAnalysis {
            entries,
            messages,
            filter_accepted_entries: entries,
            filter_accepted_messages: messages,
            first_message_id: text(cursor.next_unacked(from.sequence + 1)),
            last_message_id: text(cursor.last_unacked(end.sequence)),
            ..BacklogAnalysis::default()
        })
    }

    pub(crate) fn internal_stats(&self) -> Result<InternalStats, JobError> {
        let text = |id: MessageIdData| format!("{}:{}", id.ledger_id as i64, id.entry_id as i64);
        let (end, fence) = (self.log.committed(), self.log.fence());
        let last = self.log.position_of(end.sequence).map_or(MessageIdData::earliest(), Into::into);
        let mut cursors = BTreeMap::new();
        for (name, subscription) in self.subscriptions {
            if self.log.is_applying_acks(subscription.cursor()) {
                return Err(JobError::Wait);
            }
            let ranges = self.log.cursor(subscription.cursor()).into_iter().flat_map(|cursor| cursor.acked_ranges());
            let place = |sequence| self.log.position_of(sequence);
            let ranges = ranges.filter_map(|it| Some(format!("({}..{}]", place(it.start - 1)?, place(it.end - 1)?)));
            let before = |it: Position| text(MessageIdData { entry_id: it.entry.wrapping_sub(1), ..it.into() });
            let in_view = self.log.cursor(subscription.cursor()).into_iter().flat_map(|it| it.view().acked_ranges());
            let in_view = in_view.map(|it| format!("({}..{}]", before(it.start), before(it.end)));
            let individually_deleted_messages = format!("[{}]", Vec::from_iter(in_view.chain(ranges)).join(","));
            let after_last = MessageIdData { entry_id: last.entry_id.wrapping_add(1), ..last.clone() };
            let next = self.log.position_of(subscription.sent_through(self.log) + 1).map_or(after_last, Into::into);
            let cursor = CursorStats {
                mark_delete_position: text(self.mark_of(name)?),
                read_position: text(next),
                individually_deleted_messages,
            };
            cursors.insert(name.clone(), cursor);
        }
        let ledgers = self.log.segments().map(|(id, entries, size)| SegmentStats {
            ledger_id: id,
            entries,
            size,
            offloaded: self.log.is_offloaded(id),
        });
        Ok(InternalStats {
            number_of_entries: end.sequence.saturating_sub(fence.sequence),
            total_size: end.bytes.saturating_sub(fence.bytes),
            last_confirmed_entry: text(last),
            ledgers: ledgers.collect(),
            cursors,
            last_sequence_ids: self.log.sequence_ids().map(|(name, id)| (name.into(), id)).collect(),
        })
    }

    pub(crate) fn subscription_names(&self, durable_only: bool) -> Vec<String> {
        let listed = self.subscriptions.iter().filter(|(_, subscription)| !durable_only || subscription.is_durable());
        listed.map(|(name, _)| name.clone()).collect()
    }
}
