//! What the bookies and the offload store have of one log, and what that says of a time that metadata has forgotten.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use geminga_bookie::records::{Label, SegmentRecord};
use geminga_bookie::{Copies, Fence, FileCopy};

use super::objects::{self, Found};
use crate::records::{Mark, Place};
use crate::{Context, LedgerError, Stamp};

pub(super) fn silence_of(holder: &str, error: &dyn std::fmt::Display) -> LedgerError {
    LedgerError::Unsurveyed(format!("after a restore {holder} has to say what it holds: {error}"))
}

pub(crate) struct Evidence {
    /// Of each bookie that answered.
    bookies: BTreeMap<String, Copies>,
    /// By segment. `None` if there is no store to ask.
    stored: Option<BTreeMap<u64, Found>>,
}

fn listed(copies: &Copies, segment: u64) -> Option<&FileCopy> {
    copies.files.binary_search_by_key(&segment, |file| file.segment).ok().map(|index| &copies.files[index])
}

fn has_file(copies: &Copies, segment: u64) -> bool {
    listed(copies, segment).is_some_and(|file| file.fence.is_some())
}

/// Whether any bookie remembers leaving a segment to the offload store.
pub(crate) async fn has_ever_offloaded(context: &Context) -> Result<bool, LedgerError> {
    Ok(Evidence::of_bookies(context, geminga_bookie::records::ANY_LOG, false).await?.has_offloaded_after(0))
}

impl Evidence {
    pub(crate) fn stored(&self) -> &Option<BTreeMap<u64, Found>> {
        &self.stored
    }

    /// With `accepts_loss`, it goes without those that do not answer.
    pub(crate) async fn gather(
        context: &Context,
        log: u64,
        asks_store: bool,
        accepts_loss: bool,
    ) -> Result<Self, LedgerError> {
        let mut evidence = Self::of_bookies(context, log, accepts_loss).await?;
        if asks_store {
            evidence.ask_store(context, log, accepts_loss).await?;
        }
        Ok(evidence)
    }

    pub(crate) async fn of_bookies(context: &Context, log: u64, accepts_loss: bool) -> Result<Self, LedgerError> {
        let bookie_view = context.bookies().bookie_view();
        let answers =
            join_all(
                bookie_view.0.keys().filter(|id| !bookie_view.is_gone(id)).map(async |bookie| {
                    (bookie, async { context.bookies().client(bookie)?.copies_of(log).await }.await)
                }),
            );
        let mut evidence = Self { bookies: BTreeMap::new(), stored: None };
        for (bookie, answer) in answers.await {
            match answer {
                Ok(copies) => drop(evidence.bookies.insert(bookie.clone(), copies)),
                Err(_) if accepts_loss => {}
                Err(error) => return Err(silence_of(&format!("{bookie}, unless it is retired,"), &error)),
            }
        }
        Ok(evidence)
    }

    pub(crate) async fn ask_store(
        &mut self,
        context: &Context,
        log: u64,
        accepts_loss: bool,
    ) -> Result<(), LedgerError> {
        match objects::take(context, log).await {
            Ok(found) => self.stored = Some(found),
            Err(_) if accepts_loss => {}
            Err(error) => return Err(silence_of("the offload store", &error)),
        }
        Ok(())
    }

    /// Whether a bookie has left entries after `fence` to the offload store.
    pub(crate) fn has_offloaded_after(&self, fence: u64) -> bool {
        self.bookies.values().filter_map(|copies| copies.offloaded).any(|last| last.stamp.sequence > fence)
    }

    pub(crate) fn holders_of(&self, segment: u64) -> impl Iterator<Item = &String> {
        self.bookies.iter().filter(move |(_, copies)| has_file(copies, segment)).map(|(bookie, _)| bookie)
    }

    /// Whether the bookie answered, and has no file.
    pub(crate) fn lacks(&self, bookie: &str, segment: u64) -> bool {
        self.bookies.get(bookie).is_some_and(|copies| !has_file(copies, segment))
    }

    /// Only if they reach the segment's end.
    pub(crate) fn objects_of(&self, segment: u64) -> Option<&Found> {
        self.stored.as_ref()?.get(&segment).filter(|found| !found.parts.is_empty())
    }

    /// Every segment that has a file or an object, or whose file a bookie has lost.
    pub(crate) fn segments(&self) -> BTreeSet<u64> {
        let files = self.bookies.values().flat_map(|copies| &copies.files).map(|file| file.segment);
        files.chain(self.stored.iter().flat_map(|stored| stored.keys().copied())).collect()
    }

    /// By segment. A copy that was made after the seal knows most.
    pub(crate) fn labels(&self) -> BTreeMap<u64, Label> {
        let of_files = self.bookies.values().flat_map(|copies| &copies.files).filter_map(FileCopy::label);
        let of_objects = self.stored.iter().flat_map(|stored| stored.values()).filter_map(|found| found.label.clone());
        let mut labels: Vec<_> = of_objects.chain(of_files).collect();
        labels.sort_by_key(|label| (!label.record.is_cold(), label.record.last.is_some()));
        labels.into_iter().map(|label| (label.record.id, label)).collect()
    }

