//! The certificate authority that Geminga makes for a cluster, and what it signs.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use x509_parser::prelude::{GeneralName, X509Certificate};

use super::{AUTHORITY_FILE, AUTHORITY_KEY_FILE, CertificateError, read};
use crate::clock::Millis;
use crate::cluster::peers::Holder;
use crate::transport::tls;
use crate::units::DAY;

const NAME_PREFIX: &str = "Geminga cluster ";
const AUTHORITY_LIFETIME: Millis = 3650 * DAY;
/// Of a node's or a broker's certificate.
pub const LIFETIME: Millis = 730 * DAY;

/// Whose certificate it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Node,
    Broker,
}

impl Kind {
    pub(super) const ALL: [Self; 2] = [Self::Node, Self::Broker];

    pub(super) fn file(self, extension: &str) -> String {
        format!("{}.{extension}", if self == Self::Node { "node" } else { "broker" })
    }
}

pub(super) struct Authority {
    name: String,
    pub(super) key: KeyPair,
}

/// It is valid from long ago, so that no machine's clock is too far behind for it.
fn lasting_until(expires_at: Millis, mut params: CertificateParams) -> CertificateParams {
    params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(expires_at / 1000);
    params
}

pub(super) fn read_key(path: &Path) -> Result<KeyPair, CertificateError> {
    KeyPair::from_pem(&String::from_utf8_lossy(&read(path)?))
        .map_err(|error| CertificateError::Tls { path: path.into(), reason: tls::unusable(error) })
}

impl Authority {
    /// With the id of the cluster that it founds.
    pub(super) fn generate() -> Result<(Self, String), CertificateError> {
        let key = KeyPair::generate()?;
        let id = format!("{:016x}", crate::stable_hash(&[key.public_key_raw()]));
        Ok((Self { name: format!("{NAME_PREFIX}{id}"), key }, id))
    }

    /// The one that has the directory's key. While an authority is being replaced, its file holds two.
    pub(super) fn load(directory: &Path) -> Result<Self, CertificateError> {
        let key_path = directory.join(AUTHORITY_KEY_FILE);
        if !key_path.exists() {
            return Err(CertificateError::NoAuthorityKey(directory.into()));
        }
        let key = read_key(&key_path)?;
        let trusted = tls::certificates(&read(&directory.join(AUTHORITY_FILE))?).unwrap_or_default();
        let own = trusted.iter().find(|der| {
            x509_parser::parse_x509_certificate(der)
                .is_ok_and(|(_, certificate)| certificate.public_key().subject_public_key.data == key.public_key_raw())
        });
        let name = own.and_then(|der| Holder::of(der)?.common_name).filter(|name| name.starts_with(NAME_PREFIX));
        Ok(Self { name: name.ok_or_else(|| CertificateError::OtherAuthority(directory.into()))?, key })
    }

    fn params(&self) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, self.name.clone());
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        params
    }

    /// Its own certificate, in PEM. Each has the same name and key, so all of them vouch for all that it has signed.
    pub(super) fn certificate(&self, now: Millis) -> Result<String, CertificateError> {
        let mut params = lasting_until(now + AUTHORITY_LIFETIME, self.params());
        params.serial_number = Some(serial_number()?);
        Ok(params.self_signed(&self.key)?.pem())
    }

    /// A certificate in PEM. The first of `names` is also its common name.
    pub(super) fn sign(
        &self,
        kind: Kind,
        names: &[String],
        key: &KeyPair,
        expires_at: Millis,
    ) -> Result<String, CertificateError> {
        let mut params = lasting_until(expires_at, CertificateParams::new(names)?);
        params.distinguished_name.push(DnType::CommonName, names.first().map_or("", String::as_str));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.extended_key_usages.extend((kind == Kind::Node).then_some(ExtendedKeyUsagePurpose::ClientAuth));
        params.use_authority_key_identifier_extension = true;
        params.serial_number = Some(serial_number()?);
        Ok(params.signed_by(key, &Issuer::new(self.params(), &self.key))?.pem())
    }

    pub(super) fn has_issued(&self, certificate: &X509Certificate<'_>) -> bool {
        certificate.issuer().iter_common_name().any(|name| name.as_str() == Ok(&self.name))
    }
}

/// rcgen would derive it from the key, and some clients refuse a second certificate of one number.
fn serial_number() -> Result<rcgen::SerialNumber, CertificateError> {
    let mut bytes = [0; 16];
    tls::provider().secure_random.fill(&mut bytes).map_err(|_| rcgen::Error::RingUnspecified)?;
    Ok(rcgen::SerialNumber::from_slice(&bytes))
}

/// The host names and IP addresses that a certificate is for.
pub(super) fn names_in(certificate: &X509Certificate<'_>) -> Vec<String> {
    let names = certificate.subject_alternative_name().ok().flatten().into_iter();
    let text = |name: &GeneralName<'_>| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let ip = <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
            ip.ok().map(|ip| ip.to_string())
        }
        _ => None,
    };
    names.flat_map(|extension| &extension.value.general_names).filter_map(text).collect()
}
