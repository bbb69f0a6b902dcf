//! `topics erase`, `namespaces erase` and `erasures`.

mod accidents;
mod orders;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use geminga_client::admin::{ErasureId, ErasureReceipt, ErasureState};
use geminga_client::{Compression, Start};

use geminga_test_support::harness::files_with;

use super::*;
use crate::offload::{Shelf, offload_all};

const KEY: &str = "customer-gone";
/// In the payload of each message that is to go.
const SECRET: &str = "Zq8#vX1@kP5$wL9%";

fn keyed(number: u64, key: &str, size: usize) -> OutgoingMessage {
    let secret = if key == KEY { SECRET } else { "" };
    OutgoingMessage::new([&numbered(number, size), secret.as_bytes()].concat()).key(key)
}

/// Every third has [`KEY`], from the first on.
fn mixed(numbers: std::ops::Range<u64>, size: usize) -> impl Iterator<Item = OutgoingMessage> {
    numbers.map(move |number| keyed(number, &if number % 3 == 0 { KEY.into() } else { format!("k{number}") }, size))
}

fn kept(numbers: std::ops::Range<u64>) -> Vec<u64> {
    numbers.filter(|number| number % 3 != 0).collect()
}

async fn send_mixed(server: &Server, topic: &str, numbers: std::ops::Range<u64>) -> Vec<MessageId> {
    send_all(&server.client().await.producer(topic).create().await.unwrap(), mixed(numbers, 100)).await
}

/// The server's directory has its logs too.
fn assert_gone(directories: &[&Path]) {
    for (directory, text) in directories.iter().flat_map(|it| [(it, KEY), (it, SECRET)]) {
        assert_eq!(files_with(directory, text), Vec::<PathBuf>::new(), "{text}");
    }
}

fn home(server: &Server) -> PathBuf {
    server.data().parent().unwrap().into()
}

fn erase(server: &Server, arguments: &str) -> ErasureReceipt {
    serde_json::from_value(server.json(&format!("topics erase {arguments}"))).unwrap()
}

async fn receipt_when(server: &Server, id: ErasureId, holds: impl Fn(&ErasureReceipt) -> bool) -> ErasureReceipt {
    let admin = server.admin();
    eventually("the receipt says so", async || admin.erasures().get(id).await.is_ok_and(|it| holds(&it))).await;
    admin.erasures().get(id).await.unwrap()
}

async fn ended(server: &Server, id: ErasureId) -> ErasureReceipt {
    receipt_when(server, id, |receipt| receipt.state.has_ended()).await
}

/// Each message's number and id.
async fn read_all(server: &Server, topic: &str, is_compacted: bool) -> Vec<(u64, MessageId)> {
    let builder = server.client().await.reader(topic).start(Start::Earliest).read_compacted(is_compacted);
    let (mut reader, mut all) = (builder.create().await.unwrap(), Vec::<(u64, MessageId)>::new());
    let last = reader.last_message_id().await.unwrap();
    while all.last().map(|(_, id)| *id) != last {
        let message = next(&mut reader).await;
        all.push((number_of(&message), message.id()));
    }
    all
}

#[tokio::test]
async fn a_key_goes_from_batches_chunks_the_view_the_store_and_the_undo_window() {
    let shelf = Shelf::new();
    let mut server = server_with(&format!("{} --max-message-size 10K --segment-size 20K", shelf.flag())).await;
    server.run("namespaces set-offload-deletion-lag public/default --lag 0");
    server.run("namespaces set-undo-window public/default --time 1h");
    server.run("topics create-subscription t -s s");
    let (client, mut ids) = (server.client().await, Vec::new());
    for (first, compression) in [(0, Compression::None), (30, Compression::Lz4), (60, Compression::Zstd)] {
        let producer = client.producer("t").compression(compression).create().await.unwrap();
        ids.extend(send_all(&producer, mixed(first..first + 30, 100)).await);
    }
    let producer = client.producer("t").chunking(true).batch_bytes(0).create().await.unwrap();
    ids.extend(send_all(&producer, mixed(90..96, 35_000)).await);
    server.run("topics compact t");
    server.run("topics compaction-status t --wait-complete");
    server.run("topics offload t --size-threshold 0");
    server.run("topics offload-status t --wait-complete");
    ids.extend(send_all(&producer, mixed(96..100, 100)).await);
    server.run(&format!("topics trim t --before {}", ids[30].position()));
    for directory in [&server.data(), &shelf.root()] {
        assert!(!files_with(directory, SECRET).is_empty());
    }

    let preview = server.json(&format!("topics erase t --key {KEY} --dry-run"));
    assert_eq!((&preview["messages"], found(&server, &format!("t --key {KEY}")).len()), (&json!(34), 24));
    let receipt = erase(&server, &format!("t --key {KEY}"));
    // The view still has what the log has hidden.
    assert_eq!(found(&server, "t"), kept(0..100));
    server.crash_and_restart().await;
    let receipt = ended(&server, receipt.id).await;
    assert_eq!(
        (receipt.state, receipt.messages, receipt.holders.len()),
        (ErasureState::Complete, 34, 2),
        "{receipt:?}"
    );
    assert_gone(&[&home(&server), &shelf.root()]);

    let left = |from| Vec::from_iter(kept(from..100).into_iter().map(|number| (number, ids[number as usize])));
    assert_eq!(read_all(&server, "t", false).await, left(30));
    assert_eq!(read_all(&server, "t", true).await, left(0));
    server.run("topics restore t --to copy");
    assert_eq!(server.readable("copy").await, kept(0..30));

    let producer = server.client().await.producer("t").create().await.unwrap();
    send_all(&producer, [keyed(100, KEY, 0)]).await;
    let mut consumer = server.subscribe("t", "s").await;
    for number in kept(30..100).into_iter().chain([100]) {
        let message = next(&mut consumer).await;
        assert_eq!(number_of(&message), number);
        consumer.ack(message.id());
    }
    consumer.flush().await.unwrap();
    assert_eq!(stats_of(&server, "t").await.msg_backlog, 0);
}

