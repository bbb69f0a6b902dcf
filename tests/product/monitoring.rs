//! Metrics, probes and logs, and text that other people wrote.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use geminga_client::OutgoingMessage;
use geminga_test_support::harness::*;
use geminga_wire::http::{self, HttpError, Method};
use geminga_wire::transport::TcpDialer;
use serde_json::Value;

/// The status, and the body or the reason.
async fn get(base: &str, path: &str) -> (u16, String) {
    let url = format!("{base}{path}");
    match http::request(&TcpDialer::default(), Method::GET, &url, "".into(), Duration::from_secs(60)).await {
        Ok(body) => (200, String::from_utf8(body.into()).unwrap()),
        Err(HttpError::Status { status, reason }) => (status, reason),
        Err(error) => panic!("{error}"),
    }
}

fn node_url(server: &Server, role: &str) -> String {
    server.nodes.iter().find(|node| node["role"] == role).unwrap()["admin_url"].as_str().unwrap().into()
}

/// Values by name and labels.
struct Scrape(BTreeMap<String, f64>);

impl Scrape {
    async fn of(base: &str) -> Self {
        let (text, mut series) = (get(base, "/metrics").await.1, BTreeMap::new());
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (key, value) = line.rsplit_once(' ').unwrap();
            assert_eq!(series.insert(key.to_owned(), value.parse().unwrap()), None, "{key} comes twice");
        }
        Self(series)
    }

    fn series(&self, name: &str) -> Vec<(&str, f64)> {
        let own = self.0.iter().filter(|(key, _)| key.split('{').next() == Some(name));
        own.map(|(key, value)| (&key[name.len()..], *value)).collect()
    }

    /// Over the series whose labels contain `part`. `None` if there are none.
    fn sum(&self, name: &str, part: &str) -> Option<f64> {
        self.series(name).into_iter().filter(|it| it.0.contains(part)).map(|it| it.1).reduce(|one, other| one + other)
    }
}

async fn until_metric(base: &str, name: &str, part: &str, holds: impl Fn(f64) -> bool) {
    eventually(name, async || Scrape::of(base).await.sum(name, part).is_some_and(&holds)).await;
}

async fn until_probe(base: &str, path: &str, status: u16, words: &str) {
    let is_so = async || matches!(get(base, path).await, (found, text) if found == status && text.contains(words));
    eventually(&format!("{path} says {words}"), is_so).await;
}

fn metric_names_in(file: &std::path::Path) -> BTreeSet<String> {
    let text = std::fs::read_to_string(file).unwrap();
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let is_metric = |word: &&str| ["geminga_", "pulsar_", "process_"].iter().any(|start| word.starts_with(start));
    let is_crate = |word: &&str| ["geminga_client", "geminga_wire"].contains(word);
    let names = words.filter(is_metric).filter(|word| !is_crate(word) && !word.ends_with('_'));
    names.map(|name| name.trim_end_matches("_bucket").into()).collect()
}

#[tokio::test]
async fn the_docs_list_exactly_what_is_exported_and_rules_and_dashboard_use_nothing_else() {
    let backups = scratch();
    let issuer =
        format!("--oidc-issuer http://{}:1 --oidc-audience mq --anonymous-role all --superuser all", own_host());
    let server =
        Server::cluster(&format!("--bookies 1 {issuer} --backup-url file://{}", backups.path().display())).await;
    server.run("tenants set-storage-budget public --size 1G");
    server.run("namespaces set-backlog-quota public/default --limit 1M --policy producer_exception");
    crate::replication::link(&server, "standalone", &[("west", String::new())]);
    let _consumer = server.subscribe("t", "s").await;
    server.publish("t", 0..3, 12).await;
    until_metric(&server.admin_url(), "geminga_segments", "", |_| true).await;
    until_metric(&server.admin_url(), "geminga_held_bytes", "", |_| true).await;
    let mut exported = BTreeSet::new();
    for role in ["metadata", "bookie", "broker"] {
        let text = get(&node_url(&server, role), "/metrics").await.1;
        assert!(text.contains(&format!("geminga_build_info{{service=\"{role}\"")), "{text}");
        let names: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
        assert_eq!(BTreeSet::from_iter(&names).len(), names.len(), "a name comes twice: {names:?}");
        names.iter().for_each(|name| assert!(text.contains(&format!("# HELP {name} ")), "{name} has no help"));
        exported.extend(names.into_iter().map(String::from));
    }
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = ["docs", "monitoring"].into_iter().flat_map(|folder| files_under(&root.join(folder)));
    for file in files.chain([root.join("README.md")]).filter(|file| file.extension().is_some_and(|it| it != "png")) {
        let unknown: Vec<_> = metric_names_in(&file).difference(&exported).cloned().collect();
        assert!(unknown.is_empty(), "{} names {unknown:?}, which no service exports", file.display());
    }
    let unlisted: Vec<_> = exported.difference(&metric_names_in(&root.join("docs/monitoring.md"))).cloned().collect();
    assert!(unlisted.is_empty(), "docs/monitoring.md lacks {unlisted:?}");
}

