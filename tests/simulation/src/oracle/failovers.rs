//! What a replicated subscription must get after a failover, and must not.
//!
//! The other cluster's entries are not followed, so messages are known here by their numbers.

use std::collections::{BTreeMap, BTreeSet};

use geminga_client::{Message, MessageId};

use super::{Draft, Oracle, Place};
use crate::features::{Feature, met};
use crate::trace;
use crate::world::world;

#[derive(Default)]
pub(super) struct Failover {
    /// By partition and id in the other cluster.
    delivered_abroad: BTreeMap<(String, MessageId), u32>,
    acknowledged_abroad: BTreeSet<u32>,
    has_cumulative_acks_abroad: bool,
    /// The acknowledgements that a cluster has called durable, and when. No policy can have come first.
    stored_abroad: BTreeMap<u32, u64>,
    stored_here: BTreeMap<u32, u64>,
    /// After this time, both clusters have said that the other lacks no acknowledgement; and when they had.
    quiet: Option<(u64, u64)>,
    /// What a consumer there has had since.
    found_abroad: BTreeSet<u32>,
}

impl Oracle {
    fn failover(&mut self, topic: usize, name: &str) -> &mut Failover {
        self.failovers.entry((topic, name.into())).or_default()
    }

    pub fn consumed_abroad(&mut self, topic: usize, name: &str, message: &Message) -> u32 {
        let number = self.number_of(message);
        note!(trace, "{name} gets message {number} abroad, as {}", message.id());
        self.failover(topic, name).delivered_abroad.insert((message.topic().into(), message.id()), number);
        number
    }

    pub fn acknowledging_abroad(&mut self, topic: usize, name: &str, message: &Message, is_cumulative: bool) {
        trace::count("acknowledgements after a failover");
        let (key, failover) = ((message.topic().to_owned(), message.id()), self.failover(topic, name));
        let earlier = failover.delivered_abroad.range(..=&key).rev().take_while(|(other, _)| other.0 == key.0);
        failover.acknowledged_abroad.extend(earlier.take(if is_cumulative { usize::MAX } else { 1 }).map(|it| it.1));
        failover.has_cumulative_acks_abroad |= is_cumulative;
    }

    pub fn flushed_abroad(&mut self, topic: usize, name: &str, numbers: &[u32]) {
        numbers.iter().for_each(|it| _ = self.failover(topic, name).stored_abroad.entry(*it).or_insert(trace::now()));
    }

    /// What a policy or an operator has skipped before is no longer the consumer's to acknowledge.
    pub(super) fn acknowledgement_stored(&mut self, log: u64, name: &str, place: Place) {
        let (topic, number) = (self.logs[&log].topic, self.logs[&log].committed.get(&place).copied());
        let permits = &self.permits[topic];
        let is_first = |number: &u32| !permits.may_skip(self.messages[*number as usize].at) && !permits.may_force();
        let is_skipped = self.logs[&log].subscriptions.get(name).is_some_and(|it| it.skipped.contains_key(&place));
        if let Some(number) = number.filter(|number| is_first(number) && !is_skipped) {
            self.failover(topic, name).stored_here.entry(number).or_insert(trace::now());
        }
    }

    /// Whether the subscription may lack the message here, because of what has happened in the other cluster.
    pub(super) fn is_settled_abroad(&self, log: u64, name: &str, number: u32) -> bool {
        let topic = self.logs[&log].topic;
        // The other cluster hears of that, and may send both the message and its acknowledgement to the new log.
        let was_acknowledged_before_deletion = || {
            let mut deleted =
                self.logs.range(..log).map(|it| it.1).filter(|it| it.topic == topic && it.unnamed_at.is_some());
            deleted.any(|log| {
                let mut places = log.subscriptions.get(name).into_iter().flat_map(|it| &it.acknowledged);
                places.any(|place| log.committed.get(place) == Some(&number))
            })
        };
        self.failovers.get(&(topic, name.into())).is_some_and(|failover| {
            failover.acknowledged_abroad.contains(&number)
                || (failover.has_cumulative_acks_abroad && self.messages[number as usize].draft.is_encrypted)
                || was_acknowledged_before_deletion()
        })
    }

