use std::collections::BTreeMap;
use std::sync::Arc;

use geminga_wire::clock::Millis;
use geminga_wire::units::HOUR;

/// Both as in Pulsar.
const MEMORY_TIME: Millis = 6 * HOUR;
const PRODUCERS_MAX: usize = 10_000;

/// By producer's name, its last sequence id and when that was stored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Producers(pub(super) BTreeMap<Arc<str>, (i64, Millis)>);

impl Producers {
    /// The name under which a producer's ids wait for their transaction's end.
    pub(crate) fn name_within(transaction: u64, producer: &str) -> Arc<str> {
        format!("\0{transaction:016x}{producer}").into()
    }

    /// The transactions that have ids waiting.
    pub(crate) fn transactions(&self) -> impl Iterator<Item = u64> {
        self.0.keys().map_while(|name| u64::from_str_radix(name.strip_prefix('\0')?.get(..16)?, 16).ok())
    }

    /// Whether `name` is one under which ids of `producer` wait.
    pub(crate) fn is_within_for(name: &str, producer: &str) -> bool {
        name.strip_prefix('\0').and_then(|rest| rest.get(16..)) == Some(producer)
    }

    /// The producer's highest id in open transactions.
    pub(crate) fn waiting_id(&self, producer: &str) -> Option<i64> {
        let waiting = self.0.iter().take_while(|(name, _)| name.starts_with('\0'));
        waiting.filter(|(name, _)| Self::is_within_for(name, producer)).map(|(_, (id, _))| *id).max()
    }

    /// The ids of an aborted transaction can be used again.
    pub(crate) fn end_transaction(&mut self, transaction: u64, is_committed: bool) {
        let (first, end) = (Self::name_within(transaction, ""), Self::name_within(transaction.saturating_add(1), ""));
        let within = Vec::from_iter(self.0.range(first.clone()..end).map(|(name, seen)| (name.clone(), *seen)));
        for (name, (id, at)) in within {
            self.0.remove(&name);
            if let Some(producer) = name.strip_prefix(&*first).filter(|_| is_committed) {
                self.note(&producer.into(), id, at);
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn last_ids(&self) -> impl Iterator<Item = (&str, i64)> {
        self.0.iter().filter(|(name, _)| !name.starts_with('\0')).map(|(name, (id, _))| (&**name, *id))
    }

    pub(crate) fn last_id(&self, name: &str) -> Option<i64> {
        self.0.get(name).map(|(id, _)| *id)
    }

    pub(crate) fn note(&mut self, name: &Arc<str>, id: i64, now: Millis) {
        if let Some(known) = self.0.get_mut(name) {
            *known = (known.0.max(id), now);
            return;
        }
        self.0.retain(|_, (_, at)| at.saturating_add(MEMORY_TIME) > now);
        if self.0.len() >= PRODUCERS_MAX
            && let Some(oldest) = self.0.iter().min_by_key(|(_, (_, at))| *at).map(|(name, _)| name.clone())
        {
            self.0.remove(&oldest);
        }
        self.0.insert(name.clone(), (id, now));
    }
}
