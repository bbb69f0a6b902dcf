//! A small OpenID Connect provider, which counts what it is asked.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use geminga_broker::tokens::new_key_pair;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

use super::*;

pub const AUDIENCE: &str = "mq";
pub const SECRET: &str = "s3cret & more";

#[derive(Clone)]
pub struct Key {
    pub id: String,
    private: EncodingKey,
}

impl Key {
    pub fn new(id: &str) -> Self {
        Self { id: id.into(), private: EncodingKey::from_ec_der(&new_key_pair().unwrap()[0]) }
    }

    pub fn sign(&self, claims: &Value) -> String {
        let header = Header { kid: Some(self.id.clone()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, claims, &self.private).unwrap()
    }

    pub fn published(&self) -> Value {
        let mut key = json!(Jwk::from_encoding_key(&self.private, Algorithm::ES256).unwrap());
        key["kid"] = self.id.clone().into();
        key
    }
}

pub struct Records {
    pub url: String,
    pub key: Key,
    pub is_down: bool,
    /// Of the tokens that it gives out, in seconds.
    pub lifetime: u64,
    pub key_fetches: usize,
    pub grants: Vec<String>,
    pub is_confirmed: bool,
}

impl Records {
    pub fn claims(&self, role: &str, seconds: u64) -> Value {
        json!({"iss": self.url, "aud": [AUDIENCE, "other"], "sub": role, "exp": in_seconds(seconds) / 1000})
    }
}

pub struct Provider(Arc<Mutex<Records>>, #[expect(dead_code)] Task);

type Shared = State<Arc<Mutex<Records>>>;

impl Provider {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind((own_host(), 0)).await.unwrap();
        let (url, key) = (format!("http://{}", listener.local_addr().unwrap()), Key::new("first"));
        let records = Records {
            url,
            key,
            is_down: false,
            lifetime: 600,
            key_fetches: 0,
            grants: Vec::new(),
            is_confirmed: false,
        };
        let records = Arc::new(Mutex::new(records));
        let code = json!({"device_code": "d", "user_code": "WXYZ", "verification_uri": "https://id.test/device", "expires_in": 600, "interval": 1});
        let routes = Router::new()
            .route("/.well-known/openid-configuration", get(describe))
            .route("/keys", get(keys))
            .route("/token", post(token))
            .route("/device", post(async || Json(code)))
            .with_state(records.clone());
        Self(records, Task::spawn(async move { axum::serve(listener, routes).await.unwrap() }))
    }

    pub fn records(&self) -> MutexGuard<'_, Records> {
        self.0.lock()
    }

    pub fn url(&self) -> String {
        self.records().url.clone()
    }

    pub fn flags(&self) -> String {
        format!("--oidc-issuer {} --oidc-audience {AUDIENCE} --superuser root", self.url())
    }

    pub fn token(&self, role: &str, seconds: u64) -> String {
        let records = self.records();
        records.key.sign(&records.claims(role, seconds))
    }

    /// A token with these claims changed.
    pub fn token_with(&self, changes: Value) -> String {
        let records = self.records();
        let mut claims = records.claims("root", 600).as_object().unwrap().clone();
        claims.extend(changes.as_object().unwrap().clone());
        claims.retain(|_, value| !value.is_null());
        records.key.sign(&claims.into())
    }
}

async fn describe(State(records): Shared) -> Json<Value> {
    let url = &records.lock().url;
    let at = |path| format!("{url}/{path}");
    Json(
        json!({"issuer": url, "jwks_uri": at("keys"), "token_endpoint": at("token"), "device_authorization_endpoint": at("device")}),
    )
}

async fn keys(State(records): Shared) -> Result<Json<Value>, StatusCode> {
    let mut records = records.lock();
    records.key_fetches += 1;
    let secret = json!({"kty": "oct", "kid": "shared", "k": "c2hhcmVk"});
    let set = json!({"keys": [{"kty": "new"}, secret, records.key.published()]});
    if records.is_down { Err(StatusCode::BAD_GATEWAY) } else { Ok(Json(set)) }
}

/// Each refresh token can be used once.
async fn token(State(records): Shared, body: String) -> (StatusCode, Json<Value>) {
    let (form, mut records): (BTreeMap<_, _>, _) =
        (url::form_urlencoded::parse(body.as_bytes()).collect(), records.lock());
    let (field, latest) = (|name| form.get(name).map_or("", |value| value), records.grants.len().to_string());
    let refusal = |error| (StatusCode::BAD_REQUEST, Json(json!({"error": error})));
    let role = match field("grant_type") {
        _ if records.is_down => return (StatusCode::BAD_GATEWAY, Json(Value::Null)),
        _ if field("audience") != AUDIENCE => return refusal("invalid_target"),
        "client_credentials" if field("client_secret") == SECRET => field("client_id"),
        "urn:ietf:params:oauth:grant-type:device_code" if !records.is_confirmed => {
            return refusal("authorization_pending");
        }
        "urn:ietf:params:oauth:grant-type:device_code" => "root",
        "refresh_token" if field("refresh_token") == latest => "root",
        _ => return refusal("invalid_grant"),
    };
    records.grants.push(field("grant_type").into());
    let (lifetime, refresh_token) = (records.lifetime, records.grants.len().to_string());
    let access_token = records.key.sign(&records.claims(role, lifetime));
    (
        StatusCode::OK,
        Json(json!({"access_token": access_token, "expires_in": lifetime, "refresh_token": refresh_token})),
    )
}
