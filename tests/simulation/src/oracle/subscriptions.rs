//! What consumers must get, and must not.

use std::collections::{BTreeMap, BTreeSet};

use geminga_client::{Gap, Message, MessageId};
use geminga_wire::admin::Cause;

use super::tables::Table;
use super::{Oracle, Place};
use crate::features::{Feature, met};
use crate::plan::SubscriptionPlan;
use crate::trace;
use crate::world::world;

#[derive(Default)]
pub(super) struct Subscription {
    /// It is owed every entry after this one.
    pub(super) start: u64,
    /// The furthest that the fence can have been when it last began anew.
    began_at_fence: u64,
    pub(super) delivered: BTreeSet<Place>,
    pub(super) acknowledged: BTreeSet<Place>,
    /// The furthest of its cumulative acknowledgements.
    acknowledged_through: Option<Place>,
    /// The acknowledgements that the broker has called durable, and when.
    pub(super) flushed: BTreeMap<Place, u64>,
    /// How often an operator has ordered each single message to be skipped.
    pub(super) skipped: BTreeMap<Place, u64>,
    /// What committed transactions have acknowledged.
    pub(super) transformed: BTreeSet<Place>,
    /// A seek may land at any time once it is asked for.
    has_sought: bool,
    /// The latest message of each key that it has had, of those without a delay.
    latest_by_key: BTreeMap<u8, Place>,
    /// The first and last entry of each gap that it was told of.
    gaps: Vec<(u64, u64)>,
    pub(super) is_forgotten: bool,
    /// What its consumers of the compacted view know.
    pub(super) table: Table,
}

impl Subscription {
    pub(super) fn forgotten() -> Self {
        Self { is_forgotten: true, ..Self::default() }
    }

    /// It has begun after the message, or a consumer has sent an acknowledgement that takes it in.
    pub(super) fn has_passed(&self, place: Place) -> bool {
        place.0 <= self.start || self.acknowledged.contains(&place) || Some(place) <= self.acknowledged_through
    }

    /// An operator's acknowledgement crosses to other clusters once a consumer has acknowledged more of its batch.
    pub(super) fn is_skipped_beside_an_ack(&self, place: Place) -> bool {
        let mut batch = self.delivered.range((place.0, 0)..(place.0 + 1, 0));
        self.skipped.contains_key(&place) && batch.any(|it| self.has_passed(*it) || self.transformed.contains(it))
    }
}

impl Oracle {
    pub(super) fn subscription(&mut self, log: u64, name: &str) -> &mut Subscription {
        let found = self.log(log).subscriptions.get_mut(name);
        found.unwrap_or_else(|| violated!("a subscription is stored before it is served", "{name} is not"))
    }

    /// `opened_at` is when the consumer began to subscribe.
    pub fn consumed(&mut self, plan: &SubscriptionPlan, opened_at: u64, message: &Message) {
        let name = &plan.name;
        note!(trace, "{name} gets {}", message.id());
        trace::count("messages consumed");
        let (log, place) = self.received(message);
        let (sent_at, draft) = (self.sent_at(log, place).at, self.sent_at(log, place).draft);
        let permits = &self.permits[draft.topic];
        if let Some(delay) = draft.delay.filter(|_| plan.is_shared()) {
            let is_due = trace::now() + 1 >= sent_at + delay || permits.clock_slack > 0;
            let is_due = is_due || world().plan.has_wrong_clocks();
            ensure!(is_due, "no message comes before its time", "{name} gets {} early", message.id());
            met(draft.topic, Feature::Delays);
        }
        // A skip that a crash undid can bring an earlier message after a later one.
        let (is_in_order, has_gone_back) = (!permits.moves_cursors() && !plan.reads_compacted, permits.has_gone_back);
        let (number, has_sought) = (self.logs[&log].committed[&place], self.subscription(log, name).has_sought);
        // A seek or a crash can bring back what was acknowledged in the other cluster.
        let is_in_order = is_in_order && !self.is_settled_abroad(log, name, number);
        if !has_sought {
            self.check_failover(draft.topic, name, opened_at, number);
        }
        let subscription = self.subscription(log, name);
        let is_acked = subscription.flushed.get(&place).is_some_and(|at| *at < opened_at);
        ensure!(
            !is_acked || subscription.has_sought || has_gone_back,
            "no acknowledged message comes again",
            "{name} gets {}",
            message.id()
        );
        let latest = match plan.kind {
            Feature::Exclusive | Feature::Failover => subscription.delivered.last().copied(),
            // An abort has a key's messages come again after later ones.
            Feature::KeyShared if draft.delay.is_none() && !plan.transforms => {
                draft.key.and_then(|key| subscription.latest_by_key.get(&key).copied())
            }
            _ => None,
        };
        if subscription.delivered.insert(place) {
            let holds = latest < Some(place) || !is_in_order || place.0 <= subscription.start;
            let holds = holds || subscription.skipped.contains_key(&place);
            ensure!(holds, "no message is reordered", "{name} first gets {place:?} after {latest:?}");
            subscription.latest_by_key.extend(draft.key.filter(|_| draft.delay.is_none()).map(|key| (key, place)));
        } else if plan.is_prompt && world().plan.is_peaceful() {
            violated!("a consumer that takes over repeats nothing", "{name} gets {} again", message.id());
        }
        if plan.reads_compacted {
            subscription.table.note(draft, place);
            met(draft.topic, Feature::CompactedConsumers);
        }
    }

    pub fn consumed_encrypted(&mut self, name: &str, id: MessageId) {
        for (log, place) in self.received_encrypted(id) {
            let (draft, subscription) = (self.sent_at(log, place).draft, self.subscription(log, name));
            subscription.table.note(draft, place);
            subscription.delivered.insert(place);
        }
    }

