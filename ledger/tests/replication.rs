//! Segments on bookies that die, freeze and rot, and owners that take over from each other.

mod harness;

use std::sync::Arc;
use std::time::Duration;

use geminga_bookie::records::SegmentState;
use geminga_bookie::store::Append;
use geminga_bookie::{BookieError, Origin, SegmentKey};
use geminga_ledger::LedgerError;
use geminga_metadata::Metadata;
use geminga_wire::admin::{Policy, Rollover};
use harness::flaky::Flaky;
use harness::*;
use tokio::time::{Instant, sleep};

fn entries_per_segment(owner: &Owner) -> Vec<u64> {
    owner.log.segments().map(|(_, entries, _)| entries).collect()
}

#[tokio::test(start_paused = true)]
async fn entries_are_striped_over_the_ensemble() {
    let cluster = Cluster::start(3, &[quorums(3, 2, 2)]).await;
    let mut owner = cluster.open().await;
    owner.publish_through(30).await;
    let segment = cluster.segments().await[0].id;
    for (slot, node) in (0..).zip(cluster.ensemble().await) {
        let share: Vec<u64> = (0..30).filter(|id| id % 3 == slot || (id + 1) % 3 == slot).collect();
        assert_eq!(node.entries(cluster.log, segment).await, share);
    }
    owner.assert_holds_through(30).await;
}

