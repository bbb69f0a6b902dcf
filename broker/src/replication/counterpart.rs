//! Calls another cluster's admin API, mostly to give it a topic of the same name and kind.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{OptionFuture, join_all};
use geminga_ledger::policy::Subject;
use geminga_wire::TopicName;
use geminga_wire::http::{self, Method, Response};
use serde_json::Value;

use super::remote::Remote;
use super::{Remotes, ReplicationError};
use crate::base::BrokerError;
use crate::catalog::admin_url;

/// How long an operator who makes a topic waits for the other clusters.
const COURTESY: Duration = Duration::from_secs(5);

impl Remote {
    async fn partitions(&self, path: &str) -> Result<Option<u64>, ReplicationError> {
        let answer = self.call(Method::GET, &format!("{path}/partitions"), String::new()).await?;
        if answer.status() == 404 {
            return Ok(None);
        }
        let metadata: Value = serde_json::from_slice(http::successful(answer)?.body()).unwrap_or_default();
        Ok(metadata["partitions"].as_u64())
    }

    /// A conflict is no failure: the other cluster may be doing the same.
    async fn ask_for(&self, method: Method, path: String, body: String) -> Result<(), ReplicationError> {
        let answer = self.call(method, &path, body).await?;
        if answer.status() == 409 { Ok(()) } else { Ok(http::successful(answer).map(drop)?) }
    }
}

impl Remotes {
    /// Without an admin URL, that is left to the other cluster's operator, or to its automatic creation.
    pub(super) async fn make_counterpart(&self, remote: &Remote, topic: &TopicName) -> Result<(), ReplicationError> {
        if admin_url(&remote.record).is_none() {
            return Ok(());
        }
        let whole = topic.whole();
        let path = format!("/admin/v2/{}", http::topic_path(&whole));
        let wanted = u64::from(self.catalog.partition_count(&whole).await.map_err(BrokerError::from)?);
        let mut found = remote.partitions(&path).await?;
        match found {
            None if wanted == 0 => return remote.ask_for(Method::PUT, path, String::new()).await,
            // Older Pulsars give 0 for a topic that does not exist.
            None | Some(0) if wanted > 0 => {
                let create = format!("{path}/partitions?createLocalTopicOnly=true");
                remote.ask_for(Method::PUT, create, wanted.to_string()).await?;
                found = remote.partitions(&path).await?;
            }
            _ => {}
        }
        match found.unwrap_or(0) {
            count if (count == 0) != (wanted == 0) => Err(ReplicationError::Mismatch(format!(
                "{whole} has {wanted} partitions here, and {count} there; make them alike"
            ))),
            count if count < wanted => {
                remote
                    .ask_for(Method::POST, format!("{path}/partitions?updateLocalTopicOnly=true"), wanted.to_string())
                    .await
            }
            _ => Ok(()),
        }
    }

    /// Posts JSON to a cluster's admin API. `None` if its record has no URL for that. The answer may have any status.
    pub(crate) async fn post(
        &self,
        cluster: &str,
        path: &str,
        body: String,
    ) -> Result<Option<Response<Bytes>>, ReplicationError> {
        let remote = self.remote(cluster).await?;
        OptionFuture::from(admin_url(&remote.record).map(|_| remote.call(Method::POST, path, body))).await.transpose()
    }

    /// For a topic that has just got partitions, before a client elsewhere makes a plain one of its name.
    ///
    /// A cluster that is missed gets them with the first message.
    pub(crate) async fn share_partitions(&self, topic: &TopicName) {
        let Ok(rules) = self.catalog.rules(&Subject::Topic(topic.clone())) else { return };
        let tell = async |name: &str| {
            let told = async { self.make_counterpart(&*self.remote(name).await?, topic).await };
            if let Err(error) = tokio::time::timeout(COURTESY, told).await.unwrap_or(Err(ReplicationError::Silent)) {
                tracing::warn!(%topic, cluster = name, %error, "another cluster lacks a topic's partitions for now");
            }
        };
        let told: Vec<_> = rules.remotes().filter(|_| topic.is_persistent()).map(|(name, _)| tell(name)).collect();
        join_all(told).await;
    }
}
