use std::sync::Arc;

use geminga_bookie::disk::MemoryDisk;
use geminga_bookie::records::*;
use geminga_bookie::store::{Append, Fsync, Identity};
use geminga_bookie::*;
use geminga_metadata::{Engine, Metadata, Operation, Txn};
use geminga_wire::clock::SystemClock;
use geminga_wire::cluster::Runner;

const KEY: SegmentKey = SegmentKey { log: 1, segment: 2 };

async fn start(disk: &MemoryDisk, metadata: &Metadata) -> BookieClient {
    let config = BookieConfig {
        identity: Identity { bookie_id: "b".into(), ..Identity::default() },
        address: String::new(),
        rack: String::new(),
        scrub_interval: std::time::Duration::from_secs(3600),
        scrub_rate: 1 << 30,
        fsync: Fsync::Always,
        reserve_bytes: None,
        is_unsafe: false,
        runner: Runner::Inline,
        clock: Arc::new(SystemClock),
    };
    BookieClient::new("b", Arc::new(Bookie::start(Arc::new(disk.clone()), metadata.clone(), config).await.unwrap()))
}

#[tokio::test]
async fn a_bookie_that_was_away_serves_nothing_behind_the_fence() {
    let (disk, metadata) = (MemoryDisk::default(), Metadata::served_by(Arc::new(Engine::in_memory())));
    let ensembles = vec![Ensemble { first_entry: 0, bookies: vec!["b".into()] }];
    let record = SegmentRecord { state: SegmentState::Open.into(), ensembles, ..SegmentRecord::default() };
    metadata.commit(Txn::default().put(segment_key(KEY), &record)).await.unwrap();
    let bookie = start(&disk, &metadata).await;
    bookie.create(KEY, Origin::Writer).await.unwrap();
    let entries = (0..5).map(|id| Entry { id, head: "".into(), body: "x".into() }).collect();
    bookie.append(Append { key: KEY, entries, committed: 0, origin: Origin::Writer }).await.unwrap();

    let disk = disk.crash(&mut fastrand::Rng::with_seed(0));
    // Format version 1, and a last mark whose stamp has the sequence number 3.
    let fence = Operation::Put { key: fence_key(KEY.log), value: vec![1, 0x1a, 4, 0x0a, 2, 0x08, 3], lease: None };
    metadata.commit(Txn::default().with(fence)).await.unwrap();
    let bookie = start(&disk, &metadata).await;
    for (first, expected) in [(2, (0, Missing::Unknown)), (3, (2, Missing::Absent))] {
        let range = ReadRange { first, last: 9, bytes_max: 100, heads_only: false };
        let found = bookie.read(KEY, range, false).await.unwrap();
        assert_eq!((found.entries.len(), found.missing), expected);
    }
}
