//! `topics replay`

use std::time::Duration;

use geminga_client::DeadLetter;
use geminga_client::admin::Schema;
use geminga_wire::pulsar::KeyValue;

use super::*;

const ORIGIN: &str = "persistent://public/default/t";

fn letter(number: u64, size: usize, origin: &str) -> OutgoingMessage {
    OutgoingMessage::new(numbered(number, size)).property("REAL_TOPIC", origin)
}

#[tokio::test]
async fn dead_letters_go_back_once_as_they_were_sent() {
    let mut server = Server::standalone("").await;
    server.run("topics create-partitioned-topic t -p 3");
    let client = server.client().await;
    let builder = client.consumer("t", "s").subscription_type(SubscriptionType::Shared);
    let builder = builder.nack_backoff(Duration::ZERO, Duration::ZERO);
    let mut consumer =
        builder.dead_letter(DeadLetter::after(0).initial_subscription("kept")).subscribe().await.unwrap();
    let order =
        |number| OutgoingMessage::new(numbered(number, 0)).key(format!("k{number}")).property("a", "b").event_time(5);
    send_all(&client.producer("t").batch_bytes(0).create().await.unwrap(), (0..6).map(order)).await;
    let essence = |messages: Vec<Value>| {
        let fields = ["topic", "key", "properties", "event_time", "payload"];
        let mut all =
            Vec::from_iter(messages.iter().map(|message| json!(fields.map(|name| &message[name])).to_string()));
        all.sort();
        all
    };
    let sent = essence(find(&server, "t -s s"));
    for _ in 0..6 {
        let id = next(&mut consumer).await.id();
        consumer.nack(id);
    }
    eventually("all are dead", async || found(&server, "t -s s").is_empty()).await;
    consumer.close().await.unwrap();

    assert_eq!(server.json("topics replay t-s-DLQ --dry-run"), json!({"sent": {ORIGIN: 6}, "left": {}}));
    assert_eq!(found(&server, "t -s s"), NOTHING);
    assert_eq!(server.admin().stats("t-s-DLQ").await.unwrap().subscriptions.len(), 1);
    assert_eq!(server.json("topics replay t-s-DLQ --key k4")["sent"], json!({ORIGIN: 1}));
    assert_eq!(found(&server, "t -s s"), [4]);
    server.crash_and_restart().await;
    assert_eq!(server.json("topics replay t-s-DLQ --dry-run")["sent"], json!({ORIGIN: 5}));
    assert_eq!(server.json("topics replay t-s-DLQ")["sent"], json!({ORIGIN: 5}));
    assert_eq!(server.json("topics replay t-s-DLQ")["sent"], json!({}));
    assert_eq!(essence(find(&server, "t -s s")), sent);
    assert_eq!(server.metric("geminga_replayed_messages_total").await, 5.0);
    assert_eq!(found(&server, "t-s-DLQ -s kept").len(), 6);
}

#[tokio::test]
async fn a_letter_that_cannot_go_stays_and_the_others_go() {
    let server = server_with("--max-message-size 10K").await;
    server.run("topics create-subscription t -s s");
    server.run("topics create-subscription dlq -s s");
    server.run("topics create closed");
    server.run("topics terminate closed");
    let producer = server.client().await.producer("dlq").chunking(true).create().await.unwrap();
    let letters = [
        letter(0, 0, ORIGIN),
        OutgoingMessage::new(numbered(1, 0)),
        letter(2, 0, "persistent://public/default/gone"),
        letter(3, 0, "persistent://rival/shop/t"),
        letter(4, 0, "persistent://public/default/dlq"),
        letter(5, 0, "persistent://public/default/closed"),
        letter(6, 45_000, ORIGIN),
    ];
    send_all(&producer, letters).await;
    let output = server.try_run("topics replay dlq -s s");
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(!output.status.success());
    for words in ["Sent 2 dead letters", "does not name", "does not exist", "another tenant's", "itself", "terminated"]
    {
        assert!(report.contains(words), "{words}: {report}");
    }
    assert_eq!(found(&server, "dlq -s s"), [1, 2, 3, 4, 5]);
    assert!(!server.run("topics list public/default").contains("gone"));
    let mut consumer = server.subscribe("t", "s").await;
    assert_eq!(next(&mut consumer).await.payload(), &numbered(0, 0));
    assert_eq!(next(&mut consumer).await.payload(), &numbered(6, 45_000));

    server.run("topics replay dlq -s s --destination t");
    assert_eq!(numbers(&mut consumer, 5).await, [1, 2, 3, 4, 5]);
    let stats = stats_of(&server, "dlq").await;
    assert_eq!((stats.msg_backlog, stats.total_msg_skipped), (0, 7));
    eventually("it is audited", async || server.run("audit list").contains("letters_replayed")).await;
}

