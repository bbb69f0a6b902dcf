//! What all the logs of one broker share.

pub(crate) mod cache;
pub(crate) mod save_schedule;
mod throttle;

use std::sync::Arc;
use std::time::Duration;

use geminga_bookie::erasure::Orders;
use geminga_bookie::holds::hold_on;
use geminga_bookie::records::RESTORED_KEY;
use geminga_metadata::{ABSENT, Error, Metadata, Revision, Txn};
use geminga_wire::clock::{Clock, Millis};
use geminga_wire::memory::Memory;
use geminga_wire::units::{HOUR, MIB};
use geminga_wire::{Task, TopicName};
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockReadGuard, watch};
use tokio::time::Instant;

use self::cache::Cache;
use self::save_schedule::SaveSchedule;
use self::throttle::Throttle;
use crate::clock::{ClockKeeper, SteadyClock};
use crate::gate::Gate;
use crate::ids::Ids;
use crate::keys::{epoch_key, topic_key};
use crate::model::forgotten::Forgotten;
use crate::offload::{OffloadConfig, OffloadError, Store};
use crate::policy::Rules;
use crate::records::{EpochRecord, TopicRecord};
use crate::rollback::RollbackWatch;
use crate::{Allowances, BookiePool, Budgets, Connector, Doubt};

const REVOCATION_PATIENCE: Duration = Duration::from_secs(10);
const LINES_PER_SECOND: u32 = 20;
/// For the writes that only make an accident easier to notice.
const PRECAUTION_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct LedgerConfig {
    pub segment_bytes: u64,
    pub segment_age: Millis,
    pub delete_delay: Millis,
    pub cache_bytes: u64,
    pub memory: Memory,
    pub allowances: Allowances,
    /// How many segments one round asks one bookie to delete.
    pub segments_per_round: usize,
    /// A cursor's acknowledgements that take more go to pages of their own.
    pub inline_ack_bytes: usize,
    /// How long a bookie is waited for before its copies are made anew.
    pub repair_delay: Duration,
    /// The bytes a second that this broker copies and checks for repairs.
    pub repair_rate: u64,
    /// Whether segments may be placed on bookies that run with `--unsafe-dev`.
    pub is_unsafe: bool,
    pub offload: OffloadConfig,
}

impl LedgerConfig {
    pub const INLINE_ACK_BYTES: usize = 16 << 10;
}

impl Default for LedgerConfig {
    fn default() -> Self {
        Self {
            segment_bytes: 256 * MIB,
            segment_age: HOUR,
            delete_delay: 0,
            cache_bytes: 64 * MIB,
            memory: Memory::default(),
            allowances: Allowances::default(),
            segments_per_round: 64,
            inline_ack_bytes: Self::INLINE_ACK_BYTES,
            repair_delay: Duration::from_secs(60),
            repair_rate: 32 * MIB,
            is_unsafe: false,
            offload: OffloadConfig::default(),
        }
    }
}

type LastSearch = tokio::sync::Mutex<Option<(Revision, Arc<[Forgotten]>)>>;

pub struct Context {
    metadata: Metadata,
    bookies: Arc<BookiePool>,
    config: LedgerConfig,
    clock: Arc<SteadyClock>,
    clock_keeper: Arc<ClockKeeper>,
    rollbacks: Arc<RollbackWatch>,
    /// A broker whose lease was revoked may not know that yet.
    awaits_revoked: watch::Sender<bool>,
    /// The last search for forgotten logs, with the restore that it was for.
    forgotten: LastSearch,
    ids: Ids,
    cache: Cache,
    throttle: Throttle,
    saves: SaveSchedule,
    store: Store,
    budgets: Budgets,
    erasures: Orders,
    /// The restore after which erasures have been recalled from the bookies.
    recalled: tokio::sync::Mutex<Option<Revision>>,
    /// Shared by erasures in the offload store.
    erasing: RwLock<()>,
    /// When the current second of logging began, and how many lines it has had.
    logged: Mutex<(Instant, u32)>,
    _tasks: [Task; 2],
}

impl Context {
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn bookies(&self) -> &Arc<BookiePool> {
        &self.bookies
    }

    pub(crate) fn config(&self) -> &LedgerConfig {
        &self.config
    }

    pub(crate) fn clock(&self) -> &Arc<SteadyClock> {
        &self.clock
    }

