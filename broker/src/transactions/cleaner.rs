//! Aborts transactions at their deadlines, and removes a record once all its topics have stored its outcome.
//!
//! One broker does this for all. What it has in memory only saves it from asking again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use geminga_ledger::Context;
use geminga_ledger::keys::{TRANSACTIONS, transaction_key};
use geminga_ledger::policy::Subject;
use geminga_ledger::transaction::{Ending, Outcome, id_of, outcomes};
use geminga_ledger::undo::undecided_under_tombstones;
use geminga_metadata::{Error, OPERATIONS_MAX, Revision, Txn};
use geminga_wire::units::format_duration;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::records::Found;
use super::{Records, TOPICS_AT_ONCE};
use crate::base::BrokerError;
use crate::catalog::Catalog;
use crate::ownership::Ownership;
use crate::routing::requests::SettleTransactions;
use crate::routing::{CallError, TopicRouter};

const ROUND_INTERVAL: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// Time for a topic that has just been undeleted to open, and to ask.
const UNDELETE_TIME: Duration = Duration::from_secs(5);
/// A record that the copy still has this long after its removal has come back with older metadata.
const REMOVAL_MEMORY: Duration = Duration::from_secs(30);
/// Bounds the share of the time that goes into listing deleted topics.
const REST_FACTOR: u32 = 4;
/// These bound a request, a page of outcomes, and a round.
const ENDINGS_PER_REQUEST: usize = 2000;
const RECORDS_PER_PAGE: usize = 1000;
const TIMEOUTS_PER_ROUND: usize = 512;

const GAUGES: [(&str, &str); 3] = [
    ("geminga_open_transactions", "The cluster's open transactions"),
    ("geminga_transactions_in_doubt", "Those whose outcome restored metadata has forgotten"),
    ("geminga_oldest_transaction_age_seconds", "Since the oldest open transaction began"),
];

/// What is known of one revision of a record.
struct Progress {
    revision: Revision,
    seen_at: Instant,
    /// The topics that have stored its outcome, or are not there.
    settled: BTreeSet<String>,
    lacks_topics: bool,
    /// The first and the latest of the looks in a row that have found no deleted topic which needs it.
    clear_between: Option<(Instant, Instant)>,
    removed_at: Option<Instant>,
}

/// A topic, the revisions of the records that it was told of, and whether it exists.
type Answer = (String, Vec<(u64, Revision)>, Result<bool, BrokerError>);

pub(crate) struct Cleaner {
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    ownership: Arc<Ownership>,
    router: Arc<TopicRouter>,
    records: Arc<Records>,
    progress: BTreeMap<u64, Progress>,
    /// The topics that are being asked, or that have failed and rest until a time.
    busy: BTreeMap<String, Option<Instant>>,
    requests: JoinSet<Answer>,
    next_tombstone_look: Instant,
}

impl Cleaner {
    pub(crate) fn new(
        catalog: Arc<Catalog>,
        ownership: Arc<Ownership>,
        router: Arc<TopicRouter>,
        records: Arc<Records>,
    ) -> Self {
        let (context, progress, busy) = (catalog.context().clone(), BTreeMap::new(), BTreeMap::new());
        Self {
            context,
            catalog,
            ownership,
            router,
            records,
            progress,
            busy,
            requests: JoinSet::new(),
            next_tombstone_look: Instant::now(),
        }
    }

    /// `report` gets each failure, with the name of the work.
    pub(crate) async fn run(mut self, report: impl Fn(&str, BrokerError)) {
        GAUGES.into_iter().for_each(|(name, help)| metrics::describe_gauge!(name, help));
        let (mut next_sweep, mut earlier) = (Instant::now() + SWEEP_INTERVAL, BTreeSet::new());
        loop {
            let mut changes = self.records.copy().changes();
            let found = self.records.copied();
            self.measure(&found);
            // The copy may not have the newest yet.
            let open = BTreeSet::from_iter(found.iter().filter(|it| it.record.ending().is_none()).map(|it| it.number));
            self.records.forget_unless(|number| open.contains(&number) || !earlier.contains(&number));
            earlier = found.iter().map(|it| it.number).collect();
            self.follow(&found, &report);
            if self.ownership.is_chosen_for(TRANSACTIONS) {
                self.round(&found).await.unwrap_or_else(|error| report(TRANSACTIONS, error.into()));
            }
            if next_sweep <= Instant::now() {
                next_sweep = Instant::now() + SWEEP_INTERVAL;
                if self.ownership.is_chosen_for(TRANSACTIONS) && self.context.clock_doubt().is_none() {
                    let forgotten = outcomes::forget_expired(self.context.metadata(), self.context.now()).await;
                    forgotten.unwrap_or_else(|error| report(TRANSACTIONS, error.into()));
                }
            }
            if found.is_empty() {
                let _ = tokio::time::timeout_at(next_sweep, changes.recv()).await;
            }
            drop(changes);
            tokio::time::sleep(ROUND_INTERVAL).await;
        }
    }

