//! Stands before every route: finds out who calls, and lets them through only with what the route needs.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use geminga_wire::SYSTEM_TENANT;
use geminga_wire::admin::Caller as Rights;
use geminga_wire::transport::Security;

use super::extract::Params;
use super::native::BASE;
use super::routes::{Permission, get};
use super::{AdminServices, Outcome, PULSAR, Routes, Services};
use crate::auth::{Authenticator, Caller, Credentials, Reason, Resource};
use crate::catalog::reserved_tenant;

pub(super) fn routes() -> Routes {
    let who = async |State(services): Services, params: Params| {
        Json(Rights { cluster: services.config.cluster_name.clone(), ..services.access.rights_of(params.caller()) })
    };
    Routes::new().route(&format!("{BASE}/whoami"), get(Permission::Role, who))
}

/// The loop that accepted the connection has put it there.
pub(super) fn security_of(extensions: &axum::http::Extensions) -> &Security {
    extensions.get().unwrap_or(&Security::Plain)
}

fn credentials_in(request: &Parts) -> Credentials {
    let header = request.headers.get(AUTHORIZATION).map(|header| String::from_utf8_lossy(header.as_bytes()));
    let header = header.unwrap_or_default();
    match header.split_once(' ').unwrap_or((&header, "")) {
        (scheme, token) if scheme.eq_ignore_ascii_case("bearer") => Credentials::Token(token.to_owned().into()),
        (scheme, pair) if scheme.eq_ignore_ascii_case("basic") => {
            Credentials::Basic(BASE64_STANDARD.decode(pair.trim()).unwrap_or_default().into())
        }
        _ => Credentials::None,
    }
}

async fn identify(authenticator: &Authenticator, request: &Parts) -> Outcome<Caller> {
    let caller =
        authenticator.authenticate(credentials_in(request), security_of(&request.extensions)).await?.caller().clone();
    // To pass over it would lend a proxy's rights to all its users.
    if caller != Caller::Unchecked && request.headers.contains_key("x-original-principal") {
        return Err(authenticator.refuse(Reason::Forbidden, "no role may act for another, as a proxy does").into());
    }
    Ok(caller)
}

pub(super) async fn guard(
    State(permission): State<Permission>,
    Extension(services): Extension<Arc<AdminServices>>,
    request: Request,
    next: Next,
) -> Outcome<Response> {
    if permission == Permission::Public {
        return Ok(next.run(request).await);
    }
    let ((mut parts, body), authenticator) = (request.into_parts(), services.access.authenticator());
    if services.config.is_tls_only && *security_of(&parts.extensions) == Security::Plain {
        return Err(authenticator.refuse(Reason::Forbidden, "this broker serves only TLS; use https://").into());
    }
    let caller = identify(authenticator, &parts).await?;
    parts.extensions.insert(caller.clone());
    let only_looks = parts.method.is_safe() && authenticator.lets_look(&caller, permission);
    if !only_looks && !authenticator.entitles(&caller, permission) {
        Params::from_request_parts(&mut parts, &()).await?.require(&services, permission).await?;
    }
    let (method, uri) = (parts.method.clone(), parts.uri.clone());
    if !method.is_safe() && permission != Permission::Node {
        let params = Params::from_request_parts(&mut parts, &()).await?;
        // The audit log may lose bookies as any topic does, and must then be recovered.
        let is_recovery = permission == Permission::Superuser && uri.path().ends_with("/recovery");
        if params.text("tenant") == SYSTEM_TENANT && !is_recovery {
            return Err(reserved_tenant().into());
        } else if uri.path().starts_with(PULSAR) {
            params.refuse_any_dry_run()?;
        }
    }
    let (body, _memory) = match super::body::read_whole(uri.path(), body, &services.bodies).await {
        Ok(read) => read,
        Err(error) => return Ok(error.into_response()),
    };
    let response = next.run(Request::from_parts(parts, body)).await;
    let is_change = !method.is_safe() && response.status().is_success();
    if let Some(role) = caller.role().filter(|_| is_change) {
        tracing::info!(?role, %method, path = ?uri.to_string(), "carried out an admin request");
    }
    // The broker that relays a request does this once, at its end.
    if is_change && permission != Permission::Node {
        services.context.raise_marks().await;
    }
    Ok(response)
}

/// For a node that has no admin API: its `routes` need what a broker's `/metrics` does.
pub fn guard_metrics(routes: Router, authenticator: Arc<Authenticator>) -> Router {
    let guard = async |State(authenticator): State<Arc<Authenticator>>, request: Request, next: Next| {
        let (parts, body) = request.into_parts();
        let caller = identify(&authenticator, &parts).await?;
        if !authenticator.entitles(&caller, Permission::Metrics) {
            return Err(authenticator.forbid(&caller, Permission::Metrics, &Resource::Cluster).into());
        }
        Outcome::Ok(next.run(Request::from_parts(parts, body)).await)
    };
    routes.route_layer(from_fn_with_state(authenticator, guard))
}