    pub(crate) fn clock_keeper(&self) -> &Arc<ClockKeeper> {
        &self.clock_keeper
    }

    pub(crate) fn rollbacks(&self) -> &Arc<RollbackWatch> {
        &self.rollbacks
    }

    pub(crate) fn forgotten(&self) -> &LastSearch {
        &self.forgotten
    }

    pub(crate) fn ids(&self) -> &Ids {
        &self.ids
    }

    pub(crate) fn cache(&self) -> &Cache {
        &self.cache
    }

    pub(crate) fn throttle(&self) -> &Throttle {
        &self.throttle
    }

    pub(crate) fn saves(&self) -> &SaveSchedule {
        &self.saves
    }

    pub fn budgets(&self) -> &Budgets {
        &self.budgets
    }

    pub fn erasures(&self) -> &Orders {
        &self.erasures
    }

    pub(crate) fn recalled(&self) -> &tokio::sync::Mutex<Option<Revision>> {
        &self.recalled
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    pub async fn start(
        metadata: Metadata,
        connector: Connector,
        clock: Arc<dyn Clock>,
        config: LedgerConfig,
    ) -> Result<Arc<Self>, Error> {
        let (ids, cache) = (Ids::new(metadata.clone(), clock.clone()), Cache::new(config.cache_bytes as usize));
        let clock_keeper = Arc::new(ClockKeeper::start(metadata.clone(), clock).await?);
        let clock = clock_keeper.clock().clone();
        let bookies = Arc::new(
            BookiePool::start(metadata.clone(), connector, clock.clone(), config.is_unsafe, config.repair_delay)
                .await?,
        );
        // Before the first stamp, and with what the bookies have said of the time.
        clock_keeper.review().await?;
        let rollbacks = Arc::new(RollbackWatch::start(metadata.clone(), bookies.clone(), clock.clone()).await?);
        let pool = bookies.clone();
        let tasks =
            [Task::spawn(clock_keeper.clone().run(move || pool.wake_topics())), Task::spawn(rollbacks.clone().run())];
        rollbacks.settled().await;
        let budgets = Budgets::start(metadata.clone()).await?;
        let throttle = Throttle::new(config.repair_rate);
        Ok(Arc::new(Self {
            erasures: Orders::start(metadata.clone()).await?,
            recalled: Default::default(),
            metadata,
            bookies,
            store: Store::new(config.offload.objects.clone()),
            config,
            clock,
            clock_keeper,
            rollbacks,
            forgotten: Default::default(),
            awaits_revoked: watch::Sender::default(),
            _tasks: tasks,
            ids,
            cache,
            throttle,
            budgets,
            erasing: RwLock::new(()),
            saves: SaveSchedule::new(),
            logged: Mutex::new((Instant::now(), 0)),
        }))
    }

    pub fn now(&self) -> Millis {
        self.clock.time()
    }

    /// From when the age of something that was stamped `time` counts, given the corrections of the clock.
    pub fn counted_from(&self, time: Millis) -> Millis {
        self.clock.now().counted_from(time)
    }

    /// Why no rule of age acts, if that is so.
    pub fn clock_doubt(&self) -> Option<Doubt> {
        self.clock.doubt()
    }

    /// Takes an operator's word that the wall clock is right, and returns its time.
    pub async fn confirm_clock(&self) -> Result<Millis, Error> {
        let time = self.clock_keeper.confirm().await?;
        self.bookies.wake_topics();
        Ok(time)
    }

    /// Once the last message is stamped.
    pub async fn store_trusted_time(&self) {
        let _ = tokio::time::timeout(PRECAUTION_TIMEOUT, self.clock_keeper.store_if_trusted()).await;
    }

    /// Changes whenever metadata is found to have gone back.
    pub fn latest_restore(&self) -> u64 {
        self.rollbacks.restored().revision
    }

    /// The same as metadata has it now, which this broker may not have heard yet.
    pub async fn read_latest_restore(&self) -> Result<Revision, Error> {
        Ok(self.metadata().get(RESTORED_KEY).await?.map_or(ABSENT, |item| item.revision))
    }

    /// Whether the id was given out before the latest restore, so that metadata may have forgotten what became of it.
    pub fn predates_restore(&self, id: u64) -> bool {
        id < self.rollbacks.restored().record.first_id
    }

    /// Whether the bookies have confirmed that metadata has not gone back unnoticed.
    pub fn is_confirmed(&self) -> bool {
        self.rollbacks.is_confirmed() && !self.rollbacks.restored().record.is_pending
    }

    /// `rules` are those of what is to go, if it has any that are readable.
    pub fn gate<'a>(&'a self, rules: Option<&'a Rules>) -> Gate<'a> {
        Gate::new(&self.rollbacks, &self.awaits_revoked, rules)
    }

    /// While it is set, no fence moves: that broker could go on delivering what the fence hides.
    pub fn set_awaits_revoked(&self, awaits: bool) {
        self.awaits_revoked.send_if_modified(|known| std::mem::replace(known, awaits) != awaits);
    }

    /// Waits until no broker can be serving under a lease that was revoked.
    pub async fn await_revoked(&self) -> Result<(), Error> {
        let is_over = async { drop(self.awaits_revoked.subscribe().wait_for(|awaits| !awaits).await) };
        let late = |_| Error::Unavailable("a broker whose lease was revoked may still be serving".into());
        tokio::time::timeout(REVOCATION_PATIENCE, is_over).await.map_err(late)
    }

    /// The settings that go into the time at which a closed log is next due.
    pub fn deadline_settings(&self) -> Vec<u64> {
        let LedgerConfig { delete_delay, allowances, offload, .. } = &self.config;
        vec![*delete_delay, allowances.grace_time, allowances.grace_bytes, offload.rewrite_delay]
    }

    /// Gives the bookies a moment to confirm metadata that this broker has just connected to.
    pub async fn await_confirmation(&self) {
        self.rollbacks.settled().await;
    }

    /// After an operator's change, so that metadata cannot forget it unnoticed.
    pub async fn raise_marks(&self) {
        let _ = tokio::time::timeout(PRECAUTION_TIMEOUT, self.bookies.raise_marks()).await;
    }

    /// Waits for the erasures that are in flight in this broker.
    pub async fn await_erasures(&self) {
        drop(self.erasing.write().await);
    }

    /// Asks metadata for a legal hold on the log. Whoever places one waits until the guard is dropped.
    pub(crate) async fn check_unheld(&self, log: u64) -> Result<RwLockReadGuard<'_, ()>, OffloadError> {
        let guard = self.erasing.read().await;
        hold_on(&self.metadata, log).await?.map_or(Ok(guard), |name| Err(OffloadError::Held(name)))
    }

