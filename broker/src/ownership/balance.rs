//! Which bundles go to which brokers. Pure: it sees only weights, and names bundles and brokers by their indexes.

use std::cmp::Reverse;

use super::records::Load;

/// A difference that is never worth a move.
const SLACK: u64 = 96 << 10;
const MOVES_PER_ROUND_MAX: usize = 64;
/// How many ticks an imbalance has to last. Each busier broker adds a turn, so that the busiest acts first and alone.
const PATIENCE_TICKS: usize = 5;
const TURN_TICKS: usize = 2;
/// One write stores the parts of a bundle, within etcd's limit on operations.
const SPLITS_AT_ONCE_MAX: u32 = 4;

/// In bytes a second. Bundles and clients count too, since they are where traffic will come from.
pub(super) fn weight(load: &Load) -> u64 {
    let idle_weight = load.bundles.saturating_add(load.topics_with_clients.saturating_mul(4));
    // Capped, so that no sum of reports overflows.
    idle_weight.saturating_mul(16 << 10).saturating_add(load.bytes_per_second).min(1 << 44)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Move {
    pub(super) bundle: usize,
    pub(super) to: usize,
}

/// Offers each bundle, heaviest first, to the broker that is then the lightest.
fn offer(bundles: &[u64], others: &[u64], mut is_taken: impl FnMut(u64, u64) -> bool) -> Vec<Move> {
    let (mut order, mut others) = (Vec::from_iter(0..bundles.len()), others.to_vec());
    order.sort_by_key(|bundle| Reverse(bundles[*bundle]));
    let moves = order.into_iter().filter_map(|bundle| {
        let (to, lightest) = others.iter_mut().enumerate().min_by_key(|(_, weight)| **weight)?;
        is_taken(bundles[bundle], *lightest).then(|| {
            *lightest += bundles[bundle];
            Move { bundle, to }
        })
    });
    moves.collect()
}

/// Gives all of `bundles` away.
pub(super) fn spread(bundles: &[u64], others: &[u64]) -> Vec<Move> {
    offer(bundles, others, |_, _| true)
}

fn is_uneven(own: u64, others: &[u64]) -> bool {
    others.iter().min().is_some_and(|lightest| own > lightest + lightest / 3 + SLACK)
}

/// What a split could take off a bundle: the weight and the number of its busy topics beside the heaviest.
#[derive(Clone, Copy, Default)]
pub(super) struct Divisible {
    pub(super) weight: u64,
    pub(super) topics: u64,
}

/// The moves that would even out this broker and the others, if that is worth their clients' pause.
fn even_out(bundles: &[u64], others: &[u64]) -> Vec<Move> {
    let (before, Some(&lightest)) = (bundles.iter().sum::<u64>(), others.iter().min()) else { return Vec::new() };
    if !is_uneven(before, others) {
        return Vec::new();
    }
    let (mean, mut own) = ((before + others.iter().sum::<u64>()) / (others.len() as u64 + 1), before);
    let mut moves = offer(bundles, others, |bundle, taker| {
        // Little more than half the gap, so that no wobble makes the way back look good.
        let narrows = bundle <= own.saturating_sub(taker) * 3 / 5;
        // Whatever takes it below the mean is the other busy brokers' to give.
        let is_its_share = own == before || before <= mean || own >= mean + bundle / 2;
        own -= if narrows && is_its_share { bundle } else { 0 };
        narrows && is_its_share
    });
    // Beside a bundle too heavy to move, shifting the light ones mends nothing.
    let is_worthwhile = before - own >= (before - lightest) / (4 * (others.len() as u64 + 1));
    moves.truncate(if is_worthwhile { MOVES_PER_ROUND_MAX } else { 0 });
    moves
}

#[derive(Default)]
pub(super) struct Balancer {
    uneven_ticks: usize,
    coarse_ticks: usize,
    rounds: u64,
}

impl Balancer {
    /// The bundles that are too heavy to even the brokers out with, and how many times over to halve each.
    pub(super) fn splits(&mut self, bundles: &[Divisible], own: u64, others: &[u64]) -> Vec<(usize, u32)> {
        let mean = (own + others.iter().sum::<u64>()) / (others.len() as u64 + 1);
        let limit = (mean / 4).max(2 * SLACK);
        let heavy = bundles.iter().enumerate().filter(|(_, it)| it.weight > limit && it.topics > 0);
        let times = |it: &Divisible| ((it.weight / limit).min(it.topics).ilog2() + 1).min(SPLITS_AT_ONCE_MAX);
        let splits = Vec::from_iter(heavy.map(|(index, it)| (index, times(it))).take(MOVES_PER_ROUND_MAX));
        let is_coarse = !splits.is_empty() && own > mean && is_uneven(own, others);
        self.coarse_ticks = if is_coarse { self.coarse_ticks % PATIENCE_TICKS + 1 } else { 0 };
        if self.coarse_ticks == PATIENCE_TICKS { splits } else { Vec::new() }
    }

    /// `rounds` changes whenever any broker has moved bundles, after which the loads need time to show it.
    pub(super) fn tick(&mut self, bundles: &[u64], others: &[u64], rounds: u64) -> Vec<Move> {
        let (moves, own) = (even_out(bundles, others), bundles.iter().sum::<u64>());
        let is_calm = std::mem::replace(&mut self.rounds, rounds) == rounds;
        self.uneven_ticks = if is_calm && !moves.is_empty() { self.uneven_ticks + 1 } else { 0 };
        if self.uneven_ticks < PATIENCE_TICKS + TURN_TICKS * others.iter().filter(|other| **other > own).count() {
            return Vec::new();
        }
        self.uneven_ticks = 0;
        moves
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Brokers and their bundles' true weights, which each tick measures with noise and reports a tick late.
    struct Cluster {
        brokers: Vec<(Balancer, Vec<u64>)>,
        rounds: u64,
        random: fastrand::Rng,
    }

    impl Cluster {
        fn new(brokers: impl IntoIterator<Item = Vec<u64>>, random: fastrand::Rng) -> Self {
            Self { brokers: brokers.into_iter().map(|own| (Balancer::default(), own)).collect(), rounds: 0, random }
        }

        fn totals(&self) -> Vec<u64> {
            self.brokers.iter().map(|(_, bundles)| bundles.iter().sum()).collect()
        }

        /// How many bundles moved.
        fn run(&mut self, ticks: usize) -> usize {
            let mut moved = 0;
            for _ in 0..ticks {
                let (totals, rounds) = (self.totals(), self.rounds);
                for giver in 0..totals.len() {
                    let mut blur = |weight: &u64| weight * self.random.u64(90..=110) / 100;
                    let mut others: Vec<_> = totals.iter().map(&mut blur).collect();
                    others.remove(giver);
                    let (balancer, bundles) = &mut self.brokers[giver];
                    let mut moves = balancer.tick(&bundles.iter().map(blur).collect::<Vec<_>>(), &others, rounds);
                    moves.sort_by_key(|step| Reverse(step.bundle));
                    self.rounds += u64::from(!moves.is_empty());
                    moved += moves.len();
                    for Move { bundle, to } in moves {
                        let weight = self.brokers[giver].1.remove(bundle);
                        self.brokers[to + usize::from(to >= giver)].1.push(weight);
                    }
                }
            }
            moved
        }
    }

    #[test]
    fn any_cluster_evens_out_and_then_stays_still() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (brokers, heaviest) = (random.usize(2..7), random.u64(1..20) * MIB);
            let mut bundles = || (0..random.usize(..40)).map(|_| random.u64(16 << 10..heaviest)).collect::<Vec<_>>();
            let mut cluster = Cluster::new(Vec::from_iter((0..brokers).map(|_| bundles())), random);
            let count: usize = cluster.brokers.iter().map(|(_, bundles)| bundles.len()).sum();
            assert!(cluster.run(200) <= count, "seed {seed}: bundles went to and fro");
            let totals = cluster.totals();
            let (least, most) = (*totals.iter().min().unwrap(), *totals.iter().max().unwrap());
            assert!(most <= least * 3 / 2 + 2 * heaviest, "seed {seed}: {totals:?}");
            // A case on the edge of the threshold may tip late, but not back again.
            let rounds = cluster.rounds;
            cluster.run(300);
            assert!(cluster.rounds - rounds <= 2, "seed {seed}: it flaps");
        }
    }

    #[test]
    fn a_new_broker_takes_its_share_and_little_more_moves() {
        let mut cluster = Cluster::new([vec![MIB; 24], vec![MIB; 24], vec![]], fastrand::Rng::with_seed(1));
        assert_eq!(cluster.run(PATIENCE_TICKS - 1), 0);
        assert!((14..=19).contains(&cluster.run(100)));
        assert!(cluster.totals().iter().all(|total| (13 * MIB..=19 * MIB).contains(total)), "{:?}", cluster.totals());
    }

    #[test]
    fn a_bundle_too_heavy_to_move_holds_up_no_other_broker() {
        let mut cluster = Cluster::new([vec![1000 * MIB, MIB], vec![MIB; 20], vec![]], fastrand::Rng::with_seed(1));
        cluster.run(100);
        assert_eq!(cluster.totals()[0], 1001 * MIB);
        assert!(cluster.totals()[2] >= 8 * MIB);
    }

    #[test]
    fn only_a_bundle_of_several_busy_topics_on_a_busy_broker_is_split() {
        let bundles =
            [(40 * MIB, 100), (0, 0), (MIB, 100), (40 * MIB, 1)].map(|(weight, topics)| Divisible { weight, topics });
        let after_patience = |others: &[u64]| {
            let mut balancer = Balancer::default();
            (1..PATIENCE_TICKS).for_each(|_| assert_eq!(balancer.splits(&bundles, 160 * MIB, others), []));
            balancer.splits(&bundles, 160 * MIB, others)
        };
        assert_eq!(after_patience(&[0; 3]), [(0, 3), (3, 1)]);
        assert_eq!(after_patience(&[130 * MIB; 3]), []);
        assert_eq!(after_patience(&[]), []);
    }

    #[test]
    fn a_short_burst_moves_nothing() {
        let mut balancer = Balancer::default();
        for tick in 0..100 {
            let weight = if tick % 10 < PATIENCE_TICKS - 1 { 10 * MIB } else { MIB };
            assert_eq!(balancer.tick(&[weight; 8], &[8 * MIB], 0), []);
        }
    }

    #[test]
    fn a_drain_fills_the_lightest_brokers_first() {
        let takers: Vec<_> = spread(&[1, 5, 3], &[4, 0]).iter().map(|step| (step.bundle, step.to)).collect();
        assert_eq!(takers, [(1, 1), (2, 0), (0, 1)]);
    }
}
