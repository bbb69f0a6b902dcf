//! The one decision behind deletion, `explain` and `--dry-run`. It is pure: it reads its input and changes nothing.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use geminga_wire::clock::Millis;
use geminga_wire::deletion::{Cause, HoldReason};
use geminga_wire::policy::{InactiveMode, QuotaAction, Retention};
use geminga_wire::units::{MIB, MINUTE, SECOND};

use crate::Amount;
use crate::clock::Now;
use crate::model::chunks;
use crate::model::outcome::Release;
use crate::model::stamps::{MissingHeader, PAGE_HEADERS, StampIndex};
use crate::policy::Rules;
use crate::{Cursor, Stamp};

/// Slack that programs written for Pulsar lean on. Neither outranks hard retention.
#[derive(Clone, Copy, Debug)]
pub struct Allowances {
    /// What stays where no retention is set at any level.
    pub grace_time: Millis,
    pub grace_bytes: u64,
    /// A connected reader holds unread entries until they are this old.
    pub reader_hold: Millis,
}

impl Default for Allowances {
    fn default() -> Self {
        Self { grace_time: 10 * MINUTE, grace_bytes: 256 * MIB, reader_hold: 10 * SECOND }
    }
}

pub(crate) struct RetentionInput<'a> {
    /// `None` if they are unreadable.
    pub(crate) rules: Option<&'a Rules>,
    pub(crate) allowances: Allowances,
    pub(crate) stamps: &'a StampIndex,
    /// Entries whose headers cannot be had for now. A rule that needs one waits, and the others go on.
    pub(crate) unreadable: Vec<RangeInclusive<u64>>,
    pub(crate) fence: Stamp,
    pub(crate) end: Stamp,
    /// The last entry before an open transaction's first. Only force goes beyond it, and then aborts that.
    pub(crate) stable: Option<Stamp>,
    pub(crate) releases: &'a [Release],
    /// With the replicators.
    pub(crate) subscriptions: Vec<&'a Cursor>,
    /// The marks of connected readers, and whether each holds entries of any age.
    pub(crate) readers: Vec<(Stamp, bool)>,
    /// The last entry that a compacted view covers, if the topic is compacted.
    pub(crate) compacted_through: Option<Stamp>,
    /// The lowest mark that a crash could bring back.
    pub(crate) durable_floor: Option<Stamp>,
    /// An operator's order to delete through a stamp, whatever holds it.
    pub(crate) order: Option<(Stamp, Cause)>,
    /// When the topic's last client left. `None` while it has one.
    pub(crate) idle_since: Option<Millis>,
    pub(crate) now: Now,
}

