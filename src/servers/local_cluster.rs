//! Starts a cluster's nodes as processes, and stops them in order. It restarts none that dies.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::builder::{BoolishValueParser, TypedValueParser};
use clap::{Args, Command, Subcommand};
use futures_util::future::{join_all, select_all};
use geminga_broker::Addresses;
use geminga_wire::http::{self, HttpError, Method};
use geminga_wire::transport::{TcpDialer, join_address};
use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;
use tokio::process::Child;

use super::ServerCommand;
use super::access::Access;
use super::home::{Home, check_port};
use super::process::{Running, SUPERVISED, announce_ready};
use super::serving::welcome;
use super::settings::{Process, Serving, Storage, Transport};
use super::store::{Etcd, History, StoreUrl, UrlParser};
use crate::cli::arguments::Given;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
const BROKER_PORT_STEP: u16 = 10;

#[derive(Args)]
pub struct LocalCluster {
    /// Where its nodes keep everything
    #[arg(long, env = "GEMINGA_DATA_DIR", value_name = "DIR", default_value = "data")]
    data_dir: PathBuf,
    /// How many bookies
    #[arg(long, env = "GEMINGA_BOOKIES", value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=64))]
    bookies: u16,
    /// How many brokers; each has the ports of the one before, plus 10
    #[arg(long, env = "GEMINGA_BROKERS", value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=64))]
    brokers: u16,
    /// An etcd://… to use instead of starting a metadata service, or a geminga://… that has the certificates in DIR/certs
    #[arg(long, env = "GEMINGA_METADATA", value_name = "URL", value_parser = UrlParser)]
    metadata: Option<StoreUrl>,
    #[command(flatten)]
    transport: Transport,
    #[command(flatten)]
    process: Process,
    #[command(flatten)]
    serving: Serving,
    #[command(flatten)]
    storage: Storage,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    etcd: Etcd,
    #[command(flatten)]
    history: History,
}

/// As `cluster.json` lists it.
#[derive(Serialize)]
struct Node {
    role: &'static str,
    pid: u32,
    argv: Vec<String>,
    data_dir: Option<PathBuf>,
    url: String,
    admin_url: String,
    #[serde(skip)]
    name: String,
    #[serde(skip)]
    child: Child,
}

struct Cluster<'a> {
    settings: &'a LocalCluster,
    given: &'a Given,
    home: Home,
    nodes: Vec<Node>,
    secret_file: Option<PathBuf>,
}

impl LocalCluster {
    pub async fn run(self, given: &Given) -> anyhow::Result<()> {
        self.process.check_durable(&self.data_dir, self.storage.fsync)?;
        self.etcd.check(self.metadata.as_ref())?;
        self.access.authenticator(&self.process)?;
        let mut running = Running::begin("local-cluster", &self.process, self.serving.memory(&self.process)?)?;
        let mut fixed_ports = Vec::new();
        for first in [self.serving.port, self.serving.http_port].into_iter().chain(self.serving.tls_port) {
            for broker in 0..self.brokers {
                let port = first
                    .checked_add(broker * BROKER_PORT_STEP)
                    .filter(|port| first > 0 && !fixed_ports.contains(port));
                let port = port.with_context(|| {
                    format!("port {first} leaves broker {broker} none of its own; each broker adds 10 to it")
                })?;
                check_port(self.process.socket(port))?;
                fixed_ports.push(port);
            }
        }
        let home = Home::open(&self.data_dir, ("bookie", "standalone"))?;
        let secret_file = self.access.file_secret_in(&home.directory)?;
        let mut cluster = Cluster { settings: &self, given, home, nodes: Vec::new(), secret_file };
        let started = running.unless_stopped(cluster.start(&fixed_ports)).await;
        if let Ok(Some(())) = started {
            tokio::select! {
                () = running.until_stopped() => {}
                () = cluster.report_deaths() => {}
            }
        }
        cluster.stop().await;
        started.map(drop)
    }
}

