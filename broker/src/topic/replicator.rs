//! Sends a topic's own messages to one other cluster, in order, and moves its cursor as they are confirmed.
//!
//! After any failure it starts again from the cursor. The other cluster drops what it has already.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use geminga_ledger::{Entry, Fetched, ManagedLog, ReadLane, Replication, Stamp};
use geminga_wire::Backoff;
use geminga_wire::admin::Rate;
use geminga_wire::pulsar::Payload;
use geminga_wire::pulsar::markers::Marker;
use geminga_wire::pulsar::replica::{ReplicaMetadata, Source};
use tokio::time::Instant;

use super::TopicContext;
use super::ack_sender::AckSender;
use super::meters::Count;
use super::rates::Bucket;
use crate::replication::{RemoteProducer, ReplicationError};

/// What may be without a receipt. It fills a link of 80 MB/s with a round trip of 100 ms.
const WINDOW_ENTRIES: usize = 8192;
const WINDOW_BYTES: u64 = 8 << 20;
const OUTBOX_BYTES_MAX: usize = 2 << 20;
/// So that a long backlog does not keep the topic from its other work.
const ENTRIES_PER_TURN: usize = 1024;
const SCHEMAS_MAX: usize = 1024;
const PRODUCERS_MAX: usize = 256;
const MARKERS_MAX: usize = 1024;
/// Without a receipt for so long, the producer is closed: as idle, or else as stuck.
const PATIENCE: Duration = Duration::from_secs(60);

/// The other cluster's number for a version of this one's. A number is given anew once the schemas are deleted by force,
/// so this holds only for the entries that there were when it was asked for, and for their producers' later ones.
struct Translation {
    theirs: Bytes,
    through: u64,
    producers: BTreeSet<String>,
}

impl Translation {
    fn for_entry(&mut self, sequence: u64, producer: &str) -> Option<Bytes> {
        let is_known = self.producers.contains(producer);
        if !is_known && sequence <= self.through && self.producers.len() < PRODUCERS_MAX {
            self.producers.insert(producer.into());
        }
        (is_known || sequence <= self.through).then(|| self.theirs.clone())
    }
}

/// What a wait ends with.
enum Arrival {
    Producer(RemoteProducer),
    /// With this cluster's version.
    Schema(Bytes, Translation),
    Nothing,
}

struct Sent {
    /// It, or the last of the entries after it that stay here. A marker has none of its own.
    through: Option<Stamp>,
    count: Count,
    /// An update, which is sent again unless it gets a receipt.
    update: Option<Box<Marker>>,
}

pub(super) struct Replicator {
    pub(super) of: Replication,
    pub(super) producer: Option<RemoteProducer>,
    pub(super) acks: AckSender,
    /// The producer has been opened since the last turn.
    has_new_producer: bool,
    /// Each goes out after the entry with its sequence number.
    markers: VecDeque<(u64, Marker)>,
    bucket: Option<Bucket>,
    /// How many entries up to `sent_through` are known to be no messages of this cluster's own.
    foreign_run: u32,
    /// Nothing is sent meanwhile.
    waiting: Option<BoxFuture<'static, Result<Arrival, ReplicationError>>>,
    failure: Option<ReplicationError>,
    /// The last entry that was sent or passed over, since the last failure.
    pub(super) sent_through: u64,
    window: VecDeque<Sent>,
    window_bytes: u64,
    /// How many at the window's front have their receipts.
    receipts: usize,
    heard_at: Instant,
    schemas: BTreeMap<Bytes, Translation>,
    backoff: Backoff,
    pub(super) out: Count,
    pub(super) out_samples: [Count; 2],
}

impl Replicator {
    pub(super) fn new(of: Replication) -> Self {
        Self {
            of,
            producer: None,
            acks: AckSender::new(),
            has_new_producer: false,
            markers: VecDeque::new(),
            bucket: None,
            foreign_run: 0,
            waiting: None,
            failure: None,
            sent_through: 0,
            window: VecDeque::new(),
            window_bytes: 0,
            receipts: 0,
            heard_at: Instant::now(),
            schemas: BTreeMap::new(),
            backoff: Backoff::from_millis(50, 3000),
            out: Count::default(),
            out_samples: Default::default(),
        }
    }

