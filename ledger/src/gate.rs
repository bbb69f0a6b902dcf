//! The one gate that everything asks before it hides or destroys stored data (R10).
//!
//! A function that does so takes a [`Permit`], and only the gate makes one. How far policies let the fence go is
//! [`crate::lifecycle::decide`]'s answer, which also serves dry runs and `explain`.
//!
//! | What | Refused under a legal hold | After a restore | Until bookies confirm the metadata |
//! |---|---|---|---|
//! | An order to trim, truncate, delete or erase messages, and the end of a tombstone | Yes | Yes | Yes |
//! | A fence move by the decision | The decision makes none | The restore pauses the policies | Yes |
//! | Releasing hidden bytes for erasure, and writing objects again without erased messages | Yes | Yes | No, since nothing is erased meanwhile |
//! | Erasing released bytes | Yes | No | Yes |
//! | Erasing copies that others have replaced | No | No | Yes |
//! | A fence that holders had adopted before a restore | No | No | No |
//! | Queueing a compacted view or orphans that no topic uses | No, but they are not erased | No | No |
//! | Writing entries off, which only an operator's word allows and which erases nothing | No | No | No |
//!
//! Nothing is hidden either in the seconds after a broker's lease was revoked, in case that broker still runs.
//!
//! Rules may lag. So every write that hides or releases is guarded by them, and whoever erases looks for a hold in
//! metadata once more.

use std::marker::PhantomData;

use tokio::sync::watch;

use crate::DeletionBar;
use crate::policy::Rules;
use crate::rollback::RollbackWatch;

/// The gate's consent to one kind of step.
#[derive(Clone, Copy, Debug)]
pub struct Permit<Step>(PhantomData<Step>);

#[derive(Clone, Copy, Debug)]
pub enum Order {}
#[derive(Clone, Copy, Debug)]
pub(crate) enum MoveFence {}
#[derive(Clone, Copy, Debug)]
pub(crate) enum Release {}
#[derive(Clone, Copy, Debug)]
pub(crate) enum Erase {}
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reclaim {}
#[derive(Clone, Copy, Debug)]
pub(crate) enum Discard {}
#[derive(Clone, Copy, Debug)]
pub(crate) enum WriteOff {}

fn permit_if<Step>(is_allowed: bool) -> Option<Permit<Step>> {
    is_allowed.then_some(Permit(PhantomData))
}

pub struct Gate<'a> {
    rollbacks: &'a RollbackWatch,
    awaits_revoked: &'a watch::Sender<bool>,
    /// `None` if they are unreadable.
    rules: Option<&'a Rules>,
}

impl<'a> Gate<'a> {
    pub(crate) fn new(
        rollbacks: &'a RollbackWatch,
        awaits_revoked: &'a watch::Sender<bool>,
        rules: Option<&'a Rules>,
    ) -> Self {
        Self { rollbacks, awaits_revoked, rules }
    }

    fn follows_restore(&self) -> bool {
        self.rules.is_some_and(Rules::follows_restore)
    }

    /// Metadata that has gone back may have older policies, and forget objects that are needed.
    fn is_confirmed(&self) -> bool {
        self.rollbacks.is_confirmed()
    }

    /// For an operator's order to delete, and for the deletion of an inactive topic.
    pub fn order(&self) -> Result<Permit<Order>, DeletionBar> {
        if let Some(name) = self.rules.and_then(|rules| rules.applied().legal_holds.first()) {
            return Err(DeletionBar::Held(name.clone()));
        } else if self.follows_restore() {
            return Err(DeletionBar::Restored);
        }
        permit_if(self.is_confirmed()).ok_or(DeletionBar::Unconfirmed)
    }

    /// Both of a log's routine permits, from one answer.
    pub(crate) fn upkeep(&self) -> Option<(Permit<MoveFence>, Permit<Erase>)> {
        self.move_fence().zip(permit_if(true))
    }

    pub(crate) fn move_fence(&self) -> Option<Permit<MoveFence>> {
        permit_if(self.is_confirmed() && !*self.awaits_revoked.borrow())
    }

    /// Moving a cursor past an expired entry hides nothing from a revoked broker, which goes by the same TTL.
    pub(crate) fn may_expire(&self) -> bool {
        self.is_confirmed()
    }

    /// The holders have erased up to there, so this only records what has happened.
    pub(crate) fn restore_fence(&self) -> Permit<MoveFence> {
        Permit(PhantomData)
    }

    /// The same.
    pub(crate) fn restore_floor(&self) -> Permit<Release> {
        Permit(PhantomData)
    }

    pub(crate) fn release(&self) -> Option<Permit<Release>> {
        permit_if(!self.follows_restore() && !self.is_held())
    }

    pub(crate) fn is_held(&self) -> bool {
        self.rules.is_some_and(Rules::is_held)
    }

    /// For bytes that have no other copy.
    pub(crate) fn reclaim(&self, _: Permit<Erase>) -> Option<Permit<Reclaim>> {
        permit_if(!self.is_held())
    }

    pub(crate) fn erase(&self) -> Option<Permit<Erase>> {
        permit_if(self.is_confirmed())
    }

    /// This only queues them for erasure.
    pub(crate) fn discard(&self) -> Permit<Discard> {
        Permit(PhantomData)
    }

    pub(crate) fn write_off(&self, operator_accepts_loss: bool) -> Option<Permit<WriteOff>> {
        permit_if(operator_accepts_loss)
    }
}
