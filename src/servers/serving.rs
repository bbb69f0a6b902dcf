//! A broker's listeners, for `broker` and `standalone` alike.

use std::num::NonZeroU16;
use std::path::Path;
use std::sync::Arc;

use clap::Args;
use geminga_broker::{Addresses, Broker, router, serve_clients};
use geminga_wire::Task;
use geminga_wire::cluster::certificates::Certificates;
use geminga_wire::transport::Listener;
use tokio::net::TcpListener;

use super::process::{Running, bind_http, serve_http};
use super::settings::{Process, Serving};

// For a broker whose ports are mapped, as in a container.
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

impl AdvertisedPorts {
    pub fn apply(&self, process: &Process, bound: &mut Addresses) {
        let at = |port: Option<NonZeroU16>| port.map(|port| process.advertised(port.get()));
        let Addresses { tcp, tls, http } = std::mem::take(bound);
        *bound = Addresses {
            tcp: at(self.advertised_port).unwrap_or(tcp),
            tls: at(self.advertised_tls_port).or(tls),
            http: at(self.advertised_http_port).unwrap_or(http),
        };
    }
}

pub struct Listeners {
    /// TCP, and then QUIC and TLS.
    clients: Vec<Listener>,
    http: TcpListener,
    pub addresses: Addresses,
}

impl Listeners {
    /// Binds the ports that need no certificate, so that one in use is found before anything is written.
    pub async fn bind(process: &Process, serving: &Serving) -> anyhow::Result<Self> {
        let (tcp, http) = (
            Listener::tcp(process.socket(serving.port), None).await?,
            bind_http(process.socket(serving.http_port)).await?,
        );
        let addresses = Addresses {
            tcp: process.advertised(tcp.address().port()),
            tls: None,
            http: process.advertised(http.local_addr()?.port()),
        };
        Ok(Self { clients: vec![tcp], http, addresses })
    }

    pub async fn bind_encrypted(
        &mut self,
        process: &Process,
        serving: &Serving,
        certificates: &Certificates,
        tls_port: u16,
    ) -> anyhow::Result<()> {
        let config = certificates.for_clients(serving.own_certificate())?;
        let quic = Listener::quic(self.clients[0].address(), &config)?;
        let tls = Listener::tcp(process.socket(tls_port), Some(config)).await?;
        self.addresses.tls = Some(process.advertised(tls.address().port()));
        self.clients.extend([quic, tls]);
        Ok(())
    }

    /// Serves until the tasks are dropped.
    pub fn serve(self, broker: &Arc<Broker>, running: &Running) -> Vec<Task> {
        let clients = self.clients.into_iter().map(|listener| Task::spawn(serve_clients(broker.clone(), listener)));
        clients.chain([serve_http(self.http, router(broker.clone(), running.metrics.clone()))]).collect()
    }
}

/// A broker's addresses, and a first command to try.
pub fn welcome(Addresses { tcp, tls, http }: &Addresses, authority: Option<&Path>) -> String {
    let mut text = format!("  Clients  pulsar://{tcp}\n           pulsar+quic://{tcp}\n");
    text.extend(tls.iter().map(|tls| format!("           pulsar+ssl://{tls}\n")));
    text.extend(authority.map(|authority| format!("  TLS CA   {}\n", authority.display())));
    let url = if tcp == "127.0.0.1:6650" { String::new() } else { format!(" --url pulsar://{tcp}") };
    text + &format!(
        "  Admin    http://{http}\n\nTry: geminga produce hello -m world{url} && geminga consume hello -n 1{url}"
    )
}
