//! Measures this broker's load, reports it, and hands bundles over: to balance, to drain and to stop.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use geminga_ledger::policy::Subject;
use geminga_wire::TopicName;
use tokio::time::Instant;

use super::balance::{self, Balancer, Divisible, Move};
use super::brokers::prefer_those_with_bookies;
use super::handover::Next;
use super::records::{Load, Report};
use super::{BundleLease, Ownership, bundles};
use crate::catalog::Catalog;
use crate::config::BrokerConfig;

const TICK: Duration = Duration::from_secs(1);
/// How much of a bundle's rate is its latest sample.
const SAMPLE_SHARE: f64 = 0.4;
/// How long a broker reaches no bookie, while another does, before it hands everything over.
const CUT_OFF_PATIENCE: Duration = Duration::from_secs(5);
const HANDOVERS_AT_ONCE: usize = 16;
/// How long a stopping broker goes on answering lookups, for the clients that it has just sent away.
const LOOKUP_GRACE: Duration = Duration::from_millis(500);

/// What an open topic adds to its broker's load.
pub(crate) struct TopicLoad {
    pub(crate) name: TopicName,
    pub(crate) has_clients: bool,
    /// Published and delivered since the last sample.
    pub(crate) bytes: u64,
}

/// Of one bundle's topics, since the last tick.
#[derive(Default)]
struct Sample {
    load: Load,
    heaviest: u64,
    divisible: Divisible,
}

impl Sample {
    fn add(&mut self, topic: Load) {
        self.load.topics += topic.topics;
        self.load.topics_with_clients += topic.topics_with_clients;
        self.load.bytes_per_second += topic.bytes_per_second;
        let weight = balance::weight(&topic);
        self.divisible.weight += weight.min(self.heaviest);
        self.divisible.topics += u64::from(weight.min(self.heaviest) > 0);
        self.heaviest = self.heaviest.max(weight);
    }
}

/// Whoever has topics open.
pub(crate) trait LoadSource: Send + Sync {
    fn take_loads(&self) -> Vec<TopicLoad>;
}

pub(crate) struct LoadManager {
    config: Arc<BrokerConfig>,
    catalog: Arc<Catalog>,
    ownership: Arc<Ownership>,
    topics: Arc<dyn LoadSource>,
    balancer: Balancer,
    /// Bytes a second, by bundle.
    rates: BTreeMap<String, f64>,
    measured_at: Instant,
}

impl LoadManager {
    pub(crate) fn new(
        config: Arc<BrokerConfig>,
        catalog: Arc<Catalog>,
        ownership: Arc<Ownership>,
        topics: Arc<dyn LoadSource>,
    ) -> Self {
        Self {
            config,
            catalog,
            ownership,
            topics,
            balancer: Balancer::default(),
            rates: BTreeMap::new(),
            measured_at: Instant::now(),
        }
    }

    pub(crate) async fn run(mut self) {
        let ownership = self.ownership.clone();
        let mut cut_off_since = None::<Instant>;
        loop {
            let _ = tokio::time::timeout(TICK, ownership.load_manager_wakeup.notified()).await;
            let (held_bundles, weights, divisible) = self.measure();
            let lacks_bookies = !ownership.context.bookies().reaches_any();
            ownership.report.lock().lacks_bookies = lacks_bookies;
            ownership.report.lock().doubts_clock = ownership.context.clock_doubt().is_some();
            ownership.publish_report().await;
            let rounds = ownership.reports().values().fold(0, |sum, report| report.rounds.wrapping_add(sum));
            let mut successors = ownership.takers();
            let is_taker = successors.remove(&ownership.id).is_some();
            prefer_those_with_bookies(&mut successors);
            successors.retain(|_, successor| !is_taker || !successor.lacks_bookies);
            let is_alone_in_that = lacks_bookies && !successors.is_empty();
            cut_off_since = is_alone_in_that.then(|| cut_off_since.unwrap_or_else(Instant::now));
            let moves = match is_taker && cut_off_since.is_none_or(|since| since.elapsed() < CUT_OFF_PATIENCE) {
                false => balance::spread(&weights, &weights_of(&successors)),
                true if self.config.balances_load => {
                    let others = weights_of(&successors);
                    let splits = self.balancer.splits(&divisible, weights.iter().sum(), &others);
                    if self.split(&splits, &held_bundles).await {
                        continue;
                    }
                    self.balancer.tick(&weights, &others, rounds)
                }
                true => continue,
            };
            if !moves.is_empty() {
                ownership.carry_out(&moves, &held_bundles, &successors).await;
                ownership.report.lock().rounds += 1;
                ownership.load_manager_wakeup.notify_one();
            }
        }
    }

