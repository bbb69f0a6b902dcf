//! Whoever reads the compacted view ends up with each key's latest value, and with no key that was deleted.

use std::collections::BTreeMap;

use super::{Draft, Oracle, Place};

#[derive(Debug, Default)]
pub(super) struct Table {
    /// Each key's latest message that has come, and whether that has a value.
    latest: BTreeMap<u8, (Place, bool)>,
    /// It was told that it may have missed something.
    pub(super) has_gaps: bool,
}

impl Table {
    pub(super) fn note(&mut self, draft: Draft, place: Place) {
        if let Some(key) = draft.key {
            let new = (place, draft.size.is_some());
            self.latest.entry(key).and_modify(|known| *known = new.max(*known)).or_insert(new);
        }
    }
}

impl Oracle {
    pub(super) fn wrong_key(&self, id: u64, table: &Table) -> Option<String> {
        let (log, mut truth) = (&self.logs[&id], Table::default());
        let permits = &self.permits[log.topic];
        let history = self.history_of(id);
        history.iter().for_each(|held| truth.note(self.messages[held.number as usize].draft, held.place));
        let is_owed = |place: &Place| {
            let held = history.iter().find(|held| held.place == *place).expect("the table is made of these");
            let sent = &self.messages[held.number as usize];
            let is_whole = held.begins_at == place.0 || sent.is_receipted_whole();
            let is_kept = held.begins_at > log.highest_fence && !permits.may_have_left_view(sent.at);
            (is_kept || (is_whole && !permits.may_force())) && !self.may_be_erased(held.number)
        };
        let value =
            |table: &Table, key| table.latest.get(key).filter(|(_, has_value)| *has_value).map(|(place, _)| *place);
        let mut owed = truth.latest.iter().filter(|(_, (place, _))| is_owed(place));
        let (key, latest) = owed.find(|(key, _)| value(table, key) != value(&truth, key))?;
        let complaint =
            format!("has {:?} for key {key} of log {id}, whose latest is {latest:?}", table.latest.get(key));
        (!table.has_gaps && permits.keeps_all_it_took()).then_some(complaint)
    }
}
