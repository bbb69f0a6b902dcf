//! Pulsar's routes for tiered storage. They say when segments go; where they go is the brokers' `--offload-url`.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use geminga_ledger::OffloadOrder;
use geminga_ledger::policy::{Rules, Subject};
use geminga_wire::Position;
use geminga_wire::admin::{OffloadThreshold, Offloading, Policies, Policy, PolicyChange, PolicyKind};
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::units::SECOND;
use serde::Deserialize;
use serde_json::{Value, json};

use super::absent::is_on;
use super::extract::{Body, Params};
use super::native::BASE;
use super::policies::subject_of;
use super::policy_bodies::{exact, number, shown};
use super::routes::{Permission, delete, get, put};
use super::topics::order;
use super::{ApiError, Done, NAMESPACE, Outcome, PULSAR, Routes, Services, for_topics};
use crate::base::BrokerError;
use crate::routing::requests;
use crate::routing::requests::ShownId;

const BYTES: &str = "managedLedgerOffloadThresholdInBytes";
const SECONDS: &str = "managedLedgerOffloadThresholdInSeconds";
const LAG: &str = "managedLedgerOffloadDeletionLagInMillis";
/// A field whose name holds one of these would send the data elsewhere.
const PLACES: [&str; 4] = ["bucket", "endpoint", "fileSystemURI", "ProfilePath"];

#[derive(Clone, Copy)]
enum Field {
    Bytes,
    Seconds,
    Lag,
}

/// Each with its path under a namespace, and its name in a namespace's body.
const FIELDS: [(Field, &str, &str); 3] = [
    (Field::Bytes, "offloadThreshold", "offload_threshold"),
    (Field::Seconds, "offloadThresholdInSeconds", "offload_threshold_in_seconds"),
    (Field::Lag, "offloadDeletionLagMs", "offload_deletion_lag_ms"),
];

/// What Pulsar means by a negative deletion lag.
const FOR_GOOD: u64 = i64::MAX as u64;

pub(super) fn routes() -> Routes {
    let policies = get(Permission::TenantAdmin, show_policies).post(Permission::TenantAdmin, set_policies);
    let remove = |services, params| set_policies(services, params, Body(Value::Null));
    let of_topic = |topic: &str| {
        Routes::new()
            .route(&format!("{topic}/offloadPolicies"), policies.clone().delete(Permission::TenantAdmin, remove))
            .route(
                &format!("{topic}/offload"),
                get(Permission::Lookup, status).put(Permission::TenantAdmin, offload_before),
            )
    };
    let native =
        |topic: &str| Routes::new().route(&format!("{topic}/offload"), put(Permission::TenantAdmin, offload_keeping));
    let routes = for_topics(PULSAR, of_topic)
        .merge(for_topics(BASE, native))
        .route(&format!("{NAMESPACE}/offloadPolicies"), policies.clone())
        .route(&format!("{NAMESPACE}/removeOffloadPolicies"), delete(Permission::TenantAdmin, remove));
    FIELDS.into_iter().fold(routes, |routes, (field, path, _)| {
        let mut methods = get(Permission::TenantAdmin, move |services, params| show_field(services, params, field))
            .put(Permission::TenantAdmin, move |services, params, body| set_field(services, params, body, field));
        if matches!(field, Field::Lag) {
            let clear = move |services, params| set_field(services, params, Body(Value::Null), field);
            methods = methods.delete(Permission::TenantAdmin, clear);
        }
        routes.route(&format!("{NAMESPACE}/{path}"), methods)
    })
}

impl Field {
    fn of(self, policies: &Policies) -> Value {
        let threshold = policies.offload_threshold.unwrap_or_default();
        match self {
            Self::Bytes => json!(shown(threshold.size_bytes, 1)),
            Self::Seconds => json!(shown(threshold.age_ms, SECOND)),
            Self::Lag => {
                json!(policies.offload_deletion_lag_ms.map(|lag| shown(Some(lag).filter(|lag| *lag < FOR_GOOD), 1)))
            }
        }
    }
}

/// Nothing, or a negative number, sets no limit.
fn limit(value: &Value, unit: u64, current: Option<u64>) -> Outcome<Option<u64>> {
    Ok(if value.is_null() { None } else { exact(number(value)?, unit, current) })
}

fn lag_change(value: &Value) -> Outcome<PolicyChange> {
    if number(value)? < 0 {
        return Ok(PolicyChange::Set(Policy::OffloadDeletionLag(FOR_GOOD)));
    }
    let lag = limit(value, 1, None)?.map(Policy::OffloadDeletionLag);
    Ok(lag.map_or(PolicyChange::Remove(PolicyKind::OffloadDeletionLag), PolicyChange::Set))
}

/// On a namespace, Pulsar takes a threshold without limits for none of its own.
fn threshold_change(threshold: OffloadThreshold, overrides: bool) -> PolicyChange {
    if overrides || threshold != OffloadThreshold::default() {
        PolicyChange::Set(Policy::OffloadThreshold(threshold))
    } else {
        PolicyChange::Remove(PolicyKind::OffloadThreshold)
    }
}

