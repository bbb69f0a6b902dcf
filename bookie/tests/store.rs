use std::collections::BTreeMap;
use std::sync::Arc;

use geminga_bookie::disk::{Disk, OsDisk};
use geminga_bookie::store::{Append, Fsync, Identity, Store};
use geminga_bookie::*;
use geminga_test_support::MemoryDisk;
use geminga_wire::checksum;

const KEY: SegmentKey = SegmentKey { log: 1, segment: 2 };
const SMALL: usize = 100;
const LARGE: usize = 40_000;

fn open(disk: &MemoryDisk) -> Store {
    Store::open(Arc::new(disk.clone()), Identity::default(), Fsync::Always, None).unwrap()
}

fn restart(disk: &mut MemoryDisk) -> Store {
    *disk = disk.crash(&mut fastrand::Rng::with_seed(0));
    open(disk)
}

fn text(id: u64) -> String {
    format!("<entry {id}>")
}

fn entry(id: u64, size: usize) -> Entry {
    Entry::new(id, id.to_le_bytes().to_vec().into(), bytes::Bytes::from(text(id).repeat(size / 9 + 1)).slice(..size))
}

fn fence_at(first_live: u64) -> Fence {
    Fence { first_live, ..Fence::default() }
}

fn append(store: &Store, key: SegmentKey, entries: Vec<Entry>, for_recovery: bool) -> Result<(), BookieError> {
    let (mut outcome, origin) = (None, if for_recovery { Origin::Recovery } else { Origin::Writer });
    store.commit(vec![Append { key, committed: entries[0].id, entries, origin }], |_, done| outcome = Some(done));
    outcome.unwrap()
}

/// A store whose one segment has an entry of each size, one commit each.
fn filled(sizes: &[usize]) -> (MemoryDisk, Store) {
    let disk = MemoryDisk::default();
    let store = open(&disk);
    store.create(KEY, Origin::Writer, Fence::default(), Default::default()).unwrap();
    for (id, size) in (0..).zip(sizes) {
        append(&store, KEY, vec![entry(id, *size)], false).unwrap();
    }
    (disk, store)
}

fn read_all(store: &Store, key: SegmentKey, bytes_max: u32) -> (Vec<Entry>, Missing) {
    let (mut entries, mut missing, mut first) = (Vec::new(), Missing::Absent, 0);
    while first <= 10_000 {
        let found = store.read(key, &ReadRange { first, last: 10_000, bytes_max, heads_only: false }).unwrap();
        (first, missing) = (found.through + 1, missing.max(found.missing));
        entries.extend(found.entries);
    }
    (entries, missing)
}

fn ids(store: &Store) -> (Vec<u64>, Missing) {
    let (entries, missing) = read_all(store, KEY, 1 << 20);
    (entries.iter().map(|entry| entry.id).collect(), missing)
}

fn damage(disk: &MemoryDisk, id: u64) {
    let (file, offset) = disk.find(text(id).as_bytes()).remove(0);
    disk.flip_byte(&file, offset);
}

#[derive(Default)]
struct Model {
    acknowledged: BTreeMap<u64, Entry>,
    next: u64,
    /// Trims and deletions that were confirmed, and those that were begun.
    gone_before: u64,
    may_be_gone_before: u64,
}

