//! What the store's files hold, and what is made of them when they are damaged.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use geminga_metadata::*;

type Files = BTreeMap<PathBuf, Vec<u8>>;

/// Less the lock, which names the last process that tried.
fn files_of(directory: &Path) -> Files {
    let (mut files, mut folders) = (Files::new(), vec![directory.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
            match path.is_dir() {
                true => folders.push(path),
                false => {
                    files.extend(fs::read(&path).ok().map(|it| (path.strip_prefix(directory).unwrap().into(), it)))
                }
            }
        }
    }
    files.remove(Path::new("lock"));
    files
}

fn holds(files: &Files, text: &str) -> bool {
    files.values().any(|content| String::from_utf8_lossy(content).contains(text))
}

fn directory_with(files: &Files) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (path, content) in files {
        fs::create_dir_all(directory.path().join(path).parent().unwrap()).unwrap();
        fs::write(directory.path().join(path), content).unwrap();
    }
    directory
}

struct Store {
    engine: Arc<Engine>,
    metadata: Metadata,
}

impl Store {
    async fn open(directory: &Path) -> Result<Self, OpenError> {
        let engine = Arc::new(Engine::open(directory).await?);
        Ok(Self { metadata: Metadata::served_by(engine.clone()), engine })
    }

    async fn put(&self, key: &str, value: &str) {
        self.metadata.commit(Txn::default().put(key, &value.to_owned())).await.unwrap();
    }

    async fn items(&self) -> Vec<Item> {
        self.metadata.list_all("/").await.unwrap().items
    }

    async fn close(self) {
        drop(self.metadata);
        Arc::into_inner(self.engine).unwrap().close().await;
    }
}

/// Whether it was refused. If not, it must have exactly `items`.
async fn is_refused(files: &Files, items: &[Item], what: &str) -> bool {
    let directory = directory_with(files);
    match Store::open(directory.path()).await {
        Ok(store) => {
            assert!(store.items().await == items, "{what} changes the keys");
            store.close().await;
            false
        }
        Err(error) => {
            assert!(error.to_string().contains("geminga metadata restore"), "{what}: {error}");
            assert!(files_of(directory.path()) == *files, "{what}: the refused directory has changed");
            true
        }
    }
}

#[tokio::test]
async fn a_damaged_store_is_refused_and_left_as_it_is_unless_it_reads_whole() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).await.unwrap();
    let mut older = Files::new();
    for number in 0..40 {
        older = files_of(directory.path());
        store.put(&format!("/{}", number % 30), &format!("value {number}")).await;
    }
    let (items, crashed) = (store.items().await, files_of(directory.path()));
    store.engine.erase_remains().await;
    store.close().await;

    let log = Path::new("sled/db");
    for (state, sound) in [("crashed", crashed), ("stopped", files_of(directory.path()))] {
        assert!(!is_refused(&sound, &items, state).await);
        let changed = |path: &Path, change: &dyn Fn(&mut Vec<u8>)| {
            let mut files = sound.clone();
            change(files.get_mut(path).unwrap());
            files
        };
        let last_write = sound[log].windows(8).rposition(|bytes| bytes == b"value 39").unwrap();
        let mut replaced = sound.clone();
        replaced.retain(|path, _| !path.starts_with("sled"));
        for (what, files) in [
            ("a flipped bit", changed(log, &|content| content[last_write] ^= 1)),
            ("a cut log", changed(log, &|content| content.truncate(last_write))),
            ("an empty log", changed(log, &Vec::clear)),
            ("an empty `reached`", changed(Path::new("reached"), &Vec::clear)),
            ("no database", replaced.clone()),
            ("an older database", older.clone().into_iter().chain(replaced).collect()),
        ] {
            assert!(is_refused(&files, &items, what).await, "{what} in a {state} store is not noticed");
        }
        for (path, content) in &sound {
            let used = content.iter().rposition(|byte| *byte != 0).unwrap_or(0).min(last_write * 2);
            for at in (0..used).step_by(used / if path == log { 12 } else { 2 } + 1) {
                let what = format!("byte {at} of {} in a {state} store", path.display());
                is_refused(&changed(path, &|content| content[at] ^= 1 << (at % 8)), &items, &what).await;
            }
        }
    }
}

#[tokio::test]
async fn a_key_that_changed_without_a_revision_is_noticed() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).await.unwrap();
    store.put("/a", "1").await;
    store.close().await;
    let rows = sled::open(directory.path().join("sled")).unwrap();
    rows.remove("k/a").unwrap().unwrap();
    rows.flush().unwrap();
    assert!(is_refused(&files_of(directory.path()), &[], "a lost key").await);
}

