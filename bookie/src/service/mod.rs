//! A running bookie: its place in the cluster, and the async edge of its [`Store`].

mod blanking;
mod catalog_copy;
mod creations;
mod erasing;
mod health;
mod orphans;
mod registration;
mod scrub;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join;
use geminga_metadata::{FORMAT_LATEST, Membership, Metadata};
use geminga_wire::Task;
use geminga_wire::clock::Clock;
use geminga_wire::cluster::{Reply, RpcMessage, Runner, Service};
use geminga_wire::stable_hash;
use prost::Message;
use tokio::sync::{Mutex, Notify, RwLock, Semaphore, mpsc, oneshot};
use tokio::time::Instant;

use self::blanking::{Blanker, Passes};
use self::catalog_copy::CatalogCopy;
use self::creations::Creations;
use self::health::Health;
pub use self::health::HealthProblem;
pub use self::registration::{next_id, retire};
use crate::disk::Disk;
use crate::erasure::Orders;
use crate::fences::{Fences, fence_of};
use crate::keys::{epoch_key, hidden_key, known_bookie_key, live_bookie_key, mark_key, segment_key};
use crate::marks::{Marks, OwnMark};
use crate::protocol::{Operation, Request, Response};
use crate::records::{BookieRecord, Label, LogSummary, SegmentRecord, SegmentState};
use crate::store::{Append, Fsync, Identity, NewSegment, Store};
use crate::{
    BookieError, BookieProtocol, Copies, Entry, Fence, Found, Holding, Missing, Origin, Orphans, ReadRange, SegmentKey,
    Status, Witness,
};

const LEASE: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_secs(1);
/// Three of these bound how long a payload stays in the journal.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(4);
const QUEUED_BYTES_MAX: usize = 512 << 20;
const DISK_JOBS_MAX: usize = 8;
const ERASURES_MAX: usize = 3;
/// A prime, since ids come in blocks that begin at round numbers.
const GATES: u64 = 1021;
/// Bounds how far metadata can go back unnoticed, where nothing was made, erased or ordered.
const MARK_INTERVAL: Duration = Duration::from_secs(60);
const LAST_MARK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct BookieConfig {
    /// Used if the directory is new.
    pub identity: Identity,
    /// Where brokers reach it.
    pub address: String,
    /// Bookies that may fail together share one.
    pub rack: String,
    pub fsync: Fsync,
    pub reserve_bytes: Option<u64>,
    /// The limit of its process.
    pub memory_bytes: u64,
    /// How often every entry is read and checked, and at how many bytes a second.
    pub scrub_interval: Duration,
    pub scrub_rate: u64,
    pub is_unsafe: bool,
    /// It is a standalone's only bookie.
    pub is_alone: bool,
    /// It runs on a throwaway store for a dry run, which must leave no mark.
    pub is_dry_run: bool,
    pub runner: Runner,
    pub clock: Arc<dyn Clock>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot open the bookie's directory: {0}")]
    Disk(io::Error),
    #[error(transparent)]
    Metadata(#[from] geminga_metadata::Error),
    #[error("the bookie's directory belongs to cluster {found}, but these certificates are of cluster {expected}")]
    OtherCluster { found: String, expected: String },
    #[error("bookie {0} is known with another directory; start it on that one, or give this one a new --bookie-id")]
    OtherDirectory(String),
    #[error("a bookie named {name} is running at {address}; give this one another --bookie-id")]
    NameInUse { name: String, address: String },
    #[error("bookie {0} holds segments, but the metadata store does not know it; is that the cluster's store?")]
    Unknown(String),
    #[error("it is not the directory of bookie {0}")]
    DirectoryMissing(String),
    #[error("it is an older copy of the directory of bookie {0}")]
    DirectoryOutdated(String),
}

/// Not as its source, since the message has it already.
impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}

type Queued = (Append, oneshot::Sender<Result<(), BookieError>>);

pub struct Bookie {
    addressee: u64,
    core: Arc<BookieCore>,
    appends: mpsc::UnboundedSender<Queued>,
    /// Bounds `appends`, in bytes.
    room: Arc<Semaphore>,
    membership: Arc<Membership>,
    upkeep: [Task; 6],
    is_stopping: AtomicBool,
}

