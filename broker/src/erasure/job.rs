//! The record of an erasure that has not ended.

use std::collections::BTreeMap;
use std::sync::Arc;

use geminga_ledger::Context;
use geminga_ledger::erasure::{HashedKeys, JOBS, Placed, Target, hashed_keys_key, job_key, serving_bookies};
use geminga_ledger::policy::Subject;
use geminga_metadata::record::unreadable;
use geminga_metadata::{ABSENT, Error, Revision, Txn, WriteMode};
use geminga_wire::StoredId;
use geminga_wire::admin::{ErasureHolder, ErasureId, ErasureReceipt, ErasureState, HolderKind, counted};
use geminga_wire::clock::Millis;
use prost::Message;

use super::placement::Terms;
use super::receipts::Receipts;
use crate::base::BrokerError;
use crate::catalog::{ATTEMPTS_MAX, Catalog, format};

const JOBS_MAX: usize = 1000;
/// A log that gets its order late loses what it had stored by this long after the request, which has not been answered
/// by then. So brokers' clocks may differ by as much.
const LATE_BOUND: Millis = 2000;

#[derive(Clone, PartialEq, Message)]
pub(super) struct Job {
    /// A namespace, or a topic's full name.
    #[prost(string, tag = 1)]
    pub(super) scope: String,
    #[prost(uint64, tag = 2)]
    pub(super) ordered_at: Millis,
    /// What is stored later stays.
    #[prost(uint64, tag = 3)]
    pub(super) bound: Millis,
    #[prost(message, repeated, tag = 4)]
    pub(super) targets: Vec<Target>,
    /// Another cluster has ordered it, and names the topics.
    #[prost(string, optional, tag = 5)]
    pub(super) ordered_in: Option<String>,
    /// Every log has its order, and its owner knows.
    #[prost(bool, tag = 6)]
    pub(super) is_placed: bool,
    /// What other clusters' clocks said before the request was answered. That is their bound.
    #[prost(btree_map = "string, uint64", tag = 7)]
    pub(super) clocks: BTreeMap<String, Millis>,
    /// Every cluster that can be reached knows the bounds of all others.
    #[prost(bool, tag = 8)]
    pub(super) is_relayed: bool,
    /// From then on: the clusters that were told.
    #[prost(string, repeated, tag = 9)]
    pub(super) told: Vec<String>,
    /// And why each of the others cannot be.
    #[prost(btree_map = "string, string", tag = 10)]
    pub(super) untold: BTreeMap<String, String>,
    /// The latest restore when it was ordered. A later one may have lost some of its orders.
    #[prost(uint64, tag = 11)]
    pub(super) ordered_under: Revision,
}

/// How many erasures have not ended, and when the oldest was ordered.
pub(crate) fn pending(context: &Context) -> (usize, Option<Millis>) {
    context.erasures().mirror().with(|copy| {
        let oldest = copy.under(JOBS).filter_map(|item| item.decode::<Job>().ok()).find(|job| job.ordered_at > 0);
        (copy.under(JOBS).count(), oldest.map(|job| job.ordered_at))
    })
}

pub(super) fn parse_scope(name: &str) -> Option<Subject> {
    if name.contains("://") { name.parse().ok().map(Subject::Topic) } else { name.parse().ok().map(Subject::Namespace) }
}

impl Job {
    pub(super) fn new(scope: &Subject, now: Millis) -> Self {
        Self { scope: scope.to_string(), ordered_at: now, bound: now + LATE_BOUND, ..Self::default() }
    }

    pub(super) fn scope(&self) -> Result<Subject, Error> {
        parse_scope(&self.scope).ok_or_else(|| unreadable(JOBS, "an erasure's scope is no name"))
    }

    pub(super) fn terms(&self, erasure: u64) -> Terms {
        Terms { erasure, time: Some(self.bound), targets: self.targets.clone(), ..Terms::default() }
    }
}

pub(super) struct Jobs {
    catalog: Arc<Catalog>,
    receipts: Receipts,
    cluster: String,
}

impl Jobs {
    pub(super) fn new(catalog: Arc<Catalog>, receipts: Receipts, cluster: String) -> Self {
        Self { catalog, receipts, cluster }
    }

