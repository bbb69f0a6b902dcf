//! Pulsar's routes for subscriptions.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use geminga_wire::Position;
use geminga_wire::admin::{Target, TopicAction};
use geminga_wire::units::SECOND;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Params};
use super::routes::{Permission, get, post, put};
use super::topics::{act, ask_one};
use super::{Done, Outcome, PULSAR, Routes, Services, for_topics};
use crate::base::BrokerError;
use crate::base::annotations::Properties;
use crate::routing::{TopicRequest, requests};

pub(super) fn routes() -> Routes {
    for_topics(PULSAR, |topic| {
        let subscription = |rest: &str| format!("{topic}/subscription/{{subscription}}{rest}");
        Routes::new()
            .route(&format!("{topic}/subscriptions"), get(Permission::Consume, list))
            .route(
                &format!("{topic}/all_subscription/expireMessages/{{seconds}}"),
                post(Permission::Consume, expire_by_age),
            )
            .route(&subscription(""), put(Permission::Consume, subscribe).delete(Permission::Consume, unsubscribe))
            .route(&subscription("/resetcursor"), post(Permission::Consume, reset_to_id))
            .route(&subscription("/resetcursor/{time}"), post(Permission::Consume, reset_to_time))
            .route(
                &subscription("/properties"),
                get(Permission::Consume, properties).put(Permission::Consume, set_properties),
            )
            .route(
                &subscription("/replicatedSubscriptionStatus"),
                get(Permission::Consume, replicated_status).post(Permission::Consume, set_replicated_status),
            )
            .route(&subscription("/analyzeBacklog"), post(Permission::Consume, analyze_backlog))
            .route(&subscription("/skip/{count}"), post(Permission::Consume, skip))
            .route(&subscription("/skip_all"), post(Permission::Consume, skip_all))
            .route(&subscription("/expireMessages"), post(Permission::Consume, expire_through_id))
            .route(&subscription("/expireMessages/{seconds}"), post(Permission::Consume, expire_by_age))
    })
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Id {
    ledger_id: i64,
    entry_id: i64,
    #[serde(default)]
    excluded: bool,
    batch_index: Option<i32>,
    /// Of a new subscription.
    properties: Option<Properties>,
}

impl Id {
    /// The entry itself, or with `excluded` the one after it.
    fn target(&self) -> Target {
        let entry = self.entry_id.saturating_add(self.excluded.into()).max(0) as u64;
        match self.ledger_id {
            ..0 => Target::Earliest,
            i64::MAX => Target::Latest,
            segment => Target::At(Position { segment: segment as u64, entry }),
        }
    }
}

async fn list(services: Services, params: Params) -> Outcome<Json<Value>> {
    let topic = params.topic()?;
    match services.catalog.partition_count(&topic).await? {
        0 => ask_one(services, params, requests::Subscriptions { durable_only: false }).await,
        count => Ok(Json(json!(services.topic_admin.subscriptions_of(&topic, count, false).await?))),
    }
}

async fn subscribe(State(services): Services, params: Params, Body(id): Body<Option<Id>>) -> Outcome {
    let (topic, name) = (params.stored_topic()?, params.text("subscription").into());
    let start = id.as_ref().map_or(Target::Latest, Id::target);
    let request = requests::Subscribe { name, start, properties: id.and_then(|id| id.properties).unwrap_or_default() };
    let subscribed = match services.catalog.partitions_for_client(&topic, true).await {
        Ok(0) => services.router.ask(&topic, request).await.map_err(BrokerError::from),
        Ok(count) => services.topic_admin.subscribe_partitions(&topic, count, request).await,
        Err(error) => Err(error),
    };
    match subscribed {
        Err(error @ BrokerError::NoTopic(_)) => {
            Err(BrokerError::Precondition(format!("{error}, and is not made on first use")).into())
        }
        outcome => Ok(outcome.map(|()| Done)?),
    }
}

async fn unsubscribe(services: Services, params: Params) -> Outcome {
    let action =
        TopicAction::Unsubscribe { subscription: params.text("subscription").into(), force: params.flag("force")? };
    act(services, params, action).await
}

/// An id lies in one partition.
async fn act_at_id(services: Services, params: Params, action: TopicAction) -> Outcome {
    params.single_topic(&services, 405).await?;
    act(services, params, action).await
}

async fn reset_to_id(services: Services, params: Params, Body(id): Body<Id>) -> Outcome {
    let subscription = params.text("subscription").into();
    let index = id.batch_index.and_then(|index| u32::try_from(index).ok());
    let (Some(index), Ok(segment), Ok(entry)) = (index, id.ledger_id.try_into(), id.entry_id.try_into()) else {
        return act_at_id(services, params, TopicAction::ResetCursor { subscription, to: id.target() }).await;
    };
    let (position, index, role) =
        (Position { segment, entry }, index + u32::from(id.excluded), params.role().map(String::from));
    let topic = params.single_topic(&services, 405).await?;
    services.router.answer(&topic, requests::ResetIntoBatch { subscription, position, index, role }).await?;
    Ok(Done)
}

/// The answers of the topic, or of those partitions that have the subscription. There is at least one.
async fn ask_subscription<R: TopicRequest>(
    State(services): Services,
    params: &Params,
    request: R,
) -> Outcome<Vec<R::Response>> {
    let topic = params.topic()?;
    let answers = match services.catalog.partition_count(&topic).await? {
        0 => vec![services.router.answer(&params.owned_topic(&services).await?, request).await?],
        count => services.router.ask_partitions(&topic, count, request).await?.into_values().collect(),
    };
    if answers.is_empty() {
        Err(BrokerError::NoSubscription(params.text("subscription").into()).into())
    } else {
        Ok(answers)
    }
}

async fn properties(services: Services, params: Params) -> Outcome<Json<Properties>> {
    let request = requests::SubscriptionProperties(params.text("subscription").into());
    Ok(Json(ask_subscription(services, &params, request).await?.swap_remove(0)))
}

async fn set_properties(services: Services, params: Params, Body(properties): Body<Option<Properties>>) -> Outcome {
    let request =
        requests::SetSubscriptionProperties(params.text("subscription").into(), properties.unwrap_or_default());
    ask_subscription(services, &params, request).await.map(|_| Done)
}

/// By topic or partition.
async fn replicated_status(State(services): Services, params: Params) -> Outcome<Json<BTreeMap<String, bool>>> {
    let (topic, subscription) = (params.topic()?, params.text("subscription"));
    let request = requests::ReplicatedStatus { subscription: subscription.into(), set_to: None };
    let status = match services.catalog.partition_count(&topic).await? {
        0 => {
            [(topic.to_string(), services.router.answer(&params.owned_topic(&services).await?, request).await?)].into()
        }
        count => BTreeMap::from_iter(
            (services.router.ask_partitions(&topic, count, request).await?.into_iter())
                .map(|(it, on)| (it.to_string(), on)),
        ),
    };
    Ok(Some(status).filter(|all| !all.is_empty()).map(Json).ok_or(BrokerError::NoSubscription(subscription.into()))?)
}

async fn set_replicated_status(services: Services, params: Params, Body(is_on): Body<bool>) -> Outcome {
    let request = requests::ReplicatedStatus { subscription: params.text("subscription").into(), set_to: Some(is_on) };
    ask_subscription(services, &params, request).await.map(|_| Done)
}

async fn analyze_backlog(services: Services, params: Params, Body(id): Body<Option<Id>>) -> Outcome<Json<Value>> {
    params.single_topic(&services, 405).await?;
    let start = id.as_ref().map_or(Target::Earliest, Id::target);
    let request = requests::AnalyzeBacklog(params.text("subscription").into(), start);
    ask_one(services, params, request).await
}

async fn reset_to_time(services: Services, params: Params) -> Outcome {
    let to = Target::Time(params.get::<i64>("time")?.unwrap_or(0).max(0) as u64);
    let action = TopicAction::ResetCursor { subscription: params.text("subscription").into(), to };
    act(services, params, action).await
}

async fn skip(services: Services, params: Params) -> Outcome {
    let entries = params.get::<i64>("count")?.unwrap_or(0).max(0) as u64;
    let action = TopicAction::Skip { subscription: params.text("subscription").into(), entries };
    act(services, params, action).await
}

async fn skip_all(services: Services, params: Params) -> Outcome {
    let action = TopicAction::ClearBacklog { subscription: params.get("subscription")? };
    act(services, params, action).await
}

async fn expire_by_age(services: Services, params: Params) -> Outcome {
    let before = Target::Age(params.get::<u64>("seconds")?.unwrap_or(0).saturating_mul(SECOND));
    let action = TopicAction::Expire { subscription: params.get("subscription")?, before };
    act(services, params, action).await
}

async fn expire_through_id(services: Services, params: Params, Body(id): Body<Id>) -> Outcome {
    let before = Id { excluded: !id.excluded, ..id }.target();
    let action = TopicAction::Expire { subscription: params.get("subscription")?, before };
    act_at_id(services, params, action).await
}
