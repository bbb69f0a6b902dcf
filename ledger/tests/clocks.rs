//! A doubtful clock means keep, and only for as long as the doubt lasts.

mod harness;

use std::sync::Arc;
use std::time::Duration;

use geminga_wire::admin::{Policy, Retention};
use geminga_wire::clock::{Clock, SimulatedClock};
use geminga_wire::units::{DAY, HOUR};
use harness::{Cluster, Owner};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

fn kept_for_an_hour() -> Policy {
    Policy::Retention(Retention::new(Some(60 * MINUTE), None))
}

async fn open_a_day_ahead(cluster: &Cluster) -> Owner {
    let clock = Arc::new(SimulatedClock::starting_at(cluster.clock.now() + DAY));
    cluster.open_on(cluster.broker_with(cluster.metadata.clone(), clock).await).await.unwrap()
}

async fn entries_on_disk(cluster: &Cluster, segment: u64) -> usize {
    cluster.nodes[0].entries(cluster.log, segment).await.len()
}

#[tokio::test(start_paused = true)]
async fn a_jump_of_every_clock_is_believed_after_ten_minutes() {
    let cluster = Cluster::start(1, &[kept_for_an_hour()]).await;
    let mut owner = cluster.open().await;
    owner.publish_through(5).await;
    cluster.clock.jump(DAY as i64);
    owner.run_for(10 * MINUTE - SECOND).await;
    assert_eq!(owner.log.fence().sequence, 0);
    owner.until("the fence", |log| log.fence().sequence == 5).await;
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_no_bookie_vouches_for_deletes_nothing() {
    for dies_first in [true, false] {
        let cluster = Cluster::start(1, &[kept_for_an_hour()]).await;
        cluster.open().await.publish_through(5).await;
        // This seals the segment, so that the next owner needs no bookie.
        cluster.open().await;
        if dies_first {
            cluster.nodes[0].kill();
        }
        let mut owner = open_a_day_ahead(&cluster).await;
        cluster.nodes[0].kill();
        owner.run_for(MINUTE).await;
        assert_eq!(owner.log.fence().sequence, 0, "{dies_first}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_runs_ahead_does_not_cut_the_delete_delay_short() {
    let mut cluster = Cluster::start(1, &[Policy::Retention(Retention::NONE)]).await;
    cluster.config.delete_delay = HOUR;
    let mut owner = cluster.open().await;
    owner.publish_through(5).await;
    owner.until("the fence", |log| log.fence().sequence == 5).await;
    let segment = cluster.segments().await[0].id;
    open_a_day_ahead(&cluster).await.run_for(MINUTE).await;
    assert_eq!(entries_on_disk(&cluster, segment).await, 5);
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_ran_ahead_does_not_put_off_the_erasure() {
    let mut cluster = Cluster::start(1, &[Policy::Retention(Retention::NONE)]).await;
    cluster.config.delete_delay = 10_000;
    let mut owner = open_a_day_ahead(&cluster).await;
    owner.publish_through(5).await;
    owner.until("the fence", |log| log.fence().sequence == 5).await;
    let segment = cluster.segments().await[0].id;

    let mut owner = cluster.open().await;
    owner.run_for(9 * SECOND).await;
    assert_eq!(entries_on_disk(&cluster, segment).await, 5);
    owner.run_for(2 * SECOND).await;
    assert_eq!(entries_on_disk(&cluster, segment).await, 0);
}

/// The log's first five entries are stamped a day ahead, by a clock that is then put right.
async fn put_back_by_a_day(cluster: &Cluster) -> Owner {
    cluster.clock.jump(DAY as i64);
    let mut owner = cluster.open().await;
    owner.run_for(11 * MINUTE).await;
    owner.publish_through(5).await;
    cluster.clock.jump(-(DAY as i64));
    owner.run_for(11 * MINUTE).await;
    owner
}

#[tokio::test(start_paused = true)]
async fn entries_age_from_when_they_came_although_earlier_stamps_lie_in_the_future() {
    let cluster = Cluster::start(1, &[kept_for_an_hour()]).await;
    let mut owner = put_back_by_a_day(&cluster).await;
    owner.run_for(30 * MINUTE).await;
    owner.publish_through(10).await;
    let mut owner = cluster.open().await;
    for (wait, fence) in [(28, 0), (2, 5), (29, 5), (2, 10)] {
        owner.run_for(wait * MINUTE).await;
        assert_eq!(owner.log.fence().sequence, fence);
    }
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_was_wrongly_put_back_makes_nothing_older_when_it_is_put_right() {
    let cluster = Cluster::start(1, &[kept_for_an_hour()]).await;
    let mut owner = put_back_by_a_day(&cluster).await;
    cluster.clock.jump(DAY as i64);
    owner.run_for(30 * MINUTE).await;
    assert_eq!(owner.log.fence().sequence, 0);
    owner.run_for(45 * MINUTE).await;
    assert_eq!(owner.log.fence().sequence, 5);
}

#[tokio::test(start_paused = true)]
async fn a_late_erasure_covers_what_was_stored_before_it_during_a_doubt() {
    let cluster = Cluster::start(1, &[kept_for_an_hour()]).await;
    let mut owner = cluster.open().await;
    let bound = cluster.clock.now() + 60_000;
    cluster.clock.jump(DAY as i64);
    owner.run_for(SECOND).await;
    owner.publish_through(5).await;
    owner.run_for(11 * MINUTE).await;
    owner.publish_through(8).await;
    assert_eq!(owner.call(|log| log.erasure_bounds(Some(bound))).await.through, 5);
}
