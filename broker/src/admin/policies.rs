//! Pulsar's routes for policies, on namespaces and topics.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use geminga_ledger::policy::{Rules, Subject};
use geminga_wire::admin::{Policy, PolicyKind};
use serde_json::Value;

use super::catalog::NAMESPACE;
use super::extract::{Body, Params};
use super::policy_bodies::{self, QUOTA_TYPES};
use super::topics::TOPIC;
use super::{ApiError, Done, Outcome, Routes, Shared};
use crate::BrokerError;

const PATHS: [(&str, PolicyKind); 5] = [
    ("retention", PolicyKind::Retention),
    ("messageTTL", PolicyKind::MessageTtl),
    ("persistence", PolicyKind::Persistence),
    ("subscriptionExpirationTime", PolicyKind::SubscriptionExpiry),
    ("inactiveTopicPolicies", PolicyKind::InactiveTopics),
];

pub(super) fn routes() -> Routes {
    let mut routes = Routes::new();
    for base in [NAMESPACE, TOPIC] {
        for (path, kind) in PATHS {
            let handlers = get(move |broker, params| show(broker, params, kind))
                .post(move |broker, params, body| set(broker, params, body, path, kind))
                .delete(move |broker, params| store(broker, params, Value::Null, kind));
            routes = routes.route(&format!("{base}/{path}"), handlers);
        }
        let quota = post(store_quota).delete(|broker, params| store_quota(broker, params, Body(Value::Null)));
        routes = routes
            .route(&format!("{base}/backlogQuota"), quota)
            .route(&format!("{base}/backlogQuotaMap"), get(show_quotas));
    }
    routes
}

fn subject_of(params: &Params) -> Outcome<Subject> {
    if params.flag("isGlobal")? {
        Err(BrokerError::NotAllowed("global topic policies are not supported".into()).into())
    } else {
        params.subject()
    }
}

/// Gives the subject's own policies, or with `applied` on a topic, those in force.
async fn chosen(State(broker): Shared, params: &Params) -> Outcome<impl Fn(PolicyKind) -> Option<Policy> + use<>> {
    let subject = subject_of(params)?;
    let (rules, is_applied) =
        (broker.current_rules(&subject).await?, matches!(subject, Subject::Topic(_)) && params.flag("applied")?);
    Ok(
        move |kind| {
            if is_applied {
                rules.applied().values.get(kind).or(policy_bodies::unset(kind))
            } else {
                rules.own().get(kind)
            }
        },
    )
}

async fn show(broker: Shared, params: Params, kind: PolicyKind) -> Outcome<Response> {
    Ok(chosen(broker, &params).await?(kind)
        .map_or(().into_response(), |policy| Json(policy_bodies::show(policy)).into_response()))
}

async fn show_quotas(broker: Shared, params: Params) -> Outcome<Json<Value>> {
    Ok(Json(policy_bodies::show_quotas(chosen(broker, &params).await?)))
}

async fn set(broker: Shared, params: Params, Body(mut body): Body<Value>, path: &str, kind: PolicyKind) -> Outcome {
    // On a topic, these two come in the query.
    if matches!((params.subject()?, kind), (Subject::Topic(_), PolicyKind::MessageTtl | PolicyKind::SubscriptionExpiry))
    {
        body = params.get::<i64>(path)?.into();
    }
    store(broker, params, body, kind).await
}

async fn store_quota(broker: Shared, params: Params, Body(body): Body<Value>) -> Outcome {
    let name = params.get::<String>("backlogQuotaType")?.unwrap_or(QUOTA_TYPES[0].0.into());
    let kind = QUOTA_TYPES.into_iter().find(|(known, _)| *known == name);
    let unknown =
        || ApiError::Malformed(format!("{name:?} is not a backlogQuotaType; use destination_storage or message_age"));
    store(broker, params, body, kind.ok_or_else(unknown)?.1).await
}

async fn store(State(broker): Shared, params: Params, body: Value, kind: PolicyKind) -> Outcome {
    let read = |rules: &Rules| policy_bodies::read(kind, &body, &rules.applied().values);
    broker.change_policy(&subject_of(&params)?, read).await.map(|()| Done)
}
