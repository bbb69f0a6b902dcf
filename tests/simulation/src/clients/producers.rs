//! Producers that use the SDK.

use std::time::Duration;

use geminga_client::{Compression, OutgoingMessage, Producer, Receipt};
use tokio::sync::mpsc;

use super::{open, plan_of};
use crate::chance::{one_in, pick, spread};
use crate::features::{Feature, met};
use crate::oracle::Draft;
use crate::trace::{self, sleep};
use crate::world::world;

/// Above this, a bookie writes an entry straight to its segment's file.
const LARGE_BYTES: usize = 33 << 10;
const KEYS: u8 = 6;

/// A message with a key, or none, as the topic's features have it.
pub fn draft(topic: usize, size: usize) -> Draft {
    let has = |feature| plan_of(topic).has(feature);
    let key = (has(Feature::Keys) && !one_in(10)).then(|| fastrand::u8(..KEYS));
    let is_tombstone = key.is_some() && has(Feature::Tombstones) && one_in(4);
    Draft { topic, key, size: (!is_tombstone).then_some(size), ..Draft::default() }
}

pub(super) async fn collect_receipts(topic: usize, is_compressed: bool, mut receipts: mpsc::Receiver<(u32, Receipt)>) {
    let mut previous = None;
    while let Some((number, receipt)) = receipts.recv().await {
        match receipt.await {
            Ok(id) if id.is_duplicate() => world().oracle().receipted_as_duplicate(number),
            // Batches by key go out in any order.
            Ok(id) if plan_of(topic).has(Feature::KeyShared) => world().oracle().receipted(id, number, None),
            Ok(id) => world().oracle().receipted(id, number, previous.replace(id)),
            Err(_) => trace::count("sends that failed"),
        }
        if is_compressed {
            met(topic, Feature::Compression);
        }
    }
}

/// A producer with settings that the topic's features allow, and whether it compresses.
pub(super) async fn connect(topic: usize, patience: Option<Duration>) -> (Producer, bool) {
    let plan = plan_of(topic);
    let batch_bytes = if plan.has(Feature::Batches) { pick(&[0, 1000, 1000]) } else { 0 };
    let compression = pick(&[Compression::None, Compression::Lz4, Compression::Zstd]);
    let compression = if plan.has(Feature::Compression) { compression } else { Compression::None };
    let producer = open(|client| {
        let builder = client.producer(&plan.name).batch_bytes(batch_bytes).compression(compression);
        let builder = builder.batch_by_key(plan.has(Feature::KeyShared)).chunking(plan.has(Feature::Chunks));
        builder.send_timeout(patience).create()
    });
    (producer.await, compression != Compression::None)
}

/// One message in `large_odds` is large.
pub(super) fn any_draft(topic: usize, large_odds: u32) -> Draft {
    let (plan, limit) = (plan_of(topic), world().plan.message_bytes_max);
    let size = match one_in(large_odds) {
        true if plan.has(Feature::Chunks) => limit + fastrand::usize(..5 * limit),
        true if limit > LARGE_BYTES => LARGE_BYTES,
        _ => spread(8, 600) as usize,
    };
    let delay = (plan.has(Feature::Delays) && one_in(6)).then(|| spread(10, 8000));
    Draft { delay, ..draft(topic, size) }
}

/// Ends once the storm is over and each of its messages has an outcome.
pub async fn produce(topic: usize) {
    let (pace, large_odds) = (pick(&[60, 200, 200, 1000]), pick(&[10, 100, u32::MAX, u32::MAX]));
    let has_many_large = plan_of(topic).has(Feature::Chunks) || world().plan.budget.is_some();
    let large_odds = if has_many_large { pick(&[3, 10]) } else { large_odds };
    while !world().is_calm() {
        let (producer, is_compressed) = connect(topic, pick(&[Some(3), Some(30), None]).map(Duration::from_secs)).await;
        let (receipts, queue) = mpsc::channel(64);
        let collector = geminga_wire::spawn(collect_receipts(topic, is_compressed, queue));
        while !world().is_calm() && !one_in(100) {
            for _ in 0..pick(&[1, 1, 1, 2, 6]) {
                let (number, message) = world().oracle().new_message(any_draft(topic, large_odds));
                if let Ok(receipt) = producer.send(message).await {
                    receipts.send((number, receipt)).await.unwrap();
                }
            }
            sleep(if one_in(60) { spread(1000, 6000) } else { fastrand::u64(..2 * pace) }).await;
        }
        drop((producer, receipts));
        collector.await.unwrap();
    }
}

/// Ends once one message has its receipt. `name` begins as the planned topic's does.
pub async fn send_one(topic: usize, name: String) {
    loop {
        let producer = open(|client| client.producer(&name).create()).await;
        let (number, message): (_, OutgoingMessage) =
            world().oracle().new_message(Draft { topic, size: Some(10), ..Draft::default() });
        match async { producer.send(message).await?.await }.await {
            Ok(id) if !id.is_duplicate() => return world().oracle().receipted(id, number, None),
            _ => {}
        }
    }
}
