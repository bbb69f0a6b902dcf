//! The bookies as one broker judges them at one moment, and where copies go.

use std::collections::BTreeMap;

use geminga_bookie::records::BookieLifecycle;
use geminga_wire::policy::Persistence;
use geminga_wire::stable_hash;

use crate::LedgerError;

/// An empty newcomer gets at most this many times the median bookie's share, so that it is not swamped.
const SHARE_MAX: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Well,
    Full,
    Failing,
    /// Failing for longer than the repair delay.
    Lost,
}

#[derive(Clone, Debug)]
pub(crate) struct BookieInfo {
    pub(crate) health: Health,
    pub(crate) lifecycle: BookieLifecycle,
    pub(crate) rack: String,
    pub(crate) free_bytes: u64,
    /// It runs with `--unsafe-dev`, and this broker does not.
    pub(crate) is_barred: bool,
}

impl BookieInfo {
    pub(crate) fn answers(&self) -> bool {
        matches!(self.health, Health::Well | Health::Full) && !self.lifecycle.is_over()
    }

    fn is_candidate(&self) -> bool {
        self.lifecycle == BookieLifecycle::Serving && !self.is_barred
    }

    pub(crate) fn takes_copies(&self) -> bool {
        self.is_candidate() && self.health == Health::Well
    }