    /// Takes in what has arrived, and returns whether there was anything. [`Replicator::serve`] acts on it.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> bool {
        let mut has_news = self.acks.poll(cx);
        if let Some(Poll::Ready(arrival)) = self.waiting.as_mut().map(|waiting| waiting.poll_unpin(cx)) {
            self.waiting = None;
            has_news = true;
            match arrival {
                Ok(Arrival::Producer(producer)) => {
                    (self.producer, self.has_new_producer) = (Some(producer), true);
                    self.heard_at = Instant::now();
                }
                Ok(Arrival::Schema(ours, theirs)) => drop(self.schemas.insert(ours, theirs)),
                Ok(Arrival::Nothing) => {}
                Err(error) => self.failure = Some(error),
            }
        }
        while self.failure.is_none()
            && let Some(Poll::Ready(receipt)) = self.producer.as_mut().map(|producer| producer.poll_receipt(cx))
        {
            has_news = true;
            match receipt {
                Ok(()) if self.receipts < self.window.len() => self.receipts += 1,
                outcome => self.failure = Some(outcome.err().unwrap_or(ReplicationError::Lost)),
            }
        }
        has_news
    }

    /// A later one makes an earlier one of its kind needless.
    pub(super) fn queue_marker(&mut self, after: u64, marker: Marker) {
        self.markers.retain(|(_, earlier)| match (earlier, &marker) {
            (Marker::Update(earlier), Marker::Update(later)) => earlier.subscription != later.subscription,
            _ => std::mem::discriminant(earlier) != std::mem::discriminant(&marker),
        });
        if self.markers.len() < MARKERS_MAX {
            self.markers.push_back((after, marker));
        }
    }

    pub(super) fn tick(&mut self) {
        self.acks.tick();
        // The other cluster may have lost them.
        self.schemas.clear();
        let is_silent = self.heard_at.elapsed() >= PATIENCE;
        if self.producer.as_ref().is_some_and(|producer| is_silent || producer.is_outdated()) {
            self.failure.get_or_insert(if is_silent { ReplicationError::Silent } else { ReplicationError::Closed });
        }
    }

    pub(super) fn serve(&mut self, cluster: &str, services: &TopicContext, log: &mut ManagedLog) {
        self.confirm(log);
        if std::mem::take(&mut self.has_new_producer) {
            self.acks.check_all(cluster, log);
        }
        let rate = log.rules().ok().and_then(|rules| rules.applied().values.replicator_dispatch_rate);
        Bucket::follow(&mut self.bucket, rate.unwrap_or(Rate::UNLIMITED));
        if self.failure.is_none() && self.acks.is_introducing(cluster, log) {
            let error = self.acks.error().filter(|_| self.is_behind(log));
            return log.set_replication_error(self.of.cursor, error.map(ToString::to_string));
        }
        if let Some(error) = self.failure.take().map_or_else(|| self.send(cluster, services, log).err(), Some) {
            self.start_over(cluster, services, log, &error);
        }
    }

    fn confirm(&mut self, log: &mut ManagedLog) {
        if self.receipts == 0 {
            return;
        }
        let (mut count, mut last) = (Count::default(), None);
        for sent in self.window.drain(..std::mem::take(&mut self.receipts)) {
            count.add(sent.count);
            last = sent.through.or(last);
        }
        self.window_bytes -= count.bytes;
        self.heard_at = Instant::now();
        self.out.add(count);
        self.backoff.reset();
        last.into_iter().for_each(|through| log.confirm_replication(self.of.cursor, through));
        log.set_replication_error(self.of.cursor, None);
        metrics::counter!("geminga_replicated_messages_total").increment(count.messages);
        metrics::counter!("geminga_replicated_bytes_total").increment(count.bytes);
    }

    fn start_over(&mut self, cluster: &str, services: &TopicContext, log: &mut ManagedLog, error: &ReplicationError) {
        let queued = std::mem::take(&mut self.markers);
        let unconfirmed = std::mem::take(&mut self.window).into_iter().filter_map(|sent| Some((0, *sent.update?)));
        unconfirmed.chain(queued).for_each(|(after, marker)| self.queue_marker(after, marker));
        let was_idle = self.producer.take().is_some() && !self.is_behind(log) && self.markers.is_empty();
        self.sent_through = 0;
        self.foreign_run = 0;
        self.window_bytes = 0;
        self.schemas = BTreeMap::new();
        self.waiting = None;
        if !was_idle {
            if log.replication_error(self.of.cursor).is_none() && services.context.may_log() {
                tracing::warn!(topic = %log.topic(), cluster, %error, "replication failed, and is tried again");
            }
            metrics::counter!("geminga_replication_errors_total").increment(1);
            log.set_replication_error(self.of.cursor, Some(error.to_string()));
            let rest = tokio::time::sleep(self.backoff.next_delay());
            self.wait_for(rest.map(|()| Ok(Arrival::Nothing)));
        }
    }

    fn is_behind(&self, log: &ManagedLog) -> bool {
        log.cursor(self.of.cursor).is_some_and(|cursor| cursor.mark().sequence < log.readable_end().sequence)
    }

    fn wait_for(&mut self, arrival: impl Future<Output = Result<Arrival, ReplicationError>> + Send + 'static) {
        self.waiting = Some(Box::pin(arrival));
    }

    /// For an entry that can be dealt with only once those before it are confirmed.
    fn wait_for_receipts(&mut self) {
        self.wait_for(tokio::time::sleep(Duration::from_millis(100)).map(|()| Ok(Arrival::Nothing)));
    }

    fn send(&mut self, cluster: &str, services: &TopicContext, log: &mut ManagedLog) -> Result<(), ReplicationError> {
        for _ in 0..ENTRIES_PER_TURN {
            if !self.is_behind(log) {
                log.set_replication_error(self.of.cursor, None);
            }
            let is_full = self.window.len() >= WINDOW_ENTRIES || self.window_bytes >= WINDOW_BYTES;
            let next = log.cursor(self.of.cursor).map(|cursor| cursor.next_unacked(self.sent_through + 1));
            let Some(sequence) = next.filter(|_| !is_full && self.waiting.is_none()) else { return Ok(()) };
            if let Some(index) = self.markers.iter().position(|(after, _)| *after < sequence) {
                self.offer_marker(index, cluster, services, log);
                continue;
            } else if sequence > log.readable_end().sequence {
                return Ok(());
            } else if let Some(wait) = self.bucket.as_mut().and_then(Bucket::wait_from_now) {
                log.wake_within(wait);
                return Ok(());
            } else if sequence > self.sent_through + 1 {
                self.foreign_run = 0;
            }
            match log.reader().fetch(self.of.cursor, ReadLane::New, sequence) {
                Fetched::Entry(entry, _) => self.offer(entry, cluster, services, log)?,
                Fetched::Passed if log.reader().header(sequence).is_ok_and(|header| header.is_marker()) => {
                    (self.sent_through, self.foreign_run) = (sequence, self.foreign_run.saturating_add(1));
                }
                Fetched::Passed => {}
                Fetched::Pending => return Ok(()),
            }
        }
        self.waiting.get_or_insert_with(|| Box::pin(tokio::task::yield_now().map(|()| Ok(Arrival::Nothing))));
        Ok(())
    }

    fn open_producer(&mut self, first: Source, cluster: &str, services: &TopicContext, log: &ManagedLog) {
        self.producer = None;
        let topic = log.topic().clone();
        let opening = RemoteProducer::open(services.remotes.clone(), cluster.into(), topic, first, WINDOW_ENTRIES);
        self.wait_for(opening.map(|opened| opened.map(Arrival::Producer)));
    }

    fn push_sent(&mut self, sent: Sent) {
        if self.window.is_empty() {
            self.heard_at = Instant::now();
        }
        self.window_bytes += sent.count.bytes;
        self.window.push_back(sent);
    }

    fn offer_marker(&mut self, index: usize, cluster: &str, services: &TopicContext, log: &ManagedLog) {
        let Some(producer) = &self.producer else {
            let first = Source::at(self.of.run, log.position_of(log.committed().sequence).unwrap_or_default());
            return self.open_producer(first, cluster, services, log);
        };
        let Some((after, mut marker)) = self.markers.remove(index) else { return };
        if let (Marker::Response(response), Some(position)) = (&mut marker, log.position_of(after)) {
            response.last.id = position.into();
        }
        producer.send_marker(&marker, log.now());
        let update = matches!(marker, Marker::Update(_)).then(|| marker.into());
        self.push_sent(Sent { through: None, count: Count::default(), update });
    }

    /// Sends the entry, passes over it, or begins to wait for what it needs.
    fn offer(
        &mut self,
        entry: Entry,
        cluster: &str,
        services: &TopicContext,
        log: &mut ManagedLog,
    ) -> Result<(), ReplicationError> {
        let (header, through) = (entry.header, entry.header.stamp);
        // What cannot be read here is the other cluster's to refuse.
        let read =
            || Payload::stored(entry.body.clone()).and_then(|it| it.metadata::<ReplicaMetadata>()).unwrap_or_default();
        let is_bound_there =
            |it: &ReplicaMetadata| it.replicate_to.is_empty() || it.replicate_to.iter().any(|name| name == cluster);
        let Some((metadata, position)) =
            (!header.is_replica).then(read).filter(is_bound_there).zip(log.position_of(through.sequence))
        else {
            self.sent_through = through.sequence;
            self.foreign_run = if header.is_replica { self.foreign_run.saturating_add(1) } else { 0 };
            match self.window.back_mut() {
                Some(sent) => sent.through = Some(through),
                None => log.confirm_replication(self.of.cursor, through),
            }
            return Ok(());
        };
        let source = Source {
            covers: self.foreign_run,
            is_restricted: !metadata.replicate_to.is_empty(),
            ..Source::at(self.of.run, position)
        };
        let Some(producer) = self.producer.as_ref().filter(|producer| producer.may_send(source)) else {
            match self.window.is_empty() {
                true => self.open_producer(source, cluster, services, log),
                false => self.wait_for_receipts(),
            }
            return Ok(());
        };
        let ours = &metadata.schema_version;
        let known = || self.schemas.get_mut(ours)?.for_entry(through.sequence, &metadata.producer_name);
        let Some(theirs) = ours.is_empty().then(Bytes::new).or_else(known) else {
            let (ours, translated) = (Bytes::copy_from_slice(ours), producer.translate_schema(ours.clone()));
            let (through, producers) = (log.committed().sequence, BTreeSet::new());
            if self.schemas.len() >= SCHEMAS_MAX {
                self.schemas.clear();
            }
            self.wait_for(async move {
                Ok(Arrival::Schema(ours, Translation { theirs: translated.await?, through, producers }))
            });
            return Ok(());
        };
        if !producer.outbox().has_room(OUTBOX_BYTES_MAX, 1) && !producer.outbox().is_closed() {
            let outbox = producer.outbox().clone();
            self.wait_for(
                async move { Ok(outbox.room_in_turn(OUTBOX_BYTES_MAX / 2).map(|()| Arrival::Nothing).await) },
            );
            return Ok(());
        }
        match producer.send(entry, &metadata, source, theirs) {
            Err(_) if !self.window.is_empty() => {
                self.wait_for_receipts();
                return Ok(());
            }
            outcome => outcome?,
        }
        let count = Count { messages: header.messages.into(), bytes: header.bytes.into() };
        self.bucket.iter_mut().for_each(|bucket| bucket.spend(count));
        (self.sent_through, self.foreign_run) = (through.sequence, 0);
        self.push_sent(Sent { through: Some(through), count, update: None });
        Ok(())
    }
}
