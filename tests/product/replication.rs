//! Geo-replication between Gemingas, and from what speaks as Pulsar's replicator does.

use std::ops::Range;

use geminga_client::admin::{HoldReason, ReplicationStats};
use geminga_test_support::harness::*;
use geminga_test_support::raw::Raw;
use geminga_wire::pulsar::replica::{Label, Source};
use geminga_wire::pulsar::{Command, MessageMetadata, Payload, commands};
use serde_json::json;

use crate::input::assert_refused;

const NO_RETENTION: &str = "namespaces set-retention public/default --time 0 --size 0";
const KEEP_ALL: &str = "namespaces set-retention public/default --time -1 --size -1";

/// Has `public/default` on `from` replicate to the clusters that are recorded with these flags.
pub fn link(from: &Server, own: &str, others: &[(&str, String)]) {
    others.iter().for_each(|(name, flags)| drop(from.run(&format!("clusters create {name} {flags}"))));
    let all = others.iter().fold(own.to_owned(), |all, (name, _)| format!("{all},{name}"));
    from.run(&format!("tenants update public --allowed-clusters {all}"));
    from.run(&format!("namespaces set-clusters public/default --clusters {all}"));
}

fn by_admin_url(server: &Server) -> String {
    format!("--url {}", server.admin_url())
}

pub async fn east_and_west() -> (Server, Server) {
    let (east, west) =
        tokio::join!(Server::standalone("--cluster-name east"), Server::standalone("--cluster-name west"));
    link(&east, "east", &[("west", by_admin_url(&west))]);
    link(&west, "west", &[("east", by_admin_url(&east))]);
    (east, west)
}

async fn towards(server: &Server, topic: &str, cluster: &str) -> ReplicationStats {
    server.admin().stats(topic).await.unwrap().replication.remove(cluster).unwrap()
}

pub async fn until_crossed(server: &Server, topic: &str, cluster: &str) {
    eventually("all has crossed", async || towards(server, topic, cluster).await.replication_backlog == 0).await;
}

pub async fn until_error(server: &Server, topic: &str, cluster: &str, part: &str) {
    let says = async || towards(server, topic, cluster).await.last_error.is_some_and(|error| error.contains(part));
    eventually(&format!("the replicator says {part:?}"), says).await;
}

