//! What clients and operators do to a transaction.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use geminga_ledger::Context;
use geminga_ledger::keys::transaction_key;
use geminga_ledger::policy::Subject;
use geminga_ledger::transaction::{Ending, Outcome, Participant, Tenure, TransactionRecord, id_of, number_of};
use geminga_metadata::Txn;
use geminga_wire::admin::{TransactionId, TransactionInfo};
use geminga_wire::clock::Millis;
use geminga_wire::units::{MINUTE, format_duration};
use geminga_wire::{Limit, TopicName};
use prost::Message;

use super::{Records, TOPICS_AT_ONCE};
use crate::auth::Actor;
use crate::base::BrokerError;
use crate::catalog::{Catalog, format, reserved_tenant};
use crate::config::TransactionLimits;
use crate::routing::requests::{PrepareTransaction, SettleTransactions};
use crate::routing::{CallError, TopicRouter};

/// As in Pulsar's Java client.
const DEFAULT_TIMEOUT: Millis = MINUTE;
const TOPICS_MAX: usize = 1000;
const RECORD_BYTES_MAX: usize = 512 << 10;
/// Within this of the limit, transactions are counted and opened one at a time.
const NEAR_LIMIT: usize = 1024;
const PREPARE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the answer to an end waits for its topics. One that has not heard by then has asked metadata itself.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(5);
const NOTICE_RETRY_DELAY: Duration = Duration::from_millis(200);

/// A topic that a transaction is to send to, or a subscription in which it is to acknowledge.
#[derive(Clone)]
pub(crate) struct Addition {
    pub(crate) topic: TopicName,
    pub(crate) given_name: String,
    pub(crate) subscription: Option<String>,
    since: Option<Tenure>,
}

impl Addition {
    pub(crate) fn new(given_name: String, subscription: Option<String>) -> Result<Self, BrokerError> {
        match given_name.parse::<TopicName>()? {
            topic if topic.namespace().is_system() => Err(reserved_tenant()),
            topic if !topic.is_persistent() => {
                Err(BrokerError::NotAllowed(format!("{topic} is not persistent, and so has no transactions")))
            }
            topic => Ok(Self { topic, given_name, subscription, since: None }),
        }
    }
}

fn over_limit(reason: String) -> BrokerError {
    Limit::Transactions.count_refusal();
    BrokerError::NotAllowed(reason)
}

fn with_additions(mut record: TransactionRecord, additions: &[Addition]) -> Result<TransactionRecord, BrokerError> {
    for Addition { topic, given_name, subscription, since } in additions {
        let new = || Participant {
            given_name: Some(given_name.clone()).filter(|it| it != topic.as_str()),
            ..Default::default()
        };
        let part = record.participants.entry(topic.to_string()).or_insert_with(new);
        part.sends |= subscription.is_none();
        part.acks_since = part.acks_since.or(*since);
        let missing = subscription.clone().filter(|name| !part.subscriptions.contains(name));
        part.subscriptions.extend(missing);
    }
    match record.participants.len() > TOPICS_MAX || record.encoded_len() > RECORD_BYTES_MAX {
        true => Err(over_limit(format!(
            "a transaction takes up to {TOPICS_MAX} topics and partitions, and 512 KiB of their and their subscriptions' names"
        ))),
        false => Ok(record),
    }
}

pub(crate) struct Coordinator {
    limits: TransactionLimits,
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    router: Arc<TopicRouter>,
    records: Arc<Records>,
    counting: tokio::sync::Mutex<()>,
}

impl Coordinator {
    pub(crate) fn new(
        limits: TransactionLimits,
        catalog: Arc<Catalog>,
        router: Arc<TopicRouter>,
        records: Arc<Records>,
    ) -> Self {
        Self { limits, context: catalog.context().clone(), catalog, router, records, counting: Default::default() }
    }

    pub(crate) fn records(&self) -> &Records {
        &self.records
    }

