//! Has the clusters that a topic is replicated to erase too, through their admin API.
//!
//! Each cluster sets a bound in its own log. All are then told the others' bounds, so that they also erase the replicas
//! that were on their way, and keep those of later messages.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use geminga_ledger::erasure::{ClusterPlace, Placed};
use geminga_ledger::policy::Subject;
use geminga_wire::admin::{ErasureId, ErasureReceipt, HolderKind};
use geminga_wire::clock::Millis;
use geminga_wire::{Position, TopicName, http};

use super::Erasures;
use super::account::note;
use super::job::Job;
use super::placement::Terms;
use super::relayed::{Answer, Named, Step};
use crate::base::BrokerError;
use crate::replication::ReplicationError;

const CLOCK_TIMEOUT: Duration = Duration::from_secs(2);
const TOPICS_AT_ONCE: usize = 16;

#[derive(Clone)]
enum Trouble {
    /// It is tried again.
    Passing(String),
    OutOfReach(String),
    /// Its metadata has gone back to before the erasure.
    Forgotten,
}

impl Trouble {
    fn into_words(self) -> String {
        match self {
            Self::Passing(why) | Self::OutOfReach(why) => why,
            Self::Forgotten => "it has forgotten the erasure, and is told again".into(),
        }
    }
}

/// One topic or partition, as this cluster's orders have it.
#[derive(Default)]
struct Spanned {
    before: Position,
    senders: BTreeMap<String, Position>,
    receivers: BTreeSet<String>,
    remotes: BTreeSet<String>,
}

/// A topic, what the other cluster must cover there at least, and the bounds of all others.
type TopicStep = (TopicName, Position, Vec<(String, Position)>);

#[derive(Default)]
struct Progress {
    has_begun: bool,
    /// By topic: its bound there, and how many other bounds it has been told.
    topics: BTreeMap<TopicName, (Option<Position>, usize)>,
    trouble: Option<Trouble>,
}

pub(super) struct Relay<'a> {
    link: Link<'a>,
    clusters: BTreeMap<String, Progress>,
    /// By topic: how many other bounds this cluster's orders have.
    placed: BTreeMap<TopicName, usize>,
}

#[derive(Clone, Copy)]
struct Link<'a> {
    erasures: &'a Erasures,
    scope: &'a Subject,
    id: u64,
}

impl Link<'_> {
    /// Those that erase in all of the scope, whichever topics it has here.
    fn clusters_of_scope(self) -> Result<BTreeSet<String>, BrokerError> {
        Ok(self.erasures.catalog.rules(self.scope)?.remote_names())
    }

    async fn call(self, cluster: &str, step: Step) -> Result<Answer, Trouble> {
        let namespace = self.scope.namespace().map(ToString::to_string).unwrap_or_default();
        let path = format!("/admin/geminga/v1/namespaces/{namespace}/erasures/{}", ErasureId(self.id));
        let answer = match self.erasures.remotes.post(cluster, &path, serde_json::json!(step).to_string()).await {
            Ok(None) => return Err(Trouble::OutOfReach("its record has no admin URL".into())),
            Ok(Some(answer)) if matches!(answer.status().as_u16(), 404 | 405) => {
                return Err(Trouble::OutOfReach("it is a Pulsar, or a release of Geminga that cannot erase".into()));
            }
            Ok(Some(answer)) if answer.status() == 410 => return Err(Trouble::Forgotten),
            Ok(Some(answer)) => http::successful(answer).map_err(ReplicationError::from),
            Err(error) => Err(error),
        };
        let answer = answer.map_err(|error| Trouble::Passing(error.to_string()))?;
        serde_json::from_slice(answer.body()).map_err(|_| Trouble::Passing("its answer is malformed".into()))
    }

    async fn begin(self, cluster: &str, job: &Job, receipt: &ErasureReceipt) -> Result<(), Trouble> {
        let Erasures { context, config, .. } = self.erasures;
        let bound = match job.clocks.get(cluster) {
            Some(time) => *time,
            None => {
                self.call(cluster, Step::Clock).await?.now.saturating_sub(context.now().saturating_sub(job.ordered_at))
            }
        };
        let keys = context.erasures().keys_of(self.id).map_err(|error| Trouble::Passing(error.to_string()))?;
        let named = job.targets.iter().filter_map(|target| {
            let ClusterPlace { cluster, place } = target.source.clone()?;
            Some(Named {
                cluster,
                position: place.into(),
                index: target.index,
                chunked_message: target.chunked_message.to_string(),
            })
        });
        let begin = Step::Begin {
            cluster: config.cluster_name.clone(),
            scope: job.scope.clone(),
            bound,
            salt: hex::encode(&keys.salt),
            hashes: hex::encode(&keys.hashes),
            ids: receipt.message_ids.clone(),
            named: named.collect(),
        };
        self.call(cluster, begin).await.map(drop)
    }
}

