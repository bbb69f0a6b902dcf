//! When a TTL takes effect, in simulated time.

mod harness;

use std::collections::BTreeSet;
use std::time::Duration;

use geminga_wire::admin::Policy;
use harness::*;
use tokio::time::Instant;

const MOMENT: Duration = Duration::from_millis(10);

#[tokio::test(start_paused = true)]
async fn an_expired_entry_stops_no_consumer_while_a_revoked_broker_is_waited_for() {
    let cluster = Cluster::start(1, &[KEEP_NONE, Policy::MessageTtl(3000)]).await;
    let broker = cluster.broker().await;
    let mut owner = cluster.open_on(broker.clone()).await.unwrap();
    let id = owner.connect("s", true).await;
    owner.publish_through(1).await;
    broker.set_awaits_revoked(true);
    owner.run_for(4 * SECOND).await;
    owner.publish_through(2).await;
    assert_eq!([owner.is_delivered(id, 1).await, owner.is_delivered(id, 2).await], [false, true]);
    owner.run_for(SECOND).await;
    assert_eq!((owner.log.fence().sequence, owner.log.cursor(id).unwrap().expired_messages()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_send_just_before_a_deadline_does_not_put_it_off() {
    let cluster = Cluster::start(1, &[KEEP_NONE, Policy::MessageTtl(3000)]).await;
    let mut owner = cluster.open().await;
    owner.connect("s", true).await;
    let sent_at = Instant::now();
    owner.publish_through(1).await;
    owner.run_for(3 * SECOND - 10 * MOMENT).await;
    owner.publish_through(2).await;
    owner.until("the fence", |log| log.fence().sequence == 1).await;
    assert!((3 * SECOND..3 * SECOND + 5 * MOMENT).contains(&sent_at.elapsed()), "{:?}", sent_at.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_expires_all_the_time_moves_its_fence_every_400_ms() {
    let cluster = Cluster::start(1, &[KEEP_NONE, Policy::MessageTtl(1000)]).await;
    let (mut owner, mut fences) = (cluster.open().await, BTreeSet::new());
    owner.connect("s", true).await;
    for sequence in 1..=500 {
        owner.append(sequence..=sequence);
        owner.run_for(MOMENT).await;
        fences.insert(owner.log.fence().sequence);
    }
    assert!((10..=12).contains(&fences.len()), "{fences:?}");
}
