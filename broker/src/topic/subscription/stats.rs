//! The statistics of a subscription and its consumers.

use std::sync::Arc;

use geminga_ledger::{Blocked, PendingAck, has_index};
use geminga_wire::StoredId;
use geminga_wire::admin::{ConsumerStats, Delivery, DeliveryState, SubscriptionStats};
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::commands::ConsumerStatsResponse;

use super::{Subscription, name_of};
use crate::base::BrokerError;
use crate::topic::inspector::Inspector;
use crate::topic::{ClientHandle, JobError};

impl Inspector<'_> {
    pub(in crate::topic) fn subscription_stats(&self, subscription: &Subscription) -> Option<SubscriptionStats> {
        let (cursor, end) = (self.log.cursor(subscription.cursor)?, self.log.readable_end());
        let backlog = cursor.backlog_between(&cursor.mark(), &end);
        let delayed = subscription.delays.count_after(self.log.now()) as u64 + subscription.deferred.count(cursor);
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
            msg_delayed: delayed,
            is_durable: subscription.is_durable,
            is_replicated: cursor.is_replicated(),
            replication_lag_ms: (self.replicators.keys())
                .filter_map(|cluster| Some((cluster.clone(), self.lag_of(subscription.cursor, cluster)?)))
                .collect(),
            msg_backlog: backlog.entries,
            msg_backlog_no_delayed: backlog.entries.saturating_sub(delayed),
            blocked_subscription_on_unacked_msgs: subscription.unacked_messages >= self.limits.unacked_per_subscription,
            last_consumed_timestamp: subscription.last_active.consumed_at,
            last_acked_timestamp: subscription.last_active.acked_at,
            last_consumed_flow_timestamp: subscription.last_active.flow_at,
            subscription_properties: cursor.properties().clone(),
            backlog_messages: backlog.messages,
            backlog_size: end.bytes.saturating_sub(cursor.mark().bytes),
            lag_seconds: None,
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

    /// For how long its oldest unacknowledged message has been due.
    pub(in crate::topic) fn lag(&mut self, subscription: &Subscription) -> Result<Millis, Blocked> {
        let in_view = self.log.view().lag(subscription.cursor)?;
        in_view.map_or_else(|| self.log.reader().lag(subscription.cursor, subscription.keeps_delays()), Ok)
    }

    /// For messages with the times at which they were stored and are due. `None` for one that is acknowledged by now.
    pub(crate) fn deliveries(
        &self,
        name: &str,
        messages: &[(StoredId, Millis, Option<Millis>)],
    ) -> Result<Vec<Option<Delivery>>, JobError> {
        let (subscription, now) = (self.subscription(name)?, self.log.now());
        let delivery = |&(id, stored_time, due): &(StoredId, Millis, Option<Millis>)| {
            let (index, sequence) = (id.batch_index.unwrap_or(0), self.log.sequence_of(id.position));
            self.log.unacked_of(subscription.cursor, id.position).filter(|ack_set| has_index(ack_set, index))?;
            let holder = subscription.holder_of(id.position, sequence);
            let state = match sequence.and_then(|sequence| self.log.pending_ack(subscription.cursor, sequence)) {
                Some(PendingAck::Cumulative) => DeliveryState::InTransaction,
                Some(PendingAck::Individual(free)) if !has_index(&free, index) => DeliveryState::InTransaction,
                _ if holder.is_some() => DeliveryState::Delivered,
                _ if subscription.keeps_delays() && due > Some(now) => DeliveryState::Delayed,
                _ => DeliveryState::Waiting,
            };
            let redeliveries = self.log.cursor(subscription.cursor)?.redeliveries();
            Some(Delivery {
                state,
                consumer: holder.map(|consumer| consumer.name.clone()),
                address: holder.map(|consumer| consumer.client.peer.address.to_string()),
                redeliveries: sequence.and_then(|sequence| redeliveries.get(&sequence)).copied().unwrap_or(0),
                age_ms: now.saturating_sub(stored_time),
            })
        };
        Ok(messages.iter().map(delivery).collect())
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
