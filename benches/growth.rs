//! Costs that must stay flat when a count grows tenfold: `cargo bench --bench growth [-- ROW...]`.

use std::ops::Range;
use std::time::{Duration, Instant};

use geminga_client::{Consumer, OutgoingMessage, SubscriptionType};
use geminga_test_support::cost::verdict;
use geminga_test_support::harness::{MIB, Server, eventually, next, number_of, numbered};

const GROWTH_MAX: f64 = 1.5;

async fn publish(server: &Server, numbers: Range<u64>, dress: impl Fn(OutgoingMessage, u64) -> OutgoingMessage) {
    let producer = server.client().await.producer("t").batch_bytes(0).create().await.unwrap();
    for number in numbers {
        drop(producer.send(dress(OutgoingMessage::new(numbered(number, 100)), number)).await.unwrap());
    }
    producer.close().await.unwrap();
}

async fn join(server: &Server, kind: SubscriptionType, prefetch: u32) -> Consumer {
    server.client().await.consumer("t", "s").subscription_type(kind).prefetch(prefetch).subscribe().await.unwrap()
}

/// Acknowledges every `step`th of them, and gives the microseconds of server CPU a message.
async fn pass(server: &Server, consumer: &mut Consumer, numbers: Range<u64>, step: u64) -> f64 {
    let (cpu, count) = (server.cpu_time(), numbers.end - numbers.start);
    let consume = async {
        for _ in 0..count {
            let message = next(consumer).await;
            if number_of(&message).is_multiple_of(step) {
                consumer.ack(message.id());
            }
        }
        consumer.flush().await.unwrap();
    };
    tokio::join!(publish(server, numbers, |it, _| it), consume);
    (server.cpu_time() - cpu).as_secs_f64() * 1e6 / count as f64
}

async fn holes(count: u64) -> [f64; 2] {
    const MESSAGES: u64 = 300_000;
    const SINGLES: u64 = 500;
    let server = Server::standalone("").await;
    let mut consumer = join(&server, SubscriptionType::Exclusive, 10_000).await;
    pass(&server, &mut consumer, 0..2 * count, 2).await;
    let cpu = pass(&server, &mut consumer, 2 * count..2 * count + MESSAGES, 1).await;
    publish(&server, 0..2 * SINGLES, |it, _| it).await;
    // By then the bookie has moved these from its journal to their file.
    tokio::time::sleep(Duration::from_secs(12)).await;
    let written = server.bytes_written();
    for _ in 0..SINGLES {
        let (_, message) = (next(&mut consumer).await, next(&mut consumer).await);
        consumer.ack(message.id());
        consumer.flush().await.unwrap();
    }
    [cpu, (server.bytes_written() - written) as f64 / SINGLES as f64 / 1024.0]
}

async fn rolls(segments: u64) -> [f64; 1] {
    const ROLLS: u64 = 2000;
    let server = Server::standalone("--segment-size 1K").await;
    server.run("namespaces set-retention public/default --time -1 --size -1");
    let producer = server.client().await.producer("t").batch_bytes(0).create().await.unwrap();
    let mut cpu = Duration::ZERO;
    for number in 0..segments + ROLLS {
        if number == segments {
            cpu = server.cpu_time();
        }
        producer.send(numbered(number, 1024)).await.unwrap().await.unwrap();
    }
    [(server.cpu_time() - cpu).as_secs_f64() * 1e6 / ROLLS as f64]
}

/// From now until `consumer` has a message that is sent now, and due after `delay`, less that delay.
async fn lateness(server: &Server, consumer: impl Future<Output = Consumer>, delay: Duration) -> (f64, Consumer) {
    let began = Instant::now();
    publish(server, 7..8, |it, _| it.deliver_after(delay)).await;
    let mut consumer = consumer.await;
    let message = next(&mut consumer).await;
    let late = began.elapsed().saturating_sub(delay).as_secs_f64();
    assert_eq!(number_of(&message), 7);
    consumer.ack(message.id());
    consumer.flush().await.unwrap();
    (late, consumer)
}

