use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt};
use geminga_client::SubscriptionType::{Exclusive, Shared};
use geminga_client::{AccessMode, Compression, ErrorKind, KeyHash, MessageId, OutgoingMessage, Start};

use super::*;

#[tokio::test]
async fn keys_choose_pulsars_partitions_and_new_partitions_are_noticed() {
    let site = Site::new().await;
    site.rest("PUT", "T/t/partitions", "3").await;
    let mut consumer = site.client.consumer(&site.topic("t"), "s").subscribe().await.unwrap();
    // Java's hashes are 3556498, 99162322 and 98.
    let producer = site.producer("t").await;
    let ids = send_all(&producer, ["test", "hello", "b"].map(|key| plain(0).key(key))).await;
    assert_eq!(Vec::from_iter(ids.iter().map(MessageId::partition)), [3_556_498 % 3, 99_162_322 % 3, 98 % 3].map(Some));
    let mut received = Vec::new();
    for _ in 0..3 {
        let message = next(&mut consumer).await;
        assert_eq!(message.topic(), site.topic(&format!("t-partition-{}", message.id().partition().unwrap())));
        received.push(message.id());
    }
    assert_eq!(BTreeSet::from_iter(received), BTreeSet::from_iter(ids));

    site.rest("POST", "T/t/partitions", "5").await;
    let (mut used, mut sent) = (BTreeSet::new(), 0);
    eventually("messages without a key reach every partition", async || {
        sent += 1;
        used.insert(send_all(&producer, [plain(sent)]).await[0].partition());
        used.len() == 5
    })
    .await;
    assert_eq!(sorted(numbers(&mut consumer, sent as usize).await), Vec::from_iter(1..=sent));
    let murmur = site.client.producer(&site.topic("t")).key_hash(KeyHash::Murmur3).create().await.unwrap();
    assert_eq!(send_all(&murmur, [plain(0).key("test")]).await[0].partition(), Some(0x3a6b_d213 % 5));
}

