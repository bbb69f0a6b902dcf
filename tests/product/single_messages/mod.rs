//! Finding single messages, and getting past them.

mod acknowledge;
mod decoding;
mod erase;
mod find;
mod replay;

use geminga_client::admin::{CompactionState, SubscriptionStats};
use geminga_client::{Consumer, Event, InitialPosition, MessageId, OutgoingMessage, Producer, SubscriptionType};
use geminga_test_support::harness::*;
use geminga_test_support::raw::Raw;
use geminga_wire::StoredId;
use geminga_wire::pulsar::{Command, MessageMetadata, Payload, commands};
use serde_json::{Value, json};

use crate::input::assert_refused;

const NOTHING: [u64; 0] = [];

async fn server_with(flags: &str) -> Server {
    let server = Server::standalone(flags).await;
    server.run("namespaces set-retention public/default --time -1 --size -1");
    server
}

async fn server() -> Server {
    server_with("").await
}

/// What is sent without a pause shares a batch.
async fn send_all(producer: &Producer, messages: impl IntoIterator<Item = OutgoingMessage>) -> Vec<MessageId> {
    let mut receipts = Vec::new();
    for message in messages {
        receipts.push(producer.send(message).await.unwrap());
    }
    soon(futures_util::future::try_join_all(receipts)).await.unwrap()
}

/// Numbered messages in one batch.
async fn send_batch(server: &Server, topic: &str, numbers: std::ops::Range<u64>) -> Vec<StoredId> {
    let producer = server.client().await.producer(topic).create().await.unwrap();
    let ids = send_all(&producer, numbers.map(|number| OutgoingMessage::new(numbered(number, 0)))).await;
    let ids = Vec::from_iter(ids.into_iter().map(StoredId::from));
    assert!(ids.iter().all(|id| id.position == ids[0].position), "{ids:?}");
    ids
}

async fn send_raw(server: &Server, topic: &str, metadata: &MessageMetadata, content: &[u8]) {
    let mut raw = Raw::connect(server).await;
    raw.produce(0, topic).await;
    let answer = raw.ask(commands::Send::default(), &Payload::encode(metadata, content)).await;
    assert!(matches!(answer, Some(Command::SendReceipt(_))), "{answer:?}");
}

fn lines_of(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn find(server: &Server, arguments: &str) -> Vec<Value> {
    lines_of(&server.run(&format!("topics find {arguments} --json")))
}

fn numbers_in(messages: &[Value]) -> Vec<u64> {
    messages.iter().map(|message| message["payload"].as_str().unwrap()[1..11].parse().unwrap()).collect()
}

fn found(server: &Server, arguments: &str) -> Vec<u64> {
    numbers_in(&find(server, arguments))
}

async fn shared(server: &Server, topic: &str, name: &str) -> Consumer {
    let builder = server.client().await.consumer(topic, "s").subscription_type(SubscriptionType::Shared);
    builder.name(name).initial_position(InitialPosition::Earliest).subscribe().await.unwrap()
}

async fn stats_of(server: &Server, topic: &str) -> SubscriptionStats {
    server.admin().stats(topic).await.unwrap().subscriptions.remove("s").unwrap()
}

/// Leaves the topic `t` with its view, and with no log.
async fn compact_and_trim(server: &Server) {
    let admin = server.admin();
    admin.compact("t").await.unwrap();
    eventually("it is compacted", async || admin.compaction("t").await.unwrap().status == CompactionState::Success)
        .await;
    server.run("topics trim t --before 0s");
}
