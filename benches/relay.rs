//! What a relay costs: `cargo bench --bench relay`.
//!
//! `geminga perf both` takes turns at a topic's owner, and at another broker that relays to it.

use std::process::ExitCode;

use clap::Parser;
use geminga_test_support::harness::Server;

const THROUGHPUT_MIN: f64 = 0.7;
const ADDED_MS_MAX: f64 = 0.3;

#[derive(Parser)]
struct Options {
    /// Of runs, one direct and one relayed
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,
    /// Each gets a copy of every message
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=2))]
    bookies: u32,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    let flags = format!("--bookies {} --brokers 2 --single-address --load-balancing off", options.bookies);
    let server = Server::cluster(&flags).await;
    server.run("topics create perf");
    let brokers: [usize; 2] = server.owner_and_other("perf").await.into();
    let measure = |load: &str, figure: &str| {
        let run = |broker| {
            let report =
                server.json(&format!("perf both -q -d 3s --warmup 1s --url {} {load}", server.field(broker, "url")));
            report["received"].pointer(figure).and_then(|value| value.as_f64()).unwrap()
        };
        Vec::from_iter((0..options.pairs).map(|_| brokers.map(run)))
    };
    let sides = |pairs: &[[f64; 2]]| [0, 1].map(|side| median(pairs.iter().map(|pair| pair[side])));

    let mut is_met = true;
    for (name, load) in [("batched", ""), ("unbatched", "--disable-batching")] {
        let pairs = measure(load, "/messagesPerSecond");
        let ([direct, relayed], share) =
            (sides(&pairs), median(pairs.iter().map(|[direct, relayed]| relayed / direct)));
        println!(
            "{name}: {direct:.0} messages/s direct, {relayed:.0} relayed; {:.0}% in the median pair",
            100.0 * share
        );
        is_met &= share >= THROUGHPUT_MIN;
    }
    let pairs = measure("--rate 2000 --disable-batching", "/latencyMs/p50");
    let ([direct, relayed], added) = (sides(&pairs), median(pairs.iter().map(|[direct, relayed]| relayed - direct)));
    println!("p50 at 2,000/s: {direct:.2} ms direct, {relayed:.2} relayed; {added:+.2} ms in the median pair");
    if is_met && added <= ADDED_MS_MAX { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
