//! The faults. Each one mends what it broke before it returns, except for data that it destroyed.

use std::time::Duration;

use geminga_bookie::disk::Disk;
use prost::Message;
use tokio::time::timeout;

use crate::chance::{one_in, pick, spread};
use crate::drive::CAPACITY;
use crate::machine::{Machine, Role};
use crate::nodes::{self, RESERVE_BYTES};
use crate::taps::Moment;
use crate::trace::{self, sleep};
use crate::world::world;
use crate::{accidents, bucket, harm};

/// Two clocks that are off by this much in opposite directions still agree, by the brokers' measure.
pub const SKEW_MAX: i64 = 2000;
/// Longer than any time limit on a call.
const DURATION_MAX: u64 = 16_000;
const BROKER_LEASE: u64 = 4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// `kill -9`, or a loss of power, perhaps in the middle of a write.
    Crash(Role),
    /// Every server loses power at once.
    Blackout,
    /// SIGTERM, and a new start.
    Restart,
    Pause,
    /// Of one link or of a whole machine, one way or both.
    Partition,
    Delay,
    /// Loses replies, and loses requests or makes them late.
    Reset,
    ClockJump,
    /// A broker's lease ends while it believes that it holds, as when its machine's clock stood still.
    LostLease,
    /// A firewall makes a broker look dead to the others, and it may not hear of their verdict.
    FalseVerdict,
    FullDisk,
    DiskErrors,
    Damage,
    Wipe,
    /// A broker dies while one bookie lags, and another is harmed or slow just when recovery needs it.
    Ambush,
    /// A broker dies just after it has had bookies erase the last entries of an open segment.
    CrashAtFence,
    StoreTrouble,
    /// One copy's file is removed or cut short, often while its owner dies too.
    LostFiles,
    /// An older copy of the metadata's directory is put back.
    Rollback,
    Restore,
    /// Metadata is lost, and made anew from the bookies, with an old backup or without.
    Rebuild,
    /// A directory is absent for one start.
    MissingMount,
    WrongClockAtStart,
}

impl Fault {
    pub const ALL: &[Self] = &[
        Self::Crash(Role::Broker),
        Self::Crash(Role::Bookie),
        Self::Crash(Role::Metadata),
        Self::Blackout,
        Self::Restart,
        Self::Pause,
        Self::Partition,
        Self::Delay,
        Self::Reset,
        Self::ClockJump,
        Self::LostLease,
        Self::FalseVerdict,
        Self::FullDisk,
        Self::DiskErrors,
        Self::Damage,
        Self::Wipe,
        Self::Ambush,
        Self::CrashAtFence,
        Self::StoreTrouble,
        Self::Crash(Role::Abroad),
        Self::LostFiles,
        Self::Rollback,
        Self::Restore,
        Self::Rebuild,
        Self::MissingMount,
        Self::WrongClockAtStart,
    ];

