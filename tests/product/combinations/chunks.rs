//! A chunked message is one unit.

use std::ops::Range;

use geminga_client::admin::HoldReason;
use geminga_client::{Consumer, Event, InitialPosition, SubscriptionType};

use super::*;

const CHUNKS: i32 = 10;
const CHUNK_BYTES: usize = 1200;
const MESSAGE_BYTES: usize = CHUNKS as usize * CHUNK_BYTES;

fn chunk_of(number: u64, index: i32) -> (MessageMetadata, Vec<u8>) {
    let metadata = MessageMetadata {
        producer_name: "p".into(),
        sequence_id: number,
        uuid: Some(format!("p-{number}")),
        chunk_id: Some(index),
        num_chunks_from_msg: Some(CHUNKS),
        total_chunk_msg_size: Some(MESSAGE_BYTES as i32),
        ..Default::default()
    };
    (metadata, numbered(number, CHUNK_BYTES))
}

async fn send_chunks(raw: &mut Raw, number: u64, indexes: Range<i32>) {
    for (metadata, content) in indexes.map(|index| chunk_of(number, index)) {
        send(raw, &metadata, &content).await;
    }
}

/// Acknowledges all up to message `last`. Returns the numbers that came, and how many messages the gaps had.
async fn consume_through(consumer: &mut Consumer, last: u64) -> (Vec<u64>, u64) {
    let (mut numbers, mut missed) = (Vec::new(), 0);
    while numbers.last() != Some(&last) {
        match soon(consumer.next_event()).await.unwrap().unwrap() {
            Event::Message(message) => {
                assert!([12, MESSAGE_BYTES].contains(&message.payload().len()));
                numbers.push(number_of(&message));
                consumer.ack(message.id());
            }
            Event::Gap(gap) => missed += gap.messages.unwrap(),
            _ => {}
        }
    }
    (numbers, missed)
}

#[tokio::test]
async fn chunks_that_are_sent_again_after_a_crash_are_stored_once() {
    for deduplication in ["--enable", "--disable"] {
        let mut server = Server::standalone("").await;
        server.run(&format!("namespaces set-deduplication public/default {deduplication}"));
        server.run("topics create-subscription t -s s");
        send_chunks(&mut raw_producer(&server, "p").await, 0, 0..6).await;
        server.crash_and_restart().await;

        // The receipts of the last three were lost. The broker first has to look for the others.
        let (metadata, content) = chunk_of(0, 3);
        let answer = try_send(&mut raw_producer(&server, "p").await, &metadata, &content).await;
        assert!(matches!(answer, Command::CloseProducer(_)), "{answer:?}");
        let mut raw = raw_producer(&server, "p").await;
        send_chunks(&mut raw, 0, 3..CHUNKS).await;
        send_chunks(&mut raw, 1, 0..CHUNKS).await;

        let stats = stats_of(&server, "s").await;
        assert_eq!((stats.backlog_messages, stats.msg_backlog), (2, 2 * CHUNKS as u64));
        let mut consumer = server.subscribe("t", "s").await;
        assert_eq!(consume_through(&mut consumer, 1).await, (vec![0, 1], 0));
        until_no_backlog(&server).await;
    }
}

#[tokio::test]
async fn a_message_that_is_larger_than_a_holding_quota_is_taken_whole() {
    let server = Server::standalone("").await;
    server.run("namespaces set-backlog-quota public/default --limit 5K --policy producer_request_hold");
    let mut consumer = server.subscribe("t", "s").await;
    send_chunks(&mut raw_producer(&server, "p").await, 0, 0..CHUNKS).await;
    assert_eq!(consume_through(&mut consumer, 0).await, (vec![0], 0));
    until_no_backlog(&server).await;
    server.publish("t", 1..2, 12).await;
    assert_eq!(consume_through(&mut consumer, 1).await, (vec![1], 0));
}

#[tokio::test]
async fn a_limit_that_falls_inside_a_message_leaves_no_chunk_in_the_backlog() {
    for policy in [
        "set-backlog-quota public/default --limit 18K --policy consumer_backlog_eviction",
        "set-retention public/default --time -1 --size 18K --hard",
    ] {
        let server = Server::standalone("").await;
        server.run(&format!("namespaces {policy}"));
        server.run("topics create-subscription t -s s");
        let mut raw = raw_producer(&server, "p").await;
        for number in 0..3 {
            send_chunks(&mut raw, number, 0..CHUNKS).await;
        }
        server.publish("t", 3..5, 12).await;
        eventually("the limit holds", async || stats_of(&server, "s").await.backlog_messages < 5).await;

        let mut consumer = server.subscribe("t", "s").await;
        let (numbers, missed) = consume_through(&mut consumer, 4).await;
        assert!(missed > 0, "{policy}");
        assert_eq!(numbers, Vec::from_iter(missed..5), "{policy}");
        until_no_backlog(&server).await;
    }
}

