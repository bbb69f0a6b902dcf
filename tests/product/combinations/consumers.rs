//! What consumers and readers get when they acknowledge in part, take over, seek and filter.

use std::collections::BTreeSet;

use geminga_client::{InitialPosition, OutgoingMessage, SubscriptionType};
use geminga_wire::clock::{Clock, SystemClock};
use geminga_wire::pulsar::commands::{IntRange, KeySharedMeta, KeySharedMode, SubType};
use geminga_wire::pulsar::{self, MessageIdData, SingleMessageMetadata, keys, push_to_batch};
use serde_json::json;

use super::*;

async fn send_batch(raw: &mut Raw, numbers: std::ops::Range<u64>) {
    let (mut content, count) = (Vec::new(), numbers.clone().count() as i32);
    let metadata =
        MessageMetadata { sequence_id: numbers.start, num_messages_in_batch: Some(count), ..Default::default() };
    for number in numbers {
        let single = SingleMessageMetadata { payload_size: 12, ..Default::default() };
        push_to_batch(&mut content, &single, &numbered(number, 12));
    }
    send(raw, &metadata, &content).await;
}

#[tokio::test]
async fn acks_inside_a_batch_lower_the_unacknowledged_count() {
    let server = Server::standalone("").await;
    server.run("namespaces set-max-unacked-messages-per-consumer public/default -c 200");
    let builder = server.client().await.consumer("t", "s").subscription_type(SubscriptionType::Shared);
    let (mut consumer, mut raw) = (builder.subscribe().await.unwrap(), raw_producer(&server, "p").await);
    for first in (0..500).step_by(50) {
        send_batch(&mut raw, first..first + 50).await;
    }
    for number in 0..500 {
        let id = next(&mut consumer).await.id();
        if number % 50 != 7 {
            consumer.ack(id);
        }
    }
    consumer.flush().await.unwrap();
    let stats = stats_of(&server, "s").await;
    assert_eq!((stats.unacked_messages, stats.consumers[0].unacked_messages), (10, 10));
    assert!(stats.last_acked_timestamp >= stats.consumers[0].last_consumed_timestamp);
    assert!(stats.last_consumed_timestamp > 0);
}

#[tokio::test]
async fn a_failover_consumer_that_takes_over_waits_for_the_acks_of_the_first() {
    let server = Server::standalone("").await;
    let builder = server.client().await.consumer("t", "s").subscription_type(SubscriptionType::Failover);
    let mut first = builder.clone().priority(1).subscribe().await.unwrap();
    let ids = server.publish("t", 0..3, 12).await;
    assert_eq!(numbers(&mut first, 3).await, [0, 1, 2]);
    let mut second = builder.priority(0).subscribe().await.unwrap();
    first.ack_cumulative(ids[1]).unwrap();
    // The last is never acknowledged, so the wait has to end by itself.
    assert_eq!(numbers(&mut second, 1).await, [2]);
}

#[tokio::test]
async fn a_redelivery_count_outlasts_an_unload_and_a_restart() {
    let mut server = Server::standalone("").await;
    let builder = server.client().await.consumer("t", "s").subscription_type(SubscriptionType::Shared);
    let mut consumer = builder.clone().subscribe().await.unwrap();
    server.publish("t", 0..1, 12).await;
    for count in 0..2 {
        let message = next(&mut consumer).await;
        assert_eq!(message.redelivery_count(), count);
        consumer.nack(message.id());
    }
    assert_eq!(next(&mut consumer).await.redelivery_count(), 2);
    consumer.close().await.unwrap();
    server.admin().unload_topic("t").await.unwrap();
    server.stop_and_restart().await;
    assert_eq!(next(&mut builder.subscribe().await.unwrap()).await.redelivery_count(), 2);
}

