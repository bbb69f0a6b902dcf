//! The time that policies go by, and whether it can be trusted.
//!
//! | The wall clock | Time goes by | The doubt ends when |
//! |---|---|---|
//! | Has jumped | The time before the jump | The jump is undone. Or it has held for ten minutes, and is within a day or vouched for |
//! | Started far from the last trusted time | That time, or other machines' | It is set right, or vouched for |
//! | Disagrees with most bookies' | Itself, or at a start other machines' | They agree |
//!
//! Other machines vouch for a clock, and so does a kernel that keeps it synchronised. An operator ends any doubt.

mod corrections;
mod keeper;
#[cfg(test)]
mod tests;
mod witnesses;

use std::sync::Arc;
use std::time::Duration;

use geminga_wire::clock::{Clock, Millis};
use geminga_wire::units::{DAY, SECOND, format_duration};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::corrections::Corrections;
pub(crate) use self::keeper::ClockKeeper;
pub(crate) use self::witnesses::Reading;
use self::witnesses::Witnesses;
use crate::Stamp;
use crate::model::lead::{Lead, TOLERANCE_MS};

/// How long a new wall time must hold before it is believed: time for an operator to notice, or to pause deletion.
const PROBATION: Duration = Duration::from_secs(10 * 60);
/// A clock that is further than this from the last trusted time is never believed on its own word.
const PLAUSIBLE_MS: Millis = DAY;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Now {
    pub(crate) time: Millis,
    /// No rule that rests on time may act.
    pub(crate) is_doubtful: bool,
    pub(crate) corrections: Corrections,
    pub(crate) lead: Lead,
}

impl Now {
    /// A lead is void once a later doubt has put time forward, since it may have been the clock that was behind.
    pub(crate) fn for_log(self, lead: Option<Lead>) -> Self {
        let lead = lead.filter(|lead| !self.corrections.begin_after(lead.noticed_at));
        Self { lead: lead.unwrap_or_default(), ..self }
    }

    /// What a log has to record, if its `latest` stamp lies in the future.
    pub(crate) fn lead_of(&self, latest: Millis) -> Option<Lead> {
        Lead::is_future(self.lead.real_time(latest), self.time).then_some(Lead { noticed_at: self.time, latest })
    }

    /// The time for an entry's stamp.
    pub(crate) fn stamp(&self) -> Millis {
        self.lead.stamp(self.time)
    }

    /// When the age of something that happened at `time` begins.
    pub(crate) fn counted_from(&self, time: Millis) -> Millis {
        self.corrections.apply(time, self.time)
    }

    /// The same, for an entry.
    pub(crate) fn appended_at(&self, stamp: &Stamp) -> Millis {
        self.counted_from(self.appended_no_sooner_than(stamp))
    }

    /// An entry that was stamped during a doubt counts as young as it can be. This is how old it can be.
    pub(crate) fn appended_no_sooner_than(&self, stamp: &Stamp) -> Millis {
        self.lead.real_time(stamp.time)
    }
}

/// Why a clock is not trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// By this many milliseconds.
    Jumped(i64),
    /// It started this many milliseconds after the last trusted time.
    Started(i64),
    Contradicted,
    Unwitnessed,
}

impl std::fmt::Display for Doubt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let span = |millis: i64| format_duration(millis.unsigned_abs() / SECOND * SECOND);
        match *self {
            Self::Jumped(by) => write!(f, "has jumped {} by {}", if by < 0 { "back" } else { "ahead" }, span(by)),
            Self::Started(by) => {
                write!(f, "is {} {} the last trusted time", span(by), if by < 0 { "before" } else { "after" })
            }
            Self::Contradicted => f.write_str("disagrees with most bookies' clocks"),
            Self::Unwitnessed => f.write_str("has not been compared with any bookie's yet"),
        }
    }
}

/// Wall time while that can be trusted, and else the last trusted time carried on by the monotonic clock.
pub(crate) struct SteadyClock {
    wall: Arc<dyn Clock>,
    state: Mutex<State>,
}

