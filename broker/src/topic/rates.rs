//! Publish and dispatch rates, as buckets that fill with time.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use geminga_ledger::NewEntry;
use geminga_wire::admin::Rate;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::meters::Count;

/// Shorter waits would cost more than they are worth.
const WAIT_MIN: Duration = Duration::from_millis(5);
/// So that a producer that is deep in debt notices a new rate.
const PUBLISH_WAIT_MAX: Duration = Duration::from_millis(500);

/// Holds up to a period's worth. An entry is never split, so the last one may put it into debt.
pub(super) struct Bucket {
    rate: Rate,
    /// Of messages and of bytes.
    levels: [f64; 2],
    filled_at: Instant,
}

impl Bucket {
    /// Makes `bucket` that of `rate`, unless it is already.
    pub(super) fn follow(bucket: &mut Option<Self>, rate: Rate) {
        if bucket.as_ref().map(|bucket| bucket.rate) != Some(rate) {
            *bucket = rate.is_limited().then(|| Self { rate, levels: Self::sizes(rate), filled_at: Instant::now() });
        }
    }

    fn sizes(rate: Rate) -> [f64; 2] {
        [rate.messages, rate.bytes].map(|limit| limit.unwrap_or(u64::MAX) as f64)
    }

    fn period(&self) -> f64 {
        self.rate.period_ms as f64 / 1000.0
    }

    pub(super) fn allowance(&mut self) -> Count {
        let now = Instant::now();
        let periods = (now - std::mem::replace(&mut self.filled_at, now)).as_secs_f64() / self.period();
        for (level, size) in self.levels.iter_mut().zip(Self::sizes(self.rate)) {
            *level = (*level + periods * size).min(size);
        }
        Count { messages: self.levels[0] as u64, bytes: self.levels[1] as u64 }
    }

    pub(super) fn spend(&mut self, spent: Count) {
        self.levels = [self.levels[0] - spent.messages as f64, self.levels[1] - spent.bytes as f64];
    }

    /// Like [`Bucket::wait`], after filling it.
    pub(super) fn wait_from_now(&mut self) -> Option<Duration> {
        self.allowance();
        self.wait()
    }

    /// How long until the next entry may pass. `None` if it may now.
    pub(super) fn wait(&self) -> Option<Duration> {
        let periods = self.levels.into_iter().zip(Self::sizes(self.rate)).map(|(level, size)| (1.0 - level) / size);
        let seconds = periods.fold(0.0, f64::max) * self.period();
        (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(self.period())).max(WAIT_MIN))
    }
}

/// A topic's publish rate, at which its producers take turns.
#[derive(Default)]
pub(crate) struct PublishGate {
    is_limited: AtomicBool,
    bucket: Mutex<Option<Bucket>>,
    turn: tokio::sync::Mutex<()>,
}

impl PublishGate {
    pub(super) fn set_rate(&self, rate: Rate) {
        Bucket::follow(&mut self.bucket.lock(), rate);
        self.is_limited.store(rate.is_limited(), Ordering::Relaxed);
    }

    pub(crate) fn is_limited(&self) -> bool {
        self.is_limited.load(Ordering::Relaxed)
    }

    /// Waits until the first of some sends may pass, and returns how many may. A refused one has no entry.
    pub(crate) async fn admit<'a>(&self, entries: impl Iterator<Item = Option<&'a NewEntry>> + Clone) -> usize {
        let _turn = self.turn.lock().await;
        loop {
            match self.try_admit(entries.clone()) {
                Ok(count) => return count,
                Err(wait) => tokio::time::sleep(wait.min(PUBLISH_WAIT_MAX)).await,
            }
        }
    }

    fn try_admit<'a>(&self, entries: impl Iterator<Item = Option<&'a NewEntry>> + Clone) -> Result<usize, Duration> {
        let Some(bucket) = &mut *self.bucket.lock() else { return Ok(entries.count()) };
        bucket.allowance();
        for (index, entry) in entries.clone().enumerate() {
            match (bucket.wait(), entry) {
                (Some(wait), _) if index == 0 => return Err(wait),
                (Some(_), _) => return Ok(index),
                (None, Some(entry)) => {
                    bucket.spend(Count { messages: entry.messages.into(), bytes: entry.body.len() as u64 })
                }
                (None, None) => {}
            }
        }
        Ok(entries.count())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offers batches of `messages` as fast as they pass, for a minute. Returns how many passed.
    async fn flood(gate: &PublishGate, messages: u32, bytes: usize) -> usize {
        let entry = NewEntry { body: vec![0; bytes].into(), messages, ..NewEntry::default() };
        let mut passed = 0;
        let flood = async {
            loop {
                passed += gate.admit([Some(&entry); 3].into_iter()).await;
            }
        };
        let _: Result<(), _> = tokio::time::timeout(Duration::from_secs(60), flood).await;
        passed
    }

    #[tokio::test(start_paused = true)]
    async fn the_tighter_limit_holds_whatever_the_size_of_a_batch() {
        // A second's worth passes at once, and then a second's worth each second.
        for (messages, bytes, expected) in [(1, 1, 6100), (250, 1, 25), (1, 2000, 305), (1, 50_000, 13)] {
            let gate = PublishGate::default();
            gate.set_rate(Rate::per_second(Some(100), Some(10_000)));
            let passed = flood(&gate, messages, bytes).await;
            assert!(passed.abs_diff(expected) <= 1, "{passed} batches of {messages} messages and {bytes} bytes");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn producers_take_turns() {
        let gate = PublishGate::default();
        gate.set_rate(Rate::per_second(Some(100), None));
        let (first, second) = tokio::join!(flood(&gate, 1, 1), flood(&gate, 1, 1));
        assert!(first.abs_diff(second) <= 101 && (first + second).abs_diff(6100) <= 1, "{first} and {second}");
    }
}
