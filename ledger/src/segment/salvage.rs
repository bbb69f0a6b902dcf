//! What is left when no replica can supply an entry: finding out which are readable, and writing off the rest.

use std::ops::Range;

use futures_util::future::join_all;
use geminga_bookie::records::{BookieLifecycle, Loss, SegmentRecord, SegmentState};
use geminga_bookie::{BookieError, Missing, ReadRange, SegmentKey};

use super::Stripe;
use super::read::gather;
use crate::{BookiePool, EntryHeader, LedgerError, Stamp};

const STEP_BYTES: u32 = 4 << 20;
/// Keeps a segment's record small.
const LOSSES_MAX: usize = 4096;
/// A file that fails this often is not read to its end.
const FAILURES_MAX: u32 = 20_000;

/// One holder's part of a [`Survey`].
#[derive(Default)]
struct Answer {
    has_spoken: bool,
    is_held: Vec<bool>,
    has_damage: bool,
    has_torn_tail: bool,
    reached: u64,
    committed: u64,
    /// How many of its reads failed.
    failures: u32,
}

/// What a segment's holders have between them.
pub(crate) struct Survey<'a> {
    pool: &'a BookiePool,
    log: u64,
    record: &'a SegmentRecord,
    /// The fence, or the stamp before the segment's first entry if that is later.
    floor: Stamp,
    /// For each entry after `floor`.
    is_held: Vec<bool>,
    /// The holders that gave no answer, or not a whole one.
    silent: Vec<String>,
    /// One of them that is down, and may come back.
    awaited: Option<String>,
    /// Some member that answered cannot tell what it has lost.
    has_damage: bool,
    /// The members that have a file, and vouch that it lacks nothing that they were sent.
    intact: Vec<String>,
    /// How many entries the segment is known to have been sent.
    reached: u64,
    /// And to have committed.
    committed: u64,
    /// Every holder has answered, and vouches for its file.
    is_sound: bool,
}

impl<'a> Survey<'a> {
    pub(crate) fn silent(&self) -> &[String] {
        &self.silent
    }

    /// Checks every live entry on every holder. An open segment is sealed off first.
    ///
    /// It fails if a bookie that is up drops out: what that has must not be taken for lost.
    pub(crate) async fn take(
        pool: &'a BookiePool,
        log: u64,
        record: &'a SegmentRecord,
        fence: Stamp,
    ) -> Result<Self, LedgerError> {
        let floor = fence.later(record.before);
        let mut survey = Self {
            pool,
            log,
            record,
            floor,
            is_held: Vec::new(),
            silent: Vec::new(),
            awaited: None,
            has_damage: false,
            intact: Vec::new(),
            reached: 0,
            committed: 0,
            is_sound: true,
        };
        let holders = record.holders();
        let answers = join_all(holders.iter().map(async |bookie| {
            let mut answer = Answer::default();
            let outcome = survey.ask(bookie, &mut answer).await;
            (answer, outcome)
        }));
        for (bookie, (answer, outcome)) in holders.iter().zip(answers.await) {
            if let Some(error) = outcome.as_ref().err().filter(|_| answer.has_spoken) {
                return Err(LedgerError::Unrecovered { segment: record.id, reason: format!("{bookie}: {error}") });
            }
            let (is_member, is_whole) = (record.members().contains(bookie), outcome.is_ok() && answer.failures == 0);
            if !is_whole && (is_member || !pool.bookie_view().is_gone(bookie)) {
                survey.silent.push((*bookie).into());
            }
            if !answer.has_spoken && !pool.bookie_view().is_gone(bookie) {
                survey.awaited = Some((*bookie).into());
            }
            if is_member && is_whole && !answer.has_damage && !answer.has_torn_tail && answer.is_held.contains(&true) {
                survey.intact.push((*bookie).into());
            }
            survey.is_held.resize(survey.is_held.len().max(answer.is_held.len()), false);
            survey.is_held.iter_mut().zip(answer.is_held).for_each(|(by_any, by_this)| *by_any |= by_this);
            survey.has_damage |= is_member && answer.has_damage;
            survey.reached = survey.reached.max(answer.reached);
            survey.committed = survey.committed.max(answer.committed);
            survey.is_sound &= is_whole && !answer.has_damage && !answer.has_torn_tail;
        }
        Ok(survey)
    }

    /// For a survey that a seal will rest on. It fails while a holder is down, unless an operator accepts a loss.
    pub(crate) fn of_all_holders(self, accepts_loss: bool) -> Result<Self, LedgerError> {
        match self.awaited.as_ref().filter(|_| !accepts_loss) {
            Some(bookie) => {
                Err(LedgerError::Unrecovered { segment: self.record.id, reason: format!("{bookie} does not answer") })
            }
            None => Ok(self),
        }
    }