/// What requests and background tasks work on.
struct BookieCore {
    bookie_id: String,
    store: Arc<Store>,
    metadata: Metadata,
    runner: Runner,
    clock: Arc<dyn Clock>,
    disk_jobs: Semaphore,
    /// They can take long, and must leave turns to reads.
    erasures: Semaphore,
    fences: Fences,
    marks: Marks,
    health: Health,
    orphans: parking_lot::Mutex<Orphans>,
    /// A creation holds its segment's gate from before it asks metadata until the file exists. A seal-off or deletion,
    /// which metadata has already recorded, thus either finds the file or forbids it.
    gates: Box<[Mutex<()>]>,
    /// Shared by creations, so that a description misses none that metadata allowed before it went back.
    creating: RwLock<()>,
    creations: Creations,
    /// Shared by erasures, from before they look for a legal hold until they are done.
    erasing: RwLock<()>,
    catalog: CatalogCopy,
    blanker: Arc<Blanker>,
    is_dry_run: bool,
}

impl Bookie {
    pub async fn start(disk: Arc<dyn Disk>, metadata: Metadata, config: BookieConfig) -> Result<Self, StartError> {
        let BookieConfig { identity: mut new, address, rack, fsync, reserve_bytes, is_unsafe, runner, clock, .. } =
            config;
        let (expected, name, looked_at) = (new.cluster_id.clone(), new.bookie_id.clone(), disk.clone());
        let owner = runner.run(move || Store::owner_of(&*looked_at)).await?;
        if config.is_alone {
            registration::check_is_only_bookie(&metadata, owner.as_ref().map(|(identity, _)| identity)).await?;
        }
        let mut is_outdated = false;
        match owner {
            None => new.bookie_id = registration::free_id(&metadata, &name, &address).await?,
            Some((found, _)) if found.cluster_id != expected => {
                return Err(StartError::OtherCluster { found: found.cluster_id, expected });
            }
            Some((found, mark)) => {
                is_outdated = check_age(&disk, &metadata, runner, &found.bookie_id, mark, config.is_alone).await?
            }
        }
        let catalog = CatalogCopy::new(disk.clone());
        let store = runner.run(move || Store::open(disk, new, fsync, reserve_bytes)).await?;
        let store = Arc::new(store.within_memory(config.memory_bytes));
        let identity = store.identity();
        let gates = (0..GATES).map(|_| Mutex::new(())).collect();
        let (id, disk_jobs) = (identity.bookie_id, Semaphore::new(DISK_JOBS_MAX));
        let core = Arc::new(BookieCore {
            bookie_id: id.clone(),
            blanker: Arc::new(Blanker::new(Orders::start(metadata.clone()).await?)),
            marks: Marks::new(metadata.clone(), id.clone()),
            store,
            metadata,
            runner,
            clock,
            disk_jobs,
            erasures: Semaphore::new(ERASURES_MAX),
            fences: Fences::default(),
            health: Health::register(),
            orphans: Default::default(),
            gates,
            creating: RwLock::new(()),
            creations: Creations::default(),
            erasing: RwLock::new(()),
            catalog,
            is_dry_run: config.is_dry_run,
        });
        let measured = core.clone();
        runner.run(move || measured.health.measure(&measured.store)).await;
        let version = env!("CARGO_PKG_VERSION").into();
        let (instance, format) = (identity.instance, FORMAT_LATEST.into());
        let record = BookieRecord { instance, address, is_unsafe, rack, version, name, format, ..Default::default() };
        // Deletions have gone ahead without the files that an outdated directory brings back.
        core.register(BookieRecord { was_given_up: is_outdated, ..record.clone() }, config.is_alone).await?;
        core.marks.raise(&*core).await.map_err(io::Error::other)?;
        let membership = Membership::join(core.metadata.clone(), live_bookie_key(&id), &(), LEASE).await?;
        let membership = Arc::new(membership);

        let (appends, queue) = mpsc::unbounded_channel();
        let checkpoint_due = Arc::new(Notify::new());
        let copying = core.clone();
        let blanking = core.clone();
        let upkeep = [
            Task::spawn(async move { copying.catalog.keep_current(&copying).await }),
            Task::spawn(core.clone().keep_up(fsync, checkpoint_due.clone())),
            Task::spawn(core.clone().keep_scrubbing(config.scrub_interval, config.scrub_rate)),
            Task::spawn(core.clone().keep_sweeping(config.scrub_interval)),
            Task::spawn(async move { Passes { core: &blanking }.run().await }),
            Task::spawn(core.clone().keep_marking(membership.clone(), record, config.is_alone)),
        ];
        let (store, blanker, commit_seconds) =
            (core.store.clone(), core.blanker.clone(), core.health.commit_seconds.clone());
        runner.spawn_batcher("bookie", queue, move |queued| {
            let began = Instant::now();
            commit(&store, &blanker, queued);
            commit_seconds.record(began.elapsed());
            if store.is_checkpoint_due() {
                checkpoint_due.notify_one();
            }
        })?;
        let room = Arc::new(Semaphore::new(QUEUED_BYTES_MAX));
        let addressee = stable_hash(&[id.as_bytes()]);
        Ok(Self { addressee, core, appends, room, membership, upkeep, is_stopping: false.into() })
    }

