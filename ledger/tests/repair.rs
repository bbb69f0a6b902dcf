//! Copies that are lost, damaged or unwanted, and what becomes of entries that have none left.

mod harness;

use geminga_bookie::disk::Disk;
use geminga_bookie::records::{NEXT_ID_KEY, SegmentRecord, epoch_key};
use geminga_bookie::{BookieError, SegmentKey};
use geminga_ledger::cluster::{audit, bookies, census, rebalance};
use geminga_ledger::keys::DUE;
use geminga_ledger::{CursorId, Fetched, LedgerError, ManagedLog, ReadLane, UnnamedLog};
use geminga_metadata::{Operation, Txn};
use geminga_wire::admin::{BookieAction, BookieState, Cause, Target};
use harness::*;
use tokio::time::{Instant, sleep};

/// Every live entry is on each bookie of its write set, and nothing is left to do.
async fn assert_whole(cluster: &Cluster, fence: u64) {
    for record in cluster.segments().await {
        let SegmentRecord { lagging, damaged, other_holders, moving, last, .. } = &record;
        assert!(lagging.is_empty() && damaged.is_empty() && other_holders.is_empty() && moving.is_none(), "{record:?}");
        for member in record.members().into_iter().filter(|_| last.is_some()) {
            let key = SegmentKey { log: cluster.log, segment: record.id };
            let range = geminga_bookie::ReadRange {
                first: record.first_live(fence),
                last: u64::MAX,
                bytes_max: u32::MAX,
                heads_only: false,
            };
            let held = cluster.node(member).client().verify(key, range).await.unwrap();
            let lacked: Vec<_> = record
                .live_entries(fence)
                .filter(|entry| record.expects(member, *entry) && !held.has(*entry))
                .collect();
            assert!(lacked.is_empty(), "{member} lacks {lacked:?} of {record:?}");
        }
    }
}

async fn files(node: &Node) -> usize {
    node.client().usage().await.unwrap().segments.len()
}

