//! One cluster as a client reaches it: its connections, and the lookup of a topic's owner.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use geminga_wire::TopicName;
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{Lookup, LookupType};
use geminga_wire::transport::Dialer;
use geminga_wire::transport::url::{Scheme, parse_url};
use parking_lot::Mutex;

use crate::connection::{Connection, Route, misfit};
use crate::credentials::Credentials;
use crate::directory::{Directory, hedge};
use crate::{Error, ErrorKind, Result};

const REDIRECTS_MAX: usize = 20;

/// What is the same for all of a client's clusters.
pub(crate) struct Dialing {
    pub(crate) dialer: Box<dyn Dialer>,
    pub(crate) credentials: Credentials,
    pub(crate) listener_name: Option<String>,
    pub(crate) timeout: Duration,
}

/// Locked while its address is being dialled, so that many users make one connection.
type Slot = Arc<tokio::sync::Mutex<Weak<Connection>>>;

pub(crate) struct Cluster {
    dialing: Arc<Dialing>,
    directory: Arc<Directory>,
    connections: Mutex<BTreeMap<Route, Slot>>,
    /// The broker that lookups go to first, and its connection, which is kept open between uses.
    lookups: Mutex<Option<(String, Arc<Connection>)>>,
}

impl Cluster {
    /// `number` tells it from the client's other clusters, and is not 0.
    pub(crate) fn new(dialing: &Arc<Dialing>, url: &str, number: u16) -> Result<Arc<Self>> {
        let directory = Directory::new(url, number, dialing.listener_name.is_some())?.into();
        Ok(Arc::new(Self {
            dialing: dialing.clone(),
            directory,
            connections: Mutex::default(),
            lookups: Mutex::default(),
        }))
    }

    pub(crate) fn directory(&self) -> &Directory {
        &self.directory
    }

    /// Succeeds once some broker has a connection open. It fails at once if all refuse one.
    pub(crate) async fn greet(&self) -> Result<()> {
        if self.current_connection().is_none() {
            let brokers = self.directory.starting_at(None);
            let greet =
                async |address: &String| Ok((address.clone(), self.shared_connection(&Route::to(address)).await?));
            let first = hedge(Vec::from_iter(brokers.iter().map(greet)).into_iter(), brokers.len()).await?;
            *self.lookups.lock() = Some(first);
        }
        Ok(())
    }

    /// A connection to the topic's owner. Over QUIC it is a stream of its own, so that it blocks no other.
    pub(crate) async fn connection_for(&self, topic: &TopicName) -> Result<Arc<Connection>> {
        self.ask_around(topic.as_str(), |broker| self.look_up(topic, broker)).await
    }

    /// The connection that lookups go to, if it is open.
    pub(crate) fn current_connection(&self) -> Option<Arc<Connection>> {
        self.lookups.lock().as_ref().map(|(_, connection)| connection.clone()).filter(|it| it.is_open())
    }

    /// Asks what any broker can answer about `subject`.
    pub(crate) async fn ask<T>(
        &self,
        subject: &str,
        make: &impl Fn(u64) -> Command,
        read: fn(Command) -> Result<T>,
    ) -> Result<T> {
        let ask = |broker: String| async move {
            let connection = self.shared_connection(&Route::to(&broker)).await?;
            let answer = read(connection.request(make).await?)?;
            *self.lookups.lock() = Some((broker, connection));
            Ok(answer)
        };
        self.ask_around(subject, ask).await
    }

    async fn own_connection(&self, route: &Route) -> Result<Arc<Connection>> {
        Connection::open(
            &*self.dialing.dialer,
            route,
            self.directory.clone(),
            self.dialing.credentials.clone(),
            self.dialing.timeout,
        )
        .await
    }

    async fn shared_connection(&self, route: &Route) -> Result<Arc<Connection>> {
        let slot = {
            let mut slots = self.connections.lock();
            if !slots.contains_key(route) {
                let is_connected = |slot: &Slot| slot.try_lock().is_ok_and(|known| known.strong_count() > 0);
                slots.retain(|_, slot| Arc::strong_count(slot) > 1 || is_connected(slot));
            }
            slots.entry(route.clone()).or_default().clone()
        };
        let mut known = slot.lock().await;
        if let Some(connection) = known.upgrade().filter(|connection| connection.is_open()) {
            return Ok(connection);
        }
        let connection = self.own_connection(route).await?;
        *known = Arc::downgrade(&connection);
        Ok(connection)
    }

    /// It keeps asking while an answer is outstanding, since that may have been redirected to a frozen broker.
    async fn ask_around<T, F: Future<Output = Result<T>>>(
        &self,
        subject: &str,
        ask: impl Fn(String) -> F,
    ) -> Result<T> {
        let first = self.lookups.lock().as_ref().map(|(address, _)| address.clone());
        let brokers = self.directory.starting_at(first.as_deref());
        let attempts = (0..).map(|turn: usize| ask(brokers[turn % brokers.len()].clone()));
        tokio::select! {
            biased;
            answer = hedge(attempts, brokers.len()) => return answer,
            () = self.directory.left() => {}
            () = tokio::time::sleep(self.dialing.timeout) => {}
        }
        Err(Error::new(ErrorKind::Unavailable, format!("no broker answered the lookup of {subject} in time")))
    }

    async fn look_up(&self, topic: &TopicName, first: String) -> Result<Arc<Connection>> {
        let (mut connection, mut authoritative) = (self.shared_connection(&Route::to(&first)).await?, None);
        let scheme = self.directory.scheme();
        for hop in 0..REDIRECTS_MAX {
            let lookup = |request_id| Lookup {
                topic: topic.to_string(),
                request_id,
                authoritative,
                advertised_listener_name: self.dialing.listener_name.clone(),
            };
            let Command::LookupResponse(found) = connection.request(lookup).await? else { return Err(misfit()) };
            let address_in = |url| parse_url(url)?.1.pop().ok_or_else(misfit);
            let address = match (found.response(), scheme) {
                (LookupType::Failed, _) => return Err(Error::refused(found.error(), found.message())),
                (_, Scheme::Tcp) => address_in(found.broker_service_url())?,
                (_, Scheme::Tls) => address_in(found.broker_service_url_tls())?,
                (_, Scheme::Quic) => address_in(found.broker_service_url_quic())?,
            };
            let route = match found.proxy_through_service_url() {
                true => Route { address: first.clone(), behind: Some(address) },
                false => Route { address, behind: None },
            };
            if hop == 0 {
                *self.lookups.lock() = Some((first.clone(), connection.clone()));
            }
            match (found.response(), scheme) {
                (LookupType::Connect, Scheme::Quic) => return self.own_connection(&route).await,
                (LookupType::Connect, _) if found.is_here() => return Ok(connection),
                (LookupType::Connect, _) => return self.shared_connection(&route).await,
                _ => (connection, authoritative) = (self.shared_connection(&route).await?, found.authoritative),
            }
        }
        Err(Error::new(ErrorKind::Unavailable, format!("the lookup of {topic} was redirected too often")))
    }
}
