//! What a log's writer knows of the messages that come in chunks.
//!
//! Such a message is its last chunk: that is what is counted, expired, skipped and acknowledged. The earlier chunks are
//! only kept for it. Each stamp says where the oldest unfinished message begins, and the fence stops before that.
//!
//! A *loose* chunk is an entry like any other. Format 1 has only those, and so has a non-persistent topic.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use geminga_wire::pulsar::{MessageMetadata, Payload};

use tokio::time::Instant;

use crate::{Entry, EntryHeader, Stamp};

/// An unfinished message is kept for this long after its latest chunk, or after a takeover. Pulsar's consumers wait as long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// For a message from another cluster, the patience runs only while replicas arrive, as the link may be down.
const REPLICA_PATIENCE_MAX: Duration = Duration::from_secs(24 * 3600);
/// A longer silence between two replicas counts as this long.
const REPLICA_INTERVAL_MAX: Duration = Duration::from_secs(10);
const MESSAGES_MAX: usize = 10_000;
/// How far before a takeover's end a finished message is looked for, whose last chunks may have had no receipt.
const RESENT_ENTRIES_MAX: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// Stands for its message. Never 0.
    pub message: u64,
    pub index: u32,
    pub is_last: bool,
    /// Its message is to be stored as loose chunks, if this is its first.
    pub is_loose: bool,
}

impl Chunk {
    /// `None` for a message that is in one piece.
    pub fn of(metadata: &MessageMetadata) -> Option<Self> {
        let count = Some(metadata.num_chunks_from_msg()).filter(|count| *count > 1)?;
        let (message, index) = (metadata.chunked_message(), metadata.chunk_id());
        Some(Self { message, index: index.max(0) as u32, is_last: index >= count - 1, is_loose: false })
    }