/// The entries that a cursor gets, and the message counts of its gaps.
async fn read_all(owner: &mut Owner, id: CursorId) -> (Vec<u64>, Vec<Option<u64>>) {
    let (mut next, mut entries, mut gaps) = (1, Vec::new(), Vec::new());
    loop {
        next = owner.log.cursor(id).unwrap().next_unacked(next);
        if next > owner.log.committed().sequence {
            return (entries, gaps);
        }
        let fetch = |log: &mut ManagedLog| {
            Some(log.reader().fetch(id, ReadLane::New, next)).filter(|fetched| !matches!(fetched, Fetched::Pending))
        };
        if let Fetched::Entry(entry, _) = owner.get("an entry", fetch).await {
            assert_eq!(entry.body, Owner::body(next));
            entries.push(next);
            next += 1;
        }
        for gap in owner.log.cursor_control().offer_gaps(id) {
            assert_eq!(gap.cause, Cause::Lost);
            gaps.push(gap.messages);
            owner.log.cursor_control().confirm_gap(id);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_bookie_that_comes_back_is_given_what_it_missed_but_nothing_behind_the_fence() {
    let cluster = Cluster::start(3, &[quorums(3, 3, 2), segment_size(2000), KEEP_ALL]).await;
    let (away, mut owner) = (&cluster.nodes[0], cluster.open().await);
    owner.publish_through(5).await;
    away.kill();
    owner.publish_through(95).await;
    owner.delete_through(50).await;
    let status = census::take(&*cluster.broker().await).await.unwrap();
    assert_eq!((status.trouble.under_replicated_segments, status.trouble.overdue_segments), (3, 2));

    away.restart().await.unwrap();
    tend(&cluster, &mut owner, CHECKPOINTS).await;
    assert_whole(&cluster, 50).await;
    assert!((1..=95).all(|sequence| away.disk().find(&Owner::body(sequence)).is_empty() == (sequence <= 50)));
    cluster.nodes[1..].iter().for_each(|node| node.kill());
    owner.assert_holds_through(95).await;
}

#[tokio::test(start_paused = true)]
async fn a_slower_bookie_leaves_nothing_to_repair() {
    let cluster = Cluster::start(3, &[quorums(3, 3, 2), segment_size(2000), KEEP_ALL]).await;
    cluster.nodes[0].set_latency(SECOND / 10);
    let mut owner = cluster.open().await;
    owner.publish_through(5).await;
    owner.run_for(SECOND).await;
    owner.publish_through(20).await;
    owner.until("the seal", |log| log.segments().count() == 1).await;
    owner.run_for(SECOND / 50).await;
    assert_eq!(cluster.segments().await[0].lagging, ["bookie-0"]);
    // Its last answer is on its way, and is all that it takes.
    cluster.nodes[0].freeze();
    owner.run_for(SECOND / 5).await;
    assert!(cluster.segments().await[0].lagging.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_dead_bookie_is_replaced_after_the_delay_and_at_the_rate() {
    for (bookies, ensemble, write, ack) in [(4, 3, 3, 2), (4, 3, 2, 2), (3, 3, 2, 2), (3, 2, 2, 1)] {
        let mut cluster =
            Cluster::start(bookies, &[quorums(ensemble, write, ack), segment_size(50_000), KEEP_ALL]).await;
        cluster.config.repair_rate = 1000;
        let mut owner = cluster.open().await;
        owner.publish_through(600).await;
        let dead = cluster.node(&cluster.segments().await[0].ensembles[0].bookies[0]);
        let is_member =
            async || cluster.segments().await.iter().any(|record| record.members().contains(&dead.id.as_str()));
        dead.kill();
        tend(&cluster, &mut owner, MINUTE - SECOND).await;
        assert!(cluster.segments().await.iter().all(|record| record.other_holders.is_empty()));

        let began = Instant::now();
        while is_member().await {
            tend(&cluster, &mut owner, SECOND).await;
            assert!(began.elapsed() < 10 * MINUTE);
        }
        assert!(began.elapsed() > 30 * SECOND, "{:?} is too fast for over 30,000 bytes", began.elapsed());
        tend(&cluster, &mut owner, 2 * SECOND).await;
        assert_whole(&cluster, 0).await;

        dead.restart().await.unwrap();
        tend(&cluster, &mut owner, 5 * SECOND).await;
        assert_eq!(files(dead).await, 0);
        owner.assert_holds_through(600).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_scrub_finds_damage_that_nobody_reads() {
    let cluster = Cluster::start(2, &[quorums(2, 2, 2), segment_size(2000), KEEP_ALL]).await;
    let mut owner = cluster.open().await;
    owner.publish_through(60).await;
    tend(&cluster, &mut owner, CHECKPOINTS).await;
    cluster.nodes[0].damage(&Owner::body(7));
    cluster.nodes[1].damage(&Owner::body(9));
    cluster.nodes[1].damage(&Owner::body(45));
    tend(&cluster, &mut owner, 6 * MINUTE).await;
    assert_whole(&cluster, 0).await;
}

#[tokio::test(start_paused = true)]
async fn the_scrub_finds_damage_in_an_open_segment() {
    let cluster = Cluster::start(2, &[quorums(2, 2, 2), KEEP_ALL]).await;
    let mut owner = cluster.open().await;
    owner.publish_through(10).await;
    tend(&cluster, &mut owner, CHECKPOINTS).await;
    cluster.nodes[0].damage(&Owner::body(7));
    tend(&cluster, &mut owner, 6 * MINUTE).await;
    assert!(cluster.segments().await[0].last.is_some(), "only a sealed segment is repaired");
    assert_whole(&cluster, 0).await;
}

#[tokio::test(start_paused = true)]
async fn the_audit_finds_a_missing_file_and_wakes_a_closed_log() {
    let cluster = Cluster::start(3, &[quorums(2, 2, 2), segment_size(2000), KEEP_ALL]).await;
    let (broker, mut owner) = (cluster.broker().await, cluster.open().await);
    owner.publish_through(20).await;
    tend(&cluster, &mut owner, CHECKPOINTS).await;
    assert!(!audit::run(&broker).await.unwrap());
    let (record, [bereft, dead]) =
        (cluster.segments().await.remove(0), cluster.ensemble().await.try_into().ok().unwrap());
    bereft.disk().remove(&format!("{}-{}.segment", cluster.log, record.id)).unwrap();
    bereft.kill();
    bereft.restart().await.unwrap();
    assert!(audit::run(&broker).await.unwrap());
    tend(&cluster, &mut owner, 3 * SECOND).await;
    assert_whole(&cluster, 0).await;

    owner.log.release().await.unwrap();
    dead.kill();
    sleep(MINUTE - SECOND).await;
    assert!(!audit::run(&broker).await.unwrap() && cluster.metadata.names(DUE).await.unwrap().is_empty());
    sleep(5 * SECOND).await;
    assert!(audit::run(&broker).await.unwrap() && cluster.metadata.names(DUE).await.unwrap().len() == 1);
}

#[tokio::test(start_paused = true)]
async fn a_wiped_bookie_is_refilled_at_once_and_holds_up_no_deletion() {
    let cluster = Cluster::start(3, &[quorums(3, 3, 2), segment_size(2000), KEEP_ALL]).await;
    let mut owner = cluster.open().await;
    owner.publish_through(70).await;
    cluster.nodes[0].wipe();
    owner.delete_through(20).await;
    cluster.nodes[0].restart().await.unwrap();
    tend(&cluster, &mut owner, 5 * SECOND).await;
    assert_whole(&cluster, 20).await;
    for record in cluster.segments().await {
        assert_eq!(
            (record.holders(), record.before.sequence >= 20),
            (vec!["bookie-0-2", "bookie-1", "bookie-2"], true)
        );
    }
    let holders = geminga_ledger::cluster::deletions::deletions(&cluster.metadata, &cluster.topic)
        .await
        .unwrap()
        .remove(0)
        .holders;
    assert_eq!(holders.iter().map(|holder| holder.is_assumed).collect::<Vec<_>>(), [true, false, false]);
}

#[tokio::test(start_paused = true)]
async fn decommissioning_and_rebalancing_move_single_copies_too() {
    let cluster = Cluster::start(2, &[quorums(1, 1, 1), segment_size(2000), KEEP_ALL]).await;
    let (broker, mut owner) = (cluster.broker().await, cluster.open().await);
    owner.publish_through(410).await;
    assert!(!bookies::can_stop(&broker, "bookie-0", &[]).await.unwrap().can_stop);
    bookies::act(&broker, "bookie-0", BookieAction::Decommission, &[]).await.unwrap();
    assert!(bookies::act(&broker, "bookie-1", BookieAction::Decommission, &[]).await.is_err());
    tend(&cluster, &mut owner, 5 * SECOND).await;
    assert_eq!(census::take(&broker).await.unwrap().bookies[0].state, BookieState::Decommissioned);
    assert_eq!(
        (files(&cluster.nodes[0]).await, bookies::can_stop(&broker, "bookie-0", &[]).await.unwrap().can_stop),
        (0, true)
    );

    bookies::act(&broker, "bookie-0", BookieAction::Recommission, &[]).await.unwrap();
    let plan = rebalance::run(&broker, true).await.unwrap();
    assert_eq!(rebalance::run(&broker, false).await.unwrap(), plan);
    tend(&cluster, &mut owner, 5 * SECOND).await;
    assert_eq!((plan.moves, files(&cluster.nodes[0]).await, files(&cluster.nodes[1]).await), (10, 10, 11));
    owner.assert_holds_through(410).await;

    // An order to discard that comes late finds the copy wanted again.
    let record = cluster.segments().await.remove(0);
    let discarded =
        cluster.node(record.members()[0]).client().discard(SegmentKey { log: cluster.log, segment: record.id });
    assert!(matches!(discarded.await, Err(BookieError::Failed(_))));
}

#[tokio::test(start_paused = true)]
async fn orphans_go_only_on_proof() {
    for has_metadata_gone_back in [false, true] {
        let cluster = Cluster::start(3, &[quorums(3, 3, 2), segment_size(2000), KEEP_ALL]).await;
        let (retired, broker, mut owner) = (&cluster.nodes[0], cluster.broker().await, cluster.open().await);
        owner.publish_through(60).await;
        owner.run_for(SECOND).await;
        sleep(CHECKPOINTS).await;
        retired.kill();
        owner.delete_through(45).await;
        sleep(SECOND).await;
        bookies::act(&broker, "bookie-0", BookieAction::Retire, &[]).await.unwrap();
        tend(&cluster, &mut owner, 3 * SECOND).await;
        assert_eq!(cluster.segments().await.len(), 1);

        if has_metadata_gone_back {
            cluster.metadata.commit(Txn::default().put(NEXT_ID_KEY, &1u64)).await.unwrap();
        }
        retired.restart().await.unwrap();
        sleep(SECOND).await;
        assert_eq!([45, 46].map(|sequence| retired.disk().find(&Owner::body(sequence)).len()), [0, 1]);
        let kept = if has_metadata_gone_back { 2 } else { 0 };
        assert_eq!(
            (files(retired).await, retired.client().status().await.unwrap().orphans.files),
            (kept + 1, kept as u64)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn accepting_loss_seals_at_the_last_readable_entry_and_takes_no_mark_back() {
    let cluster = Cluster::start(5, &[quorums(3, 3, 2), KEEP_ALL]).await;
    let mut old = cluster.open().await;
    let (ahead, behind) = (old.connect("ahead", true).await, old.connect("behind", true).await);
    old.publish_through(10).await;
    let ensemble = cluster.ensemble().await;
    ensemble[0].freeze();
    old.publish_through(20).await;
    let acked = old.log.position_of(15).unwrap();
    old.call(|log| log.cursor_control().acknowledge_entry(ahead, acked, &[], true)).await;
    old.save(ahead).await;
    old.save(behind).await;
    drop(old);
    ensemble.iter().for_each(|node| node.kill());
    ensemble[0].restart().await.unwrap();
    assert!(matches!(cluster.try_open().await.err(), Some(LedgerError::Unrecovered { .. })));

    let mut new = cluster.open_accepting_loss().await;
    assert_eq!(new.log.committed().sequence, 16);
    new.publish_through(18).await;
    for (name, expected) in [("ahead", vec![17, 18]), ("behind", (1..=10).chain(17..=18).collect())] {
        let id = new.log.cursors().find(|(_, other, _)| *other == name).unwrap().0;
        new.log.cursor_control().set_has_consumers(id, true);
        assert_eq!(read_all(&mut new, id).await, (expected, vec![None]));
    }
    tend(&cluster, &mut new, 2 * MINUTE).await;
    assert_whole(&cluster, 0).await;
}

#[tokio::test(start_paused = true)]
async fn an_entry_that_is_damaged_everywhere_is_written_off_by_an_operator_or_if_it_had_one_copy() {
    for copies in [1, 2] {
        let cluster = Cluster::start(
            copies,
            &[quorums(copies as u32, copies as u32, copies as u32), segment_size(2000), KEEP_ALL],
        )
        .await;
        let mut owner = cluster.open().await;
        owner.publish_through(60).await;
        tend(&cluster, &mut owner, CHECKPOINTS).await;
        for sequence in [4, 5, 40] {
            cluster.nodes.iter().for_each(|node| node.damage(&Owner::body(sequence)));
        }
        tend(&cluster, &mut owner, 6 * MINUTE).await;
        assert_eq!(owner.log.assess_losses().await.unwrap().obstacles.len(), if copies == 1 { 0 } else { 2 });
        if copies == 2 {
            owner = cluster.open_accepting_loss().await;
        }
        let reader = owner.connect("reader", false).await;
        let expected = (1..=60).filter(|sequence| ![4, 5, 40].contains(sequence)).collect();
        assert_eq!(read_all(&mut owner, reader).await, (expected, vec![Some(2), Some(1)]));
        tend(&cluster, &mut owner, 3 * SECOND).await;
        assert_whole(&cluster, 0).await;
        owner.delete_through(40).await;
        owner.assert_holds_through(60).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_single_copy_on_a_wiped_disk_is_waited_for_until_its_bookie_is_retired() {
    let cluster = Cluster::start(1, &[KEEP_ALL]).await;
    cluster.open().await.publish_through(5).await;
    cluster.nodes[0].kill();
    assert!(cluster.try_open().await.is_err());
    cluster.nodes[0].wipe();
    cluster.nodes[0].restart().await.unwrap();
    assert!(cluster.try_open().await.is_err(), "the directory may only be unmounted");
    assert!(geminga_bookie::retire(&cluster.metadata, "bookie-0").await.unwrap());
    let mut owner = cluster.open().await;
    owner.publish_through(3).await;
    let reader = owner.connect("reader", false).await;
    assert_eq!(read_all(&mut owner, reader).await, (vec![2, 3], vec![None]));
}

#[tokio::test(start_paused = true)]
async fn a_late_acknowledgement_of_a_lost_entry_leaves_the_cursor_sound() {
    let cluster = Cluster::start(1, &[segment_size(2000), KEEP_ALL]).await;
    let mut owner = cluster.open().await;
    let id = owner.connect("billing", true).await;
    owner.publish_through(20).await;
    let [cumulative, late] = [12, 15].map(|sequence| owner.log.position_of(sequence).unwrap());
    owner.call(|log| log.cursor_control().acknowledge_entry(id, cumulative, &[], true)).await;
    tend(&cluster, &mut owner, CHECKPOINTS).await;
    (11..=18).for_each(|sequence| cluster.nodes[0].damage(&Owner::body(sequence)));
    tend(&cluster, &mut owner, 6 * MINUTE).await;
    owner.call(|log| log.cursor_control().acknowledge_entry(id, late, &[], false)).await;
    owner.save(id).await;

    let mut owner = cluster.open().await;
    let id = owner.log.cursors().next().unwrap().0;
    owner.log.cursor_control().set_has_consumers(id, true);
    assert_eq!(read_all(&mut owner, id).await.0, [19, 20]);
}

#[tokio::test(start_paused = true)]
async fn an_open_segment_of_striped_single_copies_is_recovered_around_a_lost_entry() {
    let cluster = Cluster::start(3, &[quorums(3, 1, 1), KEEP_ALL]).await;
    let mut owner = cluster.open().await;
    owner.append(1..=9);
    owner.commit_through(9).await;
    drop(owner);
    sleep(CHECKPOINTS).await;
    let holder = cluster.ensemble().await[1].clone();
    holder.damage(&Owner::body(2));
    holder.kill();
    holder.restart().await.unwrap();

    let mut owner = cluster.open().await;
    tend(&cluster, &mut owner, 6 * MINUTE).await;
    let reader = owner.connect("reader", false).await;
    assert_eq!(read_all(&mut owner, reader).await, (vec![1, 3, 4, 5, 6, 7, 8, 9], vec![Some(1)]));
}

#[tokio::test(start_paused = true)]
async fn a_start_by_time_takes_in_a_whole_loss() {
    let cluster = Cluster::start(1, &[segment_size(2000), KEEP_ALL]).await;
    let mut owner = cluster.open().await;
    // Only the stamps after the loss say that a producer's clock was ahead.
    let ahead = owner.log.now() + 3_600_000;
    for sequence in 1..=60 {
        let publish_time = if sequence == 5 { ahead } else { 0 };
        let body = Owner::body(sequence);
        owner.log.writer().append(geminga_ledger::NewEntry { body, messages: 1, publish_time, ..Default::default() });
    }
    owner.commit_through(60).await;
    tend(&cluster, &mut owner, CHECKPOINTS).await;
    (4..=7).for_each(|sequence| cluster.nodes[0].damage(&Owner::body(sequence)));
    tend(&cluster, &mut owner, 6 * MINUTE).await;
    assert_eq!(owner.call(|log| log.reader().start_before(Target::Time(ahead))).await.sequence, 3);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_log_goes_although_its_open_segment_cannot_be_recovered() {
    let cluster = Cluster::start(3, &[quorums(3, 2, 2), KEEP_ALL]).await;
    cluster.open().await.publish_through(10).await;
    cluster.nodes[1..].iter().for_each(|node| node.kill());
    let broker = cluster.broker().await;
    for id in ["bookie-1", "bookie-2"] {
        bookies::act(&broker, id, BookieAction::RetireAcceptingLoss, &[]).await.unwrap();
    }
    assert!(cluster.try_open().await.is_err());

    // As for a copy or a view that was abandoned while it was being filled.
    let (key, is_deleted) = (epoch_key(cluster.log), [6 << 3, 1]);
    let value = [&cluster.metadata.get(&key).await.unwrap().unwrap().value[..], &is_deleted].concat();
    cluster.metadata.commit(Txn::default().with(Operation::Put { key, value, lease: None })).await.unwrap();
    let rules = |_: &_| Ok(cluster.rules());
    let log = UnnamedLog::open(&cluster.broker().await, cluster.log, &rules).await.unwrap().unwrap();
    assert_eq!((log.serve(true).await, files(&cluster.nodes[0]).await), (Ok(None), 0));
}