#[derive(Debug, Default)]
pub(crate) struct Decision {
    /// In the order in which to apply them.
    pub(crate) moves: Vec<Move>,
    /// The subscriptions to delete, by index.
    pub(crate) expired: Vec<usize>,
    /// Where the fence belongs, once the moves are durable.
    pub(crate) candidate: Stamp,
    /// Where it may go now.
    pub(crate) safe: Stamp,
    /// What lets the fence reach the candidate, if that is ahead of it.
    pub(crate) cause: Option<Cause>,
    /// Binding one first.
    pub(crate) holds: Vec<Hold>,
    /// When time alone next changes the answer.
    pub(crate) next_due: Option<Millis>,
    /// The topic is to be deleted.
    pub(crate) is_inactive: bool,
    /// The unreadable headers that rules are waiting for.
    pub(crate) awaited: Vec<MissingHeader>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Move {
    pub(crate) subscription: usize,
    pub(crate) through: Stamp,
    pub(crate) cause: Cause,
    pub(crate) loss: Amount,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Hold {
    pub(crate) reason: HoldReason,
    /// Of the subscription or reader.
    pub(crate) index: usize,
    /// It holds everything after this.
    pub(crate) after: Stamp,
}

pub(crate) fn decide(input: &RetentionInput<'_>) -> Result<Decision, MissingHeader> {
    let marks = input.subscriptions.iter().map(|cursor| Some(Stamp::later(cursor.mark(), input.fence))).collect();
    let mut round = Round { input, marks, decision: Decision::default(), has_doubted: false, walked: BTreeSet::new() };
    let acting = input.rules.filter(|rules| !rules.is_paused());

    // What goes whatever holds it, with each limit that says so.
    let mut forced = Vec::new();
    if let Some(rules) = acting {
        round.expire_subscriptions(rules);
        round.unless_unreadable((), |round| round.apply_ttl(rules))?;
        round.unless_unreadable((), |round| round.evict(rules))?;
    }
    for retention in input.rules.into_iter().flat_map(Rules::hard_retentions) {
        for (through, cause) in round.limits(retention)? {
            let spared = round.spare_unfinished(through)?;
            forced.push((spared, cause));
            // However long a message is waited for, its chunks outlast a limit on time only by the usual wait.
            if let Some(time) = retention.time_ms.filter(|_| spared != through && cause == Cause::HardRetentionTime) {
                let time = time.saturating_add(chunks::PATIENCE.as_millis() as Millis);
                forced.push((round.unless_unreadable(spared, |round| round.older_than(spared, time))?, cause));
            }
        }
    }
    let is_held = input.rules.is_some_and(Rules::is_held);
    match is_held {
        true => round.hold(HoldReason::LegalHold, 0, input.fence),
        false => forced.extend(input.order),
    }
    for (through, cause) in &forced {
        round.move_all(*through, *cause, |_| true);
    }

    let mut released_by = Vec::new();
    match acting {
        Some(rules) => released_by = round.hold_for_retention(rules)?,
        None => round.hold(HoldReason::DeletionPaused, 0, input.fence),
    }
    round.hold_for_cursors()?;
    let floor = round.hold_for_chunks(forced.iter().map(|(through, _)| *through).fold(input.fence, Stamp::later))?;
    let Round { mut decision, has_doubted, marks, .. } = round;
    let unheld = decision.holds.iter().map(|hold| hold.after).fold(input.end, Stamp::earlier);
    decision.candidate = forced.iter().map(|(through, _)| *through).fold(unheld, Stamp::later);
    let floor = forced.iter().map(|(through, _)| *through).fold(floor, Stamp::later);
    let lowest = input.durable_floor.into_iter().chain([floor]).fold(decision.candidate, Stamp::earlier);
    decision.safe = Stamp::later(input.fence, lowest);
    if decision.candidate.sequence > input.fence.sequence {
        let limits = if decision.candidate.sequence > unheld.sequence { &forced } else { &released_by };
        decision.cause =
            limits.iter().find(|(through, _)| through.sequence >= decision.candidate.sequence).map(|(_, cause)| *cause);
    }

    decision.holds.iter_mut().for_each(|hold| hold.after = Stamp::later(hold.after, decision.candidate));
    if has_doubted {
        decision.holds.push(Hold { reason: HoldReason::DoubtfulClock, index: 0, after: decision.candidate });
    }
    if decision.safe.sequence < decision.candidate.sequence {
        decision.holds.push(Hold { reason: HoldReason::CursorNotDurable, index: 0, after: decision.safe });
    }
    decision.holds.retain(|hold| hold.after.sequence < input.end.sequence);
    decision.holds.sort_by_key(|hold| (hold.after.sequence, hold.reason));
    if let Some(rules) = acting.filter(|_| !is_held) {
        let left = marks.iter().zip(&input.subscriptions).filter(|(mark, it)| mark.is_some() && !it.is_replicator());
        judge_inactivity(input, rules, left.count(), &mut decision);
    }
    Ok(decision)
}

/// The last entry before all messages that are unfinished at `stamp`.
fn before_unfinished(stamps: &StampIndex, fence: Stamp, end: Stamp, stamp: Stamp) -> Result<Stamp, MissingHeader> {
    match if stamp.sequence < end.sequence { stamp.unfinished_from } else { end.unfinished_from } {
        first if first == 0 || first > stamp.sequence => Ok(stamp),
        first if first <= fence.sequence + 1 => Ok(fence),
        first => stamps.header(first - 1).map(|header| header.stamp),
    }
}

/// Spares the messages that are unfinished at `through`, unless that would keep one that has to go.
pub(crate) fn forced_cut(
    stamps: &StampIndex,
    fence: Stamp,
    end: Stamp,
    through: Stamp,
) -> Result<Stamp, MissingHeader> {
    let whole = before_unfinished(stamps, fence, end, through)?;
    Ok(if whole.messages == through.messages { whole } else { through })
}

/// A topic goes only once its fence is at its end, so this never takes a message.
fn judge_inactivity(input: &RetentionInput<'_>, rules: &Rules, subscriptions: usize, decision: &mut Decision) {
    let Some((rule, idle_since)) =
        rules.applied().values.inactive_topics.filter(|rule| rule.enabled).zip(input.idle_since)
    else {
        return;
    };
    if input.fence.sequence == input.end.sequence
        && (subscriptions == 0 || rule.mode == InactiveMode::DeleteWhenSubscriptionsCaughtUp)
    {
        decision.is_inactive =
            decision.has_come(input.now.counted_from(idle_since).saturating_add(rule.idle_ms), input.now);
    }
}

impl Decision {
    /// Whether `time` has surely come. If not, the next look is no later than that.
    fn has_come(&mut self, time: Millis, now: Now) -> bool {
        let has_come = time <= now.time && !now.is_doubtful;
        if !has_come {
            let due = if now.is_doubtful { time.max(now.time + 10 * SECOND) } else { time };
            self.next_due = Some(self.next_due.map_or(due, |next| next.min(due)));
        }
        has_come
    }
}

struct Round<'a> {
    input: &'a RetentionInput<'a>,
    /// Each subscription's mark after the moves so far. `None` once it has expired.
    marks: Vec<Option<Stamp>>,
    decision: Decision,
    /// A rule of age applies, and the clock is not trusted.
    has_doubted: bool,
    /// The pages in which subscriptions have passed delayed entries. They must be few enough to stay in memory.
    walked: BTreeSet<u64>,
}

impl Round<'_> {
    /// Whether what happened at `time` is surely `age` old.
    fn has_aged(&mut self, time: Millis, age: Millis) -> bool {
        let now = self.input.now;
        self.has_doubted |= now.is_doubtful;
        self.decision.has_come(now.counted_from(time).saturating_add(age), now)
    }

