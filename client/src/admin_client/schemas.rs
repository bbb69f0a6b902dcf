use geminga_wire::TopicName;
use geminga_wire::admin::{Schema, SchemaVersion};
use geminga_wire::http::{Method, escape};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Admin, PULSAR};
use crate::Result;

#[derive(Deserialize)]
struct Numbered<T> {
    version: T,
}

#[derive(Deserialize)]
struct Listing {
    #[serde(rename = "getSchemaResponses")]
    versions: Vec<SchemaVersion>,
}

fn path(topic: &str, rest: &str) -> Result<String> {
    let topic: TopicName = topic.parse()?;
    Ok(format!("{PULSAR}/schemas/{}/{}/{rest}", topic.namespace(), escape(topic.local())))
}

impl Admin {
    /// One version of a topic's schema, or the latest.
    pub async fn schema(&self, topic: &str, version: Option<u64>) -> Result<SchemaVersion> {
        self.get(&path(topic, &version.map_or("schema".into(), |version| format!("schema/{version}")))?).await
    }

    /// Every version of a topic's schema, oldest first.
    pub async fn schemas(&self, topic: &str) -> Result<Vec<SchemaVersion>> {
        Ok(self.get::<Listing>(&path(topic, "schemas")?).await?.versions)
    }

    /// Adds a version if it is compatible, and returns its number. A known schema keeps its number.
    pub async fn upload_schema(&self, topic: &str, schema: &Schema) -> Result<u64> {
        let answer: Numbered<Numbered<u64>> = self.call(Method::POST, &path(topic, "schema")?, json!(schema)).await?;
        Ok(answer.version.version)
    }

    /// Succeeds if `schema` could be the topic's next version. It changes nothing.
    ///
    /// Pulsar's API answers a misfit as it does its own failures, so only the error's text tells them apart.
    pub async fn check_schema(&self, topic: &str, schema: &Schema) -> Result<()> {
        self.send(Method::POST, &path(topic, "compatibility")?, json!(schema)).await.map(drop)
    }

    /// Deletes every version. With `force` the next one is numbered 0 again, which stored messages may also carry.
    pub async fn delete_schemas(&self, topic: &str, force: bool) -> Result<()> {
        self.send(Method::DELETE, &path(topic, &format!("schema?force={force}"))?, Value::Null).await.map(drop)
    }
}
