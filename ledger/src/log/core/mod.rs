//! What every part of a log builds on: its identity, rules, segments, end and fence, and when it next has to run.

mod clamp;
mod epoch;
mod events;
mod fence;
mod pending;
mod segment_writes;
mod segments;
mod state;
mod ticket;
mod visibility;
mod watchlist;

use std::sync::Arc;
use std::time::Duration;

use geminga_bookie::erasure::LogOrders;
use geminga_bookie::records::SegmentRecord;
use geminga_metadata::{ABSENT, Error, Revision, Txn};
use geminga_wire::clock::Millis;
use geminga_wire::{Position, TopicName};
use tokio::time::Instant;

pub(crate) use self::clamp::{Clamp, Hidden, Readable};
use self::events::Wakeups;
pub(crate) use self::events::{Event, Wakeup};
use self::fence::FenceStore;
pub(crate) use self::fence::HistoryChange;
pub(crate) use self::pending::Pending;
pub(crate) use self::segment_writes::SegmentWritten;
pub(crate) use self::segments::{Reclaimed, Segment, Segments};
use self::state::StateStore;
pub(crate) use self::ticket::Awaited;
pub use self::ticket::{CursorId, Ticket};
pub(crate) use self::visibility::Visibility;
pub(crate) use self::watchlist::Watcher;
use crate::clock::Now;
use crate::gate::Gate;
use crate::policy::Rules;
use crate::records::{EpochRecord, Mark};
use crate::rollback::Restored;
use crate::{Context, LedgerError, Stamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LogKind {
    Topic,
    /// A topic's compacted view, which is opened with the topic's own log.
    View,
    /// Of a non-persistent topic. It stores nothing: an entry lasts until its owner has dispatched once.
    Volatile,
}

pub(crate) struct LogCore {
    context: Arc<Context>,
    id: u64,
    topic: TopicName,
    kind: LogKind,
    epoch: EpochRecord,
    epoch_revision: Revision,
    /// As it was at the takeover. After another restore, nothing that the log knows can be relied on.
    restored: Restored,
    /// The pool's count of changes at the last look.
    changes_seen: u64,
    rules: Result<Rules, Error>,
    /// When the topic's last client left.
    idle_since: Option<Millis>,
    is_closing: bool,

    segments: Segments,
    /// How many sealed segments' records are being written.
    segment_writes: usize,
    end: Mark,
    end_revision: Revision,
    fence: FenceStore,
    state: StateStore,
    visibility: Visibility,
    /// Its orders to erase messages, as of the last time that it dropped what it had read.
    erasures: Option<Arc<LogOrders>>,

    wakeups: Wakeups,
    wake_at: Option<Instant>,
    failure: Option<LedgerError>,
}

impl LogCore {
    fn new(context: Arc<Context>, id: u64, topic: TopicName, kind: LogKind, rules: Result<Rules, Error>) -> Self {
        Self {
            id,
            topic,
            kind,
            epoch: EpochRecord::default(),
            epoch_revision: ABSENT,
            // Before the restore, so that a later one counts as a change.
            changes_seen: context.bookies().changes(),
            restored: context.rollbacks().restored(),
            rules,
            idle_since: Some(context.now()),
            is_closing: false,
            segments: Segments::default(),
            segment_writes: 0,
            end: Mark::default(),
            end_revision: ABSENT,
            fence: FenceStore::default(),
            state: StateStore::default(),
            visibility: Visibility::default(),
            erasures: None,
            wakeups: Wakeups::default(),
            wake_at: None,
            failure: None,
            context,
        }
    }

    pub(crate) fn volatile(context: Arc<Context>, topic: TopicName, rules: Result<Rules, Error>) -> Self {
        let mut core = Self::new(context, 0, topic, LogKind::Volatile, rules);
        core.segments.push_back(Segment::new(SegmentRecord::default(), ABSENT));
        core
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn topic(&self) -> &TopicName {
        &self.topic
    }

    pub(crate) fn kind(&self) -> LogKind {
        self.kind
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.epoch.is_deleted
    }

    /// It is a persistent topic's own log, and that topic is not deleted.
    pub(crate) fn is_live_topic(&self) -> bool {
        self.kind == LogKind::Topic && self.is_named()
    }

    /// It is neither deleted, nor under a tombstone, nor a draft.
    pub(crate) fn is_named(&self) -> bool {
        self.epoch.is_named()
    }

    /// Ids below this were given out before the latest restore. It is 0 if there was none.
    pub(crate) fn first_id_after_restore(&self) -> u64 {
        self.restored.record.first_id
    }

    pub(crate) fn segments(&self) -> &Segments {
        &self.segments
    }

    /// The last committed entry.
    pub(crate) fn end(&self) -> Stamp {
        self.end.stamp
    }

    pub(crate) fn end_mark(&self) -> Mark {
        self.end
    }

    /// The last entry that anyone may read. It is never beyond [`LogCore::end`].
    pub(crate) fn readable_end(&self) -> Stamp {
        self.visibility.stable().map_or(self.end.stamp, |stable| stable.later(self.fence()))
    }

    pub(crate) fn visibility(&self) -> &Visibility {
        &self.visibility
    }

    pub(crate) fn visibility_mut(&mut self) -> &mut Visibility {
        &mut self.visibility
    }

    pub(crate) fn erasures(&self) -> Option<&LogOrders> {
        self.erasures.as_deref()
    }

    pub(crate) fn latest_erasure(&self) -> u64 {
        self.erasures().map_or(0, |orders| orders.latest)
    }

    /// Returns whether there is a new order.
    pub(crate) fn follow_erasures(&mut self) -> bool {
        let earlier = self.latest_erasure();
        self.erasures = self.context.erasures().of(self.id);
        let is_new = self.latest_erasure() > earlier;
        if is_new {
            self.notify(Event::ErasureOrdered);
        }
        is_new
    }

    pub(crate) fn commit_through(&mut self, end: Mark) {
        self.ensure(end.stamp.sequence > self.end.stamp.sequence, "Q1: entries are committed in order");
        self.end = end;
    }

    pub(crate) fn clamp(&self) -> Clamp<'_> {
        let aborted = self.visibility.aborted().map(Arc::as_ref);
        Clamp { end: self.readable_end().sequence, aborted, ..self.clamp_for_takeover() }
    }

    /// A new owner learns from undecided and aborted entries too, and hands none of them on.
    pub(crate) fn clamp_for_takeover(&self) -> Clamp<'_> {
        Clamp {
            fence: self.fence().sequence,
            proposed_fence: self.proposed_fence(),
            end: self.end().sequence,
            aborted: None,
        }
    }

    pub(crate) fn gate(&self) -> Gate<'_> {
        self.context.gate(self.rules())
    }

    /// Known for the fence and every committed entry after it.
    pub(crate) fn position_of(&self, sequence: u64) -> Option<Position> {
        let fence = self.fence_mark();
        match sequence {
            _ if sequence == fence.stamp.sequence => fence.position(),
            _ if sequence < fence.stamp.sequence || sequence > self.end.stamp.sequence => None,
            _ => self.segments.position_of(sequence),
        }
    }

    /// Only for a committed entry after the fence.
    pub(crate) fn sequence_of(&self, position: Position) -> Option<u64> {
        let sequence = self.segments.count_before(position, self.end.stamp.sequence) + 1;
        (sequence > self.fence().sequence && self.position_of(sequence) == Some(position)).then_some(sequence)
    }

    /// `None` while they are unreadable. Nothing is then deleted or appended (R4).
    pub(crate) fn rules(&self) -> Option<&Rules> {
        self.rules.as_ref().ok()
    }

    pub(crate) fn rules_or_error(&self) -> Result<&Rules, LedgerError> {
        self.rules.as_ref().map_err(|error| LedgerError::Metadata(error.clone()))
    }

    pub(crate) fn rules_for_view(&self) -> Result<Rules, Error> {
        self.rules.as_ref().map(Rules::for_view).map_err(Clone::clone)
    }

    /// A view that has been replaced is not held by the holds that keep all that it was built from.
    fn binding(&self, rules: Result<Rules, Error>) -> Result<Rules, Error> {
        match &self.epoch.built_under {
            ids if self.is_deleted() && !ids.is_empty() => Ok(rules?.without_holds(|_, id| ids.contains(&id))),
            _ => rules,
        }
    }

    /// Returns whether they are new.
    pub(crate) fn set_rules(&mut self, rules: Result<Rules, Error>) -> bool {
        let rules = self.binding(rules);
        let are_new = self.rules != rules;
        if are_new {
            self.rules = rules;
            self.notify(Event::RulesChanged);
            self.wake_by(Instant::now());
        }
        are_new
    }

    pub(crate) fn idle_since(&self) -> Option<Millis> {
        self.idle_since
    }

    pub(crate) fn set_idle_since(&mut self, time: Option<Millis>) {
        self.idle_since = time;
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub(crate) fn set_closing(&mut self, is_closing: bool) {
        self.is_closing = is_closing;
    }

    pub(crate) fn now(&self) -> Millis {
        self.context.now()
    }

    /// The time as this log sees it, whose stamps may have been given by a clock that was ahead.
    pub(crate) fn clock(&self) -> Now {
        self.context.clock().now().for_log(self.state().lead)
    }

    /// Whether the bookies or the clock have changed since the last call. Another restore ends the log.
    pub(crate) fn follow_cluster(&mut self) -> bool {
        let changes = self.context.bookies().changes();
        if std::mem::replace(&mut self.changes_seen, changes) == changes || self.kind == LogKind::Volatile {
            return false;
        }
        if self.context.rollbacks().restored() != self.restored {
            self.failure.get_or_insert(LedgerError::Superseded);
        }
        self.notify(Event::ClusterChanged);
        true
    }

    #[inline]
    pub(crate) fn notify(&mut self, event: Event) {
        self.wakeups.add(event);
        if event.concerns_all_segments() {
            self.segments.watch_all();
        }
    }

    pub(crate) fn has_wakeup(&self, wakeup: Wakeup) -> bool {
        self.wakeups.has(wakeup)
    }

    pub(crate) fn take_wakeup(&mut self, wakeup: Wakeup) -> bool {
        self.wakeups.take(wakeup)
    }

    /// Has the deleter run a round at the next chance.
    pub(crate) fn run_round_now(&mut self) {
        self.notify(Event::RoundWanted);
        self.wake_by(Instant::now());
    }

    pub(crate) fn wake_at(&self) -> Option<Instant> {
        self.wake_at
    }

    pub(crate) fn clear_timer(&mut self) {
        self.wake_at = None;
    }

    pub(crate) fn wake_by(&mut self, at: Instant) {
        self.wake_at = Some(self.wake_at.map_or(at, |earlier| earlier.min(at)));
    }

    pub(crate) fn wake_within(&mut self, span: Duration) {
        self.wake_by(Instant::now() + span);
    }

    /// Whether `at` has come. If not, the log wakes then.
    pub(crate) fn has_come(&mut self, at: Instant, now: Instant) -> bool {
        if at > now {
            self.wake_by(at);
        }
        at <= now
    }

    /// Commits `txn`, and finds out whether it landed if the answer is lost.
    pub(crate) fn settle(&self, txn: Txn) -> impl Future<Output = Result<Revision, Error>> + use<> {
        let metadata = self.context.metadata().clone();
        async move { metadata.settle(txn).await }
    }

    /// For the outcome of a metadata write, whose failure ends the log.
    pub(crate) fn unless_failed<T>(&mut self, outcome: Result<T, impl Into<LedgerError>>) -> Option<T> {
        outcome.map_err(|error| self.failure = Some(error.into())).ok()
    }

    /// A broken invariant ends the log, so that its next owner starts from what is stored. Tests stop right here.
    pub(crate) fn ensure(&mut self, holds: bool, invariant: &'static str) -> Option<()> {
        debug_assert!(holds, "{invariant}");
        if !holds {
            metrics::counter!("geminga_broken_invariants_total").increment(1);
            tracing::error!(topic = %self.topic, invariant, "an invariant is broken, so the topic is closed");
            self.failure = Some(LedgerError::BrokenInvariant(invariant));
        }
        holds.then_some(())
    }

    pub(crate) fn failure(&self) -> Option<&LedgerError> {
        self.failure.as_ref()
    }

    pub(crate) fn take_failure(&mut self) -> Option<LedgerError> {
        self.failure.take()
    }
}
