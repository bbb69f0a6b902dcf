//! Consumers of every type, which come and go.

use geminga_client::{Consumer, Event, InitialPosition, MessageId, Start, SubscriptionType};
use tokio::time::timeout;

use super::failovers::{self, rests};
use super::{IDLE_CHECK, is_now, open, plan_of};
use crate::chance::{pick, spread};
use crate::features::{Feature, met};
use crate::plan::SubscriptionPlan;
use crate::trace::{self, sleep};
use crate::world::world;

pub fn kind_of(subscription: &SubscriptionPlan) -> SubscriptionType {
    match subscription.kind {
        Feature::Failover => SubscriptionType::Failover,
        Feature::Shared => SubscriptionType::Shared,
        Feature::KeyShared => SubscriptionType::KeyShared,
        _ => SubscriptionType::Exclusive,
    }
}

/// In the storm it dawdles, holds acknowledgements back, rewinds and leaves. Afterwards it acknowledges everything.
pub async fn consume(topic: usize, subscription: &SubscriptionPlan) {
    let SubscriptionPlan { name, reads_compacted, is_prompt, is_replicated, .. } = subscription;
    loop {
        if subscription.fails_over() && is_now(3) {
            failovers::work_abroad(topic, subscription).await;
        }
        while rests(topic, subscription) {
            sleep(1000).await;
        }
        let (prefetch, priority, opened_at) = (pick(&[1, 10, 1000]), fastrand::u16(..3), trace::now());
        let mut consumer = open(|client| {
            let builder = client.consumer(&plan_of(topic).name, name).subscription_type(kind_of(subscription));
            let builder = builder.prefetch(prefetch).priority(priority).read_compacted(*reads_compacted);
            builder.replicated(*is_replicated).initial_position(InitialPosition::Earliest).subscribe()
        })
        .await;
        match subscription.transforms {
            true => super::transactions::transform(topic, subscription, &mut consumer, opened_at).await,
            false => take_messages(topic, subscription, &mut consumer, opened_at).await,
        }
        if *is_prompt {
            let _ = consumer.close().await;
        } else {
            drop(consumer);
        }
        sleep(spread(10, 8000)).await;
    }
}

/// Ends when the consumer leaves.
async fn take_messages(topic: usize, subscription: &SubscriptionPlan, consumer: &mut Consumer, opened_at: u64) {
    let (name, is_prompt, is_cumulative) = (&subscription.name, subscription.is_prompt, subscription.is_cumulative);
    let (stall_odds, held_max) = (pick(&[10, 100, 1000]), if is_prompt { 0 } else { pick(&[0, 3, 30]) });
    let is_awkward = |odds| !is_prompt && is_now(odds);
    let (mut held, mut unflushed): (Vec<MessageId>, Vec<MessageId>) = Default::default();
    while !is_now(if is_prompt || subscription.fails_over() { 30 } else { 150 }) {
        if rests(topic, subscription) {
            return consumer.flush().await.into_iter().for_each(|()| world().oracle().flushed(name, &unflushed));
        }
        match timeout(IDLE_CHECK, consumer.next_event()).await {
            Ok(Some(Ok(Event::Message(message)))) => {
                world().oracle().consumed(subscription, opened_at, &message);
                met(topic, subscription.kind);
                held.push(message.id());
            }
            Ok(Some(Ok(Event::Gap(gap)))) => world().oracle().consumer_told(name, &gap),
            Ok(Some(Err(error))) if error.message_id().is_some() => {
                held.extend(error.message_id().inspect(|id| world().oracle().consumed_encrypted(name, *id)));
            }
            Ok(_) if world().oracle().may_have_lost_partitions(topic) => return,
            Ok(ended) => violated!("a consumer goes on by itself", "{name} gets {ended:?}"),
            Err(_) => {}
        }
        while held.len() > if world().is_calm() && !rests(topic, subscription) { 0 } else { held_max } {
            let id = held.remove(if is_cumulative { 0 } else { fastrand::usize(..held.len()) });
            if plan_of(topic).has(Feature::Nacks) && is_awkward(30) {
                met(topic, Feature::Nacks);
                consumer.nack(id);
                continue;
            }
            world().oracle().acknowledging(name, id, is_cumulative);
            met(topic, if is_cumulative { Feature::CumulativeAcks } else { Feature::IndividualAcks });
            if held.iter().any(|other| other.position() == id.position()) {
                met(topic, Feature::BatchIndexAcks);
            }
            if is_cumulative {
                consumer.ack_cumulative(id).unwrap()
            } else {
                consumer.ack(id)
            }
            unflushed.push(id);
        }
        if is_awkward(stall_odds) {
            sleep(spread(50, 8000)).await;
        } else if is_awkward(20) {
            let (ids, flushed) = (std::mem::take(&mut unflushed), consumer.flush().await);
            flushed.into_iter().for_each(|()| world().oracle().flushed(name, &ids));
        } else if is_awkward(400) {
            world().oracle().seeking(topic, name);
            let _ = consumer.seek(Start::Earliest).await;
            held.clear();
        }
    }
}
