//! The web console: its files, and the routes that only it needs.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::Redirect;
use geminga_ledger::policy::Subject;
use geminga_wire::admin::console::{Layout, Ranking};
use geminga_wire::admin::{Level, PolicyChange};
use geminga_wire::{NamespaceName, TopicName};

use super::extract::{Body, Params};
use super::native::BASE;
use super::routes::{Permission, get, post};
use super::{AdminServices, ApiError, Outcome, Routes, Services};
use crate::auth::Resource;
use crate::base::BrokerError;
use crate::routing::{RELAY_PATH, RankQuery, requests};

const HOME: &str = "/console/";
/// These two change with the console, and are no part of the admin API.
const PAUSED: &str = "/admin/geminga/console/paused";
const LAYOUT: &str = "/admin/geminga/console/layout/{tenant}/{namespace}/{topic}";

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../console/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "base.css",
    "forms.css",
    "messages.css",
    "tables.css",
    "picture.css",
    "api.js",
    "audit.js",
    "backups.js",
    "confirmation.js",
    "dom.js",
    "erasures.js",
    "format.js",
    "health.js",
    "legal-holds.js",
    "live.js",
    "main.js",
    "message-actions.js",
    "messages.js",
    "pages.js",
    "paused.js",
    "picture.js",
    "policies.js",
    "policy-editor.js",
    "ranking.js",
    "scale.js",
    "sign-in.js",
    "sign-on.js",
    "subscriptions.js",
    "tenants.js",
    "topic.js",
    "undo.js",
    "value-field.js",
    "verdict.js",
];

fn file(name: &str) -> Option<&'static (&'static str, &'static str)> {
    FILES.iter().find(|(known, _)| *known == name || name.is_empty())
}

pub(super) fn is_file(path: &str) -> bool {
    matches!(path, "/" | "/console") || path.strip_prefix(HOME).and_then(file).is_some()
}

pub(super) fn routes() -> Routes {
    // Relative, so that it works under a proxy's prefix.
    let to_home = async || Redirect::temporary("console/");
    let totals = async |State(services): Services| Json(services.rankings.open_totals());
    Routes::new()
        .route("/", get(Permission::Public, to_home))
        .route("/console", get(Permission::Public, to_home))
        .route(HOME, get(Permission::Public, serve_file))
        .route(&format!("{HOME}{{file}}"), get(Permission::Public, serve_file))
        .route(&format!("{BASE}/ranking"), get(Permission::Role, ranking))
        .route(&format!("{RELAY_PATH}/figures"), post(Permission::Node, totals))
        .route(PAUSED, get(Permission::Role, paused))
        .route(LAYOUT, get(Permission::Lookup, layout).post(Permission::TenantAdmin, layout_after))
}

async fn serve_file(params: Params) -> Outcome<([(header::HeaderName, &'static str); 2], &'static str)> {
    let missing = || BrokerError::WithStatus { status: 404, reason: "the console has no such file".into() };
    let (name, text) = file(params.text("file")).ok_or_else(missing)?;
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Ok(([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "no-cache")], text))
}

/// Of the tenants that the caller administers.
async fn ranking(State(services): Services, params: Params) -> Outcome<Json<Ranking>> {
    let query = RankQuery {
        of_namespaces: match params.get::<String>("of")?.as_deref() {
            None | Some("topics") => false,
            Some("namespaces") => true,
            Some(other) => return Err(ApiError::Malformed(format!("{other:?} is neither topics nor namespaces"))),
        },
        by: params.get("by")?.unwrap_or_default(),
        contains: params.get::<String>("contains")?.unwrap_or_default().to_lowercase(),
        offset: params.get("offset")?.unwrap_or(0),
        limit: params.get("limit")?.unwrap_or(50),
    };
    let caller = params.caller();
    let rights = services.access.rights_of(caller);
    if let Some(only) = params.get::<NamespaceName>("namespace")? {
        if !rights.read_only {
            services.access.require(caller, Permission::TenantAdmin, &Resource::Namespace(only.clone())).await?;
        }
        services.catalog.current_rules(&Subject::Namespace(only.clone())).await?;
        return Ok(Json(services.rankings.rank(&query, |name| name == only.as_str()).await?));
    }
    let sees_all = rights.superuser || rights.read_only;
    let tenants = if sees_all { Vec::new() } else { rights.admin_of };
    if tenants.is_empty() && !rights.read_only {
        params.require(&services, Permission::Superuser).await?;
    }
    for tenant in &tenants {
        services.access.admit(caller, Permission::TenantAdmin, &Resource::Tenant(tenant.clone())).await?;
    }
    let is_theirs = |name: &str| tenants.iter().any(|tenant| name.split('/').next() == Some(tenant));
    Ok(Json(services.rankings.rank(&query, |name| sees_all || is_theirs(name)).await?))
}

/// The namespaces whose deletion is paused, of those that the caller has any right in.
async fn paused(State(services): Services, params: Params) -> Json<Vec<String>> {
    let rights = services.access.rights_of(params.caller());
    let namespace_of = |name: &String| match name.contains("://") {
        true => name.parse::<TopicName>().ok().map(|topic| topic.namespace().to_string()),
        false => Some(name.clone()),
    };
    let granted = BTreeSet::from_iter(rights.grants.keys().filter_map(namespace_of));
    let is_shown = |name: &NamespaceName| {
        let has_right = rights.admin_of.iter().any(|tenant| tenant == name.tenant()) || granted.contains(name.as_str());
        (rights.superuser || rights.read_only || rights.legal_holds || has_right)
            && services.catalog.rules(&Subject::Namespace(name.clone())).is_ok_and(|rules| rules.is_paused())
    };
    Json(Vec::from_iter(
        services.catalog.namespace_names().into_iter().filter(|name| name.parse().is_ok_and(|it| is_shown(&it))),
    ))
}

async fn layout(State(services): Services, params: Params) -> Outcome<Json<Layout>> {
    layout_of(&services, &params, None).await
}

/// Changes nothing.
async fn layout_after(
    State(services): Services,
    params: Params,
    Body((level, change)): Body<(Level, PolicyChange)>,
) -> Outcome<Json<Layout>> {
    let subject = match level {
        Level::Cluster => params.require(&services, Permission::Superuser).await.map(|()| Subject::Cluster)?,
        Level::Namespace => Subject::Namespace(params.namespace()?),
        Level::Topic => Subject::Topic(params.topic()?.whole()),
    };
    drop(services.policies.check_change(
        &subject,
        &services.catalog.current_rules(&subject).await?,
        change,
        params.actor(),
    )?);
    layout_of(&services, &params, Some((level, change))).await
}

/// A partitioned topic's own name stands for its first partition.
async fn layout_of(
    services: &AdminServices,
    params: &Params,
    proposed: Option<(Level, PolicyChange)>,
) -> Outcome<Json<Layout>> {
    let named = params.topic()?;
    let partitions = services.catalog.partition_count(&named.whole()).await?;
    let log = if partitions > 0 && named.as_partition().is_none() { named.partition(0) } else { named };
    Ok(Json(Layout { partitions, ..services.router.ask(&log, requests::GetLayout(proposed)).await? }))
}
