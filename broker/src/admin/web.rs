//! The routes of Pulsar's WebSocket API and of its REST produce.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Query, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use geminga_client::Client;
use geminga_wire::clock::Millis;
use geminga_wire::http;
use hyper::upgrade::OnUpgrade;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use super::extract::{Body, Params};
use super::routes::{Permission, get, post};
use super::{AdminServices, ApiError, Outcome, Routes, Services, WEB, for_topics};
use crate::base::BrokerError;
use crate::connection::Visitor;
use crate::web::{self, RestRequest, Socket, SocketPlace, WebConsumer, WebProducer};

pub(super) fn routes() -> Routes {
    let [producer, consumer, reader, rest] = WEB;
    let incomplete = async || ApiError::Malformed("the path names no subscription after the topic".into());
    let of_consumer = |topic: &str| {
        (Routes::new().route(&format!("{topic}/{{subscription}}"), get(Permission::Payload, consume)))
            .route(topic, get(Permission::Payload, incomplete))
    };
    let of_rest = |topic: &str| {
        (Routes::new().route(topic, post(Permission::Produce, publish)))
            .route(&format!("{topic}/partitions/{{partition}}"), post(Permission::Produce, publish))
    };
    for_topics(producer, |topic| Routes::new().route(topic, get(Permission::Produce, produce)))
        .merge(for_topics(consumer, of_consumer))
        .merge(for_topics(reader, |topic| Routes::new().route(topic, get(Permission::Payload, read))))
        .merge(for_topics(rest, of_rest))
}

/// When the caller's credentials expire.
#[derive(Clone, Copy)]
pub(super) struct Expiry(pub(super) Option<Millis>);

/// A request to open a WebSocket, with the options in its query.
struct Handshake<T> {
    options: T,
    client: Client,
    acceptance: Acceptance,
}

struct Acceptance {
    key: String,
    upgrade: OnUpgrade,
    place: SocketPlace,
}

impl<T: DeserializeOwned + Send> FromRequestParts<Arc<AdminServices>> for Handshake<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, services: &Arc<AdminServices>) -> Outcome<Self> {
        let has = |name, value: &str| {
            parts.headers.get(name).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(value.as_bytes()))
        };
        let is_websocket = has(header::UPGRADE, "websocket") && has(header::SEC_WEBSOCKET_VERSION, "13");
        let key = parts.headers.get(header::SEC_WEBSOCKET_KEY).filter(|_| is_websocket);
        let found = (key, parts.extensions.remove::<OnUpgrade>(), parts.extensions.remove(), parts.extensions.remove());
        let (Some(key), Some(upgrade), Some(visitor), Some(Expiry(expires_at))) = found else {
            return Err(BrokerError::NotAllowed("this route takes only a WebSocket's handshake".into()).into());
        };
        let Query(options) = Query::try_from_uri(&parts.uri).map_err(|error| ApiError::Malformed(error.body_text()))?;
        let place = SocketPlace::take(services.clients.services(), expires_at)?;
        let client = web::client_for(services.clients.clone(), visitor, &place).await?;
        let acceptance = Acceptance { key: derive_accept_key(key.as_bytes()), upgrade, place };
        Ok(Self { options, client, acceptance })
    }
}

impl Acceptance {
    fn then<F: Future<Output = ()> + Send>(self, serve: impl FnOnce(Socket) -> F + Send + 'static) -> Response {
        let Self { key, upgrade, place } = self;
        geminga_wire::spawn(async move {
            let Ok(upgraded) = upgrade.await else { return };
            serve(Socket::open(http::halves(upgraded), place).await).await;
        });
        let headers =
            [(header::CONNECTION, "upgrade"), (header::UPGRADE, "websocket"), (header::SEC_WEBSOCKET_ACCEPT, &key)];
        (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
    }
}

async fn produce(params: Params, handshake: Handshake<web::ProducerOptions>) -> Outcome<Response> {
    let producer = WebProducer::create(handshake.client, &params.topic()?, handshake.options).await?;
    Ok(handshake.acceptance.then(|socket| producer.serve(socket)))
}

async fn consume(params: Params, handshake: Handshake<web::ConsumerOptions>) -> Outcome<Response> {
    let (topic, subscription) = (params.topic()?, params.text("subscription"));
    let consumer = WebConsumer::subscribe(handshake.client, &topic, subscription, handshake.options).await?;
    Ok(handshake.acceptance.then(|socket| consumer.serve(socket)))
}

async fn read(params: Params, handshake: Handshake<web::ConsumerOptions>) -> Outcome<Response> {
    let reader = WebConsumer::read(handshake.client, &params.topic()?, handshake.options).await?;
    Ok(handshake.acceptance.then(|socket| reader.serve(socket)))
}

async fn publish(
    State(services): Services,
    params: Params,
    Extension(visitor): Extension<Visitor>,
    Body(request): Body<RestRequest>,
) -> Outcome<Json<Value>> {
    Ok(Json(web::produce(&services.publisher, &visitor, (&params.topic()?, params.get("partition")?), request).await?))
}