    pub fn id(&self) -> &str {
        &self.core.bookie_id
    }

    /// Fails only where a restart is the cure.
    pub fn check_alive(&self) -> Result<(), HealthProblem> {
        if self.core.store.has_failed() {
            Err(HealthProblem::DiskFailed)
        } else if self.is_stopping.load(Ordering::Relaxed) {
            Ok(())
        } else if self.appends.is_closed() || self.upkeep.iter().any(Task::has_ended) {
            Err(HealthProblem::Crashed)
        } else if self.membership.has_given_up() {
            Err(HealthProblem::OtherStore)
        } else {
            Ok(())
        }
    }

    /// Whether it could take a new segment.
    pub fn check_ready(&self) -> Result<(), HealthProblem> {
        self.check_alive()?;
        if self.is_stopping.load(Ordering::Relaxed) {
            return Err(HealthProblem::Stopping);
        }
        self.membership.lease().ok_or(HealthProblem::NoLease)?;
        self.core.health.check_disk()
    }

    pub async fn stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.upkeep.iter().for_each(Task::stop);
        let _ = tokio::time::timeout(LAST_MARK_TIMEOUT, self.core.catalog.flush(&self.core)).await;
        let _ = tokio::time::timeout(LAST_MARK_TIMEOUT, self.core.marks.raise(&*self.core)).await;
        if let Err(error) = self.core.on_disk(Store::close).await {
            tracing::warn!(%error, "the bookie stops without a checkpoint");
        }
        self.membership.leave().await;
    }

    fn append(&self, append: Append) -> impl Future<Output = Result<(), BookieError>> + use<> {
        let bytes = append.entries.iter().map(Entry::size).sum::<usize>();
        self.core.health.appended_bytes.increment(bytes as u64);
        let place = self.room.clone().try_acquire_many_owned((bytes + size_of::<Queued>()) as u32);
        let (sender, outcome) = oneshot::channel();
        if place.is_ok() {
            let _ = self.appends.send((append, sender));
        }
        async move {
            let _place = place.map_err(|_| BookieError::Failed("too many appends are waiting".into()))?;
            outcome.await.unwrap_or_else(|_| Err(BookieError::Failed("it has stopped".into())))
        }
    }
}

