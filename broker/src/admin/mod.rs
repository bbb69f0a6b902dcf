//! The admin API: Pulsar's under `/admin/v2`, and Geminga's additions under `/admin/geminga/v1`.

mod absent;
mod annotations;
mod audit;
mod body;
mod brokers;
mod bundles;
mod catalog;
mod cluster;
mod config;
mod console;
mod cross_site;
mod erasures;
mod extract;
mod guard;
mod holds;
mod limit_bodies;
mod messages;
mod migration;
mod native;
mod offload;
mod partitions;
mod policies;
mod policy_bodies;
mod probes;
mod redirects;
mod replication;
mod routes;
mod schemas;
mod search;
mod services;
mod sign_on;
mod subscriptions;
mod tenant_limits;
mod topics;
mod transactions;
mod undo;
mod web;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Json, Router};
use geminga_wire::admin::Failure;

pub use self::guard::guard_metrics;
use self::redirects::HandedOver;
use self::routes::Routes;
pub(crate) use self::services::AdminServices;
use crate::base::BrokerError;
use crate::monitoring::Host;

const PULSAR: &str = "/admin/v2";
const LOOKUP: &str = "/lookup/v2/topic";
/// Where applications send and get messages.
const WEB: [&str; 4] = ["/ws/v2/producer", "/ws/v2/consumer", "/ws/v2/reader", "/topics"];

fn is_web(path: &str) -> bool {
    WEB.iter().any(|base| path.starts_with(base))
}

type Services = State<Arc<AdminServices>>;
type Outcome<T = Done> = Result<T, ApiError>;

const NAMESPACE: &str = "/admin/v2/namespaces/{tenant}/{namespace}";
const DOMAINS: [&str; 2] = ["persistent", "non-persistent"];

/// The routes that `of_topic` makes for a topic's path under `base`, in both domains.
fn for_topics(base: &str, of_topic: impl Fn(&str) -> Routes) -> Routes {
    let paths = DOMAINS.map(|domain| format!("{base}/{domain}/{{tenant}}/{{namespace}}/{{topic}}"));
    of_topic(&paths[0]).merge(of_topic(&paths[1]))
}

fn all_routes() -> Routes {
    Routes::new()
        .merge(absent::routes())
        .merge(annotations::routes())
        .merge(audit::routes())
        .merge(erasures::routes())
        .merge(holds::routes())
        .merge(tenant_limits::routes())
        .merge(undo::routes())
        .merge(brokers::routes())
        .merge(bundles::routes())
        .merge(guard::routes())
        .merge(messages::routes())
        .merge(offload::routes())
        .merge(replication::routes())
        .merge(migration::routes())
        .merge(partitions::routes())
        .merge(subscriptions::routes())
        .merge(catalog::routes())
        .merge(cluster::routes())
        .merge(config::routes())
        .merge(console::routes())
        .merge(policies::routes())
        .merge(schemas::routes())
        .merge(search::routes())
        .merge(topics::routes())
        .merge(transactions::routes())
        .merge(native::routes())
        .merge(probes::routes())
        .merge(redirects::routes())
        .merge(sign_on::routes())
        .merge(web::routes())
}

/// Every method and path that the router serves.
pub fn list_routes() -> Vec<(axum::http::Method, String)> {
    all_routes().into_list()
}

pub(crate) fn router(services: Arc<AdminServices>, host: Arc<dyn Host>) -> Router {
    let unknown = async |uri: Uri| BrokerError::WithStatus {
        status: 404,
        reason: format!("the route {} is not supported", uri.path()),
    };
    all_routes()
        .into_router()
        .fallback(move |uri| async move { ApiError::from(unknown(uri).await) })
        // The guard has its own limits.
        .layer(DefaultBodyLimit::disable())
        .layer(Extension(services.clone()))
        .layer(Extension(host))
        .layer(middleware::from_fn(finish_regardless))
        .layer(middleware::from_fn_with_state(Arc::new(cross_site::Sites::of(&services)), cross_site::guard))
        .with_state(services)
}

/// A change goes on to its end although its caller hangs up.
async fn finish_regardless(request: Request, next: Next) -> Response {
    geminga_wire::spawn(next.run(request)).await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

struct Done;

impl IntoResponse for Done {
    fn into_response(self) -> Response {
        StatusCode::NO_CONTENT.into_response()
    }
}

enum ApiError {
    Refused(BrokerError),
    Malformed(String),
    /// The same request belongs at this URL.
    Elsewhere(String),
}

impl<E: Into<BrokerError>> From<E> for ApiError {
    fn from(error: E) -> Self {
        Self::Refused(error.into())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        match self {
            Self::Refused(error) => {
                let status = StatusCode::from_u16(error.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
                let mark = matches!(error, BrokerError::NotOwner).then_some(Extension(HandedOver));
                // Never Basic: a browser would ask for a password, and then send it with other sites' requests.
                let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
                (status, mark, challenge, Json(Failure { reason: error.to_string() })).into_response()
            }
            Self::Malformed(reason) => (StatusCode::BAD_REQUEST, reason).into_response(),
            Self::Elsewhere(url) => Redirect::temporary(&url).into_response(),
        }
    }
}
