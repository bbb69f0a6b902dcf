//! Finds the entries that an operator asks to see.

use geminga_ledger::{Browse, Entry, Extent};
use geminga_wire::Position;
use geminga_wire::admin::{MessageFilter, Target};
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::MessageIdData;

use super::JobError;
use super::inspector::Inspector;
use crate::base::BrokerError;

/// Places count from 1.
#[derive(Clone)]
pub(crate) enum Wanted {
    /// A subscription's unacknowledged entry at this place. One that does not exist has acknowledged nothing.
    Unacked(String, u64),
    At(Position),
    /// These two stop at the other end.
    Oldest(u64),
    Newest(u64),
}

impl Inspector<'_> {
    pub(crate) fn peek(&mut self, wanted: &Wanted) -> Result<(Position, Entry), JobError> {
        let fence = self.log.reader().stamp_before(Target::Earliest)?.sequence;
        let count = self.log.reader().readable_amount().entries;
        let sequence = match wanted {
            Wanted::Unacked(_, 0) => None,
            Wanted::Unacked(name, place) => {
                let cursor = self.subscriptions.get(name).map(|found| found.cursor());
                Some(self.log.reader().nth_in_backlog(cursor, *place)?)
            }
            Wanted::At(position) => self.log.sequence_of(*position),
            _ if count == 0 => return Err(BrokerError::Precondition("the topic has no messages".into()).into()),
            Wanted::Oldest(place) => Some(self.log.reader().nth_readable(*place, false)?),
            Wanted::Newest(place) => Some(self.log.reader().nth_readable(*place, true)?),
        };
        let readable = match sequence {
            Some(sequence) if sequence > fence && self.log.reader().is_visible(sequence)? => Some(sequence),
            _ => None,
        };
        let missing = || BrokerError::WithStatus { status: 404, reason: "there is no such message".into() };
        let (position, sequence) =
            readable.and_then(|sequence| self.log.position_of(sequence)).zip(readable).ok_or_else(missing)?;
        Ok((position, self.log.reader().read_entry(sequence)?))
    }

    /// Plans the next stretch of a search, from `first` to `last`.
    pub(crate) fn browse(
        &mut self,
        filter: &MessageFilter,
        first: Position,
        last: Option<Position>,
    ) -> Result<Option<Browse>, JobError> {
        let cursor =
            filter.subscription.as_ref().map(|name| self.subscription(name)).transpose()?.map(|it| it.cursor());
        if cursor.is_some_and(|cursor| self.log.is_applying_acks(cursor)) {
            return Err(JobError::Wait);
        }
        let (start, from_time, to_time) =
            (filter.from_id.unwrap_or_default().position, filter.from_time, filter.to_time);
        Ok(Browse::plan(self.log, Extent { start, first, last, from_time, to_time, cursor })?)
    }

    /// How many messages an open transaction keeps from being read, if the first of them is not after `last`.
    pub(crate) fn held_back(&self, last: Option<Position>) -> u64 {
        let (readable, committed) = (self.log.readable_end(), self.log.committed());
        let is_meant = last.is_none_or(|last| self.log.position_of(readable.sequence + 1) <= Some(last));
        if is_meant { committed.messages.saturating_sub(readable.messages) } else { 0 }
    }

    /// Where to start for the entries published since `time`. As in Pulsar, that is "earliest" if all of them were.
    pub(crate) fn id_since(&mut self, time: Millis) -> Result<MessageIdData, JobError> {
        let before = self.log.reader().start_before(Target::Time(time))?.sequence;
        let last = self.log.position_of(before).filter(|_| before > self.log.fence().sequence);
        let next =
            |last: Position| self.log.position_of(before + 1).unwrap_or(Position { entry: last.entry + 1, ..last });
        Ok(last.map(next).map_or(MessageIdData::earliest(), Into::into))
    }
}
