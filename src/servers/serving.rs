//! A broker's listeners, for `broker` and `standalone` alike.

use std::path::Path;
use std::sync::Arc;

use geminga_broker::{Addresses, Authenticator, Broker, router, serve_clients};
use geminga_wire::Task;
use geminga_wire::cluster::certificates::Certificates;
use geminga_wire::transport::{AdminTls, Listener};
use tokio::net::TcpListener;

use super::http::{bind_http, serve_http};
use super::monitor::Monitor;
use super::settings::{Process, Serving};

pub struct Listeners {
    /// TCP, and then QUIC and TLS.
    clients: Vec<Listener>,
    http: TcpListener,
    tls: Option<AdminTls>,
    pub addresses: Addresses,
    pub authenticator: Arc<Authenticator>,
    /// They follow the files of keys and certificates.
    reloaders: Vec<Task>,
}

impl Listeners {
    /// Binds the ports that need no certificate, so that one in use is found before anything is written.
    pub async fn bind(process: &Process, serving: &Serving, authenticator: Arc<Authenticator>) -> anyhow::Result<Self> {
        if !authenticator.is_on() && !process.bind.to_canonical().is_loopback() {
            tracing::warn!("authentication is off: whoever reaches this broker's ports can read and delete everything");
        }
        let (tcp, http) = (
            Listener::tcp(process.socket(serving.port), None).await?,
            bind_http(process.socket(serving.http_port)).await?,
        );
        let addresses = Addresses {
            tcp: process.advertised(tcp.address().port()),
            tls: None,
            http: process.advertised(http.local_addr()?.port()),
            listeners: Vec::new(),
        };
        Ok(Self {
            clients: vec![tcp],
            http,
            tls: None,
            addresses,
            reloaders: vec![authenticator.follow()],
            authenticator,
        })
    }

    pub async fn bind_encrypted(
        &mut self,
        process: &Process,
        serving: &Serving,
        certificates: &Certificates,
        tls_port: u16,
    ) -> anyhow::Result<()> {
        let (configs, reloader) =
            certificates.for_clients(serving.own_certificate(), self.authenticator.client_authority())?;
        let quic = Listener::quic(self.clients[0].address(), configs.clients.clone())?;
        let tls = Listener::tcp(process.socket(tls_port), Some(configs.clients.clone())).await?;
        self.addresses.tls = Some(process.advertised(tls.address().port()));
        self.clients.retain(|_| !serving.tls_only);
        self.clients.extend([quic, tls]);
        self.reloaders.extend([reloader, certificates.follow()]);
        self.tls = Some(configs);
        Ok(())
    }

    /// Serves until the tasks are dropped.
    pub fn serve(self, broker: &Arc<Broker>, monitor: Monitor) -> anyhow::Result<Vec<Task>> {
        let http = serve_http(Listener::http(self.http, self.tls)?, router(broker.clone(), Arc::new(monitor)));
        let clients = self.clients.into_iter().map(|listener| Task::spawn(serve_clients(broker.clone(), listener)));
        Ok(clients.chain([http]).chain(self.reloaders).collect())
    }
}

/// A broker's addresses, and a first command to try.
pub fn welcome(Addresses { tcp, tls, http, .. }: &Addresses, authority: Option<&Path>, serving: &Serving) -> String {
    let plain = (!serving.tls_only).then(|| format!("pulsar://{tcp}"));
    let encrypted = tls.iter().map(|tls| format!("pulsar+ssl://{tls}"));
    let urls: Vec<_> = plain.into_iter().chain([format!("pulsar+quic://{tcp}")]).chain(encrypted).collect();
    let mut text = format!("  Clients  {}\n", urls.join("\n           "));
    text.extend(authority.map(|authority| format!("  TLS CA   {}\n", authority.display())));
    let mut flags = if urls[0] == "pulsar://127.0.0.1:6650" { String::new() } else { format!(" --url {}", urls[0]) };
    flags.extend(authority.filter(|_| serving.tls_only).map(|authority| format!(" --tls-ca {}", authority.display())));
    let scheme = if serving.tls_only { "https" } else { "http" };
    text + &format!(
        "  Admin    {scheme}://{http}\n  Console  {scheme}://{http}/console/\n\n\
         Try: geminga produce hello -m world{flags} && geminga consume hello -n 1{flags}"
    )
}
