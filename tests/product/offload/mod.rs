//! Tiered storage.

mod cuts;
mod s3;

use std::path::PathBuf;
use std::time::Duration;

use geminga_client::admin::{Hold, HoldReason, OffloadingState};
use geminga_test_support::harness::*;
use geminga_wire::http::{self, Method};
use geminga_wire::transport::TcpDialer;
use tempfile::TempDir;

use crate::input::assert_refused;

/// A directory as the offload store.
pub struct Shelf(TempDir);

impl Shelf {
    pub fn new() -> Self {
        let shelf = Self(scratch());
        std::fs::create_dir(shelf.root()).unwrap();
        shelf
    }

    pub fn root(&self) -> PathBuf {
        self.0.path().join("store")
    }

    pub fn flag(&self) -> String {
        format!("--offload-url file://{}", self.root().display())
    }

    /// Oldest first, without the marker.
    pub fn objects(&self) -> Vec<PathBuf> {
        let mut all = files_under(&self.root());
        all.retain(|file| !file.file_name().unwrap().to_string_lossy().starts_with("marker-"));
        all.sort();
        all
    }

    fn holds(&self, number: u64) -> bool {
        let mark = numbered(number, 12);
        self.objects().iter().any(|file| std::fs::read(file).unwrap_or_default().windows(12).any(|bytes| bytes == mark))
    }

    /// As when its volume is not mounted.
    fn set_mounted(&self, is_mounted: bool) {
        let (here, away) = (self.root(), self.0.path().join("away"));
        if is_mounted {
            std::fs::remove_dir(&here).unwrap();
            std::fs::rename(away, here).unwrap();
        } else {
            std::fs::rename(&here, away).unwrap();
            std::fs::create_dir(here).unwrap();
        }
    }
}

fn keep_everything_cold(server: &Server) {
    server.run("namespaces set-retention public/default --time -1 --size -1");
    server.run("namespaces set-offload-threshold public/default --size 0");
    server.run("namespaces set-offload-deletion-lag public/default --lag 0");
}

pub fn segment_files(server: &Server) -> usize {
    segments_under(&server.data()).len()
}

pub async fn offload_all(server: &Server, topic: &str) {
    let admin = server.admin();
    eventually("the order is taken", async || admin.offload(topic, 0).await.is_ok()).await;
    let is_done = async || admin.offloading(topic).await.is_ok_and(|it| it.status == OffloadingState::Success);
    eventually("it is offloaded", is_done).await;
    eventually("the bookies have dropped it", async || segment_files(server) == 0).await;
}

async fn hold(server: &Server, reason: HoldReason) -> Option<Hold> {
    server.admin().explain_topic("t").await.unwrap().held_by.into_iter().find(|hold| hold.reason == reason)
}

#[tokio::test]
async fn segments_go_by_size_and_by_age_and_bookies_keep_them_for_the_lag() {
    let shelf = Shelf::new();
    let server = Server::standalone(&format!("{} --segment-size 100K", shelf.flag())).await;
    server.run("namespaces set-retention public/default --time -1 --size -1");
    server.run("namespaces set-offload-threshold public/default --size 500K");
    server.publish("t", 0..100, 10_000).await;
    let offloaded = async || server.admin().stats("t").await.unwrap().offloaded_storage_size;
    eventually("what is beyond the threshold has gone", async || offloaded().await >= 490_000).await;
    assert!(shelf.holds(0) && shelf.holds(45) && !shelf.holds(65));
    let lag = hold(&server, HoldReason::OffloadLag).await.unwrap();
    assert!(lag.detail.contains("deletion lag of 4h") && lag.releases_at.is_some(), "{lag:?}");
    assert_eq!(segment_files(&server), 10);

    // Nobody has the topic open when these fall due.
    server.run("topics unload t");
    server.run("namespaces set-offload-threshold public/default --time 2s");
    server.run("namespaces set-offload-deletion-lag public/default --lag 1s");
    eventually("the bookies are empty", async || segment_files(&server) == 0).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..100));
    let ledgers = server.admin().internal_stats("t").await.unwrap()["ledgers"].take();
    assert!(ledgers.as_array().unwrap().iter().all(|ledger| ledger["offloaded"] == true), "{ledgers}");
    assert!(server.http("GET", "/metrics", "").await.1.contains("pulsar_storage_offloaded_size{"));
}

