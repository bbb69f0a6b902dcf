//! A managed ledger: one topic's segments, cursors and fence, as its owner holds them.
//!
//! The owner calls [`ManagedLog::progress`] to take in what has finished, and [`ManagedLog::drive`] to start what is
//! due. Nothing else waits, so one task orders a topic's appends, seeks, policy changes and fence moves.
//!
//! [`ManagedLog`] only owns its parts and runs them in turn. Each part keeps its own state and operations, borrows
//! parts that come before it in the struct, and wakes others through the events of [`core::Event`].

mod browse;
mod compaction;
mod core;
mod cursor_control;
mod cursors;
mod meter;
mod open_close;
mod orders;
mod positions;
mod queries;
mod read;
mod recovery;
mod repairer;
mod replicators;
mod report;
mod retention;
mod scan;
mod single;
mod tiering;
mod time;
mod transactions;
mod unnamed;
mod write;

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

pub use self::browse::{Browse, Browsed, BrowsedBatch, Extent, chunks_before};
pub use self::compaction::{CompactionStatus, ViewAccess, ViewReader};
use self::compaction::{Compactor, View};
pub use self::core::{CursorId, Ticket};
use self::core::{Event, LogCore, LogKind};
pub use self::cursor_control::CursorControl;
use self::cursors::Cursors;
pub use self::cursors::{COMPACTION, is_reserved};
use self::meter::Meter;
pub use self::orders::{Cut, Step};
use self::positions::Positions;
pub use self::positions::{Cumulative, PositionAccess, SourceSearch};
use self::read::Reader;
pub use self::read::{ChunkWalk, Fetched, LogReader, ReadLane, Walked};
use self::repairer::Repairer;
pub use self::replicators::Replication;
use self::replicators::Replicators;
pub use self::report::{ProposedChange, Remedy, Report, bare_hold};
use self::retention::{Deleter, Reclaimer, UndoWindow};
pub use self::scan::Scan;
pub use self::single::{Single, SingleRefusal, has_index};
pub use self::tiering::OffloadOrder;
use self::tiering::{OffloadInput, Offloader};
pub use self::transactions::{AckKind, AckRefusal, EndedAck, PendingAck, Standing, Terms, TransactionAccess};
use self::transactions::{Parts, Transactions};
pub use self::unnamed::UnnamedLog;
use self::write::Writer;
pub use self::write::{Appended, Imported, LogWriter, ProducerSequence, QuotaBreach};
use crate::LedgerError;
use crate::policy::Rules;

const CONFIRMATION_POLL: Duration = Duration::from_millis(250);

pub struct ManagedLog {
    core: LogCore,
    cursors: Cursors,
    reader: Reader,
    writer: Writer,
    transactions: Transactions,
    replicators: Replicators,
    positions: Positions,
    reclaimer: Reclaimer,
    deleter: Deleter,
    undo_window: UndoWindow,
    meter: Meter,
    repairer: Repairer,
    offloader: Offloader,
    compactor: Compactor,
    timer: Pin<Box<Sleep>>,
}