#[tokio::test]
async fn every_state_that_a_crash_can_leave_opens() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).await.unwrap();
    store.put("/a", "1").await;
    let (earlier_items, earlier) = (store.items().await, files_of(directory.path()));
    store.put("/a", "2").await;
    let (items, later) = (store.items().await, files_of(directory.path()));

    let (reached, log) = (Path::new("reached"), Path::new("sled/db"));
    let first_change = |path| earlier[path].iter().zip(&later[path]).position(|(old, new)| old != new);
    let mut files = later.clone();
    files.get_mut(reached).unwrap()[first_change(reached).unwrap()] ^= 0x40;
    assert!(!is_refused(&files, &items, "a torn `reached`").await);
    files.insert(reached.into(), earlier[reached].clone());
    assert!(!is_refused(&files, &items, "an unanswered write").await);
    files.get_mut(log).unwrap()[first_change(log).unwrap_or(earlier[log].len()) + 10..].fill(0);
    assert!(!is_refused(&files, &earlier_items, "a torn write").await);

    let moved = |files: &Files, to: &str| -> Files {
        let place = |path: &PathBuf| path.strip_prefix("sled").map_or(path.clone(), |rest| Path::new(to).join(rest));
        files.iter().map(|(path, content)| (place(path), content.clone())).collect()
    };
    for (live, left) in [("sled", "sled.new"), ("sled.old", "sled.new"), ("sled", "sled.old"), ("sled", "sled.check")] {
        let files = moved(&earlier, left).into_iter().chain(moved(&later, live)).collect();
        assert!(!is_refused(&files, &items, &format!("{live} beside {left}")).await);
    }
}

#[tokio::test]
async fn deleted_and_replaced_values_leave_the_files_while_writes_go_on() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).await.unwrap();
    for number in 0..8 {
        store.put(&format!("/gone/secret-{number}"), &"a large secret ".repeat(20_000)).await;
    }
    store.put("/kept", &"large and kept ".repeat(40_000)).await;
    store.put("/token", "an old secret").await;
    let size = |files: &Files| files.values().map(Vec::len).sum::<usize>();
    let (full, kept) = (files_of(directory.path()), store.metadata.get("/kept").await.unwrap());
    assert!(holds(&full, "an old secret"));
    store.metadata.commit(Txn::default().delete_prefix("/gone/").put("/token", &"new".to_owned())).await.unwrap();

    // The clock jumps by 24 s, within which the rewrite must begin.
    for _ in 0..4 {
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(6)).await;
        tokio::time::resume();
        tokio::task::yield_now().await;
        store.items().await;
    }
    let mut count = 0;
    while holds(&files_of(directory.path()), "secret") {
        for _ in 0..20 {
            store.put(&format!("/new/{count:06}"), "x").await;
            count += 1;
        }
        assert!(count < 20_000, "the values stay");
    }
    let items = store.items().await;
    assert_eq!((items.len(), items.first()), (count + 2, kept.as_ref()));
    assert!(size(&files_of(directory.path())) < size(&full));
    store.close().await;
    assert!(!is_refused(&files_of(directory.path()), &items, "a rewrite").await);
}

#[tokio::test]
async fn a_listing_shows_the_writes_that_share_its_sync() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).await.unwrap();
    let (mut random, mut model) = (fastrand::Rng::with_seed(1), BTreeMap::new());
    let values = |items: Vec<Item>| Vec::from_iter(items.iter().map(|it| (it.key.clone(), it.decode().unwrap())));
    for round in 0..30u64 {
        let steps = Vec::from_iter((0..20).map(|step| {
            let (key, value) = (format!("/{}/{}", random.u8(..3), random.u8(..6)), round * 20 + step);
            let (txn, prefix) = (Txn::default(), format!("/{}/", random.u8(..3)));
            let txn = if random.u8(..3) == 0 {
                model.remove(&key);
                txn.delete(key)
            } else {
                model.insert(key.clone(), value);
                txn.put(key, &value)
            };
            let expected = Vec::from_iter(model.clone().into_iter().filter(|(key, _)| key.starts_with(&prefix)));
            let metadata = &store.metadata;
            async move {
                let (written, page) = tokio::join!(biased; metadata.commit(txn), metadata.list_all(&prefix));
                written.unwrap();
                assert_eq!(values(page.unwrap().items), expected);
            }
        }));
        futures_util::future::join_all(steps).await;
    }
    store.close().await;
    assert_eq!(values(Store::open(directory.path()).await.unwrap().items().await), Vec::from_iter(model));
}
