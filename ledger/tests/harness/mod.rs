//! A whole cluster in simulated time: metadata, bookies on disks in memory, and the owners of one topic.

// Each test file uses a part of it.
#![allow(dead_code)]

pub mod distant;
pub mod flaky;
mod node;
mod owner;

use std::sync::Arc;
use std::time::Duration;

use geminga_bookie::records::{SegmentRecord, segments_prefix};
use geminga_ledger::keys::POLICIES;
use geminga_ledger::policy::{Rules, Subject};
use geminga_ledger::{Connector, Context, LedgerConfig, LedgerError, ManagedLog, REPAIRS};
use geminga_metadata::{Engine, Metadata, Mirror, Txn};
use geminga_wire::TopicName;
use geminga_wire::admin::{Persistence, Policy, PolicyChange, Retention, Rollover};
use geminga_wire::clock::{Clock, SimulatedClock};
pub use node::Node;
pub use owner::Owner;

pub const SECOND: Duration = Duration::from_secs(1);
/// Long enough for a bookie to move its entries from the journal to their files.
pub const CHECKPOINTS: Duration = Duration::from_secs(15);

pub fn quorums(ensemble: u32, write: u32, ack: u32) -> Policy {
    Policy::Persistence(Persistence::new(ensemble, write, ack))
}

pub fn segment_size(bytes: u64) -> Policy {
    Policy::Rollover(Rollover { size_bytes: Some(bytes), age_ms: None })
}

pub const KEEP_ALL: Policy = Policy::Retention(Retention::UNLIMITED);
pub const KEEP_NONE: Policy = Policy::Retention(Retention::NONE);
pub const MINUTE: Duration = Duration::from_secs(60);

/// Runs the log as a broker does, which ticks it and hands it the requests for it.
pub async fn tend(cluster: &Cluster, owner: &mut Owner, span: Duration) {
    for _ in 0..span.as_secs() {
        for item in cluster.metadata.list_all(REPAIRS).await.unwrap().items {
            owner.log.take_repair_request(&item.decode().unwrap());
        }
        owner.run_for(SECOND).await;
    }
    assert_eq!(owner.log.failure(), None);
}

struct HostClock(Arc<SimulatedClock>, u64);

impl Clock for HostClock {
    fn now(&self) -> u64 {
        self.0.now()
    }

    fn host(&self) -> u64 {
        self.1
    }
}

/// Only a broker that knows its machine takes the bookies, which are on machines 2 and up, for witnesses.
pub fn on_host(clock: &Arc<SimulatedClock>, host: u64) -> Arc<dyn Clock> {
    Arc::new(HostClock(clock.clone(), host))
}

pub struct Cluster {
    pub metadata: Metadata,
    pub nodes: Vec<Arc<Node>>,
    /// The bookies' clock.
    pub clock: Arc<SimulatedClock>,
    pub config: LedgerConfig,
    pub topic: TopicName,
    pub log: u64,
    policies: Mirror,
}

impl Cluster {
    /// Its topic has `policies`. Its brokers cache nothing, so every read goes to a bookie.
    pub async fn start(bookies: usize, policies: &[Policy]) -> Self {
        let metadata = Metadata::served_by(Arc::new(Engine::in_memory()));
        let clock = Arc::new(SimulatedClock::starting_at(1_800_000_000_000));
        let mut nodes = Vec::new();
        for number in 0..bookies {
            nodes.push(
                Node::start(format!("bookie-{number}"), metadata.clone(), on_host(&clock, 2 + number as u64)).await,
            );
        }
        let mut cluster = Self {
            policies: Mirror::start(metadata.clone(), POLICIES).await.unwrap(),
            metadata,
            nodes,
            clock,
            config: LedgerConfig { cache_bytes: 0, ..LedgerConfig::default() },
            topic: "orders".parse().unwrap(),
            log: 0,
        };
        cluster.log = cluster.broker().await.create_log(&cluster.topic, Txn::default()).await.unwrap();
        let changes: Vec<_> = policies.iter().copied().map(PolicyChange::Set).collect();
        cluster.commit_policies(cluster.rules().change(&changes).unwrap()).await;
        cluster
    }

    pub fn rules(&self) -> Rules {
        self.policies.with(|copy| Rules::read(copy, &Subject::Topic(self.topic.clone()))).unwrap()
    }

    pub async fn activate_format_2(&self) {
        self.metadata.commit(self.rules().with_format_2().rewrite_cluster()).await.unwrap();
        self.policies.catch_up(&Subject::Cluster.key()).await.unwrap();
    }

    /// No owner is told.
    pub async fn commit_policies(&self, txn: Txn) {
        self.metadata.commit(txn).await.unwrap();
        self.policies.catch_up(&Subject::Topic(self.topic.clone()).key()).await.unwrap();
    }

    pub async fn broker(&self) -> Arc<Context> {
        self.broker_with(self.metadata.clone(), self.clock.clone()).await
    }

    pub async fn broker_with(&self, metadata: Metadata, clock: Arc<dyn Clock>) -> Arc<Context> {
        let nodes = self.nodes.clone();
        let connector: Connector =
            Arc::new(move |_, address| nodes.iter().find(|node| node.id == address).unwrap().clone());
        // A start writes to metadata, which some tests make fail now and then.
        for _ in 0..20 {
            if let Ok(context) =
                Context::start(metadata.clone(), connector.clone(), clock.clone(), self.config.clone()).await
            {
                return context;
            }
        }
        Context::start(metadata, connector, clock, self.config.clone()).await.unwrap()
    }

    pub async fn open_on(&self, broker: Arc<Context>) -> Result<Owner, LedgerError> {
        ManagedLog::open(broker, self.log, Txn::default(), Ok(self.rules())).await.map(|log| Owner { log })
    }

    /// A new broker takes the topic over.
    pub async fn try_open(&self) -> Result<Owner, LedgerError> {
        self.open_on(self.broker().await).await
    }

    pub async fn open(&self) -> Owner {
        self.try_open().await.unwrap()
    }

    pub async fn open_accepting_loss(&self) -> Owner {
        let opened = ManagedLog::open_accepting_loss(self.broker().await, self.log, Txn::default(), Ok(self.rules()));
        Owner { log: opened.await.unwrap() }
    }

    /// The machine that a bookie runs on, or ran on.
    pub fn node(&self, bookie: &str) -> &Arc<Node> {
        self.nodes.iter().find(|node| bookie.starts_with(&node.id)).unwrap()
    }

    /// As metadata has them, oldest first.
    pub async fn segments(&self) -> Vec<SegmentRecord> {
        let page = self.metadata.list_all(&segments_prefix(self.log)).await.unwrap();
        page.items.iter().map(|item| item.decode().unwrap()).collect()
    }

    /// The newest segment's bookies, by slot.
    pub async fn ensemble(&self) -> Vec<Arc<Node>> {
        let ensemble = self.segments().await.pop().unwrap().ensembles.pop().unwrap();
        ensemble.bookies.iter().map(|id| self.node(id).clone()).collect()
    }
}
