//! Many delayed messages, most of which a subscription never reads before their time.

use geminga_client::{OutgoingMessage, SubscriptionType};
use geminga_test_support::harness::*;
use geminga_wire::clock::{Clock, SystemClock};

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