#[tokio::test]
async fn a_seek_by_time_skips_no_message_whose_producers_clock_was_ahead() {
    let server = Server::standalone("").await;
    let (mut raw, now) = (raw_producer(&server, "p").await, SystemClock.now());
    for (number, publish_time) in (0..).zip([now, now + 3_600_000, now]) {
        let metadata = MessageMetadata { sequence_id: number, publish_time, ..Default::default() };
        send(&mut raw, &metadata, &numbered(number, 12)).await;
    }
    server.admin().unload_topic("t").await.unwrap();
    let mut reader = server.client().await.reader("t").create().await.unwrap();
    reader.seek_to_time(now + 3_000_000).await.unwrap();
    assert_eq!(numbers(&mut reader, 2).await, [1, 2]);
}

#[tokio::test]
async fn a_reset_goes_to_a_message_inside_a_batch() {
    let server = Server::standalone("").await;
    server.run("topics create-subscription t -s s");
    send_batch(&mut raw_producer(&server, "p").await, 0..100).await;
    let segment = server.admin().last_position("t").await.unwrap().unwrap().segment;
    for (index, excluded, first) in [(70, false, 70), (3, true, 4)] {
        let id = json!({"ledgerId": segment, "entryId": 0, "batchIndex": index, "excluded": excluded});
        let path = "/admin/v2/persistent/public/default/t/subscription/s/resetcursor";
        assert_eq!(server.http("POST", path, &id.to_string()).await.0, 200);
        assert_eq!(stats_of(&server, "s").await.backlog_messages, 100 - first);
        let mut consumer = server.subscribe("t", "s").await;
        assert_eq!(numbers(&mut consumer, 1).await, [first]);
        consumer.close().await.unwrap();
    }
}

#[tokio::test]
async fn key_shared_consumers_that_take_turns_have_a_backlog_read_about_once() {
    const COUNT: u64 = 6000;
    let server = Server::standalone("--cache-size 0").await;
    let (client, mut consumers, mut receipts) = (server.client().await, Vec::new(), Vec::new());
    for _ in 0..8 {
        let builder = client.consumer("t", "s").subscription_type(SubscriptionType::KeyShared);
        consumers.push(builder.prefetch(10).subscribe().await.unwrap());
    }
    let (producer, mut counts) = (client.producer("t").batch_bytes(0).create().await.unwrap(), [0; 8]);
    for number in 0..COUNT {
        receipts
            .push(producer.send(OutgoingMessage::new(numbered(number, 1000)).key(number.to_string())).await.unwrap());
        // The eighths of the slots, in the order in which consumers get them.
        counts[[4, 2, 5, 1, 6, 3, 7, 0]
            [usize::from((keys::murmur3(number.to_string().as_bytes()) as u16).max(1) - 1) >> 13]] += 1;
    }
    futures_util::future::try_join_all(receipts).await.unwrap();
    for (consumer, count) in consumers.iter_mut().zip(counts) {
        assert!(numbers(consumer, count).await.is_sorted());
    }
    let read = server.metric("geminga_bookie_read_bytes_total").await;
    assert!(read < 3.0 * 1000.0 * COUNT as f64, "{read}");
}

#[tokio::test]
async fn readers_of_two_halves_of_the_keys_each_get_their_own() {
    let server = Server::standalone("").await;
    let producer = server.client().await.producer("t").create().await.unwrap();
    let mut slots = Vec::new();
    for key in (0..40).map(|number| format!("key-{number}")) {
        slots.push(i32::from(keys::murmur3(key.as_bytes()) as u16));
        producer.send(OutgoingMessage::new("v").key(key)).await.unwrap().await.unwrap();
    }
    for (start, end) in [(0, 32767), (32768, 65535)] {
        let (mut raw, hash_ranges) = (Raw::connect(&server).await, vec![IntRange { start, end }]);
        let request = commands::Subscribe {
            topic: "t".into(),
            subscription: format!("reader-{start}"),
            durable: Some(false),
            start_message_id: Some(MessageIdData::earliest()),
            key_shared_meta: Some(KeySharedMeta {
                mode: KeySharedMode::Sticky.into(),
                hash_ranges,
                ..Default::default()
            }),
            ..Default::default()
        };
        assert!(matches!(raw.ask(request, &[]).await, Some(Command::Success(_))));
        raw.flow(0, 100);
        for (entry, _) in (0..).zip(&slots).filter(|(_, slot)| (start..=end).contains(slot)) {
            let Some(Command::Delivery(delivery)) = raw.hear().await else { panic!("no delivery") };
            assert_eq!(delivery.message_id.entry_id, entry);
        }
    }
}

