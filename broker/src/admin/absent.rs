//! Pulsar's routes for what Geminga does not have. Each reads as unset, can be turned off, and cannot be turned on.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use geminga_ledger::policy::Rules;
use geminga_wire::policy::{DECLARATIONS, Level};
use serde_json::Value;

use super::extract::{Body, Params};
use super::routes::{Methods, Permission, get};
use super::{ApiError, Done, NAMESPACE, Outcome, PULSAR, Routes, Services, for_topics};
use crate::base::BrokerError;

/// A Pulsar that has them turned off answers 409.
const SERVICES: [(&str, &str); 7] = [
    ("/admin/v3/functions", "Pulsar Functions"),
    ("/admin/v2/functions", "Pulsar Functions"),
    ("/admin/v2/worker", "Pulsar Functions"),
    ("/admin/v3/sinks", "Pulsar IO connectors"),
    ("/admin/v3/sources", "Pulsar IO connectors"),
    // As the Java client spells them.
    ("/admin/v3/sink", "Pulsar IO connectors"),
    ("/admin/v3/source", "Pulsar IO connectors"),
];
/// The fields of a namespace's body that would turn on something absent.
const NAMESPACE_FIELDS: [&str; 6] = [
    "clusterDispatchRate",
    "clusterSubscribeRate",
    "encryption_required",
    "subscription_auth_mode",
    "deduplicationSnapshotIntervalSeconds",
    "antiAffinityGroup",
];

/// What Pulsar answers for a policy that is not set.
#[derive(Clone, Copy)]
enum Unset {
    Empty,
    False,
    NoMode,
}

/// Each policy's path, its name in a refusal, and how it reads on a namespace and, if they have it, on topics.
const POLICIES: [(&str, &str, Unset, Option<Unset>); 6] = [
    ("subscribeRate", "a subscribe rate", Unset::Empty, Some(Unset::Empty)),
    ("deduplicationSnapshotInterval", "an interval for deduplication's snapshots", Unset::Empty, Some(Unset::Empty)),
    ("encryptionRequired", "required encryption", Unset::False, None),
    ("subscriptionAuthMode", "subscriptions that are named after roles", Unset::NoMode, None),
    ("antiAffinity", "anti-affinity groups", Unset::Empty, None),
    ("persistence/bookieAffinity", "bookie affinity groups", Unset::Empty, None),
];
const NO_MODE: &str = "None";

pub(super) fn routes() -> Routes {
    let mut routes = Routes::new();
    for (path, feature, of_namespace, of_topic) in POLICIES {
        if !is_declared(path, Level::Namespace) {
            routes = routes.route(&format!("{NAMESPACE}/{path}"), policy(feature, of_namespace));
        }
        if let Some(unset) = of_topic.filter(|_| !is_declared(path, Level::Topic)) {
            let of_topic = |topic: &str| Routes::new().route(&format!("{topic}/{path}"), policy(feature, unset));
            routes = routes.merge(for_topics(PULSAR, of_topic));
        }
    }
    for (base, service) in SERVICES {
        let refuse = move || async move {
            ApiError::from(BrokerError::WithStatus { status: 409, reason: unsupported(service).to_string() })
        };
        let any = get(Permission::Role, refuse)
            .put(Permission::Role, refuse)
            .post(Permission::Role, refuse)
            .delete(Permission::Role, refuse);
        routes = routes.route(base, any.clone()).route(&format!("{base}/{{*rest}}"), any);
    }
    routes
}

/// Once the table of policies has a route, it is no longer absent.
fn is_declared(path: &str, level: Level) -> bool {
    DECLARATIONS.iter().filter_map(|declared| declared.route(level)).any(|route| route.path == path)
}

fn unsupported(feature: &str) -> BrokerError {
    BrokerError::NotAllowed(format!("Geminga does not support {feature}"))
}

/// Pulsar writes "off" as nothing, false, or a limit below 1.
pub(super) fn is_on(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(limit) => limit.as_f64() > Some(0.0),
        // Go's client puts a boolean in quotes.
        Value::String(text) => !text.is_empty() && text != "false",
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.iter().any(|(name, value)| name != "ratePeriodInSecond" && is_on(value)),
    }
}

pub(super) fn check_namespace_body(body: &Value) -> Outcome<()> {
    let is_absent = |name: &&str| DECLARATIONS.iter().all(|declared| declared.namespace_field != Some(name));
    match NAMESPACE_FIELDS.into_iter().filter(is_absent).find(|name| is_on(&body[name]) && body[name] != NO_MODE) {
        Some(name) => Err(unsupported(&format!("the policy {name}")).into()),
        None => Ok(()),
    }
}

fn policy(feature: &'static str, unset: Unset) -> Methods {
    let set = move |services, params, body| set(services, params, body, feature, unset);
    get(Permission::TenantAdmin, move |services, params| show(services, params, unset))
        .post(Permission::TenantAdmin, set)
        .put(Permission::TenantAdmin, set)
        .delete(Permission::TenantAdmin, remove)
}

async fn rules_of(State(services): &Services, params: &Params) -> Outcome<Rules> {
    Ok(services.catalog.current_rules(&params.subject()?).await?)
}

async fn show(services: Services, params: Params, unset: Unset) -> Outcome<Response> {
    rules_of(&services, &params).await?;
    Ok(match unset {
        Unset::Empty => ().into_response(),
        Unset::False => Json(false).into_response(),
        Unset::NoMode => Json(NO_MODE).into_response(),
    })
}

async fn set(services: Services, params: Params, Body(body): Body<Value>, feature: &str, unset: Unset) -> Outcome {
    rules_of(&services, &params).await?;
    let is_off = !is_on(&body) || (matches!(unset, Unset::NoMode) && body == NO_MODE);
    if is_off { Ok(Done) } else { Err(unsupported(feature).into()) }
}

async fn remove(services: Services, params: Params) -> Outcome {
    rules_of(&services, &params).await.map(|_| Done)
}
