//! Accepts clients' connections, and takes each through its handshake.

use crate::transactions::Coordinator;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use geminga_ledger::Context;
use geminga_wire::pulsar::{Command, FRAME_PADDING_BYTES};
use geminga_wire::transport::{Listener, Stream};
use geminga_wire::{FrameError, FrameReader, Limit, Outbox, pulsar};

use super::access::{ClientAuth, dismissal};
use super::budget::{Admission, ConnectionSlot};
use super::{Connection, HANDSHAKE_BYTES_MAX};
use crate::auth::AccessControl;
use crate::catalog::Catalog;
use crate::config::BrokerConfig;
use crate::ownership::Ownership;
use crate::schemas::SchemaRegistry;
use crate::topic::TopicRegistry;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// The services that a connection calls.
pub(crate) struct ClientServices {
    pub(super) config: Arc<BrokerConfig>,
    pub(super) context: Arc<Context>,
    pub(super) access: Arc<AccessControl>,
    pub(super) ownership: Arc<Ownership>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) schemas: Arc<SchemaRegistry>,
    pub(super) topics: Arc<TopicRegistry>,
    pub(super) transactions: Arc<Coordinator>,
}

impl ClientServices {
    pub(crate) fn new(
        config: Arc<BrokerConfig>,
        access: Arc<AccessControl>,
        ownership: Arc<Ownership>,
        catalog: Arc<Catalog>,
        schemas: Arc<SchemaRegistry>,
        topics: Arc<TopicRegistry>,
        transactions: Arc<Coordinator>,
    ) -> Self {
        Self { config, context: catalog.context().clone(), access, ownership, catalog, schemas, topics, transactions }
    }

    pub(crate) fn config(&self) -> &Arc<BrokerConfig> {
        &self.config
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub(crate) fn access(&self) -> &Arc<AccessControl> {
        &self.access
    }

    pub(crate) fn ownership(&self) -> &Arc<Ownership> {
        &self.ownership
    }

    pub(crate) fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    pub(crate) fn schemas(&self) -> &Arc<SchemaRegistry> {
        &self.schemas
    }

    pub(crate) fn topics(&self) -> &Arc<TopicRegistry> {
        &self.topics
    }

    pub(crate) fn transactions(&self) -> &Arc<Coordinator> {
        &self.transactions
    }
}

/// What all of a broker's listeners share.
pub(crate) struct ClientServer {
    services: Arc<ClientServices>,
    admission: Admission,
    names: Arc<ProducerNames>,
}

impl ClientServer {
    /// `run_id` is one that no other broker or run has had.
    pub(crate) fn new(services: ClientServices, run_id: u64) -> Self {
        let names = ProducerNames { prefix: format!("{}-{run_id}", services.config.cluster_name), given: 0.into() };
        Self {
            admission: Admission::new(services.config.connections_max),
            services: Arc::new(services),
            names: Arc::new(names),
        }
    }

    /// Serves every connection of `listener`.
    pub(crate) async fn serve(&self, mut listener: Listener) {
        while let Some(stream) = listener.accept().await {
            match self.admission.admit(self.services.context.memory(), &stream.security) {
                Ok(slot) => drop(geminga_wire::spawn(serve(self.services.clone(), self.names.clone(), stream, slot))),
                Err(reason) => self.admission.turn_away(stream, reason),
            }
        }
    }
}

/// For producers whose clients give them none.
pub(super) struct ProducerNames {
    prefix: String,
    given: AtomicU64,
}

impl ProducerNames {
    /// No other producer in the cluster gets the same.
    pub(super) fn generate(&self) -> String {
        format!("{}-{}", self.prefix, self.given.fetch_add(1, Ordering::Relaxed))
    }
}

async fn serve(
    services: Arc<ClientServices>,
    names: Arc<ProducerNames>,
    Stream { read, write, peer: address, security }: Stream,
    _slot: ConnectionSlot,
) {
    let connections = metrics::gauge!("pulsar_active_connections", "cluster" => services.config.cluster_name.clone());
    connections.increment(1);
    let outbox = Outbox::within(&services.context.memory().outboxes);
    let mut writer = geminga_wire::spawn({
        let outbox = outbox.clone();
        async move { outbox.write_to(write).await }
    });
    let mut frames = FrameReader::new(read, HANDSHAKE_BYTES_MAX).within(&services.context.memory().frames);
    let ended = match tokio::time::timeout(HANDSHAKE_TIMEOUT, frames.next()).await.map(|frame| pulsar::decode(frame?)) {
        Ok(Ok((Command::Connect(connect), _))) => {
            match ClientAuth::authenticate(&services.access, &connect, security).await {
                Ok(auth) => {
                    frames.set_limit(services.config.message_bytes_max + FRAME_PADDING_BYTES);
                    let mut connection = Connection::accept(services, names, outbox.clone(), address, connect, auth);
                    let Err(ended) = connection.run(frames).await;
                    outbox.close();
                    connection.leave_topics().await;
                    ended
                }
                Err(refusal) => {
                    outbox.send(dismissal(&refusal));
                    FrameError::Closed
                }
            }
        }
        Ok(Ok(_)) => FrameError::malformed("the first command must be CONNECT"),
        Ok(Err(error)) => error,
        Err(_) => {
            Limit::HandshakeTime.count_refusal();
            FrameError::Closed
        }
    };
    if ended.count_as_fault() {
        tracing::warn!(peer = %address, error = %ended, "closing a client's connection");
    }
    outbox.close();
    if tokio::time::timeout(FLUSH_TIMEOUT, &mut writer).await.is_err() {
        writer.abort();
    }
    connections.decrement(1);
}