#[tokio::test]
async fn a_consumer_takes_the_place_of_its_old_self_that_answers_no_more() {
    let server = Server::standalone("").await;
    let request = commands::Subscribe {
        topic: "t".into(),
        subscription: "s".into(),
        sub_type: SubType::Exclusive.into(),
        ..Default::default()
    };
    let (mut old, mut new) = (Raw::connect(&server).await, Raw::connect(&server).await);
    for raw in [&mut old, &mut new] {
        let answer = raw.ask(request.clone(), &[]).await;
        assert!(matches!(answer, Some(Command::Success(_))), "{answer:?}");
    }
    assert_eq!(stats_of(&server, "s").await.consumers.len(), 1);
}

#[tokio::test]
async fn a_watcher_is_told_of_each_matching_topic_that_comes_or_goes() {
    let server = Server::standalone("").await;
    let (admin, mut raw) = (server.admin(), Raw::connect(&server).await);
    let full = |names: &[&str]| Vec::from_iter(names.iter().map(|name| format!("persistent://public/default/{name}")));
    let watch = |pattern: &str, topics_hash| commands::WatchTopicList {
        namespace: "public/default".into(),
        topics_pattern: format!("persistent://public/default/{pattern}"),
        topics_hash,
        ..Default::default()
    };
    for name in ["a1", "a1x", "b"] {
        admin.create_topic(name).await.unwrap();
    }
    let Some(Command::WatchTopicListSuccess(first)) = raw.ask(watch(r"a\d", None), &[]).await else { panic!() };
    assert_eq!(first.topics, full(&["a1"]));
    let again = raw.ask(watch(r"a\d", Some(first.topics_hash)), &[]).await;
    assert!(matches!(&again, Some(Command::WatchTopicListSuccess(it)) if it.topics.is_empty()), "{again:?}");

    admin.create_topic("c").await.unwrap();
    admin.create_partitioned_topic("a2", 2).await.unwrap();
    server.run("topics delete a1 --yes");
    let (mut new, mut deleted) = (BTreeSet::new(), Vec::new());
    while deleted.is_empty() {
        let Some(Command::TopicListUpdate(update)) = raw.hear().await else { panic!("no update") };
        new.extend(update.new_topics);
        deleted.extend(update.deleted_topics);
    }
    assert_eq!((Vec::from_iter(new), deleted), (full(&["a2-partition-0", "a2-partition-1"]), full(&["a1"])));

    assert!(matches!(raw.ask(commands::CloseWatcher::default(), &[]).await, Some(Command::Success(_))));
    admin.create_topic("a3").await.unwrap();
    assert!(matches!(raw.ask(watch("(?=a)", None), &[]).await, Some(Command::Error(_))));
}

#[tokio::test]
async fn a_lone_message_is_sent_plain() {
    let server = Server::standalone("").await;
    server.run("produce t -m one -k key");
    let mut raw = Raw::connect(&server).await;
    raw.subscribe(0, "t", "s").await;
    raw.flow(0, 1);
    let payload = Payload::parse(pulsar::decode(soon(raw.frames.next()).await.unwrap()).unwrap().1).unwrap();
    let metadata: MessageMetadata = payload.metadata().unwrap();
    assert_eq!((metadata.num_messages_in_batch, metadata.partition_key()), (None, "key"));
    assert_eq!(payload.content(), "one");

    let builder = server.client().await.consumer("t", "other").initial_position(InitialPosition::Earliest);
    assert_eq!(next(&mut builder.subscribe().await.unwrap()).await.id().batch_index(), None);
}
