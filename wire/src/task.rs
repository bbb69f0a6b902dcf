use tokio::task::{AbortHandle, JoinHandle, JoinSet};

#[cfg(feature = "simulation")]
use crate::simulation::on_current_host;

#[cfg(not(feature = "simulation"))]
fn on_current_host<F: Future>(work: F) -> F {
    work
}

/// `tokio::spawn`, in a way that lets a simulation pause and crash a node with all its tasks.
#[allow(clippy::disallowed_methods)]
pub fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    tokio::spawn(on_current_host(work))
}

/// Like [`spawn`], into a set.
#[allow(clippy::disallowed_methods)]
pub fn spawn_in<T: Send + 'static>(set: &mut JoinSet<T>, work: impl Future<Output = T> + Send + 'static) {
    set.spawn(on_current_host(work));
}

/// A background task that ends when this handle is dropped.
#[derive(Debug)]
#[must_use = "dropping the handle ends the task"]
pub struct Task(AbortHandle);

impl Task {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(spawn(work).abort_handle())
    }

    pub fn has_ended(&self) -> bool {
        self.0.is_finished()
    }

    pub fn stop(&self) {
        self.0.abort();
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.stop();
    }
}