    /// Has the bookies' copies of the catalog take `keys` in now, so that a rebuild knows of the change.
    pub async fn tell_bookies(&self, keys: Vec<String>) {
        let _ = tokio::time::timeout(PRECAUTION_TIMEOUT, self.bookies.settle(keys, false)).await;
    }

    pub fn memory(&self) -> &Memory {
        &self.config.memory
    }

    pub fn offload(&self) -> &OffloadConfig {
        &self.config.offload
    }

    pub fn cached_bytes(&self) -> usize {
        self.cache.bytes()
    }

    /// Whether a routine event may be logged. Metrics and the history have those that are not.
    pub fn may_log(&self) -> bool {
        let (since, lines) = &mut *self.logged.lock();
        if since.elapsed() >= Duration::from_secs(1) {
            if *lines > LINES_PER_SECOND {
                tracing::info!(
                    events = *lines - LINES_PER_SECOND,
                    "rolls, fence moves, deletions and gaps were not logged"
                );
            }
            (*since, *lines) = (Instant::now(), 0);
        }
        *lines += 1;
        *lines <= LINES_PER_SECOND
    }

    /// A number that no broker of this cluster has been given, or will be.
    pub async fn new_id(&self) -> Result<u64, Error> {
        self.ids.next_above(self.rollbacks.restored().record.first_id).await
    }

    /// Gives `topic` a new, empty log, under the guards in `txn`. `Conflict` if it has one.
    pub async fn create_log(&self, topic: &TopicName, txn: Txn) -> Result<u64, Error> {
        let log = self.new_id().await?;
        let epoch = EpochRecord { topic: topic.to_string(), created_at: self.now(), ..EpochRecord::default() };
        self.metadata
            .settle(txn.replace_first(topic_key(topic), ABSENT, &TopicRecord { log }).replace(
                epoch_key(log),
                ABSENT,
                &epoch,
            ))
            .await?;
        Ok(log)
    }
}
