//! Which certificates a server accepts from those who dial it, and what they say.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use crate::clock::Millis;
use crate::transport::tls::{self, TlsError};

/// The name in every node's certificate.
pub(super) const NODE_NAME: &str = "node.geminga.invalid";
pub const AUTH_FAILURES: &str = "geminga_auth_failures_total";

#[derive(Debug)]
pub(super) struct Verifier {
    chains: Arc<dyn ClientCertVerifier>,
    /// Else a client may also come without a certificate.
    wants_node: bool,
}

impl Verifier {
    /// The authority's signature is not enough, as it may have signed clients' certificates too.
    pub(super) fn of_nodes(authority: &[u8]) -> Result<Arc<dyn ClientCertVerifier>, TlsError> {
        Self::trusting(authority, true)
    }

    pub(super) fn of_clients(authority: &[u8]) -> Result<Arc<dyn ClientCertVerifier>, TlsError> {
        Self::trusting(authority, false)
    }

    fn trusting(authority: &[u8], wants_node: bool) -> Result<Arc<dyn ClientCertVerifier>, TlsError> {
        let chains = WebPkiClientVerifier::builder_with_provider(tls::roots(authority)?.into(), tls::provider());
        Ok(Arc::new(Self { chains: chains.build().map_err(tls::unusable)?, wants_node }))
    }

    fn check_name(&self, certificate: &CertificateDer<'_>) -> Result<(), Error> {
        match ServerName::try_from(NODE_NAME) {
            _ if !self.wants_node => Ok(()),
            Ok(name) => rustls::client::verify_server_name(&ParsedCertificate::try_from(certificate)?, &name),
            Err(_) => Err(Error::UnsupportedNameType),
        }
    }
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        self.wants_node
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.chains.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.chains.verify_client_cert(certificate, intermediates, now);
        verified
            .and_then(|verified| self.check_name(certificate).map(|()| verified))
            .inspect_err(|_| metrics::counter!(AUTH_FAILURES, "reason" => "certificate").increment(1))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

pub struct Holder {
    /// `None` unless there is exactly one.
    pub common_name: Option<String>,
    pub expires_at: Millis,
}

impl Holder {
    /// Reads a DER certificate, and does not verify it.
    pub fn of(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let mut names = certificate.subject().iter_common_name();
        let name = names.next().filter(|_| names.next().is_none()).and_then(|name| name.as_str().ok());
        let seconds = u64::try_from(certificate.validity().not_after.timestamp()).unwrap_or(0);
        Some(Self { common_name: name.map(String::from), expires_at: seconds.saturating_mul(1000) })
    }
}
