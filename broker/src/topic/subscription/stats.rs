//! The statistics of a subscription and its consumers.

use std::sync::Arc;

use geminga_wire::admin::{ConsumerStats, SubscriptionStats};
use geminga_wire::pulsar::commands::ConsumerStatsResponse;

use super::{Subscription, name_of};
use crate::base::BrokerError;
use crate::topic::ClientHandle;
use crate::topic::inspector::Inspector;

impl Inspector<'_> {
    pub(in crate::topic) fn subscription_stats(&self, subscription: &Subscription) -> Option<SubscriptionStats> {
        let (cursor, end) = (self.log.cursor(subscription.cursor)?, self.log.readable_end());
        let backlog = cursor.backlog_between(&cursor.mark(), &end);
        let consumers = subscription.consumers.iter().map(|consumer| ConsumerStats {
            consumer_name: consumer.name.clone(),
            metadata: consumer.metadata.clone(),
            address: consumer.client.peer.address.to_string(),
            client_version: consumer.client.peer.client_version.clone(),
            available_permits: consumer.permits,
            unacked_messages: consumer.unacked_messages,
            msg_out_counter: consumer.out.messages,
            bytes_out_counter: consumer.out.bytes,
            blocked_consumer_on_unacked_msgs: consumer.unacked_messages >= self.limits.unacked_per_consumer,
            last_consumed_timestamp: consumer.last_active.consumed_at,
            last_acked_timestamp: consumer.last_active.acked_at,
            last_consumed_flow_timestamp: consumer.last_active.flow_at,
        });
        Some(SubscriptionStats {
            kind: subscription.kind.map_or("None", name_of).into(),
            active_consumer_name: subscription.active_index().map(|index| subscription.consumers[index].name.clone()),
            msg_delayed: subscription.delays.len() as u64,
            is_durable: subscription.is_durable,
            is_replicated: cursor.is_replicated(),
            replication_lag_ms: (self.replicators.keys())
                .filter_map(|cluster| Some((cluster.clone(), self.lag_of(subscription.cursor, cluster)?)))
                .collect(),
            msg_backlog: backlog.entries,
            msg_backlog_no_delayed: backlog.entries.saturating_sub(subscription.delays.len() as u64),
            blocked_subscription_on_unacked_msgs: subscription.unacked_messages >= self.limits.unacked_per_subscription,
            last_consumed_timestamp: subscription.last_active.consumed_at,
            last_acked_timestamp: subscription.last_active.acked_at,
            last_consumed_flow_timestamp: subscription.last_active.flow_at,
            subscription_properties: cursor.properties().clone(),
            backlog_messages: backlog.messages,
            backlog_size: end.bytes.saturating_sub(cursor.mark().bytes),
            unacked_bytes: backlog.bytes,
            unacked_messages: subscription.consumers.iter().map(|consumer| consumer.unacked_messages).sum(),
            msg_rate_out: self.meters.rate(subscription.out.messages, subscription.out_samples[0].messages),
            msg_throughput_out: self.meters.rate(subscription.out.bytes, subscription.out_samples[0].bytes),
            msg_out_counter: subscription.out.messages,
            bytes_out_counter: subscription.out.bytes,
            total_msg_expired: cursor.expired_messages(),
            total_msg_evicted: cursor.evicted_messages(),
            total_msg_skipped: cursor.skipped_messages(),
            consumers: consumers.collect(),
        })
    }

    /// What a client asks about its own consumer. No rates are kept for that.
    pub(crate) fn consumer_stats(
        &self,
        name: &str,
        client: &Arc<ClientHandle>,
    ) -> Result<ConsumerStatsResponse, BrokerError> {
        let stats = self.subscriptions.get(name).and_then(|subscription| {
            let index = subscription.consumers.iter().position(|consumer| Arc::ptr_eq(&consumer.client, client))?;
            self.subscription_stats(subscription).map(|mut stats| (stats.consumers.swap_remove(index), stats))
        });
        let (own, all) = stats.ok_or(BrokerError::NoConsumer(client.id))?;
        Ok(ConsumerStatsResponse {
            consumer_name: Some(own.consumer_name),
            available_permits: Some(own.available_permits.max(0) as u64),
            unacked_messages: Some(own.unacked_messages),
            is_blocked_on_unacked: Some(
                own.unacked_messages >= self.limits.unacked_per_consumer
                    || all.unacked_messages >= self.limits.unacked_per_subscription,
            ),
            address: Some(own.address),
            kind: Some(all.kind),
            msg_backlog: Some(all.msg_backlog),
            ..ConsumerStatsResponse::default()
        })
    }
}
