//! Metadata that goes back to a backup, while the bookies keep what happened since.

mod harness;

use geminga_ledger::cluster::bookies;
use geminga_ledger::{LedgerError, restore};
use geminga_metadata::{Item, Operation, Txn};
use geminga_wire::admin::{BookieAction, Policy, PolicyChange, Retention};
use geminga_wire::clock::Clock;
use harness::*;

async fn back_up(cluster: &Cluster) -> Vec<Item> {
    let mut items = cluster.metadata.list_all("/").await.unwrap().items;
    items.retain(|item| !item.key.contains("/bookies/live/"));
    items
}

/// Every bookie restarts, and those that are `late` stay down.
async fn restore(cluster: &Cluster, backup: Vec<Item>, late: &[usize]) {
    cluster.nodes.iter().for_each(|node| node.kill());
    cluster.metadata.commit(Txn::default().delete_prefix("/")).await.unwrap();
    for Item { key, value, .. } in restore::adapt(backup, cluster.clock.now()).unwrap() {
        cluster.metadata.commit(Txn::default().with(Operation::Put { key, value, lease: None })).await.unwrap();
    }
    cluster.commit_policies(Txn::default().put("/policies/touched", &0u64)).await;
    for (_, node) in cluster.nodes.iter().enumerate().filter(|(number, _)| !late.contains(number)) {
        node.restart().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn no_fence_goes_back_although_a_bookie_missed_it() {
    for (copies, ack_quorum) in [(1, 1), (2, 2), (3, 2)] {
        for (fence, one_missed_it) in [(7, false), (20, false), (40, true), (45, true), (50, false)] {
            let cluster =
                Cluster::start(copies as usize, &[quorums(copies, copies, ack_quorum), segment_size(2000), KEEP_ALL])
                    .await;
            let mut owner = cluster.open().await;
            owner.publish_through(50).await;
            owner.run_for(SECOND).await;
            let backup = back_up(&cluster).await;
            if one_missed_it && copies > 1 {
                cluster.nodes[0].kill();
            }
            owner.delete_through(fence).await;
            owner.run_for(CHECKPOINTS).await;
            let highest_id = cluster.segments().await.last().map_or(0, |record| record.id);
            drop(owner);

            restore(&cluster, backup, &[]).await;
            let mut owner = cluster.open().await;
            let end = 50;
            assert_eq!(owner.log.fence().sequence, fence, "{copies} copies");
            owner.assert_holds_through(end).await;
            owner.publish_through(end + 1).await;
            assert!(owner.log.position_of(end + 1).unwrap().segment > highest_id);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_has_moved_is_not_taken_for_a_deleted_one() {
    for copies in [1, 2] {
        let cluster = Cluster::start(
            copies + 1,
            &[quorums(copies as u32, copies as u32, copies as u32), segment_size(2000), KEEP_ALL],
        )
        .await;
        let (broker, mut owner) = (cluster.broker().await, cluster.open().await);
        let spare = format!("bookie-{copies}");
        bookies::act(&broker, &spare, BookieAction::Decommission, &[]).await.unwrap();
        owner.run_for(SECOND).await;
        owner.publish_through(50).await;
        bookies::act(&broker, &spare, BookieAction::Recommission, &[]).await.unwrap();
        let backup = back_up(&cluster).await;
        bookies::act(&broker, "bookie-0", BookieAction::Decommission, &[]).await.unwrap();
        tend(&cluster, &mut owner, 5 * SECOND).await;
        assert_eq!(cluster.nodes[0].client().usage().await.unwrap().segments, []);
        drop(owner);

        restore(&cluster, backup, &[copies]).await;
        assert!(matches!(cluster.try_open().await.err(), Some(LedgerError::Unsurveyed(_))));
        cluster.nodes[copies].restart().await.unwrap();
        let mut owner = cluster.open().await;
        assert_eq!(owner.log.fence().sequence, 0);
        owner.assert_holds_through(50).await;
        tend(&cluster, &mut owner, 5 * SECOND).await;
        cluster.nodes[copies].kill();
        owner.assert_holds_through(50).await;
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_deleted_until_half_of_the_bookies_have_compared_marks() {
    let cluster = Cluster::start(3, &[quorums(3, 3, 2), KEEP_ALL]).await;
    cluster.open().await.publish_through(5).await;
    // This seals the segment, so that the next owner needs no bookie.
    cluster.open().await;
    let keep_nothing = PolicyChange::Set(Policy::Retention(Retention::NONE));
    cluster.commit_policies(cluster.rules().change(&[keep_nothing]).unwrap()).await;
    cluster.nodes[1..].iter().for_each(|node| node.kill());
    let mut owner = cluster.open().await;
    owner.run_for(MINUTE).await;
    assert_eq!(owner.log.fence().sequence, 0);
    cluster.nodes[1].restart().await.unwrap();
    owner.until("the fence", |log| log.fence().sequence == 5).await;
}

#[tokio::test(start_paused = true)]
async fn a_stale_file_of_the_last_deleted_segment_is_no_loss() {
    let cluster = Cluster::start(1, &[KEEP_ALL]).await;
    let mut owner = cluster.open().await;
    owner.publish_through(10).await;
    owner.run_for(CHECKPOINTS).await;
    drop(owner);
    let stale = cluster.nodes[0].disk();
    cluster.nodes[0].kill();
    cluster.nodes[0].restart().await.unwrap();
    let mut owner = cluster.open().await;
    owner.delete_through(10).await;
    owner.run_for(CHECKPOINTS).await;
    assert!(cluster.segments().await.is_empty());
    let backup = back_up(&cluster).await;
    drop(owner);

    cluster.nodes[0].put_back(stale);
    restore(&cluster, backup, &[]).await;
    let owner = cluster.open().await;
    assert_eq!((owner.log.committed().sequence, cluster.segments().await), (10, Vec::new()));
}

/// Its stored mark holds the fence, however far the cursor itself has come.
#[tokio::test(start_paused = true)]
async fn a_cursor_that_a_restore_moves_is_stored_without_any_append() {
    let cluster = Cluster::start(1, &[Policy::Deduplication(true), KEEP_ALL]).await;
    let key = geminga_ledger::keys::log_prefix(cluster.log) + "cursors/__deduplication";
    let stored = async || cluster.metadata.get(&key).await.unwrap().unwrap().value;
    let mut owner = cluster.open().await;
    owner.publish_through(10).await;
    owner.run_for(2 * SECOND).await;
    let (backup, at_backup) = (back_up(&cluster).await, stored().await);
    owner.publish_through(20).await;
    owner.delete_through(20).await;
    owner.run_for(CHECKPOINTS).await;
    drop(owner);

    restore(&cluster, backup, &[]).await;
    let mut owner = cluster.open().await;
    owner.run_for(2 * SECOND).await;
    assert_eq!(owner.log.fence().sequence, 20);
    assert_ne!(stored().await, at_backup);
}

#[tokio::test(start_paused = true)]
async fn a_sweep_that_a_restore_overtakes_deletes_no_object() {
    use geminga_bookie::records::{RESTORED_KEY, RestoreRecord};
    use geminga_wire::admin::{OffloadThreshold, Policy};

    for is_overtaken in [false, true] {
        let offload = Policy::OffloadThreshold(OffloadThreshold::new(Some(0), None));
        let mut cluster =
            Cluster::start(1, &[quorums(1, 1, 1), KEEP_ALL, offload, Policy::OffloadDeletionLag(0)]).await;
        let store = std::sync::Arc::new(distant::Distant::default());
        cluster.config.offload.objects = Some(store.clone());
        cluster.open().await.publish_through(10).await;
        cluster.open().await.until("all is cold", |log| log.cold_bytes() == log.committed().bytes).await;
        // As from an earlier upload of the segment, which was given up.
        let stray = format!("{:016x}/{:016x}/{:016x}-{:016x}", cluster.log, cluster.segments().await[0].id, 1, 0);
        store.0.lock().insert(stray.clone(), "x".into());

        let broker = cluster.broker().await;
        broker.await_confirmation().await;
        let restore = async {
            // By then the sweep has its permit, and has yet to list the segment's objects.
            tokio::time::sleep(std::time::Duration::from_millis(75)).await;
            if is_overtaken {
                let txn = geminga_metadata::Txn::default().put(RESTORED_KEY, &RestoreRecord::default());
                cluster.metadata.commit(txn).await.unwrap();
            }
        };
        let (removed, ()) = tokio::join!(geminga_ledger::cluster::sweep::sweep(&broker), restore);
        assert_eq!((removed.unwrap(), store.0.lock().contains_key(&stray)), ((!is_overtaken).into(), is_overtaken));
    }
}

#[tokio::test(start_paused = true)]
async fn a_share_that_a_narrowed_stripe_gave_to_others_is_copied_back() {
    let cluster = Cluster::start(3, &[quorums(3, 1, 1), KEEP_ALL]).await;
    cluster.open().await.publish_through(20).await;
    let (broker, mut owner) = (cluster.broker().await, cluster.open().await);
    tend(&cluster, &mut owner, 5 * SECOND).await;
    let (backup, segment) = (back_up(&cluster).await, cluster.segments().await[0].id);
    let share = cluster.nodes[0].entries(cluster.log, segment).await;
    bookies::act(&broker, "bookie-0", BookieAction::Decommission, &[]).await.unwrap();
    tend(&cluster, &mut owner, 5 * SECOND).await;
    assert_eq!(cluster.nodes[0].client().usage().await.unwrap().segments, []);
    drop(owner);

    restore(&cluster, backup, &[]).await;
    tend(&cluster, &mut cluster.open().await, 10 * SECOND).await;
    assert_eq!(cluster.nodes[0].entries(cluster.log, segment).await, share);
}
