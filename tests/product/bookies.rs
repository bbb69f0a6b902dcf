//! Bookies that die, come back empty, leave and join, and the commands that look after them.

use geminga_client::admin::{BookieState, Cause, ClusterStatus, Trouble};
use geminga_client::{Event, Start};
use geminga_test_support::harness::*;

const KEEP_ALL: &str = "namespaces set-retention public/default --time -1 --size -1";

trait BookieSteps {
    async fn status(&self) -> ClusterStatus;
    /// Its index among the nodes.
    fn bookie(&self, number: usize) -> usize;
    fn segment_files(&self, index: usize) -> Vec<std::path::PathBuf>;
    async fn until_repaired(&self, bookies_up: usize);
    fn refusal(&self, command: &str) -> String;
}

impl BookieSteps for Server {
    async fn status(&self) -> ClusterStatus {
        self.admin().cluster_status().await.unwrap()
    }

    fn bookie(&self, number: usize) -> usize {
        (0..self.nodes.len()).filter(|index| self.nodes[*index]["role"] == "bookie").nth(number).unwrap()
    }

    fn segment_files(&self, index: usize) -> Vec<std::path::PathBuf> {
        segments_under(&self.directory_of(index))
    }

    async fn until_repaired(&self, bookies_up: usize) {
        eventually("every segment has all its copies", async || {
            let status = self.status().await;
            status.bookies.iter().filter(|bookie| bookie.is_up).count() == bookies_up
                && status.trouble == Trouble::default()
        })
        .await;
    }

    fn refusal(&self, command: &str) -> String {
        let output = self.try_run(command);
        assert!(!output.status.success(), "{command}");
        String::from_utf8(output.stderr).unwrap()
    }
}

#[tokio::test]
async fn a_topic_that_nobody_has_open_outlives_one_bookie_after_another() {
    let mut server = Server::cluster("--bookies 4 --segment-size 200K --repair-delay 1s").await;
    server.run("namespaces set-persistence public/default -e 2 -w 2 -a 2");
    server.run(KEEP_ALL);
    server.publish("t", 0..400, 10_000).await;
    server.run("topics unload t");
    for (number, left) in [(0, 3), (1, 2)] {
        server.kill_node(server.bookie(number)).await;
        server.until_repaired(left).await;
    }
    server.kill_node(server.bookie(2)).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..400));

    // Its copies have been made anew, so it gives them up.
    server.start_node(server.bookie(2)).await;
    server.start_node(server.bookie(0)).await;
    eventually("the spare copies are gone", async || server.segment_files(server.bookie(0)).is_empty()).await;
}

#[tokio::test]
async fn a_bookie_that_lost_its_disk_is_filled_again_under_a_new_id() {
    let mut server = Server::cluster("--bookies 3 --segment-size 200K").await;
    server.run("namespaces set-persistence public/default -e 3 -w 3 -a 2");
    server.run(KEEP_ALL);
    server.publish("t", 0..210, 10_000).await;
    let wiped = server.bookie(0);
    server.kill_node(wiped).await;
    std::fs::remove_dir_all(server.directory_of(wiped)).unwrap();
    server.start_node(wiped).await;
    eventually("the old id is gone", async || {
        let ids: Vec<_> = server.status().await.bookies.into_iter().map(|bookie| bookie.id).collect();
        ids == ["bookie-0-2", "bookie-1", "bookie-2"]
    })
    .await;
    server.until_repaired(3).await;
    server.run("topics unload t");
    server.kill_node(server.bookie(1)).await;
    eventually("its name stands for the new one", async || {
        !server.try_run("bookies can-stop bookie-0").status.success()
    })
    .await;
    server.kill_node(server.bookie(2)).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..210));
}

#[tokio::test]
async fn the_scrub_has_a_damaged_file_mended() {
    let mut server = Server::cluster("--bookies 2 --segment-size 200K --scrub-interval 1s").await;
    server.run("namespaces set-persistence public/default -e 2 -w 2 -a 2");
    server.run(KEEP_ALL);
    server.publish("t", 0..40, 10_000).await;
    server.stop_and_restart().await;
    let (damaged, needle) = (server.bookie(0), numbered(3, 24));
    let copies = |file: &std::path::PathBuf| {
        let bytes = std::fs::read(file).unwrap();
        Some((file.clone(), bytes.windows(needle.len()).position(|window| window == needle)?))
    };
    let (file, offset) = server.segment_files(damaged).iter().find_map(copies).unwrap();
    let size = file.metadata().unwrap().len();
    let handle = std::fs::File::options().write(true).open(&file).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&handle, b"rot", offset as u64).unwrap();
    handle.sync_all().unwrap();

    eventually("the entry is written again", async || file.metadata().unwrap().len() > size).await;
    server.until_repaired(2).await;
    server.run("topics unload t");
    server.kill_node(server.bookie(1)).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..40));
}

