use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use futures_util::future::{Either, select, select_all};
use futures_util::{FutureExt, StreamExt};
use geminga_client::SubscriptionType::{Exclusive, Failover, KeyShared, Shared};
use geminga_client::{Consumer, DeadLetter, ErrorKind, Message, OutgoingMessage, Start};
use geminga_wire::pulsar::keys::murmur3;

use super::*;

/// Takes and acknowledges `count` messages from whichever consumer has one. Each comes with its consumer's index.
async fn take_from(consumers: &mut [Consumer], count: usize) -> Vec<(usize, Message)> {
    let mut taken = Vec::new();
    while taken.len() < count {
        let (message, index, _) = soon(select_all(consumers.iter_mut().map(|one| one.next()))).await;
        let message = message.unwrap().unwrap();
        consumers[index].ack(message.id());
        taken.push((index, message));
    }
    taken
}

#[tokio::test]
async fn a_failover_consumer_takes_over_what_is_unacknowledged() {
    let site = Site::new().await;
    let subscribe = async || site.consumer("t", Failover).subscribe().await.unwrap();
    let (mut active, mut standby) = (subscribe().await, subscribe().await);
    let ids = send_all(&site.producer("t").await, (0..10).map(plain)).await;
    // Brokers differ in whom they choose.
    if let Either::Right(_) = soon(select(active.next(), standby.next())).await {
        std::mem::swap(&mut active, &mut standby);
    }
    assert_eq!(numbers(&mut active, 9).await, Vec::from_iter(1..10));
    assert!(standby.next().now_or_never().is_none());
    ids[..4].iter().for_each(|id| active.ack(*id));
    active.close().await.unwrap();
    assert_eq!(numbers(&mut standby, 6).await, Vec::from_iter(4..10));
}

#[tokio::test]
async fn key_shared_consumers_each_get_whole_keys_in_order() {
    let site = Site::new().await;
    for name in ["split", "sticky"] {
        let mut consumers = Vec::new();
        for range in [0..=32_767, 32_768..=65_535] {
            let builder = site.consumer(name, KeyShared);
            consumers
                .push(if name == "sticky" { builder.key_ranges([range]) } else { builder }.subscribe().await.unwrap());
        }
        let producer = site.client.producer(&site.topic(name)).batch_by_key(true).create().await.unwrap();
        let ids = send_all(&producer, (0..2000).map(|number| keyed(number, 40))).await;
        assert!(BTreeSet::from_iter(ids.iter().map(|id| id.position())).len() < 1000, "they were batched");
        let mut keys = BTreeMap::new();
        for (index, message) in take_from(&mut consumers, 2000).await {
            let (key, number) = (message.key().unwrap(), number_of(&message));
            assert_eq!(keys.insert(key.to_owned(), (index, number)), number.checked_sub(40).map(|last| (index, last)));
            assert!(name == "split" || index == usize::from(murmur3(key.as_bytes()) as u16 >= 32_768));
        }
        assert_eq!(BTreeSet::from_iter(keys.values().map(|(index, _)| index)).len(), 2);
        if name == "sticky" {
            let overlapping = site.consumer(name, KeyShared).key_ranges([5..=6]).subscribe().await;
            assert_eq!(overlapping.unwrap_err().kind(), ErrorKind::Conflict);
        }
    }
}

#[tokio::test]
async fn a_lower_priority_gets_only_what_the_higher_has_no_room_for() {
    let site = Site::new().await;
    let mut low = site.consumer("t", Shared).priority(1).subscribe().await.unwrap();
    let mut high = site.consumer("t", Shared).prefetch(5).subscribe().await.unwrap();
    high.flush().await.unwrap();
    let producer = site.producer("t").await;
    for number in 0..8 {
        send_all(&producer, [plain(number)]).await;
    }
    assert_eq!(numbers(&mut low, 3).await, [5, 6, 7]);
    assert_eq!(numbers(&mut high, 5).await, [0, 1, 2, 3, 4]);
}

