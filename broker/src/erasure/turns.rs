//! Keeps a namespace's erasures and replays apart. A replay holds letters in memory, and would store their copies after
//! an erasure's bound.
//!
//! Each stores its claim before it looks for the other's, so at least one sees the other. A replay then gives way.

use std::pin::pin;
use std::time::Duration;

use geminga_ledger::erasure::{JOBS, takes_in};
use geminga_ledger::policy::Subject;
use geminga_metadata::{Error, LeaseId, Metadata, Txn};
use geminga_wire::{Backoff, NamespaceName, TopicName};
use tokio::time::{Instant, sleep, timeout_at};

use super::PATIENCE;
use super::job::Job;
use crate::base::BrokerError;
use crate::base::keys::{erasure_claims_prefix, replay_claims_prefix};

/// The claim of a broker that has crashed ends before the other side runs out of patience.
const CLAIM_TTL: Duration = Duration::from_secs(5);

/// Returns once the lease may have ended.
async fn keep(metadata: &Metadata, lease: LeaseId, mut renewed_at: Instant) -> Error {
    loop {
        sleep(CLAIM_TTL / 8).await;
        let asked_at = Instant::now();
        match timeout_at(renewed_at + CLAIM_TTL, metadata.renew(lease)).await {
            Ok(Ok(())) => renewed_at = asked_at,
            Ok(Err(Error::Unavailable(_))) if Instant::now() < renewed_at + CLAIM_TTL => {}
            Ok(Err(error)) => return error,
            Err(_) => return Error::LeaseEnded,
        }
    }
}

/// `work` runs only while there is a key for it under `prefix`.
async fn with_claim<T>(
    metadata: &Metadata,
    prefix: String,
    work: impl Future<Output = Result<T, BrokerError>>,
) -> Result<T, BrokerError> {
    let (asked_at, lease) = (Instant::now(), metadata.grant(CLAIM_TTL).await?);
    let claimed = async {
        metadata.commit(Txn::default().put_leased(format!("{prefix}{lease:016x}"), &(), lease)).await?;
        work.await
    };
    let outcome = tokio::select! {
        biased;
        error = keep(metadata, lease, asked_at) => Err(BrokerError::NotReady(format!("it was cut short: {error}"))),
        outcome = claimed => outcome,
    };
    // Else it expires.
    let _ = metadata.revoke(lease).await;
    outcome
}

/// Runs `begin`, which stores an erasure's job, once no replay has letters of the namespace on their way.
pub(super) async fn between_replays<T>(
    metadata: &Metadata,
    namespace: &NamespaceName,
    begin: impl Future<Output = Result<T, BrokerError>>,
) -> Result<T, BrokerError> {
    let work = async {
        let (deadline, mut backoff) = (Instant::now() + PATIENCE, Backoff::from_millis(10, 250));
        while !metadata.names(&replay_claims_prefix(namespace)).await?.is_empty() {
            if Instant::now() >= deadline {
                return Err(BrokerError::Conflict(format!(
                    "a replay is sending dead letters of {namespace}, so nothing was erased; try again when it has ended"
                )));
            }
            backoff.wait().await;
        }
        begin.await
    };
    with_claim(metadata, erasure_claims_prefix(namespace), work).await
}

/// Whether an erasure may be about to hide some of the topic's messages.
async fn is_being_erased(metadata: &Metadata, topic: &TopicName) -> Result<bool, Error> {
    // First, since an erasure's claim ends only once its job is stored.
    if !metadata.names(&erasure_claims_prefix(topic.namespace())).await?.is_empty() {
        return Ok(true);
    }
    // A replay of a partitioned topic reads every partition.
    let is_concerned = |scope: Subject| {
        takes_in(&scope, topic) || matches!(&scope, Subject::Topic(partition) if partition.whole() == *topic)
    };
    let jobs = metadata.list_all(JOBS).await?.items;
    let mut unplaced = jobs.iter().filter_map(|item| item.decode::<Job>().ok()).filter(|job| !job.is_placed);
    Ok(unplaced.any(|job| job.scope().is_ok_and(is_concerned)))
}

/// Runs `page`, which reads letters of `topic` and publishes them, while no erasure of that topic can begin or is hiding.
pub(crate) async fn between_erasures<T>(
    metadata: &Metadata,
    topic: &TopicName,
    page: impl Future<Output = Result<T, BrokerError>>,
) -> Result<T, BrokerError> {
    let (deadline, mut backoff, mut page) = (Instant::now() + PATIENCE, Backoff::from_millis(20, 500), pin!(page));
    loop {
        let work =
            async { if is_being_erased(metadata, topic).await? { Ok(None) } else { page.as_mut().await.map(Some) } };
        if let Some(done) = with_claim(metadata, replay_claims_prefix(topic.namespace()), work).await? {
            return Ok(done);
        } else if Instant::now() >= deadline {
            return Err(BrokerError::Conflict(format!(
                "an erasure has yet to hide its messages in {topic}; see `geminga erasures list`, and replay again"
            )));
        }
        backoff.wait().await;
    }
}
