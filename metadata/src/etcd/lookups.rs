//! Sends reads of one key each. Those that queue up behind the ones in flight go as one.
//!
//! A request costs etcd far more than a key does: 3.4 copies all its recent writes for each.

use std::sync::Arc;

use futures_util::future::join_all;
use geminga_wire::Task;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::timeout;

use super::CALL_TIMEOUT;
use super::failure::Failure;
use super::messages::{Action, Range, RangeResponse, Transaction, TransactionResponse};
use super::router::Router;

const IN_FLIGHT_MAX: usize = 2;
const TOGETHER_MAX: usize = 64;
const QUEUED_MAX: usize = 1024;

type Outcome = Result<RangeResponse, Failure>;
type Lookup = (Range, oneshot::Sender<Outcome>);

pub(super) struct Lookups {
    queue: mpsc::Sender<Lookup>,
    _dispatcher: Task,
}

impl Lookups {
    pub(super) fn start(router: Arc<Router>) -> Self {
        let (queue, waiting) = mpsc::channel(QUEUED_MAX);
        Self { queue, _dispatcher: Task::spawn(dispatch(router, waiting)) }
    }

    pub(super) async fn ask(&self, range: Range) -> Outcome {
        let (caller, outcome) = oneshot::channel();
        let answered = async {
            self.queue.send((range, caller)).await.ok()?;
            outcome.await.ok()
        };
        timeout(CALL_TIMEOUT, answered).await.ok().flatten().unwrap_or_else(|| Err(Failure::silent()))
    }
}

async fn dispatch(router: Arc<Router>, mut waiting: mpsc::Receiver<Lookup>) {
    let (room, mut taken) = (Arc::new(Semaphore::new(IN_FLIGHT_MAX)), Vec::new());
    while let Ok(place) = room.clone().acquire_owned().await
        && waiting.recv_many(&mut taken, TOGETHER_MAX).await > 0
    {
        let (ranges, callers): (Vec<_>, Vec<_>) = taken.drain(..).filter(|(_, caller)| !caller.is_closed()).unzip();
        let router = router.clone();
        geminga_wire::spawn(async move {
            let together = if ranges.len() > 1 { together(&router, &ranges).await } else { None };
            let outcomes = match together {
                Some(outcomes) => outcomes,
                None => join_all(ranges.iter().map(|range| router.ask(range))).await,
            };
            callers.into_iter().zip(outcomes).for_each(|(caller, outcome)| _ = caller.send(outcome));
            drop(place);
        });
    }
}

/// `None` if each may yet succeed alone. A full etcd may refuse even a transaction that only reads.
async fn together(router: &Router, ranges: &[Range]) -> Option<Vec<Outcome>> {
    let steps = ranges.iter().map(|range| Action::Read(range.clone()).into()).collect();
    match router.ask(&Transaction { guards: Vec::new(), steps }).await {
        Ok(TransactionResponse { header, steps, .. }) => {
            let reads = steps.into_iter().filter_map(|step| step.read);
            Some(Vec::from_iter(reads.map(|read| Ok(RangeResponse { header, ..read }))))
                .filter(|it| it.len() == ranges.len())
        }
        Err(Failure::Oversized | Failure::Full | Failure::Refused(_)) => None,
        Err(failure) => Some(vec![Err(failure); ranges.len()]),
    }
}
