//! What stock clients send, frame by frame.

use geminga_test_support::raw::Raw;
use geminga_wire::pulsar::commands::{self, AckType, ServerError, SubType, TopicSubscription, TxnAction, TxnResponse};
use geminga_wire::pulsar::{Command, MessageIdData, MessageMetadata, Payload};

use super::*;

type Id = (Option<u64>, Option<u64>);

async fn ask(raw: &mut Raw, request: impl Into<Command>) -> TxnResponse {
    use Command::*;
    match raw.ask(request, &[]).await {
        Some(NewTxnResponse(it) | AddPartitionResponse(it) | AddSubscriptionResponse(it) | EndTxnResponse(it)) => it,
        other => panic!("{other:?}"),
    }
}

async fn open(raw: &mut Raw, timeout_ms: u64) -> Id {
    let opened = ask(raw, commands::NewTxn { request_id: 1, timeout_ms: Some(timeout_ms), coordinator: Some(3) }).await;
    assert_eq!((opened.error, opened.most_bits), (None, 3));
    (Some(3), Some(opened.least_bits))
}

async fn add(raw: &mut Raw, (most_bits, least_bits): Id, topics: Vec<String>) -> TxnResponse {
    ask(raw, commands::AddPartition { request_id: 1, most_bits, least_bits, topics }).await
}

async fn end(raw: &mut Raw, (most_bits, least_bits): Id, action: TxnAction) -> Option<ServerError> {
    let answer = ask(raw, commands::EndTxn { request_id: 1, most_bits, least_bits, action: Some(action.into()) }).await;
    answer.error.map(|_| answer.error())
}

/// As the Go client does, with the id only in the command. Returns whether it is stored.
async fn send_unlabelled(raw: &mut Raw, (txnid_most_bits, txnid_least_bits): Id, number: u64) -> bool {
    let payload = Payload::encode(&MessageMetadata { sequence_id: number, ..Default::default() }, &numbered(number, 0));
    let send = commands::Send { sequence_id: number, txnid_most_bits, txnid_least_bits, ..Default::default() };
    matches!(raw.ask(send, &payload).await, Some(Command::SendReceipt(_)))
}

#[tokio::test]
async fn the_go_clients_stale_id_makes_a_plain_send_unless_its_transaction_timed_out() {
    let mut server = server().await;
    let raw = &mut Raw::connect(&server).await;
    raw.produce(0, "t").await;
    let mut id = (None, None);
    for (number, action) in (0..).zip([TxnAction::Commit, TxnAction::Abort, TxnAction::Commit]) {
        id = open(raw, 60_000).await;
        assert!(!send_unlabelled(raw, id, 9).await);
        assert_eq!(add(raw, id, vec!["t".into()]).await.error, None);
        assert!(send_unlabelled(raw, id, number).await);
        assert_eq!(end(raw, id, action).await, None);
        assert_eq!(end(raw, id, action).await, Some(ServerError::TransactionNotFound));
    }
    assert!(send_unlabelled(raw, id, 3).await);

    let id = open(raw, 2000).await;
    add(raw, id, vec!["t".into()]).await;
    eventually("it has timed out", async || server.admin().transactions().list(None).await.unwrap().is_empty()).await;
    assert!(!send_unlabelled(raw, id, 4).await);
    assert_eq!(end(raw, id, TxnAction::Commit).await, Some(ServerError::TransactionNotFound));
    assert_eq!(server.readable("t").await, [0, 2, 3]);
    server.crash_and_restart().await;
    assert_eq!(server.readable("t").await, [0, 2, 3]);
}

