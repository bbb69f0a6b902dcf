//! What operators do to a topic. Each is previewed and carried out from the same steps.

use geminga_ledger::{CursorId, Hypothesis, Step, Ticket};
use geminga_wire::admin::{Cause, Level, PolicyChange, Target, TopicAction, TopicPreview};

use super::{Ending, Halt, Topic};
use crate::BrokerError;

impl Topic {
    /// Every subscription, or the named one, which may also be a reader.
    fn cursors_named(&mut self, name: Option<&String>) -> Result<Vec<CursorId>, BrokerError> {
        match name {
            Some(name) => Ok(vec![self.subscription(name)?.cursor]),
            None => Ok(self.subscriptions.values().filter(|one| one.is_durable).map(|one| one.cursor).collect()),
        }
    }

    fn steps_of(&mut self, action: &TopicAction) -> Result<Vec<Step>, Halt> {
        let skip_all =
            |cursors: Vec<CursorId>, through| cursors.into_iter().map(|cursor| Step::Skip(cursor, through)).collect();
        Ok(match action {
            TopicAction::Trim { before } => vec![Step::Trim(self.log.stamp_before(*before)?, Cause::Trim)],
            TopicAction::Skip { subscription, entries } => {
                let cursor = self.subscription(subscription)?.cursor;
                vec![Step::Skip(cursor, self.log.stamp_of_nth_unacked(cursor, *entries)?)]
            }
            TopicAction::Expire { subscription, before } => {
                skip_all(self.cursors_named(subscription.as_ref())?, self.log.stamp_before(*before)?)
            }
            TopicAction::ClearBacklog { subscription } => {
                skip_all(self.cursors_named(subscription.as_ref())?, self.log.stamp_before(Target::Latest)?)
            }
            TopicAction::ResetCursor { subscription, to } => {
                vec![Step::Reset(self.subscription(subscription)?.cursor, self.log.stamp_before(*to)?)]
            }
            TopicAction::Unsubscribe { subscription: name, force } => match self.subscription(name)? {
                found if found.has_consumers() && !force => {
                    return Err(BrokerError::Precondition(format!(
                        "subscription {name:?} has consumers; close them, or force it"
                    ))
                    .into());
                }
                found => vec![Step::Unsubscribe(found.cursor)],
            },
            TopicAction::Delete { force: false } if self.has_clients() => {
                let topic = self.log.topic();
                return Err(BrokerError::Precondition(format!(
                    "topic {topic} has producers or consumers; close them, or force it"
                ))
                .into());
            }
            TopicAction::Delete { .. } => vec![Step::Trim(self.log.end(), Cause::TopicDeleted)],
        })
    }

    /// Returns what the action drops, and the tickets for its changes. A deletion is over when the topic's task is.
    pub(crate) fn act(&mut self, action: &TopicAction, is_dry_run: bool) -> Result<(TopicPreview, Vec<Ticket>), Halt> {
        self.stay_for_admin();
        let hypothesis = Hypothesis { rules: None, steps: self.steps_of(action)? };
        let preview = self.log.preview(&hypothesis)?;
        if is_dry_run {
            return Ok((preview, Vec::new()));
        }
        tracing::info!(topic = %self.log.topic(), ?action, "an operator acts");
        match action {
            TopicAction::Delete { .. } => {
                self.end(Ending::Delete);
                return Ok((preview, Vec::new()));
            }
            TopicAction::ResetCursor { subscription, .. } => self.restart_consumers(subscription),
            TopicAction::Unsubscribe { subscription, .. } => self.delete_subscription(subscription),
            _ => {}
        }
        Ok((preview, hypothesis.steps.into_iter().map(|step| self.log.perform(step)).collect()))
    }

    pub(crate) fn preview_policy(&mut self, level: Level, change: PolicyChange) -> Result<TopicPreview, Halt> {
        self.reread_policies();
        let rules = self.log.rules()?.with_change(level, change);
        let overridden = rules.applied().sources.get(&change.kind()).is_some_and(|source| *source > level);
        Ok(TopicPreview { overridden, ..self.log.preview(&Hypothesis { rules: Some(rules), steps: Vec::new() })? })
    }
}
