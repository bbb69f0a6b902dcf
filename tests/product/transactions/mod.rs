//! Transactions, with crashes, policies and operators.

mod acknowledgements;
mod lifecycle;
mod protocol;
mod visibility;

use std::ops::Range;
use std::time::Duration;

use geminga_client::{Client, Consumer, ErrorKind, InitialPosition, Producer, SubscriptionType, Transaction};
use geminga_test_support::harness::*;

use crate::input::assert_refused;

const KEEP_ALL: &str = "namespaces set-retention public/default --time -1 --size -1";
const NOTHING: [u64; 0] = [];

async fn server() -> Server {
    let server = Server::standalone("").await;
    server.run(KEEP_ALL);
    server
}

async fn producer(client: &Client, topic: &str) -> Producer {
    client.producer(topic).create().await.unwrap()
}

async fn shared(client: &Client, topic: &str) -> Consumer {
    let builder = client.consumer(topic, "s").subscription_type(SubscriptionType::Shared);
    builder.initial_position(InitialPosition::Earliest).subscribe().await.unwrap()
}

/// Returns once all of them are stored.
async fn send(transaction: &Transaction, producer: &Producer, numbers: Range<u64>, size: usize) {
    let mut receipts = Vec::new();
    for number in numbers {
        receipts.push(transaction.send(producer, numbered(number, size)).await.unwrap());
    }
    futures_util::future::try_join_all(receipts).await.unwrap();
}

/// One that has stored `numbers`, and is still open.
async fn sending(client: &Client, producer: &Producer, numbers: Range<u64>) -> Transaction {
    let transaction = client.transaction().timeout(Duration::from_secs(3600)).begin().await.unwrap();
    send(&transaction, producer, numbers, 0).await;
    transaction
}

async fn backlog(server: &Server, topic: &str) -> (u64, u64) {
    let stats = server.admin().stats(topic).await.unwrap().subscriptions.remove("s").unwrap();
    (stats.msg_backlog, stats.backlog_messages)
}
