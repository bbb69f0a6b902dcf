use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use geminga_bookie::records::NEXT_ID_KEY;
use geminga_metadata::{Error, Metadata, Revision, Txn};
use geminga_wire::Backoff;
use geminga_wire::clock::{Clock, Millis};
use geminga_wire::units::SECOND;
use tokio::sync::Mutex;
use tokio::time::Instant;

/// A block has one id for each caller that waits for it, and so many more.
const BLOCK: u64 = 64;
/// More than a cluster uses in a millisecond.
const IDS_PER_MILLISECOND: u64 = 1024;
/// Half of what JSON readers can hold. A right clock reaches it in the year 2109.
const BY_CLOCK_MAX: u64 = 1 << 52;
/// Long enough for etcd to elect a leader.
const PATIENCE: Duration = Duration::from_secs(3);
const ATTEMPTS_MAX: usize = 100;

/// A floor for ids that does not rest on metadata, which may have gone back or be new.
pub(crate) fn by_clock(now: Millis) -> u64 {
    now.checked_mul(IDS_PER_MILLISECOND).filter(|id| *id < BY_CLOCK_MAX).unwrap_or(0)
}

/// For a clock that is behind.
const IDS_SKIPPED_MIN: u64 = 1 << 32;

/// `known` is the highest id that is known to have been reached. By the clock, a second restore skips further.
pub(crate) fn first_id_after(known: u64, now: Millis) -> u64 {
    if by_clock(now) > known { by_clock(now) } else { known.saturating_add(IDS_SKIPPED_MIN) }
}

/// Hands out ids for logs, segments and uploads, none of them twice.
pub(crate) struct Ids {
    metadata: Metadata,
    /// The wall clock, trusted or not: a trusted time comes from metadata, and goes back with it.
    clock: Arc<dyn Clock>,
    reserved: Mutex<Range<u64>>,
    /// One more than the callers that wait for an id.
    callers: Arc<()>,
    /// The restore that the reserved ids are known to follow.
    restore: AtomicU64,
}

impl Ids {
    pub(crate) fn new(metadata: Metadata, clock: Arc<dyn Clock>) -> Self {
        Self { metadata, clock, reserved: Mutex::new(0..0), callers: Arc::default(), restore: AtomicU64::new(0) }
    }

    /// `floor` is an id that was handed out before, perhaps by another broker, or 0.
    pub(crate) async fn next_above(&self, floor: u64) -> Result<u64, Error> {
        let _counted = self.callers.clone();
        let mut reserved = self.reserved.lock().await;
        let (deadline, mut backoff) = (Instant::now() + PATIENCE, Backoff::from_millis(20, 250));
        for _ in 0..ATTEMPTS_MAX {
            if let Some(id) = reserved.find(|id| *id > floor) {
                return Ok(id);
            }
            match self.reserve(floor).await {
                Ok(block) => *reserved = block,
                Err(Error::Conflict) => {}
                Err(Error::Unavailable(_)) if Instant::now() < deadline => backoff.wait().await,
                Err(error) => return Err(error),
            }
        }
        Err(Error::Unavailable("no id could be reserved".into()))
    }

    /// Above the ids that any cluster with a right clock had given out two seconds ago.
    pub(crate) fn recent_floor(&self) -> u64 {
        by_clock(self.clock.now().saturating_sub(SECOND))
    }

    /// The next id is then above all that any broker has handed out.
    pub(crate) async fn forget_reserved(&self) {
        *self.reserved.lock().await = 0..0;
    }

    /// Metadata that has gone back does not know what was reserved before, and may hand it to another broker.
    pub(crate) async fn follow_restore(&self, restore: Revision) {
        if self.restore.load(Ordering::Relaxed) != restore {
            self.forget_reserved().await;
            self.restore.store(restore, Ordering::Relaxed);
        }
    }

    /// A block whose write has an unknown outcome is simply never used.
    async fn reserve(&self, floor: u64) -> Result<Range<u64>, Error> {
        let (next, revision) = self.metadata.read::<u64>(NEXT_ID_KEY).await?.unwrap_or_default();
        let first = next.max(floor).max(by_clock(self.clock.now()));
        let end = first.saturating_add(BLOCK + Arc::strong_count(&self.callers).saturating_sub(2) as u64);
        self.metadata.commit(Txn::default().replace(NEXT_ID_KEY, revision, &end)).await.map(|_| first..end)
    }
}

/// When a cluster's clock was at `id`.
pub fn time_of_id(id: u64) -> Millis {
    id / IDS_PER_MILLISECOND
}