#[tokio::test]
async fn a_transaction_takes_a_thousand_topics_and_no_more() {
    let server = server().await;
    let raw = &mut Raw::connect(&server).await;
    let id = open(raw, 60_000).await;
    assert_eq!(add(raw, id, (0..1000).map(|number| format!("t{number}")).collect()).await.error, None);
    assert!(add(raw, id, vec!["more".into()]).await.message().contains("up to 1000 topics"));
    let (status, shown) =
        server.http("GET", &format!("/admin/v3/transactions/transactionMetadata/3/{}", id.1.unwrap()), "").await;
    assert!(status == 200 && shown.contains(r#""status":"OPEN""#) && shown.contains(r#""t999":"#), "{shown}");
    assert_eq!(end(raw, id, TxnAction::Commit).await, None);
    assert_eq!(end(raw, id, TxnAction::Abort).await, Some(ServerError::InvalidTxnStatus));
}

#[tokio::test]
async fn a_cumulative_acknowledgement_counts_from_its_commit_and_excludes_others() {
    let server = server().await;
    let mut ids = Vec::new();
    for number in 0..4 {
        ids.extend(server.publish("t", number..number + 1, 0).await);
    }
    let raw = &mut Raw::connect(&server).await;
    let (topic, subscription, earliest) =
        (String::from("t"), String::from("s"), Some(commands::InitialPosition::Earliest.into()));
    let subscribe = commands::Subscribe {
        topic: topic.clone(),
        subscription: subscription.clone(),
        sub_type: SubType::Exclusive.into(),
        initial_position: earliest,
        ..Default::default()
    };
    raw.ask(subscribe, &[]).await;
    let acknowledging = async |raw: &mut Raw, index: usize| {
        let id @ (most_bits, least_bits) = open(raw, 60_000).await;
        let subscriptions = vec![TopicSubscription { topic: topic.clone(), subscription: subscription.clone() }];
        ask(raw, commands::AddSubscription { request_id: 1, most_bits, least_bits, subscriptions }).await;
        let ack = commands::Ack {
            ack_type: AckType::Cumulative.into(),
            message_id: vec![MessageIdData::from(ids[index].position())],
            request_id: Some(1),
            txnid_most_bits: most_bits,
            txnid_least_bits: least_bits,
            ..Default::default()
        };
        let Some(Command::AckResponse(answer)) = raw.ask(ack, &[]).await else { panic!() };
        (id, answer.error.map(|_| answer.error()))
    };
    let (aborted, refusal) = acknowledging(raw, 1).await;
    assert_eq!((refusal, acknowledging(raw, 2).await.1), (None, Some(ServerError::TransactionConflict)));
    end(raw, aborted, TxnAction::Abort).await;
    let (committed, refusal) = acknowledging(raw, 2).await;
    assert_eq!((refusal, backlog(&server, "t").await), (None, (4, 4)));
    assert_eq!((end(raw, committed, TxnAction::Commit).await, backlog(&server, "t").await), (None, (1, 1)));
    assert_eq!(acknowledging(raw, 2).await.1, Some(ServerError::TransactionConflict));
}

#[tokio::test]
async fn a_transaction_cannot_acknowledge_a_message_twice() {
    let server = server().await;
    let position = server.publish("t", 0..1, 0).await[0].position();
    let raw = &mut Raw::connect(&server).await;
    raw.subscribe(0, "t", "s").await;
    let (most_bits, least_bits) = open(raw, 60_000).await;
    let subscriptions = vec![TopicSubscription { topic: "t".into(), subscription: "s".into() }];
    ask(raw, commands::AddSubscription { request_id: 1, most_bits, least_bits, subscriptions }).await;
    let ack = commands::Ack {
        message_id: vec![position.into()],
        request_id: Some(1),
        txnid_most_bits: most_bits,
        txnid_least_bits: least_bits,
        ..Default::default()
    };
    for expected in [None, Some(ServerError::TransactionConflict.into())] {
        let Some(Command::AckResponse(answer)) = raw.ask(ack.clone(), &[]).await else { panic!() };
        assert_eq!(answer.error, expected);
    }
}

#[tokio::test]
async fn a_reader_at_the_end_is_told_of_no_mark_beyond_the_last_message() {
    let server = server().await;
    let client = server.client().await;
    let producer = producer(&client, "t").await;
    sending(&client, &producer, 0..1).await.commit().await.unwrap();
    sending(&client, &producer, 1..2).await.abort().await.unwrap();
    let mut raw = Raw::connect(&server).await;
    let (durable, start_message_id) = (Some(false), Some(MessageIdData::latest()));
    let (topic, subscription) = ("t".into(), "reader".into());
    raw.ask(commands::Subscribe { topic, subscription, durable, start_message_id, ..Default::default() }, &[]).await;
    let answer = raw.ask(commands::GetLastMessageId { consumer_id: 0, request_id: 1 }, &[]).await;
    let Some(Command::GetLastMessageIdResponse(answer)) = answer else { panic!("{answer:?}") };
    let (last, mark) = (answer.last_message_id.position(), answer.consumer_mark_delete_position.unwrap().position());
    assert_eq!((last.map(|last| last.entry), mark), (Some(0), last));
}
