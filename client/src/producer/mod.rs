mod batch;
mod driver;
mod queue;
mod settings;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use geminga_wire::TopicName;
use geminga_wire::units::format_size;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet};

use self::batch::Outcome;
use self::driver::Driver;
use self::queue::Queues;
pub use self::settings::{AccessMode, Compression, KeyHash, ProducerBuilder};
use crate::discovery::CONNECTING_MAX;
use crate::{Error, ErrorKind, MessageId, OutgoingMessage, Result};

/// What a message costs against the memory limit beyond its content.
const MESSAGE_OVERHEAD_BYTES: usize = 64;

fn given_up() -> Error {
    Error::new(ErrorKind::OutcomeUnknown, "the producer was stopped before it had every receipt")
}

struct ProducerCore {
    settings: ProducerBuilder,
    queues: Mutex<Queues>,
    closing: Notify,
    message_bytes_max: AtomicUsize,
}

/// Publishes to one topic, in order within each partition. Share it between tasks in an [`Arc`].
///
/// After a lost connection it sends again what has no receipt, so a message may be stored twice unless the topic has
/// deduplication. Dropping it closes it in the background.
///
/// A message with a key goes to that key's partition. The others go to each partition in turn, a batch at a time.
///
/// ```no_run
/// # async fn example(client: geminga_client::Client) -> geminga_client::Result<()> {
/// use geminga_client::{Compression, OutgoingMessage};
///
/// let producer = client.producer("orders").compression(Compression::Lz4).create().await?;
/// let mut receipts = Vec::new();
/// for table in 0..100 {
///     receipts.push(producer.send(OutgoingMessage::new("coffee").key(table.to_string())).await?);
/// }
/// for receipt in receipts {
///     println!("stored as {}", receipt.await?);
/// }
/// producer.close().await
/// # }
/// ```
pub struct Producer {
    core: Arc<ProducerCore>,
    last_sequence_id: Option<u64>,
    supervisor: Option<JoinHandle<Result<()>>>,
}

impl Producer {
    async fn connect(settings: ProducerBuilder) -> Result<Self> {
        let topic: TopicName = settings.topic.parse()?;
        let partitions = settings.client.partitions_of(&topic).await?;
        let growing = (partitions[0] != topic).then_some(topic);
        let core = Arc::new(ProducerCore {
            settings,
            queues: Mutex::default(),
            closing: Notify::new(),
            message_bytes_max: 0.into(),
        });
        let mut drivers = JoinSet::new();
        let last_sequence_id = add_partitions(&core, partitions, &mut drivers).await?.checked_sub(1);
        let supervisor = geminga_wire::spawn(supervise(core.clone(), growing, drivers));
        Ok(Self { core, last_sequence_id, supervisor: Some(supervisor) })
    }

    /// Queues a message, waiting only while the client's memory limit is reached. If it is cancelled, or fails, nothing
    /// was queued.
    ///
    /// Await the [`Receipt`] at once for one message at a time, or keep many of them to pipeline.
    pub async fn send(&self, message: impl Into<OutgoingMessage>) -> Result<Receipt> {
        self.send_to(None, message.into()).await
    }

    /// The partition that a transaction's message goes to, with its index.
    pub(crate) fn partition_for(&self, message: &OutgoingMessage) -> (usize, TopicName) {
        let queues = self.core.queues.lock();
        let index = queues.index_for(message, &self.core.settings).unwrap_or(0);
        (index, queues.partitions[index].topic.clone())
    }

    pub(crate) async fn send_to(&self, index: Option<usize>, message: OutgoingMessage) -> Result<Receipt> {
        let settings = &self.core.settings;
        let (size, size_max) = (batch::size_of(&message), self.core.message_bytes_max.load(Ordering::Relaxed));
        if size > size_max {
            self.check_chunks(&message, size, size_max)?;
        }
        if let Some(id) = message.sequence_id.filter(|id| *id >= i64::MAX as u64) {
            return Err(Error::new(ErrorKind::Invalid, format!("the sequence id {id} is not below {}", i64::MAX)));
        }
        let memory = settings.client.reserve_memory(size + MESSAGE_OVERHEAD_BYTES).await?;
        let room = settings.batch_bytes.min(size_max).checked_sub(size);
        self.core.queues.lock().push(index, message, memory, room, settings)
    }

    fn check_chunks(&self, message: &OutgoingMessage, size: usize, size_max: usize) -> Result<()> {
        let settings = &self.core.settings;
        let (whose, limit) = match settings.client.max_message_bytes() {
            // Every chunk repeats the key and the properties.
            _ if !settings.chunking || size - message.payload.len() > size_max / 2 => ("broker", size_max),
            limit if size > limit => ("client", limit),
            _ => return Ok(()),
        };
        let reason = format!("a message of {size} bytes is over the {whose}'s limit of {}", format_size(limit as u64));
        Err(Error::new(ErrorKind::Invalid, reason))
    }

