use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use geminga_metadata::*;

const LONG: Duration = Duration::from_secs(600);

fn empty() -> Metadata {
    Metadata::served_by(Arc::new(Engine::in_memory()))
}

/// The cluster "c", with `count` keys that hold `value`.
async fn filled(count: u64, value: u64) -> Metadata {
    let store = empty();
    join_cluster(&store, "c").await.unwrap();
    for n in 0..count {
        store.commit(Txn::default().put(format!("/k/{n:04}"), &value)).await.unwrap();
    }
    store
}

async fn backup_of(store: &Metadata) -> Backup {
    Backup::take(store, 7, drop).await.unwrap()
}

fn contents(backup: Backup) -> Vec<(String, Vec<u8>)> {
    backup.items.into_iter().map(|item| (item.key, item.value)).collect()
}

fn refusal<T>(outcome: Result<T, Error>) -> String {
    match outcome {
        Err(Error::Unfit(reason)) => reason,
        other => panic!("it was not refused: {:?}", other.err()),
    }
}

/// Stands between a caller and a store.
struct Meddler {
    store: Metadata,
    /// Committed before each page is read.
    between_pages: fn(u64) -> Txn,
    pages: AtomicUsize,
    /// The caller hangs for ever at the commit after these.
    commits_left: AtomicUsize,
}

fn meddled(store: &Metadata, between_pages: fn(u64) -> Txn, commits: usize) -> Metadata {
    Metadata::new(Arc::new(Meddler {
        store: store.clone(),
        between_pages,
        pages: 0.into(),
        commits_left: commits.into(),
    }))
}

impl Backend for Meddler {
    fn get(&self, key: &str) -> BoxFuture<'static, Result<Option<Item>, Error>> {
        self.store.get(key)
    }

    fn list(&self, prefix: &str, after: &str, limit: u32) -> BoxFuture<'static, Result<Page, Error>> {
        // The engine serves calls in their order, awaited or not.
        drop(self.store.commit((self.between_pages)(self.pages.fetch_add(1, Ordering::Relaxed) as u64)));
        self.store.list(prefix, after, limit)
    }

    fn commit(&self, txn: Txn) -> BoxFuture<'static, Result<Revision, Error>> {
        if self.commits_left.fetch_sub(1, Ordering::Relaxed) == 0 {
            return Box::pin(std::future::pending());
        }
        self.store.commit(txn)
    }

    fn watch(&self, prefix: &str, after: Revision) -> Watch {
        self.store.watch(prefix, after)
    }

    fn grant(&self, ttl: Duration) -> BoxFuture<'static, Result<LeaseId, Error>> {
        self.store.grant(ttl)
    }

    fn renew(&self, lease: LeaseId) -> BoxFuture<'static, Result<(), Error>> {
        self.store.renew(lease)
    }

    fn revoke(&self, lease: LeaseId) -> BoxFuture<'static, Result<(), Error>> {
        self.store.revoke(lease)
    }
}

#[tokio::test]
async fn a_backup_of_a_changing_store_shows_one_moment_and_no_leased_key() {
    let store = filled(1500, 0).await;
    let _node = Membership::join(store.clone(), "/node".into(), &0u64, LONG).await.unwrap();
    // Each step changes the first page and the last.
    let step =
        |n: u64| Txn::default().put("/a", &n).put("/z", &n).delete(format!("/k/{n:04}")).put(format!("/b/{n}"), &n);
    let backup = backup_of(&meddled(&store, step, usize::MAX)).await;

    let Page { mut items, leased, .. } = store.list_all("/").await.unwrap();
    items.retain(|item| item.key != "/cluster" && !leased.contains(&item.key));
    assert_eq!((leased.len(), items[0].decode()), (2, Ok(2u64)));
    assert_eq!(backup.items, items);
}

