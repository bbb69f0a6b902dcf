//! What must not grow with a cursor's holes, or with the distance to the offload store.

mod harness;

use std::sync::Arc;

use geminga_ledger::{CursorId, Fetched, ManagedLog, NewEntry, ReadLane};
use geminga_metadata::{Item, Metadata};
use geminga_wire::admin::{OffloadThreshold, Policy};
use harness::*;
use tokio::time::Instant;

async fn acknowledge(owner: &mut Owner, id: CursorId, sequences: impl IntoIterator<Item = u64>) {
    for sequence in sequences {
        let position = owner.log.position_of(sequence).unwrap();
        owner.call(|log| log.cursor_control().acknowledge_entry(id, position, &[], false)).await;
    }
    owner.save(id).await;
}

async fn stored_cursors(cluster: &Cluster) -> Vec<Item> {
    let mut items = cluster.metadata.list_all("/logs/").await.unwrap().items;
    items.retain(|item| item.key.contains("/cursors/") || item.key.contains("/pages/"));
    items
}

#[tokio::test(start_paused = true)]
async fn a_save_writes_what_has_changed_once_format_2_is_active_and_a_crash_loses_none_of_it() {
    const ENTRIES: u64 = 8000;
    for has_format_2 in [false, true] {
        let cluster = Cluster::start(1, &[quorums(1, 1, 1), KEEP_ALL]).await;
        if has_format_2 {
            cluster.activate_format_2().await;
        }
        let mut owner = cluster.open().await;
        let mut id = owner.connect("s", true).await;
        owner.publish_through(ENTRIES).await;
        acknowledge(&mut owner, id, (4..=ENTRIES).step_by(4)).await;
        let mut largest = 0;
        // New ranges, and then the first holes, which move the mark.
        for (round, sequence) in (2..1000).step_by(4).chain((1..40).step_by(2)).enumerate() {
            let earlier = stored_cursors(&cluster).await.iter().map(|item| item.revision).max();
            acknowledge(&mut owner, id, [sequence]).await;
            let written = stored_cursors(&cluster).await.into_iter().filter(|item| Some(item.revision) > earlier);
            largest = largest.max(written.map(|item| item.value.len()).sum());
            if round % 67 == 0 {
                let ranges =
                    |owner: &Owner, id| owner.log.cursor(id).map(|it| (it.mark(), Vec::from_iter(it.acked_ranges())));
                let known = ranges(&owner, id);
                owner = cluster.open().await;
                id = owner.log.cursors().next().unwrap().0;
                assert_eq!(ranges(&owner, id), known);
            }
        }
        assert!(if has_format_2 { largest < 4500 } else { largest > 20_000 }, "{largest}");
        acknowledge(&mut owner, id, 41..=ENTRIES).await;
        assert_eq!(stored_cursors(&cluster).await.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cursor_in_pages_outlasts_lost_answers_and_late_writes() {
    for seed in 0..10 {
        let mut cluster = Cluster::start(1, &[quorums(1, 1, 1), KEEP_ALL]).await;
        cluster.config.inline_ack_bytes = 64;
        cluster.activate_format_2().await;
        let flaky = flaky::Flaky::new(cluster.metadata.clone(), seed, Arc::new(|_| Box::pin(async {})));
        let broker = cluster.broker_with(Metadata::new(flaky.clone()), cluster.clock.clone()).await;
        let mut owner = cluster.open_on(broker).await.unwrap();
        let id = owner.connect("s", true).await;
        owner.publish_through(100).await;
        flaky.set(40, 0);
        let mut sequences = Vec::from_iter(2..=100);
        fastrand::Rng::with_seed(seed).shuffle(&mut sequences);
        for sequence in &sequences[..80] {
            acknowledge(&mut owner, id, [*sequence]).await;
        }
        owner.run_for(flaky::Flaky::LATENESS_MAX).await;
        assert_eq!(owner.log.failure(), None, "seed {seed}");
        let log = cluster.open().await.log;
        let cursor = log.cursor(log.cursors().next().unwrap().0).unwrap();
        assert!((1..=100).all(|it| cursor.is_acked(it) == sequences[..80].contains(&it)), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_cursor_reads_a_distant_store_at_300_mib_a_simulated_second() {
    const ENTRIES: u64 = 8192;
    let offload = [Policy::OffloadThreshold(OffloadThreshold::new(Some(0), None)), Policy::OffloadDeletionLag(0)];
    let mut cluster =
        Cluster::start(1, &[quorums(1, 1, 1), KEEP_ALL, segment_size(40 << 20), offload[0], offload[1]]).await;
    cluster.config.offload.objects = Some(Arc::new(distant::Distant::default()));
    let (mut owner, mut random) = (cluster.open().await, fastrand::Rng::with_seed(1));
    let sizes = Vec::from_iter((0..ENTRIES).map(|_| random.usize(1..64 << 10)));
    let published_at = Instant::now();
    for (sequence, size) in (1..).zip(&sizes) {
        owner.log.writer().append(NewEntry {
            body: vec![sequence as u8; *size].into(),
            messages: 1,
            ..NewEntry::default()
        });
        if sequence % 256 == 0 {
            owner.commit_through(sequence).await;
        }
    }
    owner = cluster.open().await;
    owner.until("all is cold", |log| log.cold_bytes() == log.committed().bytes).await;
    // One read back at a time would take 16 s.
    assert!(published_at.elapsed().as_secs() < 8, "{:?}", published_at.elapsed());
    let (reader, mut began, mut most_used) = (owner.connect("reader", false).await, Instant::now(), 0);
    for (sequence, size) in (1..).zip(&sizes) {
        let fetch = |log: &mut ManagedLog| match log.reader().fetch(reader, ReadLane::New, sequence) {
            Fetched::Entry(entry, _) => Some(entry),
            _ => None,
        };
        let body = owner.get("an entry", fetch).await.body;
        assert_eq!((body.len(), body[0]), (*size, sequence as u8));
        most_used = cluster.config.memory.reads.used().max(most_used);
        // The reads in flight become more one round trip at a time.
        if sequence == ENTRIES / 4 {
            began = Instant::now();
        }
    }
    let rate = (sizes[sizes.len() / 4..].iter().sum::<usize>() >> 20) as f64 / began.elapsed().as_secs_f64();
    println!("{rate:.0} MiB/s, in {} MiB", most_used >> 20);
    assert!(rate >= 300.0 && most_used <= cluster.config.memory.reads.limit() / 2);
}
