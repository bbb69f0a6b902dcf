//! One client's connection, in Pulsar's binary protocol.

mod access;
mod arrival;
mod budget;
mod consumers;
mod handshake;
mod heartbeat;
mod layouts;
mod lookup;
mod pacer;
mod permissions;
mod positions;
mod producers;
mod relay;
mod schemas;
mod server;
mod transactions;
mod watchers;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use geminga_wire::pulsar::commands::{self, Connected, FeatureFlags, Ping, Pong, Success};
use geminga_wire::pulsar::{self, Command, KeyValue, PROTOCOL_VERSION};
use geminga_wire::{FrameError, FrameReader, Limit, Outbox, Task, TopicName};
use tokio::time::{Instant, MissedTickBehavior};

use self::access::{Alarm, ClientAuth, end_revoked};
use self::arrival::Entrance;
pub(crate) use self::arrival::{Arrival, Visitor};
use self::budget::Accounts;
use self::pacer::Pacer;
use self::producers::Gathered;
pub(crate) use self::relay::{RELAY_PROTOCOL, RELAY_ROUTE};
use self::server::ProducerNames;
pub(crate) use self::server::{ClientServer, ClientServices};
use crate::base::BrokerError;
use crate::topic::{Access, ClientHandle, JobError, Peer, Topic, TopicHandle, TopicRegistry};

const HANDSHAKE_BYTES_MAX: usize = 64 << 10;
const REQUESTS_MAX: usize = 50_000;
/// What a request costs beyond its future, and for each byte of its command.
const REQUEST_BYTES: usize = 512;
const DECODED_BYTES_PER_BYTE: usize = 4;
/// What a request pays in advance if its answer may be large.
const LARGE_ANSWER_BYTES: usize = 512 << 10;
const CLIENT_VERSION_CHARS_MAX: usize = 200;

/// What a finished request does to its connection.
type Completion = Box<dyn FnOnce(&mut Connection) + Send>;

/// A producer or consumer.
#[derive(Clone)]
struct Attachment {
    client: Arc<ClientHandle>,
    /// The producer's name, or the consumer's subscription.
    name: Arc<str>,
    /// `None` while it is being made.
    topic: Option<TopicHandle>,
}

struct Connection {
    services: Arc<ClientServices>,
    names: Arc<ProducerNames>,
    peer: Arc<Peer>,
    entrance: Entrance,
    auth: ClientAuth,
    producers: BTreeMap<u64, Attachment>,
    consumers: BTreeMap<u64, Attachment>,
    /// `None` while one is being made.
    watchers: BTreeMap<u64, Option<Task>>,
    /// The same, for those that watch one topic's partitions.
    layouts: BTreeMap<u64, Option<Task>>,
    requests: FuturesUnordered<BoxFuture<'static, Completion>>,
    gathered: Option<Gathered>,
    /// How many sends last went to a topic together.
    last_gathered: usize,
    /// For the producers that have been under a publish rate.
    pacers: BTreeMap<u64, Pacer>,
    accounts: Accounts,
    ended_transactions: transactions::Ended,
    /// The size of the command that is being handled, until a request pays for it.
    command_bytes: usize,
}

impl Connection {
    fn accept(
        services: Arc<ClientServices>,
        names: Arc<ProducerNames>,
        outbox: Outbox,
        (address, entrance): (std::net::SocketAddr, Entrance),
        connect: commands::Connect,
        auth: ClientAuth,
    ) -> Self {
        let is_geminga = connect.feature_flags.is_some_and(|flags| flags.supports_geminga());
        outbox.send(Connected {
            server_version: concat!("Geminga ", env!("CARGO_PKG_VERSION")).into(),
            protocol_version: Some(connect.protocol_version.unwrap_or(0).min(PROTOCOL_VERSION)),
            max_message_size: Some(services.config.message_bytes_max as i32),
            feature_flags: Some(FeatureFlags {
                supports_topic_watchers: Some(true),
                supports_scalable_topics: Some(true),
                supports_tc_metadata_discovery: Some(true),
                supports_get_partitioned_metadata_without_auto_creation: Some(true),
                supports_geminga: is_geminga.then_some(true),
                supports_shared_acks: is_geminga.then_some(true),
                ..FeatureFlags::default()
            }),
        });
        let client_version = connect.client_version.chars().take(CLIENT_VERSION_CHARS_MAX).collect();
        let actor = services.access.authenticator().actor(&auth.caller());
        Self {
            accounts: Accounts::new(services.context.memory()),
            services,
            names,
            peer: Arc::new(Peer::new(outbox, address, client_version, is_geminga, actor)),
            entrance,
            auth,
            producers: BTreeMap::new(),
            consumers: BTreeMap::new(),
            watchers: BTreeMap::new(),
            layouts: BTreeMap::new(),
            requests: FuturesUnordered::new(),
            gathered: None,
            last_gathered: 0,
            pacers: BTreeMap::new(),
            command_bytes: 0,
            ended_transactions: Default::default(),
        }
    }