    /// A `timeout` of 0 is the default.
    pub(crate) async fn open(
        &self,
        actor: &Actor,
        coordinator: u64,
        timeout: Millis,
    ) -> Result<TransactionId, BrokerError> {
        let TransactionLimits { timeout_max, open_max } = self.limits;
        let timeout = if timeout == 0 { DEFAULT_TIMEOUT.min(timeout_max) } else { timeout };
        if timeout > timeout_max {
            let (asked, limit) = (format_duration(timeout), format_duration(timeout_max));
            return Err(over_limit(format!(
                "a time-out of {asked} is over the broker's --max-transaction-timeout of {limit}"
            )));
        } else if !self.catalog.rules(&Subject::Cluster)?.has_format_2() {
            format::require(&self.catalog.fresh_rules(&Subject::Cluster).await?, "a transaction")?;
        }
        let record = TransactionRecord::new(actor.role().map(String::from), self.context.now(), timeout);
        if self.records.copy().with(|copy| copy.count()) + NEAR_LIMIT < open_max {
            return self.records.create(coordinator, record).await.map(id_of);
        }
        let _turn = self.counting.lock().await;
        let copied = self
            .records
            .copied()
            .into_iter()
            .filter(|it| it.record.ending().is_none() && it.record.role == record.role);
        // The copy may not know of the latest ends.
        if copied.count() >= open_max
            && self.records.open().await?.iter().filter(|it| it.role == record.role).count() >= open_max
        {
            return Err(over_limit(format!(
                "the role has {open_max} open transactions, which is the broker's --max-open-transactions"
            )));
        }
        let number = self.records.create(coordinator, record).await?;
        let _ = self.records.copy().catch_up(&transaction_key(number)).await;
        Ok(id_of(number))
    }

    /// Refuses a client's call, unless the transaction is its own and no operator has to decide it.
    fn check_access(&self, actor: &Actor, id: TransactionId, record: &TransactionRecord) -> Result<(), BrokerError> {
        if !actor.may_touch(&record.role) {
            Err(BrokerError::unknown_transaction(id))
        } else if record.ending().is_none() && (record.is_in_doubt || self.context.predates_restore(id.number)) {
            Err(BrokerError::transaction_in_doubt(id))
        } else {
            Ok(())
        }
    }

    /// The caller has checked the grants.
    pub(crate) async fn add(
        &self,
        actor: &Actor,
        id: TransactionId,
        mut additions: Vec<Addition>,
    ) -> Result<(), BrokerError> {
        let number = number_of(id).ok_or_else(|| BrokerError::unknown_transaction(id))?;
        for addition in additions.iter_mut().filter(|it| it.subscription.is_some()).take(TOPICS_MAX + 1) {
            let (log, _) = self.catalog.log_of(&addition.topic).await?;
            addition.since = Some(Tenure::of(self.context.metadata(), log).await?);
        }
        let (slot, additions) = (self.records.slot(number), &additions);
        slot.wanted.lock().push((actor.clone(), additions.clone()));
        let plan = |record: TransactionRecord| {
            let others = std::mem::take(&mut *slot.wanted.lock());
            async move {
                self.check_access(actor, id, &record)?;
                if let Some(outcome) = record.ending() {
                    return Err(BrokerError::ended_transaction(id, outcome, record.reason.as_ref()));
                }
                let own = with_additions(record.clone(), additions)?;
                let others = others.into_iter().filter(|(other, _)| other.may_touch(&record.role));
                // Each finds out for itself if it does not fit.
                let next =
                    with_additions(own.clone(), &Vec::from_iter(others.flat_map(|(_, more)| more))).unwrap_or(own);
                Ok((next != record).then(|| (next, Txn::default())))
            }
        };
        let outcome = self.records.change(number, &slot, plan).await;
        if outcome.is_err() {
            slot.wanted.lock().clear();
        }
        outcome.map(drop)
    }

    /// For its client. It succeeds again if it is repeated.
    pub(crate) async fn end(&self, actor: &Actor, id: TransactionId, wanted: Outcome) -> Result<(), BrokerError> {
        let number = number_of(id).ok_or_else(|| BrokerError::unknown_transaction(id))?;
        if !self.context.is_confirmed() {
            self.context.await_confirmation().await;
        }
        let plan = async |record: TransactionRecord| {
            self.check_access(actor, id, &record)?;
            if record.ending().is_some() {
                return Ok(None);
            } else if !self.context.is_confirmed() {
                // If it has gone back, it may have forgotten another outcome.
                return Err(BrokerError::NotReady("the bookies have yet to confirm that metadata is current".into()));
            }
            let obstacle = if wanted == Outcome::Committed { self.prepare(number, &record).await? } else { None };
            Ok(Some((
                record.ended(if obstacle.is_some() { Outcome::Aborted } else { wanted }, obstacle),
                Txn::default(),
            )))
        };
        self.conclude(number, wanted, self.records.change(number, &self.records.slot(number), plan).await?).await
    }