impl<'a> Relay<'a> {
    pub(super) fn new(erasures: &'a Erasures, scope: &'a Subject, id: u64) -> Self {
        Self { link: Link { erasures, scope, id }, clusters: BTreeMap::new(), placed: BTreeMap::new() }
    }

    /// Of the clusters that answer at once.
    pub(super) async fn read_clocks(erasures: &Erasures, scope: &Subject, id: u64) -> BTreeMap<String, Millis> {
        let Ok(rules) = erasures.catalog.rules(scope) else { return BTreeMap::new() };
        let readings = Vec::from_iter(rules.remotes().map(|(name, _)| async move {
            let answer =
                tokio::time::timeout(CLOCK_TIMEOUT, Link { erasures, scope, id }.call(name, Step::Clock)).await;
            Some((name.to_owned(), answer.ok()?.ok()?.now))
        }));
        join_all(readings).await.into_iter().flatten().collect()
    }

    fn topics(&self, orders: &[Placed]) -> Result<BTreeMap<TopicName, Spanned>, BrokerError> {
        let mut topics = BTreeMap::<TopicName, Spanned>::new();
        for Placed { order, .. } in
            orders.iter().filter(|it| it.order.view_of.is_none() && it.order.end.segment < u64::MAX)
        {
            let topic = topics.entry(order.topic.parse()?).or_default();
            topic.before = topic.before.max(order.before.into());
            topic.receivers.extend(order.receivers.iter().cloned());
            topic.senders.extend(order.senders.iter().map(|sender| (sender.cluster.clone(), sender.place.into())));
        }
        for (name, topic) in &mut topics {
            topic.remotes = self.link.erasures.catalog.rules(&Subject::Topic(name.clone()))?.remote_names();
        }
        Ok(topics)
    }

    /// The bounds that are known in a topic, but for that of `cluster`. An erasure of ids needs none.
    fn bounds_for(&self, job: &Job, cluster: &str, name: &TopicName, own: Position) -> Vec<(String, Position)> {
        let others = self.clusters.iter().filter_map(|(other, it)| Some((other.clone(), it.topics.get(name)?.0?)));
        let all = others.chain([(self.link.erasures.config.cluster_name.clone(), own)]);
        all.filter(|(other, _)| other != cluster && job.targets.is_empty()).collect()
    }

    /// Tells every cluster what is new to it. Returns whether there was nothing.
    async fn spread(&mut self, job: &Job, receipt: &ErasureReceipt, topics: &BTreeMap<TopicName, Spanned>) -> bool {
        let (link, mut work) = (self.link, Vec::new());
        for (cluster, progress) in
            self.clusters.iter().filter(|(_, it)| !matches!(it.trouble, Some(Trouble::OutOfReach(_))))
        {
            let mut steps = Vec::new();
            for (name, topic) in topics.iter().filter(|(_, topic)| topic.remotes.contains(cluster)) {
                let sources = self.bounds_for(job, cluster, name, topic.before);
                if progress.topics.get(name).is_none_or(|(_, told)| *told < sources.len()) {
                    steps.push((name.clone(), topic.senders.get(cluster).copied().unwrap_or_default(), sources));
                }
            }
            work.extend((!steps.is_empty() || !progress.has_begun).then(|| (cluster.clone(), steps)));
        }
        let is_quiet = work.is_empty();
        let tell = |(cluster, steps): (String, Vec<TopicStep>)| {
            let mut progress = self.clusters.remove(&cluster).unwrap_or_default();
            async move {
                progress.trouble =
                    if progress.has_begun { None } else { link.begin(&cluster, job, receipt).await.err() };
                let name = cluster.as_str();
                let calls = Vec::from_iter(steps.into_iter().filter(|_| progress.trouble.is_none()).map(
                    |(topic, at_least, sources)| async move {
                        let told = sources.len();
                        let answer = link.call(name, Step::Topic { topic: topic.to_string(), at_least, sources }).await;
                        answer.map(|answer| (topic, (answer.before, told)))
                    },
                ));
                for answer in stream::iter(calls).buffer_unordered(TOPICS_AT_ONCE).collect::<Vec<_>>().await {
                    progress.topics.extend(answer.map_err(|trouble| progress.trouble = Some(trouble)));
                }
                progress.has_begun = progress.trouble.is_none();
                if matches!(progress.trouble, Some(Trouble::Forgotten)) {
                    progress.topics.clear();
                }
                (cluster, progress)
            }
        };
        let calls = Vec::from_iter(work.into_iter().map(tell));
        self.clusters.extend(join_all(calls).await);
        is_quiet
    }

