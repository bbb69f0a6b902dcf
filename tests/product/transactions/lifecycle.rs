use geminga_client::admin::TransactionState;

use super::*;

#[tokio::test]
async fn nothing_of_ended_transactions_stays_under_retention_zero() {
    let mut server = Server::standalone("").await;
    server.run("namespaces set-retention public/default --time 0 --size 0");
    let client = server.client().await;
    let (producer, mut consumer) = (producer(&client, "t").await, shared(&client, "t").await);
    let baseline = server.bookie_bytes();
    for round in 0..500 {
        let transaction = client.transaction().begin().await.unwrap();
        send(&transaction, &producer, round..round + 1, 100_000).await;
        if round % 3 == 0 || round == 499 {
            transaction.abort().await.unwrap();
        } else {
            transaction.commit().await.unwrap();
            let message = next(&mut consumer).await;
            assert_eq!(number_of(&message), round);
            consumer.ack(message.id());
        }
    }
    consumer.close().await.unwrap();
    server.crash_and_restart().await;
    assert_eq!(backlog(&server, "t").await, (0, 0));
    assert_eq!(server.http("GET", "/admin/v2/persistent/public/default/t/subscription/s/position/1", "").await.0, 404);
    eventually("the bytes are gone", async || server.bookie_bytes() < baseline + (1 << 20)).await;
    eventually("all is behind the fence", async || server.admin().stats("t").await.unwrap().storage_size == 0).await;
    assert_eq!(server.admin().transactions().list(None).await.unwrap(), []);
}

#[tokio::test]
async fn a_deleted_topic_has_done_its_part() {
    for crashes in [false, true] {
        let mut server = server().await;
        let client = server.client().await;
        let (deleted, kept) = (producer(&client, "x").await, producer(&client, "y").await);
        let transaction = sending(&client, &deleted, 0..1).await;
        send(&transaction, &kept, 1..2, 0).await;
        server.run("topics delete x --force");
        server.publish("x", 2..3, 0).await;
        if crashes {
            server.crash_and_restart().await;
        }
        assert_eq!(server.readable("x").await, [2]);
        transaction.commit().await.unwrap();
        sending(&client, &deleted, 3..4).await.commit().await.unwrap();
        assert_eq!((server.readable("x").await, server.readable("y").await), (vec![2, 3], vec![1]));
    }
}

#[tokio::test]
async fn an_undeleted_topic_learns_how_its_transactions_have_ended() {
    let server = server().await;
    server.run("namespaces set-undo-window public/default --time 1h");
    let client = server.client().await;
    let producer = producer(&client, "t").await;
    let (committed, aborted) = (sending(&client, &producer, 0..1).await, sending(&client, &producer, 1..2).await);
    producer.close().await.unwrap();
    server.run("topics delete t");
    server.publish("t", 9..10, 0).await;
    aborted.abort().await.unwrap();
    committed.commit().await.unwrap();
    server.run("topics undelete t --as back");
    server.publish("back", 2..3, 0).await;
    eventually("it is readable", async || server.readable("back").await == [0, 2]).await;
}

#[tokio::test]
async fn a_forced_deletion_aborts_what_it_overtakes_and_its_dry_run_says_so() {
    let server = server().await;
    let client = server.client().await;
    let (one, other) = (producer(&client, "one").await, producer(&client, "other").await);
    let transaction = sending(&client, &one, 0..1).await;
    send(&transaction, &other, 1..2, 0).await;
    server.publish("one", 2..20, 1000).await;
    let change = "topics set-retention one --time -1 --size 2K --hard";
    assert!(
        server
            .run(&format!("{change} --dry-run"))
            .contains(&format!("transaction {} would be aborted", transaction.id()))
    );
    assert_eq!(server.admin().transactions().get(transaction.id()).await.unwrap().state, TransactionState::Open);
    server.run(&format!("{change} --yes"));
    eventually("it is aborted", async || server.admin().transactions().list(None).await.unwrap().is_empty()).await;
    let refusal = transaction.commit().await.unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::TransactionAborted && refusal.to_string().contains("hard_retention_size"),
        "{refusal}"
    );
    assert_eq!(server.readable("other").await, NOTHING);
}

#[tokio::test]
async fn a_quota_lets_a_transaction_that_has_begun_reach_its_commit() {
    let server = server().await;
    server.run("namespaces set-backlog-quota public/default --limit 10K --policy producer_exception");
    let client = server.client().await;
    let (producer, mut consumer) = (producer(&client, "t").await, shared(&client, "t").await);
    let transaction = client.transaction().begin().await.unwrap();
    for number in 0..30 {
        send(&transaction, &producer, number..number + 1, 1000).await;
    }
    transaction.commit().await.unwrap();
    assert_eq!(numbers(&mut consumer, 30).await, Vec::from_iter(0..30));
    assert_eq!(producer.send("next").await.unwrap().await.unwrap_err().kind(), ErrorKind::QuotaExceeded);
}

