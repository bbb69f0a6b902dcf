use std::io;
use std::sync::Arc;
use std::time::Duration;

use geminga_bookie::disk::{Disk, DiskFile, OsDisk, Space};
use geminga_bookie::records::*;
use geminga_bookie::store::{Append, Fsync, Identity};
use geminga_bookie::*;
use geminga_metadata::{Engine, Metadata, Operation, Txn};
use geminga_test_support::{MemoryDisk, bookie_config};
use geminga_wire::clock::SystemClock;
use geminga_wire::cluster::Runner;

const KEY: SegmentKey = SegmentKey { log: 1, segment: 2 };

fn config() -> BookieConfig {
    bookie_config(Arc::new(SystemClock))
}

async fn with_open_segment() -> Metadata {
    let metadata = Metadata::served_by(Arc::new(Engine::in_memory()));
    let ensembles = vec![Ensemble { first_entry: 0, bookies: vec!["b".into()] }];
    let record = SegmentRecord { state: SegmentState::Open.into(), ensembles, ..SegmentRecord::default() };
    metadata.commit(Txn::default().put(segment_key(KEY), &record)).await.unwrap();
    metadata
}

async fn start(disk: &MemoryDisk, metadata: &Metadata) -> BookieClient {
    BookieClient::new("b", Arc::new(Bookie::start(Arc::new(disk.clone()), metadata.clone(), config()).await.unwrap()))
}

