//! Parts do not wake each other. One reports an event, and this table says whose turn that makes it.

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    Opened,
    RulesChanged,
    /// The bookies or the trust in the clock.
    ClusterChanged,
    /// Entries were committed, or a cursor, a client or a failed read has changed what the decision rests on.
    RetentionInputChanged,
    /// An operator or a consumer waits for the next round.
    RoundWanted,
    HeadersLoaded,
    /// Or the checkpoint of transactions.
    CursorSaved,
    /// The fence's record has been written, or that write was turned down.
    HistoryWritten,
    /// A holder has answered, or there is something to ask it or to record of it.
    ReclaimProgressed,
    /// The delete delay of a fence is over.
    FenceReleased,
    SegmentSealed,
    /// Repair or offloading has let go of a segment's record.
    SegmentUnlocked,
    /// A bookie has failed, caught up, or been found wanting.
    CopiesChanged,
    OffloadOrdered,
    ErasureOrdered,
    OffloadStepEnded,
    MarkedDeleted,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Wakeup {
    /// The deleter runs a round when its turn comes.
    Round,
    /// It does so at once.
    RoundNow,
    /// It goes on with a round that has stopped for headers, or for a write.
    RoundAfterHeaders,
    RoundAfterWrite,
    Reclaimer,
    Repairer,
    Offloader,
    Replicators,
    Meter,
}

impl Event {
    pub(super) fn concerns_all_segments(self) -> bool {
        use Event::*;
        matches!(self, Opened | RulesChanged | ClusterChanged | OffloadOrdered | ErasureOrdered | MarkedDeleted)
    }

    fn wakeups(self) -> &'static [Wakeup] {
        use Wakeup::*;
        match self {
            Self::Opened => &[Round, Reclaimer, Repairer, Offloader, Replicators, Meter],
            Self::RulesChanged => &[RoundNow, Reclaimer, Offloader, Replicators, Meter],
            Self::ClusterChanged => &[Round, Reclaimer, Repairer, Offloader],
            Self::RetentionInputChanged => &[Round],
            Self::RoundWanted => &[RoundNow],
            Self::HeadersLoaded => &[RoundAfterHeaders],
            Self::CursorSaved => &[RoundAfterWrite],
            Self::HistoryWritten => &[RoundAfterWrite, Reclaimer],
            Self::ReclaimProgressed => &[Reclaimer],
            Self::FenceReleased | Self::OffloadOrdered | Self::ErasureOrdered | Self::MarkedDeleted => &[Offloader],
            Self::SegmentSealed => &[Reclaimer, Repairer, Offloader],
            Self::SegmentUnlocked => &[Reclaimer, Repairer],
            Self::CopiesChanged => &[Repairer],
            Self::OffloadStepEnded => &[Reclaimer, Offloader],
        }
    }
}

/// The wake-ups that have not been acted on.
#[derive(Default)]
pub(super) struct Wakeups(u16);

impl Wakeups {
    #[inline]
    pub(super) fn add(&mut self, event: Event) {
        self.0 |= event.wakeups().iter().fold(0, |bits, wakeup| bits | 1 << *wakeup as u8);
    }

    pub(super) fn has(&self, wakeup: Wakeup) -> bool {
        self.0 & 1 << wakeup as u8 != 0
    }

    pub(super) fn take(&mut self, wakeup: Wakeup) -> bool {
        let had = self.has(wakeup);
        self.0 &= !(1 << wakeup as u8);
        had
    }
}
