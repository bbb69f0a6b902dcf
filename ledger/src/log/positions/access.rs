//! What a log's owner does with subscriptions' positions on behalf of other clusters.

use geminga_wire::Position;
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::acks::{AckSet, EntryKey, Origin};

use super::{HEADERS_PER_TURN, Parts, SourceSearch};
use crate::cursor::{Introduction, Peer};
use crate::log::core::{CursorId, LogCore};
use crate::log::cursors::Cursors;
use crate::log::read::Headers;
use crate::{Blocked, EntryHeader};

pub struct PositionAccess<'a>(Parts<'a>);

/// A Pulsar's word that its subscription has passed all that it had of this log, up to a position.
pub struct Cumulative {
    pub through: Position,
    /// That Pulsar, and the other clusters whose entries it has had.
    pub origins: Vec<Origin>,
    /// It has been sent this cluster's own entries from here on.
    pub sent_from: Option<Position>,
    /// The entries before this sequence number have been looked at.
    pub next: u64,
}

impl Cumulative {
    fn covers(&self, header: &EntryHeader, position: Position) -> bool {
        match header.source {
            _ if header.is_marker() || header.is_early_chunk() => true,
            Some(source) if self.origins.first() == Some(&source.key().origin) => true,
            Some(source) => self.origins.contains(&source.key().origin) && !header.is_restricted,
            // Older Pulsars give no positions.
            None if header.is_replica => true,
            None => !header.is_lost() && !header.is_restricted && self.sent_from.is_some_and(|from| from <= position),
        }
    }
}

impl<'a> PositionAccess<'a> {
    pub(in crate::log) fn new(core: &'a mut LogCore, cursors: &'a mut Cursors, headers: &'a mut Headers) -> Self {
        Self(Parts { core, cursors, headers, budget: HEADERS_PER_TURN })
    }

    pub fn set_replicated(&mut self, id: CursorId, is_replicated: bool) {
        let Parts { core, cursors, .. } = &mut self.0;
        if cursors.get(id).is_some_and(|cursor| cursor.is_replicated() != is_replicated) {
            cursors.change(core, id, |cursor| cursor.sharing_mut().is_replicated = is_replicated);
            super::follow_policy(core, cursors, id);
        }
    }

    /// Acknowledges these, each as soon as its entry is here. They `are_proved` if consumers have acknowledged them.
    pub fn receive(&mut self, id: CursorId, acks: &AckSet, are_proved: bool) {
        if !acks.is_empty() {
            self.0.cursors.change(self.0.core, id, |cursor| cursor.sharing_mut().receive(acks, are_proved));
        }
    }

    /// Moves `update.next` on as it goes.
    pub fn receive_cumulative(&mut self, id: CursorId, update: &mut Cumulative) -> Result<(), Blocked> {
        let parts = &mut self.0;
        let end = parts.core.segments().count_before(update.through.next(), parts.core.end().sequence);
        let end = end.min(parts.core.readable_end().sequence);
        while let Some(sequence) = parts.cursors.get(id).map(|it| it.next_unacked(update.next)).filter(|it| *it <= end)
        {
            let header = parts.header(sequence)?;
            if let Some(position) = parts.core.position_of(sequence).filter(|at| update.covers(&header, *at)) {
                parts.cursors.change(parts.core, id, |cursor| {
                    cursor.ack(&header, &[]);
                    cursor.note_unproved(position);
                });
            }
            update.next = sequence + 1;
        }
        Ok(())
    }

    fn change_peer(&mut self, id: CursorId, cluster: &str, change: impl FnOnce(&mut Peer)) {
        self.0.cursors.change(self.0.core, id, |cursor| {
            if let Some(peer) = cursor.sharing_mut().peers.get_mut(cluster) {
                change(peer);
            }
        });
    }

    /// The cluster has stored `acks`. If that is all that it was owed at some time, `complete_at` says when.
    pub fn confirm(
        &mut self,
        id: CursorId,
        cluster: &str,
        acks: &AckSet,
        had_start: bool,
        complete_at: Option<Millis>,
    ) {
        self.change_peer(id, cluster, |peer| {
            peer.owed.remove(acks);
            if had_start && peer.start().is_some() {
                peer.introduction = Introduction::Done;
            }
            peer.owed_since = complete_at.or(peer.owed_since).filter(|_| !peer.is_served());
        });
    }

    /// The cluster does not have the subscription, or no longer.
    pub fn introduce_again(&mut self, id: CursorId, cluster: &str) {
        self.change_peer(id, cluster, |peer| peer.introduction = Introduction::Due);
        self.0.core.wake_within(std::time::Duration::ZERO);
    }

    /// The first entry of the search's origin that is not before its key, with its own key.
    pub fn find(&mut self, search: &mut SourceSearch) -> Result<Option<(Position, EntryKey)>, Blocked> {
        let found = search.run(&mut self.0)?;
        Ok(found.and_then(|(sequence, key)| Some((self.0.core.position_of(sequence)?, key))))
    }

    /// Makes the entry that the search finds the subscription's next. No TTL starts anew.
    ///
    /// The log must have nothing but imported entries.
    pub fn reset_imported(&mut self, id: CursorId, search: &mut SourceSearch) -> Result<(), Blocked> {
        let parts = &mut self.0;
        let Some(since) = parts.cursors.get(id).map(|cursor| cursor.last_seek()) else { return Ok(()) };
        let before = search.run(parts)?.map_or(parts.core.end().sequence, |(sequence, _)| sequence - 1);
        let mark = parts.headers.stamp(parts.core, before)?;
        if parts.core.proposed_fence().is_some() {
            return Err(Blocked::Wait);
        }
        parts.cursors.place(parts.core, id, mark, since);
        Ok(())
    }
}
