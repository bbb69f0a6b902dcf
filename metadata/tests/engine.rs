use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use geminga_metadata::*;
use geminga_wire::cluster::certificates::Certificates;
use geminga_wire::cluster::{ClusterTransport, Protocol, Reply, RpcClient, RpcError, RpcMessage, Service, serve};

#[tokio::test]
async fn keys_revisions_and_leases_outlive_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let engine = Arc::new(Engine::open(directory.path()).await.unwrap());
    let store = Metadata::served_by(engine.clone());
    let lease = store.grant(Duration::from_secs(600)).await.unwrap();
    let revision = store.commit(Txn::default().put("/a", &1u64).put_leased("/b", &2u64, lease)).await.unwrap();
    assert!(
        Engine::open(directory.path()).await.is_err_and(|error| error.to_string().contains("is locked by process"))
    );
    drop(store);
    Arc::into_inner(engine).unwrap().close().await;

    let store = Metadata::served_by(Arc::new(Engine::open(directory.path()).await.unwrap()));
    assert_eq!(store.read::<u64>("/b").await, Ok(Some((2, revision))));
    store.revoke(lease).await.unwrap();
    assert_eq!(store.names("/").await.unwrap(), ["a"]);
    assert!(store.commit(Txn::default().put("/c", &3u64)).await.unwrap() > revision);
}

#[tokio::test]
async fn a_store_whose_disk_failed_renews_no_lease() {
    let directory = tempfile::tempdir().unwrap();
    let engine = Arc::new(Engine::open(directory.path()).await.unwrap());
    let store = Metadata::served_by(engine.clone());
    let lease = store.grant(Duration::from_secs(600)).await.unwrap();
    std::fs::remove_dir_all(directory.path().join("sled/blobs")).unwrap();
    let failure = store.commit(Txn::default().put("/a", &1u64)).await.unwrap_err();
    assert!(failure.to_string().contains("its disk failed"), "{failure}");
    assert_eq!((engine.failed().await, store.renew(lease).await), (failure.clone(), Err(failure)));
}

/// An address at which the store may be down, or another.
#[derive(Default)]
struct Address(std::sync::Mutex<Option<Arc<Engine>>>);

impl Service<MetadataProtocol> for Address {
    fn call(&self, request: RpcMessage<<MetadataProtocol as Protocol>::Request>) -> Reply<MetadataProtocol> {
        match &*self.0.lock().unwrap() {
            Some(engine) => engine.call(request),
            None => Box::pin(async { Err(RpcError("down".into())) }),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_joins_again_when_the_store_goes_back_to_its_bare_lease() {
    let (address, engine) = (Arc::new(Address::default()), Arc::new(Engine::in_memory()));
    *address.0.lock().unwrap() = Some(engine.clone());
    let (store, ttl) = (Metadata::served_by(address.clone()), Duration::from_secs(8));
    let member = Membership::join(store.clone(), "/nodes/a".into(), &1u64, ttl).await.unwrap();
    let lease = member.lease().unwrap();
    store.commit(Txn::default().delete("/nodes/a")).await.unwrap();
    address.0.lock().unwrap().take();
    tokio::time::sleep(ttl / 4).await;
    *address.0.lock().unwrap() = Some(engine);
    tokio::time::sleep(ttl).await;
    assert!(member.lease().is_some_and(|later| later != lease));
    assert_eq!(store.names("/nodes/").await.unwrap(), ["a"]);
}

#[tokio::test]
async fn a_watcher_that_fell_behind_is_told() {
    let store = Metadata::served_by(Arc::new(Engine::in_memory()));
    let start = store.commit(Txn::default().put("/a", &1u64)).await.unwrap();
    for _ in 0..8 {
        store.commit(Txn::default().put("/a", &vec![1u8; 1 << 20])).await.unwrap();
    }
    assert_eq!(store.watch("/a", start).next().await, Some(Err(Error::Compacted)));
}

#[test]
fn a_record_of_an_unknown_version_is_refused() {
    let mut value = record::encode(&5u64);
    value[0] = 9;
    assert!(record::decode::<u64>("/a", &value).is_err_and(|error| error.to_string().contains("version is 9")));
}

#[tokio::test]
async fn a_node_of_another_cluster_is_not_served() {
    let directory = tempfile::tempdir().unwrap();
    let [ours, theirs] =
        ["ours", "theirs"].map(|name| Certificates::create(&directory.path().join(name), &[]).unwrap());
    for transport in [ClusterTransport::Tls, ClusterTransport::Quic] {
        let listener = transport.listen("127.0.0.1:0".parse().unwrap(), &ours).await.unwrap();
        let client = RpcClient::new(transport.dialer(&theirs), &listener.address().to_string());
        let _server = geminga_wire::Task::spawn(serve(listener, Arc::new(Engine::in_memory())));
        let refusal = Metadata::served_by(Arc::new(client)).get("/a").await.unwrap_err();
        assert!(refusal.to_string().contains("certificate"), "{refusal}");
    }
}

#[tokio::test]
async fn a_record_is_not_written_once_the_store_has_forgotten_its_page() {
    let storage = MemoryStorage::default();
    let (earlier, store) = (storage.copy(), Metadata::served_by(Arc::new(Engine::in_memory_on(storage.clone()))));
    let writes = || ["/page", "/record"].into_iter().map(|key| Txn::default().put(key, &1u64));
    let going_back = writes().enumerate().map(|(index, txn)| {
        if index == 1 {
            storage.put_back(&earlier);
        }
        txn
    });
    assert_eq!(store.settle_in_turn(going_back).await, Err(Error::Conflict));
    assert_eq!(store.get("/record").await, Ok(None));
    let revision = store.settle_in_turn(writes()).await.unwrap();
    assert_eq!(store.read::<u64>("/record").await, Ok(Some((1, revision))));
}
