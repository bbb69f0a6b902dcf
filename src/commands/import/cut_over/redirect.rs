//! Has the source send a namespace's clients to the target, by Pulsar's own cluster migration.
//!
//! The source takes no more messages from then on. It sends its producers on at once, and each subscription's
//! consumers when they have acknowledged its whole backlog. The target keeps them waiting until it has everything.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use geminga_wire::NamespaceName;
use geminga_wire::http::{Method, escape};
use geminga_wire::transport::url::{Scheme, parse_url};
use serde_json::{Value, json};

use crate::commands::import::calls::{PULSAR, Subject, Trouble};
use crate::commands::import::marks;
use crate::commands::import::messages::{CALLS_AT_ONCE, Move, Partition};
use crate::commands::import::source::Ends;

const CHECK_SETTING: &str = "clusterMigrationCheckDurationSeconds";
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Redirect<'a> {
    pub ends: &'a Ends<'a>,
    pub namespace: &'a NamespaceName,
    /// Where the clients are to connect.
    pub urls: &'a [String],
}

pub fn service_url(text: &str) -> Result<String, String> {
    match parse_url(text).map_err(|error| error.to_string())? {
        (Scheme::Quic, _) => Err("write pulsar://HOST:PORT or pulsar+ssl://HOST:PORT".into()),
        _ => Ok(text.into()),
    }
}

impl Redirect<'_> {
    async fn route(&self) -> Result<String, Trouble> {
        Ok(format!("{PULSAR}/clusters/{}/migrate", escape(&self.ends.source_name().await?)))
    }

    fn destination(&self) -> Value {
        let url = |is_tls| self.urls.iter().find(|url| url.starts_with("pulsar+ssl") == is_tls);
        json!({"brokerServiceUrl": url(false), "brokerServiceUrlTls": url(true)})
    }

    /// What the operator has to do first.
    pub async fn obstacle(&self) -> Result<Option<String>, Trouble> {
        let source = &self.ends.source;
        if !self.ends.is_source_geminga
            && !self.ends.source_setting(CHECK_SETTING).await?.parse().is_ok_and(|it: i64| it > 0)
        {
            return Ok(Some(format!("the source's brokers migrate no topics; start them with {CHECK_SETTING}=5")));
        }
        // One address serves all namespaces, also those that are migrated already.
        let state: Value = source.find(&self.route().await?).await?.unwrap_or_default();
        let (set, wanted) = (&state["migratedClusterUrl"], self.destination());
        let other = ["brokerServiceUrl", "brokerServiceUrlTls"]
            .into_iter()
            .find(|name| set[name].is_string() && set[name] != wanted[name]);
        Ok(other.map(|name| format!("the source sends migrated clients to {} already", set[name])))
    }

    /// A Pulsar deletes a migrated subscription once it is through, so a later run could not tell that it was there.
    pub async fn note_subscriptions(&self, one: &Move<'_>) -> Result<(), Trouble> {
        let names = one.partitions.iter().flat_map(|it| it.source_stats.subscriptions()).map(|(name, _)| name);
        let names = BTreeSet::from_iter(names.chain(one.awaited.iter().map(String::as_str)));
        marks::write(&self.ends.target, &Subject::topic(&one.topic.name), marks::AWAITED, &json!(names).to_string())
            .await
    }

    pub async fn begin(&self) -> Result<(), Trouble> {
        let (source, route) = (&self.ends.source, self.route().await?);
        let is_whole = source.find::<Value>(&route).await?.is_some_and(|state| state["migrated"] == true);
        source.write(Method::POST, &format!("{route}?migrated={is_whole}"), &self.destination()).await?;
        let route = Subject::namespace(self.namespace).route("migration?hasSubscriptions=true");
        source.write(Method::POST, &route, &true.into()).await
    }

    /// Waits until the source takes no more messages for the topic, and has sent all its clients on.
    pub async fn await_leaving(&self, one: &Move<'_>) -> Result<(), Trouble> {
        let wait = async |partition: &Partition<'_>| loop {
            let has_left = async || {
                let Some(stats) = partition.fresh_source_stats().await? else { return Ok(true) };
                let is_closed =
                    async || Ok(partition.source().internal_stats(&partition.name).await?.state == "Terminated");
                Ok(stats.producers().chain(stats.consumed()).next().is_none()
                    && (self.ends.is_source_geminga || is_closed().await?))
            };
            if partition.insist(has_left).await? {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        };
        stream::iter(&one.partitions).map(wait).buffer_unordered(CALLS_AT_ONCE).try_collect().await
    }
}
