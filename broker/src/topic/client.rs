//! What a topic and a connection share of one client.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use geminga_wire::Outbox;
use geminga_wire::memory::Debit;
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::Ping;
use tokio::time::Instant;

use crate::auth::{Actor, Permission, Resource};

/// The far end of a client's connection.
pub(crate) struct Peer {
    pub(super) outbox: Outbox,
    pub(super) address: SocketAddr,
    pub(super) client_version: String,
    /// It has announced Geminga's additions to the protocol.
    pub(super) is_geminga: bool,
    pub(super) actor: Actor,
    /// Rises with each frame, and is odd while the broker waits for the next.
    listening: AtomicU64,
}

/// How long a client has to answer a ping when another wants its place. As in Pulsar.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_POLL: Duration = Duration::from_millis(10);

impl Peer {
    pub(crate) fn new(
        outbox: Outbox,
        address: SocketAddr,
        client_version: String,
        is_geminga: bool,
        actor: Actor,
    ) -> Self {
        Self { outbox, address, client_version, is_geminga, actor, listening: 0.into() }
    }

    pub(crate) fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub(crate) fn is_geminga(&self) -> bool {
        self.is_geminga
    }

    pub(super) fn is_go(&self) -> bool {
        self.client_version.starts_with("Pulsar Go")
    }

    pub(crate) fn actor(&self) -> &Actor {
        &self.actor
    }

    pub(crate) fn note_waiting(&self) {
        self.listening.fetch_or(1, Ordering::Relaxed);
    }

    pub(crate) fn note_frame(&self) {
        self.listening.fetch_add(1, Ordering::Relaxed);
    }

    /// Whether the connection is over. One that is read and gives no answer is closed: it may be half open.
    pub(crate) async fn is_dead(&self) -> bool {
        let (before, deadline) = (self.listening.load(Ordering::Relaxed), Instant::now() + PROBE_TIMEOUT);
        self.outbox.send(Ping {});
        while !self.outbox.is_closed() && self.listening.load(Ordering::Relaxed) <= before | 1 {
            if Instant::now() < deadline {
                tokio::time::sleep(PROBE_POLL).await;
            } else if self.listening.load(Ordering::Relaxed) % 2 == 1 {
                self.outbox.close();
            } else {
                break;
            }
        }
        self.outbox.is_closed()
    }
}

/// What a topic needs to know of a producer for each send.
pub(super) struct Admission {
    pub(super) name: Arc<str>,
    pub(super) is_forwarder: bool,
    pub(super) is_importer: bool,
}

/// A producer or consumer, as its connection and its topic share it.
pub(crate) struct ClientHandle {
    pub(super) peer: Arc<Peer>,
    /// The client's number for it.
    pub(super) id: u64,
    /// What its role must go on being granted. `None` for one that needs no grant.
    required_grant: Option<(Permission, Resource)>,
    is_closed: AtomicBool,
    /// The answer that told its client that it is ready. A repeated request gets the same.
    announcement: OnceLock<Command>,
    /// Of a producer that its topic has let in.
    pub(super) admission: OnceLock<Admission>,
    /// Its topic is waiting for room in the outbox.
    pub(super) awaits_room: AtomicBool,
    /// The number in the id of a transaction that is over, and that a producer's plain sends may still carry.
    pub(super) stale_transaction: AtomicU64,
    _memory: Debit,
}

impl ClientHandle {
    pub(crate) fn new(
        peer: Arc<Peer>,
        id: u64,
        required_grant: Option<(Permission, Resource)>,
        memory: Debit,
    ) -> Arc<Self> {
        Arc::new(Self {
            peer,
            id,
            required_grant,
            is_closed: false.into(),
            announcement: OnceLock::new(),
            admission: OnceLock::new(),
            awaits_room: false.into(),
            stale_transaction: 0.into(),
            _memory: memory,
        })
    }

    pub(crate) fn peer(&self) -> &Arc<Peer> {
        &self.peer
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn required_grant(&self) -> Option<&(Permission, Resource)> {
        self.required_grant.as_ref()
    }

    pub(crate) fn announcement(&self) -> Option<&Command> {
        self.announcement.get()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Acquire)
    }

    pub(crate) fn announce(&self, answer: impl Into<Command>) {
        self.peer.outbox.send(self.announcement.get_or_init(|| answer.into()).clone());
    }

    pub(super) fn is_announced(&self) -> bool {
        self.announcement.get().is_some()
    }

    /// Whether it was still open.
    pub(crate) fn close(&self) -> bool {
        !self.is_closed.swap(true, Ordering::AcqRel)
    }
}

/// What Pulsar puts in a close that the broker begins.
pub(crate) const NO_REQUEST: u64 = u64::MAX;
