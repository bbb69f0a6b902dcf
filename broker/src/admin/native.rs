//! Geminga's own routes: exact policies, previews, explanations and proof.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use geminga_ledger::history;
use geminga_wire::admin::{
    AppliedPolicies, BookieUsage, Deletion, Explanation, NamespaceAction, NamespaceExplanation, PolicyChange, Preview,
    TopicAction, TopicPreview,
};
use serde_json::Value;

use super::extract::{Body, Params};
use super::{ApiError, Done, Outcome, Routes, Shared};
use crate::queries::{Query, RELAY_PATH};

pub(super) const BASE: &str = "/admin/geminga/v1";

pub(super) fn routes() -> Routes {
    let (namespace, topic) = ("namespaces/{tenant}/{namespace}", "persistent/{tenant}/{namespace}/{topic}");
    let mut routes = Routes::new();
    for subject in ["cluster", namespace, topic] {
        routes = routes.route(&format!("{BASE}/{subject}/policies"), get(policies).post(change_policy));
    }
    routes
        .route(&format!("{BASE}/{namespace}/explain"), get(explain_namespace))
        .route(&format!("{BASE}/{namespace}/actions"), post(act_on_namespace))
        .route(&format!("{BASE}/{topic}/explain"), get(explain_topic))
        .route(&format!("{BASE}/{topic}/actions"), post(act_on_topic))
        .route(&format!("{BASE}/{topic}/deletions"), get(deletions))
        .route(&format!("{BASE}/bookies/usage"), get(bookie_usage))
        .route(&format!("{RELAY_PATH}/{topic}"), post(relayed))
}

async fn policies(State(broker): Shared, params: Params) -> Outcome<Json<AppliedPolicies>> {
    Ok(Json(broker.current_rules(&params.subject()?).await?.applied().clone()))
}

async fn change_policy(State(broker): Shared, params: Params, Body(change): Body<PolicyChange>) -> Outcome<Response> {
    let subject = params.subject()?;
    if params.is_dry_run()? {
        return Ok(Json(broker.preview_policy(&subject, change).await?).into_response());
    }
    broker.change_policy(&subject, |_| Ok::<_, ApiError>(change)).await.map(|()| Done.into_response())
}

async fn explain_namespace(State(broker): Shared, params: Params) -> Outcome<Json<NamespaceExplanation>> {
    Ok(Json(broker.explain_namespace(&params.namespace()?).await?))
}

async fn act_on_namespace(
    State(broker): Shared,
    params: Params,
    Body(action): Body<NamespaceAction>,
) -> Outcome<Json<Preview>> {
    Ok(Json(broker.act_on_namespace(&params.namespace()?, action, params.is_dry_run()?).await?))
}

async fn explain_topic(State(broker): Shared, params: Params) -> Outcome<Json<Explanation>> {
    Ok(Json(broker.ask::<(Explanation, u64)>(&params.topic()?, Query::Explain).await?.0))
}

async fn act_on_topic(
    State(broker): Shared,
    params: Params,
    Body(action): Body<TopicAction>,
) -> Outcome<Json<Preview>> {
    let preview: TopicPreview =
        broker.ask(&params.topic()?, Query::Act { action, is_dry_run: params.is_dry_run()? }).await?;
    Ok(Json([preview].into_iter().collect()))
}

async fn deletions(State(broker): Shared, params: Params) -> Outcome<Json<Vec<Deletion>>> {
    let topic = params.topic()?;
    let deletions = history::deletions(broker.metadata(), &topic).await?;
    if deletions.is_empty() {
        broker.log_of(&topic).await?;
    }
    Ok(Json(deletions))
}

async fn bookie_usage(State(broker): Shared) -> Outcome<Json<Vec<BookieUsage>>> {
    Ok(Json(broker.bookie_usage().await?))
}

async fn relayed(State(broker): Shared, params: Params, Body(query): Body<Query>) -> Outcome<Json<Value>> {
    Ok(Json(broker.answer(&params.owned_topic(&broker).await?, query).await?))
}