    /// `near` is sending something to `far`.
    async fn strike(self, near: &'static Machine, far: &'static Machine) {
        let of_role = |role| [near, far].into_iter().find(|machine| machine.role == role).unwrap_or(world().any(role));
        let (either, broker, bookie) = (pick(&[near, near, far]), of_role(Role::Broker), of_role(Role::Bookie));
        match self {
            Self::Crash(Role::Abroad) if !world().plan.has_replication() => {}
            Self::StoreTrouble => bucket::trouble().await,
            Self::Crash(role) => crash(of_role(role), duration()).await,
            Self::Blackout => {
                let servers = world().machines.iter().filter(|machine| machine.role != Role::Client);
                futures_util::future::join_all(servers.map(|machine| outage(machine, true, spread(100, 4000), || ())))
                    .await;
            }
            Self::Restart => restart(pick(&[broker, bookie])).await,
            Self::Pause => pause(either, duration()).await,
            Self::Partition => {
                let others = if fastrand::bool() {
                    vec![if either.name == near.name { far } else { near }]
                } else {
                    world().machines.clone()
                };
                partition(either, &others, duration()).await;
            }
            Self::Delay => {
                let (from, to) = pick(&[(near, far), (far, near)]);
                delay(from, to, spread(10, 4000), duration()).await;
            }
            Self::Reset => {
                let lateness = fastrand::bool().then(duration);
                note!(info, "{} loses its connections to {}; requests are late by {lateness:?}", near.name, far.name);
                trace::count("resets");
                world().network.reset(near, far, lateness);
                world().expect_late_packets(lateness.unwrap_or(0));
            }
            Self::ClockJump => jump_clock(pick(&[broker, broker, bookie])).await,
            Self::LostLease => lose_lease(broker).await,
            Self::FalseVerdict => feign_death(broker).await,
            Self::FullDisk => fill_disk(bookie).await,
            Self::DiskErrors => fail_disk(bookie).await,
            Self::Damage => harm::damage(bookie).await,
            Self::Wipe => harm::wipe(bookie).await,
            Self::CrashAtFence => {
                if let Some((owner, _)) = await_moment(Moment::TrimAtEnd, 5000).await {
                    outage(owner, false, duration(), || ()).await;
                }
            }
            Self::Ambush => ambush(broker).await,
            Self::LostFiles if one_in(3) => harm::lose_files(bookie).await,
            Self::LostFiles => {
                let others = world().machines.iter().filter(|it| {
                    it.name != bookie.name && (it.name == broker.name || it.role == Role::Bookie && one_in(3))
                });
                let others = futures_util::future::join_all(others.map(|it| outage(it, false, duration(), || ())));
                tokio::join!(harm::lose_files(bookie), others);
            }
            Self::Rollback | Self::Restore | Self::Rebuild => accidents::go_back(self).await,
            Self::MissingMount if world().plan.has_replication() && one_in(3) => accidents::forget_mount_abroad().await,
            Self::MissingMount => accidents::forget_mount(bookie).await,
            Self::WrongClockAtStart => accidents::start_with_wrong_clock(broker).await,
        }
    }
}

/// Strikes again and again until the storm is over: at random, or as a node sends a request that matters.
pub async fn sabotage() {
    let (rest_max, aim_odds) = (pick(&[500, 2000, 6000]), pick(&[2, 4, 10]));
    loop {
        sleep(fastrand::u64(..rest_max)).await;
        let aim = if one_in(aim_odds) { None } else { await_moment(pick(Moment::ALL), 2000).await };
        let Some(fault) = fastrand::choice(&world().plan.faults).filter(|_| !world().is_calm()) else { return };
        let (near, far) = aim.unwrap_or_else(|| {
            let abroad = if world().plan.has_replication() { Role::Abroad } else { Role::Bookie };
            let (near, far) = pick(&[
                (Role::Broker, abroad),
                (abroad, Role::Broker),
                (Role::Broker, Role::Bookie),
                (Role::Broker, Role::Bookie),
                (Role::Broker, Role::Metadata),
                (Role::Bookie, Role::Metadata),
                (Role::Client, Role::Broker),
            ]);
            (world().any(near), world().any(far))
        });
        fault.strike(near, far).await;
    }
}

async fn await_moment(wanted: Moment, patience: u64) -> Option<(&'static Machine, &'static Machine)> {
    let mut moments = world().moments.subscribe();
    let next = async {
        loop {
            if let Some((_, near, far)) = moments.recv().await.ok().filter(|(moment, ..)| *moment == wanted) {
                return (near, far);
            }
        }
    };
    let link = timeout(Duration::from_millis(patience), next).await.ok()?;
    // Before the request arrives, or before its answer does, or during the next step.
    if fastrand::bool() {
        sleep(fastrand::u64(..=3 * world().plan.latency_max)).await;
    }
    note!(info, "a fault is aimed at {wanted:?}");
    trace::count("aimed faults");
    Some(link)
}

pub fn duration() -> u64 {
    if one_in(world().plan.long_fault_odds) { fastrand::u64(1000..DURATION_MAX) } else { spread(4, 4000) }
}

/// Whether no other fault has the machine down. Then [`give_back`] must follow.
pub fn take(machine: &Machine) -> bool {
    !std::mem::replace(&mut machine.state.lock().is_taken, true)
}

