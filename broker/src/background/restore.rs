//! After a restore, gives the logs that metadata has never heard of a topic again.

use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::Context;
use geminga_ledger::keys::SEARCH_KEY;
use geminga_ledger::policy::Subject;
use geminga_ledger::restore::forgotten::{self, Forgotten, Kind};
use geminga_metadata::{Error, Txn};
use geminga_wire::TopicName;

use crate::base::BrokerError;
use crate::catalog::{Catalog, recall};
use crate::ownership::Ownership;

const INTERVAL: Duration = Duration::from_secs(1);
/// A start waits this long for it, so that no client takes a forgotten topic's name first.
const START_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct RestoreSearch {
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    ownership: Arc<Ownership>,
}

impl RestoreSearch {
    pub(crate) fn new(context: Arc<Context>, catalog: Arc<Catalog>, ownership: Arc<Ownership>) -> Self {
        Self { context, catalog, ownership }
    }

    pub(crate) async fn at_start(&self) {
        let _ = tokio::time::timeout(START_PATIENCE, self.search()).await;
    }

    pub(crate) async fn run(&self) {
        // The restore that nothing is left to do for.
        let mut done = None;
        loop {
            tokio::time::sleep(INTERVAL).await;
            let restore = self.context.latest_restore();
            if done != Some(restore) && self.ownership.is_chosen_for(SEARCH_KEY) {
                match self.search().await {
                    Ok(is_done) => done = is_done.then_some(restore),
                    Err(error) if self.context.may_log() => {
                        tracing::warn!(%error, "forgotten topics are not taken up yet")
                    }
                    Err(_) => {}
                }
            }
        }
    }

    /// Returns whether nothing is left to do.
    async fn search(&self) -> Result<bool, BrokerError> {
        let known = self.context.latest_restore();
        recall(&self.catalog).await?;
        let Some(asked) = self.context.metadata().get(SEARCH_KEY).await? else { return Ok(true) };
        // It may be asked for by a later restore, whose holds are not recalled and whose logs would be overlooked.
        if self.context.read_latest_restore().await? != known {
            return Ok(false);
        }
        let is_paused = self.catalog.fresh_rules(&Subject::Cluster).await?.follows_restore();
        let (mut is_done, mut failure) = (true, None);
        // The newest first: it has the best claim to a name. A view comes after its topic, which decides on it.
        let mut found = Vec::from_iter(forgotten::find(&self.context).await?.iter().rev().cloned());
        found.sort_by_key(|one| matches!(one.kind, Kind::View(_)));
        for one in &found {
            match self.settle(one, &found, is_paused).await {
                Ok(is_settled) => is_done &= is_settled,
                Err(error) => failure = Some(error),
            }
        }
        if let Some(error) = failure {
            return Err(error);
        } else if is_paused && forgotten::lacks_store(&self.context).await? {
            return Err(BrokerError::Precondition("some may be in the offload store; start with --offload-url".into()));
        } else if is_done {
            self.context.metadata().commit(Txn::default().guard(SEARCH_KEY, asked.revision).delete(SEARCH_KEY)).await?;
        }
        Ok(is_done)
    }

    /// Returns false if it has to be looked at again.
    async fn settle(
        &self,
        Forgotten { log, kind }: &Forgotten,
        all: &[Forgotten],
        is_paused: bool,
    ) -> Result<bool, BrokerError> {
        let context = &self.context;
        if *kind == Kind::Unlabelled || forgotten::has_caught_up(context, *log).await?.is_some() {
            return Ok(true);
        }
        let is_needless = match kind {
            Kind::Topic(name) => match self.take_up(*log, name).await {
                // An operator may yet make it again. Afterwards, a namespace of that name may be somebody else's.
                Err(BrokerError::NoNamespace(_)) => return Ok(!is_paused),
                taken => return taken.map(|()| true),
            },
            // Its topic takes up the view that it needs, when it is opened.
            Kind::View(origin) => match forgotten::has_caught_up(context, origin.log).await? {
                None if all.iter().any(|it| it.log == origin.log && matches!(it.kind, Kind::Topic(_))) => {
                    return Ok(!is_paused);
                }
                // Its topic was deleted.
                None => true,
                Some(has_caught_up) => has_caught_up,
            },
            _ => true,
        };
        if is_needless {
            match forgotten::discard(context, *log).await {
                // It has been taken up meanwhile.
                Err(Error::Conflict) => {}
                discarded => discarded?,
            }
        }
        Ok(is_needless)
    }

    /// Under its own name, or under another if that is taken or is a partition of no known topic.
    async fn take_up(&self, log: u64, name: &TopicName) -> Result<(), BrokerError> {
        let take = async |name: &TopicName| {
            Ok(forgotten::take_up(&self.context, log, name, self.catalog.admit(name, false).await?).await?)
        };
        match take(name).await {
            Err(error @ (BrokerError::NoNamespace(_) | BrokerError::Metadata(Error::Unavailable(_)))) => Err(error),
            Err(BrokerError::Metadata(Error::Conflict)) if !self.catalog.has_topic(name).await? => {
                Err(Error::Conflict.into())
            }
            Err(_) => {
                let suffixed = format!("{name}-restored-{log}").parse();
                take(&suffixed.or_else(|_| format!("{}/restored-{log}", name.namespace()).parse())?).await
            }
            taken => taken,
        }
    }
}
