//! What a seed draws before anything runs: the cluster, its topics and policies, and the kinds of fault.

use std::collections::BTreeSet;
use std::time::Duration;

use geminga_ledger::offload::OffloadConfig;
use geminga_ledger::{Allowances, LedgerConfig};
use geminga_wire::admin::{BacklogQuota, OffloadThreshold, Persistence, Policy, QuotaAction, Retention};
use geminga_wire::memory::{Memory, Share};
use geminga_wire::units::MIB;

use crate::chance::{one_in, pick, spread};
use crate::faults::Fault;
use crate::features::Feature;
use crate::operator::Action;

#[derive(Debug)]
pub struct Plan {
    pub brokers: usize,
    /// Clients and operators stay with the broker that they dial, which relays.
    pub is_single_address: bool,
    pub bookies: usize,
    pub racks: Option<u64>,
    /// Brokers and bookies then say so, and none can vouch for another's clock.
    pub is_one_host: bool,
    pub queue_page: u32,
    pub message_bytes_max: usize,
    /// How far the clocks of the clients' machines are ahead.
    pub client_skew: i64,
    pub scrub_interval: Duration,
    /// The tenant's, from the start.
    pub budget: Option<u64>,
    pub ledger: LedgerConfig,
    /// Every topic has one of these at any time.
    pub quorums: Vec<Persistence>,
    pub topics: Vec<TopicPlan>,
    pub latency_max: u64,
    pub disk_latency_max: u64,
    /// One poll of a task in this many is put off.
    pub preemption: Option<u32>,
    /// For how many milliseconds faults begin.
    pub storm: u64,
    /// How many faults may be under way at once.
    pub saboteurs: usize,
    /// One fault in this many may outlast leases and time limits.
    pub long_fault_odds: u32,
    pub faults: Vec<Fault>,
    pub actions: Vec<Action>,
    /// A second operator's, since among all others these would seldom find a message to take.
    pub actions_on_messages: Vec<Action>,
}

#[derive(Debug)]
pub struct TopicPlan {
    pub namespace: String,
    pub name: String,
    pub policies: Vec<Policy>,
    pub producers: usize,
    pub subscriptions: Vec<SubscriptionPlan>,
    pub features: BTreeSet<Feature>,
    pub is_replicated: bool,
}

#[derive(Debug)]
pub struct SubscriptionPlan {
    pub name: String,
    /// One of the four types.
    pub kind: Feature,
    pub is_cumulative: bool,
    pub reads_compacted: bool,
    /// Its consumers acknowledge at once, and close in good order.
    pub is_prompt: bool,
    /// Its consumers acknowledge in transactions, in which they also send a message for each that they get.
    pub transforms: bool,
    pub is_replicated: bool,
}

impl SubscriptionPlan {
    fn draw(number: usize, features: &BTreeSet<Feature>, has_replicas: bool) -> Self {
        let kind = pick(&[Feature::Exclusive, Feature::Failover, Feature::Shared, Feature::KeyShared]);
        let is_in_order = matches!(kind, Feature::Exclusive | Feature::Failover);
        let transforms = features.contains(&Feature::Transactions) && fastrand::bool();
        let is_plain = is_in_order && !transforms;
        Self {
            name: format!("sub-{number}"),
            kind,
            is_cumulative: is_plain && one_in(3),
            reads_compacted: is_plain && features.contains(&Feature::Compaction) && fastrand::bool(),
            is_prompt: is_plain && kind == Feature::Failover && fastrand::bool(),
            transforms,
            is_replicated: has_replicas && !one_in(4),
        }
    }

    /// Its consumers also work in the other cluster. Tables, transactions and handovers are followed only in this one.
    pub fn fails_over(&self) -> bool {
        self.is_replicated && !(self.reads_compacted || self.transforms || self.is_prompt)
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.kind, Feature::Shared | Feature::KeyShared)
    }

    pub fn consumers(&self) -> usize {
        if self.kind == Feature::Exclusive { 1 } else { 2 }
    }
}

fn features() -> BTreeSet<Feature> {
    use Feature::*;
    let odds = pick(&[2, 3, 4, 8]);
    let others = [Chunks, Compression, Encryption, Keys, Delays, Deduplication, Schemas, Nacks, SeeksById, SeeksByTime];
    let mut features = BTreeSet::from_iter(others.into_iter().filter(|_| one_in(odds)));
    features.extend([Batches, Readers].into_iter().filter(|_| !one_in(3)));
    features.extend(one_in(odds.min(3)).then_some(Transactions));
    features.extend(one_in(odds + 1).then_some(Partitions));
    if one_in(odds) {
        features.extend([Keys, Tombstones, Compaction, CompactedReaders]);
    }
    features
}

