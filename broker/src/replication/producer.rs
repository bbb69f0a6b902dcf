//! A replicator's producer on another cluster's topic.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use geminga_ledger::Entry;
use geminga_wire::clock::Millis;
use geminga_wire::http::{self, Method};
use geminga_wire::pulsar::commands::{self, CloseProducer, GetOrCreateSchema, Lookup, LookupType};
use geminga_wire::pulsar::markers::Marker;
use geminga_wire::pulsar::replica::{Label, ReplicaMetadata, Source};
use geminga_wire::pulsar::{Command, Payload};
use geminga_wire::transport::url::{Scheme, parse_url};
use geminga_wire::{Outbox, TopicName};
use serde_json::Value;
use tokio::sync::{SemaphorePermit, mpsc};

use super::connection::RemoteConnection;
use super::remote::Remote;
use super::{Remotes, ReplicationError};
use crate::catalog::{admin_url, broker_url};

const REDIRECTS_MAX: usize = 20;
/// A `Send` with the largest numbers, and a frame's two lengths.
const COMMAND_BYTES_MAX: usize = 64;

pub(crate) struct RemoteProducer {
    remotes: Arc<Remotes>,
    remote: Arc<Remote>,
    connection: Arc<RemoteConnection>,
    topic: TopicName,
    /// What it was opened for.
    first: Source,
    id: u64,
    inbox: mpsc::Receiver<Command>,
}

fn misfit() -> ReplicationError {
    ReplicationError::Unreachable("the cluster does not answer as a broker does".into())
}

fn addresses_in(url: &str) -> Result<(Scheme, Vec<String>), ReplicationError> {
    parse_url(url).map_err(|error| ReplicationError::Record(error.to_string()))
}

impl Remote {
    /// Asks the admin API for a broker. Only a Geminga offers QUIC.
    async fn discover(&self, topic: &TopicName) -> Result<String, ReplicationError> {
        let path = format!("/lookup/v2/topic/{}", http::topic_path(topic));
        let answer = self.call(Method::GET, &path, String::new());
        let owner: Value = serde_json::from_slice(http::successful(answer.await?)?.body()).map_err(|_| misfit())?;
        let is_encrypted = admin_url(&self.record).is_some_and(|url| url.starts_with("https"));
        let offered = ["brokerUrlQuic", if is_encrypted { "brokerUrlTls" } else { "brokerUrl" }];
        offered.into_iter().find_map(|name| owner[name].as_str()).map(String::from).ok_or_else(misfit)
    }