    /// `meanwhile` is as far as the rule surely goes.
    fn unless_unreadable<T>(
        &mut self,
        meanwhile: T,
        rule: impl FnOnce(&mut Self) -> Result<T, MissingHeader>,
    ) -> Result<T, MissingHeader> {
        match rule(self) {
            Err(missing) if self.input.unreadable.iter().any(|range| range.contains(&missing.0)) => {
                self.decision.awaited.push(missing);
                self.decision.has_come(self.input.now.time + 2 * SECOND, self.input.now);
                Ok(meanwhile)
            }
            outcome => outcome,
        }
    }

    fn is_older_than(&self, age: Millis) -> impl Fn(&Stamp) -> bool + use<> {
        let now = self.input.now;
        move |stamp| !now.is_doubtful && now.appended_at(stamp).saturating_add(age) <= now.time
    }

    /// The last entry after `from` that is at least `age` old, or `from`.
    fn older_than(&mut self, from: Stamp, age: Millis) -> Result<Stamp, MissingHeader> {
        let RetentionInput { stamps, end, now, .. } = *self.input;
        let boundary = stamps.last_where(from, end, self.is_older_than(age))?;
        if boundary.sequence < end.sequence {
            self.has_aged(now.appended_at(&stamps.header(boundary.sequence + 1)?.stamp), age);
        }
        Ok(boundary)
    }

    /// The last entry after `from` that has at least `bytes` behind it, or `from`.
    fn outside_newest(&self, from: Stamp, bytes: u64) -> Result<Stamp, MissingHeader> {
        let RetentionInput { stamps, end, .. } = *self.input;
        stamps.last_where(from, end, |stamp| end.bytes - stamp.bytes >= bytes)
    }

    fn spare_unfinished(&mut self, through: Stamp) -> Result<Stamp, MissingHeader> {
        let RetentionInput { stamps, fence, end, .. } = *self.input;
        self.unless_unreadable(through, |_| forced_cut(stamps, fence, end, through))
    }

    fn slowest_mark(&self) -> Stamp {
        self.marks.iter().flatten().copied().fold(self.input.end, Stamp::earlier)
    }

    fn move_one(&mut self, subscription: usize, through: Stamp, cause: Cause) {
        let cursor = self.input.subscriptions[subscription];
        if let Some(mark) = self.marks[subscription].as_mut().filter(|mark| mark.sequence < through.sequence) {
            self.decision.moves.push(Move {
                subscription,
                through,
                cause,
                loss: cursor.unacked_between(mark, &through),
            });
            *mark = cursor.mark_after(through);
        }
    }

    fn move_all(&mut self, through: Stamp, cause: Cause, is_subject: impl Fn(&Stamp) -> bool) {
        for subscription in 0..self.marks.len() {
            if self.marks[subscription].as_ref().is_some_and(&is_subject) {
                self.move_one(subscription, through, cause);
            }
        }
    }

    fn expire_subscriptions(&mut self, rules: &Rules) {
        let Some(expiry) = rules.applied().values.subscription_expiry_ms.filter(|expiry| *expiry > 0) else { return };
        for (index, cursor) in self.input.subscriptions.iter().enumerate() {
            // A replicated one may be in use in another cluster.
            let is_exempt = cursor.is_replicator() || cursor.is_replicated();
            if !is_exempt && cursor.idle_since().is_some_and(|since| self.has_aged(since, expiry)) {
                self.marks[index] = None;
                self.decision.expired.push(index);
            }
        }
    }

