//! Compares two documents, and finds the steps from one to the other. It asks nothing of the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use geminga_ledger::policy::Subject;
use geminga_wire::admin::DifferenceKind::{self, Add, Change, Delete, Remove};
use geminga_wire::admin::{
    Config, Difference, NamespaceConfig, Policies, PolicyChange, PolicyKind, Problem, TenantConfig, TenantLimit,
    TopicConfig,
};
use geminga_wire::units::format_size;
use geminga_wire::{NamespaceName, SYSTEM_TENANT, TopicName, check_subscription_name, check_tenant_name};
use serde::Serialize;
use serde_json::json;

use crate::auth::check_role;
use crate::base::annotations::{Permissions, SubscriptionRoles};

pub(super) type Path = Vec<String>;

pub(super) enum Step {
    StoreTenant {
        name: String,
        admin_roles: BTreeSet<String>,
        allowed_clusters: BTreeSet<String>,
    },
    CreateNamespace(NamespaceName),
    /// Makes it, or gives it more partitions.
    ShapeTopic {
        name: TopicName,
        partitions: u32,
        is_new: bool,
    },
    Policy(Subject, PolicyChange),
    Clusters(Subject, BTreeSet<String>),
    /// An empty set takes the role's grant, or the reservation, away.
    Grants(Subject, Permissions, SubscriptionRoles),
    Limit(String, TenantLimit),
    DeleteTopic(TopicName),
    DeleteNamespace(NamespaceName),
    DeleteTenant(String),
}

#[derive(Default)]
pub(super) struct Diff {
    pub(super) steps: Vec<(Path, Step)>,
    pub(super) differences: Vec<Difference>,
    pub(super) problems: Vec<Problem>,
    prunes: bool,
    own_cluster: String,
}

fn under(path: &Path, keys: &[&str]) -> Path {
    path.iter().cloned().chain(keys.iter().map(|key| (*key).into())).collect()
}

fn title(subject: &Subject) -> String {
    if *subject == Subject::Cluster { "the cluster".into() } else { format!("{} {subject}", subject.level()) }
}

impl Diff {
    pub(super) fn between(current: &Config, wanted: &Config, own_cluster: &str, prunes: bool) -> Self {
        let mut diff = Self { prunes, own_cluster: own_cluster.into(), ..Self::default() };
        diff.policies(&Path::new(), &Subject::Cluster, &current.policies, &wanted.policies);
        for (name, tenant) in &wanted.tenants {
            let path = under(&Path::new(), &["tenants", name]);
            if diff.check(&path, check_tenant_name(name)).is_some() {
                diff.tenant(&path, name, current.tenants.get(name), tenant);
            }
        }
        for (name, tenant) in current.tenants.iter().filter(|(name, _)| !wanted.tenants.contains_key(*name)) {
            let path = vec!["tenants".into()];
            diff.delete_namespaces(&path, name, tenant.namespaces.keys());
            diff.note(Delete, &format!("tenant {name}"), "is not declared", (&path, Step::DeleteTenant(name.clone())));
        }
        diff
    }

    fn check<T>(&mut self, path: &Path, outcome: Result<T, impl Display>) -> Option<T> {
        outcome.map_err(|error| self.problems.push(Problem { path: path.clone(), reason: error.to_string() })).ok()
    }

    /// Returns whether it is to be applied.
    fn list(&mut self, kind: DifferenceKind, subject: &str, detail: impl Into<String>) -> bool {
        let is_applied = self.prunes || matches!(kind, Add | Change);
        self.differences.push(Difference { kind, subject: subject.into(), detail: detail.into(), is_applied });
        is_applied
    }

    fn note(&mut self, kind: DifferenceKind, subject: &str, detail: impl Into<String>, (path, step): (&Path, Step)) {
        if self.list(kind, subject, detail) {
            self.steps.push((path.clone(), step));
        }
    }

    /// Lists how one value differs. Returns whether it is to become `new`.
    fn value(&mut self, subject: &str, what: impl Display, old: Option<String>, new: Option<String>) -> bool {
        match (old, new) {
            (None, Some(new)) => self.list(Add, subject, format!("{what}: {new}")),
            (Some(old), None) => self.list(Remove, subject, format!("{what}: {old}")),
            (Some(old), Some(new)) if old != new => self.list(Change, subject, format!("{what}: {new} (now: {old})")),
            _ => false,
        }
    }

    fn set<T: Serialize>(
        &mut self,
        subject: &str,
        what: impl Display,
        old: Option<&BTreeSet<T>>,
        new: Option<&BTreeSet<T>>,
    ) -> bool {
        let [old, new] = [old, new].map(|set| set.filter(|set| !set.is_empty()).map(|set| json!(set).to_string()));
        self.value(subject, what, old, new)
    }

