//! The addresses that a broker advertises where its ports are mapped, as in a container, and the check that they lead anywhere.

use std::collections::BTreeSet;
use std::io;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use geminga_broker::{Addresses, Broker, NamedListener};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::settings::Process;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A port forwarder accepts a connection, and closes it when nothing listens behind it.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);
/// A mapping may be set up a moment after the process starts.
const TRIES_BEFORE_ALARM: u32 = 3;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const ALARM_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct AdvertisedPorts {
    /// The port that clients are told to dial, over TCP and UDP [default: --port]
    #[arg(long, env = "GEMINGA_ADVERTISED_PORT", value_name = "PORT")]
    advertised_port: Option<NonZeroU16>,
    /// The port that clients are told to dial over TLS [default: --tls-port]
    #[arg(long, env = "GEMINGA_ADVERTISED_TLS_PORT", value_name = "PORT")]
    advertised_tls_port: Option<NonZeroU16>,
    /// The port that admin calls are redirected to [default: --http-port]
    #[arg(long, env = "GEMINGA_ADVERTISED_HTTP_PORT", value_name = "PORT")]
    advertised_http_port: Option<NonZeroU16>,
}

#[derive(Args)]
pub struct AdvertisedListeners {
    /// Further addresses, for clients that ask by name: NAME:pulsar://HOST:PORT,NAME:pulsar+ssl://HOST:PORT
    #[arg(long, env = "GEMINGA_ADVERTISED_LISTENERS", value_name = "LIST", value_delimiter = ',')]
    advertised_listeners: Vec<NamedListener>,
}

impl AdvertisedListeners {
    pub fn checked(&self) -> anyhow::Result<Vec<NamedListener>> {
        let mut seen = BTreeSet::new();
        if let Some(twice) = self.advertised_listeners.iter().find(|it| !seen.insert((&it.name, it.is_encrypted))) {
            anyhow::bail!("--advertised-listeners gives {:?} two addresses of one scheme", twice.name);
        }
        Ok(self.advertised_listeners.clone())
    }
}

/// A flag, and the address that it gives, which is not the one listened on.
pub type Mapped = (&'static str, String);

impl AdvertisedPorts {
    /// Returns the TCP addresses that it has changed.
    pub fn apply(&self, process: &Process, addresses: &mut Addresses, is_tls_only: bool) -> Vec<Mapped> {
        let mut mapped = Vec::new();
        for (flag, port, address, is_tcp) in [
            ("--advertised-port", self.advertised_port, Some(&mut addresses.tcp), !is_tls_only),
            ("--advertised-tls-port", self.advertised_tls_port, addresses.tls.as_mut(), true),
            ("--advertised-http-port", self.advertised_http_port, Some(&mut addresses.http), true),
        ] {
            let Some((port, address)) = port.zip(address) else { continue };
            let bound = std::mem::replace(address, process.advertised(port.get()));
            mapped.extend((is_tcp && bound != *address).then(|| (flag, address.clone())));
        }
        mapped
    }
}

async fn dial(address: &str) -> io::Result<()> {
    let mut stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    // Every listener of a broker waits for its caller to speak first.
    match timeout(CLOSE_TIMEOUT, stream.read(&mut [0])).await {
        Err(_) => Ok(()),
        Ok(Ok(0) | Err(_)) => Err(io::Error::other("the connection is closed at once")),
        Ok(Ok(_)) => Err(io::Error::other("another program answers")),
    }
}

/// Leaves the topics to other brokers until all of `mapped` have answered.
///
/// It does not stop the broker, since some networks map a port for everyone but the machine itself.
pub async fn check_broker(mut mapped: Vec<Mapped>, broker: Arc<Broker>) {
    let (mut tries, mut alarmed_at, mut has_drained) = (0, None::<Instant>, false);
    loop {
        let mut faults = Vec::new();
        for (flag, address) in std::mem::take(&mut mapped) {
            if let Err(error) = dial(&address).await {
                faults.push(format!("{address} ({flag}): {error}"));
                mapped.push((flag, address));
            }
        }
        if faults.is_empty() {
            break;
        }
        tries = TRIES_BEFORE_ALARM.min(tries + 1);
        if tries == TRIES_BEFORE_ALARM {
            // Only once, so that an operator's `brokers resume` stands.
            has_drained = has_drained || broker.drain().await.is_ok();
            if alarmed_at.is_none_or(|at| at.elapsed() >= ALARM_INTERVAL) {
                alarmed_at = Some(Instant::now());
                tracing::error!("this broker cannot be reached where it sends clients: {}", faults.join("; "));
            }
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
    if alarmed_at.is_some() {
        tracing::info!("this broker's advertised ports answer now");
    }
    if has_drained {
        broker.resume().await;
    }
}
