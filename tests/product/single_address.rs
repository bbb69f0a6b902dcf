//! A cluster behind one address, whose brokers relay to each other.

use std::time::Duration;

use geminga_client::{Admin, Client};
use geminga_test_support::harness::*;
use geminga_test_support::raw::Raw;
use geminga_test_support::traffic::{Pace, Traffic};
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{Connect, Lookup, LookupType, ServerError};

const RELAYED: &str = "geminga_relayed_connections";

async fn cluster(brokers: usize) -> Server {
    let server = Server::cluster(&format!("--bookies 1 --brokers {brokers} --single-address")).await;
    server.run("namespaces set-retention public/default --time -1 --size -1");
    server.until_whole().await;
    server
}

/// Makes a topic that the second broker owns.
async fn topic_of_second(server: &Server) -> (String, usize) {
    let second = server.nodes_of("broker")[1];
    for topic in (0..).map(|number| format!("t{number}")) {
        server.publish(&topic, 0..0, 12).await;
        if server.owner_and_other(&topic).await.0 == second {
            return (topic, second);
        }
    }
    unreachable!()
}

/// Through the first broker.
async fn relayed_to(server: &Server, target: &str) -> (Raw, Option<Command>) {
    let mut raw = Raw::open(server).await;
    let answer = raw.ask(Connect { proxy_to_broker_url: Some(target.into()), ..Connect::default() }, &[]).await;
    (raw, answer)
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_lost_behind_a_balancer_while_brokers_are_killed() {
    let mut server = cluster(3).await;
    let (entry, admin_entry) = (server.balancer("url").await, server.balancer("admin_url").await);
    let client = Client::connect(&format!("pulsar://{}", entry.address)).await.unwrap();
    let pace = Pace { interval: Duration::from_millis(20), messages: 3, message_bytes: 3000 };
    let traffic = Traffic::start(&[client], 4, pace).await;
    let admin_url = format!("http://{}", admin_entry.address);
    for broker in server.nodes_of("broker") {
        server.kill_node(broker).await;
        traffic.flows("after a kill").await;
        server.start_node(broker).await;
        server.until_whole().await;
    }
    let drained = server.broker_id(server.owner_and_other("t0").await.0);
    server.run(&format!("brokers drain {drained} --admin-url {admin_url}"));
    traffic.flows("after a drain").await;
    for _ in 0..3 {
        assert_eq!(Admin::new(&admin_url).unwrap().stats("t0").await.unwrap().publishers.len(), 1);
    }
    traffic.verify().await;
}

#[tokio::test]
async fn a_broker_names_the_owner_and_relays_to_live_brokers_alone() {
    let server = cluster(2).await;
    let ((topic, second), mut raw) = (topic_of_second(&server).await, Raw::connect(&server).await);
    let answer = raw.ask(Lookup { topic: topic.clone(), ..Lookup::default() }, &[]).await;
    let Some(Command::LookupResponse(found)) = answer else { panic!("{answer:?}") };
    assert_eq!((found.response(), found.proxy_through_service_url()), (LookupType::Connect, true));
    assert_eq!(found.broker_service_url(), server.field(second, "url"));

    let bystander = tokio::net::TcpListener::bind((&*server.host, 0)).await.unwrap();
    for target in [bystander.local_addr().unwrap().to_string(), format!("{}:8190", server.host)] {
        let (mut raw, answer) = relayed_to(&server, &target).await;
        assert!(matches!(answer, Some(Command::Error(error)) if error.error() == ServerError::ServiceNotReady));
        assert_eq!(raw.hear().await, None);
    }
    assert!(futures_util::future::poll_immediate(bystander.accept()).await.is_none());

    // Both sides close together, whichever goes.
    let (mut raw, _) = relayed_to(&server, &server.broker_id(second)).await;
    assert!(matches!(raw.produce(0, &topic).await, Some(Command::ProducerSuccess(_))));
    drop(raw);
    eventually("the producer has left", async || server.admin().stats(&topic).await.unwrap().publishers.is_empty())
        .await;
    let (mut raw, answer) = relayed_to(&server, &server.broker_id(second)).await;
    assert!(matches!(answer, Some(Command::Connected(_))));
    server.freeze(second);
    let stats = server.http("GET", &format!("/admin/v2/persistent/public/default/{topic}/stats"), "").await;
    assert!(matches!(stats.0, 200 | 503 | 504), "{stats:?}");
    assert_eq!(raw.hear().await, None);
    eventually("no relay is left", async || server.metric(RELAYED).await == 0.0).await;
}

#[tokio::test]
async fn a_relayed_client_that_does_not_read_holds_up_no_other_and_takes_little_memory() {
    let server = cluster(2).await;
    let (topic, second) = topic_of_second(&server).await;
    let (mut stalled, _) = relayed_to(&server, &server.broker_id(second)).await;
    assert!(matches!(stalled.subscribe(0, &topic, "stalled").await, Some(Command::Success(_))));
    stalled.flow(0, 10_000);
    let mut consumer = server.subscribe(&topic, "brisk").await;
    server.publish(&topic, 0..100, 300_000).await;
    assert_eq!(numbers(&mut consumer, 100).await, Vec::from_iter(0..100));
    let is_one_buffer =
        async || (1.0..1e6).contains(&server.metric("geminga_memory_used_bytes{share=\"outboxes\"}").await);
    eventually("the relay is charged for what it holds", is_one_buffer).await;
    for _ in 0..100 {
        while !matches!(stalled.hear().await.unwrap(), Command::Delivery(_)) {}
    }
}
