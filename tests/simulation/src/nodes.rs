//! Starts the three services, put together as the binary does it.

use std::convert::identity;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use geminga_bookie::store::{Fsync, Identity};
use geminga_bookie::{Bookie, BookieConfig, BookieProtocol};
use geminga_broker::{Addresses, Broker, BrokerConfig, router, serve_clients};
use geminga_ledger::{Connector, Context, LedgerConfig};
use geminga_metadata::{Engine, Metadata, MetadataProtocol, join_cluster};
use geminga_wire::clock::SystemClock;
use geminga_wire::cluster::{Runner, serve};
use geminga_wire::memory::{Memory, Share};
use geminga_wire::spawn;
use geminga_wire::transport::{Listener, TcpDialer};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;

use crate::bucket::Uplink;
use crate::drive::Drive;
use crate::machine::{Machine, Process, Role};
use crate::taps::{self, Tap};
use crate::world::world;
use crate::{abroad, trace};

pub const CLUSTER: &str = "simulated";
const NODE_PORT: u16 = 3181;
pub const CLIENT_PORT: u16 = 6650;
pub const HTTP_PORT: u16 = 8080;
pub const RESERVE_BYTES: u64 = 64 << 10;
const RESTART_DELAY: u64 = 500;

/// Starts the machine's service, and again whenever that fails to start, as systemd would.
pub fn boot(machine: &'static Machine) {
    let process = machine.new_process();
    world().network.boot(machine);
    let started = process.spawn(start(process.clone()));
    tokio::spawn(async move {
        let Ok(Err(error)) = started.await else { return };
        note!(info, "{} does not start: {error}", machine.name);
        process.kill(false);
        trace::sleep(RESTART_DELAY).await;
        let is_left_alone = {
            let state = machine.state.lock();
            !state.is_taken && state.process.as_ref().is_some_and(|latest| Arc::ptr_eq(latest, &process))
        };
        if is_left_alone {
            boot(machine);
        }
    });
}

async fn start(process: Arc<Process>) -> anyhow::Result<()> {
    match process.machine.role {
        Role::Metadata => start_metadata(process).await,
        Role::Bookie => start_bookie(process).await,
        Role::Broker => start_broker(process).await,
        Role::Abroad => start_abroad(process).await,
        Role::Client => Ok(()),
    }
}

async fn join(machine: &'static Machine) -> anyhow::Result<Metadata> {
    let metadata = Metadata::served_by(Tap::<MetadataProtocol>::new(machine, &format!("metadata:{NODE_PORT}")));
    join_cluster(&metadata, CLUSTER).await?;
    Ok(metadata)
}

async fn start_metadata(process: Arc<Process>) -> anyhow::Result<()> {
    let engine = Arc::new(Engine::in_memory_on(world().metadata_storage.clone()));
    taps::watch_metadata(Metadata::served_by(engine.clone())).await?;
    spawn(serve(world().network.listen(&process, NODE_PORT, identity), engine));
    Ok(())
}

fn bookie_config(machine: &Machine, drive: &Drive) -> BookieConfig {
    BookieConfig {
        identity: Identity { cluster_id: CLUSTER.into(), bookie_id: drive.name.clone(), instance: drive.serial },
        address: format!("{}:{NODE_PORT}", machine.name),
        rack: world().plan.racks.map_or(String::new(), |racks| format!("rack-{}", drive.serial % racks)),
        scrub_interval: world().plan.scrub_interval,
        memory_bytes: 256 << 20,
        scrub_rate: 1 << 20,
        fsync: Fsync::Always,
        reserve_bytes: Some(RESERVE_BYTES),
        is_unsafe: false,
        is_alone: machine.role == Role::Abroad,
        is_dry_run: false,
        runner: Runner::Inline,
        clock: Arc::new(SystemClock),
    }
}

async fn start_bookie(process: Arc<Process>) -> anyhow::Result<()> {
    let (machine, listener) = (process.machine, world().network.listen(&process, NODE_PORT, identity));
    let drive = world().drive_of(machine);
    let bookie =
        Arc::new(Bookie::start(drive.mount(&process), join(machine).await?, bookie_config(machine, &drive)).await?);
    world().oracle().bookie_started(bookie.id(), &drive);
    spawn(serve(listener, bookie.clone()));
    process.on_terminate(async move { bookie.stop().await });
    Ok(())
}

