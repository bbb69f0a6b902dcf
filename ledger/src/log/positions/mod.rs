//! Translates subscriptions' acknowledgements to and from the terms of other clusters. The log's owner sends them.
//!
//! The header of each replica says where that was first stored, and no other map is kept. So the map is exact however
//! the clusters' messages interleave, costs no write to metadata, and lasts as long as the entries do.

mod access;
mod incoming;
mod outgoing;
mod search;

use std::collections::BTreeMap;
use std::time::Duration;

use geminga_wire::clock::Millis;
use geminga_wire::pulsar::acks::{EntryKey, Origin};
use geminga_wire::units::SECOND;

pub use self::access::{Cumulative, PositionAccess};
use self::incoming::Incoming;
use self::outgoing::Survey;
pub use self::search::SourceSearch;
use super::core::{CursorId, LogCore};
use super::cursors::{Cursors, DEDUPLICATION};
use super::read::{Headers, RETRY_DELAY};
use crate::cursor::{Peer, Sources};
use crate::{Blocked, EntryHeader};

/// So that a long backlog does not keep the topic from its other work.
const HEADERS_PER_TURN: usize = 4096;
/// How long a topic that owes acknowledgements stays closed, while memory is scarce.
const REST: Millis = 30 * SECOND;

/// What the work borrows of the log.
struct Parts<'a> {
    core: &'a mut LogCore,
    cursors: &'a mut Cursors,
    headers: &'a mut Headers,
    /// How many more headers it may look at in this turn.
    budget: usize,
}

impl Parts<'_> {
    fn header(&mut self, sequence: u64) -> Result<EntryHeader, Blocked> {
        let Some(left) = self.budget.checked_sub(1) else {
            self.core.wake_within(Duration::ZERO);
            return Err(Blocked::Wait);
        };
        self.budget = left;
        let header = self.headers.get(self.core, sequence);
        if let Err(Blocked::Failed(_)) = header {
            self.core.wake_within(RETRY_DELAY);
        }
        header
    }

    /// `None` unless the log has taken entries from elsewhere.
    fn sources(&self) -> Option<&Sources> {
        let cursor = self.cursors.get(self.cursors.named(DEDUPLICATION)?)?;
        Some(cursor.sources()).filter(|sources| !sources.is_empty())
    }

    /// `None` where that is not known.
    fn key_of(&self, header: &EntryHeader) -> Option<EntryKey> {
        match header.source {
            Some(source) => Some(source.key()),
            None if header.is_replica || header.is_lost() => None,
            None => Some(Origin::HERE.at(self.core.position_of(header.stamp.sequence)?)),
        }
    }
}

/// How far the work on one subscription has come. It begins anew after a takeover, and after a seek.
#[derive(Default)]
struct Progress {
    seeks: u64,
    incoming: Incoming,
    survey: Option<Survey>,
    /// Acknowledgements have been received of entries that are here, and that the cursor does not show yet.
    is_applying: bool,
}

#[derive(Default)]
pub(crate) struct Positions(BTreeMap<CursorId, Progress>);

impl Positions {
    #[inline]
    pub(super) fn drive(&mut self, core: &mut LogCore, cursors: &mut Cursors, headers: &mut Headers) {
        if self.0.is_empty() && cursors.iter().all(|(_, entry)| entry.cursor().sharing().is_none()) {
            return;
        }
        let sharing = cursors.iter().filter(|(_, entry)| entry.is_subscription() && entry.cursor().sharing().is_some());
        let ids = Vec::from_iter(sharing.map(|(id, entry)| (id, entry.seeks())));
        self.0.retain(|id, _| cursors.get(*id).is_some());
        for (id, seeks) in ids {
            let progress = self.0.entry(id).or_default();
            if progress.seeks != seeks {
                *progress = Progress { seeks, ..Progress::default() };
            }
            follow_policy(core, cursors, id);
            // An entry that cannot be read holds nobody up: its message may come again.
            let parts = &mut Parts { core, cursors, headers, budget: HEADERS_PER_TURN };
            progress.is_applying = matches!(progress.incoming.apply(parts, id), Err(Blocked::Wait));
            parts.budget = HEADERS_PER_TURN;
            let _ = outgoing::translate(parts, id);
            if !progress.is_applying {
                let _ = outgoing::introduce(parts, id, &mut progress.survey);
            }
        }
    }

    pub(super) fn is_applying(&self, id: CursorId) -> bool {
        self.0.get(&id).is_some_and(|progress| progress.is_applying)
    }

    /// A topic stays open while another cluster lacks some of its acknowledgements.
    pub(super) fn next_due(&self, core: &LogCore, cursors: &Cursors, now: Millis) -> Option<Millis> {
        let all = || self.0.keys().filter_map(|id| cursors.get(*id)?.sharing());
        let has_work = self.0.values().any(|it| it.is_applying) || all().any(|it| !it.untranslated.is_empty());
        let owes = all().any(|sharing| !sharing.peers.values().all(Peer::is_served));
        let rest = if core.context().memory().whole.is_scarce() { REST } else { 0 };
        has_work.then_some(now).or(owes.then_some(now + rest))
    }
}

/// Gives a replicated subscription a peer for each cluster that the topic replicates to.
fn follow_policy(core: &mut LogCore, cursors: &mut Cursors, id: CursorId) {
    let Some((rules, sharing)) = core.rules().zip(cursors.get(id).and_then(|cursor| cursor.sharing())) else { return };
    let wanted = || rules.remotes().map(|(name, _)| name).filter(|_| sharing.is_replicated);
    if !core.is_live_topic()
        || (wanted().count() == sharing.peers.len() && wanted().all(|it| sharing.peers.contains_key(it)))
    {
        return;
    }
    let (names, now) = (Vec::from_iter(wanted().map(String::from)), core.now());
    cursors.change(core, id, |cursor| {
        let peers = &mut cursor.sharing_mut().peers;
        peers.retain(|name, _| names.contains(name));
        for name in names {
            peers.entry(name).or_insert_with(|| Peer { owed_since: Some(now), ..Peer::default() });
        }
    });
}