    fn measure(&self, found: &[Found]) {
        let open = Vec::from_iter(found.iter().map(|it| &it.record).filter(|it| it.ending().is_none()));
        let age = open.iter().map(|it| self.context.now().saturating_sub(it.opened_at)).max().unwrap_or(0);
        let values = [open.len() as f64, open.iter().filter(|it| it.is_in_doubt).count() as f64, age as f64 / 1000.0];
        GAUGES.into_iter().zip(values).for_each(|((name, _), value)| metrics::gauge!(name).set(value));
    }

    /// Takes in the records' changes and the topics' answers.
    fn follow(&mut self, found: &[Found], report: &impl Fn(&str, BrokerError)) {
        let (now, mut earlier) = (Instant::now(), std::mem::take(&mut self.progress));
        for &Found { number, revision, .. } in found {
            let progress = earlier.remove(&number);
            let (seen_at, settled) = (progress.as_ref().map_or(now, |it| it.seen_at), BTreeSet::new());
            let new =
                Progress { revision, seen_at, settled, lacks_topics: false, clear_between: None, removed_at: None };
            let holds =
                |it: &Progress| it.revision == revision && it.removed_at.is_none_or(|at| now < at + REMOVAL_MEMORY);
            self.progress.insert(number, progress.filter(holds).unwrap_or(new));
        }
        self.busy.retain(|_, until| until.is_none_or(|until| until > now));
        while let Some(Ok((topic, told, outcome))) = self.requests.try_join_next() {
            let Ok(exists) = outcome.map_err(|error| report(&topic, error)) else {
                self.busy.insert(topic, Some(now + RETRY_DELAY));
                continue;
            };
            for (number, revision) in told {
                if let Some(progress) = self.progress.get_mut(&number).filter(|it| it.revision == revision) {
                    progress.settled.insert(topic.clone());
                    progress.lacks_topics |= !exists;
                }
            }
            self.busy.remove(&topic);
        }
    }

    async fn round(&mut self, found: &[Found]) -> Result<(), Error> {
        self.ask_topics(found);
        // Metadata that has gone back unnoticed may have forgotten a commit.
        if !self.context.is_confirmed() {
            return Ok(());
        }
        let timed_out = self.abort_overdue(found).await;
        self.look_under_tombstones(found).await?;
        self.remove_spent(found).await.and(timed_out)
    }

    fn is_overdue(&self, Found { number, record, .. }: &Found) -> bool {
        let by_clock =
            || self.context.counted_from(record.opened_at).saturating_add(record.timeout) <= self.context.now();
        let has_waited =
            self.progress.get(number).is_some_and(|it| it.seen_at.elapsed().as_millis() >= record.timeout.into());
        (record.ending().is_none() && !record.is_in_doubt && !self.context.predates_restore(id_of(*number).number))
            && (has_waited || (self.context.clock_doubt().is_none() && by_clock()))
    }

    async fn abort_overdue(&self, found: &[Found]) -> Result<(), Error> {
        let context = &self.context;
        let overdue = Vec::from_iter(found.iter().filter(|it| self.is_overdue(it)).take(TIMEOUTS_PER_ROUND));
        let aborts = overdue.into_iter().map(|Found { number, record, revision }| async move {
            let reason = format!("it timed out after {}", format_duration(record.timeout));
            let aborted = record.clone().ended(Outcome::Aborted, Some(reason));
            match context.metadata().commit(Txn::default().replace(transaction_key(*number), *revision, &aborted)).await
            {
                Err(Error::Conflict) => return Ok(()),
                outcome => outcome?,
            };
            metrics::counter!("geminga_transactions_total", "outcome" => "timed_out").increment(1);
            if !record.participants.is_empty() && context.may_log() {
                tracing::info!(transaction = %id_of(*number), role = record.role, "a transaction timed out");
            }
            Ok(())
        });
        try_join_all(Vec::from_iter(aborts)).await.map(drop)
    }

