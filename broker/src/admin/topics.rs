//! Pulsar's routes for topics and subscriptions.

use axum::Json;
use axum::extract::State;
use axum::routing::{delete, get, post, put};
use geminga_wire::Position;
use geminga_wire::admin::{Target, TopicAction, TopicStats};
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::units::SECOND;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Params};
use super::{Done, Outcome, Routes, Shared};
use crate::BrokerError;
use crate::broker::Access;
use crate::ownership::Location;
use crate::queries::Query;
use crate::topic::{Halt, Topic};

pub(super) const TOPIC: &str = "/admin/v2/persistent/{tenant}/{namespace}/{topic}";

pub(super) fn routes() -> Routes {
    let topic = |rest: &str| format!("{TOPIC}/{rest}");
    let subscription = |rest: &str| format!("{TOPIC}/subscription/{{subscription}}{rest}");
    Routes::new()
        .route("/lookup/v2/topic/persistent/{tenant}/{namespace}/{topic}", get(look_up))
        .route(TOPIC, put(create).delete(delete_topic))
        .route(&topic("partitions"), get(partitions))
        .route(&topic("stats"), get(stats))
        .route(&topic("internalStats"), get(|broker, params| look(broker, params, Topic::internal_stats)))
        .route(
            &topic("subscriptions"),
            get(|broker, params| look(broker, params, |topic| Ok(topic.subscription_names()))),
        )
        .route(&topic("lastMessageId"), get(|broker, params| look(broker, params, last_message_id)))
        .route(&topic("unload"), put(|broker, params| order(broker, params, Query::Unload)))
        .route(&topic("compaction"), get(|broker, params| look(broker, params, Topic::compaction_status)).put(compact))
        .route(
            &topic("terminate"),
            post(|broker, params| look(broker, params, |topic| topic.terminate().map(id_in_json))),
        )
        .route(&topic("trim"), post(run_deleter))
        .route(
            &topic("truncate"),
            delete(|broker, params| act(broker, params, TopicAction::Trim { before: Target::Latest })),
        )
        .route(&topic("all_subscription/expireMessages/{seconds}"), post(expire_by_age))
        .route(&subscription(""), put(subscribe).delete(unsubscribe))
        .route(&subscription("/resetcursor"), post(reset_to_id))
        .route(&subscription("/resetcursor/{time}"), post(reset_to_time))
        .route(&subscription("/skip/{count}"), post(skip))
        .route(&subscription("/skip_all"), post(skip_all))
        .route(&subscription("/expireMessages"), post(expire_through_id))
        .route(&subscription("/expireMessages/{seconds}"), post(expire_by_age))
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

async fn look<T: Send + 'static>(
    State(broker): Shared,
    params: Params,
    job: fn(&mut Topic) -> Result<T, Halt>,
) -> Outcome<Json<T>> {
    let job = move |topic: &mut Topic| {
        topic.stay_for_admin();
        job(topic)
    };
    Ok(Json(broker.with_topic(&params.owned_topic(&broker).await?, Access::Look, job).await?.0))
}

async fn order(State(broker): Shared, params: Params, query: Query) -> Outcome {
    Ok(broker.answer(&params.owned_topic(&broker).await?, query).await.map(|_| Done)?)
}

async fn act(broker: Shared, params: Params, action: TopicAction) -> Outcome {
    order(broker, params, Query::Act { action, is_dry_run: false }).await
}

async fn look_up(State(broker): Shared, params: Params) -> Outcome<Json<Value>> {
    let addresses = match broker.locate(&params.topic()?, params.flag("authoritative")?).await? {
        Location::Here(_) => broker.config.addresses.clone(),
        Location::Elsewhere(addresses) => addresses,
    };
    let mut answer =
        json!({"brokerUrl": format!("pulsar://{}", addresses.tcp), "httpUrl": format!("http://{}", addresses.http)});
    if let Some(tls) = addresses.tls {
        answer["brokerUrlTls"] = json!(format!("pulsar+ssl://{tls}"));
    }
    Ok(Json(answer))
}

async fn create(State(broker): Shared, params: Params) -> Outcome {
    let topic = params.topic()?;
    let (_, is_new) = broker.ensure_topic(&topic).await?;
    if is_new { Ok(Done) } else { Err(BrokerError::Conflict(format!("topic {topic} already exists")).into()) }
}

async fn delete_topic(broker: Shared, params: Params) -> Outcome {
    let force = params.flag("force")?;
    act(broker, params, TopicAction::Delete { force }).await
}

async fn partitions(State(broker): Shared, params: Params) -> Outcome<Json<Value>> {
    broker.check_namespace(&params.namespace()?).await?;
    if !params.flag("checkAllowAutoCreation")? {
        broker.log_of(&params.topic()?).await?;
    }
    Ok(Json(json!({"partitions": 0})))
}

async fn stats(broker: Shared, params: Params) -> Outcome<Json<TopicStats>> {
    look(broker, params, Topic::stats).await
}

fn id_in_json(MessageIdData { ledger_id, entry_id, partition, batch_index, .. }: MessageIdData) -> Value {
    json!({"ledgerId": ledger_id as i64, "entryId": entry_id as i64, "partitionIndex": partition.unwrap_or(-1), "batchIndex": batch_index.unwrap_or(-1)})
}

fn last_message_id(topic: &mut Topic) -> Result<Value, Halt> {
    topic.last_message_id().map(id_in_json)
}

async fn compact(broker: Shared, params: Params) -> Outcome {
    look(broker, params, Topic::compact).await.map(|_| Done)
}

/// Pulsar's `trim` only runs retention early.
async fn run_deleter(broker: Shared, params: Params) -> Outcome<()> {
    let urge = |topic: &mut Topic| {
        topic.log.urge_round();
        Ok(())
    };
    look(broker, params, urge).await.map(drop)
}

async fn subscribe(State(broker): Shared, params: Params, Body(id): Body<Option<Id>>) -> Outcome {
    let (name, start) = (params.text("subscription").to_owned(), id.map_or(Target::Latest, Id::target));
    let topic = params.owned_topic(&broker).await?;
    let (ticket, topic) =
        broker.with_topic(&topic, Access::Create, move |topic| topic.create_subscription(&name, start)).await?;
    Ok(topic.durable(vec![ticket]).await.map(|()| Done)?)
}

async fn unsubscribe(broker: Shared, params: Params) -> Outcome {
    let action =
        TopicAction::Unsubscribe { subscription: params.text("subscription").into(), force: params.flag("force")? };
    act(broker, params, action).await
}

async fn reset_to_id(broker: Shared, params: Params, Body(id): Body<Id>) -> Outcome {
    let action = TopicAction::ResetCursor { subscription: params.text("subscription").into(), to: id.target() };
    act(broker, params, action).await
}

async fn reset_to_time(broker: Shared, params: Params) -> Outcome {
    let to = Target::Time(params.get::<i64>("time")?.unwrap_or(0).max(0) as u64);
    let action = TopicAction::ResetCursor { subscription: params.text("subscription").into(), to };
    act(broker, params, action).await
}

async fn skip(broker: Shared, params: Params) -> Outcome {
    let action = TopicAction::Skip {
        subscription: params.text("subscription").into(),
        entries: params.get("count")?.unwrap_or(0),
    };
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
    let action = TopicAction::Expire {
        subscription: params.get("subscription")?,
        before: Id { excluded: !id.excluded, ..id }.target(),
    };
    act(broker, params, action).await
}
