//! What operators do to a topic. Each is previewed and carried out from the same steps.

use std::collections::BTreeSet;

use geminga_ledger::gate::{Order, Permit};
use geminga_ledger::policy::{PolicyRecord, Rules};
use geminga_ledger::{
    COMPACTION, CursorId, Cut, DeletionBar, OffloadOrder, ProposedChange, Remedy, Single, SingleRefusal, Step, Ticket,
};
use geminga_wire::admin::console::Layout;
use geminga_wire::admin::{Cause, Level, PolicyChange, Replay, Target, TopicAction, TopicPreview};
use geminga_wire::pulsar::MessageIdData;
use geminga_wire::pulsar::replica::REPLICATOR_PREFIX;
use geminga_wire::{Position, StoredId};

use super::remedies::command_for;
use super::subscription::partition_of;
use super::{Ending, JobError, Topic};
use crate::base::BrokerError;

impl Topic {
    /// A subscription, a reader or a replicator.
    fn skippable(&mut self, name: &str) -> Result<CursorId, BrokerError> {
        let replicator =
            self.log.replications().find(|(cluster, _)| Some(*cluster) == name.strip_prefix(REPLICATOR_PREFIX));
        replicator.map(|(_, of)| of.cursor).map_or_else(|| Ok(self.subscription(name)?.cursor()), Ok)
    }

    /// A reader would go on after the one message, and miss those before it.
    fn durable_cursor(&mut self, name: &str) -> Result<CursorId, BrokerError> {
        let reader = || BrokerError::Precondition(format!("{name:?} is a reader, which acknowledges nothing"));
        Some(self.subscription(name)?).filter(|found| found.is_durable()).map(|found| found.cursor()).ok_or_else(reader)
    }

    /// Every subscription, or the named one, which may also be a reader.
    fn cursors_named(&mut self, name: Option<&String>) -> Result<Vec<CursorId>, BrokerError> {
        match name {
            Some(name) => Ok(vec![self.skippable(name)?]),
            None => Ok(self.subscriptions.values().filter(|one| one.is_durable()).map(|one| one.cursor()).collect()),
        }
    }

    pub(super) fn check_unheld(&self) -> Result<(), BrokerError> {
        match self.log.gate().order() {
            Err(bar @ DeletionBar::Held(_)) => Err(bar.into()),
            _ => Ok(()),
        }
    }

    /// What the action deletes.
    fn cuts_of(&mut self, action: &TopicAction) -> Result<Vec<Cut>, JobError> {
        Ok(match action {
            TopicAction::Trim { before } => {
                self.log.await_view()?;
                vec![Cut::Log(self.log.cut_before(*before)?, Cause::Trim)]
            }
            TopicAction::TrimCompacted { before } => {
                let in_view = self.log.cut_view_before(*before)?.map(Cut::View);
                in_view.into_iter().chain([Cut::Log(self.log.cut_before(*before)?, Cause::Trim)]).collect()
            }
            TopicAction::Delete { force: false } if self.has_clients() => {
                let topic = self.log.topic();
                return Err(BrokerError::Precondition(format!(
                    "topic {topic} has producers or consumers; close them, or force it"
                ))
                .into());
            }
            TopicAction::Delete { .. } => vec![Cut::Log(self.log.committed(), Cause::TopicDeleted)],
            _ => Vec::new(),
        })
    }

    /// What the action does to cursors.
    fn steps_of(&mut self, action: &TopicAction) -> Result<Vec<Step>, JobError> {
        // What an open transaction holds back is nobody's backlog yet.
        let end = self.log.readable_end();
        let skip_all = |cursors: Vec<CursorId>, through| {
            cursors.into_iter().map(|cursor| Step::Skip(cursor, end.earlier(through))).collect()
        };
        Ok(match action {
            TopicAction::Skip { subscription, entries } => {
                let cursor = self.skippable(subscription)?;
                skip_all(vec![cursor], self.log.reader().stamp_of_nth_unacked(cursor, *entries)?)
            }
            TopicAction::Acknowledge { subscription, id, whole_batch } => {
                let cursor = self.durable_cursor(subscription)?;
                let single =
                    Single::find(&mut self.log, cursor, *id, *whole_batch)?.map_err(|refusal| match refusal {
                        SingleRefusal::Missing(_) => BrokerError::not_found(refusal.to_string()),
                        _ => BrokerError::Precondition(refusal.to_string()),
                    })?;
                Vec::from_iter(single.map(Step::SkipOne))
            }
            TopicAction::Expire { subscription, before } => {
                skip_all(self.cursors_named(subscription.as_ref())?, self.log.reader().stamp_before(*before)?)
            }
            TopicAction::ClearBacklog { subscription } => {
                skip_all(self.cursors_named(subscription.as_ref())?, self.log.reader().stamp_before(Target::Latest)?)
            }
            TopicAction::ResetCursor { subscription, to } => {
                vec![Step::Reset(self.subscription(subscription)?.cursor(), self.log.reader().start_before(*to)?)]
            }
            TopicAction::Unsubscribe { subscription: name, force } => match self.subscription(name)? {
                found if found.has_consumers() && !force => {
                    return Err(BrokerError::Precondition(format!(
                        "subscription {name:?} has consumers; close them, or force it"
                    ))
                    .into());
                }
                found => vec![Step::Unsubscribe(found.cursor())],
            },
            TopicAction::Trim { .. } | TopicAction::TrimCompacted { .. } | TopicAction::Delete { .. } => Vec::new(),
        })
    }

