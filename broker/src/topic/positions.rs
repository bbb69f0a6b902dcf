//! What other clusters, and imports, say of this topic's subscriptions.

use std::collections::BTreeMap;

use geminga_ledger::{Blocked, Cumulative, CursorId, SourceSearch, Ticket};
use geminga_wire::Position;
use geminga_wire::admin::Target;
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::pulsar::acks::{AckList, AckSet, Origin};
use geminga_wire::pulsar::commands::ShareAcks;
use geminga_wire::pulsar::markers::{ClusterPosition, Marker, SnapshotResponse, SubscriptionUpdate};

use super::{JobError, Topic};
use crate::base::BrokerError;
use crate::catalog::format;

/// Pulsar counts its ledgers from 0, and Geminga's segments follow the clock.
const PULSAR_LEDGERS_END: u64 = 1 << 40;

/// A [`ShareAcks`], in this cluster's terms.
#[derive(Clone)]
pub(crate) struct SharedAcks {
    subscription: String,
    acks: AckSet,
    start: Option<AckSet>,
    is_imported: bool,
    reset_to: Option<Position>,
    is_final: bool,
    search: Option<SourceSearch>,
}

fn find_or_make(topic: &mut Topic, name: &str) -> Result<CursorId, JobError> {
    if !topic.subscriptions.contains_key(name) {
        topic.create_subscription(name, Target::Earliest, &BTreeMap::new())?;
    }
    Ok(topic.subscription(name)?.cursor())
}

fn check_replicable(topic: &mut Topic, name: &str) -> Result<(), JobError> {
    format::require(topic.log.rules()?, "a replicated subscription")?;
    if topic.log.is_volatile() || topic.subscriptions.get(name).is_some_and(|found| !found.is_durable()) {
        return Err(BrokerError::NotAllowed("only a durable subscription can be replicated".into()).into());
    }
    Ok(())
}

/// Another cluster's subscription of the same name may be another application's.
fn check_not_independent(topic: &Topic, name: &str) -> Result<(), JobError> {
    let cursor = topic.subscriptions.get(name).and_then(|found| topic.log.cursor(found.cursor()));
    if cursor.is_some_and(|cursor| cursor.has_had_consumer() && !cursor.is_replicated()) {
        let how = "`geminga topics set-replicated-subscription-status --enable` there joins the two";
        return Err(
            BrokerError::NotAllowed(format!("its {name:?} has had consumers, and is not replicated; {how}")).into()
        );
    }
    Ok(())
}

pub(crate) fn set_replicated(topic: &mut Topic, name: &str, is_replicated: bool) -> Result<Ticket, JobError> {
    let id = topic.subscription(name)?.cursor();
    if is_replicated {
        check_replicable(topic, name)?;
    }
    topic.log.positions().set_replicated(id, is_replicated);
    Ok(topic.ticket_for(id))
}

impl SharedAcks {
    pub(crate) fn new(command: ShareAcks, this_cluster: &str) -> Self {
        let (is_imported, is_final) = (command.is_imported(), command.is_final());
        let own = |list: AckList| list.renamed(Origin::of(this_cluster), Origin::HERE).to_set();
        Self {
            subscription: command.subscription,
            acks: own(command.acks),
            start: command.start.map(own),
            is_imported,
            is_final,
            reset_to: command.reset_to.and_then(|id| id.start()),
            search: None,
        }
    }

    pub(crate) fn apply(&mut self, topic: &mut Topic) -> Result<Ticket, JobError> {
        let name = &self.subscription;
        check_replicable(topic, name)?;
        topic.stay_for_admin();
        topic.check_import(self.is_imported)?;
        if !self.is_imported {
            check_not_independent(topic, name)?;
        }
        let is_new = !topic.subscriptions.contains_key(name);
        if is_new && self.start.is_none() && !self.is_imported {
            return Err(BrokerError::NoSubscription(name.clone()).into());
        }
        let id = find_or_make(topic, name)?;
        let imported = topic.log.imported().filter(|last| topic.log.writer().may_import(last.origin));
        let may_reset = self.is_final || topic.log.cursor(id).is_some_and(|cursor| !cursor.has_had_consumer());
        if let Some((position, last)) = self.reset_to.zip(imported).filter(|_| self.is_imported && may_reset) {
            let search = self.search.get_or_insert_with(|| SourceSearch::new(last.origin.at(position)));
            topic.log.positions().reset_imported(id, search)?;
        }
        let mut positions = topic.log.positions();
        if let Some(start) = &self.start {
            positions.set_replicated(id, true);
            if is_new {
                positions.receive(id, start, false);
            }
        }
        positions.receive(id, &self.acks, !self.is_imported);
        Ok(topic.ticket_for(id))
    }
}

/// Pulsar's updates that are being applied, or were last, by subscription and cluster.
#[derive(Default)]
pub(super) struct Updates(BTreeMap<(String, String), Update>);

struct Update {
    cumulative: Cumulative,
    is_done: bool,
}