#[tokio::test]
async fn a_cumulative_ack_spares_a_message_whose_chunks_lie_around_it() {
    let server = Server::standalone("").await;
    server.run("namespaces set-retention public/default --time 0 --size 0");
    let (mut consumer, mut raw) = (server.subscribe("t", "s").await, raw_producer(&server, "p").await);
    send_chunks(&mut raw, 1, 0..5).await;
    server.publish("t", 0..1, 12).await;
    let id = next(&mut consumer).await.id();
    consumer.ack_cumulative(id).unwrap();
    consumer.close().await.unwrap();
    let hold = server.admin().explain_topic("t").await.unwrap().held_by.remove(0);
    assert_eq!(hold.reason, HoldReason::ChunkedMessage);

    send_chunks(&mut raw, 1, 5..CHUNKS).await;
    server.admin().unload_topic("t").await.unwrap();
    let mut consumer = server.subscribe("t", "s").await;
    assert_eq!(consume_through(&mut consumer, 1).await, (vec![1], 0));
    eventually("all is deleted", async || server.admin().stats("t").await.unwrap().storage_size == 0).await;
}

#[tokio::test]
async fn a_skip_and_a_trim_count_and_take_whole_messages() {
    let server = Server::standalone("").await;
    server.run("topics create-subscription t -s s");
    let mut raw = raw_producer(&server, "p").await;
    for number in 0..4 {
        send_chunks(&mut raw, number, 0..CHUNKS).await;
    }
    server.run("topics skip t -s s -n 1");
    assert_eq!(stats_of(&server, "s").await.backlog_messages, 3);

    let segment = server.admin().last_position("t").await.unwrap().unwrap().segment;
    let trim = format!("topics trim t --before {segment}:25");
    assert_eq!(server.json(&format!("{trim} --dry-run"))["messages"], 2);
    server.run(&format!("{trim} --yes"));
    let builder = server.client().await.consumer("t", "s").subscription_type(SubscriptionType::Shared);
    assert_eq!(consume_through(&mut builder.subscribe().await.unwrap(), 3).await, (vec![2, 3], 2));
}

#[tokio::test]
async fn chunks_that_contradict_themselves_are_ordinary_entries() {
    let server = Server::standalone("").await;
    server.run("topics create-subscription t -s s");
    let mut raw = raw_producer(&server, "p").await;
    for index in [0, 0, 2] {
        let (metadata, content) = chunk_of(0, index);
        send(&mut raw, &MessageMetadata { total_chunk_msg_size: Some(content.len() as i32), ..metadata }, &content)
            .await;
    }
    assert_eq!(stats_of(&server, "s").await.backlog_messages, 3);
}

#[tokio::test]
async fn the_view_names_the_limit_that_cut_a_message_before_it_was_built() {
    let server = Server::standalone("").await;
    server.run("namespaces set-retention public/default --time -1 --size -1");
    let (mut raw, mut other) = (raw_producer(&server, "p").await, raw_producer(&server, "q").await);
    let keyed = |key: &str, metadata| MessageMetadata { partition_key: Some(key.into()), ..metadata };
    let plain =
        |sequence_id| keyed("b", MessageMetadata { producer_name: "q".into(), sequence_id, ..Default::default() });
    for (metadata, content) in (0..CHUNKS).map(|index| chunk_of(0, index)) {
        if metadata.chunk_id == Some(3) {
            send(&mut other, &plain(1), &numbered(1, 12)).await;
        }
        send(&mut raw, &keyed("a", metadata), &content).await;
    }
    send(&mut other, &plain(2), &numbered(2, 12)).await;
    server.run("namespaces set-retention public/default --time -1 --size 8K --hard --yes");
    eventually("it is cut", async || server.admin().stats("t").await.unwrap().storage_messages == 2).await;
    server.run("topics compact t");
    server.run("topics compaction-status t --wait-complete");

    let builder = server.client().await.consumer("t", "s").initial_position(InitialPosition::Earliest);
    let mut consumer = builder.read_compacted(true).subscribe().await.unwrap();
    let mut events = Vec::new();
    for _ in 0..2 {
        events.push(match soon(consumer.next_event()).await.unwrap().unwrap() {
            Event::Gap(gap) => format!("{:?} by {}", gap.messages, gap.cause),
            Event::Message(message) => number_of(&message).to_string(),
            other => panic!("{other:?}"),
        });
    }
    events.sort();
    assert_eq!(events, ["2", "Some(1) by hard_retention_size"]);
}