    /// This broker's copy then has every order that was placed before the job last changed.
    pub(super) async fn read(&self, id: u64) -> Result<Option<(Job, Revision)>, Error> {
        let mirror = self.catalog.context().erasures().mirror();
        mirror.catch_up(&job_key(id)).await?;
        mirror.with(|copy| copy.read(&job_key(id)))
    }

    /// Stores the job with its keys, its first receipt and its audit record.
    pub(super) async fn begin(
        &self,
        id: u64,
        job: &Job,
        keys: &HashedKeys,
        message_ids: Vec<StoredId>,
        role: Option<&str>,
    ) -> Result<(), BrokerError> {
        let (context, scope) = (self.catalog.context(), job.scope()?);
        if pending(context).0 >= JOBS_MAX {
            return Err(BrokerError::Precondition(format!(
                "{JOBS_MAX} erasures have not ended; see `geminga erasures list`"
            )));
        }
        let what = if keys.count() > 0 {
            counted(keys.count() as u64, "key")
        } else {
            counted(message_ids.len() as u64, "id")
        };
        let holder = |name| ErasureHolder { kind: HolderKind::Bookie, name, confirmed_at: None, problem: None };
        let receipt = ErasureReceipt {
            id: ErasureId(id),
            cluster: self.cluster.clone(),
            scope: job.scope.clone(),
            keys: keys.count() as u64,
            salt: hex::encode(&keys.salt),
            keys_digest: ErasureReceipt::digest_of(&keys.hashes),
            message_ids,
            role: role.map(String::from),
            ordered_in: job.ordered_in.clone(),
            ordered_at: job.ordered_at,
            holders: serving_bookies(context).into_iter().map(holder).collect(),
            ..ErasureReceipt::default()
        };
        let from = job.ordered_in.as_ref().map(|name| format!(", ordered in cluster {name}")).unwrap_or_default();
        let plan = || async {
            let (_, rules) = self.catalog.check_may_delete(&scope).await?;
            format::require(&rules, "an erasure")?;
            let txn = rules.guard(Txn::default().replace(job_key(id), ABSENT, job).replace(
                hashed_keys_key(id),
                ABSENT,
                keys,
            ));
            let txn = self.receipts.store(txn, receipt.clone(), ABSENT).await?;
            let detail = format!("{}: {what}{from}", ErasureId(id));
            Ok::<_, BrokerError>((self.catalog.audited(txn, "erasure_ordered", scope.scope(), role, detail), ()))
        };
        context.metadata().update(WriteMode::Settle, ATTEMPTS_MAX, plan).await?;
        tracing::info!(id = %ErasureId(id), %scope, role, what, "ordered an erasure");
        Ok(self.read(id).await.map(drop)?)
    }

    /// Does nothing to a job that has ended.
    pub(super) async fn change(&self, id: u64, change: impl Fn(&mut Job)) -> Result<(), BrokerError> {
        let context = self.catalog.context();
        let plan = || async {
            let Some((earlier, revision)) = self.read(id).await? else { return Ok((Txn::default(), ())) };
            let (mut job, mut txn) = (earlier.clone(), Txn::default());
            change(&mut job);
            if job != earlier {
                txn = txn.replace(job_key(id), revision, &job);
            }
            if job.is_placed && !earlier.is_placed {
                // A restore or a rebuild must not find the job without its orders.
                let orders = context.erasures().placed_by(id, None)?;
                context
                    .tell_bookies(
                        orders
                            .iter()
                            .map(Placed::key)
                            .chain([hashed_keys_key(id), job_key(id), Receipts::key_of(id)])
                            .collect(),
                    )
                    .await;
                let (mut receipt, revision) = self.receipts.read(id).await?;
                if !receipt.state.has_ended() {
                    (receipt.state, receipt.hidden_at, receipt.problem) =
                        (ErasureState::Erasing, Some(context.now()), None);
                    txn = self.receipts.store(txn, receipt, revision).await?;
                }
            }
            Ok::<_, BrokerError>((txn, ()))
        };
        context.metadata().update(WriteMode::Settle, ATTEMPTS_MAX, plan).await.map(drop)
    }
}