#[test]
fn power_loss_at_any_step_keeps_what_was_acknowledged_and_revives_nothing() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut disk = MemoryDisk::default();
        let mut models = BTreeMap::<SegmentKey, Model>::new();
        for life in 0..4 {
            if random.u8(..4) == 0 {
                disk.lose_power_after(random.u64(..12));
                let _ = Store::open(Arc::new(disk.clone()), Identity::default(), Fsync::Always, None);
                disk = disk.crash(&mut random);
            }
            let store = open(&disk);
            for (key, model) in &models {
                let (found, missing) = read_all(&store, *key, random.u32(1..100_000));
                assert!(found.iter().all(|entry| entry.id >= model.gone_before), "seed {seed}");
                assert!(found.iter().all(|one| *one == entry(one.id, one.body.len())), "seed {seed}");
                assert!(
                    model.acknowledged.range(model.may_be_gone_before..).all(|(_, entry)| found.contains(entry)),
                    "seed {seed}"
                );
                assert!(
                    model.may_be_gone_before > 0 || missing != Missing::Unknown,
                    "seed {seed}: a tear is not damage"
                );
            }
            for segment in 0..2 {
                store
                    .create(SegmentKey { log: life, segment }, Origin::Writer, Fence::default(), Default::default())
                    .unwrap();
                models.insert(SegmentKey { log: life, segment }, Model::default());
            }
            disk.lose_power_after(random.u64(..80));
            for _ in 0..60 {
                step(&store, &mut models, &mut random);
            }
            disk = disk.crash(&mut random);
        }
    }
}

fn step(store: &Store, models: &mut BTreeMap<SegmentKey, Model>, random: &mut fastrand::Rng) {
    let keys: Vec<_> = models.keys().copied().collect();
    let key = keys[random.usize(..keys.len())];
    let model = models.get_mut(&key).unwrap();
    match random.u8(..40) {
        0..5 => drop(store.checkpoint()),
        5..8 => {
            let first_live = random.u64(..=model.next);
            model.may_be_gone_before = model.may_be_gone_before.max(first_live);
            if store.trim(key, fence_at(first_live)).is_ok() {
                model.gone_before = model.gone_before.max(first_live);
            }
        }
        8 => {
            model.may_be_gone_before = u64::MAX;
            if store.delete(key).is_ok() {
                model.gone_before = u64::MAX;
            }
        }
        _ => {
            let mut appends = Vec::new();
            for _ in 0..random.usize(1..4) {
                let key = keys[random.usize(..keys.len())];
                let model = models.get_mut(&key).unwrap();
                let first = model.next;
                model.next += random.u64(1..4);
                let size = [0, SMALL, 5000, LARGE][random.usize(..4)];
                appends.push(Append {
                    key,
                    entries: (first..model.next).map(|id| entry(id, size)).collect(),
                    committed: 0,
                    origin: Origin::Recovery,
                });
            }
            store.commit(appends.clone(), |index, outcome| {
                let Append { key, entries, .. } = &appends[index];
                if outcome.is_ok() {
                    models
                        .get_mut(key)
                        .unwrap()
                        .acknowledged
                        .extend(entries.iter().map(|entry| (entry.id, entry.clone())));
                }
            });
        }
    }
}

#[test]
fn a_seal_off_outlives_a_restart_and_lets_recovery_through() {
    let (mut disk, store) = filled(&[SMALL, LARGE, SMALL]);
    assert_eq!(store.seal_off(KEY), Ok(2));
    let store = restart(&mut disk);
    assert_eq!(append(&store, KEY, vec![entry(3, SMALL)], false), Err(BookieError::SealedOff));
    append(&store, KEY, vec![entry(1, LARGE), entry(3, SMALL)], true).unwrap();
    assert_eq!(ids(&store), (vec![0, 1, 2, 3], Missing::Absent));
}

#[test]
fn a_read_keeps_to_its_byte_limit_where_runs_interleave() {
    let (_disk, store) = filled(&[]);
    for parity in 0..2 {
        append(&store, KEY, (0..20).map(|half| entry(2 * half + parity, LARGE)).collect(), true).unwrap();
    }
    let range = ReadRange { first: 0, last: 100, bytes_max: 3 * LARGE as u32, heads_only: false };
    let found = store.read(KEY, &range).unwrap();
    assert!((1..=4).contains(&found.entries.len()), "{} entries", found.entries.len());
    assert!(found.entries.iter().map(|entry| entry.id).eq(0..=found.through));
    assert!(read_all(&store, KEY, 3 * LARGE as u32).0.iter().map(|entry| entry.id).eq(0..40));
}

#[test]
fn bulk_data_is_written_once() {
    let (disk, store) = filled(&[LARGE]);
    assert_eq!(store.usage().unwrap().journal_bytes, 0);
    assert_eq!(disk.find(text(0).as_bytes()).len(), 1);
}

