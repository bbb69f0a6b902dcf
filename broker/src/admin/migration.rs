//! Pulsar's routes for sending clients to another cluster, and ours for translating an id from there.

use axum::Json;
use axum::extract::State;
use geminga_ledger::policy::{Migration, Subject};
use serde_json::{Value, json};

use super::extract::{Body, Params};
use super::routes::{Permission, get, post};
use super::topics::ask_one;
use super::{ApiError, Done, NAMESPACE, Outcome, Routes, Services, for_topics, native};
use crate::base::BrokerError;
use crate::routing::requests;

pub(super) fn routes() -> Routes {
    let of_topic =
        |topic: &str| Routes::new().route(&format!("{topic}/translated-id"), get(Permission::Consume, translate));
    for_topics(native::BASE, of_topic)
        .route(
            "/admin/v2/clusters/{cluster}/migrate",
            get(Permission::Superuser, show).post(Permission::Superuser, set),
        )
        .route(&format!("{NAMESPACE}/migration"), post(Permission::Superuser, set_of_namespace))
}

fn check_cluster(State(services): &Services, params: &Params) -> Outcome<()> {
    match params.text("cluster") {
        name if name == services.config.cluster_name => Ok(()),
        name => {
            Err(BrokerError::Precondition(format!("{name} is not this cluster, and is migrated by its own brokers"))
                .into())
        }
    }
}

async fn show(services: Services, params: Params) -> Outcome<Json<Value>> {
    check_cluster(&services, &params)?;
    let rules = services.catalog.current_rules(&Subject::Cluster).await?;
    let (is_migrated, to) = rules.cluster_migration();
    Ok(Json(json!({"migrated": is_migrated, "migratedClusterUrl": to})))
}

async fn set(services: Services, params: Params, Body(to): Body<Option<Migration>>) -> Outcome {
    check_cluster(&services, &params)?;
    services
        .replication
        .set_migration(&Subject::Cluster, (params.flag("migrated")?, false), to, params.actor())
        .await?;
    Ok(Done)
}

async fn set_of_namespace(State(services): Services, params: Params, Body(is_migrated): Body<bool>) -> Outcome {
    let state = (is_migrated, params.flag("hasSubscriptions")?);
    services.replication.set_migration(&params.subject()?, state, None, params.actor()).await?;
    Ok(Done)
}

async fn translate(services: Services, params: Params) -> Outcome<Json<Value>> {
    params.single_topic(&services, 405).await?;
    let position = params.get("id")?.ok_or_else(|| ApiError::Malformed("give the id, as in ?id=12:0".into()))?;
    let request = requests::TranslateId { position, cluster: params.get("cluster")? };
    ask_one(services, params, request).await
}
