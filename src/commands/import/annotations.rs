//! Copies the properties and permissions of namespaces and topics.

use std::collections::{BTreeMap, BTreeSet};

use geminga_wire::TopicName;
use geminga_wire::http::{Method, escape};
use serde::Deserialize;
use serde_json::json;

use super::calls::{Source, Subject, Target, Trouble};
use super::namespaces::Settings;
use super::report::{Kind, Outcome, Report, Verdict};
use super::system;

type Properties = BTreeMap<String, String>;
/// Actions by role.
type Grants = BTreeMap<String, BTreeSet<String>>;

/// A topic's own route would mix its namespace's grants with its own, so all come from the namespace's body.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Permissions {
    namespace_auth: Grants,
    destination_auth: BTreeMap<String, Grants>,
    subscription_auth_roles: BTreeMap<String, BTreeSet<String>>,
}

impl Permissions {
    fn of(settings: Option<&Settings>) -> Result<Self, serde_json::Error> {
        let given = settings.and_then(|settings| settings.get("auth_policies")).filter(|given| !given.is_null());
        given.map_or_else(|| Ok(Self::default()), Self::deserialize)
    }
}

fn listed(names: &BTreeSet<String>) -> String {
    names.iter().map(String::as_str).collect::<Vec<_>>().join(", ")
}

pub(super) struct AnnotationCopier<'a> {
    pub(super) source: &'a Source,
    pub(super) target: &'a Target,
    pub(super) report: &'a Report,
    pub(super) is_source_geminga: bool,
}

impl AnnotationCopier<'_> {
    pub(super) async fn copy_properties(&self, subject: &Subject) {
        let outcome = self.merge_properties(subject).await;
        self.report.unless_failed(Kind::Property, &subject.name, "all", outcome);
    }

    async fn merge_properties(&self, subject: &Subject) -> Result<(), Trouble> {
        let path = subject.route("properties");
        let wanted = match self.source.find::<Properties>(&path).await {
            // A Pulsar from before properties.
            Err(Trouble { status: Some(405), .. }) => None,
            wanted => wanted?,
        };
        let wanted = Properties::from_iter(wanted.into_iter().flatten().filter(|(key, _)| !super::marks::is_mark(key)));
        if wanted.is_empty() {
            return Ok(());
        }
        let found: Properties = self.target.find(&path).await?.unwrap_or_default();
        if wanted.iter().any(|(key, value)| found.get(key) != Some(value)) {
            self.target.write(Method::PUT, &path, &json!(wanted)).await?;
        }
        for (key, value) in &wanted {
            let outcome = match found.get(key) {
                None => Outcome::Created,
                Some(old) if old == value => Outcome::Unchanged,
                Some(_) => Outcome::Updated,
            };
            self.report.add(Kind::Property, &subject.name, key, outcome);
        }
        Ok(())
    }

    /// `topics` are those that the target has from the source.
    pub(super) async fn copy_permissions(
        &self,
        namespace: &Subject,
        wanted: &Settings,
        found: Option<&Settings>,
        topics: &BTreeSet<&TopicName>,
    ) {
        let (Ok(wanted), Ok(found)) = (Permissions::of(Some(wanted)), Permissions::of(found)) else {
            let verdict = Verdict(Outcome::Failed, "the namespace's auth_policies cannot be read".into());
            self.report.add(Kind::Permission, &namespace.name, "all", verdict);
            return;
        };
        let leave =
            |subject, name: &str, why| self.report.add(Kind::Permission, subject, name, Verdict::not_carried(why));
        self.copy_grants(namespace, &wanted.namespace_auth, Some(&found.namespace_auth)).await;
        for (name, grants) in &wanted.destination_auth {
            let topic = name.parse::<TopicName>().ok();
            match &topic {
                Some(topic) if system::is_topic(topic) => {}
                Some(topic) if topics.contains(topic) => {
                    self.copy_grants(&Subject::topic(topic), grants, found.destination_auth.get(name)).await
                }
                Some(partition) if topics.contains(&partition.whole()) => {
                    // Some releases of Pulsar repeat a topic's grants for each partition.
                    let of_whole = wanted.destination_auth.get(partition.whole().as_str());
                    for (role, actions) in grants {
                        if of_whole.and_then(|grants| grants.get(role)).is_none_or(|all| !actions.is_subset(all)) {
                            leave(name, role, "Geminga grants on a whole topic, and not on one partition");
                        }
                    }
                }
                _ => {
                    for role in grants.keys() {
                        leave(name, role, "a grant needs its topic, which was not copied");
                    }
                }
            }
        }
        for (subscription, roles) in wanted.subscription_auth_roles.iter().filter(|(_, roles)| !roles.is_empty()) {
            let path = namespace.route(&format!("permissions/subscription/{}", escape(subscription)));
            let verdict = self.replace_names(&path, roles, found.subscription_auth_roles.get(subscription)).await;
            self.report.add(Kind::Permission, &namespace.name, &format!("subscription {subscription}"), verdict);
        }
    }

    async fn copy_grants(&self, subject: &Subject, wanted: &Grants, found: Option<&Grants>) {
        for (role, actions) in wanted.iter().filter(|(_, actions)| !actions.is_empty()) {
            let verdict = self.grant(subject, role, actions, found.and_then(|found| found.get(role))).await;
            self.report.add(Kind::Permission, &subject.name, role, verdict);
        }
    }

    async fn grant(
        &self,
        subject: &Subject,
        role: &str,
        actions: &BTreeSet<String>,
        old: Option<&BTreeSet<String>>,
    ) -> Result<Verdict, Trouble> {
        if !self.is_source_geminga && (role.starts_with('*') || role.ends_with('*')) {
            return Ok(Verdict::not_carried("Geminga's roles have no wildcards; grant to each role by name"));
        }
        self.replace_names(&subject.route(&format!("permissions/{}", escape(role))), actions, old).await
    }

    /// A role's actions, or a subscription's roles.
    async fn replace_names(
        &self,
        path: &str,
        names: &BTreeSet<String>,
        old: Option<&BTreeSet<String>>,
    ) -> Result<Verdict, Trouble> {
        let verdict = match old {
            Some(old) if old == names => return Ok(Verdict(Outcome::Unchanged, listed(names))),
            Some(old) => Verdict(Outcome::Updated, format!("{}; was {}", listed(names), listed(old))),
            None => Verdict(Outcome::Created, listed(names)),
        };
        self.target.write(Method::POST, path, &json!(names)).await.map(|_| verdict)
    }
}
