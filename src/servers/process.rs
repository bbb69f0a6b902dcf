//! What every server does as a process: logs, metrics, and signals.

use std::io::Write;
use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use geminga_broker::{Authenticator, guard_metrics};
use geminga_metadata::Engine;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::settings::Process;

/// Set for the nodes of a local cluster. A terminal's Ctrl-C reaches them all, and their parent stops them in order.
pub const SUPERVISED: &str = "GEMINGA_SUPERVISED";

pub struct Running {
    pub metrics: PrometheusHandle,
    terminate: Signal,
    interrupt: Signal,
}

impl Running {
    pub fn begin(process: &Process) -> anyhow::Result<Self> {
        tracing_subscriber::fmt()
            .with_max_level(process.log_level)
            .with_target(false)
            .with_writer(std::io::stderr)
            .log_internal_errors(false)
            .finish()
            // It would trace every frame to etcd, logins among them.
            .with(Targets::new().with_default(Level::TRACE).with_target("h2", Level::WARN))
            .init();
        // The usual 1,024 is few for a server. If it cannot be raised, it stays.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let metrics = PrometheusBuilder::new().install_recorder()?;
        Ok(Self { metrics, terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn until_stopped(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv(), if std::env::var_os(SUPERVISED).is_none() => {}
        }
        tracing::info!("stopping");
    }

    /// For a process that runs the store. It ends if that fails, so that whatever supervises it starts it again.
    pub async fn until_stopped_or_failed(&mut self, engine: &Engine) -> anyhow::Result<()> {
        tokio::select! {
            () = self.until_stopped() => Ok(()),
            error = engine.failed() => anyhow::bail!("{error}; start this process again once that is mended"),
        }
    }

    /// `None` if the process is told to stop first.
    pub async fn unless_stopped<T>(
        &mut self,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<Option<T>> {
        tokio::select! {
            output = work => output.map(Some),
            () = self.until_stopped() => Ok(None),
        }
    }

    /// The routes of a node that has no admin API.
    pub fn node_routes(&self, authenticator: Arc<Authenticator>) -> Router {
        let metrics = self.metrics.clone();
        let guarded = Router::new().route("/metrics", get(move || async move { metrics.render() }));
        guard_metrics(guarded, authenticator).route("/health", get("ok"))
    }
}

/// A server goes on although nobody reads what it prints.
pub fn say(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}
