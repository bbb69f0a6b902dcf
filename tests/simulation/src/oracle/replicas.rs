//! Compares all that a replicated topic has ever held with what the other cluster holds.

use std::collections::BTreeSet;

use geminga_client::Message;

use super::Oracle;
use crate::features::{Feature, met};
use crate::trace;
use crate::world::world;

/// The other cluster's side of one topic.
#[derive(Default)]
pub(super) struct Abroad {
    /// The messages that were published there, and those of them that have a receipt.
    born: BTreeSet<u32>,
    receipted: BTreeSet<u32>,
    /// As a reader has found them.
    held: Vec<u32>,
}

/// How many of `sent` are not in `arrived`, or the first of `arrived` that is out of order or twice there.
fn missing(sent: &[u32], arrived: &[u32]) -> Result<usize, u32> {
    let mut rest = sent.iter();
    match arrived.iter().find(|number| !rest.any(|other| other == *number)) {
        Some(number) => Err(*number),
        None => Ok(sent.len() - arrived.len()),
    }
}

impl Oracle {
    pub fn sent_abroad(&mut self, topic: usize, number: u32) {
        self.messages[number as usize].is_unique = false;
        self.abroad.entry(topic).or_default().born.insert(number);
    }

    pub fn receipted_abroad(&mut self, topic: usize, number: u32) {
        self.abroad.entry(topic).or_default().receipted.insert(number);
    }

    pub fn found_abroad(&mut self, topic: usize, message: &Message) {
        met(topic, Feature::Replication);
        let (number, abroad) = (self.number_of(message), self.abroad.entry(topic).or_default());
        trace::count(if abroad.born.contains(&number) {
            "messages from another cluster"
        } else {
            "messages replicated"
        });
        abroad.held.push(number);
    }

    pub(super) fn held_abroad(&self, topic: usize) -> &[u32] {
        self.abroad.get(&topic).map_or(&[], |abroad| &abroad.held)
    }

    /// Those that a reader can tell apart. A replicator that is moved past a first chunk counts no message.
    fn comparable(&self, log: u64) -> (Vec<u32>, BTreeSet<u32>) {
        let mut history = self.history_of(log);
        history.retain(|it| !self.messages[it.number as usize].draft.is_encrypted && !self.may_be_erased(it.number));
        let chunked = history.iter().filter(|held| held.begins_at < held.place.0).map(|held| held.number);
        (history.iter().map(|held| held.number).collect(), chunked.collect())
    }

    /// A message that has not crossed, or has crossed twice, out of order or back.
    pub fn unreplicated(&self) -> Option<String> {
        let (mut topics, nothing) = (0..world().plan.topics.len(), Abroad::default());
        topics.find_map(|topic| {
            let abroad = self.abroad.get(&topic).unwrap_or(&nothing);
            let complaint = self.compare(topic, abroad).err().filter(|_| world().plan.topics[topic].is_replicated)?;
            Some(format!("on topic {topic}, {complaint}"))
        })
    }

    fn compare(&self, topic: usize, Abroad { born, receipted, held }: &Abroad) -> Result<(), String> {
        let split = |all: &[u32]| -> (Vec<u32>, Vec<u32>) {
            all.iter().filter(|it| !self.may_be_erased(**it)).partition(|number| born.contains(number))
        };
        let (theirs, arrived_there) = split(held);
        if let Some(lost) = receipted.iter().find(|number| !theirs.contains(number) && !self.may_be_erased(**number)) {
            return Err(format!("the other cluster lacks its own message {lost}"));
        }
        let logs: Vec<_> =
            self.logs.iter().filter(|(_, log)| log.topic == topic && !log.is_view && !log.is_copy).collect();
        let permits = &self.permits[topic];
        // What was lost here, or is in a topic of another name now, cannot be matched with what has crossed.
        if permits.has_lost || permits.has_gone_back && logs.len() > 1 {
            return Ok(());
        }
        let (mut ever_arrived, mut ever_ours) = (BTreeSet::new(), BTreeSet::new());
        for (id, log) in &logs {
            let (history, chunked) = self.comparable(**id);
            let (mut arrived_here, ours) = split(&history);
            let mut theirs = theirs.clone();
            for numbers in [&mut arrived_here, &mut theirs] {
                let mut seen = BTreeSet::new();
                numbers.retain(|number| seen.insert(*number) || !log.has_forgotten_replicas);
            }
            missing(&theirs, &arrived_here)
                .map_err(|number| format!("message {number} arrived twice or out of order"))?;
            ever_arrived.extend(arrived_here.iter().copied());
            ever_ours.extend(ours.iter().copied());
            // A producer may have sent a message to a topic and to its successor.
            let (own, is_only_log): (BTreeSet<_>, _) = (ours.iter().collect(), logs.len() == 1);
            let mut crossed: Vec<_> = arrived_there.iter().copied().filter(|number| own.contains(number)).collect();
            let lacking = match missing(&ours, &crossed) {
                Err(number) if is_only_log => return Err(format!("message {number} crossed twice or out of order")),
                Ok(lacking) if is_only_log => lacking,
                _ => {
                    crossed.sort_unstable();
                    own.iter().filter(|number| crossed.binary_search(number).is_err()).count()
                }
            };
            let recorded =
                if permits.moves_replicators() { log.replicator_skipped + log.skipped_in_other_pasts } else { 0 };
            let count = |all: &[u32], number: u32| all.iter().filter(|other| **other == number).count();
            let excused = |number: &u32| match (count(&crossed, *number), count(&ours, *number)) {
                (0, _) if !permits.moves_replicators() => 0,
                // Further copies of a message's chunks are dropped there.
                (there, here) => here.saturating_sub(there),
            };
            if lacking.saturating_sub(chunked.iter().map(excused).sum()) as u64 > recorded
                && log.is_served()
                && !permits.accepts_loss
            {
                let some = Vec::from_iter(ours.iter().filter(|it| count(&crossed, **it) < count(&ours, **it)).take(20));
                return Err(format!(
                    "{lacking} messages of log {id} have not crossed, and {recorded} are on record as skipped: {some:?}"
                ));
            }
            if is_only_log && arrived_here.len() < theirs.len() {
                return Err(format!(
                    "{} of the other cluster's {} messages have arrived",
                    arrived_here.len(),
                    theirs.len()
                ));
            }
        }
        let unknown = arrived_there.iter().find(|number| !ever_ours.contains(number) && !permits.accepts_loss);
        let absent = theirs.iter().find(|number| !ever_arrived.contains(number));
        match (unknown, absent) {
            (Some(number), _) => Err(format!("message {number} crossed, but was never stored here")),
            (_, Some(number)) => Err(format!("the other cluster's message {number} has not arrived")),
            _ => Ok(()),
        }
    }
}