    /// An operator aborts any transaction, and commits only one that is in doubt, whose client no longer can.
    pub(crate) async fn overrule(
        &self,
        actor: &Actor,
        id: TransactionId,
        wanted: Outcome,
        is_dry_run: bool,
    ) -> Result<TransactionInfo, BrokerError> {
        let number = number_of(id).ok_or_else(|| BrokerError::unknown_transaction(id))?;
        let plan = async |mut record: TransactionRecord| {
            if !actor.may_touch(&record.role) {
                return Err(BrokerError::unknown_transaction(id));
            } else if record.ending().is_none() && wanted == Outcome::Committed && !record.is_in_doubt {
                return Err(BrokerError::Precondition(format!(
                    "transaction {id} is not in doubt, so only its client knows when it is whole"
                )));
            } else if record.ending().is_some() || is_dry_run {
                return Ok(None);
            }
            let action = if wanted == Outcome::Committed { "transaction_committed" } else { "transaction_aborted" };
            let detail = format!("transaction {id}, with {} topics and partitions", record.participants.len());
            let audited = self.catalog.audited(Txn::default(), action, "", actor.role(), detail);
            record.is_in_doubt = false;
            Ok(Some((record.ended(wanted, Some("an operator has ended it".into())), audited)))
        };
        // A log may have put it in doubt since this broker last wrote it.
        let (record, has_changed) = self.records.change(number, &Default::default(), plan).await?;
        let info = record.info(number);
        if record.ending().is_some() {
            self.conclude(number, wanted, (record, has_changed)).await?;
        }
        Ok(info)
    }

    /// Has the owners store the transaction's acknowledgements. Returns the reason if one of them cannot.
    async fn prepare(&self, number: u64, record: &TransactionRecord) -> Result<Option<String>, BrokerError> {
        let acking = Vec::from_iter(
            record.participants.iter().filter_map(|(name, part)| Some((name.clone(), part.acks_since?))),
        );
        let answers = stream::iter(acking).map(|(name, since)| async move {
            match self.router.ask(&name.parse()?, PrepareTransaction { number, since }).await {
                Ok(obstacle) => Ok(obstacle),
                // A topic that has been deleted has done its part.
                Err(CallError::NotFound(_)) => Ok(None),
                Err(error) => Err(BrokerError::NotReady(format!(
                    "{name} cannot prepare the commit: {}",
                    BrokerError::from(error)
                ))),
            }
        });
        let all = answers.buffer_unordered(TOPICS_AT_ONCE).try_fold(None, async |first, next| Ok(first.or(next)));
        let timed_out = |_| Err(BrokerError::NotReady("a topic has not prepared the commit in time".into()));
        tokio::time::timeout(PREPARE_TIMEOUT, all).await.unwrap_or_else(timed_out)
    }

    /// Tells the topics of an ended transaction. It fails unless that has ended as `wanted`.
    async fn conclude(
        &self,
        number: u64,
        wanted: Outcome,
        (record, is_news): (TransactionRecord, bool),
    ) -> Result<(), BrokerError> {
        let (outcome, reason) = (record.ending().unwrap_or(wanted), &record.reason);
        let label = if outcome == Outcome::Committed { "committed" } else { "aborted" };
        metrics::counter!("geminga_transactions_total", "outcome" => label).increment(is_news.into());
        self.notify(number, &record).await;
        if outcome == wanted {
            Ok(())
        } else {
            Err(BrokerError::ended_transaction(id_of(number), outcome, reason.as_ref()))
        }
    }

    async fn notify(&self, number: u64, record: &TransactionRecord) {
        let request = &SettleTransactions { endings: Vec::from_iter(Ending::of(number, record)), saves: false };
        let names = Vec::from_iter(record.participants.keys().filter_map(|name| name.parse::<TopicName>().ok()));
        let told = stream::iter(names).for_each_concurrent(TOPICS_AT_ONCE, |name| async move {
            // A topic that has not heard of an abort would take a Go producer's next plain send for a part of it.
            while let Err(CallError::Failed(_) | CallError::Conflict(_)) = self.router.ask(&name, request.clone()).await
                && record.ending() == Some(Outcome::Aborted)
            {
                tokio::time::sleep(NOTICE_RETRY_DELAY).await;
            }
        });
        let _ = tokio::time::timeout(NOTICE_TIMEOUT, told).await;
    }
}
