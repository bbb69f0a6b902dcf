//! Pulsar's routes for transactions, and Geminga's. A role sees its own transactions, and a superuser all.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use geminga_ledger::transaction::{self, COORDINATORS};
use geminga_wire::TopicName;
use geminga_wire::admin::{TransactionId, TransactionInfo, TransactionState};
use serde_json::{Value, json};

use super::extract::Params;
use super::native::BASE;
use super::routes::{Permission, get, post};
use super::{AdminServices, Done, Outcome, Routes, Services};
use crate::base::BrokerError;
use crate::topic::Topic;

const PULSAR: &str = "/admin/v3/transactions";

pub(super) fn routes() -> Routes {
    let order = |wanted| post(Permission::Role, move |services, params| overrule(services, params, wanted));
    let topic = "{tenant}/{namespace}/{topic}";
    Routes::new()
        .route(&format!("{BASE}/transactions"), get(Permission::Role, list))
        .route(&format!("{BASE}/transactions/{{transaction}}"), get(Permission::Role, show))
        .route(&format!("{BASE}/transactions/{{transaction}}/abort"), order(transaction::Outcome::Aborted))
        .route(&format!("{BASE}/transactions/{{transaction}}/commit"), order(transaction::Outcome::Committed))
        .route(&format!("{PULSAR}/transactionMetadata/{{most}}/{{least}}"), get(Permission::Role, show_as_pulsar))
        .route(&format!("{PULSAR}/abortTransaction/{{most}}/{{least}}"), post(Permission::Role, abort_as_pulsar))
        .route(&format!("{PULSAR}/slowTransactions/{{timeout}}"), get(Permission::Role, slow))
        .route(&format!("{PULSAR}/coordinators"), get(Permission::Superuser, coordinators))
        .route(&format!("{PULSAR}/coordinatorStats"), get(Permission::Superuser, coordinator_stats))
        .route(&format!("{PULSAR}/transactionBufferStats/{topic}"), get(Permission::Lookup, buffer_stats))
        .route(
            &format!("{PULSAR}/pendingAckStats/{topic}/{{subscription}}"),
            get(Permission::Consume, pending_ack_stats),
        )
}

fn id_in(params: &Params) -> Outcome<TransactionId> {
    let halves = || {
        Outcome::Ok(TransactionId {
            coordinator: params.get("most")?.unwrap_or(0),
            number: params.get("least")?.unwrap_or(0),
        })
    };
    params.get("transaction")?.map_or_else(halves, Ok)
}

fn may_see(services: &AdminServices, params: &Params, one: &TransactionInfo) -> bool {
    params.actor().may_touch(&one.role)
        || services.access.authenticator().lets_look(params.caller(), Permission::Superuser)
}

async fn visible(services: &AdminServices, params: &Params) -> Outcome<Vec<TransactionInfo>> {
    let mut open = services.transactions.records().open().await?;
    open.retain(|one| may_see(services, params, one));
    open.sort_by_key(|one| (one.opened_at, one.id));
    Ok(open)
}

/// The oldest first. A partitioned topic's name takes in its partitions.
async fn list(State(services): Services, params: Params) -> Outcome<Json<Vec<TransactionInfo>>> {
    params.refuse_others(&["topic"])?;
    let (mut open, wanted) = (visible(&services, &params).await?, params.get::<TopicName>("topic")?);
    let is_meant =
        |name: &String| name.parse().is_ok_and(|name: TopicName| [Some(name.whole()), Some(name)].contains(&wanted));
    open.retain(|one| wanted.is_none() || one.topics.iter().chain(one.subscriptions.keys()).any(is_meant));
    Ok(Json(open))
}

async fn show(State(services): Services, params: Params) -> Outcome<Json<TransactionInfo>> {
    let found = services.transactions.records().show(id_in(&params)?).await?;
    if may_see(&services, &params, &found) {
        Ok(Json(found))
    } else {
        Err(BrokerError::unknown_transaction(found.id).into())
    }
}

async fn overrule(
    State(services): Services,
    params: Params,
    wanted: transaction::Outcome,
) -> Outcome<Json<TransactionInfo>> {
    let (id, is_dry_run) = (id_in(&params)?, params.is_dry_run()?);
    Ok(Json(services.transactions.overrule(params.actor(), id, wanted, is_dry_run).await?))
}

