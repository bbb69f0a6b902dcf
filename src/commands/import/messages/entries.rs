//! All that the source stores of a topic or partition, in order: what only its compacted view has, and then its log.

use geminga_wire::clock::{Clock, Millis, SystemClock};
use geminga_wire::units::HOUR;
use geminga_wire::{Position, TopicName};

use super::reader::{EntryReader, Side, Start, Stored};
use crate::commands::import::calls::Trouble;

/// For clocks that differ.
const TTL_MARGIN: Millis = HOUR;

/// What reading a topic of the source depends on.
#[derive(Clone, Copy, Default)]
pub struct Traits {
    pub is_compacted: bool,
    /// Pulsar's TTL moves readers too.
    pub ttl: Option<Millis>,
}

/// The last entry that has been had.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub position: Position,
    pub publish_time: Millis,
}

enum Phase {
    Unopened,
    /// Up to where the log begins.
    View(Option<Position>),
    Log,
}

pub struct Entries<'a> {
    side: Side<'a>,
    topic: &'a TopicName,
    traits: Traits,
    budget_bytes: usize,
    /// Else it ends with what there was at first.
    follows: bool,
    place: Option<Place>,
    phase: Phase,
    reader: Option<EntryReader<'a>>,
    /// The last entry to read, once that is known.
    end: Option<Option<Position>>,
    /// The reader has brought nothing new yet.
    is_fresh: bool,
}

fn other_source() -> Trouble {
    Trouble::new("the target has messages that this topic never had; was it imported from elsewhere, or made anew?")
}

impl<'a> Entries<'a> {
    pub fn new(
        side: Side<'a>,
        topic: &'a TopicName,
        traits: Traits,
        after: Option<Place>,
        budget_bytes: usize,
        follows: bool,
    ) -> Self {
        let (phase, reader) = (Phase::Unopened, None);
        Self { side, topic, traits, budget_bytes, follows, place: after, phase, reader, end: None, is_fresh: true }
    }

    pub fn follows(&self) -> bool {
        self.follows
    }

    /// For while the caller takes nothing, so that memory stays bounded. Cancel-safe.
    pub async fn watch(&mut self) -> Result<(), Trouble> {
        match &mut self.reader {
            Some(reader) => reader.fill().await,
            None => std::future::pending().await,
        }
    }

    async fn open(&mut self) -> Result<EntryReader<'a>, Trouble> {
        let from = self.place.map(|place| place.position);
        if let Phase::View(_) = self.phase {
            return EntryReader::open(self.side, self.topic, Start::CompactedView, self.budget_bytes).await;
        }
        let reader = EntryReader::open(self.side, self.topic, Start::Log(from), self.budget_bytes).await?;
        if reader.last.is_some() && reader.last < from && self.side.is_source && !self.traits.is_compacted {
            return Err(other_source());
        }
        self.end.get_or_insert(reader.last.filter(|last| Some(*last) >= reader.first));
        let lacks_start = from.is_none() || reader.first.is_none() || from < reader.first;
        if matches!(self.phase, Phase::Unopened) && self.traits.is_compacted && lacks_start {
            self.phase = Phase::View(reader.first);
            return EntryReader::open(self.side, self.topic, Start::CompactedView, self.budget_bytes).await;
        }
        self.phase = Phase::Log;
        Ok(reader)
    }

    /// Whether the TTL may have moved the reader. Markers, aborted entries and a new ledger look the same.
    fn may_have_expired(&self, next: Position) -> bool {
        let is_old = |place: Place, ttl| place.publish_time + ttl < SystemClock.now() + TTL_MARGIN.min(ttl / 2);
        let is_jump = |place: &Place| next != place.position.next() && !self.is_fresh;
        self.place.filter(is_jump).zip(self.traits.ttl).is_some_and(|(place, ttl)| is_old(place, ttl))
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Stored>, Trouble> {
        loop {
            if self.reader.is_none() {
                (self.reader, self.is_fresh) = (Some(self.open().await?), true);
            }
            let Some(reader) = &mut self.reader else { continue };
            let (end, log_start) = match self.phase {
                Phase::View(log_start) => (Some(reader.last), Some(log_start)),
                _ => (self.end.filter(|_| !self.follows), None),
            };
            let is_over =
                end.is_some_and(|end| end <= self.place.map(|place| place.position) && !self.is_fresh || end.is_none());
            let stored = if is_over { None } else { reader.next(end.flatten()).await? };
            let stored = match (stored, log_start) {
                (Some(stored), Some(start)) if start.is_none_or(|start| stored.position < start) => stored,
                (_, Some(_)) => {
                    (self.phase, self.reader) = (Phase::Log, None);
                    continue;
                }
                (Some(stored), None) => stored,
                (None, None) => return Ok(None),
            };
            let place = Place { position: stored.position, publish_time: stored.routing.publish_time };
            match self.place {
                Some(had) if had.position == place.position && had != place => return Err(other_source()),
                Some(had) if had.position >= place.position => {}
                // A new reader begins where it is told, expired or not.
                _ if log_start.is_none() && self.may_have_expired(place.position) => self.reader = None,
                _ => {
                    (self.place, self.is_fresh) = (Some(place), false);
                    return Ok(Some(stored));
                }
            }
        }
    }
}