#[tokio::test]
async fn a_file_with_any_byte_changed_missing_or_added_is_refused() {
    let (directory, backup) = (tempfile::tempdir().unwrap(), backup_of(&filled(3, 1).await).await);
    let path = directory.path().join("backup");
    backup.write_to(&path).unwrap();
    backup.write_to(&path).unwrap();
    assert_eq!(Backup::read_from(&path).unwrap(), backup);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);

    let sound = std::fs::read(&path).unwrap();
    let flipped = (0..sound.len()).map(|at| [&sound[..at], &[sound[at] ^ 1], &sound[at + 1..]].concat());
    let cut = (0..sound.len()).map(|at| sound[..at].to_vec());
    let zeroed = (0..sound.len()).map(|at| [&sound[..at], &vec![0; sound.len() - at]].concat());
    for bytes in flipped.chain(cut).chain(zeroed).chain([[&sound[..], &[0]].concat()]) {
        std::fs::write(&path, &bytes).unwrap();
        assert!(Backup::read_from(&path).is_err(), "{bytes:?}");
    }

    std::fs::write(&path, "notes").unwrap();
    assert!(matches!(backup.write_to(&path), Err(FileError::Occupied)));
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[tokio::test]
async fn only_an_empty_store_of_the_same_cluster_is_restored_into() {
    let backup = backup_of(&filled(3, 1).await).await;
    assert!(refusal(Backup::take(&empty(), 0, drop).await).contains("holds no cluster"));
    assert!(refusal(backup.restore(&filled(1, 0).await, drop).await).contains("not empty"));
    let foreign = empty();
    join_cluster(&foreign, "other").await.unwrap();
    assert!(refusal(backup.restore(&foreign, drop).await).contains("belongs to cluster other"));

    let claimed = filled(0, 0).await;
    let node = Membership::join(claimed.clone(), "/node".into(), &0u64, LONG).await.unwrap();
    assert!(refusal(backup.restore(&claimed, drop).await).contains("nodes are using"));
    node.leave().await;
    backup.restore(&claimed, drop).await.unwrap();
    assert!(refusal(backup.restore(&claimed, drop).await).contains("not empty"));
    assert_eq!(contents(backup_of(&claimed).await), contents(backup));
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_dies_at_any_step_keeps_nodes_out_until_another_finishes() {
    let (first, second) = (backup_of(&filled(300, 1).await).await, backup_of(&filled(140, 2).await).await);
    for commits in 0.. {
        let store = filled(0, 0).await;
        let dying = meddled(&store, |_| Txn::default(), commits);
        if let Ok(finished) = tokio::time::timeout(LONG, first.restore(&dying, drop)).await {
            return assert_eq!((finished, commits), (Ok(()), 6));
        }
        if !store.names("/k/").await.unwrap().is_empty() {
            assert!(refusal(join_cluster(&store, "c").await).contains("has not finished"));
            assert!(Membership::join(store.clone(), "/node".into(), &0u64, LONG).await.is_err());
            assert!(refusal(Backup::take(&store, 0, drop).await).contains("has not finished"));
            serve_cluster(&store, "c").await.unwrap();
        }
        second.restore(&store, drop).await.unwrap();
        join_cluster(&store, "c").await.unwrap();
        assert_eq!(contents(backup_of(&store).await), contents(second.clone()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_ran_before_a_restore_does_not_join_again() {
    let store = filled(3, 1).await;
    let backup = backup_of(&store).await;
    let node = Membership::join(store.clone(), "/node".into(), &0u64, Duration::from_secs(3)).await.unwrap();
    store.revoke(node.lease().unwrap()).await.unwrap();
    store.commit(Txn::default().delete_prefix("/")).await.unwrap();
    backup.restore(&store, drop).await.unwrap();
    tokio::time::sleep(LONG).await;
    assert_eq!((node.lease(), store.get("/node").await), (None, Ok(None)));
}

#[tokio::test]
async fn a_new_store_repeats_no_lease_id_of_an_earlier_one() {
    let mut leases = Vec::new();
    for _ in 0..2 {
        let directory = tempfile::tempdir().unwrap();
        let store = Metadata::served_by(Arc::new(Engine::open(directory.path()).await.unwrap()));
        leases.extend([store.grant(LONG).await.unwrap(), store.grant(LONG).await.unwrap()]);
        // Ids go by the clock's milliseconds.
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    assert!(leases.is_sorted_by(|earlier, later| earlier < later), "{leases:?}");
}