    fn sets<T: Serialize + Clone>(
        &mut self,
        subject: &str,
        what: &str,
        old: &BTreeMap<String, BTreeSet<T>>,
        new: &BTreeMap<String, BTreeSet<T>>,
    ) -> BTreeMap<String, BTreeSet<T>> {
        let mut keys = BTreeSet::from_iter(old.keys().chain(new.keys()));
        keys.retain(|key| self.set(subject, format!("{what} {key:?}"), old.get(*key), new.get(*key)));
        keys.into_iter().map(|key| (key.clone(), new.get(key).cloned().unwrap_or_default())).collect()
    }

    fn policies(&mut self, path: &Path, subject: &Subject, old: &Policies, new: &Policies) {
        for kind in BTreeSet::from_iter(old.iter().chain(new.iter()).map(|policy| policy.kind())) {
            let mut alone = Policies::default();
            new.get(kind).into_iter().for_each(|policy| alone.apply(PolicyChange::Set(policy)));
            let key = json!(alone).as_object().and_then(|keys| keys.keys().next().cloned()).unwrap_or_default();
            let (path, change) =
                (under(path, &["policies", &key]), new.get(kind).map_or(PolicyChange::Remove(kind), PolicyChange::Set));
            let (kind_of_difference, detail) = match (old.get(kind), new.get(kind)) {
                _ if kind == PolicyKind::DeletionPaused => {
                    self.check::<()>(
                        &path,
                        Err("a pause is an order, and cannot be declared; see `geminga deletion pause`"),
                    );
                    continue;
                }
                _ if kind == PolicyKind::Importing => {
                    self.check::<()>(&path, Err("only `geminga import` sets this, so it cannot be declared"));
                    continue;
                }
                (None, Some(new)) => (Add, format!("{kind}: {new}")),
                (Some(old), None) => (Remove, format!("{kind}: {old}")),
                (Some(old), Some(new)) if json!(old) != json!(new) => (Change, format!("{kind}: {new} (now: {old})")),
                _ => continue,
            };
            self.note(kind_of_difference, &title(subject), detail, (&path, Step::Policy(subject.clone(), change)));
        }
    }

    fn tenant(&mut self, path: &Path, name: &str, current: Option<&TenantConfig>, new: &TenantConfig) {
        let (title, none) = (format!("tenant {name}"), TenantConfig::default());
        let (old, is_new) = (current.unwrap_or(&none), current.is_none() && self.list(Add, &title, "is made"));
        if name == SYSTEM_TENANT {
            self.check::<()>(path, Err(crate::catalog::reserved_tenant()));
        }
        new.admin_roles.iter().for_each(|role| _ = self.check(&under(path, &["admin_roles"]), check_role(role)));
        let sets_roles = self.set(&title, "admin roles", Some(&old.admin_roles), Some(&new.admin_roles));
        let sets_clusters = !new.allowed_clusters.is_empty()
            && self.set(&title, "allowed clusters", Some(&old.allowed_clusters), Some(&new.allowed_clusters));
        if is_new || sets_roles || sets_clusters {
            let admin_roles = if sets_roles { new } else { old }.admin_roles.clone();
            let allowed_clusters = if sets_clusters { new } else { old }.allowed_clusters.clone();
            self.steps.push((
                under(path, &["allowed_clusters"]),
                Step::StoreTenant { name: name.into(), admin_roles, allowed_clusters },
            ));
        }
        let [old_budget, new_budget] =
            [old, new].map(|it| it.storage_budget_bytes.map(|bytes| format!("{} ({bytes} bytes)", format_size(bytes))));
        if self.value(&title, "storage budget", old_budget, new_budget) {
            let step = Step::Limit(name.into(), TenantLimit::StorageBudget(new.storage_budget_bytes));
            self.steps.push((under(path, &["storage_budget_bytes"]), step));
        }
        let [old_cap, new_cap] =
            [old, new].map(|it| it.max_retention.map(|cap| json!([cap.time_ms, cap.size_bytes]).to_string()));
        if old_cap != new_cap {
            let [old_cap, new_cap] = [old, new].map(|it| it.max_retention.map(|cap| cap.with_hard(true)));
            let kind = new_cap.map_or(Remove, |_| old_cap.map_or(Add, |_| Change));
            let detail = new_cap.or(old_cap).map(|cap| format!("maximum retention: {cap}")).unwrap_or_default();
            self.note(
                kind,
                &title,
                detail,
                (&under(path, &["max_retention"]), Step::Limit(name.into(), TenantLimit::MaxRetention(new_cap))),
            );
        }
        for (local, namespace) in &new.namespaces {
            let path = under(path, &["namespaces", local]);
            if let Some(name) = self.check(&path, format!("{name}/{local}").parse::<NamespaceName>()) {
                self.namespace(&path, name, old.namespaces.get(local), namespace);
            }
        }
        self.delete_namespaces(path, name, old.namespaces.keys().filter(|local| !new.namespaces.contains_key(*local)));
    }

