use tokio::task::AbortHandle;

/// A background task that ends when this handle is dropped.
#[derive(Debug)]
#[must_use = "dropping the handle ends the task"]
pub struct Task(AbortHandle);

impl Task {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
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
