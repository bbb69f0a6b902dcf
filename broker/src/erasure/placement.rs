//! Gives each log that an erasure concerns its order: topics, deleted topics, and the compacted views of both.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use geminga_ledger::Context;
use geminga_ledger::erasure::{self, ClusterPlace, KnownLog, Order, Target, find_targets, takes_in};
use geminga_ledger::keys::{TOPICS, topic_key, topics_prefix};
use geminga_ledger::policy::Subject;
use geminga_ledger::records::TopicRecord;
use geminga_ledger::undo::unnamed_logs;
use geminga_metadata::{Error, Txn};
use geminga_wire::clock::Millis;
use geminga_wire::{Position, StoredId, TopicName};
use prost::Message;

use crate::base::BrokerError;
use crate::base::keys::partitions_prefix;
use crate::catalog::Catalog;
use crate::routing::TopicRouter;
use crate::routing::requests::{ErasureBounds, FollowErasures};

const LOGS_AT_ONCE: usize = 32;

/// What a log's order is made from.
#[derive(Clone, Default)]
pub(super) struct Terms {
    pub(super) erasure: u64,
    /// What is stored later stays. Without it, the bound is the log's end.
    pub(super) time: Option<Millis>,
    /// Another cluster has erased its replicas of what lies before this, whatever the clocks say.
    pub(super) at_least: Position,
    pub(super) targets: Vec<Target>,
    pub(super) sources: Vec<ClusterPlace>,
}

pub(super) struct Placer {
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    router: Arc<TopicRouter>,
    cluster: String,
}

/// The outputs of those that succeed. `failure` gets one of the others' errors.
async fn each<T>(work: Vec<impl Future<Output = Result<T, BrokerError>>>, failure: &mut Option<BrokerError>) -> Vec<T> {
    let outcomes: Vec<_> = stream::iter(work).buffered(LOGS_AT_ONCE).collect().await;
    outcomes.into_iter().filter_map(|outcome| outcome.map_err(|error| *failure = Some(error)).ok()).collect()
}

impl Placer {
    pub(super) fn new(catalog: Arc<Catalog>, router: Arc<TopicRouter>, cluster: String) -> Self {
        Self { context: catalog.context().clone(), catalog, router, cluster }
    }

