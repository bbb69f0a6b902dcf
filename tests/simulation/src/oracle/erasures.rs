//! An erased message is never served again and ends up on no disk or store, and no other message is touched.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use geminga_wire::admin::{ErasureId, ErasureReceipt, ErasureState};
use geminga_wire::{Position, StoredId};

use super::contents::{BLANK, Content};
use super::records::decode;
use super::{Draft, Log, MARKER, Oracle, Place};
use crate::drive::Drive;
use crate::features::{Feature, met};
use crate::world::world;
use crate::{segment_file, trace};

struct Erasure {
    topic: usize,
    key: Option<u8>,
    /// A message with that key may go if it was sent by then.
    sent_by: u64,
    /// What was known to be stored when it was asked for, by log and place.
    owed: BTreeMap<(u64, Place), u32>,
    /// The logs that there were when it had hidden those. Any later one has only blanks.
    logs: BTreeSet<u64>,
    id: Option<ErasureId>,
    hidden_at: Option<u64>,
}

#[derive(Default)]
pub(super) struct Erasures {
    all: Vec<Erasure>,
    /// The messages that were named by their ids, and those that stand for one that arrived erased.
    named: BTreeSet<u32>,
    /// By topic: the latter.
    stand_ins: BTreeMap<usize, u32>,
    /// The keys of the jobs that metadata has.
    jobs: BTreeSet<String>,
    /// The keys of each one's records.
    records: BTreeMap<ErasureId, BTreeSet<String>>,
    /// When the receipt of each first said so.
    completed: BTreeMap<ErasureId, u64>,
}

fn is_planned(log: &Log) -> bool {
    let has_its_name = || log.name.split("-partition-").next() == Some(&world().plan.topics[log.topic].name);
    !(log.is_audit_log() || log.is_view || log.is_draft || log.is_forgotten || log.is_gone) && has_its_name()
}

impl Oracle {
    /// The noise after a number tells it from what a compressor has made of another.
    fn numbers_in_bytes(&self, bytes: &[u8]) -> BTreeSet<u32> {
        let marked = bytes.windows(MARKER.len() + 8).filter(|bytes| bytes.starts_with(MARKER));
        let number = |bytes: &[u8]| {
            let number = u32::from_be_bytes(*bytes[MARKER.len()..].first_chunk()?);
            self.messages.get(number as usize).and(Some(number)).filter(|it| self.payload_of(*it).starts_with(bytes))
        };
        marked.filter_map(number).collect()
    }

    /// Anywhere in a file, or in an entry that a read could take. Only that finds a compressed one.
    fn numbers_on(&self, drive: &Drive, name: &str) -> BTreeSet<u32> {
        let content = Bytes::from(drive.content(name));
        let entries = segment_file::key_of(name).into_iter().flat_map(|key| drive.sound_entries(key));
        let entries = entries.filter(|entry| !entry.body.is_empty());
        let bodies = entries.map(|entry| content.slice(entry.body.start as usize..entry.body.end as usize));
        let parsed = bodies.filter_map(|body| Content::try_of(&body)).flat_map(|content| content.numbers);
        parsed.chain(self.numbers_in_bytes(&content)).collect()
    }

    /// Of a key, or else of `ids`. The request may land at any time from now on. Returns its place among all.
    pub fn erasing(&mut self, topic: usize, key: Option<u8>, ids: &[StoredId]) -> usize {
        let mut owed = BTreeMap::new();
        for id in ids {
            let (log, (sequence, index)) = self.place_of(*id);
            let number = self.segments[&id.position.segment].contents[&sequence].numbers[index as usize];
            owed.insert((log, (sequence, index)), number);
            self.erasures.named.insert(number);
        }
        for (id, log) in self.logs.iter().filter(|(_, log)| log.topic == topic && key.is_some()) {
            let matches = log.committed.iter().filter(|(_, number)| self.messages[**number as usize].draft.key == key);
            owed.extend(matches.map(|(place, number)| ((*id, *place), *number)));
        }
        owed.retain(|(log, _), it| is_planned(&self.logs[log]) && !self.messages[*it as usize].draft.is_encrypted);
        let logs = BTreeSet::new();
        self.erasures.all.push(Erasure { topic, key, sent_by: u64::MAX, owed, logs, id: None, hidden_at: None });
        self.erasures.all.len() - 1
    }

