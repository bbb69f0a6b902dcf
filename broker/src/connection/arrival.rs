//! How a caller has reached the cluster, for the broker that serves it behind another or behind a web request.

use std::net::SocketAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use geminga_wire::pulsar::commands::Connect;
use geminga_wire::transport::Security;

use crate::auth::{Credentials, Presented};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Entrance {
    /// One of this broker's ports for clients.
    Port,
    /// Another broker.
    Relay,
    /// This broker's WebSocket or REST API.
    Local,
}

/// What the first broker knows from the connection itself.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Arrival {
    pub(crate) peer: SocketAddr,
    pub(crate) security: Security,
}

impl Arrival {
    /// Only a node is believed when it sends this.
    pub(crate) const HEADER: &str = "x-geminga-arrival";

    /// A node's own rights are not passed on.
    pub(crate) fn to_header(&self) -> String {
        match &self.security {
            Security::Plain => format!("{} plain", self.peer),
            Security::Tls(None) | Security::Node => format!("{} tls", self.peer),
            Security::Tls(Some(certificate)) => format!("{} {}", self.peer, BASE64_STANDARD.encode(certificate)),
        }
    }

    pub(crate) fn from_header(text: &str) -> Option<Self> {
        let (peer, proof) = text.split_once(' ')?;
        let security = match proof {
            "plain" => Security::Plain,
            "tls" => Security::Tls(None),
            certificate => Security::Tls(Some(BASE64_STANDARD.decode(certificate).ok()?.into())),
        };
        Some(Self { peer: peer.parse().ok()?, security })
    }
}

/// A caller of the web APIs, in whose name this broker connects to itself.
#[derive(Clone)]
pub(crate) struct Visitor {
    pub(crate) arrival: Arrival,
    pub(crate) presented: Presented,
}

impl Visitor {
    pub(super) fn sign(&self, connect: Connect) -> Connect {
        let given: Option<(&str, &Bytes)> = match &self.presented.credentials {
            Credentials::None => None,
            Credentials::Token(token) => Some(("token", token)),
            Credentials::Basic(pair) => Some(("basic", pair)),
        };
        let (auth_method_name, auth_data) = given.map(|(method, data)| (method.into(), data.clone())).unzip();
        Connect { auth_method_name, auth_data, original_principal: self.presented.original_role.clone(), ..connect }
    }
}
