//! Which messages the entries hold, by what brokers send to bookies.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use geminga_wire::pulsar::blanks::Blanks;
use geminga_wire::pulsar::{Compression, KeyValue, MessageMetadata, Payload, SingleMessageMetadata, next_in_batch};

use super::messages::Sent;
use super::{NUMBER, Oracle, Place};
use crate::world::world;

/// In place of an erased message's number.
pub(super) const BLANK: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct Content {
    /// A chunk has its message's.
    pub(super) numbers: Vec<u32>,
    /// Its index, and whether it is the last.
    pub(super) chunk: Option<(i32, bool)>,
    pub(super) transaction: Option<u64>,
}

fn numbers_in(properties: &[KeyValue]) -> impl Iterator<Item = u32> {
    let listed = properties.iter().filter(|pair| pair.key == NUMBER).flat_map(|pair| pair.value.split(','));
    listed.map(|number| number.parse().expect("the clients write numbers"))
}

impl Content {
    pub(super) fn of(body: &Bytes) -> Self {
        Self::try_of(body).expect("a body is sound")
    }

    pub(super) fn try_of(body: &Bytes) -> Option<Self> {
        let payload = Payload::parse(body.clone()).ok()?;
        let (metadata, blanks): (MessageMetadata, _) = (payload.metadata().ok()?, Blanks::of(body));
        let (index, count) = (metadata.chunk_id(), metadata.num_chunks_from_msg());
        let (chunk, transaction) = ((count > 1).then_some((index, index == count - 1)), metadata.txnid_least_bits);
        let numbers = match metadata.num_messages_in_batch.filter(|_| metadata.encryption_keys.is_empty()) {
            count if blanks.as_ref().is_some_and(|it| it.is_whole) => vec![BLANK; count.unwrap_or(1) as usize],
            None => numbers_in(&metadata.properties).collect(),
            Some(count) => {
                let compression = Compression::try_from(metadata.compression()).ok()?;
                let mut batch =
                    compression.decompress(payload.content(), metadata.uncompressed_size() as usize).ok()?;
                let singles = (0..count).map(|_| next_in_batch(&mut batch).expect("a batch is sound").0);
                let number = |single: SingleMessageMetadata| numbers_in(&single.properties).next();
                singles.filter_map(|single| number(single).or(blanks.as_ref().map(|_| BLANK))).collect()
            }
        };
        Some(Self { numbers, chunk, transaction })
    }

    pub(super) fn is_early_chunk(&self) -> bool {
        matches!(self.chunk, Some((_, false)))
    }
}

/// A whole message that a log has held.
#[derive(Clone, Copy)]
pub(super) struct Held {
    pub(super) place: Place,
    pub(super) number: u32,
    /// The sequence number of its first chunk, or of its only entry.
    pub(super) begins_at: u64,
}

impl Oracle {
    /// Every entry that the log has held, less those of transactions that are not committed.
    pub(super) fn entries_of(&self, log: u64) -> impl Iterator<Item = (u64, &Content)> {
        self.stored_entries_of(log).filter(|(_, content)| content.transaction.is_none_or(|it| self.is_committed(it)))
    }

    /// By where its segments were sealed.
    pub(super) fn stored_entries_of(&self, log: u64) -> impl Iterator<Item = (u64, &Content)> {
        let segments = self.segments.values().filter(move |it| {
            it.log == log && (it.committed > 0 || it.true_end.is_some() || !(it.is_forgotten || it.is_gone))
        });
        let entries = segments.flat_map(|segment| segment.contents.range(..=segment.true_end.unwrap_or(u64::MAX)));
        entries.map(|(sequence, content)| (*sequence, content))
    }

    /// The messages in those, without any that lacks a chunk.
    pub(super) fn history_of(&self, log: u64) -> Vec<Held> {
        let (mut history, mut begun) = (Vec::new(), BTreeMap::new());
        for (sequence, Content { numbers, chunk, .. }) in self.entries_of(log) {
            let mut begins_at = sequence;
            if let Some((index, is_last)) = *chunk {
                let earlier = if index == 0 { Some((sequence, 0)) } else { begun.remove(&numbers[0]) };
                let Some((first, _)) = earlier.filter(|(_, next)| *next == index) else { continue };
                if !is_last {
                    begun.insert(numbers[0], (first, index + 1));
                    continue;
                }
                begins_at = first;
            }
            let held =
                (0..).zip(numbers).map(|(index, number)| Held { place: (sequence, index), number: *number, begins_at });
            history.extend(held);
        }
        history
    }

    /// A first chunk whose message never became whole.
    fn first_unfinished(&self, log: u64) -> Option<u64> {
        let whole = BTreeSet::from_iter(self.history_of(log).iter().map(|held| held.begins_at));
        let begun = self.entries_of(log).filter(|(_, content)| matches!(content.chunk, Some((0, _))));
        begun.map(|(sequence, _)| sequence).find(|sequence| !whole.contains(sequence))
    }

    /// A message that has a receipt and is not stored, that deduplication has let in twice, or that a quota has split.
    pub fn misstored(&self) -> Option<String> {
        let mut stored = BTreeMap::<u32, u32>::new();
        for (id, log) in self.logs.iter().filter(|(_, log)| !log.is_view && !log.is_copy) {
            let mut counts = BTreeMap::<u32, u32>::new();
            self.history_of(*id).iter().for_each(|held| *counts.entry(held.number).or_default() += 1);
            let is_unique = |sent: &Sent| sent.is_unique || sent.draft.transaction.is_some();
            let twice =
                counts.iter().find(|(number, count)| **count > 1 && is_unique(&self.messages[**number as usize]));
            if let Some((number, _)) = twice.filter(|_| self.permits[log.topic].keeps_all_it_took()) {
                return Some(format!("log {id} has message {number} twice"));
            }
            if let Some(sequence) = world().plan.is_peaceful().then(|| self.first_unfinished(*id)).flatten() {
                return Some(format!("log {id} has taken only a part of the message that begins at #{sequence}"));
            }
            stored.append(&mut counts);
        }
        let is_owed = |topic: usize| self.permits[topic].keeps_all_it_took() && !self.was_ever_deleted(topic);
        let counts = |sent: &Sent| sent.draft.transaction.is_none_or(|it| self.is_committed(it));
        let mut receipted = (0..)
            .zip(&self.messages)
            .filter(|(_, sent)| sent.is_receipted_whole() && counts(sent) && is_owed(sent.draft.topic));
        let (number, _) = receipted.find(|(number, _)| !stored.contains_key(number))?;
        Some(format!("message {number} has a receipt, and is not stored whole"))
    }
}