pub fn kill(machine: &Machine, loses_power: bool) {
    let process = machine.state.lock().process.clone();
    process.into_iter().for_each(|process| process.kill(loses_power));
}

pub async fn give_back(machine: &'static Machine, loses_power: bool, millis: u64, while_down: impl FnOnce()) {
    note!(info, "{} is down for {millis} ms; it loses power: {loses_power}", machine.name);
    trace::count(if loses_power { "power losses" } else { "kills" });
    kill(machine, loses_power);
    if machine.role == Role::Bookie {
        let drive = world().drive_of(machine);
        drive.state.lock().fuse = None;
        if loses_power {
            drive.lose_power();
        }
    }
    if machine.role == Role::Abroad && loses_power {
        world().abroad.1.lose_power();
    }
    while_down();
    sleep(millis).await;
    note!(info, "{} starts", machine.name);
    {
        let mut state = machine.state.lock();
        (state.jump, state.is_taken) = (std::mem::take(&mut state.jump_at_start), false);
    }
    nodes::boot(machine);
}

pub async fn outage(machine: &'static Machine, loses_power: bool, millis: u64, while_down: impl FnOnce()) {
    if take(machine) {
        give_back(machine, loses_power, millis, while_down).await;
    }
}

async fn crash(machine: &'static Machine, millis: u64) {
    let loses_power = !one_in(3);
    if !take(machine) {
        return;
    } else if machine.role == Role::Bookie && !one_in(3) {
        world().drive_of(machine).state.lock().fuse = Some((fastrand::u64(..8), loses_power));
        let deadline = trace::now() + 5000;
        while machine.process().is_some() && trace::now() < deadline {
            sleep(20).await;
        }
    }
    give_back(machine, loses_power, millis, || ()).await;
}

pub async fn restart(machine: &'static Machine) {
    if take(machine) {
        note!(info, "{} is told to stop", machine.name);
        if let Some(stopped) = machine.process().and_then(|process| process.terminate()) {
            let _ = timeout(Duration::from_millis(DURATION_MAX), stopped).await;
        }
        give_back(machine, false, spread(10, 4000), || ()).await;
    }
}

async fn pause(machine: &Machine, millis: u64) {
    let Some(process) = machine.process() else { return };
    note!(info, "{} pauses for {millis} ms", machine.name);
    trace::count("pauses");
    process.pause();
    sleep(millis).await;
    process.resume();
}

async fn partition(machine: &Machine, others: &[&Machine], millis: u64) {
    let (is_out_cut, is_in_cut) = pick(&[(true, true), (true, true), (true, false), (false, true)]);
    let both_ways = others
        .iter()
        .flat_map(|other| [is_out_cut.then_some((machine, *other)), is_in_cut.then_some((*other, machine))]);
    cut(&both_ways.flatten().collect::<Vec<_>>(), millis).await;
}

async fn cut(links: &[(&Machine, &Machine)], millis: u64) {
    note!(
        info,
        "for {millis} ms, nothing passes {:?}",
        links.iter().map(|(from, to)| (from.name, to.name)).collect::<Vec<_>>()
    );
    trace::count("partitions");
    links.iter().for_each(|(from, to)| world().network.cut(from, to));
    sleep(millis).await;
    links.iter().for_each(|(from, to)| world().network.mend(from, to));
}

async fn delay(from: &Machine, to: &Machine, by: u64, millis: u64) {
    note!(info, "for {millis} ms, {} reaches {} up to {by} ms late", from.name, to.name);
    world().network.add_delay(from, to, by as i64);
    sleep(millis).await;
    world().network.add_delay(from, to, -(by as i64));
    world().expect_late_packets(by);
}

async fn jump_clock(machine: &Machine) {
    trace::count("clock jumps");
    if fastrand::bool() {
        let skew = fastrand::i64(-SKEW_MAX..=SKEW_MAX);
        note!(info, "the clock of {} is off by {skew} ms", machine.name);
        world().oracle().permits.iter_mut().for_each(|permits| permits.allow_for_skew());
        machine.state.lock().skew = skew;
    } else if machine.process().is_some_and(|process| process.has_started()) {
        let jump = pick(&[-1, 1]) * spread(20_000, 10_000_000_000) as i64;
        note!(info, "the clock of {} jumps by {jump} ms", machine.name);
        machine.state.lock().jump = jump;
        sleep(duration()).await;
        machine.state.lock().jump = 0;
    }
}