async fn abort_as_pulsar(State(services): Services, params: Params) -> Outcome {
    params.refuse_any_dry_run()?;
    let actor = params.actor();
    services.transactions.overrule(actor, id_in(&params)?, transaction::Outcome::Aborted, false).await?;
    Ok(Done)
}

fn pulsar_id(id: TransactionId) -> String {
    format!("({},{})", id.coordinator, id.number)
}

fn pulsar_metadata(one: &TransactionInfo) -> Value {
    let given = |name| one.given_names.get(name).unwrap_or(name);
    let produced = BTreeMap::from_iter(
        one.topics.iter().map(|name| (given(name), json!({"aborted": one.state == TransactionState::Aborted}))),
    );
    let acked = one
        .subscriptions
        .iter()
        .map(|(name, all)| (given(name), BTreeMap::from_iter(all.iter().map(|it| (it, json!({}))))));
    json!({
        "txnId": pulsar_id(one.id),
        "status": match one.state {
            TransactionState::Open | TransactionState::InDoubt => "OPEN",
            TransactionState::Committed => "COMMITTED",
            TransactionState::Aborted => "ABORTED",
        },
        "openTimestamp": one.opened_at,
        // Despite its name, Pulsar gives the span.
        "timeoutAt": one.deadline.map_or(0, |deadline| deadline - one.opened_at),
        "owner": one.role,
        "producedPartitions": produced,
        "ackedPartitions": BTreeMap::from_iter(acked),
    })
}

async fn show_as_pulsar(services: Services, params: Params) -> Outcome<Json<Value>> {
    Ok(Json(pulsar_metadata(&show(services, params).await?.0)))
}

async fn slow(State(services): Services, params: Params) -> Outcome<Json<BTreeMap<String, Value>>> {
    let (age, coordinator) = (params.get::<u64>("timeout")?.unwrap_or(0), params.get::<u64>("coordinatorId")?);
    let mut open = visible(&services, &params).await?;
    open.retain(|one| {
        services.context.now().saturating_sub(one.opened_at) > age
            && coordinator.is_none_or(|it| it == one.id.coordinator)
    });
    Ok(Json(open.iter().map(|one| (pulsar_id(one.id), pulsar_metadata(one))).collect()))
}

async fn coordinators(State(services): Services) -> Json<Value> {
    let url = services.config.addresses.tcp_url();
    Json((0..COORDINATORS).map(|id| json!({"id": id, "brokerServiceUrl": url})).collect())
}

async fn coordinator_stats(State(services): Services, params: Params) -> Outcome<Json<Value>> {
    let open = services.transactions.records().open().await?;
    let stats =
        |id| json!({"state": "Ready", "ongoingTxnSize": open.iter().filter(|one| one.id.coordinator == id).count()});
    match params.get::<u64>("coordinatorId")? {
        None => Ok(Json(json!(BTreeMap::from_iter((0..COORDINATORS).map(|id| (id, stats(id))))))),
        Some(id) if id < COORDINATORS => Ok(Json(stats(id))),
        Some(id) => Err(BrokerError::not_found(format!("coordinator {id} does not exist")).into()),
    }
}

async fn buffer_stats(State(services): Services, params: Params) -> Outcome<Json<Value>> {
    let topic = params.single_topic(&services, 405).await?;
    let last = services.topics.inspect(&topic, Topic::last_message_id).await?;
    let open = services.transactions.records().open().await?;
    Ok(Json(json!({
        "state": "Ready",
        "maxReadPosition": format!("{}:{}", last.ledger_id as i64, last.entry_id as i64),
        "ongoingTxnSize": open.iter().filter(|one| one.topics.iter().any(|name| name == topic.as_str())).count(),
    })))
}

async fn pending_ack_stats(State(services): Services, params: Params) -> Outcome<Json<Value>> {
    let (topic, name) = (params.single_topic(&services, 405).await?, params.text("subscription").to_owned());
    let wanted = name.clone();
    services.topics.inspect(&topic, move |topic| topic.inspector().subscription_properties(&wanted)).await?;
    let open = services.transactions.records().open().await?;
    let count =
        open.iter().filter_map(|one| one.subscriptions.get(topic.as_str())).filter(|all| all.contains(&name)).count();
    Ok(Json(json!({"state": "Ready", "ongoingTxnSize": count})))
}