    pub fn erasure_answered(&mut self, index: usize, receipt: &ErasureReceipt) {
        trace::count("erasures");
        let erasure = &mut self.erasures.all[index];
        erasure.id = Some(receipt.id);
        if !world().plan.has_wrong_clocks() {
            erasure.sent_by = trace::now() + self.permits[erasure.topic].clock_slack;
        }
        if receipt.hidden_at.is_some() {
            erasure.owed.retain(|(log, _), _| is_planned(&self.logs[log]));
            (erasure.hidden_at, erasure.logs) = (Some(trace::now()), self.logs.keys().copied().collect());
            erasure.owed.iter().for_each(|_| trace::count("messages erased"));
            met(erasure.topic, Feature::Erasures);
        }
    }

    pub(super) fn may_be_erased(&self, number: u32) -> bool {
        let (sent, Erasures { all, named, .. }) = (&self.messages[number as usize], &self.erasures);
        let has_key = |it: &Erasure| it.topic == sent.draft.topic && it.key.is_some() && it.key == sent.draft.key;
        named.contains(&number) || all.iter().any(|erasure| has_key(erasure) && sent.at <= erasure.sent_by)
    }

    pub fn has_erasures(&self, topic: usize) -> bool {
        self.erasures.all.iter().any(|erasure| erasure.topic == topic)
    }

    /// Whether all that the entry has at these indexes may be erased.
    pub(super) fn may_all_be_erased(&self, log: u64, sequence: u64, indexes: std::ops::Range<u32>) -> bool {
        let is_passed = |(index, number): (u32, &u32)| !indexes.contains(&index) || self.may_be_erased(*number);
        let mut entries = self.stored_entries_of(log).filter(|(at, _)| *at == sequence);
        indexes.is_empty()
            || (self.has_erasures(self.logs[&log].topic)
                && entries.any(|(_, content)| (0..).zip(&content.numbers).all(is_passed)))
    }

    /// Gives a number to each message that an entry lacked when it was first sent to a bookie.
    pub(super) fn fill_blanks(&mut self, topic: usize, content: &mut Content) {
        for number in content.numbers.iter_mut().filter(|number| **number == BLANK) {
            let known = self.erasures.stand_ins.get(&topic).copied();
            *number = known.unwrap_or_else(|| self.new_message(Draft { topic, ..Draft::default() }).0);
            self.messages[*number as usize].is_unique = false;
            self.erasures.stand_ins.insert(topic, *number);
            self.erasures.named.insert(*number);
        }
    }

    /// Metadata that has gone back hides nothing until it has asked the bookies, so only their files count then.
    fn hides_since(&self, erasure: &Erasure) -> Option<u64> {
        let completed_at = erasure.id.and_then(|id| self.erasures.completed.get(&id).copied());
        if self.permits[erasure.topic].has_gone_back { erasure.hidden_at.and(completed_at) } else { erasure.hidden_at }
    }

    /// For a message that a request has got which was made at `asked_at`.
    pub(super) fn check_unerased(&self, log: u64, place: Place, asked_at: u64) {
        let is_hidden = |it: &&Erasure| self.hides_since(it).is_some_and(|since| since < asked_at);
        let erasure = self.erasures.all.iter().filter(is_hidden).find(|it| it.owed.contains_key(&(log, place)));
        let id = erasure.map(|erasure| erasure.id);
        ensure!(id.is_none(), "an erased message is never served", "{place:?} of log {log} is, after {id:?}");
    }

    /// `body` is leaving a broker.
    pub fn check_delivery(&self, position: Position, body: &Bytes) {
        let (log, sequence) = self.locate(position);
        if self.has_erasures(self.logs[&log].topic) {
            let known = self.logs[&log].committed.range((sequence, 0)..(sequence + 1, 0));
            let content = Content::of(body);
            let served = known.filter(|(_, number)| content.numbers.contains(number));
            served.for_each(|(place, _)| self.check_unerased(log, *place, trace::now()));
        }
    }

