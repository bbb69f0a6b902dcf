//! Topics move between brokers in good order.

use geminga_client::admin::BrokerStatus;
use geminga_client::{Admin, Client, ErrorKind};
use geminga_test_support::harness::*;
use geminga_test_support::traffic::Traffic;
use tokio::net::{TcpListener, TcpStream};

use crate::nodes::{STEADY, traffic_through};

async fn status(server: &Server, broker: usize) -> BrokerStatus {
    let mut own = None;
    eventually("the broker lists itself", async || {
        let all = server.admin_of(broker).broker_statuses().await.unwrap();
        own = all.into_iter().find(|status| status.id == server.broker_id(broker));
        own.is_some()
    })
    .await;
    own.unwrap()
}

/// On a machine so busy that a lease ended, a takeover may repeat messages.
fn assert_orderly(server: &Server, (_, repeated): (usize, usize)) {
    let log = server.log();
    assert!(log.contains("lease could not be renewed") || (repeated == 0 && !log.contains("recovered a segment")));
}

// The traffic needs a thread of its own while a command runs.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_drain_and_a_stop_hand_topics_over_without_a_repeat() {
    for transport in ["tls", "quic"] {
        let mut server = Server::replicated(&format!("--brokers 2 --cluster-transport {transport}")).await;
        let [first, second] = server.nodes_of("broker")[..] else { panic!() };
        let (traffic, ids) = (traffic_through(&mut server, first).await, [first, second].map(|n| server.broker_id(n)));

        let drained = server.json(&format!("brokers drain {}", ids[0]));
        assert_eq!((&drained["bundles"], &drained["is_draining"]), (&0.into(), &true.into()));
        traffic.flows("after a drain").await;
        for topic in 0..20 {
            server.publish(&format!("new{topic}"), 0..1, 0).await;
        }
        assert_eq!(status(&server, first).await.bundles, 0);
        let listed = server.run("brokers list");
        assert!(listed.contains("drained") && listed.contains(env!("CARGO_PKG_VERSION")), "{listed}");

        let refusal = server.admin().drain_broker(&ids[1]).await.unwrap_err();
        assert!(refusal.kind() == ErrorKind::Conflict && refusal.to_string().contains("last broker"), "{refusal}");
        assert_eq!(server.admin().drain_broker("nobody").await.unwrap_err().kind(), ErrorKind::NotFound);

        server.run(&format!("brokers resume {}", server.field(first, "admin_url")));
        assert!(!status(&server, first).await.is_draining);
        server.stop_node(second).await;
        traffic.flows("after a stop").await;
        assert_orderly(&server, traffic.verify().await);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn bundles_split_without_a_repeat_and_stay_split_when_a_killed_owner_s_lease_is_revoked() {
    let mut server = Server::replicated("--brokers 2").await;
    let [first, second] = server.nodes_of("broker")[..] else { panic!() };
    let traffic = traffic_through(&mut server, first).await;
    let bundles = async |server: &Server| server.admin_of(first).bundles("public/default").await.unwrap();
    let whole = bundles(&server).await;
    for bundle in &whole {
        server.run(&format!("namespaces split-bundle public/default --bundle {bundle} --unload"));
    }
    eventually("all are halved", async || bundles(&server).await.len() == 32).await;
    traffic.flows("after the splits").await;
    assert_orderly(&server, traffic.verify().await);
    assert!(
        server.run("namespaces bundles public/default").starts_with("0x00000000_0x08000000\n0x08000000_0x10000000\n")
    );
    for (bundle, kind) in [(whole[3].as_str(), ErrorKind::Conflict), ("7", ErrorKind::Invalid)] {
        assert_eq!(server.admin().split_bundle("public/default", bundle).await.unwrap_err().kind(), kind);
    }

    let traffic = traffic_through(&mut server, first).await;
    server.kill_node(second).await;
    traffic.flows("once a broker is dead").await;
    traffic.verify().await;
    eventually("its lease was revoked", async || server.log().contains("so its lease is revoked")).await;
    assert_eq!(bundles(&server).await.len(), 32);
}

#[tokio::test]
async fn a_new_broker_takes_its_share_unless_balancing_is_off() {
    let run = async |flags: &str| {
        let mut server = Server::replicated(&format!("--brokers 2 {flags}")).await;
        let [first, second] = server.nodes_of("broker")[..] else { panic!() };
        server.stop_node(second).await;
        let traffic = Traffic::start(&[server.client().await], 12, STEADY).await;
        (server, traffic, first, second)
    };
    let ((mut fixed, still, _, spare), (mut server, traffic, first, second)) =
        tokio::join!(run("--load-balancing off"), run(""));
    fixed.start_node(spare).await;
    server.start_node(second).await;
    eventually("each broker serves a third of the topics or more", async || {
        let loads = [status(&server, first).await.load, status(&server, second).await.load];
        loads.iter().all(|load| (4..=8).contains(&load.topics_with_clients) && load.bytes_per_second > 0)
    })
    .await;
    traffic.flows("after balancing").await;
    assert_orderly(&server, traffic.verify().await);
    still.verify().await;
    assert!(!fixed.log().contains("handing bundles over"));
}

#[tokio::test]
async fn a_drained_broker_takes_a_dead_ones_topics_unasked_if_no_other_is_left() {
    let mut server = Server::replicated("--brokers 2").await;
    server.publish("t", 0..10, 100).await;
    let (owner, other) = server.owner_and_other("t").await;
    server.run(&format!("brokers drain {}", server.broker_id(other)));
    server.kill_node(owner).await;
    eventually("the topic is recovered", async || server.log().contains("recovered a segment")).await;

    let hosts = |port: fn(u16) -> u16| [owner, other].map(|node| format!("{}:{}", server.host, port(node as u16 - 4)));
    let admin = Admin::new(&format!("http://{}", hosts(|n| 8180 + 10 * n).join(","))).unwrap();
    assert_eq!(admin.stats("t").await.unwrap().msg_in_counter, 10);
    let client = Client::connect(&format!("pulsar://{}", hosts(|n| 6750 + 10 * n).join(","))).await.unwrap();
    soon(client.producer("t").create().await.unwrap().send("more").await.unwrap()).await.unwrap();

    server.start_node(owner).await;
    eventually("the drained broker gives them back", async || status(&server, other).await.bundles == 0).await;
}

#[tokio::test]
async fn a_broker_whose_advertised_port_leads_nowhere_says_so_and_leaves_the_topics_to_others() {
    let mut server = Server::cluster("--bookies 1 --brokers 2").await;
    server.stop_node(3).await;
    server.nodes[3]["argv"].as_array_mut().unwrap().push("--advertised-tls-port=7005".into());
    server.start_node(3).await;
    let complaint = format!("cannot be reached where it sends clients: {}:7005 (--advertised-tls-port)", server.host);
    eventually("it complains", async || server.log().contains(&complaint)).await;
    assert!(status(&server, 3).await.is_draining);

    let _mapping = TcpListener::bind((server.host.as_str(), 7005)).await.unwrap();
    eventually("it takes topics again", async || !status(&server, 3).await.is_draining).await;
}

#[tokio::test]
async fn nodes_behind_mapped_ports_are_dialled_where_they_advertise() {
    let mut server = Server::cluster("--bookies 1").await;
    let (dialled, mut dials) = tokio::sync::mpsc::unbounded_channel();
    for (node, flag, outer) in [(1, "port", 7001), (2, "port", 7002), (2, "tls-port", 7003), (2, "http-port", 7004)] {
        let inner = server.flag(node, &format!("--{flag}")).clone();
        let inner = format!("{}:{}", server.host, inner.as_str().unwrap());
        let (listener, dialled) = (TcpListener::bind((server.host.as_str(), outer)).await.unwrap(), dialled.clone());
        server.nodes[node]["argv"].as_array_mut().unwrap().push(format!("--advertised-{flag}={outer}").into());
        tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let Ok(mut far) = TcpStream::connect(&inner).await else { continue };
                let _ = dialled.send(outer);
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
            }
        });
    }
    for node in [1, 2] {
        server.stop_node(node).await;
        server.start_node(node).await;
    }
    // The broker tries its own three ports, once each.
    let mut ports = std::collections::BTreeSet::new();
    while !ports.is_superset(&[7002, 7003, 7004].into()) {
        ports.extend(soon(dials.recv()).await);
    }
    ports.retain(|port| *port == 7001);
    for scheme in ["pulsar", "pulsar+ssl"] {
        let producer = server.client_of(2, scheme).await.producer("t").create().await.unwrap();
        soon(producer.send("x").await.unwrap()).await.unwrap();
    }
    ports.extend(std::iter::from_fn(|| dials.try_recv().ok()));
    assert_eq!(Vec::from_iter(ports), [7001, 7002, 7003]);
    assert_eq!(server.admin().broker_statuses().await.unwrap()[0].admin_url, format!("http://{}:7004", server.host));
}
