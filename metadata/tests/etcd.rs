//! What the etcd back end does beyond the contract.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use geminga_metadata::*;
use geminga_test_support::etcd::Etcd;
use geminga_wire::cluster::certificates::Certificates;
use geminga_wire::transport::tls::{ClientTls, Identity};

fn config(url: &str) -> EtcdConfig {
    url.parse::<EtcdAddress>().unwrap().into()
}

fn connect(url: &str) -> Metadata {
    Metadata::in_etcd(config(url))
}

fn put(key: &str, value: u64) -> Txn {
    Txn::default().put(key, &value)
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(90), work).await.expect("it took too long")
}

async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    soon(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_prefix_keeps_clusters_apart() {
    let etcd = Etcd::single("").await;
    let [one, more] = ["/one", "/one-more"].map(|prefix| connect(&(etcd.url() + prefix)));
    let start = more.commit(put("/a", 2)).await.unwrap();
    one.commit(put("/a", 1).guard_empty("")).await.unwrap();
    // "/one/a"
    assert!(etcd.call("kv/range", r#"{"key": "L29uZS9h"}"#).await.contains(r#""count":"1""#));
    more.commit(put("/b", 2)).await.unwrap();
    assert_eq!(one.names("").await.unwrap(), ["/a"]);
    one.commit(Txn::default().delete_prefix("")).await.unwrap();
    assert_eq!(more.names("/").await.unwrap(), ["a", "b"]);
    assert_eq!(more.watch("", start).next().await.unwrap().unwrap()[0].key, "/b");
}

#[tokio::test]
async fn many_commits_share_few_of_etcds() {
    let etcd = Etcd::single("").await;
    let store = connect(&etcd.url());
    let commits = (0..1000).map(|n| store.commit(Txn::default().replace(format!("/{n}"), ABSENT, &0u64)));
    let last = join_all(commits).await.into_iter().map(Result::unwrap).max().unwrap();
    assert!(last < 20, "they took {last} revisions");
    assert_eq!(store.names("/").await.unwrap().len(), 1000);
}

#[tokio::test]
async fn a_guard_that_many_commits_share_is_judged_seldom() {
    let etcd = Etcd::single("").await;
    let store = connect(&etcd.url());
    let policy = store.commit(put("/policy", 1)).await.unwrap();
    join_all((0..1000).map(|n| store.commit(put(&format!("/{n}"), n).guard("/policy", policy)))).await;
    assert_eq!(store.names("/").await.unwrap().len(), 1001);
    assert!(etcd.metric(0, "etcd_mvcc_range_total").await.unwrap() < 500.0);
}

#[tokio::test]
async fn many_reads_share_few_requests_and_each_gets_its_own_key() {
    let etcd = Etcd::single("").await;
    let store = connect(&etcd.url());
    let revisions = join_all((0..1000).map(|n| store.commit(put(&format!("/{n:03}"), n)))).await;
    let read = async |n: u64| {
        let (key, stored) = (format!("/{n:03}"), revisions.get(n as usize).map(|it| (n, it.clone().unwrap())));
        let (found, page) = tokio::join!(store.read::<u64>(&key), store.list("/", &key, 1));
        assert_eq!(found, Ok(stored));
        let page = page.unwrap();
        assert!(n > 998 || (page.items[0].decode() == Ok(n + 1) && page.has_more == (n < 998)), "{n}");
        assert!(revisions.iter().flatten().all(|revision| *revision <= page.revision));
    };
    join_all((0..1100).map(read)).await;
    let alone = r#"grpc_server_started_total{grpc_method="Range",grpc_service="etcdserverpb.KV",grpc_type="unary"}"#;
    assert!(etcd.metric(0, alone).await.unwrap() < 500.0);
}

#[tokio::test]
async fn history_is_compacted_only_if_asked_and_a_late_watcher_is_told() {
    let etcd = Etcd::single("").await;
    let store = connect(&etcd.url());
    let start = store.commit(put("/a", 1)).await.unwrap();
    let last = store.commit(Txn::default().delete("/a")).await.unwrap();
    assert_eq!(store.watch("/", start).next().await.unwrap().unwrap()[0].revision, last);

    let _compacting =
        Metadata::in_etcd(EtcdConfig { history: EtcdHistory::Kept(Duration::from_millis(50)), ..config(&etcd.url()) });
    eventually(async || store.watch("/", start).next().await == Some(Err(Error::Compacted))).await;
    let listed = store.list_all("/").await.unwrap().revision;
    let later = store.commit(put("/b", 2)).await.unwrap();
    let next = store.watch("/", listed).next().await.unwrap();
    assert!(next == Err(Error::Compacted) || next.unwrap()[0].revision == later);
}

#[tokio::test]
async fn by_itself_history_is_compacted_only_while_etcd_has_no_other_keys() {
    // On either side of `/geminga/`.
    for other in ["/a", "/geminga-2", "/geminga0"] {
        let etcd = Etcd::single("").await;
        let neighbour = connect(&format!("{}{other}", etcd.url()));
        let start = neighbour.commit(put("/a", 1)).await.unwrap();
        for value in 2..5 {
            neighbour.commit(put("/a", value)).await.unwrap();
        }
        let reads = async || etcd.metric(0, "etcd_mvcc_range_total").await.unwrap();
        let history = EtcdHistory::KeptIfAlone(Duration::from_millis(5));
        let (before, store) = (reads().await, Metadata::in_etcd(EtcdConfig { history, ..config(&etcd.url()) }));
        store.commit(put("/ours", 1)).await.unwrap();
        eventually(async || reads().await > before + 50.0).await;
        assert!(neighbour.watch("/", start).next().await.unwrap().is_ok(), "{other}");

        neighbour.commit(Txn::default().delete("/a")).await.unwrap();
        eventually(async || neighbour.watch("/", start).next().await == Some(Err(Error::Compacted))).await;
    }
}

#[tokio::test]
async fn tls_proves_both_sides() {
    let directory = tempfile::tempdir().unwrap();
    for name in ["ours", "theirs"] {
        Certificates::create(&directory.path().join(name), &["etcd.test".into()]).unwrap();
    }
    let ours = directory.path().join("ours").display().to_string();
    let flags = format!("--cert-file {ours}/broker.pem --key-file {ours}/broker.key --trusted-ca-file {ours}/ca.pem");
    let etcd = Etcd::single(&format!("{flags} --client-cert-auth")).await;
    let read = |cluster: &str, file| std::fs::read(directory.path().join(cluster).join(file)).unwrap();
    let with = |trusted, shown, name| {
        let identity = Identity { certificate: &read(shown, "node.pem"), key: &read(shown, "node.key") };
        let tls = ClientTls::new(Some(&read(trusted, "ca.pem")), Some(identity)).unwrap().expecting(name);
        Metadata::in_etcd(EtcdConfig { tls: Some(tls), ..config(&etcd.url()) })
    };
    let store = with("ours", "ours", "etcd.test");
    let revision = store.commit(put("/a", 1)).await.unwrap();
    assert_eq!(store.watch("/", revision - 1).next().await.unwrap().unwrap()[0].key, "/a");
    store.renew(store.grant(Duration::from_secs(600)).await.unwrap()).await.unwrap();

    let strangers = [
        with("theirs", "ours", "etcd.test"),
        with("ours", "ours", "other.test"),
        with("ours", "theirs", "etcd.test"),
        connect(&etcd.url()),
    ];
    let refusals = join_all(strangers.iter().map(async |store| store.get("/a").await.unwrap_err().to_string())).await;
    assert!(refusals[..2].iter().all(|refusal| refusal.contains("certificate")), "{refusals:?}");
}

#[tokio::test]
async fn a_user_logs_in_again_when_its_token_is_lost() {
    let mut etcd = Etcd::single("--bcrypt-cost 4").await;
    let url = etcd.url();
    let login = |url: &str, password: &str| {
        let credentials = Some(Credentials { user: "app".into(), password: password.into() });
        Metadata::in_etcd(EtcdConfig { credentials, ..config(url) })
    };
    let store = login(&url, "sesame");
    // Authentication is not on yet.
    let start = store.commit(put("/a", 1)).await.unwrap();
    etcd.require_login().await;
    store.commit(put("/a", 2)).await.unwrap();
    assert_eq!(store.watch("/", start).next().await.unwrap().unwrap()[0].key, "/a");

    etcd.kill(0);
    etcd.restart(0).await;
    eventually(async || store.commit(put("/a", 3)).await.is_ok()).await;
    let membership = Membership::join(store.clone(), "/node".into(), &0u64, Duration::from_secs(600)).await.unwrap();
    store.renew(membership.lease().unwrap()).await.unwrap();
    assert_eq!(store.list_all("/").await.unwrap().items.len(), 3);

    for (stranger, reason) in [
        (login(&url, "barley"), "authentication failed"),
        (login(&format!("{url}/other"), "sesame"), "permission denied"),
        (connect(&url), "asks for a user"),
    ] {
        let refusal = stranger.commit(put("/a", 4)).await.unwrap_err();
        assert!(matches!(&refusal, Error::Invalid(text) if text.contains(reason)), "{refusal}");
        assert!(!refusal.to_string().contains("barley"));
    }
}

#[tokio::test]
async fn a_full_etcd_says_so_and_still_reads_and_deletes() {
    let etcd = Etcd::single("--quota-backend-bytes 2000000").await;
    let store = connect(&etcd.url());
    let lease = store.grant(Duration::from_secs(600)).await.unwrap();
    store.commit(put("/a", 1)).await.unwrap();
    let fill = async || store.commit(Txn::default().put("/large", &vec![0u8; 1 << 20])).await;
    eventually(async || fill().await.is_err()).await;
    // The alarm is raised a moment after the first refusal.
    eventually(async || store.commit(put("/b", 1)).await.is_err()).await;
    for refusal in join_all((0..20).map(|n| store.commit(put(&format!("/{n}"), n)))).await {
        assert!(matches!(&refusal, Err(Error::Unavailable(text)) if text.contains("alarm disarm")), "{refusal:?}");
    }
    store.renew(lease).await.unwrap();
    assert!(join_all((0..20).map(|_| store.get("/a"))).await.iter().all(|found| matches!(found, Ok(Some(_)))));
    // Early releases carry it out and yet answer that they are full, which must not read as "nothing was done".
    let deleted = store.commit(Txn::default().delete("/a")).await;
    assert!(matches!(deleted, Ok(_) | Err(Error::Unavailable(_))), "{deleted:?}");
    assert_eq!(store.get("/a").await, Ok(None));
}

/// The member that carries the only watch.
async fn watched_member(etcd: &Etcd) -> usize {
    let mut found = Vec::new();
    eventually(async || {
        let watchers = join_all((0..3).map(|member| etcd.metric(member, "etcd_debugging_mvcc_watcher_total"))).await;
        found = (0..3).filter(|member| watchers[*member] != Some(0.0)).collect();
        found.len() == 1
    })
    .await;
    found[0]
}

#[tokio::test]
async fn no_write_is_lost_or_doubled_as_members_and_leaders_die_and_freeze() {
    let mut etcd = Etcd::cluster().await;
    let store = connect(&etcd.url());
    let mut revision = store.settle(Txn::default().replace("/m/count", ABSENT, &0u64)).await.unwrap();
    let lease = store.grant(Duration::from_secs(600)).await.unwrap();
    let mut count = 0u64;
    for (hits_leader, is_frozen) in [(false, false), (false, true), (true, false), (true, true)] {
        // The leader tends to answer first and be chosen. Through a follower, calls also hang on a lost leader.
        let leader = etcd.leader().await;
        let followers =
            connect(&format!("etcd://{},{}", etcd.address((leader + 1) % 3), etcd.address((leader + 2) % 3)));
        let mirror = Mirror::start(followers.clone(), "/m/").await.unwrap();
        let victim = if hits_leader { leader } else { watched_member(&etcd).await };
        if is_frozen {
            etcd.freeze(victim)
        } else {
            etcd.kill(victim)
        }
        let renew = async |store: &Metadata| eventually(async || store.renew(lease).await.is_ok()).await;
        tokio::join!(renew(&store), renew(&followers), async {
            for writer in [&followers, &store, &followers] {
                count += 1;
                revision = writer.settle(Txn::default().replace("/m/count", revision, &count)).await.unwrap();
            }
        });
        eventually(async || mirror.with(|copy| copy.read("/m/count")) == Ok(Some((count, revision)))).await;
        if is_frozen { etcd.thaw(victim) } else { etcd.restart(victim).await }
    }
    let history = store.watch("/m/", 0).flat_map(|changes| futures_util::stream::iter(changes.unwrap()));
    let written: Vec<_> = soon(history.take(13).map(|change| change.value.unwrap()).collect()).await;
    assert_eq!(written, (0..=12u64).map(|count| record::encode(&count)).collect::<Vec<_>>());

    // A member that has lost the others still holds its connection, but can no longer tell of changes.
    let mut watch = store.watch("/m/", revision - 1);
    watch.next().await.unwrap().unwrap();
    let survivor = watched_member(&etcd).await;
    let others = || (0..3).filter(|member| *member != survivor);
    others().for_each(|member| etcd.freeze(member));
    let (broken, guarded) = tokio::join!(soon(watch.next()), store.commit(Txn::default().guard("/m/count", revision)));
    assert!(matches!(broken, Some(Err(Error::Unavailable(_)))), "{broken:?}");
    assert!(matches!(guarded, Err(Error::Unavailable(_))), "{guarded:?}");
    others().for_each(|member| etcd.thaw(member));
    eventually(async || store.read("/m/count").await == Ok(Some((count, revision)))).await;
}

#[tokio::test]
async fn a_commit_of_unknown_outcome_is_not_sent_again() {
    let etcd = Etcd::single("").await;
    let store = connect(&etcd.url());
    let start = store.commit(put("/a", 0)).await.unwrap();
    let mut watch = store.watch("/", start - 1);
    watch.next().await.unwrap().unwrap();
    etcd.freeze(0);
    let unknown = store.commit(put("/a", 1));
    // By the time that the watch gives up, the connection has been made anew.
    assert!(matches!(soon(watch.next()).await, Some(Err(Error::Unavailable(_)))));
    etcd.thaw(0);
    let _ = unknown.await;
    eventually(async || store.get("/a").await.is_ok()).await;
    assert!(store.commit(put("/b", 0)).await.unwrap() <= start + 2);
}
