//! What the console and `geminga login` need before anyone has signed in.

use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::IntoResponse;
use geminga_wire::admin::SignOn;
use serde::Deserialize;

use super::extract::malformed;
use super::guard::refuse_plain_text;
use super::native::BASE;
use super::routes::{Permission, get, post};
use super::{ApiError, Outcome, Routes, Services};
use crate::auth::Oidc;
use crate::base::BrokerError;

const GRANT_BYTES_MAX: usize = 16 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn routes() -> Routes {
    Routes::new()
        .route(&format!("{BASE}/sign-on"), get(Permission::Public, describe))
        .route("/admin/geminga/console/tokens", post(Permission::Public, exchange))
}

/// `null` where there is no single sign-on.
async fn describe(State(services): Services) -> Json<Option<SignOn>> {
    Json(services.access.authenticator().oidc().and_then(Oidc::sign_on))
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "give code, code_verifier and redirect_uri, or refresh_token")]
enum Grant {
    Code { code: String, code_verifier: String, redirect_uri: String },
    Refresh { refresh_token: String },
}

async fn exchange(State(services): Services, request: Request) -> Outcome<impl IntoResponse> {
    refuse_plain_text(&services, request.extensions())?;
    let none = || BrokerError::not_found("this broker has no --oidc-issuer".into());
    let oidc = services.access.authenticator().oidc().ok_or_else(none)?;
    let body = tokio::time::timeout(READ_TIMEOUT, axum::body::to_bytes(request.into_body(), GRANT_BYTES_MAX)).await;
    let Ok(Ok(body)) = body else { return Err(ApiError::Malformed("the body is too large, or too slow".into())) };
    let grant = serde_json::from_slice(&body).map_err(malformed)?;
    let form = match &grant {
        Grant::Code { code, code_verifier, redirect_uri } => vec![
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", code_verifier),
            ("redirect_uri", redirect_uri),
        ],
        Grant::Refresh { refresh_token } => vec![("grant_type", "refresh_token"), ("refresh_token", refresh_token)],
    };
    Ok(([(header::CACHE_CONTROL, "no-store")], Json(oidc.exchange(&form).await?)))
}
