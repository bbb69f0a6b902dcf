//! Takes a client to another cluster when the one in use stops answering, and back.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::Result;
use crate::cluster::{Cluster, Dialing};

#[derive(Clone, Debug)]
pub(crate) struct FailoverSettings {
    pub(crate) standbys: Vec<String>,
    pub(crate) delay: Duration,
    pub(crate) switch_back_delay: Option<Duration>,
}

pub(crate) type Current = Arc<Mutex<Arc<Cluster>>>;

const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Failover {
    dialing: Arc<Dialing>,
    /// The preferred one first.
    urls: Vec<String>,
    settings: FailoverSettings,
    current: Current,
    /// When the cluster in use last answered.
    heard_at: Instant,
    /// The preferred cluster, and since when it has answered without a break.
    recovered: Option<(Arc<Cluster>, Instant)>,
}

/// A broker that refuses the client is up.
async fn is_up(cluster: &Cluster) -> bool {
    timeout(PROBE_TIMEOUT, cluster.greet()).await.is_ok_and(|greeted| !greeted.is_err_and(|error| error.is_passing()))
}

impl Failover {
    pub(crate) fn new(dialing: Arc<Dialing>, url: &str, settings: FailoverSettings, current: Current) -> Self {
        let urls = std::iter::once(url.into()).chain(settings.standbys.iter().cloned()).collect();
        Self { dialing, urls, settings, current, heard_at: Instant::now(), recovered: None }
    }

    fn current(&self) -> Arc<Cluster> {
        self.current.lock().clone()
    }

    /// Waits out the delay like any other client, so that all end up in the same cluster.
    pub(crate) async fn connect(&mut self) -> Result<()> {
        while !self.look().await && self.heard_at.elapsed() < self.settings.delay + 2 * self.interval() {
            sleep(self.interval()).await;
        }
        self.current().greet().await
    }

    pub(crate) async fn run(mut self) {
        loop {
            sleep(self.interval()).await;
            self.look().await;
        }
    }

    fn interval(&self) -> Duration {
        (self.settings.delay / 4).clamp(Duration::from_millis(50), Duration::from_secs(1))
    }

    fn cluster(&self, index: usize) -> Option<Arc<Cluster>> {
        Cluster::new(&self.dialing, &self.urls[index], index as u16 + 1).ok()
    }

    /// Returns whether the cluster that is in use afterwards answers.
    async fn look(&mut self) -> bool {
        let current = self.current();
        let index = usize::from(current.directory().number()) - 1;
        if is_up(&current).await {
            self.heard_at = Instant::now();
            if let Some(delay) = self.settings.switch_back_delay.filter(|_| index > 0) {
                self.consider_return(delay).await;
            }
            return true;
        } else if self.heard_at.elapsed() >= self.settings.delay {
            for other in
                Vec::from_iter((0..self.urls.len()).filter(|it| *it != index).filter_map(|it| self.cluster(it)))
            {
                if is_up(&other).await {
                    self.switch_to(other);
                    return true;
                }
            }
        }
        false
    }

    async fn consider_return(&mut self, delay: Duration) {
        let earlier = self.recovered.take().filter(|(first, _)| first.current_connection().is_some());
        let Some((first, since)) = earlier.or_else(|| Some((self.cluster(0)?, Instant::now()))) else { return };
        match is_up(&first).await {
            true if since.elapsed() >= delay => self.switch_to(first),
            true => self.recovered = Some((first, since)),
            false => {}
        }
    }

    fn switch_to(&mut self, cluster: Arc<Cluster>) {
        tracing::warn!(brokers = ?cluster.directory().given(), "the client moves to another cluster");
        let earlier = std::mem::replace(&mut *self.current.lock(), cluster);
        earlier.directory().leave();
        (self.heard_at, self.recovered) = (Instant::now(), None);
    }
}
