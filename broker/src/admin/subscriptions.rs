//! Pulsar's routes for subscriptions.

use axum::Json;
use axum::extract::State;
use geminga_wire::Position;
use geminga_wire::admin::{Target, TopicAction};
use geminga_wire::units::SECOND;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Params};
use super::routes::{Need, get, post, put};
use super::topics::{act, ask_one};
use super::{Done, Outcome, PULSAR, Routes, Shared, for_topics};
use crate::BrokerError;
use crate::queries::Query;

pub(super) fn routes() -> Routes {
    for_topics(PULSAR, |topic| {
        let subscription = |rest: &str| format!("{topic}/subscription/{{subscription}}{rest}");
        Routes::new()
            .route(&format!("{topic}/subscriptions"), get(Need::Consume, list))
            .route(&format!("{topic}/all_subscription/expireMessages/{{seconds}}"), post(Need::Consume, expire_by_age))
            .route(&subscription(""), put(Need::Consume, subscribe).delete(Need::Consume, unsubscribe))
            .route(&subscription("/resetcursor"), post(Need::Consume, reset_to_id))
            .route(&subscription("/resetcursor/{time}"), post(Need::Consume, reset_to_time))
            .route(&subscription("/skip/{count}"), post(Need::Consume, skip))
            .route(&subscription("/skip_all"), post(Need::Consume, skip_all))
            .route(&subscription("/expireMessages"), post(Need::Consume, expire_through_id))
            .route(&subscription("/expireMessages/{seconds}"), post(Need::Consume, expire_by_age))
    })
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Id {
    ledger_id: i64,
    entry_id: i64,
    #[serde(default)]
    excluded: bool,
}

impl Id {
    /// The entry itself, or with `excluded` the one after it.
    fn target(self) -> Target {
        let entry = self.entry_id.saturating_add(self.excluded.into()).max(0) as u64;
        u64::try_from(self.ledger_id).map_or(Target::Earliest, |segment| Target::At(Position { segment, entry }))
    }
}

async fn list(broker: Shared, params: Params) -> Outcome<Json<Value>> {
    let topic = params.topic()?;
    match broker.partition_count(&topic).await? {
        0 => ask_one(broker, params, Query::Subscriptions { durable_only: false }).await,
        count => Ok(Json(json!(broker.subscriptions_of(&topic, count, false).await?))),
    }
}

async fn subscribe(State(broker): Shared, params: Params, Body(id): Body<Option<Id>>) -> Outcome {
    let (topic, name) = (params.stored_topic()?, params.text("subscription").into());
    let query = Query::Subscribe { name, start: id.map_or(Target::Latest, Id::target) };
    let subscribed = match broker.partitions_for_client(&topic, true).await {
        Ok(0) => broker.ask(&topic, query).await,
        Ok(count) => broker.subscribe_partitions(&topic, count, query).await,
        Err(error) => Err(error),
    };
    match subscribed {
        Err(error @ BrokerError::NoTopic(_)) => {
            Err(BrokerError::Precondition(format!("{error}, and is not made on first use")).into())
        }
        outcome => Ok(outcome.map(|()| Done)?),
    }
}

async fn unsubscribe(broker: Shared, params: Params) -> Outcome {
    let action =
        TopicAction::Unsubscribe { subscription: params.text("subscription").into(), force: params.flag("force")? };
    act(broker, params, action).await
}

/// An id lies in one partition.
async fn act_at_id(broker: Shared, params: Params, action: TopicAction) -> Outcome {
    params.single_topic(&broker, 405).await?;
    act(broker, params, action).await
}

async fn reset_to_id(broker: Shared, params: Params, Body(id): Body<Id>) -> Outcome {
    let action = TopicAction::ResetCursor { subscription: params.text("subscription").into(), to: id.target() };
    act_at_id(broker, params, action).await
}

async fn reset_to_time(broker: Shared, params: Params) -> Outcome {
    let to = Target::Time(params.get::<i64>("time")?.unwrap_or(0).max(0) as u64);
    let action = TopicAction::ResetCursor { subscription: params.text("subscription").into(), to };
    act(broker, params, action).await
}

async fn skip(broker: Shared, params: Params) -> Outcome {
    let entries = params.get::<i64>("count")?.unwrap_or(0).max(0) as u64;
    let action = TopicAction::Skip { subscription: params.text("subscription").into(), entries };
    act(broker, params, action).await
}

async fn skip_all(broker: Shared, params: Params) -> Outcome {
    let action = TopicAction::ClearBacklog { subscription: params.get("subscription")? };
    act(broker, params, action).await
}

async fn expire_by_age(broker: Shared, params: Params) -> Outcome {
    let before = Target::Age(params.get::<u64>("seconds")?.unwrap_or(0).saturating_mul(SECOND));
    let action = TopicAction::Expire { subscription: params.get("subscription")?, before };
    act(broker, params, action).await
}

async fn expire_through_id(broker: Shared, params: Params, Body(id): Body<Id>) -> Outcome {
    let before = Id { excluded: !id.excluded, ..id }.target();
    let action = TopicAction::Expire { subscription: params.get("subscription")?, before };
    act_at_id(broker, params, action).await
}
