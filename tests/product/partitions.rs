//! Partitioned topics, and the commands that came with Pulsar's admin API.

use geminga_client::admin::{AutoTopicCreation, Policy, Retention, Scope, TopicAction};
use geminga_client::{Client, ErrorKind, OutgoingMessage, Start};
use geminga_test_support::harness::{DEFAULT, Server, eventually};
use serde_json::json;

#[tokio::test]
async fn a_topics_policies_and_actions_reach_its_partitions_on_every_broker() {
    let server = Server::cluster("--bookies 1 --brokers 2").await;
    let admin = server.admin();
    server.run("topics create-partitioned-topic t -p 6");
    server.run("topics create-subscription t -s s");
    server.run("topics update-partitioned-topic t -p 8");
    for index in 0..8 {
        server.publish(&format!("t-partition-{index}"), 0..3, 100).await;
    }
    let stats = admin.partitioned_stats("t").await.unwrap();
    assert_eq!((stats.partitions.len(), stats.total.subscriptions["s"].backlog_messages), (8, 24));
    let explained = server.json("topics explain t");
    let hold = explained["held_by"].as_array().unwrap().iter().find(|hold| hold["name"] == "s").unwrap();
    assert_eq!((&explained["messages"], &hold["messages"]), (&json!(24), &json!(24)));
    assert_eq!(hold["command"], "geminga topics clear-backlog public/default/t --subscription s");

    // The size counts for each partition, so each keeps its newest entry.
    let newest = stats.total.storage_size / 24;
    assert_eq!(server.json(&format!("topics set-retention t -t -1 -s {newest}B --hard --dry-run"))["messages"], 16);
    admin.unload_topic("t").await.unwrap();
    admin
        .set_policy(Scope::Topic("t"), Policy::Retention(Retention::new(None, Some(newest)).with_hard(true)))
        .await
        .unwrap();
    for index in 0..8 {
        // This call opens no topic.
        let partition = format!("t-partition-{index}");
        eventually("a closed partition follows", async || !admin.deletions(&partition).await.unwrap().is_empty()).await;
        assert_eq!(server.readable(&partition).await, [2]);
    }

    let consumer = server.subscribe("t-partition-7", "s").await;
    for command in ["topics unsubscribe t -s s", "topics delete-partitioned-topic t"] {
        assert!(!server.try_run(command).status.success(), "{command}");
    }
    assert_eq!(admin.subscriptions("t-partition-0").await.unwrap(), ["s"]);
    consumer.close().await.unwrap();
    assert_eq!(admin.act_on_topic("t", &TopicAction::Delete { force: true }).await.unwrap().messages, 8);
    assert!(admin.topics("public/default").await.unwrap().is_empty());
    admin.create_partitioned_topic("t", 1).await.unwrap();
    assert_eq!(admin.policies(Scope::Topic("t")).await.unwrap().values.retention, None);
}

#[tokio::test]
async fn clients_make_only_the_topics_that_are_allowed() {
    let server = Server::standalone("").await;
    let (admin, client) = (server.admin(), server.client().await);
    let refusal = async |topic: &str| client.producer(topic).create().await.err().map(|error| error.kind());
    admin.create_partitioned_topic("t", 2).await.unwrap();
    admin.set_policy(DEFAULT, Policy::AutoTopicCreation(AutoTopicCreation::OFF)).await.unwrap();
    for topic in ["t-partition-2", "u-partition-0", "u", "non-persistent://public/default/u"] {
        assert_eq!(refusal(topic).await, Some(ErrorKind::NotFound), "{topic}");
    }

    // A deleted partition comes back, under its topic's policies.
    admin.set_policy(Scope::Topic("t"), Policy::Deduplication(true)).await.unwrap();
    admin.act_on_topic("t-partition-1", &TopicAction::Delete { force: false }).await.unwrap();
    assert_eq!(refusal("t-partition-1").await, None);
    assert_eq!(admin.policies(Scope::Topic("t-partition-1")).await.unwrap().values.deduplication, Some(true));

    server.run("namespaces set-auto-topic-creation public/default -e -t partitioned -n 3");
    assert_eq!(refusal("u").await, None);
    assert_eq!(admin.partitions("u").await.unwrap(), 3);
}

#[tokio::test]
async fn a_partitioned_topic_outlasts_its_inactive_partitions_but_not_its_namespace() {
    let server = Server::standalone("").await;
    let admin = server.admin();
    server.run("namespaces create public/n");
    server.run("topics create-partitioned-topic public/n/t -p 2");
    server.run("topics create-partitioned-topic non-persistent://public/n/t -p 3");
    server.run("topics set-properties public/n/t -p a=b");
    server.run("topics set-inactive-topic-policies public/n/t -e -t 1s");
    eventually("the partitions are gone", async || admin.topics("public/n").await.unwrap().is_empty()).await;
    assert_eq!(
        server.run("topics list-partitioned-topics public/n"),
        "persistent://public/n/t\nnon-persistent://public/n/t\n"
    );
    assert_eq!(server.json("topics get-properties public/n/t"), json!({"a": "b"}));
    assert!(!server.try_run("namespaces delete public/n").status.success());

    server.run("namespaces delete public/n --force");
    server.run("namespaces create public/n");
    assert!(admin.partitioned_topics("public/n").await.unwrap().is_empty());
    server.run("topics create public/n/t");
    assert_eq!(admin.policies(Scope::Topic("public/n/t")).await.unwrap().values.inactive_topics, None);
    assert_eq!(server.json("topics get-properties public/n/t"), json!({}));
}

