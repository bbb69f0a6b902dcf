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
async fn what_is_deleted_while_it_waits_in_the_broker_is_sent_to_nobody() {
    let server = Server::standalone("").await;
    let mut consumer = WebSocket::open(&server, "consumer", "/s?pullMode=true&gaps=true").await;
    let mut reader = WebSocket::open(&server, "reader", "?pullMode=true&gaps=true").await;
    server.publish("t", 0..5, 12).await;
    for socket in [&mut consumer, &mut reader] {
        assert_eq!(number_in(&socket.ask(json!({"type": "permit", "permitMessages": 1})).await), 0);
    }
    server.run("topics truncate t --yes");
    server.publish("t", 5..6, 12).await;
    for socket in [&mut consumer, &mut reader] {
        let gap = socket.ask(json!({"type": "permit", "permitMessages": 1})).await;
        assert!(gap["type"] == "gap" && gap["last"].as_str().unwrap().ends_with(":4"), "{gap}");
        assert_eq!(number_in(&socket.receive().await), 5);
    }
}

#[tokio::test]
async fn a_reader_whose_topic_moves_gets_each_message_once_and_in_order() {
    let server = Server::standalone("").await;
    server.run("namespaces set-retention public/default --size 1G --time 1h");
    server.run("topics create-partitioned-topic t -p 2");
    let mut reader = WebSocket::open(&server, "reader", "?pullMode=true").await;
    let mut producer =
        WebSocket::open(&server, "producer", "?batchingEnabled=true&producerName=p&initialSequenceId=0").await;
    for number in 0..30 {
        producer.send(json!({"payload": encoded(&numbered(number, 12))})).await;
    }
    for number in 0..30 {
        if number % 11 == 5 {
            server.run("topics unload t");
        }
        assert_eq!(number_in(&reader.ask(json!({"type": "permit", "permitMessages": 1})).await), number);
    }
}

#[tokio::test]
async fn a_consumer_at_the_end_of_a_terminated_topic_follows_a_reset() {
    let server = Server::standalone("").await;
    let mut consumer = WebSocket::open(&server, "consumer", "/s").await;
    server.publish("t", 0..1, 12).await;
    server.run("topics terminate t");
    let delivery = consumer.receive().await;
    consumer.ack(&delivery).await;
    eventually("it has ended", async || consumer.ask(json!({"type": "isEndOfTopic"})).await["endOfTopic"] == true)
        .await;
    server.run("topics reset-cursor t -s s -t 1h");
    assert_eq!(number_in(&consumer.receive().await), 0);
}

#[tokio::test]
async fn what_waits_for_idle_sockets_stays_within_the_memory_budget() {
    let server = Server::standalone("--memory-limit 256M").await;
    server.run("topics create-partitioned-topic t -p 8");
    server.publish("t", 0..8, 3 << 20).await;
    let mut readers = Vec::new();
    for _ in 0..3 {
        readers.push(WebSocket::open(&server, "reader", "?messageId=earliest&pullMode=true").await);
    }
    // The share has 48 MiB, and each of them would take 24.
    let mut endings = futures_util::stream::FuturesUnordered::from_iter(readers.iter_mut().map(WebSocket::ending));
    assert_eq!([endings.next().await.unwrap().0, endings.next().await.unwrap().0], [1013; 2]);
    drop(endings);
    drop(readers);
    let is_free = async || server.metric("geminga_memory_used_bytes{share=\"connections\"}").await < 1e5;
    eventually("the memory is free again", is_free).await;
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
async fn a_producer_that_is_held_back_for_ever_leaves_with_its_socket() {
    let server = Server::standalone("--keep-alive 1s").await;
    let _consumer = server.subscribe("t", "s").await;
    let connections = async || server.metric("pulsar_active_connections{cluster=\"standalone\"}").await;
    let before = connections().await;
    let mut producer = WebSocket::open(&server, "producer", "?sendTimeoutMillis=0").await;
    server.run("namespaces set-backlog-quota public/default -l 1K -p producer_request_hold");
    for _ in 0..50 {
        producer.send(json!({"payload": encoded(&[0; 4000])})).await;
    }
    assert_eq!(producer.receive().await["result"], "ok");
    drop(producer);
    eventually("its connection has ended", async || connections().await == before).await;
    assert!(backlog(&server).await < 50);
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

#[tokio::test]
async fn a_close_says_so_if_acknowledgements_may_be_lost() {
    let mut server = Server::cluster("--bookies 1 --brokers 2").await;
    server.run("topics create t");
    let (owner, other) = server.owner_and_other("t").await;
    let mut consumer =
        WebSocket::try_open(server.field(other, "admin_url"), &format!("consumer/{TOPIC}/s"), &[]).await.unwrap();
    server.publish("t", 0..1, 12).await;
    let delivery = consumer.receive().await;
    server.freeze(owner);
    consumer.ack(&delivery).await;
    consumer.ask(json!({"type": "isEndOfTopic"})).await;
    server.kill_node(owner).await;
    consumer.0.close(None).await.unwrap();
    let code = loop {
        if let Err((code, _)) = consumer.hear().await {
            break code;
        }
    };
    let left = server.admin_of(other).stats("t").await.map(|stats| stats.subscriptions["s"].msg_backlog);
    assert!(code == 1011 || left.is_ok_and(|left| left == 0), "{code}");
}
