//! The directory of a standalone or a local cluster: its lock, its certificates, and the ports that it has chosen.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use geminga_wire::cluster::DirectoryLock;
use geminga_wire::cluster::certificates::{AUTHORITY_FILE, Certificates};
use geminga_wire::transport::BindError;

/// Below the range that the system takes for outgoing connections, so that a kept port stays free.
const FREE_PORTS: std::ops::Range<u16> = 10_000..32_768;

pub struct Home {
    pub directory: PathBuf,
    pub certs: PathBuf,
    kept_ports: BTreeMap<String, u16>,
    _lock: DirectoryLock,
}

/// Whether both TCP and UDP could listen there.
pub fn check_port(address: SocketAddr) -> Result<(), BindError> {
    TcpListener::bind(address).map_err(|error| BindError::new("TCP", address, error))?;
    UdpSocket::bind(address).map(drop).map_err(|error| BindError::new("UDP", address, error))
}

impl Home {
    /// `foreign` is a directory that only the other command makes, with that command's name.
    pub fn open(directory: &Path, foreign: (&str, &str)) -> anyhow::Result<Self> {
        if directory.join(foreign.0).exists() {
            bail!(
                "{} holds the data of `geminga {}`; run that, or choose another --data-dir",
                directory.display(),
                foreign.1
            );
        }
        let lock = DirectoryLock::acquire(directory)?;
        let directory = std::path::absolute(directory)?;
        let kept_ports =
            std::fs::read(directory.join("ports.json")).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Ok(Self { certs: directory.join("certs"), directory, kept_ports: kept_ports.unwrap_or_default(), _lock: lock })
    }

    pub fn certificates(&self, host: String) -> anyhow::Result<Certificates> {
        Ok(if Certificates::exist_in(&self.certs) {
            Certificates::load(&self.certs)?
        } else {
            Certificates::create(&self.certs, &[host])?
        })
    }

    pub fn authority(&self) -> PathBuf {
        self.certs.join(AUTHORITY_FILE)
    }

    /// The port that `name` had before, if that is still free, and else a free one outside `taken`.
    pub fn port(&mut self, name: &str, ip: IpAddr, taken: &[u16]) -> anyhow::Result<u16> {
        let kept = self.kept_ports.remove(name);
        let is_free = |port: &u16| {
            !taken.contains(port)
                && !self.kept_ports.values().any(|other| other == port)
                && check_port(SocketAddr::new(ip, *port)).is_ok()
        };
        let port = kept
            .into_iter()
            .chain((0..1000).map(|_| fastrand::u16(FREE_PORTS)))
            .find(is_free)
            .context("no free port was found")?;
        self.kept_ports.insert(name.into(), port);
        if let Some(kept) = kept.filter(|kept| *kept != port) {
            tracing::warn!("port {kept} is in use, so {name} moves to {port}");
        }
        if kept != Some(port) {
            self.write("ports.json", &self.kept_ports)?;
        }
        Ok(port)
    }

    /// A reader finds the whole file or none.
    pub fn write(&self, name: &str, content: &impl serde::Serialize) -> anyhow::Result<()> {
        let (draft, path) = (self.directory.join(format!("{name}.new")), self.directory.join(name));
        let text = serde_json::to_string_pretty(content)? + "\n";
        std::fs::write(&draft, text)
            .and_then(|()| std::fs::rename(&draft, &path))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