#[tokio::test]
async fn the_fence_hides_an_object_at_once_and_its_bytes_go_within_the_delay() {
    let shelf = Shelf::new();
    let mut server = Server::standalone(&format!("{} --segment-size 100K", shelf.flag())).await;
    keep_everything_cold(&server);
    let ids = server.publish("t", 0..100, 10_000).await;
    offload_all(&server, "t").await;
    let trim = format!("topics trim t --before {}", ids[25].position());
    assert_eq!(server.json(&format!("{trim} --dry-run"))["messages"], 25);
    assert!(shelf.holds(0));
    server.run(&trim);
    assert_eq!(server.readable("t").await, Vec::from_iter(25..100));
    eventually("the spent objects are deleted", async || !shelf.holds(21)).await;
    let waits =
        async || hold(&server, HoldReason::OffloadReclaim).await.is_some_and(|it| it.detail.contains("rewritten"));
    eventually("the rest waits for its rewrite", waits).await;
    assert!(shelf.holds(24));
    assert!(server.run("topics deletions t").contains("the offload store has not confirmed yet"));

    server.stop().await;
    server.start_with(&format!("{} --offload-rewrite-delay 1s", shelf.flag())).await;
    eventually("it is confirmed", async || server.run("topics deletions t").contains("the offload store confirmed"))
        .await;
    assert!(!shelf.holds(24) && shelf.holds(25));
    assert_eq!(server.readable("t").await, Vec::from_iter(25..100));

    server.run("topics unload t");
    server.run("namespaces set-retention public/default --time 1s --size -1");
    eventually("retention has emptied the store", async || shelf.objects().is_empty()).await;
}

#[tokio::test]
async fn a_store_that_is_away_or_damaged_delays_and_says_so_and_blocks_no_publish() {
    let shelf = Shelf::new();
    let mut server = Server::standalone(&format!("{} --segment-size 100K", shelf.flag())).await;
    keep_everything_cold(&server);
    server.run("namespaces set-deduplication public/default --enable");
    server.run("topics create-subscription t -s s");
    server.publish("t", 0..50, 10_000).await;
    offload_all(&server, "t").await;

    shelf.set_mounted(false);
    server.crash_and_restart().await;
    server.publish("t", 50..100, 10_000).await;
    let is_told =
        async || hold(&server, HoldReason::OffloadPending).await.is_some_and(|it| it.detail.contains("marker"));
    eventually("explain says why", is_told).await;
    assert_refused(&server, "topics peek-messages t -s s", &["the offload store"]);
    assert!(shelf.objects().is_empty());
    let mut consumer = server.subscribe("t", "s").await;
    shelf.set_mounted(true);
    assert_eq!(numbers(&mut consumer, 100).await, Vec::from_iter(0..100));
    offload_all(&server, "t").await;

    let (first, mut content) = (shelf.objects().remove(0), std::fs::read(&shelf.objects()[0]).unwrap());
    content[5000] ^= 1;
    std::fs::write(first, content).unwrap();
    server.run("topics unload t");
    assert_refused(&server, "topics examine-messages t --initialPosition earliest", &["is damaged"]);
}

