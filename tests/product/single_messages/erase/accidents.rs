//! Nothing brings an erased message back.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_ids_stay_erased_on_every_path_when_a_bookie_was_away_and_everything_is_killed() {
    let mut server = Server::replicated("").await;
    server.run("topics create-subscription t -s s");
    let producer = server.client().await.producer("t").batch_bytes(0).create().await.unwrap();
    let ids = send_all(&producer, (0..1000).map(|it| keyed(it, if it % 10 == 9 { KEY } else { "k" }, 100))).await;
    let away = server.nodes_of("bookie")[0];
    eventually("it has them", async || !files_with(&server.directory_of(away), SECRET).is_empty()).await;
    server.kill_node(away).await;

    let named = Vec::from_iter(ids.iter().skip(9).step_by(10).map(|id| StoredId::from(*id).to_string()));
    let id = erase(&server, &format!("t --message-id {}", named.join(","))).id;
    let waits = |it: &ErasureReceipt| it.holders.iter().filter(|it| it.confirmed_at.is_some()).count() == 2;
    let receipt = receipt_when(&server, id, waits).await;
    assert_eq!(receipt.state, ErasureState::Erasing);
    assert!(server.run(&format!("erasures show {id}")).contains("no: it does not answer"));
    assert!(server.run("topics explain t").contains(&format!("geminga erasures show {id}")));
    let metrics = server.http("GET", "/metrics", "").await.1;
    assert!(metrics.lines().any(|line| line.starts_with("geminga_erasures_pending{") && line.ends_with(" 1")));
    assert!(!server.try_run(&format!("erasures verify {id}")).status.success());

    server.crash_and_restart().await;
    let left = Vec::from_iter((0..1000).filter(|number| number % 10 != 9));
    assert_eq!(numbers(&mut server.subscribe("t", "s").await, 900).await, left);
    assert_eq!(read_all(&server, "t", false).await, Vec::from_iter(left.iter().map(|it| (*it, ids[*it as usize]))));
    let mut reader = server.client().await.reader("t").create().await.unwrap();
    reader.seek(Start::At(ids[509])).await.unwrap();
    assert_eq!(numbers(&mut reader, 1).await, [510]);
    let last = ids[999].position();
    assert_refused(
        &server,
        &format!("topics get-message-by-id t -l {} -e {}", last.segment, last.entry),
        &["no such message"],
    );
    assert!(server.run("topics examine-messages t --initialPosition latest").contains("0000000998"));
    assert!(server.publish("t", 1000..1001, 0).await[0] > ids[999]);

    let receipt = ended(&server, id).await;
    assert_eq!((receipt.state, receipt.messages, receipt.holders.len()), (ErasureState::Complete, 100, 3));
    assert_gone(&[&home(&server)]);
}

#[tokio::test]
async fn a_bookie_s_directory_from_before_the_erasure_is_erased_again() {
    let mut server = Server::replicated("").await;
    send_mixed(&server, "t", 0..30).await;
    let (bookie, aside) = (server.nodes_of("bookie")[0], scratch());
    let directory = server.directory_of(bookie);
    eventually("it has them", async || !files_with(&directory, SECRET).is_empty()).await;
    let copy = |from: &Path, to: &Path| {
        assert!(std::process::Command::new("cp").arg("-aT").args([from, to]).status().unwrap().success())
    };
    server.kill_node(bookie).await;
    copy(&directory, aside.path());
    server.start_node(bookie).await;
    erase(&server, &format!("t --key {KEY} --wait-complete"));
    server.kill_node(bookie).await;
    std::fs::remove_dir_all(&directory).unwrap();
    copy(aside.path(), &directory);
    server.start_node(bookie).await;
    server.run("topics unload t");
    assert_eq!(server.readable("t").await, kept(0..30));
    eventually("it has erased", async || files_with(&directory, SECRET).is_empty()).await;
}