    pub fn went_quiet(&mut self, topic: usize, name: &str, since: u64) {
        self.failover(topic, name).quiet = Some((since, trace::now()));
    }

    /// Each cluster has had the message once, and has forgotten nothing.
    fn is_traceable(&self, topic: usize, number: u32) -> bool {
        let logs = self.logs.iter().filter(|(_, log)| log.topic == topic && !log.is_view && !log.is_copy);
        let copies = logs.flat_map(|(id, _)| self.history_of(*id)).filter(|held| held.number == number);
        self.permits[topic].keeps_all_it_took() && !self.was_ever_deleted(topic) && copies.count() == 1
    }

    /// A consumer here, which began to subscribe at `opened_at`, has got the message.
    pub(super) fn check_failover(&self, topic: usize, name: &str, opened_at: u64, number: u32) {
        let Some(failover) = self.failovers.get(&(topic, name.into())) else { return };
        let is_repeated = (failover.quiet.zip(failover.stored_abroad.get(&number)))
            .is_some_and(|((since, until), stored_at)| *stored_at < since && until <= opened_at);
        ensure!(
            !is_repeated || !self.is_traceable(topic, number),
            "a failover after a quiet period repeats nothing",
            "{name} gets message {number}, which it has acknowledged in the other cluster"
        );
    }

    /// For a consumer that has subscribed there after the quiet period.
    pub fn found_after_failover(&mut self, topic: usize, name: &str, message: &Message) {
        met(topic, Feature::ReplicatedSubscriptions);
        trace::count("messages found after a failover");
        let number = self.consumed_abroad(topic, name, message);
        let failover = self.failover(topic, name);
        failover.found_abroad.insert(number);
        let since = failover.quiet.map_or(0, |(since, _)| since);
        let stored = [&failover.stored_here, &failover.stored_abroad].map(|all| all.get(&number).copied());
        ensure!(
            stored.into_iter().flatten().all(|at| at >= since) || !self.is_traceable(topic, number),
            "a failover after a quiet period repeats nothing",
            "{name} gets message {number} in the other cluster, which it has acknowledged at {stored:?}"
        );
    }

    /// A message in the other cluster that nobody has acknowledged, and that the subscription there has not given.
    pub fn skipped_abroad(&self, topic: usize, name: &str) -> Option<String> {
        let failover = &self.failovers[&(topic, name.into())];
        let mut settled = &failover.acknowledged_abroad | &failover.found_abroad;
        for (id, log) in self.logs.iter().filter(|(_, log)| log.topic == topic && !log.is_view && !log.is_copy) {
            let Some(subscription) = log.subscriptions.get(name) else { continue };
            // A consumer of the view is owed only each key's latest value.
            let (history, is_compacted) = (self.history_of(*id), world().plan.topics[topic].reads_compacted(name));
            let draft = |number: u32| self.messages[number as usize].draft;
            let latest = BTreeMap::from_iter(history.iter().map(|held| (draft(held.number).key, held.place)));
            let is_in_view = |place, Draft { key, size, .. }| key.and(size).is_some() && latest[&key] == place;
            let held = (history.iter()).filter(|it| {
                subscription.has_passed(it.place)
                    || subscription.is_skipped_beside_an_ack(it.place)
                    || (is_compacted && !is_in_view(it.place, draft(it.number)))
            });
            settled.extend(held.map(|held| held.number));
        }
        let skipped = self.held_abroad(topic).iter().find(|it| !settled.contains(it) && !self.may_be_erased(**it))?;
        let topic = &world().plan.topics[topic].name;
        Some(format!("{name} of {topic} does not get message {skipped} in the other cluster"))
    }
}