#[tokio::test]
async fn a_lost_object_is_named_and_holds_up_only_the_rules_that_need_it() {
    let shelf = Shelf::new();
    let server = Server::standalone(&format!("{} --segment-size 100K", shelf.flag())).await;
    keep_everything_cold(&server);
    server.run("topics create-subscription t -s s");
    server.publish("t", 0..50, 10_000).await;
    offload_all(&server, "t").await;
    server.run("namespaces set-retention public/default --time 365d --size -1");
    server.run("topics skip t -s s -n 40");
    [0, 1, 2].map(|index| shelf.objects().remove(index)).into_iter().for_each(|it| std::fs::remove_file(it).unwrap());
    server.run("topics unload t");

    let lost = hold(&server, HoldReason::OffloadUnreadable).await.unwrap();
    assert!(lost.detail.contains("has no object") && lost.messages == 11, "{lost:?}");
    let obstacles = server.admin().recover_topic("t").await.unwrap().obstacles;
    assert!(obstacles.len() == 3 && obstacles[0].contains("lacks objects"), "{obstacles:?}");
    assert!(!server.http("GET", "/metrics", "").await.1.contains("geminga_offload_errors_total 0"));
    server.run(lost.command.unwrap().strip_prefix("geminga ").unwrap());
    assert_eq!(server.admin().stats("t").await.unwrap().storage_messages, 39);

    // Retention passes what has wholly expired, although it cannot look into it.
    server.run("namespaces set-retention public/default --time 365d --size 150K");
    eventually("retention goes on", async || server.admin().stats("t").await.unwrap().storage_messages == 16).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(34..50));
    std::fs::remove_file(&shelf.objects()[0]).unwrap();
    server.run("topics unload t");
    server.run("topics delete t");
    eventually("the store is empty", async || shelf.objects().is_empty()).await;
}

/// With the file that has a damaged message 25.
async fn with_a_damaged_only_copy(shelf: &Shelf, is_paused: bool) -> (Server, std::path::PathBuf) {
    let mut server = Server::standalone(&format!("{} --scrub-interval 1s", shelf.flag())).await;
    server.run("namespaces set-retention public/default --time -1 --size -1");
    server.publish("t", 0..50, 100_000).await;
    server.run("topics offload t --size-threshold 0");
    server.run("topics offload-status t --wait-complete");
    if is_paused {
        server.run("deletion pause");
    }
    server.stop().await;
    let file = segments_under(&server.data()).remove(0);
    let mut content = std::fs::read(&file).unwrap();
    let at = content.windows(12).position(|bytes| bytes == numbered(25, 12)).unwrap();
    content[at] ^= 1;
    std::fs::write(&file, content).unwrap();
    server.start_again().await;
    (server, file)
}

#[tokio::test]
async fn an_only_copy_is_repaired_from_the_store_while_deletion_is_paused() {
    let shelf = Shelf::new();
    let (mut server, file) = with_a_damaged_only_copy(&shelf, true).await;
    let whole = numbered(25, 100_000);
    let is_mended = async || std::fs::read(&file).unwrap().windows(whole.len()).any(|bytes| bytes == whole);
    eventually("the bookie has the message again", is_mended).await;
    server.crash_and_restart().await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..50));
}

#[tokio::test]
async fn damage_to_the_only_bookie_loses_nothing_that_the_store_has() {
    let shelf = Shelf::new();
    let (server, file) = with_a_damaged_only_copy(&shelf, false).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..50));
    eventually("the damaged file goes before its lag ends", async || !file.exists()).await;
    server.run("topics unload t");
    assert_eq!(server.readable("t").await, Vec::from_iter(0..50));
}

