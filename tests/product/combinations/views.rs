//! A compacted view obeys all that the log obeys.

use std::collections::BTreeMap;

use bytes::Bytes;
use geminga_client::admin::CompactionState;
use geminga_client::{Event, InitialPosition, OutgoingMessage, Reader, Start};

use super::*;

/// An empty value deletes its key.
async fn put(server: &Server, pairs: impl IntoIterator<Item = (String, &str)>) {
    let producer = server.client().await.producer("t").create().await.unwrap();
    for (key, value) in pairs {
        producer.send(OutgoingMessage::new(value.to_owned()).key(key)).await.unwrap().await.unwrap();
    }
}

fn keys(prefix: &str, count: usize, value: &'static str) -> Vec<(String, &'static str)> {
    (0..count).map(|number| (format!("{prefix}{number}"), value)).collect()
}

async fn compact(server: &Server) {
    let admin = server.admin();
    admin.compact("t").await.unwrap();
    eventually("it is compacted", async || admin.compaction("t").await.unwrap().status == CompactionState::Success)
        .await;
}

async fn view_reader(server: &Server, start: Start) -> Reader {
    server.client().await.reader("t").start(start).read_compacted(true).prefetch(10).create().await.unwrap()
}

/// Applies messages to `table`, up to the one with the key `last`.
async fn follow(reader: &mut Reader, table: &mut BTreeMap<String, Bytes>, last: &str) {
    loop {
        let Event::Message(message) = soon(reader.next_event()).await.unwrap().unwrap() else { panic!("a gap") };
        let key = message.key().unwrap();
        if message.payload().is_empty() {
            table.remove(key)
        } else {
            table.insert(key.into(), message.payload().clone())
        };
        if key == last {
            return;
        }
    }
}

/// Its topic has `count` keys in the view, and nothing left in the log.
async fn with_only_a_view(count: usize) -> Server {
    let server = Server::standalone("").await;
    server.run("namespaces set-retention public/default --time 0 --size 0");
    server.run("namespaces set-compaction-threshold public/default --threshold 1G");
    put(&server, keys("k", count, "v")).await;
    compact(&server).await;
    eventually("the log is deleted", async || server.admin().stats("t").await.unwrap().storage_size == 0).await;
    server
}

#[tokio::test]
async fn a_connected_reader_learns_of_deletes_that_a_later_view_leaves_out() {
    let server = Server::standalone("").await;
    server.run("namespaces set-retention public/default --time 0 --size 0");
    server.run("namespaces set-compaction-threshold public/default --threshold 1G");
    put(&server, keys("k", 5, "v")).await;
    compact(&server).await;
    let (mut reader, mut table) = (view_reader(&server, Start::Earliest).await, BTreeMap::new());
    follow(&mut reader, &mut table, "k4").await;

    put(&server, [keys("filler", 30, "v"), keys("k", 3, ""), keys("last", 1, "v")].concat()).await;
    compact(&server).await;
    follow(&mut reader, &mut table, "last0").await;
    assert_eq!(Vec::from_iter(table.keys().filter(|key| key.starts_with('k'))), ["k3", "k4"]);
    eventually("the log is deleted", async || server.admin().stats("t").await.unwrap().storage_size == 0).await;
}

#[tokio::test]
async fn a_reader_that_comes_back_right_at_the_fence_learns_of_deletes() {
    let server = Server::standalone("").await;
    put(&server, keys("k", 2, "v")).await;
    let mut first = view_reader(&server, Start::Earliest).await;
    soon(first.next_event()).await.unwrap().unwrap();
    let Event::Message(last_read) = soon(first.next_event()).await.unwrap().unwrap() else { panic!("a gap") };
    drop(first);
    compact(&server).await;
    server.run("topics trim t --before 0s");
    put(&server, [keys("k", 1, ""), keys("last", 1, "v")].concat()).await;
    compact(&server).await;

    let mut table = BTreeMap::from(["k0", "k1"].map(|key| (key.to_owned(), Bytes::from("v"))));
    follow(&mut view_reader(&server, Start::After(last_read.id())).await, &mut table, "last0").await;
    assert_eq!(Vec::from_iter(table.keys()), ["k1", "last0"]);
}

