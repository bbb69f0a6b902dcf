//! The three services, each a process of its own.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context as _;
use clap::Args;
use geminga_bookie::Bookie;
use geminga_bookie::disk::OsDisk;
use geminga_bookie::store::Fsync;
use geminga_broker::{Authenticator, Broker};
use geminga_ledger::Context;
use geminga_metadata::{Engine, Metadata, serve_cluster};
use geminga_wire::Task;
use geminga_wire::clock::SystemClock;
use geminga_wire::cluster::certificates::Certificates;
use geminga_wire::cluster::{RpcClient, serve_within};
use geminga_wire::memory::Memory;
use geminga_wire::transport::Listener;

use super::access::Access;
use super::advertised::{self, AdvertisedListeners, AdvertisedPorts};
use super::http::{bind_http, serve_http};
use super::monitor::Monitor;
use super::private;
use super::process::{Running, announce_ready};
use super::serving::{Listeners, welcome};
use super::settings::{Process, Serving, Storage, Transport, plain_name};
use super::store::Member;
use super::store_commands::MetadataCommand;

#[derive(Args)]
struct Node {
    /// The directory that `geminga cluster init` made
    #[arg(long, env = "GEMINGA_CERTS", value_name = "DIR", default_value = "certs")]
    certs: PathBuf,
    #[command(flatten)]
    transport: Transport,
    #[command(flatten)]
    process: Process,
    #[command(flatten)]
    access: Access,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct MetadataService {
    #[command(subcommand)]
    command: Option<MetadataCommand>,
    /// Where it keeps the store
    #[arg(long, env = "GEMINGA_DATA_DIR", value_name = "DIR", required = true)]
    data_dir: Option<PathBuf>,
    /// The port for other nodes
    #[arg(long, env = "GEMINGA_PORT", default_value_t = 6660)]
    port: u16,
    /// A port for /health, /ready and /metrics
    #[arg(long, env = "GEMINGA_HTTP_PORT", value_name = "PORT")]
    http_port: Option<u16>,
    #[command(flatten)]
    node: Node,
}

impl MetadataService {
    pub async fn run(self) -> anyhow::Result<()> {
        if let Some(command) = self.command {
            return command.run().await;
        }
        let (Node { certs, transport, process, .. }, data_dir) =
            (&self.node, self.data_dir.context("give --data-dir")?);
        process.check_durable(&data_dir, Fsync::Always)?;
        let http = Watched::bind_if_asked(&self.node, self.http_port).await?;
        let (certificates, mut running) = (
            Certificates::load(certs)?,
            Running::begin("metadata", process, Memory::for_node(process.memory_limit()))?,
        );
        let listener = transport.cluster_transport.listen(process.socket(self.port), &certificates).await?;
        let engine = Arc::new(Engine::open(&data_dir).await?);
        serve_cluster(&Metadata::served_by(engine.clone()), &certificates.cluster_id).await?;
        private::close(&data_dir, &private::METADATA).await;

        let (url, certs) = (format!("geminga://{}", process.advertised(listener.address().port())), certs.display());
        let _tasks = (
            Task::spawn(serve_within(listener, engine.clone(), running.memory.clone())),
            http.map(|http| http.serve(running.monitor.with_store(&engine, data_dir))),
            certificates.follow(),
        );
        announce_ready(&format!(
            "Metadata is ready at {url}\n\nNext: geminga bookie --certs {certs} --metadata {url} --data-dir bookie"
        ));
        running.until_stopped_or_failed(&engine).await?;
        engine.erase_remains().await;
        Ok(())
    }
}

/// The HTTP port of a node that has no admin API. Its other port takes only nodes, and needs no more protection.
struct Watched {
    listener: Listener,
    authenticator: Arc<Authenticator>,
}

impl Watched {
    async fn bind_if_asked(Node { process, access, .. }: &Node, port: Option<u16>) -> anyhow::Result<Option<Self>> {
        let Some(port) = port else { return Ok(None) };
        let authenticator = access.authenticator(process)?;
        Ok(Some(Self { listener: Listener::http(bind_http(process.socket(port)).await?, None)?, authenticator }))
    }

