//! What every back end must do. A new back end gets one more line in `backends!`.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use geminga_metadata::*;
use geminga_test_support::etcd::Etcd;
use geminga_wire::Task;
use geminga_wire::cluster::certificates::Certificates;
use geminga_wire::cluster::{ClusterTransport, RpcClient, serve};
use tokio::sync::OnceCell;

/// A store, and whatever keeps it running.
type Running = (Metadata, Box<dyn Any>);

async fn in_memory() -> Running {
    (Metadata::served_by(Arc::new(Engine::in_memory())), Box::new(()))
}

async fn on_sled() -> Running {
    let directory = tempfile::tempdir().unwrap();
    (Metadata::served_by(Arc::new(Engine::open(directory.path()).await.unwrap())), Box::new(directory))
}

async fn served(transport: ClusterTransport) -> Running {
    let directory = tempfile::tempdir().unwrap();
    let certificates = Certificates::create(&directory.path().join("certs"), &[]).unwrap();
    let listener = transport.listen("127.0.0.1:0".parse().unwrap(), &certificates).await.unwrap();
    let client = RpcClient::new(transport.dialer(&certificates), &listener.address().to_string());
    let server = Task::spawn(serve(listener, Arc::new(Engine::open(directory.path()).await.unwrap())));
    (Metadata::served_by(Arc::new(client)), Box::new((server, directory)))
}

/// All tests share one cluster, each under a prefix of its own.
async fn in_etcd() -> Running {
    static CLUSTER: OnceCell<Etcd> = OnceCell::const_new();
    static STARTED: AtomicU32 = AtomicU32::new(0);
    // A busy machine must not start an election.
    let etcd = CLUSTER.get_or_init(|| Etcd::start(3, "--election-timeout 2000")).await;
    let address: EtcdAddress = format!("{}/{}", etcd.url(), STARTED.fetch_add(1, Ordering::Relaxed)).parse().unwrap();
    (Metadata::in_etcd(address.into()), Box::new(()))
}

macro_rules! backends {
    ($tests:tt $($backend:ident: $start:expr;)*) => { $(backends!(@one $backend, $start, $tests);)* };
    (@one $backend:ident, $start:expr, [$($test:ident),*]) => {
        mod $backend {
            use super::*;
            $(#[tokio::test]
            async fn $test() {
                let (store, _running) = $start.await;
                tokio::time::timeout(Duration::from_secs(120), super::$test(store)).await.unwrap();
            })*
        }
    };
}

backends! {
    [
        a_failed_guard_changes_nothing,
        racing_writers_lose_no_update,
        simultaneous_commits_each_have_their_own_outcome,
        listing_pages_through_one_prefix,
        large_values_are_listed_in_bounded_pages,
        deleting_a_prefix_spares_its_neighbours,
        requests_beyond_etcds_limits_are_refused,
        a_watch_gives_every_change_in_order,
        a_watch_never_splits_a_revision,
        keys_go_with_their_lease,
        an_unrenewed_lease_ends,
        a_mirror_follows_the_store,
        a_restarted_node_supersedes_its_earlier_run
    ]
    memory: in_memory();
    sled: on_sled();
    served_over_tls: served(ClusterTransport::Tls);
    served_over_quic: served(ClusterTransport::Quic);
    etcd: in_etcd();
}

fn txn() -> Txn {
    Txn::default()
}

async fn number(store: &Metadata, key: &str) -> Option<u64> {
    store.read::<u64>(key).await.unwrap().map(|(value, _)| value)
}

async fn a_failed_guard_changes_nothing(store: Metadata) {
    let first = store.commit(txn().replace("/a", ABSENT, &1u64)).await.unwrap();
    assert_eq!(store.commit(txn().replace("/a", ABSENT, &2u64)).await, Err(Error::Conflict));
    let stale = txn().replace("/a", first, &3u64).guard("/missing", first).put("/b", &3u64);
    assert_eq!(store.commit(stale).await, Err(Error::Conflict));
    assert_eq!(store.commit(txn().guard_empty("/").put("/b", &3u64)).await, Err(Error::Conflict));
    assert_eq!((number(&store, "/a").await, number(&store, "/b").await), (Some(1), None));

    let second = store.commit(txn().replace("/a", first, &4u64).guard_empty("/b").put("/b", &5u64)).await.unwrap();
    assert!(second > first);
    assert_eq!(store.read::<u64>("/b").await, Ok(Some((5, second))));
}

