//! Erases keys and single messages from every copy, and gives a signed receipt for that.
//!
//! The broker that is asked records a [`Job`] and places an order in each log, which hides the messages. Bookies and the
//! logs' owners then erase by themselves. One broker follows each job: it places what is left, tells other clusters,
//! counts, and collects the holders' confirmations.

mod account;
mod counting;
mod job;
mod placement;
mod preview;
mod receipts;
mod relay;
mod relayed;
mod sweep;
mod turns;
mod worker;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::Context;
use geminga_ledger::erasure::{HashedKeys, Target, find_targets};
use geminga_ledger::policy::Subject;
use geminga_wire::admin::{Erase, ErasureReceipt};
use geminga_wire::clock::Millis;
use geminga_wire::{Backoff, stable_hash};
use tokio::time::Instant;

pub(crate) use self::job::pending;
use self::job::{Job, Jobs};
use self::placement::{Placer, Terms};
pub(crate) use self::preview::preview;
pub(crate) use self::receipts::Receipts;
use self::relay::Relay;
pub(crate) use self::relayed::{Answer, Step, take_step};
pub(crate) use self::turns::between_erasures;
use self::turns::between_replays;
pub(crate) use self::worker::keep_erasing;
use crate::base::BrokerError;
use crate::catalog::{Catalog, format, name_a_partition};
use crate::config::BrokerConfig;
use crate::ownership::Ownership;
use crate::replication::Remotes;
use crate::routing::TopicRouter;

/// For how long the broker that is asked tries to hide everything, before it answers without that.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Erasures {
    config: Arc<BrokerConfig>,
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    ownership: Arc<Ownership>,
    remotes: Arc<Remotes>,
    placer: Placer,
    jobs: Jobs,
    pub(crate) receipts: Receipts,
}

fn check(scope: &Subject, erase: &Erase) -> Result<(), BrokerError> {
    let Erase { keys, message_ids, .. } = erase;
    Err(BrokerError::invalid(match () {
        () if keys.is_empty() == message_ids.is_empty() => "give either keys or message ids".into(),
        () if keys.iter().any(String::is_empty) => "a key is empty".into(),
        () if !is_within_limits(keys.len(), message_ids.len()) => {
            format!("an erasure takes up to {} keys or {} ids", Erase::KEYS_MAX, Erase::IDS_MAX)
        }
        () if !message_ids.is_empty() && !matches!(scope, Subject::Topic(_)) => {
            "an id names a message in one topic".into()
        }
        () => return Ok(()),
    }))
}

fn is_within_limits(keys: usize, ids: usize) -> bool {
    keys <= Erase::KEYS_MAX && ids <= Erase::IDS_MAX
}

fn hashed(config: &BrokerConfig, keys: &[String]) -> Result<HashedKeys, BrokerError> {
    let secret =
        (config.secrets)().ok_or_else(|| BrokerError::NotReady("the system gives no random numbers".into()))?;
    Ok(HashedKeys::new(secret[..16].to_vec().into(), keys))
}

impl Erasures {
    pub(crate) fn new(
        config: Arc<BrokerConfig>,
        catalog: Arc<Catalog>,
        ownership: Arc<Ownership>,
        router: Arc<TopicRouter>,
        remotes: Arc<Remotes>,
    ) -> Self {
        let (context, cluster) = (catalog.context().clone(), config.cluster_name.clone());
        let receipts = Receipts::new(context.metadata().clone(), config.secrets);
        Self {
            placer: Placer::new(catalog.clone(), router, cluster.clone()),
            jobs: Jobs::new(catalog.clone(), receipts.clone(), cluster),
            receipts,
            config,
            context,
            catalog,
            ownership,
            remotes,
        }
    }

    /// Refuses what cannot be ordered now, for a dry run too. Returns the messages that the ids name.
    async fn admit(&self, scope: &Subject, erase: &Erase) -> Result<Vec<Target>, BrokerError> {
        check(scope, erase)?;
        format::require(&self.catalog.check_may_delete(scope).await?.1, "an erasure")?;
        // A mistyped name would erase nothing, and get a receipt for it.
        if let Err(error) = self.catalog.current_rules(scope).await
            && (error.status() != 404 || self.placer.logs_in(scope).await?.is_empty())
        {
            return Err(error);
        }
        let (Subject::Topic(topic), false) = (scope, erase.message_ids.is_empty()) else { return Ok(Vec::new()) };
        if self.catalog.partition_count(topic).await? > 0 {
            return Err(name_a_partition(topic, 405));
        }
        let (log, bounds) = self.placer.ask_bounds(topic, None).await?;
        let found =
            find_targets(&self.context, (log, bounds.end), &self.config.cluster_name, &erase.message_ids).await?;
        found.into_iter().collect::<Result<_, _>>().map_err(|refusal| match refusal {
            geminga_ledger::SingleRefusal::Missing(_) => {
                BrokerError::not_found(format!("{refusal}; nothing was erased"))
            }
            geminga_ledger::SingleRefusal::WholeBatch(at, count) => {
                BrokerError::invalid(format!("{at} is a batch of {count} messages; name each, as in {at}:0"))
            }
            _ => BrokerError::invalid(refusal.to_string()),
        })
    }

    /// Returns once the messages are hidden, or else with a receipt that says why they are not yet.
    pub(crate) async fn order(
        &self,
        scope: &Subject,
        erase: &Erase,
        role: Option<&str>,
    ) -> Result<ErasureReceipt, BrokerError> {
        let (targets, keys) = (self.admit(scope, erase).await?, hashed(&self.config, &erase.keys)?);
        let namespace = scope.namespace().ok_or_else(|| BrokerError::invalid("name a namespace or a topic"))?;
        let begin = async {
            let (began, now, unique) = (Instant::now(), self.context.now(), self.context.new_id().await?);
            // It sorts by time, and two clusters are unlikely to choose the same.
            let id = now << 20 | stable_hash(&[self.config.cluster_name.as_bytes(), &unique.to_le_bytes()]) >> 44;
            let mut job = Job { targets, ordered_under: self.context.latest_restore(), ..Job::new(scope, now) };
            // This clock may be behind messages that are stored already.
            if self.context.clock_doubt().is_some() {
                job.bound = Millis::MAX;
            }
            self.jobs.begin(id, &job, &keys, erase.message_ids.clone(), role).await?;
            Ok((began, id, job))
        };
        let (began, id, job) = between_replays(self.context.metadata(), namespace, begin).await?;
        let (terms, mut placed) = (Terms { time: None, ..job.terms(id) }, BTreeSet::new());
        let hide = async {
            let mut backoff = Backoff::from_millis(20, 1000);
            while self.placer.place_all(scope, &terms, &mut placed).await.is_err() {
                backoff.wait().await;
            }
        };
        let clocks = Relay::read_clocks(self, scope, id);
        let (hidden, clocks) = tokio::join!(tokio::time::timeout_at(began + PATIENCE, hide), clocks);
        let is_hidden = hidden.is_ok() && job.ordered_under == self.context.latest_restore();
        self.jobs
            .change(id, |job| {
                job.clocks.clone_from(&clocks);
                job.is_placed |= is_hidden;
            })
            .await?;
        self.receipts.get(id).await
    }
}
