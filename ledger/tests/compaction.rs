//! Compacted views, deduplication and delayed entries, across owners and under the deleter.

mod harness;

use std::collections::BTreeMap;
use std::sync::Arc;

use geminga_ledger::keys::PENDING_DELETIONS;
use geminga_ledger::{Appended, CompactionStatus, Cut, ManagedLog, NewEntry, ProducerSequence, UnnamedLog};
use geminga_wire::Position;
use geminga_wire::admin::{Cause, HoldReason, Policy, PolicyChange, Retention, Target};
use geminga_wire::pulsar::{MessageMetadata, Payload};
use harness::*;

fn message(metadata: MessageMetadata, value: &str) -> NewEntry {
    NewEntry { body: Payload::encode(&metadata, value.as_bytes()), messages: 1, ..NewEntry::default() }
}

async fn put(owner: &mut Owner, keys: impl IntoIterator<Item = u32>, value: &str) {
    let keyed = |key: u32| MessageMetadata { partition_key: Some(key.to_string()), ..MessageMetadata::default() };
    let last = keys.into_iter().map(|key| owner.log.writer().append(message(keyed(key), value))).max().unwrap();
    owner.commit_through(last).await;
}

async fn compact(owner: &mut Owner) {
    assert!(owner.log.compact());
    owner.until("the compaction", |log| *log.compaction_status() == CompactionStatus::Done).await;
}

/// Each key's position and value.
async fn view_from(owner: &mut Owner, from: Position) -> BTreeMap<u32, (Position, String)> {
    let (id, mut reader, mut table) = (owner.connect("table", false).await, None, BTreeMap::new());
    while let Some((position, entry)) = owner.call(|log| log.view().fetch(id, &mut reader, from)).await {
        let payload = Payload::parse(entry.body).unwrap();
        let key = payload.metadata::<MessageMetadata>().unwrap().partition_key().parse().unwrap();
        assert_eq!(table.insert(key, (position, String::from_utf8(payload.content().into()).unwrap())), None);
    }
    owner.log.cursor_control().delete(id);
    table
}

async fn values(owner: &mut Owner) -> Vec<(u32, String)> {
    view_from(owner, Position { segment: 0, entry: 0 })
        .await
        .into_iter()
        .map(|(key, (_, value))| (key, value))
        .collect()
}

/// As the scheduler does. Returns how many segment files are left.
async fn finish_pending_deletions(cluster: &Cluster) -> usize {
    while let Some(log) = cluster.metadata.names(PENDING_DELETIONS).await.unwrap().pop() {
        let (context, rules) = (cluster.broker().await, cluster.rules());
        let rules = |_: &_| Ok(rules.clone());
        let opened = UnnamedLog::open(&context, u64::from_str_radix(&log, 16).unwrap(), &rules).await;
        assert_eq!(opened.unwrap().unwrap().serve(true).await, Ok(None));
    }
    cluster.nodes[0].client().usage().await.unwrap().segments.len()
}

