//! Who is calling, and what they may do.

mod authentication;
mod authorization;
mod keys;
mod passwords;
pub mod tokens;

use std::fmt;
use std::sync::Arc;

use geminga_wire::{NamespaceName, TopicName};

pub use self::authentication::{Authentication, Authenticator};
pub(crate) use self::authentication::{Credentials, Reason, Session};
pub(crate) use self::authorization::AccessControl;
pub use self::keys::{KeyError, KeySource};

const ROLE_BYTES_MAX: usize = 255;

/// Roles appear in logs, metadata and terminals.
pub fn check_role(role: &str) -> Result<(), &'static str> {
    let is_fit = (1..=ROLE_BYTES_MAX).contains(&role.len()) && !role.contains(char::is_control);
    if is_fit { Ok(()) } else { Err("a role takes 1 to 255 bytes, and has no control characters") }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Caller {
    /// Not asked who they are, and so allowed only what is public.
    #[default]
    Unknown,
    /// Authentication is off.
    Unchecked,
    /// Another broker of this cluster.
    Node,
    Role(Arc<str>),
}

impl Caller {
    pub(crate) fn role(&self) -> Option<&str> {
        if let Self::Role(role) = self { Some(role) } else { None }
    }
}

/// Who opens or joins a transaction.
#[derive(Clone, Debug)]
pub(crate) struct Actor {
    role: Option<Arc<str>>,
    is_superuser: bool,
}

impl Actor {
    pub(crate) fn new(caller: &Caller, authenticator: &Authenticator) -> Self {
        Self {
            role: caller.role().map(Into::into),
            is_superuser: authenticator.entitles(caller, Permission::Superuser),
        }
    }

    pub(crate) fn role(&self) -> Option<&str> {
        self.role.as_deref()
    }

    /// `owner` has opened the transaction.
    pub(crate) fn may_touch(&self, owner: &Option<String>) -> bool {
        self.is_superuser || (owner.is_some() && self.role() == owner.as_deref())
    }
}

/// What a route or a command asks of its caller. A superuser has all but [`Permission::Node`], and a tenant's admin has
/// every grant in that tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Permission {
    /// Nothing, not even credentials.
    Public,
    /// Any role, the anonymous one included.
    Role,
    /// A grant of either kind.
    Lookup,
    Produce,
    Consume,
    /// As `Consume`, for a route that shows messages, which a read-only role must not see.
    Payload,
    TenantAdmin,
    Metrics,
    LegalHolds,
    Superuser,
    /// As `Superuser`, for a route that shows credentials, which a read-only role must not see.
    Secrets,
    Node,
}

/// What is asked about.
#[derive(Clone, Debug)]
pub(crate) enum Resource {
    Cluster,
    Tenant(String),
    Namespace(NamespaceName),
    Topic(TopicName),
}

impl Resource {
    fn namespace(&self) -> Option<&NamespaceName> {
        match self {
            Self::Cluster | Self::Tenant(_) => None,
            Self::Namespace(namespace) => Some(namespace),
            Self::Topic(topic) => Some(topic.namespace()),
        }
    }

    fn tenant(&self) -> Option<&str> {
        if let Self::Tenant(tenant) = self { Some(tenant) } else { self.namespace().map(NamespaceName::tenant) }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster => f.write_str("the cluster"),
            Self::Tenant(tenant) => write!(f, "tenant {tenant}"),
            Self::Namespace(namespace) => write!(f, "namespace {namespace}"),
            Self::Topic(topic) => write!(f, "topic {topic}"),
        }
    }
}