#[tokio::test]
async fn only_the_objects_that_have_the_key_are_written_again() {
    let shelf = Shelf::new();
    let server = server_with(&format!("{} --segment-size 20K", shelf.flag())).await;
    server.run("namespaces set-offload-deletion-lag public/default --lag 0");
    server.publish("t", 0..50, 2000).await;
    send_mixed(&server, "t", 50..53).await;
    offload_all(&server, "t").await;
    let before = shelf.objects();
    erase(&server, &format!("t --key {KEY} --wait-complete"));
    let after = shelf.objects();
    assert!(before.len() > 3 && before.len() == after.len(), "{before:?} {after:?}");
    assert_eq!(after.iter().filter(|object| !before.contains(object)).count(), 1);
    assert_eq!(server.readable("t").await, Vec::from_iter((0..53).filter(|number| *number != 51)));
}

#[tokio::test]
async fn a_namespace_loses_the_key_in_partitions_and_in_deleted_topics_and_no_other_does() {
    let server = server().await;
    server.run("namespaces set-undo-window public/default --time 1h");
    server.run("namespaces create public/other");
    server.run("namespaces set-retention public/other --time -1 --size -1");
    server.run("topics create-partitioned-topic parts -p 3");
    for topic in ["parts", "deleted", "public/other/t"] {
        send_mixed(&server, topic, 0..30).await;
    }
    server.run("topics delete deleted --force");
    let receipt = server.json(&format!("namespaces erase public/default --key {KEY} --wait-complete"));
    assert_eq!((&receipt["messages"], receipt["topics"].as_array().unwrap().len()), (&json!(20), 2), "{receipt}");
    server.run("topics undelete deleted");
    let mut in_parts = found(&server, "parts");
    in_parts.sort();
    assert_eq!((in_parts, server.readable("deleted").await), (kept(0..30), kept(0..30)));
    assert_eq!(server.readable("public/other/t").await, Vec::from_iter(0..30));
    erase(&server, &format!("public/other/t --key {KEY} --wait-complete"));
    assert_gone(&[&home(&server)]);
}

#[tokio::test]
async fn a_consumer_that_has_some_unacknowledged_neither_stalls_nor_gets_any_again() {
    let server = server().await;
    let mut consumer = shared(&server, "t", "first").await;
    send_mixed(&server, "t", 0..9).await;
    let producer = server.client().await.producer("t").batch_bytes(0).create().await.unwrap();
    let late = keyed(9, KEY, 0).deliver_after(std::time::Duration::from_secs(3600));
    send_all(&producer, [late].into_iter().chain(mixed(10..13, 0))).await;
    for _ in 0..12 {
        let message = next(&mut consumer).await;
        if number_of(&message) % 3 == 1 {
            consumer.ack(message.id());
        }
    }
    consumer.flush().await.unwrap();
    erase(&server, &format!("t --key {KEY} --wait-complete"));
    consumer.close().await.unwrap();
    let mut consumer = shared(&server, "t", "second").await;
    for number in [2, 5, 8, 11] {
        let message = next(&mut consumer).await;
        assert_eq!(number_of(&message), number);
        consumer.ack(message.id());
    }
    consumer.flush().await.unwrap();
    // The delayed one is passed when it is due.
    eventually("only that is left", async || stats_of(&server, "t").await.backlog_messages <= 1).await;
    assert_eq!(found(&server, "t -s s"), NOTHING);
}

