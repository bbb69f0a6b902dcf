//! Pulsar's routes for listing and splitting a namespace's bundles.

use axum::Json;
use axum::extract::State;
use geminga_wire::NamespaceName;
use serde_json::{Value, json};

use super::extract::Params;
use super::routes::{Permission, get, put};
use super::{AdminServices, ApiError, Done, NAMESPACE, Outcome, Routes, Services};
use crate::base::BrokerError;
use crate::catalog::format;

pub(super) fn routes() -> Routes {
    Routes::new()
        .route(&format!("{NAMESPACE}/bundles"), get(Permission::Lookup, list))
        .route(&format!("{NAMESPACE}/{{bundle}}/split"), put(Permission::Superuser, split))
}

pub(super) fn show(services: &AdminServices, namespace: &NamespaceName) -> Value {
    let bundles = services.ownership.bundles_of(namespace);
    let boundaries = bundles.iter().map(|range| range.start()).chain([u32::MAX]).map(|hash| format!("{hash:#010x}"));
    json!({"numBundles": bundles.len(), "boundaries": Vec::from_iter(boundaries)})
}

async fn list(State(services): Services, params: Params) -> Outcome<Json<Value>> {
    services.catalog.current_rules(&params.subject()?).await?;
    Ok(Json(show(&services, &params.namespace()?)))
}

async fn split(State(services): Services, params: Params) -> Outcome {
    params.refuse_dry_run()?;
    let algorithm = params.get::<String>("splitAlgorithmName")?;
    if algorithm.is_some_and(|name| !["", "range_equally_divide"].contains(&name.as_str())) {
        return Err(BrokerError::Precondition("a bundle can only be split by range_equally_divide".into()).into());
    }
    format::require(&services.catalog.current_rules(&params.subject()?).await?, "splitting a bundle")?;
    match services.ownership.split(&params.namespace()?, params.text("bundle").parse()?).await? {
        Some(owner) => Err(ApiError::Elsewhere(format!("{}://{}{}", params.scheme, owner.http, params.path()))),
        None => Ok(Done),
    }
}