    /// Without an index, an id stands for its whole entry.
    pub(super) fn places_of(&self, id: MessageId) -> (u64, Place, Place) {
        let (log, sequence) = self.locate(id.position());
        (log, (sequence, id.batch_index().unwrap_or(0)), (sequence, id.batch_index().unwrap_or(u32::MAX)))
    }

    pub fn acknowledging(&mut self, name: &str, id: MessageId, is_cumulative: bool) {
        let (log, first, last) = self.places_of(id);
        let subscription = self.subscription(log, name);
        // Only what it was given, so that a cumulative acknowledgement hides no skip.
        let first = if is_cumulative { (0, 0) } else { first };
        subscription.acknowledged.extend(subscription.delivered.range(first..=last));
        subscription.acknowledged_through = subscription.acknowledged_through.max(is_cumulative.then_some(last));
    }

    /// A consumer that acknowledges everything has been sent `id`. Returns how many messages that is.
    pub fn drained(&mut self, name: &str, id: MessageId) -> u64 {
        let (log, first, last) = self.places_of(id);
        let count = self.segments[&id.position().segment].contents[&first.0].numbers.len() as u32;
        let places = (first.1..count.min(last.1.saturating_add(1))).map(|index| (first.0, index));
        self.subscription(log, name).acknowledged.extend(places.clone());
        places.count() as u64
    }

    pub fn flushed(&mut self, name: &str, ids: &[MessageId]) {
        for id in ids {
            let (log, place, _) = self.places_of(*id);
            self.subscription(log, name).flushed.entry(place).or_insert(trace::now());
            self.acknowledgement_stored(log, name, place);
        }
    }

    pub fn seeking(&mut self, topic: usize, name: &str) {
        let logs = self.logs.values_mut().filter(|log| log.topic == topic);
        for subscription in logs.filter_map(|log| log.subscriptions.get_mut(name)) {
            // Its application would forget its table, at a time that is not known.
            (subscription.has_sought, subscription.began_at_fence, subscription.table.has_gaps) =
                (true, u64::MAX, true);
        }
    }

    pub fn consumer_told(&mut self, name: &str, gap: &Gap) {
        note!(debug, "{name} is told: {gap}");
        trace::count("gaps told to consumers");
        let (id, first, last) = self.range_of(gap);
        // The messages between them are still owed.
        if let Some(places) = self.singles_in(name, gap) {
            let subscription = self.subscription(id, name);
            subscription.table.has_gaps = true;
            return subscription.acknowledged.extend(places);
        }
        let log = &self.logs[&id];
        let mut passed = log.committed.range((first, 0)..(last + 1, 0));
        // A gap in the view reaches up to its next message, and so over later ones that were compacted out.
        let in_view = gap.messages.filter(|_| world().plan.topics[log.topic].reads_compacted(name));
        let newest =
            in_view.and_then(|count| passed.clone().nth(count.saturating_sub(1) as usize)).or(passed.next_back());
        // A TTL runs from the commit.
        let since = |sent: &super::messages::Sent| match sent.draft.transaction.filter(|_| gap.cause == Cause::Ttl) {
            Some(transaction) => self.committed_at(transaction).max(sent.at),
            None => sent.at,
        };
        let sent_at = newest.map_or(0, |(_, number)| since(&self.messages[*number as usize]));
        let permits = &self.permits[log.topic];
        // What was deleted before it began, or by force, or while a producer stalled, may leave part of a message.
        let is_stalled = newest.is_none_or(|(_, number)| !self.messages[*number as usize].is_receipted_whole());
        let deleted = log.subscriptions.get(name).map_or(u64::MAX, |it| it.start.max(it.began_at_fence));
        let deleted = if permits.may_force() || is_stalled { u64::MAX } else { deleted };
        let is_allowed = log.was_deleted
            || (gap.cause == Cause::Restore && last <= log.highest_fence)
            || self.is_written_off(gap)
            || self.is_lost_in_doubt(gap)
            || permits.may_skip_for(gap.cause, sent_at)
            || self.is_broken_message(gap, deleted.min(log.highest_fence));
        ensure!(
            is_allowed,
            "no unexpired message is skipped",
            "{name} is told: {gap}; the last was sent at {sent_at} ms"
        );
        let subscription = self.log(id).subscriptions.entry(name.into()).or_default();
        subscription.gaps.push((first, last));
        subscription.table.has_gaps = true;
    }

    /// A message that a subscription has neither acknowledged nor been told that it lost.
    pub fn unaccounted(&self) -> Option<String> {
        self.logs.iter().filter(|(_, log)| log.is_served()).find_map(|(id, log)| {
            log.subscriptions.iter().filter(|(_, it)| !it.is_forgotten).find_map(|(name, subscription)| {
                if world().plan.topics[log.topic].reads_compacted(name) {
                    return self.wrong_key(*id, &subscription.table).map(|complaint| format!("{name} {complaint}"));
                }
                let is_in_gap =
                    |place: &Place| subscription.gaps.iter().any(|(first, last)| (*first..=*last).contains(&place.0));
                let owed = log.committed.range((subscription.start + 1, 0)..);
                let owed = owed.filter(|(_, number)| !self.may_be_erased(**number));
                let mut owed = owed.filter(|(_, number)| !self.is_settled_abroad(*id, name, **number)).map(|it| it.0);
                let missed = owed.find(|place| !subscription.acknowledged.contains(place) && !is_in_gap(place))?;
                Some(format!("{name} of log {id} has heard nothing of {missed:?}"))
            })
        })
    }
}
