//! `topics find`

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use geminga_client::Compression;
use geminga_client::admin::Search;

use super::*;
use crate::offload::{Shelf, offload_all};

fn order(number: u64) -> OutgoingMessage {
    let colour = ["red", "green", "a b&c=ü"][number as usize % 3];
    OutgoingMessage::new(numbered(number, 40)).key(format!("k{}", number % 10)).property("colour", colour)
}

fn sorted(mut numbers: Vec<u64>) -> Vec<u64> {
    numbers.sort_unstable();
    numbers
}

#[tokio::test]
async fn every_condition_holds_over_partitions_batches_and_codecs() {
    let server = server().await;
    server.run("topics create-partitioned-topic t -p 3");
    let (client, mut ids) = (server.client().await, Vec::new());
    let codecs = [Compression::None, Compression::Lz4, Compression::Zlib, Compression::Zstd, Compression::Snappy];
    for (round, codec) in (0..).zip(codecs) {
        let builder = client.producer("t").name(format!("p{round}")).compression(codec);
        let producer = if round == 4 { builder.batch_bytes(0) } else { builder }.create().await.unwrap();
        ids.extend(send_all(&producer, (round * 60..round * 60 + 60).map(order)).await);
    }
    let expect = |arguments: &str, is_meant: fn(&u64) -> bool| {
        assert_eq!(sorted(found(&server, arguments)), Vec::from_iter((0..300).filter(is_meant)), "{arguments}");
    };
    expect("t", |_| true);
    expect("t --key k7", |number| number % 10 == 7);
    expect("t --key k", |_| false);
    expect("t --property colour=green", |number| number % 3 == 1);
    expect("t --producer p3", |number| number / 60 == 3);
    expect("t --contains 0000000217>", |number| *number == 217);
    expect("t --key k1 --property colour=red --producer p1", |number| [81, 111].contains(number));
    assert_eq!(found(&server, "t --count 7").len(), 7);

    let mut search = Search::default();
    search.filter.properties.insert("colour".into(), "a b&c=ü".into());
    search.limit = Some(3);
    let mut seen = Vec::new();
    loop {
        let page = server.admin().messages().find("t", &search).await.unwrap();
        assert!(page.messages.len() <= 3);
        seen.extend(page.messages.iter().map(|message| message.id));
        search.after = page.next;
        if search.after.is_none() {
            break;
        }
    }
    let mut expected = Vec::from_iter(ids.iter().skip(2).step_by(3).map(|id| StoredId::from(*id)));
    [&mut seen, &mut expected].into_iter().for_each(|ids| ids.sort());
    assert_eq!(seen, expected, "pages that end inside a batch repeat nothing, and ids are the producers'");

    let message = &find(&server, &format!("t --message-id {}", StoredId::from(ids[61])))[0];
    assert_eq!(
        json!([message["key"], message["producer"], message["properties"]]),
        json!(["k1", "p1", {"colour": "green"}])
    );
    assert!(server.admin().stats("t-partition-0").await.unwrap().subscriptions.is_empty());
    assert_refused(&server, "topics find none", &["none", "does not exist"]);
    assert_refused(&server, "topics find t --subscription none", &["none"]);
    assert_refused(&server, "topics find t --from 7", &["7"]);
    assert_eq!(server.http("GET", "/admin/geminga/v1/persistent/public/default/t/messages?kye=k1", "").await.0, 400);
}

#[tokio::test]
async fn a_search_fails_when_its_topic_is_deleted_under_it() {
    let server = server().await;
    server.run("topics create-partitioned-topic p -p 2");
    for topic in ["t", "p"] {
        server.publish(topic, 0..10, 300).await;
        let (admin, mut search) = (server.admin(), Search::default());
        search.limit = Some(3);
        search.after = admin.messages().find(topic, &search).await.unwrap().next;
        assert!(search.after.is_some());
        server.run(&format!("topics delete{} {topic} --force", if topic == "p" { "-partitioned-topic" } else { "" }));
        assert_eq!(
            admin.messages().find(topic, &search).await.unwrap_err().kind(),
            geminga_client::ErrorKind::NotFound
        );
    }
}

#[tokio::test]
async fn a_range_takes_in_both_of_its_ends() {
    let server = server_with("--segment-size 1K").await;
    let mut ids = send_batch(&server, "t", 0..10).await;
    ids.extend(server.publish("t", 10..30, 300).await.into_iter().map(StoredId::from));
    assert_eq!(found(&server, &format!("t --from {} --to {}", ids[7], ids[22])), Vec::from_iter(7..=22));
    assert_eq!(found(&server, &format!("t --from {} --to {}", ids[2], ids[4])), [2, 3, 4]);
    assert_eq!(found(&server, &format!("t --to {}", ids[0].position)), Vec::from_iter(0..10));

    let all = find(&server, "t");
    let (from, to) = (all[12]["stored_time"].as_str().unwrap(), all[25]["stored_time"].as_str().unwrap());
    let within = all.iter().filter(|message| (from..=to).contains(&message["stored_time"].as_str().unwrap()));
    assert_eq!(found(&server, &format!("t --from {from} --to {to}")), numbers_in(&Vec::from_iter(within.cloned())));
    assert_eq!((found(&server, "t --from 1h").len(), found(&server, "t --to 1h").len()), (30, 0));
}

