use std::time::Duration;

/// Delays that double up to a ceiling.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    next: Duration,
    ceiling: Duration,
}

impl Backoff {
    pub fn from_millis(first: u64, ceiling: u64) -> Self {
        let first = Duration::from_millis(first);
        Self { first, next: first, ceiling: Duration::from_millis(ceiling) }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next;
        self.next = (delay * 2).min(self.ceiling);
        delay
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
