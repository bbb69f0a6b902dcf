//! The properties and permissions of namespaces and topics. No policy rests on them.

use std::collections::{BTreeMap, BTreeSet};

use geminga_ledger::keys::ANNOTATIONS;
use geminga_wire::admin::Permission;
use geminga_wire::units::format_size;
use prost::Message;
use serde_json::json;

use super::BrokerError;

const BYTES_MAX: usize = 256 << 10;

pub(crate) type Properties = BTreeMap<String, String>;
pub(crate) type Permissions = BTreeMap<String, BTreeSet<Permission>>;
pub(crate) type SubscriptionRoles = BTreeMap<String, BTreeSet<String>>;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Annotations {
    #[prost(btree_map = "string, string", tag = 1)]
    pub(crate) properties: Properties,
    /// By role, with a bit for each of [`Permission::ALL`].
    #[prost(btree_map = "string, uint32", tag = 2)]
    grants: BTreeMap<String, u32>,
    /// Of a namespace: the subscriptions that only some roles may use, on any of its topics. No list is empty.
    #[prost(btree_map = "string, message", tag = 3)]
    reserved: BTreeMap<String, Roles>,
}

#[derive(Clone, PartialEq, Message)]
struct Roles {
    #[prost(string, repeated, tag = 1)]
    names: Vec<String>,
}

/// The same record, read for its reserved subscriptions alone.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Reservations {
    #[prost(btree_map = "string, message", tag = 3)]
    reserved: BTreeMap<String, Roles>,
}

impl Reservations {
    /// Whether one who has the roles that `has` accepts is kept from that subscription, or with `None`, from any.
    pub(crate) fn exclude(&self, has: impl Fn(&str) -> bool, subscription: Option<&str>) -> bool {
        let mut concerned = self.reserved.iter().filter(|(name, _)| subscription.is_none_or(|one| one == *name));
        concerned.any(|(_, roles)| !roles.names.iter().any(|name| has(name)))
    }
}

/// The same record, read for its grants alone.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Grants {
    #[prost(btree_map = "string, uint32", tag = 2)]
    grants: BTreeMap<String, u32>,
}

impl Grants {
    pub(crate) fn of(&self, role: &str) -> impl Iterator<Item = Permission> + use<> {
        granted(self.grants.get(role).copied().unwrap_or(0))
    }
}

fn granted(bits: u32) -> impl Iterator<Item = Permission> {
    (0..).zip(Permission::ALL).filter(move |(bit, _)| bits >> bit & 1 == 1).map(|(_, one)| *one)
}

/// The name of the namespace or topic whose record is at `key`.
pub(crate) fn subject_at(key: &str) -> String {
    let path = key.strip_prefix(ANNOTATIONS).unwrap_or(key);
    match path.splitn(4, '/').collect::<Vec<_>>()[..] {
        [tenant, namespace, domain, local] => format!("{domain}://{tenant}/{namespace}/{local}"),
        _ => path.trim_end_matches('/').into(),
    }
}

impl Annotations {
    pub(crate) fn permissions(&self) -> Permissions {
        self.grants.iter().map(|(role, bits)| (role.clone(), granted(*bits).collect())).collect()
    }

    /// Replaces what the role had.
    pub(crate) fn grant(&mut self, role: &str, permissions: &BTreeSet<Permission>) {
        let granted = (0..).zip(Permission::ALL).filter(|(_, one)| permissions.contains(one));
        self.grants.insert(role.into(), granted.map(|(bit, _)| 1 << bit).sum());
    }

    pub(crate) fn revoke(&mut self, role: &str) {
        self.grants.remove(role);
    }

    pub(crate) fn subscription_roles(&self) -> SubscriptionRoles {
        self.reserved.iter().map(|(name, roles)| (name.clone(), roles.names.iter().cloned().collect())).collect()
    }

    /// Replaces the roles that a subscription is reserved for. With none, it is open to all.
    pub(crate) fn reserve(&mut self, subscription: &str, roles: &BTreeSet<String>) {
        self.reserved.insert(subscription.into(), Roles { names: roles.iter().cloned().collect() });
        self.reserved.retain(|_, roles| !roles.names.is_empty());
    }

    pub(crate) fn unreserve(&mut self, subscription: &str, role: &str) {
        let roles = self.reserved.remove(subscription).unwrap_or_default().names;
        self.reserve(subscription, &roles.into_iter().filter(|name| name != role).collect());
    }

    pub(crate) fn without_grants(&self) -> Self {
        Self { grants: BTreeMap::new(), ..self.clone() }
    }

    /// What `later` grants or reserves differently, in words.
    pub(crate) fn grant_changes(&self, later: &Self) -> Vec<String> {
        let (old, new) = (self.permissions(), later.permissions());
        let grants = new.iter().filter(|(role, granted)| old.get(*role) != Some(granted));
        let mut changes =
            Vec::from_iter(grants.map(|(role, granted)| format!("granted {} to {role:?}", json!(granted))));
        changes.extend(
            old.keys().filter(|role| !new.contains_key(*role)).map(|role| format!("revoked all from {role:?}")),
        );
        let (old, new) = (self.subscription_roles(), later.subscription_roles());
        let reserved = new.iter().filter(|(name, roles)| old.get(*name) != Some(roles));
        changes.extend(reserved.map(|(name, roles)| format!("reserved subscription {name:?} for {}", json!(roles))));
        changes.extend(
            old.keys()
                .filter(|name| !new.contains_key(*name))
                .map(|name| format!("opened subscription {name:?} to all")),
        );
        changes
    }

    pub(crate) fn check_size(&self) -> Result<(), BrokerError> {
        let refusal = || format!("properties and permissions take up to {} together", format_size(BYTES_MAX as u64));
        if self.encoded_len() > BYTES_MAX { Err(BrokerError::Precondition(refusal())) } else { Ok(()) }
    }
}