async fn racing_writers_lose_no_update(store: Metadata) {
    let increment = async |times| {
        let mut done = 0;
        while done < times {
            let (value, revision) = store.read::<u64>("/n").await.unwrap().unwrap_or_default();
            done += u32::from(store.commit(txn().replace("/n", revision, &(value + 1))).await.is_ok());
        }
    };
    tokio::join!(increment(15), increment(15), increment(15));
    assert_eq!(number(&store, "/n").await, Some(45));
}

async fn simultaneous_commits_each_have_their_own_outcome(store: Metadata) {
    let shared = store.commit(txn().put("/shared", &0u64)).await.unwrap();
    let ended = store.grant(Duration::from_secs(600)).await.unwrap();
    store.revoke(ended).await.unwrap();
    let commits = (0..600u64).map(|n| {
        let own = txn().guard("/shared", shared + u64::from(n % 3 == 0)).replace(format!("/own/{n}"), ABSENT, &n);
        store.commit(if n == 100 { own.put_leased("/leased", &n, ended) } else { own })
    });
    for (n, outcome) in (0u64..).zip(join_all(commits).await) {
        let stored = store.read::<u64>(&format!("/own/{n}")).await.unwrap();
        match n {
            100 => assert_eq!((outcome, stored), (Err(Error::LeaseEnded), None)),
            _ if n % 3 == 0 => assert_eq!((outcome, stored), (Err(Error::Conflict), None)),
            _ => assert_eq!(stored, Some((n, outcome.unwrap()))),
        }
    }
    // Each forbids all the others, though no two write the same key.
    let rivals = (0..50u64).map(|n| store.commit(txn().guard_empty("/rivals/").put(format!("/rivals/{n}"), &n)));
    assert_eq!(join_all(rivals).await.into_iter().flatten().count(), 1);
}

async fn large_values_are_listed_in_bounded_pages(store: Metadata) {
    for n in 0..20u8 {
        store.commit(txn().put(format!("/large/{n:02}"), &vec![n; 1 << 20])).await.unwrap();
    }
    let page = store.list("/large/", "", 512).await.unwrap();
    assert!(page.has_more && page.items.len() <= 8, "{} items", page.items.len());
    let all = store.list_all("/large/").await.unwrap().items;
    let each = join_all(all.iter().map(|item| store.get(&item.key))).await;
    assert!(each.into_iter().map(|item| item.unwrap().unwrap()).eq(all.iter().cloned()));
    assert!(all.iter().map(|item| item.decode::<Vec<u8>>().unwrap()).eq((0..20).map(|n| vec![n; 1 << 20])));
}

async fn listing_pages_through_one_prefix(store: Metadata) {
    let names: Vec<_> = (0..700).map(|n| format!("{n:04}")).collect();
    for chunk in names.chunks(100) {
        store.commit(chunk.iter().fold(txn(), |txn, name| txn.put(format!("/p/{name}"), &0u64))).await.unwrap();
    }
    store.commit(txn().put("/p", &0u64).put("/p0", &0u64)).await.unwrap();
    let page = store.list("/p/", "/p/0004", 2).await.unwrap();
    assert_eq!(page.items.iter().map(|item| &item.key).collect::<Vec<_>>(), ["/p/0005", "/p/0006"]);
    assert!(page.has_more);
    assert_eq!(store.names("/p/").await.unwrap(), names);
    for (after, end, limit, count, has_more) in [
        ("/p/0004", "/p/0008", 2, 2, true),
        ("/p/0004", "/p/0008", 9, 3, false),
        ("/p/0004", "/p/0002", 9, 0, false),
        ("/p/0697", "/q", 9, 2, false),
    ] {
        let page = store.list_before("/p/", after, end, limit).await.unwrap();
        assert_eq!((page.items.len(), page.has_more), (count, has_more), "from {after} to {end}");
    }
}

async fn deleting_a_prefix_spares_its_neighbours(store: Metadata) {
    store.commit(txn().put("/a/1", &1u64).put("/a/2", &1u64).put("/ab", &1u64)).await.unwrap();
    store.commit(txn().delete_prefix("/a/")).await.unwrap();
    assert_eq!(store.names("/a").await.unwrap(), ["b"]);
}