fn within(numbers: &[u64], range: Range<u64>) -> Vec<u64> {
    numbers.iter().copied().filter(|number| range.contains(number)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_that_was_stopped_gets_100_000_messages_once_although_nothing_is_retained() {
    const COUNT: u64 = 100_000;
    let (mut east, mut west) = east_and_west().await;
    for server in [&east, &west] {
        server.run(NO_RETENTION);
        server.run("topics create-subscription t -s s");
    }
    west.stop().await;
    let (mut local, producer) =
        (east.subscribe("t", "s").await, east.client().await.producer("t").batch_bytes(200).create().await.unwrap());
    let publish = async {
        let mut last = None;
        for number in 0..COUNT {
            last = Some(producer.send(numbered(number, 12)).await.unwrap());
        }
        last.unwrap().await.unwrap()
    };
    let (last, consumed) = tokio::join!(publish, numbers(&mut local, COUNT as usize));
    assert_eq!(consumed, Vec::from_iter(0..COUNT));
    local.ack_cumulative(last).unwrap();
    local.close().await.unwrap();
    producer.close().await.unwrap();
    until_error(&east, "t", "west", "cannot reach").await;
    let hold = east.admin().explain_topic("t").await.unwrap().held_by.remove(0);
    assert_eq!((hold.reason, hold.name.as_deref(), hold.messages), (HoldReason::Replication, Some("west"), COUNT));

    // Each side is killed once some has crossed, and before it has stored how much.
    west.start_again().await;
    eventually("some has arrived", async || west.admin().stats("t").await.unwrap().msg_in_counter > 0).await;
    west.crash_and_restart().await;
    let before = west.admin().stats("t").await.unwrap().msg_in_counter;
    eventually("more has", async || west.admin().stats("t").await.unwrap().msg_in_counter >= COUNT.min(before + 1))
        .await;
    east.crash_and_restart().await;
    until_crossed(&east, "t", "west").await;

    // One more from the other side shows that nothing else follows.
    west.publish("t", COUNT..COUNT + 1, 12).await;
    assert_eq!(numbers(&mut west.subscribe("t", "s").await, COUNT as usize + 1).await, Vec::from_iter(0..=COUNT));
    assert_eq!(numbers(&mut east.subscribe("t", "s").await, 1).await, [COUNT]);
    for (server, other) in [(&east, "west"), (&west, "east")] {
        until_crossed(server, "t", other).await;
        assert_eq!(server.admin().stats("t").await.unwrap().msg_in_counter, COUNT + 1);
    }
    eventually("east lets go", async || east.admin().stats("t").await.unwrap().storage_messages == 1).await;
}

#[tokio::test]
async fn three_clusters_exchange_messages_by_the_protocol_of_each_url_and_pass_none_on() {
    let start = async |name| Server::standalone(&format!("--cluster-name {name} --tls-port 6751")).await;
    let (a, b, c) = tokio::join!(start("a"), start("b"), start("c"));
    [&a, &b, &c].iter().for_each(|server| drop(server.run(KEEP_ALL)));
    // What was there before stays there.
    a.publish("t", 900..910, 100).await;
    let trust =
        |server: &Server| format!("--tls-trust-certs-filepath {}", server.data().join("certs/ca.pem").display());
    let tls = |server: &Server| format!("--broker-url-secure pulsar+ssl://{}:6751 {}", server.host, trust(server));
    let quic = |server: &Server| format!("--broker-url {} {}", server.url("pulsar+quic"), trust(server));
    link(&a, "a", &[("b", by_admin_url(&b)), ("c", tls(&c))]);
    link(&b, "b", &[("a", format!("--broker-url {}", a.url("pulsar"))), ("c", quic(&c))]);
    link(&c, "c", &[("a", by_admin_url(&a)), ("b", format!("--broker-url {} {}", b.url("pulsar+quic"), trust(&a)))]);
    tokio::join!(a.publish("t", 0..100, 100), b.publish("t", 100..200, 100), c.publish("t", 200..300, 100));
    until_error(&c, "t", "b", "certificate").await;
    c.run(&format!("clusters update b {}", quic(&b)));

    for (server, other, scheme) in [
        (&a, "b", "pulsar+quic"),
        (&a, "c", "pulsar+ssl"),
        (&b, "a", "pulsar"),
        (&b, "c", "pulsar+quic"),
        (&c, "a", "pulsar+quic"),
        (&c, "b", "pulsar+quic"),
    ] {
        until_crossed(server, "t", other).await;
        let stats = towards(server, "t", other).await;
        assert_eq!(
            (stats.outbound_connection.unwrap().split("://").next(), stats.msg_out_counter),
            (Some(scheme), 100)
        );
    }
    for (server, count) in [(&a, 310), (&b, 300), (&c, 300)] {
        let held = server.readable("t").await;
        assert_eq!(held.len(), count);
        [0..100, 100..200, 200..300]
            .into_iter()
            .for_each(|part| assert_eq!(within(&held, part.clone()), Vec::from_iter(part)));
    }
}

#[tokio::test]
async fn only_eviction_hard_retention_or_an_operator_moves_a_replicator_and_each_is_counted() {
    let east = Server::standalone("--cluster-name east").await;
    link(&east, "east", &[("west", format!("--url http://{}:1", east.host))]);
    east.run(NO_RETENTION);
    east.run("namespaces set-message-ttl public/default --messageTTL 1s");
    east.run("namespaces set-subscription-expiration-time public/default --time 2s");
    east.run("topics create-subscription t -s s");
    east.publish("t", 0..100, 1000).await;
    eventually("the subscription has expired", async || east.admin().subscriptions("t").await.unwrap().is_empty())
        .await;
    assert_eq!(east.readable("t").await.len(), 100);
    until_error(&east, "t", "west", "cannot reach").await;
    let explained = east.run("topics explain t");
    assert!(
        explained.contains("replication (west): 100 messages") && explained.contains("cannot reach"),
        "{explained}"
    );
    assert!(towards(&east, "t", "west").await.replication_delay_in_seconds >= 1);
    let metrics = east.http("GET", "/metrics", "").await.1;
    assert!(
        metrics
            .lines()
            .any(|it| it.starts_with("pulsar_replication_backlog{") && it.ends_with("remote_cluster=\"west\"} 100"))
    );

    east.run("topics set-retention t --time -1 --size -1");
    east.run("topics set-backlog-quota t --limit 50K --policy producer_exception");
    let refusal = east.client().await.producer("t").create().await.unwrap_err().to_string();
    assert!(refusal.contains("replication to cluster west"), "{refusal}");
    let evict = "topics set-backlog-quota t --limit 50K --policy consumer_backlog_eviction";
    assert!(east.run(&format!("{evict} --dry-run")).contains("cluster west would lose 56 messages"));
    east.run(evict);
    eventually("it is evicted", async || towards(&east, "t", "west").await.total_msg_evicted == 56).await;
    east.run("topics remove-backlog-quota t");
    east.run("topics skip t -s pulsar.repl.west --count 4");
    east.run("topics set-retention t --time -1 --size 30K --hard");
    eventually("it is cut", async || towards(&east, "t", "west").await.total_msg_skipped == 14).await;
    assert_eq!(towards(&east, "t", "west").await.backlog_messages, 30);

    assert_refused(&east, "topics unsubscribe t -s pulsar.repl.west", &["does not exist"]);
    assert_refused(&east, "topics create-subscription t -s pulsar.repl.north", &["broker's own"]);
    assert_refused(&east, "clusters delete west", &["public/default replicates to west"]);
    assert_refused(&east, "tenants update public --allowed-clusters east", &["public/default replicates to west"]);
    assert_refused(&east, "namespaces set-clusters public/default --clusters west", &["name this cluster too"]);
    east.run("topics remove-retention t");
    let preview = east.json("namespaces set-clusters public/default --clusters east --dry-run");
    assert_eq!((&preview["messages"], &preview["topics"][0]["subscriptions"][0]["messages"]), (&json!(30), &json!(30)));
    assert_eq!(east.json("namespaces get-clusters public/default"), json!(["east", "west"]));
    east.run("topics unload t");
    east.run("namespaces set-clusters public/default --clusters east");
    eventually("nothing holds it any more", async || crate::offload::segment_files(&east) == 0).await;
    east.run("clusters delete west");
}

#[tokio::test]
async fn clusters_that_are_both_over_their_quota_still_take_each_others_messages() {
    let (mut east, mut west) = east_and_west().await;
    west.stop().await;
    east.publish("t", 0..100, 1000).await;
    east.run("namespaces set-backlog-quota public/default --limit 10K --policy producer_request_hold");
    east.stop().await;
    west.start_again().await;
    west.publish("t", 100..200, 1000).await;
    west.run("namespaces set-backlog-quota public/default --limit 10K --policy producer_request_hold");
    east.start_again().await;
    for server in [&east, &west] {
        eventually("all has arrived", async || server.admin().stats("t").await.unwrap().msg_in_counter == 200).await;
    }
}

#[tokio::test]
async fn partitions_and_topics_that_are_made_again_are_followed() {
    let (east, mut west) = east_and_west().await;
    west.run("namespaces set-auto-topic-creation public/default --disable");
    east.run("topics create-partitioned-topic p --partitions 2");
    assert_eq!(west.admin().partitions("p").await.unwrap(), 2);
    west.run("topics create odd");
    west.stop().await;
    east.run("topics update-partitioned-topic p --partitions 3");
    east.run("topics create-partitioned-topic odd --partitions 1");
    west.start_again().await;
    east.publish("p", 0..30, 100).await;
    east.publish("odd", 0..1, 100).await;
    let arrived = async || west.admin().partitioned_stats("p").await.unwrap().total.msg_in_counter == 30;
    eventually("every partition's messages have arrived", arrived).await;
    until_error(&east, "odd-partition-0", "west", "1 partitions here, and 0 there").await;

    for round in [0..10, 10..20] {
        east.publish("t", round, 100).await;
        until_crossed(&east, "t", "west").await;
        east.run("topics delete t --force");
    }
    assert_eq!(west.readable("t").await, Vec::from_iter(0..20));
}

async fn producer_named(server: &Server, name: &str) -> (Raw, Command) {
    let (mut raw, producer_name) = (Raw::connect(server).await, Some(name.into()));
    let answer = raw.ask(commands::Producer { topic: "t".into(), producer_name, ..Default::default() }, &[]).await;
    (raw, answer.unwrap())
}

async fn send(raw: &mut Raw, payload: &[u8]) {
    let answer = raw.ask(commands::Send::default(), payload).await;
    assert!(matches!(answer, Some(Command::SendReceipt(_))), "{answer:?}");
}

#[tokio::test]
async fn a_schema_gets_the_other_clusters_number_and_a_message_may_stay_at_home() {
    let (east, west) = east_and_west().await;
    let upload = async |server: &Server, kind: &str| {
        server.run("namespaces set-schema-compatibility-strategy public/default --compatibility ALWAYS_COMPATIBLE");
        server.run(&format!("schemas upload t --type {kind}"));
    };
    upload(&west, "INT32").await;
    upload(&east, "STRING").await;
    let (mut raw, _) = producer_named(&east, "app").await;
    let metadata = MessageMetadata { schema_version: Some(vec![0; 8].into()), ..Default::default() };
    let payload = |number| Payload::parse(Payload::encode(&metadata, &numbered(number, 12))).unwrap();
    #[derive(prost::Message)]
    struct ReplicateTo(#[prost(string, tag = 7)] String);
    for (number, cluster) in [(0, "__local__"), (1, "west"), (2, "north")] {
        send(&mut raw, &payload(0).with_content(&ReplicateTo(cluster.into()), &numbered(number, 12))).await;
    }
    until_crossed(&east, "t", "west").await;
    assert_eq!(west.readable("t").await, [1]);
    let mut raw = Raw::connect(&west).await;
    raw.subscribe(0, "t", "s").await;
    raw.flow(0, 1);
    let (_, delivered) = geminga_wire::pulsar::decode(soon(raw.frames.next()).await.unwrap()).unwrap();
    let version = Payload::parse(delivered).unwrap().metadata::<MessageMetadata>().unwrap().schema_version;
    assert_eq!(version.unwrap(), 1u64.to_be_bytes()[..]);
    assert_eq!(west.json("schemas get t")["type"], "STRING");
}

#[tokio::test]
async fn what_pulsars_replicator_sends_again_is_stored_once_across_a_crash() {
    let mut server = Server::standalone("").await;
    let replica = |entry| {
        let payload = Payload::parse(Payload::encode(&MessageMetadata::default(), &numbered(entry, 12))).unwrap();
        let source = Source { segment: 7, entry, ..Source::default() };
        payload
            .labelled(Label { cluster: "old", source, schema_version: Default::default(), is_for_geminga: false })
            .unwrap()
    };
    #[derive(prost::Message)]
    struct Marker(#[prost(int32, tag = 20)] i32);
    for entries in [0..5, 2..8, 0..10] {
        let (mut raw, _) = producer_named(&server, "pulsar.repl.old-->standalone").await;
        for entry in entries {
            send(&mut raw, &replica(entry)).await;
        }
        send(&mut raw, &Payload::parse(replica(99)).unwrap().with_content(&Marker(10), b"snapshot")).await;
        server.crash_and_restart().await;
    }
    assert_eq!(server.readable("t").await, Vec::from_iter(0..10));
    let (_, answer) = producer_named(&server, "pulsar.repl.standalone-->west").await;
    assert!(matches!(&answer, Command::Error(error) if error.message.contains("--cluster-name")), "{answer:?}");
}

#[tokio::test]
async fn a_replicator_shows_a_token_of_the_tenants_admin() {
    let east = Server::standalone("--cluster-name east").await;
    let file = |name: &str| east.data().with_file_name(name);
    east.run("tokens create-secret-key --output secret.key");
    let token = |role| east.run(&format!("tokens create --secret-key secret.key --subject {role}"));
    let west =
        Server::standalone(&format!("--token-secret-key {} --superuser root", file("secret.key").display())).await;
    let root = geminga_client::Admin::builder(&west.admin_url()).token(token("root")).build().unwrap();
    std::fs::write(file("root"), token("root")).unwrap();
    let as_root = format!("--token-file {}", file("root").display());
    west.run(&format!("namespaces grant-permission public/default --role web --actions produce {as_root}"));
    west.run(&format!("tenants update public --admin-roles east {as_root}"));

    let urls = format!("--broker-url {}", west.url("pulsar"));
    link(&east, "east", &[("west", urls.clone())]);
    east.publish("t", 0..10, 100).await;
    until_error(&east, "t", "west", "the cluster refused").await;
    east.run(&format!("clusters update west {urls} --auth-parameters token:{}", token("web")));
    until_error(&east, "t", "west", "web").await;
    std::fs::write(file("east"), token("east")).unwrap();
    east.run(&format!(
        "clusters update west {} --auth-parameters file://{}",
        by_admin_url(&west),
        file("east").display()
    ));
    until_crossed(&east, "t", "west").await;
    assert_eq!(root.stats("t").await.unwrap().msg_in_counter, 10);
    assert!(!east.log().contains(token("web").trim()));
    assert_refused(&east, "clusters update west --url west:8080", &["http://HOST:PORT"]);
    assert_refused(&east, "clusters update west --auth-plugin Kerberos --auth-parameters x", &["not supported"]);
}
