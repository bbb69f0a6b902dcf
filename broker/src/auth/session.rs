//! What a caller shows, and what is known of it once that has been checked.

use std::sync::Arc;

use bytes::Bytes;
use geminga_wire::clock::{Clock, Millis, SystemClock};

use super::Caller;
use super::caller::Principal;
use super::passwords::Entry;

#[derive(Clone, Default, PartialEq)]
pub(crate) enum Credentials {
    /// Or of a kind that we do not know.
    #[default]
    None,
    Token(Bytes),
    /// `USER:PASSWORD`.
    Basic(Bytes),
}

/// All that a caller shows, apart from its connection's certificate.
#[derive(Clone, Default)]
pub(crate) struct Presented {
    pub(crate) credentials: Credentials,
    /// The role on whose behalf a proxy calls.
    pub(crate) original_role: Option<String>,
    pub(crate) original_credentials: Credentials,
}

/// Who has been recognised, and until when.
pub(crate) struct Session {
    pub(super) caller: Caller,
    pub(super) expires_at: Option<Millis>,
    pub(super) basis: Basis,
    /// That of the proxy which it came through. A challenge is passed on to the client, so this is never renewed.
    pub(super) proxy: Option<Box<Session>>,
}

impl Session {
    pub(super) fn lasting(caller: impl Into<Caller>) -> Self {
        Self { caller: caller.into(), expires_at: None, basis: Basis::Lasting, proxy: None }
    }

    pub(crate) fn caller(&self) -> &Caller {
        &self.caller
    }

    pub(crate) fn expires_at(&self) -> Option<Millis> {
        self.expires_at.into_iter().chain(self.proxy.as_ref().and_then(|proxy| proxy.expires_at)).min()
    }

    pub(crate) fn is_proxied(&self) -> bool {
        self.proxy.is_some()
    }

    /// Whether new credentials from the client could keep it going.
    pub(crate) fn is_renewable(&self) -> bool {
        self.proxy.as_ref().is_none_or(|proxy| proxy.expires_at.is_none_or(|at| at > SystemClock.now()))
    }

    pub(crate) fn rests_on(&self, given: &Credentials) -> bool {
        matches!((&self.basis, given), (Basis::Token(own), Credentials::Token(token)) if own == token)
    }

    /// Goes on as `newer`, behind the same proxy.
    pub(crate) fn renew(&mut self, newer: Self) {
        *self = match self.proxy.take() {
            Some(proxy) => newer.behind(*proxy),
            None => newer,
        };
    }

    pub(super) fn behind(self, proxy: Self) -> Self {
        let caller = match (self.caller.principal(), &proxy.caller) {
            (Some(own), Caller::Role(proxy)) => Principal { proxy: Some(proxy.clone()), ..own.clone() }.into(),
            _ => Caller::Unknown,
        };
        Self { caller, proxy: Some(proxy.into()), ..self }
    }
}

/// What a reload can take away.
pub(super) enum Basis {
    Lasting,
    Token(Bytes),
    Password(Arc<Entry>),
}
