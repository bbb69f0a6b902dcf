use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use geminga_wire::Outbox;

/// The far end of a client's connection.
pub(crate) struct Peer {
    pub(crate) outbox: Outbox,
    pub(crate) address: SocketAddr,
    pub(crate) client_version: String,
    /// It has announced Geminga's additions to the protocol.
    pub(crate) is_geminga: bool,
}

/// A producer or consumer, as its connection and its topic share it.
pub(crate) struct Link {
    pub(crate) peer: Arc<Peer>,
    /// The client's number for it.
    pub(crate) id: u64,
    is_closed: AtomicBool,
    /// Its topic is waiting for room in the outbox.
    pub(super) awaits_room: AtomicBool,
}

impl Link {
    pub(crate) fn new(peer: Arc<Peer>, id: u64) -> Arc<Self> {
        Arc::new(Self { peer, id, is_closed: false.into(), awaits_room: false.into() })
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Acquire)
    }

    /// Whether it was still open.
    pub(crate) fn close(&self) -> bool {
        !self.is_closed.swap(true, Ordering::AcqRel)
    }
}

/// What Pulsar puts in a close that the broker begins.
pub(super) const NO_REQUEST: u64 = u64::MAX;
