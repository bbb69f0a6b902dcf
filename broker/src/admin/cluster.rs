//! Geminga's routes for the cluster's health, and for looking after bookies.

use axum::Json;
use axum::extract::State;
use geminga_ledger::policy::{NAMESPACE_POLICIES, Rules, Subject, TOPIC_POLICIES};
use geminga_ledger::{bookies, census, rebalance};
use geminga_wire::admin::{BookieAction, ClusterStatus, Rebalance, Recovery, StopVerdict};

use super::extract::{Body, Params};
use super::native::BASE;
use super::routes::{Need, get, post};
use super::{Done, Outcome, Routes, Shared};

pub(super) fn routes() -> Routes {
    Routes::new()
        .route(&format!("{BASE}/cluster/status"), get(Need::Superuser, status))
        .route(&format!("{BASE}/bookies/rebalance"), post(Need::Superuser, rebalance))
        .route(&format!("{BASE}/bookies/{{bookie}}/actions"), post(Need::Superuser, act_on_bookie))
        .route(&format!("{BASE}/bookies/{{bookie}}/can-stop"), get(Need::Superuser, can_stop))
        .route(
            &format!("{BASE}/persistent/{{tenant}}/{{namespace}}/{{topic}}/recovery"),
            get(Need::Superuser, assess).post(Need::Superuser, accept_loss),
        )
}

async fn status(State(broker): Shared) -> Outcome<Json<ClusterStatus>> {
    let is_deletion_paused = broker.current_rules(&Subject::Cluster).await?.is_paused();
    Ok(Json(ClusterStatus {
        brokers: broker.broker_statuses(),
        is_deletion_paused,
        ..census::take(&broker.context).await?
    }))
}

async fn rebalance(State(broker): Shared, params: Params) -> Outcome<Json<Rebalance>> {
    Ok(Json(rebalance::run(&broker.context, params.is_dry_run()?).await?))
}

async fn act_on_bookie(State(broker): Shared, params: Params, Body(action): Body<BookieAction>) -> Outcome {
    params.refuse_dry_run()?;
    bookies::act(&broker.context, params.text("bookie"), action).await?;
    Ok(Done)
}

async fn can_stop(State(broker): Shared, params: Params) -> Outcome<Json<StopVerdict>> {
    let in_force: Vec<_> = broker.policies.with(|copy| {
        let namespaces = copy
            .under(NAMESPACE_POLICIES)
            .filter_map(|item| item.key[NAMESPACE_POLICIES.len()..].parse().ok().map(Subject::Namespace));
        let topics = copy
            .under(TOPIC_POLICIES)
            .filter_map(|item| item.key[TOPIC_POLICIES.len()..].parse().ok().map(Subject::Topic));
        let persistence = |subject: Subject| {
            Rules::read(copy, &subject).ok()?.applied().values.persistence.map(|quorum| (subject, quorum))
        };
        namespaces.chain(topics).filter_map(persistence).collect()
    });
    Ok(Json(bookies::can_stop(&broker.context, params.text("bookie"), &in_force).await?))
}

async fn assess(State(broker): Shared, params: Params) -> Outcome<Json<Recovery>> {
    Ok(Json(broker.assess_losses(&params.single_topic(&broker, 405).await?).await?))
}

async fn accept_loss(State(broker): Shared, params: Params) -> Outcome<Json<Recovery>> {
    params.refuse_dry_run()?;
    Ok(Json(broker.accept_loss(&params.single_topic(&broker, 405).await?).await?))
}
