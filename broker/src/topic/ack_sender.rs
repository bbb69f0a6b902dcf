//! Sends one other cluster what the topic's replicated subscriptions have acknowledged.
//!
//! It stays owed, and stored with the cursor, until that cluster has stored it. A second copy does no harm.

use std::collections::BTreeSet;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use geminga_ledger::{CursorId, ManagedLog, Peer, Ticket};
use geminga_wire::Backoff;
use geminga_wire::clock::Millis;
use geminga_wire::pulsar::acks::AckSet;
use tokio::time::Instant;

use super::TopicContext;
use crate::replication::{AckLink, ReplicationError};

/// Each call costs the other cluster a write to metadata.
const INTERVAL: Duration = Duration::from_millis(500);
const CALLS_MAX: usize = 64;
const ROUND_BYTES_MAX: usize = 1 << 20;
const IDLE_TIME: Duration = Duration::from_secs(60);
/// For how long replicas wait to hear that the cluster still has the subscriptions.
const CHECK_PATIENCE: Duration = Duration::from_secs(10);

struct Page {
    cursor: CursorId,
    subscription: String,
    acks: AckSet,
    start: Option<AckSet>,
    /// When it was all that was owed.
    complete_at: Option<Millis>,
}

/// It waits until the cursors are stored. Were this broker to forget an acknowledgement that the other cluster has taken,
/// no consumer's acknowledgement there would send it back.
struct Round {
    link: AckLink,
    pages: Vec<Page>,
    tickets: Vec<Ticket>,
}

impl Round {
    async fn send(self) -> Arrival {
        let Self { link, pages, .. } = self;
        let share = async |page: Page| match link.is_to_pulsar() {
            true => (page, Ok(true)),
            false => {
                let answer = link.share(&page.subscription, &page.acks, page.start.as_ref()).await;
                (page, answer)
            }
        };
        Arrival::Answers(join_all(Vec::from_iter(pages.into_iter().map(share))).await)
    }
}

enum Arrival {
    Link(Result<AckLink, ReplicationError>),
    /// Each with whether the cluster has the subscription.
    Answers(Vec<(Page, Result<bool, ReplicationError>)>),
}

pub(super) struct AckSender {
    link: Option<AckLink>,
    round: Option<Round>,
    waiting: Option<BoxFuture<'static, Arrival>>,
    arrival: Option<Arrival>,
    next_round: Instant,
    /// Those after it come first in the next round.
    last_served: Option<CursorId>,
    backoff: Backoff,
    error: Option<ReplicationError>,
    /// `None` until the cluster has been reached.
    is_pulsar: Option<bool>,
    /// The subscriptions that a Pulsar has yet to be told of.
    unannounced: Vec<String>,
    /// Those that the cluster may have lost, and since when.
    unchecked: (BTreeSet<CursorId>, Instant),
}

/// Each replicated subscription, with what the cluster lacks of it.
pub(super) fn peers_in<'a>(
    log: &'a ManagedLog,
    cluster: &'a str,
) -> impl Iterator<Item = (CursorId, &'a str, &'a Peer)> {
    log.cursors().filter_map(move |(id, name, _)| Some((id, name, log.cursor(id)?.sharing()?.peers().get(cluster)?)))
}

impl AckSender {
    pub(super) fn new() -> Self {
        Self {
            link: None,
            round: None,
            waiting: None,
            arrival: None,
            next_round: Instant::now(),
            last_served: None,
            backoff: Backoff::from_millis(50, 1000),
            error: None,
            is_pulsar: None,
            unannounced: Vec::new(),
            unchecked: (BTreeSet::new(), Instant::now()),
        }
    }

    pub(super) fn error(&self) -> Option<&ReplicationError> {
        self.error.as_ref()
    }

    pub(super) fn is_to_pulsar(&self) -> bool {
        self.is_pulsar == Some(true)
    }

    pub(super) fn take_unannounced(&mut self) -> Vec<String> {
        std::mem::take(&mut self.unannounced)
    }

    /// Replicas wait meanwhile, since the cluster might delete them before it has the subscription that needs them.
    pub(super) fn is_introducing(&self, cluster: &str, log: &ManagedLog) -> bool {
        !matches!(self.error, Some(ReplicationError::Refused(_) | ReplicationError::Mismatch(_)))
            && peers_in(log, cluster).any(|(id, _, peer)| peer.start().is_some() || self.is_unchecked(id))
    }

    /// The cluster may have been reinstalled, or its topic deleted, since it last took acknowledgements.
    pub(super) fn check_all(&mut self, cluster: &str, log: &mut ManagedLog) {
        self.unchecked = (peers_in(log, cluster).map(|(id, ..)| id).collect(), Instant::now());
        if !self.unchecked.0.is_empty() {
            self.next_round = self.next_round.min(Instant::now());
            log.wake_within(Duration::ZERO);
        }
    }

    fn is_unchecked(&self, id: CursorId) -> bool {
        self.unchecked.0.contains(&id) && self.unchecked.1.elapsed() < CHECK_PATIENCE
    }

