//! What a search may find and must, and what comes of an operator's acknowledgement.

use std::collections::{BTreeMap, BTreeSet};

use geminga_client::Gap;
use geminga_wire::StoredId;
use geminga_wire::admin::{Cause, FoundMessage, MessageFilter};

use super::{Oracle, Place, key_name};
use crate::features::{Feature, met};
use crate::trace;
use crate::world::world;

impl Oracle {
    pub(super) fn place_of(&self, id: StoredId) -> (u64, Place) {
        let (log, sequence) = self.locate(id.position);
        (log, (sequence, id.batch_index.unwrap_or(0)))
    }

    /// By log.
    pub fn fences(&self) -> BTreeMap<u64, u64> {
        self.logs.keys().map(|id| (*id, self.fence_of(*id))).collect()
    }

    /// Its page was asked for at `asked_at`, when the logs had `fences`.
    pub fn found(
        &mut self,
        message: &FoundMessage,
        previous: Option<&FoundMessage>,
        filter: &MessageFilter,
        (asked_at, fences): &(u64, BTreeMap<u64, u64>),
    ) {
        trace::count("messages found");
        let (id, (log, (sequence, index))) = (message.id, self.place_of(message.id));
        let content = &self.segments[&id.position.segment].contents[&sequence];
        let (number, topic) = (content.numbers[index as usize], self.logs[&log].topic);
        let (draft, permits) = (self.messages[number as usize].draft, &self.permits[topic]);
        let uncommitted = draft.transaction.filter(|it| !self.is_committed(*it) && !permits.has_gone_back);
        ensure!(uncommitted.is_none(), "only what is committed is read", "{id} of {uncommitted:?} is found");
        let may_be_in_view =
            (draft.key.is_some() || draft.is_encrypted) && world().plan.topics[topic].has(Feature::Compaction);
        let is_hidden = fences.get(&log).is_some_and(|fence| sequence <= *fence) && !permits.has_gone_back;
        ensure!(!is_hidden || may_be_in_view, "no fenced message is seen again", "{id} is found");
        self.check_unerased(log, (sequence, index), *asked_at);
        let is_in_order = previous.is_none_or(|it| it.topic != message.topic || it.id < id);
        ensure!(is_in_order, "no message is reordered", "{id} is found after {previous:?}");
        let is_meant = filter.key.is_none() || filter.key == message.key;
        let is_intact = match &message.unreadable {
            Some(_) => draft.is_encrypted || content.chunk.is_some(),
            None => message.payload_bytes() == Some(self.payload_of(number)) && message.key == draft.key.map(key_name),
        };
        ensure!(is_meant && is_intact, "no message is changed", "message {number} is found as {message:?}");
        met(topic, Feature::Searches);
    }

    /// For a search of all of a quiet topic or partition.
    pub fn check_search_is_complete(&self, name: &str, found: &[FoundMessage]) {
        let Some((id, _)) = self.logs.iter().find(|(_, log)| log.name == name && log.is_served()) else { return };
        let places = BTreeSet::from_iter(found.iter().map(|message| self.place_of(message.id).1));
        let owed = self.history_of(*id).into_iter().filter(|held| held.begins_at > self.fence_of(*id));
        let owed = owed.filter(|held| !self.may_be_erased(held.number));
        let missed = owed.map(|held| held.place).find(|place| !places.contains(place));
        ensure!(missed.is_none(), "a search finds every message", "{missed:?} of {name} is not found");
        trace::count("searches compared");
    }

    /// The order may land at any time from now on.
    pub fn skipping(&mut self, name: &str, id: StoredId) {
        let (log, place) = self.place_of(id);
        let subscription = self.log(log).subscriptions.entry(name.into());
        *subscription.or_insert_with(super::Subscription::forgotten).skipped.entry(place).or_default() += 1;
    }

    pub fn skipped(&mut self, name: &str, id: StoredId) {
        let (log, place) = self.place_of(id);
        self.subscription(log, name).flushed.entry(place).or_insert(trace::now());
    }

    /// The single messages that a gap stands for, if it can be made of nothing else.
    pub(super) fn singles_in(&self, name: &str, gap: &Gap) -> Option<Vec<Place>> {
        let (log, first, last) = self.range_of(gap);
        let (log, is_skip) = (&self.logs[&log], gap.cause == Cause::Operator && first <= last);
        let subscription = log.subscriptions.get(name).filter(|_| is_skip && !self.permits[log.topic].has_skipped)?;
        let (places, orders): (Vec<Place>, Vec<u64>) = subscription.skipped.range((first, 0)..(last + 1, 0)).unzip();
        let has_its_ends = places.first()?.0 == first && places.last()?.0 == last;
        (has_its_ends && gap.messages? <= orders.iter().sum()).then_some(places)
    }
}