#[tokio::test]
async fn a_restore_takes_up_what_was_offloaded_and_deleted_after_its_backup() {
    let shelf = Shelf::new();
    let flags = format!("{} --segment-size 100K --offload-rewrite-delay 0", shelf.flag());
    let mut server = Server::standalone(&flags).await;
    server.run("namespaces set-retention public/default --time -1 --size -1");
    server.run("namespaces set-offload-deletion-lag public/default --lag 0");
    server.publish("t", 0..30, 10_000).await;
    offload_all(&server, "t").await;
    let ids = server.publish("t", 30..80, 10_000).await;
    server.stop().await;
    server.run("metadata backup old --data-dir data");
    server.start_again().await;

    offload_all(&server, "t").await;
    server.run(&format!("topics trim t --before {}", ids[5].position()));
    eventually("the store has erased them", async || !(0..35).any(|number| shelf.holds(number))).await;
    server.stop().await;
    std::fs::remove_dir_all(server.data().join("metadata")).unwrap();
    server.run("metadata restore old --data-dir data");
    server.start_again().await;

    assert_eq!(server.readable("t").await, Vec::from_iter(35..80));
    server.run("deletion resume");
    server.publish("t", 80..81, 100).await;
    server.run("topics truncate t");
    eventually("the store is empty", async || shelf.objects().is_empty()).await;
}

#[tokio::test]
async fn pulsars_routes_set_the_thresholds_and_nothing_is_promised_without_a_store() {
    const NAMESPACE: &str = "/admin/v2/namespaces/public/default";
    const TOPIC: &str = "/admin/v2/persistent/public/default/t";
    let mut server = Server::standalone("--segment-size 100K").await;
    let ids = server.publish("t", 0..50, 10_000).await;
    assert_refused(&server, "namespaces set-offload-threshold public/default --size 1G", &["--offload-url"]);
    assert_refused(&server, "topics offload t --size-threshold 0", &["--offload-url"]);
    for (url, why) in
        [("ftp://x", "is not known"), ("file:///no/such/place", "not a directory"), ("s3://a:b@c", "password")]
    {
        assert_refused(
            &server,
            &format!("standalone --data-dir other --port 0 --http-port 0 --offload-url {url}"),
            &[why],
        );
    }

    let shelf = Shelf::new();
    server.stop().await;
    server.start_with(&shelf.flag()).await;
    let policies = r#"{"managedLedgerOffloadDeletionLagInMillis":7,"managedLedgerOffloadThresholdInBytes":5000000,"managedLedgerOffloadThresholdInSeconds":600}"#;
    let order = format!(r#"{{"ledgerId":{},"entryId":0}}"#, ids[30].position().segment);
    for (method, path, body, answer) in [
        ("PUT", format!("{NAMESPACE}/offloadThreshold"), "5000000", (200, "")),
        ("PUT", format!("{NAMESPACE}/offloadThresholdInSeconds"), "600", (200, "")),
        ("PUT", format!("{NAMESPACE}/offloadDeletionLagMs"), "7", (200, "")),
        ("GET", format!("{NAMESPACE}/offloadThreshold"), "", (200, "5000000")),
        ("GET", format!("{NAMESPACE}/offloadPolicies"), "", (200, policies)),
        ("GET", format!("{TOPIC}/offloadPolicies"), "", (200, "")),
        ("GET", format!("{TOPIC}/offloadPolicies?applied=true"), "", (200, policies)),
        ("DELETE", format!("{NAMESPACE}/removeOffloadPolicies"), "", (200, "")),
        ("GET", format!("{NAMESPACE}/offloadThresholdInSeconds"), "", (200, "-1")),
        ("POST", format!("{TOPIC}/offloadPolicies"), policies, (200, "")),
        ("GET", format!("{TOPIC}/offloadPolicies"), "", (200, policies)),
        ("PUT", format!("{TOPIC}/offload"), &order, (200, "")),
    ] {
        let (status, text) = server.http(method, &path, body).await;
        assert_eq!((status, text.as_str()), answer, "{method} {path}");
    }
    let elsewhere = r#"{"managedLedgerOffloadDriver":"aws-s3","s3ManagedLedgerOffloadBucket":"mine"}"#;
    assert_eq!(server.http("POST", &format!("{TOPIC}/offloadPolicies"), elsewhere).await.0, 405);
    let status = server.json("topics offload-status t --wait-complete");
    assert_eq!(status["status"], "SUCCESS");
    assert!(shelf.holds(21) && !shelf.holds(22), "{status}");
}
