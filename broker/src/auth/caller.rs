//! Who a request is from.

use std::collections::BTreeSet;
use std::sync::Arc;

use geminga_ledger::policy::Rank;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Caller {
    /// Not asked who they are, and so allowed only what is public.
    #[default]
    Unknown,
    /// Authentication is off.
    Unchecked,
    /// Another broker of this cluster.
    Node,
    Role(Arc<Principal>),
}

/// It has the rights of its role and of each of its groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Principal {
    pub(super) role: String,
    pub(super) groups: BTreeSet<String>,
    /// The proxy that it came through, which needs every right too.
    pub(super) proxy: Option<Arc<Principal>>,
}

impl Principal {
    pub(super) fn named(role: impl Into<String>) -> Self {
        Self { role: role.into(), groups: BTreeSet::new(), proxy: None }
    }

    pub(super) fn roles(&self) -> impl Iterator<Item = &str> {
        [&self.role].into_iter().chain(&self.groups).map(String::as_str)
    }

    pub(super) fn has(&self, role: &str) -> bool {
        self.role == role || self.groups.contains(role)
    }

    pub(super) fn is_among(&self, roles: &BTreeSet<String>) -> bool {
        roles.iter().any(|role| self.has(role))
    }

    /// Itself, and its proxy.
    pub(super) fn parties(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.proxy.as_deref())
    }
}

impl From<Principal> for Caller {
    fn from(principal: Principal) -> Self {
        Self::Role(principal.into())
    }
}

impl Caller {
    pub(super) fn principal(&self) -> Option<&Principal> {
        if let Self::Role(principal) = self { Some(principal) } else { None }
    }

    pub(crate) fn role(&self) -> Option<&str> {
        self.principal().map(|principal| principal.role.as_str())
    }

    /// Whether it is still in every group that it was in as `earlier`.
    pub(crate) fn keeps_groups_of(&self, earlier: &Self) -> bool {
        self.principal().zip(earlier.principal()).is_none_or(|(now, then)| now.groups.is_superset(&then.groups))
    }
}

/// Who changes something, or opens a transaction. [`Authenticator::actor`](super::Authenticator::actor) makes one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Actor {
    pub(super) role: Option<Arc<str>>,
    pub(super) is_superuser: bool,
}

impl Actor {
    pub(crate) fn role(&self) -> Option<&str> {
        self.role.as_deref()
    }

    /// Of one who may change policies.
    pub(crate) fn rank(&self) -> Rank {
        if self.is_superuser { Rank::Superuser } else { Rank::TenantAdmin }
    }

    /// `owner` has opened the transaction.
    pub(crate) fn may_touch(&self, owner: &Option<String>) -> bool {
        self.is_superuser || (owner.is_some() && self.role() == owner.as_deref())
    }
}