#[test]
fn damage_is_never_reported_as_absence() {
    for size in [SMALL, LARGE] {
        for (damaged, knows_its_reach, expected) in [
            (1, false, (vec![0, 2], Missing::Unknown)),
            (2, false, (vec![0, 1], Missing::Cut)),
            (2, true, (vec![0, 1], Missing::Unknown)),
        ] {
            let (mut disk, _) = filled(&[size; 3]);
            damage(&disk, damaged);
            if !knows_its_reach {
                disk.remove("manifest").unwrap();
            }
            assert_eq!(ids(&open(&disk)), expected);
            assert_eq!(ids(&restart(&mut disk)), expected, "the doubt outlives its evidence");
        }
    }
}

#[test]
fn a_damaged_run_header_costs_that_run_alone() {
    let (mut disk, store) = filled(&[LARGE; 3]);
    let (file, offset) = disk.find(text(1).as_bytes()).remove(0);
    disk.flip_byte(&file, offset / 4096 * 4096 + 20);
    // A scrub must notice it while the run is still known.
    assert_eq!(ids(&store), (vec![0, 2], Missing::Unknown));
    assert_eq!(ids(&restart(&mut disk)), (vec![0, 2], Missing::Unknown));
}

#[test]
fn a_cut_tail_seals_off_the_open_segments() {
    let (mut disk, _) = filled(&[SMALL; 2]);
    damage(&disk, 1);
    assert_eq!(append(&restart(&mut disk), KEY, vec![entry(2, SMALL)], false), Err(BookieError::SealedOff));
}

#[test]
fn a_trimmed_payload_is_in_no_file_after_three_checkpoints() {
    for keeps_writing in [false, true] {
        let (disk, store) = filled(&[SMALL, SMALL, SMALL, LARGE, SMALL, SMALL]);
        store.checkpoint().unwrap();
        store.trim(KEY, fence_at(5)).unwrap();
        for id in 6..8 {
            if keeps_writing {
                append(&store, KEY, vec![entry(id, SMALL)], false).unwrap();
            }
            store.checkpoint().unwrap();
        }
        assert_eq!((0..5).flat_map(|id| disk.find(text(id).as_bytes())).collect::<Vec<_>>(), []);
        assert_eq!(ids(&store).0[0], 5);
    }
}

#[test]
fn damage_to_either_slot_does_not_let_the_journal_undo_a_trim() {
    for slot in [0, 4096] {
        let (mut disk, store) = filled(&[SMALL; 4]);
        store.trim(KEY, fence_at(3)).unwrap();
        disk.flip_byte("1-2.segment", slot + 40);
        let store = restart(&mut disk);
        assert_eq!(store.adopted(KEY).unwrap(), Some(fence_at(3)));
        assert_eq!(ids(&store).0, [3]);
    }
}

#[test]
fn a_failed_write_stops_all_writes() {
    let (disk, store) = filled(&[SMALL]);
    disk.lose_power_after(1);
    assert!(append(&store, KEY, vec![entry(1, SMALL)], false).is_err());
    disk.lose_power_after(u64::MAX);
    assert!(matches!(append(&store, KEY, vec![entry(2, SMALL)], false), Err(BookieError::Failed(_))));
    assert_eq!(ids(&store).0, [0]);
}

#[test]
fn a_deletion_that_fails_and_is_tried_again_leaves_no_sign_of_a_lost_file() {
    for seed in 0..20 {
        let (disk, store) = filled(&[]);
        disk.lose_power_after(0);
        assert!(store.delete(KEY).is_err());
        disk.lose_power_after(u64::MAX);
        let _ = store.delete(KEY);
        let disk = disk.crash(&mut fastrand::Rng::with_seed(seed));
        let files = open(&disk).describe(KEY.log, 0).unwrap().files;
        assert!(files.is_empty(), "{files:?}");
    }
}