    /// The highest fence in any bookie's copy of the catalog.
    pub(crate) fn hidden(&self) -> Mark {
        self.bookies.values().filter_map(|copies| copies.hidden).fold(Mark::default(), Mark::later)
    }

    /// The segments whose files do not say whose they are, with the highest fence that any of those has adopted.
    pub(crate) fn unlabelled(&self) -> BTreeMap<u64, Fence> {
        let (labels, mut found) = (self.labels(), BTreeMap::<u64, Fence>::new());
        let files =
            self.bookies.values().flat_map(|copies| &copies.files).filter_map(|it| Some((it.segment, it.fence?)));
        for (segment, fence) in files.chain(self.stored.iter().flatten().map(|(id, _)| (*id, Fence::default()))) {
            if !labels.contains_key(&segment) && found.get(&segment).is_none_or(|it| it.first_live < fence.first_live) {
                found.insert(segment, fence);
            }
        }
        found
    }

    pub(crate) fn is_log_deleted(&self) -> bool {
        self.bookies.values().any(|copies| copies.deletion.is_some_and(|deletion| deletion.is_of_topic))
    }

    /// Whether a bookie remembers an order to delete the segment, which was thus sealed.
    pub(crate) fn remembers_deleting(&self, segment: u64) -> bool {
        self.bookies.values().any(|copies| copies.deletion.is_some_and(|deletion| deletion.segment == segment))
    }

    /// Whether a share has gone to another bookie, or to another member when the stripe was narrowed.
    pub(crate) fn has_moved(&self, record: &SegmentRecord) -> bool {
        let members = record.members();
        let has_given_up = |copies: &Copies| listed(copies, record.id).is_none() && copies.highest_moved >= record.id;
        let is_narrowed = members.len() > record.write_quorum as usize
            && members.iter().filter_map(|member| self.bookies.get(*member)).any(has_given_up);
        self.holders_of(record.id).any(|bookie| is_narrowed || !members.contains(&bookie.as_str()))
    }

    /// Whether the bookies have begun to drop their copies, given that the store has the segment.
    pub(crate) fn has_gone_cold(&self, record: &SegmentRecord) -> bool {
        record.is_cold()
            || record.members().iter().any(|member| self.lacks(member, record.id))
            || self.holders_of(record.id).next().is_none()
    }

    /// With the copies that repair has made since, and in doubt of those that it has taken away.
    pub(crate) fn with_copies_found(&self, earlier: &SegmentRecord) -> SegmentRecord {
        let mut record = earlier.clone();
        for bookie in self.holders_of(earlier.id).filter(|bookie| !earlier.wants_copy_on(bookie)) {
            record.former_holders.retain(|former| former != bookie);
            record.other_holders.push(bookie.clone());
        }
        let is_gone =
            |member: &&str| earlier.last.is_some() && !earlier.doubts(member) && self.lacks(member, earlier.id);
        record.lagging.extend(earlier.members().into_iter().filter(is_gone).map(String::from));
        record
    }

    /// The highest fence that any holder has been told, or that the lack of a segment implies.
    ///
    /// `known` are the log's records in order, `newest` the highest id that it has had, and `acked` the furthest that any
    /// cursor had come.
    pub(crate) fn fence(&self, known: &[&SegmentRecord], stored: Mark, newest: u64, acked: Stamp) -> Mark {
        let labels = self.labels();
        let record_of = |id: u64| match known.binary_search_by_key(&id, |record| record.id) {
            Ok(index) => Some(known[index]),
            Err(_) => labels.get(&id).map(|label| &label.record),
        };
        let remembered = self.bookies.values().filter_map(|copies| Some(copies.deletion?.fence));
        let adopted = self.bookies.values().flat_map(|copies| &copies.files).filter_map(|file| {
            let fence = file.fence?;
            Some(Mark {
                stamp: fence.stamp,
                place: Place { segment: file.segment, entry: fence.first_live.checked_sub(1)? },
            })
        });
        // Objects begin at a fence. Where bookies still have the segment, they say how far that has come.
        let offloaded = self.stored.iter().flatten().filter_map(|(id, found)| {
            let (record, from) = (record_of(*id)?, found.parts.first()?.before);
            (from.sequence > record.before.sequence && self.has_gone_cold(record)).then(|| record.mark_at(from))
        });
        // A segment that is older than the newest and has no record belongs to a past that the log has turned from.
        let is_of_this_log = |mark: &Mark| {
            let is_known = known.binary_search_by_key(&mark.place.segment, |record| record.id).is_ok();
            let last = record_of(mark.place.segment).and_then(|record| record.last);
            (is_known || mark.place.segment > newest) && last.is_none_or(|last| mark.stamp.sequence <= last.sequence)
        };
        let told = remembered.chain(adopted).chain(offloaded).filter(is_of_this_log);
        let mut fence = told.filter(|mark| mark.stamp.sequence > stored.stamp.sequence).fold(stored, Mark::later);
        let offloaded = self.bookies.values().filter_map(|copies| copies.offloaded).filter(is_of_this_log);
        for last in offloaded.filter(|last| last.stamp.sequence > stored.stamp.sequence) {
            let is_left = |id: &u64| self.objects_of(*id).is_some() || self.is_listed(*id);
            if self.stored.is_some()
                && !self
                    .segments()
                    .range(fence.place.segment..)
                    .take_while(|id| **id <= last.place.segment)
                    .any(is_left)
            {
                fence = fence.later(last);
            }
        }
        for record in known {
            let last = record.last.unwrap_or(record.before.later(acked));
            // An open segment that no bookie has made a file for says nothing about those before it.
            if last.sequence > fence.stamp.sequence.max(record.before.sequence) && self.was_deleted(record, fence) {
                fence = record.mark_at(last);
            }
        }
        fence
    }

