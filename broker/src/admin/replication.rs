//! Pulsar's routes for the clusters that a namespace or a topic spans.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};

use super::extract::{Body, Params};
use super::policies::subject_of;
use super::routes::{Permission, get};
use super::{Done, NAMESPACE, Outcome, PULSAR, Routes, Services, for_topics};

pub(super) fn routes() -> Routes {
    let of_topic = |topic: &str| {
        let handlers = get(Permission::TenantAdmin, show_of_topic)
            .post(Permission::TenantAdmin, |services, params, Body(names): Body<Option<_>>| {
                set_of_topic(services, params, Some(names.unwrap_or_default()))
            })
            .delete(Permission::TenantAdmin, |services, params| set_of_topic(services, params, None));
        Routes::new().route(&format!("{topic}/replication"), handlers)
    };
    for_topics(PULSAR, of_topic).route(
        &format!("{NAMESPACE}/replication"),
        get(Permission::TenantAdmin, show).post(Permission::TenantAdmin, set),
    )
}

async fn show(State(services): Services, params: Params) -> Outcome<Json<BTreeSet<String>>> {
    Ok(Json(services.replication.replication_clusters(&services.catalog.current_rules(&params.subject()?).await?)))
}

async fn set(State(services): Services, params: Params, Body(clusters): Body<Option<BTreeSet<String>>>) -> Outcome<()> {
    Ok(services
        .replication
        .set_replication(&params.namespace()?, &clusters.unwrap_or_default(), params.actor())
        .await?)
}

async fn show_of_topic(State(services): Services, params: Params) -> Outcome<Response> {
    let rules = services.catalog.current_rules(&subject_of(&params)?).await?;
    Ok(match rules.own_clusters() {
        _ if params.flag("applied")? => Json(services.replication.replication_clusters(&rules)).into_response(),
        Some(clusters) if !params.flag("isGlobal")? => Json(clusters).into_response(),
        _ => ().into_response(),
    })
}

async fn set_of_topic(State(services): Services, params: Params, clusters: Option<BTreeSet<String>>) -> Outcome {
    params.refuse_global()?;
    Ok(services
        .replication
        .set_topic_replication(&subject_of(&params)?, clusters.as_ref(), params.actor())
        .await
        .map(|()| Done)?)
}
