//! Follows each erasure to its end. Any broker can take one up from its records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::erasure::{JOBS, Placed, job_key};
use geminga_ledger::policy::Subject;
use geminga_metadata::{Revision, Txn};
use geminga_wire::admin::{AuditRecord, ErasureId, ErasureReceipt, ErasureState};
use geminga_wire::{Backoff, Task};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::account::{self, Account};
use super::counting::Counting;
use super::job::Job;
use super::relay::Relay;
use super::{Erasures, sweep};
use crate::base::BrokerError;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const GATHERING: Duration = Duration::from_millis(20);
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// The broker that was asked has this long to place the orders, since it needs no clock for their bounds.
const HEAD_START: Duration = Duration::from_secs(3);
const READS_AT_ONCE: usize = 2;

pub(crate) async fn keep_erasing(erasures: Arc<Erasures>, report: impl Fn(&str, BrokerError)) {
    let (context, turns) = (&erasures.context, Arc::new(Semaphore::new(READS_AT_ONCE)));
    let mirror = context.erasures().mirror();
    let follow = async {
        // With the restore that each was started under, since another makes what it has learnt useless.
        let (mut running, mut changes) = (BTreeMap::<(u64, Revision), Task>::new(), mirror.changes());
        loop {
            changes = changes.resubscribe();
            let ids =
                mirror.with(|copy| Vec::from_iter(copy.under(JOBS).filter_map(|it| it.key[JOBS.len()..].parse().ok())));
            let own = ids.into_iter().filter(|ErasureId(id)| erasures.ownership.is_chosen_for(&job_key(*id)));
            let own = BTreeSet::from_iter(own.map(|ErasureId(id)| (id, context.latest_restore())));
            running.retain(|key, task| own.contains(key) && !task.has_ended());
            for key in own {
                running.entry(key).or_insert_with(|| Task::spawn(follow_job(erasures.clone(), key.0, turns.clone())));
            }
            if tokio::time::timeout(LOOK_INTERVAL, changes.recv()).await.is_ok() {
                tokio::time::sleep(GATHERING).await;
            }
        }
    };
    let sweep = async {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            if erasures.ownership.is_chosen_for(JOBS) {
                sweep::forget_spent(&erasures).await.unwrap_or_else(|error| report("ended erasures", error));
            }
        }
    };
    tokio::join!(follow, sweep);
}

async fn follow_job(erasures: Arc<Erasures>, id: u64, turns: Arc<Semaphore>) {
    // After a failure it is started again.
    let Ok(Some(scope)) = sweep::end_if_broken(&erasures, id).await else { return };
    let counting = Counting::new(&erasures, id, &turns);
    let mut follower = Follower {
        erasures: &erasures,
        id,
        scope: &scope,
        began: Instant::now(),
        placed: BTreeSet::new(),
        has_placed_all: false,
        relay: Relay::new(&erasures, &scope, id),
        account: Account::default(),
        counting: &counting,
    };
    tokio::select! {
        () = follower.run() => {}
        () = counting.run() => {}
    }
}

struct Follower<'a> {
    erasures: &'a Erasures,
    id: u64,
    scope: &'a Subject,
    began: Instant,
    placed: BTreeSet<u64>,
    has_placed_all: bool,
    relay: Relay<'a>,
    account: Account,
    counting: &'a Counting<'a>,
}