    async fn place_here(&mut self, job: &Job, topics: &BTreeMap<TopicName, Spanned>) -> Result<(), BrokerError> {
        let (Erasures { placer, config, .. }, mut outcome) = (self.link.erasures, Ok(()));
        for (name, topic) in topics {
            let bounds = self.bounds_for(job, &config.cluster_name, name, topic.before);
            if bounds.len() > self.placed.get(name).copied().unwrap_or(0) {
                let sources = bounds.into_iter().map(|(cluster, place)| ClusterPlace { cluster, place: place.into() });
                let terms = Terms { sources: sources.collect(), ..job.terms(self.link.id) };
                match placer.place_all(&Subject::Topic(name.clone()), &terms, &mut BTreeSet::new()).await {
                    Ok(()) => drop(self.placed.insert(name.clone(), terms.sources.len())),
                    failed => outcome = failed,
                }
            }
        }
        outcome
    }

    /// Takes the next steps, and writes how the other clusters stand. Returns whether all have ended.
    pub(super) async fn go_on(
        &mut self,
        job: &Job,
        receipt: &mut ErasureReceipt,
        orders: &[Placed],
    ) -> Result<bool, BrokerError> {
        let topics = self.topics(orders)?;
        let (mut spanned, mut former) = (self.link.clusters_of_scope()?, BTreeSet::new());
        for Spanned { senders, receivers, remotes, .. } in topics.values() {
            former
                .extend(senders.keys().chain(receivers).filter(|it| !remotes.contains(*it) && !spanned.contains(*it)));
        }
        let note_of = |cluster| format!("cluster {cluster}, which has shared messages and is not replicated to now");
        receipt.out_of_reach.extend(former.into_iter().map(note_of));
        spanned.extend(topics.values().flat_map(|topic| topic.remotes.clone()));
        if job.is_relayed {
            return self.collect(job, receipt, &spanned).await;
        }
        let listed = receipt.holders.iter().filter(|it| it.kind == HolderKind::Cluster).map(|it| &it.name);
        for cluster in listed.chain(&spanned) {
            let progress = self.clusters.entry(cluster.clone()).or_default();
            if !spanned.contains(cluster) {
                progress.trouble = Some(Trouble::OutOfReach("it is no longer replicated to".into()));
            }
        }
        let mut is_quiet = self.spread(job, receipt, &topics).await;
        if self.clusters.values().all(|it| !matches!(it.trouble, Some(Trouble::Passing(_)))) {
            is_quiet = is_quiet || self.spread(job, receipt, &topics).await;
        }
        let (mut told, mut untold) = (Vec::new(), BTreeMap::new());
        for (cluster, progress) in &self.clusters {
            let problem = progress.trouble.clone().map(Trouble::into_words);
            note(receipt, HolderKind::Cluster, cluster, Err(problem));
            match &progress.trouble {
                Some(Trouble::OutOfReach(why)) => drop(untold.insert(cluster.clone(), why.clone())),
                _ => told.push(cluster.clone()),
            }
        }
        self.place_here(job, &topics).await?;
        if is_quiet && job.is_placed && !self.clusters.is_empty() {
            let finish = |job: &mut Job| (job.is_relayed, job.told, job.untold) = (true, told.clone(), untold.clone());
            self.link.erasures.jobs.change(self.link.id, finish).await?;
        }
        Ok(self.clusters.is_empty())
    }

    async fn collect(
        &mut self,
        job: &Job,
        receipt: &mut ErasureReceipt,
        spanned: &BTreeSet<String>,
    ) -> Result<bool, BrokerError> {
        let (link, mut untold, mut is_done) = (self.link, job.untold.clone(), true);
        let whole = link.clusters_of_scope()?;
        let calls = Vec::from_iter(job.told.iter().map(|cluster| {
            let end = Step::End { is_whole: whole.contains(cluster) };
            async move { (cluster, link.call(cluster, end).await) }
        }));
        for (cluster, answer) in join_all(calls).await {
            let word = match answer.map(|answer| answer.receipt.unwrap_or_default()) {
                Ok(theirs) if theirs.state.has_ended() => {
                    receipt
                        .out_of_reach
                        .extend(theirs.out_of_reach.iter().map(|what| format!("in cluster {cluster}: {what}")));
                    Ok(link.erasures.context.now())
                }
                Ok(theirs) => {
                    let of_holder =
                        theirs.holders.iter().find_map(|it| Some(format!("{it}: {}", it.problem.as_ref()?)));
                    Err(theirs.problem.or(of_holder))
                }
                Err(Trouble::Passing(why)) if spanned.contains(cluster) => Err(Some(why)),
                Err(Trouble::Forgotten) => {
                    self.clusters.remove(cluster);
                    link.erasures.jobs.change(link.id, |job| job.is_relayed = false).await?;
                    Err(Some(Trouble::Forgotten.into_words()))
                }
                Err(Trouble::Passing(why) | Trouble::OutOfReach(why)) => {
                    untold.insert(cluster.clone(), why);
                    continue;
                }
            };
            is_done &= word.is_ok();
            note(receipt, HolderKind::Cluster, cluster, word);
        }
        for (cluster, why) in untold {
            receipt.out_of_reach.push(format!("cluster {cluster}: {why}"));
            note(receipt, HolderKind::Cluster, &cluster, Err(Some(why)));
        }
        Ok(is_done)
    }
}
