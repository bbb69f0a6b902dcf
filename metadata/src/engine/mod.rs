//! The store that Geminga runs itself, on sled or in memory.
//!
//! One worker takes all waiting requests, carries them out, syncs once, and only then answers any of them, reads too.

mod history;
mod leases;
mod state;
mod storage;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use geminga_wire::Task;
use geminga_wire::cluster::{DirectoryLock, LockError, Parcel, Reply, Runner, Service};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::Instant;

use self::history::History;
use self::leases::Leases;
use self::state::State;
use self::storage::{MemoryStorage, SledStorage, Storage};
use crate::protocol::{Request, Response};
use crate::{Error, MetadataProtocol};

const QUEUED_REQUESTS_MAX: usize = 100_000;
const LEASE_CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Lock(#[from] LockError),
    #[error("cannot open the metadata in {}: {reason}", .directory.display())]
    Storage { directory: PathBuf, reason: io::Error },
}

type Job = (Request, Instant, oneshot::Sender<Result<Response, Error>>);

pub struct Engine {
    jobs: mpsc::UnboundedSender<Job>,
    /// Bounds `jobs`.
    room: Arc<Semaphore>,
    history: Arc<History>,
    leases: Arc<Leases>,
    stopped: oneshot::Receiver<()>,
    _expiry: Task,
}

impl Engine {
    pub async fn open(directory: &Path) -> Result<Self, OpenError> {
        let directory = directory.to_owned();
        Runner::Threads
            .run(move || {
                let lock = DirectoryLock::acquire(&directory)?;
                SledStorage::open(&directory, lock)
                    .and_then(|storage| Self::start(Box::new(storage), Runner::Threads))
                    .map_err(|reason| OpenError::Storage { directory, reason })
            })
            .await
    }

    /// Keeps nothing on disk and starts no thread, for simulations.
    pub fn in_memory() -> Self {
        Self::start(Box::new(MemoryStorage::default()), Runner::Inline).expect("memory does not fail")
    }

    fn start(storage: Box<dyn Storage>, runner: Runner) -> io::Result<Self> {
        let leases = Arc::new(Leases::default());
        let state = State::load(storage, leases.clone())?;
        let history = Arc::new(History::starting_after(state.revision()));
        let (jobs, queue) = mpsc::unbounded_channel();
        let (on_stop, stopped) = oneshot::channel();
        let mut worker = Worker { state, history: history.clone(), failure: None, _on_stop: on_stop };
        runner.spawn_batcher("metadata", queue, move |jobs| worker.serve(jobs))?;
        let expiry = Task::spawn(expire_leases(leases.clone(), jobs.clone()));
        Ok(Self {
            jobs,
            room: Arc::new(Semaphore::new(QUEUED_REQUESTS_MAX)),
            history,
            leases,
            stopped,
            _expiry: expiry,
        })
    }

    /// Returns once the directory is free for another engine.
    pub async fn close(self) {
        let stopped = { self }.stopped;
        let _ = stopped.await;
    }
}

async fn expire_leases(leases: Arc<Leases>, jobs: mpsc::UnboundedSender<Job>) {
    loop {
        tokio::time::sleep(LEASE_CHECK_INTERVAL).await;
        for lease in leases.take_expired(Instant::now()) {
            let _ = jobs.send((Request::Revoke(lease), Instant::now(), oneshot::channel().0));
        }
    }
}

impl Service<MetadataProtocol> for Engine {
    fn call(&self, request: Parcel<Request>) -> Reply<MetadataProtocol> {
        let ready = |response: Result<Response, Error>| Box::pin(std::future::ready(Ok(response.into())));
        match request.header {
            Request::Changes { prefix, after } => {
                let history = self.history.clone();
                Box::pin(async move { Ok(history.wait_for_changes(&prefix, after).await.into()) })
            }
            // Not queued, so that a slow disk ends no lease.
            Request::Renew(lease) => ready(self.leases.renew(lease, Instant::now()).map(|()| Response::Done)),
            request => {
                let Ok(place) = self.room.clone().try_acquire_owned() else {
                    return ready(Err(Error::Unavailable("too many requests are waiting".into())));
                };
                let (sender, response) = oneshot::channel();
                let _ = self.jobs.send((request, Instant::now(), sender));
                Box::pin(async move {
                    let response = response.await.unwrap_or_else(|_| Err(Error::Unavailable("it has stopped".into())));
                    drop(place);
                    Ok(response.into())
                })
            }
        }
    }
}

struct Worker {
    state: State,
    history: Arc<History>,
    /// After a failed write, memory and disk may differ, so nothing more is answered.
    failure: Option<String>,
    _on_stop: oneshot::Sender<()>,
}

impl Worker {
    fn serve(&mut self, jobs: Vec<Job>) {
        let (requests, callers): (Vec<_>, Vec<_>) =
            jobs.into_iter().map(|(request, now, caller)| ((request, now), caller)).unzip();
        let mut responses = Vec::new();
        if self.failure.is_none() {
            match self.carry_out(requests) {
                Ok(done) => responses = done,
                Err(error) => {
                    tracing::error!(%error, "the metadata disk failed; restart this process once that is mended");
                    self.failure = Some(format!("its disk failed: {error}"));
                }
            }
        }
        let mut responses = responses.into_iter();
        for caller in callers {
            let failed = || Err(Error::Unavailable(self.failure.clone().unwrap_or_default()));
            let _ = caller.send(responses.next().unwrap_or_else(failed));
        }
    }

    fn carry_out(&mut self, requests: Vec<(Request, Instant)>) -> io::Result<Vec<Result<Response, Error>>> {
        let responses =
            requests.into_iter().map(|(request, now)| self.state.handle(request, now)).collect::<io::Result<_>>()?;
        let changes = self.state.sync()?;
        self.history.publish(changes, self.state.revision());
        Ok(responses)
    }
}
