use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::identity::Incidents;
use super::segment::Segment;
use super::volume::Volume;
use crate::{Fence, SegmentKey};

/// Beyond this many, segments that are not in use are forgotten, least recent first.
const LOADED_MAX: usize = 32_768;

/// The segments whose runs are known. A file is scanned when it is first needed, so a restart reads none.
pub(super) struct Shelf {
    volume: Arc<Volume>,
    secret: u64,
    incidents: Incidents,
    places: Mutex<Places>,
}

#[derive(Default)]
struct Places {
    by_key: BTreeMap<SegmentKey, (Arc<Place>, u64)>,
    uses: u64,
}

/// Its lock orders a segment's creation, scan and deletion, without stopping other segments.
type Place = Mutex<Option<Arc<Segment>>>;

impl Shelf {
    pub(super) fn new(volume: Arc<Volume>, secret: u64, incidents: Incidents) -> Self {
        Self { volume, secret, incidents, places: Mutex::default() }
    }

    fn with_place<T>(&self, key: SegmentKey, work: impl FnOnce(&mut Option<Arc<Segment>>) -> T) -> T {
        let place = {
            let mut places = self.places.lock();
            places.uses += 1;
            let now = places.uses;
            let (place, last_use) = places.by_key.entry(key).or_default();
            *last_use = now;
            place.clone()
        };
        let (output, is_empty) = {
            let mut loaded = place.lock();
            (work(&mut loaded), loaded.is_none())
        };
        drop(place);
        if is_empty {
            let mut places = self.places.lock();
            if places.by_key.get(&key).is_some_and(|(place, _)| Arc::strong_count(place) == 1 && place.lock().is_none())
            {
                places.by_key.remove(&key);
            }
        }
        output
    }

    fn load(&self, key: SegmentKey, place: &mut Option<Arc<Segment>>) -> io::Result<Option<Arc<Segment>>> {
        if place.is_none() {
            *place = Segment::load(key, self.volume.clone(), self.secret, self.incidents)?.map(Arc::new);
        }
        Ok(place.clone())
    }

    pub(super) fn get(&self, key: SegmentKey) -> io::Result<Option<Arc<Segment>>> {
        self.with_place(key, |place| self.load(key, place))
    }

    pub(super) fn get_or_create(&self, key: SegmentKey, sealed_off: bool, fence: Fence) -> io::Result<Arc<Segment>> {
        self.with_place(key, |place| {
            if self.load(key, place)?.is_none() {
                Segment::create(key, &self.volume, self.incidents, sealed_off, fence)?;
            }
            self.load(key, place)?.ok_or_else(|| io::ErrorKind::NotFound.into())
        })
    }

    /// Returns how far its file is known to have been erased already.
    pub(super) fn delete(&self, key: SegmentKey) -> io::Result<u64> {
        self.with_place(key, |place| {
            let erased_to = place.take().map_or(0, |segment| segment.mark_deleted());
            self.volume.remove(key).map(|()| erased_to)
        })
    }

    /// Whoever has a segment with unwritten or unsynced entries holds a reference, so none of those is forgotten.
    pub(super) fn shrink(&self) {
        let mut places = self.places.lock();
        if places.by_key.len() > LOADED_MAX {
            let mut uses: Vec<u64> = places.by_key.values().map(|(_, last_use)| *last_use).collect();
            let oldest_kept = *uses.select_nth_unstable_by(LOADED_MAX / 2, |a, b| b.cmp(a)).1;
            let is_in_use = |place: &Arc<Place>| {
                Arc::strong_count(place) > 1
                    || place.lock().as_ref().is_some_and(|segment| Arc::strong_count(segment) > 1)
            };
            places.by_key.retain(|_, (place, last_use)| *last_use >= oldest_kept || is_in_use(place));
        }
    }
}
