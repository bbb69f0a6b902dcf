//! Who is calling, and what they may do.

mod authentication;
mod authorization;
mod caller;
mod keys;
mod oidc;
mod passwords;
mod session;
pub mod tokens;

use std::fmt;

use geminga_wire::{NamespaceName, TopicName};

pub(crate) use self::authentication::Reason;
pub use self::authentication::{Authentication, Authenticator};
pub(crate) use self::authorization::AccessControl;
pub(crate) use self::caller::{Actor, Caller};
pub use self::keys::{KeyError, KeySource};
pub(crate) use self::oidc::Oidc;
pub use self::oidc::OidcSettings;
pub(crate) use self::session::{Credentials, Presented, Session};

const ROLE_BYTES_MAX: usize = 255;

/// Roles appear in logs, metadata and terminals.
pub fn check_role(role: &str) -> Result<(), &'static str> {
    let is_fit = (1..=ROLE_BYTES_MAX).contains(&role.len()) && !role.contains(char::is_control);
    if is_fit { Ok(()) } else { Err("a role takes 1 to 255 bytes, and has no control characters") }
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