#[tokio::test]
async fn beyond_the_limit_topics_are_summed_and_the_one_near_its_quota_keeps_its_name() {
    let server = Server::standalone("--metrics-topics 2").await;
    let (url, client, mut consumers, mut stored) = (server.admin_url(), server.client().await, Vec::new(), 0);
    for namespace in ["a", "b", "c"] {
        server.run(&format!("namespaces create public/{namespace}"));
    }
    server.run("namespaces set-backlog-quota public/c --limit 1K --policy producer_exception");
    for (topic, size) in [
        ("default/huge", 99_000),
        ("default/x", 9000),
        ("default/y", 9000),
        ("a/t", 900),
        ("b/t", 12),
        ("c/tight", 600),
    ] {
        let topic = format!("public/{topic}");
        for subscription in 0..5 {
            consumers.push(client.consumer(&topic, &format!("s{subscription}")).subscribe().await.unwrap());
        }
        server.publish(&topic, 0..1, size).await;
        stored += server.admin().stats(&topic).await.unwrap().storage_size;
    }
    eventually("every topic has had its tick", async || {
        let scrape = Scrape::of(&url).await;
        scrape.sum("geminga_published_messages_total", "") == Some(6.0)
            && scrape.sum("pulsar_broker_storage_size", "") == Some(stored as f64)
    })
    .await;

    let scrape = Scrape::of(&url).await;
    let counts: Vec<_> = scrape.series("pulsar_topics_count");
    let counts: Vec<_> = counts.iter().map(|(labels, count)| (labels.rsplit('"').nth(1).unwrap(), *count)).collect();
    let named = ["persistent://public/c/tight", "persistent://public/default/huge"];
    assert_eq!(
        counts,
        [("public/a", 1.0), (named[0], 1.0), (named[1], 1.0), ("public/default", 2.0), ("standalone", 1.0)]
    );
    for (name, sum) in [
        ("pulsar_storage_size", stored as f64),
        ("pulsar_msg_backlog", 30.0),
        ("pulsar_broker_consumers_count", 30.0),
        ("pulsar_subscription_back_log", 8.0),
        ("geminga_unnamed_subscriptions", 2.0),
        ("geminga_unnamed_topics", 4.0),
        ("geminga_publish_seconds_count", 6.0),
    ] {
        assert_eq!(scrape.sum(name, ""), Some(sum), "{name}");
    }
    assert!((0.58..0.7).contains(&scrape.sum("geminga_backlog_quota_used_ratio", "tight").unwrap()));
}