    fn ask_topics(&mut self, found: &[Found]) {
        let mut owed = BTreeMap::<&String, Vec<&Found>>::new();
        for one in found.iter().filter(|it| it.record.ending().is_some()) {
            let is_owed =
                |topic: &&String| self.progress.get(&one.number).is_some_and(|it| !it.settled.contains(*topic));
            for topic in one.record.participants.keys().filter(is_owed).filter(|topic| !self.busy.contains_key(*topic))
            {
                owed.entry(topic).or_default().push(one);
            }
        }
        // The oldest first, so that busy topics starve no other.
        let mut owed = Vec::from_iter(owed);
        owed.sort_by_key(|(_, ended)| ended[0].revision);
        for (topic, mut ended) in owed.into_iter().take((16 * TOPICS_AT_ONCE).saturating_sub(self.requests.len())) {
            ended.truncate(ENDINGS_PER_REQUEST);
            let told = Vec::from_iter(ended.iter().map(|it| (it.number, it.revision)));
            let endings = ended.into_iter().filter_map(|it| Ending::of(it.number, &it.record));
            let (request, router, topic) =
                (SettleTransactions { endings: endings.collect(), saves: true }, self.router.clone(), topic.clone());
            self.busy.insert(topic.clone(), None);
            geminga_wire::spawn_in(&mut self.requests, async move {
                let outcome = settle(&router, &topic, request).await;
                (topic, told, outcome)
            });
        }
    }

    /// A deleted topic that comes back must find out how its transactions have ended, even if another has its name now.
    async fn look_under_tombstones(&mut self, found: &[Found]) -> Result<(), Error> {
        let is_settled = |one: &&Found| {
            let progress = self.progress.get(&one.number).filter(|it| it.removed_at.is_none());
            one.record.ending().is_some()
                && progress.is_some_and(|it| it.settled.len() == one.record.participants.len())
        };
        let (settled, began) = (Vec::from_iter(found.iter().filter(is_settled)), Instant::now());
        if settled.is_empty() || self.next_tombstone_look > began {
            return Ok(());
        }
        let names =
            BTreeSet::from_iter(settled.iter().flat_map(|it| it.record.participants.keys()).map(String::as_str));
        let needed = undecided_under_tombstones(self.context.metadata(), |name| names.contains(name)).await?;
        self.next_tombstone_look = began + began.elapsed() * REST_FACTOR;
        // A restore may have forgotten a topic, and have yet to take it up.
        let follows_restore = self.catalog.rules(&Subject::Cluster)?.follows_restore();
        for number in settled.into_iter().map(|it| it.number) {
            self.progress.entry(number).and_modify(|progress| {
                let is_needed = needed.contains(&number) || (follows_restore && progress.lacks_topics);
                progress.clear_between =
                    (!is_needed).then(|| (progress.clear_between.map_or(began, |(first, _)| first), began));
            });
        }
        Ok(())
    }

    fn is_spent(&self, Found { number, record, .. }: &Found) -> bool {
        self.progress.get(number).filter(|it| it.removed_at.is_none()).is_some_and(|progress| match record.ending() {
            Some(_) => progress
                .clear_between
                .is_some_and(|(first, last)| !progress.lacks_topics || last - first >= UNDELETE_TIME),
            // A log that has any of its entries puts it back, in doubt.
            None => !record.is_in_doubt && self.context.predates_restore(id_of(*number).number),
        })
    }

    async fn remove_spent(&mut self, found: &[Found]) -> Result<(), Error> {
        let (spent, metadata) =
            (Vec::from_iter(found.iter().filter(|it| self.is_spent(it))), self.context.metadata().clone());
        for page in spent.chunks(RECORDS_PER_PAGE) {
            outcomes::keep(&metadata, page.iter().map(|it| (it.number, &it.record)).collect(), self.context.now())
                .await?;
            let remove = |txn: Txn, it: &&Found| {
                txn.guard(transaction_key(it.number), it.revision).delete(transaction_key(it.number))
            };
            let removals =
                page.chunks(OPERATIONS_MAX).map(|some| metadata.commit(some.iter().fold(Txn::default(), remove)));
            try_join_all(Vec::from_iter(removals)).await?;
            for one in page {
                self.progress.entry(one.number).and_modify(|progress| progress.removed_at = Some(Instant::now()));
            }
        }
        Ok(())
    }
}

/// Returns whether the topic exists.
async fn settle(router: &TopicRouter, topic: &str, request: SettleTransactions) -> Result<bool, BrokerError> {
    match tokio::time::timeout(SETTLE_TIMEOUT, router.ask(&topic.parse()?, request)).await {
        Ok(Ok(())) => Ok(true),
        Ok(Err(CallError::NotFound(_))) => Ok(false),
        Ok(Err(error)) => Err(error.into()),
        Err(_) => Err(BrokerError::NotReady(format!("{topic} has not stored its transactions' outcomes in time"))),
    }
}
