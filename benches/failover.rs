//! How long sends pause when a node fails, at 3/3/2 with default settings: `cargo bench --bench failover`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use geminga_client::{Client, Position, Start};
use geminga_test_support::etcd::Etcd;
use geminga_test_support::harness::{Server, next};
use geminga_test_support::traffic::{Pace, Traffic};
use tokio::time::sleep;

const TOPICS: usize = 4;
const HEAVY: Pace = Pace { interval: Duration::from_millis(5), messages: 200, message_bytes: 1024 };
const WARM_UP: Duration = Duration::from_secs(2);
const BEFORE_FREEZE: Duration = Duration::from_secs(10);
const FREEZE: Duration = Duration::from_secs(30);

#[derive(Parser)]
struct Options {
    /// The faults to measure [default: all]
    faults: Vec<Fault>,
    /// How often each fault is measured; the long freeze runs once
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Messages a second on each topic, except in the long freeze
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(10..=100_000))]
    rate: u32,
    /// Keep metadata in an etcd of three members
    #[arg(long)]
    etcd: bool,
    /// Use QUIC between nodes and for the client
    #[arg(long)]
    quic: bool,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Fault {
    BookieDeath,
    BrokerDeath,
    BrokerFreeze,
    Drain,
    Sigterm,
    BookieFreeze,
}

impl Fault {
    fn target(self) -> Duration {
        Duration::from_millis(match self {
            Self::BookieDeath | Self::BookieFreeze | Self::BrokerDeath => 1000,
            Self::BrokerFreeze => 5000,
            Self::Drain | Self::Sigterm => 500,
        })
    }
}

/// A new cluster, and a client that is given only the owner of `t0`.
struct Stage {
    client: Client,
    owner: usize,
    server: Server,
    _etcd: Option<Etcd>,
}

impl Stage {
    async fn set(options: &Options) -> Self {
        let etcd = if options.etcd { Some(Etcd::start(3, "").await) } else { None };
        let metadata = etcd.as_ref().map_or(String::new(), |etcd| format!("--metadata {}", etcd.url()));
        let (transport, scheme) = if options.quic { ("quic", "pulsar+quic") } else { ("tls", "pulsar") };
        let mut server = Server::replicated(&format!("--brokers 2 --cluster-transport {transport} {metadata}")).await;
        let (owner, _) = server.owner_and_other("t0").await;
        Self { client: server.client_of(owner, scheme).await, owner, server, _etcd: etcd }
    }

    fn owners_mebibytes(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.server.nodes[self.owner]["pid"])).unwrap();
        status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 10
    }

    /// Reads `t0` from its start through `last`, over and over at the producer's pace, for `span`.
    ///
    /// Returns the longest wait for a message, and the most memory that the broker had meanwhile.
    async fn catch_up(&self, last: Position, span: Duration) -> (Duration, u64) {
        let mut reader = self.client.reader("t0").start(Start::Earliest).create().await.unwrap();
        let (began, mut pause, mut memory) = (Instant::now(), Duration::ZERO, 0);
        while began.elapsed() < span {
            for _ in 0..10 * HEAVY.messages {
                let asked_at = Instant::now();
                if next(&mut reader).await.id().position() == last {
                    reader.seek(Start::Earliest).await.unwrap();
                }
                pause = pause.max(asked_at.elapsed());
            }
            memory = memory.max(self.owners_mebibytes());
            sleep(10 * HEAVY.interval).await;
        }
        (pause, memory)
    }
}

/// The longest pause of any producer's receipts, from the fault until traffic has flowed again for a while.
async fn measure(options: &Options, fault: Fault, run: u32) -> Duration {
    let mut stage = Stage::set(options).await;
    let messages = options.rate.div_ceil(500);
    let pace =
        Pace { interval: Duration::from_secs(messages.into()) / options.rate, messages: messages.into(), ..HEAVY };
    let traffic = Traffic::start(std::slice::from_ref(&stage.client), TOPICS, pace).await;
    // The runs meet leases and heartbeats at different points of their cycles.
    sleep(WARM_UP + Duration::from_millis(500) * run / options.runs).await;
    traffic.take_longest_pause();
    let (server, owner) = (&mut stage.server, stage.owner);
    let bookie = server.nodes_of("bookie")[run as usize % 3];
    match fault {
        Fault::BookieDeath => server.kill_node(bookie).await,
        Fault::BookieFreeze => server.freeze(bookie),
        Fault::BrokerDeath => server.kill_node(owner).await,
        Fault::BrokerFreeze => server.freeze(owner),
        Fault::Drain => drop(server.run(&format!("brokers drain {}", server.broker_id(owner)))),
        Fault::Sigterm => server.stop_node(owner).await,
    }
    traffic.flows("after the fault").await;
    sleep(WARM_UP).await;
    traffic.flows("later").await;
    let pause = traffic.take_longest_pause();
    traffic.verify().await;
    pause
}

/// Returns the longer of the producer's and the reader's longest pauses.
async fn measure_long_freeze(options: &Options) -> Duration {
    let stage = Stage::set(options).await;
    let (began, traffic) = (Instant::now(), Traffic::start(std::slice::from_ref(&stage.client), 1, HEAVY).await);
    sleep(2 * WARM_UP).await;
    let reader = stage.client.reader("t0").create().await.unwrap();
    let last = reader.last_message_id().await.unwrap().unwrap().position();
    drop(reader);
    let report = async |phase: &str, span| {
        traffic.take_longest_pause();
        let (reads, memory) = stage.catch_up(last, span).await;
        traffic.flows(phase).await;
        let sends = traffic.take_longest_pause();
        println!(
            "  {phase}: sends pause {sends:.2?}, a catch-up reader {reads:.2?}; the broker has up to {memory} MiB"
        );
        sends.max(reads)
    };
    report("before the freeze", BEFORE_FREEZE).await;
    stage.server.freeze(stage.server.nodes_of("bookie")[0]);
    let pause = report("during the freeze", FREEZE).await;
    let seconds = began.elapsed().as_secs_f64();
    println!("  {:.0} messages/s throughout", traffic.verify().await.0 as f64 / seconds);
    pause
}

#[tokio::main]
async fn main() -> ExitCode {
    let (options, mut outcome) = (Options::parse(), ExitCode::SUCCESS);
    for fault in Fault::value_variants().iter().filter(|one| options.faults.is_empty() || options.faults.contains(one))
    {
        let mut pauses = Vec::new();
        if *fault == Fault::BookieFreeze {
            println!("One bookie frozen for {FREEZE:?} under heavy load:");
            pauses.push(measure_long_freeze(&options).await);
        } else {
            for run in 0..options.runs {
                pauses.push(measure(&options, *fault, run).await);
            }
        }
        pauses.sort();
        let (median, longest, target) = (pauses[pauses.len() / 2], pauses[pauses.len() - 1], fault.target());
        let verdict = if longest <= target { "within" } else { "OVER" };
        println!(
            "{fault:?}: median {median:.2?}, longest {longest:.2?}, {verdict} the target of {target:?}; nothing lost"
        );
        if longest > target {
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}
