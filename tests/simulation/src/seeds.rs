//! Runs each seed in a process of its own, so that nothing that ran before can change it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const SEED: &str = "GEMINGA_SEED";
const FAILURES_MAX: usize = 30;
/// Real time. Only a loop that never yields takes this long.
const TIME_LIMIT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Summary {
    pub counts: BTreeMap<String, u64>,
    /// In how many runs two features met.
    pub pairs: BTreeMap<String, u64>,
    pub hashes: BTreeMap<u64, String>,
    failures: BTreeMap<u64, String>,
}

/// `GEMINGA_SEEDS=a..b`, if that is set.
pub fn asked_for() -> Option<Range<u64>> {
    let text = std::env::var("GEMINGA_SEEDS").ok()?;
    let range = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    Some(range.expect("write GEMINGA_SEEDS as 0..1000"))
}

/// Runs the seed that the environment names, and ends the process.
pub fn run_here() {
    let seed = std::env::var(SEED).ok().and_then(|seed| seed.parse().ok()).expect("set GEMINGA_SEED to a number");
    let level =
        std::env::var("GEMINGA_LOG").ok().map(|level| level.parse().expect("GEMINGA_LOG is info, debug or trace"));
    // tokio would swallow the panic of a task.
    std::panic::set_hook(Box::new(|panic| {
        crate::trace::fail("nothing panics", format_args!("{}", panic.to_string().replace('\n', " ")))
    }));
    std::thread::Builder::new().stack_size(16 << 20).spawn(move || crate::run::run(seed, level)).unwrap();
    std::thread::sleep(TIME_LIMIT);
    crate::trace::fail("no busy loop", format_args!("the run has not ended in {TIME_LIMIT:?} of real time"));
}

/// Panics if any of them fails.
pub fn run_all(seeds: Range<u64>) -> Summary {
    let (began, queue, summary) = (Instant::now(), Mutex::new(seeds.clone()), Mutex::new(Summary::default()));
    let next = || queue.lock().next().filter(|_| summary.lock().failures.len() < FAILURES_MAX);
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| std::iter::from_fn(next).for_each(|seed| run_child(seed, &summary)));
        }
    });
    let summary = summary.into_inner();
    println!("{} seeds of {seeds:?} passed in {:.1?}", summary.hashes.len(), began.elapsed());
    let report = |(seed, failure)| {
        format!(
            "\nseed {seed}: {failure}\n  replay: {SEED}={seed} GEMINGA_LOG=info cargo test --test simulation one_seed -- --ignored --nocapture"
        )
    };
    assert!(summary.failures.is_empty(), "{}", summary.failures.iter().map(report).collect::<String>());
    summary
}

fn run_child(seed: u64, summary: &Mutex<Summary>) {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child
        .args(["--exact", "one_seed", "--ignored", "--nocapture"])
        .env(SEED, seed.to_string())
        .env_remove("GEMINGA_LOG");
    let output = child.stdin(Stdio::null()).output().unwrap();
    let (text, mut summary) = (String::from_utf8_lossy(&output.stdout), summary.lock());
    let marked = |mark| text.lines().filter_map(move |line| Some(line.split_once::<&str>(mark)?.1));
    let Some(hash) = marked("hash: ").next().filter(|_| output.status.success()) else {
        let died = || format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
        let failure = marked("violated: ").next().map_or_else(died, String::from);
        println!("seed {seed} fails: {failure}");
        summary.failures.insert(seed, failure);
        return;
    };
    summary.hashes.insert(seed, hash.into());
    marked("pair: ").for_each(|pair| *summary.pairs.entry(pair.into()).or_default() += 1);
    for (count, what) in marked("count: ").filter_map(|line| line.split_once(' ')) {
        *summary.counts.entry(what.into()).or_default() += count.parse::<u64>().unwrap();
    }
}
