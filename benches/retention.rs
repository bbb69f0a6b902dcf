//! What retention costs, and how promptly it acts: `cargo bench --bench retention [-- active|idle|etcd [TOPICS]]`.

use std::cell::RefCell;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use futures_util::stream::{self, StreamExt};
use geminga_client::Client;
use geminga_test_support::cost::verdict;
use geminga_test_support::etcd::Etcd;
use geminga_test_support::harness::{Server, numbered};
use geminga_wire::clock::{Clock, SystemClock};
use tokio::time::{Instant, sleep, sleep_until};

const ACTIVE_TOPICS: usize = 1000;
const WATCHED_TOPICS: usize = 20;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_TOPICS: usize = 100_000;
const IDLE_SPAN: Duration = Duration::from_secs(20);
const HIDING_DEADLINE_MS: u64 = 1000;
const FREEING_DEADLINE_MS: u64 = 30_000;

fn report(what: &str, mut delays: Vec<u64>, deadline_ms: u64) {
    delays.sort_unstable();
    let [p50, p99, max] = [50, 99, 100].map(|percent| delays[(delays.len() - 1) * percent / 100]);
    let (verdict, count) = (verdict(max <= deadline_ms), delays.len());
    println!("{verdict} removable to {what}: p50 {p50}, p99 {p99} and max {max} ms, of {count}; at most {deadline_ms}");
}

/// Every topic gets a message a second, which is kept for `kept_ms`. Some are polled, so each delay is an upper bound.
async fn keep_active(server: &Server, kept_ms: u64, seconds: u64) {
    let (client, admin) = (server.client().await, server.admin());
    let producers =
        try_join_all((0..ACTIVE_TOPICS).map(|topic| client.producer(&format!("t{topic}")).create())).await.unwrap();
    let (began, cpu, sent_at) = (Instant::now(), server.cpu_time(), RefCell::new(vec![Vec::new(); ACTIVE_TOPICS]));
    let publish = async |(topic, producer): (usize, &geminga_client::Producer)| {
        for second in 0..seconds {
            sleep_until(began + Duration::from_millis(second * 1000 + topic as u64)).await;
            sent_at.borrow_mut()[topic].push(SystemClock.now());
            producer.send(numbered(second, 1024)).await.unwrap().await.unwrap();
        }
    };
    let watch = async |topic: usize| {
        let (mut hidden, mut freed) = (Vec::new(), Vec::new());
        while freed.len() < seconds as usize {
            sleep(POLL_INTERVAL).await;
            let explained = admin.explain_topic(&format!("t{topic}")).await.unwrap();
            let fence = explained.marks.fence.map_or(0, |fence| fence.sequence);
            let reclaimed = explained.marks.holders.iter().map(|holder| holder.reclaimed).min().unwrap_or(fence);
            for (delays, mark) in [(&mut hidden, fence), (&mut freed, reclaimed)] {
                let sent_at = &sent_at.borrow()[topic][delays.len()..mark as usize];
                delays.extend(sent_at.iter().map(|sent_at| explained.now - sent_at - kept_ms));
            }
        }
        (hidden, freed)
    };
    let watched = (0..ACTIVE_TOPICS).step_by(ACTIVE_TOPICS / WATCHED_TOPICS).map(watch);
    let (_, delays) = tokio::join!(join_all(producers.iter().enumerate().map(publish)), join_all(watched));
    let cores = (server.cpu_time() - cpu).as_secs_f64() / began.elapsed().as_secs_f64();
    println!("{ACTIVE_TOPICS} active topics: {cores:.2} cores, {} MiB resident", server.resident_bytes() >> 20);
    let (hidden, freed): (Vec<_>, Vec<_>) = delays.into_iter().unzip();
    report("hidden", hidden.concat(), HIDING_DEADLINE_MS);
    report("freed", freed.concat(), FREEING_DEADLINE_MS);
}

async fn active() {
    let server = Server::standalone("").await;
    server.run("namespaces set-retention public/default --time 5s --size -1");
    keep_active(&server, 5000, 35).await;
}

fn make_namespace(server: &Server, name: &str, ttl: &str) {
    server.run(&format!("namespaces create public/{name}"));
    server.run(&format!("namespaces set-message-ttl public/{name} --messageTTL {ttl}"));
    server.run(&format!("namespaces set-retention public/{name} --time 0 --size 0"));
}

/// Leaves it closed, with a subscription and a message that is waiting for its TTL. Returns when that was sent.
async fn make_idle(server: &Server, client: &Client, topic: &str) -> u64 {
    let (consumer, producer) = tokio::join!(client.consumer(topic, "s").subscribe(), client.producer(topic).create());
    let (consumer, producer, sent_at) = (consumer.unwrap(), producer.unwrap(), SystemClock.now());
    producer.send(numbered(0, 100)).await.unwrap().await.unwrap();
    tokio::try_join!(consumer.close(), producer.close()).unwrap();
    // It would close by itself after a minute.
    server.admin().unload_topic(topic).await.unwrap();
    sent_at
}