impl Follower<'_> {
    async fn run(&mut self) {
        let (mut backoff, mut seen) = (Backoff::from_millis(20, 3000), None);
        loop {
            let Erasures { context, jobs, .. } = self.erasures;
            let step = async {
                let Some((job, revision)) = jobs.read(self.id).await? else { return Ok(true) };
                if seen.replace(revision) != Some(revision) {
                    backoff.reset();
                }
                self.step(job, revision).await
            };
            match step.await {
                Ok(true) => return,
                Err(error) if context.may_log() && error.status() != 409 => {
                    tracing::warn!(id = %ErasureId(self.id), %error, "an erasure is held up, and goes on later");
                }
                _ => {}
            }
            backoff.wait().await;
        }
    }

    fn orders(&self) -> Result<Vec<Placed>, BrokerError> {
        Ok(self.erasures.context.erasures().placed_by(self.id, None)?)
    }

    /// Returns whether the job is gone.
    async fn step(&mut self, job: Job, job_revision: Revision) -> Result<bool, BrokerError> {
        let Erasures { context, catalog, receipts, placer, jobs, .. } = self.erasures;
        let (earlier, revision) = receipts.read(self.id).await?;
        let is_own = job.ordered_in.is_none();
        if earlier.state.has_ended() {
            return sweep::end_orders(context, self.id, self.orders()?).await.map(|()| true);
        } else if !job.is_placed && is_own && self.began.elapsed() < HEAD_START {
            return Ok(false);
        }
        let mut receipt = ErasureReceipt { out_of_reach: Vec::new(), problem: None, ..earlier.clone() };
        let gate = catalog.check_may_delete(self.scope).await;
        let may_lack_orders = is_own && job.ordered_under != context.latest_restore() && !self.has_placed_all;
        if (!job.is_placed && is_own) || may_lack_orders {
            match placer.place_all(self.scope, &job.terms(self.id), &mut self.placed).await {
                Ok(()) => {
                    self.has_placed_all = true;
                    return jobs.change(self.id, |job| job.is_placed = true).await.map(|()| false);
                }
                Err(error) => receipt.problem = Some(error.to_string()),
            }
        }
        let mut is_done = job.is_placed && !may_lack_orders;
        if is_own {
            let relayed = self.relay.go_on(&job, &mut receipt, &self.orders()?).await;
            is_done &= relayed.map_err(|error| receipt.problem = Some(error.to_string())) == Ok(true);
        }
        let orders = self.orders()?;
        account::count(&mut receipt, &orders);
        is_done &= orders.iter().all(|placed| placed.order.tally.is_some());
        receipt.problem = gate.as_ref().err().map(ToString::to_string).or(receipt.problem).or(self.counting.problem());
        is_done &= match &gate {
            Ok((_, rules)) if job.is_placed => {
                self.account.gather(context, self.scope, &mut receipt, &orders, rules.applied().version).await
            }
            _ => false,
        };
        account::shorten(&mut receipt.out_of_reach);
        receipt.state = match gate {
            Err(BrokerError::Precondition(_)) => ErasureState::Suspended,
            _ if !job.is_placed => ErasureState::Hiding,
            _ if !is_done => ErasureState::Erasing,
            _ if receipt.out_of_reach.is_empty() => ErasureState::Complete,
            _ => ErasureState::Incomplete,
        };
        let mut txn = Txn::default().guard(job_key(self.id), job_revision);
        if let Some((_, rules)) = gate.ok().filter(|_| is_done) {
            (receipt.ended_at, receipt.problem) = (Some(context.now()), None);
            txn = receipts.store(rules.guard(txn), receipt.clone(), revision).await?;
            context.metadata().settle(catalog.with_record(txn, &self.record_of(&receipt))).await?;
            metrics::counter!("geminga_erased_messages_total").increment(receipt.messages);
            tracing::info!(id = %receipt.id, messages = receipt.messages, state = %receipt.state, "an erasure has ended");
            return sweep::end_orders(context, self.id, orders).await.map(|()| true);
        } else if receipt != earlier {
            context.metadata().settle(receipts.store(txn, receipt, revision).await?).await?;
        }
        Ok(false)
    }

    fn record_of(&self, receipt: &ErasureReceipt) -> AuditRecord {
        AuditRecord {
            time: self.erasures.context.now(),
            action: "erasure_ended".into(),
            scope: self.scope.scope().into(),
            role: receipt.role.clone(),
            detail: format!("{}: {}", receipt.id, receipt.state),
            messages: receipt.messages,
            ..AuditRecord::default()
        }
    }
}
