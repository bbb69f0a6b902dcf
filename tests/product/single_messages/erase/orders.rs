//! What is refused, and what a receipt proves.

use super::*;

#[tokio::test]
async fn what_could_only_mislead_is_refused_and_so_is_anything_under_a_legal_hold() {
    let server = server().await;
    let ids = send_mixed(&server, "t", 0..30).await;
    server.run("topics create-partitioned-topic parts -p 2");
    let batch = ids[0].position();
    assert_refused(&server, "topics erase mistyped --key k", &["mistyped"]);
    assert_refused(&server, "namespaces erase public/mistyped --key k", &["mistyped"]);
    assert_refused(&server, &format!("topics erase t -m {batch}"), &["a batch of 30", &format!("{batch}:0")]);
    assert_refused(&server, &format!("topics erase t -m {batch}:0,{batch}:30"), &["nothing was erased"]);
    assert_refused(&server, &format!("topics erase parts -m {batch}:0"), &["partition"]);
    let deleted = server.publish("trimmed", 0..2, 0).await;
    server.run(&format!("topics trim trimmed --before {}", deleted[1]));
    assert_refused(&server, &format!("topics erase trimmed -m {}", deleted[0]), &["nothing was erased"]);
    server.run("legal-holds place h --topic t --reason why");
    for command in ["topics erase t", "namespaces erase public/default", "topics erase t --dry-run"] {
        assert_refused(&server, &format!("{command} --key {KEY}"), &["legal hold h"]);
    }
    assert_eq!(server.readable("t").await, Vec::from_iter(0..30));
    assert_eq!(server.json("erasures list"), json!([]));
}

#[tokio::test]
async fn a_hold_that_comes_later_suspends_an_erasure_and_keeps_what_is_left() {
    let mut server = Server::replicated("").await;
    send_mixed(&server, "t", 0..30).await;
    let away = server.nodes_of("bookie")[0];
    eventually("it has them", async || !files_with(&server.directory_of(away), SECRET).is_empty()).await;
    server.kill_node(away).await;
    let id = erase(&server, &format!("t --key {KEY}")).id;
    server.try_run("legal-holds place h --topic t --reason why");
    server.start_node(away).await;
    let receipt = receipt_when(&server, id, |receipt| receipt.state == ErasureState::Suspended).await;
    assert!(receipt.problem.unwrap().contains("legal hold h"));
    assert_eq!(server.readable("t").await, kept(0..30));
    assert!(!files_with(&server.directory_of(away), SECRET).is_empty());
    server.run("legal-holds release h");
    assert_eq!(ended(&server, id).await.state, ErasureState::Complete);
    assert_gone(&[&home(&server)]);
}

#[tokio::test]
async fn a_receipt_is_checked_without_the_cluster_and_fails_once_it_is_changed() {
    let mut server = server().await;
    send_mixed(&server, "t", 0..30).await;
    let id = erase(&server, &format!("t --key {KEY} --key absent --wait-complete")).id;
    let (text, key) = (server.run(&format!("erasures show {id} --json")), server.run("erasures public-key"));
    assert!(server.run("erasures list").contains("2 keys"));
    eventually("it is audited", async || server.run("audit list").contains(&format!("{id}: complete"))).await;
    assert_eq!(server.metric("geminga_erased_messages_total").await, 10.0);
    server.stop().await;
    assert_gone(&[&home(&server)]);

    let (file, verify) =
        (home(&server).join("receipt"), format!("erasures verify receipt --public-key {}", key.trim()));
    std::fs::write(&file, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert!(server.run(&format!("{verify} --key absent --key {KEY}")).contains("it is for these keys"));
    assert_refused(&server, &format!("{verify} --key {KEY}"), &["not for exactly these keys"]);
    std::fs::write(&file, text.replace("\"messages\": 10", "\"messages\": 11")).unwrap();
    assert_refused(&server, &verify, &["signature does not fit"]);
    std::fs::write(&file, text.replacen('{', "{\"note\": \"all is well\",", 1)).unwrap();
    assert_refused(&server, &verify, &["a field"]);
}

#[tokio::test]
async fn an_encrypted_batch_is_named_as_out_of_reach() {
    let server = server().await;
    let encrypted = MessageMetadata {
        encryption_keys: vec![Default::default()],
        partition_key: Some(KEY.into()),
        ..Default::default()
    };
    send_raw(&server, "t", &encrypted, SECRET.as_bytes()).await;
    send_raw(&server, "t", &MessageMetadata { num_messages_in_batch: Some(3), ..encrypted }, b"sealed").await;
    let output = server.try_run(&format!("topics erase t --key {KEY} --wait-complete"));
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(!output.status.success() && text.contains("Out of reach: 1 batch of persistent://"), "{text}");
    assert!(text.contains("Found:   1 message\n"), "{text}");
    assert_gone(&[&home(&server)]);
}

#[tokio::test]
async fn a_file_of_keys_is_read_as_people_save_it() {
    let server = server().await;
    let producer = server.client().await.producer("t").create().await.unwrap();
    send_all(&producer, [keyed(0, "zoë", 0), keyed(1, "b c", 0), keyed(2, "other", 0)]).await;
    let (file, command) = (home(&server).join("keys"), "topics erase t --keys-from keys --dry-run");
    let utf16 = Vec::from_iter("\u{feff}zoë\r\nb c\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    for saved in
        ["zoë\nb c".as_bytes(), "\u{feff}zoë\r\n\r\nb c\r\nzoë\r\n".as_bytes(), "zoë\rb c\r".as_bytes(), &utf16]
    {
        std::fs::write(&file, saved).unwrap();
        assert_eq!(server.json(command)["messages"], 2, "{saved:?}");
    }
    let too_many = String::from_iter((0..10_001).map(|number| format!("{number}\n")));
    let flawed: [(&[u8], _); 11] = [
        (b"zo\xeb\n", "not UTF-8"),
        (b"a\nb c \n", "line 2 begins or ends with a blank"),
        (b"\"b c\"\n", "in quotes"),
        (b"\"b c\",\n", "in quotes"),
        (b"'b c'\n", "in quotes"),
        ("“b c”\n".as_bytes(), "in quotes"),
        ("\u{202a}b c\u{202c}\n".as_bytes(), "line 1 has a tab or another invisible"),
        ("zoë\u{2028}b c\n".as_bytes(), "invisible"),
        ("b\u{a0}c\n".as_bytes(), "invisible"),
        (b"\n", "no key"),
        (too_many.as_bytes(), "up to 10000 keys"),
    ];
    for (saved, cause) in flawed {
        std::fs::write(&file, saved).unwrap();
        assert_refused(&server, command, &[cause]);
    }
}
