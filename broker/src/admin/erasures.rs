//! Geminga's routes for erasing keys and single messages, and for the receipts.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use geminga_ledger::policy::Subject;
use geminga_wire::admin::{Erase, ErasureId, ErasurePage, ErasureReceipt};

use super::extract::{Body, Params};
use super::native::BASE;
use super::routes::{Permission, get, post};
use super::{AdminServices, ApiError, Outcome, Routes, Services, for_topics};
use crate::auth::{Caller, Resource};
use crate::erasure::{self, Answer, Receipts, Step};

pub(super) fn routes() -> Routes {
    let namespace = format!("{BASE}/namespaces/{{tenant}}/{{namespace}}");
    for_topics(BASE, |topic| Routes::new().route(&format!("{topic}/erase"), post(Permission::TenantAdmin, erase)))
        .route(&format!("{namespace}/erase"), post(Permission::TenantAdmin, erase))
        .route(&format!("{namespace}/erasures/{{erasure}}"), post(Permission::TenantAdmin, relayed))
        .route(&format!("{BASE}/erasures"), get(Permission::Role, list))
        .route(&format!("{BASE}/erasures/{{erasure}}"), get(Permission::Role, show))
        .route(&format!("{BASE}/erasure-key"), get(Permission::Role, public_key))
}

async fn erase(State(services): Services, params: Params, Body(erase): Body<Erase>) -> Outcome<Response> {
    let scope = match params.subject()? {
        Subject::Topic(_) => Subject::Topic(params.stored_topic()?),
        scope => scope,
    };
    Ok(match params.is_dry_run()? {
        true => Json(erasure::preview(&services.erasures, &scope, &erase).await?).into_response(),
        false if erase.after.is_some() => return Err(ApiError::Malformed("only a dry run takes `after`".into())),
        false => Json(services.erasures.order(&scope, &erase, params.role()).await?).into_response(),
    })
}

fn id_in(params: &Params) -> Outcome<ErasureId> {
    params.text("erasure").parse().map_err(ApiError::Malformed)
}

async fn relayed(State(services): Services, params: Params, Body(step): Body<Step>) -> Outcome<Json<Answer>> {
    params.refuse_dry_run()?;
    let (namespace, ErasureId(id)) = (params.namespace()?, id_in(&params)?);
    Ok(Json(erasure::take_step(&services.erasures, (&namespace, id), step, params.role()).await?))
}

fn may_see(services: &AdminServices, caller: &Caller, receipt: &ErasureReceipt) -> bool {
    let path = receipt.scope.trim_start_matches("persistent://");
    let tenant = Resource::Tenant(path.split('/').next().unwrap_or_default().into());
    services.access.authenticator().lets_look(caller, Permission::TenantAdmin)
        || services.access.allows(caller, Permission::TenantAdmin, &tenant)
}

async fn list(State(services): Services, params: Params) -> Outcome<Json<ErasurePage>> {
    params.refuse_others(&["after"])?;
    let mut page = services.erasures.receipts.page(params.get("after")?).await?;
    page.receipts.retain(|receipt| may_see(&services, params.caller(), receipt));
    Ok(Json(page))
}

async fn show(State(services): Services, params: Params) -> Outcome<Json<ErasureReceipt>> {
    let id = id_in(&params)?;
    let receipt =
        Some(services.erasures.receipts.get(id.0).await?).filter(|it| may_see(&services, params.caller(), it));
    Ok(Json(receipt.ok_or_else(|| Receipts::missing(id))?))
}

async fn public_key(State(services): Services) -> Outcome<Json<String>> {
    Ok(Json(services.erasures.receipts.public_key().await?))
}