#[tokio::test]
async fn closing_a_producer_drains_every_partition() {
    let site = Site::new().await;
    site.rest("PUT", "T/t/partitions", "4").await;
    let (consumer, producer) = (site.consumer("t", Exclusive).subscribe().await.unwrap(), site.producer("t").await);
    let mut receipts = Vec::new();
    for number in 0..5000 {
        receipts.push(producer.send(keyed(number, 50)).await.unwrap());
    }
    soon(producer.close()).await.unwrap();
    // All in one poll of this task, which is what keeps joining them cheap.
    assert!(receipts.into_iter().all(|receipt| matches!(receipt.now_or_never(), Some(Ok(_)))));
    let mut reader = site.client.reader(&site.topic("t")).create().await.unwrap();
    assert_eq!(sorted(numbers(&mut reader, 5000).await), Vec::from_iter(0..5000));
    assert_eq!(consumer.last_message_id().await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn compressed_messages_take_less_room_and_come_back_whole() {
    let site = Site::new().await;
    for (name, compression, batch_bytes) in [("a", Compression::Lz4, 0), ("b", Compression::Zstd, 1 << 20)] {
        let mut consumer = site.consumer(name, Exclusive).subscribe().await.unwrap();
        let builder = site.client.producer(&site.topic(name)).compression(compression).batch_bytes(batch_bytes);
        let producer = builder.create().await.unwrap();
        send_all(&producer, (0..100).map(|number| numbered(number, 10_000).into())).await;
        send_all(&producer, [noise(1000).into()]).await;
        for number in 0..100 {
            assert!(*next(&mut consumer).await.payload() == numbered(number, 10_000));
        }
        assert!(*next(&mut consumer).await.payload() == noise(1000));
        assert!(site.rest("GET", &format!("T/{name}/stats"), "").await["storageSize"].as_u64().unwrap() < 100_000);
    }
}

#[tokio::test]
async fn a_large_message_goes_in_chunks_and_is_nacked_sought_and_acknowledged_whole() {
    let site = Site::new().await;
    let (topic, large) = (site.topic("t"), [noise(11 << 20), vec![0; 1 << 20]].concat());
    let mut consumer = site.consumer("t", Shared).prefetch(1).subscribe().await.unwrap();
    let producer = site.client.producer(&topic).chunking(true).compression(Compression::Lz4).create().await.unwrap();
    let ids = send_all(&producer, [plain(0), OutgoingMessage::new(large.clone()).key("k")]).await;
    assert_eq!(ids[1].position().entry - ids[0].position().entry, 3);

    let mut reader = site.client.reader(&topic).start(Start::At(ids[1])).create().await.unwrap();
    assert!(*next(&mut reader).await.payload() == large);
    let frugal = site.new_client().max_message_bytes(6 << 20).connect().await.unwrap();
    let mut reader = frugal.reader(&topic).start(Start::At(ids[1])).create().await.unwrap();
    let error = soon(reader.next()).await.unwrap().unwrap_err();
    assert_eq!((error.kind(), error.message_id()), (ErrorKind::Malformed, Some(ids[1])));
    let producer = frugal.producer(&topic).chunking(true).create().await.unwrap();
    assert_eq!(producer.send(large.clone()).await.unwrap_err().kind(), ErrorKind::Invalid);

    assert_eq!(next(&mut consumer).await.id(), ids[0]);
    consumer.ack(ids[0]);
    assert_eq!(next(&mut consumer).await.id(), ids[1]);
    consumer.nack(ids[1]);
    let again = next(&mut consumer).await;
    assert!(again.key() == Some("k") && *again.payload() == large);
    consumer.ack(again.id());
    site.until_acknowledged("t").await;
}

#[tokio::test]
async fn sequence_ids_resume_from_the_brokers_and_a_repeat_is_receipted_as_a_duplicate() {
    let site = Site::new().await;
    site.rest("POST", "N/deduplication", "true").await;
    let mut consumer = site.consumer("t", Exclusive).subscribe().await.unwrap();
    let builder = site.client.producer(&site.topic("t")).name("importer");
    let mut sent = 0;
    for last in [None, Some(9)] {
        let producer = builder.clone().create().await.unwrap();
        assert_eq!(producer.last_sequence_id(), last);
        assert!(!send_all(&producer, (sent..sent + 10).map(plain)).await.iter().any(MessageId::is_duplicate));
        producer.close().await.unwrap();
        sent += 10;
    }
    // In one batch, the repeats would take the new ones with them.
    let producer = builder.create().await.unwrap();
    let ids = send_all(&producer, (15..30).map(|number| plain(number).sequence_id(number))).await;
    assert_eq!(Vec::from_iter(ids.iter().map(MessageId::is_duplicate)), Vec::from_iter((15..30).map(|id| id < 20)));
    assert_eq!(numbers(&mut consumer, 30).await, Vec::from_iter(0..30));
    assert_eq!(consumer.seek(Start::At(ids[0])).await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(producer.send(plain(0).sequence_id(u64::MAX)).await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn a_delayed_message_waits_and_holds_no_other_back() {
    let site = Site::new().await;
    let (mut consumer, producer) = (site.consumer("t", Shared).subscribe().await.unwrap(), site.producer("t").await);
    let (began, later) = (Instant::now(), |number, seconds| plain(number).deliver_after(Duration::from_secs(seconds)));
    send_all(&producer, [plain(0), later(1, 3600), plain(2), later(3, 3)]).await;
    assert_eq!(sorted(numbers(&mut consumer, 3).await), [0, 2, 3]);
    // Pulsar may be a second early.
    assert!(began.elapsed() > Duration::from_millis(1900));
}

#[tokio::test]
async fn an_exclusive_producer_refuses_queues_or_is_fenced_by_the_next() {
    let site = Site::new().await;
    let create = async |client: &Client, mode| client.producer(&site.topic("t")).access_mode(mode).create().await;
    let first = create(&site.client, AccessMode::Exclusive).await.unwrap();
    for mode in [AccessMode::Shared, AccessMode::Exclusive] {
        assert_eq!(create(&site.client, mode).await.unwrap_err().kind(), ErrorKind::Conflict);
    }
    site.rest("PUT", "T/t/unload", "").await;
    send_all(&first, [plain(0)]).await;

    let other = site.new_client().connect().await.unwrap();
    let mut waiting = std::pin::pin!(create(&other, AccessMode::WaitForExclusive));
    assert!(tokio::time::timeout(Duration::from_secs(1), &mut waiting).await.is_err());
    first.close().await.unwrap();
    let second = soon(waiting).await.unwrap();
    send_all(&second, [plain(1)]).await;
    second.close().await.unwrap();

    let second = create(&other, AccessMode::Exclusive).await.unwrap();
    let third = create(&site.client, AccessMode::ExclusiveWithFencing).await.unwrap();
    eventually("the fenced producer takes no more", async || match second.send(plain(2)).await {
        Ok(receipt) => soon(receipt).await.map(|id| panic!("it stored {id}")).is_ok(),
        Err(error) => error.kind() == ErrorKind::Conflict,
    })
    .await;
    send_all(&third, [plain(3)]).await;
}

#[tokio::test]
async fn a_terminated_topic_refuses_producers_and_ends_streams() {
    let site = Site::new().await;
    let (mut consumer, producer) = (site.consumer("t", Exclusive).subscribe().await.unwrap(), site.producer("t").await);
    send_all(&producer, (0..5).map(plain)).await;
    site.rest("POST", "T/t/terminate", "").await;
    let refusal = async || producer.send(plain(5)).await.err().map(|error| error.kind());
    eventually("the producer knows", async || refusal().await == Some(ErrorKind::Terminated)).await;
    assert_eq!(site.client.producer(&site.topic("t")).create().await.unwrap_err().kind(), ErrorKind::Terminated);

    let mut reader = site.client.reader(&site.topic("t")).create().await.unwrap();
    assert_eq!(numbers(&mut reader, 99).await, [0, 1, 2, 3, 4]);
    for _ in 0..5 {
        let id = next(&mut consumer).await.id();
        consumer.ack(id);
    }
    assert!(soon(consumer.next()).await.is_none());
    consumer.close().await.unwrap();
}

#[tokio::test]
async fn a_non_persistent_topic_reaches_those_who_listen() {
    let site = Site::new().await;
    let topic = format!("non-{}", site.topic("t"));
    let mut consumer = site.client.consumer(&topic, "s").subscribe().await.unwrap();
    let mut reader = site.client.reader(&topic).create().await.unwrap();
    let producer = site.client.producer(&topic).create().await.unwrap();
    for number in 0..20 {
        assert!(!send_all(&producer, [plain(number)]).await[0].is_duplicate());
        let message = next(&mut consumer).await;
        assert_eq!((number_of(&message), numbers(&mut reader, 1).await[0]), (number, number));
        consumer.ack(message.id());
    }
    consumer.flush().await.unwrap();
    consumer.close().await.unwrap();
}