async fn requests_beyond_etcds_limits_are_refused(store: Metadata) {
    let many = (0..=OPERATIONS_MAX).fold(txn(), |txn, n| txn.put(format!("/{n}"), &0u64));
    let large = txn().put("/large", &vec![7u8; REQUEST_BYTES_MAX]);
    for invalid in [many, large, txn().put("/a/1", &0u64).delete_prefix("/a/")] {
        assert!(matches!(store.commit(invalid).await, Err(Error::Invalid(_))));
    }
    assert!(store.names("/").await.unwrap().is_empty());
    let share = vec![7u8; REQUEST_BYTES_MAX / OPERATIONS_MAX - 16];
    store.commit((0..OPERATIONS_MAX).fold(txn(), |txn, n| txn.replace(format!("/{n}"), ABSENT, &share))).await.unwrap();
    store.commit(txn().put("/large", &vec![7u8; 1 << 20])).await.unwrap();
    assert_eq!(store.read::<Vec<u8>>("/large").await.unwrap().unwrap().0, vec![7; 1 << 20]);
}

async fn a_watch_gives_every_change_in_order(store: Metadata) {
    let start = store.commit(txn().put("/w/before", &0u64)).await.unwrap();
    let first = store.commit(txn().put("/w/a", &1u64).put("/other", &1u64)).await.unwrap();
    let mut watch = store.watch("/w/", start);
    let second = store.commit(txn().delete("/w/a")).await.unwrap();
    let mut seen = Vec::new();
    while seen.len() < 2 {
        seen.extend(watch.next().await.unwrap().unwrap());
    }
    let change = |value, revision| Change { key: "/w/a".into(), value, revision, is_leased: false };
    assert_eq!(seen, [change(Some(record::encode(&1u64)), first), change(None, second)]);
}

async fn a_watch_never_splits_a_revision(store: Metadata) {
    let start = store.commit(txn().put("/start", &0u64)).await.unwrap();
    // Together they are more than etcd sends in one message.
    for n in 0..3 {
        let parts = (0..4).fold(txn(), |txn, part| txn.put(format!("/w/{n}/{part}"), &vec![7u8; 280 << 10]));
        store.commit(parts).await.unwrap();
    }
    let (mut watch, mut seen) = (store.watch("/w/", start), 0);
    while seen < 12 {
        seen += watch.next().await.unwrap().unwrap().len();
        assert_eq!(seen % 4, 0);
    }
}

async fn keys_go_with_their_lease(store: Metadata) {
    let lease = store.grant(Duration::from_secs(600)).await.unwrap();
    store.commit(txn().put_leased("/leased", &1u64, lease).put_leased("/freed", &1u64, lease)).await.unwrap();
    store.commit(txn().put("/freed", &2u64)).await.unwrap();
    assert_eq!(store.list_all("/").await.unwrap().leased, ["/leased"]);
    store.renew(lease).await.unwrap();
    store.revoke(lease).await.unwrap();
    store.revoke(lease).await.unwrap();
    assert_eq!(store.names("/").await.unwrap(), ["freed"]);
    assert_eq!(store.renew(lease).await, Err(Error::LeaseEnded));
    assert_eq!(store.commit(txn().put_leased("/late", &1u64, lease)).await, Err(Error::LeaseEnded));
}

async fn an_unrenewed_lease_ends(store: Metadata) {
    // A stalled machine may end the lease before the key is put under it.
    let revision = loop {
        let lease = store.grant(Duration::from_secs(1)).await.unwrap();
        if let Ok(revision) = store.commit(txn().put_leased("/leased", &1u64, lease)).await {
            break revision;
        }
    };
    let changes = store.watch("/leased", revision).next().await.unwrap().unwrap();
    assert_eq!((changes[0].key.as_str(), &changes[0].value), ("/leased", &None));
}

async fn a_mirror_follows_the_store(store: Metadata) {
    store.commit(txn().put("/m/old", &1u64)).await.unwrap();
    let mirror = Mirror::start(store.clone(), "/m/").await.unwrap();
    store.commit(txn().delete("/m/old").put("/m/new", &2u64)).await.unwrap();
    store.commit(txn().put("/elsewhere", &3u64)).await.unwrap();
    mirror.catch_up("/m/old").await.unwrap();
    assert_eq!(mirror.with(|copy| copy.under("/").map(|item| item.key.clone()).collect::<Vec<_>>()), ["/m/new"]);
}

async fn a_restarted_node_supersedes_its_earlier_run(store: Metadata) {
    let join =
        async || Membership::join(store.clone(), "/nodes/a".into(), &1u64, Duration::from_secs(600)).await.unwrap();
    let crashed = join().await.lease().unwrap();
    store.commit(txn().put_leased("/owned", &1u64, crashed)).await.unwrap();
    let restarted = join().await;
    assert_eq!((number(&store, "/nodes/a").await, number(&store, "/owned").await), (Some(1), None));
    restarted.leave().await;
    assert_eq!(number(&store, "/nodes/a").await, None);
}