#[tokio::test]
async fn a_tombstone_stays_behind_an_encrypted_batch() {
    let server = Server::standalone("").await;
    put(&server, [("before".into(), "v"), ("before".into(), "")]).await;
    let encrypted = MessageMetadata {
        num_messages_in_batch: Some(3),
        encryption_keys: vec![Bytes::from_static(b"\x0a\x01k\x12\x01v")],
        ..Default::default()
    };
    send(&mut raw_producer(&server, "p").await, &encrypted, &[0xee; 100]).await;
    put(&server, [("b".into(), "")]).await;
    for round in 0..2 {
        put(&server, keys("last", 1, "v")).await;
        compact(&server).await;
        let mut reader = view_reader(&server, Start::Earliest).await;
        assert!(soon(reader.next_event()).await.unwrap().unwrap_err().message_id().is_some(), "{round}");
        let tombstone = next(&mut reader).await;
        assert_eq!((tombstone.key(), tombstone.payload().len()), (Some("b"), 0));
        assert_eq!(next(&mut reader).await.key(), Some("last0"));
    }
}

#[tokio::test]
async fn only_what_is_unacknowledged_of_a_view_comes_again() {
    let server = with_only_a_view(20).await;
    let builder =
        server.client().await.consumer("t", "s").read_compacted(true).initial_position(InitialPosition::Earliest);
    let mut consumer = builder.clone().subscribe().await.unwrap();
    for number in 0..20 {
        let id = next(&mut consumer).await.id();
        if number > 0 {
            consumer.ack(id);
        }
    }
    consumer.close().await.unwrap();
    server.admin().unload_topic("t").await.unwrap();

    put(&server, keys("last", 1, "v")).await;
    let mut consumer = builder.subscribe().await.unwrap();
    assert_eq!([next(&mut consumer).await.key(), next(&mut consumer).await.key()], [Some("k0"), Some("last0")]);
}

#[tokio::test]
async fn a_seek_by_time_finds_its_place_in_a_view_whose_log_is_deleted() {
    let server = Server::standalone("").await;
    server.run("namespaces set-retention public/default --time 0 --size 0");
    server.run("namespaces set-compaction-threshold public/default --threshold 1G");
    put(&server, keys("early", 3, "v")).await;
    let time = server.admin().explain_topic("t").await.unwrap().marks.end.unwrap().time + 1;
    eventually("the clock moves on", async || server.admin().explain_topic("t").await.unwrap().now > time).await;
    put(&server, keys("late", 3, "v")).await;
    compact(&server).await;
    eventually("the log is deleted", async || server.admin().stats("t").await.unwrap().storage_size == 0).await;
    let mut reader = view_reader(&server, Start::Latest).await;
    reader.seek_to_time(time).await.unwrap();
    assert_eq!(next(&mut reader).await.key(), Some("late0"));
}

#[tokio::test]
async fn an_acknowledgement_counts_although_the_view_is_being_sent_again() {
    let server = with_only_a_view(6).await;
    let builder =
        server.client().await.consumer("t", "s").read_compacted(true).initial_position(InitialPosition::Earliest);
    let (mut consumer, mut ids) = (builder.clone().prefetch(1).subscribe().await.unwrap(), Vec::new());
    for _ in 0..6 {
        ids.push(next(&mut consumer).await.id());
    }
    consumer.nack(ids[0]);
    ids[1..5].iter().for_each(|id| consumer.ack(*id));
    consumer.close().await.unwrap();

    let mut consumer = builder.subscribe().await.unwrap();
    assert_eq!([next(&mut consumer).await.key(), next(&mut consumer).await.key()], [Some("k0"), Some("k5")]);
}
