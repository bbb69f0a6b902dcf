//! A cluster's id, certificate authority and certificates, kept in one directory.
//!
//! A node proves that it belongs to the cluster, not which node it is: all node certificates carry one reserved name.
//! Brokers show clients another certificate, which names their hosts and cannot be used to join the cluster.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;

use crate::transport::tls::{self, ClientTls, Identity, TlsError};

pub const AUTHORITY_FILE: &str = "ca.pem";
const CLUSTER_ID_FILE: &str = "cluster-id";
const NODE_NAME: &str = "node.geminga.invalid";

#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("{} holds no cluster certificates; make them with `geminga cluster init`", .0.display())]
    Missing(PathBuf),
    #[error("{} already holds a cluster's certificates; choose another directory", .0.display())]
    Exists(PathBuf),
    #[error("{0:?} is not a host name or an IP address")]
    Host(String),
    #[error("{}: {reason}", .path.display())]
    File { path: PathBuf, reason: io::Error },
    #[error("{}: {reason}", .path.display())]
    Tls { path: PathBuf, reason: TlsError },
    #[error("cannot make a certificate: {0}")]
    Generate(#[from] rcgen::Error),
}

pub struct Certificates {
    pub cluster_id: String,
    pub(super) node_server: Arc<ServerConfig>,
    pub(super) node_client: ClientTls,
    directory: PathBuf,
}

fn read(path: &Path) -> Result<Vec<u8>, CertificateError> {
    fs::read(path).map_err(|reason| CertificateError::File { path: path.into(), reason })
}

impl Certificates {
    pub fn exist_in(directory: &Path) -> bool {
        directory.join(CLUSTER_ID_FILE).exists()
    }

    pub fn load(directory: &Path) -> Result<Self, CertificateError> {
        if !Self::exist_in(directory) {
            return Err(CertificateError::Missing(directory.into()));
        }
        let [id, authority, certificate, key] =
            [CLUSTER_ID_FILE, AUTHORITY_FILE, "node.pem", "node.key"].map(|name| read(&directory.join(name)));
        let (authority, identity) = (authority?, Identity { certificate: &certificate?, key: &key? });
        let unusable = |reason| CertificateError::Tls { path: directory.into(), reason };
        Ok(Self {
            cluster_id: String::from_utf8_lossy(&id?).trim().into(),
            node_server: tls::server_config(identity, Some(&authority)).map_err(unusable)?,
            node_client: ClientTls::new(Some(&authority), Some(identity)).map_err(unusable)?.expecting(NODE_NAME),
            directory: directory.into(),
        })
    }

    /// What a broker shows its clients: the given certificate and key, or else the cluster's own.
    pub fn for_clients(&self, own: Option<(&Path, &Path)>) -> Result<Arc<ServerConfig>, CertificateError> {
        let made = (self.directory.join("broker.pem"), self.directory.join("broker.key"));
        let (certificate, key) = own.unwrap_or((&made.0, &made.1));
        tls::server_config(Identity { certificate: &read(certificate)?, key: &read(key)? }, None)
            .map_err(|reason| CertificateError::Tls { path: certificate.into(), reason })
    }

    /// Makes a new cluster. Clients will accept its brokers at `hosts` and on loopback.
    pub fn create(directory: &Path, hosts: &[String]) -> Result<Self, CertificateError> {
        if Self::exist_in(directory) {
            return Err(CertificateError::Exists(directory.into()));
        }
        let mut names: Vec<String> = ["localhost", "127.0.0.1", "::1"].map(String::from).into();
        for host in hosts {
            rustls::pki_types::ServerName::try_from(host.as_str()).map_err(|_| CertificateError::Host(host.clone()))?;
            if !names.contains(host) {
                names.push(host.clone());
            }
        }

        let key = KeyPair::generate()?;
        let id = format!("{:016x}", super::stable_hash(&[key.public_key_raw()]));
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("Geminga cluster {id}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let mut files =
            vec![(AUTHORITY_FILE.to_owned(), params.self_signed(&key)?.pem()), ("ca.key".into(), key.serialize_pem())];
        let issuer = Issuer::new(params, key);

        let (server, client) = (ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth);
        for (file, names, usages) in
            [("node", vec![NODE_NAME.into()], vec![server.clone(), client]), ("broker", names, vec![server])]
        {
            let key = KeyPair::generate()?;
            let mut params = CertificateParams::new(names.clone())?;
            params.distinguished_name.push(DnType::CommonName, names[0].clone());
            params.extended_key_usages = usages;
            params.use_authority_key_identifier_extension = true;
            files.push((format!("{file}.pem"), params.signed_by(&key, &issuer)?.pem()));
            files.push((format!("{file}.key"), key.serialize_pem()));
        }
        // Last, so that a directory with an id is complete.
        files.push((CLUSTER_ID_FILE.into(), format!("{id}\n")));
        write_all(directory, &files).map_err(|reason| CertificateError::File { path: directory.into(), reason })?;
        Self::load(directory)
    }
}

fn write_all(directory: &Path, files: &[(String, String)]) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    for (name, text) in files {
        let mode = if name.ends_with(".key") { 0o600 } else { 0o644 };
        let draft = directory.join(format!("{name}.new"));
        let mut file = File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, directory.join(name))?;
    }
    File::open(directory)?.sync_all()
}
