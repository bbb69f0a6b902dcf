//! Limits: what is refused or held back, and that others go on meanwhile.

use std::time::{Duration, Instant};

use geminga_client::{InitialPosition, SubscriptionType};
use geminga_test_support::harness::*;
use geminga_test_support::raw::Raw;
use geminga_wire::pulsar::commands::{self, ServerError};
use geminga_wire::pulsar::{Command, MessageIdData, MessageMetadata, Payload};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

async fn refusals(server: &Server, limit: &str) -> u64 {
    server.metric(&format!("geminga_limit_refusals_total{{limit=\"{limit}\"}}")).await as u64
}

#[track_caller]
fn assert_refusal(answer: Option<Command>, code: ServerError, words: &str) {
    let is_expected = |error: &commands::Error| error.error() == code && error.message.contains(words);
    assert!(matches!(&answer, Some(Command::Error(error)) if is_expected(error)), "{answer:?}");
}

#[track_caller]
fn assert_success(answer: Option<Command>) {
    assert!(matches!(answer, Some(Command::Success(_) | Command::ProducerSuccess(_))), "{answer:?}");
}

async fn deliveries(raw: &mut Raw, count: usize) -> Vec<MessageIdData> {
    let mut ids = Vec::new();
    while ids.len() < count {
        match raw.hear().await {
            Some(Command::Delivery(delivery)) => ids.push(delivery.message_id),
            other => panic!("{other:?}"),
        }
    }
    ids
}

/// The topic answers this after it has dispatched for everything said before, so a delivery would come first.
async fn assert_no_delivery(raw: &mut Raw) {
    for _ in 0..2 {
        let answer = raw.ask(commands::ConsumerStats::default(), &[]).await;
        assert!(matches!(answer, Some(Command::ConsumerStatsResponse(_))), "{answer:?}");
    }
}

#[tokio::test]
async fn a_topic_refuses_clients_past_its_counts_as_pulsar_does() {
    let server = Server::standalone("").await;
    for limit in ["producers-per-topic -p 1", "consumers-per-topic -c 3", "consumers-per-subscription -c 2"] {
        server.run(&format!("namespaces set-max-{limit} public/default"));
    }
    server.run("clusters set-max-subscriptions-per-topic -m 2");
    let mut raw = Raw::connect(&server).await;
    assert_success(raw.produce(0, "t").await);
    assert_refusal(raw.produce(1, "t").await, ServerError::ProducerBusy, "limit of 1 producer");
    assert_success(raw.subscribe(0, "t", "a").await);
    assert_success(raw.subscribe(1, "t", "a").await);
    assert_refusal(raw.subscribe(2, "t", "a").await, ServerError::ConsumerBusy, "subscription has reached");
    assert_success(raw.subscribe(2, "t", "b").await);
    assert_refusal(raw.subscribe(3, "t", "b").await, ServerError::ConsumerBusy, "limit of 3 consumers");
    assert_success(raw.ask(commands::CloseConsumer::default(), &[]).await);
    assert_refusal(raw.subscribe(3, "t", "c").await, ServerError::NotAllowed, "limit of 2 subscriptions");
    assert_eq!(server.http("PUT", "/admin/v2/persistent/public/default/t/subscription/c", "").await.0, 412);
    for (limit, count) in [("producers", 1), ("consumers", 2), ("subscriptions", 2), ("memory", 0)] {
        assert_eq!(refusals(&server, limit).await, count, "{limit}");
    }

    server.run("topics set-max-producers t --max-producers 0");
    assert_eq!(server.json("topics get-max-producers t"), 0);
    eventually("the topic's own limit holds", async || {
        matches!(raw.produce(1, "t").await, Some(Command::ProducerSuccess(_)))
    })
    .await;
}

#[tokio::test]
async fn delivery_pauses_at_the_unacknowledged_limits_and_resumes_with_acks() {
    let server = Server::standalone("").await;
    server.run("namespaces set-max-unacked-messages-per-consumer public/default -c 3");
    server.run("namespaces set-max-unacked-messages-per-subscription public/default -c 5");
    let (mut first, mut second) = (Raw::connect(&server).await, Raw::connect(&server).await);
    assert_success(first.subscribe(0, "t", "s").await);
    assert_success(second.subscribe(0, "t", "s").await);
    server.publish("t", 0..20, 12).await;
    first.flow(0, 100);
    let held = deliveries(&mut first, 3).await;
    assert_no_delivery(&mut first).await;
    second.flow(0, 100);
    let also_held = deliveries(&mut second, 2).await;
    assert_no_delivery(&mut second).await;

    first.tell(commands::Ack { message_id: held, ..Default::default() }, &[]);
    second.tell(commands::Ack { message_id: also_held, ..Default::default() }, &[]);
    eventually("five more are out", async || {
        let stats = &server.admin().stats("t").await.unwrap().subscriptions["s"];
        (stats.msg_out_counter, stats.unacked_messages) == (10, 5)
    })
    .await;
}

