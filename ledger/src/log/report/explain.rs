//! Puts the lifecycle decision, and the state of reclaiming, into words.

use std::collections::BTreeSet;

use geminga_wire::Position;
use geminga_wire::admin::{ErasureId, Explanation, Hold, HolderMarks, Marks, TransactionId};
use geminga_wire::clock::Millis;
use geminga_wire::deletion::{HoldReason, OFFLOAD_STORE};
use geminga_wire::policy::{Level, PolicyKind, QuotaAction};
use geminga_wire::pulsar::replica::REPLICATOR_PREFIX;
use geminga_wire::units::counted;
use geminga_wire::units::{SECOND, format_duration, format_size};

use super::Report;
use crate::Amount;
use crate::bookies::bookie_view::BookieInfo;
use crate::log::core::CursorId;
use crate::log::read::Headers;
use crate::log::retention::{UndoWindow, reclaimed_marks};
use crate::policy::Rules;
use crate::records::Mark;
use crate::transaction::id_of;
use crate::{Blocked, DeletionBar, EntryHeader, Stamp, lifecycle};

/// What an operator can do to end a hold on a topic.
#[derive(Clone, Copy, Debug)]
pub enum Remedy<'a> {
    ClearBacklog {
        cursor: &'a str,
    },
    /// On the topic, wherever its retention comes from, so that no other topic loses anything.
    KeepNothing {
        is_hard: bool,
    },
    Compact,
    EndCompaction,
    ResumeDeletion(Level),
    CutOver,
    ConfirmClock,
    TrimBefore(Position),
    ShowLegalHold(&'a str),
    Restore,
    AbortTransaction(TransactionId),
    ShowTransaction(TransactionId),
    ShowErasure(ErasureId),
}

