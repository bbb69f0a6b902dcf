//! One backlog, read and searched on the bookie, and then in a directory that it is offloaded to:
//! `cargo bench --bench cold_reads`.

use std::path::Path;
use std::time::{Duration, Instant};

use geminga_client::Start;
use geminga_test_support::harness::{
    MIB, Server, eventually, forget_pages, next, number_of, numbered, scratch, segments_under,
};

const MESSAGE_BYTES: usize = 1024;
const MESSAGES: u64 = 4 << 20;
const READS: usize = 3;

async fn publish(server: &Server, batch_bytes: usize) {
    let producer = server.client().await.producer("t").batch_bytes(batch_bytes).create().await.unwrap();
    for number in 0..MESSAGES {
        drop(producer.send(numbered(number, MESSAGE_BYTES)).await.unwrap());
    }
    producer.close().await.unwrap();
}

/// Mebibytes a second, microseconds of server CPU a message, and the most mebibytes that the server had resident.
async fn read_once(server: &mut Server, store: &Path) -> (f64, f64, u64) {
    server.stop_and_restart().await;
    [&server.data(), store].into_iter().for_each(forget_pages);
    let reader = server.client().await.reader("t").start(Start::Earliest).prefetch(20_000);
    let (mut reader, started, cpu) = (reader.create().await.unwrap(), Instant::now(), server.cpu_time());
    let mut resident = 0;
    for number in 0..MESSAGES {
        assert_eq!(number_of(&next(&mut reader).await), number);
        if number % 20_000 == 0 {
            resident = server.resident_bytes().max(resident);
        }
    }
    let rate = (MESSAGES * MESSAGE_BYTES as u64 / MIB) as f64 / started.elapsed().as_secs_f64();
    (rate, (server.cpu_time() - cpu).as_secs_f64() * 1e6 / MESSAGES as f64, resident / MIB)
}

/// Mebibytes a second. The text is in the last message alone.
async fn search_once(server: &mut Server, store: &Path) -> f64 {
    server.stop_and_restart().await;
    [&server.data(), store].into_iter().for_each(forget_pages);
    let started = Instant::now();
    let found = server.run(&format!("topics find t --contains <{:010}> --json", MESSAGES - 1));
    assert_eq!(found.lines().count(), 1);
    (MESSAGES * MESSAGE_BYTES as u64 / MIB) as f64 / started.elapsed().as_secs_f64()
}

/// Gives the median rate.
async fn measure(server: &mut Server, store: &Path, source: &str) -> f64 {
    let (mut reads, mut searches) = (Vec::new(), Vec::new());
    for _ in 0..READS {
        reads.push(read_once(server, store).await);
        searches.push(search_once(server, store).await);
    }
    reads.sort_by(|a, b| a.0.total_cmp(&b.0));
    let ((rate, cpu, _), resident) = (reads[READS / 2], reads.iter().map(|read| read.2).max().unwrap());
    println!("  from {source}: {rate:.0} MiB/s, {cpu:.2} µs of server CPU a message, at most {resident} MiB resident");
    searches.sort_by(f64::total_cmp);
    println!("    `find` scans {:.0} MiB/s, {:.0}% of that", searches[READS / 2], searches[READS / 2] / rate * 100.0);
    rate
}

async fn offload(server: &Server) {
    let (started, mut resident) = (Instant::now(), 0);
    server.run("topics set-offload-deletion-lag t --lag 0");
    server.run("topics offload t --size-threshold 0");
    eventually("the bookie has dropped it", async || {
        tokio::time::sleep(Duration::from_millis(50)).await;
        resident = server.resident_bytes().max(resident);
        segments_under(&server.data()).is_empty()
    })
    .await;
    println!("  offloaded in {:.1?}, with at most {} MiB resident", started.elapsed(), resident / MIB);
}

#[tokio::main]
async fn main() {
    for (entries, batch_bytes) in [("batches of 128 KiB", 128 << 10), ("single messages", 0)] {
        println!("{} MiB in {entries}", MESSAGES * MESSAGE_BYTES as u64 / MIB);
        let store = scratch();
        let mut server = Server::standalone(&format!("--offload-url file://{}", store.path().display())).await;
        server.run("namespaces set-retention public/default --time -1 --size -1");
        publish(&server, batch_bytes).await;
        let warm = measure(&mut server, store.path(), "the bookie").await;
        offload(&server).await;
        let cold = measure(&mut server, store.path(), "the store").await;
        println!("  the store gives {:.0}% of the bookie's rate", cold / warm * 100.0);
    }
}
