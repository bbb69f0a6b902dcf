//! Where a broker is reached.

use std::str::FromStr;

use geminga_wire::transport::url::{Scheme, parse_url};
use prost::Message;

use super::BrokerError;

/// Where clients reach a broker. QUIC is at the TCP address, over UDP.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Addresses {
    #[prost(string, tag = 1)]
    pub tcp: String,
    #[prost(string, optional, tag = 2)]
    pub tls: Option<String>,
    #[prost(string, tag = 3)]
    pub http: String,
    #[prost(message, repeated, tag = 4)]
    pub listeners: Vec<NamedListener>,
}

/// An address for those clients that ask for it by name. A name may have one with TLS, and one without.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct NamedListener {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub address: String,
    #[prost(bool, tag = 3)]
    pub is_encrypted: bool,
}

/// As in Pulsar's `advertisedListeners`.
impl FromStr for NamedListener {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = text.trim().split_once(':').and_then(|(name, url)| {
            let (scheme, mut addresses) = parse_url(url).ok().filter(|(scheme, _)| *scheme != Scheme::Quic)?;
            let address = addresses.pop().filter(|_| addresses.is_empty() && !name.is_empty())?;
            Some(Self { name: name.into(), address, is_encrypted: scheme == Scheme::Tls })
        });
        read.ok_or("write NAME:pulsar://HOST:PORT or NAME:pulsar+ssl://HOST:PORT")
    }
}

/// What a lookup answers.
pub(crate) struct Urls {
    pub(crate) tcp: Option<String>,
    pub(crate) tls: Option<String>,
    pub(crate) quic: Option<String>,
}

impl Addresses {
    pub(crate) fn tcp_url(&self) -> String {
        format!("pulsar://{}", self.tcp)
    }

    pub(crate) fn tls_url(&self) -> Option<String> {
        self.tls.as_ref().map(|address| format!("pulsar+ssl://{address}"))
    }

    pub(crate) fn quic_url(&self) -> String {
        format!("pulsar+quic://{}", self.tcp)
    }

    /// Those of the listener with that name, or with an empty name, the broker's own.
    pub(crate) fn urls(&self, listener: &str) -> Result<Urls, BrokerError> {
        if listener.is_empty() {
            return Ok(Urls { tcp: Some(self.tcp_url()), tls: self.tls_url(), quic: Some(self.quic_url()) });
        }
        let url = |scheme: Scheme| {
            let is_meant = |it: &&NamedListener| it.name == listener && it.is_encrypted == (scheme == Scheme::Tls);
            self.listeners.iter().find(is_meant).map(|it| format!("{}://{}", scheme.as_str(), it.address))
        };
        let urls = Urls { tcp: url(Scheme::Tcp), tls: url(Scheme::Tls), quic: url(Scheme::Quic) };
        match urls {
            // Clients would retry ServiceNotReady until they time out.
            Urls { tcp: None, tls: None, .. } => {
                Err(BrokerError::Precondition(format!("there is no listener named {listener:?} on {}", self.tcp)))
            }
            urls => Ok(urls),
        }
    }

    /// Whether a lookup may have named this broker as `host:port`.
    pub(crate) fn includes(&self, address: &str) -> bool {
        [&self.tcp].into_iter().chain(&self.tls).any(|own| own.eq_ignore_ascii_case(address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_has_a_name_and_one_address() {
        let listeners = ["out:pulsar://a:1", " out:pulsar+ssl://[::1]", "tls:pulsar+ssl://b:2"];
        let own = Addresses { listeners: listeners.map(|text| text.parse().unwrap()).into(), ..Addresses::default() };
        let urls = |name| own.urls(name).ok().map(|urls| [urls.tcp, urls.tls].map(Option::unwrap_or_default).join(" "));
        assert_eq!(urls("out").unwrap(), "pulsar://a:1 pulsar+ssl://[::1]:6651");
        assert_eq!([urls("tls"), urls("other")], [Some(" pulsar+ssl://b:2".into()), None]);
        for text in ["pulsar://a:1", ":pulsar://a:1", "out:a:1", "out:http://a:1", "out:pulsar+quic://a:1", "out"] {
            assert!(text.parse::<NamedListener>().is_err(), "{text}");
        }
    }
}
