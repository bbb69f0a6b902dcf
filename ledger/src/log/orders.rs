//! Passes what operators and the broker ask of a log on to the parts that it concerns.

use std::time::Duration;

use geminga_bookie::erasure::{self, ClusterPlace};
use geminga_bookie::records::RepairRequest;
use geminga_wire::Position;
use geminga_wire::admin::OffloadingState;
use geminga_wire::clock::Millis;
use geminga_wire::deletion::{Cause, Target};

use super::core::{Awaited, CursorId, Event, Segment, Ticket};
use super::cursors::DEDUPLICATION;
use super::tiering::Offloader;
use super::{ManagedLog, OffloadOrder, Single};
use crate::gate::{Order, Permit};
use crate::{Blocked, Cursor, Stamp};

/// Something that an operator does to a cursor. Its stamps come from the log, with no progress in between.
#[derive(Clone, Debug)]
pub enum Step {
    /// Acknowledges through the stamp.
    Skip(CursorId, Stamp),
    /// Makes the entry after the stamp the subscription's next.
    Reset(CursorId, Stamp),
    Unsubscribe(CursorId),
    /// Moves it past one message.
    SkipOne(Single),
    /// Acknowledges one message that the operator has taken in a consumer's place.
    Consume(Single),
}

/// An operator's order to delete through a stamp, whatever holds it.
#[derive(Clone, Copy, Debug)]
pub enum Cut {
    Log(Stamp, Cause),
    /// Its stamp comes from [`ManagedLog::cut_view_before`].
    View(Stamp),
}

impl ManagedLog {
    /// Where to cut so that the messages before `target` go, and the one at it stays whole.
    pub fn cut_before(&mut self, target: Target) -> Result<Stamp, Blocked> {
        let end = self.writer.end_as_awaited(&self.core);
        self.reader().cut_before(target, end)
    }

    /// The same in the view, if there is one.
    pub fn cut_view_before(&mut self, target: Target) -> Result<Option<Stamp>, Blocked> {
        self.await_view()?;
        self.compactor.view_mut().map(|view| view.cut_before(target)).transpose()
    }

    /// Waits while a new view takes over, which an order for the log or the old view would miss.
    pub fn await_view(&self) -> Result<(), Blocked> {
        if self.compactor.is_switching() { Err(Blocked::Wait) } else { Ok(()) }
    }

    pub fn perform(&mut self, step: Step) -> Ticket {
        self.core.run_round_now();
        let id = match step {
            Step::Skip(id, through) => {
                self.cursors.move_past(&mut self.core, id, through, Cause::Operator);
                self.view().set_place(id, None);
                id
            }
            Step::Reset(id, mark) => {
                self.cursors.move_past(&mut self.core, id, mark, Cause::Operator);
                self.cursors.reset(&mut self.core, id, mark);
                id
            }
            Step::SkipOne(single) => {
                single.skip(&mut self.core, &mut self.cursors);
                single.cursor()
            }
            Step::Consume(single) => {
                single.consume(&mut self.core, &mut self.cursors);
                single.cursor()
            }
            Step::Unsubscribe(id) => {
                self.cursors.delete(&mut self.core, id);
                id
            }
        };
        self.cursors.ticket_for(id)
    }

    /// The history of deletions names `role`.
    pub fn cut(&mut self, permit: Permit<Order>, role: Option<String>, cut: Cut) -> Ticket {
        self.core.run_round_now();
        match cut {
            Cut::View(through) => self.cut_view(permit, role, through),
            Cut::Log(through, cause) => {
                if self.cursors.compacted_through().is_some_and(|covered| covered.sequence < through.sequence) {
                    self.compactor.spoil_run();
                }
                self.deleter.take_order(&mut self.core, through, cause, role);
                Ticket::new(Awaited::Fence(through.sequence))
            }
        }
    }

    fn cut_view(&mut self, permit: Permit<Order>, role: Option<String>, through: Stamp) -> Ticket {
        let view = self.compactor.view_mut().map(|view| view.log_mut());
        let Some(view) = view.filter(|view| view.fence().sequence < through.sequence) else {
            return Ticket::new(Awaited::Fence(0));
        };
        view.cut(permit, role, Cut::Log(through, Cause::Trim));
        let ticket = Ticket::new(Awaited::ViewFence(view.id(), through.sequence));
        self.compactor.spoil_run();
        ticket
    }

