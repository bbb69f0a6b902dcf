//! What a step in the offload store does to its segment's record.

use geminga_bookie::records::{Offload, Part, SegmentRecord};

use super::{OffloadInput, OffloadPlan};
use crate::gate::{Erase, Permit};
use crate::history::Remains;
use crate::log::core::{LogCore, Segment};

pub(super) enum Change {
    Begin {
        upload: u64,
    },
    Uploaded(Vec<Part>),
    Rewritten(Part),
    /// The parts are clean of the orders up to this number, once these have replaced those that begin alike.
    Blanked(u64, Vec<Part>),
    Pruned,
    Tidied(Remains),
    Dropped,
    /// The store has lost a part while the bookies still have it all.
    Forgotten,
}

impl Change {
    /// After a tidying: which entries the store has deleted, and what it has left of them.
    pub(super) fn remains(&self, record: &SegmentRecord) -> Option<((u64, u64), Remains)> {
        let Self::Tidied(remains) = self else { return None };
        let before = record.offload.as_ref().map_or(record.before, |offload| offload.erased);
        let through = record.parts().first().map(|first| first.before).or(record.last).unwrap_or(before);
        Some(((before.sequence, through.sequence), *remains))
    }

    /// The new record, unless the change is not wanted any more. What a record stops naming is then erased.
    pub(super) fn apply(
        self,
        _: Permit<Erase>,
        core: &LogCore,
        input: OffloadInput<'_>,
        segment: &Segment,
    ) -> Option<SegmentRecord> {
        let (now, released, earlier) = (core.now(), input.released.sequence, segment.record());
        let mut record = earlier.clone();
        let offload = record.offload.get_or_insert_with(|| Offload { is_tidy: true, ..Offload::default() });
        match self {
            Self::Begin { upload } => {
                if !earlier.is_in_store() {
                    offload.erased = earlier.before.later(core.floor());
                }
                // What a legal hold keeps is uploaded as it is.
                if earlier.parts().is_empty() {
                    offload.erased_under = if core.gate().release().is_some() { core.latest_erasure() } else { 0 };
                }
                offload.upload = upload;
                offload.is_tidy = false;
                let is_wanted = match earlier.parts() {
                    [] => !earlier.is_spent(core.floor().sequence),
                    _ => earlier.end_of_part(0).sequence > released,
                };
                return is_wanted.then_some(record);
            }
            // The fence has passed the segment.
            Self::Uploaded(parts) if parts.is_empty() => return None,
            Self::Uploaded(parts) => {
                *offload = Offload { parts, done_at: now, written_at: now, ..*offload };
                metrics::counter!("geminga_offloaded_segments_total").increment(1);
                if core.context().may_log() {
                    tracing::info!(topic = %core.topic(), segment = record.id, "offloaded a segment");
                }
            }
            // A compaction that has begun meanwhile reads the old part.
            Self::Rewritten(_) if input.is_compacting => return None,
            Self::Rewritten(part) => {
                offload.parts.iter_mut().take(1).for_each(|first| *first = part);
                offload.written_at = now;
            }
            Self::Blanked(number, parts) => {
                offload.erased_under = number;
                offload.has_erased_remains |= !parts.is_empty();
                for new in parts {
                    offload.parts.iter_mut().filter(|part| part.before == new.before).for_each(|part| *part = new);
                }
            }
            Self::Pruned => {
                let spent = (0..offload.parts.len()).take_while(|at| earlier.end_of_part(*at).sequence <= released);
                offload.parts.drain(..spent.count());
                offload.is_tidy = false;
            }
            Self::Tidied(remains) => {
                let had_erased = std::mem::take(&mut offload.has_erased_remains);
                offload.may_keep_erased |= had_erased && remains != Remains::Nothing;
                offload.erased = offload.parts.first().map_or(offload.erased, |first| first.before);
                offload.is_tidy = true;
            }
            Self::Forgotten => {
                tracing::warn!(topic = %core.topic(), segment = earlier.id, "the offload store has lost an object, which is uploaded again");
                offload.parts.clear();
                offload.is_tidy = false;
            }
            Self::Dropped => {
                let is_due = OffloadPlan::new(core, input).drop_due(segment).is_some_and(|due| due <= now);
                return is_due.then(|| earlier.clone().without_bookies());
            }
        }
        Some(record)
    }
}
