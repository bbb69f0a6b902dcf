//! Messages, positions and clients that go from one cluster to another.

mod clients;
mod import;
mod subscriptions;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use geminga_client::{Consumer, InitialPosition, Message, SubscriptionType};
use geminga_test_support::harness::{Server, next, number_of, numbered};

const KEEP_ALL: &str = "namespaces set-retention public/default --time -1 --size -1";

async fn shared(server: &Server, topic: &str, name: &str, is_replicated: bool) -> Consumer {
    let builder = server.client().await.consumer(topic, name).subscription_type(SubscriptionType::Shared);
    builder.replicated(is_replicated).initial_position(InitialPosition::Earliest).subscribe().await.unwrap()
}

/// Takes `count` messages, durably acknowledges those that are `chosen`, and returns the numbers of the others.
async fn acknowledge(consumer: &mut Consumer, count: usize, chosen: impl Fn(u64) -> bool) -> Vec<u64> {
    let mut left = Vec::new();
    for _ in 0..count {
        let message: Message = next(consumer).await;
        if chosen(number_of(&message)) { consumer.ack(message.id()) } else { left.push(number_of(&message)) }
    }
    consumer.flush().await.unwrap();
    left.sort_unstable();
    left
}

/// All that the subscription has, in order of number. It publishes one more message, which stays unacknowledged.
async fn backlog(server: &Server, topic: &str, name: &str) -> Vec<u64> {
    static ENDS: AtomicU64 = AtomicU64::new(FIRST_END);
    const FIRST_END: u64 = 9_000_000_000;
    let (mut consumer, mut found) = (server.subscribe(topic, name).await, Vec::new());
    let end = ENDS.fetch_add(1, Ordering::Relaxed);
    let producer = server.client().await.producer(topic).create().await.unwrap();
    producer.send(numbered(end, 12)).await.unwrap().await.unwrap();
    producer.close().await.unwrap();
    while found.last() != Some(&end) {
        found.push(number_of(&next(&mut consumer).await));
    }
    consumer.close().await.unwrap();
    found.retain(|number| *number < FIRST_END);
    found.sort_unstable();
    found
}

/// Up to ten messages to an entry.
async fn publish_batches(server: &Server, topic: &str, numbers: Range<u64>) {
    let producer = server.client().await.producer(topic).create().await.unwrap();
    for batch in Vec::from_iter(numbers).chunks(10) {
        let mut last = None;
        for number in batch {
            last = Some(producer.send(numbered(*number, 100)).await.unwrap());
        }
        last.unwrap().await.unwrap();
    }
    producer.close().await.unwrap();
}
