//! Runs the production code of a whole cluster and its clients under faults, in simulated time. See `docs/testing.md`.

#![cfg(target_os = "linux")]

#[macro_use]
mod trace;

mod abroad;
mod accidents;
mod audits;
mod balancing;
mod bucket;
mod chance;
mod clients;
mod drive;
mod faults;
mod features;
mod harm;
mod machine;
mod network;
mod nodes;
mod operator;
mod oracle;
mod plan;
mod rebuild;
mod run;
mod safeguards;
mod seeds;
mod segment_file;
mod singles;
mod taps;
mod world;

use features::{Feature, name_of_pair};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const QUICK_SEEDS: std::ops::Range<u64> = 0..128;
const LONG_RUN: usize = 2000;

/// A run that met none of these would prove little.
const EXERCISED: &[&str] = &[
    "receipts",
    "messages consumed",
    "messages read",
    "gaps told to consumers",
    "gaps told to readers",
    "takeovers",
    "relayed connections",
    "recoveries",
    "rolls",
    "fence moves",
    "trims",
    "segments reclaimed",
    "topic deletions",
    "aimed faults",
    "kills",
    "power losses",
    "deaths in a write",
    "pauses",
    "partitions",
    "resets",
    "clock jumps",
    "leases ended early",
    "false verdicts",
    "leases revoked",
    "bundles split",
    "pages of acknowledgements",
    "full disks",
    "failing disks",
    "damaged bytes",
    "wiped disks",
    "lost files",
    "rollbacks",
    "restores",
    "segments taken up",
    "starts without a directory",
    "starts with a wrong clock",
    "queues longer than a page",
    "copies mended",
    "copies moved",
    "segments offloaded",
    "segments left to the store",
    "objects rewritten",
    "objects deleted",
    "calls to the store of unknown outcome",
    "messages replicated",
    "messages from another cluster",
    "acknowledgements after a failover",
    "messages found after a failover",
    "dry runs compared",
    "drains compared",
    "holds placed",
    "floor moves",
    "tombstones ended",
    "undeletes",
    "restored copies compared",
    "usage records compared",
    "audit logs compared",
    "rebuilds",
    "transactions committed",
    "transactions aborted",
    "transactions ended by a broker",
    "late sends refused",
    "inputs transformed",
    "single messages acknowledged",
    "messages erased",
    "entries replaced",
    "erasures completed",
];

#[test]
fn invariants_hold_under_faults() {
    let summary = seeds::run_all(seeds::asked_for().unwrap_or(QUICK_SEEDS));
    summary.counts.iter().for_each(|(what, count)| println!("{count:>12} {what}"));
    print!("{}", features::table(&summary.pairs));
    if seeds::asked_for().is_none() {
        let missed: Vec<_> = EXERCISED.iter().filter(|what| !summary.counts.contains_key(**what)).collect();
        assert!(missed.is_empty(), "the quick set has no {missed:?}");
    }
    // The quick set has every feature, and a long run every pair.
    let is_owed = |one, other| if summary.hashes.len() >= LONG_RUN { one <= other } else { one == other };
    let pairs = Feature::ALL.iter().flat_map(|one| Feature::ALL.iter().map(move |other| (*one, *other)));
    let mut missed =
        Vec::from_iter(pairs.filter(|(one, other)| is_owed(*one, *other)).map(|(one, other)| name_of_pair(one, other)));
    missed.retain(|pair| !summary.pairs.contains_key(pair));
    assert!(missed.is_empty() || summary.hashes.len() < QUICK_SEEDS.count(), "these never met: {missed:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let [first, second] = [(); 2].map(|()| seeds::run_all(1000..1004).hashes);
    assert_eq!(first, second);
    assert_ne!(first[&1000], first[&1001]);
}

#[test]
#[ignore = "the other tests run it, and so does a replay"]
fn one_seed() {
    seeds::run_here();
}

#[test]
#[ignore = "it takes minutes without optimisation"]
fn sixty_four_brokers_share_one_namespace() {
    std::thread::Builder::new().stack_size(16 << 20).spawn(|| balancing::run(64)).unwrap().join().unwrap();
}
