//! Copies the policies that a namespace or a topic sets itself.

use geminga_wire::TopicName;
use geminga_wire::http::{Method, escape};
use serde_json::Value;

use super::Importer;
use super::calls::{Subject, Trouble};
use super::losses::Trial;
use super::policy_routes::{
    INACTIVE_TOPICS, MAX_TOPICS, OFFLOAD_THRESHOLDS, PERSISTENCE, RETENTION, SCHEMA_UPDATE, SCHEMA_VALIDATION,
    SUBSCRIPTION_EXPIRY, Way, routes_at,
};
use super::report::{Kind, Outcome, Verdict};

/// A write of one policy.
pub struct Change {
    subject: String,
    name: String,
    method: Method,
    path: String,
    body: Value,
    trial: Option<Trial>,
    /// What to report if it succeeds.
    success: Verdict,
}

/// Pulsar has several ways to say that a policy is unset.
fn is_set(route: &str, value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Number(number) => !route.starts_with("offloadThreshold") || number.as_f64() >= Some(0.0),
        Value::String(text) => text != "UNDEFINED",
        Value::Object(fields) => !fields.is_empty(),
        Value::Bool(_) | Value::Array(_) => true,
    }
}

/// These routes give a value even where none is set. `find` reads a path of the cluster that gave it.
async fn unless_default(
    subject: &Subject,
    route: &str,
    value: Option<Value>,
    find: impl AsyncFn(&str) -> Result<Option<Value>, Trouble>,
) -> Result<Option<Value>, Trouble> {
    let Some(value) = value else { return Ok(None) };
    let is_default = match (route, subject.name.parse::<TopicName>()) {
        // That a topic turns it off shows only in how it differs from its namespace.
        (SCHEMA_VALIDATION, Ok(topic)) if subject.is_topic && value == false => {
            find(&Subject::namespace(topic.namespace()).route(route)).await? != Some(true.into())
                || find(&subject.route(&format!("{route}?applied=true"))).await? != Some(false.into())
        }
        (SCHEMA_VALIDATION, _) => value == false,
        (SCHEMA_UPDATE, _) => value == true,
        (MAX_TOPICS, _) => value == 0,
        _ => false,
    };
    Ok((!is_default).then_some(value))
}

/// The target shows fewer fields than Pulsar, and every lack of a limit as -1.
fn is_same(wanted: &Value, found: &Value) -> bool {
    match (wanted, found) {
        (Value::Object(_), Value::Object(found)) => {
            found.iter().all(|(name, found)| wanted[name].is_null() || is_same(&wanted[name], found))
        }
        (Value::Number(wanted), Value::Number(found)) => {
            wanted == found || [wanted, found].iter().all(|number| number.as_f64() < Some(0.0))
        }
        _ => wanted == found,
    }
}

/// Everything that an import makes is idle until the clients move, so these would undo it.
fn deletes_the_idle(route: &str, value: &Value) -> bool {
    match route {
        INACTIVE_TOPICS => value["deleteWhileInactive"] == true,
        SUBSCRIPTION_EXPIRY => value.as_i64() > Some(0),
        _ => false,
    }
}

fn offload_thresholds(policy: &Value) -> Value {
    let given = OFFLOAD_THRESHOLDS.into_iter().filter(|name| policy[name].is_number());
    given.map(|name| (name, policy[name].clone())).collect()
}

