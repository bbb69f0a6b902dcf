//! How other tasks reach a topic: by jobs in its mailbox.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use geminga_ledger::{Blocked, LedgerError, Ticket};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use super::rates::PublishGate;
use super::{Ending, Publish, Topic, TopicMetrics};
use crate::base::BrokerError;

/// Why a job has no result.
pub(crate) enum JobError {
    /// It is run again once the topic has made progress, so it must not have changed anything.
    Wait,
    Failed(BrokerError),
}

impl From<Blocked> for JobError {
    fn from(blocked: Blocked) -> Self {
        match blocked {
            Blocked::Wait => Self::Wait,
            Blocked::Failed(error) => error.into(),
        }
    }
}

impl From<LedgerError> for JobError {
    fn from(error: LedgerError) -> Self {
        Self::Failed(error.into())
    }
}

impl From<BrokerError> for JobError {
    fn from(error: BrokerError) -> Self {
        Self::Failed(error)
    }
}

/// Returns whether it is done.
pub(super) type TopicJob = Box<dyn FnMut(&mut Topic) -> bool + Send>;

pub(super) enum Mail {
    Publish(Publish),
    /// Runs after all earlier ones are done.
    InOrder(TopicJob),
    /// Waits for no other job, and no other waits for it.
    Free(TopicJob),
}

#[derive(Clone)]
pub(crate) struct TopicHandle {
    pub(super) mailbox: mpsc::Sender<Mail>,
    pub(super) signals: Arc<Signals>,
}

#[derive(Default)]
pub(super) struct Signals {
    pub(super) policies_changed: Notify,
    /// Why the topic did not open, or did not close in good order.
    pub(super) failure: OnceLock<BrokerError>,
    pub(super) activity: Activity,
    pub(super) metrics: Mutex<Option<TopicMetrics>>,
    pub(super) publish_gate: Arc<PublishGate>,
}

/// What a topic adds to its broker's load.
#[derive(Default)]
pub(super) struct Activity {
    pub(super) has_clients: AtomicBool,
    /// Published and delivered since this was last set to 0.
    pub(super) bytes: AtomicU64,
}

fn answering<T: Send + 'static>(
    mut job: impl FnMut(&mut Topic) -> Result<T, JobError> + Send + 'static,
) -> (TopicJob, oneshot::Receiver<Result<T, BrokerError>>) {
    let (sender, answer) = oneshot::channel();
    let mut sender = Some(sender);
    let job = move |topic: &mut Topic| {
        let outcome = match job(topic) {
            Err(JobError::Wait) => return false,
            Err(JobError::Failed(error)) => Err(error),
            Ok(output) => Ok(output),
        };
        let _ = sender.take().map(|sender| sender.send(outcome));
        true
    };
    (Box::new(job), answer)
}

impl TopicHandle {
    /// As of the topic's last tick, or `None` while it opens.
    pub(crate) fn metrics(&self) -> Option<TopicMetrics> {
        *self.signals.metrics.lock()
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.signals, &other.signals)
    }

    pub(crate) fn publish_gate(&self) -> &PublishGate {
        &self.signals.publish_gate
    }

    pub(crate) fn reread_policies(&self) {
        self.signals.policies_changed.notify_one();
    }

    /// Waits for room in the mailbox, not for the outcome. A closed topic has told its producers.
    pub(crate) async fn publish(&self, publish: Publish) {
        let _ = self.mailbox.send(Mail::Publish(publish)).await;
    }

    /// Queues `job` behind the earlier ones. The future that it returns gives the outcome.
    pub(crate) async fn submit<T: Send + 'static, J: FnMut(&mut Topic) -> Result<T, JobError> + Send + 'static>(
        &self,
        job: J,
    ) -> impl Future<Output = Result<T, BrokerError>> + use<T, J> {
        let (job, answer) = answering(job);
        let _ = self.mailbox.send(Mail::InOrder(job)).await;
        self.clone().outcome(answer)
    }

    /// Runs `job` on the topic's task, in order with the other changes.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        job: impl FnMut(&mut Topic) -> Result<T, JobError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        self.submit(job).await.await
    }

    /// Runs a `job` whose order does not matter.
    pub(crate) async fn look<T: Send + 'static>(
        &self,
        job: impl FnMut(&mut Topic) -> Result<T, JobError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        let (job, answer) = answering(job);
        let _ = self.mailbox.send(Mail::Free(job)).await;
        self.clone().outcome(answer).await
    }

    /// Like [`TopicHandle::look`], for a job that needs no answer and never waits.
    pub(crate) async fn tell(&self, mut job: impl FnMut(&mut Topic) + Send + 'static) {
        let job = move |topic: &mut Topic| {
            job(topic);
            true
        };
        let _ = self.mailbox.send(Mail::Free(Box::new(job))).await;
    }

    async fn outcome<T>(self, answer: oneshot::Receiver<Result<T, BrokerError>>) -> Result<T, BrokerError> {
        answer.await.unwrap_or_else(|_| Err(self.signals.failure.get().cloned().unwrap_or(BrokerError::Unloaded)))
    }

    pub(crate) async fn durable(&self, tickets: Vec<Ticket>) -> Result<(), BrokerError> {
        if tickets.is_empty() {
            return Ok(());
        }
        self.look(
            move |topic| {
                if tickets.iter().all(|ticket| topic.log.is_durable(*ticket)) { Ok(()) } else { Err(JobError::Wait) }
            },
        )
        .await
    }

    /// The same for an order to delete, which a legal hold may yet overtake.
    pub(crate) async fn durable_unless_held(&self, tickets: Vec<Ticket>) -> Result<(), BrokerError> {
        self.look(move |topic| match tickets.iter().all(|ticket| topic.log.is_durable(*ticket)) {
            true => Ok(()),
            false => Err(topic
                .check_unheld()
                .err()
                .filter(|_| !topic.log.is_moving_fence())
                .map_or(JobError::Wait, Into::into)),
        })
        .await
    }

    /// Waits until the topic's task is over.
    pub(crate) async fn ended(&self) -> Result<(), BrokerError> {
        self.mailbox.closed().await;
        self.signals.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) async fn unload(&self) -> Result<(), BrokerError> {
        self.tell(|topic| topic.end(Ending::Unload)).await;
        self.ended().await
    }
}
