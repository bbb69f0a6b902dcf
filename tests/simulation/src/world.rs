//! Everything that one run consists of. A process has one run, so this is a global.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use geminga_metadata::MemoryStorage;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::broadcast;

use crate::abroad;
use crate::bucket::Bucket;
use crate::drive::Drive;
use crate::harm::Harm;
use crate::machine::{Machine, Role};
use crate::network::Network;
use crate::oracle::Oracle;
use crate::plan::Plan;
use crate::taps::Moment;

const CLIENT_MACHINES: usize = 2;

static WORLD: OnceLock<World> = OnceLock::new();

pub struct World {
    pub plan: Plan,
    pub machines: Vec<&'static Machine>,
    pub network: Network,
    pub metadata_storage: MemoryStorage,
    pub bucket: Mutex<Bucket>,
    /// What the other cluster stores.
    pub abroad: (MemoryStorage, Arc<Drive>),
    pub is_abroad_unmounted: AtomicBool,
    /// By their machines' names.
    pub drives: Mutex<BTreeMap<&'static str, Arc<Drive>>>,
    /// Each with who sends the request, and to whom.
    pub moments: broadcast::Sender<(Moment, &'static Machine, &'static Machine)>,
    pub harm: Mutex<Harm>,
    last_late_packet: AtomicU64,
    oracle: Mutex<Oracle>,
    is_calm: AtomicBool,
    /// The check of what the replicated subscriptions have in the other cluster is over.
    pub has_failed_over: AtomicBool,
}

pub fn world() -> &'static World {
    WORLD.get().expect("the world is made first")
}

impl World {
    pub fn create(plan: Plan) -> &'static Self {
        let mut machines = vec![Machine::new("metadata".into(), Role::Metadata)];
        for (name, role, count) in [
            ("bookie", Role::Bookie, plan.bookies),
            ("broker", Role::Broker, plan.brokers),
            ("client", Role::Client, CLIENT_MACHINES),
        ] {
            machines.extend((0..count).map(|number| Machine::new(format!("{name}{number}"), role)));
        }
        machines.extend(plan.has_replication().then(|| Machine::new(abroad::NAME.into(), Role::Abroad)));
        let clients = machines.iter().filter(|machine| machine.role == Role::Client);
        clients.for_each(|machine| machine.state.lock().skew = plan.client_skew);
        let bookies = machines.iter().filter(|machine| machine.role == Role::Bookie);
        let drives = Mutex::new(bookies.map(|machine| (machine.name, Drive::new(machine.name))).collect());
        WORLD.get_or_init(|| Self {
            oracle: Mutex::new(Oracle::new(&plan)),
            plan,
            machines,
            network: Network::default(),
            metadata_storage: MemoryStorage::default(),
            bucket: Mutex::default(),
            abroad: (MemoryStorage::default(), Drive::new(abroad::NAME)),
            is_abroad_unmounted: false.into(),
            drives,
            moments: broadcast::Sender::new(64),
            harm: Mutex::default(),
            last_late_packet: 0.into(),
            is_calm: false.into(),
            has_failed_over: false.into(),
        })
    }

    pub fn oracle(&self) -> MutexGuard<'_, Oracle> {
        self.oracle.try_lock().expect("the oracle is asked one thing at a time")
    }

    pub fn all(&self, role: Role) -> Vec<&'static Machine> {
        self.machines.iter().copied().filter(|machine| machine.role == role).collect()
    }

    pub fn any(&self, role: Role) -> &'static Machine {
        crate::chance::pick(&self.all(role))
    }

    pub fn machine_at(&self, address: &str) -> Option<&'static Machine> {
        self.machines.iter().copied().find(|machine| machine.name == geminga_wire::transport::host_of(address))
    }

    pub fn drive_of(&self, machine: &Machine) -> Arc<Drive> {
        self.drives.lock()[machine.name].clone()
    }

    pub fn expect_late_packets(&self, millis: u64) {
        self.last_late_packet.fetch_max(crate::trace::now() + millis, Ordering::Relaxed);
    }

    /// When the last packet that a fault has delayed arrives.
    pub fn last_late_packet(&self) -> u64 {
        self.last_late_packet.load(Ordering::Relaxed)
    }

    /// No fault begins any more, producers stop, and consumers catch up.
    pub fn calm_down(&self) {
        self.is_calm.store(true, Ordering::Relaxed);
    }

    pub fn is_calm(&self) -> bool {
        self.is_calm.load(Ordering::Relaxed)
    }
}
