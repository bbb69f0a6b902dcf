//! The metadata store's directory, the modes of all data files, and the queues of work in metadata.

mod modes;
mod queues;

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use geminga_test_support::harness::*;

use crate::input::assert_refused;

fn place_of(text: &str, content: &[u8]) -> Option<usize> {
    content.windows(text.len()).position(|bytes| bytes == text.as_bytes())
}

fn holds(directory: &Path, text: &str) -> bool {
    !files_with(directory, text).is_empty()
}

#[tokio::test]
async fn a_flipped_bit_is_refused_with_the_way_to_restore() {
    let mut server = Server::standalone("").await;
    server.publish("early", 0..10, 100).await;
    server.stop().await;
    server.run("metadata backup backup --data-dir data");
    server.start_again().await;
    server.publish("late", 0..10, 100).await;
    server.stop().await;

    let log = server.data().join("metadata/sled/db");
    let mut content = std::fs::read(&log).unwrap();
    // sled may hold outdated copies of a page too.
    while let Some(at) = place_of("default/late", &content) {
        content[at] ^= 1;
    }
    std::fs::write(&log, &content).unwrap();
    let start = format!("standalone --data-dir data --bind {} --port 6750 --http-port 8180", server.host);
    for command in [&start, "metadata backup backup --data-dir data", &start] {
        assert_refused(&server, command, &["data/metadata is damaged", "geminga metadata restore FILE --data-dir"]);
    }
    assert!(std::fs::read(&log).unwrap() == content);

    std::fs::rename(server.data().join("metadata"), server.data().with_file_name("damaged")).unwrap();
    server.run("metadata restore backup --data-dir data/metadata");
    server.start_again().await;
    assert_eq!(server.readable("early").await, Vec::from_iter(0..10));
}

#[tokio::test]
async fn a_store_that_is_killed_amid_writes_opens_with_all_that_it_answered() {
    let mut server = Server::standalone("").await;
    let answered = AtomicU64::new(0);
    for round in 0..3 {
        let (body, goal) = (r#"{"allowedClusters": ["standalone"]}"#, answered.load(Ordering::Relaxed) + 10);
        let write = async {
            for number in 0.. {
                assert_eq!(server.http("PUT", &format!("/admin/v2/tenants/t{round}-{number}"), body).await.0, 200);
                answered.fetch_add(1, Ordering::Relaxed);
            }
        };
        tokio::select! {
            () = write => {}
            () = eventually("it writes", async || answered.load(Ordering::Relaxed) >= goal) => {}
        }
        server.crash_and_restart().await;
        let tenants = server.admin().tenants().await.unwrap();
        assert!(tenants.iter().filter(|it| it.starts_with('t')).count() as u64 >= answered.load(Ordering::Relaxed));
    }
}

#[tokio::test]
async fn what_a_deleted_topic_and_cluster_said_leaves_the_files() {
    let mut server = Server::standalone("").await;
    let directory = server.data().join("metadata");
    let producer = server.client().await.producer("t").name("secret-producer").create().await.unwrap();
    server.run("namespaces set-deduplication public/default --enable");
    producer.send("x").await.unwrap().await.unwrap();
    producer.close().await.unwrap();
    server.run("topics create-subscription t -s secret-subscription");
    let cluster = r#"{"authenticationPlugin": "org.apache.pulsar.client.impl.auth.AuthenticationToken",
        "authenticationParameters": "token:secret-token"}"#;
    for (method, path, body) in [
        ("PUT", "persistent/public/default/t/properties", r#"{"a": "secret-property"}"#),
        (
            "POST",
            "schemas/public/default/t/schema",
            r#"{"type": "STRING", "schema": "", "properties": {"a": "secret-schema"}}"#,
        ),
        ("PUT", "clusters/west", cluster),
    ] {
        let (status, answer) = server.http(method, &format!("/admin/v2/{path}"), body).await;
        assert_eq!(status, 200, "{path}: {answer}");
    }
    server.run("topics unload t");
    for kind in ["producer", "subscription", "property", "schema", "token"] {
        assert!(holds(&directory, &format!("secret-{kind}")), "{kind}");
    }
    server.run("topics delete t --force");
    server.run("clusters delete west");
    eventually("it has left a running store", async || {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        !holds(&directory, "secret-")
    })
    .await;

    assert_eq!(server.http("PUT", "/admin/v2/clusters/west", cluster).await.0, 200);
    server.run("clusters delete west");
    server.stop().await;
    assert!(!holds(&directory, "secret-"));
}

#[tokio::test]
async fn a_broker_that_cannot_follow_the_policies_says_so() {
    let mut server = Server::cluster("--bookies 1").await;
    server.kill_node(0).await;
    let is_warning = |line: &str| ["WARN", "misses changes", "/policies/"].iter().all(|word| line.contains(word));
    eventually("it is logged", async || server.log().lines().any(is_warning)).await;
}
