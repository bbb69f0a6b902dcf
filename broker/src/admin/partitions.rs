//! Pulsar's routes for partitioned topics.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use geminga_ledger::policy::Subject;
use geminga_wire::TopicName;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Params};
use super::routes::{Permission, get, post};
use super::{AdminServices, Done, Outcome, PULSAR, Routes, Services, for_topics};
use crate::base::BrokerError;
use crate::base::annotations::Properties;
use crate::catalog::not_partitioned;
use crate::routing::requests::ShownId;
use crate::routing::{TopicRequest, requests, sum_stats};

pub(super) fn routes() -> Routes {
    for_topics(PULSAR, |topic| {
        Routes::new()
            .route(
                &format!("{topic}/partitions"),
                get(Permission::Lookup, show)
                    .put(Permission::TenantAdmin, create)
                    .post(Permission::TenantAdmin, grow)
                    .delete(Permission::TenantAdmin, delete),
            )
            .route(&format!("{topic}/createMissedPartitions"), post(Permission::TenantAdmin, create_missing))
            .route(&format!("{topic}/terminate/partitions"), post(Permission::TenantAdmin, terminate))
            .route(&format!("{topic}/partitioned-stats"), get(Permission::Lookup, stats))
            .route(&format!("{topic}/partitioned-internalStats"), get(Permission::Lookup, internal_stats))
    })
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number of partitions")]
enum Creation {
    Count(i64),
    WithProperties { partitions: i64, properties: Option<Properties> },
}

async fn metadata_of(services: &AdminServices, topic: &TopicName) -> Result<Option<Value>, BrokerError> {
    let Some((record, _)) = services.catalog.partitioning(topic).await? else { return Ok(None) };
    let mut metadata = json!({"partitions": record.count, "deleted": record.is_deleting});
    let properties = services.annotations.get(&Subject::Topic(topic.clone())).await?.properties;
    if !properties.is_empty() {
        metadata["properties"] = json!(properties);
    }
    Ok(Some(metadata))
}

async fn show(State(services): Services, params: Params) -> Outcome<Json<Value>> {
    let topic = params.topic()?;
    if crate::base::names_coordinators(&topic) {
        let count = if topic.as_partition().is_some() { 0 } else { geminga_ledger::transaction::COORDINATORS };
        return Ok(Json(json!({"partitions": count, "deleted": false})));
    }
    // A read-only role gets this far too.
    let may_create =
        params.flag("checkAllowAutoCreation")? && params.require(&services, Permission::Lookup).await.is_ok();
    services.catalog.partitions_for_client(&topic, may_create).await?;
    Ok(Json(metadata_of(&services, &topic).await?.unwrap_or(json!({"partitions": 0, "deleted": false}))))
}

async fn create(State(services): Services, params: Params, Body(creation): Body<Creation>) -> Outcome {
    let (topic, (count, properties)) = (
        params.topic()?,
        match creation {
            Creation::Count(count) => (count, None),
            Creation::WithProperties { partitions, properties } => (partitions, properties),
        },
    );
    services.catalog.create_partitioned(&topic, count).await?;
    if let Some(properties) = properties {
        services
            .annotations
            .change(&Subject::Topic(topic.clone()), params.role(), |record| record.properties = properties.clone())
            .await?;
    }
    if !params.flag("createLocalTopicOnly")? {
        services.remotes.share_partitions(&topic).await;
    }
    Ok(Done)
}

async fn grow(State(services): Services, params: Params, Body(count): Body<i64>) -> Outcome {
    let (topic, is_local) = (params.topic()?, params.flag("updateLocalTopicOnly")?);
    services.topic_admin.grow(&topic, count).await?;
    if !is_local {
        services.remotes.share_partitions(&topic).await;
    }
    Ok(Done)
}

async fn create_missing(State(services): Services, params: Params) -> Outcome {
    Ok(services.catalog.create_missing_partitions(&params.topic()?).await.map(|()| Done)?)
}

async fn delete(State(services): Services, params: Params) -> Outcome {
    let topic = params.topic()?;
    if services.catalog.has_topic(&topic).await? {
        return Err(not_partitioned(&topic, 409).into());
    }
    Ok(services
        .topic_admin
        .delete_partitioned(&topic, params.flag("force")?, false, params.role())
        .await
        .map(|_| Done)?)
}

async fn terminate(State(services): Services, params: Params) -> Outcome<Json<BTreeMap<u32, ShownId>>> {
    let topic = params.stored_topic()?;
    let count = Some(services.catalog.partition_count(&topic).await?).filter(|count| *count > 0);
    let count = count.ok_or_else(|| not_partitioned(&topic, 405))?;
    // A missing one would be made by its next producer, and take messages.
    services.catalog.create_missing_partitions(&topic).await?;
    Ok(Json(services.router.ask_partitions(&topic, count, requests::Terminate).await?))
}

/// The topic's `metadata`, and each partition's answer by its name.
async fn gather<R: TopicRequest>(
    State(services): Services,
    params: &Params,
    request: R,
) -> Outcome<(Value, BTreeMap<String, R::Response>)> {
    let topic = params.topic()?;
    let metadata = metadata_of(&services, &topic).await?.ok_or_else(|| not_partitioned(&topic, 404))?;
    let answers =
        services.router.ask_partitions(&topic, services.catalog.partition_count(&topic).await?, request).await?;
    Ok((metadata, answers.into_iter().map(|(index, answer)| (topic.partition(index).to_string(), answer)).collect()))
}

async fn stats(services: Services, params: Params) -> Outcome<Json<Value>> {
    let is_listed = params.get::<String>("perPartition")?.is_none() || params.flag("perPartition")?;
    let (metadata, partitions) = gather(services, &params, requests::Stats).await?;
    let mut sum = json!(sum_stats(partitions.values()));
    sum["metadata"] = metadata;
    sum["partitions"] = if is_listed { json!(partitions) } else { json!({}) };
    Ok(Json(sum))
}

async fn internal_stats(services: Services, params: Params) -> Outcome<Json<Value>> {
    let (metadata, partitions) = gather(services, &params, requests::GetInternalStats).await?;
    Ok(Json(json!({"metadata": metadata, "partitions": partitions})))
}
