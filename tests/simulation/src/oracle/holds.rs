//! Nothing that a legal hold covers is hidden or destroyed.

use geminga_bookie::SegmentKey;

use super::{Log, Oracle};
use crate::features::{Feature, met};
use crate::trace;

#[derive(Debug)]
pub(super) struct Hold {
    pub(super) key: String,
    /// A tenant, a namespace or a topic's path.
    scope: String,
    /// Since when the operator has known that no erasure is in flight any more.
    pub(super) confirmed_at: Option<u64>,
}

impl Hold {
    fn covers(&self, log: &Log) -> bool {
        let rest = log.name.strip_prefix("persistent://").and_then(|path| path.strip_prefix(&self.scope));
        let is_partition = |rest: &str| rest.strip_prefix("-partition-").is_some_and(|it| it.parse::<u32>().is_ok());
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/') || is_partition(rest))
    }
}

impl Oracle {
    pub(super) fn follow_holds(&mut self, key: &str, value: Option<&[u8]>) {
        let Some((scope, name)) = key.strip_prefix("/policies/holds/").and_then(|it| it.split_once('\n')) else {
            return;
        };
        if value.is_none() {
            return drop(self.holds.remove(name));
        }
        trace::count("holds placed");
        let hold =
            self.holds.entry(name.into()).or_insert(Hold { key: key.into(), scope: scope.into(), confirmed_at: None });
        self.logs.values().filter(|log| hold.covers(log)).for_each(|log| met(log.topic, Feature::Holds));
    }

    pub fn hold_confirmed(&mut self, name: &str) {
        self.holds.entry(name.into()).and_modify(|hold| hold.confirmed_at = Some(trace::now()));
    }

    pub fn any_hold(&self) -> Option<String> {
        fastrand::choice(self.holds.keys()).cloned()
    }

    /// For a step that metadata records, so that a hold counts from the instant in which it is stored.
    pub(super) fn check_unheld(&self, id: u64, step: &str) {
        let log = &self.logs[&id];
        // Compaction goes on, and the log has all that a view holds which was built since.
        let hold = self.holds.iter().find(|(_, hold)| hold.covers(log) && !(log.is_view && log.is_deleted));
        ensure!(hold.is_none(), "nothing held is hidden or destroyed", "log {id} {step}, under {hold:?}");
    }

    /// A bookie is erasing entries. Even those that were hidden before the hold must stay, unless its copy has moved.
    pub(super) fn check_unheld_copy(&self, bookie: Option<String>, key: SegmentKey) {
        let (log, segment) = (&self.logs[&key.log], &self.segments[&key.segment]);
        let is_member = bookie.as_deref().is_some_and(|bookie| segment.record.members().contains(&bookie));
        if is_member && segment.committed > 0 && !(log.is_view || segment.is_gone || segment.is_forgotten) {
            let hold = self.holds.iter().find(|(_, hold)| hold.confirmed_at.is_some() && hold.covers(log));
            ensure!(
                hold.is_none(),
                "nothing held is hidden or destroyed",
                "{bookie:?} erases in {key}, under {hold:?}"
            );
        }
    }
}