#[tokio::test(start_paused = true)]
async fn a_view_outlives_ttl_and_retention_and_is_replaced_whole() {
    let cluster = Cluster::start(1, &[KEEP_NONE, Policy::MessageTtl(2000)]).await;
    let mut owner = cluster.open().await;
    owner.connect("idle", true).await;
    put(&mut owner, 0..2000, "old").await;
    let middle = owner.log.position_of(1500).unwrap();
    compact(&mut owner).await;
    put(&mut owner, 1000..3000, "new").await;
    put(&mut owner, 0..10, "").await;
    owner.run_for(CHECKPOINTS).await;
    assert_eq!(
        (
            owner.log.fence().sequence,
            owner.call(|log| log.report().explain(&|remedy| format!("{remedy:?}"))).await.held_by[0].reason
        ),
        (2000, HoldReason::Compaction)
    );
    assert_eq!(view_from(&mut owner, middle).await.first_key_value(), Some((&1499, &(middle, "old".into()))));

    let mut owner = cluster.open().await;
    compact(&mut owner).await;
    owner.run_for(CHECKPOINTS).await;
    let expected: Vec<_> = (10..3000).map(|key| (key, if key < 1000 { "old" } else { "new" }.to_owned())).collect();
    assert_eq!((owner.log.fence().sequence, finish_pending_deletions(&cluster).await), (4010, 1));
    assert_eq!(values(&mut cluster.open().await).await, expected);

    let mut owner = cluster.open().await;
    owner.log.mark_deleted(owner.log.gate().order().unwrap(), &cluster.rules(), None, None).await.unwrap();
    assert_eq!(finish_pending_deletions(&cluster).await, 0);
    assert!(cluster.metadata.names("/logs/").await.unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn hard_retention_takes_keys_from_the_view_by_their_own_age() {
    let cluster = Cluster::start(1, &[Policy::CompactionThreshold(1)]).await;
    let mut owner = cluster.open().await;
    put(&mut owner, 0..5, "early").await;
    owner.run_for(MINUTE).await;
    put(&mut owner, 5..8, "late").await;
    owner.run_for(10 * SECOND).await;
    assert_eq!(values(&mut owner).await.len(), 8);

    let (slow, mut reader) = (owner.connect("slow", false).await, None);
    let (first, _) =
        owner.call(|log| log.view().fetch(slow, &mut reader, Position { segment: 0, entry: 0 })).await.unwrap();
    let through = owner.log.committed();
    owner.log.view().pass_compacted(slow, through);
    let hard = Policy::Retention(Retention::new(Some(MINUTE), None).with_hard(true));
    cluster.commit_policies(cluster.rules().change(&[PolicyChange::Set(hard)]).unwrap()).await;
    owner.log.set_rules(Ok(cluster.rules()));
    owner.run_for(SECOND).await;
    assert_eq!(values(&mut owner).await, [5, 6, 7].map(|key| (key, "late".to_owned())));
    owner.call(|log| log.view().fetch(slow, &mut reader, Position { entry: 1, ..first })).await;
    assert_eq!(
        owner
            .log
            .cursor_control()
            .offer_gaps(slow)
            .iter()
            .map(|gap| (gap.messages, gap.last.entry))
            .collect::<Vec<_>>(),
        [(Some(4), 4)]
    );
    owner.run_for(MINUTE).await;
    assert_eq!((values(&mut owner).await, finish_pending_deletions(&cluster).await), (vec![], 0));
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_moment_of_a_compaction_leaves_one_whole_view() {
    for millis in (0..120).step_by(5) {
        let cluster = Cluster::start(1, &[KEEP_NONE, Policy::CompactionThreshold(1 << 30)]).await;
        cluster.nodes[0].set_latency(SECOND / 100);
        let mut owner = cluster.open().await;
        put(&mut owner, 0..4, "old").await;
        compact(&mut owner).await;
        put(&mut owner, 2..6, "new").await;
        owner.log.compact();
        owner.run_for(millis * SECOND / 1000).await;
        drop(owner);

        let mut owner = cluster.open().await;
        compact(&mut owner).await;
        owner.run_for(CHECKPOINTS).await;
        let values: Vec<_> = values(&mut owner).await.into_iter().map(|(_, value)| value).collect();
        assert_eq!((values.join(" "), finish_pending_deletions(&cluster).await), ("old old new new new new".into(), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_truncation_at_any_moment_of_a_compaction_leaves_nothing_in_the_view() {
    for millis in (0..120).step_by(5) {
        let cluster = Cluster::start(1, &[KEEP_NONE, Policy::CompactionThreshold(1 << 30)]).await;
        cluster.nodes[0].set_latency(SECOND / 100);
        let mut owner = cluster.open().await;
        put(&mut owner, 0..4, "old").await;
        compact(&mut owner).await;
        put(&mut owner, 2..6, "new").await;
        owner.log.compact();
        owner.run_for(millis * SECOND / 1000).await;
        let in_view = owner.call(|log| log.cut_view_before(Target::Latest)).await.unwrap();
        let cuts = [Cut::View(in_view), Cut::Log(owner.log.committed(), Cause::Trim)];
        let tickets = cuts.map(|cut| owner.log.cut(owner.log.gate().order().unwrap(), None, cut));
        owner.until("the truncation", |log| tickets.iter().all(|ticket| log.is_durable(*ticket))).await;
        owner.until("the compaction", |log| *log.compaction_status() == CompactionStatus::Done).await;
        assert_eq!(values(&mut owner).await, [], "after {millis} ms");
        owner.run_for(CHECKPOINTS).await;
        assert_eq!(finish_pending_deletions(&cluster).await, 0, "after {millis} ms");
    }
}

fn send(log: &mut ManagedLog, id: i64) -> Option<u64> {
    let producer: Arc<str> = "p".into();
    let metadata = MessageMetadata { producer_name: "p".into(), sequence_id: id as u64, ..MessageMetadata::default() };
    match log
        .writer()
        .append_once(message(metadata, "x"), ProducerSequence { producer: &producer, first_id: id, last_id: Some(id) })
    {
        Appended::Stored(sequence) => Some(sequence),
        Appended::Duplicate => None,
        Appended::SendAgain | Appended::Broken => panic!("it is no chunk"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_producers_last_id_is_known_after_a_crash_and_only_for_what_was_stored() {
    for pause in [0, 15] {
        let cluster = Cluster::start(1, &[KEEP_NONE, Policy::Deduplication(true)]).await;
        let mut owner = cluster.open().await;
        assert_eq!([0, 1, 1, 5, 3].map(|id| send(&mut owner.log, id)), [Some(1), Some(2), None, Some(3), None]);
        owner.commit_through(3).await;
        owner.run_for(pause * SECOND).await;
        assert_eq!(owner.log.fence().sequence, if pause == 0 { 0 } else { 3 });

        let mut owner = cluster.open().await;
        assert_eq!((owner.log.writer().last_sequence_id("p").0, send(&mut owner.log, 5)), (5, None));
        cluster.nodes[0].kill();
        assert_eq!(send(&mut owner.log, 6), Some(4));
        owner.get("the refusal", |log| log.writer().take_refusal()).await;
        cluster.nodes[0].restart().await.unwrap();
        assert_eq!(send(&mut owner.log, 6), Some(4));
    }
}

#[tokio::test(start_paused = true)]
async fn a_delayed_entry_has_its_ttl_from_its_due_time() {
    let cluster = Cluster::start(1, &[KEEP_NONE, Policy::MessageTtl(3000)]).await;
    let mut owner = cluster.open().await;
    owner.connect("s", true).await;
    let now = owner.log.now();
    for sequence in 1..=2000 {
        let due = [(700, 1000), (1200, 20_000), (1800, 8000)]
            .into_iter()
            .find(|(at, _)| *at == sequence)
            .map(|(_, delay)| now + delay);
        owner.log.writer().append(NewEntry { body: Owner::body(sequence), messages: 1, due, ..NewEntry::default() });
    }
    owner.commit_through(2000).await;
    owner.run_for(SECOND).await;

    let mut owner = cluster.open().await;
    let id = owner.log.cursors().next().unwrap().0;
    owner.log.cursor_control().set_has_consumers(id, true);
    owner.run_for(8 * SECOND).await;
    let hold = owner.call(|log| log.report().explain(&|remedy| format!("{remedy:?}"))).await.held_by.remove(0);
    assert_eq!((owner.log.fence().sequence, hold.releases_at), (1199, Some(now + 20_000)));
    assert!(hold.detail.contains("is delayed"), "{}", hold.detail);
    for (sequence, is_alive) in [(1201, false), (1800, true), (1200, true)] {
        assert_eq!(owner.is_delivered(id, sequence).await, is_alive, "{sequence}");
    }
    owner.run_for(CHECKPOINTS).await;
    assert_eq!((owner.log.fence().sequence, owner.log.cursor(id).unwrap().expired_messages()), (2000, 2000));
}

#[tokio::test(start_paused = true)]
async fn a_lost_segment_ends_no_lower_than_what_the_view_has_seen_of_it() {
    let cluster = Cluster::start(1, &[KEEP_ALL]).await;
    let mut owner = cluster.open().await;
    put(&mut owner, 0..5, "value").await;
    compact(&mut owner).await;
    let (end, segment) = (owner.log.committed(), owner.log.position_of(1).unwrap().segment);
    drop(owner);
    cluster.nodes[0].kill();
    geminga_bookie::disk::Disk::remove(&cluster.nodes[0].disk(), &format!("{}-{segment}.segment", cluster.log))
        .unwrap();
    cluster.nodes[0].restart().await.unwrap();

    let recovered = cluster.open().await.log.committed();
    assert_eq!((recovered.messages, recovered.bytes), (5, end.bytes));
}

#[tokio::test(start_paused = true)]
async fn a_log_that_has_just_been_compacted_has_nothing_left_to_do() {
    let cluster = Cluster::start(1, &[KEEP_ALL]).await;
    let mut owner = cluster.open().await;
    put(&mut owner, 0..5, "value").await;
    compact(&mut owner).await;
    owner.until("the log to be idle", |log| log.next_due().is_none()).await;
}
