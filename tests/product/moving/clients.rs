//! The SDK's clients, when their cluster fails or sends them on.

use std::time::Duration;

use geminga_client::{Client, InitialPosition, Start};
use geminga_test_support::harness::*;

use super::subscriptions::until_shared;
use super::{KEEP_ALL, acknowledge};
use crate::replication::east_and_west;

#[tokio::test(flavor = "multi_thread")]
async fn a_client_fails_over_with_its_producer_and_consumer_and_comes_back() {
    let (mut east, west) = east_and_west().await;
    let builder = Client::builder(&east.url("pulsar")).failover_to(west.url("pulsar"));
    let builder = builder.failover_delay(Duration::from_secs(1)).switch_back_delay(Duration::from_secs(1));
    let client = builder.connect().await.unwrap();
    let builder = client.consumer("t", "s").replicated(true).initial_position(InitialPosition::Earliest);
    let (mut consumer, producer) = (builder.subscribe().await.unwrap(), client.producer("t").create().await.unwrap());
    let send = async |numbers: std::ops::Range<u64>| {
        for number in numbers {
            soon(producer.send(numbered(number, 12)).await.unwrap()).await.unwrap();
        }
    };
    send(0..20).await;
    let stale = next(&mut consumer).await.id();
    acknowledge(&mut consumer, 19, |number| number != 7).await;
    until_shared(&east, "t").await;

    east.crash().await;
    send(20..30).await;
    // An id of one cluster must acknowledge nothing in another.
    consumer.ack(stale);
    assert!(consumer.flush().await.is_err());
    let left = acknowledge(&mut consumer, 12, |number| number != 25).await;
    assert_eq!((left, west.admin().stats("t").await.unwrap().msg_in_counter), (vec![25], 30));

    east.start_again().await;
    until_shared(&west, "t").await;
    let is_back = async || !east.admin().stats("t").await.unwrap().subscriptions["s"].consumers.is_empty();
    eventually("the consumer is back", is_back).await;
    send(30..31).await;
    let mut later = Vec::new();
    while later.last() != Some(&30) {
        later.push(number_of(&next(&mut consumer).await));
    }
    assert!(later.contains(&25), "{later:?}");
    assert_eq!(east.admin().stats("t").await.unwrap().msg_in_counter, 31);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_migrated_namespace_sends_its_clients_on_once_they_have_all_that_it_holds() {
    let (old, new) = tokio::join!(Server::standalone("--cluster-name old"), Server::standalone("--cluster-name new"));
    [&old, &new].iter().for_each(|server| drop(server.run(KEEP_ALL)));
    let client = old.client().await;
    let producer = client.producer("t").create().await.unwrap();
    let mut reader = client.reader("t").start(Start::Earliest).create().await.unwrap();
    let mut consumer = client.consumer("t", "s").initial_position(InitialPosition::Latest).subscribe().await.unwrap();
    let mut last = None;
    for number in 0..50 {
        last = Some(soon(producer.send(numbered(number, 12)).await.unwrap()).await.unwrap());
        old.admin().unload_topic("t").await.unwrap();
    }

    old.run(&format!("clusters update-cluster-migration old --broker-url {}", new.url("pulsar")));
    old.run("namespaces update-migration-state public/default --migrated");
    let has_left = async || old.admin().stats("t").await.unwrap().publishers.is_empty();
    eventually("the producer has left", has_left).await;
    for number in 50..150 {
        let id = soon(producer.send(numbered(number, 12)).await.unwrap()).await.unwrap();
        assert!(id.position() > last.unwrap().position(), "Java's readers drop lower ids");
    }
    assert_eq!(new.readable("t").await, Vec::from_iter(50..150));
    assert_eq!(numbers(&mut reader, 150).await, Vec::from_iter(0..150));
    for expected in 0..150 {
        let message = next(&mut consumer).await;
        assert_eq!(number_of(&message), expected);
        consumer.ack(message.id());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_producer_that_fails_over_is_not_taken_for_an_earlier_one_of_its_name() {
    let (mut east, west) = tokio::join!(Server::standalone(""), Server::standalone(""));
    for server in [&east, &west] {
        server.run(KEEP_ALL);
        server.run("namespaces set-deduplication public/default --enable");
    }
    west.publish("t", 0..5, 12).await;
    let builder = Client::builder(&east.url("pulsar")).failover_to(west.url("pulsar"));
    let client = builder.failover_delay(Duration::from_secs(1)).connect().await.unwrap();
    let producer = client.producer("t").name("test").batch_bytes(0).create().await.unwrap();
    // So that they are sent, and get no receipt.
    east.freeze_standalone();
    let mut receipts = Vec::new();
    for number in 5..12 {
        receipts.push(producer.send(numbered(number, 12)).await.unwrap());
    }
    tokio::time::timeout(Duration::from_millis(100), &mut receipts[0]).await.unwrap_err();
    east.crash().await;
    soon(futures_util::future::try_join_all(receipts)).await.unwrap();
    assert_eq!(west.readable("t").await, Vec::from_iter(0..12));
}