impl Cluster<'_> {
    async fn start(&mut self, fixed_ports: &[u16]) -> anyhow::Result<()> {
        let LocalCluster { bookies, brokers, metadata, process, serving, .. } = self.settings;
        self.home.certificates(process.host())?;
        let _ = std::fs::remove_file(self.home.directory.join("cluster.json"));
        std::fs::create_dir_all(self.home.directory.join("logs"))?;
        let mut ports = |name: &str| {
            anyhow::Ok([
                self.home.port(name, process.bind, fixed_ports)?,
                self.home.port(&format!("{name} http"), process.bind, fixed_ports)?,
            ])
        };
        let metadata_ports = ports("metadata")?;
        let bookie_ports =
            (0..*bookies).map(|bookie| ports(&format!("bookie-{bookie}"))).collect::<Result<Vec<_>, _>>()?;

        let metadata_url =
            metadata.clone().unwrap_or_else(|| StoreUrl::Served(process.advertised(metadata_ports[0]))).to_string();
        if metadata.is_none() {
            self.spawn("metadata", "metadata".into(), metadata_ports, [])?;
        }
        for (bookie, ports) in bookie_ports.into_iter().enumerate() {
            let name = format!("bookie-{bookie}");
            self.spawn("bookie", name.clone(), ports, [("metadata", metadata_url.clone()), ("bookie-id", name)])?;
        }
        self.wait_until_ready().await?;
        let mut first = None;
        for broker in 0..*brokers {
            let (name, offset) = (format!("broker-{broker}"), broker * BROKER_PORT_STEP);
            let tls_port = serving.tls_port.map_or_else(
                || self.home.port(&format!("{name} tls"), process.bind, fixed_ports),
                |port| Ok(port + offset),
            )?;
            let own = [
                ("metadata", metadata_url.clone()),
                ("tls-port", tls_port.to_string()),
                ("default-copies", bookies.min(&2).to_string()),
            ];
            self.spawn("broker", name, [serving.port + offset, serving.http_port + offset], own)?;
            first.get_or_insert_with(|| Addresses {
                tcp: process.advertised(serving.port),
                tls: Some(process.advertised(tls_port)),
                http: process.advertised(serving.http_port),
                listeners: Vec::new(),
            });
        }
        self.wait_until_ready().await?;

        super::private::close(&self.home.directory, &super::private::HOME).await;
        self.home.write("cluster.json", &serde_json::json!({"nodes": self.nodes}))?;
        let nodes: String =
            self.nodes.iter().map(|node| format!("  {:<10} pid {:<8} {}\n", node.name, node.pid, node.url)).collect();
        let welcome = first.map(|first| welcome(&first, Some(&self.home.authority()), serving)).unwrap_or_default();
        announce_ready(&format!(
            "The cluster is ready, with its data, logs and cluster.json in {}\n\n{nodes}\n{welcome}",
            self.home.directory.display()
        ));
        Ok(())
    }

    fn log_path(&self, name: &str) -> PathBuf {
        self.home.directory.join(format!("logs/{name}.log"))
    }

    /// The node gets every setting of this command that it knows, and then its `own`.
    fn spawn<const N: usize>(
        &mut self,
        role: &'static str,
        name: String,
        [port, http_port]: [u16; 2],
        own: [(&str, String); N],
    ) -> anyhow::Result<()> {
        let process = &self.settings.process;
        let data_dir = (role != "broker").then(|| self.home.directory.join(&name));
        let mut values = self.given.clone();
        values.remove("config");
        let places = [("data-dir", data_dir.as_ref()), ("certs", Some(&self.home.certs))];
        values.extend(places.into_iter().filter_map(|(flag, path)| Some((flag.into(), path?.display().to_string()))));
        values.extend(self.secret_file.iter().map(|path| ("token-secret-key".into(), path.display().to_string())));
        let addresses =
            [("port", port.to_string()), ("http-port", http_port.to_string()), ("advertised-address", process.host())];
        values.extend(addresses.into_iter().chain(own).map(|(flag, value)| (flag.into(), value)));

        let mut argv = vec![std::env::current_exe()?.display().to_string(), role.into()];
        for setting in ServerCommand::augment_subcommands(Command::new(""))
            .find_subcommand(role)
            .into_iter()
            .flat_map(Command::get_arguments)
        {
            match setting.get_long().and_then(|flag| Some((format!("--{flag}"), values.remove(flag)?))) {
                Some((flag, value)) if !setting.get_action().takes_values() => {
                    let is_set = BoolishValueParser::new().parse_ref(&Command::new(""), None, value.as_ref())?;
                    argv.extend(is_set.then_some(flag))
                }
                Some((flag, value)) => argv.extend([flag, value]),
                None => {}
            }
        }
        let log = std::fs::File::options().create(true).append(true).open(self.log_path(&name))?;
        let mut command = tokio::process::Command::new(&argv[0]);
        command
            .args(&argv[1..])
            .env(SUPERVISED, "1")
            .env_remove("GEMINGA_CONFIG")
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
        let url = format!("{}://{}", if role == "broker" { "pulsar" } else { "geminga" }, process.advertised(port));
        let admin_url = format!("http://{}", process.advertised(http_port));
        self.nodes.push(Node { role, pid: child.id().unwrap_or(0), argv, data_dir, url, admin_url, name, child });
        Ok(())
    }

    async fn wait_until_ready(&mut self) -> anyhow::Result<()> {
        let (deadline, bind) = (tokio::time::Instant::now() + START_TIMEOUT, self.settings.process.bind);
        let host = if bind.is_unspecified() { "localhost".into() } else { bind.to_string() };
        for index in 0..self.nodes.len() {
            // A node answers HTTP, with whatever status, only once it serves.
            let port = self.nodes[index].admin_url.rsplit(':').next().and_then(|port| port.parse().ok()).unwrap_or(0);
            let url = format!("http://{}/health", join_address(&host, port));
            let ask = async || {
                http::request(&TcpDialer::default(), Method::GET, &url, Default::default(), Duration::from_secs(1))
                    .await
            };
            while !matches!(ask().await, Ok(_) | Err(HttpError::Status { .. })) {
                let dead = self.nodes.iter_mut().position(|node| !matches!(node.child.try_wait(), Ok(None)));
                if let Some(Node { name, .. }) =
                    dead.or((tokio::time::Instant::now() > deadline).then_some(index)).map(|failed| &self.nodes[failed])
                {
                    let log = std::fs::read_to_string(self.log_path(name)).unwrap_or_default();
                    bail!(
                        "{name} did not start: {}",
                        log.lines().last().unwrap_or("it said nothing").trim_start_matches("error: ")
                    );
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        Ok(())
    }

    /// Also reaps them, so that their ids and ports are free.
    async fn report_deaths(&mut self) {
        while !self.nodes.is_empty() {
            let (status, index, _) = select_all(self.nodes.iter_mut().map(|node| Box::pin(node.child.wait()))).await;
            let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
            tracing::warn!(
                "{} has ended ({status}); cluster.json has the command that starts it again",
                self.nodes.remove(index).name
            );
        }
        std::future::pending().await
    }

    async fn stop(&mut self) {
        for role in ["broker", "bookie", "metadata"] {
            let stopped = self.nodes.iter_mut().filter(|node| node.role == role).map(async |Node { child, .. }| {
                let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid as i32)) else { return };
                let _ = kill_process(pid, Signal::TERM);
                if tokio::time::timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
                    let _ = child.kill().await;
                }
            });
            join_all(stopped).await;
        }
    }
}