/// Of an `offloadPolicies` body.
fn read_policies(body: &Value, own: &Policies, is_topic: bool) -> Outcome<[PolicyChange; 2]> {
    if !body.is_null() && !body.is_object() {
        return Err(ApiError::Malformed(format!("the body is invalid: {body} is not an object")));
    }
    let is_place = |name: &str| PLACES.iter().any(|place| name.to_lowercase().contains(&place.to_lowercase()));
    if let Some((name, _)) = body.as_object().into_iter().flatten().find(|(name, it)| is_place(name) && is_on(it)) {
        let reason = format!("Geminga does not support {name}; all topics offload to the brokers' --offload-url");
        return Err(BrokerError::NotAllowed(reason).into());
    }
    let age_ms = limit(&body[SECONDS], SECOND, own.offload_threshold.and_then(|threshold| threshold.age_ms))?;
    let threshold = OffloadThreshold { size_bytes: limit(&body[BYTES], 1, None)?, age_ms };
    let overrides = is_topic && !(body[BYTES].is_null() && body[SECONDS].is_null());
    Ok([threshold_change(threshold, overrides), lag_change(&body[LAG])?])
}

pub(super) fn show_in_namespace(own: &Policies, body: &mut Value) {
    FIELDS.into_iter().for_each(|(field, _, name)| body[name] = field.of(own));
}

pub(super) fn read_namespace(body: &Value, has_store: bool) -> Outcome<Vec<PolicyChange>> {
    let [bytes, seconds, lag] = FIELDS.map(|(_, _, name)| &body[name]);
    // Go's client sends 0 for a threshold that nobody set, and a refusal would leave its tools without a namespace.
    let bytes = if *bytes == 0 && !has_store { &Value::Null } else { bytes };
    let fields = json!({BYTES: bytes, SECONDS: seconds, LAG: lag});
    let given = if body["offload_policies"].is_null() { &fields } else { &body["offload_policies"] };
    let changes = read_policies(given, &Policies::default(), false)?;
    Ok(changes.into_iter().filter(|change| matches!(change, PolicyChange::Set(_))).collect())
}

async fn show_field(State(services): Services, params: Params, field: Field) -> Outcome<Response> {
    Ok(match field.of(services.catalog.current_rules(&params.subject()?).await?.own()) {
        Value::Null => ().into_response(),
        value => Json(value).into_response(),
    })
}

async fn set_field(
    State(services): Services,
    params: Params,
    Body(body): Body<Value>,
    field: Field,
) -> Outcome<Response> {
    let choose = |rules: &Rules| {
        let mut threshold = rules.own().offload_threshold.unwrap_or_default();
        match field {
            Field::Bytes => threshold.size_bytes = limit(&body, 1, None)?,
            Field::Seconds => threshold.age_ms = limit(&body, SECOND, threshold.age_ms)?,
            Field::Lag => return lag_change(&body),
        }
        Ok(threshold_change(threshold, false))
    };
    services.policies.change(&params.subject()?, params.actor(), choose).await?;
    Ok(if matches!(field, Field::Seconds) { ().into_response() } else { Done.into_response() })
}

async fn show_policies(State(services): Services, params: Params) -> Outcome<Response> {
    let rules = services.catalog.current_rules(&subject_of(&params)?).await?;
    let policies = if params.flag("applied")? { &rules.applied().values } else { rules.own() };
    let (has_threshold, lag) = (policies.offload_threshold.is_some(), Field::Lag.of(policies));
    if (!has_threshold && lag.is_null()) || params.flag("isGlobal")? {
        return Ok(().into_response());
    }
    let [bytes, seconds] = [Field::Bytes, Field::Seconds].map(|field| has_threshold.then(|| field.of(policies)));
    Ok(Json(json!({BYTES: bytes, SECONDS: seconds, LAG: lag})).into_response())
}

async fn set_policies(State(services): Services, params: Params, Body(body): Body<Value>) -> Outcome {
    params.refuse_global()?;
    let subject = subject_of(&params)?;
    // The threshold first: it alone can be refused.
    for index in 0..2 {
        let choose = |rules: &Rules| {
            read_policies(&body, rules.own(), matches!(subject, Subject::Topic(_))).map(|changes| changes[index])
        };
        services.policies.change(&subject, params.actor(), choose).await?;
    }
    Ok(Done)
}

async fn status(State(services): Services, params: Params) -> Outcome<Json<Value>> {
    params.stored_topic()?;
    let topic = params.single_topic(&services, 404).await?;
    let offloading: Offloading = services.topics.inspect(&topic, |topic| Ok(topic.inspector().offloading())).await?;
    let first = offloading.first_unoffloaded.map_or(MessageIdData::earliest(), Into::into);
    let mut answer = json!(offloading);
    answer["firstUnoffloadedMessage"] = json!(ShownId::new(&topic, &first));
    Ok(Json(answer))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MessageId {
    ledger_id: i64,
}

async fn offload_before(services: Services, params: Params, Body(id): Body<MessageId>) -> Outcome {
    params.stored_topic()?;
    params.single_topic(&services, 404).await?;
    let before = Position { segment: id.ledger_id.max(0) as u64, entry: 0 };
    order(services, params, requests::Offload(OffloadOrder::Before(before))).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keeping {
    keep_bytes: u64,
}

async fn offload_keeping(services: Services, params: Params, Body(Keeping { keep_bytes }): Body<Keeping>) -> Outcome {
    params.stored_topic()?;
    params.refuse_dry_run()?;
    order(services, params, requests::Offload(OffloadOrder::Keeping(keep_bytes))).await
}
