//! Decides by the tenants' admins and the grants, of which each broker keeps a copy.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use geminga_ledger::keys::{ANNOTATIONS, annotations_key, annotations_prefix};
use geminga_metadata::{Error, Metadata, Mirror};
use geminga_wire::admin::{Caller as Rights, Permission as Grant};
use geminga_wire::{NamespaceName, Task};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::caller::Principal;
use super::{Authenticator, Caller, Permission, Reason, Resource};
use crate::base::annotations::{Grants, Reservations, subject_at};
use crate::base::keys::{TENANTS, tenant_key};
use crate::base::{BrokerError, TenantRecord, names_coordinators};

/// How long a record that metadata has confirmed is taken as current for clients' commands, which come in bursts.
const CONFIRMED_FOR: Duration = Duration::from_secs(1);
/// Every connection looks at its grants again after a change, so changes are told in batches.
const CHANGES_APART: Duration = Duration::from_millis(100);

pub(crate) struct AccessControl {
    authenticator: Arc<Authenticator>,
    /// Only where authentication is on.
    copies: Option<Copies>,
    changes: watch::Receiver<()>,
    confirmed: Mutex<(Instant, BTreeSet<String>)>,
}

struct Copies {
    tenants: Mirror,
    annotations: Mirror,
    _announcer: Task,
}

/// The records that could give a role what is needed.
fn keys_for(permission: Permission, resource: &Resource) -> Vec<String> {
    let mut keys = Vec::new();
    if let Permission::Lookup | Permission::Produce | Permission::Consume | Permission::Payload = permission {
        keys.extend(resource.namespace().map(annotations_prefix));
        if let Resource::Topic(topic) = resource {
            keys.push(annotations_key(topic));
            keys.extend(topic.as_partition().map(|(whole, _)| annotations_key(&whole)));
        }
    } else if permission != Permission::TenantAdmin {
        return keys;
    }
    keys.extend(resource.tenant().map(tenant_key));
    keys
}

impl Copies {
    /// A record that cannot be read gives nothing.
    fn gives(&self, key: &str, party: &Principal, permission: Permission) -> bool {
        if key.starts_with(TENANTS) {
            let tenant = self.tenants.with(|copy| copy.read::<TenantRecord>(key)).ok().flatten();
            return tenant.is_some_and(|(tenant, _)| tenant.admin_roles.iter().any(|admin| party.has(admin)));
        }
        let grants = self.annotations.with(|copy| copy.read::<Grants>(key)).ok().flatten();
        grants.is_some_and(|(grants, _)| {
            party.roles().flat_map(|role| grants.of(role)).any(|granted| match granted {
                Grant::Produce => matches!(permission, Permission::Produce | Permission::Lookup),
                Grant::Consume => matches!(permission, Permission::Consume | Permission::Payload | Permission::Lookup),
                _ => false,
            })
        })
    }

    /// A record that cannot be read keeps every role out.
    fn excludes(&self, key: &str, party: &Principal, subscription: Option<&str>) -> bool {
        match self.annotations.with(|copy| copy.read::<Reservations>(key)) {
            Ok(found) => {
                found.is_some_and(|(reservations, _)| reservations.exclude(|role| party.has(role), subscription))
            }
            Err(_) => true,
        }
    }

    async fn catch_up(&self, key: &str) -> Result<(), Error> {
        if key.starts_with(TENANTS) { &self.tenants } else { &self.annotations }.catch_up(key).await
    }
}

impl AccessControl {
    pub(crate) async fn start(metadata: &Metadata, authenticator: Arc<Authenticator>) -> Result<Self, Error> {
        let ((announce, changes), mut copies) = (watch::channel(()), None);
        if authenticator.is_on() {
            let tenants = Mirror::start(metadata.clone(), TENANTS).await?;
            let annotations = Mirror::start(metadata.clone(), ANNOTATIONS).await?;
            let (mut of_tenants, mut of_annotations) = (tenants.changes(), annotations.changes());
            let announcer = Task::spawn(async move {
                loop {
                    tokio::select! {
                        _ = of_tenants.recv() => {}
                        _ = of_annotations.recv() => {}
                    }
                    of_tenants = of_tenants.resubscribe();
                    of_annotations = of_annotations.resubscribe();
                    announce.send_replace(());
                    tokio::time::sleep(CHANGES_APART).await;
                }
            });
            copies = Some(Copies { tenants, annotations, _announcer: announcer });
        }
        Ok(Self { authenticator, copies, changes, confirmed: Mutex::new((Instant::now(), BTreeSet::new())) })
    }