#[test]
fn appends_stop_at_the_reserve_and_resume_when_space_is_freed() {
    let (disk, store) = filled(&[]);
    disk.set_capacity(9 << 20);
    let stored =
        (0..).find(|id| append(&store, KEY, vec![entry(*id, LARGE)], false) == Err(BookieError::Full)).unwrap();
    assert_eq!(stored, 26);
    assert_eq!(
        store.create(SegmentKey { log: 9, segment: 9 }, Origin::Writer, Fence::default(), Default::default()),
        Err(BookieError::Full)
    );
    append(&store, KEY, vec![entry(stored, SMALL)], true).unwrap();
    store.trim(KEY, fence_at(20)).unwrap();
    append(&store, KEY, vec![entry(stored + 1, LARGE)], false).unwrap();
}

#[test]
fn a_crash_under_a_weaker_fsync_leaves_doubt_and_a_clean_stop_does_not() {
    for (stops_cleanly, missing) in [(false, Missing::Unknown), (true, Missing::Absent)] {
        let mut disk = MemoryDisk::default();
        let store = Store::open(Arc::new(disk.clone()), Identity::default(), Fsync::EverySecond, None).unwrap();
        store.create(KEY, Origin::Writer, Fence::default(), Default::default()).unwrap();
        append(&store, KEY, vec![entry(0, LARGE)], false).unwrap();
        if stops_cleanly { store.close() } else { store.sync() }.unwrap();
        assert_eq!(ids(&restart(&mut disk)), (vec![0], missing));
    }
}

#[test]
fn an_unknown_format_version_is_refused_untouched() {
    let directory = tempfile::tempdir().unwrap();
    let open = || {
        Store::open(Arc::new(OsDisk::open(directory.path(), None).unwrap()), Identity::default(), Fsync::Always, None)
    };
    drop(open().unwrap());
    let path = directory.path().join("identity");
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[8] = 7;
    let sum = checksum::crc32c(&bytes[4..4096]);
    bytes[..4].copy_from_slice(&sum.to_le_bytes());
    std::fs::write(&path, &bytes).unwrap();
    assert!(open().is_err_and(|error| error.to_string().contains("format version 7")));
    assert_eq!(std::fs::read(&path).unwrap(), bytes);
}

#[test]
fn a_trim_frees_real_blocks() {
    let directory = tempfile::tempdir().unwrap();
    let disk = Arc::new(OsDisk::open(directory.path(), None).unwrap());
    let store = Store::open(disk.clone(), Identity::default(), Fsync::Always, Some(0)).unwrap();
    store.create(KEY, Origin::Writer, Fence::default(), Default::default()).unwrap();
    append(&store, KEY, (0..100).map(|id| entry(id, LARGE)).collect(), false).unwrap();
    store.trim(KEY, fence_at(90)).unwrap();
    let used: u64 = disk.list().unwrap().iter().map(|(_, bytes)| bytes).sum();
    assert!((400_000..450_000).contains(&used), "{used}");
    assert_eq!(read_all(&store, KEY, 1 << 20).0, (90..100).map(|id| entry(id, LARGE)).collect::<Vec<_>>());
}

#[test]
fn a_trim_does_not_turn_damage_into_absence() {
    let (mut disk, _) = filled(&[LARGE; 4]);
    let (file, offset) = disk.find(text(1).as_bytes()).remove(0);
    disk.flip_byte(&file, offset / 4096 * 4096 + 20);
    restart(&mut disk).trim(KEY, fence_at(1)).unwrap();
    let range = ReadRange { first: 1, last: 1, bytes_max: 1, heads_only: false };
    assert_eq!(restart(&mut disk).read(KEY, &range).unwrap().missing, Missing::Unknown);
}

#[test]
fn a_first_deletion_on_a_full_disk_is_remembered() {
    let (mut disk, store) = filled(&[SMALL]);
    disk.set_capacity(0);
    let deletion = Deletion { segment: KEY.segment, fence: Default::default(), is_of_topic: true };
    store.remember(KEY.log, deletion).unwrap();
    assert_eq!(restart(&mut disk).describe(KEY.log, 0).unwrap().deletion, Some(deletion));
}

