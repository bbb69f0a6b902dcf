//! How far the copying has come, for the operator who watches it, and how fast it may go.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use geminga_wire::TopicName;
use geminga_wire::clock::{Clock, Millis, SystemClock};
use geminga_wire::units::{SECOND, counted, format_duration, format_size};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::cli::output::remark;
use crate::cli::text::printable;

const REDRAW_INTERVAL: Duration = Duration::from_millis(250);
/// Where there is no terminal, and so no bar.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

/// Of one topic or partition.
#[derive(Default)]
pub struct Meter {
    pub messages: AtomicU64,
    pub bytes: AtomicU64,
    /// About when the oldest message that the target lacks was published, or 0 if it lacks none.
    behind_since: AtomicU64,
    /// What the source had beyond the target at first.
    expected_bytes: u64,
}

impl Meter {
    pub fn set_behind_since(&self, time: Option<Millis>) {
        self.behind_since.store(time.map_or(0, |time| time.max(1)), Relaxed);
    }

    /// Nothing is known of the source from now on.
    pub fn note_interrupted(&self) {
        let _ = self.behind_since.compare_exchange(0, SystemClock.now(), Relaxed, Relaxed);
    }
}

pub struct Progress {
    meters: Mutex<BTreeMap<TopicName, Arc<Meter>>>,
    bar: ProgressBar,
    rate: Option<u64>,
    /// When the rate has paid for all that was read.
    paid_at: Mutex<Instant>,
}

impl Progress {
    pub fn new(rate: Option<u64>) -> Self {
        let style =
            ProgressStyle::with_template("{bar:30} {wide_msg}").unwrap_or_else(|_| ProgressStyle::default_bar());
        Self {
            meters: Mutex::default(),
            bar: ProgressBar::new(0).with_style(style),
            rate,
            paid_at: Instant::now().into(),
        }
    }

    pub fn rate(&self) -> Option<u64> {
        self.rate
    }

    pub fn add(&self, topic: &TopicName, expected_bytes: u64) -> Arc<Meter> {
        let new = || Arc::new(Meter { expected_bytes, behind_since: SystemClock.now().into(), ..Meter::default() });
        self.meters.lock().entry(topic.clone()).or_insert_with(new).clone()
    }

    /// Waits until the rate allows so many more bytes.
    pub async fn pace(&self, bytes: usize) {
        let Some(rate) = self.rate else { return };
        let turn = {
            let mut paid_at = self.paid_at.lock();
            // A timer is late, and that must not lower the rate.
            let turn = (*paid_at).max(Instant::now() - REDRAW_INTERVAL);
            *paid_at = turn + Duration::from_secs_f64(bytes as f64 / rate as f64);
            turn
        };
        if turn > Instant::now() {
            sleep_until(turn).await;
        }
    }

    pub fn remark(&self, text: impl std::fmt::Display) {
        self.bar.suspend(|| remark(text));
    }

    /// Shows the progress while `work` runs.
    pub async fn show_during<T>(&self, work: impl Future<Output = T>) -> T {
        let show = async {
            let mut sample = (Instant::now(), 0);
            loop {
                sleep(if self.bar.is_hidden() { LINE_INTERVAL } else { REDRAW_INTERVAL }).await;
                let line = self.describe(&mut sample);
                if self.bar.is_hidden() { remark(line) } else { self.bar.set_message(printable(&line)) }
            }
        };
        let outcome = tokio::select! { outcome = work => outcome, never = show => never };
        self.bar.finish_and_clear();
        outcome
    }

    fn describe(&self, sample: &mut (Instant, u64)) -> String {
        let meters = self.meters.lock();
        let sum = |part: fn(&Meter) -> u64| meters.values().map(|meter| part(meter)).sum::<u64>();
        let (messages, bytes) = (sum(|it| it.messages.load(Relaxed)), sum(|it| it.bytes.load(Relaxed)));
        let total =
            sum(|it| it.bytes.load(Relaxed).max(if it.behind_since.load(Relaxed) > 0 { it.expected_bytes } else { 0 }));
        self.bar.set_length(total);
        self.bar.set_position(bytes);
        let rate = ((bytes - sample.1) as f64 / sample.0.elapsed().as_secs_f64()) as u64;
        if sample.0.elapsed() >= LINE_INTERVAL {
            *sample = (Instant::now(), bytes);
        }
        let behind =
            meters.iter().map(|(topic, it)| (it.behind_since.load(Relaxed), topic)).filter(|(since, _)| *since > 0);
        let lag =
            match behind.min().map(|(since, topic)| (SystemClock.now().saturating_sub(since) / SECOND * SECOND, topic))
            {
                Some((lag @ 1.., topic)) => format!("{}, on {}", format_duration(lag), topic.path()),
                _ => "0s".into(),
            };
        let [bytes, total, rate] = [bytes, total, rate].map(format_size);
        format!("{bytes} of about {total}, {}, {rate}/s; the lag is {lag}", counted(messages, "message"))
    }
}