    /// The last sequence id that the broker had stored under this producer's name when it was created. `None` if there
    /// was none, or the topic has no deduplication.
    ///
    /// An application that numbers its messages goes on after it. Of several partitions it is the lowest, so that none
    /// misses a message; the others drop what they have.
    ///
    /// ```no_run
    /// # async fn example(client: geminga_client::Client, lines: Vec<String>) -> geminga_client::Result<()> {
    /// use geminga_client::OutgoingMessage;
    ///
    /// let producer = client.producer("imports").name("importer").send_timeout(None).create().await?;
    /// let done = producer.last_sequence_id().map_or(0, |last| last + 1);
    /// for (number, line) in (0..).zip(lines).skip(done as usize) {
    ///     producer.send(OutgoingMessage::new(line).sequence_id(number)).await?.await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn last_sequence_id(&self) -> Option<u64> {
        self.last_sequence_id
    }

    /// Waits until every queued message has its outcome, which is in its receipt, and disconnects.
    pub async fn close(mut self) -> Result<()> {
        let supervisor = self.supervisor.take().ok_or_else(Error::closed)?;
        drop(self);
        supervisor.await.map_err(|_| Error::closed())?
    }

    /// Like [`Producer::close`], but after `patience` it stops sending. Messages without a receipt by then may or may
    /// not be stored.
    pub async fn close_within(mut self, patience: Duration) -> Result<()> {
        let mut supervisor = self.supervisor.take().ok_or_else(Error::closed)?;
        drop(self);
        let closed = tokio::time::timeout(patience, &mut supervisor).await.inspect_err(|_| supervisor.abort());
        closed.map_err(|_| given_up())?.map_err(|_| Error::closed())?
    }
}

/// Connects to those of `partitions` that are new, and then routes to all of them at once. Returns the lowest of their
/// next sequence ids.
async fn add_partitions(
    core: &Arc<ProducerCore>,
    partitions: Vec<TopicName>,
    drivers: &mut JoinSet<Result<()>>,
) -> Result<u64> {
    let known = core.queues.lock().partitions.len();
    let new = partitions.into_iter().enumerate().skip(known);
    let mut connecting: Vec<_> = new.map(|(index, topic)| Driver::connect(core.clone(), topic, index)).collect();
    let mut connected = Vec::new();
    // The first goes alone, or two exclusive producers could each win some partitions.
    if !connecting.is_empty() {
        connected.push(connecting.remove(0).await?);
    }
    connected.extend(stream::iter(connecting).buffered(CONNECTING_MAX).try_collect::<Vec<_>>().await?);
    let lowest = connected.iter().map(Driver::next_sequence).min().unwrap_or(0);
    core.queues.lock().extend(connected.iter().map(Driver::new_queue));
    connected.into_iter().for_each(|driver| geminga_wire::spawn_in(drivers, driver.run()));
    Ok(lowest)
}

/// Adds the new partitions of a `growing` topic until the producer is closed, and waits for all of them to drain.
async fn supervise(
    core: Arc<ProducerCore>,
    growing: Option<TopicName>,
    mut drivers: JoinSet<Result<()>>,
) -> Result<()> {
    if let Some(topic) = growing {
        let client = &core.settings.client;
        let grow = async {
            loop {
                tokio::time::sleep(client.discovery_interval()).await;
                let added = async { add_partitions(&core, client.partitions_of(&topic).await?, &mut drivers).await };
                if let Err(error) = added.await {
                    tracing::debug!(%topic, %error, "the producer cannot look for new partitions");
                }
            }
        };
        tokio::select! {
            biased;
            () = core.closing.notified() => {}
            _ = grow => {}
        }
    }
    let mut outcome = Ok(());
    while let Some(ended) = drivers.join_next().await {
        outcome = outcome.and(ended.unwrap_or_else(|_| Err(Error::closed())));
    }
    outcome
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.core.queues.lock().close();
        self.core.closing.notify_one();
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").field("topic", &self.core.settings.topic).finish_non_exhaustive()
    }
}

/// Resolves to a message's id once the message is on disk. Dropping it does not take the message back.
///
/// It fails with [`ErrorKind::OutcomeUnknown`] if the message may have been stored. After any other error it was not.
/// A message that deduplication dropped has succeeded, with an id for which [`MessageId::is_duplicate`] holds.
#[derive(Debug)]
pub struct Receipt {
    outcome: Outcome,
    index: u32,
}

impl Receipt {
    /// Another that resolves with it, if its message is the first of an entry.
    pub(crate) fn for_entry(&self) -> Option<Self> {
        (self.index == 0).then(|| Self { outcome: self.outcome.clone(), index: 0 })
    }
}

impl Future for Receipt {
    type Output = Result<MessageId>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let index = self.index;
        // Under tokio's budget, joining many receipts would poll all of them again for every few that it takes.
        tokio::task::unconstrained(&mut self.outcome).poll_unpin(context).map(|outcome| {
            let id = outcome.map_err(|_| given_up())??;
            Ok(MessageId { batch: id.batch.map(|(_, size)| (index, size)), ..id })
        })
    }
}
