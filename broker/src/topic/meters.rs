//! A topic's rates and totals. They are worked out at each tick, so a message costs no more than an addition.

use geminga_ledger::{Cursor, ManagedLog, Stamp};
use tokio::time::Instant;

use super::inspector::Inspector;
use crate::base::Traffic;

#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub(super) messages: u64,
    pub(super) bytes: u64,
}

impl Count {
    pub(super) fn add(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
    }
}

/// Rates run from the older of two samples, and so cover between one and two sampling periods.
pub(super) struct Meters {
    pub(super) out: Count,
    samples: [(Instant, Stamp, Count); 2],
    /// One send is timed after each tick.
    stopwatch: Stopwatch,
}

enum Stopwatch {
    Wound,
    Running { sequence: u64, since: Instant },
    Stopped,
}

impl Meters {
    pub(super) fn starting_at(end: Stamp) -> Self {
        let samples = [(Instant::now(), end, Count::default()); 2];
        Self { out: Count::default(), samples, stopwatch: Stopwatch::Wound }
    }

    /// `then` is from the older sample.
    pub(super) fn rate(&self, now: u64, then: u64) -> f64 {
        (now - then) as f64 / self.samples[0].0.elapsed().as_secs_f64().max(1.0)
    }

    /// Also adds what has passed since the last sample to the broker's counters.
    pub(super) fn sample(&mut self, log: &ManagedLog, traffic: &Traffic) {
        let end = log.committed();
        let (_, end_then, out_then) = self.samples[1];
        // The audit log's records are no client's messages.
        if !log.topic().namespace().is_system() {
            traffic.count_published(end.messages - end_then.messages, end.bytes - end_then.bytes);
        }
        traffic.count_delivered(self.out.messages - out_then.messages, self.out.bytes - out_then.bytes);
        self.samples = [self.samples[1], (Instant::now(), end, self.out)];
        if matches!(self.stopwatch, Stopwatch::Stopped) {
            self.stopwatch = Stopwatch::Wound;
        }
    }

    pub(super) fn time_send(&mut self, sequence: u64, log: &ManagedLog) {
        if matches!(self.stopwatch, Stopwatch::Wound) && sequence > log.committed().sequence {
            self.stopwatch = Stopwatch::Running { sequence, since: Instant::now() };
        }
    }

    pub(super) fn time_receipt(&mut self, log: &ManagedLog, traffic: &Traffic) {
        if let Stopwatch::Running { sequence, since } = self.stopwatch
            && sequence <= log.committed().sequence
        {
            traffic.record_publish_time(since.elapsed());
            self.stopwatch = Stopwatch::Stopped;
        }
    }

    /// The entries in flight will have no receipt.
    pub(super) fn forget_send(&mut self) {
        self.stopwatch = Stopwatch::Stopped;
    }
}

/// What can be known of an open topic without waking it, or the sum over several. Rates are a second.
#[derive(Clone, Copy, Default)]
pub(crate) struct TopicMetrics {
    pub(crate) topics: u64,
    pub(crate) producers: u64,
    pub(crate) consumers: u64,
    pub(crate) subscriptions: u64,
    pub(crate) rate_in: f64,
    pub(crate) rate_out: f64,
    pub(crate) throughput_in: f64,
    pub(crate) throughput_out: f64,
    /// Over all durable subscriptions.
    pub(crate) backlog_entries: u64,
    pub(crate) backlog_bytes: u64,
    /// Over all other clusters.
    pub(crate) replication_entries: u64,
    /// Replicators that cannot send.
    pub(crate) stalled_replicators: u64,
    pub(crate) stored_bytes: u64,
    pub(crate) offloaded_bytes: u64,
    /// What bookies hold of them, times the write quorum.
    pub(crate) bookie_bytes: u64,
    /// The share of the size or age quota, whichever is nearer. Of several topics, the highest.
    pub(crate) quota_used: Option<f64>,
}

impl TopicMetrics {
    pub(crate) fn plus(self, other: &Self) -> Self {
        Self {
            topics: self.topics + other.topics,
            producers: self.producers + other.producers,
            consumers: self.consumers + other.consumers,
            subscriptions: self.subscriptions + other.subscriptions,
            rate_in: self.rate_in + other.rate_in,
            rate_out: self.rate_out + other.rate_out,
            throughput_in: self.throughput_in + other.throughput_in,
            throughput_out: self.throughput_out + other.throughput_out,
            backlog_entries: self.backlog_entries + other.backlog_entries,
            backlog_bytes: self.backlog_bytes + other.backlog_bytes,
            replication_entries: self.replication_entries + other.replication_entries,
            stalled_replicators: self.stalled_replicators + other.stalled_replicators,
            stored_bytes: self.stored_bytes + other.stored_bytes,
            offloaded_bytes: self.offloaded_bytes + other.offloaded_bytes,
            bookie_bytes: self.bookie_bytes + other.bookie_bytes,
            quota_used: self.quota_used.into_iter().chain(other.quota_used).reduce(f64::max),
        }
    }
}

impl Inspector<'_> {
    pub(crate) fn metrics(&mut self) -> TopicMetrics {
        let (size_quota, age_quota, persistence) = self.log.rules().map_or((None, None, None), |rules| {
            (rules.size_quota(), rules.age_quota(), rules.applied().values.persistence)
        });
        let (end, backlog_bytes) = (self.log.committed(), self.log.backlog_bytes());
        let share = |used: u64, limit: u64| used as f64 / limit.max(1) as f64;
        let by_age =
            age_quota.and_then(|(limit, _)| Some(share(self.log.reader().backlog_age().ok()?.unwrap_or(0), limit)));
        let by_size = size_quota.map(|(limit, _)| share(backlog_bytes, limit));
        // Metadata that has gone back unnoticed may have a fence beyond the end.
        let (meters, stored_bytes) = (&self.meters, end.bytes.saturating_sub(self.log.fence().bytes));
        let (_, end_then, out_then) = meters.samples[0];
        let cursors =
            self.subscriptions.values().filter(|one| one.is_durable()).filter_map(|one| self.log.cursor(one.cursor()));
        let backlog_of = |cursor: &Cursor| cursor.backlog_between(&cursor.mark(), &self.log.readable_end()).entries;
        let replicators = || self.log.replications().map(|(_, of)| of.cursor);
        TopicMetrics {
            topics: 1,
            producers: self.producers.connected().len() as u64,
            consumers: self.subscriptions.values().map(|one| one.consumer_count() as u64).sum(),
            subscriptions: self.subscriptions.len() as u64,
            rate_in: meters.rate(end.messages, end_then.messages),
            rate_out: meters.rate(meters.out.messages, out_then.messages),
            throughput_in: meters.rate(end.bytes, end_then.bytes),
            throughput_out: meters.rate(meters.out.bytes, out_then.bytes),
            backlog_entries: cursors.map(backlog_of).sum(),
            backlog_bytes,
            replication_entries: replicators().filter_map(|id| self.log.cursor(id)).map(backlog_of).sum(),
            stalled_replicators: replicators().filter_map(|id| self.log.replication_error(id)).count() as u64,
            stored_bytes,
            offloaded_bytes: self.log.offloaded_bytes(),
            bookie_bytes: (stored_bytes - self.log.cold_bytes())
                * persistence.map_or(1, |quorum| u64::from(quorum.write_quorum)),
            quota_used: by_size.into_iter().chain(by_age).reduce(f64::max),
        }
    }
}
