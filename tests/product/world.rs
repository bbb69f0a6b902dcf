//! Servers in memory, on one thread and in simulated time.

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::{Arc, Once};
use std::time::Duration;

use geminga_bookie::Bookie;
use geminga_broker::{Addresses, Broker, BrokerConfig, serve_clients};
use geminga_ledger::{Context, LedgerConfig};
use geminga_metadata::Metadata;
use geminga_test_support::{MemoryDisk, bookie_config};
use geminga_wire::Task;
use geminga_wire::clock::Clock;
use geminga_wire::cluster::Runner;
use geminga_wire::transport::{Listener, Security, Stream, TcpDialer};
use tokio::io::DuplexStream;
use tokio::sync::mpsc;

const ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 1);

thread_local!(static PANICS: Cell<u32> = const { Cell::new(0) });

/// Runs `work`, and fails if it hangs, or if any task panics: the runtime would keep that to itself.
pub fn simulate(work: impl Future<Output = ()>) {
    static COUNT_PANICS: Once = Once::new();
    COUNT_PANICS.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.set(PANICS.get() + 1);
            report(panic);
        }));
    });
    let before = PANICS.get();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(600), work).await.expect("it hangs") });
    assert_eq!(PANICS.get(), before, "a task panicked");
}

/// Returns once every other task waits.
pub async fn let_others_run() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

pub fn stream_of(end: DuplexStream) -> Stream {
    let (read, write) = tokio::io::split(end);
    Stream { read: Box::new(read), write: Box::new(write), peer: ADDRESS, security: Security::Plain }
}

/// Makes connections to one listener.
#[derive(Clone)]
pub struct Port(mpsc::Sender<Stream>);

impl Port {
    pub fn open() -> (Self, Listener) {
        let mut port = None;
        let listener = Listener::new(ADDRESS, |accepted| {
            port = Some(Self(accepted));
            async {}
        });
        (port.unwrap(), listener)
    }

    pub fn connect(&self) -> DuplexStream {
        let (near, far) = tokio::io::duplex(1 << 20);
        assert!(self.0.try_send(stream_of(far)).is_ok(), "the server accepts no connections");
        near
    }
}

pub async fn start_bookie(metadata: &Metadata, clock: Arc<dyn Clock>) -> Arc<Bookie> {
    Arc::new(Bookie::start(Arc::new(MemoryDisk::default()), metadata.clone(), bookie_config(clock)).await.unwrap())
}

pub fn broker_config() -> BrokerConfig {
    BrokerConfig {
        http_hosts: Vec::new(),
        allowed_origins: Vec::new(),
        is_single_address: false,
        id: "broker".into(),
        cluster_name: "test".into(),
        addresses: Addresses::default(),
        is_standalone: true,
        default_copies: 1,
        message_bytes_max: 1 << 16,
        connections_max: 100,
        keep_alive: Duration::from_secs(30),
        topics_per_round: 1,
        queue_page: 1,
        runner: Runner::Inline,
        balances_load: false,
        http_dialer: Arc::new(TcpDialer::default()),
        plain_dialer: Arc::new(TcpDialer::default()),
        secrets: geminga_broker::system_secret,
        authenticator: Arc::default(),
        is_tls_only: false,
        backups: None,
        metrics_topics: 0,
        transactions: Default::default(),
    }
}

/// With a bookie. The task serves the port.
pub async fn start_broker(
    metadata: &Metadata,
    clock: Arc<dyn Clock>,
    config: LedgerConfig,
) -> (Arc<Broker>, Port, Task) {
    let bookie = start_bookie(metadata, clock.clone()).await;
    let connector = Arc::new(move |_: &str, _: &str| bookie.clone() as _);
    let context = Context::start(metadata.clone(), connector, clock, config).await.unwrap();
    let (broker, (port, listener)) = (Broker::start(context, broker_config()).await.unwrap(), Port::open());
    (broker.clone(), port, Task::spawn(serve_clients(broker, listener)))
}