    fn apply_ttl(&mut self, rules: &Rules) -> Result<(), MissingHeader> {
        let Some(ttl) = rules.ttl() else { return Ok(()) };
        let subject = self.input.subscriptions.iter().enumerate().filter(|(_, cursor)| !cursor.is_replicator());
        let slowest = subject.clone().filter_map(|(index, _)| self.marks[index]).fold(self.input.end, Stamp::earlier);
        let expired = self.older_than(slowest, ttl)?;
        let expired = self.before_live_release(slowest, self.readable(expired), ttl)?;
        for (index, cursor) in subject {
            let Some(mark) = self.marks[index].filter(|mark| mark.sequence < expired.sequence) else { continue };
            if self.has_aged(cursor.last_seek(), ttl) {
                let through = self.before_live_delay(cursor, mark, expired, ttl)?;
                self.move_one(index, through, Cause::Ttl);
            }
        }
        Ok(())
    }

    fn readable(&self, stamp: Stamp) -> Stamp {
        self.input.stable.map_or(stamp, |stable| stable.earlier(stamp))
    }

    /// `expired`, or the entry before the first one after `from` whose TTL began later, at a transaction's end.
    fn before_live_release(&mut self, from: Stamp, expired: Stamp, ttl: Millis) -> Result<Stamp, MissingHeader> {
        let overlaps =
            |release: &&Release| release.through > from.sequence && release.before.sequence < expired.sequence;
        for release in self.input.releases.iter().filter(overlaps) {
            if !self.has_aged(release.time, ttl) {
                let surely = self.older_than(from.later(release.before), ttl.saturating_add(release.wait))?;
                if surely.sequence < release.through {
                    return Ok(surely.earlier(expired));
                }
            }
        }
        Ok(expired)
    }

    /// `expired`, or the entry before the first one after `from` whose TTL began later, at its due time.
    fn before_live_delay(
        &mut self,
        cursor: &Cursor,
        mut from: Stamp,
        expired: Stamp,
        ttl: Millis,
    ) -> Result<Stamp, MissingHeader> {
        let RetentionInput { stamps, now, .. } = *self.input;
        let (pages_max, mut page) = (stamps.search_pages() / 4, None);
        loop {
            if from.delayed >= expired.delayed || from.sequence >= expired.sequence {
                return Ok(expired);
            }
            let mut before = from;
            if stamps.header(from.sequence + 1)?.stamp.delayed == from.delayed {
                before = stamps.last_where(from, expired, |stamp| stamp.delayed <= from.delayed)?;
            }
            let next = stamps.header(before.sequence + 1)?;
            if !cursor.is_acked(next.stamp.sequence) && !self.has_aged(next.due, ttl) {
                return Ok(before);
            }
            from = cursor.mark_after(next.stamp);
            let reached = from.sequence / PAGE_HEADERS as u64;
            if page.replace(reached) != Some(reached) && !self.walked.contains(&reached) {
                if self.walked.len() >= pages_max {
                    self.decision.next_due = Some(now.time);
                    return Ok(Stamp::earlier(from, expired));
                }
                self.walked.insert(reached);
            }
        }
    }

    fn evict(&mut self, rules: &Rules) -> Result<(), MissingHeader> {
        let end = self.input.end;
        let nine_tenths = |limit: u64| limit - limit.div_ceil(10);
        if let Some((limit, QuotaAction::ConsumerBacklogEviction)) = rules.size_quota() {
            let (slowest, is_over) = (self.slowest_mark(), |mark: &Stamp| end.bytes - mark.bytes >= limit);
            if slowest.sequence < end.sequence && is_over(&slowest) {
                let last_over = self.outside_newest(slowest, nine_tenths(limit) + 1)?;
                let through = self.spare_unfinished(self.input.stamps.header(last_over.sequence + 1)?.stamp)?;
                self.move_all(self.readable(through), Cause::SizeQuota, |mark| is_over(mark));
            }
        }
        if let Some((limit, QuotaAction::ConsumerBacklogEviction)) = rules.age_quota() {
            let slowest = self.slowest_mark();
            let over = self.older_than(slowest, limit)?;
            if over.sequence > slowest.sequence {
                let through = self.older_than(over, nine_tenths(limit))?;
                let through = self.spare_unfinished(through)?;
                self.move_all(self.readable(through), Cause::AgeQuota, |mark| mark.sequence < over.sequence);
            }
        }
        Ok(())
    }