fn subset<T: Copy>(all: &[T]) -> Vec<T> {
    let odds = pick(&[1, 2, 2, 3]);
    all.iter().copied().filter(|_| one_in(odds)).collect()
}

fn quorum(bookies: u32) -> Persistence {
    let usual = [(3, 3, 2), (3, 3, 2), (2, 2, 2), (3, 2, 2), (5, 3, 2), (4, 3, 3)];
    let (ensemble, write, ack) = pick(&usual);
    if ensemble <= bookies && !one_in(4) {
        return Persistence::new(ensemble, write, ack);
    }
    let ensemble = fastrand::u32(1..=bookies);
    let write = fastrand::u32(1..=ensemble).max(fastrand::u32(1..=ensemble));
    Persistence::new(ensemble, write, fastrand::u32(1..=write).max(fastrand::u32(1..=write)))
}

/// Its size is above any quota's, as the validator demands.
pub fn retention() -> Retention {
    let (time, size) = (Some(Duration::from_millis(spread(500, 30_000))), Some(spread(4100, 40_000)));
    match fastrand::u8(..9) {
        0 | 1 => Retention::NONE,
        2 | 3 => Retention::UNLIMITED,
        _ => pick(&[Retention::new(time, None), Retention::new(None, size), Retention::new(time, size)])
            .with_hard(one_in(3)),
    }
}

pub fn undo_window() -> u64 {
    spread(1000, 30_000)
}

fn offload_threshold() -> OffloadThreshold {
    let (size, age) = (pick(&[0, 1]) * spread(1000, 20_000), Duration::from_millis(spread(100, 10_000)));
    pick(&[OffloadThreshold::new(Some(size), None), OffloadThreshold::new(None, Some(age))])
}

