//! Carries out an erasure that another cluster has ordered. It gets a job and a receipt here too, under the same id.

use std::collections::BTreeSet;

use geminga_ledger::erasure::{ClusterPlace, HashedKeys, Target};
use geminga_ledger::policy::Subject;
use geminga_wire::admin::ErasureReceipt;
use geminga_wire::clock::Millis;
use geminga_wire::{NamespaceName, Position, StoredId, TopicName, check_cluster_name};
use serde::{Deserialize, Serialize};

use super::Erasures;
use super::job::{Job, parse_scope};
use super::placement::Terms;
use crate::base::BrokerError;

const SOURCES_MAX: usize = 64;

/// What the cluster that has ordered an erasure says, in this order. Each can be repeated.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step {
    Clock,
    /// `bound` is by this cluster's clock. The salt and the hashes are in hex.
    Begin {
        cluster: String,
        scope: String,
        bound: Millis,
        salt: String,
        hashes: String,
        ids: Vec<StoredId>,
        named: Vec<Named>,
    },
    /// `sources` are the other clusters' bounds, as far as they are known.
    Topic {
        topic: String,
        at_least: Position,
        sources: Vec<(String, Position)>,
    },
    /// It has named every topic and bound. With `is_whole`, the other topics of the scope are meant too.
    End {
        is_whole: bool,
    },
}

/// A message as every cluster knows it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Named {
    pub(super) cluster: String,
    pub(super) position: Position,
    pub(super) index: u32,
    /// As text, since JSON's numbers cannot hold it.
    pub(super) chunked_message: String,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub(super) now: Millis,
    /// The topic's bound here, if it has a log.
    pub(super) before: Option<Position>,
    pub(super) receipt: Option<ErasureReceipt>,
}

impl Named {
    fn into_target(self, here: &str) -> Target {
        let Self { cluster, position, index, chunked_message } = self;
        Target {
            place: (cluster == here).then_some(position.into()),
            index,
            chunked_message: chunked_message.parse().unwrap_or(0),
            source: Some(ClusterPlace { cluster, place: position.into() }),
            ..Target::default()
        }
    }
}

/// The caller is an admin of `namespace`, and so reaches nothing outside it.
pub(crate) async fn take_step(
    erasures: &Erasures,
    (namespace, id): (&NamespaceName, u64),
    step: Step,
    role: Option<&str>,
) -> Result<Answer, BrokerError> {
    let Erasures { context, jobs, receipts, placer, config, .. } = erasures;
    let within = |name: &str| {
        let scope = parse_scope(name).filter(|scope| scope.namespace() == Some(namespace));
        scope.ok_or_else(|| BrokerError::invalid(format!("{name:?} is not in {namespace}")))
    };
    let mut answer = Answer { now: context.now(), ..Answer::default() };
    if matches!(step, Step::Clock) {
        return Ok(answer);
    }
    let known = match receipts.get(id).await {
        Err(error) if error.status() == 404 => None,
        found => Some(found?),
    };
    if known.as_ref().is_some_and(|known| known.ordered_in.is_none() || within(&known.scope).is_err()) {
        return Err(BrokerError::Conflict("another erasure here has this id".into()));
    }
    match step {
        Step::Begin { cluster, scope, bound, salt, hashes, ids, named } if known.is_none() => {
            check_cluster_name(&cluster)?;
            let keys = hex::decode(salt)
                .and_then(|salt| Ok(HashedKeys { salt: salt.into(), hashes: hex::decode(hashes)?.into() }));
            let keys = keys
                .ok()
                .filter(|keys| keys.is_sound() && super::is_within_limits(keys.count(), ids.len().max(named.len())));
            let keys = keys.ok_or_else(|| BrokerError::invalid("the keys are malformed, or too many"))?;
            let targets = named.into_iter().map(|it| it.into_target(&config.cluster_name)).collect();
            let job = Job {
                bound: bound.min(answer.now),
                targets,
                ordered_in: Some(cluster),
                ..Job::new(&within(&scope)?, answer.now)
            };
            jobs.begin(id, &job, &keys, ids, role).await?;
        }
        Step::Clock | Step::Begin { .. } => {}
        // Metadata has gone back, so the other cluster begins again.
        _ if known.is_none() => {
            return Err(BrokerError::WithStatus { status: 410, reason: "the erasure has not begun here".into() });
        }
        Step::Topic { topic, at_least, sources } => {
            let (scope, name) = (within(&topic)?, topic.parse::<TopicName>()?);
            if sources.len() > SOURCES_MAX || !name.is_persistent() {
                return Err(BrokerError::invalid("it names too many clusters, or a topic that stores nothing"));
            } else if let Some((job, _)) = jobs.read(id).await?.filter(|(job, _)| !job.is_placed) {
                let sources = sources.into_iter().map(|(cluster, place)| ClusterPlace { cluster, place: place.into() });
                let terms = Terms { at_least, sources: sources.collect(), ..job.terms(id) };
                placer.place_all(&scope, &terms, &mut BTreeSet::new()).await?;
            }
            for log in placer.logs_in(&Subject::Topic(name)).await?.iter().filter(|log| !log.is_view()) {
                let orders = context.erasures().placed_by(id, Some(log.log))?;
                answer.before = answer.before.max(orders.first().map(|first| first.order.before.into()));
            }
        }
        Step::End { is_whole } => {
            if let Some((job, _)) = jobs.read(id).await?.filter(|(job, _)| is_whole && !job.is_placed) {
                placer.place_all(&job.scope()?, &job.terms(id), &mut BTreeSet::new()).await?;
            }
            jobs.change(id, |job| job.is_placed = true).await?;
            answer.receipt = Some(receipts.get(id).await?);
        }
    }
    Ok(answer)
}