#[tokio::test]
async fn producers_that_share_a_connection_keep_their_order_while_a_rate_comes_and_goes() {
    const TOPICS: [&str; 4] = ["a", "a", "b", "a"];
    let server = Server::standalone("").await;
    let mut raw = Raw::connect(&server).await;
    for (id, topic) in (0..).zip(TOPICS) {
        assert_success(raw.produce(id, topic).await);
    }
    let (mut sent, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
    for command in ["set-publish-rate a -m 2000", "remove-publish-rate a", "set-publish-rate b -m 2000", "stats a"] {
        for number in sent.len() as u64..sent.len() as u64 + 1000 {
            sent.push((random.u64(..4), number));
            raw.send(sent[number as usize].0, number, &numbered(number, 20));
        }
        server.run(&format!("topics {command}"));
        tokio::task::yield_now().await;
    }
    let mut receipts = Vec::new();
    while receipts.len() < sent.len() {
        let Some(Command::SendReceipt(receipt)) = raw.hear().await else { panic!("no receipt") };
        receipts.push((receipt.producer_id, receipt.sequence_id));
    }
    let stored = [server.readable("a").await, server.readable("b").await].concat();
    let stored = Vec::from_iter(stored.into_iter().map(|number| sent[number as usize]));
    sent.sort_unstable();
    for mut seen in [receipts, stored] {
        seen.sort_by_key(|(producer, _)| *producer);
        assert_eq!(seen, sent);
    }
}

#[tokio::test]
async fn a_producer_under_a_rate_holds_up_nothing_else_on_its_connection() {
    let server = Server::standalone("").await;
    server.run("topics create slow");
    server.run("topics set-publish-rate slow -b 1");
    let mut raw = Raw::connect(&server).await;
    assert_success(raw.produce(0, "slow").await);
    assert_success(raw.produce(1, "fast").await);
    // The first takes the topic into a debt of hours.
    (0..100).for_each(|number| raw.send(0, number, &numbered(number, 20_000)));
    let is_receipt = |answer: Option<Command>, expected| matches!(answer, Some(Command::SendReceipt(receipt)) if (receipt.producer_id, receipt.sequence_id) == expected);
    assert!(is_receipt(raw.hear().await, (0, 0)));
    raw.send(1, 7, b"prompt");
    assert!(is_receipt(raw.hear().await, (1, 7)));
    raw.tell(commands::CloseProducer::default(), &[]);
    assert_eq!(raw.ask(commands::Ping {}, &[]).await, Some(commands::Pong {}.into()));

    server.run("topics remove-publish-rate slow");
    for number in 1..100 {
        assert!(is_receipt(raw.hear().await, (0, number)));
    }
    assert_success(raw.hear().await);
    assert_eq!(server.readable("slow").await, Vec::from_iter(0..100));
}

#[tokio::test]
async fn dispatch_rates_slow_subscriptions_down_and_starve_none() {
    let server = Server::standalone("").await;
    server.publish("t", 0..60, 12).await;
    for (kind, rate, names) in [("dispatch", 60, ["a", "b"]), ("subscription-dispatch", 30, ["c", "d"])] {
        server.run(&format!("topics set-{kind}-rate t -md {rate}"));
        assert_eq!(server.json(&format!("topics get-{kind}-rate t"))["dispatchThrottlingRateInMsg"], rate);
        // Opened anew, the topic is sure to know of the rate.
        server.run("topics unload t");
        let began = Instant::now();
        let (mut first, mut second) = (server.subscribe("t", names[0]).await, server.subscribe("t", names[1]).await);
        let received = tokio::join!(numbers(&mut first, 60), numbers(&mut second, 60));
        assert_eq!(received, (Vec::from_iter(0..60), Vec::from_iter(0..60)));
        assert!(began.elapsed() > Duration::from_millis(950), "{kind}");
        server.run(&format!("topics remove-{kind}-rate t"));
    }
}

#[tokio::test]
async fn a_stalled_keeper_of_a_chunked_message_holds_up_no_other_consumer() {
    const CHUNKS: i32 = 30;
    let server = Server::standalone("").await;
    let (mut stalled, mut producer) = (Raw::connect(&server).await, Raw::connect(&server).await);
    assert_success(stalled.subscribe(0, "t", "s").await);
    stalled.flow(0, 1);
    assert_no_delivery(&mut stalled).await;
    assert_success(producer.produce(0, "t").await);
    for chunk in 0..CHUNKS {
        let metadata = MessageMetadata {
            uuid: Some("large".into()),
            chunk_id: Some(chunk),
            num_chunks_from_msg: Some(CHUNKS),
            total_chunk_msg_size: Some(CHUNKS << 20),
            ..Default::default()
        };
        let answer = producer.ask(commands::Send::default(), &Payload::encode(&metadata, &numbered(99, 1 << 20))).await;
        assert!(matches!(answer, Some(Command::SendReceipt(_))));
    }
    server.publish("t", 0..3, 12).await;

    let other = server.client().await.consumer("t", "s").subscription_type(SubscriptionType::Shared);
    let mut other = other.subscribe().await.unwrap();
    assert_eq!(numbers(&mut other, 3).await, [0, 1, 2]);
    // The keeper gets its chunks once it reads, and another consumer does once the keeper leaves.
    let ids = deliveries(&mut stalled, 15).await;
    assert!(ids.iter().map(|id| id.entry_id).eq(0..15));
    drop(stalled);
    assert_eq!(next(&mut other).await.payload().len(), (CHUNKS as usize) << 20);
}

#[tokio::test]
async fn stalled_consumers_are_closed_once_memory_is_scarce_and_lose_nothing() {
    let server = Server::standalone("--memory-limit 256M").await;
    server.publish("t", 0..24, 1 << 20).await;
    let mut stalled = Vec::new();
    for number in 0..12 {
        let mut raw = Raw::connect(&server).await;
        assert_success(raw.subscribe(0, "t", &format!("s{number}")).await);
        raw.flow(0, 100);
        stalled.push(raw);
    }
    assert_eq!(server.readable("t").await, Vec::from_iter(0..24));
    eventually("one is closed", async || refusals(&server, "slow_reader").await > 0).await;
    let subscriptions = server.admin().stats("t").await.unwrap().subscriptions;
    assert!((0..12).all(|number| subscriptions[&format!("s{number}")].msg_backlog == 24));

    drop(stalled);
    let again = server.client().await.consumer("t", "s0").initial_position(InitialPosition::Earliest);
    eventually("the shares are given back", async || {
        let used = async |share| server.metric(&format!("geminga_memory_used_bytes{{share=\"{share}\"}}")).await;
        used("outboxes").await + used("reads").await + used("sends").await + used("requests").await == 0.0
    })
    .await;
    assert_eq!(numbers(&mut again.subscribe().await.unwrap(), 24).await, Vec::from_iter(0..24));
}

#[tokio::test]
async fn a_small_message_does_not_keep_its_padded_frame_in_memory() {
    let server = Server::standalone("--memory-limit 256M").await;
    let mut raw = Raw::connect(&server).await;
    assert_success(raw.produce(0, "t").await);
    let mut send = geminga_wire::Sink::default();
    send.frame(&commands::Send::default().into(), &Payload::encode(&MessageMetadata::default(), b"small"));
    let (mut sizes, rest) = send.buffer().split_at(8);
    // Field 15, of 2¹⁹ bytes.
    let padding = [&[0x7a, 0x80, 0x80, 0x20][..], &[1; 1 << 19]].concat();
    let sizes = [(); 2].map(|()| (bytes::Buf::get_u32(&mut sizes) + padding.len() as u32).to_be_bytes());
    let frame = [sizes.as_flattened(), &padding, rest].concat().into();
    for _ in 0..600 {
        raw.outbox.push(|sink| sink.share(&frame));
        assert!(matches!(raw.hear().await, Some(Command::SendReceipt(_))));
    }
    assert!(server.metric("process_resident_memory_bytes").await < 256e6);
}

#[tokio::test]
async fn half_sent_frames_give_way_to_a_producer() {
    let server = Server::standalone("--memory-limit 256M").await;
    let mut stalled = Vec::new();
    for _ in 0..6 {
        let raw = Raw::connect(&server).await;
        let half = [&(3u32 << 20).to_be_bytes()[..], &[0; 100_000]].concat();
        raw.outbox.push(|sink| sink.buffer().extend_from_slice(&half));
        stalled.push(raw);
    }
    eventually("one is closed", async || refusals(&server, "slow_sender").await > 0).await;
    server.publish("t", 0..2, 3 << 20).await;
    assert_eq!(server.readable("t").await, [0, 1]);
}

#[tokio::test]
async fn connections_names_and_commands_past_their_limits_are_refused() {
    let server = Server::standalone("--max-connections 2").await;
    let (mut first, mut second) = (Raw::connect(&server).await, Raw::connect(&server).await);
    let mut third = Raw::open(&server).await;
    assert_refusal(third.ask(commands::Connect::default(), &[]).await, ServerError::NotAllowed, "2 connections");
    assert_eq!((third.hear().await, refusals(&server, "connections").await), (None, 1));

    let named =
        |size| commands::Producer { topic: "t".into(), producer_name: Some("n".repeat(size)), ..Default::default() };
    assert_refusal(first.ask(named(1025), &[]).await, ServerError::NotAllowed, "limit of 1024");
    assert_success(first.ask(named(1024), &[]).await);
    assert_eq!(second.ask(named(1 << 20), &[]).await, None);
    assert_eq!((refusals(&server, "name_size").await, refusals(&server, "frame_size").await), (1, 1));
    eventually("its place is free", async || geminga_client::Client::connect(&server.url("pulsar")).await.is_ok())
        .await;
}

#[tokio::test]
async fn deep_nesting_is_refused_wherever_it_is_parsed() {
    let server = Server::standalone("").await;
    let arrays = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
    let avro = |depth: usize| r#"{"type":"array","items":"#.repeat(depth) + "\"int\"" + &"}".repeat(depth);
    let upload = async |kind: &str, schema: String| {
        let body = serde_json::json!({"type": kind, "schema": schema}).to_string();
        server.http("POST", "/admin/v2/schemas/public/default/t/schema", &body).await.0
    };
    assert_eq!(server.http("POST", "/admin/v2/namespaces/public/default/retention", &arrays(100_000)).await.0, 400);
    assert_eq!(upload("AVRO", avro(10_000)).await, 422);
    assert_eq!(upload("JSON", arrays(100_000)).await, 422);
    assert_eq!(upload("PROTOBUF_NATIVE", arrays(100_000)).await, 422);
    // The deepest that the parser takes must not overflow a stack later on.
    assert_eq!(upload("AVRO", avro(126)).await, 200);
    assert_eq!(upload("AVRO", avro(125)).await, 409);

    // Groups, which a decoder skips by recursion.
    let mut raw = Raw::connect(&server).await;
    assert_success(raw.produce(0, "u").await);
    let payload = [&100_000u32.to_be_bytes()[..], &[0x7b; 100_000]].concat();
    let answer = raw.ask(commands::Send::default(), &payload).await;
    assert!(matches!(answer, Some(Command::SendError(error)) if error.error() == ServerError::NotAllowed));
}

#[tokio::test]
async fn a_peek_decompresses_only_so_much() {
    let server = Server::standalone("").await;
    let mut raw = Raw::connect(&server).await;
    assert_success(raw.produce(0, "t").await);
    let metadata = MessageMetadata { compression: Some(3), uncompressed_size: Some(u32::MAX), ..Default::default() };
    raw.ask(commands::Send::default(), &Payload::encode(&metadata, b"x")).await;
    let (status, reason) = server.http("GET", "/admin/v2/persistent/public/default/t/examinemessage", "").await;
    assert!(status == 413 && reason.contains("64 MiB"), "{status}: {reason}");
}

/// Sends `request` to the admin port as it is, and gives the first line of the answer.
async fn status_line(mut socket: TcpStream, request: &str) -> String {
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut line = String::new();
    soon(BufReader::new(socket).read_line(&mut line)).await.unwrap();
    line
}

#[tokio::test]
async fn the_admin_port_bounds_its_bodies_and_connections() {
    let server = Server::standalone("").await;
    let dial = async || TcpStream::connect(format!("{}:8180", server.host)).await.unwrap();
    let announced = "PUT /admin/v2/tenants/x HTTP/1.1\r\ncontent-length: 2097153\r\n\r\n";
    assert!(status_line(dial().await, announced).await.contains("413"));
    assert_eq!(refusals(&server, "request_size").await, 1);

    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let mut idle = Vec::new();
    let probe = format!("GET /admin/v2/tenants HTTP/1.1\r\nhost: {}:8180\r\n\r\n", server.host);
    eventually("the port is full", async || {
        // Connections that were just ending may have kept some of these out.
        for _ in 0..if idle.is_empty() { 1024 } else { 1 } {
            let mut socket = dial().await;
            socket.write_all(b"GET").await.unwrap();
            idle.push(socket);
        }
        status_line(dial().await, &probe).await.contains("503")
    })
    .await;
    assert!(status_line(dial().await, &probe.replace("/admin/v2/tenants", "/health")).await.contains("200"));
    drop(idle);
    eventually("it has room again", async || status_line(dial().await, &probe).await.contains("200")).await;
}
