//! Keeps a subscription within its dispatch rates and its share of memory.

use geminga_ledger::{Cursor, ManagedLog};

use super::Subscription;
use super::dispatch::WritableWaiters;
use crate::topic::limits::Limits;
use crate::topic::meters::Count;
use crate::topic::rates::Bucket;

/// About what one element of a tree takes.
const NOTE_BYTES: usize = 48;
/// What a subscription may track however scarce memory is.
const NOTES_MIN: usize = 256;

/// The topic's dispatch rate, which its subscriptions draw on in turn.
#[derive(Default)]
pub(super) struct SharedRate {
    pub(super) bucket: Option<Bucket>,
    pub(super) last_served: Option<String>,
}

impl Subscription {
    pub(in crate::topic) fn follow_limits(&mut self, limits: Limits) {
        self.limits = limits;
        Bucket::follow(&mut self.bucket, limits.subscription_rate);
    }

    /// Dispatches as far as the rates and the memory allow.
    pub(super) fn serve(
        &mut self,
        name: &str,
        shared: &mut SharedRate,
        log: &mut ManagedLog,
        waiters: &mut WritableWaiters,
        out: &mut Count,
    ) {
        let (before, mut allowed) = (self.out, Count { messages: u64::MAX, bytes: u64::MAX });
        for Count { messages, bytes } in self.bucket.iter_mut().chain(&mut shared.bucket).map(Bucket::allowance) {
            allowed.messages = allowed.messages.min(before.messages.saturating_add(messages));
            allowed.bytes = allowed.bytes.min(before.bytes.saturating_add(bytes));
        }
        self.out_max = allowed;
        self.notes_max = ((self.charge.bytes() + self.charge.room()) / NOTE_BYTES).max(NOTES_MIN);
        let spare = self.charge.share().free().saturating_sub(self.charge.share().limit() / 8);
        self.urgent_notes_max = ((self.charge.bytes() + spare) / NOTE_BYTES).max(self.notes_max);
        self.redelivery_notes = log.cursor(self.cursor).map_or(0, |cursor| cursor.redeliveries().len());
        self.dispatch(log, waiters, out);
        self.pay_for_notes();

        let spent = Count { messages: self.out.messages - before.messages, bytes: self.out.bytes - before.bytes };
        if spent.bytes > 0 && (shared.bucket.is_some() || !waiters.is_empty()) {
            shared.last_served = Some(name.into());
        }
        for bucket in self.bucket.iter_mut().chain(&mut shared.bucket) {
            bucket.spend(spent);
            bucket.wait().into_iter().for_each(|wait| log.wake_within(wait));
        }
    }

    pub(super) fn is_within_rates(&self) -> bool {
        self.out.messages < self.out_max.messages && self.out.bytes < self.out_max.bytes
    }

    /// Whether it may take on an entry that is not out or queued. Only a shared subscription tracks any.
    pub(super) fn may_take(&self, cursor: &Cursor, sequence: u64) -> bool {
        // Counts of redeliveries outlast the consumers, and only go once their entries have been delivered.
        let has_room = || self.has_room_for_notes() || cursor.redeliveries().contains_key(&sequence);
        !self.is_shared() || (self.unacked_messages < self.limits.unacked_per_subscription && has_room())
    }

    pub(super) fn has_room_for_notes(&self) -> bool {
        self.notes() < self.notes_max
    }

    pub(super) fn has_room_for_urgent_notes(&self) -> bool {
        self.notes() < self.urgent_notes_max
    }

    fn notes(&self) -> usize {
        let parked = self.router.as_ref().map_or(0, |router| router.waiting_count());
        let of_view = self.view_pass.as_ref().map_or(0, |pass| pass.outstanding_count());
        self.leases.len()
            + self.returned.len()
            + self.redelivery_notes
            + 2 * (parked + of_view)
            + self.delays.bytes() / NOTE_BYTES
    }

    pub(super) fn pay_for_notes(&mut self) {
        self.charge.cover(self.notes() * NOTE_BYTES);
    }
}
