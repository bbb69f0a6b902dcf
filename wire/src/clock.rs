//! The seam for wall time. Monotonic time is tokio's, which tests can pause and advance.

use std::time::{SystemTime, UNIX_EPOCH};

/// Milliseconds: a span, or a time counted from the Unix epoch.
pub type Millis = u64;

pub trait Clock: Send + Sync + 'static {
    fn now(&self) -> Millis;
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Millis {
        #[cfg(feature = "simulation")]
        if let Some(host) = crate::simulation::current_host() {
            return host.now();
        }
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |span| span.as_millis() as Millis)
    }
}

/// Wall time that follows tokio's clock, and jumps when told to.
#[cfg(feature = "cluster")]
pub struct SimulatedClock {
    started: tokio::time::Instant,
    origin: std::sync::atomic::AtomicI64,
}

#[cfg(feature = "cluster")]
impl SimulatedClock {
    pub fn starting_at(origin: Millis) -> Self {
        Self { started: tokio::time::Instant::now(), origin: (origin as i64).into() }
    }

    pub fn jump(&self, by_ms: i64) {
        self.origin.fetch_add(by_ms, std::sync::atomic::Ordering::Relaxed);
    }
}

#[cfg(feature = "cluster")]
impl Clock for SimulatedClock {
    fn now(&self) -> Millis {
        let origin = self.origin.load(std::sync::atomic::Ordering::Relaxed);
        (self.started.elapsed().as_millis() as Millis).saturating_add_signed(origin)
    }
}
