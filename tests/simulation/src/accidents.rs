//! What operators do by accident, or after one: metadata that goes back, a missing mount, a wrong clock.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use geminga_ledger::restore::adapt;
use geminga_metadata::{Backup, Engine, MemoryStorage, Metadata};
use geminga_wire::admin::{PolicyKind, Scope};
use geminga_wire::units::DAY;

use crate::chance::{one_in, pick, spread};
use crate::drive::Drive;
use crate::faults::{Fault, duration, give_back, kill, outage, take};
use crate::machine::{Machine, Role, true_time};
use crate::operator::{admin, insist};
use crate::run::on_a_client;
use crate::trace::{self, sleep};
use crate::world::world;
use crate::{abroad, nodes, rebuild};

fn servers(roles: &[Role]) -> Vec<&'static Machine> {
    roles.iter().flat_map(|role| world().all(*role)).collect()
}

/// Waits until no other fault has any of them.
async fn take_all(machines: &[&'static Machine]) {
    while machines.iter().any(|machine| machine.state.lock().is_taken) {
        sleep(20).await;
    }
    machines.iter().for_each(|machine| assert!(take(machine)));
}

/// Metadata goes back to an earlier time: by a copy of its directory that is put back, a restore or a rebuild.
pub async fn go_back(fault: Fault) {
    // Only a backup says from where messages go to the other cluster.
    let has_backup = fault != Fault::Rebuild || world().plan.has_replication() || fastrand::bool();
    let (is_restore, mut is_last) = (fault != Fault::Rollback, false);
    let Some(marks) = world().oracle().marks_of_settled_bookies() else { return };
    if std::mem::replace(&mut world().harm.lock().is_restoring, true) {
        return;
    }
    note!(info, "metadata is copied");
    let copy = world().metadata_storage.copy();
    sleep(spread(200, 12_000)).await;
    if have_all_risen(&marks).await {
        let everyone = servers(&[Role::Metadata, Role::Bookie, Role::Broker]);
        let stopped = if is_restore || one_in(3) { &everyone[..] } else { &everyone[..1] };
        take_all(stopped).await;
        let loses_power = fastrand::bool();
        stopped.iter().for_each(|machine| kill(machine, loses_power));
        // Nothing can take back what the offload store has been asked to do.
        while world().bucket.lock().calls_under_way > 0 || (is_restore && world().last_late_packet() > trace::now()) {
            sleep(100).await;
        }
        note!(info, "metadata goes back by a {fault:?}; there is a copy: {has_backup}");
        let (copy, what) = match fault {
            Fault::Rollback => (copy, "rollbacks"),
            Fault::Restore => (restored_from(backup_of(&copy).await).await, "restores"),
            _ => (rebuild::begin(backup_of(&copy).await, has_backup).await, "rebuilds"),
        };
        trace::count(what);
        world().metadata_storage.put_back(&copy);
        world().oracle().is_about_to_go_back = true;
        let (rebuilder, others): (Vec<_>, Vec<_>) =
            stopped.iter().partition(|machine| fault == Fault::Rebuild && machine.name == "broker0");
        join_all(others.into_iter().map(|machine| give_back(machine, loses_power, spread(10, 4000), || ()))).await;
        for machine in rebuilder {
            rebuild::finish_on(machine, has_backup).await;
            // What is written before the policies are set again may have fewer copies than the plan counts on.
            is_last = !has_backup;
            world().harm.lock().has_lost_the_time = !has_backup;
        }
        sleep(spread(100, 10_000)).await;
        on_a_client(resume_deletion());
        while world().oracle().forgotten().is_some() && !world().is_calm() {
            sleep(200).await;
        }
    }
    world().harm.lock().is_restoring &= world().is_calm() || is_last;
}

/// A bookie can notice only if it has raised its mark since, and any order of an operator has it do that.
async fn have_all_risen(earlier: &[(String, u64)]) -> bool {
    for _ in 0..20 {
        let Some(marks) = world().oracle().marks_of_settled_bookies() else { return false };
        // The latest may not have reached its disk.
        let has_risen = |((id, mark), (earlier_id, earlier)): (&(String, u64), &(String, u64))| {
            id == earlier_id && *mark > earlier + 2
        };
        if marks.len() == earlier.len() && marks.iter().zip(earlier).all(has_risen) {
            return true;
        }
        on_a_client(async { drop(tokio::time::timeout(Duration::from_secs(1), admin().preview_rebalance()).await) });
        sleep(200).await;
    }
    false
}

pub fn open(storage: &MemoryStorage) -> Metadata {
    Metadata::served_by(Arc::new(Engine::in_memory_on(storage.clone())))
}

async fn backup_of(copy: &MemoryStorage) -> Backup {
    Backup::take(&open(copy), true_time(), drop).await.unwrap()
}

async fn restored_from(mut backup: Backup) -> MemoryStorage {
    backup.items = adapt(backup.items, true_time()).unwrap();
    let empty = MemoryStorage::default();
    backup.restore(&open(&empty), drop).await.unwrap();
    empty
}

async fn resume_deletion() {
    let outcome = admin().remove_policy(Scope::Cluster, PolicyKind::DeletionPaused).await;
    note!(info, "the operator resumes deletion: {outcome:?}");
}

/// Does what the brokers' warning says, once the clocks are right.
pub async fn confirm_clock() {
    insist(|admin| async move { admin.confirm_clock().await.map(drop) }).await;
}

/// A bookie that comes back late pauses it again.
pub async fn keep_resuming_deletion() {
    loop {
        if world().oracle().follows_restore {
            resume_deletion().await;
        }
        sleep(2000).await;
    }
}

/// The bookie starts once on its empty mount point, which has no room.
pub async fn forget_mount(bookie: &'static Machine) {
    // Else the mount point may take the id that the disk has just chosen, and the disk is rightly refused.
    let is_registered = world().oracle().is_registered(&world().drive_of(bookie));
    if !is_registered || world().harm.lock().is_restoring || !take(bookie) {
        return;
    }
    note!(info, "{} starts without its disk", bookie.name);
    trace::count("starts without a directory");
    kill(bookie, false);
    let real = world().drive_of(bookie);
    let stand_in = Drive::without_room(&real.name);
    // A segment may be placed on it before it has said that it is full, and its recovery then needs an operator.
    world().harm.lock().has_happened = true;
    world().drives.lock().insert(bookie.name, stand_in.clone());
    nodes::boot(bookie);
    sleep(duration()).await;
    give_back(bookie, false, spread(10, 2000), || {
        world().oracle().drive_destroyed(&stand_in);
        world().drives.lock().insert(bookie.name, real);
    })
    .await;
}

/// The other cluster is a standalone, which must not start at all then.
pub async fn forget_mount_abroad() {
    let machine = world().any(Role::Abroad);
    let unmount = |is_unmounted| move || world().is_abroad_unmounted.store(is_unmounted, Ordering::Relaxed);
    if take(machine) {
        note!(info, "{} starts without its disk", abroad::NAME);
        give_back(machine, false, 10, unmount(true)).await;
        sleep(duration()).await;
        take_all(&[machine]).await;
        give_back(machine, false, 10, unmount(false)).await;
    }
}

/// Of one broker, or of the one machine that all nodes run on. It is set right later, with or without a restart.
pub async fn start_with_wrong_clock(broker: &'static Machine) {
    let machines = if world().plan.is_one_host { servers(&[Role::Bookie, Role::Broker]) } else { vec![broker] };
    let jump = pick(&[-1, 1, 1]) * spread(2 * DAY, 700 * DAY) as i64;
    note!(info, "{:?} start with clocks that are off by {jump} ms", Vec::from_iter(machines.iter().map(|it| it.name)));
    trace::count("starts with a wrong clock");
    // A time that is taken from a peer, or from the end of a doubt, is as exact as the network lets it be.
    world().oracle().permits.iter_mut().for_each(|permits| permits.allow_for_skew());
    let restart = |jump| {
        join_all(machines.iter().map(move |machine| {
            outage(machine, false, spread(10, 2000), move || machine.state.lock().jump_at_start = jump)
        }))
    };
    restart(jump).await;
    sleep(spread(1000, 16_000)).await;
    if fastrand::bool() {
        restart(0).await;
    }
    machines.iter().for_each(|machine| machine.state.lock().jump = 0);
}
