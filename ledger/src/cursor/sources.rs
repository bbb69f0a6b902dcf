use std::collections::BTreeMap;

use geminga_wire::clock::Millis;
use geminga_wire::pulsar::acks::Origin;
use geminga_wire::pulsar::replica::Source;
use prost::Message;

const CLUSTERS_MAX: usize = 64;
/// In place of a cluster's name, for the topic's import. Its run is the source's origin.
pub(crate) const IMPORT: &str = "\0import";

/// How far the replicas from one cluster have come.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub(crate) struct Seen {
    #[prost(message, required, tag = 1)]
    pub(crate) last: Source,
    /// The latest that any of them has. Of an import, the last one's.
    #[prost(uint64, tag = 2)]
    pub(crate) publish_time: Millis,
    /// The last one's sequence number here, or 0 if format 1 stored it.
    #[prost(uint64, tag = 3)]
    pub(crate) sequence: u64,
}

impl Seen {
    /// `None` if the replica `next` was among them.
    pub(crate) fn after(earlier: Option<Self>, next: Self) -> Option<Self> {
        let Some(earlier) = earlier.filter(|earlier| earlier.last.run == next.last.run) else { return Some(next) };
        // A Pulsar that was set up anew counts its ledgers from the start again, and has no run to say so.
        let is_later = next.last.run == 0 && next.publish_time > earlier.publish_time;
        (is_later || next.last.position() > earlier.last.position())
            .then_some(Self { publish_time: earlier.publish_time.max(next.publish_time), ..next })
    }
}

/// By cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sources(pub(super) BTreeMap<String, Seen>);

impl Sources {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn get(&self, cluster: &str) -> Option<Seen> {
        self.0.get(cluster).copied()
    }

    /// An origin comes twice if replicas have followed its import.
    pub(crate) fn by_origin(&self) -> impl Iterator<Item = (Origin, Seen)> {
        self.0.iter().map(|(name, seen)| (if name == IMPORT { Origin(seen.last.run) } else { Origin::of(name) }, *seen))
    }

    /// The clusters that have a replica after the entry `sequence`.
    pub(crate) fn after(&self, sequence: u64) -> impl Iterator<Item = (&String, &Seen)> {
        self.0.iter().filter(move |(name, seen)| *name != IMPORT && seen.sequence > sequence)
    }

    pub(crate) fn last_of(&self, origin: Origin) -> Option<Seen> {
        self.by_origin().filter(|(of, _)| *of == origin).map(|(_, seen)| seen).max_by_key(|seen| seen.last.position())
    }

    pub(crate) fn note(&mut self, cluster: String, seen: Seen) {
        if self.0.len() >= CLUSTERS_MAX
            && !self.0.contains_key(&cluster)
            && let Some(oldest) =
                self.0.iter().min_by_key(|(name, seen)| (*name == IMPORT, seen.publish_time)).map(|(it, _)| it.clone())
        {
            self.0.remove(&oldest);
        }
        self.0.insert(cluster, seen);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_is_new_by_its_position_or_its_run() {
        let at = |run, entry, publish_time| Seen {
            last: Source { run, segment: 5, entry, ..Source::default() },
            publish_time,
            sequence: 0,
        };
        for (earlier, next, is_new) in [
            (at(1, 7, 100), at(1, 8, 50), true),
            (at(1, 7, 100), at(1, 7, 100), false),
            (at(1, 7, 100), at(1, 0, 200), false),
            (at(1, 7, 100), at(2, 0, 50), true),
            (at(0, 7, 100), at(0, 0, 100), false),
            (at(0, 7, 100), at(0, 0, 101), true),
        ] {
            assert_eq!(Seen::after(Some(earlier), next).is_some(), is_new, "{earlier:?} {next:?}");
        }
    }
}
