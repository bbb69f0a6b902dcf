use std::sync::Arc;
use std::time::Duration;

use geminga_wire::clock::{Clock, Millis};
use parking_lot::Mutex;
use tokio::time::Instant;

/// A larger step of the wall clock, or difference from a peer's, is not trusted.
pub(crate) const TOLERANCE_MS: Millis = 5000;
/// How long a new wall time must hold before it is believed: time for an operator to notice, or to pause deletion.
const PROBATION: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Now {
    pub(crate) time: Millis,
    /// No rule that rests on time may act.
    pub(crate) is_doubtful: bool,
}

/// Wall time while that can be trusted, and else the last trusted time carried on by the monotonic clock.
pub(crate) struct SteadyClock {
    wall: Arc<dyn Clock>,
    state: Mutex<State>,
}

struct State {
    trusted: Anchor,
    /// Where the wall clock last jumped to.
    jumped: Option<Anchor>,
    /// `None` until one has answered. A clock that was wrong from the start shows no jump, so only they can tell.
    peers_agree: Option<bool>,
}

#[derive(Clone, Copy)]
struct Anchor {
    wall: Millis,
    at: Instant,
}

impl Anchor {
    fn carried_to(&self, at: Instant) -> Millis {
        self.wall + (at - self.at).as_millis() as Millis
    }

    fn agrees_with(&self, later: &Self) -> bool {
        self.carried_to(later.at).abs_diff(later.wall) <= TOLERANCE_MS
    }
}

impl SteadyClock {
    pub(crate) fn new(wall: Arc<dyn Clock>) -> Self {
        let trusted = Anchor { wall: wall.now(), at: Instant::now() };
        Self { wall, state: Mutex::new(State { trusted, jumped: None, peers_agree: None }) }
    }

    pub(crate) fn wall(&self) -> Millis {
        self.wall.now()
    }

    pub(crate) fn now(&self) -> Now {
        let mut state = self.state.lock();
        let reading = Anchor { wall: self.wall.now(), at: Instant::now() };
        let steady_since = state.jumped.filter(|jumped| jumped.agrees_with(&reading));
        let has_held = steady_since.is_some_and(|jumped| reading.at - jumped.at >= PROBATION);
        let is_vouched_for = state.peers_agree == Some(true);
        if state.trusted.agrees_with(&reading) || (has_held && is_vouched_for) {
            if state.jumped.take().is_some() {
                tracing::info!("the clock is trusted again");
            }
            state.trusted = reading;
            return Now { time: reading.wall, is_doubtful: !is_vouched_for };
        }
        let time = state.trusted.carried_to(reading.at);
        if steady_since.is_none() {
            tracing::warn!(
                by_ms = reading.wall as i64 - time as i64,
                "the clock jumped; nothing expires for ten minutes"
            );
            state.jumped = Some(reading);
        }
        Now { time, is_doubtful: true }
    }

    pub(crate) fn set_peers_agree(&self, agree: bool) {
        if self.state.lock().peers_agree.replace(agree) != Some(agree) && !agree {
            tracing::warn!("this clock disagrees with most bookies'; nothing expires until they agree");
        }
    }
}

#[cfg(test)]
mod tests {
    use geminga_wire::clock::SimulatedClock;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_jump_is_doubted_until_it_has_held_or_is_undone() {
        let wall = Arc::new(SimulatedClock::starting_at(1_000_000));
        let clock = SteadyClock::new(wall.clone());
        clock.set_peers_agree(true);
        wall.jump(-900_000);
        assert_eq!(clock.now(), Now { time: 1_000_000, is_doubtful: true });
        wall.jump(900_000);
        assert_eq!(clock.now(), Now { time: 1_000_000, is_doubtful: false });

        wall.jump(5_000_000);
        assert!(clock.now().is_doubtful);
        tokio::time::advance(PROBATION / 2).await;
        assert_eq!(clock.now(), Now { time: 1_300_000, is_doubtful: true });
        tokio::time::advance(PROBATION / 2).await;
        assert_eq!(clock.now(), Now { time: 6_600_000, is_doubtful: false });
    }
}
