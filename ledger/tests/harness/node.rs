use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use geminga_bookie::store::Identity;
use geminga_bookie::{Bookie, BookieClient, BookieConfig, BookieProtocol, ReadRange, SegmentKey, StartError};
use geminga_metadata::Metadata;
use geminga_test_support::{MemoryDisk, bookie_config};
use geminga_wire::clock::Clock;
use geminga_wire::cluster::{Protocol, Reply, RpcError, RpcMessage, Service};
use parking_lot::Mutex;
use tokio::sync::oneshot;

type Request = RpcMessage<<BookieProtocol as Protocol>::Request>;
type HeldCall = (Request, oneshot::Sender<Reply<BookieProtocol>>);

/// One bookie, its disk, and the network that leads to it.
pub struct Node {
    pub id: String,
    metadata: Metadata,
    clock: Arc<dyn Clock>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    disk: MemoryDisk,
    bookie: Option<Arc<Bookie>>,
    /// While it is frozen, the calls that wait for it.
    held: Option<Vec<HeldCall>>,
    latency: Duration,
    starts: u64,
    answered_bytes: Arc<AtomicUsize>,
}

impl Node {
    pub async fn start(id: String, metadata: Metadata, clock: Arc<dyn Clock>) -> Arc<Self> {
        let node = Arc::new(Self { id, metadata, clock, state: Mutex::default() });
        node.restart().await.unwrap();
        node
    }

    pub async fn restart(&self) -> Result<(), StartError> {
        self.state.lock().starts += 1;
        let instance = self.state.lock().starts;
        let config = BookieConfig {
            identity: Identity { cluster_id: "test".into(), bookie_id: self.id.clone(), instance },
            address: self.id.clone(),
            scrub_interval: Duration::from_secs(300),
            ..bookie_config(self.clock.clone())
        };
        let bookie = Bookie::start(Arc::new(self.disk()), self.metadata.clone(), config).await?;
        self.state.lock().bookie = Some(Arc::new(bookie));
        Ok(())
    }

    /// Cuts its power.
    pub fn kill(&self) {
        let mut state = self.state.lock();
        let disk = state.disk.crash(&mut fastrand::Rng::with_seed(state.starts));
        (state.disk, state.bookie, state.held) = (disk, None, None);
    }

    pub fn wipe(&self) {
        self.put_back(MemoryDisk::default());
    }

    pub fn put_back(&self, disk: MemoryDisk) {
        self.kill();
        self.state.lock().disk = disk;
    }

    pub fn freeze(&self) {
        self.state.lock().held.get_or_insert_default();
    }

    /// It carries out every call that it missed, even those whose callers have given up.
    pub fn thaw(&self) {
        let held = self.state.lock().held.take();
        for (request, caller) in held.into_iter().flatten() {
            let _ = caller.send(self.call(request));
        }
    }

    pub fn set_latency(&self, latency: Duration) {
        self.state.lock().latency = latency;
    }

    /// Of all the entries that it has been asked for.
    pub fn answered_bytes(&self) -> usize {
        self.state.lock().answered_bytes.load(Ordering::Relaxed)
    }

    pub fn disk(&self) -> MemoryDisk {
        self.state.lock().disk.clone()
    }

    /// Spoils `bytes` in every file that has them, of which there must be at least one.
    pub fn damage(&self, bytes: &[u8]) {
        let copies = self.disk().find(bytes);
        assert!(!copies.is_empty(), "{} has nothing to damage", self.id);
        copies.iter().for_each(|(file, offset)| self.disk().flip_byte(file, *offset));
    }

    /// Reaches a running bookie past the network.
    pub fn client(&self) -> BookieClient {
        let bookie = self.state.lock().bookie.clone().unwrap();
        BookieClient::new(bookie.id(), bookie.clone())
    }

    /// The ids of the entries that it can read of a small segment.
    pub async fn entries(&self, log: u64, segment: u64) -> Vec<u64> {
        let range = ReadRange { first: 0, last: u64::MAX, bytes_max: u32::MAX, heads_only: false };
        let found = self.client().read(SegmentKey { log, segment }, range, false).await;
        found.map_or(Vec::new(), |found| found.entries.iter().map(|entry| entry.id).collect())
    }
}

impl Service<BookieProtocol> for Node {
    fn call(&self, request: Request) -> Reply<BookieProtocol> {
        let mut state = self.state.lock();
        let latency = state.latency;
        match (state.bookie.clone(), &mut state.held) {
            (None, _) => Box::pin(async { Err(RpcError("connection refused".into())) }),
            (_, Some(held)) => {
                let (caller, reply) = oneshot::channel();
                held.push((request, caller));
                Box::pin(async { reply.await.map_err(|_| RpcError("connection reset".into()))?.await })
            }
            (Some(bookie), None) => {
                let (reply, total) = (bookie.call(request), state.answered_bytes.clone());
                Box::pin(async move {
                    super::flaky::pause(latency).await;
                    let answer = reply.await?;
                    total.fetch_add(answer.blobs.iter().map(|blob| blob.len()).sum(), Ordering::Relaxed);
                    Ok(answer)
                })
            }
        }
    }
}
