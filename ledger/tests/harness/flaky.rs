use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use geminga_metadata::{Backend, Error, Item, LeaseId, Metadata, Page, Revision, Txn, Watch};
use parking_lot::Mutex;

type Inspector = Arc<dyn Fn(&Txn) -> BoxFuture<'static, ()> + Send + Sync>;

/// A way to metadata on which writes are slow, lose their answers, get lost, or land long after they have failed.
pub struct Flaky {
    store: Metadata,
    /// Runs just before a write reaches the store.
    inspector: Inspector,
    state: Mutex<State>,
}

struct State {
    random: fastrand::Rng,
    failing_percent: u8,
    latency_ms_max: u64,
}

/// No time passes for zero.
pub async fn pause(span: Duration) {
    if !span.is_zero() {
        tokio::time::sleep(span).await;
    }
}

impl Flaky {
    pub const LATENESS_MAX: Duration = Duration::from_secs(4);

    /// It starts out reliable.
    pub fn new(store: Metadata, seed: u64, inspector: Inspector) -> Arc<Self> {
        let state = State { random: fastrand::Rng::with_seed(seed), failing_percent: 0, latency_ms_max: 0 };
        Arc::new(Self { store, inspector, state: Mutex::new(state) })
    }

    pub fn set(&self, failing_percent: u8, latency_ms_max: u64) {
        let mut state = self.state.lock();
        (state.failing_percent, state.latency_ms_max) = (failing_percent, latency_ms_max);
    }

    /// On a task of its own, so that the write outlives its sender.
    fn land_after(&self, delay: Duration, txn: Txn) -> tokio::task::JoinHandle<Result<Revision, Error>> {
        let (store, inspector) = (self.store.clone(), self.inspector.clone());
        tokio::spawn(async move {
            pause(delay).await;
            inspector(&txn).await;
            store.commit(txn).await
        })
    }
}

impl Backend for Flaky {
    fn commit(&self, txn: Txn) -> BoxFuture<'static, Result<Revision, Error>> {
        let State { random, failing_percent, latency_ms_max } = &mut *self.state.lock();
        let [there, back] = [(); 2].map(|()| Duration::from_millis(random.u64(..=*latency_ms_max)));
        let lateness = Duration::from_millis(random.u64(..Self::LATENESS_MAX.as_millis() as u64));
        if random.u8(..100) >= *failing_percent {
            let outcome = self.land_after(there, txn);
            return Box::pin(async move {
                let outcome = outcome.await.unwrap();
                pause(back).await;
                outcome
            });
        }
        if let Some(delay) = [None, Some(there), Some(lateness)][random.usize(..3)] {
            self.land_after(delay, txn);
        }
        Box::pin(async move {
            pause(there + back).await;
            Err(Error::Unavailable("no answer in time".into()))
        })
    }

    fn get(&self, key: &str) -> BoxFuture<'static, Result<Option<Item>, Error>> {
        self.store.get(key)
    }

    fn list(&self, prefix: &str, after: &str, limit: u32) -> BoxFuture<'static, Result<Page, Error>> {
        self.store.list(prefix, after, limit)
    }

    fn watch(&self, prefix: &str, after: Revision) -> Watch {
        self.store.watch(prefix, after)
    }

    fn grant(&self, ttl: Duration) -> BoxFuture<'static, Result<LeaseId, Error>> {
        self.store.grant(ttl)
    }

    fn renew(&self, lease: LeaseId) -> BoxFuture<'static, Result<(), Error>> {
        self.store.renew(lease)
    }

    fn revoke(&self, lease: LeaseId) -> BoxFuture<'static, Result<(), Error>> {
        self.store.revoke(lease)
    }
}
