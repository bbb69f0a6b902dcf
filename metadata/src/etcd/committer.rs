//! Sends commits. Those that queue up behind the ones in flight go as one, each under its own guards.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::{BoxFuture, join_all};
use geminga_wire::Task;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::CALL_TIMEOUT;
use super::batch::{Batch, nest};
use super::failure::Failure;
use super::keyspace::Keyspace;
use super::router::Router;
use crate::{Error, Revision, Txn};

const IN_FLIGHT_MAX: usize = 4;
const QUEUED_MAX: usize = 100_000;

type Outcome = Result<Revision, Error>;

struct PendingCommit {
    txn: Txn,
    deadline: Instant,
    caller: oneshot::Sender<Outcome>,
}

pub(super) struct Committer {
    jobs: mpsc::Sender<PendingCommit>,
    dispatcher: Arc<Task>,
}

impl Committer {
    pub(super) fn start(router: Arc<Router>, keyspace: Keyspace) -> Self {
        let (jobs, queue) = mpsc::channel(QUEUED_MAX);
        let sender = Arc::new(Sender { router, keyspace, is_full: AtomicBool::new(false) });
        Self { jobs, dispatcher: Arc::new(Task::spawn(sender.dispatch(queue))) }
    }

    pub(super) fn commit(&self, txn: Txn) -> BoxFuture<'static, Outcome> {
        let (deadline, (caller, outcome)) = (Instant::now() + CALL_TIMEOUT, oneshot::channel());
        let queued = txn.check().and_then(|()| {
            let is_crowded = |_| Error::Unavailable("too many requests are waiting".into());
            self.jobs.try_send(PendingCommit { txn, deadline, caller }).map_err(is_crowded)
        });
        let dispatcher = self.dispatcher.clone();
        Box::pin(async move {
            let _dispatcher = dispatcher;
            queued?;
            timeout_at(deadline, outcome).await.ok().and_then(Result::ok).unwrap_or(Err(Failure::silent().into()))
        })
    }
}

struct Sender {
    router: Arc<Router>,
    keyspace: Keyspace,
    /// Most releases do not count nested writes against the quota, so a full etcd is sent none.
    is_full: AtomicBool,
}

impl Sender {
    async fn dispatch(self: Arc<Self>, mut queue: mpsc::Receiver<PendingCommit>) {
        let (room, mut held_over) = (Arc::new(Semaphore::new(IN_FLIGHT_MAX)), None);
        while let Ok(place) = room.clone().acquire_owned().await {
            let mut next = match held_over.take() {
                Some(job) => Some(job),
                None => queue.recv().await,
            };
            if next.is_none() {
                return;
            }
            let (mut batch, mut jobs) = (Batch::default(), Vec::new());
            while let Some(job) = next {
                if Instant::now() < job.deadline {
                    let must_wait = !jobs.is_empty() && self.is_full.load(Ordering::Relaxed);
                    if must_wait || !batch.try_add(&job.txn) {
                        held_over = Some(job);
                        break;
                    }
                    jobs.push(job);
                }
                next = queue.try_recv().ok();
            }
            let sender = self.clone();
            geminga_wire::spawn(async move {
                sender.send(jobs).await;
                drop(place);
            });
        }
    }

    async fn send(&self, jobs: Vec<PendingCommit>) {
        let together = if jobs.len() > 1 { self.together(&jobs).await } else { None };
        let outcomes = match together {
            Some(outcomes) => outcomes,
            None => join_all(jobs.iter().map(|job| self.alone(&job.txn))).await,
        };
        for (job, outcome) in jobs.into_iter().zip(outcomes) {
            let _ = job.caller.send(outcome);
        }
    }

    /// `None` if nothing was written, since a shared guard failed or etcd refused the whole, as for one's ended lease.
    async fn together(&self, jobs: &[PendingCommit]) -> Option<Vec<Outcome>> {
        let whole = nest(jobs.iter().map(|job| self.keyspace.transaction(&job.txn)).collect());
        let failure = match self.router.write(&whole).await {
            Ok(response) if !response.guards_held => return None,
            Ok(response) => {
                let nested = response.steps.iter().filter_map(|step| step.nested.as_ref());
                let outcomes: Vec<_> = nested.map(|own| outcome(own.guards_held, response.header.revision)).collect();
                if outcomes.len() == jobs.len() {
                    return Some(outcomes);
                }
                Failure::broken("the answer does not fit the request")
            }
            Err(Failure::Refused(_) | Failure::NoSuchLease) => return None,
            Err(failure) => failure,
        };
        Some(vec![Err(failure.into()); jobs.len()])
    }

    async fn alone(&self, txn: &Txn) -> Outcome {
        let response = self.router.write(&self.keyspace.transaction(txn)).await;
        match &response {
            Err(full @ Failure::Full) if !self.is_full.swap(true, Ordering::Relaxed) => {
                tracing::error!("etcd takes no writes: {full}");
            }
            Ok(_) if txn.has_put() => self.is_full.store(false, Ordering::Relaxed),
            _ => {}
        }
        let response = response?;
        outcome(response.guards_held, response.header.revision)
    }
}

fn outcome(guards_held: bool, revision: Revision) -> Outcome {
    if guards_held { Ok(revision) } else { Err(Error::Conflict) }
}
