//! What lets mistakes be prevented, taken back and proved.

mod audit;
mod backups;
mod budgets;
mod config;
mod contexts;
mod holds;
mod rebuild;
mod undo;

use futures_util::{StreamExt, stream};
use geminga_test_support::harness::*;
use serde_json::Value;

use crate::input::assert_refused;

const KEEP_ALL: &str = "namespaces set-retention public/default --time -1 --size -1";
const NOTHING: [u64; 0] = [];

/// Whether any of the bookies' files has the payload of that number.
fn is_on_disk(server: &Server, number: u64) -> bool {
    !files_with(&server.data(), numbered(number, 0)).is_empty()
}

fn column(rows: &Value, name: &str) -> Vec<String> {
    rows.as_array().unwrap().iter().map(|row| row[name].as_str().unwrap_or_default().into()).collect()
}

/// Topics `t0`, `t1` and so on, each with one message of its number.
async fn fill(server: &Server, namespace: &str, count: u64) {
    let client = &server.client().await;
    let sends = stream::iter(0..count).for_each_concurrent(32, async |number| {
        let producer = client.producer(&format!("{namespace}/t{number}")).create().await.unwrap();
        producer.send(numbered(number, 0)).await.unwrap().await.unwrap();
    });
    sends.await;
}

async fn assert_filled(server: &Server, topics: &[String]) {
    let checks = stream::iter(topics).for_each_concurrent(16, async |topic| {
        let number = topic.rsplit_once("/t").unwrap().1.parse::<u64>().unwrap();
        assert_eq!(server.readable(topic).await, [number], "{topic}");
    });
    checks.await;
}
