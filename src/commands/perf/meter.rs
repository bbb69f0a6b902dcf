//! Counts and times one kind of event: receipts, or deliveries.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use hdrhistogram::Histogram;
use parking_lot::Mutex;

use super::label::Micros;

/// About twelve days. The latency of an older backlog reads as this.
const LATENCY_MAX: Micros = 1 << 40;

pub struct Meter {
    /// The warm-up's included.
    count: AtomicU64,
    readings: Mutex<Readings>,
}

struct Readings {
    /// Messages that were due before this belong to the warm-up.
    from: Option<Micros>,
    measured: Tally,
    /// Since the last line of progress.
    recent: Tally,
}

#[derive(Clone)]
pub struct Tally {
    pub latencies: Histogram<u64>,
    pub bytes: u64,
    pub span: Option<(Micros, Micros)>,
}

impl Tally {
    fn add(&mut self, latency: Micros, count: u64, bytes: u64) {
        self.latencies.saturating_record_n(latency, count);
        self.bytes += bytes;
    }
}

/// Some messages that were due at one time.
#[derive(Clone, Copy)]
pub struct Sample {
    pub due: Micros,
    pub count: u64,
    pub bytes: u64,
}

impl Meter {
    pub fn new() -> Result<Self> {
        let empty = Tally { latencies: Histogram::new_with_max(LATENCY_MAX, 3)?, bytes: 0, span: None };
        Ok(Self {
            count: 0.into(),
            readings: Mutex::new(Readings { from: None, measured: empty.clone(), recent: empty }),
        })
    }

    /// Without this, the measured time begins with the first event.
    pub fn measure_from(&self, time: Micros) {
        self.readings.lock().from = Some(time);
    }

    pub fn record(&self, now: Micros, samples: &[Sample]) {
        let Readings { from, measured, recent } = &mut *self.readings.lock();
        for Sample { due, count, bytes } in samples {
            recent.add(now.saturating_sub(*due), *count, *bytes);
            if from.is_none_or(|from| *due >= from) {
                measured.add(now.saturating_sub(*due), *count, *bytes);
                let (first, last) = measured.span.unwrap_or((from.unwrap_or(now), now));
                measured.span = Some((first, last.max(now)));
            }
        }
        self.count.fetch_add(samples.iter().map(|sample| sample.count).sum(), Ordering::Relaxed);
    }

    pub fn count(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }

    pub fn take_recent(&self) -> Tally {
        let recent = &mut self.readings.lock().recent;
        let empty = Tally { latencies: Histogram::new_from(&recent.latencies), bytes: 0, span: None };
        std::mem::replace(recent, empty)
    }

    pub fn measured(&self) -> Tally {
        self.readings.lock().measured.clone()
    }
}