    /// The connection to the topic's owner, by the protocol of the cluster's URL.
    async fn look_up(&self, topic: &TopicName) -> Result<Arc<RemoteConnection>, ReplicationError> {
        let (scheme, addresses) = match broker_url(&self.record) {
            Some(url) => addresses_in(url)?,
            None => addresses_in(&self.discover(topic).await?)?,
        };
        let mut failure = misfit();
        for address in addresses {
            match self.follow_redirects(scheme, &address, topic).await {
                Ok(connection) => return Ok(connection),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn follow_redirects(
        &self,
        scheme: Scheme,
        first: &str,
        topic: &TopicName,
    ) -> Result<Arc<RemoteConnection>, ReplicationError> {
        let (mut connection, mut authoritative) = (self.connect(scheme, first).await?, None);
        for _ in 0..REDIRECTS_MAX {
            let ask = |request_id| Lookup { topic: topic.to_string(), request_id, authoritative, ..Lookup::default() };
            let Command::LookupResponse(answer) = connection.request(ask).await? else { return Err(misfit()) };
            let url = match scheme {
                _ if answer.response() == LookupType::Failed => {
                    return Err(ReplicationError::Refused(answer.message().into()));
                }
                Scheme::Tcp => answer.broker_service_url(),
                Scheme::Tls => answer.broker_service_url_tls(),
                Scheme::Quic => answer.broker_service_url_quic(),
            };
            let owner =
                || parse_url(url).ok().and_then(|(_, addresses)| addresses.into_iter().next()).ok_or_else(misfit);
            let is_proxied = answer.proxy_through_service_url();
            connection = match is_proxied {
                false => self.connect(scheme, &owner()?).await?,
                true if answer.is_here() => connection,
                true => self.connect_through(scheme, first, Some(owner()?)).await?,
            };
            if answer.response() == LookupType::Connect {
                return Ok(connection);
            }
            authoritative = answer.authoritative;
        }
        Err(misfit())
    }
}

impl Remotes {
    /// The connection to the owner of the topic's counterpart, with a turn that bounds how many are sought at once.
    pub(super) async fn reach<'a>(
        &self,
        remote: &'a Remote,
        topic: &TopicName,
    ) -> Result<(Arc<RemoteConnection>, Option<SemaphorePermit<'a>>), ReplicationError> {
        let turn = remote.openings.acquire().await.ok();
        self.make_counterpart(remote, topic).await?;
        Ok((remote.look_up(topic).await?, turn))
    }
}

impl RemoteProducer {
    /// It may have up to `window` sends without an answer.
    pub(crate) async fn open(
        remotes: Arc<Remotes>,
        cluster: String,
        topic: TopicName,
        first: Source,
        window: usize,
    ) -> Result<Self, ReplicationError> {
        let remote = remotes.remote(&cluster).await?;
        let (connection, turn) = remotes.reach(&remote, &topic).await?;
        let name = connection.numbering.producer_name(&remotes.config.cluster_name, &cluster, first);
        let (id, inbox) = connection.attach(window + 1);
        let producer = Self { remotes, remote: remote.clone(), connection, topic, first, id, inbox };
        let create = |request_id| commands::Producer {
            topic: producer.topic.to_string(),
            producer_id: id,
            request_id,
            producer_name: Some(name),
            user_provided_producer_name: Some(true),
            ..commands::Producer::default()
        };
        let created = producer.connection.request(create).await;
        drop(turn);
        created.map(|_| producer)
    }

    pub(crate) fn may_send(&self, source: Source) -> bool {
        self.connection.numbering.shares_producer(self.first, source)
    }

    pub(crate) fn url(&self) -> &str {
        &self.connection.url
    }

    pub(crate) fn outbox(&self) -> &Outbox {
        &self.connection.outbox
    }

    /// An operator has changed how the cluster is reached.
    pub(crate) fn is_outdated(&self) -> bool {
        !self.remotes.is_current(&self.remote)
    }

    /// The other cluster's version of one of this cluster's schemas, which it is given if it lacks it.
    pub(crate) fn translate_schema(
        &self,
        version: Bytes,
    ) -> impl Future<Output = Result<Bytes, ReplicationError>> + use<> {
        let (remotes, connection, topic) = (self.remotes.clone(), self.connection.clone(), self.topic.clone());
        async move {
            let Ok(number) = version[..].try_into().map(u64::from_be_bytes) else { return Ok(Bytes::new()) };
            let Some(found) = remotes.schemas.of_topic(&topic).await?.version(Some(number)).await? else {
                return Ok(Bytes::new());
            };
            let schema = found.definition.into_wire(topic.path().into());
            match connection
                .request(|request_id| GetOrCreateSchema { request_id, topic: topic.to_string(), schema })
                .await?
            {
                Command::GetOrCreateSchemaResponse(answer) if answer.error_code.is_some() => {
                    Err(ReplicationError::Refused(format!("schema version {number}: {}", answer.error_message())))
                }
                Command::GetOrCreateSchemaResponse(answer) => Ok(answer.schema_version.unwrap_or_default()),
                _ => Err(misfit()),
            }
        }
    }

    pub(crate) fn send(
        &self,
        Entry { header, body }: Entry,
        metadata: &ReplicaMetadata,
        source: Source,
        schema_version: Bytes,
    ) -> Result<(), ReplicationError> {
        let (cluster, is_for_geminga) = (&self.remotes.config.cluster_name, self.connection.is_geminga);
        let label = Label { cluster, source, schema_version, is_for_geminga };
        let unfit = |why: &dyn ToString| {
            let (position, why) = (source.position(), why.to_string());
            ReplicationError::Mismatch(format!(
                "message {position} cannot cross: {why}; `geminga topics skip` passes it"
            ))
        };
        let payload =
            Payload::stored(body).and_then(|payload| payload.labelled(label)).map_err(|error| unfit(&error))?;
        if payload.len() + COMMAND_BYTES_MAX > self.connection.frame_bytes_max {
            return Err(unfit(&"it is larger than the cluster's maximum message size"));
        }
        let send = commands::Send {
            producer_id: self.id,
            num_messages: Some(header.messages as i32),
            is_chunk: header.is_chunk().then_some(true),
            ..self.connection.numbering.numbered(source, metadata)
        };
        self.connection.outbox.push(|sink| sink.frame(&send.into(), &payload));
        Ok(())
    }

    pub(crate) fn send_marker(&self, marker: &Marker, now: Millis) {
        let send = commands::Send { producer_id: self.id, marker: Some(true), ..commands::Send::default() };
        let payload = marker.to_payload(&self.remotes.config.cluster_name, now);
        self.connection.outbox.push(|sink| sink.frame(&send.into(), &payload));
    }

    /// Receipts come in the order of the sends.
    pub(crate) fn poll_receipt(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), ReplicationError>> {
        self.inbox.poll_recv(cx).map(|answer| match answer {
            Some(Command::SendReceipt(_)) => Ok(()),
            Some(Command::SendError(error)) => Err(ReplicationError::Refused(error.message)),
            Some(_) => Err(ReplicationError::Closed),
            None => Err(ReplicationError::Lost),
        })
    }
}

impl Drop for RemoteProducer {
    fn drop(&mut self) {
        self.connection.detach(self.id);
        let request_id = self.connection.new_id();
        self.connection.outbox.send(CloseProducer { producer_id: self.id, request_id, is_drained: None });
    }
}