    fn delete_namespaces<'a>(&mut self, path: &Path, tenant: &str, names: impl Iterator<Item = &'a String>) {
        for name in names.filter_map(|local| format!("{tenant}/{local}").parse::<NamespaceName>().ok()) {
            self.note(Delete, &format!("namespace {name}"), "is not declared", (path, Step::DeleteNamespace(name)));
        }
    }

    fn namespace(
        &mut self,
        path: &Path,
        name: NamespaceName,
        current: Option<&NamespaceConfig>,
        new: &NamespaceConfig,
    ) {
        let (subject, none) = (Subject::Namespace(name.clone()), NamespaceConfig::default());
        let (old, title) = (current.unwrap_or(&none), title(&subject));
        if current.is_none() {
            self.note(Add, &title, "is made", (path, Step::CreateNamespace(name.clone())));
        }
        self.policies(path, &subject, &old.policies, &new.policies);
        let alone = BTreeSet::from([self.own_cluster.clone()]);
        let (before, after) =
            (Some(&old.clusters).filter(|all| !all.is_empty()), Some(&new.clusters).filter(|all| !all.is_empty()));
        if (before.is_some() || after != Some(&alone)) && self.set(&title, "clusters", before, after) {
            self.steps
                .push((under(path, &["clusters"]), Step::Clusters(subject.clone(), after.unwrap_or(&alone).clone())));
        }
        for subscription in new.subscription_roles.keys() {
            self.check(&under(path, &["subscription_roles", subscription]), check_subscription_name(subscription));
        }
        let reserved = self.sets(&title, "roles of subscription", &old.subscription_roles, &new.subscription_roles);
        self.grants(path, &subject, (&old.grants, &new.grants), reserved);
        let domains = [
            ("persistent", "topics", &old.topics, &new.topics),
            ("non-persistent", "non_persistent_topics", &old.non_persistent_topics, &new.non_persistent_topics),
        ];
        for (domain, key, old, new) in domains {
            for local in BTreeSet::from_iter(old.keys().chain(new.keys())) {
                let path = under(path, &[key, local]);
                let Some(topic) = self.check(&path, format!("{domain}://{name}/{local}").parse::<TopicName>()) else {
                    continue;
                };
                match new.get(local) {
                    Some(wanted) => self.topic(&path, topic, old.get(local), wanted),
                    None => self.note(
                        Delete,
                        &format!("topic {topic}"),
                        "is not declared",
                        (&path, Step::DeleteTopic(topic)),
                    ),
                }
            }
        }
    }

    fn grants(
        &mut self,
        path: &Path,
        subject: &Subject,
        (old, new): (&Permissions, &Permissions),
        reserved: SubscriptionRoles,
    ) {
        new.keys().for_each(|role| _ = self.check(&under(path, &["grants", role]), check_role(role)));
        let grants = self.sets(&title(subject), "grant to", old, new);
        if !grants.is_empty() || !reserved.is_empty() {
            self.steps.push((under(path, &["grants"]), Step::Grants(subject.clone(), grants, reserved)));
        }
    }

    fn topic(&mut self, path: &Path, name: TopicName, current: Option<&TopicConfig>, new: &TopicConfig) {
        let (subject, none, partitions) = (Subject::Topic(name.clone()), TopicConfig::default(), new.partitions);
        let (old, title, of_count) = (current.unwrap_or(&none), title(&subject), under(path, &["partitions"]));
        let refusal = match current.map(|old| old.partitions) {
            _ if name.as_partition().is_some() => Some("it is named as a partition; declare the whole topic".into()),
            _ if partitions > geminga_ledger::policy::PARTITIONS_MAX => Some("that is too many partitions".into()),
            None if partitions == 0 && !name.is_persistent() => {
                Some("a non-persistent topic lasts only with partitions".into())
            }
            Some(0) if partitions > 0 => Some("the topic has no partitions, and cannot be given any".into()),
            Some(count) if partitions < count => {
                Some(format!("the topic has {count} partitions, and cannot have fewer"))
            }
            _ => None,
        };
        let step = Step::ShapeTopic { name, partitions, is_new: current.is_none() };
        match (refusal, current) {
            (Some(reason), _) => drop(self.check::<()>(&of_count, Err(reason))),
            (None, None) if partitions == 0 => self.note(Add, &title, "is made", (path, step)),
            (None, None) => self.note(Add, &title, format!("is made with {partitions} partitions"), (path, step)),
            (None, Some(old)) if partitions > old.partitions => self.note(
                Change,
                &title,
                format!("partitions: {partitions} (now: {})", old.partitions),
                (&of_count, step),
            ),
            _ => {}
        }
        self.policies(path, &subject, &old.policies, &new.policies);
        if self.set(&title, "clusters", Some(&old.clusters), Some(&new.clusters)) {
            self.steps.push((under(path, &["clusters"]), Step::Clusters(subject.clone(), new.clusters.clone())));
        }
        self.grants(path, &subject, (&old.grants, &new.grants), SubscriptionRoles::new());
    }
}