/// Acts on the markers that other clusters' replicators have sent.
pub(super) fn take_markers(topic: &mut Topic) {
    for (cluster, marker) in topic.producers.take_markers() {
        match marker {
            Marker::Request(request) => {
                // The replicator fills in the position, once it has sent all before it.
                let last = ClusterPosition {
                    cluster: topic.services.config.cluster_name.clone(),
                    id: MessageIdData::earliest(),
                };
                let (response, tip) = (SnapshotResponse { snapshot_id: request.snapshot_id, last }, topic.log.tip());
                if let Some(replicator) = topic.replicators.get_mut(&cluster) {
                    replicator.queue_marker(tip.sequence, Marker::Response(response));
                }
            }
            Marker::Response(response) => topic.snapshots.take_response(&cluster, response, &topic.log),
            Marker::Update(update) => note_update(topic, cluster, update),
        }
    }
    if !topic.updates.0.is_empty() {
        let mut updates = std::mem::take(&mut topic.updates.0);
        updates.retain(|(name, _), update| {
            if !update.is_done {
                match apply_update(topic, name, &mut update.cumulative) {
                    Err(JobError::Wait) => return true,
                    Err(JobError::Failed(error)) if topic.services.context.may_log() => {
                        tracing::warn!(topic = %topic.log.topic(), name, %error, "a Pulsar's position is not taken");
                    }
                    _ => {}
                }
                update.is_done = true;
            }
            topic.subscriptions.contains_key(name)
        });
        topic.updates.0 = updates;
    }
}

fn note_update(topic: &mut Topic, cluster: String, SubscriptionUpdate { subscription, positions }: SubscriptionUpdate) {
    let (own, others): (Vec<_>, Vec<_>) =
        positions.iter().partition(|it| it.cluster == topic.services.config.cluster_name);
    let Some(through) = own.first().map(|own| own.id.position().unwrap_or_default()) else { return };
    let origins =
        std::iter::once(&cluster).chain(others.iter().map(|it| &it.cluster)).map(|it| Origin::of(it)).collect();
    let replicator = topic.replicators.get(&cluster).and_then(|one| topic.log.cursor(one.of.cursor));
    let (sent_from, key) = (replicator.and_then(|cursor| cursor.proved_from()), (subscription, cluster));
    // What an earlier update has left out is not looked at again.
    let next = topic.updates.0.get(&key).map_or(0, |earlier| earlier.cumulative.next);
    topic
        .updates
        .0
        .insert(key, Update { cumulative: Cumulative { through, origins, sent_from, next }, is_done: false });
}

fn apply_update(topic: &mut Topic, name: &str, update: &mut Cumulative) -> Result<(), JobError> {
    check_replicable(topic, name)?;
    check_not_independent(topic, name)?;
    let is_new = !topic.subscriptions.contains_key(name);
    let id = find_or_make(topic, name)?;
    if is_new {
        update.next = 0;
        topic.log.positions().set_replicated(id, true);
    }
    Ok(topic.log.positions().receive_cumulative(id, update)?)
}

/// A reader that comes from Pulsar names its place there.
pub(super) fn localized(topic: &mut Topic, target: Target) -> Result<Target, Blocked> {
    let (Target::At(position), Some(last)) = (target, topic.log.imported()) else { return Ok(target) };
    if position.segment >= PULSAR_LEDGERS_END || topic.log.id() < PULSAR_LEDGERS_END {
        return Ok(target);
    }
    let oldest = topic.log.position_of(topic.log.fence().sequence + 1);
    Ok(match topic.log.positions().find(&mut SourceSearch::new(last.origin.at(position)))? {
        // It lies before all that is here, which may be a gap.
        Some((found, key)) if Some(found) == oldest && key.position != position => target,
        Some((found, _)) => Target::At(found),
        None if position > last.position => {
            topic.log.position_of(last.sequence).map_or(target, |it| Target::At(it.next()))
        }
        None => target,
    })
}

/// Where the entry is that has `position` in `cluster`, or by default in the source of the topic's import.
pub(crate) fn translate_id(
    topic: &mut Topic,
    cluster: Option<&str>,
    position: Position,
    search: &mut Option<SourceSearch>,
) -> Result<Position, JobError> {
    let missing = |reason: String| BrokerError::WithStatus { status: 404, reason };
    let origin = cluster.map(Origin::of).or(topic.log.imported().map(|last| last.origin));
    let origin = origin.ok_or_else(|| missing("nothing was imported into the topic; name the id's cluster".into()))?;
    let found = topic.log.positions().find(search.get_or_insert_with(|| SourceSearch::new(origin.at(position))))?;
    Ok(match found {
        Some((found, key)) if key.position == position => Ok(found),
        Some((next, key)) => Err(missing(format!(
            "no message here came from {position}; the next came from {}, and is {next}",
            key.position
        ))),
        None => Err(missing(format!("no message here came from {position}, or from a later position"))),
    }?)
}