    async fn run(&mut self, mut frames: FrameReader) -> Result<std::convert::Infallible, FrameError> {
        let (outbox, interval) = (self.peer.outbox().clone(), self.services.config.keep_alive);
        // On a task of its own, so that a client hears from us even while its sends are held back.
        let _pinger = Task::spawn({
            let outbox = outbox.clone();
            async move {
                loop {
                    tokio::time::sleep(interval).await;
                    outbox.send(Ping {});
                }
            }
        });
        let is_remote = !self.services.config.is_standalone && self.entrance != Entrance::Local;
        let _heart = (self.peer.is_geminga() && is_remote).then(|| {
            Task::spawn(heartbeat::beat(self.services.ownership.clone(), outbox.clone(), !self.stays_on_one_address()))
        });
        let mut checks = tokio::time::interval_at(Instant::now() + 2 * interval, 2 * interval);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut has_heard, accounts, mut evicted) = (false, self.accounts.clone(), std::pin::pin!(outbox.evicted()));
        let peer = self.peer.clone();
        loop {
            let next_frame = async {
                if frames.settle() {
                    accounts.room(&outbox).await;
                }
                peer.note_waiting();
                frames.next().await.inspect(|_| peer.note_frame())
            };
            tokio::select! {
                biased;
                Some(complete) = self.requests.next() => complete(self),
                Some(alarm) = self.auth.alarm() => self.handle_alarm(alarm)?,
                frame = next_frame => {
                    let mut frame = Some(frame?);
                    while let Some(bytes) = frame {
                        let size = bytes.len();
                        let (command, payload) = pulsar::decode_request(bytes)?;
                        self.command_bytes = size - payload.len();
                        frame = if let Command::Send(send) = command {
                            self.gather_send(send, payload).await?;
                            frames.buffered()?
                        } else {
                            self.handle(command).await?;
                            if accounts.requests.has_room() { frames.buffered()? } else { None }
                        };
                    }
                    self.pass_on_sends().await?;
                    has_heard = true;
                }
                () = &mut evicted => return Err(FrameError::SlowReader),
                _ = checks.tick() => {
                    frames.shrink();
                    // Our pings find out whether a client that we are not reading is still there.
                    let is_held_back = (accounts.holds_back() || frames.awaits_memory()) && !outbox.is_closed();
                    if !std::mem::take(&mut has_heard) && !is_held_back {
                        return Err(FrameError::Io(std::io::ErrorKind::TimedOut.into()));
                    }
                }
            }
        }
    }

    async fn handle(&mut self, mut command: Command) -> Result<(), FrameError> {
        self.pass_on_sends().await?;
        layouts::rename_topic(&mut command);
        if !self.auth.permits(&command, self.peer.outbox()).await {
            return Ok(());
        }
        if matches!(
            command,
            Command::GetTopicsOfNamespace(_)
                | Command::WatchTopicList(_)
                | Command::WatchLayout(_)
                | Command::GetSchema(_)
        ) {
            self.command_bytes += LARGE_ANSWER_BYTES / DECODED_BYTES_PER_BYTE;
        }
        match command {
            Command::AuthResponse(response) => self.auth.refresh(response, self.peer.outbox()).await?,
            Command::Ping(_) => self.peer.outbox().send(Pong {}),
            Command::Pong(_) => {}
            Command::Lookup(request) => self.look_up(request),
            Command::PartitionedMetadata(request) => self.count_partitions(request),
            Command::GetTopicsOfNamespace(request) => self.list_topics(request),
            Command::WatchTopicList(request) => self.watch_topics(request),
            Command::CloseWatcher(request) => self.close_watcher(request),
            Command::WatchLayout(request) => layouts::watch(self, request),
            Command::CloseLayout(request) => drop(self.layouts.remove(&request.watcher_id)),
            Command::JoinGroup(request) => self.peer.outbox().send(layouts::refuse_group(&request)),
            Command::LeaveGroup(request) => self.peer.outbox().send(Success { request_id: request.request_id }),
            Command::WatchNamespace(request) => self.peer.outbox().send(layouts::refuse_namespace(&request)),
            Command::WatchCoordinators(request) => {
                self.peer.outbox().send(layouts::name_coordinators(&self.services, &request))
            }
            Command::CloseNamespace(_) | Command::CloseCoordinators(_) => {}
            Command::Producer(request) => match self.check_for_schema(&request).await {
                Ok(()) => self.add_producer(request),
                Err(error) => self.refuse(request.request_id, &error),
            },
            Command::CloseProducer(request) => self.close_producer(request),
            Command::Subscribe(request) => self.subscribe(request),
            Command::Flow(flow) => self.flow(flow).await,
            Command::Ack(ack) => self.acknowledge(ack).await,
            Command::Redeliver(request) => self.redeliver(request).await,
            Command::GapSeen(seen) => self.confirm_gap(seen).await,
            Command::Seek(request) => self.seek(request).await,
            Command::GetLastMessageId(request) => self.last_message_id(request).await,
            Command::ConsumerStats(request) => self.consumer_stats(request).await,
            Command::Unsubscribe(request) => self.unsubscribe(request).await,
            Command::CloseConsumer(request) => self.close_consumer(request).await,
            Command::ShareAcks(request) => positions::take(self, request),
            Command::GetSchema(request) => self.get_schema(request),
            Command::GetOrCreateSchema(request) => self.get_or_create_schema(request),
            Command::ConnectCoordinator(request) => self.peer.outbox().send(transactions::welcome(&request)),
            Command::NewTxn(request) => transactions::open(self, request),
            Command::AddPartition(request) => transactions::add_partitions(self, request),
            Command::AddSubscription(request) => transactions::add_subscriptions(self, request),
            Command::EndTxn(request) => transactions::end(self, request),
            Command::Other { request_id, .. } => {
                let unsupported = format!("the command {} is not supported", command.unsupported_name());
                self.refuse(
                    request_id.ok_or_else(|| FrameError::malformed(&unsupported))?,
                    &BrokerError::NotAllowed(unsupported),
                );
            }
            other => {
                return Err(FrameError::malformed(format!("a client may not send command {} here", other.number())));
            }
        }
        Ok(())
    }

    /// Whether the client is to reach every broker through the address that it has dialled.
    fn stays_on_one_address(&self) -> bool {
        self.services.config.is_standalone || self.services.config.is_single_address || self.entrance != Entrance::Port
    }

    fn handle_alarm(&mut self, alarm: Alarm) -> Result<(), FrameError> {
        let outbox = self.peer.outbox();
        self.auth.handle_alarm(alarm, outbox, self.services.config.keep_alive, |access, caller| {
            end_revoked(&self.producers, &mut self.consumers, outbox, access, caller)
        })
    }

    fn refuse(&self, request_id: u64, error: &BrokerError) {
        self.peer.outbox().send(commands::Error { request_id, error: error.code().into(), message: error.to_string() });
    }

    /// Runs `work` beside the connection's other requests, then `then`.
    fn start<T: Send + 'static>(
        &mut self,
        work: impl Future<Output = Result<T, BrokerError>> + Send + 'static,
        then: impl FnOnce(&mut Self, Result<T, BrokerError>) + Send + 'static,
    ) {
        if self.requests.len() >= REQUESTS_MAX {
            Limit::Requests.count_refusal();
            return then(self, Err(BrokerError::TooManyRequests));
        }
        let command_bytes = DECODED_BYTES_PER_BYTE * std::mem::take(&mut self.command_bytes);
        let debit = self.accounts.requests.charge(REQUEST_BYTES + size_of_val(&work) + command_bytes);
        // A task, since it must go on while this one waits for the publish budget.
        let work = geminga_wire::spawn(work).map(|outcome| outcome.unwrap_or(Err(BrokerError::Unloaded)));
        self.requests.push(Box::pin(work.map(|outcome| {
            drop(debit);
            Box::new(|connection: &mut Self| then(connection, outcome)) as Completion
        })));
    }

    /// Like [`Connection::start`], for a request that needs only its answer sent.
    fn answer<C: Into<Command> + Send + 'static>(
        &mut self,
        request_id: u64,
        work: impl Future<Output = Result<C, BrokerError>> + Send + 'static,
    ) {
        self.start(work, move |connection, outcome| match outcome {
            Ok(answer) => connection.peer.outbox().send(answer),
            Err(error) => connection.refuse(request_id, &error),
        });
    }

    async fn leave_topics(&mut self) {
        let _ = self.pass_on_sends().await;
        self.pacers.clear();
        self.watchers.clear();
        self.layouts.clear();
        // Those still being made leave by themselves, once they find that they are no longer listed.
        for attachment in std::mem::take(&mut self.producers).into_values() {
            producers::leave(attachment, None).await;
        }
        for attachment in std::mem::take(&mut self.consumers).into_values() {
            consumers::leave(attachment).await;
        }
        while let Some(complete) = self.requests.next().await {
            complete(self);
        }
    }
}

