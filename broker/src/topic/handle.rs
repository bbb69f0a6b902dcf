//! How other tasks reach a topic: by jobs in its mailbox.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use geminga_ledger::{Blocked, LedgerError};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use super::rates::PublishGate;
use super::{Publish, Topic, TopicMetrics};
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

/// The outcome of a job that a topic has been given.
pub(crate) struct Answer<T = ()> {
    answer: oneshot::Receiver<Result<T, BrokerError>>,
    signals: Arc<Signals>,
}

impl<T> Future for Answer<T> {
    type Output = Result<T, BrokerError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = ready!(Pin::new(&mut self.answer).poll(cx));
        Poll::Ready(
            outcome.unwrap_or_else(|_| Err(self.signals.failure.get().cloned().unwrap_or(BrokerError::Unloaded))),
        )
    }
}

/// With `may_give_up`, a job that has to wait is dropped once nobody awaits its outcome.
pub(super) fn answering<T: Send + 'static>(
    mut job: impl FnMut(&mut Topic) -> Result<T, JobError> + Send + 'static,
    may_give_up: bool,
    signals: &Arc<Signals>,
) -> (TopicJob, Answer<T>) {
    let (sender, answer) = oneshot::channel();
    let (mut sender, signals) = (Some(sender), signals.clone());
    let job = move |topic: &mut Topic| {
        let outcome = match job(topic) {
            Err(JobError::Wait) => return may_give_up && sender.as_ref().is_none_or(oneshot::Sender::is_closed),
            Err(JobError::Failed(error)) => Err(error),
            Ok(output) => Ok(output),
        };
        let _ = sender.take().map(|sender| sender.send(outcome));
        true
    };
    (Box::new(job), Answer { answer, signals })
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

    /// Queues `job` behind the earlier ones.
    pub(crate) async fn submit<T: Send + 'static>(
        &self,
        job: impl FnMut(&mut Topic) -> Result<T, JobError> + Send + 'static,
    ) -> Answer<T> {
        let (job, answer) = answering(job, false, &self.signals);
        let _ = self.mailbox.send(Mail::InOrder(job)).await;
        answer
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
        let (job, answer) = answering(job, true, &self.signals);
        let _ = self.mailbox.send(Mail::Free(job)).await;
        answer.await
    }

    /// Like [`TopicHandle::look`], for a job that needs no answer and never waits.
    pub(crate) async fn tell(&self, mut job: impl FnMut(&mut Topic) + Send + 'static) {
        let job = move |topic: &mut Topic| {
            job(topic);
            true
        };
        let _ = self.mailbox.send(Mail::Free(Box::new(job))).await;
    }

    /// Waits until the topic's task is over.
    pub(crate) async fn ended(&self) -> Result<(), BrokerError> {
        self.mailbox.closed().await;
        self.signals.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) async fn unload(&self) -> Result<(), BrokerError> {
        self.tell(Topic::unload).await;
        self.ended().await
    }
}
