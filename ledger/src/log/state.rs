//! Keeps a log's [`LogState`] in metadata.

use geminga_metadata::Revision;

use super::cursors::Awaited;
use super::{ManagedLog, Ticket};
use crate::records::{LogState, state_key};

#[derive(Default)]
pub(super) struct StateKeeper {
    /// It may be ahead of what is stored.
    pub(super) current: LogState,
    pub(super) revision: Revision,
    /// Count the changes made, and those of them that are durable.
    version: u64,
    pub(super) saved_version: u64,
    is_writing: bool,
}

impl StateKeeper {
    pub(super) fn is_saved(&self) -> bool {
        self.saved_version == self.version
    }
}

impl ManagedLog {
    pub(super) fn change_state(&mut self, change: impl FnOnce(&mut LogState)) -> Ticket {
        let earlier = self.state.current;
        change(&mut self.state.current);
        self.state.version += u64::from(earlier != self.state.current && !self.is_volatile);
        Ticket(Awaited::State(self.state.version))
    }

    pub(super) fn drive_state(&mut self) {
        if !self.state.is_saved() && !std::mem::replace(&mut self.state.is_writing, true) {
            let txn = self.guarded().replace(state_key(self.id), self.state.revision, &self.state.current);
            let (metadata, version) = (self.context.metadata.clone(), self.state.version);
            self.start_write(async move { Ok(metadata.settle(txn).await?) }, move |log, revision| {
                (log.state.revision, log.state.saved_version, log.state.is_writing) = (revision, version, false);
            });
        }
    }

    /// Counts the producers that have had the topic to themselves, from 0.
    pub fn producer_epoch(&self) -> Option<u64> {
        self.state.current.producer_epoch
    }

    pub fn set_producer_epoch(&mut self, epoch: u64) -> Ticket {
        self.change_state(|state| state.producer_epoch = state.producer_epoch.max(Some(epoch)))
    }

    /// The caller appends nothing from then on.
    pub fn terminate(&mut self) -> Ticket {
        self.change_state(|state| state.is_terminated = true)
    }

    pub fn is_terminated(&self) -> bool {
        self.state.current.is_terminated
    }

    /// Whether it is terminated, durably, and its end is where it will stay.
    pub fn has_ended(&self) -> bool {
        self.is_terminated() && self.state.is_saved() && self.writer.tip.sequence == self.end.stamp.sequence
    }
}