    /// Returns whether it has tried any.
    async fn split(&self, splits: &[(usize, u32)], held_bundles: &[BundleLease]) -> bool {
        // The first release would take a split for an owner that never answers.
        if splits.is_empty() || !self.catalog.rules(&Subject::Cluster).is_ok_and(|rules| rules.has_format_2()) {
            return false;
        }
        let parts = splits.iter().map(|&(index, times)| {
            let held = &held_bundles[index];
            (held, Next::Parts(times.min(bundles::splits_left(&held.bundle))))
        });
        self.ownership.hand_over_all(parts.collect()).await;
        self.ownership.report.lock().rounds += 1;
        true
    }

    /// Gives up every bundle for good. The load manager's task must have been stopped.
    pub(crate) async fn retire(mut self) {
        let ownership = self.ownership.clone();
        ownership.report.lock().is_stopping = true;
        ownership.publish_report().await;
        let mut has_sent_clients_on = false;
        // Another broker may hand it more before it has read the report.
        while let (held_bundles, weights, _) = self.measure()
            && !held_bundles.is_empty()
        {
            let mut successors = ownership.takers();
            prefer_those_with_bookies(&mut successors);
            has_sent_clients_on |= !successors.is_empty() && ownership.report.lock().load.topics_with_clients > 0;
            if successors.is_empty() {
                ownership.hand_over_all(held_bundles.iter().map(|held| (held, Next::Nobody)).collect()).await;
            } else {
                ownership
                    .carry_out(&balance::spread(&weights, &weights_of(&successors)), &held_bundles, &successors)
                    .await;
            }
        }
        if has_sent_clients_on {
            tokio::time::sleep(LOOKUP_GRACE).await;
        }
    }

    /// The bundles that this broker owns, the weight of each, and how much of that could be split off.
    fn measure(&mut self) -> (Vec<BundleLease>, Vec<u64>, Vec<Divisible>) {
        let (held_bundles, mut by_bundle) = (self.ownership.held_bundles(), BTreeMap::<String, Sample>::new());
        let seconds = std::mem::replace(&mut self.measured_at, Instant::now()).elapsed().max(TICK).as_secs_f64();
        for topic in self.topics.take_loads() {
            let bytes_per_second = (topic.bytes as f64 / seconds) as u64;
            let load = Load { bundles: 0, topics: 1, topics_with_clients: topic.has_clients.into(), bytes_per_second };
            by_bundle.entry(self.ownership.bundle_of(&topic.name)).or_default().add(load);
        }
        let (earlier, mut total) = (std::mem::take(&mut self.rates), Load::default());
        let weights = held_bundles.iter().map(|BundleLease { bundle, .. }| {
            let Sample { load, divisible, .. } = by_bundle.remove(bundle).unwrap_or_default();
            let sample = load.bytes_per_second as f64;
            let rate = earlier.get(bundle).map_or(sample, |rate| rate + (sample - rate) * SAMPLE_SHARE);
            if rate >= 1.0 {
                self.rates.insert(bundle.clone(), rate);
            }
            total.bundles += 1;
            total.topics += load.topics;
            total.topics_with_clients += load.topics_with_clients;
            total.bytes_per_second += rate as u64;
            (
                balance::weight(&Load { bundles: 1, bytes_per_second: rate as u64, ..load }),
                if bundles::splits_left(bundle) > 0 { divisible } else { Divisible::default() },
            )
        });
        let (weights, divisible) = weights.unzip();
        self.ownership.report.lock().load = total;
        (held_bundles, weights, divisible)
    }
}

fn weights_of(brokers: &BTreeMap<String, Report>) -> Vec<u64> {
    brokers.values().map(|report| balance::weight(&report.load)).collect()
}

impl Ownership {
    async fn carry_out(&self, moves: &[Move], held_bundles: &[BundleLease], successors: &BTreeMap<String, Report>) {
        tracing::info!(bundles = moves.len(), "handing bundles over");
        let successors: Vec<_> = successors.iter().map(|(id, report)| Next::Broker(id, report.lease)).collect();
        self.hand_over_all(moves.iter().map(|step| (&held_bundles[step.bundle], successors[step.to])).collect()).await;
    }

    /// After a failure it pauses, so that its caller may try again at once.
    async fn hand_over_all(&self, handovers: Vec<(&BundleLease, Next<'_>)>) {
        let handovers: Vec<_> =
            handovers.into_iter().map(|(held, successor)| self.hand_over(held, successor)).collect();
        let outcomes: Vec<_> = stream::iter(handovers).buffer_unordered(HANDOVERS_AT_ONCE).collect().await;
        if let Some(error) = outcomes.into_iter().find_map(Result::err) {
            tracing::warn!(%error, "a bundle could not be handed over");
            tokio::time::sleep(TICK).await;
        }
    }
}
