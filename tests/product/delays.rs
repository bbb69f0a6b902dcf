//! Many delayed messages, most of which a subscription never reads before their time.

use std::sync::Arc;
use std::time::Duration;

use geminga_client::{OutgoingMessage, SubscriptionType};
use geminga_ledger::LedgerConfig;
use geminga_metadata::{Engine, Metadata};
use geminga_test_support::harness::*;
use geminga_test_support::raw::Raw;
use geminga_wire::clock::{Clock, SimulatedClock, SystemClock};
use geminga_wire::memory::Share;
use geminga_wire::pulsar::commands::{self, SubType};
use geminga_wire::pulsar::{Command, MessageMetadata, Payload};

use crate::world::{simulate, start_broker, stream_of};

#[tokio::test]
async fn segments_of_delayed_messages_stay_unread_until_they_are_nearly_due() {
    let run = async |kind| {
        let mut server = Server::standalone("--segment-size 64K").await;
        let join = async |server: &Server| {
            server.client().await.consumer("t", "s").subscription_type(kind).subscribe().await.unwrap()
        };
        join(&server).await.close().await.unwrap();
        let producer = server.client().await.producer("t").batch_bytes(0).create().await.unwrap();
        let (began, mut receipts) = (SystemClock.now(), Vec::new());
        // Those of the first two segments come due in the reverse of their order.
        let due = |number: u64| began + if number < 20 { 9000 - 200 * number } else { 3_600_000 };
        for number in 0..6000 {
            let message = OutgoingMessage::new(numbered(number, if number < 20 { 6000 } else { 1000 })).key("k");
            receipts.push(producer.send(message.deliver_at(due(number))).await.unwrap());
        }
        let ids = futures_util::future::try_join_all(receipts).await.unwrap();
        server.publish("t", 6000..6001, 0).await;
        server.stop_and_restart().await;

        let mut consumer = join(&server).await;
        let (mut arrived, mut read_through_at) = (Vec::new(), began);
        for _ in 0..21 {
            match number_of(&next(&mut consumer).await) {
                6000 => read_through_at = SystemClock.now(),
                number => {
                    assert!(SystemClock.now() >= due(number));
                    arrived.push(number);
                }
            }
        }
        // One that is due when it is first read goes out at once.
        assert!(arrived.iter().filter(|number| due(**number) > read_through_at).rev().is_sorted(), "{arrived:?}");
        arrived.sort_unstable();
        assert_eq!(arrived, Vec::from_iter(0..20));
        assert!(server.metric("geminga_bookie_read_bytes_total").await < 1e6);
        let delayed = async || server.admin().stats("t").await.unwrap().subscriptions["s"].msg_delayed;
        assert_eq!(delayed().await, 5980);

        let cancelled = geminga_client::admin::StoredId::from(ids[3000]);
        server.run(&format!("topics acknowledge t --subscription s --message-id {cancelled}"));
        assert_eq!(delayed().await, 5979);
        server.run("namespaces set-delayed-delivery public/default --disable");
        let mut rest = numbers(&mut consumer, 5979).await;
        rest.sort_unstable();
        assert_eq!(rest, Vec::from_iter((20..6000).filter(|number| *number != 3000)));
    };
    tokio::join!(run(SubscriptionType::Shared), run(SubscriptionType::KeyShared));
}

#[test]
fn more_delays_than_memory_holds_stay_within_it_and_all_arrive() {
    const COUNT: u64 = 12_000;
    simulate(async {
        let (tracking, clock) = (Share::new(768 << 10), Arc::new(SimulatedClock::starting_at(1_800_000_000_000)));
        let mut config = LedgerConfig { segment_bytes: 32 << 10, ..LedgerConfig::default() };
        config.memory.tracking = tracking.clone();
        let metadata = Metadata::served_by(Arc::new(Engine::in_memory()));
        let (_broker, port, _server) = start_broker(&metadata, clock.clone(), config).await;
        let (mut raw, due) = (Raw::over(stream_of(port.connect())), clock.now() + 60_000);
        raw.ask(commands::Connect::default(), &[]).await;
        raw.produce(0, "t").await;
        let delayed = MessageMetadata { deliver_at_time: Some(due as i64), ..Default::default() };
        (0..COUNT).for_each(|_| raw.tell(commands::Send::default(), &Payload::encode(&delayed, b"")));
        for _ in 0..COUNT {
            assert!(matches!(raw.hear().await, Some(Command::SendReceipt(_))));
        }
        for id in 0..16 {
            assert!(matches!(raw.subscribe(id, "t", &id.to_string()).await, Some(Command::Success(_))));
        }
        while clock.now() < due - 1000 {
            raw.tell(commands::Pong {}, &[]);
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        assert!((tracking.limit() / 2..=tracking.limit()).contains(&tracking.used()), "{}", tracking.used());

        // The others keep their memory, since they have no permits.
        raw.flow(15, COUNT as u32);
        let mut arrived = std::collections::BTreeSet::new();
        while arrived.len() < COUNT as usize {
            if let Command::Delivery(commands::Delivery { consumer_id, message_id, .. }) = raw.hear().await.unwrap() {
                assert!(clock.now() >= due && arrived.insert(message_id.position()));
                raw.tell(commands::Ack { consumer_id, message_id: vec![message_id], ..Default::default() }, &[]);
            }
        }
    });
}

#[tokio::test]
async fn a_shared_reader_counts_the_delayed_messages_that_it_never_got() {
    let server = Server::standalone("").await;
    let mut raw = Raw::connect(&server).await;
    let (topic, subscription, sub_type) = ("t".into(), "s".into(), SubType::Shared.into());
    raw.ask(commands::Subscribe { topic, subscription, sub_type, durable: Some(false), ..Default::default() }, &[])
        .await;
    raw.flow(0, 100);
    let producer = server.client().await.producer("t").create().await.unwrap();
    for _ in 0..20 {
        producer.send(OutgoingMessage::new("x").deliver_after(Duration::from_secs(3600))).await.unwrap().await.unwrap();
    }
    let stats = async || server.admin().stats("t").await.unwrap().subscriptions.remove("s").unwrap();
    eventually("it has read them", async || stats().await.msg_delayed == 20).await;
    server.run("topics truncate t");
    assert_eq!(stats().await.total_msg_skipped, 20);
}