/// Returns whether the directory is an older copy of itself, which then no longer denies any entry. Nor does one
/// that has lost its manifest.
async fn check_age(
    disk: &Arc<dyn Disk>,
    metadata: &Metadata,
    runner: Runner,
    bookie_id: &str,
    mark: u64,
    is_alone: bool,
) -> Result<bool, StartError> {
    let stored = metadata.read::<u64>(&mark_key(bookie_id)).await?.unwrap_or_default().0;
    // A crash can leave them one apart.
    let is_outdated = mark > 0 && stored > mark + 1;
    if is_outdated {
        let known = metadata.read::<BookieRecord>(&known_bookie_key(bookie_id)).await?;
        // What it lacks has no other copy, and would be written off.
        if is_alone && known.is_some_and(|(known, _)| !known.lifecycle().is_over()) {
            return Err(StartError::DirectoryOutdated(bookie_id.into()));
        }
        tracing::error!("the bookie's directory is an older copy of itself, so it may lack entries");
    }
    let looked_at = disk.clone();
    let has_lost_manifest = runner.run(move || Store::has_lost_manifest(looked_at)).await?;
    if has_lost_manifest {
        tracing::error!("the bookie's manifest is gone or damaged, so it cannot tell which entries it lacks");
    }
    if is_outdated || has_lost_manifest {
        let (disk, next_id) = (disk.clone(), next_id(metadata).await?);
        runner.run(move || Store::count_as_outdated(&*disk, next_id)).await?;
    }
    Ok(is_outdated)
}

fn commit(store: &Store, blanker: &Blanker, queued: Vec<Queued>) {
    let (appends, mut callers): (Vec<_>, Vec<_>) =
        queued.into_iter().map(|(append, caller)| (append, Some(caller))).unzip();
    blanker.commit(store, appends, |index, outcome| {
        if let Some(caller) = callers[index].take() {
            let _ = caller.send(outcome);
        }
    });
}

impl Service<BookieProtocol> for Bookie {
    fn call(&self, request: RpcMessage<Request>) -> Reply<BookieProtocol> {
        let refuse = |error: BookieError| Box::pin(std::future::ready(Ok(Err(error).into())));
        if request.header.addressee != self.addressee {
            return refuse(BookieError::Failed(format!("its address now belongs to bookie {}", self.id())));
        }
        if let Operation::Append { key, ids, committed, origin } = request.header.operation {
            let outcome = match Entry::unpack(ids, request.blobs) {
                Ok(entries) => self.append(Append { key, entries, committed, origin }),
                Err(error) => return refuse(error),
            };
            return Box::pin(async move { Ok(outcome.await.map(|()| Response::Done).into()) });
        }
        // On a task of its own, so that a caller who hangs up does not release a gate early.
        let work = geminga_wire::spawn(self.core.clone().carry_out(request.header.operation, request.blobs));
        Box::pin(async move {
            Ok(match work.await.unwrap_or_else(|error| Err(BookieError::Failed(error.to_string()))) {
                Ok(RpcMessage { header, blobs }) => RpcMessage { header: Ok(header), blobs },
                Err(error) => Err(error).into(),
            })
        })
    }
}

impl OwnMark for BookieCore {
    async fn get(&self) -> u64 {
        let store = self.store.clone();
        self.runner.run(move || store.mark()).await
    }

    /// It takes no turn among the disk's jobs, since every new segment waits for it.
    async fn set(&self, mark: u64) -> Result<(), BookieError> {
        if self.is_dry_run {
            return Ok(());
        }
        let store = self.store.clone();
        self.runner.run(move || store.set_mark(mark)).await
    }

    async fn highest_id(&self) -> u64 {
        self.on_disk(Store::highest_id).await
    }
}

