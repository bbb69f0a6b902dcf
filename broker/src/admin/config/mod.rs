//! Policy as code: the cluster as one document, and the steps that make the cluster match one.

mod apply;
mod diff;
mod export;

use axum::Json;
use axum::extract::State;
use geminga_wire::admin::{Config, ConfigPlan, Problem};
use serde_json::Value;

use super::extract::{Body, Params, malformed};
use super::native::BASE;
use super::routes::{Permission, get};
use super::{ApiError, Outcome, Routes, Services};
use crate::base::BrokerError;

pub(super) fn routes() -> Routes {
    let export = async |State(services): Services| Outcome::Ok(Json(export::export(&services).await?));
    Routes::new()
        .route(&format!("{BASE}/config"), get(Permission::Superuser, export).post(Permission::Superuser, apply))
}

async fn apply(State(services): Services, params: Params, Body(body): Body<Value>) -> Outcome<Json<ConfigPlan>> {
    params.refuse_others(&["dry_run", "prune"])?;
    let mut unknown = None;
    let wanted: Config =
        serde_ignored::deserialize(body, |path| unknown = Some(path.to_string())).map_err(malformed)?;
    if let Some(path) = unknown {
        return Err(ApiError::Malformed(format!("{} is not a known key", path.replace(".?", ""))));
    } else if wanted.tenants.is_empty() && params.flag("prune")? {
        return Err(
            BrokerError::invalid("it declares no tenant, so pruning would delete all; nothing was changed").into()
        );
    }
    let diff = diff::Diff::between(
        &export::export(&services).await?,
        &wanted,
        &services.config.cluster_name,
        params.flag("prune")?,
    );
    let plan = apply::plan(&services, &diff, params.actor()).await?;
    if !params.flag("dry_run")? {
        if let Some(Problem { path, reason }) = plan.problems.first() {
            return Err(BrokerError::WithStatus { status: 422, reason: format!("{}: {reason}", path.join(".")) }.into());
        }
        apply::carry_out(&services, &diff, params.actor()).await?;
    }
    Ok(Json(plan))
}
