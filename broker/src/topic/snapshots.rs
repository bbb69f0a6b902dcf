//! Replicated subscriptions as Pulsar has them. A snapshot pairs a position here with one in each other cluster, and
//! a subscription that has passed the first has the others acknowledge through theirs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use geminga_ledger::{CursorId, ManagedLog};
use geminga_wire::Position;
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::pulsar::acks::Origin;
use geminga_wire::pulsar::markers::{ClusterPosition, Marker, SnapshotRequest, SnapshotResponse, SubscriptionUpdate};
use tokio::time::Instant;

use super::replicator::Replicator;

const INTERVAL: Duration = Duration::from_secs(1);
const ROUND_TIMEOUT: Duration = Duration::from_secs(10);
/// Beyond it every other one goes, so a slow consumer's position crosses in longer steps.
const SNAPSHOTS_MAX: usize = 1024;

struct Snapshot {
    /// The log has everything by here that the other clusters have by their positions.
    sequence: u64,
    positions: Vec<ClusterPosition>,
}

struct Round {
    id: String,
    began: Instant,
    /// The log's end at that time.
    covers: u64,
    positions: Vec<ClusterPosition>,
    awaited: BTreeSet<String>,
    /// With several clusters, a second request waits for what each had from the others.
    is_last: bool,
}

#[derive(Default)]
struct Told {
    snapshot: u64,
    /// Since when its mark has been beyond all snapshots.
    behind_since: Option<Millis>,
    /// When it may next be told of a place among imported entries.
    next_import_update: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Snapshots {
    round: Option<Round>,
    next_round: Option<Instant>,
    /// No snapshot is asked for until the log has more than this.
    covered: u64,
    taken: VecDeque<Snapshot>,
    told: BTreeMap<CursorId, Told>,
}

fn update(subscription: &str, positions: Vec<ClusterPosition>) -> Marker {
    Marker::Update(SubscriptionUpdate { subscription: subscription.into(), positions })
}

/// Imported entries need no snapshot, since each says where it is in its source.
fn place_in_source(clusters: &[String], mark: u64, log: &mut ManagedLog) -> Option<Snapshot> {
    let last = log.imported()?;
    let [cluster] = clusters else { return None };
    let position = match mark < last.sequence {
        true => {
            let next = log.reader().header(mark + 1).ok()?.source?.key().position;
            Position { entry: next.entry.checked_sub(1)?, ..next }
        }
        false => last.position,
    };
    let positions = vec![ClusterPosition { cluster: cluster.clone(), id: position.into() }];
    (Origin::of(cluster) == last.origin).then_some(Snapshot { sequence: mark.min(last.sequence), positions })
}

impl Snapshots {
    /// Since when a Pulsar has lacked the subscription's mark.
    pub(super) fn behind_since(&self, id: CursorId) -> Option<Millis> {
        self.told.get(&id)?.behind_since
    }

    pub(super) fn take_response(&mut self, cluster: &str, response: SnapshotResponse, log: &ManagedLog) {
        let Some(round) = self.round.as_mut().filter(|round| round.id == response.snapshot_id) else { return };
        if round.awaited.remove(cluster) && round.positions.iter().all(|known| known.cluster != cluster) {
            round.positions.push(ClusterPosition { cluster: cluster.into(), ..response.last });
        }
        if let Some(Round { covers, positions, .. }) = self.round.take_if(|it| it.awaited.is_empty() && it.is_last) {
            if self.taken.len() >= SNAPSHOTS_MAX {
                self.taken = self.taken.drain(..).step_by(2).collect();
            }
            self.taken.push_back(Snapshot { sequence: log.tip().sequence, positions });
            self.covered = covers;
        }
    }

    pub(super) fn serve(&mut self, here: &str, replicators: &mut BTreeMap<String, Replicator>, log: &mut ManagedLog) {
        for (cluster, replicator) in &mut *replicators {
            // A Pulsar makes a subscription at its first update, and keeps nothing for it until then.
            for name in replicator.acks.take_unannounced() {
                let start = ClusterPosition { cluster: cluster.clone(), id: MessageIdData::earliest() };
                replicator.queue_marker(0, update(&name, vec![start]));
            }
        }
        let is_replicated = |id| log.cursor(id).is_some_and(|cursor| cursor.is_replicated());
        if replicators.values().any(|one| one.acks.is_to_pulsar()) && log.cursors().any(|(id, ..)| is_replicated(id)) {
            self.ask(here, replicators, log);
            self.tell(replicators, log);
        } else if self.next_round.is_some() {
            *self = Self::default();
        }
    }