    async fn read_all(&self, logs: BTreeSet<u64>) -> Result<Vec<KnownLog>, Error> {
        let reads = Vec::from_iter(logs.into_iter().map(|log| KnownLog::read(self.context.metadata(), log)));
        let found: Vec<_> = stream::iter(reads).buffered(LOGS_AT_ONCE).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    async fn unnamed_in(&self, scope: &Subject) -> Result<BTreeSet<u64>, Error> {
        let all = unnamed_logs(self.context.metadata()).await?.into_iter();
        Ok(all.filter(|it| it.topic.parse().is_ok_and(|name| takes_in(scope, &name))).map(|it| it.log).collect())
    }

    /// By id. A view is listed only if its topic's log is not.
    pub(super) async fn logs_in(&self, scope: &Subject) -> Result<Vec<KnownLog>, BrokerError> {
        // Before and after, since a log may be deleted or undeleted meanwhile.
        let (metadata, mut logs) = (self.context.metadata(), self.unnamed_in(scope).await?);
        let mut items = match scope {
            Subject::Topic(topic) => Vec::from_iter(metadata.get(&topic_key(topic)).await?),
            _ => Vec::new(),
        };
        let prefix = match scope {
            Subject::Topic(topic) => Some(partitions_prefix(topic)),
            _ => scope.namespace().map(topics_prefix),
        };
        items.extend(metadata.list_all(&prefix.unwrap_or(TOPICS.into())).await?.items);
        for item in items.iter().filter(|it| it.key[TOPICS.len()..].parse().is_ok_and(|name| takes_in(scope, &name))) {
            logs.insert(item.decode::<TopicRecord>()?.log);
        }
        logs.extend(self.unnamed_in(scope).await?);
        let logs = self.read_all(logs).await?;
        let is_listed = |view: &KnownLog| view.is_view() && logs.iter().any(|topic| view.is_view_of(topic));
        Ok(logs.iter().filter(|log| !is_listed(log)).cloned().collect())
    }

    pub(super) async fn ask_bounds(
        &self,
        topic: &TopicName,
        time: Option<Millis>,
    ) -> Result<(u64, Order), BrokerError> {
        let (log, order) = self.router.ask(topic, ErasureBounds(time)).await?;
        let malformed = |_| BrokerError::NotReady(format!("the owner of {topic} gave a malformed answer"));
        Ok((log, Order::decode(&order[..]).map_err(malformed)?))
    }

    /// The order that the log would get now.
    pub(super) async fn draft(&self, log: &KnownLog, terms: &Terms) -> Result<Order, BrokerError> {
        let mut order = match log.is_live_topic() {
            true => match self.ask_bounds(&log.topic, terms.time).await? {
                (id, order) if id == log.log => order,
                _ => return Err(BrokerError::Contended),
            },
            false => log.bounds(self.context.metadata(), terms.time).await?,
        };
        order.before = Position::from(order.before).max(terms.at_least.min(order.end.into())).into();
        order.receivers = log.receivers(self.context.metadata()).await?;
        (order.sources, order.targets) = (terms.sources.clone(), terms.targets.clone());
        // Another cluster knows nothing of a message here but its id.
        let bare = order.targets.iter_mut().filter(|target| target.time == 0 && !log.is_view());
        let (ids, bare): (Vec<_>, Vec<_>) = bare
            .filter_map(|it| Some((StoredId { position: it.place?.into(), batch_index: Some(it.index) }, it)))
            .unzip();
        if !ids.is_empty() {
            let found = find_targets(&self.context, (log.log, order.end), &self.cluster, &ids).await?;
            bare.into_iter().zip(found).for_each(|(target, found)| _ = found.map(|found| *target = found));
        }
        Ok(order)
    }

    /// Stores the order that `make` gives, if it gives one. It is shown the erasure's earlier orders in that log.
    async fn place<F: Future<Output = Result<Option<Order>, BrokerError>>>(
        &self,
        log: &KnownLog,
        erasure: u64,
        make: impl FnOnce(Vec<Order>) -> F,
    ) -> Result<bool, BrokerError> {
        let (gate, latest) = (
            self.catalog.check_may_delete(&Subject::Topic(log.topic.clone())).await,
            erasure::catch_up(&self.context, log.log).await?,
        );
        let Some(order) = make(self.orders_in(log.log, erasure)?).await? else { return Ok(false) };
        let (permit, rules) = gate?;
        erasure::place(permit, &self.context, rules.guard(Txn::default()), (log, latest), erasure, &order).await?;
        Ok(true)
    }

    fn orders_in(&self, log: u64, erasure: u64) -> Result<Vec<Order>, Error> {
        Ok(self.context.erasures().placed_by(erasure, Some(log))?.into_iter().map(|placed| placed.order).collect())
    }

    async fn place_in_topic(&self, log: KnownLog, terms: &Terms) -> Result<KnownLog, BrokerError> {
        let make = |earlier: Vec<Order>| async {
            let (earlier, mut sources) = (earlier, terms.sources.clone());
            let Some(first) = earlier.first() else { return self.draft(&log, terms).await.map(Some) };
            // Another cluster's bound has come to be known, for the replicas that arrived after the first order's.
            sources.retain(|source| earlier.iter().flat_map(|it| &it.sources).all(|it| it.cluster != source.cluster));
            if sources.is_empty() {
                return Ok(None);
            }
            let (end, topic) = (self.draft(&log, &Terms::default()).await?.end, first.topic.clone());
            let from = if first.stored_by.is_some() { Default::default() } else { first.before };
            Ok(Some(Order { topic, from, sources, end, ..Order::default() }))
        };
        self.place(&log, terms.erasure, make).await?;
        self.tell_owner(log.log).await.map(|()| log)
    }

    async fn tell_owner(&self, log: u64) -> Result<(), BrokerError> {
        match KnownLog::read(self.context.metadata(), log).await?.filter(KnownLog::is_live_topic) {
            Some(known) => Ok(self.router.ask(&known.topic, FollowErasures(log)).await?),
            None => Ok(()),
        }
    }

    /// Also returns whether any of them lacked an order.
    async fn place_in_views(
        &self,
        topic: KnownLog,
        views: Vec<KnownLog>,
        erasure: u64,
    ) -> Result<(KnownLog, bool), BrokerError> {
        let (orders, mut has_placed) = (self.orders_in(topic.log, erasure)?, false);
        for (view, order) in Vec::from_iter(views.iter().flat_map(|view| orders.iter().map(move |order| (view, order))))
        {
            let copy = Order {
                view_of: Some(topic.log),
                senders: Vec::new(),
                receivers: Vec::new(),
                tally: None,
                ..order.clone()
            };
            let make = |earlier: Vec<Order>| {
                std::future::ready(Ok(earlier.iter().all(|it| it.sources != copy.sources).then_some(copy)))
            };
            has_placed |= self.place(view, erasure, make).await?;
        }
        if has_placed {
            self.tell_owner(topic.log).await?;
        }
        Ok((topic, has_placed))
    }

    /// Once it succeeds, nothing in `scope` serves what the terms take. `done` has the logs that an earlier try has finished.
    pub(super) async fn place_all(
        &self,
        scope: &Subject,
        terms: &Terms,
        done: &mut BTreeSet<u64>,
    ) -> Result<(), BrokerError> {
        let (logs, mut failure) = (self.logs_in(scope).await?.into_iter().filter(|log| !done.contains(&log.log)), None);
        let name_it = |topic: TopicName| move |error: BrokerError| BrokerError::NotReady(format!("{topic}: {error}"));
        let work = logs.map(|log| {
            let name_it = name_it(log.topic.clone());
            async move { self.place_in_topic(log, terms).await.map_err(name_it) }
        });
        let mut topics = each(work.collect(), &mut failure).await;
        // A view is registered before it reads anything. So once a look finds no new one, later ones copy only blanks.
        while !topics.is_empty() {
            let listings = topics.into_iter().map(|topic| async move {
                let views = self.read_all(topic.views(self.context.metadata()).await?.into_iter().collect()).await?;
                Ok((topic, views))
            });
            let listed = each(listings.collect(), &mut failure).await;
            let mut replaced = self.read_all(self.unnamed_in(scope).await?).await?;
            replaced.retain(KnownLog::is_view);
            let work = listed.into_iter().map(|(topic, views)| {
                let views = views.into_iter().chain(replaced.iter().filter(|view| view.is_view_of(&topic)).cloned());
                let views = BTreeMap::from_iter(views.map(|view| (view.log, view))).into_values().collect();
                self.place_in_views(topic, views, terms.erasure)
            });
            let (changed, settled): (Vec<_>, Vec<_>) =
                each(work.collect(), &mut failure).await.into_iter().partition(|it| it.1);
            done.extend(settled.iter().map(|(topic, _)| topic.log));
            topics = changed.into_iter().map(|(topic, _)| topic).collect();
        }
        failure.map_or(Ok(()), Err)
    }
}