#[tokio::test]
async fn peeking_shows_batches_and_nothing_behind_the_fence() {
    let server = Server::standalone("").await;
    let admin = server.admin();
    admin.create_subscription("t", "s", Start::Earliest).await.unwrap();
    let first = server.publish("t", 0..1, 100).await[0].to_string();
    let builder = server.client().await.producer("t").compression(geminga_client::Compression::Zstd);
    let producer = builder.create().await.unwrap();
    for number in 0..3 {
        drop(producer.send(OutgoingMessage::new(number.to_string().repeat(999)).property("é", "ü\n")).await.unwrap());
    }
    producer.close().await.unwrap();
    let peeked = server.json("topics peek-messages t -s s -n 9");
    assert_eq!((peeked.as_array().unwrap().len(), &peeked[0]["id"]), (4, &json!(first)));
    assert_eq!((&peeked[3]["payload"], &peeked[3]["properties"]), (&json!("2".repeat(999)), &json!({"é": "ü\n"})));

    let position = admin.oldest_messages("t", 1).await.unwrap()[0].position;
    server.run(&format!("topics trim t --before {}", peeked[1]["id"].as_str().unwrap()));
    assert_eq!(admin.messages_at("t", position).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(admin.peek("t", "other", 9).await.unwrap().len(), 3);
    assert_eq!(server.json("topics examine-messages t -i latest -m 99")[0], peeked[1]);
    assert_eq!(admin.subscriptions("t").await.unwrap(), ["s"]);

    // Pulsar's Java client looks for this spelling.
    let mut socket = std::net::TcpStream::connect(format!("{}:8180", server.host)).unwrap();
    let request = "GET /admin/v2/persistent/public/default/t/examinemessage HTTP/1.0\r\n\r\n";
    std::io::Write::write_all(&mut socket, request.as_bytes()).unwrap();
    let mut answer = Vec::new();
    std::io::Read::read_to_end(&mut socket, &mut answer).unwrap();
    assert!(String::from_utf8_lossy(&answer).contains("\r\nX-Pulsar-PROPERTY: "));
}

#[tokio::test]
async fn commands_show_tables_and_json() {
    let server = Server::standalone("").await;
    server.run("topics create-partitioned-topic t -p 2");
    server.publish("t-partition-1", 0..2, 100).await;
    server.run("topics compact t");
    for (command, shown) in [
        ("topics compaction-status t -w", "t-partition-1  done"),
        ("topics lookup t", &server.url("pulsar")),
        ("topics lookup missing", &server.admin_url()),
        ("topics partitioned-stats t --per-partition", "t-partition-1  2 messages"),
        ("topics explain t", "t-partition-0  0 messages"),
        ("topics terminate t", "t-partition-0  no message"),
        ("topics get-message-id t-partition-1 -d 1d", "earliest"),
        ("topics get-persistence t", "each entry goes to 1 of 1 bookie"),
        ("namespaces grant-permission public/default -r app -a consume", "Granted"),
        ("topics grant-permission t -r app -a produce", "Granted"),
        ("topics permissions t", "app   produce, consume"),
        ("tenants update public -r ops", "Updated"),
        ("tenants get public", "ops\nAllowed clusters: standalone"),
        ("clusters get standalone", &server.url("pulsar")),
        ("completion bash", "create-partitioned-topic"),
    ] {
        let output = server.run(command);
        assert!(output.contains(shown), "{command}: {output}");
    }
    assert_eq!(server.json("topics get-partitioned-topic-metadata t"), json!({"partitions": 2}));
    assert_eq!(server.json("topics compaction-status t-partition-1")["status"], "SUCCESS");
}

#[tokio::test]
async fn a_producer_of_a_single_partition_keeps_it_when_more_are_added() {
    let server = Server::standalone("").await;
    server.run("topics create-partitioned-topic t -p 2");
    let client = Client::builder(&server.url("pulsar")).discovery_interval(std::time::Duration::from_millis(100));
    let (client, mut producers) = (client.connect().await.unwrap(), Vec::new());
    for name in ["a", "b", "c", "d"] {
        producers.push(client.producer("t").name(name).single_partition(true).create().await.unwrap());
    }
    let partitions = async || {
        let mut chosen = Vec::new();
        for producer in &producers {
            chosen.push(producer.send("x").await.unwrap().await.unwrap().partition());
        }
        chosen
    };
    let before = partitions().await;
    server.run("topics update-partitioned-topic t -p 5");
    let have_come = async || server.admin().stats("t-partition-4").await.is_ok_and(|it| it.publishers.len() == 4);
    eventually("they have found the new partitions", have_come).await;
    assert_eq!(partitions().await, before);
}