    fn is_due(&self, id: CursorId, peer: &Peer) -> bool {
        peer.has_news() || (peer.is_served() && self.is_unchecked(id))
    }

    /// Returns whether anything has arrived.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(Poll::Ready(arrival)) = self.waiting.as_mut().map(|waiting| waiting.poll_unpin(cx)) else {
            return false;
        };
        (self.waiting, self.arrival) = (None, Some(arrival));
        true
    }

    pub(super) fn tick(&mut self) {
        self.link.take_if(|_| self.next_round.elapsed() >= IDLE_TIME);
    }

    pub(super) fn serve(&mut self, cluster: &str, services: &TopicContext, log: &mut ManagedLog) {
        match self.arrival.take() {
            Some(Arrival::Link(Ok(link))) => (self.is_pulsar, self.link) = (Some(link.is_to_pulsar()), Some(link)),
            Some(Arrival::Link(Err(error))) => self.fail(error, cluster, services, log),
            Some(Arrival::Answers(answers)) => self.take_answers(answers, cluster, services, log),
            None => {}
        }
        match CHECK_PATIENCE.saturating_sub(self.unchecked.1.elapsed()) {
            Duration::ZERO => self.unchecked.0.clear(),
            left if !self.unchecked.0.is_empty() => log.wake_within(left),
            _ => {}
        }
        if let Some(round) = self.round.take_if(|round| round.tickets.iter().all(|ticket| log.is_durable(*ticket))) {
            self.waiting = Some(round.send().boxed());
        }
        // Snapshots for a Pulsar have to begin before there is anything to tell it.
        if !peers_in(log, cluster).any(|(id, _, peer)| self.is_due(id, peer) || self.is_pulsar.is_none()) {
            self.error = None;
            return;
        } else if self.waiting.is_some() || self.round.is_some() {
            return;
        }
        let now = Instant::now();
        match self.link.clone().filter(AckLink::is_usable) {
            _ if now < self.next_round => log.wake_within(self.next_round - now),
            Some(link) => self.begin_round(link, cluster, log),
            None => {
                let opening = AckLink::open(services.remotes.clone(), cluster.into(), log.topic().clone());
                self.waiting = Some(opening.map(Arrival::Link).boxed());
            }
        }
    }

    fn begin_round(&mut self, link: AckLink, cluster: &str, log: &mut ManagedLog) {
        let mut due = Vec::from_iter(peers_in(log, cluster).filter(|(id, _, peer)| self.is_due(*id, peer)));
        let served = due.partition_point(|(id, ..)| Some(*id) <= self.last_served);
        due.rotate_left(served);
        let mut is_all = due.len() <= CALLS_MAX;
        due.truncate(CALLS_MAX);
        let bytes_max = link.bytes_max().min(ROUND_BYTES_MAX / due.len().max(1));
        let pages = Vec::from_iter(due.into_iter().map(|(cursor, name, peer)| {
            let acks = peer.owed().page(bytes_max);
            let complete_at = (acks.len() == peer.owed().len()).then(|| log.now());
            is_all &= complete_at.is_some();
            Page { cursor, subscription: name.into(), acks, start: peer.start().cloned(), complete_at }
        }));
        self.last_served = pages.last().map(|page| page.cursor);
        self.next_round = Instant::now() + if is_all { INTERVAL } else { Duration::ZERO };
        let with_acks = pages.iter().filter(|page| !page.acks.is_empty() && !link.is_to_pulsar());
        let tickets = Vec::from_iter(with_acks.map(|page| log.cursor_control().ticket_for(page.cursor)));
        self.round = Some(Round { link, pages, tickets });
        log.wake_within(Duration::ZERO);
    }

    fn take_answers(
        &mut self,
        answers: Vec<(Page, Result<bool, ReplicationError>)>,
        cluster: &str,
        services: &TopicContext,
        log: &mut ManagedLog,
    ) {
        let mut failure = None;
        for (Page { cursor, subscription, acks, start, complete_at }, answer) in answers {
            match answer {
                Ok(true) => {
                    self.unchecked.0.remove(&cursor);
                    log.positions().confirm(cursor, cluster, &acks, start.is_some(), complete_at);
                    self.unannounced.extend(start.filter(|_| self.is_to_pulsar()).map(|_| subscription));
                }
                Ok(false) => log.positions().introduce_again(cursor, cluster),
                Err(error) => failure = Some(error),
            }
        }
        // The cursors have changed, and have to be stored.
        log.wake_within(Duration::ZERO);
        match failure {
            Some(error) => self.fail(error, cluster, services, log),
            None => {
                self.error = None;
                self.backoff.reset();
            }
        }
    }

    fn fail(&mut self, error: ReplicationError, cluster: &str, services: &TopicContext, log: &ManagedLog) {
        if self.error.is_none() && services.context.may_log() {
            tracing::warn!(topic = %log.topic(), cluster, %error, "subscriptions are not replicated for now");
        }
        metrics::counter!("geminga_replication_errors_total").increment(1);
        self.next_round = self.next_round.max(Instant::now() + self.backoff.next_delay());
        (self.link, self.error) = (None, Some(error));
    }
}