#[tokio::test]
async fn one_consumer_reads_several_topics_and_acknowledges_each() {
    let site = Site::new().await;
    site.rest("PUT", "T/b/partitions", "2").await;
    let builder = site.consumer("a", Exclusive).topic(&site.topic("b")).topic(&site.topic("a"));
    let mut consumer = [builder.subscribe().await.unwrap()];
    let first = send_all(&site.producer("a").await, (0..10).map(plain)).await;
    send_all(&site.producer("b").await, (10..30).map(|number| keyed(number, 20))).await;
    let taken = take_from(&mut consumer, 30).await;
    assert_eq!(sorted(taken.iter().map(|(_, message)| number_of(message)).collect()), Vec::from_iter(0..30));
    consumer[0].flush().await.unwrap();
    for name in ["a", "b-partition-0", "b-partition-1"] {
        site.until_acknowledged(name).await;
    }
    consumer[0].seek(Start::At(first[8])).await.unwrap();
    assert_eq!(numbers(&mut consumer[0], 2).await, [8, 9]);
    let foreign = send_all(&site.producer("c").await, [plain(0)]).await[0];
    assert_eq!(consumer[0].ack_cumulative(foreign).unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn a_pattern_follows_topics_as_they_come_and_go() {
    let site = Site::new().await;
    site.rest("PUT", "T/log-old", "").await;
    let mut consumer = site.client.pattern_consumer(&site.topic("log-[a-z]+"), "s").subscribe().await.unwrap();
    site.rest("PUT", "T/log-split/partitions", "2").await;
    for (number, name) in (0..).zip(["log-1", "catalog-new", "log-old", "log-new", "log-split"]) {
        send_all(&site.producer(name).await, [plain(number)]).await;
    }
    assert_eq!(sorted(numbers(&mut consumer, 3).await), [2, 3, 4]);

    site.rest("DELETE", "T/log-old?force=true", "").await;
    send_all(&site.producer("log-last").await, [plain(5)]).await;
    assert_eq!(numbers(&mut consumer, 1).await, [5]);
    assert!(!site.rest("GET", "N/topics", "").await.to_string().contains("log-old"));
    consumer.close().await.unwrap();
}

#[tokio::test]
async fn nacks_back_off_and_only_the_poison_of_a_batch_becomes_a_dead_letter() {
    let site = Site::new().await;
    let builder = site.consumer("t", Shared).nack_backoff(Duration::from_millis(200), Duration::from_secs(9));
    let mut consumer = builder.dead_letter(DeadLetter::after(2).initial_subscription("s")).subscribe().await.unwrap();
    let poison = OutgoingMessage::json(&"poison").unwrap().key("k").property("a", "b").event_time(7);
    let ids = send_all(&site.producer("t").await, [poison, OutgoingMessage::json(&[1, 2]).unwrap()]).await;
    let (mut counts, began) = (Vec::new(), Instant::now());
    while counts.len() < 3 {
        let message = next(&mut consumer).await;
        if let Ok([1, 2]) = message.json::<[u8; 2]>() {
            consumer.ack(message.id());
        } else {
            counts.push(message.redelivery_count());
            consumer.nack(message.id());
        }
    }
    assert_eq!(counts, [0, 1, 2]);
    site.until_acknowledged("t").await;
    assert!(began.elapsed() >= Duration::from_millis(200 + 400 + 800));
    assert!(consumer.next().now_or_never().is_none());

    let mut letters = site.client.consumer(&site.topic("t-s-DLQ"), "s").subscribe().await.unwrap();
    let (letter, origin) = (next(&mut letters).await, format!("{}:-1:0", ids[0].position()));
    assert_eq!((letter.json::<&str>().unwrap(), letter.key(), letter.event_time()), ("poison", Some("k"), Some(7)));
    assert_eq!(
        Vec::from_iter(letter.properties()),
        [("a", "b"), ("REAL_TOPIC", &site.topic("t")), ("REAL_SUBSCRIPTION", "s"), ("ORIGIN_MESSAGE_ID", &origin)]
    );
    assert_eq!(letters.last_message_id().await.unwrap(), Some(letter.id()));
}

#[tokio::test]
async fn a_compacted_view_skips_what_was_replaced_within_a_batch() {
    let site = Site::new().await;
    site.consumer("t", Exclusive).subscribe().await.unwrap().close().await.unwrap();
    let producer = site.producer("t").await;
    send_all(&producer, (0..20).map(|number| keyed(number, 4)).chain([OutgoingMessage::new("").key("key-1")])).await;
    site.compact("t").await;
    send_all(&producer, [keyed(20, 4)]).await;
    let mut reader = site.client.reader(&site.topic("t")).read_compacted(true).create().await.unwrap();
    assert_eq!(numbers(&mut reader, 4).await, [16, 18, 19, 20]);
    let mut consumer = [site.consumer("t", Exclusive).read_compacted(true).subscribe().await.unwrap()];
    let taken = take_from(&mut consumer, 4).await;
    assert_eq!(Vec::from_iter(taken.iter().map(|(_, message)| number_of(message))), [16, 18, 19, 20]);
}

#[tokio::test]
async fn a_cancelled_receive_loses_nothing() {
    let site = Site::new().await;
    let mut consumer = site.consumer("t", Exclusive).prefetch(7).subscribe().await.unwrap();
    let producer = site.client.producer(&site.topic("t")).batch_bytes(100).create().await.unwrap();
    send_all(&producer, (0..500).map(plain)).await;
    let mut seen = Vec::new();
    soon(async {
        while seen.len() < 500 {
            seen.extend(consumer.next().now_or_never().map(|message| number_of(&message.unwrap().unwrap())));
            tokio::task::yield_now().await;
        }
    })
    .await;
    assert_eq!(seen, Vec::from_iter(0..500));
}

#[tokio::test]
async fn a_dropped_consumer_still_sends_its_acknowledgements() {
    let site = Site::new().await;
    // It alone keeps its connection open.
    let client = site.new_client().connect().await.unwrap();
    let mut consumer = client.consumer(&site.topic("t"), "s").subscribe().await.unwrap();
    drop(client);
    let ids = send_all(&site.producer("t").await, (0..100).map(plain)).await;
    assert_eq!(numbers(&mut consumer, 100).await.len(), 100);
    ids.into_iter().for_each(|id| consumer.ack(id));
    drop(consumer);
    site.until_acknowledged("t").await;
}

#[tokio::test]
async fn settings_that_cannot_work_are_refused() {
    let site = Site::new().await;
    for builder in [
        site.consumer("t", Exclusive).dead_letter(DeadLetter::after(1)),
        site.consumer("t", Shared).dead_letter(DeadLetter::after(1).topic("a/b")),
        site.consumer("t", Shared).read_compacted(true),
        site.consumer("t", Shared).key_ranges([0..=1]),
        site.consumer("t", KeyShared).key_ranges([]),
        site.consumer("t", Shared).topic("a/b"),
        site.client.pattern_consumer("(", "s"),
    ] {
        assert_eq!(builder.subscribe().await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(site.rest("GET", "N/topics", "").await, serde_json::json!([]));
}