    pub(crate) fn authenticator(&self) -> &Authenticator {
        &self.authenticator
    }

    /// Signals when a grant or a tenant's admins may have changed.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changes.clone()
    }

    /// From this broker's copies, which may lag.
    pub(crate) fn allows(&self, caller: &Caller, permission: Permission, resource: &Resource) -> bool {
        match caller.principal() {
            Some(principal) => principal.parties().all(|party| self.allows_party(party, permission, resource)),
            None => self.authenticator.entitles(caller, permission),
        }
    }

    fn allows_party(&self, party: &Principal, permission: Permission, resource: &Resource) -> bool {
        let is_given =
            |copies: &Copies| keys_for(permission, resource).iter().any(|key| copies.gives(key, party, permission));
        self.authenticator.entitles_party(party, permission) || self.copies.as_ref().is_some_and(is_given)
    }

    /// As metadata has it now. While that is out of reach, only what the settings give is allowed.
    pub(crate) async fn require(
        &self,
        caller: &Caller,
        permission: Permission,
        resource: &Resource,
    ) -> Result<(), BrokerError> {
        self.decide(caller, permission, resource, false).await
    }

    /// Like [`AccessControl::require`], but a yes may rest on what metadata said a moment ago.
    pub(crate) async fn admit(
        &self,
        caller: &Caller,
        permission: Permission,
        resource: &Resource,
    ) -> Result<(), BrokerError> {
        self.decide(caller, permission, resource, true).await
    }

    async fn decide(
        &self,
        caller: &Caller,
        permission: Permission,
        resource: &Resource,
        may_lag: bool,
    ) -> Result<(), BrokerError> {
        // Every client with transactions looks the coordinators up.
        let is_open =
            permission == Permission::Lookup && matches!(resource, Resource::Topic(it) if names_coordinators(it));
        if self.authenticator.entitles(caller, if is_open { Permission::Role } else { permission }) {
            return Ok(());
        }
        let Some((copies, principal)) = self.copies.as_ref().zip(caller.principal()) else {
            return Err(self.authenticator.forbid(None, permission, resource));
        };
        let keys = keys_for(permission, resource);
        for party in principal.parties().filter(|party| !self.authenticator.entitles_party(party, permission)) {
            let gives = |key: &String| copies.gives(key, party, permission);
            if let Some(key) = keys.iter().find(|key| gives(key)) {
                if !(may_lag && self.with_confirmed(|confirmed| confirmed.contains(key))) {
                    copies.catch_up(key).await?;
                    self.with_confirmed(|confirmed| confirmed.insert(key.clone()));
                }
                if gives(key) {
                    continue;
                }
            }
            // The grant may have been made through another broker just now.
            try_join_all(keys.iter().map(|key| copies.catch_up(key))).await?;
            if !keys.iter().any(gives) {
                return Err(self.authenticator.forbid(Some(&party.role), permission, resource));
            }
        }
        Ok(())
    }

    /// Whether a subscription is not kept from a caller who may consume. From this broker's copies, which may lag.
    pub(crate) fn allows_subscription(&self, caller: &Caller, namespace: &NamespaceName, name: Option<&str>) -> bool {
        let Some((copies, principal)) = self.copies.as_ref().zip(caller.principal()) else { return true };
        principal.parties().all(|party| {
            !copies.excludes(&annotations_prefix(namespace), party, name)
                || self.allows_party(party, Permission::TenantAdmin, &Resource::Namespace(namespace.clone()))
        })
    }

    /// The same as metadata has it now. `None` asks for every subscription of the namespace.
    pub(crate) async fn require_subscription(
        &self,
        caller: &Caller,
        namespace: &NamespaceName,
        name: Option<&str>,
    ) -> Result<(), BrokerError> {
        self.decide_subscription(caller, namespace, name, false).await
    }

    /// Like [`AccessControl::require_subscription`], but a yes may rest on what metadata said a moment ago.
    pub(crate) async fn admit_subscription(
        &self,
        caller: &Caller,
        namespace: &NamespaceName,
        name: &str,
    ) -> Result<(), BrokerError> {
        self.decide_subscription(caller, namespace, Some(name), true).await
    }

    async fn decide_subscription(
        &self,
        caller: &Caller,
        namespace: &NamespaceName,
        name: Option<&str>,
        may_lag: bool,
    ) -> Result<(), BrokerError> {
        let is_checked = |_: &_| !self.authenticator.entitles(caller, Permission::Superuser);
        let Some((copies, principal)) = self.copies.as_ref().zip(caller.principal()).filter(is_checked) else {
            return Ok(());
        };
        let (key, role) = (annotations_prefix(namespace), &principal.role);
        let is_excluded = || principal.parties().any(|party| copies.excludes(&key, party, name));
        let is_recent = may_lag && self.with_confirmed(|confirmed| confirmed.contains(&key));
        if !is_recent || is_excluded() {
            copies.catch_up(&key).await?;
            self.with_confirmed(|confirmed| confirmed.insert(key.clone()));
        }
        if is_excluded() {
            copies.catch_up(&tenant_key(namespace.tenant())).await?;
        }
        if self.allows_subscription(caller, namespace, name) {
            return Ok(());
        }
        let what = name.map_or("every subscription".into(), |name| format!("the subscription {name:?}"));
        Err(self.authenticator.refuse(Reason::Forbidden, format!("role {role:?} may not use {what} in {namespace}")))
    }

    fn with_confirmed<T>(&self, job: impl FnOnce(&mut BTreeSet<String>) -> T) -> T {
        let mut confirmed = self.confirmed.lock();
        if confirmed.0.elapsed() >= CONFIRMED_FOR {
            *confirmed = (Instant::now(), BTreeSet::new());
        }
        job(&mut confirmed.1)
    }

    /// After this broker has written `key`, so that its next decision knows of it.
    pub(crate) async fn learn(&self, key: &str) {
        if let Some(copies) = &self.copies {
            // The write stands, and the copy follows by itself.
            let _ = copies.catch_up(key).await;
        }
    }

    pub(crate) fn rights_of(&self, caller: &Caller) -> Rights {
        let superuser = self.authenticator.entitles(caller, Permission::Superuser);
        let mut rights = Rights {
            authentication: self.authenticator.is_on(),
            role: caller.role().map(String::from),
            superuser,
            read_only: self.authenticator.lets_look(caller, Permission::Superuser) && !superuser,
            legal_holds: self.authenticator.entitles(caller, Permission::LegalHolds) && !superuser,
            ..Rights::default()
        };
        let Some((copies, principal)) = self.copies.as_ref().zip(caller.principal()) else { return rights };
        rights.groups = principal.groups.iter().cloned().collect();
        let tenants: Vec<_> = copies.tenants.with(|copy| copy.under(TENANTS).map(|item| item.key.clone()).collect());
        let own = tenants.iter().filter(|key| copies.gives(key, principal, Permission::TenantAdmin));
        rights.admin_of = own.map(|key| key[TENANTS.len()..].into()).collect();
        rights.grants = copies.annotations.with(|copy| {
            let granted = copy.under(ANNOTATIONS).filter_map(|item| {
                let grants = item.decode::<Grants>().ok()?;
                let permissions =
                    Vec::from_iter(BTreeSet::from_iter(principal.roles().flat_map(|role| grants.of(role))));
                (!permissions.is_empty()).then(|| (subject_at(&item.key), permissions))
            });
            granted.collect()
        });
        rights
    }
}

impl Authenticator {
    /// The refusal, which says what would be enough.
    pub(crate) fn forbid(&self, role: Option<&str>, permission: Permission, resource: &Resource) -> BrokerError {
        let lack = match (permission, resource.tenant()) {
            (Permission::Lookup, _) => format!("may neither produce nor consume in {resource}"),
            (Permission::Produce, _) => format!("may not produce in {resource}"),
            (Permission::Consume | Permission::Payload, _) => format!("may not consume in {resource}"),
            (Permission::TenantAdmin, Some(tenant)) => format!("is no admin of tenant {tenant}"),
            (Permission::Metrics, _) => "is neither a --metrics-role nor a superuser".into(),
            (Permission::LegalHolds, _) => "is neither a --legal-hold-role nor a superuser".into(),
            (Permission::Node, _) => "is no broker of this cluster".into(),
            _ => "is no superuser".into(),
        };
        let who = role.map_or("the caller".into(), |role| format!("role {role:?}"));
        self.refuse(Reason::Forbidden, format!("{who} {lack}"))
    }
}