struct State {
    /// What time goes by.
    basis: Anchor,
    /// `None` while that is the wall clock.
    apart: Option<Apart>,
    witnesses: Witnesses,
    is_contradicted: bool,
    /// An operator's word outweighs the witnesses', until the clock jumps.
    is_confirmed: bool,
    /// The trusted time that was stored at the start, until the clock has been trusted once.
    started_after: Option<Millis>,
    corrections: Corrections,
}

#[derive(Clone, Copy)]
struct Apart {
    /// No stamp of this doubt is earlier.
    since: Millis,
    /// Where the wall clock last jumped to, or began.
    wall: Anchor,
    /// Another machine or broker has the time of the basis.
    is_backed: bool,
}

#[derive(Clone, Copy)]
struct Anchor {
    wall: Millis,
    at: Instant,
}

impl Anchor {
    fn carried_to(&self, at: Instant) -> Millis {
        let (later, earlier) = (at.saturating_duration_since(self.at), self.at.saturating_duration_since(at));
        self.wall.saturating_add(later.as_millis() as Millis).saturating_sub(earlier.as_millis() as Millis)
    }

    fn agrees_with(&self, other: &Self) -> bool {
        self.carried_to(other.at).abs_diff(other.wall) <= TOLERANCE_MS
    }
}

fn is_plausible_start(last_trusted: Millis, time: Millis) -> bool {
    (last_trusted.saturating_sub(TOLERANCE_MS)..=last_trusted.saturating_add(PLAUSIBLE_MS)).contains(&time)
}

/// What the keeper has to store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ClockTrust {
    Trusted,
    /// Stamps are right, or nothing better is known.
    Doubted,
    /// Stamps from this time on may be too early.
    Behind(Millis),
    /// The wall clock may be believed, once stamps from this time on are corrected.
    Believable(Millis),
}

impl State {
    /// Takes in the wall clock's time, and returns the time to go by.
    fn follow(&mut self, reading: Anchor) -> Millis {
        let is_undone = self.started_after.is_none() && self.basis.agrees_with(&reading);
        match &mut self.apart {
            None if self.basis.agrees_with(&reading) => self.basis = reading,
            None => {
                self.apart = Some(Apart { since: self.basis.wall + 1, wall: reading, is_backed: false });
                self.is_confirmed = false;
            }
            Some(_) if is_undone => (self.apart, self.basis) = (None, reading),
            Some(apart) if !apart.wall.agrees_with(&reading) => apart.wall = reading,
            Some(_) => {}
        }
        self.basis.carried_to(reading.at).max(self.apart.map_or(0, |apart| apart.since))
    }

    fn is_doubtful(&self) -> bool {
        self.apart.is_some() || (!self.is_confirmed && (self.is_contradicted || self.witnesses.is_empty()))
    }

    /// A clock that was wrong from the start shows no jump, so only other machines can tell the time.
    fn borrow_time(&mut self, reading: Anchor) {
        // Of two clocks, either may be the wrong one.
        if let Some((theirs, 2..)) = self.witnesses.consensus()
            && self.started_after.is_some()
            && self.is_contradicted
        {
            let since = self.apart.map_or(theirs.wall, |apart| apart.since.min(theirs.wall));
            self.basis = theirs;
            self.apart = Some(Apart { since, wall: reading, is_backed: true });
        }
    }
}

impl SteadyClock {
    fn new(wall: Arc<dyn Clock>, last_trusted: Millis) -> Self {
        let reading = Anchor { wall: wall.now(), at: Instant::now() };
        let apart = (!is_plausible_start(last_trusted, reading.wall)).then_some(Apart {
            since: last_trusted + 1,
            wall: reading,
            is_backed: false,
        });
        let state = State {
            basis: Anchor { wall: apart.map_or(reading.wall, |apart| apart.since), ..reading },
            apart,
            witnesses: Witnesses::default(),
            is_contradicted: false,
            is_confirmed: false,
            started_after: Some(last_trusted),
            corrections: Corrections::default(),
        };
        Self { wall, state: Mutex::new(state) }
    }

