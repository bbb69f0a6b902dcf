mod batch;
mod driver;

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use geminga_wire::units::format_size;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use self::batch::{Batch, Outcome};
use self::driver::Driver;
use crate::{Client, Error, ErrorKind, MessageId, OutgoingMessage, Result};

/// What a message costs against the memory limit beyond its content.
const MESSAGE_OVERHEAD_BYTES: usize = 64;

/// The settings of a [`Producer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ProducerBuilder {
    client: Client,
    topic: String,
    name: Option<String>,
    batch_bytes: usize,
    send_timeout: Option<Duration>,
}

impl ProducerBuilder {
    pub(crate) fn new(client: Client, topic: &str) -> Self {
        Self {
            client,
            topic: topic.into(),
            name: None,
            batch_bytes: 512 << 10,
            send_timeout: Some(Duration::from_secs(30)),
        }
    }

    /// A name that no other connected producer of the topic may have. By default the broker makes one up.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How large a batch may grow: 512 KiB by default, and 0 for an entry a message.
    ///
    /// A batch holds what piled up while earlier ones were in flight. No message waits on a timer.
    pub fn batch_bytes(self, batch_bytes: usize) -> Self {
        Self { batch_bytes, ..self }
    }

    /// How long a message may go without a receipt, across reconnections: 30 s by default, and `None` for ever.
    pub fn send_timeout(self, send_timeout: Option<Duration>) -> Self {
        Self { send_timeout, ..self }
    }

    /// Connects the producer.
    pub async fn create(self) -> Result<Producer> {
        let shared = Arc::new(Shared::default());
        let (client, batch_bytes) = (self.client.clone(), self.batch_bytes);
        let driver = Driver::connect(self, shared.clone()).await?;
        Ok(Producer { client, batch_bytes, shared, driver: Some(geminga_wire::spawn(driver.run())) })
    }
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    /// Wakes the driver.
    bell: Notify,
    message_bytes_max: AtomicUsize,
}

#[derive(Default)]
struct Queue {
    /// Only the last may still grow.
    batches: VecDeque<Batch>,
    is_closing: bool,
}

/// Publishes to one topic, in order.
///
/// After a lost connection it sends again what has no receipt, so a message may be stored twice. Dropping it closes
/// it in the background.
pub struct Producer {
    client: Client,
    batch_bytes: usize,
    shared: Arc<Shared>,
    driver: Option<JoinHandle<Result<()>>>,
}

impl Producer {
    /// Queues a message, waiting only while the client's memory limit is reached.
    ///
    /// Await the [`Receipt`] at once for one message at a time, or keep many of them to pipeline.
    pub async fn send(&self, message: impl Into<OutgoingMessage>) -> Result<Receipt> {
        let message = message.into();
        let (size, size_max) = (batch::size_of(&message), self.shared.message_bytes_max.load(Ordering::Relaxed));
        if size > size_max {
            let reason =
                format!("a message of {size} bytes is over the broker's limit of {}", format_size(size_max as u64));
            return Err(Error::new(ErrorKind::Invalid, reason));
        }
        let cost = (size + MESSAGE_OVERHEAD_BYTES).min(self.client.0.memory_limit) as u32;
        let memory = self.client.0.memory.clone().acquire_many_owned(cost).await.map_err(|_| Error::closed())?;

        let (mut queue, limit) = (self.shared.queue.lock(), self.batch_bytes.min(size_max));
        if let Some(batch) = queue.batches.back_mut().filter(|batch| batch.has_room_for(size, limit)) {
            return Ok(batch.add(&message, memory));
        }
        let (batch, receipt) = Batch::starting_with(message, memory, size < limit);
        queue.batches.push_back(batch);
        self.shared.bell.notify_one();
        Ok(receipt)
    }

    /// Waits until every queued message has its outcome, which is in its receipt, and disconnects.
    pub async fn close(mut self) -> Result<()> {
        let driver = self.driver.take().ok_or_else(Error::closed)?;
        drop(self);
        driver.await.map_err(|_| Error::closed())?
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.shared.queue.lock().is_closing = true;
        self.shared.bell.notify_one();
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").finish_non_exhaustive()
    }
}

/// Resolves to a message's id once the message is on disk. Dropping it does not take the message back.
#[derive(Debug)]
pub struct Receipt {
    outcome: Outcome,
    index: u32,
}

impl Future for Receipt {
    type Output = Result<MessageId>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let index = self.index;
        self.outcome.poll_unpin(context).map(|outcome| {
            let (position, size) =
                outcome.map_err(|_| Error::new(ErrorKind::OutcomeUnknown, "the runtime has shut down"))??;
            Ok(MessageId { position, batch: size.map(|size| (index, size)) })
        })
    }
}