    fn serve(self, monitor: Monitor) -> [Task; 2] {
        [self.authenticator.follow(), serve_http(self.listener, monitor.routes(self.authenticator))]
    }
}

#[derive(Args)]
pub struct BookieService {
    /// Where it keeps its segments
    #[arg(long, env = "GEMINGA_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// Its name, which a new directory takes for good [default: its address]
    #[arg(long, env = "GEMINGA_BOOKIE_ID", value_name = "NAME", value_parser = plain_name)]
    bookie_id: Option<String>,
    /// The port for brokers
    #[arg(long, env = "GEMINGA_PORT", default_value_t = 3181)]
    port: u16,
    /// The port that brokers are told to dial, where it is mapped to --port [default: --port]
    #[arg(long, env = "GEMINGA_ADVERTISED_PORT", value_name = "PORT")]
    advertised_port: Option<NonZeroU16>,
    /// A port for /health, /ready and /metrics
    #[arg(long, env = "GEMINGA_HTTP_PORT", value_name = "PORT")]
    http_port: Option<u16>,
    #[command(flatten)]
    node: Node,
    #[command(flatten)]
    member: Member,
    #[command(flatten)]
    storage: Storage,
}

impl BookieService {
    pub async fn run(self) -> anyhow::Result<()> {
        let Node { certs, transport: Transport { cluster_transport }, process, .. } = &self.node;
        process.check_reachable()?;
        process.check_durable(&self.data_dir, self.storage.fsync)?;
        let http = Watched::bind_if_asked(&self.node, self.http_port).await?;
        let (certificates, mut running) =
            (Certificates::load(certs)?, Running::begin("bookie", process, Memory::for_node(process.memory_limit()))?);
        let listener = cluster_transport.listen(process.socket(self.port), &certificates).await?;
        let disk = Arc::new(OsDisk::open(&self.data_dir, self.storage.disk_limit)?);
        let Some(metadata) =
            running.unless_stopped(self.member.join(cluster_transport.dialer(&certificates), &certificates)).await?
        else {
            return Ok(());
        };
        let address = process.advertised(self.advertised_port.map_or(listener.address().port(), NonZeroU16::get));
        let id = self.bookie_id.unwrap_or_else(|| address.clone());
        let bookie = Arc::new(
            Bookie::start(
                disk,
                metadata,
                self.storage.bookie_config(process, &certificates.cluster_id, id, address.clone()),
            )
            .await?,
        );
        private::close(&self.data_dir, &private::BOOKIE).await;

        let _tasks = (
            Task::spawn(serve_within(listener, bookie.clone(), running.memory.clone())),
            http.map(|http| http.serve(running.monitor.with_bookie(&bookie))),
            certificates.follow(),
        );
        let next = format!("geminga broker --certs {} {}", certs.display(), self.member.flags());
        announce_ready(&format!("Bookie {} is ready at {address}\n\nNext, once all bookies run: {next}", bookie.id()));
        running.until_stopped().await;
        bookie.stop().await;
        Ok(())
    }
}

#[derive(Args)]
pub struct BrokerService {
    /// The copies of each entry where no policy says; only a new cluster's first broker decides
    #[arg(long, env = "GEMINGA_DEFAULT_COPIES", value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=5))]
    default_copies: u32,
    #[command(flatten)]
    advertised: AdvertisedPorts,
    #[command(flatten)]
    named: AdvertisedListeners,
    #[command(flatten)]
    node: Node,
    #[command(flatten)]
    member: Member,
    #[command(flatten)]
    serving: Serving,
}

impl BrokerService {
    pub async fn run(self) -> anyhow::Result<()> {
        let Node { certs, transport, process, access } = &self.node;
        let authenticator = access.authenticator(process)?;
        process.check_reachable()?;
        let (certificates, mut running) =
            (Certificates::load(certs)?, Running::begin("broker", process, self.serving.memory(process)?)?);
        let mut listeners = Listeners::bind(process, &self.serving, authenticator).await?;
        listeners.addresses.listeners = self.named.checked()?;
        let tls_port =
            self.serving.tls_port.unwrap_or(if self.serving.port == 0 { 0 } else { self.serving.port.wrapping_add(1) });
        listeners.bind_encrypted(process, &self.serving, &certificates, tls_port).await?;
        let mapped = self.advertised.apply(process, &mut listeners.addresses, self.serving.tls_only);
        let dialer = transport.cluster_transport.dialer(&certificates);
        let Some(metadata) = running.unless_stopped(self.member.join(dialer.clone(), &certificates)).await? else {
            return Ok(());
        };
        let connector: geminga_ledger::Connector =
            Arc::new(move |_, address| Arc::new(RpcClient::new(dialer.clone(), address)));
        let context = Context::start(
            metadata,
            connector,
            Arc::new(SystemClock),
            self.serving.ledger_config(process, &running.memory, &certificates.cluster_id)?,
        )
        .await?;
        let broker =
            Broker::start(context, self.serving.broker_config(&listeners, &certificates, self.default_copies)?).await?;

        let welcome = welcome(&listeners.addresses, None, &self.serving);
        let _listening = listeners.serve(&broker, running.monitor.clone())?;
        let _checking = Task::spawn(advertised::check_broker(mapped, broker.clone()));
        announce_ready(&format!("The broker is ready\n\n{welcome}"));
        running.until_stopped().await;
        broker.stop().await;
        Ok(())
    }
}