#[derive(Message)]
struct LeaseRecord {
    #[prost(uint64, tag = 1)]
    lease: u64,
}

async fn lose_lease(broker: &'static Machine) {
    let (metadata, store) = (world().oracle().metadata.clone(), world().any(Role::Metadata));
    let revoke = async {
        let (metadata, key) = (metadata?, format!("/leases/brokers/{}", broker.name));
        let (LeaseRecord { lease }, _) = metadata.read(&key).await.ok()??;
        note!(info, "the lease of {} ends early", broker.name);
        trace::count("leases ended early");
        broker.state.lock().deluded_until = u64::MAX;
        metadata.revoke(lease).await.ok()
    };
    // A request to a paused store is carried out when that resumes.
    let links = [(store, broker)];
    tokio::join!(revoke, cut(&links, fastrand::u64(1000..2 * BROKER_LEASE)));
    broker.state.lock().deluded_until = trace::now() + DURATION_MAX + BROKER_LEASE;
}

/// Unlike after a lost lease, the oracle goes on checking all that the broker delivers.
async fn feign_death(broker: &'static Machine) {
    let others = Vec::from_iter(world().all(Role::Broker).into_iter().filter(|other| other.name != broker.name));
    note!(info, "{} seems dead to the other brokers", broker.name);
    for other in &others {
        trace::count("false verdicts");
        world().network.set_refusing(other, broker, true);
        world().network.reset(other, broker, None);
    }
    match one_in(4) {
        true => sleep(duration()).await,
        false => cut(&[(world().any(Role::Metadata), broker)], fastrand::u64(500..BROKER_LEASE)).await,
    }
    others.iter().for_each(|other| world().network.set_refusing(other, broker, false));
}

async fn fill_disk(bookie: &Machine) {
    let drive = world().drive_of(bookie);
    if drive.is_stand_in {
        return;
    }
    let space = drive.disk().space().unwrap();
    // With no capacity, even the reserve is gone.
    let capacity =
        if one_in(3) { 0 } else { space.total_bytes - space.free_bytes + fastrand::u64(1..2 * RESERVE_BYTES) };
    note!(info, "the disk of {} shrinks to {capacity} bytes", bookie.name);
    trace::count("full disks");
    drive.disk().set_capacity(capacity);
    sleep(duration()).await;
    drive.disk().set_capacity(CAPACITY);
}

async fn fail_disk(bookie: &'static Machine) {
    if take(bookie) {
        note!(info, "the disk of {} begins to fail", bookie.name);
        trace::count("failing disks");
        let drive = world().drive_of(bookie);
        drive.state.lock().error_rate = Some(pick(&[1, 5, 30]));
        sleep(duration()).await;
        give_back(bookie, fastrand::bool(), spread(10, 2000), || drive.state.lock().error_rate = None).await;
    }
}

async fn ambush(broker: &'static Machine) {
    let mut bookies = world().all(Role::Bookie);
    fastrand::shuffle(&mut bookies);
    let (lagging, victim, slow) = (bookies[0], bookies[1 % bookies.len()], bookies[2 % bookies.len()]);
    note!(info, "an ambush begins");
    cut(&[(broker, lagging)], spread(100, 1600)).await;
    world().network.reset(broker, lagging, None);
    let harm = async {
        match fastrand::u8(..4) {
            0 => harm::wipe(victim).await,
            1 => harm::damage(victim).await,
            2 => fail_disk(victim).await,
            _ => crash(victim, duration()).await,
        }
    };
    let brokers = world().all(Role::Broker);
    let slow_down = futures_util::future::join_all(brokers.iter().map(|broker| delay(slow, broker, 300, 8000)));
    tokio::join!(outage(broker, true, spread(500, 4000), || ()), harm, slow_down);
}
