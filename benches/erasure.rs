//! What it costs to erase one key, and then 1,000, from a large topic: `cargo bench --bench erasure`.

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clap::Parser;
use geminga_client::OutgoingMessage;
use geminga_client::admin::{Erase, ErasureState, Scope};
use geminga_test_support::cost::verdict;
use geminga_test_support::harness::{MIB, Server, forget_pages, numbered, segments_under};

const MESSAGE_BYTES: usize = 1024;
/// The rare key is in this many messages, each in another segment.
const RARE_MESSAGES: u64 = 3;
const MESSAGES_PER_KEY: u64 = 10;
const NEIGHBOUR_INTERVAL: Duration = Duration::from_millis(2);
const QUIET_TIME: Duration = Duration::from_secs(20);
const RESIDENT_MAX: u64 = 200 * MIB;

#[derive(Parser)]
struct Options {
    /// Of 1 KiB each
    #[arg(long, default_value_t = 10_000_000)]
    messages: u64,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

async fn fill(server: &Server, messages: u64) {
    let producer = server.client().await.producer("t").create().await.unwrap();
    for number in 0..messages {
        let is_rare = number % messages.div_ceil(RARE_MESSAGES) == 1;
        let key = if is_rare { "rare".into() } else { format!("customer-{}", number % (messages / MESSAGES_PER_KEY)) };
        drop(producer.send(OutgoingMessage::new(numbered(number, MESSAGE_BYTES)).key(key)).await.unwrap());
    }
    producer.close().await.unwrap();
}

/// The p99 from a send on another topic to its receipt, while `work` lasts, and the most bytes that were resident.
async fn beside<T>(server: &Server, work: impl Future<Output = T>) -> (T, Duration, u64) {
    let producer = server.client().await.producer("neighbour").batch_bytes(0).create().await.unwrap();
    let (is_done, mut waits, mut resident) = (AtomicBool::new(false), Vec::new(), 0);
    let send = async {
        let mut ticks = tokio::time::interval(NEIGHBOUR_INTERVAL);
        while !is_done.load(Ordering::Relaxed) {
            // A send that is late counts from when it was due.
            let due = ticks.tick().await.into_std();
            let receipt = producer.send(numbered(0, MESSAGE_BYTES)).await.unwrap();
            waits.push(tokio::spawn(async move { receipt.await.map(|_| due.elapsed()).unwrap() }));
            if waits.len() % 50 == 0 {
                resident = server.resident_bytes().max(resident);
            }
        }
    };
    let work = async { (work.await, is_done.store(true, Ordering::Relaxed)).0 };
    let (outcome, ()) = tokio::join!(work, send);
    let mut waits = futures_util::future::try_join_all(waits).await.unwrap();
    waits.sort();
    (outcome, waits[waits.len() * 99 / 100], resident)
}

struct Cost {
    files: f64,
    read_bytes: f64,
    slowdown: f64,
    resident: u64,
}

async fn measure(server: &mut Server, keys: Erase, messages: u64) -> Cost {
    server.stop_and_restart().await;
    forget_pages(&server.data());
    let ((), quiet, _) = beside(server, tokio::time::sleep(QUIET_TIME)).await;
    let (admin, began, cpu) = (server.admin(), Instant::now(), server.cpu_time());
    let erase = async {
        let mut receipt = admin.erasures().erase(Scope::Topic("t"), &keys).await.unwrap();
        let hidden_after = began.elapsed();
        while !receipt.state.has_ended() {
            tokio::time::sleep(Duration::from_millis(200)).await;
            receipt = admin.erasures().get(receipt.id).await.unwrap();
        }
        assert_eq!((receipt.state, receipt.messages), (ErasureState::Complete, messages));
        hidden_after
    };
    let (hidden_after, busy, resident) = beside(server, erase).await;
    let files = server.metric("geminga_bookie_rewritten_files_total").await;
    let read_bytes = server.metric("geminga_bookie_erasure_read_bytes_total").await;
    println!("{} keys in {messages} messages", keys.keys.len());
    println!("  hidden after {hidden_after:.0?}, complete after {:.1?}", began.elapsed());
    println!("  {:.1?} of server CPU, at most {} MiB resident", server.cpu_time() - cpu, resident / MIB);
    println!("  the bookie has read {:.0} MiB, and changed {files} files", read_bytes / MIB as f64);
    println!("  a neighbour's p99 is {busy:.1?}, and was {quiet:.1?}");
    Cost { files, read_bytes, slowdown: busy.div_duration_f64(quiet), resident }
}

#[tokio::main]
async fn main() -> ExitCode {
    let Options { messages, .. } = Options::parse();
    let mut server = Server::standalone("").await;
    server.run("namespaces set-retention public/default --time -1 --size -1");
    fill(&server, messages).await;
    println!("{} MiB in {} segments", server.bookie_bytes() / MIB, segments_under(&server.data()).len());
    let one = measure(&mut server, Erase::keys(["rare"]), RARE_MESSAGES).await;
    let keys = Erase::keys((1..=1000).map(|number| format!("customer-{}", number * (messages / 10_010))));
    let many = measure(&mut server, keys, 1000 * MESSAGES_PER_KEY).await;
    let targets = [
        ("only the segments that have the key change", one.files == RARE_MESSAGES as f64),
        ("it takes under 200 MiB", one.resident < RESIDENT_MAX),
        ("a neighbour's p99 at most doubles", one.slowdown <= 2.0),
        ("1,000 keys cost one pass", many.read_bytes < one.read_bytes * 1.1),
    ];
    targets.iter().for_each(|(target, is_met)| println!("{} {target}", verdict(*is_met)));
    ExitCode::from(u8::from(targets.iter().any(|(_, is_met)| !is_met)))
}