impl ManagedLog {
    pub fn writer(&mut self) -> LogWriter<'_> {
        LogWriter::new(&mut self.core, &mut self.cursors, &mut self.reader, &mut self.writer, &self.meter)
    }

    pub fn reader(&mut self) -> LogReader<'_> {
        LogReader::new(&mut self.core, &mut self.cursors, &mut self.reader)
    }

    pub fn cursor_control(&mut self) -> CursorControl<'_> {
        CursorControl::new(&mut self.core, &mut self.cursors, &mut self.reader)
    }

    /// The compacted view.
    pub fn view(&mut self) -> ViewAccess<'_> {
        ViewAccess::new(&mut self.core, &mut self.cursors, self.compactor.view_mut())
    }

    pub fn transactions(&mut self) -> TransactionAccess<'_> {
        let Self { core, cursors, reader, writer, transactions, meter, .. } = self;
        TransactionAccess::new(Parts { core, cursors, reader, writer, meter }, transactions)
    }

    /// Subscriptions' positions, in the terms of other clusters.
    pub fn positions(&mut self) -> PositionAccess<'_> {
        PositionAccess::new(&mut self.core, &mut self.cursors, self.reader.headers_mut())
    }

    pub fn report(&mut self) -> Report<'_> {
        Report::of(self)
    }

    /// While they are unreadable, nothing is deleted or appended.
    pub fn set_rules(&mut self, rules: Result<Rules, geminga_metadata::Error>) {
        if self.core.set_rules(rules) {
            self.compactor.follow_rules(&self.core);
            self.follow_policies();
        }
    }

    fn follow_policies(&mut self) {
        // Its cursors come back as they were.
        if self.core.epoch().has_tombstone {
            return;
        }
        self.writer.follow_policy(&mut self.core, &mut self.cursors);
        self.replicators.follow_policy(&mut self.core, &mut self.cursors, self.reader.headers_mut());
    }

    pub fn set_has_clients(&mut self, has_clients: bool) {
        if has_clients != self.core.idle_since().is_none() {
            self.core.set_idle_since((!has_clients).then(|| self.core.now()));
            self.core.notify(Event::RetentionInputChanged);
        }
    }

    /// Has [`ManagedLog::progress`] return within `span`. It holds until the next [`ManagedLog::drive`].
    pub fn wake_within(&mut self, span: Duration) {
        self.core.wake_within(span);
    }

    /// Waits until something has finished or come due. Cancel-safe.
    pub async fn progress(&mut self) {
        std::future::poll_fn(|cx| self.poll_progress(cx)).await
    }

    fn poll_progress(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Self { core, cursors, reader, writer, reclaimer, deleter, repairer, offloader, compactor, .. } = self;
        let mut has_progressed = compactor.view_mut().is_some_and(|view| view.log_mut().poll_progress(cx).is_ready());
        let mut drain = |poll: &mut dyn FnMut() -> bool| {
            while poll() {
                has_progressed = true;
            }
        };
        drain(&mut || writer.poll(core, cursors, reader, cx));
        drain(&mut || reader.poll(core, cx));
        drain(&mut || cursors.poll(core, cx) || core.poll_state(cx) || self.transactions.poll(core, cx));
        drain(&mut || deleter.poll(core, cursors, reader, reclaimer, cx) || reclaimer.poll(core, cx));
        drain(&mut || self.undo_window.poll(core, reclaimer, cx) || self.meter.poll(core, cx));
        drain(&mut || repairer.poll(core, reader.headers_mut(), reclaimer, cx));
        drain(&mut || offloader.poll(core, reader.headers_mut(), reclaimer, cx) || compactor.poll(core, cx));
        match self.core.wake_at() {
            _ if has_progressed => Poll::Ready(()),
            Some(wake_at) => {
                if wake_at != self.timer.deadline() {
                    self.timer.as_mut().reset(wake_at);
                }
                self.timer.as_mut().poll(cx)
            }
            None => Poll::Pending,
        }
    }

    /// Starts whatever is due. Call it after any other call that changes the log.
    ///
    /// The order matters in three places:
    ///
    /// 1. The cursors that policies call for, and the compactor's, exist before the deleter decides. Else the fence
    ///    could pass what they have to hold.
    /// 2. The writer runs after the parts that ask it to seal its segment. Else that would wait for the next event.
    /// 3. Cursors and the state are stored after all that changes them, for the same reason.
    pub fn drive(&mut self) {
        self.core.clear_timer();
        if self.core.follow_cluster() {
            // A doubt of the clock may have ended.
            self.notice_future_times();
            self.repairer.retry_soon(Instant::now());
        }
        if self.core.failure().is_some() || self.core.kind() == LogKind::Volatile {
            return;
        }
        let now = Instant::now();
        self.follow_policies();
        self.transactions().drive(now);
        self.positions.drive(&mut self.core, &mut self.cursors, self.reader.headers_mut());
        self.compactor.drive(&mut self.core, &mut self.cursors, self.deleter.order().is_some(), now);
        // Asked once, so that a refusal always sets the timer.
        let permits = self.core.gate().upkeep();
        if let Some(round) = permits.and_then(|(permit, _)| self.deleter.due_round(permit, &mut self.core, now)) {
            self.notice_future_times();
            self.cursors.pass_last_markers(&mut self.core);
            self.deleter.run(round, &mut self.core, &mut self.cursors, self.reader.headers_mut(), &self.writer);
            if let Some((through, cause)) = self.deleter.take_overtaken() {
                self.transactions.abort_through(&self.core, through, cause);
            }
        }
        let Self { core, cursors, reader, writer, reclaimer, repairer, offloader, compactor, .. } = self;
        if let Some((_, permit)) = permits {
            self.undo_window.drive(core, now);
            reclaimer.drive(permit, core, writer, offloader.activity(core), now);
        }
        repairer.drive(core, writer, now);
        let input = OffloadInput { cursors, released: reclaimer.released(), is_compacting: compactor.is_building() };
        match permits {
            Some((_, permit)) => offloader.drive(permit, core, writer, input, now),
            None => core.wake_by(now + CONFIRMATION_POLL),
        }
        writer.drive(core, cursors, now);
        self.meter.drive(core, reclaimer.released(), writer.tip(), now);
        cursors.drive(core, now);
        core.drive_state();
        reader.drive(core, cursors, now);
        compactor.view_mut().into_iter().for_each(|view| view.log_mut().drive());
    }

    fn notice_future_times(&mut self) {
        let view = self.compactor.view_mut().map(View::log_mut).map(|view| &mut view.core);
        time::notice_future_times(&mut self.core, &mut self.cursors, self.writer.tip(), view);
    }

    /// For a log that has no other owner to run it.
    pub(crate) async fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<(), LedgerError> {
        loop {
            self.drive();
            if let Some(error) = self.core.take_failure().or_else(|| self.writer().take_refusal()) {
                return Err(error);
            } else if is_done(self) {
                return Ok(());
            }
            self.progress().await;
        }
    }

    /// Forgets every entry of a volatile log, delivered or not.
    pub fn shed(&mut self) {
        if self.is_volatile() && self.fence().sequence < self.committed().sequence {
            self.cursors.pass_all_through(self.core.end());
            self.core.fence_volatile_entries();
            self.reader.follow_fence(self.core.end());
        }
    }
}