#[tokio::test]
async fn a_mistaken_replay_changes_nothing() {
    let server = server().await;
    server.publish("t", 0..1, 0).await;
    server.run("topics create u");
    assert!(!server.try_run("topics replay t").status.success());
    assert!(server.admin().stats("t").await.unwrap().subscriptions.is_empty());
    let _reader = server.client().await.reader("t").start(geminga_client::Start::Earliest).create().await.unwrap();
    let name = server.admin().stats("t").await.unwrap().subscriptions.pop_first().unwrap().0;
    assert_refused(&server, &format!("topics replay t -s {name} --destination u"), &[&name]);
    assert_eq!(found(&server, "u"), NOTHING);
}

#[tokio::test]
async fn many_pages_and_two_operators_send_each_letter_once() {
    let server = server().await;
    server.run("topics create t");
    let producer = server.client().await.producer("dlq").create().await.unwrap();
    send_all(&producer, (0..2500).map(|number| letter(number, 0, ORIGIN))).await;
    let start = || server.command("topics replay dlq").stdout(std::process::Stdio::null()).spawn().unwrap();
    for mut child in [start(), start()] {
        child.wait().unwrap();
    }
    server.run("topics replay dlq");
    assert_eq!(server.readable("t").await, Vec::from_iter(0..2500));
}

#[tokio::test]
async fn a_letter_gets_the_number_that_its_schema_has_at_home() {
    let server = server().await;
    let record = |fields| Schema::new("AVRO", json!({"type": "record", "name": "R", "fields": fields}).to_string());
    let (old, new) = (record(json!([])), record(json!([{"name": "n", "type": "int", "default": 0}])));
    server.run("topics create t");
    for (topic, schema) in [("t", &old), ("t", &new), ("dlq", &new)] {
        server.admin().upload_schema(topic, schema).await.unwrap();
    }
    // The second and the third were written with the old one, as a client's dead letters do not say.
    for (version, content) in [(Some(0), &b"\x0e"[..]), (Some(0), b""), (None, b""), (Some(0), b"neither")] {
        let metadata = MessageMetadata {
            properties: vec![KeyValue { key: "REAL_TOPIC".into(), value: ORIGIN.into() }],
            schema_version: version.map(|number: u64| number.to_be_bytes().to_vec().into()),
            ..Default::default()
        };
        send_raw(&server, "dlq", &metadata, content).await;
    }
    server.run("topics replay dlq");
    let copies = Value::from_iter(find(&server, "t").iter().map(|it| json!([it["schema_version"], it["value"]])));
    assert_eq!(copies, json!([[1, {"n": 7}], [0, {}], [0, {}], [1, null]]));
}

#[tokio::test]
async fn a_replay_outlasts_unloads_of_its_letters_topic() {
    let server = server().await;
    server.run("topics create-partitioned-topic t -p 20");
    server.run("topics create-subscription dlq -s geminga-replay");
    let producer = server.client().await.producer("dlq").create().await.unwrap();
    send_all(&producer, (0..200).map(|number| letter(number, 0, ORIGIN))).await;
    let (admin, mut replay) =
        (server.admin(), server.command("topics replay dlq").stdout(std::process::Stdio::null()).spawn().unwrap());
    // Letters are acknowledged just after they are counted. Unloads without a pause would use up the replay's patience.
    let (count, mut sent) = (async || server.metric("geminga_replayed_messages_total").await, 0.0);
    while sent < 200.0 {
        eventually("more are back", async || count().await > sent).await;
        sent = count().await;
        for _ in 0..3 {
            let _ = admin.unload_topic("dlq").await;
        }
    }
    assert!(replay.wait().unwrap().success());
    assert_eq!(found(&server, "dlq -s geminga-replay"), NOTHING);
    assert_eq!(found(&server, "t").len(), 200);
}