    /// Those that it is to take, and that have no copy which it leaves: a later send of one, or a restored topic's.
    fn wholly_erased_by(&self, erasure: &Erasure) -> BTreeSet<u32> {
        let mut numbers = BTreeSet::from_iter(erasure.owed.values().copied().filter(|_| erasure.hidden_at.is_some()));
        let counts = |log: &u64| !self.logs[log].is_view && (erasure.logs.contains(log) || !self.logs[log].is_copy);
        for segment in self.segments.values().filter(|segment| counts(&segment.log)) {
            for (sequence, content) in &segment.contents {
                for (index, number) in (0..).zip(&content.numbers) {
                    let is_owed = |last| erasure.owed.get(&(segment.log, (last, index))) == Some(number);
                    let last = if content.is_early_chunk() { sequence + 20 } else { *sequence };
                    if numbers.contains(number) && !(*sequence..=last).any(is_owed) {
                        numbers.remove(number);
                    }
                }
            }
        }
        numbers
    }

    fn remains_of(&self, erasure: &Erasure, is_abroad_too: bool) -> Option<String> {
        let numbers = Some(self.wholly_erased_by(erasure)).filter(|numbers| !numbers.is_empty())?;
        let is_serving = |id: &str| self.bookies.get(id).is_some_and(|it| !it.lifecycle().is_over());
        let mut drives = Vec::from_iter(self.drives().filter(|(id, _)| is_serving(id)));
        let is_replicated = world().plan.topics[erasure.topic].is_replicated;
        if is_abroad_too && is_replicated && !self.permits[erasure.topic].has_gone_back {
            drives.push(("the other cluster", &world().abroad.1));
        }
        let files = drives.iter().flat_map(|(id, drive)| drive.files().into_iter().map(move |name| (id, drive, name)));
        let mut found = files.map(|(id, drive, name)| (self.numbers_on(drive, &name), format!("{name} of {id}")));
        let objects = world().bucket.lock().objects.clone();
        let mut stored = objects.iter().map(|(name, bytes)| (self.numbers_in_bytes(bytes), name.clone()));
        let complain = |(has, place): (BTreeSet<u32>, String)| {
            Some(format!("{place} has message {}, after {:?}", has.intersection(&numbers).next()?, erasure.id))
        };
        found.find_map(complain).or_else(|| stored.find_map(complain))
    }

    /// An erasure that has not ended, or a copy of what one has hidden.
    pub fn unerased(&self) -> Option<String> {
        let job = self.erasures.jobs.first().map(|key| format!("metadata keeps {key}"));
        job.or_else(|| self.erasures.all.iter().find_map(|erasure| self.remains_of(erasure, true)))
    }

    /// Metadata has gone back. An erasure that had not ended goes on only if each of its records is left somewhere.
    pub(super) fn forget_erasures(&mut self, is_stored: impl Fn(&str) -> bool) {
        self.erasures.jobs.clear();
        for (id, keys) in std::mem::take(&mut self.erasures.records) {
            if keys.iter().all(|key| is_stored(key) || self.is_in_a_catalog(key)) {
                self.erasures.records.insert(id, keys);
            } else if !self.erasures.completed.contains_key(&id) {
                let forgotten = self.erasures.all.iter_mut().filter(|erasure| erasure.id == Some(id));
                forgotten.for_each(|erasure| erasure.hidden_at = None);
            }
        }
    }

    pub(super) fn follow_erasures(&mut self, key: &str, value: Option<&[u8]>) {
        if let Some(id) = key.strip_prefix("/erasures/").and_then(|rest| rest.rsplit(['/', '-']).next()?.parse().ok()) {
            let keys = self.erasures.records.entry(id).or_default();
            _ = if value.is_some() { keys.insert(key.into()) } else { keys.remove(key) };
        }
        if key.starts_with("/erasures/jobs/") {
            _ = if value.is_some() { self.erasures.jobs.insert(key.into()) } else { self.erasures.jobs.remove(key) };
        }
        let Some(text) = value.filter(|_| key.starts_with("/receipts/of/")).map(decode::<String>) else { return };
        let receipt: ErasureReceipt = serde_json::from_str(&text).expect("a receipt is JSON");
        self.erasures.records.entry(receipt.id).or_default().insert(key.into());
        note!(debug, "erasure {} is {}: {:?} {:?}", receipt.id, receipt.state, receipt.problem, receipt.holders);
        if receipt.state == ErasureState::Complete && !self.erasures.completed.contains_key(&receipt.id) {
            self.erasures.completed.insert(receipt.id, trace::now());
            trace::count("erasures completed");
            let erasure = self.erasures.all.iter().find(|erasure| erasure.id == Some(receipt.id));
            let remains = erasure.and_then(|erasure| self.remains_of(erasure, true));
            ensure!(remains.is_none(), "a receipt is true", "it says complete, and {remains:?}");
        }
    }
}
