//! Accepts clients' connections, and has what they share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use geminga_ledger::Context;
use geminga_wire::transport::{Listener, Stream};

use super::budget::Admission;
use super::handshake::Newcomer;
use super::relay::RELAYED;
use super::{Arrival, Entrance, Visitor};
use crate::auth::AccessControl;
use crate::catalog::Catalog;
use crate::config::BrokerConfig;
use crate::ownership::Ownership;
use crate::schemas::SchemaRegistry;
use crate::topic::TopicRegistry;
use crate::transactions::Coordinator;

/// In each direction of a connection within this process.
const PIPE_BYTES: usize = 16 << 10;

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
        metrics::describe_gauge!(RELAYED, "Connections of clients that this broker passes on to another");
        metrics::gauge!(RELAYED).increment(0);
        let names = ProducerNames { prefix: format!("{}-{run_id}", services.config.cluster_name), given: 0.into() };
        Self {
            admission: Admission::new(services.config.connections_max),
            services: Arc::new(services),
            names: Arc::new(names),
        }
    }

    pub(crate) fn services(&self) -> &ClientServices {
        &self.services
    }

    /// One that no other producer in the cluster gets.
    pub(crate) fn new_producer_name(&self) -> String {
        self.names.generate()
    }

    /// Serves every connection of `listener`.
    pub(crate) async fn serve(&self, mut listener: Listener) {
        while let Some(stream) = listener.accept().await {
            self.take(stream, Entrance::Port, None);
        }
    }

    /// Serves a client that another broker relays.
    pub(crate) fn serve_relayed(&self, stream: Stream) {
        self.take(stream, Entrance::Relay, None);
    }

    /// A connection to this broker that counts as the visitor's own, and so has the same rights and limits.
    pub(crate) fn connect_as(&self, visitor: &Visitor) -> Stream {
        let Arrival { peer, security } = &visitor.arrival;
        let [near, far] = <[_; 2]>::from(tokio::io::duplex(PIPE_BYTES)).map(tokio::io::split).map(|(read, write)| {
            Stream { read: Box::new(read), write: Box::new(write), peer: *peer, security: security.clone() }
        });
        self.take(far, Entrance::Local, Some(visitor.clone()));
        near
    }

    fn take(&self, stream: Stream, entrance: Entrance, visitor: Option<Visitor>) {
        match self.admission.admit(self.services.context.memory(), &stream.security) {
            Ok(_slot) => {
                let (services, names) = (self.services.clone(), self.names.clone());
                geminga_wire::spawn(Newcomer { services, names, entrance, visitor, _slot }.serve(stream));
            }
            Err(reason) => self.admission.turn_away(stream, reason),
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
