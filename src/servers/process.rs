//! What every server does as a process: start-up and signals.

use std::io::Write;

use geminga_metadata::Engine;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::logs;
use super::monitor::Monitor;
use super::settings::Process;

/// Set for the nodes of a local cluster. A terminal's Ctrl-C reaches them all, and their parent stops them in order.
pub const SUPERVISED: &str = "GEMINGA_SUPERVISED";

pub struct Running {
    pub monitor: Monitor,
    terminate: Signal,
    interrupt: Signal,
}

impl Running {
    pub fn begin(service: &'static str, process: &Process) -> anyhow::Result<Self> {
        logs::begin(process.log_level, process.log_format);
        // The usual 1,024 is few for a server. If it cannot be raised, it stays.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let monitor = Monitor::begin(service)?;
        Ok(Self { monitor, terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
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
}

/// A server goes on although nobody reads what it prints.
pub fn say(text: &str) {
    match logs::is_json() {
        true => tracing::info!("{}", text.split_whitespace().collect::<Vec<_>>().join(" ")),
        false => drop(writeln!(std::io::stdout(), "{text}")),
    }
}
