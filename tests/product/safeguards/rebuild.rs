use std::process::Stdio;

use geminga_client::admin::{Permission, Scope};

use super::*;

fn lose_metadata(server: &Server) {
    std::fs::remove_dir_all(server.data().join("metadata")).unwrap();
}

#[tokio::test]
async fn a_rebuild_gives_back_every_kept_message_and_no_deleted_one() {
    let store = scratch();
    let offload = format!("--offload-url file://{}", store.path().display());
    let mut server = Server::cluster(&format!("--segment-size 20K {offload}")).await;
    server.run(KEEP_ALL);
    server.run("namespaces set-offload-deletion-lag public/default --lag 0");
    server.run("topics create-partitioned-topic parts -p 3");
    server.run("topics create empty");
    for topic in ["parts-partition-1", "cold", "deleted", "undoable", "hidden"] {
        server.publish(topic, 0..100, 1000).await;
    }
    let ids = server.publish("trimmed", 0..100, 1000).await;
    for command in [
        &format!("topics trim trimmed --before {}", ids[45]),
        "topics offload cold --size-threshold 0",
        "topics offload-status cold --wait-complete",
        "topics delete deleted",
        "namespaces set-undo-window public/default --time 1h",
        "topics delete undoable",
        "topics truncate hidden",
        "legal-holds place h --topic cold --reason why",
    ] {
        server.run(command);
    }
    server.crash().await;
    lose_metadata(&server);
    let foretold = server.json(&format!("metadata rebuild --data-dir data {offload} --dry-run"));
    assert!(!server.data().join("metadata").exists());
    let report = server.json(&format!("metadata rebuild --data-dir data {offload}"));
    assert_eq!(column(&report["topics"], "topic"), column(&foretold["topics"], "topic"));
    assert!(report["missing"].to_string().contains("subscriptions"), "{report}");

    server.start_again().await;
    let admin = server.admin();
    let names = admin.topics("public/default").await.unwrap().join(" ").replace("persistent://public/default/", "");
    assert_eq!(names, "cold empty hidden parts-partition-0 parts-partition-1 parts-partition-2 trimmed");
    server.run("deletion resume");
    server.run("topics undelete undoable");
    for (topic, kept) in [("parts-partition-1", 0..100), ("cold", 0..100), ("undoable", 0..100), ("trimmed", 45..100)] {
        assert_eq!(server.readable(topic).await, Vec::from_iter(kept), "{topic}");
    }
    assert_eq!(server.readable("hidden").await, NOTHING);
    assert!(server.publish("trimmed", 100..101, 0).await[0] > ids[99]);
    assert_refused(&server, "topics delete cold", &["legal hold h"]);
    assert!(
        server.run("audit verify").contains("Records 1 to") && server.run("audit get-retention").contains("for ever")
    );
}

#[tokio::test]
async fn an_old_backup_adds_policies_and_cursors_and_grants_once_they_are_confirmed() {
    let mut server = Server::standalone("").await;
    server.run("namespaces set-retention public/default --time 30d --size -1");
    server.run("topics create-subscription t -s s");
    let (ids, admin) = (server.publish("t", 0..10, 100).await, server.admin());
    let consumer = server.subscribe("t", "s").await;
    consumer.ack_cumulative(ids[3]).unwrap();
    consumer.close().await.unwrap();
    admin.grant(Scope::Topic("t"), "web", &[Permission::Consume]).await.unwrap();
    server.publish("deleted-since", 0..10, 100).await;
    server.run("topics create-partitioned-topic remade -p 1");
    admin.grant(Scope::Topic("remade"), "old", &[Permission::Consume]).await.unwrap();
    server.run("metadata backup old --data-dir data");
    server.publish("t", 10..20, 100).await;
    server.publish("new", 0..5, 100).await;
    for command in
        ["topics delete deleted-since", "topics delete remade", "topics create-partitioned-topic remade -p 1"]
    {
        server.run(command);
    }
    let policies = admin.policies(DEFAULT).await.unwrap().values.retention;
    for flag in ["", "--confirm-grants"] {
        server.stop().await;
        lose_metadata(&server);
        let report = server.run(&format!("metadata rebuild --data-dir data --backup old {flag}"));
        server.start_again().await;
        let has_grant = server.run("topics permissions t").contains("web");
        assert_eq!((report.contains("web"), has_grant), (flag.is_empty(), !flag.is_empty()), "{report}");
        assert_eq!(admin.topics("public/default").await.unwrap().len(), 3);
        assert!(!server.run("topics permissions remade").contains("old"));
        assert_eq!(admin.policies(DEFAULT).await.unwrap().values.retention, policies);
        assert_eq!(numbers(&mut server.subscribe("t", "s").await, 16).await, Vec::from_iter(4..20));
        assert_eq!(server.readable("new").await, Vec::from_iter(0..5));
    }
}