impl BookieCore {
    async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce(&Store) -> T + Send + 'static) -> T {
        let _turn = self.disk_jobs.acquire().await;
        let store = self.store.clone();
        self.runner.run(move || work(&store)).await
    }

    fn gate(&self, key: SegmentKey) -> &Mutex<()> {
        &self.gates[(key.segment % GATES) as usize]
    }

    async fn carry_out(
        self: Arc<Self>,
        operation: Operation,
        blobs: Vec<Bytes>,
    ) -> Result<RpcMessage<Response>, BookieError> {
        let response = match operation {
            Operation::Create { key, origin } => self.create(key, origin).await.map(|()| Response::Done)?,
            Operation::SealOff { key } => {
                // A recovery by metadata that has gone back could end the segment in the wrong place.
                let (committed, raised) = tokio::join!(self.seal_off(key), self.marks.before_change(&*self));
                let committed = raised.and(committed)?;
                let blobs = vec![self.store.reach(key).encode_to_vec().into()];
                return Ok(RpcMessage { header: Response::SealedOff { committed }, blobs });
            }
            Operation::Read { key, range, seal_off } => {
                if seal_off {
                    self.seal_off(key).await?;
                }
                let found = self.read(key, range).await?;
                self.health.read_bytes.increment(found.entries.iter().map(Entry::size).sum::<usize>() as u64);
                let (ids, blobs) = Entry::pack(found.entries);
                return Ok(RpcMessage {
                    header: Response::Found { ids, through: found.through, missing: found.missing },
                    blobs,
                });
            }
            Operation::Trim { key, fence } => self.trim(key, fence).await.map(|()| Response::Done)?,
            Operation::Delete { key } => self.delete(key).await.map(|()| Response::Done)?,
            Operation::Discard { key } => self.discard(key).await.map(|()| Response::Done)?,
            Operation::Verify { key, range } => Response::Inventory(self.read(key, range).await?.into()),
            Operation::Adopted { keys } => {
                let holding = self.on_disk(|store| {
                    let files = keys.into_iter().map(|key| store.adopted(key)).collect::<Result<_, _>>();
                    files.map(|files| Holding { files, highest_moved: store.highest_moved() })
                });
                Response::Adopted(holding.await?)
            }
            Operation::Status => {
                if !blobs.is_empty() {
                    self.marks.raise(&*self).await?;
                }
                let (writable_bytes, capacity_bytes) = self.health.writable_and_capacity();
                let witness =
                    Witness { host: self.clock.host(), writable_bytes, capacity_bytes }.encode_to_vec().into();
                return Ok(RpcMessage { header: Response::Status(self.status().await?), blobs: vec![witness] });
            }
            Operation::Describe { log, first } => {
                drop(self.creating.write().await);
                let copies = self.on_disk(move |store| store.describe(log, first)).await?;
                Response::Copies(
                    Copies { hidden: self.catalog.hidden(&self, &hidden_key(log)).await?, ..copies }.into(),
                )
            }
            Operation::Settle { keys } => {
                drop(self.erasing.write().await);
                self.catalog.mark_stale(keys);
                // A full disk must not keep a hold from being confirmed. The copy is tried again.
                let _ = self.catalog.flush(&self).await;
                Response::Done
            }
            Operation::Catalog { number, offset } => {
                let blobs = vec![self.catalog.content(&self, number, offset).await?];
                return Ok(RpcMessage { header: Response::Done, blobs });
            }
            Operation::Unerased { orders } => {
                let (blanker, restore) = (self.blanker.clone(), self.marks.restore_revision());
                Response::Unerased(self.on_disk(move |store| blanker.unerased(store, restore, orders)).await?)
            }
            Operation::Usage => Response::Usage(self.on_disk(Store::usage).await?),
            Operation::Append { .. } => return Err(BookieError::Failed("appends are queued, not called".into())),
        };
        Ok(response.into())
    }

    async fn read(&self, key: SegmentKey, range: ReadRange) -> Result<Found, BookieError> {
        let first_live = self.fences.first_live(&self.metadata, key, self.marks.restore_revision()).await?;
        if range.first < first_live {
            // Past all that is hidden, so that nobody goes through a deleted segment an entry at a time.
            let through = if first_live == u64::MAX { range.last } else { range.last.min(first_live - 1) };
            return Ok(Found { entries: Vec::new(), through, missing: Missing::Unknown });
        }
        let blanker = self.blanker.clone();
        self.on_disk(move |store| blanker.read(store, key, &range)).await
    }

    async fn status(&self) -> Result<Status, BookieError> {
        let store = self.store.clone();
        let (free_bytes, room) = self.runner.run(move || store.space()).await?;
        let (has_failed, orphans) = (!self.store.takes_writes(), *self.orphans.lock());
        Ok(Status { now: self.clock.now(), is_full: room == 0, has_failed, free_bytes, orphans })
    }

    /// Makes the file only while metadata says so, which is why a deleted segment needs no tombstone.
    async fn create(&self, key: SegmentKey, origin: Origin) -> Result<(), BookieError> {
        let (_creating, _gate) = (self.creating.read().await, self.gate(key).lock().await);
        // A writer asks once. Whatever has its segment's id already is not its own.
        if origin == Origin::Writer && self.store.lists(key) {
            return Err(BookieError::SealedOff);
        } else if origin != Origin::Writer && self.on_disk(move |store| store.adopted(key)).await?.is_some() {
            return Ok(());
        }
        let state = match origin {
            Origin::Writer => SegmentState::Open,
            Origin::Recovery => SegmentState::Recovering,
            Origin::Repair => SegmentState::Sealed,
        };
        let (read, raised) =
            tokio::join!(try_join(self.record(key), self.log(key.log)), self.marks.before_change(self));
        let (record, log) = raised.and(read)?;
        let record = record.filter(|record| record.state() == state && record.wants_copy_on(&self.bookie_id));
        let record = record.ok_or(BookieError::SealedOff)?;
        let mut fence = Fence::default();
        if origin != Origin::Writer {
            // With no file, it has confirmed any trim or deletion so far without a trace.
            let stamp = fence_of(&self.metadata, key.log).await?.stamp;
            if record.is_spent(stamp.sequence) {
                return Err(BookieError::SealedOff);
            }
            fence = Fence { first_live: record.first_live(stamp.sequence), stamp };
        }
        self.fences.adopt(key, fence.first_live, self.marks.restore_revision());
        let label = Label::new(&record, log).encode_to_vec().into();
        match origin {
            Origin::Writer => self.creations.create(self, NewSegment { key, origin, fence, label }).await?,
            _ => self.on_disk(move |store| store.create(key, origin, fence, label)).await?,
        }
        Passes { core: self }.stamp_new_file(key).await
    }

    async fn log(&self, log: u64) -> Result<LogSummary, BookieError> {
        Ok(self.metadata.read(&epoch_key(log)).await?.unwrap_or_default().0)
    }

    async fn record(&self, key: SegmentKey) -> Result<Option<SegmentRecord>, BookieError> {
        Ok(self.metadata.read(&segment_key(key)).await?.map(|(record, _)| record))
    }

    async fn seal_off(&self, key: SegmentKey) -> Result<u64, BookieError> {
        let _gate = self.gate(key).lock().await;
        self.on_disk(move |store| store.seal_off(key)).await
    }

    async fn keep_marking(self: Arc<Self>, membership: Arc<Membership>, record: BookieRecord, is_alone: bool) {
        let (mut checked_under, mut next_raise) = (membership.lease(), Instant::now() + MARK_INTERVAL);
        loop {
            tokio::time::sleep(TICK).await;
            // Without a lease there is no store to compare with, or it is another cluster's.
            let Some(lease) = membership.lease() else { continue };
            let is_new = checked_under != Some(lease);
            if (is_new || Instant::now() >= next_raise)
                && (!is_new || self.register_again(&record, is_alone).await.is_ok())
                && self.marks.raise(&*self).await.is_ok()
            {
                (checked_under, next_raise) = (Some(lease), Instant::now() + MARK_INTERVAL);
            }
        }
    }

    async fn keep_up(self: Arc<Self>, fsync: Fsync, checkpoint_due: Arc<Notify>) {
        let (mut next_checkpoint, mut was_full) = (Instant::now() + CHECKPOINT_INTERVAL, false);
        loop {
            let was_notified = tokio::time::timeout(TICK, checkpoint_due.notified()).await.is_ok();
            let began = Instant::now();
            let is_due = began >= next_checkpoint;
            let core = self.clone();
            // A failure is logged where it happens, and a lack of space passes.
            let has_checkpointed = self.runner.run(move || {
                let store = &core.store;
                core.health.measure(store);
                if fsync == Fsync::EverySecond {
                    let _ = store.sync();
                }
                // On a full disk, the journal's space is wanted back.
                let is_needed = is_due || was_full || (was_notified && store.is_checkpoint_due());
                is_needed && store.checkpoint().is_ok()
            });
            if has_checkpointed.await {
                next_checkpoint = began + CHECKPOINT_INTERVAL;
            }
            let Ok(status) = self.status().await else { continue };
            match (was_full, status.is_full) {
                (false, true) => {
                    tracing::warn!(status.free_bytes, "the disk is down to its reserve; appends are refused")
                }
                (true, false) => tracing::info!(status.free_bytes, "the disk has room again"),
                _ => {}
            }
            was_full = status.is_full;
        }
    }
}