    /// Has the deleter run a round at the next chance.
    pub fn run_round_now(&mut self) {
        self.core.run_round_now();
    }

    /// Compacts all that is readable. Returns false if a compaction is running already.
    pub fn compact(&mut self) -> bool {
        self.compactor.request(&self.core)
    }

    /// Deletes the view, and ends the hold on what it does not cover. `None` while a compaction is running.
    pub fn end_compaction(&mut self, _: Permit<Order>) -> Option<Ticket> {
        self.compactor.end(&mut self.core, &mut self.cursors)
    }

    /// `None` while an earlier order is being carried out.
    pub fn order_offload(&mut self, order: OffloadOrder) -> Option<Ticket> {
        (self.offloading().status != OffloadingState::Running).then(|| Offloader::take_order(&mut self.core, order))
    }

    /// One that has to wait stays in its queue, to be offered again.
    pub fn take_repair_request(&mut self, request: &RepairRequest) {
        if request.log == self.core.id() {
            self.repairer.take_request(&mut self.core, &mut self.writer, request);
        } else if let Some(view) = self.compactor.view_mut() {
            view.log_mut().take_repair_request(request);
        }
    }

    /// Takes in the orders to erase messages that this broker knows of. What they take is then served no more.
    pub fn follow_erasures(&mut self) {
        if self.core.follow_erasures() {
            self.reader.forget_bodies();
        }
        self.compactor.view_mut().into_iter().for_each(|view| view.log_mut().follow_erasures());
    }

    /// An order, without its targets, for what has been stored so far or else by `time`.
    pub fn erasure_bounds(&mut self, time: Option<Millis>) -> Result<erasure::Order, Blocked> {
        let (end, fence) = (self.committed(), self.fence());
        let last = time.map_or(Ok(end), |time| self.reader().last_possibly_by(time))?;
        let after_end = match self.core.segments().open().map(Segment::record) {
            Some(open) => Position { segment: open.id, entry: open.first_live(end.sequence) },
            // Its bookies may have more of the last segment than was committed.
            None => Position { segment: self.core.newest_segment() + 1, entry: 0 },
        };
        let sources = self.cursors.named(DEDUPLICATION).and_then(|id| self.cursors.get(id)).map(Cursor::sources);
        let senders = sources.into_iter().flat_map(|sources| sources.after(self.core.floor().sequence));
        let senders = senders.map(|(cluster, seen)| {
            let covered = (seen.sequence <= last.sequence).then(|| seen.last.position().next());
            ClusterPlace { cluster: cluster.clone(), place: covered.unwrap_or_default().into() }
        });
        Ok(erasure::Order {
            topic: self.topic().to_string(),
            before: self.position_of(last.sequence + 1).unwrap_or(after_end).into(),
            through: last.sequence,
            stored_by: time.filter(|time| last == fence && fence.time > *time),
            end: after_end.into(),
            senders: senders.collect(),
            ..erasure::Order::default()
        })
    }

    /// Looks at the copies again, since the audit has found one wanting.
    pub fn review_copies(&mut self) {
        self.core.notify(Event::CopiesChanged);
        self.compactor.view_mut().into_iter().for_each(|view| view.log_mut().review_copies());
    }

    pub fn set_producer_epoch(&mut self, epoch: u64) -> Ticket {
        self.core.change_state(|state| state.producer_epoch = state.producer_epoch.max(Some(epoch)))
    }

    /// The caller appends nothing from then on.
    pub fn terminate(&mut self) -> Ticket {
        self.core.change_state(|state| state.is_terminated = true)
    }

    /// The other cluster has all that it needs, up to and including `through`.
    pub fn confirm_replication(&mut self, id: CursorId, through: Stamp) {
        self.cursors.change(&mut self.core, id, |cursor| cursor.ack_through(through));
        self.core.wake_within(Duration::ZERO);
    }

    /// Why nothing is sent, or `None` once that is over.
    pub fn set_replication_error(&mut self, id: CursorId, error: Option<String>) {
        self.replicators.set_error(id, error);
    }

    /// Lets go of cached entries that every connected consumer has been sent.
    pub fn release_cached_through(&self, sequence: u64) {
        self.reader.release_cached_through(sequence);
    }
}
