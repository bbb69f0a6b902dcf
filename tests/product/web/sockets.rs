use std::collections::BTreeSet;

use super::*;

#[tokio::test]
async fn a_time_out_frees_its_place_in_the_queue() {
    let server = Server::standalone("").await;
    let query = "/s?subscriptionType=Shared&receiverQueueSize=2&ackTimeoutMillis=1000";
    let mut consumer = WebSocket::open(&server, "consumer", query).await;
    server.publish("t", 0..10, 12).await;
    let ignored = [number_in(&consumer.receive().await), number_in(&consumer.receive().await)];
    let mut missing = BTreeSet::from_iter(0..10);
    while !missing.is_empty() {
        let delivery = consumer.receive().await;
        assert!(delivery["redeliveryCount"] != 0 || !ignored.contains(&number_in(&delivery)), "{delivery}");
        missing.remove(&number_in(&delivery));
        consumer.ack(&delivery).await;
    }
    eventually("the backlog is empty", async || backlog(&server).await == 0).await;
}

#[tokio::test]
async fn an_ack_never_covers_the_rest_of_its_batch_and_a_mistyped_nack_is_no_ack() {
    let server = Server::standalone("").await;
    let mut consumer = WebSocket::open(&server, "consumer", "/s").await;
    let producer = server.client().await.producer("t").create().await.unwrap();
    for number in 0..4 {
        drop(producer.send(numbered(number, 12)).await.unwrap());
    }
    producer.close().await.unwrap();
    let mut deliveries = Vec::new();
    for _ in 0..4 {
        deliveries.push(consumer.receive().await);
    }
    consumer.ack(&deliveries[2]).await;
    consumer.send(json!({"type": "negativeAck", "messageId": deliveries[0]["messageId"]})).await;
    assert_eq!(consumer.ending().await, (1007, "negativeAck is not a type of frame".into()));

    // An id outlasts its socket.
    let mut consumer = WebSocket::open(&server, "consumer", "/s?pullMode=true").await;
    consumer.ack(&deliveries[1]).await;
    consumer.0.close(None).await.unwrap();
    consumer.ending().await;
    assert_eq!(numbers(&mut server.subscribe("t", "s").await, 2).await, [0, 3]);
}

#[tokio::test]
async fn a_message_that_expires_while_it_waits_for_a_permit_is_not_sent_and_its_gap_is_told() {
    let server = Server::standalone("").await;
    let mut consumer = WebSocket::open(&server, "consumer", "/s?pullMode=true&gaps=true").await;
    server.run("topics set-message-ttl t -ttl 1s");
    server.publish("t", 0..3, 12).await;
    eventually("they have expired", async || backlog(&server).await == 0).await;
    server.run("topics remove-message-ttl t");
    server.publish("t", 3..4, 12).await;
    consumer.send(json!({"type": "permit", "permitMessages": 1})).await;
    let mut told = 0;
    let delivery = loop {
        match consumer.receive().await {
            gap if gap["type"] == "gap" => told += gap["messages"].as_u64().filter(|_| gap["cause"] == "ttl").unwrap(),
            delivery => break delivery,
        }
    };
    assert_eq!((told, number_in(&delivery)), (3, 3));
}

#[tokio::test]
async fn quotas_and_limits_hold_as_for_any_client() {
    let server = Server::standalone("--max-message-size 8K").await;
    let _consumer = server.subscribe("t", "s").await;
    let mut producer = WebSocket::open(&server, "producer", "").await;
    let refusal = producer.ask(json!({"payload": encoded(&[0; 9000]), "context": "c"})).await;
    assert_eq!((&refusal["result"], &refusal["context"]), (&json!("send-error:8"), &json!("c")), "{refusal}");
    server.run("namespaces set-max-producers-per-topic public/default -p 1");
    assert!(WebSocket::try_open(&server.admin_url(), &format!("producer/{TOPIC}"), &[]).await.is_err());

    server.run("namespaces set-backlog-quota public/default -l 20K -p producer_exception");
    let mut stored = 0;
    let refusal = loop {
        match producer.ask(json!({"payload": encoded(&[0; 4000])})).await {
            reply if reply["result"] == "ok" && stored < 100 => stored += 1,
            reply => break reply,
        }
    };
    assert!(refusal["errorMsg"].as_str().unwrap().contains("quota"), "{refusal}");
    assert_eq!(backlog(&server).await, stored);
    producer.send(json!({"payload": encoded(&[0; 100_000])})).await;
    assert_eq!(producer.ending().await.0, 1009);
    eventually("no socket is left", async || server.metric("geminga_websocket_connections").await == 0.0).await;
}

#[tokio::test]
async fn sockets_go_on_when_their_topics_broker_is_killed() {
    let mut server = Server::cluster("--bookies 1 --brokers 2").await;
    server.run("namespaces set-deduplication public/default --enable");
    server.run("topics create t");
    let (owner, other) = server.owner_and_other("t").await;
    let base = server.field(other, "admin_url").to_owned();
    let mut consumer = WebSocket::try_open(&base, &format!("consumer/{TOPIC}/s"), &[]).await.unwrap();
    let mut producer = WebSocket::try_open(&base, &format!("producer/{TOPIC}?sendTimeoutMillis=0"), &[]).await.unwrap();
    for number in 0..200 {
        producer.send(json!({"payload": encoded(&numbered(number, 100)), "context": number})).await;
        if number == 100 {
            server.kill_node(owner).await;
        }
    }
    for number in 0..200 {
        let reply = producer.receive().await;
        assert_eq!((&reply["result"], &reply["context"]), (&json!("ok"), &json!(number.to_string())), "{reply}");
    }
    let mut expected = 0;
    while expected < 200 {
        let number = number_in(&consumer.receive().await);
        assert!(number <= expected, "{number} came before {expected}");
        expected = expected.max(number + 1);
    }
    assert_eq!(server.admin_of(other).stats("t").await.unwrap().subscriptions["s"].msg_backlog, 200);
}

#[tokio::test]
async fn a_page_of_another_origin_is_let_in_only_if_it_is_listed() {
    let server = Server::standalone("--allowed-origin https://Shop.test:443/").await;
    let own = server.admin_url();
    for (origin, refusal) in
        [("https://shop.test", None), (&own, None), ("http://shop.test", Some(403)), ("null", Some(403))]
    {
        let headers = [("origin", origin), ("accept-language", "en")];
        assert_eq!(WebSocket::try_open(&own, &format!("reader/{TOPIC}"), &headers).await.err(), refusal, "{origin}");
    }
    let ask = async |method: &str, path: &str, origin| {
        let (method, body) = (method.parse().unwrap(), json!({"messages": [{"payload": "x"}]}).to_string().into());
        let (dialer, urls) = (geminga_wire::transport::TcpDialer::default(), vec![format!("{own}{path}")]);
        let headers = [("origin", origin)];
        let answer = geminga_wire::http::exchange_with(&dialer, method, urls, &headers, body, std::time::Duration::MAX);
        let answer = soon(answer).await.unwrap();
        (answer.status().as_u16(), answer.headers().contains_key("access-control-allow-origin"))
    };
    let rest = format!("/topics/{TOPIC}");
    assert_eq!(ask("OPTIONS", &rest, "https://shop.test").await, (204, true));
    assert_eq!(ask("POST", &rest, "https://shop.test").await, (200, true));
    assert_eq!(ask("POST", &rest, "https://other.test").await, (403, false));
    assert_eq!(ask("GET", "/admin/v2/tenants", "https://shop.test").await, (403, false));
}
