//! Synced messages of 1 KiB, produced and consumed at once through the SDK: `cargo bench --bench stream`.

mod support;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use support::harness::{Server, next, number_of, numbered};

const MESSAGE_BYTES: usize = 1024;
const RECEIPTS_AWAITED_MAX: usize = 30_000;
const WARM_UP: Duration = Duration::from_secs(2);
const MEASURED: Duration = Duration::from_secs(8);

/// Publishes numbers from `first` for `span`, and returns the next number once all have arrived in order.
async fn stream(server: &Server, first: u64, span: Duration) -> u64 {
    let client = server.client().await;
    let mut consumer = client.consumer("stream", "s").prefetch(20_000).subscribe().await.unwrap();
    let producer = client.producer("stream").create().await.unwrap();
    let consumed = tokio::spawn(async move {
        for expected in first.. {
            let message = next(&mut consumer).await;
            consumer.ack_cumulative(message.id()).unwrap();
            if message.payload().is_empty() {
                break;
            }
            assert_eq!(number_of(&message), expected);
        }
        consumer.close().await.unwrap();
    });
    let (began, mut receipts, mut number) = (Instant::now(), VecDeque::new(), first);
    while began.elapsed() < span {
        receipts.push_back(producer.send(numbered(number, MESSAGE_BYTES)).await.unwrap());
        number += 1;
        if receipts.len() > RECEIPTS_AWAITED_MAX {
            receipts.pop_front().unwrap().await.unwrap();
        }
    }
    producer.send("").await.unwrap().await.unwrap();
    consumed.await.unwrap();
    number
}

#[tokio::main]
async fn main() {
    for (name, copies) in [("standalone", 1), ("three bookies, 3/3/2", 3)] {
        let server = if copies == 1 { Server::standalone("").await } else { Server::cluster("--bookies 3").await };
        server.run(&format!("namespaces set-persistence public/default -e {copies} -w {copies} -a {}", copies / 2 + 1));
        server.run("namespaces set-retention public/default --time -1 --size -1");
        let first = stream(&server, 0, WARM_UP).await;
        let (began, cpu) = (Instant::now(), server.cpu_time());
        let count = (stream(&server, first, MEASURED).await - first) as f64;
        let (rate, cpu) =
            (count / began.elapsed().as_secs_f64(), (server.cpu_time() - cpu).as_secs_f64() * 1e6 / count);
        println!(
            "{name}: {rate:.0} messages/s, {cpu:.2} µs of server CPU each, {} MiB resident",
            server.resident_bytes() >> 20
        );
    }
}