#[tokio::test]
async fn both_replicating_clusters_erase_and_keep_what_comes_later() {
    let (east, mut west) = crate::replication::east_and_west().await;
    for server in [&east, &west] {
        server.run("namespaces set-retention public/default --time -1 --size -1");
    }
    let ids = send_mixed(&east, "t", 0..30).await;
    crate::replication::until_crossed(&east, "t", "west").await;
    send_mixed(&west, "t", 30..60).await;
    crate::replication::until_crossed(&west, "t", "east").await;
    west.stop().await;
    send_mixed(&east, "t", 60..90).await;
    let id = erase(&east, &format!("t --key {KEY}")).id;
    let waits = |it: &ErasureReceipt| it.holders.iter().any(|it| it.name == "west" && it.problem.is_some());
    assert_eq!(receipt_when(&east, id, waits).await.state, ErasureState::Erasing);
    west.start_again().await;
    assert_eq!(ended(&east, id).await.state, ErasureState::Complete);
    crate::replication::until_crossed(&east, "t", "west").await;
    assert_gone(&[&home(&east), &home(&west)]);
    assert_eq!(ended(&west, id).await.ordered_in.as_deref(), Some("east"));

    erase(&east, &format!("t -m {} --wait-complete", StoredId::from(ids[1])));
    send_mixed(&west, "t", 90..91).await;
    crate::replication::until_crossed(&west, "t", "east").await;
    let left = Vec::from_iter(kept(2..90).into_iter().chain([90]));
    assert_eq!((east.readable("t").await, west.readable("t").await), (left.clone(), left));
}

#[tokio::test]
async fn another_cluster_erases_in_topics_that_only_it_has_and_is_named_once_it_is_left_out() {
    let (east, west) = crate::replication::east_and_west().await;
    west.run("namespaces set-retention public/default --time -1 --size -1");
    for topic in ["deleted", "t"] {
        send_mixed(&east, topic, 0..30).await;
        crate::replication::until_crossed(&east, topic, "west").await;
    }
    east.run("topics delete deleted --force");
    east.run("namespaces create public/empty");
    east.run("namespaces set-clusters public/empty --clusters east,west");
    assert_eq!(east.json("namespaces erase public/empty --key k --dry-run")["other_clusters"], json!(["west"]));
    east.run(&format!("namespaces erase public/default --key {KEY} --wait-complete"));
    assert_gone(&[&home(&west)]);

    east.run("namespaces set-clusters public/default --clusters east");
    let receipt = ended(&east, erase(&east, "t --key k1").id).await;
    assert!(receipt.state == ErasureState::Incomplete && receipt.out_of_reach[0].contains("west"), "{receipt:?}");
}

#[tokio::test]
async fn many_small_changes_hardly_grow_a_file() {
    let mut server = server().await;
    let producer = server.client().await.producer("t").batch_bytes(3000).create().await.unwrap();
    send_all(&producer, (0..10_000).map(|it| keyed(it, if it % 20 == 0 { KEY } else { "k" }, 250))).await;
    server.stop_and_restart().await;
    let size = |server: &Server| segments_under(&server.data()).iter().map(|it| it.metadata().unwrap().blocks()).sum();
    let before: u64 = size(&server);
    erase(&server, &format!("t --key {KEY} --wait-complete"));
    let after: u64 = size(&server);
    assert!(after < before + before / 10, "{before} blocks have become {after}");
    server.crash_and_restart().await;
    assert_eq!(server.readable("t").await, Vec::from_iter((0..10_000).filter(|number| number % 20 != 0)));
}

#[tokio::test]
async fn a_key_goes_from_the_batch_that_was_compacted_around_it_and_from_base64() {
    let server = server().await;
    let first = send_mixed(&server, "t", 0..2).await[0];
    let second = send_mixed(&server, "t", 3..4).await[0];
    server.run("topics compact t");
    server.run("topics compaction-status t --wait-complete");
    erase(&server, &format!("t -m {},{} --wait-complete", StoredId::from(first), StoredId::from(second)));
    assert_gone(&[&home(&server)]);

    let (partition_key, partition_key_b64_encoded) = (Some("Y3VzdG9tZXItZ29uZQ==".into()), Some(true));
    let metadata = MessageMetadata { partition_key, partition_key_b64_encoded, ..Default::default() };
    send_raw(&server, "t", &metadata, SECRET.as_bytes()).await;
    assert_eq!(find(&server, &format!("t --key {KEY}")).len(), 1);
    assert_eq!(erase(&server, &format!("t --key {KEY} --wait-complete")).messages, 1);
    assert_gone(&[&home(&server)]);
}

#[tokio::test]
async fn an_erased_dead_letter_holds_no_replay_back() {
    let server = server().await;
    server.run("topics create t");
    let producer = server.client().await.producer("letters").batch_bytes(0).create().await.unwrap();
    send_all(&producer, mixed(0..4, 0)).await;
    send_mixed(&server, "letters", 4..8).await;
    erase(&server, &format!("letters --key {KEY}"));
    server.run("topics replay letters --destination t");
    assert_eq!(server.readable("t").await, kept(0..8));
    assert_eq!(server.admin().stats("letters").await.unwrap().subscriptions["geminga-replay"].msg_backlog, 0);
}
