//! Tells operators about a log: why its bytes are kept, what a change would delete, and how it is laid out.
//!
//! It changes nothing, but it may have to load headers first, and then asks its caller to wait.

mod dry_run;
mod explain;
mod layout;
mod losses;
mod offloading;

pub use self::dry_run::ProposedChange;
pub use self::explain::{Remedy, bare_hold};
pub(crate) use self::losses::{assess_losses, endangered, sealed_on_bookies};
pub(crate) use self::offloading::{progress_of_order, readable_in};
use super::ManagedLog;
use super::compaction::Compactor;
use super::core::LogCore;
use super::cursors::Cursors;
use super::read::Headers;
use super::replicators::Replicators;
use super::retention::{Deleter, Planner, Reclaimer};
use super::tiering::Offloader;
use super::transactions::Transactions;
use super::write::Writer;

pub struct Report<'a> {
    core: &'a LogCore,
    cursors: &'a Cursors,
    headers: &'a mut Headers,
    writer: &'a Writer,
    deleter: &'a Deleter,
    reclaimer: &'a Reclaimer,
    offloader: &'a Offloader,
    compactor: &'a mut Compactor,
    replicators: &'a Replicators,
    transactions: &'a Transactions,
}

impl<'a> Report<'a> {
    pub(super) fn of(log: &'a mut ManagedLog) -> Self {
        let ManagedLog {
            core,
            cursors,
            reader,
            writer,
            deleter,
            reclaimer,
            offloader,
            compactor,
            replicators,
            transactions,
            ..
        } = log;
        let headers = reader.headers_mut();
        Self { core, cursors, headers, writer, deleter, reclaimer, offloader, compactor, replicators, transactions }
    }

    pub(crate) fn planner(&mut self) -> Planner<'_> {
        self.deleter.planner(self.core, self.cursors, self.headers, self.writer)
    }
}