#[tokio::test]
async fn rates_follow_the_traffic_and_a_skip_is_counted_from_zero() {
    let server = Server::standalone("").await;
    let (url, evicted) = (server.admin_url(), r#"cause="size_quota",cursor="subscription""#);
    assert_eq!(Scrape::of(&url).await.sum("geminga_skipped_messages_total", evicted), Some(0.0));
    let mut consumer = server.subscribe("t", "s").await;
    eventually("the rates show it", async || {
        server.publish("t", 0..5, 1000).await;
        numbers(&mut consumer, 5).await;
        let stats = server.admin().stats("t").await.unwrap();
        let own = &stats.subscriptions["s"];
        let rates = [
            (stats.msg_rate_in, stats.msg_throughput_in),
            (stats.msg_rate_out, stats.msg_throughput_out),
            (own.msg_rate_out, own.msg_throughput_out),
        ];
        rates.iter().all(|(messages, bytes)| (1000.0..1100.0).contains(&(bytes / messages)))
    })
    .await;
    server.run("namespaces set-backlog-quota public/default --limit 2K --policy consumer_backlog_eviction");
    until_metric(&url, "geminga_skipped_messages_total", evicted, |messages| messages >= 3.0).await;
    until_metric(&url, "pulsar_broker_throughput_in", "", |rate| rate == 0.0).await;
}

#[tokio::test]
async fn without_metadata_nodes_are_alive_but_not_ready() {
    let mut server = Server::cluster("--bookies 1").await;
    let [metadata, bookie, broker] = ["metadata", "bookie", "broker"].map(|role| node_url(&server, role));
    for node in [&metadata, &bookie, &broker] {
        until_probe(node, "/ready", 200, "ok").await;
        until_metric(node, "geminga_ready", "", |is_ready| is_ready == 1.0).await;
    }
    server.kill_node(0).await;
    for node in [&broker, &bookie] {
        until_probe(node, "/ready", 503, "metadata does not answer").await;
        assert_eq!(get(node, "/health").await, (200, "ok".into()));
        assert_eq!(Scrape::of(node).await.sum("geminga_ready", ""), Some(0.0));
    }
    server.start_node(0).await;
    for node in [&metadata, &bookie, &broker] {
        until_probe(node, "/ready", 200, "ok").await;
    }

    server.kill_node(0).await;
    std::fs::remove_dir_all(server.nodes[0]["data_dir"].as_str().unwrap()).unwrap();
    server.start_node(0).await;
    for node in [&broker, &bookie] {
        until_probe(node, "/health", 503, "emptied or restored; restart").await;
    }
}

#[tokio::test]
async fn a_dead_bookie_shows_as_missing_copies_overdue_reclaim_and_a_failed_health_check() {
    let mut server = Server::cluster("--bookies 2").await;
    let url = server.admin_url();
    for topic in ["kept", "gone"] {
        server.publish(topic, 0..3, 100).await;
        server.run(&format!("topics unload {topic}"));
    }
    let _consumer = server.subscribe("kept", "s").await;
    let scrape = Scrape::of(&url).await;
    let sizes = ["pulsar_storage_size", "pulsar_storage_logical_size"].map(|name| scrape.sum(name, "kept").unwrap());
    assert_eq!(sizes[0], 2.0 * sizes[1]);

    server.kill_node(1).await;
    server.run("topics set-retention gone --time 0 --size 0");
    until_probe(&url, "/admin/v2/brokers/health", 503, "needs 2 bookies").await;
    until_probe(&url, "/ready", 200, "ok").await;
    until_metric(&url, "geminga_bookies", "writable", |count| count == 1.0).await;
    let troubles = ["geminga_under_replicated_segments", "geminga_overdue_reclaim_segments"];
    for name in troubles {
        until_metric(&url, name, "", |segments| segments == 1.0).await;
    }
    server.kill_node(2).await;
    until_probe(&url, "/ready", 503, "no bookie answers").await;
    server.start_node(1).await;
    server.start_node(2).await;
    for name in troubles {
        until_metric(&url, name, "", |segments| segments == 0.0).await;
    }
    until_probe(&url, "/admin/v2/brokers/health", 200, "ok").await;
}

const STEERING: [char; 6] = ['\r', '\u{1b}', '\u{7f}', '\u{9b}', '\u{2028}', '\u{202e}'];
const HOSTILE: &str = "a\r\nforged\u{1b}[2J\u{9b}\u{7f}\u{202e}";

#[tokio::test]
async fn names_and_payloads_stay_text_in_labels_logs_and_tables() {
    for format in ["text", "json"] {
        let mut server = Server::standalone(&format!("--log-format {format}")).await;
        let (client, topic) = (server.client().await, "t\u{202e}\"}");
        let mut consumers = Vec::new();
        for subscription in [r"a\b", r"a\\b", r#"a\"} 1"#] {
            consumers.push(client.consumer(topic, subscription).name(HOSTILE).subscribe().await.unwrap());
        }
        let producer = client.producer(topic).name(HOSTILE).create().await.unwrap();
        let message = OutgoingMessage::new(HOSTILE).key(HOSTILE).property(HOSTILE, HOSTILE);
        soon(producer.send(message).await.unwrap()).await.unwrap();

        let scrape = Scrape::of(&server.admin_url()).await;
        let labels = scrape.series("pulsar_subscription_back_log");
        let names: Vec<_> = labels.iter().map(|it| it.0.split_once(r#"\"}",subscription="#).unwrap().1).collect();
        assert_eq!(names, [r#""a\\\"} 1"}"#, r#""a\\\\b"}"#, r#""a\\b"}"#]);

        for command in [
            "topics stats",
            "topics stats --json",
            "topics examine-messages",
            "topics examine-messages --json",
            "consume -n 1 --json",
        ] {
            let output = server.run(&format!("{command} {topic}"));
            assert!(output.contains(r"a\r\nforged") && !output.contains(STEERING), "{command}: {output:?}");
        }
        assert_eq!(server.json(&format!("consume {topic} -n 1"))["payload"], HOSTILE);
        let error = String::from_utf8(server.try_run("topics stats none\u{202e}").stderr).unwrap();
        assert!(error.contains(r"none\u{202e}") && !error.contains(STEERING), "{error:?}");

        server.stop().await;
        let log = server.log();
        assert!(log.contains("202e") && !log.contains(STEERING), "{log:?}");
        if format == "json" {
            let events: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
            assert!(
                events.iter().all(|event| ["timestamp", "level", "message"].iter().all(|key| event[key].is_string()))
            );
            assert!(events.iter().any(|event| event["topic"] == format!("persistent://public/default/{topic}")));
            let refused = server.try_run("standalone --log-format json --port 0 --http-port 0 --data-dir log/x").stderr;
            assert_eq!(serde_json::from_slice::<Value>(&refused).unwrap()["level"], "ERROR");
        }
    }
}