    /// Returns what the action drops, and the tickets for its changes. A deletion is over when the topic's task is.
    ///
    /// Nothing stored is deleted without a `permit`.
    pub(crate) fn act(
        &mut self,
        action: &TopicAction,
        is_dry_run: bool,
        role: &Option<String>,
        permit: Option<Permit<Order>>,
    ) -> Result<(TopicPreview, Vec<Ticket>), JobError> {
        self.stay_for_admin();
        if matches!(action, TopicAction::Unsubscribe { subscription, .. } if subscription == COMPACTION)
            && self.log.is_compacted()
        {
            return self.end_compaction(is_dry_run, permit);
        }
        let proposal =
            ProposedChange { steps: self.steps_of(action)?, cuts: self.cuts_of(action)?, ..ProposedChange::default() };
        let in_view = match action {
            TopicAction::ResetCursor { to, .. } => self.log.view().start(*to)?,
            _ => None,
        };
        if !proposal.cuts.is_empty() && !self.log.is_volatile() {
            // Its own rules may lag behind those that gave the permit, or be ahead of them.
            self.reread_policies();
            self.check_unheld()?;
        }
        let preview = self.preview(&proposal, is_dry_run)?;
        if is_dry_run {
            return Ok((preview, Vec::new()));
        }
        if permit.is_none() && !proposal.cuts.is_empty() && !self.log.is_volatile() {
            return Err(BrokerError::NotAllowed("the deletion has not been permitted".into()).into());
        }
        tracing::info!(topic = %self.log.topic(), ?action, role, "an operator acts");
        match action {
            TopicAction::Delete { .. } => {
                self.deleted_by.clone_from(role);
                self.decided_under = None;
                self.deletion_permit = self.deletion_permit.or(permit);
                self.end(Ending::Delete);
                return Ok((preview, Vec::new()));
            }
            TopicAction::ResetCursor { subscription, .. } => self.restart_consumers(subscription),
            TopicAction::Unsubscribe { subscription, .. } => self.delete_subscription(subscription),
            _ => {}
        }
        let mut tickets = Vec::from_iter(proposal.steps.into_iter().map(|step| self.perform(step)));
        if let TopicAction::Acknowledge { subscription, .. } = action {
            // If it was acknowledged already, that may not be stored yet.
            let cursor = self.durable_cursor(subscription)?;
            tickets.push(self.ticket_for(cursor));
        }
        if let Some(permit) = permit {
            tickets.extend(proposal.cuts.into_iter().map(|cut| self.log.cut(permit, role.clone(), cut)));
        }
        if let TopicAction::ResetCursor { subscription, .. } = action {
            let cursor = self.subscription(subscription)?.cursor();
            self.log.view().set_place(cursor, in_view);
        }
        Ok((preview, tickets))
    }

    fn perform(&mut self, step: Step) -> Ticket {
        let ticket = self.log.perform(step.clone());
        if let Step::SkipOne(single) | Step::Consume(single) = &step {
            let concerned = self.subscriptions.values_mut().find(|one| one.cursor() == single.cursor());
            concerned.into_iter().for_each(|one| one.follow_single(single, &mut self.log));
        }
        ticket
    }

    /// For letters that were sent back. Each is taken off `ids` as it is done. Consumers of any subscription but
    /// the replay's own have missed them (R6).
    pub(crate) fn consume(&mut self, name: &str, ids: &mut Vec<StoredId>) -> Result<Ticket, JobError> {
        let cursor = self.durable_cursor(name)?;
        while let Some(id) = ids.last() {
            // One that is refused is gone by now, or somebody else is dealing with it.
            if let Ok(Some(single)) = Single::find(&mut self.log, cursor, *id, false)? {
                self.perform(if name == Replay::SUBSCRIPTION { Step::Consume(single) } else { Step::SkipOne(single) });
            }
            ids.pop();
        }
        self.log.reader().pass_erased_front(cursor)?;
        Ok(self.ticket_for(cursor))
    }

    /// Moves a subscription to a batch's message at `index`, where an entry that is no batch has one message.
    pub(crate) fn reset_into_batch(
        &mut self,
        name: &str,
        position: Position,
        index: u32,
        role: &Option<String>,
    ) -> Result<Ticket, JobError> {
        let (batch, cursor) = (self.header_at(position)?, self.subscription(name)?.cursor());
        self.act(&TopicAction::ResetCursor { subscription: name.into(), to: Target::At(position) }, false, role, None)?;
        if let Some(header) = batch {
            let word = |word: u32| u64::MAX.checked_shl(index.saturating_sub(64 * word)).unwrap_or(0) as i64;
            self.log.cursor_control().skip_part(
                cursor,
                &header,
                &Vec::from_iter((0..header.messages.div_ceil(64)).map(word)),
            );
        }
        Ok(self.log.cursor_control().ticket_for(cursor))
    }