impl Importer<'_> {
    /// Returns the changes that clash with another policy, as a retention may with a quota that is yet to change.
    pub(super) async fn copy_policies(&self, subject: &Subject) -> Vec<Change> {
        let mut clashes = Vec::new();
        for (route, way) in routes_at(subject.level()) {
            let changes = match self.plan_policy(subject, route, way).await {
                Err(trouble @ Trouble { status: None | Some(401), .. }) => {
                    self.report.add(Kind::Policy, &subject.name, &format!("{route} and those after it"), trouble);
                    return clashes;
                }
                changes => self.report.unless_failed(Kind::Policy, &subject.name, route, changes),
            };
            for change in changes.unwrap_or_default() {
                match self.write_policy(&change).await {
                    Err(Trouble { status: Some(412), .. }) => clashes.push(change),
                    outcome => self.conclude(change, outcome),
                }
            }
        }
        self.leftovers().list_geminga_policies(subject).await;
        clashes
    }

    pub(super) async fn try_again(&self, change: Change) {
        let outcome = self.write_policy(&change).await;
        self.conclude(change, outcome);
    }

    pub(super) async fn copy_idle_policies(&self, subject: &Subject) {
        let routes = routes_at(subject.level())
            .into_iter()
            .filter(|(route, _)| [INACTIVE_TOPICS, SUBSCRIPTION_EXPIRY].contains(route));
        for (route, way) in routes {
            let changes = self.plan_policy(subject, route, way).await;
            for change in self.report.unless_failed(Kind::Policy, &subject.name, route, changes).unwrap_or_default() {
                self.try_again(change).await;
            }
        }
    }

    async fn write_policy(&self, change: &Change) -> Result<Value, Trouble> {
        if let Some(trial) = &change.trial {
            trial.refuse_loss(&self.ends.target).await?;
        }
        self.ends.target.write(change.method.clone(), &change.path, &change.body).await
    }

    fn conclude(&self, change: Change, outcome: Result<Value, Trouble>) {
        self.report.add(Kind::Policy, &change.subject, &change.name, outcome.map(|_| change.success));
    }

    /// A topic's global policy, which holds in every cluster where it has no local one, becomes its own here.
    async fn read_policy(&self, subject: &Subject, route: &str, way: Way) -> Result<Option<Value>, Trouble> {
        let read = async |query: &str| match self
            .ends
            .source
            .find::<Value>(&subject.route(&format!("{route}{query}")))
            .await
        {
            // The source has topics' policies turned off, or does not have this one for this kind of topic.
            Err(Trouble { status: Some(405), .. }) => Ok(None),
            value => Ok(value?.filter(|value| is_set(route, value))),
        };
        let local = read("").await?;
        if !subject.is_topic || self.ends.is_source_geminga || (local.is_some() && way != Way::Quotas) {
            return Ok(local);
        }
        Ok(match (read("?isGlobal=true").await?, local) {
            (Some(Value::Object(global)), Some(Value::Object(local))) => {
                Some(global.into_iter().chain(local).collect())
            }
            (global, local) => local.or(global),
        })
    }

    /// Reports what needs no write, or can have none.
    async fn plan_policy(&self, subject: &Subject, route: &str, way: Way) -> Result<Vec<Change>, Trouble> {
        let own = self.read_policy(subject, route, way).await?;
        let own = unless_default(subject, route, own, async |path| self.ends.source.find(path).await).await?;
        let is_default = own.is_none() && route == RETENTION && !subject.is_topic;
        let wanted = if is_default { self.retention().inherited_retention(subject).await? } else { own };
        let Some(mut wanted) = wanted else { return Ok(Vec::new()) };
        match way {
            Way::Absent => self.leftovers().list_absent_policy(&subject.name, route, &wanted),
            Way::Replication => self.leftovers().list_replication(&subject.name, route, &wanted),
            Way::Offload => {
                self.leftovers().list_offload_store(&subject.name, route, &wanted);
                wanted = offload_thresholds(&wanted);
            }
            Way::Post | Way::Put | Way::Query | Way::Quotas => {}
        }
        if matches!(way, Way::Absent | Way::Replication) || !is_set(route, &wanted) {
            return Ok(Vec::new());
        }
        let found = self.ends.target.find::<Value>(&subject.route(route)).await?;
        let found = unless_default(subject, route, found, async |path| self.ends.target.find(path).await).await?;
        let found = found.unwrap_or_default();
        let found = if way == Way::Offload { offload_thresholds(&found) } else { found };
        if let Some(reason) = self.objection(subject, route, &wanted, &found).await? {
            self.report.add(Kind::Policy, &subject.name, route, Verdict::not_carried(reason));
            return Ok(Vec::new());
        }
        let plan = |name: &str, rest: &str, wanted: &Value, found: &Value| {
            let mut success = self.judge_policy(subject, name, wanted, found)?;
            if is_default {
                success.1 += "; it is the source's default";
            }
            let (method, body) = match way {
                Way::Put => (Method::PUT, wanted.clone()),
                Way::Query => (Method::POST, Value::Null),
                _ => (Method::POST, wanted.clone()),
            };
            Some(Change {
                subject: subject.name.clone(),
                name: name.into(),
                method,
                path: subject.route(rest),
                body,
                trial: Trial::of(subject, name, wanted),
                success,
            })
        };
        Ok(match (way, &wanted) {
            (Way::Quotas, Value::Object(quotas)) => (quotas.iter())
                .filter_map(|(kind, quota)| {
                    let rest = format!("backlogQuota?backlogQuotaType={}", escape(kind));
                    plan(&format!("backlogQuota {kind}"), &rest, quota, &found[kind])
                })
                .collect(),
            (Way::Query, _) => Vec::from_iter(plan(
                route,
                &format!("{route}?{route}={}", escape(&wanted.to_string())),
                &wanted,
                &found,
            )),
            _ => Vec::from_iter(plan(route, route, &wanted, &found)),
        })
    }

    /// Why a value that the target would take must not be written.
    async fn objection(
        &self,
        subject: &Subject,
        route: &str,
        wanted: &Value,
        found: &Value,
    ) -> Result<Option<String>, Trouble> {
        match route {
            _ if is_set(route, found) && is_same(wanted, found) => Ok(None),
            RETENTION => self.retention().objection_to_retention(subject).await,
            PERSISTENCE => self.target_bookies.objection_to_persistence(&self.ends.target, wanted).await,
            _ => Ok(None),
        }
    }

    /// What a write would amount to, or `None` if there is to be none, which is then reported.
    fn judge_policy(&self, subject: &Subject, name: &str, wanted: &Value, found: &Value) -> Option<Verdict> {
        let is_there = is_set(name, found);
        // A threshold that the target does not show is one that it lacks.
        let lacks = |name: &&str| wanted[name].as_i64() >= Some(0) && found[name].is_null();
        let is_same = is_same(wanted, found) && !OFFLOAD_THRESHOLDS.iter().any(lacks);
        let verdict = if is_there && is_same {
            Verdict(Outcome::Unchanged, wanted.to_string())
        } else if deletes_the_idle(name, wanted) && !self.with_idle_policies {
            Verdict::not_carried(
                "it would delete what is imported while that is idle; \
                 import with --with-idle-policies once the clients have moved",
            )
        } else if is_there {
            return Some(Verdict(Outcome::Updated, format!("{wanted}; was {found}")));
        } else {
            return Some(Verdict(Outcome::Created, wanted.to_string()));
        };
        self.report.add(Kind::Policy, &subject.name, name, verdict);
        None
    }
}