    pub fn in_entry(entry: &Entry) -> Option<Self> {
        let payload = Payload::stored(entry.body.clone()).ok().filter(|_| entry.header.is_chunk())?;
        Some(Self { is_loose: entry.header.is_loose_chunk(), ..Self::of(&payload.metadata().ok()?)? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// No earlier chunk of its message is stored.
    Begins,
    Continues,
    Duplicate,
    /// An earlier owner may have stored some of its message.
    Unknown,
    /// Its message can never be whole: an earlier chunk is missing, or is no longer kept.
    Broken,
}

/// How long an unfinished message is kept yet.
#[derive(Clone, Copy)]
struct Wait {
    until: Instant,
    while_replicas_arrive: Option<Duration>,
}

impl Wait {
    fn from_now(is_replica: bool) -> Self {
        let until = Instant::now() + if is_replica { REPLICA_PATIENCE_MAX } else { PATIENCE };
        Self { until, while_replicas_arrive: is_replica.then_some(PATIENCE) }
    }

    fn goes_on(&self) -> bool {
        self.until > Instant::now() && self.while_replicas_arrive != Some(Duration::ZERO)
    }
}

#[derive(Clone, Copy)]
struct Message {
    /// The sequence number of its first chunk, or 0 if its chunks are loose. `None` while none is stored.
    first: Option<u64>,
    next_index: u32,
}

#[derive(Default)]
pub(crate) struct ChunkedMessages {
    /// Finished ones too, so that a chunk which is sent again is known.
    messages: BTreeMap<u64, Message>,
    oldest_first: VecDeque<u64>,
    /// By the first chunk of each unfinished message.
    unfinished: BTreeMap<u64, Wait>,
    /// The same for all that an earlier owner left unfinished.
    inherited: Option<(u64, Wait)>,
    /// The last entry that it has not seen appended.
    inherited_end: Stamp,
    /// As long as any message is unfinished.
    last_replica_at: Option<Instant>,
}

impl ChunkedMessages {
    pub(crate) fn after(end: Stamp, has_replicas: bool) -> Self {
        let inherited = (end.unfinished_from > 0).then(|| (end.unfinished_from, Wait::from_now(has_replicas)));
        Self { inherited, inherited_end: end, ..Self::default() }
    }

    /// The first chunk of the oldest message that is still waited for, or 0.
    pub(crate) fn unfinished_from(&self) -> u64 {
        let own = self.unfinished.iter().find(|(_, wait)| wait.goes_on()).map(|(first, _)| *first);
        self.inherited_from().into_iter().chain(own).min().unwrap_or(0)
    }

    fn inherited_from(&self) -> Option<u64> {
        self.inherited.filter(|(_, wait)| wait.goes_on()).map(|(first, _)| first)
    }

    fn is_awaited(&self, first: u64) -> bool {
        self.unfinished.get(&first).is_some_and(Wait::goes_on)
            || self.inherited_from().is_some_and(|from| (from..=self.inherited_end.sequence).contains(&first))
    }

    /// `fence` is the last entry that is deleted.
    pub(crate) fn judge(&self, chunk: &Chunk, fence: u64) -> Verdict {
        match self.messages.get(&chunk.message) {
            None if chunk.index > 0 => Verdict::Unknown,
            None | Some(Message { first: None, .. }) if chunk.index == 0 || chunk.is_loose => Verdict::Begins,
            Some(Message { first: Some(_), next_index }) if chunk.index < *next_index => Verdict::Duplicate,
            Some(Message { first: Some(0), .. }) => Verdict::Continues,
            Some(Message { first: Some(first), next_index })
                if chunk.index == *next_index && *first > fence && self.is_awaited(*first) =>
            {
                Verdict::Continues
            }
            _ => Verdict::Broken,
        }
    }

    /// The entries in which an earlier owner's chunks are looked for.
    pub(crate) fn inherited_range(&self) -> std::ops::RangeInclusive<u64> {
        let Stamp { sequence, unfinished_from, .. } = self.inherited_end;
        let recent = sequence.saturating_sub(RESENT_ENTRIES_MAX) + 1;
        (if unfinished_from > 0 { recent.min(unfinished_from) } else { recent })..=sequence
    }

    /// `latest` is the message's latest chunk in that range, or a chunk of format 1, which does not name its message.
    pub(crate) fn learn(&mut self, message: u64, latest: Option<EntryHeader>) {
        let found = latest.map(|header| Message {
            first: Some(header.first_chunk),
            next_index: if header.chunked_message == message { header.chunk_index + 1 } else { 0 },
        });
        if !self.messages.contains_key(&message) {
            self.remember(message, found.unwrap_or(Message { first: None, next_index: 0 }));
        }
    }

    /// Completes the header of the next entry.
    pub(crate) fn note(&mut self, header: &mut EntryHeader, chunk: Option<Chunk>) {
        if header.is_replica && (self.inherited.is_some() || !self.unfinished.is_empty()) {
            self.note_replica();
        }
        if let Some(chunk) = chunk {
            let (sequence, known) = (header.stamp.sequence, self.messages.get(&chunk.message).copied());
            let first = known.and_then(|known| known.first).unwrap_or(if chunk.is_loose { 0 } else { sequence });
            let is_in_turn = chunk.index == known.map_or(0, |known| known.next_index);
            self.remember(chunk.message, Message { first: Some(first), next_index: chunk.index.saturating_add(1) });
            self.unfinished.retain(|other, wait| *other != first && wait.goes_on());
            // With a chunk missing, it begins anew at this one, and so is never delivered.
            let first = if is_in_turn || first == 0 { first } else { sequence };
            self.messages.entry(chunk.message).and_modify(|message| message.first = Some(first));
            if first > 0 && !chunk.is_last {
                self.unfinished.insert(first, Wait::from_now(header.is_replica));
            }
            header.set_chunk(&chunk, first);
        }
        header.stamp.unfinished_from = self.unfinished_from();
        if header.stamp.unfinished_from == 0 {
            self.unfinished = Default::default();
            self.inherited = Default::default();
            self.last_replica_at = Default::default();
        }
    }

    fn note_replica(&mut self) {
        let earlier = self.last_replica_at.replace(Instant::now());
        let passed = earlier.map_or(Duration::ZERO, |at| at.elapsed().min(REPLICA_INTERVAL_MAX));
        let waits = self.unfinished.values_mut().chain(self.inherited.as_mut().map(|(_, wait)| wait));
        for left in waits.filter_map(|wait| wait.while_replicas_arrive.as_mut()) {
            *left = left.saturating_sub(passed);
        }
    }

    fn remember(&mut self, key: u64, message: Message) {
        if self.messages.insert(key, message).is_none() {
            self.oldest_first.push_back(key);
        }
        if self.oldest_first.len() > MESSAGES_MAX
            && let Some(oldest) = self.oldest_first.pop_front().and_then(|key| self.messages.remove(&key))
        {
            self.unfinished.remove(&oldest.first.unwrap_or(0));
        }
    }
}
