//! What the policies promise, worked out the slow way from a plain list of entries.

use std::collections::BTreeSet;

use geminga_wire::admin::{Policies, QuotaAction, Retention};
use geminga_wire::clock::Millis;

pub const GRACE_TIME: Millis = 6000;
pub const GRACE_BYTES: u64 = 3000;
pub const READER_HOLD: Millis = 2500;

pub struct Entry {
    pub time: Millis,
    pub messages: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cursor {
    pub mark: u64,
    /// Beyond the mark.
    pub acked: BTreeSet<u64>,
    /// The messages that it was moved past.
    pub missed: u64,
    /// When it last sought. There are several where a crash has hidden which one was saved.
    pub sought: BTreeSet<Millis>,
}

impl Cursor {
    pub fn at(mark: u64) -> Self {
        Self { mark, sought: [0].into(), ..Self::default() }
    }

    pub fn is_acked(&self, sequence: u64) -> bool {
        sequence <= self.mark || self.acked.contains(&sequence)
    }

    /// Returns the entries that were not acknowledged before.
    pub fn ack(&mut self, sequences: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let new: Vec<_> = sequences.into_iter().filter(|sequence| !self.is_acked(*sequence)).collect();
        self.acked.extend(&new);
        while self.acked.remove(&(self.mark + 1)) {
            self.mark += 1;
        }
        new
    }

    pub fn ack_through(&mut self, sequence: u64) -> Vec<u64> {
        self.ack(self.mark + 1..=sequence)
    }
}

#[derive(Default)]
pub struct Model {
    /// The first `end` are committed.
    pub entries: Vec<Entry>,
    pub end: u64,
    pub fence: u64,
    /// As the owner knows them. `None` while it cannot read them.
    pub policies: Option<Policies>,
    /// `None` while the clock is doubtful.
    pub now: Option<Millis>,
}

impl Model {
    pub fn entry(&self, sequence: u64) -> &Entry {
        &self.entries[sequence as usize - 1]
    }

    pub fn messages(&self, sequences: impl IntoIterator<Item = u64>) -> u64 {
        sequences.into_iter().map(|sequence| self.entry(sequence).messages).sum()
    }

    pub fn bytes(&self, sequences: impl IntoIterator<Item = u64>) -> u64 {
        sequences.into_iter().map(|sequence| self.entry(sequence).bytes).sum()
    }

    fn acting(&self) -> Option<&Policies> {
        self.policies.as_ref().filter(|policies| policies.deletion_paused != Some(true))
    }

    /// How many entries are surely `age` old.
    fn older_than(&self, age: Millis) -> u64 {
        let is_old = |entry: &&Entry| self.now.is_some_and(|now| entry.time + age <= now);
        self.entries[..self.end as usize].iter().take_while(is_old).count() as u64
    }

    /// The lowest mark that has at most `bytes` after it.
    fn leaving_at_most(&self, bytes: u64) -> u64 {
        let mut total = 0;
        let fits = |entry: &&Entry| {
            total += entry.bytes;
            total <= bytes
        };
        self.end - self.entries[..self.end as usize].iter().rev().take_while(fits).count() as u64
    }

    fn released_by(&self, retention: Retention) -> u64 {
        if retention == Retention::NONE {
            return self.end;
        }
        // The entry that crosses the size limit stays.
        let by_size = retention.size_bytes.map(|size| self.leaving_at_most(size - 1).saturating_sub(1));
        retention.time_ms.map(|time| self.older_than(time)).max(by_size).unwrap_or(0)
    }

    fn released_by_force(&self) -> u64 {
        let hard = self.acting().and_then(|policies| policies.retention).filter(|retention| retention.hard);
        hard.map_or(0, |retention| self.released_by(retention))
    }

    /// How many entries have expired for a subscription that last sought at `sought`.
    pub fn expired(&self, sought: Millis) -> u64 {
        let ttl = self.acting().and_then(|policies| policies.message_ttl_ms);
        ttl.filter(|ttl| self.now.is_some_and(|now| sought + ttl <= now)).map_or(0, |ttl| self.older_than(ttl))
    }

    /// Does to a subscription what a round does.
    pub fn force(&self, cursor: &mut Cursor, sought: Millis) {
        let Some(policies) = self.acting() else { return };
        cursor.ack_through(self.expired(sought));
        let [by_size, by_age] = [policies.size_quota, policies.age_quota]
            .map(|quota| quota.filter(|quota| quota.action == QuotaAction::ConsumerBacklogEviction));
        if let Some(limit) = by_size.and_then(|quota| quota.size_bytes)
            && self.bytes(cursor.mark + 1..=self.end) >= limit
        {
            cursor.ack_through(self.leaving_at_most(limit * 9 / 10));
        }
        if let Some(limit) = by_age.and_then(|quota| quota.age_ms)
            && cursor.mark < self.older_than(limit)
        {
            cursor.ack_through(self.older_than(limit * 9 / 10));
        }
        cursor.ack_through(self.released_by_force());
    }

    /// Where the fence belongs, given the marks of the subscriptions and of the connected readers.
    pub fn due_fence(&self, subscriptions: &[u64], readers: &[u64]) -> u64 {
        let Some(policies) = self.acting() else { return self.fence };
        let grace = Retention::new(Some(std::time::Duration::from_millis(GRACE_TIME)), Some(GRACE_BYTES));
        let holds = readers.iter().map(|mark| self.older_than(READER_HOLD).max(*mark));
        let unheld = holds.chain(subscriptions.iter().copied());
        let unheld = unheld.fold(self.released_by(policies.retention.unwrap_or(grace)), u64::min);
        unheld.max(self.released_by_force()).max(self.fence)
    }
}
