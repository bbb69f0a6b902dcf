//! Gives each of a topic's subscriptions its turn to dispatch.

use std::ops::Bound;

use futures_util::stream::StreamExt;
use geminga_ledger::ManagedLog;
use geminga_wire::admin::Rate;

use super::Subscriptions;
use super::dispatch::WritableWaiters;
use super::throttle::SharedRate;
use crate::topic::meters::Count;
use crate::topic::rates::Bucket;

#[derive(Default)]
pub(in crate::topic) struct Dispatcher {
    rate: SharedRate,
    waiters: WritableWaiters,
}

impl Dispatcher {
    pub(in crate::topic) fn set_rate(&mut self, rate: Rate) {
        Bucket::follow(&mut self.rate.bucket, rate);
    }

    /// Resolves when a connection that was full has room again, or with `None` if none is awaited.
    pub(in crate::topic) fn writable(&mut self) -> impl Future<Output = Option<()>> {
        self.waiters.next()
    }

    /// Returns the last entry that no subscription with consumers will read again, if there is such a subscription.
    pub(in crate::topic) fn dispatch(
        &mut self,
        subscriptions: &mut Subscriptions,
        log: &mut ManagedLog,
        out: &mut Count,
    ) -> Option<u64> {
        let mut sent_to_all = None;
        for ended in log.transactions().take_ended_acks() {
            let concerned = subscriptions.values_mut().find(|subscription| subscription.cursor == ended.cursor);
            concerned.into_iter().for_each(|subscription| subscription.follow_transaction(&ended, log));
        }
        self.serve_those_in_turn(subscriptions, log, out);
        subscriptions.retain(|name, subscription| {
            // The deleter has expired it.
            if log.cursor(subscription.cursor).is_none() {
                subscription.close_consumers(log);
                return false;
            }
            if subscription.has_consumers() {
                subscription.serve(name, &mut self.rate, log, &mut self.waiters, out);
                let sent = subscription.read_through(log);
                sent_to_all = Some(sent_to_all.unwrap_or(u64::MAX).min(sent));
            }
            true
        });
        sent_to_all
    }

    /// While they compete for a dispatch rate, or for room on a connection, those after the last one served come first.
    fn serve_those_in_turn(&mut self, subscriptions: &mut Subscriptions, log: &mut ManagedLog, out: &mut Count) {
        let Some(last) = self.rate.last_served.clone() else { return };
        self.rate.last_served.take_if(|_| self.rate.bucket.is_none() && self.waiters.is_empty());
        for (name, subscription) in subscriptions.range_mut((Bound::Excluded(last), Bound::Unbounded)) {
            if subscription.has_consumers() {
                subscription.serve(name, &mut self.rate, log, &mut self.waiters, out);
            }
        }
    }
}