    /// Ends an open segment at an entry that nobody has, if no holder has lost anything and nothing shows it committed.
    ///
    /// A single copy could have been on a disk that no record names, so it takes an ack quorum of two.
    pub(crate) fn without_uncommitted(mut self, known: Stamp) -> Self {
        let committed = self.committed.max(self.record.first_live(known.sequence));
        if let Some(hole) = self.is_held.iter().position(|is_held| !is_held)
            && (self.is_sound && self.record.ack_quorum > 1 && self.first() + hole as u64 >= committed)
        {
            self.is_held.truncate(hole);
        }
        self
    }

    fn first(&self) -> u64 {
        self.record.first_live(self.floor.sequence)
    }

    async fn ask(&self, bookie: &str, answer: &mut Answer) -> Result<(), BookieError> {
        let (client, key) = (self.pool.client(bookie)?, SegmentKey { log: self.log, segment: self.record.id });
        answer.has_spoken = client.status().await.map(|_| true)?;
        let end = self.record.last.map_or(u64::MAX, |last| self.record.first_live(last.sequence));
        if self.record.last.is_none() {
            match client.seal_off_for_salvage(key).await {
                Err(BookieError::Failed(_)) => answer.failures += 1,
                sealed_off => {
                    let (committed, reach) = sealed_off?;
                    (answer.committed, answer.reached) = (committed, reach.max(committed.saturating_add(1)));
                }
            }
        }
        let (mut next, mut bytes_max) = (self.first(), STEP_BYTES);
        while next < end && answer.failures < FAILURES_MAX {
            let held = match client
                .verify(key, ReadRange { first: next, last: end - 1, bytes_max, heads_only: false })
                .await
            {
                // A bad sector costs the entries in it, and not the rest of the file.
                Err(BookieError::Failed(_)) => {
                    next += u64::from(bytes_max == 1);
                    bytes_max = 1;
                    answer.failures += 1;
                    continue;
                }
                held => held?,
            };
            for index in held.ids.iter().map(|id| id.saturating_sub(self.first()) as usize) {
                answer.is_held.resize(answer.is_held.len().max(index + 1), false);
                answer.is_held[index] = true;
            }
            answer.has_damage |= held.missing == Missing::Unknown;
            answer.has_torn_tail |= held.missing == Missing::Cut;
            (next, bytes_max) =
                (held.through.max(next).saturating_add(1), bytes_max.saturating_mul(16).min(STEP_BYTES));
        }
        Ok(())
    }

    /// Whether there is nobody to wait for: the segment has one copy, and its holders have answered or are retired.
    ///
    /// One that an empty directory has replaced may only have been left unmounted.
    pub(crate) fn is_final(&self) -> bool {
        let bookie_view = self.pool.bookie_view();
        self.record.write_quorum == 1
            && self
                .silent
                .iter()
                .all(|bookie| bookie_view.is(bookie, |info| info.lifecycle == BookieLifecycle::Retired))
    }

    /// Whether an open segment may have lost entries, at its end or, where it is striped, before that.
    pub(crate) fn shows_loss(&self) -> bool {
        self.is_open_ended() || ((self.has_damage || !self.silent.is_empty()) && self.is_held.contains(&false))
    }

    /// Whether entries may have followed the last one that it found.
    fn is_open_ended(&self) -> bool {
        let (next, record) = (self.first() + self.is_held.len() as u64, self.record);
        let bookies = record.ensembles.iter().rfind(|it| it.first_entry <= next).map_or(&[][..], |it| &it.bookies);
        let stripe = Stripe::of(record, bookies.len().max(1));
        let denials =
            stripe.write_set(next).filter(|slot| bookies.get(*slot).is_some_and(|it| self.intact.contains(it))).count();
        (self.has_damage || !self.silent.is_empty()) && denials < stripe.veto()
    }

    /// The runs of entries before `end` that nobody has, and that are not yet written off.
    pub(crate) fn holes(&self, end: u64) -> Vec<Range<u64>> {
        let mut holes = Vec::<Range<u64>>::new();
        let is_held = |entry: u64| self.is_held.get((entry - self.first()) as usize) == Some(&true);
        for entry in (self.first()..end)
            .filter(|entry| !is_held(*entry) && self.record.loss_at(self.record.sequence_of(*entry)).is_none())
        {
            match holes.last_mut().filter(|hole| hole.end == entry) {
                Some(hole) => hole.end += 1,
                None => holes.push(entry..entry + 1),
            }
        }
        holes
    }