#[tokio::test(start_paused = true)]
async fn reads_go_around_any_dead_bookie() {
    let cluster = Cluster::start(3, &[quorums(3, 2, 2)]).await;
    let mut owner = cluster.open().await;
    owner.publish_through(30).await;
    for node in &cluster.nodes {
        node.kill();
        owner.assert_holds_through(30).await;
        node.restart().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn reads_go_around_damaged_copies() {
    let cluster = Cluster::start(3, &[quorums(3, 2, 2)]).await;
    let mut owner = cluster.open().await;
    owner.publish_through(30).await;
    owner.run_for(CHECKPOINTS).await;
    let ensemble = cluster.ensemble().await;
    for id in 0..30 {
        ensemble[(id + id % 2) % 3].damage(&Owner::body(id as u64 + 1));
    }
    owner.assert_holds_through(30).await;
}

#[tokio::test(start_paused = true)]
async fn a_segment_rolls_over_with_the_entry_that_fills_it() {
    let cluster = Cluster::start(3, &[quorums(3, 2, 2), segment_size(1024)]).await;
    let mut owner = cluster.open().await;
    owner.publish_through(40).await;
    assert_eq!(entries_per_segment(&owner), [11, 11, 11, 7]);
    owner.assert_holds_through(40).await;
    cluster.open().await.assert_holds_through(40).await;
}

#[tokio::test(start_paused = true)]
async fn an_idle_segment_rolls_over_at_its_age() {
    let cluster = Cluster::start(1, &[Policy::Rollover(Rollover { size_bytes: None, age_ms: Some(10_000) })]).await;
    let mut owner = cluster.open().await;
    owner.publish_through(3).await;
    owner.run_for(9 * SECOND).await;
    owner.publish_through(5).await;
    assert_eq!(cluster.segments().await[0].state(), SegmentState::Open);
    owner.run_for(2 * SECOND).await;
    assert_eq!(cluster.segments().await[0].state(), SegmentState::Sealed);
    owner.publish_through(7).await;
    assert_eq!(entries_per_segment(&owner), [5, 2]);
    owner.assert_holds_through(7).await;
}

#[tokio::test(start_paused = true)]
async fn a_takeover_keeps_what_was_committed_and_stops_the_old_writer() {
    let cluster = Cluster::start(3, &[quorums(3, 3, 2)]).await;
    let mut old = cluster.open().await;
    old.publish_through(10).await;
    old.publish_through(20).await;

    let mut new = cluster.open().await;
    old.append(21..=25);
    assert_eq!(old.get("its failure", |log| log.failure().cloned()).await, LedgerError::Superseded);
    assert_eq!(old.log.committed().sequence, 20);
    new.assert_holds_through(20).await;
    new.publish_through(22).await;
    cluster.open().await.assert_holds_through(22).await;
}

#[tokio::test(start_paused = true)]
async fn a_takeover_under_load_keeps_every_receipt() {
    for (seed, (write, ack)) in (0..60).zip([(3, 2), (2, 2), (3, 3), (2, 1)].into_iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let cluster = Cluster::start(3, &[quorums(3, write, ack), segment_size(2048)]).await;
        cluster.nodes.iter().for_each(|node| node.set_latency(Duration::from_millis(random.u64(..8))));
        let (mut old, broker) = (cluster.open().await, cluster.broker().await);
        let load = async {
            for sequence in 1..=100 {
                old.append([sequence]);
                old.run_for(Duration::from_millis(1)).await;
            }
            old.until("its failure", |log| log.failure().is_some()).await;
        };
        let takeover = async {
            sleep(Duration::from_millis(random.u64(..60))).await;
            cluster.open_on(broker).await.unwrap()
        };
        let ((), mut new) = tokio::join!(load, takeover);
        let end = new.log.committed().sequence;
        assert!(end >= old.log.committed().sequence, "seed {seed}");
        assert!(
            (1..=old.log.committed().sequence).all(|n| old.log.position_of(n) == new.log.position_of(n)),
            "seed {seed}"
        );
        new.assert_holds_through(end).await;
    }
}

#[tokio::test(start_paused = true)]
async fn recovery_gives_a_frozen_bookie_three_seconds() {
    for frozen in 0..3 {
        let cluster = Cluster::start(3, &[quorums(3, 3, 2)]).await;
        let mut old = cluster.open().await;
        old.publish_through(10).await;
        cluster.nodes[frozen].freeze();
        old.publish_through(20).await;

        let (broker, began) = (cluster.broker().await, Instant::now());
        let mut new = cluster.open_on(broker).await.unwrap();
        assert_eq!(began.elapsed().as_secs(), 3);
        new.assert_holds_through(20).await;

        old.append(21..=25);
        cluster.nodes[frozen].thaw();
        old.until("its failure", |log| log.failure().is_some()).await;
        assert_eq!(old.log.committed().sequence, 20);
        cluster.open().await.assert_holds_through(20).await;
    }
}

#[tokio::test(start_paused = true)]
async fn damage_is_not_taken_for_absence_while_the_sound_copy_is_away() {
    for (is_checkpointed, restarts) in [(true, false), (true, true), (false, true)] {
        let cluster = Cluster::start(3, &[quorums(3, 3, 2)]).await;
        let [damaged, away, behind] = [0, 1, 2].map(|number| &cluster.nodes[number]);
        let mut old = cluster.open().await;
        old.publish_through(5).await;
        old.run_for(CHECKPOINTS).await;
        behind.kill();
        old.publish_through(6).await;
        drop(old);
        if is_checkpointed {
            sleep(CHECKPOINTS).await;
        }
        behind.restart().await.unwrap();
        away.kill();
        damaged.damage(&Owner::body(6));
        if restarts {
            damaged.kill();
            damaged.restart().await.unwrap();
        }

        let outcome = cluster.try_open().await.map(|owner| owner.log.committed().sequence);
        assert!(matches!(outcome, Err(LedgerError::Unrecovered { .. })), "{is_checkpointed} {restarts}: {outcome:?}");
        away.restart().await.unwrap();
        cluster.open().await.assert_holds_through(6).await;
    }
}

#[tokio::test(start_paused = true)]
async fn recovery_replaces_a_dead_bookie_that_the_ack_quorum_needs() {
    for dead in 0..3 {
        let cluster = Cluster::start(4, &[quorums(3, 2, 2)]).await;
        let mut old = cluster.open().await;
        old.publish_through(9).await;
        old.publish_through(18).await;
        drop(old);
        let dead = cluster.ensemble().await.remove(dead);
        dead.kill();

        let mut new = cluster.open().await;
        let (segment, replacement) = (cluster.segments().await.remove(0), cluster.ensemble().await);
        assert_eq!((segment.state(), segment.ensembles.len()), (SegmentState::Sealed, 2));
        for node in replacement {
            assert_ne!(node.id, dead.id);
            let entries = node.entries(cluster.log, segment.id).await;
            assert!((9..18).all(|id| entries.contains(&id)), "{} has {entries:?}", node.id);
        }
        new.publish_through(20).await;
        new.assert_holds_through(20).await;
    }
}

#[tokio::test(start_paused = true)]
async fn recovery_never_seals_below_the_fence() {
    for later in [0, 3] {
        let cluster = Cluster::start(3, &[quorums(3, 3, 2)]).await;
        let mut old = cluster.open().await;
        // In one append, so that no bookie is told that any of it is committed.
        old.publish_through(10).await;
        old.delete_through(10).await;
        old.run_for(SECOND).await;
        let (fence, segment) = (old.log.fence(), cluster.segments().await.remove(0));
        assert_eq!(segment.state(), SegmentState::Open);
        assert!(cluster.nodes[0].entries(cluster.log, segment.id).await.is_empty());
        old.publish_through(10 + later).await;
        drop(old);

        let mut new = cluster.open().await;
        assert_eq!((new.log.fence(), new.log.committed().sequence), (fence, 10 + later));
        new.publish_through(15).await;
        new.assert_holds_through(15).await;
    }
}

#[tokio::test(start_paused = true)]
async fn losing_a_bookie_under_load_loses_and_reorders_nothing() {
    let shapes = [(4, 3, 2, 2), (3, 3, 2, 2), (3, 3, 3, 2), (4, 3, 3, 3), (2, 1, 1, 1)];
    for (seed, (bookies, ensemble, write, ack)) in (0..40).zip(shapes.into_iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let cluster = Cluster::start(bookies, &[quorums(ensemble, write, ack), segment_size(8192)]).await;
        cluster.nodes.iter().for_each(|node| node.set_latency(Duration::from_millis(random.u64(..8))));
        let mut owner = cluster.open().await;
        let (fails_at, mut victim) = (random.u64(5..50), None);
        for round in 0..60 {
            owner.append(round * 5 + 1..=round * 5 + 5);
            owner.run_for(Duration::from_millis(random.u64(1..4))).await;
            if round == fails_at {
                let node = victim.insert(cluster.ensemble().await.remove(random.usize(..ensemble as usize)));
                if random.bool() { node.kill() } else { node.freeze() }
            }
        }
        owner.commit_through(300).await;
        let victim = victim.unwrap();
        victim.kill();
        if write == 1 {
            victim.restart().await.unwrap();
        }
        owner.assert_holds_through(300).await;
        cluster.open().await.assert_holds_through(300).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_ensemble_wider_than_the_cluster_is_refused() {
    let cluster = Cluster::start(2, &[quorums(3, 2, 2)]).await;
    let mut owner = cluster.open().await;
    let refusal = LedgerError::TooFewBookies { needed: 3, available: 2, why: String::new() };
    assert_eq!(owner.log.writer().check_writable(), Err(refusal.clone()));
    owner.append(1..=3);
    assert_eq!(owner.get("the refusal", |log| log.writer().take_refusal()).await, refusal);
    assert_eq!((owner.log.committed().sequence, cluster.segments().await.len()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn entries_refused_for_want_of_an_ack_quorum_never_appear() {
    let cluster = Cluster::start(3, &[quorums(3, 3, 2)]).await;
    let mut owner = cluster.open().await;
    owner.publish_through(5).await;
    cluster.nodes[1..].iter().for_each(|node| node.kill());
    owner.append(6..=9);
    let refusal = owner.get("the refusal", |log| log.writer().take_refusal()).await;
    assert!(matches!(refusal, LedgerError::TooFewBookies { needed: 2, available: 1, .. }), "{refusal}");
    assert!(refusal.to_string().contains("bookie-1 does not answer"), "{refusal}");

    cluster.nodes[1].restart().await.unwrap();
    owner.run_for(SECOND).await;
    owner.publish_through(7).await;
    cluster.open().await.assert_holds_through(7).await;
}

#[tokio::test(start_paused = true)]
async fn a_deleted_segment_cannot_be_created_again() {
    let cluster = Cluster::start(1, &[]).await;
    let (node, mut owner) = (&cluster.nodes[0], cluster.open().await);
    owner.publish_through(5).await;
    let key = SegmentKey { log: cluster.log, segment: cluster.segments().await[0].id };
    owner.delete_through(5).await;
    owner.until("the segment to go", |log| log.segments().count() == 0).await;

    for origin in [Origin::Writer, Origin::Recovery, Origin::Repair, Origin::Writer] {
        let entries = vec![geminga_bookie::Entry::new(5, "head".into(), "body".into())];
        assert_eq!(node.client().create(key, origin).await, Err(BookieError::SealedOff));
        let append = Append { key, entries, committed: 5, origin };
        assert_eq!(node.client().append(append).await, Err(BookieError::NoSegment));
        assert_eq!(node.client().usage().await.unwrap().segments, []);
        node.kill();
        node.restart().await.unwrap();
    }
    assert_eq!(node.disk().find(&Owner::body(1)), []);

    let mut new = cluster.open().await;
    new.publish_through(6).await;
    assert!(new.log.position_of(6).unwrap().segment > key.segment);
}

#[tokio::test(start_paused = true)]
async fn a_cursor_with_30_000_ranges_survives_a_reopen_exactly() {
    let cluster = Cluster::start(1, &[]).await;
    let mut owner = cluster.open().await;
    let mut id = owner.connect("billing", true).await;
    owner.publish_through(60_002).await;
    // The second save replaces the first one's pages, and the third has none.
    let saves =
        [((2..=60_000).step_by(2), false), ((60_002..=60_002).step_by(1), false), ((60_000..=60_000).step_by(1), true)];
    for (sequences, is_cumulative) in saves {
        for position in sequences.map(|sequence| owner.log.position_of(sequence).unwrap()).collect::<Vec<_>>() {
            owner.call(|log| log.cursor_control().acknowledge_entry(id, position, &[], is_cumulative)).await;
        }
        owner.log.cursor_control().set_has_consumers(id, false);
        owner.save(id).await;
        let saved = owner.log.cursor(id).unwrap().clone();
        assert!(is_cumulative || (1..=30_000).all(|n| saved.is_acked(2 * n) && !saved.is_acked(2 * n - 1)));

        owner = cluster.open().await;
        id = owner.log.cursors().find(|(_, name, _)| *name == "billing").unwrap().0;
        assert!(owner.log.cursor(id) == Some(&saved));
    }
    let keys = cluster.metadata.names(&geminga_ledger::keys::log_prefix(cluster.log)).await.unwrap();
    assert!(!keys.iter().any(|key| key.starts_with("pages/")), "{keys:?}");
}

#[tokio::test(start_paused = true)]
async fn a_late_first_write_does_not_bring_a_deleted_subscription_back() {
    for seed in 0..20 {
        let cluster = Cluster::start(1, &[]).await;
        let flaky = Flaky::new(cluster.metadata.clone(), seed, Arc::new(|_| Box::pin(async {})));
        let broker = cluster.broker_with(Metadata::new(flaky.clone()), cluster.clock.clone()).await;
        let mut owner = cluster.open_on(broker).await.unwrap();
        flaky.set(50, 0);
        let id = owner.connect("billing", true).await;
        owner.save(id).await;
        owner.log.cursor_control().delete(id);
        owner.save(id).await;
        owner.run_for(Flaky::LATENESS_MAX).await;
        assert_eq!(cluster.open().await.log.cursors().count(), 0, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wiped_bookie_is_not_believed_to_have_lacked_an_entry() {
    let cluster = Cluster::start(3, &[quorums(3, 3, 2)]).await;
    let [wiped, away, behind] = [0, 1, 2].map(|number| &cluster.nodes[number]);
    let mut old = cluster.open().await;
    old.publish_through(5).await;
    behind.kill();
    old.publish_through(6).await;
    drop(old);
    behind.restart().await.unwrap();
    away.kill();
    wiped.wipe();
    wiped.restart().await.unwrap();

    assert!(matches!(cluster.try_open().await.err(), Some(LedgerError::Unrecovered { .. })));
    away.restart().await.unwrap();
    cluster.open().await.assert_holds_through(6).await;
}

#[tokio::test(start_paused = true)]
async fn reads_wait_only_briefly_for_a_frozen_bookie() {
    for frozen in 0..3 {
        let cluster = Cluster::start(3, &[quorums(3, 2, 2), segment_size(2000)]).await;
        let mut owner = cluster.open().await;
        owner.publish_through(300).await;
        cluster.nodes[frozen].freeze();
        let began = Instant::now();
        owner.assert_holds_through(300).await;
        assert!(began.elapsed() < SECOND / 10, "it took {:?}", began.elapsed());
    }
}

/// Has cursors read a cold backlog, each an entry in so many milliseconds, under a budget that keeps an eighth of it.
/// Returns how many times over the bookie was read, and the milliseconds that the first cursor took for an entry.
async fn read_at_paces(paces_ms: &[u64]) -> (f64, f64) {
    const ENTRIES: u64 = 1024;
    const ENTRY_BYTES: usize = 128 << 10;
    let mut cluster = Cluster::start(1, &[KEEP_ALL]).await;
    cluster.config.memory = geminga_wire::memory::Memory::for_broker(512 << 20);
    let (mut owner, mut readers) = (cluster.open().await, Vec::new());
    let body = bytes::Bytes::from(vec![7; ENTRY_BYTES]);
    for last in 1..=ENTRIES {
        owner.log.writer().append(geminga_ledger::NewEntry { body: body.clone(), messages: 1, ..Default::default() });
        owner.commit_through(last).await;
    }
    cluster.nodes[0].set_latency(Duration::from_millis(1));
    for (index, pace) in paces_ms.iter().enumerate() {
        readers.push((owner.connect(&index.to_string(), true).await, *pace, 1, tokio::time::Instant::now()));
    }
    let began = tokio::time::Instant::now();
    while readers.iter().any(|(_, _, next, _)| *next <= ENTRIES) {
        for (id, pace, next, ready_at) in &mut readers {
            if *ready_at <= tokio::time::Instant::now()
                && let geminga_ledger::Fetched::Entry(entry, _) =
                    owner.log.reader().fetch(*id, geminga_ledger::ReadLane::New, *next)
            {
                assert_eq!((entry.sequence(), entry.body.len()), (*next, ENTRY_BYTES));
                (*next, *ready_at) = (*next + 1, tokio::time::Instant::now() + Duration::from_millis(*pace));
            }
        }
        owner.run_for(Duration::from_millis(1)).await;
    }
    assert_eq!(cluster.config.memory.reads.used(), 0);
    let reads = cluster.nodes[0].answered_bytes() as f64 / (ENTRIES as usize * ENTRY_BYTES) as f64;
    (reads, (readers[0].3 - began).as_millis() as f64 / ENTRIES as f64)
}

#[tokio::test(start_paused = true)]
async fn subscriptions_of_like_speed_read_a_backlog_once_and_a_slow_one_holds_none_back() {
    let (reads, _) = read_at_paces(&[4, 5, 4, 5, 5, 4, 4, 5, 4, 5]).await;
    assert!((1.0..1.02).contains(&reads), "{reads}");
    let (reads, pace) = read_at_paces(&[2, 40]).await;
    assert!(reads > 1.5 && pace < 3.0, "{reads} reads, at {pace} ms");
}

/// The new owner has had no sign that the bookie hangs. A call to it would take 10 s to time out.
#[tokio::test(start_paused = true)]
async fn a_hung_bookie_does_not_hold_up_a_takeover() {
    for slot in 0..3 {
        let cluster = Cluster::start(4, &[quorums(3, 3, 2)]).await;
        let (mut old, heir) = (cluster.open().await, cluster.broker().await);
        old.publish_through(10).await;
        cluster.ensemble().await[slot].freeze();
        old.publish_through(20).await;
        drop(old);

        let began = Instant::now();
        let mut new = cluster.open_on(heir).await.unwrap();
        new.publish_through(21).await;
        // Recovery may give a silent member 3 s to show an entry that the others lack.
        assert!(began.elapsed() < 4 * SECOND, "it took {:?}", began.elapsed());
        new.assert_holds_through(21).await;
    }
}

/// A subscription that was given an empty one there would pass it again and again.
#[tokio::test(start_paused = true)]
async fn no_sealed_segment_has_the_entry_after_the_end() {
    let cluster = Cluster::start(1, &[quorums(1, 1, 1), segment_size(1024)]).await;
    let mut owner = cluster.open().await;
    let id = owner.connect("s", true).await;
    owner.publish_through(11).await;
    let (before, last, _) = owner.get("the seal", |log| log.sealed_delays(id, 11)).await;
    assert_eq!((before.sequence, last.sequence), (0, 11));
    assert!(owner.log.sealed_delays(id, 12).is_none());
}