async fn make_many_idle(server: &Server, count: usize) {
    make_namespace(server, "idle", "1d");
    let (client, began) = (server.client().await, Instant::now());
    let make = async |topic| _ = make_idle(server, &client, &format!("public/idle/t{topic}")).await;
    stream::iter(0..count).for_each_concurrent(256, make).await;
    println!("made {count} topics in {:.0?}", began.elapsed());
}

async fn idle() {
    let server = Server::standalone("--log-level warn").await;
    make_many_idle(&server, IDLE_TOPICS).await;
    sleep(IDLE_SPAN).await;
    let cpu = server.cpu_time();
    sleep(IDLE_SPAN).await;
    let percent = 100.0 * (server.cpu_time() - cpu).as_secs_f64() / IDLE_SPAN.as_secs_f64();
    println!("{IDLE_TOPICS} idle topics: {percent:.2}% of a core, {} MiB resident", server.resident_bytes() >> 20);
}

/// Active topics, beside idle ones of which some come due meanwhile. A stalled subscription leaves the fence to the TTL.
async fn on_etcd(topics: usize) {
    const SUBSCRIPTIONS: usize = 10;
    const DUE_TOPICS: usize = 100;
    const TTL_MS: u64 = 20_000;
    const SECONDS: u64 = 60;
    let etcd = Etcd::as_deployed().await;
    let server = Server::cluster(&format!("--brokers 1 --bookies 1 --log-level warn --metadata {}", etcd.url())).await;
    make_many_idle(&server, topics - ACTIVE_TOPICS - DUE_TOPICS).await;
    make_namespace(&server, "due", &format!("{TTL_MS}ms"));
    server.run(&format!("namespaces set-message-ttl public/default --messageTTL {TTL_MS}ms"));
    server.run("namespaces set-retention public/default --time 0 --size 0");
    let client = server.client().await;
    let subscribe = async |number: usize| {
        let (topic, name) = (format!("t{}", number % ACTIVE_TOPICS), (number / ACTIVE_TOPICS).to_string());
        let mut consumer = client.consumer(&topic, &name).subscribe().await.unwrap();
        if number < ACTIVE_TOPICS {
            return consumer.close().await.unwrap();
        }
        tokio::spawn(async move {
            while let Some(Ok(message)) = consumer.next().await {
                consumer.ack(message.id());
            }
        });
    };
    stream::iter(0..ACTIVE_TOPICS * (1 + SUBSCRIPTIONS)).for_each_concurrent(256, subscribe).await;

    let metric = async |name| etcd.metric(0, name).await.expect(name);
    let count = async || (metric("etcd_mvcc_put_total").await, metric("etcd_server_proposals_committed_total").await);
    let measure = async {
        sleep(Duration::from_millis(TTL_MS + 10_000)).await;
        let (before, began) = (count().await, Instant::now());
        sleep(Duration::from_millis(SECONDS * 1000 - TTL_MS - 10_000)).await;
        let (after, seconds) = (count().await, began.elapsed().as_secs_f64());
        let (keys, commits) = ((after.0 - before.0) / seconds, (after.1 - before.1) / seconds);
        println!("etcd: {keys:.0} keys written a second, in {commits:.0} commits");
    };
    let come_due = async |number: usize| {
        sleep(Duration::from_millis(10_000 + 250 * number as u64)).await;
        make_idle(&server, &client, &format!("public/due/t{number}")).await
    };
    let (_, sent_at, ()) =
        tokio::join!(keep_active(&server, TTL_MS, SECONDS), join_all((0..DUE_TOPICS).map(come_due)), measure);
    let mut delays = Vec::new();
    for (number, sent_at) in sent_at.into_iter().enumerate() {
        let deletions = server.admin().deletions(&format!("public/due/t{number}")).await.unwrap();
        delays.push(deletions[0].hidden_at - sent_at - TTL_MS);
    }
    report("hidden, in closed topics", delays, HIDING_DEADLINE_MS);
    let [size, used] =
        [metric("etcd_mvcc_db_total_size_in_bytes").await, metric("etcd_mvcc_db_total_size_in_use_in_bytes").await];
    let (keys, memory) =
        (metric("etcd_debugging_mvcc_keys_total").await, metric("process_resident_memory_bytes").await);
    let [size, used, memory] = [size, used, memory].map(|bytes| bytes as u64 >> 20);
    println!("etcd: {keys} keys, {used} MiB in use of {size}, {memory} MiB resident in a member");
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let asked = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    let is_asked_for = |part: &str| asked.is_empty() || asked.iter().any(|it| it == part);
    if is_asked_for("active") {
        active().await;
    }
    if is_asked_for("etcd") {
        on_etcd(asked.iter().find_map(|count| count.parse().ok()).unwrap_or(IDLE_TOPICS)).await;
    }
    if is_asked_for("idle") {
        idle().await;
    }
}
