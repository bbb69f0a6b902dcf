//! Pulsar's routes for what Geminga does not have. Each reads as unset, can be turned off, and cannot be turned on.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use geminga_ledger::policy::Subject;
use geminga_wire::pulsar::MessageIdData;
use serde_json::{Value, json};

use super::extract::{Body, Params, malformed};
use super::routes::{Methods, Need, delete, get};
use super::topics::show_id;
use super::{ApiError, Done, NAMESPACE, Outcome, PULSAR, Routes, Shared, for_topics};
use crate::{Broker, BrokerError};

const OFFLOAD: &str = "offload policies";
/// Each with the status of a Pulsar that has it turned off.
const SERVICES: [(&str, &str, u16); 8] = [
    ("/admin/v3/transactions", "transactions", 503),
    ("/admin/v3/functions", "Pulsar Functions", 409),
    ("/admin/v2/functions", "Pulsar Functions", 409),
    ("/admin/v2/worker", "Pulsar Functions", 409),
    ("/admin/v3/sinks", "Pulsar IO connectors", 409),
    ("/admin/v3/sources", "Pulsar IO connectors", 409),
    // As the Java client spells them.
    ("/admin/v3/sink", "Pulsar IO connectors", 409),
    ("/admin/v3/source", "Pulsar IO connectors", 409),
];
/// The fields of a namespace's body that would turn on something absent.
const NAMESPACE_FIELDS: [&str; 9] = [
    "clusterDispatchRate",
    "replicatorDispatchRate",
    "clusterSubscribeRate",
    "offload_threshold",
    "offload_threshold_in_seconds",
    "offload_policies",
    "encryption_required",
    "schema_validation_enforced",
    "max_topics_per_namespace",
];

pub(super) fn routes() -> Routes {
    let of_subject = |base: &str| {
        let paths =
            [("replicatorDispatchRate", "replication to other clusters"), ("offloadPolicies", OFFLOAD)].into_iter();
        let replication = get(Need::TenantAdmin, replication)
            .post(Need::TenantAdmin, set_replication)
            .delete(Need::TenantAdmin, remove);
        let routes = Routes::new().route(&format!("{base}/replication"), replication);
        paths.fold(routes, |routes, (path, feature)| routes.route(&format!("{base}/{path}"), policy(feature)))
    };
    let offload =
        get(Need::Lookup, offload_status).put(Need::TenantAdmin, async || ApiError::from(unsupported("offloads")));
    let mut routes = for_topics(PULSAR, |topic| of_subject(topic).route(&format!("{topic}/offload"), offload.clone()))
        .merge(of_subject(NAMESPACE))
        .route(&format!("{NAMESPACE}/removeOffloadPolicies"), delete(Need::TenantAdmin, remove));
    for path in ["offloadThreshold", "offloadThresholdInSeconds", "offloadDeletionLagMs"] {
        routes = routes.route(&format!("{NAMESPACE}/{path}"), policy(OFFLOAD));
    }
    for (base, service, status) in SERVICES {
        let refuse = move || async move {
            ApiError::from(BrokerError::Relayed { status, reason: unsupported(service).to_string() })
        };
        let any = get(Need::Role, refuse).put(Need::Role, refuse).post(Need::Role, refuse).delete(Need::Role, refuse);
        routes = routes.route(base, any.clone()).route(&format!("{base}/{{*rest}}"), any);
    }
    routes
}

fn unsupported(feature: &str) -> BrokerError {
    BrokerError::NotAllowed(format!("Geminga does not support {feature}"))
}

/// Pulsar writes "off" as nothing, false, or a limit below 1.
fn is_on(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(limit) => limit.as_f64() > Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.iter().any(|(name, value)| name != "ratePeriodInSecond" && is_on(value)),
    }
}

pub(super) async fn check_namespace_body(broker: &Broker, body: &Value) -> Outcome<()> {
    match NAMESPACE_FIELDS.into_iter().find(|name| is_on(&body[name])) {
        Some(name) => Err(unsupported(&format!("the policy {name}")).into()),
        None => check_replication(broker, &body["replication_clusters"]).await,
    }
}

async fn check_replication(broker: &Broker, given: &Value) -> Outcome<()> {
    let names: Option<Vec<String>> = serde::Deserialize::deserialize(given).map_err(malformed)?;
    match names.iter().flatten().find(|name| **name != broker.config.cluster_name) {
        None => Ok(()),
        Some(name) if broker.clusters().await?.contains(name) => {
            Err(unsupported("replication to other clusters").into())
        }
        Some(name) => {
            Err(BrokerError::Relayed { status: 403, reason: format!("cluster {name} does not exist") }.into())
        }
    }
}

fn policy(feature: &'static str) -> Methods {
    let set = move |broker, params, body| set(broker, params, body, feature);
    get(Need::TenantAdmin, show)
        .post(Need::TenantAdmin, set)
        .put(Need::TenantAdmin, set)
        .delete(Need::TenantAdmin, remove)
}

async fn existing(State(broker): &Shared, params: &Params) -> Outcome<Subject> {
    let subject = params.subject()?;
    Ok(broker.current_rules(&subject).await.map(|_| subject)?)
}

async fn show(broker: Shared, params: Params) -> Outcome<Response> {
    Ok(match (existing(&broker, &params).await?, params.path().rsplit('/').next()) {
        (_, Some("offloadThreshold" | "offloadThresholdInSeconds")) => Json(-1).into_response(),
        _ => ().into_response(),
    })
}

async fn set(broker: Shared, params: Params, Body(body): Body<Value>, feature: &str) -> Outcome<Response> {
    existing(&broker, &params).await?;
    // An offload threshold of 0 offloads everything.
    if is_on(&body) || body == 0 {
        return Err(unsupported(feature).into());
    }
    Ok(if params.path().ends_with("InSeconds") { ().into_response() } else { Done.into_response() })
}

async fn remove(broker: Shared, params: Params) -> Outcome {
    existing(&broker, &params).await.map(|_| Done)
}

async fn replication(broker: Shared, params: Params) -> Outcome<Response> {
    Ok(match existing(&broker, &params).await? {
        Subject::Topic(_) if !params.flag("applied")? => ().into_response(),
        _ => Json([&broker.config.cluster_name]).into_response(),
    })
}

async fn set_replication(broker: Shared, params: Params, Body(names): Body<Value>) -> Outcome<Response> {
    let subject = existing(&broker, &params).await?;
    if !is_on(&names) {
        return Err(BrokerError::Precondition("name at least this cluster".into()).into());
    }
    check_replication(&broker, &names).await?;
    Ok(if matches!(subject, Subject::Topic(_)) { Done.into_response() } else { ().into_response() })
}

async fn offload_status(broker: Shared, params: Params) -> Outcome<Json<Value>> {
    existing(&broker, &params).await?;
    let first = show_id(&params.topic()?, &MessageIdData::earliest());
    Ok(Json(json!({"status": "NOT_RUN", "lastError": "", "firstUnoffloadedMessage": first})))
}
