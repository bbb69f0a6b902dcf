//! Metadata that goes back in time.

use geminga_client::{OutgoingMessage, Start};

use super::*;
use crate::input::assert_refused;

trait RollbackSteps {
    /// Stops it for a moment, and returns where the copy of its metadata is.
    async fn copy_metadata(&mut self) -> PathBuf;
    async fn go_back_to(&mut self, copy: &Path);
    async fn orphan_files(&self) -> u64;
}

impl RollbackSteps for Server {
    async fn copy_metadata(&mut self) -> PathBuf {
        self.stop().await;
        let copy = self.data().with_file_name("metadata-copy");
        copy_directory(&self.data().join("metadata"), &copy);
        self.start_again().await;
        copy
    }

    async fn go_back_to(&mut self, copy: &Path) {
        self.stop().await;
        put_back(copy, &self.data().join("metadata"));
        self.start_again().await;
    }

    async fn orphan_files(&self) -> u64 {
        self.admin().cluster_status().await.unwrap().bookies.iter().map(|bookie| bookie.orphan_files).sum()
    }
}

#[tokio::test]
async fn an_older_copy_of_the_metadata_gives_no_id_again_and_is_taken_for_a_restore() {
    let mut server = Server::standalone("--segment-size 20K").await;
    server.run(KEEP_ALL);
    server.run("topics create-subscription known -s s");
    let mut ids = server.publish("known", 0..30, 1000).await;
    let copy = server.copy_metadata().await;
    ids.extend(server.publish("known", 30..100, 1000).await);
    ids.extend(server.publish("a", 100..150, 1000).await);
    for command in ["tenants create acme", "namespaces create acme/eu"] {
        server.run(command);
    }
    ids.extend(server.publish("acme/eu/t", 200..210, 100).await);
    server.go_back_to(&copy).await;

    let first = server.publish("b", 1000..1010, 100).await[0].position();
    assert!(ids.iter().all(|id| id.position().segment < first.segment) && first.segment < 1 << 53);
    server.run("topics unload b");
    assert_eq!(server.readable("b").await, Vec::from_iter(1000..1010));
    assert_eq!(server.readable("a").await, Vec::from_iter(100..150));
    let mut consumer = server.subscribe("known", "s").await;
    for (number, id) in (0..100).zip(&ids) {
        let message = next(&mut consumer).await;
        assert_eq!((number_of(&message), message.id()), (number, *id));
    }
    consumer.close().await.unwrap();

    assert!(server.log().contains("metadata has gone back in time"));
    assert!(server.run("cluster status").contains("all deletion is paused"));
    assert!(server.http("GET", "/metrics", "").await.1.contains("geminga_deletion_barred{cluster=\"standalone\"} 1"));
    for order in ["topics truncate a", "topics delete a", "namespaces delete public/default --force"] {
        assert_refused(&server, order, &["geminga deletion resume"]);
    }
    // The topic of a namespace that is forgotten too waits for that to be made again.
    eventually("its file is reported", async || server.orphan_files().await == 1).await;
    for command in ["tenants create acme", "namespaces create acme/eu", &KEEP_ALL.replace("public/default", "acme/eu")]
    {
        server.run(command);
    }
    eventually("it is taken up", async || server.orphan_files().await == 0).await;
    assert_eq!(server.readable("acme/eu/t").await, Vec::from_iter(200..210));

    server.run("deletion resume");
    for topic in ["known", "a", "b", "acme/eu/t"] {
        server.run(&format!("topics delete {topic} --force"));
    }
    eventually("no file is left", async || segments_under(&server.data()).is_empty()).await;
}

#[tokio::test]
async fn a_policy_that_was_taken_back_deletes_nothing_when_only_that_is_forgotten() {
    let mut server = Server::cluster("").await;
    server.run("topics create-subscription t -s s");
    server.run("namespaces set-retention public/default --time 0 --size 0");
    let ids = server.publish("t", 0..10, 100).await;
    server.run("topics unload t");
    // Nothing but the change of policy comes between the copy and the crash.
    let (store, copy) = (server.data().join("metadata"), server.data().with_file_name("metadata-copy"));
    server.kill_node(0).await;
    copy_directory(&store, &copy);
    server.start_node(0).await;
    eventually("the policy is changed", async || server.try_run(KEEP_ALL).status.success()).await;

    // The broker and the bookies run on meanwhile.
    server.kill_node(0).await;
    put_back(&copy, &store);
    server.start_node(0).await;
    // The topic closes when the rollback is noticed, and refuses the acknowledgements that it has not stored by then.
    eventually("they are acknowledged", async || {
        let consumer = server.subscribe("t", "s").await;
        consumer.ack_cumulative(ids[9]).unwrap();
        consumer.close().await.is_ok()
    })
    .await;
    eventually("the pause is what holds them", async || {
        let explanation = server.admin().explain_topic("t").await;
        explanation.is_ok_and(|it| it.held_by.first().is_some_and(|hold| hold.reason.as_str() == "deletion_paused"))
    })
    .await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..10));
}