/// Runs a job that attaches a client, and once more if what stood in its way was a dead connection.
async fn attach<T: Send + 'static>(
    topics: &Arc<TopicRegistry>,
    (name, access): (&TopicName, Access),
    job: impl FnMut(&mut Topic) -> Result<T, JobError> + Clone + Send + 'static,
    rival: impl Fn(&Topic) -> Option<Arc<Peer>> + Clone + Send + 'static,
) -> Result<(T, TopicHandle), BrokerError> {
    let outcome = topics.with_topic(name, access, job.clone()).await;
    let Err(BrokerError::ConsumerBusy(_) | BrokerError::ProducerBusy(_) | BrokerError::ProducerFenced(_)) = outcome
    else {
        return outcome;
    };
    let is_gone = match topics.with_topic(name, Access::Look, move |topic| Ok(rival(topic))).await {
        Ok((Some(rival), _)) => rival.is_dead().await,
        Ok((None, _)) => false,
        // It was deleted just then, and the client may make it anew.
        Err(BrokerError::NoTopic(_)) => true,
        Err(error) => return Err(error),
    };
    if is_gone { topics.with_topic(name, access, job).await } else { outcome }
}

fn properties(pairs: Vec<KeyValue>) -> BTreeMap<String, String> {
    pairs.into_iter().map(|pair| (pair.key, pair.value)).collect()
}

