//! What is left when no replica can supply an entry: finding out which are readable, and writing off the rest.

use std::ops::Range;

use futures_util::future::join_all;
use geminga_bookie::records::{Loss, SegmentRecord, SegmentState};
use geminga_bookie::{BookieError, Missing, ReadRange, SegmentKey};

use super::read::gather;
use crate::{BookiePool, Head, LedgerError, Stamp};

const STEP_BYTES: u32 = 4 << 20;
/// Keeps a segment's record small.
const LOSSES_MAX: usize = 4096;

/// What a segment's holders have between them.
pub(crate) struct Survey<'a> {
    pool: &'a BookiePool,
    log: u64,
    record: &'a SegmentRecord,
    /// The fence, or the stamp before the segment's first entry if that is later.
    floor: Stamp,
    /// For each entry after `floor`.
    is_held: Vec<bool>,
    /// The members that gave no answer.
    pub(crate) silent: Vec<String>,
    /// Some member that answered cannot tell what it has lost.
    has_damage: bool,
    /// The highest count of committed entries that any was sent.
    committed: u64,
}

impl<'a> Survey<'a> {
    /// Checks every live entry on every holder. An open segment is sealed off first.
    pub(crate) async fn take(pool: &'a BookiePool, log: u64, record: &'a SegmentRecord, fence: Stamp) -> Self {
        let floor = std::cmp::max_by_key(fence, record.before, |stamp| stamp.sequence);
        let mut survey =
            Self { pool, log, record, floor, is_held: Vec::new(), silent: Vec::new(), has_damage: false, committed: 0 };
        let holders = record.holders();
        let answers = join_all(holders.iter().map(|bookie| survey.ask(bookie))).await;
        for (bookie, answer) in holders.into_iter().zip(answers) {
            let is_member = record.members().contains(&bookie);
            let Ok((is_held, missing, committed)) = answer else {
                survey.silent.extend(is_member.then(|| bookie.into()));
                continue;
            };
            survey.is_held.resize(survey.is_held.len().max(is_held.len()), false);
            survey.is_held.iter_mut().zip(is_held).for_each(|(by_any, by_this)| *by_any |= by_this);
            survey.has_damage |= is_member && missing == Missing::Unknown;
            survey.committed = survey.committed.max(committed);
        }
        survey
    }

    fn first(&self) -> u64 {
        self.record.first_live(self.floor.sequence)
    }

    async fn ask(&self, bookie: &str) -> Result<(Vec<bool>, Missing, u64), BookieError> {
        let (client, key) = (self.pool.client(bookie)?, SegmentKey { log: self.log, segment: self.record.id });
        let (committed, end) = match self.record.last {
            Some(last) => (0, self.record.first_live(last.sequence)),
            None => (client.seal_off(key).await?, u64::MAX),
        };
        let (mut is_held, mut missing, mut next) = (Vec::new(), Missing::Absent, self.first());
        while next < end {
            let held = client
                .verify(key, ReadRange { first: next, last: end - 1, bytes_max: STEP_BYTES, heads_only: false })
                .await?;
            for index in held.ids.iter().map(|id| id.saturating_sub(self.first()) as usize) {
                is_held.resize(is_held.len().max(index + 1), false);
                is_held[index] = true;
            }
            (missing, next) = (missing.max(held.missing), held.through.max(next).saturating_add(1));
        }
        Ok((is_held, missing, committed))
    }

    /// Whether there is nobody to wait for: the segment has one copy, and its holders have answered or are gone.
    pub(crate) fn is_final(&self) -> bool {
        let roster = self.pool.roster();
        self.record.write_quorum == 1 && self.silent.iter().all(|bookie| roster.is_gone(bookie))
    }

    /// Whether entries may have followed the last one that it found.
    pub(crate) fn is_open_ended(&self) -> bool {
        self.has_damage || !self.silent.is_empty()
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

    async fn head(&self, entry: u64) -> Result<Head, LedgerError> {
        let range = ReadRange { first: entry, last: entry, bytes_max: 1, heads_only: true };
        Ok(gather(self.pool, self.log, self.record, range).await?[0].0)
    }

    /// The stamp of the entry before `entry`, which is readable or ends a loss.
    async fn stamp_before(&self, entry: u64) -> Result<Stamp, LedgerError> {
        match self.record.loss_at(self.record.before.sequence + entry) {
            _ if entry == self.first() => Ok(self.floor),
            Some(loss) => Ok(loss.last),
            None => Ok(self.head(entry - 1).await?.stamp),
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
                None => self.head(hole.end).await.map(|next| Stamp { time: next.stamp.time, ..next.before() })?,
            };
            record.losses.push(Loss { before, last, is_uncounted: false });
        }
        record.losses.sort_by_key(|loss| loss.before.sequence);
        Ok(record)
    }

    /// Seals an open segment after its last readable entry, and beyond `known`, which was once committed.
    pub(crate) async fn seal(&self, known: Stamp) -> Result<SegmentRecord, LedgerError> {
        let readable = self.stamp_before(self.first() + self.is_held.len() as u64).await?;
        let mut record = self.write_off(readable).await?;
        record.set_state(SegmentState::Sealed);
        record.last = Some(readable);
        if self.is_open_ended() {
            let sequence = readable.sequence.max(known.sequence).max(record.before.sequence + self.committed) + 1;
            extend_to(&mut record, Stamp { sequence, ..known });
        }
        Ok(record)
    }
}

/// Has a sealed segment end no earlier than `known`, with a loss of unknown size. No mark then has to go back.
pub(super) fn extend_to(record: &mut SegmentRecord, known: Stamp) {
    let Some(before) = record.last.filter(|last| last.sequence < known.sequence) else { return };
    let last = Stamp {
        sequence: known.sequence,
        time: known.time.max(before.time),
        messages: known.messages.max(before.messages),
        bytes: known.bytes.max(before.bytes),
    };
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
