//! What the offload store keeps, and what is deleted from it.

use geminga_bookie::records::{Part, SegmentRecord};

use super::{Oracle, Segment};
use crate::features::{Feature, met};
use crate::trace;
use crate::world::world;

/// The segment and the upload in an object's name, unless it is the store's marker.
fn ids_in(name: &str) -> Option<(u64, u64)> {
    let mut ids = name.split(['/', '-']).skip(1).map(|hex| u64::from_str_radix(hex, 16).ok());
    ids.next()?.zip(ids.next()?)
}

impl Segment {
    /// Each part's name, with the part and its last entry.
    pub(super) fn parts(&self) -> impl Iterator<Item = (String, Part, u64)> {
        self.record.parts().iter().enumerate().map(|(index, part)| {
            let name =
                format!("{:016x}/{:016x}/{:016x}-{:016x}", self.log, self.record.id, part.upload, part.before.sequence);
            (name, *part, self.record.end_of_part(index).sequence)
        })
    }
}

impl Oracle {
    pub fn writing_object(&self, name: &str) {
        let Some((segment, upload)) = ids_in(name) else { return };
        ensure!(
            self.segments[&segment].highest_upload >= upload,
            "an object is recorded before it is written",
            "{name} is not"
        );
    }

    pub fn deleting_object(&self, name: &str) {
        let Some(segment) = ids_in(name).map(|(segment, _)| &self.segments[&segment]) else { return };
        let fence = self.highest_floor_of(segment.log);
        let is_needed = segment.parts().any(|(part, _, last)| part == name && last > fence);
        let is_replaced = self.logs[&segment.log].is_catching_up && segment.replaced_parts.iter().any(|it| it == name);
        ensure!(
            !is_needed || is_replaced,
            "nothing goes before its fence",
            "{name} is deleted, with the fence at #{fence}"
        );
        trace::count("objects deleted");
    }

    /// The segment's record has replaced `earlier`.
    pub(super) fn check_parts(&self, earlier: &SegmentRecord) {
        let segment = &self.segments[&earlier.id];
        let (record, fence) = (&segment.record, self.floor_of(segment.log));
        for (name, part, _) in segment.parts().filter(|(_, _, last)| *last > fence) {
            let size = world().bucket.lock().objects.get(&name).map(|object| object.len() as u64);
            ensure!(
                size == Some(part.bytes),
                "no committed entry is lost",
                "{name} has {size:?} bytes, for {record:?}"
            );
        }
        let starts_in_time =
            record.parts().first().map(|first| first.before.sequence <= fence.max(record.before.sequence));
        let is_whole = segment.is_spent(fence) || starts_in_time.unwrap_or(!record.is_cold());
        ensure!(is_whole, "no committed entry is lost", "{record:?} has a hole, with the fence at #{fence}");
        match (earlier.parts(), record.parts()) {
            _ if record.is_cold() && !earlier.is_cold() => trace::count("segments left to the store"),
            ([], [_, ..]) => {
                trace::count("segments offloaded");
                met(self.logs[&segment.log].topic, Feature::Offloading);
            }
            ([.., old], [.., new]) if old.upload != new.upload => trace::count("objects rewritten"),
            _ => {}
        }
    }

    /// An object that no record names, or that holds entries from behind a fence.
    pub(super) fn leftover_object(&self) -> Option<String> {
        world().bucket.lock().objects.keys().find_map(|name| {
            let segment = &self.segments[&ids_in(name)?.0];
            let is_clean = |(part, found, _): (String, Part, u64)| {
                part == *name && found.before.sequence >= self.floor_of(segment.log)
            };
            (segment.is_gone || segment.is_forgotten || !segment.parts().any(is_clean))
                .then(|| format!("the store keeps {name}, of {:?}", segment.record))
        })
    }
}
