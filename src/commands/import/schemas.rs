//! Copies every version of a topic's schema, oldest first.

use std::collections::BTreeSet;

use geminga_wire::TopicName;
use geminga_wire::http::{Method, escape};
use serde::Deserialize;
use serde_json::{Value, json};

use super::calls::{PULSAR, Source, Subject, Target, Trouble};
use super::report::{Kind, Outcome, Report, Verdict};

const STRATEGY: &str = "schemaCompatibilityStrategy";

#[derive(Default, Deserialize)]
struct History {
    #[serde(default, rename = "getSchemaResponses")]
    versions: Vec<Version>,
}

#[derive(Deserialize)]
struct Version {
    version: u64,
    #[serde(rename = "type")]
    kind: String,
    data: Option<String>,
    #[serde(default)]
    properties: Value,
}

impl Version {
    fn as_upload(&self) -> Value {
        json!({"type": self.kind, "schema": self.data, "properties": self.properties})
    }

    /// `number` is the one that it has in the target, if that is known.
    fn verdict(&self, outcome: Outcome, number: Option<u64>) -> Verdict {
        match number.filter(|number| *number != self.version) {
            Some(number) => Verdict(outcome, format!("{}, as version {number}", self.kind)),
            None => Verdict(outcome, self.kind.clone()),
        }
    }
}

struct Plan {
    /// The source's, each with its number in the target if it is there.
    versions: Vec<(Version, Option<u64>)>,
    /// The target has a version that the source lacks.
    has_diverged: bool,
}

fn route(topic: &TopicName, rest: &str) -> String {
    format!("{PULSAR}/schemas/{}/{}/{rest}", topic.namespace(), escape(topic.local()))
}

pub(super) struct SchemaCopier<'a> {
    pub(super) source: &'a Source,
    pub(super) target: &'a Target,
    pub(super) report: &'a Report,
}

impl SchemaCopier<'_> {
    pub(super) async fn copy_schemas(&self, topic: &TopicName) {
        let plan = self.plan_schemas(topic).await;
        let Some(plan) = self.report.unless_failed(Kind::Schema, topic.as_str(), "all", plan) else { return };
        let mut has_failed = false;
        for (version, number) in &plan.versions {
            let verdict = match number {
                Some(_) => version.verdict(Outcome::Unchanged, *number),
                None if has_failed => Verdict(Outcome::Failed, "it must follow a version that failed".into()),
                None => self.upload(topic, version, plan.has_diverged).await.into(),
            };
            has_failed |= verdict.0 == Outcome::Failed;
            self.report.add(Kind::Schema, topic.as_str(), &format!("version {}", version.version), verdict);
        }
    }

    /// The target's number for one of the source's versions, which is copied if it is new. `None` if it is deleted.
    pub(super) async fn translate(&self, topic: &TopicName, number: u64) -> Result<Option<u64>, Trouble> {
        let Some(version) = self.source.find::<Version>(&route(topic, &format!("schema/{number}"))).await? else {
            return Ok(None);
        };
        let look_up = async || match self.target.ask(&route(topic, "version"), &version.as_upload()).await {
            Err(Trouble { status: Some(404), .. }) => Ok(None),
            answer => Ok(answer?["version"].as_u64()),
        };
        if let found @ (Ok(Some(_)) | Err(_)) = look_up().await {
            return found;
        }
        self.copy_schemas(topic).await;
        look_up()
            .await?
            .map(Some)
            .ok_or_else(|| Trouble::new(&format!("the target lacks version {number} of its schema")))
    }

    async fn plan_schemas(&self, topic: &TopicName) -> Result<Plan, Trouble> {
        let mut wanted = self.source.find::<History>(&route(topic, "schemas")).await?.unwrap_or_default().versions;
        wanted.sort_by_key(|version| version.version);
        let found = match wanted.is_empty() {
            true => 0,
            false => self.target.find::<History>(&route(topic, "schemas")).await?.unwrap_or_default().versions.len(),
        };
        let mut versions = Vec::new();
        for version in wanted {
            let number = match found {
                0 => None,
                _ => match self.target.ask(&route(topic, "version"), &version.as_upload()).await {
                    // It cannot have what it cannot read, and the upload will say why.
                    Err(Trouble { status: Some(400 | 413 | 422), .. }) => None,
                    answer => answer?["version"].as_u64(),
                },
            };
            versions.push((version, number));
        }
        let shared: BTreeSet<_> = versions.iter().filter_map(|(_, number)| *number).collect();
        Ok(Plan { has_diverged: shared.len() < found, versions })
    }

    async fn upload(&self, topic: &TopicName, version: &Version, has_diverged: bool) -> Result<Verdict, Trouble> {
        let (path, body) = (route(topic, "schema"), version.as_upload());
        let upload = async || self.target.write(Method::POST, &path, &body).await;
        let answer = match upload().await {
            // The source took it under the strategy of its day. But a history of the target's own stays guarded.
            Err(refusal @ Trouble { status: Some(409), .. }) if !has_diverged => {
                self.with_any_schema_allowed(topic, upload).await?.unwrap_or(Err(refusal))
            }
            answer => answer,
        };
        Ok(version.verdict(Outcome::Created, answer?["version"]["version"].as_u64()))
    }

    /// `None` if the topic can have no strategy of its own.
    async fn with_any_schema_allowed<T>(
        &self,
        topic: &TopicName,
        work: impl AsyncFnOnce() -> T,
    ) -> Result<Option<T>, Trouble> {
        let path = Subject::topic(topic).route(STRATEGY);
        let old = self.target.find::<Value>(&path).await?;
        let outcome = match self.target.write(Method::PUT, &path, &json!("ALWAYS_COMPATIBLE")).await {
            Ok(_) => Ok(Some(work().await)),
            Err(trouble) if trouble.is_refusal || trouble.status == Some(404) => return Ok(None),
            // It may have been set all the same.
            Err(trouble) => Err(trouble),
        };
        let restored = match &old {
            Some(strategy) => self.target.write(Method::PUT, &path, strategy).await,
            None => self.target.write(Method::DELETE, &path, &Value::Null).await,
        };
        if let Err(trouble) = restored {
            let old = old.map_or("unset".into(), |strategy| strategy.to_string());
            let reason = format!("it may be left at ALWAYS_COMPATIBLE, and was {old}; {trouble}");
            self.report.add(Kind::Policy, topic.as_str(), STRATEGY, Verdict(Outcome::Failed, reason));
        }
        outcome
    }
}