    /// How far each of a retention's limits lets go.
    fn limits(&mut self, retention: Retention) -> Result<Vec<(Stamp, Cause)>, MissingHeader> {
        let RetentionInput { fence, end, .. } = *self.input;
        if retention.time_ms == Some(0) {
            return Ok(vec![(end, Cause::NoRetention)]);
        }
        let (by_time, by_size) = if retention.hard {
            (Cause::HardRetentionTime, Cause::HardRetentionSize)
        } else {
            (Cause::RetentionTime, Cause::RetentionSize)
        };
        let mut limits = Vec::new();
        if let Some(time) = retention.time_ms {
            let passed = self.input.stamps.last_landmark_where(fence, end, self.is_older_than(time));
            limits.push((self.unless_unreadable(passed, |round| round.older_than(fence, time))?, by_time));
        }
        if let Some(size) = retention.size_bytes {
            let passed = self.input.stamps.last_landmark_where(fence, end, |stamp| end.bytes - stamp.bytes >= size);
            limits.push((self.unless_unreadable(passed, |round| round.outside_newest(fence, size))?, by_size));
        }
        Ok(limits)
    }

    fn hold(&mut self, reason: HoldReason, index: usize, after: Stamp) {
        self.decision.holds.push(Hold { reason, index, after });
    }

    fn hold_for_retention(&mut self, rules: &Rules) -> Result<Vec<(Stamp, Cause)>, MissingHeader> {
        let Allowances { grace_time, grace_bytes, .. } = self.input.allowances;
        let (reason, limits) = match rules.applied().values.retention {
            Some(retention) => (HoldReason::Retention, self.limits(retention)?),
            None => {
                let limits =
                    self.limits(Retention::new(Some(std::time::Duration::from_millis(grace_time)), Some(grace_bytes)))?;
                (HoldReason::Grace, limits.into_iter().map(|(through, _)| (through, Cause::GraceOver)).collect())
            }
        };
        self.hold(reason, 0, limits.iter().map(|(through, _)| *through).fold(self.input.fence, Stamp::later));
        Ok(limits)
    }

    fn hold_for_cursors(&mut self) -> Result<(), MissingHeader> {
        let RetentionInput { fence, allowances, ref readers, .. } = *self.input;
        for (index, cursor) in self.input.subscriptions.iter().enumerate() {
            if let Some(mark) = self.marks[index] {
                self.hold(
                    if cursor.is_replicator() { HoldReason::Replication } else { HoldReason::Subscription },
                    index,
                    mark,
                );
            }
        }
        if let Some(stable) = self.input.stable {
            self.hold(HoldReason::Transaction, 0, stable);
        }
        if let Some(through) = self.input.compacted_through {
            self.hold(HoldReason::Compaction, 0, Stamp::later(through, fence));
        }
        if let Some(slowest) = readers.iter().map(|(mark, _)| *mark).reduce(Stamp::earlier) {
            let from = slowest.later(fence);
            let too_old = self.unless_unreadable(from, |round| round.older_than(from, allowances.reader_hold))?;
            for (index, (mark, holds_all)) in readers.iter().enumerate() {
                self.hold(HoldReason::Reader, index, mark.later(if *holds_all { from } else { too_old }));
            }
        }
        Ok(())
    }

    /// Keeps the first chunks of the messages that are held or unfinished. Returns the same for the durable floor.
    fn hold_for_chunks(&mut self, forced: Stamp) -> Result<Stamp, MissingHeader> {
        let RetentionInput { stamps, fence, end, durable_floor, now, .. } = *self.input;
        let unheld = self.decision.holds.iter().map(|hold| hold.after).fold(end, Stamp::earlier);
        let mut before = |stamp: Stamp| match before_unfinished(stamps, fence, end, stamp) {
            // What goes whatever holds it must not wait for a bookie.
            Err(_) if stamp.sequence <= forced.sequence => Ok(fence),
            found => self.unless_unreadable(fence, |_| found),
        };
        let (whole, floor) = (before(unheld)?, before(durable_floor.unwrap_or(end))?);
        if whole.sequence < unheld.sequence {
            self.hold(HoldReason::ChunkedMessage, 0, whole);
        }
        if end.unfinished_from > 0 {
            // Soon enough to keep the topic open, since the wait for the message starts over with each owner.
            self.decision.has_come(now.time + 10 * SECOND, now);
        }
        Ok(floor)
    }
}
