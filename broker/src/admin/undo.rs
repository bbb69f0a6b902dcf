//! Geminga's routes for what an undo window keeps.

use axum::Json;
use axum::extract::State;
use geminga_ledger::keys::topic_key;
use geminga_ledger::policy::Rank;
use geminga_wire::admin::{Deleted, Preview, Recovered, Restore, Undelete};

use super::extract::{Body, Params};
use super::native::BASE;
use super::routes::{Permission, get, post};
use super::{AdminServices, Outcome, Routes, Services, for_topics};
use crate::base::BrokerError;

/// Their watches tell the bookies of the rest.
const KEYS_MAX: usize = 100;

pub(super) fn routes() -> Routes {
    let namespace = format!("{BASE}/namespaces/{{tenant}}/{{namespace}}");
    let of_topic = |topic: &str| {
        Routes::new()
            .route(&format!("{topic}/undelete"), post(Permission::TenantAdmin, undelete_topic))
            .route(&format!("{topic}/restore"), post(Permission::TenantAdmin, restore))
            .route(&format!("{topic}/purge"), post(Permission::TenantAdmin, purge))
    };
    for_topics(BASE, of_topic)
        .route(&format!("{BASE}/cluster/deleted"), get(Permission::Superuser, deleted))
        .route(&format!("{BASE}/tenants/{{tenant}}/deleted"), get(Permission::TenantAdmin, deleted))
        .route(&format!("{namespace}/deleted"), get(Permission::TenantAdmin, deleted))
        .route(&format!("{namespace}/undelete"), post(Permission::TenantAdmin, undelete_namespace))
        .route(&format!("{namespace}/purge"), post(Permission::TenantAdmin, purge))
}

async fn deleted(State(services): Services, params: Params) -> Outcome<Json<Vec<Deleted>>> {
    let subject = params.subject()?;
    let sees_all = services.access.authenticator().lets_look(params.caller(), Permission::Superuser);
    let rank = if sees_all { Rank::Superuser } else { params.actor().rank() };
    let scope = if subject.scope().is_empty() { params.text("tenant") } else { subject.scope() };
    Ok(Json(services.tombstones.list(scope, rank).await?))
}

/// The bookies note the names at once, so that a restore or a rebuild keeps those topics.
async fn announce(services: &AdminServices, recovered: Recovered) -> Outcome<Json<Recovered>> {
    let keys = recovered.topics.iter().filter_map(|name| Some(topic_key(&name.parse().ok()?)));
    services.context.tell_bookies(keys.take(KEYS_MAX).collect()).await;
    Ok(Json(recovered))
}

async fn undelete_topic(
    State(services): Services,
    params: Params,
    Body(request): Body<Option<Undelete>>,
) -> Outcome<Json<Recovered>> {
    params.refuse_dry_run()?;
    announce(&services, services.undeleter.topic(&params.topic()?, &request.unwrap_or_default(), params.actor()).await?)
        .await
}

fn id_in(request: Option<Undelete>) -> Outcome<Option<u64>> {
    match request.unwrap_or_default() {
        Undelete { id, new_name: None } => Ok(id),
        _ => Err(BrokerError::invalid("only a topic that is undeleted takes a new name").into()),
    }
}

async fn undelete_namespace(
    State(services): Services,
    params: Params,
    Body(request): Body<Option<Undelete>>,
) -> Outcome<Json<Recovered>> {
    params.refuse_dry_run()?;
    announce(&services, services.undeleter.namespace(&params.namespace()?, id_in(request)?, params.actor()).await?)
        .await
}

async fn restore(State(services): Services, params: Params, Body(request): Body<Restore>) -> Outcome<Json<Recovered>> {
    params.refuse_dry_run()?;
    announce(&services, services.restorer.restore(&params.stored_topic()?, &request.to, params.actor()).await?).await
}

async fn purge(
    State(services): Services,
    params: Params,
    Body(request): Body<Option<Undelete>>,
) -> Outcome<Json<Preview>> {
    let (subject, id, rank) = (params.subject()?, id_in(request)?, params.actor().rank());
    Ok(Json(
        services.tombstones.purge(&subject, id, params.is_dry_run()?, params.role(), rank).await?.into_iter().collect(),
    ))
}
