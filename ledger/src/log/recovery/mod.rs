//! What a new owner does before it serves: it seals the segment that was left open, and after a restore it takes up
//! what the holders have beyond the records.

mod restore;
mod sequel;
mod view;

use super::core::LogCore;
use super::cursors::StoredCursors;
use super::report::{endangered, sealed_on_bookies};
use crate::bookies::bookie_view::BookieInfo;
use crate::gate::{Permit, WriteOff};
use crate::segment::{Known, Survey};
use crate::{LedgerError, Stamp, segment};

struct Takeover<'a> {
    core: &'a mut LogCore,
    /// The furthest entry that a cursor or the view has seen, which was therefore committed.
    acked: Stamp,
    /// An operator has said not to wait for bookies that do not answer.
    accepts_loss: bool,
}

pub(super) async fn recover(
    core: &mut LogCore,
    cursors: &mut StoredCursors,
    checkpoint: Stamp,
    accepts_loss: bool,
) -> Result<(), LedgerError> {
    // The compactor's cursor is stored later than the view.
    let acked = core.state().view.map_or(cursors.furthest(), |view| cursors.furthest().later(view.horizon.stamp));
    let acked = acked.later(checkpoint);
    let mut takeover = Takeover { core, acked, accepts_loss };
    match takeover.core.epoch().is_restored {
        true => takeover.catch_up_with_holders(cursors).await?,
        false => takeover.recover_open_segment().await?,
    }
    // An earlier owner has stored a cursor in metadata that had just gone back, and no bookie has noticed that yet.
    if acked.sequence > takeover.core.end().sequence && !takeover.core.context().rollbacks().is_confirmed() {
        let reason = "a cursor lies beyond the log's end, and the bookies have yet to confirm the metadata";
        return Err(geminga_metadata::Error::Unavailable(reason.into()).into());
    }
    match takeover.core.gate().write_off(accepts_loss) {
        Some(permit) => takeover.write_off_unreadable(permit).await,
        None => Ok(()),
    }
}

impl Takeover<'_> {
    async fn recover_open_segment(&mut self) -> Result<(), LedgerError> {
        let core = &mut *self.core;
        let Some(open) = core.segments().open().map(|open| (open.record().clone(), open.revision())) else {
            return Ok(());
        };
        let (context, known) = (core.context().clone(), Known { fence: core.fence(), acked: self.acked });
        // A deleted log has nothing to lose, and no name by which an operator could say so.
        let bookies = context.bookies().bookie_view();
        let has_verdict = |member: &&str| bookies.is_gone(member) || bookies.is(member, BookieInfo::answers);
        let accepts_loss = self.accepts_loss || (core.is_deleted() && open.0.members().iter().all(has_verdict));
        let (record, revision) =
            segment::recover(&context, core.guarded(), core.id(), open, known, accepts_loss).await?;
        tracing::info!(topic = %core.topic(), segment = record.id, entries = record.live_entries(0).end, "recovered a segment");
        Ok(core.store_seal(record, revision).await?)
    }

    async fn write_off_unreadable(&mut self, _: Permit<WriteOff>) -> Result<(), LedgerError> {
        let (context, log, fence) = (self.core.context().clone(), self.core.id(), self.core.floor());
        for (index, earlier) in endangered(&context, log, sealed_on_bookies(self.core)).await? {
            let survey = Survey::take(context.bookies(), log, &earlier, fence).await?;
            let record = survey.write_off(earlier.last.unwrap_or(earlier.before)).await?;
            if record != earlier {
                self.core.replace_segment(index, record).await?;
            }
        }
        Ok(())
    }
}
