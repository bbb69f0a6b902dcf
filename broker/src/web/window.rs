//! Which messages a WebSocket consumer may still be sent, and when those that it has are asked for again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use geminga_client::MessageId;
use geminga_wire::Position;
use tokio::time::Instant;

/// Beyond this many, a pulling consumer gets no more until it answers, and a nack waits no longer.
const TRACKED_MAX: usize = 2000;

/// An id that has been through JSON no longer knows its topic.
type Key = (Option<u32>, Position, Option<u32>);

fn key_of(id: &MessageId) -> Key {
    (id.partition(), id.position(), id.batch_index())
}

/// An entry comes again whole, so its nacks share one timer. No message has this index.
fn entry_of(id: &MessageId) -> Key {
    (id.partition(), id.position(), Some(u32::MAX))
}

fn keys_in_entry(id: &MessageId) -> RangeInclusive<Key> {
    (id.partition(), id.position(), None)..=entry_of(id)
}

pub(super) struct Window {
    size: usize,
    /// `None` unless the consumer pulls.
    permits: Option<u64>,
    ack_timeout: Option<Duration>,
    /// Sent and not answered. One who pulls has none unless they can time out.
    unanswered: BTreeSet<Key>,
    /// Their entries are in `due`.
    nacked: BTreeSet<Key>,
    /// What is to be asked for again, and when.
    due: BTreeMap<Key, (Instant, MessageId)>,
    by_time: BTreeSet<(Instant, Key)>,
}

impl Window {
    pub(super) fn new(size: usize, is_pulled: bool, ack_timeout: Option<Duration>) -> Self {
        Self {
            size: if is_pulled { TRACKED_MAX } else { size },
            permits: is_pulled.then_some(0),
            ack_timeout,
            unanswered: BTreeSet::new(),
            nacked: BTreeSet::new(),
            due: BTreeMap::new(),
            by_time: BTreeSet::new(),
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.unanswered.len() < self.size && self.permits != Some(0)
    }

    pub(super) fn permit(&mut self, messages: u64) {
        self.permits = self.permits.map(|permits| permits.saturating_add(messages));
    }

    pub(super) fn sent(&mut self, id: MessageId, now: Instant) {
        self.settle(&id);
        self.permits = self.permits.map(|permits| permits.saturating_sub(1));
        if self.permits.is_none() || self.ack_timeout.is_some() {
            self.unanswered.insert(key_of(&id));
        }
        if let Some(timeout) = self.ack_timeout {
            self.schedule(key_of(&id), id, now + timeout);
        }
    }

    /// It has been acknowledged, or comes again anyway.
    pub(super) fn settle(&mut self, id: &MessageId) {
        self.forget(key_of(id));
        if self.nacked.range(keys_in_entry(id)).next().is_none() {
            self.forget(entry_of(id));
        }
    }

    fn forget(&mut self, key: Key) {
        self.unanswered.remove(&key);
        self.nacked.remove(&key);
        if let Some((time, _)) = self.due.remove(&key) {
            self.by_time.remove(&(time, key));
        }
    }

    /// A reader's answer frees a place, whatever it names.
    pub(super) fn settle_any(&mut self) {
        self.unanswered.pop_first();
    }

    /// All of that partition comes again.
    pub(super) fn rewind(&mut self, partition: Option<u32>) {
        self.unanswered.retain(|key| key.0 != partition);
        self.nacked.retain(|key| key.0 != partition);
        self.due.retain(|key, _| key.0 != partition);
        self.by_time.retain(|(_, key)| key.0 != partition);
    }

    pub(super) fn nack(&mut self, id: MessageId, now: Instant, delay: Duration) {
        self.settle(&id);
        self.forget(entry_of(&id));
        self.nacked.insert(key_of(&id));
        self.schedule(entry_of(&id), id, if self.nacked.len() < 2 * TRACKED_MAX { now + delay } else { now });
    }

    fn schedule(&mut self, key: Key, id: MessageId, time: Instant) {
        self.due.insert(key, (time, id));
        self.by_time.insert((time, key));
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.by_time.first().map(|(time, _)| *time)
    }

    /// The places of all its entry's messages are free from now on.
    pub(super) fn take_due(&mut self, now: Instant) -> Option<MessageId> {
        let (_, key) = self.by_time.first().filter(|(time, _)| *time <= now)?;
        let (_, id) = *self.due.get(key)?;
        let timed = self.due.range(keys_in_entry(&id)).map(|(key, _)| key);
        let others = [&self.unanswered, &self.nacked].into_iter().flat_map(|keys| keys.range(keys_in_entry(&id)));
        let keys: Vec<_> = timed.chain(others).copied().collect();
        keys.into_iter().for_each(|key| self.forget(key));
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use geminga_wire::pulsar::MessageIdData;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn id(entry: u64) -> MessageId {
        Position { segment: 1, entry }.into()
    }

    #[test]
    fn an_ack_a_nack_and_a_time_out_each_free_one_place() {
        let (mut window, now) = (Window::new(3, false, Some(SECOND)), Instant::now());
        [0, 1, 1, 2].into_iter().for_each(|entry| window.sent(id(entry), now));
        window.settle(&id(9));
        assert!(!window.has_room());
        window.settle(&id(0));
        window.nack(id(1), now, 5 * SECOND);
        let due = [0, 1, 4, 5, 60].map(|seconds| window.take_due(now + seconds * SECOND));
        assert_eq!(due, [None, Some(id(2)), None, Some(id(1)), None]);
        assert!(window.unanswered.is_empty());
    }

    #[test]
    fn a_batch_is_asked_for_once_however_its_messages_fail() {
        let member = |index| {
            let whole = Position { segment: 1, entry: 0 }.into();
            MessageId::from_wire(&MessageIdData { batch_index: Some(index), batch_size: Some(3), ..whole }).unwrap()
        };
        let (mut window, now) = (Window::new(3, false, Some(60 * SECOND)), Instant::now());
        for index in 0..3 {
            window.sent(member(index), now);
        }
        window.nack(member(0), now, 2 * SECOND);
        window.nack(member(1), now + SECOND, 2 * SECOND);
        let due = [2, 3, 4, 99].map(|seconds| window.take_due(now + seconds * SECOND));
        assert_eq!(due, [None, Some(member(1)), None, None]);
        assert!(window.unanswered.is_empty());

        (0..2).for_each(|index| window.nack(member(index), now, SECOND));
        let is_due = [0, 1].map(|index| (window.settle(&member(index)), window.next_due().is_some()).1);
        assert_eq!(is_due, [true, false]);
    }

    #[test]
    fn one_who_pulls_gets_what_it_has_asked_for() {
        let mut window = Window::new(1, true, None);
        assert!(!window.has_room());
        window.permit(2);
        let room = [0, 1].map(|entry| (window.sent(id(entry), Instant::now()), window.has_room()).1);
        window.settle(&id(0));
        assert_eq!((room, window.has_room()), ([true, false], false));
    }
}
