//! Geminga's routes for finding messages, and for sending dead letters back.

use axum::extract::State;
use axum::{Extension, Json};
use geminga_wire::admin::{MessageFilter, Replay, ReplayPage, Search, SearchPage};

use super::extract::{Body, Params};
use super::native::BASE;
use super::routes::{Permission, get, post};
use super::{Outcome, Routes, Services, for_topics};
use crate::connection::Visitor;
use crate::replay::Replayer;
use crate::routing::search;

const PARAMETERS: [&str; 13] = [
    "key",
    "property.NAME",
    "producer",
    "contains",
    "subscription",
    "from_time",
    "to_time",
    "from_id",
    "to_id",
    "after",
    "limit",
    "per_partition",
    "payload_bytes",
];

pub(super) fn routes() -> Routes {
    for_topics(BASE, |topic| {
        Routes::new()
            .route(&format!("{topic}/messages"), get(Permission::Payload, find))
            .route(&format!("{topic}/replay"), post(Permission::Payload, replay))
    })
}

async fn find(State(services): Services, mut params: Params) -> Outcome<Json<SearchPage>> {
    let filter = MessageFilter {
        properties: params.take_prefixed("property."),
        key: params.get("key")?,
        producer: params.get("producer")?,
        contains: params.get("contains")?,
        subscription: params.get("subscription")?,
        from_time: params.get("from_time")?,
        to_time: params.get("to_time")?,
        from_id: params.get("from_id")?,
        to_id: params.get("to_id")?,
    };
    params.refuse_others(&PARAMETERS)?;
    if let Some(name) = &filter.subscription {
        params.require_subscription(&services, Some(name)).await?;
    }
    let (after, limit, payload_bytes) = (params.get("after")?, params.get("limit")?, params.get("payload_bytes")?);
    let search = Search { filter, after, limit, per_partition: params.flag("per_partition")?, payload_bytes };
    Ok(Json(search::find(&services.router, &params.stored_topic()?, search).await?))
}

async fn replay(
    State(services): Services,
    params: Params,
    Extension(visitor): Extension<Visitor>,
    Body(replay): Body<Option<Replay>>,
) -> Outcome<Json<ReplayPage>> {
    let (replay, is_dry_run) = (replay.unwrap_or_default(), params.is_dry_run()?);
    params.stored_topic()?;
    params
        .require_subscription(&services, Some(replay.filter.subscription.as_deref().unwrap_or(Replay::SUBSCRIPTION)))
        .await?;
    // One broker takes all replays of a topic, so that two cannot send the same letters.
    let topic = params.owned_topic(&services).await?;
    let replayer = Replayer {
        access: &services.access,
        catalog: &services.catalog,
        schemas: &services.schemas,
        router: &services.router,
        topic_admin: &services.topic_admin,
        publisher: &services.publisher,
        caller: params.caller(),
        visitor: &visitor,
    };
    Ok(Json(replayer.page(&topic, replay, is_dry_run).await?))
}
