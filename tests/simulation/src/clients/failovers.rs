//! Consumers of replicated subscriptions, in the other cluster.

use std::sync::atomic::Ordering;

use geminga_client::{Admin, Consumer, ErrorKind, Event, InitialPosition, Message, Result};
use tokio::time::timeout;

use super::consumers::kind_of;
use super::{IDLE_CHECK, is_now, plan_of};
use crate::chance::{one_in, pick};
use crate::features::Feature;
use crate::plan::SubscriptionPlan;
use crate::trace::{self, sleep};
use crate::world::world;
use crate::{abroad, operator};

/// After the storm its consumers stay away for a while, so that a failover finds their backlog and their holes.
pub fn rests(topic: usize, subscription: &SubscriptionPlan) -> bool {
    let may_rest = subscription.is_replicated && !(subscription.is_prompt || subscription.transforms);
    may_rest
        && world().is_calm()
        && !plan_of(topic).has_blocking_quota()
        && !world().has_failed_over.load(Ordering::Relaxed)
}

async fn subscribe(topic: usize, subscription: &SubscriptionPlan) -> Result<Consumer> {
    let builder = abroad::client().await.consumer(&plan_of(topic).name, &subscription.name);
    let builder = builder.subscription_type(kind_of(subscription)).prefetch(pick(&[1, 10, 1000]));
    builder.replicated(true).initial_position(InitialPosition::Earliest).subscribe().await
}

/// Acknowledges some messages there, and leaves others open.
pub async fn work_abroad(topic: usize, subscription: &SubscriptionPlan) {
    let Ok(mut consumer) = subscribe(topic, subscription).await else { return };
    let (name, is_cumulative, held_max) = (&subscription.name, subscription.is_cumulative, pick(&[0, 3, 10]));
    let (mut held, mut unflushed): (Vec<(Message, u32)>, Vec<u32>) = Default::default();
    while !world().is_calm() && !is_now(40) {
        match timeout(IDLE_CHECK, consumer.next_event()).await {
            Ok(Some(Ok(Event::Message(message)))) => {
                let number = world().oracle().consumed_abroad(topic, name, &message);
                held.push((message, number));
            }
            Err(_) if one_in(3) => break,
            _ => {}
        }
        if held.len() > held_max {
            let (message, number) = held.remove(if is_cumulative { 0 } else { fastrand::usize(..held.len()) });
            world().oracle().acknowledging_abroad(topic, name, &message, is_cumulative);
            match is_cumulative {
                true => consumer.ack_cumulative(message.id()).unwrap(),
                false => consumer.ack(message.id()),
            }
            unflushed.push(number);
        }
    }
    if !one_in(4) && consumer.flush().await.is_ok() {
        world().oracle().flushed_abroad(topic, name, &unflushed);
    }
}

async fn lags(admin: Admin, topic: usize, name: &str) -> bool {
    let stats = match plan_of(topic).has(Feature::Partitions) {
        true => admin.partitioned_stats(&plan_of(topic).name).await.map(|stats| stats.total),
        false => admin.stats(&plan_of(topic).name).await,
    };
    match stats {
        Ok(stats) => stats.subscriptions.get(name).is_some_and(|it| it.replication_lag_ms.values().any(|lag| *lag > 0)),
        Err(error) => error.kind() != ErrorKind::NotFound,
    }
}

/// Ends once each cluster's stats have said that the other has all acknowledgements.
pub async fn await_quiet(topic: usize, subscription: &SubscriptionPlan) {
    let (name, since) = (&subscription.name, trace::now());
    for admin in [operator::admin, abroad::admin_abroad] {
        while lags(admin(), topic, name).await {
            sleep(500).await;
        }
    }
    world().oracle().went_quiet(topic, name, since);
}

/// Shows the oracle all that the subscription has there. It acknowledges none, which leaves the same to be found here.
pub async fn look_abroad(topic: usize, subscription: &SubscriptionPlan) {
    let mut consumer = loop {
        match subscribe(topic, subscription).await {
            Ok(consumer) => break consumer,
            Err(_) => sleep(500).await,
        }
    };
    while let Some(event) = consumer.next_event().await {
        if let Ok(Event::Message(message)) = event {
            world().oracle().found_after_failover(topic, &subscription.name, &message);
        }
    }
}
