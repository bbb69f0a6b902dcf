use std::io;

use tokio::sync::mpsc;

#[cfg(feature = "simulation")]
use crate::simulation::wait_for_disk;

#[cfg(not(feature = "simulation"))]
async fn wait_for_disk() {}

/// Where work that blocks on a disk is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runner {
    /// Off the async runtime, as real disks need.
    Threads,
    /// On the calling task, which keeps a simulation deterministic.
    Inline,
}

impl Runner {
    /// Dropping the future does not stop work that has begun.
    pub async fn run<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> T {
        match self {
            Self::Inline => {
                wait_for_disk().await;
                let output = work();
                wait_for_disk().await;
                output
            }
            Self::Threads => match tokio::task::spawn_blocking(work).await {
                Ok(output) => output,
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                // The runtime is shutting down, and drops this task next.
                Err(_) => std::future::pending().await,
            },
        }
    }

    /// Calls `handle` with all the jobs that arrived during its previous call, until the queue closes.
    pub fn spawn_batcher<J: Send + 'static>(
        self,
        name: &str,
        mut queue: mpsc::UnboundedReceiver<J>,
        mut handle: impl FnMut(Vec<J>) + Send + 'static,
    ) -> io::Result<()> {
        const BATCH_MAX: usize = 4096;
        let mut jobs = Vec::new();
        match self {
            Self::Threads => drop(std::thread::Builder::new().name(name.into()).spawn(move || {
                while queue.blocking_recv_many(&mut jobs, BATCH_MAX) > 0 {
                    handle(std::mem::take(&mut jobs));
                }
            })?),
            Self::Inline => drop(crate::spawn(async move {
                while queue.recv_many(&mut jobs, BATCH_MAX).await > 0 {
                    wait_for_disk().await;
                    handle(std::mem::take(&mut jobs));
                }
            })),
        }
        Ok(())
    }
}
