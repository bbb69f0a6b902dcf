//! What consumers and readers share: a prefetch queue, and for each topic or partition a task that keeps it filled.

mod chunks;
mod dead_letter;
mod decode;
mod driver;
mod intake;
mod partition;
mod state;
mod transactional;
mod window;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use geminga_wire::Task;
use geminga_wire::pulsar::commands::SubType;
use parking_lot::Mutex;
use tokio::sync::oneshot;

pub use self::dead_letter::DeadLetter;
use self::driver::Driver;
use self::state::State;
pub(crate) use self::transactional::TransactionalAcks;
use crate::discovery::{CONNECTING_MAX, Found, Topics};
use crate::id::Origin;
use crate::{Client, Error, ErrorKind, Event, MessageId, Result, Start};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) client: Client,
    pub(crate) topics: Topics,
    /// `None` for a reader.
    pub(crate) subscription: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) kind: SubType,
    pub(crate) key_ranges: Option<Vec<RangeInclusive<u16>>>,
    pub(crate) priority: u16,
    pub(crate) start: Start,
    pub(crate) read_compacted: bool,
    pub(crate) is_replicated: bool,
    pub(crate) prefetch: u32,
    pub(crate) prefetch_bytes: usize,
    /// The first delay, and the longest.
    pub(crate) nack_backoff: (Duration, Duration),
    pub(crate) dead_letter: Option<DeadLetter>,
}

impl Settings {
    pub(crate) fn new(client: Client, topics: Topics, subscription: Option<&str>, start: Start) -> Self {
        Self {
            client,
            topics,
            subscription: subscription.map(Into::into),
            name: None,
            kind: SubType::Exclusive,
            key_ranges: None,
            priority: 0,
            start,
            read_compacted: false,
            is_replicated: false,
            prefetch: 1000,
            prefetch_bytes: 64 << 20,
            nack_backoff: (Duration::ZERO, Duration::ZERO),
            dead_letter: None,
        }
    }

    fn is_reader(&self) -> bool {
        self.subscription.is_none()
    }

    fn is_embedded(&self) -> bool {
        self.client.embedding().is_some()
    }

    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.kind, SubType::Shared | SubType::KeyShared)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Order {
    Seek(Start),
    SeekTime(u64),
    /// Answered once the acknowledgements so far are durable.
    Flush,
    LastMessageId,
    Unsubscribe,
    Close,
}

type Orders = (Order, oneshot::Sender<Result<Option<MessageId>>>);

struct ReceiverCore {
    settings: Settings,
    state: Mutex<State>,
}

pub(crate) struct Receiver {
    core: Arc<ReceiverCore>,
    discovery: Option<Task>,
}

fn invalid<T>(reason: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Invalid, reason))
}

impl Receiver {
    pub(crate) async fn connect(settings: Settings) -> Result<Self> {
        let (found, start) = (settings.topics.find(&settings.client).await?, settings.start);
        match start.id() {
            Some(id) if id.is_duplicate() => return invalid("a duplicate's receipt names no message to start from"),
            Some(_) if found.len() > 1 => {
                return invalid(
                    "a reader that starts from a message reads one partition; name it as TOPIC-partition-N",
                );
            }
            _ => {}
        }
        let can_grow = settings.topics.can_grow(&found);
        // Should one topic fail, dropping this closes the others.
        let mut receiver = Self { core: Arc::new(ReceiverCore { settings, state: Mutex::default() }), discovery: None };
        open_partitions(&receiver.core, found, start).try_collect::<()>().await?;
        receiver.discovery = can_grow.then(|| Task::spawn(discover(receiver.core.clone())));
        Ok(receiver)
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.core.settings
    }

    pub(crate) fn poll_event(&self, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        let mut state = self.core.state.lock();
        let polled = state.poll_event(context, &self.core.settings);
        state.charge(&self.core.settings);
        polled
    }

    pub(crate) fn take_failure(&self, context: &mut Context<'_>) -> Option<Error> {
        self.core.state.lock().take_failure(context)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.core.state.lock().has_ended(&self.core.settings)
    }

    pub(crate) fn ack(&self, mut id: MessageId) {
        match self.core.state.lock().partition_of(&mut id) {
            Some(partition) => partition.ack(&id),
            None => tracing::warn!("an acknowledgement of {id} is ignored: {}", foreign()),
        }
    }

    pub(crate) fn ack_cumulative(&self, mut id: MessageId) -> Result<()> {
        self.core.state.lock().partition_of(&mut id).map(|partition| partition.ack_cumulative(id)).ok_or_else(foreign)
    }

    pub(crate) fn nack(&self, mut id: MessageId) {
        let mut state = self.core.state.lock();
        if state.partition_of(&mut id).is_some() {
            state.nack(id, &self.core.settings);
        }
    }

    /// Has it carried out on every topic, or on the one that it names, and returns the first failure.
    pub(crate) async fn order(&self, order: Order) -> Result<Option<MessageId>> {
        if matches!(order, Order::Close | Order::Unsubscribe) {
            self.discovery.iter().for_each(Task::stop);
        }
        let mut drivers: Vec<_> = {
            let mut state = self.core.state.lock();
            match order {
                Order::Seek(Start::At(mut id) | Start::After(mut id)) => {
                    vec![state.partition_of(&mut id).ok_or_else(foreign)?.orders.clone().ok_or_else(Error::closed)?]
                }
                Order::LastMessageId if state.partitions.len() > 1 => {
                    return invalid("each topic and partition has a last message of its own; ask a reader of one");
                }
                _ => state.partitions.values().filter_map(|partition| partition.orders.clone()).collect(),
            }
        };
        // A topic that has failed for good has said so in the stream, and must not fail the others' orders.
        if !drivers.iter().all(|driver| driver.is_closed()) {
            drivers.retain(|driver| !driver.is_closed());
        }
        let outcomes = join_all(drivers.into_iter().map(|driver| async move {
            let (sender, outcome) = oneshot::channel();
            driver.send((order, sender)).await.map_err(|_| Error::closed())?;
            outcome.await.map_err(|_| Error::closed())?
        }));
        outcomes.await.into_iter().try_fold(None, |_, outcome| outcome)
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let mut state = self.core.state.lock();
        state.is_closed = true;
        state.partitions.values_mut().for_each(|partition| partition.orders = None);
    }
}

fn foreign() -> Error {
    Error::new(ErrorKind::Invalid, "the id names no message of the topics that are being read")
}

/// Connects to those of `found` that are new.
fn open_partitions(
    core: &Arc<ReceiverCore>,
    mut found: Vec<Found>,
    start: Start,
) -> impl Stream<Item = Result<()>> + use<> {
    let settings = &core.settings;
    found.retain(|found| {
        let is_new = !core.state.lock().partitions.contains_key(&Origin::of(&found.topic));
        is_new && !(found.is_match && dead_letter::is_destination(settings, &found.topic))
    });
    let opening: Vec<_> = found.into_iter().map(|found| Driver::start(core.clone(), found, start)).collect();
    stream::iter(opening).buffered(CONNECTING_MAX)
}

/// What appears later is read from its beginning, since it has had messages for up to an interval.
async fn discover(core: Arc<ReceiverCore>) {
    let Settings { client, topics, .. } = &core.settings;
    loop {
        tokio::time::sleep(client.discovery_interval()).await;
        let outcomes = match topics.find(client).await {
            Ok(found) => open_partitions(&core, found, Start::Earliest).collect().await,
            Err(error) => vec![Err(error)],
        };
        for error in outcomes.into_iter().filter_map(Result::err) {
            tracing::warn!(%error, "new topics or partitions cannot be read yet");
        }
    }
}