#[tokio::test]
async fn a_rebuild_that_is_killed_is_finished_by_the_same_command() {
    let mut server = Server::standalone("").await;
    server.run(KEEP_ALL);
    fill(&server, "public/default", 300).await;
    let topics = server.admin().topics("public/default").await.unwrap();
    server.crash().await;
    lose_metadata(&server);
    let stored = || {
        files_under(&server.data().join("metadata"))
            .iter()
            .filter_map(|it| it.metadata().ok())
            .map(|it| it.len())
            .sum::<u64>()
    };
    let has_epochs = || {
        let has = |bytes: Vec<u8>| bytes.windows(6).any(|at| at == b"/epoch");
        stored() > 0
            && files_under(&server.data().join("metadata")).iter().any(|file| std::fs::read(file).is_ok_and(has))
    };
    let mut rebuild = server.command("metadata rebuild --data-dir data").stdout(Stdio::null()).spawn().unwrap();
    eventually("it has begun to record logs", async || has_epochs()).await;
    rebuild.kill().unwrap();
    assert!(!rebuild.wait().unwrap().success());
    assert!(server.refused_start().await.contains("metadata rebuild"));
    server.run("metadata rebuild --data-dir data");
    server.start_again().await;
    assert_eq!(server.admin().topics("public/default").await.unwrap(), topics);
    assert_filled(&server, &topics).await;
}

#[tokio::test]
async fn a_last_segment_whose_stripe_was_narrowed_comes_back_whole() {
    let mut server = Server::cluster("--bookies 3").await;
    server.run(KEEP_ALL);
    server.run("namespaces set-persistence public/default -e 3 -w 1 -a 1");
    server.publish("t", 0..20, 100).await;
    server.run("namespaces set-persistence public/default -e 1 -w 1 -a 1");
    server.run("topics unload t");
    server.run("bookies decommission bookie-0");
    server.crash().await;
    lose_metadata(&server);
    server.run("metadata rebuild --data-dir data");
    server.start_again().await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..20));
}

#[tokio::test]
async fn a_cluster_is_rebuilt_through_its_running_bookies() {
    let mut server = Server::replicated("--segment-size 20K").await;
    server.publish("t", 0..100, 1000).await;
    server.crash().await;
    lose_metadata(&server);
    let (store, bookies) = (server.nodes_of("metadata")[0], server.nodes_of("bookie"));
    server.start_node(store).await;
    let command = format!("metadata rebuild --metadata {} --certs data/certs --bookies 3", server.field(store, "url"));
    let mut rebuild = server.command(&command).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut remarks = std::io::BufRead::lines(std::io::BufReader::new(rebuild.stderr.take().unwrap()));
    let first = remarks.next().unwrap().unwrap();
    assert!(first.contains("Start or restart the bookies"), "{first}");
    for bookie in bookies {
        server.start_node(bookie).await;
    }
    assert!(rebuild.wait().unwrap().success(), "{:?}", Vec::from_iter(remarks));
    server.start_node(server.nodes_of("broker")[0]).await;
    assert_eq!(server.readable("t").await, Vec::from_iter(0..100));
}

#[tokio::test]
async fn a_fence_that_only_the_backup_had_outlasts_a_second_rebuild() {
    let mut server = Server::standalone("").await;
    server.run(KEEP_ALL);
    server.run("namespaces set-undo-window public/default --time 1h");
    let ids = server.publish("t", 0..10, 100).await;
    server.run(&format!("topics trim t --before {}", ids[2]));
    let [file] = &files_with(&server.data().join("bookie"), "/hidden/")[..] else { panic!("one file has the fence") };
    let (file, lagging) = (file.clone(), std::fs::read(file).unwrap());
    server.run(&format!("topics trim t --before {}", ids[6]));
    server.run("metadata backup newer --data-dir data");
    server.crash().await;
    std::fs::write(&file, &lagging).unwrap();
    for backup in ["--backup newer", ""] {
        lose_metadata(&server);
        server.run(&format!("metadata rebuild --data-dir data {backup}"));
        server.start_again().await;
        assert_eq!(server.readable("t").await, [6, 7, 8, 9]);
        eventually("the copy has followed", async || std::fs::read(&file).unwrap() != lagging).await;
        server.stop().await;
    }
}
