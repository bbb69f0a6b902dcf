//! A consumer's acknowledgements. Only these cross to other clusters: what a policy or an operator skips does not.

use geminga_wire::Position;
use geminga_wire::pulsar::acks::{AckSet, Origin};

use super::{CursorId, Cursors, LogCore};
use crate::{Cursor, EntryHeader, Stamp};

/// Adds the entry, or with a non-empty `ack_set` the messages that have a 0 in it.
pub(crate) fn add_entry(set: &mut AckSet, core: &LogCore, header: &EntryHeader, ack_set: &[i64]) {
    let Some(position) = core.position_of(header.stamp.sequence) else { return };
    match header.source {
        Some(source) if !ack_set.is_empty() => set.add_part(source.key(), ack_set),
        None if !ack_set.is_empty() => set.add_part(Origin::HERE.at(position), ack_set),
        // A replica's own position names no message, but joins the ranges on either side.
        source => {
            set.add_range(Origin::HERE, position..position.next());
            source.into_iter().for_each(|source| set.add_range(source.key().origin, source.range()));
        }
    }
}

/// A cursor of an empty log knows no position. Lower ones than the log's first are those of an earlier topic of its name.
fn bound_proof(cursor: &mut Cursor, core: &LogCore) {
    if cursor.proved_from() == Some(Position::default()) {
        cursor.set_proved_from(core.position_of(core.fence().sequence + 1).unwrap_or_default());
    }
}

impl Cursors {
    /// Acknowledges the entry, or with a non-empty `ack_set` the messages that have a 0 in it.
    pub(crate) fn acknowledge(&mut self, core: &mut LogCore, id: CursorId, header: &EntryHeader, ack_set: &[i64]) {
        let (sequence, mut is_owed) = (header.stamp.sequence, false);
        self.entries.get_mut(&id).into_iter().for_each(|entry| bound_proof(&mut entry.cursor, core));
        self.change(core, id, |cursor| {
            is_owed = cursor.has_peers() && !cursor.is_acked(sequence);
            cursor.ack(header, ack_set);
        });
        if let Some(cursor) = self.entries.get_mut(&id).filter(|_| is_owed).map(|entry| &mut entry.cursor) {
            let left = cursor.ack_set(sequence).to_vec();
            cursor.sharing_mut().owe(core.now(), |owed| add_entry(owed, core, header, &left));
        }
    }

    /// Acknowledges everything up to and including `through`.
    pub(crate) fn acknowledge_through(&mut self, core: &mut LogCore, id: CursorId, through: Stamp) {
        self.entries.get_mut(&id).into_iter().for_each(|entry| bound_proof(&mut entry.cursor, core));
        self.change(core, id, |cursor| {
            let floor = cursor.floor();
            if cursor.has_peers() && cursor.mark().sequence < through.sequence {
                let mut first = cursor.mark().sequence + 1;
                let earlier = Vec::from_iter(cursor.acked_ranges().take_while(|it| it.start <= through.sequence));
                let sharing = cursor.sharing_mut();
                for acked in earlier.into_iter().chain(Some(through.sequence + 1..u64::MAX)) {
                    sharing.untranslated.extend(Some(first..acked.start).filter(|range| !range.is_empty()));
                    first = acked.end;
                }
                sharing.held = Some(floor);
            }
            cursor.ack_through(through);
        });
    }
}
