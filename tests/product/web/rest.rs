use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use geminga_client::Start;
use geminga_wire::http::{Call, Method};
use geminga_wire::transport::TcpDialer;

use super::*;

/// The status and the body. No redirect is followed.
async fn post(admin_url: &str, topic: &str, body: Value) -> Option<(u16, Value)> {
    let (url, timeout) = (format!("{admin_url}/topics/persistent/public/default/{topic}"), Duration::MAX);
    let call = Call { method: Method::POST, headers: &[], body: body.to_string().into(), timeout, bytes_max: 1 << 20 };
    let answer = soon(call.make(&TcpDialer::default(), &[url])).await.ok()?;
    Some((answer.status().as_u16(), serde_json::from_slice(answer.body()).unwrap_or_default()))
}

#[tokio::test]
async fn any_broker_stores_each_message_once_under_its_id_while_an_owner_is_killed() {
    let mut server = Server::cluster("--bookies 1 --brokers 3").await;
    server.run("namespaces set-retention public/default --time -1 --size -1");
    server.run("topics create plain");
    server.run("topics create-partitioned-topic one -p 1");
    server.run("topics create-partitioned-topic four -p 4");
    let (owner, survivor) = server.owner_and_other("plain").await;
    let urls =
        Vec::from_iter(server.nodes_of("broker").into_iter().map(|node| server.field(node, "admin_url").to_owned()));
    let (topics, mut receipts) = (["plain", "one", "four"], BTreeMap::new());
    for round in 0..12 {
        let calls = urls.iter().flat_map(|url| topics.map(|topic| (url, topic))).map(async |(url, topic)| {
            let texts = Vec::from_iter((0..5).map(|number| format!("{url} {topic} {round} {number} ü")));
            let messages = Vec::from_iter(texts.iter().map(|text| json!({"payload": text})));
            (texts, post(url, topic, json!({"messages": messages})).await)
        });
        let kill = async {
            if round == 5 {
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..30))).await;
                server.kill_node(owner).await;
            }
        };
        for (texts, (status, answer)) in
            tokio::join!(join_all(calls), kill).0.into_iter().filter_map(|(texts, it)| Some((texts, it?)))
        {
            assert!(status == 200 || (status == 503 && round >= 5), "{status} {answer}");
            let results = texts.into_iter().zip(answer["messagePublishResults"].as_array().into_iter().flatten());
            receipts.extend(
                results.filter(|(_, it)| it["errorCode"] == 0).map(|(text, it)| (text, it["messageId"].clone())),
            );
        }
    }
    assert!(receipts.len() >= 5 * 45 + 5 * 30, "{}", receipts.len());

    let (client, mut stored) = (server.client_of(survivor, "pulsar").await, BTreeMap::new());
    for topic in ["plain", "one-partition-0"]
        .map(String::from)
        .into_iter()
        .chain((0..4).map(|index| format!("four-partition-{index}")))
    {
        let mut reader = client.reader(&topic).start(Start::Earliest).create().await.unwrap();
        let mut last = reader.last_message_id().await.unwrap();
        assert!(last.is_some(), "{topic} got nothing");
        while last.is_some() {
            let message = next(&mut reader).await;
            let id = json!(format!("{}:{}", message.id(), message.id().partition().map_or(-1, i64::from)));
            assert_eq!(stored.insert(String::from_utf8(message.payload().to_vec()).unwrap(), id), None);
            last.take_if(|last| *last == message.id());
        }
    }
    receipts.iter().for_each(|(text, id)| assert_eq!(stored.get(text), Some(id), "{text}"));
}

#[tokio::test]
async fn only_a_named_producers_numbers_are_deduplicated() {
    let server = Server::standalone("").await;
    server.run("namespaces set-deduplication public/default --enable");
    server.subscribe("t", "s").await;
    let url = server.admin_url();
    let send = async |name: Value, id: Value| {
        let body = json!({"producerName": name, "messages": [{"payload": "x", "sequenceId": id}]});
        let (status, answer) = post(&url, "t", body).await.unwrap();
        assert_eq!(status, 200, "{answer}");
        let result = &answer["messagePublishResults"][0];
        (result["errorCode"].as_u64().unwrap(), result["duplicate"] == true)
    };
    join_all((0..10).map(|_| send(Value::Null, json!(0)))).await;
    join_all((0..10).map(|_| send(Value::Null, json!(0)))).await;
    join_all((0..3).map(|_| send(json!("shared"), Value::Null))).await;
    for (id, result) in [(7, (0, false)), (7, (2, true)), (9, (0, false)), (8, (2, true))] {
        assert_eq!(send(json!("numbered"), json!(id)).await, result);
    }
    assert_eq!(backlog(&server).await, 25);
}

#[tokio::test]
async fn what_is_over_a_limit_is_refused_and_its_neighbours_are_stored() {
    let server = Server::standalone("--max-message-size 1K").await;
    server.subscribe("t", "s").await;
    let url = server.admin_url();
    let (_, answer) =
        post(&url, "t", json!({"messages": [{"payload": "a"}, {"payload": "b".repeat(50_000)}, {"payload": 3}]}))
            .await
            .unwrap();
    assert_eq!([0, 1, 2].map(|index| &answer["messagePublishResults"][index]["errorCode"]), [0, 2, 0], "{answer}");
    assert_eq!(post(&url, "t", json!({"messages": vec![json!({"payload": ""}); 10_001]})).await.unwrap().0, 413);
    let float = json!({"valueSchema": r#"{"type": "FLOAT"}"#, "messages": [{"payload": "1e300"}]});
    assert_eq!(post(&url, "t", float).await.unwrap().0, 400);
    server.run("namespaces set-backlog-quota public/default -l 1B -p producer_exception");
    let (status, answer) = post(&url, "t", json!({"messages": [{"payload": "c"}]})).await.unwrap();
    assert!(status == 503 && answer.to_string().contains("quota"), "{status} {answer}");
    assert_eq!(backlog(&server).await, 2);
}