async fn delays(count: u64) -> [f64; 3] {
    let later =
        |it: OutgoingMessage, number| it.deliver_after(Duration::from_millis(3_600_000 + number * 7919 % 3_600_000));
    let mut server = Server::standalone("").await;
    let consumer = join(&server, SubscriptionType::Shared, 1000).await;
    publish(&server, 8..8 + count, later).await;
    let (late, consumer) = lateness(&server, async { consumer }, Duration::from_secs(3)).await;
    assert_eq!(server.admin().stats("t").await.unwrap().subscriptions["s"].msg_delayed, count);
    let tracked = server.metric("geminga_memory_used_bytes{share=\"tracking\"}").await / MIB as f64;
    println!("  {count} delays: {} MiB resident", server.resident_bytes() / MIB);
    drop(consumer);
    server.crash_and_restart().await;
    let (loaded, _) = lateness(&server, join(&server, SubscriptionType::Shared, 1000), Duration::ZERO).await;
    [tracked, late * 1e3, loaded]
}

/// The median, over the consumers that join, of the longest that a send took meanwhile.
async fn joins(waiting: u64) -> [f64; 1] {
    let server = Server::standalone("").await;
    // The busy consumer has half of the keys, and the other one keeps the subscription reading.
    let mut consumers = vec![join(&server, SubscriptionType::KeyShared, 1).await];
    let mut quick = join(&server, SubscriptionType::KeyShared, 1000).await;
    publish(&server, 0..2 * waiting - 1000, |it, number| it.key(format!("k{number}"))).await;
    while let Ok(message) = tokio::time::timeout(Duration::from_secs(1), next(&mut quick)).await {
        quick.ack(message.id());
    }
    let (producer, mut stalls) =
        (server.client().await.producer("t").batch_bytes(0).create().await.unwrap(), Vec::new());
    for _ in 0..9 {
        let sends = async {
            let (began, mut longest) = (Instant::now(), Duration::ZERO);
            while began.elapsed() < Duration::from_millis(150) {
                let sent = Instant::now();
                producer.send("probe").await.unwrap().await.unwrap();
                longest = longest.max(sent.elapsed());
            }
            longest
        };
        let (stall, consumer) = tokio::join!(sends, join(&server, SubscriptionType::KeyShared, 1));
        stalls.push(stall);
        consumers.push(consumer);
    }
    let are_all_in = async || server.admin().stats("t").await.unwrap().subscriptions["s"].consumers.len() == 11;
    eventually("all have joined", are_all_in).await;
    stalls.sort();
    [stalls[stalls.len() / 2].as_secs_f64() * 1e3]
}

/// Each figure is named with its limit at the larger size. Without one, it must stay flat.
async fn row<const N: usize>(
    name: &str,
    small: u64,
    run: impl AsyncFn(u64) -> [f64; N],
    figures: [(&str, Option<f64>); N],
) {
    let asked = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    if !asked.is_empty() && !asked.iter().any(|it| it == name) {
        return;
    }
    let (few, many) = (run(small).await, run(10 * small).await);
    for (((what, limit), few), many) in figures.into_iter().zip(few).zip(many) {
        let limit = limit.unwrap_or(GROWTH_MAX * few);
        let verdict = verdict(many <= limit);
        println!("{verdict} {name}, {small} and {}: {few:.2} and {many:.2} {what}; at most {limit:.2}", 10 * small);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    row("holes", 30_000, holes, [("µs of server CPU a message", None), ("KiB written for one more ack", None)]).await;
    row("segments", 2000, rolls, [("µs of server CPU a roll", None)]).await;
    let figures = [("MiB tracked", Some(100.0)), ("ms late", Some(100.0)), ("s to load after kill -9", Some(5.0))];
    row("delays", 1_000_000, delays, figures).await;
    row("waiting", 10_000, joins, [("ms for a send while a Key_Shared consumer joins", None)]).await;
}