    pub(crate) fn wall(&self) -> Millis {
        self.wall.now()
    }

    /// Under the state's lock, so that readings come in order.
    fn read(&self) -> Anchor {
        Anchor { wall: self.wall.now(), at: Instant::now() }
    }

    pub(crate) fn time(&self) -> Millis {
        let mut state = self.state.lock();
        state.follow(self.read())
    }

    pub(crate) fn now(&self) -> Now {
        let mut state = self.state.lock();
        let time = state.follow(self.read());
        Now { time, is_doubtful: state.is_doubtful(), corrections: state.corrections, lead: Lead::default() }
    }

    pub(crate) fn doubt(&self) -> Option<Doubt> {
        let mut state = self.state.lock();
        let reading = self.read();
        let by = reading.wall as i64 - state.follow(reading) as i64;
        state.is_doubtful().then_some(match state.apart {
            Some(_) if state.started_after.is_none() => Doubt::Jumped(by),
            _ if state.is_contradicted => Doubt::Contradicted,
            Some(_) => Doubt::Started(by),
            None => Doubt::Unwitnessed,
        })
    }

    /// Silence does not overturn what was heard last.
    pub(crate) fn hear(&self, readings: Vec<Reading>) {
        let mut state = self.state.lock();
        let reading = self.read();
        state.follow(reading);
        if !readings.is_empty() {
            state.witnesses = Witnesses::new(self.wall.host(), readings);
        }
        state.is_contradicted = state.witnesses.contradict(&reading);
        state.borrow_time(reading);
        if !state.is_doubtful() {
            state.started_after = None;
        }
    }

    /// `news` is a trusted time that another broker has just stored.
    fn trust(&self, news: Option<Millis>) -> ClockTrust {
        let state = &mut *self.state.lock();
        let reading = self.read();
        let time = state.follow(reading);
        let is_doubtful = state.is_doubtful();
        let Some(apart) = &mut state.apart else {
            return if is_doubtful { ClockTrust::Doubted } else { ClockTrust::Trusted };
        };
        let agrees = |time: Millis| time.abs_diff(reading.wall) <= TOLERANCE_MS;
        let is_vouched_for =
            state.witnesses.vouching_for(&reading) > 0 || self.wall.synchronised_time().is_some_and(agrees);
        let is_believable = match state.started_after {
            Some(last_trusted) => is_vouched_for || is_plausible_start(last_trusted, reading.wall),
            None => {
                reading.at - apart.wall.at >= PROBATION
                    && (is_vouched_for || time.abs_diff(reading.wall) <= PLAUSIBLE_MS)
            }
        };
        let is_unopposed = !state.witnesses.is_empty() && !state.witnesses.contradict(&reading);
        if (is_believable || news.is_some_and(agrees)) && is_unopposed {
            return ClockTrust::Believable(apart.since);
        }
        if let Some(news) = news.filter(|news| news + TOLERANCE_MS >= time) {
            apart.is_backed = true;
            if state.started_after.is_some() && news > time {
                state.basis = Anchor { wall: news, ..reading };
            }
        }
        let is_backed = apart.is_backed || state.witnesses.vouching_for(&state.basis) > 0;
        if is_backed { ClockTrust::Doubted } else { ClockTrust::Behind(apart.since) }
    }

    /// The first time that a stamp of the present doubt can have.
    pub(crate) fn apart_since(&self) -> Option<Millis> {
        self.state.lock().apart.map(|apart| apart.since)
    }

    fn correct(&self, corrections: Corrections) {
        self.state.lock().corrections = corrections;
    }

    /// Goes by the wall clock from now on, as it stood at `reading`.
    fn believe(&self, reading: Anchor, is_confirmed: bool) {
        let mut state = self.state.lock();
        state.basis = reading;
        state.apart = None;
        state.started_after = None;
        state.is_confirmed |= is_confirmed;
        state.is_contradicted = state.witnesses.contradict(&reading);
    }
}