    fn preview(&mut self, proposal: &ProposedChange, is_dry_run: bool) -> Result<TopicPreview, JobError> {
        let mut preview =
            if is_dry_run { self.log.report().dry_run(proposal) } else { self.log.report().preview(proposal) }?;
        if preview.deletes_topic || preview.producer_refusal.is_some() {
            preview.stopped_producers = self.producers.connected().map(|producer| producer.name.to_string()).collect();
        }
        Ok(preview)
    }

    fn end_compaction(
        &mut self,
        is_dry_run: bool,
        permit: Option<Permit<Order>>,
    ) -> Result<(TopicPreview, Vec<Ticket>), JobError> {
        let preview =
            self.preview(&ProposedChange { ends_compaction: true, ..ProposedChange::default() }, is_dry_run)?;
        let busy = || BrokerError::Conflict("a compaction is running; try again once it is over".into());
        let ticket = permit.map(|permit| self.log.end_compaction(permit).ok_or_else(busy)).transpose()?;
        Ok((preview, ticket.into_iter().collect()))
    }

    pub(crate) fn compact(&mut self) -> Result<(), JobError> {
        if self.log.is_volatile() {
            return Err(BrokerError::NotAllowed("a non-persistent topic has nothing to compact".into()).into());
        }
        if self.log.compact() {
            Ok(())
        } else {
            Err(BrokerError::Conflict("a compaction is running already".into()).into())
        }
    }

    /// Applies the policies now, without waiting for their deadlines.
    pub(crate) fn run_policies_now(&mut self) {
        self.log.run_round_now();
    }

    pub(crate) fn offload(&mut self, order: OffloadOrder) -> Result<Ticket, JobError> {
        let busy = || BrokerError::Conflict("an offload is running already".into());
        Ok(self.log.order_offload(order).ok_or_else(busy)?)
    }

    /// Takes no more messages, for good. Returns the last one's id, once all that was sent before is stored.
    pub(crate) fn terminate(&mut self) -> Result<MessageIdData, JobError> {
        if self.log.is_volatile() {
            return Err(BrokerError::NotAllowed("a non-persistent topic cannot be terminated".into()).into());
        }
        self.log.terminate();
        self.producers.dismiss_all();
        if !self.log.has_stopped_writing() {
            return Err(JobError::Wait);
        }
        let last = if self.log.has_ended() { self.log.reader().last_message()? } else { self.log.committed().sequence };
        let last = self.log.position_of(last).map_or(MessageIdData::earliest(), Into::into);
        Ok(MessageIdData { partition: Some(partition_of(self.log.topic())), ..last })
    }

    pub(crate) fn preview_policy(&mut self, level: Level, change: PolicyChange) -> Result<TopicPreview, JobError> {
        self.reread_policies();
        let rules = self.log.rules()?.with_change(level, change);
        let overridden = rules.applied().sources.get(&change.kind()).is_some_and(|source| *source > level);
        Ok(TopicPreview { overridden, ..self.preview(&ProposedChange::under(rules), true)? })
    }

    /// What would happen under the rules that `change` makes of those in force.
    pub(crate) fn preview_rules(
        &mut self,
        change: impl Fn(&Rules) -> Result<Rules, BrokerError>,
    ) -> Result<TopicPreview, JobError> {
        self.reread_policies();
        let rules = change(self.log.rules()?)?;
        // A legal hold has stopped the deletion of its namespace.
        let goes = !rules.is_held() && rules.namespace().is_some_and(PolicyRecord::is_deleting);
        let cuts = Vec::from_iter(goes.then(|| Cut::Log(self.log.committed(), Cause::TopicDeleted)));
        self.preview(&ProposedChange { cuts, ..ProposedChange::under(rules) }, true)
    }

    /// With the part of them that is hidden.
    pub(crate) fn stored_bytes(&mut self) -> Result<(u64, u64), JobError> {
        Ok(self.log.stored_bytes())
    }

    pub(crate) fn preview_remotes(&mut self, remotes: BTreeSet<String>) -> Result<TopicPreview, JobError> {
        self.reread_policies();
        let rules = self.log.rules()?.with_remotes(remotes, self.log.now());
        self.preview(&ProposedChange::under(rules), true)
    }

    pub(crate) fn layout(&mut self, proposed: Option<(Level, PolicyChange)>) -> Result<Layout, JobError> {
        let topic = self.log.topic().clone();
        let word = |remedy: Remedy<'_>| command_for(&topic, remedy);
        let Some((level, change)) = proposed else { return Ok(self.log.report().layout(None, &word)?) };
        let (preview, rules) = (self.preview_policy(level, change)?, self.log.rules()?.with_change(level, change));
        let mut layout = self.log.report().layout(Some(rules), &word)?;
        layout.proposal.iter_mut().for_each(|proposal| proposal.preview.overridden = preview.overridden);
        Ok(layout)
    }
}