#[test]
fn a_restart_on_a_full_disk_serves_the_journal_and_keeps_it_until_there_is_room() {
    let (mut disk, _) = filled(&[SMALL; 3]);
    disk.set_capacity(0);
    let store = restart(&mut disk);
    assert_eq!(append(&store, KEY, vec![entry(3, SMALL)], true), Err(BookieError::Full));
    assert_eq!(store.checkpoint(), Err(BookieError::Full));
    let store = restart(&mut disk);
    assert_eq!(ids(&store), (vec![0, 1, 2], Missing::Absent));
    disk.set_capacity(1 << 30);
    store.checkpoint().unwrap();
    append(&store, KEY, vec![entry(3, SMALL)], false).unwrap();
    assert_eq!(ids(&restart(&mut disk)).0, [0, 1, 2, 3]);
}

#[test]
fn a_checkpoint_of_many_segments_loses_nothing_wherever_the_power_fails() {
    let keys: Vec<_> = (0..70).map(|segment| SegmentKey { log: 1, segment }).collect();
    for steps in (0..160).step_by(3) {
        let mut disk = MemoryDisk::default();
        let store = open(&disk);
        for key in &keys {
            store.create(*key, Origin::Writer, Fence::default(), Default::default()).unwrap();
            append(&store, *key, vec![entry(0, SMALL)], false).unwrap();
        }
        disk.lose_power_after(steps);
        let _ = (store.checkpoint(), store.checkpoint());
        disk = disk.crash(&mut fastrand::Rng::with_seed(steps));
        let store = open(&disk);
        for (entries, missing) in keys.iter().map(|key| read_all(&store, *key, 1000)) {
            assert!(entries == [entry(0, SMALL)] && missing != Missing::Unknown, "after {steps} steps");
        }
    }
}

#[test]
fn commits_keep_pace_with_checkpoints_and_stay_within_their_memory() {
    let directory = tempfile::tempdir().unwrap();
    let disk = Arc::new(OsDisk::open(directory.path(), None).unwrap());
    let store = Store::open(disk, Identity::default(), Fsync::Always, None).unwrap().within_memory(2 << 20);
    let keys: Vec<_> = (0..70).map(|segment| SegmentKey { log: 1, segment }).collect();
    keys.iter().for_each(|key| store.create(*key, Origin::Writer, Fence::default(), Default::default()).unwrap());
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for id in 0..40 {
                let append = |key| Append { key, entries: vec![entry(id, 1000)], committed: 0, origin: Origin::Writer };
                store.commit(keys.iter().copied().map(append).collect(), |_, outcome| outcome.unwrap());
                assert!(store.usage().unwrap().journal_bytes < 1400 << 10);
            }
        });
        while !writer.is_finished() {
            store.checkpoint().unwrap();
        }
    });
    assert!(keys.iter().all(|key| read_all(&store, *key, 10_000).0.iter().map(|entry| entry.id).eq(0..40)));
}

#[test]
fn runs_that_went_through_the_page_cache_are_read_trimmed_and_followed_like_others() {
    let directory = tempfile::tempdir().unwrap();
    let open = || {
        Store::open(Arc::new(OsDisk::open(directory.path(), None).unwrap()), Identity::default(), Fsync::Always, None)
    };
    let (store, keys) = (open().unwrap(), Vec::from_iter((0..70).map(|segment| SegmentKey { log: 1, segment })));
    keys.iter().for_each(|key| store.create(*key, Origin::Writer, Fence::default(), Default::default()).unwrap());
    let sizes = [SMALL, LARGE, SMALL, SMALL];
    for (id, size) in (0..).zip(sizes) {
        keys.iter().for_each(|key| append(&store, *key, vec![entry(id, size)], false).unwrap());
        store.checkpoint().unwrap();
    }
    store.trim(keys[0], fence_at(3)).unwrap();
    store.empty_journal().unwrap();
    drop(store);

    let (store, all) = (open().unwrap(), Vec::from_iter((0..).zip(sizes).map(|(id, size)| entry(id, size))));
    assert!(keys[1..].iter().all(|key| read_all(&store, *key, 1 << 20) == (all.clone(), Missing::Absent)));
    let trimmed = std::fs::read(directory.path().join(format!("{}.segment", keys[0]))).unwrap();
    let is_in_file = |entry: &Entry| trimmed.windows(entry.body.len()).any(|window| window == entry.body);
    assert_eq!([0, 2, 3].map(|id| is_in_file(&all[id])), [false, false, true]);
}