#[tokio::test]
async fn a_ttl_runs_from_the_commit() {
    let server = server().await;
    server.run("namespaces set-message-ttl public/default --messageTTL 5s");
    let client = server.client().await;
    let producer = producer(&client, "t").await;
    shared(&client, "t").await.close().await.unwrap();
    shared(&client, "clock").await.close().await.unwrap();
    let transaction = sending(&client, &producer, 0..1).await;
    server.publish("clock", 0..1, 0).await;
    eventually("a later message has expired", async || backlog(&server, "clock").await == (0, 0)).await;
    transaction.commit().await.unwrap();
    assert_eq!(numbers(&mut shared(&client, "t").await, 1).await, [0]);
}

#[tokio::test]
async fn an_operator_finds_and_aborts_the_transaction_that_blocks_a_topic() {
    let server = server().await;
    let client = server.client().await;
    let producer = producer(&client, "t").await;
    let transaction = sending(&client, &producer, 0..1).await;
    server.publish("t", 1..2, 0).await;
    let id = transaction.id().to_string();
    assert_eq!(server.json("transactions list --topic t")[0]["id"], id);
    assert_eq!(server.json("transactions list --topic other"), serde_json::json!([]));
    assert!(server.run(&format!("transactions show {id}")).contains("sends to persistent://public/default/t"));
    let metrics = async || server.http("GET", "/metrics", "").await.1;
    eventually("it is counted", async || metrics().await.contains("geminga_open_transactions 1")).await;
    assert_refused(&server, &format!("transactions commit {id}"), &["not in doubt"]);
    server.run(&format!("transactions abort {id} --dry-run"));
    assert_eq!(server.readable("t").await, NOTHING);

    server.run(&format!("transactions abort {id}"));
    assert_eq!(server.readable("t").await, [1]);
    let late = transaction.send(&producer, "late").await.unwrap().await.unwrap_err();
    assert!(late.kind() == ErrorKind::TransactionAborted && late.to_string().contains("operator"), "{late}");
    eventually("it is audited", async || server.run("audit list").contains("transaction_aborted")).await;
}

#[tokio::test]
async fn each_limit_is_refused_by_its_name() {
    let server = Server::standalone("--max-open-transactions 2").await;
    let client = server.client().await;
    let begin = |hours: u64| client.transaction().timeout(Duration::from_secs(3600 * hours)).begin();
    assert!(begin(4).await.unwrap_err().to_string().contains("--max-transaction-timeout"));
    let (first, _second) = (begin(3).await.unwrap(), begin(1).await.unwrap());
    assert!(begin(1).await.unwrap_err().to_string().contains("--max-open-transactions"));
    first.abort().await.unwrap();
    let (third, volatile) = (begin(1).await.unwrap(), producer(&client, "non-persistent://public/default/t").await);
    assert!(third.send(&volatile, "x").await.unwrap_err().to_string().contains("not persistent"));
}

#[tokio::test]
async fn a_restarted_producer_reuses_no_sequence_id_of_an_open_transaction() {
    let server = server().await;
    server.run("namespaces set-deduplication public/default --enable");
    let client = server.client().await;
    let named = async || client.producer("t").name("p").create().await.unwrap();
    let first = named().await;
    let open = sending(&client, &first, 0..3).await.hand_over().await.unwrap();
    first.close().await.unwrap();
    let second = named().await;
    assert_eq!(second.last_sequence_id(), None);
    client.commit_transaction(open).await.unwrap();
    sending(&client, &second, 3..5).await.commit().await.unwrap();
    assert_eq!(server.readable("t").await, [0, 1, 2, 3, 4]);
    assert_eq!(client.producer("t").name("\0p").create().await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn a_deletion_that_aborts_a_transaction_in_doubt_gives_a_gap() {
    let mut server = server().await;
    server.run("topics create-subscription t -s s");
    server.run("metadata backup old --data-dir data");
    let client = server.client().await;
    sending(&client, &producer(&client, "t").await, 0..3).await.hand_over().await.unwrap();
    server.crash().await;
    std::fs::remove_dir_all(server.data().join("metadata")).unwrap();
    server.run("metadata rebuild --data-dir data --backup old");
    server.start_again().await;
    server.run("deletion resume");
    server.run("topics truncate t");
    let event = soon(server.subscribe("t", "s").await.next_event()).await.unwrap().unwrap();
    let geminga_client::Event::Gap(gap) = event else { panic!("a message came first") };
    assert_eq!((gap.cause.as_str(), gap.messages), ("lost", Some(3)));
}

#[tokio::test]
async fn explain_names_the_transaction_that_has_acknowledged_the_oldest_message() {
    let server = server().await;
    let client = server.client().await;
    let mut consumer = shared(&client, "t").await;
    server.publish("t", 0..2, 0).await;
    let transaction = client.transaction().begin().await.unwrap();
    let first = next(&mut consumer).await.id();
    transaction.ack(&consumer, first).unwrap();
    let id = transaction.hand_over().await.unwrap();
    let holds = server.admin().explain_topic("t").await.unwrap().held_by;
    let hold = holds.into_iter().find(|hold| hold.name.as_deref() == Some("s")).unwrap();
    assert_eq!(hold.command, Some(format!("geminga transactions show {id}")));
}
