//! A client's commands to a transaction's coordinator.

use std::collections::VecDeque;

use geminga_ledger::transaction::{COORDINATORS, Outcome};
use geminga_wire::admin::TransactionId;
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{
    AddPartition, AddSubscription, ConnectCoordinator, ConnectCoordinatorResponse, EndTxn, NewTxn, ServerError,
    TxnAction, TxnResponse,
};

use super::Connection;
use crate::auth::{Permission, Resource};
use crate::base::BrokerError;
use crate::transactions::Addition;

const ENDS_REMEMBERED: usize = 16;

/// The latest ends that a stock client has had confirmed here. It expects a repeat of one to find nothing.
#[derive(Default)]
pub(super) struct Ended(VecDeque<(TransactionId, Outcome)>);

fn response(request_id: u64, id: TransactionId, error: Option<BrokerError>) -> TxnResponse {
    let code = |error: &BrokerError| match error.code() {
        // Only this has a stock client try again.
        ServerError::ServiceNotReady => ServerError::CoordinatorNotFound,
        code => code,
    };
    let (error, message) = error.map(|error| (code(&error).into(), error.to_string())).unzip();
    TxnResponse { request_id, least_bits: id.number, most_bits: id.coordinator, error, message, is_unknown: None }
}

pub(super) fn welcome(
    &ConnectCoordinator { request_id, coordinator }: &ConnectCoordinator,
) -> ConnectCoordinatorResponse {
    let refusal =
        || (ServerError::CoordinatorNotFound.into(), format!("the coordinators are 0 to {}", COORDINATORS - 1));
    let (error, message) = (coordinator >= COORDINATORS).then(refusal).unzip();
    ConnectCoordinatorResponse { request_id, error, message }
}

pub(super) fn open(connection: &mut Connection, request: NewTxn) {
    let (services, peer, coordinator) = (connection.services.clone(), connection.peer.clone(), request.coordinator());
    let (request_id, timeout) = (request.request_id, request.timeout_ms());
    let opened = async move { services.transactions.open(peer.actor(), coordinator, timeout).await };
    connection.start(opened, move |connection, opened| {
        let id = opened.as_ref().ok().copied().unwrap_or(TransactionId { coordinator, number: 0 });
        connection.peer.outbox().send(Command::NewTxnResponse(response(request_id, id, opened.err())));
    });
}

pub(super) fn add_partitions(connection: &mut Connection, request: AddPartition) {
    let id = TransactionId { coordinator: request.most_bits(), number: request.least_bits() };
    let named = request.topics.into_iter().map(|topic| (topic, None)).collect();
    add(connection, request.request_id, id, named, Command::AddPartitionResponse);
}

pub(super) fn add_subscriptions(connection: &mut Connection, request: AddSubscription) {
    let id = TransactionId { coordinator: request.most_bits(), number: request.least_bits() };
    let named = request.subscriptions.into_iter().map(|one| (one.topic, Some(one.subscription))).collect();
    add(connection, request.request_id, id, named, Command::AddSubscriptionResponse);
}

fn add(
    connection: &mut Connection,
    request_id: u64,
    id: TransactionId,
    named: Vec<(String, Option<String>)>,
    answer: fn(TxnResponse) -> Command,
) {
    let (services, peer, caller) = (connection.services.clone(), connection.peer.clone(), connection.auth.caller());
    let added = async move {
        let mut additions = Vec::new();
        for (topic, subscription) in named {
            let addition = Addition::new(topic, subscription)?;
            let permission = if addition.subscription.is_some() { Permission::Consume } else { Permission::Produce };
            services.access.admit(&caller, permission, &Resource::Topic(addition.topic.clone())).await?;
            if let Some(name) = &addition.subscription {
                services.access.admit_subscription(&caller, addition.topic.namespace(), name).await?;
            }
            additions.push(addition);
        }
        services.transactions.add(peer.actor(), id, additions).await
    };
    connection.start(added, move |connection, added| {
        connection.peer.outbox().send(answer(response(request_id, id, added.err())))
    });
}

pub(super) fn end(connection: &mut Connection, request: EndTxn) {
    let (request_id, id) =
        (request.request_id, TransactionId { coordinator: request.most_bits(), number: request.least_bits() });
    let wanted = match request.action.map(TxnAction::try_from) {
        Some(Ok(TxnAction::Commit)) => Ok(Outcome::Committed),
        Some(Ok(TxnAction::Abort)) => Ok(Outcome::Aborted),
        _ => Err(BrokerError::NotAllowed("a transaction ends by a commit or an abort".into())),
    };
    let wanted = wanted.and_then(|wanted| match connection.ended_transactions.0.contains(&(id, wanted)) {
        true => Err(BrokerError::NoTransaction(format!("transaction {id} has been ended on this connection already"))),
        false => Ok(wanted),
    });
    let (services, peer) = (connection.services.clone(), connection.peer.clone());
    let ended = async move {
        let wanted = wanted?;
        match services.transactions.end(peer.actor(), id, wanted).await {
            // Restored metadata may have forgotten its commit. Flink would never stop asking after this answer.
            Err(BrokerError::NoTransaction(_) | BrokerError::TransactionAborted(_))
                if peer.is_geminga() && services.context.predates_restore(id.number) =>
            {
                Err(BrokerError::transaction_in_doubt(id))
            }
            outcome => outcome.map(|()| wanted),
        }
    };
    connection.start(ended, move |connection, ended| {
        if let Some(outcome) = ended.as_ref().ok().filter(|_| !connection.peer.is_geminga()) {
            connection.ended_transactions.0.truncate(ENDS_REMEMBERED - 1);
            connection.ended_transactions.0.push_front((id, *outcome));
        }
        let is_unknown = connection.peer.is_geminga().then_some(matches!(ended, Err(BrokerError::NoTransaction(_))));
        let answer = TxnResponse { is_unknown, ..response(request_id, id, ended.err()) };
        connection.peer.outbox().send(Command::EndTxnResponse(answer));
    });
}
