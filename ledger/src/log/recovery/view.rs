//! Takes up a compacted view that was built after the backup. It may be the only place that has a key's value.

use futures_util::future::OptionFuture;
use geminga_bookie::records::ViewOrigin;
use geminga_metadata::ABSENT;
use geminga_wire::Position;

use super::Takeover;
use crate::keys::{epoch_key, view_key, views_prefix};
use crate::log::ManagedLog;
use crate::log::core::LogCore;
use crate::log::read::read_one;
use crate::model::key_filter::kept_in;
use crate::records::{EpochRecord, LogState, Mark, ViewRecord};
use crate::restore::Evidence;
use crate::restore::forgotten::{self, Kind};
use crate::{Entry, LedgerError};

/// `None` unless it is readable.
fn entry_at(core: &LogCore, sequence: u64) -> impl Future<Output = Result<Option<Entry>, LedgerError>> + use<> {
    let read = core.clamp().check(sequence).ok().and_then(|at| read_one(core, at));
    async move { Ok(OptionFuture::from(read).await.transpose()?.and_then(|entries| entries.into_iter().next())) }
}

impl Takeover<'_> {
    pub(super) async fn take_up_view(&mut self) -> Result<(), LedgerError> {
        let Some((id, origin)) = self.newest_whole_view().await? else { return Ok(()) };
        let (context, topic) = (self.core.context().clone(), self.core.topic().to_string());
        if context.metadata().get(&epoch_key(id)).await?.is_none() {
            let epoch =
                EpochRecord { topic, is_view: true, is_restored: true, view_of: Some(origin), ..Default::default() };
            let txn = self.core.guarded().replace(epoch_key(id), ABSENT, &epoch);
            context.metadata().settle(txn.put(view_key(self.core.id(), id), &id)).await?;
        }
        let view = ManagedLog::open_view(self.core, id, self.accepts_loss).await?;
        let last = entry_at(view.core(), view.committed().sequence).await?;
        let place = last.as_ref().and_then(|last| last.header.origin);
        // Only tombstones, and what they deleted, can lie between its last message and its true horizon.
        let mut horizon = self.core.state().view.map_or(Mark::default(), |earlier| earlier.horizon);
        horizon = horizon.later(self.core.fence_mark());
        if let Some((place, sequence)) =
            place.and_then(|place| Some((place, self.core.sequence_of(Position::from(place))?)))
        {
            let entry = entry_at(self.core, sequence).await?;
            horizon = entry.map_or(horizon, |entry| horizon.later(Mark { stamp: entry.header.stamp, place }));
        }
        let kept = last.as_ref().and_then(|last| Some((last.header.blanked_before, kept_in(last)?)));
        let (last_index, blanked) = kept.map_or((-1, 0), |(before, kept)| (kept.last_index, before + kept.blanked));
        let record =
            ViewRecord { log: id, horizon, last: place, last_index, blanked, last_tombstone: Some(horizon.place) };
        self.core.store_state(LogState { view: Some(record), ..self.core.state().clone() }).await?;
        tracing::warn!(topic = %self.core.topic(), "took up a compacted view that the restored metadata did not know");
        Ok(())
    }

    /// One that was still being built lacks keys. A view is known to be whole once what it replaces has gone.
    async fn newest_whole_view(&mut self) -> Result<Option<(u64, ViewOrigin)>, LedgerError> {
        let (context, in_use) = (self.core.context().clone(), self.core.state().view.map_or(0, |view| view.log));
        let found = match forgotten::find(&context).await {
            Err(_) if self.accepts_loss => Default::default(),
            found => found?,
        };
        let mut views = Vec::from_iter(found.iter().filter_map(|one| match one.kind {
            Kind::View(origin) if origin.log == self.core.id() => Some((one.log, origin)),
            _ => None,
        }));
        for item in context.metadata().list_all(&views_prefix(self.core.id())).await?.items {
            let id = item.decode::<u64>()?;
            let epoch = context.metadata().read::<EpochRecord>(&epoch_key(id)).await?;
            views.extend(epoch.and_then(|(epoch, _)| Some((id, epoch.view_of?))));
        }
        views.retain(|(id, _)| *id > in_use);
        views.sort_by_key(|(id, _)| std::cmp::Reverse(*id));
        let accepts_loss = self.accepts_loss;
        let is_gone = async |view| {
            let evidence = Evidence::gather(&context, view, false, accepts_loss).await?;
            Ok::<_, LedgerError>(evidence.is_log_deleted() || evidence.segments().is_empty())
        };
        for &(id, origin) in &views {
            let is_whole = match origin.base {
                _ if views.iter().any(|(_, later)| later.base == id) => true,
                0 => self.core.fence().sequence > origin.after,
                base => is_gone(base).await?,
            };
            if is_whole && !is_gone(id).await? {
                return Ok(Some((id, origin)));
            }
        }
        Ok(None)
    }
}