#[tokio::test]
async fn an_erasure_that_has_not_ended_goes_on_after_a_restore_and_after_a_rebuild() {
    for is_rebuilt in [false, true] {
        let mut server = Server::replicated("").await;
        send_mixed(&server, "t", 0..30).await;
        server.stop().await;
        server.run("metadata backup old --data-dir data");
        server.start_again().await;
        let away = server.nodes_of("bookie")[0];
        server.kill_node(away).await;
        let id = erase(&server, &format!("t --key {KEY}")).id;
        server.crash().await;
        std::fs::remove_dir_all(server.data().join("metadata")).unwrap();
        server.run(if is_rebuilt {
            "metadata rebuild --data-dir data"
        } else {
            "metadata restore old --data-dir data"
        });
        server.start_again().await;
        assert_eq!(server.readable("t").await, kept(0..30), "{is_rebuilt}");
        eventually("deletion goes on", async || server.try_run("deletion resume").status.success()).await;
        assert_eq!(ended(&server, id).await.state, ErasureState::Complete);
        assert_gone(&[&home(&server)]);
    }
}

#[tokio::test]
async fn a_bookie_that_is_retired_with_its_disk_is_named() {
    let mut server = Server::cluster("--bookies 4").await;
    server.run("namespaces set-retention public/default --time -1 --size -1");
    send_mixed(&server, "t", 0..30).await;
    server.kill_node(server.nodes_of("bookie")[0]).await;
    let id = erase(&server, &format!("t --key {KEY}")).id;
    let receipt = receipt_when(&server, id, |it| it.holders.iter().any(|holder| holder.problem.is_some())).await;
    let away = &receipt.holders.iter().find(|holder| holder.problem.is_some()).unwrap().name;
    eventually("it is retired", async || server.try_run(&format!("bookies retire {away}")).status.success()).await;
    let receipt = ended(&server, id).await;
    assert_eq!(receipt.state, ErasureState::Incomplete);
    assert_eq!(receipt.out_of_reach, [format!("the disk of bookie {away}, which was retired or replaced")]);
}

#[tokio::test]
async fn a_replay_under_way_brings_no_erased_letter_back() {
    let server = server().await;
    server.run("topics create t");
    // The letters that it has read then take two seconds to go.
    server.run("topics set-publish-rate t --msg-publish-rate 100");
    let letters = mixed(0..300, 0).map(|letter| letter.property("REAL_TOPIC", "persistent://public/default/t"));
    send_all(&server.client().await.producer("dlq").create().await.unwrap(), letters).await;
    let mut replay = server.command("topics replay dlq").stdout(std::process::Stdio::null()).spawn().unwrap();
    eventually("the first are back", async || server.admin().stats("t").await.unwrap().msg_in_counter > 0).await;

    let receipt = server.json(&format!("namespaces erase public/default --key {KEY} --wait-complete"));
    assert!(replay.wait().unwrap().success());
    assert_eq!(receipt["state"], "complete");
    assert_eq!(server.readable("t").await, kept(0..300));
    assert_gone(&[&home(&server)]);
}

#[tokio::test]
async fn an_erasure_whose_orders_a_restore_has_lost_places_them_again() {
    let mut server = Server::replicated("").await;
    send_mixed(&server, "t", 0..30).await;
    let away = server.nodes_of("bookie")[0];
    server.kill_node(away).await;
    let id = erase(&server, &format!("t --key {KEY}")).id;
    server.crash().await;
    let engine = std::sync::Arc::new(geminga_metadata::Engine::open(&server.data().join("metadata")).await.unwrap());
    let forget = geminga_metadata::Txn::default().delete_prefix("/erasures/orders/");
    geminga_metadata::Metadata::served_by(engine.clone()).commit(forget).await.unwrap();
    std::sync::Arc::into_inner(engine).unwrap().close().await;
    server.run("metadata backup partial --data-dir data");
    std::fs::remove_dir_all(server.data().join("metadata")).unwrap();
    for copy in files_under(&server.data()).iter().filter(|file| file.to_string_lossy().contains("/catalog-")) {
        std::fs::remove_file(copy).unwrap();
    }
    server.run("metadata restore partial --data-dir data");
    server.start_again().await;
    eventually("deletion goes on", async || server.try_run("deletion resume").status.success()).await;
    assert_eq!(ended(&server, id).await.state, ErasureState::Complete);
    assert_gone(&[&home(&server)]);
}