#[tokio::test]
async fn what_was_deleted_stays_deleted_and_a_name_that_is_taken_gets_another() {
    let mut server = Server::standalone("--segment-size 20K").await;
    server.run(KEEP_ALL);
    server.publish("t", 0..30, 1000).await;
    let copy = server.copy_metadata().await;
    server.publish("brief", 0..10, 100).await;
    for topic in ["t", "brief"] {
        server.run(&format!("topics delete {topic}"));
    }
    eventually("their files are gone", async || segments_under(&server.data()).is_empty()).await;
    server.publish("t", 100..110, 100).await;
    for command in ["tenants create acme", "namespaces create acme/eu"] {
        server.run(command);
    }
    server.publish("acme/eu/t", 0..10, 100).await;
    server.go_back_to(&copy).await;

    let topics = server.admin().topics("public/default").await.unwrap();
    assert!(topics.len() == 2 && topics[1].contains("/t-restored-"), "{topics:?}");
    assert_eq!(server.readable(&topics[0]).await, [0u64; 0]);
    assert_eq!(server.readable(&topics[1]).await, Vec::from_iter(100..110));

    server.run("deletion resume");
    eventually("the last file is reported", async || server.orphan_files().await == 1).await;
    assert_refused(&server, "bookies erase-orphans", &["1 orphan", "--accept-loss"]);
    server.run("bookies erase-orphans --accept-loss");
    eventually("it is erased", async || segments_under(&server.data()).len() == 1).await;
    assert_eq!(server.readable(&topics[1]).await, Vec::from_iter(100..110));
}

#[tokio::test]
async fn a_view_that_was_built_after_the_copy_keeps_its_keys() {
    for is_topic_in_copy in [true, false] {
        compact_and_go_back(is_topic_in_copy).await;
    }
}

async fn compact_and_go_back(is_topic_in_copy: bool) {
    let mut server = Server::standalone("").await;
    server.run("namespaces set-retention public/default --time 0 --size 0");
    server.run("namespaces set-compaction-threshold public/default --threshold 1G");
    let compact = async |server: &Server, numbers: std::ops::Range<u64>| {
        let producer = server.client().await.producer("t").create().await.unwrap();
        for number in numbers {
            let message = OutgoingMessage::new(numbered(number, 100)).key(format!("key-{}", number % 10));
            producer.send(message).await.unwrap().await.unwrap();
        }
        producer.close().await.unwrap();
        server.run("topics compact t");
        eventually("only the view is left", async || {
            server.readable("t").await.is_empty() && segments_under(&server.data()).len() == 1
        })
        .await;
    };
    let mut copy = server.copy_metadata().await;
    compact(&server, 0..5).await;
    if is_topic_in_copy {
        std::fs::remove_dir_all(&copy).unwrap();
        copy = server.copy_metadata().await;
    }
    compact(&server, 8..12).await;
    server.go_back_to(&copy).await;

    let reader = server.client().await.reader("t").start(Start::Earliest).read_compacted(true);
    assert_eq!(numbers(&mut reader.create().await.unwrap(), 7).await, [2, 3, 4, 8, 9, 10, 11]);
}

