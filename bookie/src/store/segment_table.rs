use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};

use super::identity::Incidents;
use super::manifest::Manifest;
use super::segment::{NewSegment, Segment};
use super::volume::{Volume, file_name};
use crate::{Origin, SegmentKey};

/// Beyond this many, segments that are not in use are forgotten, least recent first.
const LOADED_MAX: usize = 32_768;

/// The segments whose runs are known. A file is scanned when it is first needed, so a restart reads none.
pub(super) struct SegmentTable {
    volume: Arc<Volume>,
    manifest: Arc<Manifest>,
    secret: u64,
    incidents: Incidents,
    /// Until then, a segment is not whole without the journal.
    is_replayed: AtomicBool,
    places: Mutex<Places>,
}

#[derive(Default)]
struct Places {
    by_key: BTreeMap<SegmentKey, (Arc<Place>, u64)>,
    uses: u64,
}

/// Its lock orders a segment's creation, scan and deletion, without stopping other segments.
type Place = Mutex<Option<Arc<Segment>>>;

impl SegmentTable {
    pub(super) fn new(volume: Arc<Volume>, manifest: Arc<Manifest>, secret: u64, incidents: Incidents) -> Self {
        Self { volume, manifest, secret, incidents, is_replayed: false.into(), places: Mutex::default() }
    }

    pub(super) fn finish_replay(&self) -> io::Result<()> {
        self.is_replayed.store(true, Ordering::Relaxed);
        let places = self.places.lock();
        let loaded: Vec<_> = places.by_key.values().filter_map(|(place, _)| place.lock().clone()).collect();
        loaded.iter().try_for_each(|segment| self.check_reach(segment))
    }

    fn check_reach(&self, segment: &Segment) -> io::Result<()> {
        match self.manifest.reach(segment.key) {
            Some(reach) => segment.check_reach(reach)?,
            None => self.manifest.add([segment.key])?,
        }
        // A loss of power may have left the manifest behind.
        self.manifest.extend([(segment.key, segment.sound_reach())])
    }

    fn place_of(&self, key: SegmentKey) -> Arc<Place> {
        let mut places = self.places.lock();
        places.uses += 1;
        let now = places.uses;
        let (place, last_use) = places.by_key.entry(key).or_default();
        *last_use = now;
        place.clone()
    }

    fn forget_if_empty(&self, key: SegmentKey) {
        let mut places = self.places.lock();
        if places.by_key.get(&key).is_some_and(|(place, _)| Arc::strong_count(place) == 1 && place.lock().is_none()) {
            places.by_key.remove(&key);
        }
    }

    fn with_place<T>(&self, key: SegmentKey, work: impl FnOnce(&mut Option<Arc<Segment>>) -> T) -> T {
        let place = self.place_of(key);
        let (output, is_empty) = {
            let mut loaded = place.lock();
            (work(&mut loaded), loaded.is_none())
        };
        drop(place);
        if is_empty {
            self.forget_if_empty(key);
        }
        output
    }

    fn load(&self, key: SegmentKey, place: &mut Option<Arc<Segment>>) -> io::Result<Option<Arc<Segment>>> {
        if place.is_none() {
            let segment = Segment::load(key, self.volume.clone(), self.secret, self.incidents)?;
            if let Some(segment) = segment.as_ref().filter(|_| self.is_replayed.load(Ordering::Relaxed)) {
                self.check_reach(segment)?;
            }
            *place = segment.map(Arc::new);
        }
        Ok(place.clone())
    }

    pub(super) fn get(&self, key: SegmentKey) -> io::Result<Option<Arc<Segment>>> {
        self.with_place(key, |place| self.load(key, place))
    }

    /// Below `may_lack_below`, it may have lost a file of a segment, whatever the manifest says.
    pub(super) fn create(&self, all: Vec<NewSegment>, may_lack_below: u64) -> io::Result<()> {
        // Locked in order, and each once.
        let all = BTreeMap::from_iter(all.into_iter().map(|new| (new.key, new)));
        let places = Vec::from_iter(all.keys().map(|key| (*key, self.place_of(*key))));
        let locked = Vec::from_iter(all.into_values().zip(places.iter().map(|(_, place)| place.lock())));
        let outcome = self.install(locked, may_lack_below);
        for (key, place) in places {
            drop(place);
            self.forget_if_empty(key);
        }
        outcome.and_then(|()| self.manifest.sync())
    }

    fn install(
        &self,
        all: Vec<(NewSegment, MutexGuard<'_, Option<Arc<Segment>>>)>,
        may_lack_below: u64,
    ) -> io::Result<()> {
        let (mut files, mut made) = (Vec::new(), Vec::new());
        for (new, mut place) in all {
            let key = new.key;
            if self.load(key, &mut place)?.is_none() {
                let is_damaged = (new.origin != Origin::Writer && key.segment < may_lack_below)
                    || self.manifest.reach(key).is_some();
                let (segment, content) =
                    Segment::new(new, self.volume.clone(), (self.secret, self.incidents), is_damaged);
                files.push((file_name(key), content));
                made.push((segment, place));
            }
        }
        if !files.is_empty() {
            self.volume.disk.install_all(&files)?;
        }
        self.manifest.add(made.iter().map(|(segment, _)| segment.key))?;
        made.into_iter().for_each(|(segment, mut place)| *place = Some(Arc::new(segment)));
        Ok(())
    }

    /// Returns how far its file is known to have been erased already.
    pub(super) fn delete(&self, key: SegmentKey) -> io::Result<u64> {
        self.with_place(key, |place| {
            let erased_to = place.take().map_or(0, |segment| segment.mark_deleted());
            self.manifest.remove(key)?;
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
