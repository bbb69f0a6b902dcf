//! Requests to a transaction's coordinator. Each does no harm if it arrives twice, and so is repeated after a failure.

use std::sync::Arc;

use geminga_wire::TopicName;
use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{COORDINATOR_TOPIC, ConnectCoordinator, EndTxn, TxnAction, TxnResponse};
use tokio::time::Instant;

use crate::client::reconnect_backoff;
use crate::connection::{Connection, misfit};
use crate::{Client, Error, ErrorKind, Result, TransactionId};

async fn connect(client: &Client, coordinator: u64) -> Result<Arc<Connection>> {
    let topic = COORDINATOR_TOPIC.parse::<TopicName>()?.partition(coordinator.try_into().unwrap_or(u32::MAX));
    let connection = client.connection_for(&topic).await?;
    if !connection.is_geminga() {
        connection.request(|request_id| ConnectCoordinator { request_id, coordinator }).await?;
    }
    Ok(connection)
}

pub(super) async fn ask<C: Into<Command>>(
    client: &Client,
    coordinator: u64,
    make: impl Fn(u64) -> C,
) -> Result<TxnResponse> {
    let (began, mut backoff) = (Instant::now(), reconnect_backoff());
    // Any broker of Geminga coordinates any transaction.
    let mut at_hand = client.current_connection().filter(|connection| connection.is_geminga());
    loop {
        let attempt = async {
            let connection = match at_hand.take() {
                Some(connection) => connection,
                None => connect(client, coordinator).await?,
            };
            use Command::{AddPartitionResponse, AddSubscriptionResponse, EndTxnResponse, NewTxnResponse};
            let (NewTxnResponse(answer)
            | AddPartitionResponse(answer)
            | AddSubscriptionResponse(answer)
            | EndTxnResponse(answer)) = connection.request(&make).await?
            else {
                return Err(misfit());
            };
            match answer.error {
                Some(_) if answer.is_unknown() => Err(Error::new(ErrorKind::NotFound, answer.message())),
                Some(_) => Err(Error::refused(answer.error(), answer.message())),
                None => Ok(answer),
            }
        };
        match attempt.await {
            Err(error) if client.may_retry(&error, began, &mut backoff).await => {}
            outcome => return outcome,
        }
    }
}

pub(super) async fn end(client: &Client, id: TransactionId, action: TxnAction) -> Result<()> {
    let (most_bits, least_bits) = (Some(id.coordinator), Some(id.number));
    let request = |request_id| EndTxn { request_id, most_bits, least_bits, action: Some(action.into()) };
    let is_over = |error: &Error| matches!(error.kind(), ErrorKind::TransactionAborted | ErrorKind::NotFound);
    match (ask(client, id.coordinator, request).await, action) {
        (Ok(_), _) => Ok(()),
        (Err(error), TxnAction::Abort) if error.kind() == ErrorKind::TransactionAborted => Ok(()),
        (Err(error), TxnAction::Commit) if !is_over(&error) => {
            Err(Error::new(ErrorKind::OutcomeUnknown, format!("transaction {id} may or may not be committed: {error}")))
        }
        (Err(error), _) => Err(error),
    }
}