async fn start_broker(process: Arc<Process>) -> anyhow::Result<()> {
    let listeners = [CLIENT_PORT, HTTP_PORT].map(|port| {
        let sender = process.clone();
        world().network.listen(&process, port, move |stream| taps::watch_deliveries(&sender, port, stream))
    });
    serve_broker(&process, context_on(process.machine).await?, CLUSTER, listeners).await
}

pub async fn context_on(machine: &'static Machine) -> anyhow::Result<Arc<Context>> {
    let connector: Connector = Arc::new(move |_, address| Tap::<BookieProtocol>::new(machine, address));
    let mut config = world().plan.ledger.clone();
    // A process that is killed gives nothing back, so each has a budget of its own.
    config.memory = Memory { reads: Share::new(config.memory.reads.limit()), ..LedgerConfig::default().memory };
    config.offload.objects = Some(Arc::new(Uplink(machine)));
    Ok(Context::start(join(machine).await?, connector, Arc::new(SystemClock), config).await?)
}

/// As `geminga standalone`. The oracle sees it only through its clients.
async fn start_abroad(process: Arc<Process>) -> anyhow::Result<()> {
    let listeners = [CLIENT_PORT, HTTP_PORT].map(|port| world().network.listen(&process, port, identity));
    let (storage, drive) = &world().abroad;
    let drive =
        &if world().is_abroad_unmounted.load(Ordering::Relaxed) { Drive::new(&drive.name) } else { drive.clone() };
    let metadata = Metadata::served_by(Arc::new(Engine::in_memory_on(storage.clone())));
    join_cluster(&metadata, CLUSTER).await?;
    let config = bookie_config(process.machine, drive);
    let bookie = Arc::new(Bookie::start(Arc::new(drive.disk()), metadata.clone(), config).await?);
    let config = LedgerConfig { segment_bytes: world().plan.ledger.segment_bytes, ..LedgerConfig::default() };
    let context = Context::start(metadata, Arc::new(move |_, _| bookie.clone()), Arc::new(SystemClock), config).await?;
    serve_broker(&process, context, abroad::NAME, listeners).await
}

async fn serve_broker(
    process: &Process,
    context: Arc<Context>,
    cluster: &str,
    [clients, http]: [Listener; 2],
) -> anyhow::Result<()> {
    let machine = process.machine;
    let address = |port| format!("{}:{port}", machine.name);
    let config = BrokerConfig {
        id: machine.name.into(),
        cluster_name: cluster.into(),
        addresses: Addresses { tcp: address(CLIENT_PORT), tls: None, http: address(HTTP_PORT), listeners: Vec::new() },
        is_standalone: false,
        is_single_address: world().plan.is_single_address,
        allowed_origins: Vec::new(),
        default_copies: 1,
        message_bytes_max: world().plan.message_bytes_max,
        connections_max: 10_000,
        keep_alive: Duration::from_secs(30),
        balances_load: true,
        http_hosts: Vec::new(),
        topics_per_round: 16,
        queue_page: world().plan.queue_page,
        runner: Runner::Inline,
        metrics_topics: 0,
        transactions: Default::default(),
        http_dialer: Arc::new(TcpDialer::default()),
        plain_dialer: Arc::new(TcpDialer::default()),
        secrets: || Some([(); 32].map(|()| fastrand::u8(..))),
        authenticator: Arc::default(),
        is_tls_only: false,
        backups: None,
    };
    let broker = Broker::start(context, config).await?;
    spawn(serve_clients(broker.clone(), clients));
    spawn(serve_http(http, router(broker.clone(), Arc::new(()))));
    process.on_terminate(async move { broker.stop().await });
    Ok(())
}

/// `axum::serve` would spawn tasks that belong to no machine, and put the real date in its answers.
async fn serve_http(mut listener: Listener, routes: axum::Router) {
    while let Some(stream) = listener.accept().await {
        let (io, service) =
            (TokioIo::new(tokio::io::join(stream.read, stream.write)), TowerToHyperService::new(routes.clone()));
        spawn(
            hyper::server::conn::http1::Builder::new()
                .auto_date_header(false)
                .serve_connection(io, service)
                .with_upgrades(),
        );
    }
}
