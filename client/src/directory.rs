//! The brokers that a client knows, and how it gets an answer from them although some are dead or frozen.

use std::pin::Pin;
use std::time::Duration;

use futures_util::future::select_all;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Error, Result};
use geminga_wire::transport::url::{Scheme, parse_url};

const LEARNED_MAX: usize = 256;
/// An attempt that takes longer gets company. It is not given up, since its broker may only be busy.
const HEDGE_DELAY: Duration = Duration::from_millis(250);
const ATTEMPTS_MAX: usize = 16;

pub(crate) struct Directory {
    scheme: Scheme,
    /// Among the client's clusters, from 1.
    number: u16,
    /// The client has moved to another, so all connections to this one end.
    is_left: watch::Sender<bool>,
    /// From the client's URL.
    given: Vec<String>,
    /// It has a listener's name, so the addresses that brokers tell of are not for it.
    keeps_to_given: bool,
    /// From the latest heartbeat that named any.
    learned: Mutex<Vec<String>>,
}

impl Directory {
    pub(crate) fn new(url: &str, number: u16, keeps_to_given: bool) -> Result<Self> {
        let (scheme, given) = parse_url(url)?;
        Ok(Self {
            scheme,
            number,
            is_left: watch::Sender::new(false),
            given,
            keeps_to_given,
            learned: Mutex::default(),
        })
    }

    pub(crate) fn number(&self) -> u16 {
        self.number
    }

    pub(crate) fn leave(&self) {
        self.is_left.send_replace(true);
    }

    pub(crate) async fn left(&self) {
        // The sender is here, so this cannot fail.
        let _ = self.is_left.subscribe().wait_for(|is_left| *is_left).await;
    }

    pub(crate) fn scheme(&self) -> Scheme {
        self.scheme
    }

    pub(crate) fn given(&self) -> &[String] {
        &self.given
    }

    pub(crate) fn learn(&self, urls: &[String]) {
        let usable = urls.iter().filter_map(|url| parse_url(url).ok()).filter(|(scheme, _)| *scheme == self.scheme);
        let others = usable.flat_map(|(_, addresses)| addresses).filter(|address| !self.given.contains(address));
        *self.learned.lock() = others.take(if self.keeps_to_given { 0 } else { LEARNED_MAX }).collect();
    }

    /// All addresses, from `first` onwards if it is still one of them.
    pub(crate) fn starting_at(&self, first: Option<&str>) -> Vec<String> {
        let mut all = [&self.given[..], &self.learned.lock()[..]].concat();
        let turn = all.iter().position(|address| Some(address.as_str()) == first).unwrap_or(0);
        all.rotate_left(turn);
        all
    }
}

/// The first success, or lasting failure, of `attempts`. The next one starts when one fails or is slow.
///
/// Once `fresh` of them have started, a failure starts no other, and is returned if none is left running.
pub(crate) async fn hedge<T, F: Future<Output = Result<T>>>(
    mut attempts: impl Iterator<Item = F>,
    mut fresh: usize,
) -> Result<T> {
    let (mut running, mut failure, mut is_due) = (Vec::<Pin<Box<F>>>::new(), Error::closed(), true);
    let mut delay = std::pin::pin!(tokio::time::sleep(HEDGE_DELAY));
    loop {
        if is_due {
            running.extend(attempts.next().map(Box::pin));
            fresh = fresh.saturating_sub(1);
            delay.set(tokio::time::sleep(HEDGE_DELAY));
        }
        if running.is_empty() {
            return Err(failure);
        } else if running.len() > ATTEMPTS_MAX {
            // The oldest stays, so that an answer that is slow from every broker still arrives.
            drop(running.remove(1));
        }
        let ended = tokio::select! {
            biased;
            (outcome, index, _) = select_all(running.iter_mut()) => Some((outcome, index)),
            () = &mut delay => None,
        };
        is_due = ended.is_none() || fresh > 0;
        match ended {
            Some((Err(error), index)) if error.is_passing() => {
                drop(running.remove(index));
                failure = error;
            }
            Some((outcome, _)) => return outcome,
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::ErrorKind;

    const NEVER: u64 = 1 << 30;

    /// Each attempt ends after its milliseconds, the last repeating. Returns the outcome and when it came.
    async fn race(script: &[(u64, Result<u8, ErrorKind>)], fresh: usize) -> (Result<u8, ErrorKind>, u128) {
        let attempts = script.iter().chain(script.last().into_iter().cycle()).map(async |(millis, outcome)| {
            tokio::time::sleep(Duration::from_millis(*millis)).await;
            outcome.map_err(|kind| Error::new(kind, "scripted"))
        });
        let began = Instant::now();
        (hedge(attempts, fresh).await.map_err(|error| error.kind()), began.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn dead_and_frozen_brokers_are_passed_over() {
        let refused = Err(ErrorKind::Unavailable);
        assert_eq!(race(&[(1, refused), (NEVER, Ok(1)), (1, refused), (1, Ok(2))], 4).await, (Ok(2), 253));
        let long_freeze = [vec![(NEVER, Ok(1)); 40], vec![(1, Ok(2))]].concat();
        assert_eq!(race(&long_freeze, 2).await, (Ok(2), 10_001));
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_answer_is_waited_for() {
        assert_eq!(race(&[(20_000, Ok(1))], 2).await, (Ok(1), 20_000));
    }

    #[tokio::test(start_paused = true)]
    async fn failures_end_it_once_every_broker_was_asked_or_one_is_final() {
        let (passing, lasting) = (Err(ErrorKind::Unavailable), Err(ErrorKind::NotFound));
        assert_eq!(race(&[(1, passing)], 3).await, (passing, 3));
        assert_eq!(race(&[(1, lasting), (1, Ok(1))], 2).await, (lasting, 1));
    }
}
