//! What every server does as a process: start-up and signals.

use std::io::Write;

use geminga_metadata::Engine;
use geminga_wire::Task;
use geminga_wire::memory::Memory;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::logs;
use super::monitor::Monitor;
use super::settings::Process;

/// Set for the nodes of a local cluster. A terminal's Ctrl-C reaches them all, and their parent stops them in order.
pub const SUPERVISED: &str = "GEMINGA_SUPERVISED";

pub struct Running {
    pub monitor: Monitor,
    pub memory: Memory,
    _measuring: Task,
    terminate: Signal,
    interrupt: Signal,
}

impl Running {
    pub fn begin(service: &'static str, process: &Process, memory: Memory) -> anyhow::Result<Self> {
        logs::begin(process.log_level, process.log_format);
        // The usual 1,024 is few for a server. If it cannot be raised, it stays.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let monitor = Monitor::begin(service)?;
        let _measuring = super::memory::keep_measuring(memory.clone());
        Ok(Self {
            monitor,
            memory,
            _measuring,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    pub async fn until_stopped(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv(), if std::env::var_os(SUPERVISED).is_none() => {}
        }
        tracing::info!("stopping");
        notify_systemd(NotifyState::Stopping);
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

/// How many files may be open beyond those for segments, other nodes and the HTTP port.
pub fn spare_files() -> usize {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    limit - (limit / 2).min(2048)
}

/// It does nothing unless systemd has asked to be told.
fn notify_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "systemd cannot be told of this server's state");
    }
}

pub fn announce_ready(text: &str) {
    notify_systemd(NotifyState::Ready);
    say(text);
}

/// A server goes on although nobody reads what it prints.
pub fn say(text: &str) {
    match logs::is_json() {
        true => tracing::info!("{}", text.split_whitespace().collect::<Vec<_>>().join(" ")),
        false => drop(writeln!(std::io::stdout(), "{text}")),
    }
}