    /// Its copies belong elsewhere.
    pub(crate) fn is_unwanted(&self) -> bool {
        self.lifecycle != BookieLifecycle::Serving || self.health == Health::Lost
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct BookieView(pub(crate) BTreeMap<String, BookieInfo>);

/// The members so far that share a write set with `slot`.
fn neighbours(ensemble: &[String], slot: usize, width: usize, copies: usize) -> impl Iterator<Item = &String> {
    let is_near = move |other: usize| other != slot && other.abs_diff(slot).min(width - other.abs_diff(slot)) < copies;
    ensemble.iter().enumerate().filter(move |(other, _)| is_near(*other)).map(|(_, id)| id)
}

impl BookieView {
    /// False of a bookie that is not known.
    pub(crate) fn is(&self, bookie: &str, test: impl Fn(&BookieInfo) -> bool) -> bool {
        self.0.get(bookie).is_some_and(test)
    }

    pub(crate) fn is_gone(&self, bookie: &str) -> bool {
        self.is(bookie, |info| info.lifecycle.is_over())
    }

    fn rack_of(&self, bookie: &str) -> Option<&str> {
        self.0.get(bookie).map(|info| info.rack.as_str()).filter(|rack| !rack.is_empty())
    }

    /// How many of `others` are in `bookie`'s rack.
    pub(crate) fn crowding<'a>(&self, bookie: &str, others: impl IntoIterator<Item = &'a String>) -> usize {
        let rack = self.rack_of(bookie);
        others.into_iter().filter(|other| rack.is_some() && self.rack_of(other) == rack).count()
    }

    /// Those that take copies, in an order that `draw` picks. The chance to come first goes by free space.
    fn drawn(&self, draw: u64) -> Vec<&String> {
        let takers: Vec<_> = self.0.iter().filter(|(_, info)| info.takes_copies()).collect();
        let mut free: Vec<u64> = takers.iter().map(|(_, info)| info.free_bytes).collect();
        free.sort_unstable();
        let most =
            free.get(free.len().saturating_sub(1) / 2).map_or(1, |median| median.saturating_mul(SHARE_MAX).max(1));
        let finish_time = |id: &String, info: &BookieInfo| {
            let uniform = (stable_hash(&[&draw.to_le_bytes(), id.as_bytes()]) as f64 + 1.0) / 2f64.powi(64);
            -uniform.ln() / info.free_bytes.clamp(1, most) as f64
        };
        let mut race: Vec<_> = takers.into_iter().map(|(id, info)| (finish_time(id, info), id)).collect();
        race.sort_by(|a, b| a.0.total_cmp(&b.0));
        race.into_iter().map(|(_, id)| id).collect()
    }

    /// Chooses an ensemble, in which neighbours are of different racks as far as can be.
    ///
    /// While bookies are down, the stripe narrows to those that are well. Below Qw of them, the rest fill it up, so
    /// writing goes on as long as Qa answer.
    pub(crate) fn place(&self, quorum: &Persistence, draw: u64) -> Result<Vec<String>, LedgerError> {
        let mut well = self.drawn(draw);
        let mut unwell: Vec<_> =
            self.0.iter().filter(|(_, info)| info.is_candidate() && !info.takes_copies()).collect();
        unwell.sort_by_key(|(_, info)| info.health == Health::Lost);
        // A cluster that was never large enough is a mistake in the policy, not a failure to ride out.
        let needed = if self.0.values().filter(|info| !info.is_barred).count() < quorum.ensemble as usize {
            quorum.ensemble
        } else if well.len() + unwell.len() < quorum.write_quorum as usize {
            // Bookies that have left fill no slot, but the wait for their successors stops no writes.
            unwell.extend(self.0.iter().filter(|(_, info)| !info.is_barred && !info.is_candidate()));
            quorum.ack_quorum
        } else {
            quorum.ack_quorum
        };
        if well.len() < needed as usize {
            return Err(LedgerError::TooFewBookies { needed, available: well.len(), why: self.excuses() });
        }
        let width = well.len().clamp(quorum.write_quorum as usize, quorum.ensemble as usize);
        let (mut ensemble, copies) = (Vec::<String>::new(), quorum.write_quorum as usize);
        while ensemble.len() < width {
            let crowding =
                |index: &usize| self.crowding(well[*index], neighbours(&ensemble, ensemble.len(), width, copies));
            let Some(best) = (0..well.len()).min_by_key(crowding) else { break };
            ensemble.push(well.remove(best).clone());
        }
        self.shuffle_apart(&mut ensemble, copies);
        let missing = width - ensemble.len();
        ensemble.extend(unwell.into_iter().take(missing).map(|(id, _)| id.clone()));
        Ok(ensemble)
    }

    /// The stripe wraps around, so its last slot may have had no rack left that suits both its sides.
    fn shuffle_apart(&self, ensemble: &mut [String], copies: usize) {
        let width = ensemble.len();
        let crowding = |ensemble: &[String]| -> usize {
            (0..width).map(|slot| self.crowding(&ensemble[slot], neighbours(ensemble, slot, width, copies))).sum()
        };
        for slot in 0..width {
            let before = crowding(ensemble);
            ensemble.swap(slot, width - 1);
            if crowding(ensemble) >= before {
                ensemble.swap(slot, width - 1);
            }
        }
    }

    fn excuses(&self) -> String {
        let excuse = |(id, info): (&String, &BookieInfo)| match (info.lifecycle, info.health) {
            (BookieLifecycle::Retired | BookieLifecycle::Replaced, _) => None,
            _ if info.is_barred => Some(format!("; {id} runs with --unsafe-dev")),
            (BookieLifecycle::Leaving, _) => Some(format!("; {id} is being decommissioned")),
            (_, Health::Full) => Some(format!("; the disk of {id} is full")),
            (_, Health::Failing | Health::Lost) => Some(format!("; {id} does not answer")),
            (_, Health::Well) => None,
        };
        self.0.iter().filter_map(excuse).take(5).collect()
    }

    /// A bookie to take `leaver`'s place in `ensemble`. One that is `preferred` has part of the copy already.
    pub(crate) fn successor(
        &self,
        ensemble: &[String],
        leaver: &str,
        preferred: &[String],
        draw: u64,
    ) -> Option<&String> {
        let stayers = || ensemble.iter().filter(|member| *member != leaver);
        let outsiders = self.drawn(draw).into_iter().filter(|id| !ensemble.contains(id));
        outsiders.min_by_key(|id| (!preferred.contains(id), self.crowding(id, stayers())))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Each bookie's id, whose first letter is its rack, and its free space.
    pub(crate) fn bookie_view(bookies: &[(&str, u64)]) -> BookieView {
        let info = |id: &str, free_bytes| BookieInfo {
            health: Health::Well,
            lifecycle: BookieLifecycle::Serving,
            rack: id[..1].into(),
            free_bytes,
            is_barred: false,
        };
        BookieView(bookies.iter().map(|(id, free)| (id.to_string(), info(id, *free))).collect())
    }

    #[test]
    fn every_write_set_spans_as_many_racks_as_it_can() {
        let bookie_view = bookie_view(&[("a1", 900), ("a2", 900), ("a3", 900), ("b1", 100), ("b2", 100), ("c1", 10)]);
        for draw in 0..500 {
            for (width, copies) in [(3, 3), (2, 2), (3, 2), (4, 2)] {
                let ensemble = bookie_view.place(&Persistence::new(width, copies, 1), draw).unwrap();
                assert_eq!(ensemble.len(), width as usize);
                for start in 0..ensemble.len() {
                    let racks = ensemble.iter().cycle().skip(start).take(copies as usize).map(|id| &id[..1]);
                    assert_eq!(racks.collect::<std::collections::BTreeSet<_>>().len(), copies as usize, "{ensemble:?}");
                }
            }
            let ensemble = ["a1", "b1", "c1"].map(String::from);
            assert_eq!(bookie_view.successor(&ensemble, "b1", &[], draw).unwrap(), "b2");
        }
    }

    #[test]
    fn segments_go_by_free_space_without_swamping_a_newcomer() {
        let bookie_view = bookie_view(&[("a", 100), ("b", 200), ("c", 100_000)]);
        let mut counts = BTreeMap::<String, u32>::new();
        for draw in 0..11_000 {
            *counts.entry(bookie_view.place(&Persistence::new(1, 1, 1), draw).unwrap().remove(0)).or_default() += 1;
        }
        for (count, expected) in counts.values().zip([1000, 2000, 8000]) {
            assert!(count.abs_diff(expected) < 200, "{counts:?}");
        }
    }

    #[test]
    fn writing_goes_on_while_an_ack_quorum_is_well() {
        let mut bookie_view = bookie_view(&[("a", 1), ("b", 1), ("c", 1)]);
        let quorum = Persistence::new(3, 3, 2);
        bookie_view.0.get_mut("a").unwrap().lifecycle = BookieLifecycle::Retired;
        assert_eq!(bookie_view.place(&quorum, 0).unwrap()[2], "a");
        bookie_view.0.get_mut("b").unwrap().health = Health::Full;
        assert!(bookie_view.place(&quorum, 0).unwrap_err().to_string().ends_with("the disk of b is full"));
    }
}
