//! What a process says of itself on its HTTP port: `/health`, `/ready` and `/metrics`.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::extract::State;
use axum::routing::get;
use futures_util::future::BoxFuture;
use geminga_bookie::Bookie;
use geminga_broker::monitoring::{Exposition, Host, verdict};
use geminga_broker::{Authenticator, guard_metrics};
use geminga_metadata::Engine;
use geminga_wire::Task;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rustix::process::{Resource, getrlimit};

const BUCKET_SECONDS: [f64; 14] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];
/// A histogram's samples pile up until they are counted, scraped or not.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
/// The unit of the times in /proc.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone)]
pub struct Monitor {
    service: &'static str,
    started: SystemTime,
    recorded: PrometheusHandle,
    _upkeep: Arc<Task>,
    bookie: Option<Arc<Bookie>>,
    store: Option<(Arc<Engine>, PathBuf)>,
}

impl Monitor {
    pub fn begin(service: &'static str) -> anyhow::Result<Self> {
        let recorded = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS)?.install_recorder()?;
        let kept = recorded.clone();
        let upkeep = Task::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                kept.run_upkeep();
            }
        });
        Ok(Self { service, started: SystemTime::now(), recorded, _upkeep: upkeep.into(), bookie: None, store: None })
    }

    pub fn with_bookie(&self, bookie: &Arc<Bookie>) -> Self {
        Self { bookie: Some(bookie.clone()), ..self.clone() }
    }

    pub fn with_store(&self, engine: &Arc<Engine>, directory: PathBuf) -> Self {
        Self { store: Some((engine.clone(), directory)), ..self.clone() }
    }

    /// For a node that has no admin API.
    pub fn routes(self, authenticator: Arc<Authenticator>) -> Router {
        let metrics = async |State(monitor): State<Self>| {
            let (mut page, readiness) = tokio::join!(monitor.metrics(), monitor.check_ready());
            page.add_readiness(readiness.is_ok());
            page
        };
        let probes = Router::new()
            .route("/health", get(async |State(monitor): State<Self>| verdict(monitor.check_alive())))
            .route("/ready", get(async |State(monitor): State<Self>| verdict(monitor.check_ready().await)));
        let guarded = Router::new().route("/metrics", get(metrics)).with_state(self.clone());
        guard_metrics(guarded, authenticator).merge(probes.with_state(self))
    }

    async fn check_ready(&self) -> Result<(), String> {
        if let Some((engine, _)) = &self.store {
            engine.check_ready().await.map_err(words)?;
        }
        self.bookie.as_ref().map_or(Ok(()), |bookie| bookie.check_ready().map_err(words))
    }

    /// Reads files, and so blocks.
    fn read_metrics(&self) -> Exposition {
        let mut page = Exposition::after(self.recorded.render());
        let build = Exposition::labels([("service", self.service), ("version", env!("CARGO_PKG_VERSION"))]);
        page.add("geminga_build_info", "The command that the process runs, and its version", [(build, 1.0)]);
        let space = self.store.as_ref().and_then(|(_, directory)| rustix::fs::statvfs(directory).ok());
        let bytes =
            |blocks: fn(&rustix::fs::StatVfs) -> u64| space.as_ref().map(|it| (blocks(it) * it.f_frsize) as f64);
        let started = self.started.duration_since(UNIX_EPOCH).ok().map(|since| since.as_secs_f64());
        let open_files = std::fs::read_dir("/proc/self/fd").ok().map(|files| files.count() as f64);
        let files_max = getrlimit(Resource::Nofile).current.map(|limit| limit as f64);
        for (name, help, value) in [
            ("geminga_metadata_free_bytes", "Free space on the store's disk", bytes(|space| space.f_bavail)),
            ("geminga_metadata_capacity_bytes", "The size of the store's disk", bytes(|space| space.f_blocks)),
            ("process_start_time_seconds", "When the process started", started),
            ("process_cpu_seconds_total", "User and system time", cpu_seconds()),
            ("process_resident_memory_bytes", "Resident memory", resident_bytes()),
            ("process_open_fds", "Open files and sockets", open_files),
            ("process_max_fds", "The limit on open files and sockets", files_max),
        ] {
            page.add(name, help, value.map(|value| ("", value)));
        }
        page
    }
}

impl Host for Monitor {
    fn check_alive(&self) -> Result<(), String> {
        self.store.as_ref().map_or(Ok(()), |(engine, _)| engine.check_alive().map_err(words))?;
        self.bookie.as_ref().map_or(Ok(()), |bookie| bookie.check_alive().map_err(words))
    }

    fn metrics(&self) -> BoxFuture<'static, Exposition> {
        let monitor = self.clone();
        Box::pin(geminga_wire::cluster::Runner::Threads.run(move || monitor.read_metrics()))
    }
}

fn words(reason: impl Display) -> String {
    reason.to_string()
}

fn cpu_seconds() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/stat").ok()?;
    // The 14th and 15th fields. The second is the program's name, which may hold anything.
    let times = status.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    times.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>().map(|ticks| ticks / TICKS_PER_SECOND)
}

fn resident_bytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    kibibytes.parse::<f64>().ok().map(|kibibytes| kibibytes * 1024.0)
}