    async fn header(&self, entry: u64) -> Result<EntryHeader, LedgerError> {
        let range = ReadRange { first: entry, last: entry, bytes_max: 1, heads_only: true };
        // The survey has counted every holder's entries, whatever its share.
        Ok(gather(self.pool, self.log, &unchecked(self.record.clone()), range).await?[0].0)
    }

    /// The stamp of the entry before `entry`, which is readable or ends a loss.
    async fn stamp_before(&self, entry: u64) -> Result<Stamp, LedgerError> {
        match self.record.loss_at(self.record.before.sequence + entry) {
            _ if entry == self.first() => Ok(self.floor),
            Some(loss) => Ok(loss.last),
            None => Ok(self.header(entry - 1).await?.stamp),
        }
    }

    /// The record with every hole up to `last` written off.
    pub(crate) async fn write_off(&self, last: Stamp) -> Result<SegmentRecord, LedgerError> {
        let (end, mut record) = (self.record.first_live(last.sequence), self.record.clone());
        let holes = self.holes(end);
        if holes.len() + record.losses.len() > LOSSES_MAX {
            let reason = format!("it has {} holes, too many to record; trim the topic past it", holes.len());
            return Err(LedgerError::Unrecovered { segment: record.id, reason });
        }
        for hole in holes {
            let before = self.stamp_before(hole.start).await?;
            let last = match self.record.loss_at(self.record.sequence_of(hole.end)) {
                _ if hole.end == end => last,
                Some(next) => next.before,
                None => {
                    // The next entry's times are the latest that a lost one can have had.
                    let next = self.header(hole.end).await?;
                    Stamp { time: next.stamp.time, published_ahead: next.stamp.published_ahead, ..next.before() }
                }
            };
            record.losses.push(Loss { before, last, is_uncounted: false });
        }
        record.losses.sort_by_key(|loss| loss.before.sequence);
        Ok(record)
    }

    /// The stamp of the last entry that anybody has among the segment's first `count`.
    pub(crate) async fn last_readable(&self, count: u64) -> Result<Stamp, LedgerError> {
        let within = self.is_held.iter().take(count.saturating_sub(self.first()) as usize);
        let held = within.enumerate().filter(|(_, is_held)| **is_held).map(|(index, _)| index as u64 + 1).next_back();
        self.stamp_before(self.first() + held.unwrap_or(0)).await
    }

    /// Seals an open segment after its last readable entry, and beyond `known`, which was once committed.
    pub(crate) async fn seal(&self, known: Stamp) -> Result<SegmentRecord, LedgerError> {
        let readable = self.last_readable(u64::MAX).await?;
        let mut record = self.write_off(readable).await?;
        record.set_state(SegmentState::Sealed);
        record.last = Some(readable);
        if self.is_open_ended() {
            let sequence =
                (readable.sequence.max(known.sequence) + 1).max(record.before.sequence.saturating_add(self.reached));
            extend_to(&mut record, Stamp { sequence, ..known });
        }
        Ok(record)
    }
}

/// Nobody knows any more which bookies have their whole share, so reads ask them all and repair checks them all.
pub(crate) fn unchecked(record: SegmentRecord) -> SegmentRecord {
    SegmentRecord { lagging: record.members().into_iter().map(String::from).collect(), ..record }
}

/// Has a sealed segment end no earlier than `known`, with a loss of unknown size. No mark then has to go back.
pub(super) fn extend_to(record: &mut SegmentRecord, known: Stamp) {
    let Some(before) = record.last.filter(|last| last.sequence < known.sequence) else { return };
    // A seek by time relies on publish times that do not fall.
    let last = Stamp { published_ahead: known.published_ahead.max(before.published_ahead), ..known.raised_to(&before) };
    record.losses.push(Loss { before, last, is_uncounted: true });
    record.last = Some(last);
}

/// Tells of the losses that `record` has beyond those of `earlier`.
pub(crate) fn announce_losses(topic: &str, earlier: &SegmentRecord, record: &SegmentRecord) {
    let new: Vec<_> = record.losses.iter().filter(|loss| !earlier.losses.contains(loss)).collect();
    if !new.is_empty() {
        let messages: u64 = new.iter().map(|loss| loss.last.messages.saturating_sub(loss.before.messages)).sum();
        let may_be_more = new.iter().any(|loss| loss.is_uncounted);
        metrics::counter!("geminga_segments_with_loss_total").increment(1);
        tracing::error!(
            topic,
            segment = record.id,
            messages,
            may_be_more,
            "messages are lost: no bookie has a sound copy"
        );
    }
}
