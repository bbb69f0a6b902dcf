//! Holds back one producer's sends under a publish rate, while the rest of its connection goes on.

use std::sync::Arc;
use std::time::Duration;

use geminga_wire::Task;
use geminga_wire::memory::{Account, Debit};
use tokio::sync::{mpsc, oneshot};

use crate::topic::{ClientHandle, PendingSend, Publish, TopicHandle};

/// How soon the sends of a producer that was closed stop taking memory, and turns.
const CLOSE_POLL: Duration = Duration::from_millis(500);

/// Dropping it drops the sends that still wait. They have no receipt, so their client sends them again.
pub(super) struct Pacer {
    /// Bounded by the debits, at which the connection stops reading.
    queue: mpsc::UnboundedSender<(Vec<PendingSend>, Debit)>,
    ended: oneshot::Receiver<()>,
    _task: Task,
}

impl Pacer {
    pub(super) fn start(topic: TopicHandle, client: Arc<ClientHandle>, in_flight: Account) -> Self {
        let ((queue, mut waiting), (on_end, ended)) =
            (mpsc::unbounded_channel::<(Vec<PendingSend>, Debit)>(), oneshot::channel());
        let watched = client.clone();
        let abandoned = async move {
            while !watched.is_closed() && !watched.peer().outbox().is_closed() {
                tokio::time::sleep(CLOSE_POLL).await;
            }
        };
        let pace = async move {
            while let Some((all, _debit)) = waiting.recv().await {
                let mut rest = all.into_iter();
                while rest.len() > 0 && !client.is_closed() {
                    let count =
                        topic.publish_gate().admit(rest.as_slice().iter().map(PendingSend::accepted_entry)).await;
                    let sends: Vec<_> = rest.by_ref().take(count).collect();
                    let budget = in_flight.take(sends.iter().map(PendingSend::cost).sum()).await;
                    topic.publish(Publish { sends, budget }).await;
                }
            }
        };
        let _task = Task::spawn(async move {
            let _on_end = on_end;
            tokio::select! {
                biased;
                () = pace => {}
                () = abandoned => {}
            }
        });
        Self { queue, ended, _task }
    }

    pub(super) fn push(&self, sends: Vec<PendingSend>, debit: Debit) {
        let _ = self.queue.send((sends, debit));
    }

    /// Waits until all its sends have reached the topic.
    pub(super) async fn finish(self) {
        let Self { queue, ended, _task } = self;
        drop(queue);
        let _ = ended.await;
    }
}