    fn ask(&mut self, here: &str, replicators: &mut BTreeMap<String, Replicator>, log: &mut ManagedLog) {
        let (now, end) = (Instant::now(), log.readable_end().sequence);
        self.round.take_if(|round| now >= round.began + ROUND_TIMEOUT);
        let (began, covers, positions, is_last) = match self.round.take_if(|round| round.awaited.is_empty()) {
            Some(Round { began, covers, positions, .. }) => (began, covers, positions, true),
            None if self.round.is_some() || end <= self.covered => return,
            None => match self.next_round.filter(|at| now < *at) {
                Some(at) => return log.wake_within(at - now),
                None => (now, end, Vec::new(), replicators.len() == 1),
            },
        };
        // An answer to an earlier owner, or to the first request, must not pass for one to this.
        let id = format!("{here}-{}-{}-{covers}-{is_last}", log.id(), log.now());
        let request = SnapshotRequest { snapshot_id: id.clone(), source_cluster: Some(here.into()) };
        replicators.values_mut().for_each(|one| one.queue_marker(covers, Marker::Request(request.clone())));
        self.round =
            Some(Round { id, began, covers, positions, awaited: replicators.keys().cloned().collect(), is_last });
        self.next_round = Some(now + INTERVAL);
    }

    fn tell(&mut self, replicators: &mut BTreeMap<String, Replicator>, log: &mut ManagedLog) {
        self.told.retain(|id, _| log.cursor(*id).is_some_and(|cursor| cursor.is_replicated()));
        let (mut slowest, now) = (u64::MAX, Instant::now());
        let imported_through = log.imported().map_or(0, |last| last.sequence);
        for id in Vec::from_iter(log.cursors().map(|(id, ..)| id)) {
            let Some(cursor) = log.cursor(id).filter(|cursor| cursor.is_replicated()) else { continue };
            // A Pulsar needs the first chunks of a message whose last is not acknowledged.
            let mark = cursor.mark().unfinished_from.checked_sub(1).unwrap_or(cursor.mark().sequence);
            let told = self.told.entry(id).or_default();
            slowest = slowest.min(mark);
            // A marker cannot leave out what a policy has skipped. So it waits until a consumer has gone on beyond that.
            if log.position_of(mark) < cursor.proved_from() {
                told.behind_since = None;
                continue;
            }
            let mut imported = None;
            if told.snapshot < mark.min(imported_through) {
                match told.next_import_update.filter(|at| now < *at) {
                    Some(at) => log.wake_within(at - now),
                    None => {
                        imported = place_in_source(&Vec::from_iter(replicators.keys().cloned()), mark, log);
                        told.next_import_update = imported.as_ref().map(|_| now + INTERVAL);
                    }
                }
            }
            let passed = self.taken.partition_point(|snapshot| snapshot.sequence <= mark);
            let latest = passed.checked_sub(1).map(|index| &self.taken[index]).or(imported.as_ref());
            if let Some(snapshot) = latest.filter(|it| it.sequence > told.snapshot) {
                let name = log.cursors().find(|(other, ..)| *other == id).map_or("", |(_, name, _)| name);
                told.snapshot = snapshot.sequence;
                let pulsars = replicators.values_mut().filter(|one| one.acks.is_to_pulsar());
                pulsars.for_each(|one| one.queue_marker(0, update(name, snapshot.positions.clone())));
            }
            let awaits_snapshot = mark > told.snapshot && passed == self.taken.len();
            told.behind_since = told.behind_since.or_else(|| Some(log.now())).filter(|_| awaits_snapshot);
        }
        while self.taken.get(1).is_some_and(|next| next.sequence <= slowest) {
            self.taken.pop_front();
        }
    }
}
