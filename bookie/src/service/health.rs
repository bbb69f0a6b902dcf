//! A bookie's metrics, and whether it is healthy.

use std::time::Duration;

use metrics::{Counter, Gauge, Histogram};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::store::Store;

/// Upkeep runs every second, and waits for the same locks and the same disk as appends do.
const STALL: Duration = Duration::from_secs(30);

/// Anyone may be told these, so they name no path or address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HealthProblem {
    #[error("a write to the disk failed; restart this bookie")]
    DiskFailed,
    #[error("a background task has crashed; restart this bookie")]
    Crashed,
    #[error("the metadata store was emptied or restored; restart this bookie")]
    OtherStore,
    #[error("this bookie is stopping")]
    Stopping,
    #[error("this bookie has no lease, since metadata does not answer")]
    NoLease,
    #[error("the disk is down to its reserve")]
    Full,
    #[error("the disk has not answered for {} s", STALL.as_secs())]
    Stalled,
}

pub(super) struct Health {
    /// When the disk was last measured, and whether it was full.
    measured: Mutex<(Instant, bool)>,
    /// What appends could take then, and the disk's size.
    space: Mutex<(u64, u64)>,
    free: Gauge,
    writable: Gauge,
    capacity: Gauge,
    read_only: Gauge,
    pub(super) appended_bytes: Counter,
    pub(super) read_bytes: Counter,
    pub(super) commit_seconds: Histogram,
}

fn gauge(name: &'static str, help: &'static str) -> Gauge {
    metrics::describe_gauge!(name, help);
    metrics::gauge!(name)
}

fn counter(name: &'static str, help: &'static str) -> Counter {
    metrics::describe_counter!(name, help);
    metrics::counter!(name)
}

impl Health {
    /// Starts every series at 0, since Prometheus sees no increase in a new one.
    pub(super) fn register() -> Self {
        counter("geminga_bookie_damage_found_total", "Times that it met damage in a segment's file").increment(0);
        counter("geminga_bookie_scrubs_total", "Whole scrubs").increment(0);
        counter("geminga_bookie_scrubbed_bytes_total", "Bytes that scrubs have checked").increment(0);
        counter("geminga_bookie_orphans_removed_total", "Orphans that it has removed").increment(0);
        counter("geminga_bookie_erasure_read_bytes_total", "Bytes that it has read for erasures").increment(0);
        counter("geminga_bookie_rewritten_files_total", "Times that an erasure has changed a file").increment(0);
        counter("geminga_bookie_rewritten_entries_total", "Entries that erasures have replaced").increment(0);
        gauge("geminga_bookie_orphan_bytes", "Orphans that it keeps for lack of proof").set(0);
        metrics::describe_histogram!("geminga_bookie_commit_seconds", "Writing and syncing one group of appends");
        Self {
            measured: Mutex::new((Instant::now(), false)),
            space: Mutex::default(),
            free: gauge("geminga_bookie_free_bytes", "Free space, reserve included"),
            writable: gauge("geminga_bookie_writable_bytes", "What appends may still take"),
            capacity: gauge("geminga_bookie_capacity_bytes", "The size of the disk, or its limit"),
            read_only: gauge("geminga_bookie_read_only", "1 while its disk is full or has failed"),
            appended_bytes: counter("geminga_bookie_received_bytes_total", "Bytes that it was asked to append"),
            read_bytes: counter("geminga_bookie_read_bytes_total", "Bytes that it has read for brokers"),
            commit_seconds: metrics::histogram!("geminga_bookie_commit_seconds"),
        }
    }

    /// It blocks.
    pub(super) fn measure(&self, store: &Store) {
        let (Ok((free, room)), Ok(capacity)) = (store.space(), store.capacity()) else { return };
        self.free.set(free as f64);
        self.writable.set(room as f64);
        self.capacity.set(capacity as f64);
        self.read_only.set(u8::from(room == 0 || store.has_failed()));
        *self.measured.lock() = (Instant::now(), room == 0);
        *self.space.lock() = (room, capacity);
    }

    pub(super) fn writable_and_capacity(&self) -> (u64, u64) {
        *self.space.lock()
    }

    pub(super) fn check_disk(&self) -> Result<(), HealthProblem> {
        match *self.measured.lock() {
            (at, _) if at.elapsed() >= STALL => Err(HealthProblem::Stalled),
            (_, true) => Err(HealthProblem::Full),
            _ => Ok(()),
        }
    }
}