impl TopicPlan {
    fn draw(number: usize, quorum: Persistence) -> Self {
        let evict = QuotaAction::ConsumerBacklogEviction;
        let action = pick(&[evict, evict, QuotaAction::ProducerRequestHold, QuotaAction::ProducerException]);
        let mut features = features();
        let policies = [
            features.contains(&Feature::Deduplication).then_some(Policy::Deduplication(true)),
            features.contains(&Feature::Compaction).then(|| Policy::CompactionThreshold(spread(500, 50_000))),
            Some(Policy::Persistence(quorum)),
            (!one_in(6)).then(|| Policy::Retention(retention())),
            one_in(4).then(|| Policy::MessageTtl(spread(500, 10_000))),
            one_in(6).then(|| {
                Policy::SizeQuota(BacklogQuota { size_bytes: Some(spread(1000, 4000)), age_ms: None, action })
            }),
            one_in(8).then(|| {
                Policy::AgeQuota(BacklogQuota { size_bytes: None, age_ms: Some(spread(2000, 10_000)), action })
            }),
            one_in(3).then(|| Policy::UndoWindow(undo_window())),
            one_in(3).then(|| Policy::OffloadThreshold(offload_threshold())),
            (!one_in(8)).then(|| Policy::OffloadDeletionLag(pick(&[0, 0, 500, 5000]))),
        ];
        let is_replicated = one_in(4);
        let subscriptions = (0..pick(&[0, 1, 1, 2])).map(|it| SubscriptionPlan::draw(it, &features, is_replicated));
        let subscriptions = Vec::from_iter(subscriptions);
        if subscriptions.iter().any(|subscription| subscription.kind == Feature::KeyShared) {
            features.extend([Feature::Keys, Feature::KeyShared]);
        }
        Self {
            namespace: format!("public/ns-{number}"),
            name: format!("persistent://public/ns-{number}/topic"),
            policies: policies.into_iter().flatten().collect(),
            producers: pick(&[1, 1, 2]),
            subscriptions,
            features,
            is_replicated,
        }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    pub fn has_undo_window(&self) -> bool {
        self.policies.iter().any(|policy| matches!(policy, Policy::UndoWindow(_)))
    }

    /// A backlog may keep producers and replicators waiting.
    pub fn has_blocking_quota(&self) -> bool {
        self.policies.iter().any(|policy| {
            matches!(policy, Policy::SizeQuota(it) | Policy::AgeQuota(it) if it.action != QuotaAction::ConsumerBacklogEviction)
        })
    }

    /// The topic, or its first partition.
    pub fn first_part(&self) -> String {
        self.name.clone() + if self.has(Feature::Partitions) { "-partition-0" } else { "" }
    }

    pub fn reads_compacted(&self, subscription: &str) -> bool {
        self.subscriptions.iter().any(|it| it.name == subscription && it.reads_compacted)
    }
}

impl Plan {
    pub fn draw() -> Self {
        let bookies = pick(&[1, 2, 3, 3, 3, 4, 4, 5, 5]);
        let quorums: Vec<_> = (0..pick(&[1, 1, 2])).map(|_| quorum(bookies as u32)).collect();
        let allowances = Allowances {
            grace_time: spread(1000, 20_000),
            grace_bytes: spread(4000, 100_000),
            reader_hold: spread(100, 10_000),
        };
        let topics = Vec::from_iter((0..pick(&[1, 1, 2, 3])).map(|number| TopicPlan::draw(number, pick(&quorums))));
        let any_has = |feature| topics.iter().any(|topic| topic.has(feature));
        // Some things can be promised only where nothing goes wrong.
        let is_peaceful = one_in(10);
        let mut plan = Self {
            message_bytes_max: if any_has(Feature::Chunks) { 2000 } else { 1 << 20 },
            client_skew: if any_has(Feature::SeeksByTime) { pick(&[0, 1500]) } else { 0 },
            brokers: if is_peaceful { 1 } else { pick(&[1, 2, 2, 3]) },
            bookies,
            racks: pick(&[None, None, Some(2), Some(3)]),
            is_one_host: one_in(3),
            queue_page: pick(&[1, 2, 512]),
            scrub_interval: Duration::from_secs(pick(&[10, 30])),
            budget: one_in(4).then_some(MIB),
            ledger: LedgerConfig {
                segment_bytes: spread(1024, 100_000),
                segment_age: pick(&[2000, 10_000, 3_600_000, 3_600_000]),
                delete_delay: pick(&[0, 0, 0, 3000]),
                cache_bytes: pick(&[0, 4000, 1 << 20]),
                segments_per_round: pick(&[1, 64]),
                inline_ack_bytes: pick(&[16, 200, 16 << 10]),
                repair_delay: Duration::from_secs(pick(&[1, 3, 10])),
                repair_rate: pick(&[100_000, 1 << 25]),
                offload: OffloadConfig {
                    objects: None,
                    rewrite_delay: pick(&[0, 2000, 20_000]),
                    sweep_interval: 20_000,
                },
                // A part takes an eighth of this share, so a segment may have several.
                memory: Memory { reads: Share::new(pick(&[128 << 10, 64 << 20])), ..LedgerConfig::default().memory },
                allowances,
                ..LedgerConfig::default()
            },
            topics,
            quorums,
            latency_max: pick(&[1, 3, 3, 20]),
            disk_latency_max: pick(&[0, 4, 4, 64]),
            preemption: pick(&[None, Some(30), Some(4)]),
            storm: fastrand::u64(10_000..40_000),
            saboteurs: pick(&[1, 2, 3, 5]),
            long_fault_odds: pick(&[2, 5, 20]),
            faults: match is_peaceful {
                true => Vec::new(),
                false if one_in(12) => vec![Fault::Rebuild],
                false => subset(Fault::ALL),
            },
            actions: if is_peaceful { Vec::new() } else { subset(Action::ALL) },
            actions_on_messages: match !is_peaceful && one_in(3) {
                true => pick(&[vec![Action::Erase], vec![Action::Erase, Action::Erase, Action::Acknowledge]]),
                false => Vec::new(),
            },
            is_single_address: one_in(3),
        };
        // Only then can a restored copy be compared with its source.
        if !is_peaceful && !plan.may_go_back() && plan.topics.iter().any(TopicPlan::has_undo_window) {
            plan.actions_on_messages.push(Action::Restore);
            // As one action among so many, it would come in two or three runs of a hundred.
            let weight = if one_in(3) { plan.actions.len() / 3 + 1 } else { 0 };
            plan.actions.extend(std::iter::repeat_n(Action::DeleteAndUndelete, weight));
        }
        plan
    }

    /// No client is ever disconnected.
    pub fn is_peaceful(&self) -> bool {
        let has_operator = !(self.actions.is_empty() && self.actions_on_messages.is_empty());
        self.faults.is_empty() && !has_operator && self.brokers == 1 && self.budget.is_none()
    }

    pub fn has_wrong_clocks(&self) -> bool {
        self.faults.iter().any(|fault| matches!(fault, Fault::ClockJump | Fault::WrongClockAtStart))
    }

    pub fn has_replication(&self) -> bool {
        self.topics.iter().any(|topic| topic.is_replicated)
    }

    /// Whether files may be lost although nothing has another copy, so that the loss has to be reported.
    pub fn loses_only_copies(&self) -> bool {
        self.quorums.iter().all(|quorum| quorum.write_quorum == 1) && !self.may_go_back()
    }

    fn may_go_back(&self) -> bool {
        self.faults.iter().any(|fault| matches!(fault, Fault::Rollback | Fault::Restore | Fault::Rebuild))
    }

    /// How many bookies may lose data before repair has caught up. A receipt promises only Qa copies.
    pub fn losses_survived(&self) -> usize {
        self.quorums.iter().map(|quorum| quorum.ack_quorum as usize - 1).min().unwrap_or(0)
    }
}