#[test]
fn a_large_segment_is_trimmed_and_deleted_beside_its_writer() {
    let directory = tempfile::tempdir().unwrap();
    let disk = Arc::new(OsDisk::open(directory.path(), None).unwrap());
    let store = Store::open(disk, Identity::default(), Fsync::Always, None).unwrap();
    store.create(KEY, Origin::Writer, Fence::default(), Default::default()).unwrap();
    let write =
        |ids: std::ops::Range<u64>| ids.for_each(|id| append(&store, KEY, vec![entry(id, LARGE)], false).unwrap());
    write(0..200);
    std::thread::scope(|scope| {
        scope.spawn(|| write(200..300));
        store.trim(KEY, fence_at(190)).unwrap();
    });
    assert_eq!(ids(&store).0, Vec::from_iter(190..300));
    assert!(store.usage().unwrap().segments[0].1 < 115 * 40_960);
    store.delete(KEY).unwrap();
    assert_eq!((store.usage().unwrap().segments, store.suspect()), (vec![], None));
}

#[test]
fn the_journal_says_how_far_a_lost_file_reached_when_power_fails_too() {
    for seed in 0..20 {
        let (disk, _store) = filled(&[SMALL; 6]);
        let disk = disk.crash(&mut fastrand::Rng::with_seed(seed));
        let (file, _) = disk.list().unwrap().into_iter().find(|(name, _)| name.ends_with(".segment")).unwrap();
        disk.remove(&file).unwrap();
        assert_eq!(open(&disk).reach(KEY), 6);
    }
}

#[test]
fn an_emptied_journal_is_no_proof_of_absence_when_the_manifest_is_damaged_too() {
    let (mut disk, _) = filled(&[SMALL; 3]);
    for journal in ["journal-0", "journal-1"] {
        disk.install(journal, &[]).unwrap();
    }
    disk.flip_byte("manifest", 17);
    assert_eq!(ids(&open(&disk)), (vec![], Missing::Cut));
    assert_eq!(ids(&restart(&mut disk)), (vec![], Missing::Cut));
}

#[test]
fn a_file_that_is_lost_along_with_its_row_counts_as_a_lost_manifest() {
    for (offset, loses_file, counts) in [(2, true, true), (2, false, false), (1000, true, false)] {
        let (disk, _) = filled(&[SMALL; 3]);
        disk.flip_byte("manifest", offset);
        if loses_file {
            disk.remove("1-2.segment").unwrap();
        }
        assert_eq!(Store::has_lost_manifest(Arc::new(disk)).unwrap(), counts, "{offset} {loses_file}");
    }
}

#[test]
fn entries_in_the_journal_do_not_hide_that_a_file_was_cut() {
    for size in [SMALL, LARGE] {
        let (mut disk, store) = filled(&[size, size]);
        if size == SMALL {
            (0..2).for_each(|_| store.checkpoint().unwrap());
        }
        append(&store, KEY, vec![entry(2, SMALL)], false).unwrap();
        drop(store);
        let file = disk.open("1-2.segment").unwrap().unwrap();
        file.truncate(8192).and_then(|()| file.sync()).unwrap();
        let store = open(&disk);
        assert_eq!((ids(&store), store.suspect()), ((vec![2], Missing::Unknown), Some(KEY)), "{size}");
        assert_eq!(ids(&restart(&mut disk)).1, Missing::Unknown, "{size}");
    }
}
