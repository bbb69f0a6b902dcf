//! Pulsar's routes for brokers, clusters, tenants and namespaces.

use axum::Json;
use axum::extract::State;
use axum::routing::{get, post, put};
use geminga_ledger::policy::Subject;
use geminga_metadata::ABSENT;
use geminga_wire::admin::{NamespaceAction, Tenant};
use serde_json::{Value, json};

use super::extract::{Body, Params};
use super::{Done, Outcome, Routes, Shared, policy_bodies};
use crate::BrokerError;
use crate::queries::Query;

pub(super) const NAMESPACE: &str = "/admin/v2/namespaces/{tenant}/{namespace}";

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/admin/v2/brokers/health", get(health))
        .route("/admin/v2/brokers/ready", get(health))
        .route("/admin/v2/brokers/version", get(env!("CARGO_PKG_VERSION")))
        .route("/admin/v2/brokers/{cluster}", get(brokers))
        .route("/admin/v2/clusters", get(async |State(broker): Shared| Json([broker.config.cluster_name.clone()])))
        .route("/admin/v2/tenants", get(tenants))
        .route("/admin/v2/tenants/{tenant}", get(tenant).put(create_tenant).post(update_tenant).delete(delete_tenant))
        .route("/admin/v2/namespaces/{tenant}", get(namespaces))
        .route(NAMESPACE, get(namespace).put(create_namespace).delete(delete_namespace))
        .route(&format!("{NAMESPACE}/topics"), get(topics))
        .route("/admin/v2/persistent/{tenant}/{namespace}", get(topics))
        .route("/admin/v2/non-persistent/{tenant}/{namespace}", get(no_topics))
        .route("/admin/v2/persistent/{tenant}/{namespace}/partitioned", get(no_topics))
        .route("/admin/v2/non-persistent/{tenant}/{namespace}/partitioned", get(no_topics))
        .route(&format!("{NAMESPACE}/unload"), put(unload))
        .route(&format!("{NAMESPACE}/clearBacklog"), post(clear_backlog))
        .route(&format!("{NAMESPACE}/clearBacklog/{{subscription}}"), post(clear_backlog))
}

/// Well means that metadata answers, the lease holds, and some bookie takes writes.
async fn health(State(broker): Shared) -> Outcome<&'static str> {
    broker.current_rules(&Subject::Cluster).await?;
    match (broker.ownership.membership.lease(), broker.context.bookies.writable_count()) {
        (None, _) => Err(BrokerError::NotReady("this broker has no lease".into()).into()),
        (_, 0) => Err(BrokerError::NotReady("no bookie takes writes".into()).into()),
        _ => Ok("ok"),
    }
}

async fn brokers(State(broker): Shared, params: Params) -> Outcome<Json<Vec<String>>> {
    if params.text("cluster") != broker.config.cluster_name {
        return Err(BrokerError::Relayed {
            status: 404,
            reason: format!("cluster {} does not exist", params.text("cluster")),
        }
        .into());
    }
    Ok(Json(broker.ownership.live_brokers().into_iter().map(|addresses| addresses.http).collect()))
}

async fn tenants(State(broker): Shared) -> Outcome<Json<Vec<String>>> {
    Ok(Json(broker.tenants().await?))
}

async fn tenant(State(broker): Shared, params: Params) -> Outcome<Json<Tenant>> {
    Ok(Json(broker.tenant(params.text("tenant")).await?.0))
}

async fn create_tenant(State(broker): Shared, params: Params, Body(tenant): Body<Option<Tenant>>) -> Outcome {
    Ok(broker.store_tenant(params.text("tenant"), tenant.unwrap_or_default(), ABSENT).await.map(|()| Done)?)
}

async fn update_tenant(State(broker): Shared, params: Params, Body(tenant): Body<Tenant>) -> Outcome {
    let name = params.text("tenant");
    Ok(broker.store_tenant(name, tenant, broker.tenant(name).await?.1).await.map(|()| Done)?)
}

async fn delete_tenant(State(broker): Shared, params: Params) -> Outcome {
    if params.flag("force")? {
        return Err(
            BrokerError::NotAllowed("a tenant cannot be deleted by force; delete its namespaces first".into()).into()
        );
    }
    Ok(broker.delete_tenant(params.text("tenant")).await.map(|()| Done)?)
}

async fn namespaces(State(broker): Shared, params: Params) -> Outcome<Json<Vec<String>>> {
    Ok(Json(broker.namespaces(params.text("tenant")).await?))
}

async fn namespace(State(broker): Shared, params: Params) -> Outcome<Json<Value>> {
    let mut body = policy_bodies::show_namespace(broker.current_rules(&params.subject()?).await?.own());
    body["replication_clusters"] = json!([broker.config.cluster_name]);
    Ok(Json(body))
}

async fn create_namespace(State(broker): Shared, params: Params, Body(body): Body<Value>) -> Outcome {
    Ok(broker.create_namespace(&params.namespace()?, &policy_bodies::read_namespace(&body)?).await.map(|()| Done)?)
}

async fn delete_namespace(State(broker): Shared, params: Params) -> Outcome {
    Ok(broker.delete_namespace(&params.namespace()?, params.flag("force")?).await.map(|()| Done)?)
}

async fn topics(State(broker): Shared, params: Params) -> Outcome<Json<Vec<String>>> {
    let topics = broker.topics_of(&params.subject()?).await?;
    let is_listed = params.get::<String>("mode")?.as_deref() != Some("NON_PERSISTENT");
    Ok(Json(topics.iter().filter(|_| is_listed).map(ToString::to_string).collect()))
}

/// Clients list partitioned and non-persistent topics along with the rest, and there are none.
async fn no_topics(State(broker): Shared, params: Params) -> Outcome<Json<[String; 0]>> {
    Ok(broker.check_namespace(&params.namespace()?).await.map(|()| Json([]))?)
}

async fn unload(State(broker): Shared, params: Params) -> Outcome {
    Ok(broker.ask_all::<()>(&params.subject()?, Query::Unload).await.map(|_| Done)?)
}

async fn clear_backlog(State(broker): Shared, params: Params) -> Outcome {
    let action = NamespaceAction::ClearBacklog { subscription: params.get("subscription")? };
    Ok(broker.act_on_namespace(&params.namespace()?, action, false).await.map(|_| Done)?)
}
