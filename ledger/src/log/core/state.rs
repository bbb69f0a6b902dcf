//! Keeps a log's [`LogState`] in metadata.

use std::task::Context;

use geminga_metadata::{Error, Revision};

use super::{Awaited, LogCore, LogKind, Pending, Ticket};
use crate::keys::{epoch_key, state_key};
use crate::records::{LogState, ViewRecord};

#[derive(Default)]
pub(super) struct StateStore {
    /// It may be ahead of what is stored.
    current: LogState,
    revision: Revision,
    /// The id and the epoch's revision of a compacted view that the next write is the first to name.
    new_view: Option<(u64, Revision)>,
    /// Count the changes made, and those of them that are durable.
    version: u64,
    saved_version: u64,
    /// Gives the version that it stored.
    write: Pending<Result<(Revision, u64), Error>>,
}

impl StateStore {
    pub(super) fn load(current: LogState, revision: Revision) -> Self {
        Self { current, revision, ..Self::default() }
    }
}

impl LogCore {
    pub(crate) fn state(&self) -> &LogState {
        &self.state.current
    }

    pub(crate) fn is_state_saved(&self) -> bool {
        self.has_saved_state(self.state.version)
    }

    pub(crate) fn has_saved_state(&self, version: u64) -> bool {
        self.state.saved_version >= version
    }

    pub(crate) fn change_state(&mut self, change: impl FnOnce(&mut LogState)) -> Ticket {
        let earlier = self.state.current.clone();
        change(&mut self.state.current);
        self.state.version += u64::from(earlier != self.state.current && self.kind != LogKind::Volatile);
        Ticket::new(Awaited::State(self.state.version))
    }

    /// Metadata may have gone back while the view was built, and a log that names a forgotten one could not open.
    pub(crate) fn name_view(&mut self, record: ViewRecord, view: &LogCore) {
        self.state.new_view = Some((view.id, view.epoch_revision));
        self.change_state(|state| state.view = Some(record));
    }

    /// During a takeover, when nothing else writes it.
    pub(crate) async fn store_state(&mut self, state: LogState) -> Result<(), Error> {
        let txn = self.guarded().replace(state_key(self.id), self.state.revision, &state);
        self.state.revision = self.settle(txn).await?;
        self.state.current = state;
        Ok(())
    }

    pub(crate) fn drive_state(&mut self) {
        if !self.is_state_saved() && self.state.write.is_empty() {
            let txn = self.guarded().replace(state_key(self.id), self.state.revision, &self.state.current);
            let txn = self.state.new_view.take().into_iter().fold(txn, |txn, (id, at)| txn.guard(epoch_key(id), at));
            let (write, version) = (self.settle(txn), self.state.version);
            self.state.write.start(async move { Ok((write.await?, version)) });
        }
    }

    pub(crate) fn poll_state(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(outcome) = self.state.write.next_done(cx) else { return false };
        if let Some((revision, version)) = self.unless_failed(outcome) {
            self.state.revision = revision;
            self.state.saved_version = version;
        }
        true
    }
}