#[tokio::test]
async fn a_bookie_that_was_away_serves_nothing_behind_the_fence() {
    let (disk, metadata) = (MemoryDisk::default(), with_open_segment().await);
    let bookie = start(&disk, &metadata).await;
    bookie.create(KEY, Origin::Writer).await.unwrap();
    let entries = (0..5).map(|id| Entry::new(id, "".into(), "x".into())).collect();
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

#[tokio::test]
async fn a_survey_of_a_segment_that_was_deleted_ends_in_one_call() {
    let (disk, metadata) = (MemoryDisk::default(), with_open_segment().await);
    start(&disk, &metadata).await.create(KEY, Origin::Writer).await.unwrap();
    metadata.commit(Txn::default().delete(segment_key(KEY))).await.unwrap();
    let bookie = start(&disk.crash(&mut fastrand::Rng::with_seed(0)), &metadata).await;
    let range = ReadRange { first: 0, last: u64::MAX - 1, bytes_max: 100, heads_only: false };
    assert_eq!(bookie.verify(KEY, range).await.unwrap().through, u64::MAX - 1);
}

#[tokio::test]
async fn a_writer_cannot_begin_a_segment_over_a_file_of_its_id() {
    let (disk, metadata) = (MemoryDisk::default(), with_open_segment().await);
    let bookie = start(&disk, &metadata).await;
    bookie.create(KEY, Origin::Writer).await.unwrap();
    assert_eq!(bookie.create(KEY, Origin::Writer).await, Err(BookieError::SealedOff));
    let bookie = start(&disk.crash(&mut fastrand::Rng::with_seed(0)), &metadata).await;
    assert_eq!(bookie.create(KEY, Origin::Writer).await, Err(BookieError::SealedOff));
}

#[tokio::test]
async fn files_that_were_made_together_take_entries_and_have_them_after_a_restart() {
    let (directory, metadata) = (tempfile::tempdir().unwrap(), with_open_segment().await);
    let (record, _) = metadata.read::<SegmentRecord>(&segment_key(KEY)).await.unwrap().unwrap();
    let keys = Vec::from_iter((3..700).map(|segment| SegmentKey { log: segment % 7, segment }));
    for key in &keys {
        metadata.commit(Txn::default().put(segment_key(*key), &record)).await.unwrap();
    }
    let disk = Arc::new(OsDisk::open(directory.path(), None).unwrap());
    let config = BookieConfig { runner: Runner::Threads, ..config() };
    let bookie = Arc::new(Bookie::start(disk.clone(), metadata, config).await.unwrap());
    let (client, entry) =
        (BookieClient::new("b", bookie.clone()), |key: SegmentKey| Entry::new(0, "".into(), key.to_string().into()));
    let fill = async |key: &SegmentKey| {
        client.create(*key, Origin::Writer).await?;
        client.append(Append { key: *key, entries: vec![entry(*key)], committed: 0, origin: Origin::Writer }).await
    };
    // Metadata does not list the last.
    let outcomes =
        futures_util::future::join_all(keys.iter().chain([&SegmentKey { log: 9, segment: 9 }]).map(fill)).await;
    assert_eq!(outcomes, Vec::from_iter(keys.iter().map(|_| Ok(())).chain([Err(BookieError::SealedOff)])));
    bookie.stop().await;

    let store = store::Store::open(disk, Identity::default(), Fsync::Always, None).unwrap();
    assert_eq!(store.usage().unwrap().segments.len(), keys.len());
    for key in keys {
        let found = store.read(key, &ReadRange { first: 0, last: 9, bytes_max: 100, heads_only: false }).unwrap();
        assert_eq!((&found.entries[0].body, found.missing), (&entry(key).body, Missing::Absent));
    }
}

#[tokio::test]
async fn a_bookie_that_stops_does_not_blame_its_disk() {
    let bookie = Bookie::start(Arc::new(MemoryDisk::default()), with_open_segment().await, config()).await.unwrap();
    bookie.stop().await;
    assert_eq!(bookie.check_ready(), Err(HealthProblem::Stopping));
    assert_ne!(bookie.check_alive(), Err(HealthProblem::DiskFailed));
}

#[tokio::test(start_paused = true)]
async fn a_full_disk_makes_a_bookie_unready_and_a_failed_write_calls_for_a_restart() {
    let (disk, metadata) = (MemoryDisk::default(), with_open_segment().await);
    let bookie = Arc::new(Bookie::start(Arc::new(disk.clone()), metadata, config()).await.unwrap());
    let answers_after = async |seconds| {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        (bookie.check_alive(), bookie.check_ready())
    };
    disk.set_capacity(1 << 20);
    assert_eq!(answers_after(2).await, (Ok(()), Err(HealthProblem::Full)));
    disk.set_capacity(1 << 30);
    assert_eq!(answers_after(60).await, (Ok(()), Ok(())));
    disk.lose_power_after(0);
    BookieClient::new("b", bookie.clone()).create(KEY, Origin::Writer).await.unwrap_err();
    assert_eq!(answers_after(0).await, (Err(HealthProblem::DiskFailed), Err(HealthProblem::DiskFailed)));
}

/// Hangs while its gate is held.
struct SlowDisk(MemoryDisk, parking_lot::Mutex<()>);

impl Disk for SlowDisk {
    fn install(&self, name: &str, content: &[u8]) -> io::Result<()> {
        self.0.install(name, content)
    }

    fn open(&self, name: &str) -> io::Result<Option<Arc<dyn DiskFile>>> {
        self.0.open(name)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.remove(name)
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        self.0.list()
    }

    fn space(&self) -> io::Result<Space> {
        drop(self.1.lock());
        self.0.space()
    }
}

#[tokio::test(start_paused = true)]
#[expect(clippy::await_holding_lock, reason = "only the disk's threads wait for it")]
async fn a_disk_that_hangs_makes_a_bookie_unready() {
    let disk = Arc::new(SlowDisk(MemoryDisk::default(), parking_lot::Mutex::default()));
    let metadata = Metadata::served_by(Arc::new(Engine::in_memory()));
    let bookie =
        Bookie::start(disk.clone(), metadata, BookieConfig { runner: Runner::Threads, ..config() }).await.unwrap();
    let gate = disk.1.lock();
    for _ in 0..400 {
        tokio::time::advance(Duration::from_millis(100)).await;
    }
    assert_eq!((bookie.check_alive(), bookie.check_ready()), (Ok(()), Err(HealthProblem::Stalled)));
    drop(gate);
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(bookie.check_ready(), Ok(()));
}