pub(super) type Wording<'a> = &'a dyn Fn(Remedy<'_>) -> String;

pub fn bare_hold(reason: HoldReason, Amount { messages, bytes, .. }: Amount) -> Hold {
    Hold {
        reason,
        name: None,
        messages,
        bytes,
        releases_at: None,
        oldest: None,
        detail: String::new(),
        command: None,
        in_view: false,
    }
}

impl Report<'_> {
    /// `word` puts each remedy into words.
    pub fn explain(&mut self, word: Wording<'_>) -> Result<Explanation, Blocked> {
        let (subscriptions, decision) = self.planner().decide()?;
        let mut held_by = Vec::new();
        for hold in decision.holds.iter().filter(|hold| hold.reason != HoldReason::LegalHold) {
            held_by.push(self.describe(hold, &subscriptions, word)?);
        }
        // The binding reason is the one that holds most. Mostly that is what stops the fence.
        held_by.extend(self.describe_reclaiming(decision.safe));
        held_by.extend(self.describe_undoable(word));
        let (in_view, only_in_view) =
            self.compactor.view_mut().map(|view| view.contents(self.core)).transpose()?.unwrap_or_default();
        held_by.extend(self.describe_view(in_view, only_in_view, word));
        held_by.sort_by_key(|hold| std::cmp::Reverse(hold.bytes));
        held_by.splice(0..0, self.describe_legal_holds(word));
        // These say where the bytes are, and not why they are kept.
        held_by.extend(self.describe_offloading(word));
        held_by.extend(self.describe_erasures(word));
        let holders = reclaimed_marks(self.core).into_iter().map(|(bookie, mark)| {
            // A bookie confirms once it has both stored the fence and erased what lies behind it.
            HolderMarks { bookie: bookie.into(), adopted: mark.sequence, reclaimed: mark.sequence }
        });
        let Amount { messages, bytes, .. } = Amount::between(&self.core.fence(), &self.core.end());
        Ok(Explanation {
            partitions: Vec::new(),
            topic: self.core.topic().to_string(),
            now: self.core.now(),
            messages: messages + only_in_view.messages,
            bytes: bytes + only_in_view.bytes,
            policies: self.core.rules().map(|rules| rules.applied().clone()).unwrap_or_default(),
            marks: Marks {
                end: self.core.end_mark().report(),
                fence: self.core.fence_mark().report(),
                holders: holders.collect(),
            },
            held_by,
        })
    }

    fn describe(
        &mut self,
        hold: &lifecycle::Hold,
        subscriptions: &[CursorId],
        word: Wording<'_>,
    ) -> Result<Hold, Blocked> {
        let first = hold.after.sequence + 1;
        // It is when the offload store is down that an explanation is wanted.
        let EntryHeader { stamp, due, .. } =
            match (self.headers.get(self.core, first), Headers::cold_estimate(self.core, first)) {
                (Err(Blocked::Failed(_)), Some(stamp)) => EntryHeader::at(stamp),
                (header, _) => header?,
            };
        let oldest = self.core.position_of(first).filter(|_| stamp.sequence == first);
        let oldest = oldest.and_then(|position| Mark { stamp, place: position.into() }.report());
        let mut told = Hold { oldest, ..bare_hold(hold.reason, Amount::between(&hold.after, &self.core.end())) };
        let allowances = self.core.context().config().allowances;
        let rules = match self.core.rules_or_error() {
            Ok(rules) => rules,
            Err(error) => return Ok(Hold { detail: format!("nothing is deleted, since {error}"), ..told }),
        };
        let source = |kind| rules.applied().sources.get(&kind).copied().unwrap_or(Level::Namespace);
        let is_hard = rules.applied().values.retention.is_some_and(|retention| retention.hard);
        let keep_nothing = || word(Remedy::KeepNothing { is_hard });
        let stamp = Stamp { time: self.core.clock().appended_at(&stamp), ..stamp };
        let after = |age: Option<Millis>| age.map(|age| stamp.time.saturating_add(age));
        let clear_backlog = |cursor: &str| word(Remedy::ClearBacklog { cursor });
        let age = self.core.now().saturating_sub(stamp.time) / SECOND * SECOND;
        let entry_of = |index: usize| self.cursors.entry(subscriptions[index]).ok_or(Blocked::Wait);
        match hold.reason {
            HoldReason::Replication => {
                let (entry, error) = (entry_of(hold.index)?, self.replicators.error_of(subscriptions[hold.index]));
                let remote = entry.name().strip_prefix(REPLICATOR_PREFIX).unwrap_or_default();
                let state =
                    error.map_or("they are being sent".into(), |error| format!("nothing is sent, since {error}"));
                told.detail = format!(
                    "cluster {remote} has not confirmed them, and the oldest is {} old; {state}",
                    format_duration(age)
                );
                told.releases_at = release_of_subscription(rules, entry.cursor(), stamp.time, due);
                told.name = Some(remote.into());
                told.command = Some(clear_backlog(entry.name()));
            }
            HoldReason::Subscription => {
                let entry = entry_of(hold.index)?;
                told.detail = format!(
                    "subscription {:?} has {} unacknowledged, the oldest {} old, and {} consumer",
                    entry.name(),
                    counted(entry.cursor().unacked_between(&hold.after, &self.core.readable_end()).messages, "message"),
                    format_duration(age),
                    if entry.cursor().idle_since().is_some() { "no" } else { "a" },
                );
                told.releases_at = release_of_subscription(rules, entry.cursor(), stamp.time, due);
                if let Some((wait, oldest)) = due.checked_sub(self.core.now()).zip(oldest) {
                    let wait = format_duration(wait.next_multiple_of(SECOND));
                    told.detail += &format!("; that message, {}, is delayed and falls due in {wait}", oldest.position);
                    told.releases_at = told.releases_at.into_iter().chain([due]).min();
                }
                if entry.cursor().has_peers() {
                    told.detail += "; it is replicated, so a consumer in another cluster can acknowledge them too";
                }
                told.command = Some(clear_backlog(entry.name()));
                if let Some(id) = self.transactions.taker_of(subscriptions[hold.index], first).map(id_of) {
                    told.detail += &format!("; transaction {id} has acknowledged the oldest, and has yet to end");
                    told.command = Some(word(Remedy::ShowTransaction(id)));
                } else if first > self.core.readable_end().sequence {
                    told.detail =
                        format!("subscription {:?} gets them once no transaction holds them back", entry.name());
                    told.command = None;
                }
                told.name = Some(entry.name().into());
            }
            HoldReason::Transaction => {
                let number = self.core.visibility().undecided_through(u64::MAX).next().ok_or(Blocked::Wait)?;
                let (id, terms) = (id_of(number), self.transactions.terms_of(number));
                let owner = terms.and_then(|terms| terms.role.as_ref()).map(|role| format!(" of role {role:?}"));
                told.detail = format!("nobody can read them until transaction {id}{} ends", owner.unwrap_or_default());
                told.releases_at = terms.and_then(|terms| terms.deadline);
                told.command = Some(word(Remedy::AbortTransaction(id)));
                if let Some(left) = told.releases_at.map(|deadline| deadline.saturating_sub(self.core.now())) {
                    told.detail += &format!("; it times out in {}", format_duration(left.next_multiple_of(SECOND)));
                } else if terms.is_some() {
                    told.detail += "; restored metadata has forgotten its outcome, so an operator has to decide";
                    told.command = Some(word(Remedy::ShowTransaction(id)));
                }
                told.name = Some(id.to_string());
            }
            HoldReason::Compaction => {
                told.detail = "they are not in the compacted view yet".into();
                told.command = Some(word(Remedy::Compact));
            }
            HoldReason::Retention => {
                let (level, retention) = (source(PolicyKind::Retention), rules.applied().values.retention);
                told.detail =
                    retention.map(|retention| format!("by the {level}'s retention, {retention}")).unwrap_or_default();
                let cap = rules.applied().retention_cap.into_iter().chain(rules.tenant_cap());
                told.releases_at =
                    after(retention.into_iter().chain(cap).filter_map(|retention| retention.time_ms).min());
                told.name = Some(level.to_string());
                told.command = Some(keep_nothing());
            }
            HoldReason::Grace => {
                let (time, size) = (format_duration(allowances.grace_time), format_size(allowances.grace_bytes));
                told.detail = format!("no retention is set, so the last {time} stay, up to {size}");
                told.releases_at = after(Some(allowances.grace_time));
                told.command = Some(keep_nothing());
            }
            HoldReason::Reader => {
                let reader = self.cursors.readers(self.core).nth(hold.index);
                told.name = reader.map(|(name, ..)| name.into());
                if reader.is_some_and(|(.., holds_all)| holds_all) {
                    told.detail = "a connected reader of the compacted view has not read them, and the view would not \
                                   tell it of deleted keys"
                        .into();
                    told.command = told.name.as_deref().map(clear_backlog);
                } else {
                    let age = format_duration(allowances.reader_hold);
                    told.detail = format!("a connected reader has not read them, and they are under {age} old");
                    told.releases_at = after(Some(allowances.reader_hold));
                }
            }
            HoldReason::ChunkedMessage => {
                told.detail =
                    "a message that begins here is held, or its producer has yet to send its last chunk".into();
            }
            HoldReason::DeletionPaused => {
                let level = source(PolicyKind::DeletionPaused);
                told.detail = format!("deletion is paused for the {level}");
                if rules.follows_restore() {
                    told.detail += ", since its metadata was restored or has gone back, and may have older policies";
                }
                if let Some(cap) = rules.applied().cap_despite_pause {
                    told.detail += &format!(" by a tenant's admin, so the namespace's cap still applies: {cap}");
                    told.releases_at = after(cap.time_ms);
                }
                told.name = Some(level.to_string());
                told.command = Some(word(Remedy::ResumeDeletion(level)));
                if rules.is_importing() {
                    told.detail = "an import is filling the topic, and deletion is paused until the cut-over".into();
                    told.command = Some(word(Remedy::CutOver));
                }
            }
            HoldReason::DoubtfulClock => {
                let doubt = self.core.context().clock_doubt().map_or("was in doubt".into(), |doubt| doubt.to_string());
                told.detail =
                    format!("the broker's clock {doubt}, so nothing expires; set it right, or confirm that it is");
                told.command = Some(word(Remedy::ConfirmClock));
            }
            _ => {
                told.detail = "a subscription's progress is not stored yet".into();
                told.releases_at = Some(self.core.now() + SECOND);
            }
        }
        Ok(told)
    }

    /// Each keeps all that any holder has.
    fn describe_legal_holds(&self, word: Wording<'_>) -> Vec<Hold> {
        let amount = Amount::between(&self.erased_everywhere(), &self.core.end());
        let hold = |name: &String| Hold {
            name: Some(name.clone()),
            detail: format!("legal hold {name} covers the topic, so nothing of it is hidden or erased"),
            command: Some(word(Remedy::ShowLegalHold(name))),
            ..bare_hold(HoldReason::LegalHold, amount)
        };
        self.core.rules().iter().flat_map(|rules| &rules.applied().legal_holds).map(hold).collect()
    }

    fn describe_erasures(&self, word: Wording<'_>) -> Vec<Hold> {
        let hold = |id| Hold {
            name: Some(ErasureId(id).to_string()),
            detail: format!("erasure {} has hidden its messages, and some holder may still have them", ErasureId(id)),
            command: Some(word(Remedy::ShowErasure(ErasureId(id)))),
            ..bare_hold(HoldReason::Erasure, Amount::default())
        };
        let orders = self.core.context().erasures().of(self.core.id());
        BTreeSet::from_iter(orders.iter().flat_map(|orders| orders.unended())).into_iter().map(hold).collect()
    }

    pub(super) fn erased_everywhere(&self) -> Stamp {
        reclaimed_marks(self.core).into_values().fold(self.core.fence(), Stamp::earlier)
    }

    fn describe_undoable(&self, word: Wording<'_>) -> Option<Hold> {
        let window = format_duration(self.core.rules().map_or(0, Rules::undo_window));
        (!self.core.undo_steps().is_empty()).then(|| Hold {
            releases_at: UndoWindow::first_end(self.core).filter(|_| self.core.gate().release().is_some()),
            detail: format!("they are unreadable, and can be restored within the undo window of {window}"),
            command: Some(word(Remedy::Restore)),
            ..bare_hold(HoldReason::UndoWindow, Amount::between(&self.core.floor(), &self.core.fence()))
        })
    }

    /// The compacted view, and what is deleted from it and still on disk.
    fn describe_view(&mut self, all: Amount, sole: Amount, word: Wording<'_>) -> Vec<Hold> {
        let Some(view) = self.compactor.view_mut().map(|view| view.log_mut().report()) else { return Vec::new() };
        let mut holds = view.describe_reclaiming(view.core.fence());
        holds.extend(view.describe_undoable(word));
        holds.iter_mut().for_each(|hold| hold.detail.insert_str(0, "in the compacted view, "));
        let sole = counted(sole.messages, "message");
        holds.extend((all.entries > 0).then(|| {
            Hold {
                detail: format!(
                    "the compacted view serves each key's latest message, and has {sole} that the log has not"
                ),
                releases_at: view
                    .deleter
                    .next_due()
                    .filter(|_| view.core.rules().into_iter().flat_map(Rules::hard_retentions).count() > 0),
                command: Some(word(Remedy::EndCompaction)),
                ..bare_hold(HoldReason::CompactedView, all)
            }
        }));
        holds.into_iter().map(|hold| Hold { in_view: true, ..hold }).collect()
    }

    /// What holds bytes that no policy keeps, up to `safe`.
    fn describe_reclaiming(&self, safe: Stamp) -> Vec<Hold> {
        let (mut holds, released) = (Vec::new(), self.reclaimer.released());
        if let Some(bar) = self.core.rules().and(self.core.gate().order().err()) {
            let reason = match bar {
                DeletionBar::Held(_) => return holds,
                DeletionBar::Restored => HoldReason::DeletionPaused,
                DeletionBar::Unconfirmed => HoldReason::UnconfirmedMetadata,
            };
            let amount = Amount::between(&self.erased_everywhere(), &safe);
            holds.extend((amount.entries > 0).then(|| Hold { detail: bar.to_string(), ..bare_hold(reason, amount) }));
            return holds;
        }
        if let Some(due) = self.reclaimer.next_release() {
            let detail = format!(
                "they are unreadable, and stay for the delete delay of {}",
                format_duration(self.core.context().config().delete_delay)
            );
            holds.push(Hold {
                releases_at: Some(due),
                detail,
                ..bare_hold(HoldReason::DeleteDelay, Amount::between(&released, &self.core.floor()))
            });
        }
        let mut slowest_reachable = released;
        let bookies = reclaimed_marks(self.core).into_iter().filter(|(holder, _)| *holder != OFFLOAD_STORE);
        for (bookie, mark) in bookies.filter(|(_, mark)| mark.sequence < released.sequence) {
            let error = self.reclaimer.error_of(bookie);
            if error.is_some() || !self.core.context().bookies().bookie_view().is(bookie, BookieInfo::answers) {
                let why = error.map_or("it does not answer".into(), ToString::to_string);
                let detail = format!(
                    "they are unreadable, but bookie {bookie} has not erased its copy ({why}); it will once it is back"
                );
                holds.push(Hold {
                    name: Some(bookie.into()),
                    detail,
                    ..bare_hold(HoldReason::UnreachableBookie, Amount::between(&mark, &released))
                });
            } else if mark.sequence < slowest_reachable.sequence {
                slowest_reachable = mark;
            }
        }
        let (hidden, removable) =
            (Amount::between(&slowest_reachable, &released), Amount::between(&self.core.fence(), &safe));
        if hidden.entries + removable.entries > 0 {
            let amount = Amount {
                entries: 0,
                messages: hidden.messages + removable.messages,
                bytes: hidden.bytes + removable.bytes,
            };
            let (detail, releases_at) =
                ("nothing keeps them, and they are being erased".into(), Some(self.core.now() + 5 * SECOND));
            holds.push(Hold { detail, releases_at, ..bare_hold(HoldReason::PendingReclaim, amount) });
        }
        holds
    }
}

/// When a policy moves the subscription past an entry that was appended at `time`, or deletes it.
fn release_of_subscription(rules: &Rules, cursor: &crate::Cursor, time: Millis, due: Millis) -> Option<Millis> {
    let eviction =
        rules.age_quota().filter(|(_, action)| *action == QuotaAction::ConsumerBacklogEviction).map(|(age, _)| age);
    let hard = rules.hard_retentions().filter_map(|retention| retention.time_ms).map(|age| (time, age));
    let ttl = rules.ttl().map(|ttl| (time.max(due).max(cursor.last_seek()), ttl));
    let expiry = cursor.idle_since().zip(rules.applied().values.subscription_expiry_ms.filter(|expiry| *expiry > 0));
    let own = ttl.into_iter().chain(expiry.filter(|_| !cursor.is_replicated())).filter(|_| !cursor.is_replicator());
    let others = own.chain(eviction.map(|age| (time, age))).filter(|_| !rules.is_paused());
    hard.chain(others).map(|(since, span)| since.saturating_add(span)).min()
}