/// Whether `id` is in use already, and if so whether that one is ready.
fn is_ready(attachments: &BTreeMap<u64, Attachment>, id: u64) -> Option<Result<&Attachment, BrokerError>> {
    let found = attachments.get(&id).filter(|attachment| !attachment.client.is_closed())?;
    Some(if found.topic.is_some() {
        Ok(found)
    } else {
        Err(BrokerError::NotReady(format!("{id} is still being made")))
    })
}

/// Ends the making of `made`. An error comes with `made` if it is attached to its topic, and has to leave.
fn conclude(
    attachments: &mut BTreeMap<u64, Attachment>,
    made: Attachment,
    outcome: Result<TopicHandle, BrokerError>,
) -> Result<(), (BrokerError, Attachment)> {
    let is_listed = attachments.get(&made.client.id()).is_some_and(|listed| Arc::ptr_eq(&listed.client, &made.client));
    if is_listed {
        attachments.remove(&made.client.id());
    }
    match outcome {
        Ok(topic) if is_listed && !made.client.is_closed() => {
            attachments.insert(made.client.id(), Attachment { topic: Some(topic), ..made });
            Ok(())
        }
        Ok(topic) => Err((BrokerError::Unloaded, Attachment { topic: Some(topic), ..made })),
        Err(error) => Err((error, made)),
    }
}