#[tokio::test]
async fn segments_that_were_offloaded_after_the_copy_keep_their_ids() {
    let store = scratch();
    let mut server =
        Server::standalone(&format!("--segment-size 20K --offload-url file://{}", store.path().display())).await;
    server.run(KEEP_ALL);
    server.run("namespaces set-offload-threshold public/default --size 0");
    server.run("namespaces set-offload-deletion-lag public/default --lag 0");
    let mut ids = server.publish("t", 0..10, 1000).await;
    let copy = server.copy_metadata().await;
    ids.extend(server.publish("t", 10..100, 1000).await);
    server.publish("new", 0..50, 1000).await;
    server.run(&format!("topics trim t --before {}", ids[35].position()));
    for topic in ["t", "new"] {
        server.run(&format!("topics unload {topic}"));
    }
    eventually("only the store has them", async || segments_under(&server.data()).is_empty()).await;
    server.go_back_to(&copy).await;

    assert_eq!(server.readable("new").await, Vec::from_iter(0..50));
    let mut reader = server.client().await.reader("t").start(Start::Earliest).create().await.unwrap();
    let first = next(&mut reader).await;
    // The store hears of a fence only when it erases what lies behind it.
    assert!((30..=35).contains(&number_of(&first)) && first.id() == ids[number_of(&first) as usize]);
    for number in number_of(&first) + 1..100 {
        let message = next(&mut reader).await;
        assert_eq!((number_of(&message), message.id()), (number, ids[number as usize]));
    }
}

#[tokio::test]
async fn after_a_restore_a_topic_waits_for_an_offload_store_that_is_unmounted_or_not_named() {
    let volume = scratch();
    let (store, away) = (volume.path().join("store"), volume.path().join("away"));
    std::fs::create_dir(&store).unwrap();
    let with_store = format!("--offload-url file://{}", store.display());
    let mut server = Server::standalone(&with_store).await;
    server.run(KEEP_ALL);
    server.run("namespaces set-offload-deletion-lag public/default --lag 0");
    server.publish("t", 0..2, 100).await;
    let copy = server.copy_metadata().await;
    server.publish("t", 2..5, 100).await;
    server.publish("new", 0..3, 100).await;
    server.run("namespaces set-offload-threshold public/default --size 0");
    for topic in ["t", "new"] {
        server.run(&format!("topics unload {topic}"));
    }
    eventually("only the store has them", async || segments_under(&server.data()).is_empty()).await;
    server.stop().await;
    put_back(&copy, &server.data().join("metadata"));
    std::fs::rename(&store, &away).unwrap();
    std::fs::create_dir(&store).unwrap();

    for flags in [with_store.as_str(), ""] {
        server.start_with(flags).await;
        let refusal = server.admin().explain_topic("t").await.unwrap_err().to_string();
        assert!(refusal.contains("offload store"), "{refusal}");
        server.stop().await;
    }
    put_back(&away, &store);
    server.start_with(&with_store).await;
    assert_eq!((server.readable("t").await, server.readable("new").await), (Vec::from_iter(0..5), vec![0, 1, 2]));
}

#[tokio::test]
async fn later_segments_that_do_not_say_whose_they_are_become_a_gap_and_go_with_their_topic() {
    let mut server = Server::standalone("--segment-size 20K").await;
    server.run(KEEP_ALL);
    server.publish("t", 0..10, 1000).await;
    let (copy, known) = (server.copy_metadata().await, segments_under(&server.data()));
    server.publish("t", 10..60, 1000).await;
    server.stop().await;
    for file in segments_under(&server.data()).iter().filter(|file| !known.contains(file)) {
        std::fs::write(file, [0xff; 20_000]).unwrap();
    }
    put_back(&copy, &server.data().join("metadata"));
    server.start_again().await;

    let (numbers, gaps) = read_up_to(&server, "t", 100).await;
    assert_eq!((numbers, gaps.len()), (Vec::from_iter(0..10), 1), "{gaps:?}");
    server.run("deletion resume");
    server.run("topics delete t --force");
    eventually("no file is left", async || segments_under(&server.data()).is_empty()).await;
}

#[tokio::test]
async fn a_subscription_that_a_snapshot_of_the_running_store_lacks_is_noticed() {
    let mut server = Server::cluster("").await;
    server.publish("t", 0..10, 100).await;
    let (store, copy) = (server.data().join("metadata"), server.data().with_file_name("metadata-copy"));
    server.kill_node(0).await;
    copy_directory(&store, &copy);
    server.start_node(0).await;
    let inspect = format!("metadata inspect /marks/ --metadata {} --certs data/certs", server.field(0, "url"));
    let marks = |server: &Server| server.json(&inspect).as_array().unwrap().clone();
    let earlier = marks(&server);
    server.subscribe("t", "s").await.close().await.unwrap();
    eventually("every mark has risen", async || marks(&server).iter().all(|mark| !earlier.contains(mark))).await;
    server.crash().await;
    put_back(&copy, &store);
    server.start_again().await;
    eventually("deletion is paused", async || server.run("cluster status").contains("all deletion is paused")).await;
}