#[tokio::test]
async fn text_across_two_chunks_is_found_in_the_offload_store() {
    let shelf = Shelf::new();
    let server = server_with(&format!("{} --max-message-size 10K --segment-size 16K", shelf.flag())).await;
    server.run("namespaces set-offload-deletion-lag public/default --lag 0");
    let producer = server.client().await.producer("t").chunking(true).create().await.unwrap();
    let long = String::from_iter((0..5000).map(|number| format!("<{number:010}>")));
    let ids = send_all(&producer, [order(1), OutgoingMessage::new(long.clone()).key("long"), order(2)]).await;
    producer.close().await.unwrap();
    server.run("topics unload t");
    offload_all(&server, "t").await;
    let messages = find(&server, &format!("t --contains {}", &long[8000..12_000]));
    assert_eq!(messages.len(), 1);
    assert!(messages[0]["payload"] == long && messages[0]["id"] == StoredId::from(ids[1]).to_string());
    assert_eq!((found(&server, "t"), found(&server, "t --key long")), (vec![1, 0, 2], vec![0]));
}

#[tokio::test]
async fn nothing_is_found_that_is_trimmed_aborted_or_undecided() {
    let server = server().await;
    server.run("namespaces set-undo-window public/default --time 1h");
    let (ids, client) = (server.publish("t", 0..4, 0).await, server.client().await);
    let producer = client.producer("t").create().await.unwrap();
    let mut transactions = Vec::new();
    for number in 4..7 {
        let transaction = client.transaction().timeout(Duration::from_secs(3600)).begin().await.unwrap();
        transaction.send(&producer, numbered(number, 0)).await.unwrap().await.unwrap();
        transactions.push(transaction);
    }
    server.run(&format!("topics trim t --before {}", StoredId::from(ids[2])));
    assert_eq!(found(&server, "t"), [2, 3]);
    let remarks = String::from_utf8(server.try_run("topics find t").stderr).unwrap();
    assert!(remarks.contains("3 messages (held back by an open transaction"), "{remarks}");
    let open = transactions.pop().unwrap();
    transactions.pop().unwrap().commit().await.unwrap();
    transactions.pop().unwrap().abort().await.unwrap();
    eventually("the committed one shows", async || found(&server, "t") == [2, 3, 5]).await;
    open.abort().await.unwrap();
    server.publish("t", 7..8, 0).await;
    eventually("the last one shows", async || found(&server, "t") == [2, 3, 5, 7]).await;
}

#[tokio::test]
async fn what_only_the_compacted_view_has_is_found_once() {
    let server = server().await;
    let producer = server.client().await.producer("t").create().await.unwrap();
    let ids = send_all(&producer, (0..25).map(order)).await;
    compact_and_trim(&server).await;
    send_all(&producer, (25..27).map(order)).await;
    assert_eq!(found(&server, "t"), Vec::from_iter(15..27));
    let of_key = find(&server, "t --key k5");
    assert_eq!((numbers_in(&of_key), &of_key[0]["id"]), (vec![15, 25], &json!(StoredId::from(ids[15]))));
}

#[tokio::test]
async fn it_says_what_it_could_not_look_into() {
    let server = server().await;
    let encrypted = MessageMetadata {
        encryption_keys: vec![Default::default()],
        num_messages_in_batch: Some(3),
        ..Default::default()
    };
    send_raw(&server, "t", &encrypted, b"needle").await;
    send_raw(&server, "t", &MessageMetadata::default(), b"\xff\x00needle").await;
    let output = server.try_run("topics find t --contains needle --json");
    let (messages, remarks) =
        (lines_of(&String::from_utf8_lossy(&output.stdout)), String::from_utf8_lossy(&output.stderr));
    assert_eq!(Vec::from_iter(messages.iter().map(|it| &it["payload_hex"])), [&json!("ff006e6565646c65")]);
    assert!(remarks.contains("Not searched, and may match: 3 messages (encrypted)"), "{remarks}");
    assert_eq!(find(&server, "t")[2]["unreadable"], "it is encrypted");

    send_raw(&server, "t", &MessageMetadata::default(), b"\x1b[2J\nsecond line").await;
    let shown = server.run("topics find t --contains second");
    assert!(shown.lines().count() == 1 && !shown.contains('\x1b'), "{shown:?}");
}

#[tokio::test]
async fn a_search_streams_and_goes_on_under_a_new_owner() {
    let server = server().await;
    let producer = server.client().await.producer("t").create().await.unwrap();
    send_all(&producer, (0..5000).map(|number| OutgoingMessage::new(numbered(number, 200)))).await;
    let mut child = server.command("topics find t --json").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(|line| lines_of(&line.unwrap()).remove(0));
    // It waits for the pipe from here on.
    let mut messages = vec![lines.next().unwrap()];
    server.run("topics unload t");
    server.publish("t", 5000..5001, 0).await;
    messages.extend(lines);
    assert!(child.wait().unwrap().success());
    assert_eq!(numbers_in(&messages), Vec::from_iter(0..5000));
    assert!(server.metric("geminga_searched_bytes_total").await >= 1e6);
}