#[tokio::test]
async fn a_bookie_is_decommissioned_and_a_rebalance_fills_it_again() {
    let mut server = Server::cluster("--bookies 3 --segment-size 100K").await;
    server.run("namespaces set-persistence public/default -e 2 -w 2 -a 2");
    server.run(KEEP_ALL);
    server.publish("t", 0..305, 10_000).await;
    assert!(server.refusal("bookies decommission bookie-9").contains("no bookie \"bookie-9\""));
    assert!(server.refusal("bookies retire bookie-0").contains("is running"));
    assert!(server.run("bookies can-stop bookie-0 --wait").contains("can be stopped"));

    // A namespace without a segment needs its bookies too.
    server.run("namespaces create public/wide");
    server.run("namespaces set-persistence public/wide -e 3 -w 3 -a 3");
    assert!(server.refusal("bookies decommission bookie-0").contains("public/wide needs 3 bookies"));
    server.run("namespaces set-persistence public/wide -e 3 -w 3 -a 2");
    assert!(server.refusal("bookies decommission bookie-0").contains("public/wide needs 3 other bookies"));
    server.run("namespaces delete public/wide");

    assert!(server.run("bookies decommission bookie-0").contains("holds nothing any more"));
    assert_eq!(server.segment_files(server.bookie(0)).len(), 0);
    assert_eq!(server.json("bookies list")[0]["state"], "decommissioned");
    assert!(server.refusal("bookies decommission bookie-1").contains("add one first"));
    assert!(server.refusal("bookies can-stop bookie-1").contains("could not be written"));

    server.run("namespaces set-persistence public/default -e 2 -w 2 -a 1");
    server.run("bookies can-stop bookie-1 --wait");

    server.run("bookies recommission bookie-0");
    assert!(server.json("bookies rebalance --dry-run")["moves"].as_u64().unwrap() >= 18);
    assert_eq!(server.segment_files(server.bookie(0)).len(), 0);
    server.run("bookies rebalance");
    let held: Vec<_> = server.status().await.bookies.iter().map(|bookie| bookie.bytes).collect();
    assert!(held.iter().all(|bytes| (1_800_000..2_300_000).contains(bytes)), "{held:?}");
    assert!(server.run("cluster status").contains("Under-replicated  none"));
    server.kill_node(server.bookie(1)).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..305));
}

#[tokio::test]
async fn deletion_is_overdue_until_a_dead_bookie_is_retired() {
    let mut server = Server::cluster("--bookies 3 --segment-size 100K").await;
    server.run("namespaces set-persistence public/default -e 3 -w 3 -a 2");
    server.publish("t", 0..50, 10_000).await;
    server.kill_node(server.bookie(2)).await;
    server.run("topics delete t --yes");
    eventually("reclaim is overdue", async || server.status().await.trouble.overdue_segments == 5).await;
    assert!(server.run("cluster status").contains("persistent://public/default/t"));
    assert_eq!(server.status().await.bookies[2].state, BookieState::Down);

    server.run("bookies retire bookie-2");
    eventually("nothing is overdue", async || server.status().await.trouble.overdue_segments == 0).await;
    assert!(server.run("topics deletions t").contains("bookie-2 is gone, and never confirmed"));
    server.start_node(server.bookie(2)).await;
    eventually("its orphans are gone", async || server.segment_files(server.bookie(2)).is_empty()).await;
    eventually("it is listed again", async || server.status().await.bookies.get(2).is_some_and(|bookie| bookie.is_up))
        .await;
    assert_eq!(server.status().await.bookies[2].state, BookieState::Decommissioned);
}

#[tokio::test]
async fn a_topic_whose_bookies_are_gone_goes_on_only_once_the_loss_is_accepted() {
    let mut server = Server::cluster("--bookies 4").await;
    server.run("namespaces set-persistence public/default -e 2 -w 2 -a 2");
    server.run(KEEP_ALL);
    server.publish("t", 0..10, 100).await;
    let holders = (0..4).map(|number| server.bookie(number)).filter(|index| !server.segment_files(*index).is_empty());
    let broker = server.nodes.len() - 1;
    for index in [broker].into_iter().chain(holders).collect::<Vec<_>>() {
        server.kill_node(index).await;
    }
    server.start_node(broker).await;
    assert!(server.refusal("topics recover t").contains("--accept-loss"));
    assert_eq!(server.status().await.trouble.endangered_segments, 1);

    assert!(server.run("topics recover t --accept-loss").contains("Lost: anything that its segment held"));
    server.publish("t", 10..12, 100).await;
    let mut reader = server.client().await.reader("t").start(Start::Earliest).create().await.unwrap();
    let event = soon(reader.next_event()).await.unwrap().unwrap();
    assert!(matches!(event, Event::Gap(gap) if (gap.cause, gap.messages) == (Cause::Lost, None)));
    assert_eq!(numbers(&mut reader, 2).await, [10, 11]);
}

#[tokio::test]
async fn can_stop_knows_of_a_bookie_that_has_only_just_hung() {
    let server = Server::replicated("--bookies 3").await;
    server.publish("t", 0..3, 12).await;
    server.run("bookies can-stop bookie-0 --wait");
    server.freeze(server.bookie(1));
    assert!(server.refusal("bookies can-stop bookie-0").contains("could not be written"));
}
