use geminga_client::{Client, ErrorKind};
use geminga_test_support::harness::*;
use rustix::process::Signal;

#[tokio::test]
async fn size_retention_keeps_exactly_the_newest_bytes_through_a_crash() {
    let mut server = Server::cluster("--bookies 3").await;
    server.run("namespaces set-persistence public/default -e 3 -w 2 -a 2");
    let mut consumer = server.subscribe("t", "s").await;
    let ids = server.publish("t", 0..3000, 10_000).await;
    server.run("namespaces set-retention public/default --time -1 --size 5M");

    let explanation = server.admin().explain_topic("t").await.unwrap();
    assert_eq!((explanation.held_by[0].name.as_deref(), explanation.marks.fence), (Some("s"), None));
    assert_eq!(server.readable("t").await, Vec::from_iter(0..3000));
    assert!(server.bookie_bytes() >= 60_000_000);

    // The fewest entries that make up 5 MiB. Entries differ only by a byte of their sequence id.
    let end = explanation.marks.end.unwrap();
    let kept = (5 * MIB).div_ceil(end.bytes.div_ceil(3000));
    assert_eq!(numbers(&mut consumer, 3000).await, Vec::from_iter(0..3000));
    consumer.ack_cumulative(ids[2999]).unwrap();
    consumer.close().await.unwrap();
    eventually("the bookies' files shrink", async || server.bookie_bytes() < 11 * MIB).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(3000 - kept..3000));
    assert!((5 * MIB..5 * MIB + 10_000).contains(&server.admin().stats("t").await.unwrap().storage_size));

    server.crash_and_restart().await;
    assert_eq!(server.readable("t").await, Vec::from_iter(3000 - kept..3000));
    assert_eq!(server.admin().stats("t").await.unwrap().subscriptions["s"].msg_backlog, 0);
}

#[tokio::test]
async fn receipted_messages_survive_the_death_of_each_kind_of_node() {
    for transport in ["tls", "quic"] {
        let mut server =
            Server::cluster(&format!("--bookies 3 --cluster-transport {transport} --segment-size 1M")).await;
        server.run("namespaces set-persistence public/default -e 3 -w 3 -a 2");
        let producer = server.client().await.producer("t").send_timeout(None).create().await.unwrap();
        let mut receipts = Vec::new();
        // Metadata, a bookie, the broker.
        for (round, node) in [0, 2, 4].into_iter().enumerate() {
            for number in 0..2000 {
                receipts.push(producer.send(numbered(round as u64 * 2000 + number, 1000)).await.unwrap());
                if number == 1000 {
                    server.kill_node(node).await;
                }
            }
            server.start_node(node).await;
        }
        soon(futures_util::future::try_join_all(receipts)).await.unwrap();
        // A resend may repeat messages, but never brings a later one first.
        let mut expected = 0;
        for number in server.readable("t").await {
            assert!(number <= expected, "{number} came before {expected} over {transport}");
            expected = expected.max(number + 1);
        }
        assert_eq!(expected, 6000);
    }
}

#[tokio::test]
async fn reads_fall_back_on_another_replica() {
    let mut server = Server::cluster("--bookies 3 --cache-size 0").await;
    server.run("namespaces set-persistence public/default -e 3 -w 2 -a 2");
    server.publish("t", 0..300, 1000).await;
    server.kill_node(1).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..300));
    server.publish("t", 300..400, 1000).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..400));
}

#[tokio::test]
async fn either_broker_leads_clients_and_admin_calls_to_a_topics_owner() {
    let mut server = Server::cluster("--bookies 1 --brokers 2").await;
    let second = Client::connect(&format!("pulsar://{}:6760", server.host)).await.unwrap();
    for topic in (0..12).map(|n| format!("t{n}")) {
        second.producer(&topic).create().await.unwrap().send(numbered(7, 0)).await.unwrap().await.unwrap();
        assert_eq!(server.admin().stats(&topic).await.unwrap().msg_in_counter, 1);
    }
    assert_eq!(server.admin().explain_namespace("public/default").await.unwrap().messages, 12);
    server.kill_node(3).await;
    for topic in (0..12).map(|n| format!("t{n}")) {
        assert_eq!(server.readable(&topic).await, [7]);
    }
}

#[tokio::test]
async fn a_broker_that_restarts_in_good_order_hides_no_dead_one() {
    let mut server = Server::cluster("--bookies 1 --brokers 3").await;
    let (brokers, admin) = (server.nodes_of("broker"), server.admin());
    let absent = async || admin.cluster_status().await.unwrap().absent_brokers;
    server.kill_node(brokers[1]).await;
    eventually("it is missed", async || absent().await == [server.broker_id(brokers[1])]).await;
    for _ in 0..3 {
        server.end_node(brokers[2], Signal::TERM).await;
        server.start_node(brokers[2]).await;
        eventually("the other is back", async || admin.cluster_status().await.unwrap().brokers.len() == 2).await;
    }
    assert_eq!(absent().await, [server.broker_id(brokers[1])]);
}

#[tokio::test]
async fn too_few_bookies_are_named_as_the_cause() {
    let server = Server::standalone("").await;
    server.run("namespaces set-persistence public/default -e 3 -w 3 -a 2");
    let error = server.client().await.producer("t").create().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("too few bookies: the persistence policy needs 3, and 1 can"), "{error}");
}

#[tokio::test]
async fn a_clean_stop_keeps_ports_and_cursors_and_leaves_nothing_to_recover() {
    let mut server = Server::cluster("--bookies 2").await;
    let (ids, mut consumer) = (server.publish("t", 0..10, 100).await, server.subscribe("t", "s").await);
    assert_eq!(numbers(&mut consumer, 10).await.len(), 10);
    consumer.ack_cumulative(ids[4]).unwrap();
    consumer.close().await.unwrap();
    let urls = |server: &Server| server.nodes.iter().map(|node| node["url"].clone()).collect::<Vec<_>>();
    let before = urls(&server);
    server.stop_and_restart().await;
    assert_eq!(urls(&server), before);
    assert_eq!(numbers(&mut server.subscribe("t", "s").await, 5).await, [5, 6, 7, 8, 9]);
    assert!(!server.log().contains("recovered a segment"));
}

#[tokio::test]
async fn a_safe_broker_places_nothing_on_an_unsafe_bookie() {
    let mut server = Server::cluster("--bookies 1").await;
    server.kill_node(1).await;
    server.nodes[1]["argv"].as_array_mut().unwrap().push("--unsafe-dev".into());
    server.start_node(1).await;
    let (client, names_the_flag) = (server.client().await, |error: geminga_client::Error| {
        error.to_string().contains("bookie-0 runs with --unsafe-dev")
    });
    eventually("the bookie is passed over", async || client.producer("t").create().await.is_err_and(names_the_flag))
        .await;
}