    /// Whether the segment has gone by a deletion that no holder remembers. The offload store remembers none.
    pub(crate) fn was_deleted(&self, record: &SegmentRecord, fence: Mark) -> bool {
        let follows_fence = fence.stamp.sequence >= record.before.sequence;
        if self.objects_of(record.id).is_some() {
            return false;
        } else if record.is_cold() {
            return self.stored.is_some() && follows_fence;
        } else if record.follows.is_none() {
            return self.was_deleted_in_format_1(record, follows_fence);
        }
        follows_fence && !self.is_listed(record.id) && self.was_offloaded_through(record.id)
    }

    /// Whether a member has given its copy up, perhaps for the offload store, which does not have the segment either.
    pub(crate) fn has_left_bookies_and_store(&self, record: &SegmentRecord) -> bool {
        let has_given_up = |member: &&str| self.bookies.get(*member).is_some_and(|it| listed(it, record.id).is_none());
        self.objects_of(record.id).is_none()
            && self.was_offloaded_through(record.id)
            && record.members().iter().any(has_given_up)
    }

    /// Whether a bookie has a file of the segment, or has lost one.
    pub(crate) fn is_listed(&self, segment: u64) -> bool {
        self.bookies.values().any(|copies| listed(copies, segment).is_some())
    }

    /// Whether the store has answered, and a bookie has left the segment or a later one to it.
    pub(crate) fn was_offloaded_through(&self, segment: u64) -> bool {
        let mut offloaded = self.bookies.values().filter_map(|copies| copies.offloaded);
        self.stored.is_some() && offloaded.any(|last| last.place.segment >= segment)
    }

    /// A bookie of format 1 left nothing behind but the lack of a file. So does a move, perhaps to a bookie that joined
    /// after the backup and has not started yet.
    fn was_deleted_in_format_1(&self, record: &SegmentRecord, follows_fence: bool) -> bool {
        let members = record.members();
        let sound =
            members.iter().filter(|member| !record.doubts(member)).filter_map(|member| self.bookies.get(*member));
        let (having, lacking): (Vec<&Copies>, Vec<_>) = sound.partition(|copies| listed(copies, record.id).is_some());
        // A bookie deletes in order, so one that has an earlier segment has lost this one in another way.
        let is_witness = |copies: &&Copies| {
            copies.highest_moved < record.id && copies.files.first().is_none_or(|first| first.segment > record.id)
        };
        let is_plausible = match record.last {
            Some(_) => lacking.len() >= having.len(),
            // Some may never have made the file.
            None => lacking.len() > members.len() - record.ack_quorum as usize,
        };
        let is_copied_out = self.holders_of(record.id).any(|bookie| !record.holders().contains(&bookie.as_str()));
        is_plausible
            && !is_copied_out
            && (lacking.iter().any(is_witness) || follows_fence && lacking.len() > having.len())
    }

    /// The segments after `newest` that `fence` has not passed, going back from the latest by what each follows.
    ///
    /// They come oldest first. One that begins where the next does was sealed empty, or is of another past.
    pub(crate) fn sequel(&self, newest: u64, fence: Mark) -> Vec<SegmentRecord> {
        let is_usable = |record: &SegmentRecord| {
            (record.id > newest && record.id >= fence.place.segment)
                && (self.objects_of(record.id).is_some() || self.holders_of(record.id).next().is_some())
        };
        let mut segments = Vec::<SegmentRecord>::new();
        for record in self.labels().into_values().rev().map(|label| label.record).filter(is_usable) {
            match segments.last() {
                Some(next) if record.before == next.before => segments.push(record),
                Some(next) if next.follows.is_some_and(|place| place.segment < record.id) => {}
                Some(next) if record.before.sequence >= next.before.sequence => {}
                _ => segments.push(record),
            }
        }
        segments.reverse();
        segments
    }
}
