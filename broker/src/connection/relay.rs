//! Passes a client's connection on to the broker that it has asked for, byte for byte.
//!
//! That broker checks the client's credentials itself, and challenges it through the relay.

use std::io;
use std::time::Duration;

use futures_util::future::{Either, select};
use geminga_wire::memory::{Charge, Share};
use geminga_wire::pulsar::commands::Connect;
use geminga_wire::transport::{ReadHalf, WriteHalf};
use geminga_wire::{Limit, http, pulsar};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{Arrival, ClientServices};
use crate::base::{Addresses, BrokerError};

/// On the admin port, which nodes reach over mutual TLS.
pub(crate) const RELAY_ROUTE: &str = "/admin/geminga/internal/relay";
pub(crate) const RELAY_PROTOCOL: &str = "geminga-relay";
pub(super) const RELAYED: &str = "geminga_relayed_connections";

const OPEN_TIMEOUT: Duration = Duration::from_secs(5);
/// For what is still on its way in one direction when the other has ended.
const LINGER: Duration = Duration::from_secs(2);
/// The second connection with its TLS, and the two smallest buffers.
const RELAY_BYTES: usize = 48 << 10;
const BUFFER_BYTES_MIN: usize = 4 << 10;
const BUFFER_BYTES_MAX: usize = 256 << 10;
const SHRINK_AFTER: Duration = Duration::from_secs(1);

/// The other broker that `connect` asks for, if it does.
pub(super) fn target_of(services: &ClientServices, connect: &Connect) -> Result<Option<Addresses>, BrokerError> {
    let (config, named) = (&services.config, connect.proxy_to_broker_url());
    if named.is_empty() || config.is_standalone || config.addresses.includes(named) {
        return Ok(None);
    }
    match services.ownership.live_brokers().into_iter().find(|broker| broker.includes(named)) {
        None if config.is_single_address => Err(BrokerError::NotReady(format!("{named:?} is no live broker"))),
        found => Ok(found),
    }
}

pub(super) struct Relay {
    target: Addresses,
    read: ReadHalf,
    write: WriteHalf,
    _memory: Charge,
}

impl Relay {
    pub(super) async fn open(
        services: &ClientServices,
        target: Addresses,
        arrival: &Arrival,
        connect: Connect,
    ) -> Result<Self, BrokerError> {
        let _memory = services.context.memory().connections.try_take(RELAY_BYTES);
        let _memory = _memory.ok_or_else(|| BrokerError::out_of_memory("another relayed connection"))?;
        let failed = |error: &dyn ToString| {
            BrokerError::NotReady(format!("the broker {} does not answer: {}", target.tcp, error.to_string()))
        };
        let (dialer, header) = (&*services.config.http_dialer, (Arrival::HEADER, &*arrival.to_header()));
        let opened = http::upgrade(dialer, &target.http, RELAY_ROUTE, RELAY_PROTOCOL, header, OPEN_TIMEOUT).await;
        let (read, mut write) = opened.map_err(|error| failed(&error))?;
        timeout(OPEN_TIMEOUT, pulsar::write_command(&mut write, connect))
            .await
            .map_err(|error| failed(&error))?
            .map_err(|error| failed(&error))?;
        Ok(Self { target, read, write, _memory })
    }

    /// Both connections end together.
    pub(super) async fn run(self, services: &ClientServices, from_client: ReadHalf, to_client: WriteHalf) {
        let (relayed, share) = (metrics::gauge!(RELAYED), &services.context.memory().outboxes);
        // The owner may hold a client back for any time. A client that reads nothing has missed its pings by then.
        let inward = std::pin::pin!(pass(from_client, self.write, share, None));
        let outward = std::pin::pin!(pass(self.read, to_client, share, Some(4 * services.config.keep_alive)));
        let both = async {
            let _ = match select(inward, outward).await {
                Either::Left((_, other)) => timeout(LINGER, other).await,
                Either::Right((_, other)) => timeout(LINGER, other).await,
            };
        };
        relayed.increment(1);
        tokio::select! {
            biased;
            () = both => {}
            () = services.ownership.until_gone(&self.target.http) => {}
        }
        relayed.decrement(1);
    }
}

/// Holds one buffer, so a slow reader holds its own sender back and nobody else.
async fn pass(mut from: ReadHalf, mut to: WriteHalf, share: &Share, patience: Option<Duration>) -> io::Result<()> {
    let (mut buffer, mut paid) = (Vec::with_capacity(BUFFER_BYTES_MIN), share.charge(0));
    loop {
        buffer.clear();
        let count = if paid.bytes() == 0 {
            from.read_buf(&mut buffer).await
        } else if let Ok(count) = timeout(SHRINK_AFTER, from.read_buf(&mut buffer)).await {
            count
        } else {
            buffer = Vec::with_capacity(BUFFER_BYTES_MIN);
            paid.set(0);
            continue;
        };
        if !matches!(count, Ok(1..)) {
            return timeout(LINGER, to.shutdown()).await?;
        }
        fill_from_what_has_come(&mut from, &mut buffer).await;
        let write = async { to.write_all(&buffer).await.and(to.flush().await) };
        match patience {
            Some(patience) => timeout(patience, write).await.inspect_err(|_| Limit::SlowReader.count_refusal())??,
            None => write.await?,
        }
        // Relays leave half of the share to this broker's own clients.
        let larger = 4 * buffer.capacity();
        if buffer.len() == buffer.capacity() && larger <= BUFFER_BYTES_MAX && share.free() > share.limit() / 2 {
            paid.set(larger);
            buffer = Vec::with_capacity(larger);
        }
    }
}

/// TLS yields a record at a time, and a write for each would cost far more. An end or an error shows again later.
async fn fill_from_what_has_come(from: &mut ReadHalf, buffer: &mut Vec<u8>) {
    while buffer.len() < buffer.capacity() {
        let Some(Ok(1..)) = futures_util::future::poll_immediate(from.read_buf(buffer)).await else { return };
    }
}
